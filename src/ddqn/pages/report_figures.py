"""The figures that compare variants. Each is one small panel, so that a phone can stack them."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator

from ddqn.pages.chart_style import (
    GRID,
    INK,
    MUTED,
    count_along_x,
    say_empty,
    short_tick,
    style_axes,
)
from ddqn.pages.curves import percentiles_over_runs
from ddqn.pages.statistics import Estimate
from ddqn.pages.variants import Task, Variant
from ddqn.pages.verdicts import Suite
from ddqn.storage.tables import Table

Colours = Mapping[str, str]  # by variant's label
Row = tuple[str, np.ndarray, Estimate | None]  # label, one value for each run, their IQM

# In inches. Fixed margins halve the drawing time, which counts in a report on 57 games.
WIDTH, HEIGHT = 4.2, 3.1
LEFT, RIGHT, BOTTOM, TOP = 0.62, 0.2, 0.52, 0.4
KEY_HEIGHT, ROW_HEIGHT = 0.19, 0.5
DIVERGED = 10  # times the size of the realised returns


def learning_figure(task: Task, colours: Colours) -> Figure:
    labels = [variant.label for variant in task.variants]
    columns = min(len(labels), max(1, 48 // (max(map(len, labels)) + 5)))
    key_rows = -(-len(labels) // columns)
    figure, axes = _panel(HEIGHT + KEY_HEIGHT * (key_rows - 1), top=TOP + KEY_HEIGHT * key_rows)
    style_axes(axes, xlabel="Steps")
    _heading(figure, "Training score")
    lines = [
        _draw_median(axes, [run.training for run in variant.runs], "score", colours[variant.label])
        for variant in task.variants
    ]
    _finish_curves(axes, task, "No episode has finished yet")
    _key(axes, lines, labels, columns)
    return figure


def values_figure(task: Task, variant: Variant, colours: Colours) -> Figure:
    figure, axes = _panel(HEIGHT, top=TOP + KEY_HEIGHT)
    _heading(figure, variant.label)
    _draw_values(axes, task, variant, colours[variant.label])
    return figure


def scores_figure(task: Task, colours: Colours) -> Figure:
    rows = [(variant.label, variant.scores, variant.score) for variant in task.variants]
    return _rows_figure("Final score", "Best model, on fresh episodes", rows, colours)


def bias_figure(task: Task, colours: Colours) -> Figure:
    rows = [(variant.label, variant.biases, variant.bias) for variant in task.variants]
    figure = _rows_figure("Final bias", "Last model's estimate minus return", rows, colours)
    (axes,) = figure.axes
    if axes.has_data():
        axes.axvline(0, color=MUTED, linewidth=1, linestyle="--", zorder=1)
        _log_scale_if_diverged(axes, "x", task)
    return figure


def suite_figure(suite: Suite, colours: Colours) -> Figure:
    # No dots: single games reach thousands of percent, and would squash the intervals.
    rows = [(label, np.empty(0), iqm) for label, iqm in suite.iqms.items()]
    title = f"Across {len(suite.games)} games"
    return _rows_figure(title, "IQM of human-normalised scores (%)", rows, colours)


def overview_figure(tasks: Sequence[Task], colours: Colours) -> Figure:
    """A small study in one picture. Each task is a row: its variants' values, then their scores."""
    columns = max(len(task.variants) for task in tasks) + 1
    figure = Figure(figsize=(3.3 * columns, 3 * len(tasks)))
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.07)
    for task, row in zip(tasks, figure.subfigures(len(tasks), squeeze=False).flat, strict=True):
        row.suptitle(task.env, x=0.005, ha="left", weight="bold", color=INK, parse_math=False)
        for index, variant in enumerate(task.variants):
            axes = row.add_subplot(1, columns, index + 1)
            _draw_values(axes, task, variant, colours[variant.label])
            axes.set_ylabel("" if index else "Discounted return")
            title = textwrap.fill(variant.label, 30)
            axes.set_title(title, loc="left", pad=20, fontsize=11, color=INK, parse_math=False)
        scores = [(variant.label, variant.scores, variant.score) for variant in task.variants]
        axes = row.add_subplot(1, columns, columns)
        _draw_rows(axes, "Best model, on fresh episodes", scores, colours)
        axes.set_title("Final score", loc="left", pad=20, fontsize=11, color=INK)
    return figure


def _panel(height: float, top: float = TOP, left: float = LEFT) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(WIDTH, height))
    size = ((WIDTH - left - RIGHT) / WIDTH, (height - BOTTOM - top) / height)
    return figure, figure.add_axes((left / WIDTH, BOTTOM / height, *size))


def _heading(figure: Figure, text: str) -> None:
    y = 1 - 0.24 / figure.get_figheight()
    size = 11 if len(text) <= 36 else 9
    figure.text(0.03, y, text, fontsize=size, color=INK, weight="bold", parse_math=False)


