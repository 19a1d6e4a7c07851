"""Where a model fails, and whether its training data went there."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import spatial

from worldprobe.checks.base import Check, Topic, Weight
from worldprobe.core import angles, nests, stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.errors import InputError
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.engine.runtime import in_chunks, running
from worldprobe.evidence.case import Case
from worldprobe.evidence.experience import MOST_CHANNELS, Projection, Units, collect, experience, sample_rows
from worldprobe.evidence.readings import read_head
from worldprobe.evidence.rollout_errors import Targets
from worldprobe.fitting.regression import Scaler
from worldprobe.results.base import Result
from worldprobe.results.sections import Claim, Section, Table, listed, untested

_MOST_NAMED = 4
_MIN_REGION_STEPS = 8
"""A region is chosen with errors capped at this many from the top, since a few outliers fit some region by chance."""
_RARE_STEPS = 0.05
"""The fraction of steps in the smallest region that is searched."""


@dataclass(frozen=True)
class Region:
    """Some of the steps, and their share of the squared error."""

    description: str
    steps: float
    error: float


@dataclass(frozen=True, eq=False, repr=False)
class Failures(Result):
    """Attributes:
    worst: The simple region in which error is most concentrated.
    uncovered: The steps that lie outside the training data, if the subject has logs.
    contrast: The error outside the training data, as a multiple of the error on it.
    channels: Each observation channel's share of the error of `predict`, largest first, if it has a decoder.
    largest: The 5% of steps with the largest error. None if there is no error.
    """

    part: str
    worst: Region | None
    uncovered: Region | None
    contrast: Estimate | None
    channels: Sequence[tuple[str, float]] = ()
    largest: Region | None = None

    @property
    def data_is_narrow(self) -> bool:
        if self.uncovered is None or self.contrast is None:
            return False
        steps, error = thresholds.NARROW_SHARES
        return bool(
            self.contrast.low > thresholds.NARROW_CONTRAST
            and self.uncovered.steps > steps
            and self.uncovered.error > error
        )

    def _main_channels(self) -> Sequence[tuple[str, float]]:
        """The few that hold much more than their share of the error, if together they hold most of it."""
        share, excess = thresholds.CONCENTRATED
        main = [pair for pair in self.channels[:_MOST_NAMED] if pair[1] > excess / len(self.channels)]
        return main if sum(part for _, part in main) > share else ()

    def section(self) -> Section:
        rows = [(region.description, region.steps, region.error) for region in (self.worst, self.uncovered) if region]
        table = Table(f"One-step error of {self.part}", ("where", "share of steps", "share of squared error"), rows)
        return Section("Where it fails", "", [table], [], list(self._claims()))

    def _claims(self) -> Iterator[Claim]:
        worst, outside = self.worst, self.uncovered
        share, excess = thresholds.CONCENTRATED
        if worst and worst.error > max(share, excess * worst.steps):
            summary = (
                f"{worst.error:.0%} of the error of {self.part} is in the {worst.steps:.0%} of steps where "
                f"{worst.description}."
            )
        elif self.largest is None:
            summary = f"No one-step error of {self.part} was measured on these steps."
        elif self.largest.error > share:
            summary = (
                f"{self.largest.error:.0%} of the error of {self.part} is in {self.largest.steps:.0%} of the steps; "
                "no single channel marks them out."
            )
        else:
            summary = f"The error of {self.part} is spread over states; no single channel marks it out."
        if main := self._main_channels():
            names, shares = zip(*main, strict=True)
            summary += f" {sum(shares):.0%} of it is in predicting {listed(names)}."
        yield Claim("where", Verdict.ESTABLISHED, summary)
        if outside is None:
            yield untested(
                "coverage", Component.DATA, "the training data covered those states", "It needs Subject(episodes=...)."
            )
        elif self.data_is_narrow:
            summary = (
                f"The training data is too narrow: {outside.steps:.0%} of the steps met lie outside it, and they hold "
                f"{outside.error:.0%} of the error of {self.part}."
            )
            yield Claim(
                "coverage",
                Verdict.ESTABLISHED,
                summary,
                Component.DATA,
                self.contrast,
                "times the error on the training data",
            )
        else:
            summary = (
                f"{outside.steps:.0%} of steps lie outside the training data, with {outside.error:.0%} of the error."
            )
            yield Claim("coverage", Verdict.ESTABLISHED, summary)


def _errors(subject: Subject, part: str, data: Episodes, rows: Array, streams: Streams) -> tuple[Array, Array]:
    """Squared one-step errors `[rows, channels]`, and each channel's usual squared change."""
    with running(subject.model) as runtime:
        targets = Targets(runtime, data, streams)
        if part != "predict":
            real = np.asarray(data.rewards if part == "reward" else data.terminals)[rows]
            return np.nan_to_num(read_head(runtime, part, targets.latents, data, rows) - real, nan=1e6)[
                :, None
            ] ** 2, np.ones(1)

        def chunk(some: Array) -> Array:
            latent = runtime.predict(
                nests.take(targets.latents, data.origin[rows[some]]), runtime.put(data.actions[rows[some]])
            )
            return targets.by_channel(
                targets.gaps(targets.read(latent), targets.actual(data.origin[rows[some]] + 1))[0][0] ** 2
            )

        before, after = (targets.actual(data.origin[rows[:500]] + step) for step in (0, 1))
        usual = targets.by_channel(targets.gaps(before, after)[0][0] ** 2).mean(0) + 0.002 * targets.deviations**2
        return in_chunks(chunk, len(rows), targets.width), np.where(usual > 0, usual, np.inf)


