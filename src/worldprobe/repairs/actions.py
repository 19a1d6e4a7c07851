"""Actions that reach the model with the wrong gain, offset, sign, order or label."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from scipy import optimize

from worldprobe.core import thresholds
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.model import Part, WorldModel
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component
from worldprobe.evidence.agreement import Via, Windows
from worldprobe.evidence.case import Need
from worldprobe.evidence.effective_actions import effective_actions
from worldprobe.repairs.affine import Affine, affine_guesses, ordered
from worldprobe.repairs.base import Family, Fix, Knob, Names, with_action
from worldprobe.repairs.tuning import Guess, best
from worldprobe.results.sections import listed

EVERYWHERE = ("observe", "predict", "reward")
_ROUTES = (EVERYWHERE, ("observe", "predict"), ("predict", "reward"), ("predict",))
_MOST_LABELS = 20
_FEWEST_TO_MATCH, _MOST_TO_MATCH = 3, 64


@dataclass(frozen=True, repr=False, kw_only=True)
class Action(Affine):
    """Converts actions on their way into the functions named in `into`. For Discrete actions `order` relabels them.

    With `undo`, what the policy and the prior put out is converted back, since they speak the model's language too.
    """

    check: ClassVar[str] = "action-scale"
    layer: ClassVar[int] = 3
    into: tuple[str, ...] = EVERYWHERE
    discrete: bool = False
    undo: bool = False

    @property
    def component(self) -> Component:
        if "predict" in self.into:
            return Component.DYNAMICS
        return Component.OBJECTIVE if "reward" in self.into else Component.PERCEPTION

    def _converted(self, action: Tensor, back: bool = False) -> Tensor:
        if action is None:
            return None
        if not self.discrete:
            return self._convert(action, back)
        pairs = [pair[::-1] if back else pair for pair in self.order.items()]
        return action + sum((action == old) * (new - old) for old, new in pairs)

    def _undone(self, chooser: Part) -> Any:
        return lambda latent, rng=None: self._converted(chooser.unguarded(latent, rng=rng), back=True)

    def parts(self, model: WorldModel) -> dict[str, Any]:
        used = [name for name in self.into if getattr(model, name) is not None]
        if model.has("members") and "predict" in used:
            used.append("members")
        parts = {name: with_action(model.part(name).unguarded, self._converted) for name in used}
        if self.undo and model.has("prior"):
            parts["prior"] = self._undone(model.part("prior"))
        return parts

    def apply[Target: (Subject, WorldModel)](self, target: Target) -> Target:
        fixed = super().apply(target)
        if isinstance(fixed, WorldModel) or fixed.policy is None or not self.undo:
            return fixed
        return replace(fixed, policy=self._undone(Part("policy", fixed.policy)))

    def signal(self, knob: Knob, windows: Windows) -> Array:
        return self._scaled(knob, windows.plans[:, windows.lead])

    def forms(self) -> list[Fix]:
        if "predict" in self.into:
            return [replace(self, into=route) for route in _ROUTES]
        return [self, replace(self, into=EVERYWHERE)]  # what one function misreads, the others may misread too

    def variants(self, subject: Subject) -> list[Fix]:
        chooses = subject.policy is not None or subject.model.has("prior")
        return [replace(self, undo=True)] if chooses and "predict" in self.into else []

    def words(self, names: Names) -> tuple[str, str]:
        readers = {Component.DYNAMICS: "model", Component.OBJECTIVE: "reward", Component.PERCEPTION: "encoder"}
        labels: Any = {old: f"action {old}" for old in self.order} if self.discrete else names.action
        fault, remedy = self._words("action", labels, listed(self.into))
        if self.component is Component.OBJECTIVE and self.knobs:
            fault += " A wrong weight on the cost of actions looks the same."
        elif self.component is Component.DYNAMICS and (self.offset or self.offsets):
            fault += " A motor whose zero is offset, or a steady force that the model lacks, looks the same."
        elif self.component is Component.DYNAMICS and self.knobs and min(self.gain, *self.gains.values(), 1) > 0:
            fault += " A wrong mass, or a wrong strength of the motors, looks the same."
        if self.undo:
            remedy += " Do the reverse to the actions that the policy puts out."
        return f"The {readers[self.component]} {fault}", remedy


def _relabelled(base: Guess) -> Iterator[Guess]:
    labels: Any = np.unique(base.windows.data.actions).tolist()
    if not 1 < len(labels) <= _MOST_LABELS:
        return
    orders: list[Any] = list(itertools.permutations(labels)) if len(labels) <= 4 else []
    orders += [[{a: b, b: a}.get(label, label) for label in labels] for a, b in itertools.combinations(labels, 2)]
    orders += [np.roll(labels, 1), np.roll(labels, -1)]
    for route in (EVERYWHERE, ("predict",), ("observe",)) if base.windows.memory else (EVERYWHERE,):
        start = base.having(Action(discrete=True, into=route))
        yield best(ordered(start, Action, order, labels) for order in orders)


def _matched(windows: Windows) -> Iterator[Action]:
    """Any order and signs of many motors: each input of the model gets the action that follows what it needed."""
    sent, needed, _ = effective_actions(windows)
    agreement = np.nan_to_num(np.corrcoef(needed.T, sent.T)[: sent.shape[1], sent.shape[1] :])
    places, sources = optimize.linear_sum_assignment(np.abs(agreement), maximize=True)
    order = {int(place): int(source) for place, source in zip(places, sources, strict=True) if place != source}
    yield Action(order=order, into=("predict",))
    yield Action(order=order, gains={int(c): -1.0 for c in places[agreement[places, sources] < 0]}, into=("predict",))


def _guesses(base: Guess) -> Iterator[Guess]:
    windows, actions = base.windows, base.windows.plans[:, -1]
    if windows.data.action_space.multi_discrete:
        return
    if actions.ndim == 1:
        yield from _relabelled(base)
    elif base.get(Action):
        yield from affine_guesses(base, Action, actions)
    else:
        routes: list[tuple[str, ...]] = [("predict",)]
        if windows.error_via(Via.REWARD) > thresholds.WORTH_MENDING:
            routes.append(("reward",))
        if windows.memory:
            routes += [("observe", "predict"), ("observe",)]
        for route in routes:
            yield from affine_guesses(base.having(Action(into=route)), Action, actions)
        if _FEWEST_TO_MATCH <= actions.shape[1] <= _MOST_TO_MATCH and not base.fixes:
            yield from map(base.having, _matched(windows))


FAMILY = Family("actions", needs=(Need.ACTIONS,), guesses=_guesses)
