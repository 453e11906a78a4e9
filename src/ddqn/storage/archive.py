"""The one container for models and checkpoints: safetensors, with a JSON header and a checksum."""

import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ddqn.errors import UserError
from ddqn.files import FORMAT_VERSION, write_whole


def write(path: Path, kind: str, header: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    # Copies, because safetensors refuses tensors that are views of one vector.
    tensors = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    header = {"format_version": FORMAT_VERSION, "kind": kind, **header}
    text = json.dumps({**header, "checksum": _checksum(header, tensors)})
    write_whole(path, safetensors.torch.save(tensors, {"ddqn": text}))


def read(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with refusing(path, kind):
        _refuse_stable_baselines(path, kind)
        with safetensors.safe_open(path, "pt") as file:
            if "ddqn" not in (file.metadata() or {}):
                raise UserError(f"{path} is another program's file, not a ddqn {kind}.")
            header = json.loads(file.metadata()["ddqn"])
            if header["format_version"] > FORMAT_VERSION:
                raise UserError(
                    f"{path} has format version {header['format_version']}, and this ddqn reads "
                    f"up to {FORMAT_VERSION}. Upgrade ddqn."
                )
            if header["kind"] != kind:
                raise UserError(f"{path} is a ddqn {header['kind']}, not a {kind}.")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header.pop("checksum") != _checksum(header, tensors):
            raise ValueError("its checksum is wrong")
    return header, tensors


def _refuse_stable_baselines(path: Path, kind: str) -> None:
    """Its own `load` also takes the name without .zip."""
    file, names = path if path.exists() else Path(f"{path}.zip"), []
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(file) as zipped:
        names = zipped.namelist()
    if {"data", "policy.pth"}.issubset(names):
        raise UserError(
            f"{file} is a Stable-Baselines3 model, not a ddqn {kind}. Load it with that library; "
            "ddqn.audit can then check its Q-values."
        )


def fill(network: torch.nn.Module, tensors: dict[str, torch.Tensor], origin: object) -> None:
    with fitting(origin):
        network.load_state_dict(tensors)


@contextmanager
def fitting(origin: object) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()
        raise UserError(f"The weights in {origin} do not fit the network: {reason}") from None


@contextmanager
def refusing(path: Path, kind: str) -> Iterator[None]:
    """Whatever goes wrong while a file is taken apart is that file's fault, and names it."""
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"There is no {kind} at {path}.") from None
    except Exception as error:
        raise UserError(f"{path} is damaged, or is not a ddqn {kind}: {error}") from error


def _checksum(header: dict[str, Any], tensors: Mapping[str, Tensor]) -> int:
    checksum = zlib.crc32(json.dumps(header).encode())
    for name, tensor in sorted(tensors.items()):
        kind = tensor.dtype if header["format_version"] > 1 else ""
        checksum = zlib.crc32(f"{name}{tuple(tensor.shape)}{kind}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
