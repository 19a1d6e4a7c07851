import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from agents import cart

import worldprobe as wp

CODE = """
import numpy as np
import worldprobe as wp
from agents import cart_step

GAIN = np.load("gain.npy")
subject = wp.Subject(wp.WorldModel(predict=lambda z, a: cart_step(z, GAIN * a)), episodes=wp.read_episodes("logs.npz"))
"""


def save_logs(folder, seed):
    logs = wp.collect(cart(), 40, seed=seed)
    np.savez(folder / "logs.npz", obs=[e.observations for e in logs], act=[e.actions for e in logs])


@pytest.fixture
def stored(tmp_path, command, monkeypatch):
    (tmp_path / "agent.py").write_text(CODE)
    np.save(tmp_path / "gain.npy", 0.2)
    save_logs(tmp_path, 0)
    monkeypatch.chdir(tmp_path)
    assert "Replay: worldprobe replay out 1" in command("diagnose", "agent.py", "--out", "out", "--seed", 3).stdout
    monkeypatch.chdir(tmp_path.parent)
    return tmp_path / "out"


def test_an_unchanged_experiment_matches(stored, command):
    before = (stored / "report.json").read_bytes()
    for finding in ([], [1], ["action-scale"]):
        result = command("replay", stored, *finding)
        assert (result.exit_code, "matches. The code, data and versions are unchanged" in result.stdout) == (0, True)
    assert (stored / "report.json").read_bytes() == before
    assert command("replay", stored, 9).exit_code == 2


def test_what_changed_is_named(stored, command):
    np.save(stored.parent / "gain.npy", 1.0)
    result = command("replay", stored, 1)
    assert (result.exit_code, "code or weights" in result.stdout, "subject file" in result.stdout) == (1, True, False)
    np.save(stored.parent / "gain.npy", 0.2)
    save_logs(stored.parent, 1)
    assert [change[0] for change in wp.replay(stored).changes] == ["data"]


def test_a_change_that_leaves_the_result_alone_still_matches(stored, command):
    (stored.parent / "agent.py").write_text(CODE + "# a remark\n")
    report = json.loads((stored / "report.json").read_text())
    report["manifest"]["versions"]["numpy"] = "1.0"
    (stored / "report.json").write_text(json.dumps(report))
    result = command("replay", stored)
    assert (result.exit_code, "version of numpy" in result.stdout, "subject file" in result.stdout) == (0, True, True)
    (stored.parent / "agent.py").unlink()
    assert "--subject" in command("replay", stored).stderr


def only_keys_of(old, new):
    """`new`, without the keys that have been added since `old` was stored."""
    if isinstance(old, dict):
        return {key: only_keys_of(old[key], new[key]) for key in old}
    return [only_keys_of(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new


def resaved(name, folder):
    stored = Path(__file__).parent / "stored" / name
    wp.Report.load(stored).save(folder)
    return json.loads(stored.read_text()), json.loads((folder / "report.json").read_text())


def test_a_stored_report_of_format_1_opens_whole(tmp_path):
    old, new = resaved("format-1.json", tmp_path)
    assert old["findings"]
    assert [finding.pop("basis") for finding in new["findings"]] == ["workaround"] * len(old["findings"])
    assert only_keys_of(old, new) == old | {"format": 2}


def test_a_stored_report_of_format_2_opens_whole(tmp_path):
    old, new = resaved("format-2.json", tmp_path)
    assert old["findings"] and old["improvements"]
    assert only_keys_of(old, new) == old


def test_a_copied_project_replays_its_own_files(stored, command, tmp_path_factory):
    (stored.parent / "agent.py").write_text(CODE.replace('GAIN = np.load("gain.npy")', "from gains import GAIN"))
    (stored.parent / "gains.py").write_text("GAIN = 0.2\n")
    with contextlib.chdir(stored.parent):
        wp.diagnose("agent.py", out="runs/first")
    copy = shutil.copytree(
        stored.parent, tmp_path_factory.mktemp("elsewhere") / "copy", ignore=lambda *_: ["__pycache__"]
    )
    assert wp.replay(copy / "runs/first").matches
    (copy / "gains.py").write_text("GAIN = 1\n")
    result = command("replay", copy / "runs/first", 1)
    assert (result.exit_code, str(copy / "agent.py") in result.stdout) == (1, True)
    alone = shutil.copytree(stored.parent / "runs/first", tmp_path_factory.mktemp("archive") / "first")
    assert (wp.replay(alone).matches, wp.replay(alone).file) == (True, str(stored.parent / "agent.py"))


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, child in children:
        yield (*path, key)
        yield from places(child, (*path, key))


def test_a_damaged_report_opens_and_shows_or_is_refused(tmp_path):
    whole, rng = (Path(__file__).parent / "stored/format-2.json").read_text(), np.random.default_rng(0)
    for *path, key in places(json.loads(whole)):
        holder = data = json.loads(whole)
        for step in path:
            holder = holder[step]
        if (damage := [None, "x", 7, [], {}, ...][rng.integers(6)]) is ...:
            del holder[key]
        else:
            holder[key] = damage
        (tmp_path / "report.json").write_text(json.dumps(data))
        try:
            assert str(wp.Report.load(tmp_path))
            wp.replay(tmp_path, subject=tmp_path / "gone.py")
        except wp.InputError as error:
            assert "damaged" in str(error) or "gone.py" in str(error) or "format" in str(error), (path, key)


@pytest.mark.parametrize("name", ["report.html", "report.json", "earlier-report.json"])
def test_files_that_are_not_ours_are_never_overwritten(stored, command, name):
    (stored / name).write_text('{"format": "my own"}')
    before = {file: file.read_bytes() for file in stored.iterdir()}
    with contextlib.chdir(stored.parent):
        result = command("diagnose", "agent.py", "--out", stored)
    assert (result.exit_code, f"{name} was not written by worldprobe" in result.stderr) == (2, True)
    with pytest.raises(wp.InputError, match="would be lost"):
        wp.Report.of().save(stored)
    assert {file: file.read_bytes() for file in stored.iterdir()} == before


def test_our_own_files_are_replaced_even_if_they_were_cut_short(stored):
    for file in stored.iterdir():
        file.write_bytes(file.read_bytes()[:2000])
    wp.Report.of(title="anew").save(stored)
    assert wp.Report.load(stored).manifest == {"title": "anew"}
