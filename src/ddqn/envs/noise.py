"""ddqn/Noise-v0: no action matters and rewards average 0, so every true value is 0."""

from typing import Any

import gymnasium as gym
import numpy as np


class Noise(gym.Env):
    def __init__(self, actions: int = 20, features: int = 8, ending_chance: float = 0.05) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (features,), np.float32)
        self.action_space = gym.spaces.Discrete(actions)
        self._features, self._ending_chance = features, ending_chance

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self._state(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward, ends = self.np_random.normal(), self.np_random.random() < self._ending_chance
        return self._state(), reward, ends, False, {}

    def _state(self) -> np.ndarray:
        return self.np_random.standard_normal(self._features, np.float32)
