"""A worker on another machine: the same process, with a scratch folder that the study can reach."""

import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from ddqn.files import PARTIAL
from ddqn.launch.child import News
from ddqn.launch.jobs import Job
from ddqn.launch.worker import LocalWorker
from ddqn.storage import layout

# A run's files are replaced whole, or else they grow, so this tells whether one has changed.
Stamp = tuple[int, int, int]


def stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def files_in(folder: Path) -> dict[str, Path]:
    found = (path for path in folder.rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix(): path
        for path in found
        if path.name != layout.LOCK and path.suffix not in (PARTIAL, ".pyc")
    }


class Node:
    def __init__(self, study_id: str, environment: Mapping[str, str]) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="ddqn-"))
        self._run, self._snapshot = self._scratch / "run", self._scratch / "snapshot"
        self._state = self._run / layout.STATE
        self._last_state: Stamp | None = None
        (modules := self._scratch / "modules").mkdir()
        sys.path.insert(0, str(modules))  # first: the node may have an older copy
        os.chdir(modules)
        lock = Path(tempfile.gettempdir(), f"ddqn-{study_id}.lock")
        self._worker = LocalWorker(lock, environment)

    def prepare(self, modules: Mapping[str, bytes]) -> str:
        """Take the user's modules. Returns the version of ddqn here."""
        for name, content in modules.items():
            _write(self._scratch / "modules" / name, content)
        return version("ddqn")

    def clear(self) -> None:
        for folder in (self._run, self._snapshot):
            shutil.rmtree(folder, ignore_errors=True)

    def receive(self, name: str, content: bytes) -> Stamp:
        _write(self._run / name, content)
        return stamp(self._run / name)

    def start(self, job: Job) -> None:
        self._worker.start(replace(job, folder=self._run))

    def poll(self) -> tuple[News, dict[str, Stamp] | None]:
        """After a checkpoint and at the end, also lists the files that `send` then offers."""
        news = self._worker.poll()
        is_due = news.outcome or self._state_stamp() != self._last_state
        return news, self._take_snapshot() if is_due and self._run.exists() else None

    def send(self, name: str) -> bytes:
        return (self._snapshot / name).read_bytes()

    def stop(self) -> None:
        self._worker.stop()

    def close(self) -> None:
        self._worker.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _state_stamp(self) -> Stamp | None:
        return stamp(self._state) if self._state.exists() else None

    def _take_snapshot(self) -> dict[str, Stamp]:
        """Hard links keep a checkpoint whole while the run goes on and replaces it."""
        while True:
            shutil.rmtree(self._snapshot, ignore_errors=True)
            self._last_state = self._state_stamp()
            with suppress(FileNotFoundError):  # a newer checkpoint has dropped a block
                for path in layout.files_of_run(self._run):
                    name = path.relative_to(self._run)
                    (self._snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                    (self._snapshot / name).hardlink_to(path)
                if self._state_stamp() == self._last_state:
                    return {name: stamp(path) for name, path in files_in(self._snapshot).items()}


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
