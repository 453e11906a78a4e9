"""The compiled engine is the plain one, and the plain one is textbook PyTorch."""

import copy
import os
import subprocess
import sys
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from rigs import Rig, learn, relative_error, vector
from torch.nn import functional

from ddqn.agent.networks import unpack
from ddqn.engines.cpu.engine import CompiledEngine
from ddqn.engines.threads import ThreadPool


class Random(gym.Env):
    """Nothing repeats."""

    action_space = Discrete(5)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        reward, ends = 2 * self.np_random.normal(), self.np_random.random() < 0.1
        return self.observation_space.sample(), reward, ends, False, {}


def noise(space):
    return lambda: Random(space)


NATURE = {"hidden": (512,)}
CASES = {
    "breakout": ("Breakout", NATURE),
    "beam rider": ("BeamRider", NATURE | {"algorithm": "dqn", "n_step": 3}),
    "pong, all options": (
        "Pong",
        {"algorithm": "independent", "dueling": True, "prioritized": True, "channels": (8, 24, 40)},
    ),
    "noise": (noise(Box(0, 255, (4, 84, 84), np.uint8)), NATURE),
    "channels last": (noise(Box(0, 255, (40, 52, 3), np.uint8)), {}),
    "odd width": (noise(Box(0, 255, (41, 39), np.uint8)), {"hidden": ()}),
    "floats": (noise(Box(0, 1, (2, 20, 17), np.float32)), {"channels": (128, 128, 128)}),
    "booleans": (noise(Box(0, 1, (10, 10, 4), bool)), {"initial_weights": "orthogonal"}),
    "stacked colour": (noise(Box(0, 255, (2, 16, 16, 3), np.uint8)), {"batch_size": 7}),
    "nested": (
        noise(
            Dict(a=Discrete(3, start=-1), b=MultiDiscrete([2, 4]), c=MultiBinary(3), d=Box(2, 5))
        ),
        {"scale_observations": True, "loss": "squared"},
    ),
    "image between vectors": (
        noise(Dict(a=Discrete(40), b=Box(0, 255, (40, 40, 3), np.uint8), c=Box(-1, 1, (3,)))),
        {"channels": (8, 8, 24), "dueling": True},
    ),
    "vector, image, no hidden layer": (
        noise(Dict(a=Box(-1, 1, (2,)), b=Box(0, 1, (7, 7, 3), np.float32))),
        {"hidden": ()},
    ),
    "cartpole": ("CartPole-v1", {"hidden": (256, 256), "batch_size": 200, "gradient_clip": 0.01}),
    "taxi, masks": (
        "Taxi-v4",
        {"clip_by": "norm", "gradient_clip": 0.1, "algorithm": "independent"},
    ),
    "paper": (
        "Acrobot-v1",
        {"optimizer": "rmsprop", "optimizer_epsilon": 1e-5, "shared_bias": True},
    ),
    "dueling": ("Acrobot-v1", {"dueling": True, "shared_bias": True, "batch_size": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_compiled_outputs_gradients_and_updates_are_the_plain_ones(case):
    env, changes = CASES[case]
    rig = Rig(env, **changes)
    with closing(ThreadPool(2)) as workers:
        plain, fast = rig.learner(), rig.learner(CompiledEngine, workers)
        want = plain.engine.q_values(rig.observations)
        assert relative_error(fast.engine.q_values(rig.observations), want) < 1e-5

        # After one update, the optimizer's running mean is a fixed multiple of the gradient.
        got, want = learn(fast, 1), learn(plain, 1)
        assert relative_error(fast.engine.errors(1), plain.engine.errors(1)) < 1e-5
        sizes = [parameter.numel() for parameter in want.online.parameters()]
        for ours, theirs in zip(
            got.moments[0].split(sizes), want.moments[0].split(sizes), strict=True
        ):
            assert relative_error(ours, theirs) < 1e-3

        got, want, start = learn(fast, 5), learn(plain, 5), vector(rig.weights().online)
        assert relative_error(vector(got.online) - start, vector(want.online) - start) < 2e-2
        assert relative_error(vector(got.target) - start, vector(want.target) - start) < 2e-2
        assert fast.loss_sum == pytest.approx(plain.loss_sum, rel=1e-3)


@pytest.mark.parametrize("dead", [100, 200, 256])
def test_dead_units_are_skipped_without_changing_the_gradient(dead):
    rig = Rig("CartPole-v1", hidden=(256, 256))
    units = np.random.default_rng(0).permutation(256)[:dead]
    weights = rig.weights()
    weights.online.members[0].hidden[1].bias.data[units] = -100
    rig.weights = lambda: copy.deepcopy(weights)
    got, want = (learn(learner, 1) for learner in (rig.learner(CompiledEngine), rig.learner()))
    assert relative_error(got.moments, want.moments) < 1e-4
    assert (got.moments[0] == 0).sum() >= dead * 256


@pytest.mark.parametrize("threads", [1, 4, 8])
def test_more_threads_split_the_same_gradient(threads):
    rig = Rig("Breakout", batch_size=70, clip_by="norm", gradient_clip=0.01)
    with closing(ThreadPool(threads)) as workers:
        first, again = (learn(rig.learner(CompiledEngine, workers), 1) for _ in range(2))
    assert torch.equal(first.moments, again.moments)
    assert relative_error(first.moments, learn(rig.learner(), 1).moments) < 1e-4


@pytest.mark.parametrize("algorithm", ["double", "dqn", "independent"])
def test_a_second_thread_changes_no_bit(algorithm):
    rig = Rig("Breakout", update_count=2, algorithm=algorithm)
    with closing(ThreadPool(2)) as two:
        helped, alone = (learn(rig.learner(CompiledEngine, w), 4) for w in (two, ThreadPool(1)))
    assert torch.equal(vector(helped.online), vector(alone.online))


@pytest.mark.parametrize("loss", ["huber", "squared"])
@pytest.mark.parametrize("clip_by", ["value", "norm"])
def test_the_plain_engine_is_autograd_with_torch_adam(loss, clip_by):
    rig = Rig(
        noise(Box(-1, 1, (6,))), loss=loss, clip_by=clip_by, gradient_clip=0.05, target_period=99
    )
    (online, target, _), replay = rig.weights(), rig.replay()
    start, optimizer = vector(online), torch.optim.Adam(online.parameters(), lr=1e-4)
    for update in range(8):
        batch = replay.sample(update, 1, 1.0).at(0)
        states, next_states = (unpack(rig.spaces, replay.frames[i[:, 0]]) for i in batch.frames)
        with torch.no_grad():
            best = online(next_states).argmax(1, keepdim=True)
            future = target(next_states).gather(1, best)[:, 0]
            wanted = torch.tensor(batch.reward) + torch.tensor(batch.discount) * future
        values = online(states).gather(1, torch.tensor(batch.action)[:, None])[:, 0]
        optimizer.zero_grad()
        functional.huber_loss(values, wanted, delta=1 if loss == "huber" else 1e9).backward()
        getattr(torch.nn.utils, f"clip_grad_{clip_by}_")(online.parameters(), 0.05)
        optimizer.step()
    got = learn(rig.learner(), 8).online
    assert relative_error(vector(got) - start, vector(online) - start) < 1e-4


@pytest.mark.slow
def test_the_kernels_are_right_without_avx512(tmp_path):
    portable = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    cases = "breakout or cartpole or between or dead"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", cases]
    result = subprocess.run(command, env=os.environ | portable, capture_output=True, text=True)
    assert "6 passed" in result.stdout, result.stdout
