"""torch modules that were left in training mode, so that dropout makes their outputs random."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from worldprobe.adapters.discovery import torch_modules
from worldprobe.core import nests
from worldprobe.core.model import COMPONENT_OF, PARTS, Function, Part, WorldModel
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component
from worldprobe.engine.runtime import Runtime
from worldprobe.evidence.case import Case
from worldprobe.repairs.base import Family, Fix, Names

_ROWS = 16


def _in_training(function: Function | None) -> list[Any]:
    return [module for module in torch_modules([function]) if module.training]


def _evaluated(name: str, function: Function) -> Function:
    part, modules = Part(name, function), _in_training(function)

    def evaluated(*arguments: Any, rng: Any = None) -> Any:
        modes = [module.training for module in modules]
        for module in modules:
            vars(module)["training"] = False  # a module's own __setattr__ is slow
        try:
            return part.unguarded(*arguments, rng=rng)
        finally:
            for module, mode in zip(modules, modes, strict=True):
                vars(module)["training"] = mode

    return evaluated


@dataclass(frozen=True, repr=False)
class EvalMode(Fix):
    """Runs every function as after `.eval()`, and leaves the modules as they were. `part` is the first affected."""

    check: ClassVar[str] = "training-mode"
    part: str = "predict"

    @property
    def component(self) -> Component:
        return COMPONENT_OF[self.part]

    @property
    def lossless(self) -> bool:
        return True

    def parts(self, model: WorldModel) -> dict[str, Any]:
        functions = {name: getattr(model, name) for name in PARTS}
        return {name: _evaluated(name, function) for name, function in functions.items() if _in_training(function)}

    def support(self, case: Case, others: Sequence[Fix] = ()) -> None:
        """Its defect is seen directly, so recorded steps need not vouch for it."""

    def apply[Target: (Subject, WorldModel)](self, target: Target) -> Target:
        repaired: Any = super().apply(target)
        if isinstance(target, Subject) and _in_training(repaired.policy):
            return replace(repaired, policy=_evaluated("policy", repaired.policy))
        return repaired

    def words(self, names: Names) -> tuple[str, str]:
        fault = f"Dropout is on: {self.part} uses torch modules that are in training mode."
        return fault, "Call .eval() on your modules before the agent acts."


def noisy_parts(case: Case) -> list[str]:
    """The functions that are random, and that give other outputs once their modules leave training mode."""
    subject, data = case.subject, case.data
    functions: dict[str, Any] = {name: getattr(subject.model, name, subject.policy) for name in COMPONENT_OF}
    if not (names := [name for name, function in functions.items() if _in_training(function)]):
        return []
    moves, found = np.arange(0, len(data.step), 1 + len(data.step) // _ROWS), []
    before, after = (nests.take(case.latents, data.origin[moves] + step) for step in (0, 1))
    with case.running() as runtime:
        action, seen = runtime.put((data.actions[moves], nests.take(data.observations, data.origin[moves] + 1)))
        inputs = {"observe": (before, action, seen), "predict": (before, action), "reward": (before, action, after)}
        for name in names:
            usual, calm = (Part(name, call) for call in (functions[name], _evaluated(name, functions[name])))
            calls = ((usual, 0), (usual, 1), (calm, 0))
            first, again, steady = (_output(case, runtime, *call, inputs.get(name, (before,))) for call in calls)
            if not (np.allclose(first, again, equal_nan=True) or np.allclose(first, steady, equal_nan=True)):
                found.append(name)
    return found


def _output(case: Case, runtime: Runtime, part: Part, draw: int, inputs: tuple[Any, ...]) -> Any:
    runtime.seed(case.streams, "training mode", draw)
    return nests.flatten(part(*inputs, rng=runtime.backend.rng()))


def _propose(case: Case) -> Iterator[Fix]:
    if parts := noisy_parts(case):
        yield EvalMode(parts[0])


FAMILY = Family("eval-mode", _propose)
