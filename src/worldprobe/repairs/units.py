"""The changes of units that people mix up."""

import math

from worldprobe.core import thresholds

_LARGER_AND_SMALLER = {
    180 / math.pi: ("degrees", "radians"),
    255.0: ("0 to 255", "0 to 1"),
    1000.0: ("thousandths, such as millimetres,", "whole units"),
    100.0: ("hundredths, such as centimetres,", "whole units"),
}
"""For each factor, the unit in which a reading is the larger number, and the other."""
GAINS = tuple(float(f"{factor**power:.4g}") for factor in _LARGER_AND_SMALLER for power in (1, -1))
OF_PICTURES = (255.0, float(f"{1 / 255:.4g}"))


def known_gain(gain: float, within: float = thresholds.SAME_UNITS) -> float | None:
    return next((known for known in GAINS if 1 / within < gain / known < within), None)


def mix_up(gain: float) -> str:
    """The mistake that a gain undoes, as a clause to go after its size. Empty if it is no known one."""
    if gain not in GAINS:
        return ""
    larger, smaller = list(_LARGER_AND_SMALLER.values())[GAINS.index(gain) // 2]
    given, wanted = (larger, smaller) if gain < 1 else (smaller, larger)
    return f" (as if given {given} where it expects {wanted.rstrip(',')})"
