"""Progress bars, printing and exit statuses."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated

import typer
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

import worldprobe as wp

Workers = Annotated[int | None, typer.Option(help="Local processes. By default one per core, where that helps.")]
Dask = Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to run episodes on.")]


def show(content: RenderableType) -> None:
    """Print a result. In a file or a pipe, sentences are not broken across lines."""
    console = Console(width=None if sys.stdout.isatty() else 400)
    if console.is_terminal:
        console.print(content)
        return
    with console.capture() as captured:
        console.print(content)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


class _Printer(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.print(wp.plain(record.getMessage(), "bold"), soft_wrap=True)


@contextmanager
def working() -> Iterator[None]:
    """Show progress on standard error, with whatever the user's code prints, and turn bad input into status 2."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False)
    bar, current = bars.add_task("", total=1), ""

    def listen(task: str, fraction: float) -> None:
        nonlocal current
        if task != current and not console.is_terminal:
            console.print(wp.plain(task))
        current = task
        bars.update(bar, description=wp.plain(task).plain, completed=min(fraction, 0.999))

    news, handler = logging.getLogger("worldprobe"), _Printer(console)
    level, propagates = news.level, news.propagate
    news.propagate = False  # some simulators print all that reaches the root logger
    news.addHandler(handler)
    news.setLevel(logging.INFO)
    try:
        with bars, wp.on_progress(listen), redirect_stdout(sys.stderr):
            yield
    except wp.InputError as error:
        console.print(wp.plain("Error: ", "bold red") + wp.plain(str(error)), soft_wrap=True)
        raise typer.Exit(2) from None
    finally:
        news.removeHandler(handler)
        news.setLevel(level)
        news.propagate = propagates
