"""The handle that drives a worker's process."""

import multiprocessing
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import psutil
from loky.backend import get_context

from ddqn.launch.child import News, serve
from ddqn.launch.jobs import Job
from ddqn.processes import ONE_THREAD, describe_exit

POLL_SECONDS = 0.5


class WorkerLost(Exception):
    """The worker is gone. Its job fails once it has lost `tries` workers."""

    def __init__(self, cause: str, tries: int = 3) -> None:
        super().__init__(cause, tries)
        self.cause, self.tries = cause, tries


class Worker(Protocol):
    def is_ready(self) -> bool:
        """Wait a moment for the worker to have a place to run."""

    def start(self, job: Job) -> None: ...

    def poll(self) -> News:
        """Wait a moment for word of the job."""

    def stop(self) -> None:
        """Ask it to save its job and end."""

    def close(self) -> None:
        """End it now."""


class LocalWorker:
    """Each has its own process and pipe: in a pool, one crash would end every run."""

    def __init__(self, compile_lock: Path, environment: Mapping[str, str]) -> None:
        # Unlike multiprocessing, loky does not run the user's script again in the new process.
        context = get_context("loky")
        self._pipe, theirs = context.Pipe()
        arguments = theirs, compile_lock, multiprocessing.get_start_method(allow_none=True)
        self._process = context.Process(
            target=serve, args=arguments, env={**ONE_THREAD, **environment}
        )
        self._process.start()
        theirs.close()

    def is_ready(self) -> bool:
        return True

    def start(self, job: Job) -> None:
        self._send(job)

    def poll(self) -> News:
        news, wait, was_alive = News(), POLL_SECONDS, self._process.is_alive()
        try:
            while not news.outcome and self._pipe.poll(wait):
                news, wait = self._pipe.recv(), 0
            if not (was_alive or news.outcome):  # a process that its env forked holds the pipe open
                raise EOFError
        except EOFError, OSError:
            self._process.join(POLL_SECONDS)
            how = describe_exit(self._process.exitcode or 0)
            raise WorkerLost(f"Its process ended with {how}") from None
        return news

    def stop(self) -> None:
        self._send(None)

    def close(self) -> None:
        self._pipe.close()
        if self._process.is_alive():
            worker = psutil.Process(self._process.pid)
            for process in (*worker.children(recursive=True), worker):  # with what its envs began
                with suppress(psutil.Error):
                    process.kill()
        self._process.join()

    def _send(self, order: Job | None) -> None:
        with suppress(OSError):  # the next poll finds the process gone, and says how
            self._pipe.send(order)
