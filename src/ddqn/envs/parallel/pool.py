"""The run's end of the workers: starting them, asking them, and noticing when one is lost."""

import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from multiprocessing import connection
from typing import Any

from ddqn import processes
from ddqn.envs.interface import WorkerError
from ddqn.envs.parallel.child import ANSWER, ENDED, FAILED, PLAYED, POLL_SECONDS, supervise
from ddqn.processes import describe_exit

# A worker hangs if it is silent for this long, and for so many times the env's slowest call.
LEAST_PATIENCE, PATIENCE_FACTOR = 60, 20
SECONDS_BEFORE_STOP = 1  # that an answer may still take after Ctrl-C

type Ticket = tuple[Worker, int]


class Worker:
    """It answers in the order in which it was asked. One thread at a time may use it."""

    def __init__(self, pipe: Any) -> None:
        self.pipe, self.asked, self.answered = pipe, 0, 0
        self.answers: dict[int, tuple[int, Any]] = {}
        self.loss = ""  # why it will not answer again

    def ask(self, method: str, key: int, *arguments: Any) -> Ticket:
        if not self.loss:
            with suppress(OSError):  # waiting for the answer tells what became of it
                self.pipe.send_bytes(pickle.dumps((method, key, arguments)))
        self.asked += 1
        return self, self.asked

    def listen(self, played: Callable[[int], None]) -> None:
        try:
            kind, content = pickle.loads(self.pipe.recv_bytes())
        except EOFError, OSError, pickle.UnpicklingError:
            kind, content = ENDED, None
        if kind == PLAYED:
            played(content)
        elif kind == ENDED:
            self.loss = _ending(content)
        else:
            self.answered += 1
            self.answers[self.answered] = kind, content


class Workers:
    """Processes that hold envs of one source, until `close`."""

    in_any_order = True  # an episode does not depend on those that its env played before

    def __init__(self, size: int, slowest: float) -> None:
        """`slowest` is the longest that the env is known to take over anything, in seconds."""
        ours, theirs = zip(*(connection.Pipe() for _ in range(size)), strict=True)
        self.all, self.keys, self._slowest = [Worker(pipe) for pipe in ours], count(1), slowest
        self.check_stop: Callable[[], None] = lambda: None
        self._supervisor = processes.start(supervise, [pipe.fileno() for pipe in theirs], {})
        for pipe in theirs:
            pipe.close()

    def gather(
        self, tickets: Sequence[Ticket], played: Callable[[int], None] = lambda steps: None
    ) -> list[Any]:
        """The answers. Silence is counted in polls, since a laptop may sleep in the meantime."""
        silence, started = 0.0, time.monotonic()
        while waiting := {one.pipe: one for one, number in tickets if one.answered < number}:
            if lost := next((one for one in waiting.values() if one.loss), None):
                raise WorkerError(lost.loss)
            for pipe in (ready := connection.wait(list(waiting), POLL_SECONDS)):
                waiting[pipe].listen(played)
            if ready:
                self._slowest, silence = max(self._slowest, silence), 0
            elif (silence := silence + POLL_SECONDS) > self._patience:
                for one in waiting.values():
                    one.loss = (
                        f"The env hangs: its worker process has not answered for {silence:,.0f} s. "
                        "If it may take so long, set env_workers to 1."
                    )
            if time.monotonic() > started + SECONDS_BEFORE_STOP:
                self.check_stop()
        if self._supervisor.poll() is not None:
            raise WorkerError(_ending(self._supervisor.returncode))
        answers = [one.answers.pop(number) for one, number in tickets]
        if error := next((content for kind, content in answers if kind == FAILED), None):
            raise error
        return [content for kind, content in answers if kind == ANSWER]

    def close(self) -> None:
        for worker in self.all:
            worker.pipe.close()
        if self._supervisor.poll() is not None and sys.platform != "win32":  # it could not end them
            with suppress(OSError):
                os.killpg(self._supervisor.pid, signal.SIGKILL)
        self._supervisor.communicate(b"\n")

    @property
    def _patience(self) -> float:
        return max(LEAST_PATIENCE, PATIENCE_FACTOR * self._slowest)


def _ending(code: int | None) -> str:
    if code is None:
        return "An env's worker process ended."
    return f"An env's worker process ended with {describe_exit(code)}."
