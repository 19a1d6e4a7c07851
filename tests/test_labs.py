import json

import numpy as np
import pytest
from agents import SHARED, needs_shared

import worldprobe as wp
from worldprobe.labs import readout
from worldprobe.labs.point_mass import PointMassLab


@needs_shared("reference/point_mass.json")
def test_the_point_mass_matches_the_reference(command):
    expected = json.loads((SHARED / "reference/point_mass.json").read_text())
    found = json.loads(command("lab", "point-mass", "--json").stdout)
    assert {key: list(part) for key, part in found.items()} == {key: list(part) for key, part in expected.items()}
    for key, part in expected.items():
        for name, value in part.items():
            assert found[key][name] == pytest.approx(value, abs=1e-9, rel=0), (key, name)


def test_the_point_mass_prints_its_tables_and_ends_on_its_claims(command):
    text = command("lab", "point-mass").stdout
    for figure in ("0.954", "-0.378", "-0.456", "0.9999", "-0.826301", "0.0406", "1.0673", "0.307", "-0.28", "1.76"):
        assert figure in text
    assert text.count("bit for bit") == 3
    assert "whether the cost changes with faulty dynamics." in text.split("Not established: inconclusive")[1]


def test_the_faulty_step_is_replaced_everywhere(command):
    found = json.loads(command("lab", "point-mass", "--json", "--fault-dt", 0.2, "--episodes", 3).stdout)
    assert max(found["rollout"]["recursive"]) == 0
    assert found["closed_loop"]["both_faults"] == found["closed_loop"]["baseline"]
    assert len(found["closed_loop"]["baseline"]) == 3
    assert command("lab", "point-mass", "--episodes", 0).exit_code == 2


def test_power_across_seeds_and_a_contrast_that_is_too_small():
    signs = np.array([1, -1, 1, -1, 1, -1, -1, -1])
    studies = [PointMassLab(400, seed=seed).tested() for seed in range(8)]
    cleared = np.array([[(e.low > 0) - (e.high < 0) for e in study.values()] for study in studies]) * signs
    power = dict(zip(studies[0], (cleared > 0).mean(0), strict=True))
    assert cleared.min() == 0  # no sign is ever wrong
    assert all(power[name] == 1 for name in ("perception_fault", "short_horizon", "both_faults", "interaction"))
    assert power["dynamics_fault_oracle_perception"] <= 0.5
    smallest = [study["dynamics_fault_oracle_perception"] for study in studies]
    assert np.median([found.units_needed(0.01) for found in smallest]) > 1000


def test_the_readout_table_is_exact():
    assert {row[0]: row[1:4] for row in next(readout.tour()).tables[0].rows} == {
        "None": (4.5, 0.5, 4),
        "Zero C": (0.5, 0.5, 0),
        "Mean C": (2.5, 2.5, 0),
        "Zero U": (4, 0, 4),
        "Mean U": (4.5, 0.5, 4),
        "Patch C from x+ into x-": (4.5, 4.5, 0),
        "Patch U from x+ into x-": (4.5, 0.5, 4),
        "Tamper: per-class mean of C": (4.5, 0.5, 4),
    }


def test_the_witness_passes_when_honest_and_fails_under_the_tamper(command):
    assert readout.witness("mean").verdict is wp.Verdict.ESTABLISHED
    assert readout.witness(readout.TAMPER).verdict is wp.Verdict.INVALID
    assert "fails" in command("lab", "readout").stdout
