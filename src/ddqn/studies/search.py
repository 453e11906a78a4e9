"""A search from start to end: try settings, then confirm the leaders on fresh seeds."""

import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ddqn import presets
from ddqn.agent.custom_network import OwnNetwork
from ddqn.envs.names import Source
from ddqn.errors import UserError
from ddqn.files import write_whole
from ddqn.launch.jobs import Job
from ddqn.launch.launcher import Launcher
from ddqn.pages import search_page
from ddqn.pages.search_verdict import Candidate, Trial, judge
from ddqn.pages.variants import setting_text
from ddqn.settings import Settings, merged
from ddqn.storage import identity, layout, metadata, upgrade
from ddqn.storage.folder import holds_work, locked
from ddqn.studies import design, grid, ranges, trials
from ddqn.studies.pruning import Pruner
from ddqn.studies.trials import SearchFile

LEADERS, CONFIRMING_SEEDS = 3, 5
FRESH_SEEDS_FROM = 1_000_000  # beyond any trial's
LEAST_EVALUATIONS = 4  # in a trial, so that it can be stopped early


@dataclass(frozen=True)
class Search:
    """A search that has ended. It can stand wherever its folder's path can."""

    folder: Path
    best: dict[str, Any]  # the searched settings' values in `config`
    config: Path
    report: Path
    verdict: str
    gain: float  # over the start, in the confirming runs; 0 if nothing was ahead
    gain_interval: tuple[float, float] | None

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        best = ", ".join(f"{name}={setting_text(value)}" for name, value in self.best.items())
        return f"{self.verdict}\nBest: {best}\nWrote {self.config}, for --config, and {self.report}"


def run(
    source: Source,
    given: grid.Variant,
    space: ranges.Space | None,
    count: int,
    network: OwnNetwork | None,
    objective: object,
    launcher: Launcher,
) -> Search:
    folder, start = launcher.folder.absolute(), given
    if known := _begun(folder):
        # What is not given again stays as it was, whatever has become of the preset.
        before = Settings(**upgrade.settings(known.settings))
        changes = merged(before.model_dump(), given.changes)
        start, space = grid.variant({}, given.preset or known.preset, changes), space or known.space
    (group,) = design.groups([source], [start], (), network, objective, not launcher.ray)
    if not group.settings.eval_episodes:
        raise UserError("A search compares evaluations, so eval_episodes cannot be 0.")
    search = SearchFile(
        env=source.name,
        preset=group.preset,
        provenance=group.provenance,
        settings=group.settings.model_dump(mode="json"),
        space=space or ranges.space(ranges.DEFAULT),
    )
    ranges.check_fits(search.space, group.settings)

    with locked(folder):
        if known := _begun(folder):
            _check_same(known, search, folder)
            search = known
        tried = _try(folder, search, group, max(count, len(search.trials)), launcher)
        candidates = _confirm(folder, search, group, tried, launcher)
        finding, config = judge(candidates), folder / layout.BEST_CONFIG
        # The search's runs draw nothing, which is no reason for the user's next run not to.
        unasked = design.UNLESS_ASKED.keys() - given.changes.keys()
        undrawn = {name for name in unasked if search.settings[name] == design.UNLESS_ASKED[name]}
        drawing = presets.named(group.preset or "control").model_dump(include=undrawn)
        best = group.settings.changed(drawing | search.trials[finding.best.number])
        write_whole(config, best.to_toml())
        mattered = trials.importances(search.space, tried)
        search_page.write(folder, search.env, tried, candidates, finding, mattered)
    return Search(folder, finding.best.values, config, folder / layout.REPORT, *finding[1:])


def _begun(folder: Path) -> SearchFile | None:
    """The folder's search, unless no trial has learned anything, as when the env had a bug."""
    if (folder / layout.SEARCH).exists():
        search = metadata.read_json(folder / layout.SEARCH, SearchFile, "Restore it")
        runs = (trials.trial_folder(folder, number) for number in range(len(search.trials)))
        return search if any(map(holds_work, runs)) else None
    for name in (layout.RUNS, layout.REPORT, layout.TRIALS, layout.BEST_CONFIG, layout.RUN):
        if (folder / name).exists():
            raise UserError(f"{folder} holds {name} and is no search. Choose another folder.")
    return None


