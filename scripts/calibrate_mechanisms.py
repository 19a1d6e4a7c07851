"""Subspace search on hierarchical equality, and the recovery of planted sparse features, over several seeds."""

import sys
from pathlib import Path

import numpy as np

import worldprobe as wp

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from equality import RECIPES, accuracies, network
from test_sparse_features import planted, recovered

FIRST_SEED = int(sys.argv[1]) if len(sys.argv) > 1 else 300
SEEDS = range(FIRST_SEED, FIRST_SEED + 10)

for name, recipe in RECIPES.items():
    ours, plain = np.transpose([accuracies(network(seed, *recipe)) for seed in SEEDS])
    print(f"Trained {name}: ours {np.sort(ours).round(3)}, plain {np.sort(plain).round(3)}", flush=True)
for count, width, active in ((48, 24, 3), (100, 20, 3), (160, 40, 5), (192, 32, 4)):
    for features in (None, count):
        shares = []
        for seed in SEEDS[:5]:
            directions, _, values = planted(seed, count, width, active)
            shares.append(recovered(wp.sparse_features(values, features=features, k=active), directions))
        print(f"{count} in {width} units, {active} at a time, {features=}: {np.round(shares, 3)} recovered", flush=True)
