"""The CPU time of a default diagnosis against the first release's, and the time to start the command."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import race

RELEASE = "64f7a2a"
_DIAGNOSE = "import sys, worldprobe as wp; print(len(wp.diagnose(sys.argv[1], workers=1).findings))"


def _cpu_seconds(source, subject):
    """And whether there was a finding."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    environment = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", _DIAGNOSE, subject], env=environment, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return sum(after[:2]) - sum(before[:2]), int(done.stdout.split()[-1]) > 0


def against_the_release(subject):
    """It needs the git history."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", RELEASE, "src"], check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        (ours, found), (theirs, was_found) = (_cpu_seconds(Path(root) / "src", subject) for root in (".", folder))
    assert found == was_found, "One has a finding, and the other has none."
    return ours, theirs


def help_against_imports():
    def python(*words):
        return lambda: subprocess.run([sys.executable, *words], capture_output=True).returncode

    return race(
        python("-m", "worldprobe", "--help"), python("-c", "import numpy, gymnasium"), lambda a, b: a == b == 0, 9
    )
