"""A DreamerV3-style agent on TorchRL's RSSM modules, with an actor trained in imagination."""

import torch
from torch import nn
from torchrl.modules.models.model_based import RSSMPosteriorV3, RSSMPriorV3

from stand_ins.tasks import Slider, explore
from stand_ins.training import fit, mlp

BELIEF, STATE = 32, 8 * 8


class SmallDreamer(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_dim": 32, "rnn_hidden_dim": BELIEF, "num_categoricals": 8, "num_classes": 8, "unimix": 0.01}
        self.prior = RSSMPriorV3(action_shape=(1,), action_dim=1, **sizes)
        self.posterior = RSSMPosteriorV3(obs_embed_dim=32, **sizes)
        self.encoder, self.decoder, self.reward = mlp(2, 32, 32), mlp(STATE + BELIEF, 48, 2), mlp(STATE + BELIEF, 48, 1)
        self.actor = mlp(2, 32, 1, last=[nn.Tanh()])

    def act(self, features):
        return 2 * self.actor(self.decoder(features))

    def loss(self, seen, actions, rewards):
        state, belief = seen.new_zeros(seen.shape[1], STATE), seen.new_zeros(seen.shape[1], BELIEF)
        features, surprise = [], 0.0
        for embedded, action in zip(self.encoder(seen), [0 * actions[0], *actions], strict=True):
            expected, _, belief = self.prior(state, belief, action)
            logits, state = self.posterior(belief, embedded)
            surprise += (logits.softmax(-1) * (logits.log_softmax(-1) - expected.log_softmax(-1))).sum((1, 2)).mean()
            features.append(torch.cat([state, belief], -1))
        features = torch.stack(features)
        loss = (
            60 * ((self.decoder(features) - seen) ** 2).mean()
            + 20 * ((self.reward(features[1:])[..., 0] - rewards) ** 2).mean()
        )
        return loss + 0.1 * surprise / len(seen) - 0.05 * self._dream(state.detach(), belief.detach())

    def _dream(self, state, belief):
        self.requires_grad_(False)
        self.actor.requires_grad_(True)
        total = 0.0
        for _ in range(6):
            _, state, belief = self.prior(state, belief, self.act(torch.cat([state, belief], -1)))
            total += self.reward(torch.cat([state, belief], -1)).mean()
        self.requires_grad_(True)
        return total


def trained():
    torch.manual_seed(0)
    return fit(SmallDreamer(), explore(Slider, 300), length=4, steps=1200, batch=48, rate=8e-3)
