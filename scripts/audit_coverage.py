"""How often the audit calls a perfect network biased, and how often it catches one that is far off.

Episodes are simulated. Each audit draws its own from a pool, whose mean reward is the true one.
"""

import numpy as np

from ddqn.inference.audit import EpisodeSums, Trajectory, audit, sums_of
from ddqn.inference.budget import Budget

GAMMA = 0.99
EPISODES = 5, 10, 30, 100
REWARDS = {
    "1 with chance 0.03": lambda rng, n: 1.0 * (rng.random(n) < 0.03),
    "1 with chance 0.002": lambda rng, n: 1.0 * (rng.random(n) < 0.002),
    "-1, or 100 with chance 0.03": lambda rng, n: np.where(rng.random(n) < 0.03, 100.0, -1.0),
    "always 1": lambda rng, n: np.ones(n),
    "normal, mean 1 and sd 1": lambda rng, n: rng.normal(1, 1, n),
    "exponential": lambda rng, n: rng.exponential(1, n),
    "lognormal, sigma 2": lambda rng, n: rng.lognormal(0, 2, n),
    "Pareto, index 1.5": lambda rng, n: 1 + rng.pareto(1.5, n),
}
# An episode's length, and whether it ends with its only reward. The others are cut off.
SHAPES = {
    "1 step": (1, True),
    "50 steps, the last pays": (50, True),
    "50 steps, all pay, cut off": (50, False),
    "1,000 steps, the last pays": (1000, True),
}
FAR_OFF = 10  # times the true value


def pool(rewards: str, shape: str, factor: float, size: int = 20_000) -> np.ndarray:
    """The sums of episodes, for a network that gives `factor` times each state's value."""
    steps, last_pays = SHAPES[shape]
    rng = np.random.default_rng(0)
    if last_pays:  # the sums are linear in the one reward, so two real ones give all the rest
        paid = REWARDS[rewards](rng, size)
        values = factor * paid.mean() * GAMMA ** np.arange(steps)[::-1]
        ends = np.arange(steps) == steps - 1
        none, one = (sums_of(Trajectory(values, ends * r, ends, True), GAMMA) for r in (0.0, 1.0))
        sums = np.tile(np.array(none), (size, 1))
        sums[:, 2] += paid * (one.error - none.error)
        sums[:, 5:7] = np.sort(paid[:, None] * [one.lowest, one.highest])
        sums[:, 7:] = np.c_[abs(paid), np.ones(size)]
        return sums
    paid = REWARDS[rewards](rng, (size // 4, steps))
    value = factor * paid.mean() / (1 - GAMMA)
    trajectories = (
        Trajectory([value] * steps, r, [False] * steps, False, value) for r in paid.tolist()
    )
    return np.array([sums_of(trajectory, GAMMA) for trajectory in trajectories])


def verdicts(sums: np.ndarray, episodes: int, trials: int) -> float:
    """The share of audits whose interval leaves out 0, with the budget of `ddqn evaluate`."""
    rng, found = np.random.default_rng(1), 0
    affordable = Budget.asked().further_episodes(episodes, episodes * int(sums[0, 0]))
    rows = [EpisodeSums(*row) for row in sums.tolist()]
    for _ in range(trials):
        drawn = (rows[index] for index in rng.integers(len(rows), size=episodes + affordable))
        result = audit([next(drawn) for _ in range(episodes)], drawn)
        found += result.value_bias_low > 0 or result.value_bias_high < 0
    return found / trials


if __name__ == "__main__":
    print("| Rewards |", " | ".join(SHAPES), "|\n" + "|---" * (len(SHAPES) + 1) + "|")
    for rewards in REWARDS:
        cells = []
        for shape in SHAPES:
            perfect = pool(rewards, shape, 1)
            false = max(verdicts(perfect, episodes, 1000) for episodes in EPISODES)
            caught = verdicts(pool(rewards, shape, FAR_OFF), 10, 200)
            cells.append(f"{false:.0%} / {caught:.0%}")
        print(f"| {rewards} |", " | ".join(cells), "|", flush=True)
