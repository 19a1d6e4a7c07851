"""The hierarchical-equality task, in the sizes of pyvene's tutorial on distributed alignment search."""

import numpy as np
import torch
from torch import nn

import worldprobe as wp

RECIPES = {"as in the tutorial": (1e-3, 0.0), "with weight decay": (1e-2, 0.1)}
STEPS, ROWS = 3072, 9000


def task(count, rng):
    """Two pairs of objects, and whether each pair is equal. The answer is whether those two agree."""
    objects, equal = rng.uniform(-1, 1, (count, 4, 4)), rng.random((count, 2)) < 0.5
    objects[:, 1::2] = np.where(equal[..., None], objects[:, ::2], objects[:, 1::2])
    return torch.tensor(objects.reshape(count, 16)).float(), equal


def network(seed, rate, decay):
    torch.manual_seed(seed)
    model = nn.Sequential(*(part for _ in range(3) for part in (nn.Linear(16, 16), nn.ReLU())), nn.Linear(16, 2))
    rng, optimiser = np.random.default_rng(seed), torch.optim.AdamW(model.parameters(), rate, weight_decay=decay)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, STEPS)
    for _ in range(STEPS):
        inputs, equal = task(1024, rng)
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(inputs), torch.tensor(equal[:, 0] == equal[:, 1]).long()).backward()
        optimiser.step()
        schedule.step()
    return model.requires_grad_(False)


def accuracies(model):
    """Of swapping the first pair's equality at rank 8: by `find_subspace`, and by plain Adam on a rotation."""
    rng = np.random.default_rng(100)
    (base, own), (source, theirs) = task(ROWS, rng), task(ROWS, rng)
    labels = torch.tensor(theirs[:, 0] == own[:, 1]).long()
    found = wp.find_subspace(
        wp.Forward(model, base), wp.Layer("1"), source, 8, expected=labels, ranks=[], untrained=False
    )
    here, there, free = model[:2](base), model[:2](source), torch.randn(16, 8, requires_grad=True)

    def swapped(rows):
        axes = torch.linalg.qr(free)[0]
        return model[2:](here[rows] + (there[rows] - here[rows]) @ axes @ axes.T)

    optimiser = torch.optim.Adam([free], 0.02)
    for rows in torch.randint(6000, (1200, 1000)):
        optimiser.zero_grad()
        nn.functional.cross_entropy(swapped(rows), labels[rows]).backward()
        optimiser.step()
    return found.accuracy.value, (swapped(np.s_[6000:]).argmax(1) == labels[6000:]).float().mean().item()
