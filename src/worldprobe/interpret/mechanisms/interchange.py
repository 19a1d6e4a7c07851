"""Distributed alignment search (Geiger et al., 2024): learning the subspace whose interchange has a given effect."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg, special

from worldprobe.core import arrays, thresholds
from worldprobe.core.arrays import Array, OnDevice, Tensor
from worldprobe.core.errors import InputError
from worldprobe.interpret.editing.benches import NoGradient, Trace
from worldprobe.interpret.editing.edits import Action, Edit, Recorder, Replayed, Shift, Visit
from worldprobe.interpret.editing.sites import Place, Spot
from worldprobe.interpret.mechanisms.linearising import Linearisation, differentiating
from worldprobe.interpret.mechanisms.projectors import Projector

_PROJECTIONS = 6
_NUDGE = 0.2
"""Of the usual difference from the source. It is large, so that it also crosses the steps of a sampled unit."""
_TURN = 1e-3
_MOST_RUNS = 4000
"""For one search that has no gradients."""
_FEWEST_STEPS = 5
_RESTARTS, _SIZES = 3, 4
_USUAL_LEAD = 8.0
_BOUNDED = 0.7
"""The exponent of the generalised cross-entropy (Zhang and Sabuncu, 2018)."""
_GOOD_ENOUGH = 0.99
_ROUNDING, _DOUBLE_ROUNDING = 1e-6, 1e-13
_CONSTANT_UNIT_SCALE = 1e-3
"""Relative to the smallest scale of a varying unit. A constant unit has nothing to interchange."""
_MIN_OUTPUT_SCALE = 1e-4
"""Relative to an output's magnitude. It keeps the rounding noise of a constant output from being amplified."""
_MIN_SCALE_RATIO, _MIN_ACCURACY_GAIN = 4.0, 0.02
"""An orthogonal projection is simpler to use. The search is repeated with standardised units only if their scales
differ by this ratio, and that result is returned only if its training accuracy is higher by this much."""


@dataclass(frozen=True, eq=False)
class Aim:
    """What the behaviour `[B, K]` should become: other values, or a class for each row."""

    start: Array
    wanted: Array

    @property
    def is_classes(self) -> bool:
        return self.wanted.dtype.kind != "f"

    @staticmethod
    def of(start: Array, given: Any) -> "Aim":
        wanted = arrays.to_host(given)
        if (
            wanted.dtype.kind == "f"
            and wanted.size == start.size
            and len(wanted) == len(start)
            and np.isfinite(wanted).all()
        ):
            return Aim(start, wanted.reshape(start.shape).astype(np.float64))
        classes = max(start.shape[1], 2)
        if (
            wanted.dtype.kind in "iub"
            and wanted.shape == start.shape[:1]
            and 0 <= wanted.min() <= wanted.max() < classes
        ):
            return Aim(start, wanted.astype(int))
        raise InputError(
            f"expected= takes a class from 0 to {classes - 1} for each of the {len(start)} rows, or finite floats of "
            f"shape {list(start.shape)}. It is {wanted.dtype} of shape {list(wanted.shape)}."
        )

    def _logits(self, behaviour: Array) -> Array:
        """A single output is the lead of class 1."""
        return behaviour if behaviour.shape[1] > 1 else np.hstack([0 * behaviour, behaviour])

    @cached_property
    def _temperature(self) -> float:
        """It brings the usual lead of the model's own class to a size at which the loss still has a slope."""
        ranked = np.sort(self._logits(self.start), axis=1)
        return float(np.median(ranked[:, -1] - ranked[:, -2]) / _USUAL_LEAD) or 1.0

    def loss(self, behaviour: Array, rows: Array) -> tuple[float, Array]:
        """On the rows of a mask, with its gradient."""
        weights = rows[:, None] / rows.sum()
        if not self.is_classes:
            gap, size = behaviour - self.wanted, (weights * (self.start - self.wanted) ** 2).sum() + 1e-300
            return float((weights * gap**2).sum() / size), 2 * weights * gap / size
        # A confident model's log loss is decided by the few rows that no subspace can get right, so it is bounded.
        chances = special.softmax(self._logits(behaviour) / self._temperature, axis=1)
        chosen = np.eye(chances.shape[1])[self.wanted]
        merit = (chances * chosen).sum(1, keepdims=True) ** _BOUNDED
        slope = weights * merit * (chances - chosen) / self._temperature
        return float((weights * (1 - merit)).sum() / _BOUNDED), slope[:, -behaviour.shape[1] :]

    def hits(self, behaviour: Array) -> tuple[Array, Array]:
        """By row, amounts whose ratio of sums is the interchange accuracy."""
        if self.is_classes:
            return 1.0 * (self._logits(behaviour).argmax(1) == self.wanted), np.ones(len(behaviour))
        whole = ((self.start - self.wanted) ** 2).sum(1)
        return whole - ((behaviour - self.wanted) ** 2).sum(1), whole

    def accuracy(self, behaviour: Array, rows: Array) -> float:
        reached, whole = self.hits(behaviour)
        return float(reached[rows].sum() / (whole[rows].sum() + 1e-300))


