"""Does the description act as the deployed agent does? A correct adapter can hide the very bug being sought."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from worldprobe.adapters.backends import Backend
from worldprobe.checks.base import Check
from worldprobe.core import nests, stats, thresholds
from worldprobe.core.arrays import Array, to_host
from worldprobe.core.episodes import Episodes
from worldprobe.core.errors import InputError, user_code
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Noise, Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Deployed, Subject
from worldprobe.core.verdicts import Component
from worldprobe.engine.behaviours import Actor, Agent, Moment
from worldprobe.engine.pools import workers
from worldprobe.engine.runs import run_episodes
from worldprobe.evidence.case import CLOSED_LOOP, Case, Need
from worldprobe.evidence.experience import action_space, recorded
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Section, Series, Table, judged


@dataclass(frozen=True)
class _Driven:
    """The deployed agent as a behaviour. It holds one episode's state, so it gets one at a time."""

    deployed: Deployed
    block = 1

    @contextmanager
    def begin(self) -> Iterator[Actor]:
        backend = Backend([self.deployed.reset, self.deployed.act], None)

        def act(now: Moment) -> Array:
            backend.seed(now.streams.key("deployed", now.episodes[0], now.step))
            with user_code("Your deployed agent"):
                if not now.step:
                    self.deployed.reset()
                action = to_host(self.deployed.act(nests.copy(nests.take(now.observation, 0))))
            if action.size != max(1, now.world.actions.low.size):
                raise InputError(
                    f"The deployed act returned shape {list(action.shape)}. Return one action, as env.step takes it."
                )
            return action.reshape(1, *now.world.actions.shape)

        with backend.borrowed():
            yield act


@dataclass(frozen=True)
class _Replay:
    """A simulator that shows logged observations, whatever is done."""

    data: Episodes
    action_space: Any
    max_steps: int

    def reset(self, noise: Noise) -> Array:
        return np.column_stack([noise.episodes, 0 * noise.episodes])

    def observe(self, state: Array, noise: Noise) -> Nest:
        return nests.take(self.data.observations, self.data.first_frames[state[:, 0]] + state[:, 1])

    def step(self, state: Array, action: Array, noise: Noise) -> tuple[Array, Array, Array]:
        last = self.data.lengths[state[:, 0]]
        step = np.minimum(state[:, 1] + 1, last)
        return np.column_stack([state[:, 0], step]), np.zeros(len(state)), step == last


@dataclass(frozen=True, eq=False, repr=False)
class Deployment(Result):
    """Distances are between actions at the same observations, in half-ranges of the action.

    Attributes:
        between, own_noise: From deployed to described, and the mean of each from itself when run again.
        gain: The described agent's outcome less the deployed agent's.
    """

    deployed: Array
    described: Array
    between: float
    own_noise: float
    excess: Estimate
    gain: Estimate
    unit: str

    def section(self) -> Section:
        header = (
            "deployed to described",
            "each to itself, run again",
            "excess",
            f"described less deployed, in {self.unit}",
        )
        table = Table(
            "Distance between actions, in half-ranges", header, [(self.between, self.own_noise, self.excess, self.gain)]
        )
        every = 1 + len(self.deployed) // 400
        series = [Series("steps", self.deployed[::every, 0], self.described[::every, 0], role="main")]
        chart = Chart("Deployed against described actions", "scatter", "deployed", "described", series)
        claim = judged(
            "deployed",
            Component.UNSEPARATED,
            self.excess,
            thresholds.DEPLOYED,
            "half-ranges beyond their own noise",
            yes=f"The deployed agent does not act as described; the described one gets {self.gain} more {self.unit}. "
            "Look for preprocessing that only one of them does.",
            no="The deployed agent acts as described.",
            question="the deployed agent acts as described",
        )
        return Section("Deployed agent", "", [table], [chart], [claim])


def _described(replay: Subject, data: Episodes, streams: Streams) -> Array:
    """What the described agent would do at each step, having lived the deployed agent's past."""
    chosen, starts = np.zeros_like(data.actions), data.first_frames - np.arange(len(data))

    def script(now: Moment) -> tuple[Array, Array]:
        moves = starts[now.episodes] + np.minimum(now.step, data.lengths[now.episodes] - 1)
        return data.actions[moves], np.ones(len(moves), bool)

    def keep(now: Moment, runtime: object, latent: Nest, plans: Array) -> None:
        going = now.step < data.lengths[now.episodes]
        chosen[starts[now.episodes][going] + now.step] = now.world.actions.clip(np.nan_to_num(plans[going, 0]))

    behaviour = Agent(replay, after_step=keep, script=script)
    run_episodes(replay, len(data), seed=streams, behaviour=behaviour, label="described agent")
    return chosen


def check_deployed(
    subject: Subject, episodes: int = 30, *, seed: int | Streams = 0, alpha: float = stats.ALPHA
) -> Deployment:
    """Run `subject.deployed`, and ask the described agent what it would have done at every step.

    Either may be random by design, so each is also run again on the same observations, as a noise floor.
    """
    if subject.deployed is None or not subject.acts:
        raise InputError(
            "This needs Subject(deployed=wp.Deployed(reset, act)), an environment, and a planner or policy."
        )
    streams, driven = Streams.of(seed), _Driven(subject.deployed)
    with workers(1):
        real = run_episodes(subject, episodes, seed=streams, behaviour=driven, record=True, label="deployed agent")
        data, space = recorded([real.episodes]), action_space(subject, recorded([real.episodes]))
        replay = replace(
            subject,
            env=_Replay(data, space.as_space(), int(data.lengths.max())),
            action_space=None,
            max_steps=None,
            action_repeat=1,
        )
        again = run_episodes(
            replay, len(data), seed=streams.fresh("again"), behaviour=driven, record=True, label="deployed agent"
        )
    deployed = [space.features(source.actions) for source in (data, recorded([again.episodes]))]
    described = [space.features(_described(replay, data, streams.fresh(str(draw)))) for draw in range(2)]

    def distance(first: Array, second: Array) -> Array:
        return np.asarray(np.abs((first - second) / (1.0 if space.discrete else space.radius)).mean(1))

    between = np.mean([distance(one, other) for one in deployed for other in described], axis=0)
    noise = (distance(*deployed) + distance(*described)) / 2
    excess = stats.grouped_ratio(between - noise, np.ones(len(noise)), data.episode, alpha)
    gain = stats.paired(run_episodes(subject, episodes, seed=streams).outcomes, real.outcomes)
    return Deployment(deployed[0], described[0], float(between.mean()), float(noise.mean()), excess, gain, real.unit)


def _measure(case: Case) -> Deployment:
    assert case.arm is not None
    return check_deployed(case.subject, 2 * case.arm.record, seed=case.seed("deployed"), alpha=case.alpha)


CHECK = Check(
    "deployed", _measure, (*CLOSED_LOOP, Need.DEPLOYED), "your real agent acts as this description does", again=False
)
