from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from agents import (
    Cart,
    cart,
    cart_reward,
    cart_step,
    cartpole,
    cartpole_done,
    cartpole_step,
    pendulum,
    pendulum_reward,
    pendulum_step,
)
from test_backends import DEVICES, Recurrent, jax_cart

import worldprobe as wp
from worldprobe.evidence.agreement import Measure, Misfit, Via
from worldprobe.fixes import Action, ActionAdvance, Image, Observation, ObservationDelay, Rescale, StepSize
from worldprobe.repairs.adapter import fit_adapter
from worldprobe.repairs.doubts import Doubt, _brittle
from worldprobe.repairs.support import flatters
from worldprobe.repairs.tuning import Guess

DATA = wp.collect(pendulum(), 60)


def seeing(change):
    return {"observe": lambda z, a, o: change(o), "decode": lambda z: z}


def paired(observe, predict):
    return {
        "observe": observe,
        "predict": predict,
        "decode": lambda z: z[0],
        "reward": lambda z, a, n: pendulum_reward(z[0], a, n[0]),
    }


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({}, []),
        ({"predict": lambda z, a: pendulum_step(z, a / 5)}, [Action(gain=5.0)]),
        ({"predict": lambda z, a: pendulum_step(z, a - 1.3)}, [Action(offset=1.3)]),
        (seeing(lambda o: o * [1, 1, 1 / 3.7]), [Observation(gains={2: 3.7})]),
        (seeing(lambda o: o[:, [1, 0, 2]]), [Observation(order={0: 1, 1: 0})]),
        (seeing(lambda o: o * [1, -1, 1]) | {"decode": None}, [Observation(gains={1: -1.0})]),
        ({"predict": lambda z, a: pendulum_step(pendulum_step(z, a), a)}, [StepSize(0.5)]),
        (
            paired(lambda z, a, o: (o if z is None else z[1], o), lambda z, a: (pendulum_step(z[0], a), z[1])),
            [ObservationDelay()],
        ),
        (
            paired(lambda z, a, o: (o, 0 * o[:, :1] if a is None else a), lambda z, a: (pendulum_step(*z), a)),
            [ActionAdvance({3: 0})],
        ),
        (seeing(lambda o: o * [1, 1, 0]), []),
    ],
)
def test_the_search_names_the_mistake_or_nothing(parts, expected):
    fixes = wp.find_repairs(pendulum(**parts), DATA).fixes
    assert list(map(type, fixes)) == list(map(type, expected))
    probe = np.array([[0.6, 0.8, 2.0]]), np.array([[0.3]])
    for found, right in zip(fixes, expected, strict=True):
        ours, theirs = (fix.apply(pendulum(**parts).model) for fix in (found, right))
        outputs = [
            wp.nests.flatten(m.predict(m.part("observe")(None, None, probe[0]), probe[1])) for m in (ours, theirs)
        ]
        assert outputs[0] == pytest.approx(outputs[1], rel=0.03)
        assert eval(repr(found)) == found


def test_heads_and_discrete_actions():
    data = wp.collect(cartpole(), 60)
    assert wp.find_repairs(cartpole(), data).fixes == []
    assert wp.find_repairs(cartpole(done=lambda z: ~cartpole_done(z)), data).fixes == [Rescale("done", -1.0, 1.0)]
    (flip,) = wp.find_repairs(cartpole(predict=lambda z, a: cartpole_step(z, 1 - a)), data).fixes
    assert flip.order == {0: 1, 1: 0}
    scaled = cart(reward=lambda z, a, n: cart_reward(z, a, n) / 10)
    assert wp.find_repairs(scaled.with_parts(done=lambda z: z[:, 0] > 99)).fixes == []
    assert wp.find_repairs(scaled.with_parts(value=lambda z: 0 * z[:, 0])).fixes == [Rescale("reward", 10.0)]


