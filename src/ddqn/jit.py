"""Compiling with Numba, into a cache that a change to any kernel's source makes stale.

Numba's own cache watches only the file that a function is in, not those of the functions and
constants that are compiled into it. After an upgrade, it would run the previous version's code.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache

# Beyond its own file, a kernel may use only what is in these.
SHARED_SOURCES = ("jit.py", "agent/*.py", "engines/cpu/*.py")


def kernel_with(*signatures: str, **options: Any) -> Callable[[Callable], Any]:
    """With `signatures`, those alone are compiled, and arguments are converted to them."""

    def compiled(function: Callable) -> Any:
        dispatcher = njit(nogil=True, error_model="numpy", **options)(function)
        dispatcher._cache = FunctionCache(function)
        index = dispatcher._cache._cache_file
        index._source_stamp = index._source_stamp, _shared_sources_digest()
        for signature in signatures:
            dispatcher.compile(signature)
        if signatures:
            dispatcher.disable_compile()
        return dispatcher

    return compiled


kernel = kernel_with()


@cache
def _shared_sources_digest() -> bytes:
    files = sorted(file for name in SHARED_SOURCES for file in Path(__file__).parent.glob(name))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()
