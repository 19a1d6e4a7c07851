"""Running many episodes, in blocks whose size never depends on the number of workers."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from worldprobe.adapters.jax_worlds import JaxWorld
from worldprobe.adapters.worlds import open_world
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.keeping import keeping
from worldprobe.core.lazy import require_room
from worldprobe.core.progress import announce
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.core.worlds import World
from worldprobe.engine.behaviours import Agent, Behaviour, Explore, Idle, Random
from worldprobe.engine.canary import canary
from worldprobe.engine.chunks import Shelf
from worldprobe.engine.loop import Runs, run_block
from worldprobe.engine.pools import POOL, CannotTravel, Job, Pool, Work, limited_threads
from worldprobe.engine.recording import needs_disk
from worldprobe.engine.steppers import Lost

_OUTCOME_BYTES = 64
_PLAN_BYTES = 2**28


def run_episodes(
    subject: Subject,
    episodes: int = 100,
    *,
    seed: int | Streams = 0,
    behaviour: Behaviour | None = None,
    record: bool | int = False,
    label: str = "agent",
    first: int = 0,
) -> Runs:
    """Run the agent, or another behaviour, in the subject's environment.

    Runs with the same seed are paired: episode i has the same start and the same luck in each.
    `record` keeps the episodes: all of them, or the blocks that hold that many. `first` is the number of the
    first episode, to go on from an earlier run.
    """
    require_count("episodes", episodes)
    require_room(episodes * _OUTCOME_BYTES, f"The outcomes of {episodes:,} episodes", "Lower episodes.")
    streams, pool, kept = Streams.of(seed), POOL.get() or Pool(), episodes if record is True else min(record, episodes)
    if subject.env is None:
        raise InputError("This needs an environment, and the subject has only logs. Give Subject env=.")
    # Logs play no part in a run, so they are neither hashed nor sent to workers.
    subject, behaviour = replace(subject, episodes=None), behaviour or Agent(subject)
    behaviour = (
        replace(behaviour, subject=replace(behaviour.subject, episodes=None))
        if isinstance(behaviour, Agent)
        else behaviour
    )
    with keeping(), open_world(subject) as world:
        size = _block_size(world, behaviour)
        on_disk = bool(kept) and needs_disk(world, min(episodes, size * math.ceil(kept / size)))
        stays = on_disk or _has_side_effects(behaviour)
        work = [
            (first + block, label if block[0] < kept else None)
            for block in np.split(np.arange(episodes), range(size, episodes, size))
        ]
        with limited_threads(pool.threads):
            shelf = None if stays else Shelf.of(world, [subject, pool.threads], behaviour, streams)
        done = {int(item[0][0]): found for item in work if shelf and (found := shelf.get(*item))}

        def tick(fraction: float) -> None:
            announce(f"Running {label}", (len(done) + fraction) / len(work))

        todo = [item for item in work if item[0][0] not in done]
        for item, result in _results(pool, world, (subject, behaviour, streams), todo, tick, stays, on_disk):
            done[int(item[0][0])] = result
            if shelf:
                shelf.put(*item, result)
            tick(0.0)
    return Runs.join([done[first] for first in sorted(done)])


def _count(owner: object, name: str, otherwise: int) -> int:
    """A user's object may keep something else under that name."""
    value = getattr(owner, name, None)
    return int(value) if isinstance(value, int | np.integer) else otherwise


def _block_size(world: World, behaviour: Behaviour) -> int:
    """The environment's own, unless the behaviour or the memory of its candidate plans allows fewer."""
    planner = behaviour.subject.planner if isinstance(behaviour, Agent) else None
    plans = 32 * _count(planner, "samples", 1) * _count(planner, "horizon", 1) * max(1, world.actions.low.size)
    require_room(plans, "One episode's candidate plans", "Lower the planner's samples or horizon.")
    return max(1, min(world.block, _count(behaviour, "block", world.block), _PLAN_BYTES // plans))


def _has_side_effects(behaviour: Behaviour) -> bool:
    """A run that is watched must really happen, and here."""
    return isinstance(behaviour, Agent) and behaviour.after_step is not None


def _results(
    pool: Pool, world: World, job: Job, todo: list[Work], tick: Callable[[float], None], stays: bool, on_disk: bool
) -> Iterator[tuple[Work, Runs]]:
    left, pace = {int(item[0][0]): item for item in todo}, 0.0
    while left:
        if not stays and pool.helps(len(left), pace, job[0].model.compiled or isinstance(world, JaxWorld)):
            with limited_threads(pool.threads):
                first, second = (canary(world, job[1], job[2]) for _ in range(2))
            # A subject with luck of its own never agrees even with itself, so there is nothing to hold workers to.
            expected = first if np.array_equal(first, second, equal_nan=True) else None
            try:
                for item, result in pool.run(job, expected, list(left.values()), pace):
                    yield left.pop(int(item[0][0])), result
                return
            except CannotTravel:
                if not pool.is_our_idea:
                    raise
                pool.count = 1
        block, label = left.pop(next(iter(left)))
        start = time.perf_counter()
        with limited_threads(pool.threads):
            run = partial(
                run_block, behaviour=job[1], streams=job[2], episodes=block, record=label, tick=tick, on_disk=on_disk
            )
            result = _spread(pool, world, job, len(block), label is not None, run) or run(world)
        pace = time.perf_counter() - start
        pool.spent += pace
        yield (block, label), result


def _spread(pool: Pool, world: World, job: Job, rows: int, records: bool, run: Callable[[Any], Runs]) -> Runs | None:
    """The block, with its environments stepped on the spare cores. None if that does not pay, or does not work."""
    subject, behaviour, _ = job
    if not (behaviour.is_plain if isinstance(behaviour, Agent) else behaviour in (Idle(), Random(), Explore())):
        return None  # it may read or branch the environments
    try:
        spread = pool.spare_cores.spread(subject, world, rows, 1 if pool.client else pool.size, records)
        return run(spread) if spread else None
    except BaseException as error:
        pool.spare_cores.stop(for_good=isinstance(error, Lost))  # their answers may be under way
        if isinstance(error, Lost):
            return None
        raise
