"""Where episodes begin and end in a log with one row per step, so that no transition spans two.

An end flag does not say by itself where the reset is. It follows the flagged row in an ordinary loop, comes a row
later under Gymnasium's next-step autoreset, and precedes the flag in a rollout buffer. The observations show which.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.core.nests import Nest
from worldprobe.readers import leaps
from worldprobe.readers.resets import find_unmarked_resets
from worldprobe.readers.row_order import is_shuffled

_BY_CHANCE = 1e-3
_COMPARABLE = 3.0
"""Two surprises within this factor of each other are both resets."""
_SHUFFLED, _FEWEST_TO_SHUFFLE = 0.9, 20
"""Rows are out of order if this share of them, and so many, lead elsewhere than to the next."""
_MIN_PADDING_ROWS, _MIN_PADDING_STEP = 2, 1.5
"""Padding has this many rows, and the step into it is this many times the longest step before it in some channel."""
_MIN_RESET_SURPRISE = 10.0
"""In units of an ordinary transition's residual. Motion at a goal is atypical, but less so than a reset."""
RESET_NOTE = "The log was cut where the observation leaps, as at a reset. Pass episode=False if it is one run."
PADDING_NOTE = "Trailing rows whose observations and actions are all zero are padding, and were left out."
_GOAL_FLAG_NOTE = (
    "The end flag stays set while the episode continues, as in a goal region. It was not read as an ending, "
    "so termination is unknown."
)


@dataclass(frozen=True, eq=False)
class Log:
    """Rows in the order in which each environment lived them, one environment after another.

    Attributes:
        begins: The rows that a label, a counter or a header marks as the first of an episode.
        ends, terminated, truncated: The flags for any end, for the end of the task, and for a time limit.
        following: Each row's next observation, where the log has them.
        one_run: Whether the user has said that only flags divide the log.
        has_episode_labels: Whether `begins` comes from a column that numbers episodes, and not environments.
        check_order: Whether to refuse shuffled rows. It is off if a counter or a clock confirms their order.
    """

    place: str
    seen: Nest
    actions: Array
    begins: Array
    ends: Array
    terminated: Array | None = None
    truncated: Array | None = None
    rewards: Array | None = None
    following: Nest | None = None
    one_run: bool = False
    has_episode_labels: bool = False
    check_order: bool = True

    @property
    def flat_actions(self) -> Array:
        return self.actions.reshape(len(self.actions), -1)


class Run(NamedTuple):
    """The rows `start` to `stop`. It is `whole` if the log holds the result of its last action."""

    start: int
    stop: int
    terminated: bool | None
    whole: bool


class Cutting(NamedTuple):
    """`late_rewards` says that each row holds the reward of the action before it."""

    runs: list[Run]
    notes: list[str]
    late_rewards: bool = False


def _mostly(holds: Array) -> bool:
    return bool(2 * holds.sum() > len(holds))


def _always(marked: Array, rows: Array) -> bool:
    """Whether all of these rows are marked, which is too many for chance."""
    if not len(rows) or not marked[rows].all():
        return False
    elsewhere = (marked.sum() - len(rows) + 1) / (len(marked) - len(rows) + 2)
    return bool(elsewhere ** len(rows) < _BY_CHANCE)


def _unpaid(log: Log, rows: Array) -> bool:
    return log.rewards is not None and _always(np.nan_to_num(log.rewards) == 0, rows)


def _no_action(log: Log, rows: Array) -> Array:
    actions = log.flat_actions[rows]
    return np.asarray(np.isnan(actions).all(1) & bool(actions.shape[1]))


class _Reset(Enum):
    """Where the reset lies, from a row with an end flag."""

    AFTER_FLAG = auto()
    AFTER_FINAL_ROW = auto()
    """The next row holds the final observation, and the reset follows that."""
    EITHER = auto()
    """The next row may be of either episode, so it is of no use."""
    BEFORE_FLAG = auto()


_NOTES = {
    _Reset.AFTER_FINAL_ROW: "Each end flag is followed by a final observation, as under next-step autoreset.",
    _Reset.BEFORE_FLAG: "Each end flag is on the first row of the next episode.",
}


def _marked(begins: Array, rows: Array) -> Array:
    """Whether each of these rows starts an episode. One past the log's end does."""
    return np.asarray(np.append(begins, True)[np.minimum(rows, len(begins))])


