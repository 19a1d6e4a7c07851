"""How well a model agrees with short windows of real steps, judged by what it was trained to get right.

An imagined latent need not resemble the encoded one: MuZero's does not. So imagination is compared with reality
through the decoder and the heads, and the latent itself has a say only where it plainly was trained to match.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np

from worldprobe.core import angles, arrays, nests
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.episodes import Episodes
from worldprobe.core.errors import InputError
from worldprobe.core.model import WorldModel
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Streams
from worldprobe.core.thresholds import (
    A_STEP,
    IMPROVED,
    LEFT_BESIDE_TERMS,
    NEARLY_EXACT,
    NEGLIGIBLE_ERROR,
    ON_SCALE,
    SOUND_ERROR,
    SOUND_VALUE_ERROR,
)
from worldprobe.engine.imagination import by_step
from worldprobe.engine.runtime import Runtime
from worldprobe.evidence.experience import Units, sample_rows
from worldprobe.evidence.gaps import latent_gaps, reward_gaps, value_gaps
from worldprobe.evidence.response import Delays

AHEAD = 3
_SETTLING_STEPS = 10
_WORST = 30.0
_MOST_COLUMNS = 256
_WINDOWS = 200
_FEWEST_WINDOWS = 10
_WIDE_OBSERVATION = 1000


class Via(Enum):
    """What a measure reads."""

    DECODED = auto()
    REWARD = auto()
    DONE = auto()
    VALUE = auto()
    IMAGINED_OBSERVATION = auto()
    IMAGINED_LATENT = auto()
    IMAGINED_REWARD = auto()
    IMAGINED_VALUE = auto()

    @property
    def imagined(self) -> bool:
        """Whether `predict` takes part. The other measures read latents that were encoded from real steps."""
        return self not in (Via.DECODED, Via.REWARD, Via.DONE, Via.VALUE)

    @staticmethod
    def of_head(head: str) -> "Via":
        return Via[head.upper()]


class Measure(NamedTuple):
    via: Via
    channel: str = ""

    def __str__(self) -> str:
        return {
            Via.DECODED: f"decoding {self.channel}",
            Via.REWARD: "the reward on real steps",
            Via.DONE: "termination on real steps",
            Via.VALUE: "the value on real steps",
            Via.IMAGINED_OBSERVATION: f"predicting {self.channel}",
            Via.IMAGINED_LATENT: "predicting the latent",
            Via.IMAGINED_REWARD: "the reward in imagination",
            Via.IMAGINED_VALUE: "imagined changes of value",
        }[self.via]


@dataclass(frozen=True, eq=False)
class Misfit:
    """Residuals `[windows, steps, columns]`, where a trivial guess errs by about 1.

    Attributes:
        measure_of: The measure that each column belongs to.
        floors, caps: For each measure, the errors below and beyond which it says nothing more.
        on_scale: Whether the reward head gives the real reward's values. Its measures judge only its shape.
        moves_latents: Whether the latents of real steps differ from the intact model's.
    """

    residuals: Array
    measure_of: Array
    floors: Array
    caps: Array
    on_scale: bool = False
    moves_latents: bool = False

    @cached_property
    def by_window(self) -> Array:
        """Mean squared residuals, `[windows, measures]`."""
        members = self.measure_of[:, None] == np.arange(len(self.caps))
        return np.asarray((self.residuals**2).mean(1) @ (members / members.sum(0)))

    def errors_in(self, windows: Array | slice) -> Array:
        """By measure, the square of the mean error. A wiring fault shows in every window, so outliers count little."""
        return np.asarray(
            np.clip(np.sqrt(self.by_window[windows] + NEGLIGIBLE_ERROR).mean(0) ** 2, self.floors, self.caps)
        )

    @cached_property
    def errors(self) -> Array:
        return self.errors_in(np.s_[:])

    @property
    def loss(self) -> float:
        """A sum of logarithms, so that halving any measure's error is worth the same, whatever its units."""
        return float(np.log(self.errors).sum())

    @property
    def is_small(self) -> bool:
        """Whether every error is one that sound trained models have."""
        return bool((self.errors < SOUND_ERROR + self.floors).all())

    def clearly_beats(self, other: "Misfit") -> bool:
        """With many measures, shaving a little off each lowers the loss, but is no step towards a repair."""
        return bool((self.errors < A_STEP * other.errors).any())

    @property
    def weights(self) -> Array:
        """By window and column. With them, a least-squares step is a step down `loss`."""
        scale = np.sqrt(self.errors * (self.by_window + NEGLIGIBLE_ERROR)) * np.bincount(self.measure_of)
        return np.asarray(((self.errors < self.caps) / np.sqrt(scale))[:, None, self.measure_of])


