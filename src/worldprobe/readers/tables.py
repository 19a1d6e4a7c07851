"""From rows to episodes. Row t holds observation t and the action taken from it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episode, Episodes
from worldprobe.core.errors import InputError
from worldprobe.core.lazy import chained
from worldprobe.core.nests import Nest
from worldprobe.readers import bookkeeping, leaps, stamps
from worldprobe.readers.angle_periods import embed_angles
from worldprobe.readers.bookkeeping import Strands
from worldprobe.readers.boundaries import Cutting, Log, Run, find_runs
from worldprobe.readers.default_channels import select_observation_columns
from worldprobe.readers.request import FLAGS, Request, canonical
from worldprobe.readers.rows import Rows, joined
from worldprobe.results.sections import listed

_SAMPLED_CELLS = 50
_SAMPLED_ROWS = 5000
_MAX_LISTED_COLUMNS = 20


def end_flags(flags: dict[str, Array], count: int) -> tuple[Array, Array | None, Array | None]:
    """Return which rows end an episode, which terminate it and which truncate it. The last two are None if unknown."""
    raised = {role: np.nan_to_num(values.reshape(count)) != 0 for role, values in flags.items()}
    terminated, truncated = raised.get("terminated"), raised.get("truncated")
    if "done" in raised and terminated is None and truncated is not None:
        terminated = raised["done"] & ~truncated
    if "done" in raised and truncated is None and terminated is not None:
        truncated = raised["done"] & ~terminated
    return np.any([np.zeros(count, bool), *raised.values()], axis=0), terminated, truncated


def episode_from(
    log: Log, run: Run, name: str, late_rewards: bool = False, states: Array | None = None, times: Array | None = None
) -> Episode | None:
    """None if the run holds no transition. `states` and `times` are those of the whole log."""
    frames, steps = slice(run.start, run.stop), run.stop - run.start - 1
    seen, own_times = nests.take(log.seen, frames), None if times is None else times[frames]
    if log.following is not None and run.whole:
        final, steps = nests.take(log.following, np.s_[run.stop - 1 : run.stop]), steps + 1
        seen = nests.apply(lambda *parts: chained(list(parts)), seen, final)
        if times is not None and own_times is not None:
            usual = np.diff(own_times if steps > 1 else times)
            own_times = np.append(own_times, own_times[-1] + (np.median(usual) if len(usual) else 1.0))
    if not steps:
        return None
    rewards, last_reward = None, None
    if log.rewards is not None:
        rewards = log.rewards[run.start + late_rewards :][:steps]
        if not (run.whole or late_rewards) and math.isfinite(log.rewards[run.stop - 1]):
            last_reward = float(log.rewards[run.stop - 1])
    actions = log.actions[run.start : run.start + steps]
    # With rewards on arrival, the flags arrive with them, so the last row is the ending itself.
    cut_short = not (run.whole or late_rewards)
    own_states = None if states is None else states[frames]
    return Episode(seen, actions, rewards, run.terminated, own_states, own_times, name, cut_short, last_reward)


@dataclass(frozen=True, eq=False)
class _Table:
    """The columns with a role, with each environment's rows together."""

    rows: Rows
    found: dict[str, list[str]]
    strands: Strands
    values: dict[str, Nest]
    names: dict[str, tuple[str, ...]]

    @property
    def unused(self) -> list[str]:
        return _unused(self.rows, self.found)

    @property
    def was_in_order(self) -> bool:
        """Whether sorting by environment has only broken up one run, whose column merely has such a name."""
        if self.strands.in_order or "action" not in self.values or self.found["episode"]:
            return False
        (seen,), order = leaps.signals(self.values["observation"]), np.argsort(self.strands.order)[:_SAMPLED_ROWS]
        actions, left = self.values["action"].reshape(len(seen), -1), []
        within = np.flatnonzero(~self.strands.begins[1:_SAMPLED_ROWS])
        for before, after in ((order[:-1], order[1:]), (within, within + 1)):
            left += leaps.unexplained(seen[before], actions[before], [seen[after]])
        return len(within) > _SAMPLED_CELLS and left[0] < left[1] / 2

    @property
    def has_episode_labels(self) -> bool:
        """Whether the episode column numbers consecutive episodes, and not interleaved environments."""
        return bool(self.found["episode"]) and self.strands.in_order and bool(self.strands.begins[1:].any())

    @property
    def has_ordered_column(self) -> bool:
        """Whether a step counter or the time rises within episodes, which shows that the rows are in time order."""
        times = self.column("time")
        has_clock = times is not None and bookkeeping.rises(Strands(np.arange(len(times)), self.strands.begins), times)
        return has_clock or bookkeeping.has_counter(self.rows, self.strands, self.unused)

    def column(self, role: str) -> Array | None:
        if role not in self.values:
            return None
        if self.values[role].shape[1:] != (1,):
            raise InputError(f"{self.rows.place}: the {role} has several values a row. Give one, or pass {role}=False.")
        return np.asarray(self.values[role][:, 0])

    def log(self, one_run: bool) -> Log:
        seen, following, place = self.values["observation"], self.values.get("next_observation"), self.rows.place
        if following is not None and nests.layout(following) != nests.layout(seen):
            raise InputError(
                f"{place}: {self.found['next_observation']} do not match {self.found['observation']} in shape."
            )
        if following is not None and "state" in self.values:
            raise InputError(f"{place} has no state for each episode's final observation. Pass next_observation=False.")
        count = nests.rows(seen)
        flags = {role: values for role in FLAGS if (values := self.column(role)) is not None}
        if (
            not (flags or one_run)
            and (ends := bookkeeping.implied_ends(self.rows, self.strands, self.unused)) is not None
        ):
            flags = {"done": ends}
        actions, begins = self.values.get("action", np.zeros((count, 0))), self.strands.begins
        log = Log(place, seen, actions, begins, *end_flags(flags, count), self.column("reward"), following, one_run)
        return replace(log, has_episode_labels=self.has_episode_labels, check_order=not self.has_ordered_column)

    def episode_names(self, runs: Sequence[Run]) -> Iterator[str]:
        firsts = self.strands.order[[run.start for run in runs]]
        columns = [self.rows.labels(column)[firsts].ravel() for column in self.found["episode"]]
        labels = [" ".join(map(_label, cells)) for cells in zip(*columns, strict=True)] or [""] * len(runs)
        numbered, counts = len(set(labels)) < len(labels), dict.fromkeys(labels, -1)
        for label in labels:
            counts[label] += 1
            name = f"{self.rows.name} {label}".strip()
            yield f"{name} {counts[label]}".strip() if numbered else name

    def require_sound(self, cutting: Cutting) -> None:
        """Name the first cell that is used and holds no number, or at which time goes backwards."""
        frames, moves = np.zeros((2, len(self.strands.order) + 1), bool)
        has_next = "next_observation" in self.values
        for run in cutting.runs:
            moves[run.start : run.stop - (not (has_next and run.whole))] = True
            frames[run.start : run.stop] = moves[run.start]
        used = {"action": moves, "reward": np.roll(moves, cutting.late_rewards), "next_observation": moves}
        for role in ("observation", "next_observation", "state", "time", "action", "reward"):
            for leaf in nests.leaves(self.values.get(role)):
                if leaf.dtype.kind == "f" and not np.isfinite(leaf.sum()):
                    missing = ~np.isfinite(leaf).reshape(len(leaf), -1) & used.get(role, frames)[:-1, None]
                    if missing.any():
                        row, channel = np.argwhere(missing)[0]
                        name = self.names[role][channel] if self.names[role] else self.found[role][0]
                        raise InputError(
                            f"{self.rows.where(self.strands.order[row])}: column {name!r} is empty, NaN or infinite. "
                            "Fill in the value, or split the episode there."
                        )
        if (times := self.column("time")) is not None:
            backwards = np.setdiff1d(np.flatnonzero(np.diff(times) < 0) + 1, [run.start for run in cutting.runs])
            if len(backwards := backwards[frames[backwards]]):
                raise InputError(
                    f"{self.rows.where(self.strands.order[backwards[0]])}: time goes backwards in column "
                    f"{self.found['time'][0]!r}. If a new run starts there, name its column with episode=; "
                    "otherwise sort the rows."
                )


