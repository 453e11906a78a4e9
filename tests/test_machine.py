"""Fitting a run to the machine, and refusing quickly what cannot fit."""

import numpy as np
import pytest
from gymnasium.spaces import Box
from run_tools import TINY_ATARI, Heard, train
from test_fast_paths import noise

import ddqn
from ddqn.engines import machine, memory


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"),
        ("4:memory:/slurm/job_7", "memory/slurm/job_7/memory.limit_in_bytes"),
        ("0::/", "memory.max"),
    ],
)
def test_the_limit_of_a_job_or_container_counts(tmp_path, monkeypatch, line, file):
    (tmp_path / "cgroup").write_text(f"3:cpu:/\n{line}\n")
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("1000\n")
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    assert memory.memory_available() == 0
    (tmp_path / file).write_text("max\n")
    assert memory.memory_available() > 0


def test_what_cannot_fit_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "memory_available", lambda: 6 * 10**9)
    with pytest.raises(ddqn.UserError, match="Narrow channels"):
        train(tmp_path / "run", "Breakout", TINY_ATARI, channels=(8000,) * 3)
    with pytest.raises(ddqn.UserError, match="Lower batch_size"):
        train(tmp_path / "run", noise(Box(0, 255, (500, 500), np.uint8)), batch_size=8000)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("fast", [True, False])
def test_vast_threads_and_gradient_clip_work(tmp_path, fast):
    heard, vast = Heard(), {"threads": 1000, "gradient_clip": 1e200}
    assert train(tmp_path, steps=60, fast=fast, progress=heard, **vast).step == 60
    assert "1000 threads" not in heard.text
