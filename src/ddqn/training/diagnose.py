"""At a run's end: did it beat random play, and if not, what does the evidence point to?"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ddqn import published, seeds
from ddqn.agent import schedules
from ddqn.agent.replay import TERMINAL
from ddqn.digits import number_text
from ddqn.envs.names import Source
from ddqn.errors import UserError
from ddqn.inference.budget import USUAL_EPISODES
from ddqn.inference.episodes import in_order
from ddqn.inference.evaluation import Evaluation
from ddqn.inference.play import Episode, Player
from ddqn.inference.policy import Policy
from ddqn.storage import layout
from ddqn.storage.diagnosis import Cause, Diagnosis
from ddqn.storage.tables import read_table
from ddqn.training.loop import Loop
from ddqn.training.progress_rows import last_steps

FEW_RANDOM_STEPS, AMPLE_RANDOM_STEPS = 300, 2000
# In standard errors. A cause needs more than a score does, as it sends the user somewhere.
BETTER, IMPROVING = 2, 3
FEWEST_EPISODES = 5  # to show a trend, or that all score alike
FEWEST_CHOICES = 50
ALWAYS = 0.99
RARELY = 0.05


class Finding(NamedTuple):
    cause: Cause | None
    evidence: str
    advice: str


NOTHING_SHOWS = Finding(
    None,
    "No cause shows in the run.",
    "Check that actions change the reward, and that the observation holds what it depends on "
    "(frame_stack adds the recent past). Then try more steps.",
)


def diagnose(
    loop: Loop,
    folder: Path,
    best: Policy,
    evaluation: Evaluation | None,
    source: Source,
    check_stop: Callable[[], None],
) -> Diagnosis | None:
    """`source` is the env of the evaluation. None without one, or if random play's episodes are
    too long to wait for."""
    if evaluation is None:
        return None
    evidence = _Evidence(loop, folder, best, source, check_stop)
    paper = None if evaluation.capped else published.PAPER_SCORES.get(source.game or "")
    scores = [paper.random] if paper else evidence.random_scores(max(evaluation.lengths))
    if not scores:
        return None
    is_better = _exceeds(evaluation.scores, scores, BETTER)
    return Diagnosis(
        random_score=float(np.mean(scores)),
        random_episodes=None if paper else len(scores),
        is_better=is_better,
        **({} if is_better else evidence.finding(evaluation)._asdict()),
    )


class _OutOfSteps(Exception):
    pass


class _Evidence:
    def __init__(
        self, loop: Loop, folder: Path, best: Policy, source: Source, check_stop: Callable[[], None]
    ) -> None:
        self._loop, self._settings, self._folder = loop, loop.settings, folder
        self._best, self._source, self._check_stop = best, source, check_stop

    def random_scores(self, longest_episode: int) -> list[float]:
        """In a tenth of the run's steps at most, or a few hundred. One episode may need more,
        and gets a quarter of them, or as many as the agent's longest had."""
        run = self._loop.step
        room = max(run // 10, min(run // 2, FEW_RANDOM_STEPS))

        def has_room(episodes: int, steps: int) -> bool:
            if episodes < USUAL_EPISODES:
                return not episodes or steps + steps / episodes <= room
            return steps < min(run / 20, AMPLE_RANDOM_STEPS)

        return self._play_at_random(has_room, max(room, run // 4, longest_episode))

    def finding(self, evaluation: Evaluation) -> Finding:
        """The earlier faults bring on the later ones: values that diverge end in one action."""
        return (
            self._no_updates()
            or self._no_reward()
            or self._diverged()
            or self._still_improving()
            or self._rare_reward()
            or self._one_action(Counter(evaluation.choices))
            or self._still_exploring()
            or NOTHING_SHOWS
        )

    def _no_updates(self) -> Finding | None:
        if self._loop.learner.updates:
            return None
        return Finding(
            "no_updates",
            "Likely cause: it was stopped before its first update.",
            f"Resume it: learning starts after warmup_steps ({self._settings.warmup_steps:,}).",
        )

    def _no_reward(self) -> Finding | None:
        """A step cost that never varies, as in MountainCar, tells no more than 0 does."""
        replay, (_, scores, _) = self._loop.replay, self._episodes
        reward = float(replay.rewards[self._held[0]])
        # Where episodes end, the same reward for a longer or shorter time is a signal.
        may_differ = replay.links[self._held, TERMINAL].any() and len(scores) < FEWEST_EPISODES
        is_flat = not np.ptp(replay.rewards[self._held]) and len(np.unique(scores)) <= 1
        if not is_flat or (may_differ if reward else scores.any()):
            return None
        seen = f"no reward but {reward:g} a step" if reward else "no reward"
        return Finding(
            "no_reward",
            f"Likely cause: {seen} was ever seen in training, so no action looks better.",
            "Check that the env can pay one. Then reward progress towards the goal, start some "
            "episodes near it, or explore for longer (epsilon_steps).",
        )

    def _diverged(self) -> Finding | None:
        steps, values = self._columns(layout.PROGRESS, "step", "q_value")
        late = values[steps > self._loop.step / 2]
        if not len(late):
            return None
        _, scores, lengths = self._episodes
        gamma, peak = self._settings.gamma, float(late[np.abs(late).argmax()])
        horizon = 1 / (1 - gamma) if gamma < 1 else lengths.max(initial=0) or self._loop.step
        reward = float(np.abs(self._loop.replay.rewards[self._held]).max())
        possible = float(np.abs(scores).max(initial=reward * horizon))
        if abs(peak) <= max(2 * possible, 1):  # a new network's outputs are up to about 1
            return None
        return Finding(
            "diverged",
            f"Likely cause: the values diverged. The mean Q-value reached {number_text(peak)}, "
            f"and the rewards seen allow a size of {number_text(possible)} at most.",
            "Try a lower learning_rate, a lower gamma, or a slower target network (a lower "
            "target_rate or a longer target_period).",
        )

    def _still_improving(self) -> Finding | None:
        steps, scores, _ = self._episodes
        third = np.ceil(3 * steps / self._loop.step)
        middle, last = scores[third == 2], scores[third == 3]
        if min(len(middle), len(last)) < FEWEST_EPISODES or not _exceeds(last, middle, IMPROVING):
            return None
        return Finding(
            "still_improving",
            f"Likely cause: it was still improving. Training scores rose from "
            f"{number_text(middle.mean())} in the run's middle third to "
            f"{number_text(last.mean())} in its last.",
            f"Try more steps: resume takes a new total, such as {3 * self._loop.step:,}.",
        )

    def _rare_reward(self) -> Finding | None:
        _, scores, _ = self._episodes
        lowest = float(scores.min(initial=math.inf))
        if not 0 < (paid := np.count_nonzero(scores > lowest)) <= RARELY * len(scores):
            return None
        return Finding(
            "rare_reward",
            f"Likely cause: the reward is rare. Only {paid:,} of {len(scores):,} training episodes "
            f"scored above {number_text(lowest)}.",
            "Try more steps, or explore for longer (epsilon_steps). Or reward progress towards "
            "the goal, or start some episodes near it.",
        )

    def _one_action(self, chosen: Counter[str]) -> Finding | None:
        """By the best model's evaluation, since training's actions are partly random."""
        if chosen.total() < FEWEST_CHOICES:
            return None
        [(action, times)] = chosen.most_common(1)
        if times < ALWAYS * chosen.total():
            return None
        return Finding(
            "one_action",
            f"Likely cause: one action is always taken. The best model chose {action} at "
            f"{times:,} of {chosen.total():,} steps.",
            "Check that the observation tells states apart (frame_stack adds the recent past). "
            "Then try more steps, or explore for longer (epsilon_steps).",
        )

    def _still_exploring(self) -> Finding | None:
        settings = self._settings
        epsilon = schedules.epsilon(settings, self._loop.step)
        if epsilon <= max(0.5, settings.epsilon_end):
            return None
        end = settings.epsilon_delay + settings.epsilon_steps
        return Finding(
            "still_exploring",
            f"Likely cause: it was still exploring. {epsilon:.0%} of its last actions were random.",
            f"Try more steps: epsilon falls until step {end:,}, and resume takes a new total.",
        )

    def _play_at_random(self, has_room: Callable[[int, int], bool], most_steps: int) -> list[float]:
        """The scores of the episodes that end within `most_steps`."""
        seed, scores, steps = seeds.derive(self._settings.seed, "random play"), list[float](), 0

        def play(player: Player, number: int) -> Episode:
            first = player.steps

            def watch(_: np.ndarray) -> None:
                if steps + player.steps - first >= most_steps:
                    raise _OutOfSteps

            return player.play(1.0, watch, play_on=False, number=number)

        opened = partial(Player, self._best, self._source, self._settings, seed)
        coming = in_order(opened, self._source.workers, play, self._check_stop)
        with self._loop.lending_envs(), closing(coming), suppress(_OutOfSteps):
            while has_room(len(scores), steps):
                if (steps := steps + (episode := next(coming)).steps) > most_steps:
                    break
                scores.append(episode.score)
        return scores

    @cached_property
    def _held(self) -> np.ndarray:
        return last_steps(self._loop.replay, self._loop.step)

    @cached_property
    def _episodes(self) -> np.ndarray:
        return self._columns(layout.EPISODES, "step", "score", "length")

    def _columns(self, log: str, *names: str) -> np.ndarray:
        """(names, rows), for the rows that have them all."""
        try:
            table = read_table(self._folder / log)
        except UserError:  # a log that its user has garbled must not cost the result
            return np.empty((len(names), 0))
        columns = np.array([table[name] for name in names])
        return columns[:, ~np.isnan(columns).any(0)]


def _exceeds(
    ours: Sequence[float] | np.ndarray, theirs: Sequence[float] | np.ndarray, errors: float
) -> bool:
    """Whether our mean is higher by so many standard errors, and by more than rounding."""
    variance = sum(np.var(each, ddof=1) / len(each) for each in (ours, theirs) if len(each) > 1)
    high, low = float(np.mean(ours)), float(np.mean(theirs))
    return high - low > errors * math.sqrt(variance) and not math.isclose(high, low)