def _with(begins: Array, rows: Array, value: bool = True) -> Array:
    changed = begins.copy()
    changed[rows[rows < len(begins)]] = value
    return changed


def _surprises(log: Log, values: Array, flags: Array) -> list[float]:
    """Of the transitions into the flagged rows, out of them, and after those."""
    count = len(values)
    ordinary = np.setdiff1d(np.flatnonzero(~log.begins[1:]), np.concatenate([flags - 1, flags, flags + 1]))
    if not len(ordinary) and count > 1:  # episodes so short that every step is near a flag
        sizes = np.abs(np.diff(values.astype(np.float64), axis=0)).sum(1)
        ordinary = np.flatnonzero(sizes <= np.median(sizes))
    surprise = leaps.Surprise(values[:-1], log.flat_actions, values[1:], ordinary)
    return [surprise.of_resets(rows[(rows >= 0) & (rows < count - 1)]) for rows in (flags - 1, flags, flags + 1)]


def _where_resets_are(log: Log, values: Array, flags: Array) -> _Reset:
    before, at, after = _surprises(log, values, flags)
    later, goes_on = flags[flags < len(values) - 1] + 1, ~_marked(log.begins, flags + 1)
    # One flag before the log's last row may also be a log that stops one row into an episode.
    one_row_left = _mostly(goes_on & _marked(log.begins, flags + 2)) and (len(flags) > 1 or not at)
    if one_row_left or (len(later) and _no_action(log, later).all()) or after > _COMPARABLE * at:
        return _Reset.AFTER_FINAL_ROW
    if after > at / _COMPARABLE:
        return _Reset.EITHER
    if at:
        return _Reset.AFTER_FLAG
    if before:
        return _Reset.BEFORE_FLAG
    return _Reset.EITHER if goes_on.any() and _unpaid(log, later) else _Reset.AFTER_FLAG


def _cut_at_flags(log: Log, values: Array) -> tuple[Array, _Reset]:
    flags = np.flatnonzero(log.ends)
    # A flag may stay up for some rows, and only its first says where the reset is.
    raised = flags[(flags == 0) | ~log.ends[flags - 1] | log.begins[flags]]
    reset = _where_resets_are(log, values, raised) if len(raised) else _Reset.AFTER_FLAG
    if reset is _Reset.BEFORE_FLAG:
        return _with(log.begins, flags), reset
    if reset is _Reset.AFTER_FINAL_ROW:
        # A label or a counter that moved on with the flag did so a row before the reset.
        early = _mostly(_marked(log.begins, raised + 1))
        return _with(_with(log.begins, raised + 1, False) if early else log.begins, raised + 2), reset
    begins = _with(log.begins, flags + 1)
    if reset is _Reset.EITHER:
        # Labels may have put an episode anywhere, so any that starts with no reward may start with a reset.
        firsts = np.flatnonzero(begins[1:]) + 1
        unpaid = firsts if log.rewards is None else firsts[np.nan_to_num(log.rewards[firsts]) == 0]
        begins = _with(begins, np.union1d(flags + 1, unpaid) + 1)
    return begins, reset


def _find_unmarked_starts(log: Log, values: Array, begins: Array, filled: Array) -> Array:
    """Return the first rows of the episodes that `begins` does not mark. `filled` selects the rows that are data."""
    # Neither a termination flag nor a bare `done` flag need be set at a time limit.
    marks_time_limits = log.truncated is not None and bool(log.truncated.any())
    rows = np.s_[:] if filled.all() else filled
    jumps_only = marks_time_limits or log.has_episode_labels
    starts = find_unmarked_resets(values[rows], log.flat_actions[rows], begins[rows], jumps_only=jumps_only)
    return np.asarray(np.flatnonzero(filled)[starts])


def find_padding(values: Array, actions: Array, begins: Array) -> Array:
    """Return which rows are in the all-zero tail of a segment between `begins`, as in a preallocated array."""
    starts = np.flatnonzero(begins)
    stops = np.append(starts[1:], len(begins))
    ends_in_zero = ~values[stops - 1].any(1) & ~actions[stops - 1].any(1) & bool(actions.shape[1])
    is_tail, is_abrupt = np.zeros(len(begins), bool), False
    for start, stop in zip(starts[ends_in_zero], stops[ends_in_zero], strict=True):
        filled_count = np.flatnonzero(values[start:stop].any(1) | actions[start:stop].any(1)).max(initial=-1) + 1
        is_tail[start + filled_count : stop] = True
        if 2 <= filled_count <= stop - start - _MIN_PADDING_ROWS:
            # A system that comes to rest at zero does so by a step no longer than its others.
            filled = leaps.finite(values[start : start + filled_count])
            is_abrupt |= bool((np.abs(filled[-1]) > _MIN_PADDING_STEP * np.abs(np.diff(filled, axis=0)).max(0)).any())
    # One abrupt tail shows that the others, which may start near zero, are padding too.
    return is_tail & is_abrupt


