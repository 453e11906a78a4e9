"""The suite's tasks. A score of 0 is random play, and 1 is `good`, which was fixed beforehand."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import solved
from gymnasium import wrappers


class Task(NamedTuple):
    make: Callable[[], gym.Env]
    good: float | None  # the optimum or Gymnasium's threshold; None is solved for here
    episodes: int = 100  # to score it
    held_out: bool = False  # not run until the recipe was fixed


class Catch(gym.Env):
    """A 40x40 image. A ball falls, and a paddle on the bottom rows must be under it."""

    observation_space = gym.spaces.Box(0, 255, (40, 40), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._row, self._column, self._paddle = 0, 2 * self.np_random.integers(20), 18
        return self._image(), {}

    def step(self, action):
        self._paddle, self._row = min(max(self._paddle + 2 * (action - 1), 0), 34), self._row + 2
        ended, caught = self._row == 38, 0 <= self._column - self._paddle < 6
        return self._image(), ended * (1.0 if caught else -1.0), ended, False, {}

    def _image(self):
        image = np.zeros((40, 40), np.uint8)
        image[self._row : self._row + 2, self._column : self._column + 2] = 255
        image[38:, self._paddle : self._paddle + 6] = 255
        return image


def in_units(env_id: str, reward: float, scale: float, shift: float) -> gym.Env:
    env = gym.make(env_id)
    space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    env = wrappers.TransformObservation(env, lambda x: np.float32(x * scale + shift), space)
    return wrappers.TransformReward(env, lambda r: r * reward)


def minigrid(name: str) -> gym.Env:
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make(f"MiniGrid-{name}-v0"))


def bsuite(name: str) -> gym.Env:
    from bsuite import bsuite, sweep
    from shimmy import BSuiteCompatibilityV0

    return BSuiteCompatibilityV0(bsuite.load(name.split("/")[0], sweep.SETTINGS[name]))


def limited(kind: type[solved.Solved]) -> gym.Env:
    return wrappers.TimeLimit(kind(), solved.HORIZON)


def stock(env_id: str, **options: object) -> Callable[[], gym.Env]:
    return partial(gym.make, env_id, disable_env_checker=True, **options)


TASKS = {
    "CartPole": Task(stock("CartPole-v1"), 475, 30),
    "CartPole, in mm, rewards x 1e-4": Task(
        partial(in_units, "CartPole-v1", 1e-4, 1000, 5000), 0.0475, 30
    ),
    "Acrobot": Task(stock("Acrobot-v1"), -100),
    "MountainCar": Task(stock("MountainCar-v0"), -110),
    "FrozenLake": Task(stock("FrozenLake-v1"), 0.7, 1000),
    "Taxi": Task(stock("Taxi-v4"), 7.93, 300),
    "MiniGrid DoorKey 5x5": Task(partial(minigrid, "DoorKey-5x5"), 0.96),
    "Catch, 40x40 image": Task(Catch, 1),
    "bsuite catch, noise 1": Task(partial(bsuite, "catch_noise/8"), 1, 4000),
    "Stock": Task(partial(limited, solved.Stock), None),
    "Battery": Task(partial(limited, solved.Battery), None),
    "Queues": Task(partial(limited, solved.Queues), None),
    "LunarLander": Task(stock("LunarLander-v3"), 200, held_out=True),
    "CliffWalking": Task(stock("CliffWalking-v1", max_episode_steps=200), -13, 10, held_out=True),
    "MiniGrid LavaGap 5x5": Task(partial(minigrid, "LavaGapS5"), 0.94, held_out=True),
    "bsuite catch, scale 1000": Task(partial(bsuite, "catch_scale/16"), 1000, held_out=True),
    "Maintenance": Task(partial(limited, solved.Maintenance), None, held_out=True),
    "Seats": Task(partial(limited, solved.Seats), None, held_out=True),
}
