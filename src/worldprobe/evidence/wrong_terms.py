"""Errors of `predict` or of the reward that one or two terms explain, as a slip in a written equation gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from worldprobe.core import angles, thresholds
from worldprobe.core.arrays import Array
from worldprobe.evidence.agreement import AHEAD, Windows
from worldprobe.evidence.case import Case
from worldprobe.fitting.regression import fit_network
from worldprobe.fitting.terms import CONSTANT, Fit, as_numbers, best_terms, library, value_of

_MOST_CHANNELS = 48
_MOST_TERMS = 2
_MOST_OWN_TERMS = 5
_EARLIER_ACTIONS = 3
_FITTING_STEPS = 500


class WrongTerm(NamedTuple):
    """Attributes:
    channel: The observation channel whose prediction is wrong; 0 for the reward.
    weight: What must be added of the term.
    own: Its weight in the function as it is, where that can be read off.
    """

    channel: int
    term: str
    weight: float
    own: float | None


@dataclass(frozen=True)
class WrongTerms:
    """`removed` is the share of the held-out error, in the channels at fault, that the terms explain."""

    terms: Sequence[WrongTerm]
    removed: float


class _Steps(NamedTuple):
    """Attributes:
    variables: "x" is the observation before a step, "y" the one after, "a" the action, and "d" the predicted change.
    history: What came before, which no term may read.
    own, missed: The function's output, and what it lacks of the truth.
    """

    variables: Mapping[str, Array]
    history: Array
    own: Array
    missed: Array

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.own).all() and np.isfinite(self.missed).all())


def _real_steps(windows: Windows) -> tuple[dict[str, Array], Array]:
    """The variables and the history of each window's steps, the first steps first."""
    frames, middle = list(windows.flat_seen), windows.data.action_space.middle
    actions = [as_numbers(action, middle) for action in windows.plans.swapaxes(0, 1)]

    def joined(signal: Sequence[Array], shift: int) -> Array:
        return np.concatenate([signal[max(0, windows.lead + step + shift)] for step in range(AHEAD)])

    variables = {"x": joined(frames, 0), "a": joined(actions, 0), "y": joined(frames, 1)}
    earlier = [joined(actions, -back) for back in range(1, _EARLIER_ACTIONS + 1)]
    return variables, np.hstack([variables["x"] - joined(frames, -1), *earlier])


def _predicted_steps(windows: Windows) -> _Steps:
    """All is read through the decoder, so that its own errors cancel."""
    runtime, (before, actions, after) = windows.runtime, windows.transitions()
    runtime.seed(windows.streams, "terms")
    imagined = runtime.predict(before, runtime.put(actions))
    now, real, guess = (runtime.decode(z, windows.seen[0]) for z in (before, after, imagined))
    variables, history = _real_steps(windows)
    change = angles.difference(guess, now, windows.periods)
    variables = {"x": now, "a": variables["a"], "d": change}
    return _Steps(variables, history, change, angles.difference(real, guess, windows.periods))


def _paid_steps(windows: Windows) -> _Steps:
    assert windows.data.rewards is not None
    runtime, (before, actions, after) = windows.runtime, windows.transitions()
    runtime.seed(windows.streams, "terms")
    own = runtime.flat(runtime.head("reward", before, runtime.put(actions), after))
    real = np.concatenate([windows.data.rewards[windows.moves + step] for step in range(AHEAD)])
    if windows.pooled or windows.values.shape[1] > _MOST_CHANNELS:  # only the actions have names then
        return _Steps({"a": as_numbers(actions, windows.data.action_space.middle)}, own, own, real[:, None] - own)
    variables, history = _real_steps(windows)
    return _Steps(variables, history, own, real[:, None] - own)


def _errors(residuals: Array) -> Array:
    """By channel. As in `Misfit`, outliers count little."""
    return np.asarray(np.abs(residuals).mean(0) ** 2)


def _left_to_a_network(fit: Fit, scale: Array, train: _Steps, held: _Steps, rng: np.random.Generator) -> Array:
    """By channel, the error that a network removes beyond the terms. It learns on the larger set."""
    inputs = [np.hstack([*steps.variables.values(), steps.history]) for steps in (held, train)]
    left = [steps.missed / scale - fit(steps.variables) for steps in (held, train)]
    network = fit_network(inputs[0], left[0], rng, _FITTING_STEPS)
    return np.asarray(_errors(left[1]) - _errors(left[1] - network(inputs[1])))


def _own_weights(steps: _Steps, channel: int, terms: Sequence[str]) -> dict[str, float]:
    """The weights of some terms in the function's own output, if that is a short equation."""
    variables = {letter: values for letter, values in steps.variables.items() if letter != "d"}
    choices, output = library(variables), steps.own[:, [channel]]
    if not set(terms) <= set(choices) or not output.std():
        return {}
    given = list(dict.fromkeys([*terms, CONSTANT]))
    for fit in [Fit.of(given, variables, output), *best_terms(choices, variables, output, _MOST_OWN_TERMS, given)]:
        if _errors(fit(variables) - output) < thresholds.NEGLIGIBLE_ERROR * _errors(output - output.mean()):
            return dict(zip(fit.terms, fit.weights[:, 0].tolist(), strict=True))
    return {}


