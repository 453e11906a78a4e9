"""Writing frames to a GIF as they come, so that memory does not grow with the episode."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import GifImagePlugin, Image

Sink = Callable[[np.ndarray], None]  # takes (height, width, 3) bytes


@contextmanager
def gif(path: Path, scale: int, frames_per_second: float) -> Iterator[Sink]:
    previous: np.ndarray | None = None
    milliseconds = max(round(100 / frames_per_second), 2) * 10  # browsers slow shorter ones down

    def add(frame: np.ndarray) -> None:
        nonlocal previous
        # Only the box that changed is enlarged and encoded, which is most of the saving.
        top, bottom, left, right = _changed_box(previous, frame)
        patch = Image.fromarray(frame[top:bottom, left:right])
        patch = patch.quantize(method=Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
        patch = patch.resize((patch.width * scale, patch.height * scale), Image.Resampling.NEAREST)
        if previous is None:
            file.writelines(GifImagePlugin.getheader(patch, info={"loop": 0})[0])
        offset = left * scale, top * scale
        file.writelines(
            GifImagePlugin.getdata(patch, offset, duration=milliseconds, include_color_table=True)
        )
        previous = frame

    with path.open("wb") as file:
        yield add
        file.write(b";")


def _changed_box(before: np.ndarray | None, after: np.ndarray) -> tuple[int, int, int, int]:
    if before is None:
        return 0, after.shape[0], 0, after.shape[1]
    changed = (before != after).reshape(len(after), -1)
    rows, columns = np.flatnonzero(changed.any(1)), np.flatnonzero(changed.any(0)) // 3
    if not len(rows):
        return 0, 1, 0, 1
    return int(rows[0]), int(rows[-1]) + 1, int(columns[0]), int(columns[-1]) + 1
