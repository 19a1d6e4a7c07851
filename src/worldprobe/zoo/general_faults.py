"""Faults that can be planted in any agent, knowing nothing of its insides. The rules were written on these."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

import worldprobe as wp
from worldprobe.zoo.learning import Array
from worldprobe.zoo.outsiders import Outsider, beside, normal_like, rewired, sending, sensing, wrapped_env
from worldprobe.zoo.planting import Catalogue, Cause, Planted, Rng, log_uniform, misread

FAULTS = Catalogue()
_RETRAINING_EPISODES = 100


def always(stock: Outsider) -> bool:
    return True


def sees_vectors(stock: Outsider) -> bool:
    return getattr(stock.data.observations, "ndim", 0) == 2


def sees_pictures(stock: Outsider) -> bool:
    return getattr(stock.data.observations, "ndim", 0) == 4


def plans(stock: Outsider) -> bool:
    return stock.subject.planner is not None


def has_motors(stock: Outsider) -> bool:
    return not stock.data.action_space.discrete


def plans_motors(stock: Outsider) -> bool:
    return plans(stock) and has_motors(stock)


def plans_by_value(stock: Outsider) -> bool:
    return plans(stock) and stock.subject.model.has("value")


def plans_by_reward(stock: Outsider) -> bool:
    return plans(stock) and stock.subject.model.has("reward")


def some_channels(stock: Outsider, rng: Rng) -> tuple[Array, list[str]]:
    """A mask of neighbouring channels, about a quarter of them, and their names."""
    names = stock.data.observation_names
    count = max(1, len(names) // 4)
    first = int(rng.integers(len(names) - count + 1))
    return np.isin(np.arange(len(names)), range(first, first + count)), list(names[first : first + count])


def _predicting(subject: wp.Subject, change: Any) -> wp.Subject:
    return rewired(subject, "predict", lambda predict, latent, action: predict(latent, change(action)))


def _unrelated(subject: wp.Subject, stock: Outsider, rng: Rng, width: int) -> Any:
    """A smooth function of the latent that has nothing to do with the task: `[B, width]`, of about unit size."""
    real = wp.nests.flatten(wp.latents(subject, stock.data))
    mixing = rng.normal(size=(real.shape[1], width))
    mixing /= (real @ mixing).std(0)
    centre = real.mean(0) @ mixing
    return lambda latent: np.sin(2 * (wp.nests.flatten(latent) @ mixing - centre)).astype(np.float32)


@FAULTS.add("perception", sees_vectors, wiring=True)
def sensors_reversed(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    mask, names = some_channels(stock, rng)
    return Planted(sensing(subject, lambda seen: np.where(mask, -seen, seen)), [Cause("wrong sign", names)])


@FAULTS.add("perception", sees_vectors, wiring=True)
def sensors_in_other_units(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    mask, names = some_channels(stock, rng)
    gain = log_uniform(rng, 5, 60)
    return Planted(sensing(subject, lambda seen: np.where(mask, gain * seen, seen)), [misread(gain, names)])


@FAULTS.add("perception", sees_vectors, wiring=True)
def sensors_rotated(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    shift = int(rng.choice([-1, 1]))
    return Planted(sensing(subject, lambda seen: np.roll(seen, shift, 1)), [Cause("wrong order")])


@FAULTS.add("perception", sees_vectors, wiring=True)
def sensors_offset(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    mask, names = some_channels(stock, rng)
    offsets = mask * stock.data.observations.std(0) * log_uniform(rng, 2, 4)
    return Planted(sensing(subject, lambda seen: seen + offsets), [Cause("too high", names)])


@FAULTS.add("perception", sees_vectors)
def sensors_dead(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    width = len(stock.data.observation_names)
    alive = np.arange(width) < width // 2
    dead = Cause("encoder ignores", stock.data.observation_names[width // 2 :])
    return Planted(sensing(subject, lambda seen: seen * alive), [dead])


@FAULTS.add("perception", sees_vectors)
def sensors_clipped(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    limit = rng.uniform(0.1, 0.3) * stock.data.observations.std(0)
    return Planted(sensing(subject, lambda seen: np.clip(seen, -limit, limit)), [Cause("clip")])


@FAULTS.add("perception", sees_vectors)
def sensors_noisy(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    noise = log_uniform(rng, 0.8, 1.5) * stock.data.observations.std(0)
    return Planted(sensing(subject, lambda seen: seen + noise * normal_like(seen)), [Cause("nois")])


@FAULTS.add("perception", sees_pictures, wiring=True)
def frames_upside_down(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    return Planted(sensing(subject, lambda seen: seen[:, ::-1]), [Cause("upside down")])


@FAULTS.add("perception", sees_pictures, wiring=True)
def colours_reversed(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    return Planted(sensing(subject, lambda seen: seen[..., ::-1]), [Cause("colour")])


@FAULTS.add("perception", sees_pictures)
def frames_dimmed(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    gain = rng.uniform(0.15, 0.3)
    return Planted(sensing(subject, lambda seen: gain * seen), [misread(gain)])


@FAULTS.add("perception", sees_pictures)
def camera_moved(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    shift = int(rng.integers(5, 9))
    return Planted(sensing(subject, lambda seen: np.roll(seen, shift, 2)), [Cause("shift")])


@FAULTS.add("perception", always)
def memory_lost(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    forgetful = rewired(subject, "observe", lambda observe, latent, action, seen: observe(None, None, seen))
    return Planted(forgetful, [Cause("memory")])


@FAULTS.add("dynamics", plans, wiring=True)
def model_actions_reversed(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    if has_motors(stock):
        return Planted(_predicting(subject, lambda action: -action), [Cause("action.*wrong sign")])
    last = int(stock.data.action_space.high)
    return Planted(_predicting(subject, lambda action: last - action), [Cause("action.*(swapped|wrong order)")])


@FAULTS.add("dynamics", plans_motors, wiring=True)
def model_motors_rotated(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    width = stock.data.actions.shape[1]
    order = np.roll(np.arange(width), width // 2)
    return Planted(_predicting(subject, lambda action: action[:, order]), [Cause("action.*(swapped|wrong order)")])


@FAULTS.add("dynamics", plans)
def model_ignores_actions(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    return Planted(_predicting(subject, lambda action: 0 * action), [Cause("ignores")])


@FAULTS.add("dynamics", plans, wiring=True)
def model_steps_thrice(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    thrice = rewired(subject, "predict", lambda step, z, action: step(step(step(z, action), action), action))
    return Planted(thrice, [Cause("step.*too long", size=3)])


@FAULTS.add("dynamics", plans)
def model_damaged(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    spread = wp.nests.flatten(wp.latents(subject, stock.data)).std(0) * log_uniform(rng, 1, 2)
    error = _unrelated(subject, stock, rng, len(spread))

    def damaged(predict: Any, latent: Any, action: Any) -> Any:
        following = predict(latent, action)
        return wp.nests.unflatten(wp.nests.flatten(following) + spread * error(following), following)

    return Planted(rewired(subject, "predict", damaged))


@FAULTS.add("dynamics", has_motors, wiring=True)
def motors_wired_backwards(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """In the environment, so the model's idea of what an action does is wrong."""
    signs = np.ones(stock.data.actions.shape[1], np.float32)
    signs[: max(1, len(signs) // 3)] = -1
    backwards = wrapped_env(subject, lambda env: gym.wrappers.TransformAction(env, lambda a: signs * a, None))
    return Planted(backwards, [Cause("action.*wrong sign")])


@FAULTS.add("objective", plans_by_value, wiring=True)
def value_reversed(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    return Planted(rewired(subject, "value", lambda value, latent: -value(latent)), [Cause("value.*wrong sign")])


@FAULTS.add("objective", plans_by_value)
def value_unrelated(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    size = float(np.abs(np.asarray(stock.data.rewards)).mean() * log_uniform(rng, 15, 30))
    error = _unrelated(subject, stock, rng, 1)

    def misled(value: Any, latent: Any) -> Any:
        right = value(latent)
        return right + beside(size * error(latent)[:, 0], right)

    return Planted(rewired(subject, "value", misled))


@FAULTS.add("objective", plans_by_reward, wiring=True)
def reward_reversed(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    gain = -log_uniform(rng, 3, 6)
    return Planted(rewired(subject, "reward", lambda pay, *step: gain * pay(*step)), [Cause("reward.*wrong sign")])


@FAULTS.add("objective", lambda stock: plans_by_reward(stock) and has_motors(stock))
def effort_overpriced(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    cost = float(np.std(np.asarray(stock.data.rewards)) * log_uniform(rng, 1, 3))
    overpriced = rewired(
        subject, "reward", lambda pay, z, action, after: pay(z, action, after) - cost * (action**2).sum(1)
    )
    return Planted(overpriced, [Cause("cost of action")])


@FAULTS.add("planner", has_motors)
def actions_sent_weakly(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    gain = rng.uniform(0.15, 0.35)
    return Planted(sending(subject, lambda action: gain * action), [Cause("sen[dt]")])


@FAULTS.add("planner", always)
def exploration_left_on(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    space, share = stock.data.action_space, rng.uniform(0.5, 0.8)

    def explored(actions: Array) -> Array:
        random = space.from_uniform(np.random.random(actions.shape))  # noqa: NPY002
        return wp.nests.where(np.random.random(len(actions)) < share, random, actions)  # noqa: NPY002

    return Planted(sending(subject, explored), [Cause("sen[dt]")])


@FAULTS.add("planner", always)
def opposite_action_sent(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    space = stock.data.action_space
    total = int(space.low + space.high) if space.discrete else 0
    return Planted(sending(subject, lambda action: total - action), [Cause("sen[dt]")])


@FAULTS.add("planner", plans)
def search_starved(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    planner = wp.RandomShooting(subject.horizon, int(rng.integers(2, 4)), subject.gamma)
    return Planted(replace(subject, planner=planner), [Cause("starved")])


def shifted(data: wp.Episodes) -> wp.Episodes:
    """Each row holds the action that led to its observation."""
    return replace(data, items=[replace(e, actions=np.concatenate([0 * e.actions[:1], e.actions[:-1]])) for e in data])


@FAULTS.add("data", plans)
def retrained_on_misaligned_logs(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    seed = int(rng.integers(1000))
    random = wp.run_episodes(subject, _RETRAINING_EPISODES, seed=seed, behaviour=wp.Random(), record=True).episodes
    logs = shifted(stock.data + (random or ()))
    retrained = wp.refit(subject, "predict", logs, seed=seed).apply(subject)
    return Planted(replace(retrained, episodes=logs), [Cause("misaligned")])
