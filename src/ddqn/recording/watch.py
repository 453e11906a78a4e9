"""Playing in a window."""

import os
from contextlib import closing, suppress
from typing import Any

import numpy as np

from ddqn.agent.custom_network import OwnNetwork
from ddqn.envs.names import EnvFunction
from ddqn.errors import UserError
from ddqn.inference.play import Episode, Player
from ddqn.inference.policy import Policy
from ddqn.recording import frames
from ddqn.recording.panel import LivePanel
from ddqn.recording.record import what_to_play
from ddqn.recording.window import Closed, Window, require_display
from ddqn.settings import Settings, parse_count

ENDING_SECONDS = 0.5  # for which an episode's last frame stays


def watch(
    policy: Policy | str | os.PathLike,
    env: str | EnvFunction | None = None,
    *,
    episodes: int | None = None,
    seed: int = 0,
    epsilon: float | None = None,
    scale: int | None = None,
    max_steps: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    network: OwnNetwork | None = None,
) -> list[Episode]:
    """Play in a window, with the Q-values beside the game, until it is closed or `episodes` are
    over. Returns those that were played to their end."""
    try:
        if (wanted := np.inf if episodes is None else parse_count(episodes)) < 1:
            raise ValueError("should be at least 1")
    except ValueError as error:
        raise UserError(f"episodes {error}; got {episodes!r}.") from None
    require_display()
    playing = what_to_play(policy, env, seed, epsilon, scale, max_steps, env_kwargs, network)
    policy, _, settings, _ = playing
    played: list[Episode] = []
    with (
        frames.without_devices(),
        closing(Player(*playing, lambda: None, render=True)) as player,
        closing(Window(f"ddqn: {policy.blueprint.env}, from step {policy.step:,}")) as window,
        suppress(Closed),
    ):
        view = _View(player, settings, window)
        while len(played) < wanted:
            view.play(played)
        window.finish()
    return played


class _View:
    def __init__(self, player: Player, settings: Settings, window: Window) -> None:
        self._player, self._settings, self._window = player, settings, window
        self._seconds = 1 / frames.steps_a_second(player.envs)
        self._size: tuple[int, int] | None = None  # of the first frame, for every episode

    def play(self, played: list[Episode]) -> None:
        """Add an episode to `played`."""
        envs, scale = self._player.envs, self._settings.record_scale
        pictures = frames.of_one_size(envs.render_frames(), self._size)
        panel = side = None

        def show(values: np.ndarray) -> None:
            nonlocal panel, side
            frame = next(pictures)
            self._size = frame.shape[1], frame.shape[0]
            scores = [episode.score for episode in played]
            panel = panel or LivePanel(envs.action_names, len(frame) * scale, scores)
            side = panel.draw(values, frames.drawn_mask(envs, values))
            self._window.show(frames.side_by_side(frame, scale, side), self._seconds)

        played.append(self._player.play(self._settings.record_epsilon, show, play_on=False))
        assert side is not None
        for frame in frames.ending(pictures):
            seconds = max(self._seconds, ENDING_SECONDS)
            self._window.show(frames.side_by_side(frame, scale, side), seconds)
