"""The one object that the JSON, the page and the terminal text all come from."""

import html
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from worldprobe.diagnosis.examination import Diagnosis
from worldprobe.report import gate, loading, page, storage, terminal, wording
from worldprobe.results.base import Result
from worldprobe.results.text import as_string


@dataclass(frozen=True, repr=False)
class Report(Diagnosis):
    """A diagnosis with its manifest."""

    manifest: Mapping[str, Any]

    @property
    def repair_code(self) -> str:
        """The lines of every confirmed repair, in the order in which they were tested."""
        return wording.repair_code(self)

    @property
    def gate_failure(self) -> str:
        """Why `assert_healthy` and `--fail-on-findings` reject this diagnosis. It is empty if they accept it."""
        return gate.explain_gate_failure(self, self.manifest)

    @staticmethod
    def of(*results: Result, title: str = "Results") -> "Report":
        """A report of instruments' results alone."""
        return Report(True, (), (), (), {}, {"title": title}).add(*results)

    @staticmethod
    def load(folder: str | os.PathLike[str]) -> "Report":
        """A stored report, from its folder or its JSON file. The model is not needed."""
        diagnosis, manifest = loading.read(Path(folder))
        return Report(**vars(diagnosis), manifest=manifest)

    @staticmethod
    def prepare(folder: str | os.PathLike[str]) -> None:
        """Raise now if `save` could not write there, and not after the work."""
        storage.prepare(Path(folder))

    def add(self, *results: Result) -> "Report":
        """A report with these results' sections too."""
        return replace(self, sections=[*self.sections, *(result.section() for result in results)])

    def to_json(self) -> str:
        return storage.to_json(self, self.manifest)

    def to_html(self) -> str:
        return page.render(self, self.manifest)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write report.json and report.html, and return the page's path.

        The report of an invalid experiment never costs an earlier one: that is kept as earlier-report.*.
        """
        storage.prepare(place := Path(folder))
        texts = {"report.json": self.to_json(), "report.html": self.to_html()}
        files = {name: content.encode(errors="backslashreplace") for name, content in texts.items()}
        earlier = {name: (place / name).read_bytes() for name in files if not self.valid and (place / name).is_file()}
        if b'"valid": true' in earlier.get("report.json", b"")[:100]:
            files = {storage.EARLIER + name: content for name, content in earlier.items()} | files
        storage.write_all(place, files)
        return place / "report.html"

    def text(self, folder: str | os.PathLike[str] | None = None) -> RenderableType:
        """For a terminal. With the report's `folder`, each finding has its replay command."""
        return terminal.render(self, self.manifest, folder)

    def _repr_html_(self) -> str:
        look = 'title="worldprobe report" style="width:100%;height:44rem;border:0"'
        return f'<iframe {look} srcdoc="{html.escape(self.to_html())}"></iframe>'

    def __rich__(self) -> RenderableType:
        return self.text()

    def __repr__(self) -> str:
        return as_string(self.__rich__())
