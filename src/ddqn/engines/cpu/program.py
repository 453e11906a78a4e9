"""A `QNetwork` laid out as a program of layers for the compiled kernels.

Weights are (position, input, output), and widths are padded with zeros to whole strips. The
padding never gets a gradient, so it stays zero. Vectors that come with an image are cut into
pieces as long as its last features, and enter the next layer as further positions.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ddqn.agent.networks import Ensemble, Image, QNetwork
from ddqn.engines.cpu.patches import PatchGrid
from ddqn.engines.cpu.simd import SIMD_WIDTH
from ddqn.spaces import Spaces


def supports(spaces: Spaces, network: Ensemble) -> bool:
    """Built-in networks, on observations with at most one image."""
    return not network.is_own and sum(part.kind == "image" for part in spaces.parts) <= 1


def aligned(*shape: int) -> np.ndarray:
    """Zeros whose rows of whole strips never straddle a cache line, with a spare strip after."""
    size = int(np.prod(shape))
    spare = np.zeros(size + 2 * SIMD_WIDTH, np.float32)
    start = -spare.ctypes.data % 64 // 4
    return spare[start : start + size].reshape(shape)


def padded(width: int) -> int:
    return -(-width // SIMD_WIDTH) * SIMD_WIDTH


class Program:
    def __init__(self, spaces: Spaces, ensemble: Ensemble) -> None:
        network = ensemble.members[0]
        assert isinstance(network, QNetwork)
        self.spaces = spaces
        self.size = 0  # floats in one network
        self.layers: list[tuple[int, ...]] = []  # the first five columns of the table in layers.py
        self.cuts: list[PatchGrid] = []  # the tiles', then each convolution's
        self._places: dict[Any, np.ndarray] = {}  # where each parameter's elements go

        encoders: list[Any] = list(network.encoders)
        hidden: list[Any] = list(network.hidden)
        positions, depth = 1, sum(each.size for each in encoders if not isinstance(each, Image))
        self.vector_shape = (1, depth)  # pieces, and their length
        features = np.arange(depth)  # for each of a torch layer's inputs: position * depth + input
        for index, encoder in enumerate(encoders):
            if isinstance(encoder, Image):
                places, channels = self._add_convolutions(encoder, spaces.spans[index].start)
                self.vector_shape = (-(-depth // channels), channels)
                pixels = np.arange(encoder.size).reshape(places, channels).T.ravel()
                before = sum(each.size for each in encoders[:index])
                features = np.insert(features + encoder.size, before, pixels)
                positions, depth = places + self.vector_shape[0], channels
        for layer in hidden:
            weights, bias = self._add_layer(positions, depth, layer.out_features)
            self._place(layer, _as_linear(weights, features), bias)
            positions, depth, features = 1, layer.out_features, np.arange(layer.out_features)
        self._add_head(network, positions, depth, features)
        self.places = np.concatenate([self._places[p].ravel() for p in network.parameters()])
        del self._places

        # Dueling and a shared bias leave holes in the last layer, which must not learn.
        self.dueling, self.head_start = network.value is not None, self.layers[-1][-1]
        self.head_mask: np.ndarray | None = None
        if self.head_width > spaces.action_count:
            self.head_mask = self.lay_out(torch.ones(len(self.places)))[0, self.head_start :]

    @property
    def multiplications(self) -> int:
        """For one observation, if nothing repeats."""
        places = [len(cut.origins) for cut in self.cuts[1:]] + [1] * len(self.layers)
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

    def _add_layer(self, positions: int, depth: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns where the (positions, depth, width) weights and the bias go."""
        shape = (positions, padded(depth) if self.layers else depth, padded(width))
        self.layers.append((*shape, width, self.size))
        weights = self.size + np.arange(np.prod(shape)).reshape(shape)
        bias = self.size + weights.size + np.arange(width)
        self.size += weights.size + shape[2]
        return weights[:, :depth, :width], bias

    def _place(self, layer: Any, weights: np.ndarray, bias: np.ndarray) -> None:
        self._places[layer.weight], self._places[layer.bias] = weights, bias

    def _add_convolutions(self, encoder: Image, first_byte: int) -> tuple[int, int]:
        self.image = encoder.part
        convolutions: list[Any] = list(encoder.convolutions)
        kernel, stride = convolutions[0].kernel_size[0], convolutions[0].stride[0]
        tile = stride if stride > 1 else kernel
        order = self._add_tiles(first_byte, tile, stride)
        depth = len(order)
        for layer in convolutions:
            is_first = layer is convolutions[0]
            size, step = (
                (kernel // tile, 1) if is_first else (layer.kernel_size[0], layer.stride[0])
            )
            grid = self.cuts[-1].shape
            self.cuts.append(PatchGrid.of(np.arange(np.prod(grid)).reshape(1, *grid), size, step))
            weights, bias = self._add_layer(size * size, depth, layer.out_channels)
            if is_first:  # (window y, window x, channel, tile y, tile x, output)
                weights = weights[:, order].reshape(size, size, -1, tile, tile, layer.out_channels)
                self._place(layer, weights.transpose(5, 2, 0, 3, 1, 4), bias)
            else:
                self._place(layer, weights.transpose(2, 1, 0), bias)
            depth = layer.out_channels
        return len(self.cuts[-1].origins), depth

    def _add_tiles(self, first_byte: int, tile: int, stride: int) -> np.ndarray:
        """Returns where in a tile's key each (channel, y, x) is."""
        part = self.image
        cut = PatchGrid.of(part.channels_first(np.arange(part.size))[0], tile, stride)
        group = 4 if part.stored == np.uint8 and cut.comes_in_groups(4) else 1
        self.unit = np.dtype(f"u{part.stored.itemsize * group}")  # what keys are compared as
        tiles = cut.in_memory_order(part.size // self.spaces.stack, group)
        self.cuts.append(replace(tiles, origins=tiles.origins + first_byte // self.unit.itemsize))
        return np.argsort(np.argsort(cut.offsets))

    def _add_head(
        self, network: QNetwork, positions: int, depth: int, features: np.ndarray
    ) -> None:
        actions, stream = network.action_count, network.head.in_features
        self.head_width = actions + (network.value is not None) + (network.shared_bias is not None)
        weights, bias = self._add_layer(positions, depth, self.head_width)
        weights = _as_linear(weights, features)
        self._place(network.head, weights[:actions, :stream], bias[:actions])
        if network.value is not None:
            self._place(network.value, weights[actions, stream:], bias[actions])
        if network.shared_bias is not None:
            self._places[network.shared_bias] = bias[-1]


def _as_linear(weights: np.ndarray, features: np.ndarray) -> np.ndarray:
    """(output, feature), which is torch's order."""
    return weights.reshape(-1, weights.shape[2])[features].T
