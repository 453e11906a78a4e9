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
    workers: int | None = None,
    ray: str | None = None,
    dry_run: bool = False,
    progress: bool | ProgressReporter = True,
    **changes: Any,
) -> Study | Forecast:
    """Train every variant on every env with many seeds, and write the report into `out`.

    `vary` maps settings to their values; without it, DQN meets Double DQN. Any other setting can
    be a keyword. Called again, it does what is missing. A failed run raises nothing: see `failed`.
    """
    variants, found = grid.variants(vary, preset, config, changes), sources(envs)
    seeds = grid.seed_count(seeds, len(found) * len(variants))
    _check_options(out, workers, ray, dry_run)
    folder = Path(out or "").expanduser()
    with ExitStack() as stack:
        if not (ray or dry_run):
            first = stack.enter_context(
                closing(LocalWorker(folder.absolute() / ".compile.lock", {}))
            )
        from ddqn.launch import local
        from ddqn.studies import conduct, design

        runs_here = ray in (None, "local") and not dry_run
        groups = design.groups(found, variants, config, network, runs_here)
        reporter = stack.enter_context(closing(reporter_for(progress)))
        if dry_run:
            return conduct.preview(groups, seeds, folder if out else None, workers, reporter)
        if ray:
            from ddqn.launch import cluster

            open_pool = partial(cluster.pool, workers=workers, address=ray, reporter=reporter)
        else:
            open_pool = partial(local.pool, workers=workers, first=first)
        return conduct.run(groups, seeds, folder, open_pool, reporter)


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
