"""Putting timed logs on the model's clock.

Most logs come from a steady loop whose stamps merely jitter. Their rows are taken as exact ticks, so that nothing is
interpolated. Only a clock that is really uneven, or that does not divide the model's step, is interpolated.
"""

from dataclasses import dataclass, replace

import numpy as np

from worldprobe.core import angles, nests
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episode, Episodes
from worldprobe.core.errors import InputError
from worldprobe.core.interpolation import Channels, Grid

_GAP = 10.0
"""A pause of this many usual steps is a hole in the log, and no slow step."""
_SLIGHT = 0.15
"""In rows: steps that vary by less are taken as equal, whether the stamps or the loop are at fault."""
_STRETCH, _ADDS_UP = 8, 1.6
"""Errors of the stamps do not add up: this many steps together vary less than this many times what one does."""
_SAME_RATE = 1.1
_HELD = 1.5
"""Actions are held for whole steps if they change no more often than this in each."""
_STEADY_SHARE = 0.9
"""A loop is steady if this share of its steps last one tick."""
_DRIFT = 0.03
"""In rows: a loop that sleeps between steps runs slow by about this much in each step of the model."""
_SHARED_STAMPS = 0.2
_COARSE = 1.5
"""If a row lasts more steps of the model than this, most steps would be invented."""
_SECONDS = (1.0, 1e-3, 1e-6, 1e-9)


def on_clock(episodes: Episodes, dt: float | None) -> Episodes:
    """Resample timed episodes to `dt`, splitting them at holes. The result's notes say what was done."""
    if untimed := [item for item in episodes if item.times is None]:
        if dt is not None and len(untimed) < len(episodes):
            raise InputError(f"Episode {untimed[0].name} has no times, and others do. Give times to all or to none.")
        _refuse_unread_clocks(episodes, dt)
        return episodes
    steps = np.concatenate([_steps(item) for item in episodes])
    if steps.min() > 0 and np.allclose(steps, dt or np.median(steps), rtol=1e-3 if dt else 0.1, atol=0):
        return episodes
    _refuse_rival_clocks(episodes, float(np.median(steps)))
    _refuse_unusable(steps, dt)
    span = f"{steps.min():.3g} to {steps.max():.3g} s"
    clocks = _clocks(episodes, dt) if dt else [_Clock.of(steps, _period(steps))] * len(episodes)
    if dt is None and clocks[0].rows is None:
        raise InputError(
            f"The logs' time steps are uneven ({span}), so one row is not one step of the model. "
            "Declare the model's step as WorldModel(dt=...), or read the logs with time=False to take rows as steps."
        )
    channels, found, holes = Channels.of(episodes), [], 0
    for item, clock in zip(episodes, clocks, strict=True):
        holes += len(clock.holes(item))
        found += [clock.resample(piece, channels) for piece in clock.between_holes(item)]
    if not (kept := [item for item in found if item is not None]):
        raise InputError(
            f"No episode lasts one step of dt={dt:g} s. Check that dt and the time column are seconds, and not the "
            "days that a spreadsheet counts in."
        )
    note = f"Logs with time steps of {span} were resampled to the model's dt of {clocks[0].dt:g} s."
    if all(clock.rows == 1 for clock in clocks):
        note = f"The logs' time steps are {span}, which is jitter: each row is one step of {clocks[0].dt:.3g} s."
    if holes:
        note += f" They were split at {holes} holes in time."
    if len(kept) < len(found):
        note += f" {len(found) - len(kept)} pieces shorter than one step were left out."
    turns = zip(episodes.observation_names, angles.periods(episodes), strict=True)
    declared = {name: float(turn) for name, turn in turns if turn}
    return replace(episodes, items=kept, angles=declared, notes=(*episodes.notes, note))


def _steps(item: Episode) -> Array:
    return np.diff(_times(item))


def _changes(item: Episode) -> Array:
    """Whether each action but the first differs from the one before."""
    return np.asarray((np.diff(nests.flatten(item.actions), axis=0) != 0).any(1))


