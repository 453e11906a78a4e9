"""The training loop: the only one, for new and resumed runs, any envs and every device."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from ddqn import seeds
from ddqn.agent import schedules
from ddqn.agent.exploration import Explorer
from ddqn.agent.learner import Learner
from ddqn.envs.interface import Envs
from ddqn.fast.workers import Task, Workers


@dataclass
class Tally:
    """The score and length so far of each env's episode."""

    scores: list[float]
    lengths: list[int]

    def finish(self, env: int) -> tuple[float, int]:
        result = self.scores[env], self.lengths[env]
        self.scores[env], self.lengths[env] = 0.0, 0
        return result


def rounds(
    envs: Envs, learner: Learner, tally: Tally, workers: Workers
) -> Iterator[tuple[int, list[tuple[float, int]]]]:
    """Step every env once a round. Yield the step count, and the episodes that finished."""
    settings, replay = learner.settings, learner.replay
    exploring_seed = seeds.derive(settings.seed, "exploring")
    explorer = Explorer(exploring_seed, settings.num_envs, envs.spaces.action_count)
    start = workers.defer if envs.releases_gil else Task

    for step in range(replay.rounds * settings.num_envs, settings.steps, settings.num_envs):
        epsilon = schedules.epsilon(settings, step)
        q_values = partial(learner.engine.q_values, envs.observations)
        draw = step - step % (settings.num_envs * settings.epsilon_repeat)
        actions = explorer.act(q_values, envs.legal, epsilon, draw)

        # The envs may step while the learner works. Neither sees the other's result until both
        # are done, so one seed gives one run however the threads race.
        stepping = start(partial(envs.step, actions))
        learner.catch_up(step + settings.num_envs)
        taken = stepping.result()
        learner.settle()

        replay.add(
            taken.action, taken.reward, taken.terminal, taken.last, taken.reached, taken.legal
        )
        for env, score in enumerate(taken.score):
            tally.scores[env] += score
            tally.lengths[env] += 1
        over: np.ndarray = taken.last.nonzero()[0]
        if len(over):
            replay.begin(over, envs.observations, envs.legal)
        yield step + settings.num_envs, [tally.finish(env) for env in over.tolist()]
