"""Parquet and arrow files: plain tables, and LeRobot data sets."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.errors import InputError, optional
from worldprobe.core.lazy import Lazy, require_room
from worldprobe.readers.lerobot_cameras import Cameras, stored_pictures
from worldprobe.readers.request import Request, Size, match, natural
from worldprobe.readers.rows import Rows
from worldprobe.readers.tables import cut
from worldprobe.results.sections import listed

_ROW = "place in the table"
_LEROBOT = {"observation": ("observation.state", "observation.environment_state"), "reward": ("next.reward",)}


def _file(path: Path, skip: Sequence[str], keep: Sequence[str]) -> Any:
    arrow, parquet = optional("pyarrow", "data"), optional("pyarrow.parquet", "data")
    try:
        if path.suffix == ".arrow":
            return arrow.ipc.open_file(arrow.memory_map(str(path))).read_all()
        file = parquet.ParquetFile(path)
        names = [name for name in file.schema_arrow.names if name in keep or not name.startswith(tuple(skip))]
        groups = (file.metadata.row_group(index) for index in range(file.metadata.num_row_groups))
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        prefixes = tuple(f"{name}." for name in names)
        size = sum(
            max(chunk.total_uncompressed_size, 4 * chunk.num_values)
            for chunk in chunks
            if f"{chunk.path_in_schema}.".startswith(prefixes)
        )
        require_room(size, f"Reading {path}", "Split it into several files, and read some of them.")
        return file.read(names)
    except arrow.ArrowException as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Copy or save it again.") from None


def arrow_table(paths: Sequence[Path], skip: Sequence[str] = (), keep: Sequence[str] = ()) -> Any:
    """The files as one table, without the columns whose names start with one of `skip` and are not in `keep`."""
    if not paths:
        raise InputError("The data set's folder holds no data files. Copy or download it again.")
    return optional("pyarrow", "data").concat_tables(
        [_file(path, skip, keep) for path in paths], promote_options="permissive"
    )


def column_values(column: Any) -> Array:
    """A column as an array; lists become rows."""
    column = column.combine_chunks() if hasattr(column, "combine_chunks") else column
    if "list" not in str(column.type).split("<")[0]:
        return np.asarray(column.to_numpy(zero_copy_only=False))
    lengths = column.value_lengths().to_numpy(zero_copy_only=False)
    if column.null_count or np.ptp(lengths):
        raise InputError(
            "A list column has rows of different lengths, or empty ones. Give every row the same channels."
        )
    inner = column_values(column.flatten())
    return inner.reshape(len(column), int(lengths[0]), *inner.shape[1:])


def _rows(table: Any, name: str, place: str) -> Rows:
    def labels(column: str) -> Array:
        return column_values(table[column])

    def numbers(column: str) -> Array:
        values = labels(column)
        if values.dtype.kind not in "fiub":
            raise InputError(
                f"{place}: column {column!r} holds {table[column].type}, not numbers. Leave it out or convert it."
            )
        return values

    if not table.num_rows:
        raise InputError(f"{place} has no rows.")
    return Rows(name, place, table.column_names, labels, numbers, lambda row: f"{place}, row {row}")


def read_parquet(path: Path, request: Request) -> Episodes:
    table = arrow_table([path], skip=("observation.image",))
    return cut(_rows(table, path.stem, str(path)), _lerobot_request(request, table.column_names))


def _lerobot_request(request: Request, columns: Sequence[str]) -> Request:
    found: dict[str, Any] = {}
    for role, usual in _LEROBOT.items():
        if getattr(request, role) is None and (present := [name for name in usual if name in columns]):
            found[role] = present
    return replace(request, **found)


def _listed_names(given: Any) -> list[str]:
    """A feature's names: a list, `{name: index}`, or either under a heading such as "motors"."""
    if not isinstance(given, dict):
        return [name for inner in given for name in _listed_names(inner)] if isinstance(given, list) else [str(given)]
    if all(isinstance(index, int) for index in given.values()):
        return sorted(given, key=given.__getitem__)
    return _listed_names(list(given.values()))


def _channel_names(features: dict[str, Any], table: Any, keys: Sequence[str]) -> tuple[str, ...]:
    """The data set's own names, for each feature whose names fit it and clash with no others."""
    names: list[str] = []
    for key in keys:
        plain = nests.channel_names({key: column_values(table[key].slice(0, 1))}, key)
        given = _listed_names(features.get(key, {}).get("names") or [])
        names += given if len(given) == len(plain) and not set(given) & set(names) else plain
    return tuple(names)


