"""A worker's own process, which does one job after another."""

import _thread
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from queue import SimpleQueue
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle
import filelock

from ddqn.launch.jobs import Job, Outcome, run_job

SECONDS_TO_SAVE = 60  # then a worker that was told to stop, or has lost its study, just ends


class News(NamedTuple):
    step: int | None = None
    outcome: Outcome | None = None


class _Reporter:
    """A run's reporter, which passes its step on to the study."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def send(self, news: News) -> None:
        with suppress(OSError):  # the study is gone, and the run still has a checkpoint to save
            self._pipe.send(news)

    def show(self, status: Any) -> None:
        self.send(News(step=status.step))

    def say(self, message: str) -> None: ...

    def close(self) -> None: ...


def serve(pipe: Connection, compile_lock: Path, start_method: str | None) -> None:
    _ignore_signals()
    _let_envs_start_processes(start_method)
    jobs: SimpleQueue[Job | None] = SimpleQueue()
    threading.Thread(target=_take_orders, args=(pipe, jobs), daemon=True).start()
    _import_libraries()
    _compile_in_turn(compile_lock)
    reporter = _Reporter(pipe)
    while job := jobs.get():
        outcome = run_job(job, reporter)
        sys.stdout.flush()  # what the env printed; this process ends by a kill
        reporter.send(News(outcome=outcome))


def _ignore_signals() -> None:
    """A run listens for itself while it can save. A process that an env forks ends as usual."""
    worker = os.getpid()

    def hear(number: int, frame: Any) -> None:
        if os.getpid() != worker:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, hear)


def _let_envs_start_processes(start_method: str | None) -> None:
    """As in the user's own process. Loky makes itself the default, but starts only its own kind."""
    multiprocessing.set_start_method(start_method, force=True)

    def by_value(thing: Any) -> Any:  # the user's script is not here for a child to import
        if isinstance(thing, type | FunctionType) and thing.__module__ == "__main__":
            return cloudpickle.loads, (cloudpickle.dumps(thing),)
        return NotImplemented

    ForkingPickler.reducer_override = staticmethod(by_value)  # type: ignore[assignment]


def _take_orders(pipe: Connection, jobs: SimpleQueue[Job | None]) -> None:
    with suppress(EOFError, OSError):  # the pipe closes however the study's process ends
        while job := pipe.recv():
            jobs.put(job)
    jobs.put(None)
    deadline = time.monotonic() + SECONDS_TO_SAVE
    while time.monotonic() < deadline:  # again and again: a run that is starting does not hear
        _thread.interrupt_main(signal.SIGTERM)
        time.sleep(0.1)
    os._exit(1)


def _import_libraries() -> None:
    """A quarter of their start-up would go to searching their objects for garbage."""
    gc.disable()
    for library in ("torch", "numba", "gymnasium"):
        import_module(library)
    gc.freeze()
    gc.enable()


def _compile_in_turn(path: Path) -> None:
    """Extend Numba's lock over all workers: the first compiles, and the rest find it cached."""
    from numba.core import event

    lock = filelock.FileLock(path)

    class Turn(event.Listener):
        def on_start(self, _: Any) -> None:
            lock.acquire(poll_interval=0.005)

        def on_end(self, _: Any) -> None:
            lock.release()

    event.register("numba:compiler_lock", Turn())
