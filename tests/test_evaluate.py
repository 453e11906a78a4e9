"""Using a trained policy: its actions, its Q-values and its scores."""

import copy
import itertools
import json
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from toy_envs import Corridor, Endless, Fixed, Fork, Sampled, limited, rows, train
from untrained import untrained

import ddqn
from ddqn.inference.budget import Budget
from ddqn.inference.evaluation import mean_interval
from ddqn.settings import Settings

NO_PICTURES = {"record_every": 0, "plot_every": 0, "progress": False}


@pytest.fixture(scope="module")
def policy_for(tmp_path_factory):
    return lambda env, **changes: train(env, tmp_path_factory.mktemp("run"), **changes).policy


@pytest.fixture(scope="module")
def cartpole(policy_for):
    return policy_for("CartPole-v1")


@pytest.fixture(scope="module")
def blackjack(policy_for):
    return policy_for("Blackjack-v1")


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("count", [0, 1, 4, 200])
def test_a_batch_gets_what_each_observation_would(policy_for, fast, count):
    policy = policy_for("CartPole-v1", fast=fast, algorithm="independent")
    batch = np.random.default_rng(0).normal(size=(count, 4))
    values = policy.q_values(batch)
    singly = np.reshape([policy.q_values(one.tolist()) for one in batch], (count, 2))
    np.testing.assert_allclose(values, singly, atol=1e-5)
    assert policy.act(batch).tolist() == values.argmax(1).tolist()


@pytest.mark.parametrize("count", [1, 3, 5])
def test_a_batch_of_tuples_is_a_list_of_them_or_a_tuple_of_arrays(blackjack, count):
    hands = [(1, 1, 0), (5, 1, 1), (0, 1, 1), (14, 10, 0), (21, 2, 1)][:count]
    singly = [blackjack.q_values(hand) for hand in hands]
    np.testing.assert_allclose(blackjack.q_values(hands), singly, atol=1e-5)
    np.testing.assert_allclose(blackjack.q_values(tuple(np.array(hands).T)), singly, atol=1e-5)
    assert (blackjack.q_values(list(hands[0])) == singly[0]).all()
    with pytest.raises(ddqn.UserError, match="a list of tuples"):
        blackjack.act(np.array(hands))


def test_a_batch_of_dicts_is_a_list_of_them_or_a_dict_of_arrays(policy_for):
    space = Dict(gear=Discrete(3), speed=Box(-1, 1, (2,)))
    policy, batch = policy_for(lambda: Sampled(space)), [space.sample(), space.sample()]
    singly = [policy.q_values(one) for one in batch]
    columns = {key: [one[key] for one in batch] for key in space}
    np.testing.assert_allclose(policy.q_values(batch), singly, atol=1e-5)
    np.testing.assert_allclose(policy.q_values(columns), singly, atol=1e-5)


def test_actions_are_the_envs_own_and_legal(policy_for):
    policy = policy_for(lambda: Fork(start=-1), network=Fixed(1.0, 5, 2))
    assert policy.act(0) == 0 and type(policy.act(0)) is int
    assert policy.act(0, mask=np.int8([1, 0, 1])) == 1
    assert policy.act([0, 1], mask=[1, 0, 0]).tolist() == [-1, -1]
    assert policy.act([0, 1], mask=[[1, 0, 0], [1, 0, 1]]).tolist() == [-1, 1]
    with pytest.raises(ddqn.UserError, match="allows no action"):
        policy.act(0, mask=[0, 0, 0])
    with pytest.raises(ddqn.UserError, match="there are 3 actions"):
        policy.act(0, mask=[1, 0])


@pytest.mark.parametrize(
    "given", [[0, 0, 0], np.zeros((2, 2, 4)), (np.zeros(4), {}), [np.nan] * 4, [None] * 4, "left"]
)
def test_what_is_no_observation_is_refused(cartpole, given):
    with pytest.raises(ddqn.UserError, match=r"not a raw observation.*\(4,\)"):
        cartpole.act(given)


