"""The agent as it really runs, beside its description. Planted fault: only the deployed one rescales the speed."""

from dataclasses import replace

import numpy as np
from stand_ins.tasks import Slider

import worldprobe as wp


def predict(state, action):
    speed = 0.9 * state[:, 1] + 0.15 * action[:, 0]
    return np.stack([np.clip(state[:, 0] + 0.3 * speed, -2.5, 2.5), speed], 1)


def policy(state):
    return np.clip(-3 * state[:, :1] - 3 * state[:, 1:], -2, 2)


def deployed(speed_scale):
    return wp.Deployed(reset=lambda: None, act=lambda seen: policy(seen[None] * [1, speed_scale])[0])


healthy = wp.Subject(wp.WorldModel(predict=predict), policy=policy, env=Slider, deployed=deployed(1.0))
subject = replace(healthy, deployed=deployed(0.1))
