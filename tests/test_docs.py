"""The manual's examples run, its links lead somewhere, and its reference is current."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from ddqn import cli, presets

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def text(page):
    return page.read_text(encoding="utf-8")


def test_the_reference_is_what_its_script_writes():
    script = runpy.run_path(str(ROOT / "scripts" / "write_reference.py"))
    assert text(script["PAGE"]) == script["page"](), "run scripts/write_reference.py"


@each_page
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text(page)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", text(linked), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"(docs/{page.name})" not in text(PAGES[0])] == []


def test_every_command_shown_is_understood():
    lines = [line for page in PAGES for line in re.findall(r"^    ddqn (.*)", text(page), re.M)]
    for line in lines:
        assert cli.build_parser().parse_args(shlex.split(line, comments=True)).command
    assert len(lines) > 20


@pytest.mark.slow
@pytest.mark.parametrize("name", ["README.md", "docs/python.md"])
def test_the_python_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    brief = presets.named("cartpole").changed({"steps": 4000, "record_every": 0})
    monkeypatch.setitem(presets.PRESETS, "cartpole", presets.Preset("", brief, "CartPole-v1"))
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text(ROOT / name), re.DOTALL)), names)
    assert names["result"].score_mean > 0
