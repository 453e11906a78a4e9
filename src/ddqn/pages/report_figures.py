"""The figures that compare variants. Each is one small panel, so that a phone can stack them."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator

from ddqn.pages.chart_style import (
    GRID,
    INK,
    MUTED,
    PANEL_WIDTH,
    Look,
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

Looks = Mapping[str, Look]  # by variant's label
Row = tuple[str, np.ndarray, Estimate | None]  # label, one value for each run, their IQM

# In inches. Fixed margins halve the drawing time, which counts in a report on 57 games.
WIDTH, HEIGHT = PANEL_WIDTH, 2.8
LEFT, RIGHT, BOTTOM, TOP = 0.55, 0.2, 0.52, 0.4
LINE_HEIGHT, ROW_HEIGHT = 0.19, 0.46
LETTERS = 42  # that fit across a panel
MOST_CURVES, MOST_ROWS = 8, 16  # of a grid's leaders; the page's table has every variant
DIVERGED = 10  # times the size of the realised returns


def learning_figure(task: Task, looks: Looks) -> Figure:
    variants = [variant for variant in task.variants if variant in task.ranked[:MOST_CURVES]]
    labels = [textwrap.fill(variant.label, LETTERS - 4) for variant in variants]
    columns = min(len(labels), max(1, LETTERS // (max(map(len, labels)) + 5)))
    key_rows = -(-sum(label.count("\n") + 1 for label in labels) // columns)
    figure, axes = _panel(HEIGHT + LINE_HEIGHT * (key_rows - 1), top=TOP + LINE_HEIGHT * key_rows)
    style_axes(axes, xlabel="Steps")
    has_episodes = any(len(run.training["step"]) for each in variants for run in each.runs)
    title = "Training score" if has_episodes else "Evaluation score"
    _heading(figure, title + f", the top {MOST_CURVES}" * (variants != task.variants))
    lines = []
    for variant in variants:
        logs = [run.training if has_episodes else run.evaluations for run in variant.runs]
        column, look = "score" if has_episodes else "score_mean", looks[variant.label]
        lines.append(_draw_median(axes, logs, column, look, banded=len(variants) <= 4))
    _finish_curves(axes, task, "No episode has finished yet")
    _key(axes, lines, labels, columns)
    return figure


def values_figure(task: Task, variant: Variant, looks: Looks) -> Figure:
    title = textwrap.wrap(variant.label, LETTERS - 10)
    more = LINE_HEIGHT * (len(title) - 1)
    figure, axes = _panel(HEIGHT + more, top=TOP + LINE_HEIGHT + more)
    _heading(figure, "\n".join(title))
    _draw_values(axes, task, variant, looks[variant.label])
    return figure


def scores_figure(task: Task, looks: Looks) -> Figure:
    rows = [(variant.label, variant.scores, variant.score) for variant in task.ranked]
    return _rows_figure("Final score", "Best model, on fresh episodes", rows, looks)


def bias_figure(task: Task, looks: Looks) -> Figure:
    rows = [(variant.label, variant.biases, variant.bias) for variant in task.ranked]
    figure = _rows_figure("Final bias", "Last model's estimate minus return", rows, looks)
    (axes,) = figure.axes
    if axes.has_data():
        axes.axvline(0, color=MUTED, linewidth=1, linestyle="--", zorder=1)
        _log_scale_if_diverged(axes, "x", task)
    return figure


def suite_figure(suite: Suite, looks: Looks) -> Figure:
    # No dots: single games reach thousands of percent, and would squash the intervals.
    rows = [(label, np.empty(0), iqm) for label, iqm in suite.iqms.items()]
    rows.sort(key=lambda row: -row[2].value)
    title = f"Across {len(suite.games)} games"
    return _rows_figure(title, "IQM of human-normalised scores (%)", rows, looks)


def overview_figure(tasks: Sequence[Task], looks: Looks) -> Figure:
    """A small study in one picture. Each task is a row: its variants' values, then their scores."""
    columns = max(len(task.variants) for task in tasks) + 1
    figure = Figure(figsize=(3.3 * columns, 3 * len(tasks)))
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.07)
    for task, row in zip(tasks, figure.subfigures(len(tasks), squeeze=False).flat, strict=True):
        row.suptitle(task.env, x=0.005, ha="left", weight="bold", color=INK, parse_math=False)
        for index, variant in enumerate(task.variants):
            axes = row.add_subplot(1, columns, index + 1)
            _draw_values(axes, task, variant, looks[variant.label])
            axes.set_ylabel("" if index else "Discounted return")
            title = textwrap.fill(variant.label, 30)
            axes.set_title(title, loc="left", pad=20, fontsize=11, color=INK, parse_math=False)
        scores = [(variant.label, variant.scores, variant.score) for variant in task.variants]
        axes = row.add_subplot(1, columns, columns)
        _draw_rows(axes, "Best model, on fresh episodes", scores, looks)
        axes.set_title("Final score", loc="left", pad=20, fontsize=11, color=INK)
    return figure


