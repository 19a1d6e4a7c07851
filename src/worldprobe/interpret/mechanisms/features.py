"""Fitting sparse features to a latent or a layer, and splicing them back in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from worldprobe.core import arrays, stats
from worldprobe.core.arrays import Array, OnDevice, Tensor
from worldprobe.core.episodes import Given
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.engine.runtime import running
from worldprobe.evidence.experience import Units, experience, sample_rows, variables
from worldprobe.fitting.autoencoder import fit_autoencoder
from worldprobe.fitting.regression import Scaler
from worldprobe.interpret.editing.agent_benches import ClosedLoop, Imagined
from worldprobe.interpret.editing.benches import Bench
from worldprobe.interpret.editing.edits import Changed
from worldprobe.interpret.editing.experiments import Layout, sham_of
from worldprobe.interpret.editing.forward import Forward
from worldprobe.interpret.editing.sites import Latent, Place, Site
from worldprobe.interpret.editing.states import States
from worldprobe.interpret.mechanisms.feature_results import FEATURES, MEAN, PCA, SparseFeatures, Splice
from worldprobe.interpret.mechanisms.sparsity import Rows, fit_and_test_features
from worldprobe.interpret.probing.sources import WHOLE_LATENT, ModelSource, Targets, target_values

_HELD_OUT = 0.3
_MOST_TO_FIT, _MOST_HELD = 100_000, 10_000
_FEWEST_ROWS = 64
_FEWEST_BLOCKS, _BLOCKS_NOUN = 30, "blocks of rows"
_MEMORIES = 10
"""The length of a block, in times over which rows stay alike."""
_MAX_STRIDE, _STRIDE_SIMILARITY = 1024, 0.5
"""Rows are interleaved trajectories if those a stride apart differ by less than this fraction of what neighbours do."""
_STATES, _HORIZON = 256, 5
_EXPANSION, _MANY_FEATURES = 8, 512
_MOST_WEIGHTS = 2**26


@dataclass(frozen=True, eq=False)
class _Sample:
    """Activations to fit and to judge by. Each held-out one has an independent group, and the input it came from.

    `train_groups` is None if the rows to fit come from separate inputs.
    """

    train: Array
    held: Array
    train_groups: Array | None
    groups: Array
    rows: Array
    noun: str = _BLOCKS_NOUN
    place: Place = field(default=Place("the array"))
    benches: Sequence[Bench] = ()
    states: States | None = None
    variables: Mapping[str, Array] = field(default_factory=dict)


def _split(groups: Array, streams: Streams) -> tuple[Array, Array]:
    rng = streams.generator("split")
    train, held = Units(groups, "rows").split((1 - _HELD_OUT, _HELD_OUT), rng)
    return sample_rows(train, _MOST_TO_FIT, rng), sample_rows(held, _MOST_HELD, rng)


def _compute_variogram(values: Array, max_lag: int) -> Array:
    """Return half the mean squared difference between rows at lags 1 to `max_lag`, relative to their variance."""
    from scipy import fft

    count, lags = len(values), np.arange(1, max_lag + 1)
    products = fft.irfft((np.abs(fft.rfft(values, 2 * count, axis=0)) ** 2).sum(1))[lags]
    squares = np.cumsum((values**2).sum(1))
    differences = squares[-1 - lags] + squares[-1] - squares[lags - 1] - 2 * products
    return np.asarray(np.maximum(differences, 0) / (count - lags) / (2 * squares[-1] / count + 1e-300))


def _in_blocks(rows: Array, values: Array) -> Array:
    """Return a block label for each entry of `rows`, since a row's neighbour in time is no test of a fit to it.

    Plain rows are often trajectories, either concatenated or interleaved as in a flattened `[time, batch]` array.
    """
    firsts = np.nan_to_num(values[np.unique(rows, return_index=True)[1][:_MOST_HELD]].astype(np.float64))
    if len(firsts) < _FEWEST_BLOCKS:
        return rows
    firsts = firsts[:, :: 1 + firsts.shape[1] // _MANY_FEATURES]
    variogram = _compute_variogram(Scaler.fit(firsts)(firsts), min(_MAX_STRIDE, len(firsts) // 4))
    stride = 1 + int(variogram.argmin()) if variogram.min() < _STRIDE_SIMILARITY * variogram[0] else 1
    length = _MEMORIES * (1 - variogram[stride - 1]) / (variogram[stride - 1] + 1e-300)
    positions = rows % stride * (rows.max() // stride + 1) + rows // stride
    return np.asarray(positions // int(np.clip(length, 1, (rows.max() + 1) // _FEWEST_BLOCKS)))


def _of_an_array(given: Any, streams: Streams) -> _Sample:
    if not arrays.is_array(given) or len(given.shape) != 2:
        raise InputError("sparse_features takes a Subject, a bench, or activations of shape [N, D].")
    values = arrays.to_host(given)
    groups = _in_blocks(np.arange(len(values)), values)
    train, held = _split(groups, streams)
    return _Sample(values[train].astype(np.float64), values[held].astype(np.float64), groups[train], groups[held], held)


def _of_a_bench(bench: Bench, site: Site, streams: Streams) -> _Sample:
    """Every position and call gives a row. The bench's own inputs are held out if it has a reference."""
    layout = Layout.of(bench.sampler(), site, whole_tape=True)
    place = layout.only_spot("sparse_features").place
    support, other = layout.support[place], bench.separate()
    units, labels = bench.sampler().groups, []
    for values in support.recorder.tape.values():  # a planner has many rows for each state
        labels.append(
            np.repeat(units[np.arange(len(values)) * len(units) // len(values)], values[0].size // values.shape[-1])
        )
    rows = np.concatenate(labels)
    groups, noun = (_in_blocks(rows, support.own), _BLOCKS_NOUN) if isinstance(bench, Forward) else (rows, bench.noun)
    if other is None:
        train, held = _split(groups, streams)
        fitted, train_groups = support.own[train], groups[train]
    else:
        held = sample_rows(np.arange(len(groups)), _MOST_HELD, streams.generator("split"))
        fitted, train_groups = other.record([place], _MOST_TO_FIT)[place].vectors(), None
    return _Sample(fitted, support.own[held], train_groups, groups[held], rows[held], noun, place, [bench])


def _of_a_subject(
    subject: Subject, site: Site, episodes: Given | None, watch: Targets, runs: int, streams: Streams
) -> _Sample:
    data = experience(subject, episodes, streams)
    units, left = Units.of(data).by_frame(data), data.lengths[data.frame_episode] - data.frame_step
    train, held = _split(np.where((data.frame_step > 0) & (left > 0), units.labels, -1), streams)
    with running(subject.model, subject.policy) as runtime:
        source = ModelSource(runtime, data, site, 0, streams)
        try:
            source(held[:1])
        except InputError:  # a layer of the dynamics runs only in a step
            source = ModelSource(runtime, data, site, 1, streams)
        values = source(train), source(held)
    if source.spot is None or source.reduced:
        raise InputError(
            f"{source.name} has several positions, or is very wide. Use a bench, such as wp.Imagined(subject)."
        )
    horizon = int(min(_HORIZON, left[held].max()))
    starts = sample_rows(held[left[held] >= horizon], _STATES, streams.generator("states"))
    at = 0 if isinstance(site, Latent) else None
    benches: list[Bench] = [Imagined(subject, States(data, starts), horizon=horizon, at=at, seed=streams)]
    benches += [ClosedLoop(subject, runs, seed=streams)] if subject.acts and runs else []
    named = variables(data) | (target_values(data, watch) if watch else {})
    amounts = {name: column[held].astype(np.float64) for name, column in named.items() if column.dtype.kind in "fiub"}
    groups = units.labels[held]
    states = States(data, held)
    return _Sample(*values, units.labels[train], groups, groups, units.noun, source.place, benches, states, amounts)


class _Principal:
    """Reconstructs from the leading principal components. With none, that gives the mean."""

    def __init__(self, mean: Array, axes: Array) -> None:
        self._mean, self._axes = OnDevice(mean), OnDevice(axes)

    def __call__(self, values: Tensor) -> Tensor:
        mean, axes = self._mean.like(values), self._axes.like(values)
        return mean + (values - mean) @ axes @ axes.T


def sparse_features(
    subject: Subject | Bench | Any,
    site: Site = WHOLE_LATENT,
    episodes: Given | None = None,
    *,
    features: int | None = None,
    k: int | None = None,
    steps: int = 2000,
    watch: Targets = None,
    runs: int = 30,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> SparseFeatures:
    """Fit a top-k sparse autoencoder to a site, and measure what survives it, beside PCA with `k` components.

    Args:
        subject: Or a bench, or activations `[N, D]` that you already have.
        features: By default eight for each unit, up to 512, and at least one for each.
        k: How many fire at once. By default 8, or half of the width if that is less.
        steps: Batches of 256 rows to train on.
        watch: More variables to hold the features against, as for `probe`.
        runs: Closed-loop episodes with each reconstruction spliced in.
    """
    streams = Streams.of(seed)
    for name, count in (("features", features), ("k", k), ("steps", steps)):
        require_count(name, 1 if count is None else count)
    if any(getattr(site, choice, None) is not None for choice in ("units", "directions", "each")):
        raise InputError(
            "Features are fitted to a whole latent, path or layer. Leave out units=, directions= and each=."
        )
    if isinstance(subject, Subject):
        sample = _of_a_subject(subject, site, episodes, watch, runs, streams)
    else:
        sample = _of_a_bench(subject, site, streams) if isinstance(subject, Bench) else _of_an_array(subject, streams)
    (rows, width), name = sample.train.shape, sample.place.name
    features = features or max(width, min(_EXPANSION * width, _MANY_FEATURES))
    k = k or min(8, max(1, width // 2), features)
    if rows < _FEWEST_ROWS:
        raise InputError(f"Features need at least {_FEWEST_ROWS} rows to fit, and there are {rows} of {name}.")
    if not np.isfinite(sample.train.sum() + sample.held.sum()):
        raise InputError(f"There is a NaN or an infinity in {name}. Leave out the rows that have one.")
    if not sample.train.std(0).any():
        raise InputError(f"Every row of {name} is the same, so there are no features to find. Give inputs that vary.")
    if k > features or features * width > _MOST_WEIGHTS:
        raise InputError(f"features must be from k ({k}) to {_MOST_WEIGHTS // width:,} here, not {features:,}.")
    rng = streams.generator("autoencoder")
    fitted, sparsity = fit_and_test_features(
        lambda values: fit_autoencoder(values, features, k, steps, rng),
        Rows(sample.train, np.arange(rows) if sample.train_groups is None else sample.train_groups),
        Rows(sample.held, sample.groups),
        sample.train_groups is not None,
        streams.generator("surrogates"),
        alpha / (1 + len(sample.benches)),
    )
    mean, axes = sample.train.mean(0), np.linalg.eigh(np.atleast_2d(np.cov(sample.train.T)))[1]
    methods: dict[str, Callable[[Tensor], Tensor]] = {
        FEATURES: fitted,
        PCA: _Principal(mean, axes[:, -k:]),
        MEAN: _Principal(mean, axes[:, :0]),
    }
    splices = []
    for bench in sample.benches:
        splices.append(
            Splice(bench, {key: bench.run([Changed(sample.place, method)]) for key, method in methods.items()})
        )
    return SparseFeatures(
        autoencoder=fitted,
        origin=site,
        name=name,
        dead=fitted.compute_power(sample.train) == 0,
        amounts=fitted.encode(sample.held).astype(np.float32),
        errors={key: ((method(sample.held) - sample.held) ** 2).sum(1) for key, method in methods.items()},
        sparsity=sparsity,
        groups=sample.groups,
        rows=sample.rows,
        noun=sample.noun,
        states=sample.states,
        variables=sample.variables,
        splices=splices,
        failed=next(
            filter(None, (sham_of(bench, [Changed(sample.place, lambda values: values)]) for bench in sample.benches)),
            None,
        ),
        alpha=alpha,
    )
