"""The periods of the channels that `angles=` declares, checked against their values."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from worldprobe.core import angles, nests
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.errors import InputError
from worldprobe.core.nests import Nest
from worldprobe.readers.request import canonical, match

_DEGREES_IN_NAME = re.compile(r"(?<![a-z])deg(rees?)?(?![a-z])|°")
_ROUNDING = 1.01
"""A wrapped angle spans at most this many periods, since rounded values can exceed the exact limits."""
_MAX_SMOOTH_STEP = 0.25
"""As a fraction of a channel's range. Only a channel whose other steps are shorter can be seen to wrap."""


def _wraps_within_range(values: Array, origin: Array) -> bool:
    """Return whether a channel crosses its whole range in single steps, against its motion on both sides."""
    steps, span = values[origin + 1] - values[origin], np.nanmax(values) - np.nanmin(values)
    is_wrap = np.abs(steps) > angles.WRAP * span
    wraps = np.flatnonzero(is_wrap[1:-1]) + 1
    is_reversal = (steps[wraps] * steps[wraps - 1] < 0) & (steps[wraps] * steps[wraps + 1] < 0)
    is_smooth = not (np.abs(steps[~is_wrap]) > _MAX_SMOOTH_STEP * span).any()
    is_glitch = is_wrap[wraps - 1] | is_wrap[wraps + 1]
    return is_smooth and 2 * np.sum(is_reversal & ~is_glitch) > len(wraps)


def _is_consistent(values: Array, origin: Array, period: float) -> bool:
    """Return whether subtracting `values` modulo `period` removes their wraps and changes no other step."""
    span = np.nanmax(values) - np.nanmin(values)
    if span > _ROUNDING * period:
        # The channel is not wrapped to one period, so a step of over half a period must be a whole number of turns.
        turns = np.abs(values[origin + 1] - values[origin]) / period
        is_long = turns > 1 / 2
        return not is_long.any() or bool(
            is_long.mean() < _MAX_SMOOTH_STEP and (np.abs(turns[is_long] - 1) < 1 - angles.WRAP).all()
        )
    return bool(span > period / 2) or not _wraps_within_range(values, origin)


def embed_angles(observations: Nest, names: Sequence[str], declared: Sequence[str] | Mapping[str, float]) -> Nest:
    """Return `observations` with each `declared` angle as a sine and a cosine, so that a wrap is no discontinuity."""
    if not len(declared) or not isinstance(observations, np.ndarray) or observations.shape[1:] != (len(names),):
        return observations
    periods = angles.guess_periods(observations)
    given = {canonical(name): declared[name] if isinstance(declared, Mapping) else 0.0 for name in declared}
    # An observed period takes precedence, so that a wrong declaration is refused later and not cut as resets here.
    for index, name in enumerate(map(canonical, names)):
        periods[index] = (periods[index] or given[name]) if name in given else 0.0
    return angles.embed(observations, periods)


def resolve_periods(episodes: Episodes, declared: Sequence[str] | Mapping[str, float]) -> dict[str, float]:
    """Return the period of each `declared` channel. A bare name has 360 if it wraps at 360 or names degrees, else 2π.

    Raises:
        InputError: A channel's values contradict its period.
    """
    periods = {}
    for given in declared:
        name = match(given, episodes.observation_names, "angles", "The observation")
        values = np.asarray(nests.column(episodes.observations, episodes.observation_names.index(name)), np.float64)
        values = np.where(np.isfinite(values), values, np.nan)
        if isinstance(declared, Mapping):
            period = declared[given]
        elif _DEGREES_IN_NAME.search(name.lower()):
            period = 360.0
        else:
            period = float(angles.wrapping(values[:, None], episodes.origin)[0]) or math.tau
        if not period > 0 or not _is_consistent(values, episodes.origin, period):
            raise InputError(
                f"angles: {name!r} runs from {np.nanmin(values):.4g} to {np.nanmax(values):.4g}, and its steps do not "
                f"fit a period of {period:.4g}. Pass the period in the channel's units, such as "
                f"angles={{{name!r}: 360}} for degrees."
            )
        periods[name] = period
    return periods
