"""Fitting a sparse autoencoder in coordinates that reveal its features, and testing that the features are real.

The null hypothesis is that the activations have only second-order structure. Its surrogates are the held-out rows,
whitened, randomly rotated and coloured again. They keep the mean, the covariance, the heavy tails and the serial
correlation of those rows, and lose only their preferred directions.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from worldprobe.core import stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Verdict
from worldprobe.evidence.experience import sample_rows
from worldprobe.fitting.autoencoder import Autoencoder

_SURROGATE_COUNT = 19
"""Beating all of them has a probability of 5% under the null hypothesis, however dependent the rows are."""
_MAX_TEST_ROWS = 1500
_MIN_SCALE_RATIO = 3.0
"""Coordinates are rescaled only if their standard deviations differ by this ratio."""
_MIN_RELATIVE_VARIANCE = 1e-11
"""Directions with less of the largest variance hold only rounding error."""
_CLEAR_GAIN = 0.5
"""Features that remove this fraction of the surrogates' error are accepted without trying other coordinates."""
_SEGMENT_COUNT = 30
_MIN_DRIFT = 0.02
"""Rows drift if this fraction of their variance persists from one of those segments to the next."""
_TRAIN_END, _TEST_START = 0.6, 0.7
"""The split of drifting rows, as fractions of their sequence, with a gap between the parts."""


class Rows(NamedTuple):
    """Activations `[rows, width]`, and for each row a group label that increases along the original sequence."""

    values: Array
    groups: Array


class _Frame(NamedTuple):
    """The coordinates `values @ forward`, which `inverse` maps back. Both are None for the original coordinates."""

    name: str = ""
    forward: Array | None = None
    inverse: Array | None = None

    def transform_rows(self, rows: Rows) -> Rows:
        return rows if self.forward is None else Rows(rows.values @ self.forward, rows.groups)


@dataclass(frozen=True, eq=False)
class SparsityTest:
    """Attributes:
    gain: The fraction of the surrogates' reconstruction error that the real rows lack.
    beats_surrogates: Whether the real rows have less error than each surrogate.
    frame_name: How the units were rescaled for the fit, or "".
    is_confounded_by_drift: Whether the gain is absent in a later part of a drifting sequence.
    """

    gain: Estimate
    beats_surrogates: bool
    frame_name: str = ""
    is_confounded_by_drift: bool = False

    @property
    def verdict(self) -> Verdict:
        verdict = self.gain.exceeds(thresholds.SPARSER)
        is_doubtful = verdict is Verdict.ESTABLISHED and not self.beats_surrogates
        return Verdict.INCONCLUSIVE if is_doubtful or self.is_confounded_by_drift else verdict


def _build_frames(values: Array) -> list[_Frame]:
    """Return the original, standardised and whitened coordinates, without those that nearly repeat an earlier one."""
    frames, stds = [_Frame()], values.std(0)
    varies = stds**2 > _MIN_RELATIVE_VARIANCE * np.abs(values).max(0) ** 2
    scales = np.where(varies, stds, stds.max())
    if scales.max() > _MIN_SCALE_RATIO * scales.min():
        frames.append(_Frame("standardised", np.diag(1 / scales), np.diag(scales)))
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov((values / scales).T)))
    is_kept = variances > _MIN_RELATIVE_VARIANCE * variances[-1]
    roots, axes = np.sqrt(variances[is_kept]), axes[:, is_kept]
    if roots[-1] > _MIN_SCALE_RATIO * roots[0]:
        frames.append(_Frame("whitened", axes / roots / scales[:, None], (axes * roots).T * scales))
    return frames


def _generate_surrogates(values: Array, rng: np.random.Generator) -> Iterator[Array]:
    mean = values.mean(0)
    whitened, singular_values, axes = np.linalg.svd(values - mean, full_matrices=False)
    rank = np.count_nonzero(singular_values**2 >= _MIN_RELATIVE_VARIANCE * singular_values[0] ** 2)
    for _ in range(_SURROGATE_COUNT):
        rotation, triangle = np.linalg.qr(rng.normal(size=(rank, rank)))
        rotation *= np.sign(triangle.diagonal()) * singular_values[:rank]
        yield mean + whitened[:, :rank] @ (rotation @ axes[:rank])


