"""From an env to the pictures that a recording or a window shows."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps

from ddqn.envs.interface import Envs
from ddqn.errors import UserError
from ddqn.recording import panel, video
from ddqn.recording.window import may_have_display

STEPS_A_SECOND = 15  # for an env that names no speed


def ending(frames: Iterator[np.ndarray]) -> list[np.ndarray]:
    """Where the last action led, unless the env cannot draw an episode that is over."""
    try:
        return [next(frames)]
    except UserError:
        return []


def side_by_side(frame: np.ndarray, scale: int, side: Image.Image) -> np.ndarray:
    game = video.enlarged(Image.fromarray(frame), scale)
    both = Image.new("RGB", (game.width + side.width, side.height), panel.PAPER)
    both.paste(game, (0, (side.height - game.height) // 2))
    both.paste(side, (game.width, 0))
    return np.asarray(both)


def of_one_size(
    frames: Iterator[np.ndarray], size: tuple[int, int] | None = None
) -> Iterator[np.ndarray]:
    """RGB frames, fitted into `size` or the first one's: a video cannot change its own."""
    for frame in frames:
        height, width, channels = frame.shape
        if not frame.size or channels not in (1, 3):
            raise UserError(f"The env drew a frame of shape {frame.shape}, not (height, width, 3).")
        size = size or (width, height)
        frame = np.ascontiguousarray(np.broadcast_to(frame, (height, width, 3)))
        if size != (width, height):
            frame = np.asarray(ImageOps.pad(Image.fromarray(frame), size, Image.Resampling.NEAREST))
        yield frame


def steps_a_second(envs: Envs) -> float:
    speed = envs.steps_a_second
    return float(speed) if speed and 0.01 <= speed <= 1000 else STEPS_A_SECOND


def drawn_mask(envs: Envs, values: np.ndarray) -> np.ndarray:
    """The actions allowed now, to draw with these Q-values."""
    if not np.isfinite(values).all():
        raise UserError("The Q-values are not finite, so they cannot be drawn.")
    return np.ones(len(values), bool) if envs.action_mask is None else envs.action_mask[0]


@contextmanager
def without_devices() -> Iterator[None]:
    """Keep pygame from looking for speakers and a screen, and complaining when it finds none."""
    drivers = {"SDL_AUDIODRIVER": "dummy"}
    # Where there is a screen it is left alone: pygame would keep this driver for later windows.
    if not may_have_display():
        drivers["SDL_VIDEODRIVER"] = "offscreen"  # under "dummy", highway-env draws only black
    unset = {name: driver for name, driver in drivers.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
