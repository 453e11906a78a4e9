"""A checked study from start to end: run what is missing, and report."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from ddqn.display import ProgressReporter
from ddqn.errors import Interrupted
from ddqn.launch import local
from ddqn.launch.dispatch import Dispatcher, Pool
from ddqn.launch.jobs import Job
from ddqn.studies import manifest
from ddqn.studies.design import Group
from ddqn.studies.forecast import Forecast, forecast
from ddqn.studies.progress import Overview

OpenPool = Callable[[Sequence[Group]], AbstractContextManager[Pool]]


@dataclass(frozen=True)
class Study:
    """A study that has ended. It can stand wherever its folder's path can."""

    folder: Path
    runs: list[Path]  # the finished ones
    failed: dict[Path, str]  # with the cause
    verdicts: list[str]
    report: Path
    summary: Path

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        failures = [f"{folder} failed: {cause}" for folder, cause in self.failed.items()]
        count = f"{len(self.runs)} of {len(self.runs) + len(self.failed)} runs finished."
        again = " The same study again retries the others." * bool(failures)
        return "\n".join([*self.verdicts, *failures, f"{count}{again} Wrote {self.report}"])


def preview(
    groups: Sequence[Group],
    seeds: int,
    folder: Path | None,
    workers: int | None,
    reporter: ProgressReporter,
) -> Forecast:
    known = manifest.Manifest.read(folder) if folder else manifest.Manifest(entries=[])
    planned = known.jobs(folder or Path(), groups, seeds)
    finished = {job for job in planned if folder and job.is_finished}
    return forecast(planned, finished, workers or local.worker_count(groups), reporter)


def run(
    groups: Sequence[Group],
    seeds: int,
    folder: Path,
    open_pool: OpenPool,
    reporter: ProgressReporter,
) -> Study:
    with manifest.claimed(folder, groups, seeds) as jobs:
        return _reported(folder, jobs, _run_missing(jobs, folder, open_pool, reporter))


def _run_missing(
    jobs: Mapping[Job, Group], folder: Path, open_pool: OpenPool, reporter: ProgressReporter
) -> dict[Job, str]:
    """Returns the jobs that failed."""
    missing = [job for job in jobs if not job.is_finished]
    if not missing:
        return {}
    groups = list({id(jobs[job]): jobs[job] for job in missing}.values())
    with open_pool(groups) as pool:
        reporter.say(
            f"{len(missing)} of {len(jobs)} runs to do, up to {min(pool.size, len(missing))} at a "
            f"time{pool.where}, into {folder}"
        )
        dispatcher = Dispatcher(missing, pool, Overview(list(jobs), reporter))
        try:
            # Matplotlib and SciPy take a second to load, which a core left idle can spare.
            dispatcher.run(when_idle=lambda: import_module("ddqn.pages.report"))
        except Interrupted as stop:
            finished = sum(job.is_finished for job in jobs)
            raise Interrupted(
                f"Stopped with {finished} of {len(jobs)} runs finished, and those under way saved. "
                "The same study again goes on from there.",
                stop.signal,
            ) from None
    return dispatcher.failed


def _reported(folder: Path, jobs: Iterable[Job], failed: Mapping[Job, str]) -> Study:
    from ddqn.pages.report import write_report

    report = write_report([folder])
    runs = [folder / "runs" / job.name for job in jobs if job not in failed]
    causes = {folder / "runs" / job.name: failed[job] for job in jobs if job in failed}
    return Study(folder, runs, causes, report.verdicts, report.path, report.summary)
