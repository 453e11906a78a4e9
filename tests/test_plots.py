import os
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from PIL import Image
from synthetic_runs import write_run

from ddqn.pages.curves import percentiles_over_runs, running_mean
from ddqn.pages.plots import plot_run, scores_figure, values_figure
from ddqn.storage.tables import read_table


def test_a_garbled_log_costs_only_its_own_graph(tmp_path):
    folder = write_run(tmp_path / "run")
    (folder / "episodes.csv").write_text("step,score\n1,oops\n")
    plot_run(folder)
    assert [path.name for path in (folder / "graphs").iterdir()] == ["values.png"]


def test_the_running_mean_starts_at_once_and_outlives_a_nan():
    means = running_mean(np.array([2, 4, np.nan, 8, 10]), window=2)
    np.testing.assert_equal(means, [2, 3, 4, 8, 9])


def test_a_shorter_run_counts_only_as_far_as_it_got():
    long = {"step": np.array([1.0, 2, 3]), "x": np.zeros(3)}
    short = {"step": np.array([1.0, 2]), "x": np.full(2, 10.0)}
    steps, bands = percentiles_over_runs([long, short], "x")
    np.testing.assert_equal(steps, [1, 2, 3])
    np.testing.assert_allclose(bands, [[1, 1, 0], [5, 5, 0], [9, 9, 0]])


def test_the_scores_graph_shows_every_episode_and_the_mean_of_100():
    scores = np.arange(100_000.0)
    dots, mean = scores_figure({"score": scores}).axes[0].lines
    np.testing.assert_equal(dots.get_ydata(), scores)
    assert tuple(mean.get_xydata()[-1]) == (100_000, scores[-100:].mean())


def test_the_values_graph_puts_the_bias_interval_around_the_estimate(tmp_path):
    log = read_table(write_run(tmp_path / "run", bias=7) / "evaluations.csv")
    axes = values_figure(log).axes[0]
    estimate, realised = (line.get_ydata() for line in axes.lines)
    assert estimate[-1] - realised[-1] == pytest.approx(7)
    assert axes.collections[0].get_paths()[0].get_extents().y1 == pytest.approx(max(estimate) + 2)


@pytest.mark.parametrize(
    ("rows", "graphs"), [(0, ["scores.png"]), (1, ["scores.png", "values.png"])]
)
def test_a_run_that_has_barely_begun_is_drawn(tmp_path, rows, graphs):
    folder = write_run(tmp_path / "run", episodes=rows, evaluations=rows)
    plot_run(folder)
    assert sorted(path.name for path in (folder / "graphs").iterdir()) == graphs
    with Image.open(folder / "graphs" / "scores.png") as image:
        assert image.format == "PNG"


def test_values_are_redrawn_only_after_an_evaluation(tmp_path):
    folder = write_run(tmp_path / "run")
    graph = folder / "graphs" / "values.png"
    plot_run(folder)
    first, drawn = graph.read_bytes(), graph.stat()
    plot_run(folder)
    assert os.path.samestat(graph.stat(), drawn)
    with (folder / "evaluations.csv").open("a") as log:
        log.write("60000,10,5,1,0,,,,,,\n")
    plot_run(folder)
    assert graph.read_bytes() != first


def test_drawing_leaves_the_users_matplotlib_alone(tmp_path):
    before = matplotlib.rcParams.copy()
    plot_run(write_run(tmp_path / "run"))
    assert matplotlib.rcParams.copy() == before


@pytest.mark.slow
def test_pages_load_neither_pyplot_nor_torch():
    code = "import sys, ddqn.pages.report; print({'torch', 'matplotlib.pyplot'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
