"""Evaluation: true scores over whole episodes, and the value audit."""

import os
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from ddqn import published, seeds
from ddqn.agent.networks import OwnNetwork
from ddqn.display import score_text
from ddqn.engines import machine
from ddqn.engines.threads import ThreadPool
from ddqn.envs.names import EnvFunction, Source
from ddqn.errors import Interrupted, UserError
from ddqn.inference.audit import Audit, audit
from ddqn.inference.play import Episode, Player
from ddqn.inference.policy import Policy, load
from ddqn.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Evaluation(Audit):
    episodes: int
    score_mean: float
    score_std: float
    scores: list[float]
    lengths: list[int]
    capped: int  # episodes that eval_max_steps stopped
    game: str | None
    human_normalised: float | None  # percent, for the paper's 49 games

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        lines = [
            f"Score {score_text(self.score_mean)} (sd {score_text(self.score_std)}) over "
            f"{self.episodes:,} episode{'s' * (self.episodes > 1)} "
            f"({min(self.scores):,g} to {max(self.scores):,g})."
        ]
        if self.capped:
            lines.append(
                f"{self.capped} met the cap of {max(self.lengths):,} steps (eval_max_steps)."
            )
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
    env: str | EnvFunction | None = None,
    *,
    episodes: int | None = None,
    seed: int = 0,
    epsilon: float | None = None,
    max_steps: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    network: OwnNetwork | None = None,
) -> Evaluation:
    """Play whole episodes. What is not given is as in the run that trained the policy."""
    policy = policy if isinstance(policy, Policy) else load(policy, network)
    if episodes == 0:
        raise UserError("episodes must be at least 1.")
    settings = playing_settings(
        policy,
        env_kwargs,
        eval_episodes=episodes or policy.settings.eval_episodes or 10,
        seed=seed,
        eval_epsilon=epsilon,
        eval_max_steps=max_steps,
    )
    source = policy.blueprint.source(env)
    with closing(ThreadPool(machine.cores())) as workers:
        return score(policy, source, settings, seeds.derive(settings.seed, "asked"), workers)


def playing_settings(policy: Policy, env_kwargs: dict[str, Any] | None, **given: Any) -> Settings:
    changes = {name: value for name, value in given.items() if value is not None}
    merged = policy.settings.env_kwargs | (env_kwargs or {})
    return policy.settings.changed({**changes, "env_kwargs": merged})


def score(
    policy: Policy,
    source: Source,
    settings: Settings,
    seed: int,
    workers: ThreadPool,
    check_stop: Callable[[], None] = lambda: None,
) -> Evaluation:
    """Each env has a fixed share of the episodes. To take the first that finish would favour
    short ones, and make the result depend on the number of threads."""
    total = 10 if settings.eval_episodes == "auto" else settings.eval_episodes
    is_over = threading.Event()
    env_count = min(total, 4 if total < 64 else 16) if source.game else 1

    def check() -> None:
        check_stop()
        if is_over.is_set():
            raise Interrupted("Stopped.")

    def play_share(index: int) -> list[Episode]:
        try:
            player = Player(policy, source, settings, seeds.derive(seed, "env", index), check)
            with closing(player):
                return [player.play(settings.eval_epsilon) for _ in range(index, total, env_count)]
        except KeyboardInterrupt:  # only the main thread hears Ctrl-C
            is_over.set()
            raise

    shares = [partial(play_share, index) for index in range(env_count)]
    try:
        played = workers.together(shares) if policy.is_compiled else [share() for share in shares]
    finally:
        is_over.set()  # or helpers would play on after a Ctrl-C that came while waiting for them
    episodes = [episode for share in played for episode in share]
    scores = [episode.score for episode in episodes]
    return Evaluation(
        episodes=total,
        score_mean=(mean := float(np.mean(scores))),
        score_std=float(np.std(scores)),
        scores=scores,
        lengths=[episode.length for episode in episodes],
        capped=sum(episode.capped for episode in episodes),
        game=source.game,
        human_normalised=published.human_normalised(source.game, mean),
        **asdict(audit([episode.trace for episode in episodes], settings.gamma)),
    )
