"""Buffers for running a program: a batch's distinct inputs, and one network's pass over them."""

from functools import partial

import numpy as np

from ddqn.agent.networks import combine
from ddqn.engines.cpu import layers, patches
from ddqn.engines.cpu.program import Program, aligned, padded
from ddqn.engines.threads import ThreadPool
from ddqn.jit import kernel
from ddqn.spaces import Spaces

# One number of a vector: where it is in the packed row and in the network's input.
ELEMENT = np.dtype(
    [("source", "u4"), ("column", "u4"), ("offset", "f4"), ("scale", "f4"), ("categories", "u4")]
)


class Inputs:
    """Up to `capacity` observations, as the rows and windows that `layers.forward` takes."""

    def __init__(self, program: Program, capacity: int) -> None:
        self.program, self.capacity = program, capacity
        # The most rows there can be, from the input through each layer's output.
        self.most_rows = [capacity * len(cut.origins) for cut in program.cuts]
        self.most_rows += [capacity] * (len(program.layers) + 1 - len(program.cuts))
        pieces, length = program.vector_shape
        self.first_piece = self.most_rows[len(program.cuts) - 1]  # after an image's last features
        if program.cuts:
            self.most_rows[len(program.cuts) - 1] += capacity * pieces
        table, window_count, self.output_count = [], 0, 0
        for rows, layer in zip(self.most_rows[1:], program.layers, strict=True):
            table.append((*layer, window_count, self.output_count))
            window_count += (rows + 1) * layer[layers.POSITIONS]
            self.output_count += rows * layer[layers.OUTPUTS]
        self.table = np.array(table)
        self.rows = aligned(self.most_rows[0], program.layers[0][layers.INPUTS])
        self.counts = np.array(self.most_rows)
        all_windows = np.zeros(window_count, np.uint32)
        self.arrays = (self.rows.ravel(), all_windows, self.counts)
        windows = [
            all_windows[at : at + (rows + 1) * positions].reshape(-1, positions)
            for rows, (positions, *_, at, _) in zip(self.most_rows[1:], table, strict=True)
        ]
        for layer_windows in windows[len(program.cuts) :]:
            layer_windows[:, 0] = np.arange(capacity + 1)
        self._each_row = np.arange(capacity).reshape(-1, 1)
        self._each_stack = np.arange(capacity * program.spaces.stack).reshape(capacity, -1)
        self.size = capacity
        self.vectors = aligned(capacity, pieces * length) if program.cuts else self.rows
        self._elements = _elements(program.spaces) if pieces else None
        if program.cuts:
            self._prepare_images(windows)

    def read(self, frames: np.ndarray, index: np.ndarray) -> None:
        """Take the observations whose frames are the rows `index` (batch, stack) of `frames`."""
        if len(index) != self.size:
            self.counts[:] = self.size = len(index)
        if self._elements is not None:
            _encode(frames, index, self._elements, self.vectors)
        if not self.program.cuts:
            return
        data = frames.view(self.program.unit)
        for level, (cut, keys, numbers) in enumerate(self._levels):
            self.counts[level] = patches.number(data, index, cut, keys, numbers, self._hash_table)
            data, index = numbers, self._each_row[: len(index)]
        part, count = self.program.image, self.counts[0]
        _scale(self._tiles[:count].view(part.stored), np.float32(part.scale[0]), self.rows)

    def read_rows(self, observations: np.ndarray) -> None:
        frames = observations.reshape(-1, self.program.spaces.frame_bytes)
        self.read(frames, self._each_stack[: len(observations)])

    def _prepare_images(self, windows: list[np.ndarray]) -> None:
        cuts = self.program.cuts
        self._tiles = np.zeros((self.most_rows[0] + 1, len(cuts[0].offsets)), self.program.unit)
        self._hash_table = np.zeros(patches.table_size(self.most_rows[0]), np.uint32)
        # One level's keys are a convolution's windows, and the last level's numbers are the
        # windows of the first fully connected layer.
        keys = [self._tiles, *windows[: len(cuts) - 1]]
        numbers = [np.zeros((self.capacity, len(cut.origins)), np.uint32) for cut in cuts[:-1]]
        numbers.append(windows[len(cuts) - 1])
        pieces = numbers[-1][: self.capacity, len(cuts[-1].origins) :]
        pieces[:] = self.first_piece + np.arange(pieces.size).reshape(pieces.shape)
        arrays = [(cut.origins, cut.offsets, cut.frames) for cut in cuts]
        self._levels = list(zip(arrays, keys, numbers, strict=True))


