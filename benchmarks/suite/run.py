"""How well the default preset learns tasks of many kinds, and how true its values are.

    python benchmarks/suite/run.py --seeds 100 101 102
    python benchmarks/suite/run.py --tuning --seeds 0 --change layer_norm=false
    python benchmarks/suite/run.py --sb3 --seeds 100

Each result is added to --out as it comes, and is not made again.
"""

import argparse
import json
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from solved import Solved
from tasks import TASKS, Task

import ddqn
from ddqn.cli.flags import env_kwargs as parse_pairs

STEPS = 100_000
QUIET = {"save_every": 0, "plot_every": 0, "record_every": 0, "threads": 1, "progress": False}


def ours(task: Task, seed: int, changes: dict):
    with tempfile.TemporaryDirectory() as folder:
        policy = ddqn.train(task.make, out=folder, seed=seed, **QUIET | changes).policy
    return policy.q_values, policy.act


def stable_baselines(task: Task, seed: int, changes: dict):
    from stable_baselines3 import DQN

    torch.set_num_threads(1)
    env = task.make()
    is_image = env.observation_space.shape == (40, 40)  # its CNN takes no smaller ones
    if is_image:
        from gymnasium.wrappers import ReshapeObservation

        env = ReshapeObservation(env, (1, 40, 40))
    model = DQN("CnnPolicy" if is_image else "MlpPolicy", env, seed=seed, device="cpu")
    model.learn(changes.get("steps", STEPS))

    def act(observation, mask=None):
        shaped = np.reshape(observation, env.observation_space.shape)
        return model.predict(shaped, deterministic=True)[0].item()

    return lambda batch: model.q_net(torch.as_tensor(batch)).detach().numpy(), act


def mean_score(task: Task, act) -> float:
    env, total = task.make(), 0.0
    for episode in range(task.episodes):
        (observation, info), is_over = env.reset(seed=10**6 + episode), False
        while not is_over:
            action = act(observation, info.get("action_mask"))
            observation, reward, ended, cut, info = env.step(action)
            total, is_over = total + float(reward), ended or cut
    return total / task.episodes


def measure(task: Task, q_values, act) -> dict[str, float]:
    env = task.make().unwrapped
    if not isinstance(env, Solved):
        env.action_space.seed(0)
        zero = mean_score(
            task._replace(episodes=max(task.episodes, 30)), lambda *_: env.action_space.sample()
        )
        return {"score": (mean_score(task, act) - zero) / (task.good - zero)}
    q = q_values(env.observations)
    zero = env.expected(np.full(q.shape, 1 / env.actions))[0]
    score, visits, values = env.expected(np.eye(env.actions)[q.argmax(1)])
    error = visits @ (q.max(1) - values) / abs(visits @ values)
    return {"score": (score - zero) / (env.optimum() - zero), "value_error": float(error)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    parser.add_argument("--change", nargs="+", default=[], metavar="SETTING=VALUE")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="tasks whose names hold one of these"
    )
    parser.add_argument("--tuning", action="store_true", help="leave out the held-out tasks")
    parser.add_argument("--sb3", action="store_true", help="Stable-Baselines3's DQN, as it comes")
    parser.add_argument("--out", type=Path, default=Path("runs/suite.jsonl"))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    recipe, changes = " ".join(["sb3"] * options.sb3 + options.change), parse_pairs(options.change)
    options.out.parent.mkdir(exist_ok=True)
    options.out.touch()
    done = [json.loads(line) for line in options.out.read_text().splitlines()]
    print("| Task | Scores | Errors of the values | CPU seconds |\n|---|---|---|--:|")
    means = []
    for name, task in TASKS.items():
        if (options.tuning and task.held_out) or not any(word in name for word in options.only):
            continue
        rows = []
        for seed in options.seeds:
            key = {"recipe": recipe, "task": name, "seed": seed}
            if not (row := next((row for row in done if key.items() <= row.items()), None)):
                start = time.process_time()
                agent = (stable_baselines if options.sb3 else ours)(task, seed, changes)
                row = (
                    key | {"seconds": round(time.process_time() - start, 1)} | measure(task, *agent)
                )
                with options.out.open("a") as file:
                    print(json.dumps(row), file=file)
            rows.append(row)
        scores = np.clip([row["score"] for row in rows], 0, 1)
        errors = [f"{row['value_error']:+.1%}" for row in rows if "value_error" in row]
        cells = ", ".join(f"{score:.2f}" for score in scores), ", ".join(errors)
        print(f"| {name} | {' | '.join(cells)} | {rows[0]['seconds']:.0f} |", flush=True)
        means.append(scores.mean())
    print(f"\nMean {np.mean(means):.3f}; the lowest task {min(means):.2f}.")


if __name__ == "__main__":
    main()
