"""No transition spans two episodes, and no reward or ending is lost."""

from dataclasses import replace
from functools import cache

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from agents import cartpole, cartpole_done, cartpole_step, pendulum_step

import worldprobe as wp

MODES = list(gym.vector.AutoresetMode)
TASKS = {"CartPole-v1": cartpole_step, "Pendulum-v1": pendulum_step}


@cache
def buffer(task, mode, count=3):
    """Arrays `[steps, environments, ...]`, as a user's loop over a real vector environment would keep them."""
    envs = gym.make_vec(task, count, "sync", {"autoreset_mode": mode}, max_episode_steps=30)
    envs.action_space.seed(0)
    (seen, _), steps = envs.reset(seed=0), []
    for _ in range(200):
        action = envs.action_space.sample()
        following, reward, terminated, truncated, _ = envs.step(action)
        steps.append({"obs": seen, "action": action, "reward": reward, "next_obs": following})
        steps[-1] |= {"terminated": terminated, "truncated": truncated}
        seen = following
        if mode is gym.vector.AutoresetMode.DISABLED and (terminated | truncated).any():
            seen, _ = envs.reset(options={"reset_mask": terminated | truncated})
    return wp.nests.stack(steps)


def frame_of(arrays):
    columns = {}
    for name, values in arrays.items():
        flat = values.reshape(values.shape[0] * values.shape[1], -1)
        columns |= {name if flat.shape[1] == 1 else f"{name}_{i}": column for i, column in enumerate(flat.T)}
    return pd.DataFrame(columns)


def layouts(arrays):
    steps, count = arrays["reward"].shape
    env, ends = np.tile(np.arange(count), (steps, 1)), arrays["terminated"] | arrays["truncated"]
    episode = ends.cumsum(0) - ends
    yield "a buffer", arrays, {}
    yield "a buffer of one", wp.nests.take(arrays, np.s_[:, :1]), {}
    yield "an env column", frame_of(arrays | {"env_id": env}), {}
    yield "the env as the episode", frame_of(arrays | {"slot": env}), {"episode": "slot"}
    yield "episodes counted by env", frame_of(arrays | {"env": env, "episode": episode}), {}
    yield "episodes counted overall", frame_of(arrays | {"episode": episode * count + env}), {}
    yield "one env", frame_of(wp.nests.take(arrays, np.s_[:, :1])), {}


