"""Converting decoded video frames to arrays, oriented as a player shows them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.readers.request import Size


def resize_nearest(image: Array, size: Size) -> Array:
    """Scale `[rows, columns, ...]` without interpolation, which would invent depths between an edge's two sides."""
    if size is None:
        return image
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip(size, image.shape, strict=False))
    return image[np.ix_(rows, columns)]


@dataclass(frozen=True)
class FrameFormat:
    """The layout of a video's frames, taken from its first.

    Attributes:
        height, width: As stored, before the display matrix is applied.
        bit_depth: Of the first component.
        is_transposed, row_step, column_step: The display matrix, as a transpose and then a flip of each axis whose
            step is -1.
    """

    height: int
    width: int
    pixel_format: str
    bit_depth: int
    is_transposed: bool
    row_step: int
    column_step: int

    @staticmethod
    def from_frame(frame: Any) -> "FrameFormat":
        side_data = frame.side_data.get("DISPLAYMATRIX")
        # The 3 by 3 matrix maps the row vector (x, y, 1) of a stored pixel to its displayed position.
        matrix = np.eye(3) if side_data is None else np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)
        (x_to_x, x_to_y), (y_to_x, y_to_y) = matrix[:2, :2].tolist()
        is_transposed = abs(x_to_y) + abs(y_to_x) > abs(x_to_x) + abs(y_to_y)
        steps = (-1 if scale < 0 else 1 for scale in ((x_to_y, y_to_x) if is_transposed else (y_to_y, x_to_x)))
        bit_depth = frame.format.components[0].bits
        return FrameFormat(frame.height, frame.width, frame.format.name, bit_depth, is_transposed, *steps)

    @property
    def is_high_precision_gray(self) -> bool:
        """Whether frames are one channel of 9 to 16 bits, as from a depth or thermal camera."""
        return self.pixel_format.startswith("gray") and 8 < self.bit_depth <= 16

    def get_display_size(self, size: Size) -> tuple[int, int]:
        return size or ((self.width, self.height) if self.is_transposed else (self.height, self.width))

    def _orient_image(self, image: Array) -> Array:
        return (image.swapaxes(0, 1) if self.is_transposed else image)[:: self.row_step, :: self.column_step]

    def convert_to_rgb(self, frame: Any, size: Size, reformatter: Any) -> Array:
        """Return uint8 `[rows, columns, 3]`."""
        rows, columns = self.get_display_size(size)[:: -1 if self.is_transposed else 1]
        interpolation = "BILINEAR" if (rows, columns) == (frame.height, frame.width) else "AREA"
        return self._orient_image(
            reformatter.reformat(frame, columns, rows, "rgb24", interpolation=interpolation).to_ndarray()
        )

    def extract_luma(self, frame: Any, size: Size) -> Array:
        """Return the first plane's stored codes as uint16 `[rows, columns, 1]`. `bit_depth` must be from 9 to 16."""
        plane = frame.planes[0]
        codes = np.frombuffer(plane, ">u2" if frame.format.is_big_endian else "<u2").reshape(frame.height, -1)
        image = self._orient_image(codes[:, : frame.width, None])
        display_size = self.get_display_size(size)
        return (image if image.shape[:2] == display_size else resize_nearest(image, display_size)).astype(np.uint16)
