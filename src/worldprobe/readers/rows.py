"""Logs with one row per time step, whatever file or frame they are in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.core.nests import Nest
from worldprobe.readers import cells


@dataclass(frozen=True)
class Rows:
    """Named columns of one length, read on demand.

    Attributes:
        labels, numbers: A column as it is stored, and as numbers.
        where: Says where a row came from.
        seams: The rows with which another file begins, where files were joined.
    """

    name: str
    place: str
    columns: Sequence[str]
    labels: Callable[[str], Array]
    numbers: Callable[[str], Array]
    where: Callable[[int], str]
    seams: Sequence[int] | Array = ()


def frame_rows(frame: pd.DataFrame, name: str, place: str) -> Rows:
    if frame.empty:
        raise InputError(f"{place} has no rows.")
    unlisted = [name for name in frame.index.names if name and name not in frame.columns]
    if not unlisted and frame.index.nlevels == 1 and frame.index.dtype.kind in "ifMm":
        # Row numbers start again where frames were concatenated, and an index of stamps is the time.
        label = "" if frame.index.dtype.kind == "i" else "stamp"
        frame = frame.rename_axis(label).reset_index(drop=label in frame.columns)
    frame = frame.reset_index(unlisted or None, drop=not unlisted).rename(columns=str)

    def where(row: int) -> str:
        return f"{place}, row {row}"

    def numbers(column: str) -> Array:
        values = frame[column]
        try:
            if values.dtype.kind in "fiub":
                return np.asarray(values.to_numpy(np.float64, na_value=np.nan))
            return np.array(values.replace({pd.NA: np.nan}).tolist(), np.float64)
        except (TypeError, ValueError, AttributeError) as error:
            if values.ndim == 1 and all(isinstance(cell, str) for cell in values.dropna()):
                return cells.numbers(values.to_numpy(object, na_value=np.nan), column, None, None, where)
            raise InputError(f"{place}: column {column!r} does not hold numbers ({error}). Convert it.") from None

    def labels(column: str) -> Array:
        return np.asarray(frame[column].values)

    return Rows(name, place, list(frame.columns), labels, numbers, where)


def joined(parts: dict[str, Array]) -> tuple[Nest, tuple[str, ...]]:
    """Columns side by side, with a name per channel. With an image among them they stay a dict."""
    if all(part.ndim <= 2 for part in parts.values()):
        names = tuple(channel for name, part in parts.items() for channel in nests.channel_names({name: part}, name))
        # Each column stays in one piece, which is several times faster to build and to scan.
        return np.vstack([part.T for part in parts.values()]).T, names
    return next(iter(parts.values())) if len(parts) == 1 else parts, ()
