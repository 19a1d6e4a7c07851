"""Is the experiment valid? Checks that the model, the planner and the environment behave like functions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from worldprobe.adapters.worlds import open_world
from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.errors import InputError
from worldprobe.core.model import COMPONENT_OF
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.core.worlds import World
from worldprobe.engine.behaviours import Agent, Behaviour, Explore
from worldprobe.engine.deciding import policy_actions
from worldprobe.engine.loop import run_block
from worldprobe.engine.runs import run_episodes
from worldprobe.engine.runtime import Runtime, chunks, running
from worldprobe.evidence.experience import recorded
from worldprobe.results.base import Result
from worldprobe.results.sections import Claim, Section, Table

CONTROL_NAMES = ("carried-state", "batch-dependence", "repeatability", "in-place")
_ROWS = 16
_LARGE_BATCH, _LARGE_POLICY_BATCH = 1024, 64
"""A policy gets one row per episode, not per candidate plan, and may run a whole search for each row."""
_REPEATS = 12
_LOOP_STEPS = 20
_EARLY_STEPS = 3
_SLIGHT = 0.1
_TOLERANCE = 0.02  # of the output's spread: well above rounding, even in half precision

Memory = Literal["repeatable", "noisy", "stateful"]


@dataclass(frozen=True, eq=False, repr=False)
class Controls(Result):
    rows: Sequence[tuple[str, str, str, str]]
    verdicts: Sequence[Claim]

    @property
    def valid(self) -> bool:
        return not any(claim.verdict is Verdict.INVALID for claim in self.verdicts)

    @property
    def repeatable(self) -> bool:
        return all(row[1] != "noisy" for row in self.rows)

    def section(self) -> Section:
        table = Table("Controls", ("part", "same call again", "other rows in the batch", "its inputs"), self.rows)
        return Section("Validity", "Every output had the right shape.", [table], [], self.verdicts)


def _memory(target: Callable[[], Array], primers: Sequence[Callable[[], object]]) -> tuple[Memory, float]:
    """Repeat one call after different other calls. Private noise is independent of both; hidden state is not."""
    seen = [target()]
    for repeat in range(_REPEATS):
        primers[repeat % 2]()
        seen.append(target())
        if repeat == 3 and all(_close(seen[0], later) for later in seen):
            return "repeatable", 0.0
    outputs = np.nan_to_num(np.stack(seen), posinf=0, neginf=0).reshape(len(seen), -1)
    later = outputs[1:] - outputs[1:].mean(0)
    total = float((later**2).sum())
    patterns = [np.resize([1.0, -1.0], _REPEATS), np.arange(_REPEATS) - (_REPEATS - 1) / 2]
    explained = sum(float(((pattern @ later) ** 2).sum() / (pattern @ pattern)) for pattern in patterns)
    settled = ((outputs[-5:] - outputs[-7:-2]) ** 2).mean() < 0.01 * outputs.var(0).mean()
    return "stateful" if settled or explained > 0.85 * total else "noisy", float(np.sqrt(total / later.size))


def _close(first: Array, second: Array) -> bool:
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-5, atol=1e-7, equal_nan=True)


@dataclass
class _Trial:
    """One function and a batch of real inputs to it."""

    runtime: Runtime
    streams: Streams
    name: str
    label: str
    inputs: tuple[Any, ...]
    run: Callable[..., Any]

    def output(self, rows: Array, seed: int = 0) -> Array:
        self.runtime.seed(self.streams, "control", seed)
        return nests.flatten(self.run(*nests.take(self.inputs, rows)))

    def memory(self) -> tuple[Memory, float]:
        rows = np.arange(_ROWS)
        return _memory(
            lambda: self.output(rows), [lambda: self.output(rows + _ROWS), lambda: self.output(rows[::-1].copy())]
        )

    def writes(self) -> bool:
        given = nests.copy(self.inputs)
        if self.name == "observe":
            given = (given[0], *self.runtime.put(given[1:]))
        before, part = nests.flatten(given), self.runtime.parts[self.name]
        part.unguarded(*given, rng=self.runtime.backend.rng())
        return not np.array_equal(before, nests.flatten(given), equal_nan=True)

    def batch_dependence(self, repeatable: bool) -> str | None:
        """What else changes a row's output, if anything does."""
        rows, half = np.arange(_ROWS), _ROWS // 2
        random = not (repeatable and _close(self.output(rows), self.output(rows, seed=1)))
        draws = 24 if random else 1
        max_rows = _LARGE_POLICY_BATCH if self.name == "policy" else _LARGE_BATCH
        large = np.resize(np.arange(2 * _ROWS), max(_ROWS, len(chunks(max_rows, draws * nests.width(self.inputs))[0])))
        batches = {"the other rows": np.concatenate([rows[:half], rows[:half] + _ROWS])}
        batches |= {"the batch size": large, "the batch size ": rows[:2], "its place in the batch": np.roll(rows, 1)}
        base = np.stack([self.output(rows, seed) for seed in range(draws)])
        moved = base[0] - nests.flatten(self.inputs[0])[rows] if self.name == "predict" else base[0]
        coarse = any("16" in str(leaf.dtype) for leaf in nests.leaves(self.inputs))
        size = np.nan_to_num(np.abs(base[0]).mean(0), posinf=0)
        allowed = (
            _TOLERANCE * np.nan_to_num(moved.std(0)) + (0.05 if coarse else 2e-3) * (size + 0.1 * size.mean()) + 1e-7
        )
        for cause, batch in batches.items():
            places = np.flatnonzero(batch[:_ROWS] < half)
            other = np.stack([self.output(batch, seed)[places] for seed in range(draws)])
            usual = base[:, batch[places]]
            luck = 6 * np.sqrt((other.var(0) + usual.var(0)).mean(0) / draws) if random else 0.0
            # Root mean square over rows, so that one rare random outcome is not taken for dependence.
            if (np.sqrt(((other.mean(0) - usual.mean(0)) ** 2).mean(0)) > allowed + luck).any():
                return cause.strip()
        return None


