"""The agent acting inside its own model. Whatever it does badly there is not the fault of the model's accuracy."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from worldprobe.core import nests
from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array, to_host
from worldprobe.core.episodes import Episodes
from worldprobe.core.nests import Nest
from worldprobe.core.planners import CEM
from worldprobe.core.randomness import Noise, Streams
from worldprobe.core.scorers import HeldCEM, Recorded
from worldprobe.core.subject import Subject
from worldprobe.engine.deciding import PlanScorer, decide
from worldprobe.engine.imagination import Transition, plan_value
from worldprobe.engine.runtime import Runtime
from worldprobe.evidence.conduct import Conduct, Decision

_STEPS = (20, 30)
"""A dream lasts twice the planner's horizon, within these limits."""
_WATCHED_STEPS = 8
_RANDOM_PLANS = 8
_SAMPLES, _ITERATIONS = 32, 4
_HELD_STEPS = 5
_ODDS_OF_GAINING = 2.5
_NOISELESS = 0.1
"""Of the spread of a search's scores."""


@dataclass(frozen=True, eq=False)
class Dreams:
    """Scores under the model, from one real state of each episode.

    Attributes:
        moves: How many different actions the plans of the most successful search have.
        agent, searched, random: Of the agent's own run, of the best fixed plan found, and of random plans.
        promised: The value head at the start, if there is one.
        outranked: The share of the planner's own candidates that score above the plan that it returns.
    """

    steps: int
    moves: int
    agent: Array
    searched: Array
    random: Array
    promised: Array | None
    outranked: Array | None
    conduct: Conduct


@dataclass
class _Seen:
    """What a planner was seen to do."""

    decisions: list[Decision] = field(default_factory=list)
    outranked: list[Array] = field(default_factory=list)
    repeatable: bool = True
    not_finite: int = 0

    def note(self, step: int, watched: Recorded, sent: Array, remembers: bool) -> None:
        for row, batches in watched.scores.items():
            self.not_finite += bool(np.isfinite(np.concatenate(batches)).all() and not np.isfinite(sent[row, 0]).all())
        sent = np.nan_to_num(sent)
        sent = watched.actions.clip(sent) if watched.actions.discrete else sent
        for row in watched.rows.tolist():
            self.decisions.append(
                Decision(row, step, watched.search_of(row), sent[row], row in watched.best, remembers)
            )
        if (plans := watched.best_plans()) is None:
            return
        # A planner that returns only its next action is taken to go on as its best candidate does.
        given = min(sent.shape[1], plans.shape[1])
        as_sent = np.concatenate([sent[:, :given], plans[:, given:]], axis=1)
        # The best plan is scored again beside it, since the best of many noisy scores was also lucky.
        again = watched.inner(np.stack([as_sent, plans], axis=1))
        behind = np.where((as_sent == plans).reshape(len(plans), -1).all(1), 0.0, again[:, 1] - again[:, 0])
        shares = []
        for row, (top, _) in sorted(watched.best.items()):
            scores = np.concatenate(watched.scores[row])
            shares.append(np.mean(scores > top - behind[row] + 1e-6 * abs(top)))
            self.repeatable &= not abs(again[row, 1] - top) > 1e-4 * abs(top) + _NOISELESS * scores.std()
        self.outranked.append(np.array(shares))


def _searched(score: PlanScorer, steps: int, noise: Noise) -> tuple[Array, int]:
    """The score of the best plan that a few plain searches find, and how many actions the best search's plans have."""
    counts = (steps, steps // _HELD_STEPS, 1)
    searches = [HeldCEM(CEM(count, _SAMPLES, iterations=min(count, _ITERATIONS)), steps) for count in counts]
    found = np.stack([search.plan(score, None, noise)[0] for search in searches], 1)
    # One draw picks and another values, so that a stochastic model's luck is not taken for a better plan.
    scores = score(found)
    best = found[np.arange(len(found)), scores.argmax(1)]
    return score(best[:, None])[:, 0], counts[int(scores.mean(0).argmax())]


@dataclass(frozen=True, eq=False)
class Dreamer:
    """A model, and one real state of each of some episodes to act from."""

    runtime: Runtime
    start: Nest
    space: Actions
    discount: float
    streams: Streams

    @staticmethod
    def of(
        runtime: Runtime, episodes: Episodes, latents: Nest, space: Actions, discount: float, streams: Streams
    ) -> "Dreamer":
        """`latents` are those of the `episodes`. Each dream starts in the first third of one."""
        steps = streams.generator("dreams").integers(1 + episodes.lengths // 3)
        return Dreamer(runtime, nests.take(latents, episodes.first_frames + steps), space, discount, streams)

    @property
    def rows(self) -> Array:
        return np.arange(nests.rows(self.start))

    def scorer(self, latent: Nest) -> PlanScorer:
        return PlanScorer.of(self.runtime, latent, self.space, self.discount)

    def earned(self, subject: Subject, steps: int, seen: "_Seen | None" = None) -> Array:
        """The score of the subject's planner or policy, acting in the model."""
        return plan_value(self.runtime, self._acted(subject, steps, seen), self.discount)

    def _acted(self, subject: Subject, steps: int, seen: "_Seen | None") -> Iterator[Transition]:
        latent, memory, runtime = self.start, None, self.runtime.acting_by(subject.policy)
        acting = replace(self, runtime=runtime)
        for step in range(steps):
            runtime.seed(self.streams, "dream", step)
            score = acting.scorer(latent)
            watched = Recorded(score, self.rows) if seen and subject.planner and step < _WATCHED_STEPS else None
            shown = (watched or score) if seen else None
            plans, memory = decide(subject, score, memory, self.streams.noise("planner", self.rows, step), shown)
            if seen and watched:
                seen.note(step, watched, plans, memory is not None)
            action = runtime.put(self.space.clip(np.nan_to_num(plans[:, 0])))
            following = nests.copy(runtime.predict(latent, action))
            yield latent, action, following
            latent = following


def mostly_gains(changed: Array, agent: Array) -> bool:
    """Whether a change gains in most dreams that it alters. Their scores are too skewed for a mean of so few."""
    gains, losses = (changed > agent).sum(), (changed < agent).sum()
    return bool(changed.mean() > agent.mean() and gains > max(_ODDS_OF_GAINING * losses, len(agent) / 4))


def dream(subject: Subject, dreamer: Dreamer) -> Dreams:
    steps, seen = int(np.clip(2 * subject.horizon, *_STEPS)), _Seen()
    start, rows, space, streams = dreamer.start, dreamer.rows, dreamer.space, dreamer.streams
    agent, score = dreamer.earned(subject, steps, seen), dreamer.scorer(start)
    random = space.from_uniform(streams.generator("plans").random((len(rows), _RANDOM_PLANS, steps, *space.shape)))
    promised = to_host(dreamer.runtime.head("value", start)).astype(np.float64) if subject.model.has("value") else None
    searched, moves = _searched(score, steps, streams.noise("reference", rows))
    outranked = np.mean(seen.outranked, 0) if seen.outranked else None
    conduct = Conduct(seen.decisions, space, seen.repeatable, seen.not_finite / max(len(seen.decisions), 1))
    return Dreams(steps, moves, agent, searched, score(random).mean(1), promised, outranked, conduct)