def is_lerobot(path: Path) -> bool:
    return (path / "meta" / "info.json").is_file()


def _info(path: Path) -> dict[str, Any]:
    file = path / "meta" / "info.json"
    try:
        return dict(json.loads(file.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise InputError(f"{file} is damaged ({error}). Copy the data set again.") from None


def _cameras(path: Path, info: dict[str, Any], table: Any, keys: Sequence[str], size: Size) -> dict[str, Lazy]:
    if missing := {"episode_index", "timestamp"} - set(table.column_names):
        raise InputError(f"{path} has no column {missing.pop()!r}, so its frames cannot be matched to its rows.")
    places = {}
    if files := sorted(path.glob("meta/episodes/**/*.parquet")):
        places = {row["episode_index"]: row for row in arrow_table(files, skip=("stats",)).to_pylist()}
    episodes, times = (column_values(table[name]).ravel() for name in ("episode_index", "timestamp"))
    cameras = Cameras(path, info, episodes, times.astype(np.float64), places, size)
    return {
        key: stored_pictures(table[key], key, size, info["features"][key])
        if key in table.column_names
        else cameras.video(key)
        for key in keys
    }


def _with_cameras(episodes: Episodes, cameras: dict[str, Lazy], columns: dict[str, Array]) -> Episodes:
    """`episodes` were cut from the table with each row's number as their true state."""
    items = []
    for item in episodes:
        assert item.states is not None
        rows = np.s_[int(item.states[0, 0]) : int(item.states[-1, 0]) + 1]
        seen = {key: values[rows] for key, values in (columns | cameras).items()}
        states = item.states[:, 1:] if item.states.shape[1] > 1 else None
        items.append(replace(item, observations=seen if len(seen) > 1 else next(iter(seen.values())), states=states))
    return replace(episodes, items=items, observation_names=(), state_names=episodes.state_names[1:])


def read_lerobot(path: Path, request: Request) -> Episodes:
    """Versions 2 and 3. `next.done` marks any end, so termination stays unknown."""
    info = _info(path)
    features = info.get("features", {})
    every_camera = [key for key, feature in features.items() if feature.get("dtype") in ("video", "image")]
    asked = (
        [match(name, list(features), "observation", str(path)) for name in request.asked("observation")]
        if every_camera
        else []
    )
    if not (asked or set(features) & set(_LEROBOT["observation"])):
        asked = every_camera
    wanted = [key for key in asked if key in every_camera]
    unwanted = [key for key in every_camera if key not in wanted] if wanted else ["observation.image", *every_camera]
    table = arrow_table(sorted(path.glob("data/**/*.parquet"), key=natural), skip=unwanted, keep=asked)
    if "frame_index" in table.column_names and "episode_index" in table.column_names:
        table = table.sort_by([("episode_index", "ascending"), ("frame_index", "ascending")])
    if wanted:
        cameras = _cameras(path, info, table, wanted, request.size)
        table = table.drop_columns([key for key in wanted if key in table.column_names])
        table = table.append_column(_ROW, optional("pyarrow", "data").array(np.arange(table.num_rows)))
        # The table says where episodes end, so no frame is decoded to find that out.
        request = replace(request, observation=[_ROW], state=[_ROW, *request.asked("state")])
    request = _lerobot_request(request, table.column_names)
    episodes = cut(rows := _rows(table, "episode", str(path)), request)
    found = request.roles(table.column_names, str(path))
    observation, action = (_channel_names(features, table, found[role]) for role in ("observation", "action"))
    notes = ["Read as LeRobot.", *(note for note in episodes.notes if not note.startswith("Recognised"))]
    keys = dict.fromkeys([*table.column_names, *every_camera])
    if left := [key for key in keys if key.startswith("observation.") and key not in (*found["observation"], *asked)]:
        notes.append(f"{listed(left)} can be read too, with observation=.")
    episodes = replace(episodes, observation_names=observation, action_names=action, notes=tuple(notes))
    if not wanted:
        return episodes
    return _with_cameras(episodes, cameras, {key: rows.numbers(key) for key in asked if key not in wanted})
