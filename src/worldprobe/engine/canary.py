"""A few real steps, to tell whether a subject is still the same one: after a restart, or in another process."""

from dataclasses import replace

import numpy as np

from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Streams
from worldprobe.core.worlds import World
from worldprobe.engine.behaviours import Agent, Behaviour, Moment
from worldprobe.engine.imagination import imagined_scores
from worldprobe.engine.loop import run_block
from worldprobe.engine.runtime import Runtime

_STEPS = 3


def canary(world: World, behaviour: Behaviour, streams: Streams) -> Array:
    """What the environment and the model put out over the first steps of two episodes."""
    outputs: list[Array] = []

    def watch(now: Moment, runtime: Runtime, latent: Nest, plans: Array) -> None:
        outputs.append(nests.flatten(latent))
        if runtime.model.has_objective:
            outputs.append(
                imagined_scores(runtime, latent, 1.0)(
                    np.arange(len(plans)), now.world.actions.clip(np.nan_to_num(plans))
                )
            )

    if isinstance(behaviour, Agent):  # so few steps would not repay compiling
        behaviour = replace(behaviour, subject=behaviour.subject.with_parts(compiled=False), after_step=watch)
    if seen := run_block(world, behaviour, streams, np.arange(2), "", limit=_STEPS).episodes:
        outputs += nests.leaves((seen.observations, seen.actions, seen.rewards))
    return np.concatenate([np.zeros(1), *(output.ravel() for output in outputs)], dtype=np.float64)
