"""CSV and TSV files, as spreadsheets and loggers save them. The first lines show the layout, and pandas parses."""

import bz2
import csv
import gzip
import io
import itertools
import lzma
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pandas as pd

from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.readers import cells
from worldprobe.readers.request import USUAL, Request, canonical
from worldprobe.readers.rows import Rows

MOST_BYTES = 2**28
PACKINGS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DELIMITERS = "\t;|,"
_NEARLY_FULL = 0.9
_HEAD_BYTES = 2**20
_HEAD_LINES = 100
_SAMPLED_CELLS = 1000
_NUMBER = re.compile(r"[-+\d.,]+")


def read_delimited(path: Path, request: Request) -> Rows:
    source: Path | bytes = path
    size, unpack = path.stat().st_size, PACKINGS.get(path.suffix.lower())
    if unpack and size <= MOST_BYTES:
        try:
            with unpack(path, "rb") as file:
                size = len(source := file.read(MOST_BYTES + 1))
        except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
            raise InputError(f"{path} is damaged or cut short ({error}). Copy or save it again.") from None
    if size > MOST_BYTES:
        raise InputError(
            f"{path} is over the limit of {MOST_BYTES // 2**20} MB for a text file. Split it, or save it as parquet."
        )
    return text_rows(source, Path(path.stem).stem if unpack else path.stem, str(path), request)


def text_rows(source: Path | bytes, name: str, place: str, request: Request) -> Rows:
    try:
        return _Text(source, place).rows(name, request)
    except UnicodeDecodeError:
        raise InputError(f'{place} is not UTF-8 text. If it is a table, save it again as "CSV UTF-8".') from None


def _header(rows: list[list[str]], request: Request) -> int:
    """The row with the most requested names; failing that, the first that is about as full as the data."""
    wanted = {canonical(name) for role in USUAL for name in request.asked(role)}
    hits = [
        len(wanted & {canonical(cell) for cell in row if not _NUMBER.fullmatch(cell) or cell in wanted}) for row in rows
    ]
    if any(hits):
        return hits.index(max(hits))
    filled = [sum(map(bool, row)) for row in rows]
    usual = np.median([count for count in filled if count] or [0])
    return next((index for index, count in enumerate(filled) if count >= max(2, usual - 1)), 0)


def _alike(lines: list[bytes], mark: bytes) -> int:
    """How many lines the mark divides into as many cells as most. A header does so only for the true delimiter."""
    counts = [line.count(mark) for line in lines if mark in line]
    return max(map(counts.count, set(counts)), default=0)


class _Shape(NamedTuple):
    """A record's line, its cells up to the last that is filled, and all its cells."""

    line: int
    filled: int
    cells: int

    @staticmethod
    def of(line: int, record: list[str]) -> "_Shape":
        return _Shape(line, max((index + 1 for index, cell in enumerate(record) if cell), default=0), len(record))


