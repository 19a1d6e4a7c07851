"""Loading a subject from the user's Python file."""

import importlib
import inspect
import os
import sys
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from worldprobe.core.errors import InputError, is_library, user_code
from worldprobe.core.subject import Subject

_DEFINITIONS = {"subject": "subject = wp.Subject(...)", "checkpoints": 'checkpoints = {"step 1": subject, ...}'}
_NEIGHBOURS: dict[str, tuple[Path, tuple[Path, bytes]]] = {}
"""The modules imported from beside subject files: each one's path from there, and its file and source."""


def locate(target: str | os.PathLike[str], usual: str = "subject") -> tuple[Path, str]:
    """Split FILE[:NAME]."""
    file, _, name = str(target).rpartition(":")
    if not (file and name.isidentifier()):
        file, name = str(target), usual
    if not Path(file).is_file() or Path(file).suffix != ".py":
        raise InputError(f"There is no subject file {file}. Give the Python file that defines {_DEFINITIONS[usual]}.")
    return Path(file).resolve(), name


def _put_first(folder: Path) -> None:
    """Make the folder's modules the ones that are imported, and not their namesakes beside an earlier subject file."""
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    here = ((folder / relative, loaded) for relative, loaded in _NEIGHBOURS.values())
    stale = any(file.is_file() and (file, file.read_bytes()) != loaded for file, loaded in here)
    if stale:  # they may have imported from one another, so all go
        for name in _NEIGHBOURS:
            sys.modules.pop(name, None)
        _NEIGHBOURS.clear()
    importlib.invalidate_caches()


def _remember_neighbours(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        file = Path(getattr(sys.modules[name], "__file__", None) or "")
        if file.is_relative_to(folder) and file.is_file() and not is_library(str(file)):
            _NEIGHBOURS[name] = file.relative_to(folder), (file, file.read_bytes())


def _run(path: Path, name: str) -> tuple[Any, dict[str, Any]]:
    """What the file defines under the name, or what a function of that name makes. And all that it defines."""
    module = types.ModuleType(f"_worldprobe_subject_{len(sys.modules)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    cloudpickle.register_pickle_by_value(module)  # workers cannot import it
    _put_first(path.parent)
    known = set(sys.modules)
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        with user_code(f"The subject file {path.name}"):
            exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    finally:
        sys.argv = arguments
        _remember_neighbours(path.parent, set(sys.modules) - known)
    if inspect.isfunction(found := vars(module).get(name)):
        with user_code(f"The function {name} in {path.name}"):
            found = found()
    return found, vars(module)


def load_subject(target: str | os.PathLike[str]) -> Subject:
    """Run FILE[:NAME] and return its subject, or the one that a function of that name makes.

    The file can import its neighbours.
    """
    path, name = locate(target)
    subject, defined = _run(path, name)
    if isinstance(subject, Subject):
        return subject
    others = [f"{path.name}:{key}" for key, value in defined.items() if isinstance(value, Subject)]
    remedy = f"Choose from {', '.join(others)}." if others else f"Add {name} = wp.Subject(model, ...)."
    raise InputError(f"{path.name} defines no Subject named {name!r}. {remedy}")


def load_checkpoints(target: str | os.PathLike[str]) -> Mapping[Any, Any]:
    """Run FILE[:NAME] and return its dict of checkpoints."""
    path, name = locate(target, "checkpoints")
    if isinstance(found := _run(path, name)[0], Mapping):
        return found
    raise InputError(f'{path.name} defines no dict named {name!r}. Add {name} = {{"step 1": subject, ...}}.')
