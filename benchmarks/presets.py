"""What each preset reaches, and how soon: the whole `ddqn train` process, then fresh episodes.

    python benchmarks/presets.py cartpole acrobot mountaincar lunarlander --jobs 2
    python benchmarks/presets.py pong breakout --jobs 2

Runs are kept in --out, and are not made again.
"""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Trial(NamedTuple):
    group: str
    env: str
    preset: str
    seeds: int
    episodes: int
    bar: float | None = None
    flags: tuple[str, ...] = ()
    first_seed: int = 0  # none that played a part in choosing the preset

    def folder(self, out: Path, seed: int) -> Path:
        return out / f"{self.env}-{self.preset}-{seed}"


ONE_CORE = ("--threads", "1")  # so that two can run at once; what is learned is the same
TRIALS = [
    Trial("cartpole", "CartPole-v1", "cartpole", 5, 100, 475, ONE_CORE, first_seed=100),
    Trial("acrobot", "Acrobot-v1", "acrobot", 5, 100, -100, ONE_CORE, first_seed=100),
    Trial("mountaincar", "MountainCar-v0", "mountaincar", 5, 100, -120, ONE_CORE, first_seed=100),
    Trial("lunarlander", "LunarLander-v3", "lunarlander", 5, 100, 200, ONE_CORE, first_seed=100),
    Trial("pong", "Pong", "atari-quick", 3, 20, 18, (*ONE_CORE, "--steps", "800k"), 101),
    Trial("breakout", "Breakout", "atari-quick", 1, 20, None, ONE_CORE, 100),
]


def ddqn(*words: object) -> str:
    command = [sys.executable, "-m", "ddqn", *map(str, words)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def measured(trial: Trial, seed: int, out: Path) -> dict[str, float]:
    folder = trial.folder(out, seed)
    if not (kept := folder / "measured.json").exists():
        start = time.perf_counter()
        ddqn(
            "train",
            trial.env,
            "--preset",
            trial.preset,
            "--seed",
            trial.first_seed + seed,
            "--out",
            folder,
            *trial.flags,
        )
        seconds = time.perf_counter() - start
        result = json.loads(ddqn("evaluate", folder, "--episodes", trial.episodes, "--json"))
        kept.write_text(json.dumps({"seconds": seconds, "score": result["score_mean"]}))
    log, best = progress(folder), json.loads((folder / "result.json").read_text())["best_step"]
    return json.loads(kept.read_text()) | {"best": np.interp(best, log["step"], log["seconds"])}


def progress(folder: Path) -> np.ndarray:
    return np.genfromtxt(folder / "progress.csv", delimiter=",", names=True)


def table(trials: list[Trial], out: Path, jobs: int) -> None:
    print("| Env | Preset | Scores, by seed | At the bar | Seconds | Best model at |")
    print("|---" * 6 + "|")
    with ThreadPoolExecutor(jobs) as pool:
        started = [[pool.submit(measured, t, seed, out) for seed in range(t.seeds)] for t in trials]
        for trial, runs in zip(trials, started, strict=True):
            scores, *times = ([r.result()[k] for r in runs] for k in ("score", "seconds", "best"))
            spans = (" to ".join(dict.fromkeys(f"{f(t):.0f}" for f in (min, max))) for t in times)
            met = f"{sum(s >= trial.bar for s in scores)} of {len(scores)}" if trial.bar else ""
            print(
                f"| {trial.env} | `{trial.preset}` | {', '.join(f'{s:.3g}' for s in scores)} "
                f"| {met} | {' | '.join(spans)} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*")
    parser.add_argument("--out", type=Path, default="runs/presets")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    options = parser.parse_args()
    table([t for t in TRIALS if t.group in options.groups], options.out, options.jobs)
