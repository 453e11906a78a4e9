"""The command: flags, mistakes, the display, signals and the commands that it prints."""

import json
import math
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import pytest
from run_tools import TINY, as_flags, at_step, learned, resume, train

import ddqn
from ddqn.cli import main
from ddqn.display import Display, Status
from ddqn.settings import Settings
from ddqn.storage.checkpoint import Checkpoint

TRAIN = ["train", "CartPole-v1", *as_flags(TINY)]
MODULE = """
import gymnasium as gym
gym.register("Mine-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=50)
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def forget_module(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("own_cartpole.py").write_text(MODULE)

    def forget():
        sys.modules.pop("own_cartpole", None)
        gym.registry.pop("Mine-v0", None)

    yield forget
    forget()


def settings_of(folder):
    return Checkpoint.read(Path(folder)).blueprint.settings


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train cartpole", "CartPole-v1"),
        ("train Pendulum-v1", "continuous"),
        ("train CartPole-v1 --learning-rat 1", "Did you mean --learning-rate?"),
        ("train CartPole-v1 --gamma 2", "gamma cannot be '2'"),
        ("train CartPole-v1 --steps", "expected one argument"),
        ("train CartPole-v1 --steps 100 --warmup-steps 1k", "warmup_steps (1,000)"),
        ("train CartPole-v1 --steps 90 --warmup-steps 0 --num-envs 90", "would never learn"),
        ("train CartPole-v1 --replay-capacity 1e12", "Lower replay_capacity"),
        ("train CartPole-v1 --device cuda:99", "no such CUDA device"),
        ("train CartPole-v1 --preset atary", "Did you mean atari?"),
        ("train CartPole-v1 --config none.toml", "Cannot read none.toml"),
        ("train CartPole-v1 --init-from none.safetensors", "no model at none.safetensors"),
        ("train CartPole-v1 --env-kwargs heavy", "KEY=VALUE"),
        ("train CartPole-v1 --env-kwargs heavy=1", "heavy"),
        ("train --dueling CartPole-v1", "Put it before the flags"),
        ("resume nowhere", "nowhere holds no checkpoint"),
        ("evaluate nowhere", "nowhere"),
        ("trian", "train"),
    ],
)
def test_a_mistake_exits_with_2_before_any_folder_is_made(tmp_path, capsys, words, message):
    assert main(words.split()) == 2
    out, err = capsys.readouterr()
    assert message.lower() in err.lower()
    assert not out
    assert not list(tmp_path.iterdir())


def test_out_must_be_a_folder(capsys):
    Path("taken").write_text("mine")
    assert main([*TRAIN, "--out", "taken"]) == 2
    assert "Cannot write to taken" in capsys.readouterr().err


def test_flags_win_over_the_file_and_take_every_spelling():
    Path("a.toml").write_text("gamma = 0.5\nseed = 1\nprioritized = true")
    flags = "--config a.toml --seed=2 --steps 0.1k --num_envs 3 --hidden 4 5 --dueling --fast off"
    assert main([*TRAIN, *flags.split(), "--no-prioritized", "--out", "run"]) == 0
    expected = {"gamma": 0.5, "seed": 2, "steps": 102, "hidden": (4, 5), "dueling": True}
    expected |= {"fast": False, "prioritized": False}
    assert settings_of("run").model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    "words",
    [
        ["map_name=8x8", "is_slippery=False", "--env-kwargs", "max_episode_steps=9"],
        ['{"map_name": "8x8", "is_slippery": false, "max_episode_steps": 9}'],
    ],
)
def test_env_kwargs(words):
    assert main(["train", "FrozenLake-v1", *TRAIN[2:], "--out", "run", "--env-kwargs", *words]) == 0
    expected = {"map_name": "8x8", "is_slippery": False, "max_episode_steps": 9}
    assert settings_of("run").env_kwargs == expected


def test_an_infinite_env_argument_survives_a_resume():
    def make(limit):
        assert limit == math.inf
        return gym.make("CartPole-v1")

    run = train("run", make, steps=50, env_kwargs={"limit": math.inf})
    assert resume(run, env=make, steps=60).step == 60


def test_a_runs_config_repeats_the_run():
    first = train("first", seed=3, n_step=2)
    assert main(["train", "CartPole-v1", "--config", "first/config.toml", "--out", "second"]) == 0
    assert learned("second") == learned(first)


def test_help_lists_every_setting(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help"])
    text = capsys.readouterr().out
    assert [
        name for name in Settings.model_fields if f"--{name.replace('_', '-')} " not in text
    ] == []


def test_progress_goes_to_stderr_in_plain_lines_and_results_to_stdout(capsys):
    assert main([*TRAIN, "--eval-episodes", "2", "--out", "my [red] run é"]) == 0
    out, err = capsys.readouterr()
    assert "Trained CartPole-v1 for 600 steps" in out
    assert "600/600 steps" in err
    assert "my [red] run é" in err
    assert not {"\x1b", "\r"} & set(err)
    assert main([*shlex.split(out.partition("again with: ddqn")[2]), "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["scores"]) == 2


def test_a_terminal_gets_a_live_bar_and_its_cursor_back(capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    display = Display()
    display.show(Status(0, 5000, 0, 1, None))
    display.show(Status(1000, 5000, 50, 0.5, 21))
    display.close()
    err = capsys.readouterr().err
    assert "1,000/5,000 steps  50/s  0:01:20 left  epsilon 0.50  score 21.0" in err
    assert "\r" in err
    assert err.rfind("\x1b[?25h") > err.rfind("\x1b[?25l") >= 0


@pytest.mark.parametrize("env", ["own_cartpole:Mine-v0", "Mine-v0"])
def test_a_file_never_chooses_an_import(capsys, forget_module, env):
    if env == "Mine-v0":  # registered by the script that trained it
        exec(MODULE)
    train("a run", env, steps=100)
    forget_module()
    for words in (["resume"], ["evaluate"], ["record", "--out", "a.gif"]):
        assert main([*words, "a run"]) == 2
        assert "--env" in capsys.readouterr().err
    assert "own_cartpole" not in sys.modules
    with at_step(150, lambda: signal.raise_signal(signal.SIGINT)):
        assert main(["resume", "a run", "--steps", "200", "--env", "own_cartpole:Mine-v0"]) == 130
    printed = capsys.readouterr().err.partition("Go on with: ")[2]
    assert printed == "ddqn resume 'a run' --env own_cartpole:Mine-v0\n"
    assert main(shlex.split(printed)[1:]) == 0
    assert "ddqn evaluate 'a run' --env own_cartpole:Mine-v0" in capsys.readouterr().out


def test_the_printed_command_works_where_ddqn_is_not_on_the_path(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [".venv/bin/ddqn"])
    monkeypatch.setenv("PATH", "")
    with at_step(150, lambda: signal.raise_signal(signal.SIGINT)):
        assert main([*TRAIN, "--out", "run"]) == 130
    assert capsys.readouterr().err.endswith("Go on with: .venv/bin/ddqn resume run\n")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_one_process_owns_a_run_and_a_signal_saves_it(number):
    options = ["--steps", "1e9", "--eval-episodes", "1", "--eval-period", "2000", "--out", "run"]
    command = [sys.executable, "-m", "ddqn", *TRAIN, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("evaluation" in line for line in process.stderr)
            with pytest.raises(ddqn.UserError, match="Another process"):
                resume("run")
            process.send_signal(number)
            rest = process.stderr.read()
            assert process.wait() == 128 + number
        finally:
            process.kill()
    step = Checkpoint.read(Path("run")).progress.step
    assert rest.endswith(f"Saved at step {step:,}. Go on with: ddqn resume run\n")
    assert learned(resume("run", steps=step + 50)) == learned(train("whole", steps=step + 50))


@pytest.mark.slow
@pytest.mark.parametrize("verb", [["train"], ["study", "--seeds", "1", "--algorithm", "dqn"]])
@pytest.mark.parametrize("opener", [os.openpty, os.pipe], ids=["terminal", "pipe"])
def test_it_saves_although_nothing_can_be_printed(verb, opener):
    options = ["CartPole-v1", "--steps", "1e9", "--checkpoint-period", "1e9", "--out", "out"]
    command = [sys.executable, "-m", "ddqn", *verb, *options]
    screen, written = opener()

    def hear_hangups():  # the tests themselves may run under nohup
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    with subprocess.Popen(
        command, stdout=written, stderr=written, preexec_fn=hear_hangups
    ) as process:
        try:
            os.close(written)
            while not list(Path("out").rglob("best.safetensors")):
                assert process.poll() is None
                time.sleep(0.1)
            os.close(screen)
            process.send_signal(signal.SIGHUP)
            process.wait(60)
        finally:
            process.kill()
    (model,) = Path("out").rglob("best.safetensors")
    assert Checkpoint.read(model.parents[1]).progress.step >= 10_000


@pytest.mark.slow
def test_a_study_can_start_its_first_worker_before_it_imports_torch():
    code = "import sys, ddqn; ddqn.study; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_a_wrong_setting_is_answered_without_importing_torch():
    code = (
        "import sys; from ddqn.cli import main; "
        "print(main('train Breakout --gamma 2'.split()), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        "2",
        "False",
    ]
