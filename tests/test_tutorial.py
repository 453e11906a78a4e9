"""The tutorial's code runs, and does what the page says."""

import re
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"


@pytest.mark.slow
def test_the_tutorial_trains_checks_and_deploys(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    env, *steps = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "battery.py").write_text(env)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    exec("\n".join(steps), names := {})
    del sys.modules["battery"]
    run, mean_score, result = names["run"], names["mean_score"], names["result"]
    assert run.diagnosis.is_better
    assert mean_score(run.policy.act) > mean_score(names["by_price"])
    assert result.value_estimate == pytest.approx(result.value_realised, rel=0.1)
    assert names["policy"].act(names["full_and_dear"]) == names["actions"][0] == -1
