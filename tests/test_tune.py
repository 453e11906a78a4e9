"""A search finds better settings, and claims only what fresh seeds confirm."""

import csv
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import ddqn
from ddqn import cli
from ddqn.pages.outputs import page_path
from ddqn.pages.search_verdict import Candidate, Trial, judge
from ddqn.studies import pruning, ranges, trials


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--search learning_rate=1e-2..1e-4", "must rise"),
        ("--search gamma=0.9..2", "gamma cannot be"),
        ("--search gama=0.9..1", "Did you mean gamma"),
        ("--search hidden=1..5", "list its values"),
        ("--search n_step=3", "at least two"),
        ("--search seed=1,2", "cannot be searched"),
        ("--search warmup_steps=0..1M", "cannot try warmup_steps=1000000"),
        ("--trials 1", "from 2 to"),
    ],
)
def test_a_bad_search_is_refused_before_anything_runs(tmp_path, capsys, words, message):
    out = tmp_path / "search"
    assert cli.main(f"tune CartPole-v1 --trials 4 --out {out} {words}".split()) == 2
    assert message in capsys.readouterr().err
    assert not out.exists()


def test_suggestions_keep_to_the_space_and_learn_from_the_scores():
    space = ranges.space({"learning_rate": "1e-6..1", "n_step": (1, 9), "hidden": [[8], [8, 8]]})
    assert (space["learning_rate"].is_log, space["n_step"].is_log) == (True, False)
    search, tried = trials.SearchFile(env="", provenance={}, settings={"seed": 0}, space=space), []
    assert trials.SearchFile.model_validate_json(search.model_dump_json()) == search
    for number in range(30):
        values = trials.suggest(search, tried)
        assert values["n_step"] in range(1, 10) and values["hidden"] in space["hidden"]
        tried.append(Trial(number, values, "complete", -abs(np.log10(values["learning_rate"]) + 3)))
    assert np.median([trial.score for trial in tried[20:]]) > -1  # at random, it would be -1.5
    assert next(iter(trials.importances(space, tried))) == "learning_rate"


@pytest.mark.parametrize(("score", "std", "stops"), [(4, 0, True), (4, 3, False), (5, 0, False)])
def test_only_a_trial_that_is_clearly_behind_stops(tmp_path, score, std, stops):
    earlier = [
        Trial(n, {}, "complete", 9, 20, {10: first, 20: 9}) for n, first in enumerate([1, 5, 7])
    ]
    heard, trainer = [], SimpleNamespace(settings=SimpleNamespace(steps=20))
    row = {"score_mean": score, "score_std": std, "episodes": 10}
    event = SimpleNamespace(kind="evaluation", step=10, values=row, trainer=trainer)
    event.stop = lambda: heard.append(True)
    pruning.Pruner.after(earlier, tmp_path)(event)
    assert bool(heard) == stops


def test_equal_settings_are_seldom_called_better():
    rng, blank = np.random.default_rng(0), Trial(1, {}, "complete")
    findings = [
        judge([Candidate(blank, scores) for scores in rng.normal(size=(4, 5)).tolist()])
        for _ in range(1000)
    ]
    assert np.mean([bool(each.interval) and each.interval[0] > 0 for each in findings]) < 0.04
    assert all(each.verdict.startswith("Nothing beats") for each in findings if not each.gain)


@pytest.mark.slow
def test_a_search_mends_a_poor_start_and_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr("ddqn.studies.search.LEADERS", 1)

    class Pick(gym.Env):
        observation_space = action_space = gym.spaces.Discrete(4)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.shown = self.np_random.integers(4)
            return self.shown, {}

        def step(self, action):
            return 0, float(action == self.shown), True, False, {}

    options = {"out": tmp_path, "workers": 1, "progress": False}
    start = {"steps": 400, "warmup_steps": 40, "hidden": [16], "eval_episodes": 30}
    search = {"learning_rate": [1e-9, 2e-2, 3e-2, 1e30]}
    found = ddqn.tune(Pick, trials=7, search=search, learning_rate=1e-9, **start, **options)
    assert 1e-2 < found.best["learning_rate"] < 1 and found.gain_interval[0] > 0
    assert f"learning_rate = {found.best['learning_rate']}" in found.config.read_text()
    before = (tmp_path / "trials.csv").read_text().splitlines()
    assert "failed" in {row["status"] for row in csv.DictReader(before)}
    assert "Confirmed" in found.report.read_text(encoding="utf-8")

    assert ddqn.tune(Pick, trials=7, **options) == found
    with pytest.raises(ddqn.UserError, match="gamma was"):
        ddqn.tune(Pick, trials=8, gamma=0.5, **options)
    assert page_path([tmp_path], None) != found.report
    ddqn.tune(Pick, trials=8, **options)
    assert len((tmp_path / "trials.csv").read_text().splitlines()) == len(before) + 1
