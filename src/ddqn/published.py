"""The Atari scores of van Hasselt, Guez and Silver (2016), and scores on their human scale.

Later papers use other human scores, so their percentages cannot be compared with these.
"""

import csv
from dataclasses import dataclass
from importlib.resources import files

CITATION = (
    'van Hasselt, Guez and Silver, "Deep Reinforcement Learning with Double Q-learning", '
    "AAAI 2016 (arXiv 1509.06461), Table 3"
)


@dataclass(frozen=True)
class PaperScores:
    """One game's raw scores. The two agents trained for 50 million steps."""

    random: float
    human: float
    dqn: float
    double_dqn: float

    def normalised(self, score: float) -> float:
        """`score` in percent: 0 is random play, 100 is the human tester."""
        return 100 * (score - self.random) / (self.human - self.random)


def _read_paper_scores() -> dict[str, PaperScores]:
    lines = files("ddqn").joinpath("paper_scores.csv").read_text(encoding="utf-8").splitlines()
    _header, *rows = csv.reader(line for line in lines if not line.startswith("#"))
    return {game: PaperScores(*map(float, scores)) for game, *scores in rows}


# Keyed by ale-py's ROM name, such as "space_invaders".
PAPER_SCORES: dict[str, PaperScores] = _read_paper_scores()


def human_normalised(game: str | None, score: float) -> float | None:
    """`score` in percent of the way from random to human play; None outside the paper's games."""
    paper = PAPER_SCORES.get(game or "")
    return paper.normalised(score) if paper else None
