"""Patching: is a part sufficient to carry a behaviour from one input to another?"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from worldprobe.adapters.discovery import torch_modules
from worldprobe.adapters.torch_hooks import find_modules
from worldprobe.core import stats
from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.interpret.editing.agent_benches import as_bench
from worldprobe.interpret.editing.benches import Bench, Reading
from worldprobe.interpret.editing.edits import Edit, Recorder, Replayed
from worldprobe.interpret.editing.experiments import FEW, Layout, Sites, effect_claim, random_controls, support_claims
from worldprobe.interpret.editing.sites import Place, merged
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, untested

INTO_BASE, INTO_SOURCE = "source into base", "base into source"
SAME_IN_BOTH = "It is the same in the source and the base."
NO_DIFFERENCE = "The source and the base give the same metric, so there is no difference for a patch to carry."


def row_weights(gap: Array) -> Array:
    """If the source raises some rows and lowers others, a ratio of means would be 0 over 0."""
    return np.ones_like(gap) if abs(gap.sum()) > 0.5 * np.abs(gap).sum() else gap


@dataclass(frozen=True, eq=False)
class Patched:
    """One site, copied from the donor's run into the run of `bench`."""

    bench: Bench
    donor: Reading
    layout: Layout
    site: str
    direction: str
    edits: Sequence[Edit]
    reading: Reading
    controls: Sequence[Reading] = ()

    def _share(self, reading: Reading) -> tuple[Array, Array]:
        """Per row: the distance covered towards the donor, and the whole distance."""
        if self.bench.metric_is_distance:
            start, end = self.bench.intact.outputs, self.donor.outputs
            return ((np.nan_to_num(reading.outputs) - start) * (end - start)).sum(1), ((end - start) ** 2).sum(1)
        moved, gap = self.bench.change(reading), self.bench.change(self.donor)
        return moved * row_weights(gap), gap * row_weights(gap)

    def share(self, reading: Reading) -> float:
        moved, gap = self._share(reading)
        return float(moved.sum() / gap.sum()) if gap.sum() else np.nan

    def restored(self, alpha: float = stats.ALPHA) -> Estimate:
        """0 is no effect, and 1 is the donor's behaviour in full."""
        moved, gap = self._share(self.reading)
        if moved.ndim == 0:
            return Estimate(self.share(self.reading), -np.inf, np.inf, 1, alpha)
        return stats.grouped_ratio(np.sign(gap.sum()) * moved, np.sign(gap.sum()) * gap, self.bench.groups, alpha)

    def claim(self, alpha: float) -> Claim:
        if not self.moved:
            return untested("patch", None, f"{self.site} matters", SAME_IN_BOTH)
        deed, unit = f"patching {self.site} from {self.direction}", "share of the donor's behaviour"
        return effect_claim("patch", unit, self.bench.noun, self.restored(alpha), 0.05, deed)

    @cached_property
    def off_support(self) -> float | None:
        return self.layout.off_support(self.edits)

    @property
    def moved(self) -> float:
        """How far the patch moved the activations. At 0 the two runs never differed here."""
        pairs = ((self.layout.support[edit.place], edit) for edit in self.edits)
        return max(float(np.sqrt(((s.edited(edit) - s.own) ** 2).sum(1).mean())) for s, edit in pairs)


