import numpy as np
import pytest
from agents import cart, established
from rigs import DT, TRUE, logged, rig, swing
from scipy import linalg

import worldprobe as wp
from worldprobe.fitting.kalman import Filter, InitialState
from worldprobe.fitting.robust import solve

PUSH = DT / TRUE["length"] ** 2  # what a unit of torque adds to the speed


def plain(logs, **changes):
    return wp.Subject(wp.WorldModel(predict=lambda z, a: swing(z, a, TRUE | changes)), episodes=logs)


@pytest.mark.parametrize(
    "setup",
    [{}, {"noise": 0}, {"noise": (0.05, 0.5)}, {"gusts": 0.1}, {"feedback": 2, "noise": (0.05, 0.2), "reach": 0.5}],
    ids=str,
)
def test_the_true_model_leaves_only_noise(setup):
    assert not established(wp.residuals(plain(logged(**setup))))


@pytest.mark.parametrize(
    ("real", "model", "term", "weight", "words"),
    [
        ({"friction": 0.4}, {}, "sign(speed)", -0.4 * PUSH, "too little dry friction"),
        ({}, {"damping": 0.6}, "speed", 0.45 * PUSH, "too much viscous damping"),
        ({}, {"gain": 1.5}, "torque", -0.5 * PUSH, "too strong a response to torque"),
        ({"reach": 4}, {"gravity": 7.81}, "sin(angle)", -2 * DT / TRUE["length"], "too weak a pull of gravity"),
        ({"late": 2}, {}, "(torque 2 steps before - torque)", PUSH, "a late motor"),
    ],
)
def test_a_term_is_found_and_put_in_words(real, model, term, weight, words):
    found = wp.residuals(plain(logged(**real), **model))
    assert list(found.terms["speed"]) == [term]
    assert found.terms["speed"][term].value == pytest.approx(weight, rel=0.12)
    assert words in found.claims[0].summary


def test_bias_and_correlations_are_in_closed_form():
    logs = logged(noise=0, runs=30)
    shifted = wp.residuals(wp.Subject(wp.WorldModel(predict=lambda z, a: swing(z, a, TRUE) - [0, 0.03]), episodes=logs))
    assert shifted.bias["speed"].value == pytest.approx(0.03)
    assert "residual-bias" in established(shifted)
    # The torque is autoregressive with a factor of 0.7, and so is an error that is proportional to it.
    weak = wp.residuals(plain(logs, gain=0.5))
    assert weak.autocorrelation["speed"][:3] == pytest.approx(0.7 ** np.arange(1, 4), abs=0.06)
    assert weak.action_correlation["speed", "torque"][:3] == pytest.approx(0.7 ** np.arange(3), abs=0.06)
    assert {series.view for series in weak.section().charts[0].series} >= {("speed", "torque"), ("speed", "angle")}


def test_a_model_that_beats_nothing_changes_is_still_reported():
    logs = logged(friction=0.4)
    assert not established(wp.rollouts(plain(logs)))
    (finding,) = wp.diagnose(plain(logs)).findings
    assert finding.component == "dynamics"
    assert "dry friction" in finding.summary.lower()
    assert not wp.diagnose(plain(logs, friction=0.4)).findings


def test_a_model_with_no_channels_is_refused():
    with pytest.raises(wp.InputError, match="decode"):
        wp.residuals(cart(observe=lambda z, a, seen: 2 * seen))


def test_the_filter_settles_on_the_riccati_solution():
    slope, sensors, disturbance = np.array([[1, 0.1], [-0.2, 0.9]]), np.array([0.3, 0.1]), np.diag([0.01, 0.05])
    ahead = linalg.solve_discrete_are(slope.T, np.eye(2), disturbance, np.diag(sensors))
    found = Filter.of(np.broadcast_to(slope, (1, 80, 2, 2)), sensors, disturbance)
    assert found.gains[0, -1] == pytest.approx(ahead @ np.linalg.inv(ahead + np.diag(sensors)))


def test_leaving_out_a_group_is_as_refitting_without_it():
    rng, groups = np.random.default_rng(0), np.arange(600) // 100
    inputs = rng.normal(size=(600, 2))
    targets = inputs @ [1, -2] + rng.normal(size=600)
    fit = solve(inputs, targets)
    refits = [solve(inputs[groups != group], targets[groups != group]).weights for group in range(6)]
    assert fit.weights + fit.shifts(groups) == pytest.approx(np.array(refits), abs=2e-3)


def test_terms_that_spell_a_cube_are_not_called_gravity():
    def soft(state, torque):
        return swing(state, torque, TRUE) + np.outer(state[:, 0] ** 3, [0, 0.5])

    found = wp.residuals(wp.Subject(wp.WorldModel(predict=soft), episodes=logged(noise=0)))
    assert "depends on angle in the wrong shape" in found.claims[0].summary
    assert "gravity" not in found.claims[0].summary


@pytest.mark.parametrize("autocorrelation", [0.0, 0.7])
def test_noise_in_the_logged_torque_is_no_model_error(autocorrelation):
    logs = logged(torque_noise=0.7, torque_autocorrelation=autocorrelation)
    result = wp.residuals(plain(logs))
    assert not established(result)
    assert result.claims[0].verdict is wp.Verdict.INCONCLUSIVE
    assert "Measurement noise" in result.claims[0].needs
    assert "too strong a response to torque" in wp.residuals(plain(logs, gain=2.0)).claims[0].summary


def test_a_diagnosis_of_logs_with_a_noisy_torque_has_no_finding():
    assert not wp.diagnose(rig(logged(torque_noise=0.7))).findings


def test_the_initial_state_is_the_gaussian_posterior():
    centred = np.random.default_rng(0).normal(size=(2000, 8, 2)) * [2.0, 1.0]
    initial = InitialState.from_observations(centred, np.array([1.0, 0.5]), np.zeros(2))
    assert initial.covariance == pytest.approx(np.diag([0.75, 0.25]), abs=0.01)
    assert initial.offsets == pytest.approx(centred[:, 0] * [0.25, 0.5], abs=0.08)
