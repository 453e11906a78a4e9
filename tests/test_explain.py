"""The explanation page: its experiments against published values, and its life in a browser."""

from __future__ import annotations

import math
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pytest
from browser import DESKTOP, PHONE, chromium, visiting

from ddqn.errors import UserError
from ddqn.pages import experiments
from ddqn.pages.explain import write_explanation

if TYPE_CHECKING:
    from playwright.sync_api import Browser, Page

# The mean of the largest of 2, 4, ... 1,024 standard normals.
NORMAL_MAX = [0.564, 1.029, 1.424, 1.766, 2.070, 2.344, 2.595, 2.827, 3.044, 3.248]
# Park and Miller's generator, in place of the browser's, which takes no seed.
SEED_RANDOM = (
    "() => { let s = 12345; Math.random = () => (s = s * 48271 % 2147483647) / 2147483647 }"
)


@pytest.fixture(scope="module")
def explanation(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_explanation(tmp_path_factory.mktemp("explain") / "new" / "bias.html")


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser: Browser, explanation: Path) -> Iterator[Page]:
    """The open page. Whatever a test does to it must cause no error and no request."""
    with visiting(browser, explanation) as visit:
        visit.page.evaluate(SEED_RANDOM)
        yield visit.page
        assert visit.errors == []
        assert visit.requests == []


def number(page: Page, element: str) -> float:
    return float(page.inner_text(f"#{element}").replace("\N{MINUS SIGN}", "-").replace(",", ""))


def test_normal_max_matches_its_closed_forms() -> None:
    exact = [0, 1 / math.sqrt(math.pi), 1.5 / math.sqrt(math.pi)]
    assert experiments.expected_normal_max(np.array([1, 2, 3])) == pytest.approx(exact, abs=1e-9)


def test_figure_1_max_grows_with_the_actions_and_double_does_not() -> None:
    figure = experiments.bias_by_actions()
    four_standard_errors = 4 / math.sqrt(figure.draws)
    assert figure.exact_max == pytest.approx(NORMAL_MAX, abs=5e-4)
    assert figure.sampled_max == pytest.approx(NORMAL_MAX, abs=four_standard_errors)
    assert figure.sampled_double == pytest.approx(0, abs=four_standard_errors)


def test_figure_2_has_the_papers_mean_errors() -> None:
    fits = experiments.polynomial_fits()
    assert [round(fit.max_error.mean(), 2) for fit in fits] == [0.61, 0.47, 3.35]
    assert [round(fit.double_error.mean(), 2) for fit in fits] == [-0.02, 0.02, -0.02]


def test_example_6_7_follows_the_books_plot() -> None:
    task = experiments.TwoStateTask()
    single, double = task.share_going_left(double=False), task.share_going_left(double=True)
    # Values read from a plot, so good to about two points.
    assert single[[0, 19, 299]] == pytest.approx([0.5, 0.94, 0.13], abs=0.02)
    assert double[[0, 299]] == pytest.approx([0.5, 0.07], abs=0.02)
    assert double.max() < 0.55


def test_page_shows_the_numbers_and_refers_to_no_other_file(explanation: Path) -> None:
    html = explanation.read_text(encoding="utf-8")
    for shown in ["<b>+0.61</b>", "<b>+0.47</b>", "<b>+3.35</b>", "<td>+3.248</td>"]:
        assert shown in html
    links = re.findall(r'(?:src|href)="([^"]*)"', html)
    assert [link for link in links if not link.startswith(("#", "data:"))] == []
    assert all(f'id="{link[1:]}"' in html for link in links if link.startswith("#"))


def test_quoted_code_is_the_learners(explanation: Path) -> None:
    sources = [files("ddqn") / name for name in ("algorithms.py", "agent/objectives.py")]
    code = " ".join(" ".join(each.read_text(encoding="utf-8") for each in sources).split())
    quotes = re.findall(r"<pre><code>(.*?)</code>", explanation.read_text("utf-8"), re.DOTALL)
    dqn, double, target = (re.sub(r"<[^>]+>", "", quote).splitlines() for quote in quotes)
    assert f'"dqn": Algorithm({" ".join(dqn)})' in code
    assert f'"double": Algorithm({" ".join(double)})' in code
    assert all(line in code for line in target)


