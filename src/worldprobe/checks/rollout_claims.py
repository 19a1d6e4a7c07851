"""What prediction errors establish.

Errors are squared, and are counted in units of the squared error of "nothing changes".
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from worldprobe.core import stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.stats import Estimate
from worldprobe.core.thresholds import NEAR
from worldprobe.core.verdicts import SEVERITY_ORDER, Component, Verdict
from worldprobe.evidence.rollout_errors import (
    FROZEN,
    LINEAR,
    LINEAR_RESPONSE,
    MISMATCH,
    MODEL_RESPONSE,
    RECONSTRUCTED,
    RECURSIVE,
    TOPPED_UP,
    UNCHANGED,
    Errors,
)
from worldprobe.results.sections import Claim, judged, listed, untested

_UNIT = "excess squared error, where 'nothing changes' has 1"
_PREDICTABLE_ERROR = 0.25
"""A channel has real motion, and not just noise, if a linear fit leaves less than this fraction of its change."""


@dataclass(frozen=True, eq=False)
class Judge:
    errors: Errors
    channels: Sequence[str]
    deviations: Array
    episode_names: Sequence[str]
    noun: str
    alpha: float

    def claims(self) -> Iterator[Claim]:
        yield self._divergence()
        if not self._live.size:
            needs = "It needs channels that vary, and are no picture."
            yield untested("prediction", Component.DYNAMICS, "the model predicts well", needs)
            return
        yield self._against_unchanged()
        if self.noun != "episodes":
            yield from self._by_episode()
        if LINEAR not in self.errors.squared:
            yield untested("simple-model", Component.DYNAMICS, "a linear fit predicts better", "It needs more data.")
            return
        yield from (self._against_linear(), self._sensitivity())
        if RECONSTRUCTED in self.errors.squared:
            yield self._reconstruction()

    @cached_property
    def _live(self) -> Array:
        return np.flatnonzero(self.deviations)

    def _named(self, live: int) -> str:
        name = self.channels[self._live[live]]
        return f"the {name}" if name in ("latent", "observation") else name

    def _near(self, method: str, steps: int = NEAR) -> Array:
        """`[units, live channels]`."""
        return np.asarray(self.errors.squared[method][self.errors.unit >= 0, :steps].sum(1)[:, self._live])

    def _yardstick(self, steps: int = NEAR) -> Array:
        """Per unit and channel. The floor keeps trifles on a nearly still channel from counting."""
        counts = self.errors.counts[self.errors.unit >= 0, :steps].sum(1, keepdims=True)
        usual = self._still(steps).sum(0) / counts.sum()
        return np.asarray(counts * np.maximum(usual, (0.05 * self.deviations[self._live]) ** 2 * steps / NEAR))

    def _still(self, steps: int = NEAR) -> Array:
        """The error of standing still. With a learned decoder, the dynamics is not charged for the decoder's error."""
        still = self._near(UNCHANGED, steps)
        if FROZEN not in self.errors.squared:
            return still
        frozen = self._near(FROZEN, steps)
        return np.where(frozen.sum(0) > still.sum(0), frozen, still)

    def _worst(self, excess: Array, yardstick: Array) -> tuple[Estimate, str]:
        """The channel with the largest excess, at a level that allows for having looked at them all."""
        shares = excess.sum(0) / yardstick.sum(0)
        found = [
            (stats.ratio(excess[:, c], yardstick[:, c], self.alpha / len(shares)), self._named(c))
            for c in np.argsort(-shares)[:5]
        ]
        return min(found, key=lambda pair: SEVERITY_ORDER.index(pair[0].exceeds(thresholds.PREDICTION)))

    def _divergence(self) -> Claim:
        errors = self.errors
        hit = stats.sums(errors.diverged.sum(1), errors.episode) > 0
        if not hit.any():
            return Claim("divergence", Verdict.RULED_OUT, "Imagined rollouts stay finite.", Component.DYNAMICS)
        step = int(np.flatnonzero(errors.diverged.sum(0))[0]) + 1
        summary = f"The model diverges in rollouts, to NaN, infinity or a billion times the data, from step {step} on."
        share = stats.rate(int(hit.sum()), len(hit), self.alpha)
        return Claim("divergence", Verdict.ESTABLISHED, summary, Component.DYNAMICS, share, "of episodes")

    def _against_unchanged(self) -> Claim:
        estimate, channel = self._worst(self._near(RECURSIVE) - self._still(), self._yardstick())
        if estimate.exceeds(thresholds.PREDICTION) is not Verdict.ESTABLISHED and (
            claim := self._check_slow_channels()
        ):
            return claim
        return judged(
            "prediction",
            Component.DYNAMICS,
            estimate,
            thresholds.PREDICTION,
            _UNIT,
            yes=f"The model predicts {channel} worse than 'nothing changes' does.",
            no="No channel is predicted much worse than by 'nothing changes'.",
            question=f"the model predicts {channel} worse than 'nothing changes' does",
            units=self.noun,
        )

    def _check_slow_channels(self) -> Claim | None:
        """Return an undecided claim if the floor of `_yardstick` hides a channel whose real motion is mispredicted.

        With a small time step every channel changes little in `NEAR` steps, and a wrong equation still accumulates.
        """
        if LINEAR not in self.errors.squared:
            return None
        persistence_errors = self._still()
        is_predictable = self._near(LINEAR).sum(0) < _PREDICTABLE_ERROR * persistence_errors.sum(0)
        excess = np.where(is_predictable, self._near(RECURSIVE) - persistence_errors, 0.0)
        scale = np.where(is_predictable, persistence_errors.mean(0), 1.0) * np.ones_like(excess)
        estimate, channel = self._worst(excess, scale)
        if estimate.exceeds(thresholds.PREDICTION) is not Verdict.ESTABLISHED:
            return None
        summary = f"The model predicts {channel} worse than 'nothing changes' does."
        needs = f"The channel changes too little in {NEAR} steps to show whether that matters."
        return Claim(
            "prediction",
            Verdict.INCONCLUSIVE,
            summary,
            Component.DYNAMICS,
            estimate,
            _UNIT,
            thresholds.PREDICTION,
            needs,
        )

    def _by_episode(self) -> Iterator[Claim]:
        """With few long logs, each is a result of its own: a model can do well overall and fail on one."""
        episode = self.errors.episode[self.errors.unit >= 0]
        excess, still, yardstick = self._near(RECURSIVE, 1) - self._still(1), self._still(1), self._yardstick(1)
        more, base, scale = (stats.sums(values, episode) for values in (excess, still, yardstick))
        loses = (more > thresholds.PREDICTION * base) & (more > thresholds.WORSE_RUN * scale)
        if not loses.any() or len(more) == 1:
            return
        channel = int(np.where(loses, more / scale, 0).sum(0).argmax())
        losers = np.unique(episode)[loses[:, channel]]
        # Errors come in bursts, so blocks are compared on a log scale; the floor quiets blocks at rest.
        floor = 0.02 * yardstick[:, channel]
        lost = np.log((excess[:, channel] + still[:, channel] + floor) / (still[:, channel] + floor)) / 2
        logs = max((stats.mean(lost[episode == e], self.alpha / loses.size) for e in losers), key=lambda e: e.low)
        factor = Estimate(
            math.exp(logs.value), math.exp(logs.low), math.exp(min(logs.high, 700)), logs.units, logs.alpha
        )
        summary = (
            f"One step ahead, the model predicts {self._named(channel)} clearly worse than 'nothing changes' on "
            f"{len(losers)} of {len(more)} runs: {listed([self.episode_names[i] for i in losers])}."
        )
        if logs.exceeds(thresholds.WORSE_RUN) is Verdict.ESTABLISHED:
            unit = "times the error of 'nothing changes', in a typical block of the clearest such run"
            yield Claim("prediction-by-run", Verdict.ESTABLISHED, summary, Component.DYNAMICS, factor, unit)
        else:
            yield Claim("prediction-by-run", Verdict.ESTABLISHED, f"{summary} On runs this short that may be chance.")

    def _against_linear(self) -> Claim:
        decoder = self._near(RECONSTRUCTED) if RECONSTRUCTED in self.errors.squared else 0.0
        estimate, channel = self._worst(self._near(RECURSIVE) - decoder - self._near(LINEAR), self._yardstick())
        return judged(
            "simple-model",
            Component.DYNAMICS,
            estimate,
            thresholds.PREDICTION,
            _UNIT,
            yes=f"A linear model fitted to the same data predicts {channel} better than the model does.",
            no="A linear model fitted to the same data does not predict much better.",
            question=f"a linear model fitted to the same data predicts {channel} better",
            units=self.noun,
        )

    def _sensitivity(self) -> Claim:
        """Would the model predict better if it responded to actions more as a linear fit does?

        Comparing the two responses alone would not do: under feedback, the fit can credit the action
        with what the state did.
        """
        scale = self._yardstick().sum(0)
        methods = (MODEL_RESPONSE, LINEAR_RESPONSE, MISMATCH, RECURSIVE, TOPPED_UP)
        model, linear, mismatch, error, topped = ((self._near(name) / scale).sum(1) for name in methods)
        question = "the model responds to actions as the data does"
        if linear.sum() < thresholds.ACTIONS_MATTER:
            return untested(
                "action-sensitivity", Component.DYNAMICS, question, "It needs data in which actions visibly matter."
            )
        gain = (model + linear - mismatch).sum() / (2 * linear.sum())
        how = f"responds to actions {gain:.2g} times as strongly as the data does"
        how = (
            "responds to actions in the wrong direction"
            if gain < -0.1
            else how
            if model.any()
            else "ignores its actions"
        )
        return judged(
            "action-sensitivity",
            Component.DYNAMICS,
            stats.ratio(error - topped, linear, self.alpha),
            thresholds.ACTION_RESPONSE,
            "of the squared effect of actions is avoidable error",
            yes=f"The model {how}.",
            no="The model responds to its actions about as the data does.",
            question=question,
            units=self.noun,
        )

    def _reconstruction(self) -> Claim:
        counts = self.errors.counts[self.errors.unit >= 0, :1]
        # A channel that is mere noise may rightly be dropped, so only error beyond a linear forecast's counts.
        excess = self._near(RECONSTRUCTED, 1) - self._near(LINEAR, 1)
        estimate, channel = self._worst(excess, counts * self.deviations[self._live] ** 2)
        return judged(
            "reconstruction",
            Component.PERCEPTION,
            estimate,
            thresholds.PREDICTION,
            "of its variance, beyond a forecast's error",
            yes=f"Encoding and then decoding distorts {channel}.",
            no="Encoding and then decoding preserves every channel.",
            question=f"encoding and then decoding preserves {channel}",
            units=self.noun,
        )
