"""The Trainer, callbacks, stop_at_score and a user's objective."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from run_tools import TINY, Heard, column, learned, outcome, resume, rows, train
from torch.utils._pytree import tree_leaves

import ddqn

BUSY = {"eval_episodes": 2, "save_every": 0, "num_envs": 3, "prioritized": True}
RECIPE = {"normalize_observations": True, "normalize_values": True, "target_period": 0}
RECIPE |= {"cut_returns": True, "n_step": 3, "epsilon_repeat": 0, "dueling": True}


def trainer(**options):
    return ddqn.Trainer("CartPole-v1", **{"progress": False, **TINY, **options})


def stop_at(step):
    return lambda event: event.stop() if event.step >= step else None


@pytest.mark.parametrize("recipe", [{}, RECIPE])
def test_pieces_give_the_same_bits_as_one_go(tmp_path, recipe):
    with trainer(out=tmp_path / "pieces", **BUSY, **recipe) as pieces:
        for steps, reached in ((1, 3), (99, 102), (0, 102), (200, 300), ("1k", 600)):
            pieces.advance(steps)
            assert (pieces.step, pieces.evaluate(episodes=1).episodes) == (reached, 1)
    assert outcome(pieces.run) == outcome(train(tmp_path / "whole", **BUSY, **recipe))
    assert pieces.run.stop_reason == "steps"


def test_without_out_nothing_is_written_and_states_can_be_compared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with trainer(**RECIPE) as first, trainer(**RECIPE) as second:
        first.advance(300)
        before = first.state_dict()
        first.advance(100)
        second.advance(300)
        for ours, theirs in zip(tree_leaves(before), tree_leaves(second.state_dict()), strict=True):
            assert np.array_equal(ours, theirs)
    assert first.policy.step == 400
    assert not any(tmp_path.iterdir())
    with pytest.raises(ddqn.UserError, match="closed"):
        first.advance(1)


def test_leaving_the_block_early_or_by_an_error_saves(tmp_path):
    with trainer(out=tmp_path / "run") as early:
        early.advance(150)
    assert ddqn.load(early.run).step == 150
    with pytest.raises(ZeroDivisionError), ddqn.Trainer.resume(early.run, progress=False) as again:
        again.advance(100)
        raise ZeroDivisionError
    assert ddqn.load(tmp_path / "run").step == 250
    assert outcome(resume(tmp_path / "run")) == outcome(train(tmp_path / "whole"))


def test_events_are_the_rows_of_the_logs(tmp_path):
    events = []
    run = train(tmp_path, callback=events.append, **BUSY)
    tables = {"episode": "episodes", "progress": "progress", "evaluation": "evaluations"}
    for kind, table in tables.items():
        heard = [event for event in events if event.kind == kind]
        assert [event.step for event in heard] == column(run, table)
        written = {
            name: float(cell) if cell else None for name, cell in rows(run, table)[-1].items()
        }
        assert heard[-1].values == pytest.approx(written)


@pytest.mark.parametrize("step", [30, 201, 400])
def test_a_stop_from_a_callback_and_a_resume_equal_one_run(tmp_path, step):
    stopped = train(tmp_path / "stopped", callback=stop_at(step), **BUSY, **RECIPE)
    assert stopped.stop_reason == "callback"
    assert step <= stopped.step < step + 100
    heard = []
    again = resume(stopped, callback=heard.append)
    assert (again.stop_reason, heard[0].step > stopped.step) == ("steps", True)
    assert outcome(again) == outcome(train(tmp_path / "whole", **BUSY, **RECIPE))


def test_a_resumed_trainer_keeps_its_settings(tmp_path):
    run = train(tmp_path, callback=stop_at(100))
    with pytest.raises(ddqn.UserError, match="cannot change gamma"):
        ddqn.Trainer.resume(run, gamma=0.5)


def test_a_callbacks_own_error_reaches_the_caller_and_costs_no_step(tmp_path):
    with pytest.raises(KeyError, match="typo"):
        train(tmp_path / "run", callback=lambda e: e.kind == "progress" and e.values["typo"])
    assert ddqn.load(tmp_path / "run").step == 100
    assert outcome(resume(tmp_path / "run")) == outcome(train(tmp_path / "whole"))


def test_a_run_stops_at_its_score_and_goes_on_with_a_higher_one(tmp_path):
    run = train(tmp_path, stop_at_score=5, eval_episodes=2)
    assert (run.stop_reason, run.step, run.best_step) == ("score", 200, 200)
    assert resume(run) == run
    assert (resume(run, stop_at_score=600).stop_reason, column(run, "evaluations")[-1]) == (
        "steps",
        600,
    )


def test_a_lucky_evaluation_does_not_stop_the_run(tmp_path):
    options = {"env": "ddqn/Noise-v0", "eval_episodes": 1, "eval_period": 20, "steps": 200}
    scores = column(train(tmp_path / "free", **options), "evaluations", "score_mean")
    run = train(tmp_path / "run", stop_at_score=max(scores) - 1e-6, **options)
    assert run.stop_reason == "steps"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"progress": print}, "callback"),
        ({"callback": 3}, "callback must be a function"),
        ({"stop_at_score": 1}, "needs evaluations"),
        ({"objective": "dqn"}, "must be a function"),
        ({"objective": lambda q, rewards: q}, "Did you mean reward"),
        ({"objective": lambda q: q.mean()}, "Leave out the mean"),
        ({"objective": lambda q, reward: reward}, "must depend on q"),
        ({"objective": lambda q: q.nothing}, "raised AttributeError"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(ddqn.UserError, match=message):
        train(tmp_path / "run", **options)
    assert not any(tmp_path.iterdir())


def double_dqn(q, next_q, next_target_q, action, reward, discount):
    future = next_target_q.gather(1, next_q.argmax(1, keepdim=True))[:, 0]
    return (q.gather(1, action[:, None])[:, 0] - reward - discount * future) ** 2 / 2


@pytest.mark.parametrize(
    "options", [{}, RECIPE, {"fast": False}, {"algorithm": "independent", "prioritized": True}]
)
def test_double_dqn_as_a_users_objective_learns_what_the_built_in_one_does(options):
    values, heard = [], Heard()
    for objective in (None, double_dqn):
        with trainer(objective=objective, progress=heard, steps=200, **options) as one:
            one.advance()
            values.append(one.policy.q_values(np.ones(4)))
    np.testing.assert_allclose(*values, rtol=1e-3)
    assert heard.text.count("compiled kernels") == 2 * options.get("fast", True)


def test_a_run_is_resumed_only_with_its_objective(tmp_path):
    example = Path(__file__).parents[1] / "examples" / "munchausen.py"
    munchausen = runpy.run_path(str(example))["munchausen"]
    run = train(tmp_path / "run", objective=munchausen, callback=stop_at(300))
    for other in (None, double_dqn):
        with pytest.raises(ddqn.UserError, match=r"learned by .*code is never saved"):
            resume(run, objective=other)
    whole = learned(train(tmp_path / "whole", objective=munchausen))
    assert learned(resume(run, objective=munchausen)) == whole != learned(train(tmp_path / "plain"))
    assert torch.is_grad_enabled()
