"""A trained agent, and its model file."""

import math
import os
import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ddqn.agent.arrays import best_action
from ddqn.agent.custom_network import OwnNetwork
from ddqn.agent.networks import Ensemble, unpack
from ddqn.engines.cpu.compiler import compile_network
from ddqn.engines.cpu.passes import Actor
from ddqn.engines.cpu.program import Program, Unsupported
from ddqn.envs import masks
from ddqn.errors import UserError
from ddqn.spaces import Part, Spaces
from ddqn.storage import archive, layout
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
        self._local, self._lock = threading.local(), threading.Lock()

    @property
    def is_compiled(self) -> bool:
        with self._lock:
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
        actions = self._choose(rows, mask)
        return actions if is_batch else actions[0] if self.spaces.dials else int(actions[0])

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """`act` as Stable-Baselines3 calls it. Unless `deterministic`, an action is random with
        the chance `epsilon_end`. An agent with a `frame_stack` may be given single frames, and
        then keeps the earlier ones in the `state` that it returns."""
        if self._is_one_frame(observation, state is not None or episode_start is not None):
            frames, is_batch = self._pack(observation, self._frame_spaces)
            rows = np.zeros((len(frames), self.spaces.row_bytes), np.uint8)
            if state is not None:
                rows[:, : -frames.shape[1]] = state[0][:, frames.shape[1] :]
                rows[np.broadcast_to(np.asarray(episode_start, bool), len(rows))] = 0
            rows[:, -frames.shape[1] :], state = frames, (rows,)
        else:
            rows, is_batch = self._pack(observation)
        actions = self._choose(
            rows, action_masks, 0 if deterministic else self.settings.epsilon_end
        )
        return actions if is_batch else actions[0, ...], state

    def packed_values(self, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.zeros((0, self.spaces.action_count), np.float32)
        if len(rows) > ROWS_AT_ONCE:
            pieces = np.array_split(rows, -(-len(rows) // ROWS_AT_ONCE))
            return np.concatenate([self.packed_values(piece) for piece in pieces])
        if self.is_compiled:
            return self._actor()(rows)
        with self._lock, torch.no_grad():  # a user's module may not suit several threads
            return self.network(unpack(self.spaces, torch.from_numpy(rows))).numpy()

    def __repr__(self) -> str:
        return f"The policy for {self.blueprint.env} from step {self.step:,}"

    def __reduce__(self) -> tuple:
        """So that it can be copied, or sent to another process, without its threads' buffers."""
        return Policy, (self.blueprint, self.network, self.step, self.score)

    def save(self, path: str | os.PathLike, **notes: Any) -> None:
        header = {"step": self.step, "score": self.score, **notes}
        header |= self.blueprint.model_dump(mode="json")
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

    @cached_property
    def _frame_spaces(self) -> Spaces:
        """Those of one frame of a stack."""
        spaces, parts = self.spaces, []
        for part, shape in zip(spaces.parts, spaces.frame_shapes, strict=True):
            size = math.prod(shape)
            parts.append(
                replace(part, shape=shape, offset=part.offset[:size], counts=part.counts[:size])
            )
        return replace(spaces, parts=tuple(parts), stack=1)

    def _is_one_frame(self, observation: Any, keeps_state: bool) -> bool:
        """Or a batch of such. A batch as long as the stack is one only for a caller with state."""
        if self.spaces.stack == 1:
            return False
        part = self.spaces.parts[0]
        try:
            shape = np.shape(_gathered(part, observation))
        except ValueError, TypeError, LookupError:
            return False  # `_pack` says what is wrong
        return len(shape) <= len(part.shape) and (shape != part.shape or keeps_state)

    def _choose(self, rows: np.ndarray, mask: Any, epsilon: float = 0) -> np.ndarray:
        action_mask, values = self._action_mask(mask, rows), self.packed_values(rows)
        if epsilon:  # from NumPy's global generator, which Stable-Baselines3's seed sets
            explores = np.random.random((len(rows), 1)) < epsilon
            values = np.where(explores, np.random.random(values.shape), values)
        return self.spaces.env_actions[best_action(values, action_mask)]

    def _pack(self, observation: Any, spaces: Spaces | None = None) -> tuple[np.ndarray, bool]:
        spaces = spaces or self.spaces
        parts, stack = spaces.parts, spaces.stack
        try:
            arrays = _arrays(spaces, observation)
            batch = arrays[0].shape[: max(arrays[0].ndim - len(parts[0].shape), 0)][:1]
            for part, array in zip(parts, arrays, strict=True):
                if array.shape != batch + part.shape:
                    raise ValueError(f"{part.name} has shape {array.shape}")
                part.check(array, or_zero=stack > 1)
            return spaces.pack(arrays if batch else [a[None] for a in arrays]), bool(batch)
        except (ValueError, TypeError, LookupError) as error:
            frames = (
                f" Give its last {stack} frames, oldest first; zeros before an episode's start."
            )
            raise UserError(
                f"This is not a raw observation, or a batch of them ({error}). The agent was "
                f"trained on: {self.spaces.outline()}.{frames * (stack > 1)}"
            ) from None

    def _action_mask(self, mask: Any, rows: np.ndarray) -> np.ndarray | None:
        if mask is None:
            return None if self.spaces.mask_part is None else self.spaces.observed_mask(rows)
        spaces = self.spaces
        is_by_dial = spaces.dials and isinstance(mask, tuple)
        is_by_dial = is_by_dial and masks.flat(mask).size == spaces.mask_sizes[-1]
        flags = masks.flat(mask) if is_by_dial else np.asarray(mask, bool)
        if flags.shape not in [s for n in spaces.mask_sizes for s in ((n,), (len(rows), n))]:
            dials = f", whose dials have {spaces.mask_sizes[-1]} values" * bool(spaces.dials)
            raise UserError(
                f"mask has shape {flags.shape}, and there are {spaces.action_count} actions{dials}."
            )
        action_mask = spaces.by_action(np.atleast_2d(flags)) & spaces.observed_mask(rows)
        if not action_mask.any(-1).all():
            raise UserError("mask allows no action.")
        return action_mask


def _arrays(spaces: Spaces, given: Any) -> list[np.ndarray]:
    """One array a part. A nested batch is a list of observations, or one that holds batches."""
    first = spaces.parts[0]
    if first.path and not isinstance(given, tuple | Mapping) and not _holds_nests(given):
        if np.shape(first.find(given)) != first.shape:  # rows could be observations, or parts
            raise ValueError("give a batch as a list of tuples, or as a tuple of arrays")
        given = tuple(given)
    return [np.asarray(_gathered(part, given)) for part in spaces.parts]


def _holds_nests(given: Any) -> bool:
    is_list = isinstance(given, list | deque) or getattr(given, "dtype", None) == np.dtype(object)
    return is_list and (isinstance(given[0], tuple | Mapping) or _holds_nests(given[0]))


def _gathered(part: Part, given: Any) -> Any:
    """The part, from one observation or from lists of them."""
    if part.path and (
        _holds_nests(given) or (isinstance(given, tuple) and type(part.path[0]) is str)
    ):
        return [_gathered(part, one) for one in given]
    return part.find(given)


def load(path: str | os.PathLike, network: OwnNetwork | None = None) -> Policy:
    """A model file, or a run's best model. `network` is needed if the run was given one."""
    if not isinstance(path, str | os.PathLike):
        raise UserError(
            f"Give a ddqn run or model file, not {type(path).__name__}. For another library's "
            "model, ddqn.audit checks a function that gives its Q-values."
        )
    file = layout.model_at(Path(path).expanduser())
    header, tensors = archive.read(file, "model")
    with archive.refusing(file, "model"):
        blueprint = Blueprint.model_validate(header)
        ensemble = blueprint.network(network)
        archive.fill(ensemble, tensors, file)
        return Policy(blueprint, ensemble, header["step"], header["score"])


def as_policy(policy: Policy | str | os.PathLike, network: OwnNetwork | None) -> Policy:
    return policy if isinstance(policy, Policy) else load(policy, network)
