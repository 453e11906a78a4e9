"""A few threads that help the caller. Who runs a task never changes its result."""

import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")


class Task[T]:
    """Run by whoever reaches it first, so that waiting for a busy worker is never needed."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work: Callable[[], T] | None = work
        self._running = threading.Lock()
        self._error: BaseException | None = None

    def run(self, wait: bool) -> None:
        if not self._running.acquire(wait):
            return
        try:
            work, self._work = self._work, None
            if work is not None:
                self._result = work()
        except BaseException as error:
            self._error = error
        finally:
            self._running.release()

    def result(self) -> T:
        self.run(wait=True)
        if self._error is not None:
            raise self._error
        return self._result


class ThreadPool:
    def __init__(self, threads: int) -> None:
        """`threads` counts the caller's own."""
        self.threads = threads
        self._queue: SimpleQueue[Task | None] = SimpleQueue()
        self._deferred: Task | None = None
        self._helpers = [
            threading.Thread(target=self._serve, daemon=True) for _ in range(threads - 1)
        ]
        for helper in self._helpers:
            helper.start()

    def defer(self, work: Callable[[], T], shared: bool) -> Callable[[], T]:
        """Work that is wanted later than what `together` is given next. A helper takes it after
        one of those tasks, which leaves the others to the caller. Call what is returned for the
        result. Work that is not `shared` waits until then, and stays on the caller's thread."""
        if not shared:
            return work
        self._deferred = task = Task(work)
        return task.result

    def once(self, work: Callable[[], T]) -> Callable[[], T]:
        """Work that several tasks need: the first to call does it, and the others wait."""
        if self._helpers:
            return Task(work).result
        result = work()
        return lambda: result

    def together(self, works: Sequence[Callable[[], T]]) -> list[T]:
        if not self._helpers or len(works) == 1:
            return [work() for work in works]
        tasks = [Task(work) for work in works]
        deferred, self._deferred = self._deferred, None
        for task in filter(None, (tasks[1], deferred, *tasks[2:])):
            self._queue.put(task)
        for task in (tasks[0], *tasks[:0:-1]):  # helpers start from the other end
            task.run(wait=False)
        for task in tasks:
            task.run(wait=True)
        return [task.result() for task in tasks]

    def close(self) -> None:
        for _ in self._helpers:
            self._queue.put(None)
        for helper in self._helpers:
            helper.join()
        self._helpers, self._deferred = [], None

    def _serve(self) -> None:
        while task := self._queue.get():
            task.run(wait=False)
