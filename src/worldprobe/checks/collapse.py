"""How many directions the latent really uses. A constant encoder has zero latent error, so this is checked apart."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from worldprobe.checks.base import Check, Topic, Weight
from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.engine.imagination import encoded_once
from worldprobe.engine.runtime import Runtime, running
from worldprobe.evidence.agreement import has_memory
from worldprobe.evidence.case import Need
from worldprobe.evidence.experience import experience, sample_rows
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, listed, untested

_MOST_TRIED = 1024
"""Each channel of an observation costs two calls of the encoder."""
_MOST_NUMBERS, _FEWEST_ROWS = 2**22, 600
"""A wide latent is measured on fewer frames, and never on fewer coordinates."""


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The shares of variance along the principal axes of standardised coordinates."""

    width: int
    shares: Array

    @staticmethod
    def of(nest: nests.Nest) -> "Spectrum":
        most = max(_FEWEST_ROWS, _MOST_NUMBERS // nests.width(nest))
        rows = np.linspace(0, nests.rows(nest) - 1, min(nests.rows(nest), most)).astype(int)
        values = np.nan_to_num(nests.flatten(nests.take(nest, rows)), posinf=0, neginf=0)
        live = values[:, values.std(0) > 1e-6 * np.abs(values).mean(0) + 1e-12]
        live = (live - live.mean(0)) / live.std(0)
        gram = live.T @ live if live.shape[1] <= len(live) else live @ live.T
        power = np.maximum(np.linalg.eigvalsh(gram)[::-1], 0)
        return Spectrum(nests.width(nest), power / power.sum())

    @property
    def effective_rank(self) -> float:
        """The exponential of the entropy of the shares; 0 for a constant."""
        shares = self.shares[self.shares > 0]
        return float(np.exp(-np.sum(shares * np.log(shares)))) if len(shares) else 0.0


@dataclass(frozen=True, eq=False, repr=False)
class Collapse(Result):
    latent: Spectrum
    observation: Spectrum
    not_finite: float
    """The share of real frames whose latent holds NaN or infinity."""
    blind: bool
    """Whether `observe` returns the same latent when shown another observation."""
    ignored: Sequence[str] = ()
    """The channels, and for an encoder with memory the last action, whose change leaves the latent as it was."""

    def section(self) -> Section:
        both = {"latent": self.latent, "observation": self.observation}
        table = Table(
            "Rank", ("", "numbers", "effective rank"), [(n, s.width, s.effective_rank) for n, s in both.items()]
        )
        series = [
            Series(name, np.arange(len(spectrum.shares[:32])) + 1, spectrum.shares[:32], role=role)
            for (name, spectrum), role in zip(both.items(), ("main", "baseline"), strict=True)
        ]
        chart = Chart("Spectrum of the latent", "line", "principal axis", "share of variance", series)
        text = "A low rank alone is no fault: a good latent may be small."
        return Section("Latent collapse", text, [table], [chart], [self._claim(), *self._notes()])

    def _notes(self) -> Iterator[Claim]:
        if self.ignored and not self.blind and self.latent.effective_rank:
            yield Claim("ignored-inputs", Verdict.ESTABLISHED, f"The encoder ignores {listed(self.ignored)}.")

    def _claim(self) -> Claim:
        if self.not_finite:
            summary = f"The encoder returns NaN or infinity on {self.not_finite:.1%} of real observations."
            return Claim("encoder-finite", Verdict.ESTABLISHED, summary, Component.PERCEPTION)
        if not self.observation.effective_rank:
            return untested(
                "collapse", Component.PERCEPTION, "the latent has collapsed", "It needs observations that vary."
            )
        if not self.latent.effective_rank:
            summary = "The encoder has collapsed: the latent is the same for every observation."
            return Claim("collapse", Verdict.ESTABLISHED, summary, Component.PERCEPTION)
        if self.blind:
            summary = "The encoder ignores its observations: shown others, it returns the same latent."
            return Claim("collapse", Verdict.ESTABLISHED, summary, Component.PERCEPTION)
        summary = f"The latent is not constant: its effective rank is {self.latent.effective_rank:.1f}."
        return Claim("collapse", Verdict.RULED_OUT, summary, Component.PERCEPTION)


def collapse(subject: Subject, episodes: Given | None = None, *, seed: int | Streams = 0) -> Collapse:
    """The effective rank of the latent, beside that of the observation."""
    streams = Streams.of(seed)
    data = experience(subject, episodes, streams)
    with running(subject.model) as runtime:
        encoded = nests.to_host(encoded_once(runtime, data, streams))
    # First frames are left out: a recurrent latent differs there even if it never looks at anything.
    frames = sample_rows(data.origin + 1, 4000, streams.generator("collapse"))
    spectra = (Spectrum.of(nests.take(nest, frames)) for nest in (encoded, data.observations))
    some = frames[:: 1 + len(frames) // 64]
    with running(subject.model) as runtime:
        blind, ignored = _unread(runtime, data, encoded, some, streams) if len(some) > 8 else (False, [])
    return Collapse(next(spectra), next(spectra), float(1 - nests.finite_rows(encoded).mean()), blind, ignored)


def _unread(runtime: Runtime, data: Episodes, encoded: Nest, frames: Array, streams: Streams) -> tuple[bool, list[str]]:
    """Whether the encoder ignores the whole observation, and which single inputs it ignores."""
    before, seen = runtime.put(nests.take(encoded, frames - 1)), nests.take(data.observations, frames)
    actions = data.actions[frames - 1 - data.frame_episode[frames]]

    def latent(observation: Nest, action: Array) -> Array:
        runtime.seed(streams, "blind")
        # Two steps, in case the encoder only buffers an observation for later.
        return nests.flatten(runtime.observe(runtime.observe(before, action, observation), action, observation))

    usual, flat, ignored = latent(seen, actions), nests.flatten(seen), []
    if flat.shape[1] <= _MOST_TRIED and not any(map(nests.is_picture, nests.layout(seen).values())):
        for channel, name in enumerate(data.observation_names):
            other = flat.copy()
            other[:, channel] = flat[::-1, channel]
            if (other != flat).any() and np.array_equal(latent(nests.unflatten(other, seen), actions), usual):
                ignored.append(name)
    if has_memory(runtime, data, streams) and np.array_equal(latent(seen, actions[::-1].copy()), usual):
        ignored.append("the last action")
    return np.array_equal(latent(nests.take(data.observations, frames[::-1]), actions), usual), ignored


CHECK = Check(
    "collapse",
    lambda case: collapse(case.subject, case.data, seed=case.seed("collapse")),
    (Need.ENCODER,),
    "an encoder loses anything",
    Component.PERCEPTION,
    {"ignored-inputs": Weight(Topic.LATENT)},
    unweighted_claims=("encoder-finite",),
)
