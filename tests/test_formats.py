"""The same episodes, written in every format, read back equal."""

import json
from dataclasses import replace

import gymnasium as gym
import h5py
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from agents import pendulum_step
from minari.data_collector import EpisodeBuffer

import worldprobe as wp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RNG = np.random.default_rng(0)
TRUE = [
    wp.Episode(
        RNG.normal(size=(n + 1, 3)).astype("f4"), RNG.uniform(-1, 1, (n, 2)).astype("f4"), RNG.normal(size=n), ended
    )
    for n, ended in ((4, True), (6, False), (5, True))
]
BOX = {"observation_space": gym.spaces.Box(-9, 9, (3,)), "action_space": gym.spaces.Box(-9, 9, (2,))}


def last(episode, flag):
    return (np.arange(len(episode)) == len(episode) - 1) & flag


def rows(get):
    return np.concatenate([get(episode) for episode in TRUE])


def write_minari(folder, monkeypatch, data_format, episodes=TRUE, spaces=BOX):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(folder))
    buffers = [
        EpisodeBuffer(
            i,
            None,
            None,
            e.observations,
            e.actions,
            list(e.rewards),
            list(last(e, e.terminated)),
            list(last(e, not e.terminated)),
        )
        for i, e in enumerate(episodes)
    ]
    minari.create_dataset_from_buffers("lab/walk-v0", buffers, data_format=data_format, **spaces)
    return folder / "lab/walk-v0"


def write_hdf5(folder, arrays):
    with h5py.File(folder / "data.hdf5", "w") as file:
        for key, values in arrays.items():
            file[key] = values
    return folder / "data.hdf5"


def d4rl(folder, final=True):
    arrays = {
        "observations": rows(lambda e: e.observations[:-1]),
        "actions": rows(lambda e: e.actions),
        "rewards": rows(lambda e: e.rewards),
        "terminals": rows(lambda e: last(e, e.terminated)),
        "timeouts": rows(lambda e: last(e, not e.terminated)),
        "metadata/algorithm": "SAC",
    }
    return write_hdf5(folder, arrays | ({"next_observations": rows(lambda e: e.observations[1:])} if final else {}))


def robomimic(folder):
    arrays = {}
    for number, e in zip((1, 2, 10), TRUE, strict=True):
        parts = {"obs/joints": e.observations[:-1], "next_obs/joints": e.observations[1:], "actions": e.actions}
        arrays |= {
            f"data/demo_{number}/{key}": v
            for key, v in (parts | {"rewards": e.rewards, "dones": e.rewards > 0}).items()
        }
    return write_hdf5(folder, arrays)


def stable_worldmodel(folder):
    lengths = np.array([len(e) + 1 for e in TRUE])
    arrays = {
        "observation": rows(lambda e: e.observations),
        "action": rows(lambda e: np.vstack([e.actions, e.actions[:1]])),
        "reward": rows(lambda e: np.r_[np.nan, e.rewards]),
        "terminated": rows(lambda e: np.r_[False, last(e, e.terminated)]),
    }
    return write_hdf5(folder, arrays | {"ep_len": lengths, "ep_offset": lengths.cumsum() - lengths})


def dreamer_rows(e, led_to):
    steps = np.arange(len(e) + 1)
    flags = {"is_first": steps == 0, "is_last": steps == len(e), "is_terminal": (steps == len(e)) & e.terminated}
    return {
        "state": e.observations,
        "action": np.insert(e.actions, 0 if led_to else len(e), 0, 0),
        "reward": np.r_[0, e.rewards],
        **flags,
    }


def dreamer_torch(folder):
    for number, episode in enumerate(TRUE):
        np.savez_compressed(
            folder / f"20260101T00000{number}-abc-{len(episode) + 1}.npz", **dreamer_rows(episode, True)
        )
    return folder


def dreamer_chunks(folder):
    stream = wp.nests.concatenate([dreamer_rows(episode, False) for episode in TRUE])
    for name, part in (("T2-zz-aa-8", np.s_[:8]), ("T1-aa-00-10", np.s_[8:]), ("T2-zz-00-3", np.s_[:3])):
        np.savez_compressed(folder / f"{name}.npz", **wp.nests.take(stream, part))
    return folder


