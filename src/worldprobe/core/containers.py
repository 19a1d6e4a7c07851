"""Teaching optree the containers that models keep their latents in: dataclasses, TensorDicts and JAX pytrees."""

import dataclasses
import sys
from typing import Any

import optree

from worldprobe.core import arrays

NAMESPACE = "worldprobe"
_SETTLED: set[type] = set()
"""The types that were looked at: each is either registered or a leaf."""


def learn(items: list[Any]) -> bool:
    """Register those of the items that are containers. Whether there were any."""
    learned = False
    for item in items:
        if type(item) not in _SETTLED:
            _SETTLED.add(type(item))
            learned |= _register(item)
    return learned


def _register(item: Any) -> bool:
    kind, tensordict, jax = type(item), sys.modules.get("tensordict"), sys.modules.get("jax")
    if tensordict and tensordict.is_tensor_collection(item):
        _register_tensordict(kind)
    elif jax and not jax.tree_util.all_leaves([item]):
        optree.register_pytree_node(kind, _split_pytree, jax.tree_util.tree_unflatten, namespace=NAMESPACE)
    elif dataclasses.is_dataclass(kind):
        _register_dataclass(kind)
    else:
        return False
    return True


def _register_dataclass(kind: Any) -> None:
    names = tuple(field.name for field in dataclasses.fields(kind))

    def rebuild(_: object, children: Any) -> Any:
        # Bypasses __init__, which may validate or transform its arguments.
        instance: Any = object.__new__(kind)
        for name, child in zip(names, children, strict=True):
            object.__setattr__(instance, name, child)
        return instance

    def split(instance: Any) -> Any:
        return [getattr(instance, name) for name in names], None, names

    optree.register_pytree_node(kind, split, rebuild, namespace=NAMESPACE)


def _split_pytree(tree: Any) -> Any:
    tree_util = sys.modules["jax"].tree_util
    named, structure = tree_util.tree_flatten_with_path(tree)
    names = [".".join(map(_name, path)) for path, _ in named]
    return [leaf for _, leaf in named], structure, names


def _name(key: Any) -> str:
    return str(next((getattr(key, field) for field in ("name", "key", "idx") if hasattr(key, field)), key))


@dataclasses.dataclass(frozen=True)
class _OffDevice:
    """A TensorDict's arrays while they are NumPy's, which it would turn into tensors."""

    values: list[Any]
    layout: Any


def _split_tensordict(collection: Any) -> Any:
    if isinstance(collection, _OffDevice):
        return collection.values, collection.layout, collection.layout[1]
    names = tuple(sorted(collection.keys()))
    typed = type(collection) if sys.modules["tensordict"].is_tensorclass(collection) else None
    return [collection.get(name) for name in names], (typed, names), names


def _rebuild_tensordict(layout: Any, children: Any) -> Any:
    (typed, names), values = layout, list(children)
    tensordict = sys.modules["tensordict"]
    if not all(arrays.is_torch(value) or tensordict.is_tensor_collection(value) for value in values):
        return _OffDevice(values, layout)
    built = tensordict.TensorDict(
        dict(zip(names, values, strict=True)), batch_size=values[0].shape[:1] if values else ()
    )
    return typed.from_tensordict(built) if typed else built


def _register_tensordict(kind: Any) -> None:
    optree.register_pytree_node(kind, _split_tensordict, _rebuild_tensordict, namespace=NAMESPACE)


_register_tensordict(_OffDevice)
