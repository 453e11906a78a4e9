"""Starting other Python processes that end with this one's work."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import connection
from typing import Any

# These pools would start a thread for every core in every process.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_START = """import json, sys
sys.path[:], sys.argv[:], handles = json.loads(sys.argv[1])
from {0.__module__} import {0.__name__}
{0.__name__}(*handles)"""


def start(
    function: Callable[..., None], handles: Sequence[int], environment: Mapping[str, str]
) -> subprocess.Popen:
    """Call `function(*handles)` in a new process, whose standard input closes when this one ends.

    Unlike multiprocessing, this does not run the user's script again.
    """
    state = json.dumps([sys.path, sys.argv, handles], default=str)
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _START.format(function), state],
        stdin=subprocess.PIPE,
        env=ONE_THREAD | {"PYGAME_HIDE_SUPPORT_PROMPT": "1", **os.environ, **environment},
        **_apart(handles),
    )


def pipe_of(handle: int) -> Any:
    """The other process's end of a `multiprocessing.Pipe`."""
    return getattr(connection, "PipeConnection", connection.Connection)(handle)


def describe_exit(code: int) -> str:
    return f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"


def _apart(handles: Sequence[int]) -> dict[str, Any]:
    """In a group of its own, out of reach of a terminal's Ctrl-C: the run ends them when it has
    saved."""
    if sys.platform != "win32":
        return {"pass_fds": handles, "start_new_session": True}
    for handle in handles:
        os.set_handle_inheritable(handle, True)
    return {
        "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
        "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
    }
