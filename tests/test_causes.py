"""Each cause that can be named is named, and mended where an edit can mend it. Its healthy twin is left alone."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from agents import Cart, cart, cart_reward, cart_step, cartpole, established, steering
from mistakes import MISTAKES, Door, explored, lit, logged

import worldprobe as wp
from worldprobe.checks import catalogue, policy_outputs
from worldprobe.checks.training_logs import _unlike
from worldprobe.diagnosis.settings import Settings
from worldprobe.evidence.deafness import Deafness, Loss, deafness
from worldprobe.fixes import Decode, Renormalise, Straighten
from worldprobe.labs.point_mass_world import agent as point_mass
from worldprobe.repairs import search
from worldprobe.repairs.base import Names
from worldprobe.repairs.families import EDITS
from worldprobe.repairs.outputs import _renormalisations
from worldprobe.zoo.outsiders import sending
from worldprobe.zoo.planting import without_names

NAMING = [check for check in catalogue.CHECKS if any(weight.mistake for weight in check.weights.values())]
SEEN = [
    "action_cast_to_integers",
    "action_clipped_after_scoring",
    "action_scaled_after_scoring",
    "action_squashed_after_scoring",
    "actions_smoothed_after_scoring",
    "angle_taken_from_zero_to_a_turn",
    "effort_charged_twice",
    "endings_not_modelled",
    "gravity_reversed",
    "integrator_unstable",
    "limit_checked_on_one_side",
    "limit_too_tight",
    "one_motor_not_sent",
    "sensors_slower_than_the_controller",
    "speed_clipped_in_the_model",
    "speed_unsigned",
    "trained_on_actions_that_follow_from_the_state",
]
"""A check sees these, and another mistake takes the same path to a finding. `make test-cases` diagnoses them whole."""
SIBLINGS = [
    "motor_saturates",
    "motor_has_a_dead_zone",
    "state_taken_for_a_change",
    "value_trained_with_another_discount",
    "reshaped_in_place_of_transposed",
    "corrections_skipped",
    "frames_stacked_backwards_by_the_encoder",
    "value_left_in_symlog",
    "trained_on_a_channel_that_was_dead",
    "frames_not_divided_by_255",
    "motor_is_rate_limited",
    "reward_left_in_symlog",
    "policy_left_normalised",
    "scores_minimised",
]
"""Another mistake of the same family is diagnosed by default. `make test-cases` diagnoses these too."""


def mean_return(subject):
    return wp.run_episodes(subject, 40, seed=9).returns.mean()


def mistakes_seen(subject):
    settings = Settings(episodes=40)
    case = wp.Case.open(subject, settings.stops, settings.recorded, 1e-3, wp.Streams())
    claims = [(check.sign(claim), claim) for check in NAMING for claim in check.run(case).claims]
    return [claim.summary for sign, claim in claims if sign and sign.mistake]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.heavy) if n in SEEN + SIBLINGS else n for n in MISTAKES]
)
def test_the_cause_is_named(name):
    make, part, words, mended = MISTAKES[name]
    faulty, healthy = make()
    report = wp.diagnose(faulty, episodes=40, workers=1)
    (finding,) = report.findings
    assert (finding.component, finding.basis) == (part, "cause")
    assert words in without_names(finding.summary)
    if mended:
        names = {"wp": wp, "subject": faulty}
        exec(report.repair_code, names)
        before = mean_return(faulty)
        assert mean_return(names["subject"]) - before > 0.9 * (mean_return(healthy) - before)


@pytest.mark.parametrize("name", SEEN)
def test_the_mistake_is_seen(name):
    assert any(MISTAKES[name].words in summary for summary in mistakes_seen(MISTAKES[name].make()[0]))


@pytest.mark.parametrize(
    "name",
    [
        "limit_too_tight",
        "angle_taken_from_zero_to_a_turn",
        "later_action_sent",
        "memory_not_carried",
        "frames_stacked_backwards_by_the_encoder",
        "quaternion_in_the_other_order",
        "motor_saturates",
        "value_left_in_symlog",
        "some_actions_shuffled",
    ],
)
def test_no_mistake_is_seen_in_a_healthy_twin(name):
    assert mistakes_seen(MISTAKES[name].make()[1]) == []


def test_time_limits_that_are_logged_as_endings():
    faulty, _ = logged(lambda episode: replace(episode, terminated=True))
    (summary,) = mistakes_seen(faulty)
    assert "mix termination and truncation" in summary


def test_a_few_shifted_logs_are_not_called_shuffled():
    faulty, _ = logged(lambda episode: replace(episode, actions=np.roll(episode.actions, 1, 0)), count=10)
    assert not [summary for summary in mistakes_seen(faulty) if "belong" in summary]


def test_logs_from_one_corner_are_not_in_other_units():
    live = explored(cart())
    edge = np.quantile(live.observations[:, 0], 0.99)
    corner = [replace(episode, observations=episode.observations / 100 + [edge, 0]) for episode in live]
    assert list(_unlike(wp.Episodes.of(corner), live)) == ["speed"]


def test_logs_that_run_across_resets():
    subject = cart(Cart(noise=0.01))
    logs = explored(subject)
    joined = [
        wp.Episode(np.vstack([one.observations[:-1], other.observations]), np.vstack([one.actions, other.actions]))
        for one, other in zip(logs[:30], logs[30:], strict=True)
    ]
    assert "run across resets" in mistakes_seen(replace(subject, episodes=joined))[0]


def test_a_value_that_counts_on_reward_after_the_end():
    world = Door(0.6, 1.0, 1.0)
    world.pay = lambda state, action, following: np.ones(len(following))
    world.move = lambda state, action: state + 0.1 + 0.02 * action
    (summary,) = mistakes_seen(world.agent(3, value=lambda z: np.full(len(z), 20.0) + 0.01 * z[:, 0]))
    assert "after the episode has ended" in summary


def test_a_value_that_is_wrong_where_the_agent_does_not_go():
    world = Door(2.0, 0.0, 1.0)
    world.reset = lambda noise: 0.2 * noise.uniform(1) - 0.7
    right = world.value(0.95)
    rough = world.agent(3, value=lambda z: right(z) * np.where(z[:, 0] > -0.4, 0.4 + 0.3 * np.sin(9 * z[:, 0]), 1))
    (summary,) = mistakes_seen(rough)
    assert "where the agent does not go" in summary


def test_a_discount_that_is_lower_than_the_values():
    world = Door(2.0, 100.0, 1.0)
    (summary,) = mistakes_seen(replace(world.agent(3, value=world.value(0.95)), discount=0.6))
    assert "about 0.95, but plans are scored with 0.6" in summary


def test_any_number_that_the_planner_exposes_is_tried():
    timid = cart(planner=wp.CEM(8, 24, iterations=2, spread=0.01))
    (finding,) = wp.diagnose(timid, episodes=40, workers=1).findings
    assert finding.component == "planner"
    assert "spread=0.5, not 0.01" in finding.repair.description
    assert timid.planner.spread == 0.01


def test_an_error_that_no_family_fits_is_located():
    def sticky(state, action):
        return cart_step(state, action) * np.where(state[:, :1] > 0.5, [1, -3], 1)

    logs = explored(cart())
    assert established(wp.failures(cart(predict=sticky), episodes=logs)) == {"where"}
    (finding,) = wp.diagnose(wp.Subject(wp.WorldModel(predict=sticky), episodes=logs)).findings
    assert "% of steps where " in finding.evidence[0]
    assert "in predicting speed" in finding.evidence[0]


def test_what_a_function_does_not_notice():
    def read(x):
        return np.column_stack(
            [x[:, 0], np.clip(x[:, 2], -0.5, 1), np.abs(x[:, 3]), np.round(x[:, 4]), np.tanh(x[:, 5])]
        )

    real = np.random.default_rng(0).normal(size=(2000, 6))
    expected = [(Loss.ALL, 1), (Loss.EXTREMES, 2, -0.5, 1.0), (Loss.SIGN, 3), (Loss.DETAIL, 4)]
    assert deafness(read, real[:32], real) == [Deafness(*one) for one in expected]


@pytest.mark.parametrize(
    ("by", "trained_in"),
    [
        ("symexp", lambda x: np.log1p(x)),
        ("symlog", lambda x: np.expm1(x)),
        ("square", np.sqrt),
        ("square root", np.square),
        ("MuZero's inverse", lambda x: np.sqrt(x + 1) - 1 + 0.001 * x),
    ],
)
def test_each_curve_inverts_its_transform(by, trained_in):
    truth = np.array([-40.0, -0.3, 0.0, 2.0, 55.0])
    assert Decode("value", by).convert(np.sign(truth) * trained_in(np.abs(truth))) == pytest.approx(truth, abs=1e-9)


def test_a_fitted_curve_passes_through_its_knots():
    outputs = np.linspace(0, 5, 11)
    curve = Straighten("reward", [0.0, 1.0, 5.0], [0.0, 10.0, 12.0])
    assert curve.convert(outputs) == pytest.approx(np.interp(outputs, curve.outputs, curve.truths))


@pytest.mark.parametrize(
    "fix",
    [Renormalise(by) for by in ("min-max scaling", "scaling to unit length", "layer normalisation", "tanh")]
    + [Renormalise("softmax", group=4)],
)
def test_the_encoders_normalisation_is_recognised(fix):
    torch = pytest.importorskip("torch")
    raw = 2 * np.random.default_rng(0).normal(size=(50, 12))
    normalise = fix.apply(wp.WorldModel(predict=lambda z, a: z)).predict
    assert list(_renormalisations(normalise(raw, None), raw)) == [fix]
    assert list(_renormalisations(normalise(raw, None), normalise(raw[::-1], None))) == []
    assert normalise(torch.tensor(raw), None).numpy() == pytest.approx(normalise(raw, None))


def test_an_encoder_may_ignore_what_the_task_does_not_need():
    class Cluttered(Cart):
        observation_names = state_names = ("position", "speed", "clutter")

        def reset(self, noise):
            return np.hstack([super().reset(noise), noise.normal(1)])

        def step(self, state, action, noise):
            following, reward, ended = super().step(state[:, :2], action, noise)
            return np.hstack([following, 0.9 * state[:, 2:] + 0.1 * noise.normal(1)]), reward, ended

    assert mistakes_seen(cart(Cluttered(), observe=lambda z, a, seen: seen[:, :2])) == []


def test_a_curve_in_the_reward_is_not_taken_for_gains_that_cancel():
    healthy = point_mass()
    squashed = healthy.with_parts(reward=lambda *step: -np.log1p(-healthy.model.reward(*step)))
    assert wp.find_repairs(squashed).fixes == [Decode("reward", "symexp")]
    assert (
        wp.find_repairs(
            healthy.with_parts(reward=lambda *step: np.tanh(3 * healthy.model.reward(*step)).round(1))
        ).fixes
        == []
    )


def regulator(dither):
    return lambda z, rng: np.clip(-z[:, :1] - 1.6 * z[:, 1:2] + dither * rng.normal(size=(len(z), 1)), -1, 1)


class Sticky(Cart):
    max_steps = 40

    def step(self, state, action, noise):
        stuck = (np.abs(state[:, 1:]) < 0.1) & (np.abs(action) < 0.3)
        following, reward, ended = super().step(state, action, noise)
        return np.where(stuck, state * [1, 0], following), reward, ended


@pytest.mark.parametrize(("env", "dither"), [(Cart(noise=0.15), 0.1), (Sticky(), 0.02)], ids=["feedback", "friction"])
def test_a_controllers_sound_logs_show_no_mistake(env, dither):
    logs = wp.run_episodes(replace(cart(env), planner=None, policy=regulator(dither)), 100, record=True).episodes
    assert mistakes_seen(replace(cart(env), episodes=logs)) == []


def test_a_terminal_cost_has_no_discount_and_a_reward_may_be_sampled():
    class Lucky(Cart):
        def step(self, state, action, noise):
            following, reward, ended = super().step(state, action, noise)
            return following, reward + 30 * noise.normal(1)[:, 0], ended

    sampled = cart(Lucky(), reward=lambda z, a, n, rng: cart_reward(z, a, n) + 30 * rng.normal(size=len(z)))
    assert mistakes_seen(sampled) == []
    assert mistakes_seen(cart(value=lambda z: cart_reward(z, 0 * z, z))) == []


def test_a_search_over_plans_of_several_lengths_holds_no_action():
    def choose(score, rng):
        score(np.array([[0], [1]]))
        plans = rng.integers(2, size=(8, 3))
        return float(plans[score(plans).argmax(), 0])

    assert mistakes_seen(cartpole(wp.PerEpisode(lambda: choose, horizon=3))) == []


def test_trying_a_setting_leaves_the_planners_buffers_alone():
    planner = SimpleNamespace(horizon=3, plan=None, spread=0.1, buffer=np.zeros(2))
    other = wp.fixes.Setting("spread", 0.5).apply(cart(planner=planner)).planner
    other.buffer += 1
    assert (other.spread, planner.spread, planner.buffer.sum()) == (0.5, 0.1, 0)


class Stalling(Cart):
    """Its state is the cart's, the last reading, and the time."""

    state_names = ()

    def reset(self, noise):
        return np.pad(np.tile(super().reset(noise), 2), [(0, 0), (0, 1)])

    def observe(self, state, noise):
        return state[:, 2:4]

    def step(self, state, action, noise):
        following, reward, ended = super().step(state[:, :2], action, noise)
        reading = np.where(state[:, 4:] < 5, following, state[:, 2:4])
        return np.hstack([following, reading, state[:, 4:] + 1]), reward, ended