def _check_same(known: SearchFile, wanted: SearchFile, folder: Path) -> None:
    before, now = (
        identity.defining(upgrade.settings(each.settings), varied=["seed"])
        | {"the env": each.env, "the preset": each.preset}
        for each in (known, wanted)
    )
    changes = [
        f"{name} was {before[name]} and is now {value}"
        for name, value in now.items()
        if value != before[name]
    ]
    changes += ["the ranges have changed"] * (known.space != wanted.space)
    changes += [
        f"the {kind}'s code has changed"
        for kind in known.provenance | wanted.provenance
        if not identity.same(known.provenance.get(kind), wanted.provenance.get(kind))
    ]
    if changes:
        raise UserError(
            f"The search in {folder} keeps its start and its ranges, and {'; '.join(changes)}. "
            "Change that back, or choose another folder."
        )


def _try(
    folder: Path, search: SearchFile, group: design.Group, count: int, launcher: Launcher
) -> list[Trial]:
    start, choosing = group.settings, threading.Lock()
    period = min(start.eval_period or start.steps, -(-start.steps // LEAST_EVALUATIONS))
    numbers = {
        group.job(layout.trial(n), trials.trial_folder(folder, n), start): n for n in range(count)
    }

    def read_all() -> list[Trial]:
        return [trials.read_trial(folder, n, search) for n in range(len(search.trials))]

    def prepare(job: Job) -> Job:
        """Settings are chosen as late as they can be, when the most is known."""
        with choosing:
            so_far, number = read_all(), numbers[job]
            while len(search.trials) <= number:
                search.trials.append(trials.suggest(search, so_far))
                so_far.append(trials.read_trial(folder, len(so_far), search))
            write_whole(folder / layout.SEARCH, search.model_dump_json(indent=1) + "\n")
        own = {**search.trials[number], "seed": start.seed + number, "eval_period": period}
        pruner = Pruner.after(so_far[:number], job.folder) if number else None
        return replace(job, settings=start.changed(own), callback=pruner)

    launcher.run([*numbers], prepare)
    tried = read_all()
    if all(trial.status == "failed" for trial in tried):
        raise UserError(f"Every trial failed. The first: {tried[0].note}")
    return tried


def _confirm(
    folder: Path, search: SearchFile, group: design.Group, tried: list[Trial], launcher: Launcher
) -> list[Candidate]:
    """The start, and then the leaders. The best of many noisy scores leans high, so each trains
    again on seeds that played no part in choosing it."""
    complete = [trial for trial in tried[1:] if trial.status == "complete"]
    ranked = sorted(complete, key=lambda trial: -(trial.score or 0))
    distinct = {repr(trial.values): trial for trial in reversed([tried[0], *ranked])}
    chosen = [tried[0], *[t for t in ranked if distinct[repr(t.values)] is t][:LEADERS]]
    first = group.settings.seed + FRESH_SEEDS_FROM

    def job(trial: Trial, seed: int) -> Job:
        name = layout.confirmation(trial.number, seed)
        settings = group.settings.changed({**search.trials[trial.number], "seed": seed})
        return group.job(name, folder / layout.RUNS / name, settings)

    def score(job: Job) -> float | None:
        result = None if job in failed else metadata.read_result(job.folder)
        return result.evaluation.score_mean if result and result.evaluation else None

    seeds = range(first, first + CONFIRMING_SEEDS)
    jobs = {trial.number: [job(trial, seed) for seed in seeds] for trial in chosen}
    launcher.reporter.say(f"Confirming the start and the leaders on {len(seeds)} fresh seeds each.")
    failed = launcher.run([job for own in jobs.values() for job in own])
    return [Candidate(trial, [*map(score, jobs[trial.number])]) for trial in chosen]
