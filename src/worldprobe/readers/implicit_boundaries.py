"""Resets and zero padding inside arrays whose layout declares whole episodes of T+1 observations and T actions."""

import itertools
from dataclasses import replace

import numpy as np

from worldprobe.core import nests
from worldprobe.core.episodes import Episodes
from worldprobe.readers import leaps
from worldprobe.readers.angle_periods import embed_angles
from worldprobe.readers.boundaries import PADDING_NOTE, RESET_NOTE, find_padding
from worldprobe.readers.request import Request
from worldprobe.readers.resets import find_unmarked_resets


def split_at_resets(episodes: Episodes, request: Request) -> Episodes:
    """Remove each episode's trailing zero padding, and split it at the resets that its observations show."""
    (values,) = leaps.signals(embed_angles(episodes.observations, episodes.observation_names, request.angles))
    actions = np.zeros((len(values), episodes.actions[0].size))
    actions[episodes.origin] = episodes.actions.reshape(len(episodes.origin), -1)
    begins = episodes.frame_step == 0
    is_padding = find_padding(values, actions, begins)
    filled = np.flatnonzero(~is_padding)
    resets = filled[find_unmarked_resets(values[filled], actions[filled], begins[filled])]
    if not (len(resets) or is_padding.any()):
        return episodes
    items = []
    row_counts = np.bincount(episodes.frame_episode[filled], minlength=len(episodes))
    for episode, first, row_count in zip(episodes, episodes.first_frames, row_counts, strict=True):
        edges = [0, *(resets[(resets > first) & (resets < first + row_count)] - first), row_count]
        for number, (start, stop) in enumerate(itertools.pairwise(edges)):
            if stop - start < 2:
                continue
            part = episode.between(start, stop - 1)
            if stop < row_count:  # The result of action `stop - 1` was replaced by the next initial state.
                reward = nests.take(episode.rewards, stop - 1)
                part = replace(part, terminated=None, cut_short=True, last_reward=reward and float(reward))
            items.append(replace(part, name=f"{episode.name} {number}") if len(edges) > 2 else part)
    notes = [RESET_NOTE] * bool(len(resets)) + [PADDING_NOTE] * bool(is_padding.any())
    return replace(episodes, items=items, notes=(*episodes.notes, *notes))
