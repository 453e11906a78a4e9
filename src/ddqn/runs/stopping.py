"""Ctrl-C and SIGTERM ask the run to stop at the next point where it can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ddqn.errors import Interrupted


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0

    def check(self) -> None:
        if self.signal:
            raise Interrupted("Stopped.", self.signal)


@contextmanager
def listening() -> Iterator[StopRequest]:
    request = StopRequest()

    def hear(number: int, frame: Any) -> None:
        if request.signal == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        request.signal = number

    is_main = threading.current_thread() is threading.main_thread()  # only it may handle signals
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, hear) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