def _trials(subject: Subject, runtime: Runtime, data: Episodes, streams: Streams) -> Iterator[_Trial]:
    """In the order of use, so that a part is examined before its output is relied on."""
    moves = streams.generator("controls").choice(len(data.step), 2 * _ROWS, replace=len(data.step) < 2 * _ROWS)
    before, after = (nests.take(data.observations, data.origin[moves] + step) for step in (0, 1))
    actions, has = data.actions[moves], subject.model.has

    def trial(name: str, inputs: tuple[Any, ...], run: Callable[..., Any], label: str = "") -> _Trial:
        return _Trial(runtime, streams, name, label or name, inputs, run)

    if subject.model.observe is not None:
        yield trial("observe", (None, None, before), runtime.observe, "observe, at an episode's start")
    latent = nests.copy(runtime.observe(None, None, before))
    if subject.model.observe is not None:
        yield trial("observe", (latent, actions, after), runtime.observe)
    yield trial("predict", (latent, runtime.put(actions)), runtime.predict)
    following = nests.copy(runtime.predict(latent, runtime.put(actions)))
    for name in filter(has, ("reward", "done", "value", "distance")):
        inputs = (latent, runtime.put(actions), following) if name == "reward" else (latent,)
        yield trial(name, inputs, lambda *given, name=name: runtime.head(name, *given))
    if subject.model.decode is not None:
        yield trial("decode", (latent,), lambda given: runtime.decode(given, before))
    if subject.policy is not None:
        yield trial("policy", (latent,), lambda given: policy_actions(runtime, given, actions.shape[1:]))


def _memory_claims(label: str, component: str, memory: Memory, size: float, remedy: str) -> Iterator[Claim]:
    if memory == "stateful":
        summary = f"The result of {label} depends on earlier calls or on the previous episode. {remedy}"
        yield Claim("carried-state", Verdict.INVALID, summary, component)
    elif memory == "noisy":
        summary = (
            f"Results of {label} are not repeatable: it draws from a generator of its own, with a noise floor of "
            f"{size:.2g}. Intervals still hold, but pairing is weaker and a rerun will differ. "
            "Seed it, or use the rng given."
        )
        yield Claim("repeatability", Verdict.ESTABLISHED, summary)


def _examine(trial: _Trial) -> tuple[tuple[str, str, str, str], list[Claim]]:
    memory, size = trial.memory()
    component, remedy = COMPONENT_OF[trial.name], "Keep all state in the latent, and start afresh when it is None."
    claims = list(_memory_claims(trial.label, component, memory, size, remedy))
    if memory == "stateful":
        return (trial.label, memory, "-", "-"), claims
    if cause := trial.batch_dependence(memory == "repeatable"):
        summary = (
            f"The output of {trial.label} for one row depends on {cause}. Look for a statistic taken over the batch "
            "axis, such as batch normalisation in training mode (call .eval())."
        )
        claims.append(Claim("batch-dependence", Verdict.INVALID, summary, component))
    if writes := trial.writes():
        summary = f"{trial.name} changes its inputs in place. It gets copies here, but your own loop may be affected."
        claims.append(Claim("in-place", Verdict.ESTABLISHED, summary))
    return (trial.label, memory, "matter" if cause else "do not matter", "changed" if writes else "kept"), claims


