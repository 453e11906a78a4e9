"""Claiming a run's folder: never another run's, and one process at a time.

The rule for deleting and replacing: only files that `layout` names as a run's, and only where a
newer one takes their place or `holds_work` finds that nothing is lost. No folder is ever deleted.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import filelock

from ddqn.errors import UserError
from ddqn.files import FORMAT_VERSION, PARTIAL, remove, write_whole
from ddqn.storage import layout
from ddqn.storage.blueprint import Blueprint
from ddqn.storage.checkpoint import Checkpoint


def make_new(env_name: str) -> Path:
    """Make runs/NAME, or runs/NAME-2 and so on. Runs that start together each get their own."""
    name = re.sub(r"[^\w.-]+", "-", env_name.rpartition(":")[2]).strip("-.") or "run"
    path, numbers = Path(layout.RUNS, name), count(2)
    with _writing_to(path):
        path.parent.mkdir(exist_ok=True)
        while True:
            try:
                path.mkdir()
                return path
            except FileExistsError:
                path = path.with_name(f"{name}-{next(numbers)}")


def holds_work(folder: Path) -> bool:
    """Whether anything would be lost with the run's files. Only if not may they be replaced."""
    found = layout.files_of_run(folder)
    if all(path.match(layout.replay_block("*", "*")) for path in found):  # no checkpoint lists them
        return False
    kept = (layout.RESULT, layout.BEST_MODEL, layout.episode_model("*"))
    if any(path.match(name) for path in found for name in kept):
        return True
    try:
        return Checkpoint.read(folder).progress.step > 0
    except UserError:  # without a checkpoint, nothing shows that the files are even a run's
        return True


def check_free(folder: Path, blueprint: Blueprint) -> None:
    """Refuse a folder that holds work, and clear away a run that ended before it had any."""
    if not (found := layout.files_of_run(folder)):
        return
    if not holds_work(folder):
        with locked(folder):  # or it may only have begun
            # The checkpoint last: it is what shows that the others hold nothing.
            for path in sorted(found, key=lambda path: path.match(layout.STATE)):
                remove(path)
    elif (folder / layout.STATE).exists():
        raise UserError(
            f"{folder} already holds a run. Choose another folder, or go on with: "
            f"{blueprint.command('resume', folder)}"
        )
    else:
        name = found[0].relative_to(folder).as_posix()
        raise UserError(
            f"{folder} already holds {name}, which a run would overwrite, and no checkpoint "
            "to resume. Move that folder away, or choose another."
        )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system lifts the lock when the process ends, however it ends."""
    lock = filelock.FileLock(folder / layout.LOCK, blocking=False)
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
    write_whole(folder / layout.RUN, json.dumps({"format": FORMAT_VERSION, **facts}) + "\n")
    write_whole(folder / layout.CONFIG, blueprint.settings.to_toml())


def note_failure(folder: Path, step: int, cause: str) -> None:
    """Keep why the run stopped, for reports, until `describe` marks its next start."""
    with suppress(OSError, ValueError):  # the cause may be a full disk, and must not be hidden
        facts = json.loads((folder / layout.RUN).read_bytes())
        facts["failure"] = {"step": step, "cause": cause}
        write_whole(folder / layout.RUN, json.dumps(facts) + "\n")


def sweep(folder: Path) -> None:
    """Remove what a killed process was writing. The user's own files may lie beside the run's."""
    stores = (layout.MODELS, layout.GRAPHS, layout.RECORDINGS, layout.TENSORBOARD)
    for name in (layout.RESULT, *layout.LOGS, *(f"{store}/*" for store in stores)):
        for file in folder.glob(name + PARTIAL):
            remove(file)


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None
