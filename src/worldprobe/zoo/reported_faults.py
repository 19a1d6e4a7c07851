"""Faults that re-create the mechanisms of public bug reports, written without sight of the rules.

A thread gives the mechanism. The code, the agent and the size are the zoo's own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

import worldprobe as wp
from worldprobe.zoo.blind_faults import NOT_AS_CHOSEN
from worldprobe.zoo.general_faults import (
    always,
    has_motors,
    plans,
    plans_by_reward,
    plans_by_value,
    plans_motors,
    sees_pictures,
    sees_vectors,
)
from worldprobe.zoo.held_out_faults import plans_ahead, plans_by_graded_reward, saying, stepping, visited
from worldprobe.zoo.learning import Array
from worldprobe.zoo.outsiders import Outsider, beside, rewired, searching, sending, sensing, wrapped_env
from worldprobe.zoo.planting import Catalogue, Cause, Planted, Rng, log_uniform

FAULTS = Catalogue()
_LOGGED_EPISODES = 200
_PICTURE_MEAN, _PICTURE_SPREAD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_MOTOR = r"action|motor|command|actuat|torque|force"
_SEEN = r"observation|frame|picture|image|pixel|reading|sensor|camera|encoder|input"
_FLAT = r"constant|\bflat|same (value |number |score )?(for|in|at|every|what)|(not|never) (vary|depend|change)"
_UNSCALED = r"(not|never|\bun|without|missing|skip\w*) ?(be |been )?(normali[sz]|standardi[sz])|\braw\b"


def _env_id(stock: Outsider) -> str:
    """The Gymnasium id of the stock's environment, or nothing for a batched simulator."""
    env = stock.subject.env
    if isinstance(env, str) or not callable(env):
        return env if isinstance(env, str) else ""
    with env() as made:
        return made.spec.id if made.spec else type(made).__name__


def _rates(stock: Outsider) -> Array:
    """A mask of the channels that are the rate of change of another."""
    seen, origin = stock.data.observations, stock.data.origin
    before, after = seen[origin], seen[origin + 1]
    *levels, change = (
        (part - part.mean(0)) / (part.std(0) + 1e-9) for part in (before, after, before + after, after - before)
    )
    return np.asarray(np.max([level.T @ change / len(origin) for level in levels], axis=(0, 2)) > 0.95)


def in_gymnasium(stock: Outsider) -> bool:
    return bool(_env_id(stock))


def drives_gymnasium_motors(stock: Outsider) -> bool:
    return has_motors(stock) and in_gymnasium(stock)


def balances_pole(stock: Outsider) -> bool:
    return _env_id(stock).startswith("CartPole")


def sees_rates(stock: Outsider) -> bool:
    return sees_vectors(stock) and bool(_rates(stock).any())


def sees_rgb_bytes(stock: Outsider) -> bool:
    return sees_pictures(stock) and stock.data.observations.dtype == np.uint8 and stock.data.observations.shape[3] == 3


def has_strong_motors(stock: Outsider) -> bool:
    return has_motors(stock) and bool((stock.data.action_space.radius > 1).all())


def has_several_motors(stock: Outsider) -> bool:
    return has_motors(stock) and stock.data.actions.shape[1] > 1


def foresees_endings(stock: Outsider) -> bool:
    return plans(stock) and stock.subject.model.has("done")


def _only(channels: Sequence[str], causes: Sequence[Cause]) -> list[Cause]:
    """The same causes, but a statement that names any other channel is false."""
    return [replace(cause, channels=tuple(channels)) for cause in causes]


def _named(names: Sequence[str], mask: Array) -> list[str]:
    return [name for name, hit in zip(names, mask, strict=True) if hit]


class _Driven(gym.Wrapper[Any, Any, Any, Any]):
    """An environment whose motors give `respond(command, last output)`."""

    def __init__(self, env: Any, respond: Callable[[Array, Array], Array]) -> None:
        super().__init__(env)
        self.respond = respond
        self.output: Array = np.zeros(env.action_space.shape)

    def reset(self, **options: Any) -> Any:
        self.output = np.zeros_like(self.output)
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        self.output = self.respond(np.asarray(action), self.output)
        return self.env.step(self.output.astype(np.float32))


def _driven(subject: wp.Subject, respond: Callable[[Array, Array], Array]) -> wp.Subject:
    return wrapped_env(subject, lambda env: _Driven(env, respond))


