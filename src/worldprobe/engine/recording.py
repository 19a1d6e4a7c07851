"""Keeping the steps of a block of episodes, in memory or on disk."""

import shutil
import tempfile
from collections.abc import Sequence

import numpy as np

from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episode, Episodes
from worldprobe.core.errors import InputError
from worldprobe.core.lazy import require_room
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Streams
from worldprobe.core.worlds import World

_MOST_IN_MEMORY = 2**27
_BESIDE_A_FRAME = 16
_SMALLEST_ON_DISK = 1024
"""Bytes. Beside smaller observations, the actions and states that stay in memory would be too much."""


def needs_disk(world: World, episodes: int) -> bool:
    """Whether a recording of so many episodes goes to disk. One that would fit nowhere is refused."""
    _, observation = world.reset(Streams().noise("reset", np.arange(1)))
    frame = sum(leaf.nbytes for leaf in nests.leaves(observation))
    size, what = episodes * (world.max_steps + 1) * (frame + _BESIDE_A_FRAME), f"Recording {episodes:,} episodes"
    if size <= _MOST_IN_MEMORY or frame < _SMALLEST_ON_DISK:
        require_room(size, what, "Lower record=, episodes or max_steps.")
        return False
    if size > (free := shutil.disk_usage(tempfile.gettempdir()).free):
        raise InputError(
            f"{what} would take {size / 2**30:.1f} GB, and {tempfile.gettempdir()} has {free / 2**30:.1f} GB free. "
            "Lower record=, episodes or max_steps, or set TMPDIR to a larger disk."
        )
    return True


class _Reel:
    """One array of the observation, step by step. Its file has no name, and goes when nothing reads it."""

    def __init__(self, first: Array, second: Array, on_disk: bool) -> None:
        # An environment may give whole numbers at its reset, and fractions later.
        self._shape, self._dtype, self._frames = first.shape, np.result_type(first, second), list[Array]()
        self._file = tempfile.TemporaryFile() if on_disk else None  # noqa: SIM115
        self.add(first)

    def add(self, frame: Array) -> None:
        if self._file is None:
            self._frames.append(frame)
        else:
            self._file.write(np.ascontiguousarray(frame, self._dtype).data)

    def by_episode(self) -> Array:
        if self._file is None:
            return np.stack(self._frames, 1)
        with self._file:
            self._file.flush()
            return np.memmap(self._file, self._dtype, "r").reshape(-1, *self._shape).swapaxes(0, 1)


class Recording:
    def __init__(self, observation: Nest, state: Array | None, on_disk: bool) -> None:
        self._first, self._on_disk = observation, on_disk
        self._reels: list[_Reel] = []
        self._states, self._moves = [state], list[Nest]()

    def add(self, action: Array, reward: Array, observation: Nest, state: Array | None) -> None:
        frames = nests.leaves(observation)
        if not self._reels:
            self._reels = [_Reel(*pair, self._on_disk) for pair in zip(nests.leaves(self._first), frames, strict=True)]
        for reel, frame in zip(self._reels, frames, strict=True):
            reel.add(frame)
        self._states.append(state)
        self._moves.append((action, reward))

    def episodes(
        self, world: World, names: Sequence[str], lengths: Array, terminated: Array, cut_short: Array
    ) -> Episodes | None:
        """Return the episodes that have a transition. Where `cut_short`, only the reward of the last step is kept."""
        frames = nests.with_leaves(self._first, [reel.by_episode() for reel in self._reels])
        states, (actions, rewards) = nests.stack(self._states, 1), nests.stack(self._moves, 1)
        transition_counts, items = lengths - cut_short, []
        for row in np.flatnonzero(transition_counts).tolist():
            count = transition_counts[row]
            episode_frames, episode_states = nests.take((frames, states), np.s_[row, : count + 1])
            items.append(
                Episode(
                    episode_frames,
                    actions[row, :count],
                    rewards[row, :count],
                    bool(terminated[row]),
                    episode_states,
                    name=names[row],
                    cut_short=bool(cut_short[row]),
                    last_reward=float(rewards[row, count]) if cut_short[row] else None,
                    multi_discrete=world.actions.multi_discrete,
                )
            )
        if not items:
            return None
        return Episodes(items, tuple(world.observation_names), state_names=tuple(world.state_names))
