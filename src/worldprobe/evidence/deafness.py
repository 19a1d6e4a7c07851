"""What a function does not notice of its inputs: whole channels, their extremes, their sign, or small changes."""

from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError

_TAIL = 0.1
"""A limit is looked for only if it cuts off this share of the real values."""
_BISECTIONS = 14
_FAR = 30.0
_SMALL_CHANGE = 0.05
"""In deviations of the channel."""


class Loss(Enum):
    ALL = auto()
    EXTREMES = auto()
    SIGN = auto()
    DETAIL = auto()


class Deafness(NamedTuple):
    """`low` and `high` are the limits beyond which the extremes are lost."""

    loss: Loss
    channel: int
    low: float = -np.inf
    high: float = np.inf


def _limit(hears: Callable[[float, float], bool], extreme: float, tail: float, other: float) -> float | None:
    """The value nearest to `other` that still gives the output of `extreme`, if the whole tail gives it."""
    if tail == extreme or hears(tail, extreme):
        return None
    digits = 3 - int(np.ceil(np.log10(abs(other - extreme))))
    for _ in range(_BISECTIONS):
        middle = (tail + other) / 2
        tail, other = (tail, middle) if hears(middle, extreme) else (middle, other)
    return round(tail, digits) + 0.0


def deafness(function: Callable[[Array], Array], inputs: Array, real: Array) -> list[Deafness]:
    """`function` maps a few `inputs`, `[rows, channels]`, to outputs by row. `real` are many such inputs."""
    usual, found = function(inputs), []
    if not np.array_equal(usual, function(inputs)):
        return []
    for channel in np.flatnonzero(np.ptp(real, axis=0)).tolist():
        with suppress(InputError):  # the user's code may rightly refuse values that do not belong together
            found.append(_of_channel(function, inputs, usual, channel, real[:, channel]))
    return list(filter(None, found))


def _of_channel(
    function: Callable[[Array], Array], inputs: Array, usual: Array, channel: int, real: Array
) -> Deafness | None:
    def output(value: Array | float) -> Array:
        changed = inputs.copy()
        changed[:, channel] = value
        return function(changed)

    def hears(first: float, second: float) -> bool:
        return not np.array_equal(output(first), output(second))

    least, lower, middle, upper, most = np.quantile(real, [0, _TAIL, 0.5, 1 - _TAIL, 1]).tolist()
    own = inputs[:, channel]
    if not (hears(least, most) or hears(least, middle)):
        # All real values may round to one level, or lie beyond a limit.
        far = _FAR * max(abs(least), abs(most))
        below, above = hears(-far, middle), hears(middle, far)
        return Deafness(Loss.DETAIL if below and above else Loss.ALL, channel) if below == above else None
    if lower < 0 < upper and np.array_equal(output(-own), usual):
        return Deafness(Loss.SIGN, channel)
    if (real % 1).any() and _is_coarse(output, own, usual, _SMALL_CHANGE * real.std(), (lower, upper)):
        return Deafness(Loss.DETAIL, channel)
    low, high = _limit(hears, least, lower, most), _limit(hears, most, upper, least)
    if low is None and high is None:
        return None
    return Deafness(Loss.EXTREMES, channel, -np.inf if low is None else low, np.inf if high is None else high)


def _is_coarse(
    output: Callable[[Array], Array], own: Array, usual: Array, nudge: float, span: tuple[float, float]
) -> bool:
    """Whether no row ever follows two small changes running. Inside a clip's limits each does."""
    if (output(own + nudge) != usual).any(1).mean() > 0.5:
        return False
    grid = np.linspace(*span, len(own))
    first, second, third = (output(grid + step * nudge / 10) for step in range(3))
    return not ((first != second).any(1) & (second != third).any(1)).any()
