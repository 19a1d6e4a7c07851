"""Which of a diagnosis's tasks run: those that were asked for, for as long as there is time."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from worldprobe.core.deadlines import OutOfTime, stop_if_late, until
from worldprobe.core.errors import ModelCallError


@dataclass
class Schedule:
    """A task is done whole or not at all, so the tasks that were not reached say all that the clock did.

    Attributes:
        unwanted: The names of the checks and families that the user left out.
        deadline: On the clock of `time.monotonic`.
        skipped_claims: The names of the claims that the user left out.
        script: In a replay, the tasks that the first run did not reach. It stands in for the clock.
        failures: By task, the exception with which the user's model ended it.
    """

    unwanted: frozenset[str] = frozenset()
    deadline: float = math.inf
    script: Collection[str] = ()
    skipped_claims: frozenset[str] = frozenset()
    unreached: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def attempt[Done](
        self, task: str, work: Callable[[], Done], share: float = 1.0, *, propagate_errors: bool = False
    ) -> Done | None:
        """Return the result of `work`, or None if it takes more than that `share` of the remaining time, or fails.

        Most tasks call the user's model with inputs that their agent never produces, which it may rightly reject. Such
        an exception is recorded in `failures`. It propagates only if `propagate_errors`.
        """
        if task not in self.script:
            try:
                with until(time.monotonic() + share * self.seconds_left):
                    stop_if_late()
                    return work()
            except OutOfTime:
                pass
            except ModelCallError as error:
                if propagate_errors:
                    raise
                self.failures[task] = str(error)
                return None
        self.unreached.append(task)
        return None

    @property
    def incomplete_tasks(self) -> list[str]:
        return [*self.unreached, *self.failures]
