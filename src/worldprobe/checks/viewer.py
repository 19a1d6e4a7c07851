"""What a latent with no decoder imagines, in the observation's own units."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from worldprobe.checks.base import Check
from worldprobe.core import angles, nests, stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.nests import Nest
from worldprobe.core.pictures import cameras_of
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Verdict
from worldprobe.engine.imagination import encoded_once, imagine
from worldprobe.engine.runtime import running
from worldprobe.evidence.case import FITTING, Case, Need
from worldprobe.evidence.experience import MOST_CHANNELS, Units, experience, sample_rows
from worldprobe.evidence.rollout_errors import UNCHANGED
from worldprobe.evidence.viewer import Kind, Viewer
from worldprobe.results.base import Result
from worldprobe.results.pictures import filmstrip
from worldprobe.results.sections import Chart, Claim, Filmstrip, Section, Series, Table, listed

IMAGINED, OWN = "imagined, through the viewer", "the viewer's own error"
_SEEN = "real latent, through the viewer"
_MOST_TO_FIT, _MOST_STARTS, _MOST_PIXELS = 4000, 300, 2**24
_SHOWN_EPISODES, _SHOWN_CHANNELS = 4, 24


@dataclass(frozen=True, eq=False, repr=False)
class View(Result):
    """Attributes:
    viewer: A function from any batch of the model's latents to observations.
    errors: RMSE `[horizon, channels]` on held-out episodes: of imagined latents, of real ones, and of standing still.
    unfamiliar: By step ahead, the share of imagined latents that lie further from the taught ones than 95% of real do.
    """

    viewer: Viewer
    channels: Sequence[str]
    deviations: Array
    errors: dict[str, Array]
    unfamiliar: Array
    examples: Sequence[Series]
    filmstrips: Sequence[Filmstrip]

    def table(self) -> Table:
        rows = [
            (step + 1, self.channels[channel], *(float(values[step, channel]) for values in self.errors.values()))
            for step, channel in np.ndindex(self.errors[OWN].shape)
        ]
        return Table("RMSE, in the observation's units", ("horizon", "channel", *self.errors), rows)

    def section(self) -> Section:
        how = {"fit": "a small network that was fitted to", "nearest": "the nearest real frame of"}[self.viewer.kind]
        text = (
            f"Each latent is shown as {how} other episodes. The viewer is no part of the model: what it gets wrong for "
            "a real latent is its own error, or something that the latent does not hold."
        )
        steps, roles = 1 + np.arange(len(self.unfamiliar)), {IMAGINED: "main", OWN: "other", UNCHANGED: "baseline"}
        curves = [
            Series(name, steps, values[:, channel], view=(self.channels[channel],), role=roles[name])
            for channel in range(min(len(self.channels), _SHOWN_CHANNELS))
            for name, values in self.errors.items()
        ]
        charts = [
            Chart("Error of what it imagines", "line", "steps ahead", "RMSE (channel's units)", curves, ("Channel",))
        ]
        if self.examples:
            views = ("Episode", "Channel")
            charts.insert(0, Chart("What it imagines", "line", "step", "channel's units", self.examples, views))
        full = self.table()
        last = [row[1:] for row in full.rows if row[0] == len(steps)]
        table = Table(f"RMSE {len(steps)} steps ahead, in the observation's units", full.columns[1:], last)
        return Section("What the latent imagines", text, [table], charts, list(self._claims()), self.filmstrips)

    def _claims(self) -> Iterator[Claim]:
        own = self.errors[OWN][0]
        of_a_guess = 2 if self.viewer.kind == "nearest" else 1  # an unrelated frame has twice the mean's error
        unread = [
            name
            for name, error, spread in zip(self.channels, own, self.deviations, strict=True)
            if spread and (error / spread) ** 2 > thresholds.VIEWER_FAILS * of_a_guess
        ]
        if unread:
            summary = (
                f"The viewer cannot read {listed(unread)} even from real latents, so its picture of that says little."
            )
            yield Claim("viewer", Verdict.ESTABLISHED, summary)
        if (strange := self.unfamiliar > thresholds.UNFAMILIAR).any():
            summary = (
                f"From step {strange.argmax() + 1} on, most imagined latents are unlike any real one, so the viewer "
                "may misread them. That is no fault if the latent was trained only through its heads."
            )
            yield Claim("viewer-range", Verdict.ESTABLISHED, summary)


@dataclass(frozen=True, eq=False)
class _Channels:
    """One for each number of a small array, and one for all of a large one."""

    data: Episodes

    @cached_property
    def groups(self) -> dict[str, slice]:
        found, first = {}, 0
        for path, leaf in nests.named_leaves(self.data.items[0].observations).items():
            width = int(np.prod(leaf.shape[1:]))
            if width > MOST_CHANNELS or nests.is_picture(leaf.shape[1:]):
                found[path or "observation"] = slice(first, first + width)
            else:
                found |= {self.data.observation_names[c]: slice(c, c + 1) for c in range(first, first + width)}
            first += width
        return found

    def rms(self, gaps: Array) -> Array:
        squared = (gaps**2).mean(0)
        return np.sqrt([squared[columns].mean() for columns in self.groups.values()])


def view(
    subject: Subject,
    episodes: Given | None = None,
    *,
    kind: Kind | None = None,
    horizon: int = 10,
    seed: int | Streams = 0,
) -> View:
    """Show imagined latents as observations, beside the error of the viewer that does so.

    Args:
        kind: "fit" is a small network, and "nearest" the real frame with the nearest latent. By default pictures get
            the nearest frame, which stays sharp, and other observations a fit.
    """
    if kind not in (None, "fit", "nearest"):
        raise InputError(f'kind must be "fit" or "nearest", not {kind!r}.')
    require_count("horizon", horizon)
    streams = Streams.of(seed)
    data, rng = experience(subject, episodes, streams), streams.generator("viewer")
    taught, held = Units.of(data).split((0.7, 0.3), rng)
    horizon = int(min(horizon, np.quantile(data.remaining[held], 0.9)))
    affordable = _MOST_PIXELS // nests.width(data.observations)
    kind = kind or ("nearest" if any(cameras_of(data)) else "fit")
    starts = sample_rows(held[data.remaining[held] >= horizon], min(_MOST_STARTS, max(affordable // 8, 16)), rng)
    most = _MOST_TO_FIT if kind == "nearest" else min(_MOST_TO_FIT, max(4 * affordable, 200))
    frames = data.origin[starts, None] + np.arange(horizon + 1)
    with running(subject.model) as runtime:
        latents = encoded_once(runtime, data, streams)
        if not nests.finite_rows(nests.to_host(latents)).all():
            raise InputError("observe returns NaN or infinity, so there is nothing to view. Mend the encoder first.")
        # With few long episodes, a rollout may run on into a taught block.
        separate = np.setdiff1d(data.origin[taught], frames)
        viewer = Viewer(
            latents, data, sample_rows(separate if len(separate) else data.origin[taught], most, rng), kind, rng
        )
        runtime.seed(streams, "view")
        plans = data.actions[starts[:, None] + np.arange(horizon)]
        encoded = [nests.to_host(nests.take(latents, column)) for column in frames.T]
        steps = imagine(runtime, nests.take(latents, frames[:, 0]), plans)
        imagined = [encoded[0], *(nests.copy(nests.to_host(following)) for _, _, following in steps)]
    return _measured(viewer, data, starts, frames, {IMAGINED: imagined, _SEEN: encoded})


def _measured(viewer: Viewer, data: Episodes, starts: Array, frames: Array, latents: dict[str, list[Nest]]) -> View:
    """`latents` holds the imagined and the real ones of each column of `frames`."""
    channels, periods = _Channels(data), angles.periods(data)
    _, firsts, counts = np.unique(data.episode[starts], return_index=True, return_counts=True)
    shown = (firsts + counts // 2)[:_SHOWN_EPISODES]  # the middle start of each episode
    errors: dict[str, list[Array]] = {IMAGINED: [], OWN: [], UNCHANGED: []}
    clips: dict[str, list[Array]] = {"real": [], IMAGINED: [], _SEEN: []}
    start, unfamiliar = nests.flatten(nests.take(data.observations, frames[:, 0])), []
    for step, column in enumerate(frames.T):
        real = nests.flatten(nests.take(data.observations, column))
        read = {name: viewer.flat(values[step]) for name, values in latents.items()}
        for name, values in (read | {"real": real}).items():
            clips[name].append(real[shown] + angles.difference(values[shown], real[shown], periods))
        if step:
            for name, values in ((IMAGINED, read[IMAGINED]), (OWN, read[_SEEN]), (UNCHANGED, start)):
                errors[name].append(channels.rms(angles.difference(values, real, periods)))
            far, usual = (viewer.nearest(latents[name][step])[1] for name in (IMAGINED, _SEEN))
            unfamiliar.append(np.mean(far > np.quantile(usual, 1 - stats.ALPHA) + 1e-6))
    stacked = {name: np.stack(steps, 1) for name, steps in clips.items()}
    return View(
        viewer,
        list(channels.groups),
        channels.rms(start - start.mean(0)),
        {name: np.array(values) for name, values in errors.items()},
        np.array(unfamiliar),
        list(_examples(data, frames[shown], stacked)),
        list(_filmstrips(data, frames[shown], stacked)),
    )


def _examples(data: Episodes, frames: Array, clips: dict[str, Array]) -> Iterator[Series]:
    single = [(name, part.start) for name, part in _Channels(data).groups.items() if part.stop - part.start == 1]
    for row, clip in enumerate(frames):
        episode = data[data.frame_episode[clip[0]]].name
        for channel, column in single[:_SHOWN_CHANNELS]:
            for name, role in (("real", "truth"), (IMAGINED, "main"), (_SEEN, "other")):
                yield Series(
                    name, data.frame_step[clip], clips[name][row, :, column], view=(episode, channel), role=role
                )


def _filmstrips(data: Episodes, frames: Array, clips: dict[str, Array]) -> Iterator[Filmstrip]:
    template = nests.apply(lambda leaf: leaf.astype(np.float32), nests.take(data.observations, np.arange(1)))
    for camera in cameras_of(data):
        for row, clip in enumerate(frames[:2]):
            rows = {name: camera.of(nests.unflatten(values[row], template)) for name, values in clips.items()}
            place = f"episode {data[data.frame_episode[clip[0]]].name}, imagined from step {data.frame_step[clip[0]]}"
            yield filmstrip(f"{camera.path or 'Frames'} in {place}", data.frame_step[clip], rows, camera)


def _measure(case: Case) -> View | Section:
    if case.subject.model.has("decode"):
        return Section("")
    return view(
        case.subject, case.data, horizon=max(case.subject.horizon, 2 * thresholds.NEAR), seed=case.seed("viewer")
    )


CHECK = Check("viewer", _measure, (Need.ENCODER, *FITTING), again=False, unweighted_claims=("viewer-range",))
