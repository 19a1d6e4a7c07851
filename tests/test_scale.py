import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from agents import ROOT, Cart, cart, cart_step, pendulum
from distributed import Client, LocalCluster
from test_backends import Recurrent, jax_cart

import worldprobe as wp
from worldprobe.engine import runs


def noisy():
    weights = np.random.default_rng(0).normal(size=(2, 64))
    return cart(
        Cart(noise=0.05),
        predict=lambda z, a, rng: cart_step(z, a) + 1e-3 * np.tanh(z @ weights) @ weights.T * rng.random(z.shape),
    )


def outcome(subject, episodes=700):
    found = wp.run_episodes(replace(subject, max_steps=4), episodes, record=10)
    return found.returns.tobytes(), found.episodes.digest(), found.tally


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None, "scheduler_port": 0}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=2, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.parametrize(
    ("make", "episodes"),
    [(noisy, 700), (pendulum, 120), pytest.param(lambda: Recurrent().subject(), 300, marks=pytest.mark.heavy)],
)
def test_results_are_bit_identical_wherever_they_run(client, make, episodes):
    subject = make()
    alone = outcome(subject, episodes)
    for place in ({"count": 2}, {"dask": client}, {"dask": client.scheduler.address}):
        with wp.workers(**place):
            assert outcome(subject, episodes) == alone


def test_workers_do_not_carry_a_subject_over_to_the_next_run():
    gain = np.ones(1)
    subject = cart(predict=lambda z, a: cart_step(z, gain * a))
    for value in (1, -1):
        gain[0] = value
        alone = outcome(subject)
        with wp.workers(2):
            assert outcome(subject) == alone


def test_a_simulator_sets_its_own_block(blocks_run):
    simulator = Cart()
    usual = outcome(cart(simulator), 20)[0]
    simulator.block = 4
    assert (outcome(cart(simulator), 20)[0], len(blocks_run)) == (usual, 1 + 5)
    simulator.block = 0
    assert outcome(cart(simulator), 20)[0] == usual


def dying(marker):
    """A subject whose first worker process is killed in mid-block."""
    home = os.getpid()

    def predict(latent, action):
        if os.getpid() != home and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return cart_step(latent, action)

    return cart(predict=predict)


@pytest.mark.parametrize("where", ["local", "dask"])
def test_a_lost_worker_changes_nothing(client, tmp_path, where):
    with wp.workers(2, dask=client if where == "dask" else None):
        assert outcome(dying(tmp_path / "died"), 1500) == outcome(cart(), 1500)
    assert (tmp_path / "died").exists()


def test_a_subject_that_cannot_travel():
    lock = threading.Lock()
    subject = cart(predict=lambda z, a: cart_step(z, a) if lock else None)
    with wp.workers(2), pytest.raises(wp.InputError, match="cannot be sent to workers"):
        outcome(subject)


