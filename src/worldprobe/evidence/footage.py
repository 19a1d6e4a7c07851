"""Imagining frames from many starts, and scoring them against the real ones."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from worldprobe.core import arrays, nests, stats
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.errors import InputError, user_code
from worldprobe.core.nests import Nest
from worldprobe.core.pictures import Camera
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.engine.imagination import encoded_once, imagine
from worldprobe.engine.runtime import Runtime, chunks, in_chunks
from worldprobe.evidence import picture_scores as scores
from worldprobe.evidence.agreement import has_memory
from worldprobe.evidence.experience import Units, sample_rows
from worldprobe.evidence.motion import Motion
from worldprobe.evidence.objects import Backgrounds, Objects
from worldprobe.evidence.rollout_errors import predicts_at_random

MODEL, REPEATED, DECODED = "model", "last frame repeated", "encoded and decoded"
AVERAGED, BACKGROUND, REAL = "mean of the model's draws", "background alone", "real"
EARLIER, LATER = "the frame before", "the frame after"
Metrics = Mapping[str, Callable[[Any, Any], Any]]
MOST_STARTS, _FEWEST_STARTS = 256, 32
_MOST_PIXELS = 2**24
_DRAWS = 4
_SOON = 3
_BEATS = 0.9
"""The share of a baseline's squared error below which a model beats it."""
_WILD = 1e6
"""A pixel this many ranges from black has diverged."""


@dataclass(frozen=True, eq=False)
class Footage:
    """What was measured on one camera.

    Attributes:
        values: By measure and method, `[starts, horizon, ...]`.
        motions: By the number of steps ahead.
        decoding: Real frames as the targets, and the same frames encoded and decoded in place of imagined ones.
        masses: Of the objects that were moving at each start.
        encodes: Whether the model has an encoder.
        remembers: Whether the latent can hold more than one moment.
    """

    camera: Camera
    starts: Array
    units: Units
    values: Mapping[tuple[str, str], Array]
    motions: Mapping[int, Motion]
    decoding: Motion
    masses: Array
    remembers: bool
    encodes: bool
    stochastic: bool

    @property
    def horizon(self) -> int:
        return int(self.values["squared", MODEL].shape[1])

    @property
    def metrics(self) -> list[str]:
        """The names of the user's own."""
        return [name.removeprefix("metric ") for name, of in self.values if name.startswith("metric ") and of == MODEL]

    def ratio(self, numerator: Array, denominator: Array | float = 1.0, alpha: float = stats.ALPHA) -> Estimate:
        """Of two sums over starts, with its interval over episodes."""
        return self.units.ratio(numerator, np.broadcast_to(denominator, numerator.shape), self.starts, alpha)

    def mean(self, measure: str, method: str) -> Array:
        """By step ahead. A measure of moving pixels is the mean over all of those, and NaN if there are none."""
        totals = self.values[measure, method].sum(0)
        counts = self.values["moving", REAL].sum(0) if measure.startswith("moving ") else len(self.starts)
        return np.asarray(totals / np.where(counts > 0, counts, np.nan))

    @cached_property
    def useful_horizon(self) -> int:
        """Up to this many steps ahead, the model beats both baselines on moving pixels."""
        own, *baselines = (self.mean("moving squared", method) for method in (AVERAGED, REPEATED, BACKGROUND))
        beats = ~(own >= _BEATS * np.minimum(*baselines))  # a step at which nothing moves is no loss
        return self.horizon if beats.all() else int(beats.argmin())


