"""How often fitted intervals cover the truth, and wrong parameters are named, on simulated noisy logs."""

import sys
from pathlib import Path

import numpy as np

import worldprobe as wp

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from rigs import TRUE, logged, rig

SETUPS = {
    "sensor noise": {},
    "five times the noise": {"noise": (0.025, 0.25)},
    "disturbances": {"noise": (0.0, 0.0), "gusts": 0.05},
    "both, under feedback": {"gusts": 0.05, "feedback": 1.0},
    "one run of 500 steps": {"runs": 1, "steps": 500},
    "40 runs of 20 steps": {"runs": 40, "steps": 20},
    "with dry friction": {"friction": 0.2},
    "pure feedback": {"feedback": 1.0, "excitation": 0.0},
    "a regulator near rest": {"feedback": 1.0, "reach": 0.05},
    "noisy torque log": {"torque_noise": 0.5},
    "noisy log of white torque": {"torque_noise": 0.3, "torque_autocorrelation": 0.0},
}


def alarms(result: wp.Result) -> bool:
    return any(claim.verdict is wp.Verdict.ESTABLISHED for claim in result.claims)


def main(studies: int = 200, first_seed: int = 6000) -> None:
    print("| Logs | Intervals that cover | The least, of one parameter | Mass named alone | True model accused |")
    print("|---|---|---|---|---|")
    for label, setup in SETUPS.items():
        truth = TRUE | {name: setup[name] for name in ("friction",) if name in setup}
        covered, named, accused = [], [], []
        for seed in range(first_seed, first_seed + studies):
            logs = logged(seed, **setup)
            fit = wp.fit_parameters(rig(logs, **truth | {"mass": 1.3}))
            covered.append(
                [fit.estimates[name].low <= value <= fit.estimates[name].high for name, value in truth.items()]
            )
            named.append([list(values) for values in fit.explanations] == [["mass"]])
            accused.append(alarms(wp.fit_parameters(rig(logs, **truth))) or alarms(wp.residuals(rig(logs, **truth))))
        shares = (np.mean(covered), np.mean(covered, axis=0).min(), np.mean(named), np.mean(accused))
        print(f"| {label.capitalize()} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