def test_blocks_out_of_order_are_one_fault_even_where_the_plane_is_symmetric():
    def step(state, push):
        speed = 0.8 * state[:, 2:4] + 0.3 * push
        return np.hstack([state[:, :2] + 0.2 * speed, speed, state[:, 4:]])

    rng = np.random.default_rng(0)
    actions, states = rng.uniform(-1, 1, (20, 40, 2)), [rng.normal(size=(40, 6))]
    for action in actions:
        states.append(step(states[-1], action))
    logs = [wp.Episode(np.array(states)[:, index], actions[:, index]) for index in range(40)]
    model = wp.WorldModel(observe=lambda z, a, o: np.roll(o, 2, axis=1), predict=step, decode=lambda z: z)
    (fix,) = wp.find_repairs(wp.Subject(model, episodes=logs)).fixes
    assert fix.order == {0: 2, 1: 3, 2: 4, 3: 5, 4: 0, 5: 1}


def test_a_late_actuator():
    logs = wp.run_episodes(cart(), 60, behaviour=wp.Random(), record=True).episodes
    early = [replace(episode.between(0, 18), actions=episode.actions[2:]) for episode in logs]
    (fix,) = wp.find_repairs(wp.Subject(wp.WorldModel(predict=cart_step), episodes=early)).fixes
    assert (type(fix).__name__, fix.steps) == ("ActionDelay", 2)


def test_a_hundred_channels_stay_practical():
    rng, calls = np.random.default_rng(0), []
    mixing, drive = 0.9 * np.linalg.qr(rng.normal(size=(100, 100)))[0], rng.normal(size=(4, 100))

    def predict(state, action):
        calls.append(1)
        return state @ mixing + action @ drive

    logs = []
    for actions in rng.normal(size=(40, 30, 4)):
        states = [rng.normal(size=(1, 100))]
        for action in actions:
            states.append(predict(states[-1], action[None]))
        logs.append(wp.Episode(np.vstack(states), actions))
    gains = np.where(np.arange(100) == 61, 0.2, 1) * np.where(np.arange(100) == 7, -1, 1)
    model = wp.WorldModel(predict=predict, **seeing(lambda o: o * gains))
    (fix,) = wp.find_repairs(wp.Subject(model, episodes=logs)).fixes
    assert fix.gains == pytest.approx({7: -1, 61: 5}, rel=0.05)
    assert len(calls) < 60_000


@pytest.mark.parametrize("device", DEVICES)
def test_every_fix_runs_on_torch_and_jax(device):
    fixes = [Observation(gains={0: 2}, order={0: 1, 1: 0}, undo=True), Action(offsets={0: 0.1}), StepSize(1.7)]
    fixes += [wp.fixes.Clip([-0.5], [0.5]), Rescale("reward", 2), wp.fixes.ActionDelay(1, [0.0]), ObservationDelay()]
    outcomes = []
    for subject in (cart(), Recurrent().to(device).subject(), jax_cart(1.0), jax_cart(1.0).with_parts(compiled=True)):
        for fix in fixes:
            subject = fix.apply(subject)
        outcomes.append(wp.run_episodes(replace(subject, max_steps=3), 8).returns)
    assert np.array(outcomes) == pytest.approx(np.tile(outcomes[0], (4, 1)), rel=0.15, abs=0.1)


def test_alignment_says_when_it_has_no_power():
    logs = wp.run_episodes(cart(Cart(noise=0.01)), 60, behaviour=wp.Random(), record=True).episodes
    shifted = (wp.Episodes([replace(e, actions=np.roll(e.actions, lag, 0)) for e in logs]) for lag in (-1, 0, 1))
    assert [wp.alignment(data).lag for data in shifted] == [-1, 0, 1]
    feedback = replace(cart(Cart(noise=0.1)), planner=None, policy=lambda z: -0.3 * z[:, :1] - 0.5 * z[:, 1:])
    (claim,) = wp.alignment(wp.run_episodes(feedback, 60, record=True).episodes).claims
    assert claim.verdict is wp.Verdict.NOT_TESTED
    assert "no power" in claim.needs


