"""Print each benchmark. Name some, as in `python -m benchmarks ridge gpt2`, to run only those."""

import sys
from pathlib import Path

from benchmarks import closed_loop, instruments, point_mass, reading, release, scale, search

DEMO, TRAINED = "src/worldprobe/demo/agent.py", "../shared/agents/subjects.py"
NEED_SHARED = ("cheetah", "pixels", "overhead-full")


def faster(times):
    return f"{times[1] / times[0]:.3g} times as fast ({times[0]:.3g} s against {times[1]:.3g} s)"


def share(times):
    return f"{times[0] / times[1]:.1%} of {times[1]:.3g} s"


def longer(times):
    return f"{times[0] / times[1]:.3g} times as long ({times[0]:.3g} s against {times[1]:.3g} s)"


def memory(gigabytes):
    return f"{gigabytes:.2f} GB at most"


BENCHMARKS = {
    "healthy": ("5", faster, lambda: release.against_the_release(f"{DEMO}:healthy")),
    "faulty": ("5", faster, lambda: release.against_the_release(f"{DEMO}:subject")),
    "cheetah": ("5", faster, lambda: release.against_the_release(f"{TRAINED}:cheetah")),
    "pixels": ("5", faster, lambda: release.against_the_release(f"{TRAINED}:pendulum_pixels")),
    "lab": ("250", faster, point_mass.from_the_command_line),
    "lab-jax": ("1,000", faster, point_mass.in_jax),
    "mppi": ("3.5", faster, lambda: closed_loop.against_pytorch_mppi(compiled=False)),
    "mppi-compiled": ("6", faster, lambda: closed_loop.against_pytorch_mppi(compiled=True)),
    "overhead": ("15% or less", share, lambda: closed_loop.overhead(closed_loop.small_agent(), 32)),
    "overhead-full": ("5% or less", share, lambda: closed_loop.overhead(closed_loop.full_size_agent(), 4)),
    "help": ("2", longer, release.help_against_imports),
    "workers": ("1.7", faster, closed_loop.two_workers),
    "ridge": ("5", faster, instruments.ridge),
    "gru-1": ("5", faster, lambda: instruments.gru_units(1)),
    "gru-32": ("1.1", faster, lambda: instruments.gru_units(32)),
    "gpt2": ("2", faster, instruments.gpt2_heads),
    "attribution": ("20", faster, instruments.gpt2_attribution),
    "attribution-checked": ("20", faster, lambda: instruments.gpt2_attribution(checked=True)),
    "csv": ("2", longer, lambda: reading.against_pandas(1000)),
    "csv-short": ("2", longer, lambda: reading.against_pandas(50)),
    "search": ("none", share, lambda: search.share_of_search(search.lstm_agent())),
    "gradients": ("none", faster, lambda: search.adapter_by_gradients(search.lstm_agent())),
    "memory-lab": ("2 GB", memory, lambda: scale.peak_gigabytes("lab_runs")),
    "memory-probe": ("2 GB", memory, lambda: scale.peak_gigabytes("million_frames")),
    "tenfold-episodes": ("10", longer, scale.tenfold_episodes),
    "tenfold-logs": ("10", longer, scale.tenfold_logs),
}

for name in sys.argv[1:] or BENCHMARKS:
    if name in NEED_SHARED and not Path(TRAINED).exists():
        print(f"{name:17} skipped: {TRAINED} is not there")
        continue
    target, words, measure = BENCHMARKS[name]
    print(f"{name:17} {words(measure())}; target {target}", flush=True)
