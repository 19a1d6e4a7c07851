"""More faults that can be planted in any agent, written without sight of the rules."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

import worldprobe as wp
from worldprobe.zoo.general_faults import (
    always,
    has_motors,
    plans,
    plans_by_reward,
    plans_by_value,
    sees_pictures,
    sees_vectors,
)
from worldprobe.zoo.held_out_faults import Misread, saying, sees_several_channels, stepping, visited
from worldprobe.zoo.learning import Array
from worldprobe.zoo.outsiders import (
    Outsider,
    beside,
    normal_like,
    rewired,
    searching,
    sending,
    sensing,
    wrapped_env,
)
from worldprobe.zoo.planting import Catalogue, Cause, Planted, Rng, log_uniform

FAULTS = Catalogue()
_IDLE_EPISODES = 40
SENT = r"\bsen[dt]|execut|\bappl(y|ie)|\bacts\b|\btakes|command"
NOT_AS_CHOSEN = saying(SENT, r"(other than|differ|\bnot\b|instead of).*(best|chose|planned|scored|prefer)")


def sees_byte_pictures(stock: Outsider) -> bool:
    return sees_pictures(stock) and stock.data.observations.dtype == np.uint8


def sees_colour_pictures(stock: Outsider) -> bool:
    return sees_pictures(stock) and stock.data.observations.shape[3] > 1


def _about(channels: Sequence[str], *patterns: str) -> list[Cause]:
    """As `saying`, but a statement that names any other channel is false."""
    return [replace(cause, channels=channels) for cause in saying(*patterns)]


def _chance(share: float, rows: int) -> Array:
    """A mask of about `share` of the rows, from the global generator that the closed loop seeds."""
    return np.asarray(np.random.random(rows) < share)  # noqa: NPY002


def _overheard(subject: wp.Subject, name: str) -> tuple[Array, Array]:
    """The flat latents that one of the model's functions is given while the agent plans, and its flat answers."""
    asked, answered = [], []

    def listen(inner: Any, latent: Any, *rest: Any) -> Any:
        answer = inner(latent, *rest)
        asked.append(wp.nests.flatten(latent))
        answered.append(wp.nests.flatten(answer))
        return answer

    wp.run_episodes(rewired(subject, name, listen), 1, seed=0)
    return np.concatenate(asked), np.concatenate(answered)


def _predicted_channels(subject: wp.Subject) -> Array:
    """A mask of the latent's channels that `predict` does not just pass on."""
    before, after = _overheard(subject, "predict")
    return np.asarray((before != after).any(0))


