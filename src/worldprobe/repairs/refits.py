"""Refits: one part of a model, or all of it, replaced by a small network fitted to real episodes.

A refit is evidence and a stopgap. It never states a cause, and it also makes up for faults upstream of its part.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from worldprobe.core import angles, arrays, nests, stats, thresholds
from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array, OnDevice, Tensor
from worldprobe.core.episodes import Given
from worldprobe.core.errors import InputError
from worldprobe.core.model import COMPONENT_OF, WorldModel
from worldprobe.core.nests import Nest
from worldprobe.core.progress import announce
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component
from worldprobe.engine.runtime import Runtime, in_chunks
from worldprobe.evidence.agreement import Measure, Via
from worldprobe.evidence.case import FITTING, PLANNING, Case, Need
from worldprobe.evidence.experience import MOST_CHANNELS, Projection, Units, experience, sample_rows
from worldprobe.evidence.readings import read_head, truth_of
from worldprobe.fitting.regression import fit_network
from worldprobe.repairs.base import Family, Fix, Names
from worldprobe.repairs.support import PICKS, Support

WHOLE = "model"
_PARTS = ("predict", "reward", "done", "value", WHOLE)
_WIDEST_INPUT = 256
"""A wider latent is reduced to this many principal components."""
_BROKEN = 1e6


@dataclass(frozen=True, repr=False, eq=False)
class Refit(Fix):
    """Attributes:
    part: "predict", "reward", "done", "value", or "model" for all parts, on raw observations.
    before, after: The part's held-out squared error, where a trivial guess has 1.
    corrects: Whether the network adds to the model's own prediction, and does not replace it.
    """

    check: ClassVar[str] = "refit"
    layer: ClassVar[int] = 8
    part: str
    functions: Mapping[str, Any] = field(default_factory=dict)
    before: float = np.inf
    after: float = np.inf
    head_support: Support | None = None
    corrects: bool = False

    @property
    def component(self) -> Component:
        return COMPONENT_OF.get(self.part, Component.UNSEPARATED)

    @property
    def complexity(self) -> float:
        return thresholds.PRICE_OF_A_MODEL if self.part == WHOLE else thresholds.PRICE_OF_A_REFIT

    @property
    def promising(self) -> bool:
        """Whether the refit is of some use, and clearly more accurate than the part that it replaces."""
        better = self.before > max(thresholds.BETTER_REFIT * self.after, thresholds.NEGLIGIBLE_ERROR)
        return better and self.after < thresholds.USEFUL_REFIT

    def parts(self, model: WorldModel) -> dict[str, Any]:
        return dict(self.functions)

    def support(self, case: Case, others: Sequence[Fix] = ()) -> Support | None:
        return super().support(case, others) if self.part == "predict" else self.head_support

    def words(self, names: Names) -> tuple[str, str]:
        name = "the model" if self.part == WHOLE else self.part
        if self.corrects:
            remedy = "As a stopgap, correct predict by a small network. The line below fits one anew."
            return "A small network on the same latent corrects the errors of predict.", remedy
        inputs = "raw observations" if self.part == WHOLE else "the same latent"
        remedy = f"As a stopgap, replace {name} by a small network on {inputs}. The line below fits one anew."
        return f"A small network on {inputs} does better than {name}.", remedy

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"wp.refit(subject, {self.part!r}, wp.collect(subject, 100))"


def _joined(*nest: Nest) -> Tensor:
    """`[B, width]` in single precision, where the arrays are."""
    return nests.side_by_side([arrays.single(leaf) for leaf in nests.leaves(nest)])


def _flat(*nest: Nest) -> Array:
    return _joined(*nests.to_host(nest))


def _as_latent(flat: Tensor, latent: Nest) -> Nest:
    pairs = zip(nests.apart(flat, leaves := nests.leaves(latent)), leaves, strict=True)
    return nests.with_leaves(
        latent, [arrays.cast(new if arrays.is_float(old) else new.round(), old) for new, old in pairs]
    )


@dataclass(frozen=True, eq=False)
class _Inputs:
    """Latents and actions as a network's inputs, on their device. It travels to workers, so it holds no data."""

    axes: OnDevice | None
    space: Actions

    def latent(self, latent: Nest) -> Tensor:
        flat = _joined(latent)
        return flat if self.axes is None else flat @ self.axes.like(flat)

    def restore(self, change: Tensor) -> Tensor:
        """A change in the components, as a change in the flat latent."""
        return change if self.axes is None else change @ self.axes.like(change).T

    def __call__(self, latent: Nest, action: Tensor = None, following: Nest = None) -> Tensor:
        if action is not None and self.space.discrete:
            action = self.space.one_hot(action)
        return _joined(self.latent(latent), action, None if following is None else self.latent(following))

    def with_guess(self, latent: Nest, action: Tensor, guess: Nest | None) -> Tensor:
        """Also the change that the model predicts, if there is a `guess`."""
        seen = self(latent, action)
        return seen if guess is None else _joined(seen, self.latent(guess) - self.latent(latent))


