"""Does a model that draws its future get the moving things right?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from worldprobe.checks.base import Check, Topic, Weight
from worldprobe.checks.video_claims import VideoJudge
from worldprobe.core import stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.pictures import cameras_of
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component
from worldprobe.engine.runtime import running
from worldprobe.evidence.case import Case, Need
from worldprobe.evidence.experience import experience
from worldprobe.evidence.footage import BACKGROUND, DECODED, MODEL, REAL, REPEATED, Footage, Studio, usual_horizon
from worldprobe.evidence.objects import kinds_of
from worldprobe.evidence.picture_scores import IMPERCEPTIBLE, psnr
from worldprobe.results.base import Result
from worldprobe.results.pictures import filmstrip
from worldprobe.results.sections import Cell, Chart, Claim, Filmstrip, Section, Series, Table

_MEASURES = {
    "PSNR, moving pixels (dB)": "moving squared",
    "PSNR, all pixels (dB)": "squared",
    "SSIM, moving pixels": "moving ssim",
    "SSIM, all pixels": "ssim",
}
_ROLES = {MODEL: "main", DECODED: "other", REPEATED: "baseline", BACKGROUND: "baseline"}
_OBJECTS = {MODEL: "main", DECODED: "other", REAL: "truth"}
_CLAIMS = 12


def _curves(footage: Footage) -> Iterator[tuple[str, str, Array]]:
    """Each measure's name, a method, and its value by step ahead."""
    for name, measure in (_MEASURES | {name: f"metric {name}" for name in footage.metrics}).items():
        for method in _ROLES:
            if (measure, method) in footage.values:
                values = footage.mean(measure, method)
                yield name, method, psnr(values) if measure.endswith("squared") else values


@dataclass(frozen=True, eq=False, repr=False)
class Video(Result):
    """Imagined frames against real ones, for each camera."""

    footage: Sequence[Footage]
    filmstrips: Sequence[Filmstrip]
    verdicts: Sequence[Claim]

    @property
    def horizon(self) -> int:
        """Up to this many steps ahead, rollouts beat the baselines on the moving pixels of every camera."""
        return min(footage.useful_horizon for footage in self.footage)

    def psnr(self, method: str = MODEL, moving: bool = False, camera: int = 0) -> Array:
        """In decibels, by step ahead. Squared errors are averaged before the logarithm is taken."""
        return psnr(self._mean("squared", method, moving, camera))

    def ssim(self, method: str = MODEL, moving: bool = False, camera: int = 0) -> Array:
        """By step ahead."""
        return self._mean("ssim", method, moving, camera)

    def _mean(self, measure: str, method: str, moving: bool, camera: int) -> Array:
        if method not in (MODEL, REPEATED, DECODED):
            raise InputError(f"There is no method {method!r}. Choose from {[MODEL, REPEATED, DECODED]}.")
        return self.footage[camera].mean(f"moving {measure}" if moving else measure, method)

    def table(self) -> Table:
        rows = [
            (footage.camera.path or "observation", name, method, step, float(value))
            for footage in self.footage
            for name, method, values in _curves(footage)
            for step, value in enumerate(values, 1)
        ]
        return Table("Scores", ("camera", "measure", "method", "horizon", "value"), rows)

    def section(self) -> Section:
        first = self.footage[0]
        text = (
            f"Frames imagined along the real actions, from {len(first.starts):,} starts. A pixel is moving if it "
            "really changed by over 10 of 255 since the frame before. "
            "A still background flatters any score on all pixels."
        )
        if first.stochastic:
            text += " PSNR and SSIM are those of single draws, and the verdicts rest on their mean."
        tables = [table for footage in self.footage for table in (_score_table(footage), _action_table(footage))]
        charts = [chart for chart in (self._score_chart(), self._object_chart()) if chart.series]
        return Section("Imagined frames", text, tables, charts, self.verdicts, self.filmstrips)

    def _score_chart(self) -> Chart:
        series = [
            Series(method, 1 + np.arange(len(values)), values, view=(name, footage.camera.path), role=_ROLES[method])
            for footage in self.footage
            for name, method, values in _curves(footage)
        ]
        return Chart("Scores by horizon", "line", "steps ahead", "the chosen measure", series, ("Measure", "Camera"))

    def _object_chart(self) -> Chart:
        series = []
        for footage in self.footage:
            if (found := kinds_of(footage.masses)["all"]).any():
                left = {
                    name: (footage.values["presence", name][:, :, 1] * found[:, None]).sum((0, 2)) for name in _OBJECTS
                }
                steps, unit = 1 + np.arange(footage.horizon), max(left[REAL][0], 1e-9)
                series += [
                    Series(name, steps, left[name] / unit, view=(footage.camera.path,), role=role)
                    for name, role in _OBJECTS.items()
                ]
        caption = "Below the real line they fade, and above it they multiply. Blur does not move this measure."
        label = "contrast, where the real ones start at 1"
        return Chart(
            "What is left of the moving objects", "line", "steps ahead", label, series, ("Camera",), None, caption
        )


