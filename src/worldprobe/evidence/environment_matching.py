"""Whether the returns of two subjects count the same thing, and a common environment where they do not."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from worldprobe.core import nests, stats
from worldprobe.core.errors import InputError
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.engine.behaviours import Random
from worldprobe.engine.loop import Runs
from worldprobe.engine.runs import run_episodes

PROBE_EPISODES, AGENT_PROBE_EPISODES = 32, 4
FALSE_REFUSAL_RATE = 0.001
"""The probability of refusing two environments that differ only in their random draws."""
_RELATIVE_TOLERANCE = 1e-5
_NEGLIGIBLE_DIFFERENCE = 0.01
"""Returns within this fraction of each other count as tied, as under a slightly different physical constant."""


class EnvironmentMatch(Enum):
    SAME_OUTCOMES = auto()
    OTHER_REWARDS = auto()
    """The observations are the same, so the subject can run in the reference environment."""
    OTHER_TRAJECTORIES = auto()
    """The observations differ, and neither environment pays systematically more."""


def _run_random_episodes(subject: Subject, streams: Streams, count: int, record: bool) -> Runs:
    seed = streams.fresh("environment probe")
    return run_episodes(subject, count, seed=seed, behaviour=Random(), record=record, label="random actions")


def _are_close(first: Any, second: Any) -> bool:
    """Return whether two nests of arrays are equal up to single-precision round-off."""
    first_leaves, second_leaves = nests.leaves(first), nests.leaves(second)
    return len(first_leaves) == len(second_leaves) and all(
        np.shape(left) == np.shape(right)
        and np.allclose(left, right, _RELATIVE_TOLERANCE, _RELATIVE_TOLERANCE * np.abs(left * 1.0).max(), True)
        for left, right in zip(first_leaves, second_leaves, strict=True)
    )


@dataclass(frozen=True, eq=False)
class ReferenceEnvironment:
    """One subject's environment, with its outcomes under random actions. It holds no model."""

    env: Any
    runs: Runs
    streams: Streams

    @staticmethod
    def from_subject(subject: Subject, streams: Streams) -> "ReferenceEnvironment":
        return ReferenceEnvironment(subject.env, _run_random_episodes(subject, streams, PROBE_EPISODES, False), streams)

    def compare_with(self, subject: Subject, error_prefix: str, always_run_agent: bool = False) -> EnvironmentMatch:
        """Return how the environment of `subject` differs from this one under the same actions.

        Random actions may never reach a sparse reward. The agent is therefore run in both environments too, if their
        outcome is constant or `always_run_agent` is set.

        Raises:
            InputError: If random actions earn systematically more in one, and the observations differ too.
        """
        runs = _run_random_episodes(subject, self.streams, PROBE_EPISODES, False)
        if runs.unit != self.runs.unit:
            raise InputError(
                f"{error_prefix}, as one is scored by {self.runs.unit} and the other by {runs.unit}. "
                "Give both the same success=."
            )
        variants = subject, replace(subject, env=self.env)
        own, reference = (_run_random_episodes(variant, self.streams, 2, True).episodes for variant in variants)
        has_same_trajectories = bool(own and reference) and _are_close(
            *((data.observations, data.actions) for data in (own, reference) if data)
        )
        if _are_close(self.runs.outcomes, runs.outcomes):
            is_constant = np.ptp(runs.outcomes * 1.0) == 0
            if not (has_same_trajectories and subject.acts and (always_run_agent or is_constant)):
                return EnvironmentMatch.SAME_OUTCOMES
            seed = self.streams.fresh("environment probe")
            outcome_pair = (run_episodes(variant, AGENT_PROBE_EPISODES, seed=seed).outcomes for variant in variants)
            return EnvironmentMatch.SAME_OUTCOMES if _are_close(*outcome_pair) else EnvironmentMatch.OTHER_REWARDS
        if has_same_trajectories:
            return EnvironmentMatch.OTHER_REWARDS
        reference_outcomes, outcomes = stats.worst_for_missing(np.stack([self.runs.outcomes, runs.outcomes]))
        # A sign test, since the returns of random actions are too skewed for a mean of so few episodes.
        is_higher = (outcomes > reference_outcomes)[
            ~np.isclose(outcomes, reference_outcomes, _NEGLIGIBLE_DIFFERENCE, 0)
        ]
        higher_rate = stats.rate(int(is_higher.sum()), len(is_higher), FALSE_REFUSAL_RATE)
        if not higher_rate.low <= 0.5 <= higher_rate.high:
            raise InputError(
                f"{error_prefix}, as their environments differ: the same random actions get a {runs.unit} of "
                f"{reference_outcomes.mean():.3g} in one and {outcomes.mean():.3g} in the other. Give both the same "
                "env=, with no wrapper that changes the reward."
            )
        return EnvironmentMatch.OTHER_TRAJECTORIES
