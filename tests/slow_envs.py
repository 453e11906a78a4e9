"""Envs for worker processes, which import this file and so must not find PyTorch in it."""

import ctypes
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

GRAVITY = 1.0


class Drift(gym.Env):
    """Draws from every generator, masks, and ends in both ways. In a worker, at step `at` of an
    episode, it does what the file `orders` says."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Discrete(3)

    def __init__(self, wait=0.0, orders=None, at=7):
        self.wait, self.orders, self.at, self.bias = wait, orders, at, random.random()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.place = 0, self.np_random.normal()
        return self.observe(), self.info()

    def step(self, action):
        assert self.info()["action_mask"][action]
        self.t += 1
        time.sleep(self.wait)
        if self.orders and self.t == self.at and Path(self.orders).exists():
            self.obey(Path(self.orders).read_text())
        self.place += GRAVITY * (action - 1) + np.random.randn() / 9 + self.bias / 9
        ends = self.np_random.random() < 0.06
        return self.observe(), -abs(self.place), ends, False, self.info()

    def observe(self):
        return np.float32([self.place, self.t])

    def info(self):
        return {"action_mask": np.arange(3) != self.t % 4, "is_heavy": is_heavy()}

    def obey(self, order):
        if order == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if order == "raise":
            raise RuntimeError("lost the licence")
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"])
        Path(f"{self.orders}.hangs").touch()
        ctypes.PyDLL(None).sleep(99)  # it holds the GIL


def is_heavy():
    return any(name in sys.modules for name in ("torch", "numba", "pydantic"))


def drift(**options):
    return gym.wrappers.TimeLimit(Drift(**options), 12)
