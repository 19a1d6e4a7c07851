"""Collecting the scores of the plan audit, at states that the agent really visits."""

from dataclasses import dataclass, field

import numpy as np

from worldprobe.adapters.worlds import open_world
from worldprobe.core import nests
from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.errors import CannotBranch, InputError, require_count
from worldprobe.core.nests import Nest
from worldprobe.core.progress import announce
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.core.worlds import World
from worldprobe.engine.behaviours import Agent, Moment
from worldprobe.engine.imagination import imagined_scores, simulated_scores
from worldprobe.engine.loop import run_block
from worldprobe.engine.runtime import Runtime, in_chunks
from worldprobe.evidence.experience import recorded

_LARGER = 2
"""Rung 4 adds this many times the bank."""


@dataclass(frozen=True, eq=False)
class Ladder:
    """Scores `[states, plans]`. Plan 0 is the agent's own.

    Attributes:
        draws: The "simulated" and "true" scores, under each of two independent draws of luck.
        finalists: The true scores of the few plans that go on to rung 3. The last is from the larger bank.
        continued: Their real returns with the agent's continuation, under two draws of luck.
    """

    episode: Array
    imagined: Array
    draws: list[dict[str, Array]]
    finalists: Array
    continued: tuple[Array, Array] | None
    branching: str


def _bank(space: Actions, chosen: Array, count: int, rng: np.random.Generator) -> Array:
    """The chosen plans `[E, H, ...]`, and others made of stretches of them and of held random actions."""
    episodes, horizon = chosen.shape[:2]
    holds = rng.integers(1, horizon + 1, (episodes, count, 1))
    stretch = (np.arange(horizon) + rng.integers(horizon, size=(episodes, count, 1))) // holds
    index = (np.arange(episodes)[:, None, None], np.arange(count)[:, None], stretch)
    random = space.from_uniform(rng.random((episodes, count, 2 * horizon, *space.shape)))[index]
    keep = (rng.random((episodes, count, 2 * horizon)) < rng.choice([0.0, 0.6], (episodes, count, 1)))[index]
    keep[:, 0] = True
    return np.where(keep.reshape(*keep.shape, *(1,) * len(space.shape)), chosen[:, None], random)


