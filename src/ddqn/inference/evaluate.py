"""Playing an evaluation's episodes."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from typing import Any

from ddqn import seeds
from ddqn.agent.custom_network import OwnNetwork
from ddqn.engines import machine
from ddqn.engines.threads import ThreadPool
from ddqn.envs import kept_open
from ddqn.envs.names import EnvFunction, Source
from ddqn.envs.parallel.choice import with_workers
from ddqn.errors import Interrupted, UserError
from ddqn.inference.audit import EpisodeSums, sums_of
from ddqn.inference.budget import AMPLE_STEPS, USUAL_EPISODES, Budget
from ddqn.inference.episodes import in_order
from ddqn.inference.evaluation import Evaluation, summarize
from ddqn.inference.play import Episode, HardCapSettings, PackedFunction, Player
from ddqn.inference.policy import Policy, as_policy
from ddqn.settings import Settings


def evaluate(
    policy: Policy | str | os.PathLike,
    env: str | EnvFunction | Source | None = None,
    *,
    episodes: int | None = None,
    seed: int = 0,
    epsilon: float | None = None,
    max_steps: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    env_workers: int | None = None,
    network: OwnNetwork | None = None,
) -> Evaluation:
    """Play whole episodes. What is not given is as in the run that trained the policy."""
    policy = as_policy(policy, network)
    if episodes == 0:
        raise UserError("episodes must be at least 1.")
    settings = with_given(
        policy.settings,
        env_kwargs,
        eval_episodes=episodes or policy.settings.eval_episodes or "auto",
        seed=seed,
        eval_epsilon=epsilon,
        eval_max_steps=max_steps,
        env_workers=env_workers,
    )
    source, cores = policy.blueprint.source(env), machine.cores()
    with closing(ThreadPool(cores)) as threads, ExitStack() as stack:
        if source is not env:  # a Trainer's has its workers already
            stack.enter_context(kept_open(source))
            steps = 200 * episodes if episodes else AMPLE_STEPS // 2  # a guess
            choosing = with_workers(source, settings, policy.spaces, cores, steps)
            source, _ = stack.enter_context(choosing)
        seed = seeds.derive(settings.seed, "asked")
        return score(policy, source, settings, seed, threads, asked=True)


def with_given(base: Settings, env_kwargs: dict[str, Any] | None, **given: Any) -> Settings:
    """`base`, with the arguments of a command. None stands for one that was left out."""
    changes = {name: value for name, value in given.items() if value is not None}
    settings = base.changed({**changes, "env_kwargs": base.env_kwargs | (env_kwargs or {})})
    return HardCapSettings(**settings.model_dump()) if "eval_max_steps" in changes else settings


def score(
    policy: Policy | PackedFunction,
    source: Source,
    settings: Settings,
    seed: int,
    threads: ThreadPool,
    check_stop: Callable[[], None] = lambda: None,
    *,
    final: bool = False,
    asked: bool = False,
) -> Evaluation:
    """A run's periodic evaluation, its `final` one, or one that the user `asked` for.

    Each env has a fixed share of the episodes. To take the first that finish would favour short
    ones, and make the result depend on the number of threads.
    """
    budget = Budget.asked() if asked else (Budget.final if final else Budget.periodic)(settings)
    is_auto = settings.eval_episodes == "auto" and not source.game  # no game's episodes are cheap
    total = USUAL_EPISODES if settings.eval_episodes == "auto" else settings.eval_episodes
    env_count = min(total, 4 if total < 64 else 16) if source.game else 1
    epsilon, is_over = settings.eval_epsilon, threading.Event()

    def check() -> None:
        check_stop()
        if is_over.is_set():
            raise Interrupted("Stopped.")

    def opened(index: int, check: Callable[[], None], **where: Any) -> Player:
        own_seed = seeds.derive(seed, "env", index)
        play_on = budget.play_on if is_auto else math.inf
        return Player(policy, source, settings, own_seed, check, longest_play_on=play_on, **where)

    def play(player: Player, number: int) -> Episode:
        return player.play(epsilon, number=number)

    def play_share(index: int) -> list[Episode]:
        try:
            with closing(opened(index, check)) as player:
                return [player.play(epsilon) for _ in range(index, total, env_count)]
        except KeyboardInterrupt:  # only the main thread hears Ctrl-C
            is_over.set()
            raise

    if source.game:
        shares = [partial(play_share, index) for index in range(env_count)]
        in_threads = isinstance(policy, Policy) and policy.is_compiled
        try:
            played = threads.together(shares) if in_threads else [share() for share in shares]
        finally:
            is_over.set()  # or helpers would play on after a Ctrl-C that came while waiting
        return summarize([episode for share in played for episode in share], source, settings)
    likely, is_cheap = math.inf if is_auto else total, source.is_cheap
    with closing(in_order(partial(opened, 0), source.workers, play, check, likely)) as coming:
        episodes, steps = list[Episode](), 0
        while budget.has_room(len(episodes), steps, is_cheap) if is_auto else len(episodes) < total:
            episodes.append(next(coming))
            steps += episodes[-1].steps
        further = () if is_auto else _further(coming, len(episodes), steps, budget, settings)
        return summarize(episodes, source, settings, further)


def _further(
    coming: Iterator[Episode], played: int, steps: int, budget: Budget, settings: Settings
) -> Iterator[EpisodeSums]:
    """Episodes that are not scored, and are played only if the audit draws them."""
    left = budget.further_steps
    for episode in islice(coming, budget.further_episodes(played, steps)):
        yield sums_of(episode.trajectory, settings.gamma)
        if (left := left - episode.steps) <= 0:
            return
