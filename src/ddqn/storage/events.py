"""A run's TensorBoard events, in one file that only grows.

An open TensorBoard keeps its place in the file, and would never read on in a shorter or a new
one. So a resume appends TensorBoard's own mark for a restart, which voids the later steps.
"""

import io
import os
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ddqn.files import append


class EventFile:
    def __init__(self, path: Path, step: int) -> None:
        """Go on from `step`."""
        self._path, self._pending = path, b""
        self._logged: set[tuple[str, int]] = set()  # the tables that have a row at `step`
        content = path.read_bytes() if path.exists() else b""
        whole = latest = 0
        for whole, event in _events(content):  # noqa: B007
            if event.session_log.status == SessionLog.START and event.step <= step:
                self._logged.clear()
            if event.summary.value and event.step == step:
                self._logged.add((event.summary.value[0].tag.partition("/")[0], step))
            latest = max(latest, event.step)
        if whole < len(content):  # half a record would hide all that follows
            os.truncate(path, whole)
        if latest > step:  # twice: TensorBoard takes a file's first such mark for the run's start
            self._pending = 2 * _record(step=step + 1, session_log={"status": SessionLog.START})

    def add(self, table: str, step: int, values: Mapping[str, Any]) -> None:
        if (table, step) not in self._logged:
            scalars = [
                Summary.Value(tag=f"{table}/{name}", simple_value=value)
                for name, value in values.items()
                if isinstance(value, int | float)
            ]
            self._pending += _record(step=step, summary=Summary(value=scalars))

    def flush(self, to_disk: bool) -> None:
        with suppress(PermissionError):  # held for a moment: the events wait
            append(self._path, _record(file_version="brain.Event:2"), self._pending, to_disk)
            self._pending = b""


def _record(**fields: Any) -> bytes:
    record = io.BytesIO()
    RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
    return record.getvalue()


def _events(content: bytes) -> Iterator[tuple[int, Event]]:
    """Each whole record's end and event. A record is a length, a CRC, the event and a CRC."""
    start = 0
    with suppress(struct.error, DecodeError):
        while length := struct.unpack_from("<Q", content, start)[0]:
            if (end := start + 12 + length + 4) > len(content):
                return
            yield end, Event.FromString(content[start + 12 : end - 4])
            start = end
