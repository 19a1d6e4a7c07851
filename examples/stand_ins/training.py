"""Plain torch training on windows of episodes."""

import numpy as np
import torch
from torch import nn

import worldprobe as wp


def mlp(*sizes, last=()):
    hidden = [layer for size in sizes[1:-1] for layer in (nn.LazyLinear(size), nn.SiLU())]
    network = nn.Sequential(*hidden, nn.LazyLinear(sizes[-1]), *last)
    network(torch.zeros(2, sizes[0]))
    return network


def fit(network, data, length, steps, batch=64, rate=4e-3):
    """Minimise `network.loss(observations [T+1, B], actions [T, B], rewards [T, B])`."""
    rng, starts = np.random.default_rng(0), np.flatnonzero(data.remaining >= length)
    optimiser = torch.optim.Adam(network.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for chosen in rng.choice(starts, (steps, batch)):
        frames, moves = data.origin[chosen] + np.arange(length + 1)[:, None], chosen + np.arange(length)[:, None]
        window = (wp.nests.take(data.observations, frames), data.actions[moves], data.rewards[moves])
        optimiser.zero_grad()
        network.loss(*wp.nests.apply(lambda values: torch.tensor(values, dtype=torch.float32), window)).backward()
        optimiser.step()
        schedule.step()
    return network.eval()
