import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from matplotlib.backend_bases import FigureManagerBase, MouseEvent
from matplotlib.figure import Figure
from spectra_files import AXIS, C, near, result, rows_of, star, wait_for, write
from spectra_files import in_empty_folder as in_empty_folder

import spectra_plot as script

HERE, GRADES = Path(__file__).parent, Path("grades.csv")


@pytest.fixture(autouse=True)
def night(in_empty_folder):
    """The spectra from which every release wrote the files in stored/."""
    # These have fingerprints there. Made anew, their last bits would depend on the processor.
    shutil.copytree(HERE / "stored/night", "night")
    write([star(1000 * i, i) for i in range(4, 11)], AXIS, path="field.fits")


class BlankSheet(script.Sheet):
    def draw(self, *_):
        return self.figure


def review(folder="night", *keys, sheet=BlankSheet):
    """A review that paints nothing, after these keys."""
    rows = [script.tidy_row({"ORIGINALFILE": file}) for file in script.find_files(Path(folder))]
    FigureManagerBase((figure := Figure()).canvas, 1).canvas.draw_idle = lambda: None
    with mock.patch.object(script, "Sheet", sheet):
        window = script.Review(rows, script.parse_args([]), figure)
    for key in keys:
        window.press(key)
    return window


def grades(name="GRADE"):
    return [row[name] for row in script.read_table(GRADES)]


@pytest.mark.parametrize("path", sorted(HERE.glob("stored/*.csv")), ids=lambda path: path.stem)
def test_the_tables_of_every_release_open_whole(path):
    for old, row in zip(rows_of(path), script.read_table(shutil.copy(path, ".")), strict=True):
        new = result(row["ORIGINALFILE"], **row)
        if old.get("GRADE") in ("1", "2"):  # which an early release left RELIABLE
            old["RELIABLE"] = "False"
        kept = [name for name in old if name not in ("ORIGINALFILE", "SOURCE")]
        assert [script.as_cell(new.get(name)) for name in kept] == [old[name] for name in kept]
        assert old["SOURCE"] == "reviewer" or result(row["ORIGINALFILE"], "--measure", **row)[
            "VREL"
        ] == near(row["VREL"])


@pytest.mark.parametrize("path", [*HERE.glob("stored/grades*"), HERE / "grades_v1.csv"])
def test_the_grades_of_every_release_go_on(path):
    folder = shutil.copytree("night", "survey") if "v1" in path.name else "night"
    old = rows_of(shutil.copy(path, GRADES))
    window = review(folder)
    assert window.at == 2
    window.press("b")
    assert window.row["GRADE"] == old[1]["GRADE"]
    assert (window.row["Z"] == pytest.approx(0.25)) == (old[1]["SOURCE"] == "reviewer")
    review(folder, "1")
    new = rows_of(GRADES)
    assert all(a.items() <= b.items() for a, b in zip(old, new, strict=False) if a["GRADE"])
    assert [row["GRADE"] for row in new if row["ID"] == "003"] == ["1"]


def test_a_grade_follows_the_data_and_not_the_name():
    review("night", *"z2", "enter", "4")
    os.rename("night", "old"), os.rename("old/001.fits", "old/0.fits")
    window = review(write(star(500), AXIS, path="night/001.fits"))
    assert (window.row["GRADE"], window.row["VREL"]) == ("", near(500))
    window.press("1")
    write(star(1000, 1), AXIS | {"OBJECT": "edited"}, path="old/0.fits")
    assert grades() == ["4", "1"] and review("old", "b").row["Z"] == 2


def test_a_save_keeps_rows_comments_columns_and_links():
    head = "# by me, in May\nID;VREL;ORIGINALFILE;GRADE;;LINE;Remark\n"
    rows = "001;5,5;night/001.fits;2.0;x;7;odd sky\n# later\n9;;gone.fits;1\n9;;gone.fits;2\n"
    Path("real.csv").write_text(head + rows)
    os.symlink("real.csv", GRADES)
    assert review("night", "b").row["GRADE"] == "2"
    review("night", "b", "4", "3", "b", "backspace")
    assert grades() == ["4", "1", "2", ""] and grades("VREL")[0] == near(1000)
    text = Path("real.csv").read_text()
    assert text == GRADES.read_text() and "# later\n" in text and "# by me, in May\n" in text
    assert ";4;x;7;odd sky;" in text


def test_a_grade_that_cannot_be_saved_is_said_and_a_bad_file_is_passed_over(monkeypatch):
    Path("night/002.fits").write_text("no spectrum")
    window = review("night", "4")
    monkeypatch.setattr(script.os, "fsync", lambda _: os.close(-1))
    window.press("1")
    assert window.row["ID"] == "003" and grades() == ["4"]
    assert any("NOT SAVED" in text.get_text() for text in window.sheet.figure.texts)


def test_only_a_grade_saves_a_velocity_and_only_a_good_one_trusts_it():
    def saved():
        return round(grades("VREL")[0] / C, 2), grades("SOURCE")[0], grades("RELIABLE")[0]

    review("night/001.fits", *"z2,59", "backspace", "enter", "1")
    assert saved() == (2.5, "reviewer", False)
    review("night/001.fits", *"v1e9", "enter", "escape", *"z1", "enter", "backspace", "4")
    assert saved() == (2.5, "reviewer", True)
    review("night/001.fits", "p", "p", "4")
    assert saved()[0] not in (0, 2.5)
    review("night/001.fits", "o", "4")
    assert saved() == (0, "measured", True)
    review("night/001.fits", "1")
    assert saved() == (0, "measured", False)


def test_a_click_and_a_key_name_a_line():
    window = review(sheet=script.Sheet)
    place = window.sheet.panels["main"].get_xaxis_transform().transform((5892, 0.5))
    window.click(MouseEvent("button_press_event", window.sheet.figure.canvas, *place, 1))
    window.press(next(key for key in window.menu if window.menu[key].line == 1549.06))
    assert window.row["Z"] == pytest.approx(5893.6 * (1 + 1000 / C) / 1549.06 - 1, abs=0.01)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("xdotool"), reason="xdotool is not installed")
def test_a_real_window(xvfb, capfd):
    def xdotool(*arguments):
        return subprocess.run(["xdotool", *arguments], env=env, capture_output=True).stdout

    def showing(title):
        return wait_for(lambda: xdotool("search", "--onlyvisible", "--name", title)).split()[0]

    env = os.environ | {"DISPLAY": xvfb, "MPLBACKEND": "tkagg"}
    command = [sys.executable, script.__file__, "night", "--review"]
    with subprocess.Popen(command, env=env) as process:
        try:
            xdotool("windowfocus", "--sync", showing("001 .1 of 3, 0 graded"))
            xdotool("key", "3", "n", "z", "2", "period", "5", "Return", "4")
            showing("2 graded. z = 2.50000")
            xdotool("key", "q")
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert grades() == ["3", "4"] and "Traceback" not in capfd.readouterr().err
