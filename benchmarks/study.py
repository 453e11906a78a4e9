"""A study of CartPole runs on two cores, beside the same runs done in other ways.

    python benchmarks/study.py [--runs 20] [--steps N]

Each figure is the wall time of a fresh process, imports included. Stable-Baselines3 is timed twice:
evaluating and keeping its best model as the settings say, and only training. Ours also save
checkpoints, and the study writes its report.
"""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from ddqn import presets

ENV = "CartPole-v1"
SETTINGS = presets.named(presets.default_for(ENV, is_game=False))
ALGORITHMS = ("dqn", "double")
CORES = 2


def study(runs: int, steps: int, out: Path) -> None:
    import ddqn

    seeds = runs // len(ALGORITHMS)
    done = ddqn.study(ENV, seeds=seeds, steps=steps, workers=CORES, out=out, progress=False)
    assert len(done.runs) == runs, done.failed


def one_after_another(runs: int, steps: int, out: Path) -> None:
    import ddqn

    shared = {"steps": steps, "threads": 1, "plot_every": 0, "record_every": 0, "progress": False}
    for run in range(runs):
        seed, which = divmod(run, len(ALGORITHMS))
        ddqn.train(ENV, algorithm=ALGORITHMS[which], seed=seed, out=out / str(run), **shared)


def sb3_run(seed: int, steps: int, out: Path | None) -> None:
    """With `out`, it also evaluates, all episodes side by side, and keeps its best model there."""
    import peers
    import torch
    from stable_baselines3.common.callbacks import EvalCallback

    torch.set_num_threads(1)
    settings = SETTINGS.changed({"seed": seed, "steps": steps})
    evaluation = out and EvalCallback(
        peers.sb3_env(ENV, settings.eval_episodes, seed),
        n_eval_episodes=settings.eval_episodes,
        eval_freq=settings.eval_period // settings.num_envs,
        best_model_save_path=str(out / str(seed)),
        verbose=0,
    )
    peers.sb3_dqn(ENV, settings, settings.num_envs).learn(steps, evaluation)


def stable_baselines3(runs: int, steps: int, out: Path | None) -> None:
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(sb3_run, steps=steps, out=out), range(runs)))


def stable_baselines3_only_training(runs: int, steps: int, out: Path) -> None:
    stable_baselines3(runs, steps, None)


WAYS = {
    way.__name__: way
    for way in (study, one_after_another, stable_baselines3, stable_baselines3_only_training)
}


def timed(way: str, runs: int, steps: int) -> float:
    start = time.perf_counter()
    flags = [f"--runs={runs}", f"--steps={steps}", f"--do={way}"]
    subprocess.run([sys.executable, __file__, *flags], check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20, help="an even number")
    parser.add_argument("--steps", type=int, default=SETTINGS.steps)
    parser.add_argument("--only", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--do", choices=WAYS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.runs < 2 or options.runs % 2:
        parser.error("--runs must be even: half are DQN and half Double DQN")
    if options.do:
        with tempfile.TemporaryDirectory() as out:
            WAYS[options.do](options.runs, options.steps, Path(out))
        return
    timed("one_after_another", 2, SETTINGS.warmup_steps + 2 * SETTINGS.update_period)  # compiles
    seconds = {way: timed(way, options.runs, options.steps) for way in options.only}
    print(f"{options.runs} runs of {options.steps:,} steps\n")
    print("| Way | Seconds | Against the first |\n|---|---|---|")
    for way, taken in seconds.items():
        print(f"| {way} | {taken:.1f} | {taken / seconds[options.only[0]]:.2f}x |")


if __name__ == "__main__":
    main()
