"""The envs and networks that users write."""

import runpy
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from torch import nn
from toy_envs import Corridor, Endless, Fixed, Fork, Sampled, rows, train

import ddqn
from ddqn.agent.networks import unpack
from ddqn.envs import open_envs
from ddqn.envs.names import resolve
from ddqn.settings import Settings
from ddqn.storage.checkpoint import Checkpoint

EXAMPLES = Path(__file__).parents[1] / "examples"
NESTED = Dict(
    view=Box(0, 255, (9, 9, 1), np.uint8),
    body=Tuple([Discrete(3, start=5), Dict(speed=Box(-1, 1, (2,)))]),
)


@pytest.mark.parametrize(
    ("space", "taken_as"),
    [
        (Box(0, 255, (84, 84, 3), np.uint8), "84x84 uint8 image, 3 channels last"),
        (Box(0, 255, (3, 84, 84), np.uint8), "84x84 uint8 image, 3 channels first"),
        (Box(0, 255, (84, 84), np.uint8), "84x84 uint8 image, 1 channel"),
        (Box(0, 255, (15, 15, 1), np.uint8), "15x15 uint8 image, 1 channel"),
        (Box(0, 255, (2, 20, 30, 3), np.uint8), "20x30 uint8 image, 6 channels"),
        (Box(0, 1, (10, 10, 4), bool), "10x10 bool image, 4 channels last"),
        (Box(0, 1, (10, 10, 10), bool), "10x10 bool image, 10 channels last"),
        (Box(0, 1, (12, 8, 8), np.float32), "8x8 float32 image, 12 channels first"),
        (Box(0, 1, (20, 20, 3), np.float64), "20x20 float64 image, 3 channels last"),
        (Box(-np.inf, np.inf, (), np.float64), "1 number"),
        (Box(-9, 9, (4, 6), np.int64), "24 numbers"),
        (Box(0, 255, (128,), np.uint8), "128 numbers"),
        (Box(-1, 1, (3,), np.float16), "3 numbers"),
        (MultiBinary([2, 3]), "6 numbers"),
        (Discrete(4, start=-2), "one-hot of 4"),
        (MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [-3, 7]]), "one-hot of 14"),
        (NESTED, "9x9 uint8 image, 1 channel, one-hot of 3, 2 numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_space_trains_and_keeps_its_values(tmp_path, capsys, space, taken_as):
    run = train(lambda: Sampled(space), tmp_path, steps=16, progress=True)
    assert taken_as in " ".join(capsys.readouterr().err.split())
    spaces, observation = run.policy.spaces, space.sample()
    arrays = [np.asarray(part.find(observation))[None] for part in spaces.parts]
    unpacked = unpack(spaces, torch.from_numpy(spaces.pack(arrays)))
    for got, given in zip(unpacked, arrays, strict=True):
        np.testing.assert_allclose(got, given, rtol=1e-6)
    plain = run.policy.network(unpacked)[0].detach()
    np.testing.assert_allclose(run.policy.q_values(observation), plain, atol=1e-4)


def test_channels_last_and_first_give_the_network_the_same_picture():
    picture = np.arange(9 * 12 * 3).reshape(1, 9, 12, 3)
    for given in (picture, picture.transpose(0, 3, 1, 2)):
        source = resolve(lambda given=given: Sampled(Box(0, 1, given.shape[1:])))
        (part,) = open_envs(source, Settings(), [0]).spaces.parts
        assert (part.channels_first(given) == picture.transpose(0, 3, 1, 2)).all()


@pytest.mark.parametrize("env", ["FrozenLake-v1", "Taxi-v4", "Blackjack-v1"])
def test_gymnasiums_discrete_envs_train_and_evaluate(tmp_path, env):
    env = env if env in gym.registry else "Taxi-v3"
    run = train(env, tmp_path, eval_episodes=1)
    assert np.isfinite(run.evaluation.value_bias)
    assert run.policy.spaces.masked == env.startswith("Taxi")


def test_masks_and_offsets_hold_in_exploring_acting_and_evaluating(tmp_path):
    # Fork asserts that each action is legal, and this network likes the forbidden one best.
    changes = {"epsilon_start": 0.5, "epsilon_end": 0.5, "num_envs": 2, "eval_episodes": 2}
    run = train(lambda: Fork(True, start=-1), tmp_path, network=Fixed(0.0, 9, 1), **changes)
    assert {float(row["score"]) for row in rows(run, "episodes")} == {1, 2}
    assert run.evaluation.scores == [2, 2]
    assert run.evaluation.value_estimate == (9 + 1) / 2


SHARED = Endless()
OLD = type("Discrete", (), {"__module__": "gym.spaces.discrete"})


def with_spaces(**spaces):
    return type("Odd", (Endless,), spaces)()


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        ("Pendulum-v1", {}, "actions are continuous"),
        ("cartpole", {}, "Did you mean CartPole-v1"),
        ("no_such_module:Id-v0", {}, "Importing no_such_module"),
        ("CartPole-v1", {"env_kwargs": {"poles": 2}}, "unexpected keyword argument 'poles'"),
        (Endless(), {}, "such as lambda: env"),
        (gym.Env, {}, "has no action_space"),
        (lambda: gym.Wrapper(with_spaces(observation_space=None)), {}, "has no observation_space"),
        (lambda: with_spaces(observation_space=(4,)), {}, "must be one of gymnasium.spaces"),
        (lambda: with_spaces(action_space=OLD()), {}, "action_space .* old gym package"),
        (lambda: with_spaces(observation_space=OLD()), {}, "observation_space .* old gym package"),
        (type("Mine", (OLD,), {}), {}, "an env of the old gym package"),
        (lambda: gym.make_vec("CartPole-v1"), {}, "not one Gymnasium env"),
        (lambda: Sampled(Text(5)), {}, "cannot read Text"),
        (lambda: Sampled(Discrete(10**7)), {}, "the limit is 1,000,000"),
        (lambda: Sampled(Box(0, 1, (10**5,))), {"hidden": [8000]}, "the limit is 200,000,000"),
        (Endless, {"network": nn.Linear(1, 5)}, r"one value an action, \(2, 2\)"),
        (Endless, {"network": nn.Linear(3, 2)}, "Trying it raised RuntimeError"),
        (Endless, {"network": nn.Linear(1, 2).requires_grad_(False)}, "no parameter to learn"),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_is_made(tmp_path, env, changes, message):
    with pytest.raises(ddqn.UserError, match=message):
        train(env, tmp_path / "run", **changes)
    assert not (tmp_path / "run").exists()


GOOD = {"speed": np.zeros(2, np.float32), "gear": 0}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: (GOOD, np.nan, False, False, {}), "reward of nan"),
        (lambda: (GOOD, None, False, False, {}), "step did not return what Gymnasium"),
        (lambda: (GOOD, 0, False, {}), "step did not return what Gymnasium"),
        (lambda: (GOOD, 0, False, False, None), "step did not return what Gymnasium"),
        (lambda: (GOOD, 0, False, False, {"action_mask": [1, 0]}), "in step, but not in reset"),
        (lambda: 1 / 0, r"raised ZeroDivisionError.*test_envs.py, line"),
        ({"speed": np.array([0, np.inf])}, r"\['speed'\] holds inf, which is not finite"),
        ({"speed": np.array([np.nan, 0])}, r"\['speed'\] holds nan, which is not finite"),
        ({"speed": np.array([0, 50.0])}, r"\['speed'\] holds 50.0, which is outside"),
        ({"speed": np.zeros(3)}, r"\['speed'\] does not fit.*shape"),
        ({"gear": 3}, r"\['gear'\] holds 3, which is outside"),
        ({"gear": 0.5}, r"\['gear'\] holds 0.5, which is outside"),
        ({"gear": None}, r"\['gear'\] does not fit"),
    ],
)
def test_a_broken_env_stops_the_run_and_leaves_it_resumable(tmp_path, fault, message):
    class Breaks(Endless):
        observation_space, at = Dict(speed=Box(-1, 1, (2,)), gear=Discrete(3)), 50

        def observe(self):
            return GOOD

        def step(self, action):
            result = super().step(action)
            if self.t != self.at:
                return result
            return fault() if callable(fault) else (GOOD | fault, *result[1:])

    with pytest.raises(ddqn.UserError, match=f"at step 50. .*{message}.*at step 40 is intact"):
        train(Breaks, tmp_path, steps=56, checkpoint_period=40)
    Breaks.at = None
    assert ddqn.resume(tmp_path, env=Breaks, progress=False).step == 56


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("checkpoint_period", [1, 40])
def test_an_infinite_loss_stops_the_run_and_spares_the_checkpoint(
    tmp_path, fast, checkpoint_period
):
    changes = {"loss": "squared", "fast": fast, "checkpoint_period": checkpoint_period}
    with pytest.raises(ddqn.UserError, match=r"at step \d+. The loss is no longer finite"):
        train(lambda: Corridor([0] * 12 + [1e30] * 99), tmp_path, **changes)
    weights = Checkpoint.read(tmp_path).weights(None)
    assert all(p.isfinite().all() for p in (*weights.online.parameters(), weights.moments))


