"""Two small Gymnasium tasks, and batches of experience from them."""

import gymnasium as gym
import numpy as np

import worldprobe as wp


class Slider(gym.Env):
    """A cart to be brought to rest at 0."""

    action_space = gym.spaces.Box(-2.0, 2.0, (1,))
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, render_mode=None):
        """sheeprl asks for a render mode, although nothing is drawn."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = self.np_random.uniform([-1.5, -0.7], [1.5, 0.7]), 0
        return self.state.astype(np.float32), {}

    def step(self, action):
        speed = 0.9 * self.state[1] + 0.15 * float(action[0]) + 0.02 * self.np_random.normal()
        self.state, self.steps = np.array([np.clip(self.state[0] + 0.3 * speed, -2.5, 2.5), speed]), self.steps + 1
        return self.state.astype(np.float32), -float(np.hypot(self.state[0], 0.3 * speed)), False, self.steps >= 20, {}


class Dot(gym.Env):
    """A dot to be moved onto a goal, both seen as 12 by 12 pictures. There is no reward."""

    action_space = gym.spaces.Box(-1.0, 1.0, (2,))
    observation_space = gym.spaces.Dict(dict.fromkeys(("pixels", "goal"), gym.spaces.Box(0, 255, (12, 12), np.uint8)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.uniform(-0.8, 0.8, (2, 2))
        self.steps = 0
        return self._seen(), {}

    def step(self, action):
        self.state, self.steps = np.clip(self.state + 0.1 * action, -1, 1), self.steps + 1
        there = self.gap() < 0.1
        return self._seen(), 0.0, there, self.steps >= 24, {"success": there}

    def gap(self):
        return float(np.linalg.norm(self.state - self.goal))

    def _seen(self):
        pictures = np.exp(-(((np.linspace(-1, 1, 12) - np.array([self.state, self.goal])[..., None]) / 0.4) ** 2))
        pixels, goal = (255 * pictures[:, 0, :, None] * pictures[:, 1, None, :]).astype(np.uint8)
        return {"pixels": pixels, "goal": goal}


gym.register("Slider-v0", Slider)


def explore(env, episodes):
    return wp.collect(wp.Subject(wp.WorldModel(predict=lambda latent, action: latent), env=env), episodes)
