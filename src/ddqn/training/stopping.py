"""Ctrl-C, SIGTERM and a closed terminal ask the run to stop as soon as it can be saved."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ddqn.errors import Interrupted

# `timeout` and other wrappers deliver one Ctrl-C twice, and that must not cost the save.
ECHO_SECONDS = 1.0


class StopRequest:
    """A signal handler that only remembers."""

    def __init__(self) -> None:
        self.signal, self._first_heard = 0, 0.0

    def __call__(self, number: int, frame: Any) -> None:
        if not self.signal:
            self.signal, self._first_heard = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() >= self._first_heard + ECHO_SECONDS:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait

    def check(self) -> None:
        if self.signal:
            raise Interrupted("Stopped.", self.signal)


@contextmanager
def listening() -> Iterator[StopRequest]:
    request = StopRequest()
    is_main = threading.current_thread() is threading.main_thread()  # only it may handle signals
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Only where it would end the process: nohup ignores it, and Windows has none.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        numbers.append(signal.SIGHUP)
    before = {
        number: signal.signal(number, request)
        for number in numbers
        if is_main and signal.getsignal(number) is not None  # one set from C cannot be put back
    }
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


# A process that an env forks must not inherit the handler, or its `terminate` would do nothing.
# The signals wait meanwhile, as Python drops any that a child gets in its first moments.
_masks: dict[int, Any] = {}


def _before_fork() -> None:
    ending = signal.SIGTERM, signal.SIGHUP
    _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, ending)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.pop(threading.get_ident()))


def _in_child() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if isinstance(signal.getsignal(number), StopRequest):
            signal.signal(number, signal.SIG_DFL)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
