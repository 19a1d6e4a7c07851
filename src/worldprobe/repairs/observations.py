"""Observations that reach the encoder with the wrong gain, offset, sign or order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from scipy import optimize

from worldprobe.core import thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.model import WorldModel
from worldprobe.core.nests import Nest
from worldprobe.core.verdicts import Component
from worldprobe.evidence.agreement import Via, Windows
from worldprobe.repairs.affine import MOST_CHANNELS, Affine, affine_guesses
from worldprobe.repairs.base import Family, Fix, Knob, Names
from worldprobe.repairs.tuning import Guess

_MANY_GAINS = 6
_NORMALISE = "Normalise observations exactly once before observe, with the statistics of training."


def converting(
    model: WorldModel, convert: Callable[[Nest], Nest], back: Callable[[Nest], Nest] | None
) -> dict[str, Any]:
    """The parts of a model whose observations are converted on the way in and, with `back`, on the way out."""
    observe = model.part("observe").unguarded
    parts: dict[str, Any] = {"observe": lambda z, a, seen, rng=None: observe(z, a, convert(seen), rng=rng)}
    if model.has("decode"):
        decode = model.part("decode").unguarded
        parts["decode"] = (lambda z, rng=None: back(decode(z, rng=rng))) if back else model.decode or (lambda z: z)
    return parts


def undo_choices(windows: Windows) -> list[bool]:
    """Whether the decoder shares the mistake. With no encoder it must, since the latent is then what is decoded."""
    if windows.model.observe is None or windows.model.decode is None:
        return [windows.model.observe is None]
    errors, vias = windows.intact.errors, np.array([measure.via for measure in windows.measures])
    decoded, imagined = errors[vias == Via.DECODED], errors[vias == Via.IMAGINED_OBSERVATION]
    if decoded.max() < thresholds.WORTH_MENDING:  # the two agree, and an edit to one alone would end that
        return [True]
    return [False] if decoded.sum() > thresholds.A_STEP * imagined.sum() else [False, True]


@dataclass(frozen=True, repr=False, kw_only=True)
class Observation(Affine):
    """Converts observations on their way into `observe`. With `undo`, decoded ones are converted back."""

    check: ClassVar[str] = "observation-wiring"
    layer: ClassVar[int] = 2
    undo: bool = False
    for_reward: bool = field(default=False, repr=False)
    """Whether only the reward gains, as when a goal is misplaced in a system that is the same everywhere."""
    known_as: str = field(default="", repr=False, compare=False)
    """A sentence that gives the mistake its usual name."""
    spreads: Sequence[float] = field(default=(), repr=False, compare=False)
    """Each channel's deviation in the data, which a normaliser's gains would follow."""

    @property
    def complexity(self) -> float:
        """Mirroring every observation explains, in a symmetric system, whatever mirroring the action does.

        Of the two it is the less likely mistake.
        """
        mirrored = thresholds.PRICE_OF_MIRRORING * (self.gain < 0)
        mistakes = min(super().complexity, thresholds.PRICE_OF_A_NORMALISER if self.is_one_mistake else np.inf)
        return mistakes * (1 + mirrored + thresholds.PRICE_OF_UNDOING * self.undo)

    @property
    def component(self) -> Component:
        return Component.OBJECTIVE if self.for_reward else Component.PERCEPTION

    def parts(self, model: WorldModel) -> dict[str, Any]:
        undo = self.undo or model.observe is None
        return converting(model, self._convert, (lambda seen: self._convert(seen, back=True)) if undo else None)

    def signal(self, knob: Knob, windows: Windows) -> Array:
        return self._scaled(knob, windows.values)

    def extended(self, windows: Windows) -> Iterator[Fix]:
        if len(self.gains) > 1 and len(shared := set(self.gains.values())) == 1:
            for channel in set(windows.columns.tolist()) - set(self.gains):
                yield replace(self, gains={**self.gains, channel: min(shared)})

    def moves_observations(self, knob: Knob, windows: Windows) -> tuple[int, Array] | None:
        if knob.channel is None or self.undo or windows.model.observe is None:
            return None
        source = self.order.get(knob.channel, knob.channel)
        if knob.neutral:
            return source, windows.flat_seen[..., source]
        sign = np.sign(self.gain * self.gains.get(knob.channel, 1.0))
        return source, np.asarray(sign * (windows.values[:, source].std() or 1.0))

    def words(self, names: Names) -> tuple[str, str]:
        fault, remedy = self._words("observation", names.observation, "observe")
        if self.is_one_mistake:  # so many numbers are each known only roughly
            fault, remedy = "reads each observation with a wrong scale of its own.", _NORMALISE
        known_as = "A misplaced goal does that." if self.for_reward and self.offsets else self.known_as
        return f"The {'reward' if self.for_reward else 'model'} {fault} {known_as}".strip(), remedy

    def recognised(self, windows: Windows) -> Fix:
        if (
            self.order
            and self.order.items() <= {pair for order in _quaternion_orders(windows.values) for pair in order.items()}
            and len(self.order) % 4 == 0
        ):
            return replace(self, known_as="They are a quaternion, with w at the wrong end: wxyz against xyzw.")
        return replace(self, known_as=self._normaliser())

    @property
    def _has_own_gains(self) -> bool:
        """Whether most channels have one, as they get from a normaliser."""
        enough = len(set(self.gains.values())) >= max(2, len(self.spreads) / 2)
        return bool(self.spreads) and enough and min(self.gains.values()) > 0 and not self.order

    @cached_property
    def _follows_spreads(self) -> int:
        """1 if the gains are about the channels' spreads, -1 if their inverses, and otherwise 0."""
        if not self._has_own_gains:
            return 0
        live = np.flatnonzero(self.spreads).tolist()
        gains = np.log([abs(self.gain) * self.gains.get(channel, 1.0) for channel in live])
        spreads = np.log(np.take(self.spreads, live))
        for sign in (-1, 1):
            if np.median(np.abs(gains - sign * spreads)) < thresholds.LIKE_A_NORMALISER * np.median(np.abs(spreads)):
                return sign
        return 0

    @property
    def is_one_mistake(self) -> bool:
        """A few gains can be told one by one, and must each bear the doubts."""
        return self._follows_spreads != 0 and len(self.gains) >= max(_MANY_GAINS, 0.8 * np.count_nonzero(self.spreads))

    def _normaliser(self) -> str:
        how = {-1: "is missing", 1: "is applied once too often", 0: "has stale statistics, or another run's"}
        return f"That is what happens if a normaliser {how[self._follows_spreads]}." if self._has_own_gains else ""


