"""Interleaved timing of two ways of doing the same work."""

import statistics
import time


def race(ours, theirs, agree, rounds=3):
    """Median seconds of each side. `agree(our result, their result)` must hold before any time counts."""
    times = ([], [])
    for _ in range(rounds):
        results = []
        for side, spent in zip((ours, theirs), times, strict=True):
            start = time.perf_counter()
            results.append(side())
            spent.append(time.perf_counter() - start)
        if not agree(*results):
            raise AssertionError(f"The two sides disagree: {results}")
    return tuple(map(statistics.median, times))
