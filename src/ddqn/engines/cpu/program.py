"""A network's layers, laid out for the compiled kernels.

Weights are (position, block of outputs, input, output), and widths are padded with zeros to whole
vectors. The padding never gets a gradient, so it stays zero. Numbers that come with an image are
cut into pieces as long as its last features, and enter the next layer as further positions.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ddqn.agent.networks import Ensemble, Image, QNetwork, Vector
from ddqn.engines.cpu import activations, layer_norm
from ddqn.engines.cpu.matmul import BLOCK
from ddqn.engines.cpu.patches import PatchGrid
from ddqn.engines.cpu.simd import LINE, SIMD_WIDTH
from ddqn.spaces import Spaces

# One number of a vector: where it is in the packed frames and in the network's input.
ELEMENT = np.dtype(
    [(name, "u4") for name in ("frame", "source", "column", "categories")]
    + [(name, "f4") for name in ("offset", "scale", "limit")]
)


class Unsupported(Exception):
    """The kernels cannot run this network. The message says why."""


class Layer(NamedTuple):
    """The first columns of the table in layers.py."""

    positions: int
    inputs: int
    outputs: int
    depth: int  # rows of weights at each position: the inputs, less whole cache lines of padding
    used: int  # outputs, without padding
    activation: int
    normalized: bool  # by LayerNorm, before the activation
    weights_at: int


def aligned(*shape: int) -> np.ndarray:
    """Zeros whose rows of whole vectors never straddle a cache line, with a spare vector after."""
    size = int(np.prod(shape))
    spare = np.zeros(size + 2 * SIMD_WIDTH, np.float32)
    start = -spare.ctypes.data % 64 // 4
    return spare[start : start + size].reshape(shape)


def padded(width: int, unit: int = SIMD_WIDTH) -> int:
    return -(-width // unit) * unit


class Program:
    def __init__(self, spaces: Spaces, ensemble: Ensemble) -> None:
        self.spaces = spaces
        self.size = 0  # floats in one network
        self.layers: list[Layer] = []
        self.grids: list[PatchGrid] = []  # the tiles', then each convolution's
        self._places: dict[Any, np.ndarray] = {}  # where each parameter's elements go

        network: Any = ensemble.members[0]
        if isinstance(network, QNetwork):
            self._add_body(network.encoders, network.hidden)
            self._add_head(network.head, network.value, network.shared_bias)
        else:
            self._add_sequential(network.module)
        if any(p not in self._places or not p.requires_grad for p in network.parameters()):
            raise Unsupported("it has frozen weights, or some outside its layers")
        self.places = np.concatenate([self._places[p].ravel() for p in network.parameters()])
        del self._places

        # Dueling and a shared bias leave holes in the last layer, which must not learn.
        self.head_start = self.layers[-1].weights_at
        self.head_mask: np.ndarray | None = None
        if self.layers[-1].used > spaces.action_count:
            self.head_mask = self.lay_out(torch.ones(len(self.places)))[0, self.head_start :]
        self.value_statistics = np.array([0, 1], np.float32)  # mean and scale
        self.read_statistics(ensemble)

    @property
    def multiplications(self) -> int:
        """For one observation, if nothing repeats."""
        places = [len(grid.origins) for grid in self.grids[1:]] + [1] * len(self.layers)
        return sum(n * p * i * o for n, (p, i, o, *_) in zip(places, self.layers, strict=False))

    def lay_out(self, vector: torch.Tensor) -> np.ndarray:
        """From an ensemble's parameter order to (members, size)."""
        members = vector.detach().numpy().reshape(-1, len(self.places))
        flat = aligned(len(members), self.size)
        for into, member in zip(flat, members, strict=True):
            into[self.places] = member
        return flat

    def gather(self, flat: np.ndarray) -> torch.Tensor:
        """The inverse of `lay_out`."""
        return torch.from_numpy(flat.take(self.places, axis=1).ravel())

    def read_statistics(self, ensemble: Ensemble) -> None:
        """Take the scaling of inputs and values, which all of a run's networks share."""
        network = ensemble.members[0]
        if not isinstance(network, QNetwork):
            return
        self.value_statistics[:] = network.value_mean.item(), network.value_scale.item()
        start = 0
        for encoder in network.encoders:
            scaling = encoder.offset.numpy(), encoder.scale.numpy(), [encoder.limit]
            if isinstance(encoder, Image):
                self.pixel_scaling = np.concatenate(scaling, dtype=np.float32)
            else:
                elements = self.elements[start : (start := start + encoder.part.size)]
                elements["offset"], elements["scale"], elements["limit"] = scaling

    def _add_sequential(self, module: Any) -> None:
        """A user's plain stack of layers, on raw numbers."""
        part, *others = self.spaces.parts
        layers = list(module) if type(module) is nn.Sequential else []
        is_flat = len(part.shape) == 1
        if layers and type(layers[0]) is nn.Flatten:
            layers, is_flat = layers[1:], True
        if others or part.kind != "numbers" or not (is_flat and layers):
            raise Unsupported("it is not an nn.Sequential on one array of numbers")
        self._add_body([Vector(part, normalized=False)], layers[:-1])
        self._add_head(layers[-1], None, None)

    def _add_body(self, encoders: Any, hidden: Iterable[nn.Module]) -> None:
        if sum(isinstance(encoder, Image) for encoder in encoders) > 1:
            raise Unsupported("the observation has several images")
        self.elements = _elements(self.spaces)
        positions, depth = 1, sum(each.size for each in encoders if not isinstance(each, Image))
        self.vector_shape = (1, depth)  # pieces, and their length
        features = np.arange(depth)  # for each of a torch layer's inputs: position * depth + input
        for index, encoder in enumerate(encoders):
            if isinstance(encoder, Image):
                self.image, self.image_span = encoder.part, self.spaces.spans[index]
                places, channels = self._add_convolutions(encoder)
                self.vector_shape = (-(-depth // channels), channels)
                pixels = np.arange(encoder.size).reshape(places, channels).T.ravel()
                before = sum(each.size for each in encoders[:index])
                features = np.insert(features + encoder.size, before, pixels)
                positions, depth = places + self.vector_shape[0], channels
        for layer, activation, normalized in _with_activations(hidden, nn.Linear):
            width = layer.out_features
            weights, bias = self._add_layer(positions, depth, width, activation, normalized)
            self._place(layer, _as_linear(weights, features), bias)
            positions, depth, features = 1, width, np.arange(width)
        self._head_inputs = positions, depth, features

    def _add_layer(
        self, positions: int, depth: int, width: int, activation: int, normalized: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns where the (positions, depth, width) weights and the bias go."""
        inputs, rows = (padded(depth), padded(depth, LINE)) if self.layers else (depth, depth)
        shape = positions, rows, padded(width)
        sizes = positions, inputs, shape[2], rows, width
        self.layers.append(Layer(*sizes, activation, normalized, self.size))
        weights = np.empty(shape, np.int64)
        places = self.size + np.arange(weights.size).reshape(positions, -1)
        for first in range(0, shape[2], BLOCK):
            block = places[:, first * rows : (first + BLOCK) * rows]
            weights[..., first : first + BLOCK] = block.reshape(positions, rows, -1)
        bias = self.size + weights.size + np.arange(width)
        self.size += weights.size + shape[2]
        return weights[:, :depth, :width], bias

    def _place(self, layer: Any, weights: np.ndarray, bias: np.ndarray) -> None:
        if weights.shape != layer.weight.shape or layer.weight in self._places:
            raise Unsupported(f"they have no layer like {layer}")
        self._places[layer.weight], self._places[layer.bias] = weights, bias

    def _add_convolutions(self, encoder: Image) -> tuple[int, int]:
        depth = 0
        for layer, activation, _ in _with_activations(encoder.convolutions, nn.Conv2d):
            size, stride, is_first = layer.kernel_size[0], layer.stride[0], not self.grids
            if is_first:  # it reads whole tiles of pixels
                tile = stride if stride > 1 else size
                order = self._add_tiles(tile, stride)
                size, stride, depth = size // tile, 1, len(order)
            below = self.grids[-1].shape
            layout = np.arange(np.prod(below)).reshape(1, *below)
            self.grids.append(PatchGrid.of(layout, size, stride))
            weights, bias = self._add_layer(size * size, depth, layer.out_channels, activation)
            if is_first:  # (window y, window x, channel, tile y, tile x, output)
                weights = weights[:, order].reshape(size, size, -1, tile, tile, layer.out_channels)
                weights = weights.transpose(5, 2, 0, 3, 1, 4)
                weights = weights.reshape(layer.out_channels, -1, size * tile, size * tile)
            else:
                weights = weights.transpose(2, 1, 0).reshape(layer.out_channels, -1, size, size)
            self._place(layer, weights, bias)
            depth = layer.out_channels
        return len(self.grids[-1].origins), depth

    def _add_tiles(self, tile: int, stride: int) -> np.ndarray:
        """Returns where in a tile's key each (channel, y, x) is."""
        part, frames, first_byte = self.image, self.spaces.stack, self.image_span.start
        if any(part.padding):  # it is read from a padded copy
            shape = list(part.shape)
            for axis, padding in enumerate(part.padding, part.height_axis):
                shape[axis] += padding
            part, frames, first_byte = replace(part, shape=tuple(shape)), 1, 0
        self.padded_shape = part.shape
        grid = PatchGrid.of(part.channels_first(np.arange(part.size))[0], tile, stride)
        self.tile_layout = part.stored.itemsize, part.size // frames, first_byte
        self.grids.append(grid)
        return np.argsort(np.argsort(grid.offsets))

    def _add_head(self, head: Any, value: Any, shared_bias: Any) -> None:
        """A column an action, then the value's and the shared bias's, if any."""
        if type(head) is not nn.Linear:
            raise Unsupported(f"they have no last layer like {head}")
        positions, depth, features = self._head_inputs
        actions, stream = self.spaces.action_count, head.in_features
        self.dueling = value is not None
        width = actions + self.dueling + (shared_bias is not None)
        weights, bias = self._add_layer(positions, depth, width, activations.NONE)
        weights = _as_linear(weights, features)
        self._place(head, weights[:actions, :stream], bias[:actions])
        if self.dueling:
            self._place(value, weights[actions : actions + 1, stream:], bias[actions])
        if shared_bias is not None:
            self._places[shared_bias] = bias[-1]
        elif head.bias is None:
            raise Unsupported("its last layer has no bias")


def _with_activations(modules: Iterable[nn.Module], kind: Any) -> Iterator[tuple[Any, int, bool]]:
    """Each layer of this kind, the activation that follows it, and whether a LayerNorm comes
    between. Anything else is refused."""
    waiting: list[Any] = list(modules)
    while waiting:
        layer, activation = waiting.pop(0), activations.NONE
        if type(layer) is not kind or layer.bias is None:
            raise Unsupported(f"they have no layer like {layer}")
        if normalized := kind is nn.Linear and bool(waiting) and _is_plain_norm(waiting[0]):
            del waiting[0]
        if waiting and type(waiting[0]) in activations.KINDS:
            activation = activations.KINDS[type(waiting.pop(0))]
        yield layer, activation, normalized


def _is_plain_norm(module: Any) -> bool:
    is_norm = type(module) is nn.LayerNorm and not module.elementwise_affine
    return is_norm and module.eps == layer_norm.EPSILON


def _as_linear(weights: np.ndarray, features: np.ndarray) -> np.ndarray:
    """(output, feature), which is torch's order."""
    return weights.reshape(-1, weights.shape[2])[features].T


def _elements(spaces: Spaces) -> np.ndarray:
    """An ELEMENT for each number that an observation's vectors hold, not yet scaled."""
    parts = [np.zeros(0, ELEMENT)]
    for part, span in zip(spaces.parts, spaces.spans, strict=True):
        if part.kind != "image":
            parts.append(elements := np.zeros(part.size, ELEMENT))
            frame, within = np.divmod(np.arange(part.size), part.size // spaces.stack)
            elements["frame"], elements["source"] = frame, span.start // 4 + within
            elements["categories"], elements["scale"], elements["limit"] = (
                part.counts or 0,
                1,
                np.inf,
            )
    elements = np.concatenate(parts)
    widths = np.maximum(elements["categories"], 1)
    elements["column"] = widths.cumsum() - widths
    return elements
