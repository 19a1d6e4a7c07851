"""Stale actions are found in whole rows, single components and parts of a log, and held actions are not accused."""

import numpy as np
import pytest

import worldprobe as wp
from worldprobe.checks import alignment, stale_actions

SHAPE = (40, 32, 3)
GAINS = np.array([[1.0, 0.2], [-0.3, 1.0], [0.7, 0.7]])


def sample_mask(probability, seed=1):
    return np.random.default_rng(seed).random(SHAPE) < probability


def make_episodes(stale=False, held=False, quantise=lambda actions: actions, feedback=0.0, noise=0.01):
    """`held` entries really repeat the previous action, and `stale` entries do so only in the log."""
    rng = np.random.default_rng(0)
    actions, states = quantise(rng.uniform(-1, 1, SHAPE)), [rng.normal(size=(SHAPE[0], 2))]
    held = np.broadcast_to(held, SHAPE)
    for step in range(SHAPE[1]):
        actions[:, step] -= feedback * states[-1] @ GAINS.T
        actions[:, step] = np.where(held[:, step], actions[:, max(step - 1, 0)], actions[:, step])
        states.append(0.9 * states[-1] + 0.2 * actions[:, step] @ GAINS + noise * rng.normal(size=states[-1].shape))
    logged = np.where(stale, np.concatenate([actions[:, :1], actions[:, :-1]], 1), actions)
    return list(map(wp.Episode, np.stack(states, 1), logged))


def run_check(check, episodes):
    subject = wp.Subject(wp.WorldModel(predict=lambda state, action: state), episodes=episodes)
    (claim,) = check.CHECK.run(wp.Case.open(subject, (16, 40), 16, 0.01, wp.Streams())).claims
    return claim


@pytest.mark.parametrize(
    ("options", "subject"),
    [
        ({"stale": sample_mask(0.1)}, "logged actions"),
        ({"stale": sample_mask([0, 0, 0.2]), "held": sample_mask([0.9, 0.7, 0], seed=2)}, "values of action[2]"),
        ({"stale": sample_mask(0.25), "quantise": lambda actions: np.sign(actions) * [1, 0, 0]}, "action[0]"),
    ],
    ids=["random entries", "beside held components", "among chance repeats"],
)
def test_stale_entries_are_found(options, subject):
    claim = run_check(stale_actions, make_episodes(**options))
    assert claim.verdict is wp.Verdict.ESTABLISHED
    assert subject in claim.summary


def test_stale_entries_that_chance_repeats_obscure_are_not_ruled_out():
    claim = run_check(stale_actions, make_episodes(sample_mask([0.25, 0, 0]), quantise=np.sign))
    assert claim.verdict in (wp.Verdict.INCONCLUSIVE, wp.Verdict.ESTABLISHED)


@pytest.mark.parametrize("options", [{"held": sample_mask([0.9, 0.5, 0])}, {"quantise": np.sign}])
def test_genuine_repeats_are_ruled_out(options):
    assert run_check(stale_actions, make_episodes(**options)).verdict is wp.Verdict.RULED_OUT


@pytest.mark.parametrize(
    ("stale", "scope"),
    [(np.arange(3) == 1, "stale in action[1]"), (np.arange(40)[:, None, None] % 2 == 0, "stale in about 50% of steps")],
)
def test_a_part_of_the_log_that_is_always_stale_is_named(stale, scope):
    claim = run_check(alignment, make_episodes(stale))
    assert claim.verdict is wp.Verdict.ESTABLISHED
    assert scope in claim.summary


def test_aligned_actions_are_not_accused():
    assert run_check(alignment, make_episodes()).verdict is wp.Verdict.RULED_OUT
    assert run_check(alignment, make_episodes(feedback=2.0, noise=1.0)).verdict is wp.Verdict.NOT_TESTED
