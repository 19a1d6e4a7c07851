from dataclasses import replace

import numpy as np
import pytest
from agents import cart, cart_reward, cart_step, pendulum, steering

import worldprobe as wp


def reversed_step(state, action):
    return cart_step(state, -action)


def test_two_faults_that_cancel_show_as_an_interaction():
    mirrored = cart(observe=lambda z, a, o: -o, predict=reversed_step)
    result = wp.substitute(mirrored, perception=lambda z, a, o: o, dynamics=cart_step, episodes=40)
    assert result.effect("perception", "dynamics").value == 0
    assert result.effect("dynamics").high < 0 < result.effect("dynamics", given=["perception"]).low
    assert result.interaction("perception", "dynamics").value == pytest.approx(
        -result.effect("perception").value - result.effect("dynamics").value
    )
    assert "do not add up" in str(result)
    assert list(result.to_frame()["model calls per decision"]) == [8 * 24 * 2] * 4


def test_identical_conditions_run_once():
    trials = wp.Trials(30)
    result = wp.substitute(cart(predict=reversed_step), dynamics=cart_step, objective=cart_reward, trials=trials)
    assert (len(result.cells), len(trials.done)) == (4, 2)
    assert result.effect("objective").verdict(result.margin) is wp.Verdict.RULED_OUT


def test_the_simulator_stands_in_for_dynamics_and_objective():
    broken = cart(predict=reversed_step, reward=lambda z, a, n: -(n[:, 1] ** 2))
    result = wp.substitute(broken, dynamics=wp.Oracle(), objective=wp.Oracle(), episodes=10)
    assert result.cells["dynamics", "objective"].returns == pytest.approx(wp.run_episodes(cart(), 10).returns)
    assert list(result.refused) == [("objective",)]
    assert "dynamics (privileged)" in str(result)


def test_a_gymnasium_environment_stands_in_for_dynamics():
    subject = replace(pendulum(steps=3), planner=wp.RandomShooting(4, 5))
    result = wp.substitute(subject.with_parts(predict=lambda z, a: z), dynamics=wp.Oracle(), episodes=4, margin=1)
    assert result.cells["dynamics",].returns == pytest.approx(wp.run_episodes(subject, 4).returns)


def test_matched_compute():
    result = wp.substitute(cart(), planner=wp.RandomShooting(4, 10), episodes=4)
    assert (result.cells["planner",].calls_per_decision, result.matched.calls_per_decision) == (40, 384)


ROTATED = wp.WorldModel(observe=lambda z, a, o: o[:, ::-1] * 3, predict=lambda z, a: z, reward=cart_reward)


@pytest.mark.parametrize(
    ("subject", "swaps", "reason"),
    [
        (cart(), {"dynamics": ROTATED}, "encodes the same observations differently"),
        (cart(), {"perception": lambda z, a, o: np.tile(o, 2)}, "has shapes"),
        (cart(), {"objective": wp.Oracle()}, "imagined latent"),
        (replace(cart(), model=ROTATED), {"perception": wp.Oracle()}, "not the true state"),
        (pendulum(), {"perception": wp.Oracle()}, "to_latent"),
        (steering(cart()), {"dynamics": cart_step}, "never consults"),
        (cart(), {}, "nothing to swap"),
    ],
)
def test_ill_defined_swaps_are_refused(subject, swaps, reason):
    with pytest.raises(wp.InputError, match=reason):
        wp.substitute(subject, **swaps)
