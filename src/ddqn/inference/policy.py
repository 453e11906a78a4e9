"""A trained agent, and its model file."""

import os
import threading
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ddqn.agent.arrays import best_action
from ddqn.agent.networks import Ensemble, OwnNetwork, unpack
from ddqn.engines.cpu.compiler import compile_network
from ddqn.engines.cpu.passes import Actor
from ddqn.engines.cpu.program import Program, Unsupported
from ddqn.errors import UserError
from ddqn.spaces import Part
from ddqn.storage import archive
from ddqn.storage.blueprint import Blueprint

ROWS_AT_ONCE = 64  # so that a batch of any size takes the same working memory


class Policy:
    """Q-values and greedy actions for raw observations. It runs on the CPU, from any thread."""

    def __init__(
        self, blueprint: Blueprint, network: Ensemble, step: int, score: float | None = None
    ) -> None:
        self.blueprint, self.network = blueprint, network
        self.settings, self.spaces = blueprint.settings, blueprint.spaces
        self.step = step  # how long it had trained
        self.score = score  # in the evaluation that made it a run's best
        self._local, self._compiling = threading.local(), threading.Lock()

    @property
    def is_compiled(self) -> bool:
        with self._compiling:
            return self._compiled is not None

    def q_values(self, observation: Any) -> np.ndarray:
        """(actions,) for one observation, or (batch, actions) for a batch."""
        rows, is_batch = self._pack(observation)
        values = self.packed_values(rows)
        return values if is_batch else values[0]

    def act(self, observation: Any, mask: Any = None) -> Any:
        """The best action, as the env takes it, or an array of them for a batch. It keeps to
        `mask`, and to a mask that is part of the observation."""
        rows, is_batch = self._pack(observation)
        action_mask = self._action_mask(mask, rows)
        actions = best_action(self.packed_values(rows), action_mask)
        start = self.spaces.action_start
        return actions + start if is_batch else int(actions[0]) + start

    def packed_values(self, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.zeros((0, self.spaces.action_count), np.float32)
        if len(rows) > ROWS_AT_ONCE:
            pieces = np.array_split(rows, -(-len(rows) // ROWS_AT_ONCE))
            return np.concatenate([self.packed_values(piece) for piece in pieces])
        if self.is_compiled:
            return self._actor()(rows)
        with torch.no_grad():
            return self.network(unpack(self.spaces, torch.from_numpy(rows))).numpy()

    def __repr__(self) -> str:
        return f"The policy for {self.blueprint.env} from step {self.step:,}"

    def __reduce__(self) -> tuple:
        """So that it can be copied, or sent to another process, without its threads' buffers."""
        return Policy, (self.blueprint, self.network, self.step, self.score)

    def save(self, path: str | os.PathLike) -> None:
        header = {"step": self.step, "score": self.score, **self.blueprint.model_dump(mode="json")}
        archive.write(Path(path), "model", header, self.network.state_dict())

    @cached_property
    def _compiled(self) -> tuple[Program, np.ndarray] | None:
        try:
            return compile_network(self.spaces, self.network) if self.settings.fast else None
        except Unsupported:
            return None

    def _actor(self) -> Actor:
        if (actor := getattr(self._local, "actor", None)) is None:
            assert self._compiled is not None
            actor = self._local.actor = Actor(*self._compiled, ROWS_AT_ONCE)
        return actor

    def _pack(self, observation: Any) -> tuple[np.ndarray, bool]:
        parts = self.spaces.parts
        try:
            arrays = _arrays(parts, observation)
            batch = arrays[0].shape[: max(arrays[0].ndim - len(parts[0].shape), 0)][:1]
            for part, array in zip(parts, arrays, strict=True):
                if array.shape != batch + part.shape:
                    raise ValueError(f"{part.name} has shape {array.shape}")
                part.check(array)
            return self.spaces.pack(arrays if batch else [a[None] for a in arrays]), bool(batch)
        except (ValueError, TypeError, LookupError) as error:
            raise UserError(
                f"This is not a raw observation, or a batch of them ({error}). The agent was "
                f"trained on: {self.spaces.outline()}."
            ) from None

    def _action_mask(self, mask: Any, rows: np.ndarray) -> np.ndarray | None:
        if mask is None:
            return None if self.spaces.mask_part is None else self.spaces.observed_mask(rows)
        action_mask, actions = np.asarray(mask, bool), self.spaces.action_count
        if action_mask.shape not in ((actions,), (len(rows), actions)):
            raise UserError(f"mask has shape {action_mask.shape}, and there are {actions} actions.")
        action_mask = action_mask & self.spaces.observed_mask(rows)
        if not action_mask.any(-1).all():
            raise UserError("mask allows no action.")
        return action_mask


def _arrays(parts: tuple[Part, ...], given: Any) -> list[np.ndarray]:
    """One array a part. A nested batch is a list of observations, or one that holds batches."""
    if not parts[0].path or isinstance(given, tuple | Mapping):
        return [np.asarray(part.find(given)) for part in parts]
    if isinstance(given[0], tuple | Mapping):
        return [np.array([part.find(one) for one in given]) for part in parts]
    if np.shape(parts[0].find(given)) != parts[0].shape:  # rows could be observations, or parts
        raise ValueError("give a batch as a list of tuples, or as a tuple of arrays")
    return [np.asarray(part.find(given)) for part in parts]


def load(path: str | os.PathLike, network: OwnNetwork | None = None) -> Policy:
    """A model file, or a run's best model. `network` is needed if the run was given one."""
    file = Path(path).expanduser()
    if file.is_dir():
        best, last = file / "models" / "best.safetensors", file / "models" / "last.safetensors"
        file = best if best.exists() else last
    header, tensors = archive.read(file, "model")
    with archive.refusing(file, "model"):
        blueprint = Blueprint.model_validate(header)
        ensemble = blueprint.network(network)
        archive.fill(ensemble, tensors, file)
        return Policy(blueprint, ensemble, header["step"], header["score"])
