"""A few operations that NumPy, PyTorch and Numba spell differently.

With these, an objective or an optimizer is written once and runs on every engine. Q-values are
(batch, actions).
"""

import math
from typing import Any

import numpy as np
import torch
from numba.extending import overload

type Array = Any  # a NumPy array or a tensor


def best_action(values: Array, action_mask: Array | None = None) -> Array:
    """A mask with no columns allows every action."""
    if action_mask is not None and action_mask.shape[-1]:
        values = _library(values).where(action_mask, values, -math.inf)
    return values.argmax(1)


def value_of(values: Array, actions: Array) -> Array:
    return values[_library(values).arange(len(values), device=values.device), actions]


def at_actions(numbers: Array, actions: Array, like: Array) -> Array:
    """The reverse of `value_of`: zeros, but for each row's number at its action."""
    return torch.zeros_like(like).scatter_(1, actions[:, None], numbers[:, None])


def write_rows(matrix: Array, rows: tuple[Array, Array, Array]) -> None:
    torch.stack(rows, out=matrix)


def clip(x: Array, limit: float) -> Array:
    return x if limit == math.inf else x.clip(-limit, limit)


def sqrt(x: Array) -> Array:
    return x**0.5


def _library(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else torch


# What Numba compiles in their place. It wants the same annotations on both levels.


@overload(best_action)
def _compiled_best_action(values: Any, action_mask: Any) -> Any:
    def compiled(values: Any, action_mask: Any) -> Any:
        best, is_masked = np.zeros(len(values), np.int64), action_mask.shape[1] > 0
        for row in range(len(values)):
            highest = np.float32(-np.inf)
            for action in range(values.shape[1]):
                if values[row, action] > highest and (not is_masked or action_mask[row, action]):
                    best[row], highest = action, values[row, action]
        return best

    return compiled


@overload(value_of)
def _compiled_value_of(values: Any, actions: Any) -> Any:
    def compiled(values: Any, actions: Any) -> Any:
        picked = np.empty(len(values), np.float32)
        for row in range(len(values)):
            picked[row] = values[row, actions[row]]
        return picked

    return compiled


@overload(at_actions)
def _compiled_at_actions(numbers: Any, actions: Any, like: Any) -> Any:
    def compiled(numbers: Any, actions: Any, like: Any) -> Any:
        spread = np.zeros(like.shape, np.float32)
        for row in range(len(spread)):
            spread[row, actions[row]] = numbers[row]
        return spread

    return compiled


@overload(write_rows)
def _compiled_write_rows(matrix: Any, rows: Any) -> Any:
    def compiled(matrix: Any, rows: Any) -> Any:  # assigning a slice takes seconds to compile
        for j in range(matrix.shape[1]):
            matrix[0, j], matrix[1, j], matrix[2, j] = rows[0][j], rows[1][j], rows[2][j]

    return compiled


@overload(clip)
def _compiled_clip(x: Any, limit: Any) -> Any:
    def of_number(x: Any, limit: Any) -> Any:
        return min(max(x, -limit), limit)

    def of_array(x: Any, limit: Any) -> Any:
        return np.minimum(np.maximum(x, -np.float32(limit)), np.float32(limit))

    return of_array if hasattr(x, "ndim") else of_number


@overload(sqrt)
def _compiled_sqrt(x: Any) -> Any:
    def compiled(x: Any) -> Any:
        return np.sqrt(x)

    return compiled
