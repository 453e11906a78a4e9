"""How a run compares with random play, as result.json keeps it and as people read it."""

from typing import Literal

from pydantic import BaseModel

from ddqn.digits import number_text

type Cause = Literal[
    "no_updates",
    "no_reward",
    "diverged",
    "still_improving",
    "rare_reward",
    "one_action",
    "still_exploring",
]


class Diagnosis(BaseModel, frozen=True):
    random_score: float
    random_episodes: int | None  # None for a game's published score
    is_better: bool  # by more than chance
    cause: Cause | None = None
    evidence: str = ""
    advice: str = ""

    @property
    def random_source(self) -> str:
        count = self.random_episodes
        return "in the Double DQN paper" if count is None else f"over {_episodes(count)}"

    def lines(self) -> list[str]:
        baseline = f"Random play scores {number_text(self.random_score)} {self.random_source}."
        if self.is_better:
            return [baseline]
        verdict = f"{baseline} Allowing for chance, the agent did no better."
        return [verdict, self.evidence, self.advice]


def _episodes(count: int) -> str:
    return f"{count:,} episode{'s' * (count != 1)}"
