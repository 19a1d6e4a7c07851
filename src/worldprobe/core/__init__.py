"""The vocabulary: models, subjects, planners, episodes and statistics."""

import lazy_loader

# `worldprobe.nests` and `worldprobe.stats` are resolved as attributes of this package.
__getattr__, __dir__, _ = lazy_loader.attach(__name__, submodules=["nests", "stats"])
