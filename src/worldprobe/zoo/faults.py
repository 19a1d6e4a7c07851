"""Faults for the zoo's own agents. Each takes a healthy subject and draws its own channel and size.

They are written apart from `wp.fixes`, and nothing in the diagnosis knows of them.
"""

from collections.abc import Callable
from dataclasses import replace

import gymnasium as gym
import numpy as np

import worldprobe as wp
from worldprobe.fitting.networks import Network
from worldprobe.fitting.regression import fit_network
from worldprobe.zoo.general_faults import shifted
from worldprobe.zoo.habitats import ParkedPuck, Stock
from worldprobe.zoo.learning import Array
from worldprobe.zoo.planting import Catalogue, Cause, Fault, Plant, Planted, Rng, log_uniform, misread
from worldprobe.zoo.wrappers import Forgetful, Late, Unbounded, acting, paying, seeing

FAULTS = Catalogue()
BOX = ("pendulum", "reacher", "puck", "slider")
ENDING = ("cartpole", "slider")
GRADED = ("pendulum", "reacher", "puck")
ALL = (*BOX, "cartpole")
EFFORT_COSTS = {"pendulum": 0.001, "reacher": 1.0, "puck": 0.02}


def fault(component: str, habitats: tuple[str, ...] = ALL, **kind: bool) -> Callable[[Plant], Plant]:
    return FAULTS.add(component, lambda stock: stock.name in habitats, **kind)


def _names(stock: Stock, mask: Array) -> list[str]:
    return [stock.data.observation_names[channel] for channel in np.flatnonzero(mask)]


def _channel(stock: Stock, rng: Rng) -> Array:
    """A mask of one observation channel."""
    width = len(stock.data.observation_names)
    return np.asarray(np.arange(width) == rng.integers(width))


