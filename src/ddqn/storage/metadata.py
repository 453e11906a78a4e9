"""Reading what runs and studies say about themselves. It needs no PyTorch."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from ddqn.errors import UserError
from ddqn.files import FORMAT_VERSION
from ddqn.settings import Settings, read_toml
from ddqn.storage import layout, upgrade
from ddqn.storage.diagnosis import Diagnosis

# Nothing that a shell or a file system reads specially, and no way out of the study's folder.
FOLDER_LETTERS = "A-Za-z0-9_=,+.-"
FolderName = Annotated[str, Field(pattern=f"^[A-Za-z0-9_][{FOLDER_LETTERS}]*$")]


class Failure(BaseModel):
    step: int
    cause: str


class RunFile(BaseModel):
    env: str
    env_is_function: bool = False
    game: str | None = None
    provenance: dict[str, str] = {}
    failure: Failure | None = None


class Evaluation(BaseModel, extra="allow"):
    score_mean: float
    scores: list[float] = []


class Result(BaseModel):
    step: int
    seconds: float
    best_step: int
    evaluation: Evaluation | None
    stop_reason: str = "steps"
    diagnosis: Diagnosis | None = None


class Entry(BaseModel):
    """One variant on one env. Format 1 has none of the fields that have a default."""

    env: str
    variant: dict[str, Any]
    env_folder: FolderName
    variant_folder: FolderName
    settings: dict[str, Any]  # flattened
    preset: str | None = None
    provenance: dict[str, str] | None = None
    seeds: list[int] | None = None  # that were last asked for

    def run(self, seed: int | str) -> str:
        return layout.study_run(self.env_folder, self.variant_folder, seed)


class Manifest(BaseModel):
    format: int = FORMAT_VERSION
    entries: list[Entry]


def read_run(folder: Path) -> RunFile:
    return read_json(folder / layout.RUN, RunFile, "Restore it, or let the run go on")


def read_result(folder: Path) -> Result | None:
    path = folder / layout.RESULT
    return read_json(path, Result, "ddqn resume writes it again") if path.exists() else None


def read_manifest(folder: Path) -> Manifest | None:
    path = folder / layout.STUDY
    return read_json(path, Manifest, "Restore it, or move the runs") if path.exists() else None


def read_config(folder: Path) -> Settings:
    values = read_toml(path := folder / layout.CONFIG)
    if lacking := {"algorithm", "seed", "steps"} - values.keys():  # no default can stand for these
        raise UserError(f"{path} lacks {', '.join(sorted(lacking))}. Restore it.")
    return Settings().changed(upgrade.settings(values))


def read_json[Model: BaseModel](path: Path, model: type[Model], mend: str) -> Model:
    try:
        content = json.loads(path.read_bytes())
        if (
            isinstance(content, dict)
            and (found := float(content.get("format", 0))) > FORMAT_VERSION
        ):
            raise UserError(f"{path} has format {found:g}. Upgrade ddqn to read it.")
        return model.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    except (OSError, ValueError, TypeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
    raise UserError(f"{path} is damaged ({cause}). {mend}.")
