"""An evaluation's result: the scores, their interval, and the audit."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

from ddqn import published
from ddqn.digits import number_text
from ddqn.envs.names import Source
from ddqn.inference.audit import Audit, EpisodeSums, audit, sums_of
from ddqn.inference.play import Episode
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


def summarize(
    episodes: list[Episode], source: Source, settings: Settings, further: Iterable[EpisodeSums] = ()
) -> Evaluation:
    scores = [episode.score for episode in episodes]
    episode_sums = [sums_of(episode.trajectory, settings.gamma) for episode in episodes]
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
