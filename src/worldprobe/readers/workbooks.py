"""Excel workbooks. Each sheet that holds the observations is one table."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from worldprobe.core.errors import InputError, optional
from worldprobe.readers.delimited import MOST_BYTES, text_rows
from worldprobe.readers.request import Request, canonical
from worldprobe.readers.rows import Rows

_HEADER_ROWS = 100


def _names_observation(sheet: pd.DataFrame, request: Request) -> bool:
    """Return whether a row of `sheet` names an action and an observation column, so that it holds a log."""
    observations, actions = (set(map(canonical, request.asked(role))) for role in ("observation", "action"))
    headers = (set(map(canonical, row)) for row in sheet.head(_HEADER_ROWS).to_numpy())
    return any(header & observations and header & actions for header in headers)


def read_sheets(path: Path, request: Request) -> Iterator[Rows]:
    optional("openpyxl", "data")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
                raise InputError(f"{path} unpacks to over the limit of {MOST_BYTES // 2**20} MB. Save it as parquet.")
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, engine="openpyxl")
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise InputError(f"{path} is damaged, cut short, or no workbook ({error}). Copy or save it again.") from None
    refusals = []
    for title, sheet in sheets.items():
        name = path.stem if len(sheets) == 1 else f"{path.stem} {title}"
        try:
            rows = text_rows(sheet.to_csv(index=False, header=False).encode(), name, f"{path}, sheet {title}", request)
            request.find("observation", rows.columns, rows.place)
        except InputError as error:
            if _names_observation(sheet, request):
                raise
            refusals.append(error)  # a sheet of notes or charts
            continue
        yield rows
    if len(refusals) == len(sheets):
        raise refusals[0]
