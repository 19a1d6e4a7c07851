"""The user's world model, described as a few batched functions."""

import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from worldprobe.core import nests
from worldprobe.core.deadlines import stop_if_late
from worldprobe.core.errors import InputError, ModelCallError, require_count, user_code_error
from worldprobe.core.verdicts import Component

type Function = Callable[..., Any]

SIGNATURES = {
    "observe": ("latent", "last_action", "observation"),
    "predict": ("latent", "action"),
    "reward": ("latent", "action", "next_latent"),
    "done": ("latent",),
    "value": ("latent",),
    "distance": ("latent",),
    "decode": ("latent",),
    "prior": ("latent",),
    "members": ("latent", "action"),
    "policy": ("latent",),
}
PARTS = tuple(name for name in SIGNATURES if name != "policy")
COMPONENT_OF = {
    "observe": Component.PERCEPTION,
    "decode": Component.PERCEPTION,
    "predict": Component.DYNAMICS,
    "reward": Component.OBJECTIVE,
    "done": Component.OBJECTIVE,
    "value": Component.OBJECTIVE,
    "distance": Component.OBJECTIVE,
    "policy": Component.PLANNER,
    "prior": Component.PLANNER,
}

_IN_FORCE: ContextVar[Mapping[str, float] | None] = ContextVar("parameters", default=None)
"""The parameters of the model that is being called. They reach the user's function through any repair around it."""


