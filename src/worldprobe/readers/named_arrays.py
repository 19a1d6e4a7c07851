"""Named arrays, from a plain npz file or a dict in memory."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episode, Episodes
from worldprobe.core.errors import InputError
from worldprobe.readers import leaps, stamps
from worldprobe.readers.implicit_boundaries import split_at_resets
from worldprobe.readers.request import FLAGS, Request
from worldprobe.readers.rows import Rows, joined
from worldprobe.readers.steps import checked
from worldprobe.readers.tables import cut, end_flags

_PER_FRAME = ("observation", "state", "time")


def read_arrays(source: Mapping[str, Any], request: Request, name: str, place: str) -> Episodes:
    """One episode, a stack of episodes, episodes cut at `indices`, or one row per step."""
    found = replace(request, lenient=False).roles(source, place)
    loaded = {key: _load(source, key, place, role) for role, keys in found.items() for key in keys}
    frames, actions = loaded[found["observation"][0]], loaded[found["action"][0]]
    count, steps = len(frames), len(actions)
    if request.time is None and not found["time"] and count > steps:
        clocks = {key: values for key, values in _beside(source, (count,), loaded).items() if stamps.may_be_time(key)}
        found["time"] = [key for key, values in clocks.items() if not stamps.only_counts(key, np.diff(values))][:1]
        loaded |= {key: clocks[key] for key in found["time"]}
    if "indices" in source and count == steps + len(cuts := _load(source, "indices", place, "")) + 1:
        return checked(_episodes(loaded, found, name, place, np.concatenate([[0], cuts, [steps]])), request)
    if count == steps + 1 and not found["episode"] and actions.ndim < 3:
        episodes = checked(_episodes(loaded, found, name, place, np.array([0, steps])), request)
        return episodes if request.episode is False else split_at_resets(episodes, request)
    if count != steps:
        raise InputError(
            f"{place} has {count} observations and {steps} actions. Give T+1 and T for one episode, "
            "[E, T+1, ...] and [E, T, ...] for several, or one row per step with an episode array."
        )
    if _stacked(frames, actions, loaded, found):
        if frames.shape[1] == actions.shape[1] and leaps.is_time_first(frames, actions):
            return _buffer(loaded | _beside(source, frames.shape[:2], loaded), request, found, name, place)
        stack = loaded | _beside(source, frames.shape[:2], loaded)
        stack = {key: values for key, values in stack.items() if values.ndim > 1}
        read_stack = _read_stack_with_finals if frames.shape[1] > actions.shape[1] else _read_stack_as_rows
        episodes = read_stack(stack, frames.shape[:2], request, name, place)
        note = f"The arrays were read as {count} episodes of {actions.shape[1]} steps: episodes first, then time."
        return replace(episodes, notes=(note, *episodes.notes))
    for key, values in loaded.items():
        if len(values) != count:
            raise InputError(f"{place}: {key!r} has {len(values)} rows, but the observations have {count}.")
    ends = _load(source, "episode_ends", place, "") if "episode_ends" in source else np.zeros(0)
    seams = np.flatnonzero(ends) + 1 if len(ends) == count else ends
    return _by_rows(loaded | _beside(source, (count,), loaded), request, name, place, seams)


def _read_stack_with_finals(
    stack: Mapping[str, Array], shape: tuple[int, ...], request: Request, name: str, place: str
) -> Episodes:
    """Read observations `[E, T+1, ...]` with actions `[E, T, ...]`. The E entries are searched for resets together."""
    entries = ({key: values[index] for key, values in stack.items()} for index in range(shape[0]))
    parts = [
        read_arrays(
            entry, replace(request, episode=request.episode or False), f"{name} {index}".strip(), f"{place}[{index}]"
        )
        for index, entry in enumerate(entries)
    ]
    episodes = parts[0] + [item for part in parts[1:] for item in part]
    return episodes if request.episode is False else split_at_resets(episodes, request)


def _read_stack_as_rows(
    stack: Mapping[str, Array], shape: tuple[int, ...], request: Request, name: str, place: str
) -> Episodes:
    """Read arrays `[E, T, ...]` as one table with a boundary after every T rows."""
    entry_count, length = shape
    for key, values in stack.items():
        if values.shape[:2] != shape:
            raise InputError(
                f"{place}: {key!r} has shape {list(values.shape)}, but the observations start with {list(shape)}."
            )
    arrays = {key: values.reshape(entry_count * length, *values.shape[2:]) for key, values in stack.items()}

    def locate_row(row: int) -> str:
        return f"{place}[{row // length}], row {row % length}"

    seams = length * np.arange(1, entry_count)
    return cut(Rows(name, place, list(arrays), arrays.__getitem__, arrays.__getitem__, locate_row, seams), request)


def _beside(source: Mapping[str, Any], shape: tuple[int, ...], loaded: Mapping[str, Array]) -> dict[str, Array]:
    """The other arrays with one number a step, which may be labels, counters or clocks."""
    found = {}
    for key, values in source.items():
        plain = isinstance(values, list) and all(isinstance(item, int | float) for item in values)
        values = np.array(values) if plain else values
        if key not in loaded and tuple(getattr(values, "shape", ())) == shape and str(values.dtype) != "object":
            found[key] = np.asarray(nests.to_host(values))
    return {key: values for key, values in found.items() if values.dtype.kind in "fiub"}


def _by_rows(
    arrays: Mapping[str, Array], request: Request, name: str, place: str, seams: Sequence[int] | Array = ()
) -> Episodes:
    column = arrays.__getitem__
    return cut(Rows(name, place, list(arrays), column, column, lambda row: f"{place}, row {row}", seams), request)


def _buffer(
    arrays: Mapping[str, Array], request: Request, found: dict[str, list[str]], name: str, place: str
) -> Episodes:
    """A replay buffer `[steps, environments, ...]`, as rows that name their environment."""
    seen = arrays[found["observation"][0]]
    count = seen.shape[1]
    # A buffer that never filled up ends in the zeros that it was made with.
    written = [arrays[key].reshape(len(seen), -1).any(1) for key in (*found["observation"], *found["action"])]
    steps = int(np.flatnonzero(np.any(written, axis=0)).max(initial=0)) + 1
    rows = {"env_index": np.tile(np.arange(count), steps)}
    for key, values in arrays.items():
        if values.shape[:2] != seen.shape[:2]:
            values = np.repeat(values[:, None], count, axis=1)
        rows[key] = values[:steps].reshape(steps * count, *values.shape[2:])
    episodes = _by_rows(rows, replace(request, episode=request.episode or None), name, place)
    note = f"The arrays were read as {steps} steps of {count} environment{'s' * (count > 1)}: time first."
    return replace(episodes, notes=(note, *episodes.notes))


def _stacked(frames: Array, actions: Array, loaded: dict[str, Array], found: dict[str, list[str]]) -> bool:
    """Whether the first two axes count episodes and steps, in either order."""
    if frames.ndim < 3 or actions.ndim < 2 or any(loaded[key].ndim == 1 for key in found["reward"] + found["episode"]):
        return False
    extra = frames.shape[1] - actions.shape[1]
    paired = any(loaded[key].shape == actions.shape for role in ("reward", *FLAGS) for key in found[role])
    return extra == 1 or (extra == 0 and (actions.ndim > 2 or actions.dtype.kind in "iub" or paired))


def _load(source: Mapping[str, Any], key: str, place: str, role: str) -> Array:
    try:
        values = np.asarray(nests.to_host(source[key]))
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"{place}: {key!r} is not a plain array of numbers ({error}). Give episodes of different lengths apart."
        ) from None
    if values.ndim == 0 or not len(values) or (values.dtype.kind not in "fiub" and role not in ("episode", "time")):
        raise InputError(f"{place}: {key!r} must be an array of numbers with one row per step.")
    return values


def _episodes(loaded: dict[str, Array], found: dict[str, list[str]], name: str, place: str, cuts: Array) -> Episodes:
    """Episodes that each have one more observation than actions. `cuts` counts transitions."""
    for key in found["time"]:
        loaded[key] = stamps.seconds(key, loaded[key], loaded[key].copy, lambda row: f"{place}, row {row}")
    values = {role: joined({key: loaded[key] for key in keys}) for role, keys in found.items() if keys}
    # One flag an episode is often set at a time limit too, so only flags for each step are believed.
    flags = {role: values[role][0] for role in FLAGS if role in values and len(values[role][0]) >= cuts[-1]}
    for role, (nest, _) in values.items():
        expected = cuts[-1] + (len(cuts) - 1) * (role in _PER_FRAME)
        if role in (*_PER_FRAME, "action", "reward") and nests.rows(nest) != expected:
            raise InputError(f"{place}: {found[role]} has {nests.rows(nest)} rows where {expected} are needed.")
    items = []
    for number, (start, stop) in enumerate(itertools.pairwise(cuts)):
        frames, moves = np.s_[start + number : stop + number + 1], np.s_[start:stop]
        part = {role: nests.take(nest, frames if role in _PER_FRAME else moves) for role, (nest, _) in values.items()}
        own = {role: raised[frames if len(raised) > cuts[-1] else moves] for role, raised in flags.items()}
        if any(raised[: stop - start - 1].any() for raised in own.values()):
            raise InputError(
                f"{place} flags an end in mid-episode, but has a single final observation. "
                "Drop that observation, so that each row is one step, or save each episode apart."
            )
        terminated = end_flags({role: np.array([raised.any()]) for role, raised in own.items()}, 1)[1]
        ended = None if terminated is None else bool(terminated[0])
        actions = (
            part["action"][:, 0] if loaded[found["action"][0]].ndim == len(found["action"]) == 1 else part["action"]
        )
        label = name if len(cuts) == 2 else f"{name} {number}".strip()
        items.append(
            Episode(part["observation"], actions, part.get("reward"), ended, part.get("state"), part.get("time"), label)
        )
    return Episodes(items, values["observation"][1], values["action"][1], values.get("state", ((), ()))[1])
