"""What a subspace search shows and says."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from worldprobe.core import stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Verdict
from worldprobe.interpret.editing.experiments import support_claims
from worldprobe.interpret.editing.sites import Code, Site, along
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, judged, untested


class Hits(NamedTuple):
    """For each held-out row, amounts whose ratio of sums is an interchange accuracy."""

    reached: Array
    whole: Array
    groups: Array

    def estimate(self, alpha: float = stats.ALPHA) -> Estimate:
        return stats.grouped_ratio(self.reached, self.whole, self.groups, alpha)

    def lead(self, other: "Hits", alpha: float) -> Estimate:
        own, theirs = (stats.linearised(*(stats.sums(v, one.groups) for v in one[:2])) for one in (self, other))
        return stats.ratio(own - theirs, np.ones(len(own)), alpha)


@dataclass(frozen=True, eq=False, repr=False)
class Subspace(Result):
    """Attributes:
    directions: Orthonormal rows `[rank, width]`.
    code: If the projection onto `directions` is oblique, the map from activations to coordinates along them.
    most: The rank of the whole site.
    found, random: By rank, on held-out rows.
    idle: The accuracy of changing nothing.
    probe: Its name, its largest angle to the subspace in degrees, and the accuracy of its own interchange.
    """

    origin: Site
    name: str
    noun: str
    most: int
    directions: Array
    code: Code | None
    found: Mapping[int, Hits]
    random: Mapping[int, Hits]
    idle: Hits
    untrained: Hits | None
    probe: tuple[str, float, Hits] | None
    off_support: float | None
    notes: Sequence[Claim]
    alpha: float

    @property
    def site(self) -> Site:
        """The subspace, for any other intervention."""
        return along(self.origin, self.directions, None, self.code)

    @property
    def accuracy(self) -> Estimate:
        """On held-out rows: the share that get the expected class, or else the share of the effect reproduced."""
        return self.found[len(self.directions)].estimate()

    @property
    def angle(self) -> float | None:
        """To the probe's directions, in degrees."""
        return self.probe and self.probe[1]

    def section(self) -> Section:
        rank, ranks = len(self.directions), sorted(self.found)
        rows = [
            (
                r,
                self.found[r].estimate(),
                self.random[r].estimate().value,
                self.untrained.estimate().value if self.untrained and r == rank else None,
            )
            for r in ranks
        ]
        table = Table("Held-out interchange accuracy", ("rank", "learned", "random", "untrained model"), rows)
        series = [
            Series.of("learned", ranks, [row[1] for row in rows], role="main"),
            Series("random subspaces", ranks, [row[2] for row in rows], role="baseline"),
        ]
        if self.untrained:
            series.append(Series("untrained model", [rank], [self.untrained.estimate().value], role="baseline"))
        if self.probe:
            series.append(Series(self.probe[0], [rank], [self.probe[2].estimate().value]))
        chart = Chart("Interchange accuracy against rank", "line", "rank", "held-out accuracy", series)
        text = (
            f"An interchange gives part of {self.name} the source's value. Accuracy is 1 if that has the whole effect."
        )
        return Section("Subspace search", text, [table], [chart] if self.idle.whole.any() else [], list(self._claims()))

    def _claims(self) -> Iterator[Claim]:
        yield from self.notes
        if any(note.verdict is not Verdict.ESTABLISHED for note in self.notes):
            return
        rank, alpha, units = len(self.directions), self.alpha / 3, f"held-out {self.noun}"
        own, what = self.found[rank], f"rank {rank} subspace of {self.name}"
        idle = self.idle.estimate().value
        way = own.estimate(alpha).mapped(1 / max(1 - idle, 1e-9), -idle / max(1 - idle, 1e-9))
        if rank == self.most:
            needs = f"At rank {rank} every subspace is the whole site. Ask for a lower one."
            yield untested("subspace", None, f"part of {self.name} carries the behaviour", needs)
            return
        # A random interchange can do any amount of harm, so beating it is no merit unless doing nothing is beaten too.
        lead = own.lead(max(self.random[rank], self.idle, key=lambda hits: hits.estimate().value), alpha)
        yes = f"A {what} carries the behaviour, and random ones do not."
        if way.low < thresholds.CARRIES:
            yes = f"A {what} carries {way.value:.0%} of the behaviour, which is more than random ones do."
        yield judged(
            "subspace", None, lead, thresholds.BEYOND_CHANCE, "lead in accuracy", yes=yes,
            no=f"The search found no {what} that beats both random ones and doing nothing.",
            question=f"a {what} carries the behaviour", units=units,
        )  # fmt: skip
        if lead.exceeds(thresholds.BEYOND_CHANCE) is not Verdict.ESTABLISHED:
            return
        yield self._against_untrained(own, alpha, units)
        if self.probe:
            name, angle, hits = self.probe
            summary = f"The subspace lies {angle:.0f} degrees from {name}, whose own interchange has this accuracy."
            yield Claim("probe", Verdict.ESTABLISHED, summary, None, hits.estimate())
        yield from support_claims({"the interchange": self.off_support})
        yield untested("necessity", None, "the behaviour needs this subspace", "Ablate result.site to find out.")

    def _against_untrained(self, own: Hits, alpha: float, units: str) -> Claim:
        question = "the subspace is owed to training"
        if self.untrained is None:
            return untested("untrained", None, question, "Give the same bench with a new model as untrained=.")
        return judged(
            "untrained", None, own.lead(self.untrained, alpha), thresholds.BEYOND_CHANCE, "lead in accuracy",
            yes="The same search does worse in an untrained model.",
            no="An untrained model has as good a subspace, so having one is no credit to training.",
            question=question, units=units,
        )  # fmt: skip
