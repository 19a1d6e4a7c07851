"""Planning stays on the model's device. Without a GPU that is shown by counting, and on torch's device with no data."""

from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from agents import cart, cart_reward
from scipy import stats
from simulators import PADS, JaxCart, jax_step
from test_backends import DEVICES, Recurrent

import worldprobe as wp
from worldprobe.adapters.backends import BACKENDS
from worldprobe.core.keeping import keeping
from worldprobe.core.scorers import HeldCEM
from worldprobe.engine.deciding import search_on_device
from worldprobe.engine.runtime import running

PLANNERS = [
    wp.RandomShooting(4, 16, warm_start=True),
    wp.CEM(4, 16),
    wp.MPPI(4, 16, iterations=2),
    wp.TDMPC2Planner(3, 16, elites=4, prior_samples=2),
    HeldCEM(wp.CEM(2, 16), 4),
]
FETCHES = ("cpu", "item", "tolist", "__array__", "__bool__", "__int__", "__float__", "__index__", "nonzero")


class Transfers(torch.overrides.TorchFunctionMode):
    """Counts each call that would cross between the host and a GPU."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, arguments=(), named=None):
        name, given = function.__name__, jax.tree.leaves([arguments, named])
        from_host = any(isinstance(one, np.ndarray) for one in given) or name in ("tensor", "as_tensor", "new_tensor")
        self.counts["in"] += from_host or (name == "to" and any(isinstance(one, torch.device) for one in given))
        self.counts["out"] += name in FETCHES
        return function(*arguments, **(named or {}))


def transfers_per_decision(subject):
    counts = []
    for steps in (2, 5):
        with Transfers() as seen:
            wp.run_episodes(replace(subject, max_steps=steps), 5)
        counts.append(seen.counts)
    return [(counts[1][way] - counts[0][way]) / 3 for way in ("in", "out")]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("planner", PLANNERS, ids=lambda planner: type(planner).__name__)
def test_one_transfer_in_and_one_out_for_a_decision(planner, device):
    subject = Recurrent().to(device).subject().with_parts(prior=lambda z: -z["state"][:, :1], search_rows=30)
    assert transfers_per_decision(replace(subject, planner=planner)) == [1, 1]


@pytest.mark.parametrize("device", DEVICES)
def test_refits_add_no_transfer_and_a_planner_on_the_host_does(device):
    subject = Recurrent().to(device).subject()
    episodes = wp.collect(replace(subject, planner=None, max_steps=6), 10)
    refitted = wp.refit(subject, "reward", episodes).apply(wp.refit(subject, "predict", episodes).apply(subject))
    wp.run_episodes(replace(refitted, max_steps=1), 1)  # their weights move once
    assert transfers_per_decision(refitted) == [1, 1]
    assert min(transfers_per_decision(wp.fixes.Scores(2.0).apply(subject))) > 1


@pytest.mark.parametrize("planner", PLANNERS, ids=lambda planner: type(planner).__name__)
def test_a_search_reads_no_value_and_mixes_no_devices(planner, monkeypatch):
    model = wp.WorldModel(
        predict=lambda z, a: z + a[:, :1], reward=lambda z, a, n: n[:, 0], done=lambda z: z[:, 1] > 0, arrays="torch"
    )
    spaces = [cart().env.action_space] + [PADS] * (not isinstance(planner, wp.TDMPC2Planner))
    with running(model) as runtime:
        monkeypatch.setattr(runtime.backend, "device", torch.device("meta"))
        for space in spaces:
            actions, latent, memory = wp.Actions.of(space), torch.zeros(3, 2, device="meta"), None
            for _ in range(2):
                seeds = np.arange(3, dtype=np.uint32)
                plans, memory, counts = search_on_device(cart(planner=planner), actions, runtime, latent, memory, seeds)
                assert plans.is_meta and counts.is_meta and plans.shape == (3, planner.horizon, *space.shape)


@pytest.mark.parametrize("planner", PLANNERS, ids=lambda planner: type(planner).__name__)
def test_the_device_and_the_host_choose_the_same_plans(planner):
    def step(z, a):
        return torch.stack([z[:, 0] + 0.3 * (z[:, 1] + 0.3 * a[:, 0]), z[:, 1] + 0.3 * a[:, 0]], 1)

    subject = replace(cart(planner=planner, predict=step, arrays="torch", dtype=torch.float64), max_steps=4)
    on_device, on_host = (
        wp.run_episodes(subject, 3, behaviour=wp.Agent(subject, scoring=way)) for way in ("imagined", "true")
    )
    assert on_device.returns == pytest.approx(on_host.returns) and on_device.tally == on_host.tally


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_draws_on_a_device_are_independent_and_follow_their_episode(library):
    backend, seeds = BACKENDS[library]([], None), np.arange(40, dtype=np.uint32)
    uniform, other, normal = (
        np.asarray(backend.draw(*one, (50, 10))) for one in ((False, seeds, 1), (False, seeds, 2), (True, seeds, 3))
    )
    assert min(stats.kstest(uniform.ravel(), "uniform").pvalue, stats.kstest(normal.ravel(), "norm").pvalue) > 0.001
    for neighbour in (other, *(np.roll(uniform, 1, axis) for axis in range(3))):
        assert abs(np.corrcoef(uniform.ravel(), neighbour.ravel())[0, 1]) < 0.03
    assert (np.asarray(backend.draw(False, seeds[7:9], 1, (50, 10))) == uniform[7:9]).all()


def test_batches_follow_search_rows_or_else_the_memory_of_the_device():
    sizes = []

    def predict(latent, action):
        sizes.append(len(latent))
        return latent

    wide = {"observe": lambda z, a, seen: np.zeros((len(seen), 4096)), "predict": predict}
    subject = replace(cart(planner=wp.RandomShooting(1, 1000), search_rows=3000, **wide), max_steps=1)
    wp.run_episodes(subject, 6)
    assert sizes == [3000, 3000]
    with running(replace(subject.model, search_rows=None)) as runtime:
        rows = []
        for runtime.backend.memory in (None, 8 * 2**30, 80 * 2**30):
            rows.append(runtime.most_rows(np.zeros((1, 4096))))
    assert rows[0] == 1024 and rows[2] == pytest.approx(10 * rows[1], rel=0.001) and rows[1] > rows[0]


@pytest.mark.parametrize("env", [None, JaxCart()], ids=["decisions", "episodes"])
def test_jax_compiles_once_for_all_arms_of_a_job_and_anew_for_the_next(env):
    traces, gain = [], [1.0]

    def predict(latent, action):
        traces.append(len(latent))
        return jax_step(latent, action, gain[0])

    subject = cart(env, wp.RandomShooting(2, 8), predict=predict, reward=cart_reward, arrays="jax", compiled=True)
    with keeping():
        first, *_ = (wp.run_episodes(subject, count, seed=count).returns for count in (8, 20, 30))
    assert traces == [64, 64]
    gain[0] = -1.0
    assert wp.run_episodes(subject, 8, seed=8).returns.mean() < first.mean()
