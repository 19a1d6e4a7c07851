"""The viewer, the cost landscape, surprise and sensitivity."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from agents import cart, cart_step
from scenes import BOUNCING, CALM, GLOW, changed

import worldprobe as wp
from worldprobe import Verdict

DATA = wp.collect(replace(cart(), planner=None), 60)
MIX = np.random.default_rng(0).normal(size=(2, 12))
UNMIX = np.linalg.pinv(MIX)


def hidden(step=cart_step, keep=(1, 1)):
    """The cart in a latent of 12 numbers, with no decoder."""
    model = wp.WorldModel(observe=lambda z, a, seen: seen * keep @ MIX, predict=lambda z, a: step(z @ UNMIX, a) @ MIX)
    return wp.Subject(model, episodes=DATA)


def test_the_viewer_shows_the_model_s_error_and_not_its_own():
    bias = np.array([0, 0.05])
    seen = wp.view(hidden(lambda z, a: cart_step(z, a) + bias), horizon=3)
    assert seen.errors["imagined, through the viewer"][0] == pytest.approx(bias, abs=2e-3)
    assert seen.errors["the viewer's own error"].max() < 2e-3
    assert seen.viewer(np.array([[0.3, -0.2]]) @ MIX) == pytest.approx(np.array([[0.3, -0.2]]), abs=2e-3)
    assert not wp.view(hidden()).claims


def test_the_viewer_says_what_it_cannot_show():
    assert "cannot read " + DATA.observation_names[1] in str(wp.view(hidden(keep=(1, 0))))
    assert "unlike any real one" in str(wp.view(hidden(lambda z, a: cart_step(z, a) + 50)))


@pytest.mark.parametrize("kind", ["nearest", "fit"])
def test_a_latent_of_pictures_is_shown_as_frames(kind):
    subject = CALM.subject(decode=None)
    seen = wp.view(subject, kind=kind, horizon=3)
    assert seen.errors["imagined, through the viewer"][-1] < 0.8 * seen.errors["nothing changes"][-1]
    assert seen.errors["the viewer's own error"].min() > 0, "it was taught on other episodes"
    assert len(seen.section().filmstrips[0].rows) == 3


def test_a_diagnosis_shows_what_a_model_with_no_decoder_imagines():
    titles = [section.title for section in wp.diagnose(hidden()).sections]
    assert "What the latent imagines" in titles


def test_the_cost_is_lowest_at_the_real_action_and_rises_by_its_closed_form():
    found = wp.cost_landscape(wp.Subject(wp.WorldModel(predict=cart_step), episodes=DATA), distances=[1, 4, 999])
    assert [slope.steps for slope in found.slopes] == [1, 4]
    assert found.slopes[0].outranked.value == found.slopes[0].miss.value == 0
    push = np.abs(cart_step(np.zeros((1, 2)), DATA.action_space.radius[None])).mean()
    assert found.slopes[0].lines[0] == pytest.approx(push * np.abs(np.linspace(-1, 1, 9)), abs=1e-5)
    assert {claim.verdict for claim in found.claims} == {Verdict.RULED_OUT}


def test_a_misplaced_minimum_and_its_decay():
    deaf = wp.cost_landscape(hidden(lambda z, a: cart_step(z, 0 * a)), distances=[1])
    assert deaf.slopes[0].outranked.value == 0.5
    assert deaf.claims[0].verdict is Verdict.ESTABLISHED
    near, far = wp.cost_landscape(hidden(lambda z, a: cart_step(z, a + 0.1)), distances=[1, 8]).slopes
    assert near.outranked.high < 0.2 < far.outranked.low


def test_two_actions_get_a_map_and_clips_with_none_are_refused():
    assert "heatmap" in [chart.kind for chart in wp.cost_landscape(CALM.subject(), distances=[1]).section().charts]
    with pytest.raises(wp.InputError, match="no actions"):
        wp.cost_landscape(BOUNCING.subject())


def test_surprise_is_the_mean_absolute_gap_and_finds_a_planted_jump():
    items = list(DATA)
    jumped = items[7].observations.copy()
    jumped[12:, 0] += 3
    items[7] = replace(items[7], observations=jumped)
    found = wp.surprise(wp.Subject(wp.WorldModel(predict=cart_step), episodes=items))
    assert found.moments(1) == [(items[7].name, 11, pytest.approx(1.5, abs=1e-4))]
    assert [len(steps) for steps in found.steps] == DATA.lengths.tolist()
    assert found.violations["vanishing"] is None


@pytest.mark.parametrize("on", [None, "observation"])
def test_a_model_that_knows_the_physics_is_surprised_by_each_violation(on):
    found = wp.surprise(BOUNCING.subject(), on=on)
    assert [claim.verdict for claim in found.claims] == [Verdict.ESTABLISHED] * 3
    assert found.violations["time reversed"].by_change < 0.7 < found.violations["time reversed"].noticed.value
    for violation in found.violations.values():
        assert np.array_equal(violation.possible[:, : found.event - 1], violation.impossible[:, : found.event - 1])


def test_a_blind_model_is_surprised_by_nothing():
    found = wp.surprise(BOUNCING.subject(observe=lambda z, a, frames: np.ones((len(frames), 7))))
    assert {violation.noticed.value for violation in found.violations.values()} == {0.5}
    assert Verdict.ESTABLISHED not in [claim.verdict for claim in found.claims]
    with pytest.raises(wp.InputError, match="The latent has no 'deter'"):
        wp.surprise(CALM.subject(predict=changed(CALM, GLOW)), on="deter")


class Chase:
    """The ball is to be steered to the middle."""

    action_space = gym.spaces.Box(-1.0, 1.0, (2,))
    max_steps = 8

    def reset(self, noise):
        return np.hstack([6 + 19 * noise.uniform(2), np.tile([0, 0, 1.0, 2.0, 0], (len(noise), 1))])

    def observe(self, state, noise):
        return CALM.draw(state).round().astype(np.uint8)

    def step(self, state, action, noise):
        state = CALM.step(state, action)
        return state, -np.abs(state[:, :2] - 16).sum(1), np.zeros(len(state), bool)


def chaser(observe):
    model = wp.WorldModel(observe=observe, predict=CALM.step)
    return wp.Subject(model, policy=lambda z: np.clip((16 - z[:, :2]) / 2.5, -1, 1), env=Chase())


def test_sensitivity_tells_a_brittle_encoder_from_a_robust_one():
    def brittle(latent, action, frames):
        z = replace(CALM, grain=1).observe(latent, action, frames)
        z[:, 0] += frames[..., 2].mean((1, 2)) - 255 * 0.3
        return z

    fragile, robust = (wp.sensitivity(chaser(one), margin=5) for one in (brittle, replace(CALM, grain=1).observe))
    assert fragile.effects["brightness"].latent.low > 0.5
    assert fragile.effects["brightness"].outcome.high < -5
    assert abs(fragile.effects["noise"].action.value) < 0.05
    assert robust.effects["brightness"].latent.high < 1e-6
    assert robust.effects["camera shift"].latent.low > 0
    assert "brightness costs return" in str(fragile)
    assert "brightness costs return" not in str(robust)


def test_sensitivity_to_your_own_change_has_its_closed_form():
    subject = wp.Subject(wp.WorldModel(predict=cart_step), episodes=DATA)
    found = wp.sensitivity(subject, changes={"offset": lambda seen: seen + np.array([0.5, 0])})
    assert found.effects["offset"].latent.value == pytest.approx(0.25 / 2 / DATA.observations.var(0).sum(), rel=0.2)
    with pytest.raises(wp.InputError, match="Give changes of your own"):
        wp.sensitivity(subject)
