"""Do changes to the picture that leave the task as it is move the latent, the action or the return?"""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from worldprobe.core import arrays, nests, stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.errors import InputError, require_count, user_code
from worldprobe.core.nests import Nest
from worldprobe.core.pictures import Camera, axes_of, cameras_of
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.engine.behaviours import Agent
from worldprobe.engine.deciding import PlanScorer, decide
from worldprobe.engine.imagination import encode
from worldprobe.engine.runs import run_episodes
from worldprobe.engine.runtime import running
from worldprobe.evidence.experience import Units, action_space, experience, sample_rows
from worldprobe.evidence.outcomes import pilot_margin
from worldprobe.repairs.observations import converting
from worldprobe.results.base import Result
from worldprobe.results.pictures import filmstrip
from worldprobe.results.sections import Chart, Claim, Filmstrip, Section, Series, Table, judged, untested

Change = Callable[[Nest], Nest]
_BRIGHTER, _TINT, _GRAIN, _SHIFT = 0.05, 0.1, 0.02, 0.03
"""Shares of the range of pixel values, of a colour, of the range again, and of the picture's side."""
_FEWEST_FRAMES, _MOST_FRAMES, _MOST_STEPS, _MOST_NUMBERS = 64, 256, 4000, 2**21
_DRAWS = 4


def _brighter(frames: Array, camera: Camera, size: float) -> Array:
    return frames + size * _BRIGHTER * (camera.white - camera.black)


def _warmer(frames: Array, camera: Camera, size: float) -> Array:
    if (axis := axes_of(camera.shape)[2]) is None or frames.shape[axis] % 3:
        return frames
    gains = np.resize([1 + size * _TINT, 1, 1 - size * _TINT], frames.shape[axis])
    return np.asarray(camera.black + (frames - camera.black) * gains.reshape(-1, *[1] * (-axis - 1)))


def _grainy(frames: Array, camera: Camera, size: float) -> Array:
    """Each frame seeds its own noise, so that a run repeats whatever the batches and the workers."""
    noise = [
        np.random.default_rng(zlib.crc32(frame.tobytes())).standard_normal(frame.shape, np.float32) for frame in frames
    ]
    return np.asarray(frames + size * _GRAIN * (camera.white - camera.black) * np.stack(noise))


def _shifted(frames: Array, camera: Camera, size: float) -> Array:
    for axis in axes_of(camera.shape)[:2]:
        side = frames.shape[axis]
        frames = frames.take(np.maximum(np.arange(side) - max(1, round(size * _SHIFT * side)), 0), axis)
    return frames


_USUAL = {"brightness": _brighter, "colour": _warmer, "noise": _grainy, "camera shift": _shifted}


def _on_pictures(
    alter: Callable[[Array, Camera, float], Array], cameras: Sequence[Camera], size: float, seen: Nest
) -> Nest:
    leaves = nests.named_leaves(seen)
    for camera in cameras:
        frames = leaves[camera.path]
        low, high = min(camera.black, frames.min()), max(camera.white, frames.max())
        leaves[camera.path] = np.clip(alter(frames.astype(np.float32), camera, size), low, high)
    return nests.with_leaves(seen, list(leaves.values()))


def _applied(name: str, change: Change, seen: Nest) -> Nest:
    """On the host, and then back in the observation's own library and number type."""
    with user_code(f"Your change {name!r}"):
        new = change(nests.copy(nests.to_host(seen)))
    if not nests.leaves(new) or nests.layout(new) != nests.layout(seen) or nests.rows(new) != nests.rows(seen):
        raise InputError(f"The change {name!r} must return a batch of observations of the shape that it was given.")
    return nests.apply(
        lambda old, values: arrays.like(values if arrays.is_float(old) else np.rint(values), old), seen, new
    )


