"""Fitting one probe: on training rows, with its penalty chosen on validation rows, predicting test rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.evidence.experience import sample_rows
from worldprobe.fitting.regression import Ridge, Scaler, fit_logistic, fit_network

type Features = Callable[[Array], Array]
"""From sorted row numbers to `[rows, D]`. Features are made on demand, so they need not all fit in memory."""
PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0, 1e3, 1e4, 1e5)
_BATCH = 8192
_MOST_ITERATED = 20_000  # rows for the fits that pass over their data many times


class Split(NamedTuple):
    train: Array
    validation: Array
    test: Array


@dataclass(frozen=True, eq=False)
class Fit:
    predicted: Array
    """`[test rows, K]`: values, or for classes a one-hot guess."""
    penalties: Array
    weights: Array | None = None
    """`[D, K]`, in the features' own units. A network has none."""


def _batches(count: int) -> Iterator[slice]:
    return (np.s_[start : start + _BATCH] for start in range(0, count, _BATCH))


def ridge_probe(
    features: Features,
    targets: Array,
    split: Split,
    penalties: Sequence[float],
    shuffles: Sequence[Array] = (),
    standardise: bool = True,
) -> list[Fit]:
    """The probe, and then one for each permutation of its training targets, which keeps the probe's penalty."""
    train, count = targets[split.train], targets.shape[1]
    orders = [np.arange(len(train)), *shuffles]
    batches = (
        (features(split.train[part]), np.hstack([train[o[part]] for o in orders])) for part in _batches(len(train))
    )
    ridge = Ridge(batches, standardise)
    candidates = [ridge.fit(penalty, np.s_[:count]) for penalty in penalties]
    weights, biases = np.hstack([fit.weights for fit in candidates]), np.hstack([fit.bias for fit in candidates])
    errors = np.zeros((len(penalties), count))
    for part in _batches(len(split.validation)):
        rows = split.validation[part]
        errors += (((features(rows) @ weights + biases).reshape(len(rows), -1, count) - targets[rows, None]) ** 2).sum(
            0
        )
    chosen = np.asarray(penalties, np.float64)[errors.argmin(0)]
    final = ridge.fit(np.tile(chosen, len(orders)))
    predicted = np.vstack([final(features(split.test[part])) for part in _batches(len(split.test))])
    blocks = zip(*(np.split(values, len(orders), axis=1) for values in (predicted, final.weights)), strict=True)
    return [Fit(block, chosen, own) for block, own in blocks]


def _subset(features: Features, rows: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    kept = sample_rows(rows, _MOST_ITERATED, rng)
    return kept, np.vstack([features(kept[part]) for part in _batches(len(kept))])


def _predict(fit: Callable[[Array], Array], features: Features, rows: Array) -> Array:
    return np.vstack([fit(features(rows[part])) for part in _batches(len(rows))])


def guesses(scores: Array) -> Array:
    return np.eye(scores.shape[1])[scores.argmax(1)]


def logistic_probe(
    features: Features,
    classes: Array,
    split: Split,
    penalties: Sequence[float],
    rng: np.random.Generator,
    standardise: bool = True,
) -> Fit:
    """`classes` is one-hot. Of equally accurate penalties the largest wins."""
    (train, inputs), (held, others) = (_subset(features, rows, rng) for rows in split[:2])
    scale = Scaler.fit(inputs) if standardise else Scaler(np.zeros(1), np.ones(1))
    fits = {penalty: fit_logistic(scale(inputs), classes[train], penalty) for penalty in sorted(penalties)[::-1]}
    best = max(fits, key=lambda penalty: (guesses(fits[penalty](scale(others))) * classes[held]).sum())
    predicted = guesses(_predict(lambda values: fits[best](scale(values)), features, split.test))
    return Fit(predicted, np.array([best]), fits[best].weights / scale.scale[:, None])


def network_probe(features: Features, targets: Array, split: Split, rng: np.random.Generator) -> Fit:
    """A small network. Where it validates worse than its own linear part, that part alone is used."""
    (train, inputs), (held, others) = (_subset(features, rows, rng) for rows in split[:2])
    network = fit_network(inputs, targets[train], rng)
    full, linear = (((fit(others) - targets[held]) ** 2).sum(0) for fit in (network, network.linear))
    predicted = _predict(
        lambda values: np.where(full < linear, network(values), network.linear(values)), features, split.test
    )
    return Fit(predicted, np.full(targets.shape[1], np.nan))


def permutation_p(predicted: Array, actual: Array, groups: Array, rng: np.random.Generator, rounds: int = 999) -> float:
    """The chance of so small an error if each unit's predictions met another unit's targets.

    Whole units are exchanged, step for step, so that smoothness in time and trends shared by all
    episodes stay in the null.
    """
    members = [np.flatnonzero(groups == group)[:500] for group in np.unique(groups)[:200]]
    shape = (len(members), max(map(len, members)), actual.shape[1])
    guess, truth, present = np.zeros((3, *shape))
    for index, rows in enumerate(members):
        guess[index, : len(rows)], truth[index, : len(rows)], present[index, : len(rows)] = (
            predicted[rows],
            actual[rows],
            1,
        )
    guess, truth, present = (values.reshape(len(members), -1) for values in (guess, truth, present))
    errors = (guess**2 @ present.T - 2 * guess @ truth.T + present @ truth.T**2) / (present @ present.T)
    orders = rng.permuted(np.tile(np.arange(len(members)), (rounds, 1)), axis=1)
    totals = errors[np.arange(len(members)), orders].sum(1)
    return float((1 + np.sum(totals <= errors.trace() + 1e-9 * abs(errors).max())) / (1 + rounds))
