"""What a repair is, and what a family of repairs declares."""

import dataclasses
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from worldprobe.core import arrays
from worldprobe.core.arrays import Tensor
from worldprobe.core.errors import InputError
from worldprobe.core.model import WorldModel
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component
from worldprobe.evidence.agreement import Windows
from worldprobe.evidence.case import Case, Need
from worldprobe.repairs.support import Support, on_windows

if TYPE_CHECKING:
    from worldprobe.repairs.tuning import Guess


class Names(NamedTuple):
    observation: Sequence[str]
    action: Sequence[str]

    @staticmethod
    def of(case: Case) -> "Names":
        return Names(case.data.observation_names, case.data.action_names)


class Knob(NamedTuple):
    """One number in one kind of fix."""

    kind: "type[Fix]"
    field: str
    channel: int | None = None

    @property
    def neutral(self) -> float:
        return 0.0 if self.field.startswith("offset") else 1.0


@dataclass(frozen=True, repr=False)
class Fix(ABC):
    """A repair, as a value: `fix.apply(subject)` is the repaired subject, and its `repr` is the code that makes it.

    The user's own functions are wrapped, never changed.

    Attributes:
        check: The name that its finding goes by.
        layer: Fixes that are found together wrap the model in this order, lowest first.
    """

    check: ClassVar[str]
    layer: ClassVar[int] = 0

    @property
    @abstractmethod
    def component(self) -> Component:
        """The part that it changes."""

    @abstractmethod
    def parts(self, model: WorldModel) -> dict[str, Any]:
        """The functions that replace the model's."""

    @abstractmethod
    def words(self, names: Names) -> tuple[str, str]:
        """What is wrong if this is the cause, and what to do."""

    @property
    def lossless(self) -> bool:
        """Whether it undoes a nameable mistake and throws away nothing that the real system keeps.

        Only such a fix can state a cause."""
        return False

    @property
    def complexity(self) -> float:
        """About how many separate mistakes it supposes. Of fixes that do equally well, the simplest wins."""
        return 1.0

    def support(self, case: Case, others: Sequence["Fix"] = ()) -> Support | None:
        """The error that it removes on held-out steps, with the `others` in place. None if it removes none."""
        model = case.subject.model
        return on_windows(case, apply_all(others, model), apply_all(in_layers([*others, self]), model))

    @property
    def code(self) -> str:
        return f"subject = {self!r}.apply(subject)"

    def apply[Target: (Subject, WorldModel)](self, target: Target) -> Target:
        if isinstance(target, WorldModel):
            return replace(target, **self.parts(target))
        return target.with_parts(**self.parts(target.model))

    def __repr__(self) -> str:
        arguments = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            written = repr(value.tolist() if isinstance(value, np.ndarray | np.generic) else value)
            if field.repr and written not in (repr(field.default), "{}"):
                arguments.append(f"{field.name}={written}")
        home = "wp.fixes." if type(self).__module__.startswith("worldprobe.") else ""
        return f"{home}{type(self).__name__}({', '.join(arguments)})"

    # What the shared search asks of a fix that has numbers to tune.

    @property
    def knobs(self) -> list[Knob]:
        """Its numbers that are away from neutral."""
        return []

    def number(self, knob: Knob) -> float:
        held = getattr(self, knob.field)
        return float(held if knob.channel is None else held.get(knob.channel, knob.neutral))

    def signal(self, knob: Knob, windows: Windows) -> Tensor | None:
        """The values that a knob acts on, by window."""
        return None

    def moves_observations(self, knob: Knob, windows: Windows) -> tuple[int, Tensor] | None:
        """If turning a knob does just what a change of one observation channel would: that channel, and the change."""
        return None

    @property
    def sizes(self) -> list[Knob]:
        """Its knobs, less those that only change a sign."""
        return [knob for knob in self.knobs if self.number(knob) != -1]

    @property
    def is_sized(self) -> bool:
        """A sign, an order or a delay has no size that could be tuned to hide something else."""
        return bool(self.sizes)

    @property
    def is_one_mistake(self) -> bool:
        """Whether its numbers, however many, are known to come from a single mistake."""
        return False

    def simpler(self) -> Iterator["Fix"]:
        """Fixes of its kind that suppose fewer mistakes."""
        return iter(())

    def extended(self, windows: Windows) -> Iterator["Fix"]:
        """The same mistake, in one more channel."""
        return iter(())

    def tied(self) -> "Fix":
        """With one number in place of several that may be the same."""
        return self

    def forms(self) -> list["Fix"]:
        """Ways of making the same edit, the likeliest first."""
        return [self]

    def recognised(self, windows: Windows) -> "Fix":
        """The same fix, with the usual name of its mistake if the data shows that it has one."""
        return self

    def variants(self, subject: Subject) -> list["Fix"]:
        """Forms that recorded steps cannot tell from this one, and that closed loop must choose among."""
        return []


@dataclass(frozen=True, repr=False)
class Edit(Fix):
    """A fix that always belongs to one `part`, and loses nothing."""

    part: ClassVar[Component]

    @property
    def component(self) -> Component:
        return self.part

    @property
    def lossless(self) -> bool:
        return True


def again(rng: Any, call: int) -> Any:
    """The generator for a further call. A JAX key must not be used twice; the others advance by themselves."""
    return sys.modules["jax"].random.fold_in(rng, call) if call and arrays.is_array(rng) else rng


def in_layers(fixes: Iterable[Fix]) -> tuple[Fix, ...]:
    return tuple(sorted(fixes, key=lambda fix: fix.layer))


def apply_all[Target: (Subject, WorldModel)](fixes: Sequence[Fix], target: Target) -> Target:
    for fix in fixes:
        target = fix.apply(target)
    return target


def with_action(function: Callable[..., Any], change: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    return lambda latent, action, *more, rng=None: function(latent, change(action), *more, rng=rng)


@dataclass(frozen=True)
class Family:
    """A kind of repair. It gives candidates in either or both of two ways.

    Attributes:
        propose: `case -> fixes`, which go straight to the race.
        guesses: `guess -> guesses`, starting points that the shared search tunes on recorded steps.
    """

    name: str
    propose: Callable[[Case], Iterable[Fix]] | None = None
    needs: Sequence[Need] = ()
    guesses: "Callable[[Guess], Iterable[Guess]] | None" = None

    def list_fixes(self, case: Case) -> list[Fix]:
        """Return the fixes that `propose` gives for `case`, or none if the case lacks one of `needs`."""
        if self.propose is None or case.lacks(self.needs):
            return []
        proposed = self.propose(case)
        fixes = list(proposed) if isinstance(proposed, Iterable) else None
        if fixes is None or not all(isinstance(fix, Fix) for fix in fixes):
            raise InputError(f"The family {self.name!r} proposed {fixes or proposed!r}. Return a list of wp.fixes.Fix.")
        return fixes
