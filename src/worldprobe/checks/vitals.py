"""Cheap measurements of a model, as scalars for a training loop."""

import numpy as np

from worldprobe.checks.collapse import Spectrum
from worldprobe.core import nests, stats
from worldprobe.core.arrays import Array, to_host
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.errors import InputError
from worldprobe.core.model import WorldModel
from worldprobe.core.nests import Nest
from worldprobe.core.pictures import cameras_of
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.engine.imagination import imagine
from worldprobe.engine.runtime import Runtime, running
from worldprobe.evidence.agreement import AHEAD
from worldprobe.evidence.experience import Units, experience, sample_rows
from worldprobe.evidence.footage import AVERAGED, DECODED, MODEL, REAL, REPEATED, Footage, Studio, usual_horizon
from worldprobe.evidence.objects import kinds_of
from worldprobe.evidence.picture_scores import IMPERCEPTIBLE, psnr
from worldprobe.evidence.readings import read_head
from worldprobe.evidence.rollout_errors import MODEL_RESPONSE, RECONSTRUCTED, RECURSIVE, UNCHANGED, Meter, Targets

_FEWEST_STARTS, _MOST_NUMBERS = 256, 2**20
YOURS = "metric/"
_STARTS_TO_A_CLIP = 8
"""Frames are dear, so they are scored from this many times fewer starts."""


def _of_frames(footage: Footage) -> dict[str, tuple[Array, Array]]:
    """As `measure_vitals` gives them, over all steps ahead."""
    values, steps = footage.values, np.ones((len(footage.starts), footage.horizon))
    objects = kinds_of(footage.masses)["all"][:, None]
    own, real = (np.clip(values["presence", method][:, :, 1], 0, 2) for method in (MODEL, DECODED))
    found = {
        "moving_pixel_error": (values["moving squared", AVERAGED], values["moving squared", REPEATED]),
        "object_error": ((np.abs(own - real) * objects).sum(2), objects.sum(2) * steps),
        "ssim": (values["ssim", MODEL], steps),
        "moving_ssim": (values["moving ssim", MODEL], values["moving", REAL]),
        "pixel_error": (values["squared", AVERAGED], values["squared", REPEATED]),
        **{YOURS + name: (values[f"metric {name}", MODEL], steps) for name in footage.metrics},
    }
    if (first := footage.motions[1]).shuffled is not None:
        found["action_shuffle_ratio"] = (
            first.error(True)[:, None] + IMPERCEPTIBLE,
            first.error()[:, None] + IMPERCEPTIBLE,
        )
    prefix, units = _prefix(footage), footage.units.labels[footage.starts]
    return {
        prefix + name: (stats.sums(top.sum(1), units), stats.sums(bottom.sum(1), units))
        for name, (top, bottom) in found.items()
    }


def _scalars_of_frames(footage: Footage) -> dict[str, float]:
    """Those that are no ratio of sums, and so have no interval to compare by."""
    own, repeated = (float(psnr(footage.values["squared", method].mean())) for method in (MODEL, REPEATED))
    found = {"psnr": own, "psnr_gain": own - repeated, "useful_horizon": float(footage.useful_horizon)}
    return {_prefix(footage) + name: value for name, value in found.items()}


def _prefix(footage: Footage) -> str:
    return f"{footage.camera.path}/" if footage.camera.path else ""


def _imagined_rewards(runtime: Runtime, latents: Nest, data: Episodes, rows: Array) -> Array:
    """The reward of each transition, as imagined from a few steps before it. That needs no matching latent."""
    found, backs = np.zeros(len(rows)), np.minimum(data.step[rows], AHEAD - 1)
    for back in np.unique(backs):
        firsts = rows[backs == back] - back
        plans = data.actions[firsts[:, None] + np.arange(back + 1)]
        *_, last = imagine(runtime, nests.take(latents, data.origin[firsts]), plans)
        found[backs == back] = to_host(runtime.head("reward", *last))
    return found


