"""An episode depends on its seed alone, a branch has luck of its own, and time limits are the environment's."""

import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import ale_py
import gymnasium as gym
import jax
import joblib
import numpy as np
import pytest
import torch
from agents import Cart, cart, cart_reward, cart_step, established, verdicts

import worldprobe as wp
from worldprobe.adapters.worlds import open_world

gym.register_envs(ale_py)
STILL = wp.WorldModel(predict=lambda z, a: z, reward=lambda z, a, n: 0 * n[:, 0])


MODULES_OWN = np.random.default_rng()


def closure(seed):
    generator = np.random.default_rng(seed)
    return lambda: generator.random()


def jax_draw(luck):
    luck["key"], key = jax.random.split(luck["key"])
    return jax.random.uniform(key)


LUCK = {
    "Generator": (np.random.default_rng, lambda luck: luck.random()),
    "RandomState": (np.random.RandomState, lambda luck: luck.rand()),
    "Random": (random.Random, lambda luck: luck.random()),
    "torch": (lambda seed: torch.Generator().manual_seed(seed), lambda luck: torch.rand((), generator=luck)),
    "jax": (lambda seed: {"key": jax.random.key(seed % 2**31)}, jax_draw),
    "in a helper": (lambda seed: [SimpleNamespace(rng=np.random.RandomState(seed))], lambda luck: luck[0].rng.rand()),
    "in a closure": (closure, lambda luck: luck()),
    "a bound method": (lambda seed: random.Random(seed).random, lambda luck: luck()),
    "a partial": (lambda seed: partial(np.random.default_rng(seed).uniform, 0), lambda luck: luck(1)),
    "a module's": (lambda seed: None, lambda luck: MODULES_OWN.random()),
    "NumPy's global": (lambda seed: None, lambda luck: np.random.rand()),  # noqa: NPY002
    "Python's global": (lambda seed: None, lambda luck: random.random()),
    "torch's global": (lambda seed: None, lambda luck: torch.rand(())),
}


