"""From `vary` to the variants of a study. It imports nothing slow, so mistakes show at once."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from ddqn import presets
from ddqn.env_arguments import decoded
from ddqn.errors import UserError
from ddqn.settings import ENV_KWARG, Settings, parse_count

MOST_RUNS = 100_000
MOST_VARIANTS = 256


@dataclass(frozen=True)
class Variant:
    values: dict[str, Any]  # of the varied settings, as JSON has them
    preset: str | None
    changes: dict[str, Any]  # all that the user gave, in a file or not

    @property
    def label(self) -> str:
        return ",".join(f"{name}={_text(value)}" for name, value in self.values.items())


def variants(
    vary: Mapping[str, Iterable[Any]] | None,
    preset: str | None,
    config: str | os.PathLike | None,
    changes: Mapping[str, Any],
) -> list[Variant]:
    """Every combination of the values in `vary`, each checked."""
    shared = given(preset, config, changes)
    if not vary:
        vary = {
            "algorithm": [changes["algorithm"]] if "algorithm" in changes else ["dqn", "double"]
        }
    elif not isinstance(vary, Mapping):
        raise UserError('vary maps settings to their values, as in {"n_step": [1, 3]}.')
    else:
        fixed = {*changes, *(ENV_KWARG + key for key in changes.get("env_kwargs", {}))}
        for name in vary:
            if name in fixed or (name == "preset" and preset):
                raise UserError(f"{name} is both given and varied. Leave one of the two out.")
    # Sorted, so that the order of the flags does not name the folders.
    axes = {name: axis(name, vary[name]) for name in sorted(vary)}
    if (count := math.prod(map(len, axes.values()))) > MOST_VARIANTS:
        raise UserError(
            f"That grid has {count:,} variants. Vary less: {MOST_VARIANTS} is the most."
        )
    return [
        variant(dict(zip(axes, values, strict=True)), preset, shared)
        for values in product(*axes.values())
    ]


def given(
    preset: str | None, config: str | os.PathLike | None, changes: Mapping[str, Any]
) -> dict[str, Any]:
    """The settings that the user gave, in a file or not, checked."""
    env_kwargs = presets.layered(preset or "control", config, changes).env_kwargs
    return {**(presets.read_config(config) if config else {}), **changes, "env_kwargs": env_kwargs}


def seed_count(seeds: Any, groups: int) -> int:
    """`seeds` as a number, for a study of so many pairs of an env and a variant."""
    try:
        count = parse_count(seeds)
    except ValueError:
        count = 0
    if count < 1:
        raise UserError(f"seeds is how many runs each variant gets, such as 10; got {seeds!r}.")
    if count * groups > MOST_RUNS:
        raise UserError(f"That is {count * groups:,} runs. Lower seeds: {MOST_RUNS:,} is the most.")
    return count


def axis(name: str, values: Iterable[Any]) -> list[Any]:
    if name in ("seed", "device", "threads"):
        mend = "Give their number with seeds" if name == "seed" else "Give it one value"
        raise UserError(f"{name} cannot be varied: it makes no variant of its own. {mend}.")
    if name == "env_kwargs":
        raise UserError("Vary one of the env's arguments at a time, as env_kwargs.KEY.")
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise UserError(f"For {name}, give a list of its values; got {values!r}.")
    checked = [_checked(name, value) for value in values]
    if not checked:
        raise UserError(f"To vary {name}, give at least one value.")
    if len(set(map(repr, checked))) < len(checked):
        raise UserError(f"The values of {name} repeat: {', '.join(map(_text, checked))}.")
    return checked


def _checked(name: str, value: Any) -> Any:
    """The value in its one spelling, so that 1e-3 and 0.001 are the same variant."""
    if name == "preset":
        presets.named(str(value))
        return value
    if name.startswith(ENV_KWARG):
        return (
            Settings()
            .changed({"env_kwargs": {name: value}})
            .model_dump(mode="json")["env_kwargs"][name]
        )
    return Settings().changed({name: value}).model_dump(mode="json")[name]


def variant(values: dict[str, Any], preset: str | None, shared: dict[str, Any]) -> Variant:
    """The `shared` settings, with `values` for the varied ones."""
    changes = shared | {"env_kwargs": {**shared.get("env_kwargs", {})}}
    for name, value in values.items():
        if name.startswith(ENV_KWARG):
            changes["env_kwargs"][name.removeprefix(ENV_KWARG)] = value
        elif name != "preset":
            changes[name] = value
    return Variant(values, values.get("preset", preset), changes)


def _text(value: Any) -> str:
    if isinstance(value := decoded(value), list | tuple):
        return "x".join(map(_text, value)) or "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    return re.sub(r"\.0$", "", str(value)) if isinstance(value, float) else str(value)
