"""The CPU engine: `TorchEngine`'s arithmetic in compiled kernels, spread over a few threads."""

import copy
import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from numba import njit
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ddqn.agent import optimizers, td
from ddqn.agent.batch import CHUNK, Batch
from ddqn.agent.engine import Weights
from ddqn.agent.networks import Ensemble
from ddqn.agent.optimizers import SMALLEST_MEAN, SMALLEST_SQUARE
from ddqn.agent.replay import Replay
from ddqn.engines.cpu.passes import Actor, Inputs, LearningPass, Pass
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
    """Some of the batch's transitions, all for one network, and their three passes."""

    def __init__(
        self,
        program: Program,
        rows: slice,
        online: np.ndarray,
        target: np.ndarray,
        gradient: np.ndarray,
        workers: ThreadPool,
    ) -> None:
        self._workers = workers
        self.rows, self.online, self.target, self.gradient = rows, online, target, gradient
        size = rows.stop - rows.start
        self.states, self.next_states = Inputs(program, size), Inputs(program, size)
        self.now = LearningPass(self.states, workers)
        self.scoring, self.choosing = Pass(self.next_states), Pass(self.next_states)

    def values(
        self, frames: np.ndarray, index: np.ndarray, is_dqn: bool
    ) -> tuple[td.Array, td.Array, td.Array]:
        have_next = self._workers.once(partial(self.next_states.read, frames, index[1, self.rows]))

        def now() -> np.ndarray:
            self.states.read(frames, index[0, self.rows])
            return self.now.forward(self.online)

        def score() -> np.ndarray:
            have_next()
            return self.scoring.forward(self.target)

        def choose() -> np.ndarray | None:
            if is_dqn:
                return None
            have_next()
            return self.choosing.forward(self.online)

        values, target_next, online_next = self._workers.together([now, score, choose])
        return values, online_next, target_next

    def backward(self, actions: np.ndarray, slope: np.ndarray) -> None:
        self.now.backward(self.online, actions[self.rows], slope[self.rows], self.gradient)


class CompiledEngine:
    def __init__(
        self,
        spaces: Spaces,
        settings: Settings,
        weights: Weights,
        replay: Replay,
        workers: ThreadPool,
    ) -> None:
        self.settings, self._template = settings, weights.online
        self._program = program = Program(spaces, weights.online)
        self._online, self._target = (
            program.lay_out(parameters_to_vector(network.parameters())) for network in weights[:2]
        )
        self._mean, self._square = (program.lay_out(moment) for moment in weights.moments)
        self._actor = Actor(program, self._online, settings.num_envs)
        self._frames, self._errors = replay.frames.numpy(), replay.chunk.error
        self._batches = [replay.chunk.at(i) for i in range(CHUNK)]

        work = program.multiplications * settings.batch_size
        self._workers = workers if work >= MULTIPLICATIONS_FOR_THREADS else ThreadPool(1)
        members, share = settings.network_count, settings.batch_size // settings.network_count
        # A shard keeps two threads busy. A large batch is worth a shard for every thread.
        wanted = max(self._workers.threads // 2, min(self._workers.threads, share // 64))
        splits = max(min(wanted // members, share // SMALLEST_SHARD), 1)
        self._gradients = aligned(splits, members, program.size)
        self._shards = [
            Shard(
                program,
                slice(member * share + start, member * share + stop),
                self._online[member],
                self._target[members - 1 - member],
                self._gradients[split, member],
                self._workers,
            )
            for member in range(members)
            for split, (start, stop) in enumerate(
                pairwise(share * k // splits for k in range(splits + 1))
            )
        ]
        vectors = [array.ravel() for array in (self._online, self._mean, self._square)]
        self._spans = [
            (
                tuple(vector[start : start + OPTIMIZER_SPAN] for vector in vectors),
                [split.ravel()[start : start + OPTIMIZER_SPAN] for split in self._gradients],
            )
            for start in range(0, self._online.size, OPTIMIZER_SPAN)
        ]
        by_value = settings.gradient_clip and settings.clip_by == "value"
        self._value_limit = settings.gradient_clip if by_value else math.inf
        self._norm_limit = 0 if by_value else settings.gradient_clip

    def q_values(self, observations: np.ndarray) -> np.ndarray:
        return self._actor(observations)

    def run(self, update: Callable[[Batch], None], count: int) -> None:
        for batch in self._batches[:count]:
            update(batch)

    def errors(self, count: int) -> np.ndarray:
        return self._errors[:count]

    def values(self, batch: Batch) -> tuple[td.Array, td.Array, td.Array]:
        inputs = self._frames, batch.frames, self.settings.algorithm == "dqn"
        if len(self._shards) == 1:
            return self._shards[0].values(*inputs)
        pieces = self._workers.together([partial(shard.values, *inputs) for shard in self._shards])
        values, online_next, target_next = zip(*pieces, strict=True)
        chooser = None if online_next[0] is None else np.concatenate(online_next)
        return np.concatenate(values), chooser, np.concatenate(target_next)

    def apply_gradients(self, batch: Batch, slope: np.ndarray) -> None:
        together = self._workers.together
        together([partial(shard.backward, batch.action, slope) for shard in self._shards])
        if len(self._gradients) > 1:
            together([partial(_sum_into_first, gradients) for _, gradients in self._spans])
        scale = 1.0
        if self._norm_limit:
            squares = together([partial(_square_sum, gradients[0]) for _, gradients in self._spans])
            scale = float(optimizers.norm_scale(np.sqrt(sum(squares)), self._norm_limit))
        rule = batch.coefficients, self.settings.optimizer == "rmsprop", scale, self._value_limit
        together([partial(_step, state, gradients[0], *rule) for state, gradients in self._spans])

    def copy_target(self) -> None:
        self._target[:] = self._online

    def network(self) -> Ensemble:
        return self._as_module(self._online)

    def weights(self) -> Weights:
        moments = torch.stack(
            [self._program.gather(self._mean), self._program.gather(self._square)]
        )
        return Weights(self.network(), self._as_module(self._target), moments)

    def _as_module(self, parameters: np.ndarray) -> Ensemble:
        network = copy.deepcopy(self._template)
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


_rule = njit(optimizers.step, inline="always")


@kernel
def _step(
    state: tuple,
    gradient: np.ndarray,
    coefficients: np.ndarray,
    centred: bool,
    scale: float,
    limit: float,
) -> None:
    """Clip and step in one pass over memory."""
    weights, means, squares = state
    rates = coefficients[0], coefficients[1], coefficients[2], coefficients[3]
    factor, most, zero = np.float32(scale), np.float32(limit), np.float32(0)
    for i in range(len(weights)):
        clipped = min(max(gradient[i] * factor, -most), most)
        change, mean, square = _rule(clipped, means[i], squares[i], rates, centred, np.sqrt)
        weights[i] -= change
        means[i] = mean if abs(mean) > np.float32(SMALLEST_MEAN) else zero
        squares[i] = square if square > np.float32(SMALLEST_SQUARE) else zero
