"""Whether a search found anything better than its start, and by how much."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

from ddqn.digits import number_text


class Trial(NamedTuple):
    number: int  # 0 is the start
    values: dict[str, Any]  # of the searched settings
    status: Literal["complete", "pruned", "failed", "running"]
    score: float | None = None  # its best model's, on fresh episodes
    step: int | None = None
    curve: dict[int, float] | None = None  # its evaluations, by step
    note: str = ""


class Candidate(NamedTuple):
    trial: Trial
    scores: list[float | None]  # a confirming run each; None if it failed

    @property
    def mean(self) -> float | None:
        """None if any run failed: the others alone would flatter it."""
        return None if None in self.scores else float(np.mean(np.array(self.scores)))


class Finding(NamedTuple):
    best: Trial
    verdict: str
    gain: float
    interval: tuple[float, float] | None


def judge(candidates: list[Candidate]) -> Finding:
    """From the confirming runs alone. The start comes first."""
    start, *leaders = candidates
    means = {each.mean: each for each in reversed(leaders) if each.mean is not None}
    if not means and start.mean is None:
        return Finding(start.trial, "No settings trained to the end on every fresh seed.", 0, None)
    if start.mean is not None and all(mean <= start.mean for mean in means):
        verdict = f"Nothing beats the starting settings, which score {number_text(start.mean)}."
        return Finding(start.trial, verdict, 0, None)
    best = means[mean := max(means)]
    found = f"Trial {best.trial.number} scores {number_text(mean)}"
    if start.mean is None:
        return Finding(best.trial, f"{found}, where a run of the start failed.", math.nan, None)
    gain = mean - start.mean
    margin = _welch_margin(best.scores, start.scores, comparisons=len(leaders))
    low, high = gain - margin, gain + margin
    verdict = (
        f"{found} on {len(best.scores)} fresh seeds, against {number_text(start.mean)} for the "
        f"start: a gain of {number_text(gain)} (95% interval {number_text(low)} to "
        f"{number_text(high)})."
    )
    doubt = "Nothing clearly beats the starting settings: the gain may be luck. " * (low <= 0)
    return Finding(best.trial, doubt + verdict, gain, (low, high))


def _welch_margin(first: list[Any], second: list[Any], comparisons: int) -> float:
    """Widened by Bonferroni's rule, since the best of several leaders is chosen here."""
    variances = np.array([np.var(scores, ddof=1) / len(scores) for scores in (first, second)])
    if not (total := variances.sum()):
        return 0.0
    freedom = (len(first) - 1) / ((variances / total) ** 2).sum()
    return float(stdtrit(freedom, 1 - 0.025 / comparisons) * math.sqrt(total))
