"""Small agents with one mistake each: the faulty subject, its healthy twin, and what a report must say."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from agents import Cart, cart, cart_reward, cart_step, cartpole, pendulum, pendulum_step, steering

import worldprobe as wp
from worldprobe.core.scorers import Weighted
from worldprobe.zoo.outsiders import searching, sending


class Mistake(NamedTuple):
    """`make()` gives the faulty and the healthy subject. With `mended`, the printed repair must recover the loss."""

    make: object
    part: str
    words: str
    mended: bool = True


MISTAKES = {}


def mistake(part, words, mended=True):
    def register(make):
        MISTAKES[make.__name__] = Mistake(make, part, words, mended)
        return make

    return register


def explored(subject, count=60, behaviour=None):
    return wp.run_episodes(subject, count, behaviour=behaviour or wp.Explore(), record=True, seed=5).episodes


# The planner

MPPI = wp.MPPI(horizon=8, samples=32, iterations=2)


@mistake("planner", "sends action 4 of its plan")
def later_action_sent():
    return sending(cart(planner=MPPI), lambda plans: np.roll(plans, -3, 1)), cart(planner=MPPI)


@mistake("planner", "sends 0.15 times the action")
def action_scaled_after_scoring():
    return sending(cart(), lambda plans: 0.15 * plans), cart()


class Strong(Cart):
    action_space = gym.spaces.Box(-6.0, 6.0, (1,), np.float64)


@mistake("planner", "sends the tanh")
def action_squashed_after_scoring():
    healthy = cart(Strong(), wp.CEM(4, 48))
    return sending(healthy, np.tanh), healthy


@mistake("planner", "clips what it sends to [-1, 1]")
def action_clipped_after_scoring():
    healthy = cart(Strong(), wp.CEM(4, 48))
    return sending(healthy, lambda plans: np.clip(plans, -1, 1)), healthy


@mistake("planner", "sends whole numbers")
def action_cast_to_integers():
    healthy = pendulum()
    return sending(healthy, lambda plans: np.trunc(plans)), healthy


@mistake("planner", "minimises")
def scores_minimised():
    def search(inner, score, memory, noise):
        return inner.plan(Weighted(score, -1), memory, noise)

    return searching(cart(), search), cart()


@mistake("planner", "not among the best")
def scores_matched_to_other_plans():
    def search(inner, score, memory, noise):
        plans = score.actions.from_uniform(noise.uniform(64, 8, 1))
        return plans[np.arange(len(plans)), score(plans).argmax(1) - 1], None

    return searching(cart(), search), cart(planner=wp.RandomShooting(8, 64))


@mistake("planner", "temperature is too high")
def temperature_too_high():
    return cart(planner=replace(MPPI, temperature=300.0)), cart(planner=MPPI)


@dataclass(frozen=True)
class Unshifted(wp.MPPI):
    def warm_mean(self, actions, last, like):
        return super().warm_mean(actions, None, like) if last is None else last


class Dance:
    """The right action swings from step to step, so an old plan is of use only if it is shifted."""

    action_space, max_steps = Cart.action_space, 30

    def reset(self, noise):
        phase = 2 * np.pi * noise.uniform(1)
        return np.hstack([np.cos(phase), np.sin(phase), 0 * phase])

    def observe(self, state, noise):
        return state

    def move(self, state, action):
        return np.hstack([-state[:, 1:2], state[:, :1], 0.5 * (state[:, 2:] + action)])

    def pay(self, state, action, following):
        return -((action[:, 0] - 0.9 * state[:, 0]) ** 2)

    def step(self, state, action, noise):
        return self.move(state, action), self.pay(state, action, None), np.zeros(len(state), bool)


@mistake("planner", "warm start is not shifted")
def warm_start_unshifted():
    def agent(kind):
        model = wp.WorldModel(predict=Dance().move, reward=Dance().pay)
        return wp.Subject(model, planner=kind(horizon=8, samples=128, spread=0.15, iterations=2), env=Dance())

    return agent(Unshifted), agent(wp.MPPI)


@mistake("planner", "repeats its last action")
def action_held():
    def search(inner, score, held, noise):
        held = inner.plan(score, None, noise)[0] if noise.step % 6 == 0 else held
        return held.copy(), held

    return searching(cart(), search), cart()


@mistake("planner", "plans with action[2], but sends a constant")
def one_motor_not_sent():
    return sending(arm(), lambda plans: plans * (np.arange(6) != 2)), arm()


@mistake("planner", "85% of it is its previous plan")
def actions_smoothed_after_scoring():
    def search(inner, score, last, noise):
        plans, _ = inner.plan(score, None, noise)
        plans = plans if last is None else 0.85 * last + 0.15 * plans
        return plans, plans

    return searching(cart(), search), cart()


@mistake("planner", "horizon of 1 step is too short")
def horizon_of_one_step():
    world = Door(1.0, 100.0, 1.0)
    return world.agent(1), world.agent(10)


@mistake("planner", "too few plans, 2 for each decision", mended=False)
def search_starved():
    return cart(planner=wp.RandomShooting(8, 2)), cart()


@mistake("planner", "candidates hardly differ")
def sampling_noise_too_small():
    return cart(planner=replace(MPPI, spread=0.005)), cart(planner=MPPI)


# The policy


@mistake("planner", "policy sends actions with the wrong sign")
def policy_reversed():
    return sending(steering(cart()), np.negative), steering(cart())


@mistake("planner", "left normalised to [-1, 1]")
def policy_left_normalised():
    healthy = replace(steering(cart(Strong())), policy=lambda z: 6 * np.tanh(-0.8 * z[:, :1] - 0.5 * z[:, 1:]))
    return sending(healthy, lambda actions: actions / 6), healthy


@mistake("planner", "exploration noise is left on", mended=False)
def policy_explores():
    healthy = steering(cart())

    def noisy(z, rng):
        return np.where(rng.random((len(z), 1)) < 0.6, rng.uniform(-1, 1, (len(z), 1)), healthy.policy(z))

    return replace(healthy, policy=noisy), healthy


# The state update


class PlaceOnly(Cart):
    observation_names = ("position",)

    def observe(self, state, noise):
        return state[:, :1] + 0.04 * noise.normal(1)


def filtering(previous=lambda z: z, taken=lambda z, a: a):
    def observe(z, action, seen):
        if (z := previous(z)) is None:
            return np.hstack([seen, 0 * seen])
        guess = cart_step(z, taken(z, action))
        return guess + (seen - guess[:, :1]) * [0.5, 0.4]

    return cart(PlaceOnly(), observe=observe, decode=lambda z: z[:, :1])


@mistake("perception", "carries no memory", mended=False)
def memory_not_carried():
    return filtering(previous=lambda z: None), filtering()


@mistake("perception", "ignores the action that was executed", mended=False)
def belief_advanced_with_another_action():
    return filtering(taken=lambda z, a: 0 * a), filtering()


@mistake("perception", "the new observation is dropped")
def corrections_skipped():
    def observe(z, action, seen, rng):
        return seen if z is None else np.where(rng.random((len(z), 1)) < 0.9, cart_step(z, action), seen)

    return cart(Cart(noise=0.1), observe=observe), cart(Cart(noise=0.1))


def unstacked(newest, older):
    return np.hstack([newest, (newest - older) / 0.3])


class TwoFrames(Cart):
    observation_names = ("now", "before")

    def observe(self, state, noise):
        return np.round(state @ [[1, 1], [0, -0.3]], 6)


@mistake("perception", "stacked in the wrong order")
def frames_stacked_backwards():
    def agent(new, old):
        return cart(TwoFrames(), observe=lambda z, a, seen: unstacked(seen[:, [new]], seen[:, [old]]))

    return agent(1, 0), agent(0, 1)


@mistake("perception", "stacked in the wrong order")
def frames_stacked_backwards_by_the_encoder():
    class Exact(PlaceOnly):
        def observe(self, state, noise):
            return state[:, :1]

    def agent(order):
        return cart(
            Exact(),
            observe=lambda z, a, seen: (unstacked(*(seen, seen if z is None else z[1])[::order]), seen),
            predict=lambda z, a: (cart_step(z[0], a), z[1]),
            reward=lambda z, a, after: cart_reward(z[0], a, after[0]),
        )

    return agent(-1), agent(1)


# Observations


def reading(change, base=pendulum):
    return base(observe=lambda z, a, seen: change(seen), decode=lambda z: z), base()


@mistake("perception", "degrees where it expects radians")
def speed_in_degrees():
    return reading(lambda seen: seen * [1, 1, 180 / np.pi])


@mistake("perception", "clips position to [-0.2, 0.2]", mended=False)
def position_clipped():
    return reading(lambda seen: np.clip(seen, [-0.2, -9], [0.2, 9]), cart)


@mistake("perception", "only the magnitude of speed", mended=False)
def speed_unsigned():
    return reading(lambda seen: np.column_stack([seen[:, 0], np.abs(seen[:, 1])]), cart)


@mistake("perception", "encoder is noisy", mended=False)
def augmentation_left_on():
    return cart(observe=lambda z, a, seen, rng: seen + rng.normal(size=seen.shape)), cart()


class Slow(Cart):
    """Its sensors are read at every fifth step."""

    state_names = ()

    def reset(self, noise):
        return np.hstack([state := super().reset(noise), state, 0 * state[:, :1]])

    def observe(self, state, noise):
        return state[:, 2:4]

    def step(self, state, action, noise):
        following, reward, ended = super().step(state[:, :2], action, noise)
        count = state[:, 4:] + 1
        return np.hstack([following, np.where(count % 5, state[:, 2:4], following), count]), reward, ended


@mistake("perception", "updated only at every 5 steps", mended=False)
def sensors_slower_than_the_controller():
    return cart(Slow()), cart()


class Arm:
    """Six unlike carts, each with its own motor."""

    action_space = gym.spaces.Box(-1.0, 1.0, (6,), np.float64)
    max_steps = 15
    strength, spread = np.linspace(0.25, 0.6, 6), np.array([0.1, 0.3, 1, 3, 8, 20])

    def reset(self, noise):
        return 1.5 * noise.normal(6)

    def observe(self, state, noise):
        return state * self.spread

    def move(self, state, action):
        return state + self.strength * action - 0.2 * np.sin(np.roll(state, 1, 1))

    def step(self, state, action, noise):
        state = self.move(state, action)
        return state, -(state**2).sum(1), np.zeros(len(state), bool)


def arm(**parts):
    right = {
        "observe": lambda z, a, seen: seen / Arm.spread,
        "predict": Arm().move,
        "reward": lambda z, a, after: -(after**2).sum(1),
    }
    return wp.Subject(wp.WorldModel(**right | parts), planner=wp.CEM(2, 48), env=Arm())


@mistake("perception", "normaliser is missing")
def normaliser_missing():
    return arm(observe=lambda z, a, seen: seen), arm()


class Gimbal:
    """A body that is turned upright. It is observed as a quaternion, w first."""

    action_space = gym.spaces.Box(-1.0, 1.0, (3,), np.float64)
    max_steps = 15

    def reset(self, noise):
        return self.unit(noise.normal(4) + np.array([1.5, 0, 0, 0]))

    def unit(self, turn):
        return turn / np.linalg.norm(turn, axis=1, keepdims=True)

    def observe(self, state, noise):
        return state

    def move(self, state, action):
        w, axis = state[:, :1], state[:, 1:]
        change = np.hstack([-(axis * action).sum(1, keepdims=True), w * action + np.cross(axis, action)])
        return self.unit(state + 0.15 * change)

    def step(self, state, action, noise):
        state = self.move(state, action)
        return state, state[:, 0], np.zeros(len(state), bool)


@mistake("perception", "quaternion")
def quaternion_in_the_other_order():
    model = wp.WorldModel(observe=lambda z, a, seen: seen, predict=Gimbal().move, reward=lambda z, a, n: n[:, 0])
    healthy = wp.Subject(model, planner=wp.CEM(3, 32), env=Gimbal())
    return healthy.with_parts(observe=lambda z, a, seen: np.roll(seen, -1, 1)), healthy


# Images


class Filmed(Cart):
    """The position is a red spot along the columns, and the speed a green one along the rows."""

    observation_names, grid = (), np.linspace(-9, 9, 12)

    def observe(self, state, noise):
        spots = np.exp(-((self.grid - np.clip(state, -7, 7)[..., None]) ** 2) / 3)
        frames = np.zeros((len(state), 12, 12, 3))
        frames[..., 0], frames[..., 1] = spots[:, 0, None], spots[:, 1, :, None]
        return frames


def filming(change):
    def observe(z, a, frames):
        spots = np.stack([frames[..., 0].mean(1), frames[..., 1].mean(2)], 1)
        return spots @ Filmed.grid / (spots.sum(2) + 1e-6)

    return cart(Filmed(), observe=lambda z, a, seen: observe(z, a, change(seen))), cart(Filmed(), observe=observe)


def lit(change):
    """Unlike `filming`'s, this encoder minds brightness, which scales its whole latent."""

    def observe(z, a, frames):
        spots = np.stack([frames[..., 0].mean(1), frames[..., 1].mean(2)], 1)
        return spots @ Filmed.grid / np.clip(spots, 0.01, 1).sum(2)

    return cart(Filmed(), observe=lambda z, a, seen: observe(z, a, change(seen))), cart(Filmed(), observe=observe)


