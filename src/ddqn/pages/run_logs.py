"""Finding run folders, and reading from each the little that a report needs."""

import json
import math
import os
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ddqn.errors import UserError
from ddqn.files import FORMAT_VERSION
from ddqn.pages.tables import Table, read_table
from ddqn.settings import flattened

CURVE_POINTS = 50

Status = Literal["finished", "unfinished", "failed", "unreadable", "repeat"]


@dataclass
class RunLog:
    folder: Path
    name: str
    status: Status
    note: str = ""  # why the run does not count
    env: str = ""
    game: str | None = None
    variant: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    seconds: float | None = None
    best_step: int | None = None
    # The best model on fresh episodes, and the last row of evaluations.csv: measured keys only.
    final: dict[str, float] = field(default_factory=dict)
    last: dict[str, float] = field(default_factory=dict)
    training: Table = field(default_factory=dict)  # step and score, at most CURVE_POINTS rows
    evaluations: Table = field(default_factory=dict)


def read_runs(paths: Sequence[Path]) -> list[RunLog]:
    """Every run in or under `paths`, once each."""
    if not paths:
        raise UserError("Name at least one run or study folder to report on.")
    folders: dict[Path, Path] = {}
    for path in paths:
        if not path.is_dir():
            raise UserError(f"{path} is not a folder. Name the folder of a run or of a study.")
        found = _find_runs(Path(os.path.abspath(path)))  # noqa: PTH100 (keeps a link's name)
        if not found:
            raise UserError(f"{path} holds no run. Name a folder that train or study wrote.")
        for folder in found:
            folders.setdefault(folder.resolve(), folder)
    runs = [_read_run(folder, name) for folder, name in _name(list(folders.values()))]
    if all(run.status == "unreadable" for run in runs):
        raise UserError(f"Cannot read the run in {runs[0].folder}: {runs[0].note}")
    return runs


def printable(text: str) -> str:
    """`text` without what a terminal would obey or UTF-8 cannot hold."""
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in text)


def _find_runs(root: Path) -> list[Path]:
    found, visited = [], set()
    for name, subfolders, files in os.walk(root, followlinks=True):
        folder = Path(name)
        if folder.resolve() in visited:  # a link has led back
            subfolders.clear()
            continue
        visited.add(folder.resolve())
        subfolders.sort(key=_numeric_order)
        if "run.json" in files or "error.txt" in files:
            found.append(folder)
        if "run.json" in files:
            subfolders.clear()
    return found


def _numeric_order(name: str) -> list[str | float]:
    """A sort key that puts seed_2 before seed_10, and rate=5e-05 before rate=0.001."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def _name(folders: list[Path]) -> list[tuple[Path, str]]:
    """Paths from the common parent on, so that a shared page tells nothing of the disk above."""
    try:
        root = Path(os.path.commonpath([folder.parent for folder in folders]))
    except ValueError:  # different drives
        return [(folder, printable(folder.as_posix())) for folder in folders]
    return [(folder, printable(folder.relative_to(root).as_posix())) for folder in folders]


def _read_run(folder: Path, name: str) -> RunLog:
    run = RunLog(folder, name, "unfinished")
    if (folder / "run.json").exists():
        try:
            _read_logs(run)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, UserError) as error:
            cause = f"no {error} in its files" if isinstance(error, KeyError) else str(error)
            run = RunLog(folder, name, "unreadable", cause.replace(f"{folder}{os.sep}", ""))
    elif seed := re.fullmatch(r"seed_(\d+)", folder.name):
        # It failed before it wrote anything, so only its place in the study tells what it was.
        run.env, run.variant = printable(folder.parent.parent.name), printable(folder.parent.name)
        run.settings = {"seed": int(seed[1])}
    # A run that was resumed by hand and finished may still hold its old error.
    if run.status != "finished" and (folder / "error.txt").is_file():
        run.status = "failed"
        run.note = (folder / "error.txt").read_text(encoding="utf-8", errors="replace").strip()
    return run


def _read_logs(run: RunLog) -> None:
    identity = _parse(run.folder / "run.json")
    if identity["format"] > FORMAT_VERSION:
        raise UserError(f"run.json has format {identity['format']}. Upgrade ddqn to read it.")
    run.env, run.game = printable(identity["env"]), identity.get("game")
    run.settings = flattened(_parse(run.folder / "config.toml"))

    episodes, progress, run.evaluations = (
        read_table(run.folder / f"{log}.csv") for log in ("episodes", "progress", "evaluations")
    )
    logged = [_last_row(table) for table in (episodes, progress, run.evaluations)]
    run.step = int(max(row.get("step", 0) for row in logged))
    run.seconds, run.last = logged[1].get("seconds"), logged[2]

    planned = run.settings.get("steps", 0)
    result = _parse(path) if (path := run.folder / "result.json").exists() else None
    if result and result["step"] >= planned:  # else it is from before the run was extended
        run.status = "finished"
        run.step, run.seconds = int(result["step"]), result["seconds"]
        run.best_step, run.final = result["best_step"], _measured(result["evaluation"] or {})
    else:
        run.note = f"At step {run.step:,} of {planned:,}"
    run.training = _training_curve(episodes, run.step)


def _parse(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8")
        return tomllib.loads(text) if path.suffix == ".toml" else json.loads(text)
    except ValueError as error:
        raise UserError(f"{path.name} is damaged ({error}).") from error


def _measured(row: dict[str, Any]) -> dict[str, float]:
    return {
        key: float(value)
        for key, value in row.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }


def _last_row(table: Table) -> dict[str, float]:
    return _measured({key: column[-1] for key, column in table.items() if len(column)})


def _training_curve(episodes: Table, last_step: int) -> Table:
    """The mean score in each of equal spans of steps.

    A mean over 100 episodes would trail far behind in a run that has only a few hundred.
    """
    scored = ~np.isnan(episodes["score"] + episodes["step"])
    steps, scores = episodes["step"][scored], episodes["score"][scored]
    ends = np.linspace(0, last_step, CURVE_POINTS + 1)[1:]
    spans = np.minimum(np.searchsorted(ends, steps), CURVE_POINTS - 1)
    counts = np.bincount(spans, minlength=CURVE_POINTS)
    filled = counts > 0
    if not filled.any():
        return {"step": np.empty(0), "score": np.empty(0)}
    means = np.bincount(spans, scores, CURVE_POINTS)[filled] / counts[filled]
    ends_since_first = ends[filled.argmax() :]
    return {"step": ends_since_first, "score": np.interp(ends_since_first, ends[filled], means)}
