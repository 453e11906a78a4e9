"""An evaluation's episodes in their order, whether one env plays them or several workers do.

Each episode depends only on its number. So workers may play ahead, and those that turn out not
to be wanted are dropped.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count
from queue import SimpleQueue

from ddqn.envs.parallel.pool import Workers
from ddqn.errors import Interrupted
from ddqn.inference.play import Episode, Player

AHEAD = 4  # episodes a worker, so that a long one does not hold the others up


def in_order(
    open_player: Callable[..., Player],
    workers: Workers | None,
    play: Callable[[Player, int], Episode],
    check_stop: Callable[[], None],
    likely: float = math.inf,
) -> Generator[Episode]:
    """Without end. `open_player` takes a check for stops and perhaps a `worker`, and `play` a
    player and a number. Those beyond the `likely` count are not begun until one is wanted."""
    if workers and workers.in_any_order:
        yield from _from_workers(open_player, workers, play, check_stop, likely)
    with closing(open_player(check_stop)) as player:
        for number in count():
            yield play(player, number)


def _from_workers(
    open_player: Callable[..., Player],
    workers: Workers,
    play: Callable[[Player, int], Episode],
    check_stop: Callable[[], None],
    likely: float,
) -> Generator[Episode]:
    """A thread for each worker, which mostly waits for it. It ends only if none has room."""
    is_over, idle = threading.Event(), SimpleQueue[Player]()

    def check() -> None:
        check_stop()
        if is_over.is_set():
            raise Interrupted("Stopped.")

    def play_on_any(number: int) -> Episode:
        player = idle.get()
        try:
            check()
            return play(player, number)
        finally:
            idle.put(player)

    with ExitStack() as stack:
        stack.callback(setattr, workers, "check_stop", workers.check_stop)
        workers.check_stop, players = check, stack.enter_context(ExitStack())
        threads = ThreadPoolExecutor(len(workers.all))
        stack.callback(threads.shutdown, cancel_futures=True)
        stack.callback(is_over.set)
        for opening in [threads.submit(open_player, check, worker=one) for one in workers.all]:
            if not opening.exception():  # a simulator may allow only so many copies
                idle.put(players.enter_context(closing(opening.result())))
        check()
        begun, room = deque[Future[Episode]](), AHEAD * idle.qsize()
        for number in count() if room else ():
            while len(begun) < room and not number < likely <= number + len(begun):
                begun.append(threads.submit(play_on_any, number + len(begun)))
            yield begun.popleft().result()
