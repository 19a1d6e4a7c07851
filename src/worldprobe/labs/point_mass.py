"""The point-mass laboratory: every instrument, on a system small enough to understand."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

import worldprobe as wp
from worldprobe.labs import point_mass_world as world
from worldprobe.labs.point_mass_world import DT, TEST, TRAIN, VALIDATION, Array, Dynamics, Encoder

MARGIN = 0.01
"""In cost. The default, 5% of the gap to the floor, would dwarf every effect here."""
PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
SPLIT = (TRAIN, VALIDATION, TEST)


def two_observations(latent: Array | None, action: Array | None, observation: Array) -> Array:
    return np.hstack([observation, observation if latent is None else latent[:, :1]])


def with_nuisance(latent: Array | None, action: Array | None, observation: Array) -> Array:
    """The encoder, with a third coordinate that nothing reads."""
    return np.hstack([Encoder(DT)(latent, action, observation), np.sin(5 * observation)])


@dataclass(frozen=True)
class PointMassLab:
    """Each experiment is a property, run when first asked for."""

    episodes: int = world.PUBLISHED_RUNS
    fault_dt: float = 0.12
    seed: int | None = None
    """By default closed-loop runs use the published seeds."""

    def __post_init__(self) -> None:
        if self.episodes < 2 or not 0 < self.fault_dt < np.inf:
            raise wp.InputError("The lab needs at least 2 episodes, and a positive number of seconds as the faulty dt.")

    agent = world.agent()

    @cached_property
    def logs(self) -> wp.Episodes:
        return world.logs()

    def probe_of(self, encoder: Callable[..., Array]) -> wp.Probes:
        subject, seed = self.agent.with_parts(observe=encoder), world.seeded("shuffle", 7)
        return wp.probe(subject, ["velocity"], self.logs, split=SPLIT, first_step=1, penalties=PENALTIES, seed=seed)

    @cached_property
    def probe(self) -> wp.Probes:
        return self.probe_of(Encoder(DT))

    @cached_property
    def nuisance_probe(self) -> wp.Probes:
        targets = {"sin(5 x observation)": lambda episode: np.sin(5 * episode.observations[:, 0])}
        return wp.probe(self.agent.with_parts(observe=with_nuisance), targets, self.logs, split=SPLIT, penalties=[10.0])

    @cached_property
    def nuisance_sweep(self) -> wp.DoseResponse:
        low, high = (wp.States(self.logs, np.array([1]), np.array([[0.30, 0.10, value]])) for value in (0.0, 1.0))
        bench = wp.Decisions(
            self.agent.with_parts(observe=with_nuisance), low, banks=1, seed=world.seeded("planner", 77)
        )
        return wp.dose_sweep(bench, wp.Latent(units=2), high, np.linspace(0, 1, 8))

    def rollouts(self, dt: float) -> wp.Rollouts:
        """From true test states, so that the encoder plays no part."""
        true = [wp.Episode(episode.states, episode.actions) for episode in self.logs[TEST]]
        subject = wp.Subject(wp.WorldModel(predict=Dynamics(dt)), episodes=wp.Episodes(true, self.logs.state_names))
        return wp.rollouts(subject, horizon=world.STEPS, start=0)

    @cached_property
    def pair(self) -> tuple[wp.States, wp.States]:
        return wp.match(self.logs[[TEST[0], TEST[2]]], on=["position"], pairs=1, same_step=True)

    @cached_property
    def dose(self) -> wp.DoseResponse:
        (base, source), others = self.pair, wp.States.sample(self.logs[TRAIN], 900, wp.Streams())
        bench = wp.Decisions(self.agent, base, banks=1, reference=others, seed=world.seeded("planner", 4242))
        return wp.dose_sweep(bench, wp.Latent(units=1), source, np.linspace(0, 1.5, 16))

    @cached_property
    def trials(self) -> wp.Trials:
        return wp.Trials(self.episodes, world.published_streams() if self.seed is None else self.seed)

    def swap(self, subject: wp.Subject, **parts: Any) -> wp.Substitution:
        return wp.substitute(subject, trials=self.trials, margin=MARGIN, **parts)

    @cached_property
    def faults(self) -> wp.Substitution:
        return self.swap(self.agent, perception=Encoder(self.fault_dt), dynamics=Dynamics(self.fault_dt))

    @cached_property
    def oracle(self) -> wp.Substitution:
        return self.swap(self.agent, perception=wp.Oracle(), dynamics=Dynamics(self.fault_dt))

    @cached_property
    def horizon(self) -> wp.Substitution:
        return self.swap(self.agent, planner=wp.RandomShooting(horizon=3, samples=64))

    @cached_property
    def repairs(self) -> wp.Substitution:
        """From both faults, putting the right parts back."""
        broken = self.agent.with_parts(observe=Encoder(self.fault_dt), predict=Dynamics(self.fault_dt))
        return self.swap(broken, perception=Encoder(DT), dynamics=Dynamics(DT))

    @property
    def conditions(self) -> dict[str, wp.Runs]:
        return {
            "baseline": self.faults.cells[()],
            "perception_fault": self.faults.cells["perception",],
            "oracle_perception": self.oracle.cells["perception",],
            "dynamics_fault": self.faults.cells["dynamics",],
            "short_horizon": self.horizon.cells["planner",],
            "both_faults": self.faults.cells["perception", "dynamics"],
            "dynamics_fault_oracle_perception": self.oracle.cells["perception", "dynamics"],
        }

    def contrasts(self, alpha: float = 0.05) -> dict[str, wp.Estimate]:
        """Paired differences in cost."""
        (_, base), *others = self.conditions.items()
        interaction = self.faults.interaction("perception", "dynamics", alpha=alpha)
        assert interaction is not None and self.horizon.matched is not None
        gains = {name: wp.stats.paired(runs.returns, base.returns, alpha) for name, runs in others}
        gains |= {"interaction": interaction}
        gains |= {"short_horizon_matched": wp.stats.paired(self.horizon.matched.returns, base.returns, alpha)}
        return {name: gain.mapped(-1) for name, gain in gains.items()}

    def tested(self, alpha: float = 0.05) -> dict[str, wp.Estimate]:
        """The contrasts, with the chance of any false sign held to `alpha`."""
        return wp.stats.holm(self.contrasts, alpha)

    def figures(self) -> dict[str, Any]:
        """The laboratory's numbers at full precision."""
        scores, errors = self.probe["velocity"], self.rollouts(self.fault_dt)
        methods = {"intercept": "constant", "linear": "probe", "shuffled": "shuffled targets", "rotated": "rotation"}
        base, source = (wp.latents(self.agent, states.episodes)[states.frames[0]].tolist() for states in self.pair)
        return {
            "probe": {"penalty": scores.penalty} | {key: scores.score(name).value for key, name in methods.items()},
            "nuisance": {
                "r2": self.nuisance_probe.scores[0].score().value,
                "action": self.nuisance_sweep.response()[0],
            },
            "rollout": {
                "teacher_forced": errors.error("teacher-forced", "mae")[:, 0].tolist(),
                "recursive": errors.error("recursive", "mae")[:, 0].tolist(),
            },
            "closed_loop": {name: (-runs.returns).tolist() for name, runs in self.conditions.items()},
            "dose": {
                "step": int(self.pair[0].frames[0]),
                "base": base,
                "source": source,
                "doses": self.dose.doses.tolist(),
                "actions": self.dose.response().tolist(),
            },
        }

    def restored(self, subject: wp.Subject, **parts: Any) -> Array:
        """The costs of a faulty agent with one part put back, run afresh."""
        (part,) = parts
        again = wp.substitute(
            subject, trials=replace(self.trials, episodes=min(self.episodes, 50), done=[]), margin=MARGIN, **parts
        )
        return -again.cells[part,].returns
