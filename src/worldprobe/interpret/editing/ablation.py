"""Ablation: is a part necessary?"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from worldprobe.core import stats
from worldprobe.core.arrays import Array, to_host
from worldprobe.core.errors import InputError
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Verdict
from worldprobe.interpret.editing.agent_benches import as_bench
from worldprobe.interpret.editing.benches import Bench, Reading
from worldprobe.interpret.editing.edits import Constant, Edit, Resampled, Target
from worldprobe.interpret.editing.experiments import (
    FEW,
    Layout,
    Sites,
    beyond_random,
    compute_strength,
    random_controls,
    random_effect,
    reading_claim,
    support_claims,
)
from worldprobe.interpret.editing.patching import donor_targets
from worldprobe.interpret.editing.removal import Removal
from worldprobe.interpret.editing.sites import Spot, merged
from worldprobe.interpret.editing.witnesses import Support
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Panel, Section, Series, Table, Workbench, untested

PATCH = "patch"
KINDS = ("zero", "mean", "resample")
_MIN_REDUNDANCY = 0.5
"""The fraction of a site's variance that other units must predict for the workbench to mention them."""


@dataclass(frozen=True, eq=False)
class Ablated:
    """One ablation of one site, or of several (`parts`) together."""

    bench: Bench
    layout: Layout
    parts: tuple[str, ...]
    kind: str
    edits: Sequence[Edit]
    reading: Reading
    controls: Sequence[Reading] = ()

    @property
    def site(self) -> str:
        return " + ".join(self.parts)

    @property
    def spots(self) -> list[Spot]:
        return merged([spot for part in self.parts for spot in self.layout.groups[part]])

    @cached_property
    def change(self) -> Array:
        return self.bench.change(self.reading)

    @property
    def strength(self) -> float:
        return compute_strength(self.bench, self.change)

    @cached_property
    def effect(self) -> Estimate:
        return self.bench.estimate(self.change, stats.ALPHA)

    @property
    def random_effect(self) -> float | None:
        """The typical size of the effect of an equal move in random directions."""
        return random_effect(self.bench, self.controls)

    @property
    def fills_its_place(self) -> bool:
        """Whether no direction is left for a control to move in."""
        return all(spot.basis.shape[1] == spot.width for spot in self.spots)

    @cached_property
    def removal(self) -> Removal:
        pairs = zip(self.spots, self.edits, strict=True)
        return Removal.from_parts(
            [Removal.from_edit(spot, edit, self.layout.support[spot.place]) for spot, edit in pairs]
        )

    @property
    def retained(self) -> float:
        """The share of the site's variation that survives the ablation. It should be 0, unless this is a patch."""
        return self.removal.retained

    @property
    def removed(self) -> bool:
        return self.kind == PATCH or self.removal.is_valid

    @property
    def witness(self) -> str:
        """What the check on the edit itself found."""
        if self.kind == PATCH:
            return self.removal.describe_patch()
        summary = self.removal.describe_ablation()
        if self.removed and self.removal.varied_before and (redundancy := self.elsewhere or 0) > _MIN_REDUNDANCY:
            summary += f" Other units still predict {redundancy:.0%} of what it held."
        return summary

    @cached_property
    def off_support(self) -> float | None:
        return self.layout.off_support(self.edits)

    @property
    def elsewhere(self) -> float | None:
        """How much of what was removed the place's other units still predict."""
        spot, *others = self.spots
        return None if others else self.layout.support[spot.place].elsewhere(spot.basis)


