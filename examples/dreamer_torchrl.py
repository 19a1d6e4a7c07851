"""DreamerV3 on TorchRL's RSSM modules. Extra: torchrl. Planted fault: an observation offset at evaluation."""

import torch
from stand_ins import small_dreamer
from stand_ins.small_dreamer import BELIEF, STATE
from stand_ins.tasks import Slider

import worldprobe as wp

agent = small_dreamer.trained()


def predict(latent, action):
    return agent.prior(*latent, action)[1:]  # (sampled state, recurrent belief)


def observe(latent, action, seen):
    if latent is None:
        latent, action = (seen.new_zeros(len(seen), STATE), seen.new_zeros(len(seen), BELIEF)), 0 * seen[:, :1]
    belief = predict(latent, action)[1]
    return agent.posterior(belief, agent.encoder(seen))[1], belief


heads = {
    "reward": lambda latent, action, following: agent.reward(torch.cat(following, 1))[:, 0],
    "decode": lambda latent: agent.decoder(torch.cat(latent, 1)),
}
model = wp.WorldModel(observe=observe, predict=predict, **heads, arrays="torch")
healthy = wp.Subject(model, policy=lambda latent: agent.act(torch.cat(latent, 1)), env=Slider)
subject = healthy.with_parts(observe=lambda latent, action, seen: observe(latent, action, seen + 0.5))
