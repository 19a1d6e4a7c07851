"""`worldprobe lab`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import worldprobe as wp
from worldprobe.cli.console import Dask, Workers, show, working

app = typer.Typer(help="The reference laboratories.", no_args_is_help=True, rich_markup_mode=None)


Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Also write a report, with its figures, here.")]


def _present(sections: "Sequence[wp.Section]", title: str, out: Path | None, quiet: bool = False) -> None:
    shown = [
        wp.Shown(replace(section, claims=()))
        for section in sections
        if section.tables or (section.text and not section.claims)
    ]
    claims = list(dict.fromkeys(claim for section in sections for claim in section.claims))
    shown.append(wp.Shown(wp.Section("What is and is not established", claims=claims)))
    if out is not None:
        with working():
            print(f"Report: {wp.Report.of(*shown, title=title).save(out)}")
    for result in () if quiet else shown:
        print()
        show(result)


@app.command("point-mass")
def point_mass(
    episodes: Annotated[int, typer.Option(help="Closed-loop runs per condition.")] = 15,
    fault_dt: Annotated[float, typer.Option(help="The wrong time step; the true one is 0.2.")] = 0.12,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures at full precision.")] = False,
    out: Out = None,
    workers: Workers = None,
    dask: Dask = None,
) -> None:
    """Probes, rollouts, dose sweeps and substitution on a point mass."""
    from worldprobe.labs import point_mass_tour
    from worldprobe.labs.point_mass import PointMassLab

    with working(), wp.workers(workers, dask=dask), wp.checkpoints(out and out / ".chunks", keep=False):
        lab = PointMassLab(episodes, fault_dt)
        figures = lab.figures() if as_json else None
        sections = list(point_mass_tour.tour(lab)) if out or not as_json else []
    _present(sections, "The point-mass laboratory", out, quiet=as_json)
    if as_json:
        print(json.dumps(figures, indent=1, allow_nan=False))


@app.command("readout")
def linear_readout(out: Out = None) -> None:
    """Ablation and patching on a linear readout, with a witness and a tamper."""
    from worldprobe.labs import readout

    _present(list(readout.tour()), "Ablation on a linear readout", out)
