"""The arrays of an npz file, by their headers. Nothing is read until it is used, and nothing is unpickled."""

import contextlib
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.core.lazy import Lazy, require_room


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, tokenize.TokenError) as error:
        raise InputError(
            f"{path} is damaged, cut short, or not an npz file ({error}). Copy or save it again."
        ) from None


@lru_cache(maxsize=2)
def _whole(path: Path, member: str, modified: int) -> Array:
    with _opened(path) as archive, archive.open(member) as file:
        return npy.read_array(file, allow_pickle=False)


def _rows(path: Path, member: str, size: int, pickled: bool, start: int, stop: int) -> Array:
    if pickled:
        raise InputError(f"{path}: {member} holds pickled objects, which are never loaded. Save it as a numeric array.")
    require_room(size, f"Reading {member} in {path}", "Save it as several files, such as one per episode.")
    whole = _whole(path, member, path.stat().st_mtime_ns)
    return np.array(whole[start:stop] if whole.ndim else whole)


def npz_arrays(path: Path) -> dict[str, Lazy]:
    found = {}
    with _opened(path) as archive:
        for member in (name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(member) as file:
                reader = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
                shape, _, dtype = reader(file)
            read = partial(
                _rows, path.resolve(), member, int(np.prod(shape, dtype=float)) * dtype.itemsize, dtype.hasobject
            )
            found[member.removesuffix(".npy")] = Lazy(read, shape, dtype, f"{member} in {path}")
    return found
