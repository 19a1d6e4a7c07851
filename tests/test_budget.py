"""A diagnosis that is given a budget, or only some of its work."""

import itertools
import logging
import time
from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from agents import cart, cart_step
from hypothesis import given, strategies

import worldprobe as wp
from worldprobe.checks.catalogue import CHECKS
from worldprobe.core import deadlines
from worldprobe.diagnosis import examination, pacing, schedule
from worldprobe.diagnosis.pacing import Economy, Pace
from worldprobe.diagnosis.settings import Settings, seconds_in

QUICK = {"effort": "quick", "workers": 1}


def reversed_motor():
    return cart(predict=lambda z, a: cart_step(z, -a))


def swapped_sensors():
    return cart(observe=lambda z, a, seen: seen[:, ::-1], decode=lambda z: z)


@pytest.fixture
def ticking(monkeypatch):
    """A clock that gains a millisecond each time that it is read, so that a budget always ends at one place."""
    ticks = itertools.count()
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: next(ticks) / 1000)})
    for module in (deadlines, schedule, examination, wp.diagnose.__globals__):
        monkeypatch.setitem(module if isinstance(module, dict) else vars(module), "time", clock)
    return clock


def economy(monkeypatch, chosen):
    monkeypatch.setattr(examination, "economy_for", lambda *_: chosen)


@pytest.mark.parametrize("budget", [0.5, 4, 9, 15])
def test_a_budget_is_kept_says_what_was_not_reached_blames_no_wrong_part_and_replays(
    budget, ticking, monkeypatch, tmp_path
):
    economy(monkeypatch, Economy())
    subject, start = swapped_sensors(), ticking.monotonic()
    report = wp.diagnose(subject, budget=budget, out=tmp_path, **QUICK)
    assert ticking.monotonic() - start < 1.1 * budget
    assert report.valid and report.manifest["unreached"][0] in str(report) and "budget" in str(report).splitlines()[0]
    assert {finding.component for finding in report.findings} <= {"perception", "unseparated"}
    assert wp.Verdict.RULED_OUT not in report.pipeline.values()
    assert wp.replay(tmp_path, subject=subject).matches


def test_an_ample_budget_changes_nothing_and_findings_are_told_before_the_end(caplog):
    with caplog.at_level(logging.INFO, "worldprobe"):
        free = wp.diagnose(reversed_motor(), **QUICK)
    estimate, found = caplog.messages
    assert "should take about" in estimate and found == f"Found (dynamics): {free.findings[0].summary}"
    assert str(wp.diagnose(reversed_motor(), budget="1h", **QUICK)) == str(free)


@pytest.mark.parametrize("chosen", [Economy(3, samples=2, iterations=1), Economy(acts=False)])
def test_an_abridged_closed_loop_finds_the_fault_and_blames_nothing_of_its_own_making(chosen, monkeypatch, tmp_path):
    economy(monkeypatch, chosen)
    healthy = wp.diagnose(cart(), budget=1000, **QUICK)
    assert not healthy.findings and chosen.note in str(healthy)
    assert (
        healthy.pipeline["planner"] in ("inconclusive", "not tested") and "ruled out" not in healthy.pipeline.values()
    )
    economy(monkeypatch, replace(chosen, steps=12, samples=chosen.samples and 16))
    (finding,) = wp.diagnose(subject := reversed_motor(), budget=1000, out=tmp_path, **QUICK).findings
    assert finding.component == "dynamics" and wp.replay(tmp_path, subject=subject).matches


def test_the_search_is_thinned_no_further_than_the_budget_needs(monkeypatch):
    def pace(subject):
        return Pace(2e-4 * subject.planner.samples * subject.planner.iterations, 0.0, 500)

    monkeypatch.setattr(Pace, "of", pace)
    subject = cart(planner=wp.CEM(3, 512, iterations=6, elites=64))
    chosen = [pacing.economy_for(subject, pace(subject), seconds) for seconds in (10**5, 600, 60, 5, 1)]
    assert chosen[:2] == [Economy(), Economy(100, 64, 2)]
    # One episode of the thinnest search takes 0.64 s, so the agent is dropped only if four do not fit.
    assert chosen[2:] == [Economy(50, 32, 2, episodes=16), Economy(50, 32, 2, episodes=4), Economy(100, acts=False)]
    assert chosen[1].apply(subject).planner == wp.CEM(3, 64, iterations=2, elites=8)


