"""Whole runs on slow envs: from starting Python to the last evaluation and GIF.

    python benchmarks/simulators.py --released OTHER_VENV/bin/python
    python benchmarks/simulators.py waits --steps 100000 --sb3

`waits` sleeps for 20 ms a step, `computes` keeps a core busy for 2 ms, and `cartpole` is plain.
ddqn has its default settings but for `steps`. Stable-Baselines3's DQN gets as many envs in a
SubprocVecEnv and the same updates, and neither evaluates nor records.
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
OURS = "import ddqn; ddqn.train({env}, steps={steps}, out={out!r}, progress=False, {changes})"
SB3 = """
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv
from ddqn.settings import Settings

ours = Settings()
envs = make_vec_env({env}, ours.num_envs, vec_env_cls=SubprocVecEnv)
DQN(
    "MlpPolicy",
    envs,
    batch_size=ours.batch_size,
    learning_starts=ours.warmup_steps,
    train_freq=1,
    gradient_steps=ours.num_envs * ours.update_count // ours.update_period,
    policy_kwargs=dict(net_arch=list(ours.hidden)),
    device="cpu",
).learn({steps})
envs.close()
"""


def seconds(python: str, program: str, env: str, steps: int, changes: str = "") -> float:
    # Another Python must find its own ddqn, and not this one.
    paths = [str(Path(__file__).parent), os.getenv("PYTHONPATH", "") * (python == sys.executable)]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    with TemporaryDirectory() as folder:
        code = program.format(env=env, steps=steps, out=f"{folder}/run", changes=changes)
        start = time.perf_counter()
        subprocess.run([python, "-c", f"import simulator_envs\n{code}"], env=variables, check=True)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("envs", nargs="*", choices=ENVS, help="default: all")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--released", metavar="PYTHON", help="one with an earlier ddqn installed")
    parser.add_argument("--alone", action="store_true", help="also with env_workers=1")
    parser.add_argument("--sb3", action="store_true", help="also Stable-Baselines3")
    given = parser.parse_args()
    runs = {"ddqn": (sys.executable, OURS, "")}
    runs |= {"released": (given.released, OURS, "")} if given.released else {}
    runs |= {"env_workers=1": (sys.executable, OURS, "env_workers=1")} if given.alone else {}
    runs |= {"SubprocVecEnv": (sys.executable, SB3, "")} if given.sb3 else {}

    for python, program, changes in runs.values():  # so that compiled code is in its cache
        if program == OURS and not changes:
            for env in ("'CartPole-v1'", "lambda: simulator_envs.gym.make('CartPole-v1')"):
                seconds(python, program, env, 2000)
    print("| Env | Steps | Run | Seconds | Times ddqn's |\n|---|---|---|---|---|")
    for name in given.envs or ENVS:
        env, steps, times = ENVS[name][0], given.steps or ENVS[name][1], []
        for label, (python, program, changes) in runs.items():
            times.append(seconds(python, program, env, steps, changes))
            cells = name, f"{steps:,}", label, f"{times[-1]:.1f}", f"{times[-1] / times[0]:.2f}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