class _Fitter:
    """Fits functions of a case's latent."""

    def __init__(self, case: Case, runtime: Runtime) -> None:
        self.case, self.data, self.runtime, self.latents = case, case.data, runtime, case.latents
        self.rng, self.units = case.seed("refit").generator("refit"), Units.of(case.data)
        train, test = self.units.split((0.8, 0.2), self.rng)
        self.train, self.test = sample_rows(train, 30_000, self.rng), sample_rows(test, 4000, self.rng)
        axes = Projection.fit(self.latents, _WIDEST_INPUT, standardise=False).axes
        self.inputs = _Inputs(None if axes is None else OnDevice(axes), case.space)

    def step(self, rows: Array) -> tuple[Nest, Tensor, Nest]:
        before, after = (nests.take(self.latents, self.data.origin[rows] + step) for step in (0, 1))
        return before, self.runtime.put(self.data.actions[rows]), after

    def _imagined(self, before: Nest, action: Tensor) -> Nest:
        self.runtime.seed(self.case.streams, "refit")
        return in_chunks(
            lambda part: self.runtime.predict(*nests.take((before, action), part)), len(action), nests.width(before)
        )

    def _dynamics(self, corrects: bool) -> Callable[..., Nest]:
        """A network that adds its change to the latent or, if it `corrects`, to the model's own prediction."""
        inputs, (before, action, after) = self.inputs, self.step(self.train)
        own = self.runtime.model.part("predict") if corrects else None
        guess = self._imagined(before, action) if corrects else None
        left = inputs(after) - inputs(before if guess is None else guess)
        fit = fit_network(_flat(inputs.with_guess(before, action, guess)), _flat(left), self.rng, steps=4000, hidden=64)
        # Imagination is kept near the latents that were seen, or a planner would seek out the rest.
        values = _flat(before)
        low, high = OnDevice(values.min(0) - np.ptp(values, axis=0)), OnDevice(values.max(0) + np.ptp(values, axis=0))

        def step(latent: Nest, action: Tensor, guess: Nest | None) -> Nest:
            change = inputs.restore(fit(inputs.with_guess(latent, action, guess)))
            moved = _joined(latent if guess is None else guess) + change
            return _as_latent(moved.clip(low.like(moved), high.like(moved)), latent)

        if own is None:
            return lambda latent, action: step(latent, action, None)
        return lambda latent, action, rng=None: step(latent, action, own(latent, action, rng=rng))

    def predict(self, may_correct: bool = True) -> Refit:
        before, action, after = self.step(self.test)
        scale = np.maximum(((_flat(after) - _flat(before)) ** 2).mean(0), 0.002 * _flat(before).var(0) + 1e-20)

        def error(guess: Nest) -> float:
            return float(np.nan_to_num((_flat(guess) - _flat(after)) ** 2 / scale, nan=_BROKEN).mean())

        own, anew = self._imagined(before, action), self._dynamics(corrects=False)
        found = Refit("predict", {"predict": anew}, error(own), error(anew(before, action)))
        # A trained model knows more than a small network can learn, even with a fault in it.
        if may_correct and found.after > thresholds.NEARLY_EXACT and np.isfinite(_flat(own)).all():
            corrected = self._dynamics(corrects=True)
            left = error(corrected(before, action, rng=self.runtime.backend.rng()))
            if left < thresholds.CORRECTION_ERROR * found.after:
                return replace(found, functions={"predict": corrected}, after=left, corrects=True)
        return found

    def _arguments(self, name: str, rows: Array) -> tuple[Any, ...]:
        step = self.step(rows)
        return {"reward": step, "done": step[2:], "value": step[:1]}[name]

    def head(self, name: str) -> Refit | None:
        if (truth := truth_of(name, self.data, self.case.subject.gamma)) is None:
            return None
        train, test = (np.intersect1d(rows, truth.rows) for rows in (self.train, self.test))
        if not (len(train) and len(test)):
            return None
        if name == "done" and len(ends := train[truth.values[train] > 0]):
            # Endings are rare, so they are repeated until the fit cannot ignore them.
            train = np.concatenate([train, np.tile(ends, len(train) // (8 * len(ends)))])
        inputs = self.inputs
        fit = fit_network(_flat(inputs(*self._arguments(name, train))), truth.values[train, None], self.rng, steps=3000)

        def head(latent: Nest, *more: Any) -> Tensor:
            output = fit(inputs(latent, *more))[:, 0]
            return (3 * output - 1).clip(0, 1) if name == "done" else output

        real = truth.values[test]
        own = read_head(self.runtime, name, self.latents, self.data, test) if name in self.runtime.parts else 0 * real
        weights = 1 / (truth.values.var() or np.mean(truth.values**2) or 1.0)
        if name == "done":
            weights = np.where(real > 0, 1 / max(real.mean(), 1e-9), 1.0)
        guesses = own, arrays.to_host(head(*self._arguments(name, test)))
        old, new = (np.nan_to_num(weights * (guess - real) ** 2, nan=_BROKEN, posinf=_BROKEN) for guess in guesses)
        # The returns of exploratory episodes are not what a value head should predict, so they show no defect in it.
        removed, measure = self.units.ratio(old - new, old, test, self.case.alpha / PICKS), Measure(Via.of_head(name))
        support = None if name == "value" else Support(removed, measure, (measure,), restores=False)
        return Refit(name, {name: head}, float(old.mean()), float(new.mean()), support)


def _raw_encoder(periods: Array, space: Actions, remembers: bool) -> Callable[..., Array]:
    def observe(latent: Array | None, action: Array | None, observation: Nest) -> Array:
        seen = angles.embed(_flat(observation), periods).astype(np.float32)
        if not remembers:
            return seen
        if latent is None or action is None:
            return np.hstack(
                [seen, 0 * seen, 0 * seen, 0 * _flat(space.features(space.idle[None])).repeat(len(seen), 0)]
            )
        last, change = latent[:, : seen.shape[1]], latent[:, seen.shape[1] : 2 * seen.shape[1]]
        return _flat(seen, seen - last, (change + seen - last) / 2, space.features(action))

    return observe


def _raw_dynamics(case: Case, remembers: bool) -> tuple[_Fitter, Refit, float]:
    """Dynamics on raw observations, with its held-out error in the observation itself."""
    periods = angles.periods(case.data)
    model = WorldModel(observe=_raw_encoder(periods, case.space, remembers), predict=lambda latent, action: latent)
    raw = replace(case, subject=replace(case.subject, model=model, planner=None, policy=None))
    with raw.running() as runtime:
        fitter = _Fitter(raw, runtime)
        dynamics, (before, action, after) = fitter.predict(may_correct=False), fitter.step(fitter.test)
    seen = np.s_[:, : len(periods) + np.count_nonzero(periods)]
    missed, change = (dynamics.functions["predict"](before, action) - after)[seen], (after - before)[seen]
    scale = (change**2).mean(0) + 0.002 * after[seen].var(0) + 1e-20
    return fitter, dynamics, float(np.mean((missed**2).mean(0) / scale))


def _whole(case: Case) -> Refit | None:
    """A model of raw observations, with a short memory if that predicts clearly better."""
    if case.data.rewards is None or len(case.data.observation_names) > MOST_CHANNELS:
        return None
    fitter, dynamics, error = _raw_dynamics(case, remembers=False)
    if error > thresholds.NEEDS_MEMORY:
        remembering = _raw_dynamics(case, remembers=True)
        if remembering[2] < thresholds.MEMORY_HELPS * error:
            fitter, dynamics, error = remembering
    functions: dict[str, Any] = dict.fromkeys(("done", "value", "distance", "decode", "prior", "members", "device"))
    functions |= {"arrays": "numpy", "compiled": False, "observe": fitter.runtime.model.observe, **dynamics.functions}
    heads = ["reward", "done"] if np.any(case.data.terminals) else ["reward"]
    if case.subject.model.has("value"):  # the planner's horizon counts on one
        heads.append("value")
    for head in filter(None, map(fitter.head, heads)):
        functions |= head.functions
    return Refit(WHOLE, functions, np.inf, error)


def try_refit(case: Case, part: str) -> Refit | None:
    """The refit, or None if the episodes do not allow it."""
    announce(f"Refitting {part}", 0.0)
    if part == WHOLE:
        return _whole(case)
    with case.running() as runtime:
        fitter = _Fitter(case, runtime)
        return fitter.predict() if part == "predict" else fitter.head(part)


def refit(subject: Subject, part: str, episodes: Given | None = None, *, seed: int | Streams = 0) -> Refit:
    """Fit a stand-in for "predict", "reward", "done" or "value" on the subject's latent, or for the whole "model"."""
    if part not in _PARTS:
        raise InputError(f"part must be one of {list(_PARTS)}, not {part!r}.")
    case = Case(subject, experience(subject, episodes, seed), stats.ALPHA, Streams.of(seed))
    if (part == WHOLE or not case.lacks([Need.FINITE_LATENT])) and (found := try_refit(case, part)):
        return found
    raise InputError(
        f"{part} cannot be refitted. It needs episodes with rewards and terminations, and a finite latent or, for the "
        f"whole model, at most {MOST_CHANNELS} observation channels."
    )


def _propose(case: Case) -> Iterator[Fix]:
    if case.seems_sound:
        return
    has = case.subject.model.has
    parts = ["predict", "reward"] if has("reward") else ["predict"]
    if has("reward") and (has("done") or (np.any(case.data.terminals) and not has("value"))):
        parts.append("done")
    if has("value") and Component.OBJECTIVE in case.suspects:
        parts.append("value")
    if case.suspects - {Component.PLANNER}:
        parts.append(WHOLE)
    for part in parts:
        if (found := try_refit(case, part)) and (found.promising or (part == "predict" and found.support(case))):
            yield found


FAMILY = Family("refits", _propose, (*PLANNING, *FITTING))
