"""A `random` and an `np.random` for each env, swapped in while its code runs.

Nobody can tell beforehand whether an env draws from them, so the swap comes with every step. By
`getstate` and `setstate` it would cost several CartPole steps. So the states are copied where
they lie in memory. They are plain numbers, with no pointer among them.
"""

import _random
import ctypes
import random
import struct
import threading
from collections.abc import Callable, Sequence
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


class Generators:
    """One env's. The caller's are put back after each call."""

    def __init__(self, seed: int) -> None:
        self._state = (np.random.MT19937(0), *_save()[1:])
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self.call(lambda: (random.seed(seed), np.random.seed(seed)))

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
