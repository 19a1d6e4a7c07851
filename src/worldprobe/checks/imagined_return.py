"""For an agent with a policy: the return that it imagines, against the return that it gets."""

import math
from dataclasses import dataclass

import numpy as np

from worldprobe.checks.base import Check, Topic, Weight
from worldprobe.core import nests, stats, thresholds
from worldprobe.core.arrays import Array, to_host
from worldprobe.core.deadlines import stop_if_late
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import SEVERITY_ORDER, Component
from worldprobe.engine.deciding import policy_actions
from worldprobe.engine.imagination import encode
from worldprobe.engine.runs import run_episodes
from worldprobe.engine.runtime import running
from worldprobe.evidence.case import Need
from worldprobe.evidence.experience import Units, action_space, recorded, sample_rows
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, judged

SHORT_HORIZON = 15
"""The length of the rollouts on which a Dreamer-style policy is trained."""
MAX_SHORT_STARTS, MAX_EPISODE_STARTS = 1024, 64
EPISODE_START_FRACTION = 0.1
"""Whole-episode rollouts start within this fraction of an episode, so that a recurrent latent has some history."""
MAX_DRIFT_FRACTION = 0.5
"""Fault-free learned models drift over whole episodes, by up to a third of the return on the trained test agents.
A smaller gap than this fraction of the larger return is reported, but is no evidence of harm."""
_WHOLE_EPISODES = "over whole episodes"


@dataclass(frozen=True, eq=False)
class ReturnGap:
    """Imagined against real return over one horizon.

    Attributes:
        imagined, real: Cumulative reward from each start state, `[starts, steps]`.
        gap: Imagined less real return, in standard deviations of the real return.
        unit_name: What the independent units of `gap` are.
        span: The horizon in words, as in "over 15 steps".
    """

    imagined: Array
    real: Array
    gap: stats.Estimate
    unit_name: str
    span: str

    def build_claim(self) -> Claim:
        imagined, real = self.imagined[:, -1].mean(), self.real[:, -1].mean()
        is_drift = self.span == _WHOLE_EPISODES and math.isclose(imagined, real, rel_tol=MAX_DRIFT_FRACTION)
        return judged(
            "imagined-return",
            None if is_drift else Component.UNSEPARATED,
            self.gap,
            thresholds.IMAGINED_RETURN,
            "standard deviations of the real return",
            yes=f"The policy imagines {'more' if self.gap.value > 0 else 'less'} return than it gets {self.span}: "
            f"{imagined:.3g} against {real:.3g}.",
            no=f"The policy gets about the return that it imagines {self.span}.",
            question=f"the policy gets the return that it imagines {self.span}",
            units=self.unit_name,
            two_sided=True,
        )

    def build_chart(self) -> Chart:
        limits = [self.real[:, -1].min(), self.real[:, -1].max()]
        series = [
            Series("states", self.real[:400, -1], self.imagined[:400, -1], role="main"),
            Series("perfect", limits, limits, role="truth"),
        ]
        return Chart(f"Imagined against real return {self.span}", "scatter", "real return", "imagined return", series)


@dataclass(frozen=True, eq=False, repr=False)
class ImaginedReturn(Result):
    """`gaps` are in order of increasing horizon."""

    gaps: tuple[ReturnGap, ...]

    def section(self) -> Section:
        rows = [(gap.span, gap.imagined[:, -1].mean(), gap.real[:, -1].mean()) for gap in self.gaps]
        table = Table("Mean return", ("horizon", "imagined", "real"), rows)
        charts = [gap.build_chart() for gap in self.gaps]
        return Section("Imagined return", "", [table], charts, [self._select_claim()])

    def _select_claim(self) -> Claim:
        """Return the least favourable claim, so that the check passes only if it passes at every horizon."""
        claims = [gap.build_claim() for gap in reversed(self.gaps)]
        return min(claims, key=lambda claim: (SEVERITY_ORDER.index(claim.verdict), claim.component is None))


