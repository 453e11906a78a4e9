"""Where a report goes. It replaces only what an earlier report on the same folders wrote.

Each page carries a mark: a digest of the folders that it is about, and one of its summary.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from ddqn.errors import UserError
from ddqn.files import remove, write_whole
from ddqn.pages.summary_csv import HEADER_START
from ddqn.storage import layout

# Stored in each PNG, so that a later report can tell its own files from the user's.
FIGURE_MARK = "ddqn report"


class Mark(NamedTuple):
    subject: str
    summary: str | None  # None in a page of format 1


def mark(page: Path, folders: Sequence[Path], summary: bytes) -> str:
    return f"{_subject(page, folders)} {_digest(summary)}"


def page_path(folders: Sequence[Path], out: Path | None) -> Path:
    """`out`, or else the first of report.html, report-2.html... that is not about other runs."""
    if out is None:
        names = _numbered(folders[0] / layout.REPORT)
        is_guest = len(folders) > 1 and (folders[0] / layout.STUDY).exists()
        if is_guest or (folders[0] / layout.SEARCH).exists():
            next(names)  # the study's or the search's own, even before it is written
        return next(
            page
            for page in names
            if not page.exists()
            or ((found := _mark_of(page)) and found.subject == _subject(page, folders))
        )
    if out.is_dir() or out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report needs the name of an HTML file, such as report.html: {out}")
    if out.exists() and out.stat().st_size and not _mark_of(out):
        raise _not_ours(out)
    return out


def summary_path(page: Path) -> Path:
    """summary.csv, unless that is another page's, or the user has written or changed it."""
    earlier, plain = _mark_of(page), page.with_name(layout.SUMMARY)
    others = {
        other.name: found
        for other in page.parent.glob("*.htm*")
        if other.name != page.name and (found := _mark_of(other))
    }
    is_main = page.name == layout.REPORT
    is_guest = not is_main and (layout.REPORT in others or page.with_name(layout.STUDY).exists())

    def is_ours(path: Path) -> bool:
        if not path.exists():
            return True
        content = path.read_bytes()
        if earlier and earlier.summary:
            return earlier.summary == _digest(content)
        claims = {found.summary for found in others.values()}
        is_claimed = _digest(content) in claims or (None in claims and not is_main)
        return content.startswith(HEADER_START) and not (path == plain and is_claimed)

    if not is_guest and is_ours(plain):
        return plain
    return next(filter(is_ours, _numbered(page.with_name(f"{page.stem}_{layout.SUMMARY}"))))


def write_figures(page: Path, pictures: Mapping[str, bytes]) -> list[Path]:
    folder = page.with_name(f"{page.stem}_figures")
    earlier = {path for path in folder.glob("*.png") if FIGURE_MARK.encode() in _start_of(path)}
    paths = [folder / name for name in pictures]
    for path in paths:
        if path.exists() and path not in earlier:
            raise _not_ours(path)
    for path in earlier.difference(paths):
        remove(path)
    for path in paths:
        write_whole(path, pictures[path.name])
    return paths


def _mark_of(page: Path) -> Mark | None:
    start = _start_of(page).decode(errors="replace") if page.is_file() else ""
    if found := re.search(r'<meta name="ddqn-report" content="(\w+) (\w+)">', start):
        return Mark(found[1], found[2])
    return Mark(_subject(page, [page.parent]), None) if "· ddqn report</title>" in start else None


def _subject(page: Path, folders: Sequence[Path]) -> str:
    """The same after all have been moved together."""
    home = page.parent.resolve()
    places = {
        Path(os.path.relpath(place, home) if place.drive == home.drive else place).as_posix()
        for place in map(Path.resolve, folders)
    }
    return _digest(os.fsencode("\n".join(sorted(places))))


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in count(2))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(2048)


def _not_ours(path: Path) -> UserError:
    return UserError(f"{path} is not from a report. Move it, or choose another --out.")
