"""Motors that do not do at once, or in full, what the model thinks: saturation, a dead zone, a rate limit or a lag."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from worldprobe.core import arrays, nests, thresholds
from worldprobe.core.actions import Actions
from worldprobe.core.arrays import OnDevice, Tensor
from worldprobe.core.model import WorldModel
from worldprobe.core.nests import Nest
from worldprobe.core.verdicts import Component
from worldprobe.evidence.agreement import Settling, Windows
from worldprobe.evidence.case import Need
from worldprobe.evidence.effective_actions import effective_actions
from worldprobe.evidence.response import Response
from worldprobe.fitting.regression import fit_linear, r_squared
from worldprobe.repairs.base import Edit, Family, Knob, Names, with_action
from worldprobe.repairs.carrying import Carrying, beside_heads, carries
from worldprobe.repairs.tuning import Guess, best

_WIDEST_READOUT = 32
MOST_MOTORS = 32


@dataclass(frozen=True, repr=False)
class Motor(Edit):
    """`share` is 1 for a perfect motor and 0 for a dead one. `reach` is the size of each one's full command."""

    part: ClassVar[Component] = Component.DYNAMICS
    layer: ClassVar[int] = 4
    tried: ClassVar[Sequence[float]]
    share: float
    reach: Sequence[float]

    @property
    def knobs(self) -> list[Knob]:
        return [Knob(type(self), "share")] if self.share < 1 else []

    @property
    def complexity(self) -> float:
        return thresholds.PRICE_OF_A_MOTOR * (self.share < 1)

    @cached_property
    def _reach(self) -> OnDevice:
        return OnDevice(np.array(self.reach))

    def _within(self, values: Tensor, share: float) -> Tensor:
        limit = share * self._reach.like(values)
        return arrays.namespace(values).clip(values, -limit, limit)

    def _size(self, share: float) -> str:
        return f"{share * self.reach[0]:.2g}" if len(set(self.reach)) == 1 else f"{share:.0%} of the full command"

    def effect(self, action: Tensor, last: Tensor = None) -> Tensor:
        """What the motor really does, given the command and what it did last."""
        raise NotImplementedError

    def parts(self, model: WorldModel) -> dict[str, Any]:
        def limited(action: Tensor) -> Tensor:
            return None if action is None else self.effect(action)

        names = [name for name in ("observe", "predict", "reward", "members") if getattr(model, name) is not None]
        return {name: with_action(model.part(name).unguarded, limited) for name in names}


@dataclass(frozen=True, repr=False)
class Saturation(Motor):
    """Clips each action to a `share` of its reach."""

    check: ClassVar[str] = "saturation"
    tried: ClassVar[Sequence[float]] = (0.2, 0.35, 0.55)

    def effect(self, action: Tensor, last: Tensor = None) -> Tensor:
        return self._within(action, self.share)

    def words(self, names: Names) -> tuple[str, str]:
        size = self._size(self.share)
        return f"The motors saturate at {size}, and the model lacks that limit.", f"Clip actions to ±{size} in predict."


@dataclass(frozen=True, repr=False)
class DeadZone(Motor):
    """Only the outer `share` of each action's reach acts. With `jumps`, a command beyond the zone acts in full."""

    check: ClassVar[str] = "dead-zone"
    tried: ClassVar[Sequence[float]] = (0.3, 0.5, 0.7)
    jumps: bool = False

    def effect(self, action: Tensor, last: Tensor = None) -> Tensor:
        beyond = action - self._within(action, 1 - self.share)
        return action * (beyond != 0) if self.jumps else beyond

    def words(self, names: Names) -> tuple[str, str]:
        size = self._size(1 - self.share)
        remedy = f"zero each action smaller than {size}" if self.jumps else f"take {size} off the size of each action"
        return f"The motors have a dead zone of {size}, and the model lacks it.", f"In predict, {remedy}."


