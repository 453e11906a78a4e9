"""The training loop: the only one, for new and resumed runs, any envs and every device."""

from collections.abc import Iterator
from functools import partial

from ddqn import seeds
from ddqn.agent import schedules
from ddqn.agent.exploration import Explorer
from ddqn.agent.learner import Learner
from ddqn.engines.threads import ThreadPool
from ddqn.envs.interface import Envs, Step


def rounds(envs: Envs, learner: Learner, workers: ThreadPool) -> Iterator[tuple[int, Step]]:
    """Step every env once a round. Yield the step count, and the step taken."""
    settings, replay = learner.settings, learner.replay
    seed, env_count = seeds.derive(settings.seed, "exploring"), settings.num_envs
    explorer = Explorer(seed, env_count, envs.spaces.action_count, settings.epsilon_repeat)

    for step in range(replay.rounds * env_count, settings.steps, env_count):
        q_values = partial(learner.engine.q_values, envs.observations)
        actions = explorer.act(q_values, envs.action_mask, schedules.epsilon(settings, step), step)

        # Emulators step on another thread while the learner works. Neither sees the other's
        # result until both are done, so one seed gives one run however the threads race.
        finish_step = workers.defer(partial(envs.step, actions), shared=envs.releases_gil)
        learner.update_until(step + env_count)
        taken = finish_step()
        learner.synchronize()

        replay.add(
            taken.action, taken.reward, taken.terminal, taken.last, taken.reached, taken.action_mask
        )
        if True in taken.last.tolist():
            replay.begin(taken.last.nonzero()[0], envs.observations, envs.action_mask)
        yield step + env_count, taken
