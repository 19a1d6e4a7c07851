import random
from dataclasses import dataclass, replace

import gymnasium as gym
import numpy as np
import pytest
from agents import Cart, cart, cart_reward, cart_step, cartpole, pendulum, steering
from scipy import stats

import worldprobe as wp


def test_the_loop_agrees_with_a_plain_gymnasium_loop():
    runs = wp.run_episodes(pendulum(), 3, seed=4, record=True)
    seeds = wp.Streams(4).noise("reset", np.arange(3)).seeds()
    for seed, episode, total in zip(seeds, runs.episodes, runs.returns, strict=True):
        env = gym.make("Pendulum-v1")
        first, _ = env.reset(seed=seed)
        steps = [env.step(action) for action in episode.actions]
        assert np.array_equal(episode.observations, [first, *(step[0] for step in steps)])
        assert total == pytest.approx(sum(step[1] for step in steps))
        assert episode.terminated is False


def test_an_episode_does_not_depend_on_how_many_others_run():
    subject = cart(Cart(noise=0.05))
    assert np.array_equal(wp.run_episodes(subject, 3).returns, wp.run_episodes(subject, 300).returns[:3])


def test_streams_differ_by_seed_episode_step_role_and_draw():
    def draw(seed=0, role="a", episode=0, step=0, purpose=None):
        streams = wp.Streams(seed).fresh(purpose) if purpose else wp.Streams(seed)
        noise = streams.noise(role, np.array([episode]), step)
        return [*noise.uniform(50)[0], *noise.uniform(50)[0]]

    drawn = [draw(), draw(seed=1), draw(role="b"), draw(episode=1), draw(step=1), draw(purpose="x")]
    assert len(np.unique(drawn)) == 600
    assert draw() == draw()


@pytest.mark.parametrize("size", [3, 2000])
def test_a_draw_depends_on_its_episode_and_not_on_the_company(size):
    def draw(episodes):
        return wp.Streams().noise("a", np.array(episodes, int)).normal(size)

    everyone = draw(range(160))
    for some in ([49, 50, 51], [130, 7, 7, 8, 99], []):
        assert np.array_equal(draw(some), everyone[some])
    assert stats.kstest(everyone.ravel(), "norm").pvalue > 0.001
    assert len(np.unique(everyone)) == everyone.size


def test_ended_episodes_stop_counting():
    runs = wp.run_episodes(cartpole(), 20, behaviour=wp.Random(), record=True)
    assert np.array_equal(runs.returns, runs.lengths)
    assert [episode.terminated for episode in runs.episodes] == list(runs.lengths < 60)
    assert len(set(runs.lengths)) > 3


def test_the_model_sees_episodes_by_candidates_in_bounded_chunks():
    sizes = []

    def predict(latent, action):
        sizes.append(len(latent))
        return cart_step(latent, action)

    subject = replace(cart(predict=predict, planner=wp.RandomShooting(3, 100)), max_steps=1)
    assert wp.run_episodes(subject, 10).calls_per_decision == 300
    assert sizes == [1000] * 3
    wp.run_episodes(subject, 250)
    assert 1000 < max(sizes) <= 4096
    sizes.clear()
    wp.run_episodes(subject.with_parts(search_rows=600), 10)
    assert sizes == [500] * 6


@pytest.mark.parametrize("draw", [lambda rng, n: rng.normal(size=n), lambda _, n: np.random.randn(n) + random.random()])  # noqa: NPY002
def test_stochastic_models_repeat_and_leave_the_global_generators_alone(draw):
    subject = cart(predict=lambda z, a, rng: cart_step(z, a) + 0.1 * draw(rng, len(z))[:, None])
    before = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    first, again, other = (wp.run_episodes(subject, 5, seed=seed).returns for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert before == (random.getstate(), np.random.get_state()[1].tolist())  # noqa: NPY002


@dataclass(frozen=True, slots=True)
class Belief:
    parts: dict
    tag: str = "kept"


def test_any_nest_is_a_latent():
    def pack(state):
        return Belief({"where": (state[:, 0], None), "speed": [state[:, 1:]]})

    def unpack(belief):
        assert belief.tag == "kept"
        return np.column_stack([belief.parts["where"][0], belief.parts["speed"][0]])

    nested = cart(
        observe=lambda z, a, o: pack(o),
        predict=lambda z, a: pack(cart_step(unpack(z), a)),
        reward=lambda z, a, n: cart_reward(unpack(z), a, unpack(n)),
    )
    assert np.array_equal(wp.run_episodes(nested, 4).returns, wp.run_episodes(cart(), 4).returns)


def test_a_model_that_writes_to_its_inputs_gets_the_same_result():
    def predict(latent, action):
        latent[:] = cart_step(latent, action)
        action[:] = 0
        return latent

    assert np.array_equal(wp.run_episodes(cart(predict=predict), 4).returns, wp.run_episodes(cart(), 4).returns)


def test_nan_actions_are_an_outcome():
    subject = replace(cart(), planner=None, policy=lambda z: np.full((len(z), 1), np.nan))
    runs = wp.run_episodes(subject, 4)
    assert runs.crashed.all()
    assert np.array_equal(runs.returns, wp.run_episodes(subject, 4, behaviour=wp.Idle()).returns)


def test_mujoco_runs_with_its_true_state():
    model = wp.WorldModel(predict=lambda z, a: z)
    subject = wp.Subject(model, policy=lambda z: 10 * z[:, 1:2] + z[:, 3:], env="InvertedPendulum-v5", max_steps=40)
    runs = wp.run_episodes(subject, 3, record=True)
    assert np.array_equal(runs.episodes.states, runs.episodes.observations)
    assert runs.returns.min() == 40


def test_workers_change_nothing():
    subject = steering(cart(Cart(noise=0.1)))
    with wp.workers(2):
        spread = wp.run_episodes(subject, 600).returns
    assert np.array_equal(spread, wp.run_episodes(subject, 600).returns)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"reward": lambda z, a, n: z[:, :1]}, r"reward returned shape \[\d+, 1\].*Drop the last axis"),
        ({"reward": lambda z, a, n: z[:, 0] + a}, "broadcast"),
        ({"done": lambda z: False}, "done returned bool"),
        ({"predict": lambda z, a: z[:, :1]}, "keep its structure"),
        ({"observe": lambda z, a, o: o[None]}, "batch axis first"),
        ({"predict": lambda z: z}, r"predict\(latent, action\)"),
    ],
)
def test_wrong_shapes_are_refused(parts, message):
    with pytest.raises(wp.InputError, match=message):
        wp.run_episodes(cart(**parts), 3)


def test_fractional_discrete_actions_and_a_misspelt_success_key_are_refused():
    with pytest.raises(wp.InputError, match="whole number"):
        wp.run_episodes(replace(cartpole(), planner=None, policy=lambda z: np.full(len(z), 0.7)), 2)
    with pytest.raises(wp.InputError, match="'sucess' is not in"):
        wp.run_episodes(replace(pendulum(), success="sucess", max_steps=3), 2)


def test_a_shared_environment_is_refused():
    env = gym.make("Pendulum-v1")
    for given, message in ((env, "pass a function"), (lambda: env, "same environment twice"), ("Nope-v0", "Nope")):
        with pytest.raises(wp.InputError, match=message):
            wp.run_episodes(replace(pendulum(), env=given), 2)
