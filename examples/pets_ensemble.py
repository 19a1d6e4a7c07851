"""A PETS-style probabilistic ensemble. Extra: torch. Planted fault: the model is given actions with the wrong sign."""

import torch
from stand_ins import small_pets
from stand_ins.tasks import Slider

import worldprobe as wp

ensemble = small_pets.trained()


def describe(sign):
    def predict(observation, action, rng):  # each row follows a member drawn anew, and samples its Gaussian
        mean, deviation = ensemble(observation, sign * action)
        samples = mean + deviation * torch.randn(mean.shape, generator=rng)
        return samples[torch.arange(len(mean)), torch.randint(mean.shape[1], (len(mean),), generator=rng)]

    model = wp.WorldModel(
        predict=predict,
        members=lambda observation, action: ensemble(observation, sign * action)[0],
        reward=lambda observation, action, following: -torch.hypot(following[:, 0], 0.3 * following[:, 1]),
        arrays="torch",
    )
    return wp.Subject(model, planner=wp.CEM(horizon=6, samples=24, iterations=2), env=Slider)


healthy, subject = describe(1), describe(-1)
