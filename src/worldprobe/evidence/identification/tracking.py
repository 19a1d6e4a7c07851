"""A model's errors along short windows of logged runs, for any values of its parameters."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from worldprobe.core import angles, arrays, nests, stats
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.errors import InputError
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.thresholds import FEWEST_TO_RULE_OUT
from worldprobe.engine.imagination import encode
from worldprobe.engine.runtime import Runtime
from worldprobe.evidence.agreement import has_memory
from worldprobe.evidence.experience import MOST_CHANNELS, sample_rows
from worldprobe.fitting import robust
from worldprobe.fitting.kalman import Filter, times

type Values = Mapping[str, float]
HORIZON = 10
FEWEST_WINDOWS = 8
_LEAD = 6
_MOST_NUMBERS = 50_000
_WIDEST_TO_FILTER = 40
_DRAWS = 8
_BLOCKS = 48
_FEWEST_RUNS = 5
"""With fewer, an interval over runs is too wide to say anything, and stretches of them stand in."""
_STRETCHES = 12
LEAST_LOSS = 0.01
"""Of the usual error. It keeps the logarithm of an exact fit's error finite."""
_STEEPEST = 10.0
"""A step multiplies a small error by no more than this, unless it jumps."""
_LEAST_MOTION = 0.05
_FAR_RATIO = 1.0
"""In logarithms. A block at rest can have any ratio of errors, so none counts as further from the median."""
_FINEST = 1e-3
"""Of a channel's usual change. Smaller errors are rounding."""
_WILD = 1e6
"""In usual changes: what an error that is not finite counts as."""


