"""pytorch_mppi controllers."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from worldprobe.core import nests
from worldprobe.core.arrays import Array, is_torch, to_host
from worldprobe.core.errors import InputError, optional
from worldprobe.core.global_generators import seed_torch
from worldprobe.core.model import WorldModel
from worldprobe.core.planners import Scorer, replanning
from worldprobe.core.randomness import Noise
from worldprobe.core.scorers import model_behind

_WORST_COST = 1e30


@dataclass(frozen=True)
class PytorchMPPI:
    """Your own `pytorch_mppi` controller (MPPI, SMPPI or KMPPI) as a planner.

    Each episode drives a copy of it, whose sampling, weighting and warm start are its own. Only its
    rollout costs come from the scorer, which is what lets audits and swaps work. The environment gets what the
    controller's dynamics get: its command times `u_scale`.
    """

    controller: Any
    horizon: int = 0
    samples: int = 0

    def __post_init__(self) -> None:
        library = optional("pytorch_mppi.mppi", "mppi")
        if not isinstance(self.controller, library.MPPI):
            raise InputError(f"PytorchMPPI takes a pytorch_mppi.MPPI, not {type(self.controller).__name__}.")
        plain = library.SpecificActionSampler.specific_dynamics
        if getattr(type(self.controller.specific_action_sampler), "specific_dynamics", plain) is not plain:
            raise InputError(
                "The controller's specific_action_sampler has dynamics of its own, and here one model scores every "
                "plan. Move them into the model, or drive the controller through wp.PerEpisode."
            )
        object.__setattr__(self, "horizon", self.horizon or self.controller.T)
        object.__setattr__(self, "samples", self.samples or self.controller.K)

    @property
    def replan_every(self) -> int:
        return min(int(self.controller.u_per_command), self.horizon)

    def model(self, **more: Any) -> WorldModel:
        """The controller's own dynamics and running cost. `more` adds parts, such as `observe`."""
        controller = self.controller
        if controller.step_dependency or (controller.terminal_state_cost is not None and "value" not in more):
            raise InputError(
                "Costs that depend on the step or on the whole trajectory have no counterpart here. Pass value= for "
                "a terminal cost (negated), or write the WorldModel yourself with the step in the latent."
            )
        parts: dict[str, Any] = {
            "predict": lambda state, action: controller.F(state, action),
            "reward": lambda state, action, following: -controller.running_cost(following, action).reshape(len(state)),
        }
        return WorldModel(**parts | more, arrays="torch", device=controller.d, dtype=controller.dtype)

    def plan(self, score: Scorer, memory: Any, noise: Noise) -> tuple[Array, Any]:
        return replanning(self._search, self.replan_every, score, memory, noise)

    def _search(self, score: Scorer, twins: Any, noise: Noise) -> tuple[Array, Any]:
        """Each copy draws its candidates, all are scored together, and each copy then weighs its own."""
        seeds = noise.seeds()
        twins = twins or [self._twin(seed) for seed in noise.seeds()]
        states = self._states(score, len(twins))
        candidates = np.stack([_candidates(*each) for each in zip(twins, states, seeds, strict=True)])
        costs = np.minimum(self._costs(score, candidates), _WORST_COST)
        return np.stack([_command(*each) for each in zip(twins, costs, strict=True)]), twins

    def _states(self, score: Scorer, count: int) -> Array:
        """What each copy is told. Only a sampler of the user's reads it."""
        if self.controller.specific_action_sampler is None:
            return np.zeros((count, self.controller.nx))
        return nests.flatten(model_behind(score).latents())[:, : self.controller.nx]

    def _costs(self, score: Scorer, candidates: Array) -> Array:
        controller, draws = self.controller, range(self.controller.M)
        costs = -np.mean([score(candidates) for _ in draws], axis=0)
        if controller.M > 1 and controller.rollout_var_cost:
            spread = np.var([model_behind(score).rewards(candidates) for _ in draws], axis=0, ddof=1)
            weights = controller.rollout_var_discount ** np.arange(self.horizon)
            costs += controller.rollout_var_cost * np.nan_to_num(spread @ weights, nan=_WORST_COST)
        return np.asarray(costs)

    def _twin(self, seed: int) -> Any:
        twin = copy.copy(self.controller)
        vars(twin).update({name: value.clone() for name, value in vars(twin).items() if is_torch(value)})
        twin.specific_action_sampler = copy.copy(twin.specific_action_sampler)
        if (self.horizon, self.samples) != (twin.T, twin.K):
            twin.change_horizon(self.horizon)
            twin.K = self.samples
            if hasattr(twin, "theta"):  # KMPPI keeps its support points as dense in time as they were
                twin.num_support_pts = max(2, round(twin.num_support_pts * self.horizon / self.controller.T))
                twin.theta = twin.theta.new_zeros(twin.num_support_pts, twin.nu)
                twin.prepare_vmap_interpolation()
        seed_torch(seed)
        twin.reset()
        return twin


def _candidates(twin: Any, state: Array, seed: int) -> Array:
    """The first half of `command`."""
    seed_torch(seed)
    twin.state, twin.info = twin.U.new_tensor(state), None
    twin.shift_nominal_trajectory()
    type(twin)._compute_perturbed_action_and_noise(twin)
    return to_host(twin.u_scale * twin.perturbed_action)


def _command(twin: Any, costs: Array) -> Array:
    """The second half, on the candidates that were drawn. It gives the whole plan."""
    drawn, asked = twin.perturbed_action, []

    def rollout_costs(plans: Any) -> Any:
        asked.append(plans is drawn)
        return plans.new_tensor(costs), None, None

    twin._compute_perturbed_action_and_noise, twin._compute_rollout_costs = lambda: None, rollout_costs
    first = twin.command(twin.state, shift_nominal_trajectory=False).reshape(-1, twin.nu)
    if asked != [True]:
        raise InputError("The controller does not score its candidates as MPPI does. Drive it through wp.PerEpisode.")
    rest = twin.get_action_sequence()[len(first) :]
    return np.vstack([to_host(twin.u_scale * part) for part in (first, rest)])
