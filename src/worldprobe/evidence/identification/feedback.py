"""Logs whose actions are pure feedback, in which a model's parameters trade off against the controller's gains."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from worldprobe.core import nests
from worldprobe.core.episodes import Episodes
from worldprobe.core.stats import Estimate

MAX_EXCITATION = 1e-3
"""An action is pure feedback if the observation leaves less than this fraction of its variance unexplained."""
_MAX_CHANNELS, _MIN_ROWS_PER_WEIGHT = 256, 10


def is_pure_feedback(data: Episodes) -> bool:
    """Return whether some varying action is a linear function of the observation from which it is taken."""
    width = nests.width(data.observations)
    if not data.has_actions or width > _MAX_CHANNELS or len(data.step) < _MIN_ROWS_PER_WEIGHT * (width + 1):
        return False
    observations = np.nan_to_num(nests.flatten(nests.take(data.observations, data.origin)))
    inputs, actions = np.column_stack([observations, np.ones(len(observations))]), nests.flatten(data.actions)
    residuals = actions - inputs @ np.linalg.lstsq(inputs, actions)[0]
    return bool(((residuals.var(0) < MAX_EXCITATION * actions.var(0)) & (np.ptp(actions, axis=0) > 0)).any())


def widen_interval(estimate: Estimate, bounds: Iterable[float]) -> Estimate:
    """Return `estimate` with the smallest interval that also covers `bounds`."""
    limits = [estimate.low, estimate.high, *bounds]
    return replace(estimate, low=min(limits), high=max(limits))