def running_cost(z):
    return cart_reward(z, 0 * z, cart_step(z, 0 * z))


class Governed(Cart):
    def step(self, state, action, noise):
        following, reward, ended = super().step(state, action, noise)
        return np.clip(following, [-np.inf, -0.5], [np.inf, 0.5]), reward, ended


class Geared(Cart):
    def step(self, state, action, noise):
        return super().step(state, np.clip(4 * action, -1, 1), noise)


class Timid(wp.RandomShooting):
    def search(self, score, memory, noise):
        plans = 0.2 * score.actions.from_uniform(noise.uniform(self.samples, self.horizon, 1))
        return plans[np.arange(len(plans)), score(plans).argmax(1)], None


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: sending(cart(), lambda plans: np.nan * plans), "returns NaN although its scores are finite"),
        (lambda: cart(reward=lambda z, a, n: np.where(n[:, 0] > 1, np.inf, 0)), "returns NaN or infinity"),
        (lambda: cart(reward=lambda z, a, n: -(a[:, 0] ** 2)), "ignores the state"),
        (lambda: cart(predict=lambda z, a: z), "imagination stands still"),
        (lambda: cart(predict=lambda z, a: np.hstack([z[:, :1], cart_step(z, a)[:, 1:]])), "never updates position"),
        (lambda: cart(predict=lambda z, a, rng: cart_step(z, a) + rng.normal(size=z.shape)), "predict is too noisy"),
        (lambda: cart(Governed()), "the real speed is held within [-0.5, 0.5]"),
        (lambda: cart(Cart(wall=3), done=lambda z: z[:, 0] > np.inf), "never fires"),
        (lambda: cart(Geared()), "times as strongly as the model thinks. The motors saturate at 0.2"),
        (lambda: cart(planner=Timid(8, 64)), "only a narrow part of the range"),
        (lambda: replace(cart(value=running_cost), discount=0.95), "only one step's reward"),
        (lambda: cart(Stalling()), "from about step 5 they repeat"),
        (lambda: logged(lambda e: replace(e, actions=0 * e.actions))[0], "action[0] stayed constant"),
        (lambda: logged(lambda e: replace(e, actions=e.observations[:-1, :1]))[0], "copies of observation channels"),
    ],
)
def test_mistakes_that_one_look_shows(make, words):
    assert words in mistakes_seen(make())[0]


