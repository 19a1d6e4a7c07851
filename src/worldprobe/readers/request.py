"""Which columns or arrays the user asked for, and how their names are matched."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from worldprobe.core.errors import InputError

type Names = str | Sequence[str] | Literal[False] | None
"""Names; None for the conventional one if it is there; False for none."""

type Size = tuple[int, int] | None
"""The rows and columns to scale a video to."""

USUAL = {
    "observation": ("observations", "observation", "obs"),
    "action": ("actions", "action", "acts", "act"),
    "reward": ("rewards", "reward", "rews", "rew"),
    "time": ("time", "times", "timestamp", "timestamps"),
    "episode": ("episode", "episode_id", "episode_index"),
    "terminated": ("terminated", "terminals", "terminations", "terminal", "termination", "is_terminal"),
    "truncated": ("truncated", "timeouts", "truncations", "timeout", "truncation", "timelimit.truncated"),
    "done": ("done", "dones", "is_last"),
    "next_observation": ("next_observations", "next_observation", "next_obs"),
    "state": (),
}
FLAGS = ("terminated", "truncated", "done")


def canonical(name: object) -> str:
    return re.sub(r"[\s_]+", "_", str(name).strip().lstrip("#").strip().casefold())


@dataclass(frozen=True)
class Request:
    """The arguments of `read_episodes`."""

    observation: Names = None
    action: Names = None
    reward: Names = None
    time: Names = None
    episode: Names = None
    terminated: Names = None
    truncated: Names = None
    state: Names = None
    done: Names = None
    next_observation: Names = None
    discrete: bool | None = None
    decimal: str | None = None
    layout: str | None = None
    lenient: bool = False
    size: Size = None
    angles: Sequence[str] | Mapping[str, float] = ()

    def asked(self, role: str) -> list[str]:
        names = getattr(self, role)
        if names is None or names is False:
            return []
        if np.ndim(names) > 1 or (isinstance(names, np.ndarray) and names.dtype.kind == "f"):
            raise InputError(
                f'{role}= takes names. Give arrays as the source: {{"observations": ..., "actions": ...}}.'
            )
        return [str(name) for name in np.atleast_1d(names)]

    def only_observation(self, layout: str, *also: str) -> None:
        """Refuse names that a format with a fixed layout would ignore."""
        if ignored := [role for role in USUAL if role not in ("observation", *also) and self.asked(role)]:
            raise InputError(f"This is {layout} data, whose layout fixes the {ignored[0]}. Leave out {ignored[0]}=.")

    def roles(self, available: Iterable[str], place: str) -> dict[str, list[str]]:
        """The names for every role. One that the user gave a role is not also taken for what it is usually called."""
        names = list(available)
        found = {role: self.find(role, names, place) for role in USUAL if self.asked(role)}
        free = [name for name in names if not any(name in taken for taken in found.values())]
        return {role: found[role] if role in found else self.find(role, free, place) for role in USUAL}

    def find(self, role: str, available: Iterable[str], place: str) -> list[str]:
        """The names among `available` that play `role`, whatever their case and spacing."""
        names = list(available)
        found = [match(wanted, names, role, place) for wanted in self.asked(role)]
        if getattr(self, role) is None:
            numbered = r"(_?\d+|\[\d+\])?" if role in ("observation", "action", "next_observation") else ""
            matches = ([n for n in names if re.fullmatch(usual + numbered, canonical(n))] for usual in USUAL[role])
            found = [match(name, names, role, place) for name in sorted(next(filter(None, matches), []), key=natural)]
        if not found and role in ("observation", "action") and not self.lenient:
            raise InputError(f"{place} has {_listed(names)}. Say which hold the {role}, with {role}=[...].")
        return found


def natural(name: object) -> str:
    """A key that sorts run2 before run10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name))


def match(wanted: str, names: Sequence[str], role: str, place: str) -> str:
    found = [name for name in names if name == wanted] or [n for n in names if canonical(n) == canonical(wanted)]
    if len(found) > 1:
        raise InputError(f"{place} has {len(found)} columns named {wanted!r}. Rename all but one.")
    if not found:
        close = difflib.get_close_matches(str(wanted), names, 1)
        remedy = f"Did you mean {close[0]!r}?" if close else f"Name one of those as {role}."
        raise InputError(f"{place} has no column {wanted!r}. It has {_listed(names)}. {remedy}")
    return found[0]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names[:20] if name) + (", ..." if len(names) > 20 else "")
