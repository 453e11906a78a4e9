"""Three small experiments on the bias of a max, computed afresh for the explanation page.

Figures 1 and 2 are those of van Hasselt, Guez and Silver, "Deep Reinforcement Learning with Double
Q-learning" (AAAI 2016, arXiv 1509.06461). Example 6.7 is from Sutton and Barto, "Reinforcement
Learning: An Introduction" (second edition).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]


def expected_normal_max(actions: NDArray[np.integer]) -> Floats:
    """For each n in `actions`, the mean of the largest of n independent standard normals."""
    x = np.linspace(-9, 9, 1801)  # beyond 9 the density is under 1e-17
    density = np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)
    below = np.array([math.erfc(-point / math.sqrt(2)) / 2 for point in x])
    n = actions[:, None]
    # The largest is x when any one of the n is x and the other n - 1 are below it.
    return np.asarray(np.trapezoid(x * n * density * below ** (n - 1), x))


@dataclass(frozen=True)
class BiasByActions:
    """Figure 1. Every array has one entry for each number of actions."""

    draws: int
    actions: NDArray[np.integer]
    exact_max: Floats
    sampled_max: Floats
    sampled_double: Floats


def bias_by_actions(draws: int = 4000, seed: int = 0) -> BiasByActions:
    """Figure 1: 2 to 1,024 actions, all worth 0, each estimated with standard normal noise."""
    rng = np.random.default_rng(seed)
    actions = 2 ** np.arange(1, 11)
    maxima, doubles = [], []
    for count in actions:
        chooser, scorer = rng.standard_normal((2, draws, count))
        maxima.append(chooser.max(axis=1).mean())
        doubles.append(scorer[np.arange(draws), chooser.argmax(axis=1)].mean())
    return BiasByActions(
        draws, actions, expected_normal_max(actions), np.array(maxima), np.array(doubles)
    )


@dataclass(frozen=True)
class PolynomialFits:
    """One row of Figure 2."""

    formula: str
    degree: int
    states: Floats  # (states,)
    truth: Floats  # (states,), the same for every action
    estimates: Floats  # (actions, states)
    max_error: Floats  # (states,)
    double_error: Floats  # (states,)


def polynomial_fits() -> list[PolynomialFits]:
    """Figure 2: ten equally good actions, whose only errors are those of a fitted polynomial."""

    def bump(states: Floats) -> Floats:
        return 2 * np.exp(-(states**2))

    return [_fit("sin(s)", np.sin, 6), _fit("2 exp(-s²)", bump, 6), _fit("2 exp(-s²)", bump, 9)]


def _fit(formula: str, true_value: Callable[[Floats], Floats], degree: int) -> PolynomialFits:
    states = np.linspace(-6, 6, 1201)
    whole_states = np.arange(-6.0, 7.0)
    # Each action lacks a different pair of neighbours, from (-5, -4) to (4, 5).
    samples = [np.delete(whole_states, [gap, gap + 1]) for gap in range(1, 11)]
    estimates = np.array([Polynomial.fit(at, true_value(at), degree)(states) for at in samples])
    second_estimates = np.roll(estimates, 5, axis=0)  # the fit of the action five places on
    double = second_estimates[estimates.argmax(axis=0), np.arange(len(states))]
    truth = true_value(states)
    return PolynomialFits(
        formula, degree, states, truth, estimates, estimates.max(axis=0) - truth, double - truth
    )


@dataclass(frozen=True)
class TwoStateTask:
    """Example 6.7. From A, right ends with 0 and left leads to B, where every action ends with a
    normal reward of deviation 1. Nothing is discounted."""

    actions_in_b: int = 10
    mean_reward: float = -0.1
    epsilon: float = 0.1
    step_size: float = 0.1
    episodes: int = 300
    runs: int = 10_000

    def share_going_left(self, *, double: bool, seed: int = 0) -> Floats:
        """The share of runs that go left from A, in each episode. All runs learn side by side."""
        rng = np.random.default_rng(seed)
        tables = 2 if double else 1
        # Going right needs no table: its estimate starts at its reward, 0, and so never moves.
        q_left = np.zeros((tables, self.runs))
        q_in_b = np.zeros((tables, self.runs, self.actions_in_b))
        shares = np.empty(self.episodes)
        for episode in range(self.episodes):
            left_or_right = np.column_stack([q_left.sum(axis=0), np.zeros(self.runs)])
            runs = np.flatnonzero(self._act(left_or_right, rng) == 0)
            shares[episode] = len(runs) / self.runs

            chooser = rng.integers(tables, size=len(runs))
            scorer = tables - 1 - chooser  # the other table, or the same if there is only one
            target = q_in_b[scorer, runs, _best(q_in_b[chooser, runs], rng)]
            q_left[chooser, runs] += self.step_size * (target - q_left[chooser, runs])

            action = self._act(q_in_b[:, runs].sum(axis=0), rng)
            reward = rng.normal(self.mean_reward, size=len(runs))
            entry = rng.integers(tables, size=len(runs)), runs, action
            q_in_b[entry] += self.step_size * (reward - q_in_b[entry])
        return shares

    def _act(self, values: Floats, rng: np.random.Generator) -> Indices:
        runs, actions = values.shape
        explores = rng.random(runs) < self.epsilon
        return np.where(explores, rng.integers(actions, size=runs), _best(values, rng))


def _best(values: Floats, rng: np.random.Generator) -> Indices:
    """Each row's argmax. Ties are common while the tables hold zeros, and are broken at random."""
    # The jitter is far below any difference that a reward can make.
    return (values + 1e-12 * rng.random(values.shape)).argmax(axis=1)
