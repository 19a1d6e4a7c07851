"""Peak memory of large runs, each in a process of its own, and how time grows with size."""

import resource
import subprocess
import sys

import numpy as np

import worldprobe as wp
from benchmarks.timing import race
from worldprobe.labs import point_mass_world as world


def lab_runs():
    with wp.workers(2):
        assert len(wp.run_episodes(world.agent(), 100_000).returns) == 100_000


def million_frames():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(4, 512)).astype(np.float32)
    logs = wp.Episodes(
        [wp.Episode(seen, np.zeros((199, 1))) for seen in rng.normal(size=(5000, 200, 4)).astype(np.float32)]
    )
    model = wp.WorldModel(observe=lambda z, a, seen: np.tanh(seen @ mixing), predict=lambda z, a: z)
    assert wp.probe(wp.Subject(model, episodes=logs), ["observation[0]"], logs).scores[0].score().value > 0.99


def peak_gigabytes(job):
    """Of the job's main process."""
    done = subprocess.run([sys.executable, "-m", "benchmarks.scale", job], check=True, capture_output=True, text=True)
    return float(done.stdout)


def tenfold_episodes():
    def run(count):
        return wp.run_episodes(world.agent(), count).returns[:500]

    return race(lambda: run(5000), lambda: run(500), np.array_equal, rounds=2)


def tenfold_logs():
    def diagnose(steps):
        pushes = np.random.default_rng(0).uniform(-1, 1, (8, steps, 1))
        logs = [wp.Episode(np.vstack([[0.0], push.cumsum(0)]), push) for push in pushes]
        return wp.diagnose(
            wp.Subject(wp.WorldModel(observe=lambda z, a, seen: seen, predict=np.add), episodes=logs)
        ).findings

    return race(lambda: diagnose(20_000), lambda: diagnose(2000), lambda a, b: not a and not b, rounds=1)


if __name__ == "__main__":
    {"lab_runs": lab_runs, "million_frames": million_frames}[sys.argv[1]]()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20))
