"""`train` and `resume`: a Trainer, advanced to its end."""

import os
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ddqn.agent.custom_network import OwnNetwork
from ddqn.agent.custom_objective import ObjectiveFunction
from ddqn.display import ProgressReporter, reporter_for
from ddqn.envs.names import EnvFunction
from ddqn.errors import UserError
from ddqn.storage import layout
from ddqn.storage.checkpoint import Checkpoint
from ddqn.training import planning
from ddqn.training.events import Callback
from ddqn.training.run import Run
from ddqn.training.trainer import Trainer


def train(
    env: str | EnvFunction,
    *,
    preset: str | None = None,
    config: str | os.PathLike | None = None,
    out: str | os.PathLike | None = None,
    init_from: str | os.PathLike | None = None,
    eval_env: str | EnvFunction | None = None,
    network: OwnNetwork | None = None,
    objective: ObjectiveFunction | None = None,
    callback: Callback | None = None,
    progress: bool | ProgressReporter = True,
    **changes: Any,
) -> Run:
    """Train one agent. Any setting can be a keyword; `ddqn presets control` lists them."""
    trainer = Trainer(
        env,
        preset=preset,
        config=config,
        out=... if out is None else out,
        init_from=init_from,
        eval_env=eval_env,
        network=network,
        objective=objective,
        callback=callback,
        progress=progress,
        **changes,
    )
    return _to_the_end(trainer)


def resume(
    run: str | os.PathLike,
    *,
    steps: int | None = None,
    stop_at_score: float | None = None,
    env: str | EnvFunction | None = None,
    eval_env: str | EnvFunction | None = None,
    network: OwnNetwork | None = None,
    objective: ObjectiveFunction | None = None,
    callback: Callback | None = None,
    device: str | None = None,
    threads: int | None = None,
    env_workers: int | None = None,
    progress: bool | ProgressReporter = True,
) -> Run:
    """Go on from the run's last checkpoint. `steps` is the new total."""
    given = {"steps": steps, "stop_at_score": stop_at_score, "device": device, "threads": threads}
    given["env_workers"] = env_workers
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    code: dict[str, Any] = {"env": env, "eval_env": eval_env}
    code |= {"network": network, "objective": objective}
    path = Path(run).expanduser()
    if (path / layout.RESULT).exists() and (path / layout.STATE).exists():
        saved = Checkpoint.read(path)
        blueprint = planning.resumed_run(path, saved, changes=changes, **code).blueprint
        if saved.is_ended_under(blueprint.settings):
            with suppress(UserError):  # a damaged result is made again
                finished = Run.read(path, blueprint, network)
                with closing(reporter_for(progress)) as reporter:
                    reporter.say(f"{path} is finished. A larger --steps extends it.")
                return finished
    return _to_the_end(
        Trainer.resume(path, callback=callback, progress=progress, **code, **changes)
    )


def _to_the_end(trainer: Trainer) -> Run:
    with trainer:
        trainer.advance()
    assert trainer.run is not None
    return trainer.run
