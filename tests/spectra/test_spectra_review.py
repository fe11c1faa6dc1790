import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from matplotlib.backend_bases import FigureManagerBase
from spectra_files import FLUX, LINEAR, SCRIPT, rows_of, run, write

import spectra_plot
from spectra_plot import Options, Review, Sheet, tidy_row

FIXTURE = Path(__file__).with_name("grades_v1.csv")


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "night").mkdir()
    paths = [tmp_path / "night" / f"00{i}.fits" for i in range(1, 5)]
    return [tidy_row({"ORIGINALFILE": write(p, FLUX, LINEAR | {"Z": 0.01})}) for p in paths]


def windowless(rows, path):
    review = Review(rows, Options(), path)
    review.sheet = Sheet()
    canvas = FigureManagerBase(review.sheet.figure.canvas, 1).canvas
    canvas.draw_idle = lambda: None
    review.go(0)
    return review


def grades(path):
    return {row["ID"]: row["GRADE"] for row in rows_of(path)} if path.exists() else {}


def test_the_first_format_of_grades_still_opens_after_the_files_have_moved(tmp_path, rows):
    path = Path(shutil.copy(FIXTURE, tmp_path))
    review = windowless(rows, path)
    assert [review.grade_of(row) for row in rows] == ["4", "1", "", ""] and review.at == 2
    review.press("1")
    assert grades(path) == {"001": "4", "002": "1", "003": "1", "'=9": "g"}
    assert path.read_text().splitlines()[0] == FIXTURE.read_text().splitlines()[0]


def test_regrading_ungrading_and_what_others_wrote(tmp_path, rows):
    path = tmp_path / "grades.csv"
    review = windowless(rows, path)
    review.press("1")
    header, line = path.read_text().splitlines()
    path.write_text(f"{header},My remark\n{line},odd sky\n")
    for key in ("4", "x", "left", "backspace", "b", "b", "4"):
        review.press(key)
    assert grades(path) == {"001": "4", "002": ""}
    assert rows_of(path)[0]["My remark"] == "odd sky"


def test_a_grade_that_cannot_be_saved_is_said_and_the_sheet_stays(tmp_path, rows, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    review = windowless(rows, tmp_path / "grades.csv")
    review.press("4")
    monkeypatch.setattr(spectra_plot.os, "fsync", full)
    review.press("1")
    assert review.at == 1 and grades(tmp_path / "grades.csv") == {"001": "4"}
    assert any("NOT SAVED" in text.get_text() for text in review.sheet.figure.texts)


def test_a_bad_file_is_passed_over(tmp_path, rows):
    Path(rows[1]["ORIGINALFILE"]).write_text("not a spectrum")
    review = windowless(rows, tmp_path / "grades.csv")
    review.press("n")
    assert (review.row["ID"], review.skipped) == ("003", 1)


def test_another_table_is_not_overwritten_with_grades(tmp_path, rows, capsys):
    (tmp_path / "results.csv").write_text("ID,ORIGINALFILE\n1,a.fits\n")
    assert run(tmp_path / "night", "--review", "--grades", tmp_path / "results.csv") == 2
    assert "no GRADE column" in capsys.readouterr().err


@pytest.mark.slow
def test_without_a_display(tmp_path, rows):
    command = [sys.executable, SCRIPT, "night", "--review"]
    env = os.environ | {"MPLBACKEND": "agg"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 2 and "needs a display" in done.stderr


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("xdotool"), reason="xdotool is not installed")
def test_a_real_window_is_killed_and_every_grade_is_kept(tmp_path, rows, xvfb, capfd):
    pytest.importorskip("tkinter")
    env = os.environ | {"DISPLAY": xvfb, "MPLBACKEND": "tkagg"}

    def xdotool(*arguments):
        return subprocess.run(["xdotool", *arguments], env=env, capture_output=True).stdout

    def showing(title):
        return wait_for(lambda: xdotool("search", "--onlyvisible", "--name", title)).split()[0]

    @contextmanager
    def window(title):
        command = [sys.executable, SCRIPT, "night", "--review"]
        with subprocess.Popen(command, cwd=tmp_path, env=env) as process:
            try:
                xdotool("windowfocus", "--sync", showing(title))
                yield process
            finally:
                process.kill()

    with window("001 .1 of 4, 0 graded"):
        xdotool("key", "3", "n", "1", "b", "4")
        showing("004 .4 of 4, 2 graded")
        xdotool("key", "2")
        showing("3 graded")
    assert grades(tmp_path / "grades.csv") == {"001": "3", "003": "4", "004": "2"}

    with window("002 .2 of 4, 3 graded") as process:
        xdotool("key", "1", "q")
        assert process.wait(120) == 0
    assert grades(tmp_path / "grades.csv") == {"001": "3", "002": "1", "003": "4", "004": "2"}
    assert "Traceback" not in capfd.readouterr().err
