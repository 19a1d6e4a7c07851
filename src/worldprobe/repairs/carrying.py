"""What the fixes share that carry something of their own beside the model's latent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from worldprobe.core.model import Part, WorldModel
from worldprobe.core.nests import Nest
from worldprobe.core.subject import Subject
from worldprobe.evidence.agreement import Carried
from worldprobe.repairs.base import Edit
from worldprobe.repairs.tuning import Guess

HEADS = ("done", "value", "distance", "prior")
"""The functions, besides the decoder, that read one latent alone."""

Reading = Callable[[Carried, Any], Nest]
"""Gives the model's own latent, from a pair and a generator."""


def own_latent(pair: Carried, rng: Any) -> Nest:
    return pair[0]


def _through(part: Part, reading: Reading) -> Callable[..., Any]:
    return lambda pair, rng=None: part.unguarded(reading(pair, rng), rng=rng)


def readers(model: WorldModel, names: Sequence[str], reading: Reading) -> dict[str, Any]:
    return {name: _through(model.part(name), reading) for name in names if model.has(name)}


@dataclass(frozen=True, repr=False)
class Carrying(Edit):
    """A fix whose latent is a pair: the model's own, and something carried beside it."""

    layer: ClassVar[int] = 5

    def _acted_on(self, model: WorldModel) -> Reading:
        """The latent at which a policy chooses."""
        return own_latent

    def apply[Target: (Subject, WorldModel)](self, target: Target) -> Target:
        fixed = super().apply(target)
        if isinstance(target, WorldModel) or target.policy is None:
            return fixed
        assert isinstance(fixed, Subject)
        return replace(fixed, policy=_through(Part("policy", target.policy), self._acted_on(target.model)))


def carries(guess: Guess) -> bool:
    """One such fix at a time is tried."""
    return any(isinstance(fix, Carrying) for fix in guess.fixes)


def beside_heads(model: WorldModel) -> dict[str, Any]:
    """The parts that read the model's own latent and nothing of what is carried."""
    parts = readers(model, (*HEADS, "decode"), own_latent) | {"members": None}
    if model.has("reward"):
        reward = model.part("reward").unguarded
        parts["reward"] = lambda pair, action, after, rng=None: reward(pair[0], action, after[0], rng=rng)
    return parts