def values_and_scores_figure(tasks: Sequence[Task], looks: Looks) -> Figure:
    """The paper's Figure 3. For each task, every variant's values above its scores."""
    rows = -(-len(tasks) // 3)
    columns = -(-len(tasks) // rows)
    figure = Figure(figsize=(max(4.4 * columns, 6), 5.2 * rows + 0.6))
    figure.set_layout_engine("constrained", w_pad=0.12, h_pad=0.06)
    grid = figure.add_gridspec(2 * rows, columns, height_ratios=[3, 2] * rows)
    keys: dict[str, Artist] = {}
    for index, task in enumerate(tasks):
        row, column = divmod(index, columns)
        values, scores = (figure.add_subplot(grid[2 * row + part, column]) for part in (0, 1))
        style_axes(values, task.env, ylabel="" if column else "Value (discounted return)")
        style_axes(scores, xlabel="Steps", ylabel="" if column else "Evaluation score")
        for variant in task.variants:
            logs, look = [run.evaluations for run in variant.runs], looks[variant.label]
            keys[f"{variant.label}: estimate"] = _draw_median(values, logs, "value_estimate", look)
            keys[f"{variant.label}: realised return"] = _draw_median(
                values, logs, "value_realised", look, dashed=True, banded=False
            )
            _draw_median(scores, logs, "score_mean", look)
        if values.has_data():
            _log_scale_if_diverged(values, "y", task)
        _finish_curves(values, task, "No values have been audited")
        _finish_curves(scores, task, "No evaluation yet")
    figure.align_ylabels()
    # A column for each variant, if they fit.
    fit = int(12 * figure.get_figwidth()) // (max(map(len, keys)) + 6)
    legend = figure.legend(
        keys.values(),
        [" "] * len(keys),
        loc="outside upper center",
        ncols=len(keys) // 2 if len(keys) // 2 <= fit else 1,
        frameon=False,
    )
    _name_keys(legend, list(keys))
    seeds = sorted({len(variant.runs) for task in tasks for variant in task.variants})
    count = " to ".join(map(str, dict.fromkeys([seeds[0], seeds[-1]])))
    note = f"Median of {count} seeds, with a band from the 10th to the 90th percentile"
    figure.supxlabel(note if seeds[-1] > 1 else "One seed", fontsize=9, color=MUTED)
    return figure


def _panel(height: float, top: float = TOP, left: float = LEFT) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(WIDTH, height))
    size = ((WIDTH - left - RIGHT) / WIDTH, (height - BOTTOM - top) / height)
    return figure, figure.add_axes((left / WIDTH, BOTTOM / height, *size))


def _heading(figure: Figure, text: str) -> None:
    y = 1 - 0.1 / figure.get_figheight()
    figure.text(0.03, y, text, va="top", size=10.5, color=INK, weight="bold", parse_math=False)


def _key(axes: Axes, handles: Sequence[Artist], labels: Sequence[str], columns: int) -> None:
    legend = axes.legend(
        handles,
        [" "] * len(labels),
        loc="lower left",
        bbox_to_anchor=(-0.12, 1),
        ncols=columns,
        frameon=False,
        fontsize=9,
        borderpad=0,
        handlelength=1.9,
        handletextpad=0.5,
        columnspacing=1.2,
    )
    _name_keys(legend, labels)


def _name_keys(legend: Legend, labels: Sequence[str]) -> None:
    """Afterwards, as matplotlib skips a label that starts with an underscore."""
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False, color=MUTED)


