"""All that logs say of a model's parameters: their values, the wrong ones, and those that cannot be told apart."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from worldprobe.core import thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.errors import InputError
from worldprobe.core.model import WorldModel
from worldprobe.core.progress import announce
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import ALPHA, Estimate
from worldprobe.engine.runtime import running
from worldprobe.evidence.case import Case
from worldprobe.evidence.identification.action_noise import ActionNoise, estimate_action_noise
from worldprobe.evidence.identification.culprits import OddRun, odd_runs, own_values, smallest_sets
from worldprobe.evidence.identification.feedback import is_pure_feedback, widen_interval
from worldprobe.evidence.identification.fits import Criterion, Fitted
from worldprobe.evidence.identification.knobs import NUDGE, Knobs, refuse_divergence
from worldprobe.evidence.identification.motions import separating_motion
from worldprobe.evidence.identification.noise_sensitivity import NoiseSensitivity
from worldprobe.evidence.identification.residual_terms import Explainer, is_sure
from worldprobe.evidence.identification.tracking import FEWEST_WINDOWS, HORIZON, Stretches, Tracker, Values
from worldprobe.results.sections import listed, show

_FOLDS = 4
_ROUNDS = 3
_TASK = "Fitting parameters"
_NOISE_LIMITED = 0.05
"""A value that the allowed action noise moves by more than this fraction is reported as a range."""


class Standing(Enum):
    """How far other values account for the model's error."""

    RIGHT = auto()
    """They do no better than the declared ones."""
    EXPLAINED = auto()
    """They leave only noise."""
    PARTLY = auto()
    STAND_IN = auto()
    """They only make up for a term that the model lacks."""


class Confound(NamedTuple):
    """Parameters that the logs cannot tell apart, and `separating_motion` for them."""

    names: Sequence[str]
    motion: str | None


@dataclass(frozen=True, eq=False)
class Identified:
    """Attributes:
    estimates: From one fit of all that can be fitted together. The others have no bounds.
    assumed: The confounded parameters that were held at their declared values, so that the wrong one has bounds.
    sets: The smallest sets that explain the misfit, with their values. There is none if there is no misfit.
    removed: The share of held-out error that the first of them removes or, with none, that all parameters do.
    stand_ins: Those that fit better only by making up for a term which the model lacks. They are in no set.
    unfitted, leftover: What the residuals show with the declared values, if those are wrong, and with the fitted.
    errors: By step and channel, the root mean squared error of held-out rollouts: declared, and fitted.
    noise_limited: The parameters whose intervals are wide because some actions may be noisy, with those actions.
    noise_stds: By action, the standard deviation of the noise that was detected in its log and corrected for.
    is_unidentified: Whether the actions are pure feedback and the best fit leaves an error. It may then describe the
        controller and not the system, so no values are given.
    """

    declared: Values
    estimates: Mapping[str, Estimate]
    assumed: Sequence[str]
    sets: Sequence[Values]
    removed: Estimate
    stand_ins: Sequence[str]
    confounds: Sequence[Confound]
    odd: Sequence[OddRun]
    knobs: Knobs
    unfitted: Explainer | None
    leftover: Explainer
    errors: tuple[Array, Array]
    diverges: bool
    noise_limited: Mapping[str, Sequence[str]]
    noise_stds: Mapping[str, float]
    is_unidentified: bool = False

    @property
    def standing(self) -> Standing:
        if not self.sets:
            return Standing.STAND_IN if self.stand_ins else Standing.RIGHT
        leaves_an_error = self.stand_ins or self.leftover.faulty or self.leftover.lasting
        return Standing.PARTLY if leaves_an_error else Standing.EXPLAINED

    def is_reversed(self, name: str) -> bool:
        """Whether it has changed its sign, and kept much of its size."""
        return self.sets[0][name] * np.sign(self.declared[name]) < -thresholds.UNDONE * self.knobs.scales[name]

    def describe_noise_limit(self, names: Sequence[str]) -> str:
        """Return why the parameters `names` have wide intervals, or "" if action noise is not the reason."""
        if not (limited := [name for name in names if name in self.noise_limited]):
            return ""
        actions = listed(list(dict.fromkeys(action for name in limited for action in self.noise_limited[name])))
        return (
            f"The fitted {listed(limited)} depends on how much measurement noise the logged {actions} has, which "
            "these runs cannot separate from process noise. Log longer runs with slowly varying actions."
        )

    def describe_noise_limited_fault(self) -> str:
        """Return the wrong parameters with their intervals, or "" if action noise leaves their values unaffected."""
        if self.standing is not Standing.EXPLAINED or len(self.sets) > 1:
            return ""
        if not (reason := self.describe_noise_limit(list(self.sets[0]))):
            return ""
        sentences = [
            f"The parameter {name} is {self.declared[name]:g} but should be between "
            f"{show(self.estimates[name].low)} and {show(self.estimates[name].high)}."
            for name in self.sets[0]
        ]
        return " ".join([*sentences, reason])


