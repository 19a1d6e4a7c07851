"""The cameras of a LeRobot data set, as one lazy frame for each row of its table."""

import io
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.core.lazy import Lazy, end_to_end
from worldprobe.readers.lerobot_depth import convert_depth_images, is_depth_map, read_depth_video
from worldprobe.readers.request import Size
from worldprobe.readers.video_frames import resize_nearest
from worldprobe.readers.video_index import VideoIndex, index_video
from worldprobe.readers.videos import read_frames

_SAME_MOMENT = 0.25
"""A frame belongs to a row if their times are within this share of a frame."""


@dataclass(frozen=True, eq=False)
class Cameras:
    """Attributes:
    episodes, times: Of each row.
    places: For version 3, the table that says where each episode's video is, by episode.
    """

    folder: Path
    info: dict[str, Any]
    episodes: Array
    times: Array
    places: dict[int, dict[str, Any]]
    size: Size

    def _place(self, key: str, episode: int) -> tuple[Path, float]:
        """An episode's file, and its first second there."""
        try:
            fields = {"video_key": key, "episode_index": episode}
            if not self.places:
                fields["episode_chunk"] = episode // self.info.get("chunks_size", 1000)
                return self.folder / self.info["video_path"].format(**fields), 0.0
            row = self.places[episode]
            fields |= {name: int(row[f"videos/{key}/{name}"]) for name in ("chunk_index", "file_index")}
            return self.folder / self.info["video_path"].format(**fields), float(row[f"videos/{key}/from_timestamp"])
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.folder / 'meta'} does not say where {key} of episode {episode} is ({error!r}). "
                "Copy or download that folder again."
            ) from None

    def video(self, key: str) -> Lazy:
        files: dict[Path, tuple[VideoIndex, Lazy]] = {}
        feature, parts = self.info["features"][key], []
        for rows in np.split(np.arange(len(self.episodes)), np.flatnonzero(np.diff(self.episodes)) + 1):
            episode = int(self.episodes[rows[0]])
            path, offset = self._place(key, episode)
            if path not in files:
                video = index_video(path)
                if is_depth_map(feature):
                    files[path] = video, read_depth_video(video, self.size, key, feature)
                else:
                    files[path] = video, read_frames(video, self.size)
            video, frames = files[path]
            numbers = _numbers(video, offset + self.times[rows], episode)
            if not self.places and len(frames) > numbers.max() + 2:
                raise _mismatch(video, episode, len(rows))
            parts.append(Lazy(partial(_chosen, frames, numbers), (len(rows), *frames.shape[1:]), frames.dtype, key))
        if len({part.shape[1:] for part in parts}) > 1:
            raise InputError(f"The videos of {key} in {self.folder} differ in size. Scale them all with size=.")
        return end_to_end(parts, key)


def _get_times(video: VideoIndex) -> Array:
    if video.times is None:
        raise InputError(f"{video.path} has no timestamps to match with the rows' times. Encode it again as mp4.")
    return video.times


def _mismatch(video: VideoIndex, episode: int, rows: int) -> InputError:
    return InputError(
        f"{video.path} does not match episode {episode}: it has {len(video)} frames over "
        f"{_get_times(video)[-1]:.2f} s, which do not fall on the times of that episode's {rows} rows. "
        "Download or encode the video again."
    )


def _numbers(video: VideoIndex, wanted: Array, episode: int) -> Array:
    times = _get_times(video)
    numbers = np.searchsorted((times[1:] + times[:-1]) / 2, wanted)
    step = np.median(np.diff(times)) if len(times) > 1 else 1e-3
    if not (np.abs(times[numbers] - wanted) <= _SAME_MOMENT * step).all() or (np.diff(numbers) == 0).any():
        raise _mismatch(video, episode, len(wanted))
    return np.asarray(numbers)


def _chosen(frames: Lazy, numbers: Array, start: int, stop: int) -> Array:
    return np.asarray(frames[numbers[start:stop]])


def stored_pictures(column: Any, key: str, size: Size, feature: dict[str, Any]) -> Lazy:
    """A column that holds each frame as a PNG, JPEG or TIFF file."""
    read = partial(_decode_images, column, key, size, feature)
    first = read(0, 1)
    return Lazy(read, (len(column), *first.shape[1:]), first.dtype, key)


def _decode_image(data: bytes, size: Size) -> Array:
    """Return uint8 RGB, or the stored values `[rows, columns, 1]` of a single-channel image of more than 8 bits."""
    from PIL import Image

    image = Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "TIFF"))
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        return resize_nearest(values.astype(values.dtype.newbyteorder("="))[..., None], size)
    rgb = image.convert("RGB")
    return np.asarray(rgb.resize(size[::-1], Image.Resampling.BOX) if size else rgb)


def _decode_images(column: Any, key: str, size: Size, feature: dict[str, Any], start: int, stop: int) -> Array:
    try:
        images = np.stack([_decode_image(cell["bytes"], size) for cell in column[start:stop].to_pylist()])
    except (OSError, TypeError, LookupError, ValueError, SyntaxError) as error:
        raise InputError(f"{key} is damaged near row {start} ({error}). Copy the data set again.") from None
    return convert_depth_images(images, key, feature) if is_depth_map(feature) else images
