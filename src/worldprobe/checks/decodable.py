"""Which true state variables a linear probe reads from the latent. It is a note: decodable is not used."""

from dataclasses import replace

import numpy as np

from worldprobe.checks.base import Check
from worldprobe.core import thresholds
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.case import FITTING, Case, Need
from worldprobe.interpret.probing.probes import probe
from worldprobe.results.base import Shown
from worldprobe.results.sections import Claim, listed

_MOST_VARIABLES = 32
_NEARLY_A_TURN = 6.0


def _measure(case: Case) -> Shown:
    assert case.data.states is not None
    targets = dict(zip(case.data.state_names[:_MOST_VARIABLES], case.data.states.T.astype(np.float64), strict=False))
    # Any variable that spans a turn may be an angle, which a latent holds as its sine and cosine.
    turning = [name for name, values in targets.items() if np.ptp(values) > _NEARLY_A_TURN]
    circular = {f"{f.__name__} {name}": f(targets[name]) for name in turning for f in (np.sin, np.cos)}
    found = probe(case.subject, targets | circular, case.data, seed=case.seed("probes"), alpha=case.alpha)
    score = {scores.target: scores.score().value for scores in found.scores}
    angles = [name for name in turning if min(score[f"sin {name}"], score[f"cos {name}"]) > score[name]]
    kept = [name for name in targets if name not in angles] + [f"{f} {name}" for name in angles for f in ("sin", "cos")]
    read = listed([name for name in kept if score[name] > thresholds.READ]) or "no state variable"
    summary = f"A linear probe reads {read} from the latent at R² above {thresholds.READ}."
    if unread := [name for name in kept if score[name] < thresholds.UNREAD]:
        summary += f" It does not read {listed(unread)}, which may be held nonlinearly or not be needed."
    shown = replace(found, scores=[found[name] for name in kept]).section()
    return Shown(replace(shown, claims=[Claim("decodable", Verdict.ESTABLISHED, summary)]))


CHECK = Check(
    "decodable", _measure, (Need.STATES, *FITTING), "the latent holds the true state", Component.PERCEPTION, again=False
)
