"""Masks, normalising wrappers, lone simulators and global generators, as users' envs have them."""

import random
from contextlib import closing
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch import nn
from toy_envs import Corridor, Endless, Fixed, rows, train
from untrained import untrained

import ddqn
from ddqn.envs import kept_open, open_envs
from ddqn.envs.names import resolve
from ddqn.settings import Settings


def opened(env, count=1, **options):
    return closing(open_envs(resolve(env), Settings(), list(range(0, 99 * count, 99)), **options))


def weights(run):
    last = ddqn.load(run.folder / "models" / "last.safetensors")
    return nn.utils.parameters_to_vector(last.network.parameters()).tolist()


class Picky(Endless):
    """Forbids another action at each step, and shows that under `key`."""

    action_space = Discrete(3, start=1)

    def __init__(self, key="flags", space=None):
        self.key, self.observation_space = key, Dict({key: space or MultiBinary(3)})

    def flags(self):
        return np.arange(3) != self.t % 3

    def observe(self):
        return {self.key: self.flags().astype(self.observation_space[self.key].dtype)}

    def step(self, action):
        assert self.flags()[action - 1]
        return super().step(action)

    def outcome(self, action):
        return float(action), self.t == 4, False


class Asked(Picky):
    def action_masks(self):
        assert self.t < 4  # nothing is legal once it is over
        return self.flags().tolist()


class Masker(gym.Wrapper):
    def action_masks(self):
        return self.unwrapped.flags()


class Favours(Fixed):
    def forward(self, observations):
        return self.values + 0 * self.idle * next(iter(observations.values()))


MASKED = {
    "inner method": lambda: wrappers.TimeLimit(gym.Wrapper(Asked()), 9),
    "wrapper's method": lambda: gym.Wrapper(Masker(Picky())),
    "action_mask": partial(Picky, "action_mask", Box(0, 1, (3,), np.int8)),
    "mask": partial(Picky, "mask"),
    "mask of floats": partial(Picky, "mask", Box(0, 1, (3,))),
}


@pytest.mark.parametrize("way", MASKED)
def test_no_illegal_action_is_taken_however_the_mask_is_given(tmp_path, way):
    network, env = Favours(0.0, 9, 1), MASKED[way]
    run = train(env, tmp_path, network=network, num_envs=2, eval_episodes=1)
    assert run.evaluation.scores == [2 + 3 + 2 + 2]
    with opened(env) as envs:  # what replay keeps for the target
        assert envs.step(np.array([1])).action_mask.tolist() == [[True, False, True]]
    if "method" not in way:
        key, policy = env().key, ddqn.load(tmp_path, network=network)
        assert policy.act({key: [1, 0, 1]}) == 3
        assert policy.act([{key: [1, 0, 0]}, {key: [0, 0, 0]}]).tolist() == [1, 2]
        assert policy.act({key: [1, 0, 1]}, mask=[1, 1, 0]) == 1


@pytest.mark.parametrize(
    ("space", "first"),
    [
        (MultiBinary(5), [1, 0, 1, 1, 1]),
        (MultiBinary([2, 2]), [[1, 0], [1, 1]]),
        (MultiBinary(4), [0, 0, 0, 0]),
        (Box(0, 1, (4,)), [1, 0, 0.5, 1]),
        (Box(0, 255, (4,), np.uint8), [1, 0, 1, 1]),
        (MultiDiscrete([3] * 4), [1, 0, 1, 1]),
    ],
)
def test_a_mask_of_something_else_is_only_an_observation(space, first):
    class Other(Endless):
        action_space, observation_space = Discrete(4), Dict(mask=space)

        def observe(self):
            return {"mask": np.array(first, space.dtype)}

    with opened(Other) as envs:
        assert envs.action_mask is None and envs.spaces.mask_part is None


@pytest.mark.slow
@pytest.mark.parametrize("way", ["inner method", "mask"])
def test_onnx_keeps_to_masks(tmp_path, way):
    file = ddqn.export(untrained(MASKED[way], Favours(0.0, 9, 1)), tmp_path / "a.onnx")
    session, flags = onnxruntime.InferenceSession(file.path), np.int8([[1, 0, 1], [1, 0, 0]])
    inputs = {session.get_inputs()[0].name: flags}
    if way == "inner method":
        assert session.run(["action"], inputs)[0].tolist() == [2, 2]
        inputs["action_mask"] = flags.astype(bool)
    assert session.run(["action"], inputs)[0].tolist() == [3, 1]


