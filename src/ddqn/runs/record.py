"""Recording one episode."""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from ddqn import seeds
from ddqn.agent.networks import OwnNetwork
from ddqn.envs.names import EnvFunction, Source
from ddqn.errors import UserError
from ddqn.files import replacing
from ddqn.runs import video
from ddqn.runs.evaluate import playing_settings
from ddqn.runs.play import Episode, Player
from ddqn.runs.policy import Policy, load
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
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise UserError(f"{path} must end in .gif or .mp4.")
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
    return film(policy, source, settings, seeds.derive(settings.seed, "recording"), path, values)


def film(
    policy: Policy,
    source: Source,
    settings: Settings,
    seed: int,
    out: Path,
    values: bool,
    check_stop: Callable[[], None] = lambda: None,
) -> Episode:
    with closing(Player(policy, source, settings, seed, check_stop, film=True)) as player:
        frames = player.envs.film()
        with replacing(out) as partial, video.gif(partial, settings.record_scale, 15) as add:
            return player.play(settings.record_epsilon, lambda _: add(next(frames)), play_on=False)
