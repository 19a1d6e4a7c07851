"""What the closed loop needs from an environment, and what a user's batched simulator provides."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Noise

LONGEST_EPISODE = 1000
"""Where the episodes of an environment with no time limit are stopped."""


@runtime_checkable
class Simulator(Protocol):
    """A simulator that advances many episodes at once, with its whole state in a nest of NumPy arrays.

    It draws every random number from `noise`, which has one stream per row. Optional extras are
    `state_names`, `observation_names`, `success(state) -> [B]`, `progress(state) -> [B]`, and `block`,
    the number of episodes to advance together (250 by default).
    """

    @property
    def action_space(self) -> Any: ...

    @property
    def max_steps(self) -> int: ...

    def reset(self, noise: Noise) -> Nest:
        """The first state of `len(noise)` episodes."""

    def observe(self, state: Nest, noise: Noise) -> Nest: ...

    def step(self, state: Nest, action: Array, noise: Noise) -> tuple[Nest, Array, Array]:
        """The next state, the reward `[B]`, and whether the task has ended `[B]`."""


class Step(NamedTuple):
    """Attributes:
    lacks_final_observation: The finished rows whose observation or true state is already the next episode's.
    """

    state: Any
    observation: Nest
    reward: Array
    terminated: Array
    truncated: Array
    success: Array
    lacks_final_observation: Array | None = None


class Move(NamedTuple):
    """What the agent wanted, what was sent, and what came of it."""

    wanted: Array
    action: Array
    step: Step


class Branches(NamedTuple):
    """R plans run for H steps. After a branch ends, its observation repeats and its rewards are 0."""

    observations: list[Nest]
    """One nest `[R, ...]` per step."""
    rewards: Array
    """`[R, H]`."""
    ended: Array
    """`[R, H]`: whether the task has terminated by the end of each step."""
    progress: Array | None
    """`[R]`: true progress at the end, if the user can measure it."""
    steps: Array
    """`[R]`: H, or fewer if the environment would go no further."""
    in_time: Array
    """`[R]`: the steps within the episode's time limit. Later ones earn nothing."""


class World(Protocol):
    """Any environment, as the engine sees it."""

    actions: Actions
    block: int
    """How many episodes advance together."""
    has_success: bool
    observation_names: tuple[str, ...]
    state_names: tuple[str, ...]

    @property
    def time_limit(self) -> int | None:
        """The user's or the environment's own bound on an episode, if there is one."""

    @property
    def max_steps(self) -> int: ...

    def reset(self, noise: Noise) -> tuple[Any, Nest]: ...

    def step(self, state: Any, action: Array, alive: Array, noise: Noise) -> Step:
        """Advance the episodes that are `alive`. What is returned for the others is ignored."""

    def true_state(self, state: Any) -> Array | None: ...

    @property
    def branching(self) -> str:
        """How states are copied. Raises `CannotBranch` if no way reproduces the environment."""

    def branch(self, state: Any, rows: Array, plans: Array, noise: Noise) -> Branches:
        """Run plan i from the state of episode `rows[i]`, with fresh luck, and leave `state` as it is."""

    def reseed(self, state: Any, noise: Noise) -> None:
        """Give new luck from here on to an environment that keeps a generator of its own."""

    def settings(self) -> str | None:
        """A hash of what an environment holds once it is made, such as what it has read from a file."""

    def close(self) -> None: ...
