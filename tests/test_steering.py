import numpy as np
import pytest
import torch
from agents import cart, cart_step, established, steering, verdicts
from scipy import stats

import worldprobe as wp

ROTATION = stats.ortho_group.rvs(3, random_state=0)


def hidden_cart():
    """Its latent is position, velocity and an unread number, under a rotation."""

    def observe(latent, action, seen):
        return np.column_stack([seen, np.sin(40 * seen[:, 0])]) @ ROTATION

    def predict(latent, action):
        own = latent @ ROTATION.T
        return np.column_stack([cart_step(own[:, :2], action), own[:, 2]]) @ ROTATION

    plain = steering(cart())
    model = wp.WorldModel(observe=observe, predict=predict, decode=lambda latent: (latent @ ROTATION.T)[:, :2])
    return wp.Subject(model, policy=lambda latent: plain.policy((latent @ ROTATION.T)[:, :2]), env=plain.env)


SUBJECT = hidden_cart()
LOGS = wp.collect(SUBJECT, 90)
POSITION, VELOCITY = LOGS.state_names


def test_a_probe_gives_its_direction_as_a_site():
    probes = wp.probe(SUBJECT, {"speed": lambda e: e.states[:, 1], "forward": lambda e: e.states[:, 1] > 0}, LOGS)
    assert probes.site("speed").directions[0] == pytest.approx(ROTATION[1], abs=1e-3)
    (side,) = probes.site("forward").directions
    assert side @ ROTATION[1] > 0.95 * np.linalg.norm(side)
    part = wp.probe(SUBJECT, [VELOCITY], LOGS, site=wp.Latent(units=[0, 2])).site(VELOCITY, pattern=True)
    assert part.directions[0, 1] == 0
    with pytest.raises(wp.InputError, match="no direction"):
        wp.probe(SUBJECT, [VELOCITY], LOGS, kind="network").site(VELOCITY)


def test_steering_moves_the_belief_the_action_and_the_return():
    found = wp.steer(SUBJECT, wp.probe(SUBJECT, [VELOCITY], LOGS).site(VELOCITY), LOGS)
    assert established(found) >= {"intended", "steering"}
    moved = cart_step(np.array([[0, found.step]]), np.zeros((1, 1)))[0] / LOGS.states.std(0)
    for name, size in zip(LOGS.state_names, moved, strict=True):
        assert [effect.value for effect in found.effects(name)] == pytest.approx(found.doses * size, rel=0.05, abs=0.01)
    assert found.effects("action[0]")[-1].high < 0
    assert found.effects("return")[-1].high < 0


def test_steering_a_direction_that_nothing_reads():
    found = wp.steer(SUBJECT, wp.Latent(directions=ROTATION[2]), LOGS, doses=[-8, 8], runs=100)
    assert established(found) == {"support"}
    assert verdicts(found)["steering"] is wp.Verdict.RULED_OUT
    assert min(found.off_support) > 0.5


def test_steering_a_plain_function():
    inputs = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
    found = wp.steer(wp.Forward(lambda x: 2 * x[:, :1], inputs), wp.Latent(units=0), doses=[1])
    assert found.effects("metric")[0].value == pytest.approx(2 * inputs[:, 0].std(correction=0).item(), rel=1e-4)
    with pytest.raises(wp.InputError, match="one direction"):
        wp.steer(wp.Forward(lambda x: x, inputs), wp.Latent())


def test_match_takes_derived_variables():
    base, source = wp.match(
        LOGS, {"distance": lambda e: abs(e.states[:, 0])}, {"forward": lambda e: e.states[:, 1] > 0}
    )
    assert abs(LOGS.states[base.frames, 0]) == pytest.approx(abs(LOGS.states[source.frames, 0]), abs=0.01)
    assert (LOGS.states[base.frames, 1] <= 0).all()
    assert (LOGS.states[source.frames, 1] > 0).all()


def test_steering_a_copy_that_is_carried_along_and_never_read():
    model = wp.WorldModel(
        observe=lambda z, a, seen: np.column_stack([seen, 10 * seen[:, 1]]),
        predict=lambda z, a: np.column_stack([cart_step(z[:, :2], a), z[:, 2]]),
        decode=lambda z: z[:, :2],
    )
    found = wp.steer(wp.Subject(model, episodes=LOGS), wp.Latent(units=2, name=VELOCITY))
    assert verdicts(found)["intended"] is wp.Verdict.RULED_OUT


def test_conclusions_keep_what_is_open():
    probes = wp.probe(SUBJECT, [VELOCITY], LOGS)
    assert wp.conclusions(probes, probes).claims == list(probes.claims)
    assert "used" not in verdicts(wp.conclusions(probes, answered=["used"]))


def test_neither_a_level_nor_a_constant_direction_hides_an_effect():
    rng = np.random.default_rng(0)
    inputs, turn = np.column_stack([rng.normal(size=(200, 3)), np.ones(200)]), np.linalg.qr(rng.normal(size=(4, 4)))[0]
    assert "steering" in established(wp.steer(wp.Forward(lambda x: 300 + x[:, 0], inputs), wp.Latent(units=0)))
    bench = wp.Forward(lambda x: x @ turn[0] + x @ turn[3], inputs @ turn)
    assert "steering" in established(wp.steer(bench, wp.Latent(directions=turn[3])))


@pytest.mark.parametrize("differ", [lambda e: 2 * e.states[:, 0], lambda e: 0 * e.states[:, 0]])
def test_match_refuses_a_variable_that_cannot_differ_alone(differ):
    with pytest.raises(wp.InputError, match="yet differ"):
        wp.match(LOGS, {"position": lambda e: e.states[:, 0]}, {"other": differ})


def test_the_dose_and_the_random_controls_do_not_depend_on_unit_scales():
    values, results = np.random.default_rng(0).normal(size=(200, 4)), []
    for scales in (np.ones(4), np.array([1e6, 1e-4, 1.0, 1e3])):
        bench = wp.Forward(lambda x, scales=scales: (x / scales).sum(1, keepdims=True), values * scales)
        (response,) = wp.steer(bench, wp.Latent(units=1), doses=[1]).responses
        results.append((response.effect(0).value, response.by_chance(0)))
    assert results[0][0] == pytest.approx(values[:, 1].std())
    assert results[1] == pytest.approx(results[0])
