"""Sorting any set of runs into tasks, and each task's runs into variants (see `identity`)."""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ddqn.env_arguments import decoded
from ddqn.pages.curves import percentiles_over_runs
from ddqn.pages.labels import UNLESS_GIVEN, variant_labels
from ddqn.pages.run_logs import RunLog, printable
from ddqn.pages.statistics import Estimate, estimate_iqm
from ddqn.published import PAPER_SCORES, PaperScores
from ddqn.storage import identity


@dataclass(eq=False)
class Variant:
    label: str
    settings: dict[str, str]  # the algorithm, and those that differ within the task
    runs: list[RunLog]
    possible: list[float]  # the lowest and highest score of any final episode of the task

    @cached_property
    def scores(self) -> np.ndarray:
        """For each finished run, its best model's mean score on fresh episodes."""
        return self._of_finished([run.final.get("score_mean") for run in self.runs])

    @cached_property
    def biases(self) -> np.ndarray:
        """For each finished run, its last model's bias. Choosing by score would skew it."""
        return self._of_finished([run.last.get("value_bias") for run in self.runs])

    @cached_property
    def score(self) -> Estimate | None:
        return estimate_iqm([self.scores], possible=self.possible) if len(self.scores) else None

    @cached_property
    def bias(self) -> Estimate | None:
        return estimate_iqm([self.biases]) if len(self.biases) else None

    @property
    def standing(self) -> tuple[float, float, float]:
        """What it is ranked by: its IQM. Ties go to the higher mean, then the smaller bias."""
        nearness = -abs(self.bias.value) if self.bias else -np.inf
        return (self.score.value, self.scores.mean(), nearness) if self.score else (-np.inf,) * 3

    @property
    def finished(self) -> int:
        return sum(run.status == "finished" for run in self.runs)

    def _of_finished(self, values: list[float | None]) -> np.ndarray:
        pairs = zip(self.runs, values, strict=True)
        return np.array([x for run, x in pairs if run.status == "finished" and x is not None])


@dataclass(eq=False)
class Task:
    env: str
    paper: PaperScores | None
    variants: list[Variant]  # plain DQN first
    differing: list[str]  # names of settings
    shared: dict[str, str]

    @cached_property
    def ranked(self) -> list[Variant]:
        return sorted(self.variants, key=lambda variant: variant.standing, reverse=True)

    @cached_property
    def value_range(self) -> list[float]:
        """The lowest and highest point of any variant's value curves and their bands."""
        bands = [
            percentiles_over_runs([run.evaluations for run in variant.runs], column)[1]
            for variant in self.variants
            for column in ("value_estimate", "value_realised")
        ]
        values = np.concatenate(bands, axis=1)
        return [values.min(), values.max()] if values.size else []


def group_runs(runs: list[RunLog]) -> list[Task]:
    """The tasks, in the order first met. Gives each run its variant's label, and marks repeats."""
    by_env = defaultdict(list)
    for run in runs:
        if run.training:  # else its files were missing or unreadable
            by_env[run.env].append(run)
    return [
        _group_task(name, alike)
        for env, its_runs in by_env.items()
        for name, alike in _by_code(env, its_runs).items()
    ]


def _by_code(env: str, runs: list[RunLog]) -> dict[str, list[RunLog]]:
    """Envs of one name whose code differs are different tasks, with scores of their own."""
    by_digest = defaultdict(list)
    for run in runs:
        by_digest[identity.digest(run.provenance.get("env"))].append(run)
    # Format 1 recorded no code. An id that has only ever meant one thing meant it then, too.
    is_id = not any(run.is_function for run in runs)
    if len(by_digest.keys() - {None} if is_id else by_digest) <= 1:
        return {env: runs}
    tasks = {printable(alike[0].provenance.get("env", env)): alike for alike in by_digest.values()}
    for name, alike in tasks.items():
        for run in alike:
            run.env = name
    return tasks


def baseline_pairs(variants: list[Variant]) -> list[tuple[Variant, Variant]]:
    """Each variant but the first, with the one that it is judged against.

    That is plain DQN with the same other settings, so that a grid compares like with like;
    failing that, the first variant.
    """
    pairs = []
    for variant in variants[1:]:
        as_dqn = variant.settings | {"algorithm": "dqn"}
        twins = (other for other in variants if other is not variant and other.settings == as_dqn)
        pairs.append((variant, next(twins, variants[0])))
    return pairs


def setting_text(value: Any) -> str:
    if value is None:  # TOML has no null: the key is absent
        return "unset"
    if isinstance(value, dict):  # the saved form of an env's argument
        value = decoded(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)  # 1.0 and 1 are one setting
    if isinstance(value, bool | list):
        value = json.dumps(value, ensure_ascii=False)
    return printable(str(value))


def _group_task(env: str, runs: list[RunLog]) -> Task:
    varied = {name for run in runs for name in run.varied}
    defining = [identity.defining(run.settings, varied) for run in runs]
    for kind, otherwise in UNLESS_GIVEN.items():
        entries = [run.provenance.get(kind) for run in runs]
        named = {identity.digest(entry): entry for entry in reversed(entries)}  # one name for each
        for values, entry in zip(defining, entries, strict=True) if any(entries) else ():
            values[kind] = named[identity.digest(entry)] or otherwise
    names = dict.fromkeys(name for values in defining for name in values)
    texts = [{name: setting_text(values.get(name)) for name in names} for values in defining]
    differing = [name for name in names if len({text[name] for text in texts}) > 1]
    groups = defaultdict(list)
    for run, text in zip(runs, texts, strict=True):
        own = {"algorithm": text["algorithm"]} | {key: text[key] for key in differing}
        groups[tuple(own.items())].append(run)

    scores = [score for run in runs for score in run.final_scores]
    possible = [min(scores), max(scores)] if scores else []
    variants: list[Variant] = []
    keys = sorted(groups, key=lambda key: key[0][1] != "dqn")
    # A preset is no setting, but is the shortest name for all that it changes.
    named_by = [dict(key) | {"preset": setting_text(groups[key][0].preset)} for key in keys]
    for key, label in zip(keys, variant_labels(named_by, varied), strict=True):
        for run in groups[key]:
            run.variant = label
        variants.append(Variant(label, dict(key), _without_repeats(groups[key]), possible))
    shared = {name: text for name, text in texts[0].items() if name not in differing}
    return Task(env, PAPER_SCORES.get(runs[0].game or ""), variants, differing, shared)


def _without_repeats(runs: list[RunLog]) -> list[RunLog]:
    """One run for each seed. Counting a copy as a new sample would make noise look certain."""
    by_seed: dict[str, RunLog] = {}
    for run in sorted(runs, key=lambda run: run.status != "finished"):
        first = by_seed.setdefault(str(run.settings.get("seed", run.name)), run)
        if first is not run and run.status == "finished":
            run.status, run.note = "repeat", f"Same settings and seed as {first.name}"
    return list(by_seed.values())
