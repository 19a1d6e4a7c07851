"""What a run depended on. It holds no time of day, so that the same seed gives the same report."""

import dataclasses
import hashlib
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from worldprobe.adapters.fingerprints import fingerprint
from worldprobe.core import randomness
from worldprobe.core.episodes import Episodes
from worldprobe.core.model import PARTS
from worldprobe.core.planners import Sampler
from worldprobe.core.subject import Subject
from worldprobe.diagnosis.settings import Settings

_ALWAYS = ("worldprobe", "numpy", "scipy", "gymnasium")


def manifest(subject: Subject, settings: Settings, source: tuple[Path, str] | None, out: Path | None) -> dict[str, Any]:
    used = [*_ALWAYS, *(name for name in ("torch", "jax", "mujoco") if name in sys.modules)]
    planner, logs = subject.planner, subject.episodes if isinstance(subject.episodes, Episodes) else None
    described = repr(planner) if isinstance(planner, Sampler) else type(planner).__name__
    return {
        "versions": {"python": platform.python_version(), **{name: metadata.version(name) for name in used}},
        "platform": f"{platform.system()} {platform.machine()}",
        "bit_generator": randomness.BIT_GENERATOR,
        "seed": settings.seed,
        "seed_schedule": randomness.SEED_SCHEDULE,
        "settings": dataclasses.asdict(settings),
        "subject": {
            "file": source and str(source[0]),
            "name": source and source[1],
            "sha256": source and hashlib.sha256(source[0].read_bytes()).hexdigest(),
            "directory": source and str(Path.cwd()),
            "report_in": source and out and str(out.resolve().parent),
            "model_sha256": fingerprint([subject.model, subject.policy, subject.planner]),
            "environment_sha256": fingerprint([subject.env, subject.max_steps]),
            "parts": [name for name in PARTS if getattr(subject.model, name) is not None],
            "parameters": dict(subject.model.parameters),
            "arrays": subject.model.arrays,
            "dt": subject.model.dt,
            "planner": described if planner else subject.policy and "policy",
        },
        "data": logs
        and {"sha256": logs.sample().digest(), "episodes": len(logs), "transitions": int(logs.lengths.sum())},
    }