@pytest.mark.slow
def test_a_fresh_process_writes_the_same_page_quickly_without_torch(
    explanation: Path, tmp_path: Path
) -> None:
    script = (
        "import pathlib, sys, time; from ddqn.pages.explain import write_explanation;"
        "write_explanation(pathlib.Path(sys.argv[1]));"
        "print('torch' in sys.modules, time.process_time())"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    imported_torch, seconds = output.split()
    assert imported_torch == "False"
    assert float(seconds) < 5  # of CPU time, which a busy machine does not stretch
    assert (tmp_path / "explain.html").read_bytes() == explanation.read_bytes()


def test_a_file_of_another_kind_is_left_alone(tmp_path: Path) -> None:
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    with pytest.raises(UserError, match=r"notes\.html"):
        write_explanation(notes)
    assert notes.read_text() == "mine"


def test_an_unwritable_place_is_named(tmp_path: Path) -> None:
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot write .*page\.html"):
        write_explanation(tmp_path / "file" / "page.html")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "actions", "noise", "correlation", "bias"),
    [
        ("Uniform", 4, 1, 0, 0.6),
        ("Uniform", 9, 1.5, 0.5, 1.2),
        ("Uniform", 1, 1, 0, 0),
        ("Uniform", 32, 0, 0, 0),
        ("Normal", 32, 1, 0.7, NORMAL_MAX[4]),
        ("Normal", 2, 2, 1, 2 * NORMAL_MAX[0]),
    ],
)
def test_means_converge_to_their_exact_lines(
    page: Page, shape: str, actions: int, noise: float, correlation: float, bias: float
) -> None:
    page.get_by_role("radio", name=shape).check()
    page.get_by_role("slider", name="Actions").fill(str(actions))
    page.get_by_role("slider", name="Size of the noise").fill(str(noise))
    page.get_by_role("slider", name="Correlation").fill(str(correlation))
    page.get_by_role("button", name="Reset").click()
    page.get_by_role("button", name="Draw 1,000").click(click_count=20)

    assert number(page, "draws") == 20_000
    assert page.locator("#draw-chart rect").count() == actions
    for estimator, exact in [("max", bias), ("double", correlation * bias)]:
        assert number(page, f"{estimator}-exact") == pytest.approx(exact, abs=0.002)
        assert number(page, f"{estimator}-mean") == pytest.approx(exact, abs=0.03 * noise)
        assert number(page, f"{estimator}-compounded") == pytest.approx(100 * exact, abs=0.2)
        curve_end = page.get_attribute(f"#means-chart circle.{estimator}", "cy")
        dashed_line = page.get_attribute(f"#means-chart .dashed.{estimator}", "y1")
        assert float(str(curve_end)) == pytest.approx(float(str(dashed_line)), abs=3)  # pixels


@pytest.mark.slow
def test_the_marked_bar_is_the_highest(page: Page) -> None:
    # A bar's far end, in pixels from the top: one of `y` and `y + height` lies on the zero line.
    far_ends = """bars => bars.map(bar => 2 * bar.y.baseVal.value + bar.height.baseVal.value)"""
    for _ in range(8):
        page.get_by_role("button", name="Draw one").click()
        everyone = page.locator("#draw-chart rect").evaluate_all(far_ends)
        assert page.locator("#draw-chart rect.max").evaluate_all(far_ends) == [min(everyone)]


@pytest.mark.slow
def test_the_keyboard_works_every_control(page: Page) -> None:
    page.focus("#actions")
    for _ in ["actions", "noise", "shape", "correlation"]:
        page.keyboard.press("ArrowRight")
        page.keyboard.press("Tab")
    settings = [number(page, f"{name}-value") for name in ["actions", "noise", "correlation"]]
    assert settings == [5, 1.1, 0.05]
    assert page.get_by_role("radio", name="Normal").is_checked()

    page.keyboard.press("Enter")  # play
    page.wait_for_function("Number(document.getElementById('draws').textContent) > 3")
    page.keyboard.press("Space")  # pause
    paused_at = number(page, "draws")
    page.wait_for_timeout(400)
    for expected in [paused_at + 1, paused_at + 1001, 0]:  # one, many, reset
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        assert number(page, "draws") == expected


@pytest.mark.slow
def test_play_starts_afresh_after_a_million_draws(page: Page) -> None:
    page.evaluate("drawAndShow(MOST_PLAYED)")
    page.get_by_role("button", name="Play").click()
    page.wait_for_function("Number(document.getElementById('draws').textContent) > 3")
    assert page.inner_text("#play") == "Pause"


@pytest.mark.slow
def test_on_a_phone_the_controls_share_the_screen_with_either_chart(
    browser: Browser, explanation: Path
) -> None:
    with visiting(browser, explanation, PHONE) as visit:
        draw, first, last, means = (
            visit.page.locator(f"#{name}").bounding_box()
            for name in ("draw-chart", "actions", "reset", "means-chart")
        )
    assert 0 < last["y"] + last["height"] - draw["y"] < PHONE[1]
    assert 0 < means["y"] + means["height"] - first["y"] < PHONE[1]


@pytest.mark.slow
def test_charts_shrink_to_paper_without_being_drawn_again(page: Page) -> None:
    page.locator("#left-chart polyline").first.wait_for(state="attached")
    cut_off = """() => {
        document.body.style.width = "660px";
        const right = (element) => element.getBoundingClientRect().right;
        const isCut = (chart) => right(chart.querySelector("line")) > right(chart);
        return [...document.querySelectorAll(".chart")].filter(isCut).length;
    }"""
    assert page.evaluate(cut_off) == 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [DESKTOP, PHONE, (320, 568)])
def test_every_chart_is_drawn_and_fits_the_screen(
    browser: Browser, explanation: Path, size: tuple[int, int]
) -> None:
    with visiting(browser, explanation, size) as visit:
        charts = visit.page.locator(".chart").all()
        assert len(charts) == 10
        for chart in charts:
            chart.locator("polyline, rect").first.wait_for(state="attached")
        assert not visit.overflows_sideways()
        assert visit.errors == []
        assert visit.requests == []