@dataclass(frozen=True, eq=False, repr=False)
class Ablation(Result):
    """`result["site", "kind"]` is one ablation."""

    bench: Bench
    layout: Layout
    cases: Sequence[Ablated]
    sham: Claim | None
    margin: float
    alpha: float

    def __getitem__(self, key: tuple[str, str]) -> Ablated:
        found = {(case.site, case.kind): case for case in self.cases}
        if key not in found:
            raise InputError(f"There is no ablation {key!r}. Choose from {list(found)[:12]}.")
        return found[key]

    def _effects(self, kind: str) -> dict[str, float]:
        return {case.site: float(case.change.mean()) for case in self.cases if case.kind == kind}

    def matrix(self, kind: str | None = None) -> Array:
        """Mean effects of a sweep, `[layers, groups of units]`."""
        return self.layout.matrix(self._effects(kind or self.cases[0].kind))

    def _table(self, cases: Sequence[Ablated]) -> Table:
        unit, intact = self.bench.unit, self.bench.intact
        header = ("site", "ablation", unit, "effect", "random directions", "output level", "retained", "in other units")
        rows: list[Any] = [("intact", "", float(intact.metric.mean()), None, None, intact.level, None, None, None)]
        rows += [
            (
                c.site,
                c.kind,
                float(c.reading.metric.mean()),
                c.effect,
                c.random_effect,
                c.reading.level,
                c.retained,
                c.elsewhere,
                c.off_support,
            )
            for c in cases
        ]
        return Table("Ablations", (*header, "off support"), rows)

    def table(self) -> Table:
        return self._table(self.cases)

    @cached_property
    def shown(self) -> Sequence[Ablated]:
        """Every case, or the strongest of a sweep."""
        sweep = len(self.layout.groups) > FEW
        return sorted(self.cases, key=lambda case: -case.strength)[: 2 * FEW] if sweep else self.cases

    def workbench(self) -> Workbench:
        """The shown cases, for a page. Outputs are the first number of each of the first rows."""
        intact = self.bench.intact

        def first(reading: Reading) -> list[float | None]:
            return reading.outputs[:8, 0].tolist()

        sites = list(dict.fromkeys(case.site for case in self.shown))
        panels = [
            Panel(
                c.site,
                c.kind,
                first(c.reading),
                float(c.reading.metric.mean()),
                c.effect,
                c.removed and not self.sham,
                self.sham.summary if self.sham else c.witness,
            )
            for c in sorted(
                (case for case in self.cases if case.site in sites), key=lambda case: sites.index(case.site)
            )
        ]
        labels = [f"row {row}" for row in range(len(first(intact)))]
        return Workbench(self.bench.unit, labels, first(intact), float(intact.metric.mean()), panels)

    def section(self) -> Section:
        kinds, series = list(dict.fromkeys(case.kind for case in self.cases)), []
        for kind in kinds:
            if cases := [case for case in self.shown if case.kind == kind]:
                series.append(Series.of(kind, [case.site for case in cases], [case.effect for case in cases]))
        label = f"change in {self.bench.unit}"
        forest = Chart("Effects of ablation", "forest", "", label, series, margin=self.margin)
        heat = self.layout.heat_map(
            f"Ablation sweep: {label}", {kind: self._effects(kind) for kind in kinds}, "Ablation"
        )
        text = (
            "'Retained' is the share of a site's variation that survived, and 'off support' the share of edited "
            "activations that are far from real ones. "
            "'Random directions' is the size of the effect of an equal move elsewhere."
        )
        return Section(
            "Ablation",
            text,
            [self._table(self.shown)],
            [*filter(None, [heat]), forest],
            list(self._claims()),
            workbench=self.workbench(),
        )

    def _claims(self) -> Iterator[Claim]:
        if self.sham:
            yield self.sham
            return
        alpha = self.alpha / (len(self.cases) + sum(len(case.parts) > 1 for case in self.cases))
        for case in self.shown:
            deed = f"patching {case.site}" if case.kind == PATCH else f"{case.kind} ablation of {case.site}"
            if not case.removed:
                summary = (
                    f"The {deed} leaves {case.retained:.0%} of its variation in place, so its effect shows nothing."
                )
                yield Claim(
                    "removal",
                    Verdict.INVALID,
                    summary,
                    needs="Take replacement values from other data, without labels.",
                )
                continue
            if not case.removal.changed and np.abs(case.change).max() <= self.margin:
                reason = f"It needs other inputs: on these, {deed} leaves every activation as it was."
                yield untested("necessity", None, f"variation in {case.site} matters", reason)
                continue
            claim = reading_claim("necessity", self.bench, case.reading, self.margin, deed, alpha)
            yield claim if case.fills_its_place else beyond_random(claim, self.bench, case.random_effect, deed)
            yield from self._redundancy(case, alpha)
        yield from support_claims({f"{case.kind} ablation of {case.site}": case.off_support for case in self.shown})
        if any(support.separate is None for support in self.layout.support.values()):
            question = "replacement values from separate data would do the same"
            yield untested("reference", None, question, "They came from the inputs themselves; pass reference=.")
        yield untested(
            "redundancy",
            None,
            "a site with no effect is unused",
            "It may have a backup among the sites not tried with it.",
        )

    def _redundancy(self, case: Ablated, alpha: float) -> Iterator[Claim]:
        singles = [self[part, case.kind].change for part in case.parts]
        if len(singles) > 1 and abs(case.change.mean()) > 2 * sum(abs(single.mean()) for single in singles):
            extra = self.bench.estimate(case.change - sum(singles), alpha)
            if abs(extra.value) > self.margin and (
                extra.units == 1 or extra.verdict(self.margin) is Verdict.ESTABLISHED
            ):
                summary = (
                    f"{case.site} back each other up: their joint {case.kind} ablation does more than the sum of each."
                )
                yield Claim("redundancy", Verdict.ESTABLISHED, summary, None, extra, "beyond the sum")


