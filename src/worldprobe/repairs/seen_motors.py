"""A limit or a lag of the motors that the true state shows, and that the model's response to actions lacks.

Where one action changes the observation little, as in pictures, errors of prediction hardly show it.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from worldprobe.core import nests, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.evidence.case import CLOSED_LOOP, FITTING, Case, Need
from worldprobe.evidence.experience import Projection, sample_rows
from worldprobe.evidence.readings import correlation
from worldprobe.fitting.regression import fit_linear, r_squared
from worldprobe.repairs.actuators import MOST_MOTORS, DeadZone, Lag, Motor, RateLimit, Saturation, reach_of
from worldprobe.repairs.base import Family

_SHARES = np.round(np.geomspace(0.03, 0.75, 24), 2).tolist()
_FINER = np.linspace(0.88, 1.12, 13).tolist()
_MOST_EPISODES, _MOST_ROWS, _MOST_STATES = 50, 4000, 64
_WIDEST_LATENT = 256
NEEDS = (Need.ENVIRONMENT, Need.STATES, *FITTING)


class _Seen(NamedTuple):
    """A motor, the channels of the true state that show it, and `[motors, channels]` of how its effect moves them."""

    motor: Motor
    channels: Array
    weights: Array


class Unmodelled(NamedTuple):
    """`strength` is how many times as strongly the real motor acts as the model's, where it follows its command."""

    motor: Motor
    strength: float

    @property
    def is_all(self) -> bool:
        """Whether the limit is all that the model lacks."""
        return thresholds.UNMODELLED < self.strength < 1 / thresholds.UNMODELLED


def _effects(motor: Motor, data: Episodes) -> Array:
    """What the motors did at each step."""
    effects = np.zeros(data.actions.shape)
    firsts = np.cumsum(data.lengths) - data.lengths
    for step in range(int(data.lengths.max())):
        rows = firsts[data.lengths > step] + step
        effects[rows] = motor.effect(data.actions[rows].astype(float), effects[rows - 1] * (step > 0))
    return effects


def _motors(data: Episodes) -> Iterator[Motor]:
    reach = reach_of(data.action_space)
    kinds = (
        Saturation(1.0, reach),
        DeadZone(1.0, reach),
        DeadZone(1.0, reach, True),
        RateLimit(1.0, reach),
        Lag(1.0, reach),
    )
    for kind in kinds:
        yield from (replace(kind, share=share) for share in dict.fromkeys(_SHARES))


def _in_the_state(data: Episodes) -> _Seen | None:
    """The motor whose effects explain some change of the state far better than the commands do."""
    assert data.states is not None
    rows = np.arange(0, len(data.step), 1 + len(data.step) // _MOST_ROWS)
    now, later = (np.nan_to_num(data.states[data.origin[rows] + step].astype(float)) for step in (0, 1))
    known = np.linalg.qr(np.hstack([np.ones((len(rows), 1)), now, np.sin(now), np.cos(now)]))[0]

    def beyond(values: Array) -> Array:
        return np.asarray(values - known @ (known.T @ values))

    changes = beyond(later - now)

    def fitted(effects: Array) -> tuple[Array, Array]:
        """By channel, the weights and the share of its change that is left."""
        inputs = beyond(effects[rows])
        weights = np.linalg.lstsq(inputs, changes)[0]
        return weights, (np.abs(changes - inputs @ weights).mean(0) / (np.abs(changes).mean(0) + 1e-300)) ** 2

    plain = fitted(data.actions)[1]
    wrong = plain > thresholds.NEARLY_EXACT

    def least_left(motor: Motor) -> float:
        return float(np.where(wrong, fitted(_effects(motor, data))[1], 1).min())

    if not wrong.any():
        return None
    rough = min(_motors(data), key=least_left)
    motor = min((replace(rough, share=round(rough.share * step, 2)) for step in _FINER), key=least_left)
    weights, left = fitted(_effects(motor, data))
    clear = np.flatnonzero(wrong & (left < np.minimum(thresholds.LEFT_BY_A_MOTOR * plain, thresholds.LEFT_OVER)))
    return _Seen(motor, clear, weights[:, clear]) if len(clear) else None


def _unmodelled(case: Case, seen: _Seen) -> Unmodelled | None:
    """None unless an imagined action moves the state, as it is read from the latent, as a perfect motor would."""
    data, rng = case.data, case.streams.generator("motors")
    assert data.states is not None
    moves = sample_rows(np.flatnonzero(data.episode >= len(case.own or ())), _MOST_ROWS, rng)
    start, state = nests.take(case.latents, data.origin[moves]), data.states[data.origin[moves]][:, seen.channels]
    project = Projection.fit(start, _WIDEST_LATENT)
    read = fit_linear(project(start), state)
    readable = np.nan_to_num(r_squared(read(project(start)), state))
    if readable.max() < thresholds.READ:
        return None
    channel = int(readable.argmax())
    sent, outcomes = data.actions[moves], []
    idle = np.broadcast_to(case.space.idle, sent.shape).astype(sent.dtype)
    with case.running() as runtime:
        for actions in (sent, idle):
            runtime.seed(case.streams, "motors")
            outcomes.append(read(project(runtime.predict(start, runtime.put(actions))))[:, channel])
    last = _effects(seen.motor, data)[moves - 1] * (data.step[moves, None] > 0)
    real = (seen.motor.effect(sent, last) - seen.motor.effect(idle, last)) @ seen.weights[:, channel]
    # The part of a perfect motor's effect that the real one lacks, and how much of it the model has.
    surplus = (sent - idle) @ seen.weights[:, channel] - real
    imagined = (outcomes[0] - outcomes[1]) / readable[channel]  # a regression shrinks what it reads by its R²
    weights = np.linalg.lstsq(np.column_stack([real, surplus]), imagined)[0]
    if abs(correlation(real, surplus)) < thresholds.RECORDS_AN_ACTION:  # the shape tells, whatever the model's gain
        lacks = weights[1] > thresholds.UNMODELLED * weights[0] > 0
        return Unmodelled(seen.motor, float(1 / weights[0])) if lacks else None
    # A lag only scales the first step's response, so that must be a perfect motor's in size.
    share = (imagined - real) @ surplus / (surplus @ surplus)
    return Unmodelled(seen.motor, 1.0) if thresholds.UNMODELLED < share < 1 / thresholds.UNMODELLED else None


def unmodelled_motor(case: Case) -> Unmodelled | None:
    data = case.explored[:_MOST_EPISODES]
    assert data.states is not None
    if case.space.discrete or len(case.space.low) > MOST_MOTORS or data.states.shape[1] > _MOST_STATES:
        return None
    seen = _in_the_state(data)
    return _unmodelled(case, seen) if seen else None


def _propose(case: Case) -> Iterator[Motor]:
    if (found := case.once(unmodelled_motor)) and found.is_all:
        yield found.motor


FAMILY = Family("seen motors", _propose, (*CLOSED_LOOP, *NEEDS))
