"""A Ray cluster for tests, which nothing outside this machine can reach or hear from."""

import os
from contextlib import contextmanager
from unittest.mock import patch

from ddqn.launch.connection import session

# Without the first, Ray on Linux listens on every interface, whatever address it is given.
PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
OBJECT_STORE_BYTES = 500 * 10**6  # files pass through one at a time; the default is 30% of memory


@contextmanager
def private_cluster(**options):
    """A new cluster that listens on loopback alone and calls nobody. Yields Ray's context."""
    with patch.dict(os.environ, PRIVATE):
        import ray  # noqa: F401 (it reads the settings now)

        # Ray read the first setting when it was imported, which may have been before now.
        # Its API server asks cloud providers' metadata addresses where it is, even with the
        # dashboard and usage reports off. No option prevents that, and the tests do not need it.
        with (
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            patch("ray._private.node.Node.start_api_server"),
        ):
            options = {"object_store_memory": OBJECT_STORE_BYTES, **options}
            with session("local", include_dashboard=False, **options) as context:
                yield context
