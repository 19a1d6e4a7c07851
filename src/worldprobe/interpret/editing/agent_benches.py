"""Benches for a subject: what it imagines, what it decides, and how it fares in closed loop."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from worldprobe.core import nests
from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.episodes import Given
from worldprobe.core.errors import InputError, require_count, user_code
from worldprobe.core.model import PARTS
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.engine import runs
from worldprobe.engine.behaviours import Agent, Moment
from worldprobe.engine.deciding import PlanScorer, decide
from worldprobe.engine.imagination import by_step
from worldprobe.engine.runtime import Runtime, running
from worldprobe.evidence.experience import Units, action_space, experience, recorded
from worldprobe.evidence.outcomes import pilot_margin
from worldprobe.interpret.editing.benches import Bench, NoGradient, Reading, Trace
from worldprobe.interpret.editing.edits import Action, Editor, Recorder
from worldprobe.interpret.editing.states import States

_STATES = 128
_DRAWS = 4


def _functions(subject: Subject) -> list[Any]:
    return [*(getattr(subject.model, name) for name in PARTS), subject.policy]


@dataclass(frozen=True, eq=False)
class _AtStates(Bench):
    subject: Subject
    states: States | Given | None = None
    _: KW_ONLY
    metric: Callable[[Any], Any] | None = None
    reference: States | None = None
    count: int = 256
    seed: int | Streams = 0

    def __post_init__(self) -> None:
        for given in (self.states, self.reference):
            if isinstance(given, States) and self.subject.aligned(given.episodes) is not given.episodes:
                raise InputError(
                    "These states are frames of logs that are not yet on the model's clock and in its units. "
                    "Take them from subject.logs, as in wp.match(subject.logs, ...)."
                )
        if isinstance(self.states, States):
            return
        data = experience(self.subject, self.states, self.seed)
        require_count("count", self.count)
        both = States.sample(data, 3 * self.count // 2, self.streams, self._room)
        units = np.unique(both.groups)
        aside = np.isin(both.groups, units[2::3])
        object.__setattr__(self, "states", both[np.flatnonzero(~aside)])
        if self.reference is None and aside.any():
            object.__setattr__(self, "reference", both[np.flatnonzero(aside)])

    @property
    def _room(self) -> int:
        return 1

    @property
    def metric_is_distance(self) -> bool:
        return self.metric is None

    @cached_property
    def margin(self) -> float:
        return super().margin if self.metric else 0.05

    @property
    def streams(self) -> Streams:
        return Streams.of(self.seed)

    @property
    def starts(self) -> States:
        assert isinstance(self.states, States)
        return self.states

    @property
    def functions(self) -> Sequence[Any]:
        return _functions(self.subject)

    @property
    def noun(self) -> str:
        return Units.of(self.starts.episodes).noun

    @cached_property
    def groups(self) -> Array:
        return self.starts.groups

    def on(self, other: Any) -> Self:
        """`other` is states, one for each of this bench's, or another subject. None shuffles the states."""
        if isinstance(other, Subject):
            return replace(self, subject=other)
        if other is None:
            other = self.starts[np.roll(np.arange(len(self.starts)), len(self.starts) // 2)]
        if not isinstance(other, States) or len(other) != len(self.starts):
            raise InputError(f"The source must be a Subject, or {len(self.starts)} States such as wp.match returns.")
        return replace(self, states=other)

    def separate(self) -> Self | None:
        others = self.reference
        if others is None:  # any frames of the episodes that these states do not come from
            data = self.starts.episodes
            unused = np.setdiff1d(np.arange(len(data)), data.frame_episode[self.starts.frames])
            usable = unused[data.lengths[unused] > self._room]
            others = States.sample(data[usable], 8 * _STATES, self.streams, self._room) if len(usable) else None
        return None if others is None else replace(self, states=others, metric=None)

    @cached_property
    def _before(self) -> tuple[Nest, Array, Nest]:
        with running(self.subject.model) as runtime:
            return self.starts.before(runtime, self.streams)

    def _running(self) -> AbstractContextManager[Runtime]:
        """With the states encoded beforehand, outside any graph."""
        assert self.starts.latents is not None or self._before
        return running(self.subject.model, self.subject.policy)

    def _start(self, runtime: Runtime, editor: Editor | None, draw: int = 0) -> Nest:
        if self.starts.latents is not None:
            return (editor or Editor([])).latent(runtime.put(self.starts.latents))
        before = self._before
        runtime.seed(self.streams, "observe", draw)
        return runtime.using(editor.model(runtime.model) if editor else runtime.model).observe(*before)


@dataclass(frozen=True, eq=False, kw_only=True)
class Imagined(_AtStates):
    """Rollouts from real states along the logged actions.

    Attributes:
        states: Or episodes to sample them from. By default the subject's logs, or new episodes.
        count: About how many to sample.
        at: The step to edit: 0 is the encoding of the start. By default the edit persists.
        metric: From the list of latents, start included, to `[B]`. By default the final prediction
            error in standard deviations: of the observation if the model decodes, or else of the latent.
            For a stochastic model it is the energy score of several draws, at which the true model does best.
    """

    horizon: int = 5
    at: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.at is not None and not 0 <= self.at <= self.horizon:
            raise InputError(f"at={self.at} is outside the rollout, whose steps are 0 to {self.horizon}.")
        data = self.starts.episodes
        if (
            data.frame_step[self.starts.frames] + self.horizon > data.lengths[data.frame_episode[self.starts.frames]]
        ).any():
            raise InputError(f"Some states have fewer than {self.horizon} steps after them. Shorten the horizon.")

    @property
    def _room(self) -> int:
        return self.horizon

    @property
    def unit(self) -> str:
        return "metric" if self.metric else "prediction error"

    @cached_property
    def _truth(self) -> Array:
        later = States(self.starts.episodes, self.starts.frames + self.horizon)
        if self.subject.model.has("decode"):
            return nests.flatten(nests.take(later.episodes.observations, later.frames))
        with running(self.subject.model) as runtime:
            return nests.flatten(runtime.observe(*later.before(runtime, self.streams)))

    def _imagined(self, runtime: Runtime, editor: Editor, draw: int) -> list[Nest]:
        edited = runtime.using(editor.model(runtime.model))
        latents = [self._start(runtime, None if self.at else editor, draw)]
        plans = self.starts.episodes.actions[self.starts.moves[:, None] + np.arange(self.horizon)]
        for step, action in enumerate(by_step(runtime, plans), 1):
            runtime.seed(self.streams, "imagine", step, draw)
            latents.append((edited if self.at in (None, step) else runtime).predict(latents[-1], action))
        return latents

    def _rollout(self, runtime: Runtime, editor: Editor, draw: int) -> tuple[Array, Any]:
        """The flat final prediction, and the user's metric if there is one."""
        data, latents = self.starts.episodes, self._imagined(runtime, editor, draw)
        with editor.hooks() if self.at in (None, self.horizon) else nullcontext(), user_code("Your metric"):
            decodes = runtime.model.has("decode")
            final = runtime.decode(latents[-1], data.observations) if decodes else runtime.flat(latents[-1])
            return final, self.metric(latents) if self.metric else None

    @cached_property
    def draws(self) -> int:
        if self.metric:
            return 1
        with running(self.subject.model) as runtime:
            first, second = (self._rollout(runtime, Editor([]), draw)[0] for draw in range(2))
        return 1 if np.array_equal(first, second, equal_nan=True) else _DRAWS

    @contextmanager
    def tracing(self) -> Iterator[Trace]:
        draws = range(self.draws)
        with self._running() as runtime:

            def behaviour(actions: Sequence[Action]) -> Tensor:
                editor = Editor(actions)
                finals, metrics = zip(*(self._rollout(runtime.on_device(), editor, d) for d in draws), strict=True)
                return metrics[0] if self.metric else sum(finals) / len(finals)

            yield Trace(runtime.backend, behaviour)

    def run(self, actions: Sequence[Action]) -> Reading:
        editor, truth, draws = Editor(actions), self._truth, range(self.draws)
        with running(self.subject.model) as runtime:
            finals, metrics = zip(*(self._rollout(runtime, editor, draw) for draw in draws), strict=True)
        if self.metric:
            return Reading.of(metrics[0], finals[0])
        with np.errstate(all="ignore"):
            # A draw's distance alone would favour an edit that takes away the model's rightful spread.
            error = np.mean([np.linalg.norm(final - truth, axis=1) for final in finals], axis=0)
            apart = [np.linalg.norm(first - second, axis=1) for first, second in itertools.combinations(finals, 2)]
            error = (error - (np.mean(apart, axis=0) / 2 if apart else 0)) / np.sqrt(max(truth.var(0).sum(), 1e-30))
            return Reading.of(np.nan_to_num(error, nan=10, posinf=10), np.mean(finals, axis=0), most=None)


@dataclass(frozen=True, eq=False, kw_only=True)
class Decisions(_AtStates):
    """The action that the agent chooses in real states, averaged over `banks` draws of its candidates.

    Attributes:
        imagination: Whether a latent edit also follows each imagined step.
        metric: From actions (one-hot if Discrete) to `[B]`. By default, how far they are from the
            intact agent's, in half-ranges of the action.
    """

    banks: int = 4
    imagination: bool = False

    def __post_init__(self) -> None:
        Agent(self.subject)
        super().__post_init__()

    @property
    def unit(self) -> str:
        return "metric" if self.metric else "action shift"

    @property
    def output(self) -> str:
        return "action"

    @property
    def unsigned(self) -> bool:
        return self.metric is None

    def _choices(self, actions: Sequence[Action]) -> Iterator[Array]:
        editor, subject, space, count = Editor(actions), self.subject, self._space, len(self.starts)
        with running(subject.model, editor.policy(subject.policy)) as runtime:
            latent, thinker = self._start(runtime, editor), runtime.using(editor.model(runtime.model, self.imagination))
            for bank in range(self.banks):
                runtime.seed(self.streams, "decide", bank)
                score = PlanScorer.of(thinker, latent, space, subject.gamma)
                noise = self.streams.noise("planner", np.arange(count), bank)
                chosen = decide(subject, score, None, noise)[0][:, 0]
                yield space.features(space.clip(np.nan_to_num(chosen)))

    @contextmanager
    def tracing(self) -> Iterator[Trace]:
        subject, space = self.subject, self._space
        if subject.planner is not None or space.discrete:
            raise NoGradient("a choice among candidates jumps, and passes no gradient")
        with self._running() as runtime:

            def behaviour(actions: Sequence[Action]) -> Tensor:
                editor, choices = Editor(actions), []
                latent, actor = self._start(runtime, editor), runtime.acting_by(editor.policy(subject.policy))
                for bank in range(self.banks):
                    runtime.seed(self.streams, "decide", bank)
                    choices.append(space.clip(actor.action("policy", latent, space.shape)))
                with user_code("Your metric"):
                    return (self.metric or (lambda mean: mean))(sum(choices) / self.banks)

            yield Trace(runtime.backend, behaviour)

    @cached_property
    def _space(self) -> Actions:
        return action_space(self.subject, self.starts.episodes)

    @cached_property
    def _usual(self) -> Array:
        return np.stack(list(self._choices([])))

    def run(self, actions: Sequence[Action]) -> Reading:
        choices = np.stack(list(self._choices(actions)))
        if self.metric:
            with user_code("Your metric"):
                return Reading.of(self.metric(choices.mean(0)), choices.mean(0))
        shifts = (choices - self._usual) / (1.0 if self._space.discrete else np.maximum(self._space.radius, 1e-12))
        # Any edit, however small, reshuffles a sampler's argmax. Only the shift that banks agree on is counted.
        luck = shifts.var(0, ddof=1) / self.banks if self.banks > 1 else 0.0
        squared = (shifts.mean(0) ** 2 - luck).mean(1)
        return Reading.of(np.sign(squared) * np.sqrt(np.abs(squared)), choices.mean(0), most=None)


@dataclass(frozen=True, eq=False)
class ClosedLoop(Bench):
    """The outcome of whole episodes.

    Attributes:
        at: The one step at which to edit. By default the edit persists.
        imagination: Whether a latent edit also follows each imagined step.
        metric: From the `Runs`, with their episodes, to one number per episode. By default the outcome.
    """

    subject: Subject
    episodes: int = 100
    _: KW_ONLY
    at: int | None = None
    imagination: bool = False
    metric: Callable[[Any], Any] | None = None
    seed: int | Streams = 0

    @property
    def noun(self) -> str:
        return "episodes"

    @property
    def unit(self) -> str:
        return "metric" if self.metric else "success rate" if self.subject.success else "return"

    @property
    def functions(self) -> Sequence[Any]:
        return _functions(self.subject)

    @cached_property
    def margin(self) -> float:
        return (
            super().margin if self.metric else pilot_margin(self.subject, [Agent(self.subject)], Streams.of(self.seed))
        )

    def on(self, other: Any) -> "ClosedLoop":
        if not isinstance(other, Subject):
            raise InputError("In closed loop the source is another Subject, which is run on the same episodes.")
        return replace(self, subject=other)

    @cached_property
    def _decisions(self) -> Decisions:
        seed = Streams.of(self.seed).fresh("reference")
        own = recorded([runs.run_episodes(self.subject, 30, seed=seed, record=True, label="reference").episodes])
        return Decisions(self.subject, own, banks=1, seed=seed)

    def sampler(self) -> Bench:
        return self._decisions

    def separate(self) -> Bench | None:
        return self._decisions.separate()

    def run(self, actions: Sequence[Action]) -> Reading:
        editor, subject = Editor(actions), self.subject
        edited = replace(
            subject, model=editor.model(subject.model, self.imagination), policy=editor.policy(subject.policy)
        )

        def announce(now: Moment) -> None:
            editor.begin(int(now.episodes[0]), now.step, active=self.at in (None, now.step))

        recording = any(isinstance(action, Recorder) for action in actions)
        agent = Agent(edited, before_step=announce, after_step=(lambda *_: None) if recording else None)
        done = runs.run_episodes(subject, self.episodes, seed=self.seed, behaviour=agent, record=bool(self.metric))
        if self.at is not None and not 0 <= self.at < done.lengths.max():
            raise InputError(f"at={self.at}, but the longest episode has steps 0 to {done.lengths.max() - 1}.")
        with user_code("Your metric"):
            return Reading.of(self.metric(done) if self.metric else done.outcomes, done.outcomes)


def as_bench(given: Bench | Subject) -> Bench:
    """A subject is examined in closed loop if it can act, and otherwise in imagination."""
    if isinstance(given, Subject):
        return ClosedLoop(given) if given.acts else Imagined(given)
    if not isinstance(given, Bench):
        raise InputError("Give a Subject or a bench. For a plain module, that is wp.Forward(module, inputs, metric).")
    return given
