"""The value audit neither invents a bias nor hides one."""

import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from toy_envs import Corridor, CutsItself, Endless, Fixed, Fork, Sampled, limited, rows, train

import ddqn
from ddqn import presets
from ddqn.inference.audit import Trajectory, audit, returns, sums_of
from ddqn.inference.q_function import audit as audit_function

SIMULATION = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "audit_coverage.py"))


def expecting(value, env, **options):
    return audit_function(lambda batch: [[value, value - abs(value)]], env, **options)


def verdict(result):
    """+1 or -1 for a bias, which the words and the stored interval must agree on."""
    sign = (result.value_bias_low > 0) - (result.value_bias_high < 0)
    assert sign == ("overestimates" in str(result)) - ("underestimates" in str(result))
    return sign


def audited(env, folder, value, episodes=2, **changes):
    """The evaluation of an agent that expects `value` everywhere."""
    run = train(env, folder, network=Fixed(float(value), value - 1.0), **changes)
    return ddqn.evaluate(run.policy, env, episodes=episodes)


def ending(rewards, estimate):
    steps = len(rewards)
    return Trajectory([estimate] * steps, rewards, [False] * (steps - 1) + [True], ended=True)


@pytest.mark.parametrize(
    ("value", "words"), [(100, "No bias shows"), (101, "overestimates"), (80, "underestimates")]
)
def test_a_time_limit_fakes_no_bias(value, words):
    result = expecting(value, limited(Endless, 500), episodes=2)
    assert result.scores == [500, 500]
    assert result.value_realised == pytest.approx(100)  # whatever the network says
    assert result.value_bias == pytest.approx(value - 100, abs=1e-6)
    assert words in str(result)


@pytest.mark.parametrize("limit", [20, 50, 300])
@pytest.mark.parametrize(("value", "sign"), [(100, 0), (130, 1)])
def test_an_env_that_cuts_its_own_episodes_is_audited(limit, value, sign):
    result = expecting(value, lambda: CutsItself(limit), episodes=5)
    assert result.value_bias == pytest.approx(value - 100, abs=1e-6)
    assert (verdict(result), result.lengths, result.capped) == (sign, [limit] * 5, 0)


class Climb(CutsItself):
    """Step t pays t, so the state at the cut is worth more than any before it."""

    observation_space = gym.spaces.Discrete(21)

    def observe(self):
        return self.t

    def outcome(self, action):
        return float(self.t), False, self.t == 20


def test_the_tail_is_the_value_at_the_cut_and_not_at_the_next_start():
    def perfect(t):
        return np.repeat(((t + 1) / 0.01 + 0.99 / 0.01**2)[:, None], 2, axis=1)

    assert audit_function(perfect, Climb, episodes=2).value_bias == pytest.approx(0, abs=1e-6)


class RefusesToGoOn(Endless):
    def outcome(self, action):
        assert self.t <= 100
        return 1.0, False, False


def test_an_env_that_fails_past_its_limit_is_audited_as_if_cut_there():
    result = expecting(130, limited(RefusesToGoOn, 100), episodes=2)
    assert (result.scores, result.capped) == ([100, 100], 0)
    assert result.value_bias == pytest.approx(30)


def test_gamma_1_gives_up_on_an_endless_env(tmp_path):
    run = train(limited(Endless, 5), tmp_path, gamma=1, eval_episodes=1)
    assert (run.evaluation.scores, run.evaluation.value_bias) == ([5], None)
    assert rows(run, "evaluations")[-1]["value_bias"] == ""
    assert "cannot be measured" in str(run)


@pytest.mark.parametrize(
    ("changes", "collected"),
    [
        ({"gamma": 0}, [1, 2, 8]),
        ({"gamma": 0.5}, [4, 6, 8]),
        ({"gamma": 1}, [11, 10, 8]),
        ({"gamma": 0.5, "clip_rewards": True}, [1.75, 1.5, 1]),
    ],
)
@pytest.mark.parametrize("limit", [2, 9])
def test_the_return_is_the_learners_objective(tmp_path, changes, collected, limit):
    result = audited(limited(Corridor, limit), tmp_path, 7, episodes=1, **changes)
    assert result.scores == [sum([1, 2, 8][:limit])]
    assert result.value_estimate == 7
    assert result.value_realised == pytest.approx(np.mean(collected[:limit]))
    assert "One episode gives no interval" in str(result)


def test_a_lost_life_ends_the_returns_before_it():
    trace = Trajectory([0] * 4, [1, 1, 1, 1], [False, True, False, True], ended=True)
    assert returns(trace, 0.5).tolist() == [1.5, 1, 1.5, 1]


def test_episodes_that_end_and_episodes_that_are_cut_count_together():
    # Each step pays 1 and ends with chance 0.05, so every state is worth the same. The late states
    # of the episodes that ended before the cut have collected less than that.
    gamma, cut = 0.7, 25
    value = 1 / (1 - gamma * 0.95)
    traces = [
        ending([1] * steps, value)
        if steps <= cut
        else Trajectory([value] * cut, [1] * cut, [False] * cut, False, value)
        for steps in np.random.default_rng(0).geometric(0.05, 10_000)
    ]
    episode_sums = [sums_of(trace, gamma) for trace in traces]
    assert audit(episode_sums).value_bias == pytest.approx(0, abs=0.025)
    assert audit([sums_of(trace, gamma) for trace in traces if trace.ended]).value_bias > 0.2


