"""Finding run folders, and reading from each the little that a report needs."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ddqn.errors import UserError
from ddqn.pages.curves import span_means
from ddqn.settings import flattened
from ddqn.storage import layout, metadata
from ddqn.storage.diagnosis import Diagnosis
from ddqn.storage.identity import without_folders
from ddqn.storage.tables import Table, read_table

CURVE_POINTS = 50
SEED = r"seed_(\d+)"  # a run's folder in a study
AUDIT_COLUMNS = ("score_mean", "value_estimate", "value_realised", "value_bias")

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
    provenance: dict[str, str] = field(default_factory=dict)
    is_function: bool = False  # its env
    varied: list[str] = field(default_factory=list)  # by its study
    preset: str | None = None  # if its study varies that
    step: int | None = None
    seconds: float | None = None
    best_step: int | None = None
    # The best model on fresh episodes, and the last row of evaluations.csv: measured keys only.
    final: dict[str, float] = field(default_factory=dict)
    last: dict[str, float] = field(default_factory=dict)
    final_scores: list[float] = field(default_factory=list)  # of each of those fresh episodes
    diagnosis: Diagnosis | None = None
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
    for study, manifest in _manifests(folders.values()).items():
        _take_from_study(study, manifest, runs)
    if all(run.status == "unreadable" for run in runs):
        raise UserError(f"Cannot read the run in {runs[0].folder}: {runs[0].note}")
    return runs


class Planned(NamedTuple):
    runs: int
    is_exact: bool

    def __str__(self) -> str:
        return f"{'' if self.is_exact else 'at least '}{self.runs:,} run{'s' * (self.runs != 1)}"


def planned_runs(paths: Sequence[Path], runs: Sequence[RunLog]) -> Planned:
    """These runs, and those that studies have yet to begin in or under `paths`."""
    roots, planned, is_exact = [path.resolve() for path in paths], set(), True
    for study, manifest in _manifests(run.folder for run in runs).items():
        # Format 1 does not say, but a seed that has begun anywhere was meant for every variant.
        is_exact &= all(entry.seeds for entry in manifest.entries)
        begun = (study / layout.RUNS).glob(layout.study_run("*", "*", "*"))
        seeds = {int(found[1]) for run in begun if (found := re.fullmatch(SEED, run.name))}
        planned |= {
            (study / layout.RUNS / entry.run(seed)).resolve()
            for entry in manifest.entries
            for seed in entry.seeds or seeds
        }
    missing = planned - {run.folder.resolve() for run in runs}
    not_begun = sum(any(map(folder.is_relative_to, roots)) for folder in missing)
    return Planned(len(runs) + not_begun, is_exact)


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
        if layout.RUN in files or layout.ERROR in files:
            found.append(folder)
        if layout.RUN in files:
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
        return [(folder, printable(without_folders(folder.as_posix()))) for folder in folders]
    return [(folder, printable(folder.relative_to(root).as_posix())) for folder in folders]


def _manifests(folders: Iterable[Path]) -> dict[Path, metadata.Manifest]:
    """The studies that these runs lie in."""
    studies = {folder.parents[3] for folder in folders if folder.match(f"{layout.RUNS}/*/*/*")}
    return {study: found for study in studies if (found := metadata.read_manifest(study))}


def _take_from_study(study: Path, manifest: metadata.Manifest, runs: Sequence[RunLog]) -> None:
    """The study has vouched for its runs' code, also for those from before that was recorded."""
    entries = {(study / layout.RUNS / entry.run(0)).parent: entry for entry in manifest.entries}
    for run in runs:
        if entry := entries.get(run.folder.parent):
            run.varied, vouched = [*entry.variant], entry.provenance or {}
            run.preset = entry.variant.get("preset")
            # A worker sees the env's module as its earlier runs have left it.
            run.provenance = (run.provenance or vouched) | {
                kind: value for kind, value in vouched.items() if kind == "env"
            }


def _read_run(folder: Path, name: str) -> RunLog:
    run = RunLog(folder, name, "unfinished")
    if (folder / layout.RUN).exists():
        try:
            _read_logs(run)
        except (OSError, UserError) as error:
            run = RunLog(folder, name, "unreadable", str(error))
    elif seed := re.fullmatch(SEED, folder.name):
        # It failed before it wrote anything, so only its place in the study tells what it was.
        run.env, run.variant = printable(folder.parent.parent.name), printable(folder.parent.name)
        run.settings = {"seed": int(seed[1])}
    # A run that was resumed by hand and finished may still hold its old error.
    if run.status not in ("finished", "failed") and (error_file := folder / layout.ERROR).is_file():
        run.status, run.note = "failed", error_file.read_text("utf-8", "replace").strip()
    run.note = without_folders(run.note.replace(f"{folder}{os.sep}", ""))
    return run


def _read_logs(run: RunLog) -> None:
    facts, settings = metadata.read_run(run.folder), metadata.read_config(run.folder)
    run.env, run.game, run.is_function = printable(facts.env), facts.game, facts.env_is_function
    run.settings, run.provenance = flattened(settings.model_dump(mode="json")), facts.provenance

    episodes = read_table(run.folder / layout.EPISODES, ["score"])
    progress = read_table(run.folder / layout.PROGRESS)
    run.evaluations = read_table(run.folder / layout.EVALUATIONS, AUDIT_COLUMNS)
    logged = [_last_row(table) for table in (episodes, progress, run.evaluations)]
    run.step = int(max(row.get("step", 0) for row in logged))
    run.seconds, run.last = logged[1].get("seconds"), logged[2]

    result = metadata.read_result(run.folder)
    # One that falls short of the steps for no reason is from before the run was extended.
    if result and (result.step >= settings.steps or result.stop_reason != "steps"):
        evaluated_at = run.last.get("step", result.step)
        if evaluated_at > result.step or (
            evaluated_at < result.step and result.stop_reason == "steps"
        ):
            raise UserError(
                f"{layout.EVALUATIONS} ends at step {evaluated_at:,.0f}, and the run at "
                f"{result.step:,}. Undo the edit that added or removed rows."
            )
        run.status, run.step, run.seconds = "finished", result.step, result.seconds
        run.best_step, run.diagnosis = result.best_step, result.diagnosis
        if final := result.evaluation:
            run.final, run.final_scores = _measured(final.model_dump()), final.scores
    elif facts.failure:
        run.status, run.step = "failed", facts.failure.step
        run.note = f"Stopped at step {run.step:,}. {facts.failure.cause}"
    else:
        run.note = f"At step {run.step:,} of {settings.steps:,}"
    run.training = _training_curve(episodes, run.step)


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
    ends, means = span_means(episodes["step"], episodes["score"], CURVE_POINTS, last_step)
    if not len(ends):
        return {"step": np.empty(0), "score": np.empty(0)}
    every_end = np.linspace(0, last_step, CURVE_POINTS + 1)[1:]
    since_first = every_end[every_end >= ends[0]]
    return {"step": since_first, "score": np.interp(since_first, ends, means)}
