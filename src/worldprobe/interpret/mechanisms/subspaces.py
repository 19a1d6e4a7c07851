"""Which directions of a site carry a behaviour from one input to another?"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import linalg

from worldprobe.adapters.discovery import torch_modules
from worldprobe.core import stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.keeping import keeping
from worldprobe.core.progress import announce
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Verdict
from worldprobe.fitting.regression import fit_linear
from worldprobe.interpret.editing.agent_benches import Decisions, Imagined, as_bench
from worldprobe.interpret.editing.benches import Bench, NoGradient
from worldprobe.interpret.editing.experiments import Layout
from worldprobe.interpret.editing.forward import Forward
from worldprobe.interpret.editing.patching import SAME_IN_BOTH, donor_targets
from worldprobe.interpret.editing.sites import Latent, Layer, Site, Spot, spots_of
from worldprobe.interpret.mechanisms.interchange import Interchange
from worldprobe.interpret.mechanisms.projectors import Projector
from worldprobe.interpret.mechanisms.subspace_results import Hits, Subspace
from worldprobe.interpret.mechanisms.untrained import scrambled
from worldprobe.results.sections import Claim, untested

_HELD_OUT = 1 / 3
_FEWEST_UNITS = 6
_STATES = 1024
_RANDOM = 10


def _as_bench(given: Bench | Subject) -> Bench:
    if isinstance(given, Subject):
        return Decisions(given, count=_STATES) if given.policy is not None else Imagined(given, at=0, count=_STATES)
    return as_bench(given)


class _Search:
    """What the searches in a model and in its untrained twin share."""

    def __init__(self, bench: Bench, site: Site, source: Any, expected: Any, streams: Streams) -> None:
        self.site, self.source, self.expected, self.streams = site, source, expected, streams
        self.groups, units = bench.groups, streams.generator("split").permutation(np.unique(bench.groups))
        if len(units) < _FEWEST_UNITS:
            raise InputError(f"There are only {len(units)} {bench.noun}: too few to hold some out. Give more.")
        self.held = np.isin(self.groups, units[: round(_HELD_OUT * len(units))])

    def opened(self, bench: Bench, stack: ExitStack) -> tuple[Layout, Interchange]:
        try:
            trace = stack.enter_context(bench.tracing())
        except NoGradient as reason:
            raise InputError(
                f"A subspace cannot be learned on this bench, as {reason}. Use wp.Imagined, or wp.Decisions with a "
                "policy, and then test result.site here with wp.patch or wp.ablate."
            ) from None
        layout = Layout.of(bench, self.site, whole_tape=True)
        spot = layout.only_spot("find_subspace")
        source = donor_targets(layout, bench.on(self.source))[spot.place]
        return layout, Interchange(trace, spot, source, self.expected, ~self.held, self.streams.generator("search"))

    def hits(self, swap: Interchange, *behaviours: Array) -> Hits:
        reached, whole = np.mean([swap.aim.hits(behaviour) for behaviour in behaviours], axis=0)
        return Hits(reached[self.held], whole[self.held], self.groups[self.held])

    def untrained(self, bench: Bench, given: Any, rank: int, steps: int) -> Hits | None:
        modules = [module for module in torch_modules(bench.functions) if list(module.parameters(recurse=False))]
        if given is False or (given is None and not modules):
            return None
        with ExitStack() as stack:
            if given is None:
                stack.enter_context(scrambled(modules, self.streams.generator("untrained")))
                twin = replace(bench)  # type: ignore[type-var]
            elif isinstance(given, Bench):
                twin = given
            else:
                twin = replace(bench, function=given) if isinstance(bench, Forward) else bench.on(given)
            try:
                _, swap = self.opened(twin, stack)
                found = self.hits(swap, swap.behaviour(swap.search(rank, steps, restarts=1)))
            except InputError:
                if given is not None:
                    raise
                return None  # with shuffled weights a model may overflow
        return found if found.whole.any() else None


def _nothing_to_find(swap: Interchange, has_aim: bool, idle: Hits) -> Claim | None:
    name = swap.spot.name
    question = f"a subspace of {name} carries the behaviour"
    if not swap.differs:
        return untested("subspace", None, question, SAME_IN_BOTH)
    if not swap.has_effect:
        summary = f"Patching all of {name} from this source changes nothing, so no subspace of it carries anything."
        return None if has_aim else Claim("subspace", Verdict.RULED_OUT, summary)
    if has_aim and (not idle.whole.any() or idle.estimate().value > 1 - thresholds.BEYOND_CHANCE):
        return untested("subspace", None, question, "The expected outputs are nearly those of the base itself.")
    return None


def _no_subspace(
    site: Site, spot: Spot, noun: str, rank: int, idle: Hits, reasons: Sequence[Claim], alpha: float
) -> Subspace:
    return Subspace(
        origin=site,
        name=spot.name,
        noun=noun,
        most=spot.basis.shape[1],
        directions=np.zeros((rank, spot.width)),
        code=None,
        found={rank: idle},
        random={rank: idle},
        idle=idle,
        untrained=None,
        probe=None,
        off_support=None,
        notes=reasons,
        alpha=alpha,
    )


def _probe_axes(swap: Interchange, probe: Site | None, rank: int) -> tuple[str, Array] | None:
    """By default, a ridge probe that reads the behaviour from the site's first visit."""
    if probe is not None:
        if not isinstance(probe, Latent | Layer):
            raise InputError('probe= takes a site, such as wp.probe(subject).site("velocity").')
        return f"the probe for {probe.name or 'the variable'}", spots_of(probe, swap.spot.place, swap.spot.width)[
            0
        ].basis
    values = next(iter(swap.own.tape.values()))
    if values.shape[:-1] != swap.train.shape:
        return None
    features = values[swap.train].astype(np.float64) @ swap.spot.basis
    scales = swap.unit_scales[:, None]
    weights = fit_linear(features, swap.start[swap.train] * swap.output_weights).weights * scales
    axes = np.linalg.qr(linalg.orth(weights, rcond=thresholds.UNREAD_DIRECTION)[:, :rank] / scales)[0]
    return ("a probe for the output", swap.spot.basis @ axes) if axes.size else None


