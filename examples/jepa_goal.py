"""A goal-reaching JEPA. Extra: torch. Planted fault: the planner's action blocks have x and y swapped.
In this square world a transposed image would do the same, so the report states both."""

import torch
from stand_ins import small_jepa
from stand_ins.tasks import Dot

import worldprobe as wp


def make():
    return wp.ActionBlocks(Dot(), size=2)


def observe(latent, action, seen):
    frame = jepa.encode(seen["pixels"])
    window = torch.stack([frame if latent is None else latent["window"][:, -1], frame], 1)
    return {"window": window, "goal": jepa.encode(seen["goal"])}


def predict(latent, block):
    return latent | {"window": torch.stack([latent["window"][:, -1], jepa.predict(latent["window"], block)], 1)}


jepa = small_jepa.trained(make)
model = wp.WorldModel(
    observe=observe, predict=predict, distance=lambda z: (z["window"][:, -1] - z["goal"]).norm(dim=1), arrays="torch"
)
task = {"env": make, "success": "success", "progress": lambda env: -env.unwrapped.gap()}
healthy = wp.Subject(model, planner=wp.CEM(horizon=2, samples=32), **task)
subject = healthy.with_parts(predict=lambda latent, block: predict(latent, block[:, [1, 0, 3, 2]]))
