"""Seeding and restoring the global random generators of Python, NumPy and torch, on every device in use."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import numpy as np

from worldprobe.core.arrays import Tensor

_DEVICE_TYPES = ("cuda", "xpu", "mps", "mtia", "hpu")
"""torch's built-in accelerators. An out-of-tree backend registers its module under the "privateuse1" name."""
_DEVICE_SNAPSHOTS: list[dict[ModuleType, list[Tensor]]] = []
"""For each open `globals_restored` block, the generator state of each device, by `torch.<device type>` module."""


def _find_device_modules(torch: ModuleType) -> list[ModuleType]:
    """Return the `torch.<device type>` modules in use. An accelerator that is not yet initialised is left so."""
    modules = map(vars(torch).get, (*_DEVICE_TYPES, torch._C._get_privateuse1_backend_name()))
    return [module for module in modules if module and getattr(module, "is_initialized", module.is_available)()]


def _save_device_states(module: ModuleType) -> None:
    """Add the module's generator states to each snapshot that lacks them, as one does that predates initialisation."""
    for snapshot in _DEVICE_SNAPSHOTS:
        if module not in snapshot:
            snapshot[module] = [module.get_rng_state(index) for index in range(module.device_count())]


def seed_torch(key: int) -> None:
    """Seed torch's global generators on the CPU and on every accelerator in use, if torch is imported."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key % 2**63)
        for module in _find_device_modules(torch):
            _save_device_states(module)
            (getattr(module, "manual_seed_all", None) or module.manual_seed)(key % 2**63)


def seed_globals(key: int) -> None:
    """Seed the global generators of Python, NumPy and torch, for user code that draws from them."""
    random.seed(key)
    np.random.seed(key % 2**32)  # noqa: NPY002
    seed_torch(key)


@contextmanager
def globals_restored() -> Iterator[None]:
    """Restore every generator that `seed_globals` seeds when the block exits."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    torch = sys.modules.get("torch")
    cpu_state = torch.get_rng_state() if torch else None
    snapshot: dict[ModuleType, list[Tensor]] = {}
    _DEVICE_SNAPSHOTS.append(snapshot)
    try:
        for module in _find_device_modules(torch) if torch else ():
            _save_device_states(module)
        yield
    finally:
        _DEVICE_SNAPSHOTS[:] = [other for other in _DEVICE_SNAPSHOTS if other is not snapshot]
        for module, states in snapshot.items():
            for index, state in enumerate(states):
                module.set_rng_state(state, index)
        if torch:
            torch.set_rng_state(cpu_state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