def _require_time_order(log: Log, values: Array, begins: Array) -> None:
    intervals = np.diff(np.flatnonzero(log.ends), prepend=-1)
    has_periodic_flags = len(intervals) > 1 and not np.ptp(intervals)
    if log.check_order and not has_periodic_flags and is_shuffled(values, log.flat_actions, begins):
        raise InputError(
            f"{log.place}: no row predicts the next one, as in a shuffled table or a sampled replay batch. Save the "
            "rows in time order, or add episode and step columns to sort them by. If they are in time order, pass "
            "episode=False."
        )


def _by_observations(log: Log) -> Cutting:
    (values,) = leaps.signals(log.seen)
    if not log.one_run and (count := leaps.interleaving(values, log.flat_actions)):
        raise InputError(
            f"{log.place}: rows seem to come from {count} environments in turn. Name the column that tells them apart "
            f"with episode=, or add one that holds the row's number modulo {count}. If it is one run, pass "
            "episode=False."
        )
    begins, reset = _cut_at_flags(log, values)
    notes, terminated = [_NOTES[reset]] if reset in _NOTES else [], log.terminated
    if reset is _Reset.BEFORE_FLAG and terminated is not None:
        terminated = np.append(terminated[1:], False)
    filled = ~find_padding(values, log.flat_actions, log.begins) | log.one_run
    if not filled.all():
        begins = begins | np.append(False, filled[:-1] & ~filled[1:])
        notes.append(PADDING_NOTE)
    if not log.one_run:
        _require_time_order(log, values, begins | ~filled)
        if len(unmarked := _find_unmarked_starts(log, values, begins, filled)):
            begins = _with(begins, unmarked)
            notes.append(RESET_NOTE)
    starts = np.flatnonzero(begins)
    lasts = np.append(starts[1:], len(begins)) - 1
    starts, lasts = starts[filled[starts]], lasts[filled[starts]]
    idle = _no_action(log, lasts)
    if log.flat_actions.shape[1] and not log.flat_actions[lasts].any():
        idle |= _always(np.count_nonzero(log.flat_actions, axis=1) == 0, lasts)
    final = log.ends[lasts - 1] & (lasts > starts) & (reset is _Reset.AFTER_FINAL_ROW)
    runs = []
    for start, last, whole in zip(starts.tolist(), lasts.tolist(), (idle | final).tolist(), strict=True):
        ended = None if terminated is None else bool(terminated[max(start, last - 1) : last + 1].any())
        runs.append(Run(start, last + 1, ended, whole))
    return Cutting(runs, notes, _rewards_are_late(log, starts, lasts[idle]))


def _rewards_are_late(log: Log, firsts: Array, finals: Array) -> bool:
    """Whether no first row has a reward, and rows without an action do."""
    if log.rewards is None or np.nan_to_num(log.rewards[firsts]).any():
        return False
    return bool(np.isnan(log.rewards[firsts]).all() or np.nan_to_num(log.rewards[finals]).any())


def _chained(log: Log) -> Array:
    """Whether each row but the last leads to the observation of the next."""
    same = np.ones(len(log.begins) - 1, bool)
    for seen, following in zip(nests.leaves(log.seen), nests.leaves(log.following), strict=True):
        ahead, behind = seen[1:].reshape(len(same), -1), following[:-1].reshape(len(same), -1)
        rows = np.flatnonzero((ahead != behind).any(1))
        # The two may have been stored in different precisions.
        same[rows] &= np.isclose(ahead[rows], behind[rows], rtol=1e-6, atol=0, equal_nan=True).all(1)
    return same


