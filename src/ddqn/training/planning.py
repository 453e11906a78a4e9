"""From what the user asks for to a run that is ready to start. Nothing is written here."""

import os
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ddqn import presets, seeds
from ddqn.agent import convolutions
from ddqn.agent.custom_network import OwnNetwork
from ddqn.agent.custom_objective import CustomObjective, ObjectiveFunction
from ddqn.agent.engine import Weights
from ddqn.agent.learner import Learner
from ddqn.agent.networks import Ensemble
from ddqn.agent.objectives import Objective, TemporalDifference
from ddqn.agent.replay import Replay, capacity_for, rounds_until_ready
from ddqn.engines import machine
from ddqn.engines.threads import ThreadPool
from ddqn.envs import kept_open, open_envs
from ddqn.envs.names import EnvFunction, Source
from ddqn.envs.parallel.choice import with_workers
from ddqn.errors import UserError
from ddqn.inference.policy import load
from ddqn.settings import Settings, Tag, read_toml, tagged
from ddqn.storage import archive, identity, layout
from ddqn.storage.blueprint import Blueprint
from ddqn.storage.checkpoint import Checkpoint
from ddqn.training.loop import Loop


@dataclass(frozen=True)
class Plan:
    """The blueprint, which is saved, and the user's code, which never is."""

    blueprint: Blueprint
    source: Source
    network: OwnNetwork | None
    objective: ObjectiveFunction | None
    weights: Weights
    eval_source: Source | None = None  # if it is not `source`
    stepping: str = ""  # where its envs are stepped, in words

    def with_workers(self, stack: ExitStack) -> Plan:
        """With processes for the envs that gain from them, which `stack` closes."""
        settings, spaces = self.blueprint.settings, self.blueprint.spaces
        choose = partial(with_workers, saved=spaces, cores=machine.threads_for(settings))
        if other := self.eval_source:
            stack.enter_context(kept_open(other))
        # Without evaluations, no more workers are started than there are envs.
        training = settings.changed({"eval_episodes": 0}) if other else settings
        source, how = stack.enter_context(choose(self.source, training, steps=settings.steps))
        stepping = (
            how and f"Stepping {settings.num_envs} env{'s' * (settings.num_envs > 1)} {how}.\n"
        )
        if other:
            other, how = stack.enter_context(choose(other, settings, steps=settings.steps // 10))
            stepping += f"Evaluating on {other.name} {how}".rstrip() + ".\n"
        return replace(self, source=source, eval_source=other, stepping=stepping)

    def open_loop(self, stack: ExitStack) -> tuple[Loop, str]:
        """The working parts, which `stack` closes, and a summary of them for the user."""
        settings, spaces, name = self.blueprint.settings, self.blueprint.spaces, self.source.name
        device = machine.device_for(settings.device, self.weights.online)
        machine.check_update_fits(spaces, settings, self.weights.online, device)
        objective: Objective = TemporalDifference(settings)
        if self.objective is not None:
            objective = CustomObjective(self.objective, spaces, settings)
        replay = Replay(spaces, settings, machine.replay_device(spaces, settings, device))
        threads = machine.threads_for(settings)
        pool = stack.enter_context(closing(ThreadPool(threads)))
        env_seeds = [seeds.derive(settings.seed, "env", env) for env in range(settings.num_envs)]
        emulator_threads = max(threads // 2 if device == "cpu" else threads - 1, 1)
        workers = self.source.workers.all if self.source.workers else []
        envs = open_envs(
            self.source,
            settings,
            env_seeds,
            threads=emulator_threads,
            workers=workers,
            saved=spaces,
        )
        stack.callback(envs.close)
        self.blueprint.check_fits(envs.spaces, name)
        if envs.spaces.masked != spaces.masked:
            raise UserError(f"{name} must give action masks in all of a run, or in none of it.")
        if other := self.eval_source:  # now, and not after a first stretch of training
            with envs.lent(), closing(open_envs(other, settings, [0], saved=spaces)) as probe:
                self.blueprint.check_fits(probe.spaces, other.name)
        engine, engine_name = machine.engine_for(
            settings, self.weights, replay, device, pool, own_objective=self.objective is not None
        )
        wanted_gpu = device == "cpu" and machine.wants_gpu(settings.device, self.weights.online)
        method = self.blueprint.provenance.get("objective", settings.algorithm)
        why_not_gpu = machine.too_old("cuda") if wanted_gpu else ""
        summary = (
            f"{name}, {method}: {spaces.describe()}.\n{self.stepping}"
            f"{why_not_gpu}On {device} with {engine_name} and {threads} thread{'s' * (threads > 1)}"
        )
        return Loop(envs, Learner(settings, objective, engine, replay), pool), summary


def new_run(
    source: Source,
    eval_source: Source | None,
    preset: str | None,
    config: str | os.PathLike | None,
    init_from: str | os.PathLike | None,
    network: OwnNetwork | None,
    objective: ObjectiveFunction | None,
    changes: dict[str, Any],
) -> Plan:
    start = None if init_from is None else load(init_from, network)
    if start:  # its weights fix the network's shape
        changes = {name: getattr(start.settings, name) for name in tagged(Tag.SHAPE)} | changes
    blueprint, ensemble = make_blueprint(
        source, settings_for(source, preset, config, changes), network
    )
    origins = identity.provenance(source, network, objective, init_from)
    blueprint = blueprint.model_copy(update={"provenance": origins}).evaluated_on(eval_source)
    if eval_source and not blueprint.settings.eval_episodes:
        raise UserError("eval_env is for evaluations, so eval_episodes cannot be 0.")
    if start:
        start.blueprint.check_fits(blueprint.spaces, source.name)
        parts = tuple(
            replace(part, padding=known.padding)
            for part, known in zip(blueprint.spaces.parts, start.spaces.parts, strict=True)
        )
        blueprint = blueprint.model_copy(update={"spaces": replace(blueprint.spaces, parts=parts)})
        ensemble = blueprint.network(network)
        # One network starts both of a pair; a pair's first starts a single one.
        for member, known in zip(ensemble.members, [*start.network.members] * 2, strict=False):
            archive.fill(member, known.state_dict(), init_from)
    return Plan(blueprint, source, network, objective, Weights.starting_from(ensemble), eval_source)


def resumed_run(
    folder: Path,
    saved: Checkpoint,
    env: str | EnvFunction | None,
    eval_env: str | EnvFunction | None,
    network: OwnNetwork | None,
    objective: ObjectiveFunction | None,
    changes: dict[str, Any],
) -> Plan:
    settings = _resumed_settings(folder, saved, changes)
    source, eval_source = saved.blueprint.source(env), saved.blueprint.eval_source(eval_env)
    before = saved.blueprint.provenance.get("objective")
    now = identity.provenance(source, None, objective, None).get("objective")
    if not identity.same(now, before):
        raise UserError(
            f"This run learned by {before or 'the built-in objective'}, not "
            f"{now or 'the built-in objective'}, and code is never saved. In Python, give resume "
            "the objective=... that train had. To change it, start a new run with init_from."
        )
    blueprint = saved.blueprint.resumed_on(source, settings).evaluated_on(eval_source)
    return Plan(blueprint, source, network, objective, saved.weights(network), eval_source)


def settings_for(
    source: Source, preset: str | None, config: str | os.PathLike | None, changes: dict[str, Any]
) -> Settings:
    preset = preset or presets.default_for(source.name, source.game is not None)
    settings = presets.layered(preset, config, changes)
    settings.check()
    return settings


def make_blueprint(
    source: Source, settings: Settings, own: OwnNetwork | None
) -> tuple[Blueprint, Ensemble]:
    """Look at the env, make the network, and settle what depends on them."""
    with closing(open_envs(source, settings, [0])) as probe:
        spaces = convolutions.with_padding(probe.spaces, settings)
    settings = settings.with_counts().changed({"replay_capacity": capacity_for(spaces, settings)})
    if own is not None:  # it takes raw observations, and gives Q-values
        settings = settings.changed({"normalize_observations": False, "normalize_values": False})
    ensemble = Ensemble(spaces, settings, own)
    on_gpu = machine.device_for(settings.device, ensemble) != "cpu"
    envs = settings.num_envs or ((32 if on_gpu else 4) if source.game else 1)
    blueprint = Blueprint(
        env=source.name,
        env_is_function=source.is_function,
        game=source.game,
        own_network=own is not None,
        spaces=spaces,
        settings=_in_whole_rounds(settings.changed({"num_envs": 1 if spaces.exclusive else envs})),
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


def _resumed_settings(folder: Path, saved: Checkpoint, given: dict[str, Any]) -> Settings:
    config, before = folder / layout.CONFIG, saved.blueprint.settings
    settings = before.changed(read_toml(config)) if config.exists() else before
    for name, value in before:
        if value != getattr(settings, name) and name not in tagged(Tag.RESUMABLE):
            raise UserError(
                f"{name} in {config} was changed from {value}, and a run keeps its settings. "
                "Change it back, or start a new run with --init-from."
            )
    for name in given.keys() - set(tagged(Tag.RESUMABLE)):
        raise UserError(
            f"A run keeps its settings, and resume cannot change {name}. "
            "Start a new run with init_from."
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
