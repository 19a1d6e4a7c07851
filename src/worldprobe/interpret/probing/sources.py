"""Features for probes: the latent, an imagined latent or a layer, and the raw baselines."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from worldprobe.adapters.torch_hooks import hooked
from worldprobe.core import arrays, nests
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.episodes import Episode, Episodes
from worldprobe.core.errors import InputError, user_code
from worldprobe.core.model import SIGNATURES, Part
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Streams
from worldprobe.engine.imagination import by_step, encode
from worldprobe.engine.runtime import Runtime, in_chunks
from worldprobe.evidence.experience import Projection, Raw, variables
from worldprobe.fitting.regression import Scaler
from worldprobe.interpret.editing.sites import Latent, Place, Site, Spot, places_of, spots_of
from worldprobe.interpret.probing.fitting import Features

type Targets = Sequence[str] | Mapping[str, Callable[[Episode], Any] | Array] | None
WIDEST = 4096
"""A wider site is probed through its leading principal components."""
_FRAMES_TO_AN_AXIS = 6
_GROUP_FRAMES = 16_384
HISTORY = 2


def target_values(episodes: Episodes, targets: Targets) -> dict[str, Array]:
    """One value per frame for each target. Floats are quantities; anything else is a class."""
    if callable(targets):
        raise InputError('A function of an episode needs a name, as in {"speed": function}.')
    if not isinstance(targets, Mapping):
        known = variables(episodes, [targets] if isinstance(targets, str) else targets)
        if not known:
            raise InputError(
                "There is no true state to read. Name the targets, or give a dict of functions of an episode."
            )
        return known
    found: dict[str, Array] = {}
    for name, given in targets.items():
        with user_code(f"Your target {name}"):
            values = np.concatenate([given(item) for item in episodes]) if callable(given) else arrays.to_host(given)
        found |= columns(name, values, len(episodes.frame_step))
    return found


def columns(name: str, values: Array, rows: int) -> dict[str, Array]:
    if values.shape[:1] != (rows,) or values.ndim > 2:
        raise InputError(
            f"The target {name} has shape {list(values.shape)}. It needs {rows} rows, one per frame. Logs are "
            "first put on the model's clock, as in subject.logs."
        )
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise InputError(f"The target {name} holds a NaN or an infinity. Give a finite value for every frame.")
    return {name: values} if values.ndim == 1 else {f"{name}[{i}]": column for i, column in enumerate(values.T)}


def _tapped(
    part: Part, place: Place, readers: Sequence[Part] = (), must_fire: bool = True
) -> Callable[..., tuple[Nest, Tensor]]:
    """The part, returning what passed the place as well as its result. `readers` run on it if the place is theirs."""

    def run(*arguments: Any, rng: Any = None) -> tuple[Nest, Tensor]:
        seen: list[Tensor] = []

        def keep(value: Tensor) -> Tensor:
            seen.append(arrays.copy(place.open(value)))
            return value

        with hooked({place.hook: keep} if place.hook else {}):
            result = part(*arguments, rng=rng)
            for reader in readers if place.hook else ():
                if not seen:
                    reader(result, rng=rng)
        if place.hook is None:
            return result, place.open(result)
        if not (seen or must_fire):
            return result, None
        if not seen:
            raise InputError(
                f"During {part.name} (horizon 0 is observe, others are predict): {place.hook.never_fired()}"
            )
        if len(seen) > 1 or len(seen[0]) != nests.rows(result):
            raise InputError(
                f"{part.name} must call {place.name} once, batch axis first. Pass call= or batch_axis= to wp.Layer."
            )
        return result, seen[0]

    return run


class ModelSource:
    """A site's activations, `horizon` imagined steps after each frame. Episodes are encoded in groups, on demand."""

    def __init__(self, runtime: Runtime, episodes: Episodes, site: Site, horizon: int, streams: Streams) -> None:
        place, *more = places_of(site, runtime.backend.functions)
        if more or site.each:
            raise InputError("A probe reads one site. Call probe once for each layer or group of units.")
        self.runtime, self.episodes, self.horizon, self.streams = runtime, episodes, horizon, streams
        self.site, self.place = site, place
        self._group = episodes.first_frames // _GROUP_FRAMES
        self._made = lru_cache(maxsize=4)(self._make)
        self._project: Projection | None = None
        self.spot: Spot | None = None
        """Once features have been made, and if each frame has one vector at the site."""
        self.name = place.name + (f", {horizon} step{'s' * (horizon > 1)} ahead" if horizon else "")

    @property
    def reduced(self) -> bool:
        """Whether the features that it has given are only the site's leading principal components."""
        return self._project is not None and self._project.axes is not None

    @cached_property
    def skips_first_frame(self) -> bool:
        """Whether the site is a layer that runs only once there is a latent to update."""
        if self.place.hook is None or self.horizon:
            return False
        self.runtime.seed(self.streams, "first frames")
        return self._tapped_observe(self.episodes[:2], np.zeros(1, int), None, must_fire=False) is None

    def __call__(self, frames: Array) -> Array:
        groups = self._group[self.episodes.frame_episode[frames]]
        firsts = {group: self.episodes.first_frames[np.searchsorted(self._group, group)] for group in np.unique(groups)}
        return np.vstack(
            [self._made(group)[frames[groups == group] - first] for group, first in firsts.items()], dtype=np.float64
        )

    def _make(self, group: int) -> Array:
        data = self.episodes[np.flatnonzero(self._group == group)]
        values = arrays.to_host(self._imagined(data) if self.horizon else self._encoded(data))
        (spot,) = spots_of(self.site, self.place, values.shape[-1])
        self.spot = spot if values.ndim == 2 else None
        values = values @ spot.basis if spot.units is None else values[..., spot.units] if spot.label else values
        values = values.reshape(len(values), -1)
        if not np.isfinite(values).all():
            raise InputError(
                f"{self.name} holds NaN or infinity, so it cannot be probed. Run wp.rollouts to see where."
            )
        # Standardised, as many components as frames would put every frame equally far from every other.
        most = (
            WIDEST
            if values.shape[1] <= WIDEST
            else min(WIDEST, 1 + len(self.episodes.frame_step) // _FRAMES_TO_AN_AXIS)
        )
        self._project = self._project or Projection.fit(values, most)
        return values if self._project.axes is None else self._project(values)

    def _encoded(self, data: Episodes) -> Tensor:
        latents = encode(self.runtime, data, self.streams)
        if self.place.hook is None:
            return self.place.open(latents)
        later, width = data.origin + 1, nests.width(latents) + nests.width(data.observations)

        def passing(frames: Array, before: Nest | None) -> Tensor:
            self.runtime.seed(self.streams, "layer", frames[0])
            return self._tapped_observe(data, frames, nests.take(before, frames - 1))

        rest = in_chunks(lambda part: passing(later[part], latents), len(later), width)
        if self.skips_first_frame:  # those frames are never scored, so the next ones stand in for them
            firsts = rest[data.first_frames - np.arange(len(data))]
        else:
            firsts = in_chunks(lambda part: passing(data.first_frames[part], None), len(data), width)
        return nests.concatenate([firsts, rest])[np.argsort(np.concatenate([data.first_frames, later]))]

    def _tapped_observe(self, data: Episodes, frames: Array, before: Nest | None, must_fire: bool = True) -> Tensor:
        runtime = self.runtime
        readers = [part for name, part in runtime.parts.items() if len(SIGNATURES[name]) == 1]
        action = None if before is None else data.actions[frames - 1 - data.frame_episode[frames]]
        inputs = runtime.put((action, nests.take(data.observations, frames)))
        tapped = _tapped(runtime.parts["observe"], self.place, readers, must_fire)
        return tapped(before, *inputs, rng=runtime.backend.rng())[1]

    def _imagined(self, data: Episodes) -> Tensor:
        runtime, latents = self.runtime, encode(self.runtime, data, self.streams)
        moves = np.arange(len(data.frame_step)) - data.frame_episode
        last = _tapped(runtime.parts["predict"], self.place)

        def chunk(frames: Array) -> Tensor:
            runtime.seed(self.streams, "probe", frames[0])
            # Frames too near their episode's end run on into other actions; they are never scored.
            plans = data.actions[np.minimum(moves[frames, None] + np.arange(self.horizon), len(data.actions) - 1)]
            latent, actions = nests.take(latents, frames), by_step(runtime, plans)
            for action in actions[:-1]:
                latent = runtime.predict(latent, action)
            return last(latent, actions[-1], rng=runtime.backend.rng())[1]

        return in_chunks(chunk, len(moves), nests.width(latents))


def raw_baselines(episodes: Episodes, horizon: int, width: int, sample: Array, streams: Streams) -> dict[str, Features]:
    """What needs no trained model: the clock, recent observations and actions, and a random encoder of those."""
    raw, longest = Raw(episodes), episodes.lengths.max()

    def time(frames: Array) -> Array:
        return np.cos(np.pi * np.outer(episodes.frame_step[frames] / longest, np.arange(1, 9)))

    def history(frames: Array) -> Array:
        ahead = (frames - episodes.frame_episode[frames])[:, None] + np.arange(horizon)
        return np.hstack([raw.history(HISTORY, frames), raw.actions[ahead].reshape(len(frames), -1)])

    scaler = Scaler.fit(history(sample))
    mixing = streams.generator("projection").normal(size=(len(scaler.mean), width)) / np.sqrt(len(scaler.mean))
    return {
        "time": time,
        "raw history": history,
        "random projection": lambda frames: np.tanh(scaler(history(frames)) @ mixing),
    }


WHOLE_LATENT = Latent()
