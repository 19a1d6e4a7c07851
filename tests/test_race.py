"""Arms, heats, finals, margins and the bound."""

from dataclasses import replace

import numpy as np
import pytest
from agents import Cart, cart, cart_step

import worldprobe as wp
from worldprobe.diagnosis.bound import Bound
from worldprobe.diagnosis.investigation import Round
from worldprobe.diagnosis.race import Entrant, Final, Heats, run_heats
from worldprobe.diagnosis.rulings import _rival
from worldprobe.diagnosis.settings import Settings
from worldprobe.engine.arms import Arm
from worldprobe.repairs.refits import Refit
from worldprobe.repairs.search import Proposal

SETTINGS = Settings()


class Drawn:
    def __init__(self, returns):
        self.returns, self.stops = returns, SETTINGS.looks

    def outcomes(self, stop):
        return self.returns[:stop]


def test_an_arm_that_is_extended_gives_the_episodes_of_one_run():
    subject = cart(Cart(noise=0.05))
    arm = Arm(subject, wp.Streams(3), (4, 10, 30), "arm")
    assert len(arm.outcomes(4)) == arm.count == 4
    assert arm.outcomes(30) == pytest.approx(wp.run_episodes(subject, 30, seed=3).returns)


def test_losers_are_dropped_early_and_one_edit_beats_two():
    broken = cart(predict=lambda z, a: cart_step(z, -a))
    case = wp.Case.open(broken, SETTINGS.stops, SETTINGS.recorded, 0.01, wp.Streams())
    recipes = [[wp.fixes.Action(gain=-2.0), wp.fixes.Action(gain=0.5)], [wp.fixes.Action(gain=-1.0)]]
    two, one, loser = (
        Entrant.of([Proposal(fix) for fix in fixes], case.arm) for fixes in [*recipes, [wp.fixes.Action(gain=2.0)]]
    )
    heats = run_heats(case, [two, loser, one], SETTINGS)
    assert (heats.winner, heats.equals) == (one, [two])
    assert loser.arm.count == SETTINGS.heats[0]


def test_a_final_keeps_its_error_rate_and_stops_early_on_a_clear_gain():
    rng, final = np.random.default_rng(0), Final(wp.Streams(), SETTINGS.looks, 0.0, 1.0)

    def gain(size):
        control = rng.normal(size=100)
        return final.gain(Drawn(control + size + np.exp(0.5) - rng.lognormal(size=100)), Drawn(control), 0.05)

    false_gains = sum(gain(0).exceeds(0) is wp.Verdict.ESTABLISHED for _ in range(200))
    assert wp.stats.rate(false_gains, 200).low < 0.05
    assert np.median([gain(20).units for _ in range(20)]) == SETTINGS.looks[0]


def test_the_looks_spend_the_error_rate_as_obrien_and_fleming_do():
    # The cumulative values for four equal looks, as tabulated for Lan and DeMets's function.
    spent = np.cumsum(wp.stats.spending([25, 50, 75, 100], 0.05))
    assert spent == pytest.approx([0.00009, 0.00557, 0.02363, 0.05], abs=1e-5)


def test_a_rare_gain_is_not_ruled_out():
    rng = np.random.default_rng(1)

    def holds(size):
        own = rng.normal(size=100)
        oracle = own + size * (rng.random(100) < 0.05) + 0.01 * rng.normal(size=100)
        return Bound.of(Drawn(oracle), Drawn(own), SETTINGS.alpha_of_bound, 0.25).holds

    assert np.mean([holds(6.0) for _ in range(200)]) <= 0.02
    assert all(holds(0.0) for _ in range(10))


def test_equal_outcomes_rule_nothing_out():
    assert wp.stats.mean(np.zeros(30)).verdict(0.1) is wp.Verdict.INCONCLUSIVE
    assert wp.stats.paired(np.zeros(30), np.zeros(30), reach=10).high > 1


def test_a_part_is_ruled_out_only_under_the_bound():
    bounded, quick = wp.diagnose(cart(), workers=1), wp.diagnose(cart(), effort="quick", workers=1)
    assert [bounded.pipeline[part] for part in ("dynamics", "objective", "planner", "data")] == [
        "ruled out",
        "ruled out",
        "no sign",
        "not tested",
    ]
    assert wp.Verdict.RULED_OUT not in quick.pipeline.values()


def test_the_default_margin_does_not_hide_a_tripled_cost():
    class Regulated(Cart):
        """It starts at rest on a hilltop, so the floors are very far away."""

        def reset(self, noise):
            return 0.05 * noise.normal(2)

        def step(self, state, action, noise):
            following = 1.25 * cart_step(state, action)
            return following, -(following[:, 0] ** 2), np.zeros(len(state), bool)

    def holding(bias):
        return replace(cart(Regulated()), planner=None, policy=lambda z: -3 * z[:, :1] - 3 * z[:, 1:] + bias)

    good, bad = (wp.run_episodes(holding(bias), 100).returns.mean() for bias in (0.0, 0.06))
    assert 2 < bad / good < 6
    assert wp.compare(holding(0.0), holding(0.06)).worse


@pytest.mark.parametrize("defective", ["dynamics", "objective"])
def test_a_tie_goes_to_the_part_with_a_defect(defective):
    broken = cart(predict=lambda z, a: cart_step(z, -a))
    case = wp.Case.open(broken, SETTINGS.stops, SETTINGS.recorded, 0.01, wp.Streams())
    case.defective = frozenset({wp.Component(defective)})
    entrants = [Entrant.of([Proposal(Refit(part, {"predict": cart_step}))], case.arm) for part in ("predict", "reward")]
    assert run_heats(case, entrants, SETTINGS).winner.components == {defective}


@pytest.mark.parametrize(("low", "high", "stands"), [(6, 12, True), (-2, 3, False)])
def test_a_runner_up_that_wins_keeps_its_rival_unless_that_fell_behind(low, high, stands):
    mirrored, reversed_ = wp.fixes.Observation(gain=-1.0), wp.fixes.Action(gain=-1.0)
    winner = Entrant((Proposal(mirrored, rival=reversed_),), None, wp.Estimate(10, 8, 12, 8))
    other = Entrant((Proposal(reversed_, rival=mirrored),), None, wp.Estimate((low + high) / 2, low, high, 8))
    current = Round(None, None, [winner, other], Heats(winner, [], 1.0, 10.0, above_floor=True))
    assert _rival(winner.proposals[0], current) == (reversed_ if stands else None)
