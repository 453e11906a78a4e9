"""Playing whole episodes with a policy, for evaluation and for recordings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ddqn import seeds
from ddqn.agent.exploration import Explorer
from ddqn.envs import open_envs
from ddqn.envs.interface import EnvError
from ddqn.envs.names import Source
from ddqn.envs.parallel.pool import Worker
from ddqn.errors import UserError
from ddqn.inference import audit
from ddqn.inference.policy import Policy
from ddqn.settings import Settings
from ddqn.spaces import Spaces

# Called with the Q-values before each step within the limit.
Watcher = Callable[[np.ndarray], None]
# Q-values from elsewhere, for packed observations.
PackedFunction = Callable[[Spaces, np.ndarray], np.ndarray]


class HardCapSettings(Settings):
    """The settings of a command that was given `max_steps`. Here `eval_max_steps` is the most that
    any episode plays, even one that has a time limit."""


@dataclass(frozen=True)
class Episode:
    score: float
    length: int
    capped: bool  # stopped by eval_max_steps or max_steps, not by the env
    trajectory: audit.Trajectory = field(repr=False)
    choices: list[str] = field(repr=False)  # the best action, at each step that allowed several

    @property
    def steps(self) -> int:
        """With those past its time limit."""
        return len(self.trajectory.rewards)


class Player:
    """One env of its own. Scores stop at its time limit, and play goes on for the audit, for at
    most `longest_play_on` steps."""

    def __init__(
        self,
        policy: Policy | PackedFunction,
        source: Source,
        settings: Settings,
        seed: int,
        check_stop: Callable[[], None],
        render: bool = False,
        longest_play_on: float = math.inf,
        worker: Worker | None = None,
    ) -> None:
        saved = policy.spaces if isinstance(policy, Policy) else None
        workers = [worker] if worker else []
        self.envs = open_envs(
            source, settings, [seed], workers=workers, play_on=True, render=render, saved=saved
        )
        spaces = self.envs.spaces
        if isinstance(policy, Policy):
            try:
                policy.blueprint.check_fits(spaces, source.name)
            except UserError:
                self.close()
                raise
        self._values = (
            policy.packed_values if isinstance(policy, Policy) else partial(policy, spaces)
        )
        self._check_stop = check_stop
        self._most = settings.episode_cap if isinstance(settings, HardCapSettings) else math.inf
        self._cap = self._most if self.envs.has_time_limit else settings.episode_cap
        self._play_on = min(
            audit.horizon(settings.gamma) - 1, audit.LONGEST_PLAY_ON, longest_play_on
        )
        self._explorer = Explorer(seeds.derive(seed, "exploring"), 1, spaces.action_count)
        self._seed, self._is_game = seed, source.game is not None
        self.steps, self._next, self._under_way = 0, 0, False

    def play(
        self,
        epsilon: float,
        watch: Watcher | None = None,
        play_on: bool = True,
        number: int | None = None,
    ) -> Episode:
        """The next episode, or the one of that `number`. In a Gymnasium env, the number alone
        decides its seed and its random actions."""
        envs, limit, further = self.envs, self._cap, self._play_on * play_on
        number = self._next if number is None else number
        if self._under_way or number != self._next:
            envs.restart(0, None if self._is_game else self._seed + number)
        self._next, first_draw = number + 1, self.steps if self._is_game else number << 32
        rewards: list[float] = []
        score, estimates, terminals, choices = 0.0, [], [], []
        self._under_way, ended, capped = True, False, False
        reached, action_mask = envs.observations, envs.action_mask
        while (t := len(rewards)) < min(limit + further, self._most):
            self._check_stop()
            values = self._values(reached)
            if t < limit:
                best, estimate = _best(values, action_mask)
                estimates.append(estimate)
                if action_mask is None or np.count_nonzero(action_mask) > 1:
                    choices.append(envs.action_names[best])
                if watch:
                    watch(values[0])
            actions = self._explorer.act(values.view, action_mask, epsilon, first_draw + t)
            self.steps += 1
            try:
                step = envs.step(actions)
            except EnvError:
                if t < limit:
                    raise
                break  # it was not made to go past its limit
            reached, action_mask = step.reached, step.action_mask
            score += step.score[0] if t < limit else 0
            rewards.append(step.reward.item())
            terminals.append(ended := step.terminal.item())
            if envs.overtime:
                limit = min(limit, t + 1)
            if step.last.item():
                self._under_way = False
                break
            capped |= t + 1 == self._cap and not envs.overtime
            if ended and t >= limit - 1:  # a lost life completes the last returns
                break
        final = math.nan if ended else _best(self._values(reached), action_mask)[1]
        trajectory = audit.Trajectory(estimates, rewards, terminals, ended, final)
        return Episode(score, len(estimates), capped, trajectory, choices)

    def close(self) -> None:
        self.envs.close()


def _best(values: np.ndarray, action_mask: np.ndarray | None) -> tuple[int, float]:
    """The best legal action, and its value."""
    action = (values if action_mask is None else np.where(action_mask, values, -np.inf)).argmax()
    return int(action), values.item(action)
