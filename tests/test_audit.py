"""The value audit neither invents a bias nor hides one."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from toy_envs import Corridor, CutsItself, Endless, Fixed, limited, rows, train

import ddqn
from ddqn.inference.audit import Trace, audit, returns


def audited(env, folder, value, episodes=2, **changes):
    """The evaluation of an agent that expects `value` everywhere."""
    run = train(env, folder, network=Fixed(float(value), value - 1.0), **changes)
    return ddqn.evaluate(run.policy, env, episodes=episodes)


def ending(rewards, estimate):
    steps = len(rewards)
    return Trace([estimate] * steps, rewards, [False] * (steps - 1) + [True], ended=True)


@pytest.mark.parametrize(
    ("value", "verdict"), [(100, "No bias shows"), (101, "overestimates"), (99, "underestimates")]
)
def test_a_time_limit_fakes_no_bias(tmp_path, value, verdict):
    result = audited(limited(Endless, 500), tmp_path, value, gamma=0.99)
    assert result.scores == [500, 500]
    assert result.value_realised == pytest.approx(100, abs=0.1)  # whatever the network says
    assert result.value_bias == pytest.approx(value - 100, abs=0.1)
    assert verdict in str(result)


class RefusesToGoOn(Endless):
    def outcome(self, action):
        assert self.t <= 100
        return 1.0, False, False


@pytest.mark.parametrize("env", [lambda: CutsItself(100), limited(RefusesToGoOn, 100)])
def test_an_env_that_cannot_play_on_is_audited_on_its_early_states(tmp_path, env):
    result = audited(env, tmp_path, 10, gamma=0.9)
    assert (result.scores, result.capped) == ([100, 100], 0)
    assert result.value_bias == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(("env", "gamma"), [(lambda: CutsItself(50), 0.9), (CutsItself, 1)])
def test_without_early_states_it_cannot_be_measured(tmp_path, env, gamma):
    result = audited(env, tmp_path, 10, gamma=gamma)
    assert (result.value_estimate, result.value_realised, result.value_bias) == (None, None, None)
    assert "cannot be measured" in str(result)


def test_gamma_1_gives_up_on_an_endless_env(tmp_path):
    run = train(limited(Endless, 5), tmp_path, gamma=1, eval_episodes=1)
    assert (run.evaluation.scores, run.evaluation.value_bias) == ([5], None)
    assert rows(run, "evaluations")[-1]["value_bias"] == ""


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
    trace = Trace([0] * 4, [1, 1, 1, 1], [False, True, False, True], ended=True)
    assert returns(trace, 0.5).tolist() == [1.5, 1, 1.5, 1]


def test_states_are_chosen_by_their_time_and_not_by_how_the_episode_ended():
    # Each step pays 1 and ends with chance 0.05, so every state is worth the same. The late states
    # of the episodes that ended before the cut have collected less than that.
    gamma, cut = 0.7, 25
    value = 1 / (1 - gamma * 0.95)
    traces = [
        ending([1] * steps, value)
        if steps <= cut
        else Trace([value] * cut, [1] * cut, [False] * cut, ended=False)
        for steps in np.random.default_rng(0).geometric(0.05, 10_000)
    ]
    assert audit(traces, gamma).value_bias == pytest.approx(0, abs=0.025)
    assert audit([trace for trace in traces if trace.ended], gamma).value_bias > 0.2


@pytest.mark.parametrize("episodes", [10, 50])
def test_the_interval_covers_the_true_bias_about_95_times_in_100(episodes):
    script = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "audit_coverage.py"))
    assert 0.89 < script["coverage"](episodes, trials=1000) < 0.98


def test_it_is_in_the_log_and_the_closing_lines(tmp_path):
    changes = {"network": Fixed(9.0, 0), "gamma": 0.5, "eval_episodes": 2, "eval_period": 20}
    run = train(Corridor, tmp_path, **changes)
    columns = "step", "value_estimate", "value_realised", "value_bias"
    logged = [[float(row[name]) for name in columns] for row in rows(run, "evaluations")]
    assert logged == [[20, 9, 6, 3], [40, 9, 6, 3]]
    assert "expects 9.00 and really collects 6.00: a bias of +3.00" in str(run)