def lerobot(folder, version):
    tables = [
        pa.table({
            "observation.state": list(e.observations[:-1]), "action": list(e.actions), "next.reward": e.rewards,
            "episode_index": [i] * len(e), "frame_index": range(len(e)),
            "timestamp": np.arange(len(e), dtype="f4") / 30,
        })
        for i, e in enumerate(TRUE)
    ]  # fmt: skip
    (folder / "data/chunk-000").mkdir(parents=True)
    (folder / "meta").mkdir()
    (folder / "meta/info.json").write_text(json.dumps({"features": {"action": {"names": {"motors": ["pan", "tilt"]}}}}))
    for i, table in enumerate(tables if version == 2 else [pa.concat_tables(tables)]):
        pq.write_table(table, folder / f"data/chunk-000/{'episode_00000' if version == 2 else 'file-00'}{i}.parquet")
    return folder


def parquet(folder):
    columns = {
        "obs": list(rows(lambda e: e.observations)),
        "action": list(rows(lambda e: np.vstack([e.actions, e.actions[:1] * np.nan]))),
        "reward": rows(lambda e: np.r_[e.rewards, np.nan]),
        "terminated": rows(lambda e: np.r_[last(e, e.terminated), False]),
        "episode": np.repeat(["a", "b", "c"], [len(e) + 1 for e in TRUE]),
    }
    pq.write_table(pa.table(columns), folder / "log.parquet")
    return folder / "log.parquet"


def assert_same(logs, final=True, ends=True):
    for found, true in zip(logs, TRUE, strict=True):
        steps = len(true) - (not final)
        assert np.array_equal(found.observations, true.observations[: steps + 1])
        assert np.array_equal(found.actions, true.actions[:steps])
        assert np.array_equal(found.rewards, true.rewards[:steps])
        assert found.total_reward == pytest.approx(true.total_reward)
        assert found.terminated is (true.terminated if ends else None)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_minari_by_path_and_by_id(tmp_path, monkeypatch, data_format):
    assert_same(wp.read_episodes(write_minari(tmp_path, monkeypatch, data_format)))
    assert_same(wp.read_episodes("lab/walk-v0"))


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_with_images_in_a_dict_and_discrete_actions(tmp_path, monkeypatch, data_format):
    seen = {
        "camera": np.arange(4, dtype="u1").repeat(32 * 32 * 3).reshape(4, 32, 32, 3) * 50,
        "arm": TRUE[0].observations[:4],
    }
    space = gym.spaces.Dict(camera=gym.spaces.Box(0, 255, (32, 32, 3), np.uint8), arm=BOX["observation_space"])
    episode = wp.Episode(seen, np.array([2, 0, 1]), np.zeros(3), False)
    path = write_minari(
        tmp_path,
        monkeypatch,
        data_format,
        [episode],
        {"observation_space": space, "action_space": gym.spaces.Discrete(3)},
    )
    logs, theirs = wp.read_episodes(path), minari.load_dataset("lab/walk-v0")[0]
    assert not isinstance(logs[0].observations["camera"], np.ndarray)
    assert all(np.array_equal(logs.observations[key], theirs.observations[key]) for key in seen)
    assert logs.actions.tolist() == [2, 0, 1]


@pytest.mark.parametrize("write", [d4rl, stable_worldmodel, dreamer_torch, dreamer_chunks, parquet])
def test_formats_that_hold_everything(tmp_path, write):
    assert_same(wp.read_episodes(write(tmp_path)))


def test_robomimic_says_nothing_sure_of_termination(tmp_path):
    assert_same(wp.read_episodes(robomimic(tmp_path)), ends=False)


def test_d4rl_without_next_observations_loses_only_the_last_step(tmp_path):
    logs = wp.read_episodes(d4rl(tmp_path, final=False))
    assert_same(logs, final=False)
    assert not logs.terminals.any()


@pytest.mark.parametrize("version", [2, 3])
def test_lerobot(tmp_path, version):
    logs = wp.read_episodes(lerobot(tmp_path, version))
    assert_same(logs, final=False, ends=False)
    assert logs.action_names == ("pan", "tilt")


def test_ambiguous_layouts_are_asked_about(tmp_path):
    arrays = dreamer_rows(TRUE[0], True)
    arrays["action"][-1] = 0
    np.savez(tmp_path / "one.npz", **arrays)
    with pytest.raises(wp.InputError, match="layout="):
        wp.read_episodes(tmp_path)
    assert np.array_equal(wp.read_episodes(tmp_path, layout="dreamerv3-torch").actions, arrays["action"][1:])
    path = write_hdf5(tmp_path, {"observations": np.ones((5, 2)), "actions": np.ones((5, 1)), "terminals": np.zeros(5)})
    with pytest.raises(wp.InputError, match="no timeouts"):
        wp.read_episodes(path)


