"""What checks and families of repairs are given: a subject and its episodes, gathered once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, cast

import numpy as np

from worldprobe.core import nests
from worldprobe.core.actions import Actions
from worldprobe.core.episodes import Episodes
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component
from worldprobe.engine.arms import Arm
from worldprobe.engine.behaviours import Explore
from worldprobe.engine.imagination import encoded_once
from worldprobe.engine.runs import run_episodes
from worldprobe.engine.runtime import Runtime, running
from worldprobe.evidence.agreement import Halves
from worldprobe.evidence.backups import Backups
from worldprobe.evidence.dreams import Dreamer, Dreams, dream
from worldprobe.evidence.experience import Units, action_space, recorded
from worldprobe.evidence.forecasts import Forecasts
from worldprobe.evidence.outcomes import FLOORS
from worldprobe.evidence.response import Delays

_EXPLORED = 50
_ENOUGH_STEPS = 5000
_FEWEST_UNITS_TO_FIT = 8
_EARLY_STEPS = 12
_DREAMS = 32


@dataclass(eq=False)
class Case:
    """A subject and its episodes.

    Attributes:
        data: With an environment, the agent's own episodes and exploratory ones. Otherwise the logs.
        own: The agent's own episodes, if it can act.
        alpha: The error rate that one check may spend.
        arm, floors: The agent's runs and those of the floors, all paired.
        suspects, defective: The parts in which the checks saw at least a hint, and a clear sign. They are filled in
            before repairs are proposed.
        beats_floor: Whether they showed that the agent does.
        misranks: Whether they saw a hint that the model ranks the planner's candidates wrongly.
        abridged: Whether a budget has reduced the closed loop in any way.
        is_task_abridged: Whether it has cut episodes short or thinned the search, which can lower the agent's return.
        thorough: Whether the user has asked for the dearer measurements too.
        delays: How late the world answers an action, in the logs or the exploratory episodes.
    """

    subject: Subject
    data: Episodes
    alpha: float
    streams: Streams
    own: Episodes | None = None
    arm: Arm | None = None
    floors: dict[str, Arm] = field(default_factory=dict)
    suspects: frozenset[Component] = frozenset()
    defective: frozenset[Component] = frozenset()
    beats_floor: bool = False
    misranks: bool = False
    abridged: bool = False
    is_task_abridged: bool = False
    thorough: bool = False
    delays: Delays = field(default=Delays(None, None))

    @staticmethod
    def of(subject: Subject, data: Episodes, alpha: float, streams: Streams) -> "Case":
        """A case of recorded episodes alone."""
        return Case(subject, data, alpha, streams, delays=Delays.of(data))

    @staticmethod
    def open(subject: Subject, stops: tuple[int, ...], record: int, alpha: float, streams: Streams) -> "Case":
        """`stops` are those of every arm, and `record` is the one up to which the agent's episodes are kept."""
        if subject.env is None:
            assert subject.logs is not None
            return Case.of(subject, subject.logs, alpha, streams)
        case = Case.of(subject, _explored(subject, min(stops[-1], _EXPLORED), streams), alpha, streams)
        if not subject.acts:
            return case
        paired = streams.fresh("heats")
        case.floors = {name: Arm(subject, paired, stops, name, behaviour) for name, behaviour in FLOORS.items()}
        return case.acting(Arm(subject, paired, stops, "the agent", record=record))

    def acting(self, arm: Arm) -> "Case":
        """The case of the arm's subject, whose own episodes join the data."""
        own = arm.runs(arm.record).episodes
        return replace(self, subject=arm.subject, data=recorded([own, self.data]), own=own, arm=arm)

    def with_model(self, fixes: Sequence[Any]) -> "Case":
        """The case of the subject with some fixes applied, on the same episodes."""
        subject = self.subject
        for fix in fixes:
            subject = fix.apply(subject)
        return replace(self, subject=subject) if fixes else self

    def seed(self, purpose: str) -> Streams:
        """Random streams that no other purpose shares."""
        return self.streams.fresh(purpose)

    def once[Found](self, measure: "Callable[[Case], Found]") -> Found:
        """What `measure` finds in this case. It is kept, so that a check and a family of repairs can share it."""
        if measure not in self._found:
            self._found[measure] = measure(self)
        return cast(Found, self._found[measure])

    @cached_property
    def _found(self) -> dict[object, object]:
        return {}

    def lacks(self, needs: Iterable["Need"]) -> "Need | None":
        return next((need for need in needs if not _MET[need](self)), None)

    @contextmanager
    def running(self) -> Iterator[Runtime]:
        """The model, ready to be called. Windows are measured inside such a block."""
        with running(self.subject.model, self.subject.policy) as runtime:
            yield runtime

    @cached_property
    def space(self) -> Actions:
        return action_space(self.subject, self.data)

    @cached_property
    def latents(self) -> Nest:
        """At every frame of `data`, on the model's device. Those of `own` come first."""
        with self.running() as runtime:
            return encoded_once(runtime, self.data, self.streams)

    @cached_property
    def ordinary(self) -> Episodes:
        """The data, with the agent's own episodes cut short: a broken agent soon strays where no model was trained."""
        own = len(self.own or ())
        early = [item.between(0, max(_EARLY_STEPS, len(item) // 4)) for item in self.data.items[:own]]
        return replace(self.data, items=[*early, *self.data.items[own:]])

    @cached_property
    def halves(self) -> Halves | None:
        with self.running() as runtime:
            found = Halves.of(runtime, self.ordinary, self.seed("windows"), self.delays)
            runtime.seed(self.streams, "after the windows")
            return found

    def rewind(self) -> None:
        """Restart the one generator that checks share, so that none depends on which ran before it."""
        if found := vars(self).get("halves"):
            with self.running():
                found.held.runtime.seed(self.streams, "after the windows")

    @property
    def seems_sound(self) -> bool:
        """Whether nothing speaks against the model, so that a stand-in for it would be raced in vain."""
        if (
            self.thorough
            or not self.beats_floor
            or self.misranks
            or self.suspects - {Component.PLANNER}
            or self.halves is None
        ):
            return False
        return self.halves.held.intact.is_small

    @contextmanager
    def dreaming(self, count: int = _DREAMS) -> Iterator[Dreamer]:
        """The model, ready to be acted in from so many real states."""
        latents = self.latents
        with self.running() as runtime:
            yield Dreamer.of(runtime, self.data[:count], latents, self.space, self.subject.gamma, self.seed("dreams"))

    @cached_property
    def dreams(self) -> Dreams:
        with self.dreaming() as dreamer:
            return dream(self.subject, dreamer)

    @cached_property
    def forecasts(self) -> Forecasts:
        early = self.ordinary  # each of its episodes is the start of one of `data`
        frames = self.data.first_frames[early.frame_episode] + early.frame_step
        found = Forecasts(nests.take(self.latents, frames), early, self.seed("sufficiency"), self.delays.pending)
        if self.subject.model.observe is not None:
            return found
        with self.running() as runtime:
            return found.beside_the_model(runtime)

    @cached_property
    def backups(self) -> Backups:
        latents = self.latents
        with self.running() as runtime:
            return Backups.of(runtime, self.data, latents, self.space, self.seed("backups"))

    @property
    def explored(self) -> Episodes:
        """The episodes that are not the agent's own."""
        return self.data[len(self.own or ()) :]


def episodes_to_explore(length: float, least: int = _EXPLORED) -> int:
    """Short episodes take more of them."""
    return int(np.clip(_ENOUGH_STEPS // max(length, 1), least, 8 * least))


def _explored(subject: Subject, count: int, streams: Streams) -> Episodes:
    def explore(first: int, stop: int) -> Episodes | None:
        seed = streams.fresh("exploration")
        runs = run_episodes(
            subject, stop - first, first=first, seed=seed, behaviour=Explore(), record=True, label="exploration"
        )
        return runs.episodes

    found = recorded([explore(0, count)])
    wanted = episodes_to_explore(len(found.step) / count, count)
    return recorded([found, explore(count, wanted)]) if wanted > count else found


class Need(Enum):
    """What a check or a family of repairs cannot do without. The value says how to supply it."""

    ENVIRONMENT = "Subject(env=...)"
    ACTING = "Subject(planner=...) or Subject(policy=...)"
    PLANNER = "Subject(planner=...)"
    POLICY = "Subject(policy=...)"
    OWN_EPISODES = "episodes in which the agent takes a step"
    LOGS = "Subject(episodes=...)"
    DEPLOYED = "Subject(deployed=...)"
    STATES = "Subject(state=...) or read_episodes(state=...)"
    ACTIONS = "episodes with actions"
    REWARDS = "rewards in the logs"
    PICTURES = "observations that are pictures"
    ENCODER = "WorldModel(observe=...); without it the latent is the observation"
    OBJECTIVE = "WorldModel(reward=...), value= or distance="
    REWARD_HEAD = "WorldModel(reward=...)"
    VALUE_HEAD = "WorldModel(value=...)"
    ENSEMBLE = "WorldModel(members=...)"
    PARAMETERS = "WorldModel(parameters=...)"
    ENOUGH_DATA = "more or longer episodes"
    FINITE_LATENT = "a finite latent"


CLOSED_LOOP = (Need.ENVIRONMENT, Need.ACTING)
PLANNING = (Need.ENVIRONMENT, Need.PLANNER)
FITTING = (Need.ENOUGH_DATA, Need.FINITE_LATENT)

_MET: dict[Need, Callable[[Case], bool | np.bool_]] = {
    Need.ENVIRONMENT: lambda case: case.subject.env is not None,
    Need.ACTING: lambda case: case.subject.planner is not None or case.subject.policy is not None,
    Need.PLANNER: lambda case: case.subject.planner is not None,
    Need.POLICY: lambda case: case.subject.policy is not None,
    Need.OWN_EPISODES: lambda case: case.own is not None,
    Need.LOGS: lambda case: case.subject.logs is not None,
    Need.DEPLOYED: lambda case: case.subject.deployed is not None,
    Need.STATES: lambda case: case.data.states is not None,
    Need.ACTIONS: lambda case: case.data.has_actions,
    Need.REWARDS: lambda case: case.data.rewards is not None,
    Need.PICTURES: lambda case: any(map(nests.is_picture, nests.layout(case.data.items[0].observations).values())),
    Need.ENCODER: lambda case: case.subject.model.observe is not None,
    Need.OBJECTIVE: lambda case: case.subject.model.has_objective,
    Need.REWARD_HEAD: lambda case: case.subject.model.has("reward"),
    Need.VALUE_HEAD: lambda case: case.subject.model.has("value"),
    Need.ENSEMBLE: lambda case: case.subject.model.has("members"),
    Need.PARAMETERS: lambda case: bool(case.subject.model.parameters),
    Need.ENOUGH_DATA: lambda case: Units.of(case.data).count >= _FEWEST_UNITS_TO_FIT and case.halves is not None,
    Need.FINITE_LATENT: lambda case: nests.finite_rows(nests.to_host(case.latents)).all(),
}