@dataclass(frozen=True)
class Effect:
    """Attributes:
    latent, action: The squared shift, where that between two unrelated moments is 1.
    outcome: The change in return, or in success rate.
    """

    latent: Estimate
    action: Estimate | None
    outcome: Estimate | None


@dataclass(frozen=True, eq=False, repr=False)
class Sensitivity(Result):
    effects: Mapping[str, Effect]
    unit: str
    margin: float
    noun: str
    filmstrips: Sequence[Filmstrip]

    def section(self) -> Section:
        text = (
            "Each change is made to every frame before the encoder reads it. Shifts are squared, leave out the model's "
            "own randomness, and are 1 where they are as large as that between two unrelated moments."
        )
        rows = [(name, found.latent, found.action, found.outcome) for name, found in self.effects.items()]
        table = Table(
            "Effects", ("change", "shift of the latent", "shift of the action", f"change in {self.unit}"), rows
        )
        shifts = [self._series("latent"), self._series("action")]
        charts = [
            Chart("What moves", "forest", "", "shift, where an unrelated moment has 1", list(filter(None, shifts)))
        ]
        if outcomes := self._series("outcome"):
            label = f"change in {self.unit}"
            charts.append(Chart("What it costs", "forest", "", label, [outcomes], margin=self.margin))
        return Section("Sensitivity to harmless changes", text, [table], charts, list(self._claims()), self.filmstrips)

    def _series(self, what: str) -> Series | None:
        found = {name: getattr(effect, what) for name, effect in self.effects.items() if getattr(effect, what)}
        return Series.of(what, list(found), found.values()) if found else None

    def _claims(self) -> Iterator[Claim]:
        for name, effect in self.effects.items():
            for what, shift in (("latent", effect.latent), ("action", effect.action)):
                if shift and np.isnan(shift.value):
                    needs = f"The {what} does not vary in these episodes, so there is no scale for a shift."
                    yield untested(f"{what}-shift", None, f"the change of {name} moves the {what}", needs)
                elif shift:
                    yield judged(
                        f"{what}-shift", None, shift, thresholds.HARMLESS_SHIFT, "of the shift to an unrelated moment",
                        yes=f"The change of {name} moves the {what}.",
                        no=f"The change of {name} hardly moves the {what}.",
                        question=f"the change of {name} moves the {what}", units=self.noun,
                    )  # fmt: skip
            if effect.outcome:
                yield judged(
                    "outcome-shift", None, effect.outcome.mapped(-1), self.margin, f"{self.unit} lost",
                    yes=f"The change of {name} costs {self.unit}.",
                    no=f"The change of {name} costs less than {self.margin:.2g} {self.unit}.",
                    question=f"the change of {name} costs {self.unit}",
                )  # fmt: skip
        if not any(effect.outcome for effect in self.effects.values()):
            needs = "It needs an environment, a planner or policy, and runs above 0."
            yield untested("outcome-shift", None, "these changes cost return", needs)


def _responses(subject: Subject, data: Episodes, moves: Array, streams: Streams) -> dict[str, Array]:
    """The latent and the action at some transitions, `[draws, moves, width]`."""
    space, latents, actions = action_space(subject, data), list[Array](), list[Array]()
    with running(subject.model, subject.policy) as runtime:
        for draw in range(_DRAWS):
            if draw < 2 or not np.array_equal(latents[0], latents[1]):
                latent = nests.take(encode(runtime, data, streams.fresh(f"draw {draw}")), data.origin[moves])
            latents.append(nests.flatten(latent, np.float32))
            if subject.planner is not None or subject.policy is not None:
                runtime.seed(streams, "decide", draw)
                score = PlanScorer.of(runtime, latent, space, subject.gamma)
                plans, _ = decide(subject, score, None, streams.noise("planner", np.arange(len(moves)), draw))
                actions.append(space.features(space.clip(np.nan_to_num(plans[:, 0]))))
    return {name: np.stack(values) for name, values in (("latent", latents), ("action", actions)) if values}


