"""The target and the loss. Every algorithm, device and fast path calls these.

They take NumPy arrays or PyTorch tensors alike. Q-values are (batch, actions).
"""

import math
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable

from ddqn.jit import kernel

Array = Any

# The error at which the loss turns from quadratic to linear.
LOSS_KNEE = {"huber": 1.0, "squared": math.inf}


def target(
    reward: Array, discount: Array, chooser: Array, scorer: Array, action_mask: Array | None = None
) -> Array:
    """The reward, plus the discounted value of the next state's best action.

    `chooser` says which action is best, and `scorer` what it is worth. DQN passes the same
    values as both, so any lucky error is both picked and believed. Double DQN does not.
    """
    return reward + discount * value_of(scorer, best_action(chooser, action_mask))


@register_jitable
def slope(error: Array, knee: float) -> Array:
    """The derivative of `loss` with respect to the error."""
    return error.clip(-knee, knee)


@register_jitable
def loss(error: Array, knee: float) -> Array:
    clipped = slope(error, knee)
    return clipped * (error - clipped / 2)


@kernel
def total_loss(errors: np.ndarray, knee: float) -> float:
    """For the log. Compiled, since NumPy's overhead would be a tenth of a small update."""
    return float(np.float32(loss(errors, knee).sum()))


def best_action(values: Array, action_mask: Array | None = None) -> Array:
    if action_mask is not None:
        values = _library(values).where(action_mask, values, -math.inf)
    return values.argmax(1)


def value_of(values: Array, actions: Array) -> Array:
    return values[_library(values).arange(len(values), device=values.device), actions]


def _library(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else torch
