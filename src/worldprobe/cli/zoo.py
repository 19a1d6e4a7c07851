"""`worldprobe zoo`."""

from typing import Annotated

import typer


def zoo(
    agent: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE[:NAME]", help="A healthy agent of yours, in place of the zoo's own. Repeatable."),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A habitat or a kind of case. Repeatable.")
    ] = None,
    held_out: Annotated[bool, typer.Option("--held-out", help="The zoo's second set of agents.")] = False,
    catalogue: Annotated[
        int,
        typer.Option(min=1, max=5, help="Which faults. Catalogues 2 to 5 were written without sight of the rules."),
    ] = 1,
    seed: Annotated[int, typer.Option(min=0, help="Draws each fault's size and channel, and the episodes.")] = 0,
    seeds: Annotated[int, typer.Option(min=1, help="How many seeds to score, from --seed on.")] = 1,
    episodes: Annotated[int, typer.Option(min=4, help="Paired episodes that measure harm and recovery.")] = 100,
    workers: Annotated[int, typer.Option(help="Processes; -1 is one per core.")] = -1,
) -> None:
    """Plant faults in healthy agents, diagnose them blind, and score the reports."""
    from worldprobe.cli.zoo_run import run

    run(agent, only, held_out, catalogue, range(seed, seed + seeds), episodes, workers)
