"""Epsilon-greedy actions."""

from collections.abc import Callable

import numpy as np

from ddqn.agent import td
from ddqn.agent.rng import uniform
from ddqn.jit import kernel


class Explorer:
    def __init__(self, seed: int, env_count: int, action_count: int, repeat: int = 1) -> None:
        """An env keeps to a random action, or to being greedy, for `repeat` steps."""
        self._seed, self._steps_a_draw = seed, env_count * repeat
        self._all_legal = np.ones((env_count, action_count), bool)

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
        greedy_count = _explore(self._seed, drawn_at, epsilon, allowed, actions)
        if greedy_count == 0:
            return actions
        best = td.best_action(q_values(), action_mask)
        return best if greedy_count == len(actions) else np.where(actions < 0, best, actions)


@kernel
def _explore(
    seed: int, step: int, epsilon: float, action_mask: np.ndarray, actions: np.ndarray
) -> int:
    """Give each env a random legal action with chance epsilon, else -1. Count the -1s."""
    greedy_count = 0
    for env in range(len(actions)):
        action, draw = -1, 0
        if uniform(seed, step + env, draw) < epsilon:
            while action < 0 or not action_mask[env, action]:
                draw += 1
                action = int(uniform(seed, step + env, draw) * action_mask.shape[1])
        actions[env] = action
        greedy_count += action < 0
    return greedy_count
