"""From finished runs to verdicts in plain words, for each task and across Atari games."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ddqn.digits import number_text
from ddqn.pages import statistics
from ddqn.pages.statistics import Estimate, Tasks, estimate_iqm
from ddqn.pages.variants import Task, Variant, baseline_pairs

Measure = Literal["score", "bias"]
Outcome = Literal["higher", "lower", "over", "under", "inconclusive"]


@dataclass(frozen=True)
class Verdict:
    measure: Measure
    outcome: Outcome
    claim: str
    evidence: str
    about_sign: bool = False  # which side of zero one variant's bias is on, not a comparison

    def line(self, subject: str) -> str:
        return f"{subject}, {self.measure}: {self.claim} ({self.evidence})."


@dataclass(frozen=True)
class Sample:
    """One variant's scores or biases, as one side of a comparison."""

    label: str
    tasks: Tasks
    iqm: Estimate | None  # None without runs, or where the tasks have no common scale

    @property
    def seeds(self) -> int:
        return min(map(len, self.tasks))


@dataclass(frozen=True)
class Suite:
    """The Atari games that share their variants, on the human-normalised scale."""

    games: list[Task]
    left_out: list[Task]
    variants: dict[str, list[Variant]]  # by label, one for each game
    scores: dict[str, list[np.ndarray]]  # by label: percent, for each game and run
    iqms: dict[str, Estimate]
    paper: dict[str, np.ndarray]  # by the paper's agent: percent, for each game
    verdicts: list[Verdict]

    def game_means(self, label: str) -> list[float]:
        return [float(game.mean()) for game in self.scores[label]]


def number(value: float, signed: bool = False) -> str:
    """About three digits, and an exponent only at the extremes."""
    if abs(value) >= 1e9:
        return f"{value:{'+' * signed}.3g}"
    decimals = 0 if abs(value) >= 1000 else 1 if abs(value) >= 10 else 2
    return re.sub(
        r"\.0+$|(\.\d*[1-9])0+$", r"\1", number_text(value, decimals, signed=signed and value != 0)
    )


def judge_task(task: Task) -> list[Verdict]:
    def score(variant: Variant) -> Sample:
        return Sample(variant.label, [variant.scores], variant.score)

    def bias(variant: Variant) -> Sample:
        return Sample(variant.label, [variant.biases], variant.bias)

    pairs = baseline_pairs(task.variants)
    verdicts = compare("score", [(score(ours), score(theirs)) for ours, theirs in pairs])
    verdicts += compare("bias", [(bias(ours), bias(theirs)) for ours, theirs in pairs])
    if not pairs:
        verdicts.append(_lone_score(task.variants[0]))
    return verdicts + [_lean(variant) for variant in task.variants]


def judge_games(tasks: list[Task]) -> Suite | None:
    """The verdict across the paper's games, if two or more have scores for the same variants."""
    games = [task for task in tasks if task.paper]
    scored = {
        game: {tuple(v.settings.items()): v for v in game.variants if len(v.scores)}
        for game in games
    }
    # The largest set of variants that two games share decides which games take part.
    shared = Counter(frozenset(variants) for variants in scored.values() if variants)
    sets = [keys for keys, count in shared.most_common() if count > 1]
    if not sets:
        return None
    keys = max(sets, key=len)
    used = [game for game in games if keys <= scored[game].keys()]
    variants = {variant: key for key, variant in scored[used[0]].items() if key in keys}
    papers = [game.paper for game in used if game.paper]

    by_label = {v.label: [scored[game][key] for game in used] for v, key in variants.items()}
    scores, iqms, by_score, by_bias = {}, {}, {}, {}
    for variant in variants:
        label, in_each_game = variant.label, by_label[variant.label]
        scores[label] = [
            np.array([paper.normalised(score) for score in each.scores])
            for paper, each in zip(papers, in_each_game, strict=True)
        ]
        possible = [
            paper.normalised(score)
            for paper, each in zip(papers, in_each_game, strict=True)
            for score in each.possible
        ]
        iqms[label] = estimate_iqm(scores[label], possible=possible)
        by_score[variant] = Sample(label, scores[label], iqms[label])
        by_bias[variant] = Sample(label, [each.biases for each in in_each_game], None)
    pairs = baseline_pairs(list(variants))
    verdicts = compare("score", [(by_score[ours], by_score[theirs]) for ours, theirs in pairs])
    verdicts += compare("bias", [(by_bias[ours], by_bias[theirs]) for ours, theirs in pairs])
    published = {
        "DQN": np.array([paper.normalised(paper.dqn) for paper in papers]),
        "Double DQN": np.array([paper.normalised(paper.double_dqn) for paper in papers]),
    }
    left_out = [game for game in games if game not in used]
    return Suite(used, left_out, by_label, scores, iqms, published, verdicts)


