"""For a model that plans towards a goal: is its cost lowest at the action that really led there?"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from worldprobe.checks.base import Check
from worldprobe.core import arrays, nests, stats, thresholds
from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.errors import InputError, require_count, user_code
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Verdict
from worldprobe.engine.imagination import encoded_once, imagine
from worldprobe.engine.runtime import Runtime, in_chunks, running
from worldprobe.evidence.case import FITTING, Case, Need
from worldprobe.evidence.experience import Units, action_space, experience, sample_rows
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, counted, judged

Cost = Callable[[Any, Any], Any]
OFFSETS = np.linspace(-1, 1, 9)
"""In half-ranges of the action."""
_RIVALS = 24
_SHOWN_ACTIONS = 8
_CHANCE = 0.5


@dataclass(frozen=True, eq=False)
class Slope:
    """The landscape at one distance to the goal.

    Attributes:
        outranked: The share of random actions that cost less than the real one. A tie counts as half.
        miss: How far the cheapest of them all lies from the real one: in half-ranges, or as a share of labels.
        lines: The mean cost less the real action's, `[channels, offsets]`.
        plane: Likewise over the first two channels, `[offsets, offsets]`.
    """

    steps: int
    outranked: Estimate
    miss: Estimate
    lines: Array | None
    plane: Array | None


@dataclass(frozen=True, eq=False, repr=False)
class Landscape(Result):
    slopes: Sequence[Slope]
    action_names: Sequence[str]
    goal: str
    cost: str
    noun: str

    def section(self) -> Section:
        text = (
            f"The goal is {self.goal}, and the cost is {self.cost}. "
            "The first action is varied, and the later ones are those really taken. "
            "Where the real action is the cheapest, no other beats it; by chance, half do."
        )
        header = ("steps to the goal", "other actions that cost less", "distance of the cheapest from the real one")
        table = Table("The real action's rank", header, [(s.steps, s.outranked, s.miss) for s in self.slopes])
        steps = [slope.steps for slope in self.slopes]
        ranks = [
            Series.of("model", steps, [slope.outranked for slope in self.slopes], role="main"),
            Series("chance", steps, [_CHANCE] * len(steps), role="baseline"),
        ]
        decay = Chart(
            "How the minimum decays", "line", "steps to the goal", "share of other actions that cost less", ranks
        )
        return Section("Cost landscape", text, [table], [*self._maps(), decay], list(self._claims()))

    def _maps(self) -> Iterator[Chart]:
        lines = [
            Series(f"{counted(slope.steps, 'step')} from the goal", OFFSETS, line, view=(name,))
            for slope in self.slopes
            if slope.lines is not None
            for name, line in zip(self.action_names, slope.lines, strict=False)
        ]
        offset, rise = "offset from the real action (half-ranges)", "cost, less the real action's"
        if lines:
            yield Chart("Cost around the real action", "line", offset, rise, lines, ("Action",))
        rows = [
            Series(f"{second:+g}", OFFSETS, row, view=(str(slope.steps),))
            for slope in self.slopes
            if slope.plane is not None
            for second, row in zip(OFFSETS[::-1], slope.plane[::-1], strict=True)
        ]
        if rows:
            across, up = (f"offset of {name} (half-ranges)" for name in self.action_names[:2])
            yield Chart(rise.capitalize(), "heatmap", across, up, rows, ("Steps to the goal",))

    def _claims(self) -> Iterator[Claim]:
        for slope in self.slopes:
            away = f"{counted(slope.steps, 'step')} from the goal"
            yield judged(
                "cost-minimum", None, slope.outranked, thresholds.OUTRANKED, "of other actions cost less",
                yes=f"{away.capitalize()}, {self.cost} is not lowest near the action really taken.",
                no=f"{away.capitalize()}, {self.cost} is lowest near the action really taken.",
                question=f"{self.cost} is lowest near the action really taken, {away}", units=self.noun,
            )  # fmt: skip


class _Survey:
    """Costs of other first actions, from starts that are `steps` before their goals."""

    def __init__(
        self, runtime: Runtime, data: Episodes, starts: Array, steps: int, cost: Cost, streams: Streams
    ) -> None:
        self.runtime, self.cost, self.streams, self.steps = runtime, cost, streams, steps
        latents = encoded_once(runtime, data, streams)
        self.start, self.goal = (nests.take(latents, data.origin[starts] + ahead) for ahead in (0, steps))
        self.plans = data.actions[starts[:, None] + np.arange(steps)]
        self.taken = self.plans[:, 0]
        self.real = self.costs(self.taken)

    def costs(self, first: Array) -> Array:
        plans = self.plans.copy()
        plans[:, 0] = first

        def chunk(part: Array) -> Array:
            self.runtime.seed(self.streams, "landscape", part[0])  # every action meets the same luck
            *_, (_, _, end) = imagine(self.runtime, nests.take(self.start, part), plans[part])
            with user_code("Your cost"):
                found = np.asarray(arrays.to_host(self.cost(end, nests.take(self.goal, part))), np.float64)
            if found.shape != part.shape:
                raise InputError(f"cost returned shape {list(found.shape)} for a batch of {len(part)}, not [B].")
            return found

        return np.asarray(
            np.nan_to_num(in_chunks(chunk, len(plans), nests.width(self.start)), nan=np.inf, posinf=np.inf)
        )

    def rise(self, space: Actions, offsets: dict[int, float]) -> float:
        """The mean over the starts at which the moved action is within bounds."""
        moved = self.taken.astype(np.float64)
        for channel, offset in offsets.items():
            moved[:, channel] += offset * space.radius[channel]
        costs = self.costs(space.clip(moved))
        kept = ~space.outside(moved) & np.isfinite(costs) & np.isfinite(self.real)
        return float((costs[kept] - self.real[kept]).mean()) if kept.any() else np.nan


def _slope(survey: _Survey, space: Actions, units: Units, starts: Array, alpha: float) -> Slope:
    rng, taken = survey.streams.generator("rivals", survey.steps), survey.taken
    rivals = space.from_uniform(rng.random((_RIVALS, *taken.shape)))
    costs = np.stack([survey.costs(first) for first in rivals])
    differs = (rivals != taken).reshape(_RIVALS, len(taken), -1).any(2)
    beats = ((costs < survey.real) + 0.5 * (costs == survey.real)) * differs
    winners = np.vstack([survey.real, costs]).argmin(0)
    cheapest = np.concatenate([taken[None], rivals])[winners, np.arange(len(taken))]
    gaps = (cheapest != taken) if space.discrete else (cheapest - taken) / np.maximum(space.radius, 1e-12)
    miss = np.sqrt((gaps.reshape(len(taken), -1) ** 2.0).mean(1))
    lines = plane = None
    if not space.discrete:
        channels = range(min(space.shape[0], _SHOWN_ACTIONS))
        lines = np.array([[survey.rise(space, {channel: offset}) for offset in OFFSETS] for channel in channels])
        if len(channels) > 1:
            plane = np.array([[survey.rise(space, {0: across, 1: up}) for across in OFFSETS] for up in OFFSETS])
    outranked = units.ratio(beats.sum(0), differs.sum(0), starts, alpha)
    outranked = replace(outranked, low=max(outranked.low, 0.0), high=min(outranked.high, 1.0))
    return Slope(survey.steps, outranked, units.ratio(miss, np.ones(len(miss)), starts, alpha), lines, plane)


def mean_gap(first: Any, second: Any) -> Array:
    return np.asarray(np.abs(nests.flatten(first) - nests.flatten(second)).mean(1))


def cost_landscape(
    subject: Subject,
    episodes: Given | None = None,
    *,
    distances: Sequence[int] = (1, 2, 4, 8),
    cost: Cost | None = None,
    own_goal: bool = False,
    starts: int = 128,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Landscape:
    """Take what really came some steps later as the goal, and look at the cost of other actions than the real one.

    Args:
        distances: Steps to the goal. Those that no episode has room for are left out.
        cost: `(imagined latent, goal's latent) -> [B]`. By default, their mean absolute difference.
        own_goal: Use the model's `distance` to its own goal, and count distances from each episode's end. The real
            action is then the right one only if the episodes are an expert's.
    """
    for distance in distances:
        require_count("A distance", distance)
    require_count("starts", starts)
    if own_goal and (cost or not subject.model.has("distance")):
        raise InputError("own_goal=True uses WorldModel(distance=...). Give that, and no cost=.")
    streams = Streams.of(seed)
    data = experience(subject, episodes, streams)
    if not data.has_actions:
        raise InputError("These clips have no actions to vary. Use wp.surprise, which needs none.")
    if not (reached := sorted({distance for distance in distances if distance <= data.lengths.max()})):
        raise InputError(f"The longest episode has {data.lengths.max()} steps. Give distances= up to that.")
    space, units, slopes = action_space(subject, data), Units.of(data), []
    with running(subject.model) as runtime:
        chosen = (lambda end, goal: runtime.head("distance", end)) if own_goal else cost or mean_gap
        for steps in reached:
            room = data.remaining == steps if own_goal else data.remaining >= steps
            rows = sample_rows(np.flatnonzero(room), starts, streams.generator("starts", steps))
            survey = _Survey(runtime, data, rows, steps, chosen, streams)
            slopes.append(_slope(survey, space, units, rows, alpha / len(reached)))
    goal = "the model's own" if own_goal else "the latent that really came so many steps later"
    name = "the model's distance" if own_goal else "your cost" if cost else "the mean gap between latents"
    return Landscape(slopes, data.action_names, goal, name, units.noun)


def _measure(case: Case) -> Section:
    if not case.subject.model.has("distance"):
        return Section("")
    section = cost_landscape(case.subject, case.explored, seed=case.seed("landscape"), alpha=case.alpha).section()
    # Far from the goal, one action matters too little for any model to rank it. The chart shows that.
    nearest = [claim for claim in section.claims[:1] if claim.verdict is not Verdict.INCONCLUSIVE]
    text = f"{section.text} This tests the dynamics. It is the plan audit that tests your distance."
    return replace(section, text=text, claims=nearest)


CHECK = Check("landscape", _measure, (Need.ACTIONS, *FITTING), again=False, unweighted_claims=("cost-minimum",))
