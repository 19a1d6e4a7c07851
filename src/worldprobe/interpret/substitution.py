"""Substitution: replace parts of an agent, alone and together, in paired closed-loop runs."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import numpy as np

from worldprobe.core import stats
from worldprobe.core.errors import InputError
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Verdict
from worldprobe.engine.behaviours import Agent
from worldprobe.engine.loop import Runs
from worldprobe.engine.trials import Trials
from worldprobe.evidence.experience import collect
from worldprobe.evidence.outcomes import level, pilot_margin
from worldprobe.interpret.swaps import Oracle, refuse_ill_defined, swapped
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, judged, listed, untested

Cell = tuple[str, ...]
MATCHED = "planner at matched model calls"


@dataclass(frozen=True, eq=False, repr=False)
class Substitution(Result):
    """Attributes:
    cells: The runs of each combination of swapped parts; () is the agent as it is.
    refused: Why a combination has no runs.
    matched: The new planner again, with its samples scaled to the old one's model calls.
    """

    parts: Cell
    privileged: Sequence[str]
    cells: dict[Cell, Runs]
    refused: dict[Cell, str]
    matched: Runs | None
    repeatable: bool
    margin: float
    alpha: float

    def effect(self, *parts: str, given: Sequence[str] = (), alpha: float = stats.ALPHA) -> Estimate | None:
        """The gain from swapping `parts` when those `given` are swapped already."""
        given = [given] if isinstance(given, str) else given
        treated, control = (self.cells.get(self._cell(chosen)) for chosen in ([*parts, *given], given))
        if treated is None or control is None:
            return None
        if treated is control:  # the very same condition, so no rare episode could differ
            return Estimate(0.0, 0.0, 0.0, len(treated.returns), alpha)
        return stats.paired(treated.outcomes, control.outcomes, alpha)

    def interaction(self, *parts: str, alpha: float = stats.ALPHA) -> Estimate | None:
        """The gain from swapping `parts` together, less the sum of their gains alone."""
        cells = [(), self._cell(parts), *((part,) for part in parts)]
        if not all(cell in self.cells for cell in cells):
            return None
        base, joint, *alone = stats.worst_for_missing(np.stack([self.cells[cell].outcomes for cell in cells]))
        return stats.mean(joint - base - sum(single - base for single in alone), alpha)

    def _cell(self, parts: Sequence[str]) -> Cell:
        if set(parts) - set(self.parts):
            raise InputError(f"Only {listed(self.parts)} were swapped.")
        return tuple(part for part in self.parts if part in parts)

    def _name(self, cell: Cell) -> str:
        return " + ".join(part + " (privileged)" * (part in self.privileged) for part in cell) or "nothing"

    def _contrasts(self, alpha: float) -> Iterator[tuple[str, Estimate | None]]:
        for part in self.parts:
            yield f"{self._name((part,))} alone", self.effect(part, alpha=alpha)
            if others := [other for other in self.parts if other != part]:
                yield f"{self._name((part,))} last", self.effect(part, given=others, alpha=alpha)
        if self.matched:
            yield f"the {MATCHED}", stats.paired(self.matched.outcomes, self.cells[()].outcomes, alpha)

    def section(self) -> Section:
        base, unit = self.cells[()], self.cells[()].unit
        rows: list[Any] = []
        for cell, runs in self.cells.items():
            extra = self.interaction(*cell) if len(cell) > 1 else None
            additive = extra and level(runs).value - extra.value
            rows.append(
                (
                    self._name(cell),
                    level(runs),
                    self.effect(*cell) if cell else None,
                    additive,
                    extra,
                    runs.calls_per_decision,
                )
            )
        if self.matched:
            gain = stats.paired(self.matched.outcomes, base.outcomes)
            rows.append((MATCHED, level(self.matched), gain, None, None, self.matched.calls_per_decision))
        header = ("swapped", unit, "gain", "if additive", "interaction", "model calls per decision")
        contrasts = {name: found for name, found in self._contrasts(stats.ALPHA) if found}
        tables = [Table("Every cell", header, rows), Table("Effects", ("swapping", "gain"), list(contrasts.items()))]
        series = [Series.of("gain", list(contrasts), contrasts.values(), role="main")]
        forest = Chart(
            "Paired effects",
            "forest",
            "",
            f"gain in {unit}",
            series,
            margin=self.margin,
        )
        text = f"{len(base.returns):,} paired episodes per cell. 'Last' is the gain once every other part is swapped."
        return Section("Substitution", text, tables, [forest, *self._interaction_chart()], list(self._claims()))

    def _interaction_chart(self) -> Iterator[Chart]:
        series = []
        for first, second in itertools.combinations(self.parts, 2):
            extra, view = self.interaction(first, second), (f"{first} and {second}",)
            if extra is not None:
                x = [f"own {first}", f"{first} swapped"]
                for name, given in ((f"own {second}", ()), (f"{second} swapped", (second,))):
                    levels = [level(self.cells[self._cell(cell)]).value for cell in (given, (first, *given))]
                    series.append(Series(name, x, levels, view=view, role="other" if given else "main"))
                series.append(
                    Series("if additive", x, [levels[0], levels[1] - extra.value], view=view, role="baseline")
                )
        if series:
            yield Chart("Interactions", "line", "", f"mean {self.cells[()].unit}", series, ("Parts",))

    def _claims(self) -> Iterator[Claim]:
        joints, unit = [cell for cell in self.cells if len(cell) > 1], self.cells[()].unit
        alpha = self.alpha / (len(list(self._contrasts(stats.ALPHA))) + len(joints))
        for name, gain in self._contrasts(alpha):
            if gain is not None:
                yield judged(
                    "swap", None, gain, self.margin, unit,
                    yes=f"Swapping {name} {'helps' if gain.value > 0 else 'hurts'}.",
                    no=f"Swapping {name} changes the {unit} by less than {self.margin:.2g}.",
                    question=f"swapping {name} matters", two_sided=True,
                )  # fmt: skip
        for cell in joints:
            if (extra := self.interaction(*cell, alpha=alpha)) is not None:
                yield judged(
                    "interaction", None, extra, self.margin, unit,
                    yes=f"The effects of {listed(cell)} do not add up, so blame cannot be split between them.",
                    no=f"The effects of {listed(cell)} add up.",
                    question=f"the effects of {listed(cell)} add up", two_sided=True,
                )  # fmt: skip
        yield from (untested("swap", None, f"swapping {self._name(c)} matters", why) for c, why in self.refused.items())
        for part in self.privileged:
            yield untested("privileged", None, f"any real {part} could match the privileged one, or none could beat it")
        if "dynamics" in self.privileged:
            question = "a gain from simulated dynamics is owed to the dynamics"
            yield untested(
                "oracle-dynamics", None, question, "It also supplies what the encoder lost; run wp.sufficiency."
            )
        if not self.repeatable:
            yield Claim(
                "repeatability", Verdict.ESTABLISHED, "The same condition, run twice, differs: pairing is partial."
            )


def _matched(agent: Agent, runs: Runs, base: Runs, trials: Trials) -> Runs | None:
    planner: Any = agent.subject.planner
    if not (
        is_dataclass(planner) and hasattr(planner, "samples") and base.calls_per_decision and runs.calls_per_decision
    ):
        return None
    samples = max(1, int(planner.samples * base.calls_per_decision / runs.calls_per_decision + 1e-9))
    matched: Any = planner
    return trials.run(
        replace(agent, subject=replace(agent.subject, planner=replace(matched, samples=samples))), MATCHED
    )


def substitute(
    subject: Subject,
    *,
    perception: Any = None,
    dynamics: Any = None,
    objective: Any = None,
    planner: Any = None,
    episodes: int = 100,
    trials: Trials | None = None,
    margin: float | None = None,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Substitution:
    """Run every combination of the given swaps on the same episodes.

    Args:
        perception, dynamics, objective: An `observe`, `predict` or `reward` function; a `WorldModel`
            to take that part from; or `wp.Oracle()`.
        planner: Another planner, or a policy.
        trials: Shares episodes and finished runs between calls, in place of `episodes` and `seed`.
    """
    given = {"perception": perception, "dynamics": dynamics, "objective": objective, "planner": planner}
    swaps, trials = {part: new for part, new in given.items() if new is not None}, trials or Trials(episodes, seed)
    if not swaps:
        raise InputError("There is nothing to swap. Give perception=, dynamics=, objective= or planner=.")
    pilot = Streams.of(trials.seed).fresh("pilot")
    refuse_ill_defined(subject, swaps, collect(replace(subject, planner=None, policy=None), 4, seed=pilot))
    combinations = [cell for size in range(len(swaps) + 1) for cell in itertools.combinations(swaps, size)]
    agents = {cell: swapped(subject, {part: swaps[part] for part in cell}) for cell in combinations}
    refused = {cell: agent for cell, agent in agents.items() if isinstance(agent, str)}
    for part in swaps:
        if all(cell in refused for cell in combinations if part in cell):
            raise InputError(refused[part,])
    runnable = {cell: agent for cell, agent in agents.items() if isinstance(agent, Agent)}
    if margin is None:
        margin = pilot_margin(subject, [runnable[()], [*runnable.values()][-1]], Streams.of(trials.seed))
    cells = {cell: trials.run(agent, " + ".join(cell) or "agent") for cell, agent in runnable.items()}
    matched = _matched(runnable["planner",], cells["planner",], cells[()], trials) if planner else None
    privileged = [part for part, new in swaps.items() if isinstance(new, Oracle)]
    return Substitution(tuple(swaps), privileged, cells, refused, matched, trials.repeatable(subject), margin, alpha)