def _period(steps: Array) -> float:
    """The mean time between rows, where none is missing."""
    return float(steps[steps <= _COARSE * np.median(steps)].mean())


def _clocks(episodes: Episodes, dt: float) -> list["_Clock"]:
    """One for each episode. Those that were logged at the same rate share theirs, since each may be short."""
    periods = np.array([_period(_steps(item)) for item in episodes])
    order = np.argsort(periods)
    clocks: dict[int, _Clock] = {}
    for group in np.split(order, np.flatnonzero(periods[order][1:] > _SAME_RATE * periods[order][:-1]) + 1):
        steps = np.concatenate([_steps(episodes[index]) for index in group])
        if len(steps) >= _STRETCH:
            _refuse_unusable(steps, dt)
        clock = _Clock.of(steps, dt)
        changes = np.concatenate([_changes(episodes[index]) for index in group])
        if clock.rows and clock.rows * changes.sum() > _HELD * len(steps):
            clock = replace(clock, rows=None)  # no step has an action of its own to keep, so the stamps are believed
        clocks |= dict.fromkeys(group.tolist(), clock)
    return [clocks[index] for index in range(len(episodes))]


def _times(item: Episode) -> Array:
    assert item.times is not None
    return item.times.astype(np.float64)


def _agrees(step: float, seconds: float) -> bool:
    return any(abs(step * unit - seconds) <= _DRIFT * seconds for unit in _SECONDS)


def _refuse_rival_clocks(episodes: Episodes, period: float) -> None:
    for name, step in episodes.unread_clocks.items():
        if not _agrees(step, period):
            raise InputError(
                f"The logs have two clocks: one rises by {period:.3g} s a row, and {name!r} by {step:.3g}. Name the "
                "one that the system ran by, with time=. For a simulator, that is not the wall clock."
            )


def _refuse_unread_clocks(episodes: Episodes, dt: float | None) -> None:
    for name, step in episodes.unread_clocks.items():
        if dt is not None and not _agrees(step, dt):
            raise InputError(
                f"The model's dt is {dt:g} s, and the logs' column {name!r} rises by about {step:.3g} a row, as a "
                f"clock would. If it is one, read the logs with time={name!r}. If each row is one step of the model, "
                "read them with time=False."
            )


def _refuse_unusable(steps: Array, dt: float | None) -> None:
    if (steps < 0).any():
        raise InputError("Time goes backwards within an episode. Sort its rows, or split it where a new run starts.")
    if np.mean(steps == 0) > _SHARED_STAMPS:
        raise InputError(
            "Many rows share a time stamp, as when a spreadsheet has rounded them. Save the stamps with all their "
            "digits, or read the logs with time=False to take rows as steps."
        )
    if dt is not None and np.median(steps) > _COARSE * dt:
        raise InputError(
            f"The logs have a row every {np.median(steps):.3g} s, but the model's dt is {dt:g} s, so most steps "
            "would be invented. Give time in seconds, or make predict take a longer step and declare that as dt. "
            "If the column only counts steps, read the logs with time=False."
        )


def _up_to_hole(item: Episode, start: int, stop: int) -> Episode:
    """The step into a hole has no usable result. Its reward, and any ending, stay with the piece before it."""
    piece = item.between(start, stop)
    if stop == len(item):
        return piece
    reward = None if item.rewards is None else float(item.rewards[stop])
    terminated = item.terminated if stop == len(item) - 1 else piece.terminated
    return replace(piece, cut_short=True, last_reward=reward, terminated=terminated)


def _is_steady(steps: Array) -> bool:
    """Whether these steps, in rows, come from a steady loop."""
    usual = steps[np.rint(steps) == 1]
    if len(usual) < _STEADY_SHARE * len(steps):
        return False
    if np.mean(np.abs(usual - 1) < _SLIGHT) >= _STEADY_SHARE:
        return True
    stretches = np.convolve(usual, np.ones(_STRETCH), "valid")
    return len(usual) > 2 * _STRETCH and bool(stretches.std() < _ADDS_UP * usual.std())


