"""Running a model along logged episodes, and forward in its own imagination."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from worldprobe.core import arrays, nests
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.episodes import Episodes
from worldprobe.core.errors import optional
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Streams
from worldprobe.core.worlds import Branches
from worldprobe.engine.compiling import Compiled
from worldprobe.engine.runtime import Runtime, chunks, spans

type Transition = tuple[Nest, Tensor, Nest]
type Scoring = Literal["imagined", "simulated", "true"]
_MOST_UNROLLED = 10


def encode(runtime: Runtime, episodes: Episodes, streams: Streams) -> Nest:
    """The latent at every frame, each episode filtered from its start."""
    if runtime.model.observe is None:
        return runtime.put(episodes.observations)
    pieces, frames = [], []
    first_actions = episodes.first_frames - np.arange(len(episodes))
    for group in chunks(len(episodes), nests.width(episodes.observations)):
        latent, lengths = None, episodes.lengths[group]
        for step in range(lengths.max() + 1):
            if step > lengths.min():
                going = np.flatnonzero(lengths >= step)
                latent, group, lengths = nests.take(latent, going), group[going], lengths[going]
            runtime.seed(streams, "encode", group[0], step)
            action = episodes.actions[first_actions[group] + step - 1] if step else None
            frames.append(episodes.first_frames[group] + step)
            latent = runtime.observe(latent, action, nests.take(episodes.observations, frames[-1]))
            pieces.append(latent := nests.copy(latent))
    return nests.take(nests.concatenate(pieces), np.argsort(np.concatenate(frames)))


def encoded_once(runtime: Runtime, episodes: Episodes, streams: Streams) -> Nest:
    """`encode`, shared by all of a job's checks. It is the same whichever of them asks first."""
    key = ("latents", runtime.model.observe, runtime.model.arrays, episodes, streams.seed)
    return runtime.store.get(key, lambda: encode(runtime, episodes, Streams(streams.seed, "latents")))


def by_step(runtime: Runtime, plans: Tensor) -> Tensor:
    """Plans `[R, H, ...]` as `[H, R, ...]` on the device, in an array of their own."""
    if isinstance(plans, np.ndarray):
        return runtime.put(plans.swapaxes(0, 1).copy())
    steps = runtime.backend.as_input(plans.swapaxes(0, 1))
    return arrays.copy(steps) if 1 in plans.shape[:2] else steps  # only then can it be a view of the plans


def imagine(runtime: Runtime, latent: Nest, plans: Array) -> Iterator[Transition]:
    """Each step of following `plans`, `[R, H, ...]`, from `latent`."""
    return _follow(runtime, latent, by_step(runtime, plans))


def _follow(runtime: Runtime, latent: Nest, actions: Tensor) -> Iterator[Transition]:
    for step in range(len(actions)):
        following = runtime.predict(latent, action := actions[step])
        yield latent, action, following
        latent = following


class _Sum(NamedTuple):
    """A plan's score so far, and the weight of what comes next."""

    total: Tensor = 0.0
    weight: Tensor = 1.0

    def weighted(self, amount: Tensor) -> Tensor:
        if isinstance(self.weight, float):
            return amount if self.weight == 1 else self.weight * amount
        # What the model says after the end, NaN included, does not count.
        return arrays.namespace(amount).where(self.weight == 0, 0.0, self.weight * amount)

    def after(self, runtime: Runtime, step: Transition, discount: float, spent: int) -> "_Sum":
        """`spent` is 2 if nothing else reads the step's latent and action."""
        total, weight = self
        if "reward" in runtime.parts:
            total = total + self.weighted(runtime.head("reward", *step, spent=spent))
        if "done" in runtime.parts:
            weight = self.weighted(1 - runtime.head("done", step[2]))
        return _Sum(total, discount * weight)

    def ending_at(self, runtime: Runtime, latent: Nest) -> Tensor:
        total = self.total
        if "value" in runtime.parts:
            total = total + self.weighted(runtime.head("value", latent))
        return total - runtime.head("distance", latent) if "distance" in runtime.parts else total


def _total(runtime: Runtime, steps: Iterable[Transition], discount: float, spent: int = 0) -> Tensor:
    so_far = _Sum()
    for step in steps:
        so_far = so_far.after(runtime, step, discount, spent)
    return so_far.ending_at(runtime, step[2])


