"""Measuring prediction errors along logged episodes, for the model and for its baselines."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from worldprobe.core import angles, nests, stats
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Streams
from worldprobe.engine.imagination import encoded_once, imagine
from worldprobe.engine.runtime import Runtime, chunks, in_chunks
from worldprobe.evidence.experience import MOST_CHANNELS, Projection, Units
from worldprobe.fitting.regression import Linear, fit_linear

RECURSIVE, FORCED, SHUFFLED = "recursive", "teacher-forced", "shuffled actions"
UNCHANGED, LINEAR = "nothing changes", "linear fit"
FROZEN, RECONSTRUCTED = "frozen latent", "reconstruction"
MODEL_RESPONSE, LINEAR_RESPONSE = "model's response to actions", "linear fit's response to actions"
MISMATCH = "the difference of those responses"
TOPPED_UP = "the model, with half of the response that it lacks added"
DIVERGED_ERROR = 10.0
"""A prediction that is not finite counts as wrong by this many deviations of the channel."""
_DRAWS = 8


def is_stochastic(runtime: Runtime, latent: Nest, actions: Array, streams: Streams) -> bool:
    draws = []
    for attempt in range(2):
        runtime.seed(streams, "stochastic", attempt)
        draws.append(nests.flatten(runtime.predict(latent, runtime.put(actions))))
    return not np.array_equal(draws[0], draws[1], equal_nan=True)


def predicts_at_random(runtime: Runtime, latents: Nest, episodes: Episodes, streams: Streams, rows: int = 16) -> bool:
    """`is_stochastic`, on the first transitions of some episodes whose `latents` are known."""
    some = np.arange(min(rows, len(episodes.step)))
    return is_stochastic(runtime, nests.take(latents, episodes.origin[some]), episodes.actions[some], streams)


class Targets:
    """What predictions are compared with: observations if the model decodes, and otherwise encoded latents."""

    def __init__(self, runtime: Runtime, episodes: Episodes, streams: Streams) -> None:
        self.runtime, self.episodes = runtime, episodes
        self.latents = encoded_once(runtime, episodes, streams)
        self.decodes = runtime.model.has("decode")
        self.nest = episodes.observations if self.decodes else self.latents
        self.width = nests.width(self.nest)
        self.periods = angles.periods(episodes) if self.decodes else np.zeros(self.width)
        self.names = episodes.observation_names if self.decodes else nests.channel_names(self.latents, "latent")
        self.pooled = self.width > MOST_CHANNELS or not self.decodes
        if self.pooled:  # one channel per array: neither a pixel nor a latent coordinate means much alone
            stem = "observation" if self.decodes else "latent"
            self.names = tuple(path or stem for path in nests.layout(self.nest))
        self._sizes = np.array([nests.width(leaf) for leaf in nests.leaves(self.nest)])
        frames = nests.rows(self.nest)
        sample = np.nan_to_num(self.actual(np.arange(0, frames, 1 + frames * self.width // 2**23)))
        varies = sample.std(0) > 1e-7 * np.abs(sample).mean(0)
        self.deviations = np.sqrt(self.by_channel(sample.var(0) * varies))
        self.typical = np.repeat(self.deviations, self._sizes) if self.pooled else self.deviations

    def actual(self, frames: Array) -> Array:
        return nests.flatten(nests.take(self.nest, frames))

    def read(self, latent: Nest) -> Array:
        return self.runtime.decode(latent, self.nest) if self.decodes else nests.flatten(latent)

    def by_channel(self, values: Array) -> Array:
        if not self.pooled:
            return values
        return np.asarray(np.add.reduceat(values, np.cumsum(self._sizes) - self._sizes, axis=-1) / self._sizes)

    def gaps(self, predicted: Array, actual: Array) -> tuple[Array, Array]:
        """Errors `[draws, N, width]`, and which of the N have diverged."""
        gaps = angles.difference(predicted.reshape(-1, *actual.shape), actual, self.periods)
        size = np.where(self.typical > 0, self.typical, 1.0)
        lost = ~(np.abs(gaps) < 1e9 * (size + np.abs(actual) + 1))
        return np.where(lost, DIVERGED_ERROR * size, gaps), np.asarray(lost.any((0, 2)))


class _LinearBaseline:
    """A linear model of the change per step, always applied to units that it was not fitted on."""

    def __init__(self, targets: Targets, units: Units, rng: np.random.Generator) -> None:
        episodes = targets.episodes
        self._project = Projection.fit(targets.nest)
        self._values = np.nan_to_num(self._project(targets.nest), posinf=0, neginf=0)
        self._periods = targets.periods if self._project.axes is None else np.zeros(self._values.shape[1])
        self._episodes = episodes
        inputs = self._inputs(self._values[episodes.origin], episodes.actions)
        changes = angles.difference(self._values[episodes.origin + 1], self._values[episodes.origin], self._periods)
        self._fits: list[Linear] = []
        self._fold = np.zeros(len(inputs), bool)
        for index, (train, test) in enumerate(units.folds(rng)):
            self._fits.append(fit_linear(inputs[train], changes[train]))
            self._fold[test] = index

    def _inputs(self, values: Array, actions: Array) -> Array:
        return np.hstack([angles.embed(values, self._periods), self._episodes.action_space.features(actions)])

    def changes(self, starts: Array, plans: Array) -> Iterator[Array]:
        first = values = self._values[self._episodes.origin[starts]]
        for actions in plans.swapaxes(0, 1):
            inputs = self._inputs(values, actions)
            values = values + np.where(self._fold[starts, None], self._fits[1](inputs), self._fits[0](inputs))
            yield self._project.restore(values - first)


@dataclass(frozen=True, eq=False)
class Errors:
    """Errors summed within cells. A cell is one unit, or the gaps of one episode (unit -1).

    Attributes:
        squared: By method, `[cells, horizon, channels]`. For a stochastic model, of its mean prediction.
        absolute: Likewise. For a stochastic model this is the CRPS, a proper score.
        counts, diverged: Rollouts, `[cells, horizon]`.
        first_step: The model's one-step error at each start, `[starts, channels]`.
    """

    squared: dict[str, Array]
    absolute: dict[str, Array]
    counts: Array
    diverged: Array
    episode: Array
    unit: Array
    starts: Array
    first_step: Array
    stochastic: bool


class Meter:
    """Rolls the model and its baselines forward from chosen transitions."""

    def __init__(self, targets: Targets, units: Units, horizon: int, streams: Streams) -> None:
        self.targets, self.units, self.horizon, self.streams = targets, units, horizon, streams
        self.runtime, self.episodes = targets.runtime, targets.episodes
        self._rng = streams.generator("baselines")
        self._linear = _LinearBaseline(targets, units, self._rng) if units.count > 1 else None
        self.draws = _DRAWS if predicts_at_random(self.runtime, targets.latents, self.episodes, streams) else 1

    def transitions(self, starts: Array) -> Array:
        """`[starts, horizon]`. Past the end of an episode its last transition repeats."""
        return np.asarray(
            starts[:, None] + np.minimum(np.arange(self.horizon), self.episodes.remaining[starts, None] - 1)
        )

    def imagined(self, starts: Array, plans: Array) -> Iterator[Array]:
        """Readings `[draws * starts, width]` of each imagined step. Equal starts meet equal noise."""
        latent = nests.take(self.targets.latents, np.tile(self.episodes.origin[starts], self.draws))
        steps = imagine(self.runtime, latent, np.concatenate([plans] * self.draws))
        for depth in range(plans.shape[1]):
            self.runtime.seed(self.streams, "rollout", starts[0], depth)
            yield self.targets.read(next(steps)[2])

    def _predictions(self, starts: Array) -> Iterator[tuple[dict[str, Array], Array]]:
        targets, episodes, moves = self.targets, self.episodes, self.transitions(starts)
        plans = episodes.actions[moves]
        others = episodes.actions[self.transitions(self._rng.integers(len(episodes.actions), size=len(starts)))]
        here = targets.actual(episodes.origin[starts])
        running = {RECURSIVE: self.imagined(starts, plans), SHUFFLED: self.imagined(starts, others)}
        if self._linear:
            for name, actions in ((LINEAR, plans), (LINEAR_RESPONSE, others)):
                running[name] = (here + change for change in self._linear.changes(starts, actions))
        fixed = {UNCHANGED: here}
        learned_decoder = targets.decodes and self.runtime.model.decode is not None
        if learned_decoder:
            fixed[FROZEN] = targets.read(nests.take(targets.latents, episodes.origin[starts]))
        for depth, move in enumerate(moves.T):
            found = {name: next(steps) for name, steps in running.items()} | fixed
            found[FORCED] = next(self.imagined(move, plans[:, depth, None])) if depth else found[RECURSIVE]
            if learned_decoder:
                found[RECONSTRUCTED] = targets.read(nests.take(targets.latents, episodes.origin[move] + 1))
            yield found, targets.actual(episodes.origin[move] + 1)

    def _scores(self, found: dict[str, Array], actual: Array) -> tuple[dict[str, Array], Array]:
        """Squared and absolute errors `[starts, 2, channels]` by method, and which rollouts have diverged."""
        measured = {name: self.targets.gaps(values, actual) for name, values in found.items()}
        gaps = {name: gap for name, (gap, _) in measured.items()}
        for name, moved, base in ((MODEL_RESPONSE, SHUFFLED, RECURSIVE), (LINEAR_RESPONSE, LINEAR_RESPONSE, LINEAR)):
            if base in gaps:
                gaps[name] = angles.difference(gaps[moved], gaps[base], self.targets.periods).mean(0, keepdims=True)
        if LINEAR in gaps:
            gaps[MISMATCH] = gaps[MODEL_RESPONSE] - gaps[LINEAR_RESPONSE]
            gaps[TOPPED_UP] = gaps[RECURSIVE] + gaps[MISMATCH] / 2
        scores = {name: self.targets.by_channel(np.stack(_proper(gap), 1)) for name, gap in gaps.items()}
        return scores, measured[RECURSIVE][1]

    def measure(self, starts: Array) -> Errors:
        pairs = np.stack([self.episodes.episode[starts], self.units.labels[starts]], 1)
        cells, cell = np.unique(pairs, axis=0, return_inverse=True)
        totals: dict[str, Array] = {}
        counts, diverged = np.zeros((2, len(cells), self.horizon))
        first_step = []
        width = self.draws * max(8 * self.targets.width, nests.width(self.targets.latents), 1024)
        for part in chunks(len(starts), width):
            present = np.unique(cell[part])
            for depth, (found, actual) in enumerate(self._predictions(starts[part])):
                scores, lost = self._scores(found, actual)
                going = self.episodes.remaining[starts[part]] > depth
                for name, score in scores.items():
                    if name not in totals:
                        totals[name] = np.zeros((len(cells), self.horizon, *score.shape[1:]))
                    totals[name][present, depth] += stats.sums(score * going[:, None, None], cell[part])
                counts[present, depth] += stats.sums(going, cell[part])
                diverged[present, depth] += stats.sums(going & lost, cell[part])
                first_step += [] if depth else [np.sqrt(np.maximum(scores[RECURSIVE][:, 0], 0))]
        squared, absolute = ({name: np.maximum(total[:, :, i], 0) for name, total in totals.items()} for i in (0, 1))
        episode, unit = cells.T
        return Errors(squared, absolute, counts, diverged, episode, unit, starts, np.vstack(first_step), self.draws > 1)

    def trajectories(self, starts: Array) -> tuple[Array, Array]:
        """Imagined and real readings, `[starts, horizon + 1, width]`, from the start on."""
        moves, targets = self.transitions(starts), self.targets
        frames = np.column_stack([self.episodes.origin[starts], self.episodes.origin[moves] + 1])

        def imagined(part: Array) -> Array:
            steps = [step[: len(part)] for step in self.imagined(starts[part], self.episodes.actions[moves[part]])]
            return np.stack([targets.read(nests.take(targets.latents, frames[part, 0])), *steps], 1)

        real = targets.actual(frames.ravel()).reshape(*frames.shape, -1)
        return in_chunks(imagined, len(starts), self.draws * targets.width), real


def _proper(gaps: Array) -> tuple[Array, Array]:
    """Unbiased squared error of the mean, and CRPS, from draws of the error."""
    count = len(gaps)
    if count == 1:
        return gaps[0] ** 2, np.abs(gaps[0])
    weights = (2 * np.arange(count) - count + 1) / (count * (count - 1))
    spread = np.tensordot(weights, np.sort(gaps, axis=0), 1)
    return gaps.mean(0) ** 2 - gaps.var(0, ddof=1) / count, np.abs(gaps).mean(0) - spread
