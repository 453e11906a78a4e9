"""Installed away from the checkout, from a wheel or a git URL, the product is whole."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def pip(*words):
    subprocess.run([sys.executable, "-m", "pip", *map(str, words), "--no-deps", "-q"], check=True)


def shipped(site):
    return {path.relative_to(site) for path in (site / "ddqn").rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", ROOT, "--wheel-dir", folder)
    pip("install", *folder.glob("*.whl"), "--no-compile", "--target", folder / "site")
    return folder / "site"


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_a_git_url_installs_the_same_files_as_the_wheel(site, tmp_path):
    pip("install", f"git+{ROOT.as_uri()}", "--no-compile", "--target", tmp_path)
    assert Path("ddqn/py.typed") in shipped(site)
    assert {path for path in shipped(site) if path.suffix != ".pyc"} == shipped(tmp_path)


def test_a_read_only_install_trains_resumes_reports_and_explains(site, tmp_path):
    # Permissions do not bind root. A file in the way of each cache folder binds everyone.
    for package in (site / "ddqn").rglob("__init__.py"):
        (package.parent / "__pycache__").touch()
    homes = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"), str(tmp_path / "home"))
    environment = os.environ | homes | {"PYTHONPATH": str(site)}
    environment.pop("NUMBA_CACHE_DIR", None)

    def run(*command):
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert str(site) in run(sys.executable, "-c", "import ddqn; print(ddqn.__file__)")
    ddqn = shutil.which("ddqn", path=site / "bin")
    brief = "--steps", "800", "--eval-episodes", "2", "--record-every", "0"
    assert "800 steps" in run(ddqn, "train", "CartPole-v1", "--out", "run", *brief)
    assert "1,600 steps" in run(ddqn, "resume", "run", "--steps", "1600")
    run(ddqn, "report", "run")
    run(ddqn, "explain")
    assert "CartPole-v1" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert "Jensen" in (tmp_path / "explain.html").read_text(encoding="utf-8")
    assert any((tmp_path / "home").rglob("*.nbi")), "the compiled kernels were not cached"
