"""The target, the loss, the optimizers and the networks' heads, on numbers worked out by hand."""

import numpy as np
import pytest
import torch
from torch import nn

from ddqn.agent import optimizers, td
from ddqn.agent.engine import Weights
from ddqn.agent.learner import Learner
from ddqn.agent.networks import Ensemble
from ddqn.agent.replay import Replay
from ddqn.engines.eager import TorchEngine
from ddqn.settings import Settings
from ddqn.spaces import Part, Spaces

ONLINE, TARGET = [1.0, 5.0, 2.0], [7.0, 3.0, 9.0]
NUMBERS = (Part((), "numbers", (1,), "float32"),)
either_library = pytest.mark.parametrize("array", [np.array, torch.tensor])


@either_library
def test_one_network_chooses_and_the_other_scores(array):
    online, target = array([ONLINE]), array([TARGET])
    assert td.target(1, 0.9, online, target).item() == pytest.approx(3.7)
    assert td.target(1, 0.9, target, target).item() == pytest.approx(9.1)


@either_library
def test_a_mask_that_allows_nothing_gives_no_nan(array):
    assert td.target(1, 0.0, array([ONLINE]), array([TARGET]), array([[False] * 3])).item() == 1


def one_update(algorithm, next_mask=None, online=(ONLINE,), target=(TARGET,)):
    """A learner after an update on action 0, reward 1, by networks that ignore the state."""
    spaces = Spaces(NUMBERS, 3, masked=next_mask is not None)
    settings = Settings(
        algorithm=algorithm, gamma=0.9, n_step=1, hidden=(), dueling=False, batch_size=2,
        num_envs=1, warmup_steps=0, update_period=1, update_count=1, replay_capacity=20,
    )  # fmt: skip
    weights = Weights.starting_from(Ensemble(spaces, settings))
    for ensemble, values in ((weights.online, online), (weights.target, target)):
        for member, bias in zip(ensemble.members, values, strict=True):
            member.head.bias.data = torch.tensor(bias)
    replay, state, no = Replay(spaces, settings), np.zeros((1, 4), np.uint8), np.zeros(1, bool)
    legal = None if next_mask is None else np.array([next_mask], bool)
    replay.begin(np.arange(1), state, legal)
    for _ in range(4):
        replay.add(np.zeros(1, np.int64), np.ones(1, np.float32), no, no, state, legal)
    learner = Learner(settings, TorchEngine(spaces, settings, weights, replay, "cpu"), replay)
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
def test_the_learner_aims_at_the_algorithms_target(algorithm, next_mask, target):
    errors = one_update(algorithm, next_mask).engine.errors(1)
    assert errors[0] == pytest.approx([ONLINE[0] - target] * 2)


def test_each_independent_network_is_scored_by_the_others_copy():
    learner = one_update("independent", None, (ONLINE, [4.0, 0, 0]), ([10.0, 20, 30], TARGET))
    assert learner.engine.errors(1)[0] == pytest.approx([1 - 3.7, 4 - (1 + 0.9 * 10)])


@pytest.mark.parametrize("algorithm", ["double", "dqn"])
def test_no_gradient_goes_through_the_target(algorithm):
    weights = one_update(algorithm).engine.weights()
    assert weights.target.members[0].head.bias.tolist() == TARGET
    moved = weights.online.members[0].head.bias - torch.tensor(ONLINE)
    assert moved.sign().tolist() == [1, 0, 0]


@pytest.mark.parametrize("loss", ["huber", "squared"])
def test_loss_and_slope_are_pytorchs(loss):
    error = torch.linspace(-4, 4, 33, requires_grad=True)
    huber = nn.functional.huber_loss(error, torch.zeros(33), reduction="none")
    want = huber if loss == "huber" else error**2 / 2
    want.sum().backward()
    torch.testing.assert_close(td.loss(error, td.LOSS_KNEE[loss]), want)
    torch.testing.assert_close(td.slope(error, td.LOSS_KNEE[loss]), error.grad)


def test_rmsprop_has_epsilon_inside_the_root():
    settings = Settings(optimizer="rmsprop", learning_rate=2.5e-4, optimizer_epsilon=0.01)
    change, *_ = optimizers.step(0.01, 0, 0, optimizers.coefficients(settings, 1), True, np.sqrt)
    assert change == pytest.approx(2.50e-5, rel=1e-3)


def test_adam_is_pytorchs():
    settings = Settings(learning_rate=1e-2, optimizer_epsilon=1e-3)
    theirs = nn.Parameter(torch.zeros(5, dtype=torch.float64))
    adam = torch.optim.Adam([theirs], lr=1e-2, eps=1e-3)
    ours = mean = square = np.zeros(5)
    for update, gradient in enumerate(np.random.default_rng(0).normal(0, 0.01, (30, 5)), 1):
        theirs.grad = torch.from_numpy(gradient)
        adam.step()
        rates = optimizers.coefficients(settings, update)
        change, mean, square = optimizers.step(gradient, mean, square, rates, False, np.sqrt)
        ours = ours - change
    assert ours == pytest.approx(theirs.detach().numpy())


@pytest.mark.parametrize("shared_bias", [False, True])
def test_dueling_averages_over_actions_and_not_over_the_batch(shared_bias):
    network = Ensemble(Spaces(NUMBERS, 3), Settings(dueling=True, shared_bias=shared_bias))
    states = torch.tensor([[1.0], [-20.0], [30.0]])
    torch.testing.assert_close(network([states[:1]]), network([states])[:1])