@dataclass(frozen=True, eq=False)
class _Swap:
    """An interchange whose `Projector` matrices are on the device, so that gradients reach them."""

    place: Place
    source: Replayed
    read: Tensor
    write: Tensor

    def __call__(self, values: Tensor, visit: Visit) -> Tensor:
        read, write = arrays.cast(self.read, values), arrays.cast(self.write, values)
        return values + (self.source(values, visit) - values) @ read @ write.T


class Interchange:
    """A bench that is `tracing`, a site, and a source's activations there.

    Which directions are read is decided in standardised units, so it does not depend on the units' scales.

    Attributes:
        train: Which rows a search may learn from.
        lacking: Why it goes by finite differences, if it does.
    """

    def __init__(
        self, trace: Trace, spot: Spot, source: Replayed, expected: Any, train: Array, rng: np.random.Generator
    ) -> None:
        self.trace, self.spot, self.source, self.train, self.rng = trace, spot, source, train, rng
        self.own = Recorder(spot.place)
        self.start = self._run([self.own])
        if len(self.start) != len(train) or not np.isfinite(self.start).all():
            raise InputError(
                "A subspace is learned row by row, so the metric must give one finite number for each row."
            )
        self.whole = self._run([self.edit(Projector(spot.basis, spot.basis))])
        if len(broken := np.flatnonzero(~np.isfinite(self.whole).all(1))):
            raise InputError(
                f"Patching {spot.name} from the source gives NaN or infinity in {len(broken)} of {len(train)} rows, "
                f"first in row {broken[0]}. Leave those rows out of the base and the source."
            )
        self.aim = Aim(self.start, self.whole) if expected is None else Aim.of(self.start, expected)
        self.lacking = ""

    def _run(self, actions: Sequence[Action]) -> Array:
        found = np.atleast_1d(arrays.to_host(self.trace.behaviour(actions))).astype(np.float64)
        return found.reshape(len(found), -1)

    def edit(self, projector: Projector, dose: float = 1.0) -> Edit:
        return Edit.linear(self.spot.place, self.source, projector.read, dose * projector.write.T)

    def behaviour(self, projector: Projector) -> Array:
        return np.nan_to_num(self._run([self.edit(projector)]), nan=1e9, posinf=1e9, neginf=-1e9)

    def _compute_accuracy(self, projector: Projector) -> float:
        return self.aim.accuracy(self.behaviour(projector), self.train)

    def _compute_loss(self, projector: Projector) -> float:
        return self.aim.loss(self.behaviour(projector), self.train)[0]

    def _training_vectors(self, tape: Sequence[Array]) -> Array:
        """In the site's own coordinates."""
        kept = [values[self.train] if len(values) == len(self.train) else values for values in tape]
        return np.asarray(np.vstack([values.reshape(-1, values.shape[-1]) for values in kept]) @ self.spot.basis)

    @cached_property
    def _differences(self) -> Array:
        return self._training_vectors([self.source(values, visit) - values for visit, values in self.own.tape.items()])

    @cached_property
    def _unit_stds(self) -> Array:
        """Of each of the site's coordinates, over the base and the source. It is 0 where only rounding varies."""
        base = self._training_vectors(list(self.own.tape.values()))
        values = np.vstack([base, base + self._differences])
        stds = values.std(0)
        return np.where(stds > _DOUBLE_ROUNDING * np.abs(values).max(0), stds, 0.0)

    @cached_property
    def unit_scales(self) -> Array:
        stds = self._unit_stds
        return np.where(stds > 0, stds, _CONSTANT_UNIT_SCALE * stds[stds > 0].min(initial=stds.max() or 1.0))

    @cached_property
    def output_weights(self) -> Array:
        """The reciprocal of each output's scale."""
        outputs = np.vstack([self.start, self.whole])
        scales = outputs.std(0) + _MIN_OUTPUT_SCALE * np.abs(outputs).max(0)
        return np.asarray(1 / np.where(scales > 0, scales, np.inf if scales.any() else 1.0))

    def _build_frame(self, is_standardised: bool) -> Projector:
        """Return the projection onto the whole site, in its own or in standardised coordinates."""
        scales = self.unit_scales if is_standardised else np.ones(len(self.unit_scales))
        return Projector.from_scales(self.spot.basis, scales)

    @property
    def differs(self) -> bool:
        return bool(self._differences.any())

    @property
    def has_effect(self) -> bool:
        """Whether patching the whole site moves any output by more than rounding could."""
        is_double = (self.start != self.start.astype(np.float32)).any()
        level = np.abs(self.start).max(0) * (_DOUBLE_ROUNDING if is_double else _ROUNDING)
        return bool((np.abs(self.whole - self.start).max(0) > level + _ROUNDING * self.start.std(0)).any())

    def _reading_by_gradients(self, projector: Projector) -> Array:
        """The sum of the gradients' outer products, at some points on the way to an interchange.

        Each counts alike, or the few rows at which the model is steepest would hide what the others read.
        """
        shapes = {(self.spot.place, visit): values.shape for visit, values in self.own.tape.items()}
        total = np.zeros((self.spot.basis.shape[1],) * 2)
        for dose in (0.0, 0.5, 1.0):
            run = Linearisation(self.trace, shapes, [self.edit(projector, dose)])
            for _ in range(min(_PROJECTIONS, self.start.shape[1])):
                weights = self.rng.normal(size=self.start.shape) * self.output_weights
                gradients = run.of_behaviour(weights.reshape(run.behaviour.shape))
                vectors = self._training_vectors(list(gradients.values())) * self.unit_scales
                sizes = np.linalg.norm(vectors, axis=1, keepdims=True)
                vectors /= np.maximum(sizes, thresholds.UNREAD_DIRECTION * sizes.max()) + 1e-300
                total += vectors.T @ vectors
        return total

    def _matters(self, unread: Projector) -> bool:
        """Whether swapping just these of the site's directions has an effect."""
        if not unread.rank:
            return False
        missed, whole = (
            (((y - self.start) * self.output_weights)[self.train] ** 2).sum()
            for y in (self.behaviour(unread), self.whole)
        )
        return bool(missed > thresholds.MISSED_BY_GRADIENTS**2 * whole)

    def _reading_by_nudges(self) -> Array:
        size, effects = _NUDGE * np.sqrt(((self._differences / self.unit_scales) ** 2).mean()), []
        for axis in self._build_frame(is_standardised=True).write.T:
            up, down = (self._run([Shift(self.spot.place, OnDevice(sign * size * axis))]) for sign in (1, -1))
            effects.append((np.nan_to_num(up - down) * self.output_weights)[self.train].ravel())
        return np.asarray(np.array(effects) @ np.array(effects).T)

    def _split(self, reading: Array) -> tuple[Array, Array]:
        """The directions that are read, strongest first and scaled by their strength, and those that are not."""
        strength, axes = np.linalg.eigh(reading)
        read = strength > thresholds.UNREAD_DIRECTION**2 * strength[-1]
        return (axes[:, read] * strength[read])[:, ::-1], axes[:, ~read]

    @cached_property
    def _reading(self) -> Array:
        """A copy that nothing reads moves with what is read, so swapping their sum works as well as swapping the part
        that matters. The search is therefore kept to directions that the model reads."""
        frame = self._build_frame(is_standardised=True)
        try:
            reading = self._reading_by_gradients(frame)
            read, unread = self._split(reading)
            # If the unread directions matter, either they are read elsewhere on the way, or no gradient shows it.
            if self._matters(frame.restrict_to(unread)):
                known = read.shape[1]
                read, unread = self._split(reading + self._reading_by_gradients(frame.restrict_to(unread)))
                if read.shape[1] <= known:
                    raise NoGradient("part of the effect passes no gradient, as through a sampled unit")
        except NoGradient as reason:
            self.lacking = str(reason)
            return self._split(self._reading_by_nudges())[0]
        return read

    def _loss(self, axes: Array, span: Projector) -> tuple[float, Array]:
        """With its gradient. `axes` are in the coordinates of the `span`."""
        if self.lacking:
            here, slope = self._compute_loss(span.restrict_to(axes)), np.zeros(axes.shape)
            for way in linalg.null_space(axes.T).T:
                for column in range(axes.shape[1]):
                    turned = axes + _TURN * np.outer(way, np.eye(axes.shape[1])[column])
                    slope[:, column] += way * (self._compute_loss(span.restrict_to(turned)) - here) / _TURN
            return here, slope

        def run(given: list[Tensor]) -> list[Tensor]:
            return [self.trace.behaviour([_Swap(self.spot.place, self.source, *given)])]

        with differentiating():
            (behaviour,), pull = self.trace.backend.linearised(run, list(span.restrict_to(axes)))
            here, direction = self.aim.loss(behaviour.reshape(self.start.shape).astype(np.float64), self.train)
            by_read, by_write = map(np.nan_to_num, pull({0: direction.reshape(behaviour.shape)}, [0, 1]))
            return here, span.read.T @ by_read + span.write.T @ by_write

    def _descend(self, start: Array, span: Projector, steps: int) -> tuple[float, Array]:
        from scipy import optimize

        best = [(np.inf, start)]

        def objective(flat: Array) -> tuple[float, Array]:
            axes, stretch = linalg.polar(flat.reshape(start.shape))
            value, slope = self._loss(axes, span)
            best.append(min(best.pop(), (value, axes), key=lambda pair: pair[0]))
            return value, ((slope - axes @ (axes.T @ slope)) @ np.linalg.inv(stretch)).ravel()

        options = {"maxfun": steps, "maxiter": steps, "ftol": 1e-5, "gtol": 1e-7}
        optimize.minimize(objective, start.ravel(), jac=True, method="L-BFGS-B", options=options)
        return best[0]

    def search(self, rank: int, steps: int, restarts: int = _RESTARTS) -> Projector:
        """Search in the site's own coordinates and, if the result is poor, in standardised ones.

        Rescaling the units changes which projections are orthogonal, so the first search depends on their scales.
        """
        orthogonal, stds = self.search_frame(rank, steps, restarts, is_standardised=False), self._unit_stds
        accuracy = self._compute_accuracy(orthogonal)
        if accuracy > 1 - _MIN_ACCURACY_GAIN or not (_MIN_SCALE_RATIO * stds[stds > 0] < stds.max()).any():
            return orthogonal
        oblique = self.search_frame(rank, steps, restarts, is_standardised=True)
        return oblique if self._compute_accuracy(oblique) > accuracy + _MIN_ACCURACY_GAIN else orthogonal

    def search_frame(self, rank: int, steps: int, restarts: int, is_standardised: bool) -> Projector:
        """Directions that are not read make up the rank where fewer of the others do better."""
        frame, (width, read_count) = self._build_frame(is_standardised), self._reading.shape
        read = self._reading / np.linalg.norm(self._reading, axis=0)
        axes, triangle = np.linalg.qr(read if is_standardised else read / self.unit_scales[:, None], "complete")
        # Start from the directions that are both read and different in the source.
        effects = self._differences / self.unit_scales @ self._reading
        starts = triangle[:read_count] @ np.linalg.eigh(effects.T @ effects)[1][:, ::-1]
        most = min(rank, read_count)
        least = most if self.aim.wanted is self.whole else min(most, max(1, rank - (width - read_count)))
        span, candidates = frame.restrict_to(axes[:, :read_count]), []
        for size in np.unique(np.linspace(least, most, _SIZES).round().astype(int))[::-1].tolist():
            candidates.append(self._search_span(span, np.linalg.qr(starts[:, :size])[0], steps, restarts))
            if self._compute_accuracy(candidates[-1]) > _GOOD_ENOUGH:
                break
        best = min(candidates, key=self._compute_loss)
        signs = np.where(self._differences.mean(0) @ self.spot.basis.T @ best.read < 0, -1, 1)  # towards the source
        unread = frame.restrict_to(axes[:, read_count : read_count + rank - best.rank])
        return best.restrict_to(np.diag(signs)).extend_by(unread)

    def _search_span(self, span: Projector, start: Array, steps: int, restarts: int) -> Projector:
        rank = start.shape[1]
        if span.rank == rank:
            return span
        if self.lacking:
            steps, restarts = min(steps, _MOST_RUNS // ((span.rank - rank) * rank)), min(restarts, 1)
        if steps < _FEWEST_STEPS and self.lacking:
            raise InputError(
                f"The search needs gradients, but {self.lacking}, and {span.rank} directions are too many to try "
                "one by one. Choose fewer units, a lower rank, or a site after the sampling."
            )
        found = [self._descend(start, span, steps)]
        for _ in range(restarts):
            if self._compute_accuracy(span.restrict_to(min(found, key=lambda pair: pair[0])[1])) > _GOOD_ENOUGH:
                break
            found.append(self._descend(np.linalg.qr(self.rng.normal(size=start.shape))[0], span, steps))
        return span.restrict_to(min(found, key=lambda pair: pair[0])[1])

    def sample_projector(self, rank: int, is_standardised: bool) -> Projector:
        frame = self._build_frame(is_standardised)
        return frame.restrict_to(np.linalg.qr(self.rng.normal(size=(frame.rank, rank)))[0])
