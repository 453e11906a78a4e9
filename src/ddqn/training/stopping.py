"""Ctrl-C, SIGTERM and a closed terminal ask the run to stop as soon as it can be saved."""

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
    def __init__(self) -> None:
        self.signal = 0

    def check(self) -> None:
        if self.signal:
            raise Interrupted("Stopped.", self.signal)


@contextmanager
def listening() -> Iterator[StopRequest]:
    request, first_heard = StopRequest(), 0.0

    def hear(number: int, frame: Any) -> None:
        nonlocal first_heard
        if not request.signal:
            request.signal, first_heard = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() >= first_heard + ECHO_SECONDS:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait

    is_main = threading.current_thread() is threading.main_thread()  # only it may handle signals
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Only where it would end the process: nohup ignores it, and Windows has none.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        numbers.append(signal.SIGHUP)
    before = {
        number: signal.signal(number, hear)
        for number in numbers
        if is_main and signal.getsignal(number) is not None  # one set from C cannot be put back
    }
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
