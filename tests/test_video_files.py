"""Videos as they are stored: clips, and LeRobot's cameras."""

import io
import json
import pickle

import av
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scenes import BOUNCING

import worldprobe as wp


def numbered(count, first=0):
    """Each frame's grey level tells its number."""
    return np.broadcast_to((20 + 3 * (first + np.arange(count)))[:, None, None, None], (count, 32, 48, 3)).astype(
        np.uint8
    )


def numbers(frames):
    return np.rint((np.asarray(frames).mean((1, 2, 3)) - 20) / 3).astype(int).tolist()


def encode(path, frames, codec="libx264", rate=10, container_options=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=container_options) as container:
        quality = {"qmax": "2"} if codec == "mpeg4" else {"crf": "4"}
        stream = container.add_stream(codec, rate, options={"g": "8"} | quality | options)
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame))))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.MOV", "libx264"), ("a.webm", "libvpx-vp9"), ("a.avi", "mpeg4")]
)
def test_frames_come_right_in_any_order(tmp_path, name, codec):
    frames = wp.read_video(encode(tmp_path / name, numbered(40), codec))
    order = np.random.default_rng(0).permutation(40)
    assert frames.shape == (40, 32, 48, 3)
    assert numbers(frames) == list(range(40))
    assert numbers(frames[order]) == order.tolist()
    assert numbers(pickle.loads(pickle.dumps(frames))[17:20]) == [17, 18, 19]


def test_a_folder_of_clips_is_diagnosed_without_actions(tmp_path, command):
    for index, clip in enumerate(BOUNCING.clips()):
        encode(tmp_path / f"clip {index}.mp4", clip.observations)
    clips = wp.read_episodes(tmp_path)
    assert clips.actions.shape == (32 * 16, 0)
    assert clips[10].name == "clip 10"
    assert np.diff(clips[0].times) == pytest.approx(0.1)
    model = wp.WorldModel(predict=lambda z, a: 0.5 * z + 38, dt=0.2)
    assert wp.diagnose(wp.Subject(model, episodes=clips)).findings[0].component == "dynamics"
    assert wp.read_episodes(tmp_path / "clip 1.mp4", size=(16, 24))[0].observations.shape == (17, 16, 24, 3)
    assert command("inspect", tmp_path).exit_code == 0


def test_a_video_beside_logs_is_left_alone(tmp_path):
    encode(tmp_path / "run.mp4", numbered(5))
    pd.DataFrame({"obs": [0.0, 0.1, 0.3], "action": [0.5, 0.2, 0.1]}).to_csv(tmp_path / "run.csv", index=False)
    assert wp.read_episodes(tmp_path).observation_names == ("obs",)


@pytest.mark.parametrize("name", ["index last.mp4", "index first.mp4", "a.mkv"])
@pytest.mark.parametrize("kept", [0, 0.3, 0.8])
def test_a_video_that_is_cut_short_is_refused(tmp_path, name, kept):
    noise = np.random.default_rng(0).integers(255, size=(40, 32, 48, 3), dtype=np.uint8)
    file = encode(tmp_path / name, noise, container_options={"movflags": "faststart"} if "first" in name else None)
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    with pytest.raises(wp.InputError, match="damaged"):
        wp.read_episodes(file)


def test_damage_inside_a_video_shows_when_it_is_decoded(tmp_path):
    file = encode(tmp_path / "a.mp4", np.random.default_rng(0).integers(255, size=(40, 32, 48, 3), dtype=np.uint8))
    data = bytearray(file.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 4000] = bytes(4000)
    file.write_bytes(data)
    frames = wp.read_video(file)
    with pytest.raises(wp.InputError, match="damaged"):
        np.asarray(frames)


def test_a_playlist_under_a_video_s_name_is_not_followed(tmp_path):
    encode(tmp_path / "real.mp4", numbered(5))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    with pytest.raises(wp.InputError, match="no video"):
        wp.read_video(tmp_path / "list.mp4")