def _compare_with_surrogates(
    autoencoder: Autoencoder, held: Rows, rng: np.random.Generator, alpha: float
) -> SparsityTest:
    indices = sample_rows(np.arange(len(held.values)), _MAX_TEST_ROWS, rng)
    values = held.values[indices]
    real, *surrogates = (
        ((autoencoder(rows) - rows) ** 2).sum(1) for rows in (values, *_generate_surrogates(values, rng))
    )
    floor = 1e-6 * values.var(0).sum() + 1e-300  # Errors that are both negligible compare as equal.
    ratio = stats.grouped_ratio(real + floor, np.mean(surrogates, axis=0) + floor, held.groups[indices], alpha)
    return SparsityTest(ratio.mapped(-1, 1), bool(real.sum() < np.sum(surrogates, axis=1).min()))


def _split_if_drifting(train: Rows, held: Rows) -> tuple[Rows, Rows] | None:
    """Return the start and the end of the whole sequence, if its neighbouring segments are correlated."""
    groups = np.concatenate([train.groups, held.groups])
    order = np.argsort(groups, kind="stable")
    values, groups = np.vstack([train.values, held.values])[order], groups[order]
    means = np.array([segment.mean(0) for segment in np.array_split(values, _SEGMENT_COUNT)]) - values.mean(0)
    if (means[1:] * means[:-1]).sum(1).mean() < _MIN_DRIFT * values.var(0).sum():
        return None
    early, late = np.s_[: int(_TRAIN_END * len(values))], np.s_[int(_TEST_START * len(values)) :]
    return Rows(values[early], groups[early]), Rows(values[late], groups[late])


def fit_and_test_features(
    fit: Callable[[Array], Autoencoder],
    train: Rows,
    held: Rows,
    is_one_sequence: bool,
    rng: np.random.Generator,
    alpha: float,
) -> tuple[Autoencoder, SparsityTest]:
    """Return an autoencoder for the original coordinates, with features ordered by power, and the test of it.

    Args:
        fit: Fits an autoencoder to `[rows, width]`.
        is_one_sequence: Whether `train` and `held` are interleaved parts of one sequence. An autoencoder can memorise
            a slowly drifting path, so a gain there must also hold from the start of the sequence to its end.
    """
    frames = _build_frames(train.values)
    alpha /= len(frames)
    results: list[tuple[_Frame, Autoencoder, SparsityTest]] = []
    for frame in frames:
        parts = frame.transform_rows(train), frame.transform_rows(held)
        autoencoder = fit(parts[0].values)
        test = _compare_with_surrogates(autoencoder, parts[1], rng, alpha)
        if test.verdict is Verdict.ESTABLISHED and is_one_sequence and (ends := _split_if_drifting(*parts)):
            later = _compare_with_surrogates(fit(ends[0].values), ends[1], rng, alpha)
            test = replace(later, is_confounded_by_drift=later.verdict is not Verdict.ESTABLISHED)
        results.append((frame, autoencoder, test))
        if test.verdict is Verdict.ESTABLISHED and test.gain.value > _CLEAR_GAIN:
            break
    if established := [result for result in results if result[2].verdict is Verdict.ESTABLISHED]:
        best_gain = max(test.gain.value for _, _, test in established)
        frame, autoencoder, test = next(
            result for result in established if result[2].gain.value >= best_gain - thresholds.SPARSER
        )
    else:  # Structure is ruled out only if it is absent in all coordinates.
        frame, autoencoder, test = results[0]
        test = next((test for _, _, test in results if test.verdict is Verdict.INCONCLUSIVE), test)
    power = autoencoder.compute_power(frame.transform_rows(train).values)
    autoencoder = autoencoder.only(np.argsort(-power, kind="stable"))
    if frame.forward is not None and frame.inverse is not None:
        autoencoder = autoencoder.change_coordinates(frame.forward, frame.inverse, train.values.mean(0))
    return autoencoder, replace(test, frame_name=frame.name)
