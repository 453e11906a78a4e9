"""Installed away from the checkout, from a wheel or a git URL, the product is whole."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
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


def test_the_lower_bounds_are_the_versions_that_are_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    bounds = re.findall(r"([\w-]+)>=([\d.]+)", str(project))
    pins = re.findall(r"([\w-]+)==([\d.]+)", (ROOT / "constraints.txt").read_text())
    assert len(bounds) >= len(project["dependencies"])
    assert set(bounds) <= set(pins)
    assert project["requires-python"] == f"=={(ROOT / '.python-version').read_text().strip()}.*"


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_without_the_right_python_make_says_so_and_keeps_the_old_venv(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".python-version").write_text("3.99\n")
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv" / "pyvenv.cfg").touch()
    offline = {"UV_OFFLINE": "1", "PATH": f"{ROOT / '.uv/bin'}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["make", "train"], cwd=tmp_path, env=os.environ | offline, capture_output=True, text=True
    )
    assert done.returncode and "needs Python 3.99" in done.stderr
    assert (tmp_path / ".venv" / "pyvenv.cfg").exists()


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
