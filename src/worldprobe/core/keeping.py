"""Dear things, such as compiled functions, that are made once for a whole job.

They are kept no longer, since the user may change weights or settings between jobs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any


class Store:
    def __init__(self) -> None:
        self._made: dict[tuple[object, ...], tuple[object, Any]] = {}

    def get[Made](self, key: tuple[object, ...], make: Callable[[], Made]) -> Made:
        """Text and numbers in the `key` count by value, and other objects by identity."""
        name = tuple(part if isinstance(part, str | int | float) else ("id", id(part)) for part in key)
        if name not in self._made:
            self._made[name] = key, make()  # holding the key stops its objects' identities from being reused
        return self._made[name][1]


_STORE: ContextVar[Store | None] = ContextVar("store", default=None)


def job_store() -> Store:
    """The store of the job that is running, or else a new one."""
    return _STORE.get() or Store()


@contextmanager
def keeping(store: Store | None = None) -> Iterator[None]:
    """The block is a job, or part of the one that is running."""
    token = _STORE.set(store or job_store())
    try:
        yield
    finally:
        _STORE.reset(token)