def test_an_env_with_no_end_and_no_pictures_trains_and_evaluates(tmp_path, capsys):
    changes = {"eval_episodes": 2, "eval_max_steps": 30, "record_every": 1, "progress": True}
    run = train(Endless, tmp_path, **changes)
    assert (run.evaluation.scores, run.evaluation.capped) == ([30, 30], 2)
    assert "without recordings" in capsys.readouterr().err


def test_an_env_cannot_change_the_runs_kwargs(tmp_path):
    def make(rewards):
        return Corridor([rewards.pop(), rewards.pop()])

    run = train(make, tmp_path, env_kwargs={"rewards": [1, 2]}, eval_episodes=1)
    assert run.evaluation.scores == [3]
    assert ddqn.evaluate(run, make, episodes=1, env_kwargs={"rewards": [5, 5]}).scores == [10]


class Dropping(nn.Module):
    """Reads NESTED, and has both chance and state of its own."""

    def __init__(self):
        super().__init__()
        self.gears = nn.Embedding(3, 4)
        self.layers = nn.Sequential(nn.BatchNorm1d(7), nn.Dropout(0.2), nn.Linear(7, 2))

    def forward(self, observation):
        gear, rest = observation["body"]
        brightness = observation["view"].mean((1, 2)) / 255
        return self.layers(torch.cat([self.gears(gear - 5), rest["speed"], brightness], 1))


