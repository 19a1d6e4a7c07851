"""Faults that can be planted in any agent, written without sight of the rules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import worldprobe as wp
from worldprobe.zoo.general_faults import always, plans, plans_by_reward, plans_motors, sees_pictures, sees_vectors
from worldprobe.zoo.learning import Array
from worldprobe.zoo.outsiders import Outsider, beside, normal_like, rewired, searching, sensing
from worldprobe.zoo.planting import Catalogue, Cause, Planted, Rng, log_uniform

FAULTS = Catalogue()
_SIZING_EPISODES = 40
_LOGGED_EPISODES = 300


def sees_several_channels(stock: Outsider) -> bool:
    return sees_vectors(stock) and len(stock.data.observation_names) > 1


def sees_square_pictures(stock: Outsider) -> bool:
    return sees_pictures(stock) and stock.data.observations.shape[1] == stock.data.observations.shape[2]


def plans_ahead(stock: Outsider) -> bool:
    return plans(stock) and stock.subject.horizon > 1


def plans_by_graded_reward(stock: Outsider) -> bool:
    return plans_by_reward(stock) and len(np.unique(np.asarray(stock.data.rewards))) > 2


def saying(*patterns: str) -> list[Cause]:
    """A statement is true if it matches every pattern, in any order and in either case."""
    return [Cause("(?is)" + "".join(f"(?=.*(?:{pattern}))" for pattern in patterns))]


def visited(subject: wp.Subject, stock: Outsider) -> tuple[Array, Array]:
    """The flat latents before and after some real transitions."""
    data = stock.data[:_SIZING_EPISODES]
    latents = wp.nests.flatten(wp.latents(subject, data))
    return latents[data.origin], latents[data.origin + 1]


def stepping(subject: wp.Subject, change: Callable[[Array, Array], Array]) -> wp.Subject:
    """Each prediction becomes `change(before, after)`, on flat NumPy latents."""

    def predict(inner: Any, latent: Any, action: Any) -> Any:
        before = wp.nests.flatten(latent).copy()
        following = inner(latent, action)
        return wp.nests.unflatten(change(before, wp.nests.flatten(following)), following)

    return rewired(subject, "predict", predict)


@FAULTS.add("perception", sees_vectors)
def readings_truncated(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Readings pass through an integer buffer with too coarse a scale, which rounds them towards zero."""
    step = log_uniform(rng, 1.5, 3) * stock.data.observations.std(0) + 1e-9
    causes = saying(r"quanti[sz]|\bround|truncat|discreti[sz]|coarse|integer|resolution|precision|dead.?(zone|band)")
    return Planted(sensing(subject, lambda seen: step * np.trunc(seen / step)), causes)


