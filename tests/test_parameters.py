import math

import numpy as np
import pytest
import torch
from agents import established, pendulum_reward, verdicts
from rigs import DT, TRUE, logged, rig, swing

import worldprobe as wp
from worldprobe.evidence.identification.feedback import is_pure_feedback

LOGS = logged()


def covers(estimate, value):
    return estimate.low <= value <= estimate.high


def claim(result, check):
    return str(next(claim for claim in result.claims if claim.check == check))


def test_the_true_model_is_clean():
    fit = wp.fit_parameters(rig(LOGS))
    assert verdicts(fit) == {"wrong-parameter": wp.Verdict.RULED_OUT}
    assert (fit.explanations, fit.confounded, fit.odd_runs) == ([], [], {})
    assert not wp.diagnose(rig(LOGS)).findings


@pytest.mark.parametrize(
    "wrong", [{"mass": 1.3}, {"length": 0.7}, {"damping": 0.0}, {"mass": 0.5, "damping": 0.4}], ids=str
)
def test_the_wrong_parameters_are_named_and_recovered(wrong):
    subject = rig(LOGS, **wrong)
    fit = wp.fit_parameters(subject)
    assert fit.explanations == [pytest.approx({name: TRUE[name] for name in wrong}, rel=0.03)]
    assert fit.apply(subject).model.parameters == pytest.approx(TRUE, rel=0.03)
    assert subject.model.parameters == TRUE | wrong


def test_intervals_cover_under_noise_that_biases_a_one_step_fit():
    hits = []
    for seed in range(12):
        fit = wp.fit_parameters(rig(logged(seed, steps=60, noise=(0.03, 0.3)), mass=1.3))
        hits += [covers(fit.estimates[name], value) for name, value in TRUE.items()]
    assert np.mean(hits) > 0.85  # scripts/calibrate_parameters.py measures the rate


def test_feedback_does_not_make_a_true_model_look_wrong():
    assert not established(wp.fit_parameters(rig(logged(feedback=2, gusts=0.1, reach=0.5))))


def test_a_confounded_pair_is_called_so():
    fit = wp.fit_parameters(rig(logged(damping=0.0), mass=1.3, gain=1.0, damping=0.0))
    assert fit.confounded == [("mass", "gain")]
    assert sorted(name for values in fit.explanations for name in values) == ["gain", "mass"]
    assert (fit.estimates["mass"].high, fit.estimates["gain"].high) == (math.inf, math.inf)
    assert covers(fit.estimates["length"], TRUE["length"])
    assert "No motion" in claim(fit, "confounded")


def test_the_motion_that_would_separate_a_pair():
    def sprung(state, torque, parameters):
        return swing(state, torque - parameters["spring"] * state[:, :1], parameters)

    def subject(reach):
        return rig(logged(reach=reach, noise=(0.002, 0.02)), sprung, spring=1.5, gravity=9.81)

    # At small angles, a spring and gravity are the same.
    narrow = wp.fit_parameters(subject(0.2))
    assert {"spring", "gravity"} <= set(narrow.confounded[0])
    assert "Runs with angle of up to" in claim(narrow, "confounded")
    assert [list(values) for values in wp.fit_parameters(subject(4)).explanations] == [["spring"]]


def test_a_run_with_a_payload():
    fit = wp.fit_parameters(rig(logged(mass=np.r_[np.ones(9), 1.4])))
    assert fit.odd_runs == {"9": pytest.approx({"mass": 1.4}, rel=0.05)}
    assert not fit.explanations


@pytest.mark.parametrize(
    ("real", "words"),
    [({"friction": 0.4}, "dry friction"), ({"late": 2}, "a late motor"), ({"late": 1}, "a late motor")],
)
def test_a_parameter_is_not_blamed_for_a_missing_term(real, words):
    fit = wp.fit_parameters(rig(logged(**real)))
    assert not fit.explanations
    assert words in claim(fit, "beyond-parameters")


