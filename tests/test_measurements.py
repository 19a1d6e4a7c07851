from dataclasses import replace

import numpy as np
import pytest
from agents import Cart, cart, cart_reward, cart_step, cartpole, cartpole_done, established, steering, verdicts

import worldprobe as wp
from worldprobe import Verdict

DATA = wp.collect(cart(), 60)


def test_errors_of_a_biased_model_have_their_closed_form():
    result = wp.rollouts(cart(predict=lambda z, a: cart_step(z, a) + np.array([0, 0.1])), DATA, horizon=5)
    steps = np.arange(1, 6)
    assert result.error("recursive") == pytest.approx(np.column_stack([0.03 * steps * (steps - 1) / 2, 0.1 * steps]))
    assert result.error("teacher-forced") == pytest.approx(np.tile([0, 0.1], (5, 1)))
    assert result.error("nothing changes")[0, 1] == pytest.approx(0.3 * np.sqrt(np.mean(DATA.actions**2)))
    assert result.error("linear fit").max() < 1e-3
    assert set(result.to_frame().query("horizon == 5").episodes) == {60}
    assert len(result.plot().data) > 4


def test_a_stochastic_model_is_scored_by_its_mean_and_by_crps():
    subject = cart(Cart(noise=0.1), predict=lambda z, a, rng: cart_step(z, a) + 0.1 * rng.normal(size=z.shape))
    result = wp.rollouts(subject)
    assert result.error()[0] == pytest.approx(0.1, rel=0.1)
    assert result.error(metric="mae")[0] == pytest.approx(0.1 / np.sqrt(np.pi), rel=0.1)
    assert not established(result)


def test_the_true_model_is_clean_even_on_logs_from_a_feedback_policy():
    assert set(verdicts(wp.rollouts(cart(), DATA)).values()) == {Verdict.RULED_OUT}
    assert not established(wp.rollouts(cart(), wp.run_episodes(steering(cart()), 40, record=True).episodes))


@pytest.mark.parametrize(
    ("parts", "check"),
    [
        ({"predict": lambda z, a: cart_step(z, -a)}, "prediction"),
        ({"predict": lambda z, a: cart_step(z, 0 * a)}, "action-sensitivity"),
        ({"predict": lambda z, a: cart_step(z, -0.3 * a)}, "action-sensitivity"),
        ({"predict": lambda z, a: cart_step(z, 1.8 * a)}, "simple-model"),
        ({"predict": lambda z, a: cart_step(z, a) * 1e60}, "divergence"),
        ({"observe": lambda z, a, o: o * [1, 0], "decode": lambda z: z}, "reconstruction"),
        ({"observe": lambda z, a, o: o, "predict": lambda z, a: cart_step(z, -3 * a)}, "prediction"),
    ],
)
def test_prediction_checks_fire(parts, check):
    assert check in established(wp.rollouts(cart(**parts), DATA))


def test_angles_are_compared_the_short_way_round():
    turns = [(start + 0.3 * np.arange(60) + np.pi) % (2 * np.pi) - np.pi for start in range(4)]
    logs = [wp.Episode(angle, np.zeros((59, 1))) for angle in turns]
    result = wp.rollouts(wp.Subject(wp.WorldModel(predict=lambda z, a: z + 0.3), episodes=logs))
    assert result.error().max() < 1e-9
    assert result.error("nothing changes")[0, 0] == pytest.approx(0.3)


