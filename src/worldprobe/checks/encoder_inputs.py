"""What the encoder drops, clips, rounds, takes the size of or drowns in noise, where that is what the latent lacks."""

import numpy as np

from worldprobe.checks.base import Check, Topic, mistakes
from worldprobe.core import nests, thresholds
from worldprobe.core.arrays import Array, is_float
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.case import FITTING, Case, Need
from worldprobe.evidence.deafness import Deafness, Loss, deafness
from worldprobe.evidence.experience import MOST_CHANNELS, latents
from worldprobe.results.sections import Claim, Section, listed

_ROWS = 32
_DRAWS, _WIDEST_TO_AVERAGE = 4, 256
_NOISY = (
    "The encoder is noisy: the same observations give another latent at each call, and the mean of a few draws holds "
    "what one lacks. Look for augmentation, input noise or sampling that was left on."
)
_WORDS = {
    Loss.ALL: "The encoder ignores {channels}. Look for a mask or a wrong index.",
    Loss.EXTREMES: "The encoder clips {channels}{limits}. Widen the limits, or scale the readings first.",
    Loss.SIGN: "The encoder reads only the magnitude of {channels}, so the sign is lost. Pass the signed value.",
    Loss.DETAIL: "The encoder rounds {channels} to a few coarse levels. Look for a cast to integers.",
}


def _lost(case: Case) -> list[Deafness]:
    data = case.data
    frames = data.origin[:: 1 + len(data.origin) // _ROWS]
    seen = nests.take(data.observations, frames)
    if nests.width(seen) > MOST_CHANNELS or not all(map(is_float, nests.leaves(seen))):
        return []
    actions = data.actions[frames - data.frame_episode[frames]]
    with case.running() as runtime:

        def latent(flat: Array) -> Array:
            runtime.seed(case.streams, "encoder inputs")
            observation = nests.unflatten(flat, seen)
            # Two steps, in case the encoder only buffers an observation for later.
            return nests.flatten(runtime.observe(runtime.observe(None, None, observation), actions, observation))

        return deafness(latent, nests.flatten(seen), nests.flatten(case.ordinary.observations))


def _is_noisy(case: Case) -> bool:
    """Whether other draws of the same latent hold what one draw lacks."""
    forecasts = case.forecasts
    if nests.width(case.latents) > _WIDEST_TO_AVERAGE or not forecasts.lacking(case.alpha):
        return False
    frames, draws = forecasts.data.origin[forecasts.rows], []
    for draw in range(_DRAWS):
        draws.append(nests.flatten(latents(case.subject, forecasts.data, seed=case.seed(f"draw {draw}")))[frames])
        if draw and np.array_equal(draws[0], draws[-1]):
            return False
    return (forecasts.supplied_by(np.mean(draws, axis=0), case.alpha) or 0) > thresholds.SUPPLIES


def _measure(case: Case) -> Section:
    lost = _lost(case)
    for loss, words in _WORDS.items():
        if not (found := [one for one in lost if one.loss is loss]):
            continue
        forecasts, channels = case.forecasts, [one.channel for one in found]
        values = forecasts.raw.values[forecasts.data.origin[forecasts.rows]][:, channels]
        if (forecasts.supplied_by(values, case.alpha) or 0) > thresholds.SUPPLIES:
            names = [case.data.observation_names[channel] for channel in channels]
            limits = f" to [{found[0].low:.2g}, {found[0].high:.2g}]"
            limits = limits if len(names) == 1 else f" (the first{limits})"
            summary = words.format(channels=listed(names, 4), limits=limits)
            return Section("", claims=[Claim("lost-input", Verdict.ESTABLISHED, summary, Component.PERCEPTION)])
    # Many sound encoders sample, so other evidence must show that perception is at fault.
    return Section("", claims=[Claim("noisy-encoder", Verdict.ESTABLISHED, _NOISY)] if _is_noisy(case) else [])


CHECK = Check(
    "encoder inputs", _measure, (Need.ENCODER, *FITTING), weights=mistakes(Topic.LATENT, "lost-input", "noisy-encoder")
)
