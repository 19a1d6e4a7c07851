"""Are the logged actions on the right rows? This needs no model.

A model trained on misaligned actions is not revealed by shifting its inputs, so the data is asked directly.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from worldprobe.checks.base import Check, Topic, Weight, mistakes
from worldprobe.core import stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.errors import InputError
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.case import Case, Need
from worldprobe.evidence.experience import Raw, Units, cross_fit, sample_rows
from worldprobe.fitting.regression import fit_linear, r_squared, squared_residuals
from worldprobe.results.base import Result, Shown
from worldprobe.results.sections import (
    Chart,
    Claim,
    Section,
    Series,
    Table,
    counted,
    judged,
    listed,
    undecided,
    untested,
)

_QUESTION = "actions are on the right rows"
_OR_LATE = " Either the log is shifted, or the system responds that late."
_ROWS_PER_WEIGHT, _PART_ROWS_PER_WEIGHT, _MIN_UNITS = 20, 5, 4
_BLOCK_LENGTH = 32
"""Steps. A block is long enough for its even steps to show its lag, and short enough to isolate part of an episode."""
_MIN_DIRECT_EFFECT = 0.03
"""The least fraction of some channel's variance that a stale entry must explain."""


@dataclass(frozen=True, eq=False, repr=False)
class Alignment(Result):
    """Attributes:
    credit: By lag, the share of what the observation leaves unexplained that only that lag's action explains.
        Lag 1 is the action of the next row.
    lead: The best other lag's credit, less that of lag 0.
    novelty: The share of an action's variance that neither the observation nor the neighbouring actions predict.
    effects: By lag, the slope of each change on each action.
    scope: The components or steps that the other attributes describe, if only part of the log is misaligned.
    is_feedback: Whether a later row's credit comes from a policy that responds to noise in the dynamics.
    """

    credit: dict[int, float]
    lead: Estimate | None
    novelty: float
    noun: str
    effects: dict[int, Array] = field(default_factory=dict)
    scope: str = ""
    is_feedback: bool = False

    def acts_like(self, lag: int, other: "Alignment") -> bool:
        """Whether the action of that row moves the channels as the other's own row does."""
        if not (self.effects and other.effects) or self.effects[lag].shape != other.effects[0].shape:
            return False
        own, theirs = self.effects[lag].ravel(), other.effects[0].ravel()
        return bool(own @ theirs > thresholds.SAME_EFFECT * np.linalg.norm(own) * np.linalg.norm(theirs))

    @property
    def lag(self) -> int | None:
        """The row that holds the action behind each change, if the data can tell."""
        if self.lead is None or self.is_feedback or self.novelty < thresholds.NOVEL_ACTIONS:
            return None
        if self.leans_to and self.lead.exceeds(thresholds.MISALIGNED) is Verdict.ESTABLISHED:
            return self.leans_to
        least, share_of_best = thresholds.ACTIVE_ROW
        return 0 if self.credit[0] > max(least, share_of_best * max(self.credit.values())) else None

    @property
    def leans_to(self) -> int:
        """Another row whose action explains much, while the right row's is idle, sure or not. Otherwise 0."""
        best = max(self.credit, key=self.credit.__getitem__, default=0)
        if not best or self.credit[best] < thresholds.MISALIGNED:
            return 0
        # Under feedback the next action also betrays this step's noise, so lag 0 must be idle, not merely second.
        return best if self.credit[0] < thresholds.IDLE_ROW * self.credit[best] else 0

    def section(self) -> Section:
        table = Table(
            "Which row's action explains each change", ("rows later", "share explained"), list(self.credit.items())
        )
        series = [Series("share", list(self.credit), list(self.credit.values()), role="main")]
        charts = [
            Chart(
                "Which row's action explains each change",
                "line",
                "action taken from this many rows later",
                "share of change explained",
                series,
            )
        ]
        return Section("Action alignment", "", [table], charts if self.credit else [], [self._claim()])

    def _claim(self) -> Claim:
        if self.lead is None:
            return untested("alignment", Component.DATA, _QUESTION, "It needs more or longer episodes.")
        if self.is_feedback:
            needs = "The test has no power: the next action responds to noise that hides this one's effect."
            return untested("alignment", Component.DATA, _QUESTION, needs)
        if self.lag is None and self.leans_to and self.novelty >= thresholds.NOVEL_ACTIONS:
            needs = f"Another row's action explains more, but these {self.noun} are too few to be sure."
            return Claim("alignment", Verdict.INCONCLUSIVE, undecided(_QUESTION), Component.DATA, needs=needs)
        if self.lag is None:
            why = (
                "are too smooth, or follow the observation too closely"
                if self.novelty < thresholds.NOVEL_ACTIONS
                else "explain too little"
            )
            return untested(
                "alignment",
                Component.DATA,
                _QUESTION,
                f"The test has no power: the actions {why}. Log some random ones.",
            )
        if not self.lag:
            return judged(
                "alignment",
                Component.DATA,
                self.lead,
                thresholds.MISALIGNED,
                "lead of the best other row",
                yes="Another row's action explains much of each change, as under strong feedback.",
                no="Actions are on the right rows.",
                question=_QUESTION,
                units=self.noun,
            )
        rows = f"{counted(abs(self.lag), 'row')} {'later' if self.lag > 0 else 'earlier'}"
        if self.scope:
            summary = (
                f"Actions are stale {self.scope}: there, each change is explained by the action logged {rows}. "
                "Copy actions before shifting or storing them, and retrain."
            )
            unit = "more of the change is explained"
            return Claim("alignment", Verdict.ESTABLISHED, summary, Component.DATA, self.lead, unit)
        doubt = _OR_LATE * (self.lag < 0)
        remedy = f"To align them, use table[actions].shift({-self.lag}) within each episode."
        summary = f"Actions are misaligned: each change is explained by the action logged {rows}.{doubt} {remedy}"
        return Claim(
            "alignment", Verdict.ESTABLISHED, summary, Component.DATA, self.lead, "more of the change is explained"
        )


