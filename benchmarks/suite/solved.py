"""Tasks in the style of real work, in raw units, and small enough to solve exactly."""

from collections.abc import Iterator
from functools import cache
from itertools import product

import gymnasium as gym
import numpy as np
from scipy.stats import poisson

GAMMA, HORIZON = 0.99, 200


class Solved(gym.Env):
    """A subclass lists its `states` and `actions`, and what can follow each pair."""

    states: list[tuple]
    actions: int
    start: tuple

    def outcomes(self, state: tuple, action: int) -> Iterator[tuple[float, tuple | None, float]]:
        """Chance, next state (None at an ending) and reward."""
        raise NotImplementedError

    def observe(self, state: tuple) -> list[float]:
        raise NotImplementedError

    def __init__(self) -> None:
        self.observations = np.array([self.observe(state) for state in self.states], np.float32)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self.observations.shape[1:])
        self.action_space = gym.spaces.Discrete(self.actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._at = self.states.index(self.start)
        return self.observations[self._at], {}

    def step(self, action):
        cumulative, reached, rewards = self._table()[self._at, action]
        drawn = cumulative.searchsorted(self.np_random.random() * cumulative[-1])
        ended = reached[drawn] < 0
        self._at = self._at if ended else reached[drawn]
        return self.observations[self._at], rewards[drawn], ended, False, {}

    def expected(self, policy: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """For (states, actions) chances: the score, each state's share of visits, and its value."""
        moves, rewards = self._model()
        moves, rewards = np.einsum("sa,sat->st", policy, moves), (policy * rewards).sum(1)
        here, visits = np.eye(len(moves))[self.states.index(self.start)], 0
        for _ in range(HORIZON):
            here, visits = here @ moves, visits + here
        values = np.linalg.solve(np.eye(len(moves)) - GAMMA * moves, rewards)
        return float(visits @ rewards), visits / visits.sum(), values

    def optimum(self) -> float:
        moves, rewards = self._model()
        policy = np.eye(self.actions)[rewards.argmax(1)]
        for _ in range(30):  # policy iteration
            best = (rewards + GAMMA * moves @ self.expected(policy)[2]).argmax(1)
            policy = np.eye(self.actions)[best]
        return self.expected(policy)[0]

    @classmethod
    @cache
    def _table(cls) -> dict:
        env, index = cls(), {state: i for i, state in enumerate(cls.states)} | {None: -1}
        table = {}
        for state, action in product(cls.states, range(cls.actions)):
            chances, reached, rewards = zip(*env.outcomes(state, action), strict=True)
            cumulative = np.cumsum(chances) / sum(chances)
            table[index[state], action] = (
                cumulative,
                [index[s] for s in reached],
                [*map(float, rewards)],
            )
        return table

    @classmethod
    @cache
    def _model(cls) -> tuple[np.ndarray, np.ndarray]:
        count = len(cls.states)
        moves, means = np.zeros((count, cls.actions, count + 1)), np.zeros((count, cls.actions))
        for pair, (cumulative, reached, rewards) in cls._table().items():
            np.add.at(moves[pair], reached, chances := np.diff(cumulative, prepend=0))
            means[pair] = chances @ rewards
        return moves[..., :-1], means


class Stock(Solved):
    """Order pallets of 50 items, which arrive overnight. Weekends sell more. Rewards are euros."""

    states, actions, start = list(product(range(25), range(7))), 5, (5, 0)

    def observe(self, state):
        return [50 * state[0], state[1]]

    def outcomes(self, state, action):
        (stock, day), order = state, 4 * action
        for demand, chance in enumerate(poisson.pmf(range(16), 6 if day > 4 else 3)):
            left = max(stock - demand, 0)
            profit = 900 * (stock - left) - 400 * order - 1000 * (order > 0) - 30 * left
            yield chance, (min(left + order, 24), (day + 1) % 7), profit


class Battery(Solved):
    """Buy, hold or sell a kilowatt-hour as the price wanders. Rewards are thousands of euros."""

    states, actions, start = list(product(range(11), range(9))), 3, (0, 4)

    def observe(self, state):
        return [1000 * state[0], 0.04 + 0.03 * state[1]]  # watt-hours; euros a kilowatt-hour

    def outcomes(self, state, action):
        (charge, level), price = state, self.observe(state)[1] / 1000
        change = min(max(charge + action - 1, 0), 10) - charge
        chances = np.exp(-((np.arange(9) - (4 + 0.7 * (level - 4))) ** 2) / 4)
        for following, chance in enumerate(chances):
            yield chance, (charge + change, following), -change * price * (1 if change > 0 else 0.9)


class Queues(Solved):
    """One server, two queues, and a step lost when it changes queue. Rewards are costs."""

    states, actions, start = list(product(range(11), range(11), range(2))), 2, (0, 0, 0)

    def observe(self, state):
        return list(state)

    def outcomes(self, state, action):
        for first, second, served in product((0, 1), repeat=3):
            chance = (0.8, 0.2)[first] * (0.75, 0.25)[second] * (0.2, 0.8)[served]
            waiting = list(state[:2])
            waiting[action] -= served and action == state[2] and waiting[action] > 0
            waiting = min(waiting[0] + first, 10), min(waiting[1] + second, 10)
            yield chance, (*waiting, action), -(45 * waiting[0] + 15 * waiting[1])


class Maintenance(Solved):
    """Run, service or replace a machine that wears, and may break. Rewards are dollars."""

    states, actions, start = list(product(range(12), range(6))), 3, (0, 0)

    def observe(self, state):
        return [330 + 2.5 * state[0], 20_000 * state[1]]  # kelvin; hours of age

    def outcomes(self, state, action):
        wear, age = state
        if action:
            yield (1, (age, min(age + 1, 5)), -9000) if action == 1 else (1, (0, 0), -30_000)
            return
        breaks, wears, output = 0.0015 * wear**2, 0.25 + 0.05 * age, 5000 - 200 * wear
        yield breaks, (0, 0), -80_000
        yield (1 - breaks) * wears, (min(wear + 1, 11), age), output
        yield (1 - breaks) * (1 - wears), state, output


class Seats(Solved):
    """Price 15 seats over the 40 days before a flight. Rewards are cents."""

    states, actions, start = list(product(range(1, 16), range(1, 41))), 6, (15, 40)

    def observe(self, state):
        return [state[0], 86_400 * state[1]]  # seats; seconds left

    def outcomes(self, state, action):
        (seats, days), price = state, 4000 * (action + 1)
        sells = np.exp(-((price / (20_000 - 250 * days)) ** 2))
        for sold, chance in enumerate((1 - sells, sells)):
            is_over = days == 1 or seats == sold
            yield chance, None if is_over else (seats - sold, days - 1), sold * price
