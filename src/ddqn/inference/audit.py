"""The value audit: what the network predicts, against what it then really collects."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from ddqn.digits import number_text

NEGLIGIBLE = 1e-3  # a share of a return that is not worth playing on for, nor calling a bias
LONGEST_PLAY_ON = 10_000  # steps past a time limit, however near 1 gamma is
ENOUGH_EPISODES = 500  # to confirm a bias
ENOUGH_EVENTS = 100  # to meet, 19 times in 20, an outcome whose chance is 0.03
# How large an outcome that no episode met is taken to be. scripts/audit_coverage.py measures both.
UNSEEN_EXTREMES = 7  # times as far from the mean as the most extreme episode
UNSEEN_ESTIMATES = 100  # where no reward was met at all, in units of the network's estimate


@dataclass(frozen=True)
class Trajectory:
    """An episode's steps, in the learner's terms. They may go on past the time limit."""

    estimates: Sequence[float]  # max Q, for the steps within the limit
    rewards: Sequence[float]
    terminals: Sequence[bool]
    ended: bool  # by itself, so that no reward is missing
    final_estimate: float = math.nan  # unless it ended: max Q where play stopped


class EpisodeSums(NamedTuple):
    """All that the audit needs of one episode. The first four are sums over its states."""

    states: int
    estimate: float
    error: float  # estimate minus return, where the final estimate stands in for a missing tail
    weight: float  # the share of a bias that shows in that error: the tail has the same bias
    reach: float  # how many states' returns one reward can change, discounted
    lowest: float  # of the returns collected
    highest: float
    largest_reward: float  # in size
    events: float  # the effective number of steps at which its error arose


@dataclass(frozen=True)
class Audit:
    """All None where it cannot be measured. The 95% interval needs two episodes."""

    value_estimate: float | None = None
    value_realised: float | None = None
    value_bias: float | None = None
    value_bias_low: float | None = None
    value_bias_high: float | None = None

    def in_words(self) -> str:
        estimate, realised, bias = self.value_estimate, self.value_realised, self.value_bias
        if estimate is None or realised is None or bias is None:
            return "The Q-values cannot be measured: at gamma 1, that needs episodes that end."
        if not math.isfinite(bias):
            return "The Q-values are not finite."
        size = max(abs(estimate), abs(realised))

        def signed(value: float) -> str:  # beside the values, less than this is rounding error
            return number_text(value if abs(value) > 1e-5 * size else 0, 2, signed=True)

        finding = (
            f"The network expects {number_text(estimate, 2)} and really collects "
            f"{number_text(realised, 2)}: a bias of {signed(bias)}"
        )
        low, high = self.value_bias_low, self.value_bias_high
        if low is None or high is None:
            return f"{finding}. One episode gives no interval."
        if low > 0 or high < 0:
            verdict = "It overestimates" if low > 0 else "It underestimates"
        else:
            verdict = "Too few episodes to tell" if max(-low, high) > size else "No bias shows"
        return f"{finding} (95% interval {signed(low)} to {signed(high)}). {verdict}."


def horizon(gamma: float) -> float:
    """The steps of reward that a state's return needs."""
    if gamma in (0, 1):
        return math.inf if gamma else 1
    return math.ceil(math.log(NEGLIGIBLE) / math.log(gamma))


def returns(trajectory: Trajectory, gamma: float) -> np.ndarray:
    """The discounted return collected from each state that has an estimate."""
    return np.array(_returns_and_tails(trajectory, gamma)[0])


def _returns_and_tails(trajectory: Trajectory, gamma: float) -> tuple[list[float], list[float]]:
    """Also the discount, from each state, on what was left when play stopped."""
    collected, tails, total, tail = [], [], 0.0, 1.0
    for reward, terminal in zip(trajectory.rewards[::-1], trajectory.terminals[::-1], strict=True):
        total, tail = (reward, 0.0) if terminal else (reward + gamma * total, gamma * tail)
        collected.append(total)
        tails.append(tail)
    states = len(trajectory.estimates)
    return collected[::-1][:states], tails[::-1][:states]


def counted_steps(trajectories: Sequence[Trajectory], gamma: float) -> int:
    """How many of each episode's first states have a whole return, with no tail to fill."""
    limit: float = max(len(trajectory.estimates) for trajectory in trajectories)
    for trajectory in trajectories:
        if not trajectory.ended:
            limit = min(limit, len(trajectory.rewards) - horizon(gamma) + 1)
    return int(max(limit, 0))


