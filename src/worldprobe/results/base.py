"""The base of every instrument's result."""

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType

from worldprobe.core.errors import InputError
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Verdict
from worldprobe.results import figures, html, text
from worldprobe.results.sections import Claim, Section, Table

if TYPE_CHECKING:
    import pandas as pd


class Result(ABC):
    """A frozen result that prints, plots, converts to a data frame and lists its claims."""

    @abstractmethod
    def section(self) -> Section:
        """The tables, charts and claims that describe the result."""

    @property
    def claims(self) -> Sequence[Claim]:
        """What the result does and does not establish."""
        return self.section().claims

    def table(self) -> Table:
        """The figures in full; what `to_frame` converts."""
        return self.section().tables[0]

    def to_frame(self) -> "pd.DataFrame":
        """The figures as a data frame. An estimate gets `low` and `high` columns beside it."""
        import pandas as pd

        table, records = self.table(), []
        for row in table.rows:
            record: dict[str, object] = {}
            for name, cell in zip(table.columns, row, strict=True):
                if isinstance(cell, Estimate):
                    record |= {name: cell.value, f"{name} low": cell.low, f"{name} high": cell.high}
                else:
                    record[name] = cell
            records.append(record)
        return pd.DataFrame(records)

    def plot(self, index: int = 0) -> Any:
        """One of the result's charts, as a Plotly figure."""
        charts = self.section().charts
        if not 0 <= index < len(charts):
            raise InputError(f"There is no chart {index}. This result has: {[chart.title for chart in charts]}.")
        return figures.figure(charts[index])

    def _repr_html_(self) -> str:
        return html.fragment(self.section())

    def _ipython_display_(self) -> None:
        """In a notebook: the tables and claims, and then each chart."""
        display = sys.modules["IPython.display"].display
        display({"text/html": self._repr_html_(), "text/plain": repr(self)}, raw=True)
        for chart in self.section().charts:
            spec = json.loads(figures.figure(chart).to_json())
            display({"application/vnd.plotly.v1+json": spec, "text/plain": f"[chart: {chart.title}]"}, raw=True)

    def __rich__(self) -> RenderableType:
        return text.section(self.section())

    def __repr__(self) -> str:
        return text.as_string(self.__rich__())


@dataclass(frozen=True, repr=False)
class Shown(Result):
    """A section of your own making, as a result."""

    content: Section

    def section(self) -> Section:
        return self.content


def conclusions(*results: Result, answered: Collection[str] = ()) -> Shown:
    """One list of what some results do and do not establish.

    `answered` names the checks that one of them leaves untested, and that you have taken up with another.
    """
    claims = [claim for result in results for claim in result.claims]
    kept = [claim for claim in claims if not (claim.verdict is Verdict.NOT_TESTED and claim.check in answered)]
    return Shown(Section("What is and is not established", claims=list(dict.fromkeys(kept))))
