"""Settings as people write them: keywords, TOML files and their mistakes."""

import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from ddqn import UserError, presets
from ddqn.cli import build_parser
from ddqn.settings import NAMES_ELSEWHERE, Settings, parse_count, read_toml


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "réglages [1].toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize(
    "written", ["5e6", "5E+06", "5_000_000", "5M", "5000k", " 5m ", 5e6, np.int64(5_000_000)]
)
def test_counts(written):
    assert parse_count(written) == 5_000_000


@pytest.mark.parametrize("written", ["1.5", "5,000", "100.000", "", "inf", "1e999", True, None])
def test_what_is_no_count_or_is_ambiguous(written):
    with pytest.raises(ValueError, match="whole number"):
        parse_count(written)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learning_rat": 1}, "Did you mean learning_rate?"),
        ({"gamma": 1.5}, "gamma cannot be 1.5: should be less than or equal to 1."),
        ({"gamma": True}, "should be a number"),
        ({"learning_rate": math.inf}, "finite"),
        ({"steps": 0}, "greater than or equal to 1"),
        ({"algorithm": "ddqn"}, "'double', 'dqn' or 'independent'"),
        ({"device": "gpu"}, "should be auto, cpu, cuda or cuda:N"),
        ({"hidden": [64, 0]}, "hidden cannot be [64, 0]"),
        ({"channels": [8, 8]}, "should have at least 3 items, not 2."),
        ({"steps": 100, "warmup_steps": 1000}, "never learn"),
        ({"algorithm": "independent", "batch_size": 7}, "must be even"),
        ({"env_kwargs": {"reward": len}}, "a builtin_function_or_method cannot be saved"),
        ({"env_kwargs": {"map": np.array([len])}}, "cannot be saved"),
        ({"env_kwargs": {"map": {"$numpy": ["object", [1], [1]]}}}, "not a valid $numpy"),
        ({"env_kwargs": {"map": {"$tuple": 3}}}, "not a valid $tuple"),
        ({"env_kwargs": [1]}, "should map names to values"),
        ({"eval_episodes": "many"}, "should be a whole number"),
        ({"eval_episodes": 10**6}, "less than or equal to 100000"),
        ({"eval_max_steps": 0}, "greater than or equal to 1"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(UserError) as error:
        Settings().changed(changes).check()
    assert message in str(error.value)


def test_natural_spellings():
    settings = Settings().changed({"hidden": 64, "device": torch.device("cpu"), "dueling": "on"})
    assert (settings.hidden, settings.device, settings.dueling) == ((64,), "cpu", True)
    assert Settings().changed({"algorithm": "DQN"}).algorithm == "dqn"


def test_a_file_from_windows(saved):
    path = saved('\ufeff# é\r\nsteps = 5e6\r\nlearning-rate = 1e-3\r\nwarmup_steps = "50k"\r\n')
    settings = presets.layered("control", path, {})
    assert (settings.steps, settings.learning_rate, settings.warmup_steps) == (5e6, 1e-3, 50_000)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("gama = 0.9", "Did you mean gamma?"),
        ("steps = 5M", 'steps = "5M"'),
        ("seed = 1\ngamma = 0,9", "line 2"),
        ("n_step = 1\nn-step = 2", "given twice"),
        ("seed = 1".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_mistake_in_a_file_names_the_file(saved, content, message):
    path = saved(content)
    with pytest.raises(UserError) as error:
        read_toml(path)
    assert str(path) in str(error.value)
    assert message in str(error.value)


@pytest.mark.parametrize("name", presets.PRESETS)
def test_a_preset_reads_back_over_any_other(saved, name):
    settings = presets.named(name)
    assert settings.to_toml().isascii()  # a redirected stdout need not be UTF-8
    assert presets.layered("paper", saved(settings.to_toml()), {}) == settings


def test_env_kwargs_read_back(saved):
    kwargs = {"map": ["SF", "FG"], "deep": {"a b": 1.5}, "name": "é", "limit": math.inf, "on": True}
    settings = Settings().changed({"env_kwargs": kwargs, "sticky_actions": 0.25, "hidden": []})
    assert presets.layered("control", saved(settings.to_toml()), {}) == settings


@pytest.mark.parametrize(
    "value",
    [
        ((1, 1), (4, 2)),
        [(), [None], {"z": {"y": 1}, "a": 2}],
        Path("maps/é 1.txt"),
        None,
        {(0, 1): -1.0, 2: {3, 4}},
        frozenset({(1, 2)}),
        range(1, 9, 2),
        np.int64(12),
        np.uint64(2**64 - 1),
        np.float32(0.1),
        np.float64(0.1),
        np.bool_(True),
        np.array(3),
        np.array([[0.1, np.nan], [-np.inf, 2]], np.float32),
        np.zeros((0, 3), np.uint8),
        np.array([list("SF"), list("FG")]),
        math.nan,
    ],
    ids=repr,
)
def test_an_env_argument_stays_as_it_was_given(saved, value):
    settings = Settings().changed({"env_kwargs": {"given": value}})
    for back in (
        settings,
        Settings().changed(settings.model_dump()),
        Settings(**json.loads(json.dumps(settings.model_dump(mode="json")))),
        Settings.model_validate_json(settings.model_dump_json()),
        presets.layered("control", saved(settings.to_toml()), {}),
        pickle.loads(pickle.dumps(settings)),  # as a study's worker gets it
    ):
        assert repr(back.env_kwargs["given"]) == repr(value)
        assert back == settings != Settings().changed({"env_kwargs": {"given": [1, 1]}})


def test_auto_caps_an_episode_at_the_runs_length_and_a_number_is_itself():
    caps = [Settings(steps=steps, eval_max_steps="Auto").episode_cap for steps in (1500, 10**6)]
    assert caps == [1500, 10_000]
    assert Settings(steps=1500, eval_max_steps="10k").episode_cap == 10_000


def test_later_wins(saved):
    path = saved("seed = 1\ngamma = 0.5\n[env_kwargs]\na = 1\nb = 1")
    settings = presets.layered("atari", path, {"seed": 2, "env_kwargs": {"b": 2}})
    assert (settings.clip_rewards, settings.gamma, settings.seed) == (True, 0.5, 2)
    assert settings.env_kwargs == {"a": 1, "b": 2}


def test_other_libraries_names_lead_to_ours():
    assert set(NAMES_ELSEWHERE.values()) <= set(Settings.model_fields)
    with pytest.raises(UserError, match="Did you mean warmup_steps"):
        Settings().changed({"learning_starts": 5})
    with pytest.raises(UserError, match="Did you mean --steps"):
        build_parser().parse_args(["train", "Pong", "--total_timesteps", "5"])
