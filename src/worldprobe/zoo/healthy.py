"""Agents with nothing wrong in their model, however odd they look."""

from dataclasses import replace

import numpy as np

import worldprobe as wp
from worldprobe.zoo.habitats import Chaos, Stock, logistic
from worldprobe.zoo.planting import Catalogue, Fault, Planted, Rng
from worldprobe.zoo.wrappers import paying


def as_trained(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    return Planted(subject)


def with_its_training_data(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    return Planted(replace(subject, episodes=stock.data))


def without_a_decoder(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    return Planted(subject.with_parts(decode=None))


def less_trained(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    return Planted(stock.retrained(effort=rng.uniform(0.3, 0.5), seed=int(rng.integers(1000))))


def stochastic(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    predict, noise = (
        subject.model.part("predict"),
        np.float32(rng.uniform(0.003, 0.01)) * wp.latents(subject, stock.data[-50:]).std(0),
    )
    return Planted(
        subject.with_parts(predict=lambda z, a, rng: predict(z, a) + noise * rng.standard_normal(z.shape, np.float32))
    )


def latent_rotated_and_rescaled(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    model, width = stock.learned, stock.habitat.recipe.latent
    out = (np.linalg.qr(rng.normal(size=(width, width)))[0] * 10 ** rng.uniform(-2, 2, width)).astype(np.float32)
    back = np.linalg.inv(out)
    return Planted(
        subject.with_parts(
            observe=lambda z, a, seen: model.observe(None if z is None else z @ back, a, seen) @ out,
            predict=lambda z, a: model.predict(z @ back, a) @ out,
            reward=lambda z, a, after: model.reward(z @ back, a, after @ back),
            done=(lambda z: model.done(z @ back)) if subject.model.done else None,
            decode=lambda z: model.decode(z @ back),
        )
    )


def reward_rescaled(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    gain = 10 ** rng.uniform(-2, 2)
    return Planted(paying(subject, lambda reward, action, seen: gain * reward))


def chaotic(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    """The habitat plays no part in this one."""
    model = wp.WorldModel(predict=logistic, reward=Chaos().reward)
    return Planted(wp.Subject(model, planner=wp.CEM(int(rng.integers(5, 9)), 64), env=Chaos()))


HEALTHY = Catalogue()
for _plant in (
    as_trained,
    with_its_training_data,
    without_a_decoder,
    less_trained,
    stochastic,
    latent_rotated_and_rescaled,
    reward_rescaled,
    chaotic,
):
    _name = _plant.__name__.replace("_", "-")
    HEALTHY[_name] = Fault(_name, (), _plant, lambda stock: True)
