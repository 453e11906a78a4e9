"""An env's keyword arguments, and how they are saved.

What JSON and TOML lack is written as a table with one key: (1, 2) is {"$tuple": [1, 2]}. Reading
builds only the types that are listed here.
"""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator

_DTYPES = r"bool|u?int(8|16|32|64)|float(16|32|64)|str"


def _array(dtype: str, shape: list[int], values: list) -> np.ndarray:
    if not re.fullmatch(_DTYPES, dtype):
        raise ValueError(dtype)
    return np.array(values, dtype).reshape(shape)


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "$none": lambda _: None,
    "$tuple": tuple,
    "$set": set,
    "$frozenset": frozenset,
    "$dict": dict,
    "$range": lambda bounds: range(*bounds),
    "$path": Path,
    "$numpy": lambda parts: _array(*parts),
    "$scalar": lambda parts: _array(parts[0], [], parts[1])[()],
}


def encoded(value: Any) -> Any:
    """`value` in the types that both JSON and TOML have."""
    match value:
        case None:
            return {"$none": True}
        case np.ndarray() | np.generic():
            dtype = "str" if value.dtype.kind == "U" else value.dtype.name
            if not re.fullmatch(_DTYPES, dtype):
                raise ValueError(f"NumPy's {dtype} cannot be saved. Use a function to make the env")
            if isinstance(value, np.generic):
                return {"$scalar": [dtype, value.item()]}
            return {"$numpy": [dtype, list(value.shape), value.ravel().tolist()]}
        case bool() | int() | float() | str():
            return json.loads(json.dumps(value))  # an enum becomes its plain value
        case list():
            return [encoded(item) for item in value]
        case dict() if all(type(key) is str for key in value):
            return {key: encoded(item) for key, item in value.items()}
        case dict():
            return {"$dict": [encoded([key, item]) for key, item in value.items()]}
        case tuple() if type(value) is tuple:  # a named one would lose its names
            return {"$tuple": encoded(list(value))}
        case set() | frozenset():
            kind = "$set" if isinstance(value, set) else "$frozenset"
            return {kind: sorted(map(encoded, value), key=json.dumps)}
        case range():
            return {"$range": [value.start, value.stop, value.step]}
        case PurePath():
            return {"$path": str(value)}
    raise ValueError(f"a {type(value).__name__} cannot be saved. Use a function to make the env")


def decoded(saved: Any) -> Any:
    if isinstance(saved, list):
        return [decoded(item) for item in saved]
    if not isinstance(saved, dict):
        return saved
    table = {key: decoded(item) for key, item in saved.items()}
    if len(table) != 1 or (kind := next(iter(table))) not in _BUILDERS:
        return table
    try:
        return _BUILDERS[kind](table[kind])
    except TypeError, ValueError, LookupError, OverflowError:
        raise ValueError(f"{saved[kind]!r} is not a valid {kind}") from None


class _Arguments(dict[str, Any]):
    """Equal if they are saved alike. A plain dict cannot compare arrays, or a NaN."""

    def __eq__(self, other: object) -> bool:
        try:
            return _text(self) == _text(other)
        except ValueError:
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other


def _text(arguments: Any) -> str:
    return json.dumps(encoded(arguments), sort_keys=True)


def _checked(given: Any) -> _Arguments:
    """From values as the env takes them, or as they were saved."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ValueError("should map names to values")
    return _Arguments({name: decoded(encoded(value)) for name, value in given.items()})


EnvKwargs = Annotated[
    dict[str, Any],
    PlainValidator(_checked),
    PlainSerializer(lambda given, info: encoded(given) if info.mode_is_json() else dict(given)),
]
