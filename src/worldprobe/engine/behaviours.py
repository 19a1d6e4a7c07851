"""Ways of choosing actions in the closed loop: the agent itself, the floors, and exploration."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from scipy import special

from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Noise, Streams
from worldprobe.core.subject import Subject
from worldprobe.core.worlds import World
from worldprobe.engine.deciding import PlanScorer, Tally, decide
from worldprobe.engine.imagination import Scoring, simulated_scores
from worldprobe.engine.runtime import Runtime, in_chunks, running


@dataclass
class Moment:
    """Where a block of episodes stands. The loop updates it before each decision."""

    world: World
    streams: Streams
    episodes: Array
    state: Any
    observation: Nest
    step: int = 0
    last_action: Array | None = None
    over: Array | None = None
    tally: Tally = field(default_factory=Tally)

    def noise(self, role: str) -> Noise:
        return self.streams.noise(role, self.episodes, self.step)


type Actor = Callable[[Moment], Array]


class Behaviour(Protocol):
    """An optional `block` attribute limits how many episodes it is given at once."""

    def begin(self) -> AbstractContextManager[Actor]:
        """An actor for one block of episodes."""


@dataclass(frozen=True)
class Idle:
    """The do-nothing floor."""

    @contextmanager
    def begin(self) -> Iterator[Actor]:
        yield lambda now: np.repeat(now.world.actions.idle[None], len(now.episodes), axis=0)


@dataclass(frozen=True)
class Random:
    """The random floor: a new uniform action at every step."""

    @contextmanager
    def begin(self) -> Iterator[Actor]:
        yield lambda now: now.world.actions.from_uniform(now.noise("random").uniform(*now.world.actions.shape))


@dataclass(frozen=True)
class Explore:
    """Uniform actions that drift at a pace drawn per episode, which travel further than white noise.

    With a `guide`, they replace its actions at about `share` of the steps.
    """

    guide: Behaviour | None = None
    share: float = 0.4

    @contextmanager
    def begin(self) -> Iterator[Actor]:
        level: Array | None = None

        def drift(now: Moment) -> Array:
            nonlocal level
            shape = now.world.actions.shape
            memory = 0.95 * now.streams.noise("pace", now.episodes).uniform(*(1,) * len(shape))
            fresh = now.noise("explore").normal(*shape)
            level = fresh if level is None else memory * level + np.sqrt(1 - memory**2) * fresh
            return now.world.actions.from_uniform(np.minimum(special.ndtr(level), 1 - 1e-9))

        if self.guide is None:
            yield drift
            return
        with self.guide.begin() as guide:
            yield lambda now: nests.where(now.noise("detour").uniform() < self.share, drift(now), guide(now))


@dataclass(frozen=True)
class Agent:
    """The subject's own planner or policy, on its own model unless told otherwise.

    Attributes:
        sees_state: `observe` gets the true state in place of the observation.
        scoring: How plans are scored: "imagined" by the model; "simulated", then encoded and scored
            by the model's heads; or "true", by the simulator's own reward and termination.
        before_step: Told of each decision, so that an intervention knows when to act.
        after_step: Shown the runtime, the latent and the chosen plans of each decision. A run with one
            stays in this process, and is never taken from a checkpoint.
        script: Gives actions to take instead, and which episodes take them.
    """

    subject: Subject
    sees_state: bool = False
    scoring: Scoring = "imagined"
    before_step: Callable[[Moment], None] | None = None
    after_step: Callable[[Moment, Runtime, Nest, Array], None] | None = None
    script: Callable[[Moment], tuple[Array, Array]] | None = None

    def __post_init__(self) -> None:
        if self.subject.planner is None and self.subject.policy is None:
            raise InputError("The subject cannot act. Give Subject planner= or policy=.")

    @property
    def is_plain(self) -> bool:
        """Whether it is the subject as it stands, with nothing watching or standing in."""
        hooked = self.before_step or self.after_step or self.script
        return self.scoring == "imagined" and not (self.sees_state or hooked)

    @contextmanager
    def begin(self) -> Iterator[Actor]:
        with running(self.subject.model, self.subject.policy) as runtime:
            yield _Mind(self, runtime)


@dataclass
class _Mind:
    agent: Agent
    runtime: Runtime
    latent: Nest | None = None
    memory: Any = None

    def __call__(self, now: Moment) -> Array:
        agent, subject, runtime = self.agent, self.agent.subject, self.runtime
        if agent.before_step:
            agent.before_step(now)
        runtime.seed(now.streams, "observe", now.episodes[0], now.step)
        seen = now.world.true_state(now.state) if agent.sees_state else now.observation
        self.latent = nests.copy(runtime.observe(self.latent, now.last_action, seen))
        scripted = agent.script(now) if agent.script else None
        if scripted and scripted[1].all() and not agent.after_step:
            return scripted[0]
        runtime.seed(now.streams, "decide", now.episodes[0], now.step)
        score = PlanScorer.of(runtime, self.latent, now.world.actions, subject.gamma)
        score.tally = now.tally
        if agent.scoring != "imagined":
            score.evaluate = self._in_simulator(runtime, now)
        plans, self.memory = decide(subject, score, self.memory, now.noise("planner"))
        if agent.after_step:
            agent.after_step(now, runtime, self.latent, plans)
        return nests.where(scripted[1], scripted[0], plans[:, 0]) if scripted else plans[:, 0]

    def _in_simulator(self, runtime: Runtime, now: Moment) -> Callable[[Array, Array], Array]:
        def evaluate(rows: Array, plans: Array) -> Array:
            def chunk(part: Array) -> Array:
                branches = now.world.branch(
                    now.state, rows[part], now.world.actions.clip(plans[part]), now.noise("branch")
                )
                latent = nests.take(self.latent, rows[part])
                return simulated_scores(runtime, latent, plans[part], branches, self.agent.subject.gamma)[
                    self.agent.scoring
                ]

            return in_chunks(chunk, len(rows), plans.shape[1] * nests.width(now.observation))

        return evaluate
