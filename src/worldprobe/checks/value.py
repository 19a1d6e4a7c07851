"""The value head, by what followed and by its own consistency.

An agent that is misled avoids the states that would show it, and one that never fails has constant returns. So the
head is held against exploratory episodes too, and against the best that the model itself can imagine.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from worldprobe.checks.base import Check, Topic, Weight
from worldprobe.core import stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.case import Case, Need
from worldprobe.evidence.experience import Units
from worldprobe.evidence.readings import read_head, returns_to_go, varies
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, judged, untested

_AHEAD = 5
_ONE_SIDED_FRACTION = 0.8
"""The value is called too low or too high if its mean error is this fraction of its mean absolute error."""
_FOLLOWS = "the value head follows the return that came after"


@dataclass(frozen=True, eq=False, repr=False)
class Value(Result):
    """Attributes:
    predicted, real: The head's output and the return that followed, at the steps where that is known.
    mismatch: 1 less their correlation, in the agent's own episodes or in the others, whichever agree better.
    underrated: How far real rewards and the later value exceed the earlier value, which a true value seldom allows.
    promise: The absolute difference between the value and the best imagined return, as a fraction of their size.
    signed_error: The signed difference on the same scale. It is positive if the value is too low.
    """

    predicted: Array
    real: Array
    mismatch: Estimate | None
    underrated: Estimate | None
    promise: Estimate | None
    acts: bool
    noun: str
    signed_error: float = 0.0

    def section(self) -> Section:
        if not np.isfinite(self.predicted).all():
            summary = f"value returns NaN or infinity on {1 - np.isfinite(self.predicted).mean():.1%} of real steps."
            return Section("", claims=[Claim("value-finite", Verdict.ESTABLISHED, summary, Component.OBJECTIVE)])
        rows = [
            ("1 less its correlation with the return that followed", self.mismatch),
            (f"underrating, over {_AHEAD} real steps", self.underrated),
            ("absolute difference from the best imagined return, as a fraction", self.promise),
        ]
        every = 1 + len(self.real) // 400
        points = Series("steps", self.real[::every], self.predicted[::every], role="main")
        chart = Chart("Value against the return that followed", "scatter", "return that followed", "value", [points])
        text = (
            "Exploratory episodes earn less than the head expects of the agent, so only the order of the points counts."
        )
        return Section(
            "Value head", text, [Table("Value head", ("measure", "value"), rows)], [chart], list(self._claims())
        )

    def _claims(self) -> Iterator[Claim]:
        yield self._follows()
        if self.underrated is None:
            needs = "It needs the value's discount, below 1, as Subject(discount=...)."
            yield untested("value-consistency", Component.OBJECTIVE, "the value head agrees with itself", needs)
            if self.promise is None:
                yield untested("value-promise", Component.OBJECTIVE, "the value head agrees with the model", needs)
        else:
            yield judged(
                "value-consistency",
                Component.OBJECTIVE,
                self.underrated,
                thresholds.VALUE_UNDERRATED,
                "of the rewards' size",
                yes="The value head contradicts itself: a few real steps often earn more than it said was to be had.",
                no="Real steps seldom earn much more than the value head said was to be had.",
                question="the value head agrees with itself over real steps",
                units=self.noun,
            )
        if self.promise is not None:
            direction = "below" if self.signed_error > 0 else "above"
            is_one_sided = abs(self.signed_error) > _ONE_SIDED_FRACTION * self.promise.value
            relation = direction if is_one_sided else "far from"
            yield judged(
                "value-promise",
                Component.OBJECTIVE,
                self.promise,
                thresholds.VALUE_PROMISE,
                "of their size",
                yes=f"The value head is {relation} the best return that the model imagines.",
                no="The value head is near the best return that the model itself imagines.",
                question="the value head agrees with the model's own reward and dynamics",
            )

    def _follows(self) -> Claim:
        if self.mismatch is None:
            return untested("value", Component.OBJECTIVE, _FOLLOWS, "It needs episodes whose returns differ.")
        opposite = self.mismatch.low > 1
        claim = judged(
            "value",
            Component.OBJECTIVE,
            self.mismatch,
            thresholds.VALUE_MISMATCH,
            "is 1 less their correlation",
            yes=f"The value head {'runs opposite to' if opposite else 'hardly follows'} the return that came after.",
            no=f"{_FOLLOWS.capitalize()}.",
            question=_FOLLOWS,
            units=self.noun,
        )
        if claim.verdict is Verdict.ESTABLISHED and not (self.acts or opposite):
            caveat = " That is a fault only if the logs are this agent's own."
            return replace(claim, component=None, summary=claim.summary + caveat)
        return claim


def _mismatch(units: Units, predicted: Array, real: Array, rows: Array, alpha: float) -> Estimate | None:
    if not varies(real[rows]):
        return None
    first, second = (
        (x[rows] - x[rows].mean()) / (x[rows].std() if varies(x[rows]) else np.inf) for x in (predicted, real)
    )
    # For standardised values, half the squared difference averages to 1 less the correlation.
    halved = (first - second) ** 2 / 2 if first.any() else np.ones(len(rows))
    return units.ratio(halved, np.ones(len(rows)), rows, alpha)


def _underrated(case: Case, units: Units, values: Array, alpha: float) -> Estimate | None:
    data, discount = case.data, case.subject.gamma
    assert data.rewards is not None
    ended = np.array([item.ends_task for item in data])[data.episode]
    rows = np.flatnonzero(ended | (data.remaining > _AHEAD))
    if discount == 1 or not len(rows):
        return None
    ahead = np.minimum(rows[:, None] + np.arange(_AHEAD + 1), len(values) - 1)
    going = np.arange(_AHEAD + 1) < data.remaining[rows, None]
    earned = (data.rewards[ahead] * going)[:, :-1] @ discount ** np.arange(_AHEAD)
    surprise = earned + discount**_AHEAD * values[ahead[:, -1]] * going[:, -1] - values[rows]
    # Where rewards are sparse, the head's own spread gives the scale.
    size = np.abs(earned).mean() + thresholds.MARGIN_OF_SPREAD * values.std()
    return units.ratio(np.maximum(surprise, 0), np.full(len(rows), size), rows, alpha)


def _measure_value_error(case: Case, alpha: float) -> tuple[Estimate | None, float]:
    """Return the value's absolute and signed error against the best imagined return, as fractions of their size.

    The verdict rests on the absolute error, because the signed errors of an arbitrary function cancel over states.
    """
    subject = case.subject
    has_discount = subject.planner is not None or subject.gamma < 1  # With a policy, 1 means that none was given.
    if (
        case.own is None
        or not (has_discount and subject.model.has("reward"))
        or (dreams := case.dreams).promised is None
    ):
        return None, 0.0
    best_returns = stats.worst_for_missing(np.fmax(dreams.agent, dreams.searched))
    errors, sizes = best_returns - dreams.promised, (np.abs(best_returns) + np.abs(dreams.promised)) / 2
    return stats.ratio(np.abs(errors), sizes, alpha), stats.ratio(errors, sizes, alpha).value


def _measure(case: Case) -> Value:
    data, units, alpha = case.data, Units.of(case.data), case.alpha / 4
    with case.running() as runtime:
        values = read_head(runtime, "value", case.latents, data, np.arange(len(data.step)))
    real, known = returns_to_go(data, case.subject.gamma)
    if not np.isfinite(values).all():
        return Value(values, real, None, None, None, case.subject.acts, units.noun)
    own = data.episode[known] < len(case.own or ())
    found = filter(None, (_mismatch(units, values, real, rows, alpha) for rows in (known[own], known[~own])))
    mismatch = min(found, key=lambda estimate: estimate.value, default=None)
    underrated = _underrated(case, units, values, alpha)
    promise, bias = _measure_value_error(case, alpha)
    return Value(values[known], real[known], mismatch, underrated, promise, case.subject.acts, units.noun, bias)


CHECK = Check(
    "value",
    _measure,
    (Need.VALUE_HEAD, Need.REWARDS),
    _FOLLOWS,
    Component.OBJECTIVE,
    {
        "value": Weight(Topic.VALUE, thresholds.VALUE_MISMATCH * 2 / 3, decisive_from=1 + thresholds.OPPOSED_VALUE),
        "value-consistency": Weight(Topic.VALUE, hint_from=thresholds.VALUE_UNDERRATED * 2 / 3, vouches=False),
        "value-promise": Weight(Topic.PROMISE, hint_from=thresholds.VALUE_PROMISE * 2 / 3),
    },
    unweighted_claims=("value-finite",),
)
