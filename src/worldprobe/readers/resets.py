"""Finding resets that no label, counter or flag marks, without mistaking impacts for them."""

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.readers import kinematics, leaps
from worldprobe.readers.reset_mixture import Classification, ResetMixture

_MIN_TRANSITIONS = 30
_TRIAL_ROWS = 5000
"""The mixture is fitted to a whole log only if this many first rows contain a reset."""
_MAX_ITERATIONS, _REFINING_ITERATIONS = 8, 2
"""On the trial rows, and on the whole log, for which the trial has already located the initial states."""
_MIN_MOVING_FRACTION = 0.2
"""A channel that changes in fewer transitions, such as a contact force or a mode flag, has no usable residual scale."""
_MIN_LOG_ODDS = 12.0
"""Summed over all resets. One transition in `_TRIAL_ROWS` reaches about log(5000) = 8.5 by chance."""
_ORDINARY_QUANTILE, _MIN_RATIO = 0.8, 2.0
"""The median reset must have this many times the jump, and the residual, of that quantile of the other transitions."""
_MIN_RESET_DISTANCE = 0.25
"""In standard deviations of some position. A few dropped or stalled rows move every position less."""
_MIN_CONVERGENCE = 5.0
"""The median length of the jumps, per standard deviation of their end points."""
_MAX_IDLE_SPEED = 1e-3
"""As a fraction of the mean speed. Slower transitions, at rest or between sensor updates, would collapse the scale."""
_MAX_ATTEMPTS = 2
_MIN_EPISODES = 5
"""Fewer show neither a dependence across resets nor a common length."""
_MIN_JUMP_SPREAD = 0.35
"""The standard deviation of jump lengths, per that of their end points. Independent draws give at least 0.5."""
_MAX_ACTION_LEVELS = 16


def encode_actions(actions: Array) -> Array:
    """Return regressors for `[rows, components]` actions: one-hot for a single integer column with few levels."""
    actions = leaps.finite(actions)
    if actions.shape[1] == 1 and not (actions % 1).any() and len(levels := np.unique(actions)) <= _MAX_ACTION_LEVELS:
        return np.asarray(actions == levels[1:], np.float64)
    return actions


def _find_jumps(values: Array, actions: Array, begins: Array) -> Array:
    """Return the transitions that are long, isolated, unexplained, and discontinuous in position."""
    transitions = leaps.leaps(values, actions, begins) - 1
    if not len(transitions):
        return transitions
    values = leaps.finite(values)
    if len(positions := kinematics.find_positions(values, np.setdiff1d(np.flatnonzero(~begins[1:]), transitions))):
        low, high = (bound[transitions] for bound in kinematics.bound_increments(values[:, positions], begins))
        increments = (values[transitions + 1] - values[transitions])[:, positions]
        is_jump = np.abs(increments - np.clip(increments, low, high)) > high - low
        transitions = transitions[is_jump.mean(1) >= 0.5]
    return transitions[:0] if kinematics.is_reflection(values[transitions], values[transitions + 1]) else transitions


def _depends_on_predecessor(before: Array, after: Array) -> bool:
    """Return whether in most channels `before` locates `after` up to a sign, as after a stall in the logger."""
    is_tied = np.abs(after - before).std(0) < _MIN_JUMP_SPREAD * after.std(0)
    return len(before) >= _MIN_EPISODES and bool(is_tied.mean() > 0.5)