def _joint(tracker: Tracker, knobs: Knobs, start: Values, free: Sequence[str]) -> Fitted:
    """The likelihood's fit if it leaves only noise. A model that stays wrong is fitted to predict well instead.

    Open-loop rollouts credit a controller's answer to a disturbance with that disturbance, so a fit to them stands only
    if the likelihood prefers it to the declared values too.
    """
    scales = {name: knobs.scales[name] for name in free}
    for _ in range(_ROUNDS):  # the noise is better known once the values are
        likely = Criterion.likelihood(tracker.at(start)).fit(start, scales)
        start, settled = likely.values, not knobs.differing(start, likely.values)
        if settled:
            break
    if likely.leaves_noise:
        return likely
    rolled = Criterion.multi_step(tracker.at(start)).fit(start, scales)
    own, declared = (likely.criterion.at(values) for values in (rolled.values, tracker.runtime.model.parameters))
    return rolled if own.gain_over(declared, ALPHA).value > 0 else likely


def _fit_from_declared(tracker: Tracker, knobs: Knobs) -> Fitted:
    declared, free = dict(tracker.runtime.model.parameters), knobs.independent()
    start = Criterion.one_step(tracker).fit(declared, {name: knobs.scales[name] for name in free}).values
    # Under feedback that start is biased, and a filter fitted there can hold the search near it.
    start = declared if tracker.surprise < tracker.at(start).surprise else start
    return _joint(tracker, knobs, start, free)


def _held_out_errors(declared: Values, fit: Fitted) -> tuple[Array, Array, bool]:
    """Real rollouts, each with the values that the other folds give. And whether the declared model's diverge."""
    tracker = fit.criterion.tracker
    lead, units = tracker.windows.lead, tracker.windows.units
    folds = units * min(_FOLDS, units.max() + 1) // (units.max() + 1)
    before, after = tracker.errors(declared, lead), np.zeros(tracker.after.shape)
    for fold, shift in enumerate(fit.linearised.shifts(fit.by_row(folds))):
        values = fit.values | {name: fit.values[name] + float(move) for name, move in zip(fit.free, shift, strict=True)}
        try:
            after[folds == fold] = tracker.errors(values, lead)[folds == fold]
        except InputError:  # the user's code refuses the values
            after[folds == fold] = np.nan
    sizes = [np.sqrt((errors[:, lead:] ** 2).mean(0)) for errors in (before, after)]
    return sizes[0], sizes[1], bool(tracker.is_wild(before).any() and not tracker.is_wild(after).any())


def _confounds(knobs: Knobs, joint: Fitted, sets: Sequence[Fitted]) -> Iterator[Confound]:
    tracker = joint.criterion.tracker
    if len(sets) > 1:
        names = [name for name in knobs.names if 0 < sum(name in one.free for one in sets) < len(sets)]
        yield Confound(names, separating_motion(tracker, sets[0].values, sets[1].values))
        return
    widths = {name: (one.high - one.low) / knobs.scales[name] for name, one in joint.estimates(ALPHA).items()}
    exactly = list(knobs.cancelling(thresholds.SAME_EFFECT_EXACTLY))
    nearly = knobs.cancelling(thresholds.SAME_EFFECT_NEARLY)
    for change in [*exactly, *(one for one in nearly if not any(one.keys() & other.keys() for other in exactly))]:
        if max(widths.get(name, math.inf) for name in change) > 2 * thresholds.KNOWN_PARAMETER:
            moved = {name: joint.values[name] + NUDGE * amount for name, amount in change.items()}
            yield Confound(list(change), separating_motion(tracker, joint.values, joint.values | moved))


def _stand_ins(unfitted: Explainer, leftover: Explainer, knobs: Knobs, declared: Values, wrong: Values) -> list[str]:
    """The parameters that go most of the way back to their declared values once the model gets the terms it lacks.

    Those are the terms of the declared model's residuals, or else of the fitted one's.
    """
    effects = knobs.effects.reshape(*leftover.residuals.shape, -1) * leftover.tracker.change[:, None]
    own = [effects[..., knobs.names.index(name)] / knobs.scales[name] for name in wrong]
    changes = np.array([value - declared[name] for name, value in wrong.items()])
    undone = np.zeros(len(wrong), bool)
    for accounts, novelty in ((unfitted.accounts, thresholds.NEW_TERM), (leftover.accounts, thresholds.NEW_LEFTOVER)):
        undone |= -leftover.refitted(own, accounts, novelty) / changes > thresholds.UNDONE
    return [name for name, is_undone in zip(wrong, undone, strict=True) if is_undone]