def _shift(usual: Array, changed: Array, units: Units, moves: Array, alpha: float) -> Estimate:
    """Only what the draws agree on counts, since any change reshuffles a sampler's luck."""
    gaps = np.clip(np.nan_to_num(changed - usual, nan=1e6), -1e6, 1e6)
    squared = (gaps.mean(0) ** 2 - gaps.var(0, ddof=1) / len(gaps)).sum(1, np.float64)
    unrelated = 2 * (usual.mean(0).var(0) - usual.var(0, ddof=1).mean(0) / len(usual)).sum()
    return units.ratio(squared, np.full(len(moves), unrelated), moves, alpha)


def _usual_changes(data: Episodes, size: float) -> dict[str, Change]:
    if not (cameras := list(cameras_of(data))):
        raise InputError(
            "No observation is a picture of at least 16 by 16 pixels. "
            'Give changes of your own, as in changes={"offset": lambda observations: observations + 0.01}.'
        )
    coloured = any((axis := axes_of(camera.shape)[2]) and camera.shape[axis] % 3 == 0 for camera in cameras)
    wanted = {name: alter for name, alter in _USUAL.items() if coloured or alter is not _warmer}
    return {name: partial(_on_pictures, alter, cameras, size) for name, alter in wanted.items()}


def sensitivity(
    subject: Subject,
    episodes: Given | None = None,
    *,
    changes: Mapping[str, Change] | None = None,
    size: float = 1.0,
    runs: int = 40,
    margin: float | None = None,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Sensitivity:
    """Change the brightness, colour, noise and camera position a little, and measure what follows.

    Args:
        changes: Your own, by name, in place of those: functions from a NumPy batch of observations to another.
        size: A factor on the usual changes.
        runs: Paired closed-loop episodes for each change. 0 leaves return out.
    """
    require_count("runs", runs, least=0)
    if not 0 < size < np.inf:
        raise InputError(f"size must be a positive number, not {size!r}.")
    streams = Streams.of(seed)
    data = experience(subject, episodes, streams).sample(most_steps=_MOST_STEPS)
    converters = {
        name: partial(_applied, name, change) for name, change in (changes or _usual_changes(data, size)).items()
    }
    units, alpha = Units.of(data), alpha / 3 / len(converters)
    count = int(np.clip(_MOST_NUMBERS // nests.width(data.observations), _FEWEST_FRAMES, _MOST_FRAMES))
    moves = sample_rows(np.flatnonzero(units.labels >= 0), count, streams.generator("frames"))
    usual, effects = _responses(subject, data, moves, streams), {}
    intact = run_episodes(subject, runs, seed=streams) if runs and subject.acts else None
    for name, convert in converters.items():
        changed = subject.with_parts(**converting(subject.model, convert, None))
        found = _responses(changed, data, moves, streams)
        shifts = {what: _shift(usual[what], found[what], units, moves, alpha) for what in usual}
        outcome = None
        if intact:
            outcome = stats.paired(
                run_episodes(changed, runs, seed=streams, label=name).outcomes, intact.outcomes, alpha
            )
        effects[name] = Effect(shifts["latent"], shifts.get("action"), outcome)
    if margin is None:
        margin = pilot_margin(subject, [Agent(subject)], streams) if intact else 0.0
    strips = list(_filmstrips(data, converters))
    return Sensitivity(effects, intact.unit if intact else "return", margin, units.noun, strips)


def _filmstrips(data: Episodes, converters: Mapping[str, Change]) -> Iterator[Filmstrip]:
    steps = np.arange(min(data.lengths[0] + 1, 6))
    seen = nests.take(data.observations, steps)
    for camera in list(cameras_of(data))[:1]:
        rows = {name: camera.of(convert(seen)) for name, convert in converters.items()}
        yield filmstrip("The changes", steps, {"as it is": camera.of(seen), **rows}, camera)
