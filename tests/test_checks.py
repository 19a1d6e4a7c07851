"""The checks that run only in a diagnosis. Each fires on its defect, and is quiet without it."""

from dataclasses import replace

import numpy as np
import pytest
from agents import Cart, cart, cart_reward, cart_step, established, steering, verdicts

import worldprobe as wp
from worldprobe.checks import choices, prediction, stale_actions, value
from worldprobe.zoo.outsiders import sending

DISCOUNT = 0.9


def measured(check, subject):
    return check.CHECK.run(wp.Case.open(subject, (16, 40), 16, 0.01, wp.Streams()))


def defects(section):
    return {claim.check for claim in section.claims if claim.verdict is wp.Verdict.ESTABLISHED and claim.component}


def true_value(state):
    policy, total = steering(cart()).policy, 0.0
    for step in range(30):
        action = policy(state)
        state, before = cart_step(state, action), state
        total = total + DISCOUNT**step * cart_reward(before, action, state)
    return total


def valued(head, **parts):
    return replace(steering(cart(value=head, **parts)), discount=DISCOUNT)


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        (true_value, set()),
        (lambda z: true_value(z) - 60, {"value-promise"}),
        (lambda z: 3 * np.sin(9 * z[:, 0]) - 3, {"value", "value-promise"}),
        (lambda z: np.log(z[:, 0]), {"value-finite"}),
    ],
)
def test_the_value_head(head, expected):
    assert defects(measured(value, valued(head))) == expected


def test_a_value_head_is_tested_although_rewards_are_constant():
    class Survival(Cart):
        def step(self, state, action, noise):
            following, _, ended = super().step(state, action, noise)
            return following, np.ones(len(state)), ended

    def subject(level):
        return replace(valued(lambda z: np.full(len(z), level), reward=lambda z, a, n: np.ones(len(z))), env=Survival())

    assert "value-consistency" in defects(measured(value, subject(1.0)))
    assert not defects(measured(value, subject(1 / (1 - DISCOUNT))))


def test_the_planner_is_watched_inside_its_own_model():
    wrong_model = cart(predict=lambda z, a: cart_step(z, -a))
    assert not defects(measured(choices, cart())) and not defects(measured(choices, wrong_model))
    assert "choice" in defects(measured(choices, cart(planner=wp.RandomShooting(8, 2))))
    negated = sending(cart(), lambda plans: -plans).planner
    assert "conduct" in defects(measured(choices, cart(planner=negated)))


def unmatched(step):
    """Its imagined latent is in other units than its encoded one, and only its heads know that."""

    def state(latent):
        return latent[:, :2] / np.where(latent[:, 2:] > 0, 10.0, 1.0)

    return cart(
        observe=lambda z, a, o: np.column_stack([o, np.zeros(len(o))]),
        predict=lambda z, a: np.column_stack([10 * step(state(z), a), np.ones(len(z))]),
        reward=lambda z, a, n: cart_reward(state(z), a, state(n)),
        value=lambda z: true_value(state(z)),
    )


def test_a_latent_is_judged_through_its_heads():
    assert established(wp.rollouts(unmatched(cart_step))) >= {"prediction"}
    assert not defects(measured(prediction, unmatched(cart_step)))
    assert "imagined-value" in defects(measured(prediction, unmatched(lambda z, a: cart_step(z, -a))))


def test_stale_actions_are_told_from_actions_that_were_really_held():
    rng = np.random.default_rng(0)

    def logs(really_held):
        episodes = []
        for actions in rng.uniform(-1, 1, (60, 30, 1)):
            logged = actions.copy()
            for step in np.flatnonzero(rng.random(29) < 0.2) + 1:
                logged[step] = logged[step - 1]
            states = [rng.normal(size=(1, 2))]
            for action in logged if really_held else actions:
                states.append(cart_step(states[-1], action[None]) + 0.01 * rng.normal(size=2))
            episodes.append(wp.Episode(np.vstack(states), logged))
        return wp.Subject(cart().model, episodes=episodes)

    assert defects(measured(stale_actions, logs(really_held=False))) == {"stale-actions"}
    assert verdicts(measured(stale_actions, logs(really_held=True))) == {"stale-actions": wp.Verdict.RULED_OUT}
