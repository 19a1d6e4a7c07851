"""What a model believes of some variables one step after an edit, as probes read it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.core.pictures import cameras_of
from worldprobe.engine.runtime import running
from worldprobe.evidence.experience import Projection
from worldprobe.fitting.regression import Linear, fit_linear, r_squared
from worldprobe.interpret.editing.agent_benches import Imagined
from worldprobe.interpret.editing.benches import Reading
from worldprobe.interpret.editing.edits import Action, Editor

_WIDEST = 1024


@dataclass(frozen=True, eq=False, kw_only=True)
class Beliefs(Imagined):
    """Its outputs are the `variables`, in their deviations, as read from the model's prediction.

    A probe at the edited site would show any change that it was built to show. These read what the dynamics made of it,
    and are fitted on the `reference` states. A latent can carry along a copy that nothing uses, so they read the
    decoded observation where that has named channels.
    """

    variables: Mapping[str, Array] = field(default_factory=dict)

    @cached_property
    def decodes(self) -> bool:
        return self.subject.model.has("decode") and not any(cameras_of(self.starts.episodes))

    def latents(self, actions: Sequence[Action]) -> Array:
        """Or their decodings, averaged over draws."""
        editor, found = Editor(actions), []
        with running(self.subject.model) as runtime:
            for draw in range(self.draws):
                if self.decodes:
                    found.append(self._rollout(runtime, editor, draw)[0])
                else:
                    found.append(nests.flatten(self._imagined(runtime, editor, draw)[-1]))
        return np.asarray(np.mean(found, axis=0))

    def _real(self) -> Array:
        values = np.column_stack(list(self.variables.values())).astype(np.float64)
        return np.asarray(values[self.starts.frames + self.horizon] / (values.std(0) + 1e-300))

    @cached_property
    def _probe(self) -> tuple[Projection, Linear]:
        others = self.separate() or self
        latents = others.latents([])
        project = Projection.fit(latents, _WIDEST)
        return project, fit_linear(project(latents), others._real())

    @cached_property
    def legibility(self) -> dict[str, float]:
        """Each probe's R², on states that it was not fitted to."""
        return dict(
            zip(self.variables, np.nan_to_num(r_squared(self.intact.outputs, self._real())).tolist(), strict=True)
        )

    def run(self, actions: Sequence[Action]) -> Reading:
        project, probe = self._probe
        read = probe(project(np.nan_to_num(self.latents(actions))))
        return Reading.of(read[:, 0], read, most=None)
