"""Evaluation: true scores over whole episodes, and the value audit."""

import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

from ddqn import published, seeds
from ddqn.agent.networks import OwnNetwork
from ddqn.digits import number_text
from ddqn.engines import machine
from ddqn.engines.threads import ThreadPool
from ddqn.envs import kept_open
from ddqn.envs.names import EnvFunction, Source
from ddqn.envs.parallel.choice import with_workers
from ddqn.errors import Interrupted, UserError
from ddqn.inference.audit import Audit, EpisodeSums, audit, sums_of
from ddqn.inference.budget import AMPLE_STEPS, USUAL_EPISODES, Budget
from ddqn.inference.episodes import in_order
from ddqn.inference.play import Episode, HardCapSettings, PackedFunction, Player
from ddqn.inference.policy import Policy, load
from ddqn.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Evaluation(Audit):
    episodes: int
    score_mean: float
    score_std: float
    score_low: float | None = None  # a 95% interval for the mean
    score_high: float | None = None
    scores: list[float]
    lengths: list[int]
    capped: int  # episodes that eval_max_steps or max_steps stopped
    game: str | None
    human_normalised: float | None  # percent, for the paper's 49 games
    choices: dict[str, int] = field(default_factory=dict)  # times that each action was the best

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def score_in_words(self) -> str:
        if self.score_low is None or self.score_high is None:
            return number_text(self.score_mean)
        ends = f"{number_text(self.score_low)} to {number_text(self.score_high)}"
        return f"{number_text(self.score_mean)} (95% interval {ends})"

    def __repr__(self) -> str:
        lines = [
            f"Score {self.score_in_words()} over "
            f"{self.episodes:,} episode{'s' * (self.episodes > 1)} "
            f"({number_text(min(self.scores))} to {number_text(max(self.scores))}, "
            f"sd {number_text(self.score_std)})."
        ]
        if self.capped:
            cap = f"the cap of {max(self.lengths):,} steps"
            lines.append(f"{self.capped} met {cap} (eval_max_steps or max_steps).")
        if self.game in published.PAPER_SCORES:
            paper = published.PAPER_SCORES[self.game]
            dqn, double = (
                published.human_normalised(self.game, score)
                for score in (paper.dqn, paper.double_dqn)
            )
            lines.append(
                f"Human-normalised: {self.human_normalised:.1f}%. After 50M steps, the paper's "
                f"DQN has {dqn:.1f}% and its Double DQN {double:.1f}%."
            )
        return "\n".join([*lines, self.in_words()])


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
    policy = policy if isinstance(policy, Policy) else load(policy, network)
    if episodes == 0:
        raise UserError("episodes must be at least 1.")
    settings = playing_settings(
        policy,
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


def playing_settings(policy: Policy, env_kwargs: dict[str, Any] | None, **given: Any) -> Settings:
    return with_given(policy.settings, env_kwargs, **given)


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
        return _summary([episode for share in played for episode in share], source, settings)
    likely, is_cheap = math.inf if is_auto else total, source.is_cheap
    with closing(in_order(partial(opened, 0), source.workers, play, check, likely)) as coming:
        episodes, steps = list[Episode](), 0
        while budget.has_room(len(episodes), steps, is_cheap) if is_auto else len(episodes) < total:
            episodes.append(next(coming))
            steps += episodes[-1].steps
        further = () if is_auto else _further(coming, len(episodes), steps, budget, settings)
        return _summary(episodes, source, settings, further)


def _further(
    coming: Iterator[Episode], played: int, steps: int, budget: Budget, settings: Settings
) -> Iterator[EpisodeSums]:
    """Episodes that are not scored, and are played only if the audit draws them."""
    left = budget.further_steps
    for episode in islice(coming, budget.further_episodes(played, steps)):
        yield sums_of(episode.trace, settings.gamma)
        if (left := left - episode.steps) <= 0:
            return


def _summary(
    episodes: list[Episode], source: Source, settings: Settings, further: Iterable[EpisodeSums] = ()
) -> Evaluation:
    scores = [episode.score for episode in episodes]
    episode_sums = [sums_of(episode.trace, settings.gamma) for episode in episodes]
    low, high = mean_interval(scores)
    return Evaluation(
        episodes=len(episodes),
        score_mean=(mean := float(np.mean(scores))),
        score_std=float(np.std(scores)) if min(scores) < max(scores) else 0.0,
        score_low=low,
        score_high=high,
        scores=scores,
        lengths=[episode.length for episode in episodes],
        capped=sum(episode.capped for episode in episodes),
        choices=dict(Counter(name for episode in episodes for name in episode.choices)),
        game=source.game,
        human_normalised=published.human_normalised(source.game, mean),
        **asdict(audit(episode_sums, further, settings.clip_rewards)),
    )


def mean_interval(scores: list[float]) -> tuple[float, float] | tuple[None, None]:
    """A 95% interval between the lowest and the highest score, which are known to be possible.

    The mean is a proportion of that range, and gets the Clopper-Pearson interval for the sample
    size that has its variance (Korn and Graubard, 1998). Fewer than 5 scores do not span enough.
    """
    count, lowest, highest = len(scores), min(scores), max(scores)
    if count < 5 or lowest == highest:
        return None, None
    shares = (np.array(scores) - lowest) / (highest - lowest)
    mean = shares.mean()
    size = (
        count * mean * (1 - mean) / shares.var() * (ndtri(0.975) / stdtrit(count - 1, 0.975)) ** 2
    )
    hits, misses = size * mean, size * (1 - mean)
    ends = betaincinv(hits, misses + 1, 0.025), betaincinv(hits + 1, misses, 0.975)
    low, high = (min(lowest + float(end) * (highest - lowest), highest) for end in ends)
    return low, high
