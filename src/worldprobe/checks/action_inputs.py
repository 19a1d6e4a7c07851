"""Actions, or ranges of them, that `predict` does not notice although the real system does."""

import numpy as np

from worldprobe.checks.base import Check, Topic, mistakes
from worldprobe.core import nests, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.case import FITTING, Case, Need
from worldprobe.evidence.deafness import Deafness, Loss, deafness
from worldprobe.evidence.experience import Raw
from worldprobe.evidence.response import Response
from worldprobe.fitting.regression import fit_linear, squared_residuals
from worldprobe.results.sections import Claim, Section, listed

_ROWS, _MOST_ROWS = 32, 5000
_EARLIER_ACTIONS = 3


def _lost(case: Case) -> list[Deafness]:
    data, latents = case.data, case.latents
    moves = np.arange(0, len(data.step), 1 + len(data.step) // _ROWS)
    start, actions = nests.take(latents, data.origin[moves]), data.actions[moves]
    with case.running() as runtime:

        def following(flat: Array) -> Array:
            runtime.seed(case.streams, "action inputs")
            action = runtime.put(case.space.clip(nests.unflatten(flat, actions)))
            # Two steps, in case the model only keeps an action for later.
            return nests.flatten(runtime.predict(runtime.predict(start, action), action))

        found = deafness(following, nests.flatten(actions), nests.flatten(data.actions))
        return [one for one in found if one.loss is Loss.ALL or (one.loss is Loss.EXTREMES and not case.space.discrete)]


def _left(inputs: Array, targets: Array) -> Array:
    return np.asarray(squared_residuals(inputs, targets).mean(0) + 1e-6 * targets.var(0) + 1e-300)


def _world_notices(case: Case, lost: list[Deafness]) -> bool:
    """Whether what the model drops of the actions explains real changes, beside what it keeps."""
    response = Response(case.explored)
    kept = response.actions.copy()
    for one in lost:
        if one.loss is Loss.EXTREMES:
            kept[:, one.channel] = np.clip(kept[:, one.channel], one.low, one.high)
        else:
            kept[:, slice(None) if case.space.discrete else one.channel] = 0
    return response.adds(response.actions, to=kept)


def _novelty(logs: Episodes) -> float:
    """The share of the actions' variance that the observation and the earlier actions do not give away."""
    raw, rows = Raw(logs), np.flatnonzero(logs.step >= _EARLIER_ACTIONS)[:_MOST_ROWS]
    if len(rows) < _ROWS or not (spread := raw.actions[rows].var(0).sum()):
        return 1.0
    return float(_left(raw.history(_EARLIER_ACTIONS, logs.origin[rows]), raw.actions[rows]).sum() / spread)


def _neglect(case: Case) -> float | None:
    """The model's response to actions, as a share of the real one, if it is only a faint one."""
    assert case.halves is not None
    held = case.halves.held
    start, real = nests.flatten(held.start), nests.flatten(held.latents[1])
    actions = held.plans[:, held.lead]
    features = case.space.features(actions)
    with case.running():
        imagined = nests.flatten(held.runtime.predict(held.start, held.runtime.put(actions)))
    moves = features - fit_linear(start, features)(start)
    scale = np.sqrt(_left(start, real - start))
    own, true = (np.linalg.lstsq(moves, (after - start) / scale)[0] for after in (imagined, real))
    matters = (moves @ true).var(0).max() > thresholds.DRIVEN
    share = float(np.linalg.norm(own) / (np.linalg.norm(true) + 1e-300))
    return share if matters and share < thresholds.NEGLECTED else None


def _mistake(case: Case) -> str | None:
    lost, logs = _lost(case), case.subject.logs
    ignored = [case.data.action_names[one.channel] for one in lost if one.loss is Loss.ALL]
    if lost and _world_notices(case, lost):
        if ignored:
            return f"predict ignores {listed(ignored, 4)}, which the real system answers. Pass the action on to it."
        name, (_, _, low, high) = case.data.action_names[lost[0].channel], lost[0]
        others = ", and other actions too" if len(lost) > 1 else ""
        return f"predict clips {name} to [{low:.2g}, {high:.2g}]{others}. The real system does not."
    given_away = logs is not None and case.subject.env is not None and _novelty(logs) < thresholds.NOVEL_ACTIONS
    if given_away and (share := _neglect(case)) is not None:
        return (
            f"predict neglects its actions: it responds {share:.0%} as strongly as the real system. In the training "
            "logs its context gives each action away, so it could do without them. Log actions with some noise."
        )
    return None


def _measure(case: Case) -> Section:
    words = _mistake(case)
    return Section("", claims=[Claim("lost-action", Verdict.ESTABLISHED, words, Component.DYNAMICS)] if words else [])


CHECK = Check("action inputs", _measure, (Need.ACTIONS, *FITTING), weights=mistakes(Topic.IMAGINATION, "lost-action"))
