"""A digest of what a piece of the user's code does: its instructions, and the values they use.

It is the same in every process, and wherever the code stands in its file. Installed libraries
count by name. What the code itself changes as it runs, such as a counter, does not count.
"""

import dis
import hashlib
import importlib.util
import random
import re
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator

DEEPEST = 60
_LIBRARIES = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
_LIBRARIES += [*site.getsitepackages(), site.getusersitepackages(), str(Path(__file__).parents[1])]
# These come and go with the code's layout, and do nothing of their own.
_FILLERS = ("NOP", "NOT_TAKEN", "PUSH_NULL", "EXTENDED_ARG", "RESUME")
# Ways to change what a name holds, as `_listing` spells them.
_CHANGED = r"(?:\S*ATTR (?:append|appendleft|extend|add|update|setdefault|pop|popleft|clear)$"
_CHANGED += r"|LOAD.*\n(?:STORE_SUBSCR|COPY 2))"
_FILLS_VARIABLE = re.compile(rf"^LOAD_(?:GLOBAL|DEREF) (\w+)\n{_CHANGED}", re.M)
_FILLS_ATTRIBUTE = re.compile(rf"^LOAD_ATTR (\w+)\n{_CHANGED}", re.M)
_COUNTS_IN_CLASS = re.compile(r"(?<!LOAD_FAST self)\nCOPY 1\nLOAD_ATTR (\w+)$", re.M)
_SETS_ATTRIBUTE = re.compile(r"^STORE_ATTR (\w+)$", re.M)
_CONTAINERS = (list, dict, set, deque)


def fingerprint(thing: object, with_weights: bool = True) -> str:
    """Without weights, a tensor counts by its shape: each new network starts with its own."""
    first = _Walk(with_weights, set())
    first.digest(thing)  # finds what is state, which one function may change and another read
    return _Walk(with_weights, first.state).digest(thing)


def variables(function: FunctionType) -> dict[str, Any]:
    """The function's defaults and closure."""
    code, cells = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not set yet
            cells[name] = cell.cell_contents
    names, defaults = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
    given = dict(zip(names[len(names) - len(defaults) :], defaults, strict=False))
    return cells | given | (function.__kwdefaults__ or {})


