"""A `random` and an `np.random` for each env, swapped in while its code runs.

Nobody can tell beforehand whether an env draws from them, so every step either swaps or watches
them. By `getstate` and `setstate` that would cost several CartPole steps. So the states are read
and written where they lie in memory. They are plain numbers, with no pointer among them.
"""

import _random
import ctypes
import random
import struct
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.random import get_bit_generator, set_bit_generator


def _fields(instance: object, kind: type) -> memoryview:
    """The bytes of a C type's own fields."""
    fields = ctypes.c_char * (kind.__basicsize__ - object.__basicsize__)
    return memoryview(fields.from_address(id(instance) + object.__basicsize__)).cast("B")


def _spare_normal(generator: np.random.RandomState) -> memoryview:
    """NumPy draws normals in pairs, and keeps the second after a flag that says it has one."""
    marked = np.random.RandomState(0)
    marked.set_state(marked.get_state(legacy=False) | {"has_gauss": 1, "gauss": np.pi})
    at = _fields(marked, type(marked)).tobytes().index(struct.pack("d", np.pi))
    return _fields(generator, type(marked))[at - 8 : at + 8]


_PYTHON: Any = random._inst
_TWISTER = _fields(_PYTHON, _random.Random)
_NORMAL = _spare_normal(np.random.mtrand._rand)
_LOCK = threading.RLock()  # there is one set of global generators for all threads


def _save() -> tuple:
    return get_bit_generator(), _NORMAL.tobytes(), _TWISTER.tobytes(), _PYTHON.gauss_next


def _load(state: tuple) -> None:
    bits, normal, _TWISTER[:], _PYTHON.gauss_next = state
    set_bit_generator(bits)
    _NORMAL[:] = normal


@lru_cache(1)
def _views(bits: np.random.BitGenerator) -> list[memoryview] | None:
    if type(bits) is not np.random.MT19937:
        return None
    words = ctypes.c_char * (4 * 625)  # the key, and the position in it
    numpys = memoryview(words.from_address(bits.ctypes.state_address)).cast("B")
    return [numpys, _NORMAL, _TWISTER]


def _fingerprint() -> tuple[bytes, float | None]:
    return b"".join(_views(get_bit_generator()) or []), _PYTHON.gauss_next


def watched[Result](function: Callable[..., Result], *arguments: Any) -> tuple[Result, bool]:
    """Call it under the caller's generators, which is quicker than swapping them. Also returns
    whether it drew, in which case they have been put back."""
    with _LOCK:
        if (views := _views(bits := get_bit_generator())) is None:
            return Generators(0).call(function, *arguments), True  # they cannot be watched
        before, spare = b"".join(views), _PYTHON.gauss_next
        try:
            result = function(*arguments)
        finally:
            same = b"".join(views) == before and _PYTHON.gauss_next == spare
            if not same:
                set_bit_generator(bits)
                _PYTHON.gauss_next = spare
                for view in views:
                    view[:], before = before[: len(view)], before[len(view) :]
        return result, not same


class Generators:
    """One env's. The caller's are put back after each call."""

    def __init__(self, seed: int) -> None:
        self._state = (np.random.MT19937(0), *_save()[1:])
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._fresh = self.call(lambda: (random.seed(seed), np.random.seed(seed), _fingerprint()))[
            2
        ]

    def has_drawn(self) -> bool:
        """Since it was seeded."""
        return self.call(_fingerprint) != self._fresh

    def call[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        return self.call_each([self], lambda *_: function(*arguments), [None])[0]

    @staticmethod
    def call_each[Result](
        envs: Sequence[Generators], function: Callable[[int, Any], Result], arguments: Sequence
    ) -> list[Result]:
        """`function(env, argument)` for each env, under that env's generators."""
        results = []
        with _LOCK:
            callers = _save()
            try:
                for env, own in enumerate(envs):
                    _load(own._state)
                    results.append(function(env, arguments[env]))
                    own._state = _save()
            finally:
                _load(callers)
        return results
