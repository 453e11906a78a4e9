"""A run's CSV files and TensorBoard events. All only grow, so a checkpoint is their sizes.

A CSV file's size is counted in lines, which stays true if an editor saves it again.
"""

import io
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ddqn.files import sync, write_whole

COLUMNS = {
    "episodes.csv": "step,episode,score,length",
    "progress.csv": "step,updates,target_copies,epsilon,loss,recent_score,steps_per_second,seconds",
    "evaluations.csv": "step,episodes,score_mean,score_std,capped,value_estimate,value_realised,"
    "value_bias,value_bias_low,value_bias_high,human_normalised",
}
EVENTS = "tensorboard/events.out.tfevents.0.ddqn"


class Logs:
    def __init__(self, folder: Path, sizes: Mapping[str, int], *, step: int = 0) -> None:
        """Drop whatever was logged after the checkpoint that gave `sizes`: it will come again."""
        self._folder = folder
        self._pending = {name: io.BytesIO() for name in (*COLUMNS, EVENTS)}
        self._sizes = {name: _cut(folder, name, sizes.get(name, 0)) for name in self._pending}
        self.missing_rows = [name for name in COLUMNS if self._sizes[name] < sizes.get(name, 0)]

    def episode(self, step: int, number: int, score: float, length: int) -> None:
        self._pending["episodes.csv"].write(f"{step},{number},{score:.10g},{length}\n".encode())

    def row(self, table: str, values: Mapping[str, Any]) -> None:
        """Add to `progress` or `evaluations`, and to TensorBoard. None leaves a cell empty."""
        cells = {name: values[name] for name in COLUMNS[f"{table}.csv"].split(",")}
        line = ",".join(
            f"{value:.10g}" if isinstance(value, float) else "" if value is None else str(value)
            for value in cells.values()
        )
        self._pending[f"{table}.csv"].write(f"{line}\n".encode())
        step = cells.pop("step")
        scalars = [
            Summary.Value(tag=f"{table}/{name}", simple_value=value)
            for name, value in cells.items()
            if value is not None
        ]
        self._pending[EVENTS].write(_event(step=step, summary=Summary(value=scalars)))

    def flush(self, to_disk: bool = False) -> dict[str, int]:
        """Write whole rows, so that the files can be read at any time. Returns their sizes."""
        (self._folder / EVENTS).parent.mkdir(exist_ok=True)
        for name, pending in self._pending.items():
            try:
                opened = (self._folder / name).open("ab")
            except PermissionError:  # on Windows, a spreadsheet locks the file that it shows
                if to_disk:
                    raise
                continue
            content, self._pending[name] = pending.getvalue(), io.BytesIO()
            with opened as file:
                if file.tell() == 0:  # new, or deleted while the run went on
                    content, self._sizes[name] = _heading(name) + content, 0
                file.write(content)
                file.flush()
                if to_disk:
                    sync(file.fileno())
            self._sizes[name] += len(content) if name == EVENTS else content.count(b"\n")
        return dict(self._sizes)


def _cut(folder: Path, name: str, size: int) -> int:
    """Shorten a log to `size`. Returns the size it has, which is less if it had lost some."""
    path = folder / name
    content = path.read_bytes() if path.exists() else b""
    if name == EVENTS:
        kept = content[:size] if len(content) >= size else b""  # half a record hides the rest
    else:
        kept = b"".join(line + b"\n" for line in content.splitlines()[:size])
    if kept != content:
        write_whole(path, kept)
    return len(kept) if name == EVENTS else kept.count(b"\n")


def _heading(name: str) -> bytes:
    return _event(file_version="brain.Event:2") if name == EVENTS else f"{COLUMNS[name]}\n".encode()


def _event(**fields: Any) -> bytes:
    record = io.BytesIO()
    RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
    return record.getvalue()
