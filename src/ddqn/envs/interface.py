"""What training and evaluation ask of a batch of envs, whichever library is behind it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from ddqn.errors import UserError
from ddqn.spaces import Spaces


class EnvError(UserError):
    """The env raised, or returned what it must not."""


class WorkerError(UserError):
    """A worker died or hangs, or its env failed. The envs' state is that before the step."""


class Step(NamedTuple):
    """One step of every env. Each field has a row an env."""

    action: np.ndarray  # as taken, counted from 0: FIRE may have replaced the one given
    reward: np.ndarray  # what is learned from
    terminal: np.ndarray  # bootstrapping stops: an ending or a lost life, but no time limit
    last: np.ndarray  # the episode is over, and the env has started the next
    reached: np.ndarray  # the packed observation that the action led to, even if `last`
    action_mask: np.ndarray | None  # the actions allowed there
    score: Sequence[float]  # what is reported: the env's own reward, neither clipped nor normalised
    final_info: Sequence[
        dict[str, float]
    ] = ()  # the numbers in `info`, for each env that is `last`


class Envs(Protocol):
    spaces: Spaces
    observations: np.ndarray  # packed; where each env is now
    action_mask: np.ndarray | None
    action_names: list[str]
    has_time_limit: bool
    overtime: bool  # with `play_on`: the episode has met its time limit, and goes on
    steps_a_second: float | None  # when it is played for a person
    releases_gil: bool  # so stepping on another thread is safe and worthwhile

    def step(self, actions: np.ndarray) -> Step: ...

    def start_step(self, actions: np.ndarray) -> Callable[[], Step]:
        """`step` in two halves. Envs in other processes work until what is returned is called."""

    def restart(self, env: int, seed: int | None = None) -> None:
        """Give up an episode and start the next, whose seed is one higher, or else `seed`."""

    def state_dict(self) -> list[dict[str, Any]]:
        """For each env: a seed, the `actions` since, and a digest of what they led to."""

    def load_state_dict(
        self, history: list[dict[str, Any]], played: Callable[[int], None] = ...
    ) -> list[int]:
        """Play a history again, and tell `played` of each few further steps. Returns the envs
        that came out otherwise, and so restarted."""

    def render_frames(self) -> Iterator[np.ndarray]:
        """RGB frames of the one env: where it is now, then where each further step leads, to the
        end of this episode. Take each before the next step; only the last one taken may be late."""

    def lent(self) -> AbstractContextManager[list[int]]:
        """Within this block, another `open_envs` of the same source works, even where there can
        be only one such env at a time. After it, these envs are as they were, and the list holds
        those that came out otherwise, and so restarted."""

    def close(self) -> None: ...
