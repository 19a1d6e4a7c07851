"""MuJoCo Playground's and Brax's conventions, on mocks that hold real MJX data where that matters."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from mujoco import mjx

import worldprobe as wp
from worldprobe.adapters.worlds import open_world

MODEL = wp.WorldModel(predict=lambda latent, action: latent)
NOISE = wp.Streams().noise("reset", np.arange(3))


class State(NamedTuple):
    obs: Any
    reward: Any
    done: Any
    info: dict
    data: Any = None


class PlaygroundCounter:
    """It observes its step count, earns 1 in each step, and is done at `done_at`."""

    action_size, _config = 1, SimpleNamespace(episode_length=12, action_repeat=4)

    def __init__(self, done_at=np.inf):
        self.done_at = done_at

    def reset(self, key):
        return State(jnp.zeros(1), jnp.zeros(()), jnp.zeros(()), {})

    def step(self, state, action):
        done = jnp.where(state.obs[0] + 1 == self.done_at, 1.0, state.done)
        return state._replace(obs=state.obs + 1, reward=jnp.ones(()), done=done)


class EpisodeWrapper(PlaygroundCounter):
    """As in Brax, it applies its own repeat, and sets `done` with a truncation flag at its limit."""

    episode_length, action_repeat = 12, 3

    def reset(self, key):
        return super().reset(key)._replace(info={"truncation": jnp.zeros(())})

    def step(self, state, action):
        for _ in range(self.action_repeat):
            state = super().step(state, action)
        is_over = state.obs[0] >= self.episode_length
        info = {"truncation": is_over * (1 - state.done)}
        return State(state.obs, self.action_repeat * state.reward, jnp.maximum(state.done, is_over), info)


@pytest.mark.parametrize(
    ("env", "action_repeat", "expected"),
    [
        (PlaygroundCounter(), 1, [0, 4, 8, 12]),
        (PlaygroundCounter(), 4, [0, 4, 8, 12]),
        (PlaygroundCounter(done_at=6), 1, [0, 4, 6]),
        (EpisodeWrapper(), 1, [0, 3, 6, 9, 12]),
    ],
)
def test_the_configured_action_repeat_is_applied_once(env, action_repeat, expected):
    subject = wp.Subject(MODEL, env=env, action_repeat=action_repeat)
    (episode,) = wp.run_episodes(subject, 1, behaviour=wp.Idle(), record=True).episodes
    assert episode.observations[:, 0].tolist() == expected and episode.total_reward == expected[-1]
    assert episode.terminated == (expected[-1] < 12)


def test_a_conflicting_action_repeat_is_refused():
    with pytest.raises(wp.InputError, match=r"action_repeat=2, but .* action_repeat=4"):
        wp.run_episodes(wp.Subject(MODEL, env=PlaygroundCounter(), action_repeat=2), 1, behaviour=wp.Idle())


def test_a_branch_past_braxs_time_limit_has_not_terminated():
    with open_world(wp.Subject(MODEL, env=EpisodeWrapper())) as world:
        branches = world.branch(world.reset(NOISE)[0], np.arange(1), np.zeros((1, 6, 1), np.float32), NOISE)
    assert not branches.ended.any() and branches.steps.tolist() == [4]
    assert branches.rewards.tolist() == [[3, 3, 3, 3, 0, 0]]


@cache
def make_warp_data():
    xml = '<mujoco><worldbody><body><joint type="slide"/><geom size="0.1"/></body></worldbody></mujoco>'
    # The contact buffers are as long as a padded batch, so their shape does not show that they are shared.
    return mjx.make_data(mujoco.MjModel.from_xml_string(xml), impl="warp", naconmax=8, njmax=4)


class WarpSlider:
    action_size, episode_length = 1, 4

    def __init__(self, contact_count=0):
        self.data = make_warp_data().tree_replace({"_impl.nacon": jnp.array([contact_count])})

    def reset(self, key):
        position = jax.random.normal(key, (1,))
        return State(position, jnp.zeros(()), jnp.zeros(()), {}, self.data.replace(qpos=position))

    def step(self, state, action):
        assert state.data._impl.contact__dist.shape == (8,)
        position = state.data.qpos + action
        return state._replace(obs=position, data=state.data.replace(qpos=position))


def test_a_warp_state_is_branched_and_repeats_actions():
    rows, plans = np.arange(12) % 3, np.linspace(-1, 1, 12, dtype=np.float32).reshape(12, 1, 1)
    with open_world(wp.Subject(MODEL, env=WarpSlider(), action_repeat=2)) as world:
        state, start = world.reset(NOISE)
        (observation,) = world.branch(state, rows, plans, NOISE).observations
    assert observation == pytest.approx(start[rows] + 2 * plans[:, 0], abs=1e-6)


def test_compiled_episodes_take_rows_of_a_warp_state():
    traced_shapes = []

    def policy(latent):
        traced_shapes.append(latent.shape)
        return -0.25 * latent

    subject = wp.Subject(replace(MODEL, arrays="jax", compiled=True), policy=policy, env=WarpSlider())
    episodes = wp.run_episodes(subject, 9, record=True).episodes
    assert traced_shapes == [(8, 1)]
    for episode in episodes:
        assert episode.observations[:, 0] == pytest.approx(episode.observations[0] * 0.75 ** np.arange(5), abs=1e-6)


def test_dropped_warp_contacts_are_refused():
    with pytest.raises(wp.InputError, match="naconmax"):
        wp.run_episodes(wp.Subject(MODEL, env=WarpSlider(contact_count=9)), 1, behaviour=wp.Idle())
