"""A run's own graphs. Training may wait for them, so margins are fixed and not measured."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ddqn.errors import UserError
from ddqn.files import remove, write_whole
from ddqn.pages.chart_style import (
    BLUE,
    INK,
    ORANGE,
    PANEL_WIDTH,
    count_along_x,
    legend_above,
    png_bytes,
    say_empty,
    style_axes,
)
from ddqn.pages.curves import MEAN_EPISODES, running_mean
from ddqn.pages.diagnostic_plots import diagnostics_figure, info_figure
from ddqn.storage import layout
from ddqn.storage.tables import Table, read_table


def plot_run(folder: Path) -> None:
    """Draw graphs/scores.png and, once the run has been evaluated, graphs/values.png."""
    # A log that its user has garbled, or a graph that a viewer holds, must not end the training.
    with suppress(UserError, PermissionError):
        episodes = read_table(folder / layout.EPISODES, ["score"])
        write_whole(folder / layout.SCORES_GRAPH, png_bytes(scores_figure(episodes)))
    with suppress(UserError, PermissionError):
        _plot_if_changed(folder / layout.EVALUATIONS, folder / layout.VALUES_GRAPH, values_figure)


def plot_diagnostics(folder: Path) -> None:
    """Draw graphs/diagnostics.png and graphs/info.png, if they have anything to show."""
    for log, graph, draw in (
        (layout.EPISODES, layout.INFO_GRAPH, info_figure),
        (layout.PROGRESS, layout.DIAGNOSTICS_GRAPH, diagnostics_figure),
    ):
        with suppress(UserError, PermissionError):
            _plot_if_changed(folder / log, folder / graph, draw)


def _plot_if_changed(log: Path, graph: Path, draw: Callable[[Table], Figure | None]) -> None:
    if not log.exists():
        return
    # The graph carries the time of the log that it shows. Its own time would hide a row
    # that was written while it was being drawn.
    logged_ns = log.stat().st_mtime_ns
    if graph.exists() and graph.stat().st_mtime_ns == logged_ns:
        return
    table = read_table(log)
    if not len(table["step"]):  # a resume has gone back to before the first row
        remove(graph)
    elif figure := draw(table):
        write_whole(graph, png_bytes(figure))
        os.utime(graph, ns=(logged_ns, logged_ns))


def scores_figure(episodes: Table, narrow: bool = False) -> Figure:
    figure = Figure(figsize=(PANEL_WIDTH, 3) if narrow else (8, 4.2))
    axes = figure.add_axes((0.19, 0.17, 0.77, 0.63) if narrow else (0.095, 0.125, 0.88, 0.775))
    style_axes(axes, "Training scores", "Episode", "Score")
    scores = episodes["score"]
    if not len(scores):
        say_empty(axes, "No episode has finished yet")
        return figure
    numbers = np.arange(1, len(scores) + 1)
    # Dots, as the time to draw a jagged line grows faster than its length.
    size = float(np.interp(np.log10(len(scores)), [2, 5], [4.5, 1.2]))
    (dots,) = axes.plot(numbers, scores, "o", color=BLUE, alpha=0.3, ms=size, mew=0)
    # The mean moves slowly, and the graph is under a thousand pixels wide.
    shown = np.unique(np.linspace(0, len(scores) - 1, 4000).round().astype(int))
    (mean,) = axes.plot(numbers[shown], running_mean(scores)[shown], color=ORANGE, linewidth=2)
    count_along_x(axes, len(scores))
    legend_above(axes, [dots, mean], ["Each episode", f"Mean of the last {MEAN_EPISODES}"], narrow)
    return figure


def values_figure(evaluations: Table, narrow: bool = False) -> Figure:
    figure = Figure(figsize=(PANEL_WIDTH, 5.8) if narrow else (8, 6.4))
    values = figure.add_axes((0.19, 0.52, 0.77, 0.34) if narrow else (0.095, 0.49, 0.88, 0.44))
    scores = figure.add_axes((0.19, 0.09, 0.77, 0.26) if narrow else (0.095, 0.085, 0.88, 0.275))
    style_axes(values, "Value audit", ylabel="Discounted return")
    style_axes(scores, "Evaluation scores", "Steps", "Score")
    steps = evaluations["step"]
    marker = "o" if len(steps) <= 40 else ""

    realised = evaluations["value_realised"]
    (estimate_line,) = values.plot(
        steps, evaluations["value_estimate"], color=ORANGE, linewidth=2, marker=marker, ms=4
    )
    (realised_line,) = values.plot(
        steps, realised, color=INK, linewidth=1.5, linestyle="--", marker=marker, ms=4
    )
    # Drawn above the realised return: the bias is clear where the dashed line leaves the band.
    low, high = (realised + evaluations[f"value_bias_{end}"] for end in ("low", "high"))
    band = values.fill_between(steps, low, high, color=ORANGE, alpha=0.18, linewidth=0)
    legend_above(
        values,
        [estimate_line, realised_line, band],
        ["Estimate", "Realised return", "Interval of the bias"],
        narrow,
    )

    mean, spread = evaluations["score_mean"], evaluations["score_std"]
    (line,) = scores.plot(steps, mean, color=BLUE, linewidth=2, marker=marker, ms=4)
    band = scores.fill_between(
        steps, mean - spread, mean + spread, color=BLUE, alpha=0.15, linewidth=0
    )
    legend_above(scores, [line, band], ["Mean", "One standard deviation"], narrow)
    if len(steps) == 1:  # a band of one point has no width
        values.vlines(steps, low, high, color=ORANGE, alpha=0.18, linewidth=8)
        scores.vlines(steps, mean - spread, mean + spread, color=BLUE, alpha=0.15, linewidth=8)
    for axes in (values, scores):
        count_along_x(axes, steps[-1])
    return figure
