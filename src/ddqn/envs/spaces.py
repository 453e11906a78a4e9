"""From Gymnasium's spaces to ours, and checking observations against them."""

import math
import sys
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Env, Space, spaces

from ddqn.envs.interface import EnvError
from ddqn.errors import UserError
from ddqn.spaces import LARGEST_FLOAT, Dials, Part

MAX_ACTIONS = 4096
MAX_NUMBERS = 1_000_000  # a vector's inputs to the network, one-hot columns included
MAX_PIXELS = 25_000_000


class Checked(NamedTuple):
    """A part, with the range that its values must keep to."""

    part: Part
    low: np.ndarray
    high: np.ndarray


def is_from_old_gym(thing: object) -> bool:
    return any(kind.__module__.partition(".")[0] == "gym" for kind in type(thing).__mro__)


def space_of(env: Env, name: str) -> Space:
    if (space := getattr(env, name, None)) is None:
        raise UserError(f"The env has no {name}. Set self.{name} in its __init__.")
    _check_is_space(space, name)
    return space


def _check_is_space(space: object, name: str) -> None:
    if is_from_old_gym(space):
        raise UserError(
            f"The env's {name} has {space} from the old gym package. Make it with "
            "gymnasium.spaces instead."
        )
    if not isinstance(space, Space):
        raise UserError(f"The env's {name} is {space!r}, and must be one of gymnasium.spaces.")


def actions_of(space: Space) -> tuple[int, int, Dials | None]:
    """How many actions there are, the first of a Discrete space, and the dials of another."""
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2), np.int8)
    if isinstance(space, spaces.MultiDiscrete):
        counts, starts = (tuple(each.ravel().tolist()) for each in (space.nvec, space.start))
        dials = Dials(counts, starts, tuple(map(int, space.shape)), np.dtype(space.dtype).name)
        count, start = math.prod(counts), 0
    elif isinstance(space, spaces.Discrete):
        count, start, dials = int(space.n), int(space.start), None
    else:
        kind = "continuous" if isinstance(space, spaces.Box) else "of another kind"
        raise UserError(
            f"The env's actions are {kind}: {space}. DQN needs Discrete, MultiDiscrete or "
            "MultiBinary actions. Wrap the env so that it offers a fixed list of them."
        )
    if count > MAX_ACTIONS:
        each = ", one for each combination of its dials" * bool(dials)
        raise UserError(
            f"The env has {count:,} actions{each}, and the limit is {MAX_ACTIONS:,}. Wrap it so "
            "that it offers fewer."
        )
    return count, start, dials


def text_fields(space: Space) -> tuple[str, ...]:
    """The names of those that `parts_of` leaves out."""
    paths = (path for path, leaf in _leaves(space) if _is_text(leaf))
    return tuple(Part(path, "numbers", (), "str").name for path in paths)


def parts_of(space: Space, scaled: bool, bounded: bool) -> list[Checked]:
    """Unless `bounded`, plain numbers need only be finite."""
    leaves = [(path, leaf) for path, leaf in _leaves(space) if not (path and _is_text(leaf))]
    parts = [part for path, leaf in leaves for part in _read(leaf, path, scaled)]
    if not parts:
        raise UserError(f"The observation space {space} is empty of numbers.")
    anything = np.array(-LARGEST_FLOAT), np.array(LARGEST_FLOAT)
    parts = [
        c if bounded or c.part.kind != "numbers" else Checked(c.part, *anything) for c in parts
    ]
    # In a batch's own type and shape, since they are compared with one at every step.
    return [
        Checked(part, *(np.full((1, *part.shape), bound, part.stored) for bound in bounds))
        for part, *bounds in parts
    ]


def batched(check: Checked, observations: Any) -> np.ndarray:
    """One part of every env's observation, checked against its space."""
    part = check.part
    try:
        values = np.array([part.find(one) for one in observations] if part.path else observations)
        if values.shape[1:] != part.shape:
            raise ValueError(f"it has shape {values.shape[1:]}, not {part.shape}")
        is_plain = values.dtype == part.stored and not part.counts
        if is_plain and _quick_check()(values, *check[1:]):
            return values
        inside = (check.low <= values) & (values <= check.high)
    except (ValueError, TypeError, LookupError) as error:
        raise EnvError(f"The env's {part.name} does not fit its space: {error!r}.") from None
    if values.dtype.kind == "f" and (part.counts or part.stored == np.uint8):
        inside &= values == values.round()
    if not inside.all():
        value = values[~inside].flat[0]
        fault = "outside its space" if np.isfinite(value) else "not finite"
        if part.stored == np.uint8 and np.isfinite(value):
            fault += " of whole numbers"
        raise EnvError(f"The env's {part.name} holds {value}, which is {fault}.")
    return values