def test_a_video_that_does_not_match_its_actions(tmp_path):
    with pytest.raises(wp.InputError, match="7 actions, so it needs 8 observations"):
        wp.Episode(wp.read_video(encode(tmp_path / "a.mp4", numbered(12))), np.zeros((7, 2)))


TOP, WRIST = "observation.images.top", "observation.images.wrist"
LENGTHS = (12, 9, 15)


def png(frame):
    stream = io.BytesIO()
    Image.fromarray(frame).save(stream, "PNG")
    return {"bytes": stream.getvalue(), "path": None}


def lerobot(folder, version):
    """The top camera is a video, and the wrist camera is stored in the table."""
    firsts, total = np.cumsum([0, *LENGTHS[:-1]]), sum(LENGTHS)
    steps = np.concatenate([np.arange(length) for length in LENGTHS])
    table = {
        "observation.state": list(np.arange(2.0 * total).reshape(-1, 2)),
        "action": list(np.random.default_rng(0).normal(size=(total, 2))),
        WRIST: [png(frame) for frame in numbered(total, 30)],
        "timestamp": (steps / 10).astype(np.float32),
        "frame_index": steps,
        "episode_index": np.repeat(np.arange(3), LENGTHS),
    }
    for part in ("data/chunk-000", "meta/episodes/chunk-000" if version == 3 else "meta"):
        (folder / part).mkdir(parents=True)
    pd.DataFrame(table).to_parquet(folder / "data/chunk-000/file-000.parquet")
    if version == 3:
        template = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        encode(
            folder / template.format(video_key=TOP, chunk_index=0, file_index=0), numbered(total), "libsvtav1", g="2"
        )
        places = {"chunk_index": 0, "file_index": 0, "from_timestamp": firsts / 10}
        meta = {"episode_index": range(3)} | {f"videos/{TOP}/{name}": value for name, value in places.items()}
        pd.DataFrame(meta).to_parquet(folder / "meta/episodes/chunk-000/file-000.parquet")
    else:
        template = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for index, (first, length) in enumerate(zip(firsts, LENGTHS, strict=True)):
            encode(
                folder / template.format(video_key=TOP, episode_chunk=0, episode_index=index), numbered(length, first)
            )
    kinds = {"observation.state": "float32", "action": "float32", TOP: "video", WRIST: "image"}
    info = {
        "fps": 10,
        "chunks_size": 1000,
        "video_path": template,
        "features": {k: {"dtype": v} for k, v in kinds.items()},
    }
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


@pytest.mark.parametrize("version", [2, 3])
def test_lerobot_s_cameras_line_up_with_its_rows(tmp_path, version):
    plain = wp.read_episodes(lerobot(tmp_path, version))
    assert TOP in " ".join(plain.notes)
    both = wp.read_episodes(tmp_path, observation=[TOP, WRIST, "observation.state"])
    assert numbers(both[1].observations[TOP]) == list(range(12, 21))
    assert numbers(both[1].observations[WRIST]) == list(range(42, 51))
    assert np.array_equal(both.observations["observation.state"], plain.observations)
    assert np.array_equal(both.actions, plain.actions)
    one = wp.read_episodes(tmp_path, observation=TOP, state="observation.state", size=16)
    assert one[2].observations.shape == (15, 16, 16, 3)
    assert np.array_equal(one.states, plain.observations)


@pytest.mark.parametrize(("frames", "rate"), [(5, 10), (20, 10), (9, 25)])
def test_a_camera_that_does_not_match_its_episode(tmp_path, frames, rate):
    file = lerobot(tmp_path, 2) / f"videos/chunk-000/{TOP}/episode_000001.mp4"
    encode(file, numbered(frames), rate=rate)
    with pytest.raises(wp.InputError, match="does not match episode 1"):
        wp.read_episodes(tmp_path, observation=TOP)
    file.unlink()
    with pytest.raises(wp.InputError, match="There is no video"):
        wp.read_episodes(tmp_path, observation=TOP)
