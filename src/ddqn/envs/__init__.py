"""Atari and Gymnasium behind one batched interface. No PyTorch."""

from ddqn.envs.atari import AtariEnvs
from ddqn.envs.gym import GymEnvs
from ddqn.envs.interface import Envs
from ddqn.envs.names import Source
from ddqn.settings import Settings


def open_envs(
    source: Source,
    settings: Settings,
    seeds: list[int],
    *,
    threads: int = 1,
    play_on: bool = False,
    render: bool = False,
) -> Envs:
    """One env for each seed. A lone env can `play_on` past its time limit;
    `render` asks for RGB frames."""
    if source.game:
        return AtariEnvs(source, settings, seeds, play_on, threads)
    return GymEnvs(source, settings, seeds, play_on, render)
