"""Mistakes in how imagined steps follow one another: they stand still, start afresh, or swing ever wider."""

import numpy as np

from worldprobe.checks.base import Check, Topic, mistakes
from worldprobe.core import nests, thresholds
from worldprobe.core.arrays import Array, to_host
from worldprobe.core.nests import Nest
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.agreement import Windows
from worldprobe.evidence.case import FITTING, Case
from worldprobe.evidence.readings import correlation
from worldprobe.results.sections import Claim, Section, listed

_SWINGS = 8


def _read(windows: Windows, latent: Nest) -> Array:
    """All that a planner or a user can learn from a latent."""
    runtime, parts = windows.runtime, []
    runtime.seed(windows.streams, "chaining")
    if runtime.model.has("decode"):
        parts.append(runtime.decode(latent, windows.seen[0]))
    for name in filter(runtime.model.has, ("value", "distance")):
        parts.append(to_host(runtime.head(name, latent))[:, None])
    if runtime.model.has("reward"):
        parts.append(to_host(runtime.head("reward", latent, runtime.put(windows.plans[:, -1]), latent))[:, None])
    return np.hstack(parts) if parts else nests.flatten(latent)


def _step(windows: Windows, latent: Nest, actions: Array) -> Nest:
    windows.runtime.seed(windows.streams, "chaining")
    return nests.copy(windows.runtime.predict(latent, windows.runtime.put(actions)))


def _mostly_differ(first: Array, second: Array) -> bool:
    """A sparse head gives most latents the same reading, so its equal readings say nothing."""
    return bool((~np.isclose(first, second)).any(1).mean() > 0.5)


def _not_advanced(windows: Windows) -> str | None:
    start, actions = windows.start, windows.plans[:, windows.lead]
    now, real = _read(windows, start), _read(windows, windows.latents[1])
    if not _mostly_differ(now, real):
        return None
    once = _read(windows, _step(windows, start, actions))
    if np.array_equal(once, now):
        return "predict returns the state that it is given, so imagination stands still. Return the updated one."
    twice = _read(windows, _step(windows, _step(windows, start, actions[::-1].copy()), actions))
    # Where the real system forgets its last action too, the model is right to.
    if np.array_equal(twice, once) and _mostly_differ(
        _read(windows, _step(windows, windows.latents[1], actions)), once
    ):
        return (
            "The rollout does not advance: every imagined step starts from the first state, and not from the step "
            "before. Feed each prediction back in."
        )
    return None


def _swings(windows: Windows) -> str | None:
    """Under a steady action, each step reverses the last and goes further, and real steps are not like that."""
    if windows.intact.errors[[measure.via.imagined for measure in windows.measures]].max() < thresholds.RESTORED:
        return None
    latents = [windows.start]
    for _ in range(_SWINGS):
        latents.append(_step(windows, latents[-1], windows.plans[:, windows.lead]))
    changes = np.diff([nests.flatten(latent) for latent in latents], axis=0)[_SWINGS // 2 :]
    sizes = np.linalg.norm(changes, axis=2) + 1e-300
    turns = (changes[1:] * changes[:-1]).sum(2) / (sizes[1:] * sizes[:-1])
    growth = float(np.median(sizes[1:] / sizes[:-1]))
    if not (np.median(turns.max(0)) < -thresholds.SAME_EFFECT and growth > thresholds.SAME_SIZE):
        return None
    return (
        f"predict is unstable: each imagined step overshoots and reverses the last, and is {growth:.2g} times as "
        "large. An integrator does that if its step is too long for the stiffest mode. Take smaller steps."
    )


def _left_behind(windows: Windows) -> str | None:
    """Part of the latent that `predict` only passes on, where the rest is predicted well."""
    now, real = (nests.flatten(latent) for latent in windows.latents[:2])
    guess = nests.flatten(_step(windows, windows.start, windows.plans[:, windows.lead]))
    moves = (real != now).mean(0) > 0.5
    stuck = moves & (guess == now).all(0)
    if not stuck.any() or not (others := moves & ~stuck).any():
        return None
    errors = np.abs(guess - real)[:, others].mean(0) / np.abs(real - now)[:, others].mean(0)
    # An optimal model passes on what only drifts at random, too. A real change here must go on as it began.
    later = nests.flatten(windows.latents[2])
    if abs(correlation(*(gap[:, stuck].ravel() for gap in (real - now, later - real)))) < thresholds.PERSISTENT:
        return None
    # A copy that is kept only for the encoder's sake is read by nothing in imagination.
    other = nests.unflatten(np.where(stuck, now[::-1], now), windows.start)
    usual, changed = (_read(windows, _step(windows, z, windows.plans[:, windows.lead])) for z in (windows.start, other))
    if errors.max() ** 2 > thresholds.WORTH_MENDING or np.array_equal(usual, changed):
        return None
    names = (
        windows.data.observation_names if windows.model.observe is None else [f"latent[{i}]" for i in range(len(stuck))]
    )
    left = listed([names[index] for index in np.flatnonzero(stuck)], 4)
    return f"predict never updates {left}: that is passed on as it is, although it really changes at most steps."


def _measure(case: Case) -> Section:
    assert case.halves is not None
    windows = case.halves.screen
    with case.running():
        if words := _not_advanced(windows) or _swings(windows):
            return Section("", claims=[Claim("rollout-step", Verdict.ESTABLISHED, words, Component.DYNAMICS)])
        # A planner may take something for fixed on purpose, such as a slow target.
        if words := _left_behind(windows):
            return Section("", claims=[Claim("rollout-step", Verdict.ESTABLISHED, words)])
    return Section("")


CHECK = Check("chaining", _measure, FITTING, weights=mistakes(Topic.IMAGINATION, "rollout-step"))
