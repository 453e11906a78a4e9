"""A search's trials: how each did, and which settings to try next.

search.json holds what each trial was given, and the runs hold how each did. So Optuna's study is
made afresh from them for every choice, and a kill can leave nothing half done.
"""

from pathlib import Path
from typing import Any

import optuna
from optuna import distributions
from optuna.trial import TrialState
from pydantic import BaseModel

from ddqn import seeds
from ddqn.files import FORMAT_VERSION
from ddqn.pages.search_verdict import Trial
from ddqn.storage import identity, layout, metadata
from ddqn.storage.tables import read_table
from ddqn.studies.ranges import Range, Space

RANDOM_TRIALS = 6  # before Optuna's model chooses


class SearchFile(BaseModel):
    format: int = FORMAT_VERSION
    env: str
    preset: str | None = None
    provenance: dict[str, str]
    settings: dict[str, Any]  # the start
    space: Space
    trials: list[dict[str, Any]] = [{}]  # where each differs from the start


def trial_folder(folder: Path, number: int) -> Path:
    return folder / layout.RUNS / layout.trial(number)


def read_trial(folder: Path, number: int, search: SearchFile) -> Trial:
    run, values = trial_folder(folder, number), search.trials[number]
    values = {name: values.get(name, search.settings[name]) for name in search.space}
    if not (result := metadata.read_result(run)) or not result.evaluation:
        if not (run / layout.ERROR).exists():
            return Trial(number, values, "running")
        # The run's own note lacks the advice on how to resume it, which is of no use for a trial.
        failure = metadata.read_run(run).failure if (run / layout.RUN).exists() else None
        cause = failure.cause if failure else (run / layout.ERROR).read_text("utf-8")
        return Trial(
            number, values, "failed", note=identity.without_folders(" ".join(cause.split()))
        )
    log = read_table(run / layout.EVALUATIONS)
    curve = dict(zip(map(int, log["step"]), log["score_mean"].tolist(), strict=True))
    trial = Trial(number, values, "complete", result.evaluation.score_mean, result.step, curve)
    return trial._replace(status="pruned") if result.stop_reason == "callback" else trial


def suggest(search: SearchFile, trials: list[Trial]) -> dict[str, Any]:
    seed = seeds.derive(search.settings["seed"], "search", len(trials))
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
    chosen = _study(search.space, trials, sampler).ask(_distributions(search.space)).params
    for name, dimension in search.space.items():
        if not isinstance(dimension, Range):
            chosen[name] = dimension[chosen[name]]
        elif isinstance(chosen[name], float):  # three digits read well, and are all that matter
            chosen[name] = min(max(float(f"{chosen[name]:.3g}"), dimension.low), dimension.high)
    return chosen


def importances(space: Space, trials: list[Trial]) -> dict[str, float]:
    """Each setting's share in what set the best trials apart (PED-ANOVA), if any differ."""
    scored = [trial._replace(status="complete") for trial in trials if trial.score is not None]
    if len(scored) < 5 or len({trial.score for trial in scored}) == 1:
        return {}
    return optuna.importance.get_param_importances(_study(space, scored))


def _distributions(space: Space) -> dict[str, distributions.BaseDistribution]:
    """Choices go by their numbers, since Optuna takes no lists."""
    found: dict[str, Any] = {}
    for name, each in space.items():
        if not isinstance(each, Range):
            found[name] = distributions.CategoricalDistribution(range(len(each)))
        elif isinstance(each.low, int):
            found[name] = distributions.IntDistribution(each.low, int(each.high), each.is_log)
        else:
            found[name] = distributions.FloatDistribution(each.low, each.high, each.is_log)
    return found


def _study(space: Space, trials: list[Trial], sampler: Any = None) -> optuna.Study:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    optuna.logging.set_verbosity(level)
    # To the sampler, a trial that failed is worse than any that was pruned.
    states = {"complete": TrialState.COMPLETE, "running": TrialState.RUNNING}
    for trial in trials:
        if (params := _as_params(space, trial.values)) is not None:
            state = states.get(trial.status, TrialState.PRUNED)
            study.add_trial(
                optuna.trial.create_trial(
                    state=state,
                    params=params,
                    distributions=_distributions(space),
                    value=trial.score if state == TrialState.COMPLETE else None,
                    intermediate_values=trial.curve,
                )
            )
    return study


def _as_params(space: Space, values: dict[str, Any]) -> dict[str, Any] | None:
    """None for starting settings that lie outside the space."""
    params = dict(values)
    for name, each in space.items():
        value = values[name]
        if isinstance(each, Range):
            if isinstance(value, str) or not each.low <= value <= each.high:
                return None
        elif value in each:
            params[name] = each.index(value)
        else:
            return None
    return params
