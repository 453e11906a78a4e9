"""Which convolutions fit an image."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ddqn.settings import Settings
from ddqn.spaces import Part, Spaces

# Kernels and strides, for images from 36 pixels a side. The first are Mnih et al.'s (2015).
PLANS = {"nature": [(8, 4), (4, 2), (3, 1)], "compact": [(4, 4), (3, 3), (3, 1)]}


class Convolution(NamedTuple):
    inputs: int
    outputs: int
    kernel: int
    stride: int
    places: int  # in the grid of its outputs

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs * self.kernel**2

    @property
    def size(self) -> int:
        return self.outputs * self.places


def for_image(part: Part, settings: Settings) -> list[Convolution]:
    layers, inputs = list[Convolution](), part.image_shape[0]
    for kernel, stride, grid in _windows(part, settings, math.floor):
        outputs = settings.channels[min(len(layers), 2)]
        layers.append(Convolution(inputs, outputs, kernel, stride, math.prod(grid)))
        inputs = outputs
    return layers


def with_padding(spaces: Spaces, settings: Settings) -> Spaces:
    """Pad each image until the strides divide it, so that no row or column is left over."""
    parts = (_padded(part, settings) if part.kind == "image" else part for part in spaces.parts)
    return replace(spaces, parts=tuple(parts))


def _padded(part: Part, settings: Settings) -> Part:
    windows = list(_windows(part, settings, math.ceil))
    height, width = windows[-1][2]
    for kernel, stride, _ in reversed(windows):
        height, width = (height - 1) * stride + kernel, (width - 1) * stride + kernel
    return replace(part, padding=(height - part.image_shape[1], width - part.image_shape[2]))


def _windows(
    part: Part, settings: Settings, rounded: Callable[[float], int]
) -> Iterator[tuple[int, int, list[int]]]:
    """Each layer's kernel and stride, and the height and width of its outputs."""
    sides = part.image_shape[1:]
    if min(sides) >= 36:
        plan = [*PLANS[settings.convolutions]]
    else:
        plan = [(4, 2), (3, 1)] if min(sides) >= 16 else [(3, 1)]
    grid = [side + padding for side, padding in zip(sides, part.padding, strict=True)]
    # A large image is halved further, or the next layer would have vastly more weights.
    while plan or (math.prod(grid) > 400 and min(grid) >= 4):
        kernel, stride = plan.pop(0) if plan else (4, 2)
        grid = [rounded((side - kernel) / stride) + 1 for side in grid]
        yield kernel, stride, grid
