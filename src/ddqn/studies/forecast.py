"""What a study would cost: time and disk from a short trial, and memory from its arrays' sizes."""

import tempfile
import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ddqn.display import ProgressReporter, Silence, Status
from ddqn.engines import machine
from ddqn.errors import Interrupted, UserError
from ddqn.launch.jobs import Job, run_job
from ddqn.settings import Tag, tagged
from ddqn.storage import layout
from ddqn.storage.checkpoint import Checkpoint
from ddqn.studies.design import Group

TRIAL_SECONDS = 1.5
# Late training with no chores, on a replay that is quick to save.
TRIAL: dict[str, int | None] = {
    "steps": 10**9,
    "warmup_steps": 0,
    "epsilon_steps": 0,
    "epsilon_delay": 0,
}
TRIAL |= dict.fromkeys(("eval_episodes", "save_every", "plot_every", "record_every"), 0)
TRIAL |= {"checkpoint_period": 10**9, "stop_at_score": None}
TRIAL_CAPACITY = 50_000
MODELS_KEPT = 3  # the best, the last, and the one saved at the end


class Trial(NamedTuple):
    steps_per_second: float
    bytes_a_step: float  # of compressed replay
    state_bytes: int


class Row(NamedTuple):
    """A variant on an env. The time and the bytes are for one run."""

    env: str
    variant: str
    runs: int
    steps: int
    seconds: float
    memory: int
    disk: int


@dataclass(frozen=True)
class Forecast:
    rows: list[Row]
    finished: int
    workers: int

    @property
    def seconds(self) -> float:
        """Until the last worker is done."""
        work = sum(row.runs * row.seconds for row in self.rows)
        return max([work / self.workers, *(row.seconds for row in self.rows)])

    def __repr__(self) -> str:
        if not self.rows:
            return f"All {self.finished:,} runs are finished."
        table = [("env", "variant", "runs", "steps", "time", "memory", "disk")]
        for env, variant, runs, steps, seconds, memory, disk in self.rows:
            costs = _duration(seconds), _size(memory), _size(disk)
            table.append((env, variant, f"{runs:,}", f"{steps:,}", *costs))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join(map("{:{}{}}".format, row, "<<>>>>>", widths, strict=False)) for row in table
        ]
        work = sum(row.runs * row.seconds for row in self.rows)
        return "\n".join(
            [
                *lines,
                f"{sum(row.runs for row in self.rows):,} runs to do and {self.finished:,} "
                f"finished: {_duration(work)} of work, or {_duration(self.seconds)} with "
                f"{self.workers} at a time.",
                f"Memory: {_size(self.workers * max(row.memory for row in self.rows))}. "
                f"Disk: {_size(sum(row.runs * row.disk for row in self.rows))}.",
                f"The table is for one whole run. Time and disk are scaled up from "
                f"{TRIAL_SECONDS} s of training on this machine; one Atari game stands for all. "
                "Evaluations, start-up and the models of save_every come on top. Memory is "
                "replay and weights, and an allowance for the process.",
            ]
        )


def forecast(
    jobs: Mapping[Job, Group], finished: Collection[Job], workers: int, reporter: ProgressReporter
) -> Forecast:
    groups = {id(group): group for group in jobs.values()}
    missing = Counter(id(group) for job, group in jobs.items() if job not in finished)
    rows, trials = [], dict[tuple[str, str], Trial]()
    for group, runs in ((group, missing[key]) for key, group in groups.items() if key in missing):
        source, settings, label = group.source, group.settings, group.variant.label
        key = (
            "" if source.game else source.name,
            settings.model_dump_json(include=set(tagged(Tag.SPEED))),
        )
        if key not in trials:
            trials[key] = _try(group, reporter)
        rate, bytes_a_step, state_bytes = trials[key]
        replay = bytes_a_step * min(settings.steps, group.replay_capacity)
        disk = int(replay) + state_bytes + MODELS_KEPT * 4 * group.weights
        steps = settings.steps
        rows.append(Row(source.name, label, runs, steps, steps / rate, group.needs.memory, disk))
    return Forecast(rows, len(finished), min(workers, missing.total()))


class _Stopwatch(Silence):
    def __init__(self) -> None:
        self._marks: list[tuple[float, int]] = []
        self.steps_per_second = 0.0

    def show(self, status: Status) -> None:
        self._marks.append((time.monotonic(), status.step))
        if len(self._marks) > 2:  # the second is the start: before it, kernels may still load
            (then, first), (now, last) = self._marks[1], self._marks[-1]
            if now - then >= TRIAL_SECONDS:
                self.steps_per_second = (last - first) / (now - then)
                raise Interrupted("Timed.")


def _try(group: Group, reporter: ProgressReporter) -> Trial:
    settings, stopwatch = group.settings, _Stopwatch()
    device = settings.device if machine.has_device(settings.device) else "cpu"
    capacity = min(group.replay_capacity, TRIAL_CAPACITY)
    settings = settings.changed({**TRIAL, "device": device, "replay_capacity": capacity})
    name = f"{group.source.name}, {group.variant.label}"
    reporter.say(f"Timing {name} with device {device}")
    with tempfile.TemporaryDirectory() as scratch:
        job = group.job(name, Path(scratch), settings).with_threads(1)
        outcome = run_job(job, stopwatch)
        if outcome.kind == "failed":
            raise UserError(f"The trial of {name} failed: {outcome.message}")
        if not stopwatch.steps_per_second:  # it was the user who stopped it
            raise Interrupted("Stopped.")
        state, blocks = job.folder / layout.STATE, Checkpoint.read(job.folder).progress.blocks
        packed = sum(state.with_name(block.name).stat().st_size for block in blocks)
        entries = blocks[-1].stop - blocks[0].start
        return Trial(stopwatch.steps_per_second, packed / entries, state.stat().st_size)


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.1f} s"


def _size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
