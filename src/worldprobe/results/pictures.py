"""Frames as small PNG images."""

import base64
import io
from collections.abc import Mapping

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.core.pictures import Camera
from worldprobe.results.sections import Filmstrip

_LARGEST = 128
_MOST_FRAMES = 16


def png(frame: Array, low: float, high: float) -> str:
    """One frame, channels first or last, in base 64. Of a stack of frames, the newest."""
    from PIL import Image

    frame = frame[-1] if frame.ndim == 4 else frame
    if frame.ndim == 3:
        frame = np.moveaxis(frame, 0, -1) if frame.shape[0] < frame.shape[-1] else frame
        frame = frame[..., -3:] if frame.shape[-1] % 3 == 0 else frame[..., -1]
    levels = np.clip(np.nan_to_num((frame - low) / ((high - low) or 1.0)), 0, 1)
    image, stream = Image.fromarray(np.rint(255 * levels).astype(np.uint8)), io.BytesIO()
    image.thumbnail((_LARGEST, _LARGEST))
    image.save(stream, "PNG")
    return base64.b64encode(stream.getvalue()).decode()


def filmstrip(title: str, steps: Array, rows: Mapping[str, Array], camera: Camera) -> Filmstrip:
    """Rows of frames as the camera gives them. A long clip is thinned evenly."""
    kept = np.unique(np.linspace(0, len(steps) - 1, _MOST_FRAMES).round().astype(int))
    pictures = [(name, [png(frames[i], camera.black, camera.white) for i in kept]) for name, frames in rows.items()]
    return Filmstrip(title, steps[kept].tolist(), pictures)
