"""Random access to a video's frames, with the same result as a sequential decode."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from worldprobe.core.errors import optional
from worldprobe.readers.video_index import (
    PacketInfo,
    VideoIndex,
    decode_packets,
    demux_video,
    make_damage_error,
    open_container,
)

_LENIENT_CODECS = ("h264", "hevc")
"""With err_detect=explode these decoders find no more damage, and reject the missing references of an open GOP."""


class VideoDecoder:
    """It keeps its position, so that reading frames in order decodes each once."""

    def __init__(self, index: VideoIndex) -> None:
        self._index = index
        self._container: Any = None
        self._frames: Iterator[Any] = iter(())
        self._next_number = -1
        self._failed_keyframes: set[int] = set()
        self.reformatter = optional("av.video.reformatter", "video").VideoReformatter()

    def decode_frame(self, number: int) -> Any:
        """Decode from the last keyframe up to `number`, or from the start of the file if that fails."""
        slot = int(np.searchsorted(self._index.keyframes, number, "right")) - 1
        keyframe = int(self._index.keyframes[slot]) if slot >= 0 else 0
        if keyframe and keyframe not in self._failed_keyframes:
            with suppress(optional("av", "video").FFmpegError):
                if not keyframe <= self._next_number <= number:
                    self._seek_keyframe(keyframe, self._index.keyframe_packets[slot])
                if (frame := self._advance_to(number)) is not None:
                    return frame
            self._failed_keyframes.add(keyframe)
        if not 0 <= self._next_number <= number:
            self._reopen_container()
            self._frames, self._next_number = decode_packets(self._container, demux_video(self._container)), 0
        if (frame := self._advance_to(number)) is None:
            raise make_damage_error(self._index.path, f"frame {number} cannot be decoded")
        return frame

    def _reopen_container(self) -> None:
        self._next_number = -1
        if self._container is not None:
            self._container.close()
        self._container = open_container(self._index.path)
        codec = self._container.streams.video[0].codec_context
        if codec.name not in _LENIENT_CODECS:
            codec.options = {"err_detect": "explode"}

    def _seek_keyframe(self, keyframe: int, target: PacketInfo) -> None:
        self._next_number = -1
        if self._container is None:
            self._reopen_container()
        container, packet_number = self._container, int(self._index.frame_packets[keyframe])
        self._frames = iter(())
        # Some demuxers seek by presentation time and others by decode time.
        for timestamp in dict.fromkeys(value for value in (target.pts, target.dts) if value is not None):
            container.seek(timestamp, stream=container.streams.video[0])
            if (packets := _skip_to_packet(demux_video(container), target)) is not None:
                frames = decode_packets(container, packets, packet_number)
                self._frames = _skip_leading_frames(frames, packet_number, self._index.frame_packets[:keyframe])
                break
        self._next_number = keyframe

    def _advance_to(self, number: int) -> Any:
        """Return frame `number`, or None if a frame up to it is corrupt or not the one that the index lists."""
        numbers, self._next_number = range(self._next_number, number + 1), -1  # after an error, the next call seeks
        for current, frame in zip(numbers, self._frames, strict=False):
            if frame.is_corrupt or frame.pts != self._index.frame_packets[current]:
                break
            if current == number:
                self._next_number = number + 1
                return frame
        return None


def _skip_to_packet(packets: Iterator[Any], target: PacketInfo) -> Iterator[Any] | None:
    """Return `packets` from `target` on, or None if they start after it."""
    for packet in packets:
        if (packet.pos, packet.size, packet.pts) == (target.position, target.size, target.pts):
            return itertools.chain([packet], packets)
        if (packet.pos or 0) > (target.position or 0):
            break
    return None


def _skip_leading_frames(frames: Iterator[Any], packet_number: int, earlier_packets: Any) -> Iterator[Any]:
    """Drop the frames that are shown before the keyframe in `packet_number`, which `earlier_packets` lists."""
    return itertools.dropwhile(lambda frame: frame.pts != packet_number and frame.pts in earlier_packets, frames)
