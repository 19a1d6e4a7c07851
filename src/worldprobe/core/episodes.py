"""Episodes in memory: always T+1 observations and T actions, action t taken from observation t."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from worldprobe.core import nests
from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array, to_host
from worldprobe.core.errors import InputError
from worldprobe.core.lazy import MOST_BYTES, Lazy, end_to_end
from worldprobe.core.nests import Nest

_EXTRA_ROWS = {"observations": 1, "actions": 0, "rewards": 0, "states": 1, "times": 1}
_MOST_FROM_DISK = 2**28


@dataclass(frozen=True, eq=False)
class Episode:
    """One run.

    Attributes:
        observations: A nest of arrays `[T+1, ...]`.
        actions: Float `[T, A]`, or integer `[T]` for a Discrete space. A clip that has none gets `[T, 0]`.
        rewards: `[T]`; reward t follows action t.
        terminated: True if the task ended, False if the run was cut short, None if unknown.
        states: The true state `[T+1, S]`, where it is known.
        times: Seconds, `[T+1]`.
        cut_short: The log lacks the run's last observation, so its last transition, with any termination, is not here.
        last_reward: The reward of that missing transition, where the log holds it.
        first_reward: What was earned before the first whole step of a log that was resampled.
        multi_discrete: Whether `actions` are labels `[T, A]`, and stay integers.
    """

    observations: Nest
    actions: Array = field(default=None)  # type: ignore[arg-type]
    rewards: Array | None = None
    terminated: bool | None = None
    states: Array | None = None
    times: Array | None = None
    name: str = ""
    cut_short: bool = False
    last_reward: float | None = None
    first_reward: float = 0.0
    multi_discrete: bool = False

    def __post_init__(self) -> None:
        observations = self.observations
        if isinstance(observations, list):
            nested = bool(observations) and isinstance(observations[0], dict)
            observations = (
                {k: np.array([o[k] for o in observations]) for k in observations[0]}
                if nested
                else np.array(observations)
            )
        fields = vars(self)
        fields["observations"] = nests.apply(_frames, observations)
        if fields["actions"] is None:
            fields["actions"] = np.zeros((max(nests.rows(self.observations) - 1, 0), 0), np.float32)
        fields["actions"] = (_labels if self.multi_discrete else _actions)(to_host(self.actions))
        if not len(self.actions):
            raise InputError(f"{self._place} has no transition. It needs at least two observations and one action.")
        for leaf in nests.leaves(self.observations):
            self._require_rows("observations", leaf)
        for name, standard in (("rewards", _column), ("times", _column), ("states", _matrix)):
            if fields[name] is not None:
                fields[name] = standard(to_host(fields[name]))
                self._require_rows(name, fields[name], flat=standard is _column)

    @property
    def _place(self) -> str:
        return f"Episode {self.name}".strip()

    def _require_rows(self, name: str, values: Array, flat: bool = False) -> None:
        steps = len(self.actions)
        if len(values) != steps + _EXTRA_ROWS[name] or (flat and values.ndim != 1):
            raise InputError(
                f"{self._place} has {steps} actions, so it needs {steps + _EXTRA_ROWS[name]} {name}, but their shape "
                f"is {list(values.shape)}. An episode is T+1 observations, T actions and T rewards."
            )

    def __len__(self) -> int:
        return len(self.actions)

    def between(self, start: int, stop: int) -> "Episode":
        """Transitions `start` to `stop`, as an episode."""
        observations, states, times = nests.take((self.observations, self.states, self.times), np.s_[start : stop + 1])
        actions, rewards = nests.take((self.actions, self.rewards), np.s_[start:stop])
        whole = stop >= len(self)
        return Episode(
            observations,
            actions,
            rewards,
            self.terminated and whole,
            states,
            times,
            self.name,
            self.cut_short and whole,
            self.last_reward if whole else None,
            0.0 if start else self.first_reward,
            self.multi_discrete,
        )

    @property
    def total_reward(self) -> float | None:
        """All the reward that the log holds for this run."""
        return (
            None if self.rewards is None else self.first_reward + float(self.rewards.sum()) + (self.last_reward or 0.0)
        )

    @property
    def ends_task(self) -> bool:
        """Whether the last transition here is the one that terminated."""
        return bool(self.terminated) and not self.cut_short

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in nests.leaves(self.observations))


def _frames(values: Any) -> Any:
    if isinstance(values, Lazy) and values.ndim > 1:
        return values
    values = to_host(values)
    return values[:, None] if values.ndim == 1 else values


def _actions(values: Array) -> Array:
    if values.dtype.kind not in "iub":
        return _matrix(values)
    return values.astype(np.int64, copy=False) if values.ndim == 1 else _matrix(values.astype(np.float64))


def _labels(values: Array) -> Array:
    if (values != np.round(values)).any():
        raise InputError("MultiDiscrete actions are whole numbers, but the logs' are not. Check the action columns.")
    return _matrix(values).astype(np.int64, copy=False)


def _matrix(values: Array) -> Array:
    return values if values.ndim == 2 else values.reshape(len(values), math.prod(values.shape[1:]))


def _column(values: Array) -> Array:
    return values[:, 0] if values.ndim == 2 and values.shape[1] == 1 else values


@dataclass(frozen=True, eq=False, repr=False)
class Episodes:
    """A set of episodes with the same channels.

    Per-step arrays join the episodes end to end. Frames number the observations and transitions
    number the actions; `origin` maps each transition to the frame it starts from.

    Attributes:
        angles: The period of each observation channel that is an angle, by name.
        notes: What was done to the data on the way in. The report repeats them.
        unread_clocks: The columns that were not read as the time but rise as a clock would, with their usual step.
        actions_normalised: Whether the log's format holds actions in [-1, 1], whatever the environment's bounds are.
    """

    items: Sequence[Episode]
    observation_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()
    state_names: tuple[str, ...] = ()
    angles: Mapping[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    unread_clocks: Mapping[str, float] = field(default_factory=dict)
    actions_normalised: bool = False

    @staticmethod
    def of(given: "Episodes | Sequence[Episode]") -> "Episodes":
        if isinstance(given, Episodes):
            return given
        if not isinstance(given, list | tuple) or not all(isinstance(item, Episode) for item in given):
            raise InputError("episodes takes what wp.read_episodes(...) returns, or a list of wp.Episode.")
        return Episodes(given)

    def __post_init__(self) -> None:
        items = tuple(item if item.name else replace(item, name=str(i)) for i, item in enumerate(self.items))
        if not items:
            raise InputError("There are no episodes. Give at least one.")
        object.__setattr__(self, "items", items)
        first, expected = items[0], _channels(items[0])
        for item in items[1:]:
            if _channels(item) != expected:
                raise InputError(
                    f"Episode {item.name} holds {_channels(item)}, but episode {first.name} holds {expected}. "
                    "All episodes need the same channels."
                )
        for stem, values in (("observation", first.observations), ("action", first.actions), ("state", first.states)):
            if values is not None and not getattr(self, f"{stem}_names"):
                object.__setattr__(self, f"{stem}_names", nests.channel_names(values, stem))
        if unknown := set(self.angles) - set(self.observation_names):
            raise InputError(f"angles names {sorted(unknown)}, but the channels are {list(self.observation_names)}.")

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Episode]:
        return iter(self.items)

    def __getitem__(self, index: Any) -> Any:
        """An `Episode` for a number; `Episodes` for a slice or a list of numbers."""
        if isinstance(index, int | np.integer):
            return self.items[int(index)]
        return replace(self, items=[self.items[i] for i in np.arange(len(self))[index]])

    def __add__(self, other: Iterable[Episode]) -> "Episodes":
        return replace(self, items=[*self, *other])

    def __repr__(self) -> str:
        return f"Episodes({len(self)} episodes, {self.lengths.sum()} transitions)"

    @cached_property
    def lengths(self) -> Array:
        return np.array([len(item) for item in self])

    @cached_property
    def first_frames(self) -> Array:
        return np.asarray(np.cumsum(self.lengths + 1) - self.lengths - 1)

    @cached_property
    def episode(self) -> Array:
        """The episode of each transition."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def origin(self) -> Array:
        return np.arange(len(self.episode)) + self.episode

    @cached_property
    def step(self) -> Array:
        """The place of each transition in its episode."""
        return np.asarray(self.origin - self.first_frames[self.episode])

    @cached_property
    def frame_episode(self) -> Array:
        return np.repeat(np.arange(len(self)), self.lengths + 1)

    @cached_property
    def frame_step(self) -> Array:
        return np.arange(len(self.frame_episode)) - self.first_frames[self.frame_episode]

    @cached_property
    def remaining(self) -> Array:
        """Transitions left in the episode, this one included."""
        return np.asarray(self.lengths[self.episode] - self.step)

    @cached_property
    def observations(self) -> Nest:
        """Beyond 2 GB, or 256 MB on disk, they stay where they are, and only the rows asked for are read."""
        mapped = any(
            isinstance(getattr(x, "base", None), np.memmap) for e in self for x in nests.leaves(e.observations)
        )
        if sum(item.nbytes for item in self) > (_MOST_FROM_DISK if mapped else MOST_BYTES):
            return nests.apply(lambda *parts: end_to_end(parts, "these observations"), *(e.observations for e in self))
        return nests.apply(_joined, *(nests.to_host(item.observations) for item in self))

    @cached_property
    def actions(self) -> Array:
        return _joined(*(item.actions for item in self))

    @property
    def has_actions(self) -> bool:
        return self.items[0].actions.size > 0

    @cached_property
    def rewards(self) -> Array | None:
        return None if self.items[0].rewards is None else np.concatenate([np.asarray(e.rewards) for e in self])

    @cached_property
    def states(self) -> Array | None:
        return None if self.items[0].states is None else _joined(*(np.asarray(item.states) for item in self))

    @cached_property
    def terminals(self) -> Array | None:
        """Whether each transition ended the task, if that is known for every episode."""
        if any(item.terminated is None for item in self):
            return None
        return np.asarray((self.remaining == 1) & np.array([item.ends_task for item in self])[self.episode])

    @cached_property
    def action_space(self) -> Actions:
        """The range of the recorded actions."""
        return Actions(np.asarray(self.actions.min(0)), np.asarray(self.actions.max(0)))

    def sample(self, most_bytes: int = 2**28, most_steps: int = 200_000) -> "Episodes":
        """These episodes, or a fixed random choice of them that is small enough to work on. The notes say which."""
        order = np.random.default_rng(0).permutation(len(self))
        sizes = np.cumsum([self.items[index].nbytes for index in order.tolist()])
        count = max(1, int(np.sum((sizes <= most_bytes) & (np.cumsum(self.lengths[order]) <= most_steps))))
        if count == len(self):
            return self
        note = f"The logs are large, so {count} of their {len(self)} episodes, chosen at random, were used."
        return replace(self[np.sort(order[:count])], notes=(*self.notes, note))

    def digest(self) -> str:
        """SHA-256 of the numbers, whatever file they came from."""
        digest = hashlib.sha256()
        for item in self:
            for leaf in nests.leaves((item.observations, item.actions, item.rewards, item.states, item.times)):
                digest.update(str(leaf.shape).encode() + np.ascontiguousarray(leaf).tobytes())
            digest.update(str(item.terminated).encode())
            if item.last_reward:
                digest.update(str(item.last_reward).encode())
        return digest.hexdigest()

    def in_units_of(self, space: Actions) -> "Episodes":
        """With normalised actions stretched to the space's bounds."""
        if not self.actions_normalised or space.shape != self.actions.shape[1:]:
            return self
        middle, radius = space.low + space.radius, space.radius
        items = [replace(item, actions=middle + radius * item.actions) for item in self]
        return replace(self, items=items, actions_normalised=False)

    def require_finite(self, lazy: bool = True) -> "Episodes":
        for name in _EXTRA_ROWS:
            for item in self:
                for leaf in nests.leaves(getattr(item, name)):
                    if leaf.dtype.kind == "f" and (lazy or not isinstance(leaf, Lazy)) and not np.isfinite(leaf).all():
                        bad = np.argwhere(~np.isfinite(leaf))[0]
                        raise InputError(
                            f"Episode {item.name}: {name}{bad.tolist()} is {leaf[tuple(bad)]}. "
                            "Fill in the value, or split the episode there."
                        )
        return self


def _joined(*parts: Array) -> Array:
    """With each row in one piece, since rows are what is taken from it."""
    return np.ascontiguousarray(np.concatenate(parts))


def _channels(item: Episode) -> dict[str, object]:
    return {
        "observations": nests.layout(item.observations),
        "actions": item.actions.shape[1:],
        "rewards": item.rewards is not None,
        "states": None if item.states is None else item.states.shape[1:],
    }


type Given = Episodes | Sequence[Episode]
"""Episodes, as a public function takes them."""