def _scanned_total(runtime: Runtime, start: Nest, actions: Tensor, discount: float) -> Tensor:
    """`_total` as a loop that JAX compiles once, and not once for each step. The first step settles the types."""
    jax, first = optional("jax", "jax"), runtime.predict(start, actions[0])

    def advance(
        carry: tuple[list[Tensor], _Sum], inputs: tuple[Tensor, Tensor]
    ) -> tuple[tuple[list[Tensor], _Sum], None]:
        latent, (action, key) = nests.with_leaves(first, carry[0]), inputs
        following = (drawing := runtime.drawing_from(key)).predict(latent, action)
        return (nests.leaves(following), carry[1].after(drawing, (latent, action, following), discount, 0)), None

    keys = jax.random.split(runtime.backend.rng(), len(actions) - 1) if runtime.is_stochastic else None
    carry = nests.leaves(first), _Sum().after(runtime, (start, actions[0], first), discount, 0)
    (leaves, so_far), _ = jax.lax.scan(advance, carry, (actions[1:], keys))
    return so_far.ending_at(runtime, nests.with_leaves(first, leaves))


def plan_value(runtime: Runtime, steps: Iterable[Transition], discount: float) -> Array:
    """Discounted reward while the episode lasts, plus the final value, less the final distance."""
    return arrays.to_host(_total(runtime, steps, discount)).astype(np.float64, copy=False)


def scores_of(runtime: Runtime, latent: Nest, rows: Tensor, plans: Tensor, discount: float) -> Tensor:
    """Of plan i, imagined from row `rows[i]` of the latent. They stay on the device."""
    parts = []
    for span in spans(len(rows), runtime.most_rows(latent)):
        start, actions = nests.take(latent, rows[span]), by_step(runtime, plans[span])
        if runtime.model.compiled and len(actions) > _MOST_UNROLLED:
            parts.append(_scanned_total(runtime, start, actions, discount))
        else:
            parts.append(_total(runtime, _follow(runtime, start, actions), discount, spent=2))
    return parts[0] if len(parts) == 1 else nests.concatenate(parts)


def imagined_scores(runtime: Runtime, latent: Nest, discount: float) -> Callable[[Array, Array], Array]:
    """`scores_of`, for rows and plans on the host."""

    def evaluate(rows: Array, plans: Array) -> Array:
        if runtime.model.compiled:
            return _compiled_scores(runtime, latent, rows, plans, discount)
        return arrays.to_host(scores_of(runtime, latent, rows, plans, discount)).astype(np.float64, copy=False)

    return evaluate


def _compiled_scores(runtime: Runtime, latent: Nest, rows: Array, plans: Array, discount: float) -> Array:
    def scores(runtime: Runtime, latent: Nest, rows: Tensor, plans: Tensor) -> Tensor:
        return scores_of(runtime, latent, rows, plans, discount)

    compiled = runtime.store.get(("scores", runtime.model, discount), lambda: Compiled(runtime, scores))
    parts = [compiled(runtime, latent, rows[span], plans[span]) for span in spans(len(rows), runtime.most_rows(latent))]
    return np.concatenate(parts, dtype=np.float64)


def simulated_scores(
    runtime: Runtime, latent: Nest, plans: Array, branches: Branches, discount: float
) -> dict[str, Array]:
    """Scores of really simulated plans: "simulated" by the model's heads, and "true" with real reward and termination.

    Both end on the model's own value, which the simulator has no counterpart of. For a model with no
    reward the truth is progress to the goal, where that is known.

    The truth ends at the time limit. A model knows of no such limit, so its heads go on, and where the environment
    will not, so does its imagination.
    """
    steps, last_real = [], latent
    for depth, (action, observation) in enumerate(zip(plans.swapaxes(0, 1), branches.observations, strict=True)):
        following, late = nests.copy(runtime.observe(latent, action, observation)), branches.steps <= depth
        last_real = nests.where(branches.in_time <= depth, last_real, following)
        if late.any():
            following = nests.where(late, runtime.predict(latent, runtime.put(action)), following)
        steps.append((latent, runtime.put(action), following))
        latent = following
    has = runtime.parts.__contains__
    true = branches.rewards @ discount ** np.arange(plans.shape[1])
    if has("value") and has("reward"):
        value = arrays.to_host(runtime.head("value", last_real))
        true += np.where(
            branches.ended[np.arange(len(plans)), branches.in_time - 1], 0.0, discount**branches.in_time * value
        )
    if not has("reward") and branches.progress is not None:
        true = branches.progress
    return {"simulated": plan_value(runtime, steps, discount), "true": true}
