"""A head whose output is a squashed or stretched copy of the truth, as when its training transform is not undone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from worldprobe.core import arrays, thresholds
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.model import WorldModel
from worldprobe.core.verdicts import Component
from worldprobe.evidence.agreement import Measure, Via
from worldprobe.evidence.case import PLANNING, Case, Need
from worldprobe.evidence.experience import Units
from worldprobe.evidence.readings import varies
from worldprobe.repairs.base import Edit, Family, Fix, Names
from worldprobe.repairs.head_scale import head_readings
from worldprobe.repairs.support import PICKS, Support

_LARGEST_LOGARITHM = 30.0
_KNOTS = 12
_MUZERO_SLOPE = 0.001


class _Curve(NamedTuple):
    """`of_size(x, library)` maps a magnitude. The sign is kept."""

    of_size: Callable[[Tensor, Any], Tensor]
    fault: str
    formula: str


def _muzero_inverse(x: Tensor, library: Any) -> Tensor:
    # The usual form subtracts nearly equal numbers, which single precision cannot afford.
    shifted = x + 1 + _MUZERO_SLOPE
    return (2 * shifted / (1 + (1 + 4 * _MUZERO_SLOPE * shifted) ** 0.5)) ** 2 - 1


_CURVES = {
    "symexp": _Curve(
        lambda x, library: library.expm1(library.clip(x, 0, _LARGEST_LOGARITHM)),
        "is a squashed copy of the true one: it is left in symlog space",
        "sign(x) * (exp(|x|) - 1)",
    ),
    "symlog": _Curve(
        lambda x, library: library.log1p(x),
        "is a stretched copy of the true one: symexp is applied once too often",
        "sign(x) * log(1 + |x|)",
    ),
    "square": _Curve(lambda x, library: x**2, "is the square root of the true one", "sign(x) * x**2"),
    "square root": _Curve(lambda x, library: x**0.5, "is the square of the true one", "sign(x) * sqrt(|x|)"),
    "MuZero's inverse": _Curve(
        _muzero_inverse,
        "is a squashed copy of the true one: MuZero's square-root scaling is not undone",
        "the inverse of sign(x) * (sqrt(|x| + 1) - 1) + 0.001 * x",
    ),
}


@dataclass(frozen=True, repr=False)
class _Undistorting(Edit):
    check: ClassVar[str] = "head-distortion"
    part: ClassVar[Component] = Component.OBJECTIVE
    layer: ClassVar[int] = 7
    head: str

    def convert(self, output: Tensor) -> Tensor:
        raise NotImplementedError

    def parts(self, model: WorldModel) -> dict[str, Any]:
        head = model.part(self.head).unguarded
        return {self.head: lambda *inputs, rng=None: self.convert(arrays.summable(head(*inputs, rng=rng)))}

    def support(self, case: Case, others: Sequence[Fix] = ()) -> Support | None:
        case = case.with_model(others)
        if self.head == "value":
            backups, discount = case.backups, case.subject.gamma
            rows, before = backups.rows, np.abs(backups.targets(discount) - backups.values)
            after = np.abs(backups.targets(discount, self.convert) - self.convert(backups.values))
            restores = _beats(backups.error(discount, self.convert), backups.least_error_by_a_gain(discount))
        elif found := head_readings(case, self.head, held_out=True):
            rows, guess, real = found
            before, after = np.abs(guess - real), np.abs(self.convert(guess) - real)
            restores = _beats(_error(self.convert(guess), real), _error_of_a_line(guess, real))
        else:
            return None
        removed = Units.of(case.data).ratio(before - after, before, rows, case.alpha / PICKS)
        measure = Measure(Via.of_head(self.head))
        return Support(removed, measure, (measure,), restores)


@dataclass(frozen=True, repr=False)
class Decode(_Undistorting):
    """Puts a head's output through a known curve: "symexp", "symlog", "square", "square root" or "MuZero's inverse"."""

    by: str

    def convert(self, output: Tensor) -> Tensor:
        library = arrays.namespace(output)
        return library.sign(output) * _CURVES[self.by].of_size(abs(output), library)

    def words(self, names: Names) -> tuple[str, str]:
        curve = _CURVES[self.by]
        return f"The {self.head} {curve.fault}.", f"Apply {self.by} to the {self.head} head: {curve.formula}."


