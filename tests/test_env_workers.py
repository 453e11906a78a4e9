"""Envs in worker processes: the same bits, and what happens when one dies, hangs or cannot move."""

import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
import slow_envs
from slow_envs import Drift, drift
from test_env_conventions import weights
from toy_envs import BRIEF, QUIET, rows, train

import ddqn
from ddqn.display import Silence
from ddqn.envs.parallel.choice import Trial, _size
from ddqn.inference.budget import Budget
from ddqn.settings import Settings

pytestmark = pytest.mark.slow
posix = pytest.mark.skipif(os.name != "posix", reason="signals")
# Every step updates, and by much, so that actions chosen again would be others.
LEARNS = {"num_envs": 3, "steps": 90, "epsilon_start": 0.3, "epsilon_end": 0.3, "n_step": 2}
LEARNS |= {"update_period": 1, "learning_rate": 0.1, "cut_returns": True, "prioritized": True}
LEARNS |= {"epsilon_repeat": 0}


class Lines(Silence):
    text = ""

    def say(self, message):
        self.text += message + "\n"


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize(
    "changes", [{"eval_episodes": "auto", "frame_stack": 2}, {"eval_episodes": 5, "fast": False}]
)
def test_workers_give_the_bits_of_one_process(tmp_path, changes):
    def run(workers):
        lines, events = Lines(), []
        given = LEARNS | changes | {"eval_period": 45, "eval_epsilon": 0.2, "env_workers": workers}
        made = train(
            lambda: drift(),
            tmp_path / str(workers),
            progress=lines,
            callback=events.append,
            **given,
        )
        return made, lines.text, {e.values["is_heavy"] for e in events if e.kind == "episode"}

    (alone, said_alone, _), (spread, said, is_heavy) = run(1), run(2)
    assert "3 envs in this process" in said_alone and "3 envs in 2 worker processes" in said
    assert is_heavy == {0}
    assert weights(spread) == weights(alone) and spread.evaluation == alone.evaluation
    assert rows(spread, "evaluations") == rows(alone, "evaluations")
    if changes["eval_episodes"] == 5:
        assert ddqn.evaluate(alone, drift, env_workers=4) == ddqn.evaluate(alone, drift)


def test_only_slow_envs_get_workers_and_those_that_wait_get_many():
    quick, computes, waits = (
        Trial([], *times, 0) for times in [(1e-4, 1e-4), (2e-3, 2e-3), (0.02, 1e-4)]
    )
    assert [_size(trial, 4, 100_000) for trial in (quick, computes, waits)] == [1, 4, 32]
    assert [_size(trial, 1, 100_000) for trial in (computes, waits)] == [1, 32]
    assert _size(computes, 4, 100) == 1
    lines, registered = Lines(), "WaitsInAScript-v0"
    gym.register(registered, lambda: Drift(wait=0.01))
    try:
        with ddqn.Trainer(
            registered, **QUIET | BRIEF | LEARNS | {"steps": 9000, "progress": lines}
        ):
            assert "in 3 worker processes" in lines.text
    finally:
        del gym.registry[registered]


def test_spare_episodes_add_under_a_tenth_to_a_simulators_steps():
    settings = Settings()
    budgets = [Budget.periodic(settings)] * (settings.steps // settings.eval_period)
    steps = [
        next(10 * n for n in range(9999) if not budget.has_room(n, 10 * n, is_cheap=False))
        for budget in [*budgets, Budget.final(settings)]
    ]
    assert min(steps) > 500 and sum(steps) < settings.steps / 10


@posix
@pytest.mark.parametrize(
    ("order", "cause"), [("die", "signal 9"), ("hang", "hangs"), ("raise", "lost the licence")]
)
def test_a_failed_worker_loses_no_step(tmp_path, monkeypatch, order, cause):
    env, out = partial(drift, orders=tmp_path / "orders"), tmp_path / "run"

    def sabotage(event):
        if event.step >= 30:
            (tmp_path / "orders").write_text(order)
            if order == "hang":
                monkeypatch.setattr("ddqn.envs.parallel.pool.Workers._patience", 0.5)

    with pytest.raises(ddqn.UserError, match=cause) as failure:
        train(env, out, env_workers=2, callback=sabotage, **LEARNS)
    step = int(str(failure.value).split()[3].rstrip("."))
    assert step > 30 and f"checkpoint at step {step - 3} is intact" in str(failure.value)
    (tmp_path / "orders").unlink(), monkeypatch.undo()
    resumed = ddqn.resume(out, env=env, env_workers=1 + (order == "die"), progress=False)
    whole = train(env, tmp_path / "whole", **LEARNS)
    assert weights(resumed) == weights(whole)
    assert [row["score"] for row in rows(resumed, "episodes")] == [
        row["score"] for row in rows(whole, "episodes")
    ]


@pytest.mark.parametrize("fault", ["Pickling it", "only at home", "other results"])
def test_an_env_that_cannot_move_trains_here(tmp_path, monkeypatch, fault):
    lock, home, lines = threading.Lock() if fault == "Pickling it" else None, os.getpid(), Lines()
    monkeypatch.setattr(slow_envs, "GRAVITY", 2.0)

    def env():
        assert lock or fault != "only at home" or os.getpid() == home, "only at home"
        return drift()

    assert train(env, tmp_path, env_workers=2, progress=lines, **LEARNS).step == 90
    assert "3 envs in this process, since it cannot be moved" in lines.text and fault in lines.text


def test_an_env_that_remembers_earlier_episodes_is_evaluated_in_their_order(tmp_path):
    class Levels(Drift):
        level = 0

        def step(self, action):
            time.sleep(0.01)  # so that one worker could not play all before another begins
            self.level += 1
            return self.observe(), self.level, True, False, self.info()

    run = train(Levels, tmp_path, env_workers=2, eval_episodes=4, **LEARNS)
    assert run.evaluation.scores == [1, 2, 3, 4]


def test_resume_says_how_far_it_has_played_again(tmp_path, monkeypatch):
    train(drift, tmp_path, **LEARNS)
    monkeypatch.setattr("ddqn.training.trainer.REFRESH_SECONDS", 0)
    ddqn.Trainer.resume(tmp_path, env=drift, env_workers=2, progress=(lines := Lines())).close()
    assert "Playing the episodes under way again: 1 of" in lines.text


@posix
@pytest.mark.parametrize("number", [2, 9])
def test_a_signal_to_a_script_whose_env_hangs_leaves_no_process(tmp_path, number):
    (orders := tmp_path / "orders").write_text("hang")
    settings = QUIET | BRIEF | LEARNS | {"env_workers": 2, "out": str(tmp_path / "run")}
    (script := tmp_path / "unguarded.py").write_text(
        f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
        "import ddqn, slow_envs\n"
        f"ddqn.train(lambda: slow_envs.drift(orders={str(orders)!r}), **{settings})"
    )
    with subprocess.Popen([sys.executable, script], start_new_session=True) as run:
        while not Path(f"{orders}.hangs").exists():
            assert run.poll() is None
            time.sleep(0.05)
        family = psutil.Process(run.pid).children(recursive=True)
        os.killpg(run.pid, number)  # as a terminal does
    _, alive = psutil.wait_procs(family, timeout=10)
    assert len(family) > 3 and all(one.status() == psutil.STATUS_ZOMBIE for one in alive)
    if number == signal.SIGINT:
        trainer = ddqn.Trainer.resume(tmp_path / "run", env=drift, env_workers=1, progress=False)
        with trainer:
            assert trainer.step >= 18 and "chosen" in trainer.state_dict()
