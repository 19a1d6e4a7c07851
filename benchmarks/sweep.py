"""Times every command and instrument on a small and a large input, the worst gap first.

The gap is the time outside the model's functions and the simulator; for a command, which has a process of its own,
it is all of the time. Name some rows to run only those.
"""

import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import av
import gymnasium as gym
import numpy as np
import pandas as pd
import torch

import worldprobe as wp


class Sized:
    """An untrained recurrent agent of some width, in a linear system of some channels, and a clock on both."""

    def __init__(self, width, channels, steps, episodes, folder):
        self.channels, self.steps, self.count, self.folder, self.inside = channels, steps, episodes, folder, 0.0
        torch.manual_seed(0)
        self.read, self.cell = torch.nn.GRUCell(channels, width), torch.nn.GRUCell(2, width)
        self.decoder, head = torch.nn.Linear(width, channels), torch.nn.Linear(width, 1)
        parts = {
            "observe": lambda z, a, seen: self.read(seen, z),
            "predict": lambda z, a: self.cell(a, z),
            "reward": lambda z, a, following: head(following)[:, 0],
            "decode": lambda z: self.decoder(z),
        }
        model = wp.WorldModel(**{name: self.timed(part) for name, part in parts.items()}, arrays="torch")
        self.subject = wp.Subject(model, planner=wp.CEM(3, 8, iterations=2), env=_Linear(self))
        self.actor = replace(self.subject, planner=None, policy=lambda z: z[:, :2].tanh())

    def timed(self, function):
        def run(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            self.inside += time.perf_counter() - start
            return result

        return run

    @cached_property
    def logs(self):
        return wp.collect(replace(self.subject, planner=None), self.count)

    @cached_property
    def pairs(self):
        return wp.match(self.logs, on=[self.logs.state_names[0]], pairs=self.count // 2)

    @cached_property
    def csv(self):
        moves, file = self.logs.origin, self.folder / "logs.csv"
        columns = {f"obs_{index}": column for index, column in enumerate(self.logs.observations[moves].T)}
        pd.DataFrame(columns | {"action": self.logs.actions[:, 0], "episode": self.logs.episode}).to_csv(
            file, index=False
        )
        return file

    @cached_property
    def film(self):
        """A model with no encoder, of a picture that rolls sideways: 32 pixels wide, or 128."""
        side, rng = 32 if self.count < 100 else 128, np.random.default_rng(0)
        scenes = rng.integers(255, size=(32, side // 8, side // 8, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
        clips = [wp.Episode(np.stack([np.roll(scene, step, 1) for step in range(21)])) for scene in scenes]
        return wp.Subject(wp.WorldModel(predict=self.timed(lambda z, a: np.roll(z, 1, 2))), episodes=clips)

    @cached_property
    def mp4(self):
        with av.open(str(file := self.folder / "clip.mp4"), "w") as container:
            stream = container.add_stream("libx264", 30)
            stream.codec_context.height, stream.codec_context.width = self.film.logs.observations.shape[1:3]
            for frame in self.film.logs.observations:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
            container.mux(stream.encode())
        return file

    @cached_property
    def report(self):
        return wp.Report.of(wp.rollouts(self.subject, self.logs), wp.floors(self.subject, 8))


class _Linear:
    action_space = gym.spaces.Box(-1.0, 1.0, (2,))

    def __init__(self, sized):
        self.channels, self.max_steps = sized.channels, sized.steps
        motors = np.random.default_rng(0).normal(size=(2, sized.channels))
        self._step = sized.timed(lambda state, action: 0.9 * state + 0.2 * action @ motors)

    def reset(self, noise):
        return noise.normal(self.channels)

    def observe(self, state, noise):
        return state

    def step(self, state, action, noise):
        return self._step(state, action), -(state**2).mean(1), np.zeros(len(state), bool)


def command(*words):
    subprocess.run([sys.executable, "-m", "worldprobe", *map(str, words)], check=True, capture_output=True)


def _deployed(s):
    real = wp.Deployed(lambda: None, lambda seen: np.zeros(2))
    return wp.check_deployed(replace(s.actor, deployed=real), s.count // 4)


def _noisy(s):
    return s.subject.with_parts(predict=lambda z, a: s.subject.model.predict(z, a) + 0.01 * torch.randn_like(z))


def _parameters(s):
    def step(state, action, parameters):
        return parameters["leak"] * state + parameters["gain"] * action.sum(1, keepdims=True)

    return wp.fit_parameters(
        wp.Subject(wp.WorldModel(predict=step, parameters={"leak": 0.5, "gain": 1.0}), episodes=s.logs)
    )


def _both(s):
    return s.subject, s.subject.with_parts(predict=lambda z, a: s.subject.model.predict(z, -a))


DEMO = "src/worldprobe/demo/agent.py"
UNITS = wp.Latent(units=[0, 1])
WORK = {
    "run_episodes": lambda s: wp.run_episodes(s.subject, s.count),
    "collect": lambda s: wp.collect(s.subject, s.count),
    "floors": lambda s: wp.floors(s.subject, s.count),
    "controls": lambda s: wp.controls(s.subject),
    "audit": lambda s: wp.audit(s.subject, s.count // 4),
    "sweep_planner": lambda s: wp.sweep_planner(s.subject, s.count // 8),
    "substitute": lambda s: wp.substitute(s.subject, dynamics=_both(s)[1].model.predict, episodes=s.count // 2),
    "compare": lambda s: wp.compare(*_both(s), s.count // 2),
    "check_deployed": _deployed,
    "latents": lambda s: wp.latents(s.subject, s.logs),
    "vitals": lambda s: wp.vitals(s.subject, s.logs),
    "rollouts": lambda s: wp.rollouts(s.subject, s.logs),
    "heads": lambda s: wp.heads(s.subject, s.logs),
    "collapse": lambda s: wp.collapse(s.subject, s.logs),
    "sufficiency": lambda s: wp.sufficiency(s.subject, s.logs),
    "failures": lambda s: wp.failures(s.subject, "predict", s.logs),
    "uncertainty": lambda s: wp.uncertainty(_noisy(s), s.logs),
    "imagined_return": lambda s: wp.imagined_return(s.actor, s.logs),
    "view": lambda s: wp.view(s.subject, s.logs),
    "cost_landscape": lambda s: wp.cost_landscape(s.subject, s.logs),
    "video": lambda s: wp.video(s.film),
    "surprise": lambda s: wp.surprise(s.film),
    "sensitivity": lambda s: wp.sensitivity(s.film),
    "read_video": lambda s: np.asarray(wp.read_video(s.mp4)),
    "diagnose, pictures": lambda s: wp.diagnose(s.film),
    "alignment": lambda s: wp.alignment(s.logs),
    "inspect": lambda s: wp.inspect(s.logs),
    "find_repairs": lambda s: wp.find_repairs(s.subject, s.logs),
    "refit": lambda s: wp.refit(s.subject, "predict", s.logs),
    "probe": lambda s: wp.probe(s.subject, s.logs.state_names[:3], s.logs),
    "probe_arrays": lambda s: wp.probe_arrays(s.logs.observations, {"x": s.logs.states[:, 0]}, s.logs.frame_episode),
    "usage": lambda s: wp.usage(s.subject, s.logs.state_names[:1], s.logs, runs=s.count // 8),
    "match": lambda s: wp.match(s.logs, on=s.logs.state_names[:1], pairs=s.count),
    "ablate": lambda s: wp.ablate(wp.Imagined(s.subject, s.logs), UNITS),
    "patch": lambda s: wp.patch(wp.Decisions(s.subject, s.pairs[0]), UNITS, s.pairs[1]),
    "dose_sweep": lambda s: wp.dose_sweep(wp.Decisions(s.subject, s.pairs[0]), UNITS, s.pairs[1]),
    "steer": lambda s: wp.steer(s.subject, wp.Latent(units=0), s.logs, runs=s.count // 8),
    "attribute": lambda s: wp.attribute(wp.Imagined(s.subject, s.logs), wp.Latent(each=1)),
    "find_subspace": lambda s: wp.find_subspace(wp.Imagined(s.subject, s.logs, at=0), wp.Latent(), rank=2),
    "sparse_features": lambda s: wp.sparse_features(s.subject, episodes=s.logs, runs=s.count // 8),
    "residuals": lambda s: wp.residuals(s.subject, s.logs),
    "fit_parameters": _parameters,
    "timeline": lambda s: wp.timeline(dict(enumerate(_both(s))), s.count // 8),
    "read_episodes": lambda s: wp.read_episodes(s.csv),
    "Report.save": lambda s: wp.Report.load(s.report.save(s.folder / "saved").parent),
    "diagnose": lambda s: wp.diagnose(s.subject, effort="quick", workers=1, out=s.folder / "report"),
    "replay": lambda s: wp.replay(s.folder / "report", subject=s.subject) if s.count < 100 else None,
    "worldprobe inspect": lambda s: command("inspect", s.csv),
    "worldprobe lab point-mass": lambda s: command(
        "lab", "point-mass", "--episodes", s.count, "--out", s.folder / "lab"
    ),
    "worldprobe demo": lambda s: command("demo", "--out", s.folder / "demo", *["--quick"] * (s.count < 100)),
    "worldprobe compare": lambda s: command("compare", f"{DEMO}:healthy", DEMO, "--episodes", s.count),
    "worldprobe zoo": lambda s: command(
        "zoo", "--agent", DEMO + ":healthy", "--only", "as-trained", "--episodes", s.count
    ),
    "worldprobe lab readout": lambda s: command("lab", "readout"),
}


def seconds(work, sized):
    """In all, and outside the model and the simulator."""
    before, start = sized.inside, time.perf_counter()
    if isinstance(result := work(sized), wp.Result):
        result.section()
    total = time.perf_counter() - start
    return total, total - (sized.inside - before)


def main(names):
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        sizes = Sized(16, 4, 20, 32, Path(small)), Sized(256, 24, 100, 200, Path(large))
        for sized in sizes:
            assert sized.pairs and sized.csv and sized.mp4 and sized.report
        rows = [(name, *(seconds(WORK[name], sized) for sized in sizes)) for name in names or WORK]
    print("| Work | Small, seconds | Large, seconds | Of those, outside the model |\n|---|---|---|---|")
    for name, (few, _), (many, gap) in sorted(rows, key=lambda row: -row[2][1]):
        print(f"| `{name}` | {few:.2f} | {many:.2f} | {gap:.2f} |")


if __name__ == "__main__":
    main(sys.argv[1:])
