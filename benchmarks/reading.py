"""Reading a large CSV file as episodes, against pandas reading it as a table."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import worldprobe as wp
from benchmarks.timing import race


def against_pandas(length):
    """About 95 MB: 17 observations, 6 actions, reward, time, and episodes of `length` rows."""
    rng, rows = np.random.default_rng(0), np.arange(400_000)
    columns = {f"obs_{i}": rng.normal(size=len(rows)).cumsum() for i in range(17)}
    columns |= {f"action_{i}": rng.uniform(-1, 1, len(rows)) for i in range(6)}
    columns |= {"reward": rng.normal(size=len(rows)), "time": 0.02 * (rows % length), "episode": rows // length}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "log.csv"
        pd.DataFrame(columns).to_csv(file, index=False, float_format="%.5f")
        return race(
            lambda: wp.read_episodes(file),
            lambda: pd.read_csv(file),
            lambda ours, theirs: np.array_equal(ours.observations, theirs.filter(like="obs_")),
            rounds=5,
        )
