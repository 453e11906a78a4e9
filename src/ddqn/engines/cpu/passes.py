"""One network's pass over a batch of inputs, forward and backward, with its buffers."""

from functools import partial

import numpy as np

from ddqn.agent.networks import ensemble_mean
from ddqn.engines.cpu import layers
from ddqn.engines.cpu.inputs import Inputs
from ddqn.engines.cpu.matmul import BLOCK
from ddqn.engines.cpu.program import Program, aligned, padded
from ddqn.engines.cpu.simd import SQUARE
from ddqn.engines.threads import ThreadPool
from ddqn.jit import kernel


class ForwardPass:
    """Passes over the same inputs can run side by side."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs, program = inputs, inputs.program
        self._outputs = aligned(inputs.output_count)
        self._scratch = _scratch(inputs)
        self._head = self._head_of(self._outputs)
        self._head_layout = program.value_statistics, program.layers[-1].used, program.dueling
        self._values = np.zeros((inputs.capacity, program.spaces.action_count), np.float32)
        self._pieces: np.ndarray | None = None  # of the numbers that come with an image
        if (grids := len(program.grids)) and inputs.vectors.size:
            width, start = inputs.table[grids - 2, [layers.OUTPUTS, layers.OUTPUTS_AT]]
            rows = self._outputs[start:][: inputs.most_rows[grids - 1] * width]
            self._pieces = rows.reshape(-1, width)[inputs.first_piece :, : program.vector_shape[1]]

    def forward(self, parameters: np.ndarray) -> np.ndarray:
        """(batch, actions) Q-values, which the next call overwrites."""
        inputs = self.inputs
        if self._pieces is not None:
            self._pieces[:] = inputs.vectors.reshape(self._pieces.shape)
        layers.forward(inputs.table, parameters, inputs.arrays, self._outputs, self._scratch)
        values = self._values[: inputs.size]
        _q_values(self._head, *self._head_layout, values)
        return values

    def _head_of(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[self.inputs.table[-1, layers.OUTPUTS_AT] :].reshape(self.inputs.capacity, -1)


class LearningPass(ForwardPass):
    """A pass that can also go backward. It always has a full batch."""

    def __init__(self, inputs: Inputs, pool: ThreadPool) -> None:
        super().__init__(inputs)
        self._pool, self._second_scratch = pool, _scratch(inputs)
        # The gradients at each layer's outputs, laid out as those are.
        self._gradients, self._second_gradients = aligned(2, inputs.output_count)
        self._head_gradient = self._head_of(self._gradients)
        # The layers on images come first. They are most of the work, and are done in two halves.
        self._halved = len(inputs.program.grids)

    def backward(self, parameters: np.ndarray, q_gradient: np.ndarray, out: np.ndarray) -> None:
        """From the gradient at the Q-values to that at the parameters."""
        inputs, program, gradients = self.inputs, self.inputs.program, self._gradients
        _q_values_backward(q_gradient, *self._head_layout, self._head_gradient)
        back = partial(layers.backward, inputs.table, parameters, inputs.arrays, self._outputs)
        top = len(program.layers) - 1
        back(self._scratch, (gradients, gradients), out, (top, self._halved, 0, 1))
        for layer in reversed(range(self._halved)):
            halves = (self._scratch, gradients), (self._second_scratch, self._second_gradients)
            self._pool.together(
                [
                    partial(back, scratch, (gradients, into), out, (layer, layer, half, 2))
                    for half, (scratch, into) in enumerate(halves)
                ]
            )
            if layer:
                start, width = inputs.table[layer - 1, [layers.OUTPUTS_AT, layers.OUTPUTS]]
                below = slice(start, start + inputs.counts[layer] * width)
                gradients[below] += self._second_gradients[below]
        if program.head_mask is not None:
            out[program.head_start :] *= program.head_mask


class Actor:
    """An ensemble's Q-values for up to `capacity` packed observations. One thread at a time."""

    def __init__(self, program: Program, parameters: np.ndarray, capacity: int) -> None:
        self._inputs = Inputs(program, capacity)
        self._members = [(ForwardPass(self._inputs), member) for member in parameters]

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        self._inputs.read_rows(observations)
        return ensemble_mean([one.forward(member) for one, member in self._members]).copy()


def _scratch(inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
    """Enough for the worst case. Memory that no batch reaches is never really taken."""
    floats = max(
        max(padded(rows + 1) * max(width, BLOCK), padded(depth) * SQUARE, BLOCK**2)
        for rows, (_, depth, width, *_) in zip(
            inputs.most_rows[1:], inputs.program.layers, strict=True
        )
    )
    numbers = np.zeros((4, max(*inputs.most_rows, BLOCK) + 1), np.uint32)
    numbers[layers.EACH] = np.arange(numbers.shape[1])
    return aligned(5, floats), numbers


@kernel
def _q_values(
    head: np.ndarray, statistics: np.ndarray, width: int, dueling: bool, out: np.ndarray
) -> None:
    """The end of `QNetwork.forward`. The columns after the actions' add to every action."""
    mean, scale, count = statistics[0], statistics[1], out.shape[1]
    for row in range(len(out)):
        common = advantages = np.float32(0)
        for column in range(count, width):
            common += head[row, column]
        for column in range(count if dueling else 0):
            advantages += head[row, column]
        common -= advantages / np.float32(count)
        for column in range(count):
            out[row, column] = mean + (head[row, column] + common) * scale


@kernel
def _q_values_backward(
    gradient: np.ndarray, statistics: np.ndarray, width: int, dueling: bool, out: np.ndarray
) -> None:
    scale, count = statistics[1], gradient.shape[1]
    for row in range(len(gradient)):
        common = np.float32(0)
        for column in range(count):
            common += gradient[row, column] * scale
        for column in range(count):
            out[row, column] = gradient[row, column] * scale - common * np.float32(dueling / count)
        for column in range(count, width):
            out[row, column] = common
