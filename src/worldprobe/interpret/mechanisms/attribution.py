"""Attribution patching: a whole sweep of patches, estimated from a few passes and corrected by real ones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from worldprobe.core import stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.keeping import keeping
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Verdict
from worldprobe.evidence.readings import correlation
from worldprobe.interpret.editing.agent_benches import ClosedLoop, as_bench
from worldprobe.interpret.editing.benches import Bench, NoGradient
from worldprobe.interpret.editing.edits import Edit, Replayed
from worldprobe.interpret.editing.experiments import FEW, Layout, Sites, sham_of
from worldprobe.interpret.editing.patching import INTO_BASE, INTO_SOURCE, NO_DIFFERENCE, Patched, donor_targets, patched
from worldprobe.interpret.editing.sites import Place, Spot, merged
from worldprobe.interpret.mechanisms.first_order import FirstOrder, first_order
from worldprobe.interpret.mechanisms.group_testing import Group, GroupTests, run_group_tests
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, listed, undecided, untested

_ROUNDING = 1e-3
_MOST_IN_CLOSED_LOOP = 2 * FEW


@dataclass(frozen=True, eq=False)
class _Sweep:
    """One direction.

    Attributes:
        exact: Real patches of the sites that have no estimate.
        lacking: Why there is no gradient, if there is none.
    """

    bench: Bench
    donor: Bench
    direction: str
    linear: FirstOrder
    exact: Mapping[str, Patched]
    lacking: str = ""

    @staticmethod
    def of(bench: Bench, donor: Bench, sites: Sites, direction: str, streams: Streams) -> "_Sweep":
        try:
            sweep = _Sweep(bench, donor, direction, first_order(bench, donor, sites, streams.generator("signs")), {})
        except NoGradient as reason:
            layout = Layout.of(bench, sites, whole_tape=True)
            if isinstance(bench, ClosedLoop) and len(layout.groups) > _MOST_IN_CLOSED_LOOP:
                raise InputError(
                    f"Attribution needs gradients, and {reason}. Use wp.Imagined, or wp.Decisions with a policy. "
                    "wp.patch runs every site for real."
                ) from None
            nothing = FirstOrder(layout, donor_targets(layout, donor), {}, {}, {})
            sweep = _Sweep(bench, donor, direction, nothing, {}, str(reason))
        unknown = [name for name in sweep.linear.layout.groups if name not in sweep.linear.shares]
        sweep = replace(sweep, exact=sweep.really(list(dict.fromkeys([*unknown, *sweep.unreached]))))
        if np.isnan(list(sweep.shares.values())).any():
            raise InputError(NO_DIFFERENCE)
        return sweep

    @cached_property
    def unreached(self) -> list[str]:
        """The sites that no gradient reaches, or that have such visits which do matter.

        A late visit may rightly be unread. One patch of all such visits together shows that.
        """
        linear, edits = self.linear, []
        partly = [name for name in linear.blind if linear.by_visit[name].any()]
        for name in partly:
            (spot,) = merged(linear.layout.groups[name])
            visits = zip(linear.targets[spot.place].tape.items(), linear.blind[name], strict=True)
            edits.append(Edit.at(spot, Replayed(dict(visit for visit, is_blind in visits if is_blind))))
        matters = bool(edits) and sham_of(self.bench, edits) is not None
        return [name for name in linear.blind if matters or name not in partly]

    def really(self, names: Sequence[str]) -> dict[str, Patched]:
        if not names:
            return {}
        found = patched(self.bench, self.donor, self.linear.layout, self.linear.targets, names, self.direction)
        return {case.site: case for case in found}

    @cached_property
    def shares(self) -> dict[str, float]:
        real = {name: case.share(case.reading) for name, case in self.exact.items()}
        return {name: real[name] if name in real else self.linear.shares[name] for name in self.linear.layout.groups}

    def _patch_groups(self, groups: Sequence[Group]) -> list[Patched]:
        """Patch the sites of each group together. A group of one keeps its site's name."""
        layout, spots_by_name = self.linear.layout, dict[str, list[Spot]]()
        for group in groups:
            spots = [spot for name in group for spot in layout.groups[name]]
            units = [spot.units for spot in spots if spot.units is not None]
            if len(units) == len(spots) > 1:  # One mask replaces an edit per site.
                spots = [replace(spots[0], units=np.concatenate(units))]
            spots_by_name[" + ".join(group)] = spots
        layout = replace(layout, groups=spots_by_name)
        return patched(self.bench, self.donor, layout, self.linear.targets, spots_by_name, self.direction)

    def validate_estimates(self, strongest_count: int, rng: np.random.Generator) -> "_Validation":
        """Test every estimate by real patches. With `strongest_count=0`, test none."""
        estimates = {name: share for name, share in self.shares.items() if name not in self.exact}
        names_by_place, patches = dict[Place, list[str]](), dict[str, Patched]()
        for name in estimates if strongest_count else ():
            names_by_place.setdefault(self.linear.layout.groups[name][0].place, []).append(name)

        def measure_shares(groups: Sequence[Group]) -> list[float]:
            cases = self._patch_groups(groups)
            patches.update({case.site: case for case, group in zip(cases, groups, strict=True) if len(group) == 1})
            return [case.share(case.reading) for case in cases]

        tests = run_group_tests(estimates, list(names_by_place.values()), measure_shares, strongest_count, rng)
        return _Validation({**self.shares, **tests.shares}, patches, tests)


