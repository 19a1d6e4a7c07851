"""Vector environments, dm_control, JAX simulators and MultiDiscrete actions, each against its own library's loop."""

import os
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from agents import cart, cartpole, steering
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from simulators import GymCart, JaxCart, Pad, State, jax_step, pad_reward, pad_step

import worldprobe as wp
from worldprobe.adapters.worlds import open_world
from worldprobe.core import episodes as episodes_module
from worldprobe.engine import pools, recording, steppers

os.environ.setdefault("MUJOCO_GL", "disable")
STILL = wp.WorldModel(predict=lambda z, a: z)


def explore(subject, count=7):
    return wp.run_episodes(subject, count, behaviour=wp.Explore(), record=True)


def walled():
    return gym.wrappers.TimeLimit(GymCart(wall=2.5), 12)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrap", [False, True])
def test_a_vector_gives_the_episodes_of_one_environment(wrap, mode):
    def vector():
        made = SyncVectorEnv([walled] * 3, autoreset_mode=mode)
        return gym.vector.VectorWrapper(made) if wrap else made

    alone, together = (explore(wp.Subject(STILL, env=env, success="out")) for env in (walled, vector))
    assert 0 < alone.successes.sum() < 7 and len(set(alone.lengths)) > 1
    assert (together.successes == alone.successes).all() and (
        together.episodes.terminals == alone.episodes.terminals
    ).all()
    assert (together.episodes.observations == alone.episodes.observations).all()


def test_a_vector_s_wrappers_are_kept_and_its_processes_end():
    def vector():
        made = AsyncVectorEnv([partial(gym.make, "Pendulum-v1", max_episode_steps=5)] * 2, context="fork")
        return gym.wrappers.vector.TransformReward(made, lambda reward: 2 * reward)

    alone = explore(wp.Subject(STILL, env="Pendulum-v1", max_steps=5), 3)
    assert explore(wp.Subject(STILL, env=vector), 3).returns == pytest.approx(2 * alone.returns)


def test_copies_of_one_environment_can_be_branched_and_others_say_why_not():
    with open_world(cart(lambda: gym.make_vec("Pendulum-v1", 4, "sync"))) as world:
        assert world.branching
    unlike = [partial(GymCart, wall) for wall in (1, 2)]
    with open_world(cart(lambda: SyncVectorEnv(unlike))) as world, pytest.raises(wp.InputError, match="makes one"):
        assert world.branching


def test_a_fault_is_found_in_a_natively_vectorised_environment():
    healthy = replace(cartpole(wp.CEM(12, 16, iterations=2)), env=lambda: gym.make_vec("CartPole-v1", 8), max_steps=40)
    faulty = healthy.with_parts(predict=lambda z, a: healthy.model.predict(z, 1 - a))
    (finding,) = wp.diagnose(faulty, effort="quick", workers=1).findings
    assert (finding.component, "action 0 and action 1 swapped" in finding.summary) == ("dynamics", True)


def reacher(seed=None):
    from dm_control import suite

    return suite.load("reacher", "easy", task_kwargs={"random": seed, "time_limit": 0.4})


@pytest.mark.parametrize("given", [lambda: reacher, reacher], ids=["a function", "an instance"])
def test_dm_control_with_action_repeat_and_true_state(given):
    subject = wp.Subject(STILL, env=given(), action_repeat=2)
    first, second = (explore(subject, 3).episodes for _ in range(2))
    assert first.digest() == second.digest() and first.lengths.tolist() == [10] * 3 and not first.terminals.any()
    assert len({episode.states[0].tobytes() for episode in first}) == 3
    own, episode = reacher(0), first[1]
    own.reset()
    with own.physics.reset_context():
        own.physics.set_state(episode.states[0])
    for action in np.repeat(episode.actions, 2, 0):
        last = own.step(action)
    assert last.last() and last.observation["position"] == pytest.approx(episode.observations["position"][-1])


def test_a_dm_control_branch_is_exact_although_the_goal_is_in_the_model():
    with open_world(wp.Subject(STILL, env=reacher)) as world:
        noise, plans = wp.Streams().noise("reset", np.arange(2)), np.full((2, 3, 2), 0.7)
        state, _ = world.reset(noise)
        branches = world.branch(state, np.arange(2), plans, noise)
        assert world.branching == "copying its attributes"
        for depth in range(3):
            step = world.step(state, plans[:, depth], np.ones(2, bool), noise)
            assert (wp.nests.flatten(step.observation) == wp.nests.flatten(branches.observations[depth])).all()


