"""Actions read alike however they were saved, and camera paths go where their names say."""

import io
import json
import random

import numpy as np
import pytest

from backends.adapters.cosmos3.actions.camera import CAMERA_PATHS, camera_step
from backends.adapters.cosmos3.actions.domains import ARM, DOMAINS, POSE
from backends.adapters.cosmos3.actions.files import read_actions, write_actions
from backends.errors import BadInput

ROWS = np.random.default_rng(0).normal(size=(4, 9)).round(3).tolist()


def table(*rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def from_numpy(**options):
    np.savetxt(text := io.StringIO(), ROWS, **options)
    return text.getvalue()


SPELLINGS = {
    "bare.csv": table(*ROWS),
    "reversed.csv": table(*(row[::-1] for row in ([name.upper() for name in POSE], *ROWS))),
    "spreadsheet.CSV": "sep=;\nRun one\n\n" + table(POSE, ["m"] * 9, *ROWS, [""] * 9, delimiter=";").replace(".", ","),
    "tabs.tsv": table(POSE, *ROWS, delimiter="\t"),
    "savetxt.txt": from_numpy(header=" ".join(POSE)),
    "savetxt.csv": from_numpy(header=",".join(POSE), delimiter=","),
    "pandas.csv": table(["", *range(9)], *([number, *row] for number, row in enumerate(ROWS))),
    "pandas without index.csv": table(range(9), *ROWS),
    "pandas named.csv": table(["", *POSE], *([number, *row] for number, row in enumerate(ROWS))),
    "rows.json": json.dumps(ROWS, indent=1),
    "batch.json": json.dumps([ROWS]),
    "动作.json": json.dumps({"Columns": POSE[::-1], "Actions": [row[::-1] for row in ROWS], "domain": "AV"}),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_file_gives_the_same_actions_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_text(SPELLINGS[name], "utf-8-sig", newline="\r\n")
    assert read_actions(tmp_path / name, "av") == (ROWS, [])


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        (table(["time", *POSE, "note"], *([1.7e9, *row, "ok"] for row in ROWS)), "are left out: time, note."),
        (table(list("ABCDEFGHI"), *ROWS), "are taken, in order, as x, y, z, r11"),
        (json.dumps({"domain": "camera_pose", "actions": ROWS}), "of camera_pose, which are read as those of av"),
    ],
)
def test_what_is_guessed_or_left_out_is_said(tmp_path, text, notice):
    (tmp_path / "moves").write_text(text)
    rows, [said] = read_actions(tmp_path / "moves", "av")
    assert rows == ROWS
    assert notice in said


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", table(ARM, *([*row, 1] for row in ROWS)), "has 10 numbers in each action, and av has 9"),
        ("a.csv", "\n" + table(*ROWS, ROWS[0][:8]), "line 6 has 8 values"),
        ("a.csv", table(POSE, ROWS[0][:8]), "line 2 holds ''"),
        ("a.csv", table(POSE, [*ROWS[0], 5]), "line 2 has more values than there are columns"),
        ("a.csv", table(*ROWS, ["nan"] * 9), "line 5 holds nan"),
        ("a.csv", table(POSE), "holds no actions"),
        ("a.json", "// moves\n" + json.dumps(ROWS), "not valid JSON"),
        ("a.json", json.dumps([ROWS, ROWS]), "action 1 holds"),
        ("a.json", json.dumps({"action": ROWS}), "not a list of actions"),
        ("a.json", json.dumps([[True] * 9]), "action 1 holds True"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(BadInput, match=words):
        read_actions(tmp_path / name, "av")


def test_a_file_of_another_domain_names_it(tmp_path):
    path, _ = write_actions(tmp_path, [[0.0] * 10], ARM, {"domain": "umi"})
    with pytest.raises(BadInput, match=r'Set "actions\.domain" to umi'):
        read_actions(path, "camera_pose")


def test_what_is_written_is_read_back_exactly_for_every_domain(tmp_path):
    generator = np.random.default_rng(1)
    for name, domain in DOMAINS.items():
        width = domain.widths[-1]
        rows = (generator.normal(size=(4, width)) * 10.0 ** generator.integers(-9, 3, (4, width))).tolist()
        for path in write_actions(tmp_path, rows, domain.column_names(width), {"domain": name}):
            assert read_actions(path, name) == (rows, []), path


def test_a_damaged_file_is_read_whole_or_refused(tmp_path):
    chance = random.Random(0)
    refused = 0
    for _ in range(300):
        name, text = chance.choice(list(SPELLINGS.items()))
        at = chance.randrange(len(text))
        damage = chance.choice(["", '"', ",", ";", "\n", "\0", "[", "]", "e999", "null", "#"])
        (tmp_path / name).write_text(text[:at] + damage + text[at + chance.choice([0, 1, 30]) :], "utf-8")
        try:
            rows = np.array(read_actions(tmp_path / name, "av")[0])
        except BadInput:
            refused += 1
        else:
            assert rows.shape[1] == 9
            assert np.isfinite(rows).all()
    assert 100 < refused < 290


def pose_after(name, seconds, fps=30):
    """The camera's place, and where it looks, in its first frame's axes."""
    step = np.array(camera_step(name, 1, fps))
    motion = np.eye(4)
    motion[:3] = np.column_stack([step[3:6], step[6:], np.cross(step[3:6], step[6:]), step[:3]])
    pose = np.linalg.matrix_power(motion, seconds * fps)
    return pose[:3, 3], pose[:3, 2]


@pytest.mark.parametrize(
    ("name", "place", "gaze"),
    [
        ("forward", (0, 0, 6), (0, 0, 1)),
        ("up", (0, -6, 0), (0, 0, 1)),
        ("pan_right", (0, 0, 0), (1, 0, 0)),
        ("tilt_up", (0, 0, 0), (0, -1, 0)),
        ("turn_left", (-3.82, 0, 3.82), (-1, 0, 0)),
        ("orbit_right", (3.82, 0, 3.82), (-1, 0, 0)),
        ("still", (0, 0, 0), (0, 0, 1)),
    ],
)
def test_a_camera_path_goes_where_its_name_says(name, place, gaze):
    np.testing.assert_allclose(pose_after(name, 6), [place, gaze], atol=0.03)


def test_a_left_path_mirrors_its_right_one():
    for name in (name for name in CAMERA_PATHS if name.endswith("left")):
        mirrored = np.array(pose_after(name.replace("left", "right"), 2)) * [-1, 1, 1]
        np.testing.assert_allclose(pose_after(name, 2), mirrored, atol=1e-9)
