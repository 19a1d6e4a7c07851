"""How long a diagnosis will take, and how to abridge a closed loop that a budget cannot pay for."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from worldprobe.adapters.worlds import open_world
from worldprobe.core.planners import Sampler, takes_tensors
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.core.worlds import World
from worldprobe.engine.behaviours import Agent, Behaviour, Random
from worldprobe.engine.loop import run_block
from worldprobe.evidence.case import episodes_to_explore
from worldprobe.results.sections import listed

_PILOT_EPISODES, _PILOT_STEPS = 8, 4
_SLOW_STEP = 0.1
"""Seconds. One such episode already keeps the machine busy, so no larger batch is timed."""

# What a diagnosis spends, as measured on the zoo's agents.
_FITTING_SECONDS = 4.0
_OTHER_EPISODES = 120
"""Of the controls, the floors and the audit."""
_OWN_EPISODES, _RACED_EPISODES = 16, 90
_IMAGINED_DECISIONS = 1600
"""In dreams and in the audit."""
_FAULTS_COST = 2.5
"""How many times as long the checks take, when they run again on a repaired agent and edits are searched for."""
_SHARE_OF_THE_LOOP = 0.6
_REDUCED_EPISODE_COUNTS = ((16, _SHARE_OF_THE_LOOP / 2), (8, _SHARE_OF_THE_LOOP / 2), (4, _SHARE_OF_THE_LOOP))
"""Where candidate selection does not fit: the episodes to run, and the fraction of the budget that they may take."""
_CONTROL_EPISODES = 8
_LENGTH_PROBE_SECONDS = 0.5


@dataclass(frozen=True)
class Pace:
    """Attributes:
    decision, step: Seconds for one step of one episode, of the agent and of the environment.
    steps: The most that an episode has.
    start: Seconds to make and reset an environment.
    """

    decision: float
    step: float
    steps: int
    start: float = 0.0

    @staticmethod
    def of(subject: Subject) -> "Pace":
        if subject.env is None:
            return Pace(0.0, 0.0, 0)
        with open_world(subject) as world:
            step = _seconds_per_step(world, Random())
            cycle = getattr(subject.planner, "replan_every", 1)
            both = _seconds_per_step(world, Agent(subject), cycle) if subject.acts else step
            began = time.perf_counter()
            world.reset(Streams().noise("reset", np.arange(episode_count := min(_PILOT_EPISODES, world.block))))
            start = (time.perf_counter() - began) / episode_count
            return Pace(max(both - step, 0.0), step, _measure_episode_length(world, step), start)

    def loop_seconds(self, episodes: int) -> float:
        """With so many of the agent's episodes."""
        others = (self.start + self.step * self.steps) * (_OTHER_EPISODES + episodes_to_explore(self.steps) + episodes)
        return others + self.decision * (episodes * self.steps + _IMAGINED_DECISIONS)

    def estimate_baseline_seconds(self, episode_count: int) -> float:
        """Return the time to run the agent and the baselines for `episode_count` episodes, and to explore."""
        environment_episodes = 3 * episode_count + episodes_to_explore(self.steps, episode_count) + _CONTROL_EPISODES
        environment_seconds = (self.start + self.step * self.steps) * environment_episodes
        return environment_seconds + self.decision * self.steps * episode_count

    @property
    def estimate(self) -> str:
        least = _FITTING_SECONDS + self.loop_seconds(_OWN_EPISODES)
        most = _FAULTS_COST * least + (self.start + (self.decision + self.step) * self.steps) * _RACED_EPISODES
        return f"This should take about {duration(least)}, or {duration(most)} if repairs are raced"


def duration(seconds: float) -> str:
    unit, size = "seconds", 1
    for larger in (("minutes", 60), ("hours", 3600)):
        if seconds >= 2 * larger[1]:
            unit, size = larger
    return f"{float(f'{seconds / size:.2g}'):g} {unit}"


def _measure_episode_length(world: World, step_seconds: float) -> int:
    """Return the step at which the environment truncates a random episode, or else `world.max_steps`.

    For an environment that counts its own steps, `world.max_steps` is only a loose upper bound.
    """
    limit = min(world.max_steps, 1 + int(_LENGTH_PROBE_SECONDS / max(step_seconds, 1e-9)))
    runs = run_block(world, Random(), Streams().fresh("pace"), np.arange(1), record="pace", limit=limit)
    is_truncated = runs.episodes is not None and not (runs.episodes[0].terminated or runs.crashed[0])
    return int(runs.lengths[0]) if is_truncated and runs.lengths[0] < limit else world.max_steps


