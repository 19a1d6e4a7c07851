"""One decision of a planner or a policy, and the scorer that a planner sees."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from worldprobe.adapters.backends import Backend
from worldprobe.core import arrays, nests
from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.errors import InputError, optional, user_code
from worldprobe.core.nests import Nest
from worldprobe.core.planners import Sampler, Scorer, replanning, takes_tensors
from worldprobe.core.randomness import Noise
from worldprobe.core.subject import Subject
from worldprobe.engine.compiling import Compiled, groups, rows_of
from worldprobe.engine.imagination import imagine, imagined_scores, scores_of
from worldprobe.engine.runtime import Runtime, in_chunks


@dataclass
class Tally:
    """What a planner asked of its scorer."""

    plans: int = 0
    transitions: int = 0
    diverged: int = 0
    outside: int = 0


@dataclass
class PlanScorer:
    """The scorer that planners get.

    Attributes:
        evaluate: `(rows, plans)` scores plan i from the state of episode `rows[i]`. By default it is imagined.
        trusted: Whether the planner is one of ours, whose plans need no check against the bounds.
    """

    runtime: Runtime
    latent: Nest
    actions: Actions
    discount: float
    rows: Array
    tally: Tally = field(default_factory=Tally)
    evaluate: Callable[[Array, Array], Array] | None = None
    trusted: bool = False

    @staticmethod
    def of(runtime: Runtime, latent: Nest, actions: Actions, discount: float) -> "PlanScorer":
        return PlanScorer(runtime, latent, actions, discount, np.arange(nests.rows(latent)))

    def only(self, episode: int) -> "PlanScorer":
        return replace(self, rows=self.rows[episode : episode + 1])

    def latents(self) -> Nest:
        return nests.take(self.latent, self.rows)

    def rewards(self, plans: Array) -> Array:
        flat, rows = plans.reshape(-1, *plans.shape[2:]), np.repeat(self.rows, plans.shape[1])

        def chunk(part: Array) -> Array:
            steps = imagine(self.runtime, nests.take(self.latent, rows[part]), flat[part])
            return np.stack([arrays.to_host(self.runtime.head("reward", *step)) for step in steps], 1)

        self.tally.transitions += len(flat) * flat.shape[1]
        return np.reshape(in_chunks(chunk, len(flat), nests.width(self.latent)), plans.shape[:3])

    def _each_row(self, times: int) -> Tensor:
        return np.repeat(self.rows, times)

    def _handed_over(self, plans: Tensor) -> Tensor:
        return arrays.to_host(plans)

    def proposals(self, count: int, horizon: int) -> Tensor | None:
        if "prior" not in self.runtime.parts:
            return None
        latent, steps = nests.take(self.latent, self._each_row(count)), []
        for _ in range(horizon):
            steps.append(self.runtime.put(self.runtime.action("prior", latent, self.actions.shape)))
            latent = self.runtime.predict(latent, steps[-1])
        plans = self._handed_over(nests.stack(steps, 1))
        self.tally.transitions += len(plans) * horizon
        plans = self.actions.clip(arrays.namespace(plans).nan_to_num(plans))
        return plans.reshape(len(self.rows), count, *plans.shape[1:])

    def __call__(self, plans: Array) -> Array:
        plans, shape = arrays.to_host(plans), self.actions.shape
        if plans.ndim != 3 + len(shape) or len(plans) != len(self.rows) or plans.shape[3:] != shape or not plans.size:
            expected = ", ".join(map(str, (len(self.rows), "candidates", "horizon", *shape)))
            raise InputError(f"The planner asked to score plans of shape {list(plans.shape)}, not [{expected}].")
        flat = plans.reshape(-1, *plans.shape[2:]).astype(self.actions.low.dtype, copy=False)
        evaluate = self.evaluate or imagined_scores(self.runtime, self.latent, self.discount)
        scores, diverged = self._counted(plans, evaluate(self._each_row(plans.shape[1]), flat))
        self.tally.diverged += int(diverged.sum())
        if not self.trusted and (flat.min() < self.actions.low.max() or flat.max() > self.actions.high.min()):
            self.tally.outside += int(self.actions.outside(flat).any(1).sum())
        return scores

    def _counted(self, plans: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The scores by episode, with -inf for a plan that diverged, and how many did in each."""
        library, scores = arrays.namespace(scores), scores.reshape(plans.shape[:2])
        self.tally.plans += len(plans) * plans.shape[1]
        self.tally.transitions += len(plans) * plans.shape[1] * plans.shape[2]
        finite = library.isfinite(scores)
        return library.where(finite, scores, -np.inf), (~finite).sum(1)


@dataclass
class _DeviceScorer(PlanScorer):
    """For our planners: plans and scores stay on the device, and so does the count of those that diverged."""

    diverged: Tensor = 0

    def _each_row(self, times: int) -> Tensor:
        return arrays.arange(len(self.rows) * times, nests.leaves(self.latent)[0]) // times

    def _handed_over(self, plans: Tensor) -> Tensor:
        return plans if self.actions.discrete else arrays.summable(plans)

    def __call__(self, plans: Tensor) -> Tensor:
        flat = plans.reshape(-1, *plans.shape[2:])
        scores = scores_of(self.runtime, self.latent, self._each_row(plans.shape[1]), flat, self.discount)
        scores, diverged = self._counted(plans, scores)
        self.diverged = self.diverged + diverged
        return scores


