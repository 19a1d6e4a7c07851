"""Teacher-forced and recursive prediction error, by horizon, channel and episode."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from worldprobe.checks.rollout_claims import Judge
from worldprobe.checks.video import video
from worldprobe.core import nests, stats
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.pictures import cameras_of
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Verdict
from worldprobe.engine.runtime import running
from worldprobe.evidence import rollout_errors as measured
from worldprobe.evidence.experience import Units, experience, sample_rows
from worldprobe.evidence.rollout_errors import FORCED, LINEAR, RECURSIVE, SHUFFLED, UNCHANGED, Errors, Meter, Targets
from worldprobe.evidence.rollout_ranking import ErrorRanking
from worldprobe.results.base import Result
from worldprobe.results.chart_views import find_first_named
from worldprobe.results.pictures import filmstrip
from worldprobe.results.sections import Chart, Claim, Filmstrip, Section, Series, Table

_SHOWN_CHANNELS = 12
_SHOWN_EPISODES = 12
_FILMED_EPISODES = 2
_RELATIVE = "error, in usual steps"


@dataclass(frozen=True, eq=False, repr=False)
class Rollouts(Result):
    """Prediction errors beside their baselines.

    Attributes:
        space: "observation", or "latent" for a model without a decoder.
        deviations: Each channel's standard deviation in the data.
        places: The episode and step of each start.
    """

    space: str
    channels: Sequence[str]
    deviations: Array
    episode_names: Sequence[str]
    noun: str
    errors: Errors
    places: Array
    examples: Sequence[Series]
    filmstrips: Sequence[Filmstrip]
    verdicts: Sequence[Claim]

    @property
    def methods(self) -> list[str]:
        order = (RECURSIVE, FORCED, UNCHANGED, SHUFFLED, LINEAR, measured.RECONSTRUCTED)
        return [method for method in order if method in self.errors.squared]

    def error(
        self, method: str = RECURSIVE, metric: Literal["rmse", "mae"] = "rmse", episode: int | None = None
    ) -> Array:
        """`[horizon, channels]`, overall or in one episode. For a stochastic model "mae" is the CRPS."""
        if method not in self.methods or metric not in ("rmse", "mae"):
            raise InputError(f'Choose a method from {self.methods}, and "rmse" or "mae" as the metric.')
        cells = np.s_[:] if episode is None else self.errors.episode == episode
        totals = (self.errors.squared if metric == "rmse" else self.errors.absolute)[method][cells].sum(0)
        counts = self.errors.counts[cells].sum(0)[:, None]
        mean = totals / np.where(counts > 0, counts, np.nan)
        return np.asarray(np.sqrt(mean) if metric == "rmse" else mean)

    def table(self) -> Table:
        errors, rows = self.errors, []
        for method in self.methods:
            rmse, mae = self.error(method), self.error(method, "mae")
            for (depth, channel), value in np.ndenumerate(rmse):
                remaining = len(np.unique(errors.episode[errors.counts[:, depth] > 0]))
                rows.append((method, depth + 1, self.channels[channel], value, float(mae[depth, channel]), remaining))
        return Table("Errors", ("method", "horizon", "channel", "rmse", self._absolute.lower(), "episodes"), rows)

    def section(self) -> Section:
        text = (
            f"Errors in the {self.space}, from {len(self.errors.starts):,} starts in {len(self.episode_names)} "
            f"episodes; intervals treat {self.noun} as independent. "
            "Recursive error above teacher-forced error is normal."
        )
        if self.errors.diverged.any():
            text += f" A diverged prediction counts as wrong by {measured.DIVERGED_ERROR:g} standard deviations."
        charts = [self._horizon_chart(), *([self._run_chart()] if self.noun != "episodes" else [])]
        if self.examples:
            caption = (
                "Episodes are ranked by one-step RMSE in the chosen channel, largest first. Each rollout starts at the "
                "largest one-step error that leaves room for the horizon."
            )
            title, choosers = "Imagined against real trajectories", ("Episode", "Channel")
            charts.append(Chart(title, "line", "step", "channel's units", self.examples, choosers, caption=caption))
        tables = [self._channel_table(), self._horizon_table(), self._episode_table(), self._step_table()]
        return Section("Prediction", text, tables, charts, self.verdicts, self.filmstrips)

    @property
    def _absolute(self) -> str:
        return "CRPS" if self.errors.stochastic else "MAE"

    @cached_property
    def _ranking(self) -> ErrorRanking:
        return ErrorRanking(self.errors, self.deviations)

    @cached_property
    def _shown(self) -> list[int]:
        return _select_channels(self._ranking, self.channels, self.verdicts)

    def _channel_table(self) -> Table:
        methods = [method for method in self.methods if method != FORCED]
        columns = {"model" if m == RECURSIVE else m: self.error(m)[0] for m in methods}
        if self.errors.stochastic:
            columns |= {
                "model CRPS": self.error(RECURSIVE, "mae")[0],
                "nothing changes CRPS": self.error(UNCHANGED, "mae")[0],
            }
        relative = self.error()[0] / self._ranking.scale
        ranked = [channel for channel in self._ranking.rank_channels() if channel in self._shown]
        rows = [(self.channels[c], relative[c], *(column[c] for column in columns.values())) for c in ranked]
        return Table("One-step RMSE by channel, worst first", ("channel", _RELATIVE, *columns), rows)

    def _horizon_table(self) -> Table:
        errors, channel = self.errors, self._shown[0]
        columns = [self.error(method)[:, channel] for method in self.methods]
        horizon = errors.counts.shape[1]
        rows = [
            (
                step,
                *(column[step - 1] for column in columns),
                len(np.unique(errors.episode[errors.counts[:, step - 1] > 0])),
                int(errors.diverged[:, step - 1].sum()),
            )
            for step in sorted({min(step, horizon) for step in (1, 2, 5, 10, 20, horizon)})
        ]
        header = ("steps ahead", *self.methods, "episodes left", "diverged")
        return Table(f"RMSE of {self.channels[channel]} by horizon", header, rows)

    def _episode_table(self) -> Table:
        shown, rows, channel = self._shown[:2], [], self._shown[0]
        for episode in self._ranking.rank_episodes(channel)[:_SHOWN_EPISODES]:
            model, still = (self.error(method, episode=episode)[0] for method in (RECURSIVE, UNCHANGED))
            loses = ", ".join(self.channels[c] for c in shown if model[c] > still[c] > 0)
            errors = (x for c in shown for x in (model[c], still[c]))
            rows.append((self.episode_names[episode], model[channel] / self._ranking.scale[channel], *errors, loses))
        header = [f"{self.channels[c]}: {method}" for c in shown for method in ("model", UNCHANGED)]
        title = f"One-step RMSE by episode, worst in {self.channels[channel]} first"
        return Table(title, ("episode", _RELATIVE, *header, "model loses on"), rows)

    def _step_table(self) -> Table:
        scaled = self.errors.first_step / self._ranking.scale
        rows = []
        for row in np.argsort(-scaled.max(1), kind="stable")[:5]:
            (episode, step), channel = self.places[row], scaled[row].argmax()
            errors = scaled[row, channel], self.errors.first_step[row, channel]
            rows.append((self.episode_names[episode], int(step), self.channels[channel], *errors))
        return Table("Worst steps", ("episode", "step", "channel", _RELATIVE, "one-step error"), rows)

    def _run_chart(self) -> Chart:
        series, every = [], np.unique(self.errors.episode)
        by_run = {m: {run: self.error(m, episode=run)[0] for run in every} for m in (RECURSIVE, UNCHANGED)}
        for channel in self._shown:
            # A run on which the model loses to the baseline may be named in a claim, however small its error.
            runs = [
                run
                for rank, run in enumerate(self._ranking.rank_episodes(channel))
                if rank < _SHOWN_EPISODES or by_run[RECURSIVE][run][channel] > by_run[UNCHANGED][run][channel]
            ]
            for name, method, role in (("model", RECURSIVE, "main"), (UNCHANGED, UNCHANGED, "baseline")):
                errors = [by_run[method][run][channel] for run in runs]
                series.append(
                    Series(
                        name,
                        [self.episode_names[run] for run in runs],
                        errors,
                        view=(self.channels[channel],),
                        role=role,
                    )
                )
        return Chart(
            "One-step error by run, the model's largest first",
            "bar",
            "",
            "RMSE (channel's units)",
            series,
            ("Channel",),
        )

    def _horizon_chart(self) -> Chart:
        errors, series = self.errors, []
        steps, kept = np.arange(1, errors.counts.shape[1] + 1), errors.unit >= 0
        for channel in self._shown:
            for method in self.methods:
                band: dict[str, Any] = {}
                if method == RECURSIVE:
                    squared = errors.squared[method][kept, :, channel]
                    found = [stats.ratio(*pair) for pair in zip(squared.T, errors.counts[kept].T, strict=True)]
                    band = {end: np.sqrt(np.maximum([getattr(e, end) for e in found], 0)) for end in ("low", "high")}
                role = {RECURSIVE: "main", FORCED: "other"}.get(method, "baseline")
                view = (self.channels[channel],)
                series.append(Series(method, steps, self.error(method)[:, channel], view=view, role=role, **band))
        caption = "The band is a 95% interval."
        return Chart(
            "Error by horizon", "line", "steps ahead", "RMSE (channel's units)", series, ("Channel",), caption=caption
        )


def _select_channels(ranking: ErrorRanking, names: Sequence[str], claims: Sequence[Claim]) -> list[int]:
    """Return the channels to show: those that established claims name, and then those with the largest error."""
    named = (find_first_named(names, claim.summary) for claim in claims if claim.verdict is Verdict.ESTABLISHED)
    indices = [names.index(name) for name in named if name is not None]
    return list(dict.fromkeys([*indices, *ranking.rank_channels()]))[:_SHOWN_CHANNELS]


def _find_worst_starts(meter: Meter, ranking: ErrorRanking, channel: int, count: int) -> Array:
    """Return one transition from each of the `count` episodes with the largest error in `channel`."""
    episodes = ranking.rank_episodes(channel)[:count]
    return np.array([ranking.find_worst_start(meter.episodes, index, channel, meter.horizon) for index in episodes])


def _filmstrips(meter: Meter, starts: Array) -> Iterator[Filmstrip]:
    targets, episodes = meter.targets, meter.episodes
    if not (cameras := list(cameras_of(episodes, smallest=8))[:2] if targets.decodes else []):
        return
    template = nests.apply(lambda leaf: leaf.astype(np.float64), nests.take(targets.nest, np.arange(1)))
    for start, imagined, real in zip(starts, *meter.trajectories(starts), strict=True):
        steps = np.unique(np.linspace(0, min(meter.horizon, episodes.remaining[start]), 8).astype(int))
        place = f"episode {episodes[episodes.episode[start]].name}, imagined from step {episodes.step[start]}"
        for camera in cameras:
            clips = {"real": real, "decoded": imagined}
            rows = {name: camera.of(nests.unflatten(frames[steps], template)) for name, frames in clips.items()}
            yield filmstrip(f"{camera.path or 'Frames'} in {place}", episodes.step[start] + steps, rows, camera)


def _build_examples(meter: Meter, ranking: ErrorRanking, channels: Sequence[int]) -> Iterator[Series]:
    targets, episodes = meter.targets, meter.episodes
    if targets.pooled:
        return
    cases = [(c, start) for c in channels for start in _find_worst_starts(meter, ranking, c, _SHOWN_EPISODES)]
    trajectories = meter.trajectories(np.array([start for _, start in cases]))
    for (channel, start), imagined, real in zip(cases, *trajectories, strict=True):
        count = min(meter.horizon, episodes.remaining[start], 100) + 1
        steps = episodes.step[start] + np.arange(count)
        view = (episodes[episodes.episode[start]].name, targets.names[channel])
        yield Series("real", steps, real[:count, channel], view=view, role="truth")
        yield Series("imagined", steps, imagined[:count, channel], view=view)


def rollouts(
    subject: Subject,
    episodes: Given | None = None,
    *,
    horizon: int | None = None,
    start: int | None = None,
    most_starts: int = 10_000,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Rollouts:
    """Roll the model along real action sequences, and compare it with what happened and with baselines.

    Args:
        episodes: By default the subject's logs, or else newly collected ones.
        horizon: By default the planner's.
        start: Start at this step of each episode. By default rollouts start at every step, or at a
            sample of `most_starts` of them.
    """
    streams = Streams.of(seed)
    data = experience(subject, episodes, streams)
    require_count("horizon", horizon := subject.horizon if horizon is None else horizon)
    found = measure_rollouts(subject, data, horizon, start, most_starts, streams, alpha)
    if not (subject.model.has("decode") and any(cameras_of(data))):
        return found
    kept = [
        claim for claim in found.verdicts if claim.check != "divergence" and claim.verdict is not Verdict.NOT_TESTED
    ]
    return replace(found, verdicts=[*video(subject, data, seed=streams, alpha=alpha).claims, *kept])


def measure_rollouts(
    subject: Subject, data: Episodes, horizon: int, start: int | None, most_starts: int, streams: Streams, alpha: float
) -> Rollouts:
    """`rollouts`, with no verdict on pictures."""
    starts = np.arange(len(data.step)) if start is None else np.flatnonzero(data.step == start)
    if not len(starts):
        raise InputError(f"No episode has a step {start}. The longest has {data.lengths.max()} steps.")
    units = Units.of(data) if start is None else Units(data.episode, "episodes")
    with running(subject.model) as runtime:
        targets = Targets(runtime, data, streams)
        meter = Meter(targets, units, int(min(horizon, data.remaining[starts].max())), streams)
        most = min(most_starts // meter.draws * 2, most_starts, max(256, 2**21 // targets.width))
        errors = meter.measure(sample_rows(starts, most, streams.generator("starts")))
        names = tuple(item.name for item in data)
        # The mean over a picture's pixels says more about blur than about what moves.
        pictures = [camera.path or "observation" for camera in cameras_of(data)] if targets.decodes else []
        judged = np.where(np.isin(targets.names, pictures), 0.0, targets.deviations) if pictures else targets.deviations
        claims = tuple(Judge(errors, targets.names, judged, names, units.noun, alpha / 6).claims())
        ranking = ErrorRanking(errors, targets.deviations)
        channels = _select_channels(ranking, targets.names, claims)
        examples = tuple(_build_examples(meter, ranking, channels))
        filmstrips = tuple(_filmstrips(meter, _find_worst_starts(meter, ranking, channels[0], _FILMED_EPISODES)))
    places = np.stack([data.episode[errors.starts], data.step[errors.starts]], 1)
    space = "observation" if targets.decodes else "latent"
    return Rollouts(
        space, targets.names, targets.deviations, names, units.noun, errors, places, examples, filmstrips, claims
    )
