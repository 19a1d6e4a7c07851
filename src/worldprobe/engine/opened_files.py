"""The user's files that a run has read. Saved episodes are of no use once one of them has changed."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from worldprobe.core.errors import is_library

Stamp = list[int] | None
_NOT_DATA = ("/proc/", "/sys/", "/dev/")
_WATCHES: list[dict[str, Stamp]] = []


def _stamp(path: str) -> Stamp:
    try:
        status = Path(path).stat()
    except OSError:  # a file that was missing matters too, once it is there
        return None
    return [status.st_size, status.st_mtime_ns]


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _WATCHES or isinstance(arguments[0], int) or arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return
    path = str(Path(os.fsdecode(arguments[0])).absolute())
    if not (is_library(path) or path.startswith(_NOT_DATA) or path.endswith((".py", ".pyc"))):
        for files in _WATCHES:
            files.setdefault(path, _stamp(path))


@cache
def _listen() -> None:
    sys.addaudithook(_on_event)  # Python cannot remove such a hook, so there is only ever one


@contextmanager
def watched() -> Iterator[None]:
    _listen()
    _WATCHES.append({})
    try:
        yield
    finally:
        _WATCHES.pop()


def so_far(ours: Path) -> dict[str, Stamp]:
    """Each file that has been read, outside the folder `ours`, as it was then."""
    return {
        path: stamp
        for path, stamp in _WATCHES[0].items()
        if not Path(path).is_relative_to(ours) and not Path(path).is_dir()
    }


def any_changed(files: Mapping[str, Stamp]) -> bool:
    return any(_stamp(path) != stamp for path, stamp in files.items())
