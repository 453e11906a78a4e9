"""A run that is stopped and resumed is, bit for bit, the run that was never stopped."""

import itertools
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from run_tools import (
    TINY_ATARI,
    Heard,
    at_step,
    column,
    crashed_at,
    learned,
    outcome,
    resume,
    rows,
    stopped_at,
    train,
    with_dropout,
)

import ddqn
from ddqn.envs import atari
from ddqn.storage import archive
from ddqn.storage.checkpoint import STATE, Checkpoint
from ddqn.training import trainer

ROOT = Path(__file__).parents[1]
EVERYTHING = {"prioritized": True, "n_step": 3, "dueling": True, "num_envs": 3}
RECIPE = {"normalize_observations": True, "normalize_values": True, "target_period": 0}
RECIPE |= {"cut_returns": True, "epsilon_repeat": 0, **EVERYTHING}
BUSY = {"eval_episodes": 2, "save_every": 5, "checkpoint_period": 150}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prioritized": True},
        {"n_step": 3},
        {"dueling": True},
        {"algorithm": "independent"},
        {"algorithm": "dqn", "optimizer": "rmsprop"},
        {"num_envs": 3},
        {"fast": False},
        RECIPE,
        RECIPE | {"fast": False},
        {"env": "Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3", **EVERYTHING},
        {"env": "FrozenLake-v1", "algorithm": "independent", **EVERYTHING},
        pytest.param(
            {"fast": False, "algorithm": "independent", **EVERYTHING}, marks=pytest.mark.slow
        ),
        {"network": with_dropout},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_stops_and_crashes_change_nothing(tmp_path, options):
    again = {"network": options.get("network")}
    whole, broken = train(tmp_path / "whole", **BUSY, **options), tmp_path / "broken"
    with stopped_at(21):  # in the warm-up
        train(broken, **BUSY, **options)
    with crashed_at(280):
        resume(broken, **again)
    with stopped_at(437, signal.SIGTERM):  # after replay has wrapped around
        resume(broken, **again)
    assert resume(broken, **again).evaluation == whole.evaluation
    assert outcome(broken) == outcome(whole)


@pytest.mark.slow
def test_a_new_process_extends_a_run_exactly(tmp_path):
    whole, part = train(tmp_path / "whole", steps=2000), train(tmp_path / "part", steps=776)
    subprocess.run([sys.executable, "-m", "ddqn", "resume", part, "--steps", "2k"], check=True)
    assert learned(part) == learned(whole)


@pytest.mark.slow
def test_sticky_emulators_resume_from_many_points_and_across_a_reseed(tmp_path, monkeypatch):
    monkeypatch.setattr(atari, "RESEED_AFTER", 250)
    game = {"env": "ALE/Breakout-v5", "base": TINY_ATARI, "steps": 1400}
    whole, broken = train(tmp_path / "whole", **game), tmp_path / "broken"
    with stopped_at(2):
        train(broken, **game)
    first_ending = int(column(whole, "episodes")[0])
    heard, seeds = Heard(), set()
    for step in sorted({78, first_ending, first_ending + 2, 530, 710, 890, 1070, 1250}):
        with stopped_at(step):
            resume(broken, progress=heard)
        seeds.add(learned(broken)["state"]["envs"][0]["seed"])
    resume(broken, progress=heard)
    assert len(seeds) > 1
    assert "could not be replayed" not in heard.text
    assert outcome(broken) == outcome(whole)


