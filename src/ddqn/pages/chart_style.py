"""The look of every figure. It is set on each object, as a user's own plots share rcParams."""

import io
import warnings
from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

INK = "#1d2433"
MUTED = "#5d6779"
GRID = "#e4e7ed"
# After Okabe and Ito, whose colours stay apart for colour-blind readers.
BLUE, ORANGE, GREEN = "#0072b2", "#d55e00", "#009e73"
PALETTE = (ORANGE, BLUE, GREEN, "#cc79a7", "#e69f00", "#56b4e9", "#6a4c93", "#7f7f7f")


def style_axes(axes: Axes, title: str = "", xlabel: str = "", ylabel: str = "") -> None:
    # A given y spares matplotlib measuring every tick label to place the title.
    axes.set_title(title, loc="left", y=1, pad=8, fontsize=11, color=INK, parse_math=False)
    axes.set_xlabel(xlabel, fontsize=9.5, color=MUTED)
    axes.set_ylabel(ylabel, fontsize=9.5, color=MUTED)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color("#b9c0cc")
    axes.tick_params(length=0, pad=5, labelsize=9, labelcolor=MUTED)
    axes.grid(axis="y", color=GRID, linewidth=0.8)
    axes.set_axisbelow(True)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))


def count_along_x(axes: Axes, last: float, ticks: int = 5) -> None:
    """Make x a count from 0 to `last`, written as 250k or 1.5M."""
    axes.set_xlim(0, max(last, 1) * 1.01)
    axes.xaxis.set_major_locator(MaxNLocator(ticks, steps=[1, 2, 2.5, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep="", usetex=False, useMathText=False))


def short_tick(value: float, _position: int) -> str:
    """Short enough for the fixed margin, also when values have diverged."""
    if abs(value) >= 1e12:
        return f"{value:.3g}".replace("e+", "e")
    for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(value) >= size:
            return f"{value / size:g}{unit}"
    return f"{round(value, 12) + 0.0:g}"


def legend_above(axes: Axes, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    """A row of keys at the title's height, where it can cover no data."""
    legend = axes.legend(
        handles,
        labels,
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=len(labels),
        frameon=False,
        fontsize=9,
        labelcolor=MUTED,
        borderaxespad=0.2,
        handlelength=1.6,
        columnspacing=1.4,
    )
    for line in legend.get_lines():
        line.set_markersize(4.5)  # the dots of a long run are too small to see alone


def say_empty(axes: Axes, message: str) -> None:
    axes.text(0.5, 0.5, message, transform=axes.transAxes, ha="center", color=MUTED)
    axes.set(xticks=[], yticks=[])


def png_bytes(figure: Figure, dpi: int = 120, software: str = "ddqn") -> bytes:
    buffer = io.BytesIO()
    # Level 3 takes half the time of the default, for a slightly larger file.
    with warnings.catch_warnings():
        # A letter that matplotlib's font lacks becomes a box. Pages and logs have it right.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(
            buffer,
            format="png",
            dpi=dpi,
            facecolor="white",
            metadata={"Software": software},
            pil_kwargs={"compress_level": 3},
        )
    return buffer.getvalue()
