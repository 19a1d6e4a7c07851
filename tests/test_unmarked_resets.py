"""Resets that nothing marks are found, impacts are kept, and rows without a time order are refused."""

import numpy as np
import pandas as pd
import pytest

import worldprobe as wp


def simulate_log(step, reset, is_terminal=lambda state: False, *, time_limit=np.inf, row_count=800, action_count=1):
    """Return observations, actions and the first-row mask of a log with same-step autoreset."""
    rng = np.random.default_rng(0)
    actions, states, begins, age = rng.uniform(-1, 1, (row_count, action_count)), [reset(rng)], [True], 1
    for action in actions[:-1]:
        begins.append(bool(is_terminal(states[-1]) or age >= time_limit))
        states.append(reset(rng) if begins[-1] else step(states[-1], action))
        age = 1 if begins[-1] else age + 1
    return np.array(states, float), actions, np.array(begins)


def step_pole(state, action):
    velocity = state[1] + 0.05 * (15 * state[0] + 40 * action[0])
    return np.array([state[0] + 0.05 * velocity, velocity])


def has_fallen(state):
    return abs(state[0]) > 0.25


def step_point(state, action):
    return np.concatenate([state[:2] + 0.1 * state[2:], 0.9 * state[2:] + 0.2 * action])


def make_ball(restitution, mirror=True):
    def step_ball(state, action):
        velocity = state[1] + 0.02 * (action[0] - 9.8)
        height = state[0] + 0.02 * velocity
        return np.array([height, velocity] if height >= 0 else [-height * mirror, -restitution * velocity])

    return step_ball


def make_box(restitution):
    def step_box(state, action):
        velocity = state[len(action) :] + 0.5 * action
        position = state[: len(action)] + 0.05 * velocity
        return np.concatenate([position.clip(-1, 1), np.where(abs(position) > 1, -restitution, 1) * velocity])

    return step_box


def start_at(*state):
    return lambda rng: np.array(state, float)


def start_within(radius, size=2):
    return lambda rng: rng.uniform(-radius, radius, size)


def compute_lengths(begins):
    """Return the transition counts of the episodes that `begins` marks."""
    lengths = np.diff(np.flatnonzero(begins), append=len(begins)) - 1
    return lengths[lengths > 0].tolist()


EPISODIC = {
    "fixed start": lambda: simulate_log(step_pole, start_at(0, 0), has_fallen),
    "narrow start": lambda: simulate_log(step_pole, start_within(0.01), has_fallen),
    "wide start": lambda: simulate_log(step_pole, start_within(0.2), has_fallen),
    "two starts": lambda: simulate_log(step_pole, lambda rng: np.array([rng.choice([-0.1, 0.1]), 0]), has_fallen),
    "three rows": lambda: simulate_log(step_point, start_within(1, 4), time_limit=3, action_count=2),
    "one channel": lambda: simulate_log(lambda x, u: 0.95 * x + 0.1 * u, start_within(1, 1), time_limit=10),
    "with impacts": lambda: simulate_log(
        make_ball(0.9), lambda rng: np.array([rng.uniform(0.5, 1.5), 0]), time_limit=130
    ),
}


@pytest.mark.parametrize("name", EPISODIC)
def test_unmarked_resets_are_found_exactly(name):
    observations, actions, begins = EPISODIC[name]()
    assert wp.read_episodes({"obs": observations, "act": actions}).lengths.tolist() == compute_lengths(begins)


def test_resets_are_found_in_every_array_layout():
    observations, actions, begins = EPISODIC["narrow start"]()
    assert wp.read_episodes({"obs": observations, "act": actions[:-1]}).lengths.tolist() == compute_lengths(begins)
    assert len(wp.read_episodes({"obs": observations, "act": actions[:-1]}, episode=False)) == 1
    begins[::40] = True
    stack = {"obs": observations.reshape(20, 40, 2), "act": actions.reshape(20, 40, 1)[:, :-1]}
    assert wp.read_episodes(stack).lengths.tolist() == compute_lengths(begins)
    assert wp.read_episodes(stack | {"act": actions.reshape(20, 40, 1)}).lengths.tolist() == compute_lengths(begins)


