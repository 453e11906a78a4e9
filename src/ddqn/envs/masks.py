"""Finding an env's action masks: in `info`, from `action_masks()`, or in its observation."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ddqn.envs.interface import EnvError
from ddqn.envs.spaces import Checked
from ddqn.envs.wrappers import layers
from ddqn.spaces import Spaces

KEYS = "action_mask", "action_masks", "mask"  # the likeliest first


def method_owner(env: gym.Env) -> Any:
    """The outermost layer with `action_masks`, unless a wrapper offers other actions than its."""
    for layer in layers(env):
        if _size(layer.action_space) != _size(env.action_space):
            break
        if hasattr(type(layer), "action_masks") or getattr(layer, "action_masks", None) is not None:
            return layer
    return None


def _size(space: gym.Space) -> list:
    return np.ravel(getattr(space, "nvec", getattr(space, "n", 0))).tolist()


def mask_part(
    checks: Sequence[Checked], space: gym.Space, first: Any, given: Any, sizes: tuple[int, ...]
) -> int | None:
    """Which part of an observation is the mask, judging by the `first` observation and by the
    mask that was `given` with it in another way."""
    found = []
    for index, (part, *_) in enumerate(checks):
        if not part.path or part.path[-1] not in KEYS or part.size not in sizes:
            continue
        flags = np.ravel(part.find(first))
        is_mask = np.isin(flags, (0, 1)).all()
        if given is not None:
            is_mask &= np.array_equal(flags != 0, flat(given) != 0)
        elif part.path[-1] == "mask":  # many other things have that name
            declared = part.find(space)
            is_mask &= len(part.shape) == 1 and flags.any()
            if isinstance(declared, gym.spaces.Box):
                is_mask &= declared.low.min() >= 0 and declared.high.max() <= 1
            is_mask &= max(part.counts, default=2) <= 2
        if is_mask:
            found.append((KEYS.index(part.path[-1]), len(part.path), index))
    return min(found)[-1] if found else None


def flat(flags: Any) -> np.ndarray:
    """A mask as a vector. Gymnasium's masks for dials are a tuple with an array for each."""
    if isinstance(flags, tuple | list) and flags and np.iterable(flags[0]):
        return np.concatenate([np.ravel(each) for each in flags])
    return np.ravel(flags)


def fill(action_mask: np.ndarray, given: Sequence[Any], spaces: Spaces) -> None:
    """Overwrite each env's row with the mask that it gave, if any."""
    for row, flags in zip(action_mask, given, strict=True):
        if flags is None:
            continue
        if (mask := flat(flags)).size not in spaces.mask_sizes or mask.dtype.kind not in "biuf":
            dials = f", or for each of its dials' {spaces.mask_sizes[-1]} values"
            raise EnvError(
                f"The env's action mask has shape {mask.shape} and type {mask.dtype}, and must be "
                f"one 0/1 flag for each of its {len(row)} actions{dials * bool(spaces.dials)}."
            )
        if (legal := spaces.by_action(mask[None])[0]).any():
            row[:] = legal
        elif mask.any() and len(set(spaces.mask_sizes)) == 1:
            raise EnvError(
                f"The env's action mask {mask.astype(int)} leaves a dial with no value. With these "
                "dials, a mask has a flag for each value of each dial in turn. To mask "
                f"combinations, offer them as Discrete({len(row)})."
            )
        # Otherwise nothing is allowed, as in many envs once the episode is over.