@dataclass(frozen=True, eq=False)
class Stretches:
    """Windows of logged steps. Each has `lead` steps on which a filter settles, and then steps to predict."""

    data: Episodes
    starts: Array
    lead: int
    length: int
    calibrated_actions: Array | None = None

    @staticmethod
    def of(data: Episodes, horizon: int, rng: np.random.Generator) -> "Stretches":
        length = int(min(_LEAD + horizon, np.median(data.lengths[data.episode])))
        lead = min(_LEAD, length // 2)
        firsts, starts = np.cumsum(data.lengths) - data.lengths, []
        for first, room in zip(firsts, data.lengths - length, strict=True):
            if room >= 0:
                starts += (first + np.linspace(0, room, 1 + round(room / (length - lead))).astype(int)).tolist()
        if len(starts) < FEWEST_WINDOWS:
            needed = FEWEST_WINDOWS * (length - lead) + len(data) * lead
            raise InputError(
                f"The logs' {len(data.step)} steps are too few: about {needed} are needed. Give more runs."
            )
        most = max(_BLOCKS * 4, _MOST_NUMBERS // (length * max(4, nests.width(data.observations))))
        return Stretches(data, sample_rows(np.array(starts), most, rng), lead, length)

    def __len__(self) -> int:
        return len(self.starts)

    def only(self, chosen: Array) -> "Stretches":
        return replace(self, starts=self.starts[chosen])

    @property
    def actions(self) -> Array:
        """One for each transition of `data`: the logged action, or its correction for measurement noise."""
        return self.data.actions if self.calibrated_actions is None else self.calibrated_actions

    @cached_property
    def moves(self) -> Array:
        return self.starts[:, None] + np.arange(self.length)

    @cached_property
    def runs(self) -> Array:
        """The episode of each window."""
        return np.asarray(self.data.episode[self.starts])

    @cached_property
    def run_count(self) -> int:
        return len(np.unique(self.runs))

    def _split_into(self, count: int) -> Array:
        """Labels of about so many groups of neighbouring windows, none of which spans two runs."""
        place = np.arange(len(self)) - np.searchsorted(self.runs, self.runs)
        labels = self.runs * len(self) + place // math.ceil(len(self) / count)
        return np.unique(labels, return_inverse=True)[1]

    @cached_property
    def units(self) -> Array:
        """What is held out whole, and what intervals of fitted numbers are taken over."""
        return self._split_into(1 if self.run_count >= _FEWEST_RUNS else _STRETCHES)

    @property
    def noun(self) -> str:
        return "runs" if self.run_count >= _FEWEST_RUNS else "stretches of runs"

    @cached_property
    def blocks(self) -> Array:
        """What a gain on these logs is judged over."""
        return self.units if self.run_count >= FEWEST_TO_RULE_OUT else self._split_into(_BLOCKS)

    def removed(self, before: Array, after: Array, alpha: float) -> Estimate:
        """The share of error that goes in a typical block, from each window's error, where noise has about 1.

        Errors come in bursts, so blocks are compared on a log scale. A gain that most runs lack is never sure.
        """
        old, new = (errors + LEAST_LOSS for errors in (before, after))
        ratios = np.log(stats.sums(new, self.blocks) / stats.sums(old, self.blocks))
        logs = stats.mean(np.clip(ratios, np.median(ratios) - _FAR_RATIO, np.median(ratios) + _FAR_RATIO), alpha)
        value, low, high = (1 - math.exp(min(log, 50)) for log in (logs.value, logs.high, logs.low))
        if np.mean(stats.sums(new - old, self.units) < 0) <= 0.5:
            low = min(low, 0.0)
        return Estimate(value, low, high, logs.units, alpha)


class Tracker:
    """A model on some windows. Its errors are in the observation if it decodes to channels, and else in the latent.

    Attributes:
        frames: The real value of each channel at each frame of the logs.
        can_restart: Whether the model can be started from any values of the channels, as a filter needs.
    """

    def __init__(self, runtime: Runtime, windows: Stretches, streams: Streams) -> None:
        self.runtime, self.windows, self.streams = runtime, windows, streams
        data, model = windows.data, runtime.model
        shapes = nests.layout(data.observations).values()
        named = nests.width(data.observations) <= MOST_CHANNELS and not any(map(nests.is_picture, shapes))
        self.decodes = model.has("decode") and named
        self._latents = encode(runtime, data, streams)
        self._nest = data.observations if self.decodes else self._latents
        self._columns = np.s_[:: math.ceil(nests.width(self._nest) / MOST_CHANNELS)]
        self.frames = nests.flatten(self._nest)[:, self._columns]
        if not np.isfinite(self.frames).all():
            raise InputError("observe returns NaN or infinity on these logs. Mend that first.")
        self.names = (
            data.observation_names if self.decodes else nests.channel_names(self._nest, "latent")[self._columns]
        )
        self.periods = angles.periods(data) if self.decodes else angles.wrapping(self.frames, data.origin)
        self.can_restart = (
            nests.width(self._nest) <= _WIDEST_TO_FILTER
            and (model.observe is None or all(map(arrays.is_float, nests.leaves(self._nest))))
            and not (self.decodes and has_memory(runtime, data, streams))
        )
        self.origins = data.origin[windows.moves]
        self.before, self.after = self.frames[self.origins], self.frames[self.origins + 1]
        self.actions = windows.actions[windows.moves]
        change = np.sqrt((self.gap(self.after, self.before) ** 2).mean((0, 1)))
        self.change = np.where(change > 0, change + 1e-4 * np.abs(self.frames).mean(0), 1.0)
        self.floor = _FINEST * self.change
        self._draws = 1
        if not np.array_equal(self.residuals({}, draw=0), self.residuals({}, draw=1)):
            self._draws = _DRAWS

    @property
    def is_random(self) -> bool:
        return self._draws > 1

    def at(self, values: Values, windows: Stretches | None = None) -> "Tracker":
        """The model with these values as its own."""
        return Tracker(self._runtime(values), windows or self.windows, self.streams)

    def _runtime(self, values: Values, draw: int = 0) -> Runtime:
        self.runtime.seed(self.streams, "tracking", draw)
        return self.runtime.using(self.runtime.model.with_parameters(values)) if values else self.runtime

    def gap(self, first: Array, second: Array) -> Array:
        return angles.difference(first, second, self.periods)

    def _error(self, real: Array, guess: Array) -> Array:
        limit = _WILD * self.change
        return np.clip(np.nan_to_num(self.gap(real, guess), nan=np.inf), -limit, limit)

    def is_wild(self, errors: Array) -> Array:
        """Which steps have diverged."""
        return np.asarray((np.abs(errors) >= _WILD * self.change).any(-1))

    def _each_draw(self, rows: Array) -> Array:
        return rows if self._draws == 1 else np.repeat(rows, self._draws, axis=0)

    def _from_channels(self, runtime: Runtime, values: Array) -> Nest:
        if not self.decodes:
            return nests.unflatten(self._each_draw(values), self._nest)
        leaves = nests.leaves(self._nest)
        parts = zip(nests.apart(self._each_draw(values), leaves), leaves, strict=True)
        # A log of whole numbers, such as an encoder's counts, still has states between them.
        seen = [part.astype(leaf.dtype if arrays.is_float(leaf) else np.float64) for part, leaf in parts]
        return runtime.observe(None, None, nests.with_leaves(self._nest, seen))

    def _from_frames(self, runtime: Runtime, frames: Array) -> Nest:
        if self.can_restart:
            return self._from_channels(runtime, self.frames[frames])
        return nests.take(self._latents, self._each_draw(frames))

    def _advance(self, runtime: Runtime, latent: Nest, actions: Array) -> tuple[Nest, Array]:
        """The next latent, and the mean of its channels over draws."""
        latent = runtime.predict(latent, runtime.put(self._each_draw(actions)))
        guess = (runtime.decode(latent, self._nest) if self.decodes else nests.flatten(latent))[:, self._columns]
        if self._draws == 1:
            return latent, guess
        draws = guess.reshape(len(actions), self._draws, -1)
        return latent, draws[:, 0] + self.gap(draws, draws[:, :1]).mean(1)

    def step(self, values: Values, states: Array, actions: Array) -> Array:
        """One step from any `[B, channels]`. It needs `can_restart`."""
        runtime = self._runtime(values)
        return self._advance(runtime, self._from_channels(runtime, states), actions)[1]

    @cached_property
    def flat_actions(self) -> Array:
        return np.asarray(self.windows.actions[self.windows.moves.ravel()])

    def residuals(self, values: Values, draw: int = 0, actions: Array | None = None) -> Array:
        """Real less predicted, one step after each logged frame: `[windows, steps, channels]`.

        `actions`, if given, replace those of the windows.
        """
        runtime, own = self._runtime(values, draw), self.flat_actions
        actions = own if actions is None else actions.reshape(own.shape).astype(own.dtype)
        guess = self._advance(runtime, self._from_frames(runtime, self.origins.ravel()), actions)[1]
        return self._error(self.after, guess.reshape(self.after.shape))

    def errors(self, values: Values, corrected: int) -> Array:
        """The same along a rollout, which the filter corrects after each of its first so many steps."""
        runtime, found = self._runtime(values), []
        if self.can_restart:
            latent = self._from_channels(runtime, self.initial_states)
        else:
            latent = self._from_frames(runtime, self.origins[:, 0])
        for step in range(self.windows.length):
            latent, guess = self._advance(runtime, latent, self.actions[:, step])
            found.append(error := self._error(self.after[:, step], guess))
            if step < corrected and self.can_restart:
                latent = self._from_channels(runtime, self.believed(error, step))
            elif step < corrected:
                latent = self._from_frames(runtime, self.origins[:, step] + 1)
        return np.stack(found, 1)

    @property
    def initial_states(self) -> Array:
        """The filter's estimate of the state at the start of each window."""
        return np.asarray(self.before[:, 0] - self.filter.initial.offsets)

    def estimate_states(self, innovations: Array) -> Array:
        """Return the filter's estimate of the state before each step, which uses no later observation."""
        return np.concatenate([self.initial_states[:, None], self.believed(innovations, np.s_[:])[:, :-1]], 1)

    def believed(self, innovations: Array, step: int | slice) -> Array:
        """The filter's estimate of the state after a step."""
        doubted = innovations - times(self.filter.gains[:, step], innovations)
        return np.asarray(self.after[:, step] - np.where(self.is_wild(innovations)[..., None], 0, doubted))

    @cached_property
    def own_residuals(self) -> Array:
        return self.residuals({})

    @cached_property
    def tame_residuals(self) -> Array:
        """Zero at the steps that diverge."""
        return np.where(self.is_wild(self.own_residuals)[..., None], 0, self.own_residuals)

    @cached_property
    def own_innovations(self) -> Array:
        return self.errors({}, self.windows.length)

    @cached_property
    def filter(self) -> Filter:
        return self.fit_filter(self.tame_residuals)

    def fit_filter(self, residuals: Array) -> Filter:
        """A model that cannot be restarted does its own filtering, and gets one that believes every frame."""
        if self.can_restart:
            offsets = self.gap(self.before, self.before[:1, :1])  # An angle may rest at its discontinuity.
            return Filter.fit(residuals, self._jacobians, self.floor, offsets - offsets.mean((0, 1)))
        size, width = np.abs(residuals).mean((0, 1)) + self.floor, len(self.names)
        return Filter.of(np.zeros((1, self.windows.length, width, width)), 0 * size, np.diag(size**2))

    @cached_property
    def _jacobians(self) -> Array:
        size, width = np.abs(self.tame_residuals).mean((0, 1)) + self.floor, len(self.names)
        states, slopes = self.before.reshape(-1, width), []
        # Steps as large as the errors give the slope that noise meets, also across a jump such as dry friction's.
        for nudge, amount in zip(np.diag(size), size, strict=True):
            up, down = (self.step({}, states + sign * nudge, self.flat_actions) for sign in (1, -1))
            slopes.append(np.nan_to_num(self.gap(up, down) / (2 * amount), posinf=0, neginf=0))
        steepest = _STEEPEST * (size[:, None] / size + 1)
        return np.asarray(np.clip(np.stack(slopes, -1), -steepest, steepest).reshape(*self.before.shape, width))

    @cached_property
    def surprise(self) -> float:
        """The negative log likelihood of the logs, under the model and its own filter."""
        whiteners = self.filter.whiteners
        whitened = times(whiteners, self.own_innovations)
        return float(robust.loss(whitened).sum() / 2 - np.log(whiteners.diagonal(0, -2, -1)).sum())

    @cached_property
    def motion(self) -> Array:
        """Each channel's usual change in a step, less what sensor noise adds to it."""
        return np.sqrt(np.maximum(self.change**2 - 2 * self.filter.sensor_variance, _LEAST_MOTION * self.change**2))
