"""What an intervention is measured on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from worldprobe.adapters.backends import Backend
from worldprobe.core import arrays, stats
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.errors import InputError
from worldprobe.core.stats import Estimate
from worldprobe.interpret.editing.edits import Action, Edit, Recorder
from worldprobe.interpret.editing.sites import Place

KEPT_VECTORS = 2000
_KEPT_OUTPUTS = 128


@dataclass(frozen=True, eq=False)
class Reading:
    """One run of a bench.

    Attributes:
        metric: One number per row, or a single number for all rows together.
        outputs: Each row's output, or its first 128 numbers.
        level: The mean of all outputs.
        broken: The share of rows whose output or metric is not finite.
    """

    metric: Array
    outputs: Array
    level: float
    broken: float

    @staticmethod
    def of(metric: Any, outputs: Tensor, most: int | None = _KEPT_OUTPUTS) -> "Reading":
        return Reading.each(arrays.to_host(metric)[None], outputs, most)[0]

    @staticmethod
    def each(metrics: Array, outputs: Tensor, most: int | None = _KEPT_OUTPUTS) -> list["Reading"]:
        """Several runs at once: one entry of `metrics` for each, and their outputs' rows one after another."""
        values, flat = metrics.astype(np.float64), outputs.reshape(len(metrics), len(outputs) // len(metrics), -1)
        if values.shape[1:] not in ((), (flat.shape[1],)):
            raise InputError(
                f"The metric returned shape {list(values.shape[1:])}. Return one number, "
                "or one per row of the output, whose first axis must be the batch."
            )
        kept = np.array(arrays.to_host(flat[..., :most]), np.float64)
        means = arrays.to_host(arrays.summable(flat).mean(2))  # not finite if any of the row's numbers is not
        levels = means.mean(1).tolist()
        broken = (~(np.isfinite(means) & np.isfinite(values).reshape(len(values), -1))).mean(1).tolist()
        return [Reading(values[run, ...], kept[run], levels[run], broken[run]) for run in range(len(values))]


class NoGradient(Exception):
    """Its text is a clause that says why."""


class Trace(NamedTuple):
    """`behaviour` gives the user's metric, or else the flat outputs `[B, K]`, on the model's device."""

    backend: Backend
    behaviour: Callable[[Sequence[Action]], Tensor]


class Bench(ABC):
    """Runs something with edits in place, always on the same inputs and the same random numbers."""

    @property
    def unit(self) -> str:
        return "metric"

    @property
    def output(self) -> str:
        """What the outputs are."""
        return "output"

    @property
    def noun(self) -> str:
        """What the independent units are."""
        return "inputs"

    @property
    def metric_is_distance(self) -> bool:
        """Whether the metric is a distance from this bench's own outputs, which two benches cannot share."""
        return False

    @property
    def unsigned(self) -> bool:
        """Whether the metric is a distance from the intact run, which every edit can only raise."""
        return False

    @property
    @abstractmethod
    def functions(self) -> Sequence[Any]:
        """The user's functions, in which modules are looked for."""

    @abstractmethod
    def run(self, actions: Sequence[Action]) -> Reading: ...

    def tracing(self) -> AbstractContextManager[Trace]:
        """The bench's behaviour as a function that gradients may pass through."""
        raise NoGradient("whole episodes pass no gradient")

    @property
    def draws(self) -> int:
        """How many times one run repeats its calls, with other random numbers."""
        return 1

    @abstractmethod
    def on(self, other: Any) -> "Bench":
        """The same bench on other inputs."""

    @abstractmethod
    def separate(self) -> "Bench | None":
        """The same bench on separate data, from which replacement values are taken."""

    @cached_property
    def intact(self) -> Reading:
        return self.run([])

    @cached_property
    def groups(self) -> Array:
        """The independent unit of each row."""
        return np.arange(len(self.intact.outputs))

    @cached_property
    def margin(self) -> float:
        metric = stats.worst_for_missing(self.intact.metric)
        return 0.05 * max(abs(float(metric.mean())), float(metric.std()))

    def run_each(self, variants: Sequence[Sequence[Edit]]) -> list[Reading]:
        return [self.run(variant) for variant in variants]

    def sampler(self) -> "Bench":
        """A cheap bench whose activations are like this one's."""
        return self

    def record(self, places: Sequence[Place], most: int | None = KEPT_VECTORS) -> dict[Place, Recorder]:
        recorders = {place: Recorder(place, most) for place in places}
        self.run(list(recorders.values()))
        return recorders

    def estimate(self, values: Array, alpha: float) -> Estimate:
        """The mean of per-row values, with its interval over independent units."""
        if values.ndim == 0:
            return stats.mean(values[None], alpha)
        return stats.grouped_ratio(values, np.ones(len(values)), self.groups, alpha)

    def change(self, reading: Reading) -> Array:
        """Per-row change of the metric. A value that is not finite counts as the worst seen."""
        if not (reading.broken or self.intact.broken):
            return np.asarray(reading.metric - self.intact.metric)
        edited, intact = stats.worst_for_missing(np.stack([reading.metric, self.intact.metric]))
        return np.asarray(edited - intact)
