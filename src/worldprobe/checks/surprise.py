"""How surprised a model is by each real step, and whether impossible clips surprise it more."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from worldprobe.core import angles, nests, stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.nests import Nest
from worldprobe.core.pictures import cameras_of
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.engine.imagination import encode
from worldprobe.engine.runtime import Runtime, in_chunks, running
from worldprobe.evidence.experience import Units, experience
from worldprobe.evidence.impossible import KINDS, VANISHING, Pair, Splicer
from worldprobe.evidence.rollout_errors import predicts_at_random
from worldprobe.results.base import Result
from worldprobe.results.pictures import filmstrip
from worldprobe.results.sections import Chart, Claim, Filmstrip, Section, Series, Table, judged, untested

OBSERVATION = "observation"
_DRAWS = 8
_MOMENTS, _SHOWN_EPISODES, _MOST_POINTS = 10, 12, 1000
_AROUND = 3
_CHANCE = 0.5
_MOST_PIXELS = 2**26
_WORDS = dict(zip(KINDS, ("a teleport", "a vanishing", "time running backwards"), strict=True))


@dataclass(frozen=True, eq=False)
class Violation:
    """One kind of impossible clip.

    Attributes:
        noticed: The share of pairs in which the impossible clip is the more surprising. A tie counts as half.
        by_change: The same, were surprise only the change from one observation to the next.
        possible, impossible: Surprise, `[pairs, steps]`.
    """

    noticed: Estimate
    by_change: float
    possible: Array
    impossible: Array


@dataclass(frozen=True, eq=False, repr=False)
class Surprise(Result):
    """Attributes:
    steps: For each episode, the surprise of each transition.
    violations: By kind. One that could not be made from these episodes is None.
    """

    names: Sequence[str]
    steps: Sequence[Array]
    violations: dict[str, Violation | None]
    event: int
    space: str
    noun: str
    filmstrips: Sequence[Filmstrip] = ()

    def moments(self, count: int = _MOMENTS) -> list[tuple[str, int, float]]:
        """The episode, step and surprise of the most surprising transitions. Of neighbours, only the larger."""
        return [(self.names[episode], step, value) for episode, step, value in _peaks(self.steps, count)]

    def table(self) -> Table:
        rows = [
            (n, i, float(v)) for n, values in zip(self.names, self.steps, strict=True) for i, v in enumerate(values)
        ]
        return Table("Surprise", ("episode", "step", "surprise"), rows)

    def section(self) -> Section:
        usual = float(np.median(np.concatenate(self.steps)))
        text = (
            f"Surprise is the mean absolute gap between the predicted and the real {self.space}, one step ahead. "
            f"Its median is {usual:.3g}. A pair of clips is compared by the largest surprise after they part."
        )
        made = {kind: found for kind, found in self.violations.items() if found}
        pairs = Table(
            "Pairs in which the impossible clip is the more surprising",
            ("kind", "pairs", "share", "by the change between frames alone"),
            [(kind, len(found.possible), found.noticed, found.by_change) for kind, found in made.items()],
        )
        moments = Table("The most surprising moments", ("episode", "step", "surprise"), self.moments())
        charts = [chart for chart in (self._step_chart(), self._pair_chart(made)) if chart.series]
        return Section("Surprise", text, [moments, pairs], charts, list(self._claims()), self.filmstrips)

    def _step_chart(self) -> Chart:
        series = []
        for episode in np.argsort([-values.max() for values in self.steps], kind="stable")[:_SHOWN_EPISODES]:
            values = self.steps[episode]
            firsts = np.arange(0, len(values), 1 + len(values) // _MOST_POINTS)
            peaks = np.maximum.reduceat(values, firsts)
            series.append(Series("surprise", firsts, peaks, view=(self.names[episode],), role="main"))
        caption = "The episodes with the highest peaks come first."
        return Chart("Surprise, step by step", "line", "step", "surprise", series, ("Episode",), caption=caption)

    def _pair_chart(self, made: dict[str, Violation]) -> Chart:
        series = [
            Series(name, np.arange(values.shape[1]) - self.event + 1, values.mean(0), view=(kind,), role=role)
            for kind, found in made.items()
            for name, values, role in (("impossible", found.impossible, "main"), ("possible", found.possible, "truth"))
        ]
        return Chart(
            "Possible against impossible", "line", "steps since the clips parted", "mean surprise", series, ("Kind",)
        )

    def _claims(self) -> Iterator[Claim]:
        for kind, found in self.violations.items():
            question = f"the model is surprised by {_WORDS[kind]}"
            if found is None:
                needs = "pictures" if kind == VANISHING else "episodes of a few steps"
                yield untested("surprise", None, question, f"It needs {needs} in which something moves.")
                continue
            is_plain = found.by_change >= found.noticed.low
            plain = ", but plain change between frames shows it as well, so that is no sign of knowing physics"
            yield judged(
                "surprise", None, found.noticed.mapped(shift=-_CHANCE), thresholds.ABOVE_CHANCE,
                "more of the pairs than by chance", units=self.noun, question=question,
                yes=f"The model is surprised by {_WORDS[kind]}{plain if is_plain else ''}.",
                no=f"The model is hardly more surprised by {_WORDS[kind]} than by what really happened.",
            )  # fmt: skip


def _peaks(steps: Sequence[Array], count: int) -> list[tuple[int, int, float]]:
    found = []
    for episode, values in enumerate(steps):
        padded = np.pad(values, 1, constant_values=-np.inf)
        tops = np.flatnonzero((values > padded[:-2]) & (values >= padded[2:]) & (values > 0))
        found += [(episode, int(step), float(values[step])) for step in tops[np.argsort(-values[tops])[:count]]]
    return sorted(found, key=lambda peak: -peak[2])[:count]


@dataclass(frozen=True, eq=False)
class _Gauge:
    runtime: Runtime
    on: str | None
    streams: Streams

    def _read(self, latent: Nest, like: Nest) -> Array:
        if self.on == OBSERVATION and self.runtime.model.has("decode"):
            return self.runtime.decode(latent, like)
        if self.on is None:
            return nests.flatten(latent)
        leaves = nests.named_leaves(latent)
        if not (chosen := [leaf for path, leaf in leaves.items() if f"{path}.".startswith(f"{self.on}.")]):
            choices = [*filter(None, leaves), *[OBSERVATION] * self.runtime.model.has("decode")]
            raise InputError(f"The latent has no {self.on!r}. Leave on= out, or choose from {choices}.")
        return nests.flatten(chosen)

    def __call__(self, data: Episodes) -> Array:
        """The surprise of each transition. A prediction that is not finite is infinitely far off."""
        runtime, latents = self.runtime, encode(self.runtime, data, self.streams)
        random = predicts_at_random(runtime, latents, data, self.streams, rows=2)
        decodes = runtime.model.has("decode") and (
            self.on == OBSERVATION or (runtime.model.observe is None and not self.on)
        )
        periods = angles.periods(data) if decodes else np.zeros(1)

        def chunk(part: Array) -> Array:
            runtime.seed(self.streams, "surprise", part[0])
            before, action = nests.take(latents, data.origin[part]), runtime.put(data.actions[part])
            seen = nests.take(data.observations, data.origin[part] + 1)
            real = nests.flatten(seen) if decodes else self._read(nests.take(latents, data.origin[part] + 1), seen)
            draws = _DRAWS if random else 1
            gap = sum(
                angles.difference(self._read(runtime.predict(before, action), seen), real, periods)
                for _ in range(draws)
            )
            return np.asarray(np.nan_to_num(np.abs(gap / draws).mean(1), nan=np.inf, posinf=np.inf))

        return np.asarray(in_chunks(chunk, len(data.step), nests.width(latents) + nests.width(data.observations)))


def _changes(clips: Episodes) -> Array:
    return np.array([np.abs(np.diff(nests.flatten(clip.observations, np.float32), axis=0)).mean(1) for clip in clips])


def _wins(possible: Array, impossible: Array, event: int) -> Array:
    usual, altered = (values[:, event - 1 :].max(1) for values in (possible, impossible))
    return np.asarray(np.where(np.isclose(altered, usual, rtol=1e-6, atol=0), 0.5, altered > usual))


def _violations(
    gauge: _Gauge, data: Episodes, pairs: Sequence[Pair], kinds: Sequence[str], event: int, alpha: float
) -> dict[str, Violation | None]:
    units, found = Units.of(data), dict[str, Violation | None].fromkeys(kinds)
    if not (pairs := [pair for pair in pairs if pair.impossible]):
        return found
    real = replace(data, items=[pair.possible for pair in pairs])
    usual, usual_changes = gauge(real).reshape(len(pairs), -1), _changes(real)
    for kind in kinds:
        if rows := [row for row, pair in enumerate(pairs) if kind in pair.impossible]:
            clips = replace(data, items=[pairs[row].impossible[kind] for row in rows])
            altered = gauge(clips).reshape(len(rows), -1)
            wins, starts = _wins(usual[rows], altered, event), np.array([pairs[row].start for row in rows])
            by_unit = stats.sums(wins, units.labels[starts]) / stats.sums(np.ones(len(wins)), units.labels[starts])
            by_change = float(_wins(usual_changes[rows], _changes(clips), event).mean())
            found[kind] = Violation(stats.share(by_unit, alpha / len(kinds)), by_change, usual[rows], altered)
    return found


def _filmstrips(data: Episodes, steps: Sequence[Array], pairs: Sequence[Pair]) -> Iterator[Filmstrip]:
    for camera in list(cameras_of(data))[:1]:
        for episode, step, _ in _peaks(steps, 1):
            shown = np.arange(max(step - _AROUND, 0), min(step + 1 + _AROUND, data.lengths[episode]) + 1)
            frames = camera.of(nests.take(data.observations, data.first_frames[episode] + shown))
            title = f"The most surprising moment: episode {data[episode].name}, from step {step} to the next"
            yield filmstrip(title, shown, {"real": frames}, camera)
        for pair in sorted(pairs, key=lambda pair: -len(pair.impossible))[:1]:
            clips = {
                name: camera.of(clip.observations)
                for name, clip in {"possible": pair.possible, **pair.impossible}.items()
            }
            yield filmstrip(
                f"Matched clips: episode {pair.possible.name}", np.arange(len(pair.possible) + 1), clips, camera
            )


def surprise(
    subject: Subject,
    episodes: Given | None = None,
    *,
    on: str | None = None,
    pairs: int = 64,
    length: int = 10,
    kinds: Sequence[str] = KINDS,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Surprise:
    """The error of each one-step prediction, and a test on matched possible and impossible clips.

    Args:
        on: What to compare: one array of the latent, by its path, or "observation" for decoded frames against real
            ones. By default, the whole latent.
        pairs: The most real clips to alter. 0 leaves the test out.
        length: The steps in a clip. It is real for the first half.
        kinds: Of "teleport", "vanishing" and "time reversed".
    """
    require_count("pairs", pairs, least=0)
    require_count("length", length, least=2)
    kinds = [kinds] if isinstance(kinds, str) else list(kinds)
    if unknown := [kind for kind in kinds if kind not in KINDS]:
        raise InputError(f"There is no kind {unknown[0]!r}. Choose from {list(KINDS)}.")
    streams = Streams.of(seed)
    data, rng = experience(subject, episodes, streams), streams.generator("clips")
    units, length = Units.of(data), int(min(length, data.lengths.max()))
    splicer = Splicer(data, length, rng)
    room = rng.permutation(np.flatnonzero((data.remaining >= length) & (units.labels >= 0) & (length > 1)))
    affordable = max(_MOST_PIXELS // (length * nests.width(data.observations)), 8)
    # One clip from each episode before a second from any.
    turns = np.zeros(len(room))
    for unit in np.unique(units.labels[room]):
        own = units.labels[room] == unit
        turns[own] = np.arange(own.sum())
    starts = room[np.argsort(turns, kind="stable")][: min(pairs, affordable)]
    made = [splicer.pair(start, kinds) for start in starts]
    with running(subject.model) as runtime:
        gauge = _Gauge(runtime, on, streams)
        steps = [part for group in _groups(data) for part in np.split(gauge(group), np.cumsum(group.lengths)[:-1])]
        violations = _violations(gauge, data, made, kinds, splicer.event, alpha) if pairs else {}
    space = "latent" if subject.model.observe else OBSERVATION
    if on:
        space = OBSERVATION if on == OBSERVATION else f"{on!r} of the latent"
    strips = list(_filmstrips(data, steps, made))
    return Surprise([item.name for item in data], steps, violations, splicer.event, space, units.noun, strips)


def _groups(data: Episodes) -> Iterator[Episodes]:
    """A few episodes at a time, so that the latents of a large data set are never all in memory."""
    group = np.cumsum([item.nbytes for item in data]) // _MOST_PIXELS
    return (data[np.flatnonzero(group == number)] for number in np.unique(group))