class SelfTruncatingEnv(gym.Env):
    """It declares no time limit, and truncates each episode after 25 steps."""

    action_space = observation_space = gym.spaces.Box(-1.0, 1.0, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.zeros(1), {}

    def step(self, action):
        self.step_count += 1
        return action, float(action[0]), False, self.step_count >= 25, {}


def test_the_episode_length_is_measured_where_the_environment_declares_none():
    subject = wp.Subject(wp.WorldModel(predict=lambda z, a: a), policy=lambda z: z, env=SelfTruncatingEnv)
    assert Pace.of(subject).steps == 25
    assert pacing.economy_for(subject, Pace(0.01, 0.0, 25), 18) == Economy(episodes=16)


def test_few_episodes_show_a_failing_agent_and_an_unreached_step_limit_is_not_reported(monkeypatch):
    economy(monkeypatch, Economy(100, episodes=8))
    subject = wp.Subject(wp.WorldModel(predict=lambda z, a: a), policy=lambda z: 0 * z - 1, env=SelfTruncatingEnv)
    text = str(wp.diagnose(subject, budget=1000, only="floor", **QUICK))
    assert "at most 8 episodes" in text and "stopped after" not in text
    assert "does worse than" in text.split("Notes")[0]


def test_the_controls_call_a_policy_on_few_rows():
    row_counts = []

    def select_action(latent):
        row_counts.append(len(latent))
        return -latent[:, :1]

    assert wp.controls(replace(cart(), planner=None, policy=select_action)).valid
    assert sum(row_counts) < 400


def test_a_slow_model_is_stopped_in_the_middle_of_its_work():
    calls = []

    def predict(latent, action):
        calls.append(time.sleep(0.05))
        return cart_step(latent, action)

    report = wp.diagnose(cart(predict=predict), budget=1, workers=1)
    assert len(calls) <= 20 and "before the controls" in str(report) and set(report.pipeline.values()) == {"not tested"}


def test_only_the_chosen_work_runs_and_what_is_left_out_is_not_cleared():
    report = wp.diagnose(cart(), only="Floor, stale_actions", **QUICK)
    assert {"floor", "left-out"} <= {claim.check for claim in report.claims} and "chosen part" in str(report)
    assert report.pipeline["dynamics"] == "not tested"


def test_leaving_out_the_search_that_would_name_a_fault_does_not_shift_the_blame():
    mirrored = cart(observe=lambda z, a, seen: 3 * seen)
    assert wp.diagnose(mirrored, skip=["images"], **QUICK).findings[0].component == "perception"
    findings = wp.diagnose(mirrored, skip=["observations", "adapter"], **QUICK).findings
    assert {finding.component for finding in findings} <= {"perception", "unseparated"}


@given(strategies.integers(0, 99), strategies.integers(0, 59))
def test_lengths_of_time(hours, minutes):
    assert seconds_in(f"{hours}h {minutes}min") == seconds_in(f"{60 * hours + minutes}M") == 3600 * hours + 60 * minutes


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("--budget", "soon", "10m"),
        ("--budget", "0", "positive"),
        ("--budget", "5ms", "10m"),
        ("--only", "flor", "Did you mean floor?"),
        ("--only", "", "named ''"),
    ],
)
def test_bad_settings_are_named(command, option, value, words, tmp_path):
    (tmp_path / "agent.py").write_text("from agents import cart\nsubject = cart()")
    result = command("diagnose", tmp_path / "agent.py", "--out", tmp_path / "report", option, value)
    assert result.exit_code == 2 and words in result.output


def following(subject, unreached):
    return examination.examine(subject, Settings(effort="quick"), follow=examination.Course(unreached=unreached))[0]


def test_a_part_whose_repair_was_not_raced_is_undecided():
    found = following(
        cart(observe=lambda z, a, seen: 3 * seen), ["the race between edits", "the race between other repairs"]
    )
    assert found.pipeline["perception"] in ("inconclusive", "established")


def test_a_repair_whose_checks_were_not_run_again_keeps_its_part_and_claims_no_cause():
    found = following(reversed_motor(), [f"{check.name} (after repair 1)" for check in CHECKS])
    assert [(finding.component, finding.basis) for finding in found.findings] == [("dynamics", "workaround")]
    assert found.pipeline["objective"] == "inconclusive"


def test_a_gate_fails_when_the_budget_runs_out():
    with pytest.raises(AssertionError, match="budget"):
        wp.assert_healthy(cart(), budget=0.001)


def test_a_gate_fails_when_the_budget_does_not_let_the_agent_run(monkeypatch):
    economy(monkeypatch, Economy(acts=False))
    with pytest.raises(AssertionError, match="The agent was not run"):
        wp.assert_healthy(cart(), budget=1000, only="prediction", **QUICK)


def test_a_planner_that_seldom_searches_is_timed_over_a_whole_cycle(monkeypatch):
    now = [0.0]

    def predict(latent, action):
        now[0] += len(latent)
        return cart_step(latent, action)

    monkeypatch.setattr(pacing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    assert Pace.of(cart(planner=wp.RandomShooting(4, 10, replan_every=2), predict=predict)).decision == 20
