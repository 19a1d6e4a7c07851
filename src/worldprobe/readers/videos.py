"""Video files, as arrays of frames that are decoded when they are used."""

import os
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episode, Episodes
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.lazy import Lazy
from worldprobe.readers.request import Request, Size
from worldprobe.readers.video_decoder import VideoDecoder
from worldprobe.readers.video_index import VideoIndex, index_video, translate_ffmpeg_errors

ENDINGS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".flv", ".h264", ".h265", ".hevc")
_MAX_OPEN_FILES = 64

_get_decoder = lru_cache(maxsize=_MAX_OPEN_FILES)(VideoDecoder)


def _decode_frames(index: VideoIndex, size: Size, is_luma: bool, start: int, stop: int) -> Array:
    decoder, frame_format = _get_decoder(index), index.frame_format
    convert = (
        frame_format.extract_luma if is_luma else partial(frame_format.convert_to_rgb, reformatter=decoder.reformatter)
    )
    with translate_ffmpeg_errors(index.path):
        return np.stack([convert(decoder.decode_frame(number), size) for number in range(start, stop)])


def read_luma_frames(index: VideoIndex, size: Size) -> Lazy:
    """Return the stored codes of a video of 9 to 16 bits, as uint16 `[frames, rows, columns, 1]`."""
    shape = (len(index), *index.frame_format.get_display_size(size), 1)
    return Lazy(partial(_decode_frames, index, size, True), shape, np.dtype(np.uint16), str(index.path))


def read_frames(index: VideoIndex, size: Size) -> Lazy:
    """Return uint8 RGB frames, or the stored codes of a grayscale video that 8 bits cannot hold."""
    if index.frame_format.is_high_precision_gray:
        return read_luma_frames(index, size)
    shape = (len(index), *index.frame_format.get_display_size(size), 3)
    return Lazy(partial(_decode_frames, index, size, False), shape, np.dtype(np.uint8), str(index.path))


def require_size(size: Any) -> Size:
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise InputError(f"size takes (rows, columns), or one number for both, not {size!r}.")
    for side in sides:
        require_count("Each side of size", side)
    return sides[0], sides[1]


def read_video(path: str | os.PathLike[str], size: int | tuple[int, int] | None = None) -> Lazy:
    """A video's frames as uint8 `[T+1, rows, columns, 3]`, for `wp.Episode`. `size` scales them.

    A grayscale video of more than 8 bits gives its stored values, as uint16 `[T+1, rows, columns, 1]`.
    """
    return read_frames(index_video(Path(path).expanduser()), require_size(size))


def read_clip(path: Path, request: Request) -> Episodes:
    """One episode, with no actions."""
    if asked := [role for role in ("observation", "action", "reward", "state", "episode") if request.asked(role)]:
        raise InputError(
            f"{path} is a video, and has no {asked[0]} column. Join it to your logs as "
            "wp.Episode(wp.read_video(path), actions)."
        )
    index = index_video(path)
    if len(index) < 2:
        raise InputError(f"{path} has a single frame. A clip needs at least two.")
    times = None if request.time is False else index.times
    return Episodes([Episode(read_frames(index, request.size), times=times, name=path.stem)])
