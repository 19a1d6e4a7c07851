"""Tabular models, whose latents are integers that index arrays."""

import gymnasium as gym
import numpy as np
import pytest

import worldprobe as wp

TRANSITIONS = np.clip(np.arange(13)[:, None] + np.arange(3) - 1, 0, 12)
REWARDS = -np.abs(np.arange(13) - 6.0)


class Corridor:
    max_steps = 12
    action_space = gym.spaces.Discrete(3)

    def reset(self, noise):
        return (13 * noise.uniform(1)).astype(np.int64)

    def observe(self, state, noise):
        return state

    def step(self, state, action, noise):
        next_state = TRANSITIONS[state[:, 0], action]
        return next_state[:, None], REWARDS[next_state], np.zeros(len(state), bool)


def make_subject(transitions):
    model = wp.WorldModel(
        predict=lambda z, a: transitions[z[:, 0], a][:, None], reward=lambda z, a, n: REWARDS[n[:, 0]]
    )
    return wp.Subject(model, planner=wp.CEM(3, 16), env=Corridor())


@pytest.mark.parametrize(("transitions", "expected"), [(TRANSITIONS, []), (TRANSITIONS[:, ::-1], ["dynamics"])])
def test_a_tabular_model_is_diagnosed(transitions, expected):
    report = wp.diagnose(make_subject(transitions), effort="quick", workers=1)
    assert report.valid and [finding.component for finding in report.findings] == expected
    assert "A linear probe reads state[0]" in str(report)


def test_an_integer_latent_is_not_edited():
    with pytest.raises(wp.InputError, match="only integers"):
        wp.ablate(wp.Decisions(make_subject(TRANSITIONS)), wp.Latent())
