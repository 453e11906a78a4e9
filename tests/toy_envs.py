"""Small envs whose Q-values are known, and short runs on them."""

import csv

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import ddqn

QUIET = {
    "preset": "control",
    "progress": False,
    "device": "cpu",
    "threads": 1,
    "record_every": 0,
    "plot_every": 0,
    "save_every": 0,
    "eval_episodes": 0,
}
BRIEF = {
    "steps": 40,
    "num_envs": 1,
    "warmup_steps": 8,
    "update_period": 4,
    "update_count": 1,
    "target_period": 20,
    "batch_size": 8,
    "n_step": 1,
    "gamma": 0.9,
    "learning_rate": 1e-3,
    "hidden": [16],
    "channels": [16, 16, 16],
    "replay_capacity": 200,
    "epsilon_start": 1,
    "epsilon_end": 1,
    "eval_epsilon": 0,
    "dueling": False,
    "cut_returns": False,
    "epsilon_repeat": 1,
    "learning_rate_decay": 0,
    "normalize_observations": False,
    "normalize_values": False,
    "prioritized": False,
    "scale_observations": False,
}


def train(env, out, **changes):
    return ddqn.train(env, out=out, **(QUIET | BRIEF | changes))


def rows(run, log):
    with (run.folder / f"{log}.csv").open() as file:
        return list(csv.DictReader(file))


class Endless(gym.Env):
    """One state, a reward of 1, and no end."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), self.info()

    def step(self, action):
        self.t += 1
        reward, ended, cut = self.outcome(action)
        return self.observe(), reward, ended, cut, self.info()

    def observe(self):
        return np.ones(1, np.float32)

    def info(self):
        return {}

    def outcome(self, action):
        return 1.0, False, False


class CutsItself(Endless):
    def __init__(self, length=5):
        self.length = length

    def outcome(self, action):
        return 1.0, False, self.t >= self.length


class Corridor(Endless):
    """Pays `rewards` in turn, whatever is done. The observation is the time."""

    def __init__(self, rewards=(1, 2, 8)):
        self.rewards, self.observation_space = rewards, spaces.Discrete(len(rewards) + 1)

    def observe(self):
        return self.t

    def outcome(self, action):
        return self.rewards[self.t - 1], self.t == len(self.rewards), False


class Fork(Endless):
    """Two steps. At the second, the actions pay 1, 5 and 2; `masked` forbids the 5."""

    observation_space = spaces.Discrete(3)

    def __init__(self, masked=False, start=0):
        self.masked, self.action_space = masked, spaces.Discrete(3, start=start)
        self._mask = np.ones(3, np.int8)  # one array, changed in place

    def observe(self):
        return self.t

    def info(self):
        self._mask[:] = [(1, 1, 1), (1, 0, 1), (0, 0, 0)][self.t] if self.masked else 1
        return {"action_mask": self._mask} if self.masked else {}

    def outcome(self, action):
        assert self.action_space.contains(action)
        index = action - self.action_space.start
        assert self._mask[index]
        return (0, (1, 5, 2)[index])[self.t - 1], self.t == 2, False


class Sampled(Endless):
    """Random observations from any space."""

    def __init__(self, space):
        self.observation_space = space
        space.seed(0)

    def observe(self):
        return self.observation_space.sample()

    def outcome(self, action):
        return float(action), self.t == 7, False


def limited(env, steps):
    return lambda: gym.wrappers.TimeLimit(env(), steps)


class Fixed(nn.Module):
    """The same Q-values in every state. The parameter has no effect, so they stay."""

    def __init__(self, *values):
        super().__init__()
        self.values, self.idle = torch.tensor(values), nn.Parameter(torch.zeros(1))

    def forward(self, observations):
        return self.values.expand(len(observations), -1) + 0 * self.idle
