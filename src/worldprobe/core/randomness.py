"""Random streams keyed by seed, episode, step and role, so that conditions can be paired."""

import hashlib
import itertools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.core.errors import require_count
from worldprobe.core.global_generators import seed_globals

BIT_GENERATOR = "SFC64"
SEED_SCHEDULE = (
    "state = blake2b(seed, purpose, role, step, draw, size, episode // group); "
    "group = 50 episodes, which draw in turn, for a size up to 1024, and otherwise 1"
)
_GROUP = 50
_PER_THREAD = threading.local()

type Schedule = Callable[[str, int, int], np.random.Generator | None]


@dataclass(frozen=True)
class Streams:
    """Every random number of one experiment.

    Streams with different purposes are independent: that is what makes episodes fresh.
    `schedule(role, episode, step)` may supply the generator instead, to follow a published protocol.
    It is asked about every episode, or about the first `scheduled_episodes`.
    """

    seed: int = 0
    purpose: str = ""
    schedule: Schedule | None = None
    scheduled_episodes: int | None = None

    def __post_init__(self) -> None:
        require_count("seed", self.seed, least=0)

    @staticmethod
    def of(seed: "int | Streams") -> "Streams":
        return seed if isinstance(seed, Streams) else Streams(seed)

    def fresh(self, purpose: str) -> "Streams":
        return replace(self, purpose=f"{self.purpose}/{purpose}", schedule=None)

    def digest(self, *parts: object, size: int = 32) -> bytes:
        """Hashing, unlike adding offsets to a seed, cannot make two streams collide."""
        text = "\0".join(map(str, (self.seed, self.purpose, *parts)))
        return hashlib.blake2b(text.encode(), digest_size=size).digest()

    def key(self, *parts: object) -> int:
        """A 128-bit key."""
        return int.from_bytes(self.digest(*parts, size=16), "little")

    def generator(self, *parts: object) -> np.random.Generator:
        """One generator, for work that does not belong to an episode."""
        scheduled = self.schedule(str(parts[0]), 0, 0) if self.schedule else None
        return scheduled or keyed_generator(self.key(*parts))

    def noise(self, role: str, episodes: Array, step: int = 0) -> "Noise":
        return Noise(self, role, episodes, step)


def keyed_generator(key: int) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(key))


def _shared_generator() -> np.random.Generator:
    """Setting a generator's state is ten times cheaper than making one."""
    if not hasattr(_PER_THREAD, "generator"):
        _PER_THREAD.generator = keyed_generator(0)
    return _PER_THREAD.generator


def _restart(generator: np.random.Generator, digest: bytes) -> None:
    state = {"state": np.frombuffer(digest, "<u8")}
    generator.bit_generator.state = {"bit_generator": BIT_GENERATOR, "state": state, "has_uint32": 0, "uinteger": 0}


class Noise:
    """One stream per episode, for one role at one step. Draws have the episode axis first."""

    def __init__(self, streams: Streams, role: str, episodes: Array, step: int, rows: Array | None = None) -> None:
        self.streams, self.role, self.episodes, self.step = streams, role, episodes, step
        self._rows = slice(None) if rows is None else rows
        self._draws = 0

    def __len__(self) -> int:
        return len(self.episodes[self._rows])

    def spread(self, rows: Array) -> "Noise":
        """Noise whose row i repeats this one's row `rows[i]`: branches of an episode share their luck."""
        return Noise(self.streams, self.role, self.episodes, self.step, rows)

    def seed_globals(self) -> None:
        seed_globals(self.streams.key(self.role, self.episodes[0], self.step))

    def uniform(self, *shape: int) -> Array:
        """`[episodes, *shape]`, uniform on [0, 1)."""
        return self._fill(np.random.Generator.random, shape)

    def normal(self, *shape: int) -> Array:
        """`[episodes, *shape]`, standard normal."""
        return self._fill(np.random.Generator.standard_normal, shape)

    def words(self) -> Array:
        """One random 32-bit word per episode."""
        return (self.uniform() * 2**32).astype(np.uint32)

    def seeds(self) -> list[int]:
        """One 32-bit seed per episode, for code that brings its own generator."""
        return self.words().tolist()

    def _fill(self, draw: Callable[..., object], shape: tuple[int, ...]) -> Array:
        size, episodes = math.prod(shape), self.episodes
        # Restarting a generator costs as much as a thousand draws, so small draws of neighbours share one restart.
        group = _GROUP if size <= 1024 else 1
        groups, seats = np.divmod(episodes, group)
        values, shared = np.empty((len(episodes), size)), _shared_generator()
        edges = [0, *(np.flatnonzero((np.diff(groups) != 0) | (np.diff(seats) != 1)) + 1).tolist(), len(episodes)]
        for start, stop in itertools.pairwise(edges if len(episodes) else ()):
            _restart(shared, self.streams.digest(self.role, self.step, self._draws, size, groups[start]))
            if seats[start]:
                draw(shared, size=seats[start] * size)
            draw(shared, out=values[start:stop])
        for row, generator in self._scheduled.items():
            draw(generator, out=values[row])
        self._draws += 1
        return values.reshape(len(episodes), *shape)[self._rows]

    @cached_property
    def _scheduled(self) -> dict[int, np.random.Generator]:
        """The generators that the schedule supplies, by row."""
        schedule, limit = self.streams.schedule, self.streams.scheduled_episodes
        if schedule is None:
            return {}
        rows = np.flatnonzero(self.episodes < (np.inf if limit is None else limit)).tolist()
        return {row: found for row in rows if (found := schedule(self.role, int(self.episodes[row]), self.step))}
