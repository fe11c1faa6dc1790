import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from matplotlib.backend_bases import MouseEvent
from spectra_files import FLUX, LINEAR, SCRIPT, original, rows_of, run, wait_for, windowless, write

import spectra_plot
from spectra_plot import C, Options, complete, read_table, tidy_row

FIXTURE = Path(__file__).with_name("grades_v1.csv")


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "night").mkdir()
    paths = [tmp_path / "night" / f"00{i}.fits" for i in range(1, 5)]
    return [tidy_row({"ORIGINALFILE": write(p, FLUX, LINEAR | {"Z": 0.01})}) for p in paths]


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


def test_grades_that_pandas_has_saved_as_floats(tmp_path, rows):
    (tmp_path / "grades.csv").write_text("ID,ORIGINALFILE,GRADE\n001,night/001.fits,4.0")
    assert windowless(rows, tmp_path / "grades.csv").grade_of(rows[0]) == "4"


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


@pytest.fixture
def quasar(tmp_path):
    """At z = 2.5, which no template can find."""
    wave = 4000 + 2.0 * np.arange(1500)
    flux = np.random.default_rng(0).normal(100, 5, wave.size)
    for line, height in {1215.67: 350, 1240.1: 80, 1399.8: 40, 1549.06: 160, 1908.73: 80}.items():
        flux += height * np.exp(-0.5 * (C * np.log(wave / (3.5 * line)) / 2000) ** 2)
    np.savetxt(tmp_path / "quasar.txt", np.transpose([wave, flux]))
    return [tidy_row({"ORIGINALFILE": tmp_path / "quasar.txt"})]


def press(review, *keys):
    for key in keys:
        review.press(key)


def click(review, x, y):
    review.click(MouseEvent("button_press_event", review.sheet.figure.canvas, x, y, 1))


def click_at(review, ax, wavelength):
    click(review, *ax.get_xaxis_transform().transform((wavelength, 0.5)))


def said(review):
    return " ".join(text.get_text() for text in review.sheet.figure.texts)


@pytest.mark.parametrize("typed", [[*"z2.5"], [*"z2,59", "backspace"], [*"v749481.14"]])
def test_a_typed_redshift_is_shown_saved_and_shown_again(tmp_path, quasar, typed):
    path = tmp_path / "grades.csv"
    review = windowless(quasar, path)
    press(review, *typed, "enter")
    assert review.sheet.main.get_xlim()[0] == pytest.approx(4000 / 3.5)
    assert "C IV" in [text.get_text() for text in review.sheet.zooms[1].texts]
    assert "a grade saves" in said(review) and not path.exists()
    press(review, "4")
    (saved,) = rows_of(path)
    assert float(saved["VREL"]) == pytest.approx(2.5 * C, abs=0.01)
    found = [saved[name] for name in ("VERR", "TDR", "SOURCE", "RELIABLE", "GRADE")]
    assert found == ["", "", "reviewer", "True", "4"]

    review = windowless(quasar, path)
    assert "2.50000" in said(review) and "from the reviewer" in said(review)
    press(review, "3")  # another grade keeps it
    assert rows_of(path) == [saved | {"GRADE": "3"}]
    row, _ = complete(read_table(path)[0], Options())
    assert (row["VREL"], row["SOURCE"]) == (float(saved["VREL"]), "reviewer")


def test_only_a_grade_saves_a_velocity_and_only_a_good_one_trusts_it(tmp_path, quasar):
    def saved():
        (row,) = read_table(path)
        return round(row["VREL"] / C, 1), row["SOURCE"], row["RELIABLE"]

    review = windowless(quasar, path := tmp_path / "grades.csv")
    press(review, *"z2.5", "enter", "1")
    assert saved() == (2.5, "reviewer", False)
    press(review, *"z1", "enter", "backspace", "4")
    assert saved() == (2.5, "reviewer", True)
    press(windowless(read_table(path), path), "o", "4")  # as with --table grades.csv
    assert saved()[0] != 2.5 and saved()[1:] == ("measured", False)


@pytest.mark.parametrize("typed", ["", "q", "-1", "nan", "1e9", "1.2.3"])
def test_a_bad_redshift_changes_nothing(tmp_path, quasar, typed):
    review = windowless(quasar, tmp_path / "grades.csv")
    press(review, "z", *typed, "enter")
    assert "give a number" in said(review)
    press(review, "escape", "1")
    assert rows_of(tmp_path / "grades.csv")[0]["SOURCE"] == "measured"


def test_a_click_and_a_line_set_the_redshift_in_either_frame(tmp_path, quasar):
    review = windowless(quasar, tmp_path / "grades.csv")
    click_at(review, review.sheet.main, 3.5 * 1549.06)
    (key,) = (key for key, (text, _) in review.menu.items() if "C IV" in text.get_text())
    press(review, "shift", key)
    assert review.row["VREL"] / C == pytest.approx(2.501, abs=0.002) and not review.menu

    click_at(review, review.sheet.zooms[0], 1215.67 * 1.01)  # now at rest
    (text,) = (text for text, _ in review.menu.values() if "1216" in text.get_text())
    review.sheet.figure.canvas.draw()
    click(review, *text.get_window_extent().corners().mean(axis=0))
    assert review.row["VREL"] / C == pytest.approx(2.537, abs=0.003)