def compare(measure: Measure, pairs: Sequence[tuple[Sample, Sample]]) -> list[Verdict]:
    """A verdict for each (variant, baseline). Together they keep the rate of false verdicts."""
    if not pairs:
        return []
    tasks = len(pairs[0][0].tasks)
    needed = statistics.seeds_needed(len(pairs), tasks)
    # Across games, ranks would count a narrow loss in one as much as a large gain in another.
    by_iqm = measure == "score" and tasks > 1
    test = statistics.iqm_p_value if by_iqm else statistics.rank_p_value
    enough = [min(ours.seeds, theirs.seeds) >= needed for ours, theirs in pairs]
    p_values = statistics.holm(
        [test(a.tasks, b.tasks) if ok else 1 for (a, b), ok in zip(pairs, enough, strict=True)]
    )
    verdicts = []
    for (ours, theirs), ok, p_value in zip(pairs, enough, p_values, strict=True):
        outcome: Outcome = "inconclusive"
        claim = f"{ours.label} against {theirs.label} is inconclusive"
        evidence, gap = [], 0.0
        if ours.iqm and theirs.iqm:
            gap = ours.iqm.value - theirs.iqm.value
            a, b = (number(x.value, measure == "bias") for x in (ours.iqm, theirs.iqm))
            evidence.append(f"IQM {a}% against {b}%" if by_iqm else f"IQM {a} against {b}")
        if ok:
            chance = statistics.probability_of_improvement(ours.tasks, theirs.tasks)
            evidence.append(_describe_chance(measure, chance))
            evidence.append(describe_p(p_value))
            if p_value <= statistics.FALSE_VERDICT_RATE:
                outcome = "higher" if (gap if by_iqm else chance.value - 0.5) > 0 else "lower"
                claim = _claim(measure, outcome, ours, theirs)
        else:
            claim += ": too few seeds"
            evidence.append(f"{ours.seeds} and {theirs.seeds} measured, {needed} of each needed")
        verdicts.append(Verdict(measure, outcome, claim, "; ".join(evidence)))
    return verdicts


def _claim(measure: Measure, outcome: Outcome, ours: Sample, theirs: Sample) -> str:
    if measure == "score":
        return f"{ours.label} scores {outcome} than {theirs.label}"
    claim = f"{ours.label} has a {outcome} bias than {theirs.label}"
    if ours.iqm and theirs.iqm:  # a bias has a sign, so "lower" need not mean "smaller"
        is_further = abs(ours.iqm.value) > abs(theirs.iqm.value)
        if is_further == (outcome == "lower"):
            claim += ", but its IQM is " + ("further from zero" if is_further else "nearer zero")
    return claim


def describe_p(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


def _describe_chance(measure: Measure, chance: Estimate) -> str:
    event = "improvement" if measure == "score" else "a higher bias"
    low, high = chance.interval or (0, 1)
    return f"probability of {event} {chance.value:.0%}, interval {low:.0%} to {high:.0%}"


def _lone_score(variant: Variant) -> Verdict:
    claim = f"inconclusive: {variant.label} has no other variant to be compared with"
    return Verdict("score", "inconclusive", claim, _describe(variant.score, len(variant.scores)))


def _lean(variant: Variant) -> Verdict:
    """Which side of the truth a variant is on. A lower bias than DQN's can mean underestimating."""
    outcome: Outcome = "inconclusive"
    claim = f"the sign for {variant.label} is inconclusive"
    if not variant.bias or not variant.bias.interval:
        claim += ": too few seeds"
    elif variant.bias.interval[0] > 0:
        outcome, claim = "over", f"{variant.label} overestimates"
    elif variant.bias.interval[1] < 0:
        outcome, claim = "under", f"{variant.label} underestimates"
    evidence = _describe(variant.bias, len(variant.biases), signed=True)
    return Verdict("bias", outcome, claim, evidence, about_sign=True)


def _describe(estimate: Estimate | None, seeds: int, signed: bool = False) -> str:
    if estimate is None:
        return "not measured in any finished run"
    value = number(estimate.value, signed)
    if estimate.interval is None:
        have = f"{value} from one seed" if seeds == 1 else f"IQM {value} from {seeds} seeds"
        return f"{have}; an interval needs {statistics.SEEDS_FOR_ONE_TASK}"
    low, high = (number(end, signed) for end in estimate.interval)
    return f"IQM {value}, interval {low} to {high}; {seeds} seeds"
