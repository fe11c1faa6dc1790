import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from PIL import Image
from spectra_files import FLUX, LINEAR, SCRIPT, original, rows_of, run, table, wait_for, write

import spectra_plot
from spectra_plot import Options, complete, sheet_paths, tidy_row

HEADER = "ID,DETECT,ORIGINALFILE,VREL,VERR,TDR,SN1,SN2,SG,SOURCE,RELIABLE"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_velocity_comes_from_the_table_then_the_file_then_a_measurement(tmp_path):
    from astropy.io import fits

    def velocity(measure=False, **cells):
        row, _ = complete(tidy_row({"ORIGINALFILE": path, **cells}), Options(measure=measure))
        return row["SOURCE"], row["VREL"]

    path = original(tmp_path / "a.fits", cz=1400)
    measured = ("measured", pytest.approx(1400, abs=30))
    assert velocity() == measured
    fits.setval(path, "Z", value=0.01)
    assert velocity() == ("file", 2997.92)
    assert velocity(VREL=0) == ("table", 0)
    assert velocity(VREL=0, measure=True) == measured


@pytest.mark.parametrize(("warning", "reliable"), [(0, True), (16, True), (4, False)])
def test_a_catalogue_row_in_the_file(tmp_path, warning, reliable):
    catalogue = table(Z=[0.1], Z_ERR=[1e-4], ZWARNING=[warning])
    path = write(tmp_path / "a.fits", FLUX, LINEAR | {"SN1": 4.5, "SG": 2}, catalogue)
    row, _ = complete(tidy_row({"ORIGINALFILE": path, "SG": 0}), Options())
    found = [row[name] for name in ("VREL", "VERR", "RELIABLE", "SN1", "SG")]
    assert found == [29979.25, 29.98, reliable, 4.5, 0]


def test_a_bad_file_is_skipped_and_the_summary_feeds_back(tmp_path, capsys):
    original(tmp_path / "night" / "0007_1.fits")
    original(tmp_path / "night" / "deeper" / "faint.fits", snr=0.1)
    (tmp_path / "night" / "bad.fits").write_bytes(b"SIMPLE  =  T")
    (tmp_path / "night" / "results.csv").write_text("id,originalfile\n")
    assert run("night", "night/0007_1.fits", "--out", "png", "--workers", 2) == 1
    assert "bad.fits: it is truncated" in capsys.readouterr().err
    assert sorted(os.listdir("png")) == ["0007_1.png", "faint_1.png", "summary.csv"]
    first = rows_of("png/summary.csv")
    assert ",".join(first[0]) == HEADER
    assert [(row["ID"], row["RELIABLE"]) for row in first] == [("0007", "True"), ("faint", "False")]

    assert run("--table", "png/summary.csv", "--out", "pdf/all.pdf") == 0
    assert rows_of("pdf/summary.csv") == [row | {"SOURCE": "table"} for row in first]
    if shutil.which("pdfimages"):
        listing = subprocess.run(["pdfimages", "-list", "pdf/all.pdf"], capture_output=True)
        assert len(listing.stdout.splitlines()) == 2 + 4 and not listing.stderr


def test_two_objects_never_share_a_sheet(tmp_path):
    names = ["a", "A", "a", "../a", "..\\a", "a-2", "x" * 300]
    rows = [tidy_row({"ID": name, "ORIGINALFILE": f"{i}.fits"}) for i, name in enumerate(names)]
    paths = sheet_paths(rows, tmp_path)
    assert len({path.name.lower() for path in paths}) == len(names)
    assert all(path.parent == tmp_path and len(path.name) < 100 for path in paths)