@cache
def _quick_check() -> Callable[[np.ndarray, np.ndarray, np.ndarray], bool]:
    """For the usual case: NumPy's overhead would be a twentieth of a small network's step. An env
    worker does without, since Numba would double the time that it takes to start."""
    if "ddqn.jit" not in sys.modules:
        return lambda values, low, high: False
    return sys.modules["ddqn.jit"].kernel(_inside)


def _inside(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    inside = True
    for row in values:
        for i in range(low.size):
            inside &= (low.flat[i] <= row.flat[i]) & (row.flat[i] <= high.flat[i])
    return inside


def _leaves(space: Space, path: tuple = ()) -> Iterator[tuple[tuple, Space]]:
    _check_is_space(space, "observation_space")
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, child in children:
            yield from _leaves(child, (*path, key))
    else:
        yield path, space


def _is_text(space: Space) -> bool:
    return space.dtype is not None and space.dtype.kind == "U"  # Text, or MiniGrid's own kind


def _read(space: Space, path: tuple, scaled: bool) -> Iterator[Checked]:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        yield _categories(space, path)
    elif isinstance(space, spaces.MultiBinary):
        yield _box(spaces.Box(0, 1, space.shape, np.int8), path, scaled=False)
    elif isinstance(space, spaces.Box):
        if math.prod(space.shape):
            yield _box(space, path, scaled)
    else:
        raise UserError(
            f"A Q-network cannot read {space}. Observations can be Box, Discrete, MultiDiscrete "
            "and MultiBinary, nested in Dict and Tuple."
        )


def _categories(space: spaces.Discrete | spaces.MultiDiscrete, path: tuple) -> Checked:
    counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.int64)
    start = np.asarray(space.start, np.int64)
    _check_size(space, int(max(counts.sum(), np.abs(start).max())), MAX_NUMBERS)
    offset, each = _floats(start), tuple(counts.ravel().tolist())
    part = Part(path, "categories", counts.shape, "int64", offset, counts=each)
    return Checked(part, start, start + counts - 1)


def _box(space: spaces.Box, path: tuple, scaled: bool) -> Checked:
    shape, dtype = tuple(map(int, space.shape)), np.dtype(space.dtype).name
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    low, high = low.clip(-LARGEST_FLOAT, None), high.clip(None, LARGEST_FLOAT)
    axis = _height_axis(shape)
    _check_size(space, math.prod(shape), MAX_NUMBERS if axis is None else MAX_PIXELS)
    in_byte_range = low.min() >= 0 and 1 < high.max() <= 255
    to_unit = (1 / float(high.max()),) if in_byte_range else (1.0,)
    if axis is not None:
        part = Part(path, "image", shape, dtype, scale=to_unit, height_axis=axis)
    elif scaled:
        bounded = (high > low) & (np.maximum(-low, high) < LARGEST_FLOAT)
        offset, half = (
            np.where(bounded, (high + low) / 2, 0),
            np.where(bounded, (high - low) / 2, 1),
        )
        part = Part(path, "numbers", shape, dtype, _floats(offset), _floats(1 / half))
    else:
        part = Part(path, "numbers", shape, dtype, scale=to_unit if dtype == "uint8" else (1.0,))
    if part.stored == np.uint8:  # beyond its bounds, a byte would wrap round
        return Checked(part, low, high)
    # Many envs overshoot their bounds a little, which does no harm. Allow the range's own width.
    width = high - low
    return Checked(
        part, (low - width).clip(-LARGEST_FLOAT), (high + width).clip(None, LARGEST_FLOAT)
    )


def _height_axis(shape: tuple[int, ...]) -> int | None:
    """An image's height and width are its two largest neighbouring axes. A tie goes to a square,
    and then to channels last, as Gymnasium has them."""
    sides = [(min(pair), pair[0] == pair[1]) for pair in pairwise(shape)]
    # A small matrix is more often a table or a stack of vectors than a picture.
    if not sides or max(sides)[0] < (8 if len(shape) == 2 else 5):
        return None
    return sides.index(max(sides))


def _check_size(space: Space, size: int, limit: int) -> None:
    if size > limit:
        raise UserError(f"{space} needs {size:,} inputs, and the limit is {limit:,}.")


def _floats(array: np.ndarray) -> tuple[float, ...]:
    return tuple(array.astype(float).ravel().tolist())
