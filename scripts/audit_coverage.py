"""How often the audit's 95% interval holds the true bias, on simulated episodes."""

import numpy as np

from ddqn.inference.audit import Trace, audit

BIAS = 2.0  # every reward has mean 0, so this estimate is all bias


def episode(rng: np.random.Generator, steps: int) -> Trace:
    terminals = [False] * (steps - 1) + [True]
    return Trace([BIAS] * steps, rng.normal(size=steps).tolist(), terminals, ended=True)


def coverage(episodes: int, trials: int) -> float:
    rng, covered = np.random.default_rng(1), 0
    for _ in range(trials):
        result = audit([episode(rng, steps) for steps in rng.geometric(0.1, episodes)], 0.95)
        covered += result.value_bias_low < BIAS < result.value_bias_high
    return covered / trials


if __name__ == "__main__":
    for count in (5, 10, 30, 100):
        print(f"{count} episodes: {coverage(count, 2000):.0%}")
