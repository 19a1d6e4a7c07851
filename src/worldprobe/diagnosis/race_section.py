"""The race between repairs, as a section of the report."""

from collections.abc import Sequence

from worldprobe.diagnosis.investigation import Round
from worldprobe.repairs.base import Fix
from worldprobe.results.sections import Cell, Chart, Section, Series, Table

TITLE = "The race between repairs"
_LONGEST_NAME = 70


def _name(fixes: Sequence[Fix]) -> str:
    names = [
        repr(fix).removeprefix("wp.").removeprefix("fixes.").replace("subject, ", "", 1).split(", wp.collect")[0]
        for fix in fixes
    ]
    names = [name + ")" * (name.count("(") - name.count(")")) for name in names]
    return " + ".join(name if len(name) <= _LONGEST_NAME else f"{name.split('(')[0]}(…)" for name in names)


def race_section(rounds: Sequence[Round], unit: str) -> Section:
    heats: list[Sequence[Cell]] = []
    finals: list[Sequence[Cell]] = []
    charts = []
    for number, current in enumerate(rounds, 1):
        for entrant in sorted(current.entrants, key=lambda entrant: -entrant.lead):
            parts = ", ".join(sorted(entrant.components))
            heats.append(
                (number, _name(entrant.fixes), parts, entrant.gain and entrant.gain.units, float(entrant.lead))
            )
        gains = {_name([tested.proposal.fix]): tested.gain for tested in current.tested}
        finals += [(number, name, gain.units, gain) for name, gain in gains.items()]
        if current.heats and gains:
            series = [Series.of("gain", list(gains), gains.values(), role="main")]
            title = "What the winner gains on fresh episodes" + (f", round {number}" if number > 1 else "")
            margin = current.heats.margin
            charts.append(Chart(title, "forest", "", f"gain in {unit}", series, margin=margin))
    tables = [
        Table("Finals, on fresh episodes", ("round", "repair", "episodes", f"gain in {unit}"), finals),
        Table("Heats, which only nominate", ("round", "repair", "part", "episodes", f"mean gain in {unit}"), heats),
    ]
    text = (
        "Repairs ran on the same episodes, and losers were dropped early. Later rounds start from the repaired agent."
    )
    return Section(TITLE, text, tables, charts)
