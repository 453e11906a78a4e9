"""Atari and Gymnasium behind one batched interface. No PyTorch."""

from typing import cast

from ddqn.envs.atari import AtariEnvs
from ddqn.envs.gym import GymEnvs
from ddqn.envs.instances import kept_open
from ddqn.envs.interface import Envs
from ddqn.envs.names import Source
from ddqn.envs.stacking import Stacked
from ddqn.settings import Settings
from ddqn.spaces import Spaces

__all__ = ["kept_open", "open_envs"]


def open_envs(
    source: Source,
    settings: Settings,
    seeds: list[int],
    *,
    threads: int = 1,
    play_on: bool = False,
    render: bool = False,
    saved: Spaces | None = None,
) -> Envs:
    """One env for each seed. A lone env can `play_on` past its time limit; `render` asks for RGB
    frames. Given an agent's `saved` spaces, the envs are read as that agent's were."""
    if source.game:
        return AtariEnvs(source, settings, seeds, play_on, threads, saved)
    envs: Envs = GymEnvs(source, settings, seeds, play_on, render, saved)
    return cast(Envs, Stacked(envs, settings.frame_stack)) if settings.frame_stack > 1 else envs
