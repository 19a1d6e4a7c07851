"""Wrong terms are found with their true weights, and errors that are no term get none."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from agents import Cart, cart, cart_reward, cart_step
from mistakes import explored, under

import worldprobe as wp
from worldprobe.checks import terms
from worldprobe.fitting.terms import best_terms, library, value_of
from worldprobe.fixes import Equation, RewardInput, RewardTerms, Wrap


def said(subject):
    case = wp.Case.of(subject, explored(subject), 1e-3, wp.Streams())
    return [claim.summary for claim in terms.CHECK.run(case).claims]


@pytest.mark.parametrize("truth", [{"sign(x1)": -0.3}, {"x0*a0": 2.0, "1": 0.5}, {"x0*x0": 1.0, "sin(x2)": -4.0}])
def test_planted_terms_are_recovered(truth):
    rng = np.random.default_rng(0)
    variables = {"x": 2 * rng.normal(size=(500, 3)), "a": rng.normal(size=(500, 1))}
    targets = sum(weight * value_of(term, variables) for term, weight in truth.items()) + 0.01 * rng.normal(size=500)
    fit = best_terms(library(variables), variables, targets[:, None], len(truth))[-1]
    assert dict(zip(fit.terms, fit.weights[:, 0], strict=True)) == pytest.approx(truth, abs=0.01)


def test_constant_actions_leave_no_terms_to_try():
    variables = {"a": np.zeros((50, 2))}
    assert best_terms(library(variables), variables, np.ones((50, 1)), 2, ["1"]) == []


def test_text_that_is_no_term_is_refused():
    with pytest.raises(wp.InputError, match="is no term"):
        value_of("exp(x0)", {"a": np.zeros((2, 1))})


@pytest.mark.parametrize(
    ("force", "words"),
    [
        (lambda x: -0.5 * np.sign(x[:, 1:]), "lacks a term in sign(speed): the real value is the predicted one - 0.15"),
        (lambda x: -0.4 * x[:, 1:] * np.abs(x[:, 1:]), "Drag gives such a term"),
        (lambda x: 0.5 + 0 * x[:, :1], "A steady force"),
    ],
)
def test_a_missing_force_is_named_and_the_true_model_is_clean(force, words):
    faulty, healthy = under(force)
    (summary,) = said(faulty)
    assert words in summary
    assert said(healthy) == []


def test_a_discrete_action_counts_from_its_middle():
    class Switched(Cart):
        action_space = gym.spaces.Discrete(3)

        def step(self, state, action, noise):
            return super().step(state, action[:, None] - 1.0, noise)

    faulty = cart(Switched(), predict=lambda z, a: cart_step(z, 0.5 * (a[:, None] - 1.0)))
    summary = said(faulty.with_parts(reward=lambda z, a, n: cart_reward(z, a[:, None] - 1.0, n)))[0]
    assert "times too small: the real value is the predicted one + 0.15 * (action[0] - 1)" in summary


@pytest.mark.parametrize(
    "subject",
    [
        cart(Cart(noise=0.2)),
        cart(predict=lambda z, a: cart_step(z, a + np.sin(3 * z[:, :1] * z[:, 1:]))),
        cart(reward=lambda z, a, n: cart_reward(z, a, n) + 9 * np.maximum(n[:, 0], 0)),
    ],
    ids=["noise", "no simple term", "one region"],
)
def test_other_errors_get_no_terms(subject):
    assert said(subject) == []


@pytest.mark.parametrize("library_name", ["numpy", "torch", "jax.numpy"])
def test_the_fixes_compute_what_they_say(library_name):
    array = pytest.importorskip(library_name).asarray
    z, a = np.float32([[7.0, -2.0], [0.5, 1.0]]), np.float32([[1.0], [-0.5]])
    bare = wp.WorldModel(predict=lambda z, a: z + a, reward=lambda z, a, n: n[:, 0])
    coded = replace(bare, observe=lambda z, a, seen: 2 * seen, decode=lambda z: z / 2)
    equation = Equation({1: {"sign(x1)": -0.5, "d1": 1.0}})
    expected = z + a + np.column_stack([0 * z[:, 0], -0.5 * np.sign(z[:, 1]) + a[:, 0]])
    assert np.asarray(equation.apply(bare).predict(array(z), array(a))) == pytest.approx(expected)
    doubled = np.asarray(Equation({1: {"1": 0.5}}).apply(coded).predict(array(z), array(a)))
    assert doubled == pytest.approx(z + a + [0, 1])
    for fix, paid in [
        (RewardTerms({"effort": -2.0, "y1": 1.0}), z[:, 0] - 2 * a[:, 0] ** 2 + z[:, 1]),
        (RewardInput(offsets={0: 3.0}), z[:, 0] + 3),
        (Wrap("reward", 0, -np.pi), np.angle(np.exp(1j * z[:, 0]))),
    ]:
        again = eval(repr(fix), {"wp": wp})
        assert np.asarray(again.apply(bare).reward(array(z), array(a), array(z))) == pytest.approx(paid, abs=1e-5)
