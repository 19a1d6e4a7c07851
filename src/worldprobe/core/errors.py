"""Errors that are the user's to fix. The command line prints them and exits with status 2."""

import importlib
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

PACKAGE = str(Path(__file__).parent.parent)
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen")


def is_library(path: str) -> bool:
    """Whether a source file is ours, Python's or an installed package's, and so not the user's."""
    return path.startswith((PACKAGE, *_STANDARD)) or "site-packages" in path or "dist-packages" in path


class InputError(ValueError):
    """Bad input. The message names the place and the remedy."""


class UserCodeError(InputError):
    """The user's own code raised. The message shows their frames and none of ours."""


class ModelCallError(UserCodeError):
    """One of the model's functions, or the policy, raised."""


class CannotBranch(InputError):
    """No way of copying the environment's state reproduces its future."""


def user_code_error(place: str, error: BaseException) -> UserCodeError:
    """Describe `error`, which was raised inside the user's `place`."""
    frames = traceback.extract_tb(error.__traceback__)
    foreign = [f for f in frames if not f.filename.startswith((PACKAGE, "<frozen"))]
    theirs = [f for f in foreign if not is_library(f.filename)] or foreign[-1:]
    lines = traceback.format_list(theirs[-4:]) + traceback.format_exception_only(error)
    return UserCodeError(f"{place} raised an exception. Fix it there and run again.\n{''.join(lines).rstrip()}")


@contextmanager
def user_code(place: str) -> Iterator[None]:
    """Attribute any exception in the block to the user's `place`."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise user_code_error(place, error) from error


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuse a setting that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module} ({error}). In worldprobe's checkout, run: pip install '.[{extra}]'"
        ) from None
