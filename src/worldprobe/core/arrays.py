"""The few operations needed on one array, whether it is NumPy's, torch's or JAX's.

torch and JAX are looked up among the loaded modules, so neither is ever imported here.
"""

import sys
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
"""A NumPy array on the host."""
type Tensor = Any
"""An array of the model's own kind, on the model's device."""


def is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def is_tensor(value: object) -> bool:
    """Stricter than `is_array`, which a Gymnasium space would pass."""
    return is_array(value) and hasattr(value, "__array__") and not isinstance(value, type)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def namespace(value: Tensor) -> ModuleType:
    """The module whose `where`, `stack` and `concatenate` work on `value`."""
    if isinstance(value, np.ndarray | np.generic):
        return np
    return sys.modules["torch" if is_torch(value) else "jax.numpy"]


def is_float(value: Tensor) -> bool:
    return value.dtype.kind == "f" if type(value) is np.ndarray else "float" in str(value.dtype)


def to_host(value: Tensor) -> Array:
    if type(value) is np.ndarray:
        return value
    if is_torch(value):
        value = value.detach().cpu()
        return np.asarray(value.float() if "bfloat" in str(value.dtype) else value)
    host = np.asarray(value)
    return host.astype(np.float32) if host.dtype.kind == "V" and is_float(value) else host  # JAX's bfloat16


def summable(value: Tensor) -> Tensor:
    """As floats of at least single precision. In half precision a small reward is lost beside a large value."""
    if is_float(value) and value.dtype.itemsize >= 4:
        return value
    if is_torch(value):
        return value.float()
    return value.astype(np.float32 if is_float(value) else float)


def single(value: Tensor) -> Tensor:
    """As floats of single precision."""
    if type(value) is np.ndarray:
        return value.astype(np.float32, copy=False)
    return value.float() if is_torch(value) else value.astype(np.float32)


def like(values: Array, model: Tensor) -> Tensor:
    """`values` with the kind, type and device of `model`."""
    if is_torch(model):
        return sys.modules["torch"].tensor(np.ascontiguousarray(values), dtype=model.dtype, device=model.device)
    return namespace(model).asarray(values, dtype=model.dtype)


def cast(value: Tensor, model: Tensor) -> Tensor:
    """`value` in the number type of `model`, an array of the same kind."""
    return value.to(model.dtype) if is_torch(value) else value.astype(model.dtype)


def copy(value: Tensor) -> Tensor:
    """A copy that is safe from later writes. JAX arrays cannot be written, so they pass through."""
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.clone() if is_torch(value) else value


def beside(values: Array, neighbour: Tensor) -> Tensor:
    """`values` on the device of `neighbour`, and in its precision if both are floats."""
    if is_float(values) and is_float(neighbour):
        return like(values, neighbour)
    if is_torch(neighbour):
        return sys.modules["torch"].tensor(values, device=neighbour.device)
    return namespace(neighbour).asarray(values)


def arange(count: int, neighbour: Tensor) -> Tensor:
    """The numbers below `count`, made on the device of `neighbour`."""
    if is_torch(neighbour):
        return sys.modules["torch"].arange(count, device=neighbour.device)
    return namespace(neighbour).arange(count)


def whole(value: Tensor) -> Tensor:
    """As integers, rounded towards zero."""
    return value.long() if is_torch(value) else value.astype(int)


def assigned(array: Tensor, index: Any, values: Tensor) -> Tensor:
    """`array` with `values` at `index`. It is written in place where its library allows."""
    if hasattr(array, "at"):
        return array.at[index].set(values)
    array[index] = values
    return array


def kth_largest(value: Tensor, k: int) -> Tensor:
    """Along the last axis, which is kept."""
    if is_torch(value):
        return value.topk(k).values[..., -1:]
    return namespace(value).partition(value, value.shape[-1] - k)[..., -k, None]


def by_row(array: Tensor, index: Tensor) -> Tensor:
    """From each row of `array`, the entries that the same row of `index` numbers."""
    return array[arange(len(array), array).reshape(-1, *[1] * (index.ndim - 1)), index]


class OnDevice:
    """A host array, moved once to wherever it is used."""

    def __init__(self, values: Array) -> None:
        self.values = values
        self._moved: dict[object, Tensor] = {}

    def like(self, other: Tensor) -> Tensor:
        kind = (namespace(other).__name__, other.dtype, other.device if is_torch(other) else None)
        if kind not in self._moved:
            # JAX takes host constants as they are, and one made while tracing must not be kept.
            self._moved[kind] = like(self.values, other) if is_torch(other) else self.values.astype(other.dtype)
        return self._moved[kind]