def _quaternion_orders(values: Array) -> Iterator[dict[int, int]]:
    """For each four channels of unit length, the two ways of moving one from end to end."""
    for first in range(values.shape[1] - 3):
        four = values[:, first : first + 4]
        if np.abs(np.linalg.norm(four, axis=1) - 1).mean() < thresholds.UNIT_LENGTH and four.std(0).min():
            for shift in (1, -1):
                yield {first + place: first + (place + shift) % 4 for place in range(4)}


def _from_decoder(windows: Windows) -> Observation:
    """Encoding and decoding should return the observation. If it returns an affine shuffle of it, invert that."""
    real = windows.values
    read = np.nan_to_num(windows.runtime.decode(windows.start, windows.seen[0]), posinf=0, neginf=0)
    covariance = (read - read.mean(0)).T @ (real - real.mean(0)) / len(real)
    correlation = np.abs(covariance) / (np.outer(read.std(0), real.std(0)) + 1e-30)
    in_place = 0.05 * np.eye(len(correlation))  # breaks ties between channels that move together
    order, gains, offsets = dict[int, int](), dict[int, float](), dict[int, float]()
    for output, source in np.column_stack(optimize.linear_sum_assignment(correlation + in_place, True)).tolist():
        if source != output:
            order[source] = output
        if correlation[output, source] > thresholds.SAME_CHANNEL:
            slope = covariance[output, source] / real[:, source].var()
            offset = real[:, source].mean() - read[:, output].mean() / slope
            if abs(slope - 1) > thresholds.VISIBLE_DISTORTION:
                gains[source] = float(1 / slope)
            if abs(offset) > thresholds.VISIBLE_DISTORTION * real[:, source].std():
                offsets[source] = float(offset)
    return Observation(order=order, gains=gains, offsets=offsets)


def _guesses(base: Guess) -> Iterator[Guess]:
    windows, begun = base.windows, base.get(Observation)
    spreads = () if windows.pooled else windows.values.std(0).tolist()
    for fix in [begun] if begun else [Observation(undo=undo, spreads=spreads) for undo in undo_choices(windows)]:
        yield from affine_guesses(base.having(fix), Observation, windows.values, by_channel=not windows.pooled)
        if not (windows.pooled or fix.order):
            orders = list(_quaternion_orders(windows.values))
            # One driver's convention is usually that of all its quaternions.
            together = [{k: v for order in orders[way::2] for k, v in order.items()} for way in (0, 1)]
            yield from (base.having(replace(fix, order=order)) for order in (*orders, *together * (len(orders) > 2)))
    if windows.model.decode is not None and not (begun or windows.pooled) and windows.values.shape[1] <= MOST_CHANNELS:
        yield base.having(replace(_from_decoder(windows), spreads=spreads))


FAMILY = Family("observations", guesses=_guesses)