@FAULTS.add("perception", always)
def state_not_passed_back(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The evaluation loop throws away the state that the agent returns, so every step looks like an episode's first.

    After danijar/dreamerv2 issue 52.
    """
    causes = [
        *saying(r"memory|recurren|history|(previous|last|earlier|hidden) (state|latent)", r"los[est]|reset|drop|ignor"),
        *saying(r"\bno memory|memoryless|forgets|(not|never) (carr|ke[ep]|pass)\w*.*(state|latent|memory)"),
        *saying(r"(state|latent|memory).*(not|never) (carried|kept|passed|used)|(each|every) step.*(afresh|first)"),
    ]
    return Planted(rewired(subject, "observe", lambda observe, latent, action, seen: observe(None, None, seen)), causes)


class _Stalling(gym.Wrapper[Any, Any, Any, Any]):
    """An environment whose sensor stops after `steps` steps, and serves its last reading from then on."""

    def __init__(self, env: Any, steps: int) -> None:
        super().__init__(env)
        self.steps, self.taken = steps, 0
        self.last: Any = None

    def reset(self, **options: Any) -> Any:
        self.taken = 0
        self.last, info = self.env.reset(**options)
        return wp.nests.copy(self.last), info

    def step(self, action: Any) -> Any:
        seen, *rest = self.env.step(action)
        self.taken += 1
        if self.taken <= self.steps:
            self.last = seen
        return wp.nests.copy(self.last), *rest


@FAULTS.add("perception", in_gymnasium)
def camera_stream_stalls(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The stream stops early in the episode and nothing checks a frame's age, so the last one is served for ever.

    After pollen-robotics/grabette pull request 89.
    """
    steps = int(rng.integers(8, 20))
    causes = saying(_SEEN, r"frozen|freez|stuck|stall|stale|repeat|identical|(stops?|not|never) (chang|updat)")
    return Planted(wrapped_env(subject, lambda env: _Stalling(env, steps)), causes)


@FAULTS.add("perception", sees_pictures)
def frames_squashed_and_padded(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Frames are resized to a declared shape of another aspect and then padded, so the scene is squashed between bars.

    After allenai/vla-evaluation-harness pull request 149.
    """
    height = stock.data.observations.shape[1]
    kept = round(height * rng.uniform(0.55, 0.75))
    rows, top = ((np.arange(kept) + 0.5) * height / kept).astype(int), (height - kept) // 2

    def squashed(seen: Array) -> Array:
        padded = np.zeros_like(seen)
        padded[:, top : top + kept] = seen[:, rows]
        return padded

    words = r"squash|squeez|stretch|aspect|letterbox|padd|\bbars\b|(black|blank|dark) (border|band|rows)"
    return Planted(sensing(subject, squashed), saying(rf"{words}|(top|bottom).*(black|blank)|vertically.*(scal|shr)"))


@FAULTS.add("perception", sees_rgb_bytes, wiring=True)
def picture_normaliser_missing(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The saved pipeline lacks the step that standardises colours, so frames reach the encoder grey and faint.

    After huggingface/lerobot issue 2954.
    """
    causes = [
        *saying(_SEEN, rf"{_UNSCALED}|contrast|washed|faint"),
        *saying(_SEEN, r"scale|gain|too small|narrow", r"offset|shift|too (high|bright)"),
    ]
    return Planted(sensing(subject, lambda seen: seen * _PICTURE_SPREAD + 255 * _PICTURE_MEAN), causes)


@FAULTS.add("perception", sees_vectors, wiring=True)
def running_statistics_skipped(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Evaluation bypasses the running normaliser of training, so each channel has a scale and a mean of its own.

    After google-deepmind/mujoco_playground issue 267.
    """
    mean, spread = stock.data.observations.mean(0), stock.data.observations.std(0)
    causes = [
        *saying(_SEEN, _UNSCALED),
        *saying(_SEEN, r"wrong (scale|units)|too (large|small)|mis-?scaled|\bgains?\b"),
    ]
    return Planted(sensing(subject, lambda seen: seen * spread + mean), causes)


@FAULTS.add("perception", sees_rates)
def speeds_never_published(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The controller listens for speeds on a topic that nobody publishes, so it always plans as if from rest.

    After mowglinext/mowglinext pull request 308.
    """
    rates = _rates(stock)
    names = _named(stock.data.observation_names, rates)
    which = "|".join([r"speed|velocit|\brates?\b", *(name.replace("[", r"\[") for name in names)])
    causes = saying(which, r"zero|ignor|\bdead\b|missing|blind|constant|stuck|(not|never) (read|use|see|reach|respond)")
    return Planted(sensing(subject, lambda seen: np.where(rates, 0, seen)), _only(names, causes))


@FAULTS.add("dynamics", plans_ahead)
def rollout_state_not_advanced(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Each imagined step stores its result under one key and reads another, so all start from the first state.

    After pytorch/rl pull request 3236.
    """
    model = subject.model

    def observe(latent: Any, action: Any, seen: Any, rng: Any = None) -> Any:
        last = None if latent is None else latent["next"]
        state = model.part("observe")(last, action, seen, rng=rng) if model.has("observe") else seen
        return {"state": state, "next": wp.nests.copy(state)}

    def predict(latent: Any, action: Any, rng: Any = None) -> Any:
        return latent | {"next": model.part("predict")(wp.nests.copy(latent["state"]), action, rng=rng)}

    def reading(name: str) -> Callable[..., Any]:
        def head(*arguments: Any, rng: Any = None) -> Any:
            return model.part(name)(*(one["next"] if isinstance(one, dict) else one for one in arguments), rng=rng)

        return head

    heads = ("reward", "done", "value", "distance", "decode", "prior", "members")
    parts = {name: reading(name) for name in heads if model.has(name)}
    causes = [
        *saying(r"predict|rollout|imagin|model", r"(not|never) (be )?(advanc|chain|carr|accumulat|feed|fed|build)"),
        *saying(
            r"(each|every|all|later).*(from|on) the (same|first|initial|start)|only (on )?the (last|latest) action"
        ),
        *saying(r"(ignor|forget|discard)\w* (its |the )?(own|previous|earlier|last) (predict|step|output|action)"),
        *saying(r"(stall|stuck|stop|freez|frozen).*after (one|the first|1) step"),
    ]
    return Planted(subject.with_parts(observe=observe, predict=predict, **parts), causes)


@FAULTS.add("dynamics", plans, wiring=True)
def model_clock_misread(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """A flag for simulated time is read wrongly, so the model integrates over a fraction of the real control period.

    After ShuoYangRobotics/A1-QP-MPC-Controller issue 7.
    """
    share = log_uniform(rng, 0.08, 0.2)
    causes = [
        *saying(r"step|\bdt\b|period|clock", r"too (short|small)|shorter"),
        *saying(
            r"predict|model|imagin", r"too slow|slower|(change|mov|motion).*too (small|little)|under-?(estim|shoot)"
        ),
    ]
    return Planted(stepping(subject, lambda before, after: before + share * (after - before)), causes)


@FAULTS.add("dynamics", plans_ahead)
def integrator_unstable(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The model's step is too coarse for its stiffest mode, which overshoots further at each step until it diverges.

    After google-deepmind/mujoco_mpc issue 206.
    """
    real, following = visited(subject, stock)
    centre, mode = real.mean(0), np.linalg.svd(following - real, full_matrices=False)[2][0]
    stiffness = rng.uniform(2.3, 2.8)

    def overshot(before: Array, after: Array) -> Array:
        return np.asarray(after - stiffness * np.outer((before - centre) @ mode, mode))

    causes = saying(r"predict|rollout|imagin|model", r"unstable|instabil|diverg|blows? up|explod|oscillat|overshoot")
    return Planted(stepping(subject, overshot), causes)


@FAULTS.add("dynamics", drives_gymnasium_motors)
def motors_ramp_slowly(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The real motors close only part of the gap to each command, where the model has them reach it at once.

    After ros-navigation/navigation2 issue 5214.
    """
    share = rng.uniform(0.1, 0.2)
    causes = saying(_MOTOR, r"\blag|sluggish|slowly|gradual|smooth|low.pass|filter|\bramp|delay|\blate\b|time constant")
    return Planted(_driven(subject, lambda command, last: last + share * (command - last)), causes)


@FAULTS.add("dynamics", drives_gymnasium_motors, wiring=True)
def motor_zero_miscalibrated(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The real actuator's zero is off, so it adds a constant to every command that the model knows nothing of.

    After autowarefoundation/autoware_universe pull request 2730.
    """
    space = stock.data.action_space
    offset = space.radius * rng.uniform(0.7, 0.95) * rng.choice([-1, 1])
    causes = saying(_MOTOR, r"offset|bias|shifted|too (high|low)|constant (push|force|torque|amount)|off.cent")
    return Planted(_driven(subject, lambda command, last: space.clip(command + offset)), causes)


class _Lopsided(gym.Wrapper[Any, Any, Any, Any]):
    """A cart whose pole gains `pull` of angular speed at each step."""

    def __init__(self, env: Any, pull: float) -> None:
        super().__init__(env)
        self.pull = pull

    def step(self, action: Any) -> Any:
        cart: Any = self.unwrapped
        cart.state = np.add(cart.state, [0, 0, 0, self.pull])
        return self.env.step(action)


@FAULTS.add("dynamics", balances_pole)
def payload_off_centre(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Added sensors move the real centre of mass, so a steady torque that the model lacks tips the body one way.

    After robomechanics/quad-sdk issue 411.
    """
    pull = rng.uniform(0.03, 0.05) * rng.choice([-1, 1])
    causes = [
        *saying(
            r"(constant|steady|unmodell?ed|external) (push|pull|force|torque|disturbance|drift)|cent\w+ of (mass|grav)"
        ),
        *saying(r"predict|model", r"bias|offset|systematic|same (way|direction|amount)|too (high|low)"),
    ]
    return Planted(wrapped_env(subject, lambda env: _Lopsided(env, pull)), causes)


@FAULTS.add("dynamics", drives_gymnasium_motors)
def motors_stick(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Small commands do not overcome the real motors' friction, though the model expects them to move the body.

    After ros-navigation/navigation2 pull request 5617.
    """
    least = np.quantile(np.abs(stock.data.actions), rng.uniform(0.75, 0.9), axis=0)
    causes = [
        *saying(r"dead.?(zone|band)|stiction|static friction"),
        *saying(_MOTOR, r"(small|weak|below|under).*(no effect|nothing|ignored|zero|not move)"),
    ]
    return Planted(_driven(subject, lambda command, last: np.where(np.abs(command) < least, 0, command)), causes)


@FAULTS.add("objective", lambda stock: plans_by_value(stock) and plans_by_reward(stock))
def terminal_cost_is_running_cost(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The last state of a plan is priced like any other step, so the terminal value is never used.

    After A2R-Lab/GATO pull request 17.
    """
    idle, pay, predict = stock.data.action_space.idle, subject.model.part("reward"), subject.model.part("predict")

    def running(value: Any, latent: Any) -> Any:
        like = value(wp.nests.copy(latent))
        action = beside(np.repeat(np.asarray(idle)[None], len(like), 0), like)
        return pay(latent, action, predict(wp.nests.copy(latent), action, rng=None), rng=None)

    causes = saying(
        "value|terminal",
        rf"{_FLAT}|too (small|low)|missing|unused|(not|never) (used|added)|(one|single).step|(is|equals|as) the reward",
    )
    return Planted(rewired(subject, "value", running), causes)


@FAULTS.add("objective", plans_by_reward)
def clear_states_pay_infinity(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The clearance of a state that is far from any danger is infinite, and goes into the reward unguarded.

    After rapyuta-robotics/mppi_controller pull request 16.
    """
    real, _ = visited(subject, stock)
    centre = real.mean(0)
    clear = np.quantile(np.linalg.norm(real - centre, axis=1), rng.uniform(0.6, 0.8))

    def unguarded(pay: Any, latent: Any, action: Any, after: Any) -> Any:
        safe = np.linalg.norm(wp.nests.flatten(after) - centre, axis=1) < clear
        earned = pay(latent, action, after)
        return earned + beside(np.where(safe, np.inf, 0), earned)

    causes = saying("reward|cost", r"infinit|\binf\b|\bnan\b|no[tn].finite|not a number")
    return Planted(rewired(subject, "reward", unguarded), causes)


@FAULTS.add("objective", lambda stock: plans_by_graded_reward(stock) and has_motors(stock))
def stage_target_never_set(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The target of the running cost is never set, so its term on the state is lost and only effort is charged.

    After stephane-caron/qpmpc pull request 10.
    """
    effort = (stock.data.actions**2).sum(1)
    price = float(np.std(np.asarray(stock.data.rewards)) * rng.uniform(0.05, 0.2) / effort.mean())
    causes = saying(
        "reward|cost",
        r"(ignor\w*|blind to|independent of|not (depend on|vary with|use|read)) (the |its )?(state|latent|goal|target)"
        r"|only.*(action|effort)|(action|effort)s? (alone|only)|(state|goal|target|task) term.*(missing|lost|zero)",
    )
    return Planted(rewired(subject, "reward", lambda pay, latent, action, after: -price * (action**2).sum(1)), causes)


@FAULTS.add("objective", plans_by_graded_reward)
def cost_raised_to_power_zero(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """An override leaves the cost's exponent at zero, so every step costs exactly one.

    After rapyuta-robotics/mppi_controller pull request 14.
    """
    causes = saying("reward|cost", rf"{_FLAT}|always (-|−|minus )?(1|one)|ignores (both|everything|its input)")
    return Planted(rewired(subject, "reward", lambda pay, *step: -(abs(pay(*step)) ** 0)), causes)


@FAULTS.add(
    "objective", lambda stock: foresees_endings(stock) and balances_pole(stock) and stock.subject.model.has("decode")
)
def limit_checked_on_one_side(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The absolute value is taken of the comparison and not of the state, so only one of two limits ends a rollout.

    After facebookresearch/mbrl-lib issue 113.
    """
    decode = subject.model.part("decode")

    def one_sided(done: Any, latent: Any) -> Any:
        angle = decode(wp.nests.copy(latent), rng=None)[:, 2]
        return done(latent) * (angle > 0)

    causes = saying(
        r"\bdone\b|terminat|ending|\bends?\b",
        r"one (side|direction)|one.sided|negative|asymmetr|\bhalf|\bmiss(es|ed)|(not|fails to) (fire|foresee|predict)",
    )
    return Planted(rewired(subject, "done", one_sided), causes)


def _weighted_search(
    subject: wp.Subject, deviation: Array, weigh: Callable[[Array, Array, Array], Array]
) -> wp.Subject:
    """Path-integral search round the last plan. `weigh(scores, mean, nudges)` gives the candidates' weights."""
    samples, horizon = 64, subject.horizon

    def search(inner: Any, score: Any, mean: Any, noise: wp.Noise) -> Any:
        nudges = deviation * noise.normal(samples, horizon, len(deviation))
        mean = np.zeros_like(nudges[:, 0]) if mean is None else mean
        candidates = score.actions.clip(mean[:, None] + nudges)
        weights = weigh(score(candidates), mean, nudges)
        chosen = np.einsum("en,enha->eha", weights / weights.sum(1, keepdims=True), candidates)
        return chosen, np.nan_to_num(np.concatenate([chosen[:, 1:], chosen[:, -1:]], 1))

    return searching(subject, search)


@FAULTS.add("planner", plans_motors)
def scores_divided_by_their_range(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Scores are divided by their range before weighting. The worst plan sets it, so the rest weigh much the same.

    After bardhh/cbfkit pull request 38.
    """

    def weigh(scores: Array, mean: Array, nudges: Array) -> Array:
        return np.asarray(np.exp((scores - scores.max(1, keepdims=True)) / (np.ptp(scores, 1, keepdims=True) + 1e-9)))

    causes = saying(
        r"temperature|too hot|weigh.*(same|equal|uniform|even|flat)|averag.*(all|bad|poor|worse|candidates)"
    )
    deviation = stock.data.action_space.radius * rng.uniform(0.3, 0.5)
    return Planted(_weighted_search(subject, deviation, weigh), [*causes, *NOT_AS_CHOSEN])


@FAULTS.add("planner", lambda stock: plans(stock) and has_several_motors(stock))
def zero_deviation_divides(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """One motor's sampling deviation is set to zero, and the search divides by it, so every weight is not a number.

    After ros-navigation/navigation2 pull request 5110.
    """
    radius = stock.data.action_space.radius
    deviation = 0.5 * radius * (np.arange(len(radius)) != rng.integers(len(radius)))

    def weigh(scores: Array, mean: Array, nudges: Array) -> Array:
        with np.errstate(invalid="ignore"):
            total = scores - 0.015 * (mean[:, None] * nudges / deviation**2).sum((2, 3))
        return np.asarray(np.exp(total - total.max(1, keepdims=True)))

    causes = saying(r"plan|search|action|command|weight", r"\bnan\b|no[tn].finite|not a number|divi\w+ by zero")
    return Planted(_weighted_search(subject, deviation, weigh), causes)


@FAULTS.add("planner", lambda stock: plans_ahead(stock) and has_motors(stock))
def old_plans_outweigh_new(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Overlapping plans are merged by an average that keeps nearly all of the oldest, so the newest hardly counts.

    After huggingface/lerobot pull request 319.
    """
    kept = rng.uniform(0.95, 0.99)

    def search(inner: Any, score: Any, memory: Any, noise: wp.Noise) -> Any:
        own, merged = (None, None) if memory is None else memory
        fresh, own = inner.plan(score, own, noise)
        fresh = fresh.copy()
        if merged is not None:
            fresh[:, :-1] = kept * merged[:, 1:] + (1 - kept) * fresh[:, :-1]
        return fresh, (own, fresh.copy())

    causes = saying(
        r"action|plan|command",
        r"stale|(old|older|oldest|earlier|previous) (plan|action)|smooth|moving average|\blag|ensembl",
    )
    return Planted(searching(subject, search), [*causes, *NOT_AS_CHOSEN])


@FAULTS.add("planner", plans)
def solver_locks_up(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """One timed-out solve spoils the warm start, so all later ones fail: the last plan runs out and its end is held.

    After Project-DeepBlue-Juggling/Jugglebot pull request 11.
    """
    hazard = rng.uniform(0.02, 0.05)

    def search(inner: Any, score: Any, memory: Any, noise: wp.Noise) -> Any:
        own, last, locked = (None, None, None) if memory is None else memory
        fresh, own = inner.plan(score, own, noise)
        if last is None or locked is None:
            return fresh, (own, fresh.copy(), np.zeros(len(fresh), bool))
        locked = locked | (noise.uniform(1)[:, 0] < hazard)
        chosen = wp.nests.where(locked, np.concatenate([last[:, 1:], last[:, -1:]], 1), fresh)
        return chosen, (own, chosen.copy(), locked)

    causes = saying(
        r"plan|search|solve|action",
        r"stuck|\block|frozen|freez|stale|\bh[eo]ld|repeat|same action|warm.start|stops? (re-?)?(plan|search|respond)",
    )
    return Planted(searching(subject, search), [*causes, *NOT_AS_CHOSEN])


@FAULTS.add("planner", has_strong_motors, wiring=True)
def actions_left_normalised(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Neither the server nor its client undoes the normalisation, so actions are sent between minus one and one.

    After starVLA/starVLA issue 355.
    """
    space = stock.data.action_space
    causes = saying(_MOTOR, r"normali[sz]ed|too (small|weak)|scaled down|(not|never) (re)?scaled|(half|part) of.*range")
    normalised = sending(subject, lambda actions: (actions - space.low) / space.radius - 1)
    return Planted(normalised, [*causes, *NOT_AS_CHOSEN])


@FAULTS.add("planner", lambda stock: plans(stock) and has_several_motors(stock))
def planned_motor_not_sent(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The search plans with every motor, but the command for one is discarded and zero is sent in its place.

    After ros-navigation/navigation2 issue 5021.
    """
    names = stock.data.action_names
    dropped = np.arange(len(names)) == rng.integers(len(names))
    causes = saying(_MOTOR, r"zero|dropped|discard|(not|never) (sent|used|applied|executed)|constant|stuck")
    muted = sending(subject, lambda actions: np.where(dropped, 0, actions))
    return Planted(muted, _only(_named(names, dropped), [*causes, *NOT_AS_CHOSEN]))


@FAULTS.add("data", has_several_motors, spoils_experiment=True)
def missing_commands_logged_as_zero(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The recorder fills in zero for the motors whose commands it is not given, as if that had been the command.

    After strands-labs/robots issue 1715.
    """
    names = stock.data.action_names
    missing = np.arange(len(names)) >= len(names) // 2
    logs = [replace(run, actions=np.where(missing, 0, run.actions)) for run in stock.data[:_LOGGED_EPISODES]]
    causes = saying(_MOTOR, rf"zero|\b0\b|{_FLAT}|(not|never) (varies|logged|recorded)|missing")
    return Planted(replace(subject, episodes=replace(stock.data, items=logs)), _only(_named(names, missing), causes))


@FAULTS.add("data", lambda stock: plans_motors(stock) and sees_vectors(stock))
def retrained_on_states_as_actions(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The logs' action columns were filled with the measured state, and the model is refitted to them.

    After NVIDIA/Isaac-GR00T issue 137.
    """
    space, runs = stock.data.action_space, stock.data[:_LOGGED_EPISODES]
    columns = np.arange(stock.data.actions.shape[1]) % stock.data.observations.shape[1]
    copied = [replace(run, actions=space.clip(run.observations[:-1, columns]).astype(np.float32)) for run in runs]
    logs = replace(stock.data, items=copied)
    retrained = wp.refit(subject, "predict", logs, seed=int(rng.integers(1000))).apply(subject)
    causes = [
        *saying("action", "observation|state", r"\bcop(y|ie)|duplicat|identical|same as|equal|determined|function of"),
        *saying(r"\blog|record|data", r"actions?.*(no effect|unrelated|not (match|explain|belong))"),
    ]
    return Planted(replace(retrained, episodes=logs), causes)