@dataclass(frozen=True, eq=False)
class _Validation:
    """Attributes:
    shares: By site, the real share where the site was patched alone, and otherwise the estimate.
    patches: The real patches of the single sites that have an estimate.
    """

    shares: Mapping[str, float]
    patches: Mapping[str, Patched]
    tests: GroupTests

    @cached_property
    def ranked(self) -> list[str]:
        return sorted(self.shares, key=lambda name: -abs(self.shares[name]))

    def find_unexplained_group(self) -> Group | None:
        """Return the group whose share differs most from its sum, among those that fail and still hold an estimate."""
        failing = [
            group
            for group, share in self.tests.groups.items()
            if self.tests.compute_discrepancy(group)
            > max(thresholds.SLIGHT_SHARE, thresholds.ESTIMATE_FAILS * abs(share))
            and any(name not in self.patches for name in group)
        ]
        return max(failing, key=self.tests.compute_discrepancy, default=None)


def _find_failures(pairs: Mapping[str, tuple[float, float]]) -> list[str]:
    """Return the sites whose `(estimate, real share)` disagree, ordered by decreasing error."""
    strongest = max((abs(real) for _, real in pairs.values()), default=0.0)
    trifle = np.clip(thresholds.BESIDE_THE_STRONGEST * strongest, _ROUNDING, thresholds.SLIGHT_SHARE)
    return [
        name
        for name, (estimate, real) in sorted(pairs.items(), key=lambda item: -abs(item[1][0] - item[1][1]))
        if not abs(estimate - real) <= max(trifle, thresholds.ESTIMATE_FAILS * abs(real))
    ]


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(Result):
    """Shares are as for `Patching`. The real patches run when a share is first read."""

    sweeps: Mapping[str, _Sweep]
    controls: int
    streams: Streams
    alpha: float

    def _sweep(self, direction: str) -> _Sweep:
        if direction not in self.sweeps:
            raise InputError(f"The directions are {list(self.sweeps)}. Pass both_ways=True for the other.")
        return self.sweeps[direction]

    def __getitem__(self, site: str) -> float:
        return self._validations[INTO_BASE].shares[site]

    def matrix(self, direction: str = INTO_BASE) -> Array:
        """Shares, `[layers, groups of units]`: real where a site was patched alone, and otherwise estimated."""
        return self._sweep(direction).linear.layout.matrix(self._validations[direction].shares)

    def by_step(self, direction: str = INTO_BASE) -> dict[str, Array]:
        """For each site, the estimate for patching it at only one call. For a latent, that is one imagined step.

        It is NaN where no gradient reaches, and at a site whose estimate a real patch contradicts.
        """
        sweep = self._sweep(direction)
        if sweep.lacking:
            raise InputError(f"There are no estimates by step, as {sweep.lacking}. Patch with wp.Imagined(at=step).")
        draws = sweep.bench.draws
        found = dict(sweep.linear.by_visit)
        for name in sweep.linear.blind.keys() & sweep.exact.keys():
            found[name] = np.where(sweep.linear.blind[name], np.nan, found[name])
        for name in _find_failures(self._beside_real(direction)):
            found[name] = np.full(len(found[name]), np.nan)
        return {name: values.reshape(draws, -1).sum(0) for name, values in found.items()}

    @cached_property
    def _validations(self) -> dict[str, _Validation]:
        return {
            direction: sweep.validate_estimates(self.controls, self.streams.generator("checks"))
            for direction, sweep in self.sweeps.items()
        }

    @property
    def checked(self) -> dict[str, tuple[float, float]]:
        """By site, its estimate and what real patching gives."""
        return self._beside_real(INTO_BASE)

    def _beside_real(self, direction: str) -> dict[str, tuple[float, float]]:
        estimates, validation = self.sweeps[direction].shares, self._validations[direction]
        return {name: (estimates[name], validation.shares[name]) for name in validation.patches}

    def _patched(self, direction: str) -> dict[str, Patched]:
        """Every site that was really patched, as a check or for want of an estimate."""
        return {**self.sweeps[direction].exact, **self._validations[direction].patches}

    def _rows(self, most: int | None) -> list[tuple[Any, ...]]:
        rows = []
        for direction, sweep in self.sweeps.items():
            real = self._patched(direction)
            for name in self._validations[direction].ranked[:most]:
                estimate = None if name in sweep.exact else sweep.shares[name]
                rows.append((name, direction, estimate, real[name].share(real[name].reading) if name in real else None))
        return rows

    def table(self, most: int | None = None) -> Table:
        return Table(
            "Share of the difference carried", ("site", "direction", "estimate", "real patch"), self._rows(most)
        )

    def section(self) -> Section:
        own = self.sweeps[INTO_BASE]
        shares = {direction: validation.shares for direction, validation in self._validations.items()}
        charts = [own.linear.layout.heat_map("Attribution: share carried", shares, "Direction")]
        if checked := self.checked:
            estimates, real = np.array(list(checked.values())).T
            ends = [min(0, *estimates, *real), max(0, *estimates, *real)]
            series = [Series("checked sites", estimates, real, role="main"), Series("equal", ends, ends, role="truth")]
            charts.append(Chart("The estimate against real patching", "scatter", "estimate", "real patch", series))
        steps = {} if own.lacking else self.by_step()
        rows = [
            Series(n, np.arange(len(steps[n])), 100 * steps[n])
            for n in self._validations[INTO_BASE].ranked[: 2 * FEW]
            if len(steps.get(n, ())) > 1
        ]
        if rows and len({len(row.x) for row in rows}) == 1:
            charts.append(
                Chart("Percent carried by the strongest sites, at one step only", "heatmap", "step or call", "", rows)
            )
        text = (
            "Each estimate is the gradient at a site, times the source's difference there. 1 is the source's behaviour."
        )
        return Section("Attribution", text, [self.table(FEW)], list(filter(None, charts)), list(self._claims()))

    def _claims(self) -> Iterator[Claim]:
        own = self.sweeps[INTO_BASE]
        if sham := own.linear.layout.sham(own.bench):
            yield sham
            return
        for sweep in self.sweeps.values():
            yield from self._reliability(sweep)
            real, ranked = self._patched(sweep.direction), self._validations[sweep.direction].ranked
            for name in [name for name in ranked if name in real][: max(self.controls, 1)]:
                yield real[name].claim(self.alpha / len(sweep.shares) / len(self.sweeps))
        if not self.controls and (unchecked := len(own.shares) - len(own.exact)):
            needs = "A saturated site has a small estimate and a large effect. Use controls=4 to test every estimate."
            yield untested("estimates", None, f"the {unchecked:,} estimates are right", needs)

    def _reliability(self, sweep: _Sweep) -> Iterator[Claim]:
        if sweep.lacking:
            yield Claim("gradient", Verdict.ESTABLISHED, f"Every site was really patched, as {sweep.lacking}.")
        if blind := [
            name
            for name in sweep.exact
            if name in sweep.linear.blind and abs(sweep.shares[name]) > thresholds.SLIGHT_SHARE
        ]:
            summary = (
                f"No gradient reaches {listed(blind)} at some call, although patching has an effect, "
                "as behind a sampled or saturated unit. Sites with no gradient were really patched."
            )
            yield Claim("gradient", Verdict.ESTABLISHED, summary)
        yield from self._build_linearity_claims(sweep.direction)

    def _build_linearity_claims(self, direction: str) -> Iterator[Claim]:
        pairs, validation = self._beside_real(direction), self._validations[direction]
        if failing := _find_failures(pairs):
            sites = listed([f"{name} ({pairs[name][0]:.2g} for {pairs[name][1]:.2g})" for name in failing])
            summary = f"The linear estimate fails at {len(failing)} of the {len(pairs)} sites checked: {sites}."
            yield Claim("linearity", Verdict.ESTABLISHED, f"{summary} The result holds their real shares.")
        if group := validation.find_unexplained_group():
            needs = (
                f"Patching {len(group):,} sites together gives {validation.tests.groups[group]:.2g}, but their shares "
                f"sum to {sum(validation.shares[name] for name in group):.2g}. Either they interact, or many estimates "
                f"each have an error below {thresholds.SLIGHT_SHARE:g}. wp.patch measures every site."
            )
            yield Claim("estimates", Verdict.INCONCLUSIVE, undecided("the small estimates are right"), needs=needs)
        elif pairs and not failing:
            summary = f"The estimate agrees with real patching at the {len(pairs)} sites checked"
            if len(pairs) > 2 and (agreement := correlation(*np.array(list(pairs.values())).T)):
                summary += f" (correlation {agreement:.2f})"
            if grouped_count := len(validation.tests.shares) - len(pairs):
                summary += f", and in groups that cover the other {grouped_count:,}"
            yield Claim("linearity", Verdict.RULED_OUT, f"{summary}.")


@keeping()
def attribute(
    bench: Bench | Subject,
    sites: Sites,
    source: Any = None,
    *,
    both_ways: bool = False,
    controls: int = 4,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Attribution:
    """Estimate `patch` at every site from a few passes of a torch or JAX model. Without gradients, really patch.

    Args:
        controls: How many of the strongest sites are patched alone. The others are patched in groups, which are
            bisected where they disagree with the estimates. 0 returns the first-order estimates untested.
    """
    require_count("controls", controls, 0)
    bench, streams = as_bench(bench), Streams.of(seed)
    donor = bench.on(source)
    sweeps = {INTO_BASE: _Sweep.of(bench, donor, sites, INTO_BASE, streams)}
    if both_ways:
        sweeps[INTO_SOURCE] = _Sweep.of(donor, bench, sites, INTO_SOURCE, streams)
    return Attribution(sweeps, controls, streams, alpha)
