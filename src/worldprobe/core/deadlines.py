"""Stopping long work at a deadline, from wherever it is."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_DEADLINE: ContextVar[float] = ContextVar("deadline", default=math.inf)


class OutOfTime(BaseException):
    """Like an interrupt, it passes through any code that catches errors."""


@contextmanager
def until(deadline: float) -> Iterator[None]:
    """`deadline` is on the clock of `time.monotonic`. An earlier one that is already in force stays."""
    token = _DEADLINE.set(min(deadline, _DEADLINE.get()))
    try:
        yield
    finally:
        _DEADLINE.reset(token)


def seconds_left() -> float:
    return _DEADLINE.get() - time.monotonic()


def stop_if_late() -> None:
    if seconds_left() < 0:
        raise OutOfTime
