"""Closed-loop outcomes, the floors that they are held against, and the smallest difference that matters."""

from collections.abc import Iterable, Sequence

import numpy as np

from worldprobe.core import stats, thresholds
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.engine.behaviours import Behaviour, Idle, Random
from worldprobe.engine.loop import Runs
from worldprobe.engine.runs import run_episodes

FLOORS: dict[str, Behaviour] = {"random actions": Random(), "doing nothing": Idle()}
_PILOT_EPISODES = 20
MIN_LEAD_SCALE = 1e-9
CEILING_TOLERANCE = 0.01
"""The fraction of the highest return by which a fault-free agent may miss it, as through action costs."""


def level(runs: Runs, alpha: float = stats.ALPHA) -> Estimate:
    """The mean outcome of some runs."""
    if runs.successes is not None:
        return stats.rate(int(runs.successes.sum()), len(runs.successes), alpha)
    if not np.isfinite(runs.returns).any():
        return Estimate(-np.inf, -np.inf, np.inf, len(runs.returns), alpha)
    return stats.mean(stats.worst_for_missing(runs.returns), alpha)


def best_of(arms: Iterable[Runs]) -> Runs:
    return max(arms, key=lambda runs: level(runs).value)


def measure_lead_scale(runs: Runs, floors: Sequence[Runs]) -> float:
    """Return the lead of `runs` over the better baseline, or that baseline's standard deviation if it is larger."""
    if runs.successes is not None:
        return 1.0
    floor = best_of(floors)
    return max(
        level(runs).value - level(floor).value, float(stats.worst_for_missing(floor.returns).std()), MIN_LEAD_SCALE
    )


def lead_over_floors(runs: Runs, floors: Sequence[Runs]) -> float:
    """Return the scale of what `runs` has to lose, against which gains in return are sized.

    This is `measure_lead_scale`. If `runs` has no lead and the better baseline hardly varies, the distance between
    the baselines is used, so that an edit which only silences the agent does not count as a large gain.
    """
    scale = measure_lead_scale(runs, floors)
    distance = float(np.ptp([level(floor).value for floor in floors]))
    is_negligible = scale < thresholds.NEGLIGIBLE_LEAD * distance < np.inf
    return distance if is_negligible and not has_lead(runs, floors) else scale


def has_lead(runs: Runs, floors: Sequence[Runs]) -> bool:
    """Whether the runs are above the better floor by more than its returns vary, or surely on paired episodes."""
    floor = best_of(floors)
    spread = 0.0 if runs.successes is not None else stats.worst_for_missing(floor.returns).std()
    count = min(len(runs.outcomes), len(floor.outcomes))
    paired = stats.paired(runs.outcomes[:count], floor.outcomes[:count])
    return bool(level(runs).value - level(floor).value > spread or paired.low > 0)


def is_at_ceiling(runs: Runs, floors: Sequence[Runs]) -> bool:
    """Return whether the mean outcome of `runs` is the highest outcome of any episode, and that outcome is good.

    It is good if it is positive or some episode of the `floors` falls short of it. Otherwise, as when a sparse reward
    is never reached, all behaviours merely tie.
    """
    outcomes = stats.worst_for_missing(np.stack([arm.outcomes for arm in (runs, *floors)]))
    highest, tolerance = outcomes.max(), thresholds.MARGIN_OF_LEAD * np.ptp(outcomes)
    if np.ptp(best_of(floors).outcomes * 1.0):  # Otherwise `highest` may be a cost of exactly 0.
        tolerance = min(tolerance, CEILING_TOLERANCE * abs(highest))
    lower_limit = highest - tolerance
    return bool(outcomes[0].mean() >= lower_limit and (highest > 0 or outcomes[1:].min() < lower_limit))


def earns_maximum(runs: Runs, floors: Sequence[Runs]) -> bool:
    """Return whether `runs` is at a positive ceiling. At zero or below, it may only be avoiding an action cost."""
    return level(runs).value > 0 and is_at_ceiling(runs, floors)


def default_margin(better: Runs, floors: Sequence[Runs]) -> float:
    """The smallest difference from the `better` arm that matters.

    In a regulation task the floor is so far away that a share of the lead would hide a tripled cost. So the margin is
    also tied to the spread and the size of the better arm's own returns.
    """
    of_lead = thresholds.MARGIN_OF_LEAD * lead_over_floors(better, floors)
    returns = stats.worst_for_missing(better.returns)
    if better.successes is not None or not returns.any():
        return of_lead
    least, most = (share * abs(returns.mean()) for share in thresholds.MARGIN_OF_MEAN)
    return min(of_lead, float(np.clip(thresholds.MARGIN_OF_SPREAD * returns.std(), least, most)))


def pilot_margin(subject: Subject, behaviours: Iterable[Behaviour], streams: Streams) -> float:
    """The default margin between some behaviours, from a few episodes that no test will use."""

    def pilots(some: Iterable[Behaviour]) -> list[Runs]:
        seed = streams.fresh("pilot")
        return [run_episodes(subject, _PILOT_EPISODES, seed=seed, behaviour=one, label="pilot") for one in some]

    return default_margin(best_of(pilots(behaviours)), pilots(FLOORS.values()))
