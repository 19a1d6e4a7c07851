"""What ablation, patching, erasure and dose sweeps share: settling sites, and running the controls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Verdict
from worldprobe.interpret.editing.benches import KEPT_VECTORS, Bench, Reading
from worldprobe.interpret.editing.edits import Action, Edit, unchanged
from worldprobe.interpret.editing.forward import Forward
from worldprobe.interpret.editing.sites import Latent, Layer, Place, Site, Spot, places_of, spots_of
from worldprobe.interpret.editing.witnesses import Support
from worldprobe.results.sections import Chart, Claim, Series, judged, undecided, untested

type Sites = Site | Sequence[Site] | Mapping[str, Site | Sequence[Site]]
FEW = 8
"""Beyond this many sites a run is a sweep: only the strongest get random controls and claims of their own."""
_ROW_MARGIN_FACTOR = 2
"""The mean absolute change of single rows counts from this multiple of the margin on their mean change."""


@dataclass(frozen=True, eq=False)
class Layout:
    """Named groups of spots that are edited together, and the real activations at their places."""

    groups: dict[str, list[Spot]]
    support: dict[Place, Support]

    @staticmethod
    def of(bench: Bench, sites: Sites, whole_tape: bool = False) -> "Layout":
        places = places_in(sites, bench)
        own = bench.record(places, None) if whole_tape else bench.sampler().record(places, KEPT_VECTORS)
        other = bench.separate()
        pools = other.record(places) if other else {}
        return Layout.over(bench, sites, {place: Support(own[place], pools.get(place)) for place in places})

    @staticmethod
    def over(bench: Bench, sites: Sites, support: dict[Place, Support]) -> "Layout":
        """With activations that are already recorded."""
        groups: dict[str, list[Spot]] = {}
        for key, site, place in _addresses(sites, bench):
            for spot in spots_of(site, place, support[place].width):
                name = spot.name if not isinstance(key, str) else f"{key}: {spot.name}" if site.each else key
                if name in groups and not isinstance(key, str):
                    name = f"{name} #{len(groups)}"
                groups.setdefault(name, []).append(spot)
        return Layout(groups, support)

    def only_spot(self, user: str) -> Spot:
        first, *others = (spot for group in self.groups.values() for spot in group)
        if others:
            raise InputError(f"{user} takes one site, and this is {1 + len(others)}. Leave out each= and any *.")
        return first

    def sham(self, bench: Bench) -> Claim | None:
        spots = {spot.place: spot for group in self.groups.values() for spot in group}
        return sham_of(bench, [Edit.at(spot, unchanged) for spot in spots.values()])

    def off_support(self, edits: Sequence[Action]) -> float | None:
        shares = (self.support[edit.place].off(self.support[edit.place].edited(edit)) for edit in edits)
        return max((share for share in shares if share is not None), default=None)

    def heat_map(self, title: str, values: Mapping[str, Mapping[str, float]], chooser: str) -> Chart | None:
        """For a sweep: places by groups of units, with one view per key of `values`."""
        single = {name: group[0] for name, group in self.groups.items() if len(group) == 1}
        if len(single) <= FEW:
            return None
        series = []
        for view, found in values.items():
            for place in dict.fromkeys(spot.place for spot in single.values()):
                row = [found[name] for name, spot in single.items() if spot.place == place]
                series.append(Series(place.name, np.arange(len(row)), row, view=(view,)))
        longest = max(len(row.x) for row in series)
        series = [replace(row, x=np.arange(longest), y=[*row.y, *[None] * (longest - len(row.y))]) for row in series]
        return Chart(title, "heatmap", "unit or group of units", "", series, (chooser,))

    def matrix(self, values: Mapping[str, float]) -> Array:
        """`[places, groups of units]`."""
        rows: dict[Place, list[float]] = {}
        for name, group in self.groups.items():
            rows.setdefault(group[0].place, []).append(values[name])
        if len({len(row) for row in rows.values()}) > 1:
            raise InputError("The places have different numbers of sites, so there is no matrix. Use to_frame().")
        return np.array(list(rows.values()))


def sham_of(bench: Bench, edits: Sequence[Action]) -> Claim | None:
    """For edits that change nothing. Any effect beyond rounding means that runs are not paired.

    Rounding does occur: given a copy of its input, attention multiplies its matrices in another order.
    """
    reading = bench.run(edits)
    change = np.abs(bench.change(reading)).max()
    summary = (
        f"A sham edit, which changes nothing, moved the {bench.unit} by {change:.3g}, so effects cannot be told "
        "from noise. Make the model draw its random numbers from the rng given or from a global "
        "generator, and make a new bench if it has changed."
    )
    rounding = 1e-5 * np.abs(reading.metric).max(initial=0, where=np.isfinite(reading.metric))
    return None if change <= rounding else Claim("sham", Verdict.INVALID, summary)


def _listed(sites: Site | Sequence[Site]) -> Sequence[Site]:
    return [sites] if isinstance(sites, Latent | Layer | str) else sites


def _addresses(sites: Sites, bench: Bench) -> list[tuple[object, Site, Place]]:
    named = sites if isinstance(sites, Mapping) else dict(enumerate(_listed(sites)))
    found = [(key, site) for key, group in named.items() for site in _listed(group)]
    if not found:
        raise InputError("There is no site to edit. Give wp.Latent(...) or wp.Layer(...).")
    return [(key, site, place) for key, site in found for place in places_of(site, bench.functions)]


def places_in(sites: Sites, bench: Bench) -> list[Place]:
    return list(dict.fromkeys(place for _, _, place in _addresses(sites, bench)))


def random_controls(bench: Bench, edits: Sequence[Edit], count: int, streams: Streams) -> list[Reading]:
    """The same edits, moved into random subspaces of the same rank."""
    rng = streams.generator("directions")
    return bench.run_each([[edit.elsewhere(rng) for edit in edits] for _ in range(count)])


def random_effect(bench: Bench, controls: Sequence[Reading]) -> float | None:
    """The typical size of their effect."""
    return float(np.mean([abs(bench.change(reading).mean()) for reading in controls])) if controls else None


def effect_claim(check: str, unit: str, noun: str, estimate: Estimate, margin: float, deed: str) -> Claim:
    """The claim that `deed`, such as "zeroing C", changes `unit`."""
    sentence = deed[0].upper() + deed[1:]
    if estimate.units == 1:  # a single number is exact for these inputs, and says nothing of others
        exact = Estimate(estimate.value, estimate.value, estimate.value, 1)
        if abs(estimate.value) > margin:
            return Claim(check, Verdict.ESTABLISHED, f"{sentence} changes the {unit} on these inputs.", None, exact)
        needs = "It does not on these; a metric with one number per input would give an interval."
        return Claim(check, Verdict.INCONCLUSIVE, undecided(f"{deed} changes the {unit} on any input"), needs=needs)
    return judged(
        check, None, estimate, margin, "",
        yes=f"{sentence} {'raises' if estimate.value > 0 else 'lowers'} the {unit}.",
        no=f"{sentence} does not change the {unit}, on average, by more than {margin:.2g}.",
        question=f"{deed} changes the {unit}",
        units=noun,
        two_sided=True,
    )  # fmt: skip


def beyond_random(claim: Claim, bench: Bench, random: float | None, deed: str) -> Claim:
    """Any disturbance raises a metric with no sign, so a shift says nothing of a site unless it beats the control's."""
    if not (bench.unsigned and claim.verdict is Verdict.ESTABLISHED and claim.estimate and random):
        return claim
    if claim.estimate.low > random:
        return claim
    summary = undecided(f"{deed} matters more than any disturbance of its size")
    needs = f"Equal moves in random directions give {random:.2g}. A metric with a sign would say more."
    return replace(claim, verdict=Verdict.INCONCLUSIVE, summary=summary, needs=needs)