@mistake("perception", "255 times too large")
def frames_not_divided_by_255():
    return lit(lambda frames: 255 * frames)


@mistake("perception", "colours in the wrong order")
def colours_rotated():
    return filming(lambda frames: np.roll(frames, 1, -1))


@mistake("perception", "channels first and channels last")
def reshaped_in_place_of_transposed():
    return filming(lambda frames: frames.transpose(0, 3, 1, 2).reshape(frames.shape))


@mistake("perception", "shifted right by about 2 pixels")
def camera_moved():
    return filming(lambda frames: np.roll(frames, 2, 2))


# Actions and dynamics


@mistake("dynamics", "in the wrong order")
def motors_permuted():
    return arm(predict=lambda z, a: Arm().move(z, a[:, [2, 5, 4, 0, 1, 3]])), arm()


def driven_by(effect):
    """A cart whose motor does `effect(command, what it did last)`, and an agent that knows nothing of that."""

    class Motor(Cart):
        state_names, max_steps = (), 30

        def reset(self, noise):
            return np.pad(super().reset(noise), [(0, 0), (0, 1)])

        def observe(self, state, noise):
            return state[:, :2]

        def step(self, state, action, noise):
            push = effect(action, state[:, 2:])
            following, reward, ended = super().step(state[:, :2], push, noise)
            return np.hstack([following, push]), reward, ended

    def predict(z, a):
        return np.hstack([cart_step(z, push := effect(a, z[:, 2:])), push])

    def observe(z, a, seen):
        return np.hstack([seen, 0 * seen[:, :1] if z is None else effect(a, z[:, 2:])])

    planner = wp.CEM(14, 32)
    return cart(Motor(), planner), cart(Motor(), planner, predict=predict, observe=observe)


