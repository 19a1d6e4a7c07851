import gzip

import numpy as np
import pandas as pd
import pytest

import worldprobe as wp

CLEAN = "time,x,v,push\n0,1.5,0.25,-0.5\n0.1,1.75,0.5,0.5\n0.2,2.25,-1.25,0.75\n"
COLUMNS = {"observation": ["x", "v"], "action": ["push"], "time": "time"}
FRAMES, MOVES = np.arange(24.0).reshape(2, 4, 3), np.arange(12.0).reshape(2, 3, 2) / 7


def read(tmp_path, text, **options):
    (tmp_path / "run.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return wp.read_episodes(tmp_path / "run.csv", **COLUMNS | options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Run 7, bench B\n\n" + CLEAN.replace("\n", "\n\n") + ",,,\n",
        CLEAN.replace("time,x,v,push", "# Time , X,V , PUSH"),
        CLEAN.replace("\n", ",\n"),
        "".join(f"{i - 1 if i else ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
        CLEAN.replace("\n0", "\n2024-03-01 10:00:00"),
        CLEAN.replace("\n0", "\n01/03/2024 10:00:00"),
        CLEAN.replace("0.75", ""),
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    (episode,) = read(tmp_path, text)
    assert episode.observations.tolist() == [[1.5, 0.25], [1.75, 0.5], [2.25, -1.25]]
    assert episode.actions.tolist() == [[-0.5], [0.5]]
    assert episode.times == pytest.approx([0, 0.1, 0.2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1.75", "NaN"), "run.csv, line 3: column 'x' is empty, NaN"),
        (CLEAN.replace("1.75", "oops"), "line 3: 'oops' in column 'x'"),
        (CLEAN.replace("push", "pushes"), "no column 'push'.*Did you mean 'pushes'"),
        (CLEAN.replace("0.2,", "0.05,"), "line 4: time goes backwards"),
        (CLEAN.replace("1.75", "1,75"), "line 3 has 5 values"),
        (CLEAN[:-9], "line 4 has 3 values"),
        (CLEAN.replace("x,v", "x,x"), "2 columns named 'x'"),
        ("time;x;v;push\n0;1,500;1;1\n1;2,250;1;1\n", "decimals or thousands"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("", "no rows"),
    ],
)
def test_bad_tables_name_the_place(tmp_path, text, message):
    with pytest.raises(wp.InputError, match=message):
        read(tmp_path, text)


def test_folders_and_globs(tmp_path):
    with pytest.raises(wp.InputError, match="holds no"):
        wp.read_episodes(tmp_path, **COLUMNS)
    with pytest.raises(wp.InputError, match="No file or folder"):
        wp.read_episodes(tmp_path / "gone.csv", **COLUMNS)
    for name in ("run10.csv", "run2.CSV", "notes.txt", "._run2.csv"):
        (tmp_path / name).write_text(CLEAN)
    assert [episode.name for episode in wp.read_episodes(tmp_path, **COLUMNS)] == ["run2", "run10"]
    assert len(wp.read_episodes(tmp_path / "run1*", **COLUMNS)) == 1


def test_an_episode_column_keeps_interleaved_runs_apart():
    frame = pd.DataFrame({"run": list("ababab"), "x": [0, 10, 1, 11, 2, 12], "u": [0, 1, 2, 1, 0, 0]})
    logs = wp.read_episodes(frame, observation="x", action="u", episode="run")
    assert [episode.observations[:, 0].tolist() for episode in logs] == [[0, 1, 2], [10, 11, 12]]
    assert logs.actions.tolist() == [0, 2, 1, 1]
    assert wp.read_episodes(frame, observation="x", action="u", discrete=False).actions.shape == (4, 1)
    assert wp.read_episodes(frame, observation="x", action="u", episode=False).actions.shape == (5,)


@pytest.mark.parametrize(
    "arrays",
    [
        {"observations": FRAMES, "actions": MOVES},
        {"obs": FRAMES[:, :-1].reshape(6, 3), "next_obs": FRAMES[:, 1:].reshape(6, 3), "act": MOVES.reshape(6, 2)},
        {"obs": FRAMES.reshape(8, 3), "acts": MOVES.reshape(6, 2), "indices": [3], "infos": np.array([{}])},
        {"obs": FRAMES.reshape(8, 3), "act": np.insert(MOVES, 3, 0, 1).reshape(8, 2), "episode": np.repeat([0, 1], 4)},
        {
            "obs": FRAMES.reshape(8, 3),
            "act": np.insert(MOVES, 3, 0, 1).reshape(8, 2),
            "timeouts": np.arange(8) % 4 == 3,
        },
    ],
)
def test_layouts_of_arrays(tmp_path, arrays):
    np.savez(tmp_path / "logs.npz", **arrays)
    for logs in (wp.read_episodes(arrays), wp.read_episodes(tmp_path / "logs.npz")):
        assert np.array_equal([episode.observations for episode in logs], FRAMES)
        assert np.array_equal([episode.actions for episode in logs], MOVES)


def test_numbered_columns_are_read_in_numerical_order():
    frame = pd.DataFrame({f"obs_{i}": [i, i] for i in (0, 10, 2)} | {"action": [0.5, 0.5]})
    assert wp.read_episodes([frame, frame.iloc[:, ::-1]]).observations.tolist() == [[0, 2, 10]] * 4


def test_pickles_are_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").mkdir, ()

    np.savez(tmp_path / "logs.npz", obs=np.array([Trap(), Trap()]), act=np.zeros(1))
    with pytest.raises(wp.InputError, match="never loaded"):
        wp.read_episodes(tmp_path / "logs.npz")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("other", ['"2,5"', "2.5", '"1,500"', "oops", '"a\nb"'])
def test_a_column_that_is_not_read_changes_nothing(tmp_path, other):
    text = f"x,u,contacts\n1.250,0.5,\n1.524,0.25,{other}\n2.146,0.125,\n"
    assert read(tmp_path, text, observation="x", action="u", time=None).observations[:, 0].tolist() == [
        1.25,
        1.524,
        2.146,
    ]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.524", "2,5", "0.146"], None),
        (["1.524", "2,5", "1.250"], None),
        (["0.5", "2,5", "0.25"], [0.5, 2.5, 0.25]),
        (["1.524", "2,5", "999,25"], [1524, 2.5, 999.25]),
        (["1,524", "2.5", "1,000.25"], [1524, 2.5, 1000.25]),
        (["1,524", "0,500", "\N{MINUS SIGN}2,5"], [1.524, 0.5, -2.5]),
    ],
)
def test_marks_are_read_by_the_column_or_asked_about(tmp_path, cells, expected):
    text = "x;u\n" + "".join(f"{cell};7\n" for cell in cells)
    columns = {"observation": "x", "action": "u", "time": None}
    if expected is None:
        with pytest.raises(wp.InputError, match=r"line 2: the point in '1\.524' may mark decimals or thousands"):
            read(tmp_path, text, **columns)
    else:
        assert read(tmp_path, text, **columns).observations[:, 0].tolist() == expected


def test_compressed_tables_and_workbooks(tmp_path):
    (tmp_path / "run.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    table = pd.read_csv(tmp_path / "run.csv.gz")
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"remark": ["bench B", "new motor"]}).to_excel(book, sheet_name="notes")
        stamps = pd.Timestamp("2024-03-01 10:00") + pd.to_timedelta(table["time"], unit="s")
        table.assign(time=stamps).to_excel(book, sheet_name="log", startrow=2, index=False)
    logs = wp.read_episodes(tmp_path, **COLUMNS)
    assert [episode.name for episode in logs] == ["book log", "run"]
    for episode in logs:
        assert episode.observations.tolist() == table[["x", "v"]].to_numpy().tolist()
        assert episode.times == pytest.approx([0, 0.1, 0.2])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.csv.gz", gzip.compress(CLEAN.encode())[:-12], "cut short"),
        ("run.xlsx", CLEAN.encode(), "no workbook"),
        ("run.xls", b"\xd0\xcf\x11\xe0", ".xls files are not read"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(wp.InputError, match=message):
        wp.read_episodes(tmp_path / name, **COLUMNS)


def test_a_row_that_lacks_a_cell_is_refused_even_if_the_last_column_is_not_read(tmp_path):
    lines = ["x,y,u,z", *["1.5,2.5,0.25,7"] * 30]
    columns = {"observation": ["x", "y"], "action": "u", "time": None}
    with pytest.raises(wp.InputError, match="line 11 has 3 values"):
        read(tmp_path, "\n".join([*lines[:10], "2.5,0.25,7", *lines[10:]]), **columns)
    assert len(read(tmp_path, "\n".join([*lines[:10], "1.5,2.5,0.25,", *lines[10:]]), **columns)[0]) == 30


def test_marks_inside_a_column_of_remarks_are_no_delimiters(tmp_path):
    lines = CLEAN.splitlines()
    text = "\n".join([f"{lines[0]},remark", *(f"{line},a;b|c" for line in lines[1:])])
    assert read(tmp_path, text).actions.tolist() == [[-0.5], [0.5]]


def test_spaces_that_begin_only_far_into_a_file(tmp_path):
    rows = [f"{0.001 * step:.3f},{step % 7 / 7:.3f}" for step in range(9000)]
    (tmp_path / "clean.csv").write_text("\n".join(["obs,action", *rows]))
    rows[8000:] = [" " + row.replace(",", ", ") for row in rows[8000:]]
    (tmp_path / "padded.csv").write_text("\n".join(["obs,action", *rows]))
    assert wp.read_episodes(tmp_path / "padded.csv").digest() == wp.read_episodes(tmp_path / "clean.csv").digest()


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("v", ["\N{MINUS SIGN}1.5", "\N{MINUS SIGN}2.5", "\N{MINUS SIGN}0.5"], [-1.5, -2.5, -0.5]),
        ("v", ["1 000.5", "2 000.5", "1 500.5"], [1000.5, 2000.5, 1500.5]),
        ("contact", ["yes", "no", "yes"], [1, 0, 1]),
        ("T", ["21.5", "20.25", "20.75"], [21.5, 20.25, 20.75]),
    ],
)
def test_every_numeric_column_is_an_observation_by_default(tmp_path, name, cells, expected):
    text = f"x,{name},remark,u\n" + "".join(f"0.5,{cell},bench B,0.25\n" for cell in cells)
    logs = read(tmp_path, text, observation=None, action="u", time=None, lenient=True)
    assert logs.observations.T.tolist() == [[0.5] * 3, expected]
    assert "Columns that were not read: remark." in logs.notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,v,u\n1,1.5 m/s,0\n2,2.5 m/s,0\n", "'1.5 m/s' in column 'v' is not a number"),
        ("x,v,u\n1,(1.5),0\n2,2.5-,0\n", "in column 'v' is not a number"),
        ("x,v,v,u\n1,2,3,0\n2,3,4,0\n", "2 columns named 'v'"),
    ],
)
def test_a_numeric_column_that_cannot_be_read_is_refused(tmp_path, text, message):
    with pytest.raises(wp.InputError, match=message):
        read(tmp_path, text, observation=None, action="u", time=None, lenient=True)


def test_a_sheet_that_lacks_one_observation_is_refused(tmp_path):
    table = pd.DataFrame({"time": [0, 0.1], "x": [1.5, 2.5], "v": [0.5, 0.25], "push": [0.5, 0.5]})
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        table.to_excel(book, sheet_name="first", index=False)
        table.rename(columns={"v": "vel"}).to_excel(book, sheet_name="second", index=False)
    with pytest.raises(wp.InputError, match="sheet second has no column 'v'"):
        wp.read_episodes(tmp_path / "book.xlsx", **COLUMNS)


def test_a_flag_of_minus_one_is_set():
    arrays = {"obs": 0.1 * np.arange(6), "act": np.full(6, 0.5), "done": [0, 0, -1, 0, 0, 0]}
    assert wp.read_episodes(arrays).lengths.tolist() == [2, 2]
