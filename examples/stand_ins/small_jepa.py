"""A joint-embedding model in the style of LeWM: pixels in, a window of frames, blocks of actions, and no decoder."""

import torch
from torch import nn

from stand_ins.tasks import explore
from stand_ins.training import fit, mlp


class SmallJEPA(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.predictor = mlp(144, 32, 2), mlp(2 * 2 + 4, 48, 2)

    def encode(self, pixels):
        return self.encoder(pixels.flatten(-2) / 255)

    def predict(self, window, block):
        """From embeddings `[B, 2, D]` of the last two frames."""
        return window[:, -1] + self.predictor(torch.cat([window.flatten(1), block], -1))

    def loss(self, seen, actions, rewards):
        embedded = self.encode(seen["pixels"])
        error = ((self.predict(embedded[:2].transpose(0, 1), actions[1]) - embedded[2]) ** 2).mean()
        return 10 * error + ((embedded[1].T.cov() - torch.eye(2)) ** 2).sum()  # the second term prevents collapse


def trained(env):
    torch.manual_seed(0)
    return fit(SmallJEPA(), explore(env, 300), length=2, steps=2500, batch=128)
