"""What a study will run: each env with each variant, all checked before anything is written."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import gymnasium as gym

from ddqn import presets
from ddqn.agent import replay
from ddqn.agent.custom_network import OwnNetwork
from ddqn.engines import machine
from ddqn.envs.names import Source
from ddqn.errors import UserError
from ddqn.launch import local
from ddqn.launch.jobs import Code, Job, Needs
from ddqn.settings import ENV_KWARG, Settings, flattened, merged
from ddqn.storage import identity, upgrade
from ddqn.storage.metadata import Entry
from ddqn.studies import grid
from ddqn.training.planning import make_blueprint, settings_for

PROCESS_BYTES = 500 * 10**6  # Python, PyTorch, Numba and the envs
# A GIF and graphs can take longer than a small run, and the report draws the same curves.
UNLESS_ASKED = {"record_every": 0, "plot_every": 0}


@dataclass(frozen=True)
class Group:
    """The runs of one variant on one env. They differ in the seed alone."""

    source: Source
    variant: grid.Variant
    preset: str | None  # unknown in a study of format 1
    settings: Settings
    provenance: dict[str, str]
    code: bytes  # a pickled `Code`
    needs: Needs
    weights: int
    replay_capacity: int  # the setting may leave it open

    def job(self, name: str, folder: Path, settings: Settings) -> Job:
        return Job(name, folder, settings, self.code, self.needs)


def groups(
    envs: Sequence[Source],
    variants: Sequence[grid.Variant],
    earlier: Sequence[Entry] = (),
    network: OwnNetwork | None = None,
    objective: object = None,
    runs_here: bool = True,
) -> list[Group]:
    """`earlier` is what the study's folder holds. Unless the study `runs_here`, this machine's
    devices and memory are no reason to refuse."""
    found = []
    for source in envs:
        provenance = identity.provenance(source, network, objective, None)
        code, seen = _pickled(source, network, objective), dict[str, grid.Variant]()
        for variant in variants:
            try:
                preset, settings = _settings(source, variant, earlier, runs_here)
                sizes = _measure(source, settings, network, runs_here)
            except UserError as error:
                where = f"{source.name}, {variant.label}".rstrip(", ")
                raise UserError(f"{where}: {error}") from error
            if (twin := seen.setdefault(settings.model_dump_json(), variant)) is not variant:
                raise UserError(
                    f"On {source.name}, {twin.label} and {variant.label} have the same settings. "
                    "Leave one out."
                )
            found.append(Group(source, variant, preset, settings, provenance, code, *sizes))
    return found


def _settings(
    source: Source, variant: grid.Variant, earlier: Sequence[Entry], runs_here: bool
) -> tuple[str | None, Settings]:
    """The preset's name and the settings. What the user does not give, an env that the study knows
    takes from the study, whatever has become of the preset since."""
    kin = [
        entry
        for entry in earlier
        if entry.env == source.name
        and entry.variant.keys() == variant.values.keys()
        and entry.variant.get("preset") == variant.values.get("preset")
    ]
    if not kin:
        preset = variant.preset or presets.default_for(source.name, source.game is not None)
        return preset, settings_for(source, preset, None, UNLESS_ASKED | variant.changes)
    entry = next((entry for entry in kin if entry.variant == variant.values), kin[0])
    if entry.preset and variant.preset not in (None, entry.preset):
        raise _changed([f"preset was {entry.preset} and is now {variant.preset}"])

    stored = upgrade.settings(entry.settings)
    device = stored.get("device", "auto")
    if runs_here and device.startswith("cuda") and not local.gpus_for(device):
        stored["device"] = "auto"  # the device that it began on binds no other machine
    before = grid.variant(stored, None, {}).changes
    changes = merged(before, variant.changes)
    settings = settings_for(source, entry.preset or variant.preset, None, changes)

    now = identity.defining(flattened(settings.model_dump(mode="json")))
    if differences := [
        f"{name} was {stored.get(name)} and is now {value}"
        for name, value in now.items()
        if name not in variant.values
        and (name in stored or name.startswith(ENV_KWARG))
        and value != stored.get(name)
    ]:
        raise _changed(differences)
    return entry.preset, settings


def _changed(differences: Sequence[str]) -> UserError:
    return UserError(
        f"A study keeps its settings, and {'; '.join(differences)}. Change that back, or choose "
        "another folder."
    )


def _measure(
    source: Source, settings: Settings, network: OwnNetwork | None, runs_here: bool
) -> tuple[Needs, int, int]:
    """A run's needs, its count of weights and its replay's size. This process never opens a GPU."""
    with machine.borrowed_torch():
        blueprint, ensemble = make_blueprint(source, settings.changed({"device": "cpu"}), network)
    spaces, planned = blueprint.spaces, blueprint.settings
    weights = sum(part.numel() for part in ensemble.parameters())
    prefers_gpu = machine.prefers_gpu(settings.device, weights // settings.network_count)
    on_gpu = runs_here and prefers_gpu and bool(local.gpus_for(settings.device))
    if runs_here and settings.device.startswith("cuda") and not on_gpu:
        raise UserError(
            f"device is {settings.device}, and PyTorch finds no such CUDA device here. Use device "
            "cpu or auto."
        )
    replay_bytes, capacity = replay.bytes_needed(spaces, planned), planned.replay_capacity
    if on_gpu or not runs_here:  # replay may lie elsewhere; the least that it can hold fits here
        least = min(capacity, replay.least_capacity(spaces, planned))
        planned = planned.changed({"replay_capacity": least})
    machine.replay_device(spaces, planned, "cpu")
    memory = PROCESS_BYTES + replay_bytes + machine.BYTES_A_WEIGHT * weights
    return Needs(memory, replay_bytes, prefers_gpu), weights, capacity


def _pickled(source: Source, network: OwnNetwork | None, objective: object) -> bytes:
    env = source.make if source.is_function else source.name
    assert env is not None
    registration = None if source.is_function else source.spec or gym.registry.get(source.name)
    try:
        return cloudpickle.dumps(Code(env, registration, network, objective))
    except Exception as error:
        raise UserError(
            f"{source.name}, its network or its objective cannot be sent to a worker process: "
            f"{error}. Define it in a file that you import."
        ) from error
