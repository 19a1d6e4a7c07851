"""How often the default 95% intervals cover the point-mass lab's true effects, and how often they find them."""

import sys

import joblib
import numpy as np

import worldprobe as wp
from worldprobe.labs.point_mass import PointMassLab

# Differences in cost over 40,000 independent runs of the published protocol, each good to about 0.004.
TRUTH = {
    "perception_fault": 0.232,
    "oracle_perception": -0.043,
    "dynamics_fault": 0.081,
    "short_horizon": -0.250,
    "both_faults": 0.167,
    "dynamics_fault_oracle_perception": -0.021,
    "interaction": -0.146,
    "short_horizon_matched": -0.301,
}
STUDIES, EPISODES, TARGET = 1800, 100, 0.92
LARGE_STUDIES, LARGE_EPISODES = 40, 5000


def study(seed: int) -> dict[str, wp.Estimate]:
    return PointMassLab(EPISODES, seed=seed).contrasts()


def large_study(seed: int) -> dict[str, wp.Estimate]:
    return PointMassLab(LARGE_EPISODES, seed=STUDIES + seed).tested()


def sign_found(studies: list[dict[str, wp.Estimate]], name: str) -> float:
    return float(np.mean([min(s[name].low * TRUTH[name], s[name].high * TRUTH[name]) > 0 for s in studies]))


def main() -> int:
    studies = joblib.Parallel(-1)(map(joblib.delayed(study), range(STUDIES)))
    large = joblib.Parallel(-1)(map(joblib.delayed(large_study), range(LARGE_STUDIES)))
    covered, rows = [], []
    for name, true in TRUTH.items():
        covered.append(sum(s[name].low <= true <= s[name].high for s in studies))
        rows.append(
            (name, true, wp.stats.rate(covered[-1], STUDIES), sign_found(studies, name), sign_found(large, name))
        )
    header = ("effect", "truth", "coverage", "sign found", f"in {LARGE_STUDIES} studies of {LARGE_EPISODES:,} runs")
    table = wp.Table(f"{STUDIES} studies of {EPISODES} paired runs", header, rows)
    print(wp.Shown(wp.Section("Calibration", tables=[table])))
    return int(min(covered) < TARGET * STUDIES)


if __name__ == "__main__":
    sys.exit(main())
