"""Probes: what can be read out of a latent or a layer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from worldprobe.core import stats
from worldprobe.core.arrays import Array, to_host
from worldprobe.core.episodes import Given
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.model import WorldModel
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Verdict
from worldprobe.engine.runtime import running
from worldprobe.evidence.experience import Units, experience, sample_rows
from worldprobe.interpret.editing.sites import Site, along
from worldprobe.interpret.probing.fitting import PENALTIES, Split
from worldprobe.interpret.probing.scores import CONSTANT, CONTROL_TASK, PROBE, ROTATED, SHUFFLED, Kind, Prober, Scores
from worldprobe.interpret.probing.sources import (
    WHOLE_LATENT,
    WIDEST,
    ModelSource,
    Targets,
    columns,
    raw_baselines,
    target_values,
)
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, judged, undecided, untested

_SHARES = (0.5, 0.15, 0.35)
_MARGIN = 0.05


@dataclass(frozen=True, eq=False, repr=False)
class Probes(Result):
    """`result["speed"]` is one target's scores; with several horizons, the first one's."""

    scores: Sequence[Scores]
    noun: str
    alpha: float
    reduced: bool = False
    """Whether the site was so wide that only its leading principal components were read."""
    origin: Site | None = WHOLE_LATENT
    """The site that was read, unless its features are no directions of it."""
    basis: Array | None = None
    """From the features to the site's place, if they are only part of it."""

    def site(self, target: str, *, pattern: bool = False) -> Site:
        """The probe's directions, for any intervention.

        With `pattern`, the direction in which the site moves with the target. A probe's own weights also cancel what
        else varies, so they can point where the model never goes.
        """
        rows = self[target].patterns if pattern else self[target].directions
        if rows is None:
            raise InputError('A network reads along no direction. Probe with kind="linear", or pass pattern=True.')
        if self.origin is None or self.reduced:
            raise InputError("This site has several positions or was reduced, so the probe is no direction in it.")
        if not rows.any():
            raise InputError(f"{target} does not vary with this site, so its probe has no direction.")
        return along(self.origin, rows if self.basis is None else rows @ self.basis.T, target)

    def __getitem__(self, target: str) -> Scores:
        found = [scores for scores in self.scores if scores.target == target]
        if not found:
            raise InputError(f"There is no target {target!r}. Choose from {[s.target for s in self.scores]}.")
        return found[0]

    def section(self) -> Section:
        methods = list(dict.fromkeys(m for s in self.scores for m in s.losses if m not in (PROBE, CONTROL_TASK)))
        classes = any(scores.classes for scores in self.scores)
        rows: list[Any] = [
            (s.source, s.target, s.score(), *(s.score(m).value for m in methods), s.p_value, s.penalty)
            + ((s.lead(CONTROL_TASK) if s.classes else None,) if classes else ())
            for s in self.scores
        ]
        header = ("source", "target", "score", *methods, "permutation p", "penalty", *["selectivity"] * classes)
        series = [
            Series.of("score", list(s.losses), map(s.score, s.losses), view=(s.source, s.target), role="main")
            for s in self.scores
        ]
        label = "R² or accuracy on held-out data" if classes else "R² on held-out data"
        chart = Chart("The probe beside its controls", "forest", "", label, series, ("Source", "Target"))
        text = f"Scores on held-out {self.noun}. A linear probe scores the same after the {ROTATED}."
        return Section("Probes", text, [Table("Probe scores", header, rows)], [chart], list(self._claims()))

    def _claims(self) -> Iterator[Claim]:
        alpha = self.alpha / (2 * len(self.scores))
        for scores in self.scores:
            if not scores.spread.any():
                yield untested(
                    "decodable", None, f"{scores.target} can be read out", "It does not vary in the test data."
                )
                continue
            yield self._decodable(scores, alpha)
            untrained = [
                m for m in scores.losses if m not in (PROBE, CONSTANT, "time", SHUFFLED, ROTATED, CONTROL_TASK)
            ]
            if untrained:
                rival = min(untrained, key=lambda method: scores.losses[method].sum())
                what = f"{scores.target} is read better from the {scores.source} than from {rival}"
                yield judged(
                    "beyond-inputs", None, scores.lead(rival, alpha), _margin(scores), "lead",
                    yes=f"{what}.", no=f"{scores.target} is read as well from {rival}: "
                    "the score is no credit to training.",
                    question=what, units=f"test {self.noun}",
                )  # fmt: skip
        yield untested(
            "used", None, "the agent uses what can be read", "It needs an intervention: wp.usage or wp.ablate."
        )

    def _decodable(self, scores: Scores, alpha: float) -> Claim:
        trivial = min((m for m in (CONSTANT, "time") if m in scores.losses), key=lambda m: scores.losses[m].sum())
        what = f"{scores.target} can be read from the {scores.source}"
        claim = judged(
            "decodable", None, scores.lead(trivial, alpha), _margin(scores), f"lead over {trivial}",
            yes=f"{what}.", no=f"This probe reads {scores.target} from the {scores.source} no better than "
            f"{trivial} does.",
            question=what, units=f"test {self.noun}",
        )  # fmt: skip
        if claim.verdict is Verdict.RULED_OUT and self.reduced:
            needs = (
                f"The site is wider than {WIDEST:,}, so only its main components were read. Probe parts, with units=."
            )
            return replace(claim, verdict=Verdict.INCONCLUSIVE, summary=undecided(what), needs=needs)
        if claim.verdict is Verdict.ESTABLISHED and scores.p_value > stats.ALPHA:
            needs = f"The permutation test gives p = {scores.p_value:.2g}; more {self.noun} would decide it."
            return Claim(
                "decodable", Verdict.INCONCLUSIVE, undecided(what), None, claim.estimate, claim.unit, needs=needs
            )
        return claim