@dataclass(frozen=True, eq=False, repr=False)
class Patching(Result):
    cases: Sequence[Patched]
    sham: Claim | None
    alpha: float

    def __getitem__(self, site: str) -> Patched:
        """The patch of `site` from source into base."""
        return {case.site: case for case in self.cases if case.direction == INTO_BASE}[site]

    def _shares(self, direction: str) -> dict[str, float]:
        return {case.site: case.share(case.reading) for case in self.cases if case.direction == direction}

    def matrix(self, direction: str = INTO_BASE) -> Array:
        """Shares restored in a sweep, `[layers, groups of units]`."""
        return self.cases[0].layout.matrix(self._shares(direction))

    @cached_property
    def shown(self) -> Sequence[Patched]:
        return _strongest(self.cases, 2 * FEW) if len(self.cases[0].layout.groups) > FEW else self.cases

    def _table(self, cases: Sequence[Patched]) -> Table:
        rows = []
        for case in cases:
            random = float(np.mean([abs(case.share(reading)) for reading in case.controls])) if case.controls else None
            rows.append(
                (case.site, case.direction, case.restored(), random, case.reading.level, case.moved, case.off_support)
            )
        header = ("site", "direction", "share carried", "random directions", "output level", "moved by", "off support")
        return Table("Patches", header, rows)

    def table(self) -> Table:
        return self._table(self.cases)

    def section(self) -> Section:
        directions = list(dict.fromkeys(case.direction for case in self.shown))
        groups = {way: [case for case in self.shown if case.direction == way] for way in directions}
        series = [
            Series.of(way, [c.site for c in cases], [c.restored() for c in cases]) for way, cases in groups.items()
        ]
        forest = Chart("Effects of patching", "forest", "", "share of the difference carried", series, margin=0.05)
        heat = self.cases[0].layout.heat_map(
            "Patching sweep: share carried", {d: self._shares(d) for d in directions}, "Direction"
        )
        text = "A share of 0 leaves the behaviour as it was, and 1 makes it the donor's."
        return Section(
            "Patching", text, [self._table(self.shown)], [*filter(None, [heat]), forest], list(self._claims())
        )

    def _claims(self) -> Iterator[Claim]:
        if self.sham:
            yield self.sham
            return
        yield from (case.claim(self.alpha / len(self.cases)) for case in self.shown)
        yield from support_claims(
            {f"patching {case.site} from {case.direction}": case.off_support for case in self.shown}
        )
        yield untested(
            "route", None, "a site that carries the behaviour is the only one that can", "Ablate it to find out."
        )


def _strongest(cases: Sequence[Patched], count: int) -> list[Patched]:
    return sorted(cases, key=lambda case: -abs(case.share(case.reading)))[:count]


def donor_recorders(places: Iterable[Place], donor: Bench) -> dict[Place, Recorder]:
    """For each place, a recorder at the donor's place of that name."""
    modules, found = torch_modules(donor.functions), {}
    for place in places:
        theirs = place
        if place.hook and not any(place.hook.module is module for module in modules):
            (twin,) = find_modules(place.hook.name, donor.functions).values()
            theirs = replace(place, hook=replace(place.hook, module=twin))
        found[place] = Recorder(theirs)
    return found


def donor_targets(layout: Layout, donor: Bench) -> dict[Place, Replayed]:
    """The donor's activations at the layout's places."""
    recorders = donor_recorders(layout.support, donor)
    donor.run(list(recorders.values()))
    return {place: Replayed(recorder.heard().tape) for place, recorder in recorders.items()}


def patched(
    bench: Bench, donor: Bench, layout: Layout, targets: Mapping[Place, Replayed], names: Iterable[str], direction: str
) -> list[Patched]:
    """The named groups of the layout, each patched alone."""
    variants = {name: [Edit.at(spot, targets[spot.place]) for spot in merged(layout.groups[name])] for name in names}
    readings = zip(variants.items(), bench.run_each(list(variants.values())), strict=True)
    return [
        Patched(bench, donor.intact, layout, name, direction, edits, reading) for (name, edits), reading in readings
    ]


def _one_way(bench: Bench, donor: Bench, sites: Sites, direction: str) -> list[Patched]:
    layout = Layout.of(bench, sites, whole_tape=True)
    return patched(bench, donor, layout, donor_targets(layout, donor), layout.groups, direction)


def patch(
    bench: Bench | Subject,
    sites: Sites,
    source: Any = None,
    *,
    both_ways: bool = True,
    controls: int = 3,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Patching:
    """Copy each site from a source run into the bench's run, and back, and measure how much behaviour goes with it.

    Args:
        source: For `Forward`, other inputs of the same shape. For a subject, another subject or
            other `States`; by default the bench's own states, shuffled.
    """
    bench = as_bench(bench)
    donor = bench.on(source)
    cases = _one_way(bench, donor, sites, INTO_BASE)
    if np.isnan(cases[0].share(donor.intact)):
        raise InputError(NO_DIFFERENCE)
    cases += _one_way(donor, bench, sites, INTO_SOURCE) if both_ways else []
    for case in _strongest(cases, 3 if len(cases[0].layout.groups) > FEW else len(cases)):
        found = random_controls(case.bench, case.edits, controls, Streams.of(seed))
        cases[cases.index(case)] = replace(case, controls=found)
    return Patching(cases, cases[0].layout.sham(bench), alpha)