def test_a_reward_for_staying_alive_may_be_constant():
    class Ledge(Cart):
        def step(self, state, action, noise):
            following, _, ended = super().step(state, action, noise)
            return following, 1.0 - ended, ended

    alive = cart(Ledge(wall=3), reward=lambda z, a, n: np.ones(len(z)), done=lambda z: np.abs(z[:, 0]) > 3)
    assert mistakes_seen(alive) == []


def exact(step, reward=lambda z, a, n: -(n[:, 0] ** 2), **parts):
    """A one-dimensional world, and a model that knows it."""

    class World(Cart):
        state_names = observation_names = ()
        max_steps = 8

        def reset(self, noise):
            return 2 * noise.uniform(1) - 1

        def step(self, state, action, noise):
            following = step(state, action)
            return following, reward(state, action, following), np.zeros(len(state), bool)

    return cart(World(), **{"predict": step, "reward": reward} | parts)


@pytest.mark.parametrize(
    "subject",
    [
        exact(lambda x, a: a - 1.2 * x),
        exact(lambda x, a: a),
        exact(lambda x, a: x + 0.1 * a, lambda z, a, n: 1.0 * (n[:, 0] > 0.9), observe=lambda z, a, seen: seen),
        exact(lambda x, a: x + np.clip(a, -0.5, 0.5), predict=lambda x, a: x + 1.6 * np.clip(a, -0.5, 0.5)),
    ],
    ids=["really swings", "really forgets", "sparse reward", "has the limit"],
)
def test_what_the_real_system_does_too_is_no_mistake(subject):
    assert not [summary for summary in mistakes_seen(subject) if "equation" not in summary]


