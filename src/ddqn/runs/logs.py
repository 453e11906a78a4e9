"""A run's CSV files and TensorBoard events. All only grow, so a checkpoint is their sizes."""

import io
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ddqn.errors import UserError

COLUMNS = {
    "episodes.csv": "step,episode,score,length",
    "progress.csv": "step,updates,target_copies,epsilon,loss,recent_score,steps_per_second,seconds",
    "evaluations.csv": "step,episodes,score_mean,score_std,capped,value_estimate,value_realised,"
    "value_bias,value_bias_low,value_bias_high,human_normalised",
}
EVENTS = "tensorboard/events.out.tfevents.0.ddqn"


class Logs:
    def __init__(self, folder: Path, sizes: Mapping[str, int]) -> None:
        """Drop whatever was logged after the checkpoint that gave `sizes`: it will come again."""
        self._folder = folder
        self._pending = {name: io.BytesIO() for name in (*COLUMNS, EVENTS)}
        (folder / EVENTS).parent.mkdir(exist_ok=True)
        for name in self._pending:
            size = sizes.get(name, 0)
            with (folder / name).open("ab") as file:
                if name == EVENTS and file.tell() < size:
                    size = 0  # people clear TensorBoard's folder, and the CSVs hold it all
                elif file.tell() < size:
                    raise UserError(f"{folder / name} has lost rows since the checkpoint.")
                file.truncate(size)
            if size == 0 and name == EVENTS:
                self._event(file_version="brain.Event:2")
            elif size == 0:
                self._pending[name].write(f"{COLUMNS[name]}\n".encode())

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
        self._event(step=step, summary=Summary(value=scalars))

    def flush(self, to_disk: bool = False) -> dict[str, int]:
        """Write whole rows, so that the files can be read at any time. Returns their sizes."""
        sizes = {}
        for name, pending in self._pending.items():
            with (self._folder / name).open("ab") as file:
                self._pending[name] = io.BytesIO()
                file.write(pending.getvalue())
                file.flush()
                if to_disk:
                    os.fsync(file.fileno())
                sizes[name] = file.tell()
        return sizes

    def _event(self, **fields: Any) -> None:
        event = Event(wall_time=time.time(), **fields)
        RecordWriter(self._pending[EVENTS]).write(event.SerializeToString())
