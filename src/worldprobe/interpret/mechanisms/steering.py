"""Steering: add a direction at several doses, and watch beliefs, actions and the outcome."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from worldprobe.core import stats, thresholds
from worldprobe.core.arrays import Array, OnDevice
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.progress import announce
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Verdict
from worldprobe.evidence.experience import Units, experience, variables
from worldprobe.interpret.editing.agent_benches import ClosedLoop, Decisions, as_bench
from worldprobe.interpret.editing.benches import Bench, Reading
from worldprobe.interpret.editing.edits import Shift, turned
from worldprobe.interpret.editing.experiments import Layout, beyond_random, random_effect, reading_claim, support_claims
from worldprobe.interpret.editing.sites import Latent, Layer, Site
from worldprobe.interpret.editing.states import States
from worldprobe.interpret.mechanisms.readout import Beliefs
from worldprobe.interpret.probing.sources import Targets, target_values
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, judged, listed, show, untested

_DOSES = (-2.0, -1.0, 0.0, 1.0, 2.0)
_STATES, _REFERENCE = 128, 2048
_MOST_DRAWN = 8
_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class Response:
    """One bench at each dose. In closed loop, only the two outermost doses have `random` readings."""

    bench: Bench
    steered: Sequence[Reading]
    random: Sequence[Sequence[Reading]]

    def change(self, reading: Reading, channel: int | None) -> Array:
        """By row, in one output or else in the metric."""
        if channel is None:
            return self.bench.change(reading)
        return np.nan_to_num(reading.outputs[:, channel] - self.bench.intact.outputs[:, channel])

    def effect(self, dose: int, channel: int | None = None, alpha: float = stats.ALPHA) -> Estimate:
        return self.bench.estimate(self.change(self.steered[dose], channel), alpha)

    def by_chance(self, dose: int, channel: int | None = None) -> float | None:
        """The typical size of the effect of random directions."""
        sizes = [abs(self.change(reading, channel).mean()) for reading in self.random[dose]]
        return float(np.mean(sizes)) if sizes else None


@dataclass(frozen=True, eq=False, repr=False)
class Steering(Result):
    """Attributes:
    doses: In rising order. One dose adds `step`, the deviation of the site along the direction.
    beliefs: How the variables move, of which `intended` is the one that the site is named for.
    responses: How the actions and the outcome do, or the metric of the bench that was given.
    """

    site: str
    doses: Array
    step: float
    beliefs: Response | None
    intended: str | None
    responses: Sequence[Response]
    off_support: Sequence[float | None]
    failed: Claim | None
    alpha: float

    @cached_property
    def _legibility(self) -> Mapping[str, float]:
        return self.beliefs.bench.legibility if self.beliefs and isinstance(self.beliefs.bench, Beliefs) else {}

    @cached_property
    def _curves(self) -> dict[str, tuple[Response, int | None]]:
        found: dict[str, tuple[Response, int | None]] = {}
        for channel, (name, score) in enumerate(self._legibility.items()):
            if self.beliefs and score > thresholds.UNREAD:
                found[name] = self.beliefs, channel
        for response in self.responses:
            found[response.bench.unit] = response, None
            if isinstance(response.bench, Decisions):
                found |= {f"action[{i}]": (response, i) for i in range(response.bench.intact.outputs.shape[1])}
        return dict(sorted(found.items(), key=lambda pair: pair[0] != self.intended))

    def effects(self, name: str) -> list[Estimate]:
        """At each dose, the change in a variable (in its deviations), in "action[0]", "action shift" or "return"."""
        if name not in self._curves:
            raise InputError(f"There is no {name!r} that could be read. Choose from {listed(list(self._curves), 30)}.")
        response, channel = self._curves[name]
        return [response.effect(dose, channel) for dose in range(len(self.doses))]

    @cached_property
    def _ends(self) -> list[int]:
        return [end for end in dict.fromkeys((0, len(self.doses) - 1)) if self.doses[end]]

    def _slope(self, name: str, alpha: float) -> Estimate:
        """Of a variable, for each dose."""
        response, channel = self._curves[name]
        changes = np.sum([self.doses[end] * response.change(response.steered[end], channel) for end in self._ends], 0)
        return response.bench.estimate(changes / sum(self.doses[end] ** 2 for end in self._ends), alpha)

    @cached_property
    def _variables(self) -> list[str]:
        """Those that can be read, the intended one first and then the most moved."""
        names = [name for name in self._legibility if name in self._curves]
        return sorted(names, key=lambda name: (name != self.intended, -abs(self._slope(name, stats.ALPHA).value)))

    def _table(self, names: Sequence[str]) -> Table:
        rows = zip(self.doses.tolist(), *map(self.effects, names), self.off_support, strict=True)
        return Table(f"Change when {self.site} is steered", ("dose", *names, "off support"), list(rows))

    def table(self) -> Table:
        return self._table(list(self._curves))

    def section(self) -> Section:
        units = [response.bench.unit for response in self.responses]
        outside, series = [share is not None and share > 0.5 for share in self.off_support], []
        actions = [name for name in self._curves if name not in (*units, *self._variables)]
        for name in [*self._variables[:_MOST_DRAWN], *units, *actions[:_MOST_DRAWN]]:
            response, channel = self._curves[name]
            series.append(
                Series.of("steered", self.doses, self.effects(name), view=(name,), role="main", flagged=outside)
            )
            for number in range(max(map(len, response.random))):
                doses = [dose for dose, others in enumerate(response.random) if others]
                means = [response.change(response.random[dose][number], channel).mean() for dose in doses]
                series.append(Series(f"random {number + 1}", self.doses[doses], means, view=(name,), role="baseline"))
        caption = "A hollow point is a dose at which most steered activations are far from real ones."
        chart = Chart("Steering", "line", "dose", "change", series, ("Change in",), caption=caption)
        text = f"A dose of 1 adds {self.step:.3g} along the direction."
        if self.beliefs:
            text += " Variables are read one imagined step later, in their own deviations."
        claims = [self.failed] if self.failed else list(self._claims())
        return Section("Steering", text, [self._table([*self._variables[:3], *units])], [chart], claims)

    def _claims(self) -> Iterator[Claim]:
        yield from self._of_beliefs()
        alpha = self.alpha / 2 / max(1, len(self._ends) * len(self.responses))
        for response in self.responses:
            for end in self._ends:
                bench, deed = response.bench, f"steering {self.site} by {self.doses[end]:+g}"
                random = random_effect(bench, response.random[end])
                claim = reading_claim("steering", bench, response.steered[end], bench.margin, deed, alpha)
                claim = beyond_random(claim, bench, random, deed)
                if claim.verdict is Verdict.ESTABLISHED and claim.estimate and random is not None:
                    alike = "do over half as much: " if random > abs(claim.estimate.value) / 2 else "move it by "
                    claim = replace(claim, summary=f"{claim.summary} Random directions {alike}{show(random, 2)}.")
                yield claim
        yield from support_claims({f"dose {d:g}": off for d, off in zip(self.doses, self.off_support, strict=True)})
        yield untested("faithful", None, "steering does what a real change of the variable would do to the site")

    def _of_beliefs(self) -> Iterator[Claim]:
        alpha, others, size = self.alpha / 2 / max(1, len(self._variables)), self._variables, 0.0
        if self.intended and self.intended not in self._curves:
            needs = "It needs a variable of that name, as in watch=, that a linear probe reads from the prediction."
            yield untested("intended", None, f"steering moves the model's {self.intended}", needs)
        elif self.intended and self.beliefs:
            slope, others = self._slope(self.intended, alpha), self._variables[1:]
            size, channel = abs(slope.value), self._curves[self.intended][1]
            chance = [self.beliefs.by_chance(end, channel) for end in self._ends]
            random = np.mean([(one or 0.0) / abs(self.doses[end]) for one, end in zip(chance, self._ends, strict=True)])
            decodes = isinstance(self.beliefs.bench, Beliefs) and self.beliefs.bench.decodes
            what = f"{self.intended} that {'the model predicts' if decodes else 'a probe reads a step later'}"
            way = "raises" if slope.value > 0 else "lowers"
            control = f" Random directions move it by {random:.2g}." * (None not in chance)
            yield judged(
                "intended", None, slope, thresholds.STEERED, "deviations a dose",
                yes=f"Steering {way} the {what}.{control}",
                no=f"Steering does not move the {what}.",
                question=f"steering moves the model's {self.intended}", units=self.beliefs.bench.noun, two_sided=True,
            )  # fmt: skip
        least, moved = max(thresholds.STEERED, thresholds.SIDE_EFFECT * size), []
        for name in others:
            slope = self._slope(name, alpha)
            if slope.mapped(np.sign(slope.value)).exceeds(least) is Verdict.ESTABLISHED:
                moved.append(f"{name} ({slope.value:+.2f})")
        if moved:
            summary = f"Steering {'also ' * bool(size)}moves {listed(moved)}, in deviations a dose."
            yield Claim("side-effects", Verdict.ESTABLISHED, summary)
        if unread := [name for name in self._legibility if name not in self._curves and name != self.intended]:
            yield untested(
                "side-effects",
                None,
                f"steering moves {listed(unread)}",
                "It needs variables that a linear probe reads.",
            )


def _watched(data: Episodes, site: Site, watch: Targets) -> dict[str, Array]:
    """Each variable once, under the site's name for it or else the user's."""
    named = target_values(data, watch) if watch else {}
    if site.name in (*data.observation_names, *data.state_names) and site.name not in named:
        named = variables(data, [site.name]) | named
    found: dict[str, Array] = {}
    for name, values in (*named.items(), *variables(data).items()):
        is_amount = values.dtype.kind == "f" or (values.dtype.kind in "iub" and len(np.unique(values)) == 2)
        if is_amount and values.std() > 0 and not any(np.allclose(values, v) for v in found.values()):
            found.setdefault(name, values)
    return found


def _benches(
    subject: Subject, site: Site, episodes: Given | None, watch: Targets, runs: int, streams: Streams
) -> list[Bench]:
    data = experience(subject, episodes, streams)
    watched = _watched(data, site, watch)
    everywhere, (tested, _) = (
        States.sample(data, 10**6, streams),
        Units.of(data).split((0.5, 0.5), streams.generator("split")),
    )
    is_tested, rng = np.isin(everywhere.moves, tested), streams.generator("steered states")
    states, reference = (
        everywhere[np.sort(rng.permutation(np.flatnonzero(part))[:most])]
        for part, most in ((is_tested, _STATES), (~is_tested, _REFERENCE))
    )
    benches: list[Bench] = []
    if watched:
        at = 0 if isinstance(site, Latent) else None
        benches.append(Beliefs(subject, states, reference=reference, horizon=1, at=at, variables=watched, seed=streams))
    if subject.planner is not None or subject.policy is not None:
        benches.append(Decisions(subject, states, reference=reference[np.arange(0, len(reference), 4)], seed=streams))
    if subject.acts and runs:
        benches.append(ClosedLoop(subject, runs, seed=streams))
    if not benches:
        raise InputError("There is nothing to watch: the subject cannot act, and has no variables. Pass watch=.")
    return benches


def _sample_control_direction(direction: Array, activations: Array, rng: np.random.Generator) -> Array:
    """Return a random direction as long as `direction` when each unit is measured in its standard deviations."""
    stds = activations.std(0)
    varies = stds > _ROUNDING * np.abs(activations).max(0)
    scales = np.where(varies, stds, np.median(stds[varies]) if varies.any() else 1.0)
    return np.asarray(scales * turned(direction / scales, rng))


def steer(
    subject: Subject | Bench,
    site: Site,
    episodes: Given | None = None,
    *,
    doses: Sequence[float] | Array = _DOSES,
    watch: Targets = None,
    runs: int = 30,
    controls: int = 2,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Steering:
    """Add a site's direction, or its one unit, at several doses, beside random directions of the same length.

    Length is measured in each unit's standard deviations.

    Args:
        subject: Or one bench, whose metric is then all that is watched.
        doses: In deviations of the site along the direction, or of a usual unit if it never moves that way.
        watch: More variables to read, as for `probe`. The one that the site is named for is the intended one.
        runs: Closed-loop episodes for each dose, in which the direction is added at every step.
    """
    amounts, streams = np.asarray(doses, np.float64), Streams.of(seed)
    if amounts.ndim != 1 or not amounts.any() or not np.isfinite(amounts).all():
        raise InputError("doses takes a list of finite numbers, not all of them 0.")
    if not isinstance(site, Latent | Layer):
        raise InputError("steer takes a site, such as wp.Latent(directions=vector) or probes.site(name).")
    require_count("controls", controls, 0)
    require_count("runs", runs, 0)
    amounts = np.unique(amounts)
    benches = (
        _benches(subject, site, episodes, watch, runs, streams) if isinstance(subject, Subject) else [as_bench(subject)]
    )
    # The policy's and the heads' layers run only in a decision.
    layout = Layout.of(next((bench for bench in benches if isinstance(bench, Decisions)), benches[0]), site)
    spot = layout.only_spot("steer")
    if len(spot.axes) != 1:
        raise InputError(f"steer adds one direction, and {spot.name} has {len(spot.axes)}. Give one row or one unit.")
    pool = layout.support[spot.place].pool
    step, rng = float((pool @ spot.axes[0]).std()), streams.generator("directions")
    if not step > _ROUNDING * (np.abs(pool) @ np.abs(spot.axes[0])).max():
        step = float(np.sqrt(pool.var(0).mean())) or 1.0  # the site never moves that way
    ways = [spot.axes[0], *(_sample_control_direction(spot.axes[0], pool, rng) for _ in range(controls))]
    shifts = [[Shift(spot.place, OnDevice(dose * step * way)) for way in ways] for dose in amounts]
    responses = []
    for bench in benches:
        readings = []
        for number, (dose, edits) in enumerate(zip(amounts, shifts, strict=True)):
            announce("Steering", number / len(amounts))
            is_dear = isinstance(bench, ClosedLoop) and 0 < number < len(amounts) - 1
            readings.append(
                [bench.run([edit]) if dose else bench.intact for edit in edits[: 1 if is_dear and dose else None]]
            )
        responses.append(Response(bench, [found[0] for found in readings], [found[1:] for found in readings]))
    beliefs = responses.pop(0) if isinstance(benches[0], Beliefs) else None
    return Steering(
        site=spot.name,
        doses=amounts,
        step=step,
        beliefs=beliefs,
        intended=site.name if isinstance(subject, Subject) and not site.code else None,
        responses=responses,
        off_support=[layout.off_support(edits[:1]) for edits in shifts],
        failed=next(filter(None, map(layout.sham, benches)), None),
        alpha=alpha,
    )
