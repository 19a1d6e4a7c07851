"""Sufficiency: does raw history predict the future better than the latent does?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from worldprobe.checks.base import Check, Topic, Weight
from worldprobe.core import stats, thresholds
from worldprobe.core.episodes import Given
from worldprobe.core.errors import require_count
from worldprobe.core.pictures import cameras_of
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.case import FITTING
from worldprobe.evidence.experience import experience, latents
from worldprobe.evidence.forecasts import REWARD, Forecasts
from worldprobe.evidence.response import Delays
from worldprobe.fitting.regression import r_squared
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, judged, listed, undecided, untested

_UNIT = "of the change goes unpredicted for want of the history"


@dataclass(frozen=True)
class Foresight:
    """R² for one channel: read now from the latent, and predicted from the latent without and with raw history.

    `lost` is the error that the history removes, as a share of how much the channel changes in that time.
    """

    channel: str
    now: float
    from_latent: float
    with_history: float
    lost: Estimate


@dataclass(frozen=True, eq=False, repr=False)
class Sufficiency(Result):
    """`channels` runs from the largest loss down. `of_pictures` is whether they are components of pixels."""

    channels: Sequence[Foresight]
    ahead: int
    noun: str
    of_pictures: bool = False
    decodes: bool = False

    @property
    def lost(self) -> list[Foresight]:
        return [found for found in self.channels if found.lost.exceeds(thresholds.INSUFFICIENT) is Verdict.ESTABLISHED]

    def table(self) -> Table:
        header = ("channel", "R² now, from latent", "R² ahead, from latent", "with raw history", "share of change lost")
        rows = [(c.channel, c.now, c.from_latent, c.with_history, c.lost) for c in self.channels]
        return Table(f"Predicting {self.ahead} steps ahead", header, rows)

    def section(self) -> Section:
        shown, table = self.channels[:12], self.table()
        series = Series.of("lost", [c.channel for c in shown], [c.lost for c in shown], role="main")
        chart = Chart(
            "What the latent lacks",
            "forest",
            "",
            "share of the change that only raw history predicts",
            [series],
            margin=thresholds.INSUFFICIENT,
        )
        text = "Small networks predict the future from the latent and the coming actions, without and with raw history."
        return Section(
            "Sufficiency", text, [Table(table.title, table.columns, table.rows[:12])], [chart], list(self._claims())
        )

    def _claims(self) -> Iterator[Claim]:
        if not self.channels:
            yield untested(
                "sufficiency",
                Component.PERCEPTION,
                "the latent is sufficient",
                "It needs data in which something varies.",
            )
            return
        worst = (self.lost or [max(self.channels, key=lambda found: (found.lost.low > 0, found.lost.high))])[0]
        dropped = [
            f"{c.channel} (read at R² {c.now:.2f})"
            for c in self.channels
            if c.now < thresholds.DROPPED and c.channel != REWARD and c in self.lost
        ]
        summary = f"Raw history predicts {worst.channel} better than the latent does."
        if dropped:
            summary += f" It has lost {listed(dropped, 3)}."
        reward = next((found for found in self.channels if found.channel == REWARD), None)
        # A latent may rightly drop what the reward does not depend on.
        harmless = reward is not None and reward.lost.value < thresholds.HARMLESS_LOSS
        # Pixels are rough functions of the state, so a small network reads them only in part from a perfect latent.
        unread = not self.decodes and any(found.now < thresholds.UNREAD_PIXELS for found in self.lost)
        if self.of_pictures and self.lost and reward is None and not unread:
            needs = "Small networks read pixels poorly from any latent. A reward in the logs would decide it."
            yield Claim(
                "sufficiency",
                Verdict.INCONCLUSIVE,
                undecided("the latent is sufficient"),
                Component.PERCEPTION,
                needs=needs,
            )
            return
        yield judged(
            "sufficiency",
            None if harmless and self.lost else Component.PERCEPTION,
            worst.lost,
            thresholds.INSUFFICIENT,
            _UNIT,
            yes=f"{summary} Reward is predicted as well without." if harmless else summary,
            no="Raw history predicts the future no better than the latent does.",
            question=f"raw history predicts {worst.channel} better than the latent does",
            units=self.noun,
        )


def _judged(forecasts: Forecasts, subject: Subject, alpha: float) -> Sufficiency:
    read = r_squared(forecasts.read, forecasts.now)
    alone, helped = (r_squared(forecast, forecasts.later) for forecast in (forecasts.alone, forecasts.helped))
    found = []
    for signal in forecasts.live:
        lost = forecasts.gain(forecasts.helped, signal, alpha / len(forecasts.live))
        found.append(Foresight(forecasts.names[signal], read[signal], alone[signal], helped[signal], lost))
    return Sufficiency(
        sorted(found, key=lambda channel: -channel.lost.value),
        forecasts.ahead,
        forecasts.units.noun,
        any(cameras_of(forecasts.data)),
        subject.model.has("decode"),
    )


def sufficiency(
    subject: Subject,
    episodes: Given | None = None,
    *,
    ahead: int = 4,
    history: int = 3,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Sufficiency:
    """Predict observations and reward `ahead` steps on from the latent, without and with `history` raw steps."""
    require_count("ahead", ahead)
    streams = Streams.of(seed)
    data = experience(subject, episodes, streams)
    return _judged(
        Forecasts(latents(subject, data, seed=streams), data, streams, Delays.of(data).pending, ahead, history),
        subject,
        alpha,
    )


CHECK = Check(
    "sufficiency",
    lambda case: _judged(case.forecasts, case.subject, case.alpha),
    FITTING,
    "the latent is sufficient",
    Component.PERCEPTION,
    {
        "sufficiency": Weight(
            Topic.LATENT, hint_from=thresholds.HARMLESS_LOSS, decisive_from=thresholds.INSUFFICIENT_DECISIVE
        )
    },
)
