"""`compare` and `timeline` score all subjects by one reward, in the right order, and see different outputs."""

from pathlib import Path

import numpy as np
import pytest
from agents import Cart, cart, cart_step, established, steering

import worldprobe as wp
from worldprobe.timelines.ordering import sort_checkpoint_labels


class ScaledCart(Cart):
    def __init__(self, reward_scale, observation_scale=1.0):
        super().__init__()
        self.reward_scale, self.observation_scale = reward_scale, observation_scale

    def observe(self, state, noise):
        return self.observation_scale * state

    def step(self, state, action, noise):
        next_state, reward, terminated = super().step(state, action, noise)
        return next_state, self.reward_scale * reward, terminated


def make_reversed(env=None):
    return cart(env, predict=lambda z, a: cart_step(z, -a))


def test_an_environment_that_scales_the_reward_does_not_make_a_faulty_agent_better():
    comparison = wp.compare(cart(), make_reversed(ScaledCart(0.001)), 30)
    assert comparison.worse and "both were run in A's" in comparison.note
    assert wp.compare(cart(), cart(ScaledCart(0.001)), 30).rows["return"][2].value == 0
    run = wp.timeline({"step 1": cart(), "step 2": cart(ScaledCart(100)), "step 3": make_reversed(ScaledCart(0.001))})
    assert run.first_bad == "step 3"


def test_a_scaled_reward_that_random_actions_never_reach_is_detected():
    class SparseCart(ScaledCart):
        def step(self, state, action, noise):
            next_state, _, terminated = super().step(state, action, noise)
            return next_state, self.reward_scale * (np.abs(next_state).max(1) < 0.01), terminated

    comparison = wp.compare(steering(cart(SparseCart(1.0))), steering(cart(SparseCart(10.0))), 8)
    assert comparison.rows["return"][0] == comparison.rows["return"][1] > 0


def test_environments_that_differ_in_more_than_the_reward_are_refused_unless_they_pay_alike():
    with pytest.raises(wp.InputError, match="their environments differ"):
        wp.compare(cart(), cart(ScaledCart(0.001, observation_scale=2.0)), 30)
    rescaled = cart(ScaledCart(1.0, observation_scale=2.0), observe=lambda z, a, seen: seen / 2)
    assert wp.compare(cart(), rescaled, 30).rows["return"][2].value == 0


def test_environments_that_differ_without_paying_more_or_less_are_named():
    class ReversedCart(Cart):
        def step(self, state, action, noise):
            return super().step(state, -action, noise)

    assert "environments differ" in wp.compare(cart(), cart(ReversedCart()), 8).note
    assert not wp.compare(cart(), cart(), 8).note


def test_compare_gives_the_size_of_a_difference_in_outputs_and_ignores_round_off_and_noise():
    reference = wp.Subject(wp.WorldModel(predict=cart_step), episodes=wp.collect(cart(), 40))
    scaled = wp.compare(reference, reference.with_parts(predict=lambda z, a: 1.001 * cart_step(z, a)))
    assert established(scaled) == {"one-step-predictions-differ"} and not scaled.worse
    assert scaled.output_differences["one-step predictions"].value == pytest.approx(0.001, rel=0.01)
    single_precision = reference.with_parts(predict=lambda z, a: cart_step(z.astype(np.float32), a.astype(np.float32)))
    assert not established(wp.compare(reference, single_precision))
    noisy, mirrored = (
        reference.with_parts(predict=lambda z, a, rng, sign=sign: cart_step(z, a) + sign * rng.normal(0, 0.01, z.shape))
        for sign in (1, -1)
    )
    assert not established(wp.compare(noisy, mirrored))


@pytest.mark.parametrize(
    "expected",
    [
        ["step_1000.pt", "step_2000.pt", "step_10000.pt"],
        ["model_500", "model_20k", "model_1.5M"],
        ["epoch=2-step=300-loss=0.9.ckpt", "epoch=10-step=1100-loss=0.2.ckpt"],
        [Path("run_7/9.npz"), Path("run_7/10.npz")],
        [5, 40, 300],
        ["epoch=0-step=2000", "epoch=0-step=10000", "epoch=1-step=12000"],
        ["step_8000-a3f9c1", "step_9000-77b", "step_11000-4c2ab7"],
        ["epoch8_loss0.91", "epoch9_loss0.5", "epoch10_lossnan"],
    ],
)
def test_checkpoints_in_lexicographic_order_are_sorted_by_their_counters(expected):
    assert sort_checkpoint_labels(sorted(expected, key=str)) == expected


@pytest.mark.parametrize(
    "labels",
    [
        ["loss 0.9", "loss 0.4"],
        ["commit 9fa13b2", "commit 3c07d11"],
        ["pretrain step 900", "finetune step 10", "final"],
    ],
)
def test_labels_without_a_common_counter_keep_their_order(labels):
    assert sort_checkpoint_labels(labels) == labels


@pytest.mark.parametrize(
    "labels",
    [
        ["latest.pt", "step_1.pt", "step_2.pt"],
        ["step 5000 pretrain", "step 100 finetune"],
        ["ckpt_2300", "ckpt_0000", "ckpt_0100"],
    ],
)
def test_an_ambiguous_order_is_refused(labels):
    with pytest.raises(wp.InputError, match="order of the checkpoints is ambiguous"):
        sort_checkpoint_labels(labels)


def test_a_timeline_finds_the_break_among_checkpoints_listed_by_sorted():
    checkpoints = {"step_1000": cart(), "step_10000": make_reversed(), "step_2000": cart()}
    run = wp.timeline(checkpoints, episodes=0)
    assert run.first_bad == "step_10000" and "order of the counters" in str(run)
