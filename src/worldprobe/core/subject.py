"""The subject of a diagnosis: a model, the way it acts, and where its experience comes from."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import gymnasium as gym

from worldprobe.core.actions import Actions
from worldprobe.core.environments import action_space_of, make_env
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.model import Function, Part, WorldModel
from worldprobe.core.planners import Planner
from worldprobe.core.resampling import on_clock


@dataclass(frozen=True)
class Deployed:
    """The agent as it really runs: `reset()` starts an episode, and `act(observation)` returns one action."""

    reset: Callable[[], object]
    act: Callable[[Any], Any]


@dataclass(frozen=True)
class Subject:
    """An agent to examine. It needs an environment, logged episodes, or both.

    Attributes:
        planner: `CEM`, `MPPI`, `RandomShooting`, `PerEpisode`, or any object that follows `Planner`.
        policy: `latent -> action`, in place of a planner.
        env: A Gymnasium id; a function that makes an environment, a vector of them or a `dm_env`; a JAX simulator;
            an Isaac Lab or ManiSkill environment; or a batched `Simulator`.
        action_repeat: How many of the environment's steps each action is held for. Their rewards are summed.
            A MuJoCo Playground simulator's configured repeat applies by default.
        episodes: Logs. Beside an environment they are taken to be the model's training data.
        action_space: A Gymnasium space, where the environment has none or an unbounded one.
        max_steps: Ends episodes early. By default the environment's own limit holds, or 1,000 steps if it has none.
        discount: The discount that `value` was trained with. By default, the planner's.
        success: The key of a step's `info` that says the task is solved. The outcome of an episode
            is then success, not return.
        state: `env -> array`, the true state of a Gymnasium environment. Found without help for
            classic control, MuJoCo, dm_control, MJX and Brax.
        progress: `env -> number`, higher nearer the goal. The audit of a model with no reward holds
            its distance against this, or else against the environment's reward.
        deployed: Your real agent, to check that this description acts as it does.
        metrics: Your own scores of pictures, by name: `(imagined frames, real frames) -> [B]`, such as LPIPS.
    """

    model: WorldModel
    _: KW_ONLY
    planner: Planner | None = None
    policy: Function | None = None
    env: Any = None
    action_repeat: int = 1
    episodes: Given | None = None
    action_space: Any = None
    max_steps: int | None = None
    discount: float | None = None
    success: str | None = None
    state: Callable[[Any], Any] | None = None
    progress: Callable[[Any], float] | None = None
    deployed: "Deployed | None" = None
    metrics: Mapping[str, Function] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.model, WorldModel):
            raise InputError(f"Subject takes a WorldModel first, not {type(self.model).__name__}.")
        if self.env is None and self.episodes is None:
            raise InputError("The subject has no experience to examine. Give Subject env=, episodes= or both.")
        if self.episodes is not None:
            object.__setattr__(self, "episodes", Episodes.of(self.episodes))
        require_count("action_repeat", self.action_repeat)
        if self.max_steps is not None:
            require_count("max_steps", self.max_steps)
        if self.discount is not None and not 0 < self.discount <= 1:
            raise InputError(f"discount must be above 0 and at most 1, not {self.discount!r}.")
        if not (isinstance(self.metrics, Mapping) and all(map(callable, self.metrics.values()))):
            raise InputError('metrics= takes functions by name, as in {"lpips": lambda imagined, real: ...}.')
        if self.policy is not None:
            Part("policy", self.policy)
        if self.planner is not None:
            self._check_planner()

    def _check_planner(self) -> None:
        if self.policy is not None:
            raise InputError("The subject has both a planner and a policy. Keep the one that chooses its actions.")
        if not (hasattr(self.planner, "plan") and hasattr(self.planner, "horizon")):
            raise InputError(
                "planner= needs a horizon and a plan(score, memory, noise) method. "
                "Wrap a planner written for one episode in wp.PerEpisode."
            )
        if not self.model.has_objective:
            raise InputError("The planner has nothing to score plans by. Give WorldModel reward=, value= or distance=.")

    @cached_property
    def logs(self) -> Episodes | None:
        """The logged episodes, or a sample of very large logs, on the model's clock."""
        return None if self.episodes is None else self.aligned(Episodes.of(self.episodes).sample())

    def aligned(self, episodes: Given) -> Episodes:
        """Episodes as the model must get them: finite, at its `dt`, and with actions in the environment's units."""
        data = Episodes.of(episodes).require_finite()
        first = data.items[0]
        if first.multi_discrete:
            return _as_labels(on_clock(data, self.model.dt))
        may_be_labels = first.actions.ndim == 2 and not (first.actions % 1).any()
        if (data.actions_normalised or may_be_labels) and (space := self._declared_space()) is not None:
            if isinstance(space, gym.spaces.MultiDiscrete):
                return _as_labels(on_clock(_as_labels(data), self.model.dt))
            if data.actions_normalised:
                data = data.in_units_of(Actions.of(space))
        return on_clock(data, self.model.dt)

    def _declared_space(self) -> Any:
        if self.action_space is not None or self.env is None:
            return self.action_space
        env = make_env(self.env)
        if env is not self.env and isinstance(env, gym.Env | gym.vector.VectorEnv):
            env.close()
        return action_space_of(env)

    @property
    def acts(self) -> bool:
        """Whether the agent can be run in closed loop."""
        return self.env is not None and (self.planner is not None or self.policy is not None)

    @property
    def horizon(self) -> int:
        """How far ahead the agent imagines; 10 steps if it has no planner."""
        return self.planner.horizon if self.planner else 10

    @property
    def gamma(self) -> float:
        return self.discount or getattr(self.planner, "discount", 1.0)

    def with_parts(self, **parts: Any) -> "Subject":
        """This subject with some of the model's functions replaced."""
        return replace(self, model=replace(self.model, **parts))


def _as_labels(data: Episodes) -> Episodes:
    if all(item.multi_discrete for item in data):
        return data
    return replace(data, items=[replace(item, multi_discrete=True) for item in data])
