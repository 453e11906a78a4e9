"""Writing a file so that a kill, a power cut or a full disk leaves the old one whole."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

FORMAT_VERSION = 2  # of models, checkpoints and run folders
PARTIAL = ".partial"
# On Windows, a virus scanner or an indexer holds a new file for a moment. Seconds between tries:
PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 1, 2, 5)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` only once it is complete and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL)
    try:
        yield partial
        _patiently(lambda: _sync(partial, os.O_RDWR))
        _patiently(lambda: partial.replace(path))
        with suppress(OSError):  # Windows and many network drives cannot sync a folder
            _sync(path.parent, os.O_RDONLY)
    finally:
        remove(partial)


def write_whole(path: Path, content: bytes | str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def append(path: Path, heading: bytes, content: bytes, to_disk: bool = False) -> None:
    """`heading` begins a file that is new, or was deleted meanwhile."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(content if file.tell() else heading + content)
        file.flush()
        if to_disk:
            sync(file.fileno())


def remove(path: Path) -> None:
    _patiently(lambda: path.unlink(missing_ok=True))


def sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # the drive has none
            raise
    if sys.platform == "darwin":  # whose fsync leaves the data in the drive's cache
        import fcntl

        with suppress(OSError):  # network drives cannot
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def _patiently(action: Callable[[], object]) -> None:
    for pause in PAUSES:
        with suppress(PermissionError):
            action()
            return
        time.sleep(pause)
    action()
