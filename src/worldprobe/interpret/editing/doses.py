"""Dose sweeps: move a site part of the way, or further than the way, from a base state to a source state."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from worldprobe.core import stats
from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.core.randomness import Streams
from worldprobe.core.verdicts import Verdict
from worldprobe.interpret.editing.benches import Bench, Reading
from worldprobe.interpret.editing.edits import Edit, unchanged
from worldprobe.interpret.editing.experiments import (
    Layout,
    beyond_random,
    effect_claim,
    random_controls,
    random_effect,
    reading_claim,
    support_claims,
)
from worldprobe.interpret.editing.patching import SAME_IN_BOTH, donor_targets
from worldprobe.interpret.editing.removal import Removal
from worldprobe.interpret.editing.sites import Site
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, untested

_DOSES = (-0.5, 0.0, 0.25, 0.5, 0.75, 1.0, 1.5)


@dataclass(frozen=True, eq=False, repr=False)
class DoseResponse(Result):
    """Attributes:
    edited, sham: One reading per dose.
    random: Per dose, one reading per random direction.
    off_support: Per dose, the share of edited activations that are far from real ones.
    whole: Whether the site leaves no other direction for the controls to move in.
    differs: Whether the site has other values in the source than in the base.
    """

    bench: Bench
    site: str
    doses: Array
    edited: Sequence[Reading]
    sham: Sequence[Reading]
    random: Sequence[Sequence[Reading]]
    off_support: Sequence[float | None]
    failed: Claim | None
    alpha: float
    whole: bool
    differs: bool = True

    def response(self, channel: int = 0) -> Array:
        """The mean of one output channel at each dose."""
        return np.array([reading.outputs[:, channel].mean() for reading in self.edited])

    def _effect(self, readings: Sequence[Reading]) -> stats.Estimate | None:
        changes = [self.bench.change(reading) for reading in readings]
        return self.bench.estimate(np.mean(changes, axis=0), stats.ALPHA) if changes else None

    def section(self) -> Section:
        rows = [
            (
                float(dose),
                edited.outputs[:, 0].mean(),
                sham.outputs[:, 0].mean(),
                self._effect([edited]),
                self._effect(random),
                off,
            )
            for dose, edited, sham, random, off in zip(
                self.doses, self.edited, self.sham, self.random, self.off_support, strict=True
            )
        ]
        header = (
            "dose",
            f"{self.bench.output}[0]",
            "under the sham",
            f"change in {self.bench.unit}",
            "in random directions",
            "off support",
        )
        table = Table(f"Moving {self.site} from base (0) to source (1)", header, rows)
        caption = "A hollow point is a dose at which most edited activations are far from real ones."
        chart = Chart(
            "Dose and response", "line", "dose", "response", list(self._curves()), ("Response",), caption=caption
        )
        return Section("Dose sweep", "", [table], [chart], [self.failed] if self.failed else list(self._claims()))

    def _curves(self) -> Iterator[Series]:
        outside = [share is not None and share > 0.5 for share in self.off_support]
        arms = {"edit": [[r] for r in self.edited], "sham": [[r] for r in self.sham], "random directions": self.random}
        views = {f"{self.bench.output}[{i}]": i for i in range(min(8, self.edited[0].outputs.shape[1]))} | {
            self.bench.unit: -1
        }
        for view, channel in views.items():
            for name, arm in arms.items():
                if arm[0]:
                    values = (
                        np.mean([r.metric if channel < 0 else r.outputs[:, channel] for r in rs], axis=0) for rs in arm
                    )
                    found = [self.bench.estimate(stats.worst_for_missing(v), stats.ALPHA) for v in values]
                    if name == "edit":
                        yield Series.of(name, self.doses, found, view=(view,), role="main", flagged=outside)
                    else:
                        yield Series(name, self.doses, [e.value for e in found], view=(view,), role="baseline")

    def _claims(self) -> Iterator[Claim]:
        if not self.differs:
            yield untested("dose", None, f"{self.site} matters", SAME_IN_BOTH)
            return
        full, bench = int(np.abs(self.doses - 1).argmin()), self.bench
        deed, change = f"moving {self.site} by dose {self.doses[full]:g}", bench.change(self.edited[full])
        claim = reading_claim("dose", bench, self.edited[full], bench.margin, deed, self.alpha / 2)
        yield claim if self.whole else beyond_random(claim, bench, random_effect(bench, self.random[full]), deed)
        if self.random[full] and abs(change.mean()) > bench.margin and len(np.unique(bench.groups)) > 1:
            beyond = change - np.mean([bench.change(reading) for reading in self.random[full]], axis=0)
            unit = f"{bench.unit}, compared with an equal move in random directions"
            yield effect_claim(
                "specificity", unit, bench.noun, bench.estimate(beyond, self.alpha / 2), bench.margin, deed
            )
        steps = np.diff(self.response()[np.argsort(self.doses)])
        if min(steps.max(initial=0), -steps.min(initial=0)) > 0.2 * np.ptp(self.response()) > 0:
            summary = (
                "The response is not monotonic. With few states or candidate banks, it jumps at each change of argmax."
            )
            yield Claim("monotonic", Verdict.ESTABLISHED, summary)
        yield from support_claims({f"dose {d:g}": off for d, off in zip(self.doses, self.off_support, strict=True)})
        yield untested("faithful", None, "the edit is what a physical change of that variable would do to the latent")


def dose_sweep(
    bench: Bench,
    site: Site,
    source: object = None,
    doses: Sequence[float] | Array = _DOSES,
    *,
    controls: int = 3,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> DoseResponse:
    """Interpolate and extrapolate a site from the bench's states towards `source`, which is as for `patch`."""
    amounts = np.asarray(doses, np.float64)
    if not isinstance(bench, Bench) or amounts.ndim != 1 or not len(amounts) or not np.isfinite(amounts).all():
        raise InputError("dose_sweep takes a bench, such as wp.Decisions(subject, base), and a list of finite doses.")
    layout = Layout.of(bench, site, whole_tape=True)
    spots, targets = [s for group in layout.groups.values() for s in group], donor_targets(layout, bench.on(source))
    variants = [[Edit.at(spot, targets[spot.place], dose) for spot in spots] for dose in amounts]
    removals = [Removal.from_edit(s, Edit.at(s, targets[s.place]), layout.support[s.place]) for s in spots]
    return DoseResponse(
        bench=bench,
        site=" + ".join(layout.groups),
        doses=amounts,
        edited=[bench.run(edits) for edits in variants],
        sham=[bench.run([Edit.at(spot, unchanged, dose) for spot in spots]) for dose in amounts],
        random=[random_controls(bench, edits, controls, Streams.of(seed)) for edits in variants],
        off_support=[layout.off_support(edits) for edits in variants],
        failed=layout.sham(bench),
        alpha=alpha,
        whole=all(spot.basis.shape[1] == spot.width for spot in spots),
        differs=any(removal.changed for removal in removals),
    )