def _target(kind: str, support: Support, streams: Streams) -> Target:
    if kind not in KINDS:
        raise InputError(f"kinds takes {KINDS}, not {kind!r}. Give values of your own with values=.")
    if kind == "resample":
        return Resampled(support.examples, streams)
    if kind == "mean":
        return Constant(support.examples.mean(0), support.examples)
    return Constant(np.zeros(support.pool.shape[1]))


def _given(values: Any, spot: Spot, support: Support) -> Target:
    """The user's replacement, given for the site's own units or for the whole place."""
    array, rank = np.atleast_1d(to_host(values)).astype(np.float64), spot.basis.shape[1]
    array = array if array.shape[-1] != rank else array @ np.linalg.pinv(spot.axes).T
    shapes = {kept.shape for kept in support.recorder.tape.values()}
    if not all(array.shape in (shape, shape[-1:]) for shape in shapes):
        raise InputError(f"values for {spot.name} must be [{rank}] or [rows, {rank}], not {list(np.shape(values))}.")
    return Constant(array)


def _together(names: Sequence[str], joint: Sequence[Sequence[str]] | None) -> list[tuple[str, ...]]:
    if joint is None:
        pairs = list(itertools.combinations(names, 2)) if 2 < len(names) <= 4 else []
        return pairs + [tuple(names)] * (1 < len(names) <= FEW)
    if unknown := [name for group in joint for name in group if name not in names]:
        raise InputError(f"joint names {unknown[0]!r}, but the sites are {list(names)[:12]}.")
    return [tuple(group) for group in joint]


def ablate(
    bench: Bench | Subject,
    sites: Sites,
    kinds: str | Sequence[str] = KINDS,
    *,
    values: Mapping[str, Any] | None = None,
    source: Any = None,
    joint: Sequence[Sequence[str]] | None = None,
    controls: int = 3,
    margin: float | None = None,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Ablation:
    """Replace each site by zero, by its mean and by values resampled from separate data, and measure the effect.

    Args:
        sites: One, a list, or a dict by name, in which a list is edited as one.
        values: Further ablations by name, each with its own replacement values.
        source: Adds a patch from this source, which is as for `patch`.
        joint: Groups of site names to ablate together. By default all of up to 8, and each pair of up to 4.
        controls: Random directions per ablation.
    """
    bench, streams = as_bench(bench), Streams.of(seed)
    layout = Layout.of(bench, sites, whole_tape=source is not None)
    singles, support = [(name,) for name in layout.groups], layout.support
    targets = {
        k: {place: _target(k, support[place], streams) for place in support}
        for k in ([kinds] if isinstance(kinds, str) else kinds)
    }
    targets |= {} if source is None else {PATCH: dict(donor_targets(layout, bench.on(source)))}
    plans = []
    for kind, parts in itertools.product([*targets, *(values or {})], singles + _together(list(layout.groups), joint)):
        spots = merged([spot for part in parts for spot in layout.groups[part]])
        own = [
            targets[kind][s.place] if kind in targets else _given((values or {})[kind], s, support[s.place])
            for s in spots
        ]
        plans.append((parts, kind, list(map(Edit.at, spots, own))))
    readings = bench.run_each([edits for _, _, edits in plans])
    cases = [Ablated(bench, layout, *plan, reading) for plan, reading in zip(plans, readings, strict=True)]
    ranked = sorted(range(len(cases)), key=lambda index: -cases[index].strength)
    in_a_sweep = 2 * FEW if bench.unsigned else 3  # an unsigned shift is claimed only beside its control
    for index in ranked[: in_a_sweep if len(singles) > FEW else None]:
        cases[index] = replace(cases[index], controls=random_controls(bench, cases[index].edits, controls, streams))
    return Ablation(bench, layout, cases, layout.sham(bench), bench.margin if margin is None else margin, alpha)
