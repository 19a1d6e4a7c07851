"""Your own pytorch_mppi controller, unchanged. Extra: mppi. Planted fault: the cost's angle is not wrapped."""

import torch
from pytorch_mppi import MPPI

import worldprobe as wp


def dynamics(state, torque):
    angle = torch.atan2(state[:, 1], state[:, 0])
    speed = (state[:, 2] + 0.75 * angle.sin() + 0.15 * torque[:, 0].clamp(-2, 2)).clamp(-8, 8)
    return torch.stack([(angle + 0.05 * speed).cos(), (angle + 0.05 * speed).sin(), speed], 1)


def describe(angle_of):
    def running_cost(state, torque):
        return angle_of(state) ** 2 + 0.1 * state[:, 2] ** 2 + 0.001 * torque[:, 0] ** 2

    controller = MPPI(dynamics, running_cost, 3, torch.tensor(4.0), num_samples=48, horizon=15, u_max=torch.tensor(2.0))
    planner = wp.PytorchMPPI(controller)
    return wp.Subject(planner.model(), planner=planner, env="Pendulum-v1", max_steps=60)


healthy = describe(lambda state: torch.atan2(state[:, 1], state[:, 0]))
subject = describe(lambda state: torch.atan2(state[:, 1], state[:, 0]) % (2 * torch.pi))
