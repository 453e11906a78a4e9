"""A batch of Gymnasium envs, spread over workers."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import chain, pairwise
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from ddqn.envs.gym import history_of
from ddqn.envs.interface import EnvError, Step, WorkerError
from ddqn.envs.parallel.pool import Ticket, Worker, Workers
from ddqn.errors import UserError
from ddqn.spaces import Spaces

if TYPE_CHECKING:  # an env worker does without pydantic
    from ddqn.settings import Settings


class WorkerEnvs:
    """Each env's history is kept here, and changes only when every worker has answered. So after
    any failure, `state_dict` is that of the last whole step."""

    releases_gil = False

    def __init__(
        self,
        pool: Workers,
        workers: Sequence[Worker],
        settings: Settings,
        seeds: list[int],
        play_on: bool,
        saved: Spaces | None,
    ) -> None:
        self._pool, self._workers, self._key = pool, workers[: len(seeds)], next(pool.keys)
        ends = [len(seeds) * n // len(self._workers) for n in range(len(self._workers) + 1)]
        self._shares = [slice(*pair) for pair in pairwise(ends)]
        self._actions, self._play_on = [array("h") for _ in seeds], play_on
        self._under_way: tuple[np.ndarray, list[Ticket]] | None = None
        plain = SimpleNamespace(**settings.model_dump())  # a worker need not import pydantic
        tickets = [
            worker.ask("open", self._key, plain, seeds[share], play_on, saved)
            for worker, share in zip(self._workers, self._shares, strict=True)
        ]
        facts = self._gather(tickets)[0]
        self.spaces, self.action_names, self.has_time_limit, self.steps_a_second = facts

    def start_step(self, actions: np.ndarray) -> Callable[[], Step]:
        # After Ctrl-C, the same step may still be under way.
        self._under_way = self._under_way or (actions, self._ask("step", actions.tolist()))
        return self._finish_step

    def step(self, actions: np.ndarray) -> Step:
        return self.start_step(actions)()

    def restart(self, env: int, seed: int | None = None) -> None:
        (share,) = self._shares  # only a lone env is restarted from outside
        self._gather([self._workers[0].ask("restart", self._key, env - share.start, seed)])
        self._actions[env] = array("h")

    def state_dict(self) -> list[dict[str, Any]]:
        return history_of(self._marks, self._actions)

    def load_state_dict(
        self, history: list[dict[str, Any]], played: Callable[[int], None] = lambda steps: None
    ) -> list[int]:
        answers = self._gather(self._ask("replay", history), played)
        self._actions = [
            array("h", past["actions"][:length].tolist())
            for past, (_, length, _) in zip(history, self._marks, strict=True)
        ]
        pairs = zip(self._shares, answers, strict=True)
        return [share.start + env for share, diverged in pairs for env in diverged]

    def render_frames(self) -> Iterator[np.ndarray]:
        raise UserError("An env is drawn in the run's own process, not in a worker.")

    def lent(self) -> AbstractContextManager[list[int]]:
        return nullcontext([])

    def close(self) -> None:
        """A worker that is busy is not waited for."""
        tickets = [worker.ask("close", self._key) for worker in self._workers]
        with suppress(UserError, KeyboardInterrupt):
            self._pool.gather([(one, n) for one, n in tickets if one.answered == n - 1])

    def _finish_step(self) -> Step:
        assert self._under_way is not None
        actions, tickets = self._under_way
        try:
            shares = self._gather(tickets)
        except EnvError as error:
            self._under_way = None
            if self._play_on:  # past a time limit, it may be no fault
                raise
            raise WorkerError(str(error)) from None
        self._under_way = None
        for past, action, mark in zip(self._actions, actions.tolist(), self._marks, strict=True):
            past.append(action)
            del past[mark[1] :]
        reward, terminal, last, reached, action_mask, scores, infos = zip(*shares, strict=True)
        return Step(
            actions,
            _joined(reward, np.float32),
            _joined(terminal, bool),
            _joined(last, bool),
            _joined(reached, np.uint8).reshape(len(actions), -1),
            self._masks(action_mask),
            [*chain(*scores)],
            [*chain(*infos)],
        )

    def _ask(self, method: str, each: Sequence[Any]) -> list[Ticket]:
        pairs = zip(self._workers, self._shares, strict=True)
        return [worker.ask(method, self._key, each[share]) for worker, share in pairs]

    def _gather(self, tickets: list[Ticket], *played: Callable[[int], None]) -> Any:
        results, views = zip(*self._pool.gather(tickets, *played), strict=True)
        observations, action_masks, overtimes, marks = zip(*views, strict=True)
        self.observations = _joined(observations, np.uint8).reshape(len(self._actions), -1)
        self.action_mask = self._masks(action_masks)
        self.overtime, self._marks = overtimes[0], [*chain(*marks)]
        return results

    def _masks(self, shares: Sequence[Any]) -> np.ndarray | None:
        if not any(shares):
            return None
        if not all(shares):
            raise WorkerError("The env must give action masks in all of its copies, or in none.")
        return _joined(shares, bool).reshape(len(self._actions), -1)


def _joined(shares: Sequence[bytes], dtype: type) -> np.ndarray:
    return np.frombuffer(bytearray().join(shares), dtype)
