"""Where long work announces its progress. The command line listens; by default nobody does."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

NEWS = logging.getLogger("worldprobe")
"""At the level INFO: how long a diagnosis should take, and each finding as it is confirmed."""
type Listener = Callable[[str, float], None]
_LISTENER: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def on_progress(listener: Listener) -> Iterator[None]:
    """Within the block, call `listener(task, fraction done)` as work advances."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def announce(task: str, fraction: float) -> None:
    if listener := _LISTENER.get():
        listener(task, fraction)