@pytest.mark.parametrize("keeps_next", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("task", TASKS)
def test_logs_of_vector_environments(task, mode, keeps_next):
    arrays = {name: values for name, values in buffer(task, mode).items() if keeps_next or name != "next_obs"}
    for layout, source, options in layouts(arrays):
        logs, kept = wp.read_episodes(source, **options), np.s_[:, : 1 if "one" in layout else 3]
        before, after = logs.observations[logs.origin], logs.observations[logs.origin + 1]
        assert np.abs(TASKS[task](before, logs.actions) - after).max() < 1e-4, layout
        # An episode that has had only its first step by the end of the log holds no transition.
        lost = sum(episode.total_reward for episode in logs) - arrays["reward"][kept].sum()
        assert abs(lost) <= np.abs(arrays["reward"][-1:][kept]).sum() + 1e-3, layout
        assert sum(episode.terminated for episode in logs) == arrays["terminated"][kept].sum(), layout
        if task == "CartPole-v1":
            assert np.array_equal(logs.terminals, cartpole_done(after)), layout


@pytest.mark.parametrize("mode", MODES[:2])
def test_flags_a_row_late_as_in_a_rollout_buffer(mode):
    arrays = {name: values for name, values in buffer("CartPole-v1", mode).items() if name != "next_obs"}
    arrays |= {name: np.vstack([[False] * 3, arrays[name][:-1]]) for name in ("terminated", "truncated")}
    logs = wp.read_episodes(arrays)
    before, after = logs.observations[logs.origin], logs.observations[logs.origin + 1]
    assert np.abs(cartpole_step(before, logs.actions) - after).max() < 1e-4
    assert not [claim for claim in wp.heads(cartpole(), logs).claims if claim.verdict is wp.Verdict.ESTABLISHED]


@pytest.mark.parametrize("task", TASKS)
def test_environments_in_turn_with_nothing_to_tell_them_apart(task):
    frame = frame_of(buffer(task, MODES[0]))
    for source in (frame, frame.filter(regex="^(?!next)")):
        with pytest.raises(wp.InputError, match=r"environments.*episode="):
            wp.read_episodes(source)


def test_a_buffer_that_never_filled_up_and_knows_only_dones_and_timeouts():
    arrays = wp.nests.take(buffer("CartPole-v1", MODES[2]), np.s_[:, :1])
    stored = {name: arrays[name] for name in ("obs", "next_obs", "action", "reward")}
    stored |= {"dones": arrays["terminated"] | arrays["truncated"], "timeouts": arrays["truncated"]}
    logs = wp.read_episodes({name: np.concatenate([values, 0 * values]) for name, values in stored.items()})
    assert logs.lengths.sum() == 200
    assert logs.terminals.sum() == (arrays["terminated"] & ~arrays["truncated"]).sum() > 0


def runs(rng, level=0.0):
    """Runs in which x rises by 1 a step. With no `level` between them, only the bookkeeping shows where they meet."""
    lengths = rng.integers(6, 15, 4)
    starts = np.cumsum(lengths + 0.5 + level) - lengths
    return [
        pd.DataFrame({"x": start + np.arange(length), "u": 0.5}) for start, length in zip(starts, lengths, strict=True)
    ]


MARKS = {
    "a step counter": lambda run, number: run.assign(step=np.arange(len(run))),
    "a counter named t": lambda run, number: run.assign(t=1 + np.arange(len(run))),
    "a clock": lambda run, number: run.assign(time=0.1 * np.arange(len(run))),
    "numbers that restart": lambda run, number: run.assign(episode=number % 2),
    "a first flag": lambda run, number: run.assign(is_first=np.arange(len(run)) == 0),
    "a last flag": lambda run, number: run.assign(done=np.arange(len(run)) == len(run) - 1),
}


def assert_cut_as(logs, parts):
    assert [episode.observations[:, 0].tolist() for episode in logs] == [part["x"].tolist() for part in parts]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("mark", MARKS)
def test_joined_runs(mark, seed):
    parts = [MARKS[mark](run, number) for number, run in enumerate(runs(np.random.default_rng(seed)))]
    stops_one_row_in = pd.concat([*parts, parts[0][:1]], ignore_index=True)
    assert_cut_as(wp.read_episodes(stops_one_row_in, observation="x", action="u"), parts)


def test_joined_files_and_frames(tmp_path):
    rng, columns = np.random.default_rng(0), {"observation": "x", "action": "u"}
    parts = runs(rng)
    (tmp_path / "all.csv").write_text("".join("\ufeffBench B\n" + part.to_csv(index=False) for part in parts))
    assert_cut_as(wp.read_episodes(tmp_path / "all.csv", **columns), parts)
    assert_cut_as(wp.read_episodes(pd.concat(parts), **columns), parts)
    parts = runs(rng, level=50)
    unmarked = pd.concat(parts, ignore_index=True)
    assert_cut_as(wp.read_episodes(unmarked, **columns), parts)
    assert_cut_as(wp.read_episodes(unmarked, episode=False, **columns), [unmarked])


@pytest.mark.parametrize(
    "signal",
    [
        lambda t: (0.1 * t[:, None] + np.pi) % (2 * np.pi) - np.pi,
        lambda t: np.column_stack([np.abs(np.sin(0.1 * t)), np.cos(0.1 * t % np.pi)]),
        lambda t: np.sin(0.05 * t[:, None]) + 9 * (t[:, None] == 70),
        lambda t: np.sin(np.pi / 3 * t[:, None]),
        lambda t: np.random.default_rng(0).normal(size=(len(t), 1)) + np.sin(0.05 * t[:, None]) * 3,
        lambda t: t[:, None] // 40,
    ],
    ids=["a wrapping angle", "a bouncing ball", "a glitch", "a fast oscillation", "a noisy sensor", "a staircase"],
)
def test_one_run_stays_whole(signal):
    assert list(wp.read_episodes({"obs": signal(np.arange(300.0)), "act": np.full((300, 1), 0.5)}).lengths) == [299]


def test_a_missing_row_is_no_transition():
    frame = pd.DataFrame({"step": np.arange(20), "obs": np.arange(20.0), "action": 0.5}).drop(index=7)
    assert list(wp.read_episodes(frame).lengths) == [6, 11]


def test_rewards_on_arrival_are_moved_to_their_actions():
    rows = {"obs": [0, 0.1, 0.2], "action": [0.5, 0.5, np.nan], "reward": [0, 1, 9], "terminated": [0, 0, 1]}
    logs = wp.read_episodes(pd.concat([pd.DataFrame(rows)] * 2))
    assert (logs.rewards.tolist(), logs.terminals.tolist()) == ([1, 9] * 2, [False, True] * 2)


def test_a_reward_that_only_the_unlogged_last_step_earns_counts_for_the_value():
    steps = np.concatenate([np.arange(-length, 0) for length in np.random.default_rng(0).integers(3, 12, 60)])
    frame = pd.DataFrame({"obs": steps * 1.0, "action": 0.5, "reward": steps == -1, "terminated": steps == -1})
    logs = wp.read_episodes(frame)
    assert {(episode.total_reward, episode.terminated, episode.cut_short) for episode in logs} == {(1, True, True)}
    model = wp.WorldModel(predict=lambda z, a: z + 1, value=lambda z: 0.9 ** (-1 - z[:, 0]))
    found = wp.heads(wp.Subject(model, episodes=logs, discount=0.9)).agreements["value"]
    near = found.real > 0
    assert near.any()
    assert found.real[near] == pytest.approx(found.predicted[near])


def test_final_rows_without_an_episode_column():
    frame = pd.DataFrame({"obs": [0, 0.1, 0.2, 9, 9.1, 9.2], "action": [0.5, 0.5, 0] * 2, "terminated": [0, 1, 0] * 2})
    logs = wp.read_episodes(frame)
    assert [episode.observations[:, 0].tolist() for episode in logs] == [[0, 0.1, 0.2], [9, 9.1, 9.2]]
    assert logs.terminals.tolist() == [False, True] * 2


@pytest.mark.parametrize("task", TASKS)
def test_most_resets_are_found_where_nothing_marks_them(task):
    arrays = buffer(task, MODES[2])
    joined = {name: np.concatenate(arrays[name].swapaxes(0, 1)) for name in ("obs", "action")}
    logs, resets = wp.read_episodes(joined), (arrays["terminated"] | arrays["truncated"]).sum() + 2
    before, after = logs.observations[logs.origin], logs.observations[logs.origin + 1]
    missed = (np.abs(TASKS[task](before, logs.actions) - after).max(1) > 1e-4).sum()
    assert missed < resets / 3
    assert len(logs) - 1 + missed <= resets


def test_jumps_that_belong_to_the_task_are_no_resets():
    rng = np.random.default_rng(0)
    pushes = np.where(np.arange(400) % 40 == 0, 5.0, 0.02) * rng.normal(size=400)
    kicked = {"obs": np.append(0, pushes.cumsum())[:-1], "act": pushes}
    cells = {
        "obs": np.cumsum(rng.choice([1, 1, 1, -1, -1, -1, 0, 40, -40], 400, p=[0.15] * 6 + [0.06, 0.02, 0.02])),
        "act": pushes,
    }
    assert [list(wp.read_episodes(arrays).lengths) for arrays in (kicked, cells)] == [[399], [399]]


def test_columns_with_a_labels_name_do_not_rearrange_one_run():
    rows = np.arange(120)
    frame = pd.DataFrame({"obs": np.sin(rows / 9), "action": 0.5, "rank": rows % 3, "frame": rows * 9 // 10})
    frame["actor"] = np.where(rows // 20 % 2, "human", "policy")
    assert list(wp.read_episodes(frame).lengths) == [119]
    logs = wp.read_episodes(frame.assign(environment=np.where(rows // 40 % 2, "indoors", "outdoors")))
    assert (list(logs.lengths), "divided by its environment" in logs.notes[0]) == ([39] * 3, True)


@pytest.mark.parametrize("task", ["HalfCheetah-v5", "InvertedPendulum-v5"])
def test_environments_in_turn_whose_every_step_is_large(task):
    arrays = {name: values for name, values in buffer(task, MODES[0]).items() if name != "next_obs"}
    logs = wp.read_episodes(arrays)
    true = {
        (a.tobytes(), b.tobytes())
        for a, b in zip(
            *(buffer(task, MODES[0])[key][arrays["reward"] != 0] for key in ("obs", "next_obs")), strict=True
        )
    }
    read = zip(logs.observations[logs.origin], logs.observations[logs.origin + 1], logs.terminals, strict=True)
    assert all((a.tobytes(), b.tobytes()) in true or ended for a, b, ended in read)
    with pytest.raises(wp.InputError, match="3 environments in turn"):
        wp.read_episodes(frame_of(arrays))


def test_rows_out_of_order_are_sorted_by_their_counter_and_gaps_in_the_index_are_cut():
    rows = np.arange(120)
    frame = pd.DataFrame({"obs": np.sin(rows / 9), "action": 0.5, "episode": rows // 40, "step": rows % 40})
    right = sorted(episode.observations.tolist() for episode in wp.read_episodes(frame))
    for other in (frame[::-1], frame.sample(frac=1, random_state=0)):
        assert sorted(episode.observations.tolist() for episode in wp.read_episodes(other)) == right
    assert list(wp.read_episodes(frame[["obs", "action"]][rows % 50 != 30]).lengths) == [29, 48, 38]
    assert list(wp.read_episodes(frame[["obs", "action"]].assign(worker=rows % 2)).lengths) == [119]


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("name", ["not_done", "episode_starts", "episode_ends", "eps_id"])
def test_other_libraries_names_for_a_boundary(name, mode):
    arrays = wp.nests.take(buffer("Pendulum-v1", mode), np.s_[:, 0])
    ends = arrays["truncated"]
    if mode is MODES[0] and name in ("episode_ends", "eps_id"):  # these follow the resets themselves
        ends = np.roll(ends, 1)
    marks = {"not_done": 1.0 - ends, "episode_starts": np.append(True, ends[:-1]), "eps_id": ends.cumsum() - ends}
    marks["episode_ends"] = np.flatnonzero(ends) + 1
    logs = wp.read_episodes({"obs": arrays["obs"], "action": arrays["action"], name: marks[name]})
    before, after = logs.observations[logs.origin], logs.observations[logs.origin + 1]
    assert (len(logs), np.abs(pendulum_step(before, logs.actions) - after).max() < 1e-4) == (7, True)


@pytest.mark.parametrize("task", ["HalfCheetah-v5", "Hopper-v5", "Pusher-v5", "Acrobot-v1"])
def test_resets_that_nothing_marks_and_that_are_no_leap(task):
    pytest.importorskip("mujoco")
    blank = wp.Subject(wp.WorldModel(predict=lambda z, a: z), env=task, max_steps=80)
    runs = wp.run_episodes(blank, 15, behaviour=wp.Random(), record=True).episodes
    columns = {"obs": runs.observations[runs.origin], "action": runs.actions}
    read = wp.read_episodes(columns)
    assert np.isin(np.cumsum(runs.lengths), np.cumsum(read.lengths + 1)).mean() > 0.9
    assert read.lengths.sum() > 0.99 * (runs.lengths - 1).sum()
    whole = wp.run_episodes(replace(blank, max_steps=400), 1, behaviour=wp.Random(), record=True).episodes
    assert len(wp.read_episodes({"obs": whole.observations[:-1], "action": whole.actions})) == 1


@pytest.mark.parametrize("has_next_observation", [False, True])
@pytest.mark.parametrize("goal_rows", [range(30, 50), [*range(10, 20), *range(35, 50)], range(20, 30)])
def test_a_terminal_flag_that_stays_set_at_a_goal_loses_no_reward(goal_rows, has_next_observation):
    steps, actions = np.arange(150) % 50, np.random.default_rng(0).uniform(0, 1, (3, 50))
    following, at_goal = actions.cumsum(1).ravel(), np.isin(steps, goal_rows)
    arrays = {"obs": np.where(steps, np.roll(following, 1), 0), "act": actions.ravel(), "reward": 1.0 * at_goal}
    arrays |= {"terminals": at_goal, "timeouts": steps == 49} | (
        {"next_obs": following} if has_next_observation else {}
    )
    logs = wp.read_episodes(arrays)
    assert logs.lengths.tolist() == [49 + has_next_observation] * 3
    assert [(episode.total_reward, episode.terminated) for episode in logs] == [(len(goal_rows), None)] * 3


def test_unrewarded_rows_after_a_termination_are_not_part_of_the_episode():
    steps = np.arange(60) % 20
    arrays = {"obs": 0.1 * steps, "act": np.full(60, 0.5), "reward": 1.0 * (steps <= 12), "terminated": steps >= 12}
    assert [(episode.total_reward, episode.terminated) for episode in wp.read_episodes(arrays)] == [(13, True)] * 3
