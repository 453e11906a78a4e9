"""Whole runs on slow envs: from starting Python to the last evaluation and GIF.

    python benchmarks/simulators.py --released OTHER_VENV/bin/python
    python benchmarks/simulators.py waits --steps 2400 --sb3 --training-only

`waits` sleeps for 20 ms a step, `computes` keeps a core busy for 2 ms, and `cartpole` is plain.
ddqn has its default settings but for `steps`. Stable-Baselines3's DQN gets as many envs in a
forked SubprocVecEnv and the same updates, and neither evaluates nor records. In a short run,
evaluations and imports take most of the time: `--training-only` leaves out the former, and the
steps a second are counted from the first step to the last.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

ENVS = {  # as Python, and the steps of a run
    "waits": ("simulator_envs.waits", 20_000),
    "computes": ("simulator_envs.computes", 100_000),
    "cartpole": ("'CartPole-v1'", 100_000),
}
TRAINING_ONLY = "eval_episodes=0, record_every=0, plot_every=0, "
# Each program prints the seconds from its first step to its last.
OURS = """
import csv, ddqn

run = ddqn.train({env}, steps={steps}, out={out!r}, progress=False, {changes})
*_, last = csv.DictReader((run.folder / "progress.csv").read_text().splitlines())
print(last["seconds"])
"""
SB3 = """
import time
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv
from ddqn.settings import Settings

ours = Settings()
forked = dict(vec_env_cls=SubprocVecEnv, vec_env_kwargs=dict(start_method="fork"))
envs = make_vec_env({env}, ours.num_envs, **forked)
model = DQN(
    "MlpPolicy",
    envs,
    batch_size=ours.batch_size,
    learning_starts=ours.warmup_steps,
    train_freq=1,
    gradient_steps=ours.num_envs * ours.update_count // ours.update_period,
    policy_kwargs=dict(net_arch=list(ours.hidden)),
    device="cpu",
)
start = time.perf_counter()
model.learn({steps})
print(time.perf_counter() - start)
envs.close()
"""


def seconds(python: str, program: str, env: str, steps: int, changes: str) -> tuple[float, float]:
    """Of the whole process, and of its training."""
    # Another Python must find its own ddqn, and not this one.
    paths = [str(Path(__file__).parent), os.getenv("PYTHONPATH", "") * (python == sys.executable)]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with TemporaryDirectory() as folder:
        code = program.format(env=env, steps=steps, out=f"{folder}/run", changes=changes)
        start = time.perf_counter()
        command = [python, "-c", f"import simulator_envs\n{code}"]
        printed = subprocess.check_output(command, env=variables)
        return time.perf_counter() - start, float(printed.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("envs", nargs="*", choices=ENVS, help="default: all")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--released", metavar="PYTHON", help="one with an earlier ddqn installed")
    parser.add_argument("--alone", action="store_true", help="also with env_workers=1")
    parser.add_argument("--sb3", action="store_true", help="also Stable-Baselines3")
    parser.add_argument("--training-only", action="store_true", help="no evaluations or GIFs")
    given = parser.parse_args()
    common = TRAINING_ONLY * given.training_only
    runs = {"ddqn": (sys.executable, OURS, "")}
    runs |= {"released": (given.released, OURS, "")} if given.released else {}
    runs |= {"env_workers=1": (sys.executable, OURS, "env_workers=1")} if given.alone else {}
    runs |= {"SubprocVecEnv": (sys.executable, SB3, "")} if given.sb3 else {}

    for python, program, changes in runs.values():  # so that compiled code is in its cache
        if program == OURS and not changes:
            seconds(python, program, "'CartPole-v1'", 2000, common)
    print("| Env | Steps | Run | Seconds in all | Training's steps/s |\n|---|---|---|---|---|")
    for name in given.envs or ENVS:
        env, steps = ENVS[name][0], given.steps or ENVS[name][1]
        for label, (python, program, changes) in runs.items():
            whole, training = seconds(python, program, env, steps, common + changes)
            cells = name, f"{steps:,}", label, f"{whole:.1f}", f"{steps / training:,.0f}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
