"""`ddqn.study` and `ddqn.tune`. They import no PyTorch until a worker has started to do so too."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from ddqn.display import ProgressReporter, reporter_for
from ddqn.envs.names import EnvFunction, resolve
from ddqn.errors import UserError, missing_extra
from ddqn.launch import connection
from ddqn.launch.worker import LocalWorker
from ddqn.storage import layout
from ddqn.studies import grid, ranges
from ddqn.studies.sources import Envs, sources

if TYPE_CHECKING:
    from ddqn.agent.custom_network import OwnNetwork
    from ddqn.launch.launcher import Launcher
    from ddqn.studies.conduct import Study
    from ddqn.studies.forecast import Forecast
    from ddqn.studies.search import Search

MOST_WORKERS = 1024


@overload
def study(envs: Envs, *, dry_run: Literal[True], **options: Any) -> Forecast: ...
@overload
def study(envs: Envs, **options: Any) -> Study: ...
def study(
    envs: Envs,
    *,
    out: str | os.PathLike | None = None,
    seeds: int = 10,
    vary: Mapping[str, Iterable[Any]] | None = None,
    preset: str | None = None,
    config: str | os.PathLike | None = None,
    network: OwnNetwork | None = None,
    objective: object = None,
    workers: int | None = None,
    ray: str | None = None,
    dry_run: bool = False,
    progress: bool | ProgressReporter = True,
    **changes: Any,
) -> Study | Forecast:
    """Train every variant on every env with many seeds, and write the report into `out`.

    `vary` maps settings to their values; without it, DQN meets Double DQN. Any other setting can
    be a keyword. Called again, it does what is missing, with the settings that it began with.
    A failed run raises nothing: see `failed`.
    """
    variants, found = grid.variants(vary, preset, config, changes), sources(envs)
    seeds = grid.seed_count(seeds, len(found) * len(variants))
    with _launcher("study", out, workers, ray, progress, dry_run) as launcher:
        from ddqn.studies import conduct, design, manifest

        folder, reporter = launcher.folder, launcher.reporter
        known = manifest.read(folder if out else None)
        if not vary and known.entries and known.entries[0].variant.keys() != {"algorithm"}:
            axes = {
                name: [*{repr(e.variant[name]): e.variant[name] for e in known.entries}.values()]
                for name in known.entries[0].variant
            }
            variants = grid.variants(axes, preset, config, changes)
        runs_here = not (launcher.ray or dry_run)
        groups = design.groups(found, variants, known.entries, network, objective, runs_here)
        if preset and not all(group.preset for group in groups):
            reporter.say(f"The settings in {folder / layout.STUDY} hold, and not the preset's.")
        if dry_run:
            return conduct.preview(known, groups, seeds, folder if out else None, workers, reporter)
        return conduct.run(known, groups, seeds, launcher)


def tune(
    env: str | EnvFunction,
    *,
    trials: int | None = None,
    out: str | os.PathLike | None = None,
    search: Mapping[str, Any] | None = None,
    preset: str | None = None,
    config: str | os.PathLike | None = None,
    network: OwnNetwork | None = None,
    objective: object = None,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool | ProgressReporter = True,
    **changes: Any,
) -> Search:
    """Search for better settings, confirm the leaders on fresh seeds, and write into `out`.

    `search` maps settings to a (low, high) pair or a list of choices. Any other keyword is a
    starting setting. Called again, it goes on, or adds trials.
    """
    count, space = ranges.trial_count(trials), ranges.space(search) if search else None
    start, source = grid.variant({}, preset, grid.given(preset, config, changes)), resolve(env)
    with _launcher("search", out, workers, ray, progress) as launcher:
        from ddqn.studies.search import run

        return run(source, start, space, count, network, objective, launcher)


@contextmanager
def _launcher(
    kind: str,
    out: str | os.PathLike | None,
    workers: int | None,
    ray: str | None,
    progress: bool | ProgressReporter,
    dry_run: bool = False,
) -> Iterator[Launcher]:
    ray = None if ray == "local" else ray
    _check_options(kind, out, workers, ray, dry_run)
    folder = Path(out or "").expanduser()
    with ExitStack() as stack:
        runs_here, compile_lock = not (ray or dry_run), folder.absolute() / layout.COMPILE_LOCK
        started = [stack.enter_context(closing(LocalWorker(compile_lock, {})))] if runs_here else []
        from ddqn.launch.launcher import Launcher

        reporter = stack.enter_context(closing(reporter_for(progress)))
        yield Launcher(kind, folder, workers, ray, started, reporter)


def _check_options(kind: str, out: Any, workers: Any, ray: Any, dry_run: bool) -> None:
    if not out and not dry_run:
        raise UserError(f"A {kind} needs a folder. Give out, such as runs/{kind}.")
    if workers is not None and not (isinstance(workers, int) and 1 <= workers <= MOST_WORKERS):
        raise UserError(f"workers must be from 1 to {MOST_WORKERS:,}; got {workers!r}.")
    if ray is not None and not (isinstance(ray, str) and ray):
        raise UserError(f"ray must be local, or a cluster's address as HOST:PORT; got {ray!r}.")
    if ray and not dry_run:
        if not find_spec("ray"):
            raise missing_extra(f"A {kind} on Ray", "ray")
        connection.check_answers(ray)
