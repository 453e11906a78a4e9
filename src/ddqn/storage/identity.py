"""What makes two runs samples of one experiment.

They have the same env, the same settings but for those tagged INCIDENTAL, and the same
provenance: the code and the starting weights, which settings cannot hold.
"""

import hashlib
import os
import re
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any

from ddqn.settings import Tag, tagged
from ddqn.storage import layout

if TYPE_CHECKING:
    from ddqn.envs.names import Source

DIGITS = 8  # of a digest
LONGEST_NAME = 40


def provenance(
    source: Source, network: object, objective: object, init_from: str | os.PathLike | None
) -> dict[str, str]:
    """NAME#DIGEST for each input of a run that its settings do not hold. The name is for people."""
    from ddqn.storage.fingerprint import fingerprint  # a report has no need of Gymnasium

    found = {}
    if source.is_function:
        found["env"] = _name(source.make), fingerprint(source.make)
    elif source.spec or not source.game:
        found["env"] = source.name, fingerprint([source.name])
    if network is not None:
        found["network"] = _name(network), fingerprint(network, with_weights=False)
    if objective is not None:
        found["objective"] = _name(objective), fingerprint(objective)
    if init_from is not None:
        model = layout.model_at(start := Path(init_from).expanduser().resolve())
        is_of_run = start.parent.name == layout.MODELS
        name = f"{start.parents[1].name}/{start.stem}" if is_of_run else start.name
        found["init_from"] = name, hashlib.sha256(model.read_bytes()).hexdigest()
    return {kind: f"{name}#{digest[:DIGITS]}" for kind, (name, digest) in found.items()}


def digest(entry: str | None) -> str | None:
    return entry and entry.rpartition("#")[2]


def same(entry: str | None, other: str | None) -> bool:
    """Whether two entries of a provenance stand for the same thing, under whatever names."""
    return digest(entry) == digest(other)


def defining(settings: Mapping[str, Any], varied: Collection[str] = ()) -> dict[str, Any]:
    """The settings that tell experiments apart. Whatever a study varies does."""
    incidental = {*tagged(Tag.INCIDENTAL)}.difference(varied)
    return {name: value for name, value in settings.items() if name not in incidental}


def without_folders(text: str) -> str:
    """Each absolute path cut down to its last name: pages are shared, and disks are private."""
    return re.sub(
        r"""(?<![\w.)\]>/:])(?:[A-Za-z]:)?(?:[/\\]+[^/\\\s'"]+)+[/\\]+(?=\S)""", "…/", text
    )


def _name(thing: Any) -> str:
    """As it might be called, with the plain values that set it apart from its like."""
    from ddqn.storage.fingerprint import variables

    words, values = list[object](), dict[str, object]()
    while isinstance(thing, partial):
        words, values, thing = [*thing.args, *words], thing.keywords | values, thing.func
    if isinstance(thing, FunctionType):
        values = variables(thing) | values
        if thing.__name__ == "<lambda>":
            code = thing.__code__
            own = [name for name in code.co_names if name[0].isupper()]
            words += [*own, *(each for each in code.co_consts if each is not None)]
            values = {name: thing.__globals__.get(name) for name in code.co_names} | values
    elif not isinstance(thing, type):
        values = {
            k: v for k, v in getattr(thing, "__dict__", {}).items() if k != "training"
        } | values
    plain = str | int | float | Path
    shown = [str(word) for word in words if isinstance(word, plain)]
    shown += [f"{k}={v}" for k, v in values.items() if isinstance(v, plain) and k[0] != "_"]
    name = getattr(thing, "__name__", type(thing).__name__).strip("<>")
    inside = without_folders(", ".join(shown))
    if len(inside) > LONGEST_NAME:
        inside = inside[: LONGEST_NAME - 1] + "…"
    return f"{name}({inside})" if inside else name
