"""The panel beside a game: each action's Q-value, and estimate against realised return."""

import math
from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

WIDTH, MARGIN, LINE = 400, 14, 18  # pixels
MOST_ROWS = 18  # all of Atari's actions; of more, the best are shown
LIVE_STEPS = 301  # that a window's chart spans
CHART_HEIGHTS = 130, 280
BARS = 140, WIDTH - 80  # from left to right
CHART = 62, WIDTH - MARGIN
PAPER, INK, FAINT, GRID = (255, 255, 255), (30, 34, 40), (110, 116, 124), (226, 229, 233)
ESTIMATE, REALISED, OTHER = (213, 94, 0), (0, 114, 178), (176, 183, 192)

Colour = tuple[int, int, int]


class _Layout:
    """From the top: a bar an action, two lines of legend, and a chart."""

    def __init__(self, names: Sequence[str], height: int) -> None:
        self._names, self._rows = names, min(len(names), MOST_ROWS)
        self._legend = MARGIN + (self._rows + 2) * LINE
        self._top, below = self._legend + 3 * LINE, LINE + MARGIN
        room = int(np.clip(height - self._top - below, *CHART_HEIGHTS))
        self._bottom = self._top + room
        self._background = Image.new("RGB", (WIDTH, max(height, self._bottom + below)), PAPER)
        pen, count = ImageDraw.Draw(self._background), len(names)
        if count > self._rows:
            _write(pen, MARGIN, MARGIN, f"Q-values: the best {self._rows} of {count:,}", FAINT)
        else:
            _write(pen, MARGIN, MARGIN, "Q-value of each action", FAINT)
            for row, name in enumerate(names):
                _write(pen, MARGIN, MARGIN + (row + 1) * LINE + 4, name, INK)
        _write(pen, MARGIN, self._legend, "Estimate (the best Q-value)", ESTIMATE)

    def _set_range(self, lowest: float, highest: float) -> None:
        self._bar_range = _span(min(lowest, 0), max(highest, 0))
        # Four significant digits, because the best actions are often close.
        largest = max(map(abs, self._bar_range))
        self._format = f".{max(3 - math.floor(math.log10(largest)), 0)}f"
        if not 1e-3 <= largest < 1e6:
            self._format = ".2e"

    def _with_values(
        self, step: int, values: np.ndarray, action_mask: np.ndarray, estimate: float
    ) -> tuple[Image.Image, ImageDraw.ImageDraw]:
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
        _write(pen, WIDTH - MARGIN, self._legend, format(estimate, self._format), ESTIMATE, align=1)
        return image, pen

    def _draw_chart(
        self, pen: ImageDraw.ImageDraw, steps: range, *lines: tuple[np.ndarray, Colour]
    ) -> None:
        """Each line has a value for each of the first of these steps."""
        left, right = CHART
        everything = np.concatenate([*(series for series, _ in lines), [0]])
        ticks = _ticks(*_span(everything.min(), everything.max()))
        scale = (ticks[0], ticks[-1]), (self._bottom, self._top)
        for tick, y in zip(ticks, np.interp(ticks, *scale).round().tolist(), strict=True):
            pen.line([(left, y), (right, y)], OTHER if tick == 0 else GRID)
            _write(pen, left - 6, int(y) - 8, f"{tick:.4g}", FAINT, align=1)
        _write(pen, left, self._bottom + 4, f"step {steps[0]:,}", FAINT)
        _write(pen, right, self._bottom + 4, f"{steps[-1]:,}", FAINT, align=1)
        thickness = 2 if len(steps) < 4 * (right - left) else 1
        for series, colour in lines:
            if len(series):
                points = _x(np.arange(len(series)), len(steps)), np.interp(series, *scale)
                pen.line(np.stack(points, 1).round().ravel().tolist(), colour, thickness)


class Panel(_Layout):
    """For an episode that is over. Everything that stays the same is drawn once, so a frame's cost
    is the same in any game."""

    def __init__(
        self,
        names: Sequence[str],
        estimates: np.ndarray,
        realised: np.ndarray,
        lowest_value: float,
        height: int,
    ) -> None:
        """`realised` is for the first states only, if the later ones have no whole return."""
        super().__init__(names, height)
        self._estimates, self._realised = estimates, realised
        self._set_range(lowest_value, estimates.max())
        pen, (left, right) = ImageDraw.Draw(self._background), CHART
        _write(pen, MARGIN, self._legend + LINE, "Realised discounted return", REALISED)
        if len(realised) < len(estimates):
            pen.rectangle([_x(len(realised), len(estimates)), self._top, right, self._bottom], GRID)
            _write(pen, (left + right) // 2, self._bottom + 4, "grey: return cut off", FAINT, 0.5)
        self._draw_chart(pen, range(len(estimates)), (realised, REALISED), (estimates, ESTIMATE))

    def draw(self, step: int, values: np.ndarray, action_mask: np.ndarray) -> Image.Image:
        image, pen = self._with_values(step, values, action_mask, self._estimates[step])
        is_whole = step < len(self._realised)
        realised = format(self._realised[step], self._format) if is_whole else "unknown"
        _write(pen, WIDTH - MARGIN, self._legend + LINE, realised, REALISED, align=1)
        pen.line([(x := round(_x(step, len(self._estimates))), self._top), (x, self._bottom)], INK)
        return image


class LivePanel(_Layout):
    """For an episode under way, whose returns are not known yet. `scores` are the earlier ones'."""

    def __init__(self, names: Sequence[str], height: int, scores: Sequence[float]) -> None:
        super().__init__(names, height)
        self._estimates = deque[float](maxlen=LIVE_STEPS)
        self._step, self._lowest, self._highest = 0, 0.0, 0.0
        pen, y = ImageDraw.Draw(self._background), self._legend + LINE
        _write(pen, MARGIN, y, f"Episode {len(scores) + 1:,}", FAINT)
        if scores:
            _write(pen, WIDTH - MARGIN, y, f"the last scored {scores[-1]:,g}", FAINT, align=1)

    def draw(self, values: np.ndarray, action_mask: np.ndarray) -> Image.Image:
        """The next step."""
        self._estimates.append(estimate := float(values[action_mask].max()))
        self._lowest = min(self._lowest, values[action_mask].min())
        self._highest = max(self._highest, estimate)
        self._set_range(self._lowest, self._highest)
        image, pen = self._with_values(self._step, values, action_mask, estimate)
        self._step += 1
        first = self._step - len(self._estimates)
        steps = range(first, first + LIVE_STEPS)
        self._draw_chart(pen, steps, (np.array(self._estimates), ESTIMATE))
        return image


def _x(step: Any, steps: int) -> Any:
    """The chart's column for one of so many steps, or for an array of them."""
    return CHART[0] + (CHART[1] - CHART[0]) * step / max(steps - 1, 1)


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