class SeededNested(Sampled):
    def __init__(self):
        super().__init__(NESTED)

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return super().observe()


@pytest.mark.parametrize("algorithm", ["double", "independent"])
def test_a_users_network_trains_resumes_exactly_and_loads(tmp_path, algorithm):
    given = {"network": Dropping, "algorithm": algorithm}
    unbroken = train(SeededNested, tmp_path / "whole", **given)
    early = train(SeededNested, tmp_path / "split", steps=22, **given).policy
    with pytest.raises(ddqn.UserError, match="network="):
        ddqn.resume(tmp_path / "split", env=SeededNested, steps=40)
    with pytest.raises(ddqn.UserError, match="network="):
        ddqn.load(tmp_path / "split")
    ddqn.resume(tmp_path / "split", env=SeededNested, network=Dropping, steps=40, progress=False)
    observation = NESTED.sample()
    values = ddqn.load(tmp_path / "split", network=Dropping()).q_values(observation)
    assert (values == unbroken.policy.q_values(observation)).all()
    assert (values != early.q_values(observation)).all()


def test_a_given_module_is_copied_and_left_as_it_was(tmp_path):
    module = nn.Linear(1, 2)
    before = module(torch.ones(1)).tolist()
    run = train(Endless, tmp_path, network=module)
    assert module(torch.ones(1)).tolist() == before != run.policy.q_values([1.0]).tolist()


@pytest.fixture
def in_examples(monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("maze", None)
    gym.registry.pop("Maze-v0", None)


def test_the_maze_example_is_found_in_the_current_folder_and_learned(tmp_path, in_examples):
    (config := tmp_path / "maze.toml").write_text("[env_kwargs]\nsize = 3\n")
    changes = {"steps": 1500, "update_period": 1, "learning_rate": 5e-3, "gamma": 1}
    run = train("maze:Maze-v0", tmp_path / "run", config=config, **changes)
    assert run.policy.q_values([0, 0])[1:3] == pytest.approx([-4, -4], abs=0.3)
    assert min(ddqn.evaluate(run, "maze:Maze-v0").scores) >= -4
    with pytest.raises(ddqn.UserError, match="--env maze:Maze-v0"):
        ddqn.evaluate(run)


@pytest.mark.slow
def test_the_own_network_example_learns(tmp_path, in_examples):
    sys.path.append(str(EXAMPLES))
    example = runpy.run_path("own_network.py")
    example["main"](str(tmp_path))
    assert min(ddqn.evaluate(tmp_path, example["make_maze"], network=example["Table"]).scores) >= -4


def test_a_lander_that_flies_far_out_of_its_box_is_no_error():
    pytest.importorskip("Box2D", reason="needs the box2d extra, which needs a C++ compiler")
    envs = open_envs(resolve("LunarLander-v3"), Settings(), [0])
    lander, upward = envs._envs[0].unwrapped.lander, np.array([2])
    for body in (lander, *envs._envs[0].unwrapped.legs):
        body.position = (body.position.x, body.position.y + 200)
    assert envs.step(upward).reached.view(np.float32)[0, 1] > 20