@dataclass(frozen=True, eq=False)
class _LagRegression:
    """At the transitions `rows`: the parts of each change, and of each lag's action, that the observation leaves."""

    raw: Raw
    units: Units
    rows: Array
    changes: Array
    moves: dict[int, Array]

    def select_rows(self, mask: Array) -> "_LagRegression":
        moves = {lag: values[mask] for lag, values in self.moves.items()}
        return replace(self, rows=self.rows[mask], changes=self.changes[mask], moves=moves)

    def select_components(self, mask: Array) -> "_LagRegression":
        """Return the regression on the action columns `mask`, with the other columns regressed out."""
        others = np.hstack([values[:, ~mask] for values in self.moves.values()])
        targets = np.hstack([self.changes, *(values[:, mask] for values in self.moves.values())])
        changes, moves = np.split(targets - fit_linear(others, targets)(others), [self.changes.shape[1]], axis=1)
        lagged = dict(zip(self.moves, np.split(moves, len(self.moves), axis=1), strict=True))
        return replace(self, changes=changes, moves=lagged)

    def fit_effects(self) -> dict[int, Array]:
        """Return each lag's slopes `[action columns, channels]` in the joint fit."""
        weights = fit_linear(np.hstack(list(self.moves.values())), self.changes).weights
        return dict(zip(self.moves, np.split(weights, len(self.moves)), strict=True))

    def compare_lags(self, alpha: float, columns: Array | slice = np.s_[:]) -> Alignment:
        """Credit each lag with the squared error that only it removes. `columns` locates `moves` in the actions."""
        changes, rows, units = self.changes, self.rows, self.units
        others = {lag: np.hstack([move for other, move in self.moves.items() if other != lag]) for lag in self.moves}
        full = squared_residuals(np.hstack(list(self.moves.values())), changes)
        gains = {lag: squared_residuals(inputs, changes) - full for lag, inputs in others.items()}
        # Judge by the channels that actions drive; the rest only add noise.
        driven = np.max([gain.mean(0) for gain in gains.values()], axis=0).clip(0)
        weights = driven / max(driven.sum(), 1e-12)
        # Episodes count alike. Otherwise a few long ones of a competent agent would make the interval useless.
        _, unit, sizes = np.unique(units.labels[rows], return_inverse=True, return_counts=True)
        share = 1 / sizes[unit] / len(sizes)
        scale = max(float(np.maximum(share @ changes**2, 0.1) @ weights), 1e-12)
        credit = {lag: float(share @ gain @ weights / scale) for lag, gain in gains.items()}
        rival = max((lag for lag in gains if lag), key=credit.__getitem__)
        lead = units.ratio(share * ((gains[rival] - gains[0]) @ weights), share * scale, rows, alpha / len(gains))
        variance = max(self.raw.actions[rows][:, columns].var(0).sum(), 1e-30)
        novelty = squared_residuals(others[0], self.moves[0]).mean(0).sum() / variance
        effects = {lag: slopes * np.sqrt(weights) for lag, slopes in self.fit_effects().items()}
        return Alignment(credit, lead, float(novelty), units.noun, effects)

    def measure_direct_effect(self, lag: int, columns: Array | slice, rng: np.random.Generator) -> float:
        """Return the fraction of a change that the action `lag` rows later explains beyond its own row's observation.

        A policy's action depends on the change only through that observation, so it gives about 0. A stale entry is
        the true earlier action, and gives more. The result is NaN if the observation determines the action.
        """
        observations = self.raw.history(0, self.raw.episodes.origin[self.rows + lag])
        targets = np.hstack([self.raw.changes[self.rows], self.raw.actions[self.rows + lag][:, columns]])
        residuals = targets - cross_fit(observations, targets, self.rows, self.units, rng)
        changes, moves = np.split(residuals, [self.raw.changes.shape[1]], axis=1)
        is_novel = moves.var(0).sum() > thresholds.NOVEL_ACTIONS * targets[:, changes.shape[1] :].var(0).sum()
        explained = np.nan_to_num(r_squared(fit_linear(moves, changes)(moves), changes)).max()
        chance = moves.shape[1] / len(moves)
        return float(explained - chance) if is_novel else np.nan


