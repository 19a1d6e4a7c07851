"""Measures what an edit did to the variation at its site, and describes that measurement."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.interpret.editing.edits import Edit
from worldprobe.interpret.editing.sites import Spot
from worldprobe.interpret.editing.witnesses import MOST_RETAINED, Support, retained

_ROUNDING_ULPS = 8
"""Values that differ by fewer units in the last place than this may differ only by rounding."""
_TOLERANCE_RANGE = (1e-12, 1e-6)
"""Bounds on that relative tolerance. A mean of many doubles errs by more, and in half precision it would be 1%."""


def _read_site(spot: Spot, edit: Edit, support: Support) -> tuple[Array, Array, Array]:
    """Return the site's values `[N, k]` without and with `edit`, and the magnitude `[k]` that sets their rounding."""
    own = np.nan_to_num(support.own, posinf=0, neginf=0)
    if spot.code:  # Other features overlap a feature's direction, so read its coefficient instead.
        before = spot.code(own)
        rank = before.shape[1]
        targets = [
            np.broadcast_to(edit.target(values, visit), (*values.shape[:-1], rank)).reshape(-1, rank)
            for visit, values in support.recorder.tape.items()
        ]
        return before, np.vstack(targets), np.abs(before).max(0)
    edited = np.nan_to_num(support.edited(edit), posinf=0, neginf=0)
    return own @ spot.basis, edited @ spot.basis, (np.maximum(np.abs(own), np.abs(edited)) @ np.abs(spot.basis)).max(0)


@dataclass(frozen=True)
class Removal:
    """Attributes:
    varied_before, varies_after: Whether the site's values differ between inputs, without and with the edit.
    changed: Whether the edit changed any value.
    retained: The fraction of the original variation that is still present. NaN if there are too few rows to tell.
    """

    varied_before: bool
    varies_after: bool
    changed: bool
    retained: float

    @staticmethod
    def from_edit(spot: Spot, edit: Edit, support: Support) -> "Removal":
        """Compare the recorded activations at `spot` with the same activations after `edit`."""
        before, after, magnitude = _read_site(spot, edit, support)
        rounding = _ROUNDING_ULPS * float(np.finfo(next(iter(support.recorder.tape.values())).dtype).eps)
        tolerance = np.clip(rounding, *_TOLERANCE_RANGE) * magnitude

        def extract_variation(values: Array) -> Array:
            centred = support.centred(values)
            return np.where(np.abs(centred).max(0) > tolerance, centred, 0.0)

        old, new = extract_variation(before), extract_variation(after)
        varies_after, changed = (np.abs(new) > rounding * magnitude).any(), (np.abs(after - before) > tolerance).any()
        return Removal(bool(old.any()), bool(varies_after), bool(changed), retained(old, new))

    @staticmethod
    def from_parts(parts: Sequence["Removal"]) -> "Removal":
        """Return the measurement of several spots that were edited together."""
        fractions = [part.retained for part in parts]
        return Removal(
            any(part.varied_before for part in parts),
            any(part.varies_after for part in parts),
            any(part.changed for part in parts),
            max((value for value in fractions if value > MOST_RETAINED), default=float(np.max(fractions))),
        )

    @property
    def is_valid(self) -> bool:
        """Whether no more than `MOST_RETAINED` of the variation was measured to survive."""
        return not self.retained > MOST_RETAINED

    def describe_ablation(self) -> str:
        if not self.varied_before:
            outcome = "only changed its value" if self.changed else "changed nothing"
            return f"The site is the same for all of these inputs, so there was nothing to remove. The edit {outcome}."
        if not self.is_valid:
            return f"{self.retained:.0%} of the site's variation is still there, so this ablation shows nothing."
        if not self.varies_after:
            return "The site's information is gone: it now has the same value for every input."
        summary = "The site's values were swapped for others, so it still varies."
        if math.isnan(self.retained):
            return f"{summary} There are too few inputs to test whether the new values follow the old ones."
        return f"{summary} The new values show no sign of following the old ones."

    def describe_patch(self) -> str:
        if not self.changed:
            return "The site is the same in the source and the base, so the patch changed nothing."
        return "The site's values were swapped for the source's."
