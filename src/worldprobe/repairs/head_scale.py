"""Heads whose sign, scale or offset is wrong, where that can change which plan is best."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from worldprobe.core import thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.model import WorldModel
from worldprobe.core.verdicts import Component
from worldprobe.evidence.agreement import Measure, Via
from worldprobe.evidence.case import Case, Need
from worldprobe.evidence.experience import Units, sample_rows
from worldprobe.evidence.readings import correlation, read_head, truth_of, varies
from worldprobe.repairs.affine import times
from worldprobe.repairs.base import Family, Fix, Names
from worldprobe.repairs.support import PICKS, Support

_MOST_ROWS = 4000
_VALUE_GAINS = (0.0, 0.1, 10.0)


class Readings(NamedTuple):
    rows: Array
    guess: Array
    real: Array


def head_readings(case: Case, head: str, held_out: bool) -> Readings | None:
    if not case.subject.model.has(head) or (truth := truth_of(head, case.data, case.subject.gamma)) is None:
        return None
    rng = case.seed("head scale").generator("halves")
    half = Units.of(case.data).split((0.5, 0.5), rng)[held_out]
    rows, latents = sample_rows(np.intersect1d(half, truth.rows), _MOST_ROWS, rng), case.latents
    if not len(rows):
        return None
    with case.running() as runtime:
        guess = read_head(runtime, head, latents, case.data, rows)
    return Readings(rows, guess, truth.values[rows]) if np.isfinite(guess).all() else None


def _close(guess: Array, real: Array) -> bool:
    return bool(np.mean((guess - real) ** 2) < thresholds.RESTORED * real.var())


def _is_straight(guess: Array, real: Array) -> bool:
    guess = (guess - guess.mean()) / guess.std()
    line, curve = (np.mean((np.polyval(np.polyfit(guess, real, degree), guess) - real) ** 2) for degree in (1, 5))
    return bool(curve > thresholds.A_STEP * line)


def gives_the_reward(case: Case) -> bool:
    """Whether the head has the real reward's values on held-out episodes. Much else merely correlates with them."""
    found = head_readings(case, "reward", held_out=True)
    return found is not None and _close(found.guess, found.real)


@dataclass(frozen=True, repr=False)
class Rescale(Fix):
    """Multiplies a head's output by `gain` and adds `offset`: for a wrong sign or scale, or an inverted `done`."""

    check: ClassVar[str] = "objective-wiring"
    layer: ClassVar[int] = 7
    head: str
    gain: float = 1.0
    offset: float = 0.0

    @property
    def component(self) -> Component:
        return Component.OBJECTIVE

    @property
    def lossless(self) -> bool:
        """A value's scale depends on the policy and the horizon, so only its sign can be called wrong."""
        return self.gain == -1 if self.head == "value" else self.gain != 0

    @property
    def complexity(self) -> float:
        return 1.0 if self.lossless else thresholds.PRICE_UNEXPLAINED

    def parts(self, model: WorldModel) -> dict[str, Any]:
        head = model.part(self.head).unguarded
        return {self.head: lambda *inputs, rng=None: self.gain * (head(*inputs, rng=rng) * 1.0) + self.offset}

    def support(self, case: Case, others: Sequence[Fix] = ()) -> Support | None:
        if not self.lossless or (found := head_readings(case.with_model(others), self.head, held_out=True)) is None:
            return None
        rows, guess, real = found
        if self.head == "value":
            guess, real = ((x - x.mean()) / (x.std() or 1.0) for x in (guess, real))
        before, after = (guess - real) ** 2, (self.gain * guess + self.offset - real) ** 2
        removed = Units.of(case.data).ratio(before - after, before, rows, case.alpha / PICKS)
        measure = Measure(Via.of_head(self.head))
        return Support(removed, measure, (measure,), self.head == "done" or self._restores(guess, real))

    def _restores(self, guess: Array, real: Array) -> bool:
        if not varies(real):
            return True
        agreement = abs(correlation(guess, real))
        if self.head == "value":
            return agreement > thresholds.REVERSED_VALUE
        if self.gain < 0 and _close(-guess, real):
            return agreement > thresholds.REVERSED_HEAD
        # Any monotone distortion of a head also lies near a line, so a line must fit closely, or as well as a curve.
        return agreement > thresholds.LINEAR_HEAD or (agreement > thresholds.ROUGH_HEAD and _is_straight(guess, real))

    def words(self, names: Names) -> tuple[str, str]:
        if self.head == "done" and self.gain:
            return "The termination head is inverted: it gives the chance of going on.", "Use 1 - done."
        if not self.gain:
            return f"The {self.head} head misleads the planner.", f"Plan without {self.head}, or retrain it."
        fault = f"comes out {times(self.gain)}"
        if 1 / thresholds.SAME_SIZE < self.gain < thresholds.SAME_SIZE:
            fault = f"is off by {-self.offset:.3g}"
        shift = f" and add {self.offset:.3g}" if self.offset else ""
        return f"The {self.head} {fault}.", f"Multiply the {self.head} by {self.gain:.3g}{shift}."


def _reward_fix(guess: Array, real: Array, ends: bool, valued: bool) -> Rescale | None:
    """An offset matters if plans can end, and a scale if the reward is added to a value."""
    agreement = correlation(guess, real)
    if not agreement:
        return Rescale("reward", -1.0) if not varies(real) and guess.mean() * real.mean() < 0 else None
    gain, offset = (float(f"{x:.3g}") for x in np.polyfit(guess, real, 1))
    if abs(offset) < thresholds.REWARD_OFFSET * real.std():
        offset = 0.0
    rescaled = not 1 / thresholds.REWARD_SCALE < gain < thresholds.REWARD_SCALE
    if abs(agreement) > thresholds.REVERSED_HEAD and ((ends and offset) or (valued and rescaled)):
        return Rescale("reward", gain, offset)
    return Rescale("reward", -1.0) if agreement < -thresholds.OPPOSED_REWARD else None


def _propose(case: Case) -> Iterator[Fix]:
    has, plans = case.subject.model.has, case.subject.acts and case.subject.planner is not None
    reward = head_readings(case, "reward", held_out=False)
    if reward and (fix := _reward_fix(reward.guess, reward.real, has("done"), has("value") and plans)):
        yield fix
    done = head_readings(case, "done", held_out=False)
    if done and np.mean(np.abs(done.guess - done.real)) > thresholds.INVERTED_DONE:
        yield Rescale("done", -1.0, 1.0)
    value = head_readings(case, "value", held_out=False)
    if value and correlation(value.guess, value.real) < -thresholds.OPPOSED_VALUE:
        yield Rescale("value", -1.0)
    if plans and has("value") and has("reward") and Component.OBJECTIVE in case.suspects:
        yield from (Rescale("value", gain) for gain in _VALUE_GAINS)


FAMILY = Family("head scale", _propose, (Need.ENOUGH_DATA,))
