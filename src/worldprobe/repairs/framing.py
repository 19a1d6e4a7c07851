"""Pictures that are shifted, squashed or cropped, as by a moved camera or another way of resizing."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from worldprobe.core import nests
from worldprobe.core.arrays import Tensor
from worldprobe.core.model import WorldModel
from worldprobe.core.pictures import axes_of
from worldprobe.core.verdicts import Component
from worldprobe.evidence.case import Need
from worldprobe.repairs.base import Edit, Family, Names
from worldprobe.repairs.images import taken
from worldprobe.repairs.observations import converting
from worldprobe.repairs.tuning import Guess, best
from worldprobe.results.sections import counted, listed

_SHIFTS = (-0.22, -0.1, 0.1, 0.22)
"""As shares of the picture's side."""
_ZOOMS = (0.7, 1.4)
_FINER_ZOOM = 1.07
_MOST_STEPS = 6


@dataclass(frozen=True, repr=False, kw_only=True)
class Reframe(Edit):
    """Rolls each picture `down` and `right` by so many pixels, and makes it `taller` and `wider` about its centre."""

    check: ClassVar[str] = "image-framing"
    part: ClassVar[Component] = Component.PERCEPTION
    layer: ClassVar[int] = 1
    down: int = 0
    right: int = 0
    taller: float = 1.0
    wider: float = 1.0

    @property
    def complexity(self) -> float:
        """It has sizes, so it must fit better than a flip does."""
        return 1.3 * (bool(self.down or self.right) + (self.taller != 1 or self.wider != 1))

    @property
    def is_sized(self) -> bool:
        """A roll is undone exactly, but a zoom crops."""
        return self.taller != 1 or self.wider != 1

    def _reframed(self, leaf: Tensor) -> Tensor:
        if not nests.is_picture(shape := tuple(leaf.shape[1:])):
            return leaf
        for axis, shift, zoom in zip(
            axes_of(shape)[:2], (self.down, self.right), (self.taller, self.wider), strict=True
        ):
            side = leaf.shape[axis]
            sources = np.rint((np.arange(side) - (side - 1) / 2) / zoom + (side - 1) / 2).astype(int)
            leaf = taken(leaf, axis, (np.clip(sources, 0, side - 1) - shift) % side)
        return leaf

    def parts(self, model: WorldModel) -> dict[str, Any]:
        return converting(model, lambda seen: nests.apply(self._reframed, seen), None)

    def words(self, names: Names) -> tuple[str, str]:
        faults = []
        for shift, back, forth in ((self.down, "up", "down"), (self.right, "left", "right")):
            if shift:
                faults.append(f"shifted {back if shift > 0 else forth} by about {counted(abs(shift), 'pixel')}")
        if self.taller == self.wider != 1:
            how = "shrunk, as by padding," if self.wider > 1 else "enlarged, as by a crop,"
            faults.append(f"{how} to about {1 / self.wider:.0%} of its size")
        else:
            for zoom, side in ((self.taller, "height"), (self.wider, "width")):
                if zoom != 1:
                    faults.append(f"{'squashed' if zoom > 1 else 'stretched'} to about {1 / zoom:.0%} of its {side}")
        remedy = "Place the camera, and crop and resize its pictures, as in training."
        return f"The model reads the image {listed(faults)}.", remedy


def _neighbours(fix: Reframe, step: int) -> Iterator[Reframe]:
    for sign in (1, -1):
        if fix.down or fix.right:
            yield from (replace(fix, down=fix.down + sign * step), replace(fix, right=fix.right + sign * step))
        zooms = {name: getattr(fix, name) for name in ("taller", "wider") if getattr(fix, name) != 1}
        if zooms:
            yield replace(fix, **{name: round(zoom * _FINER_ZOOM**sign, 2) for name, zoom in zooms.items()})


def _guesses(base: Guess) -> Iterator[Guess]:
    shapes = list(filter(nests.is_picture, nests.layout(base.windows.seen[0]).values()))
    if not shapes or base.windows.model.observe is None or base.get(Reframe):
        return
    height, width = (shapes[0][axis] for axis in axes_of(shapes[0])[:2])
    starts = [Reframe(down=round(share * height)) for share in _SHIFTS]
    starts += [Reframe(right=round(share * width)) for share in _SHIFTS]
    for zoom in _ZOOMS:
        starts += [Reframe(taller=zoom), Reframe(wider=zoom), Reframe(taller=zoom, wider=zoom)]
    guess = best(map(base.having, starts))
    for _ in range(_MOST_STEPS if guess.cost < base.cost else 0):
        better = best([guess, *map(base.having, _neighbours(guess.get(Reframe), max(1, width // 32)))])
        if better is guess:
            break
        guess = better
    yield guess


FAMILY = Family("framing", needs=(Need.PICTURES,), guesses=_guesses)
