"""An env of your own. From this folder: ddqn train maze:Maze-v0"""

from typing import Any

import gymnasium as gym
import numpy as np

MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])


class Maze(gym.Env):
    """Walk from a random cell of a square grid to its far corner. Each step costs 1."""

    def __init__(self, size: int = 5) -> None:
        self.size = size
        self.observation_space = gym.spaces.MultiDiscrete([size, size])
        self.action_space = gym.spaces.Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)  # with all chance drawn from np_random, a resume is exact
        self.cell = self.np_random.integers(self.size - 1, size=2)
        return self.cell, self._info()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.cell += MOVES[action]
        arrived = bool((self.cell == self.size - 1).all())
        return self.cell, -1.0, arrived, False, self._info()

    def _info(self) -> dict:
        neighbours = self.cell + MOVES
        return {"action_mask": ((neighbours >= 0) & (neighbours < self.size)).all(1)}


gym.register("Maze-v0", Maze, max_episode_steps=50)
