"""Evaluations, GIFs and graphs on spare cores, while the loop goes on.

Each kind has a process, since drawing holds Python's lock, and one task at a time, so a slow kind
holds the loop up and nothing piles up. Its results are those that the run's own process would get.
"""

import json
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import cloudpickle

from ddqn.errors import UserError

POLL_SECONDS = 0.1
LEAST_THREADS = 3  # with fewer, the learner and the emulators leave no core to spare
# Unlike multiprocessing, this does not run the user's script again.
_START = """import json, sys
sys.path[:] = json.loads(sys.argv[1])
from ddqn.training.background import serve  # ddqn's evaluations, GIFs or graphs
serve()"""


class Background:
    """A kind of task that is not among `kinds` is done at once, in this process."""

    def __init__(self, kinds: Iterable[str], check_stop: Callable[[], None]) -> None:
        self._helpers, self._check_stop = {kind: _Helper() for kind in kinds}, check_stop
        self._under_way: dict[str, tuple[Future, Callable[[Any], object]]] = {}
        # What a checkpoint keeps of each task under way, so that a resume can do it again.
        self.unfinished: dict[str, Any] = {}

    def start(
        self, kind: str, work: Callable[..., Any], then: Callable[[Any], object], kept: Any = None
    ) -> None:
        """`work` takes `check_stop`. `then` gets its result, here, during this or a later call."""
        self.wait(kind)
        if kind in self._helpers:
            self._under_way[kind] = self._helpers[kind].submit(work), then
            self.unfinished |= {kind: kept} if kept else {}
        else:
            then(work(check_stop=self._check_stop))
            self.unfinished.pop(kind, None)

    def poll(self) -> None:
        self.wait(*(kind for kind, (future, _) in self._under_way.items() if future.done()))

    def wait(self, *kinds: str) -> None:
        for kind in filter(self._under_way.__contains__, kinds):
            while not wait(self._under_way[kind][:1], POLL_SECONDS).done:
                self._check_stop()
            future, then = self._under_way.pop(kind)
            then(future.result())
            self.unfinished.pop(kind, None)

    def wait_for_all(self) -> None:
        self.wait(*self._under_way)

    def close(self) -> None:
        for helper in self._helpers.values():
            helper.close()


class _Helper:
    def __init__(self) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, json.dumps(sys.path, default=str)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
            # Out of reach of a terminal's Ctrl-C: the run ends it when it has saved.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._messenger = ThreadPoolExecutor(1)

    def submit(self, work: Callable[[], Any]) -> Future:
        return self._messenger.submit(self._ask, cloudpickle.dumps(work))

    def close(self) -> None:
        with suppress(OSError), self._process:  # a task may be half sent
            self._process.kill()
            self._messenger.shutdown()

    def _ask(self, work: bytes) -> Any:
        try:
            pickle.dump(work, self._process.stdin)
            self._process.stdin.flush()
            result = pickle.load(self._process.stdout)
        except EOFError, OSError, pickle.UnpicklingError:
            raise UserError(
                "A process for evaluations, GIFs or graphs has ended. With threads set to 2, the "
                "run does these itself."
            ) from None
        if isinstance(result, Exception):
            raise result
        return result


def serve() -> None:
    answers, tasks = os.fdopen(os.dup(1), "wb"), SimpleQueue[bytes]()
    os.dup2(2, 1)  # what a library prints must not get among the answers

    def listen() -> None:
        try:
            while True:
                tasks.put(pickle.load(sys.stdin.buffer))
        finally:  # the run is gone, perhaps killed
            os._exit(0)

    threading.Thread(target=listen).start()
    while True:
        try:
            result = pickle.loads(tasks.get())(check_stop=lambda: None)
        except Exception as error:
            result = error
        pickle.dump(result, answers)
        answers.flush()