class _Walk:
    def __init__(self, with_weights: bool, state: set[tuple[str, str]]) -> None:
        self.state, self._with_weights = state, with_weights
        self._seen: dict[int, tuple[object, str]] = {}  # with the object, or its id may be reused
        self._depth = 0

    def digest(self, thing: Any) -> str:
        if type(thing) is str and (spec := gym.registry.get(thing.rpartition(":")[2])):
            thing = spec
        if thing is None or type(thing) in (bool, int, float, complex, str):
            return repr(thing)
        if id(thing) not in self._seen:
            self._seen[id(thing)] = thing, "itself"
            self._depth += 1
            parts = [*self._parts(thing)] if self._depth < DEEPEST else []
            text = " ".join(map(self.digest, parts)).encode(errors="replace")
            self._depth -= 1
            self._seen[id(thing)] = thing, hashlib.sha256(text).hexdigest()
        return self._seen[id(thing)][1]

    def _parts(self, thing: Any) -> Iterator[object]:
        if isinstance(thing, type):
            yield from self._class(thing)
            return
        yield type(thing)
        if isinstance(thing, FunctionType):
            yield from self._function(thing)
        elif isinstance(thing, MethodType):
            yield from (thing.__func__, thing.__self__)
        elif isinstance(thing, partial):
            yield from (thing.func, thing.args, thing.keywords)
        elif isinstance(thing, staticmethod | classmethod):
            yield thing.__func__
        elif isinstance(thing, property | cached_property):
            yield thing.fget if isinstance(thing, property) else thing.func
        elif isinstance(thing, ModuleType):
            yield thing.__name__
        elif isinstance(thing, EnvSpec):
            maker: object = thing.entry_point
            with suppress(Exception):  # making the env will say what is wrong
                maker = load_env_creator(maker) if isinstance(maker, str) else maker
            wrappers = [(each.entry_point, each.kwargs) for each in thing.additional_wrappers]
            yield from (maker, thing.kwargs, thing.max_episode_steps, wrappers)
        elif isinstance(thing, bytes | bytearray):
            yield hashlib.sha256(thing).hexdigest()
        elif isinstance(thing, np.ndarray):
            yield from (thing.shape, str(thing.dtype))
            yield thing.tolist() if thing.dtype.hasobject else thing.tobytes()
        elif isinstance(thing, list | tuple | deque):
            yield from thing
        elif isinstance(thing, set | frozenset):
            yield from sorted(map(self.digest, thing))
        elif isinstance(thing, Mapping):
            yield from sorted(thing.items(), key=lambda item: self.digest(item[0]))
        elif hasattr(type(thing), "data_ptr"):  # a tensor
            yield tuple(thing.shape)
            if self._with_weights:
                yield thing.detach().cpu().double().numpy()
        elif not isinstance(thing, random.Random | np.random.Generator | np.random.RandomState):
            yield from self._instance(thing)

    def _function(self, function: FunctionType) -> Iterator[object]:
        code, values = function.__code__, variables(function)
        file = function.__globals__.get("__file__") or ""  # cloudpickle drops the code's own
        if file and _is_library(file):
            yield code.co_qualname
            yield values if "<locals>" in code.co_qualname else None
            return
        yield (listing := _listing(code))
        steps = [line.partition(" ")[::2] for line in listing.splitlines()]
        for action, name in steps:
            if action == "LOAD_GLOBAL" and name in function.__globals__ and name != "__file__":
                values[name] = function.__globals__[name]
            elif action == "IMPORT_NAME":
                values[name] = _own_module(name)
            elif action == "LOAD_CONST" and name.strip("'").rpartition(":")[2] in gym.registry:
                yield name.strip("'")
            if action == "STORE_GLOBAL" or (action == "STORE_DEREF" and name in code.co_freevars):
                self.state.add(("variable", name))
        for name in _FILLS_VARIABLE.findall(listing):
            if isinstance(values.get(name), _CONTAINERS):
                self.state.add(("variable", name))
        self.state |= {("class", name) for name in _COUNTS_IN_CLASS.findall(listing)}
        used = {name for action, name in steps if action in ("LOAD_ATTR", "IMPORT_FROM")}
        home = Path(file).parent
        for name, value in sorted(values.items()):
            if ("variable", name) not in self.state:
                if isinstance(value, PurePath) and home.is_absolute():  # a project can be moved
                    value = str(value).removeprefix(str(home))
                yield name, _attributes_used(value, used)

    def _class(self, kind: type) -> Iterator[object]:
        module = sys.modules.get(kind.__module__)
        # A script's classes are the user's also in a worker, whose __main__ is a library's.
        if kind.__module__ != "__main__" and module and _is_library_module(module):
            yield f"{kind.__module__.partition('.')[0]}.{kind.__qualname__}"
            return
        yield kind.__bases__
        for name, value in sorted(vars(kind).items()):
            is_own = not name.startswith(("__", "_abc_")) or isinstance(value, FunctionType)
            if is_own and "__annotate" not in name and ("class", name) not in self.state:
                yield name, value

    def _instance(self, thing: Any) -> Iterator[object]:
        is_env, is_network = isinstance(thing, gym.Env), hasattr(type(thing), "named_parameters")
        attributes = getattr(thing, "__dict__", None)
        if type(attributes) is not dict or not attributes or hasattr(type(thing), "_member_map_"):
            with suppress(Exception):  # a lock or an open file counts by its type
                reduced = thing.__reduce_ex__(4)
                yield reduced if isinstance(reduced, str) else reduced[1:3]
            return
        methods = "\n".join(
            _listing(method.__code__)
            for kind in type(thing).__mro__
            for name, method in vars(kind).items()
            if isinstance(method, FunctionType)
            and (name in ("__call__", "forward") or (is_env and name != "__init__"))
        )
        assigned, filled = _SETS_ATTRIBUTE.findall(methods), _FILLS_ATTRIBUTE.findall(methods)
        for name, value in sorted(attributes.items()):
            if name in ("_np_random", "_np_random_seed", "_cached_spec", "manager", "_cache"):
                continue  # Gymnasium's and the logging module's own state
            if is_network and (name == "training" or "hook" in name):
                continue
            if name in assigned and (is_env or not isinstance(value, float)):
                continue
            if name not in filled or not isinstance(value, _CONTAINERS):
                yield name, value


@cache
def _listing(code: CodeType) -> str:
    """One instruction a line, without what depends on line breaks, docstrings or place."""
    steps: list[tuple[str, Any]] = []
    places = {}
    for each in dis.get_instructions(code):
        places[each.offset] = len(steps)
        if each.opname in _FILLERS:
            continue
        if each.argval == "__firstlineno__":
            steps.pop()
        elif fused := re.findall(r"(?:LOAD|STORE)_FAST", each.opname):  # two on one line
            names = each.argval if len(fused) > 1 else [each.argval]
            steps += zip(fused, names, strict=True)
        else:
            steps.append((each.opname, each))

    def argument(each: dis.Instruction | str) -> object:
        if isinstance(each, str):
            return each
        if each.jump_target is not None:
            return places[each.jump_target]
        if isinstance(each.argval, CodeType):
            return f"\n{_listing(each.argval)}"
        if isinstance(each.argval, frozenset):
            return sorted(map(repr, each.argval))
        return repr(each.argval) if each.opcode in dis.hasconst else each.argval

    lines = [f"{action} {argument(each)}" for action, each in steps]
    return "\n".join([" ".join(code.co_varnames[: code.co_argcount]), *lines])


def _attributes_used(value: object, names: set[str], depth: int = 3) -> object:
    """Of one of the user's modules, only what a function names."""
    if not isinstance(value, ModuleType) or _is_library_module(value) or not depth:
        return value
    found = vars(value).items()
    return {name: _attributes_used(each, names, depth - 1) for name, each in found if name in names}


def _own_module(name: str) -> ModuleType | None:
    """What an import inside a function will load, if that is the user's."""
    with suppress(Exception):
        spec = importlib.util.find_spec(name.partition(".")[0])
        if spec and spec.origin and spec.has_location and not _is_library(spec.origin):
            return importlib.import_module(name)
    return None


def _is_library_module(module: ModuleType) -> bool:
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", [])), None)
    return file is None or _is_library(file)


@cache
def _is_library(file: str) -> bool:
    path = Path(file).resolve()
    return any(path.is_relative_to(Path(folder).resolve()) for folder in _LIBRARIES)
