"""The target, the loss, the optimizers and the networks' heads, on numbers worked out by hand."""

from functools import partial
from typing import get_args

import numba
import numpy as np
import pytest
import torch
from rigs import PLAIN
from torch import nn

from ddqn.agent import optimizers
from ddqn.agent.engine import Weights
from ddqn.agent.learner import Learner
from ddqn.agent.networks import Ensemble
from ddqn.agent.objectives import LOSSES, TemporalDifference
from ddqn.agent.replay import ERROR, Replay
from ddqn.engines.cpu.engine import CompiledEngine
from ddqn.engines.eager import TorchEngine
from ddqn.engines.threads import ThreadPool
from ddqn.settings import Settings
from ddqn.spaces import Part, Spaces

ONLINE, TARGET = [1.0, 5.0, 2.0], [7.0, 3.0, 9.0]
NUMBERS = (Part((), "numbers", (1,), "float32"),)
on_each_engine = pytest.mark.parametrize(
    "engine",
    [partial(TorchEngine, device="cpu"), partial(CompiledEngine, pool=ThreadPool(1))],
    ids=["torch", "compiled"],
)


def one_update(engine, algorithm, next_mask=None, online=(ONLINE,), target=(TARGET,), **changes):
    """A learner after an update on action 0, reward 1, by networks that ignore the state."""
    spaces = Spaces(NUMBERS, 3, masked=next_mask is not None)
    tiny = {"hidden": (), "batch_size": 2, "num_envs": 1, "replay_capacity": 20, "gamma": 0.9}
    settings = PLAIN.changed(
        {"algorithm": algorithm, "warmup_steps": 0, "update_period": 1, **tiny, **changes}
    )
    weights = Weights.starting_from(Ensemble(spaces, settings))
    for ensemble, values in ((weights.online, online), (weights.target, target)):
        for member, bias in zip(ensemble.members, values, strict=True):
            member.head.bias.data = torch.tensor(bias)
    replay, state, no = Replay(spaces, settings), np.zeros((1, 4), np.uint8), np.zeros(1, bool)
    legal = None if next_mask is None else np.array([next_mask], bool)
    replay.begin(np.arange(1), state, legal)
    for _ in range(4):
        replay.add(np.zeros(1, np.int64), np.ones(1, np.float32), no, no, state, legal, no)
    learner = Learner(
        settings, TemporalDifference(settings), engine(spaces, settings, weights, replay), replay
    )
    learner.update_until(1)
    return learner


@pytest.mark.parametrize(
    ("algorithm", "next_mask", "target"),
    [
        ("double", None, 3.7),
        ("dqn", None, 9.1),
        ("double", [1, 0, 0], 7.3),
        ("dqn", [1, 0, 0], 7.3),
    ],
)
@on_each_engine
def test_the_learner_aims_at_the_algorithms_target(engine, algorithm, next_mask, target):
    errors = one_update(engine, algorithm, next_mask).engine.results(1)[:, ERROR]
    assert errors[0] == pytest.approx([ONLINE[0] - target] * 2)


@on_each_engine
def test_each_independent_network_is_scored_by_the_others_copy(engine):
    learner = one_update(
        engine, "independent", None, (ONLINE, [4.0, 0, 0]), ([10.0, 20, 30], TARGET)
    )
    assert learner.engine.results(1)[:, ERROR][0] == pytest.approx([1 - 3.7, 4 - (1 + 0.9 * 10)])


@pytest.mark.parametrize("algorithm", ["double", "dqn"])
@on_each_engine
def test_no_gradient_goes_through_the_target(engine, algorithm):
    weights = one_update(engine, algorithm).engine.weights()
    assert weights.target.members[0].head.bias.tolist() == TARGET
    moved = weights.online.members[0].head.bias - torch.tensor(ONLINE)
    assert moved.sign().tolist() == [1, 0, 0]


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_comes_with_its_own_derivative(loss):
    error = torch.linspace(-4, 4, 33, requires_grad=True)
    losses, derivative = LOSSES[loss](error)
    torch.testing.assert_close(derivative, torch.autograd.grad(losses.sum(), error)[0])
    compiled = numba.njit(LOSSES[loss])(error.detach().numpy())
    np.testing.assert_allclose(compiled, [losses.detach(), derivative.detach()], atol=1e-5)


def test_the_setting_offers_every_loss():
    assert set(get_args(Settings.model_fields["loss"].annotation)) == set(LOSSES)


def test_the_losses_are_pytorchs():
    error, zero = torch.linspace(-4, 4, 33), torch.zeros(33)
    for name, delta in (("huber", 1), ("squared", 99)):
        wanted = nn.functional.huber_loss(error, zero, reduction="none", delta=delta)
        torch.testing.assert_close(LOSSES[name](error)[0], wanted)


def test_rmsprop_has_epsilon_inside_the_root():
    settings = Settings(
        learning_rate_decay=0, optimizer="rmsprop", learning_rate=2.5e-4, optimizer_epsilon=0.01
    )
    change, *_ = optimizers.step(
        0.01, 0, 0, optimizers.coefficients(settings.with_counts(), 1), True, np.inf
    )
    assert change == pytest.approx(2.50e-5, rel=1e-3)


def test_adam_is_pytorchs():
    settings = Settings(learning_rate_decay=0, learning_rate=1e-2, optimizer_epsilon=1e-3)
    theirs = nn.Parameter(torch.zeros(5, dtype=torch.float64))
    adam = torch.optim.Adam([theirs], lr=1e-2, eps=1e-3)
    ours = mean = square = np.zeros(5)
    for update, gradient in enumerate(np.random.default_rng(0).normal(0, 0.01, (30, 5)), 1):
        theirs.grad = torch.from_numpy(gradient)
        adam.step()
        rates = optimizers.coefficients(settings.with_counts(), update)
        change, mean, square = optimizers.step(gradient, mean, square, rates, False, np.inf)
        ours = ours - change
    assert ours == pytest.approx(theirs.detach().numpy())


@on_each_engine
def test_the_falling_learning_rate_reaches_the_weights(engine):
    """Adam's first step is as long as the rate."""
    decay = {"learning_rate": 0.1, "learning_rate_decay": 0.8, "learning_rate_steps": 2}
    head = one_update(engine, "double", **decay).engine.network().members[0].head
    assert head.bias[0].item() == pytest.approx(ONLINE[0] + 0.06)


@on_each_engine
def test_a_soft_target_moves_its_share_of_the_way(engine):
    weights = one_update(engine, "double", target_period=0, target_rate=0.25).engine.weights()
    online, target = (network.members[0].head.bias for network in weights[:2])
    torch.testing.assert_close(target, 0.25 * online + 0.75 * torch.tensor(TARGET))


@pytest.mark.parametrize("shared_bias", [False, True])
def test_dueling_q_values_average_to_the_states_value(shared_bias):
    settings = PLAIN.changed({"dueling": True, "shared_bias": shared_bias})
    network = Ensemble(Spaces(NUMBERS, 3), settings).members[0]
    states = torch.tensor([[1.0], [-20.0], [30.0]])
    value = network.value(network.hidden(states).chunk(2, dim=1)[1])
    torch.testing.assert_close(network([states]).mean(1, keepdim=True), value)