@keeping()
def find_subspace(
    bench: Bench | Subject,
    site: Site,
    source: Any = None,
    rank: int = 1,
    *,
    expected: Any = None,
    probe: Site | None = None,
    untrained: Any = None,
    ranks: Sequence[int] | None = None,
    steps: int = 100,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Subspace:
    """Learn the subspace of a site whose interchange with the source does what patching the whole site does.

    Args:
        source: As for `patch`. With pairs from `match(differ=...)`, that is the effect of changing one variable.
        expected: In place of that, what each row's output should become: a class, or values.
        probe: Directions to measure the angle to. By default, those of a probe for the bench's output.
        untrained: A bench, subject or function to repeat the search in, or False. By default a torch model's
            weights are shuffled for the time being.
        ranks: Other ranks to try. By default 1, half the rank and twice the rank.
        steps: The most evaluations in one descent.
    """
    if ranks is not None and np.ndim(ranks) != 1:
        raise InputError("ranks takes a list, such as [1, 2, 4].")
    if not (untrained is None or untrained is False or isinstance(untrained, Bench | Subject) or callable(untrained)):
        raise InputError("untrained takes a bench, a subject, a function or False.")
    for name, count in (("rank", rank), ("steps", steps), *(("Each of ranks", one) for one in ranks or ())):
        require_count(name, count)
    bench = _as_bench(bench)
    with ExitStack() as stack:
        search = _Search(bench, site, source, expected, Streams.of(seed))
        layout, swap = search.opened(bench, stack)
        name, most = swap.spot.name, swap.spot.basis.shape[1]
        if rank > most:
            raise InputError(f"rank is {rank}, but {name} has only {most} directions.")
        idle, notes = search.hits(swap, swap.start), list(filter(None, [layout.sham(bench)]))
        notes += filter(None, [_nothing_to_find(swap, expected is not None, idle)])
        if notes:
            return _no_subspace(site, swap.spot, bench.noun, rank, idle, notes, alpha)
        others = (1, (rank + 1) // 2, 2 * rank) if ranks is None else ranks
        announce("Searching for a subspace", 0.0)
        best, found, random = swap.search(rank, steps), {}, {}
        tried, is_standardised = sorted({rank, *(r for r in others if r <= most)}), not best.is_orthogonal
        for number, size in enumerate(tried):
            announce("Searching for a subspace", (1 + number) / (1 + len(tried)))
            projector = best if size == rank else swap.search_frame(size, steps, 0, is_standardised)
            found[size] = search.hits(swap, swap.behaviour(projector))
            baselines = [swap.sample_projector(size, is_standardised) for _ in range(_RANDOM)]
            random[size] = search.hits(swap, *map(swap.behaviour, baselines))
        compared = None
        if rival := _probe_axes(swap, probe, rank):
            angle = float(np.degrees(linalg.subspace_angles(best.read, rival[1]).max()))
            compared = rival[0], angle, search.hits(swap, swap.behaviour(Projector(rival[1], rival[1])))
        if is_standardised:
            summary = (
                f"The units of {name} differ in scale, so the interchange is orthogonal in standardised units. "
                "result.site reproduces it, and a site made from result.directions does not."
            )
            notes.append(Claim("unit-scales", Verdict.ESTABLISHED, summary))
        if swap.lacking:
            notes.append(
                Claim("gradient", Verdict.ESTABLISHED, f"The search used finite differences, as {swap.lacking}.")
            )
    directions, code = best.compute_directions()
    return Subspace(
        origin=site,
        name=name,
        noun=bench.noun,
        most=most,
        directions=directions,
        code=code,
        found=found,
        random=random,
        idle=idle,
        untrained=search.untrained(bench, untrained, rank, steps),
        probe=compared,
        off_support=layout.off_support([swap.edit(best)]),
        notes=notes,
        alpha=alpha,
    )
