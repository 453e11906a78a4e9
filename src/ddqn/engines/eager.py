"""An engine holds the weights and does an update's arithmetic. This one is plain PyTorch."""

import copy
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from ddqn.agent import optimizers
from ddqn.agent.batch import CHUNK, Batch
from ddqn.agent.engine import Weights
from ddqn.agent.networks import Ensemble, unpack
from ddqn.agent.replay import Replay
from ddqn.settings import Settings
from ddqn.spaces import Spaces


class TorchEngine:
    def __init__(
        self, spaces: Spaces, settings: Settings, weights: Weights, replay: Replay, device: str
    ) -> None:
        self.spaces, self.settings, self.replay = spaces, settings, replay
        self.online, self.target = weights.online.to(device), weights.target.to(device)
        self.moments = weights.moments.to(device)
        self._parameters = self.online.trainable()
        # Inputs are copied into buffers that never move, as a CUDA graph needs.
        self._chunk = Batch(*(torch.tensor(array, device=device) for array in replay.chunk))
        self._batches = [self._chunk.at(i) for i in range(CHUNK)]
        bytes_there = self.moments.new_zeros(0, dtype=torch.uint8)
        self._observations = bytes_there.new_zeros((settings.num_envs, spaces.row_bytes))
        self._frames, self._staging = replay.frames, None
        if self.replay_is_elsewhere():
            # Sampled frames are sent over in the order of their use, so their places never change.
            count = self._chunk.frames.numel()
            self._chunk.frames.copy_(torch.arange(count).view_as(self._chunk.frames))
            self._frames = bytes_there.new_zeros((count, spaces.frame_bytes))
            self._staging = torch.empty(
                self._frames.shape, dtype=torch.uint8, pin_memory=self._frames.is_cuda
            )

    def replay_is_elsewhere(self) -> bool:
        return self.replay.frames.device != self.moments.device

    def q_values(self, observations: np.ndarray) -> np.ndarray:
        self._observations.copy_(torch.from_numpy(observations), non_blocking=True)
        return self.launch("act", self._act).cpu().numpy()

    def run(self, update: Callable[[Batch], None], count: int) -> None:
        sampled = self.replay.chunk.at(slice(count))
        self._send(sampled)

        def updates() -> Tensor:
            for batch in self._batches[:count]:
                update(batch)
            return self._chunk.error

        with self._seeded(sampled) if self.online.is_own else nullcontext():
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
    def apply_gradients(self, batch: Batch, slope: Tensor) -> None:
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
        # One kernel for all. As views of one vector, the parameters would lose the alignment that
        # a GPU's fast kernels need, and cuDNN would move a recurrent layer's out of it.
        pieces = change.split([parameter.numel() for parameter in self._parameters])
        changes = [piece.view_as(p) for piece, p in zip(pieces, self._parameters, strict=True)]
        torch._foreach_sub_([*self._parameters], changes)
        mean.copy_(hardshrink(new_mean, optimizers.SMALLEST_MEAN))
        square.copy_(hardshrink(new_square, optimizers.SMALLEST_SQUARE))

    def copy_target(self) -> None:
        self.target.load_state_dict(self.online.state_dict())  # in place

    def network(self) -> Ensemble:
        return copy.deepcopy(self.online).cpu()

    def weights(self) -> Weights:
        return Weights(self.network(), copy.deepcopy(self.target).cpu(), self.moments.cpu().clone())

    def _send(self, sampled: Batch) -> None:
        for name, array in sampled._asdict().items():
            source = torch.from_numpy(array)
            if name == "frames" and self._staging is not None:
                staged = self._staging[: source.numel()]
                torch.index_select(self.replay.frames, 0, source.ravel(), out=staged)
                self._frames[: len(staged)].copy_(staged)  # waits, as pinned memory is used again
            elif name != "error":
                # Memory that is not pinned has been read by the time that this returns.
                getattr(self._chunk, name)[: len(source)].copy_(source, non_blocking=True)

    @contextmanager
    def _seeded(self, sampled: Batch) -> Iterator[None]:
        """A user's dropout must follow the run's seed, also after a resume, and leave the
        caller's generator as it was."""
        generator = torch.default_generator
        if self.moments.is_cuda:
            generator = torch.cuda.default_generators[self.moments.device.index]
        state = generator.get_state()
        event = self.settings.seed, self.replay.count, zlib.crc32(sampled.frames.data)
        generator.manual_seed(hash(event))
        try:
            yield
        finally:
            generator.set_state(state)

    @torch.no_grad()
    def _act(self) -> Tensor:
        return self.online(unpack(self.spaces, self._observations))

    def _each(self, ensemble: Ensemble, halves: Tensor, swapped: bool = False) -> Tensor:
        members = list(ensemble.members)[:: -1 if swapped else 1]
        values = [
            member(unpack(self.spaces, rows)) for member, rows in zip(members, halves, strict=True)
        ]
        return values[0] if len(values) == 1 else torch.cat(values)
