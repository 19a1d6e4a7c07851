"""Valid videos in any container, GOP structure and orientation, and frames of more than 8 bits."""

import io
import itertools
import json
from fractions import Fraction

import av
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import worldprobe as wp
from worldprobe.readers import video_decoder

RATE, FRAME_COUNT = 25, 30
TEXTURE = np.random.default_rng(0).integers(255, size=(4, 14, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
FRAMES = np.stack([TEXTURE[:, 2 * index : 2 * index + 48] for index in range(FRAME_COUNT)])
OPEN_GOP = {"x264-params": "open-gop=1:keyint=8:min-keyint=8:scenecut=0:bframes=3:b-adapt=0"}
X265 = "log-level=none:pools=1:keyint=8"


def write_video(path, codec="libx264", options=None, *, frames=FRAMES, pts=None, muxer=None, configure=None, **layout):
    """`configure(container, stream)` runs before the first frame. uint16 frames are in the given `pix_fmt`."""
    with av.open(str(path), "w", options=muxer) as container:
        size = {"height": frames.shape[1], "width": frames.shape[2]}
        stream = container.add_stream(codec, RATE, options={"g": "8"} | (options or {}), **size, **layout)
        if configure:
            configure(container, stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.dtype == np.uint8 else layout["pix_fmt"])
            frame.pts, frame.time_base = index if pts is None else int(pts[index]), Fraction(1, RATE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def add_longer_audio(container, stream):
    audio = container.add_stream("aac", 8000, layout="mono")
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 24000), np.int16), "s16", "mono")
    frame.sample_rate, frame.pts = 8000, 0
    container.mux([*audio.encode(frame), *audio.encode()])


def copy_stream(source, path, first_packet=0, renumber=False):
    with av.open(str(source)) as reader, av.open(str(path), "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        packets = [packet for packet in reader.demux(video=0) if packet.size]
        for index, packet in enumerate(packets[first_packet:]):
            if renumber:
                packet.pts = packet.dts = index
            packet.stream = stream
            writer.mux(packet)
    return path


def assert_equal_to_sequential_decode(path):
    with av.open(str(path)) as container:
        expected = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    frames, order = wp.read_video(path), np.random.default_rng(0).permutation(len(expected))
    np.testing.assert_array_equal(frames[order], expected[order])
    np.testing.assert_array_equal(np.asarray(frames), expected)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts", "flv", "h264"])
@pytest.mark.parametrize(
    "settings",
    [
        {"options": OPEN_GOP},
        {"options": {"x264-params": "intra-refresh=1"}},
        {"pts": np.arange(FRAME_COUNT) + 250},
        {"pts": np.arange(FRAME_COUNT) ** 2},
    ],
    ids=["open GOP", "intra refresh", "offset", "variable rate"],
)
def test_h264_in_any_container(tmp_path, suffix, settings):
    assert_equal_to_sequential_decode(write_video(tmp_path / f"clip.{suffix}", **settings))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("edit list.mp4", {"pts": np.arange(FRAME_COUNT) - 11}),
        ("fragmented.mp4", {"pts": np.arange(FRAME_COUNT) + 250, "muxer": {"movflags": "frag_keyframe+empty_moov"}}),
        ("audio.mkv", {"configure": add_longer_audio}),
        ("hevc.mov", {"codec": "libx265", "options": {"x265-params": X265}}),
        ("vp8.webm", {"codec": "libvpx"}),
        ("mpeg4.avi", {"codec": "mpeg4", "options": {"bf": "2"}}),
    ],
)
def test_other_muxer_settings_and_codecs(tmp_path, name, settings):
    assert_equal_to_sequential_decode(write_video(tmp_path / name, **settings))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_streams_copied_from_another_file(tmp_path, suffix):
    source = write_video(tmp_path / "source.mp4", options=OPEN_GOP)
    assert_equal_to_sequential_decode(copy_stream(source, tmp_path / f"cut.{suffix}", first_packet=3))
    source = write_video(tmp_path / "source.avi", options=OPEN_GOP)
    assert_equal_to_sequential_decode(copy_stream(source, tmp_path / f"from avi.{suffix}", renumber=True))


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
def test_a_late_frame_is_decoded_from_its_keyframe_and_times_start_at_zero(tmp_path, monkeypatch, suffix):
    (clip,) = wp.read_episodes(write_video(tmp_path / f"clip.{suffix}", options=OPEN_GOP))
    assert clip.times == pytest.approx(np.arange(FRAME_COUNT) / RATE)
    first_numbers, decode = [], video_decoder.decode_packets
    monkeypatch.setattr(video_decoder, "decode_packets", lambda *args: first_numbers.append(args[2]) or decode(*args))
    clip.observations[26]
    assert len(first_numbers) == 1 and 16 < first_numbers[0] <= 24


@pytest.mark.parametrize("name", ["clip.avi", "clip.mkv"])
def test_a_truncated_file_is_refused(tmp_path, name):
    path = write_video(tmp_path / name, configure=add_longer_audio if name == "clip.mkv" else None)
    path.write_bytes(path.read_bytes()[: int(0.85 * path.stat().st_size)])
    with pytest.raises(wp.InputError, match="cut short"):
        wp.read_video(path)


