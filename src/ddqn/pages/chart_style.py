"""The look of every figure. It is set on each object, as a user's own plots share rcParams."""

import colorsys
import io
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

INK = "#1d2433"
MUTED = "#5d6779"
GRID = "#e4e7ed"
# The first six are Okabe and Ito's, and stay apart for colour-blind readers.
BLUE, ORANGE, GREEN = "#0072b2", "#d55e00", "#009e73"
PALETTE: tuple[str, ...] = (
    ORANGE,
    BLUE,
    GREEN,
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#6a4c93",
    "#7f7f7f",
)
PALETTE += ("#8c564b", "#e7298a", "#808000", "#3949ab", "#b2182b", "#00838f", "#9c27b0", "#4c9a2a")
# matplotlib's name for each, and the letter that stands for it on a page.
MARKERS = (("o", "●"), ("s", "■"), ("^", "▲"), ("D", "◆"), ("v", "▼"), ("P", "✚"), ("*", "★"))
# In inches. Across a phone's screen, its 9-point text is 11 pixels high.
PANEL_WIDTH = 3.6
_TITLE: dict[str, Any] = {"fontsize": 11, "color": INK, "parse_math": False}


class Look(NamedTuple):
    colour: str
    marker: str
    letter: str


def look(index: int) -> Look:
    """No two are alike. Beyond the palette, hues are a golden angle apart, and markers help."""
    lightness = (0.3, 0.37, 0.44)[index % 3]
    further = to_hex(colorsys.hls_to_rgb(index * 0.381966 % 1, lightness, 0.7))
    return Look(PALETTE[index] if index < len(PALETTE) else further, *MARKERS[index % len(MARKERS)])


def style_axes(axes: Axes, title: str = "", xlabel: str = "", ylabel: str = "") -> None:
    # A given y spares matplotlib measuring every tick label to place the title.
    axes.set_title(title, loc="left", y=1, pad=8, **_TITLE)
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


def legend_above(
    axes: Axes, handles: Sequence[Artist], labels: Sequence[str], narrow: bool = False
) -> None:
    """Keys where they can cover no data: beside the title, or under it if the axes are narrow."""
    if narrow:
        rows = -(-len(labels) // 2)
        axes.set_title(axes.get_title("left"), loc="left", y=1, pad=12 + 14 * rows, **_TITLE)
    legend = axes.legend(
        handles,
        labels,
        loc="lower left" if narrow else "lower right",
        bbox_to_anchor=(0 if narrow else 1, 1),
        ncols=2 if narrow else len(labels),
        frameon=False,
        fontsize=9,
        labelcolor=MUTED,
        borderaxespad=0.2,
        handlelength=1.6,
        columnspacing=0.8 if narrow else 1.4,
        handletextpad=0.4 if narrow else 0.8,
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