def in_jax(env, planner=None, gain=1.0, compiled=True):
    return cart(env, planner, predict=partial(jax_step, gain=gain), arrays="jax", compiled=compiled)


@pytest.mark.parametrize("planner", [wp.CEM(5, 16, iterations=2), None], ids=["planner", "policy"])
def test_a_compiled_episode_is_the_one_made_step_by_step(planner):
    subject = in_jax(JaxCart(noise=0.05, wall=1.5), planner)
    if planner is None:
        subject = replace(subject, planner=None, policy=lambda z: jnp.clip(-z[:, :1] - 1.6 * z[:, 1:2], -1, 1))
    watched = wp.Agent(subject, before_step=lambda now: None)
    whole, stepped = (wp.run_episodes(subject, 11, behaviour=agent, record=True) for agent in (None, watched))
    assert (whole.lengths == stepped.lengths).all() and whole.lengths.min() < whole.lengths.max() == 20
    assert whole.episodes.observations == pytest.approx(stepped.episodes.observations, abs=1e-4)
    assert whole.tally == stepped.tally


def test_a_policy_that_cannot_be_traced_still_runs():
    assert np.isfinite(wp.run_episodes(steering(in_jax(JaxCart())), 3).returns).all()


def test_a_jax_simulator_repeats_actions_and_its_branches_get_new_luck():
    subject = replace(cart(JaxCart(noise=0.05)), action_repeat=2, success="near")
    (episode,) = explore(subject, 1).episodes
    own = subject.env.reset(jax.random.PRNGKey(wp.Streams().noise("reset", np.arange(1)).seeds()[0]))
    states = [own := subject.env.step(own, action) for action in np.repeat(episode.actions, 2, 0)]
    assert len(episode) == 10 and episode.observations[-1] == pytest.approx(np.asarray(own.obs), abs=1e-4)
    assert episode.total_reward == pytest.approx(sum(float(state.reward) for state in states), rel=1e-4)
    with open_world(subject) as world:
        noise = wp.Streams().noise("reset", np.arange(1))
        state, _ = world.reset(noise)
        (seen,) = world.branch(state, np.zeros(2, int), np.zeros((2, 1, 1), np.float32), noise).observations
        real = world.step(state, np.zeros((1, 1), np.float32), np.ones(1, bool), noise).observation
    assert (seen[0] == seen[1]).all() and (seen[0] != real[0]).all()


def test_mjx_steps_as_mujoco_does():
    from mujoco import mjx

    xml = """<mujoco><option timestep="0.05"/><worldbody><body><joint name="x" type="slide" axis="1 0 0"/>
    <geom size="0.1" mass="1"/></body></worldbody><actuator><motor joint="x"/></actuator></mujoco>"""
    model = mujoco.MjModel.from_xml_string(xml)

    class Sliding(State):
        data = property(lambda self: self.info["data"])

    class Slider:
        action_size, _config = 1, SimpleNamespace(episode_length=6)

        def reset(self, key):
            data = mjx.make_data(model).replace(qpos=jax.random.normal(key, (1,)))
            return Sliding(data.qpos, 0.0, 0.0, {"data": data})

        def step(self, state, action):
            data = mjx.step(mjx.put_model(model), state.data.replace(ctrl=action))
            return Sliding(data.qpos, -(data.qpos[0] ** 2), 0.0, {"data": data})

    episode, data = explore(wp.Subject(STILL, env=Slider), 2).episodes[1], mujoco.MjData(model)
    data.qpos = episode.states[0, :1]
    for data.ctrl in episode.actions:
        mujoco.mj_step(model, data)
    assert len(episode) == 6 and episode.states[-1] == pytest.approx([*data.qpos, *data.qvel], abs=1e-5)


def padded(planner, **parts):
    model = wp.WorldModel(**{"predict": pad_step, "reward": pad_reward, **parts})
    return wp.Subject(model, planner=planner, env=Pad, max_steps=12)


