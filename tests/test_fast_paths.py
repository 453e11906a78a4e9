"""The compiled engine is the plain one, and the plain one is textbook PyTorch."""

import copy
import math
import os
import platform
import re
import subprocess
import sys
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from rigs import PLAIN, Rig, learn, relative_error, vector
from torch import nn
from torch.nn import functional
from untrained import untrained

from ddqn.agent import networks, schedules
from ddqn.agent.convolutions import PLANS, for_image, with_padding
from ddqn.agent.engine import Weights
from ddqn.agent.networks import Ensemble, unpack
from ddqn.agent.replay import Batch
from ddqn.engines import machine
from ddqn.engines.cpu.activations import KINDS
from ddqn.engines.cpu.engine import CompiledEngine
from ddqn.engines.threads import ThreadPool
from ddqn.spaces import Part, Spaces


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
NORMALIZED = {"normalize_observations": True, "normalize_values": True, "layer_norm": True}
NORMALIZED |= {"target_period": 0, "n_step": 3, "cut_returns": True}
CASES = {
    "breakout": ("Breakout", NATURE),
    "beam rider": ("BeamRider", NATURE | {"algorithm": "dqn", "n_step": 3}),
    "pong, all options": (
        "Pong",
        {"algorithm": "independent", "dueling": True, "prioritized": True, "channels": (8, 24, 40)},
    ),
    "compact": ("Assault", NORMALIZED | {"convolutions": "compact", "dueling": True}),
    "compact, padded": (noise(Box(0, 255, (37, 50, 3), np.uint8)), {"convolutions": "compact"}),
    "blocks and a part": (noise(Box(-1, 1, (150,))), {"hidden": (200, 330, 70)}),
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
    "normalized numbers": (noise(Dict(a=Box(290, 310, (5,)), b=Discrete(3))), NORMALIZED),
    "small, channels first": (noise(Box(0, 1, (2, 6, 9), np.uint8)), {"channels": (16, 16, 16)}),
    "as wide as a tile": (noise(Box(0, 1, (3, 36, 36), np.uint8)), {"channels": (16, 40, 4)}),
    "normalized image": (
        noise(Box(0, 10, (7, 7, 3), np.uint8)),
        NORMALIZED | {"shared_bias": True, "dueling": True, "hidden": (40, 21)},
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
        assert relative_error(fast.engine.results(1), plain.engine.results(1)) < 1e-5
        sizes = [parameter.numel() for parameter in want.online.parameters()]
        for ours, theirs in zip(
            got.moments[0].split(sizes), want.moments[0].split(sizes), strict=True
        ):
            # Most are within 1e-6. One ReLU whose input rounds to the other side of 0 makes 2e-3.
            assert relative_error(ours, theirs) < 5e-3

        got, want, start = learn(fast, 5), learn(plain, 5), vector(rig.weights().online)
        for ours, theirs in zip(
            got.moments[0].split(sizes), want.moments[0].split(sizes), strict=True
        ):
            assert relative_error(ours, theirs) < 5e-2  # Adam magnifies such a difference
        assert relative_error(vector(got.online) - start, vector(want.online) - start) < 2e-2
        assert relative_error(vector(got.target) - start, vector(want.target) - start) < 2e-2
        assert fast.totals == pytest.approx(plain.totals, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("dead", [100, 200, 256])
def test_dead_units_are_skipped_without_changing_the_gradient(dead):
    rig = Rig("CartPole-v1", hidden=(256, 256))
    units = np.random.default_rng(0).permutation(256)[:dead]
    weights = rig.weights()
    weights.online.members[0].hidden[2].bias.data[units] = -100
    rig.weights = lambda: copy.deepcopy(weights)
    got, want = (
        learn(learner, 1) for learner in (rig.learner(CompiledEngine, ThreadPool(1)), rig.learner())
    )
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


@pytest.mark.parametrize(
    "changes",
    [
        {"loss": "huber", "clip_by": "norm"},
        {"algorithm": "dqn", "n_step": 2},
        {"algorithm": "independent"},
        {"prioritized": True, "loss": "huber", "dueling": True},
    ],
    ids=str,
)
def test_the_plain_engine_is_autograd_with_torch_adam(changes):
    rig = Rig(noise(Box(-1, 1, (6,))), gradient_clip=0.05, target_period=99, **changes)
    settings, (online, target, _), replay = rig.settings, rig.weights(), rig.replay()
    start, optimizer = vector(online), torch.optim.Adam(online.parameters(), lr=1e-4)
    learner, delta = rig.learner(), 1 if settings.loss == "huber" else 1e9
    for update in range(8):
        correction = schedules.priority_correction(settings, update + 1)
        batch = Batch(*map(torch.tensor, replay.sample(update, 1, correction).at(0)))
        optimizer.zero_grad()
        errors, halves = [], torch.arange(32).chunk(len(online.members))
        for network, scorer, own in zip(online.members, target.members[::-1], halves, strict=True):
            states, nexts = (unpack(rig.spaces, replay.frames[i[own, 0]]) for i in batch.frames)
            with torch.no_grad():
                chooser = scorer if settings.algorithm == "dqn" else network
                future = scorer(nexts).gather(1, chooser(nexts).argmax(1, keepdim=True))[:, 0]
                wanted = batch.reward[own] + batch.discount[own] * future
            values = network(states).gather(1, batch.action[own, None])[:, 0]
            losses = functional.huber_loss(values, wanted, delta=delta, reduction="none")
            (losses * batch.weight[own]).sum().backward()
            errors.append((values - wanted).detach())
        getattr(torch.nn.utils, f"clip_grad_{settings.clip_by}_")(online.parameters(), 0.05)
        optimizer.step()
        if settings.prioritized:
            replay.reprioritize(torch.cat(errors)[None].numpy())
        got = learn(learner, update + 1).online
    assert relative_error(vector(got) - start, vector(online) - start) < 1e-4


def engine_name(rig, network=None):
    weights = Weights.starting_from(Ensemble(rig.spaces, rig.settings, network))
    return machine.engine_for(rig.settings, weights, rig.replay(), "cpu", ThreadPool(1))[1]


def test_an_edited_network_falls_back_to_pytorch_and_says_why(monkeypatch):
    rig, forward = Rig("CartPole-v1", rounds=5), networks.QNetwork.forward
    assert engine_name(rig) == "compiled kernels"
    with monkeypatch.context() as patch:
        patch.setattr(networks.nn, "ReLU", nn.GELU)
        assert re.match("plain PyTorch.*no layer like GELU", engine_name(rig))
    monkeypatch.setattr(networks.QNetwork, "forward", lambda *given: forward(*given).tanh())
    assert re.match("plain PyTorch.*gives other values", engine_name(rig))


@pytest.mark.parametrize("between", [*KINDS, None])
def test_a_users_stack_of_known_layers_takes_the_kernels(between):
    def stack():
        first, second = ([between()] if between else [] for _ in range(2))
        return nn.Sequential(
            nn.Linear(4, 20), *first, nn.Linear(20, 128), *second, nn.Linear(128, 2)
        )

    rig = Rig("CartPole-v1")
    rig.weights = lambda: Weights.starting_from(Ensemble(rig.spaces, rig.settings, stack))
    assert engine_name(rig, stack) == "compiled kernels"
    got, want = learn(rig.learner(CompiledEngine, ThreadPool(1)), 3), learn(rig.learner(), 3)
    assert relative_error(got.moments[0], want.moments[0]) < 1e-4


@pytest.mark.parametrize("shape", [(48, 48), (210, 160, 3), (37, 91), (17, 22, 2), (300, 301)])
def test_every_pixel_reaches_the_q_values(shape):
    policy = untrained(noise(Box(0, 255, shape, np.uint8)), fast=True)
    network = policy.network
    for parameter in network.parameters():
        parameter.data.abs_()
    image = torch.ones(1, *shape, requires_grad=True)
    network([image]).sum().backward()
    assert (image.grad > 0).all()
    corner = np.zeros(shape, np.uint8)
    blank, corner[-1, -1] = policy.q_values(corner), 255
    assert policy.is_compiled and (policy.q_values(corner) >= blank).all()


@pytest.mark.parametrize("plan", PLANS)
def test_padding_is_the_least_that_covers_any_size_and_leaves_84_alone(plan):
    settings = PLAIN.changed({"convolutions": plan})
    for side in range(8, 260):
        part = Part((), "image", (side, 84), "uint8")
        (padded,) = with_padding(Spaces((part,), 2), settings).parts
        rows, layers = side + padded.padding[0], for_image(padded, settings)
        assert padded.padding[0] < math.prod(layer.stride for layer in layers)
        for layer in layers:
            assert (rows - layer.kernel) % layer.stride == 0
            rows = (rows - layer.kernel) // layer.stride + 1
        assert side != 84 or padded == part


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cpu", "features"), [("haswell", "+avx2,+fma"), ("generic", "")], ids=["avx2", "generic"]
)
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 CPU")
def test_the_kernels_are_right_when_compiled_for_an_older_cpu(tmp_path, cpu, features):
    older = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    cases = "compiled_outputs and not beam or dead"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", cases]
    environment = os.environ | older | {"NUMBA_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert f"{len(CASES) + 2} passed" in result.stdout, result.stdout
