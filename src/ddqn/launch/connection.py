"""Joining the Ray cluster that the user names."""

import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

from ddqn.errors import UserError
from ddqn.training import stopping

SECONDS_TO_ANSWER = 10
QUIET: dict[str, Any] = {"logging_level": "error", "log_to_driver": False}


def check_answers(address: str) -> None:
    """Ray itself retries a wrong address for many minutes, and hears no Ctrl-C meanwhile."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("it names no host and port")
        socket.create_connection((parts.hostname, parts.port), SECONDS_TO_ANSWER).close()
    except (OSError, ValueError) as error:
        raise UserError(
            f"No Ray cluster answers at {address}: {error}. Give the HOST:PORT that ray start "
            "printed, or local."
        ) from None


@contextmanager
def joined(address: str) -> Iterator[None]:
    with ExitStack() as stack:
        if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
            stack.enter_context(session(address))
        elif address != "auto":
            raise UserError("This process is already on a Ray cluster. Use it with ray='auto'.")
        yield


@contextmanager
def session(address: str, **options: Any) -> Iterator[Any]:
    import ray

    try:
        with stopping.listening() as stop:  # which also takes Ray's SIGTERM handler off again
            try:
                context = ray.init(address, **QUIET, **options)
            except (OSError, ValueError, RuntimeError, ImportError) as error:
                raise UserError(f"Cannot use Ray at {address}: {error}") from error
        stop.check()
        yield context
    finally:
        ray.shutdown()
