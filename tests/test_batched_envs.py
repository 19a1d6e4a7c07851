"""Environments that are batched, reset themselves within a step, or return tensors on a device."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from batched_envs import (
    BatchedCounter,
    DeviceTensor,
    IsaacEnv,
    ManiSkillVector,
    OpaqueIsaacEnv,
    assert_complete_episodes,
)
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import worldprobe as wp
from worldprobe.adapters.worlds import open_world
from worldprobe.core.keeping import keeping

MODEL = wp.WorldModel(predict=lambda latent, action: latent)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


@pytest.fixture(autouse=True)
def reset_instance_counts():
    OpaqueIsaacEnv.open_count = OpaqueIsaacEnv.created_count = 0


def record_episodes(env, episode_count=8, **settings):
    return wp.run_episodes(wp.Subject(MODEL, env=env, **settings), episode_count, behaviour=wp.Random(), record=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "make_env",
    [
        BatchedCounter,
        ManiSkillVector,
        partial(ManiSkillVector, auto_reset=False),
        IsaacEnv,
        lambda device: gym.wrappers.OrderEnforcing(IsaacEnv(device=device)),
    ],
    ids=["ManiSkill", "ManiSkillVectorEnv", "no auto_reset", "Isaac Lab", "wrapped Isaac Lab"],
)
def test_episodes_end_in_their_own_final_observation(make_env, device):
    assert_complete_episodes(record_episodes(partial(make_env, device=device), success="success"))


def test_a_batch_of_one_keeps_its_batch_axis_out_of_the_observation():
    episodes = record_episodes(partial(BatchedCounter, 1), 2).episodes
    assert episodes.observations["count"].tolist() == [[0], [1], [2], [3]] * 2


@pytest.mark.parametrize(("env", "state"), [(OpaqueIsaacEnv, None), (ManiSkillVector, lambda env: env.unwrapped.count)])
def test_a_last_transition_that_the_reset_hides_is_dropped_and_its_reward_kept(env, state):
    runs = record_episodes(env, 4, state=state)
    assert runs.lengths.tolist() == [3, 4, 5, 5] and runs.returns.tolist() == [6, 10, 15, 15]
    assert [episode.total_reward for episode in runs.episodes] == runs.returns.tolist()
    for episode, length in zip(runs.episodes, runs.lengths, strict=True):
        assert episode.cut_short and episode.observations["count"][:, 0].tolist() == list(range(length))


def make_unbranchable_vector(mode):
    return gym.vector.VectorWrapper(SyncVectorEnv([partial(gym.make, "CartPole-v1")] * 2, autoreset_mode=mode))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_true_state_is_never_the_next_episodes(mode):
    def read_state(vector):
        return [env.unwrapped.state for env in vector.unwrapped.envs]

    episodes = record_episodes(partial(make_unbranchable_vector, mode), 2, state=read_state).episodes
    assert episodes.states == pytest.approx(episodes.observations, abs=1e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_isaac_labs_true_state_is_read_before_the_reset(device):
    episodes = record_episodes(partial(IsaacEnv, device=device), state=lambda env: env.count).episodes
    assert episodes.states.tolist() == episodes.observations["count"].tolist()
    assert episodes.lengths.tolist() == [3, 4, 5, 5] * 2


def test_gymnasium_0_final_entries_are_read_by_row():
    class LegacyVector(gym.vector.VectorWrapper):
        def step(self, actions):
            *outcome, info = super().step(actions)
            if "final_obs" in info:
                final_info = np.array([{"fell": True} if done else None for done in info["_final_obs"]])
                info = {"final_observation": info["final_obs"], "final_info": final_info}
            return *outcome, info

    expected = record_episodes("CartPole-v1", 2)
    actual = record_episodes(lambda: LegacyVector(make_unbranchable_vector(AutoresetMode.SAME_STEP)), 2, success="fell")
    assert np.array_equal(actual.episodes.observations, expected.episodes.observations) and actual.successes.all()


def test_a_job_makes_one_isaac_lab_instance_and_closes_it():
    with keeping():
        for _ in range(3):
            record_episodes(IsaacEnv)
        assert (OpaqueIsaacEnv.created_count, OpaqueIsaacEnv.open_count) == (1, 1)
        record_episodes(partial(IsaacEnv, 2))
        assert (OpaqueIsaacEnv.created_count, OpaqueIsaacEnv.open_count) == (2, 1)
    assert OpaqueIsaacEnv.open_count == 0


def test_an_instance_is_left_open_and_unchanged():
    env = IsaacEnv()
    attributes = set(vars(env))
    for _ in range(2):
        assert_complete_episodes(record_episodes(env, success="success"))
    assert OpaqueIsaacEnv.open_count == 1 and set(vars(env)) == attributes


def test_a_factory_that_returns_a_closed_instance_is_refused():
    env = IsaacEnv()
    record_episodes(lambda: env)
    with pytest.raises(wp.InputError, match="pass the instance itself"):
        record_episodes(lambda: env)


def test_too_few_rows_are_refused_by_naming_num_envs():
    with open_world(wp.Subject(MODEL, env=IsaacEnv())) as world, pytest.raises(wp.InputError, match="num_envs=8"):
        world.reset(wp.Streams().noise("reset", np.arange(8)))


@pytest.mark.parametrize("device", DEVICES)
def test_a_single_environment_may_return_device_tensors(device):
    def to_device(value):
        tensor = torch.tensor(value, device=device)
        return tensor.as_subclass(DeviceTensor) if device == "cpu" else tensor

    class OnDevice(gym.Wrapper):
        def reset(self, **keywords):
            return to_device(self.env.reset(**keywords)[0]), {}

        def step(self, action):
            return *map(to_device, self.env.step(action)[:4]), {}

    expected = record_episodes("CartPole-v1", 2).episodes
    env = lambda: OnDevice(gym.make("CartPole-v1"))  # noqa: E731
    actual = record_episodes(env, 2, state=lambda env: to_device(env.unwrapped.state)).episodes
    assert actual.digest() == expected.digest() and (actual.states == expected.states).all()