def _worst_region(data: Episodes, rows: Array, errors: Array) -> Region | None:
    columns = dict(zip(data.action_names, nests.flatten(data.actions[rows]).T, strict=True))
    if len(data.observation_names) <= MOST_CHANNELS:
        columns |= zip(
            data.observation_names, nests.flatten(nests.take(data.observations, data.origin[rows])).T, strict=True
        )
    columns["the step of the episode"] = data.step[rows]
    capped = np.minimum(errors, np.sort(errors)[-min(_MIN_REGION_STEPS, len(errors))])
    if not capped.any():
        return None
    masks: dict[tuple[str, str, float], Array] = {}
    for name, column in columns.items():
        for label, values in ((name, column), (f"|{name}|", np.abs(column))):
            for edge in np.quantile(values, np.linspace(_RARE_STEPS, 1 - _RARE_STEPS, 19)):
                masks |= {(label, ">", edge): values > edge, (label, "<", edge): values < edge}
    label, sign, edge = max(masks, key=lambda key: capped[masks[key]].sum() / capped.sum() - masks[key].mean())
    inside = masks[label, sign, edge]
    return Region(f"{label} {sign} {edge:.3g}", inside.mean(), errors[inside].sum() / errors.sum())


def _find_largest_errors(errors: Array) -> Region | None:
    if not errors.any():
        return None
    largest = np.sort(errors)[-math.ceil(_RARE_STEPS * len(errors)) :]
    return Region("the error is largest", len(largest) / len(errors), largest.sum() / errors.sum())


def _outside(data: Episodes, rows: Array, logs: Episodes, rng: np.random.Generator) -> Array:
    """Which steps are further from the logs than 99% of held-out logged steps are."""
    project, periods, space = Projection.fit(logs.observations, 16), angles.periods(data), data.action_space

    def points(source: Episodes, moves: Array) -> Array:
        seen = project(nests.take(source.observations, source.origin[moves]))
        return np.hstack(
            [angles.embed(seen, periods) if project.axes is None else seen, space.features(source.actions[moves])]
        )

    pool, held = (points(logs, sample_rows(part, 20_000, rng)) for part in Units.of(logs).split((0.8, 0.2), rng))
    scaler = Scaler.fit(met := points(data, rows))
    tree = spatial.KDTree(scaler(pool))
    return np.asarray(tree.query(scaler(met))[0] > np.quantile(tree.query(scaler(held[:2000]))[0], 0.99))


def failures(
    subject: Subject,
    part: str = "predict",
    episodes: Given | None = None,
    *,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Failures:
    """Locate the one-step error of "predict", "reward" or "done".

    `episodes` are by default new ones from the environment. The subject's logs are then taken as its training data.
    """
    if part not in ("predict", "reward", "done") or not subject.model.has(part):
        raise InputError(f'part must be "predict", "reward" or "done", and one that the model has, not {part!r}.')
    streams, logs = Streams.of(seed), subject.logs
    if episodes is None and subject.env is not None:
        data = collect(subject, seed=streams)
    else:
        data = experience(subject, None if episodes is subject.episodes else episodes, streams)
    rng = streams.generator("failures")
    rows = sample_rows(np.arange(len(data.step)), 4000, rng)
    squared, scale = _errors(subject, part, data, rows, streams)
    errors = (squared / scale).sum(1)
    worst, largest = _worst_region(data, rows, errors), _find_largest_errors(errors)
    channels: list[tuple[str, float]] = []
    if part == "predict" and subject.model.has("decode") and squared.shape[1] == len(data.observation_names):
        shares = (squared / scale).sum(0)
        channels = sorted(zip(data.observation_names, shares / (shares.sum() or 1), strict=True), key=lambda c: -c[1])
    errors = np.minimum(errors, np.quantile(errors, 0.99))  # Outliers must not decide the coverage verdict.
    known = logs is not None and (
        part == "predict" or (logs.rewards if part == "reward" else logs.terminals) is not None
    )
    if logs is None or logs is data or not known or Units.of(logs).count < 5 or not errors.any():
        return Failures(part, worst, None, None, channels, largest)
    outside = _outside(data, rows, logs, rng)
    at_home = (
        (_errors(subject, part, logs, sample_rows(np.arange(len(logs.step)), 4000, rng), streams)[0] / scale)
        .sum(1)
        .mean()
    )
    contrast = Units.of(data).ratio(errors * outside, outside * max(at_home, 1e-12), rows, alpha)
    return Failures(
        part,
        worst,
        Region("outside the training data", outside.mean(), errors[outside].sum() / errors.sum()),
        contrast,
        channels,
        largest,
    )


def check_of(part: str, coverage: bool = True) -> Check:
    """It is run for a part that is at fault, and that no edit mends."""

    def measure(case: Case) -> Failures:
        subject = case.subject if coverage or case.subject.env is None else replace(case.subject, episodes=None)
        return failures(subject, part, case.data, seed=case.seed("failures"), alpha=case.alpha)

    return Check("where", measure, weights={"coverage": Weight(Topic.COVERAGE)})
