"""The states that an intervention starts from, and matching them in pairs."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import spatial

from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Streams
from worldprobe.engine.imagination import encode
from worldprobe.engine.runtime import Runtime
from worldprobe.evidence.experience import Units, sample_rows
from worldprobe.fitting.regression import Scaler
from worldprobe.interpret.probing.sources import Targets, target_values

_LEAST_GAP = 0.5
_MISMATCH = 0.75
"""Of the gap in the variable that should differ, the most for one that should not. Both are in deviations."""


@dataclass(frozen=True, eq=False)
class States:
    """Frames of real episodes. If `latents` are given, they stand in for what the encoder makes of the frames."""

    episodes: Episodes
    frames: Array
    latents: Nest | None = None

    @staticmethod
    def sample(episodes: Episodes, count: int, streams: Streams, room: int = 1) -> "States":
        """Frames after the first of their episode, with `room` steps still to come."""
        moves = np.flatnonzero((episodes.step > 0) & (episodes.remaining >= room) & (Units.of(episodes).labels >= 0))
        if not len(moves):
            raise InputError(f"No episode has {room + 1} steps. Shorten the horizon.")
        return States(episodes, episodes.origin[sample_rows(moves, count, streams.generator("states"))])

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: Array) -> "States":
        return replace(self, frames=self.frames[index], latents=nests.take(self.latents, index))

    @property
    def moves(self) -> Array:
        """The transition that leaves each frame."""
        return self.frames - self.episodes.frame_episode[self.frames]

    @property
    def groups(self) -> Array:
        return Units.of(self.episodes).by_frame(self.episodes).labels[self.frames]

    def before(self, runtime: Runtime, streams: Streams) -> tuple[Nest, Array, Nest]:
        """The arguments of the `observe` call that arrives at each frame."""
        data = self.episodes
        if not data.frame_step[self.frames].all():
            raise InputError("An intervention cannot start at an episode's first frame. Choose later frames.")
        latents = nests.take(encode(runtime, data, streams), self.frames - 1)
        return latents, data.actions[self.moves - 1], nests.take(data.observations, self.frames)


def _amounts(episodes: Episodes, targets: Targets) -> dict[str, Array]:
    """A class counts as its place among the classes."""
    found = target_values(episodes, targets)
    return {
        k: v if v.dtype.kind == "f" else np.unique(v, return_inverse=True)[1].astype(float) for k, v in found.items()
    }


def match(
    episodes: Given,
    on: Targets,
    differ: Targets = None,
    *,
    pairs: int = 64,
    same_step: bool = False,
    room: int = 5,
) -> tuple[States, States]:
    """Base and source states from different episodes that agree most closely on the variables `on`.

    With `differ`, the source exceeds the base in that variable by at least half its deviation, and by plainly more
    than the two differ in any of `on`. There may be fewer pairs than were asked for, and some may share a source.
    Variables are named channels, or a dict of your own, as for `probe`. Each state has `room` steps
    after it, and the closest pair comes first.
    """
    episodes = Episodes.of(episodes).require_finite()
    require_count("pairs", pairs)
    if not on:
        raise InputError("on= takes at least one variable.")
    same = _amounts(episodes, on)
    differing = list(_amounts(episodes, differ).values()) if differ else []
    if len(differing) > 1:
        raise InputError(f"differ= takes one variable, and this is {len(differing)}.")
    left = episodes.lengths[episodes.frame_episode] - episodes.frame_step
    frames = np.flatnonzero((episodes.frame_step > 0) & (left >= room))
    if not len(frames):
        raise InputError(f"No episode has {room + 1} steps. Lower room.")
    values = np.column_stack([values[frames] for values in same.values()])
    points, owner = Scaler.fit(values)(values), episodes.frame_episode[frames]
    if same_step:
        points = np.column_stack([points, 1e6 * episodes.frame_step[frames]])
    distances, near = spatial.KDTree(points).query(points, list(range(1, min(64, len(frames)) + 1)))
    usable = (distances < 1e5) & (owner[near] > owner[:, None])
    if differ:
        level = differing[0][frames]
        gap = (level[near] - level[:, None]) / (level.std() + 1e-300)
        mismatch = np.zeros(near.shape)
        for column in points.T:
            mismatch = np.maximum(mismatch, np.abs(column[near] - column[:, None]))
        usable = (owner[near] != owner[:, None]) & (gap >= _LEAST_GAP) & (mismatch <= _MISMATCH * gap)
    distances = np.where(usable, distances, np.inf)
    best = distances.min(1)
    base = np.argsort(best, kind="stable")[: min(pairs, np.isfinite(best).sum())]
    if not len(base):
        problem = f"No two episodes have states that can be matched on {list(same)}"
        if differ:
            raise InputError(f"{problem} and yet differ in the other variable. Match on fewer, or give more episodes.")
        raise InputError(f"{problem}. Give more episodes.")
    return States(episodes, frames[base]), States(episodes, frames[near[base, distances[base].argmin(1)]])
