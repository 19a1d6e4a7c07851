"""Mocks of Isaac Lab's and ManiSkill's interfaces. Row r observes its step count, and terminates at step 3 + r."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import batch_space

TIME_LIMIT = 5


class DeviceTensor(torch.Tensor):
    """Like a CUDA tensor, it must be moved with `cpu` before NumPy can read it."""

    def __array__(self, *arguments, **keywords):
        raise TypeError("Use Tensor.cpu() to copy the tensor to host memory first.")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


class BatchedCounter(gym.Env):
    """ManiSkill's BaseEnv under its time limit: batched, and never reset by `step`."""

    counter_name = "elapsed_steps"

    def __init__(self, num_envs=4, device="cpu"):
        self.num_envs, self.device, self.max_episode_length = num_envs, device, TIME_LIMIT
        self.single_action_space = gym.spaces.Box(-1, 1, (1,))
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.count, self.position = self.make_zeros(), self.make_zeros()
        setattr(self, self.counter_name, self.count)

    def make_zeros(self):
        zeros = torch.zeros(self.num_envs, device=self.device)
        return zeros.as_subclass(DeviceTensor) if self.device == "cpu" else zeros

    def observe(self):
        return {"count": self.count[:, None].clone(), "policy": {"position": self.position[:, None].clone()}}

    def reset_rows(self, rows):
        self.count[rows], self.position[rows] = 0, 0

    def reset(self, *, seed=None, options=None):
        self.reset_rows(slice(None))
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        self.position += torch.as_tensor(action, device=self.device)[:, 0]
        terminated = self.count == 3 + torch.arange(self.num_envs, device=self.device)
        return self.observe(), self.count.clone(), terminated, self.count >= TIME_LIMIT, {"success": terminated.clone()}


class ManiSkillVector(gym.vector.VectorEnv):
    def __init__(self, device="cpu", auto_reset=True):
        self._env, self.auto_reset = BatchedCounter(device=device), auto_reset
        self.num_envs, self.single_action_space = self._env.num_envs, self._env.single_action_space
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    @property
    def unwrapped(self):
        return self._env

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed=seed)

    def step(self, action):
        observation, reward, terminated, truncated, info = self._env.step(action)
        done = terminated | truncated
        if self.auto_reset and done.any():
            self._env.reset_rows(done)
            final = {"final_observation": observation, "final_info": info}
            info = {"success": done & False} | final | {f"_{key}": done for key in final}
            observation = self._env.observe()
        return observation, reward, terminated, truncated, info


class OpaqueIsaacEnv(BatchedCounter):
    """One instance at a time. `step` takes tensors, and resets finished rows before it computes the observation."""

    is_vector_env, counter_name, reset_method = True, "episode_length_buf", "reset_rows"
    open_count = created_count = 0

    def __init__(self, num_envs=4, device="cpu"):
        if OpaqueIsaacEnv.open_count:
            raise RuntimeError("A simulation context exists already.")
        OpaqueIsaacEnv.open_count += 1
        OpaqueIsaacEnv.created_count += 1
        super().__init__(num_envs, device)

    def step(self, action):
        assert self.count.max() < TIME_LIMIT, "A finished row was not reset."
        _, reward, terminated, truncated, info = super().step(action.to(self.device))
        if len(rows := (terminated | truncated).nonzero()[:, 0]):
            getattr(self, self.reset_method)(rows)
        return self.observe(), reward, terminated, truncated, info

    def close(self):
        OpaqueIsaacEnv.open_count -= 1


class IsaacEnv(OpaqueIsaacEnv):
    reset_method, _reset_idx = "_reset_idx", BatchedCounter.reset_rows


def assert_complete_episodes(runs):
    """Check 8 recorded episodes of a mock with 4 rows, which was run with success="success"."""
    assert runs.lengths.tolist() == runs.episodes.lengths.tolist() == [3, 4, 5, 5] * 2
    assert runs.successes.tolist() == [episode.terminated for episode in runs.episodes] == [True, True, True, False] * 2
    for episode in runs.episodes:
        assert episode.observations["count"][:, 0].tolist() == list(range(len(episode) + 1))
        np.testing.assert_allclose(episode.observations["policy"]["position"][1:], episode.actions.cumsum(0), atol=1e-6)