def test_a_parameter_that_cannot_be_fitted_is_named():
    def stepped(state, torque, parameters, rng):
        for _ in range(parameters["repeats"]):
            state = swing(state, torque, parameters)
        return state + parameters["spread"] * rng.normal(size=state.shape)

    fit = wp.fit_parameters(rig(LOGS, stepped, mass=1.3, colour=3.0, repeats=1, spread=0.002))
    idle = [str(claim) for claim in fit.claims if claim.check == "idle-parameter"]
    for text, name, why in zip(idle, ("colour", "repeats", "spread"), ("no effect", "raise", "spread of"), strict=True):
        assert name in text
        assert why in text
    assert fit.explanations == [pytest.approx({"mass": 1}, rel=0.03)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rig(LOGS, mass=math.nan), "mass is nan"),
        (lambda: rig(LOGS, mass="1.3"), "mass is '1.3'"),
        (lambda: rig(LOGS, mass=0.0), "diverges.*mass = 1 in place of 0"),
        (lambda: rig(LOGS, lambda z, a: z), "mass: It has no effect"),
        (lambda: rig(LOGS, lambda z, a, params: z), "named parameters"),
        (lambda: wp.Subject(wp.WorldModel(predict=swing), episodes=LOGS), "Declare them"),
        (lambda: wp.Subject(wp.WorldModel(predict=np.add), episodes=LOGS), "declares no parameters"),
        (lambda: rig(logged(runs=1, steps=20)), "too few"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(wp.InputError, match=message):
        wp.fit_parameters(make())


def test_a_torch_model_behind_an_encoder():
    def step(latent, torque, parameters):
        return {"z": 2 * torch.as_tensor(swing(latent["z"].numpy() / 2, torque.numpy(), parameters))}

    parts = {"observe": lambda z, a, seen: {"z": 2 * seen}, "predict": step, "parameters": TRUE | {"mass": 1.3}}
    for more in ({}, {"decode": lambda latent: latent["z"] / 2}):
        fit = wp.fit_parameters(wp.Subject(wp.WorldModel(**parts, **more, arrays="torch"), episodes=LOGS))
        assert fit.explanations == [pytest.approx({"mass": 1}, rel=0.02)]


def test_parameters_reach_a_function_through_a_repair_and_stay_with_one_that_is_lent():
    state, torque, wrong = np.ones((1, 2)), np.ones((1, 1)), rig(LOGS, mass=2.0).model
    wrapped = wp.fixes.Parameters({"mass": 1.0}).apply(wp.fixes.StepSize(2).apply(wrong))
    assert wrapped.part("predict")(state, torque) == pytest.approx(swing(swing(state, torque, TRUE), torque, TRUE))
    host = rig(LOGS).with_parts(**wrong.lend("predict")).model
    assert host.part("predict")(state, torque) == pytest.approx(swing(state, torque, wrong.parameters))


def test_a_diagnosis_of_logs_names_the_parameter_and_no_gain_on_the_action():
    subject = rig(LOGS, mass=1.5)
    report = wp.diagnose(subject)
    (finding,) = report.findings
    assert (finding.component, finding.basis) == ("dynamics", "workaround")
    assert "mass is 1.5 but should be 1" in finding.summary
    exec(report.repair_code, names := {"wp": wp, "subject": subject})
    assert names["subject"].model.parameters == pytest.approx(TRUE, rel=0.01)


def test_a_reversed_action_is_no_negative_mass():
    (finding,) = wp.diagnose(rig(logged(noise=0, damping=0.0, gain=-1), damping=0.0)).findings
    assert "wrong sign" in finding.summary


def test_a_diagnosis_confirms_a_parameter_in_closed_loop():
    def step(seen, torque, parameters):
        angle = np.arctan2(seen[:, 1], seen[:, 0])
        push = 1.5 * parameters["gravity"] * np.sin(angle) + 3 * torque[:, 0] / parameters["mass"]
        speed = np.clip(seen[:, 2] + DT * push, -8, 8)
        return np.stack([np.cos(angle + DT * speed), np.sin(angle + DT * speed), speed], 1)

    model = wp.WorldModel(predict=step, reward=pendulum_reward, parameters={"mass": 1.0, "gravity": 2.0})
    subject = wp.Subject(model, planner=wp.CEM(horizon=15, samples=24, iterations=2), env="Pendulum-v1", max_steps=80)
    finding = wp.diagnose(subject, effort="quick", workers=1).findings[0]
    assert (finding.component, finding.basis) == ("dynamics", "cause")
    assert finding.summary == "The parameter gravity is 2 but should be 10."


def test_a_parameter_that_only_stands_in_is_not_applied():
    assert wp.fit_parameters(rig(logged(friction=0.4), mass=1.3)).explanations == [pytest.approx({"mass": 1}, rel=0.05)]


def test_an_error_that_is_small_only_in_the_parameters_own_units():
    def biased(state, torque, parameters):
        return swing(state, torque + parameters["zero"] - 300, parameters)

    assert wp.fit_parameters(rig(LOGS, biased, zero=302.0)).explanations == [pytest.approx({"zero": 300}, abs=0.05)]


def test_steps_that_diverge_are_counted():
    subject = rig(LOGS, lambda z, a, parameters: np.where(a > 1.5, np.nan, swing(z, a, parameters)))
    for result in (wp.residuals(subject), wp.fit_parameters(subject)):
        assert "diverged-steps" in established(result)
        assert wp.Verdict.RULED_OUT not in verdicts(result).values()


def test_an_exact_model_of_raw_observations_shows_that_they_suffice():
    def drive(state, steering):
        x, y, heading, speed = state.T
        return np.stack(
            [x + speed * np.cos(heading), y + speed * np.sin(heading), heading + 0.1 * speed * steering[:, 0], speed], 1
        )

    rng = np.random.default_rng(0)
    states, turns = [rng.normal([0, 0, 0, 2], [5, 5, 1, 0.5], (8, 4))], rng.normal(1, 0.3, (100, 8, 1))
    for turn in turns:
        states.append(drive(states[-1], turn))
    logs = [wp.Episode(np.array(states)[:, run], turns[:, run]) for run in range(8)]
    assert not wp.diagnose(wp.Subject(wp.WorldModel(predict=drive), episodes=logs)).findings


WHITE_NOISY_TORQUE = {"torque_noise": 0.4, "torque_autocorrelation": 0.0}


@pytest.mark.parametrize("setup", [{"torque_noise": 0.7}, WHITE_NOISY_TORQUE], ids=["autocorrelated", "white"])
def test_noise_in_the_logged_torque_does_not_accuse_the_true_mass(setup):
    fit = wp.fit_parameters(rig(logged(**setup)))
    assert not established(fit)
    assert covers(fit.estimates["mass"], TRUE["mass"])
    assert "measurement noise the logged torque" in claim(fit, "wrong-parameter")


def test_a_wrong_mass_is_recovered_from_a_noisy_autocorrelated_torque():
    fit = wp.fit_parameters(rig(logged(torque_noise=0.7), mass=1.3))  # An uncorrected fit agrees with 1.3.
    assert fit.explanations == [pytest.approx({"mass": 1}, rel=0.08)]
    assert fit.found.noise_stds == pytest.approx({"torque": 0.7}, rel=0.2)


def test_with_a_noisy_white_torque_only_the_wrong_parameter_is_named():
    logs = logged(**WHITE_NOISY_TORQUE)
    assert wp.fit_parameters(rig(logs, length=0.7)).explanations == [pytest.approx({"length": 0.8}, rel=0.03)]
    fit = wp.fit_parameters(rig(logs, mass=0.6))
    assert "mass is 0.6 but should be between" in claim(fit, "wrong-parameter")
    assert covers(fit.estimates["mass"], TRUE["mass"])


def test_a_regulator_at_rest_does_not_accuse_the_true_model():
    assert not established(wp.fit_parameters(rig(logged(feedback=1, reach=0))))


def test_intervals_under_pure_feedback_include_the_uncertainty_of_the_filter():
    fit = wp.fit_parameters(rig(logged(feedback=1, excitation=0)))
    assert all(covers(fit.estimates[name], value) for name, value in TRUE.items())


def test_intervals_under_pure_feedback_cover_the_values_that_fit_as_well():
    logs = logged(103, feedback=1.0, excitation=0.0)
    assert is_pure_feedback(logs) and not is_pure_feedback(logged(103, feedback=1.0))
    estimates = wp.fit_parameters(rig(logs, mass=1.3)).estimates
    assert all(estimates[name].low <= value <= estimates[name].high for name, value in TRUE.items())


def test_a_fit_that_may_describe_the_controller_names_no_value():
    fit = wp.fit_parameters(rig(logged(105, feedback=1.0, excitation=0.0), mass=1.3))
    assert not fit.explanations and "Add a random input" in fit.claims[0].needs
    assert fit.estimates["mass"].high == np.inf