def test_an_adapter_undoes_a_mixing_of_the_channels_at_any_latent_width():
    rng = np.random.default_rng(0)
    mixing, wide = np.array([[0.8, -0.6], [0.6, 0.8]]), np.linalg.qr(rng.normal(size=(700, 2)))[0].T
    subject = cart(
        observe=lambda z, a, o: o @ mixing @ wide,
        predict=lambda z, a: cart_step(z @ wide.T, a) @ wide,
        reward=lambda z, a, n: cart_reward(z @ wide.T, a, n @ wide.T),
    )
    case = wp.Case(subject, wp.collect(subject, 40), 0.05, wp.Streams())
    adapter = fit_adapter(case, subject.model)
    broken, adapted, healthy = (
        wp.run_episodes(s, 10).returns.mean() for s in (subject, adapter.apply(subject), cart())
    )
    assert adapted - broken > 0.9 * (healthy - broken) > 0
    assert adapter.support(case).restores
    assert wp.refit(subject, "predict", wp.collect(subject, 20)).after < 0.05


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda frames: frames, []),
        (lambda frames: frames[:, ::-1], [Image(rows=True)]),
        (lambda frames: frames.swapaxes(1, 2), [Image(transpose=True)]),
    ],
)
def test_a_picture_that_is_turned(change, expected):
    def drawn(place):
        rows, columns = np.mgrid[:12, :12]
        return np.exp(-((rows - place[:, :1, None]) ** 2 + (columns - place[:, 1:, None]) ** 2) / 3)

    def located(latent, action, frames):
        seen = change(frames)
        return np.column_stack([seen.sum(2) @ np.arange(12), seen.sum(1) @ np.arange(12)]) / seen.sum((1, 2))[:, None]

    actions = np.random.default_rng(0).uniform(-0.6, 0.6, (30, 14, 2))
    logs = [wp.Episode(drawn(np.cumsum(np.vstack([[4, 6], moves]), 0)), moves) for moves in actions]
    model = wp.WorldModel(observe=located, predict=lambda z, a: z + a, decode=drawn)
    assert wp.find_repairs(wp.Subject(model, episodes=logs)).fixes == expected


def test_a_gain_that_only_hides_a_bent_or_extra_signal_is_no_cause():
    bent = pendulum(**seeing(lambda o: np.column_stack([o[:, :2], o[:, 2] ** 3])))
    assert wp.find_repairs(bent, DATA).fixes == []
    overpriced = cart(reward=lambda z, a, n: cart_reward(z, a, n) - 20 * a[:, 0] ** 2)
    assert wp.find_repairs(overpriced).fixes == []


def test_a_bonus_that_opposes_the_reward_is_no_wrong_sign():
    def curious(z, a, n):
        return cart_reward(z, a, n) + 30 * np.abs(n[:, 0])

    assert wp.find_repairs(cart(reward=curious)).fixes == []
    assert wp.find_repairs(cart(reward=lambda z, a, n: -cart_reward(z, a, n))).fixes == [Rescale("reward", -1.0)]


def test_a_size_is_stated_only_if_the_steps_fix_it():
    class Relay(Cart):
        def step(self, state, action, noise):
            return super().step(state, np.sign(action), noise)

    def predict(z, a):  # it saturates, so that every large gain gives the same steps
        return cart_step(z, np.tanh(a / 10))

    found = wp.find_repairs(cart(Relay(), predict=predict, reward=None, value=lambda z: -(z[:, 0] ** 2)))
    assert [proposal.doubt for proposal in found.proposals] == [Doubt.LOOSE]


def test_a_refit_corrects_a_model_that_it_could_not_replace():
    class Rough(Cart):
        def step(self, state, action, noise):
            following, reward, done = super().step(state, action, noise)
            return following + 0.3 * np.sin(200 * state), reward, done

    def drifting(z, a):
        return cart_step(z, a) + 0.3 * np.sin(200 * z) + 0.2

    subject, z, a = cart(Rough(), predict=drifting), np.array([[0.5, 0.1]]), np.array([[0.3]])
    fit = wp.refit(subject, "predict")
    assert fit.corrects
    assert fit.apply(subject).model.predict(z, a) == pytest.approx(drifting(z, a) - 0.2, abs=0.01)
    assert not wp.refit(cart(predict=drifting), "predict").corrects


