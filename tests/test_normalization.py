"""The default recipe: units do not matter, and Q-values stay in the user's."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from rigs import PLAIN
from run_tools import resume
from toy_envs import Corridor

import ddqn
from ddqn.agent.exploration import Explorer
from ddqn.agent.networks import QNetwork
from ddqn.spaces import Part, Spaces

QUIET = {"eval_episodes": 0, "save_every": 0, "plot_every": 0, "record_every": 0, "progress": False}


def in_units(reward=1.0, scale=1.0, shift=0.0):
    """The corridor's place as a number, beside one that never changes."""
    space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def observe(place):
        return np.float32([place * scale + shift, shift])

    def make():
        env = gym.wrappers.TransformObservation(Corridor(), observe, space)
        return gym.wrappers.TransformReward(env, lambda r: r * reward)

    return make, [observe(place) for place in range(3)]


@pytest.mark.parametrize(
    ("reward", "scale", "shift"), [(1, 1, 0), (1e-4, 1e3, -5e4), (1e4, 1e-3, 0.3), (-1e-9, 1, 300)]
)
def test_values_come_out_true_in_any_units_and_the_model_file_knows_them(
    tmp_path, reward, scale, shift
):
    make, states = in_units(reward, scale, shift)
    run = ddqn.train(make, out=tmp_path, steps=3000, gamma=0.5, hidden=(32, 32), **QUIET)
    values = ddqn.load(run).q_values(states).max(1)
    assert values / reward == pytest.approx([4, 6, 8], rel=0.02)


@pytest.mark.slow
def test_onnx_takes_and_gives_the_users_units(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    make, states = in_units(1e4, 1e3, 5e4)
    run = ddqn.train(make, out=tmp_path, steps=1000, **QUIET)
    session = onnxruntime.InferenceSession(ddqn.export(run, tmp_path / "a.onnx").path)
    values, _ = session.run(None, {"observation": np.array(states)})
    np.testing.assert_allclose(values, run.policy.q_values(states), rtol=1e-4)


@pytest.mark.parametrize("dueling", [False, True])
@pytest.mark.parametrize("shared_bias", [False, True])
def test_a_new_value_scale_leaves_the_q_values_as_they_are(dueling, shared_bias):
    settings = PLAIN.changed({"dueling": dueling, "shared_bias": shared_bias})
    network = QNetwork(Spaces((Part((), "numbers", (2,), "float32"),), 3), settings)
    states = [torch.tensor([[1.0, 2], [-3, 0]])]
    with torch.no_grad():
        before = network(states)
        for mean, scale in ((5, 2), (-3, 0.1)):
            network.normalize_values(mean, scale, keep_outputs=True)
            torch.testing.assert_close(network(states), before, atol=1e-5, rtol=0)


def test_a_users_network_gets_raw_observations(tmp_path):
    class Watching(torch.nn.Linear):
        def forward(self, x):
            seen.update(x[:, 1].tolist())
            return super().forward(x)

    seen = set()
    ddqn.train(in_units(shift=300)[0], out=tmp_path, network=Watching(2, 2), steps=600, **QUIET)
    assert seen == {0, 300}  # the first is from trying it


def test_a_longer_resume_keeps_the_schedules_and_still_learns(tmp_path):
    make, states = in_units()
    first = ddqn.train(make, out=tmp_path, steps=560, gamma=0.5, hidden=(32, 32), **QUIET)
    assert first.policy.q_values(states).max(1) != pytest.approx([4, 6, 8], rel=0.1)
    longer = resume(first, steps=8000, env=make)
    assert (longer.settings.epsilon_steps, longer.settings.learning_rate_steps) == (112, 560)
    assert longer.policy.q_values(states).max(1) == pytest.approx([4, 6, 8], rel=0.05)


def test_held_actions_are_legal_and_epsilon_is_their_share_of_the_steps():
    explorer, rng = Explorer(0, 8, 1000, repeat=0), np.random.default_rng(0)
    greedy, mask = -np.arange(1000.0, dtype=np.float32)[None].repeat(8, 0), np.ones((8, 1000), bool)
    actions = np.array([explorer.act(greedy.view, mask, 0.3, step) for step in range(0, 80_000, 8)])
    assert (actions > 0).mean() == pytest.approx(0.3, abs=0.03)
    assert ((actions[1:] == actions[:-1]) & (actions[1:] > 0)).mean() > 0.15
    for step in range(0, 800, 8):
        mask = rng.random((8, 1000)) < 0.5
        assert mask[range(8), explorer.act(greedy.view, mask, 0.9, step)].all()
