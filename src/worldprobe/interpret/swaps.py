"""What can stand in for each part of an agent, and when a swap has no meaning."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from worldprobe.adapters.worlds import open_world
from worldprobe.core import nests
from worldprobe.core.episodes import Episodes
from worldprobe.core.errors import InputError
from worldprobe.core.model import WorldModel
from worldprobe.core.subject import Subject
from worldprobe.engine.behaviours import Agent
from worldprobe.engine.runtime import running
from worldprobe.evidence.experience import latents

_PARTS = {"perception": ("observe",), "dynamics": ("predict",), "objective": ("reward", "done", "value", "distance")}


@dataclass(frozen=True)
class Oracle:
    """A privileged reference, which no real agent has.

    As perception it reads the true state, through `to_latent` unless the latent is the state. As
    dynamics it runs each plan in the simulator and encodes the result. As the objective it uses the
    simulator's reward and termination, which needs simulated dynamics too.
    """

    to_latent: Callable[[Any], Any] | None = None

    def __call__(self, latent: Any, action: Any, state: Any) -> Any:
        return self.to_latent(state) if self.to_latent else state


def swapped(subject: Subject, swaps: dict[str, Any]) -> Agent | str:
    """The agent with these parts replaced, or the reason why there is no such agent."""
    privileged = {part for part, new in swaps.items() if isinstance(new, Oracle)}
    if "objective" in privileged and "dynamics" not in privileged:
        return "The simulator's reward cannot be computed for an imagined latent, so it needs dynamics=wp.Oracle() too."
    if {"perception", "dynamics"} <= privileged:
        return "Simulated plans already start from the true state, so oracle perception has nothing to add."
    parts: dict[str, Any] = {}
    for part, names in _PARTS.items():
        if isinstance(new := swaps.get(part), WorldModel):
            parts |= new.lend(*names)
        elif new is not None and (part == "perception" or part not in privileged):
            parts[names[0]] = new
    if "planner" in swaps:
        new, plans = swaps["planner"], hasattr(swaps["planner"], "plan")
        subject = replace(subject, planner=new if plans else None, policy=None if plans else new)
    scoring: Any = "true" if "objective" in privileged else "simulated" if "dynamics" in privileged else "imagined"
    return Agent(subject.with_parts(**parts), sees_state="perception" in privileged, scoring=scoring)


def refuse_ill_defined(subject: Subject, swaps: dict[str, Any], data: Episodes) -> None:
    """Raise if a swap would join parts that do not mean the same thing by a latent."""
    if subject.planner is None and "planner" not in swaps and (idle := {"dynamics", "objective"} & set(swaps)):
        raise InputError(f"A policy never consults the {idle.pop()} while acting, so that swap would change nothing.")
    own = latents(subject, data)
    for part, new in swaps.items():
        if isinstance(new, Oracle) and part == "planner":
            raise InputError("There is no oracle planner. Pass one with more samples as the reference.")
        if isinstance(new, Oracle) and part == "perception":
            _check_oracle(subject, new, own, data)
        elif isinstance(new, Oracle):
            with open_world(subject) as world:
                assert world.branching
        elif isinstance(new, WorldModel) and not (part == "perception" and new.predict is subject.model.predict):
            _require_alike(
                own,
                latents(replace(subject, model=new, planner=None), data),
                f"The model given as {part} encodes the same observations differently",
            )
        elif part == "perception":
            observe = new.lend("observe")["observe"] if isinstance(new, WorldModel) else new
            _require_layout(own, latents(subject.with_parts(observe=observe), data), "The new perception's latent")


def _check_oracle(subject: Subject, oracle: Oracle, own: nests.Nest, data: Episodes) -> None:
    if data.states is None:
        raise InputError(
            "Oracle perception needs the true state. Say how to read it with Subject(state=lambda env: ...)."
        )
    with running(subject.model) as runtime:
        true = nests.to_host(oracle(None, None, runtime.put(data.states)))
    _require_layout(own, true, "The true state (pass wp.Oracle(to_latent=...) to convert it)")
    if oracle.to_latent is None:
        _require_alike(
            own, true, "The latent is not the true state (pass wp.Oracle(to_latent=...) to convert it)", True
        )


def _require_layout(own: nests.Nest, other: nests.Nest, subject: str) -> None:
    if nests.layout(own) != nests.layout(other):
        raise InputError(f"{subject} has shapes {nests.layout(other)}, but the model reads {nests.layout(own)}.")


def _require_alike(own: nests.Nest, other: nests.Nest, problem: str, any_channel: bool = False) -> None:
    """With `any_channel`, one coordinate that agrees is enough: the encoder's others may be what is broken."""
    if nests.layout(own) == nests.layout(other):
        first, second = nests.flatten(own), nests.flatten(other)
        gaps, spread = ((first - second) ** 2).mean(0), second.var(0)
        if (
            np.any(gaps < 0.05 * spread)
            if any_channel
            else np.mean(gaps / (spread + 1e-3 * np.median(spread) + 1e-30)) <= 0.25
        ):
            return
    raise InputError(
        f"{problem}, so the swap is ill-defined: its parts would read one latent as if it were another. "
        "Compare the two agents whole, or pass a function that works on this subject's latent."
    )
