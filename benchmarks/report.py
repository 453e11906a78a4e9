"""Time a report on 600 synthetic runs, and the graphs that training draws.

python benchmarks/report.py
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from ddqn.pages.plots import plot_run
from ddqn.pages.report import write_report
from ddqn.published import PAPER_SCORES

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from synthetic_runs import write_run, write_variant

# The number of tasks sets the number of figures, which take most of the time.
STUDIES = [(3, 100), (50, 6)]  # tasks, seeds; with two algorithms, 600 runs
EPISODES, EVALUATIONS = 5_000, 50


def time_report(folder: Path, tasks: int, seeds: int) -> None:
    rng = np.random.default_rng(0)
    for game in [*PAPER_SCORES, "pitfall"][:tasks]:
        for algorithm in ("dqn", "double"):
            scores, biases = rng.normal(1000, 100, seeds), rng.normal(5, 2, seeds)
            logs = {"episodes": EPISODES, "evaluations": EVALUATIONS}
            write_variant(
                folder, game, algorithm, scores, biases, game=game, algorithm=algorithm, **logs
            )
    start = time.perf_counter()
    report = write_report([folder])
    print(
        f"Report on {tasks} games x 2 algorithms x {seeds} seeds: "
        f"{time.perf_counter() - start:.1f} s, {len(report.figures)} figures, "
        f"{report.path.stat().st_size / 1e6:.1f} MB"
    )


def time_graphs(folder: Path, episodes: int) -> None:
    write_run(folder, episodes=episodes, evaluations=EVALUATIONS)
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        plot_run(folder)
        seconds.append(time.perf_counter() - start)
    print(
        f"Graphs at {episodes:,} episodes: {seconds[0]:.2f} s after an evaluation, "
        f"else {np.median(seconds[1:]):.2f} s"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for tasks, seeds in STUDIES:
            time_report(Path(scratch, f"study_{tasks}"), tasks, seeds)
        for episodes in (1_000, 100_000):
            time_graphs(Path(scratch, f"run_{episodes}"), episodes)
