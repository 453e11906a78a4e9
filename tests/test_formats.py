"""Old files still load; damaged and foreign ones are refused by name."""

import json
import pickle
import runpy
import shutil
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import safetensors.torch
import torch
from run_tools import column, events, resume, rows, stopped_at, train

import ddqn
from ddqn import presets
from ddqn.settings import FORMAT_1_BEHAVIOUR, Settings
from ddqn.storage import archive
from ddqn.storage.checkpoint import STATE

FORMAT_1 = Path(__file__).parent / "fixtures" / "format_1"
CASES = runpy.run_path(str(FORMAT_1.with_name("cases.py")))


@pytest.fixture
def run(tmp_path):
    return Path(shutil.copytree(FORMAT_1 / "run", tmp_path / "run"))


class Planted:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


DAMAGE = {
    "pickle": lambda path, _: pickle.dumps(Planted(path.with_name("ran"))),
    "empty": lambda _, content: b"",
    "truncated": lambda _, content: content[:-10],
    "one bit": lambda _, content: content[:-1] + bytes([content[-1] ^ 1]),
    "foreign": lambda *_: safetensors.torch.save({"weight": torch.ones(2)}),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["models/best.*", "checkpoint/state.*", "checkpoint/replay-*"])
def test_a_damaged_or_foreign_file_is_refused_by_name(run, name, damage):
    path = next(run.glob(name))
    path.write_bytes(DAMAGE[damage](path, path.read_bytes()))
    with pytest.raises(ddqn.UserError, match=path.name):
        ddqn.load(run) if name.startswith("models") else resume(run, steps=700)
    assert not path.with_name("ran").exists()
    assert (run / "result.json").exists()


def test_an_edited_header_another_kind_and_a_newer_format_are_refused(run):
    best = run / "models" / "best.safetensors"
    best.write_bytes(best.read_bytes().replace(b"CartPole-v1", b"CartPole-v0"))
    with pytest.raises(ddqn.UserError, match="checksum"):
        ddqn.load(best)
    with pytest.raises(ddqn.UserError, match="is a ddqn checkpoint, not a model"):
        ddqn.load(run / STATE)
    archive.write(best, "model", {"format_version": archive.FORMAT_VERSION + 1}, {})
    with pytest.raises(ddqn.UserError, match="Upgrade ddqn"):
        ddqn.load(best)


def test_a_users_network_may_hold_infinite_constants(tmp_path):
    network = torch.nn.Linear(4, 2)
    network.register_buffer("attention_mask", torch.tensor(-np.inf))
    with stopped_at(100) as stop:
        train(tmp_path, lambda: gym.make("CartPole-v1"), network=network)
    assert str(stop.value).endswith(f"ddqn.resume({str(tmp_path)!r}, env=..., network=...)")


def test_a_model_of_format_1_gives_the_recorded_values():
    recorded = json.loads((FORMAT_1 / "q_values.json").read_text())
    policy = ddqn.load(FORMAT_1 / "model.safetensors")
    values = policy.q_values(np.array(recorded["observations"], np.float32))
    np.testing.assert_allclose(values, recorded["q_values"], atol=1e-5)


def test_a_run_of_format_1_resumes(run):
    """Another CPU may round differently, so only what was saved is compared."""
    before = rows(run, "episodes")
    assert resume(run, steps=400).step == 400
    assert rows(run, "episodes")[: len(before)] == before
    assert column(run, "progress") == [100, 200, 300, 400]
    assert column(run, "progress", "updates") == [15, 40, 65, 90]
    assert [step for step, _ in events(run)["evaluations/score_mean"]] == [100, 200, 300, 400]


@pytest.mark.parametrize("version", range(1, archive.FORMAT_VERSION + 1))
@pytest.mark.parametrize("name", CASES["RUNS"])
def test_runs_of_each_format_go_on_as_its_release_would_have(name, version, tmp_path):
    """Without its moments, priorities or replay, a run would end far from these values."""
    fixtures = FORMAT_1.with_name(f"format_{version}")
    run = shutil.copytree(fixtures / name, tmp_path / name)
    recorded = json.loads((fixtures / f"{name}.json").read_text())

    def q_values():
        policy = ddqn.load(run / "models" / "last.safetensors")
        return policy.q_values(CASES["observations"](policy))

    np.testing.assert_allclose(q_values(), recorded["saved"], atol=1e-5)
    resume(run, steps=160, env=CASES["RUNS"][name][0])
    np.testing.assert_allclose(q_values(), recorded["resumed"], atol=1e-4)


def test_tensors_of_another_type_and_scales_that_do_not_fit_are_refused_by_name(tmp_path):
    path, model = tmp_path / "edited.safetensors", FORMAT_1 / "model.safetensors"
    path.write_bytes(model.read_bytes().replace(b'"F32"', b'"U32"'))
    with pytest.raises(ddqn.UserError, match=r"edited.safetensors.*uint32"):
        ddqn.load(path)
    header, tensors = archive.read(model, "model")
    header["spaces"]["parts"][0]["scale"] = [1.0] * 5
    archive.write(path, "model", header, tensors)
    with pytest.raises(ddqn.UserError, match=r"(?s)edited.safetensors.*does not fit its shape"):
        ddqn.load(path)


def test_format_1_knows_or_has_an_old_value_for_every_setting():
    saved = tomllib.loads((FORMAT_1 / "run" / "config.toml").read_text())
    assert set(Settings.model_fields) - set(saved) == set(FORMAT_1_BEHAVIOUR)


def test_a_config_of_format_1_repeats_its_run():
    config = FORMAT_1 / "run" / "config.toml"
    assert presets.layered("control", config, {}) == ddqn.load(FORMAT_1 / "run").settings
