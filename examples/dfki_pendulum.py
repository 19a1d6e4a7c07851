"""DFKI's real pendulum against its authors' fitted model. Set DFKI_LOGS to the folder of runs."""

import os

import numpy as np

import worldprobe as wp

AUTHORS = {"inertia": 6.259e-2, "mass_arm": 1.022e-1, "viscous": 4.707e-2, "coulomb": 1.839e-1, "offset": -7.586e-2}
DT = 0.05


def step(state, torque, parameters):
    (angle, speed), p = state.T, parameters
    for _ in range(100):  # the friction term is stiff
        friction = p["viscous"] * speed + p["coulomb"] * np.arctan(100 * speed)
        load = p["mass_arm"] * 9.81 * np.sin(angle) + friction + p["offset"]
        speed = speed + DT / 100 * (torque[:, 0] - load) / p["inertia"]
        angle = angle + DT / 100 * speed
    return np.stack([angle, speed], axis=1)


logs = wp.read_episodes(os.environ["DFKI_LOGS"], observation=["position", "velocity"], action=["torque"], time="time")
subject = wp.Subject(wp.WorldModel(predict=step, parameters=AUTHORS, dt=DT), episodes=logs)