@dataclass
class DeviceNoise:
    """A planner's noise, drawn on the device from one seed for each episode. With `hosted`, it is then fetched."""

    backend: Backend
    seeds: Tensor
    hosted: bool = False
    _draws: int = 0

    def __len__(self) -> int:
        return len(self.seeds)

    def _draw(self, normal: bool, shape: tuple[int, ...]) -> Tensor:
        self._draws += 1
        values = self.backend.draw(normal, self.seeds, self._draws, shape)
        return arrays.to_host(values).astype(np.float64) if self.hosted else values

    def uniform(self, *shape: int) -> Tensor:
        return self._draw(False, shape)

    def normal(self, *shape: int) -> Tensor:
        return self._draw(True, shape)


def search_on_device(
    subject: Subject, actions: Actions, runtime: Runtime, latent: Nest, memory: Any, seeds: Tensor
) -> tuple[Tensor, Any, Tensor]:
    """One search: its plans, its memory, and for each episode the plans and transitions scored and diverged."""
    planner: Any = subject.planner
    score = _DeviceScorer(runtime, latent, actions, subject.gamma, np.arange(len(seeds)))
    search = planner.search if isinstance(planner, Sampler) else planner.plan
    plans, memory = search(score, memory, DeviceNoise(runtime.backend, seeds))  # type: ignore[arg-type]
    counts = [0 * score.diverged + total // len(seeds) for total in (score.tally.plans, score.tally.transitions)]
    return plans, memory, nests.stack([*counts, score.diverged], 1)


def add_counts(tally: Tally, counts: Array) -> None:
    """`counts` are those of `search_on_device`, with any leading axes."""
    plans, transitions, diverged = counts.reshape(-1, 3).sum(0, dtype=np.int64).tolist()
    tally.plans += plans
    tally.transitions += transitions
    tally.diverged += diverged


def _torch_search(subject: Subject, score: PlanScorer, memory: Any, noise: Noise) -> tuple[Array, Any]:
    plans, memory, counts = search_on_device(subject, score.actions, score.runtime, score.latent, memory, noise.words())
    fetched = score.runtime.backend.fetch_together([plans, counts])
    add_counts(score.tally, fetched[1])
    return fetched[0], memory


def _compiled_search(subject: Subject, score: PlanScorer, memory: Any, noise: Noise) -> tuple[Array, Any]:
    runtime, seeds = score.runtime, noise.words()
    key = ("search", runtime.model, subject.planner, subject.gamma, repr(score.actions))
    search = runtime.store.get(key, lambda: Compiled(runtime, partial(search_on_device, subject, score.actions)))
    parts = groups(runtime, score.latent, len(seeds), getattr(subject.planner, "samples", 1))
    found = [
        search(runtime, rows_of(score.latent, rows), remembered, seeds[rows])
        for rows, remembered in zip(parts, memory or [None] * len(parts), strict=True)
    ]
    fetched = optional("jax", "jax").device_get([(plans, counts) for plans, _, counts in found])
    plans, counts = nests.take(nests.concatenate(fetched), np.s_[: len(seeds)])
    add_counts(score.tally, counts)
    return plans, [remembered for _, remembered, _ in found]


def _our_plans(
    subject: Subject, score: PlanScorer, memory: Any, noise: Noise, shown: Scorer | None
) -> tuple[Array, Any]:
    """Our planners get the same candidates whether or not they can stay on the device."""
    planner: Any = subject.planner
    model, score.trusted = score.runtime.model, True
    if model.arrays == "numpy" or noise.streams.schedule:
        return planner.plan(shown or score, memory, noise)
    # Outside `jit`, JAX would compile each of the planner's small operations for each size of batch.
    if shown or score.evaluate or (model.arrays == "jax" and not model.compiled):
        return planner.plan(shown or score, memory, DeviceNoise(score.runtime.backend, noise.words(), hosted=True))
    search: Any = partial(_compiled_search if model.compiled else _torch_search, subject)
    return replanning(search, getattr(planner, "replan_every", 1), score, memory, noise)


def decide(
    subject: Subject, score: PlanScorer, memory: Any, noise: Noise, shown: Scorer | None = None
) -> tuple[Array, Any]:
    """The plans that the subject's planner chooses, or its policy's actions as plans of one step.

    `shown` is a wrapper of `score`, which the planner gets in its place. Show one at every step or at none.
    """
    if subject.planner is None:
        return policy_actions(score.runtime, score.latent, score.actions.shape)[:, None], None
    with user_code("Your planner"):
        if takes_tensors(subject.planner):
            result = _our_plans(subject, score, memory, noise, shown)
        else:
            result = subject.planner.plan(shown or score, memory, noise)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise InputError("The planner's plan method must return a pair: (chosen plans, memory).")
    plans, shape = arrays.to_host(result[0]), score.actions.shape
    if plans.ndim != 2 + len(shape) or len(plans) != len(noise) or plans.shape[2:] != shape:
        expected = ", ".join(map(str, (len(noise), "steps", *shape)))
        raise InputError(f"The planner returned plans of shape {list(plans.shape)}, not [{expected}].")
    return plans, result[1]


def policy_actions(runtime: Runtime, latent: Nest, shape: tuple[int, ...]) -> Array:
    return arrays.to_host(runtime.action("policy", latent, shape))
