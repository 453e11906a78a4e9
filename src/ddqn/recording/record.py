"""Recording one episode."""

import math
import os
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from ddqn import seeds
from ddqn.agent.custom_network import OwnNetwork
from ddqn.envs.names import EnvFunction, Source
from ddqn.files import replacing
from ddqn.inference import audit
from ddqn.inference.evaluate import with_given
from ddqn.inference.play import Episode, Player
from ddqn.inference.policy import Policy, as_policy
from ddqn.recording import panel, video
from ddqn.recording.frames import (
    drawn_mask,
    ending,
    of_one_size,
    side_by_side,
    steps_a_second,
    without_devices,
)
from ddqn.settings import Settings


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
    playing = what_to_play(policy, env, seed, epsilon, scale, max_steps, env_kwargs, network)
    return write_episode(*playing, path, values)


def what_to_play(
    policy: Policy | str | os.PathLike,
    env: str | EnvFunction | None,
    seed: int,
    epsilon: float | None,
    scale: int | None,
    max_steps: int | None,
    env_kwargs: dict[str, Any] | None,
    network: OwnNetwork | None,
) -> tuple[Policy, Source, Settings, int]:
    """The last is the env's seed. With the same arguments, `watch` shows what `record` writes."""
    policy = as_policy(policy, network)
    settings = with_given(
        policy.settings,
        env_kwargs,
        seed=seed,
        record_epsilon=epsilon,
        record_scale=scale,
        eval_max_steps=max_steps,
    )
    return policy, policy.blueprint.source(env), settings, seeds.derive(settings.seed, "recording")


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
        without_devices(),
        closing(Player(policy, source, settings, seed, check_stop, render=True)) as player,
    ):
        frames, speed = of_one_size(player.envs.render_frames()), steps_a_second(player.envs)
        scale = 1 if values else settings.record_scale
        with _leaving_nothing(out) as partial, open_video(partial, scale, speed) as add:
            if values:
                return _play_with_values(player, frames, settings, add)
            episode = player.play(
                settings.record_epsilon, lambda _: add(next(frames)), play_on=False
            )
            for frame in ending(frames):
                add(frame)
            return episode


def _play_with_values(
    player: Player,
    frames: Iterator[np.ndarray],
    settings: Settings,
    add: video.Sink,
) -> Episode:
    """A return is known only afterwards, so each step waits in a temporary file. To play the
    episode twice would need an env that repeats itself."""
    first, lowest, names = next(frames), math.inf, player.envs.action_names
    frames = chain([first], frames)
    layout = np.dtype(
        [
            ("frame", "u1", first.shape),
            ("values", "f4", (len(names),)),
            ("action_mask", "?", (len(names),)),
        ]
    )

    def keep(values: np.ndarray) -> None:
        nonlocal lowest
        action_mask = drawn_mask(player.envs, values)
        lowest = min(lowest, values[action_mask].min())
        writer.write(np.array((next(frames), values, action_mask), layout).tobytes())

    with TemporaryFile() as spool:
        with zstd.open(spool, "wb", level=1) as writer:
            episode = player.play(settings.record_epsilon, keep)
        trajectory, gamma, scale = episode.trajectory, settings.gamma, settings.record_scale
        realised = audit.returns(trajectory, gamma)[: audit.counted_steps([trajectory], gamma)]
        side = panel.Panel(
            names, np.array(trajectory.estimates), realised, lowest, len(first) * scale
        )
        spool.seek(0)
        reader = zstd.open(spool)
        for step in range(episode.length):
            kept = np.frombuffer(reader.read(layout.itemsize), layout)[0]
            drawn = side.draw(step, kept["values"], kept["action_mask"])
            add(side_by_side(kept["frame"], scale, drawn))
    for frame in ending(frames):  # nothing is chosen there, so the panel stays
        add(side_by_side(frame, scale, drawn))
    return episode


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
