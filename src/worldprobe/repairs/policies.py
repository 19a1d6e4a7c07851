"""A policy whose actions go out with the wrong sign, scale or order, or with noise on them.

Edits are tried inside the agent's own model. One that helps there and in reality cannot be making up for the model.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from scipy import stats as scipy_stats

from worldprobe.core import arrays, nests, stats, thresholds
from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.core.model import Part, WorldModel
from worldprobe.core.nests import Nest
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component
from worldprobe.engine.deciding import policy_actions
from worldprobe.evidence.case import Case, Need
from worldprobe.evidence.dreams import mostly_gains
from worldprobe.repairs.affine import Affine, reorderings
from worldprobe.repairs.base import Edit, Family, Fix, Names, again
from worldprobe.repairs.support import Support

_ROWS = 1000
_MOST_MOTORS, _MOST_TO_SWAP = 12, 6
_PARTLY_USED = 0.7
_AT_THE_LIMIT = 0.8
"""A policy that is normalised to [-1, 1] comes at least this near to its ends."""
NEEDS = (Need.ENVIRONMENT, Need.POLICY, Need.OBJECTIVE, Need.OWN_EPISODES)


@dataclass(frozen=True, repr=False)
class _OnThePolicy(Edit):
    check: ClassVar[str] = "policy-output"
    part: ClassVar[Component] = Component.PLANNER
    layer: ClassVar[int] = 10

    def parts(self, model: WorldModel) -> dict[str, Any]:
        return {}

    def support(self, case: Case, others: Sequence[Fix] = ()) -> Support | None:
        return None

    def _act(self, policy: Part, latent: Nest, rng: Any) -> Array:
        raise NotImplementedError

    def apply[Target: (Subject, WorldModel)](self, target: Target) -> Target:
        if isinstance(target, WorldModel) or target.policy is None:
            raise InputError(f"{type(self).__name__} changes the policy, so apply it to a Subject that has one.")
        policy = Part("policy", target.policy)
        return replace(target, policy=lambda latent, rng=None: self._act(policy, latent, rng))


@dataclass(frozen=True, repr=False, kw_only=True)
class PolicyOutput(_OnThePolicy, Affine):
    """Converts the actions that the policy puts out. For Discrete actions `order` relabels them."""

    discrete: bool = False
    known_as: str = field(default="", repr=False, compare=False)

    def _act(self, policy: Part, latent: Nest, rng: Any) -> Array:
        action = arrays.to_host(policy(latent, rng=rng))
        if self.discrete:
            return np.array([self.order.get(label, label) for label in action.tolist()])
        return np.asarray(self._convert(action), action.dtype)

    def words(self, names: Names) -> tuple[str, str]:
        labels: Any = {old: f"action {old}" for old in self.order} if self.discrete else names.action
        fault, remedy = self._words("action", labels, "sending them", verb="sends")
        return f"The policy {fault} {self.known_as}".strip(), remedy


@dataclass(frozen=True, repr=False)
class UsualAction(_OnThePolicy):
    """Sends the median of several draws from the policy, or the commonest Discrete action."""

    draws: int = 15

    def _act(self, policy: Part, latent: Nest, rng: Any) -> Array:
        actions = np.stack([arrays.to_host(policy(latent, rng=again(rng, draw))) for draw in range(self.draws)])
        return np.asarray(
            scipy_stats.mode(actions).mode
            if actions.ndim == 2 or not arrays.is_float(actions)
            else np.median(actions, axis=0)
        )

    def words(self, names: Names) -> tuple[str, str]:
        fault = "The policy sends noisy actions: it samples, or its exploration noise is left on."
        return fault, "Act on the policy's mean or mode, with no noise added."


def _rescalings(outputs: Array, space: Actions) -> Iterator[PolicyOutput]:
    """Only those that the range of the outputs points to."""
    low, high, radius = float(outputs.min()), float(outputs.max()), float(space.radius.mean())
    middle = float((space.low + space.radius).mean())
    if np.ptp(space.low) or np.ptp(space.high):
        middles = (space.low + space.radius).tolist()
        scaled = PolicyOutput(
            gains={c: size for c, size in enumerate(space.radius.tolist()) if size != 1},
            offsets={c: centre for c, centre in enumerate(middles) if centre},
        )
    else:
        scaled = PolicyOutput(gain=radius, offset=middle)
    reach = max(abs(low - middle), abs(high - middle)) / radius
    if low >= 0 > space.low.max() and _AT_THE_LIMIT < high <= 1:
        yield PolicyOutput(gain=2 * radius, offset=middle - radius, known_as="They are left normalised to [0, 1].")
    elif _AT_THE_LIMIT < max(-low, high) <= 1 and scaled.knobs:
        yield replace(scaled, known_as="They are left normalised to [-1, 1].")
    elif reach and not _PARTLY_USED < reach < 1 / _PARTLY_USED and not middle:
        yield PolicyOutput(gain=float(f"{1 / reach:.2g}"), known_as=f"They reach {reach:.0%} of their bounds.")


def _rewirings(space: Actions) -> Iterator[PolicyOutput]:
    if space.multi_discrete:
        return
    count = space.choices if space.discrete else len(space.low)
    if not space.discrete:
        yield PolicyOutput(gain=-1.0, offset=float((space.low + space.high).mean()))
    if not 1 < count <= _MOST_MOTORS:
        return
    orders = reorderings(count)
    for first, second in itertools.combinations(range(count) if count <= _MOST_TO_SWAP else (), 2):
        orders.append(np.array([{first: second, second: first}.get(place, place) for place in range(count)]))
    start = int(space.low) if space.discrete else 0
    for order in dict.fromkeys(tuple(order.tolist()) for order in orders):
        moved = {start + place: start + old for place, old in enumerate(order) if place != old}
        yield PolicyOutput(order=moved, discrete=space.discrete)
    if not space.discrete:
        yield from (PolicyOutput(gains={motor: -1.0}) for motor in range(count))


def _candidates(case: Case) -> Iterator[Fix]:
    latents = nests.take(case.latents, np.s_[:: 1 + nests.rows(case.latents) // _ROWS])
    with case.running() as runtime:
        outputs, second = (policy_actions(runtime, latents, case.space.shape) for _ in range(2))
    if not np.isfinite(outputs).all():
        return
    if not np.array_equal(outputs, second):
        yield UsualAction()
    if not case.space.discrete:
        yield from _rescalings(outputs, case.space)
    yield from _rewirings(case.space)


def mended_in_the_model(case: Case) -> Fix | None:
    """The edit with which the policy, inside its own model, gains much and does about as well as a search."""
    dreams, subject = case.dreams, case.subject
    with case.dreaming() as dreamer:
        earned = {repr(fix): (fix, dreamer.earned(fix.apply(subject), dreams.steps)) for fix in _candidates(case)}
    if not earned:
        return None
    fix, mended = max(earned.values(), key=lambda pair: np.nan_to_num(pair[1].mean(), nan=-np.inf))
    mended, agent, searched, random = stats.worst_for_missing(
        np.stack([mended, dreams.agent, dreams.searched, dreams.random])
    )
    best = np.maximum(mended, searched)
    # In a regulation task the floor is far away, so a gain is also held against the mended agent's own score.
    large = min(thresholds.SHORTFALL * (best - random).mean(), thresholds.LARGE_OF_MEAN * abs(mended.mean()))
    closes_gap = (best - mended).sum() < thresholds.LEFT_OF_A_GAP * (best - agent).sum()
    return fix if closes_gap and mostly_gains(mended, agent) and (mended - agent).mean() > large else None


FAMILY = Family("policy outputs", lambda case: filter(None, [case.once(mended_in_the_model)]), NEEDS)
