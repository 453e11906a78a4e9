"""Small panels on how learning went, and on the numbers that an env gives in `info`."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from ddqn.pages.chart_style import (
    BLUE,
    MUTED,
    ORANGE,
    PALETTE,
    PANEL_WIDTH,
    count_along_x,
    say_empty,
    short_tick,
    style_axes,
)
from ddqn.pages.curves import span_means
from ddqn.storage import layout
from ddqn.storage.tables import ACTION_SHARE, COLUMNS, Table

MOST_POINTS, INFO_POINTS = 300, 50
# In inches.
WIDTH, HEIGHT, LEFT, RIGHT, BOTTOM, TOP = PANEL_WIDTH, 2.5, 0.62, 0.18, 0.52, 0.42
TITLES = {
    "q_value": "Mean Q-value",
    "td_error": "Mean absolute TD error",
    "gradient_norm": "Gradient norm",
    "dead_units": "Dead units",
    "epsilon": "Epsilon",
}


def diagnostics_figure(progress: Table, narrow: bool = False) -> Figure | None:
    """None for a log that has none of them."""
    if np.isnan(progress["top_action_share"]).all():
        return None
    figure, (*panels, actions) = _grid([*TITLES.values(), "Share of each action"], narrow)
    for name, axes in zip(TITLES, panels, strict=True):
        _draw(axes, progress, name, MOST_POINTS, BLUE)
        if name in ("dead_units", "epsilon") and axes.has_data():
            _as_shares(axes)
    _draw_actions(actions, progress)
    return figure


def info_figure(episodes: Table, narrow: bool = False) -> Figure | None:
    own = COLUMNS[layout.EPISODES].split(",")
    names = [n for n, values in episodes.items() if n not in own and not np.isnan(values).all()]
    if not names:
        return None
    figure, panels = _grid(names, narrow)
    for name, axes in zip(names, panels, strict=True):
        _draw(axes, episodes, name, INFO_POINTS, ORANGE)
        axes.set_xlabel("Steps; the mean of episodes that ended", fontsize=9)
    return figure


def _grid(titles: list[str], narrow: bool) -> tuple[Figure, list[Axes]]:
    columns = 1 if narrow else min(len(titles), 3)
    rows = -(-len(titles) // columns)
    figure, panels = Figure(figsize=(WIDTH * columns, HEIGHT * rows)), []
    for index, title in enumerate(titles):
        row, column = divmod(index, columns)
        corner = (column + LEFT / WIDTH) / columns, (rows - 1 - row + BOTTOM / HEIGHT) / rows
        size = (1 - (LEFT + RIGHT) / WIDTH) / columns, (1 - (BOTTOM + TOP) / HEIGHT) / rows
        panels.append(axes := figure.add_axes((*corner, *size)))
        title = title.encode(errors="replace").decode()
        style_axes(axes, title if len(title) <= 30 else f"{title[:15]}…{title[-14:]}", "Steps")
        axes.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 2.5, 5, 10]))
        axes.yaxis.set_major_formatter(FuncFormatter(short_tick))
    return figure, panels


def _draw(axes: Axes, log: Table, name: str, points: int, colour: str) -> None:
    steps, means = span_means(log["step"], log[name], points)
    if not len(steps):
        say_empty(axes, "Not measured")
        return
    axes.plot(steps, means, color=colour, linewidth=1.6, marker="o" * (len(steps) < 20), ms=3.5)
    count_along_x(axes, log["step"][-1], ticks=3)


def _as_shares(axes: Axes) -> None:
    axes.set(ylim=(-0.02, 1.02), yticks=[0, 0.5, 1])
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _draw_actions(axes: Axes, progress: Table) -> None:
    names = [name for name in progress if name.startswith(ACTION_SHARE)]
    shares = np.array([progress[name] for name in names])
    steps = np.where(np.isnan(shares).any(0), np.nan, progress["step"])
    if np.count_nonzero(steps > 0) > 1 and names:
        bands = [span_means(steps, each, MOST_POINTS) for each in shares]
        axes.stackplot(bands[0][0], [means for _, means in bands], colors=PALETTE, linewidth=0)
        count_along_x(axes, progress["step"][-1], ticks=3)
        note = "0 is lowest"
    else:
        _draw(axes, progress, "top_action_share", MOST_POINTS, BLUE)
        note = "the most taken"
    axes.text(1, 1.075, note, transform=axes.transAxes, ha="right", size=9, color=MUTED)
    _as_shares(axes)
