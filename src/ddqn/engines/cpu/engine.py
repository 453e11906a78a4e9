"""The CPU engine: `TorchEngine`'s arithmetic in compiled kernels, spread over a few threads."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ddqn.agent import optimizers
from ddqn.agent.engine import Weights
from ddqn.agent.networks import Ensemble
from ddqn.agent.replay import CHUNK, Batch, Replay
from ddqn.algorithms import Pass, Q
from ddqn.engines.cpu.compiler import compile_network
from ddqn.engines.cpu.inputs import Inputs
from ddqn.engines.cpu.passes import Actor, ForwardPass, LearningPass
from ddqn.engines.cpu.program import Program, aligned
from ddqn.engines.threads import ThreadPool
from ddqn.jit import kernel, kernel_with
from ddqn.settings import Settings
from ddqn.spaces import Spaces

# Waking a thread takes tens of microseconds, so only a pass of some size is worth handing over.
MULTIPLICATIONS_FOR_THREADS = 20_000_000
SMALLEST_SHARD = 16  # transitions; fewer repeat too little of each other
OPTIMIZER_SPAN = 1 << 18  # weights that one task steps


class Shard:
    """Some of the batch's transitions, all for one network, and the passes over them."""

    def __init__(
        self,
        program: Program,
        rows: slice,
        parameters: Callable[[Pass], np.ndarray],
        gradient: np.ndarray,
        pool: ThreadPool,
    ) -> None:
        self._rows, self._parameters, self._gradient, self._pool = rows, parameters, gradient, pool
        # The states', then the next states'.
        self._inputs = [Inputs(program, rows.stop - rows.start) for _ in range(2)]
        learning, online = LearningPass(self._inputs[0], pool), parameters(Q)
        self._forwards = {Q: partial(learning.forward, online)}
        self._backward = partial(learning.backward, online)

    def forward(
        self, frames: np.ndarray, index: np.ndarray, passes: Sequence[Pass]
    ) -> list[np.ndarray]:
        reads = [
            self._pool.once(partial(inputs.read, frames, index[k, self._rows]))
            for k, inputs in enumerate(self._inputs)
        ]
        return self._pool.together([partial(self._run, one, reads) for one in passes])

    def backward(self, q_gradient: np.ndarray) -> None:
        self._backward(q_gradient[self._rows], self._gradient)

    def _run(self, one: Pass, reads: list[Callable[[], None]]) -> np.ndarray:
        reads[one.next_state]()
        if one not in self._forwards:
            buffers = ForwardPass(self._inputs[one.next_state])
            self._forwards[one] = partial(buffers.forward, self._parameters(one))
        return self._forwards[one]()