def _by_next_observations(log: Log) -> Cutting:
    chained = _chained(log) if len(log.begins) > 1 else np.zeros(0, bool)
    begins, notes = log.begins | np.append(True, log.ends[:-1] | ~chained), []
    if np.sum(~chained & ~log.ends[:-1] & ~log.begins[1:]) > max(_SHUFFLED * len(begins), _FEWEST_TO_SHUFFLE):
        raise InputError(
            f"{log.place}: rows do not follow one another, as in a shuffled buffer or one of several environments. "
            "Save them in order, or name the column that tells the environments apart with episode=."
        )
    (before, after), starts = leaps.signals(log.seen, log.following), np.flatnonzero(begins)
    # An ending that leads straight into another episode hides a reset: in its own row, or in that episode's first.
    first_rows = {before[row].tobytes(): row for row in starts}
    flags = np.flatnonzero(log.ends)
    heirs = np.array([first_rows.get(after[row].astype(before.dtype).tobytes(), -1) for row in flags], int)
    heirs = np.where(np.append(chained, False)[flags], flags + 1, heirs)
    false_finals = False
    if _mostly(heirs >= 0):
        heirs = heirs[heirs >= 0]
        surprise = leaps.Surprise(before, log.flat_actions, after, np.flatnonzero(~begins & ~log.ends))
        own, following = surprise.of_resets(flags), surprise.of_resets(heirs)
        false_finals = not (following > own or (not own and _unpaid(log, heirs)))
        if following >= own:
            begins = np.append(begins, True)
            begins[heirs + 1] = True
            starts = np.setdiff1d(np.flatnonzero(begins[:-1]), heirs)
            notes.append("The row after each end flag is a reset, as under next-step autoreset, and was left out.")
        if false_finals:
            notes.append("The next observation of each ending is that of the next episode, and was left out.")
    edges = np.append(np.flatnonzero(begins[: len(log.begins)]), len(log.begins))
    stored = [log.actions, *nests.leaves(log.seen), *nests.leaves(log.following)]
    runs = []
    for start, stop in zip(starts.tolist(), edges[np.searchsorted(edges, starts) + 1].tolist(), strict=True):
        if stop - start >= _MIN_PADDING_ROWS and len(starts) > 1 and not any(x[start:stop].any() for x in stored):
            notes = [*dict.fromkeys([*notes, PADDING_NOTE])]
            continue
        ended = None if log.terminated is None else bool(log.terminated[stop - 1])
        runs.append(Run(start, stop, ended, not (false_finals and log.ends[stop - 1])))
    return Cutting(runs, notes)


def _flags_mark_goal(log: Log, values: Array, repeats: Array) -> bool:
    """Return whether the episode continues through the rows `repeats`, whose end flag is set like the previous row's.

    The alternatives are rows that pad a finished episode, and episodes of a single step.
    """
    first_flags = np.setdiff1d(np.flatnonzero(log.ends), repeats)
    if not _mostly(np.isin(first_flags + 1, repeats)) and len(repeats) < len(first_flags):
        return False
    is_rewarded = log.rewards is not None and bool(np.nan_to_num(log.rewards[repeats]).any())
    if log.rewards is not None and not is_rewarded and np.nan_to_num(log.rewards[first_flags]).any():
        return False
    if not (is_rewarded and log.flat_actions[repeats].any()) and _mostly(
        (values[repeats] == values[repeats - 1]).all(1)
    ):
        return False
    if log.following is not None:
        return _mostly(_chained(log)[repeats - 1])
    ordinary = np.flatnonzero(~log.ends[:-1] & ~log.begins[1:])
    surprise = leaps.Surprise(values[:-1], log.flat_actions, values[1:], ordinary)
    return len(ordinary) > 0 and surprise.of_resets(repeats - 1) < _MIN_RESET_SURPRISE


def _clear_goal_flags(log: Log) -> Log | None:
    """Return `log` without the end flags through which its episodes continue, or None if it has no such flags."""
    repeats = np.flatnonzero(log.ends[1:] & log.ends[:-1] & ~log.begins[1:]) + 1
    if not len(repeats):
        return None
    (values,) = leaps.signals(log.seen)
    if not _flags_mark_goal(log, values, repeats):
        return None
    ends = log.ends & ~np.append(log.ends[1:], False) if log.truncated is None else log.truncated
    if log.truncated is not None and _mostly(ends[repeats]):  # The truncation flag is the one that stays set.
        return None
    return replace(log, ends=ends, terminated=None)


def find_runs(log: Log) -> Cutting:
    """Divide `log` into episodes."""
    cleared = _clear_goal_flags(log)
    log = cleared or log
    cutting = _by_observations(log) if log.following is None else _by_next_observations(log)
    return cutting._replace(notes=[*cutting.notes, _GOAL_FLAG_NOTE]) if cleared else cutting