def _list_stale_candidates(regression: _LagRegression, lag: int) -> Iterator[tuple[str, _LagRegression, Array | slice]]:
    """Yield the scope, regression and action columns of each part of the log in which `lag` outweighs lag 0."""
    effects, episodes, rows = regression.fit_effects(), regression.raw.episodes, regression.rows
    is_late = (effects[lag] ** 2).sum(1) * thresholds.IDLE_ROW > (effects[0] ** 2).sum(1)
    is_late &= (regression.moves[lag].var(0) * (effects[lag] ** 2).max(1)) > _MIN_DIRECT_EFFECT
    if is_late.any() and not is_late.all() and not episodes.action_space.discrete:
        names = listed(np.array(episodes.action_names)[is_late].tolist())
        yield f"in {names}", regression.select_components(is_late), is_late
    # Blocks are selected by their even steps and tested on their odd ones, so selection does not bias the test.
    errors = [regression.changes - regression.moves[index] @ (effects[0] + effects[lag]) for index in (0, lag)]
    is_even, advantage = episodes.step[rows] % 2 == 0, (errors[0] ** 2 - errors[1] ** 2).sum(1)
    blocks = np.unique(rows - episodes.step[rows] % _BLOCK_LENGTH, return_inverse=True)[1]
    is_selected = (np.bincount(blocks, advantage * is_even) > 0)[blocks]
    if np.sum(is_selected & ~is_even) >= _PART_ROWS_PER_WEIGHT * len(effects) * len(effects[0]):
        scope = f"in about {is_selected.mean():.0%} of steps"
        yield scope, regression.select_rows(is_selected & ~is_even), np.s_[:]


