"""A partial diagnosis is no all-clear, and neither is an unrelated value head or a short imagined horizon."""

import re
from dataclasses import replace

import numpy as np
import pytest
from agents import ROOT, Cart, cart, cart_reward, cart_step, established, steering, verdicts

import worldprobe as wp
from worldprobe.checks.catalogue import CHECKS
from worldprobe.diagnosis.selection import resolve_exclusions
from worldprobe.repairs.families import FAMILIES

QUICK = {"effort": "quick", "workers": 1}


def get_headline(report):
    return " ".join(str(report).split("\ndata:")[0].split())


def test_a_measured_defect_fails_a_gate_that_left_out_the_test_of_its_harm(command, tmp_path):
    faulty = cart(predict=lambda z, a: cart_step(z, -a))
    with pytest.raises(AssertionError, match="measured a defect"):
        wp.assert_healthy(faulty, only="prediction", out=tmp_path / "report", **QUICK)
    with pytest.raises(AssertionError, match="audit-prediction"):
        wp.assert_healthy(faulty, only="audit", **QUICK)
    assert get_headline(wp.Report.load(tmp_path / "report")).startswith("Defects were measured")
    (tmp_path / "agent.py").write_text("from agents import *\nsubject = cart(predict=lambda z, a: cart_step(z, -a))")
    arguments = ("diagnose", tmp_path / "agent.py", "--out", tmp_path / "report", "--quick", "--only", "prediction")
    assert command(*arguments, "--fail-on-findings").exit_code == 1
    report = wp.assert_healthy(cart(), only="prediction", **QUICK)
    assert get_headline(report).startswith("The agent's return was not evaluated")


def test_a_gate_fails_if_no_selected_check_applies():
    with pytest.raises(AssertionError, match="None of the selected checks"):
        wp.assert_healthy(cart(), only="value", **QUICK)
    with pytest.raises(AssertionError, match="None of the selected checks"):
        wp.assert_healthy(cart(), only="termination", **QUICK)


def test_the_headline_says_when_the_agent_was_not_run():
    logs_only = wp.Subject(cart().model, episodes=wp.collect(cart(), 30))
    assert get_headline(wp.diagnose(logs_only, **QUICK)).startswith("The agent was not run")
    assert "The experiment is valid. No fault was established." in get_headline(wp.diagnose(cart(), only="floor"))


def test_every_check_name_in_the_manual_can_be_skipped_or_selected():
    names = set()
    for page, column in (("checks", 1), ("causes", 2), ("video", 1)):
        text = (ROOT / f"docs/{page}.md").read_text()
        for table in re.findall(r"^\| (?:Check|Cause) \|.*\n(?:\|.*\n)+", text, re.MULTILINE):
            names.update(*(re.findall(r"`([a-z-]+)`", row.split("|")[column]) for row in table.splitlines()))
    assert len(names) > 70
    for name in [*names, "audit-objective", "horizon", "exploitation"]:
        assert any(resolve_exclusions(CHECKS, FAMILIES, (), [name]))
        assert "floor" not in resolve_exclusions(CHECKS, FAMILIES, [name, "floor"], ()).tasks


def test_skipping_a_claim_keeps_the_other_claims_of_its_check_and_clears_nothing():
    logs = wp.run_episodes(steering(cart()), 60, record=True).episodes
    subject = wp.Subject(cart(reward=lambda z, a, n: n[:, 1]).model, episodes=logs)
    assert [finding.check for finding in wp.diagnose(subject, only="reward").findings] == ["reward"]
    report = wp.diagnose(subject, only="heads", skip="reward")
    assert not report.findings and "termination" in verdicts(report) and "reward" not in verdicts(report)
    assert report.pipeline["objective"] is not wp.Verdict.NO_SIGN


def make_unrelated_value(seed):
    rng = np.random.default_rng(seed)
    weights, readout = rng.normal(size=(2, 8)), rng.normal(size=8)
    return lambda latent: 10 * np.tanh(latent @ weights) @ readout


def test_an_unrelated_value_head_is_blamed_although_its_errors_cancel_over_states():
    subject = cart(planner=wp.CEM(4, 16, discount=0.95), value=make_unrelated_value(0))
    assert [finding.component for finding in wp.diagnose(subject, **QUICK).findings] == ["objective"]
    undiscounted = replace(subject, planner=wp.CEM(4, 16))
    assert wp.diagnose(undiscounted, only="value", **QUICK).pipeline["objective"] is not wp.Verdict.NO_SIGN


def test_imagined_return_is_compared_over_whole_episodes():
    class SlowCart(Cart):
        max_steps = 300

        def step(self, state, action, noise):
            next_state = state + 0.03 * (cart_step(state, action) - state)
            return next_state, cart_reward(state, action, next_state), np.zeros(len(state), bool)

    def make_subject(force):
        return steering(cart(SlowCart(), predict=lambda z, a: z + 0.03 * (cart_step(z, a + force) - z)))

    assert verdicts(wp.imagined_return(make_subject(2.0), horizon=15)) == {"imagined-return": wp.Verdict.RULED_OUT}
    result = wp.imagined_return(make_subject(2.0))
    assert established(result) == {"imagined-return"} and "whole episodes" in result.claims[0].summary
    assert verdicts(wp.imagined_return(make_subject(0.0))) == {"imagined-return": wp.Verdict.RULED_OUT}


@pytest.mark.parametrize("sign", [1, -1])
def test_a_wrong_equation_does_not_pass_because_the_time_step_is_small(sign):
    def advance_state(state, action, position_sign=1):
        return state + 0.003 * np.stack([position_sign * state[:, 1], action[:, 0]], axis=1)

    class FineCart(Cart):
        def step(self, state, action, noise):
            return advance_state(state, action), np.zeros(len(state)), np.zeros(len(state), bool)

    subject = wp.Subject(wp.WorldModel(predict=lambda z, a: advance_state(z, a, sign)), env=FineCart())
    report = wp.diagnose(subject, only="prediction", **QUICK)
    assert (verdicts(report)["prediction"] is wp.Verdict.RULED_OUT) == (not report.gate_failure) == (sign == 1)


def test_a_model_that_rejects_actions_out_of_bounds_is_still_diagnosed():
    def predict(latent, action):
        if np.abs(action).max() > 1 + 1e-6:
            raise ValueError("action is out of bounds")
        return cart_step(latent, -action)

    assert [finding.component for finding in wp.diagnose(cart(predict=predict), **QUICK).findings] == ["dynamics"]


def test_an_exception_on_an_invented_input_is_reported_and_fails_the_gate():
    def probe_model(case):
        with case.running() as runtime:
            runtime.predict(np.zeros((1, 2)), np.zeros((1, 0)))

    report = wp.diagnose(cart(), checks=[wp.Check("probe", probe_model)], only="probe,floor", **QUICK)
    assert "IndexError" in str(report) and "raised an exception" in get_headline(report)
    assert "raised an exception" in report.gate_failure


def test_a_skipped_control_is_named_in_the_headline():
    report = wp.diagnose(cart(), only="floor", skip="batch_dependence", **QUICK)
    assert get_headline(report).startswith("A control was skipped")
