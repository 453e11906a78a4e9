"""What an agent observes and does, and how observations are packed into rows of bytes.

However nested an observation is, replay and the networks see one row. Its parts lie side by
side, with their raw values: byte images as bytes, all else as float32.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

LARGEST_FLOAT = np.finfo(np.float32).max.astype(np.float64)
# How envs are read. Version 1 found masks only in `info`, learned from rewards and observations
# as normalising wrappers gave them, and ignored a game's registered options. Its agents still do.
VERSION = 2


@dataclass(frozen=True)
class Part:
    """One array of an observation. The network sees (value - offset) * scale, or its one-hot."""

    path: tuple[str | int, ...]  # the keys that lead to it in a Dict or Tuple
    kind: Literal["numbers", "categories", "image"]
    shape: tuple[int, ...]
    dtype: str  # as the env gives it
    offset: tuple[float, ...] = (0.0,)  # one for all elements, or one each
    scale: tuple[float, ...] = (1.0,)
    counts: tuple[int, ...] = ()  # categories: how many values each element can take
    height_axis: int = 0  # image: width is the next axis, and the rest are channels
    padding: tuple[int, int] = (0, 0)  # image: zeros that the network adds below and to the right

    @cached_property
    def stored(self) -> np.dtype:
        is_bytes = self.kind == "image" and self.dtype in ("uint8", "bool")
        return np.dtype(np.uint8 if is_bytes else np.float32)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        height, width = self.shape[self.height_axis : self.height_axis + 2]
        return self.size // (height * width), height, width

    def channels_first(self, images: Any) -> Any:
        """(batch, *shape) to (batch, channels, height, width), for an array or a tensor."""
        channels, height, width = self.image_shape
        after = math.prod(self.shape[self.height_axis + 2 :])
        split = images.reshape(-1, channels // after, height * width, after)
        return split.swapaxes(2, 3).reshape(-1, channels, height, width)

    def find(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation

    def stacked(self, depth: int) -> Part:
        offset, scale = (x * depth if len(x) > 1 else x for x in (self.offset, self.scale))
        return replace(
            self,
            shape=(depth, *self.shape),
            offset=offset,
            scale=scale,
            counts=self.counts * depth,
            height_axis=self.height_axis + (self.kind == "image"),
        )

    def check(self, values: np.ndarray, or_zero: bool = False) -> None:
        """Refuse values that would silently turn into others, or give meaningless Q-values."""
        if values.dtype.kind not in "biuf":
            raise ValueError(f"{self.name} does not hold numbers")
        if values.dtype.kind == "f" and not abs(values).max(initial=0) <= LARGEST_FLOAT:
            raise ValueError(f"{self.name} is not finite")
        if self.counts:
            index = values.reshape(-1, self.size) - self.offset
            outside = (index < 0) | (index >= self.counts) | (index % 1 != 0)
            if (outside & ~(or_zero & (values.reshape(index.shape) == 0))).any():
                raise ValueError(f"{self.name} holds {values}, which is outside its space")
        elif self.stored == np.uint8 != values.dtype and (values.astype(np.uint8) != values).any():
            raise ValueError(f"{self.name} must hold whole numbers from 0 to 255")

    def describe(self) -> str:
        if self.kind != "image":
            kind = f"one-hot of {sum(self.counts):,}" if self.counts else f"{self.size:,} number"
            return kind + "s" * (self.size > 1 and not self.counts)
        channels, height, width = self.image_shape
        order = "last" if self.height_axis + 2 < len(self.shape) else "first"
        layout = "1 channel" if channels == 1 else f"{channels} channels {order}"
        return f"{height}x{width} {self.dtype} image, {layout}"


def allowed(flags: Any) -> Any:
    """(batch, actions) flags as booleans, for an array or a tensor. A row of zeros, which many
    envs give once the episode is over, allows everything."""
    legal = flags != 0
    return legal | ~legal.any(1)[:, None]


@dataclass(frozen=True)
class Dials:
    """An action that is several choices at once: MultiDiscrete or MultiBinary. The agent has one
    action for each combination, in the order of `numpy.ravel_multi_index`."""

    counts: tuple[int, ...]  # how many values each dial has
    starts: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str

    @cached_property
    def positions(self) -> np.ndarray:
        """(actions, dials): which of its values each dial has, from 0."""
        strides = [math.prod(self.counts[dial + 1 :]) for dial in range(len(self.counts))]
        return np.arange(math.prod(self.counts))[:, None] // strides % self.counts

    @cached_property
    def flag_columns(self) -> np.ndarray:
        """(actions, dials): where those values are in a mask that has each dial's in turn."""
        return self.positions + (np.cumsum(self.counts) - self.counts)


