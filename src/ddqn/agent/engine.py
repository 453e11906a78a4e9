"""What the learner asks of an engine, which holds the weights and does the arithmetic."""

import copy
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ddqn.agent import td
from ddqn.agent.batch import Batch
from ddqn.agent.networks import Ensemble


class Weights(NamedTuple):
    """All that is learned, on the CPU, in a form that every engine starts from."""

    online: Ensemble
    target: Ensemble
    moments: Tensor  # (2, weights): the optimizer's means and mean squares, in parameter order

    @classmethod
    def starting_from(cls, network: Ensemble) -> Weights:
        size = sum(parameter.numel() for parameter in network.trainable())
        return cls(network, copy.deepcopy(network), torch.zeros(2, size))


class Engine(Protocol):
    def q_values(self, observations: np.ndarray) -> np.ndarray:
        """The online Q-values for one packed observation an env."""

    def run(self, update: Callable[[Batch], None], count: int) -> None:
        """Start `update` on the first `count` batches of replay's chunk, one after another."""

    def errors(self, count: int) -> np.ndarray:
        """The errors of those updates, once they are done."""

    def values(self, batch: Batch) -> tuple[td.Array, td.Array, td.Array]:
        """Online values of the states, and online and target values of the next states.

        With two networks, each sees its half of the batch, and the other's copy is its target.
        Plain DQN has no use for the online values of the next states, and gets None.
        """

    def apply_gradients(self, batch: Batch, slope: td.Array) -> None:
        """Step the optimizer, given the loss's slope at the value of each action taken."""

    def copy_target(self) -> None: ...

    def network(self) -> Ensemble:
        """A copy of the online network, on the CPU."""

    def weights(self) -> Weights: ...
