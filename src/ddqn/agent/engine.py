"""An engine holds the weights and does an update's arithmetic. This one is plain PyTorch."""

import copy
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import hardshrink
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ddqn.agent import optimizers, td
from ddqn.agent.batch import CHUNK, Batch
from ddqn.agent.networks import Committee, unpack
from ddqn.agent.replay import Replay
from ddqn.settings import Settings
from ddqn.spaces import Spaces


class Weights(NamedTuple):
    """All that is learned, on the CPU, in a form that every engine starts from."""

    online: Committee
    target: Committee
    moments: Tensor  # (2, weights): the optimizer's means and mean squares, in parameter order

    @classmethod
    def starting_from(cls, network: Committee) -> "Weights":
        size = sum(parameter.numel() for parameter in network.trainable())
        return cls(network, copy.deepcopy(network), torch.zeros(2, size))


class Engine(Protocol):
    def q_values(self, observations: np.ndarray) -> np.ndarray:
        """The online Q-values for one packed observation an env."""

    def run(self, update: Callable[[Batch], None], count: int) -> None:
        """Start `update` on the first `count` batches of replay's chunk, one after another."""

    def errors(self, count: int) -> np.ndarray:
        """The errors of those updates, once they are done."""

    def values(self, batch: Batch) -> tuple[td.Array, td.Array, td.Array]:
        """Online values of the states, and online and target values of the next states.

        With two networks, each sees its half of the batch, and the other's copy is its target.
        Plain DQN has no use for the online values of the next states, and gets None.
        """

    def descend(self, batch: Batch, slope: td.Array) -> None:
        """Step the optimizer, given the loss's slope at the value of each action taken."""

    def copy_target(self) -> None: ...

    def network(self) -> Committee:
        """A copy of the online network, on the CPU."""

    def weights(self) -> Weights: ...


class TorchEngine:
    def __init__(
        self, spaces: Spaces, settings: Settings, weights: Weights, replay: Replay, device: str
    ) -> None:
        self.spaces, self.settings, self.replay = spaces, settings, replay
        self.online, self.target = weights.online.to(device), weights.target.to(device)
        self.moments = weights.moments.to(device)
        # The parameters become views of one vector, so that a step is a few operations in all.
        self._parameters = self.online.trainable()
        self._vector = parameters_to_vector(self._parameters).detach()
        vector_to_parameters(self._vector, self._parameters)
        # Inputs are copied into buffers that never move, as a CUDA graph needs.
        self._chunk = Batch(*(torch.from_numpy(array).to(device) for array in replay.chunk))
        self._batches = [self._chunk.at(i) for i in range(CHUNK)]
        self._observations = self._vector.new_zeros(
            (settings.num_envs, spaces.row_bytes), dtype=torch.uint8
        )
        self._frames = replay.frames
        if replay.frames.device != self._vector.device:  # sampled frames will be sent over
            count = self._chunk.frames.numel()
            self._frames = self._observations.new_zeros((count, spaces.frame_bytes))
            self._chunk.frames.copy_(torch.arange(count).view_as(self._chunk.frames))

    def q_values(self, observations: np.ndarray) -> np.ndarray:
        self._observations.copy_(torch.from_numpy(observations), non_blocking=True)
        return self.launch("act", self._act).cpu().numpy()

    def run(self, update: Callable[[Batch], None], count: int) -> None:
        for name, array in self.replay.chunk.at(slice(count))._asdict().items():
            source, buffer = torch.from_numpy(array), getattr(self._chunk, name)
            if name == "frames" and self._frames is not self.replay.frames:
                source, buffer = self.replay.frames.index_select(0, source.ravel()), self._frames
            buffer[: len(source)].copy_(source, non_blocking=True)
        if self.online.is_own:  # its dropout must follow the run's seed, also after a resume
            torch.manual_seed(hash((self.settings.seed, self.replay.count)))

        def updates() -> Tensor:
            for batch in self._batches[:count]:
                update(batch)
            return self._chunk.error

        self.launch(count, updates)

    def launch(self, key: object, work: Callable[[], Tensor]) -> Tensor:
        """Do work that reads only the fixed buffers. Equal keys mean equal work."""
        return work()

    def errors(self, count: int) -> np.ndarray:
        return self._chunk.error[:count].cpu().numpy()

    def values(self, batch: Batch) -> tuple[Tensor, Tensor | None, Tensor]:
        rows = self._frames.index_select(0, batch.frames.ravel())
        states, next_states = rows.view(2, len(self.online.members), -1, self.spaces.row_bytes)
        with torch.enable_grad():
            self._values = self._each(self.online.train(), states)
        self.online.eval()
        with torch.no_grad():
            is_dqn = self.settings.algorithm == "dqn"
            online_next = None if is_dqn else self._each(self.online, next_states)
            target_next = self._each(self.target, next_states, swapped=True)
        return self._values.detach(), online_next, target_next

    @torch.no_grad()
    def descend(self, batch: Batch, slope: Tensor) -> None:
        slopes = torch.zeros_like(self._values).scatter_(1, batch.action[:, None], slope[:, None])
        gradients = torch.autograd.grad(
            self._values, self._parameters, slopes, allow_unused=True, materialize_grads=True
        )
        del self._values
        gradient = torch.cat([gradient.reshape(-1) for gradient in gradients])
        if (limit := self.settings.gradient_clip) and self.settings.clip_by == "value":
            gradient.clamp_(-limit, limit)
        elif limit:
            gradient *= optimizers.norm_scale(gradient.norm(), limit)
        mean, square = self.moments
        change, new_mean, new_square = optimizers.step(
            gradient,
            mean,
            square,
            batch.coefficients,
            self.settings.optimizer == "rmsprop",
            torch.sqrt,
        )
        self._vector -= change
        mean.copy_(hardshrink(new_mean, optimizers.SMALLEST_MEAN))
        square.copy_(hardshrink(new_square, optimizers.SMALLEST_SQUARE))

    def copy_target(self) -> None:
        self.target.load_state_dict(self.online.state_dict())  # in place

    def network(self) -> Committee:
        return copy.deepcopy(self.online).cpu()

    def weights(self) -> Weights:
        return Weights(self.network(), copy.deepcopy(self.target).cpu(), self.moments.cpu().clone())

    @torch.no_grad()
    def _act(self) -> Tensor:
        return self.online(unpack(self.spaces, self._observations))

    def _each(self, committee: Committee, halves: Tensor, swapped: bool = False) -> Tensor:
        members = list(committee.members)[:: -1 if swapped else 1]
        values = [
            member(unpack(self.spaces, rows)) for member, rows in zip(members, halves, strict=True)
        ]
        return values[0] if len(values) == 1 else torch.cat(values)
