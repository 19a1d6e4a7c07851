"""Late motors and late sensors are told apart by the true state."""

from dataclasses import replace

import numpy as np
import pytest
from agents import Cart, cart, cart_reward, cart_step, steering

import worldprobe as wp
from worldprobe.evidence.response import Delays


class LateMotor(Cart):
    """Its state is the cart's, and then the commands that wait."""

    max_steps, state_names = 40, ()

    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def reset(self, noise):
        return np.pad(super().reset(noise), [(0, 0), (0, self.steps)])

    def observe(self, state, noise):
        return state[:, :2]

    def step(self, state, action, noise):
        queue = np.hstack([state[:, 2:], action])
        following, reward, ended = super().step(state[:, :2], queue[:, :1], noise)
        return np.hstack([following, queue[:, 1:]]), reward, ended


class LateSensor(LateMotor):
    """Its state is the cart's, and then its past ones."""

    def reset(self, noise):
        return np.tile(Cart.reset(self, noise), 1 + self.steps)

    def observe(self, state, noise):
        return state[:, -2:]

    def step(self, state, action, noise):
        following, reward, ended = Cart.step(self, state[:, :2], action, noise)
        return np.hstack([following, state[:, :-2]]), reward, ended


def explored(env):
    return wp.run_episodes(cart(env), 50, behaviour=wp.Explore(), record=True).episodes


@pytest.mark.parametrize(
    ("env", "delays"), [(Cart(noise=0.05), (0, 0)), (LateMotor(7), (7, 7)), (LateSensor(3), (0, 3))]
)
def test_the_episodes_show_where_the_delay_is(env, delays):
    assert Delays.of(explored(env)) == delays


def test_no_delay_is_read_from_actions_that_do_nothing():
    rng = np.random.default_rng(0)
    episodes = [wp.Episode(rng.standard_t(3, (41, 5)).cumsum(0), rng.normal(size=(40, 2))) for _ in range(40)]
    assert Delays.of(wp.Episodes(episodes)) == (None, None)


@pytest.mark.parametrize(
    ("subject", "part", "words"),
    [
        (cart(LateMotor(6), wp.CEM(14, 24)), "dynamics", "Actions take effect 6 steps later"),
        (steering(cart(LateMotor(5))), "dynamics", "Actions take effect 5 steps later"),
        (cart(LateSensor(3)), "perception", "Observations arrive 3 steps late"),
    ],
)
def test_a_delay_is_named_with_its_part(subject, part, words):
    (finding,) = wp.diagnose(subject, episodes=40, workers=1).findings
    assert (finding.component, finding.basis) == (part, "cause")
    assert words in finding.summary


def test_a_model_that_allows_for_the_delay_is_not_blamed():
    aware = wp.fixes.ActionDelay(3, [0.0]).apply(cart(LateMotor(3), wp.CEM(12, 32)))
    assert not wp.diagnose(aware, episodes=40, workers=1).findings


def test_the_value_counts_the_actions_that_wait():
    subject = replace(cart(value=lambda z: -(z**2).sum(1)), discount=0.9)
    start, push = np.array([[1.0, 0.5]]), np.array([[0.7]])
    following = cart_step(start, push)
    value = wp.fixes.ActionDelay(1, [0.0]).apply(subject).model.value((start, (push,)))
    assert value == pytest.approx(cart_reward(start, push, following) - 0.9 * (following**2).sum(1))
