"""A model with TD-MPC2's interface: a simplex latent, two-hot reward and Q heads, and a policy prior."""

from types import SimpleNamespace

import torch
from torch import nn

from stand_ins.tasks import Slider, explore
from stand_ins.training import fit, mlp

DISCOUNT = 0.85


def simplices():
    return nn.Unflatten(-1, (4, 4)), nn.Softmax(-1), nn.Flatten(-2)


class SmallTDMPC(nn.Module):
    cfg = SimpleNamespace(num_bins=21, vmin=-3.0, vmax=1.0, episodic=False)

    def __init__(self):
        super().__init__()
        self.encoder, self.dynamics = mlp(2, 32, 16, last=simplices()), mlp(17, 48, 16, last=simplices())
        self.rewards, self.actor = mlp(17, 48, 21), mlp(16, 32, 1, last=[nn.Tanh()])
        self.critics, self.bins = nn.ModuleList(mlp(17, 48, 21) for _ in range(2)), torch.linspace(-3, 1, 21)

    def encode(self, obs, task):
        return self.encoder(obs)

    def next(self, z, a, task):
        return self.dynamics(torch.cat([z, a], -1))

    def reward(self, z, a, task):
        return self.rewards(torch.cat([z, a], -1))

    def pi(self, z, task):
        mean = self.actor(z)
        return (mean + 0.1 * torch.randn_like(mean)).clamp(-1, 1), {"mean": mean}

    def Q(self, z, a, task, return_type="all"):
        return torch.stack([critic(torch.cat([z, a], -1)) for critic in self.critics])

    def _value(self, z):
        squashed = (self.Q(z, self.actor(z), None).softmax(-1) @ self.bins).mean(0)
        return squashed.sign() * squashed.abs().expm1()

    def _two_hot_loss(self, logits, values):
        weights = (1 - ((values.sign() * values.abs().log1p())[..., None].clamp(-3, 1) - self.bins).abs() / 0.2).relu()
        return -(weights * logits.log_softmax(-1)).sum(-1).mean()

    def loss(self, seen, actions, rewards):
        actions, encoded = actions / 2, self.encoder(seen)
        latents = [encoded[0]]
        for action in actions:
            latents.append(self.next(latents[-1], action, None))
        latents, targets = torch.stack(latents), (rewards + DISCOUNT * self._value(encoded[1:])).detach()
        loss = 20 * ((latents - encoded.detach()) ** 2).mean() + self._two_hot_loss(
            self.reward(latents[:-1], actions, None), rewards
        )
        loss = loss + self._two_hot_loss(self.Q(latents[:-1], actions, None), targets)
        self.critics.requires_grad_(False)
        improvement = self._value(encoded[0].detach()).mean()
        self.critics.requires_grad_(True)
        return loss - 0.1 * improvement


def trained():
    torch.manual_seed(0)
    return fit(SmallTDMPC(), explore(Slider, 300), length=2, steps=2000, rate=8e-3)
