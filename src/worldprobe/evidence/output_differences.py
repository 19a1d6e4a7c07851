"""How far two subjects' functions differ on the same recorded steps, whichever of them is more accurate."""

from dataclasses import replace

import numpy as np

from worldprobe.core import angles, nests, stats
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.engine.deciding import policy_actions
from worldprobe.engine.imagination import encode
from worldprobe.engine.runtime import running
from worldprobe.evidence.experience import Units, action_space, sample_rows
from worldprobe.evidence.readings import read_head

ROUND_OFF = 1e-5
"""Relative differences below this are within about 100 times single-precision round-off."""
MAX_ROWS, MIN_ROWS, MAX_VALUES = 2000, 64, 2**21
_MIN_CHANNEL_SCALE = 0.01
"""As a fraction of the whole output's magnitude. A channel that is nearly zero holds the others' round-off."""
_HEAD_LABELS = {"reward": "rewards", "done": "termination probabilities", "value": "values"}
_PREDICTIONS = "one-step predictions"


def _compute_outputs(subject: Subject, data: Episodes, rows: Array, streams: Streams) -> dict[str, Array]:
    """Return each output that does not depend on the latent's basis at the transitions `rows`, `[rows, width]`."""
    outputs = {}
    with running(subject.model, subject.policy) as runtime:
        latents = encode(runtime, data, streams)
        latent = nests.take(latents, data.origin[rows])
        runtime.seed(streams, "outputs")
        if subject.model.has("decode"):
            next_latent = runtime.predict(latent, runtime.put(data.actions[rows]))
            outputs[_PREDICTIONS] = runtime.decode(next_latent, data.observations)
        for head, label in _HEAD_LABELS.items():
            if subject.model.has(head):
                outputs[label] = read_head(runtime, head, latents, data, rows)
        if subject.policy is not None:
            outputs["policy actions"] = policy_actions(runtime, latent, action_space(subject, data).shape)
    return {label: np.asarray(values, np.float64).reshape(len(rows), -1) for label, values in outputs.items()}


def _compute_relative_difference(first: Array, second: Array, periods: Array) -> Array:
    """Return `second - first` per channel magnitude. A value that is finite in only one of them differs by 1."""
    is_first_finite, is_second_finite = np.isfinite(first), np.isfinite(second)
    first, second = (np.where(is_first_finite & is_second_finite, values, 0.0) for values in (first, second))
    mean_squares = (first**2 + second**2).mean(0) / 2
    scale = np.sqrt(np.maximum(mean_squares, _MIN_CHANNEL_SCALE**2 * mean_squares.mean()))
    return angles.difference(second, first, periods) / np.where(scale > 0, scale, 1.0) + (
        is_first_finite != is_second_finite
    )


def measure_output_differences(
    first: Subject, second: Subject, data: Episodes, streams: Streams, alpha: float
) -> dict[str, Estimate]:
    """Return, by output, the root mean square difference of the two subjects as a fraction of the output's magnitude.

    The square is estimated as the product of the differences under two independent seeds, so that a stochastic
    model's sampling noise does not count as a difference.
    """
    units = Units.of(data)
    row_count = int(np.clip(MAX_VALUES // nests.width(data.observations), MIN_ROWS, MAX_ROWS))
    rows = sample_rows(np.flatnonzero(units.labels >= 0), row_count, streams.generator("outputs"))
    draws = [
        [_compute_outputs(subject, data, rows, streams.fresh(f"outputs {draw}")) for subject in (first, second)]
        for draw in range(2)
    ]
    labels = [label for label in draws[0][0] if label in draws[0][1]]
    differences = {}
    for label in labels:
        periods = angles.periods(data) if label == _PREDICTIONS else np.zeros(draws[0][0][label].shape[1])
        one, other = (_compute_relative_difference(left[label], right[label], periods) for left, right in draws)
        square = stats.grouped_ratio((one * other).mean(1), np.ones(len(rows)), units.labels[rows], alpha / len(labels))
        value, low, high = np.sqrt(np.maximum([square.value, square.low, square.high], 0)).tolist()
        differences[label] = replace(square, value=value, low=low, high=high)
    return differences