@mistake("dynamics", "saturate at 0.25")
def motor_saturates():
    return driven_by(lambda a, last: np.clip(a, -0.25, 0.25))


@mistake("dynamics", "dead zone of 0.7")
def motor_has_a_dead_zone():
    return driven_by(lambda a, last: a - np.clip(a, -0.7, 0.7))


@mistake("dynamics", "rate limit")
def motor_is_rate_limited():
    return driven_by(lambda a, last: last + np.clip(a - last, -0.2, 0.2))


@mistake("dynamics", "first-order lag")
def motor_lags():
    return driven_by(lambda a, last: last + 0.15 * (a - last))


@mistake("dynamics", "returns a change")
def change_taken_for_a_state():
    return cart(predict=lambda z, a: cart_step(z, a) - z), cart()


@mistake("dynamics", "adds the latent")
def state_taken_for_a_change():
    return pendulum(predict=lambda z, a: pendulum_step(z, a) + z), pendulum()


@mistake("dynamics", "leaves the encoder's range")
def prediction_not_normalised():
    def observe(z, a, seen):
        return seen

    def predict(z, a):
        return Gimbal().move(z, a) * (1.3 + 0.5 * np.tanh(3 * a[:, :1]))

    model = wp.WorldModel(observe=observe, predict=Gimbal().move, reward=lambda z, a, n: n[:, 0])
    healthy = wp.Subject(model, planner=wp.CEM(3, 32), env=Gimbal())
    return healthy.with_parts(predict=predict), healthy


