"""A hash of everything that some functions and objects depend on: code, weights, constants and settings."""

import enum
import hashlib
import logging
import pickle
import sys
import threading
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from worldprobe.adapters.discovery import from_library, reachable
from worldprobe.core import arrays

_INERT = (logging.Logger, type(threading.Lock()), type(threading.RLock()), property, staticmethod, classmethod)
_NAMED = (
    types.BuiltinFunctionType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    np.ufunc,
)
_OPENED = (dict, list, tuple, types.FunctionType, types.MethodType)


def _code(code: types.CodeType) -> bytes:
    constants = (_code(c) if isinstance(c, types.CodeType) else _own(c) for c in code.co_consts)
    return b"\0".join([code.co_code, repr(code.co_names).encode(), *constants])


def _own(item: Any) -> bytes:
    """What is in the item itself, apart from the objects that it refers to."""
    if isinstance(item, types.CodeType):
        return _code(item)
    if isinstance(item, set | frozenset):
        return b"".join(sorted(map(_own, item)))
    if isinstance(item, (types.ModuleType, type, enum.Enum, *_NAMED)):
        version = getattr(item, "__version__", "") if isinstance(item, types.ModuleType) else ""
        return f"{getattr(item, '__name__', None) or getattr(item, 'name', '')} {version}".encode()
    if isinstance(item, str | bytes | int | float | complex | None):
        return repr(item).encode()
    if isinstance(item, dict | list | tuple):
        return str(len(item)).encode()
    if (mujoco := sys.modules.get("mujoco")) and isinstance(item, mujoco.MjData):  # the rest is scratch and timers
        return bytes(item.qpos.tobytes() + item.qvel.tobytes())
    if isinstance(item, np.random.Generator):  # one that was restarted still remembers its first, unused seed
        return pickle.dumps(item.bit_generator.state)
    if arrays.is_tensor(item):
        jax = sys.modules.get("jax")
        if jax and isinstance(item, jax.Array) and "key" in str(item.dtype):
            item = jax.random.key_data(item)
        values = np.zeros(0) if getattr(item, "is_meta", False) else np.ascontiguousarray(arrays.to_host(item))
        return f"{item.shape} {item.dtype}".encode() + (
            pickle.dumps(values) if values.dtype == object else hashlib.sha256(values.data).digest()
        )
    if isinstance(item, _OPENED + _INERT) or (
        hasattr(item, "__dict__") and (vars(item) or type(item).__flags__ & _PURE_PYTHON)
    ):
        return b""
    return pickle.dumps(item)  # state kept outside Python's view; this raises if it cannot be seen at all


_PURE_PYTHON = 1 << 4  # Py_TPFLAGS_MANAGED_DICT, which classes written in Python have


def fingerprint(roots: Iterable[Any], strict: bool = True) -> str | None:
    """SHA-256, the same in any process. If some object's state cannot be seen: None, or unless `strict`, the rest's."""
    digest = hashlib.sha256()
    for item in reachable(roots):
        try:
            digest.update(type(item).__name__.encode() + _own(item) + b"\n")
        except Exception:  # whatever the reason, nothing can be promised about this object
            if strict:
                return None
    return digest.hexdigest()


def user_sources() -> list[bytes]:
    """The source of the user's own loaded modules. It covers code reached by name, as through `gym.make`."""
    files = {
        getattr(module, "__file__", None)
        for module in list(sys.modules.values())
        if type(module) is types.ModuleType and not from_library(module)
    }
    return [
        Path(file).read_bytes() for file in sorted(filter(None, files)) if file.endswith(".py") and Path(file).is_file()
    ]
