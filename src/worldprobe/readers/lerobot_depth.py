"""LeRobot's depth maps, as float32 millimetres `[rows, columns, 1]`, which is what its own reader returns."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.core.lazy import Lazy
from worldprobe.readers.request import Size
from worldprobe.readers.video_index import VideoIndex
from worldprobe.readers.videos import read_luma_frames

_CODE_BITS = 12
_DEFAULT_QUANTIZATION = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
"""LeRobot's values, in metres, for the `video.*` entries that a feature omits."""
_MILLIMETRES_PER_UNIT = {"mm": 1.0, "m": 1000.0}


def is_depth_map(feature: Mapping[str, Any]) -> bool:
    """Older data sets have the flag as `video.is_depth_map`, in `info` or in `video_info`."""
    entries = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
    return bool(entries.get("is_depth_map") or entries.get("video.is_depth_map"))


def _make_encoding_error(key: str, encoding: str) -> InputError:
    return InputError(
        f"{key} is flagged as a depth map, but is stored as {encoding}, from which its depth cannot be recovered. "
        "Leave it out with observation=, or clear is_depth_map in meta/info.json to read it as an image."
    )


def _compute_depth_table(info: Mapping[str, Any]) -> Array:
    """Return the depth in whole millimetres of each code. Codes are evenly spaced in depth or in log(depth + shift)."""
    low, high, shift, use_log = (
        default if info.get(f"video.{name}") is None else info[f"video.{name}"]
        for name, default in _DEFAULT_QUANTIZATION.items()
    )
    count = 2**_CODE_BITS
    metres = np.geomspace(low + shift, high + shift, count) - shift if use_log else np.linspace(low, high, count)
    return np.asarray(np.rint(metres * _MILLIMETRES_PER_UNIT["m"]), np.float32)


def _look_up_depths(codes: Lazy, table: Array, start: int, stop: int) -> Array:
    return np.asarray(table[codes.read(start, stop)])


def read_depth_video(index: VideoIndex, size: Size, key: str, feature: Mapping[str, Any]) -> Lazy:
    pixel_format = index.frame_format.pixel_format
    if index.frame_format.bit_depth != _CODE_BITS or not pixel_format.startswith(("gray", "yuv")):
        raise _make_encoding_error(key, f"{pixel_format} video and not as LeRobot's {_CODE_BITS}-bit codes")
    codes, table = read_luma_frames(index, size), _compute_depth_table(feature.get("info") or {})
    return Lazy(partial(_look_up_depths, codes, table), codes.shape, table.dtype, key)


def convert_depth_images(images: Array, key: str, feature: Mapping[str, Any]) -> Array:
    """Convert stored images to millimetres. With no `depth_unit` their values are kept, as LeRobot keeps them."""
    if images.dtype == np.uint8:
        raise _make_encoding_error(key, "8-bit images")
    unit = (feature.get("info") or {}).get("depth_unit") or "mm"
    if unit not in _MILLIMETRES_PER_UNIT:
        raise InputError(f"The depth map {key} has depth_unit={unit!r} in meta/info.json. Expected 'mm' or 'm'.")
    return np.asarray(images.astype(np.float32) * np.float32(_MILLIMETRES_PER_UNIT[unit]))
