"""A study from start to end: check, run what is missing, and report.

Slow imports come as late as they can: the first worker starts up while this process does.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from ddqn.errors import Interrupted, UserError, missing_extra
from ddqn.runs.display import Listener, listener_for
from ddqn.studies import connection, grid, tasks
from ddqn.studies.dispatch import Dispatcher, Pool
from ddqn.studies.jobs import Job
from ddqn.studies.progress import Overview
from ddqn.studies.worker import LocalWorker

if TYPE_CHECKING:
    from ddqn.agent.networks import OwnNetwork
    from ddqn.studies.design import Group
    from ddqn.studies.forecast import Forecast

MOST_WORKERS = 1024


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

    def __str__(self) -> str:
        failures = [f"{folder} failed: {cause}" for folder, cause in self.failed.items()]
        count = f"{len(self.runs)} of {len(self.runs) + len(self.failed)} runs finished."
        again = " The same study again retries the others." * bool(failures)
        return "\n".join([*self.verdicts, *failures, f"{count}{again} Wrote {self.report}"])


@overload
def study(envs: tasks.Envs, *, dry_run: Literal[True], **options: Any) -> Forecast: ...
@overload
def study(envs: tasks.Envs, **options: Any) -> Study: ...
def study(
    envs: tasks.Envs,
    *,
    out: str | os.PathLike | None = None,
    seeds: int = 10,
    vary: Mapping[str, Iterable[Any]] | None = None,
    preset: str | None = None,
    config: str | os.PathLike | None = None,
    network: OwnNetwork | None = None,
    workers: int | None = None,
    ray: str | None = None,
    dry_run: bool = False,
    progress: bool | Listener = True,
    **changes: Any,
) -> Study | Forecast:
    """Train every variant on every env with many seeds, and write the report into `out`.

    `vary` maps settings to their values; without it, DQN meets Double DQN. Any other setting can
    be a keyword. Called again, it does what is missing. A failed run raises nothing: see `failed`.
    """
    variants = grid.variants(vary, preset, config, changes)
    sources = tasks.sources(envs)
    seeds = grid.seed_count(seeds, len(sources) * len(variants))
    _check_options(out, workers, ray, dry_run)
    folder = Path(out or "").expanduser()
    with ExitStack() as stack:
        place: str | LocalWorker | None = ray
        if not (ray or dry_run):
            place = LocalWorker(folder.absolute() / ".compile.lock", {})
            stack.callback(place.close)
        from ddqn.studies import design, forecast, ledger, local

        runs_here = ray in (None, "local") and not dry_run
        groups = design.groups(sources, variants, config, network, runs_here)
        listener = stack.enter_context(closing(listener_for(progress)))
        if dry_run or not place:
            known = ledger.Ledger.read(folder) if out else ledger.Ledger(entries=[])
            planned = known.jobs(folder, groups, seeds)
            finished = {job for job in planned if out and job.is_finished}
            count = workers or local.worker_count(groups)
            return forecast.forecast(planned, finished, count, listener)
        with ledger.claimed(folder, groups, seeds) as jobs:
            return _reported(folder, jobs, _run_missing(jobs, folder, workers, place, listener))


def _check_options(out: Any, workers: Any, ray: Any, dry_run: bool) -> None:
    if not out and not dry_run:
        raise UserError("A study needs a folder. Give out, such as runs/compare.")
    if workers is not None and not (isinstance(workers, int) and 1 <= workers <= MOST_WORKERS):
        raise UserError(f"workers must be from 1 to {MOST_WORKERS:,}; got {workers!r}.")
    if ray is not None and not (isinstance(ray, str) and ray):
        raise UserError(f"ray must be local, or a cluster's address as HOST:PORT; got {ray!r}.")
    if ray and not dry_run:
        if not find_spec("ray"):
            raise missing_extra("A study on Ray", "ray")
        connection.check_answers(ray)


def _run_missing(
    jobs: Mapping[Job, Group],
    folder: Path,
    workers: int | None,
    place: str | LocalWorker,
    listener: Listener,
) -> dict[Job, str]:
    """`place` is a Ray address, or the first local worker. Returns the jobs that failed."""
    missing = [job for job in jobs if not job.is_finished]
    if not missing:
        return {}
    groups = list({id(jobs[job]): jobs[job] for job in missing}.values())
    opening: AbstractContextManager[Pool]
    if isinstance(place, str):
        from ddqn.studies import cluster

        opening = cluster.pool(groups, workers, place, listener)
    else:
        from ddqn.studies import local

        opening = local.pool(groups, workers, place)
    with opening as pool:
        listener.say(
            f"{len(missing)} of {len(jobs)} runs to do, up to {min(pool.size, len(missing))} at a "
            f"time{' on Ray' * isinstance(place, str)}, into {folder}"
        )
        dispatcher = Dispatcher(missing, pool, Overview(list(jobs), listener))
        try:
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
