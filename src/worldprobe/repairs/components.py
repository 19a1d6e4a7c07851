"""MultiDiscrete actions whose components reach the model in each other's place, or with their choices reordered."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from worldprobe.core import nests
from worldprobe.core.arrays import Tensor
from worldprobe.core.model import WorldModel
from worldprobe.core.verdicts import Component
from worldprobe.evidence.case import Need
from worldprobe.repairs.actions import EVERYWHERE
from worldprobe.repairs.base import Edit, Family, Names, with_action
from worldprobe.repairs.tuning import Guess, best
from worldprobe.results.sections import listed

_MOST_COMPONENTS, _MOST_TO_PERMUTE = 16, 4


@dataclass(frozen=True, repr=False, kw_only=True)
class Components(Edit):
    """On its way into the functions in `into`, component c becomes `order[c]`, and then its label l `labels[c][l]`."""

    check: ClassVar[str] = "action-components"
    part: ClassVar[Component] = Component.DYNAMICS
    layer: ClassVar[int] = 3
    order: Mapping[int, int] = field(default_factory=dict)
    labels: Mapping[int, Mapping[int, int]] = field(default_factory=dict)
    into: tuple[str, ...] = EVERYWHERE

    @property
    def complexity(self) -> float:
        return bool(self.order) + len(self.labels) ** 0.75

    def _converted(self, action: Tensor) -> Tensor:
        if action is None:
            return None
        columns = []
        for place in range(action.shape[1]):
            column, pairs = action[:, self.order.get(place, place)], self.labels.get(place, {}).items()
            columns.append(column + sum((column == old) * (new - old) for old, new in pairs))
        return nests.stack(columns, 1)

    def parts(self, model: WorldModel) -> dict[str, Any]:
        used = [name for name in (*self.into, "members") if getattr(model, name) is not None]
        return {name: with_action(model.part(name).unguarded, self._converted) for name in used}

    def words(self, names: Names) -> tuple[str, str]:
        faults = [f"the choices of {names.action[place]} in the wrong order" for place in self.labels]
        if moved := [names.action[place] for place in sorted(self.order)]:
            faults.insert(0, f"{listed(moved)} {'swapped' if len(moved) == 2 else 'in the wrong order'}")
        return f"The model reads {listed(faults)}.", f"Put them in the order of training before {listed(self.into)}."


def _orders(items: Sequence[int]) -> Iterator[dict[int, int]]:
    """All of them for a few items, and otherwise swaps, shifts and the reversal."""
    orders: list[Sequence[int]] = [items[::-1], [*items[1:], items[0]], [items[-1], *items[:-1]]]
    if len(items) <= _MOST_TO_PERMUTE:
        orders = list(itertools.permutations(items))
    elif len(items) <= _MOST_COMPONENTS:
        orders += [[{a: b, b: a}.get(item, item) for item in items] for a, b in itertools.combinations(items, 2)]
    for order in orders:
        if moved := {old: new for old, new in zip(items, order, strict=True) if old != new}:
            yield moved


def _guesses(base: Guess) -> Iterator[Guess]:
    space = base.windows.data.action_space
    if not space.multi_discrete or len(space.low) > _MOST_COMPONENTS:
        return
    ranges = [range(low, high + 1) for low, high in zip(space.low.tolist(), space.high.tolist(), strict=True)]
    begun = base.get(Components)
    for into in [begun.into] if begun else (EVERYWHERE, ("predict",)):
        order, labels = (begun.order, begun.labels) if begun else ({}, {})
        # The model is never given a label that its component does not have.
        orders = [one for one in _orders(range(len(ranges))) if all(ranges[a] == ranges[b] for a, b in one.items())]
        options = [Components(order=one, labels=labels, into=into) for one in orders]
        for place, choices in enumerate(ranges):
            options += [Components(order=order, labels={**labels, place: one}, into=into) for one in _orders(choices)]
        if options:
            yield best(map(base.having, options))


FAMILY = Family("action components", needs=(Need.ACTIONS,), guesses=_guesses)
