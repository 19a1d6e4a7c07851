import weakref
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from agents import cart, cart_reward, cart_step, established, verdicts

import worldprobe as wp

LOGS = wp.collect(cart(), 40)
BREAKS = {
    "dynamics": lambda s: s.with_parts(predict=lambda z, a: cart_step(z, -a)),
    "objective": lambda s: s.with_parts(reward=lambda *step: -cart_reward(*step)),
    "perception": lambda s: s.with_parts(observe=lambda z, a, seen: -seen),
    "planner": lambda s: replace(s, planner=wp.RandomShooting(1, 1)),
}


def learning(progress):
    """Its model's drift fades as it trains."""
    return cart(observe=lambda z, a, seen: seen, predict=lambda z, a: cart_step(z, a) + 0.3 * (1 - progress))


def run(count=6, at=(), fault=BREAKS["dynamics"]):
    return {f"step {i}": fault(s) if i in at else s for i in range(count) for s in [learning((i + 1) / count)]}


def test_a_sound_run_has_no_break():
    found = wp.timeline(run())
    assert (found.first_bad, found.part) == (None, None)
    assert verdicts(found)["break"] is wp.Verdict.RULED_OUT
    assert found.tracking["latent_rollout_error"].ranks.value < -0.8
    assert len(found.to_frame()) == len(found.returns) == 6


@pytest.mark.parametrize("part", BREAKS)
def test_the_checkpoint_and_the_part(part):
    found = wp.timeline(run(at=(4, 5), fault=BREAKS[part]))
    assert (found.first_bad, found.part) == ("step 4", part)


def test_a_dip_is_no_break():
    found = wp.timeline(run(at=(3,)))
    assert found.first_bad is None
    assert "dip" in established(found)


def test_bisection_loads_one_at_a_time():
    alive, most = weakref.WeakSet(), []

    class Dynamics:
        def __init__(self, sign):
            self.sign = sign
            alive.add(self)
            most.append(len(alive))

        def __call__(self, state, action):
            return cart_step(state, action)

    def load(step):
        subject = cart(predict=Dynamics(1))
        return BREAKS["planner"](subject) if step >= 13 else subject

    found = wp.timeline({step: partial(load, step) for step in range(20)}, scan=3)
    assert (found.first_bad, found.part) == (13, "planner")
    assert len(found.returns) <= 7
    assert set(most[:-1]) == {1}  # the last is for the trade


@pytest.mark.parametrize("part", ["dynamics", "objective"])
def test_from_logs_alone(part):
    def offline(checkpoints):
        return {label: wp.Subject(subject.model, episodes=LOGS) for label, subject in checkpoints.items()}

    found = wp.timeline(offline(run(at=(4, 5), fault=BREAKS[part])))
    assert (found.first_bad, found.part) == ("step 4", part)
    assert wp.timeline(offline(run())).first_bad is None


def test_weights_that_turn_to_nan_are_a_break():
    found = wp.timeline(run(at=(5,), fault=lambda s: s.with_parts(predict=lambda z, a: z * np.nan)))
    assert (found.first_bad, found.part, found.failed) == ("step 5", "dynamics", {})


def test_a_checkpoint_that_fails_is_reported(tmp_path, command):
    (tmp_path / "run.py").write_text(
        "from test_timeline import *\n"
        "checkpoints = run(at=(4, 5)) | {'step 0': lambda: open('gone.pt'), 'step 2': replace(cart(), max_steps=5)}"
    )
    result = command("timeline", tmp_path / "run.py", "--out", tmp_path / "page", "--fail-on-findings")
    assert result.exit_code == 1
    for words in ("From step 4 on", "checkpoint step 0 failed", "gone.pt", "checkpoint step 2 failed", "max_steps"):
        assert words in result.stdout
    assert wp.Report.load(tmp_path / "page").sections[0].charts


@pytest.mark.parametrize(
    ("given", "message"),
    [([cart(), cart()], "takes a dict"), ({"a": cart()}, "two or more"), ({"a": cart(), "b": 3}, "Fewer than two")],
)
def test_bad_input(given, message):
    with pytest.raises(wp.InputError, match=message):
        wp.timeline(given)


def test_a_peak_that_the_scan_skips():
    progress = (0.1, 0.2, 0.3, 0.4, 0.7, 0.85, 1.0, 0.7, 0.7)
    assert wp.timeline(dict(enumerate(map(learning, progress))), scan=3).first_bad == 7


def test_an_agent_that_raises_from_some_checkpoint_on():
    found = wp.timeline(run(4, (2, 3), lambda s: s.with_parts(predict=lambda z, a: 1 / 0)))
    assert found.first_bad == "step 2"
    assert "ZeroDivisionError" in found.failed["step 2"]
    unloaded = wp.timeline(run(4) | {"step 3": lambda: 1 / 0})
    assert (unloaded.first_bad, verdicts(unloaded)["break"]) == (None, wp.Verdict.INCONCLUSIVE)


def test_a_latent_that_no_head_reads_may_drift():
    def drifting(size):
        return cart(
            observe=lambda z, a, seen: np.column_stack([seen, seen[:, 0]]),
            predict=lambda z, a: np.column_stack([cart_step(z[:, :2], a), z[:, 2] + size]),
            reward=lambda z, a, following: cart_reward(z[:, :2], a, following[:, :2]),
        )

    found = wp.timeline({size: drifting(size) for size in (0, 0.01, 3, 5)})
    assert found.first_bad is None
    assert "also-worse" in established(found)


def test_a_collapse_from_logs_alone():
    def offline(gain):
        return wp.Subject(wp.WorldModel(observe=lambda z, a, seen: gain * seen, predict=cart_step), episodes=LOGS)

    assert wp.timeline({"a": offline(1), "b": offline(1), "c": offline(0)}).first_bad == "c"


def test_the_odd_clock_is_left_out_even_if_it_comes_first():
    checkpoints = {label: s.with_parts(dt=0.2 if label == "step 0" else 0.1) for label, s in run(at=(4, 5)).items()}
    found = wp.timeline(checkpoints)
    assert (found.first_bad, list(found.failed)) == ("step 4", ["step 0"])


def test_one_gross_dip_does_not_hide_a_later_break():
    subjects = run(10, at=(8, 9)) | {"step 3": learning(-3), "step 6": learning(0.59)}
    found = wp.timeline({label: wp.Subject(subject.model, episodes=LOGS) for label, subject in subjects.items()})
    assert found.first_bad == "step 8"
    assert "dip" in established(found)
