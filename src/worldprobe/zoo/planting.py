"""What a planted fault is, and which wordings of its cause are true."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import worldprobe as wp

Rng = np.random.Generator
SIZE_TOLERANCE = 1.35
"""A stated size is true if it is within this factor of the planted one."""


def without_names(sentence: str) -> str:
    """With "observation[2] (angular velocity)" as "observation[2]"."""
    return re.sub(r"(?<=\]) \([^)]*\)", "", sentence)


@dataclass(frozen=True)
class Cause:
    """What a true statement of the cause must say.

    Attributes:
        words: A regular expression.
        channels: The channels at fault. A statement that names another is false.
        size: The factor in "N times too large".
    """

    words: str
    channels: Sequence[str] = ()
    size: float | None = None

    def stated_in(self, summary: str, every_channel: Iterable[str]) -> bool:
        summary = without_names(summary)  # a channel's name is no word of the cause
        named = {name for name in every_channel if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", summary)}
        if not re.search(self.words, summary) or (self.channels and not named <= set(self.channels)):
            return False
        if self.size is None:
            return True
        stated = re.search(r"([\d.]+) times", summary)
        return stated is not None and 1 / SIZE_TOLERANCE < float(stated[1]) / self.size < SIZE_TOLERANCE


def misread(gain: float, channels: Sequence[str] = ()) -> Cause:
    """The cause of multiplying a signal by `gain`."""
    return Cause("too large" if gain > 1 else "too small", channels, max(gain, 1 / gain))


class Planted(NamedTuple):
    """A faulty subject. With no `causes`, whatever a report names as the cause is false."""

    subject: wp.Subject
    causes: Sequence[Cause] = ()


Plant = Callable[[wp.Subject, Any, Rng], Planted]


@dataclass(frozen=True)
class Fault:
    """Attributes:
    plant: Takes a healthy subject, its stock and a generator, and draws its own channel and size.
    suits: Whether it can be planted in a stock.
    wiring: Whether an edit at the model's interfaces undoes it.
    spoils_experiment: Whether its harm is to the evaluation, and not to the return.
    """

    name: str
    components: tuple[str, ...]
    plant: Plant
    suits: Callable[[Any], bool]
    wiring: bool = False
    spoils_experiment: bool = False


class Catalogue(dict[str, Fault]):
    """Faults by name."""

    def add(self, component: str, suits: Callable[[Any], bool], **kind: bool) -> Callable[[Plant], Plant]:
        def register(plant: Plant) -> Plant:
            name = plant.__name__.replace("_", "-")
            self[name] = Fault(name, (component,), plant, suits, **kind)
            return plant

        return register


def log_uniform(rng: Rng, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))