@pytest.mark.parametrize(
    "env", [*MASKED.values(), lambda: wrappers.NormalizeObservation(Endless())]
)
def test_an_agent_of_format_1_sees_its_env_as_it_did(env):
    with opened(Endless) as envs:
        old = replace(envs.spaces, version=1)
    with opened(env, saved=old) as envs:
        assert not envs.spaces.masked and envs.action_mask is None


@pytest.mark.parametrize(
    "wrap",
    [
        wrappers.NormalizeReward,
        lambda env: wrappers.ClipReward(wrappers.NormalizeReward(env), -10, 10),
        lambda env: wrappers.NormalizeReward(gym.Wrapper(wrappers.NormalizeReward(env))),
    ],
)
def test_a_run_under_normalize_reward_is_that_of_the_bare_env(tmp_path, wrap):
    bare = partial(Corridor, [20] * 30)
    plain = train(bare, tmp_path / "bare", eval_episodes=1)
    train(lambda: wrap(bare()), tmp_path / "run", steps=20, eval_episodes=1)
    run = ddqn.resume(tmp_path / "run", env=lambda: wrap(bare()), steps=40, progress=False)
    assert run.evaluation.scores == [600] == [float(row["score"]) for row in rows(run, "episodes")]
    assert run.evaluation.value_realised == plain.evaluation.value_realised
    assert weights(run) == weights(plain)


def test_normalize_observation_is_refused_unless_it_is_frozen():
    inner = wrappers.NormalizeObservation(Endless())
    with pytest.raises(ddqn.UserError, match=r"NormalizeObservation.*normalize_observations"):
        opened(lambda: wrappers.TimeLimit(inner, 5))
    inner.update_running_mean = False
    with opened(lambda: inner) as envs:
        assert envs.step(np.array([0])).score == (1,)


class Walk(Endless):
    observation_space = Box(-np.inf, np.inf, (1,))
    is_closed = False

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observe(self):
        assert not self.is_closed
        self.place = self.chance() + (self.place if self.t else 0)
        return np.float32([self.place])

    def chance(self):
        return self.np_random.normal()

    def outcome(self, action):
        return self.place * action, self.t == 7, False

    def render(self):
        return np.full((4, 4, 3), self.t, np.uint8)

    def close(self):
        self.is_closed = True


def simulator(kind):
    """A function that makes a Walk, and the list of those that it has made."""
    made = []

    def make(render_mode=None):
        if made and kind == "same":
            return wrappers.TimeLimit(made[0], 20)
        if made and (kind == "ever" or not made[-1].is_closed):
            raise RuntimeError("already running")
        made.append(Walk(render_mode))
        return wrappers.TimeLimit(made[-1], 20)

    return make, made


@pytest.mark.parametrize("kind", ["same", "at a time", "ever"])
def test_a_lone_simulator_is_lent_and_comes_back_as_it_was(kind):
    make, made = simulator(kind)
    source, one = resolve(make), np.array([1])
    with kept_open(source):
        with closing(open_envs(source, Settings(), [0])) as probe:
            assert probe.spaces.exclusive
        with pytest.raises(ddqn.UserError, match="Set num_envs to 1"):
            open_envs(source, Settings(), [0, 1])
        with closing(open_envs(source, Settings(), [0])) as envs, opened(Walk) as twin:
            for _ in range(10):
                with envs.lent() as restarted, opened(make, render=True) as other:
                    other.step(one)
                    assert next(other.render_frames()).max() == 1
                assert not restarted and envs.step(one).score == twin.step(one).score
            assert envs.spaces.exclusive and not twin.spaces.exclusive
    assert [(env.is_closed, env.render_mode) for env in made] == [(kind != "same", None)]


def test_a_lent_env_that_ignores_its_seed_says_that_it_restarted():
    env, rng = Walk(), np.random.default_rng(0)
    env.chance = rng.normal
    with opened(lambda: env) as envs:
        envs.step(np.array([1]))
        with envs.lent() as restarted, opened(lambda: env):
            pass
        assert (restarted, env.t) == ([0], 0)


