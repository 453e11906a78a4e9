"""What a report opens with: the best variant, its lead, how sure that is, and its values' worth."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ddqn.pages import statistics
from ddqn.pages.variants import Task, Variant
from ddqn.pages.verdicts import Sample, Suite, describe_p, number

BELIEVABLE = 0.1  # the largest bias, as a share of the realised return
FINDINGS = {
    "believable": f"Its values can be believed, to within {BELIEVABLE:.0%} on average",
    "too high": "Its values are too high",
    "too low": "Its values are too low",
    "in doubt": "These runs cannot tell whether its values can be believed",
    "not audited": "Its values were not audited",
}


@dataclass(frozen=True)
class Answer:
    subject: str
    headline: str
    details: list[str]  # sentences
    standings: dict[str, str]  # by variant's label, best first; empty without a comparison
    is_clear: bool = False

    def lines(self) -> list[str]:
        return [f"{self.subject}: {self.headline}", *(f"  {each}" for each in self.details)]


def answer_task(task: Task) -> Answer:
    ranked = [variant for variant in task.ranked if variant.score]
    if not ranked:
        return Answer(task.env, "The score was not measured in any finished run.", [], {})
    leader = ranked[0]
    finding, evidence = _audit(leader)
    details = [*_caveats(leader), f"{FINDINGS[finding]}{evidence}."]
    if len(ranked) == 1:
        headline = f"{leader.label} scores {number(leader.standing[0])}."
        return Answer(task.env, headline, ["No other variant has a score.", *details], {})
    samples = [Sample(variant.label, [variant.scores], variant.score) for variant in ranked]
    return _compared(task.env, samples, "", details)


def answer_games(suite: Suite) -> Answer | None:
    labels = sorted(suite.iqms, key=lambda label: -suite.iqms[label].value)
    if len(labels) == 1:
        return None
    samples = [Sample(label, suite.scores[label], suite.iqms[label]) for label in labels]
    findings = Counter(_audit(variant)[0] for variant in suite.variants[labels[0]])
    counts = ", ".join(f"{finding} in {count}" for finding, count in findings.most_common())
    games = f"{len(suite.games)} games"
    return _compared(f"Across {games}", samples, "%", [f"Its values are {counts} of the {games}."])


def _compared(subject: str, ranked: Sequence[Sample], unit: str, details: list[str]) -> Answer:
    leader, second = ranked[:2]
    # Among many variants, three runs can show that one trails. Between two, they cannot.
    needed = statistics.seeds_needed(1, len(leader.tasks))
    fewest = needed if len(ranked) == 2 else statistics.SEEDS_ACROSS_TASKS
    tested = [each for each in ranked if min(leader.seeds, each.seeds) >= fewest]
    p_values = statistics.trailing_p_values([each.tasks for each in tested])
    p_of = {each.label: p for each, p in zip(tested[1:], p_values, strict=True)}
    behind = [label for label, p in p_of.items() if p <= statistics.FALSE_VERDICT_RATE]
    rivals = [each for each in ranked[1:] if each.label not in behind]
    standings = {leader.label: "leads" if rivals else "best"} | {
        each.label: "behind" if each.label in behind else "may be best" for each in ranked[1:]
    }

    top, next_best = (each.iqm.value for each in (leader, second) if each.iqm)
    measure = "human-normalised IQM" if unit else "IQM"
    other = second.label if len(ranked) == 2 else "the runner-up"
    score = f"It scores {number(top)}{unit} ({measure}), and {other} {number(next_best)}{unit}."
    gap = number(top - next_best) + " points" * bool(unit)
    allowing = f", allowing for picking the best of {len(ranked)}" * (len(ranked) > 2)
    if not rivals:
        sure = f"Chance is unlikely to explain that{allowing} ({describe_p(max(p_values))})."
        headline = f"{leader.label} is best, by {gap}."
        return Answer(subject, headline, [score, sure, *details], standings, is_clear=True)

    if (seeds := min(each.seeds for each in (leader, *rivals))) < needed:
        sure = f"That may be chance: naming a best takes {needed} seeds of each, not {seeds}."
    elif len(ranked) == 2:
        sure = f"That may be chance ({describe_p(p_values[0])})."
    else:
        sure = f"That may be chance{allowing}."
    if behind:
        sure += f" The runs rule out {len(behind)} of the {len(ranked)}."
    lead = "shares the lead" if math.isclose(top, next_best) else f"leads by {gap}"
    headline = f"No variant is clearly best. {leader.label} {lead}."
    return Answer(
        subject, headline, [score, sure, *_without_luck(ranked, top), *details], standings
    )


def _without_luck(ranked: Sequence[Sample], top: float) -> list[str]:
    if len(ranked) == 2 or len(ranked[0].tasks) > 1 or min(each.seeds for each in ranked) < 2:
        return []
    score = statistics.held_out_best([each.tasks[0] for each in ranked])
    method = "picked without each seed in turn and scored on it"
    return [f"The best of many leans high: {method}, it gets {number(score)}."] * (score < top)


def _caveats(leader: Variant) -> list[str]:
    failed = sum(run.status == "failed" for run in leader.runs)
    found = [run.diagnosis for run in leader.runs if run.diagnosis and run.status == "finished"]
    caveats = []
    if failed:
        caveats.append(f"{failed} of its {len(leader.runs)} runs failed, which may flatter it.")
    if found and not any(each.is_better for each in found):
        caveats.append("It did no better than random play.")
    return caveats


def _audit(variant: Variant) -> tuple[str, str]:
    """One of the FINDINGS on its last models, and the evidence."""
    audits = [run.last for run in variant.runs if run.status == "finished"]
    audits = [each for each in audits if {"value_bias", "value_realised"} <= each.keys()]
    if not variant.bias or not audits:
        return "not audited", ""
    returns = np.array([each["value_realised"] for each in audits])
    realised = float(statistics.interquartile_mean(returns))
    evidence = f": a bias of {number(variant.bias.value, True)} on a return of {number(realised)}"
    if variant.bias.interval:
        low, high = variant.bias.interval
        basis = "interval"
    else:  # too few seeds, but each run has an interval over its own episodes
        low = min(each.get("value_bias_low", -np.inf) for each in audits)
        high = max(each.get("value_bias_high", np.inf) for each in audits)
        basis = "interval" if len(audits) == 1 else f"its {len(audits)} runs' own intervals span"
    if np.isfinite(high - low):
        evidence += f" ({basis} {number(low, True)} to {number(high, True)})"
    if max(-low, high) <= BELIEVABLE * abs(realised):
        return "believable", evidence
    return "too high" if low > 0 else "too low" if high < 0 else "in doubt", evidence
