"""study.json: the folder and settings of each variant on each env, so that neither can change."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from ddqn.errors import UserError
from ddqn.files import write_whole
from ddqn.launch.jobs import Job
from ddqn.settings import ENV_KWARG, Tag, flattened, tagged
from ddqn.storage.folder import locked
from ddqn.studies.design import Group

NAME = "study.json"
LONGEST_FOLDER_NAME = 100
_WRITTEN = ("runs", "report.html", "summary.csv", "run.json")
# Nothing that a shell or a file system reads specially, and no way out of the study's folder.
_LETTERS = "A-Za-z0-9_=,+.-"
FolderName = Annotated[str, Field(pattern=f"^[A-Za-z0-9_][{_LETTERS}]*$")]


class Entry(BaseModel):
    env: str
    variant: dict[str, Any]
    env_folder: FolderName
    variant_folder: FolderName
    settings: dict[str, Any]


class Manifest(BaseModel):
    format: Literal[1] = 1
    entries: list[Entry]

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        if (folder / NAME).exists():
            try:
                return cls.model_validate_json((folder / NAME).read_bytes())
            except ValidationError:
                raise UserError(
                    f"{folder / NAME} is damaged, or is from a newer ddqn. Choose another folder."
                ) from None
        for name in _WRITTEN:
            if (folder / name).exists():
                raise UserError(f"{folder} holds {name} and is no study. Choose another folder.")
        return cls(entries=[])

    def jobs(self, folder: Path, groups: Sequence[Group], seeds: int) -> dict[Job, Group]:
        """Seed by seed, so that a study that is cut short has compared everything a few times."""
        earlier = list(self.entries)
        entries = [self._enter(group, earlier, folder) for group in groups]
        jobs = {}
        for offset in range(seeds):
            for group, entry in zip(groups, entries, strict=True):
                seed = group.settings.seed + offset
                name = f"{entry.env_folder}/{entry.variant_folder}/seed_{seed}"
                settings = group.settings.changed({"seed": seed})
                jobs[Job(name, folder.absolute() / "runs" / name, settings, group.code)] = group
        return jobs

    def _enter(self, group: Group, earlier: list[Entry], folder: Path) -> Entry:
        env, values, settings = group.source.name, group.variant.values, _settings(group)
        if earlier and earlier[0].variant.keys() != values.keys():
            raise UserError(
                f"The study in {folder} varies {', '.join(earlier[0].variant)}, not "
                f"{', '.join(values)}. Vary the same settings, or choose another folder."
            )
        for entry in earlier:
            if entry.env == env and entry.variant.get("preset") == values.get("preset"):
                _check_unchanged(entry, settings, folder)
        siblings = [entry for entry in self.entries if entry.env == env]
        if known := next((entry for entry in siblings if entry.variant == values), None):
            return known
        env_folder = _unused(env, [entry.env_folder for entry in self.entries])
        entry = Entry(
            env=env,
            variant=values,
            env_folder=siblings[0].env_folder if siblings else env_folder,
            variant_folder=_unused(group.variant.label, [e.variant_folder for e in siblings]),
            settings=settings,
        )
        self.entries.append(entry)
        return entry


@contextmanager
def claimed(folder: Path, groups: Sequence[Group], seeds: int) -> Iterator[dict[Job, Group]]:
    """The study's jobs, for this process alone."""
    if not (folder / NAME).exists():
        Manifest.read(folder)  # before the lock, which is a file in what may be someone's folder
    with locked(folder):
        manifest = Manifest.read(folder)
        jobs = manifest.jobs(folder, groups, seeds)
        write_whole(folder / NAME, manifest.model_dump_json(indent=1) + "\n")
        yield jobs


def _settings(group: Group) -> dict[str, Any]:
    return flattened(group.settings.model_dump(mode="json", exclude=set(tagged(Tag.INCIDENTAL))))


def _check_unchanged(entry: Entry, settings: dict[str, Any], folder: Path) -> None:
    # A setting that a later ddqn has added is not a change, but a new argument of the env is.
    names = [*entry.settings, *(name for name in settings if name.startswith(ENV_KWARG))]
    changed = [
        f"{name} was {entry.settings.get(name)} and is now {settings.get(name)}"
        for name in dict.fromkeys(names)
        if name not in (*entry.variant, *tagged(Tag.INCIDENTAL))
        and entry.settings.get(name) != settings.get(name)
    ]
    if changed:
        raise UserError(
            f"The study in {folder} keeps its settings, and on {entry.env} {'; '.join(changed)}. "
            "Change that back, or choose another folder."
        )


def _unused(text: str, taken: Sequence[str]) -> str:
    name = re.sub(f"[^{_LETTERS}]+", "-", text)[:LONGEST_FOLDER_NAME].strip("=,+.-") or "env"
    lowered = {other.lower() for other in taken}  # macOS and Windows ignore case
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(name for name in names if name.lower() not in lowered)