@dataclass(frozen=True)
class _Text:
    source: Path | bytes
    place: str

    def _open(self) -> BinaryIO:
        return self.source.open("rb") if isinstance(self.source, Path) else io.BytesIO(self.source)

    @cached_property
    def delimiter(self) -> str:
        with self._open() as file:
            head = file.read(_HEAD_BYTES).splitlines()[:_HEAD_LINES]
        lines = [re.sub(rb'"[^"]*"', b"", line) for line in head if line.strip()]
        return max(_DELIMITERS, key=lambda mark: _alike(lines, mark.encode()))

    @cached_property
    def _padded(self) -> bool:
        """Whether cells start with spaces. Skipping those makes parsing a third slower, and numbers do not need it."""
        with self._open() as file:
            return re.search(rb"(^|[\r\n%s]) " % self.delimiter.encode(), file.read(_HEAD_BYTES // 16)) is not None

    def _unended_line(self) -> bytes:
        with self._open() as file:
            file.seek(max(0, file.seek(0, io.SEEK_END) - _HEAD_BYTES))
            return file.read().replace(b"\r", b"\n").rpartition(b"\n")[2]

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """Each record's line and cells. This is slow, so it serves only the first lines and messages."""
        with io.TextIOWrapper(self._open(), "utf-8-sig", newline="") as stream:
            reader = csv.reader(stream, delimiter=self.delimiter, skipinitialspace=True, strict=True)
            try:
                for record in reader:
                    yield reader.line_num, [cell.strip() for cell in record]
            except csv.Error as error:
                raise InputError(
                    f"{self.place}, line {reader.line_num}: {error}. Mend the quotes on or before that line."
                ) from None

    def _shapes(self, skipped: int) -> Iterator[_Shape]:
        return itertools.starmap(_Shape.of, itertools.islice(self.records(), skipped, None))

    def _refuse_ragged(self, frame: Any, kept: Array, skipped: int, width: int) -> None:
        """A cell too many moves the others under the wrong names, and a last line that is short was cut off."""
        if len(long := kept[frame.iloc[:, width:].notna().any(axis=1).to_numpy()[kept]]):
            shape = next(self._shapes(skipped + long[0]))
            raise self._ragged(shape.line, shape.filled, width)
        last = self._unended_line()
        if last.strip() and last.count(self.delimiter.encode()) < width - 1 and kept[-1] == len(frame) - 1:
            shape = next(self._shapes(skipped + kept[-1]))
            raise self._ragged(shape.line, shape.cells, width)

    def _refuse_shifted(self, frame: Any, kept: Array, skipped: int, width: int) -> None:
        """For a last column that is not read, and so would not be missed."""
        filled = frame[width - 1].notna().to_numpy()[kept]
        if frame[width - 1].dtype.kind == "f" and _NEARLY_FULL < filled.mean() < 1:
            lacking = set(kept[~filled & frame[width - 2].notna().to_numpy()[kept]].tolist())
            for record, shape in enumerate(itertools.islice(self._shapes(skipped), max(lacking, default=-1) + 1)):
                if record in lacking and shape.cells < width:
                    raise self._ragged(shape.line, shape.cells, width)

    def _ragged(self, line: int, count: int, width: int) -> InputError:
        return InputError(
            f"{self.place}, line {line} has {count} values under {width} column names. "
            "Mend or remove the line; numbers with decimal commas need semicolons between them."
        )

    def _parsed(self, skipped: int, columns: int, width: int, decimal: str) -> Any:
        """One row for each record after the first `skipped`, blank ones included."""
        source = self.source if isinstance(self.source, Path) else self._open()
        options = {
            "sep": self.delimiter,
            "skipinitialspace": self._padded,
            "skip_blank_lines": False,
            "index_col": False,
        }
        try:
            with warnings.catch_warnings(action="ignore"):
                return pd.read_csv(source, skiprows=skipped, names=range(columns), decimal=decimal, **options)
        except pd.errors.ParserError as error:
            body = list(self._shapes(skipped))
            for shape in body:
                if shape.filled > width:
                    raise self._ragged(shape.line, shape.filled, width) from None
            if (longest := max(shape.cells for shape in body)) > columns:  # only empty cells trail
                return self._parsed(skipped, longest, width, decimal)
            raise InputError(f"{self.place} cannot be read as a table ({error}). Save it again.") from None

    def rows(self, name: str, request: Request) -> Rows:
        head = [record for _, record in itertools.islice(self.records(), _HEAD_LINES)]
        start = _header(head, request)
        if not any(map(any, head[start + 1 :])) or not any(head[start]):
            raise InputError(f"{self.place} has no rows of data. It needs a header line and at least two rows.")
        header = head[start][: _Shape.of(0, head[start]).filled]
        sample = [cell for record in head[start + 1 :] for cell in record][:_SAMPLED_CELLS]
        usual, columns = cells.usual_mark(sample), max(map(len, head[start:]))
        frame = self._parsed(start + 1, columns, len(header), request.decimal or usual or ".")
        kept, seams = _data_rows(frame, header, head[:start])

        self._refuse_ragged(frame, kept, start + 1, len(header))
        roles = replace(request, lenient=True).roles(header, self.place)
        if len(header) > 1 and not any(header[-1] in names for names in roles.values()):
            self._refuse_shifted(frame, kept, start + 1, len(header))

        def where(row: int) -> str:
            return f"{self.place}, line {next(self._shapes(start + 1 + kept[row])).line}"

        def labels(column: str) -> Array:
            values = frame[header.index(column)].to_numpy()
            return np.asarray(values if len(kept) == len(frame) else values[kept])

        @cache
        def numbers(column: str) -> Array:
            values = labels(column)
            if values.dtype.kind in "fiub":
                return values.astype(np.float64, copy=False)
            return cells.numbers(values, column, request.decimal, usual, where)

        return Rows(name, self.place, header, labels, numbers, where, seams)


def _data_rows(frame: Any, header: list[str], titles: list[list[str]]) -> tuple[Array, Array]:
    """The rows that are no blank, comment or repeated heading, and which of them follow a repeated header."""
    blank = np.flatnonzero(frame[0].isna())
    blank = blank[frame.iloc[blank].isna().all(axis=1).to_numpy()]
    repeats, skipped = _matching(frame, header), [blank, *(_matching(frame, title) for title in titles if any(title))]
    if frame[0].dtype.kind == "O":
        skipped.append(np.flatnonzero(frame[0].astype(str).str.startswith("# ", na=False)))
    keep = np.ones(len(frame), bool)
    keep[np.concatenate([repeats, *skipped])] = False
    kept = np.flatnonzero(keep)
    if not len(kept):
        return np.arange(len(frame)), repeats[:0]
    return kept, np.searchsorted(kept, repeats)


def _matching(frame: Any, record: list[str]) -> Array:
    """The rows that repeat a heading, in the first few cells that it fills."""
    rows = np.arange(len(frame))
    for column, cell in [(index, cell) for index, cell in enumerate(record[: frame.shape[1]]) if cell][:3]:
        if frame[column].dtype.kind != "O":
            return rows[:0]
        # Each joined file may bring its own byte order mark.
        rows = rows[(frame[column].iloc[rows].astype(str).str.strip('\ufeff "') == cell).to_numpy(bool, na_value=False)]
    return rows if len(rows) < len(frame) else rows[:0]
