"""Measuring a training run, and searching it for a break."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice, takewhile
from typing import Any

import numpy as np

from worldprobe.checks.controls import require_valid
from worldprobe.checks.vitals import is_error
from worldprobe.core import stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.progress import announce
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Verdict
from worldprobe.engine.behaviours import Explore
from worldprobe.engine.loop import Runs
from worldprobe.engine.runs import run_episodes
from worldprobe.evidence.experience import recorded
from worldprobe.evidence.outcomes import FLOORS, default_margin, has_lead, lead_over_floors, level
from worldprobe.subject_files import load_checkpoints
from worldprobe.timelines.breaks import Break, Fall, lasting_falls, passing_falls
from worldprobe.timelines.checkpoints import Checkpoints
from worldprobe.timelines.measurements import Vitals, margin_of_a_vital, surely_rises
from worldprobe.timelines.results import Timeline
from worldprobe.timelines.trades import Trades, trade

_EXPLORED, _OWN = 16, 5
_CONFIRMATIONS = 3
_LOOKS = (1, 3)
"""Of the usual number of episodes, in a confirmation."""


def _spread(places: list[int], count: int) -> list[int]:
    return [places[index] for index in np.unique(np.linspace(0, len(places) - 1, count).round().astype(int))]


class _Study:
    def __init__(
        self, checkpoints: Checkpoints, episodes: int, margin: float | None, streams: Streams, alpha: float
    ) -> None:
        self.checkpoints, self.episodes, self.margin = checkpoints, episodes, margin
        self.streams, self.alpha = streams, alpha
        self.vitals: dict[int, Vitals] = {}
        self.runs: dict[int, Runs] = {}
        self.floors: list[Runs] = []
        self.unconfirmed: list[Break] = []
        self.has_heads = False

    def gather(self, given: Given | None) -> None:
        """The episodes that all vitals are measured on. Those of an environment span the run's behaviour."""
        data = None
        for place in self.checkpoints.working:
            if (data := self.checkpoints.attempt(place, partial(self._opening, given))) is not None:
                break
        self.checkpoints.require_two()
        assert data is not None
        if self.floors and given is None:
            for place in _spread(self.checkpoints.working, 3):
                seed = self.streams.fresh(f"own {place}")
                own = self.checkpoints.attempt(place, partial(run_episodes, episodes=_OWN, seed=seed, record=True))
                data += own.episodes if own and own.episodes else ()
        self.data = data

    def _opening(self, given: Given | None, subject: Subject) -> Episodes:
        require_valid(subject, "It cannot be measured", self.streams)
        if subject.acts and self.episodes:
            self.checkpoints.set_reference_environment(subject, self.streams)
            self.floors = [
                run_episodes(subject, self.episodes, seed=self.streams, behaviour=floor, label=name)
                for name, floor in FLOORS.items()
            ]
        if given is not None:
            return subject.aligned(given)
        if subject.logs is not None and not self.floors:
            return subject.logs
        count, seed = _EXPLORED * (1 if self.floors else 2), self.streams.fresh("exploration")
        runs = run_episodes(subject, count, seed=seed, behaviour=Explore(), record=True, label="exploration")
        return recorded([runs.episodes])

    def _run(self, place: int, subject: Subject) -> None:
        self.runs[place] = run_episodes(
            subject, self.episodes, seed=self.streams, label=str(self.checkpoints.labels[place])
        )

    def _measure(self, place: int, closed_loop: bool, subject: Subject) -> None:
        vitals = Vitals.of(subject, self.data, self.streams)
        self.has_heads |= "imagined_reward_error" in vitals.totals or subject.model.has("value")
        if closed_loop:
            self._run(place, subject)
        self.vitals[place] = vitals

    def scan(self, count: int) -> None:
        places = self.checkpoints.working
        chosen = _spread(places, count) if self.floors else []
        for place in places:
            announce("Measuring checkpoints", place / len(self.checkpoints.labels))
            self.checkpoints.attempt(place, partial(self._measure, place, place in chosen))
        self.checkpoints.require_two()
        self._run_all(_spread(self.checkpoints.working, 2))

    def _run_all(self, places: list[int]) -> None:
        for place in places:
            if self.floors and place not in self.runs:
                self.checkpoints.attempt(place, partial(self._run, place))

    def before(self, place: int) -> int:
        return max(other for other in self.checkpoints.working if other < place)

    def _rises(self, falls: Callable[..., Iterator[Fall]], gross: bool) -> Iterator[tuple[Break, bool]]:
        """For each error, its `falls` up to the first sure one, and whether each is sure."""
        names = list(dict.fromkeys(name for one in self.vitals.values() for name in one.totals if is_error(name)))
        for name in names:
            errors = {place: one.totals[name] for place, one in self.vitals.items() if name in one.totals}
            scores = {place: -float(values.mean()) for place, values in errors.items()}
            margins = {place: margin_of_a_vital(-score, gross) for place, score in scores.items()}
            for fall in falls(scores, margins.__getitem__):
                before, after = errors[fall.reference], errors[fall.place]
                is_sure = surely_rises(before, after, fall.margin, self.alpha / 2 / len(names) / len(scores))
                yield Break(name, fall, stats.mean(after - before)), is_sure
                if is_sure:
                    break

    def vital_breaks(self, gross: bool) -> Iterator[Break]:
        for found, is_sure in self._rises(lasting_falls, gross):
            if is_sure:
                yield found
            elif not gross and not any(one.name == found.name for one in self.unconfirmed):
                self.unconfirmed.append(found)

    def margin_at(self, place: int) -> float:
        """A large loss, as a diagnosis has it. Sound runs waver by less."""
        if self.margin is not None:
            return self.margin
        runs = self.runs[place]
        share = thresholds.LARGE_OF_LEAD if has_lead(runs, self.floors) else thresholds.LARGE_OF_SPREAD
        large = min(share * lead_over_floors(runs, self.floors), thresholds.LARGE_OF_MEAN * abs(self._scores()[place]))
        return max(large, default_margin(runs, self.floors))

    def _scores(self) -> dict[int, float]:
        """A checkpoint whose episodes all blow up has the worst score."""
        places = [place for place in self.checkpoints.working if place in self.runs]
        outcomes = stats.worst_for_missing(np.stack([self.runs[place].outcomes for place in places]))
        return dict(zip(places, outcomes.mean(1).tolist(), strict=True))

    def _climb(self) -> None:
        """Run the checkpoints around the best, since a peak that was skipped may be one that the end lies below."""
        while True:
            scores, working = self._scores(), self.checkpoints.working
            best, middles = max(scores, key=scores.__getitem__), []
            for side in (reversed(working[: working.index(best)]), working[working.index(best) + 1 :]):
                gap = list(takewhile(lambda place: place not in self.runs, side))
                middles += gap[len(gap) // 2 :][:1]
            if not middles or any(lasting_falls(scores, self.margin_at)):
                return
            self._run_all(middles)

    def _bisected(self, after: int) -> Fall | None:
        """The first lasting fall beyond a place, once the checkpoint just before it has been run too."""
        while fall := next((one for one in lasting_falls(self._scores(), self.margin_at) if one.place > after), None):
            known = max(place for place in self._scores() if place < fall.place)
            between = [place for place in self.checkpoints.working if known < place < fall.place]
            if not between:
                return fall
            self._run_all([between[len(between) // 2]])
        return None

    def _confirmed(self, fall: Fall) -> stats.Estimate | None:
        """The loss on fresh episodes, since the reference was picked for being the best."""
        looks, seed = [self.episodes * look for look in _LOOKS], self.streams.fresh("confirmation")
        alpha = self.alpha / 2 / _CONFIRMATIONS / len(looks)
        for count in looks:
            run = partial(run_episodes, episodes=count, seed=seed, label="the confirmation")
            good, bad = (self.checkpoints.attempt(place, run) for place in (fall.reference, fall.place))
            if good is None or bad is None:
                return None
            loss = stats.paired(good.outcomes, bad.outcomes, alpha)
            if loss.exceeds(fall.margin) is not Verdict.INCONCLUSIVE:
                break
        return loss

    def outcome_break(self, hints: list[Break]) -> Break | None:
        if not self.runs:
            return None
        for hint in hints:
            self._run_all([self.before(hint.fall.place), hint.fall.place])
        if not any(lasting_falls(self._scores(), self.margin_at)):
            self._climb()
        after, unit = -1, next(iter(self.runs.values())).unit
        for _ in range(_CONFIRMATIONS):
            if (fall := self._bisected(after)) is None:
                break
            if (loss := self._confirmed(fall)) is not None:
                if loss.exceeds(fall.margin) is Verdict.ESTABLISHED:
                    return Break(unit, fall, loss)
                self.unconfirmed.append(Break(unit, fall, loss))
            after = fall.place
        return None

    def dips(self) -> Iterator[Break]:
        """Sure falls of the outcome, or else gross rises of an error, that the run recovers from."""
        if not self.runs:
            yield from (found for found, is_sure in self._rises(passing_falls, gross=True) if is_sure)
            return
        for fall in passing_falls(self._scores(), self.margin_at):
            good, bad = self.runs[fall.reference], self.runs[fall.place]
            loss = stats.paired(good.outcomes, bad.outcomes, self.alpha / len(self.runs) ** 2)
            if loss.exceeds(fall.margin) is Verdict.ESTABLISHED:
                yield Break(good.unit, fall, loss)

    def last_loss(self) -> Break | None:
        """How far the last checkpoint is behind the best of those that were run before it."""
        if len(self.runs) < 2:
            return None
        scores = self._scores()
        last = max(scores)
        best = max((place for place in scores if place < last), key=scores.__getitem__)
        loss = stats.paired(self.runs[best].outcomes, self.runs[last].outcomes, self.alpha)
        return Break(self.runs[last].unit, Fall(last, best, self.margin_at(best)), loss)

    def first_breaks(self, of_outcome: Break | None, worse: list[Break]) -> list[Break]:
        """Those that decide which checkpoint is the first bad one, with the outcome's first.

        Where the outcome is known, an error must be gross, and comes before a fall of the outcome only if that has
        begun.
        """
        errors = list(self.vital_breaks(gross=True)) if self.runs else worse
        errors = [one for one in errors if not self._may_be_unmatched(one)]
        if of_outcome:
            errors = [
                one
                for one in errors
                if one.fall.place == of_outcome.fall.place or self._has_begun(one.fall.place, of_outcome.fall)
            ]
        decisive = [of_outcome, *errors] if of_outcome else errors
        first = min((one.fall.place for one in decisive), default=None)
        return [one for one in decisive if one.fall.place == first]

    def _may_be_unmatched(self, found: Break) -> bool:
        """A latent that heads read need not be predicted well. Its error counts only from logs, and if it once was."""
        if not (self.has_heads and found.name.startswith("latent_")):
            return False
        return bool(self.runs) or self.vitals[found.fall.reference].levels[found.name] > thresholds.RESTORED

    def _has_begun(self, place: int, fall: Fall) -> bool:
        scores = self._scores()
        before = scores.get(self.before(place), -np.inf)
        return place < fall.place and before - scores.get(place, np.inf) > thresholds.ONSET * fall.margin

    def trades(self, found: list[Break]) -> Trades | str:
        """For the breaks at one checkpoint, or why there are none. Only here are two checkpoints loaded at once."""
        fall, closed_loop = found[0].fall, not is_error(found[0].name)
        donor = self.before(fall.place)
        scores = (
            self._scores()
            if closed_loop
            else {p: -one.levels.get(found[0].name, np.inf) for p, one in self.vitals.items()}
        )
        if scores[donor] - scores[fall.place] < fall.margin:  # in a slow decline, neighbours differ too little
            donor = fall.reference

        def score(subject: Subject) -> Array:
            if closed_loop:
                return run_episodes(subject, self.episodes, seed=self.streams.fresh("trades"), label="a trade").outcomes
            # Each unit counts alike, and no part can lose much more than all that is at stake.
            errors, own = Vitals.of(subject, self.data, self.streams).totals, self.vitals[fall.place].totals
            shares = [
                errors.get(one.name, own[one.name]) / (own[one.name] + thresholds.NEGLIGIBLE_ERROR) for one in found
            ]
            return np.asarray(-np.minimum(shares, 2).mean(0))

        try:
            good, bad = self.checkpoints.load(donor), self.checkpoints.load(fall.place)
            now, worse = Vitals.of(good, self.data, self.streams).levels, self.vitals[fall.place].levels
            if now == worse and now != self.vitals[donor].levels:
                return "Loading one checkpoint overwrites the other. Make each function build a network of its own."
            return trade(donor, good, bad, score, closed_loop, self.alpha)
        except InputError as error:
            return str(error)


def timeline(
    checkpoints: Mapping[Any, Any] | str | os.PathLike[str],
    episodes: int = 30,
    *,
    held_out: Given | None = None,
    scan: int = 12,
    margin: float | None = None,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Timeline:
    """Measure a training run, and find the first checkpoint from which it is lastingly worse.

    Args:
        checkpoints: By label, subjects or functions that make one. Or FILE[:NAME] of such a dict. They are taken in
            the order of the counters in their labels, or else in the given order.
        episodes: Closed-loop episodes for each checkpoint that is run. With 0, or with only logs, vitals decide.
        held_out: The episodes that vitals are measured on. By default new ones, or the first checkpoint's logs.
        scan: How many checkpoints are run in closed loop at first. Bisection adds those that it needs.
        margin: The smallest loss of return that counts as a break.
    """
    require_count("episodes", episodes, 0)
    require_count("scan", scan, 2)
    if margin is not None and not 0 < margin < np.inf:
        raise InputError(f"margin must be a positive number, not {margin!r}.")
    given = load_checkpoints(checkpoints) if isinstance(checkpoints, str | os.PathLike) else checkpoints
    study = _Study(Checkpoints(given), episodes, margin, Streams.of(seed), alpha)
    study.gather(held_out)
    study.scan(scan)
    worse = list(study.vital_breaks(gross=False))
    of_outcome = study.outcome_break(worse)
    found = study.first_breaks(of_outcome, worse)
    told = {(one.name, one.fall.place) for one in found}
    others = [one for one in (of_outcome, *worse) if one and (one.name, one.fall.place) not in told]
    return Timeline(
        labels=study.checkpoints.labels,
        failures=study.checkpoints.failed,
        crash=study.checkpoints.first_crash(),
        shortened=sorted(study.checkpoints.shortened),
        measured=study.vitals,
        outcomes={place: level(runs) for place, runs in sorted(study.runs.items())},
        unit=next((runs.unit for runs in study.runs.values()), "return"),
        breaks=found,
        others=others,
        unconfirmed=study.unconfirmed,
        dips=list(islice(study.dips(), _CONFIRMATIONS)),
        trades=study.trades(found) if found else None,
        last_loss=study.last_loss(),
        alpha=alpha,
        is_reordered=study.checkpoints.is_reordered,
        substituted=study.checkpoints.substituted,
    )
