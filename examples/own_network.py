"""A Q-network of your own, on an env from a function: python own_network.py runs/table"""

import sys

import gymnasium as gym
import torch
from maze import Maze
from torch import nn

import ddqn

SIZE = 3


class Table(nn.Module):
    """One row of Q-values for each cell."""

    def __init__(self) -> None:
        super().__init__()
        self.values = nn.Parameter(torch.zeros(SIZE, SIZE, 4))

    def forward(self, cells: torch.Tensor) -> torch.Tensor:  # (batch, 2) int64
        return self.values[cells[:, 0], cells[:, 1]]


def make_maze() -> gym.Env:
    return gym.wrappers.TimeLimit(Maze(SIZE), 50)


def main(out: str) -> None:
    settings = {"learning_rate": 0.05, "warmup_steps": 50, "target_period": 50}
    ddqn.train(make_maze, network=Table, out=out, steps=600, plot_every=0, **settings)
    # Code is never saved, so the function and the network are given again.
    ddqn.resume(out, env=make_maze, network=Table, steps=1200)
    policy = ddqn.load(out, network=Table)
    print(ddqn.evaluate(policy, make_maze, episodes=20))


if __name__ == "__main__":
    main(sys.argv[1])