def _draw_values(axes: Axes, task: Task, variant: Variant, look: Look) -> None:
    """Estimate against realised return, on a scale that all of the task's variants share."""
    style_axes(axes, xlabel="Steps")
    logs = [run.evaluations for run in variant.runs]
    estimate = _draw_median(axes, logs, "value_estimate", look)
    realised = _draw_median(axes, logs, "value_realised", look._replace(colour=INK), dashed=True)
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
    where = (0.01, 0.93) if name == "y" else (0.78, 1.02)
    axes.text(*where, "log scale", transform=axes.transAxes, size=9, color=MUTED)


def _draw_median(
    axes: Axes,
    logs: Sequence[Table],
    column: str,
    look: Look,
    dashed: bool = False,
    banded: bool = True,
) -> Artist:
    """The median over runs with a 10% to 90% band. Returns the line, for a key."""
    steps, (low, median, high) = percentiles_over_runs(logs, column)
    line = Line2D(steps, median, color=look.colour, linewidth=1.4 if dashed else 1.9, markersize=5)
    line.set(linestyle="--" if dashed else "-", markevery=max(1, len(steps) // 8))
    line.set(marker="" if dashed and len(steps) != 1 else look.marker)
    line.set(clip_on=False, zorder=3 if dashed else 2)
    if len(steps):
        axes.add_line(line)
        axes.autoscale_view()
        if banded:
            alpha = 0.1 if dashed else 0.17
            axes.fill_between(steps, low, high, color=look.colour, alpha=alpha, lw=0)
    return line


def _finish_curves(axes: Axes, task: Task, if_empty: str) -> None:
    count_along_x(axes, max(run.step or 0 for variant in task.variants for run in variant.runs))
    axes.yaxis.set_major_formatter(FuncFormatter(short_tick))
    if not axes.has_data():
        say_empty(axes, if_empty)


def _rows_figure(title: str, xlabel: str, rows: Sequence[Row], looks: Looks) -> Figure:
    if len(rows) > MOST_ROWS:
        title, rows = f"{title}, the top {MOST_ROWS}", rows[:MOST_ROWS]
    lines = max(len(textwrap.wrap(label, LETTERS)) for label, _, _ in rows)
    height = TOP + BOTTOM + (ROW_HEIGHT + 1.5 * LINE_HEIGHT * (lines - 1)) * len(rows)
    figure, axes = _panel(max(HEIGHT, height), left=RIGHT)
    _heading(figure, title)
    _draw_rows(axes, xlabel, rows, looks)
    return figure


def _draw_rows(axes: Axes, xlabel: str, rows: Sequence[Row], looks: Looks) -> None:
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
        colour, marker, _ = looks[label]
        name = textwrap.fill(label, LETTERS)
        text = axes.text(0, y - 0.25, name, fontsize=9, color=INK, parse_math=False)
        text.set(transform=axes.get_yaxis_transform(), bbox={"fc": "white", "lw": 0, "pad": 1})
        if estimate is None:
            continue
        if estimate.interval:
            axes.fill_between(estimate.interval, y - 0.14, y + 0.14, fc=colour, alpha=0.25)
        # Spread out, so that runs with the same score can still be counted.
        heights = y + np.linspace(-0.11, 0.11, len(values) + 2)[1:-1]
        axes.plot(values, heights, marker, color=colour, ms=4.5)
        axes.plot([estimate.value] * 2, [y - 0.14, y + 0.14], color=INK, linewidth=1.8)
