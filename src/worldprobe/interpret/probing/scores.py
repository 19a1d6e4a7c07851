"""Probes beside their baselines, on any features."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from scipy import spatial

from worldprobe.core import stats
from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.evidence.experience import sample_rows
from worldprobe.fitting.regression import Scaler
from worldprobe.interpret.probing import fitting
from worldprobe.interpret.probing.fitting import Features, Fit, Split

type Kind = Literal["linear", "network"]
_MOST_FOR_PATTERNS = 8192
PROBE, CONSTANT, SHUFFLED, ROTATED, CONTROL_TASK = "probe", "constant", "shuffled targets", "rotation", "control task"


@dataclass(frozen=True, eq=False)
class Scores:
    """How well one target is read from one source. Scores are R² for a quantity and accuracy for classes.

    Attributes:
        losses: By method, the loss summed within each test unit.
        spread: What the losses are divided by.
        p_value: Of the permutation test over units.
        directions: What a linear probe reads, `[1, D]`; for classes, each one's lead over the first.
        patterns: How the features move with the target, likewise.
    """

    source: str
    target: str
    classes: bool
    penalty: float
    p_value: float
    losses: dict[str, Array]
    spread: Array
    directions: Array | None = None
    patterns: Array | None = None

    def score(self, method: str = PROBE) -> Estimate:
        return stats.ratio(self.losses[method], self.spread).mapped(-1, 1)

    def lead(self, method: str, alpha: float = stats.ALPHA) -> Estimate:
        """The probe's score less a baseline's. Over the control task, this is Hewitt and Liang's selectivity."""
        return stats.ratio(self.losses[method] - self.losses[PROBE], self.spread, alpha)


