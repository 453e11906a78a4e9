"""Playing whole episodes with a policy, for evaluation and for recordings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ddqn import seeds
from ddqn.agent.exploration import Explorer
from ddqn.envs import open_envs
from ddqn.envs.interface import EnvError
from ddqn.envs.names import Source
from ddqn.errors import UserError
from ddqn.inference import audit
from ddqn.inference.policy import Policy
from ddqn.settings import Settings

# Called with the Q-values before each step within the limit.
Watcher = Callable[[np.ndarray], None]


@dataclass(frozen=True)
class Episode:
    score: float
    length: int
    capped: bool  # stopped by eval_max_steps, not by the env
    trace: audit.Trace = field(repr=False)


class Player:
    """One env of its own. Scores stop at its time limit, and play goes on for the audit."""

    def __init__(
        self,
        policy: Policy,
        source: Source,
        settings: Settings,
        seed: int,
        check_stop: Callable[[], None],
        render: bool = False,
    ) -> None:
        self.envs = open_envs(source, settings, [seed], play_on=True, render=render)
        try:
            policy.blueprint.check_fits(self.envs.spaces, source.name)
        except UserError:
            self.close()
            raise
        self._policy, self._settings, self._check_stop = policy, settings, check_stop
        self._explorer = Explorer(seeds.derive(seed, "exploring"), 1, policy.spaces.action_count)
        self._steps, self._under_way = 0, False

    def play(self, epsilon: float, watch: Watcher | None = None, play_on: bool = True) -> Episode:
        envs = self.envs
        if self._under_way:
            envs.restart(0)
        limit = math.inf if envs.has_time_limit else self._settings.episode_cap
        further = min(audit.horizon(self._settings.gamma) - 1, audit.LONGEST_PLAY_ON) * play_on
        rewards: list[float] = []
        score, estimates, terminals = 0.0, [], []
        self._under_way, ended = True, False
        while (t := len(rewards)) < limit + further:
            self._check_stop()
            values, action_mask = self._policy.packed_values(envs.observations), envs.action_mask
            if t < limit:
                estimates.append(
                    max((values[0] if action_mask is None else values[action_mask]).tolist())
                )
                if watch:
                    watch(values[0])
            actions = self._explorer.act(values.view, action_mask, epsilon, self._steps)
            self._steps += 1
            try:
                step = envs.step(actions)
            except EnvError:
                if t < limit:
                    raise
                break  # it was not made to go past its limit
            score += step.score[0] if t < limit else 0
            rewards.append(step.reward.item())
            terminals.append(ended := step.terminal.item())
            if envs.overtime:
                limit = min(limit, t + 1)
            if step.last.item():
                self._under_way = False
                break
            if ended and t >= limit - 1:  # a lost life completes the last returns
                break
        went_on = len(rewards) > limit or (len(rewards) == limit and self._under_way)
        capped = went_on and not envs.has_time_limit
        return Episode(
            score, len(estimates), capped, audit.Trace(estimates, rewards, terminals, ended)
        )

    def close(self) -> None:
        self.envs.close()
