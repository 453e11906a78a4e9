"""study.json: the folder, settings and code of each variant on each env, which stay fixed."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from ddqn.errors import UserError
from ddqn.files import FORMAT_VERSION, write_whole
from ddqn.launch.jobs import Job
from ddqn.settings import flattened
from ddqn.storage import archive, identity, layout
from ddqn.storage.folder import holds_work, locked
from ddqn.storage.metadata import FOLDER_LETTERS, Entry, Manifest, read_manifest
from ddqn.studies.design import Group

LONGEST_FOLDER_NAME = 100


def read(folder: Path | None) -> Manifest:
    if folder and (manifest := read_manifest(folder)):
        return manifest
    for name in (layout.RUNS, layout.REPORT, layout.SUMMARY, layout.RUN):
        if folder and (folder / name).exists():
            raise UserError(f"{folder} holds {name} and is no study. Choose another folder.")
    return Manifest(entries=[])


def enter(
    manifest: Manifest, folder: Path, groups: Sequence[Group], seeds: int
) -> dict[Job, Group]:
    """The jobs, seed by seed, so that a study that is cut short has compared everything."""
    for group in {group.source.name: group for group in groups}.values():
        _check_same_experiment(manifest.entries, group, folder)
    entries = [_entry(manifest.entries, group, seeds) for group in groups]
    jobs = {}
    for offset in range(seeds):
        for group, entry in zip(groups, entries, strict=True):
            name = entry.run(seed := group.settings.seed + offset)
            settings = group.settings.changed({"seed": seed})
            jobs[group.job(name, folder.absolute() / layout.RUNS / name, settings)] = group
    return jobs


@contextmanager
def claimed(
    manifest: Manifest, folder: Path, groups: Sequence[Group], seeds: int
) -> Iterator[dict[Job, Group]]:
    """The study's jobs, for this process alone. `manifest` is what `groups` were made from."""
    with locked(folder):
        if read(folder) != manifest:
            raise UserError(f"Another process has just changed the study in {folder}. Try again.")
        jobs = enter(manifest, folder, groups, seeds)
        manifest.format = FORMAT_VERSION
        write_whole(folder / layout.STUDY, manifest.model_dump_json(indent=1) + "\n")
        yield jobs


def _entry(entries: list[Entry], group: Group, seeds: int) -> Entry:
    env, values = group.source.name, group.variant.values
    siblings = [entry for entry in entries if entry.env == env]
    if not (entry := next((entry for entry in siblings if entry.variant == values), None)):
        env_folder = _unused(env, [entry.env_folder for entry in entries])
        entry = Entry(
            env=env,
            variant=values,
            env_folder=siblings[0].env_folder if siblings else env_folder,
            variant_folder=_unused(group.variant.label, [e.variant_folder for e in siblings]),
            settings={},
            preset=group.preset,
        )
        entries.append(entry)
    entry.settings = flattened(group.settings.model_dump(mode="json"))
    entry.seeds = [group.settings.seed + offset for offset in range(seeds)]
    for each in (entry, *siblings):
        each.provenance = group.provenance
    return entry


def _check_same_experiment(entries: Sequence[Entry], group: Group, folder: Path) -> None:
    """Code may change only while no run has learned anything from it, as when it had a bug."""
    env, values = group.source.name, group.variant.values
    for entry in entries:
        if entry.variant.keys() != values.keys():
            raise UserError(
                f"The study in {folder} varies {', '.join(entry.variant)}, not "
                f"{', '.join(values)}. Vary the same settings, or choose another folder."
            )
        runs = sorted((folder / layout.RUNS).glob(entry.run("*")))
        before = _of_format_1(runs, group) if entry.provenance is None else entry.provenance
        for kind in ("env", "network", "objective") if entry.env == env else ("objective",):
            was, now = before.get(kind), group.provenance.get(kind)
            if not identity.same(was, now) and any(map(holds_work, runs)):
                what = f"the env {env}" if kind == "env" else f"the {kind}"
                raise UserError(
                    f"The study in {folder} keeps its code, and {what} has changed: it was "
                    f"{was or 'built in'} and is now {now or 'built in'}. Give what it was, or "
                    "choose another folder."
                )


def _of_format_1(runs: Sequence[Path], group: Group) -> dict[str, str]:
    """Its code was not recorded, so it is taken to be today's as far as its models allow."""
    known = {kind: entry for kind, entry in group.provenance.items() if kind != "objective"}
    if model := next(filter(Path.exists, map(layout.model_at, runs)), None):
        if archive.read(model, "model")[0]["own_network"]:
            known.setdefault("network", "your own")
        else:
            known.pop("network", None)
    return known


def _unused(text: str, taken: Sequence[str]) -> str:
    name = re.sub(f"[^{FOLDER_LETTERS}]+", "-", text)[:LONGEST_FOLDER_NAME].strip("=,+.-") or "env"
    lowered = {other.lower() for other in taken}  # macOS and Windows ignore case
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(name for name in names if name.lower() not in lowered)
