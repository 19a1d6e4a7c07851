"""The episodes that instruments measure on, and the independent units within them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from worldprobe.adapters.worlds import open_world
from worldprobe.core import angles, nests, stats
from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.errors import InputError
from worldprobe.core.keeping import job_store
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.core.thresholds import FEWEST_TO_RULE_OUT
from worldprobe.engine.behaviours import Agent, Behaviour, Explore
from worldprobe.engine.imagination import encode
from worldprobe.engine.runs import run_episodes
from worldprobe.engine.runtime import in_chunks, running
from worldprobe.fitting.regression import Scaler, fit_network
from worldprobe.results.sections import listed

_SHORTEST_BLOCK = 12
MOST_CHANNELS = 128


def collect(subject: Subject, episodes: int = 60, *, seed: int | Streams = 0) -> Episodes:
    """Episodes from the subject's environment: half the agent's own, if it can act, and half exploratory."""
    streams = Streams.of(seed)
    own = episodes // 2 if subject.acts else 0
    plan: list[tuple[str, Behaviour, int]] = [("agent", Agent(subject), own)] if own else []
    runs = [
        run_episodes(subject, count, seed=streams.fresh(label), behaviour=behaviour, record=True, label=label)
        for label, behaviour, count in [*plan, ("exploration", Explore(), episodes - own)]
    ]
    return recorded([run.episodes for run in runs])


def recorded(parts: list[Episodes | None]) -> Episodes:
    found = [part for part in parts if part is not None]
    if not found:
        raise InputError("The environment returned NaN or infinity on the first step of every episode. Mend it first.")
    return found[0] + [item for part in found[1:] for item in part]


def latents(subject: Subject, episodes: Given, *, seed: int | Streams = 0) -> Nest:
    """The latent at every frame of the episodes, on the model's clock, joined end to end, on the host."""
    with running(subject.model) as runtime:
        return nests.to_host(encode(runtime, subject.aligned(episodes), Streams.of(seed)))


def action_space(subject: Subject, episodes: Episodes) -> Actions:
    """The declared space, or the environment's, or else the range of the logged actions."""
    if subject.env is None:
        return Actions.of(subject.action_space) if subject.action_space else episodes.action_space
    with open_world(subject) as world:
        return world.actions


def experience(subject: Subject, episodes: Given | None, seed: int | Streams) -> Episodes:
    """The episodes given, or else the subject's logs, or else newly collected ones. All are on the model's clock."""
    if episodes is not None:
        return subject.aligned(episodes)
    return subject.logs or collect(subject, seed=seed)