def test_a_stray_click_takes_no_key_away(tmp_path, rows):
    review = windowless(rows, tmp_path / "grades.csv")
    for key in "n4":
        click_at(review, review.sheet.main, 5500)
        assert review.menu
        press(review, key)
    assert [(r["ID"], r["SOURCE"]) for r in rows_of(tmp_path / "grades.csv")] == [("002", "file")]


def test_peaks_come_best_first_and_the_original_comes_back(tmp_path):
    path = tmp_path / "grades.csv"
    rows = [tidy_row({"ORIGINALFILE": original(tmp_path / "a.fits", cz=1400), "VREL": 50_000})]
    review = windowless(rows, path)
    press(review, "p")
    best = review.row
    assert best["VREL"] == pytest.approx(1400, abs=30) and 0 < best["VERR"] < 30
    press(review, "p")
    assert abs(review.row["VREL"] - 1400) > 500 and review.row["TDR"] < best["TDR"]
    press(review, "o", "p", "n", "b", "4")  # a choice outlasts a look at other objects
    assert float(rows_of(path)[0]["VREL"]) == best["VREL"]
    press(review, "o", "4")
    assert [rows_of(path)[0][name] for name in ("VREL", "SOURCE")] == ["50000", "table"]

    review = windowless([rows[0] | {"VREL": np.nan}], path)
    press(review, "p")
    assert abs(review.row["VREL"] - 1400) > 500  # not the peak that was measured already


def test_a_key_does_no_work_for_the_objects_already_graded(tmp_path, rows, monkeypatch):
    path, calls = tmp_path / "grades.csv", []
    graded = [rows[0] | {"ID": str(i), "GRADE": "4"} for i in range(300)]
    spectra_plot.write_table(path, graded, [*spectra_plot.COLUMNS, "GRADE"])
    review = windowless(graded + rows, path)
    for name in ("identity", "tidy_row", "format_table"):
        real = getattr(spectra_plot, name)
        monkeypatch.setattr(spectra_plot, name, lambda *a, real=real: calls.append(a) or real(*a))
    press(review, *"z1", "enter", "2", "3")
    assert len(calls) < 20 and len(grades(path)) == 302


@pytest.mark.slow
def test_without_a_display(tmp_path, rows):
    command = [sys.executable, SCRIPT, "night", "--review"]
    env = os.environ | {"MPLBACKEND": "agg"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 2 and "needs a display" in done.stderr


@pytest.fixture
def desktop(tmp_path, xvfb):
    """Three functions: send input, wait for a title, and open a review."""
    pytest.importorskip("tkinter")
    if not shutil.which("xdotool"):
        pytest.skip("xdotool is not installed")
    env = os.environ | {"DISPLAY": xvfb, "MPLBACKEND": "tkagg"}

    def xdotool(*arguments):
        return subprocess.run(["xdotool", *arguments], env=env, capture_output=True).stdout

    def showing(title):
        return wait_for(lambda: xdotool("search", "--onlyvisible", "--name", title)).split()[0]

    @contextmanager
    def window(title, files="night"):
        command = [sys.executable, SCRIPT, files, "--review"]
        with subprocess.Popen(command, cwd=tmp_path, env=env) as process:
            try:
                xdotool("windowfocus", "--sync", showing(title))
                yield process
            finally:
                process.kill()

    return xdotool, showing, window


@pytest.mark.slow
def test_a_real_window_is_killed_and_every_grade_is_kept(tmp_path, rows, desktop, capfd):
    xdotool, showing, window = desktop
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


@pytest.mark.slow
def test_a_real_window_sets_a_quasars_redshift(tmp_path, quasar, desktop, capfd):
    xdotool, showing, window = desktop
    with window("quasar .1 of 1, 0 graded", "quasar.txt"):
        name = showing("quasar")
        xdotool("key", "z", "0", "Return")  # which fixes where the plot has Lyman alpha
        showing("z = 0.00000")
        size = xdotool("getwindowgeometry", name).split()[-1]
        x = int(size.split(b"x")[0]) * (0.06 + 0.73 * 255 / 2998)
        xdotool("mousemove", "--window", name, str(round(x)), "300", "click", "1", "key", "i")
        showing("z = 2.(49|50)")
        xdotool("key", "z", "2", "period", "5", "Return", "4")
        showing("1 graded. z = 2.50000")
    assert rows_of(tmp_path / "grades.csv")[0]["SOURCE"] == "reviewer"
    with window("1 graded. z = 2.50000", "quasar.txt") as process:
        xdotool("key", "q")
        assert process.wait(120) == 0
    assert "Traceback" not in capfd.readouterr().err
