"""Recording one episode."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ddqn import seeds
from ddqn.agent.networks import OwnNetwork
from ddqn.envs.names import EnvFunction, Source
from ddqn.errors import UserError
from ddqn.files import replacing
from ddqn.inference import audit
from ddqn.inference.evaluate import playing_settings
from ddqn.inference.play import Episode, Player
from ddqn.inference.policy import Policy, load
from ddqn.recording import panel, video
from ddqn.settings import Settings

STEPS_A_SECOND = 15  # for an env that names no speed


def record(
    policy: Policy | str | os.PathLike,
    out: str | os.PathLike,
    env: str | EnvFunction | None = None,
    *,
    values: bool = False,
    seed: int = 0,
    epsilon: float | None = None,
    scale: int | None = None,
    max_steps: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    network: OwnNetwork | None = None,
) -> Episode:
    """Write one episode to a .gif or .mp4. `values` draws the Q-values beside it."""
    path = Path(out).expanduser()
    video.format_of(path)  # before anything slow
    policy = policy if isinstance(policy, Policy) else load(policy, network)
    settings = playing_settings(
        policy,
        env_kwargs,
        seed=seed,
        record_epsilon=epsilon,
        record_scale=scale,
        eval_max_steps=max_steps,
    )
    source = policy.blueprint.source(env)
    return write_episode(
        policy, source, settings, seeds.derive(settings.seed, "recording"), path, values
    )


def write_episode(
    policy: Policy,
    source: Source,
    settings: Settings,
    seed: int,
    out: Path,
    values: bool,
    check_stop: Callable[[], None] = lambda: None,
) -> Episode:
    open_video = video.format_of(out)
    with (
        _without_devices(),
        closing(Player(policy, source, settings, seed, check_stop, render=True)) as player,
    ):
        frames, speed = (
            _of_one_size(player.envs.render_frames()),
            _steps_a_second(player.envs.steps_a_second),
        )
        scale = 1 if values else settings.record_scale
        with _leaving_nothing(out) as partial, open_video(partial, scale, speed) as add:
            if values:
                return _play_with_values(player, frames, settings, add)
            episode = player.play(
                settings.record_epsilon, lambda _: add(next(frames)), play_on=False
            )
            for frame in _ending(frames):
                add(frame)
            return episode


def _ending(frames: Iterator[np.ndarray]) -> list[np.ndarray]:
    """Where the last action led, unless the env cannot draw an episode that is over."""
    try:
        return [next(frames)]
    except UserError:
        return []


def _play_with_values(
    player: Player,
    frames: Iterator[np.ndarray],
    settings: Settings,
    add: video.Sink,
) -> Episode:
    """A return is known only afterwards, so each step waits in a temporary file. To play the
    episode twice would need an env that repeats itself."""
    first, lowest, names = next(frames), math.inf, player.envs.action_names
    frames, everything = chain([first], frames), np.ones(len(names), bool)
    layout = np.dtype(
        [
            ("frame", "u1", first.shape),
            ("values", "f4", (len(names),)),
            ("action_mask", "?", (len(names),)),
        ]
    )

    def keep(values: np.ndarray) -> None:
        nonlocal lowest
        action_mask = everything if player.envs.action_mask is None else player.envs.action_mask[0]
        if not np.isfinite(values).all():
            raise UserError("The Q-values are not finite, so they cannot be drawn.")
        lowest = min(lowest, values[action_mask].min())
        writer.write(np.array((next(frames), values, action_mask), layout).tobytes())

    with TemporaryFile() as spool:
        with zstd.open(spool, "wb", level=1) as writer:
            episode = player.play(settings.record_epsilon, keep)
        trace, gamma, scale = episode.trace, settings.gamma, settings.record_scale
        realised = audit.returns(trace, gamma)[: audit.counted_steps([trace], gamma)]
        side = panel.Panel(names, np.array(trace.estimates), realised, lowest, len(first) * scale)
        spool.seek(0)
        reader = zstd.open(spool)
        for step in range(episode.length):
            kept = np.frombuffer(reader.read(layout.itemsize), layout)[0]
            drawn = side.draw(step, kept["values"], kept["action_mask"])
            add(_side_by_side(kept["frame"], scale, drawn))
    for frame in _ending(frames):  # nothing is chosen there, so the panel stays
        add(_side_by_side(frame, scale, drawn))
    return episode


def _side_by_side(frame: np.ndarray, scale: int, side: Image.Image) -> np.ndarray:
    game = video.enlarged(Image.fromarray(frame), scale)
    both = Image.new("RGB", (game.width + side.width, side.height), panel.PAPER)
    both.paste(game, (0, (side.height - game.height) // 2))
    both.paste(side, (game.width, 0))
    return np.asarray(both)


def _of_one_size(frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """RGB frames, fitted into the first one's size: a video cannot change its own."""
    size = None
    for frame in frames:
        height, width, channels = frame.shape
        if not frame.size or channels not in (1, 3):
            raise UserError(f"The env drew a frame of shape {frame.shape}, not (height, width, 3).")
        size = size or (width, height)
        frame = np.ascontiguousarray(np.broadcast_to(frame, (height, width, 3)))
        if size != (width, height):
            frame = np.asarray(ImageOps.pad(Image.fromarray(frame), size, Image.Resampling.NEAREST))
        yield frame


def _steps_a_second(speed: float | None) -> float:
    return float(speed) if speed and 0.01 <= speed <= 1000 else STEPS_A_SECOND


@contextmanager
def _leaving_nothing(out: Path) -> Iterator[Path]:
    """`replacing`, but a failure also takes away the folders that were made for the file."""
    new_folders = [folder for folder in out.parents if not folder.exists()]
    try:
        with replacing(out) as partial:
            yield partial
    except BaseException:
        with suppress(OSError):
            for folder in new_folders:
                folder.rmdir()
        raise


@contextmanager
def _without_devices() -> Iterator[None]:
    """Keep pygame from looking for speakers and a screen, and complaining when it finds none."""
    names = ["SDL_AUDIODRIVER"]
    # Where there is a screen it is left alone: pygame would keep the dummy for later windows.
    if sys.platform == "linux" and not (os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")):
        names.append("SDL_VIDEODRIVER")
    unset = [name for name in names if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, "dummy"))
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