@dataclass(frozen=True, repr=False)
class Straighten(_Undistorting):
    """Puts a head's output through the rising broken line that takes `outputs` to `truths`."""

    outputs: Sequence[float]
    truths: Sequence[float]

    @property
    def complexity(self) -> float:
        return thresholds.PRICE_OF_A_CURVE

    def convert(self, output: Tensor) -> Tensor:
        library, slopes = arrays.namespace(output), (np.diff(self.truths) / np.diff(self.outputs)).tolist()
        total = self.truths[0] + slopes[0] * (output - self.outputs[0])
        for knot, before, after in zip(self.outputs[1:], slopes, slopes[1:], strict=False):
            total = total + (after - before) * library.clip(output - knot, 0, None)
        return total

    def words(self, names: Names) -> tuple[str, str]:
        pairs = ", ".join(f"{self.outputs[i]:.3g} for {self.truths[i]:.3g}" for i in (0, len(self.outputs) // 2, -1))
        fault = f"The {self.head} is a distorted copy of the true one: it keeps the order, but gives {pairs}."
        return fault, f"Undo the transform that the {self.head} was trained in. This line does so by a fitted curve."


def _error(guess: Array, real: Array) -> float:
    """The root of the squared error's share of the variance, so that it is in the units of `Backups.error`."""
    return float(np.nan_to_num(np.sqrt(np.mean((guess - real) ** 2) / real.var()), nan=np.inf))


def _error_of_a_line(guess: Array, real: Array) -> float:
    return _error(np.polyval(np.polyfit(guess, real, 1), guess), real)


def _beats(curve: float, line: float) -> bool:
    """Whether a curve fits well, and better than a line does."""
    return curve < thresholds.CURVE_FITS and curve < line


def _fitted(guess: Array, real: Array) -> Straighten | None:
    edges = np.unique(
        np.r_[np.quantile(guess, np.linspace(0, 1, _KNOTS // 2)), np.linspace(guess.min(), guess.max(), _KNOTS // 2)]
    )
    groups = [np.digitize(guess, edges) == place for place in np.unique(np.digitize(guess, edges))]
    outputs, truths = ([float(f"{np.median(values[group]):.4g}") for group in groups] for values in (guess, real))
    rising = [0, *(i for i in range(1, len(groups)) if outputs[i] > max(outputs[:i]) and truths[i] > max(truths[:i]))]
    return Straighten("reward", [outputs[i] for i in rising], [truths[i] for i in rising]) if len(rising) > 2 else None


def _for_the_reward(case: Case) -> Iterator[Fix]:
    found = head_readings(case, "reward", held_out=False)
    if found is None or not (varies(found.guess) and varies(found.real)):
        return
    _, guess, real = found
    line = _error_of_a_line(guess, real)
    known = min((Decode("reward", by) for by in _CURVES), key=lambda fix: _error(fix.convert(guess), real))
    error = _error(known.convert(guess), real)
    if _beats(error, line) and error < thresholds.IMPROVED * _error(guess, real):
        yield known
    elif line > thresholds.CURVE_FITS / 2 and (curve := _fitted(guess, real)):
        error = _error(curve.convert(guess), real)
        if _beats(error, line / thresholds.BETTER_FIT):
            yield curve


def _by_level(case: Case) -> list[Decode]:
    """The two curves that best bring a value which is far from its rewards' level back to it."""
    backups, discount = case.backups, case.subject.gamma

    def off(read: Callable[[Array], Array]) -> float:
        return abs(float(np.log(backups.implied_reward(discount, read) + 1e-300)))

    if discount == 1 or off(np.asarray) < np.log(thresholds.VALUE_LEVEL):
        return []
    fixes = sorted((Decode("value", by) for by in _CURVES), key=lambda fix: off(fix.convert))
    return [fix for fix in fixes if off(fix.convert) < np.log(thresholds.VALUE_LEVEL)][:2]


def _propose(case: Case) -> Iterator[Fix]:
    yield from _for_the_reward(case)
    if case.subject.model.has("value") and case.subject.model.has("reward"):
        backups, discount = case.backups, case.subject.gamma
        known = min((Decode("value", by) for by in _CURVES), key=lambda fix: backups.error(discount, fix.convert))
        error = backups.error(discount, known.convert)
        if error < thresholds.IMPROVED * backups.error(discount) and _beats(
            error, backups.least_error_by_a_gain(discount)
        ):
            yield known


FAMILY = Family("distortions", _propose, (Need.ENOUGH_DATA,))
BY_LEVEL = Family("value level", _by_level, (*PLANNING, Need.VALUE_HEAD, Need.REWARD_HEAD))
"""A trained value is too rough for one step to single out a curve, so its level nominates and closed loop decides."""