def _seconds_per_step(world: World, behaviour: Behaviour, cycle: int = 1) -> float:
    """By the fastest `cycle` of steps from one search to the next, since the first ones may compile or fill caches."""

    def timed(episodes: int, cycles: int) -> float:
        times = [time.perf_counter()]

        def tick(_: float) -> None:
            times.append(time.perf_counter())

        run_block(world, behaviour, Streams().fresh("pace"), np.arange(episodes), tick=tick, limit=cycles * cycle)
        times.append(time.perf_counter())
        steps = min(cycle, len(times) - 1)
        return float(np.diff(times[::steps]).min()) / steps / episodes

    alone = timed(1, 3)
    return alone if alone > _SLOW_STEP else timed(min(_PILOT_EPISODES, world.block), _PILOT_STEPS)


@dataclass(frozen=True)
class Economy:
    """What is given up to fit a budget.

    Attributes:
        steps, samples, iterations: The most that an episode, or a search, then has.
        acts: Whether the agent is still run in closed loop.
        episodes: The most episodes that a condition then gets.
    """

    steps: int | None = None
    samples: int | None = None
    iterations: int | None = None
    acts: bool = True
    episodes: int | None = None

    @property
    def thins(self) -> bool:
        return bool(self.samples or self.iterations)

    def apply(self, subject: Subject) -> Subject:
        if self.steps:
            subject = replace(subject, max_steps=self.steps)
        if not self.acts:
            return replace(subject, planner=None, policy=None, success=None, discount=subject.gamma)
        if not self.thins:
            return subject
        planner: Any = subject.planner
        settings = {name: value for name in ("samples", "iterations") if (value := getattr(self, name))}
        if self.samples and getattr(planner, "elites", None):
            settings["elites"] = max(2, planner.elites * self.samples // planner.samples)
        return replace(subject, planner=replace(planner, **settings))

    def within(self, subject: Subject, steps: int) -> "Economy":
        """Only those of its limits that bind on a subject whose episodes have up to so many `steps`."""
        planner: Any = subject.planner
        # An episode that is cut short may never say whether it was a success.
        shortens = self.steps and self.steps < steps and not (subject.success and self.acts)
        acts = self.acts or not (subject.acts or subject.success)
        found = Economy(self.steps if shortens else None, acts=acts, episodes=self.episodes)
        if not (self.samples and self.iterations and takes_tensors(planner) and isinstance(planner, Sampler)):
            return found
        iterates = (getattr(planner, "iterations", 1) or np.inf) > self.iterations
        samples = self.samples if self.samples < planner.samples else None
        return replace(found, samples=samples, iterations=self.iterations if iterates else None)

    def drop_unreached_step_limit(self, max_length: int) -> "Economy":
        """Return these reductions without the step limit, if the longest episode, of `max_length`, is shorter."""
        return replace(self, steps=None) if self.steps and max_length < self.steps else self

    @property
    def note(self) -> str:
        """Empty if nothing is given up."""
        changes = [f"episodes were stopped after {self.steps} steps"] if self.steps else []
        if self.thins:
            settings = [f"{name}={value}" for name in ("samples", "iterations") if (value := getattr(self, name))]
            changes.append(f"the planner searched with {listed(settings)}")
        if self.episodes:
            changes.append(f"each condition got at most {self.episodes} episodes")
        if not self.acts:
            changes.append("the agent was not run in closed loop")
        return f"To fit the budget, {listed(changes)}. Every result is for that case." if changes else ""


_ECONOMIES = (
    Economy(),
    Economy(200),
    Economy(200, 128, 3),
    Economy(100, 64, 2),
    Economy(100, 32, 2),
    Economy(50, 32, 2),
)
"""From the least loss to the most."""
THE_LEAST = Economy(30, acts=False)


def _list_reductions(subject: Subject) -> Iterator[tuple[Economy, float]]:
    """Yield the reductions from the least loss to the most, each with the fraction of the budget that it may take."""
    for economy in _ECONOMIES:
        yield economy, _SHARE_OF_THE_LOOP
    for episode_count, fraction in _REDUCED_EPISODE_COUNTS if subject.acts else ():
        for economy in _ECONOMIES:
            yield replace(economy, episodes=episode_count), fraction
    for economy in (Economy(100, acts=False), THE_LEAST):
        yield economy, _SHARE_OF_THE_LOOP


def economy_for(subject: Subject, pace: Pace, seconds: float) -> Economy:
    """The first with which the closed loop leaves enough of the time for everything else."""
    if subject.env is None:
        return Economy()
    paces: dict[tuple[object, ...], Pace] = {(None, None): pace}
    for reduction, fraction in _list_reductions(subject):
        economy = reduction.within(subject, pace.steps)
        if (search := (economy.samples, economy.iterations)) not in paces:
            paces[search] = Pace.of(economy.apply(subject))
        reduced_pace = replace(paces[search], steps=economy.steps or pace.steps)
        if not economy.acts:
            needed_seconds = replace(reduced_pace, decision=0.0).loop_seconds(0)
        elif economy.episodes:
            needed_seconds = reduced_pace.estimate_baseline_seconds(economy.episodes)
        else:
            needed_seconds = reduced_pace.loop_seconds(_OWN_EPISODES + _RACED_EPISODES)
        if needed_seconds < fraction * seconds:
            break
    return economy
