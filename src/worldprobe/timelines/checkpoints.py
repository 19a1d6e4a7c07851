"""Opening a run's checkpoints one at a time, and carrying on past those that fail."""

import gc
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from worldprobe.core.errors import InputError, UserCodeError, user_code
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.evidence.clocks import Clock
from worldprobe.evidence.environment_matching import EnvironmentMatch, ReferenceEnvironment
from worldprobe.timelines.ordering import sort_checkpoint_labels

_WORK_TO_A_SWEEP = 5


class Checkpoints:
    """They go by their place in the run.

    Attributes:
        failed: Why each of those that could not be loaded or run could not.
        crashed: Those of them that loaded, and raised when they were run.
        shortened: Those whose episodes are cut to the others' length.
        is_reordered: Whether the labels' counters changed the order in which they were given.
    """

    def __init__(self, given: Mapping[Any, Any]) -> None:
        if not isinstance(given, Mapping) or len(given) < 2:
            raise InputError('A timeline takes a dict of two or more checkpoints, as in {"step 1": subject, ...}.')
        self.labels, self._given = sort_checkpoint_labels(list(given)), given
        self.is_reordered = self.labels != list(given)
        self._reference: ReferenceEnvironment | None = None
        self._needs_substitution: dict[int, bool] = {}
        self.failed: dict[int, str] = {}
        self.crashed: set[int] = set()
        self.shortened: set[int] = set()
        self._clock: Clock | None = None
        self._made, self._next_sweep = False, 0.0
        ends = dict.fromkeys((len(given) // 2, 0, len(given) - 1))
        clocks = [clock for place in ends if (clock := self.attempt(place, Clock.of))]
        # Of the first, the middle and the last, two outvote one.
        self._clock = max(clocks, key=clocks.count, default=None)

    @property
    def working(self) -> list[int]:
        return [place for place in range(len(self.labels)) if place not in self.failed]

    def load(self, place: int) -> Subject:
        """On the run's own clock."""
        with user_code("Loading it"):
            subject = self._given[self.labels[place]]
            self._made = callable(subject)
            subject = subject() if self._made else subject
        if not isinstance(subject, Subject):
            raise InputError(f"It is a {type(subject).__name__}. Give a Subject, or a function that makes one.")
        if (first := self._clock) is None:
            return subject
        clock = Clock.of(subject)
        if difference := first.differs_from(clock):
            raise InputError(f"It cannot be held against the others, as {difference}")
        if first.length and clock.length and clock.length < first.length:
            raise InputError(
                f"Its episodes last {clock.length} steps, and others' {first.length}. Give all one max_steps."
            )
        if first.length and clock.length != first.length:
            self.shortened.add(place)
            subject = replace(subject, max_steps=first.length)
        return self._match_environment(place, subject)

    @property
    def substituted(self) -> list[int]:
        """The indices of the checkpoints whose own environment gives different rewards than the reference."""
        return sorted(index for index, is_substituted in self._needs_substitution.items() if is_substituted)

    def set_reference_environment(self, subject: Subject, streams: Streams) -> None:
        """Score every checkpoint that is loaded from now on by the rewards of `subject`'s environment."""
        self._reference = ReferenceEnvironment.from_subject(subject, streams)

    def _match_environment(self, index: int, subject: Subject) -> Subject:
        if self._reference is None or subject.env is None or subject.env is self._reference.env:
            return subject
        if index not in self._needs_substitution:
            match = self._reference.compare_with(subject, "It cannot be compared with the others")
            self._needs_substitution[index] = match is EnvironmentMatch.OTHER_REWARDS
        return replace(subject, env=self._reference.env) if self._needs_substitution[index] else subject

    def first_crash(self) -> int | None:
        """The place from which every checkpoint that loads raises when it is run, if an earlier one works."""
        return min((place for place in self.crashed if place > max(self.working)), default=None)

    def attempt[Found](self, place: int, work: Callable[[Subject], Found]) -> Found | None:
        """What `work` makes of a checkpoint, which is let go afterwards. None if either fails."""
        subject = None
        try:
            subject = self.load(place)
            return work(subject)
        except InputError as error:
            self.failed[place] = str(error)
            if subject is not None and isinstance(error, UserCodeError):
                self.crashed.add(place)
            return None
        finally:
            del subject
            self._let_go()

    def _let_go(self) -> None:
        """A network whose parts refer to each other would outlive the next one's loading. Quick loads skip it."""
        if self._made and (start := time.monotonic()) > self._next_sweep:
            gc.collect()
            self._next_sweep = start + _WORK_TO_A_SWEEP * (time.monotonic() - start)

    def require_two(self) -> None:
        if len(self.working) < 2:
            place, why = next(iter(self.failed.items()))
            raise InputError(f"Fewer than two checkpoints work. The first to fail was {self.labels[place]}. {why}")
