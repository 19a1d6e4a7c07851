"""An upper bound on what mending the model could gain: the same planner, with the simulator in the model's place."""

from dataclasses import dataclass

from worldprobe.adapters.worlds import open_world
from worldprobe.core import stats, thresholds
from worldprobe.core.errors import CannotBranch
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.core.worlds import Simulator
from worldprobe.diagnosis.settings import Settings
from worldprobe.engine.arms import Arm
from worldprobe.engine.behaviours import Agent
from worldprobe.evidence.case import Case
from worldprobe.evidence.outcomes import default_margin

_MOST_STEPS = 300_000
"""Of an environment that is not batched. A planner asks for hundreds of them at each decision."""


@dataclass(frozen=True)
class Bound:
    """What planning in the simulator gains, and the parts that it stands in for."""

    gain: Estimate
    margin: float
    parts: tuple[Component, ...]

    @staticmethod
    def of(oracle: Arm, own: Arm, alpha: float, margin: float, parts: tuple[Component, ...] = ()) -> "Bound":
        """It gives up at any of the arms' stops, but holds only at the last, when a rare gain has had time to show."""
        for look in own.stops:
            found = Bound(stats.paired(oracle.outcomes(look), own.outcomes(look), alpha), margin, parts)
            if abs(found.gain.value) > margin:
                break
        return found

    @property
    def holds(self) -> bool:
        """A simulator that does clearly worse, as by planning against one draw of luck, bounds nothing."""
        return self.gain.verdict(self.margin) is Verdict.RULED_OUT

    @property
    def exceeded(self) -> bool:
        return self.gain.exceeds(self.margin) is Verdict.ESTABLISHED


def _affordable(case: Case, episodes: int) -> bool:
    assert case.arm is not None
    runs = case.arm.runs(case.arm.record)
    steps = runs.calls_per_decision * runs.lengths.mean() * episodes
    if not (isinstance(case.subject.env, Simulator) or steps <= _MOST_STEPS):
        return False
    try:
        with open_world(case.subject) as world:
            return bool(world.branching)
    except CannotBranch:
        return False


def bound(case: Case, settings: Settings) -> Bound | None:
    """None if the agent does not plan by a reward, or if the episodes are too few or too slow to plan in."""
    subject, alpha, looks = case.subject, settings.alpha_of_bound, settings.looks
    plans_by_reward = subject.acts and subject.planner is not None and subject.model.has("reward")
    enough = (1 - thresholds.RARE_EPISODES) ** looks[-1] < alpha
    if not (plans_by_reward and enough and _affordable(case, looks[-1])):
        return None
    assert case.arm is not None
    floors = [arm.runs(case.arm.record) for arm in case.floors.values()]
    margin = default_margin(case.arm.runs(case.arm.record), floors) if settings.margin is None else settings.margin
    # The simulator has no counterpart of a value or a distance, which go on reading the encoder.
    keeps_heads = subject.model.has("value") or subject.model.has("distance")
    parts = (Component.DYNAMICS,) if keeps_heads else (Component.PERCEPTION, Component.DYNAMICS, Component.OBJECTIVE)
    oracle = Arm(subject, case.seed("bound"), looks, "the simulator as the model", Agent(subject, scoring="true"))
    own = Arm(subject, case.seed("bound"), looks, "the agent")
    return Bound.of(oracle, own, alpha, margin, parts)
