"""Forecasts of observations and reward from the latent, and what further inputs add to them."""

from functools import cached_property

import numpy as np

from worldprobe.core import angles, nests, stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.errors import InputError
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.engine.imagination import imagine
from worldprobe.engine.runtime import Runtime
from worldprobe.evidence.backups import steps_to_the_end
from worldprobe.evidence.experience import MOST_CHANNELS, Projection, Raw, Units, cross_fit, sample_rows
from worldprobe.fitting.regression import Scaler, fit_linear, r_squared

REWARD = "reward"
_WIDEST_INPUT, _WIDEST_READ = 256, 1024
_FAR_FROM_THE_END = 20
_MOST_ROWS, _FITTING_STEPS = 12_000, 1500


def _signals(raw: Raw, rows: Array, ahead: int) -> tuple[list[str], Array, Array]:
    """Names, and each signal now and `ahead` steps later."""
    data, wide = raw.episodes, len(raw.episodes.observation_names) > MOST_CHANNELS
    values = raw.values[:, :8] if wide else raw.values
    names = (
        [f"component {i} of the observation" for i in range(values.shape[1])] if wide else list(data.observation_names)
    )
    turns = raw.turns[: len(names)]
    turning = [name for name, turn in zip(names, turns, strict=True) if turn]
    names = [name for name in names if name not in turning] + [
        f"{f} {name}" for f in ("sin", "cos") for name in turning
    ]
    now, later = (angles.embed(values[data.origin[rows] + steps], turns) for steps in (0, ahead))
    if data.rewards is None:
        return names, now, later
    rewards = data.rewards[rows], data.rewards[rows + ahead - 1]
    return [*names, REWARD], np.column_stack([now, rewards[0]]), np.column_stack([later, rewards[1]])


def _narrowed(encoded: Nest, raw: Raw, rows: Array, units: Units, rng: np.random.Generator) -> Array:
    """The latent as a network's inputs. A wide one's main components may miss what it holds, so that is read too."""
    projection = Projection.fit(encoded, _WIDEST_INPUT)
    if projection.axes is None:
        return projection(encoded)
    targets, flat = raw.history(1, raw.episodes.origin[rows]), nests.flatten(encoded)
    if flat.shape[1] > _WIDEST_READ:
        flat = flat[:, np.argsort(-_relevance(flat, targets))[:_WIDEST_READ]]
    read = np.zeros(targets.shape)
    for train, test in Units(units.labels[rows], units.noun).folds(rng):
        read[test] = fit_linear(flat[train], targets[train])(flat[test])
    return np.hstack([projection(encoded), read])


def _relevance(features: Array, targets: Array) -> Array:
    """Each feature's strongest correlation with any target, times the number of rows."""
    return np.asarray(np.abs(Scaler.fit(features)(features).T @ Scaler.fit(targets)(targets)).max(1))


