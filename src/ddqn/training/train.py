"""Starting and resuming a run. Every check comes before the first write."""

import json
import os
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ddqn import presets, seeds
from ddqn.agent.engine import Weights
from ddqn.agent.learner import Learner
from ddqn.agent.networks import Ensemble, OwnNetwork
from ddqn.agent.replay import Replay, rounds_until_ready
from ddqn.display import ProgressReporter, reporter_for
from ddqn.engines import machine
from ddqn.engines.threads import ThreadPool
from ddqn.envs import open_envs
from ddqn.envs.interface import Envs
from ddqn.envs.names import EnvFunction, Source, resolve
from ddqn.errors import UserError
from ddqn.inference.evaluate import Evaluation
from ddqn.inference.policy import Policy, load
from ddqn.settings import Settings, Tag, read_toml, tagged
from ddqn.storage import archive, folder, identity
from ddqn.storage.blueprint import Blueprint
from ddqn.storage.checkpoint import STATE, Checkpoint, EpisodeStats, Progress
from ddqn.training import stopping
from ddqn.training.session import Session


@dataclass(frozen=True)
class Run:
    """A finished run. It can stand wherever its folder's path can."""

    folder: Path
    step: int
    seconds: float
    best_step: int
    evaluation: Evaluation | None  # of the best model, on fresh episodes
    blueprint: Blueprint = field(repr=False)
    own_network: OwnNetwork | None = field(repr=False)

    @property
    def settings(self) -> Settings:
        return self.blueprint.settings

    @cached_property
    def policy(self) -> Policy:
        """The best model."""
        return load(self.folder, self.own_network)

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        lines = [f"Trained {self.blueprint.env} for {self.step:,} steps in {self.seconds:,.1f} s."]
        if self.evaluation:
            lines += [f"The best model, from step {self.best_step:,}, on fresh episodes:"]
            lines += [f"  {line}" for line in str(self.evaluation).splitlines()]
        found = [
            f"{name}/"
            for name in ("models", "graphs", "recordings")
            if any(self.folder.glob(f"{name}/*"))
        ]
        lines.append(f"In {self.folder}: {', '.join(found)}, CSV logs and tensorboard/")
        lines.append(f"Score it again with: {self.blueprint.command('evaluate', self.folder)}")
        return "\n".join(lines)


def train(
    env: str | EnvFunction,
    *,
    preset: str | None = None,
    config: str | os.PathLike | None = None,
    out: str | os.PathLike | None = None,
    init_from: str | os.PathLike | None = None,
    network: OwnNetwork | None = None,
    progress: bool | ProgressReporter = True,
    **changes: Any,
) -> Run:
    """Train one agent. Any setting can be a keyword; `ddqn presets control` lists them."""
    source = resolve(env)
    start = None if init_from is None else load(init_from, network)
    if start:  # its weights fix the network's shape
        changes = {name: getattr(start.settings, name) for name in tagged(Tag.SHAPE)} | changes
    settings = settings_for(source, preset, config, changes)
    with machine.borrowed_torch(), ExitStack() as stack:
        blueprint, ensemble = plan(source, settings, network)
        origins = identity.provenance(source, network, None, init_from)
        blueprint = blueprint.model_copy(update={"provenance": origins})
        if start:
            start.blueprint.check_fits(blueprint.spaces, source.name)
            # One network starts both of a pair; a pair's first starts a single one.
            for member, known in zip(ensemble.members, [*start.network.members] * 2, strict=False):
                archive.fill(member, known.state_dict(), init_from)
        if path := None if out is None else Path(out).expanduser():
            folder.check_free(path, blueprint)
        weights = Weights.starting_from(ensemble)
        envs, learner, workers, summary = _assemble(stack, blueprint, source, weights)
        count = blueprint.settings.num_envs
        learner.replay.begin(np.arange(count), envs.observations, envs.action_mask)
        state = Progress(tally=EpisodeStats([0.0] * count, [0] * count))
        path = path or folder.make_new(source.name)
        with folder.locked(path), stopping.listening() as stop:
            folder.check_free(path, blueprint)  # another process may have been quicker
            reporter = stack.enter_context(closing(reporter_for(progress)))
            reporter.say(f"{summary}, into {path}")
            parts = envs, learner, workers, state, reporter
            Session(path, blueprint, source, network, *parts).run(stop)
    return _finished(path, blueprint, network)


