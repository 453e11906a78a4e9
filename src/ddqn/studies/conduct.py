"""A checked study from start to end: run what is missing, and report."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from ddqn.display import ProgressReporter
from ddqn.launch import local
from ddqn.launch.jobs import Job
from ddqn.launch.launcher import Launcher
from ddqn.storage import layout
from ddqn.storage.metadata import Manifest
from ddqn.studies import manifest
from ddqn.studies.design import Group
from ddqn.studies.forecast import Forecast, forecast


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
        count = f"{len(self.runs)} of {len(self.runs) + len(self.failed)} runs finished."
        again = " The same study again retries the others." * bool(self.failed)
        return "\n".join([*self.verdicts, f"{count}{again} Wrote {self.report}"])


def preview(
    known: Manifest,
    groups: Sequence[Group],
    seeds: int,
    folder: Path | None,
    workers: int | None,
    reporter: ProgressReporter,
) -> Forecast:
    planned = manifest.enter(known, folder or Path(), groups, seeds)
    finished = {job for job in planned if folder and job.is_finished}
    return forecast(planned, finished, workers or local.worker_count([*planned]), reporter)


def run(known: Manifest, groups: Sequence[Group], seeds: int, launcher: Launcher) -> Study:
    with manifest.claimed(known, launcher.folder, groups, seeds) as jobs:
        # Matplotlib and SciPy take a second to load, which a core left idle can spare.
        failed = launcher.run([*jobs], when_idle=lambda: import_module("ddqn.pages.report"))
        return _reported(launcher.folder, jobs, failed)


def _reported(folder: Path, jobs: Iterable[Job], failed: Mapping[Job, str]) -> Study:
    from ddqn.pages.report import write_report

    report = write_report([folder])
    runs = [folder / layout.RUNS / job.name for job in jobs if job not in failed]
    causes = {folder / layout.RUNS / job.name: failed[job] for job in jobs if job in failed}
    return Study(folder, runs, causes, report.verdicts, report.path, report.summary)