@pytest.mark.slow
def test_kill_9_at_random_moments():
    command = [sys.executable, ROOT / "scripts" / "kill_test.py", "--kills", "8", "--no-atari"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "8 kills" in done.stdout


@pytest.mark.parametrize(
    "outputs",
    [
        {"eval_episodes": 3, "eval_period": 70, "eval_epsilon": 0.5},
        {"checkpoint_period": 47, "log_period": 7, "save_every": 2},
        {"threads": 2},
        {"network": with_dropout, "eval_episodes": 2, "eval_period": 70},
        pytest.param({"plot_every": 20, "record_every": 20}, marks=pytest.mark.slow),
    ],
    ids="-".join,
)
def test_outputs_do_not_change_what_is_learned(tmp_path, outputs):
    quiet = train(tmp_path / "quiet", network=outputs.get("network"))
    assert learned(train(tmp_path / "busy", **outputs)) == learned(quiet)


def test_no_row_is_repeated_or_missing_after_a_crash(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "REFRESH_SECONDS", 0)  # so the doomed rows reach the files
    options = {"steps": 1600, "checkpoint_period": 1000, "eval_episodes": 2}
    with crashed_at(1500):
        train(tmp_path / "broken", **options)
    assert column(tmp_path / "broken", "progress")[-1] == 1400
    assert outcome(resume(tmp_path / "broken")) == outcome(train(tmp_path / "whole", **options))


def test_an_env_that_ignores_its_seed_starts_a_new_episode(tmp_path):
    seeds = itertools.count()

    class Unseeded(gym.Wrapper):
        def reset(self, **_):
            return self.env.reset(seed=next(seeds))

    def make():
        return Unseeded(gym.make("CartPole-v1"))

    with stopped_at(300):
        train(tmp_path, make)
    before, heard = learned(tmp_path), Heard()
    with crashed_at(301):
        resume(tmp_path, env=make, progress=heard)
    assert "1 of 1 envs could not be replayed" in heard.text
    after = learned(tmp_path)
    for name in ("weights", "learner"):
        assert after["state"][name] == before["state"][name]
    assert after["episodes"] == before["episodes"]
    assert after["links"] != before["links"]
    assert resume(tmp_path, env=make).step == 600


def test_a_longer_budget_leaves_the_schedules_alone(tmp_path):
    run = resume(train(tmp_path / "run", steps=200, prioritized=True), steps=600)
    assert column(run, "progress", "epsilon") == pytest.approx([0.775, 0.55, 0.325, 0.1, 0.1, 0.1])
    assert outcome(run) == outcome(train(tmp_path / "whole", prioritized=True))


def test_a_new_total_survives_a_crash(tmp_path):
    train(tmp_path, steps=200)
    with crashed_at(300):
        resume(tmp_path, steps=500)
    assert not (tmp_path / "result.json").exists()
    assert ddqn.load(tmp_path).step == 200
    assert resume(tmp_path).step == 500


def test_without_evaluation_the_best_model_is_never_older_than_the_last(tmp_path):
    train(tmp_path, steps=200)
    with stopped_at(300):
        resume(tmp_path, steps=500)
    assert ddqn.load(tmp_path).step == 300


def test_the_total_can_be_lowered_but_not_below_the_checkpoint(tmp_path):
    with stopped_at(250):
        train(tmp_path)
    with pytest.raises(ddqn.UserError, match="already at step 250"):
        resume(tmp_path, steps=200)
    assert resume(tmp_path, steps=250).step == 250
    assert column(tmp_path, "progress") == [100, 200, 250]


def test_resuming_a_finished_run_says_so_and_writes_nothing(tmp_path):
    run, heard = train(tmp_path, steps=100), Heard()
    before = (tmp_path / STATE).read_bytes()
    assert resume(tmp_path, progress=heard) == run
    assert "--steps" in heard.text
    assert (tmp_path / STATE).read_bytes() == before


def test_config_toml_can_change_the_total_but_not_the_learning(tmp_path):
    config = train(tmp_path, steps=100).folder / "config.toml"
    config.write_text(config.read_text("utf-8").replace("\nsteps = 100", "\nsteps = 2e2"), "utf-8")
    assert resume(tmp_path).step == 200
    config.write_text("batch_size = 16")
    with pytest.raises(ddqn.UserError, match=r"batch_size in .* was changed from 8"):
        resume(tmp_path, steps=300)


def test_a_run_keeps_its_env(tmp_path):
    train(tmp_path, steps=100)
    with pytest.raises(ddqn.UserError, match="is on CartPole-v1, not Acrobot-v1"):
        resume(tmp_path, steps=200, env="Acrobot-v1")
    with pytest.raises(ddqn.UserError, match="does not fit"):
        resume(tmp_path, steps=200, env=lambda: gym.make("Acrobot-v1"))


def test_a_run_from_a_missing_gpu_evaluates_and_resumes(tmp_path):
    run = train(tmp_path / "run", steps=300).folder
    header, tensors = archive.read(run / STATE, "checkpoint")
    header["blueprint"]["settings"]["device"] = "cuda:99"
    archive.write(run / STATE, "checkpoint", header, tensors)
    header, tensors = archive.read(best := run / "models" / "best.safetensors", "model")
    header["settings"]["device"] = "cuda:99"
    archive.write(best, "model", header, tensors)
    config = run / "config.toml"
    config.write_text(config.read_text("utf-8").replace('"cpu"', '"cuda:99"'), "utf-8")
    assert ddqn.evaluate(run, episodes=1).episodes == 1
    assert learned(resume(run, steps=600)) == learned(train(tmp_path / "whole"))


def test_a_moved_run_with_logs_saved_by_a_windows_editor_resumes(tmp_path):
    moved = tmp_path / "été [1] (copy)"
    with stopped_at(300):
        train(tmp_path / "run")
    (tmp_path / "run").rename(moved)
    for log in moved.glob("*.csv"):
        log.write_bytes(log.read_bytes().replace(b"\n", b"\r\n").rstrip())
    assert outcome(resume(moved)) == outcome(train(tmp_path / "whole"))


def test_deleted_logs_and_models_do_not_cost_the_run(tmp_path):
    run, heard = train(tmp_path, steps=300, eval_episodes=1), Heard()
    for name in ("episodes.csv", "config.toml", "result.json"):
        (tmp_path / name).unlink()
    shutil.rmtree(tmp_path / "models")
    assert resume(run, progress=heard).best_step == 300
    assert "Rows were removed" in heard.text
    with at_step(400, lambda: shutil.rmtree(tmp_path / "tensorboard")):
        resume(run, steps=600)
    assert int(rows(run, "episodes")[0]["step"]) > 300


@pytest.mark.parametrize("algorithm", ["double", "independent"])
def test_init_from_takes_the_weights_and_their_shape_and_nothing_else(tmp_path, algorithm):
    first = train(tmp_path / "first", hidden=(5, 3), dueling=True)
    with crashed_at(1):
        options = {"algorithm": algorithm, "seed": 7, "progress": False}
        ddqn.train("CartPole-v1", out=tmp_path / "second", init_from=first, **options)
    weights, state = Checkpoint.read(tmp_path / "second").weights(None), np.ones(4, np.float32)
    for network in (weights.online, weights.target):
        values = network([torch.from_numpy(state)[None]]).detach()[0]
        np.testing.assert_allclose(values, first.policy.q_values(state), atol=1e-5)
    assert not weights.moments.any()
    with pytest.raises(ddqn.UserError, match="does not fit"):
        train(tmp_path / "third", "Acrobot-v1", init_from=first)
    assert not (tmp_path / "third").exists()
