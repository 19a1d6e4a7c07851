"""Numbers from the text that pandas could not parse: words, decimal commas and thousands marks."""

import re
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError

_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none")
_WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0"} | dict.fromkeys(_MISSING, "nan")
_OTHER = {".": ",", ",": "."}
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
"""1,500 or 1.500: the mark may be of decimals or of thousands."""
_SPACED = re.compile(r"(?<=\d)[ \xa0\u202f](?=\d{3}\b)")
_QUANTITY = re.compile(r"[^\w\s]{0,2}(inf(inity)?|\d[\d.,'\u2019]*(e[-+]?\d+)?)(\s?[^\w\s]\w?|\s[^\d\s]{1,6}\d?)?")
"""A number with any separators, signs, brackets or unit: -1'000.5, (0.3), 0.3-, 12%, 1.5 m/s."""
_NUMBER = {
    point: re.compile(rf"[-+]?([1-9]\d{{0,2}}(\{group}\d{{3}})+(\{point}\d*)?|\d*\{point}\d*)(e[-+]?\d+)?")
    for point, group in _OTHER.items()
}


def decimal_mark(cell: str) -> str | None:
    """The decimal mark that a cell can only have been written with."""
    if _EITHER.fullmatch(cell):
        return None
    return next((point for point, number in _NUMBER.items() if number.fullmatch(cell.lower())), None)


def usual_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark that most cells with any mark must have been written with."""
    marks = [decimal_mark(cell) for cell in cells if decimal_mark(cell) or _EITHER.fullmatch(cell)]
    return next((point for point in _OTHER if marks.count(point) > len(marks) / 2), None)


def _doubtful_mark(cells: list[str], doubtful: str) -> str | None:
    """How to read a cell such as 1,500, by the other cells of its column."""
    own = "," if "," in doubtful else "."
    shown = set(map(decimal_mark, cells)) - {None}
    if shown == {own} or (not shown and own == "."):
        return own
    # One stray "2,5" must not turn every 1.524 into 1524.
    return _OTHER[own] if shown == {_OTHER[own]} and usual_mark(cells) == _OTHER[own] else None


def _normalise_cell(cell: str) -> str:
    return _SPACED.sub("", cell.strip().replace("\N{MINUS SIGN}", "-"))


def is_number(cell: str) -> bool:
    """Return whether `cell` is a word that `numbers` reads, or a number with any separators and an optional unit."""
    cell = _normalise_cell(cell).lower()
    return cell in _WORDS or bool(_QUANTITY.fullmatch(cell))


def numbers(column: Array, name: str, decimal: str | None, usual: str | None, where: Callable[[int], str]) -> Array:
    """`decimal` is the mark that the user named, and `usual` the one that most of the file has."""
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    cells = [_normalise_cell(cell) for cell in distinct if isinstance(cell, str)]
    values, texts, settled = np.empty(len(distinct)), iter(cells), dict[bool, str | None]()
    for index, stored in enumerate(distinct):
        if not isinstance(stored, str):
            values[index] = stored
            continue
        cell = next(texts)
        point = decimal or decimal_mark(cell)
        if point is None and _EITHER.fullmatch(cell):
            if (comma := "," in cell) not in settled:
                settled[comma] = _doubtful_mark(cells, cell)
                if usual == "," and not any(map(decimal_mark, cells)):
                    settled[comma] = "," if comma else None
            if (point := settled[comma]) is None:
                raise InputError(
                    f"{where(int(np.argmax(codes == index)))}: the {'comma' if comma else 'point'} in {cell!r} may "
                    'mark decimals or thousands. Pass decimal="," or decimal=".".'
                )
        if point and _NUMBER[point].fullmatch(cell.lower()):
            cell = cell.replace(_OTHER[point], "").replace(point, ".")
        try:
            values[index] = float(_WORDS.get(cell.lower(), cell))
        except ValueError:
            raise InputError(
                f"{where(int(np.argmax(codes == index)))}: {stored[:60]!r} in column {name!r} is not a number. "
                "Mend or remove the line."
            ) from None
    return np.asarray(values[codes])
