"""Continuity of position channels, which separates an impact from a reset.

An impact changes velocities within one step, but a position still moves by an amount between its increments before
and after the impact. A reset has no such bound.
"""

import numpy as np

from worldprobe.core.arrays import Array

_MAX_ROWS = 2000
_MIN_RATE_CORRELATION = 0.7
"""Rank correlation between a position's increment and its mean velocity. Substeps and contacts keep it below 1."""
_MIN_RELATIVE_SPEED = 0.1
"""As a fraction of the mean. Slower transitions are those of a system at rest, and their ranks are noise."""
_MIN_REFLECTIONS, _REFLECTION_CORRELATION = 5, -0.95
"""Five independent pairs reach this correlation with probability below 1%."""


def correlate_columns(first: Array, second: Array) -> Array:
    """Return the Pearson correlations `[first columns, second columns]`. A constant column gives 0."""
    first, second = first - first.mean(0), second - second.mean(0)
    return np.asarray(first.T @ second / (np.outer(*(np.linalg.norm(x, axis=0) for x in (first, second))) + 1e-300))


def _rank_columns(values: Array) -> Array:
    return np.column_stack([np.searchsorted(np.sort(column), column) for column in values.T])


def find_positions(values: Array, transitions: Array) -> Array:
    """Return the channels of `values` that integrate another channel over `transitions` and are not velocities."""
    transitions = transitions[:: 1 + len(transitions) // _MAX_ROWS]
    before, after = values[transitions], values[transitions + 1]
    speeds = (np.abs(after - before) / (np.abs(after - before).mean(0) + 1e-300)).mean(1)
    before, after = (rows[speeds >= _MIN_RELATIVE_SPEED * speeds.mean()] for rows in (before, after))
    correlations = correlate_columns(_rank_columns(after - before), _rank_columns(after + before))
    np.fill_diagonal(correlations, 0)
    rates, strengths = correlations.argmax(1), correlations.max(1)
    is_integral = strengths > _MIN_RATE_CORRELATION
    # Near an unstable equilibrium two channels integrate each other. The position has the higher correlation.
    is_integral &= (rates[rates] != np.arange(len(rates))) | (strengths >= strengths[rates])
    return np.setdiff1d(np.flatnonzero(is_integral), rates[is_integral])


def bound_increments(values: Array, begins: Array, predicted: Array | float = 0.0) -> tuple[Array, Array]:
    """Return the lower and upper bounds `[transitions, channels]` on the increments of continuous channels.

    The bounds span zero, `predicted`, and the adjacent increments within the episodes that `begins` marks.
    """
    padded = np.pad(np.diff(values, axis=0) * ~begins[1:, None], ((1, 1), (0, 0)))
    previous, following = padded[:-2], padded[2:]
    return (
        np.minimum(np.minimum(previous, following), np.minimum(predicted, 0)),
        np.maximum(np.maximum(previous, following), np.maximum(predicted, 0)),
    )


def is_reflection(before: Array, after: Array) -> bool:
    """Return whether a channel's value `after` some events is a negative multiple of its value `before` them.

    This is restitution. It identifies impacts in a log that has velocities but no positions.
    """
    if len(before) < _MIN_REFLECTIONS:
        return False
    reverses = (before * after < 0).all(0)
    return bool((reverses & (correlate_columns(before, after).diagonal() < _REFLECTION_CORRELATION)).any())