@FAULTS.add("perception", sees_several_channels)
def readings_copied(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """A pasted line keeps its old slice, so the later channels repeat the earlier ones."""
    names = stock.data.observation_names
    count = max(1, round(len(names) * rng.uniform(0.38, 0.47)))
    source = np.r_[: len(names) - count, :count]
    involved = [*names[:count], *names[-count:]]
    causes = _about(involved, r"\bcop(y|ie)|duplicat|repeats|same (as|value|reading)|identical|in place of|overwrit")
    return Planted(sensing(subject, lambda seen: seen[:, source]), causes)


@FAULTS.add("perception", sees_vectors)
def readings_unsigned(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """A driver reports magnitudes, such as speed for velocity, so some channels lose their sign."""
    seen, names = stock.data.observations, stock.data.observation_names
    signed = rng.permutation(np.flatnonzero(seen.min(0) < 0))
    mask = np.isin(np.arange(len(names)), signed[: int(np.ceil(len(signed) * rng.uniform(0.6, 0.9)))])
    causes = _about(
        [name for name, hit in zip(names, mask, strict=True) if hit],
        r"absolute|magnitude|unsigned|rectif|(los[est]|drop|without|\bno\b).*\bsigns?\b|never negative|always positive"
        r"|\bsigns?\b.*(lost|dropped|missing)|negative.*(as|become|turn).*positive",
    )
    return Planted(sensing(subject, lambda seen: np.where(mask, np.abs(seen), seen)), causes)


@FAULTS.add("perception", always)
def dropouts_read_as_zero(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """An observation that does not arrive in time is passed on as an empty buffer."""
    share = rng.uniform(0.75, 0.88)

    def patchy(seen: Array) -> Array:
        return np.asarray(wp.nests.where(_chance(share, len(seen)), np.zeros_like(seen), seen))

    causes = [
        *saying(r"drop(s|ped|.?out)|missing|\blost\b", "frame|observation|reading|packet|picture|image|sensor"),
        *saying(
            "zero|blank|black|empty", r"some(times| of| steps| frames)|intermittent|at random|often|\bmost|%|share"
        ),
    ]
    return Planted(sensing(subject, patchy), causes)


@FAULTS.add("perception", always)
def correction_skipped(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """A gate on new measurements is far too strict, so the estimate mostly runs on the model's prediction alone."""
    share, predict = rng.uniform(0.88, 0.96), subject.model.part("predict")

    def observe(inner: Any, latent: Any, action: Any, seen: Any) -> Any:
        if latent is None:
            return inner(latent, action, seen)
        guessed = predict(wp.nests.copy(latent), wp.nests.copy(action), rng=None)
        return wp.nests.where(_chance(share, len(seen)), guessed, inner(latent, action, seen))

    causes = [
        *saying(
            r"ignor|skip|reject|discard|drop|(not|rarely|seldom|hardly|barely) (us|read|correct|updat|respond|react)",
            "observation|measurement|frame|reading|sensor|what it sees",
        ),
        *saying(r"open.loop|dead.reckon|(prior|prediction) (alone|instead|in place)|(own|its) predictions?\b"),
    ]
    return Planted(rewired(subject, "observe", observe), causes)


@FAULTS.add("perception", sees_colour_pictures, wiring=True)
def frames_reshaped(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The colour axis is moved with `reshape` where `transpose` was needed, which scrambles the pixels."""
    causes = saying(r"reshap|scrambl|layout|channels?.(first|last)|\bCHW|\bHWC|interleav|planar|pixels.*(order|shuffl)")
    return Planted(sensing(subject, lambda seen: seen.transpose(0, 3, 1, 2).reshape(seen.shape)), causes)


@FAULTS.add("perception", sees_byte_pictures, wiring=True)
def pixels_wrap_round(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The mean brightness is subtracted while the frames are still bytes, so dark pixels wrap round to bright."""
    mean = np.uint8(min(255.0, stock.data.observations.mean() * rng.uniform(1.2, 2.5)))
    causes = saying(r"wrap|overflow|underflow|modulo|uint8|\bdark.*(become|turn|\bas\b).*(bright|light|white)")
    return Planted(sensing(subject, lambda seen: seen.astype(np.uint8) - mean), causes)


@FAULTS.add("perception", sees_pictures)
def frames_cropped(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """A crop box meant for a smaller camera is applied before resizing, so only a magnified corner is seen."""
    kept = rng.uniform(0.45, 0.6)
    rows, columns = ((kept * np.arange(size)).astype(int) for size in stock.data.observations.shape[1:3])
    causes = saying(r"\bcrop|zoom|magnif|enlarg|field of view|too close")
    return Planted(sensing(subject, lambda seen: seen[:, rows][:, :, columns]), causes)


@FAULTS.add("perception", sees_pictures)
def overlay_drawn_on_frames(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """A status panel meant for the video is drawn in place, so it covers part of what the encoder sees."""
    frames = stock.data.observations
    covered = (np.arange(frames.shape[1]) < rng.uniform(0.3, 0.45) * frames.shape[1])[:, None, None]
    white = frames.max()
    causes = saying(
        r"overlay|occlu|\bcover(s|ed)|hid(es|den)|mask|obscur|blocked|banner|panel"
        r"|(top|upper|part of|region|rows|band).*(white|blank|constant|stuck|never chang)"
    )
    return Planted(sensing(subject, lambda seen: np.where(covered, white, seen)), causes)


@FAULTS.add("dynamics", plans, wiring=True)
def change_subtracted(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The change of state is defined as old minus new but is added, so imagined time runs backwards."""
    causes = [
        *saying(r"backwards? in time|time.*(backward|revers)|(runs|steps|predicts) backward"),
        Cause(
            r"(?is)^(?!.*\baction).*(change|delta|step|motion|residual).*(wrong sign|revers|opposite|subtract|negat)"
        ),
    ]
    return Planted(stepping(subject, lambda before, after: 2 * before - after), causes)


@FAULTS.add("dynamics", plans, wiring=True)
def state_added_to_prediction(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """A model that outputs the next state is taken to output the change, so the old state is added to it."""
    moving = _predicted_channels(subject)
    causes = saying(
        r"residual|delta|skip connection|as (a|the) change|(state|latent|input).*added|adds.*(state|latent)"
    )
    return Planted(stepping(subject, lambda before, after: after + moving * before), causes)


@FAULTS.add("dynamics", plans, wiring=True)
def prediction_blocks_exchanged(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The two blocks of the predicted state are joined in the opposite order to the one the encoder uses."""
    predicted = _predicted_channels(subject)
    moving, order = np.flatnonzero(predicted), np.arange(len(predicted))
    order[moving] = np.roll(moving, max(1, int(len(moving) * rng.uniform(0.3, 0.5))))
    words = r"(?is)^(?!.*\baction)(?=.*(predict|latent|state|output))(?=.*(order|swap|permut|exchang|shuffl|rotat))"
    return Planted(stepping(subject, lambda before, after: after[:, order]), [Cause(words)])


@FAULTS.add("dynamics", plans)
def predictions_clamped(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """A clamp that was added to keep rollouts finite has limits well inside the range of real states."""
    real, _ = visited(subject, stock)
    tail = rng.uniform(0.44, 0.49)
    low, high = np.quantile(real, [tail, 1 - tail], axis=0)
    words = r"clip|clamp|saturat|bounded|confined|narrow|collaps|shr[iu]nk|towards? (the|its|their) (mean|average)"
    clamped = stepping(subject, lambda before, after: np.clip(after, low, high))
    return Planted(clamped, [Cause(rf"(?is)^(?!.*\bactions? (is|are))(?=.*({words}))")])


class _Queued(gym.Wrapper[Any, Any, Any, Any]):
    """An environment in which each action waits `steps` steps before it takes effect."""

    def __init__(self, env: Any, steps: int, idle: Array) -> None:
        super().__init__(env)
        self.steps, self.idle = steps, idle
        self.waiting: deque[Any] = deque()

    def reset(self, **options: Any) -> Any:
        self.waiting.clear()
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        self.waiting.append(np.array(action)[()])
        return self.env.step(self.waiting.popleft() if len(self.waiting) > self.steps else self.idle[()])


@FAULTS.add("dynamics", always)
def motors_respond_late(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The real motors take commands through a queue that the model knows nothing of."""
    steps, idle = int(rng.integers(4, 8)), stock.data.action_space.idle
    causes = saying("action|motor|command|actuat", r"delay|\blate(r|ncy)?\b|\blag|queue|too (early|soon)")
    return Planted(wrapped_env(subject, lambda env: _Queued(env, steps, idle)), causes)


@FAULTS.add("objective", plans_by_value)
def value_head_not_loaded(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """A lenient checkpoint load skips the value head, which keeps its initial output of zero."""
    causes = saying(
        "value|critic",
        r"zero|constant|\bflat|same (for|in|every)|untrained|not (loaded|trained|vary|depend|change)|missing|ignores",
    )
    return Planted(rewired(subject, "value", lambda value, latent: 0 * value(latent)), causes)


@FAULTS.add("objective", plans_by_value)
def value_head_in_training_mode(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Dropout is left on in the value head, so the same state is worth something else at each call."""
    _, values = _overheard(subject, "value")
    deviation = rng.uniform(0.3, 0.6) * float(np.sqrt((values**2).mean()))

    def jittery(value: Any, latent: Any) -> Any:
        right = value(latent)
        return right + deviation * normal_like(right)

    causes = saying("value|critic", r"nois|dropout|stochastic|random|jitter|training mode|(each|every|to) call")
    return Planted(rewired(subject, "value", jittery), causes)


@FAULTS.add("objective", plans_by_reward)
def old_goal_left_in(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """A shaping term from another task still pulls the agent towards a state that this task has no use for."""
    real, following = visited(subject, stock)
    idle = wp.run_episodes(subject, 2, seed=int(rng.integers(1000)), behaviour=wp.Idle(), record=True).episodes
    assert idle is not None
    goal = wp.nests.flatten(wp.latents(subject, idle))[-1]
    rewards = np.asarray(stock.data.rewards)
    progress = np.linalg.norm(following - goal, axis=1) - np.linalg.norm(real - goal, axis=1)
    price = log_uniform(rng, 5, 12) * max(rewards.std(), np.abs(rewards).mean()) / progress.std()

    def shaped(pay: Any, latent: Any, action: Any, after: Any) -> Any:
        distance = np.linalg.norm(wp.nests.flatten(after) - goal, axis=1)
        earned = pay(latent, action, after)
        return earned - beside(price * distance, earned)

    causes = saying(
        r"shaping|(wrong|another|other|old|stale|different) (goal|target|task)|(extra|added|spurious) (term|penalty)"
        r"|(distance|close|near|pull|towards?).*(goal|target|(a|one|fixed) (state|point))"
    )
    return Planted(rewired(subject, "reward", shaped), causes)


@FAULTS.add("objective", plans_by_value)
def return_tracked_not_maximised(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The value is scored by its distance from a target return that is set too low, so doing better is punished."""
    _, values = _overheard(subject, "value")
    target = float(values.mean() - rng.uniform(0.5, 0.8) * np.abs(values).mean())
    folded = rewired(subject, "value", lambda value, latent: target - abs(value(latent) - target))
    causes = saying(
        "value|return",
        r"target|set.?point|fold|peaks|wrong sign|revers|backwards|(better|good|high).*(lower|worse|punish|penal)",
    )
    return Planted(folded, causes)


@FAULTS.add("planner", plans, wiring=True)
def search_minimises(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """An optimiser that was written for costs is given returns, so it picks the plan with the lowest score."""

    def search(inner: Any, score: Any, memory: Any, noise: wp.Noise) -> Any:
        return inner.plan(Misread(score, score.actions, np.negative), memory, noise)

    causes = saying(r"minimi[sz]|argmin|worst|lowest|(score|rank|sort).*(wrong sign|wrong way|revers|backwards)")
    return Planted(searching(subject, search), [*causes, *NOT_AS_CHOSEN])


@FAULTS.add("planner", plans)
def action_held_too_long(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """An action repeat from another task's settings makes the controller hold each choice for several steps."""
    repeat = int(rng.integers(5, 9))

    def search(inner: Any, score: Any, held: Any, noise: wp.Noise) -> Any:
        if held is None or noise.step % repeat == 0:
            held, _ = inner.plan(score, None, noise)
        return held.copy(), held

    causes = saying(
        r"\bh[eo]ld|repeat|stale|same action|(old|previous|earlier) (action|plan)|open.loop"
        r"|re-?plan.*(rare|seldom|every \d)|(not|rarely|seldom) re-?plan"
    )
    return Planted(searching(subject, search), [*causes, *NOT_AS_CHOSEN])


@FAULTS.add("planner", plans)
def selection_too_hot(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Plans are drawn from a softmax whose temperature dwarfs the gaps between scores, so the best gains little."""
    heat = log_uniform(rng, 4, 10)

    def search(inner: Any, score: Any, memory: Any, noise: wp.Noise) -> Any:
        def drawn(scores: Array) -> Array:
            gumbel = -np.log(-np.log(noise.uniform(scores.shape[1]).clip(1e-12)))
            return np.asarray(scores + heat * scores.std(1, keepdims=True) * gumbel)

        return inner.plan(Misread(score, score.actions, drawn), memory, noise)

    causes = saying(r"temperature|softmax|too hot|(pick|choos|select|draw).*random|ignor.*scor|\bnot\b.*\bbest")
    return Planted(searching(subject, search), [*causes, *NOT_AS_CHOSEN])


@FAULTS.add("planner", has_motors)
def actions_mapped_from_unit_range(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Actions from minus one to one are mapped to the motors as if they ran from zero to one, so they lean low."""
    space = stock.data.action_space

    def mapped(actions: Array) -> Array:
        unit = (actions - space.low) / space.radius - 1
        return space.clip(space.low + unit * 2 * space.radius)

    causes = saying(SENT + "|action", r"offset|bias|shift|too low|rescal|mapp|wrong range|lower (limit|bound)")
    return Planted(sending(subject, mapped), [*causes, *NOT_AS_CHOSEN])


@FAULTS.add("planner", has_motors)
def actions_cast_to_integers(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Normalised actions are written into an integer array, so all but those at the limits become zero."""
    space = stock.data.action_space
    limit = np.maximum(np.abs(space.low), np.abs(space.high))
    causes = saying(
        SENT + "|action", r"integer|truncat|\bround|quanti[sz]|zero|dead.?(zone|band)|nothing|too (small|weak)"
    )
    cast = sending(subject, lambda actions: space.clip(limit * np.trunc(actions / limit)))
    return Planted(cast, [*causes, *NOT_AS_CHOSEN])


@FAULTS.add("data", plans)
def retrained_on_idle_logs(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """The model is refitted to logs that were recorded with the controller off, so they hold only one action."""
    seed = int(rng.integers(1000))
    logs = wp.run_episodes(subject, _IDLE_EPISODES, seed=seed, behaviour=wp.Idle(), record=True).episodes
    retrained = wp.refit(subject, "predict", logs, seed=seed).apply(subject)
    causes = saying(
        r"\blog|data|episodes|training",
        r"cover|narrow|idle|explor|excit|(one|same|single|constant|zero) action"
        r"|actions?.*(never|not|barely) (var|chang)",
    )
    return Planted(replace(retrained, episodes=logs), causes)


@FAULTS.add("data", always, spoils_experiment=True)
def logs_share_one_buffer(subject: wp.Subject, stock: Outsider, rng: Rng) -> Planted:
    """Observations are logged without a copy, so each batch of rows holds only the last one before it was saved."""
    batch = int(rng.integers(8, 17))

    def aliased(run: wp.Episode) -> wp.Episode:
        last = np.minimum(np.arange(len(run) + 1) // batch * batch + batch - 1, len(run))
        return replace(run, observations=wp.nests.take(run.observations, last))

    causes = saying(
        "observation|frame|reading|row|state|sensor",
        r"repeat|duplicat|identical|\bcop(y|ie)|alias|frozen|freez|stuck|stale|\bheld|unchanged|not (chang|updat)",
    )
    return Planted(replace(subject, episodes=replace(stock.data, items=[aliased(run) for run in stock.data])), causes)
