"""HDF5 files: Minari, robomimic, stable-worldmodel, D4RL, and plain named arrays."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episode, Episodes
from worldprobe.core.errors import InputError, optional
from worldprobe.core.lazy import Lazy, chained
from worldprobe.readers import minari
from worldprobe.readers.bookkeeping import is_bookkeeping
from worldprobe.readers.boundaries import Log, find_runs
from worldprobe.readers.named_arrays import read_arrays
from worldprobe.readers.request import USUAL, Request, match, natural
from worldprobe.readers.steps import chosen, episode_of, gathered, settled
from worldprobe.readers.tables import end_flags, episode_from

_D4RL_FLAGS = {"terminated": "terminals", "truncated": "timeouts"}
_STRETCH_BYTES = 2**26
_OUTLINE = 256


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    h5py = optional("h5py", "data")
    optional("hdf5plugin", "data")  # registers the filters that stable-worldmodel's files are compressed with
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, KeyError) as error:
        raise InputError(f"{path} is damaged, cut short, or not HDF5 ({error}). Copy or save it again.") from None


def _rows(path: Path, key: str, start: int, stop: int) -> Array:
    with _opened(path) as file:
        return np.asarray(file[key][start:stop])


def _tree(node: Any, path: Path) -> Any:
    """A group as a dict, with large arrays left in the file."""
    if not hasattr(node, "dtype"):
        return {key: _tree(child, path) for key, child in node.items() if getattr(child, "shape", True)}
    if node.nbytes < 2**16 and node.ndim < 3 and node.dtype.kind != "O":
        return node[()]
    return Lazy(partial(_rows, path.resolve(), node.name), node.shape, node.dtype, f"{node.name} in {path.name}")


def read_hdf5(path: Path, request: Request) -> Episodes:
    with _opened(path) as file:
        if any(key.startswith("episode_") and "actions" in getattr(file[key], "keys", tuple)() for key in file):
            names = sorted((key for key in file if key.startswith("episode_")), key=natural)
            wanted = ("observations", "actions", "rewards", "terminations")
            return minari.from_hdf5(
                {name: {key: _tree(file[name][key], path) for key in wanted} for name in names}, path, request
            )
        tree = _tree(file, path)
    size = path.stat().st_size
    if isinstance(tree.get("data"), dict) and any(key.startswith("demo_") for key in tree["data"]):
        request.only_observation("robomimic")
        demos = sorted((key for key in tree["data"] if key.startswith("demo_")), key=natural)
        return gathered([_robomimic(name, tree["data"][name], request, size) for name in demos], "robomimic", request)
    if "ep_len" in tree and "ep_offset" in tree:
        return _stable_worldmodel(tree, request, path, size)
    if {"observations", "actions", "terminals"} <= set(tree) and not isinstance(tree["observations"], dict):
        return _d4rl(tree, request, path, size)
    return read_arrays(nests.named_leaves(tree), request, path.stem, str(path))


def _robomimic(name: str, demo: dict[str, Any], request: Request, size: int) -> Episode | None:
    """`dones` can mean success, so it says nothing sure about termination."""
    if "obs" not in demo or "actions" not in demo:
        raise InputError(
            f"{name} has no obs and actions. Extract them first with robomimic's dataset_states_to_obs.py."
        )
    seen = demo["obs"]
    if "next_obs" in demo:
        seen = {key: chained([values, demo["next_obs"][key][-1:]]) for key, values in seen.items()}
    seen = nests.apply(lambda values: settled(values, size), chosen(seen, request, name))
    return episode_of(name, seen, demo["actions"], demo.get("rewards"))


def _d4rl(tree: dict[str, Any], request: Request, path: Path, size: int) -> Episodes:
    seen, following = settled(tree["observations"], size), tree.get("next_observations")
    terminals, actions = np.asarray(tree["terminals"]).ravel() > 0, np.asarray(tree["actions"])
    plain = len(seen) == len(terminals) == len(actions) and not any(map(is_bookkeeping, tree))
    if not plain or any(map(request.asked, USUAL)):
        return read_arrays(nests.named_leaves(tree), request, path.stem, str(path))
    if "timeouts" not in tree and following is None and request.truncated is not False:
        raise InputError(
            f"{path} has no timeouts, so an episode that hit a time limit would run on into the next. "
            "Add that array, or pass truncated=False if no episode was cut short."
        )
    flags = {role: np.asarray(tree[key]) for role, key in _D4RL_FLAGS.items() if key in tree}
    rewards = np.asarray(tree["rewards"], np.float64).ravel() if "rewards" in tree else None
    following = None if following is None else settled(following, size)
    begins = np.arange(len(seen)) == 0
    ends, terminated, truncated = end_flags(flags, len(seen))
    log = Log(str(path), seen, actions, begins, ends, terminated, truncated, rewards, following)
    log = replace(log, one_run=request.episode is False, check_order=not request.lenient)
    cutting = find_runs(replace(log, seen=_outline(seen), following=None if following is None else _outline(following)))
    found = [episode_from(log, run, str(number), cutting.late_rewards) for number, run in enumerate(cutting.runs)]
    return gathered(found, "D4RL", request, cutting.notes)


def _outline(frames: Any) -> Array:
    """Enough of each observation to find episodes by, read a stretch at a time."""
    stretch, every = max(1, _STRETCH_BYTES * len(frames) // frames.nbytes), 1 + nests.width(frames) // _OUTLINE
    parts = (np.asarray(frames[start : start + stretch]) for start in range(0, len(frames), stretch))
    return np.concatenate([part.reshape(len(part), -1)[:, ::every].copy() for part in parts])


def _stable_worldmodel(tree: dict[str, Any], request: Request, path: Path, size: int) -> Episodes:
    """Action t is taken from observation t. The last row's is NaN, or in version 0.1.1 the first one rotated there.

    Reward and termination are logged on arrival, so row t + 1 holds those of action t.
    """
    columns = {
        key: values
        for key, values in tree.items()
        if key not in ("ep_len", "ep_offset") and not isinstance(values, dict)
    }
    request.only_observation("stable-worldmodel", "action")
    usual = next(([key] for key in ("observation", "proprio", "state", "pixels") if key in columns), [])
    seen = chosen(columns, Request(observation=request.asked("observation") or usual or ["observation"]), str(path))
    seen = nests.apply(lambda values: settled(values, size), seen)
    actions = np.asarray(columns[match((request.asked("action") or ["action"])[0], list(columns), "action", str(path))])
    rewards, ended = (np.asarray(columns[key]).ravel() if key in columns else None for key in ("reward", "terminated"))
    found = []
    for number, (start, count) in enumerate(
        zip(*(np.asarray(tree[key]).tolist() for key in ("ep_offset", "ep_len")), strict=True)
    ):
        if start + count > len(actions):
            raise InputError(f"{path} is cut short: episode {number} ends after its last row. Copy or save it again.")
        stop = start + count
        paid, terminated = (
            nests.take(rewards, np.s_[start + 1 : stop]),
            None if ended is None else bool(ended[stop - 1]),
        )
        found.append(
            episode_of(str(number), nests.take(seen, np.s_[start:stop]), actions[start : stop - 1], paid, terminated)
        )
    return gathered(found, "stable-worldmodel", request)