def _find_stale_part(regression: _LagRegression, alpha: float, rng: np.random.Generator) -> Alignment | None:
    """Return the alignment of some components or steps whose actions are logged late, if there are any.

    Earlier rows are not searched, since one actuator may really be slower than the others.
    """
    lags = [lag for lag in regression.moves if lag > 0]
    for lag in lags:
        for scope, part, columns in _list_stale_candidates(regression, lag):
            if Units(part.units.labels[part.rows], "").count < _MIN_UNITS:
                continue
            result = part.compare_lags(alpha / (2 * len(lags)), columns)
            if result.lag == lag and part.measure_direct_effect(lag, columns, rng) > _MIN_DIRECT_EFFECT:
                return replace(result, scope=scope)
    return None


def alignment(episodes: Given, *, reach: int = 2, seed: int | Streams = 0, alpha: float = stats.ALPHA) -> Alignment:
    """See which nearby action explains the part of each change that the observation does not predict."""
    episodes = Episodes.of(episodes)
    if not episodes.has_actions:
        raise InputError("These episodes have no actions to align. Give them some, or use wp.inspect.")
    raw, units, rng = Raw(episodes), Units.of(episodes), Streams.of(seed).generator("alignment")
    rows = sample_rows(np.flatnonzero((episodes.step >= reach) & (episodes.remaining > reach)), 10_000, rng)
    lags, width = list(range(-reach, reach + 1)), raw.actions.shape[1]
    enough = len(rows) >= _ROWS_PER_WEIGHT * len(lags) * width and Units(units.labels[rows], "").count >= _MIN_UNITS
    if not enough or (left := raw.unexplained(rows, lags, units, rng)) is None:
        return Alignment({}, None, 0.0, units.noun)
    regression = _LagRegression(raw, units, rows, left[0], dict(zip(lags, left[1], strict=True)))
    whole = regression.compare_lags(alpha)
    if whole.lag and whole.lag > 0 and regression.measure_direct_effect(whole.lag, np.s_[:], rng) < _MIN_DIRECT_EFFECT:
        return replace(whole, is_feedback=True)
    return whole if whole.lag else _find_stale_part(regression, alpha, rng) or whole


def of_the_logs(case: Case) -> Alignment:
    assert case.subject.logs is not None
    return alignment(case.subject.logs, seed=case.seed("alignment"), alpha=case.alpha)


def _measure(case: Case) -> Result:
    logged = case.once(of_the_logs)
    if not logged.lag or logged.scope or case.subject.env is None:
        return logged
    live = alignment(case.data, seed=case.seed("alignment"), alpha=case.alpha)
    # Under feedback the next row's action answers this step's noise, but not as the action really acts.
    feedback = logged.lag > 0 and logged.acts_like(0, live) and not logged.acts_like(logged.lag, live)
    if live.lag == logged.lag or feedback:
        summary = "Logged actions act with the same delay as in the environment."
        return Shown(replace(logged.section(), claims=[Claim("alignment", Verdict.RULED_OUT, summary, Component.DATA)]))
    if not logged.acts_like(logged.lag, live):
        return logged
    (claim,) = logged.claims
    shifted = replace(claim, check="shifted-log", summary=claim.summary.replace(_OR_LATE, ""))
    return Shown(replace(logged.section(), claims=[replace(claim, summary=shifted.summary), shifted]))


CHECK = Check(
    "alignment",
    _measure,
    (Need.LOGS, Need.ACTIONS),
    "the training data is sound",
    Component.DATA,
    {"alignment": Weight(Topic.DATA, decisive_from=thresholds.MISALIGNED_DECISIVE)}
    | mistakes(Topic.DATA, "shifted-log"),
    again=False,
)
