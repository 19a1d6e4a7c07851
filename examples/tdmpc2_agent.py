"""A model with TD-MPC2's interface. Extra: torch. Planted fault: the speed sensor is mounted backwards."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
from stand_ins import small_tdmpc
from stand_ins.tasks import Slider

import worldprobe as wp

network = small_tdmpc.trained()  # with upstream's code, this is agent.model
# With upstream's code, this is wp.TDMPC2Planner.of(agent).
planner = wp.TDMPC2Planner(samples=32, discount=small_tdmpc.DISCOUNT, iterations=2, elites=4, prior_samples=2)
healthy = wp.Subject(wp.from_tdmpc2(network, Slider.action_space), planner=planner, env=Slider)

flip = np.float32([1, -1])
subject = replace(healthy, env=lambda: gym.wrappers.TransformObservation(Slider(), lambda seen: seen * flip, None))
