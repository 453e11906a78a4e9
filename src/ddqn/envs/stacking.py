"""`frame_stack` for any envs: each observation is the last few frames, oldest first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from ddqn.envs.interface import Envs, Step


class Stacked:
    """Before an episode's start the frames are zero bytes, as they are in replay."""

    def __init__(self, envs: Envs, depth: int) -> None:
        self._envs, self._frame_bytes = envs, envs.spaces.frame_bytes
        self.spaces = envs.spaces.stacked(depth)
        self.observations = np.zeros((len(envs.observations), self.spaces.row_bytes), np.uint8)
        self._begin(slice(None))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._envs, name)

    def step(self, actions: np.ndarray) -> Step:
        return self.start_step(actions)()

    def start_step(self, actions: np.ndarray) -> Callable[[], Step]:
        return partial(self._finish_step, self._envs.start_step(actions))

    def restart(self, env: int, seed: int | None = None) -> None:
        self._envs.restart(env, seed)
        self._begin([env])

    def state_dict(self) -> list[dict[str, Any]]:
        pairs = zip(self._envs.state_dict(), self.observations, strict=True)
        return [past | {"frames": frames.copy()} for past, frames in pairs]

    def load_state_dict(self, history: list[dict[str, Any]], *played: Any) -> list[int]:
        diverged = self._envs.load_state_dict(history, *played)
        self.observations = np.stack([past["frames"] for past in history])
        self._begin(diverged)
        return diverged

    @contextmanager
    def lent(self) -> Iterator[list[int]]:
        restarted: list[int] = []
        try:
            with self._envs.lent() as restarted:
                yield restarted
        finally:
            self._begin(restarted)

    def _finish_step(self, finish: Callable[[], Step]) -> Step:
        step, older = finish(), self.observations[:, self._frame_bytes :]
        self.observations = reached = np.concatenate((older, step.reached), axis=1)
        if True in step.last.tolist():
            self._begin(step.last)
        return step._replace(reached=reached)

    def _begin(self, envs: Any) -> None:
        """In a copy: the last `Step` still holds the old array."""
        self.observations = self.observations.copy()
        self.observations[envs] = 0
        self.observations[envs, -self._frame_bytes :] = self._envs.observations[envs]