@pytest.mark.parametrize("kind", ["same", "at a time"])
def test_a_lone_simulator_is_scored_recorded_and_resumed(tmp_path, kind):
    make, _ = simulator(kind)
    changes = {"eval_episodes": 2, "eval_period": 10, "record_every": 2}
    train(make, tmp_path / "run", steps=24, **changes)
    run = ddqn.resume(tmp_path / "run", env=make, steps=40, progress=False)
    assert weights(run) == weights(train(Walk, tmp_path / "plain"))
    assert ddqn.evaluate(run, make).scores == ddqn.evaluate(run, Walk).scores
    assert list(run.folder.glob("recordings/*.gif"))


class Global(Walk):
    def __init__(self, render_mode=None):
        self.render_mode, self.drift = render_mode, random.random() + np.random.rand()

    def chance(self):
        return self.drift + np.random.randn() + random.gauss()

    def render(self):
        return np.random.randint(255, size=(4, 4, 3))


class Rarely(Walk):
    def chance(self):
        return np.random.randn() + random.random() if self.t == 6 else 0.0


def global_states():
    return random.getstate(), repr(np.random.get_state()), np.random.get_bit_generator()


@pytest.mark.parametrize(("env", "num_envs"), [(Global, 1), (Global, 2), (Rarely, 2)])
def test_global_generators_follow_the_seed_and_are_left_as_they_were(tmp_path, env, num_envs):
    whole = train(env, tmp_path / "whole", num_envs=num_envs)
    np.random.seed(1), np.random.randn(), random.seed(1), random.gauss()  # each keeps a spare
    before = global_states()
    changes = {"eval_episodes": 1, "eval_period": 10, "record_every": 2, "num_envs": num_envs}
    train(env, tmp_path / "split", steps=22, **changes)
    split = ddqn.resume(tmp_path / "split", env=env, steps=40, progress=False)
    assert global_states() == before
    assert weights(split) == weights(whole)
    scores = [row["score"] for row in rows(whole, "episodes") if float(row["score"])]
    assert len(set(scores)) == len(scores) > 1


@pytest.mark.parametrize("t", [0, 5])
@pytest.mark.parametrize("draw", [random.gauss, random.random, np.random.randn, np.random.rand])
def test_a_first_draw_after_the_trial_changes_nothing(monkeypatch, draw, t):
    class Late(Walk):
        def reset(self, *, seed=None, options=None):
            self.draws = seed % 99 > 0  # from its second episode on
            return super().reset(seed=seed)

        def chance(self):
            return super().chance() + (draw() if self.draws and self.t == t else 0)

    np.random.seed(1), np.random.randn(), random.seed(1), random.gauss()
    before, scores = global_states(), []
    for trial in (2, 1000):
        monkeypatch.setattr("ddqn.envs.gym.TRIAL_STEPS", trial)
        with opened(Late, 2) as envs:
            scores.append([envs.step(np.array([1, 1])).score for _ in range(25)])
    assert scores[0] == scores[1] and global_states() == before


def test_a_late_draw_ends_the_episode_of_an_env_that_ignores_its_seed(monkeypatch):
    monkeypatch.setattr("ddqn.envs.gym.TRIAL_STEPS", 1)
    env, rng = Walk(), np.random.default_rng(0)
    env.chance = lambda: random.random() if env.t == 3 else rng.normal()
    with opened(lambda: env) as envs:
        steps = [envs.step(np.array([1])) for _ in range(10)]
    assert [t for t, step in enumerate(steps) if step.last[0]] == [2, 9]
    assert not steps[2].terminal[0] and 0 <= steps[2].score[0] - steps[1].score[0] < 1


def test_an_env_that_seeds_the_global_generators_gets_their_usual_numbers():
    class Seeds(Walk):
        def chance(self):
            if not self.t:
                np.random.seed(3), random.seed(3)
            return np.random.randn() + random.gauss()

    plain = Seeds()
    plain.reset()
    with opened(Seeds, 2) as envs:
        for _ in range(6):
            assert envs.step(np.array([1, 1])).score == (plain.step(1)[1],) * 2