def resume(
    run: str | os.PathLike,
    *,
    steps: int | None = None,
    env: str | EnvFunction | None = None,
    network: OwnNetwork | None = None,
    device: str | None = None,
    threads: int | None = None,
    progress: bool | ProgressReporter = True,
) -> Run:
    """Go on from the run's last checkpoint. `steps` is the new total."""
    path = Path(run).expanduser()
    if not (path / STATE).exists():
        raise UserError(f"{path} holds no checkpoint. Give the folder that ddqn train made.")
    given = {"steps": steps, "device": device, "threads": threads}
    with folder.locked(path), machine.borrowed_torch(), ExitStack() as stack:
        saved = Checkpoint.read(path)
        settings = _resumed_settings(path, saved, {k: v for k, v in given.items() if v is not None})
        source = saved.blueprint.source(env)
        blueprint = saved.blueprint.resumed_on(source, settings)
        state, reporter = saved.progress, stack.enter_context(closing(reporter_for(progress)))
        if state.step == settings.steps and (path / "result.json").exists():
            reporter.say(f"{path} is finished. A larger --steps extends it.")
            return _finished(path, blueprint, network)
        weights = saved.weights(network)
        envs, learner, workers, summary = _assemble(stack, blueprint, source, weights)
        reporter.say(f"{summary}, from step {state.step:,} in {path}")
        if diverged := saved.restore(learner, envs):
            reporter.say(
                f"{len(diverged)} of {settings.num_envs} envs could not be replayed: the same seed "
                "and actions led elsewhere. Each starts a new episode; nothing else is lost."
            )
        with stopping.listening() as stop:
            parts = envs, learner, workers, state, reporter
            Session(path, blueprint, source, network, *parts).run(stop)
    return _finished(path, blueprint, network)


def settings_for(
    source: Source, preset: str | None, config: str | os.PathLike | None, changes: dict[str, Any]
) -> Settings:
    preset = preset or presets.default_for(source.name, source.game is not None)
    settings = presets.layered(preset, config, changes)
    settings.check()
    return settings


def plan(source: Source, settings: Settings, own: OwnNetwork | None) -> tuple[Blueprint, Ensemble]:
    """Look at the env, make the network, and settle what depends on them."""
    with closing(open_envs(source, settings, [0])) as probe:
        spaces = probe.spaces
    ensemble = Ensemble(spaces, settings, own)
    on_gpu = machine.device_for(settings.device, ensemble) != "cpu"
    envs = settings.num_envs or ((32 if on_gpu else 4) if source.game else 1)
    blueprint = Blueprint(
        env=source.name,
        env_is_function=source.is_function,
        game=source.game,
        own_network=own is not None,
        spaces=spaces,
        settings=_in_whole_rounds(settings.changed({"num_envs": envs})),
    )
    return blueprint, ensemble


def _in_whole_rounds(settings: Settings) -> Settings:
    rounds, least = -(-settings.steps // settings.num_envs), rounds_until_ready(settings) + 1
    if rounds < least:
        raise UserError(
            f"This run would never learn: with this num_envs and n_step, the first update comes "
            f"at step {least * settings.num_envs:,}. Raise steps, or lower num_envs."
        )
    return settings.changed({"steps": rounds * settings.num_envs})


def _resumed_settings(path: Path, saved: Checkpoint, given: dict[str, Any]) -> Settings:
    config, before = path / "config.toml", saved.blueprint.settings
    settings = before.changed(read_toml(config)) if config.exists() else before
    for name, value in before:
        if value != getattr(settings, name) and name not in tagged(Tag.RESUMABLE):
            raise UserError(
                f"{name} in {config} was changed from {value}, and a run keeps its settings. "
                "Change it back, or start a new run with --init-from."
            )
    if not machine.has_device(settings.device):  # the device it began on binds no other machine
        given = {"device": "auto"} | given
    settings = _in_whole_rounds(settings.changed(given))
    if settings.steps < saved.progress.step:
        raise UserError(
            f"steps is the new total, and this run is already at step {saved.progress.step:,}."
        )
    settings.check()
    return settings


def _assemble(
    stack: ExitStack, blueprint: Blueprint, source: Source, weights: Weights
) -> tuple[Envs, Learner, ThreadPool, str]:
    """The working parts, which `stack` closes, and a summary of them for the user."""
    settings, spaces = blueprint.settings, blueprint.spaces
    device = machine.device_for(settings.device, weights.online)
    replay = Replay(spaces, settings, machine.replay_device(spaces, settings, device))
    threads = settings.threads or machine.cores()
    workers = stack.enter_context(closing(ThreadPool(threads)))
    env_seeds = [seeds.derive(settings.seed, "env", env) for env in range(settings.num_envs)]
    emulator_threads = max(threads // 2 if device == "cpu" else threads - 1, 1)
    envs = stack.enter_context(
        closing(open_envs(source, settings, env_seeds, threads=emulator_threads))
    )
    blueprint.check_fits(envs.spaces, source.name)
    if envs.spaces.masked != spaces.masked:
        raise UserError(f"{source.name} must give action masks in all of a run, or in none of it.")
    engine, engine_name = machine.engine_for(spaces, settings, weights, replay, device, workers)
    seen = ", ".join(part.describe() for part in spaces.parts)
    summary = (
        f"{source.name}, {settings.algorithm}: {seen}; "
        f"{spaces.action_count} actions{', masked' * spaces.masked}.\n"
        f"On {device} with {engine_name} and {threads} thread{'s' * (threads > 1)}"
    )
    return envs, Learner(settings, engine, replay), workers, summary


def _finished(path: Path, blueprint: Blueprint, own: OwnNetwork | None) -> Run:
    with archive.refusing(path / "result.json", "result"):
        result = json.loads((path / "result.json").read_bytes())
        result["evaluation"] = result["evaluation"] and Evaluation(**result["evaluation"])
        return Run(path, **result, blueprint=blueprint, own_network=own)
