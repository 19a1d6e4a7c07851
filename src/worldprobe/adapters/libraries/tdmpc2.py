"""TD-MPC2's world model and its planner."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from worldprobe.adapters.libraries.conventions import action_codecs, symexp, two_hot_mean
from worldprobe.core import arrays
from worldprobe.core.arrays import Tensor
from worldprobe.core.errors import InputError, optional, require_count
from worldprobe.core.model import WorldModel
from worldprobe.core.planners import Sampler, Scorer, best_few, weighted_mean
from worldprobe.core.randomness import Noise

_DIVERGED = -1e30
_ROUNDS, _MORE_ROUNDS, _MANY_MOTORS = 6, 2, 20
"""It searches for 6 rounds, and for 2 more from 20 action dimensions on."""


def _task_of(config: Any, task: int | None) -> int | None:
    if not getattr(config, "multitask", False):
        return task
    if task is None or not 0 <= task < len(config.tasks):
        raise InputError(f"This TD-MPC2 model has {len(config.tasks)} tasks. Say which one, with task=.")
    return task


def from_tdmpc2(model: Any, action_space: Any, task: int | None = None) -> WorldModel:
    """Describe an object with TD-MPC2's `cfg`, `encode`, `next`, `reward`, `Q`, `pi` and `termination`.

    For a multitask model, the environment may have the task's own sizes or the padded ones. Actions that the task
    does not have are masked.

    The terminal value is the mean of all Q heads at the prior's mean action. TD-MPC2 draws two heads
    and one action at random, which here would rank plans in different chunks by different heads.
    """
    config, (inward, outward), pad = (
        model.cfg,
        action_codecs(action_space),
        optional("torch", "torch").nn.functional.pad,
    )
    task, multitask = _task_of(config, task), getattr(config, "multitask", False)
    motors = int(np.prod(action_space.shape))

    def padded(values: Tensor, width: int) -> Tensor:
        return pad(values, (0, width - values.shape[-1]))

    def seen(observation: Tensor) -> Tensor:
        return padded(observation, config.obs_shape["state"][0]) if multitask else observation

    def sent(action: Tensor) -> Tensor:
        return padded(inward(action), config.action_dim) * model._action_masks[task] if multitask else inward(action)

    def scalar(logits: Tensor) -> Tensor:
        if config.num_bins > 1:
            return two_hot_mean(logits, config.vmin, config.vmax)
        return symexp(logits[..., 0]) if config.num_bins else logits[..., 0]

    def which(like: Tensor) -> Any:
        return like.new_full((1,), task).long() if multitask else task

    def value(latent: Tensor) -> Tensor:
        action = model.pi(latent, which(latent))[1]["mean"]
        return scalar(model.Q(latent, action, which(latent), return_type="all")).mean(0)

    def done(latent: Tensor) -> Tensor:
        return model.termination(latent, which(latent))[:, 0] > 0.5

    def observe(latent: Tensor, action: Tensor, observation: Tensor) -> Tensor:
        return model.encode(seen(observation), which(observation))

    return WorldModel(
        observe=observe,
        predict=lambda latent, action: model.next(latent, sent(action), which(latent)),
        reward=lambda latent, action, following: scalar(model.reward(latent, sent(action), which(latent))),
        done=done if getattr(config, "episodic", False) else None,
        value=value,
        prior=lambda latent: outward(model.pi(latent, which(latent))[0][:, :motors]),
        arrays="torch",
    )


@dataclass(frozen=True)
class TDMPC2Planner(Sampler):
    """TD-MPC2's planner, as at evaluation. `TDMPC2Planner.of(agent)` takes every setting from your agent.

    It refits a Gaussian to its weighted elites, and acts on one elite drawn by weight.

    Attributes:
        iterations: By default 6, or 8 from 20 action dimensions on.
        prior_samples: How many of the candidates follow the model's `prior`.
        temperature: It multiplies the scores, so a higher one is greedier.
        min_std, max_std: In half-ranges of the action.
    """

    _takes_tensors: ClassVar[bool] = True
    horizon: int = 3
    samples: int = 512
    discount: float = 0.99
    iterations: int | None = None
    elites: int = 64
    prior_samples: int = 24
    temperature: float = 0.5
    min_std: float = 0.05
    max_std: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("prior_samples", self.prior_samples, least=0)

    @staticmethod
    def of(agent: Any, task: int | None = None) -> "TDMPC2Planner":
        """From a `TDMPC2` agent, or from its world model alone."""
        config, task = agent.cfg, _task_of(agent.cfg, task)
        multitask = getattr(config, "multitask", False)
        if hasattr(agent, "discount"):
            discount, iterations = float(agent.discount[task] if multitask else agent.discount), config.iterations
        else:
            length = config.episode_lengths[task] if multitask else config.episode_length
            discount = float(np.clip(1 - config.discount_denom / length, config.discount_min, config.discount_max))
            # An agent raises this in the configuration that it shares with its model, so only the default is raised.
            more = config.iterations == _ROUNDS and config.action_dim >= _MANY_MOTORS
            iterations = config.iterations + _MORE_ROUNDS * more
        return TDMPC2Planner(
            config.horizon,
            config.num_samples,
            discount,
            iterations,
            config.num_elites,
            config.num_pi_trajs,
            config.temperature,
            config.min_std,
            config.max_std,
        )

    def search(self, score: Scorer, memory: Any, noise: Noise) -> tuple[Tensor, Any]:
        space = score.actions
        if space.discrete:
            raise InputError("TD-MPC2's planner needs Box actions. Use wp.CEM for Discrete ones.")
        followers = min(self.prior_samples, self.samples // 2)
        proposed = score.proposals(followers, self.horizon) if followers else None
        shape = (self.samples - (0 if proposed is None else followers), self.horizon, *space.shape)
        draws = noise.normal(*shape)
        library, (low, high) = arrays.namespace(draws), space.bounds(draws)
        mean, radius = self.warm_mean(space, memory, draws), (high - low) / 2
        deviation = library.broadcast_to(self.max_std * radius, mean.shape)
        for done in range(self.iterations or _ROUNDS + _MORE_ROUNDS * (space.low.size >= _MANY_MOTORS)):
            plans = space.clip(mean[:, None] + deviation[:, None] * (noise.normal(*shape) if done else draws))
            if proposed is not None:
                plans = library.concatenate([proposed, plans], 1)
            scores = score(plans).clip(_DIVERGED, None)
            top = best_few(scores, self.elites)
            elites, scores = arrays.by_row(plans, top), arrays.by_row(scores, top)
            weights = library.exp(self.temperature * (scores - scores[:, :1]))
            weights = weights / weights.sum(1)[:, None]
            mean = weighted_mean(elites, weights)
            spread = weighted_mean((elites - mean[:, None]) ** 2, weights) ** 0.5
            deviation = library.clip(spread, self.min_std * radius, self.max_std * radius)
        return arrays.by_row(elites, (noise.uniform(1) >= weights.cumsum(1)[:, :-1]).sum(1)), mean
