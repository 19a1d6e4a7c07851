"""Pictures that reach the encoder flipped, turned, scrambled by a reshape, or with their colours in another order."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from worldprobe.core import nests, thresholds
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.model import WorldModel
from worldprobe.core.nests import Nest
from worldprobe.core.pictures import axes_of
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component
from worldprobe.evidence.case import Need
from worldprobe.repairs.base import Edit, Family, Fix, Names
from worldprobe.repairs.observations import converting, undo_choices
from worldprobe.repairs.tuning import Guess, best
from worldprobe.results.sections import listed

_REVERSED = (2, 1, 0)


def taken(pictures: Tensor, axis: int, order: Array) -> Tensor:
    return pictures[(..., order, *[slice(None)] * (-axis - 1))]


def _relaid(pictures: Tensor, from_planes: bool) -> Tensor:
    """The same numbers and shape, with each pixel's colours brought together, or else each colour's pixels."""
    if (axis := axes_of(tuple(pictures.shape[1:]))[2]) is None:
        return pictures
    grouped = (pictures.shape[axis], -1) if from_planes else (-1, pictures.shape[axis])
    return pictures.reshape(*pictures.shape[:-3], *grouped).swapaxes(-2, -1).reshape(pictures.shape)


@dataclass(frozen=True, repr=False, kw_only=True)
class Image(Edit):
    """Transposes each picture in the observation, reverses its `rows` or `columns`, and reorders its `colours`.

    Before that, `layout` undoes a reshape that stood in for moving the colour axis: "planes" if the numbers of each
    colour lie together where they should alternate, and "pixels" for the reverse.
    """

    check: ClassVar[str] = "image-wiring"
    part: ClassVar[Component] = Component.PERCEPTION
    layer: ClassVar[int] = 1
    transpose: bool = False
    rows: bool = False
    columns: bool = False
    colours: tuple[int, ...] = ()
    layout: str = ""
    undo: bool = False

    @property
    def complexity(self) -> float:
        mistakes = (self.transpose or self.rows or self.columns) + bool(self.colours) + bool(self.layout)
        unusual = thresholds.PRICE_OF_MIRRORING * (self.colours not in ((), _REVERSED))
        return (mistakes + unusual) * (1 + thresholds.PRICE_OF_UNDOING * self.undo)

    def variants(self, subject: Subject) -> list[Fix]:
        """A model that hardly minds colour fits several orders alike, and reversal is the usual mistake."""
        return [] if self.colours in ((), _REVERSED) else [replace(self, colours=_REVERSED)]

    def _convert(self, seen: Nest, back: bool = False) -> Nest:
        def picture(leaf: Tensor) -> Tensor:
            if not nests.is_picture(shape := tuple(leaf.shape[1:])):
                return leaf
            rows, columns, colours = axes_of(shape)
            if self.layout and not back:
                leaf = _relaid(leaf, self.layout == "planes")
            if self.transpose and not back:
                leaf = leaf.swapaxes(rows, columns)
            for axis, wanted in ((rows, self.rows), (columns, self.columns)):
                if wanted:
                    leaf = taken(leaf, axis, np.arange(leaf.shape[axis])[::-1].copy())
            if self.colours and colours and leaf.shape[colours] == len(self.colours):
                leaf = taken(leaf, colours, np.argsort(self.colours) if back else np.array(self.colours))
            leaf = leaf.swapaxes(rows, columns) if self.transpose and back else leaf
            return _relaid(leaf, self.layout != "planes") if self.layout and back else leaf

        return nests.apply(picture, seen)

    def parts(self, model: WorldModel) -> dict[str, Any]:
        undo = self.undo or model.observe is None
        return converting(model, self._convert, (lambda seen: self._convert(seen, back=True)) if undo else None)

    def words(self, names: Names) -> tuple[str, str]:
        turns = {(False, True, False): "upside down", (False, False, True): "mirrored left to right"}
        turns |= {(False, True, True): "turned by half a turn", (True, False, False): "transposed"}
        turns |= {(True, True, True): "mirrored along a diagonal", (False, False, False): ""}
        turn = turns.get((self.transpose, self.rows, self.columns), "turned by a quarter turn")
        faults = [turn] if turn else []
        steps = ["transpose it"] if self.transpose else []
        steps += [f"reverse its {name}" for name in ("rows", "columns") if getattr(self, name)]
        if self.colours == _REVERSED:
            faults.append("with its colours in reverse order, as BGR is to RGB")
            steps.append("reverse its colours")
        elif self.colours:
            faults.append("with its colours in the wrong order")
            steps.append(f"take its colours in the order {list(self.colours)}")
        if self.layout:
            faults.append("scrambled, with the layouts of channels first and channels last mixed up")
            steps.insert(0, "move the colour axis by a transpose, not a reshape")
        return f"The model reads the image {listed(faults)}.", f"Before observe, {listed(steps)}."


def _guesses(base: Guess) -> Iterator[Guess]:
    shapes = list(filter(nests.is_picture, nests.layout(base.windows.seen[0]).values()))
    if not shapes or base.get(Image):
        return
    square = all(shape[axes_of(shape)[0]] == shape[axes_of(shape)[1]] for shape in shapes)
    coloured = any((axis := axes_of(shape)[2]) and shape[axis] == 3 for shape in shapes)
    for undo in undo_choices(base.windows):
        turns = itertools.product((False, True) if square else (False,), (False, True), (False, True))
        turned = best(base.having(Image(transpose=t, rows=r, columns=c, undo=undo)) for t, r, c in turns)
        yield turned
        if coloured:
            orders = list(itertools.permutations(range(3)))[:0:-1]
            recoloured = best(base.having(Image(colours=order, undo=undo)) for order in orders)
            yield recoloured
            yield turned.having(replace(turned.get(Image), colours=recoloured.get(Image).colours))
        if any((axis := axes_of(shape)[2]) and shape[axis] > 1 for shape in shapes):
            yield from (base.having(Image(layout=layout, undo=undo)) for layout in ("planes", "pixels"))


FAMILY = Family("images", needs=(Need.PICTURES,), guesses=_guesses)
