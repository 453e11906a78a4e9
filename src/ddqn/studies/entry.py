"""`ddqn.study`. It imports no PyTorch until its first worker has started to import it too."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from ddqn.display import ProgressReporter, reporter_for
from ddqn.errors import UserError, missing_extra
from ddqn.launch import connection
from ddqn.launch.worker import LocalWorker
from ddqn.storage import layout
from ddqn.studies import grid
from ddqn.studies.sources import Envs, sources

if TYPE_CHECKING:
    from ddqn.agent.networks import OwnNetwork
    from ddqn.studies.conduct import Study
    from ddqn.studies.forecast import Forecast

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
    ray = None if ray == "local" else ray
    _check_options(out, workers, ray, dry_run)
    folder = Path(out or "").expanduser()
    with ExitStack() as stack:
        runs_here, compile_lock = not (ray or dry_run), folder.absolute() / layout.COMPILE_LOCK
        started = [stack.enter_context(closing(LocalWorker(compile_lock, {})))] if runs_here else []
        from ddqn.launch import cluster, local
        from ddqn.studies import conduct, design, manifest

        known = manifest.read(folder if out else None)
        if not vary and known.entries and known.entries[0].variant.keys() != {"algorithm"}:
            axes = {
                name: [*{repr(e.variant[name]): e.variant[name] for e in known.entries}.values()]
                for name in known.entries[0].variant
            }
            variants = grid.variants(axes, preset, config, changes)
        groups = design.groups(found, variants, known.entries, network, objective, runs_here)
        reporter = stack.enter_context(closing(reporter_for(progress)))
        if preset and not all(group.preset for group in groups):
            reporter.say(f"The settings in {folder / layout.STUDY} hold, and not the preset's.")
        if dry_run:
            return conduct.preview(known, groups, seeds, folder if out else None, workers, reporter)
        if ray:
            on_ray = partial(cluster.pool, workers=workers, address=ray, reporter=reporter)
            return conduct.run(known, groups, seeds, folder, lambda jobs: [jobs], on_ray, reporter)
        here = partial(local.pool, workers=workers, compile_lock=compile_lock, started=started)
        return conduct.run(known, groups, seeds, folder, local.batches, here, reporter)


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
