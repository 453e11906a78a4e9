"""Act, step, learn, store: the one loop, for new and resumed runs, any envs and every device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from ddqn import seeds
from ddqn.agent import schedules
from ddqn.agent.exploration import Explorer
from ddqn.agent.learner import Learner
from ddqn.engines.threads import ThreadPool
from ddqn.envs.interface import Envs


class Loop:
    def __init__(self, envs: Envs, learner: Learner, pool: ThreadPool) -> None:
        self.envs, self.learner, self.pool = envs, learner, pool
        self.settings, self.replay = settings, _ = learner.settings, learner.replay
        seed, count = seeds.derive(settings.seed, "exploring"), settings.num_envs
        self._explorer = Explorer(seed, count, envs.spaces.action_count, settings.epsilon_repeat)
        self._scores, self._lengths = [0.0] * count, [0] * count  # of the episodes under way
        # Of a round that was cut short. The network has moved on, and might now choose others.
        self._chosen: np.ndarray | None = None

    @property
    def step(self) -> int:
        return self.replay.rounds * self.settings.num_envs

    def start(self) -> None:
        self._begin(np.arange(self.settings.num_envs))

    def round(self) -> list[tuple[float, int, dict[str, float]]]:
        """Step every env once. Returns the score, length and last info of episodes that ended."""
        envs, learner, step = self.envs, self.learner, self.step
        if (actions := self._chosen) is None:
            q_values = partial(learner.engine.q_values, envs.observations)
            epsilon = schedules.epsilon(self.settings, step)
            actions = self._chosen = self._explorer.act(q_values, envs.action_mask, epsilon, step)

        # Emulators and workers step while the learner works. Neither sees the other's result
        # until both are done, so one seed gives one run however they race.
        finish_step = self.pool.defer(envs.start_step(actions), shared=envs.releases_gil)
        learner.update_until(step + len(actions))
        try:
            taken, self._chosen = finish_step(), None
        finally:
            learner.synchronize()

        self.replay.add(
            taken.action,
            taken.reward,
            taken.terminal,
            taken.last,
            taken.reached,
            taken.action_mask,
            self._explorer.deviated,
        )
        for env, score in enumerate(taken.score):
            self._scores[env] += score
            self._lengths[env] += 1
        if True not in taken.last.tolist():
            return []
        ended = self._begin(taken.last.nonzero()[0])
        infos = taken.final_info or [{}] * len(ended)
        return [(*end, info) for end, info in zip(ended, infos, strict=True)]

    @contextmanager
    def lending_envs(self) -> Iterator[None]:
        """For evaluations and recordings, where there can be only one env at a time."""
        restarted: list[int] = []
        try:
            with self.envs.lent() as restarted:
                yield
        finally:
            if restarted:
                self._begin(np.array(restarted))

    def state_dict(self) -> dict[str, Any]:
        chosen = {"actions": self._chosen, "deviated": self._explorer.deviated.copy()}
        return {
            **({} if self._chosen is None else {"chosen": chosen}),
            "weights": self.learner.engine.weights().state_dict(),
            "learner": self.learner.state_dict(),
            "replay": self.replay.state_dict(),
            "explorer": self._explorer.state_dict(),
            "envs": self.envs.state_dict(),
            "episodes": {"scores": list(self._scores), "lengths": list(self._lengths)},
        }

    def load_state_dict(
        self, state: Mapping[str, Any], played: Callable[[int], None] = lambda steps: None
    ) -> list[int]:
        """All but the weights and replay, which must be in place. Returns the envs that could not
        be played again, and so have started a new episode."""
        self.learner.load_state_dict(state["learner"])
        self._explorer.load_state_dict(state["explorer"])
        self._scores, self._lengths = state["episodes"]["scores"], state["episodes"]["lengths"]
        if chosen := state.get("chosen"):
            self._chosen, self._explorer.deviated[:] = chosen["actions"], chosen["deviated"]
        if diverged := self.envs.load_state_dict(state["envs"], played):
            self._chosen = None
            self._begin(np.array(diverged))
        return diverged

    def _begin(self, envs: np.ndarray) -> list[tuple[float, int]]:
        """These envs have started new episodes. Returns the scores and lengths of their last."""
        self.replay.begin(envs, self.envs.observations, self.envs.action_mask)
        self._explorer.end_episodes(envs)
        ended = []
        for env in envs.tolist():
            ended.append((self._scores[env], self._lengths[env]))
            self._scores[env], self._lengths[env] = 0.0, 0
        return ended
