"""From the logs' columns to curves."""

from collections.abc import Sequence

import numpy as np

from ddqn.storage.tables import Table

MEAN_EPISODES = 100


def running_mean(scores: np.ndarray, window: int = MEAN_EPISODES) -> np.ndarray:
    """At each episode, the mean of the last `window` scores, or of as many as there are."""
    measured = ~np.isnan(scores)
    totals = np.cumsum([np.where(measured, scores, 0), measured], axis=1)  # (2, episodes)
    totals[:, window:] = totals[:, window:] - totals[:, :-window]
    sums, counts = totals
    return np.divide(sums, counts, out=np.full(len(scores), np.nan), where=counts > 0)


def span_means(
    steps: np.ndarray, values: np.ndarray, spans: int, last_step: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Of so many equal spans of steps, those that hold a value: their ends, and their means."""
    last_step = np.nanmax(steps, initial=0) if last_step is None else last_step
    ends, measured = np.linspace(0, last_step, spans + 1)[1:], ~np.isnan(steps + values)
    places = np.minimum(np.searchsorted(ends, steps[measured]), spans - 1)
    filled = (counts := np.bincount(places, minlength=spans)) > 0
    return ends[filled], np.bincount(places, values[measured], spans)[filled] / counts[filled]


def percentiles_over_runs(logs: Sequence[Table], column: str) -> tuple[np.ndarray, np.ndarray]:
    """Steps (n,), and the 10th, 50th and 90th percentiles (3, n) of the runs that reached each."""
    curves = []
    for log in logs:
        measured = ~np.isnan(log[column] + log["step"])
        if measured.any():
            curves.append((log["step"][measured], log[column][measured]))
    if not curves:
        return np.empty(0), np.empty((3, 0))
    steps = np.unique(np.concatenate([own_steps for own_steps, _ in curves]))
    steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), 200)).round().astype(int)]
    values = [np.interp(steps, *curve, left=np.nan, right=np.nan) for curve in curves]
    # nanpercentile loops over the steps in Python, so it is kept for curves of unequal reach.
    percentile = np.nanpercentile if np.isnan(values).any() else np.percentile
    return steps, percentile(values, [10, 50, 90], axis=0)
