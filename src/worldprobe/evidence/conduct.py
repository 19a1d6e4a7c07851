"""How the action that a planner sends comes from the plans that it scored, worked out by watching it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import optimize

from worldprobe.core import thresholds
from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array
from worldprobe.core.scorers import Searched

_TEMPERATURES = 10 ** np.arange(-1.5, 2.6, 0.125)
"""In median gaps behind the best score."""
_ELITE_SHARES = (1 / 16, 1 / 8, 1 / 4)
_FEWEST_DECISIONS = 12
_WITHIN_REACH = 10
_NEAR_AN_EDGE = 0.05


class Decision(NamedTuple):
    """`search` is None unless it `scored` plans of one length. `remembers` says whether it returned a memory."""

    episode: int
    step: int
    search: Searched | None
    sent: Array
    scored: bool
    remembers: bool


class Choice(NamedTuple):
    """A way of choosing from scored plans, and what it would have chosen: `[decisions, H, A]`.

    Attributes:
        softness: For a softmax, its temperature in median gaps.
        spread: The share of the plans that carry its weight.
        inverted: Whether it prefers low scores.
    """

    plans: Array
    softness: float = 0.0
    spread: float = 0.0
    inverted: bool = False


class Slip(Enum):
    """What happens to a choice on its way out."""

    NONE = auto()
    LATER_STEP = auto()
    SQUASHED = auto()
    CLIPPED = auto()
    ROUNDED = auto()
    RESCALED = auto()
    REORDERED = auto()
    MUTED = auto()
    SMOOTHED = auto()


class Account(NamedTuple):
    """Attributes:
    error: The share of the sent actions' size that it leaves unexplained.
    numbers: By slip: the step; the limits; the gain and the offset; each motor's source; the muted motors;
        or the old plan's share.
    """

    error: float
    choice: Choice
    slip: Slip = Slip.NONE
    numbers: tuple[float, ...] = ()


class WarmStart(Enum):
    UNSHIFTED = auto()
    SHIFTED_TWICE = auto()
    STALE = auto()


@dataclass(frozen=True, eq=False)
class Conduct:
    """Some decisions, in order within each episode.

    Attributes:
        repeatable: Whether a plan always gets the same score.
        not_finite: The share of decisions that returned NaN or infinity although every score was finite.
    """

    decisions: Sequence[Decision]
    space: Actions
    repeatable: bool
    not_finite: float

    @cached_property
    def _searched(self) -> list[tuple[Decision, Searched]]:
        found = [(one, one.search) for one in self.decisions if one.search and np.isfinite(one.search.scores).all()]
        # Where all plans tie, any choice is as good as another.
        return [
            (one, search)
            for one, search in found
            if search.plans.shape == found[0][1].plans.shape and search.behind.any()
        ]

    @cached_property
    def _sent(self) -> Array:
        return self.space.features(np.array([decision.sent[0] for decision, _ in self._searched]))

    def _stacked(self, field: str) -> Array:
        return self._features(np.stack([getattr(search, field) for _, search in self._searched]))

    def _features(self, plans: Array) -> Array:
        return self.space.features(self.space.clip(plans) if self.space.discrete else plans)

    def _choices(self) -> Iterator[Choice]:
        yield Choice(self._stacked("best"))
        yield Choice(self._stacked("worst"), inverted=True)
        if self.space.discrete:
            return
        plans, scores = self._stacked("plans"), np.stack([search.scores for _, search in self._searched])
        for sign in (1, -1):
            behind = (sign * scores).max(1, keepdims=True) - sign * scores
            ranks, gaps = behind.argsort(1).argsort(1), np.median(behind, axis=1, keepdims=True) + 1e-300
            weightings = [(1.0 * (ranks < max(2, share * ranks.shape[1])), 0.0) for share in _ELITE_SHARES]
            # A temperature is either fixed, or follows each search's own gaps.
            weightings += [(np.exp(-behind / (t * gap)), t) for gap in (gaps, np.median(gaps)) for t in _TEMPERATURES]
            for weights, softness in weightings:
                weights = weights / weights.sum(1, keepdims=True)
                spread = float(np.median(1 / (weights**2).sum(1))) / weights.shape[1]
                yield Choice(np.einsum("dn,dnha->dha", weights, plans), float(softness), spread, sign < 0)

    def _error(self, guess: Array) -> float:
        if not self.space.discrete:
            guess = np.clip(guess, self.space.low, self.space.high)
        return float(np.mean((self._clipped - guess) ** 2) / (self._clipped.var(0).mean() + 1e-300))

    @cached_property
    def _clipped(self) -> Array:
        return self._sent if self.space.discrete else np.clip(self._sent, self.space.low, self.space.high)

    @cached_property
    def _last_sent(self) -> dict[tuple[int, int], Array]:
        """By episode and step, the plan that the step before returned."""
        return {(decision.episode, decision.step + 1): decision.sent for decision in self.decisions}

    @cached_property
    def _sent_before(self) -> list[Array]:
        """The last decision's action, and the one that it planned for now. They are NaN at an episode's first."""
        plans = [self._last_sent.get((one.episode, one.step), np.nan * one.sent) for one, _ in self._searched]
        return [np.array([plan[min(step, len(plan) - 1)] for plan in plans]) for step in (0, 1)]

    def _slips(self, choice: Choice) -> Iterator[Account]:
        first = choice.plans[:, 0]
        for step in range(1, choice.plans.shape[1]):
            yield Account(self._error(choice.plans[:, step]), choice, Slip.LATER_STEP, (step,))
        if not self.space.discrete:
            for radius in (1.0, self.space.radius):
                yield Account(self._error(radius * np.tanh(first)), choice, Slip.SQUASHED)
            limits = float(self._sent.min()), float(self._sent.max())
            yield Account(self._error(np.clip(first, *limits)), choice, Slip.CLIPPED, limits)
            if (self._sent == np.round(self._sent)).all():
                yield from (
                    Account(self._error(cut(first)), choice, Slip.ROUNDED) for cut in (np.trunc, np.round, np.floor)
                )
            free = (self._sent > self.space.low) & (self._sent < self.space.high)
            if free.sum() >= _FEWEST_DECISIONS and first[free].std():
                gain, offset = np.polyfit(first[free], self._sent[free], 1)
                yield Account(self._error(gain * first + offset), choice, Slip.RESCALED, (gain, offset))
            if (muted := (np.ptp(self._sent, axis=0) == 0) & (first.std(0) > 0)).any():
                guess = np.where(muted, self._sent, first)
                yield Account(self._error(guess), choice, Slip.MUTED, tuple(np.flatnonzero(muted).tolist()))
            for old in self._sent_before:
                towards = np.nan_to_num(old - first)
                share = float(((self._sent - first) * towards).sum() / ((towards**2).sum() + 1e-300))
                yield Account(self._error(first + share * towards), choice, Slip.SMOOTHED, (share,))
        if first.shape[1] > 1:
            gaps = ((self._sent[:, :, None] - first[:, None]) ** 2).mean(0)
            sources = optimize.linear_sum_assignment(gaps)[1]
            yield Account(self._error(first[:, sources]), choice, Slip.REORDERED, tuple(sources.tolist()))

    @cached_property
    def account(self) -> Account | None:
        """What best explains the actions sent. Its error may be large. None if too little was seen."""
        if len(self._searched) < _FEWEST_DECISIONS or not self._clipped.var(0).any():
            return None
        choices = list(self._choices())
        plain = min((Account(self._error(one.plans[:, 0]), one) for one in choices), key=lambda found: found.error)
        if plain.error < thresholds.SENT_AS_CHOSEN:
            return plain
        slips = [found for choice in choices if not choice.inverted for found in self._slips(choice)]
        # A fitted gain and offset can follow any curve nearly, so a slip with no numbers is believed first.
        slip = min(
            slips, key=lambda found: found.error * (1 + (found.slip in (Slip.RESCALED, Slip.SMOOTHED))), default=plain
        )
        return slip if slip.error < min(thresholds.ACCOUNTED_FOR, plain.error / thresholds.BETTER_ACCOUNT) else plain

    @property
    def explained(self) -> Account | None:
        return self.account if self.account and self.account.error < thresholds.ACCOUNTED_FOR else None

    @property
    def too_hot(self) -> bool:
        """Whether good and bad plans weigh nearly alike."""
        found = self.explained
        return found is not None and found.slip is Slip.NONE and found.choice.spread > thresholds.WEIGH_ALIKE

    @property
    def minimises(self) -> bool:
        return self.explained is not None and self.explained.choice.inverted and not self.too_hot

    @property
    def held(self) -> float:
        """The share of decisions that score nothing and repeat the last action, where the last plan had another."""
        repeats, departs = [], False
        for decision in self.decisions:
            if (before := self._last_sent.get((decision.episode, decision.step))) is not None:
                repeats.append(not decision.scored and np.array_equal(decision.sent[0], before[0]))
                departs |= repeats[-1] and (len(before) == 1 or not np.array_equal(before[0], before[1]))
        # A planner that never calls its scorer decides by other means.
        return float(np.mean(repeats)) if departs and any(one.scored for one in self.decisions) else 0.0

    @property
    def tried(self) -> tuple[Array, Array] | None:
        """The lowest and the highest action of each motor, in the plans that searches begin with."""
        if self.space.discrete or len(self._searched) < _FEWEST_DECISIONS:
            return None
        firsts = np.concatenate([search.first for _, search in self._searched])
        return firsts.min((0, 1)), firsts.max((0, 1))

    def has_edges(self, motor: int) -> bool:
        """Whether a motor's candidates end at hard limits, and do not merely thin out as a Gaussian's do."""
        values = np.concatenate([search.first[..., motor].ravel() for _, search in self._searched])
        near = _NEAR_AN_EDGE * np.ptp(values)
        return bool(
            min(np.mean(values < values.min() + near), np.mean(values > values.max() - near)) > _NEAR_AN_EDGE / 2
        )

    @property
    def budget(self) -> int:
        """How many plans a usual search scores."""
        return int(np.median([search.budget for _, search in self._searched]))

    @property
    def spreads(self) -> Array | None:
        """By motor, how far the first plans of a usual search differ from one another, in half-ranges."""
        firsts = [one.search.first for one in self.decisions if one.search and len(one.search.first) > 1]
        if self.space.discrete or len(firsts) < _FEWEST_DECISIONS:
            return None
        spreads = np.median([first.std(0).mean(0) for first in firsts], axis=0)
        moved = np.median(
            [np.abs(one.sent[0] - one.search.first[:, 0].mean(0)) for one in self.decisions if one.search], 0
        )
        # A search that goes far beyond its candidates only uses them to find a slope.
        samples = (self.space.radius > 0) & (moved <= _WITHIN_REACH * spreads)
        return np.asarray(np.where(samples, spreads / (self.space.radius + 1e-30), np.inf))

    @property
    def warm_start(self) -> WarmStart | None:
        """What is wrong with the centre of each search's first plans, by its regression on what came before."""
        if (found := self.explained) is None or found.choice.plans.shape[1] < 3:
            return None
        places = {(decision.episode, decision.step): index for index, (decision, _) in enumerate(self._searched)}
        pairs = [
            (places[episode, step - 1], index)
            for (episode, step), index in places.items()
            if (episode, step - 1) in places
        ]
        if len(pairs) < _FEWEST_DECISIONS or not self.decisions[0].remembers:
            return None
        before, now = np.transpose(pairs)
        centres = np.stack([self._features(search.first).mean(0) for _, search in self._searched])
        chosen, steps = found.choice.plans[before], centres.shape[1] - 2
        sources = [chosen[:, shift : shift + steps] for shift in range(3)] + [centres[before, :steps]]
        inputs = np.column_stack([(source - source.mean(0)).ravel() for source in sources])
        target = (centres[now] - centres[now].mean(0))[:, :steps].ravel()
        weights = np.linalg.lstsq(inputs, target)[0]
        others = np.delete(weights, top := int(weights.argmax()))
        if weights[top] < max(thresholds.WARM_START, thresholds.BETTER_ACCOUNT * np.abs(others).max()):
            return None
        return (WarmStart.UNSHIFTED, None, WarmStart.SHIFTED_TWICE, WarmStart.STALE)[top]
