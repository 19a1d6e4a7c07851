"""A PETS-style ensemble, each member giving a Gaussian over the next observation."""

import torch
from torch import nn

from stand_ins.tasks import Slider, explore
from stand_ins.training import fit, mlp


class SmallPETS(nn.Module):
    def __init__(self):
        super().__init__()
        self.members = nn.ModuleList(mlp(3, 24, 4) for _ in range(4))

    def forward(self, observation, action):
        """Means and deviations, `[B, members, D]` each."""
        inputs = torch.cat([observation, action], -1)
        change, spread = torch.stack([member(inputs) for member in self.members], 1).chunk(2, -1)
        return observation[:, None] + change, 0.003 + 0.1 * spread.sigmoid()

    def loss(self, seen, actions, rewards):
        mean, deviation = self(seen[0], actions[0])
        return (deviation.log() + ((mean - seen[1, :, None]) / deviation) ** 2 / 2).clamp(max=300).mean()


def trained():
    torch.manual_seed(0)
    return fit(SmallPETS(), explore(Slider, 300), length=1, steps=2500, batch=128, rate=0.01)
