"""What the formats with a fixed layout share: choosing observations, and making an episode of their arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episode, Episodes
from worldprobe.core.errors import InputError
from worldprobe.core.lazy import Lazy
from worldprobe.core.nests import Nest
from worldprobe.readers.request import Request, match

_EAGER_BYTES = 2**27


def settled(values: Any, whole_bytes: int) -> Any:
    """Images, and anything from a large file, stay lazy. The rest is read now."""
    stays = isinstance(values, Lazy) and values.ndim > 1 and (values.ndim > 2 or whole_bytes > _EAGER_BYTES)
    return values if stays else np.asarray(values)


def chosen(available: Mapping[str, Any], request: Request, place: str) -> Nest:
    """The requested observations, or all. One is an array; several vectors that were asked for are joined in order."""
    keys = [match(name, list(available), "observation", place) for name in request.asked("observation")]
    parts = {key: available[key] for key in keys or available}
    if not parts:
        raise InputError(f"{place} holds no observations. Name their array with observation=.")
    if len(parts) == 1:
        return next(iter(parts.values()))
    flat = keys and all(getattr(part, "ndim", 3) <= 2 for part in parts.values())
    return np.column_stack([np.asarray(part) for part in parts.values()]) if flat else parts


def episode_of(
    name: str, observations: Nest, actions: Any, rewards: Any = None, terminated: bool | None = None
) -> Episode | None:
    """An episode from T actions and T+1 observations, or T if the last was not logged. None if it has no transition."""
    steps = nests.rows(observations) - 1
    if steps < 1:
        return None
    if len(actions) not in (steps, steps + 1):
        raise InputError(
            f"Episode {name} has {steps + 1} observations but {len(actions)} actions. The file is damaged."
        )
    rewards = None if rewards is None else np.asarray(rewards, np.float64)
    last_reward = float(rewards[steps:].sum()) if rewards is not None and len(rewards) > steps else None
    return Episode(
        observations,
        np.asarray(actions)[:steps],
        nests.take(rewards, np.s_[:steps]),
        terminated,
        name=name,
        cut_short=len(actions) > steps,
        last_reward=last_reward,
    )


def checked(episodes: Episodes, request: Request) -> Episodes:
    return episodes if request.lenient else episodes.require_finite(lazy=False)


def gathered(found: Sequence[Episode | None], layout: str, request: Request, notes: Sequence[str] = ()) -> Episodes:
    items = [item for item in found if item is not None]
    if not items:
        raise InputError(f"This {layout} data holds no episode of two steps or more.")
    note = f"Read as {layout}."
    if any(item.cut_short for item in items):
        note += " It holds no final observations, so each episode's last action was left out."
    if len(items) < len(found):
        note += f" {len(found) - len(items)} episodes with a single step were left out."
    return checked(Episodes(items, notes=(note, *notes)), request)


def from_one_hot(episodes: Episodes) -> Episodes:
    actions: Array = episodes.actions
    if (
        actions.ndim == 1
        or actions.shape[1] < 2
        or not (np.isin(actions, (0, 1)).all() and (actions.sum(1) == 1).all())
    ):
        return episodes
    items = [replace(item, actions=item.actions.argmax(1)) for item in episodes]
    return replace(
        episodes, items=items, action_names=(), notes=(*episodes.notes, "One-hot actions were read as Discrete.")
    )