def test_values_that_would_be_changed_silently_are_refused(policy_for, blackjack):
    with pytest.raises(ddqn.UserError, match="outside its space"):
        blackjack.act((40, 1, 0))
    policy = policy_for(lambda: Sampled(Box(0, 255, (9, 9), np.uint8)))
    with pytest.raises(ddqn.UserError, match="whole numbers from 0 to 255"):
        policy.act(np.full((9, 9), 0.5))


def test_the_result_depends_on_the_seed_alone(cartpole):
    first, again, other = (
        ddqn.evaluate(cartpole, episodes=7, seed=s, epsilon=1) for s in (0, 0, 1)
    )
    assert first == again and first.scores != other.scores
    result = json.loads(json.dumps(first.as_dict()))
    assert (result["episodes"], len(result["scores"]), result["capped"]) == (7, 7, 0)
    assert result["score_mean"] == pytest.approx(np.mean(result["scores"]))
    assert result["value_bias"] == result["value_estimate"] - result["value_realised"]


class Lottery(Endless):
    """Lasts 1 step or 19, with even chances."""

    def outcome(self, action):
        return 1.0, self.t == 19 or (self.t == 1 and self.np_random.random() < 0.5), False


def test_short_episodes_are_not_favoured(policy_for):
    result = ddqn.evaluate(policy_for(Lottery, num_envs=8), Lottery, episodes=400)
    assert set(result.scores) == {1, 19}
    assert result.score_mean == pytest.approx(10, abs=1.5)


def test_an_endless_episode_stops_at_the_cap_and_says_so(policy_for):
    policy = policy_for(Endless)
    result = ddqn.evaluate(policy, Endless, episodes=2, max_steps=25)
    assert (result.scores, result.lengths, result.capped) == ([25, 25], [25, 25], 2)
    assert "2 met the cap of 25 steps" in str(result)
    result = ddqn.evaluate(policy, limited(Endless, 40), episodes=2, max_steps=50)
    assert (result.scores, result.capped) == ([40, 40], 0)


def test_max_steps_stops_an_env_with_a_time_limit_and_eval_max_steps_does_not():
    policy = untrained("MountainCar-v0", eval_max_steps=50, gamma=0.5, fast=True)
    result = ddqn.evaluate(policy, episodes=2, max_steps=50)
    assert (result.lengths, result.scores, result.capped) == ([50, 50], [-50, -50], 2)
    assert result.value_realised == pytest.approx(-2, abs=0.01)
    result = ddqn.evaluate(policy, episodes=2)
    assert (result.lengths, result.capped) == ([200, 200], 0)


@pytest.mark.slow
def test_cheap_noisy_episodes_are_played_until_the_mean_is_worth_printing(tmp_path):
    run = ddqn.train("Blackjack-v1", out=tmp_path, steps=2000, **NO_PICTURES)
    assert int(rows(run, "evaluations")[-1]["episodes"]) > 1000
    for result in (run.evaluation, ddqn.evaluate(run)):
        assert result.score_low < result.score_mean < result.score_high < result.score_low + 0.1
        assert "95% interval" in str(result).splitlines()[0]
    assert ddqn.evaluate(run, episodes=10).episodes == 10


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "gamma"), [(600, 0.99), (1500, 0.99), (1500, 1)])
def test_a_short_run_on_an_endless_env_is_scored_in_under_ten_times_its_steps(
    tmp_path, steps, gamma
):
    taken = []

    class Counted(Endless):
        render_mode = "rgb_array"

        def step(self, action):
            taken.append(action)
            return super().step(action)

        def render(self):
            return np.zeros((4, 4, 3), np.uint8)

    run = ddqn.train(Counted, out=tmp_path, steps=steps, gamma=gamma, plot_every=0, progress=False)
    assert run.evaluation.score_mean >= steps and list(tmp_path.glob("recordings/*.gif"))
    assert len(taken) < 10 * steps


