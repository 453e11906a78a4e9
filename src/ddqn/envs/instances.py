"""Making and closing Gymnasium envs, and sharing those of which there can be only one.

A function may return the same env every time, and a simulator may refuse to start twice. Training,
evaluation and recording then take turns on the one instance.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache
from inspect import signature
from typing import Any
from weakref import WeakSet

import gymnasium as gym

from ddqn.envs.generators import Generators
from ddqn.envs.names import Source
from ddqn.envs.spaces import is_from_old_gym
from ddqn.envs.wrappers import is_stock
from ddqn.errors import UserError, missing_extra


@dataclass(eq=False)
class Instance:
    env: gym.Env
    recipe: tuple  # what it was made from
    exclusive: bool = False
    is_callers: bool = False  # it was there before we asked, so it is not ours to close
    leases: WeakSet[Lease] = field(default_factory=WeakSet)


_open: WeakSet[Instance] = WeakSet()
# By name, the last exclusive instance that was closed. Some start only once in a process.
_closed: dict[str, Instance] = {}
_keepers: dict[int, Lease] = {}  # by the id of their source


class Lease:
    """One env for each seed, until `close`. The seeds are for what their constructors draw."""

    def __init__(self, source: Source, kwargs: Mapping[str, Any], render: bool = False) -> None:
        self.envs: list[gym.Env] = []
        self.disturbed = False  # another lease has used one of the envs
        self._source, self._kwargs, self._render = source, kwargs, render
        self._recipe = source.make if source.is_function else source.name, repr(dict(kwargs))
        self._instances: list[Instance] = []
        self._undo = ExitStack()

    @property
    def exclusive(self) -> bool:
        return self._instances[0].exclusive

    def open(self, seeds: list[int]) -> None:
        is_first = not any(other.recipe == self._recipe for other in list(_open))
        for seed in seeds:
            try:
                Generators(seed).call(self._add)
            except UserError as error:
                if not self.envs:
                    raise
                raise UserError(
                    f"num_envs is {len(seeds)}, but only {len(self.envs)} of this env can exist "
                    f"at a time. Set num_envs to {len(self.envs)}. {error}"
                ) from error
        is_known = self.exclusive or (is_stock(self.envs[0]) and not self._source.is_function)
        if len(seeds) == 1 and is_first and not (is_known or self._source.has_copies):
            Generators(seeds[0] + 1).call(self._try_a_second)
        if self.exclusive and (keeper := _keepers.get(id(self._source))):
            keeper._hold(self._instances[0])
        if self._render and (self.exclusive or len(self._instances[0].leases) > 1):
            self._switch_on_rendering(self.envs[0])
        self.take_turn()

    def take_turn(self) -> None:
        for instance in self._instances:
            for lease in instance.leases:
                lease.disturbed = True
        self.disturbed = False

    def close(self) -> None:
        with self._undo:
            self._instances = []

    def _add(self) -> None:
        alike = [other for other in list(_open) if other.recipe == self._recipe]
        spare = None if self.envs else next(iter(alike), _closed.get(self._source.name))
        if spare in alike and spare.exclusive and not spare.is_callers:
            env = spare.env
        else:
            try:
                env = make_env(self._source, self._kwargs, self._render)
            except UserError:
                if spare is None or spare.recipe != self._recipe:
                    raise
                env = spare.env
        known = [*_open, *_closed.values()]
        instance = next((one for one in known if one.env.unwrapped is env.unwrapped), None)
        if instance in self._instances:
            instance.is_callers = True
            raise UserError(f"{self._source.name} returned the same env twice.")
        self._hold(instance or Instance(env, self._recipe))
        self.envs.append(env)

    def _try_a_second(self) -> None:
        first = self._instances[0]
        try:
            second = make_env(self._source, self._kwargs, self._render)
        except UserError:
            first.exclusive = True
        else:
            first.exclusive = first.is_callers = second.unwrapped is first.env.unwrapped
            if not first.exclusive:
                second.close()

    def _switch_on_rendering(self, env: gym.Env) -> None:
        """It was made for training, and cannot be made again with a `render_mode`."""
        can = takes_render_mode(self._source) or "rgb_array" in env.metadata.get("render_modes", ())
        if can and env.render_mode is None:
            with suppress(AttributeError):  # a property
                env.unwrapped.render_mode = "rgb_array"
                self._undo.callback(setattr, env.unwrapped, "render_mode", None)

    def _hold(self, instance: Instance) -> None:
        if instance not in self._instances:
            _open.add(instance)
            instance.leases.add(self)
            self._instances.append(instance)
            self._undo.callback(self._release, instance)

    def _release(self, instance: Instance) -> None:
        instance.leases.discard(self)
        if instance.leases:
            return
        _open.discard(instance)
        if not instance.is_callers:
            if instance.exclusive:
                _closed[self._source.name] = instance
            Generators(0).call(instance.env.close)


@contextmanager
def kept_open(source: Source) -> Iterator[None]:
    """Within this block an exclusive env stays open between one `open_envs` and the next, since
    it may never start again."""
    keeper = _keepers[id(source)] = Lease(source, {})
    try:
        yield
    finally:
        _keepers.pop(id(source), None)
        keeper.close()


def takes_render_mode(source: Source) -> bool:
    assert source.make is not None
    return not source.is_function or "render_mode" in signature(source.make).parameters


def make_env(source: Source, kwargs: Mapping[str, Any], render: bool = False) -> gym.Env:
    assert source.make is not None
    if render and takes_render_mode(source):
        kwargs = {**kwargs, "render_mode": "rgb_array"}
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.filterwarnings("ignore", message=".*render_mode")
            env = source.make(**deepcopy(kwargs))  # an env may change a list that it is given
        for one in warned:  # a run makes its env dozens of times
            kind: Any = one.category
            _warn_once(str(one.message), kind, one.filename, one.lineno)
    except Exception as error:
        if isinstance(error, gym.error.DependencyNotInstalled) and "Box2D" in str(error):
            raise missing_extra(source.name, "box2d") from error
        made = f"{source.name} with env_kwargs {dict(kwargs)}" if kwargs else source.name
        raise UserError(f"Making {made} raised {type(error).__name__}: {error}") from error
    if not isinstance(env, gym.Env):
        if is_from_old_gym(env):
            raise UserError(
                f"{source.name} returned an env of the old gym package. Derive it from "
                "gymnasium.Env, or wrap it in shimmy.GymV21CompatibilityV0 or its V26."
            )
        raise UserError(f"{source.name} returned {type(env).__name__}, not one Gymnasium env.")
    return env


@cache
def _warn_once(message: str, category: type[Warning], filename: str, line: int) -> None:
    warnings.warn_explicit(message, category, filename, line)
