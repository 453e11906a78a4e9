"""The engine in plain PyTorch, on any device. The other engines must give what it gives."""

import copy
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from ddqn.agent import optimizers
from ddqn.agent.engine import Weights
from ddqn.agent.networks import Ensemble, unpack
from ddqn.agent.replay import CHUNK, Batch, Replay
from ddqn.algorithms import Pass, Q
from ddqn.settings import Settings
from ddqn.spaces import Spaces


class TorchEngine:
    def __init__(
        self, spaces: Spaces, settings: Settings, weights: Weights, replay: Replay, device: str
    ) -> None:
        self.spaces, self.settings, self.replay = spaces, settings, replay
        self.online, self.target = weights.online.to(device), weights.target.to(device)
        self._moments = weights.moments.to(device)
        self._parameters, self._targets = self.online.trainable(), self.target.trainable()
        self._rule = optimizers.Rule.of(settings)
        # Inputs are copied into buffers that never move, as a CUDA graph needs.
        self._chunk = Batch(*(torch.tensor(array, device=device) for array in replay.chunk))
        self._batches = [self._chunk.at(i) for i in range(CHUNK)]
        bytes_there = self._moments.new_zeros(0, dtype=torch.uint8)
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
        return self.replay.frames.device != self._moments.device

    def q_values(self, observations: np.ndarray) -> np.ndarray:
        self._observations.copy_(torch.from_numpy(observations), non_blocking=True)
        return self.launch("act", self._act).cpu().numpy()

    def run(self, update: Callable[[Batch], None], count: int) -> None:
        sampled = self.replay.chunk.at(slice(count))
        self._send(sampled)

        def updates() -> Tensor:
            for batch in self._batches[:count]:
                update(batch)
            return self._chunk.results

        with self._seeded(sampled) if self.online.is_own else nullcontext():
            self.launch(count, updates)

    def launch(self, key: object, work: Callable[[], Tensor]) -> Tensor:
        """Do work that reads only the fixed buffers. Equal keys mean equal work."""
        return work()

    def results(self, count: int) -> np.ndarray:
        return self._chunk.results[:count].cpu().numpy()

    def forward(self, batch: Batch, passes: Sequence[Pass]) -> dict[Pass, Tensor]:
        rows = self._frames.index_select(0, batch.frames.ravel())
        rows = rows.view(2, len(self.online.members), -1, self.spaces.row_bytes)
        self.online.train()
        with torch.enable_grad():
            self._q = self._pass(Q, rows)
        self.online.eval()
        with torch.no_grad():
            return {one: self._q.detach() if one == Q else self._pass(one, rows) for one in passes}

    @torch.no_grad()
    def apply_gradients(self, batch: Batch, gradient: Tensor) -> None:
        gradients = torch.autograd.grad(
            self._q, self._parameters, gradient, allow_unused=True, materialize_grads=True
        )
        del self._q
        flat = torch.cat([each.reshape(-1) for each in gradients])
        centred, limit, norm_limit, target_rate = self._rule
        if norm_limit < math.inf:
            flat *= optimizers.norm_scale(flat.norm(), norm_limit)
        mean, square = self._moments
        change, *moments = optimizers.step(flat, mean, square, batch.coefficients, centred, limit)
        torch.stack(moments, out=self._moments)
        # One kernel for all. As views of one vector, the parameters would lose the alignment that
        # a GPU's fast kernels need, and cuDNN would move a recurrent layer's out of it.
        pieces = change.split([parameter.numel() for parameter in self._parameters])
        changes = [piece.view_as(p) for piece, p in zip(pieces, self._parameters, strict=True)]
        torch._foreach_sub_([*self._parameters], changes)
        if target_rate:
            torch._foreach_lerp_([*self._targets], [*self._parameters], target_rate)
            if self.online.is_own:  # it may keep statistics of its own, as batch norm does
                for into, buffer in zip(self.target.buffers(), self.online.buffers(), strict=True):
                    into.copy_(buffer)

    def copy_target(self) -> None:
        self.target.load_state_dict(self.online.state_dict())  # in place

    def network(self) -> Ensemble:
        return copy.deepcopy(self.online).cpu()

    def moments(self) -> Tensor:
        return self._moments.to("cpu", copy=True)

    def weights(self) -> Weights:
        return Weights(self.network(), copy.deepcopy(self.target).cpu(), self.moments())

    def editing(self) -> AbstractContextManager[tuple[Ensemble, Ensemble]]:
        return nullcontext((self.online, self.target))

    def _send(self, sampled: Batch) -> None:
        for name, array in sampled._asdict().items():
            source = torch.from_numpy(array)
            if name == "frames" and self._staging is not None:
                staged = self._staging[: source.numel()]
                torch.index_select(self.replay.frames, 0, source.ravel(), out=staged)
                self._frames[: len(staged)].copy_(staged)  # waits, as pinned memory is used again
            elif name != "results":
                # Memory that is not pinned has been read by the time that this returns.
                getattr(self._chunk, name)[: len(source)].copy_(source, non_blocking=True)

    @contextmanager
    def _seeded(self, sampled: Batch) -> Iterator[None]:
        """A user's dropout must follow the run's seed, also after a resume, and leave the
        caller's generator as it was."""
        generator = torch.default_generator
        if self._moments.is_cuda:
            generator = torch.cuda.default_generators[self._moments.device.index]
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

    def _pass(self, one: Pass, rows: Tensor) -> Tensor:
        """`rows` is (state or next state, network, transitions, bytes)."""
        networks = (self.target if one.target else self.online).members
        values = [
            networks[one.network_for(member)](unpack(self.spaces, own))
            for member, own in enumerate(rows[int(one.next_state)])
        ]
        return values[0] if len(values) == 1 else torch.cat(values)
