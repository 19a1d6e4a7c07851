"""Stamps as seconds, and logs on the model's clock."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import worldprobe as wp


def on_clock(times, values, actions, dt, **options):
    logs = wp.read_episodes({"time": times, "obs": values, "act": actions, "reward": np.diff(times)}, **options)
    return wp.Subject(wp.WorldModel(predict=np.add, dt=dt), episodes=logs).logs


def test_resampling_interpolates_states_and_averages_actions():
    times = np.array([0, 0.03, 0.1, 0.12, 0.2, 0.21])
    logs = on_clock(times, 2 * times, np.array([1.0, -1, 5, 0.5, 9]), 0.1)
    assert logs.observations[:, 0] == pytest.approx([0, 0.2, 0.4])
    assert logs.actions[:, 0] == pytest.approx([0.3 - 0.7, 1 + 0.4])
    assert logs.rewards == pytest.approx([0.1, 0.1])
    assert "resampled" in logs.notes[-1]


@pytest.mark.parametrize("options", [{}, {"angles": ["obs"]}])
def test_resampling_crosses_a_wrap_the_short_way(options):
    times = np.arange(30) * 0.07
    logs = on_clock(times, (2 + times + np.pi) % (2 * np.pi) - np.pi, np.full(29, 0.5), 0.05, **options)
    assert logs.observations[:, 0] == pytest.approx((2 + logs[0].times + np.pi) % (2 * np.pi) - np.pi)


def test_no_transition_is_invented_across_a_hole():
    times = np.r_[np.arange(10), 500 + np.arange(10)] * 0.01
    assert list(on_clock(times, times, np.full(19, 0.5), 0.02).lengths) == [4, 4]


def test_time_steps_that_cannot_be_used_are_refused():
    for times, dt, message in (([0, 0.1, 0.4], None, "uneven"), ([0.0, 50, 100], 0.05, "time in seconds")):
        with pytest.raises(wp.InputError, match=message):
            on_clock(np.array(times), np.zeros(3), np.full(2, 0.5), dt)


def move(state, push, dt):
    speed = state[:, 1] + dt * push[:, 0]
    return np.stack([state[:, 0] + dt * (state[:, 1] + speed) / 2, speed], 1)


def table(rows=1200, hold=4, first=0):
    """A 100 Hz log whose controller acts every `hold` rows."""
    rng, state, found = np.random.default_rng(0), np.zeros((1, 2)), []
    for row in range(rows + first):
        if row % hold == 0:
            push = np.clip(-0.5 * state[:, :1] - state[:, 1:] + rng.normal(size=(1, 1)), -2, 2)
        found.append((0.01 * row, *state[0], push[0, 0]))
        state = move(state, push, 0.01)
    return pd.DataFrame(found[first:], columns=["time", "p", "v", "u"])


MODEL = wp.WorldModel(predict=lambda z, a: move(z, a, 0.04), dt=0.04)
COLUMNS = {"observation": ["p", "v"], "action": "u"}


def error(frame, **options):
    return wp.vitals(MODEL, wp.read_episodes(frame, **COLUMNS | options))["worldprobe/one_step_error"]


@pytest.mark.parametrize(
    "measure",
    [
        lambda subject, *logs: wp.vitals(subject, *logs),
        lambda subject, *logs: str(wp.rollouts(subject, *logs)),
        lambda subject, *logs: str(wp.heads(subject, *logs)),
        lambda subject, *logs: str(wp.collapse(subject, *logs)),
        lambda subject, *logs: str(wp.find_repairs(subject, *logs)),
        lambda subject, *logs: str(wp.failures(subject, "predict", *logs)),
        lambda subject, *logs: str(wp.probe(subject, ["v"], *logs)),
        lambda subject, *logs: wp.Imagined(subject, *logs).intact.metric.tolist(),
        lambda subject, *logs: wp.latents(subject, *(logs or [subject.logs])).tolist(),
    ],
)
def test_logs_passed_as_an_argument_are_those_of_the_subject(measure):
    logs = wp.read_episodes(table(), **COLUMNS)
    subject = wp.Subject(MODEL, episodes=logs)
    assert measure(subject, logs) == measure(subject)


def test_a_plain_list_of_episodes_will_do():
    logs = wp.read_episodes([table(400), table(400, first=400)], **COLUMNS)
    subject, plain = wp.Subject(MODEL, episodes=logs), list(logs)
    assert wp.vitals(subject, plain) == wp.vitals(subject)
    assert len(wp.match(plain, on=["observation[0]"])[0]) == 64
    assert wp.usage(subject, ["observation[1]"], plain).uses["observation[1]"].erased
    assert wp.alignment(plain).lag == wp.alignment(logs).lag
    assert wp.inspect(plain).claims


def test_states_and_models_on_other_clocks_are_refused():
    logs = wp.read_episodes([table(400), table(400, first=400)], **COLUMNS)
    subject = wp.Subject(MODEL, episodes=logs)
    with pytest.raises(wp.InputError, match=r"subject\.logs"):
        wp.Imagined(subject, wp.match(logs, on=["p"])[0])
    assert wp.Imagined(subject, wp.match(subject.logs, on=["p"])[0]).intact.metric.max() < 1e-9
    with pytest.raises(wp.InputError, match="same dt"):
        wp.compare(subject, subject.with_parts(dt=0.08))


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("t", lambda t: t),
        ("Time (s)", lambda t: t),
        ("time [ms]", lambda t: np.rint(1000 * t)),
        ("t_us", lambda t: np.rint(1e6 * t)),
        ("timestamp", lambda t: 1.7e9 + t),
        ("timestamp", lambda t: np.rint(1000 * t).astype(int) + 1_700_000_000_000),
        ("%time", lambda t: np.rint(1e9 * t).astype(int) + 1_700_000_000 * 10**9),
        ("time", lambda t: [f"{(59 + (55 + x) // 60) % 60:02.0f}:{(55 + x) % 60:05.2f}" for x in t.round(2)]),
        ("time", lambda t: stamps(t, "%H:%M:%S.%f")),
        ("time", lambda t: stamps(t, "%I:%M:%S.%f %p")),
        ("time", lambda t: stamps(t, "%d.%m.%Y %H:%M:%S,%f")),
        ("time", lambda t: stamps(t, "%m/%d/%Y %H:%M:%S.%f")),
        ("time", lambda t: pd.to_timedelta(t, unit="s")),
    ],
)
def test_times_as_they_are_written(tmp_path, name, written):
    frame = table(800)
    frame = frame.assign(time=written(frame["time"])).rename(columns={"time": name})
    frame.to_csv(tmp_path / "log.csv", index=False)
    assert max(error(frame), error(tmp_path / "log.csv")) < 1e-12


def stamps(seconds, form):
    return (pd.Timestamp("2024-03-01 23:59:57") + pd.to_timedelta(seconds.round(2), unit="s")).dt.strftime(form)


@pytest.mark.parametrize(
    ("name", "written", "message"),
    [
        ("time", lambda t: stamps(t, "%m/%d/%Y %H:%M"), "share a time stamp"),
        ("time", lambda t: stamps(t, "%M:%S"), "not an unambiguous time"),
        ("time", lambda t: 45352.4 + t / 86400, "are seconds"),
        ("uhr", lambda t: t, "time='uhr'"),
    ],
)
def test_times_that_cannot_be_trusted_are_refused(name, written, message):
    frame = table(800)
    with pytest.raises(wp.InputError, match=message):
        error(frame.assign(time=written(frame["time"])).rename(columns={"time": name}))


def test_a_counter_or_a_temperature_named_t_is_no_time():
    frame = table()[::4].drop(columns="time").reset_index(drop=True)
    for values in (np.arange(len(frame)), np.sin(np.arange(len(frame)))):
        assert error(frame.assign(t=values)) < 1e-12
    assert error(frame.assign(uhr=0.04 * np.arange(len(frame)))) < 1e-12


@pytest.mark.parametrize("seed", range(6))
def test_jitter_drift_and_lost_rows_change_no_action(seed):
    rng = np.random.default_rng(seed)
    rows, period = 1 + seed % 3, 0.02 * rng.uniform(1, 1.008)
    actions = rng.integers(3, size=100).repeat(rows)
    ticks = np.delete(np.arange(len(actions)), rng.integers(5, 90, 2))
    times = period * (ticks + rng.uniform(0, 0.1, len(ticks)))
    frame = pd.DataFrame({"time": times, "obs": ticks + 0.5, "action": actions[ticks]})
    logs = wp.Subject(wp.WorldModel(predict=np.add, dt=0.02 * rows), episodes=wp.read_episodes(frame)).logs
    assert logs.lengths.sum() > 90
    starts = logs.observations[logs.origin, 0]
    assert logs.observations[logs.origin + 1, 0] - starts == pytest.approx(rows)
    assert np.array_equal(logs.actions, actions[starts.astype(int)])


@pytest.mark.parametrize("first", [1, 2, 3])
def test_steps_begin_where_the_controller_acts(first):
    assert error(table(first=first)) < 1e-12


@pytest.mark.parametrize("seed", range(8))
def test_resampling_keeps_endings_and_events(seed):
    rng = np.random.default_rng(seed)
    times = np.append(0, rng.uniform(0.005, 0.015, 101).cumsum()) if seed % 2 else 0.01 * np.arange(102)
    seen = {
        "place": times,
        "contact": (np.sin(20 * times) > 0) * 1.0,
        "goal": np.where(times > 0.5, 0.37, -0.81),
        "camera": rng.integers(2, size=(102, 8, 8), dtype="u1") * 200,
    }
    rewards = np.bincount([rng.integers(10, 90), 100], [1.0, 100.0])
    actions = rng.normal(size=(101, 1)) if seed < 6 else rng.normal(size=(26, 1)).repeat(4, 0)[:101]
    angle = (9 * times[:, None] + np.pi) % (2 * np.pi) - np.pi
    original = wp.Episode(seen, actions, rewards, True, angle, times)
    (episode,) = wp.Subject(MODEL, episodes=[original]).logs
    assert episode.terminated
    assert episode.total_reward == pytest.approx(101)
    assert set(episode.rewards) <= {0, 1, 100}
    for name in ("contact", "goal", "camera"):
        assert set(episode.observations[name].ravel()) == set(seen[name].ravel())
    place = episode.observations["place"]
    assert np.diff(place[:, 0]) == pytest.approx(0.04)
    assert np.sin(episode.states) == pytest.approx(np.sin(9 * place))
    assert episode.ends_task == (place[-1, 0] == pytest.approx(times[-1])) == (seed != 6)
    assert wp.Subject(MODEL, episodes=[replace(episode)]).logs[0].observations["place"].tolist() == place.tolist()


@pytest.mark.parametrize(("rate", "jitter"), [(30, 0), (60, 0), (50, 0.24)])
def test_stamps_that_are_rounded_or_far_off_change_no_action(rate, jitter):
    rng = np.random.default_rng(0)
    times, actions = (np.arange(201) + rng.uniform(-jitter, jitter, 201)) / rate, rng.normal(size=200)
    logs = on_clock(times if jitter else times.round(2), np.append(0, actions.cumsum()), actions, 1 / rate)
    assert np.array_equal(logs.actions[:, 0], actions)


def test_each_episode_is_resampled_from_its_own_rate():
    def steady(step):
        times = step * np.arange(round(3 / step) + 1)
        return wp.Episode(times, np.full(len(times) - 1, 0.5), np.diff(times), times=times)

    model = wp.WorldModel(predict=np.add, dt=0.05)
    for episode in wp.Subject(model, episodes=[steady(0.05)] * 12 + [steady(0.03), steady(0.01)]).logs:
        assert episode.observations[:, 0] == pytest.approx(0.05 * np.arange(61))
    with pytest.raises(wp.InputError, match="all or to none"):
        wp.vitals(model, [steady(0.01), replace(steady(0.01), times=None)])


def test_no_reward_is_lost_before_the_first_step_or_in_a_hole():
    times = np.r_[np.arange(25), 500 + np.arange(25)] * 0.01
    episode = wp.Episode(times, np.full(49, 0.5), 1 + np.arange(49.0), True, times=times)
    logs = wp.Subject(wp.WorldModel(predict=np.add, dt=0.05), episodes=[episode]).logs
    assert sum(piece.total_reward for piece in logs) == pytest.approx(episode.total_reward)
    assert [piece.ends_task for piece in logs] == [False, True]


def test_sums_that_rise_and_words_under_t_are_no_clocks():
    frame = table()[::4].drop(columns="time").reset_index(drop=True)
    travelled = (1 + 0.3 * np.sin(np.arange(len(frame)))).cumsum()
    assert error(frame.assign(distance=travelled, ep_return=0.3 * np.arange(len(frame)), T="cold")) < 1e-12


def test_two_clocks_that_disagree_are_asked_about():
    frame = table()[::4].reset_index(drop=True)
    frame = frame.assign(sim_time=frame["time"], time=0.01 * np.arange(len(frame)))
    with pytest.raises(wp.InputError, match="two clocks"):
        error(frame)
    assert error(frame, time="sim_time") < 1e-12


def test_an_index_of_seconds_is_the_time(tmp_path):
    frame = table().set_index("time").rename_axis(None)
    frame.to_csv(tmp_path / "log.csv")
    assert max(error(frame), error(tmp_path / "log.csv")) < 1e-12


def test_one_late_stamp_is_no_hole():
    times = 0.02 * (np.arange(101) + 0.6 * (np.arange(101) == 40))
    assert list(on_clock(times, np.arange(101.0), np.full(100, 0.5), 0.02).lengths) == [100]


def read_rotation(period, origin, name="x", angles=None, increment=0.07):
    """Read a steady rotation of `increment` turns a row, wrapped to `[origin, origin + period)`."""
    rows = np.arange(60)
    columns = {"time": 0.02 * rows, name: (increment * period * rows - origin) % period + origin, "u": 0.5}
    frame = pd.DataFrame(columns).assign(load=np.sin(rows / 9))
    return wp.read_episodes(frame, observation=[name, "load"], action="u", angles=angles or [name])


@pytest.mark.parametrize(
    ("period", "origin", "angles"),
    [(360, -180, None), (360, 0, None), (2 * np.pi, -np.pi / 2, None), (4096, 0, {"x": 4096}), (360, -30, {"x": 360})],
)
def test_a_wrapped_angle_is_interpolated_in_its_own_units_and_range(period, origin, angles):
    logs = read_rotation(period, origin, angles=angles)
    resampled = wp.Subject(wp.WorldModel(predict=lambda z, a: z, dt=0.03), episodes=logs).logs.observations[:, 0]
    expected = (0.105 * period * np.arange(len(resampled)) - origin) % period + origin
    assert resampled == pytest.approx(expected, abs=1e-6)


def test_an_angle_that_never_wraps_has_the_units_of_its_name():
    assert read_rotation(360, 0, "pitch (deg)", increment=0.002).angles == {"pitch (deg)": 360}
    assert read_rotation(360, 0, "shaft", increment=0.002).angles == {"shaft": 2 * np.pi}


@pytest.mark.parametrize(
    ("period", "angles", "increment"),
    [(4096, None, 0.07), (1, None, 0.07), (2 * np.pi, {"x": 360}, 0.07), (360, None, 0.015)],
)
def test_an_angle_that_contradicts_its_period_is_refused(period, angles, increment):
    with pytest.raises(wp.InputError, match="do not fit a period"):
        read_rotation(period, 0, angles=angles, increment=increment)