class Pass:
    """One network's activations on a batch. Passes over the same inputs can run side by side."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs, program = inputs, inputs.program
        self._outputs = aligned(inputs.output_count)
        self._scratch = _scratch(inputs)
        head = self._outputs[inputs.table[-1, layers.OUTPUTS_AT] :]
        self._head = head.reshape(inputs.capacity, -1)[:, : program.head_width]
        self._pieces: np.ndarray | None = None  # of the vectors that come with an image
        if program.cuts and inputs.vectors.size:
            width, start = inputs.table[len(program.cuts) - 2, [layers.OUTPUTS, layers.OUTPUTS_AT]]
            rows = self._outputs[start:][: inputs.most_rows[len(program.cuts) - 1] * width]
            self._pieces = rows.reshape(-1, width)[inputs.first_piece :, : program.vector_shape[1]]

    def forward(self, parameters: np.ndarray) -> np.ndarray:
        """(batch, actions) Q-values, which the next call may overwrite."""
        inputs, program = self.inputs, self.inputs.program
        if self._pieces is not None:
            self._pieces[:] = inputs.vectors.reshape(self._pieces.shape)
        layers.forward(inputs.table, parameters, inputs.arrays, self._outputs, self._scratch)
        return combine(self._head[: inputs.size], program.spaces.action_count, program.dueling)


class LearningPass(Pass):
    """A pass that can also go backward. It always has a full batch."""

    def __init__(self, inputs: Inputs, workers: ThreadPool) -> None:
        super().__init__(inputs)
        self._workers, self._second_scratch = workers, _scratch(inputs)
        self._slopes, self._second_slopes = aligned(2, inputs.output_count)
        head = self._slopes[inputs.table[-1, layers.OUTPUTS_AT] :]
        self._head_slopes = head.reshape(inputs.capacity, -1)
        program, count = inputs.program, inputs.program.spaces.action_count
        self._head_layout = count, program.head_width, program.dueling / count
        # The layers on images come first. They are most of the work, and are done in two halves.
        self._halved = len(program.cuts)

    def backward(
        self, parameters: np.ndarray, actions: np.ndarray, slope: np.ndarray, gradient: np.ndarray
    ) -> None:
        """Write the gradient of the sum of slope times the action's value."""
        inputs, program, slopes = self.inputs, self.inputs.program, self._slopes
        _spread(actions, slope, *self._head_layout, self._head_slopes)
        back = partial(layers.backward, inputs.table, parameters, inputs.arrays, self._outputs)
        back(
            self._scratch, (slopes, slopes), gradient, (len(program.layers) - 1, self._halved, 0, 1)
        )
        for layer in reversed(range(self._halved)):
            halves = (self._scratch, slopes), (self._second_scratch, self._second_slopes)
            self._workers.together(
                [
                    partial(back, scratch, (slopes, into), gradient, (layer, layer, half, 2))
                    for half, (scratch, into) in enumerate(halves)
                ]
            )
            if layer:
                start, width = inputs.table[layer - 1, [layers.OUTPUTS_AT, layers.OUTPUTS]]
                below = slice(start, start + inputs.counts[layer] * width)
                slopes[below] += self._second_slopes[below]
        if program.head_mask is not None:
            gradient[program.head_start :] *= program.head_mask


class Actor:
    """An ensemble's Q-values for up to `capacity` packed observations. One thread at a time."""

    def __init__(self, program: Program, parameters: np.ndarray, capacity: int) -> None:
        self._pass, self._members = Pass(Inputs(program, capacity)), list(parameters)

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        self._pass.inputs.read_rows(observations)
        values = self._pass.forward(self._members[0]).copy()
        if len(self._members) == 1:
            return values
        return (values + self._pass.forward(self._members[1])) / 2


def _scratch(inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
    """Room for the worst case. Memory that no batch reaches is never really taken."""
    sizes = inputs.program.layers
    floats = max(
        max(rows * max(depth, width), depth * width)
        for rows, (_, depth, width, *_) in zip(inputs.most_rows[1:], sizes, strict=True)
    )
    numbers = max(*inputs.most_rows, *(layer[layers.OUTPUTS] for layer in sizes))
    return aligned(5, padded(floats)), np.zeros((4, numbers + 1), np.uint32)


def _elements(spaces: Spaces) -> np.ndarray:
    """An ELEMENT for each number that an observation's vectors hold."""
    parts = []
    for part, span in zip(spaces.parts, spaces.spans, strict=True):
        if part.kind != "image":
            parts.append(elements := np.zeros(part.size, ELEMENT))
            elements["source"] = span.start // 4 + np.arange(part.size)
            elements["offset"], elements["scale"] = part.offset, part.scale
            elements["categories"] = part.counts or 0
    elements = np.concatenate(parts)
    widths = np.maximum(elements["categories"], 1)
    elements["column"] = widths.cumsum() - widths
    return elements


@kernel
def _spread(
    actions: np.ndarray, slope: np.ndarray, count: int, width: int, share: float, out: np.ndarray
) -> None:
    """Back through `combine`, which takes `share` of each action's column from every value."""
    for row in range(len(actions)):
        for column in range(count):
            own = slope[row] if column == actions[row] else np.float32(0)
            out[row, column] = own - slope[row] * np.float32(share)
        for column in range(count, width):
            out[row, column] = slope[row]


@kernel
def _scale(pixels: np.ndarray, scale: float, rows: np.ndarray) -> None:
    for i in range(len(pixels)):
        for k in range(pixels.shape[1]):
            rows[i, k] = np.float32(pixels[i, k]) * scale


@kernel
def _encode(frames: np.ndarray, index: np.ndarray, elements: np.ndarray, rows: np.ndarray) -> None:
    """What `networks.Vector` does."""
    floats = frames.view(np.float32)
    for b in range(len(index)):  # a short loop, so that the waits for memory overlap
        slot = index[b, 0]
        for k in range(len(elements)):
            one = elements[k]
            rows[b, one.column] = (floats[slot, one.source] - one.offset) * one.scale
    for k in range(len(elements)):
        one = elements[k]
        for b in range(len(index) if one.categories else 0):
            value = rows[b, one.column]
            for category in range(one.categories):
                rows[b, one.column + category] = value == category
