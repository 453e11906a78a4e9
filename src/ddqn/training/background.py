"""Evaluations, GIFs and graphs on spare cores, while the loop goes on.

Each kind has a process, since drawing holds Python's lock, and one task at a time, so a slow kind
holds the loop up and nothing piles up. The results are those that the run's own process would get.
"""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from multiprocessing import connection
from typing import Any, NamedTuple

import cloudpickle

from ddqn import processes
from ddqn.inference.policy import Policy

POLL_SECONDS = 0.1
LEAST_THREADS = 3  # with fewer, the learner and the emulators leave no core to spare


class Task(NamedTuple):
    work: Callable[..., Any]  # it takes `check_stop`
    then: Callable[[Any], object]  # it gets the result, in the run's own process
    snapshot: dict[str, Any] | None = None  # from which a resume can make the task again


def snapshot(number: int, policy: Policy) -> dict[str, Any]:
    return {"number": number, "step": policy.step, "weights": dict(policy.network.state_dict())}


class Background:
    """A task of a kind that is not among `kinds` is done at once, in this process."""

    def __init__(self, kinds: Iterable[str], check_stop: Callable[[], None]) -> None:
        self._helpers, self._check_stop = {kind: _Helper() for kind in kinds}, check_stop
        self._under_way: dict[str, tuple[Task, Future]] = {}
        self.unfinished: dict[str, Any] = {}  # snapshots by kind, which checkpoints keep

    @property
    def cut_short(self) -> dict[str, Any]:
        """The snapshots of unfinished tasks that nothing is working on."""
        return {kind: one for kind, one in self.unfinished.items() if kind not in self._under_way}

    def start(self, kind: str, task: Task) -> None:
        self.wait(kind)
        if kind in self._helpers:
            self._under_way[kind] = task, self._helpers[kind].submit(task.work)
            self.unfinished |= {kind: task.snapshot} if task.snapshot else {}
        else:
            self._finish(kind, task, task.work(check_stop=self._check_stop))

    def poll(self) -> None:
        self.wait(*(kind for kind, (_, future) in self._under_way.items() if future.done()))

    def wait(self, *kinds: str) -> None:
        """Take in the results of these kinds' tasks."""
        for kind in filter(self._under_way.__contains__, kinds):
            while not wait([self._under_way[kind][1]], POLL_SECONDS).done:
                self._check_stop()
            task, future = self._under_way.pop(kind)
            if future.exception():  # if the task is at fault, it fails here too, and says why
                self._helpers.pop(kind).close()
                self.start(kind, task)
            else:
                self._finish(kind, task, future.result())

    def wait_for_all(self) -> None:
        self.wait(*self._under_way)

    def close(self) -> None:
        for helper in self._helpers.values():
            helper.close()

    def _finish(self, kind: str, task: Task, result: Any) -> None:
        task.then(result)
        self.unfinished.pop(kind, None)


class _Helper:
    def __init__(self) -> None:
        self._pipe, theirs = connection.Pipe()
        with theirs:
            self._process = processes.start(serve, [theirs.fileno()], {"CUDA_VISIBLE_DEVICES": ""})
        self._messenger = ThreadPoolExecutor(1)  # sending waits until the process has started

    def submit(self, work: Callable[..., Any]) -> Future:
        return self._messenger.submit(self._ask, cloudpickle.dumps(work))

    def close(self) -> None:
        with self._pipe, self._messenger, self._process:
            self._process.kill()

    def _ask(self, work: bytes) -> Any:
        self._pipe.send_bytes(work)
        return self._pipe.recv()


def serve(handle: int) -> None:
    def end_with_the_run() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=end_with_the_run, daemon=True).start()
    pipe = processes.pipe_of(handle)
    try:
        while True:
            pipe.send(pipe.recv()(check_stop=lambda: None))
    finally:
        os._exit(0)