def test_collapse():
    assert established(wp.collapse(cart(observe=lambda z, a, o: 0 * o + 3), DATA)) == {"collapse"}
    assert established(wp.collapse(cart(observe=lambda z, a, o: np.sqrt(o)), DATA)) == {"encoder-finite"}
    assert established(wp.collapse(cart(observe=lambda z, a, o, rng: rng.normal(size=o.shape)), DATA)) == {"collapse"}
    repeated = wp.collapse(cart(observe=lambda z, a, o: 1e-4 * np.tile(o[:, :1], 5)), DATA)
    assert repeated.latent.effective_rank == pytest.approx(1)
    assert [(c.check, c.component) for c in repeated.claims if c.verdict is Verdict.ESTABLISHED] == [
        ("ignored-inputs", None)
    ]


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (cart_reward, set()),
        (lambda z, a, n: 10 * cart_reward(z, a, n) + 1, {"reward-scale"}),
        (lambda z, a, n: -cart_reward(z, a, n), {"reward"}),
        (lambda z, a, n: -(a[:, 0] ** 2), {"reward"}),
        (lambda z, a, n: np.log(n[:, 0]), {"reward-finite"}),
    ],
)
def test_reward(reward, expected):
    assert established(wp.heads(cart(reward=reward), DATA)) == expected


def test_a_reward_that_nothing_predicts_does_not_clear_the_head():
    rng = np.random.default_rng(0)
    noise = wp.Episodes([replace(episode, rewards=rng.normal(size=len(episode.actions))) for episode in DATA])
    assert verdicts(wp.heads(cart(), noise))["reward"] is Verdict.INCONCLUSIVE


@pytest.mark.parametrize(
    ("done", "expected"),
    [
        (cartpole_done, set()),
        (lambda z: np.zeros(len(z)), {"missed-termination"}),
        (lambda z: np.abs(z[:, 2]) > 0.05, {"false-termination"}),
        (lambda z: 10 * cartpole_done(z) - 5.0, {"termination"}),
    ],
)
def test_termination(done, expected):
    data = wp.run_episodes(cartpole(), 40, behaviour=wp.Random(), record=True).episodes
    assert established(wp.heads(cartpole(done=done), data)) == expected


def test_a_constant_reward_of_the_wrong_sign():
    data = wp.run_episodes(cartpole(), 40, behaviour=wp.Random(), record=True).episodes
    assert established(wp.heads(cartpole(reward=lambda z, a, n: -np.ones(len(z))), data)) == {"reward-sign"}


def test_value():
    subject = replace(steering(cart()), discount=0.9)
    data = wp.run_episodes(subject, 60, record=True).episodes

    def value(state):
        total = 0.0
        for step in range(20):
            state, before = cart_step(state, action := subject.policy(state)), state
            total = total + 0.9**step * cart_reward(before, action, state)
        return total

    assert verdicts(wp.heads(subject.with_parts(value=value), DATA))["value"] is Verdict.RULED_OUT
    assert established(wp.heads(subject.with_parts(value=lambda z: -value(z)), data)) == {"value"}
    inflated = subject.with_parts(value=lambda z: 100 * value(z))
    assert verdicts(wp.heads(inflated, DATA))["value"] is Verdict.INCONCLUSIVE


def test_episodes_cut_short_of_a_sparse_reward_blame_nobody():
    model = wp.WorldModel(predict=lambda z, a: z, reward=lambda z, a, n: -0.1 * a[:, 0] ** 2)
    result = wp.floors(wp.Subject(model, planner=wp.CEM(2, 32), env="MountainCarContinuous-v0", max_steps=10), 40)
    assert verdicts(result)["floor"] is Verdict.INCONCLUSIVE
    assert "raise max_steps" in result.claims[0].needs


def test_floors():
    assert not established(wp.floors(cart(), 40))
    assert established(wp.floors(cart(reward=lambda z, a, n: -cart_reward(z, a, n)), 40)) == {"floor"}
    assert "action-bounds" in established(wp.floors(replace(cart(), planner=None, policy=lambda z: -5 * z[:, :1]), 40))
    assert "crash" in established(wp.floors(replace(cart(), planner=None, policy=lambda z: np.sqrt(z[:, :1])), 40))
    assert "plan-divergence" in established(wp.floors(cart(reward=lambda z, a, n: np.log(1 - n[:, 1])), 40))


def test_failures_names_the_parts_that_it_takes():
    with pytest.raises(wp.InputError, match="part must be"):
        wp.failures(cart(), "done")
