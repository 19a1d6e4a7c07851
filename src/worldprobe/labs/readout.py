"""The linear readout: ablation and patching where every number can be checked by hand.

Two inputs, x+ and x-, and two components. C is 2 on x+ and 0 on x-; U is 0.5 on both. The output is
y = 2 C + U, and the behaviour is the margin y(x+) - y(x-).
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import worldprobe as wp

COMPONENTS = np.array([[2.0, 0.5], [0.0, 0.5]])
SITES = {"C": wp.Latent(units=0), "U": wp.Latent(units=1)}
TAMPER = "per-class mean"


def output(components: NDArray[Any]) -> NDArray[Any]:
    return components @ np.array([2.0, 1.0])


BENCH = wp.Forward(output, COMPONENTS, metric=lambda y: y[0] - y[1])


def ablations() -> wp.Ablation:
    """With one input in each class, the tamper's per-class "mean" is the input itself."""
    return wp.ablate(BENCH, SITES, values={TAMPER: COMPONENTS}, source=COMPONENTS[[0, 0]], joint=[])


def patches() -> wp.Patching:
    return wp.patch(BENCH, SITES, source=COMPONENTS[[0, 0]], both_ways=False)


def witness(kind: str) -> wp.Claim:
    """Re-run "mean-ablating C drives the margin to 0" on the live engine, honestly or tampered with."""
    case = ablations()["C", kind]
    passes = case.removed and case.reading.metric == 0
    summary = (
        f"Witness with the {kind}: {'passes' if passes else 'fails'}. "
        f"Ablating C leaves a margin of {case.reading.metric:g}."
    )
    return wp.Claim("witness", wp.Verdict.ESTABLISHED if passes else wp.Verdict.INVALID, summary)


def _row(name: str, reading: Any, meaning: str) -> tuple[str | float, ...]:
    return (name, *map(float, reading.outputs[:, 0]), float(reading.metric), meaning)


def _meaning(case: Any) -> str:
    if not case.removed:
        return "nothing was removed"
    return (
        f"{case.site} is {'necessary' if case.change else 'not needed'}; the output's level is {case.reading.level:g}"
    )


def tour() -> Iterator[wp.Section]:
    ablated, patched = ablations(), patches()
    verdicts = {kind: witness(kind) for kind in ("mean", TAMPER)}
    bench = replace(
        ablated.workbench(), unit="margin", labels=("y(x+)", "y(x-)"), tamper=TAMPER, witnesses=list(verdicts.values())
    )
    rows = [_row("None", BENCH.intact, "")]
    for site in SITES:
        rows += [
            _row(f"{k.capitalize()} {site}", ablated[site, k].reading, _meaning(ablated[site, k]))
            for k in ("zero", "mean")
        ]
    for site in SITES:
        restored = f"restores {patched[site].restored().value:z.0%} of y(x+)"
        rows.append(_row(f"Patch {site} from x+ into x-", patched[site].reading, restored))
    rows.append(_row(f"Tamper: {TAMPER} of C", ablated["C", TAMPER].reading, _meaning(ablated["C", TAMPER])))
    table = wp.Table("Interventions", ("intervention", "y(x+)", "y(x-)", "margin", "reading"), rows)
    yield wp.Section("The linear readout", str(__doc__).split("\n\n")[1].replace("\n", " "), [table], workbench=bench)
    table = wp.Table(
        "Mean-ablating C drives the margin to 0", ("run", "result"), [(k, c.summary) for k, c in verdicts.items()]
    )
    yield wp.Section("The witness", tables=[table], claims=list(verdicts.values()))
    yield from (replace(result.section(), tables=(), charts=(), workbench=None) for result in (ablated, patched))
    confounds = "It has activations off its distribution, backup paths, and drops that reflect only the metric's scale."
    yield wp.Section("", claims=[wp.untested("scope", None, "a real network would be as clear", confounds)])
