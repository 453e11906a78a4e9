"""What the learner asks of an engine, which holds the weights and does the arithmetic."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ddqn.agent.arrays import Array
from ddqn.agent.networks import Ensemble
from ddqn.agent.replay import Batch
from ddqn.algorithms import Pass


class Weights(NamedTuple):
    """All that is learned, in a form that every engine starts from."""

    online: Ensemble
    target: Ensemble
    moments: Tensor  # (2, weights): the optimizer's means and mean squares, in parameter order

    @classmethod
    def starting_from(cls, network: Ensemble) -> Weights:
        size = sum(parameter.numel() for parameter in network.trainable())
        return cls(network, copy.deepcopy(network), torch.zeros(2, size))

    def state_dict(self) -> dict[str, Any]:
        networks = {"online": self.online.state_dict(), "target": self.target.state_dict()}
        return {**networks, "moments": self.moments}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.online.load_state_dict(state["online"])
        self.target.load_state_dict(state["target"])
        np.copyto(self.moments.numpy(), state["moments"], casting="no")


class Engine(Protocol):
    def q_values(self, observations: np.ndarray) -> np.ndarray:
        """The online Q-values for one packed observation an env."""

    def run(self, update: Callable[[Batch], None], count: int) -> None:
        """Start `update` on the first `count` batches of replay's chunk, one after another."""

    def results(self, count: int) -> np.ndarray:
        """Those batches' `results`, once the updates are done."""

    def forward(self, batch: Batch, passes: Sequence[Pass]) -> Mapping[Pass, Array]:
        """With two networks, each sees its own half of the batch."""

    def apply_gradients(self, batch: Batch, gradient: Array) -> None:
        """Go backward from the loss's gradient at the outputs of `Q`, and step the optimizer."""

    def copy_target(self) -> None: ...

    def network(self) -> Ensemble:
        """A copy of the online network, on the CPU."""

    def moments(self) -> Tensor:
        """A copy, on the CPU."""

    def weights(self) -> Weights:
        """A copy, on the CPU."""

    def editing(self) -> AbstractContextManager[tuple[Ensemble, Ensemble]]:
        """The online and target networks. Changes made in place take effect after the block."""