def _has_row_effects(bench: Bench, change: Array) -> bool:
    """In closed loop, and with a sampling planner, any edit scatters single rows."""
    return isinstance(bench, Forward) and change.ndim > 0


def compute_strength(bench: Bench, change: Array) -> float:
    """Return the size of an effect for ranking, by both of the measures that `reading_claim` judges."""
    row_effect = np.abs(change).mean() / _ROW_MARGIN_FACTOR if _has_row_effects(bench, change) else 0.0
    return float(max(abs(change.mean()), row_effect))


def reading_claim(check: str, bench: Bench, reading: Reading, margin: float, deed: str, alpha: float) -> Claim:
    """`effect_claim` for one run, unless the mean would hide what happened."""
    change = bench.change(reading)
    if reading.broken > bench.intact.broken:
        return Claim(check, Verdict.ESTABLISHED, f"After {deed}, {reading.broken:.0%} of outputs are NaN or infinite.")
    claim = effect_claim(check, bench.unit, bench.noun, bench.estimate(change, alpha), margin, deed)
    if claim.verdict is not Verdict.ESTABLISHED and _has_row_effects(bench, change):
        size = bench.estimate(np.abs(change), alpha)
        if size.low > _ROW_MARGIN_FACTOR * margin:
            summary = f"After {deed}, single rows move in both directions, although their mean may not."
            return Claim(check, Verdict.ESTABLISHED, summary, None, size, "mean size of the change", margin)
    return claim


def support_claims(off: Mapping[str, float | None]) -> list[Claim]:
    question = "the edited activations are ones that the system really meets"
    known = {name: share for name, share in off.items() if share is not None}
    if not known:
        return [untested("support", None, question, "It needs at least 8 real activations to compare with.")]
    worst = max(known, key=known.__getitem__)
    if known[worst] > 0.25:
        summary = (
            f"Edits leave the data: after {worst}, {known[worst]:.0%} of activations are further from real ones than "
            "95% of real ones are. Its effect may reflect that, and not the information removed."
        )
        return [Claim("support", Verdict.ESTABLISHED, summary)]
    which = f"After {worst}, edited" if len(known) == 1 else "Edited"
    return [Claim("support", Verdict.ESTABLISHED, f"{which} activations stay about as near real ones as real ones do.")]