def _is_discontinuous(classification: Classification, values: Array) -> bool:
    """Return whether the reset component holds resets, and not other outliers that end in one region.

    A wrap disturbs one channel only, an impact leaves every position continuous, and a regime that the regression
    does not fit lasts several transitions.
    """
    resets = classification.resets
    if 2 * len(resets) > len(values):
        return False

    def find_disturbed_channels(sizes: Array) -> Array:
        ordinary = np.quantile(leaps.thinned(np.delete(sizes, resets, axis=0)), _ORDINARY_QUANTILE, axis=0)
        return np.asarray(np.median(sizes[resets], axis=0) > np.maximum(_MIN_RATIO * ordinary, 1))

    sizes = np.pad(np.linalg.norm(classification.residuals, axis=1), 1)
    is_isolated = sizes[resets + 1] > _MIN_RATIO * np.maximum(sizes[resets], sizes[resets + 2])
    before, after = values[resets], values[resets + 1]
    distances = np.median(np.abs(after - before), axis=0)
    # Where the dynamics is noisy, a reset shows in a channel by the precision with which it ends at one value.
    converges = (distances > _MIN_CONVERGENCE * after.std(0)) & (len(resets) >= _MIN_EPISODES)
    is_disturbed = find_disturbed_channels(classification.residuals / _MIN_RATIO) | converges
    return bool(
        classification.log_odds[resets].sum() > _MIN_LOG_ODDS
        and is_isolated.mean() > 0.5
        and find_disturbed_channels(classification.jumps).any()
        and (distances / values.std(0))[classification.positions].max() > _MIN_RESET_DISTANCE
        and is_disturbed.sum() >= min(2, values.shape[1])
        and not _depends_on_predecessor(before, after)
        and not kinematics.is_reflection(before, after)
    )


def _classify_resets(values: Array, actions: Array, begins: Array, jumps: Array, max_iterations: int) -> Array:
    """Return the transitions that the mixture assigns to resets, starting from `jumps`."""
    values, excluded = leaps.finite(values), jumps[:0]
    steps = np.abs(np.diff(values, axis=0))
    speeds = (steps / (steps.mean(0) + 1e-300)).mean(1)
    active = np.flatnonzero(~begins[1:] & (speeds > _MAX_IDLE_SPEED))
    is_moving = np.count_nonzero(steps[active], axis=0) > _MIN_MOVING_FRACTION * len(active)
    if len(active) < _MIN_TRANSITIONS or not is_moving.any():
        return excluded
    values = values[:, is_moving]
    mixture = ResetMixture(values, encode_actions(actions), begins, active)
    for _ in range(_MAX_ATTEMPTS):
        classification = mixture.classify_transitions(jumps, excluded, max_iterations)
        if not len(classification.resets) or _is_discontinuous(classification, values):
            return classification.resets
        # The component converged on impacts, which may outnumber the resets.
        excluded = np.union1d(excluded, classification.resets)
    return jumps[:0]


def _apply_time_limit(starts: Array, begins: Array) -> Array:
    """Return `starts` with the resets that a time limit implies, if the episodes that `starts` end show one.

    Most of those episodes must have the limit as their length, and every longer one a multiple of it.
    """
    edges = np.union1d(starts, np.flatnonzero(begins))
    lengths = np.diff(edges) * np.isin(edges[1:], starts)
    counts = np.bincount(lengths[lengths > 1], minlength=1)
    limit = int(counts.argmax())
    merged = np.flatnonzero(lengths > limit)
    if counts[limit] < max(_MIN_EPISODES, len(starts) / 2) or (lengths[merged] % limit).any():
        return starts
    missed = [np.arange(edges[index] + limit, edges[index + 1], limit) for index in merged]
    return np.unique(np.concatenate([starts, *missed]))


def find_unmarked_resets(values: Array, actions: Array, begins: Array, *, jumps_only: bool = False) -> Array:
    """Return the first rows of the episodes that `begins` does not mark.

    Args:
        values: `[rows, channels]`, from `leaps.signals`.
        actions: `[rows, components]`.
        begins: `[rows]`, true at the known first rows of episodes.
        jumps_only: Find only long, isolated jumps. This suits a log that marks its own resets.
    """
    if not values.shape[1]:
        return np.zeros(0, int)
    jumps = _find_jumps(values, actions, begins)
    if jumps_only or len(values) <= _MIN_TRANSITIONS:
        return jumps + 1
    head = np.s_[:_TRIAL_ROWS]
    resets = _classify_resets(
        values[head], actions[head], begins[head], jumps[jumps < _TRIAL_ROWS - 1], _MAX_ITERATIONS
    )
    if len(resets) and len(values) > _TRIAL_ROWS:
        resets = np.union1d(
            resets, _classify_resets(values, actions, begins, np.union1d(resets, jumps), _REFINING_ITERATIONS)
        )
    return _apply_time_limit(np.union1d(jumps, resets) + 1, begins)
