"""The first-order estimate of every patch in a sweep: the gradient at a site, times the source's difference there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from worldprobe.adapters.discovery import torch_modules
from worldprobe.adapters.torch_replay import Replay, is_causal
from worldprobe.core import arrays
from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.interpret.editing.benches import Bench, NoGradient
from worldprobe.interpret.editing.edits import Recorder, Replayed
from worldprobe.interpret.editing.experiments import Layout, Sites, places_in
from worldprobe.interpret.editing.forward import Forward
from worldprobe.interpret.editing.patching import NO_DIFFERENCE, donor_recorders, row_weights
from worldprobe.interpret.editing.sites import Place, Spot, merged
from worldprobe.interpret.editing.witnesses import Support
from worldprobe.interpret.mechanisms.linearising import Linearisation, Stop, differentiating

_MOST_PASSES = 16
_FEWEST_ROWS, _ENOUGH_SAMPLES = 128, 1024


@dataclass(frozen=True, eq=False)
class FirstOrder:
    """Attributes:
    shares: By site, the estimate of the share that patching it carries. A site that has none is not here.
    by_visit: The same for each passage through the site alone.
    blind: For the sites that have any, the visits at which they differ from the source's and yet have no gradient.
    """

    layout: Layout
    targets: Mapping[Place, Replayed]
    shares: Mapping[str, float]
    by_visit: Mapping[str, Array]
    blind: Mapping[str, Array]


def _direction(bench: Bench, own: Array, theirs: Array) -> Array:
    """The weights on the behaviour that give `Patched.share`."""
    gap = theirs.astype(np.float64) - own
    weights = gap
    if not bench.metric_is_distance:  # with no metric, each row's outputs are averaged
        weights = row_weights(gap) if gap.ndim < 2 else row_weights(gap.mean(1))[:, None] * np.ones(gap.shape)
    if not (whole := (weights * gap).sum()):
        raise InputError(NO_DIFFERENCE)
    return np.asarray(weights / whole)


def _product(spot: Spot, gradient: Array, difference: Array, by_unit: Array) -> float:
    if spot.units is not None:
        return float(by_unit[spot.units].sum())
    return float(((gradient @ spot.basis) * (difference @ spot.basis)).sum())


def _held(
    run: Linearisation, gradients: Mapping[Stop, Array], spots: Sequence[Spot], rng: np.random.Generator
) -> list[Array]:
    """At each of one place's stops, the gradient that is left once a site's own later visits are held fixed.

    A patch overwrites its site at every visit, so summing plain gradients would count a remembered change many times.
    A few sites each get their own pass. Many share passes under random signs, whose cross terms average out over rows.
    """
    stops, first = list(gradients), next(iter(gradients.values()))
    passes = len(spots) if len(spots) <= _MOST_PASSES else int(np.clip(_ENOUGH_SAMPLES // len(first), 2, _MOST_PASSES))
    held = {stop: gradient.astype(np.float64) for stop, gradient in gradients.items()}
    for index in reversed(range(len(stops) - 1)):
        later = stops[index + 1 :]
        for number in range(passes):
            signs = np.zeros((len(first), *[1] * (first.ndim - 2), first.shape[-1]))
            for spot in spots[number::passes]:
                signs[..., spot.units] = rng.choice([-1.0, 1.0], (*signs.shape[:-1], 1))
            held[stops[index]] -= signs * run.of_activations({stop: signs * held[stop] for stop in later}, stops[index])
    return list(held.values())


def _can_be_held(spots: Sequence[Spot], gradients: Sequence[Array]) -> bool:
    """It takes separate units, visits of one shape and, where sites must share passes, rows to average over."""
    units = [spot.units for spot in spots if spot.units is not None]
    if not spots or len(units) < len(spots) or len(np.unique(np.concatenate(units))) < sum(map(len, units)):
        return False
    alike = len({gradient.shape for gradient in gradients}) == 1
    return alike and (len(spots) <= _MOST_PASSES or len(gradients[0]) >= _FEWEST_ROWS)


def _by_unit(gradient: Array, difference: Array) -> Array:
    return np.asarray((gradient * difference).reshape(-1, gradient.shape[-1]).sum(0, dtype=np.float64))


def _touches(spot: Spot, values: Array) -> bool:
    return bool((values[..., spot.units] if spot.units is not None else values @ spot.basis).any())


class _Estimates(NamedTuple):
    shares: dict[str, float]
    by_visit: dict[str, Array]
    blind: dict[str, Array]

    def add(
        self,
        spots: Mapping[str, Spot],
        run: Linearisation,
        gradients: Mapping[Stop, Array],
        differences: Sequence[Array],
        rng: np.random.Generator,
    ) -> None:
        """Those of one place, from its stops."""
        parts = [(g, d, _by_unit(g, d)) for g, d in zip(gradients.values(), differences, strict=True)]
        for name, spot in spots.items():
            self.by_visit[name] = np.array([_product(spot, *part) for part in parts])
            unfelt = [
                not estimate and _touches(spot, difference) and not _touches(spot, gradient)
                for estimate, (gradient, difference, _) in zip(self.by_visit[name], parts, strict=True)
            ]
            if any(unfelt):
                self.blind[name] = np.array(unfelt)
        if len(gradients) == 1:
            self.shares.update({name: float(self.by_visit[name][0]) for name in spots})
        elif _can_be_held(list(spots.values()), list(gradients.values())):
            held = _held(run, gradients, list(spots.values()), rng)
            totals = np.sum(list(map(_by_unit, held, differences)), axis=0)
            self.shares.update({name: float(totals[spot.units].sum()) for name, spot in spots.items()})


def _plain_spots(layout: Layout, place: Place) -> dict[str, Spot]:
    """The sites that lie at this place alone, and are no features. The others are few, and are really patched."""
    found = {}
    for name, group in layout.groups.items():
        if group[0].place == place:
            spot, *others = merged(group)
            if not (others or spot.code):
                found[name] = spot
    return found


def first_order(bench: Bench, donor: Bench, sites: Sites, rng: np.random.Generator) -> FirstOrder:
    """From one run of the donor, and one of the bench with its backward pass."""
    recorders = donor_recorders(places_in(sites, bench), donor)
    # In a causal model, the start of a sequence that both runs share needs neither computing again nor a gradient.
    modules = torch_modules(bench.functions) if isinstance(bench, Forward) else []
    replay = Replay(modules if is_causal(modules) else [], only_prefixes=True)
    with donor.tracing() as trace, differentiating(), replay.until(lambda: False):
        theirs = arrays.to_host(trace.behaviour(list(recorders.values())))
    sources = {(place, visit): v for place, one in recorders.items() for visit, v in one.heard().tape.items()}
    with bench.tracing() as trace:
        with replay.until(lambda: True):
            run = Linearisation(trace, {stop: values.shape for stop, values in sources.items()})
        if run.behaviour.shape != theirs.shape:
            raise NoGradient("the source and the base have other shapes")
        gradients = run.of_behaviour(_direction(bench, run.behaviour, theirs))
        own = {place: Recorder(place) for place in recorders}
        for (place, visit), values in run.activations.items():
            own[place].tape[visit] = values
        layout = Layout.over(bench, sites, {place: Support(recorder, None) for place, recorder in own.items()})
        found = _Estimates({}, {}, {})
        for place in own:
            here = {stop: gradient for stop, gradient in gradients.items() if stop[0] == place}
            found.add(_plain_spots(layout, place), run, here, [sources[s] - run.activations[s] for s in here], rng)
    return FirstOrder(layout, {place: Replayed(recorder.tape) for place, recorder in recorders.items()}, *found)
