"""The fixed buffers through which replay hands batches to the learner."""

from typing import Any, NamedTuple

import numpy as np

from ddqn.agent.optimizers import COEFFICIENT_COUNT
from ddqn.spaces import Spaces

CHUNK = 16  # the most updates that are sampled, and sent to a device, at once


class Batch(NamedTuple):
    """One update's inputs, as arrays or tensors. A chunk has a further axis in front.

    With two networks, the first half of the transitions is the first network's.
    """

    frames: Any  # (2, batch, stack): where in replay the state's and next state's frames are
    action: Any
    reward: Any  # discounted sum over up to n steps
    discount: Any  # gamma to the power of those steps; 0 where bootstrapping stops
    weight: Any  # the transition's share of the loss
    action_mask: Any  # (batch, actions) in the next state; no columns if the env has no masks
    coefficients: Any  # the optimizer's
    error: Any  # written by the update

    @property
    def mask(self) -> Any:
        return self.action_mask if self.action_mask.shape[-1] else None

    def at(self, index: int | slice) -> Batch:
        return Batch(*(field[index] for field in self))


def empty_chunk(spaces: Spaces, batch_size: int) -> Batch:
    shape = (CHUNK, batch_size)
    return Batch(
        frames=np.zeros((CHUNK, 2, batch_size, spaces.stack), np.int64),
        action=np.zeros(shape, np.int64),
        reward=np.zeros(shape, np.float32),
        discount=np.zeros(shape, np.float32),
        weight=np.zeros(shape, np.float32),
        action_mask=np.ones((*shape, spaces.action_count * spaces.masked), bool),
        coefficients=np.zeros((CHUNK, COEFFICIENT_COUNT), np.float32),
        error=np.zeros(shape, np.float32),
    )
