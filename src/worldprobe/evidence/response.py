"""How the real system answers actions: how late, and to what in them. This needs no model."""

from typing import NamedTuple

import numpy as np

from worldprobe.core import thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.evidence.experience import Projection, Raw
from worldprobe.fitting.regression import squared_residuals

LONGEST_DELAY = 12
_MOST_ROWS = 5000
_MOST_CHANNELS = 32
_ROWS_PER_WEIGHT = 5


class Delays(NamedTuple):
    """In steps. Each is None where the episodes cannot tell."""

    state: int | None
    observation: int | None

    @staticmethod
    def of(episodes: Episodes) -> "Delays":
        actions = Raw(episodes).actions
        state, observation = (
            None if nest is None else _onset(episodes, Projection.fit(nest, _MOST_CHANNELS)(nest), actions)
            for nest in (episodes.states, episodes.observations)
        )
        return Delays(state, observation)

    @property
    def total(self) -> int:
        """From sending an action to seeing its effect, as far as that is known."""
        return max(self.state or 0, self.observation or 0)

    @property
    def lengths(self) -> list[int]:
        """A position first shows a push a step after the speed does, so the delay that is seen may be one too long."""
        return [steps for steps in (self.total, self.total - 1) if steps > 0]

    @property
    def in_motors(self) -> bool:
        """Whether the motors may be late. Not if the true state answers at once."""
        return self.state != 0

    @property
    def pending(self) -> int:
        """How many actions may be waiting in the motors."""
        return self.total if self.state is None else self.state

    @property
    def in_sensors(self) -> bool:
        return bool(self.observation) and (self.state or 0) < self.total


def _left(gram: Array, pull: Array, total: Array, columns: Array) -> Array:
    """The squared error of a linear fit on some of the inputs."""
    weights = np.linalg.solve(gram[np.ix_(columns, columns)], pull[columns])
    return np.asarray(np.maximum(total - (weights * pull[columns]).sum(0), 1e-6 * total))


def _standardised(values: Array) -> Array:
    live = values.std(0) > 1e-7 * np.abs(values).mean(0)
    return np.asarray((values[:, live] - values[:, live].mean(0)) / values[:, live].std(0))


def _onset(episodes: Episodes, frames: Array, actions: Array) -> int | None:
    """The most recent action that helps to predict a change, beside the last two frames and all the other actions."""
    longest = int(min(LONGEST_DELAY, np.quantile(episodes.lengths, 0.75) - 1))
    rows = np.flatnonzero(episodes.step > 0)
    rows = rows[:: 1 + len(rows) // _MOST_ROWS]
    if not np.ptp(actions, axis=0).any() or len(rows) < _ROWS_PER_WEIGHT * (
        2 * frames.shape[1] + (longest + 1) * actions.shape[1]
    ):
        return None
    earlier, now, later = (np.nan_to_num(frames[episodes.origin[rows] + step]) for step in (-1, 0, 1))
    actions = _standardised(actions)
    moves = [actions[rows - lag] * (episodes.step[rows, None] >= lag) for lag in range(longest + 1)]
    # A channel that only records an action, as a queue of commands does, is no response to it.
    centred = (later - later.mean(0)) / (later.std(0) + 1e-300)
    records = np.abs(centred.T @ _standardised(np.hstack(moves))).max(1) > thresholds.RECORDS_AN_ACTION * len(rows)
    changes = _standardised((later - now)[:, ~records])
    blocks = [_standardised(np.hstack([now, now - earlier])[:, np.tile(~records, 2)]), *moves]
    if not changes.size:
        return None
    inputs, block_of = np.hstack(blocks), np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
    fit = inputs.T @ inputs + 1e-6 * len(rows) * np.eye(inputs.shape[1]), inputs.T @ changes, (changes**2).sum(0)
    full = _left(*fit, np.arange(inputs.shape[1]))
    shares = np.array(
        [(1 - full / _left(*fit, np.flatnonzero(block_of != 1 + lag))).max() for lag in range(longest + 1)]
    )
    chance = thresholds.BY_CHANCE * actions.shape[1] / len(rows)
    faint, clear = thresholds.RESPONSE
    if shares.max() < clear + chance:
        return None
    return int(np.flatnonzero(shares > max(faint, chance))[0])


class Response:
    """How well linear fits to some version of the actions explain the changes of the true state, or the observation."""

    def __init__(self, episodes: Episodes) -> None:
        self.rows = np.arange(0, len(episodes.step), 1 + len(episodes.step) // _MOST_ROWS)
        sources = [episodes.observations] + ([] if episodes.states is None else [episodes.states])
        frames = np.hstack([np.nan_to_num(Projection.fit(nest, _MOST_CHANNELS)(nest)) for nest in sources])
        now, later = (frames[episodes.origin[self.rows] + step] for step in (0, 1))
        self._known, self._changes = now, _standardised(later - now)
        self.actions = Raw(episodes).actions[self.rows]

    def _left(self, *actions: Array) -> Array:
        inputs = np.hstack([self._known, *actions])
        return np.asarray(squared_residuals(inputs, self._changes).mean(0) + 1e-6)

    def adds(self, more: Array, to: Array) -> bool:
        """Whether one version of the `actions` explains some change that another does not."""
        removed = 1 - self._left(to, more) / self._left(to)
        return bool(removed.max(initial=0) > thresholds.RESPONSE[1])