@mistake("dynamics", "predict clips action[0] to [0, inf]", mended=False)
def model_knows_half_of_the_range():
    return cart(predict=lambda z, a: cart_step(z, np.maximum(a, 0))), cart()


@mistake("dynamics", "context gives each action away", mended=False)
def trained_on_actions_that_follow_from_the_state():
    def habit(z):
        return 2 * z[:, 1:2]

    logs = wp.run_episodes(replace(pendulum(), planner=None, policy=habit), 40, record=True).episodes
    faulty = pendulum(predict=lambda z, a: pendulum_step(z, habit(z) + 0.2 * np.cos(3 * a)))
    return replace(faulty, episodes=logs), replace(pendulum(), episodes=logs)


def under(force):
    """A cart that a further `force(state)` acts on, and an agent that knows nothing of it."""

    def move(state, action):
        return cart_step(state, action + force(state))

    class Pushed(Cart):
        def step(self, state, action, noise):
            following = move(state, action)
            return following, cart_reward(state, action, following), np.zeros(len(state), bool)

    return cart(Pushed()), cart(Pushed(), predict=move)


@mistake("dynamics", "term in observation[1] with the wrong sign")
def gravity_reversed():
    def predict(z, a):
        return pendulum_step(z, a) - np.outer(z[:, 1], [0, 0, 1.5])

    return pendulum(predict=predict), pendulum()