@FAULTS.add("perception", sees_several_channels)
def normalised_along_wrong_axis(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The mean and deviation are taken over the channels of one observation, and not over the data."""
    guard = log_uniform(rng, 1e-6, 1e-2)

    def standardised(seen: Array) -> Array:
        return np.asarray((seen - seen.mean(1, keepdims=True)) / (seen.std(1, keepdims=True) + guard))

    return Planted(sensing(subject, standardised), saying("normali[sz]|standardi[sz]", "axis|across|over|its own"))


@FAULTS.add("perception", sees_square_pictures, wiring=True)
def frames_transposed(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Frames come width first, as pygame gives them, to an encoder that was trained on height first."""
    causes = saying("transpos|diagonal|rows and columns|height and width|width and height|axes.*swap|swap.*axes")
    return Planted(sensing(subject, lambda seen: seen.swapaxes(1, 2)), causes)


@FAULTS.add("perception", always)
def estimate_oversmoothed(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The two weights of a moving average on the state estimate are exchanged, so it trails the real state."""
    gain = rng.uniform(0.08, 0.2)

    def observe(inner: Any, latent: Any, action: Any, seen: Any) -> Any:
        if latent is None:
            return inner(latent, action, seen)
        old = wp.nests.flatten(latent).copy()
        fresh = inner(latent, action, seen)
        return wp.nests.unflatten(old + gain * (wp.nests.flatten(fresh) - old), fresh)

    causes = saying(r"smooth|low.pass|moving average|\blag(s|g|\b)|trail|sluggish|stale|too slowly|delay|\blate\b")
    return Planted(rewired(subject, "observe", observe), causes)


@FAULTS.add("dynamics", plans)
def part_of_state_never_stepped(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """A slice that is too short writes back only part of the predicted state, and the rest keeps its old value."""
    real, following = visited(subject, stock)
    moving = np.flatnonzero((following - real).std(0) > 1e-6)
    kept = int(len(moving) * rng.uniform(0.25, 0.5))
    frozen = np.isin(np.arange(real.shape[1]), moving[kept:])
    causes = saying("frozen|freez|stuck|unchanged|constant|(never|not) (be )?(updat|chang|advanc|step|mov)")
    return Planted(stepping(subject, lambda before, after: np.where(frozen, before, after)), causes)


@FAULTS.add("dynamics", plans)
def mean_change_wrong(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Predicted changes are unnormalised with another run's mean, so each imagined step drifts the same way."""
    real, following = visited(subject, stock)
    drift = log_uniform(rng, 0.8, 1.6) * (following - real).std(0) * rng.choice([-1, 1], real.shape[1])
    causes = saying("bias|offset|constant|systematic|same (way|direction|amount)|too (high|low)")
    return Planted(stepping(subject, lambda before, after: after + drift), causes)


@FAULTS.add("dynamics", plans)
def rollouts_sampled_too_hot(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """A log-variance is read as a deviation, so imagined steps are drawn with far too much noise."""
    real, following = visited(subject, stock)
    deviation = log_uniform(rng, 2, 4) * (following - real).std(0)
    noisy = stepping(subject, lambda before, after: after + deviation * normal_like(after))
    return Planted(noisy, saying("nois|stochastic|varian|temperature|randomness|(is|are|too) random"))


@FAULTS.add("dynamics", plans_motors)
def model_actions_rectified(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The model clamps actions as if they ran from zero to one, so it knows only one half of their range."""
    space = stock.data.action_space
    middle, side = (space.low + space.radius).astype(np.float32), int(rng.choice([-1, 1]))

    def predict(inner: Any, latent: Any, action: Any) -> Any:
        host = wp.nests.to_host(action)
        return inner(latent, beside(np.where(side * (host - middle) > 0, host, middle), action))

    lost = "negative" if side > 0 else "positive"
    causes = saying("action", f"clip|clamp|rectif|saturat|one.sided|one (half|side|direction)|{lost}")
    return Planted(rewired(subject, "predict", predict), causes)


@FAULTS.add("objective", plans_by_graded_reward)
def heads_saturate(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The support of the reward and value heads ends too low, so that all good outcomes look the same."""
    share = rng.uniform(0.05, 0.2)
    ceiling = float(np.quantile(np.asarray(stock.data.rewards), share))
    capped = rewired(subject, "reward", lambda pay, *step: pay(*step).clip(max=ceiling))
    if subject.model.has("value"):
        most = ceiling / max(1 - subject.gamma, 0.01)
        capped = rewired(capped, "value", lambda value, latent: value(latent).clip(max=most))
    causes = saying("reward|value", r"clip|clamp|saturat|\bcap(s|ped)?\b|ceiling|support|flat|constant")
    return Planted(capped, causes)


@FAULTS.add("objective", plans_by_reward)
def curiosity_left_on(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """A bonus for unfamiliar states, meant for exploration, is still added to the reward at evaluation."""
    real, _ = visited(subject, stock)
    centre, spread = real.mean(0), real.std(0) + 0.1 * real.std(0).mean()
    rewards = np.asarray(stock.data.rewards)
    size = log_uniform(rng, 8, 20) * max(rewards.std(), np.abs(rewards).mean())

    def curious(pay: Any, latent: Any, action: Any, following: Any) -> Any:
        novelty = np.sqrt((((wp.nests.flatten(following) - centre) / spread) ** 2).mean(1))
        earned = pay(latent, action, following)
        return earned + beside(size * novelty, earned)

    causes = saying("bonus|curio|novel|intrinsic|reward.*(unfamiliar|unusual|far from)")
    return Planted(rewired(subject, "reward", curious), causes)


@FAULTS.add("objective", plans_by_reward)
def stillness_overpaid(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """A smoothness penalty on the change of state is weighted so heavily that it outweighs the task."""
    real, following = visited(subject, stock)
    usual = ((following - real) ** 2).sum(1).mean()
    rewards = np.asarray(stock.data.rewards)
    price = log_uniform(rng, 20, 60) * max(rewards.std(), np.abs(rewards).mean()) / usual

    def timid(pay: Any, latent: Any, action: Any, after: Any) -> Any:
        moved = ((wp.nests.flatten(after) - wp.nests.flatten(latent)) ** 2).sum(1)
        earned = pay(latent, action, after)
        return earned - beside(price * moved, earned)

    causes = saying("penal|cost|punish|charge", r"smooth|\bmov(e|ing)|motion|speed|velocit|change (of|in)|state chang")
    return Planted(rewired(subject, "reward", timid), causes)


@dataclass(frozen=True)
class Misread:
    """A scorer as a faulty planner sees it: its `actions` are the planner's own, and `read` alters the scores."""

    inner: Any
    actions: wp.Actions
    read: Callable[[Array], Array] = np.asarray

    def __call__(self, candidates: Array) -> Array:
        return self.read(self.inner(candidates))

    def proposals(self, count: int, horizon: int) -> Array | None:
        proposed = self.inner.proposals(count, horizon)
        return None if proposed is None else self.actions.clip(proposed)

    def only(self, episode: int) -> "Misread":
        return replace(self, inner=self.inner.only(episode))


@FAULTS.add("planner", plans)
def scores_out_of_step(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Candidates are prepended to the plans after scoring, so each score is credited to another plan."""
    shift = int(rng.choice([1, 3]))

    def search(inner: Any, score: Any, memory: Any, noise: wp.Noise) -> Any:
        return inner.plan(Misread(score, score.actions, lambda scores: np.roll(scores, shift, 1)), memory, noise)

    causes = saying(
        "scor|best|candidate",
        r"wrong (plan|candidate)|another|other than|mismatch|misalign|index|shuffl|at random|ignor|\bnot\b.*\bbest",
    )
    return Planted(searching(subject, search), causes)


@FAULTS.add("planner", plans_ahead)
def later_step_executed(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The plan is shifted or indexed from the wrong end before it is read, so a later action is sent first."""
    skipped = int(rng.integers((subject.horizon + 1) // 2, subject.horizon))

    def search(inner: Any, score: Any, memory: Any, noise: wp.Noise) -> Any:
        chosen, memory = inner.plan(score, memory, noise)
        return np.roll(chosen, -skipped, 1), memory

    causes = saying(r"\bsen[dt]|execut|acts on|appl(y|ie)|\btakes", r"later|last|wrong|other|differ|\bnot\b|instead")
    return Planted(searching(subject, search), causes)


@FAULTS.add("planner", plans_motors)
def search_one_sided(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Candidates are drawn with `rand`, from zero upwards, so half of each action's range is never tried."""
    start = rng.uniform(0.45, 0.55)

    def search(inner: Any, score: Any, memory: Any, noise: wp.Noise) -> Any:
        space = score.actions
        low = space.clip(space.low + start * (space.high - space.low))
        return inner.plan(Misread(score, wp.Actions(low, space.high)), memory, noise)

    causes = saying("search|candidate|sampl|planner|tries", "range|bounds|half|one.side|positive|negative")
    return Planted(searching(subject, search), causes)


def _joined(parts: Sequence[wp.Episode]) -> wp.Episode:
    """One episode, in which each part's last observation is overwritten by the first of the next."""
    frames = [wp.nests.take(part.observations, np.s_[:-1]) for part in parts[:-1]] + [parts[-1].observations]
    return wp.Episode(
        wp.nests.concatenate(frames),
        np.concatenate([part.actions for part in parts]),
        np.concatenate([np.asarray(part.rewards) for part in parts]),
        parts[-1].terminated,
    )


@FAULTS.add("data", always, spoils_experiment=True)
def logs_run_across_resets(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """An environment that resets itself is logged as one stream, so some transitions leap to a new start."""
    count, runs = int(rng.integers(2, 5)), list(stock.data[:_LOGGED_EPISODES])
    logs = [_joined(runs[first : first + count]) for first in range(0, len(runs), count)]
    causes = saying(r"reset|boundar|joined|splic|concatenat|stitch|\bjump|\bleap|teleport|discontinu")
    return Planted(replace(subject, episodes=replace(stock.data, items=logs)), causes)


@FAULTS.add("data", always, spoils_experiment=True)
def logs_hold_others_actions(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Parallel workers' actions are stored in the order they arrive, beside another worker's observations."""
    runs = list(stock.data[:_LOGGED_EPISODES])
    shift = int(rng.integers(1, len(runs)))
    logs = [
        replace(run, actions=np.resize(other.actions, run.actions.shape))
        for run, other in zip(runs, runs[shift:] + runs[:shift], strict=True)
    ]
    causes = saying(
        "action",
        r"(other|different) (episode|run|worker)|unrelated|shuffl|mismatch|no effect|not (match|explain|belong)",
    )
    return Planted(replace(subject, episodes=replace(stock.data, items=logs)), causes)
