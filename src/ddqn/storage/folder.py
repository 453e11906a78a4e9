"""Claiming a run's folder: never another run's, and one process at a time."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import filelock

from ddqn.errors import UserError
from ddqn.files import FORMAT_VERSION, PARTIAL, write_whole
from ddqn.storage.blueprint import Blueprint
from ddqn.storage.checkpoint import STATE

# A new run writes its first checkpoint before any of the others.
_WRITTEN = (STATE, "config.toml", "run.json", "result.json", "models", "graphs", "recordings")
_LOGS = ("episodes.csv", "progress.csv", "evaluations.csv", "tensorboard")


def make_new(env_name: str) -> Path:
    """Make runs/NAME, or runs/NAME-2 and so on. Runs that start together each get their own."""
    name = re.sub(r"[^\w.-]+", "-", env_name.rpartition(":")[2]).strip("-.") or "run"
    path, numbers = Path("runs", name), count(2)
    with _writing_to(path):
        path.parent.mkdir(exist_ok=True)
        while True:
            try:
                path.mkdir()
                return path
            except FileExistsError:
                path = path.with_name(f"{name}-{next(numbers)}")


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
    with _writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another process is training in {folder}. Stop it first.") from None
    try:
        yield
    finally:
        lock.release()


def describe(folder: Path, blueprint: Blueprint) -> None:
    facts = blueprint.model_dump(include={"env", "env_is_function", "game", "provenance"})
    write_whole(folder / "run.json", json.dumps({"format": FORMAT_VERSION, **facts}) + "\n")
    write_whole(folder / "config.toml", blueprint.settings.to_toml())


def note_failure(folder: Path, step: int, cause: str) -> None:
    """Keep why the run stopped, for reports, until `describe` marks its next start."""
    with suppress(OSError, ValueError):  # the cause may be a full disk, and must not be hidden
        facts = json.loads((folder / "run.json").read_bytes())
        facts["failure"] = {"step": step, "cause": cause}
        write_whole(folder / "run.json", json.dumps(facts) + "\n")


def sweep(folder: Path) -> None:
    """Remove what a killed process was writing. The user's own files may lie beside the run's."""
    for name in ("result.json", *_LOGS, "models/*", "graphs/*", "recordings/*", "tensorboard/*"):
        for file in folder.glob(name + PARTIAL):
            file.unlink()


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None
