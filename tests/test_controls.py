import itertools
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from agents import Cart, cart, cart_reward, cart_step, established, pendulum

import worldprobe as wp


def failures(subject):
    return [(c.check, c.component) for c in wp.controls(subject).claims if c.verdict is wp.Verdict.INVALID]


@pytest.mark.parametrize(
    "subject",
    [
        pendulum(),
        cart(Cart(noise=0.1)),
        cart(predict=lambda z, a, rng: cart_step(z, a) + 0.1 * rng.normal(size=z.shape)),
        cart(done=lambda z, rng: rng.random(len(z)) < 0.01),
        cart(observe=lambda z, a, o: o if z is None else (o + cart_step(z, a)) / 2),
    ],
)
def test_sound_agents_pass_in_silence(subject):
    assert list(wp.controls(subject).claims) == []


@pytest.mark.parametrize(
    ("parts", "component"),
    [
        ({"observe": lambda z, a, o: o - o.mean(0)}, "perception"),
        ({"predict": lambda z, a: cart_step(z, a / np.sqrt(len(a)))}, "dynamics"),
        ({"predict": lambda z, a, rng: cart_step(z, a[:1]) + 0.01 * rng.normal(size=z.shape)}, "dynamics"),
        ({"reward": lambda z, a, n: cart_reward(z, a, n) / np.abs(n).max()}, "objective"),
    ],
)
def test_dependence_on_the_batch(parts, component):
    assert failures(cart(**parts)) == [("batch-dependence", component)]


def test_state_carried_over_from_the_previous_episode():
    last = {}

    def observe(latent, action, observation):
        last["seen"] = 0.5 * observation + 0.5 * last.get("seen", observation)
        return last["seen"]

    assert failures(cart(observe=observe)) == [("carried-state", "perception")]


def test_a_model_that_drifts_with_every_call():
    calls = itertools.count()
    assert failures(cart(predict=lambda z, a: cart_step(z, a) + 1e-3 * next(calls))) == [("carried-state", "dynamics")]


def test_a_planner_that_remembers_other_episodes():
    class Stubborn:
        horizon, last = 1, 0.0

        def plan(self, score, memory, noise):
            self.last = 0.8 * self.last + 0.2 * noise.uniform(1, 1)
            return self.last, None

    assert failures(cart(planner=Stubborn())) == [("carried-state", "planner")]


def test_an_action_repeat_lost_after_the_first_episode():
    class Forgetful(gym.Wrapper):
        resets = 0

        def reset(self, **options):
            self.resets += 1
            return self.env.reset(**options)

        def step(self, action):
            return [self.env.step(action) for _ in range(2 if self.resets == 1 else 1)][-1]

    assert failures(replace(pendulum(), env=lambda: Forgetful(gym.make("Pendulum-v1")))) == [("carried-state", "data")]


def test_a_private_generator_is_a_noise_floor_and_no_fault():
    private = np.random.default_rng(5)
    result = wp.controls(cart(predict=lambda z, a: cart_step(z, a) + 0.1 * private.normal(size=z.shape)))
    assert result.valid
    assert "noise floor of 0.09" in result.claims[0].summary or "noise floor of 0.1" in result.claims[0].summary


def test_writes_to_inputs_are_noted():
    def predict(latent, action):
        latent += cart_step(latent, action) - latent
        return latent

    assert established(wp.controls(cart(predict=predict))) == {"in-place"}


def test_logs_that_do_not_match_the_environment():
    with pytest.raises(wp.InputError, match="logs' observations"):
        wp.controls(replace(pendulum(), episodes=wp.collect(cart(), 4)))
