"""Adaptive group testing: find the sites whose attribution estimate is wrong, whatever their estimated rank.

A saturated site has an estimate near zero, so neither the top-ranked sites nor a random sample is likely to include it.
Every site is therefore patched as a member of some groups, and a group whose effect differs from the sum of its
members' estimates is bisected.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from worldprobe.core import thresholds

type Group = tuple[str, ...]
"""The names of sites at one tensor that are patched together."""


class GroupTests(NamedTuple):
    """Attributes:
    shares: By site, the measured share if the site was patched alone, and otherwise its estimate.
    groups: The measured share of each group of several sites.
    """

    shares: dict[str, float]
    groups: dict[Group, float]

    def compute_discrepancy(self, group: Group) -> float:
        """Return the absolute difference of the group's share from its members' sum, or infinity if that is NaN."""
        difference = abs(self.groups[group] - sum(self.shares[name] for name in group))
        return float(np.nan_to_num(difference, nan=np.inf))


def _build_separating_groups(names: Sequence[str], rng: np.random.Generator) -> list[Group]:
    """Return about `log2(len(names))` groups that cover `names` and separate every pair, whose errors might cancel."""
    codes = (1 + rng.permutation(len(names))).tolist()
    return [
        tuple(name for name, code in zip(names, codes, strict=True) if code >> bit & 1)
        for bit in range(len(names).bit_length())
    ]


class _GroupTester:
    def __init__(self, estimates: Mapping[str, float], measure: Callable[[Sequence[Group]], Sequence[float]]) -> None:
        self.results, self._measure = GroupTests(dict(estimates), {}), measure
        self._measured: set[Group] = set()
        self._bisected: set[Group] = set()

    def measure_groups(self, groups: Sequence[Group]) -> None:
        pending = [group for group in dict.fromkeys(groups) if group and group not in self._measured]
        self._measured.update(pending)
        for group, share in zip(pending, self._measure(pending) if pending else (), strict=True):
            if len(group) == 1:
                self.results.shares[group[0]] = share
            else:
                self.results.groups[group] = share

    def select_unmeasured(self, names: Sequence[str]) -> Group:
        return tuple(name for name in names if (name,) not in self._measured)

    def select_strongest(self, count: int) -> list[Group]:
        ranked = sorted(self.results.shares, key=lambda name: -abs(self.results.shares[name]))
        return [(name,) for name in self.select_unmeasured(ranked[:count])]

    def select_refinement(self, names: Sequence[str]) -> list[Group]:
        """Return the next groups to patch among `names`, which share a tensor. Empty if all discrepancies are small."""
        members = set(names)
        tested = [group for group in self.results.groups if group[0] in members]
        discrepancies = {
            group: self.results.compute_discrepancy(group) for group in tested if group not in self._bisected
        }
        failing = [group for group, discrepancy in discrepancies.items() if discrepancy > thresholds.SLIGHT_SHARE]
        # The discrepancy per member follows one wrong site to the end, after which its other groups agree.
        for group in sorted(failing, key=lambda group: -discrepancies[group] / len(group)):
            self._bisected.add(group)
            if suspects := self.select_unmeasured(group):
                if len(tested) >= len(unmeasured := self.select_unmeasured(names)):  # Bisection is no longer cheaper.
                    return [(name,) for name in unmeasured]
                return [suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]]
        return []


def run_group_tests(
    estimates: Mapping[str, float],
    names_by_tensor: Sequence[Sequence[str]],
    measure: Callable[[Sequence[Group]], Sequence[float]],
    strongest_count: int,
    rng: np.random.Generator,
) -> GroupTests:
    """Patch groups and single sites until every group's share is within `SLIGHT_SHARE` of its sum, or is bisected.

    Args:
        estimates: The estimated share of each site.
        names_by_tensor: A partition of `estimates`. Groups stay within one tensor, because patches of successive
            layers overwrite each other and are not additive even in a linear model.
        measure: Returns the real share of each group.
        strongest_count: How many of the sites with the largest final shares are patched alone.
    """
    tester = _GroupTester(estimates, measure)
    pending = tester.select_strongest(strongest_count)
    patched_alone = {name for (name,) in pending}
    for names in names_by_tensor:
        others = [name for name in names if name not in patched_alone]
        groups = _build_separating_groups(others, rng)
        pending += groups if len(others) > 2 * len(groups) else [(name,) for name in others]
    while pending:
        tester.measure_groups(pending)
        pending = [group for names in names_by_tensor for group in tester.select_refinement(names)]
        pending = pending or tester.select_strongest(strongest_count)
    return tester.results
