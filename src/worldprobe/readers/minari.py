"""Minari data sets, stored as HDF5, arrow or parquet."""

import io
import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.errors import InputError, optional
from worldprobe.core.lazy import Lazy
from worldprobe.core.nests import Nest
from worldprobe.readers.columnar import arrow_table, column_values
from worldprobe.readers.request import Request, natural
from worldprobe.readers.steps import chosen, episode_of, gathered, settled


def local_dataset(name: str) -> Path:
    """Where Minari keeps the data set with this id."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets")) / name


def data_folder(path: Path) -> Path | None:
    return next((p for p in (path / "data", path) if "observation_space" in _metadata(p)), None)


def _metadata(folder: Path) -> dict[str, Any]:
    file = folder / "metadata.json"
    try:
        found = json.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}
    except ValueError as error:
        raise InputError(f"{file} is damaged ({error}). Copy the data set again.") from None
    return found if isinstance(found, dict) else {}


def _spaces(folder: Path) -> list[Any]:
    metadata = _metadata(folder)
    return [json.loads(metadata.get(f"{name}_space", "{}")) for name in ("observation", "action")]


def _decoded(frames: Any, shape: tuple[int, ...], start: int, stop: int) -> Array:
    image = optional("PIL.Image", "data")
    return np.stack([image.open(io.BytesIO(bytes(frame))) for frame in np.asarray(frames[start:stop])]).reshape(
        -1, *shape
    )


def _shape(space: dict[str, Any]) -> tuple[int, ...]:
    if space.get("type") == "MultiDiscrete":
        return np.shape(space["nvec"])
    if space.get("type") == "MultiBinary":
        return tuple(np.atleast_1d(space["n"]).tolist())
    return tuple(space.get("shape", ()))


def _shaped(space: dict[str, Any], part: Callable[..., Any], path: tuple[Any, ...] = ()) -> Nest:
    """The stored arrays, in the structure and shapes of their space. `part(*path)` gives one as stored."""
    if space.get("type") == "Dict":
        return {key: _shaped(inner, part, (*path, key)) for key, inner in space["subspaces"].items()}
    if space.get("type") == "Tuple":
        return tuple(_shaped(inner, part, (*path, index)) for index, inner in enumerate(space["subspaces"]))
    if space.get("type") == "Text":
        return None
    values, shape = part(*path), _shape(space)
    if not space or values.shape[1:] == shape:
        return values
    if values.dtype == object or np.prod(values.shape[1:]) != np.prod(shape):  # Minari stores images as JPEG
        return Lazy(partial(_decoded, values, shape), (len(values), *shape), np.dtype(np.uint8), "images")
    return np.asarray(values).reshape(len(values), *shape)


def _observations(seen: Nest, request: Request, name: str) -> Nest:
    request.only_observation("Minari")
    return chosen(seen, request, name) if isinstance(seen, dict) and request.asked("observation") else seen


def _actions(actions: Any, name: str) -> Any:
    if isinstance(actions, dict | tuple):
        raise InputError(f"{name} has nested actions. Only Box and Discrete actions can be read.")
    return actions


def from_hdf5(groups: Mapping[str, Any], path: Path, request: Request) -> Episodes:
    (seen_space, _), size, found = _spaces(path.parent), path.stat().st_size, []

    def part(node: Any, *keys: Any) -> Any:
        return part(node[f"_index_{keys[0]}" if isinstance(keys[0], int) else keys[0]], *keys[1:]) if keys else node

    for name, group in groups.items():
        seen = _shaped(seen_space, partial(part, group["observations"])) if seen_space else group["observations"]
        seen = _observations(seen, request, name)
        seen = settled(seen, size) if isinstance(seen, Lazy) else seen
        ended = bool(np.asarray(group["terminations"])[-1:].any())
        found.append(episode_of(name, seen, _actions(group["actions"], name), group["rewards"], ended))
    return gathered(found, "Minari", request)


def from_tables(folder: Path, request: Request) -> Episodes:
    """Each episode is a folder of T+1 rows, the last padded with zeros."""
    (seen_space, action_space), found = _spaces(folder), []

    def part(column: Any, *keys: Any) -> Any:
        return part(column.field(str(keys[0])), *keys[1:]) if keys else column_values(column)

    for place in sorted((p for p in folder.iterdir() if p.is_dir() and p.name.isdigit()), key=natural):
        table, name = arrow_table(sorted(place.glob("part-*"), key=natural), skip=("infos",)), f"episode_{place.name}"
        seen, actions = (
            _shaped(s, partial(part, table[key].combine_chunks()))
            for s, key in ((seen_space, "observations"), (action_space, "actions"))
        )
        rewards, ended = (column_values(table[key])[:-1] for key in ("rewards", "terminations"))
        found.append(
            episode_of(
                name, _observations(seen, request, name), _actions(actions, name)[:-1], rewards, bool(ended[-1:].any())
            )
        )
    return gathered(found, "Minari", request)