class _Study:
    """The steps of one identification, in order."""

    def __init__(self, tracker: Tracker, alpha: float, has_exact_actions: bool) -> None:
        self.alpha, self.declared = alpha, dict(tracker.runtime.model.parameters)
        refuse_divergence(tracker)
        self.knobs = knobs = Knobs.of(tracker)
        if not knobs.names:
            raise InputError(
                " ".join(["No parameter can be fitted.", *(f"{n}: {why}" for n, why in knobs.idle.items())])
            )
        self.tracker, self.joint, self.odd = tracker, _fit_from_declared(tracker, knobs), list[OddRun]()
        announce(_TASK, 0.5)
        self._set_aside_odd_runs()
        self.noise = None if has_exact_actions else estimate_action_noise(tracker.at(self.joint.values, self.windows))
        self.fractions = np.zeros(len(self.windows.data.action_names))
        self._sensitivities: dict[Fitted, NoiseSensitivity] = {}
        if self.noise is not None and self.noise.best.any():
            self._refit_with_noise(self.noise, self.noise.best)
        self.sets = self._find_sets()
        if self.noise is not None and (excused := self._find_excused_values()):
            fractions = self._compute_sensitivity(self.sets[0]).solve_for_fractions(excused, knobs.scales)
            self._refit_with_noise(self.noise, fractions)
            self.sets = self._find_sets()
        if self.sets and not self._excludes_declared_value(self.sets[0]):
            self.sets = []

    @property
    def windows(self) -> Stretches:
        return self.tracker.windows

    def _refit_with_noise(self, noise: ActionNoise, fractions: Array) -> None:
        self.fractions, self.tracker = fractions, self.tracker.at({}, noise.calibrate_actions(self.windows, fractions))
        self.joint = _fit_from_declared(self.tracker, self.knobs)

    def _compute_sensitivity(self, fit: Fitted) -> NoiseSensitivity:
        if fit not in self._sensitivities:
            self._sensitivities[fit] = NoiseSensitivity.from_refits(fit, self.noise, self.fractions, self.knobs.scales)
        return self._sensitivities[fit]

    def _find_covered_values(self, fit: Fitted, estimates: Mapping[str, Estimate]) -> dict[str, bool]:
        """For each parameter that `fit` changes, return whether its interval covers the declared value."""
        names = [name for name in self.knobs_at_the_fit.differing(self.declared, fit.values) if name in estimates]
        return {name: estimates[name].low <= self.declared[name] <= estimates[name].high for name in names}

    def _find_excused_values(self) -> dict[str, float]:
        """Return the declared values that the best set rejects at the present noise level but not at every level."""
        if not self.sets:
            return {}
        fit = self.sets[0]
        here = self._find_covered_values(fit, fit.estimates(ALPHA))
        anywhere = self._find_covered_values(fit, self._compute_sensitivity(fit).compute_estimates())
        return {name: self.declared[name] for name in here if anywhere[name] and not here[name]}

    def _excludes_declared_value(self, fit: Fitted) -> bool:
        """A gain on these runs may be no more than their differing among themselves, or than noise in the actions."""
        return not all(self._find_covered_values(fit, self._compute_sensitivity(fit).compute_estimates()).values())

    def _set_aside_odd_runs(self) -> None:
        episodes, windows = odd_runs(self.knobs, self.joint), self.tracker.windows
        while episodes:
            kept = windows.only(~np.isin(windows.runs, episodes))
            if len(kept) < FEWEST_WINDOWS:
                return
            tracker = self.tracker.at({}, kept)
            rest = _joint(tracker, self.knobs, self.joint.values, self.joint.free)
            odd = [found for one in episodes for found in own_values(self.knobs, rest, self.joint, one)]
            if len(odd) == len(episodes):
                self.tracker, self.joint, self.odd = tracker, rest, odd
                return
            episodes = [found.episode for found in odd]

    def _find_sets(self) -> list[Fitted]:
        """Also set `unfitted` and `knobs_at_the_fit` for the present joint fit."""
        self.unfitted = self.joint.criterion.at(self.declared)
        # Effects cancel in other proportions at other values.
        self.knobs_at_the_fit = knobs = self.knobs.at(self.joint.criterion.tracker.at(self.joint.values))
        if not knobs.differing(self.declared, self.joint.values) or not is_sure(
            self.joint.gain_over(self.unfitted, self.alpha)
        ):
            return []
        # Each filter flatters the values that it was fitted with, so the declared ones get their own.
        if self.joint.leaves_noise and self.tracker.surprise <= self.tracker.at(self.joint.values).surprise:
            return []
        return smallest_sets(knobs, self.unfitted, self.joint, ALPHA)

    @cached_property
    def final(self) -> Fitted:
        """The joint fit in which the wrong parameters are free, and not others that they are confounded with."""
        if not self.sets or set(self.sets[0].free) <= set(self.joint.free):
            return self.joint
        free = self.knobs.independent(self.sets[0].free)
        return self.joint.criterion.fit(self.sets[0].values, {name: self.knobs.scales[name] for name in free})

    def _allow_for_feedback(self, result: Identified) -> Identified:
        """Return `result` with intervals that cover the simplest equally good fits, or else the declared values.

        Under pure feedback the likelihood has a ridge, and the joint fit's local intervals understate its length. A
        fit that leaves an error may lie anywhere on it, so it gives no values.
        """
        if result.standing is Standing.PARTLY:
            unbounded = {name: widen_interval(one, (-math.inf, math.inf)) for name, one in result.estimates.items()}
            return replace(result, estimates=unbounded, sets=[], stand_ins=[], is_unidentified=True)
        bounds = {name: [] if self.sets else [value] for name, value in self.declared.items()}
        for fit in self.sets:
            intervals = self._compute_sensitivity(fit).compute_estimates()
            for name, value in fit.values.items():
                bounds[name] += [intervals[name].low, intervals[name].high] if name in intervals else [value]
        estimates = {name: widen_interval(estimate, bounds[name]) for name, estimate in result.estimates.items()}
        return replace(result, estimates=estimates)

    def identified(self) -> Identified:
        announce(_TASK, 0.7)
        final, sets, knobs = self.final, self.sets, self.knobs_at_the_fit
        confounded = [name for change in self.knobs.cancelling(thresholds.SAME_EFFECT_EXACTLY) for name in change]
        named = [name for name in confounded if sets and all(name in one.free for one in sets)]
        sensitivity, action_names = self._compute_sensitivity(final), self.windows.data.action_names
        fitted, estimates = sensitivity.compute_estimates(), {}
        for name, value in final.values.items():
            unbounded = Estimate(float(value), -math.inf, math.inf, int(self.tracker.windows.units.max()) + 1)
            estimates[name] = (
                fitted[name] if name in fitted and (name not in confounded or name in named) else unbounded
            )
        best = sets[0] if sets else final
        leftover = Explainer(self.tracker.at(final.values), self.alpha)
        before, after, diverges = _held_out_errors(self.declared, best)
        wrong = {name: best.values[name] for name in knobs.differing(self.declared, best.values) if sets}
        stand_ins, unfitted = [], None
        if wrong:
            unfitted = Explainer(self.tracker, self.alpha)
            stand_ins = _stand_ins(unfitted, leftover, self.knobs.at(leftover.tracker), self.declared, wrong)
        explanations = []
        for one in sets:
            blamed = [name for name in knobs.differing(self.declared, one.values) if name not in stand_ins]
            explanations += [{name: one.values[name] for name in blamed}] if blamed else []
        noise_limited = {
            name: [action_names[index] for index in indices]
            for name, size in knobs.yardsticks.items()
            if (indices := sensitivity.find_noisy_actions(name, _NOISE_LIMITED * size))
        }
        result = Identified(
            declared=self.declared,
            estimates=estimates,
            assumed=[name for name in confounded if named and name not in final.free],
            sets=explanations if len(stand_ins) < len(wrong) else [],
            removed=best.gain_over(self.unfitted, self.alpha),
            stand_ins=stand_ins,
            confounds=list(_confounds(knobs, self.joint, sets)),
            odd=self.odd,
            knobs=knobs,
            unfitted=unfitted,
            leftover=leftover,
            errors=(before, after),
            diverges=diverges,
            noise_limited=noise_limited,
            noise_stds=self.noise.compute_detected_stds(action_names, self.fractions) if self.noise else {},
        )
        return self._allow_for_feedback(result) if is_pure_feedback(self.windows.data) else result


def identify(
    model: WorldModel, data: Episodes, horizon: int, streams: Streams, alpha: float, has_exact_actions: bool
) -> Identified:
    """`has_exact_actions` is true for episodes that were collected here, whose actions are the commands sent."""
    if not model.parameters:
        raise InputError(
            'The model declares no parameters. Write WorldModel(predict=step, parameters={"mass": 1.0}), '
            "with step(latent, action, parameters)."
        )
    announce(_TASK, 0.0)
    with running(model) as runtime:
        windows = Stretches.of(data, horizon, streams.generator("windows"))
        return _Study(Tracker(runtime, windows, streams), alpha, has_exact_actions).identified()


def of_a_case(case: Case) -> Identified | str:
    """Or why there is none. Exploratory episodes are used where there are some, since they excite the system."""
    is_collected = case.subject.env is not None
    try:
        return identify(case.subject.model, case.explored, HORIZON, case.seed("parameters"), case.alpha, is_collected)
    except InputError as error:
        return str(error)
