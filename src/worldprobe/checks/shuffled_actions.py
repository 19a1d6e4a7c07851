"""Do some logged actions belong to other steps? The environment's own episodes are the control."""

from typing import NamedTuple

import numpy as np
from scipy import special

from worldprobe.checks import alignment
from worldprobe.checks.base import Check, Topic, mistakes
from worldprobe.core import thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.case import Case, Need
from worldprobe.evidence.experience import Raw, Units, sample_rows
from worldprobe.results.sections import Claim, Section

_MOST_ROWS, _FEWEST_ROWS = 6000, 200
_ROUNDS = 30


class _Effects(NamedTuple):
    """At some rows: what the observation leaves unexplained of each change and of each action."""

    rows: Array
    changes: Array
    moves: Array

    @staticmethod
    def of(case: Case, episodes: Episodes) -> "_Effects | None":
        raw, rng = Raw(episodes), case.seed("shuffled actions").generator("rows")
        rows = sample_rows(np.arange(len(episodes.step)), _MOST_ROWS, rng)
        if len(rows) < _FEWEST_ROWS or (left := raw.unexplained(rows, [0], Units.of(episodes), rng)) is None:
            return None
        changes, (moves,) = left
        novel = moves.var(0).sum() > thresholds.NOVEL_ACTIONS * raw.actions.var(0).sum() > 0
        return _Effects(rows, changes, moves) if novel else None

    @property
    def explained(self) -> Array:
        """By channel, the share of its change that the action explains."""
        left = self.changes - self.moves @ np.linalg.lstsq(self.moves, self.changes)[0]
        return np.asarray(1 - left.var(0) / (self.changes.var(0) + 1e-300))

    def unrelated(self, channels: Array) -> Array:
        """For each row, the chance that its action had no part in its change, by a mixture of two normal laws."""
        changes, chance = self.changes[:, channels], np.full(len(self.rows), 0.3)
        spread = changes.var(0) + 1e-300
        for _ in range(_ROUNDS):
            weights = np.sqrt(1 - chance)[:, None]
            left = changes - self.moves @ np.linalg.lstsq(self.moves * weights, changes * weights)[0]
            noise = np.average(left**2, 0, 1 - chance + 1e-12) + 1e-4 * spread
            odds = (left**2 / noise + np.log(noise / spread) - changes**2 / spread).sum(1) / 2
            chance = special.expit(odds + special.logit(np.clip(chance.mean(), 1e-4, 1 - 1e-4)))
        return chance


def _share(case: Case, logs: Episodes) -> Estimate | None:
    logged, live = _Effects.of(case, logs), _Effects.of(case, case.explored)
    if logged is None or live is None or logged.changes.shape[1] != live.changes.shape[1]:
        return None
    if not len(driven := np.flatnonzero(live.explained > thresholds.DRIVEN)):
        return None
    ones, units = np.ones(len(logged.rows)), Units.of(logs)
    # Logs whose actions vary less are explained less by them, so the live share is scaled to their variety.
    best = live.explained.max()
    odds = best / (1 - best + 1e-12) * logged.moves.var(0).sum() / live.moves.var(0).sum()
    expected = odds / (1 + odds)
    if expected > thresholds.DRIVEN and logged.explained[driven].max() < thresholds.UNRELATED * expected:
        return Estimate(1.0, 1.0, 1.0, units.count)
    # Single steps can be told apart only where an action leaves little of its change in doubt.
    if not len(driven := np.flatnonzero(live.explained > thresholds.DECIDED_BY_ACTION)):
        return None
    chance, control = logged.unrelated(driven), live.unrelated(driven).mean()
    share = units.ratio(chance, ones, logged.rows, case.alpha)
    # Where contacts or limits spoil a linear fit, the action still has some effect, and the control shows as many.
    effects = logged.moves @ np.linalg.lstsq(logged.moves, logged.changes[:, driven])[0]
    agreement = (effects * logged.changes[:, driven]).sum(1) / (effects**2).sum(1).mean()
    idle = np.average(agreement, weights=chance + 1e-12) < thresholds.UNRELATED
    return share if idle and share.low > max(thresholds.SHUFFLED, thresholds.BEYOND_CONTROL * control) else None


def _measure(case: Case) -> Section:
    assert case.subject.logs is not None
    # Actions that are merely on the wrong rows explain nothing on their own rows either.
    if case.once(alignment.of_the_logs).leans_to or (share := _share(case, case.subject.logs)) is None:
        return Section("")
    some = (
        "Hardly any logged actions belong"
        if share.value == 1
        else f"About {share.value:.0%} of logged actions do not belong"
    )
    summary = (
        f"{some} to their steps: they do not explain what follows, as the environment's own do. "
        "Look for a shuffle or a race between workers, and retrain."
    )
    estimate = None if share.value == 1 else share
    return Section(
        "", claims=[Claim("shuffled-actions", Verdict.ESTABLISHED, summary, Component.DATA, estimate, "of steps")]
    )


CHECK = Check(
    "shuffled actions",
    _measure,
    (Need.LOGS, Need.ENVIRONMENT),
    weights=mistakes(Topic.DATA, "shuffled-actions", decisive=True),
    again=False,
)