@pytest.mark.parametrize(("turns", "hflip", "vflip"), list(itertools.product(range(4), (False, True), (False, True))))
def test_the_display_matrix_is_applied(tmp_path, turns, hflip, vflip):
    def configure(container, stream):
        stream.set_display_rotation(90 * turns, hflip=hflip, vflip=vflip)

    path = write_video(tmp_path / "clip.mov", "png", frames=FRAMES[:2], configure=configure, pix_fmt="rgb24")
    expected = np.rot90(FRAMES[:2], turns, (1, 2))[:, :: -1 if vflip else 1, :: -1 if hflip else 1]
    np.testing.assert_array_equal(np.asarray(wp.read_video(path)), expected)
    assert np.asarray(wp.read_video(path, size=(8, 12))).shape == (2, 8, 12, 3)


DEPTH_MM = np.where(np.arange(64) < 31, 600, 4000) + np.zeros((3, 64, 1), int) + 50 * np.arange(3)[:, None, None]
DEPTH_MM = DEPTH_MM.astype(np.uint16)


def test_16_bit_grayscale_keeps_its_values(tmp_path):
    path = write_video(tmp_path / "depth.mkv", "ffv1", frames=DEPTH_MM, pix_fmt="gray16le")
    np.testing.assert_array_equal(np.asarray(wp.read_video(path)), DEPTH_MM[..., None], strict=True)
    assert set(np.unique(wp.read_video(path, size=16)[0])) == {600, 4000}


COLOR_KEY, DEPTH_KEY = "observation.images.top", "observation.images.top_depth"


def write_dataset(root, feature, images=None, image_format=None):
    """Write a LeRobot v2 data set. Without `images`, its depth video is expected as `depth.mp4`."""
    table = {"action": [0.1, 0.5, -0.2], "timestamp": np.arange(3) / RATE, "episode_index": 0}
    if images is not None:
        buffers = [io.BytesIO() for _ in images]
        for image, buffer in zip(images, buffers, strict=True):
            Image.fromarray(image).save(buffer, image_format)
        table[DEPTH_KEY] = [{"bytes": buffer.getvalue(), "path": None} for buffer in buffers]
    for name in ("data", "meta"):
        (root / name).mkdir()
    pd.DataFrame(table).to_parquet(root / "data/episode.parquet")
    features = {COLOR_KEY: {"dtype": "video"}, DEPTH_KEY: {"dtype": "video" if images is None else "image"} | feature}
    (root / "meta/info.json").write_text(json.dumps({"video_path": "depth.mp4", "features": features}))


def read_depth(root):
    return np.asarray(wp.read_episodes(root, observation=DEPTH_KEY)[0].observations)


@pytest.mark.parametrize(
    ("feature", "fractions"),
    [
        ({"info": {"is_depth_map": True}}, np.log((DEPTH_MM + 3500) / 3510) / np.log(13500 / 3510)),
        ({"video_info": {"video.is_depth_map": True}}, np.log((DEPTH_MM + 3500) / 3510) / np.log(13500 / 3510)),
        ({"info": {"is_depth_map": True, "video.use_log": False, "video.depth_max": 5.0}}, (DEPTH_MM - 10) / 4990),
    ],
)
def test_lerobot_depth_video_is_read_in_millimetres(tmp_path, feature, fractions):
    codes, options = np.rint(4095 * fractions).astype(np.uint16), {"x265-params": f"{X265}:lossless=1"}
    write_video(tmp_path / "depth.mp4", "libx265", options, frames=codes, pix_fmt="gray12le")
    write_dataset(tmp_path, feature)
    depth = read_depth(tmp_path)
    assert depth.dtype == np.float32
    np.testing.assert_allclose(depth, DEPTH_MM[..., None], atol=1)


@pytest.mark.parametrize(
    ("image_format", "images", "info"),
    [
        ("PNG", DEPTH_MM, {"is_depth_map": True, "depth_unit": "mm"}),
        ("TIFF", DEPTH_MM / np.float32(1000), {"is_depth_map": True, "depth_unit": "m"}),
        ("PNG", DEPTH_MM, {}),
    ],
)
def test_lerobot_depth_images_are_read_in_millimetres(tmp_path, image_format, images, info):
    write_dataset(tmp_path, {"info": info}, images, image_format)
    np.testing.assert_allclose(read_depth(tmp_path), DEPTH_MM[..., None], rtol=1e-6)


@pytest.mark.parametrize("images", [None, FRAMES[:3]], ids=["video", "images"])
def test_depth_in_8_bits_is_refused(tmp_path, images):
    write_video(tmp_path / "depth.mp4", frames=FRAMES[:3])
    write_dataset(tmp_path, {"info": {"is_depth_map": True}}, images, "PNG")
    with pytest.raises(wp.InputError, match="depth cannot be recovered"):
        read_depth(tmp_path)