def test_an_environment_column_does_not_mark_resets():
    observations, actions, begins = EPISODIC["narrow start"]()
    begins[400] = True
    logs = wp.read_episodes({"obs": observations, "act": actions, "env_id": np.arange(800) // 400})
    assert logs.lengths.tolist() == compute_lengths(begins)


@pytest.mark.parametrize(
    ("step", "start", "channels"),
    [
        (make_ball(1), (1, 0), np.s_[:]),
        (make_ball(1), (0, 4), np.s_[:]),
        (make_ball(0.9, mirror=False), (1, 0), np.s_[:]),
        (make_ball(0.95), (1, 0), [0, 1, 1, 1]),
        (make_ball(1), (1, 0), [1]),
        (make_box(0), (1, 0), np.s_[:]),
        (make_box(0.5), (0, 0, 0, 0), np.s_[:]),
        (lambda state, action: (state + 0.4 * action).clip(0, 1), (0, 0), np.s_[:]),
    ],
    ids=["ball", "floor start", "inelastic", "mostly velocities", "velocity only", "wall start", "box", "saturation"],
)
def test_impacts_are_kept(step, start, channels):
    observations, actions, _ = simulate_log(step, start_at(*start), action_count=len(start) // 2)
    assert wp.read_episodes({"obs": observations[:, channels], "act": actions}).lengths.tolist() == [799]


def test_updates_of_a_slow_sensor_are_not_resets():
    observations, actions, _ = simulate_log(step_point, start_at(0, 0, 0, 0), action_count=2)
    assert wp.read_episodes({"obs": observations[np.arange(800) // 3 * 3], "act": actions}).lengths.tolist() == [799]


@pytest.mark.parametrize("has_final_observation", [False, True])
def test_zero_padding_is_not_data(has_final_observation):
    observations, actions, _ = simulate_log(
        step_point, start_at(5, 5, 0, 0), time_limit=20, row_count=80, action_count=2
    )
    is_filled = (np.arange(20) < np.array([20, 12, 7, 15])[:, None])[..., None]
    observations, actions = observations.reshape(4, 20, 4) * is_filled, actions.reshape(4, 20, 2) * is_filled
    stack = {"obs": observations, "act": actions[:, : 20 - has_final_observation]}
    assert wp.read_episodes(stack).lengths.tolist() == [19, 11, 6, 14]


@pytest.mark.parametrize("keys", [("obs", "act"), ("obs", "act", "next_obs")])
def test_the_unfilled_tail_of_a_flat_buffer_is_not_data(keys):
    observations, actions, _ = simulate_log(step_point, start_at(5, 5, 0, 0), row_count=41, action_count=2)
    arrays = {"obs": observations[:-1], "act": actions[:-1], "next_obs": observations[1:]}
    logs = wp.read_episodes({key: np.concatenate([arrays[key], 0 * arrays[key]]) for key in keys})
    assert logs.lengths.tolist() == [39 + ("next_obs" in keys)]


def test_a_system_at_rest_at_zero_is_not_padding():
    velocity = np.append(np.arange(10, 0, -1) / 10, np.zeros(10))
    assert wp.read_episodes({"obs": velocity, "act": -0.5 * (velocity > 0)}).lengths.tolist() == [19]


def make_table():
    observations, actions, begins = simulate_log(step_point, start_within(1, 4), time_limit=40, action_count=2)
    table = pd.DataFrame(np.hstack([observations, actions]), columns=[*(f"obs{i}" for i in range(4)), "act0", "act1"])
    return table.assign(episode=begins.cumsum(), step=np.arange(800) % 40, time=0.1 * np.arange(800))


@pytest.mark.parametrize("row_count", [100, 800])
@pytest.mark.parametrize("columns", [[], ["episode"], ["step"], ["time"]])
def test_shuffled_rows_are_refused(columns, row_count):
    table = make_table()[:row_count].sample(frac=1, random_state=0).reset_index(drop=True)
    with pytest.raises(wp.InputError, match=r"shuffled|sort the rows"):
        wp.read_episodes(table.drop(columns=list({"episode", "step", "time"} - set(columns))))


def test_a_sampled_replay_batch_is_refused_and_inspect_reports_it():
    observations, actions, _ = simulate_log(step_point, start_at(0, 0, 0, 0), action_count=2)
    indices = np.random.default_rng(0).integers(799, size=256)
    batch = {"obs": observations[indices], "act": actions[indices]}
    for source in (batch, batch | {"next_obs": observations[indices + 1]}):
        with pytest.raises(wp.InputError, match="shuffled"):
            wp.read_episodes(source)
    assert wp.read_episodes(batch, episode=False).lengths.tolist() == [255]
    for source, expected in ((batch, True), ({"obs": observations[:256], "act": actions[:256]}, False)):
        claims = wp.inspect(wp.read_episodes(source, lenient=True)).claims
        assert any(claim.check == "row-order" for claim in claims) == expected


def test_a_sorted_sample_keeps_only_adjacent_rows():
    table = make_table().drop(columns="time").sample(frac=0.4, random_state=0).sort_index()
    logs = wp.read_episodes(table.reset_index(drop=True))
    predicted = list(map(step_point, logs.observations[logs.origin], logs.actions))
    assert logs.observations[logs.origin + 1] == pytest.approx(np.array(predicted))
    assert logs.lengths.sum() == ((np.diff(table.index) == 1) & (table["step"][1:] > 0)).sum()


@pytest.mark.parametrize(
    "step",
    [lambda x, u: 3.99 * x * (1 - x), lambda x, u: u, lambda x, u: (7 * np.rint(x) + 11 * (u > 0)) % 23],
    ids=["chaotic", "memoryless", "tabular"],
)
def test_ordered_rows_without_autocorrelation_are_read(step):
    observations, actions, _ = simulate_log(step, start_at(0.3))
    assert wp.read_episodes({"obs": observations, "act": actions}).lengths.tolist() == [799]