def _parts(fit: Fit, steps: _Steps, channel: int) -> list[Array]:
    return [
        weight * value_of(term, steps.variables)
        for term, weight in zip(fit.terms, fit.weights[:, channel], strict=True)
    ]


def _worded(fit: Fit, scale: Array, channels: Sequence[int], held: _Steps, free: Sequence[str]) -> list[WrongTerm]:
    """In each channel, the terms that matter there."""
    found = []
    for channel in channels:
        parts = _parts(fit, held, channel)
        sizes = _errors(np.column_stack(parts))
        places = np.flatnonzero(sizes > thresholds.LEFT_BY_TERMS * _errors(np.sum(parts, axis=0))).tolist()
        places = [place for place in places if fit.terms[place] not in free]
        own = _own_weights(held, channel, [fit.terms[place] for place in places])
        for place in places:
            weight = float(f"{fit.weights[place, channel] * scale[channel]:.3g}")
            found.append(WrongTerm(channel, fit.terms[place], weight, own.get(fit.terms[place])))
    return found


def _cancel(fit: Fit, steps: _Steps, channel: int, free: Sequence[str]) -> bool:
    """Whether the terms undo each other at many steps. They then mimic an error that has a place, and no term."""
    parts = [part for term, part in zip(fit.terms, _parts(fit, steps, channel), strict=True) if term not in free]
    idle = np.abs(np.sum(parts, axis=0)) < thresholds.NO_TERM * np.abs(parts).max(0)
    return bool(idle.mean() > thresholds.CANCELLING)


def _refits_it_all(fit: Fit, channel: int) -> bool:
    """A predicted change is a term only alone, and in its own channel. Beside others it clears the way for them."""
    changes = [term for term in fit.terms if term.startswith("d")]
    return bool(changes) and list(fit.terms) != [f"d{channel}"]


def _explained(case: Case, train: _Steps, held: _Steps, scale: Array, free: Sequence[str] = ()) -> WrongTerms | None:
    """The fewest terms that explain the worst channel, leave no other far off, and leave little to a network."""
    targets = held.missed / scale
    before = _errors(targets - np.median(targets, axis=0) if free else targets)
    if before.max() < thresholds.WORTH_MENDING:
        return None
    terms, rng = library(train.variables, plain="d"), case.seed("terms").generator("network")
    for fit in best_terms(terms, train.variables, train.missed / scale, _MOST_TERMS, free):
        after = _errors(targets - fit(held.variables))
        mended = (after < thresholds.IMPROVED * before) & (before > thresholds.LEFT_BY_TERMS * before.max())
        share = after[mended].sum() / (before[mended].sum() + 1e-300)
        if after.max() > thresholds.LEFT_BESIDE_TERMS * before.max() or not mended.any():
            continue
        if after[mended].max() > thresholds.RESTORED:
            continue  # cancelling a wild prediction removes most of its error, and explains none
        if share > thresholds.LEFT_BY_TERMS:
            avoidable = _left_to_a_network(fit, scale, train, held, rng)
            if avoidable[mended].sum() > thresholds.LEFT_BY_TERMS * before[mended].sum():
                continue
        channels = [int(channel) for channel in np.argsort(-before) if mended[channel]]
        if _refits_it_all(fit, channels[0]):
            continue
        if not _cancel(fit, held, channels[0], free) and (found := _worded(fit, scale, channels, held, free)):
            return WrongTerms(found, float(1 - share))
    return None


def in_predict(case: Case) -> WrongTerms | None:
    if case.halves is None or not case.halves.held.reads_back or case.halves.held.values.shape[1] > _MOST_CHANNELS:
        return None
    with case.running():
        train, held = _predicted_steps(case.halves.train), _predicted_steps(case.halves.held)
    if not (train.finite and held.finite):
        return None
    real = held.own + held.missed
    scale = np.sqrt(_errors(real) + (0.01 * held.variables["x"].std(0)) ** 2)
    live = np.isin(np.arange(len(scale)), case.halves.held.columns)
    return _explained(case, train, held, np.where(live & (scale > 0), scale, np.inf))


def in_reward(case: Case) -> WrongTerms | None:
    """A constant changes no plan's rank, so it comes free."""
    if case.halves is None or case.halves.held.rewards is None:
        return None
    with case.running():
        train, held = _paid_steps(case.halves.train), _paid_steps(case.halves.held)
    if not (train.finite and held.finite):
        return None
    real = held.own + held.missed
    scale = np.sqrt(_errors(real - np.median(real)))
    return _explained(case, train, held, scale, [CONSTANT]) if scale.all() else None
