"""Write tests/fixtures/format_N. Run it with the release that writes that format.

The fixtures stand for the files that users already have, so an existing one is never replaced.
Beside each run is what its model gave, and what that release made of 40 more steps.
"""

import json
import runpy
import shutil
import tempfile
from pathlib import Path

import numpy as np

import ddqn
from ddqn.files import FORMAT_VERSION

TESTS = Path(__file__).parents[1] / "tests"
FIXTURES = TESTS / "fixtures" / f"format_{FORMAT_VERSION}"
CASES = runpy.run_path(str(TESTS / "fixtures" / "cases.py"))


def q_values(run: Path) -> list:
    policy = ddqn.load(run / "models" / "last.safetensors")
    return np.asarray(policy.q_values(CASES["observations"](policy))).tolist()


def main() -> None:
    for name, (env, changes) in CASES["RUNS"].items():
        if (FIXTURES / name).exists():
            continue
        run = ddqn.train(env, out=FIXTURES / name, **CASES["TINY"] | changes)
        with tempfile.TemporaryDirectory() as folder:
            copy = shutil.copytree(run.folder, Path(folder, "run"))
            ddqn.resume(copy, steps=run.step + 40, env=env)
            values = {"saved": q_values(run.folder), "resumed": q_values(copy)}
        (FIXTURES / f"{name}.json").write_text(json.dumps(values) + "\n")
    if not (FIXTURES / "study").exists():
        ddqn.study("CartPole-v1", out=FIXTURES / "study", seeds=1, workers=1, **CASES["TINY"])
    for lock in FIXTURES.rglob(".*lock"):
        lock.unlink()


if __name__ == "__main__":
    main()
