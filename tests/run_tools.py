"""Tiny runs, ways to break them off, and all that two equal runs must have in common."""

import csv
import signal
import zlib
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import ddqn
from ddqn.agent.replay import Replay
from ddqn.storage import archive
from ddqn.storage.checkpoint import Checkpoint, unpack_block
from ddqn.training import loop

TINY = {
    "preset": "control",
    "device": "cpu",
    "threads": 1,
    "steps": 600,
    "num_envs": 1,
    "hidden": (8,),
    "batch_size": 8,
    "learning_rate": 1e-3,
    "n_step": 1,
    "update_period": 4,
    "update_count": 1,
    "target_period": 50,
    "warmup_steps": 40,
    "replay_capacity": 256,
    "epsilon_start": 1.0,
    "epsilon_end": 0.1,
    "epsilon_steps": 400,
    "cut_returns": False,
    "epsilon_repeat": 1,
    "learning_rate_decay": 0,
    "normalize_observations": False,
    "normalize_values": False,
    "dueling": False,
    "log_period": 100,
    "checkpoint_period": 10_000,
    "eval_period": 200,
    "eval_episodes": 0,
    "save_every": 0,
    "plot_every": 0,
    "record_every": 0,
}
TINY_ATARI = TINY | {"channels": (8, 8, 8), "num_envs": 2, "update_period": 16, "threads": 2}
CLOCK_COLUMNS = ("seconds", "steps_per_second")


class Crash(BaseException):
    """Ends a run with no chance to save."""


class Heard:
    def __init__(self):
        self.text = ""

    def say(self, message):
        self.text += message + "\n"

    def show(self, status): ...

    def close(self): ...


def with_dropout():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))


def train(out, env="CartPole-v1", base=TINY, **changes):
    return ddqn.train(env, out=out, **{"progress": False, **base, **changes})


def resume(run, **options):
    return ddqn.resume(run, **{"progress": False, **options})


def as_flags(settings):
    flags = []
    for name, value in settings.items():
        flags += [f"--{name}", *map(str, value if isinstance(value, tuple) else [value])]
    return flags


@contextmanager
def at_step(step, action):
    """Call `action` once, when the loop reaches `step`."""
    one_round, waiting = loop.Loop.round, [action]

    def watched(self):
        ended = one_round(self)
        if self.step >= step and waiting:
            waiting.pop()()
        return ended

    with mock.patch.object(loop.Loop, "round", watched):
        yield


@contextmanager
def stopped_at(step, number=signal.SIGINT):
    with (
        at_step(step, lambda: signal.raise_signal(number)),
        pytest.raises(ddqn.Interrupted) as stop,
    ):
        yield stop


@contextmanager
def crashed_at(step):
    with at_step(step, mock.Mock(side_effect=Crash)), pytest.raises(Crash):
        yield


def rows(run, table):
    with Path(run, f"{table}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def column(run, table, name="step"):
    return [float(row[name]) for row in rows(run, table)]


def events(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    loader = EventAccumulator(str(Path(run, "tensorboard"))).Reload()
    return {
        tag: [(event.step, event.value) for event in loader.Scalars(tag)]
        for tag in loader.Tags()["scalars"]
    }


def learned(run):
    """Weights, target, optimizer, replay, envs and episodes, as the folder holds them."""
    saved = Checkpoint.read(Path(run))
    like = Replay(saved.blueprint.spaces, saved.blueprint.settings)
    blocks = [
        unpack_block(saved.path.with_name(b.name).read_bytes(), b.stop - b.start, like)
        for b in saved.progress.blocks
    ]
    replay = {
        name: np.concatenate([block[i] for block in blocks])[-like.capacity :]
        for i, name in enumerate(("frames", "links", "rewards", "masks", "deviated"))
    }
    return {
        **_digests(replay),
        "state": tree_map_only((np.ndarray, torch.Tensor), _digest, saved.state),
        "episodes": rows(run, "episodes"),
    }


def outcome(run):
    """All that a run leaves, except what depends on the clock."""
    folder = Path(run)
    files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    return {
        **learned(run),
        "files": {name for name in files if not name.endswith((".zst", ".lock"))},
        "progress": [_timeless(row) for row in rows(run, "progress")],
        "evaluations": rows(run, "evaluations"),
        "events": _timeless(events(run)),
        **{path.name: _digests(archive.read(path, "model")[1]) for path in folder.glob("models/*")},
    }


def _timeless(values):
    return {name: value for name, value in values.items() if not name.endswith(CLOCK_COLUMNS)}


def _digests(arrays):
    return {name: _digest(array) for name, array in arrays.items()}


def _digest(array):
    return zlib.crc32(np.asarray(array).tobytes())
