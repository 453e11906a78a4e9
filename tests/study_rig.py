"""A user's own env, and studies of it run as a user runs them: as commands in their own folder."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import gymnasium
import psutil
from safetensors.numpy import load_file

import ddqn
from ddqn.storage.checkpoint import STATE, Checkpoint

SMALL = {"steps": 1000, "warmup_steps": 100, "hidden": [16], "batch_size": 16, "log_period": 100}
SMALL |= {"update_period": 4, "update_count": 1, "replay_capacity": 800, "num_envs": 1}
SMALL |= {"eval_period": 500, "eval_episodes": 2, "eval_max_steps": 50, "checkpoint_period": 250}
LAST_CHECKPOINT = 500  # before an env slows down at step 600

# It crawls after as many steps as the file `slow` says, so a test can catch a run under way.
ENV = """
import contextlib, os, pathlib, time
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv
from my_helper import HOME

class Paced(CartPoleEnv):
    def __init__(self, fault="none"):
        super().__init__()
        self.fault, self.count = fault, 0

    def step(self, action):
        self.count += 1
        if self.count == 200:
            with pathlib.Path(HOME, "users.txt").open("a") as users:
                print(os.getpid(), __file__, file=users)
            if self.fault == "raises" and pathlib.Path(HOME, "faulty").exists():
                raise RuntimeError("the pole broke")
            if self.fault == "crashes" and pathlib.Path(HOME, "faulty").exists():
                os._exit(7)
        with contextlib.suppress(FileNotFoundError):
            if self.count > int(pathlib.Path(HOME, "slow").read_text()):
                time.sleep(0.5)
        return super().step(action)

gym.register("Paced-v0", Paced, max_episode_steps=50)
"""


def furnish(home):
    (home / "my_env.py").write_text(ENV)
    (home / "my_helper.py").write_text(f"HOME = {str(home)!r}\n")
    (home / "small.toml").write_text("".join(f"{k} = {v}\n" for k, v in SMALL.items()))
    return home


def users(home):
    """The process, and the env's file, of each run that has taken 200 steps."""
    lines = (home / "users.txt").read_text().splitlines()
    return [(int(pid), file) for pid, file in (line.split(" ", 1) for line in lines)]


def kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def started(*words, **options):
    """A Python process, which ends with all its children when the block does."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *words], text=True, **pipes | options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_tree(process.pid)


def studying(home, *words, **options):
    command = ("-m", "ddqn", "study", "my_env:Paced-v0", "--config", "small.toml", *words)
    return started(*command, cwd=home, start_new_session=True, **options)


def ended(process):
    out, err = process.communicate(timeout=300)
    return process.returncode, out, err


def wait_until(condition, *processes):
    deadline = time.monotonic() + 300  # against a hang, not a measure of speed
    while not condition():
        for process in processes:
            assert process.poll() is None, ended(process)
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def saved_steps(study):
    states = sorted(study.glob(f"runs/*/*/*/{STATE.as_posix()}"))
    return [Checkpoint.read(state.parents[1]).progress.step for state in states]


def under_way(study, runs):
    return [step >= LAST_CHECKPOINT for step in saved_steps(study)] == [True] * runs


def learned(run):
    """All that a run found, without its clock."""
    weights = load_file(run / "models" / "last.safetensors")
    logs = [(run / name).read_text() for name in ("episodes.csv", "evaluations.csv")]
    return logs, {name: values.tobytes() for name, values in weights.items()}


def trained_alone(home, algorithm, seed, monkeypatch):
    monkeypatch.syspath_prepend(home)
    alone = {"algorithm": algorithm, "seed": seed, "threads": 1, "plot_every": 0, "record_every": 0}
    out = home / f"alone-{algorithm}-{seed}"
    try:
        ddqn.train("my_env:Paced-v0", out=out, progress=False, **SMALL, **alone)
    finally:  # the next test has a home of its own
        del sys.modules["my_env"], sys.modules["my_helper"], gymnasium.registry["Paced-v0"]
    return learned(out)