@fault("perception", wiring=True)
def observation_gain(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    gains = np.where(_channel(stock, rng), log_uniform(rng, 4, 12) ** rng.choice([-1, 1]), 1)
    return Planted(seeing(subject, lambda seen: seen * gains), [misread(gains.prod(), _names(stock, gains != 1))])


@fault("perception", wiring=True)
def observation_sign(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    signs = np.where(_channel(stock, rng), -1, 1)
    return Planted(seeing(subject, lambda seen: seen * signs), [Cause("wrong sign", _names(stock, signs < 0))])


@fault("perception", wiring=True)
def observation_offset(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    offsets = _channel(stock, rng) * stock.data.observations.std(0) * log_uniform(rng, 1, 2.5) * rng.choice([-1, 1])
    return Planted(
        seeing(subject, lambda seen: seen + offsets),
        [Cause("too high" if offsets.sum() > 0 else "too low", _names(stock, offsets))],
    )


@fault("perception", wiring=True)
def channels_swapped(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    order = np.arange(len(stock.data.observation_names))
    pair = rng.choice(order, 2, replace=False)
    order[pair] = pair[::-1]
    return Planted(
        seeing(subject, lambda seen: seen[:, order]), [Cause("swapped", _names(stock, order != np.arange(len(order))))]
    )


@fault("perception", wiring=True)
def normalised_twice(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    mean, deviation = stock.data.observations.mean(0), stock.data.observations.std(0)
    return Planted(seeing(subject, lambda seen: (seen - mean) / deviation), [Cause("too (large|small)|normalis")])


@fault("perception", ("pendulum", "cartpole", "slider"), wiring=True)
def stale_observation(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    model = stock.learned
    stale = wp.WorldModel(
        observe=lambda z, a, seen: (model.observe(None, None, seen if z is None else z[1]), seen),
        predict=lambda z, a: (model.predict(z[0], a), z[1]),
        reward=lambda z, a, after: model.reward(z[0], a, after[0]),
        done=(lambda z: model.done(z[0])) if subject.model.done else None,
        decode=lambda z: model.decode(z[0]),
    )
    return Planted(replace(subject, model=stale), [Cause("out of date")])


@fault("perception")
def blind_encoder(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    hidden = [stock.data.observation_names[stock.habitat.hidden]]
    blind = stock.retrained(blind=stock.habitat.hidden, seed=int(rng.integers(1000)))
    return Planted(blind, [Cause("encoder ignores", hidden)])


@fault("perception", GRADED)
def collapsed_encoder(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    return Planted(stock.retrained(latent=1, effort=0.2, seed=int(rng.integers(1000))))


@fault("perception")
def noisy_encoder(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    noise, observe = stock.data.observations.std(0) * log_uniform(rng, 0.6, 1.2), subject.model.part("observe")
    return Planted(
        subject.with_parts(observe=lambda z, a, seen, rng: observe(z, a, seen + noise * rng.normal(size=seen.shape))),
        [Cause("nois")],
    )


@fault("perception", ("pendulum", "puck"), spoils_experiment=True)
def state_carried_over(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    kept: dict[int, Array] = {}
    stickiness = rng.uniform(0.6, 0.9)

    def smoothed(seen: Array) -> Array:
        kept[len(seen)] = stickiness * kept.get(len(seen), seen) + (1 - stickiness) * seen
        return kept[len(seen)]

    return Planted(seeing(subject, smoothed), [Cause("earlier calls")])


@fault("dynamics", ("pendulum", "reacher"), spoils_experiment=True)
def depends_on_batch_size(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    predict, power = subject.model.part("predict"), rng.uniform(0.3, 1)
    return Planted(subject.with_parts(predict=lambda z, a: predict(z, a / len(a) ** power)), [Cause("batch size")])


@fault("dynamics", BOX, wiring=True)
def action_too_large(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    gain = log_uniform(rng, 3, 12)
    return Planted(acting(subject, lambda action: action * gain), [misread(gain)])


@fault("dynamics", BOX, wiring=True)
def action_normaliser_skipped(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    gain = log_uniform(rng, 15, 60)
    return Planted(acting(subject, lambda action: action / gain), [misread(1 / gain)])


@fault("dynamics", wiring=True)
def action_reversed(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    if stock.data.action_space.discrete:
        return Planted(acting(subject, lambda action: 1 - action), [Cause("action.*(wrong sign|swapped)")])
    signs = np.where(np.arange(width := stock.data.actions.shape[1]) == rng.integers(width), -1, 1)
    return Planted(acting(subject, lambda action: action * signs), [Cause("action.*(wrong sign|swapped)")])


@fault("dynamics", BOX, wiring=True)
def action_offset(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    offset = float(stock.data.action_space.radius[0]) * rng.uniform(0.6, 1.2) * rng.choice([-1, 1])
    return Planted(
        acting(subject, lambda action: action + offset),
        [Cause("action.*too high" if offset > 0 else "action.*too low")],
    )


@fault("dynamics", ("reacher", "puck"), wiring=True)
def actions_swapped(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    return Planted(acting(subject, lambda action: action[:, ::-1]), [Cause("action.*swapped")])


@fault("dynamics", wiring=True)
def step_too_short(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    predict, share = subject.model.part("predict"), 1 / int(rng.integers(3, 6))
    return Planted(
        subject.with_parts(predict=lambda z, a: z + share * (predict(z, a) - z)),
        [Cause("step.*too short", size=1 / share)],
    )


@fault("dynamics", ("pendulum", "cartpole", "slider"), wiring=True)
def action_repeat_applied_twice(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    predict = subject.model.part("predict")
    return Planted(
        subject.with_parts(predict=lambda z, a: predict(predict(z, a), a)), [Cause("step.*too long", size=2)]
    )


@fault("dynamics", ("pendulum", "slider"), wiring=True)
def actions_arrive_late(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    name, steps = stock.habitat.env, int(rng.integers(2, 4))
    return Planted(replace(subject, env=lambda: Late(gym.make(name), steps)), [Cause(f"{steps} steps later")])


def _jittery(stock: Stock) -> wp.Episodes:
    """Random actions, and the agent's own. With smooth actions alone, being one step off would hardly matter."""
    return stock.data[-300:] + (wp.run_episodes(stock.subject, 300, behaviour=wp.Random(), record=True).episodes or ())


@fault("dynamics")
def trained_on_late_actions(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    return Planted(stock.retrained(shifted(_jittery(stock)), seed=int(rng.integers(1000))), [Cause("one step late")])


@fault("data", ("pendulum", "cartpole", "reacher", "slider"))
def misaligned_training_data(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    data = shifted(_jittery(stock))
    return Planted(replace(stock.retrained(data, seed=int(rng.integers(1000))), episodes=data), [Cause("misaligned")])


@fault("data", GRADED)
def narrow_training_data(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    """Only the stretches of episodes in which the first channel is low."""
    edge, pieces = np.quantile(stock.data[: stock.habitat.explored].observations[:, 0], rng.uniform(0.25, 0.45)), []
    for episode in stock.data[: stock.habitat.explored]:
        inside = np.flatnonzero(episode.observations[:, 0] < edge)
        for run in np.split(inside, np.flatnonzero(np.diff(inside) > 1) + 1):
            pieces += [episode.between(run[0], run[-1])] if len(run) > 8 else []
    data = wp.Episodes(pieces)
    return Planted(replace(stock.retrained(data, seed=int(rng.integers(1000))), episodes=data), [Cause("too narrow")])


@fault("dynamics")
def damaged_dynamics(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    networks, size = stock.learned.networks, log_uniform(rng, 0.3, 0.6)
    weights = [(w + size * w.std() * rng.normal(size=w.shape)).astype(np.float32) for w in networks["dynamics"].weights]
    return Planted(
        subject.with_parts(predict=replace(stock.learned, networks=networks | {"dynamics": Network(weights)}).predict)
    )


@fault("dynamics", GRADED)
def exploitable_model(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    """A narrow band of actions, which data would seldom test, seems to carry the agent towards the best state."""
    predict, radius = subject.model.part("predict"), stock.data.action_space.radius[0]
    band, pull = rng.uniform(-0.7, 0.7) * radius, rng.uniform(0.4, 0.8)
    best = wp.latents(subject, stock.data[-150:])[
        stock.data[-150:].origin[np.argmax(np.asarray(stock.data[-150:].rewards))]
    ]

    def exploitable(latent: Array, action: Array) -> Array:
        following = predict(latent, action)
        return following + pull * (np.abs(action[:, :1] - band) < 0.06 * radius) * (best - following)

    return Planted(subject.with_parts(predict=exploitable))


@fault("objective", wiring=True)
def reward_sign(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    gain = -log_uniform(rng, 0.5, 2)
    return Planted(paying(subject, lambda reward, action, seen: gain * reward), [Cause("reward.*wrong sign")])


@fault("objective", GRADED)
def wrong_action_cost(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    cost = np.std(np.asarray(stock.data.rewards)) * log_uniform(rng, 5, 15) / stock.data.action_space.radius[0] ** 2
    # The true cost is quadratic too, so this is the very same as giving the reward larger actions.
    same = Cause("reward reads actions .* too large", size=float(np.sqrt(1 + cost / EFFORT_COSTS[stock.name])))
    return Planted(
        paying(subject, lambda reward, action, seen: reward - cost * (action**2).sum(1)),
        [same, Cause("That is the cost of actions")],
    )


@fault("objective", ("pendulum",))
def angle_not_wrapped(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    def unwrapped(reward: Array, action: Array, seen: Array) -> Array:
        return np.asarray(-((np.arctan2(seen[:, 1], seen[:, 0]) % (2 * np.pi)) ** 2) - 0.1 * seen[:, 2] ** 2)

    return Planted(paying(subject, unwrapped), [Cause("wrap")])


@fault("objective", GRADED)
def wrong_goal(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    channel = _channel(stock, rng)
    lure = channel / stock.data.observations.std(0) * np.std(np.asarray(stock.data.rewards)) * rng.uniform(-3, -1.5)
    causes = [Cause("misplaced goal", _names(stock, channel))]
    return Planted(paying(subject, lambda reward, action, seen: reward + seen @ lure), causes)


@fault("objective", ENDING)
def rewards_counted_after_the_end(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    missing = subject.with_parts(reward=lambda z, a, after: np.ones(len(z)))
    return Planted(
        missing.with_parts(done=(lambda z: np.zeros(len(z))) if rng.random() < 0.5 else None), [Cause("after the end")]
    )


@fault("objective", ENDING, wiring=True)
def termination_inverted(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    done = subject.model.part("done")
    return Planted(subject.with_parts(done=lambda z: 1 - done(z)), [Cause("inverted")])


@fault("objective", GRADED)
def bad_value_head(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    """Trained on the returns of other states."""
    latents = wp.latents(subject, stock.data[-150:])[::7]
    unrelated = np.tanh((latents - latents.mean(0)) / latents.std(0) @ rng.normal(size=(latents.shape[1], 1)))
    value = fit_network(latents, 25 * np.std(np.asarray(stock.data.rewards)) * unrelated, rng, steps=300)
    return Planted(subject.with_parts(value=lambda z: value(z)[:, 0]))


@fault("planner")
def starved_planner(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    return Planted(
        replace(subject, planner=wp.RandomShooting(subject.horizon, int(rng.integers(2, 5)))), [Cause("starved")]
    )


@fault("planner")
def short_horizon(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    return Planted(
        replace(
            subject, planner=replace(stock.habitat.planner, horizon=max(1, subject.horizon // int(rng.integers(5, 8))))
        ),
        [Cause("too short")],
    )


@fault("planner", ("pendulum", "puck"))
def candidates_out_of_bounds(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    return Planted(replace(subject, planner=Unbounded(subject.planner, rng.uniform(3, 6))), [Cause("bounds")])


@fault("data", ("pendulum",), spoils_experiment=True)
def action_repeat_lost_after_an_episode(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    name = stock.habitat.env
    return Planted(replace(subject, env=lambda: Forgetful(gym.make(name))), [Cause("previous episode")])


@fault("data", ("puck",), spoils_experiment=True)
def starts_already_solved(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
    return Planted(replace(subject, env=ParkedPuck(rng.uniform(0.4, 0.6))), [Cause("already solved")])


def _pair(first: Fault, second: Fault) -> Fault:
    def plant(subject: wp.Subject, stock: Stock, rng: Rng) -> Planted:
        one = first.plant(subject, stock, rng)
        both = second.plant(one.subject, stock, rng)
        return Planted(both.subject, [*one.causes, *both.causes])

    return Fault(
        f"{first.name} + {second.name}",
        first.components + second.components,
        plant,
        lambda stock: stock.name in GRADED and first.suits(stock) and second.suits(stock),
        first.wiring and second.wiring,
    )


for _kinds in (
    ("observation-sign", "action-too-large"),
    ("action-reversed", "wrong-goal"),
    ("channels-swapped", "starved-planner"),
    ("damaged-dynamics", "reward-sign"),
):
    _both = _pair(*(FAULTS[name] for name in _kinds))
    FAULTS[_both.name] = _both
