import hashlib
import json
from pathlib import Path

import pytest
from agents import ROOT

import worldprobe as wp

HEAD = "import numpy as np\nimport worldprobe as wp\nfrom agents import *\n"


@pytest.fixture
def run(tmp_path, command):
    def diagnose(code, *options):
        (tmp_path / "agent.py").write_text(HEAD + code)
        return command("diagnose", tmp_path / "agent.py", "--out", tmp_path / "out", "--episodes", 40, *options)

    return diagnose


def stored(folder):
    return json.loads((folder / "report.json").read_text(), parse_constant=pytest.fail)


def test_the_demo_finds_its_fault(tmp_path, command):
    result = command("demo", "--out", tmp_path)
    assert result.exit_code == 0
    assert [finding["component"] for finding in stored(tmp_path)["findings"]] == ["dynamics"]
    assert (ROOT / "src/worldprobe/demo/weights.npz").stat().st_size < 200_000


def test_the_demo_without_its_fault_has_no_finding(tmp_path, command):
    assert command("demo", "--healthy", "--out", tmp_path).exit_code == 0
    assert stored(tmp_path)["findings"] == []


def test_the_same_seed_gives_the_same_report(run, tmp_path):
    reports = []
    for seed in (1, 1, 2):
        assert run("subject = cart()", "--seed", seed, "--fail-on-findings").exit_code == 0
        reports.append([(tmp_path / "out" / name).read_bytes() for name in ("report.json", "report.html")])
    assert reports[0] == reports[1] != reports[2]
    report = stored(tmp_path / "out")
    assert {"format", "valid", "findings", "notes", "ruled_out", "inconclusive", "not_tested"} <= set(report)
    assert {"versions", "platform", "bit_generator", "seed_schedule", "settings"} <= set(report["manifest"])
    assert report["manifest"]["subject"]["sha256"] == hashlib.sha256((tmp_path / "agent.py").read_bytes()).hexdigest()
    assert any("WorldModel(value=...)" in claim["needs"] for claim in report["not_tested"])


def test_divergence_is_a_finding_and_not_a_crash(run, tmp_path):
    result = run("subject = cart(predict=lambda z, a: cart_step(z, a) * np.nan)", "--fail-on-findings")
    finding = stored(tmp_path / "out")["findings"][0]
    assert (result.exit_code, finding["component"]) == (1, "dynamics")
    assert "NaN" in finding["summary"]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("x = 1\n1 / 0", ['agent.py", line 5', "ZeroDivisionError"]),
        ("def (", ["agent.py", "SyntaxError"]),
        ("raise SystemExit(0)", ["SystemExit"]),
        ("other = cart()", ["agent.py:other"]),
        ("subject = cart(reward=lambda z, a, n: z[:, :1])", ["reward returned shape [16, 1]"]),
        (
            "def mine(z, a):\n    return z @ a\nsubject = cart(predict=mine)",
            ["Your predict", "line 5, in mine", "z @ a"],
        ),
        ("wp.read_episodes('nowhere/')", ["nowhere"]),
    ],
)
def test_bad_input_is_explained_and_spares_the_earlier_report(run, tmp_path, code, words):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.json").write_text(earlier := '{"format": 2, "valid": true}')
    result = run(code)
    assert result.exit_code == 2
    assert all(word in result.stderr for word in words)
    assert str(Path(wp.__file__).parent) not in result.stderr
    assert [(file.name, file.read_text()) for file in (tmp_path / "out").iterdir()] == [("report.json", earlier)]


def test_a_missing_subject_file(command):
    result = command("diagnose", "absent.py")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "absent.py" in result.stderr


def test_an_invalid_experiment_exits_with_2_and_keeps_the_earlier_report(run, tmp_path):
    run("subject = cart()")
    earlier = (tmp_path / "out/report.json").read_text()
    assert run("subject = cart(observe=lambda z, a, o: o - o.mean(0))").exit_code == 2
    assert stored(tmp_path / "out")["valid"] is False
    assert (tmp_path / "out/earlier-report.json").read_text() == earlier


def test_a_full_disk_leaves_the_earlier_report_whole(run, tmp_path, monkeypatch):
    run("subject = cart()")
    before = {file: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    outcomes = iter([None, OSError(28, "No space left on device")])

    def fsync(_):
        if error := next(outcomes):
            raise error

    monkeypatch.setattr("os.fsync", fsync)
    assert "No space left" in run("subject = cart()", "--seed", 1).stderr
    assert {file: file.read_bytes() for file in (tmp_path / "out").iterdir() if file.is_file()} == before