@pytest.mark.parametrize("write", [d4rl, parquet, dreamer_torch])
@pytest.mark.parametrize("share", [0, 0.5, 0.97])
def test_truncated_files_are_refused(tmp_path, command, write, share):
    path = write(tmp_path)
    file = path if path.is_file() else next(path.iterdir())
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    result = command("inspect", path)
    assert result.exit_code == 2
    assert "cut short" in result.stderr


def test_huge_images_are_lazy_and_huge_tables_are_refused(tmp_path):
    with h5py.File(tmp_path / "big.h5", "w") as file:
        file.create_dataset("pixels", (40_000, 224, 224, 3), "u1", chunks=(1, 224, 224, 3))
        file["action"], file["ep_len"], file["ep_offset"] = (
            np.zeros((40_000, 2), "f4"),
            [100] * 400,
            np.arange(400) * 100,
        )
    logs = wp.read_episodes(tmp_path / "big.h5")
    assert logs[:2].observations.shape == (200, 224, 224, 3)
    with pytest.raises(wp.InputError, match="limit is 2 GB"):
        np.asarray(logs.observations)
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(2**29)
    with pytest.raises(wp.InputError, match="256 MB"):
        wp.read_episodes(tmp_path / "big.csv")


def test_a_missing_extra_names_its_command(tmp_path, monkeypatch):
    path = d4rl(tmp_path)
    monkeypatch.setitem(__import__("sys").modules, "h5py", None)
    with pytest.raises(wp.InputError, match=r"pip install '.\[data\]'"):
        wp.read_episodes(path)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize(
    "space", [gym.spaces.MultiDiscrete([3, 4]), gym.spaces.MultiBinary(5), gym.spaces.MultiBinary([2, 3])]
)
def test_minari_with_observations_that_are_whole_numbers(tmp_path, monkeypatch, data_format, space):
    space.seed(0)
    episode = replace(TRUE[0], observations=np.array([space.sample() for _ in range(5)]))
    path = write_minari(tmp_path, monkeypatch, data_format, [episode], BOX | {"observation_space": space})
    assert np.array_equal(wp.read_episodes(path).observations, episode.observations)


def test_lerobot_names_by_index_and_the_state_of_the_environment(tmp_path):
    file = lerobot(tmp_path, 3) / "data/chunk-000/file-000.parquet"
    table = pq.read_table(file)
    pq.write_table(table.append_column("observation.environment_state", [[[7.0]] * table.num_rows]), file)
    features = {"action": {"names": {"tilt": 1, "pan": 0}}, "observation.state": {"names": ["a", "b", "c"]}}
    (tmp_path / "meta/info.json").write_text(json.dumps({"features": features}))
    logs = wp.read_episodes(tmp_path)
    assert logs.action_names == ("pan", "tilt")
    assert logs.observation_names == ("a", "b", "c", "observation.environment_state")
    assert np.array_equal(logs[0].observations, np.insert(TRUE[0].observations[:-1], 3, 7, axis=1))


def test_dreamer_actions_are_those_that_the_environment_got(tmp_path):
    """danijar/dreamerv3 logs the policy's samples, which wrappers then clip to [-1, 1] and stretch to the bounds."""
    env, episodes = gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1), []
    for seed, samples in enumerate(RNG.normal(size=(30, 30, 1)).astype("f4")):
        seen = [env.reset(seed=seed)[0]] + [env.step(sample.clip(-1, 1))[0] for sample in samples]
        episodes.append(dreamer_rows(wp.Episode(np.array(seen), samples, np.zeros(30), False), led_to=False))
    np.savez(tmp_path / "T1-aa-00-930.npz", **wp.nests.concatenate(episodes))
    logs, model = wp.read_episodes(tmp_path), wp.WorldModel(predict=pendulum_step)
    for subject in (
        wp.Subject(model, episodes=logs, env="Pendulum-v1"),
        wp.Subject(model, episodes=logs, action_space=gym.spaces.Box(-2, 2, (1,))),
        wp.Subject(wp.WorldModel(predict=lambda z, a: pendulum_step(z, 2 * a)), episodes=logs),
    ):
        assert wp.vitals(subject)["worldprobe/one_step_error"] < 1e-8
    with pytest.raises(wp.InputError, match="action_space="):
        wp.find_repairs(wp.Subject(model, episodes=logs))