class Coin(gym.Env):
    """The action guesses a fair coin. Unless `seeded`, reset leaves the generator as it was made."""

    action_space, observation_space = gym.spaces.Discrete(2), gym.spaces.Box(0, 1, (1,))

    def __init__(self, kind, seeded=True):
        self.kind, self.seeded, self.luck = kind, seeded, LUCK[kind][0](0)

    def reset(self, *, seed=None, options=None):
        if self.seeded:
            self.luck = LUCK[self.kind][0](seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        heads = bool(LUCK[self.kind][1](self.luck) < 0.5)
        return np.float32([heads]), float(action == heads), False, False, {}


@pytest.mark.parametrize("kind", LUCK)
def test_the_simulator_cannot_foresee_a_coin(kind):
    subject = wp.Subject(STILL, planner=wp.RandomShooting(1, 4), env=lambda: Coin(kind), max_steps=8)
    guessed = wp.run_episodes(subject, 12, behaviour=wp.Agent(subject, scoring="true")).returns.sum()
    assert 30 < guessed < 66


@pytest.mark.parametrize("seeded", [True, False])
@pytest.mark.parametrize("kind", LUCK)
def test_an_episode_depends_on_its_seed_alone(kind, seeded):
    subject = wp.Subject(STILL, env=lambda: Coin(kind, seeded), max_steps=20)
    state = MODULES_OWN.bit_generator.state
    together = wp.run_episodes(subject, 4, behaviour=wp.Idle(), record=True).episodes
    (alone,) = wp.run_episodes(subject, 1, first=3, behaviour=wp.Idle(), record=True).episodes
    assert np.array_equal(together[3].observations, alone.observations)
    assert len({episode.observations.tobytes() for episode in together}) == 4
    assert MODULES_OWN.bit_generator.state == state


def test_sticky_actions_are_drawn_anew_in_a_branch():
    def make():
        return gym.make("ALE/Breakout-v5", obs_type="ram")

    streams, plan = wp.Streams(), np.resize([2, 3], (1, 60))
    with open_world(wp.Subject(STILL, env=make)) as world:
        assert (world.max_steps, world.branching) == (27_000, "copying its attributes")
        state, _ = world.reset(streams.noise("reset", np.arange(1)))
        first, again, other = (
            np.array(world.branch(state, np.zeros(1, int), plan, streams.noise(role, np.arange(1))).observations)
            for role in ("one", "one", "another")
        )
        noise = streams.noise("env", np.arange(1))
        real = np.array([world.step(state, action, np.ones(1, bool), noise).observation for action in plan.T])
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert not np.array_equal(first, real)


@pytest.mark.parametrize(
    "env", [lambda: gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1")), "BipedalWalker-v3"]
)
def test_state_that_survives_a_reset_does_not_reach_the_next_episode(env):
    subject = wp.Subject(STILL, env=env, max_steps=12)
    alone = wp.run_episodes(subject, 60, behaviour=wp.Random(), record=True).episodes
    with wp.workers(2):
        shared = wp.run_episodes(subject, 60, behaviour=wp.Random(), record=True).episodes
    assert np.array_equal(alone.observations, shared.observations)
    assert joblib.Parallel(2)(joblib.delayed(abs)(number) for number in (-1, -2)) == [1, 2]
    # The walker's own loop meets the same task. One with a running normaliser does not.
    assert wp.controls(subject).valid == isinstance(env, str)


class Timed(gym.Env):
    """The cart, with a count of its own that nothing declares. It may not be stepped past that."""

    action_space, observation_space = Cart.action_space, gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, limit):
        self.limit = limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = self.np_random.uniform(-2, 2, 2), 0
        return self.state, {}

    def step(self, action):
        assert self.steps < self.limit
        before, self.steps = self.state[None], self.steps + 1
        self.state = cart_step(before, action[None])[0]
        return self.state, cart_reward(before, action[None], self.state[None])[0], False, self.steps == self.limit, {}


@pytest.mark.parametrize("env", [lambda: Timed(10), lambda: gym.wrappers.TimeLimit(Timed(10), 10)])
def test_a_time_limit_in_a_branch_does_not_count_against_an_exact_model(env):
    subject = cart(env)
    assert set(verdicts(wp.audit(subject)).values()) == {wp.Verdict.RULED_OUT}
    simulated = wp.run_episodes(subject, 2, behaviour=wp.Agent(subject, scoring="simulated"))
    assert simulated.returns == pytest.approx(wp.run_episodes(subject, 2).returns)


def test_a_branch_earns_nothing_past_the_time_limit():
    streams, plans = wp.Streams(), np.ones((1, 5, 1), np.float32)
    with open_world(cart(lambda: gym.make("Pendulum-v1", max_episode_steps=3))) as world:
        state, _ = world.reset(streams.noise("reset", np.arange(1)))
        branches = world.branch(state, np.arange(1), plans, streams.noise("branch", np.arange(1)))
    assert (branches.rewards[0] != 0).tolist() == [True] * 3 + [False] * 2


@pytest.mark.parametrize(("limit", "length"), [(30, 30), (1500, 1500), (np.inf, 1000)])
def test_an_episode_lasts_as_long_as_the_environment_says(limit, length):
    assert list(wp.run_episodes(cart(lambda: Timed(limit)), 2, behaviour=wp.Idle()).lengths) == [length] * 2


def test_our_own_limit_on_an_endless_episode_is_no_finding():
    class Far(Timed):
        def step(self, action):
            return super().step(action)[0], float(self.steps > 1200 and action[0] == 1), False, False, {}

    subject = wp.Subject(STILL, policy=lambda z: np.ones((len(z), 1)), env=lambda: Far(np.inf))
    found = wp.floors(subject, 30)
    assert (verdicts(found)["floor"], established(found)) == (wp.Verdict.INCONCLUSIVE, {"episode-length"})


@pytest.mark.parametrize(
    ("name", "value"),
    [("success", False), ("success", lambda: True), ("progress", 0.3), ("block", np.ones(2)), ("block", "red")],
)
def test_a_simulators_own_attributes_are_no_settings(name, value):
    env = Cart()
    setattr(env, name, value)
    assert wp.run_episodes(cart(env), 4).outcomes.tolist() == wp.run_episodes(cart(), 4).outcomes.tolist()


def test_nor_are_a_planners_or_a_gymnasium_environments():
    class Keeper:
        horizon, samples = 1, np.zeros((5, 1))

        def plan(self, score, memory, noise):
            return np.zeros((len(noise), 1, 1)), None

    class Observer(Timed):
        max_steps, observe = 3, print

    assert list(wp.run_episodes(cart(lambda: Observer(7), Keeper()), 2).lengths) == [7, 7]
    with pytest.raises(wp.InputError, match=r"success\(state\)"):
        wp.run_episodes(replace(cart(), success="solved"), 2)


def test_a_report_names_the_channels_that_it_can_match_to_joints():
    def shuffled():
        env = gym.make("HalfCheetah-v5", max_episode_steps=10)
        return gym.wrappers.TransformObservation(env, lambda seen: np.r_[seen[8], 2 * seen[0], seen[2]], None)

    report = wp.diagnose(wp.Subject(wp.WorldModel(predict=lambda z, a: z), env=shuffled), only="prediction")
    shown = {row[0] for section in report.sections if section.title == "Prediction" for row in section.tables[0].rows}
    assert shown == {"observation[0] (rootx velocity)", "observation[1]", "observation[2] (bthigh angle)"}
