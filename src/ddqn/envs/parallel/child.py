"""What runs in the other processes: a supervisor, and the workers that it starts.

The supervisor runs none of the user's code, so it is always free to end the workers once the run is
gone, even one that is stuck in C. It imports neither PyTorch nor Numba.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from contextlib import suppress
from dataclasses import replace
from multiprocessing import connection
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

from ddqn.envs.gym import GymEnvs
from ddqn.envs.names import resolve
from ddqn.errors import UserError
from ddqn.processes import pipe_of

POLL_SECONDS = 0.1
SECONDS_TO_CLOSE = 1  # once the run is gone
# A worker's messages are (kind, content). ENDED comes from the supervisor, with the exit code.
ANSWER, FAILED, PLAYED, ENDED = range(4)


def supervise(*handles: int) -> None:
    # The run writes to standard input when it is done, and that closes if it is killed.
    parent, listener = os.getppid(), threading.Thread(target=os.read, args=(0, 1), daemon=True)
    pipes = [pipe_of(handle) for handle in handles]
    # Where it is safe to fork, the workers need not import anything again.
    forks = sys.platform == "linux"
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    workers = [context.Process(target=_serve, args=(pipe, pipes * forks)) for pipe in pipes]
    try:
        for worker in workers:
            worker.start()
        listener.start()
        while listener.is_alive() and os.getppid() == parent:
            listener.join(POLL_SECONDS)
            for worker, pipe in zip(workers, pipes, strict=True):
                if not (pipe.closed or worker.is_alive()):
                    with suppress(OSError), pipe:
                        pipe.send((ENDED, worker.exitcode))
    finally:
        _end(multiprocessing.active_children())


def _end(workers: list[Any]) -> None:
    """With whatever their envs have started."""
    family, deadline = psutil.Process().children(True), time.monotonic() + SECONDS_TO_CLOSE
    for worker in workers:
        worker.join(max(deadline - time.monotonic(), 0))
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    for worker in workers:
        worker.join()
    if sys.platform != "win32":  # the orphans of a worker that died
        os.killpg(os.getpid(), signal.SIGKILL)


def _serve(pipe: connection.Connection, inherited: list[connection.Connection]) -> None:
    for other in inherited:
        if other is not pipe:
            other.close()
    host = Host(pipe)
    with suppress(EOFError, OSError):  # the run has ended
        while True:
            method, key, arguments = pickle.loads(pipe.recv_bytes())
            try:
                message: tuple = ANSWER, (getattr(host, method)(key, *arguments), host.view(key))
            except UserError as error:
                message = FAILED, error
            except Exception as error:
                message = FAILED, UserError(f"{type(error).__name__}: {error}.")
            pipe.send_bytes(pickle.dumps(message))
    for key in list(host.batches):
        host.close(key)


class Host:
    """A worker's envs, by a key for each batch: training's stay while evaluations' come and go."""

    def __init__(self, pipe: connection.Connection) -> None:
        self._pipe, self.batches = pipe, dict[int, GymEnvs]()

    def load(self, _: int, pickled: bytes) -> None:
        with warnings.catch_warnings(action="ignore"):  # the run's own process has shown them
            source, spec = pickle.loads(pickled)
            if spec:
                gym.registry[spec.id] = spec
            if ":" in source.name:
                resolve(source.name)
        self._source = replace(source, has_copies=True)

    def open(self, key: int, settings: Any, seeds: list[int], play_on: bool, saved: Any) -> tuple:
        with warnings.catch_warnings(action="ignore"):
            envs = self.batches[key] = GymEnvs(self._source, settings, seeds, play_on, False, saved)
        return envs.spaces, envs.action_names, envs.has_time_limit, envs.steps_a_second

    def step(self, key: int, actions: list[int]) -> tuple:
        return _plain(self.batches[key].step(np.array(actions))[1:])

    def restart(self, key: int, env: int, seed: int | None) -> None:
        self.batches[key].restart(env, seed)

    def replay(self, key: int, history: list[dict[str, Any]]) -> list[int]:
        return self.batches[key].load_state_dict(history, lambda n: self._pipe.send((PLAYED, n)))

    def close(self, key: int) -> None:
        if envs := self.batches.pop(key, None):
            envs.close()

    def view(self, key: int) -> tuple | None:
        """Where the envs are. It goes with every answer."""
        if (envs := self.batches.get(key)) is None:
            return None
        return _plain((envs.observations, envs.action_mask, envs.overtime, envs.marks()))


def _plain(values: tuple) -> tuple:
    """Bytes are pickled ten times as fast as small arrays."""
    return tuple([x.tobytes() if type(x) is np.ndarray else x for x in values])
