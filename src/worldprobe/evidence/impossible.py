"""Clips that could not have happened, each made from a real one that it matches up to some step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episode, Episodes
from worldprobe.core.nests import Nest
from worldprobe.core.pictures import Camera, cameras_of
from worldprobe.evidence.objects import Backgrounds

TELEPORT, VANISHING, REVERSAL = KINDS = ("teleport", "vanishing", "time reversed")
_DONORS = 5


class Pair(NamedTuple):
    """`start` is the clip's first transition in the data."""

    start: int
    possible: Episode
    impossible: dict[str, Episode]


class Splicer:
    """Clips of `length` steps, whose frames are real up to number `event` - 1. Actions are never changed."""

    def __init__(self, data: Episodes, length: int, rng: np.random.Generator) -> None:
        self.data, self.length, self.rng = data, length, rng
        # Reversal replays the frames before the event, so there are at least as many of those.
        self.event = (length + 1) // 2 + 1
        self._backgrounds = {camera: Backgrounds(data, camera, self._reader(camera)) for camera in cameras_of(data)}

    def _reader(self, camera: Camera) -> Callable[[Array], Array]:
        return lambda frames: camera.of(nests.take(self.data.observations, frames))

    def pair(self, start: int, kinds: Sequence[str]) -> Pair:
        data, frames = self.data, self.data.origin[start] + np.arange(self.length + 1)
        name = f"{data[data.episode[start]].name}, from step {data.step[start]}"
        possible = Episode(
            nests.take(data.observations, frames),
            data.actions[start : start + self.length],
            name=name,
            multi_discrete=data.items[0].multi_discrete,
        )
        make = {TELEPORT: self._teleported, VANISHING: self._emptied, REVERSAL: self._reversed}
        impossible = {}
        for kind in kinds:
            later = make[kind](frames)
            # Where nothing moves, the altered clip is the real one.
            if later is not None and _gap(later, nests.take(data.observations, frames[self.event :])):
                seen = nests.concatenate([nests.take(possible.observations, np.s_[: self.event]), later])
                impossible[kind] = replace(possible, observations=seen)
        return Pair(start, possible, impossible)

    def _teleported(self, frames: Array) -> Nest:
        """Another stretch of the same episode, so that the scene stays. Of a few, the one that jumps furthest."""
        data, episode, count = self.data, self.data.frame_episode[frames[0]], len(frames) - self.event
        firsts = data.first_frames[episode] + np.arange(data.lengths[episode] + 2 - count)
        firsts = firsts[np.abs(firsts - frames[self.event] + 1) > 1]
        if not len(firsts):
            return None
        here = nests.take(data.observations, frames[self.event - 1 : self.event])
        donors = self.rng.choice(firsts, min(_DONORS, len(firsts)), replace=False)
        furthest = max(donors, key=lambda first: _gap(nests.take(data.observations, np.array([first])), here))
        return nests.take(data.observations, furthest + np.arange(count))

    def _reversed(self, frames: Array) -> Nest:
        return nests.take(self.data.observations, frames[self.event - 2 :: -1][: len(frames) - self.event])

    def _emptied(self, frames: Array) -> Nest:
        if not self._backgrounds:
            return None
        later = nests.take(self.data.observations, frames[self.event :])
        leaves = nests.named_leaves(later)
        for camera, backgrounds in self._backgrounds.items():
            scene = backgrounds.of(self.data.frame_episode[frames[self.event :]])
            leaves[camera.path] = scene.astype(leaves[camera.path].dtype)
        return nests.with_leaves(later, list(leaves.values()))


def _gap(first: Nest, second: Nest) -> float:
    return float(np.abs(nests.flatten(first) - nests.flatten(second)).mean())