@dataclass(frozen=True)
class _Clock:
    """Attributes:
    period: The usual time between rows.
    rows: The rows in one step of a steady loop; None for an uneven one.
    """

    dt: float
    period: float
    rows: int | None

    @staticmethod
    def of(steps: Array, dt: float) -> "_Clock":
        period = _period(steps) or dt
        rows = round(dt / period)
        divides = rows > 0 and abs(dt / period - rows) <= _DRIFT
        return _Clock(dt, period, rows if divides and _is_steady(steps / period) else None)

    def _ticks(self, steps: Array) -> Array:
        ticks = np.rint(steps / self.period)
        # One stamp that is very late makes a long step and a short one, and no row is missing.
        late = np.flatnonzero((ticks[:-1] == 2) & (ticks[1:] == 0))
        ticks[late] = ticks[late + 1] = 1
        return np.asarray(ticks)

    def holes(self, item: Episode) -> Array:
        """The transitions during which the log does not say what was done."""
        steps = _steps(item)
        if self.rows is None:
            return np.flatnonzero(steps > max(_GAP * min(np.median(steps), self.dt), 2 * self.dt))
        ticks = self._ticks(steps)
        return np.flatnonzero((ticks < 1) | (ticks > self.rows))

    def between_holes(self, item: Episode) -> list[Episode]:
        holes = self.holes(item)
        if not len(holes):
            return [item]
        pieces = []
        for number, (start, stop) in enumerate(zip([0, *(holes + 1)], [*holes, len(item)], strict=True), 1):
            if stop > start:
                pieces.append(replace(_up_to_hole(item, start, stop), name=f"{item.name} ({number})"))
        return pieces

    def _elapsed(self, item: Episode) -> Array:
        """The time of each row, in steps of the model."""
        times = _times(item) - _times(item)[0]
        if self.rows is None:
            return times / self.dt
        return np.concatenate([[0], self._ticks(np.diff(times)).cumsum()]) / self.rows

    def _start(self, item: Episode, elapsed: Array) -> float:
        """Steps begin where the controller chose its actions or, failing that, so that the last one is the ending."""
        phases = np.round(elapsed[1:-1][_changes(item)], 6) % 1
        if self.rows and len(phases) and np.ptp(phases) < 1e-5:
            return float(np.rint(phases[0] * self.rows) / self.rows)
        return float((elapsed[-1] + 1e-6) % 1 - 1e-6) if item.ends_task else 0.0

    def resample(self, item: Episode, channels: Channels) -> Episode | None:
        """None if it is shorter than one step."""
        elapsed = self._elapsed(item)
        start = self._start(item, elapsed)
        grid = Grid(elapsed, start + np.arange(int(elapsed[-1] - start + 1e-6) + 1))
        if len(grid.points) < 2:
            return None
        # The step that was under way when the log ended has no result, and with it goes any termination.
        unfinished = elapsed[-1] - grid.points[-1] > 1e-6
        rewards, first_reward, last_reward = None, item.first_reward, item.last_reward
        if item.rewards is not None:
            whole = Grid(elapsed, np.concatenate([[0], grid.points, elapsed[-1:]]))
            totals = whole.totals(item.rewards, whole=channels.sparse_reward)
            rewards, first_reward = totals[1:-1], first_reward + float(totals[0])
            if unfinished:
                last_reward = (last_reward or 0.0) + float(totals[-1])
        return replace(
            item,
            observations=grid.values(item.observations, channels.observations),
            actions=grid.held(item.actions),
            rewards=rewards,
            states=grid.values(item.states, channels.states),
            times=self.dt * np.arange(len(grid.points)),
            cut_short=item.cut_short or bool(unfinished),
            last_reward=last_reward,
            first_reward=first_reward,
        )
