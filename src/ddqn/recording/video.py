"""Writing frames to a GIF or MP4 as they come, so that memory does not grow with the episode."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import GifImagePlugin, Image

from ddqn.errors import UserError, missing_extra

Sink = Callable[[np.ndarray], None]  # takes (height, width, 3) bytes, always of one size
Format = Callable[[Path, int, float], AbstractContextManager[Sink]]

SHORTEST_DELAY = 2  # hundredths of a second; browsers slow shorter ones down to 10
UNCHANGED = 0  # the transparent entry of every GIF palette
GIF_COLOURS = 255  # the other entries


def format_of(path: Path) -> Format:
    if path.suffix.lower() == ".gif":
        return gif
    if path.suffix.lower() != ".mp4":
        raise UserError(f"{path} must end in .gif or .mp4.")
    if find_spec("av") is None:
        raise missing_extra("Writing an MP4", "video")
    return mp4


def enlarged(image: Image.Image, scale: int) -> Image.Image:
    return image.resize((image.width * scale, image.height * scale), Image.Resampling.NEAREST)


@contextmanager
def mp4(path: Path, scale: int, frames_per_second: float) -> Iterator[Sink]:
    import av

    def add(frame: np.ndarray) -> None:
        picture = np.asarray(enlarged(Image.fromarray(frame), scale))
        # Players want colour at half resolution, and that needs even sides.
        picture = np.pad(
            picture, [(0, len(picture) % 2), (0, picture.shape[1] % 2), (0, 0)], "edge"
        )
        if not stream.cctx.is_open:
            stream.cctx.height, stream.cctx.width = picture.shape[:2]
        file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))

    with av.open(str(path), "w", "mp4", container_options={"movflags": "faststart"}) as file:
        rate = Fraction(frames_per_second).limit_denominator(1000)
        stream = file.add_stream("libx264", rate, {"crf": "18", "preset": "veryfast"})
        assert isinstance(stream, av.VideoStream)
        stream.cctx.pix_fmt = "yuv420p"
        # Untagged, a tall picture is read as high-definition video, whose colours differ.
        stream.cctx.colorspace = 6  # BT.601, which the conversion uses
        yield add
        file.mux(stream.encode())


@contextmanager
def gif(path: Path, scale: int, frames_per_second: float) -> Iterator[Sink]:
    shown: np.ndarray | None = None
    skipped: np.ndarray | None = None
    count = written_until = 0

    def add(frame: np.ndarray) -> None:
        nonlocal count, skipped
        # Delays are whole hundredths of a second, so they are rounded against a running clock.
        count += 1
        delay = round(100 * count / frames_per_second) - written_until
        skipped = frame if shown is not None and delay < SHORTEST_DELAY else None
        if skipped is None:
            write(frame, max(delay, SHORTEST_DELAY))

    def write(frame: np.ndarray, delay: int) -> None:
        nonlocal shown, written_until
        patch, left, top = _changes(shown, frame)
        patch = enlarged(patch, scale)
        if shown is None:
            info = {"loop": 0, "optimize": False}
            file.writelines(GifImagePlugin.getheader(patch, info=info)[0])
        options = {"transparency": UNCHANGED, "disposal": 1, "include_color_table": True}
        corner = left * scale, top * scale
        file.writelines(GifImagePlugin.getdata(patch, corner, duration=10 * delay, **options))
        shown, written_until = frame.copy(), written_until + delay

    with path.open("wb") as file:
        yield add
        if skipped is not None:  # the last frame always shows
            write(skipped, SHORTEST_DELAY)
        file.write(b";")


def _changes(before: np.ndarray | None, after: np.ndarray) -> tuple[Image.Image, int, int]:
    """The box that holds the changed pixels, transparent elsewhere, and its left and top."""
    if before is None:
        pixels = np.arange(after.size // 3)
    else:
        pixels = np.flatnonzero(before != after) // 3
        pixels = pixels[np.diff(pixels, prepend=-1) > 0] if len(pixels) else np.zeros(1, np.int64)
    rows, columns = np.divmod(pixels, after.shape[1])
    top, left = int(rows[0]), int(columns.min())
    palette, entries = _palette(after.reshape(-1, 3).take(pixels, 0))
    box = np.full((rows[-1] + 1 - top, columns.max() + 1 - left), UNCHANGED, np.uint8)
    box[rows - top, columns - left] = entries + 1
    patch = Image.fromarray(box)
    patch.putpalette(bytes(3) + palette)
    return patch, left, top


def _palette(colours: np.ndarray) -> tuple[bytes, np.ndarray]:
    """A palette for (count, 3) colours, exact if they are few enough, and each one's entry."""
    packed = colours @ np.array([1 << 16, 1 << 8, 1], np.int32)
    ordered = np.sort(packed)
    distinct = ordered[np.diff(ordered, prepend=-1) > 0]
    if len(distinct) <= GIF_COLOURS:
        palette = (distinct[:, None] >> [16, 8, 0]).astype(np.uint8)
        return palette.tobytes(), distinct.searchsorted(packed)
    reduced = Image.fromarray(colours[None]).quantize(GIF_COLOURS, Image.Quantize.FASTOCTREE)
    return bytes(reduced.getpalette() or ())[: 3 * GIF_COLOURS], np.asarray(reduced)[0]
