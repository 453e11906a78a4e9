"""How much an evaluation may play. It is counted in steps, so that one seed gives one result."""

import math
from dataclasses import dataclass

from ddqn.settings import Settings

USUAL_EPISODES = 10
MOST_EPISODES = 4000  # the mean is then good to 3% of the scores' standard deviation
AMPLE_STEPS = 25_000
LEAST_SPARE_STEPS = 250


@dataclass(frozen=True)
class Budget:
    steps: float  # for the usual episodes, with what is played on past their time limits
    spare_steps: float = math.inf  # up to which more episodes follow, unless the env is cheap

    @classmethod
    def asked(cls) -> Budget:
        return cls(math.inf)

    @classmethod
    def periodic(cls, settings: Settings) -> Budget:
        """Half of the steps since the last evaluation, and more where those are few."""
        period = min(settings.eval_period or settings.steps, settings.steps)
        return cls(max(period / 2, min(3 * period, 10_000)), period / 25)

    @classmethod
    def final(cls, settings: Settings) -> Budget:
        steps = max(cls.periodic(settings).steps, min(3 * settings.steps, AMPLE_STEPS))
        return cls(steps, settings.steps / 20)

    @property
    def play_on(self) -> float:
        """Steps past one episode's time limit."""
        return self.steps / 4

    def has_room(self, episodes: int, steps: int, is_cheap: bool = True) -> bool:
        """For one more, under `eval_episodes="auto"`. It never looks at the scores: episodes that
        are all alike so far may only have missed a rare outcome. Nor does it time the env:
        one that is not known to be cheap may be a simulator, where each step costs what one of
        training does."""
        if episodes < USUAL_EPISODES:
            return not episodes or steps + steps / episodes <= self.steps
        spare = math.inf if is_cheap else max(self.spare_steps, LEAST_SPARE_STEPS)
        return episodes < MOST_EPISODES and steps < min(self.steps / 2, AMPLE_STEPS / 2, spare)

    @property
    def further_steps(self) -> float:
        """To confirm a bias."""
        return min(self.steps, AMPLE_STEPS) / 4

    def further_episodes(self, episodes: int, steps: int) -> int:
        """None unless there is room to double them, as fewer would settle little."""
        affordable = int(self.further_steps * episodes / steps)
        return affordable if affordable >= episodes else 0