@dataclass
class _Auditor:
    subject: Subject
    count: int
    deep: bool
    fork: int
    """The step of the first audited state, the same in every episode."""
    later: Array
    found: list[Nest] = field(default_factory=list)
    finals: tuple[Array, Array, Array] | None = None
    lucky: bool | None = None
    """Whether the environment is stochastic, once that is known."""

    def __call__(self, now: Moment, runtime: Runtime, latent: Nest, plans: Array) -> None:
        assert now.over is not None
        rows = np.flatnonzero(~now.over & ((now.step == self.fork) | (now.step == self.later)))
        if not len(rows):
            return
        space, rng = now.world.actions, now.streams.generator("bank", now.step)
        horizon = min(self.subject.horizon, now.world.max_steps - now.step)
        # A planner that returns only its next action is taken to hold it.
        chosen = space.clip(np.nan_to_num(plans[rows][:, np.minimum(np.arange(horizon), plans.shape[1] - 1)]))
        # An environment may keep a time limit of its own, past which there is no truth to hold a plan against.
        chosen = chosen[:, : now.world.branch(now.state, rows, chosen, now.noise("audit/first")).in_time.min()]
        bank = _bank(space, chosen, self.count, rng)
        flat, owner = bank.reshape(-1, *bank.shape[2:]), np.repeat(rows, self.count)
        imagined = imagined_scores(runtime, latent, self.subject.gamma)(owner, flat).reshape(len(rows), -1)
        draws = [self._simulate(now, runtime, latent, rows, bank, "first")]
        if self.lucky is None:
            again = self._simulate(now, runtime, latent, rows[:4], bank[:4, :2], "second")
            self.lucky = not np.allclose(again["true"], draws[0]["true"][:4, :2]) or not np.allclose(
                again["simulated"], draws[0]["simulated"][:4, :2]
            )
        draws.append(self._simulate(now, runtime, latent, rows, bank, "second") if self.lucky else draws[0])
        self.found.append((now.episodes[rows], imagined, draws))
        if self.deep and now.step == self.fork:
            extra = _bank(space, chosen, _LARGER * self.count, rng)
            wider, true = self._simulate(now, runtime, latent, rows, extra, "first")["true"], draws[0]["true"]
            order = np.argsort(-np.nan_to_num(true[:, 1:], nan=-np.inf), axis=1) + 1
            picks = np.column_stack(
                [
                    np.zeros(len(rows), int),
                    order[:, [0, self.count // 4, self.count // 2]],
                    self.count + wider.argmax(1),
                ]
            )
            place = (np.arange(len(rows))[:, None], picks)
            self.finals = rows, np.concatenate([bank, extra], 1)[place], np.hstack([true, wider])[place]

    def _simulate(
        self, now: Moment, runtime: Runtime, latent: Nest, rows: Array, bank: Array, luck: str
    ) -> dict[str, Array]:
        plans, owner = bank.reshape(-1, *bank.shape[2:]), np.repeat(rows, bank.shape[1])

        def chunk(part: Array) -> dict[str, Array]:
            branches = now.world.branch(now.state, owner[part], plans[part], now.noise(f"audit/{luck}"))
            return simulated_scores(runtime, nests.take(latent, owner[part]), plans[part], branches, self.subject.gamma)

        scores = in_chunks(chunk, len(plans), plans.shape[1] * nests.width(now.observation))
        return {name: values.reshape(len(rows), -1) for name, values in scores.items()}


def _continuations(
    subject: Subject, world: World, streams: Streams, past: Episodes, auditor: _Auditor, luck: str
) -> Array:
    """Replay each episode to the fork, follow a plan with new luck, and then let the agent go on for a while."""
    assert auditor.finals is not None
    rows, plans, _ = auditor.finals
    fork, horizon = auditor.fork, plans.shape[2]
    before = np.stack([past[int(row)].actions[:fork] for row in rows])
    script = np.concatenate([np.repeat(before, plans.shape[1], 0), plans.reshape(-1, *plans.shape[2:])], 1)

    def follow(now: Moment) -> tuple[Array, Array]:
        if now.step == fork:
            now.streams = streams.fresh(luck)
            world.reseed(now.state, now.noise("reseed"))
        return script[:, min(now.step, fork + horizon - 1)], np.full(len(script), now.step < fork + horizon)

    limit = fork + horizon + max(horizon, 15)
    runs = run_block(world, Agent(subject, script=follow), streams, np.repeat(rows, plans.shape[1]), limit=limit)
    return runs.returns.reshape(len(rows), -1)


def climb(subject: Subject, episodes: int, plans: int, deep: bool, steps: int, streams: Streams) -> Ladder:
    require_count("plans", plans, least=4)
    if subject.planner is None:
        raise InputError("The plan audit needs a planner. For a policy, use wp.imagined_return.")
    announce("Auditing plans", 0.0)
    with open_world(subject) as world:
        branching, numbers = world.branching, np.arange(episodes)
        span = int(np.median(run_block(world, Agent(subject), streams.fresh("pilot"), numbers[:4], limit=12).lengths))
        span = span if span < min(12, world.max_steps) else min(world.max_steps, steps)
        fork = min(span // 10, 5)
        later = streams.generator("audit").integers(fork, max(span - subject.horizon, span // 3, fork + 1), episodes)
        auditor = _Auditor(subject, plans, deep, fork, later)
        watched = run_block(world, Agent(subject, after_step=auditor), streams, numbers, "", limit=int(later.max()) + 1)
        past = recorded([watched.episodes])
        if not auditor.found:
            raise CannotBranch(f"Every episode ended before step {fork}, so there was no state to audit.")
        continued, finalists = None, np.zeros((0, 0))
        if auditor.finals is not None and len(past) == episodes:
            real, finalists = _continuations(subject, world, streams, past, auditor, "first"), auditor.finals[2]
            continued = (
                real,
                _continuations(subject, world, streams, past, auditor, "second") if auditor.lucky else real,
            )
    episode, imagined, draws = nests.concatenate(auditor.found)
    return Ladder(episode, imagined, draws, finalists, continued, branching)
