"""Writing a run's CSV logs and TensorBoard events."""

import codecs
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ddqn import files
from ddqn.errors import UserError
from ddqn.storage import layout
from ddqn.storage.events import EventFile
from ddqn.storage.tables import (
    COLUMNS,
    Sheet,
    csv_bytes,
    info_column,
    merged,
    read_sheet,
    read_untouched,
)

MOST_INFO_COLUMNS = 32


class Logs:
    def __init__(self, folder: Path, sizes: Mapping[str, int], *, step: int) -> None:
        """Go on from the checkpoint at `step`, for which `flush` gave `sizes`.

        Rows of later steps are dropped: they will come again.
        """
        self._logs = {name: _Log(folder / name, step) for name in COLUMNS}
        self._events = EventFile(folder / layout.events(0), step)
        self.missing_rows = [n for n, log in self._logs.items() if log.lines < sizes.get(n, 0)]

    def episode(self, values: Mapping[str, Any]) -> None:
        """Its own four columns, and the numbers in its last `info` while there is room."""
        log, row = self._logs[layout.EPISODES], {}
        for key, value in values.items():
            name = key if key in log.columns else info_column(key)
            if name in log.header or len(log.header) < len(log.columns) + MOST_INFO_COLUMNS:
                log.include(name)
                row[name] = value
        log.add(row)

    def row(self, table: str, values: Mapping[str, Any]) -> None:
        """Add to `progress` or `evaluations`, and to TensorBoard. None leaves a cell empty."""
        log = self._logs[f"{table}.csv"]
        for name in values:
            log.include(name)
        if values["step"] not in log.steps_kept:  # a crash can part a row from its checkpoint
            log.add(values)
        self._events.add(table, values["step"], {n: v for n, v in values.items() if n != "step"})

    def flush(self, to_disk: bool = False) -> dict[str, int]:
        """Write whole rows, so that the files can be read at any time. Returns their lines."""
        for log in self._logs.values():
            log.flush(to_disk)
        self._events.flush(to_disk)
        return {name: log.lines for name, log in self._logs.items()}


class _Log:
    """One CSV file, which its user may save again or, on Windows, lock by looking at it.

    Rows are appended only to a file that is as this class left it. Any other is first read, and
    put in order with the user's columns after its own. Until that can be done, rows go to a file
    beside.
    """

    def __init__(self, path: Path, step: int) -> None:
        self.columns, self._path = COLUMNS[path.name].split(","), path
        self._beside = path.with_name(layout.pending(path.name))
        self._waiting: list[dict[str, str]] = []
        self._stamp: tuple[int, int] | None = None
        self._cut_at: int | None = step  # until the file has been cut

        if (table := read_untouched(path)) is not None and table["step"][-1] <= step:
            steps, self._stamp, self._cut_at = table["step"], _stamp(path), None
            self.header = [*table]
        else:
            beside = _until(step, read_sheet(self._beside, self.columns))
            sheet = merged(_until(step, read_sheet(path)), beside, self.columns)
            steps, self.header = sheet.numbers("step"), [*sheet.header]
            if self._beside.exists():
                self._rewrite_beside(beside)
        self._beside_header = [*self.header]
        self.lines = 1 + len(steps)
        self.steps_kept = steps

    def include(self, name: str) -> None:
        """A new column comes last, and is empty in the rows so far."""
        if name not in self.header:
            self.header.append(name)
            self._stamp = None

    def add(self, values: Mapping[str, Any]) -> None:
        self._waiting.append({name: _cell(value) for name, value in values.items()})
        self.lines += 1

    def flush(self, to_disk: bool) -> None:
        try:
            if not self._path.exists() or self._stamp != _stamp(self._path):
                self._put_in_order()
            self._append(self._path, to_disk)
            self._stamp = _stamp(self._path)
        except PermissionError, UserError:
            self._stamp = None
            if self._beside.exists() and self._beside_header != self.header:
                self._rewrite_beside(read_sheet(self._beside, self.columns))
            self._beside_header = [*self.header]
            self._append(self._beside, to_disk)
        self._waiting = []

    def _append(self, path: Path, to_disk: bool) -> None:
        rows = [[row.get(name, "") for name in self.header] for row in self._waiting]
        files.append(path, csv_bytes([self.header]), csv_bytes(rows), to_disk)

    def _rewrite_beside(self, sheet: Sheet) -> None:
        rows = [row[: len(self.header)] for row in sheet.with_columns(self.header).rows]
        files.write_whole(self._beside, csv_bytes([self.header, *rows]))

    def _put_in_order(self) -> None:
        files.append(self._path, b"", b"")  # raises at once if it is locked
        before, sheet = self._path.read_bytes(), read_sheet(self._path)
        if self._cut_at is not None:
            sheet = _until(self._cut_at, sheet)
        sheet = merged(sheet, read_sheet(self._beside, self.columns), self.columns)
        sheet = sheet.extended(dict.fromkeys(name for row in self._waiting for name in row))
        content = csv_bytes([*sheet.titles, sheet.header, *sheet.rows])
        if before.startswith(codecs.BOM_UTF8) and not content.isascii():
            content = codecs.BOM_UTF8 + content  # or Excel garbles the user's notes
        if content != before:
            files.write_whole(self._path, content)
        self._cut_at, self.header = None, [*sheet.header]
        with suppress(PermissionError):  # its rows would only replace themselves
            files.remove(self._beside)


def _until(step: int, sheet: Sheet) -> Sheet:
    is_later = sheet.numbers("step") > step
    sheet.rows = [row for row, later in zip(sheet.rows, is_later, strict=True) if not later]
    return sheet


def _cell(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else "" if value is None else str(value)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
