"""A bench's behaviour as a linear function of small additions at its places."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from worldprobe.core import arrays
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.deadlines import OutOfTime
from worldprobe.interpret.editing.benches import NoGradient, Trace
from worldprobe.interpret.editing.edits import Action, Visit
from worldprobe.interpret.editing.sites import Place

type Stop = tuple[Place, Visit]


@contextmanager
def differentiating() -> Iterator[None]:
    """The user's code may leave its library, write in place or switch gradients off, and so fail in any way."""
    try:
        yield
    except (OutOfTime, NoGradient):
        raise
    except NotImplementedError as error:
        raise NoGradient(str(error)) from None
    except Exception as error:
        cause = error.__cause__ or error
        reason = (str(cause).strip() or type(cause).__name__).splitlines()[0].rstrip(".")
        raise NoGradient(f"no gradient passes through the model ({reason})") from None


@dataclass(frozen=True, eq=False)
class _Tap:
    """Adds something at each visit to a place, and keeps the sum."""

    place: Place
    added: Mapping[Stop, Tensor]
    seen: dict[Stop, Tensor] = field(default_factory=dict)

    def __call__(self, values: Tensor, visit: Visit) -> Tensor:
        self.seen[self.place, visit] = values + arrays.cast(self.added[self.place, visit], values)
        return arrays.copy(self.seen[self.place, visit])


class Linearisation:
    """Use it while the bench is `tracing`. `shapes` are those of the activations at every stop, in order.

    Attributes:
        behaviour, activations: Those of the run, with the `actions` in place.
    """

    def __init__(self, trace: Trace, shapes: Mapping[Stop, tuple[int, ...]], actions: Sequence[Action] = ()) -> None:
        self._stops = list(shapes)

        def run(additions: list[Tensor]) -> list[Tensor]:
            added, seen = dict(zip(self._stops, additions, strict=True)), dict[Stop, Tensor]()
            taps = [_Tap(place, added, seen) for place in dict.fromkeys(place for place, _ in self._stops)]
            return [trace.behaviour([*actions, *taps]), *(seen[stop] for stop in self._stops)]

        with differentiating():
            zeros = [np.zeros(shape, np.float32) for shape in shapes.values()]
            (self.behaviour, *values), self._pull = trace.backend.linearised(run, zeros)
        self.activations = dict(zip(self._stops, values, strict=True))

    def of_behaviour(self, direction: Array) -> dict[Stop, Array]:
        """The gradient of `(behaviour * direction).sum()` at every stop."""
        with differentiating():
            found = self._pull({0: direction}, range(len(self._stops)))
        if not all(np.isfinite(gradient).all() for gradient in found):
            raise NoGradient("the model's gradient is not finite")
        return dict(zip(self._stops, found, strict=True))

    def of_activations(self, directions: Mapping[Stop, Array], stop: Stop) -> Array:
        """The same for later activations, at one stop."""
        with differentiating():
            outputs = {1 + self._stops.index(later): direction for later, direction in directions.items()}
            return self._pull(outputs, [self._stops.index(stop)])[0]
