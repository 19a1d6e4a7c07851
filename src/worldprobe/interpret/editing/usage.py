"""Decodable against used: how well each variable is read out, beside what erasing it does."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from worldprobe.core import stats
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Given
from worldprobe.core.errors import InputError
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Verdict
from worldprobe.engine.runtime import running
from worldprobe.evidence.experience import Units, experience, sample_rows, variables
from worldprobe.fitting.regression import Scaler
from worldprobe.interpret.editing.agent_benches import ClosedLoop, Decisions, Imagined
from worldprobe.interpret.editing.benches import Bench
from worldprobe.interpret.editing.edits import Constant, Edit
from worldprobe.interpret.editing.experiments import (
    Layout,
    beyond_random,
    effect_claim,
    random_controls,
    random_effect,
    support_claims,
)
from worldprobe.interpret.editing.sites import Latent
from worldprobe.interpret.editing.states import States
from worldprobe.interpret.probing.fitting import PENALTIES, Features, Split
from worldprobe.interpret.probing.scores import CONSTANT, Prober, Scores
from worldprobe.interpret.probing.sources import WIDEST, ModelSource, Targets, target_values
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, listed, undecided, untested

_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class Eraser:
    """LEACE (Belrose et al., 2023): the least change to features after which no linear map predicts a concept.

    Where none does to begin with, as for a constant, it changes nothing.
    """

    mean: Array
    read: Array
    write: Array

    @staticmethod
    def fit(features: Array, concept: Array) -> "Eraser":
        """From features `[N, D]` and a concept `[N, K]`, one-hot for classes."""
        # LEACE does not depend on the units of either, so standardising changes only what counts as rounding.
        scaler = Scaler.fit(features)
        scores, spread, axes = np.linalg.svd(scaler(features), full_matrices=False)
        live = spread > _ROUNDING * math.sqrt(len(features))
        shared, strength, _ = np.linalg.svd(scores[:, live].T @ Scaler.fit(concept)(concept), full_matrices=False)
        shared = shared[:, strength > _ROUNDING * math.sqrt(len(features))]
        read, write = (axes[live].T / spread[live]) @ shared, (shared.T * spread[live]) @ axes[live]
        return Eraser(scaler.mean, read / scaler.scale[:, None], write * scaler.scale)

    def doubts(self, features: Array, groups: Array, count: int, rng: np.random.Generator) -> list[Array]:
        """Stand-ins for `write` that hold only its sampling error, at two standard errors.

        A chance correlation with a variable that is used would make any erasure look consequential.
        """
        along, left = (features - self.mean) @ self.read, self(features) - self.mean
        index = np.unique(groups, return_inverse=True)[1]
        return [2 * (along * rng.choice([-1.0, 1.0], index.max() + 1)[index, None]).T @ left for _ in range(count)]

    def __call__(self, features: Array) -> Array:
        return features - (features - self.mean) @ self.read @ self.write


@dataclass(frozen=True, eq=False)
class Use:
    """One variable.

    Attributes:
        before, after: A linear probe before the erasure, and one fitted afresh after it.
        nonlinear: A network's score after the erasure.
        effects, random: By bench, the effect of the erasure, and of equal moves in random directions.
        floor: By bench, the effect that the sampling error of the eraser has by itself.
        entangled: Other variables that the erasure also damages.
    """

    before: Scores
    after: Scores
    nonlinear: float
    effects: Sequence[Estimate]
    random: Sequence[float | None]
    floor: Sequence[float | None]
    off_support: float | None
    entangled: Sequence[str]

    @property
    def erased(self) -> bool:
        return self.after.lead(CONSTANT).value < 0.05 or self.after.score().value < 0.05


@dataclass(frozen=True, eq=False, repr=False)
class Usage(Result):
    uses: dict[str, Use]
    benches: Sequence[Bench]
    failed: Claim | None
    unreadable: Sequence[str] = ()
    """The variables that there was nothing to erase of, such as constants."""

    def section(self) -> Section:
        header = ["variable", "read at", "after erasure", "by a network after"]
        header += [
            name for bench in self.benches for name in (f"change in {bench.unit}", f"{bench.unit}, random directions")
        ]
        rows = [
            (
                name,
                use.before.score(),
                use.after.score().value,
                use.nonlinear,
                *(x for pair in zip(use.effects, use.random, strict=True) for x in pair),
                use.off_support,
            )
            for name, use in self.uses.items()
        ]
        series = [
            Series.of(name, [use.before.score().value], [use.effects[index]], view=(bench.unit,))
            for index, bench in enumerate(self.benches)
            for name, use in self.uses.items()
        ]
        caption = "A variable at the right and near zero can be read but is not used."
        chart = Chart(
            "Decodable against used",
            "scatter",
            "probe score",
            "effect of erasing it",
            series,
            ("Effect on",),
            caption=caption,
        )
        table = Table("Reading and erasing each variable", (*header, "off support"), rows)
        return Section(
            "Decodable against used", "", [table], [chart], [self.failed] if self.failed else list(self._claims())
        )

    def _claims(self) -> Iterator[Claim]:
        for name in self.unreadable:
            yield untested(
                "used", None, f"{name} is used", "It does not vary with the latent, so nothing can be erased."
            )
        for name, use in self.uses.items():
            if not use.erased:
                summary = (
                    f"{name} can still be read after its erasure, so the effect shows nothing. Give more episodes."
                )
                yield Claim("erasure", Verdict.INVALID, summary)
                continue
            for bench, effect, floor, random in zip(self.benches, use.effects, use.floor, use.random, strict=True):
                claim = effect_claim("used", bench.unit, bench.noun, effect, bench.margin, f"erasing {name}")
                claim = beyond_random(claim, bench, random, f"erasing {name}")
                if claim.verdict is Verdict.ESTABLISHED and floor and min(abs(effect.low), abs(effect.high)) < floor:
                    summary, needs = (
                        undecided(f"{name} is used"),
                        "The eraser's own error does as much. Give more episodes.",
                    )
                    claim = replace(claim, verdict=Verdict.INCONCLUSIVE, summary=summary, needs=needs)
                if claim.verdict is Verdict.ESTABLISHED and use.entangled:
                    claim = replace(
                        claim,
                        summary=f"{claim.summary} That may be owed to {listed(use.entangled)}, which it also damages.",
                    )
                yield claim
            if use.nonlinear > use.after.score(CONSTANT).value + 0.2:
                needs = f"A network still reads it at {use.nonlinear:.2f}."
                yield untested(
                    "nonlinear-use", None, f"the agent uses {name} in a form that a linear erasure leaves", needs
                )
        yield from support_claims({f"erasing {name}": use.off_support for name, use in self.uses.items()})


def _concept(values: Array) -> Array:
    return values[:, None] if values.dtype.kind == "f" else (values[:, None] == np.unique(values)).astype(np.float64)


def _after(eraser: Eraser, source: Features) -> Features:
    """Erased features. What is left of an emptied direction is rounding, which a probe must not magnify."""
    return lambda rows: eraser(source(rows)).astype(np.float32).astype(np.float64)


def usage(
    subject: Subject,
    targets: Targets = None,
    episodes: Given | None = None,
    *,
    path: str | None = None,
    runs: int = 100,
    controls: int = 2,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Usage:
    """Probe the latent for each variable, erase the variable, verify that, and measure what moves.

    The effects are on the agent's actions and, with an environment and `runs` above 0, on its
    outcome. For a subject that cannot act they are on its prediction error. `targets` is as for `probe`.
    """
    streams, site = Streams.of(seed), Latent(path)
    data = experience(subject, episodes, streams)
    values, units = target_values(data, targets), Units.of(data).by_frame(data)
    # The eraser gets its own data: a probe fitted on the eraser's would be bound to find nothing.
    own, *rest = units.split((0.3, 0.3, 0.1, 0.3), streams.generator("split"))
    own, split = sample_rows(own, 20_000, streams.generator("eraser")), Split(*rest)
    states = States.sample(data, 10**6, streams, room=min(5, int(data.lengths.max()) - 1))
    states = states[sample_rows(np.flatnonzero(~np.isin(states.frames, own)), 256, streams.generator("states"))]
    acts = subject.planner is not None or subject.policy is not None
    benches: list[Bench] = [
        (Decisions if acts else Imagined)(
            subject, states, reference=States.sample(data, 512, streams.fresh("pool"), 5), seed=streams
        )
    ]
    benches += [ClosedLoop(subject, runs, seed=streams)] if subject.acts and runs else []
    layout, uses, unreadable = Layout.of(benches[0], site), {}, []
    linear, network = (
        Prober(split, units.labels, kind, PENALTIES, streams, shuffles=0) for kind in ("linear", "network")
    )
    with running(subject.model) as runtime:
        source = ModelSource(runtime, data, site, 0, streams)
        watched = variables(data) | values  # an erasure can damage variables that were not asked about
        before = {scores.target: scores for scores in linear.scores("latent", source, watched)}
        if source.reduced:
            raise InputError(
                f"The latent is wider than {WIDEST:,}, which is too wide to erase. Name part of it with path=."
            )
        for name in values:
            eraser = Eraser.fit(source(own), _concept(values[name][own]))
            if not eraser.write.size:
                unreadable.append(name)
                continue
            after = {scores.target: scores for scores in linear.scores("erased", _after(eraser, source), watched)}
            nonlinear = next(network.scores("erased", _after(eraser, source), {name: values[name]})).score().value
            edits = [Edit.linear(source.place, Constant(eraser.mean), eraser.read, eraser.write)]
            level = alpha / (len(values) * len(benches))
            effects = [bench.estimate(bench.change(bench.run(edits)), level) for bench in benches]
            random = [random_effect(bench, random_controls(bench, edits, controls, streams)) for bench in benches]
            doubts = eraser.doubts(source(own), units.labels[own], 3, streams.generator("doubts"))
            errors = [[Edit.linear(source.place, Constant(eraser.mean), eraser.read, write)] for write in doubts]
            floor = [random_effect(bench, bench.run_each(errors)) for bench in benches]
            others = [n for n in watched if n != name and after[n].score().value < before[n].score().value - 0.03]
            uses[name] = Use(
                before[name], after[name], nonlinear, effects, random, floor, layout.off_support(edits), others
            )
    return Usage(uses, benches, next(filter(None, (layout.sham(bench) for bench in benches)), None), unreadable)