def test_a_killed_diagnosis_resumes_to_the_same_report(tmp_path):
    (tmp_path / "agent.py").write_text(
        "from agents import *\ngain = -1\nsubject = cart(predict=lambda z, a: cart_step(z, gain * a))"
    )

    def start(out, workers):
        words = [
            sys.executable,
            "-m",
            "worldprobe",
            "diagnose",
            "agent.py",
            "--out",
            out,
            "--episodes",
            "600",
            "--workers",
            workers,
        ]
        return subprocess.Popen(
            words,
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def chunks():
        return {file: file.stat().st_mtime_ns for file in (tmp_path / "killed/.chunks").glob("*.npz")}

    assert start("whole", "2").wait() == 0
    before = {}
    for count in (8, 16):
        process = start("killed", "1")
        while len(chunks()) < count and process.poll() is None:
            time.sleep(0.01)
        process.kill()
        assert process.wait() != 0
        assert before.items() <= chunks().items()
        assert len(chunks()) < count + 8
        before = chunks()
    assert start("killed", "1").wait() == 0
    assert sorted(file.name for file in (tmp_path / "killed").iterdir()) == ["report.html", "report.json"]
    assert (tmp_path / "killed/report.json").read_bytes() == (tmp_path / "whole/report.json").read_bytes()


@pytest.fixture
def blocks_run(monkeypatch):
    calls, real = [], runs.run_block
    monkeypatch.setattr(runs, "run_block", lambda *given, **named: calls.append(1) or real(*given, **named))
    return calls


def test_no_stale_chunk_is_reused(tmp_path, blocks_run):
    layer, late, file = torch.nn.Linear(1, 1), np.ones(1), tmp_path / "gain"
    file.write_text("1")

    def predict(latent, action):
        # `late` matters only far from the start, where a few trial steps never go.
        return cart_step(latent, action * float(file.read_text()) * layer.weight.item()) + late * (np.abs(latent) > 50)

    def reruns(subject=None, **options):
        blocks_run.clear()
        with wp.checkpoints(tmp_path / "chunks"):
            wp.run_episodes(subject or cart(predict=predict), **{"episodes": 4} | options)
        return bool(blocks_run)

    assert reruns()
    assert not reruns()
    for change in (lambda: layer.weight.data.add_(1e-6), lambda: late.fill(2), lambda: file.write_text("2")):
        change()
        assert reruns()
        assert not reruns()
    for other in ({"planner": wp.CEM(8, 25, iterations=2)}, {"env": Cart(wall=9)}, {"done": lambda z: z[:, 0] > 99}):
        assert reruns(cart(predict=predict, **other))
    assert all(
        reruns(**options) for options in ({"seed": 1}, {"episodes": 5}, {"record": True}, {"behaviour": wp.Idle()})
    )
    for chunk in (tmp_path / "chunks").iterdir():
        chunk.write_bytes(chunk.read_bytes()[:100])
    assert reruns()


def test_a_request_that_cannot_fit_is_refused_at_once():
    with pytest.raises(wp.InputError, match="Lower record="):
        wp.run_episodes(cart(), 10**7, record=True)
    with pytest.raises(wp.InputError, match="Lower episodes"):
        wp.run_episodes(cart(), 10**9)
    with pytest.raises(wp.InputError, match="samples"):
        wp.run_episodes(cart(planner=wp.CEM(1000, 10**7)), 100)


def test_compiled_imagination_gives_the_same_scores():
    plain = jax_cart(1.0).with_parts(
        predict=lambda z, a: z + 0.3 * (z[:, 1:] * np.array([1, 0]) + a * np.array([0.3, 1])),
        done=lambda z: z[:, 0] > 2.5,
        value=lambda z: -(z[:, 1] ** 2),
    )
    assert wp.run_episodes(plain.with_parts(compiled=True), 6).returns == pytest.approx(
        wp.run_episodes(plain, 6).returns, rel=1e-4
    )


def test_a_compiled_stochastic_model_repeats():
    subject = replace(jax_cart(1.0).with_parts(compiled=True), max_steps=3)
    assert np.array_equal(*(wp.run_episodes(subject, 4).returns for _ in range(2)))


def test_a_change_to_an_imported_module_never_reaches_workers_unnoticed(tmp_path, monkeypatch):
    (tmp_path / "neighbour_of_agent.py").write_text("GAIN = 1\ndef step(z, a):\n    return z + GAIN * a")
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("neighbour_of_agent")
    module.GAIN, subject = -1, cart(predict=module.step)
    with wp.workers(2), pytest.raises(wp.InputError, match="other results there"):
        outcome(subject)
    alone = outcome(subject)
    monkeypatch.setattr("worldprobe.engine.pools.WORTH_STARTING", 0)
    with wp.workers():
        assert outcome(subject) == alone


@pytest.mark.parametrize("when", ["made", "late", "variable"])
def test_blocks_are_not_reused_after_the_environments_settings_change(tmp_path, monkeypatch, when):
    file = tmp_path / "task.txt"

    class Configured(gym.Wrapper):
        def __init__(self):
            super().__init__(gym.make("Pendulum-v1", max_episode_steps=10))
            self.steps = 0
            self.bonus = float({"made": file.read_text, "late": int, "variable": lambda: os.getenv("BONUS")}[when]())

        def step(self, action):
            seen, _, *rest = self.env.step(action)
            self.steps += 1
            if self.steps == 8 and when == "late":
                self.bonus = float(file.read_text())
            return seen, self.bonus * (self.steps == 9), *rest

    subject = wp.Subject(wp.WorldModel(predict=lambda z, a: z), env=Configured)
    for bonus, files in ((1, 1), (1, 1), (20, 2 - (when == "late"))):
        if not file.exists() or file.read_text() != str(bonus):
            file.write_text(str(bonus))
        monkeypatch.setenv("BONUS", str(bonus))
        with wp.checkpoints(tmp_path / "chunks"):
            assert list(wp.run_episodes(subject, 2, behaviour=wp.Idle()).returns) == [bonus] * 2
        assert len(list((tmp_path / "chunks").iterdir())) == files
