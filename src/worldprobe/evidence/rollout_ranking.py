"""Ranks channels, episodes and steps by the model's one-step error."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from worldprobe.core import stats
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.evidence.rollout_errors import RECURSIVE, UNCHANGED, Errors

_MIN_SCALE = 0.02
"""In standard deviations of the channel. It keeps a slowly changing channel from always ranking first."""


@dataclass(frozen=True, eq=False)
class ErrorRanking:
    """`deviations` holds each channel's standard deviation in the data. All rankings put the largest error first."""

    errors: Errors
    deviations: Array

    def _compute_rmse(self, method: str) -> Array:
        return np.asarray(np.sqrt(self.errors.squared[method][:, 0].sum(0) / self.errors.counts[:, 0].sum()))

    @cached_property
    def scale(self) -> Array:
        """Each channel's typical one-step change, or infinity for a constant channel."""
        scale = np.maximum(self._compute_rmse(UNCHANGED), _MIN_SCALE * self.deviations)
        return np.where(self.deviations > 0, scale, np.inf)

    def rank_channels(self) -> list[int]:
        """Order channel indices by one-step RMSE, divided by `scale`."""
        return [int(index) for index in np.argsort(-self._compute_rmse(RECURSIVE) / self.scale, kind="stable")]

    def rank_episodes(self, channel: int) -> list[int]:
        """Order the indices of the measured episodes by one-step RMSE in `channel`."""
        errors = self.errors
        totals = stats.sums(errors.squared[RECURSIVE][:, 0, channel], errors.episode)
        order = np.argsort(-totals / stats.sums(errors.counts[:, 0], errors.episode), kind="stable")
        return [int(index) for index in np.unique(errors.episode)[order]]

    def find_worst_start(self, data: Episodes, episode: int, channel: int, horizon: int) -> int:
        """Return the transition of `episode` with the largest error in `channel`, of those that fit `horizon` steps."""
        rows = np.flatnonzero(data.episode[self.errors.starts] == episode)
        starts = self.errors.starts[rows]
        fits = data.remaining[starts] >= min(horizon, data.remaining[starts].max())
        return int(starts[fits][self.errors.first_step[rows[fits], channel].argmax()])