def _key(axes: Axes, handles: Sequence[Artist], labels: Sequence[str], columns: int) -> None:
    legend = axes.legend(
        handles,
        [" "] * len(labels),  # matplotlib skips a label that starts with an underscore
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=columns,
        frameon=False,
        fontsize=8.5,
        borderpad=0,
        handlelength=1.5,
        handletextpad=0.5,
        columnspacing=1.2,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False, color=MUTED)


def _draw_values(axes: Axes, task: Task, variant: Variant, colour: str) -> None:
    """The paper's Figure 3, on a scale that all of the task's variants share."""
    style_axes(axes, xlabel="Steps")
    logs = [run.evaluations for run in variant.runs]
    estimate = _draw_median(axes, logs, "value_estimate", colour)
    realised = _draw_median(axes, logs, "value_realised", INK, dashed=True)
    if axes.has_data():
        axes.update_datalim([(0, value) for value in task.value_range])
        axes.autoscale_view()
        _log_scale_if_diverged(axes, "y", task)
    _finish_curves(axes, task, "No values have been audited")
    _key(axes, [estimate, realised], ["Estimate", "Realised return"], columns=2)


def _log_scale_if_diverged(axes: Axes, name: Literal["x", "y"], task: Task) -> None:
    """Keep an axis linear over the real returns, and squeeze estimates that are far beyond them."""
    runs = [run for variant in task.variants for run in variant.runs]
    returns = np.concatenate([run.evaluations["value_realised"] for run in runs])
    linear = 10 ** np.ceil(np.log10(np.nanmax(np.abs(returns), initial=1)))
    furthest = np.abs(getattr(axes.dataLim, f"interval{name}")).max()
    if furthest <= DIVERGED * linear:
        return
    decades = np.log10(furthest / linear)
    getattr(axes, f"set_{name}scale")("symlog", linthresh=linear, linscale=decades / 2)
    axis = getattr(axes, f"{name}axis")
    ticks = linear * 10 ** np.arange(0, decades + 1, np.ceil(decades / 3))
    axis.set_major_locator(FixedLocator([*-ticks, 0, *ticks]))
    axis.set_major_formatter(FuncFormatter(short_tick))
    axis.minorticks_off()
    axes.autoscale_view()
    axes.text(1, 1.01, "log scale", transform=axes.transAxes, ha="right", size=8, color=MUTED)


def _draw_median(
    axes: Axes, logs: Sequence[Table], column: str, colour: str, dashed: bool = False
) -> Artist:
    """The median over runs with a 10% to 90% band. Returns the line, for a key."""
    steps, (low, median, high) = percentiles_over_runs(logs, column)
    line = Line2D(steps, median, color=colour, linewidth=1.3 if dashed else 1.9, markersize=4)
    line.set(linestyle="--" if dashed else "-", marker="o" if len(steps) == 1 else "")
    if len(steps):
        axes.add_line(line)
        axes.fill_between(steps, low, high, color=colour, alpha=0.1 if dashed else 0.17, lw=0)
    return line


def _finish_curves(axes: Axes, task: Task, if_empty: str) -> None:
    count_along_x(axes, max(run.step or 0 for variant in task.variants for run in variant.runs))
    axes.yaxis.set_major_formatter(FuncFormatter(short_tick))
    if not axes.has_data():
        say_empty(axes, if_empty)


def _rows_figure(title: str, xlabel: str, rows: Sequence[Row], colours: Colours) -> Figure:
    figure, axes = _panel(max(HEIGHT, TOP + BOTTOM + ROW_HEIGHT * len(rows)), left=RIGHT)
    _heading(figure, title)
    _draw_rows(axes, xlabel, rows, colours)
    return figure


def _draw_rows(axes: Axes, xlabel: str, rows: Sequence[Row], colours: Colours) -> None:
    """For each variant a dot a run, a mark at their IQM and a bar for its interval."""
    style_axes(axes, xlabel=xlabel)
    if not any(estimate for _, _, estimate in rows):
        say_empty(axes, "Not measured in any finished run")
        return
    axes.set(yticks=[], ylim=(max(len(rows), 2) - 0.6, -0.6))
    axes.grid(axis="x", color=GRID, linewidth=0.8)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(short_tick))
    for y, (label, values, estimate) in enumerate(rows):
        colour = colours[label]
        text = axes.text(0, y - 0.25, label, fontsize=9, color=INK, parse_math=False)
        text.set(transform=axes.get_yaxis_transform(), bbox={"fc": "white", "lw": 0, "pad": 1})
        if estimate is None:
            continue
        if estimate.interval:
            axes.fill_between(estimate.interval, y - 0.14, y + 0.14, fc=colour, alpha=0.25)
        # Spread out, so that runs with the same score can still be counted.
        heights = y + np.linspace(-0.11, 0.11, len(values) + 2)[1:-1]
        axes.plot(values, heights, "o", color=colour, ms=4.5, mec="white", mew=0.5)
        axes.plot([estimate.value] * 2, [y - 0.14, y + 0.14], color=INK, linewidth=1.8)