def usual_horizon(wanted: int, data: Episodes) -> int:
    """At most half of a usual episode. A longer one would leave only the first frames as starts."""
    return min(wanted, max(1, int(np.median(data.lengths)) // 2))


class Studio:
    """A model that decodes, filming what it imagines along the real actions."""

    def __init__(self, runtime: Runtime, data: Episodes, camera: Camera, horizon: int, streams: Streams) -> None:
        self.runtime, self.data, self.camera, self.streams = runtime, data, camera, streams
        self.horizon = int(min(horizon, np.median(data.lengths)))
        self.latents = encoded_once(runtime, data, streams)
        self.width = int(np.prod(camera.shape))
        self._like = nests.take(data.observations, np.arange(1))
        self.draws = _DRAWS if predicts_at_random(runtime, self.latents, data, streams) else 1

    def real(self, frames: Array) -> Array:
        return arrays.to_host(nests.named_leaves(self.data.observations)[self.camera.path][frames])

    def _seen_in(self, latent: Nest) -> Array:
        return self.camera.of(self.runtime.decoded(latent, self._like))

    def decoded(self, frames: Array) -> Array:
        def read(part: Array) -> Array:
            self.runtime.seed(self.streams, "decode", frames[part[0]])
            return self._seen_in(nests.take(self.latents, frames[part]))

        return np.asarray(in_chunks(read, len(frames), self.width))

    def imagined(self, starts: Array, actions_from: Array, draws: int = 1) -> Iterator[Array]:
        """Frames `[draws * starts, ...]` of each step. Equal starts meet equal noise, whatever the actions."""
        plans = self.data.actions[np.tile(actions_from, draws)[:, None] + np.arange(self.horizon)]
        steps = imagine(self.runtime, nests.take(self.latents, np.tile(self.data.origin[starts], draws)), plans)
        for depth in range(self.horizon):
            self.runtime.seed(self.streams, "footage", starts[0], depth)
            yield self._seen_in(next(steps)[2])

    def planes(self, frames: Array) -> Array:
        """A frame that has diverged counts as far too dark or too bright."""
        return np.clip(np.nan_to_num(self.camera.planes(frames), nan=-1.0), -1.0, 2.0)

    @cached_property
    def backgrounds(self) -> tuple[Backgrounds, Backgrounds]:
        """Of real frames, and of decoded ones."""
        real = Backgrounds(self.data, self.camera, self.real)
        if self.runtime.model.observe is None and self.runtime.model.decode is None:
            return real, real
        return real, Backgrounds(self.data, self.camera, self.decoded, like=real)

    def measure(self, metrics: Metrics, most_starts: int = MOST_STARTS) -> Footage:
        data, units, rng = self.data, Units.of(self.data), self.streams.generator("footage")
        count = min(most_starts, MOST_STARTS, max(_MOST_PIXELS // (self.width * self.horizon), _FEWEST_STARTS))
        starts = sample_rows(np.flatnonzero((data.remaining >= self.horizon) & (units.labels >= 0)), count, rng)
        others = rng.permutation(starts)
        takes = [
            _Take(self, starts[part], others[part], metrics).filmed()
            for part in chunks(len(starts), self.draws * self.width)
        ]
        values, frames, real, masses = nests.concatenate(takes)
        fold = np.unique(units.labels[starts], return_inverse=True)[1] % 2 == 0
        motions = {}
        for steps, found in frames.items():
            imagined, shuffled = (found.pop(name, None) for name in ("imagined", "shuffled"))
            imagined, shuffled = nests.apply(lambda halves: halves.swapaxes(0, 1), (imagined, shuffled))
            motions[steps] = Motion(**found, imagined=imagined, shuffled=shuffled, fold=fold)
        last = motions[self.horizon]
        decoding = replace(last, target=real, imagined=last.target[None], shuffled=None)
        remembers = self.camera.is_stack or has_memory(self.runtime, data, self.streams)
        return Footage(
            self.camera,
            starts,
            units,
            values,
            motions,
            decoding,
            masses,
            remembers,
            self.runtime.model.observe is not None,
            self.draws > 1,
        )


class _Take:
    """The measurements of one batch of starts."""

    def __init__(self, studio: Studio, starts: Array, others: Array, metrics: Metrics) -> None:
        self.studio, self.starts, self.others, self.metrics = studio, starts, others, metrics
        data = studio.data
        self.origin = data.origin[starts]
        self.earlier = self.origin - (data.step[starts] > 0)
        self.last_frame = studio.real(self.origin)
        self.last = studio.planes(self.last_frame)
        self.background, self.decoded_background = (
            studio.planes(one.of(data.episode[starts])) for one in studio.backgrounds
        )
        self.before_last = studio.planes(studio.real(self.earlier))
        self.objects = Objects.find(self.last, self.before_last, self.background)
        # A cell may also hold things that are too faint to stand out.
        self.clutter = self.objects.presence(self.last - self.background) - 1
        self.values: dict[tuple[str, str], list[Array]] = defaultdict(list)

    def filmed(self) -> tuple[dict[tuple[str, str], Array], dict[int, dict[str, Array]], Array, Array]:
        """The values, the fields of each `Motion`, the last real frames on the coarse grid, and the objects' masses."""
        studio, data, coarse_frames = self.studio, self.studio.data, {}
        imagined = studio.imagined(self.starts, self.starts, studio.draws)
        shuffled = studio.imagined(self.starts, self.others, studio.draws) if data.has_actions else None
        known = {"earlier": studio.decoded(self.earlier), "start": studio.decoded(self.origin)}
        fine = {name: studio.planes(frames) for name, frames in known.items()}
        known = {name: scores.coarse(frames) for name, frames in fine.items()}
        known["background"] = scores.coarse(self.decoded_background)
        before, pushed = self.last, np.zeros(1)
        for steps in range(1, studio.horizon + 1):
            frames, real = next(imagined), studio.real(self.origin + steps)
            draws = studio.planes(frames).reshape(studio.draws, *self.last.shape)
            now, decoded = studio.planes(real), studio.planes(studio.decoded(self.origin + steps))
            sound = (np.abs(studio.camera.planes(frames)) < _WILD).reshape(studio.draws, len(now), -1).all((0, 2))
            self.values["diverged", MODEL].append(np.asarray(~sound))
            self._score_pixels(draws, decoded, now, scores.changed(before, now))
            self._score_objects(draws, decoded, now)
            self._score_by_user(frames[: len(now)], real)
            if steps == 1:
                self._score_first_step(draws, decoded, now, fine)
            before, pushed = now, pushed + data.action_space.features(data.actions[self.starts + steps - 1])
            other = studio.planes(next(shuffled)).reshape(draws.shape) if shuffled and steps <= _SOON else None
            if steps in (1, _SOON, studio.horizon):
                found = known | {"target": scores.coarse(decoded), "imagined": _coarse_halves(draws), "actions": pushed}
                coarse_frames[steps] = found | ({} if other is None else {"shuffled": _coarse_halves(other)})
        values = {key: np.stack(steps, 1) for key, steps in self.values.items()}
        return values, coarse_frames, scores.coarse(now), self.objects.masses

    def _score_pixels(self, draws: Array, decoded: Array, real: Array, moving: Array) -> None:
        self.values["moving", REAL].append(moving.sum((1, 2)))
        shown = {MODEL: draws[0], REPEATED: self.last, DECODED: decoded}
        for method, frames in (shown | {AVERAGED: draws.mean(0), BACKGROUND: self.background}).items():
            squared = ((frames - real) ** 2).mean(1)
            self.values["squared", method].append(squared.mean((1, 2)))
            self.values["moving squared", method].append((squared * moving).sum((1, 2)))
        for method, frames in shown.items():
            alike = scores.ssim_map(frames, real)
            self.values["ssim", method].append(scores.mean_ssim(alike))
            self.values["moving ssim", method].append((alike * moving).sum((1, 2)))
        for method in (MODEL, DECODED):
            self.values["roughness", method].append(scores.roughness(shown[method]))

    def _score_objects(self, draws: Array, decoded: Array, real: Array) -> None:
        self.values["presence", REAL].append(self.objects.presence(real - self.background) - self.clutter)
        for method, frames in ((MODEL, draws.mean(0)), (DECODED, decoded)):
            self.values["presence", method].append(
                self.objects.presence(frames - self.decoded_background) - self.clutter
            )

    def _score_first_step(self, draws: Array, decoded: Array, real: Array, known: dict[str, Array]) -> None:
        """These have one entry, where other values have one for each step."""
        start, halves = known["start"], _halves(draws)
        moved = self.objects.displacement
        self.values["displacement", DECODED].append(moved(decoded - start))
        self.values["displacement", MODEL].append(np.stack([moved(half - start) for half in halves], 1))
        self.values["displacement", EARLIER].append(moved(start - known["earlier"]))
        gaps = {EARLIER: start - self.before_last, LATER: start - real, REAL: real - self.last}
        for name, gap in gaps.items():
            self.values["lag", name].append((scores.coarse(gap) ** 2).mean((1, 2, 3)) * (self.earlier < self.origin))

    def _score_by_user(self, imagined: Array, real: Array) -> None:
        for name, metric in self.metrics.items():
            for method, frames in ((MODEL, imagined), (REPEATED, self.last_frame), (REAL, real)):
                pair = self.studio.runtime.put((frames.astype(np.float32), real.astype(np.float32)))
                with user_code(f"Your metric {name!r}"):
                    found = np.asarray(arrays.to_host(metric(*pair)), np.float64)
                if found.size != len(real):
                    raise InputError(
                        f"The metric {name!r} returned shape {list(found.shape)} for {len(real)} pairs of frames. "
                        "Return one number for each pair."
                    )
                self.values[f"metric {name}", method].append(found.reshape(-1))


def _halves(draws: Array) -> Array:
    """`[1 or 2, starts, ...]`: the means of two halves of the draws, or the only one."""
    return np.asarray(draws.reshape(min(len(draws), 2), -1, *draws.shape[1:]).mean(1))


def _coarse_halves(draws: Array) -> Array:
    """With the starts first, so that batches can be joined."""
    return _halves(scores.coarse(draws)).swapaxes(0, 1)