@pytest.mark.parametrize(
    "shape", ["1 step", "50 steps, the last pays", "1,000 steps, the last pays"]
)
@pytest.mark.parametrize("rewards", ["1 with chance 0.03", "always 1", "lognormal, sigma 2"])
def test_a_perfect_network_is_seldom_called_biased(rewards, shape):
    perfect = SIMULATION["pool"](rewards, shape, 1, size=5000)
    assert max(SIMULATION["verdicts"](perfect, count, 100) for count in (5, 30)) <= 0.08


class Prize(Endless):
    def __init__(self, chance=0.03, prize=1.0, otherwise=0.0):
        self.chance, self.prize, self.otherwise = chance, prize, otherwise

    def outcome(self, action):
        return self.prize if self.np_random.random() < self.chance else self.otherwise, True, False


@pytest.mark.parametrize("unit", [0.00002, 1, -5000])
@pytest.mark.parametrize(
    ("chance", "otherwise", "value", "sign"),
    [
        (0.03, 0, 0.03, 0),
        (0.03, 0, 0.5, 1),
        (0.03, -0.01, 0.0203, 0),
        (1, 0, 1, 0),
        (1, 0, 0.5, -1),
    ],
)
def test_episodes_that_are_all_alike_in_any_units(unit, chance, otherwise, value, sign):
    kwargs = {"chance": chance, "prize": unit, "otherwise": otherwise * unit}
    result = expecting(value * unit, Prize, episodes=10, env_kwargs=kwargs)
    assert (result.episodes, len(result.scores), len(set(result.scores))) == (10, 10, 1)
    assert verdict(result) == sign * np.sign(unit)


def test_where_no_reward_is_met_it_takes_many_episodes_to_tell():
    nothing = sums_of(ending([0.0], 5.0), 0.99)
    assert "Too few episodes to tell" in audit([nothing] * 100).in_words()
    assert "overestimates" in audit([nothing] * 10, [nothing] * 400).in_words()
    assert "overestimates" in audit([nothing] * 10, clipped=True).in_words()


@pytest.mark.parametrize(("value", "sign"), [(50, -1), (100, 0), (150, 1)])
def test_half_of_the_value_is_caught_on_cartpole(value, sign):
    def balancing(batch):
        right = batch @ [0.1, 0.5, 10, 2] > 0
        return np.stack([value - right, value - ~right], axis=1)

    episodes = presets.named("cartpole").eval_episodes
    result = audit_function(balancing, "CartPole-v1", episodes=episodes)
    assert (result.score_mean, verdict(result)) == (500, sign)


def test_tiny_rewards_show_their_first_digits():
    words = str(expecting(0.00003, lambda: Prize(1, 0.00002)))
    assert "Score 0.00002 " in words
    assert "expects 0.00003 and really collects 0.00002: a bias of +0.00001" in words


def test_a_function_gets_raw_batches_and_keeps_to_the_mask():
    inner = gym.spaces.Tuple([gym.spaces.Discrete(3, start=5), gym.spaces.Box(0, 9, (8, 8), "u1")])
    space, seen = gym.spaces.Dict(a=inner, b=gym.spaces.Box(0, 1, (2,), np.float64)), []
    audit_function(lambda batch: seen.append(batch) or [[0, 1]], lambda: Sampled(space), episodes=1)
    assert gym.vector.utils.batch_space(space, 1).contains(seen[0])
    assert (seen[0]["a"][1].dtype, seen[0]["b"].dtype) == (np.uint8, np.float64)
    values = torch.tensor([[1.0, 5, 2]], requires_grad=True)
    result = audit_function(lambda batch: values, lambda: Fork(masked=True, start=-1), gamma=1)
    assert (result.score_mean, result.value_estimate, result.value_realised) == (2, 3.5, 2)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("runs/a", {}, "must be a function"),
        (lambda batch: [1, 2], {}, r"shape \(2,\), where \(batch, actions\) is \(1, 2\)"),
        (lambda batch: None, {}, "returned None"),
        (lambda batch: (batch, None), {}, "returned tuple"),
        (lambda batch: [[np.nan, 1]], {}, "not finite"),
        (torch.nn.Linear(4, 2), {}, "raised TypeError.*NumPy arrays"),
        (np.copy, {"gamma": 2}, "gamma cannot be 2"),
        (np.copy, {"episodes": 0}, "at least 1"),
    ],
)
def test_mistakes_with_a_function_are_named(function, options, message):
    with pytest.raises(ddqn.UserError, match=message):
        audit_function(function, "CartPole-v1", **options)


def test_it_is_in_the_log_and_the_closing_lines(tmp_path):
    changes = {"network": Fixed(9.0, 0), "gamma": 0.5, "eval_episodes": 2, "eval_period": 20}
    run = train(Corridor, tmp_path, **changes)
    columns = "step", "value_estimate", "value_realised", "value_bias"
    logged = [[float(row[name]) for name in columns] for row in rows(run, "evaluations")]
    assert logged == [[20, 9, 6, 3], [40, 9, 6, 3]]
    assert "expects 9.00 and really collects 6.00: a bias of +3.00" in str(run)
