"""The value audit: what the network predicts, against what it then really collects."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

NEGLIGIBLE = 1e-3  # a reward discounted by this much may be left out of a return
LONGEST_PLAY_ON = 10_000  # steps past a time limit, however near 1 gamma is


@dataclass(frozen=True)
class Trace:
    """An episode's steps, in the learner's terms. They may go on past the time limit."""

    estimates: Sequence[float]  # max Q, for the steps within the limit
    rewards: Sequence[float]
    terminals: Sequence[bool]
    ended: bool  # by itself, so that no reward is missing


@dataclass(frozen=True)
class Audit:
    """All None where it cannot be measured. The 95% interval needs two episodes."""

    value_estimate: float | None = None
    value_realised: float | None = None
    value_bias: float | None = None
    value_bias_low: float | None = None
    value_bias_high: float | None = None

    def in_words(self) -> str:
        if self.value_bias is None:
            return (
                "The Q-values cannot be measured: episodes are cut off before enough of the "
                "return is in, and the env cannot play on."
            )
        finding = (
            f"The network expects {self.value_estimate:.2f} and really collects "
            f"{self.value_realised:.2f}: a bias of {self.value_bias:+.2f}"
        )
        low, high = self.value_bias_low, self.value_bias_high
        if low is None or high is None:
            return f"{finding}. One episode gives no interval."
        verdict = (
            "It overestimates" if low > 0 else "It underestimates" if high < 0 else "No bias shows"
        )
        return f"{finding} (95% interval {low:+.2f} to {high:+.2f}). {verdict}."


def horizon(gamma: float) -> float:
    """The steps of reward that a state's return needs."""
    if gamma in (0, 1):
        return math.inf if gamma else 1
    return math.ceil(math.log(NEGLIGIBLE) / math.log(gamma))


def returns(trace: Trace, gamma: float) -> np.ndarray:
    """The discounted return collected from each state that has an estimate."""
    collected, total = [], 0.0
    for reward, terminal in zip(trace.rewards[::-1], trace.terminals[::-1], strict=True):
        total = reward if terminal else reward + gamma * total
        collected.append(total)
    return np.array(collected[::-1][: len(trace.estimates)])


def counted_steps(traces: Sequence[Trace], gamma: float) -> int:
    """How many of each episode's first states have a whole return.

    One limit holds for all episodes. To count the late states of only those that ended would be
    to pick states by their luck.
    """
    limit: float = max(len(trace.estimates) for trace in traces)
    for trace in traces:
        whole = len(trace.rewards) - horizon(gamma) + 1
        if not trace.ended and whole < len(trace.estimates):
            limit = min(limit, whole)
    return int(max(limit, 0))


def audit(traces: Sequence[Trace], gamma: float) -> Audit:
    steps = counted_steps(traces, gamma)
    if steps == 0:
        return Audit()
    counts = np.array([len(trace.estimates[:steps]) for trace in traces])
    estimates = np.array([math.fsum(trace.estimates[:steps]) for trace in traces])
    collected = [returns(trace, gamma)[:steps] for trace in traces]
    realised = np.array([episode.sum() for episode in collected])
    estimate, real = float(estimates.sum() / counts.sum()), float(realised.sum() / counts.sum())
    bias, n = estimate - real, len(traces)
    if n == 1:
        return Audit(estimate, real, bias)
    # An episode's steps share their luck, so the jackknife leaves out whole episodes.
    errors = estimates - realised
    left_out = (errors.sum() - errors) / (counts.sum() - counts)
    margin = float(stdtrit(n - 1, 0.975) * math.sqrt((n - 1) * left_out.var()))
    # Returns lack their negligible tails. Where all episodes are alike, that would pass for a bias.
    margin += NEGLIGIBLE * float(np.abs(np.concatenate(collected)).max())
    return Audit(estimate, real, bias, bias - margin, bias + margin)
