"""Atari and Gymnasium behind one batched interface. No PyTorch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from ddqn.envs.atari import AtariEnvs
from ddqn.envs.gym import GymEnvs
from ddqn.envs.instances import kept_open
from ddqn.envs.interface import Envs
from ddqn.envs.names import Source
from ddqn.envs.parallel.pool import Worker
from ddqn.envs.parallel.remote import WorkerEnvs
from ddqn.envs.stacking import Stacked
from ddqn.spaces import Spaces

if TYPE_CHECKING:  # an env worker does without pydantic
    from ddqn.settings import Settings

__all__ = ["kept_open", "open_envs"]


def open_envs(
    source: Source,
    settings: Settings,
    seeds: list[int],
    *,
    threads: int = 1,
    workers: Sequence[Worker] = (),
    play_on: bool = False,
    render: bool = False,
    saved: Spaces | None = None,
) -> Envs:
    """One env for each seed, here or in some of the source's `workers`. A lone env can `play_on`
    past its time limit; `render` asks for RGB frames. Given an agent's `saved` spaces, the envs
    are read as that agent's were."""
    if source.game:
        return AtariEnvs(source, settings, seeds, play_on, threads, saved)
    envs: Envs
    if source.workers and workers:
        envs = WorkerEnvs(source.workers, workers, settings, seeds, play_on, saved)
    else:
        envs = GymEnvs(source, settings, seeds, play_on, render, saved)
    return cast(Envs, Stacked(envs, settings.frame_stack)) if settings.frame_stack > 1 else envs