@pytest.mark.parametrize("length", [1, 20, 500 + 687, 10_000 + 687])
def test_a_default_run_trains_for_more_steps_than_it_evaluates(length):
    settings = Settings()
    budgets = [Budget.periodic(settings)] * (settings.steps // settings.eval_period)
    episodes = [
        next(n for n in itertools.count() if not budget.has_room(n, n * length))
        for budget in [*budgets, Budget.final(settings)]
    ]
    assert min(episodes) >= 1 and sum(episodes) * length < 0.8 * settings.steps


def test_the_scores_interval_holds_the_mean_and_only_possible_scores():
    low, high = mean_interval([500] * 9 + [120])
    assert 120 < low < 462 < high <= 500
    assert mean_interval([500] * 10) == mean_interval([1, 2]) == (None, None)
    rng = np.random.default_rng(0)
    ends = np.array([mean_interval(rng.normal(3, 1, 10).tolist()) for _ in range(500)])
    assert ((ends[:, 0] < 3) & (ends[:, 1] > 3)).mean() > 0.92


def test_the_env_gets_its_arguments_as_given_also_from_the_saved_run(tmp_path):
    given = {"walls": ((1, 1), (4, 2)), "map": Path("a"), "n": np.int64(12), "goal": None}
    given["costs"], got = np.eye(2, dtype=np.float32), set()

    def env(**kwargs):
        got.add(repr(kwargs))
        return Corridor()

    run = train(env, tmp_path, env_kwargs=given)
    assert ddqn.resume(run, env=env, steps=60, progress=False).step == 60
    ddqn.evaluate(run, env, episodes=1)
    ddqn.train(env, config=tmp_path / "config.toml", out=tmp_path / "again", progress=False)
    assert got == {repr(given)}


@pytest.mark.parametrize(("cap", "score", "capped"), [(2, 3, 1), (3, 11, 0)])
def test_an_episode_that_ends_at_the_cap_is_whole(policy_for, cap, score, capped):
    result = ddqn.evaluate(policy_for(Corridor), Corridor, episodes=1, max_steps=cap)
    assert (result.scores, result.capped) == ([score], capped)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"env": "Acrobot-v1"}, "does not fit this agent"),
        ({"episodes": 0}, "at least 1"),
        ({"episodes": -1}, "episodes cannot be -1"),
        ({"epsilon": 2}, "epsilon cannot be 2"),
    ],
)
def test_mistakes_are_named(cartpole, given, message):
    with pytest.raises(ddqn.UserError, match=message):
        ddqn.evaluate(cartpole, **given)


@pytest.mark.parametrize("limit", [200, 202])
def test_a_time_limit_inside_an_action_repeat_stops_the_score_where_it_stops_the_env(limit):
    def skipping():
        return gym.wrappers.MaxAndSkipObservation(gym.make("MountainCar-v0", limit), 4)

    result = ddqn.evaluate(untrained(skipping, fast=True), skipping, episodes=2)
    assert (result.scores, result.lengths) == ([-limit] * 2, [math.ceil(limit / 4)] * 2)
    assert result.value_realised == pytest.approx(-400, rel=1e-2)


def test_a_model_for_byte_images_refuses_an_env_of_floats():
    def seeing(dtype):
        space = gym.spaces.Box(0, 1, (8, 8), dtype)
        blank = np.zeros((8, 8), dtype)
        return lambda: gym.wrappers.TransformObservation(
            gym.make("CartPole-v1"), lambda _: blank, space
        )

    with pytest.raises(ddqn.UserError, match="does not fit"):
        ddqn.evaluate(untrained(seeing(np.uint8)), seeing(np.float32))


def test_a_policy_can_be_copied_and_saved_by_name(tmp_path):
    policy, observation = untrained("CartPole-v1", fast=True), [0.1, 0.2, 0.0, -0.1]
    values = policy.q_values(observation)
    copy.deepcopy(policy).save(str(tmp_path / "copy.safetensors"))
    assert (ddqn.load(tmp_path / "copy.safetensors").q_values(observation) == values).all()
    with pytest.raises(ddqn.UserError, match="not finite"):
        policy.q_values([1e39] * 4)
