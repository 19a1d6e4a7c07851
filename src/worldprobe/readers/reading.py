"""`read_episodes`: from whatever the user has to `Episodes`."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from worldprobe.core.episodes import Episodes
from worldprobe.core.errors import InputError
from worldprobe.core.progress import announce
from worldprobe.readers import dreamer, minari, videos
from worldprobe.readers.angle_periods import resolve_periods
from worldprobe.readers.columnar import is_lerobot, read_lerobot, read_parquet
from worldprobe.readers.delimited import PACKINGS, read_delimited
from worldprobe.readers.hdf5 import read_hdf5
from worldprobe.readers.named_arrays import read_arrays
from worldprobe.readers.npz import npz_arrays
from worldprobe.readers.request import Names, Request, canonical, natural
from worldprobe.readers.rows import frame_rows
from worldprobe.readers.tables import cut
from worldprobe.readers.workbooks import read_sheets


def _read_table(path: Path, request: Request) -> Episodes:
    return cut(read_delimited(path, request), request)


def _read_workbook(path: Path, request: Request) -> Episodes:
    return _together([cut(rows, request) for rows in read_sheets(path, request)])


def _read_npz(path: Path, request: Request) -> Episodes:
    return read_arrays(npz_arrays(path), request, path.stem, str(path))


_READERS: dict[str, Callable[[Path, Request], Episodes]] = {
    ".csv": _read_table,
    ".tsv": _read_table,
    **{f"{table}{packing}": _read_table for table in (".csv", ".tsv") for packing in PACKINGS},
    ".xlsx": _read_workbook,
    ".npz": _read_npz,
    ".h5": read_hdf5,
    ".hdf5": read_hdf5,
    ".parquet": read_parquet,
    **dict.fromkeys(videos.ENDINGS, videos.read_clip),
}
_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".joblib", ".npy")
_UNREAD = (
    ".xls",
    ".xlsb",
    ".ods",
    ".numbers",
    ".zip",
    ".zst",
    ".tar",
    ".tar.gz",
    ".7z",
    ".mat",
    ".json",
    ".jsonl",
    ".feather",
    ".bag",
    ".mcap",
)


def _reader(file: Path) -> Callable[[Path, Request], Episodes] | None:
    return next((reader for ending, reader in _READERS.items() if file.name.lower().endswith(ending)), None)


def read_episodes(
    source: Any,
    *,
    observation: Names = None,
    action: Names = None,
    reward: Names = None,
    time: Names = None,
    episode: Names = None,
    terminated: Names = None,
    truncated: Names = None,
    state: Names = None,
    done: Names = None,
    next_observation: Names = None,
    angles: Sequence[str] | Mapping[str, float] = (),
    discrete: bool | None = None,
    decimal: str | None = None,
    layout: str | None = None,
    lenient: bool = False,
    size: int | tuple[int, int] | None = None,
) -> Episodes:
    """Read logs from a file, a folder, a glob, a Minari id, a data frame, a dict of arrays, or a list of those.

    Args:
        observation, action, reward, time, episode, terminated, truncated, state: The columns or
            arrays with that role. Conventional names are found unaided; False turns that off.
            With `episode=False`, only end flags divide the log, and its rows are taken to be in time order.
        done: Marks the end of an episode, without saying whether it terminated.
        next_observation: What each row's action led to, as in a replay buffer.
        angles: Observation channels that are angles, or a dict of their periods. The period of a bare name is 360 if
            the channel wraps at 360 or its name says degrees, and otherwise 2π.
        discrete: Whether a lone action column is a Discrete action. By default it is if it holds
            only small whole numbers from 0 or 1 up.
        decimal: "." or ",", where a text file is ambiguous.
        layout: "dreamerv3" or "dreamerv3-torch", where Dreamer files are ambiguous.
        lenient: Keep NaN, and take a table's unnamed columns as observations. This is for `inspect`.
        size: The rows and columns to scale the frames of videos and of LeRobot's cameras to.
    """
    if decimal not in (None, ".", ","):
        raise InputError(f'decimal must be "." or ",", not {decimal!r}.')
    if layout not in (None, dreamer.LED_TO, dreamer.TAKEN_FROM):
        raise InputError(f'layout must be "{dreamer.LED_TO}" or "{dreamer.TAKEN_FROM}", not {layout!r}.')
    request = Request(
        observation,
        action,
        reward,
        time,
        episode,
        terminated,
        truncated,
        state,
        done,
        next_observation,
        discrete,
        decimal,
        layout,
        lenient,
        videos.require_size(size),
        [angles] if isinstance(angles, str) else angles,
    )
    parts = list(_read_all(source, request))
    if not parts:
        raise InputError("read_episodes got an empty list. Give it at least one file, frame or dict of arrays.")
    whole = _together(parts)
    periods = resolve_periods(whole, request.angles)
    return _typed(replace(whole, angles=periods) if periods else whole, discrete)


def _together(parts: Sequence[Episodes]) -> Episodes:
    first = parts[0]
    if len(parts) == 1:
        return first
    for part in parts[1:]:
        if len({tuple(map(canonical, (*p.observation_names, *p.action_names))) for p in (first, part)}) > 1:
            raise InputError(
                f"{part[0].name} and {first[0].name} have different channels. "
                "Name the ones to read, or scale videos to one size=."
            )
        for what, same in (
            ("a time column", (part[0].times is None) == (first[0].times is None)),
            ("actions that are normalised", part.actions_normalised == first.actions_normalised),
        ):
            if not same:
                raise InputError(f"Only one of {first[0].name} and {part[0].name} has {what}. Read them apart.")
    items = [item for part in parts for item in part]
    repeated = {name for name, count in Counter(item.name for item in items).items() if count > 1}
    items = [replace(e, name=f"{e.name} #{i}") if e.name in repeated else e for i, e in enumerate(items)]
    notes = tuple(dict.fromkeys(note for part in parts for note in part.notes))
    clocks = {name: step for part in parts for name, step in part.unread_clocks.items()}
    return replace(first, items=items, notes=notes, unread_clocks=clocks)


def _read_all(source: Any, request: Request, label: str = "") -> Iterator[Episodes]:
    if isinstance(source, pd.DataFrame):
        yield cut(frame_rows(source, label, f"The data frame {label}".strip()), request)
    elif isinstance(source, Mapping):
        yield read_arrays(source, request, label, f"The dict {label}".strip())
    elif isinstance(source, str | os.PathLike):
        try:
            yield from _read_path(Path(source).expanduser(), request)
        except OSError as error:
            raise InputError(f"Cannot read {error.filename or source}: {error.strerror or error}.") from None
    elif isinstance(source, list | tuple):
        for index, item in enumerate(source):
            yield from _read_all(item, request, str(index))
    else:
        raise InputError(
            f"read_episodes cannot read a {type(source).__name__}. Give a path, a data frame, "
            'or a dict such as {"observations": ..., "actions": ...}.'
        )


def _read_path(path: Path, request: Request) -> Iterator[Episodes]:
    if not path.exists() and not path.is_absolute() and minari.local_dataset(str(path)).is_dir():
        path = minari.local_dataset(str(path))
    if path.is_dir() and is_lerobot(path):
        yield read_lerobot(path, request)
        return
    if path.is_dir() and (folder := minari.data_folder(path)):
        single = folder / "main_data.hdf5"
        yield read_hdf5(single, request) if single.exists() else minari.from_tables(folder, request)
        return
    files = _files(path)
    archives = {file: npz_arrays(file) for file in files if file.suffix.lower() == ".npz"}
    if dreams := {file: arrays for file, arrays in archives.items() if dreamer.is_dreamer(arrays)}:
        yield dreamer.read_dreamer(dreams, request)
    for index, file in enumerate(file for file in files if file not in dreams):
        announce("Reading logs", index / len(files))
        if file.suffix.lower() in _PICKLES:
            raise InputError(
                f"{file} is not read: such files can hold pickles. Load it yourself, and pass a dict of arrays."
            )
        if file.name.lower().endswith(_UNREAD):
            raise InputError(
                f"{file.suffix} files are not read. Save {file.name} as CSV, xlsx, npz, HDF5 or parquet, or load it "
                "yourself and pass a data frame."
            )
        yield (_reader(file) or _read_table)(file, request)


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        found = [file for file in path.iterdir() if _reader(file)]
        # Beside logs, a video is only a recording of the run.
        logs = [file for file in found if _reader(file) is not videos.read_clip]
        if len(logs) == 1 and len(found) > 1 and logs[0].stem.lower() == "metadata":
            raise InputError(
                f"{path} holds videos, and {logs[0].name} may only describe them. "
                f"Give that file, or a pattern such as {path / '*.mp4'}."
            )
        found = logs or found
        problem = f"The folder {path} holds no CSV, xlsx, npz, HDF5, parquet or video file. Point to one that does."
    else:
        found = [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        problem = f"No file or folder matches {path} (looked from {Path.cwd()}). Check the path."
    found = [file for file in found if file.is_file() and not file.name.startswith((".", "~$"))]
    if not found:
        raise InputError(problem)
    return sorted(found, key=natural)


def _typed(episodes: Episodes, discrete: bool | None) -> Episodes:
    """Settle whether the actions are Discrete."""
    if discrete is None and episodes[0].actions[0].size != 1:
        return episodes
    actions = episodes.actions
    typed = actions.dtype == np.float32  # a format that stores floats on purpose
    whole = actions[0].size == 1 and bool((actions == np.round(actions)).all())
    if discrete and not whole:
        raise InputError("discrete=True needs a single action column of whole numbers.")
    if (
        discrete is None
        and actions.ndim == 2
        and whole
        and not typed
        and actions.min() in (0, 1)
        and 0 < actions.max() < 32
    ):
        note = "The action holds whole numbers, so it was read as Discrete. Pass discrete=False if it is not."
        discrete, episodes = True, replace(episodes, notes=(*episodes.notes, note))
    if discrete is None or discrete == (actions.ndim == 1):
        return episodes
    kind, shape = (np.int64, (-1,)) if discrete else (np.float64, (-1, 1))
    return replace(episodes, items=[replace(e, actions=e.actions.astype(kind).reshape(shape)) for e in episodes])
