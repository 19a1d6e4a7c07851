"""Paired closed-loop conditions, each run once."""

from dataclasses import dataclass, field

import numpy as np

from worldprobe.core import stats
from worldprobe.core.keeping import Store, job_store, keeping
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.engine.behaviours import Agent
from worldprobe.engine.loop import Runs
from worldprobe.engine.runs import run_episodes


@dataclass(frozen=True, eq=False)
class Trials:
    """Episodes on which any number of agents can be run. Equal agents share a run: start anew if weights change."""

    episodes: int = 100
    seed: int | Streams = 0
    done: list[tuple[Agent, Runs]] = field(default_factory=list)
    store: Store = field(default_factory=job_store, repr=False)

    def run(self, agent: Agent | Subject, label: str = "agent") -> Runs:
        agent = Agent(agent) if isinstance(agent, Subject) else agent
        for known, runs in self.done:
            if known == agent:
                return runs
        with keeping(self.store):
            runs = run_episodes(agent.subject, self.episodes, seed=self.seed, behaviour=agent, label=label)
        self.done.append((agent, runs))
        return runs

    def gain(self, treated: Agent | Subject, control: Agent | Subject, alpha: float = stats.ALPHA) -> Estimate:
        return stats.paired(self.run(treated).outcomes, self.run(control).outcomes, alpha)

    def repeatable(self, subject: Subject) -> bool:
        """The control: a few episodes, run twice, end the same."""
        first, second = (run_episodes(subject, 4, seed=self.seed, label="control").returns for _ in range(2))
        return np.array_equal(first, second, equal_nan=True)
