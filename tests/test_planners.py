from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from agents import cart, cartpole

import worldprobe as wp


class Bowl:
    """Scores whose best plan is known."""

    def __init__(self, space, best):
        self.actions, self.best = wp.Actions.of(space), np.array(best)

    def proposals(self, count, horizon):
        return None

    def __call__(self, plans):
        assert not self.actions.outside(plans).any()
        return -((plans - self.best) ** 2).reshape(*plans.shape[:2], -1).sum(-1).astype(float)


PLANNERS = [wp.RandomShooting(2, 4000), wp.CEM(2, 100, iterations=8), wp.MPPI(2, 200, iterations=6)]


@pytest.mark.parametrize("planner", PLANNERS, ids=lambda planner: type(planner).__name__)
@pytest.mark.parametrize(
    "score", [Bowl(gym.spaces.Box(1, 3, (1,)), [[1.3], [2.6]]), Bowl(gym.spaces.Discrete(4, start=-1), [2, -1])]
)
def test_planners_find_the_optimum(planner, score):
    plans, _ = planner.plan(score, None, wp.Streams().noise("planner", np.arange(3)))
    assert np.abs(plans - score.best).max() < 0.1


@pytest.mark.parametrize("kind", [wp.RandomShooting, wp.CEM, wp.MPPI])
def test_planners_control_box_and_discrete_tasks(kind):
    subject = cart(planner=kind(horizon=8, samples=64))
    assert (
        wp.run_episodes(subject, 20).returns.mean()
        > 0.25 * wp.run_episodes(subject, 20, behaviour=wp.Idle()).returns.mean()
    )
    assert wp.run_episodes(cartpole(kind(horizon=20, samples=64)), 6).returns.mean() > 50


@pytest.mark.parametrize("kind", [wp.RandomShooting, wp.CEM])
def test_warm_start_helps_a_small_search(kind):
    cold, warm = (wp.run_episodes(cart(planner=kind(12, 6, warm_start=on)), 200).returns for on in (False, True))
    assert wp.stats.paired(warm, cold).low > 0


class Spy:
    """Records the score of one plan of ones."""

    horizon, discount = 4, 0.5

    def plan(self, score, memory, noise):
        self.scores = score(np.ones((len(noise), 1, 4, 1)))
        return np.zeros((len(noise), 1, 1)), None


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({}, 1 + 0.5 * 2 + 0.25 * 3 + 0.125 * 4),
        ({"value": lambda z: 16 * z[:, 0]}, 3.25 + 4),
        ({"value": lambda z: z[:, 0] * np.nan, "done": lambda z: z[:, 0] >= 2}, 1 + 0.5 * 2),
        ({"done": lambda z: np.full(len(z), 0.5)}, 1 + 0.25 * 2 + 0.25**2 * 3 + 0.25**3 * 4),
        ({"reward": None, "distance": lambda z: z[:, 0]}, -4),
    ],
)
def test_a_plans_score_has_its_closed_form(parts, expected):
    counter = {"observe": lambda z, a, o: np.zeros((len(o), 1)), "predict": np.add, "reward": lambda z, a, n: n[:, 0]}
    spy = Spy()
    wp.run_episodes(replace(cart(planner=spy, **counter | parts), max_steps=1), 2)
    assert spy.scores == pytest.approx(np.full((2, 1), expected))


def test_a_planner_written_for_one_episode_keeps_its_own_state():
    made = []

    def start():
        made.append(calls := [])

        def choose(score, rng):
            calls.append(plans := rng.uniform(-1, 1, (64, 6, 1)))
            return plans[score(plans).argmax(), 0]

        return choose

    subject = cart(planner=wp.PerEpisode(start, horizon=6))
    runs = wp.run_episodes(subject, 5)
    assert [len(calls) for calls in made] == [20] * 5
    assert runs.returns.mean() > 0.3 * wp.run_episodes(subject, 5, behaviour=wp.Idle()).returns.mean()


@pytest.mark.parametrize("settings", [{"horizon": 0}, {"samples": 2.5}, {"discount": 1.5}, {"iterations": 0}])
def test_bad_settings_are_named(settings):
    with pytest.raises(wp.InputError, match=next(iter(settings))):
        wp.CEM(**{"horizon": 5, "samples": 5, **settings})
