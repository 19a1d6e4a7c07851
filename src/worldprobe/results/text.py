"""Sections as terminal text. Everything goes through `plain`, so that users' text is never markup."""

import io
import re
from collections.abc import Iterable, Iterator

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table as Grid
from rich.text import Text

from worldprobe.core.verdicts import Verdict
from worldprobe.results.sections import Claim, Section, Table, show

HEADINGS = {
    Verdict.INVALID: "Failed controls",
    Verdict.ESTABLISHED: "Established",
    Verdict.RULED_OUT: "No effect or defect beyond the margin",
    Verdict.INCONCLUSIVE: "Not established: inconclusive",
    Verdict.NOT_TESTED: "Not established: not tested",
}
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str, style: str = "") -> Text:
    """Text with no markup, and with control characters spelled out."""
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], text), style)


def bullets(heading: str, lines: Iterable[str], style: str = "bold") -> Iterator[RenderableType]:
    grid = Grid.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for line in lines:
        grid.add_row(plain("  -"), plain(line))
    if grid.row_count:
        yield from (plain(f"\n{heading}", style), grid)


def claim_lists(claims: Iterable[Claim]) -> Iterator[RenderableType]:
    listed = list(claims)
    for verdict, heading in HEADINGS.items():
        yield from bullets(heading, (str(claim) for claim in listed if claim.verdict is verdict))


def table(source: Table) -> RenderableType:
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(source.columns):
        words = all(isinstance(row[index], str) for row in source.rows)
        grid.add_column(plain(name), justify="left" if words else "right", overflow="fold")
    for row in source.rows:
        grid.add_row(*(plain(show(cell, source.digits)) for cell in row))
    return Group(plain(f"\n{source.title}", "italic"), grid, *([plain(source.note, "dim")] if source.note else []))


def section(source: Section) -> RenderableType:
    head = [plain(source.title, "bold underline"), *([plain(source.text)] if source.text else [])]
    return Group(*head, *(table(item) for item in source.tables if item.rows), *claim_lists(source.claims))


def as_string(renderable: RenderableType) -> str:
    stream = io.StringIO()
    Console(file=stream, width=150, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in stream.getvalue().splitlines())
