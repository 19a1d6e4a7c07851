import random

import gymnasium as gym
import numpy as np
import pytest

import worldprobe as wp
from worldprobe.adapters.worlds import open_world


class Walk(gym.Env):
    action_space = observation_space = gym.spaces.Box(-1.0, 1.0, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.zeros(1)
        return self.place, {}

    def kick(self):
        return self.np_random.normal()

    def step(self, action):
        self.place = self.place + action + self.kick()
        return self.place, float(self.place[0]), False, False, {}


class WithHelper(Walk):
    """Its state is inside another object."""

    def reset(self, **options):
        self.helper = random.Random(options["seed"])
        return super().reset(**options)

    def kick(self):
        return self.helper.random()


class WithGenerator(Walk):
    """Its state cannot be copied at all."""

    def reset(self, **options):
        self.kicks = (np.sin(step + options["seed"]) for step in range(10**6))
        return super().reset(**options)

    def kick(self):
        return next(self.kicks)


class Unseeded(Walk):
    def kick(self):
        return np.random.default_rng().normal()


def subject(env):
    return wp.Subject(
        wp.WorldModel(predict=lambda z, a: z, reward=lambda z, a, n: z[:, 0]),
        env=env,
        planner=wp.CEM(3, 8),
        max_steps=30,
    )


@pytest.mark.parametrize(
    ("env", "way"),
    [
        *((name, "attributes") for name in ("Pendulum-v1", "Acrobot-v1", "InvertedPendulum-v5", "Hopper-v5", "Ant-v5")),
        (lambda: gym.wrappers.FrameStackObservation(gym.make("HalfCheetah-v5"), 3), "attributes"),
        (WithGenerator, "replay"),
        ("BipedalWalker-v3", "replay in a new instance"),
    ],
)
def test_a_branch_is_what_really_happens_next(env, way):
    streams, both = wp.Streams(), np.ones(2, bool)
    with open_world(subject(env)) as world:
        assert way in world.branching
        plans = world.actions.from_uniform(streams.generator("plans").random((2, 12, *world.actions.shape)) * 0.2 + 0.4)
        state, _ = world.reset(streams.noise("reset", np.arange(2)))
        for step in range(2):
            world.step(state, plans[:, step], both, streams.noise("env", np.arange(2), step))
        branches = world.branch(state, np.arange(2), plans, streams.noise("branch", np.arange(2)))
        for step in range(4):
            real = world.step(state, plans[:, step], both, streams.noise("env", np.arange(2), step))
            assert np.array_equal(branches.observations[step], real.observation)
            assert np.array_equal(branches.rewards[:, step], real.reward)


def test_a_branch_does_not_foresee_the_episodes_luck():
    streams, plans = wp.Streams(), np.zeros((2, 1, 1), np.float32)
    with open_world(subject(Walk)) as world:
        state, _ = world.reset(streams.noise("reset", np.arange(1)))
        rewards = world.branch(state, np.zeros(2, int), plans, streams.noise("branch", np.arange(1))).rewards
        real = world.step(state, plans[0], np.ones(1, bool), streams.noise("env", np.arange(1))).reward
    assert rewards[0, 0] == rewards[1, 0] != real[0]


def test_state_in_a_helper_needs_a_deep_copy():
    with open_world(subject(WithHelper)) as world:
        assert world.branching == "deepcopy"


def test_an_environment_that_never_reproduces_is_refused():
    with pytest.raises(wp.InputError, match="cannot be branched"):
        wp.audit(subject(Unseeded))
    report = wp.diagnose(subject(Unseeded), effort="quick", only="audit")
    assert "cannot be branched" in next(claim.needs for claim in report.claims if claim.check == "audit")
