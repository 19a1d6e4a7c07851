"""Sections as HTML. Templates escape everything, so users' text stays text."""

import jinja2

from worldprobe.core.verdicts import Verdict
from worldprobe.results.figures import figure_spec
from worldprobe.results.sections import Section, show
from worldprobe.results.text import HEADINGS

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("worldprobe.results"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals.update(figure_spec=figure_spec, show=show, HEADINGS=HEADINGS, Verdict=Verdict)


def fragment(section: Section) -> str:
    """The section without its scripts, for a notebook."""
    return TEMPLATES.get_template("fragment.html").render(section=section)
