"""The agent's return against random actions and doing nothing: fault-free agents are not accused."""

from dataclasses import replace

import numpy as np
import pytest
from agents import Cart, cart, cart_reward, cart_step, steering, verdicts

import worldprobe as wp


class StationKeeping(Cart):
    """Small disturbances around the goal, so random actions cost about 1,000 times what doing nothing does."""

    def __init__(self, reward_offset=0.0):
        super().__init__(noise=0.002)
        self.reward_offset = reward_offset

    def reset(self, noise):
        return 0.01 * noise.normal(2)

    def step(self, state, action, noise):
        next_state, reward, terminated = super().step(state, action, noise)
        return next_state, reward + self.reward_offset, terminated


class GoalRegion(Cart):
    """Pays 1 for each step within 0.25 of the goal. Starts are `start_scale` times as far as the cart's."""

    def __init__(self, start_scale):
        super().__init__()
        self.start_scale = start_scale

    def reset(self, noise):
        return self.start_scale * super().reset(noise)

    def step(self, state, action, noise):
        next_state, _, terminated = super().step(state, action, noise)
        return next_state, 1.0 * (np.abs(next_state[:, 0]) < 0.25), terminated


def get_floor_verdict(subject):
    return verdicts(wp.floors(subject, 40))["floor"]


def make_idle(subject):
    return replace(subject, planner=None, policy=lambda latent: 0 * latent[:, :1])


@pytest.mark.parametrize("reward_offset", [0.0, 1.0])
def test_a_regulator_beats_doing_nothing_however_badly_random_actions_do(reward_offset):
    subject = steering(cart(StationKeeping(reward_offset)))
    assert get_floor_verdict(subject) is wp.Verdict.RULED_OUT


@pytest.mark.parametrize("env", [Cart(), StationKeeping()])
def test_an_agent_that_does_nothing_is_at_the_baseline(env):
    assert get_floor_verdict(make_idle(cart(env))) is wp.Verdict.ESTABLISHED


def test_an_agent_that_earns_the_maximum_is_not_accused_of_tying_with_doing_nothing():
    subject = steering(cart(GoalRegion(start_scale=0.01)))
    claim = wp.floors(subject, 40).claims[0]
    assert claim.verdict is wp.Verdict.INCONCLUSIVE and "highest return" in claim.needs
    report = wp.diagnose(subject.with_parts(reward=None), effort="quick", workers=1)
    assert not report.findings and "not shown to beat" in str(report).splitlines()[0]
    assert get_floor_verdict(replace(subject, policy=lambda latent: 0 * latent[:, :1] + 1)) is wp.Verdict.ESTABLISHED


def test_a_sparse_reward_that_is_never_reached_is_no_maximum():
    class Unreachable(Cart):
        def step(self, state, action, noise):
            return cart_step(state, action), np.zeros(len(state)), np.zeros(len(state), bool)

    assert get_floor_verdict(steering(cart(Unreachable()))) is wp.Verdict.ESTABLISHED


def test_a_shaped_cost_is_a_finding_only_if_it_loses_return():
    shaped = cart(GoalRegion(start_scale=0.5))
    settings = {"effort": "quick", "workers": 1, "only": "floor,reward,refits"}
    report = wp.diagnose(shaped, **settings)
    assert not report.findings and report.pipeline["objective"] is wp.Verdict.INCONCLUSIVE
    misplaced = shaped.with_parts(reward=lambda z, a, n: cart_reward(z, a, n - [0.6, 0]))
    assert [finding.component for finding in wp.diagnose(misplaced, effort="quick", workers=1).findings] == [
        "objective"
    ]


def test_a_policy_that_earns_the_maximum_may_have_a_shaped_cost():
    class WideGoal(GoalRegion):
        def reset(self, noise):
            return (2 * noise.uniform(2) - 1) * [0.1, 0.1]

    report = wp.diagnose(steering(cart(WideGoal(1.0))), only="floor,reward", workers=1)
    assert not report.findings and "does not match the real reward" in str(report)


def test_a_tie_with_doing_nothing_passes_a_gate_only_at_a_positive_maximum():
    class ActionCost(Cart):
        def step(self, state, action, noise):
            return cart_step(state, action), -(action[:, 0] ** 2), np.zeros(len(state), bool)

    with pytest.raises(AssertionError, match="no lead"):
        wp.assert_healthy(make_idle(cart(ActionCost())), only="floor", workers=1)
    wp.assert_healthy(make_idle(cart(GoalRegion(start_scale=0.01))), only="floor", workers=1)
