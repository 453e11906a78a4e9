"""What is learned: the target, the loss, and the loss's gradient at the network's outputs.

An objective names the forward passes that it needs. Engines compute them, and carry its gradient
back through the layers. The code here runs as it stands, on tensors or compiled by Numba.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Protocol

import numpy as np
from numba.extending import register_jitable

from ddqn.agent.arrays import Array, at_actions, best_action, clip, value_of, write_rows
from ddqn.agent.replay import Batch
from ddqn.algorithms import ALGORITHMS, Pass, Q
from ddqn.jit import kernel
from ddqn.settings import Settings

type Loss = Callable[[Array], tuple[Array, Array]]  # from errors to losses and their derivatives


@register_jitable
def squared(error: Array) -> tuple[Array, Array]:
    return error * error / 2, error


@register_jitable
def huber(error: Array) -> tuple[Array, Array]:
    clipped = clip(error, 1.0)
    return clipped * (error - clipped / 2), clipped


LOSSES: dict[str, Loss] = {"squared": squared, "huber": huber}  # by the `loss` setting


class Objective(Protocol):
    passes: tuple[Pass, ...]  # Q comes first

    def gradient(self, batch: Batch, outputs: Mapping[Pass, Array]) -> Array:
        """Of the batch's loss, at `outputs[Q]`. Also fills `batch.results`."""


class TemporalDifference:
    """Q-learning: the algorithm says which passes choose and score the next action."""

    def __init__(self, settings: Settings) -> None:
        self._chooser, self._scorer = ALGORITHMS[settings.algorithm]
        self.passes = tuple(dict.fromkeys((Q, self._scorer, self._chooser)))
        self._on_tensors, self._on_arrays = _q_learning(LOSSES[settings.loss])

    def gradient(self, batch: Batch, outputs: Mapping[Pass, Array]) -> Array:
        q = outputs[Q]
        learn = self._on_arrays if isinstance(q, np.ndarray) else self._on_tensors
        return learn(batch, q, outputs[self._chooser], outputs[self._scorer])


@cache
def _q_learning(loss: Loss) -> tuple[Callable, Callable]:
    def learn(batch: Batch, q: Array, chooser: Array, scorer: Array) -> Array:
        next_value = value_of(scorer, best_action(chooser, batch.next_action_mask))
        value = value_of(q, batch.action)
        error = value - (batch.reward + batch.discount * next_value)
        losses, derivative = loss(error / batch.value_scale[0])
        write_rows(batch.results, (value, error, losses))
        return at_actions(derivative * batch.weight / batch.value_scale[0], batch.action, q)

    return learn, kernel(learn)
