"""What a diagnosis may spend, and how sure it must be."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from worldprobe.core.errors import InputError, require_count

type Effort = Literal["quick", "default", "thorough"]


class _Allowance(NamedTuple):
    episodes: int
    heats: tuple[int, ...]
    trade: str


_EFFORTS = {
    "quick": _Allowance(
        40,
        (8, 16),
        "A quick run: repairs get at most 16 episodes in the heats and 40 in the final, so small faults may be missed.",
    ),
    "default": _Allowance(100, (8, 16, 32), ""),
    "thorough": _Allowance(
        300,
        (16, 32, 64),
        "A thorough run: repairs get 64 episodes in the heats and 300 in the final, and the audit goes to rung 4.",
    ),
}
_LOOKS = (0.2, 0.4, 0.7, 1.0)
"""The planned looks at a final, as shares of its most episodes."""
_FEWEST_TO_LOOK = 12
_ROUND_SHARES = (0.6, 0.25, 0.15)
"""Each round's share of the error rate for finals. Most reports need only the first."""
ROUNDS = len(_ROUND_SHARES)
_NUMBER = r"\d+(?:\.\d+)?"
_UNITS = {
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
}


def seconds_in(budget: float | str | None) -> float | None:
    """A number of seconds, from one or from text such as "90s", "10m" or "1h30m"."""
    if not isinstance(budget, str):
        return budget
    text = budget.lower().replace(" ", "")
    if not re.fullmatch(f"{_NUMBER}|({_NUMBER}({'|'.join(_UNITS)}))+", text):
        raise InputError(f"The budget {budget!r} is not a length of time. Write it as 90s, 10m or 1h30m.")
    return sum(float(number) * _UNITS.get(unit, 1) for number, unit in re.findall(f"({_NUMBER})([a-z]*)", text))


def names_in(given: str | Sequence[str]) -> tuple[str, ...]:
    """From a list of names, any of which may be several with commas between."""
    items = [given] if isinstance(given, str) else given
    return tuple(name.strip() for item in items for name in str(item).rstrip(", ").split(","))


@dataclass(frozen=True)
class Settings:
    """The settings of one diagnosis.

    Attributes:
        episodes: The most paired closed-loop episodes that one condition gets. By default 40, 100 or 300, by effort.
        margin: The smallest difference in outcome that matters. By default it is set from the heats.
        alpha: The chance of any false claim in the whole report.
        budget: Seconds after which the diagnosis reports what it knows.
        only, skip: The names of checks and searches to run alone, or to leave out.
    """

    seed: int = 0
    episodes: int | None = None
    margin: float | None = None
    effort: Effort = "default"
    alpha: float = 0.05
    budget: float | None = None
    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.effort not in _EFFORTS:
            raise InputError(f"effort must be one of {list(_EFFORTS)}, not {self.effort!r}.")
        require_count("seed", self.seed, least=0)
        require_count("episodes", self.runs, least=4)
        if self.margin is not None and not 0 <= self.margin < math.inf:
            raise InputError(f"margin must be a number from 0 up, not {self.margin!r}.")
        if self.budget is not None and not (isinstance(self.budget, int | float) and 0 < self.budget < math.inf):
            raise InputError(f"budget must be a positive number of seconds, not {self.budget!r}.")
        if not 0 < self.alpha < 1:
            raise InputError(f"alpha must be between 0 and 1, not {self.alpha!r}.")

    @property
    def runs(self) -> int:
        return _EFFORTS[self.effort].episodes if self.episodes is None else self.episodes

    @property
    def recorded(self) -> int:
        """How many of the agent's own episodes are kept."""
        return min(_EFFORTS[self.effort].heats[1], self.runs)

    @property
    def heats(self) -> tuple[int, ...]:
        """The episodes after which losers are dropped."""
        return tuple(sorted({min(stop, self.runs) for stop in _EFFORTS[self.effort].heats}))

    @property
    def stops(self) -> tuple[int, ...]:
        """Where the heats' arms can pause. Only the agent's and the floors' go on to the last."""
        return tuple(sorted({*self.heats, self.runs}))

    @property
    def looks(self) -> tuple[int, ...]:
        return tuple(sorted({min(max(round(share * self.runs), _FEWEST_TO_LOOK), self.runs) for share in _LOOKS}))

    # Of the report's error rate, two fifths go to the checks, two fifths to the finals and one to the bound.

    def alpha_of_a_check(self, checks: int) -> float:
        """Every check may run before and after each round, and the search for edits counts as one more."""
        return 0.4 * self.alpha / (checks + 1) / (ROUNDS + 1)

    def alpha_of_a_final(self, number: int) -> float:
        return 0.4 * self.alpha * _ROUND_SHARES[number]

    @property
    def alpha_of_bound(self) -> float:
        return 0.2 * self.alpha

    @property
    def trade(self) -> str:
        """What this effort gave up, if anything."""
        return _EFFORTS[self.effort].trade
