"""Checkpoints: `state.safetensors`, and the compressed blocks of replay that it lists.

The state is whatever the run's parts give as their `state_dict`. Replay's entries never change,
so a block is written once. Renaming the state file into place is the one moment at which a
checkpoint takes over; blocks that it no longer lists go after that.
"""

import io
import zlib
from compression import zstd
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from ddqn import files
from ddqn.agent.custom_network import OwnNetwork
from ddqn.agent.engine import Weights
from ddqn.agent.replay import Replay
from ddqn.errors import UserError
from ddqn.settings import Settings
from ddqn.storage import archive, layout, upgrade
from ddqn.storage.blueprint import Blueprint

STATE = Path(layout.STATE)
BLOCK_BYTES = 32 * 2**20  # before compression


class Block(BaseModel):
    start: int
    stop: int
    checksum: int

    @property
    def name(self) -> str:
        return Path(layout.replay_block(self.start, self.stop)).name


class Progress(BaseModel):
    """What the run around the loop has done."""

    step: int = 0
    episodes: int = 0
    seconds: float = 0.0
    recent_scores: list[float] = []
    reached_score: bool = False  # that of stop_at_score
    done_at: dict[str, int] = {}  # the step or episode at which each periodic task was last done
    last_row: dict[str, float] = {}  # totals at the last row of progress.csv
    log_sizes: dict[str, int] = {}
    blocks: list[Block] = []


def save(
    folder: Path, blueprint: Blueprint, progress: Progress, state: dict[str, Any], replay: Replay
) -> None:
    if not np.isfinite(state["weights"]["moments"].numpy()).all() or any(
        tensor.isnan().any()  # a user's constants may be infinite
        for tensor in state["weights"]["online"].values()
    ):
        raise UserError("The weights are no longer finite. Lower learning_rate.")
    store, tensors = folder / layout.CHECKPOINT, dict[str, torch.Tensor]()
    progress.blocks = _save_replay(store, replay, progress.blocks)
    header = {
        "blueprint": blueprint.model_dump(mode="json"),
        "progress": progress.model_dump(mode="json"),
        "state": _without_arrays(state, "state", tensors),
    }
    archive.write(folder / STATE, "checkpoint", header, tensors)
    listed = {block.name for block in progress.blocks}
    for file in folder.glob(layout.replay_block("*", "*") + "*"):
        if file.name not in listed and file.name.endswith((".zst", files.PARTIAL)):
            files.remove(file)


def _without_arrays(state: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    """For JSON. Each array or tensor moves to `tensors`, and leaves its name there."""
    if isinstance(state, np.ndarray | torch.Tensor):
        tensors[name] = torch.as_tensor(state)
        return {"$array" if isinstance(state, np.ndarray) else "$tensor": name}
    if isinstance(state, dict):
        return {key: _without_arrays(item, f"{name}/{key}", tensors) for key, item in state.items()}
    if isinstance(state, list):
        return [_without_arrays(item, f"{name}/{i}", tensors) for i, item in enumerate(state)]
    return state


def _with_arrays(stored: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match stored:
        case {"$array": name}:
            return tensors[name].numpy()
        case {"$tensor": name}:
            return tensors[name]
        case dict():
            return {key: _with_arrays(item, tensors) for key, item in stored.items()}
        case list():
            return [_with_arrays(item, tensors) for item in stored]
    return stored


def _save_replay(store: Path, replay: Replay, saved: list[Block]) -> list[Block]:
    size = max(min(BLOCK_BYTES // (replay.frames.shape[1] + 64), replay.capacity // 8), 1)
    by_stop = {block.stop: block for block in saved if (store / block.name).exists()}
    blocks, start = [], replay.oldest
    while start < replay.count:
        # Blocks end at fixed slots, so each is one slice of memory, compressed where it lies.
        slot = start % replay.capacity
        stop = min(start + min(size - slot % size, replay.capacity - slot), replay.count)
        if (block := by_stop.get(stop)) is None:
            arrays = [array for array in replay.entries(start, stop) if array.size]
            packed = b"".join(zstd.compress(array.data, level=1) for array in arrays)
            block = Block(start=start, stop=stop, checksum=zlib.crc32(packed))
            files.write_whole(store / block.name, packed)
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
    state: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Checkpoint:
        header, tensors = archive.read(folder / STATE, "checkpoint")
        with archive.refusing(folder / STATE, "checkpoint"):
            header = upgrade.checkpoint(header, list(tensors))
            blueprint = Blueprint.model_validate(header["blueprint"])
            progress = Progress.model_validate(header["progress"])
            return cls(folder / STATE, blueprint, progress, _with_arrays(header["state"], tensors))

    def blamed(self) -> AbstractContextManager[None]:
        return archive.refusing(self.path, "checkpoint")

    def is_ended_under(self, settings: Settings) -> bool:
        """Whether it has nothing left to do with these settings."""
        before = self.blueprint.settings
        same_aim = (before.steps, before.stop_at_score) == (settings.steps, settings.stop_at_score)
        return self.progress.step == settings.steps or (self.progress.reached_score and same_aim)

    def weights(self, own: OwnNetwork | None) -> Weights:
        weights = Weights.starting_from(self.blueprint.network(own))
        with self.blamed(), archive.fitting(self.path):
            weights.load_state_dict(self.state["weights"])
        return weights

    def restore_replay(self, replay: Replay) -> None:
        with self.blamed():
            replay.load_state_dict(self.state["replay"])
        for block in self.progress.blocks:
            with archive.refusing(file := self.path.with_name(block.name), "block of replay"):
                if zlib.crc32(packed := file.read_bytes()) != block.checksum:
                    raise ValueError("its checksum is wrong")
                replay.restore(block.start, unpack_block(packed, block.stop - block.start, replay))