def _label(cell: object) -> str:
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def _seconds(rows: Rows, name: str) -> Array:
    return stamps.seconds(name, rows.labels(name), partial(rows.numbers, name), rows.where)


def _time_column(rows: Rows, strands: Strands, unused: Sequence[str]) -> list[str]:
    """Names such as "t" are also given to counters, torques and temperatures, so the values must agree."""
    found = []
    for name in unused:
        if not (stamps.may_be_time(name) or bookkeeping.is_index(name)):
            continue
        try:
            seconds = _seconds(rows, name)
        except InputError:
            if stamps.may_be_time(name) and len(name) > 1:
                raise
            continue  # one letter may stand for anything
        if bookkeeping.is_index(name) and not (seconds % 1).any():
            continue
        if bookkeeping.rises(strands, seconds) and not stamps.only_counts(name, strands.steps(seconds)):
            found.append(name)
    return found


def _unused(rows: Rows, found: dict[str, list[str]]) -> list[str]:
    taken = {name for names in found.values() for name in names}
    return [name for name in rows.columns if name not in taken and rows.columns.count(name) == 1]


def _table(rows: Rows, request: Request, ignored: Sequence[str] = ()) -> _Table:
    found = request.roles(rows.columns, rows.place)
    count = len(rows.labels((found["observation"] or _unused(rows, found) or rows.columns)[0]))
    unused = [name for name in _unused(rows, found) if request.episode is not False and name not in ignored]
    strands = bookkeeping.strands_of(rows, count, found["episode"], unused)
    if request.time is None and not found["time"]:
        found["time"] = _time_column(rows, strands, _unused(rows, found))
    found["observation"] = found["observation"] or select_observation_columns(rows, strands, _unused(rows, found))
    for role in ("reward", "time", *FLAGS):
        if len(found[role]) > 1:
            raise InputError(f"{rows.place}: {found[role]} could each be the {role}. Name one with {role}=.")
    values, names = {}, {}
    for role, columns in found.items():
        if columns and role != "episode":
            read = partial(_seconds, rows) if role == "time" else rows.numbers
            nest, names[role] = joined({name: read(name) for name in columns})
            if role == "time" and request.episode is not False:
                strands = bookkeeping.at_clock_restarts(strands, nest[:, 0], columns[0])
            values[role] = nests.apply(strands.arranged, nest)
    return _Table(rows, found, strands, values, names)