def sums_of(trajectory: Trajectory, gamma: float) -> EpisodeSums:
    collected, tails = _returns_and_tails(trajectory, gamma)
    states, estimate, missing = len(collected), sum(trajectory.estimates), sum(tails)
    return EpisodeSums(
        states,
        estimate,
        error=estimate - sum(collected) - (missing * trajectory.final_estimate if missing else 0),
        weight=states - missing,
        reach=states if gamma == 1 else (1 - gamma**states) / (1 - gamma),
        lowest=min(collected),
        highest=max(collected),
        largest_reward=max(map(abs, trajectory.rewards)),
        events=_events(trajectory, gamma),
    )


def _events(trajectory: Trajectory, gamma: float) -> float:
    """Kish's effective sample size of the one-step TD errors."""
    following = [*trajectory.estimates[1:], trajectory.estimates[-1]]  # unknown for the last state
    steps = zip(
        trajectory.estimates, trajectory.rewards, trajectory.terminals, following, strict=False
    )
    sizes = [
        abs(value - reward - gamma * later * (not ends)) for value, reward, ends, later in steps
    ]
    return (sum(sizes) / length) ** 2 if (length := math.hypot(*sizes)) else 1.0


def audit(
    episode_sums: Sequence[EpisodeSums], further: Iterable[EpisodeSums] = (), clipped: bool = False
) -> Audit:
    """A few episodes can all miss a rare outcome. So where they point to a bias, `further` ones
    are drawn, and the interval is that of all together. `clipped` rewards are at most 1."""
    sample = _Sample(episode_sums)
    if not sample.weights.any():
        return Audit()
    estimate, bias = sample.estimate, sample.bias
    if np.count_nonzero(sample.weights) < 2 or not math.isfinite(bias):
        return Audit(estimate, estimate - bias, bias)
    has_reward = sample.largest_reward > 0
    if abs(bias) > sample.margin() / 2 and not (
        has_reward and len(episode_sums) >= ENOUGH_EPISODES
    ):
        more = list(episode_sums)
        for one in further:
            more.append(one)
            has_reward |= one.largest_reward > 0
            if has_reward and len(more) >= ENOUGH_EPISODES:
                break
        sample = _Sample(more)
    low, high = sample.interval(clipped)
    return Audit(estimate, estimate - bias, bias, min(low, bias), max(high, bias))


class _Sample:
    def __init__(self, episode_sums: Sequence[EpisodeSums]) -> None:
        states, estimates, errors, weights, reach, lowest, highest, rewards, events = np.array(
            episode_sums
        ).T
        self.errors, self.weights, self.reach = errors, weights, float(reach.sum())
        self.events = float(events.sum())
        self.estimate = float(estimates.sum() / states.sum())
        self.bias = float(errors.sum()) / (float(weights.sum()) or math.nan)
        self.realised, self.largest_reward = self.estimate - self.bias, float(rewards.max())
        # An ending can come at any step, and makes a return 0.
        self.lowest = min(float(lowest.min()), self.realised, 0)
        self.highest = max(float(highest.max()), self.realised, 0)

    def margin(self) -> float:
        """An episode's steps share their luck, so the jackknife leaves out whole episodes."""
        left_out = (self.errors.sum() - self.errors) / (self.weights.sum() - self.weights)
        freedom = len(left_out) - 1
        margin = float(stdtrit(freedom, 0.975)) * math.sqrt(freedom * left_out.var())
        return max(margin, NEGLIGIBLE * max(-self.lowest, self.highest))

    def interval(self, clipped: bool) -> tuple[float, float]:
        """The margin, and room for an outcome that no episode met."""
        count = len(self.errors)
        chance = 1 - 0.05 ** (1 / count)  # were it likelier, 19 audits in 20 would have met it
        if not (self.largest_reward or clipped):  # nothing has shown the rewards' units
            margin = math.hypot(self.margin(), chance * UNSEEN_ESTIMATES * self.estimate)
            return self.bias - margin, self.bias + margin
        # One step may pay a reward more, or lead to the best or the worst of the returns.
        moves = np.array([self.highest - self.realised, self.realised - self.lowest])
        by_a_step = moves.clip(self.largest_reward or 1) * self.reach / self.weights.sum()
        # One episode may be far luckier, or unluckier, than any so far.
        luck = (self.bias * self.weights - self.errors) / self.weights.mean()
        by_an_episode = UNSEEN_EXTREMES * np.array([luck.max(), -luck.min()])
        # The network may know of a prize that pays for all its errors, if those had few chances.
        doubt = 0 if clipped else min(ENOUGH_EVENTS / self.events, 2)
        margin = math.hypot(self.margin(), doubt * self.bias)
        below, above = np.hypot(margin, chance * np.hypot(by_a_step, by_an_episode)).tolist()
        return self.bias - below, self.bias + above