def test_a_later_run_replaces_only_its_own_sheets(tmp_path):
    for night in ("1", "2"):
        (tmp_path / night).mkdir()
        write(tmp_path / night / "a.fits", FLUX, LINEAR | {"Z": int(night) / 100})
    assert run("1") == 0
    kept = (tmp_path / "sheets" / "a_1.png").read_bytes()
    assert run("2") == run("2") == 0
    assert sorted(path.name for path in tmp_path.glob("sheets/*.png")) == ["a_1-2.png", "a_1.png"]
    assert (tmp_path / "sheets" / "a_1.png").read_bytes() == kept
    assert run("1", "--no-correct", "--smooth", 3, "--zoom", 5100, 5300, "--lines", "X=5200") == 0
    assert (tmp_path / "sheets" / "a_1.png").read_bytes() != kept


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--smooth nan", "--smooth"),
        ("--zoom 6000 5000", "--zoom"),
        ("--lines Halpha", "--lines"),
        ("--index -1", "--index"),
        ("--index some", "--index"),
        ("--set Z=1 a.fits", "before --set"),
        ("--workers 0", "--workers"),
        ("--colour", "unrecognized"),
        ("a.fits --table t.csv", "only one"),
        ("missing.fits", "does not exist"),
        ("empty", "no spectra"),
        ("--table missing.csv", "missing.csv"),
        ("--table a.fits", "ORIGINALFILE"),
        ("a.fits --out a.fits", "a.fits"),
    ],
)
def test_bad_arguments(tmp_path, capsys, arguments, cause):
    write(tmp_path / "a.fits", FLUX, LINEAR)
    (tmp_path / "empty").mkdir()
    assert run(*arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_many_files_of_one_name_are_each_looked_at_once(tmp_path, monkeypatch):
    rows = [tidy_row({"ORIGINALFILE": f"{i}/a.fits"}) for i in range(5000)]
    paths = sheet_paths(rows, tmp_path)
    assert [path.name for path in paths[-2:]] == ["a_1-4999.png", "a_1-5000.png"]
    for path in paths[:100]:
        path.touch()
    opened = []
    monkeypatch.setattr(spectra_plot, "png_notes", lambda path: opened.append(path) or {})
    assert sheet_paths(rows, tmp_path)[0].name == "a_1-101.png" and len(opened) == 100


def test_a_sheet_is_drawn_again_only_when_something_has_changed(tmp_path, monkeypatch):
    def drawn(*flags):
        calls.clear()
        assert run("--table", "t.csv", "--workers", 1, *flags) == 0
        return [row["ID"] for row in calls]

    def render(row, save, options):  # as the script's, with a blank sheet
        calls.append(row)
        save(row := complete(row, options)[0], blank)
        return row

    calls, blank = [], spectra_plot.FigureCanvasAgg(spectra_plot.Figure((1, 1))).figure
    monkeypatch.setattr(spectra_plot, "render", render)
    original(tmp_path / "a.fits")
    write("b.fits", FLUX, LINEAR)
    (tmp_path / "t.csv").write_text("ORIGINALFILE,VREL\na.fits,\nb.fits,5")
    assert drawn() == ["a", "b"]
    summary = rows_of("sheets/summary.csv")
    os.remove("sheets/summary.csv")
    kept = shutil.copy("sheets/a_1.png", tmp_path / "sheets/my copy.png")
    assert drawn() == [] and rows_of("sheets/summary.csv") == summary
    write("b.fits", FLUX * 2, LINEAR)
    assert drawn() == ["b"]
    (tmp_path / "t.csv").write_text("ORIGINALFILE,VREL\na.fits,7\nb.fits,5")
    assert drawn() == ["a"] and kept.read_bytes() != (tmp_path / "sheets/a_1.png").read_bytes()
    assert drawn("--smooth", 2) == drawn("--smooth", 2, "--set", "VACUUM=T") == ["a", "b"]
    monkeypatch.setattr(spectra_plot, "__file__", "t.csv")  # the script was edited
    assert drawn("--smooth", 2, "--set", "VACUUM=T") == ["a", "b"]


def test_cards_are_set_for_every_file_and_folders_hold_tables_too(tmp_path, capsys):
    write("a.fits", FLUX, {})
    for name in ("b.tbl", "c.xml", "d.vot"):
        (tmp_path / name).write_text("<VOTABLE>")
    (tmp_path / "other.xml").write_text("<settings/>")
    assert [path.stem for path in spectra_plot.find_files([tmp_path])] == list("abcd")
    assert run("a.fits") == 1 and "--set CRVAL1=" in capsys.readouterr().err
    assert run("a.fits", "--set", "CRVAL1=5000", "CDELT1=2", "--set", "Z=0.01") == 0
    assert rows_of("sheets/summary.csv")[0]["VREL"] == "2997.92"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_after_sigkill_the_workers_end_and_the_batch_goes_on(tmp_path, capsys):
    write("a.fits", FLUX, LINEAR)
    lines = ["ID,VREL,ORIGINALFILE", *(f"{i},{i},a.fits" for i in range(16))]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    command = [sys.executable, SCRIPT, "--table", "t.csv", "--workers", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        try:
            wait_for(lambda: len(list(tmp_path.glob("sheets/*.png"))) >= 4)
            process.kill()
            process.communicate(timeout=30)  # the pipe closes when the last worker has ended
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("sheets/*.png")}
    (tmp_path / "sheets/.15_1.png.1.partial").touch()
    assert len(before) < 16 and run(*command[2:]) == 0
    assert f"{len(before)} already drawn" in capsys.readouterr().out
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert [row["VREL"] for row in rows_of("sheets/summary.csv")] == list(map(str, range(16)))
    assert len(os.listdir("sheets")) == 17


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_batch_leaves_whole_sheets(tmp_path, stop, status):
    original(tmp_path / "a.fits")
    lines = ["ID,ORIGINALFILE", *(f"{i},a.fits" for i in range(500))]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    with subprocess.Popen(
        [sys.executable, SCRIPT, "--table", "t.csv", "--workers", "2"],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_for(lambda: len(list(tmp_path.glob("sheets/*.png"))) >= 4 or process.poll())
        os.killpg(process.pid, stop)
        assert b"Traceback" not in process.communicate(timeout=120)[1]
    assert process.returncode == status
    for path in tmp_path.glob("sheets/*.png"):
        with Image.open(path) as sheet:
            sheet.load()
    assert 0 < len(rows_of("sheets/summary.csv")) < 500


def test_a_stopped_run_does_not_cut_the_summary_that_it_reads(tmp_path, monkeypatch):
    def stopped(rows, *_):
        yield complete(rows[0], Options())[0]
        raise KeyboardInterrupt

    write("a.fits", FLUX, LINEAR)
    (tmp_path / "summary.csv").write_text(text := "ID,VREL,ORIGINALFILE\n1,5,a.fits\n2,5,a.fits")
    monkeypatch.setattr(spectra_plot, "render_pngs", stopped)
    assert run("--table", "summary.csv", "--out", ".") == 130
    assert (tmp_path / "summary.csv").read_text() == text


def test_files_that_were_there_are_not_lost(tmp_path):
    (tmp_path / "bad.fits").write_text("no spectrum")
    (tmp_path / "keep.pdf").write_text("an earlier run")
    (tmp_path / "summary.csv").write_text("my,own")
    assert run("bad.fits", "--out", "keep.pdf") == 1
    assert (tmp_path / "keep.pdf").read_text() == "an earlier run"
    assert (tmp_path / "summary.csv").read_text() == "my,own"

    for night in ("one", "two", "two"):
        write(tmp_path / f"{night}.fits", FLUX, LINEAR)
        assert run(f"{night}.fits", "--out", f"{night}.pdf") == 0
    assert (tmp_path / "summary.csv.bak").read_text() == "my,own"
    assert [rows_of(f"summary.csv{end}")[0]["ID"] for end in (".2.bak", "")] == ["one", "two"]
    assert not (tmp_path / "summary.csv.3.bak").exists()  # the same again needs no copy


@pytest.mark.parametrize(
    ("flags", "mend"),
    [
        ("--out t.txt", "name a folder"),
        ("--table nope.csv", "name a results table"),
        ("--lines Ha=6563 night2", "before --lines"),
        ("t.txt", "with --table"),
    ],
)
def test_a_mistake_is_told_its_mend(tmp_path, capsys, flags, mend):
    (tmp_path / "t.txt").write_text("ID,ORIGINALFILE\nstar,a.fits")
    assert run(*flags.split()) and mend in capsys.readouterr().err


def test_a_summary_remembers_the_index_and_a_rejected_velocity(tmp_path):
    write(tmp_path / "a.fits", [FLUX, FLUX * 1e3], LINEAR)
    assert run("a.fits", "--index", 1) == 0
    row, spectrum = complete(tidy_row(rows_of("sheets/summary.csv")[0]), Options())
    assert spectrum.flux.mean() > 1e4 and row["rejected"]
