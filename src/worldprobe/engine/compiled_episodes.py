"""A compiled JAX agent in a JAX simulator: many steps of the closed loop in one call."""

import math
from collections.abc import Generator
from functools import partial
from typing import Any

import numpy as np

from worldprobe.adapters.jax_worlds import JaxWorld, as_step
from worldprobe.core import nests
from worldprobe.core.arrays import Tensor
from worldprobe.core.errors import InputError, optional
from worldprobe.core.nests import Nest
from worldprobe.core.planners import takes_tensors
from worldprobe.core.subject import Subject
from worldprobe.core.worlds import Move
from worldprobe.engine.behaviours import Agent, Behaviour, Moment
from worldprobe.engine.compiling import Compiled, groups, rows_of
from worldprobe.engine.deciding import add_counts, search_on_device
from worldprobe.engine.runtime import Runtime, running

_MOST_STEPS = 100
"""In one call. Between calls the loop can stop, and show progress."""


def _stretch(subject: Subject, world: JaxWorld, runtime: Runtime, carry: Nest, seeds: Tensor) -> tuple[Nest, Nest]:
    """A step for each row of `seeds`, from the simulator's states, the latent and the planner's memory."""
    jax, actions = optional("jax", "jax"), world.actions

    def step(carry: Nest, seeds: Tensor, key: Tensor) -> tuple[Nest, Nest]:
        (states, latent, memory), thinking, counts = carry, runtime.drawing_from(key), None
        if subject.planner is None:
            wanted = thinking.action("policy", latent, actions.shape)
        else:
            plans, memory, counts = search_on_device(subject, actions, thinking, latent, memory, seeds)
            wanted = plans[:, 0]
        action = actions.executed(wanted)
        states, outputs = world.advance(states, action)
        return (states, thinking.observe(latent, action, outputs.observation), memory), (
            wanted,
            action,
            outputs,
            counts,
        )

    def scanned(leaves: list[Tensor], inputs: tuple[Tensor, Tensor]) -> tuple[list[Tensor], Nest]:
        following, moves = step(nests.with_leaves(carry, leaves), *inputs)
        return nests.leaves(following), moves

    keys = jax.random.split(runtime.backend.rng(), len(seeds)) if runtime.is_stochastic else None
    if len(seeds) == 1:  # a first step, which may give the planner a memory where it had none
        following, moves = step(carry, seeds[0], None if keys is None else keys[0])
        return following, nests.stack([moves])
    leaves, moves = jax.lax.scan(scanned, nests.leaves(carry), (seeds, keys))
    return nests.with_leaves(carry, leaves), moves


def _can_compile(now: Moment, behaviour: Behaviour) -> bool:
    if not (isinstance(now.world, JaxWorld) and isinstance(behaviour, Agent) and behaviour.is_plain):
        return False
    planner = behaviour.subject.planner
    plans_on_device = takes_tensors(planner) and getattr(planner, "replan_every", 1) == 1 and not now.streams.schedule
    return behaviour.subject.model.compiled and (planner is None or plans_on_device)


def _moves(now: Moment, subject: Subject, world: JaxWorld) -> Generator[Move | None, None, None]:
    """None, once all that it needs has been compiled, and then each move."""
    count, longest = len(now.episodes), world.max_steps
    first = int(getattr(subject.planner, "warm_start", subject.planner is not None))
    length = math.ceil(longest / math.ceil(longest / _MOST_STEPS))
    with running(subject.model, subject.policy) as runtime:
        key = ("episodes", subject.model, subject.planner, subject.policy, subject.gamma, *world.identity)
        stretch = runtime.store.get(key, lambda: Compiled(runtime, partial(_stretch, subject, world)))
        runtime.seed(now.streams, "observe", now.episodes[0], 0)
        latent = runtime.observe(None, None, now.observation)
        parts = groups(runtime, latent, count, getattr(subject.planner, "samples", 1))
        carries = [(world.take_rows(now.state.states, rows), rows_of(latent, rows), None) for rows in parts]

        def run(steps: range) -> list[Nest]:
            runtime.seed(now.streams, "decide", now.episodes[0], steps[0])
            seeds = np.stack([now.streams.noise("planner", now.episodes, step).words() for step in steps])
            found = [stretch(runtime, carry, seeds[:, rows]) for carry, rows in zip(carries, parts, strict=True)]
            carries[:] = [carry for carry, _ in found]
            fetched = optional("jax", "jax").device_get([moves for _, moves in found])
            joined = nests.apply(lambda *leaves: np.concatenate(leaves, 1)[:, :count], *fetched)
            return [nests.take(joined, index) for index in range(len(steps))]

        ready: list[Any] = (run(range(1)) if first else []) + run(range(first, first + length))
        yield None
        while True:
            for wanted, action, outputs, counts in ready:
                if counts is not None:
                    add_counts(now.tally, counts)
                yield Move(wanted, world.actions.clip(action), as_step(None, outputs))
            ready = run(range(now.step, now.step + length))


def compiled_moves(now: Moment, behaviour: Behaviour) -> Generator[Any, None, None] | None:
    """The block's moves. None if they must be made one by one."""
    if not _can_compile(now, behaviour):
        return None
    assert isinstance(behaviour, Agent) and isinstance(now.world, JaxWorld)
    moves = _moves(now, behaviour.subject, now.world)
    try:
        next(moves)
    except (InputError, TypeError):
        # `observe` or the policy cannot be traced, or a step changes the state's types. Any real error shows again.
        return None
    return moves
