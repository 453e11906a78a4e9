"""Whether an env gains from workers, and is the same env there. A spare copy shows both."""

import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np

from ddqn.envs.gym import GymEnvs
from ddqn.envs.interface import Envs
from ddqn.envs.names import Source
from ddqn.envs.parallel.pool import Workers
from ddqn.envs.parallel.remote import WorkerEnvs
from ddqn.errors import UserError
from ddqn.settings import Settings
from ddqn.spaces import Spaces

TRIAL_STEPS = 5
STEPS_AN_EPISODE = 200  # a guess, to share out the cost of a reset
QUICK_STEP = 0.0003  # seconds; the messages would take as long as is gained
STARTING_SECONDS = 1
EVALUATION_WORKERS = 10  # one for each of an evaluation's usual episodes
MOST_WORKERS = 32  # unless more are asked for


class Trial(NamedTuple):
    digests: list[set[int]]  # of every env: what each step gave, and the state after it
    seconds: float  # a step
    busy_seconds: float  # of those, on a core
    slowest: float


@contextmanager
def with_workers(
    source: Source, settings: Settings, saved: Spaces, cores: int, steps: int
) -> Iterator[tuple[Source, str]]:
    """The source, with its `workers` if so many `steps` are worth them, and in words where and
    why its envs are stepped. For a game, that is nothing."""
    with ExitStack() as stack:
        try:
            workers, how = _choose(stack, source, settings, saved, cores, steps)
        except UserError as error:  # if it is the env's fault, the run will meet it too
            stack.close()
            workers, how = None, f"in this process, since it cannot be moved. {error}".rstrip(".")
        yield replace(source, workers=workers) if workers else source, how


def _choose(
    stack: ExitStack, source: Source, settings: Settings, saved: Spaces, cores: int, steps: int
) -> tuple[Workers | None, str]:
    here, alone = "in this process", "in this process, since it cannot be copied"
    if source.game:
        return None, ""
    most = max(settings.num_envs, EVALUATION_WORKERS * bool(settings.eval_episodes))
    if saved.exclusive or settings.env_workers == 1 or most == 1:
        return None, alone if saved.exclusive else here

    def spare() -> closing[GymEnvs]:
        return closing(GymEnvs(source, settings, [0], False, False, saved))

    with ExitStack() as trying:
        try:
            started, envs = time.perf_counter(), trying.enter_context(spare())
        except UserError:  # the run will say what is wrong, in its place
            return None, here
        making = time.perf_counter() - started
        if envs.spaces.exclusive:
            return None, alone
        # Before any step: what cannot be pickled is often shared, as a connection or a counter is.
        pickled = _pickled(source, envs.spec)
        try:
            start, first = envs.state_dict(), _try(envs)
        except UserError:
            return None, here
        if (size := min(settings.env_workers or _size(first, cores, steps), most)) < 2:
            return None, here
        slowest = max(making, first.slowest) * -(-settings.num_envs // size)
        workers = stack.enter_context(closing(Workers(size, slowest)))
        envs.load_state_dict(start)
        repeats = _try(envs).digests == first.digests

    workers.gather([worker.ask("load", 0, pickled) for worker in workers.all])
    with closing(WorkerEnvs(workers, workers.all, settings, [0] * size, False, saved)) as moved:
        is_same = _try(moved).digests == first.digests
    if not is_same:
        with spare() as envs:
            if _try(envs).digests == first.digests:  # otherwise it is never the same twice
                raise UserError(
                    "In a worker it gives other results, so it may depend on something that your "
                    "program has set. Set that in the function that makes the env."
                )
    workers.in_any_order = repeats or not is_same
    pace = f"a step takes {first.seconds * 1000:,.1f} ms"
    return workers, f"in {size} worker processes ({pace})"


def _size(trial: Trial, cores: int, steps: int) -> int:
    """Enough to keep the cores busy, which takes many if the env mostly waits."""
    size = round(min(cores * trial.seconds / max(trial.busy_seconds, 1e-9), MOST_WORKERS))
    gain = steps * trial.seconds * (1 - 1 / max(size, 1))
    return size if trial.seconds > QUICK_STEP and gain > STARTING_SECONDS else 1


def _try(envs: Envs) -> Trial:
    """Start an episode and take a few steps. The median leaves out what happens only at first."""
    digests, times = [], []
    for t in range(1 + TRIAL_STEPS):
        everything = np.ones((len(envs.observations), envs.spaces.action_count), bool)
        masks = everything if envs.action_mask is None else envs.action_mask
        actions = np.array([legal[t % len(legal)] for legal in map(np.flatnonzero, masks)])
        before = time.perf_counter(), time.process_time()
        if t:
            step = envs.step(actions)
        else:
            envs.load_state_dict(envs.state_dict())  # a reset
        times.append(np.subtract((time.perf_counter(), time.process_time()), before))
        if t:  # a step that ends an episode leaves no mark in the state of the next
            digests.append({*map(zlib.crc32, step.reached), *map(hash, step.score)})
        digests.append({past["digest"] for past in envs.state_dict()})
    seconds, busy = (median(each[1:]) + each[0] / STEPS_AN_EPISODE for each in np.transpose(times))
    return Trial(digests, seconds, busy, np.max(times))


def _pickled(source: Source, spec: gym.envs.registration.EnvSpec | None) -> bytes:
    """With its registration: what a script has registered, a new process does not know."""
    try:
        return cloudpickle.dumps((source, spec and gym.registry.get(spec.id)))
    except Exception as error:
        raise UserError(
            f"Pickling it raised {type(error).__name__}: {error}. If it is slow, define it in a "
            "file that you import, so that workers can step it."
        ) from None
