"""Run folders with made-up numbers, in the format that training writes."""

import csv
import json
from pathlib import Path

import numpy as np
import tomlkit

EVALUATION_COLUMNS = [
    *("step", "episodes", "score_mean", "score_std", "capped", "value_estimate"),
    *("value_realised", "value_bias", "value_bias_low", "value_bias_high", "human_normalised"),
]


def write_csv(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def write_run(
    folder: Path,
    env="CartPole-v1",
    *,
    game=None,
    seed=0,
    score=100.0,
    bias=0.0,
    episodes=60,
    evaluations=5,
    finished=True,
    provenance=None,
    **settings,
) -> Path:
    """A run whose final score is `score`, and whose last evaluation has the bias `bias`."""
    rng = np.random.default_rng([seed, abs(int(score * 1000))])
    settings = {"algorithm": "double", "seed": seed, "steps": 50_000, "gamma": 0.99} | settings
    settings = {"hidden": [64, 64], "device": "cpu", "threads": 1, "env_kwargs": {}} | settings
    folder.mkdir(parents=True)
    (folder / "config.toml").write_text(tomlkit.dumps(settings), encoding="utf-8")
    identity = {"format": 1, "env": env, "env_is_function": False, "game": game}
    identity |= {"provenance": provenance} if provenance else {}
    (folder / "run.json").write_text(json.dumps(identity))
    last_step = settings["steps"] if finished else settings["steps"] // 2

    def learned(share):
        return 1 / (1 + np.exp(4 - 9 * share))

    share = np.arange(1, episodes + 1) / episodes if episodes else np.empty(0)
    scores = score * (learned(share) * rng.normal(1, 0.25, episodes) + 0.05)
    write_csv(
        folder / "episodes.csv",
        ["step", "episode", "score", "length"],
        [(int(share[i] * last_step), i + 1, round(scores[i], 2), 50) for i in range(episodes)],
    )
    write_csv(folder / "progress.csv", ["step", "loss", "seconds"], [(last_step, None, 12.5)])
    rows = []
    for part in np.arange(1, evaluations + 1) / max(evaluations, 1):
        realised, gap = 40 * learned(part) + rng.normal(0, 2), bias * part**0.5
        mean = score * learned(part) * rng.normal(1, 0.1)
        audit = [realised + gap, realised, gap, gap - 2, gap + 2]
        rows.append([int(part * last_step), 10, mean, abs(mean) / 6, 0, *audit, None])
    write_csv(folder / "evaluations.csv", EVALUATION_COLUMNS, rows)
    if finished:
        evaluation = None
        if rows:
            evaluation = dict(zip(EVALUATION_COLUMNS[1:], rows[-1][1:], strict=True))
            # The best model's bias is far from the last one's, so that a mix-up shows.
            evaluation |= {"score_mean": score, "scores": [score] * 10, "value_bias": -999.0}
        result = {"step": last_step, "seconds": 12.5, "best_step": last_step}
        (folder / "result.json").write_text(json.dumps(result | {"evaluation": evaluation}))
    return folder


def write_variant(study: Path, env, name, scores, biases=None, **settings) -> None:
    """One run for each of `scores`, where a study would put them."""
    for seed, score in enumerate(scores):
        bias = 0.0 if biases is None else float(biases[seed])
        folder = study / "runs" / env.replace("/", "_") / name / f"seed_{seed}"
        write_run(folder, env, seed=seed, score=float(score), bias=bias, **settings)