@dataclass(frozen=True, eq=False)
class Prober:
    """Fits the same kind of probe, on the same split, to a source and to its baselines."""

    split: Split
    groups: Array
    kind: Kind
    penalties: Sequence[float]
    streams: Streams
    shuffles: int = 1
    baselines: Mapping[str, Features] = field(default_factory=dict)
    inputs: Features | None = None
    """What a control task's labels are a fixed function of. By default, the source itself."""

    def __post_init__(self) -> None:
        if self.kind not in ("linear", "network") or not all(penalty > 0 for penalty in self.penalties):
            raise InputError('kind is "linear" (ridge or logistic) or "network", and penalties are positive.')
        if not all(map(len, self.split)):
            raise InputError("The training, validation and test parts each need rows. Give more or longer episodes.")

    def scores(self, source: str, features: Features, targets: Mapping[str, Array]) -> Iterator[Scores]:
        amounts = {name: values for name, values in targets.items() if values.dtype.kind == "f"}
        if amounts:
            values = np.column_stack(list(amounts.values()))
            fits = self._fits(features, values, classes=False)
            moves = self._covariances(features, values)
            for column, name in enumerate(amounts):
                own = {
                    m: [Fit(f.predicted[:, [column]], f.penalties[[column]]) for f in found]
                    for m, found in fits.items()
                }
                scores, weights = self._scored(source, name, values[:, [column]], own, False), fits[PROBE][0].weights
                yield replace(
                    scores, directions=None if weights is None else weights.T[[column]], patterns=moves[[column]]
                )
        for name in [name for name in targets if name not in amounts]:
            labels = np.unique(targets[name], return_inverse=True)[1]
            if labels.max() >= 256:
                raise InputError(f"{name} has {labels.max() + 1} classes. If it is a quantity, give it as floats.")
            values = np.eye(labels.max() + 1)[labels]
            fits = self._fits(features, values, classes=True)
            scores, weights = self._scored(source, name, values, fits, classes=True), fits[PROBE][0].weights
            means = self._covariances(features, values) / (values[self.split.train].mean(0)[:, None] + 1e-12)
            leads = None if weights is None else weights.T[1:] - weights.T[0]
            scores = replace(scores, directions=leads, patterns=means[1:] - means[0])
            control = self._control_task(features, values)
            scores.losses[CONTROL_TASK] = self._loss([self._fit(features, control, True)], control, True)
            yield scores

    def _covariances(self, features: Features, values: Array) -> Array:
        """`[K, D]`."""
        rows = sample_rows(self.split.train, _MOST_FOR_PATTERNS, self.streams.generator("patterns"))
        return np.asarray((values[rows] - values[rows].mean(0)).T @ features(rows) / len(rows))

    def _fit(self, features: Features, values: Array, classes: bool, standardise: bool = True) -> Fit:
        rng = self.streams.generator("probe")
        if self.kind == "network":
            fit = fitting.network_probe(features, values, self.split, rng)
            return Fit(fitting.guesses(fit.predicted), fit.penalties) if classes else fit
        if classes:
            return fitting.logistic_probe(features, values, self.split, self.penalties[::2], rng, standardise)
        return fitting.ridge_probe(features, values, self.split, self.penalties, standardise=standardise)[0]

    def _fits(self, features: Features, values: Array, classes: bool) -> dict[str, list[Fit]]:
        train, rng = self.split.train, self.streams.generator("shuffle")
        orders = [rng.permutation(len(train)) for _ in range(self.shuffles)]
        if self.kind == "linear" and not classes:
            probe, *shuffled = fitting.ridge_probe(features, values, self.split, self.penalties, orders)
        else:
            probe, shuffled = self._fit(features, values, classes), []
            for order in orders:
                mixed = values.copy()
                mixed[train] = values[train[order]]
                shuffled.append(self._fit(features, mixed, classes))
        usual = np.tile(values[train].mean(0), (len(self.split.test), 1))
        fits = {PROBE: [probe], CONSTANT: [Fit(fitting.guesses(usual) if classes else usual, probe.penalties)]}
        fits |= {name: [self._fit(other, values, classes)] for name, other in self.baselines.items()}
        rotated = self._fit(self._rotated(features), values, classes, standardise=False)
        return fits | ({SHUFFLED: shuffled} if shuffled else {}) | {ROTATED: [rotated]}

    def _rotated(self, features: Features) -> Features:
        """Standardised, then turned by 45 degrees in pairs of coordinates. A linear probe must not notice."""
        scaler = Scaler.fit(features(sample_rows(self.split.train, 20_000, self.streams.generator("rotation"))))

        def rotated(rows: Array) -> Array:
            values = scaler(features(rows))
            first, second = np.split(values[:, : values.shape[1] // 2 * 2], 2, axis=1)
            first[:], second[:] = (first - second) / np.sqrt(2), (first + second) / np.sqrt(2)
            return values

        return rotated

    def _control_task(self, features: Features, values: Array) -> Array:
        """Random labels, with the real ones' frequencies, that are fixed for each of 200 types of input."""
        rng, inputs = self.streams.generator("control task"), self.inputs or features
        prototypes = inputs(sample_rows(self.split.train, 200, rng))
        scaler, labels = Scaler.fit(prototypes), values[rng.choice(self.split.train, len(prototypes))]
        control = np.zeros_like(values)
        for rows in (part for whole in self.split for part in np.array_split(whole, len(whole) // 8192 + 1)):
            control[rows] = labels[spatial.distance.cdist(scaler(inputs(rows)), scaler(prototypes)).argmin(1)]
        return control

    def _loss(self, fits: Sequence[Fit], values: Array, classes: bool) -> Array:
        actual = values[self.split.test]
        loss = np.mean([((fit.predicted - actual) ** 2).sum(1) for fit in fits], axis=0)
        return stats.sums(loss / 2 if classes else loss, self.groups[self.split.test])

    def _scored(self, source: str, target: str, values: Array, fits: dict[str, list[Fit]], classes: bool) -> Scores:
        actual, groups, probe = values[self.split.test], self.groups[self.split.test], fits[PROBE][0]
        spread = np.ones(len(actual)) if classes else (actual[:, 0] - actual.mean()) ** 2 * (np.ptp(actual) > 0)
        p_value = fitting.permutation_p(probe.predicted, actual, groups, self.streams.generator("permutation"))
        losses = {method: self._loss(found, values, classes) for method, found in fits.items()}
        return Scores(source, target, classes, float(probe.penalties[0]), p_value, losses, stats.sums(spread, groups))
