"""Finding an env's action masks: in `info`, from `action_masks()`, or in its observation."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ddqn.envs.interface import EnvError
from ddqn.envs.spaces import Checked
from ddqn.envs.wrappers import layers

KEYS = "action_mask", "action_masks", "mask"  # the likeliest first


def method_owner(env: gym.Env, action_count: int) -> Any:
    """The outermost layer with `action_masks`, unless a wrapper offers other actions than its."""
    for layer in layers(env):
        if getattr(layer.action_space, "n", None) != action_count:
            break
        if hasattr(type(layer), "action_masks") or getattr(layer, "action_masks", None) is not None:
            return layer
    return None


def mask_part(
    checks: Sequence[Checked], space: gym.Space, first: Any, given: Any, action_count: int
) -> int | None:
    """Which part of an observation is the mask, judging by the `first` observation and by the
    mask that was `given` with it in another way."""
    found = []
    for index, (part, *_) in enumerate(checks):
        if not part.path or part.path[-1] not in KEYS or part.size != action_count:
            continue
        flags = np.ravel(part.find(first))
        is_mask = np.isin(flags, (0, 1)).all()
        if given is not None:
            is_mask &= np.array_equal(flags != 0, np.ravel(given) != 0)
        elif part.path[-1] == "mask":  # many other things have that name
            declared = part.find(space)
            is_mask &= len(part.shape) == 1 and flags.any()
            if isinstance(declared, gym.spaces.Box):
                is_mask &= declared.low.min() >= 0 and declared.high.max() <= 1
            is_mask &= max(part.counts, default=2) <= 2
        if is_mask:
            found.append((KEYS.index(part.path[-1]), len(part.path), index))
    return min(found)[-1] if found else None


def fill(action_mask: np.ndarray, given: Sequence[Any]) -> None:
    """Overwrite each env's row with the mask that it gave, if any."""
    for row, flags in zip(action_mask, given, strict=True):
        if flags is None:
            continue
        if (mask := np.asarray(flags)).size != len(row) or mask.dtype.kind not in "biuf":
            raise EnvError(
                f"The env's action mask has shape {mask.shape} and type {mask.dtype}, and must "
                f"be one 0/1 flag for each of its {len(row)} actions."
            )
        if mask.any():  # many envs allow nothing once the episode is over
            row[:] = mask.ravel()
