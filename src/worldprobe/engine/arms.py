"""Paired closed-loop conditions that can be extended by more episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from worldprobe.core.arrays import Array
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.engine.behaviours import Behaviour
from worldprobe.engine.loop import Runs
from worldprobe.engine.runs import run_episodes


@dataclass(eq=False)
class Arm:
    """One condition, run only as far as it is asked for.

    Attributes:
        stops: The numbers of episodes at which it can pause. A model's noise is keyed by its block of episodes, so
            arms are paired if they share `streams` and `stops`.
        record: How many of the first episodes to keep.
    """

    subject: Subject
    streams: Streams
    stops: Sequence[int]
    label: str
    behaviour: Behaviour | None = None
    record: int = 0
    _stretches: list[Runs] = field(default_factory=list)

    @property
    def count(self) -> int:
        """How many episodes have been run."""
        return self.stops[len(self._stretches) - 1] if self._stretches else 0

    def runs(self, stop: int) -> Runs:
        """The episodes up to one of the `stops`."""
        while self.count < stop:
            first = self.count
            stretch = run_episodes(
                self.subject,
                self.stops[len(self._stretches)] - first,
                first=first,
                seed=self.streams,
                behaviour=self.behaviour,
                record=first < self.record,
                label=self.label,
            )
            self._stretches.append(stretch)
        return Runs.join(self._stretches[: self.stops.index(stop) + 1])

    def outcomes(self, stop: int) -> Array:
        return self.runs(stop).outcomes
