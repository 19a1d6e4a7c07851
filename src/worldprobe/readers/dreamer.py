"""The two Dreamer npz layouts. Both have T+1 rows an episode, with reward t arriving with observation t.

In dreamerv3-torch action t led to observation t, and the first is zero. In danijar/dreamerv3 action t is
taken from observation t, the last is zero, and episodes run across chunk files.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from worldprobe.core import nests
from worldprobe.core.episodes import Episodes
from worldprobe.core.errors import InputError
from worldprobe.core.lazy import chained
from worldprobe.readers.request import Request
from worldprobe.readers.steps import chosen, episode_of, from_one_hot, gathered, settled

Arrays = Mapping[str, Any]
LED_TO, TAKEN_FROM = "dreamerv3-torch", "dreamerv3"
_BOOKKEEPING = re.compile(
    r"action|reward|is_(first|last|terminal)|discount|logprob|stepid|reset|consec|log[_/].*|(dyn|enc|dec)/.*"
)


def is_dreamer(arrays: Arrays) -> bool:
    return {"is_first", "action"} <= set(arrays)


def _streams(files: Mapping[Path, Arrays]) -> Iterator[tuple[str, Arrays]]:
    """Chunks named time-id-successor-length are joined along their successors. Each worker has its own chain."""
    parts = {path: path.stem.split("-") for path in files}
    chunks = {
        part[1]: path
        for path, part in sorted(parts.items(), key=lambda item: len(files[item[0]]["action"]))
        if len(part) == 4
    }
    successors = {parts[path][2] for path in chunks.values()}
    for path in files:
        if len(parts[path]) != 4:
            yield path.stem, files[path]
        elif chunks[parts[path][1]] == path and parts[path][1] not in successors:
            chain = [path]
            while (following := chunks.get(parts[chain[-1]][2])) and following not in chain:
                chain.append(following)
            yield parts[path][1][:6], {key: chained([files[link][key] for link in chain]) for key in files[path]}


def _layout(streams: list[tuple[str, Arrays]], request: Request) -> str:
    if request.layout:
        return request.layout
    zero = {}
    for flag in ("is_first", "is_last"):
        marked = [
            np.asarray(a["action"])[np.asarray(a[flag]) > 0] if flag in a else np.asarray(a["action"])[-1:]
            for _, a in streams
        ]
        zero[flag] = not any(actions.any() for actions in marked)
    if zero["is_first"] == zero["is_last"]:
        raise InputError(
            "These Dreamer files do not show whether an action led to its row's observation or was taken from it. "
            f'Pass layout="{LED_TO}" for the first or layout="{TAKEN_FROM}" for the second.'
        )
    return LED_TO if zero["is_first"] else TAKEN_FROM


def read_dreamer(files: Mapping[Path, Arrays], request: Request) -> Episodes:
    request.only_observation("Dreamer")
    streams = list(_streams(files))
    layout, found = _layout(streams, request), []
    for name, arrays in streams:
        keys = [key for key in arrays if request.asked("observation") or not _BOOKKEEPING.fullmatch(key)]
        seen = nests.apply(lambda values: settled(values, 0), chosen({key: arrays[key] for key in keys}, request, name))
        actions, rewards, first, last, terminal = (
            np.asarray(arrays[key]) if key in arrays else None
            for key in ("action", "reward", "is_first", "is_last", "is_terminal")
        )
        assert actions is not None and first is not None
        after_last = np.arange(0) if last is None else np.flatnonzero(last) + 1
        edges = np.unique([0, *np.flatnonzero(first), *after_last, len(first)]).astype(int).tolist()
        for number, (start, stop) in enumerate(itertools.pairwise(edges)):
            later, label = np.s_[start + 1 : stop], name if len(edges) == 2 else f"{name} {number}"
            taken = actions[later] if layout == LED_TO else actions[start : stop - 1]
            ended = None if terminal is None else bool(terminal[stop - 1])
            if layout == TAKEN_FROM and taken.dtype.kind == "f":
                taken = taken.clip(-1, 1)  # it logs the policy's samples, which a wrapper then clips
            found.append(
                episode_of(label, nests.take(seen, np.s_[start:stop]), taken, nests.take(rewards, later), ended)
            )
    episodes = from_one_hot(gathered(found, layout, request))
    if episodes.actions.ndim == 1 or np.abs(episodes.actions).max() > 1:
        return episodes
    note = "Its actions run from -1 to 1. They are stretched to the subject's action space, if it has one."
    return replace(episodes, actions_normalised=True, notes=(*episodes.notes, note))