def has_memory(runtime: Runtime, data: Episodes, streams: Streams) -> bool:
    """Whether the latent depends on anything but the newest observation."""
    moves = np.arange(0, len(data.origin), 1 + len(data.origin) // 16)
    before, after = (nests.take(data.observations, data.origin[moves] + step) for step in (0, 1))
    outputs = []
    for latent, action in ((None, None), (nests.copy(runtime.observe(None, None, before)), data.actions[moves])):
        runtime.seed(streams, "memory")
        outputs.append(nests.flatten(runtime.observe(latent, action, after)))
    return not np.array_equal(outputs[0], outputs[1], equal_nan=True)


class _Encoded(NamedTuple):
    """The latents of real steps, and what is read from them alone."""

    latents: list[Nest]
    decoded: Array | None
    values: tuple[Array, Array] | None


class Windows:
    """Each window has `lead` steps to settle the latent on, and then `AHEAD` steps to predict.

    With `like`, channels are chosen and scaled as those windows' are.
    """

    def __init__(
        self,
        runtime: Runtime,
        data: Episodes,
        moves: Array,
        lead: int,
        memory: bool,
        streams: Streams,
        delays: Delays,
        like: "Windows | None" = None,
    ) -> None:
        self.delays, self.tried = delays, 0
        self.has_gradients: bool | None = None
        self.runtime, self.data, self.moves, self.streams = runtime, data, moves, streams
        self.lead, self.memory, self.model = lead, memory, runtime.model
        self.seen = [nests.take(data.observations, data.origin[moves] + step) for step in range(-lead, AHEAD + 1)]
        self.plans = data.actions[moves[:, None] + np.arange(-lead, AHEAD)]
        self.rewards = None
        if data.rewards is not None and self.model.has("reward") and data.rewards.std() > 0:
            self._reward_unit = data.rewards.std()
            self.rewards = data.rewards[moves[:, None] + np.arange(AHEAD)] / self._reward_unit
        flat = np.stack([nests.flatten(seen) for seen in self.seen[lead:]], 1)
        self.values, self.periods = flat[:, 0], angles.periods(data)
        self.pooled: bool
        self.columns: Array
        self.size: Array
        self.pooled, self.columns, self.size = (like.pooled, like.columns, like.size) if like else self._channels(flat)
        self.real = flat[:, 1:, self.columns]
        self._own = self._encode(runtime, self.seen, memory, draw=0)
        self.latents, self.start = self._own.latents, self._own.latents[0]
        self.measures = self._measures()
        self.intact = self._measure(runtime, self._own, draw=0)

    def _channels(self, flat: Array) -> tuple[bool, Array, Array]:
        """Whether they count as one, as pixels do; those that change most; and the size of a typical change."""
        changes = angles.difference(flat[:, 1:], flat[:, :1], self.periods)
        size = np.maximum(np.sqrt((changes**2).mean((0, 1))), 0.1 * flat.std((0, 1)))
        live = np.flatnonzero(flat.std((0, 1)) > 1e-7 * np.abs(flat).mean((0, 1)))
        columns = np.sort(live[np.argsort(-size[live])[:_MOST_COLUMNS]])
        pooled = len(live) > _MOST_COLUMNS or any(map(nests.is_picture, nests.layout(self.seen[0]).values()))
        return pooled, columns, np.sqrt(np.mean(size[columns] ** 2)) if pooled else size[columns]

    def _measures(self) -> list[Measure]:
        channels = ["the image"] if self.pooled else [self.data.observation_names[c] for c in self.columns]
        measures = [Measure(Via.IMAGINED_LATENT)]
        if self.model.has("decode"):
            measures = [Measure(Via.IMAGINED_OBSERVATION, name) for name in channels]
        if self.model.decode is not None:
            measures += [Measure(Via.DECODED, name) for name in channels]
        if self.rewards is not None:
            measures += [Measure(Via.IMAGINED_REWARD), Measure(Via.REWARD)]
        if self._own.values is not None and not np.array_equal(*self._own.values):
            measures.append(Measure(Via.IMAGINED_VALUE))
        return measures

    def error_via(self, via: Via) -> float:
        """The model's largest error in the measures of one kind; 0 if there are none."""
        return float(self.intact.errors[[measure.via is via for measure in self.measures]].max(initial=0))

    def reward_fails(self, misfit: Misfit) -> bool:
        """Whether, on real steps, the reward head does little better than a constant."""
        if self.rewards is None:
            return False
        of_a_constant = np.sqrt((np.arcsinh(self.rewards - self.rewards.mean()) ** 2).mean(1)).mean() ** 2
        return bool(misfit.errors[self.measures.index(Measure(Via.REWARD))] > IMPROVED * of_a_constant)

    @property
    def reads_back(self) -> bool:
        """Whether named channels can be read from the latent, with far less error than the model makes elsewhere."""
        faithful = self.error_via(Via.DECODED) < max(NEARLY_EXACT, LEFT_BESIDE_TERMS * self.intact.errors.max())
        return self.model.has("decode") and not self.pooled and faithful

    @cached_property
    def can_be_nudged(self) -> bool:
        """Whether a latent can be changed by way of its observation, which takes an encoder that does not sample."""
        if not (self.reads_back and all(map(arrays.is_float, nests.leaves(self.seen[0])))):
            return False
        first, second = (nests.flatten(self.runtime.observe(None, None, self.seen[0])) for _ in range(2))
        return np.array_equal(first, second)

    def misfit(self, model: WorldModel, seen: Sequence[Nest] | None = None) -> Misfit:
        """The misfit of a variant of the model, or of other observations in place of the real ones."""
        if model is self.model and seen is None:
            return self.intact
        self.tried += 1
        runtime = self.runtime.using(model)
        same_reading = all(getattr(model, name) is getattr(self.model, name) for name in ("observe", "decode", "value"))
        same_reading &= model.parameters == self.model.parameters
        try:
            if same_reading and seen is None:
                return self._measure(runtime, self._own, draw=0)
            return self._measure(runtime, self._encode_anew(runtime, seen or self.seen), draw=0)
        except InputError:  # the user's code may rightly refuse what a wrong guess feeds it
            return replace(self.intact, residuals=np.full_like(self.intact.residuals, _WORST), on_scale=False)

    @cached_property
    def flat_seen(self) -> Array:
        """The observations, `[steps, windows, channels]`."""
        return np.stack([nests.flatten(seen) for seen in self.seen])

    def transitions(self) -> tuple[Nest, Array, Nest]:
        """The latent before, the action and the latent after, of every window's first step, then its second, and on."""
        actions = np.concatenate(list(self.plans[:, self.lead :].swapaxes(0, 1)))
        return nests.concatenate(self.latents[:-1]), actions, nests.concatenate(self.latents[1:])

    def misfit_on(self, model: WorldModel, flat_seen: Array) -> Misfit:
        return self.misfit(model, [nests.unflatten(step, self.seen[0]) for step in flat_seen])

    def residuals_on_device(self, model: WorldModel, seen: Sequence[Nest]) -> Tensor:
        """A misfit's residuals before their arcsinh, from observations that are on the model's device."""
        runtime = self.runtime.using(model).on_device()
        blocks, _ = self._blocks(runtime, self._encode_anew(runtime, seen), draw=0)
        return arrays.namespace(blocks[0]).concatenate(blocks, 2)

    def _encode_anew(self, runtime: Runtime, seen: Sequence[Nest]) -> _Encoded:
        first = runtime.observe(None, None, nests.take(self.seen[0], np.s_[:2]))
        return self._encode(runtime, seen, self.memory or isinstance(first, Carried), 0, isinstance(first, Settling))

    @cached_property
    def luck(self) -> Array:
        """By measure, the share of the model's error that is its own randomness, which no wiring causes."""
        again = self._measure(self.runtime, self._encode(self.runtime, self.seen, self.memory, draw=1), draw=1)
        moved = replace(again, residuals=again.residuals - self.intact.residuals, floors=0 * again.floors)
        return np.asarray((moved.errors - NEGLIGIBLE_ERROR) / 2 / self.intact.errors)

    def _encode(
        self, runtime: Runtime, seen: Sequence[Nest], history: bool, draw: int, settles: bool = False
    ) -> _Encoded:
        runtime.seed(self.streams, "windows", draw)
        latents = [self._settled(runtime, seen[0])] if settles else []
        for step in range(len(latents) if history else self.lead, len(seen)):
            before = (latents[-1], self.plans[:, step - 1]) if latents else (None, None)
            latents.append(nests.copy(runtime.observe(before[0], before[1], seen[step])))
        latents = latents[-AHEAD - 1 :]
        decoded = self._decoded(runtime, latents) if self.model.decode is not None else None
        values = (_value(runtime, latents[0]), _value(runtime, latents[-1])) if self.model.has("value") else None
        return _Encoded(latents, decoded, values)

    def _settled(self, runtime: Runtime, first: Nest) -> Nest:
        """The latent of the first frame, after it has been shown with each of the actions that came before it."""
        latent, idle = runtime.observe(None, None, first), self.data.action_space.idle
        for back in range(self.lead + _SETTLING_STEPS, self.lead, -1):
            actions = self.data.actions[np.maximum(self.moves - back, 0)]
            actions[self.data.step[self.moves] < back] = idle
            latent = nests.copy(runtime.observe(latent, actions, first))
        return latent

    def _blocks(self, runtime: Runtime, encoded: _Encoded, draw: int) -> tuple[list[Tensor], Tensor | None]:
        """Each measure's residuals, and the head's rewards on real steps."""
        runtime.seed(self.streams, "imagined windows", draw)
        actions, imagined = by_step(runtime, self.plans[:, self.lead :]), encoded.latents[:1]
        for action in actions:
            imagined.append(nests.copy(runtime.predict(imagined[-1], action)))
        if self.model.has("decode"):
            blocks = [self._decoded(runtime, imagined)]
            if encoded.decoded is not None:
                blocks.append(encoded.decoded)
            if not self.pooled:
                blocks = [block[:, :, column : column + 1] for block in blocks for column in range(len(self.columns))]
        else:
            blocks = [latent_gaps(_flat(runtime, imagined), _flat(runtime, encoded.latents))]
        guess = None
        if self.rewards is not None:
            for latents in (imagined, encoded.latents):
                guess = _rewards(runtime, latents, actions)
                blocks.append(reward_gaps(guess, arrays.like(self.rewards, guess)))
        if encoded.values is not None and self.measures[-1].via is Via.IMAGINED_VALUE:
            blocks.append(value_gaps(*encoded.values, _value(runtime, imagined[-1]), AHEAD))
        return blocks, guess

    def _measure(self, runtime: Runtime, encoded: _Encoded, draw: int) -> Misfit:
        blocks, rewards = self._blocks(runtime, encoded, draw)
        floors = np.array([SOUND_VALUE_ERROR * (measure.via is Via.IMAGINED_VALUE) for measure in self.measures])
        caps = np.full(len(blocks), np.inf)
        if not self.model.has("decode") and len(blocks) > 1:
            caps[0] = 1.0  # a latent that does worse than "nothing changes" may never have been trained to match
        # arcsinh keeps a few contacts or resets from deciding the fit.
        residuals = np.clip(np.nan_to_num(np.arcsinh(np.concatenate(blocks, 2)), nan=_WORST), -_WORST, _WORST)
        measure_of = np.repeat(np.arange(len(blocks)), [block.shape[2] for block in blocks])
        on_scale = rewards is not None and np.abs(rewards / self._reward_unit - self.rewards).mean() < ON_SCALE
        last, own = encoded.latents[-1], self._own.latents[-1]
        moved = last is not own and not np.array_equal(nests.flatten(last), nests.flatten(own))
        return Misfit(residuals, measure_of, floors, caps, bool(on_scale), moved)

    def _decoded(self, runtime: Runtime, latents: Sequence[Nest]) -> Tensor:
        read = _by_step([runtime.decode(latent, self.seen[0])[:, self.columns] for latent in latents[1:]])
        real, size = (arrays.like(np.asarray(values), read) for values in (self.real, self.size))
        return angles.difference(read, real, self.periods[self.columns]) / size


class Carried(NamedTuple):
    """The latent of a repair that keeps something of its own beside the model's latent."""

    latent: Nest
    extra: Nest


class Settling(Carried):
    """What it carries follows the actions, and needs many more of them to settle than a window leads with."""


def _value(runtime: Runtime, latent: Nest) -> Tensor:
    return runtime.flat(runtime.head("value", latent))[:, 0]


def _rewards(runtime: Runtime, latents: Sequence[Nest], actions: Tensor) -> Tensor:
    steps = zip(latents, actions, latents[1:], strict=False)
    return _by_step([runtime.flat(runtime.head("reward", *step))[:, 0] for step in steps])


def _by_step(steps: Sequence[Tensor]) -> Tensor:
    return arrays.namespace(steps[0]).stack(steps, 1)


def _flat(runtime: Runtime, latents: Sequence[Nest]) -> Tensor:
    values = _by_step([runtime.flat(z.latent if isinstance(z, Carried) else z) for z in latents])
    return values[:, :, :: 1 + values.shape[2] // _MOST_COLUMNS]


class Halves(NamedTuple):
    """A few windows to screen guesses on, more to tune them on, and windows from other episodes to judge them on."""

    screen: Windows
    train: Windows
    held: Windows
    units: Units

    @staticmethod
    def of(runtime: Runtime, data: Episodes, streams: Streams, delays: Delays) -> "Halves | None":
        """None if the episodes are too few or too short."""
        units, rng = Units.of(data), streams.generator("halves")
        if units.count < 4:
            return None
        memory = has_memory(runtime, data, streams)
        room = max(0, np.quantile(data.lengths, 0.75) - AHEAD)
        lead = int(max(min((6 if memory else 4) + delays.total, room // 2), min(delays.total, room)))
        usable = [
            half[(data.step[half] >= lead) & (data.remaining[half] >= AHEAD)] for half in units.split((0.5, 0.5), rng)
        ]
        if min(map(len, usable)) < _FEWEST_WINDOWS:
            return None
        count = _WINDOWS if nests.width(data.observations) < _WIDE_OBSERVATION else _WINDOWS // 4
        train = Windows(runtime, data, sample_rows(usable[0], count, rng), lead, memory, streams, delays)
        held = Windows(runtime, data, sample_rows(usable[1], 4 * count, rng), lead, memory, streams, delays, train)
        screen = Windows(runtime, data, sample_rows(train.moves, count // 3, rng), lead, memory, streams, delays, train)
        return Halves(screen, train, held, units)
