"""Claiming a run's folder: never another run's, and one process at a time."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import filelock

from ddqn.errors import UserError
from ddqn.files import write_whole
from ddqn.runs.archive import FORMAT_VERSION
from ddqn.runs.blueprint import Blueprint
from ddqn.runs.checkpoint import STATE

# A new run writes its first checkpoint before any of the others.
_WRITTEN = (STATE, "config.toml", "run.json", "result.json", "models", "graphs", "recordings")
_LOGS = ("episodes.csv", "progress.csv", "evaluations.csv", "tensorboard")


def unused(env_name: str) -> Path:
    """runs/NAME, or runs/NAME-2 and so on if that is taken."""
    name = re.sub(r"[^\w.-]+", "-", env_name.rpartition(":")[2]).strip("-.") or "run"
    paths = (Path("runs", name if n == 1 else f"{name}-{n}") for n in count(1))
    return next(path for path in paths if not path.exists())


def check_free(folder: Path, blueprint: Blueprint) -> None:
    if (folder / STATE).exists():
        raise UserError(
            f"{folder} already holds a run. Choose another folder, or go on with: "
            f"{blueprint.command('resume', folder)}"
        )
    for name in (*_WRITTEN, *_LOGS):
        if (folder / name).exists():
            raise UserError(
                f"{folder} already holds {name}, which a run would overwrite, and no checkpoint "
                "to resume. Choose another folder."
            )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system lifts the lock when the process ends, however it ends."""
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another process is training in {folder}. Stop it first.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def describe(folder: Path, blueprint: Blueprint) -> None:
    facts = blueprint.model_dump(include={"env", "env_is_function", "game"})
    write_whole(folder / "run.json", json.dumps({"format": FORMAT_VERSION, **facts}) + "\n")
    write_whole(folder / "config.toml", blueprint.settings.to_toml())
