"""A torch model as if it had not been trained."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np


@contextmanager
def scrambled(modules: Sequence[Any], rng: np.random.Generator) -> Iterator[None]:
    """Within the block each matrix holds its own entries in a random order. The originals are never written to."""
    weights = {id(weight): weight for module in modules for weight in module.parameters(recurse=False)}
    with ExitStack() as stack:
        for weight in weights.values():
            if weight.ndim > 1:
                stack.callback(setattr, weight, "data", weight.data)
                weight.data = weight.data.flatten()[rng.permutation(weight.numel())].view(weight.shape)
        yield
