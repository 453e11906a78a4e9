"""Checkpoints: `state.safetensors`, and the compressed blocks of replay that it lists.

Replay's entries never change, so a block is written once. Renaming the state file into place is
the one moment at which a checkpoint takes over; blocks that it no longer lists go after that.
"""

import io
import zlib
from compression import zstd
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from ddqn.agent.engine import Weights
from ddqn.agent.learner import Learner
from ddqn.agent.networks import OwnNetwork
from ddqn.agent.replay import Replay
from ddqn.envs.interface import Envs, Step
from ddqn.errors import UserError
from ddqn.files import write_whole
from ddqn.storage import archive
from ddqn.storage.blueprint import Blueprint

STATE = Path("checkpoint", "state.safetensors")
BLOCK_BYTES = 32 * 2**20  # before compression
LEARNER_COUNTS = ("updates", "target_copies", "loss_sum")


class Block(BaseModel):
    start: int
    stop: int
    checksum: int

    @property
    def name(self) -> str:
        return f"replay-{self.start}-{self.stop}.zst"


@dataclass
class EpisodeStats:
    """The score and length so far of each env's episode."""

    scores: list[float]
    lengths: list[int]

    def add(self, step: Step) -> list[tuple[float, int]]:
        """Returns the episodes that the step finished."""
        for env, score in enumerate(step.score):
            self.scores[env] += score
            self.lengths[env] += 1
        return [self.finish(env) for env, last in enumerate(step.last.tolist()) if last]

    def finish(self, env: int) -> tuple[float, int]:
        result = self.scores[env], self.lengths[env]
        self.scores[env], self.lengths[env] = 0.0, 0
        return result


class Progress(BaseModel):
    """What the run around the loop has done."""

    tally: EpisodeStats
    step: int = 0
    episodes: int = 0
    seconds: float = 0.0
    recent_scores: list[float] = []
    done_at: dict[str, int] = {}  # the step or episode at which each chore was last done
    last_row: dict[str, float] = {}  # counts at the last row of progress.csv
    log_sizes: dict[str, int] = {}
    blocks: list[Block] = []


def save(
    folder: Path, blueprint: Blueprint, progress: Progress, learner: Learner, envs: Envs
) -> Weights:
    """Returns the weights that it saved."""
    weights, replay, history = learner.engine.weights(), learner.replay, envs.state_dict()
    tensors = {
        **weights.online.state_dict(prefix="online."),
        **weights.target.state_dict(prefix="target."),
        "moments": weights.moments,
        "newest": torch.from_numpy(replay.newest),
        "priorities": torch.from_numpy(replay.tree),
        **{
            f"actions.{env}": torch.from_numpy(past.pop("actions"))
            for env, past in enumerate(history)
        },
    }
    learned = (*weights.online.trainable(), weights.moments)  # a user's constants may be infinite
    if not all(np.isfinite(tensor.detach().numpy()).all() for tensor in learned):
        raise UserError("The weights are no longer finite. Lower learning_rate.")
    store = (folder / STATE).parent
    progress.blocks = _save_replay(store, replay, progress.blocks)
    header = {
        "blueprint": blueprint.model_dump(mode="json"),
        "progress": progress.model_dump(mode="json"),
        "learner": {name: getattr(learner, name) for name in LEARNER_COUNTS},
        "envs": history,
    }
    archive.write(folder / STATE, "checkpoint", header, tensors)
    listed = {block.name for block in progress.blocks}
    for file in store.glob("replay-*"):
        if file.name not in listed:
            file.unlink()
    return weights


def _save_replay(store: Path, replay: Replay, saved: list[Block]) -> list[Block]:
    oldest = max(replay.count - replay.capacity, 0)
    size = max(min(BLOCK_BYTES // (replay.frames.shape[1] + 64), replay.capacity // 8), 1)
    by_stop = {block.stop: block for block in saved}
    blocks, start = [], oldest
    while start < replay.count:
        # Blocks end at fixed slots, so each is one slice of memory, compressed where it lies.
        slot = start % replay.capacity
        stop = min(start + min(size - slot % size, replay.capacity - slot), replay.count)
        if (block := by_stop.get(stop)) is None:
            arrays = [array for array in replay.entries(start, stop) if array.size]
            packed = b"".join(zstd.compress(array.data, level=1) for array in arrays)
            block = Block(start=start, stop=stop, checksum=zlib.crc32(packed))
            write_whole(store / block.name, packed)
        blocks.append(block)
        start = stop
    return blocks


def unpack_block(packed: bytes, count: int, replay: Replay) -> list[np.ndarray]:
    reader = io.BytesIO(zstd.decompress(packed))
    return [
        np.frombuffer(reader.read(count * one.nbytes), one.dtype).reshape(count, *one.shape[1:])
        for one in replay.entries(0, 1)
    ]


@dataclass
class Checkpoint:
    path: Path
    blueprint: Blueprint
    progress: Progress
    _header: dict[str, Any]
    _tensors: dict[str, torch.Tensor]

    @classmethod
    def read(cls, folder: Path) -> Checkpoint:
        header, tensors = archive.read(folder / STATE, "checkpoint")
        with archive.refusing(folder / STATE, "checkpoint"):
            blueprint = Blueprint.model_validate(header["blueprint"])
            progress = Progress.model_validate(header["progress"])
        return cls(folder / STATE, blueprint, progress, header, tensors)

    def weights(self, own: OwnNetwork | None) -> Weights:
        weights = Weights.starting_from(self.blueprint.network(own))
        for prefix, network in (("online.", weights.online), ("target.", weights.target)):
            named = {
                k.removeprefix(prefix): v for k, v in self._tensors.items() if k.startswith(prefix)
            }
            archive.fill(network, named, self.path)
        with archive.refusing(self.path, "checkpoint"):
            weights.moments.copy_(self._tensors["moments"])
        return weights

    def restore(self, learner: Learner, envs: Envs) -> list[int]:
        """Returns the envs that could not be replayed, and have started a new episode."""
        replay = learner.replay
        with archive.refusing(self.path, "checkpoint"):
            replay.count = self.progress.blocks[-1].stop
            replay.newest[:] = self._tensors["newest"].numpy()
        for block in self.progress.blocks:
            with archive.refusing(file := self.path.with_name(block.name), "block of replay"):
                if zlib.crc32(packed := file.read_bytes()) != block.checksum:
                    raise ValueError("its checksum is wrong")
                replay.restore(block.start, unpack_block(packed, block.stop - block.start, replay))
        with archive.refusing(self.path, "checkpoint"):
            replay.rounds = self.progress.step // learner.settings.num_envs
            replay.tree[:] = self._tensors["priorities"].numpy()
            for name in LEARNER_COUNTS:
                setattr(learner, name, self._header["learner"][name])
            history = [
                {**past, "actions": self._tensors[f"actions.{env}"].numpy()}
                for env, past in enumerate(self._header["envs"])
            ]
        if diverged := envs.load_state_dict(history):
            replay.begin(np.array(diverged), envs.observations, envs.action_mask)
            for env in diverged:
                self.progress.tally.finish(env)
        return diverged
