"""Doing the jobs that are not finished, on this machine or on a cluster."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from ddqn.display import ProgressReporter
from ddqn.errors import Interrupted
from ddqn.launch import cluster, local
from ddqn.launch.dispatch import Dispatcher, Pool
from ddqn.launch.jobs import Job
from ddqn.launch.progress import Overview
from ddqn.launch.worker import LocalWorker
from ddqn.storage import layout


@dataclass(frozen=True)
class Launcher:
    kind: str  # "study" or "search", for the user
    folder: Path
    workers: int | None
    ray: str | None
    started: list[LocalWorker]  # to be used first
    reporter: ProgressReporter

    def run(
        self,
        jobs: Sequence[Job],
        prepare: Callable[[Job], Job] = lambda job: job,
        when_idle: Callable[[], object] = lambda: None,
    ) -> dict[Job, str]:
        """Returns the jobs that failed, with the cause. See `Dispatcher` for the two functions."""
        missing = [job for job in jobs if not job.is_finished]
        failed: dict[Job, str] = {}
        overview = Overview(jobs, self.reporter)
        for batch in [missing] if self.ray and missing else local.batches(missing):
            with self._pool(batch) as pool:
                self.reporter.say(
                    f"{len(batch)} of {len(jobs)} runs to do, up to {min(pool.size, len(batch))} "
                    f"at a time{pool.where}, into {self.folder}"
                )
                dispatcher = Dispatcher(batch, pool, overview, prepare)
                try:
                    dispatcher.run(when_idle)
                except Interrupted as stop:
                    finished = sum(job.is_finished for job in jobs)
                    raise Interrupted(
                        f"Stopped with {finished} of {len(jobs)} runs finished, and those under "
                        f"way saved. The same {self.kind} again goes on from there.",
                        stop.signal,
                    ) from None
            failed |= dispatcher.failed
        return failed

    def _pool(self, jobs: Sequence[Job]) -> AbstractContextManager[Pool]:
        if self.ray:
            return cluster.pool(jobs, self.workers, self.ray, self.reporter)
        compile_lock = self.folder.absolute() / layout.COMPILE_LOCK
        return local.pool(jobs, self.workers, compile_lock, self.started)
