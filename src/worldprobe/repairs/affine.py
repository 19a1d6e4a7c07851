"""Gains, offsets and order of channels: what the families for observations and for actions share."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from worldprobe.core import nests, thresholds
from worldprobe.core.arrays import Array, OnDevice
from worldprobe.core.nests import Nest
from worldprobe.repairs import units
from worldprobe.repairs.base import Fix, Knob
from worldprobe.repairs.tuning import Guess, best, polish
from worldprobe.results.sections import listed

_GAINS = ((-1.0, -0.3), (-1.0, -3.0), (0.5, 0.2, 0.06, 0.017, 1 / 255, 1e-3), (2.0, 5.0, 16.0, 60.0, 255.0, 1e3))
_GROUP_GAINS = ((0.1, 0.01745, 1e-3), (10.0, 57.3, 1e3))
"""Each list leads further from no change."""
_OFFSETS = (0.4, 1.0, 2.5)
"""In deviations of the channel."""
_SUSPECTS = 6
"""With more channels than this, only the ones that the gradient points to get a full search."""
_MOST_TO_EXCHANGE, _MOST_GROUPS = 32, 5
MOST_CHANNELS = 256


def times(gain: float) -> str:
    """How a value was misread, given the gain that mends it."""
    size = max(abs(gain), 1 / abs(gain))
    amount = f"{size:.{2 if size < 2 else 1 if size < 10 else 0}f} times too {'small' if abs(gain) > 1 else 'large'}"
    if gain > 0:
        return amount
    return f"with the wrong sign and {amount}" if size > thresholds.SAME_SIZE else "with the wrong sign"


def _is_one_move(order: Mapping[int, int]) -> bool:
    """Whether neighbouring channels are shifted or reversed, or two groups exchanged. Each is a single mistake."""
    places = np.arange(min(order, default=0), max(order, default=0) + 1)
    sources = np.array([order.get(place, place) for place in places.tolist()])
    exchanged = len({abs(source - place) for place, source in order.items()}) == 1
    return exchanged or len(set((sources - places) % len(places))) == 1 or np.array_equal(sources, places[::-1])


@dataclass(frozen=True, repr=False, kw_only=True)
class Affine(Fix):
    """Channel c becomes `gain * gains[c] * x[order[c]] + offset + offsets[c]`."""

    gain: float = 1.0
    offset: float = 0.0
    gains: Mapping[int, float] = field(default_factory=dict)
    offsets: Mapping[int, float] = field(default_factory=dict)
    order: Mapping[int, int] = field(default_factory=dict)

    @property
    def lossless(self) -> bool:
        return 0 not in (self.gain, *self.gains.values())

    @property
    def complexity(self) -> float:
        # One mistake often touches several channels, so each further one counts for less.
        numbers = len(self.knobs) - thresholds.SHARED_GAIN * (len(self.gains) - len(set(self.gains.values())))
        swaps = min(len(self.order) / 2, 1.0 if _is_one_move(self.order) else np.inf)
        return float(numbers + swaps) ** 0.75

    @property
    def knobs(self) -> list[Knob]:
        shared = [Knob(type(self), name) for name in ("gain", "offset")]
        own = [Knob(type(self), name, channel) for name in ("gains", "offsets") for channel in getattr(self, name)]
        return [knob for knob in shared if getattr(self, knob.field) != knob.neutral] + own

    def simpler(self) -> Iterator[Fix]:
        if len(self.gains) > 1 or (self.gains and self.gain != 1):
            yield replace(self, gains={}, gain=self.gain * float(np.median(list(self.gains.values()))))
        if len(self.offsets) > 1:
            yield replace(self, offsets={}, offset=self.offset + float(np.median(list(self.offsets.values()))))
        if self.order:
            yield replace(self, order={})

    def tied(self) -> Fix:
        if len(set(self.gains.values())) < 2:
            return self
        usual = float(f"{np.median(list(self.gains.values())):.2g}")
        return replace(self, gains=dict.fromkeys(self.gains, units.known_gain(usual) or usual))

    def _scaled(self, knob: Knob, values: Array) -> Array:
        """The `values` that a knob acts on, once the order and the gains are applied."""
        if knob.channel is None:
            return values * self.gain
        return np.asarray(
            values[:, self.order.get(knob.channel, knob.channel)] * self.gains.get(knob.channel, 1) * self.gain
        )

    @cached_property
    def _tables(self) -> dict[int, tuple[OnDevice, OnDevice, Any]]:
        return {}

    def _convert(self, nest: Nest, back: bool = False) -> Nest:
        if not (self.gains or self.offsets or self.order):
            return nests.apply(
                lambda x: (x - self.offset) / self.gain if back else x * float(self.gain) + self.offset, nest
            )
        flat = nests.side_by_side(nests.leaves(nest)) * 1.0
        if (width := flat.shape[1]) not in self._tables:
            gains = np.array([self.gain * self.gains.get(c, 1.0) for c in range(width)])
            offsets = np.array([self.offset + self.offsets.get(c, 0.0) for c in range(width)])
            sources = np.array([self.order.get(c, c) for c in range(width)])
            self._tables[width] = OnDevice(gains), OnDevice(offsets), sources
        gain, offset, order = self._tables[width]
        if back:
            flat = ((flat - offset.like(flat)) / gain.like(flat))[:, np.argsort(order)]
        else:
            flat = (flat[:, order] if self.order else flat) * gain.like(flat) + offset.like(flat)
        return nests.with_leaves(nest, nests.apart(flat, nests.leaves(nest)))

    def _words(self, noun: str, names: Sequence[str], where: str, verb: str = "reads") -> tuple[str, str]:
        faults, steps = [], []
        moved = [names[channel] for channel in sorted(self.order)]
        if len(moved) == 2:
            faults.append(f"{listed(moved)} swapped")
            steps.append(f"swap {listed(moved)}")
        elif moved:
            faults.append(f"{listed(moved)} in the wrong order")
            steps.append("reorder the channels")
        for name, gain in _by_value(f"{noun}s", self.gain, self.gains, names):
            if gain != 1:
                faults.append(f"{name} {times(gain)}{units.mix_up(gain)}")
                steps.append(f"multiply {name} by {gain:.3g}")
        for name, offset in _by_value(f"{noun}s", self.offset, self.offsets, names):
            if offset:
                faults.append(f"{name} {abs(offset):.3g} too {'low' if offset > 0 else 'high'}")
                steps.append(f"add {offset:.3g} to {name}")
        todo = listed(steps, 4)
        return f"{verb} {listed(faults, 3)}.", f"{todo[:1].upper()}{todo[1:]} before {where}."


def _by_value(every: str, shared: float, own: Mapping[int, float], names: Sequence[str]) -> list[tuple[str, float]]:
    """Each distinct number, with the names of the channels that have it."""
    groups: dict[float, list[str]] = {}
    for channel, value in sorted(own.items()):
        groups.setdefault(value, []).append(names[channel])
    return [(every, shared), *((listed(members), value) for value, members in groups.items())]


def _outwards(
    base: Guess, paths: Sequence[Sequence[float]], at: Callable[[float], Guess], whole: bool = False
) -> dict[float, Guess]:
    """The guesses along each path. For a model that fits well as it is, a path ends once it fits clearly worse.

    A grossly wrong number can hide behind a worse fit, but it leaves large errors.
    """
    whole = whole or not base.misfit.is_small
    found: dict[float, Guess] = {}
    for path in paths:
        least = base.misfit.loss
        for number in path:
            guess = found[number] = found.get(number) or at(number)
            if guess.misfit.loss > least + thresholds.CLEARLY_WORSE and not whole:
                break
            least = min(least, guess.misfit.loss)
    return found


def _scan(base: Guess, knob: Knob, values: Array) -> Guess:
    """The best of a coarse grid for one number."""
    now = base.value(knob)
    if knob.neutral:
        # With no decoder, a gain on everything scales the latent, which the errors hardly show.
        unseen = knob.channel is None and not (base.windows.model.has("decode") or base.misfit.on_scale)
        return best(list(_outwards(base, _GAINS, lambda gain: base.turned(knob, now * gain), unseen).values()))
    spread, mean = base.spread(knob), float(values.mean())
    paths = [[sign * size * spread for size in _OFFSETS] for sign in (1, -1)]
    if abs(mean) > _OFFSETS[0] * spread / 2:
        paths += [[mean], [-mean]]
    return best(list(_outwards(base, paths, lambda offset: base.turned(knob, now + offset)).values()))


def affine_guesses(base: Guess, kind: type[Affine], values: Array, by_channel: bool = True) -> Iterator[Guess]:
    """The best guess of each sort, for tuning to finish. `base` holds a fix of this `kind`, perhaps a neutral one."""
    shared = [Knob(kind, "gain"), Knob(kind, "offset")]
    scans = [_scan(base, knob, values) for knob in shared]
    yield from (*scans, polish(best(scans), shared, rounds=4))
    if not (by_channel and 1 < values.shape[1] <= MOST_CHANNELS):
        return
    live = np.flatnonzero(values.std(0) > 0).tolist()
    pairs = {channel: [Knob(kind, "gains", channel), Knob(kind, "offsets", channel)] for channel in live}
    suspects = _suspects(base, pairs)
    singles = {knob: _scan(base, knob, values[:, c]) for c in suspects[:_SUSPECTS] for knob in pairs[c]}
    for knob in sorted(singles, key=lambda knob: singles[knob].cost)[:3]:
        yield from (singles[knob], polish(singles[knob], pairs[knob.channel or 0], rounds=4))
    # Silencing a group hides any fault of it, and would crowd out a sign that is right only once the group is whole.
    groups = [_group(base, kind, live, gains) for gains in ([(-1.0,)], _GROUP_GAINS)]
    yield from (*groups, _reordered(base, kind, suspects[: 2 * _SUSPECTS], values.shape[1]))
    starts = [base, *groups, best([*scans, *singles.values()]), *_normalisers(base, kind, values, live)]
    everything = [knob for pair in pairs.values() for knob in pair]
    yield polish(min(starts, key=lambda guess: guess.misfit.loss), everything, rounds=6)


def _suspects(base: Guess, pairs: dict[int, list[Knob]]) -> list[int]:
    """Channels in order of what a small change to each promises."""
    if len(pairs) <= _SUSPECTS:
        return list(pairs)
    promise = {}
    for channel, knobs in pairs.items():
        pull, curvature = base.normal_equations(knobs, among=2 * len(pairs))
        promise[channel] = float(pull @ np.linalg.lstsq(curvature, pull)[0])
    return sorted(pairs, key=lambda channel: -promise[channel])


def _group(base: Guess, kind: type[Affine], live: Sequence[int], gains: Sequence[Sequence[float]]) -> Guess:
    """One gain for several channels, as for all angles or one limb, where mending any one of them shows little."""

    def scaled(members: frozenset[int], gain: float) -> Guess:
        guess = base
        for channel in sorted(members):
            knob = Knob(kind, "gains", channel)
            guess = guess.turned(knob, gain * base.value(knob))
        return guess

    size = max(1, len(live) // 4)
    blocks = [frozenset(live[first : first + size]) for first in range(0, len(live), max(1, size // 2))]
    if not blocks:
        return base
    tried = [(block, *pair) for block in blocks for pair in _outwards(base, gains, partial(scaled, block)).items()]
    members, gain, guess = min(tried, key=lambda found: found[2].misfit.loss)
    for _ in range(3):
        before = members
        for channel in live:
            if (other := scaled(members ^ {channel}, gain)).misfit.loss < guess.misfit.loss - thresholds.WORTH_TUNING:
                members, guess = members ^ {channel}, other
        if members == before or not members:
            break
    return guess


def _normalisers(base: Guess, kind: type[Affine], values: Array, live: Sequence[int]) -> Iterator[Guess]:
    """A normaliser left out, or applied once too often."""
    mean, deviation = values.mean(0).tolist(), values.std(0).tolist()
    fix = replace(base.get(kind), gain=1.0, offset=0.0)
    yield base.having(
        replace(fix, gains={c: 1 / deviation[c] for c in live}, offsets={c: -mean[c] / deviation[c] for c in live})
    )
    yield base.having(replace(fix, gains={c: deviation[c] for c in live}, offsets={c: mean[c] for c in live}))


def ordered(base: Guess, kind: type[Affine], sources: Sequence[int] | Array, labels: Sequence[int] = ()) -> Guess:
    places = zip(labels or range(len(sources)), sources, strict=True)
    return base.having(
        replace(base.get(kind), order={place: int(source) for place, source in places if place != source})
    )


def _exchanges(width: int) -> Iterator[Array]:
    """Two equal groups of neighbouring channels in each other's place, as for two limbs."""
    for size in range(max(2, width // _MOST_GROUPS), width // 2 + 1):
        for first, second in itertools.combinations(range(width % size, width, size), 2):
            order = np.arange(width)
            order[first : first + size] += second - first
            order[second : second + size] -= second - first
            yield order


def reorderings(width: int) -> list[Array]:
    """The orders that one mistake gives: a reversal, a shift, or two groups exchanged."""
    places = np.arange(width)
    if width > _MOST_TO_EXCHANGE:
        return [places[::-1], np.roll(places, 1), np.roll(places, -1)]
    return [places[::-1], *(np.roll(places, shift) for shift in range(1, width)), *_exchanges(width)]


def _reordered(base: Guess, kind: type[Affine], suspects: Sequence[int], width: int) -> Guess:
    """Shifts, a reversal and whole keys in another order, and then swaps for as long as they help."""
    places, orders = np.arange(width), reorderings(width)
    sizes = [nests.width(leaf) for leaf in nests.leaves(base.windows.seen[0])]
    if 2 < len(sizes) <= 4 and sum(sizes) == width:
        orders += map(np.concatenate, itertools.permutations(np.split(places, np.cumsum(sizes)[:-1])))
    guess = best([base, *(ordered(base, kind, order) for order in orders)])
    for _ in suspects:
        now = [guess.get(kind).order.get(channel, channel) for channel in range(width)]
        options = [guess]
        for first, second in itertools.combinations(suspects, 2):
            swapped = list(now)
            swapped[first], swapped[second] = now[second], now[first]
            options.append(ordered(guess, kind, swapped))
        if best(options) is guess:
            break
        guess = best(options)
    return guess