@mistake("dynamics", "predict clips speed to [-0.3, 0.3]", mended=False)
def speed_clipped_in_the_model():
    return cart(predict=lambda z, a: np.clip(cart_step(z, a), [-99, -0.3], [99, 0.3])), cart()


@mistake("dynamics", "rollout does not advance")
def every_step_starts_from_the_first_state():
    faulty = cart(
        observe=lambda z, a, seen: (seen, seen),
        predict=lambda z, a: (z[0], cart_step(z[0], a)),
        reward=lambda z, a, after: cart_reward(z[1], a, after[1]),
    )
    return faulty, cart()


@mistake("dynamics", "predict is unstable")
def integrator_unstable():
    return cart(predict=lambda z, a: cart_step(z, a) - z * [0, 2.4]), cart()


# Heads


@mistake("objective", "term in next speed**2 that is spurious or far too large")
def speed_overpriced():
    return cart(reward=lambda z, a, after: cart_reward(z, a, after) - 3.9 * after[:, 1] ** 2), cart()


@mistake("objective", "has a term in abs(action[0]) that is spurious")
def effort_charged_twice():
    return cart(reward=lambda z, a, after: cart_reward(z, a, after) - 8 * np.abs(a[:, 0])), cart()


@mistake("objective", "misplaced goal")
def goal_misplaced():
    _, healthy = under(lambda state: -0.3 * state[:, :1])
    return healthy.with_parts(reward=lambda z, a, after: cart_reward(z, a, after - [1.2, 0])), healthy


@mistake("objective", "jumps where atan2(observation[1], observation[0]) passes")
def angle_taken_from_zero_to_a_turn():
    def reward(z, a, after):
        return -((np.arctan2(z[:, 1], z[:, 0]) % (2 * np.pi)) ** 2) - 0.1 * z[:, 2] ** 2

    return pendulum(reward=reward), pendulum()


class Dial(Cart):
    """The position is an angle that is never wrapped, and any whole turn is as good as none."""

    def reset(self, noise):
        return (2 * noise.uniform(2) - 1) * [9.0, 0.7]

    def pay(self, state, action, following):
        return cart_reward(state, action, np.column_stack([np.angle(np.exp(1j * following[:, 0])), following[:, 1]]))

    def step(self, state, action, noise):
        following, _, ended = super().step(state, action, noise)
        return following, self.pay(state, action, following), ended


@mistake("objective", "angle position is not wrapped")
def angle_not_wrapped():
    return cart(Dial()), cart(Dial(), reward=Dial().pay)


@mistake("objective", "only one side of a limit")
def limit_checked_on_one_side():
    return cartpole(done=lambda z: z[:, 2] > np.radians(12)), cartpole()


@mistake("objective", "no termination head")
def endings_not_modelled():
    return cartpole(done=None), cartpole()


@mistake("objective", "one too tight")
def limit_too_tight():
    return cartpole(done=lambda z: np.abs(z[:, 0]) > 0.04), cartpole()


