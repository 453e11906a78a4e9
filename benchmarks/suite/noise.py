"""Each algorithm's bias on ddqn/Noise-v0 under the default preset. Every true value is 0.

python benchmarks/suite/noise.py
"""

from unittest import mock

import numpy as np

import ddqn
from ddqn.agent.networks import Ensemble

STATES = np.random.default_rng(0).standard_normal((2000, 8))
separate = Ensemble.__init__


def sharing_a_body(self, *arguments):
    """Two heads, each fitted to its half of the data, on features that have seen all of it."""
    separate(self, *arguments)
    self.members[1].hidden = self.members[0].hidden


def bias(seed: int, **changes: object) -> float:
    options = {"preset": "control", "steps": 20_000, "eval_episodes": 0, "progress": False}
    with ddqn.Trainer("ddqn/Noise-v0", seed=seed, threads=1, **options, **changes) as trainer:
        trainer.advance()
        return float(trainer.policy.q_values(STATES).max(1).mean())


def row(name: str, **changes: object) -> None:
    print(f"| {name} |", ", ".join(f"{bias(s, **changes):+.1f}" for s in range(3)), "|", flush=True)


if __name__ == "__main__":
    for algorithm in ("dqn", "double", "independent"):
        row(f"`{algorithm}`", algorithm=algorithm)
    with mock.patch.object(Ensemble, "__init__", sharing_a_body):
        row("two heads on one body", algorithm="independent", fast=False)