def measure_vitals(
    subject: Subject, data: Episodes, horizon: int, starts: int, streams: Streams
) -> tuple[dict[str, tuple[Array, Array]], dict[str, float]]:
    """By name, a numerator and a denominator per unit; and the plain numbers."""
    units = Units.of(data)
    affordable = max(_FEWEST_STARTS, _MOST_NUMBERS // nests.width(data.observations))
    rows = sample_rows(np.flatnonzero(units.labels >= 0), min(starts, affordable), streams.generator("starts"))
    of_frames: dict[str, tuple[Array, Array]] = {}
    with running(subject.model) as runtime:
        targets = Targets(runtime, data, streams)
        errors = Meter(targets, units, int(min(horizon, data.remaining[rows].max())), streams).measure(rows)
        read = {
            name: read_head(runtime, name, targets.latents, data, rows)
            for name in ("reward", "done")
            if subject.model.has(name)
        }
        if "reward" in read and not targets.decodes:
            read["imagined_reward"] = _imagined_rewards(runtime, targets.latents, data, rows)
        plain = {"effective_rank": Spectrum.of(nests.take(targets.latents, data.origin[rows[:2000]])).effective_rank}
        for camera in cameras_of(data) if targets.decodes else ():
            studio = Studio(runtime, data, camera, usual_horizon(horizon, data), streams)
            footage = studio.measure(subject.metrics, starts // _STARTS_TO_A_CLIP)
            of_frames |= _of_frames(footage)
            plain |= _scalars_of_frames(footage)
    weights = np.divide(1, targets.deviations**2, out=np.zeros(len(targets.deviations)), where=targets.deviations > 0)
    total = {method: values @ weights for method, values in errors.squared.items()}
    space = "" if targets.decodes else "latent_"
    found = {
        f"{space}one_step_error": (total[RECURSIVE][:, 0], total[UNCHANGED][:, 0]),
        f"{space}rollout_error": (total[RECURSIVE].sum(1), total[UNCHANGED].sum(1)),
        f"{space}action_response": (total[MODEL_RESPONSE].sum(1), total[UNCHANGED].sum(1)),
        "diverged": (errors.diverged.sum(1), errors.counts.sum(1)),
    }
    if RECONSTRUCTED in total:
        found["reconstruction_error"] = total[RECONSTRUCTED][:, 0], errors.counts[:, 0] * np.count_nonzero(weights)
    for name, real in (("reward", data.rewards), ("imagined_reward", data.rewards), ("done", data.terminals)):
        if name in read and real is not None:
            missed = np.minimum(np.nan_to_num((read[name] - real[rows]) ** 2, nan=1e12), 1e12)
            spread, labels = np.full(len(rows), real.var() or 1.0), units.labels[rows]
            found[f"{name}_error"] = stats.sums(missed, labels), stats.sums(spread, labels)
    return found | of_frames, plain


def vitals(
    subject: Subject | WorldModel, episodes: Given | None = None, *, horizon: int = 5, seed: int | Streams = 0
) -> dict[str, float]:
    """Flat scalars for any logger, from 512 starts and no closed loop. Pass fixed held-out `episodes`.

    Prediction errors and the response to actions are squared, relative to "nothing changes"; other
    errors are relative to the variance. The model and the global generators are left as they were.
    """
    streams = Streams.of(seed)
    if isinstance(subject, WorldModel):
        if episodes is None:
            raise InputError("A model alone has nothing to be measured on. Call vitals(model, episodes).")
        subject = Subject(subject, episodes=episodes)
    found, plain = measure_vitals(subject, experience(subject, episodes, streams), horizon, 512, streams)
    scalars = {
        name: float(top.sum() / bottom.sum()) if bottom.sum() else float("nan") for name, (top, bottom) in found.items()
    }
    return {f"worldprobe/{name}": value for name, value in (scalars | plain).items()}


def is_error(name: str) -> bool:
    """Whether more of a vital is worse."""
    return name.endswith(("error", "diverged")) and YOURS not in name


def in_words(name: str) -> str:
    return name.replace("_", " ").replace("diverged", "share diverged")