@dataclass(frozen=True)
class Spaces:
    parts: tuple[Part, ...]
    action_count: int
    action_start: int = 0
    stack: int = 1  # a row is this many frames, oldest first: each part's first axis, if over 1
    masked: bool = False  # the env says which actions are legal
    exclusive: bool = False  # there can be only one such env at a time
    mask_part: int | None = None  # which part, if any, is the action mask
    version: int = 1  # see VERSION
    dials: Dials | None = None
    left_out: tuple[str, ...] = ()  # the observation's text fields, which no network reads

    def stacked(self, depth: int) -> Spaces:
        return replace(self, parts=tuple(part.stacked(depth) for part in self.parts), stack=depth)

    @cached_property
    def frame_shapes(self) -> list[tuple[int, ...]]:
        """Each part's shape in one frame."""
        return [part.shape[self.stack > 1 :] for part in self.parts]

    @cached_property
    def env_actions(self) -> np.ndarray:
        """Each action in the env's own form."""
        if (dials := self.dials) is None:
            return np.arange(self.action_count) + self.action_start
        return (dials.positions + dials.starts).astype(dials.dtype).reshape(-1, *dials.shape)

    @cached_property
    def mask_sizes(self) -> tuple[int, ...]:
        """A mask has a flag for each action, or for each value of each dial."""
        return self.action_count, *([sum(self.dials.counts)] if self.dials else [])

    def by_action(self, flags: Any) -> Any:
        """(batch, actions) booleans from masks of either size, for an array or a tensor. Where the
        two sizes are equal, the flags are the dials'."""
        if self.dials and flags.shape[1] == sum(self.dials.counts):
            return (flags != 0)[:, self.dials.flag_columns].all(2)
        return flags != 0

    @cached_property
    def spans(self) -> list[slice]:
        """Each part's bytes in a frame. Each starts on a multiple of 4, as floats must."""
        spans, start = [], 0
        for part in self.parts:
            spans.append(slice(start, start + part.size // self.stack * part.stored.itemsize))
            start = -(-spans[-1].stop // 4) * 4
        return spans

    @cached_property
    def row_bytes(self) -> int:
        return self.frame_bytes * self.stack

    @cached_property
    def frame_bytes(self) -> int:
        return -(-self.spans[-1].stop // 4) * 4

    @cached_property
    def _is_one_array(self) -> bool:
        return self.spans == [slice(0, self.frame_bytes)]

    def pack(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """From one (batch, *shape) array a part to (batch, row_bytes) bytes."""
        if self._is_one_array:  # the usual case, and in every step, so worth a short cut
            stored = arrays[0].astype(self.parts[0].stored, order="C")
            return stored.reshape(-1, self.parts[0].size).view(np.uint8)
        frames = np.zeros((len(arrays[0]) * self.stack, self.frame_bytes), np.uint8)
        for part, span, array in zip(self.parts, self.spans, arrays, strict=True):
            frames[:, span].view(part.stored)[:] = array.reshape(-1, part.size // self.stack)
        return frames.reshape(-1, self.row_bytes)

    def nested(self, arrays: Sequence[Any]) -> Any:
        """From one array a part to the env's own dicts and tuples, without their text."""
        return _nested(dict(zip((part.path for part in self.parts), arrays, strict=True)))

    def unpack(self, rows: np.ndarray) -> list[np.ndarray]:
        """The inverse of `pack`, in the env's own types."""
        frames = rows.reshape(-1, self.frame_bytes)
        return [
            frames[:, span].view(part.stored).astype(part.dtype).reshape(-1, *part.shape)
            for part, span in zip(self.parts, self.spans, strict=True)
        ]

    def observed_mask(self, rows: np.ndarray) -> np.ndarray:
        """The (batch, actions) that packed observations allow."""
        if self.mask_part is None:
            return np.ones((len(rows), self.action_count), bool)
        newest = rows[:, -self.frame_bytes :]
        flags = newest[:, self.spans[self.mask_part]].view(self.parts[self.mask_part].stored)
        return allowed(self.by_action(flags))

    def describe(self) -> str:
        seen = ", ".join(part.describe() for part in self.parts)
        seen += f" from the last {self.stack} frames" * (self.stack > 1)
        seen += "".join(f"; the text in {name} is left out" for name in self.left_out)
        dials = f" ({' x '.join(map(str, self.dials.counts))})" if self.dials else ""
        return f"{seen}; {self.action_count:,} actions{dials}{', masked' * self.masked}"

    def outline(self) -> str:
        """All that a network depends on, in words: equal outlines can share a model."""
        parts = (
            f"{p.name} {p.shape} {p.counts or p.kind}" + f" of {p.stored}" * (p.kind == "image")
            for p in self.parts
        )
        first, last = self.env_actions[[0, -1]].tolist()
        actions = f"{self.action_count} actions from {first}" + f" to {last}" * bool(self.dials)
        return f"{', '.join(parts)}; {actions}"


def _nested(by_path: dict[tuple, Any]) -> Any:
    if () in by_path:
        return by_path[()]
    children = {
        key: _nested({path[1:]: values for path, values in by_path.items() if path[0] == key})
        for key in dict.fromkeys(path[0] for path in by_path)
    }
    return tuple(children.values()) if list(children) == list(range(len(children))) else children
