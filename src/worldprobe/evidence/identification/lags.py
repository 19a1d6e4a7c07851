"""Each channel's dead time and time constant, from logs alone.

A channel either *follows* an action, as a servo follows its target, or is *pushed* by it, as a velocity is by a torque.
Either way the action is delayed and then smoothed by a filter, and the best pair is searched for. That
fits whole stretches of the signal, so it still works where actions are too smooth for a correlation to peak.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from worldprobe.core import angles, nests, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.evidence.experience import Raw
from worldprobe.fitting.wiener import build_denoised_candidates

AHEAD = 2
"""Later actions are tried too. If one fits best, it answers the channel and does not drive it."""
MOST_CHANNELS = 64
_USUAL_ROWS, _USUAL_SECONDS, _MOST_ROWS = 16, 0.5, 128
_FEWEST_PIECES, _USUAL_PIECES = 4, 16
_MOST_STEPS = 8000
_COARSE = (0.0, 2.0, 8.0)
_GRID = 14
_QUICKEST = 0.25
_SIMPLEX = np.array([[0, 0], [0.4, 0], [0, -0.4]])
_REFINED = 8
_MAX_DENOISED_ERROR = 1.1
"""If denoising an action raises a fit's error by a larger factor, the channel responds to what was removed."""


class Shape(NamedTuple):
    """A filter of unit gain. With a `damping` ratio it is of second order, and `time` is 1 over its frequency."""

    time: float
    damping: float | None = None

    @property
    def time_constant(self) -> float:
        """Its mean delay."""
        return self.time if self.damping is None else 2 * self.damping * self.time

    @property
    def coefficients(self) -> tuple[Array, Array]:
        """Of its input and of its output, for an input that is held over each row."""
        if self.damping is None:
            kept = math.exp(-1 / self.time) if self.time > 0 else 0.0
            return np.array([1 - kept]), np.array([1, -kept])
        back = np.poly(np.exp(np.roots([self.time**2, 2 * self.damping * self.time, 1]))).real
        return np.full(2, back.sum() / 2), back


class Answer(NamedTuple):
    """How one channel answers the action that explains it best. Times are in rows.

    Attributes:
        time_constant, damping: A response of second order has a damping ratio, and its mean delay as time constant.
        lags: The least and the greatest lag that fit about as well.
        explained: The share of the channel, or of its unexplained change, that the action accounts for.
        profile: The same at each lag from `-AHEAD`.
        real, fitted, sent: One stretch of the channel (or its change), of the fit, and of the action.
    """

    channel: int
    action: int
    follows: bool
    lag: int
    lags: tuple[int, int]
    time_constant: float
    damping: float | None
    gain: float
    explained: float
    profile: Array
    real: Array
    fitted: Array
    sent: Array

    def __repr__(self) -> str:
        return f"Answer(lag={self.lag}, lags={self.lags}, time_constant={self.time_constant:.3g}, gain={self.gain:.3g})"


