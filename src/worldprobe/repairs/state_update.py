"""Repairs to how observations are gathered over time: frames stacked in the wrong order, or a memory that misleads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from worldprobe.core import arrays, nests, thresholds
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.model import WorldModel
from worldprobe.core.nests import Nest
from worldprobe.core.verdicts import Component
from worldprobe.evidence.agreement import Carried, Windows
from worldprobe.evidence.case import CLOSED_LOOP, Case, Need
from worldprobe.repairs.base import Edit, Family, Fix, Names
from worldprobe.repairs.carrying import Carrying, beside_heads, carries
from worldprobe.repairs.observations import converting, undo_choices
from worldprobe.repairs.tuning import Guess

_MOST_FRAMES = 8
_WRONG_ORDER = "Frames are stacked in the wrong order: the model takes the oldest of the {} for the newest."


@dataclass(frozen=True, repr=False)
class FrameOrder(Edit):
    """Reverses the `frames` that lie along one `axis` of one `array` of the observation. The batch axis is 0."""

    check: ClassVar[str] = "frame-order"
    part: ClassVar[Component] = Component.PERCEPTION
    layer: ClassVar[int] = 1
    frames: int
    axis: int = 1
    array: int = 0
    undo: bool = False

    @property
    def complexity(self) -> float:
        return thresholds.PRICE_OF_A_KNOWN_MISTAKE * (1 + thresholds.PRICE_OF_UNDOING * self.undo)

    def _convert(self, seen: Nest) -> Nest:
        leaves = nests.leaves(seen)
        order = np.arange(leaves[self.array].shape[self.axis]).reshape(self.frames, -1)[::-1].flatten()
        leaves[self.array] = leaves[self.array][(*[slice(None)] * self.axis, order)]
        return nests.with_leaves(seen, leaves)

    def parts(self, model: WorldModel) -> dict[str, Any]:
        return converting(model, self._convert, self._convert if self.undo or model.observe is None else None)

    def words(self, names: Names) -> tuple[str, str]:
        return _WRONG_ORDER.format(self.frames), "Reverse the order of the stacked frames before observe."


@dataclass(frozen=True, repr=False)
class Restack(Carrying):
    """For an encoder that stacks the last `frames` itself: shows them to it anew at each step, newest first."""

    check: ClassVar[str] = "frame-order"
    part: ClassVar[Component] = Component.PERCEPTION
    frames: int
    idle: Any

    @property
    def complexity(self) -> float:
        return thresholds.PRICE_OF_RESTACKING

    def parts(self, model: WorldModel) -> dict[str, Any]:
        observe, predict = model.part("observe"), model.part("predict")

        def restacked(pair: Any, action: Tensor, seen: Nest, rng: Any = None) -> Carried:
            latent = observe(None, None, seen, rng=rng)
            if pair is None:
                idle = arrays.beside(np.array([self.idle] * nests.rows(seen)), nests.leaves(latent)[0])
                return Carried(latent, ((idle, seen),) * self.frames)
            shown = ((action, seen), *pair[1][:-1])
            for taken, frame in shown:
                latent = observe(latent, taken, frame, rng=rng)
            return Carried(latent, shown)

        return beside_heads(model) | {
            "observe": restacked,
            "predict": lambda pair, action, rng=None: Carried(predict(pair[0], action, rng=rng), pair[1]),
        }

    def words(self, names: Names) -> tuple[str, str]:
        return _WRONG_ORDER.format(self.frames), "Put each new frame at the other end of the stack in observe."


@dataclass(frozen=True, repr=False)
class Afresh(Fix):
    """Encodes each observation as if it were the first."""

    check: ClassVar[str] = "afresh"
    layer: ClassVar[int] = 6

    @property
    def component(self) -> Component:
        return Component.PERCEPTION

    @property
    def complexity(self) -> float:
        return thresholds.PRICE_OF_AN_ADAPTER

    def parts(self, model: WorldModel) -> dict[str, Any]:
        observe = model.part("observe").unguarded
        return {"observe": lambda latent, action, seen, rng=None: observe(None, None, seen, rng=rng)}

    def words(self, names: Names) -> tuple[str, str]:
        return "The encoder's memory misleads it.", "As a stopgap, encode each observation with no memory."


def _stacks(before: Array, after: Array) -> Iterator[tuple[int, int]]:
    """The axes along which one step's frames come back, moved on by one, in the next step; and how many there are."""
    for axis in range(1, before.ndim):
        for frames in range(min(_MOST_FRAMES, before.shape[axis]), 1, -1):
            if before.shape[axis] % frames == 0 and not np.array_equal(before, after):
                old, new = np.split(before, frames, axis), np.split(after, frames, axis)
                if np.array_equal(old[1:], new[:-1]) or np.array_equal(old[:-1], new[1:]):
                    yield frames, axis
                    break


def _depth(windows: Windows) -> int | None:
    """How many frames the latent depends on, if only a few."""

    def latent(first: int) -> Array:
        windows.runtime.seed(windows.streams, "depth")
        found = windows.runtime.observe(None, None, windows.seen[first])
        for step in range(first + 1, len(windows.seen)):
            found = windows.runtime.observe(found, windows.plans[:, step - 1], windows.seen[step])
        return nests.flatten(found)

    whole, count, depth = latent(0), len(windows.seen), None
    for first in range(1, count - 1):
        if not np.array_equal(latent(first), whole):
            break
        depth = count - first
    return depth


def _guesses(base: Guess) -> Iterator[Guess]:
    windows = base.windows
    if base.get(FrameOrder) or carries(base):
        return
    for array, pair in enumerate(zip(nests.leaves(windows.seen[-2]), nests.leaves(windows.seen[-1]), strict=True)):
        for frames, axis in _stacks(*pair):
            yield from (base.having(FrameOrder(frames, axis, array, undo)) for undo in undo_choices(windows))
    if windows.memory and (depth := _depth(windows)):
        idle = windows.data.action_space.idle.tolist()
        # A stack that holds actions too needs one frame more to fill it.
        yield from (base.having(Restack(frames, idle)) for frames in (depth, depth - 1) if frames > 1)


def _propose(case: Case) -> Iterator[Fix]:
    if Component.PERCEPTION in case.suspects and case.halves is not None and case.halves.train.memory:
        yield Afresh()


FAMILY = Family("frame order", guesses=_guesses)
AFRESH = Family("afresh", _propose, (*CLOSED_LOOP, Need.ENCODER))