def _imagine_rewards(subject: Subject, data: Episodes, starts: Array, step_count: int, streams: Streams) -> Array:
    """Return the policy's imagined rewards from the transitions `starts` of `data`, `[starts, step_count]`."""
    space, rewards, survival = action_space(subject, data), np.zeros((len(starts), step_count)), np.ones(len(starts))
    with running(subject.model, subject.policy) as runtime:
        latent = nests.take(encode(runtime, data, streams), data.origin[starts])
        for step in range(step_count):
            stop_if_late()
            runtime.seed(streams, "dream", step)
            action = runtime.put(space.clip(np.nan_to_num(policy_actions(runtime, latent, space.shape))))
            previous_latent, latent = latent, runtime.predict(latent, action)
            rewards[:, step] = survival * to_host(runtime.head("reward", previous_latent, action, latent))
            if subject.model.has("done"):
                survival = survival * (1 - to_host(runtime.head("done", latent)))
    return rewards


def _measure_gap(subject: Subject, data: Episodes, horizon: int | None, streams: Streams, alpha: float) -> ReturnGap:
    """Compare imagined and real return over `horizon` steps or, if that is None, to the end of each episode."""
    assert data.rewards is not None
    max_length, rng = int(data.lengths.max()), streams.generator("starts")
    is_terminated = np.array([episode.ends_task for episode in data])[data.episode]
    if horizon is None:
        is_early = data.step <= EPISODE_START_FRACTION * data.lengths[data.episode]
        starts = sample_rows(np.flatnonzero(is_early), MAX_EPISODE_STARTS + len(data), rng)
        step_count, units, span = max_length, Units(data.episode, "episodes"), _WHOLE_EPISODES
    else:
        step_count = min(horizon, max_length)
        starts = sample_rows(np.flatnonzero(is_terminated | (data.remaining >= step_count)), MAX_SHORT_STARTS, rng)
        units, span = Units.of(data), f"over {step_count} steps"
    offsets = np.arange(step_count)
    is_real_step = offsets < data.remaining[starts, None]
    real = np.where(is_real_step, data.rewards[np.minimum(starts[:, None] + offsets, len(data.rewards) - 1)], 0.0)
    # After a real termination, only a model with a termination head is expected to stop by itself.
    is_imagined_step = is_real_step
    if subject.model.has("done"):
        is_within_limit = offsets < max_length - data.step[starts, None]
        is_imagined_step = is_real_step | (is_terminated[starts, None] & is_within_limit)
    imagined = np.where(is_imagined_step, _imagine_rewards(subject, data, starts, step_count, streams), 0.0)
    imagined, real = stats.worst_for_missing(imagined.cumsum(1)), real.cumsum(1)
    scale = max(real[:, -1].std(), 0.2 * abs(real[:, -1].mean()), 1e-12)
    gap = units.ratio(np.clip((imagined - real)[:, -1] / scale, -100, 100), np.ones(len(starts)), starts, alpha)
    return ReturnGap(imagined, real, gap, units.noun, span)


def imagined_return(
    subject: Subject,
    episodes: Given | None = None,
    *,
    horizon: int | None = None,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> ImaginedReturn:
    """Run the policy in imagination from states of its own `episodes`, and compare with what it really earned.

    By default the returns are compared over 15 steps and over whole episodes. `horizon` selects one length instead.
    """
    streams = Streams.of(seed)
    if horizon is not None:
        require_count("horizon", horizon)
    if episodes is None:
        episodes = recorded([run_episodes(subject, 50, seed=streams, record=True).episodes])
    data = subject.aligned(episodes)
    if subject.policy is None or not subject.model.has("reward") or data.rewards is None:
        raise InputError("Imagined return needs a policy, a reward head, and episodes with rewards.")
    horizons = [SHORT_HORIZON, None] if horizon is None else [horizon]
    return ImaginedReturn(
        tuple(_measure_gap(subject, data, length, streams, alpha / len(horizons)) for length in horizons)
    )


CHECK = Check(
    "imagined-return",
    lambda case: imagined_return(case.subject, case.own, seed=case.seed("imagined"), alpha=case.alpha),
    (Need.POLICY, Need.OWN_EPISODES, Need.REWARD_HEAD),
    weights={"imagined-return": Weight(Topic.LETDOWN)},
)