class Part:
    """One of the user's functions, made safe to call.

    It gets copies of its inputs, since some models write to them, and gets `rng` and `parameters` only if it asks.
    """

    def __init__(self, name: str, function: Function, parameters: Mapping[str, float] | None = None) -> None:
        self.name, self.function, self.parameters = name, function, parameters
        expected = f"{name}({', '.join(SIGNATURES[name])})"
        if not callable(function):
            raise InputError(f"{name} must be a function, {expected}, but it is {type(function).__name__}.")
        try:
            signature = inspect.signature(getattr(function, "forward", function))
        except ValueError:  # compiled functions have no signature
            self.stochastic = self.takes_parameters = False
            return
        self.stochastic = "rng" in signature.parameters
        self.takes_parameters = bool(parameters) and "parameters" in signature.parameters
        keywords = [name for name, taken in (("rng", self.stochastic), ("parameters", self.takes_parameters)) if taken]
        try:
            signature.bind(*SIGNATURES[name], **dict.fromkeys(keywords))
        except TypeError as error:
            remedy = ""
            if parameters:
                remedy = " To get the parameters, end with an argument that is named parameters."
            elif "parameters" in signature.parameters:
                remedy = ' Declare them, as in WorldModel(parameters={"mass": 1.0}).'
            raise InputError(f"{name} is called as {expected}, which yours does not accept: {error}.{remedy}") from None

    def __call__(self, *arguments: Any, rng: Any = None) -> Any:
        return self.unguarded(*map(nests.copy, arguments), rng=rng)

    def unguarded(self, *arguments: Any, rng: Any = None) -> Any:
        """Call on the arguments themselves."""
        stop_if_late()
        keywords = {"rng": rng} if self.stochastic and rng is not None else {}
        try:
            if self.parameters:
                return self._with_parameters(_IN_FORCE.get() or self.parameters, arguments, keywords)
            return self.function(*arguments, **keywords)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            shapes = ", ".join(_describe(argument) for argument in arguments)
            raise ModelCallError(*user_code_error(f"Your {self.name}({shapes})", error).args) from error

    def _with_parameters(
        self, values: Mapping[str, float], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        if self.takes_parameters:
            keywords["parameters"] = dict(values)
        token = _IN_FORCE.set(values)
        try:
            return self.function(*arguments, **keywords)
        finally:
            _IN_FORCE.reset(token)

    def pinned(self) -> Function:
        """A function for another model to use, which keeps these parameters."""
        if not (values := self.parameters):
            return self.function

        def call(*arguments: Any, rng: Any = None) -> Any:
            return self._with_parameters(values, arguments, {"rng": rng} if self.stochastic else {})

        return call


def _checked_parameters(given: Any) -> dict[str, float]:
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise InputError('parameters= takes numbers by name, as in {"mass": 1.3}.')
    values = {}
    for name, value in given.items():
        number = value.item() if getattr(value, "shape", None) == () else value
        if isinstance(number, bool) or not isinstance(number, numbers.Real) or not math.isfinite(number):
            raise InputError(
                f"The parameter {name} is {value!r}, which is not a finite number. Give one number for each name."
            )
        values[name] = number if isinstance(number, int) else float(number)
    return values


def _describe(argument: Any) -> str:
    return " ".join(str(list(leaf.shape)) for leaf in nests.leaves(argument)) or "None"


def _observation(latent: Any, action: Any, observation: Any) -> Any:
    return observation


def _same(latent: Any) -> Any:
    return latent


@dataclass(frozen=True, kw_only=True)
class WorldModel:
    """A world model. Only `predict` is required; every function is batched, batch axis first.

    A stochastic function takes an `rng` keyword: a NumPy generator, a torch generator or a JAX key.

    Attributes:
        predict: `(latent, action) -> latent`.
        observe: `(latent | None, last action | None, observation) -> latent`. Without it the latent
            is the observation.
        reward: `(latent, action, next latent) -> [B]`, maximised.
        done: `latent -> [B]`, the probability that the episode has ended.
        value: `latent -> [B]`, added at the end of a plan.
        distance: `latent -> [B]`, distance to the goal, minimised at the end of a plan.
        decode: `latent -> observation`.
        prior: `latent -> action`. CEM and MPPI draw some of their candidates by following it.
        members: For an ensemble, `(latent, action) -> [B, K, D]`: each member's mean next observation.
        parameters: Physical numbers by name. A function that has a `parameters` keyword gets them as a dict.
        dt: Seconds per step. Logs with a time column are resampled to it.
        arrays: The kind of array that the functions take and return.
        compiled: For JAX: compile the whole imagination loop. The functions must be pure and traceable.
        device: Where torch inputs go. By default, where the modules that the functions use are.
        dtype: The precision of torch inputs. By default, that of the first layer of those modules.
        search_rows: The most plans that a planner's search puts through the model in one call. The default
            suits a neural network. Raise it for a few lines of arithmetic, and lower it if memory runs out.
    """

    predict: Function
    observe: Function | None = None
    reward: Function | None = None
    done: Function | None = None
    value: Function | None = None
    distance: Function | None = None
    decode: Function | None = None
    prior: Function | None = None
    members: Function | None = None
    parameters: Mapping[str, float] = field(default_factory=dict, hash=False)
    dt: float | None = None
    arrays: Literal["numpy", "torch", "jax"] = "numpy"
    compiled: bool = False
    device: Any = None
    dtype: Any = None
    search_rows: int | None = None

    def __post_init__(self) -> None:
        if self.arrays not in ("numpy", "torch", "jax"):
            raise InputError(f'arrays must be "numpy", "torch" or "jax", not {self.arrays!r}.')
        if self.compiled and self.arrays != "jax":
            raise InputError('compiled=True needs arrays="jax". Compile a torch model yourself, with torch.compile.')
        if self.dt is not None and not (isinstance(self.dt, int | float) and 0 < self.dt < float("inf")):
            raise InputError(f"dt must be a positive number of seconds, not {self.dt!r}.")
        if self.search_rows is not None:
            require_count("search_rows", self.search_rows)
        object.__setattr__(self, "parameters", _checked_parameters({} if self.parameters is None else self.parameters))
        for name in PARTS:
            if name == "predict" or self.has(name):
                self.part(name)

    def has(self, name: str) -> bool:
        """Whether the part can be called. A model without `observe` is its own decoder."""
        return getattr(self, name) is not None or name == "observe" or (name == "decode" and self.observe is None)

    def part(self, name: str) -> Part:
        function = getattr(self, name)
        if function is None and self.has(name):
            function = _observation if name == "observe" else _same
        return Part(name, function, self.parameters)

    def lend(self, *names: str) -> dict[str, Function | None]:
        """Some of its functions, for another model's `with_parts`."""
        return {name: None if getattr(self, name) is None else self.part(name).pinned() for name in names}

    def with_parameters(self, values: Mapping[str, float]) -> "WorldModel":
        """This model with other values for some of its parameters."""
        if unknown := [name for name in values if name not in self.parameters]:
            raise InputError(f"The model has no parameter {unknown[0]!r}. It declares {list(self.parameters)}.")
        return replace(self, parameters={**self.parameters, **values})

    @property
    def has_objective(self) -> bool:
        return any(map(self.has, ("reward", "value", "distance")))
