"""Epsilon-greedy actions."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ddqn.agent.arrays import best_action
from ddqn.agent.rng import uniform
from ddqn.jit import kernel

# A random action is held for n steps with odds 1/n², as in Dabney, Ostrovski and Barreto (2021).
# Single random actions mostly cancel out, and get nowhere.
_LENGTHS = np.arange(1, 101)
_ODDS = _LENGTHS**-2.0
HOLD_CDF = np.cumsum(_ODDS) / _ODDS.sum()
MEAN_HOLD = float(np.average(_LENGTHS, weights=_ODDS))
GREEDY = -1


class Explorer:
    def __init__(self, seed: int, env_count: int, action_count: int, repeat: int = 1) -> None:
        """An env keeps to a random action, or to being greedy, for `repeat` steps. With 0, it
        holds a random action for a random number of steps."""
        self._seed, self._steps_a_draw = seed, env_count * max(repeat, 1)
        self._holds = repeat == 0
        self._held = np.zeros(
            (2, env_count), np.int64
        )  # the action, and the steps that it has left
        self._all_legal = np.ones((env_count, action_count), bool)
        self.deviated = np.zeros(env_count, bool)  # the last action was not the greedy one

    def act(
        self,
        q_values: Callable[[], np.ndarray],
        action_mask: np.ndarray | None,
        epsilon: float,
        step: int,
    ) -> np.ndarray:
        """`q_values` gives (envs, actions), and is not called if every env explores."""
        actions = np.empty(len(self._all_legal), np.int64)
        allowed = self._all_legal if action_mask is None else action_mask
        drawn_at = step - step % self._steps_a_draw
        if _explore(self._seed, drawn_at, epsilon, self._holds, self._held, allowed, actions):
            _exploit(q_values(), allowed, actions, self.deviated)
        else:
            self.deviated[:] = True
        return actions

    def end_episodes(self, envs: np.ndarray) -> None:
        self._held[:, envs] = 0

    def state_dict(self) -> dict[str, Any]:
        return {"held": self._held.copy()} if self._holds else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._holds:
            self._held[:] = state["held"]


@kernel
def _explore(
    seed: int,
    step: int,
    epsilon: float,
    holds: bool,
    held: np.ndarray,
    action_mask: np.ndarray,
    actions: np.ndarray,
) -> bool:
    """Give each env a random legal action, or GREEDY. Returns whether any is greedy."""
    # Holds start less often, so that epsilon is still the share of random steps.
    chance = epsilon / (epsilon + MEAN_HOLD * (1 - epsilon)) if holds else epsilon
    any_greedy = False
    for env in range(len(actions)):
        action, draw = GREEDY, 0
        if held[1, env] and action_mask[env, held[0, env]]:
            action, held[1, env] = held[0, env], held[1, env] - 1
        elif uniform(seed, step + env, draw) < chance:
            while action == GREEDY or not action_mask[env, action]:
                draw += 1
                action = int(uniform(seed, step + env, draw) * action_mask.shape[1])
            held[0, env], held[1, env], luck = action, 0, uniform(seed, step + env, draw + 1)
            while holds and luck > HOLD_CDF[held[1, env]] and held[1, env] < len(HOLD_CDF) - 1:
                held[1, env] += 1
        else:
            held[1, env] = 0
        actions[env] = action
        any_greedy |= action == GREEDY
    return any_greedy


@kernel
def _exploit(
    values: np.ndarray, action_mask: np.ndarray, actions: np.ndarray, deviated: np.ndarray
) -> None:
    for env, best in enumerate(best_action(values, action_mask)):
        if actions[env] == GREEDY:
            actions[env] = best
        deviated[env] = actions[env] != best