@dataclass(frozen=True, repr=False)
class _Sluggish(Motor, Carrying):
    """What the motor did last is carried beside the latent, or read from it as `[latent, 1] @ readout`."""

    layer: ClassVar[int] = 5
    readout: Sequence[Sequence[float]] = ()

    def apply(self, target: Any) -> Any:
        return Edit.apply(self, target) if self.readout else super().apply(target)

    def parts(self, model: WorldModel) -> dict[str, Any]:
        return self._reading(model) if self.readout else self._carrying(model)

    def _reading(self, model: WorldModel) -> dict[str, Any]:
        predict, readout = model.part("predict").unguarded, OnDevice(np.array(self.readout))

        def limited(latent: Nest, action: Tensor, rng: Any = None) -> Nest:
            flat = arrays.cast(nests.side_by_side(nests.leaves(latent)), action)
            weights = readout.like(action)
            return predict(latent, self.effect(action, flat @ weights[:-1] + weights[-1]), rng=rng)

        return {"predict": limited, "members": None}

    def _carrying(self, model: WorldModel) -> dict[str, Any]:
        observe, predict = model.part("observe"), model.part("predict")

        def observed(pair: Any, action: Tensor, seen: Nest, rng: Any = None) -> Settling:
            if pair is not None:
                effect = self.effect(action, arrays.cast(pair[1], action))
                return Settling(observe(pair[0], effect, seen, rng=rng), effect)
            latent = observe(None, None, seen, rng=rng)
            return Settling(
                latent, arrays.beside(np.zeros((nests.rows(seen), len(self.reach))), nests.leaves(latent)[0])
            )

        def predicted(pair: Any, action: Tensor, rng: Any = None) -> Settling:
            effect = self.effect(action, arrays.cast(pair[1], action))
            return Settling(predict(pair[0], effect, rng=rng), effect)

        parts = beside_heads(model) | {"observe": observed, "predict": predicted}
        if model.has("reward"):
            reward = model.part("reward").unguarded
            parts["reward"] = lambda pair, action, after, rng=None: reward(pair[0], after[1], after[0], rng=rng)
        return parts


@dataclass(frozen=True, repr=False)
class RateLimit(_Sluggish):
    """In one step, each motor moves towards its command by at most a `share` of its whole range."""

    check: ClassVar[str] = "rate-limit"
    tried: ClassVar[Sequence[float]] = (0.04, 0.1, 0.22)

    def effect(self, action: Tensor, last: Tensor = None) -> Tensor:
        return last + self._within(action - last, 2 * self.share)

    def words(self, names: Names) -> tuple[str, str]:
        size = self._size(2 * self.share)
        fault = f"The model lacks a rate limit: the real system follows a command by at most {size} a step."
        return fault, f"In predict, clip the change of what each action commands to ±{size}, in the action's units."


@dataclass(frozen=True, repr=False)
class Lag(_Sluggish):
    """In one step, each motor closes a `share` of the gap to its command."""

    check: ClassVar[str] = "motor-lag"
    tried: ClassVar[Sequence[float]] = (0.12, 0.25, 0.45)

    def effect(self, action: Tensor, last: Tensor = None) -> Tensor:
        return last + self.share * (action - last)

    def words(self, names: Names) -> tuple[str, str]:
        fault = f"The model lacks a first-order lag: the motors close {self.share:.0%} of the gap to a command a step."
        return fault, f"Keep the motors' state in the latent, and update it by {self.share:.2g} * (action - state)."


def reach_of(space: Actions) -> list[float]:
    return [float(f"{size:.2g}") for size in np.maximum(np.abs(space.low), np.abs(space.high))]


def _readout(windows: Windows) -> list[list[float]]:
    """How a narrow latent gives what the motors did last, if it does."""
    if nests.width(windows.start) > _WIDEST_READOUT:
        return []
    _, effective, latents = effective_actions(windows)
    fit = fit_linear(latents, effective)
    if not r_squared(fit(latents), effective).min() > thresholds.READ:
        return []
    return [[float(f"{number:.3g}") for number in row] for row in np.vstack([fit.weights, fit.bias])]


def _guesses(base: Guess) -> Iterator[Guess]:
    windows, space = base.windows, base.windows.data.action_space
    if space.discrete or len(space.low) > MOST_MOTORS or any(isinstance(fix, Motor) for fix in base.fixes):
        return
    reach = reach_of(space)
    response, kinds = Response(windows.data), list[Motor]()
    # A limit is a fact about the real system. In the model alone it may only steer actions round some other fault.
    for kind in (Saturation(1.0, reach), DeadZone(1.0, reach), DeadZone(1.0, reach, jumps=True)):
        effects = (replace(kind, share=share).effect(response.actions) for share in kind.tried)
        if any(response.adds(effect, to=response.actions) for effect in effects):
            kinds.append(kind)
    if not carries(base):
        readouts = [()] if base.fixes else [(), *filter(None, [_readout(windows)])]
        kinds += [kind(1.0, reach, readout) for kind in (RateLimit, Lag) for readout in readouts]
    for motor in kinds:
        yield best(base.having(replace(motor, share=share)) for share in motor.tried)


FAMILY = Family("actuators", needs=(Need.ACTIONS,), guesses=_guesses)