@dataclass(frozen=True, eq=False)
class Pieces:
    """Stretches of equal length, each with `window` earlier actions. Arrays are `[pieces, steps, ...]`.

    Attributes:
        actions: They start `window` rows early and end `AHEAD` late.
        levels, changes: Each channel after a step, and what the step did to it.
        states: What is known before the step.
    """

    window: int
    actions: Array
    levels: Array
    changes: Array
    states: Array

    @staticmethod
    def of(data: Episodes, seconds: float | None, window: int | None) -> "Pieces | None":
        """None if the episodes are too few or too short."""
        usual = int(np.median(data.lengths[data.episode]))
        wanted = max(_USUAL_ROWS, min(math.ceil(_USUAL_SECONDS / seconds), _MOST_ROWS)) if seconds else _USUAL_ROWS
        window = min(window or wanted, usual // 3)
        rooms = np.maximum(data.lengths - window - AHEAD, 0)
        length = int(min(usual - window - AHEAD, max(2 * window, min(rooms.sum(), _MOST_STEPS) // _USUAL_PIECES)))
        if window < 1 or length < 4 or (rooms // length).sum() < _FEWEST_PIECES:
            return None
        firsts = np.cumsum(data.lengths) - data.lengths + window
        starts = np.concatenate(
            [first + length * np.arange(room // length) for first, room in zip(firsts, rooms, strict=True)]
        )
        starts = starts[:: max(1, len(starts) * length // _MOST_STEPS)]
        moves, raw = starts[:, None] + np.arange(length), Raw(data)
        before, changes = nests.flatten(data.observations)[data.origin[moves]], raw.changes[moves]
        states = angles.embed(before.reshape(-1, before.shape[2]), raw.periods).reshape(*moves.shape, -1)
        actions = raw.actions[starts[:, None] + np.arange(-window, length + AHEAD)].astype(np.float64)
        # Summing the changes unwraps an angle.
        return Pieces(window, actions, before[:, :1] + changes.cumsum(1), changes, states)

    @property
    def lags(self) -> Array:
        return np.arange(-AHEAD, self.window + 1)


class _Fits(NamedTuple):
    """Squared errors `[pieces, lags, actions, channels]`, gains, and the errors `[pieces, channels]` of no action."""

    errors: Array
    gains: Array
    unexplained: Array


class _Form:
    """Linear fits of some channels, as followed or as pushed, for any time constant."""

    def __init__(self, pieces: Pieces, follows: bool) -> None:
        self.pieces, self.follows = pieces, follows
        self.targets = pieces.levels if follows else pieces.changes
        known = np.ones((*self.targets.shape[:2], 1))
        self._known = known if follows else np.concatenate([known, pieces.states - pieces.states.mean((0, 1))], 2)

    def parts(self, shape: Shape, lags: Array, actions: list[int], channels: list[int]) -> tuple[Array, Array]:
        """The filtered actions and the targets, less what the state and each piece's unknown start explain."""
        from scipy import signal

        count, length = self.targets.shape[:2]
        forward, back = shape.coefficients
        smooth = signal.lfilter(forward, back, self.pieces.actions[:, :, actions], axis=1)
        pushes = smooth[:, np.arange(length)[:, None] + self.pieces.window - lags].reshape(count, length, -1)
        both = np.concatenate([self._known, pushes, self.targets[:, :, channels]], 2)
        fading = np.linalg.qr(signal.lfilter([1], back, np.eye(length, len(back) - 1), axis=0))[0]
        both -= fading @ (fading.T @ both)
        known, rest = np.split(both.reshape(count * length, -1), [self._known.shape[2]], axis=1)
        known = known / (np.linalg.norm(known, axis=0) + 1e-300)
        rest = rest - known @ np.linalg.lstsq(known.T @ known, known.T @ rest, 1e-12)[0]
        left = rest.reshape(count, length, -1)
        return left[:, :, : pushes.shape[2]], left[:, :, pushes.shape[2] :]

    def fits(self, shape: Shape, lags: Array, actions: list[int], channels: list[int]) -> _Fits:
        pushes, targets = self.parts(shape, lags, actions, channels)
        cross, power, total = pushes.mT @ targets, (pushes**2).sum(1)[:, :, None], (targets**2).sum(1)
        gains = cross.sum(0) / (power.sum(0) + 1e-12 * power.sum(0).max() + 1e-300)
        errors = np.maximum(total[:, None] - 2 * gains * cross + gains**2 * power, 0)
        sizes = (len(lags), len(actions), len(channels))
        return _Fits(errors.reshape(-1, *sizes), gains.reshape(sizes), total)


def _best_actions(form: _Form, channels: list[int]) -> tuple[Array, Array]:
    """For each channel, the action that explains it best, and roughly the share that it explains."""
    pieces, actions = form.pieces, list(range(form.pieces.actions.shape[2]))
    lags = pieces.lags[:: 1 + len(pieces.lags) * len(actions) // 1000]
    fits = [form.fits(Shape(scale * pieces.window / _USUAL_ROWS), lags, actions, channels) for scale in _COARSE]
    left = np.min([fit.errors.sum(0).min(0) for fit in fits], axis=0)
    return left.argmin(0), 1 - left.min(0) / (fits[0].unexplained.sum(0) + 1e-300)


def _as_good(errors: Array, best: int, floor: float) -> Array:
    """Which lags, of `[pieces, lags]`, are not surely worse than the best."""
    excess, count = errors - errors[:, [best]], len(errors)
    chance = special.stdtrit(count - 1, 1 - thresholds.ALPHA / 2) * excess.std(0, ddof=1) / math.sqrt(count)
    return np.asarray(excess.mean(0) <= np.maximum(chance, thresholds.SAME_LAG * errors[:, best].mean() + floor))


class _Search:
    """For one channel and one action: the best shape at each lag, and the errors `[pieces, lags]` that those leave."""

    def __init__(self, form: _Form, channel: int, action: int) -> None:
        self.form, self.channel, self.action, self.lags = form, channel, action, form.pieces.lags
        # A motor is quick. Under feedback, a long average of the actions would only stand in for the state.
        grid = np.geomspace(_QUICKEST, form.pieces.window * (4 if form.follows else 0.5), _GRID)
        times, self._ratio = np.array([0.0, *grid]), grid[1] / grid[0]
        coarse = [form.fits(Shape(time), self.lags, [action], [channel]) for time in times]
        errors = np.stack([fit.errors[:, :, 0, 0] for fit in coarse])
        places = errors.sum(1).argmin(0)
        self.left, self.shapes = errors[places, :, np.arange(len(self.lags))].T, list(map(Shape, times[places]))
        self.total = coarse[0].unexplained[:, 0]
        # A lag trades off against the time constant, so a grid that is coarse in one would pick the wrong other.
        refined: set[int] = set()
        while near := set(np.argsort(np.abs(self.lags - self.lags[self.best]), kind="stable")[:_REFINED]) - refined:
            for index in near:
                self._refine(index)
            refined |= near
        best = self.best
        if not form.follows and (places[best] == _GRID or self._is_as_good(errors[0, :, best])):
            self.left, self.shapes = errors[0], [Shape(0.0)] * len(self.lags)
        if self.lags[self.best] > 0 and self.shapes[self.best].time:
            self._try_second_order()

    @property
    def best(self) -> int:
        return int(self.left.sum(0).argmin())

    def _is_as_good(self, errors: Array) -> bool:
        return bool(_as_good(np.column_stack([self.left[:, self.best], errors]), 0, 0.0)[1])

    def _errors(self, shape: Shape, index: int) -> Array:
        return self.form.fits(shape, self.lags[[index]], [self.action], [self.channel]).errors[:, 0, 0, 0]

    def _refine(self, index: int) -> None:
        from scipy import optimize

        if start := self.shapes[index].time:
            found = optimize.minimize_scalar(
                lambda power: self._errors(Shape(start * self._ratio**power), index).sum(),
                bounds=(-1, 1),
                options={"xatol": 0.002},
            )
            self.shapes[index] = Shape(start * self._ratio**found.x)
            self.left[:, index] = self._errors(self.shapes[index], index)

    def _try_second_order(self) -> None:
        """A second pole starts slowly, which a first-order fit can match only by a dead time."""
        from scipy import optimize

        first, least = self.best, self.left[:, self.best].sum()
        delay, left, shapes = self.lags[first] + self.shapes[first].time, self.left.copy(), list(self.shapes)
        for index in range(first, max(first - _REFINED, AHEAD - 1), -1):
            start = np.log([(delay - self.lags[index]) / 2 + _QUICKEST, 1.0])
            found = optimize.minimize(
                lambda logs, at=index: np.log(self._errors(Shape(*np.exp(logs)), at).sum() + 1e-300),
                start,
                method="Nelder-Mead",
                bounds=[(math.log(_QUICKEST), math.log(1e3)), (-3, 3)],
                options={"xatol": 0.02, "fatol": 0.005, "initial_simplex": start + _SIMPLEX},
            )
            shape = Shape(*np.exp(found.x).tolist())
            if (errors := self._errors(shape, index)).sum() < left[:, index].sum():
                left[:, index], shapes[index] = errors, shape
            elif index < first - 1:
                break
        best = int(left.sum(0).argmin())
        ties = _as_good(np.column_stack([left[:, best], self.left[:, first]]), 0, 1e-9 * self.total.mean())[1]
        if left[:, best].sum() < thresholds.SECOND_ORDER * least and not ties:
            self.left, self.shapes = left, shapes

    def answer(self) -> Answer:
        form, best = self.form, self.best
        shape, where = self.shapes[best], (self.lags[[best]], [self.action], [self.channel])
        alike = self.lags[_as_good(self.left, best, 1e-9 * self.total.mean())]
        gain, (pushes, targets) = float(form.fits(shape, *where).gains.item()), form.parts(shape, *where)
        piece = int(form.targets[:, :, self.channel].var(1).argmax())
        real, profile = form.targets[piece, :, self.channel], 1 - self.left.sum(0) / (self.total.sum() + 1e-300)
        return Answer(
            channel=self.channel,
            action=self.action,
            follows=form.follows,
            lag=int(self.lags[best]),
            lags=(int(alike.min()), int(alike.max())),
            time_constant=float(shape.time_constant),
            damping=shape.damping,
            gain=gain,
            explained=float(profile[best]),
            profile=profile,
            real=real,
            fitted=real - targets[piece, :, 0] + gain * pushes[piece, :, 0],
            sent=form.pieces.actions[piece, form.pieces.window : -AHEAD, self.action],
        )


def _fit_response(form: _Form, channel: int, action: int) -> Answer:
    """Search with the logged action and with its denoised version, and return the better fit.

    A fit to a noisy action smooths the noise by trading dead time for a longer time constant.
    """
    search = _Search(form, channel, action)
    answer, logged_errors = search.answer(), search.left[:, search.best]
    candidates = []
    for denoised in build_denoised_candidates(form.pieces.actions[:, :, action]):
        actions = form.pieces.actions.copy()
        actions[:, :, action] = denoised
        candidate = _Form(replace(form.pieces, actions=actions), form.follows)
        fits = candidate.fits(search.shapes[search.best], search.lags[[search.best]], [action], [channel])
        if fits.errors.sum() < _MAX_DENOISED_ERROR * logged_errors.sum():
            candidates.append(_Search(candidate, channel, action))
    if not candidates:
        return answer
    rival = min(candidates, key=lambda candidate: candidate.left[:, candidate.best].sum())
    errors = np.column_stack([logged_errors, rival.left[:, rival.best]])
    best, results = int(errors.sum(0).argmin()), [answer, rival.answer()]
    ties = _as_good(errors, best, 0.0)
    if ties.all() and results[0].lags == results[1].lags:
        return answer
    lags = [lag for result, fits in zip(results, ties, strict=True) if fits for lag in result.lags]
    return results[best]._replace(lags=(min(lags), max(lags)))


def answers(pieces: Pieces) -> list[Answer]:
    """For each channel that some action explains."""
    channels = np.flatnonzero(pieces.changes.std((0, 1)) > 1e-7 * np.abs(pieces.levels).mean((0, 1))).tolist()
    if not channels or not np.ptp(pieces.actions, axis=(0, 1)).any():
        return []
    found: dict[int, Answer] = {}
    for follows, least in ((True, thresholds.FOLLOWS), (False, thresholds.PUSHED)):
        form = _Form(pieces, follows)
        for channel, action, share in zip(channels, *_best_actions(form, channels), strict=True):
            if channel in found or share < least / 2:
                continue
            answer = _fit_response(form, channel, int(action))
            # With a very long time constant, following is only summing up pushes.
            settles = not follows or answer.time_constant < 2 * pieces.window
            if settles and answer.explained > least + thresholds.BY_CHANCE / pieces.changes[:, :, 0].size:
                found[channel] = answer
    return [found[channel] for channel in sorted(found)]