def test_a_sound_policy_has_no_edit():
    settings = Settings(episodes=40)
    case = wp.Case.open(steering(cart()), settings.stops, settings.recorded, 1e-3, wp.Streams())
    assert policy_outputs.CHECK.run(case).claims in ([], ())


def test_a_discrete_policy_is_relabelled():
    fix = wp.fixes.PolicyOutput(order={-2: -1, -1: -2}, discrete=True)
    subject = fix.apply(replace(cart(), planner=None, policy=lambda z: np.array([-2, -1, 0])))
    assert subject.policy(np.zeros((3, 2))).tolist() == [-1, -2, 0]
    assert "action -2 and action -1 swapped" in fix.words(Names((), ("action",)))[0]


def test_a_zoom_undoes_a_squash():
    picture = np.arange(12.0)[None, :, None] * np.ones((1, 12, 12))
    seen = wp.fixes.Reframe(taller=2.0).apply(wp.WorldModel(predict=cart_step)).observe(None, None, picture)
    assert seen[0, :, 0].tolist() == [3, 3, 4, 4, 5, 5, 6, 6, 7, 7, 8, 8]


def test_gains_that_cancel_and_only_shrink_an_error_are_no_repair():
    def rough(z, a):
        return cart_step(z, a) + np.outer(0.4 * np.sin(3 * z.prod(1)) + 0.3 * np.cos(4 * z[:, 0]), [0, 1])

    assert wp.find_repairs(cart(predict=rough), explored(cart(), behaviour=wp.Random())).fixes == []


def test_the_search_on_pictures_edits_no_single_pixel_and_is_bounded_and_shows_progress(monkeypatch):
    shown = []
    monkeypatch.setattr(search, "announce", lambda label, share: shown.append(share))
    faulty, _ = lit(lambda frames: frames + 0.2)
    case = wp.Case.of(faulty, explored(faulty), 0.05, wp.Streams())
    (fix,) = search.search(case, EDITS).fixes
    assert (fix.offsets, fix.order, fix.gains) == ({}, {}, {}) and fix.offset == pytest.approx(-0.2, abs=0.03)
    assert case.halves.screen.tried < search._MOST_TRIALS
    assert shown == sorted(shown) and 0 < shown[-1] < 1
