"""Each example runs against the real library, and `diagnose` finds its planted fault."""

import pytest
from agents import ROOT

import worldprobe as wp

EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("name", "component", "words"),
    [
        pytest.param("mppi_controller", "objective", "reward", marks=pytest.mark.heavy),
        pytest.param("dreamer_torchrl", "perception", "too high", marks=pytest.mark.heavy),
        pytest.param("tdmpc2_agent", "perception", "wrong sign", marks=pytest.mark.heavy),
        pytest.param("jepa_goal", "unseparated", "wrong order", marks=pytest.mark.heavy),
        pytest.param("pets_ensemble", "dynamics", "wrong sign", marks=pytest.mark.heavy),
        ("deployed_agent", "unseparated", "does not act as described"),
        pytest.param("dreamer_sheeprl", "perception", "decoding distorts", marks=pytest.mark.heavy),
    ],
)
def test_the_planted_fault_is_found(name, component, words):
    file = EXAMPLES / f"{name}.py"
    assert len([line for line in file.read_text().splitlines() if line]) <= 30
    first = wp.diagnose(file, effort="quick").findings[0]
    assert (first.component, words in first.summary) == (component, True), first.summary