def _channel_names(table: _Table, request: Request, role: str) -> tuple[str, ...]:
    """As the user wrote them, if they did."""
    names, asked = table.names.get(role, ()), request.asked(role)
    if not asked:
        return tuple(map(canonical, names))
    return tuple(asked) if len(asked) == len(names) else names


def _left_out(log: Log, runs: Sequence[Run]) -> str:
    note = f"{len(runs)} episodes with a single row hold no transition, and were left out."
    reward = 0.0 if log.rewards is None else np.nansum(log.rewards[[run.start for run in runs]])
    endings = sum(bool(run.terminated) for run in runs)
    return f"{note} They have a reward of {reward:.4g} and {endings} terminations." if reward or endings else note


def cut(rows: Rows, request: Request) -> Episodes:
    table = _table(rows, request)
    if table.was_in_order:
        table = _table(rows, request, ignored=table.strands.columns)
    log = table.log(one_run=request.episode is False)
    seen = log.seen if log.following is not None else embed_angles(log.seen, table.names["observation"], request.angles)
    cutting = find_runs(replace(log, seen=seen, check_order=log.check_order and not request.lenient))
    if not request.lenient:
        table.require_sound(cutting)
    states, times = table.values.get("state"), table.column("time")
    found = [
        episode_from(log, run, name, cutting.late_rewards, states, times)
        for run, name in zip(cutting.runs, table.episode_names(cutting.runs), strict=True)
    ]
    items, notes = [item for item in found if item is not None], list(cutting.notes)
    if not items:
        raise InputError(f"{rows.place} has no episode of two rows or more. Check the episode column.")
    if len(items) < len(found):
        notes.append(_left_out(log, [run for run, item in zip(cutting.runs, found, strict=True) if item is None]))
    if cutting.late_rewards:
        notes.append("Each row holds the reward of the action before it, so rewards were moved up a row.")
    if dividing := [name for name in dict.fromkeys(table.strands.columns) if name not in table.found["episode"]]:
        notes.append(f"The log was sorted or divided by its {listed(dividing)}. Pass episode=False if it is one run.")
    guessed = [
        f"{role} ({listed(list(map(canonical, names)), 4)})"
        for role, names in table.found.items()
        if names and not request.asked(role)
    ]
    if guessed:
        notes.append(f"Recognised by name: {'; '.join(guessed)}.")
    unread = [name for name in table.unused if not bookkeeping.is_bookkeeping(name)]
    if unread and not (request.asked("observation") and request.asked("action")):
        notes.append(f"Columns that were not read: {listed(unread, _MAX_LISTED_COLUMNS)}.")
    clocks = {}
    if request.time is None:
        rivals = [name for name in table.unused if not table.found["time"] or stamps.may_be_time(name)]
        clocks = bookkeeping.unread_clocks(rows, table.strands, rivals)
    observation, action, state = (_channel_names(table, request, role) for role in ("observation", "action", "state"))
    return Episodes(items, observation, action, state, notes=tuple(notes), unread_clocks=clocks)
