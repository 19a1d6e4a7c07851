"""Which offline number follows the outcome over a run."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.core.stats import Estimate, rank_correlation
from worldprobe.evidence.readings import correlation

FEWEST_CHECKPOINTS = 5


class Tracking(NamedTuple):
    """Attributes:
    ranks: The rank correlation with the outcome over checkpoints.
    changes: The correlation of their changes between neighbours, which a shared trend does not give.
    """

    ranks: Estimate
    changes: float

    @property
    def merit(self) -> float:
        return abs(self.ranks.value + self.changes)


def tracking(vitals: Mapping[str, Array], outcomes: Array, alpha: float) -> dict[str, Tracking]:
    """For each vital that varies, the best first. All arrays have one number for each checkpoint."""
    if len(outcomes) < FEWEST_CHECKPOINTS or not np.ptp(outcomes):
        return {}
    varying = {name: values for name, values in vitals.items() if np.isfinite(values).all() and np.ptp(values)}
    found = {
        name: Tracking(
            rank_correlation(values, outcomes, alpha / len(varying)), correlation(np.diff(values), np.diff(outcomes))
        )
        for name, values in varying.items()
    }
    return dict(sorted(found.items(), key=lambda pair: -pair[1].merit))