class Forecasts:
    """Of each signal `ahead` steps on, from the latent and the coming actions: `alone`, and `helped` by raw history.

    The last `pending` actions count as coming. A slow world has yet to answer them, so no observation shows them.
    """

    def __init__(
        self, latents: Nest, data: Episodes, streams: Streams, pending: int, ahead: int = 4, history: int = 3
    ) -> None:
        self.data, self.raw, self.units, self._streams = data, Raw(data), Units.of(data), streams
        rng = streams.generator("sufficiency")
        self.ahead, self.history = min(ahead, int(data.lengths.max())), history
        self.rows = rows = sample_rows(np.flatnonzero(data.remaining >= self.ahead), _MOST_ROWS, rng)
        encoded = nests.to_host(nests.take(latents, data.origin[rows]))
        if not nests.finite_rows(encoded).all():
            raise InputError("The latent holds NaN or infinity on real observations. Mend the encoder first.")
        self.names, self.now, self.later = _signals(self.raw, rows, self.ahead)
        self._plans = self.actions(np.arange(-pending, self.ahead))
        self._latent = _narrowed(encoded, self.raw, rows, self.units, rng)
        self.alone, self.helped = self._fitted(rng), self._fitted(rng, self.raw.history(history, data.origin[rows]))
        self.read = cross_fit(self._latent, self.now, rows, self.units, rng)
        varies = self.later.std(0) > 1e-7 * (np.abs(self.later).max(0) + 1e-30)
        self.live: list[int] = np.flatnonzero(varies).tolist()

    def beside_the_model(self, runtime: Runtime) -> "Forecasts":
        """For a model with no encoder: where its own forecast beats the network's, that is what the latent gives."""
        data, rows = self.data, self.rows
        if nests.width(data.observations) > MOST_CHANNELS:
            return self
        runtime.seed(self._streams, "own forecasts")
        plans = data.actions[rows[:, None] + np.arange(self.ahead)]
        *_, (_, _, last) = imagine(runtime, runtime.put(nests.take(data.observations, data.origin[rows])), plans)
        own = angles.embed(nests.flatten(last), self.raw.turns)
        fitted, real = self.alone[:, : own.shape[1]], self.later[:, : own.shape[1]]
        better = ((own - real) ** 2).mean(0) < ((fitted - real) ** 2).mean(0)
        fitted[:, better] = own[:, better]
        return self

    @property
    def _rng(self) -> np.random.Generator:
        """For further forecasts. It is always at its start, so that none depends on which came before it."""
        return self._streams.generator("further forecasts")

    def actions(self, offsets: Array) -> Array:
        """Those so many steps from each row, and zero before the start."""
        sent = self.data.step[self.rows, None] + offsets >= 0
        chosen = self.raw.actions[np.maximum(self.rows[:, None] + offsets, 0)] * sent[..., None]
        return np.asarray(chosen.reshape(len(self.rows), -1))

    def given(self, *more: Array) -> Array:
        return self._fitted(self._rng, *more)

    def _fitted(self, rng: np.random.Generator, *more: Array) -> Array:
        inputs = np.hstack([self._latent, self._plans, *more])
        return cross_fit(inputs, self.later, self.rows, self.units, rng, _FITTING_STEPS)

    @cached_property
    def _changes(self) -> Array:
        spread = self.later.var(0)
        return np.asarray(np.clip(((self.later - self.now) ** 2).mean(0), 0.1 * spread, spread))

    def gain(self, forecast: Array, signal: int, alpha: float) -> Estimate:
        """The error of the latent alone that a forecast removes, as a share of how much the signal changes."""
        removed = ((self.alone - self.later) ** 2 - (forecast - self.later) ** 2)[:, signal]
        return self.units.ratio(removed, np.full(len(self.rows), self._changes[signal]), self.rows, alpha)

    def _share_removed(self, signal: int, alpha: float) -> Estimate:
        """Each episode counts alike, or the few that go far astray would leave the interval too wide to use."""
        kept = (labels := self.units.labels[self.rows]) >= 0
        alone, helped = (
            stats.sums((forecast - self.later)[kept, signal] ** 2, labels[kept])
            for forecast in (self.alone, self.helped)
        )
        return stats.mean((alone - helped) / (np.maximum(alone, helped) + 1e-300), alpha)

    @cached_property
    def _matters(self) -> bool:
        """Whether history helps to predict the reward or, if that never varies, how soon an episode ends."""
        if REWARD in self.names and self.names.index(REWARD) in self.live:
            outcome = self.later[:, -1]
        elif np.any(self.data.terminals):
            outcome = np.minimum(steps_to_the_end(self.data)[self.rows], _FAR_FROM_THE_END)
        else:
            return True
        ranks = np.searchsorted(np.sort(outcome), outcome)[:, None] / len(outcome)  # so that no runaway decides
        known, past = (
            np.hstack([self._latent, self._plans]),
            self.raw.history(self.history, self.data.origin[self.rows]),
        )
        alone, helped = (
            1 - r_squared(cross_fit(inputs, ranks, self.rows, self.units, self._rng), ranks)[0]
            for inputs in (known, np.hstack([known, past]))
        )
        return bool(alone - helped > thresholds.NEGLIGIBLE_ERROR and helped < thresholds.A_STEP * alone)

    def lacking(self, alpha: float) -> dict[int, Estimate]:
        """The signals that raw history surely helps to predict, and by how much. Empty if the task needs none."""
        gains = {signal: self.gain(self.helped, signal, alpha / len(self.live)) for signal in self.live}
        gains = {
            signal: gain
            for signal, gain in gains.items()
            if gain.value > thresholds.HARMLESS_LOSS and self._share_removed(signal, alpha / len(self.live)).low > 0
        }
        return gains if gains and self._matters else {}

    def supplied_by(self, more: Array, alpha: float) -> float | None:
        """The share of what the latent lacks that some inputs supply. None if it is not shown to lack anything."""
        if not (lacking := self.lacking(alpha)):
            return None
        forecast = self.given(more)
        supplied = sum(self.gain(forecast, signal, alpha).value for signal in lacking)
        return supplied / sum(gain.value for gain in lacking.values())
