"""The `worldprobe` command."""

import time
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import typer

import worldprobe as wp
from worldprobe.cli import data, labs, zoo
from worldprobe.cli.console import Dask, Workers, show, working

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"]},
    help="Find the faulty part of a world model or a model-based agent.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(labs.app, name="lab")
for _command in (data.inspect, data.compare, data.timeline, zoo.zoo):
    app.command()(_command)

Out = Annotated[Path, typer.Option(metavar="DIR", help="Where to write report.json and report.html.")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same report.")]
Quick = Annotated[bool, typer.Option("--quick", help="At most 40 episodes per condition: less time, less power.")]


@app.command()
def diagnose(
    target: Annotated[str, typer.Argument(metavar="FILE[:NAME]", help="The Python file that defines the subject.")],
    out: Out = Path("report"),
    seed: Seed = 0,
    quick: Quick = False,
    thorough: Annotated[
        bool, typer.Option("--thorough", help="Up to 300 episodes per condition: more power, more time.")
    ] = False,
    episodes: Annotated[
        int | None, typer.Option(help="The most paired closed-loop episodes per condition [default: 100].")
    ] = None,
    margin: Annotated[float | None, typer.Option(help="The smallest difference in return that matters.")] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="TIME", help="End by then, as in 90s or 10m, and report what is known.")
    ] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="NAMES", help="Run only these checks and searches.")] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Leave these checks and searches out.")
    ] = None,
    workers: Workers = None,
    dask: Dask = None,
    fail_on_findings: Annotated[
        bool,
        typer.Option(
            "--fail-on-findings", help="Exit with 1 on any finding, an unassessed defect, or an exhausted budget."
        ),
    ] = False,
) -> None:
    """Examine an agent and report what is wrong with it."""
    started = time.monotonic()  # before the rest of the package is imported
    with working():
        if quick and thorough:
            raise wp.InputError("Choose one of --quick and --thorough.")
        effort: Any = "quick" if quick else "thorough" if thorough else "default"
        report = wp.diagnose(
            target,
            out=out,
            seed=seed,
            effort=effort,
            episodes=episodes,
            margin=margin,
            budget=budget,
            only=only or (),
            skip=skip or (),
            workers=workers,
            dask=dask,
            started=started,
        )
    show(report.text(out))
    show(wp.plain(f"\nReport: {out / 'report.html'}"))
    fails = fail_on_findings and bool(report.gate_failure)
    raise typer.Exit(2 if not report.valid else int(fails))


@app.command()
def demo(
    out: Out = Path("demo-report"),
    healthy: Annotated[bool, typer.Option("--healthy", help="Examine the same agent without the fault.")] = False,
    seed: Seed = 0,
    quick: Quick = False,
    workers: Workers = None,
) -> None:
    """Diagnose a bundled learned agent with a planted fault."""
    file = resources.files("worldprobe.demo") / "agent.py"
    diagnose(f"{file}:{'healthy' if healthy else 'subject'}", out, seed, quick, workers=workers)


@app.command()
def replay(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The report's folder.")],
    finding: Annotated[str | None, typer.Argument(help="A finding's number or check. By default, all.")] = None,
    subject: Annotated[
        str | None, typer.Option(metavar="FILE[:NAME]", help="The subject file, if it has moved.")
    ] = None,
    workers: Workers = None,
) -> None:
    """Run a stored diagnosis again, and say whether it matches. This runs the subject file that the report names."""
    with working(), wp.workers(workers):
        result = wp.replay(folder, finding, subject=subject)
    show(result)
    raise typer.Exit(int(not result.matches))
