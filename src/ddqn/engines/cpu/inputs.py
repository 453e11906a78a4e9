"""A batch of observations, as the distinct rows and the windows that `layers.forward` takes."""

from itertools import pairwise

import numpy as np

from ddqn.agent.networks import scaled
from ddqn.engines.cpu import patches
from ddqn.engines.cpu.program import Program, aligned
from ddqn.jit import kernel


class Inputs:
    """Buffers for up to `capacity` observations."""

    def __init__(self, program: Program, capacity: int) -> None:
        self.program, self.capacity = program, capacity
        grids = len(program.grids)
        # The most rows there can be, from the input through each layer's output.
        self.most_rows = [capacity * len(grid.origins) for grid in program.grids]
        self.most_rows += [capacity] * (len(program.layers) + 1 - grids)
        pieces, length = program.vector_shape
        self.first_piece = self.most_rows[grids - 1]  # after an image's last features
        if grids:
            self.most_rows[grids - 1] += capacity * pieces
        table, window_count, self.output_count = [], 0, 0
        for rows, layer in zip(self.most_rows[1:], program.layers, strict=True):
            table.append((*layer, window_count, self.output_count))
            window_count += (rows + 1) * layer.positions
            self.output_count += rows * layer.outputs * (3 if layer.normalized else 1)
        self.table = np.array(table)
        self.rows = aligned(self.most_rows[0], program.layers[0].inputs)
        self.counts = np.array(self.most_rows)
        all_windows = np.zeros(window_count, np.uint32)
        self.arrays = (self.rows.ravel(), all_windows, self.counts)
        windows = [
            all_windows[at : at + (rows + 1) * positions].reshape(-1, positions)
            for rows, (positions, *_, at, _) in zip(self.most_rows[1:], table, strict=True)
        ]
        for layer_windows in windows[grids:]:
            layer_windows[:, 0] = np.arange(capacity + 1)
        self._each_row = np.arange(capacity).reshape(-1, 1)
        self._each_stack = np.arange(capacity * program.spaces.stack).reshape(capacity, -1)
        self.size = capacity
        self.vectors = aligned(capacity, pieces * length) if grids else self.rows
        if grids:
            self._prepare_images(windows)

    def read(self, frames: np.ndarray, index: np.ndarray) -> None:
        """Take the observations whose frames are the rows `index` (batch, stack) of `frames`."""
        program = self.program
        if len(index) != self.size:
            self.counts[:] = self.size = len(index)
        if len(program.elements):
            _encode(frames, index, program.elements, self.vectors)
        if not program.grids:
            return
        if any(program.image.padding):
            frames, index = self._pad(frames, index), self._each_row[: len(index)]
        for level, (grid, keys, numbers) in enumerate(self._levels):
            self.counts[level] = patches.number(
                frames, index, grid, keys, numbers, self._hash_table
            )
            frames, index = numbers.view(np.uint8), self._each_row[: len(index)]
        _scale(self._tiles[: self.counts[0]], program.pixel_scaling, self.rows)

    def read_rows(self, observations: np.ndarray) -> None:
        frames = observations.reshape(-1, self.program.spaces.frame_bytes)
        self.read(frames, self._each_stack[: len(observations)])

    def _pad(self, frames: np.ndarray, index: np.ndarray) -> np.ndarray:
        part = self.program.image
        images = frames[index, self.program.image_span].view(part.stored).reshape(-1, *part.shape)
        self._padded[tuple(map(slice, images.shape))] = images
        return self._padded.reshape(self.capacity, -1).view(np.uint8)

    def _prepare_images(self, windows: list[np.ndarray]) -> None:
        program, grids = self.program, self.program.grids
        self._padded = np.zeros((self.capacity, *program.padded_shape), program.image.stored)
        self._tiles = np.zeros((self.most_rows[0] + 1, len(grids[0].offsets)), program.image.stored)
        self._hash_table = np.zeros(patches.table_size(self.most_rows[0]), np.uint32)
        # One level's keys are a convolution's windows, and the last level's numbers are the
        # windows of the first fully connected layer.
        keys = [each.view(np.uint8) for each in (self._tiles, *windows[: len(grids) - 1])]
        numbers = [np.zeros((self.capacity, len(grid.origins)), np.uint32) for grid in grids[:-1]]
        numbers.append(windows[len(grids) - 1])
        pieces = numbers[-1][: self.capacity, len(grids[-1].origins) :]
        pieces[:] = self.first_piece + np.arange(pieces.size).reshape(pieces.shape)
        arrays = [grids[0].in_words(*program.tile_layout)]
        arrays += [grid.in_words(4, len(below.origins)) for below, grid in pairwise(grids)]
        self._levels = list(zip(arrays, keys, numbers, strict=True))


@kernel
def _scale(pixels: np.ndarray, scaling: np.ndarray, rows: np.ndarray) -> None:
    offset, scale, limit = scaling[0], scaling[1], scaling[2]
    for i in range(len(pixels)):
        for k in range(pixels.shape[1]):
            rows[i, k] = scaled(np.float32(pixels[i, k]), offset, scale, limit)


@kernel
def _encode(frames: np.ndarray, index: np.ndarray, elements: np.ndarray, rows: np.ndarray) -> None:
    """The kernel of `networks.Vector`."""
    floats = frames.view(np.float32)
    for b in range(len(index)):  # a short loop, so that the waits for memory overlap
        for k in range(len(elements)):
            one = elements[k]
            raw = floats[index[b, one.frame], one.source]
            rows[b, one.column] = scaled(raw, one.offset, one.scale, one.limit)
    for k in range(len(elements)):
        one = elements[k]
        for b in range(len(index) if one.categories else 0):
            value = rows[b, one.column]
            for category in range(one.categories):
                rows[b, one.column + category] = value == category
