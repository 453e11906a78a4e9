"""The panel beside a recording: each action's Q-value, and estimate against realised return."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

WIDTH, MARGIN, LINE = 400, 14, 18  # pixels
MOST_ROWS = 18  # all of Atari's actions; of more, the best are shown
CHART_HEIGHTS = 130, 280
BARS = 140, WIDTH - 80  # from left to right
CHART = 62, WIDTH - MARGIN
PAPER, INK, FAINT, GRID = (255, 255, 255), (30, 34, 40), (110, 116, 124), (226, 229, 233)
ESTIMATE, REALISED, OTHER = (213, 94, 0), (0, 114, 178), (176, 183, 192)

Colour = tuple[int, int, int]


class Panel:
    """Everything that stays the same is drawn once, so a frame's cost is the same in any game."""

    def __init__(
        self,
        names: Sequence[str],
        estimates: np.ndarray,
        realised: np.ndarray,
        lowest_value: float,
        height: int,
    ) -> None:
        """`realised` is for the first states only, if the later ones have no whole return."""
        self._names, self._estimates, self._realised = names, estimates, realised
        self._rows = min(len(names), MOST_ROWS)
        self._bar_range = _span(min(lowest_value, 0), max(estimates.max(), 0))
        # Four significant digits, because the best actions are often close.
        largest = max(map(abs, self._bar_range))
        self._format = f".{max(3 - math.floor(math.log10(largest)), 0)}f"
        if not 1e-3 <= largest < 1e6:
            self._format = ".2e"
        self._legend = MARGIN + (self._rows + 2) * LINE
        self._top, below = self._legend + 3 * LINE, LINE + MARGIN
        room = int(np.clip(height - self._top - below, *CHART_HEIGHTS))
        self._bottom = self._top + room
        self._background = Image.new("RGB", (WIDTH, max(height, self._bottom + below)), PAPER)
        self._draw_background()

    def draw(self, step: int, values: np.ndarray, action_mask: np.ndarray) -> Image.Image:
        image = self._background.copy()
        pen = ImageDraw.Draw(image)
        _write(pen, WIDTH - MARGIN, MARGIN, f"step {step:,}", FAINT, align=1)
        ranked = np.argsort(-np.where(action_mask, values, -np.inf), kind="stable")[: self._rows]
        actions = ranked if len(values) > self._rows else np.arange(len(values))
        zero, *ends = np.interp([0, *values[actions]], self._bar_range, BARS).round().tolist()
        for row, (action, end) in enumerate(zip(actions.tolist(), ends, strict=True)):
            y, is_best = MARGIN + (row + 1) * LINE + 4, action == ranked[0]
            if len(values) > self._rows:
                _write(pen, MARGIN, y, self._names[action], INK)
            if not action_mask[action]:
                _write(pen, WIDTH - MARGIN, y, "illegal", FAINT, align=1)
                continue
            bar = min(zero, end), y + 2, max(zero, end), y + LINE - 5
            pen.rectangle(bar, ESTIMATE if is_best else OTHER)
            number = format(values[action], self._format)
            _write(pen, WIDTH - MARGIN, y, number, ESTIMATE if is_best else INK, align=1)
        estimate = format(self._estimates[step], self._format)
        is_whole = step < len(self._realised)
        realised = format(self._realised[step], self._format) if is_whole else "unknown"
        _write(pen, WIDTH - MARGIN, self._legend, estimate, ESTIMATE, align=1)
        _write(pen, WIDTH - MARGIN, self._legend + LINE, realised, REALISED, align=1)
        pen.line([(x := round(self._x(step)), self._top), (x, self._bottom)], INK)
        return image

    def _draw_background(self) -> None:
        pen, count = ImageDraw.Draw(self._background), len(self._names)
        if count > self._rows:
            _write(pen, MARGIN, MARGIN, f"Q-values: the best {self._rows} of {count:,}", FAINT)
        else:
            _write(pen, MARGIN, MARGIN, "Q-value of each action", FAINT)
            for row, name in enumerate(self._names):
                _write(pen, MARGIN, MARGIN + (row + 1) * LINE + 4, name, INK)
        _write(pen, MARGIN, self._legend, "Estimate (the best Q-value)", ESTIMATE)
        _write(pen, MARGIN, self._legend + LINE, "Realised discounted return", REALISED)
        self._draw_chart(pen)

    def _draw_chart(self, pen: ImageDraw.ImageDraw) -> None:
        left, right = CHART
        both = np.concatenate([self._estimates, self._realised, [0]])
        ticks = _ticks(*_span(both.min(), both.max()))
        scale = (ticks[0], ticks[-1]), (self._bottom, self._top)
        if len(self._realised) < len(self._estimates):
            pen.rectangle([self._x(len(self._realised)), self._top, right, self._bottom], GRID)
            _write(pen, (left + right) // 2, self._bottom + 4, "grey: return cut off", FAINT, 0.5)
        for tick, y in zip(ticks, np.interp(ticks, *scale).round().tolist(), strict=True):
            pen.line([(left, y), (right, y)], OTHER if tick == 0 else GRID)
            _write(pen, left - 6, int(y) - 8, f"{tick:.4g}", FAINT, align=1)
        _write(pen, left, self._bottom + 4, "step 0", FAINT)
        _write(pen, right, self._bottom + 4, f"{len(self._estimates) - 1:,}", FAINT, align=1)
        thickness = 2 if len(self._estimates) < 4 * (right - left) else 1
        for series, colour in ((self._realised, REALISED), (self._estimates, ESTIMATE)):
            points = np.stack([self._x(np.arange(len(series))), np.interp(series, *scale)], 1)
            if len(points):
                pen.line(points.round().ravel().tolist(), colour, thickness)

    def _x(self, step: Any) -> Any:
        """The chart's column for a step, or for an array of them."""
        return CHART[0] + (CHART[1] - CHART[0]) * step / max(len(self._estimates) - 1, 1)


def _span(low: float, high: float) -> tuple[float, float]:
    return float(low), float(high if high > low else low + 1)


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers, from at most `low` to at least `high`."""
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * m for m in (1, 2, 5, 10) if (high - low) / (power * m) <= 5)
    return [gap * i for i in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _write(
    pen: ImageDraw.ImageDraw, x: float, y: int, text: str, colour: Colour, align: float = 0
) -> None:
    """`align` is the share of the text that lies left of x. Stamping cached letters is many
    times faster than `pen.text`."""
    letters = [_letter(character) for character in text]
    x -= align * sum(advance for _, advance in letters)
    for stamp, advance in letters:
        pen.bitmap((round(x), y), stamp, colour)
        x += advance


@cache
def _letter(character: str) -> tuple[Image.Image, float]:
    font, stamp = ImageFont.load_default(13), Image.new("L", (16, LINE))
    ImageDraw.Draw(stamp).text((0, 0), character, 255, font)
    # Few shades, so that a GIF's palette still has room for the game's exact colours.
    return stamp.point(lambda shade: round(shade / 51) * 51), font.getlength(character)
