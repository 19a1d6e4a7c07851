"""Mistakes in how the latent goes from one step to the next: no memory, a skipped observation, or the wrong action."""

from collections.abc import Iterator

import numpy as np

from worldprobe.checks.base import Check, Topic, mistakes
from worldprobe.core import nests, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.case import FITTING, Case, Need
from worldprobe.results.sections import Claim, Section

_ROWS = 128


def _unnoticed(case: Case) -> tuple[float, bool]:
    """The share of steps at which no other observation changes the latent, and whether no other action ever does."""
    data, latents = case.data, case.latents
    moves = np.flatnonzero(data.remaining > 1)
    moves = moves[:: 1 + len(moves) // _ROWS]
    frames, actions = data.origin[moves] + 1, data.actions[moves]
    with case.running() as runtime:

        def updated(at: Array, taken: Array) -> Array:
            runtime.seed(case.streams, "state update")
            return nests.flatten(
                runtime.observe(nests.take(latents, frames - 1), taken, nests.take(data.observations, at))
            )

        usual = updated(frames, actions)
        # A filter may rightly reject a far observation, and a coarse code miss a near one.
        same = [(updated(other, actions) == usual).all(1) for other in (frames + 1, frames[::-1])]
        return float(np.mean(same[0] & same[1])), np.array_equal(updated(frames, actions[::-1].copy()), usual)


def _mistakes(case: Case) -> Iterator[str]:
    assert case.halves is not None
    forecasts, alpha = case.forecasts, case.alpha
    present = forecasts.raw.history(0, forecasts.data.origin[forecasts.rows])
    if not case.halves.train.memory:
        # Many sound encoders have no memory, so only a loss that would convict any encoder counts.
        gross = any(gain.value > thresholds.INSUFFICIENT for gain in forecasts.lacking(alpha).values())
        if gross and (forecasts.supplied_by(present, alpha) or 0) < 1 - thresholds.SUPPLIES:
            yield (
                "The encoder carries no memory: observe ignores the latent before, and one observation is not enough. "
                "Pass the state on from step to step."
            )
        return
    skipped, ignores_action = _unnoticed(case)
    if skipped > thresholds.SKIPPED and forecasts.lacking(alpha):
        yield (
            f"At {skipped:.0%} of steps the new observation is dropped: the state update ignores it. "
            "Look for a gate that is too strict, or for lost readings that zeros or old ones stand in for."
        )
    elif ignores_action:
        earlier = forecasts.actions(np.arange(-forecasts.history, 0))
        if (forecasts.supplied_by(earlier, alpha) or 0) > thresholds.SUPPLIES:
            yield (
                "The state update ignores the action that was executed, and that is what the latent lacks. "
                "Advance the state with last_action."
            )


def _measure(case: Case) -> Section:
    claims = [Claim("state-update", Verdict.ESTABLISHED, words, Component.PERCEPTION) for words in _mistakes(case)]
    return Section("", claims=claims)


CHECK = Check("state update", _measure, (Need.ENCODER, *FITTING), weights=mistakes(Topic.LATENT, "state-update"))