class CompiledEngine:
    def __init__(
        self, spaces: Spaces, settings: Settings, weights: Weights, replay: Replay, pool: ThreadPool
    ) -> None:
        """Raises `Unsupported` for a network that the kernels cannot run."""
        program, self._online = compile_network(spaces, weights.online)
        self._program, self._modules = program, (weights.online, weights.target)
        self._target = program.lay_out(parameters_to_vector(weights.target.parameters()))
        self._mean, self._square = (program.lay_out(moment) for moment in weights.moments)
        self._actor = Actor(program, self._online, settings.num_envs)
        self._frames, self._results = replay.frames.numpy(), replay.chunk.results
        self._batches = [replay.chunk.at(i) for i in range(CHUNK)]
        self._rule = optimizers.Rule.of(settings)

        work = program.multiplications * settings.batch_size
        self._pool = pool if work >= MULTIPLICATIONS_FOR_THREADS else ThreadPool(1)
        members, share = settings.network_count, settings.batch_size // settings.network_count
        # A shard keeps two threads busy. A large batch is worth a shard for every thread.
        wanted = max(self._pool.threads // 2, min(self._pool.threads, share // 64))
        splits = max(min(wanted // members, share // SMALLEST_SHARD), 1)
        self._gradients = aligned(splits, members, program.size)
        self._shards = [
            Shard(
                program,
                slice(member * share + start, member * share + stop),
                partial(self._parameters, member),
                self._gradients[split, member],
                self._pool,
            )
            for member in range(members)
            for split, (start, stop) in enumerate(
                pairwise(share * k // splits for k in range(splits + 1))
            )
        ]
        state = [array.ravel() for array in (self._online, self._mean, self._square, self._target)]
        self._spans = [
            (
                tuple(vector[start : start + OPTIMIZER_SPAN] for vector in state),
                [split.ravel()[start : start + OPTIMIZER_SPAN] for split in self._gradients],
            )
            for start in range(0, self._online.size, OPTIMIZER_SPAN)
        ]

    def q_values(self, observations: np.ndarray) -> np.ndarray:
        return self._actor(observations)

    def run(self, update: Callable[[Batch], None], count: int) -> None:
        for batch in self._batches[:count]:
            update(batch)

    def results(self, count: int) -> np.ndarray:
        return self._results[:count]

    def forward(self, batch: Batch, passes: Sequence[Pass]) -> dict[Pass, np.ndarray]:
        inputs = self._frames, batch.frames, passes
        if len(self._shards) == 1:
            return dict(zip(passes, self._shards[0].forward(*inputs), strict=True))
        pieces = self._pool.together([partial(shard.forward, *inputs) for shard in self._shards])
        return {one: np.concatenate(rows) for one, *rows in zip(passes, *pieces, strict=True)}

    def apply_gradients(self, batch: Batch, gradient: np.ndarray) -> None:
        together, (centred, limit, norm_limit, target_rate) = self._pool.together, self._rule
        together([partial(shard.backward, gradient) for shard in self._shards])
        if len(self._gradients) > 1:
            together([partial(_sum_into_first, gradients) for _, gradients in self._spans])
        scale = 1.0
        if norm_limit < math.inf:
            squares = together([partial(_square_sum, gradients[0]) for _, gradients in self._spans])
            scale = float(optimizers.norm_scale(np.sqrt(sum(squares)), norm_limit))
        rule = batch.coefficients, centred, scale, limit, target_rate
        together([partial(_step, state, gradients[0], *rule) for state, gradients in self._spans])

    def copy_target(self) -> None:
        self._target[:] = self._online

    def network(self) -> Ensemble:
        return self._filled(copy.deepcopy(self._modules[0]), self._online)

    def moments(self) -> torch.Tensor:
        return torch.stack([self._program.gather(self._mean), self._program.gather(self._square)])

    def weights(self) -> Weights:
        target = self._filled(copy.deepcopy(self._modules[1]), self._target)
        return Weights(self.network(), target, self.moments())

    @contextmanager
    def editing(self) -> Iterator[tuple[Ensemble, Ensemble]]:
        pairs = list(zip(self._modules, (self._online, self._target), strict=True))
        for network, parameters in pairs:
            self._filled(network, parameters)
        yield self._modules
        for network, parameters in pairs:
            parameters[:] = self._program.lay_out(parameters_to_vector(network.parameters()))
        self._program.read_statistics(self._modules[0])

    def _parameters(self, member: int, one: Pass) -> np.ndarray:
        return (self._target if one.target else self._online)[one.network_for(member)]

    def _filled(self, network: Ensemble, parameters: np.ndarray) -> Ensemble:
        vector_to_parameters(self._program.gather(parameters), network.parameters())
        return network


def _sum_into_first(gradients: list[np.ndarray]) -> None:
    for gradient in gradients[1:]:
        gradients[0] += gradient


@kernel_with(fastmath={"reassoc", "contract"})
def _square_sum(gradient: np.ndarray) -> float:
    total = 0.0
    for i in range(len(gradient)):
        total += np.float64(gradient[i]) ** 2
    return total


@kernel
def _step(
    state: tuple,
    gradient: np.ndarray,
    coefficients: np.ndarray,
    centred: bool,
    scale: float,
    limit: float,
    target_rate: float,
) -> None:
    """Clip and step in one pass over memory, then move the target while the span is in cache."""
    weights, means, squares, targets = state
    rates = coefficients[0], coefficients[1], coefficients[2], coefficients[3]
    factor, most, share = np.float32(scale), np.float32(limit), np.float32(target_rate)
    for i in range(len(weights)):
        change, means[i], squares[i] = optimizers.step(
            gradient[i] * factor, means[i], squares[i], rates, centred, most
        )
        weights[i] -= change
    for i in range(len(weights) if share else 0):
        targets[i] += share * (weights[i] - targets[i])