def _margin(scores: Scores) -> float:
    """For a rare class, even a perfect probe leads the constant by little."""
    return min(_MARGIN, 0.1 * (1 - scores.score(CONSTANT).value)) if scores.classes else _MARGIN


def _split(units: Units, chosen: Sequence[Sequence[int]] | None, streams: Streams) -> Split:
    if chosen is None:
        return Split(*units.split(_SHARES, streams.generator("split")))
    members = [int(unit) for part in chosen for unit in part]
    if len(chosen) != 3 or len(set(members)) < len(members):
        raise InputError(
            "split takes three lists of episode numbers, for training, validation and test, with none shared."
        )
    return Split(*(np.flatnonzero(np.isin(units.labels, list(part))) for part in chosen))


def probe(
    subject: Subject,
    targets: Targets = None,
    episodes: Given | None = None,
    *,
    site: Site = WHOLE_LATENT,
    horizons: Sequence[int] = (0,),
    kind: Kind = "linear",
    split: Sequence[Sequence[int]] | None = None,
    first_step: int = 0,
    penalties: Sequence[float] = PENALTIES,
    untrained: WorldModel | None = None,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Probes:
    """Read targets from the latent or a layer, on held-out episodes, beside every baseline.

    Args:
        targets: Names of state or observation channels, or a dict of per-frame arrays or of functions
            from an episode to `[T+1]`. By default the true state, or else the observation.
        horizons: Imagined steps, along the real actions, before reading. 0 is the encoded frame.
        kind: "linear" is ridge for floats and logistic regression for classes.
        split: Episode numbers for training, validation and test.
        untrained: The same model before training, as one more baseline.
    """
    streams = Streams.of(seed)
    data = experience(subject, episodes, streams)
    values = target_values(data, targets)
    units = Units.of(data).by_frame(data) if split is None else Units(data.frame_episode, "episodes")
    whole, scores, reduced = _split(units, split, streams), list[Scores](), False
    with ExitStack() as stack:
        runtimes = [
            stack.enter_context(running(model, subject.policy)) for model in (subject.model, untrained) if model
        ]
        for horizon in horizons:
            require_count("A horizon", horizon, least=0)
            source, *others = (ModelSource(runtime, data, site, horizon, streams) for runtime in runtimes)
            usable = (data.frame_step >= max(first_step, source.skips_first_frame)) & (
                data.frame_step + horizon <= data.lengths[data.frame_episode]
            )
            rows = Split(*(part[usable[part]] for part in whole))
            if not all(map(len, rows)):
                raise InputError(
                    f"Too few episodes reach step {first_step + horizon}. Lower the horizon or first_step."
                )
            sample = sample_rows(rows.train, 4000, streams.generator("sample"))
            baselines = raw_baselines(data, horizon, source(sample[:1]).shape[1], sample, streams)
            baselines |= zip(["untrained encoder"], others, strict=False)
            prober = Prober(rows, units.labels, kind, penalties, streams, 1, baselines, baselines["raw history"])
            scores += prober.scores(source.name, source, {name: np.roll(v, -horizon) for name, v in values.items()})
            reduced |= source.reduced
    if (spot := source.spot) is None:
        return Probes(scores, units.noun, alpha, reduced, None)
    return Probes(scores, units.noun, alpha, reduced, site, spot.basis if spot.label else None)


def probe_arrays(
    features: Any,
    targets: Any,
    groups: Any,
    *,
    kind: Kind = "linear",
    split: Sequence[Sequence[int]] | None = None,
    penalties: Sequence[float] = PENALTIES,
    shuffles: int = 1,
    baselines: Mapping[str, Any] | None = None,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Probes:
    """`probe` for features `[N, D]` that you already have. `groups` gives the episode of each row.

    `targets` is `[N]`, `[N, K]` or a dict of those, and `baselines` holds other features by name.
    """
    streams, (names, labels) = Streams.of(seed), np.unique(to_host(groups), return_inverse=True)
    split = split and [np.flatnonzero(np.isin(names, list(part))).tolist() for part in split]
    tables = {name: to_host(table) for name, table in {"features": features, **(baselines or {})}.items()}
    for name, table in tables.items():
        if table.ndim != 2 or labels.shape != table.shape[:1] or not np.isfinite(table.sum()):
            raise InputError(
                f"{name} must be finite and [N, D], with one group per row; got {table.shape}, {labels.shape}."
            )
    named = targets if isinstance(targets, Mapping) else {"target": targets}
    values = {key: v for name, given in named.items() for key, v in columns(name, to_host(given), len(labels)).items()}
    own, *others = (table.__getitem__ for table in tables.values())
    rivals = dict(zip(baselines or {}, others, strict=True))
    prober = Prober(_split(Units(labels, "groups"), split, streams), labels, kind, penalties, streams, shuffles, rivals)
    return Probes(list(prober.scores("features", own, values)), "groups", alpha)
