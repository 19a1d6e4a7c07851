"""Residuals between imagined and real steps, `[windows, steps, columns]`, where a trivial guess errs by about 1.

They work on any kind of array, so that a model's own gradients can pass through them.
"""

import math

from worldprobe.core import arrays
from worldprobe.core.arrays import Tensor

_TINY = 1e-30


def _centred(values: Tensor) -> Tensor:
    return values - values.mean()


def reward_gaps(guess: Tensor, real: Tensor) -> Tensor:
    """What no rescaling of the head explains. Its sign and scale are a repair of their own."""
    guess, real = _centred(guess), _centred(real)
    return (guess * (guess * real).sum() / ((guess**2).sum() + _TINY) - real)[:, :, None]


def value_gaps(start: Tensor, real: Tensor, imagined: Tensor, steps: int) -> Tensor:
    """Imagined against real changes of value, each on its own scale: the error is about 1 less their correlation."""
    library, scaled, spread = arrays.namespace(start), [], _centred(start)
    for end in (imagined, real):
        # Both changes share their start, so whatever merely undoes the start's own noise would seem to agree.
        change = end - start * ((spread * _centred(end)).sum() / ((spread**2).sum() + _TINY))
        change = change - library.median(change)
        scaled.append(change / (abs(change).mean() + _TINY))
    if not scaled[1].any():  # nothing to agree with, as when an edit leaves the value constant
        scaled[1] = scaled[0] + math.sqrt(2)
    return library.stack([(scaled[0] - scaled[1]) / math.sqrt(2)] * steps, 1)[:, :, None]


def latent_gaps(guess: Tensor, real: Tensor) -> Tensor:
    """Errors in units of the latent's own change, so that shrinking it gains nothing. Both begin with the start."""
    library = arrays.namespace(real)
    change = ((real[:, 1:] - real[:, :1]) ** 2).mean((0, 1))
    variance = ((real - real.mean((0, 1))) ** 2).mean((0, 1))
    # The floor follows a typical coordinate. By the mean, an edit that blew one up would drown all the others.
    typical = library.median(change[change > 0]) if change.any() else 0.0
    return (guess - real)[:, 1:] / (library.maximum(change, 0.01 * variance) + 1e-2 * typical) ** 0.5