def _titled(title: str, footage: Footage) -> str:
    return f"{title}: {footage.camera.path}" if footage.camera.path else title


def _score_table(footage: Footage) -> Table:
    steps = sorted({min(step, footage.horizon) for step in (1, 3, 5, footage.horizon)})
    rows: list[Sequence[Cell]] = [
        (name, method, *(float(values[k - 1]) for k in steps)) for name, method, values in _curves(footage)
    ]
    return Table(_titled("Scores by steps ahead", footage), ("measure", "of", *map(str, steps)), rows)


def _action_table(footage: Footage) -> Table:
    rows: list[Sequence[Cell]] = [
        (
            steps,
            footage.ratio(one.error(True) + IMPERCEPTIBLE, one.error() + IMPERCEPTIBLE),
            footage.ratio(one.response, one.real),
        )
        for steps, one in footage.motions.items()
        if one.shuffled is not None
    ]
    header = ("steps ahead", "error with shuffled actions, over that with real ones", "response, over real motion")
    return Table(_titled("Following actions, on a coarse grid", footage), header, rows)


def _filmstrips(studio: Studio, footage: Footage) -> Iterator[Filmstrip]:
    """A typical rollout among those in which much moves, and the worst of all."""
    errors, moving = (footage.values[key].sum(1) for key in (("moving squared", MODEL), ("moving", REAL)))
    lively = np.flatnonzero(moving >= np.median(moving))
    chosen = {"A typical rollout": lively[np.argsort(errors[lively])[len(lively) // 2]], "The worst": errors.argmax()}
    data = studio.data
    for title, row in chosen.items():
        start = footage.starts[row : row + 1]
        frames = data.origin[start] + np.arange(studio.horizon + 1)
        decoded = studio.decoded(frames)
        rows = {REAL: studio.real(frames), "imagined": np.concatenate([decoded[:1], *studio.imagined(start, start)])}
        if studio.runtime.model.decode is not None:
            rows[DECODED] = decoded
        place = f"episode {data[data.episode[start[0]]].name}, imagined from step {data.step[start[0]]}"
        yield filmstrip(_titled(f"{title}: {place}", footage), data.frame_step[frames], rows, footage.camera)


def _filmed(subject: Subject, data: Episodes, horizon: int, streams: Streams, alpha: float) -> Video:
    cameras, measured, strips = list(cameras_of(data)), [], list[Filmstrip]()
    with running(subject.model) as runtime:
        for camera in cameras:
            studio = Studio(runtime, data, camera, horizon, streams)
            measured.append(studio.measure(subject.metrics))
            strips += _filmstrips(studio, measured[-1])
    claims = [claim for one in measured for claim in VideoJudge(one, alpha / _CLAIMS / len(cameras)).claims()]
    return Video(measured, strips, claims)


def video(
    subject: Subject,
    episodes: Given | None = None,
    *,
    horizon: int | None = None,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Video:
    """Score imagined frames where things move, and look for objects that fade, freeze or multiply.

    Args:
        horizon: By default the planner's or 10 steps, and at most half of a usual episode.
    """
    if not subject.model.has("decode"):
        raise InputError("This model draws no frames. Give WorldModel decode=, or see what it imagines with wp.view.")
    streams = Streams.of(seed)
    data = experience(subject, episodes, streams)
    if not any(cameras_of(data)):
        raise InputError("No observation is a picture of at least 16 by 16 pixels. Use wp.rollouts for other data.")
    require_count("horizon", horizon := usual_horizon(subject.horizon, data) if horizon is None else horizon)
    return _filmed(subject, data, horizon, streams, alpha)


def _measure(case: Case) -> Video | Section:
    if not (case.subject.model.has("decode") and any(cameras_of(case.data))):
        return Section("")
    horizon = case.subject.horizon if case.thorough else min(case.subject.horizon, 2 * thresholds.NEAR)
    return _filmed(case.subject, case.data, usual_horizon(horizon, case.data), case.seed("video"), case.alpha)


CHECK = Check(
    "video",
    _measure,
    (Need.PICTURES,),
    component=Component.DYNAMICS,
    weights={
        "objects-fade": Weight(Topic.IMAGINATION, decisive_from=thresholds.FADED_DECISIVE, vouches=False, leads=True),
        "objects-multiply": Weight(Topic.IMAGINATION, vouches=False, leads=True),
        "picture-noise": Weight(Topic.IMAGINATION, vouches=False),
        "scene-decays": Weight(Topic.IMAGINATION, decisive_from=thresholds.PREDICTION_DECISIVE, vouches=False),
        "action-sensitivity": Weight(Topic.IMAGINATION, vouches=False),
        "motion": Weight(Topic.IMAGINATION),
        "object-motion": Weight(Topic.IMAGINATION, vouches=False),
        "encoder-lags": Weight(Topic.LATENT, vouches=False),
        "objects-undecoded": Weight(Topic.DECODER, vouches=False),
        "reconstruction": Weight(Topic.DECODER),
    },
    unweighted_claims=("divergence", "single-frame", "useful-horizon"),
)