def _loop_memory(
    subject: Subject, behaviour: Behaviour, streams: Streams, steps: int, reuses: bool = False
) -> tuple[Memory, float]:
    """Run the same episodes again, after other episodes. With `reuses`, on the same environments."""
    with open_world(subject, reuses) as world:
        return _memory(
            partial(_trace, world, behaviour, streams, steps, 0),
            [partial(_trace, world, behaviour, streams, steps, first) for first in (3, 6)],
        )


def _trace(world: World, behaviour: Behaviour, streams: Streams, steps: int, first: int) -> Array:
    found = recorded([run_block(world, behaviour, streams, first + np.arange(3), "", limit=steps).episodes])
    trace = np.zeros((3, steps, nests.width(found.observations) + nests.width(found.actions)))
    following = nests.take(found.observations, found.origin + 1)
    trace[found.episode, found.step] = nests.flatten((following, found.actions))
    return trace


def _environment_memory(subject: Subject, streams: Streams) -> tuple[Memory, float]:
    """Episodes here get new instances, but the user's own loop resets one, and must meet the same task."""
    memory = _loop_memory(subject, Explore(), streams, _LOOP_STEPS, reuses=True)
    if memory[0] == "repeatable":
        return memory
    anew = _loop_memory(subject, Explore(), streams, _LOOP_STEPS)
    with open_world(subject, reuses=True) as world:
        first, *later = (_trace(world, Explore(), streams, _EARLY_STEPS, 0) for _ in range(_REPEATS))
    # A physics engine may order its contacts differently after some resets. That is slight at first, and no drift.
    slight = np.sqrt(np.mean((np.array(later) - first) ** 2)) < _SLIGHT * first.std()
    returns = any(_close(first, trace) for trace in later)
    return anew if slight and returns and anew[0] == "repeatable" else memory


def _require_same_channels(logs: Episodes, own: Episodes) -> None:
    for name in ("observations", "actions"):
        logged, real = (nests.layout(getattr(data, name)) for data in (logs, own))
        if logged != real:
            raise InputError(
                f"The logs' {name} have shapes {logged}, but the environment's have {real}. Read the columns "
                "that the environment gives, and say whether actions are Discrete with discrete=."
            )


def controls(subject: Subject, *, seed: int | Streams = 0) -> Controls:
    """Check shapes, repeatability, writes to inputs, and dependence on the batch or on earlier episodes.

    A wrong shape raises `InputError`. Examination stops at the first part that makes the experiment invalid.
    """
    streams, data = Streams.of(seed).fresh("controls"), subject.logs
    rows: list[tuple[str, str, str, str]] = []
    claims: list[Claim] = []
    if subject.env is not None:
        memory, size = _environment_memory(subject, streams)
        rows.append(("environment", memory, "-", "-"))
        claims += _memory_claims(
            "the environment",
            Component.DATA,
            memory,
            size,
            "Make reset() restore all of its state, and freeze any running normaliser.",
        )
        brief = replace(subject, max_steps=min(subject.max_steps or _LOOP_STEPS, _LOOP_STEPS), success=None)
        own = recorded(
            [run_episodes(brief, 4, seed=streams, behaviour=Explore(), record=True, label="controls").episodes]
        )
        _require_same_channels(data or own, data := own)
    assert data is not None
    with running(subject.model, subject.policy) as runtime:
        for trial in _trials(subject, runtime, data, streams):
            row, found = _examine(trial)
            rows.append(row)
            claims += [claim for claim in found if claim not in claims]
            if not Controls(rows, found).valid:
                break
    so_far = Controls(rows, claims)
    if subject.acts and subject.planner is not None and so_far.valid and so_far.repeatable:
        memory, size = _loop_memory(subject, Agent(subject), streams, 3)
        rows.append(("planner", memory, "-", "-"))
        claims += _memory_claims(
            "the planner", Component.PLANNER, memory, size, "Keep its state in the memory that it returns."
        )
    return Controls(tuple(rows), tuple(claims))


def require_valid(subject: Subject, refusal: str, streams: Streams) -> None:
    """Raise, with the `refusal` as the start of the message, if a control fails."""
    if failed := [claim for claim in controls(subject, seed=streams).claims if claim.verdict is Verdict.INVALID]:
        raise InputError(f"{refusal}, as the experiment would be invalid. {failed[0].summary}")
