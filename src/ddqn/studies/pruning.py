"""Stopping a trial that is clearly behind. Workers import this, so it needs no Optuna."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from ddqn.storage import layout
from ddqn.storage.tables import read_table

if TYPE_CHECKING:
    from ddqn.pages.search_verdict import Trial
    from ddqn.training.events import Event

PEERS_TO_PRUNE = 3


@dataclass
class Pruner:
    """A trial's callback. It stops one whose best evaluation so far, with two standard errors to
    spare, is below what half of the earlier trials had reached by then."""

    medians: dict[int, float]  # by step
    upper_bounds: dict[int, float]  # the trial's own evaluations with that to spare, by step

    @classmethod
    def after(cls, trials: list[Trial], run: Path) -> Pruner:
        """`run` is the trial's folder, which has its first evaluations if it was cut short."""
        medians, curves = {}, [trial.curve for trial in trials if trial.curve]
        for step in {step for curve in curves for step in curve}:
            bests = [_best_by(step, curve) for curve in curves if step in curve]
            if len(bests) >= PEERS_TO_PRUNE:
                medians[step] = median(bests)
        log = read_table(run / layout.EVALUATIONS) if (run / layout.STATE).exists() else {}
        rows = [dict(zip(log, row, strict=True)) for row in zip(*log.values(), strict=True)]
        return cls(medians, {int(row["step"]): _upper_bound(row) for row in rows})

    def __call__(self, event: Event) -> None:
        if event.kind == "evaluation" and event.step < event.trainer.settings.steps:
            self.upper_bounds[event.step] = _upper_bound(event.values)
            if _best_by(event.step, self.upper_bounds) < self.medians.get(event.step, -math.inf):
                event.stop()


def _upper_bound(row: dict[str, Any]) -> float:
    return row["score_mean"] + 2 * row["score_std"] / math.sqrt(max(row["episodes"] - 1, 1))


def _best_by(step: int, curve: dict[int, float]) -> float:
    return max(score for at, score in curve.items() if at <= step)
