"""Choosing a table's observation columns when none is named, as `inspect` does."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from worldprobe.core.errors import InputError
from worldprobe.readers import bookkeeping, cells
from worldprobe.readers.bookkeeping import Strands
from worldprobe.readers.rows import Rows

_SAMPLED_CELLS = 200
_MAX_LEVELS = 2
"""A discount or mask column has at most this many distinct values."""


def _is_numeric(rows: Rows, name: str) -> bool:
    """Return whether most filled cells hold a number. Any other cell is then an error when the column is read."""
    stored = rows.labels(name)
    if stored.dtype.kind not in "OUST":
        return stored.dtype.kind not in "mM"
    filled = stored[~pd.isna(stored).reshape(len(stored), -1).all(1)]
    sample = filled[:: 1 + len(filled) // _SAMPLED_CELLS]
    is_number = [
        cells.is_number(cell) if isinstance(cell, str) else np.asarray(cell).dtype.kind in "fiub" for cell in sample
    ]
    return 2 * sum(is_number) >= len(is_number)


def _is_measurement(rows: Rows, strands: Strands, name: str) -> bool:
    """Return whether a column with a name such as `t`, `step` or `mask` holds a signal and no label or counter."""
    for _, values in bookkeeping.numeric(rows, [name]):
        is_continuous = (values % 1 > 0).any() and len(np.unique(values)) > _MAX_LEVELS
        return bool(is_continuous and not bookkeeping.rises(strands, values))
    return False


def select_observation_columns(rows: Rows, strands: Strands, unused: Sequence[str]) -> list[str]:
    """Return the numeric columns among `unused`, except labels, counters and masks."""
    if repeated := [name for name in rows.columns if name and rows.columns.count(name) > 1]:
        raise InputError(
            f"{rows.place} has {rows.columns.count(repeated[0])} columns named {repeated[0]!r}. Rename all but one, "
            "or name the other observation columns with observation=."
        )
    names = [
        name
        for name in unused
        if (_is_measurement(rows, strands, name) if bookkeeping.is_bookkeeping(name) else _is_numeric(rows, name))
    ]
    if not names:
        raise InputError(f"{rows.place} has no column of numbers. Name the observations with observation=.")
    return names