def test_a_few_long_episodes_do_not_hide_misaligned_actions():
    short = wp.run_episodes(cartpole(), 100, behaviour=wp.Random(), record=True).episodes
    balancing = replace(cartpole(), planner=None, policy=lambda z: (z[:, 2] + z[:, 3] > 0) * 1, max_steps=200)
    logs = short + wp.run_episodes(balancing, 6, record=True).episodes
    assert wp.alignment(logs, alpha=1e-3).lag == 0
    late = wp.Episodes([replace(e, actions=np.roll(e.actions, 1, 0)) for e in logs])
    assert wp.alignment(late, alpha=1e-3).lag == 1


def test_an_error_at_few_steps_is_not_taken_for_a_wrong_gain():
    rng = np.random.default_rng(0)
    actions = rng.uniform(-1, 1, (40, 30, 1)) * np.where(rng.random((40, 30, 1)) < 0.12, 1, 0.002)
    states = np.cumsum(np.concatenate([0 * actions[:, :1], actions + 0.06 * rng.normal(size=actions.shape)], 1), 1)

    def doubts(predict, states, actions):
        logs = [wp.Episode(*pair) for pair in zip(states, actions, strict=True)]
        found = wp.find_repairs(wp.Subject(wp.WorldModel(predict=predict), episodes=logs))
        return [proposal.doubt for proposal in found.proposals]

    assert doubts(lambda z, a: z + 20 * a, states, actions) == [Doubt.PATCHY]
    steady = rng.uniform(-1, 1, (40, 30, 1))
    walked = np.cumsum(np.concatenate([0 * steady[:, :1], steady + 0.2 * rng.normal(size=steady.shape)], 1), 1)
    assert doubts(lambda z, a: z + 20 * a, walked, steady) == [None]


def test_an_edit_that_eases_the_latent_at_the_expense_of_the_heads_flatters():
    def misfit(latent, reward):
        return Misfit(np.full((5, 3, 2), [latent, reward]), np.arange(2), np.zeros(2), np.full(2, np.inf))

    windows = SimpleNamespace(measures=[Measure(Via.IMAGINED_LATENT), Measure(Via.REWARD)], intact=misfit(1, 0.3))
    assert flatters(windows, misfit(0.1, 0.9))
    assert not flatters(windows, misfit(0.1, 0.3))


def test_a_gain_that_fits_only_through_an_overflow_is_no_cause():
    rng = np.random.default_rng(0)
    actions = rng.uniform(-1, 1, (40, 20, 1))
    states = 1000 + np.cumsum(
        np.concatenate([0 * actions[:, :1], actions + 0.2 * rng.normal(size=actions.shape)], 1), 1
    )
    logs = wp.Episodes([wp.Episode(*pair) for pair in zip(states, actions, strict=True)])
    for observe, brittle in (
        (lambda z, a, o: np.where(np.abs(o - 3000) < 60, o / 3, o / 9), True),
        (lambda z, a, o: o / 3, False),
    ):
        case = wp.Case(
            wp.Subject(wp.WorldModel(observe=observe, predict=np.add), episodes=logs), logs, 0.05, wp.Streams()
        )
        fix = Observation(gain=3.0)
        with case.running():
            assert _brittle(Guess(case.halves.held, (fix,)), fix) == brittle


def test_an_edit_that_makes_its_own_targets_explains_nothing_while_the_reward_fails():
    rng = np.random.default_rng(0)
    read, mix, push, pay = (rng.normal(size=shape) for shape in ((2, 8), (8, 8), (1, 8), 8))
    untrained = cart(
        observe=lambda z, a, seen: np.sin(5 * seen @ read),
        predict=lambda z, a: np.tanh(0.01 * z @ mix + a @ push),
        reward=lambda z, a, following: following @ pay,
    )
    assert wp.find_repairs(untrained, wp.collect(replace(untrained, planner=None), 40)).fixes == []