@dataclass(frozen=True, eq=False)
class Units:
    """The independent unit of each transition: its episode, or with few episodes a block of one.

    A transition in the gap that ends each block has the label -1.
    """

    labels: Array
    noun: str

    @staticmethod
    def of(episodes: Episodes) -> "Units":
        if len(episodes) >= FEWEST_TO_RULE_OUT or episodes.lengths.max() < 2 * _SHORTEST_BLOCK:
            return Units(episodes.episode, "episodes")
        return Units.blocks(episodes, max(_SHORTEST_BLOCK, len(episodes.step) // (2 * FEWEST_TO_RULE_OUT)))

    @staticmethod
    def blocks(episodes: Episodes, length: int) -> "Units":
        counts = np.maximum(episodes.lengths // length, 1)
        block = np.minimum(episodes.step // length, counts[episodes.episode] - 1)
        gap = (episodes.step % length >= length - length // 6) & (block < counts[episodes.episode] - 1)
        labels = (np.cumsum(counts) - counts)[episodes.episode] + block
        return Units(np.where(gap, -1, labels), f"blocks of {length} steps")

    def by_frame(self, episodes: Episodes) -> "Units":
        """The same units, labelling frames. An episode's last frame goes with its last transition."""
        ends = np.cumsum(episodes.lengths)
        return Units(np.insert(self.labels, ends, self.labels[ends - 1]), self.noun)

    def folds(self, rng: np.random.Generator) -> list[tuple[Array, Array]]:
        """Two (train, test) pairs of transitions. Each transition is tested once; gaps never train."""
        first, second = self.split((0.5, 0.5), rng)
        return [(first, np.setdiff1d(np.arange(len(self.labels)), first)), (second, first)]

    @property
    def count(self) -> int:
        return len(np.unique(self.labels[self.labels >= 0]))

    def ratio(self, numerator: Array, denominator: Array, rows: Array, alpha: float) -> Estimate:
        """A ratio of sums over the transitions `rows`, with its interval over units."""
        kept = self.labels[rows] >= 0
        return stats.grouped_ratio(numerator[kept], denominator[kept], self.labels[rows][kept], alpha)

    def split(self, shares: tuple[float, ...], rng: np.random.Generator) -> list[Array]:
        """Transitions dealt by whole units into parts of the given shares."""
        units = rng.permutation(np.unique(self.labels[self.labels >= 0]))
        if len(units) < len(shares):
            raise InputError(f"Only {len(units)} {self.noun}: too few to hold some out. Give more or longer episodes.")
        sizes = np.maximum(1, np.floor(np.array(shares) * len(units))).astype(int)
        sizes[0] = len(units) - sizes[1:].sum()
        return [np.flatnonzero(np.isin(self.labels, part)) for part in np.split(units, np.cumsum(sizes)[:-1])]


@dataclass(frozen=True, eq=False)
class Raw:
    """The raw signals of some episodes, as inputs and targets for fitted yardsticks."""

    episodes: Episodes

    @cached_property
    def periods(self) -> Array:
        return angles.periods(self.episodes)

    @cached_property
    def values(self) -> Array:
        """Observations `[frames, D]`. Beyond 128 channels, as with images, their leading principal components."""
        seen = self.episodes.observations
        return job_store().get(("raw values", self.episodes), lambda: Projection.fit(seen)(seen))

    @cached_property
    def turns(self) -> Array:
        """The periods of the columns of `values`."""
        return self.periods if len(self.periods) <= MOST_CHANNELS else np.zeros(self.values.shape[1])

    @cached_property
    def actions(self) -> Array:
        return self.episodes.action_space.features(self.episodes.actions)

    @cached_property
    def changes(self) -> Array:
        """What each transition did to `values`."""
        origin = self.episodes.origin
        return angles.difference(self.values[origin + 1], self.values[origin], self.turns)

    def history(self, steps: int, frames: Array) -> Array:
        """At each frame: the observation, and the last `steps` changes and actions (zero before the start)."""
        move, step = frames - self.episodes.frame_episode[frames], self.episodes.frame_step[frames]
        parts = [angles.embed(self.values[frames], self.turns)]
        for back in range(1, steps + 1):
            earlier = np.maximum(move - back, 0)
            parts += [signal[earlier] * (step >= back)[:, None] for signal in (self.changes, self.actions)]
        return np.hstack(parts)

    def unexplained(
        self, rows: Array, lags: Sequence[int], units: Units, rng: np.random.Generator
    ) -> tuple[Array, list[Array]] | None:
        """What the observation does not predict of each change and each lagged action. None if all is still."""
        changes = self.changes[rows]
        changes = changes[:, changes.std(0) > 1e-7 * np.abs(self.values).mean(0)]
        if not changes.size or Units(units.labels[rows], "").count < 2:
            return None
        targets = np.hstack([changes, *(self.actions[rows + lag] for lag in lags)])
        left = targets - cross_fit(self.history(0, self.episodes.origin[rows]), targets, rows, units, rng, 1200)
        surprises, moves = np.split(left, [changes.shape[1]], axis=1)
        return surprises / np.maximum(surprises.std(0), 0.03 * changes.std(0)), np.split(moves, len(lags), axis=1)


@dataclass(frozen=True, eq=False)
class Projection:
    """Flattens nests, and reduces wide ones such as images to their leading principal components."""

    axes: Array | None
    scale: Array | float = 1.0

    @staticmethod
    def fit(nest: Nest, most: int = MOST_CHANNELS, standardise: bool = True) -> "Projection":
        """Channels are standardised first, or the ones with large units would be all that is kept. Pixels are not."""
        if nests.width(nest) <= most:
            return Projection(None)
        sample = np.nan_to_num(nests.flatten(nests.take(nest, np.s_[:: math.ceil(nests.rows(nest) / 600)])))
        scale = np.ones(sample.shape[1])
        if standardise:
            scale = np.concatenate(list(map(_scale, nests.apart(sample, nests.leaves(nest)))))
        sample = (sample - sample.mean(0)) / scale
        spread, mixtures = np.linalg.eigh(sample @ sample.T)
        keep = np.flatnonzero(spread > 1e-12 * spread[-1])[::-1][:most]
        if not len(keep):
            return Projection(np.eye(sample.shape[1], 1))
        return Projection(sample.T @ mixtures[:, keep] / np.sqrt(spread[keep]) / scale[:, None], scale)

    def __call__(self, nest: Nest) -> Array:
        if (axes := self.axes) is None:
            return nests.flatten(nest)
        # Pictures of bytes lose nothing in single precision, which is several times as fast.
        precision = np.float32 if all(leaf.dtype == np.uint8 for leaf in nests.leaves(nest)) else np.float64
        weights = axes.astype(precision, copy=False)

        def chunk(part: Array) -> Array:
            return nests.flatten(nests.take(nest, part), precision) @ weights

        return np.asarray(in_chunks(chunk, nests.rows(nest), len(axes)), np.float64)

    def restore(self, change: Array) -> Array:
        """A change in the components, as a change in the flat nest."""
        return change if self.axes is None else change @ self.axes.T * self.scale**2


def _scale(values: Array) -> Array:
    flat = values.reshape(len(values), -1)
    if nests.is_picture(values.shape[1:]):
        return np.full(flat.shape[1], np.sqrt(flat.var(0).mean()) or 1.0)
    return Scaler.fit(flat).scale


def sample_rows(rows: Array, most: int, rng: np.random.Generator) -> Array:
    return rows if len(rows) <= most else np.sort(rng.choice(rows, most, replace=False))


def cross_fit(
    inputs: Array, targets: Array, rows: Array, units: Units, rng: np.random.Generator, steps: int = 800
) -> Array:
    """Held-out predictions of a small network for the transitions `rows`, which `inputs` and `targets` describe."""
    predicted = np.zeros(targets.shape)
    for train, test in Units(units.labels[rows], units.noun).folds(rng):
        predicted[test] = fit_network(inputs[train], targets[train], rng, steps)(inputs[test])
    return predicted


def variables(episodes: Episodes, names: Sequence[str] | None = None) -> dict[str, Array]:
    """Per-frame values of the named channels. By default the true state, or else an observation of few channels."""
    states = () if episodes.states is None else episodes.state_names
    if names is None:
        names = states or episodes.observation_names * (len(episodes.observation_names) <= MOST_CHANNELS)
    if unknown := [name for name in names if name not in (*states, *episodes.observation_names)]:
        choices = listed([*states, *episodes.observation_names], 20)
        raise InputError(f"There is no variable {unknown[0]!r}. Choose from {choices}.")
    found = {}
    for name in names:
        nest, known = (
            (episodes.states, states) if name in states else (episodes.observations, episodes.observation_names)
        )
        found[name] = nests.column(nest, known.index(name))
    return found
