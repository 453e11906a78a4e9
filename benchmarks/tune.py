"""Time for a search to reach a score from a poor start: `ddqn tune`, beside Optuna's TPE and median
pruner around Stable-Baselines3's DQN, as rl-zoo has them.

    python benchmarks/tune.py [--seeds 0 100 200]

Both have one worker, and the same start, ranges, steps, layers, batches and evaluations. Times run
from the start of the process, and CPU time includes its children. A trial counts with the score
that it hands to the search: for the peer its last evaluation, for ours its best model's on fresh
episodes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

# Each task's target score, and the episodes of an evaluation. All was fixed before any run.
TASKS = {"CartPole-v1": (400, 10), "Acrobot-v1": (-110, 10), "FrozenLake-v1": (0.6, 100)}
START = {"learning_rate": 1e-5, "gamma": 0.9, "n_step": 1, "epsilon_steps": "50%"}
SHARED = {"steps": 20_000, "target_period": 250}
EVALUATIONS, MOST_TRIALS = 4, 20
PATIENCE = 3  # times our CPU time, and then the peer is stopped


class Timing(NamedTuple):
    cpu: float
    wall: float
    reached: bool

    def __str__(self) -> str:
        return f"{'more than ' * (not self.reached)}{self.cpu:.0f} s CPU, {self.wall:.0f} s wall"


def timed(command: list[str], reached: Callable[[], bool], limit: float = float("inf")) -> Timing:
    """Run until `reached`, the end of the command, or `limit` seconds of CPU time."""
    began, used, family = time.monotonic(), {}, []
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not reached() and sum(used.values()) < limit:
            time.sleep(0.25)
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                for member in family:
                    used[member.pid] = sum(member.cpu_times()[:2])
        if process.poll():
            sys.exit(f"This failed: {' '.join(command)}")
        for member in family:
            with suppress(psutil.Error):
                member.kill()
    return Timing(sum(used.values()), time.monotonic() - began, reached())


def ours(env: str, seed: int, folder: Path, trials: int) -> list[str]:
    settings = START | SHARED | {"seed": seed, "eval_episodes": TASKS[env][1]}
    options = settings | {"trials": trials, "workers": 1, "out": folder}
    return [sys.executable, "-m", "ddqn", "tune", env, *(f"--{k}={v}" for k, v in options.items())]


def peer(env: str, seed: int, log: Path) -> None:
    """It adds a line to `log` with the score of each trial that is not pruned."""
    import optuna
    import peers
    import torch
    from stable_baselines3.common.evaluation import evaluate_policy

    from ddqn.settings import Settings
    from ddqn.studies.ranges import DEFAULT

    def objective(trial: optuna.Trial) -> float:
        values = {
            name: trial.suggest_float(name, *each, log=True)
            if isinstance(each, tuple)
            else trial.suggest_categorical(name, each)
            for name, each in DEFAULT.items()
        }
        settings = Settings(**SHARED, **values, seed=seed + trial.number).with_counts()
        model = peers.sb3_dqn(env, settings, settings.num_envs)
        test_env, scores = peers.sb3_env(env, 1, seed + 1000), []

        def evaluate(*_: object) -> bool:
            if model.num_timesteps % (settings.steps // EVALUATIONS) == 0:
                scores.append(float(evaluate_policy(model, test_env, TASKS[env][1])[0]))
                trial.report(scores[-1], len(scores))
                if len(scores) < EVALUATIONS and trial.should_prune():
                    raise optuna.TrialPruned
            return True

        model.learn(settings.steps, callback=evaluate)
        with log.open("a") as file:
            print(scores[-1], file=file)
        return scores[-1]

    torch.set_num_threads(1)
    study = optuna.create_study(  # with as few random trials and unpruned ones as ours has
        direction="maximize",
        sampler=optuna.samplers.TPESampler(n_startup_trials=6, seed=seed, multivariate=True),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=EVALUATIONS // 3),
    )
    study.enqueue_trial(START)
    study.optimize(objective)


def compare(env: str, seed: int, folder: Path) -> None:
    target, log = TASKS[env][0], folder / "peer.log"
    log.touch()

    def our_scores() -> list[float]:
        results = folder.glob("runs/trial_*/result.json")
        return [json.loads(path.read_text())["evaluation"]["score_mean"] for path in results]

    def peer_scores() -> list[float]:
        return [*map(float, log.read_text().split())]

    def is_over() -> bool:
        return len(scores := our_scores()) == MOST_TRIALS or any(s >= target for s in scores)

    first = timed(ours(env, seed, folder, MOST_TRIALS), is_over)
    scores = our_scores()
    first = first._replace(reached=max(scores) >= target)
    print(f"{env} to {target}, seed {seed}")
    print(f"  ddqn: {first}; {len(scores)} trials, best {max(scores):.4g}", flush=True)
    command = [sys.executable, __file__, "--peer", env, str(seed), str(log)]
    theirs = timed(command, lambda: any(s >= target for s in peer_scores()), PATIENCE * first.cpu)
    scores = peer_scores()
    print(f"  peer: {theirs}; {len(scores)} whole trials, best {max(scores):.4g}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 100, 200])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--peer", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        env, seed, log = options.peer
        return peer(env, int(seed), Path(log))
    for seed in options.seeds:
        for env in options.tasks:
            with tempfile.TemporaryDirectory() as folder:
                compare(env, seed, Path(folder))


if __name__ == "__main__":
    main()
