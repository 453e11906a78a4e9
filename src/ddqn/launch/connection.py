"""Joining the Ray cluster that the user names, or starting a private one."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from ddqn.errors import UserError
from ddqn.training import stopping

# Without the first, Ray on Linux listens on every interface, whatever address it is given.
PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
OBJECT_STORE_BYTES = 500 * 10**6  # files pass through one at a time; the default is 30% of memory
SECONDS_TO_ANSWER = 10
QUIET: dict[str, Any] = {"logging_level": "error", "log_to_driver": False}


def check_answers(address: str) -> None:
    """Ray itself retries a wrong address for many minutes, and hears no Ctrl-C meanwhile."""
    if address in ("local", "auto"):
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
def private_cluster(**options: Any) -> Iterator[Any]:
    """A new cluster that listens on loopback alone and calls nobody. Yields Ray's context."""
    with patch.dict(os.environ, PRIVATE):
        import ray

        if ray.is_initialized():
            raise UserError(
                "This process is already on a Ray cluster. Use that one with ray='auto', or call "
                "ray.shutdown() first."
            )
        # Ray read the first setting when it was imported, which may have been before now.
        # Its API server asks cloud providers' metadata addresses where it is, even with the
        # dashboard and usage reports off. No option prevents that, and a study does not need it.
        with (
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            patch("ray._private.node.Node.start_api_server"),
        ):
            options = {"object_store_memory": OBJECT_STORE_BYTES, **options}
            with _session("local", include_dashboard=False, **options) as context:
                yield context


@contextmanager
def joined(address: str) -> Iterator[None]:
    with ExitStack() as stack:
        if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
            stack.enter_context(_session(address))
        elif address != "auto":
            raise UserError("This process is already on a Ray cluster. Use it with ray='auto'.")
        yield


@contextmanager
def _session(address: str, **options: Any) -> Iterator[Any]:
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