@pytest.mark.parametrize("arrays", ["numpy", "torch"])
@pytest.mark.parametrize("planner", [wp.RandomShooting(2, 200), wp.CEM(3, 32), wp.MPPI(3, 64, iterations=3)])
def test_planners_take_multi_discrete_actions(planner, arrays):
    episodes = wp.run_episodes(padded(planner, arrays=arrays), 6, record=True).episodes
    assert episodes.actions.dtype == np.int64 and episodes.actions.shape == (72, 3)
    assert max(np.abs(episode.observations[-1]).max() for episode in episodes) < 0.35


@pytest.mark.parametrize(
    ("misread", "words"),
    [
        (lambda a: a[:, [1, 0, 2]], "action[0] and action[1] swapped"),
        (lambda a: a * [1, -1, 1], "the choices of action[1] in the wrong order"),
    ],
)
def test_a_misread_component_is_named(misread, words):
    subject = padded(wp.CEM(3, 24, iterations=2), predict=lambda z, a: pad_step(z, misread(a)))
    (finding,) = wp.diagnose(subject, effort="quick", workers=1).findings
    assert (finding.component, words in finding.summary) == ("dynamics", True)


def test_a_sound_multi_discrete_agent_with_its_logs_is_clean():
    subject = padded(wp.CEM(3, 24, iterations=2))
    logs = [
        wp.Episode(one.observations, 1.0 * one.actions, one.rewards, False) for one in explore(subject, 40).episodes
    ]
    assert not wp.diagnose(replace(subject, episodes=logs), effort="quick", workers=1).findings
    assert not wp.diagnose(replace(subject, episodes=logs, env=None, action_space=Pad.action_space)).findings


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"env": lambda: 3}, "Return a gymnasium.Env or VectorEnv, a dm_env"),
        ({"env": SyncVectorEnv([GymCart])}, "env=lambda"),
        ({"env": cart().env, "action_repeat": 2}, "its own step"),
        ({"env": JaxCart(), "success": "won"}, "near"),
    ],
)
def test_an_unsupported_environment_is_told_what_to_pass(settings, words):
    with pytest.raises(wp.InputError, match=words):
        explore(wp.Subject(STILL, **settings))


class Slow(GymCart):
    """It reports which process stepped it, as its true state."""

    def __init__(self, fails_at=np.inf):
        self.wall, self.left, self.pid = 2.5, fails_at, os.getpid()

    def step(self, action):
        time.sleep(0.001)
        self.left -= 1
        return super().step(action) if self.left > 0 else 1 / 0


def test_slow_environments_are_stepped_on_other_cores_with_the_same_results(monkeypatch):
    monkeypatch.setattr(steppers, "WORTH_STARTING", 0.0)
    monkeypatch.setattr(pools, "_on_accelerator", lambda: True)
    subject = replace(cart(Slow), max_steps=10, state=lambda env: [env.pid])
    alone = wp.run_episodes(subject, 5, record=True)
    with wp.workers(2):
        spread = wp.run_episodes(subject, 5, record=True)
        with pytest.raises(wp.InputError, match="ZeroDivisionError"):
            wp.run_episodes(replace(subject, env=partial(Slow, 8)), 5)
    assert len(np.unique(spread.episodes.states)) == 2
    assert (spread.returns == alone.returns).all() and (
        spread.episodes.observations == alone.episodes.observations
    ).all()


def test_a_large_recording_stays_on_disk(monkeypatch):
    from mistakes import filming

    _, subject = filming(None)
    small = wp.run_episodes(subject, 6, record=True).episodes
    monkeypatch.setattr(recording, "_MOST_IN_MEMORY", 1000)
    monkeypatch.setattr(episodes_module, "_MOST_FROM_DISK", 1000)
    large, rows = wp.run_episodes(subject, 6, record=True).episodes, np.array([125, 3, 40])
    assert isinstance(large[0].observations.base, np.memmap) and large.digest() == small.digest()
    assert (large.observations[rows] == np.concatenate([one.observations for one in small])[rows]).all()
    assert not wp.diagnose(subject, effort="quick", workers=1).findings
    with pytest.raises(wp.InputError, match="TMPDIR"):
        wp.run_episodes(replace(subject, max_steps=10**9), 100, record=True)


def test_a_success_in_any_repeated_step_counts():
    class Blinking(GymCart):
        steps = 0

        def step(self, action):
            self.steps += 1
            return *super().step(action)[:4], {"won": self.steps == 3}

    assert explore(wp.Subject(STILL, env=Blinking, success="won", action_repeat=2, max_steps=4)).successes.all()
