"""Keeping finished blocks on disk, so that an interrupted run resumes."""

import contextlib
import dataclasses
import hashlib
import json
import os
import uuid
import zipfile
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from worldprobe.adapters.fingerprints import fingerprint, user_sources
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episode, Episodes
from worldprobe.core.errors import PACKAGE
from worldprobe.core.randomness import Streams
from worldprobe.core.worlds import World
from worldprobe.engine import opened_files
from worldprobe.engine.behaviours import Behaviour
from worldprobe.engine.canary import canary
from worldprobe.engine.deciding import Tally
from worldprobe.engine.loop import Runs

_FOLDER: ContextVar[Path | None] = ContextVar("chunks", default=None)
_SUFFIX = ".chunk.npz"


@contextlib.contextmanager
def checkpoints(folder: str | os.PathLike[str] | None, *, keep: bool = True) -> Iterator[None]:
    """Within the block, finished blocks of episodes are saved in `folder`, and reused if nothing has changed.

    Without `keep`, they are deleted once the block ends without an error.
    """
    place = None if folder is None else Path(folder).resolve()
    token = _FOLDER.set(place)
    try:
        with opened_files.watched() if place else contextlib.nullcontext():
            yield
    finally:
        _FOLDER.reset(token)
    if place and not keep:
        _clear(place)


def _clear(folder: Path) -> None:
    for file in folder.glob(f"*{_SUFFIX}*"):
        file.unlink()
    with contextlib.suppress(OSError):  # it may hold files that are not ours
        folder.rmdir()


@cache
def _software() -> str:
    """worldprobe's own source, and the version of every installed package."""
    source = b"".join(path.read_bytes() for path in sorted(Path(PACKAGE).rglob("*.py")))
    return hashlib.sha256(
        source + repr(sorted(f"{d.name} {d.version}" for d in metadata.distributions())).encode()
    ).hexdigest()


def _skeleton(value: Any, store: dict[str, Array]) -> Any:
    """JSON that says how to rebuild `value`, whose arrays go into `store`."""
    if isinstance(value, np.ndarray):
        store[key := str(len(store))] = value
        return ["array", key]
    if isinstance(value, Runs | Tally | Episode | Episodes):
        return [
            type(value).__name__,
            {f.name: _skeleton(getattr(value, f.name), store) for f in dataclasses.fields(value)},
        ]
    if isinstance(value, dict):
        return ["dict", [[_skeleton(part, store) for part in pair] for pair in value.items()]]
    if type(value) is tuple:
        return ["tuple", [_skeleton(part, store) for part in value]]
    if not isinstance(value, str | int | float | None):
        raise TypeError(type(value))
    return ["plain", value]


def _rebuilt(skeleton: Any, store: Any) -> Any:
    kind, content = skeleton
    if kind in ("plain", "array"):
        return store[content] if kind == "array" else content
    if kind == "tuple":
        return tuple(_rebuilt(part, store) for part in content)
    if kind == "dict":
        return {_rebuilt(key, store): _rebuilt(part, store) for key, part in content}
    make = {made.__name__: made for made in (Runs, Tally, Episode, Episodes)}[kind]
    return make(**{name: _rebuilt(part, store) for name, part in content.items()})


@dataclass(frozen=True)
class Shelf:
    """The saved blocks of one run."""

    folder: Path
    key: str

    @staticmethod
    def of(world: World, described: list[Any], behaviour: Behaviour, streams: Streams) -> "Shelf | None":
        """None if no folder is set, or if the run depends on something whose changes could not be detected."""
        folder = _FOLDER.get()
        static = folder and fingerprint([*described, behaviour, streams, world.max_steps, _software(), user_sources()])
        key = static and fingerprint([static, canary(world, behaviour, streams), world.settings()])
        return Shelf(folder, key) if folder and key else None

    def _file(self, block: Array, label: str | None) -> Path:
        return self.folder / f"{fingerprint([self.key, block, label])}{_SUFFIX}"

    def get(self, block: Array, label: str | None) -> Runs | None:
        try:
            with np.load(self._file(block, label), allow_pickle=False) as store:
                if opened_files.any_changed(json.loads(str(store["files"]))):
                    return None
                return _rebuilt(json.loads(str(store["skeleton"])), store)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):  # absent or damaged: run it again
            return None

    def put(self, block: Array, label: str | None, runs: Runs) -> None:
        store: dict[str, Any] = {}
        file = self._file(block, label)
        draft = file.with_name(f"{file.name}.{uuid.uuid4().hex}")
        with contextlib.suppress(TypeError, OSError):  # a block that cannot be saved is merely not resumed
            skeleton = json.dumps(_skeleton(runs, store))
            self.folder.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as stream:
                np.savez(stream, skeleton=skeleton, files=json.dumps(opened_files.so_far(self.folder)), **store)
            draft.replace(file)
