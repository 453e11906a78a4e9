"""What a study will run: each env with each variant, all checked before anything is written."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import cloudpickle
import gymnasium as gym

from ddqn.agent import replay
from ddqn.agent.networks import OwnNetwork
from ddqn.engines import machine
from ddqn.envs.names import Source
from ddqn.errors import UserError
from ddqn.launch.jobs import Code
from ddqn.settings import Settings
from ddqn.studies.grid import Variant
from ddqn.training.train import plan, settings_for

PROCESS_BYTES = 500 * 10**6  # Python, PyTorch, Numba and the envs
# Both networks, the gradient, the optimizer's moments, and copies of them while they are saved.
BYTES_A_WEIGHT = 16 * 4


@dataclass(frozen=True)
class Group:
    """The runs of one variant on one env. They differ in the seed alone."""

    source: Source
    variant: Variant
    settings: Settings
    code: bytes  # a pickled `Code`
    replay_bytes: int
    weights: int

    @property
    def memory(self) -> int:
        return PROCESS_BYTES + self.replay_bytes + BYTES_A_WEIGHT * self.weights

    @property
    def prefers_gpu(self) -> bool:
        return machine.prefers_gpu(
            self.settings.device, self.weights // self.settings.network_count
        )


def groups(
    envs: Sequence[Source],
    variants: Sequence[Variant],
    config: str | os.PathLike | None,
    network: OwnNetwork | None,
    runs_here: bool,
) -> list[Group]:
    """Unless the study `runs_here`, this machine's devices and memory are no reason to refuse."""
    found = []
    for source in envs:
        code, seen = _pickled(source, network), dict[str, Variant]()
        for variant in variants:
            try:
                group = _group(source, variant, config, network, code, runs_here)
            except UserError as error:
                raise UserError(f"{source.name}, {variant.label}: {error}") from error
            if (twin := seen.setdefault(group.settings.model_dump_json(), variant)) is not variant:
                raise UserError(
                    f"On {source.name}, {twin.label} and {variant.label} have the same settings. "
                    "Leave one out."
                )
            found.append(group)
    return found


def _group(
    source: Source,
    variant: Variant,
    config: str | os.PathLike | None,
    network: OwnNetwork | None,
    code: bytes,
    runs_here: bool,
) -> Group:
    settings = settings_for(source, variant.preset, config, variant.changes)
    settings = settings.changed({"threads": settings.threads or 1})
    with machine.borrowed_torch():
        tried = settings if runs_here else settings.changed({"device": "cpu"})
        blueprint, ensemble = plan(source, tried, network)
    spaces, planned = blueprint.spaces, blueprint.settings
    if not runs_here:  # the least that replay can hold fits anywhere
        least = min(planned.replay_capacity, replay.least_capacity(spaces, planned))
        planned = planned.changed({"replay_capacity": least})
    machine.replay_device(spaces, planned, machine.device_for(planned.device, ensemble))
    weights = sum(part.numel() for part in ensemble.parameters())
    return Group(source, variant, settings, code, replay.bytes_needed(spaces, settings), weights)


def _pickled(source: Source, network: OwnNetwork | None) -> bytes:
    if source.is_function:
        assert source.make is not None
        code = Code(source.make, None, network)
    else:
        code = Code(source.name, None if source.game else gym.registry.get(source.name), network)
    try:
        return cloudpickle.dumps(code)
    except Exception as error:
        raise UserError(
            f"{source.name} cannot be sent to a worker process: {error}. Put the env in a file "
            "that registers it, and name it as module:Id-v0."
        ) from error
