"""Indexing a video file: which packet holds each frame, when it is shown, and where decoding can start."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.core.deadlines import stop_if_late
from worldprobe.core.errors import InputError, optional
from worldprobe.readers.video_frames import FrameFormat

# FFmpeg goes by a file's contents, and a playlist under a video's name would make it open other files and addresses.
_OPEN_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,flv,h264,hevc", "protocol_whitelist": "file"}
_MAX_MISSING_FRAMES = 1.5
"""A stream that ends more frame intervals than this before its declared duration is truncated."""
_MAX_PRIMING_PACKETS = 3
"""An audio encoder's delay, 2,112 samples for AAC, counts in the declared duration but not in the timestamps."""
_REORDER_PROBE_FRAMES = 18
"""H.264 and HEVC encoders write at most 16 consecutive B-frames, so this many frames span a whole reordered group."""


class PacketInfo(NamedTuple):
    position: int | None
    size: int
    pts: int | None
    dts: int | None
    is_keyframe: bool
    is_discarded: bool
    """Outside the edit list: decoded as a reference, but not shown."""

    @staticmethod
    def from_packet(packet: Any) -> "PacketInfo":
        return PacketInfo(packet.pos, packet.size, packet.pts, packet.dts, packet.is_keyframe, packet.is_discard)


@dataclass(frozen=True, eq=False)
class VideoIndex:
    """Frame n is the nth frame of a sequential decode. Packets are numbered in decode order, from the first keyframe.

    Attributes:
        frame_packets: `[frames]`, the number of the packet that holds each frame.
        keyframes: The frames that decoding can start from, ascending.
        keyframe_packets: For each of `keyframes`, its packet.
        times: `[frames]`, seconds since the first frame. None if the file has no timestamps.
    """

    path: Path
    frame_packets: Array
    keyframes: Array
    keyframe_packets: list[PacketInfo]
    times: Array | None
    frame_format: FrameFormat

    def __len__(self) -> int:
        return len(self.frame_packets)


def make_damage_error(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is damaged, cut short, or no video ({reason}). Copy or encode it again.")


@contextmanager
def translate_ffmpeg_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except optional("av", "video").FFmpegError as error:
        raise make_damage_error(path, error.strerror) from None


def open_container(path: Path) -> Any:
    container = optional("av", "video").open(str(path.resolve()), options=_OPEN_OPTIONS)
    if not container.streams.video or container.streams.video[0].codec_context is None:
        container.close()
        raise InputError(f"{path} holds no video that can be decoded. Encode it again, for example as H.264.")
    return container


def demux_video(container: Any) -> Iterator[Any]:
    """Yield the non-empty packets of the first video stream, from the next keyframe on."""
    packets = (packet for packet in container.demux(container.streams.video[0]) if packet.size)
    return itertools.dropwhile(lambda packet: not packet.is_keyframe, packets)


def decode_packets(container: Any, packets: Iterable[Any], first_number: int = 0) -> Iterator[Any]:
    """Yield decoded frames in display order, each with its packet's number as `pts`.

    The file's own timestamps cannot identify a frame: they may be missing, repeated, or in decode order as in AVI.
    """
    codec = container.streams.video[0].codec_context
    for number, packet in enumerate(packets, first_number):
        stop_if_late()
        packet.pts = packet.dts = number
        yield from codec.decode(packet)
    yield from codec.decode(None)


def _read_packets(path: Path, container: Any) -> list[PacketInfo]:
    """Return the packets that `demux_video` yields, or raise `InputError` if the file is truncated."""
    stream, packets = container.streams.video[0], list[PacketInfo]()
    video_end, other_end = -math.inf, -math.inf
    for packet in container.demux():
        if not packet.size:
            continue
        timestamp, duration = packet.dts if packet.pts is None else packet.pts, packet.duration or 0
        if packet.stream is not stream:
            if timestamp is not None:
                other_end = max(
                    other_end, float((timestamp + (1 + _MAX_PRIMING_PACKETS) * duration) * packet.time_base)
                )
        elif packets or packet.is_keyframe:
            if packet.is_corrupt:
                raise make_damage_error(path, "some of its frames are missing")
            packets.append(PacketInfo.from_packet(packet))
            video_end = video_end if timestamp is None else max(video_end, timestamp + duration)
    if not packets:
        raise make_damage_error(path, "it has no keyframe")
    times = _compute_times(packets, time_base := float(stream.time_base))
    if times is not None and len(times) > 1:
        declared, actual = (stream.duration or 0) * time_base, video_end * time_base
        if not declared:  # Matroska and FLV declare only the duration of their longest stream
            declared, actual = (container.duration or 0) / 1e6, max(actual, other_end)
        if declared - actual > _MAX_MISSING_FRAMES * np.diff(times).max():
            raise make_damage_error(path, f"its frames end at {actual:.2f} of {declared:.2f} s")
    return packets


def _compute_times(packets: list[PacketInfo], time_base: float) -> Array | None:
    """Return the packets' ascending times in seconds since the earliest, by `pts` or else by `dts`."""
    for timestamps in ([packet.pts for packet in packets], [packet.dts for packet in packets]):
        if None not in timestamps:
            ordered = np.sort(timestamps)
            return np.asarray((ordered - ordered[0]) * time_base)
    return None


def _order_by_timestamps(container: Any, packets: list[PacketInfo]) -> Array | None:
    """Return `frame_packets` from the presentation timestamps. None if only decoding can show the frames' order."""
    shown = np.flatnonzero([not packet.is_discarded for packet in packets])
    timestamps = [packets[number].pts for number in shown]
    has_one_frame_per_packet = all(packet.is_keyframe for packet in packets) or (
        container.format.name.startswith(("mov", "matroska"))
        and container.streams.video[0].codec_context.name != "vp8"  # its hidden reference frames are packets too
    )
    if not has_one_frame_per_packet or None in timestamps or len(set(timestamps)) < len(timestamps):
        return None
    return np.asarray(shown[np.argsort(timestamps)])


def index_video(path: Path) -> VideoIndex:
    """Index `path`. Only its first frames are decoded, unless its timestamps do not give the frames' order."""
    if not path.is_file():
        raise InputError(f"There is no video {path}. Check the path, or download it.")
    with translate_ffmpeg_errors(path):
        with open_container(path) as container:
            packets = _read_packets(path, container)
        with open_container(path) as container:
            stream, frame_packets = container.streams.video[0], _order_by_timestamps(container, packets)
            frames = decode_packets(container, demux_video(container))
            if (first_frame := next(frames, None)) is None:
                raise make_damage_error(path, "no frame can be decoded")
            frame_format = FrameFormat.from_frame(first_frame)
            # A stream that was copied out of an AVI file has B-frames, but timestamps in decode order.
            is_suspect = (
                frame_packets is not None and stream.codec_context.has_b_frames and (np.diff(frame_packets) > 0).all()
            )
            decoded = [first_frame.pts]
            decoded += [frame.pts for frame in itertools.islice(frames, _REORDER_PROBE_FRAMES if is_suspect else 0)]
            if frame_packets is None or frame_packets[: len(decoded)].tolist() != decoded:
                frame_packets = np.array(decoded + [frame.pts for frame in frames])
            times = _compute_times([packets[number] for number in frame_packets], float(stream.time_base))
    keyframes = np.flatnonzero([packets[number].is_keyframe for number in frame_packets])
    keyframe_packets = [packets[number] for number in frame_packets[keyframes]]
    return VideoIndex(path.resolve(), frame_packets, keyframes, keyframe_packets, times, frame_format)
