"""Saying what "observation[2]" is, wherever a report mentions it."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np

from worldprobe.adapters.channel_names import Vocabulary
from worldprobe.adapters.worlds import open_world
from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.evidence.case import Case
from worldprobe.evidence.experience import MOST_CHANNELS
from worldprobe.results.sections import Filmstrip

_NUMBERED = re.compile(r"(?<![\w.(|])(?<!\* )(?:observation|action|state)\[\d+\](?![)|])")
"""Not inside a formula."""
_NOT_PROSE = ("code", "check")
_ROWS = 200


def _matched(data: Episodes, state_names: tuple[str, ...]) -> Iterator[str]:
    """A wrapper may reorder or rescale the observation, so a channel is named only for what it really equals."""
    assert data.states is not None
    rows = np.arange(0, len(data.states), 1 + len(data.states) // _ROWS)
    known: dict[str, Array] = {}
    for name, values in zip(state_names, data.states[rows].T, strict=True):
        if values.std():
            known |= {name: values, f"cosine of {name}": np.cos(values), f"sine of {name}": np.sin(values)}
    for channel in nests.flatten(nests.take(data.observations, rows)).T:
        yield next((name for name, values in known.items() if np.allclose(channel, values, 1e-5, 1e-7)), "")


def glossary(case: Case) -> dict[str, str]:
    """The environment's own name for each channel that is otherwise only a number."""
    if case.subject.env is None:
        return {}
    with open_world(case.subject) as world:
        names: Vocabulary = getattr(world, "vocabulary", Vocabulary())
    data = case.data
    # A MuJoCo state may end in the activations of its motors.
    state = (*names.state, *[""] * len(data.state_names))[: len(data.state_names)]
    observation = names.observation
    if not observation and any(state) and len(data.observation_names) <= MOST_CHANNELS:
        observation = tuple(_matched(data, state))
    found: dict[str, str] = {}
    for keys, words in (
        (data.state_names, state),
        (data.observation_names, observation),
        (data.action_names, names.action),
    ):
        if len(keys) == len(words):
            found |= {key: word for key, word in zip(keys, words, strict=True) if word}
    return found


def glossed[Told](told: Told, meanings: Mapping[str, str]) -> Told:
    """A copy of a result's plain data in which each such channel is followed by its name. Code is left as it is."""
    value: Any = told
    if not meanings or isinstance(value, Enum | Filmstrip):
        return told
    if isinstance(value, str):
        value = _NUMBERED.sub(lambda key: f"{key[0]} ({meanings[key[0]]})" if key[0] in meanings else key[0], value)
    elif isinstance(value, list | tuple):
        value = type(value)(item if isinstance(item, float) else glossed(item, meanings) for item in value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        prose = {name: glossed(item, meanings) for name, item in vars(value).items() if name not in _NOT_PROSE}
        value = dataclasses.replace(value, **prose)
    return value