class Door:
    """Waiting on the left pays a trickle, and the door on the right pays a prize and ends the episode."""

    action_space = gym.spaces.Box(-1.0, 1.0, (1,), np.float64)
    max_steps, grid = 30, np.linspace(-1, 2.2, 65)

    def __init__(self, door, prize, trickle):
        self.door, self.prize, self.trickle = door, prize, trickle

    def reset(self, noise):
        return noise.uniform(1) - 0.5

    def observe(self, state, noise):
        return state

    def move(self, state, action):
        return np.maximum(state + 0.25 * action, -1)

    def pay(self, state, action, following):
        x = following[:, 0]
        return self.prize * (x >= self.door) + self.trickle * (x < 0.4) * (1 - x / 2)

    def step(self, state, action, noise):
        following = self.move(state, action)
        return following, self.pay(state, action, following), following[:, 0] >= self.door

    def value(self, discount):
        table, states = 0 * self.grid, self.grid[:, None]
        for _ in range(200):
            afters = [self.move(states, push) for push in np.linspace(-1, 1, 9)]
            later = [discount * (x[:, 0] < self.door) * np.interp(x[:, 0], self.grid, table) for x in afters]
            table = np.max([self.pay(None, None, x) + more for x, more in zip(afters, later, strict=True)], 0)
        return lambda z: np.interp(z[:, 0], self.grid, table)

    def agent(self, horizon, **parts):
        right = {"predict": self.move, "reward": self.pay, "done": lambda z: z[:, 0] >= self.door}
        return wp.Subject(wp.WorldModel(**right | parts), planner=wp.CEM(horizon, 32, 0.95, spread=4.0), env=self)


def paying(change):
    world = Door(1.0, 100.0, 1.0)
    return world.agent(10, reward=lambda *step: change(world.pay(*step))), world.agent(10)


@mistake("objective", "symlog space")
def reward_left_in_symlog():
    return paying(np.log1p)


@mistake("objective", "distorted copy")
def reward_distorted():
    return paying(lambda reward: 2 * reward**0.2)


@mistake("objective", "reward is clipped to [-0.3,", mended=False)
def reward_clipped():
    return cart(reward=lambda *step: np.maximum(cart_reward(*step), -0.3)), cart()


def valuing(change, discount=0.95):
    world = Door(2.0, 100.0, 1.0)
    value = world.value(discount)
    return world.agent(3, value=lambda z: change(value(z))), world.agent(3, value=world.value(0.95))


@mistake("objective", "symlog space")
def value_left_in_symlog():
    return valuing(np.log1p)


@mistake("objective", "discount of about 0.5", mended=False)
def value_trained_with_another_discount():
    return valuing(lambda value: value, discount=0.5)


@mistake("objective", "too low away from the ending", mended=False)
def value_cut_by_a_later_flag():
    world = Door(2.0, 100.0, 1.0)
    right, never = world.value(0.95), Door(2.0, 0.0, 1.0).value(0.95)
    return world.agent(3, value=lambda z: np.where(z[:, 0] > 1.75, right(z), never(z))), world.agent(3, value=right)


@mistake("objective", "value head is constant", mended=False)
def value_not_loaded():
    return valuing(lambda value: 0 * value)


# Data


def logged(change, count=60):
    logs = explored(cart(Cart(noise=0.01)), count, wp.Random())
    healthy = replace(cart(Cart(noise=0.01)), episodes=logs)
    return replace(healthy, episodes=[change(episode) for episode in logs]), healthy


@mistake("data", "About 2", mended=False)
def some_actions_shuffled():
    rng = np.random.default_rng(0)

    def shuffle(episode):
        some = rng.random((len(episode), 1)) < 0.25
        return replace(episode, actions=np.where(some, rng.uniform(-1, 1, some.shape), episode.actions))

    return logged(shuffle)


@mistake("data", "observation repeats the one before", mended=False)
def observations_logged_without_a_copy():
    return logged(lambda episode: replace(episode, observations=episode.observations[np.arange(21) // 4 * 4]))


@mistake("data", "Training channels differ from the live ones: speed", mended=False)
def trained_on_a_channel_that_was_dead():
    faulty, healthy = logged(lambda episode: replace(episode, observations=episode.observations * [1, 0]))
    return faulty.with_parts(predict=wp.refit(faulty, "predict").functions["predict"]), healthy
