from dataclasses import replace

import numpy as np
import pytest
from agents import cart, pendulum

import worldprobe as wp
from worldprobe.zoo import general_faults, held_out_faults, scoring
from worldprobe.zoo.outsiders import Outsider
from worldprobe.zoo.planting import Cause, Planted, misread
from worldprobe.zoo.scorecard import scorecard
from worldprobe.zoo.scoring import Trial

CHANNELS = ("x", "x speed", "y")


def report(component, basis, summary, cleared="data"):
    finding = wp.Finding(wp.Claim("check", wp.Verdict.ESTABLISHED, summary, component), wp.Basis(basis))
    return wp.Report(True, [finding], [], [], {cleared: wp.Verdict.RULED_OUT}, {})


@pytest.mark.parametrize(
    ("found", "causes"),
    [
        (report("perception", "cause", "The model reads y 10 times too large."), (True,)),
        (report("perception", "cause", "The model reads y 270 times too large."), (False,)),
        (report("perception", "cause", "The model reads y 10 times too small."), (False,)),
        (report("perception", "cause", "The model reads x and y 10 times too large."), (False,)),
        (report("objective", "cause", "The reward reads y 10 times too large."), (False,)),
        (report("perception", "workaround", "Recorded steps look as if anything."), ()),
    ],
)
def test_a_cause_is_true_only_with_its_part_channel_and_size(found, causes):
    case = Planted(cart(), [misread(11, ["y"])])
    assert scoring.marked(Trial("agent", "gain", ("perception",)), found, case, CHANNELS).causes == causes


def test_a_fault_with_no_wording_has_no_true_cause():
    found = report("dynamics", "cause", "The model's step is too short.", cleared="dynamics")
    trial = Trial("agent", "damage", ("dynamics",))
    assert scoring.marked(trial, found, Planted(cart()), CHANNELS).causes == (False,)
    assert scoring.marked(trial, found, Planted(cart(), [Cause("too short")]), CHANNELS).causes == (True,)
    assert scoring.marked(trial, found, Planted(cart()), CHANNELS).cleared == ("dynamics",)


def test_the_scorecard_counts_each_kind_of_error():
    right = Trial("agent", "sign", ("objective",), True, 1.0, ("objective",), (True,), recovered=1.0)
    trials = [
        right,
        replace(right, blamed=("dynamics", "objective"), causes=(False,), recovered=0.3),
        replace(right, blamed=(), causes=(), cleared=("objective",), recovered=0.0),
        replace(right, blamed=None),
        Trial("agent", "as-trained", blamed=()),
        Trial("agent", "as-trained", blamed=("planner",)),
    ]
    rates, _, cost, misses = scorecard(trials).tables
    assert {row[0]: row[1] for row in rates.rows} == {
        "the first finding names the right part": "1 of 3",
        "it names a wrong part": "1 of 3",
        "the true cause is stated": "1 of 3",
        "a false cause is stated": "1 of 5",
        "a faulty part is ruled out": "1 of 3",
        "there are more findings than faults": "1 of 3",
        "a healthy agent has a finding": "1 of 2",
        "a wiring fault is repaired": "1 of 3",
    }
    assert cost.rows[0][2] == pytest.approx(1.3 / 3)
    assert len(misses.rows) == 3


def test_the_zoo_scores_an_outside_agent_on_several_seeds(command, tmp_path):
    (tmp_path / "mine.py").write_text("from agents import cart\nsubject = cart()")
    options = ("--only", "model-actions-reversed", "--seeds", 2, "--episodes", 30, "--workers", 1)
    lines = command("zoo", "--agent", tmp_path / "mine.py", *options).stdout.splitlines()
    assert "2 of 2" in next(line for line in lines if "names the right part" in line)
    assert command("zoo", "--only", "nothing").exit_code == 2


@pytest.mark.heavy
def test_the_zoo_trains_and_scores_its_own_agent(command):
    assert "1 of 1" in command("zoo", "--only", "puck", "--only", "reward-sign", "--workers", 1).stdout


def test_every_general_fault_changes_the_agent_or_its_data(tmp_path):
    (tmp_path / "mine.py").write_text("from agents import pendulum\nsubject = pendulum(12)")
    stock, healthy = Outsider.load(str(tmp_path / "mine.py")), wp.run_episodes(pendulum(12), 4).returns
    unchanged = []
    for fault in (*general_faults.FAULTS.values(), *held_out_faults.FAULTS.values()):
        if fault.suits(stock):
            subject = scoring.planted(stock, fault, 0)[0].subject
            if subject.logs is None and np.array_equal(wp.run_episodes(subject, 4).returns, healthy):
                unchanged.append(fault.name)
    assert unchanged == ["memory-lost", "model-motors-rotated"]  # it has no memory, and one motor
