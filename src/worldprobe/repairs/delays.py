"""Delays that the model knows nothing of: in the motors, in the sensors, or in its own encoder."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from worldprobe.core import arrays, nests, thresholds
from worldprobe.core.arrays import OnDevice, Tensor
from worldprobe.core.model import Part, WorldModel
from worldprobe.core.nests import Nest
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component
from worldprobe.evidence.agreement import Carried
from worldprobe.evidence.case import CLOSED_LOOP, Case, Need
from worldprobe.repairs.base import Edit, Family, Names, again
from worldprobe.repairs.carrying import HEADS, Carrying, Reading, beside_heads, carries, own_latent, readers
from worldprobe.repairs.support import harms
from worldprobe.repairs.tuning import Guess, best
from worldprobe.results.sections import counted

_ALWAYS_TRIED = 4
"""Longer delays are tried only where the episodes themselves show one."""
_SURELY_A_DELAY = 2
"""One step can be the ordinary lag of a position behind its speed."""


def _after(predict: Part, latent: Nest, actions: Sequence[Tensor], rng: Any) -> list[Nest]:
    """The latent, and those that follow from each action in turn."""
    latents = [latent]
    for index, action in enumerate(actions):
        latents.append(nests.copy(predict(latents[-1], action, rng=again(rng, index + 1))))
    return latents


@dataclass(frozen=True, repr=False)
class _Queueing(Carrying):
    """It keeps the last `steps` actions. `idle` is the action before the first."""

    steps: int
    idle: Any

    def _filtered(self, observe: Part, pair: Carried | None, action: Tensor, seen: Nest, rng: Any) -> Carried:
        """The next latent and queue."""
        if pair is not None:
            return Carried(observe(pair[0], pair[1][0], seen, rng=rng), (*pair[1][1:], action))
        latent = observe(None, None, seen, rng=rng)
        idle = arrays.beside(np.array([self.idle] * nests.rows(seen)), nests.leaves(latent)[0])
        return Carried(latent, (idle,) * self.steps)


@dataclass(frozen=True, repr=False)
class ActionDelay(_Queueing):
    """Feeds the model each action `steps` later, as the real system gets it.

    A policy, a prior and the end of a plan are judged where the actions that still wait will lead.
    """

    check: ClassVar[str] = "action-delay"
    part: ClassVar[Component] = Component.DYNAMICS

    def _acted_on(self, model: WorldModel) -> Reading:
        predict = model.part("predict")
        return lambda pair, rng: _after(predict, pair[0], pair[1], rng)[-1]

    def parts(self, model: WorldModel) -> dict[str, Any]:
        observe, predict = model.part("observe"), model.part("predict")
        parts: dict[str, Any] = {
            "observe": lambda pair, action, seen, rng=None: self._filtered(observe, pair, action, seen, rng),
            "predict": lambda pair, action, rng=None: Carried(
                predict(pair[0], pair[1][0], rng=rng), (*pair[1][1:], action)
            ),
            "members": None,
        }
        if model.has("reward"):
            reward = model.part("reward").unguarded
            parts["reward"] = lambda pair, action, after, rng=None: reward(pair[0], pair[1][0], after[0], rng=rng)
        ahead = readers(model, ("distance", "prior"), self._acted_on(model))
        return readers(model, ("done", "value", "decode"), own_latent) | ahead | parts

    def apply[Target: (Subject, WorldModel)](self, target: Target) -> Target:
        fixed = super().apply(target)
        if isinstance(target, WorldModel) or target.planner is None or not target.model.has("value"):
            return fixed
        assert isinstance(fixed, Subject)
        return fixed.with_parts(value=_worth_after_waiting(target.model, target.gamma))

    def words(self, names: Names) -> tuple[str, str]:
        fault = f"Actions take effect {counted(self.steps, 'step')} later than the model thinks."
        return fault, "Remove the delay, or predict through the actions that still wait before choosing the next."


def _worth_after_waiting(model: WorldModel, discount: float) -> Callable[..., Any]:
    """Without it, no action of a plan that is shorter than the delay would change its score."""
    predict, value = model.part("predict"), model.part("value")
    reward, done = (model.part(name) if model.has(name) else None for name in ("reward", "done"))

    def worth(pair: Carried, rng: Any = None) -> Tensor:
        latents = _after(predict, pair[0], pair[1], rng)
        total = value(latents[-1], rng=rng)
        for step in reversed(range(len(pair[1]))):
            total = discount * total
            if done:
                total = total * (1 - 1.0 * done(latents[step + 1], rng=rng))
            if reward:
                total = total + reward(latents[step], pair[1][step], latents[step + 1], rng=rng)
        return total

    return worth


def _present(pair: Carried, rng: Any) -> Nest:
    return pair[1][1]


@dataclass(frozen=True, repr=False)
class SensorDelay(_Queueing):
    """For observations that are `steps` old: predicts from them to the present, with the actions taken since."""

    check: ClassVar[str] = "sensor-delay"
    part: ClassVar[Component] = Component.PERCEPTION

    @property
    def complexity(self) -> float:
        return 1 + thresholds.PRICE_OF_UNDOING  # it changes what every head reads, too

    def _acted_on(self, model: WorldModel) -> Reading:
        return _present

    def parts(self, model: WorldModel) -> dict[str, Any]:
        observe, predict = model.part("observe"), model.part("predict")

        def catch_up(pair: Any, action: Tensor, seen: Nest, rng: Any = None) -> Carried:
            before = pair and Carried(pair[0], pair[1][0])
            stale, queue = self._filtered(observe, before, action, seen, rng)
            return Carried(stale, (queue, _after(predict, stale, queue, rng)[-1]))

        def advance(pair: Carried, action: Tensor, rng: Any = None) -> Carried:
            stale, (queue, present) = pair
            stale = nests.copy(predict(stale, queue[0], rng=rng))
            return Carried(stale, ((*queue[1:], action), predict(present, action, rng=again(rng, 1))))

        parts: dict[str, Any] = {"observe": catch_up, "predict": advance, "members": None}
        if model.has("reward"):
            reward = model.part("reward").unguarded
            parts["reward"] = lambda pair, action, after, rng=None: reward(pair[1][1], action, after[1][1], rng=rng)
        return readers(model, HEADS, _present) | readers(model, ("decode",), own_latent) | parts

    def words(self, names: Names) -> tuple[str, str]:
        fault = f"Observations arrive {counted(self.steps, 'step')} late."
        return fault, "Remove the delay, or predict through the actions taken since before choosing the next."


@dataclass(frozen=True, repr=False)
class ActionAdvance(Edit):
    """For a model that parks each action in its latent and applies it a step late: puts it there beforehand.

    `slots` maps each such coordinate of the flat latent to its action channel.
    """

    check: ClassVar[str] = "action-delay"
    part: ClassVar[Component] = Component.DYNAMICS
    slots: Mapping[int, int]

    def parts(self, model: WorldModel) -> dict[str, Any]:
        predict, masks = model.part("predict").unguarded, dict[int, tuple[OnDevice, Any]]()

        def sooner(latent: Nest, action: Tensor, rng: Any = None) -> Nest:
            old = nests.leaves(latent)
            flat = nests.side_by_side(old)
            if (width := flat.shape[1]) not in masks:
                masks[width] = (
                    OnDevice(np.isin(range(width), list(self.slots))),
                    [self.slots.get(c, 0) for c in range(width)],
                )
            mask, source = masks[width]
            now = arrays.cast(action.reshape(len(action), -1)[:, np.array(source)], flat)
            new = nests.apart(arrays.namespace(flat).where(mask.like(flat) > 0, now, flat), old)
            return predict(nests.with_leaves(latent, list(map(arrays.cast, new, old))), action, rng=rng)

        return {"predict": sooner}

    def words(self, names: Names) -> tuple[str, str]:
        return "The model applies each action one step late.", "Make predict use the action that it is given."


@dataclass(frozen=True, repr=False)
class ObservationDelay(Carrying):
    """For a latent that describes the previous step: predicts forward from it with the action taken since."""

    check: ClassVar[str] = "observation-delay"
    part: ClassVar[Component] = Component.PERCEPTION

    def parts(self, model: WorldModel) -> dict[str, Any]:
        observe, predict = model.part("observe"), model.part("predict")

        def catch_up(pair: Any, action: Tensor, seen: Nest, rng: Any = None) -> Any:
            stale = observe(pair and pair[1], action, seen, rng=rng)
            return Carried(stale if pair is None else predict(stale, action, rng=rng), stale)

        return beside_heads(model) | {
            "observe": catch_up,
            "predict": lambda pair, action, rng=None: Carried(predict(pair[0], action, rng=rng), pair[1]),
        }

    def words(self, names: Names) -> tuple[str, str]:
        return (
            "The latent is one step out of date.",
            "Encode the newest observation, or predict one step on before planning.",
        )


def _guesses(base: Guess) -> Iterator[Guess]:
    windows, delays = base.windows, base.windows.delays
    if windows.lead and not carries(base):
        idle = windows.data.action_space.idle.tolist()
        lengths = {*range(1, min(_ALWAYS_TRIED, windows.lead) + 1), *delays.lengths}
        for kind, possible in ((ActionDelay, delays.in_motors), (SensorDelay, delays.in_sensors)):
            if possible:
                yield best(base.having(kind(steps, idle)) for steps in sorted(lengths))
        yield base.having(ObservationDelay())
    runtime, actions = windows.runtime, windows.plans[:, -1]
    latent = nests.flatten(runtime.predict(windows.start, runtime.put(actions)))
    copies = np.isclose(latent[:, :, None], actions.reshape(len(actions), 1, -1), atol=1e-6).all(0)
    if copies.any():
        yield base.having(ActionAdvance({int(slot): int(channel) for slot, channel in np.argwhere(copies)}))


def seen_delays(case: Case) -> list[ActionDelay | SensorDelay]:
    """The delays that the episodes show with no model, and that the model does not plainly allow for already."""
    (state, observation), idle = case.delays, case.space.idle.tolist()
    if state is None or case.halves is None:
        return []
    held, found = case.halves.held, []
    for fix in (ActionDelay(state, idle), SensorDelay((observation or 0) - state, idle)):
        if fix.steps >= _SURELY_A_DELAY:
            with case.running():
                if not harms(held.intact, held.misfit(fix.apply(case.subject.model))):
                    found.append(fix)
    return found


FAMILY = Family("delays", needs=(Need.ACTIONS,), guesses=_guesses)
SEEN = Family("seen delays", lambda case: case.once(seen_delays), CLOSED_LOOP)
"""Where one action changes little, a few recorded steps hardly show a delay that costs much return."""
