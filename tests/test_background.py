"""Evaluations, GIFs and graphs in other processes leave what the run's own process would."""

import psutil
import pytest
from run_tools import TINY_ATARI, column, outcome, resume, stopped_at, train

import ddqn
from ddqn.storage.checkpoint import Checkpoint
from ddqn.training import trainer

pytestmark = pytest.mark.slow
BUSY = TINY_ATARI | {"eval_episodes": 2, "eval_max_steps": 30, "record_every": 2, "steps": 800}


@pytest.fixture
def spare_cores(monkeypatch):
    monkeypatch.setattr(trainer, "LEAST_THREADS", 1)


def helpers():
    return [one for one in psutil.Process().children() if "background" in " ".join(one.cmdline())]


def test_work_that_a_stop_cut_short_is_done_after_a_resume(tmp_path, request):
    alone = train(tmp_path / "alone", "Breakout", BUSY)
    request.getfixturevalue("spare_cores")
    with stopped_at(210):  # the helper is still starting
        train(tmp_path / "helped", "Breakout", BUSY)
    assert Checkpoint.read(tmp_path / "helped").state["unfinished"]["evaluation"]["step"] == 200
    helped = resume(tmp_path / "helped")
    assert outcome(helped) == outcome(alone)
    gifs = [{p.name: p.read_bytes() for p in run.folder.glob("*/*.gif")} for run in (helped, alone)]
    assert gifs[0] == gifs[1] != {}
    assert not helpers()


def test_a_caught_interrupt_and_a_lost_helper_cost_no_evaluation(tmp_path, spare_cores):
    options = BUSY | {"record_every": 0, "progress": False}
    with ddqn.Trainer("Breakout", out=tmp_path, **options) as run:
        with stopped_at(210):
            run.advance(500)
        helpers()[0].kill()
        run.advance(200)
    assert run.step == 410
    assert column(tmp_path, "evaluations") == [200, 400]
    assert run.run.best_step == ddqn.load(tmp_path).step
