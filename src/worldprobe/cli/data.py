"""`worldprobe inspect`, `compare` and `timeline`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import worldprobe as wp
from worldprobe.cli.console import Dask, Workers, show, working

Page = Annotated[Path | None, typer.Option(metavar="DIR", help="Also write report.json and report.html, with plots.")]
Margin = Annotated[float | None, typer.Option(help="The smallest difference in return that matters.")]


def _reported[Found: wp.Result](work: Callable[[], Found], title: str, out: Path | None) -> Found:
    """Do the work, print its result, and save its page."""
    with working():
        if out is not None:
            wp.Report.prepare(out)
        result = work()
    show(result)
    if out is not None:
        with working():
            page = wp.Report.of(result, title=title).save(out)
        show(wp.plain(f"\nReport: {page}"))
    return result


def _names(help_: str) -> Any:
    return typer.Option(metavar="a,b", help=help_)


def inspect(
    path: Annotated[str, typer.Argument(help="A file, a folder, a glob or a Minari id.")],
    observation: Annotated[str | None, _names("Observation columns. By default, all that have no other role.")] = None,
    action: Annotated[str | None, _names("Action columns.")] = None,
    time: Annotated[str | None, typer.Option(metavar="t", help="The time column.")] = None,
    reward: Annotated[str | None, typer.Option(metavar="r", help="The reward column.")] = None,
    episode: Annotated[str | None, _names("Columns that tell episodes apart.")] = None,
    decimal: Annotated[str | None, typer.Option(help='"." or ",", where a text file is ambiguous.')] = None,
    layout: Annotated[str | None, typer.Option(help="dreamerv3 or dreamerv3-torch, where that is ambiguous.")] = None,
    no_timeouts: Annotated[
        bool, typer.Option("--no-timeouts", help="No episode was cut short (truncated=False).")
    ] = False,
    window: Annotated[int | None, typer.Option(help="The longest lag to try, in rows.")] = None,
    out: Page = None,
) -> None:
    """Say what a data set holds and what is wrong with it. This needs no model."""
    given = {"observation": observation, "action": action, "time": time, "reward": reward, "episode": episode}
    names: dict[str, Any] = {role: [name.strip() for name in text.split(",")] for role, text in given.items() if text}

    def work() -> wp.Result:
        truncated: Any = False if no_timeouts else None
        episodes = wp.read_episodes(path, **names, truncated=truncated, decimal=decimal, layout=layout, lenient=True)
        return wp.inspect(episodes, window=window)

    _reported(work, f"What {Path(path).name or path} holds", out)


def compare(
    first: Annotated[str, typer.Argument(metavar="FILE:A")],
    second: Annotated[str, typer.Argument(metavar="FILE:B")],
    episodes: Annotated[int, typer.Option(help="Paired closed-loop episodes.")] = 100,
    margin: Margin = None,
    out: Page = None,
    seed: int = 0,
    workers: Workers = None,
    dask: Dask = None,
    fail_on_findings: Annotated[bool, typer.Option("--fail-on-findings", help="Exit with 1 if B is worse.")] = False,
) -> None:
    """Compare two checkpoints or configurations on the same episodes."""

    def work() -> wp.Comparison:
        with wp.workers(workers, dask=dask):
            return wp.compare(wp.load_subject(first), wp.load_subject(second), episodes, margin=margin, seed=seed)

    result = _reported(work, f"{Path(second).name} (B) against {Path(first).name} (A)", out)
    raise typer.Exit(int(fail_on_findings and result.worse))


def timeline(
    target: Annotated[
        str, typer.Argument(metavar="FILE[:NAME]", help="The file that defines the dict of checkpoints.")
    ],
    episodes: Annotated[int, typer.Option(help="Closed-loop episodes for each checkpoint. 0 runs none.")] = 30,
    scan: Annotated[int, typer.Option(help="How many checkpoints run in closed loop, before any bisection.")] = 12,
    margin: Margin = None,
    out: Page = None,
    seed: int = 0,
    workers: Workers = None,
    dask: Dask = None,
    fail_on_findings: Annotated[
        bool, typer.Option("--fail-on-findings", help="Exit with 1 if the run broke, or a checkpoint failed.")
    ] = False,
) -> None:
    """Find where a training run broke, and in which part."""

    def work() -> wp.Timeline:
        with wp.workers(workers, dask=dask):
            return wp.timeline(target, episodes, scan=scan, margin=margin, seed=seed)

    result = _reported(work, f"The training run in {Path(target).name}", out)
    raise typer.Exit(int(fail_on_findings and bool(result.first_bad is not None or result.failed)))
