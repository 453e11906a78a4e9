import importlib
import runpy
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space
from torch import nn
from untrained import untrained

import ddqn
from ddqn.cli import main
from ddqn.envs import atari, open_envs
from ddqn.envs.names import resolve

EXAMPLES = Path(__file__).parents[1] / "examples"
IMAGES = Tuple(
    [
        Box(0, 255, (40, 40, 3), np.uint8),
        Box(0, 255, (3, 40, 40), np.uint8),
        Box(0, 255, (20, 20), np.uint8),
        Box(0, 1, (15, 15, 1), np.float32),
        Box(0, 1, (10, 10, 4), bool),
        Box(0, 255, (2, 12, 12, 3), np.float64),
        Box(0, 1000, (9, 9), np.uint16),
    ]
)
NESTED = Dict(
    place=Discrete(5, start=-2),
    inner=Tuple([MultiDiscrete([[2, 3], [4, 2]]), Dict(flags=MultiBinary(3))]),
    speed=Box(-3, 50, (2,), np.float64),
    scalar=Box(0, 9, (), np.float16),
    memory=Box(0, 255, (6,), np.uint8),
)


class Shows(gym.Env):
    action_space = Discrete(3, start=-1)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.places = nn.Embedding(5, 3)
        self.speeds = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout())

    def forward(self, observation):
        return self.places(observation["place"]) + self.speeds(observation["speed"])


class Noisy(nn.Linear):
    def forward(self, observation):
        values = super().forward(observation)
        return values + torch.rand_like(values)


class Branching(nn.Linear):
    def forward(self, observation):
        return super().forward(observation if observation.sum() > 0 else -observation)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "changes"),
    [
        (Box(-1, 1, (4,)), {"hidden": ()}),
        (Discrete(16), {"shared_bias": True}),
        (Box(0, 255, (4, 84, 84), np.uint8), {"dueling": True, "fast": True}),
        (IMAGES, {}),
        (NESTED, {"scale_observations": True}),
        (NESTED, {"algorithm": "independent", "dueling": True, "shared_bias": True}),
        (Dict(place=Discrete(5), speed=Box(-1, 1, (2,))), {"network": Own}),
        (Dict({"a.b": Discrete(2), "a": Dict(b=Discrete(3))}), {}),
    ],
    ids=["linear", "one-hot", "atari", "images", "nested", "independent", "own", "dotted keys"],
)
def test_the_file_gives_the_policys_answers_on_raw_batches(tmp_path, capfd, space, changes):
    policy = untrained(partial(Shows, space), **changes)
    result = ddqn.export(policy, tmp_path / "a.onnx")
    assert capfd.readouterr() == ("", "")
    session = onnxruntime.InferenceSession(result.path)
    assert [given.name for given in session.get_inputs()] == list(result.inputs)
    for count in (1, 2, 70):
        spaces = batch_space(space, count)
        spaces.seed(0)
        batch = spaces.sample()
        inputs = {name: part.find(batch) for name, part in result.inputs.items()}
        values, actions = session.run(["q_values", "action"], inputs)
        np.testing.assert_allclose(values, policy.q_values(batch), atol=1e-4)
        assert actions.tolist() == policy.act(batch).tolist()
        assert set(actions.tolist()) <= {-1, 0, 1}
    content = result.path.read_bytes()
    for private in (".py", str(EXAMPLES.parent), sys.prefix):
        assert (private + '"').encode() not in content
        assert (private + "/").encode() not in content
    assert list(tmp_path.iterdir()) == [result.path]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "message"), [(Noisy, "Nothing was written"), (Branching, "cannot be exported")]
)
def test_a_network_that_fails_leaves_nothing(tmp_path, capfd, module, message):
    policy = untrained("CartPole-v1", partial(module, 4, 2))
    with pytest.raises(ddqn.UserError, match=message):
        ddqn.export(policy, tmp_path / "new" / "a.onnx")
    assert not any(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


def test_a_missing_extra_or_a_wrong_suffix_is_named(monkeypatch):
    with pytest.raises(ddqn.UserError, match=r"must end in \.onnx"):
        ddqn.export("no-such-run", "best.safetensors")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ddqn.UserError, match=r"\[export\]"):
        ddqn.export("no-such-run", "a.onnx")


@pytest.mark.slow
def test_the_command_writes_what_the_onnx_example_plays(tmp_path, capsys, monkeypatch):
    model, out, policy = tmp_path / "a.safetensors", tmp_path / "a.onnx", untrained("CartPole-v1")
    policy.save(model)
    assert main(["export", str(model), "--out", str(out)]) == 0
    assert f"Wrote {out}: from observation (batch, 4) float32" in capsys.readouterr().out
    env, length, ended = gym.make("CartPole-v1"), 0, False
    observation, _ = env.reset(seed=0)
    while not ended:
        observation, _, ended, _, _ = env.step(policy.act(observation))
        length += 1
    monkeypatch.setattr(sys, "argv", ["", str(out), "CartPole-v1"])
    runpy.run_path(EXAMPLES / "play_onnx.py")
    assert capsys.readouterr().out == f"Score: {length:.1f}\n"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("play_atari")


@pytest.mark.parametrize(("name", "sticky"), [("Breakout", 0), ("ALE/Breakout-v5", 0.25)])
def test_the_atari_example_sees_and_does_what_training_would(example, name, sticky):
    policy = untrained(name)
    with closing(open_envs(resolve(name), policy.settings, [7])) as envs:
        lost_lives = 0
        for observation, action, reward in example.play(policy, 7, sticky, max_steps=150):
            assert np.array_equal(observation.ravel(), envs.observations[0])
            step = envs.step(policy.act(observation[None]))
            assert (action, reward) == (step.action[0], step.score[0])
            lost_lives += step.terminal[0]
    assert lost_lives >= 2


def test_the_atari_example_knows_the_games_that_wait(example):
    assert example.WAITS_FOR_FIRE == atari.WAITS_FOR_FIRE
    for game in example.WAITS_FOR_FIRE:
        with closing(open_envs(resolve(game), untrained("CartPole-v1").settings, [0])) as envs:
            assert envs.step(np.zeros(1, int)).action[0] == example.FIRE


@pytest.mark.slow
def test_the_atari_example_plays_a_whole_game(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    untrained("Breakout").save(Path("runs/breakout/models/best.safetensors"))
    monkeypatch.setattr(sys, "argv", ["", "runs/breakout"])
    runpy.run_path(EXAMPLES / "play_atari.py", run_name="__main__")
    assert capsys.readouterr().out.startswith("Score: ")
