"""Finding what a user's functions depend on: their torch modules, arrays and constants."""

import functools
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from worldprobe.core import arrays
from worldprobe.core.errors import is_library
from worldprobe.core.keeping import job_store

_BOOKKEEPING = (
    "_abc_impl",
    "__module__",
    "__slotnames__",
    "__annotations__",
    "__doc__",
    "__dataclass_fields__",
    "__dataclass_params__",
)
_ATOMS = (str, bytes, int, float, complex, type(None))


def reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """Every object that the roots reach through closures, globals, attributes and containers.

    A container or array met again is given as its number, so that the order of references counts too.
    """
    seen: dict[int, Any] = {}
    pending = list(roots)[::-1]
    while pending:
        item = pending.pop()
        if isinstance(item, _ATOMS):
            yield item
        elif id(item) not in seen:
            seen[id(item)] = len(seen), item
            yield item
            pending += _children(item)[::-1]
        elif isinstance(item, list | dict) or arrays.is_tensor(item):
            yield f"again {seen[id(item)][0]}"


def _children(item: Any) -> list[Any]:
    if isinstance(item, types.FunctionType):
        return _used_by(item)
    if isinstance(item, types.MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, dict | list | tuple | deque):
        content = [part for pair in item.items() for part in pair] if isinstance(item, dict) else list(item)
        return [*content, *(vars(item).values() if getattr(item, "__dict__", item) is not item else ())]
    if isinstance(item, type):
        own = not from_library(sys.modules.get(getattr(item, "__module__", "builtins")))
        return [item.__bases__, {k: v for k, v in vars(item).items() if k not in _BOOKKEEPING}] if own else []
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, types.ModuleType) or arrays.is_tensor(item) or _home(item) == "logging":
        return []
    slots = (
        name
        for kind in type(item).__mro__
        for name, slot in vars(kind).items()
        if isinstance(slot, types.MemberDescriptorType) and "__slots__" in vars(kind)
    )
    attributes = getattr(item, "__dict__", {}) | {name: getattr(item, name, None) for name in slots}
    return [type(item), *(value for name, value in attributes.items() if not _is_cache(item, name))]


def _home(item: Any) -> str:
    """The module of the item's class. A class made by SWIG has none."""
    return str(getattr(type(item), "__module__", ""))


def _is_cache(item: Any, name: str) -> bool:
    """Our own lazily filled attributes, which say nothing new and would change a fingerprint as a run goes on."""
    lazily = name == "_moved" or isinstance(getattr(type(item), name, None), functools.cached_property)
    return lazily and _home(item).startswith("worldprobe.")


def from_library(module: types.ModuleType | None) -> bool:
    if module is None:
        return False
    path = getattr(module, "__file__", None)
    return module.__name__ != "__main__" and (path is None or is_library(path))


def _used_by(function: types.FunctionType) -> list[Any]:
    used = [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)]
    for cell in function.__closure__ or ():
        try:
            used.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            continue
    if is_library(function.__code__.co_filename):
        return used
    names = _names(function.__code__)
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for value in values:  # grows, to follow package.module.NAME
        if isinstance(value, types.ModuleType) and not from_library(value):
            values += [
                item
                for name in names
                if (item := vars(value).get(name)) is not None and not any(item is v for v in values)
            ]
    return used + values


def _names(code: types.CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names(constant))
    return [*code.co_names, *inner]


def torch_modules(roots: Sequence[Any]) -> list[Any]:
    """The torch modules that the roots use, submodules included."""
    torch = sys.modules.get("torch")
    if not torch:
        return []
    return job_store().get(("modules", *roots), lambda: [x for x in reachable(roots) if isinstance(x, torch.nn.Module)])
