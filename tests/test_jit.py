"""An upgrade never runs the previous version's compiled kernels."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ddqn

PROGRAM = """
import numpy as np
from ddqn.agent import exploration
print(exploration.Explorer(0, 1, 1000).act(None, None, 1.0, 0)[0])
print(sum(exploration._explore.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_a_change_to_what_a_kernel_calls_in_another_file_compiles_it_again(tmp_path):
    package = tmp_path / "ddqn"
    shutil.copytree(Path(ddqn.__file__).parent, package, ignore=shutil.ignore_patterns("*.nb?"))

    def action_and_cache_hits():
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment)
        return tuple(map(int, output.split()))

    action, hits = action_and_cache_hits()
    assert action > 0 and hits == 0
    assert action_and_cache_hits() == (action, 1)
    called = package / "agent" / "rng.py"
    called.write_text(called.read_text().replace("2.0**53", "2.0**530"))
    assert action_and_cache_hits() == (0, 0)
