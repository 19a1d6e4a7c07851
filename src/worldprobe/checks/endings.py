"""Which real endings the model misses, and where it ends episodes that go on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from worldprobe.checks.base import Check, Topic, mistakes
from worldprobe.core import nests, thresholds
from worldprobe.core.arrays import Array, to_host
from worldprobe.core.verdicts import Verdict
from worldprobe.evidence.case import FITTING, Case
from worldprobe.evidence.experience import MOST_CHANNELS, sample_rows
from worldprobe.evidence.readings import read_head
from worldprobe.results.sections import Claim, Section

_FEWEST_ENDINGS = 8
_MOST_ROWS = 4000
_STEPS_BEYOND = 3


class _Limit(NamedTuple):
    """The steps at which `sign` times a channel is beyond an `edge`. With a sign of 0, it is the channel's size."""

    channel: int
    sign: int
    edge: float

    def side(self, values: Array) -> Array:
        return np.asarray(self.sign * values[:, self.channel] if self.sign else np.abs(values[:, self.channel]))

    def holds(self, values: Array) -> Array:
        return self.side(values) > self.edge

    def words(self, names: tuple[str, ...]) -> str:
        name = names[self.channel]
        return {0: f"|{name}| > {self.edge:.2g}", 1: f"{name} > {self.edge:.2g}", -1: f"{name} < {-self.edge:.2g}"}[
            self.sign
        ]


def _limit(inside: Array, outside: Array) -> _Limit | None:
    """The one limit that nearly all of some steps are beyond, and nearly none of the others."""
    found = []
    for channel in range(inside.shape[1]):
        for sign in (1, -1, 0):
            limit = _Limit(channel, sign, 0.0)
            limit = limit._replace(edge=float(np.quantile(limit.side(outside), thresholds.WITHIN_A_LIMIT)))
            found.append((limit.holds(inside).mean(), limit))
    share, limit = max(found, key=lambda pair: pair[0])
    return limit if share > thresholds.BEYOND_A_LIMIT else None


def _foreseen(case: Case, endings: Array) -> Array:
    """Whether each ending is seen, there or a few imagined steps on. A smooth head is unsure at the very edge."""
    latent, seen = nests.take(case.latents, case.data.origin[endings] + 1), np.zeros(len(endings), bool)
    with case.running() as runtime:
        for _ in range(_STEPS_BEYOND + 1):
            seen |= to_host(runtime.head("done", latent)) > 0.5
            latent = runtime.predict(latent, runtime.put(case.data.actions[endings]))
    return seen


def _after(case: Case, moves: Array) -> Array:
    """The observations that the moves led to. Pictures have no channels to set a limit on."""
    values = nests.take(case.data.observations, case.data.origin[moves] + 1)
    return nests.flatten(values) if nests.width(values) <= MOST_CHANNELS else np.zeros((len(moves), 1))


def _missed(case: Case, endings: Array, going: Array) -> Iterator[str]:
    seen, names = _foreseen(case, endings), case.data.observation_names
    if (~seen).sum() < _FEWEST_ENDINGS:
        return
    if not seen.any():
        yield (
            "The termination head never fires: it misses every real ending, so plans count reward after the end. "
            "Check that it is this task's, and that it saw endings in training."
        )
        return
    caught = _after(case, endings[seen])
    limit = _limit(_after(case, endings[~seen]), _after(case, going))
    if limit is None or limit.holds(caught).mean() > 1 - thresholds.BEYOND_A_LIMIT:
        return
    mirrored = limit._replace(sign=-limit.sign)
    if limit.sign and mirrored.holds(caught).mean() > 0.5:
        yield (
            f"The termination head checks only one side of a limit: it misses the endings where {limit.words(names)}, "
            "and sees those on the other side. Look for a lost or misplaced absolute value."
        )
    else:
        yield f"The termination head lacks one condition: it misses the endings where {limit.words(names)}. Add that."


def _too_early(case: Case, going: Array) -> Iterator[str]:
    with case.running() as runtime:
        ended = read_head(runtime, "done", case.latents, case.data, going) > 0.5
    if not thresholds.FALSE_ENDINGS < ended.mean() < 1 - thresholds.FALSE_ENDINGS:
        return
    values = _after(case, going)
    if limit := _limit(values[ended], values[~ended]):
        yield (
            f"The termination head has a limit that the task lacks, or one too tight: it ends episodes where "
            f"{limit.words(case.data.observation_names)}, and those really go on. Use the task's own limits."
        )


def _mistakes(case: Case) -> Iterator[str]:
    model, ends = case.subject.model, case.data.terminals
    if ends is None:
        return
    endings = np.flatnonzero(ends)
    going = sample_rows(np.flatnonzero(case.data.remaining > 1), _MOST_ROWS, case.streams.generator("endings"))
    if model.has("done") and len(going):
        yield from _too_early(case, going)
        if len(endings) >= _FEWEST_ENDINGS:
            yield from _missed(case, endings, going)


def _measure(case: Case) -> Section:
    claims = [Claim("wrong-endings", Verdict.ESTABLISHED, words) for words in _mistakes(case)]
    return Section("", claims=claims[:1])


CHECK = Check("endings", _measure, FITTING, weights=mistakes(Topic.DONE, "wrong-endings"))
