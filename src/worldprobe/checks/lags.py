"""How late, and how slowly, does each channel answer the actions? This needs no model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from worldprobe.core import nests
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.resampling import on_clock
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.identification.lags import AHEAD, MOST_CHANNELS, Answer, Pieces, answers
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, counted, listed, undecided, untested

_QUESTION = "the channels answer the actions late"
_MOST_DRAWN = 16
_EVEN = 0.15
"""Rows count as evenly spaced if nine in ten lie within this share of the usual step."""


@dataclass(frozen=True, eq=False, repr=False)
class Lags(Result):
    """Attributes:
    window: The longest lag that was tried, in rows.
    seconds: Between rows, where that is known.
    lacking: Why nothing was measured, if it was not.
    """

    answers: Sequence[Answer] = ()
    channels: Sequence[str] = ()
    actions: Sequence[str] = ()
    window: int = 0
    seconds: float | None = None
    note: str = ""
    lacking: str = ""

    def __getitem__(self, channel: str) -> Answer:
        """Its `lag` and `time_constant`, in rows."""
        return {self.channels[answer.channel]: answer for answer in self._driven}[channel]

    @cached_property
    def _driven(self) -> list[Answer]:
        """Those that tell a lag. Under feedback, a channel also seems to follow its controller in reverse."""
        fed_back = {answer.action for answer in self.answers if answer.lags[1] < 0}
        return [
            answer
            for answer in self.answers
            if answer.lags[1] >= 0
            and answer.lags[1] - answer.lags[0] <= max(2, self.window // 2)
            and not (answer.follows and answer.gain < 0 and answer.action in fed_back)
        ]

    @property
    def has_servos(self) -> bool:
        return any(
            answer.follows and answer.lag >= 0 and answer.lag + answer.time_constant > 1 for answer in self._driven
        )

    @cached_property
    def _late(self) -> list[Answer]:
        """A position shows a push after its speed does, so an action is late only if all that it moves is."""
        prompt = {answer.action for answer in self._driven if answer.lags[0] <= 0}
        late = [answer for answer in self._driven if answer.action not in prompt]
        firsts = {answer.action: answer for answer in sorted(late, key=lambda one: (-one.lag, one.explained))}
        return [firsts[action] for action in sorted(firsts)]

    @property
    def delays(self) -> set[int]:
        """The lags of the actions that are surely late."""
        return {answer.lag for answer in self._late}

    def _in_ms(self, rows: float) -> float | None:
        return self.seconds and 1000 * self.seconds * rows

    def _span(self, rows: float) -> str:
        return counted(rows, "row") + (f" ({self._in_ms(rows):.0f} ms)" if self.seconds else "")

    def section(self) -> Section:
        if self.lacking:
            return Section("Lags", claims=[untested("lag", Component.DATA, _QUESTION, self.lacking)])
        charts = [self._profiles(), self._fits()] if self._driven else []
        return Section("Lags", self.note, [self._table()], charts, list(self._claims()))

    def _table(self) -> Table:
        header = [
            "channel",
            "answers",
            "lag (rows)",
            "lags that fit",
            "time constant (rows)",
            "gain",
            "share explained",
        ]
        rows = []
        for answer in self._driven:
            how = f"{'follows' if answer.follows else 'is pushed by'} {self.actions[answer.action]}"
            if answer.damping:
                how += f", at second order with damping {answer.damping:.2g}"
            span = " to ".join(map(str, sorted(set(answer.lags))))
            times = [self._in_ms(answer.lag), self._in_ms(answer.time_constant)] if self.seconds else []
            figures = (answer.lag, span, answer.time_constant, answer.gain, answer.explained, *times)
            rows.append((self.channels[answer.channel], how, *figures))
        header += ["lag (ms)", "time constant (ms)"] if self.seconds else []
        return Table(f"Lags of up to {self._span(self.window)}. At 0, an action shows in the next row.", header, rows)

    def _profiles(self) -> Chart:
        tried = np.arange(-AHEAD, self.window + 1)
        series = [
            Series(
                "fit",
                tried,
                np.log10(np.maximum(1 - answer.profile, 1e-9)),
                view=(self.channels[answer.channel],),
                role="main",
            )
            for answer in self._driven[:_MOST_DRAWN]
        ]
        caption = "Each lag has its own best time constant. A flat bottom means that the logs cannot choose."
        return Chart(
            "How well each lag fits",
            "line",
            "lag (rows)",
            "log10 of the share unexplained",
            series,
            ("Channel",),
            caption=caption,
        )

    def _fits(self) -> Chart:
        series = []
        for answer in self._driven[:_MOST_DRAWN]:
            view, rows = (self.channels[answer.channel],), np.arange(len(answer.real))
            series.append(Series("logged", rows + 1, answer.real, view=view, role="truth"))
            series.append(Series("fitted", rows + 1, answer.fitted, view=view, role="main"))
            if answer.follows:
                target = answer.gain * (answer.sent - answer.sent.mean()) + answer.real.mean()
                series.append(Series("the action, to scale", rows, target, view=view, role="baseline"))
        up = "the channel, or its change if it is pushed"
        return Chart("The fitted response, on the liveliest stretch", "line", "row", up, series, ("Channel",))

    def _words(self, answer: Answer) -> str:
        words = f"{self.channels[answer.channel]} answers {self.actions[answer.action]} {self._span(answer.lag)} late"
        if answer.lags[0] != answer.lags[1]:
            words += f" ({answer.lags[0]} to {answer.lags[1]} fit)"
        if answer.lags[1] == self.window:
            words += " or more (a larger window would tell)"
        elif answer.time_constant:
            words += f" with a time constant of {self._span(answer.time_constant)}"
        return words

    def _claims(self) -> Iterator[Claim]:
        if self._late:
            summary = (
                f"The response lags: {'; '.join(map(self._words, self._late[:_MOST_DRAWN]))}. Either the system "
                "is that late, and a model needs the earlier actions, or the log's action columns are shifted. "
                "A limit on its rate can look like a lag too."
            )
            yield Claim("lag", Verdict.ESTABLISHED, summary, Component.DATA)
        prompt = {answer.action for answer in self._driven if answer.lags == (0, 0)}
        settled = prompt | {answer.action for answer in self._late}
        if prompt:
            summary = f"The response to {listed([self.actions[action] for action in sorted(prompt)])} has no dead time."
            yield Claim("lag", Verdict.RULED_OUT, summary, Component.DATA)
        if others := [name for action, name in enumerate(self.actions) if action not in settled]:
            needs = "Several lags fit alike, or no channel plainly answers. Log sudden changes that no feedback causes."
            question = undecided(f"the response to {listed(others)} lags")
            yield Claim("lag", Verdict.INCONCLUSIVE, question, Component.DATA, needs=needs)


def _evenly(data: Episodes) -> tuple[Episodes, float | None, str]:
    """On one steady clock, with the seconds between its rows, and a note if that took resampling."""
    if any(item.times is None for item in data):
        return data, None, ""
    steps = [np.diff(item.times) for item in data if item.times is not None]
    usual = float(np.nanmedian(np.concatenate(steps)))
    if not usual > 0:
        return data, None, ""
    if np.mean(np.abs(np.concatenate(steps) / usual - 1) < _EVEN) > 0.9:
        return data, usual, ""
    slowest = float(f"{max(map(np.nanmedian, steps)):.2g}")
    return on_clock(data, slowest), slowest, f"Rows are unevenly spaced, so lags count steps of {slowest:g} s."


def lags(episodes: Given, *, window: int | None = None) -> Lags:
    """Fit a dead time and a time constant to each channel's response to the action that explains it best.

    `window` is the longest lag to try, in rows. By default it is 16, or half a second if that is more.
    """
    data = Episodes.of(episodes).sample()
    if window is not None:
        require_count("window", window)
    if not data.has_actions or data.actions.dtype.kind != "f":
        return Lags(lacking="It needs actions that are amounts, and not labels.")
    if nests.width(data.observations) > MOST_CHANNELS or len(data.action_names) > MOST_CHANNELS:
        return Lags(lacking=f"It takes at most {MOST_CHANNELS} channels. Choose some with observation=.")
    try:
        data, seconds, note = _evenly(data.require_finite())
    except InputError as error:
        return Lags(lacking=str(error))
    if (pieces := Pieces.of(data, seconds, window)) is None:
        return Lags(lacking="It needs about 100 rows, in episodes of 12 or more.")
    if window and pieces.window < window:
        note = f"{note} The episodes are too short to try lags of over {pieces.window} rows.".strip()
    return Lags(answers(pieces), data.observation_names, data.action_names, pieces.window, seconds, note)
