"""Stepping one block's Gymnasium environments on several cores, while the model stays in this process."""

import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
from joblib.externals.loky.backend import get_context

from worldprobe.adapters.gym_worlds import GymWorld
from worldprobe.adapters.worlds import open_world
from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.core.deadlines import stop_if_late
from worldprobe.core.keeping import job_store
from worldprobe.core.model import WorldModel
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Noise, Streams
from worldprobe.core.subject import Subject
from worldprobe.core.worlds import Step, World
from worldprobe.engine.behaviours import Random
from worldprobe.engine.canary import canary

WORTH_STARTING = 3.0
"""Seconds of work, done or in sight, at which starting other processes pays."""
_WORTH_A_MESSAGE = 0.001
"""Seconds that a block's environments must take for one step, for sending some away to pay."""
_TIMED_STEPS = 5


class Lost(Exception):
    """A stepper has failed or died, or does not have the same environment. The block can still be run here."""


def _seconds_per_step(world: GymWorld) -> float:
    """Of one environment, by the fastest of a few."""
    streams, episode, times = Streams(), np.arange(1), []
    state, _ = world.reset(streams.noise("reset", episode))
    for step in range(_TIMED_STEPS):
        start = time.perf_counter()
        found = world.step(state, world.actions.idle[None], np.ones(1, bool), streams.noise("env", episode, step))
        times.append(time.perf_counter() - start)
        if found.terminated[0] or found.truncated[0]:
            break
    return min(times)


class _Share:
    """Some rows of a block. Each call also gives their true state, if it is wanted."""

    def __init__(self, world: World) -> None:
        self.world, self.state = world, None

    def canary(self) -> Array:
        return canary(self.world, Random(), Streams())

    def reset(self, noise: Noise, records: bool) -> Nest:
        self.state, observation = self.world.reset(noise)
        return observation, self.world.true_state(self.state) if records else None

    def step(self, action: Array, alive: Array, noise: Noise, records: bool) -> Nest:
        step = self.world.step(self.state, action, alive, noise)
        return step[1:], self.world.true_state(self.state) if records else None


def _serve(pipe: Connection, payload: bytes, paths: list[str]) -> None:
    """It ends when the pipe closes, or at any error. The main process then meets that error itself."""
    sys.path += [path for path in paths if path not in sys.path]
    with suppress(Exception, KeyboardInterrupt), ExitStack() as stack:
        stack.callback(pipe.close)
        share = _Share(stack.enter_context(open_world(cloudpickle.loads(payload))))
        while True:
            name, arguments = cloudpickle.loads(pipe.recv_bytes())
            pipe.send(getattr(share, name)(*arguments))


class Steppers:
    """Processes that each hold some of a block's environments. This process holds a share too."""

    def __init__(self, subject: Subject, count: int) -> None:
        bare = replace(subject, model=WorldModel(predict=np.add), planner=None, policy=None, deployed=None)
        try:
            payload = cloudpickle.dumps(bare)
        except Exception as error:
            raise Lost from error
        context, self.pipes, self._processes = get_context("loky"), list[Connection](), []
        limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        for _ in range(count):
            here, there = context.Pipe()
            arguments = (there, payload, [path for path in sys.path if path])
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True, env=limits))
            self._processes[-1].start()
            there.close()
            self.pipes.append(here)

    def require_same(self, world: World) -> None:
        """Imported modules are imported afresh there, so what the subject file did to them is missing."""
        expected, *found = self.call(_Share(world), "canary", [()] * (1 + len(self.pipes)))
        if not all(np.array_equal(expected, other, equal_nan=True) for other in found):
            raise Lost

    def call(self, own: _Share, name: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        """The first arguments are for this process's own share."""
        pipes = self.pipes[: len(arguments) - 1]
        try:
            for pipe, given in zip(pipes, arguments[1:], strict=True):
                pipe.send_bytes(cloudpickle.dumps((name, given)))
            return [getattr(own, name)(*arguments[0]), *map(_answer, pipes)]
        except (EOFError, OSError) as error:
            raise Lost from error

    def close(self) -> None:
        for pipe, process in zip(self.pipes, self._processes, strict=True):
            pipe.close()
            process.join(1)
            process.terminate()


def _answer(pipe: Connection) -> Any:
    while not pipe.poll(1):
        stop_if_late()
    return pipe.recv()


class SpreadWorld:
    """A Gymnasium world whose rows are dealt among the steppers. Its state is the true state, and cannot branch."""

    def __init__(self, world: World, steppers: Steppers, records: bool) -> None:
        self._own, self._steppers, self._records = _Share(world), steppers, records

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own.world, name)

    def _shares(self, rows: int) -> list[Array]:
        return np.array_split(np.arange(rows), min(rows, 1 + len(self._steppers.pipes)))

    def reset(self, noise: Noise) -> tuple[Array | None, Nest]:
        arguments = [(noise.spread(rows), self._records) for rows in self._shares(len(noise))]
        observation, state = nests.concatenate(self._steppers.call(self._own, "reset", arguments))
        return state, observation

    def step(self, state: Array | None, action: Array, alive: Array, noise: Noise) -> Step:
        arguments = [
            (action[rows], alive[rows], noise.spread(rows), self._records) for rows in self._shares(len(noise))
        ]
        outcome, state = nests.concatenate(self._steppers.call(self._own, "step", arguments))
        return Step(state, *outcome)

    def true_state(self, state: Array | None) -> Array | None:
        return state


class SpareCores:
    """Starts steppers once they pay, and keeps them for as long as the job stays with one environment."""

    def __init__(self) -> None:
        self._in_sight, self._owner = 0.0, object()
        self._steppers: Steppers | None = None

    def spread(self, subject: Subject, world: World, rows: int, cores: int, records: bool) -> SpreadWorld | None:
        """The world of a block of so many `rows`, on several cores. None if its environments are too quick for that."""
        if cores < 2 or rows < 2 or not isinstance(world, GymWorld):
            return None
        store = job_store()
        per_step = rows * store.get(("seconds per step", subject.env), lambda: _seconds_per_step(world))
        if per_step < _WORTH_A_MESSAGE:
            return None
        self._in_sight += per_step * world.max_steps
        if self._in_sight < WORTH_STARTING:
            return None
        settings = (subject.action_repeat, subject.max_steps, subject.success, subject.state, subject.action_space)
        if (owner := store.get(("steppers", subject.env, *settings), object)) is not self._owner:
            self.stop()
            self._owner = owner
            self._steppers = Steppers(subject, min(cores, world.block) - 1)
            self._steppers.require_same(world)
        return SpreadWorld(world, self._steppers, records) if self._steppers else None

    def stop(self, for_good: bool = False) -> None:
        """`for_good`, they are not started again for the same environment."""
        if self._steppers:
            self._steppers.close()
        self._steppers, self._owner = None, self._owner if for_good else object()
