import numpy as np
import pandas as pd
import pytest
from agents import established, verdicts
from rigs import arm, logged
from scipy import signal

import worldprobe as wp


@pytest.mark.parametrize("setup", [{}, {"noise": 0}, {"noise": 0.02}, {"smoothing": 25}], ids=str)
def test_servos_with_smooth_targets(setup):
    found = wp.lags(arm(**setup))
    assert [found[f"joint{i}"].lag for i in range(3)] == [4, 0, 7]
    assert [found[f"joint{i}"].time_constant for i in range(3)] == pytest.approx([3, 2, 0], abs=0.3)


def test_a_late_torque():
    assert wp.lags(logged(late=9))["speed"].lag == 9
    assert established(wp.inspect(logged(late=4))) == {"lag"}
    assert verdicts(wp.inspect(logged()))["lag"] is wp.Verdict.RULED_OUT


def test_a_slow_servo_is_not_late():
    assert not established(wp.inspect(arm((0, 0), (6.0, 2.0))))


def test_feedback_alone_gives_no_lag():
    assert verdicts(wp.lags(logged(feedback=2, gusts=0.1, reach=0))) == {"lag": wp.Verdict.INCONCLUSIVE}


def test_the_command_and_its_page(tmp_path, command):
    (run,) = arm((4,), (3.0,), runs=1, steps=600)
    columns = {"t": run.times[:-1], "<b>joint": run.observations[:-1, 0], "target": run.actions[:, 0]}
    pd.DataFrame(columns).to_csv(tmp_path / "arm.csv", index=False)
    result = command("inspect", tmp_path / "arm.csv", "--action", "target", "--time", "t", "--out", tmp_path / "page")
    assert "4 rows (133 ms) late with a time constant of 3 rows" in result.stdout
    (section,) = wp.Report.load(tmp_path / "page").sections
    assert len(section.charts) == 3
    assert "<b>joint" not in (tmp_path / "page/report.html").read_text()
    assert np.argmin(section.charts[0].series[0].y) == 4 + 2


def test_a_second_pole_is_no_dead_time():
    rng, episodes = np.random.default_rng(0), []
    servo = signal.cont2discrete(([0.04], [1, 0.16, 0.04]), 1)  # 0.2 radians a row, with a damping of 0.4
    for _ in range(6):
        targets = np.repeat(rng.uniform(-1, 1, 12), 25)
        joint = signal.lfilter(servo[0][0], servo[1], np.append(targets, 0)) + rng.normal(0, 0.005, 301)
        episodes.append(wp.Episode(joint, targets))
    (answer,) = wp.lags(episodes).answers
    assert (answer.lag, answer.damping) == (0, pytest.approx(0.4, abs=0.03))


@pytest.mark.parametrize("window", [32, 60, 100])
def test_the_window_does_not_move_the_lag(window):
    answer = wp.lags(arm((25,), (40.0,), runs=4, steps=2000), window=window)["joint0"]
    assert (answer.lag, answer.damping) == (25, None)


def test_noise_in_the_logged_target_does_not_shorten_the_lag():
    rng = np.random.default_rng(0)
    logs = [wp.Episode(run.observations, rng.normal(run.actions, 0.02)) for run in arm((7,), (0.0,))]
    (answer,) = wp.lags(logs).answers
    assert (answer.lag, answer.time_constant) == (7, pytest.approx(0, abs=0.5))
