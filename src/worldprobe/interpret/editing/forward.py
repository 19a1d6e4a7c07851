"""The bench for a plain function, and the two shortcuts that make its sweeps fast."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from worldprobe.adapters.backends import BACKENDS, Backend
from worldprobe.adapters.discovery import torch_modules
from worldprobe.adapters.torch_replay import Replay
from worldprobe.core import arrays, nests, stats
from worldprobe.core.arrays import OnDevice, Tensor
from worldprobe.core.errors import InputError, user_code
from worldprobe.interpret.editing.benches import Bench, Reading, Trace
from worldprobe.interpret.editing.edits import Action, Edit, Editor, Visit
from worldprobe.interpret.editing.sites import Place

_ROUNDING = 2e-5
_STACKED_ROWS = 256
_STACKED_NUMBERS = 2**21
_WORTH_REPLAYING = 24
"""Variants at which skipped layers pay for the full runs that check them."""


def _first(output: Any) -> Tensor:
    first = output if arrays.is_array(output) else next(filter(arrays.is_array, nests.items(output)), None)
    if first is None or not first.shape:
        raise InputError("The function must return an array with the batch axis first, or a nest that starts with one.")
    return first


@dataclass(frozen=True, eq=False)
class Forward(Bench):
    """A plain torch module or function, with no environment.

    Attributes:
        inputs: One batched argument, a tuple of arguments, or a dict of keyword arguments.
            `wp.Latent` sites address these, and `wp.Layer` sites the module's insides.
        metric: From the output to one number per row, or to one number. By default, each row's mean.
        reference: Other inputs, from which mean and resample ablation take their values.
    """

    function: Callable[..., Any]
    inputs: Any
    metric: Callable[[Any], Any] | None = None
    reference: Any = None

    @property
    def functions(self) -> Sequence[Any]:
        return [self.function]

    def on(self, other: Any) -> "Forward":
        if other is None:
            raise InputError("Patching a plain function needs source=, other inputs of the same shape.")
        return replace(self, inputs=other)

    def separate(self) -> "Forward | None":
        # The metric may close over the main inputs' labels, so it must not see other inputs.
        return None if self.reference is None else Forward(self.function, self.reference)

    @cached_property
    def margin(self) -> float:
        """A plain output's level is arbitrary, as a temperature's is, so effects are held against its spread."""
        spread = float(stats.worst_for_missing(self.intact.metric).std())
        return max(0.05 * spread, _ROUNDING * super().margin) if spread and not self.metric else super().margin

    @cached_property
    def _backend(self) -> Backend:
        return Backend(self.functions, None)

    def _call(self, editor: Editor, inputs: Any) -> Any:
        self._backend.seed(0)
        with editor.hooks(), user_code("Your function"):
            given = editor.latent(nests.copy(inputs))
            if isinstance(given, Mapping):
                return self.function(**given)
            return self.function(*given) if isinstance(given, tuple) else self.function(given)

    @contextmanager
    def tracing(self) -> Iterator[Trace]:
        def behaviour(actions: Sequence[Action]) -> Tensor:
            output = self._call(Editor(actions), self.inputs)
            with user_code("Your metric"):
                return self.metric(output) if self.metric else nests.side_by_side([_first(output)])

        kinds = {arrays.namespace(leaf).__name__.split(".")[0] for leaf in nests.leaves(self.inputs)}
        kind = "torch" if torch_modules(self.functions) else next(iter(kinds - {"numpy"}), "numpy")
        backend = BACKENDS[kind]([*self.functions, self.inputs], None)
        with self._backend.borrowed():
            yield Trace(backend, behaviour)

    def _read(self, output: Any, runs: int = 1) -> list[Reading]:
        first = _first(output)
        rows = len(first) // runs
        with user_code("Your metric"):
            if self.metric is None:
                return Reading.each(arrays.to_host(first.reshape(runs, rows, -1).mean(2)), first)
            parts = (
                [nests.take(output, np.s_[i * rows : (i + 1) * rows]) for i in range(runs)] if runs > 1 else [output]
            )
            return Reading.each(np.stack([arrays.to_host(self.metric(part)) for part in parts]), first)

    def _run(self, editor: Editor) -> Reading:
        return self._read(self._call(editor, self.inputs))[0]

    def run(self, actions: Sequence[Action]) -> Reading:
        with self._backend.borrowed():
            return self._run(Editor(actions))

    def run_each(self, variants: Sequence[Sequence[Edit]]) -> list[Reading]:
        """Takes a shortcut if variants run in the plain way show that it gives the same."""
        with self._backend.borrowed():
            readings = self._stacked(variants) if len(variants) > 4 else None
            readings = readings or (self._replayed(variants) if len(variants) >= _WORTH_REPLAYING else None)
            return readings or [self._run(Editor(variant)) for variant in variants]

    def _stacked(self, variants: Sequence[Sequence[Edit]]) -> list[Reading] | None:
        """Many variants in one batch, which is right if rows do not affect each other."""
        alone = self._call(Editor(variants[0]), self.inputs)
        rows = nests.rows(self.inputs)
        count = min(_STACKED_ROWS // rows, _STACKED_NUMBERS // max(1, rows * nests.width(alone)))
        if count < 2 or any(leaf.shape[:1] != (rows,) for leaf in nests.leaves((self.inputs, alone))):
            return None
        known, readings = {0: self._read(alone)[0]}, []
        try:
            for start in range(0, len(variants), count):
                group = variants[start : start + count]
                places = dict.fromkeys(edit.place for variant in group for edit in variant)
                editor = Editor([_Stacked(place, group, rows) for place in places])
                readings += self._read(self._call(editor, nests.concatenate([self.inputs] * len(group))), len(group))
        except InputError:  # run alone, a real fault shows again
            return None
        return self._checked(variants, readings, known)

    def _replayed(self, variants: Sequence[Sequence[Edit]]) -> list[Reading] | None:
        """Each variant alone, but the layers and positions that its edit cannot reach are not computed again."""
        replay, readings, skipped = Replay(torch_modules(self.functions)), [], []
        with replay.until(lambda: False):
            self._call(Editor([]), self.inputs)
        for variant in variants:
            editor = Editor(variant)
            with replay.until(editor.has_acted):
                readings.append(self._run(editor))
            skipped.append(replay.skipped)
        most = int(np.argmax(skipped))
        return (
            self._checked(variants, readings, {most: self._run(Editor(variants[most]))}) if any(skipped) else readings
        )

    def _checked(
        self, variants: Sequence[Sequence[Edit]], readings: list[Reading], known: dict[int, Reading]
    ) -> list[Reading] | None:
        """The readings, if they agree with the `known` plain runs and with one of the strongest variant."""
        strongest = int(np.argmax([np.abs(self.change(reading)).sum() for reading in readings]))
        known = known if strongest in known else known | {strongest: self._run(Editor(variants[strongest]))}
        size = 1e-5 * (np.abs(self.intact.metric).max() + 1e-3)
        agree = all(np.allclose(readings[i].metric, true.metric, rtol=0, atol=size) for i, true in known.items())
        return readings if agree else None


@dataclass(frozen=True, eq=False)
class _Stacked:
    """Each variant's edits at one place, applied to that variant's rows of a stacked batch."""

    place: Place
    variants: Sequence[Sequence[Edit]]
    rows: int

    @cached_property
    def _masks(self) -> OnDevice | None:
        """`[variants, D]`, if all variants just set units to one target."""
        first = self.variants[0][0]
        alike = all(
            len(v) == 1 and v[0].mask and v[0].place == first.place and v[0].target is first.target
            for v in self.variants
        )
        return OnDevice(np.stack([v[0].mask.values for v in self.variants if v[0].mask])) if alike else None

    def __call__(self, values: Tensor, visit: Visit) -> Tensor:
        if len(values) != len(self.variants) * self.rows or values.ndim < 2:
            raise InputError("The batch axis is not the first here.")
        blocks, space = values.reshape(len(self.variants), self.rows, *values.shape[1:]), arrays.namespace(values)
        if self._masks:
            mask = self._masks.like(values).reshape(len(blocks), *(1,) * (blocks.ndim - 2), -1)
            return space.where(mask > 0, self.variants[0][0].target(blocks[0], visit), blocks).reshape(values.shape)
        edited = []
        for block, variant in zip(blocks, self.variants, strict=True):
            for edit in variant:
                block = edit(block, visit) if edit.place == self.place else block
            edited.append(block)
        return space.concatenate(edited)
