"""What a model's heads say at real steps, and what really happened there."""

from typing import NamedTuple

import numpy as np
from scipy import signal

from worldprobe.core import nests
from worldprobe.core.arrays import Array, to_host
from worldprobe.core.episodes import Episodes
from worldprobe.core.nests import Nest
from worldprobe.engine.runtime import Runtime, in_chunks


class Truth(NamedTuple):
    """What a head should say at each transition, and the transitions at which that is known."""

    values: Array
    rows: Array


def truth_of(head: str, episodes: Episodes, discount: float) -> Truth | None:
    """For "reward", "done" or "value". None if the episodes do not say."""
    signals = episodes.terminals if head == "done" else episodes.rewards
    if signals is None:
        return None
    if head == "value":
        return Truth(*returns_to_go(episodes, discount))
    return Truth(signals.astype(np.float64), np.arange(len(signals)))


def varies(values: Array) -> bool:
    return bool(len(values) and values.std() > 1e-6 * np.abs(values).max())


def correlation(first: Array, second: Array) -> float:
    """Pearson's; 0 if either is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if varies(first) and varies(second) else 0.0


def read_head(runtime: Runtime, name: str, latents: Nest, episodes: Episodes, rows: Array) -> Array:
    """A head's output at real transitions: `value` at their start and `done` at their end."""

    def chunk(part: Array) -> Array:
        before, after = (nests.take(latents, episodes.origin[rows[part]] + step) for step in (0, 1))
        inputs = (before, runtime.put(episodes.actions[rows[part]]), after)
        return to_host(runtime.head(name, *{"reward": inputs, "done": (after,)}.get(name, (before,))))

    return np.asarray(in_chunks(chunk, len(rows), nests.width(latents)), np.float64)


def returns_to_go(episodes: Episodes, discount: float) -> tuple[Array, Array]:
    """Discounted return over a fixed window from each transition, and the transitions whose window is whole."""
    assert episodes.rewards is not None
    window = int(max(1, min(3 / max(1 - discount, 1e-9), episodes.lengths.max() // 2)))
    weights = discount ** np.arange(window)
    totals = []
    for item in episodes:
        rewards = np.append(np.asarray(item.rewards), item.last_reward or 0.0)
        totals.append(signal.lfilter(weights, 1, rewards[::-1])[:0:-1])
    all_paid = [item.ends_task or (item.terminated and item.last_reward is not None) for item in episodes]
    ended = np.array(all_paid, bool)[episodes.episode]
    return np.concatenate(totals), np.flatnonzero(ended | (episodes.remaining >= window))
