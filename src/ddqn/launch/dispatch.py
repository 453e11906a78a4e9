"""Handing jobs to workers until none is left. A job that loses its worker goes to another."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from typing import NamedTuple

from ddqn.files import remove, write_whole
from ddqn.launch.jobs import Job, Outcome
from ddqn.launch.progress import Overview
from ddqn.launch.worker import POLL_SECONDS, Worker, WorkerLost
from ddqn.storage import folder, layout
from ddqn.training import stopping


class Pool(NamedTuple):
    size: int
    open_worker: Callable[[int], Worker]
    where: str = ""  # for the user
    threads: int = 1  # for a job whose settings leave that open


class Dispatcher:
    """Each worker has a thread here, which feeds it and waits for it."""

    def __init__(
        self, jobs: Sequence[Job], pool: Pool, overview: Overview, prepare: Callable[[Job], Job]
    ) -> None:
        """`prepare` has the last word on a job, at the moment when a worker takes it."""
        self._prepare = prepare
        self._waiting, self._pool, self._overview = deque(jobs), pool, overview
        self._losses: Counter[Job] = Counter()
        self._stopping, self._abandoning = threading.Event(), threading.Event()
        self._request = stopping.StopRequest()
        self.failed: dict[Job, str] = {}

    def run(self, when_idle: Callable[[], object]) -> None:
        """Raises `Interrupted` after a signal, once every run has been saved.

        `when_idle` is called as each worker runs out of jobs, and so leaves a core free.
        """
        size = min(self._pool.size, len(self._waiting))
        with stopping.listening() as stop, ThreadPoolExecutor(size) as threads:
            self._request = stop
            try:
                busy = slots = {threads.submit(self._fill, slot) for slot in range(size)}
                while busy:
                    done, busy = wait(busy, POLL_SECONDS, FIRST_EXCEPTION)
                    broken = any(slot.exception() for slot in done)
                    if (stop.signal or broken) and not self._stopping.is_set():
                        self._stopping.set()
                        self._overview.say("Saving the runs. Ctrl-C again does not wait for it.")
                    self._overview.refresh()
                    if done and not self._stopping.is_set():
                        when_idle()
            finally:
                self._stopping.set()
                self._abandoning.set()
        for slot in slots:
            slot.result()
        stop.check()

    def _has_work(self) -> bool:
        return bool(self._waiting) and not (self._stopping.is_set() or self._request.signal)

    def _fill(self, slot: int) -> None:
        while self._has_work():
            with closing(self._pool.open_worker(slot)) as worker:
                # A job is taken only by a worker that has a place, or it could wait for ever.
                while self._has_work():
                    if worker.is_ready() and not self._give_job(worker):
                        break

    def _give_job(self, worker: Worker) -> bool:
        """Returns whether the worker can take another."""
        try:
            job = self._waiting.popleft()
        except IndexError:  # another thread was quicker
            return True
        self._overview.begin(job)
        if obstacle := _obstacle(job):
            self._end(job, Outcome("failed", obstacle))
            return True
        for name in (layout.ERROR, layout.TRACEBACK):
            remove(job.folder / name)
        try:
            self._end(job, self._follow(job, worker))
        except WorkerLost as lost:
            self._losses[job] += 1
            # A terminal's Ctrl-C reaches workers too, who may answer before `run` has looked.
            if self._stopping.is_set() or self._request.signal:
                self._overview.end(job, Outcome("stopped"))
            elif self._losses[job] >= lost.tries:
                self._end(job, Outcome("failed", f"{lost.cause}, in each of {lost.tries} tries."))
            else:
                again = f"{lost.cause}. It goes on from its last checkpoint."
                self._overview.end(job, Outcome("stopped", again))
                self._waiting.appendleft(job)
            return False
        return True

    def _follow(self, job: Job, worker: Worker) -> Outcome:
        worker.start(self._prepare(job).with_threads(self._pool.threads))
        asked_to_stop = False
        while not self._abandoning.is_set():
            step, outcome = worker.poll()
            if outcome and outcome.kind == "stopped":
                raise WorkerLost(outcome.message)
            if outcome:
                return outcome
            if step is not None:
                self._overview.advance(job, step)
            if self._stopping.is_set() and not asked_to_stop:
                worker.stop()
                asked_to_stop = True
        raise WorkerLost("The study did not wait")

    def _end(self, job: Job, outcome: Outcome) -> None:
        if outcome.kind == "failed":
            self.failed[job] = outcome.message
            write_whole(job.folder / layout.ERROR, outcome.message + "\n")
            if outcome.traceback:
                write_whole(job.folder / layout.TRACEBACK, outcome.traceback)
        self._overview.end(job, outcome)


def _obstacle(job: Job) -> str:
    """Why the job can neither go on nor start afresh, if so."""
    if job.can_resume or not folder.holds_work(job.folder):
        return ""
    state = "is damaged" if (job.folder / layout.RESULT).exists() else "is missing"
    return (
        f"Its {layout.RESULT} {state}, and it has no {layout.CHECKPOINT}/ to go on from. Its "
        "files are untouched. To train it afresh, move its folder out of the study."
    )
