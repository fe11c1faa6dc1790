"""Tables, sheets and batches."""

import math
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.text import Text
from PIL import Image
from spectra_files import (
    AXIS,
    BLANK,
    FLUX,
    SIGMA,
    WAVE,
    C,
    image,
    result,
    rows_of,
    run,
    table,
    wait_for,
    write,
)
from spectra_files import in_empty_folder as in_empty_folder

import spectra_plot
from spectra_plot import as_cell, as_csv, plot_spectrum, read_table, write_synthetic

PLAIN = "ID,DETECT,VREL,VERR,ORIGINALFILE\n0210080,2,1425.5,,é.fits\n007,1,-62.25,8.5,b.fits\n"
DIALECTS = [
    *[PLAIN.replace(",", mark) for mark in (",", ";", "\t", "|", " , ")],
    *[PLAIN.replace("\n", end) for end in ("\r\n", "\r", ",,\n", "\n\n,,,\n")],
    "# " + PLAIN.replace(",,", ",-9999,").replace(",", "  "),
    PLAIN.lower().replace("file\n", "file\n--,---,km/s,---,---\n"),
    PLAIN.replace(",", ";").replace(".5", ",5").replace(".25", ",25"),
    PLAIN.replace("1425.5", '"1,425.5"').replace("0210080", '="0210080"').replace(",2,", ",2.0,"),
    PLAIN.replace("VREL", "v_rel (km/s)").replace("ORIGINALFILE", "Original File"),
    "Night 1: see ORIGINALFILE\n\n# " + PLAIN + "# the end,,,,\n",
    PLAIN.replace("\n007", "\nID,DETECT,VREL,VERR,ORIGINALFILE\n007"),
]


@pytest.mark.parametrize("text", DIALECTS)
def test_every_dialect_reads_the_same(text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        Path("t.csv").write_bytes(text.encode(encoding))
        rows = read_table("t.csv")
        found = [(row["ID"], row["DETECT"], row["VREL"], row["ORIGINALFILE"]) for row in rows]
        assert found == [("0210080", 2, 1425.5, "é.fits"), ("007", 1, -62.25, "b.fits")]
        assert math.isnan(rows[0]["VERR"]) and rows[1]["VERR"] == 8.5


FAULTS = {
    PLAIN.replace("ORIGINALFILE", "PATH"): "no ORIGINALFILE column",
    PLAIN.replace("VERR", "vrel"): "two VREL columns",
    PLAIN.replace("-62.25", "fast"): "line 3: VREL is 'fast'",
    PLAIN.replace("-62.25", "-62,25"): "line 3: more cells",
    PLAIN.replace("b.fits", ""): "line 3: ORIGINALFILE is empty",
    "ID;VREL;ORIGINALFILE\n1;1.425;a.fits": "VREL is '1.425'",
    'ID,VREL,ORIGINALFILE\n1,"1,425",a.fits': "VREL is '1,425'",
    "ID;VREL;VERR;ORIGINALFILE\n1;1.425;8,5;a.fits": "VREL is '1.425'",
}


@pytest.mark.parametrize("text", FAULTS)
def test_a_bad_table_names_its_fault(text):
    Path("t.csv").write_text(text, "utf-8")
    with pytest.raises(ValueError, match=FAULTS[text]):
        read_table("t.csv")


@pytest.mark.parametrize("name", ["=1+1", "-12", "@a", "'quoted", 'a,"b"', "#7", "NA", "星"])
def test_any_id_survives_and_a_file_from_another_disk_is_found(name):
    write(FLUX, path="n2/a.fits")
    assert as_cell(name)[0] not in "=@"
    Path("t.csv").write_bytes(
        as_csv([["ID", "ORIGINALFILE"], [as_cell(name), "D:\\x\\n2\\a.fits"]])
    )
    (row,) = read_table("t.csv")
    assert row["ID"] == name and os.path.samefile(row["ORIGINALFILE"], "n2/a.fits")


def parts(figure):
    axes = {ax.get_label(): ax for ax in figure.axes if ax.get_visible()}
    return axes, [text.get_text() for text in figure.findobj(Text)]


def test_the_sheet_of_the_original_layout():
    cells = {"ID": "$\\x$", "ORIGINALFILE": write_synthetic(Path("a.fits"), "cool", 1400, 30)}
    row = pd.DataFrame([cells | {"VREL": 1400, "TDR": 9.5}]).iloc[0]
    axes, texts = parts(figure := plot_spectrum(row, lines=[("$^$", 8542.09)]))
    figure.savefig("a.png")  # as mathematics, the ID would raise
    assert {"$\\x$_1", "1400.0 km/s", "9.5", "air"} <= {*texts} and len(axes) == 5
    assert axes["main"].get_xlim()[0] == pytest.approx(4800 / (1 + 1400 / C))
    assert axes["main"].collections[0].get_segments()[0][0, 0] == pytest.approx(8542.09, abs=0.02)
    assert (*axes["blue zoom"].get_xlim(), *axes["red zoom"].get_xlim()) == (5800, 6700, 8400, 8750)

    main = axes["main"]
    (label,) = main.texts
    main.set_xlim(8000, 9000)  # a later crop takes the line's label along, or hides it
    line, _ = main.transData.transform((8542.09, 0))
    assert label.get_window_extent().intervalx.mean() == pytest.approx(line, abs=1)
    main.set_xlim(5000, 6000)
    assert label.get_window_extent().width <= 1


def test_the_sheet_gives_template_key_line_and_doubt():
    axes, texts = parts(plot_spectrum(write(FLUX, AXIS)))
    line = float(texts[texts.index("▲ key line") + 1].split()[0])
    zooms = [axes[name].get_xlim() for name in axes if "zoom" in name]
    assert any(a < line < b for a, b in zooms) and {"cool", "air (assumed)", "unknown"} <= {*texts}
    axes, texts = parts(plot_spectrum(write(BLANK, AXIS | {"Z": 2.5})))
    assert {"z = 2.50000", "UNTRUSTED VELOCITY", "the spectrum does not bear it out"} <= {*texts}
    assert axes["main"].get_xlim()[0] == 4000
    at_rest = {"ORIGINALFILE": write(FLUX, AXIS | {"SPECSYS": "SOURCE"}), "VREL": 15000}
    assert parts(plot_spectrum(at_rest))[0]["main"].get_xlim()[0] == 4000


@pytest.mark.parametrize("errors", [0, 1])
def test_spikes_gaps_and_a_noisy_end(errors):
    flux, noise = BLANK - 100, SIGMA.copy()
    flux[[100, 200]], flux[300:320], flux[-150:], noise[-150:] = 1e6, np.nan, flux[-150:] * 200, 1e3
    main = parts(plot_spectrum(write(flux, AXIS, *[image(noise, "ERR")] * errors)))[0]["main"]
    assert 10 < np.ptp(main.get_ylim()) < 200 and np.isnan(main.lines[1].get_ydata()).sum() == 1


@pytest.fixture
def unpainted(monkeypatch):
    """Sheets with just a title, for tests of which files are written."""

    class Title(spectra_plot.Sheet):
        def draw(self, row, *_):
            self.figure.set_size_inches(2, 1)
            self.write(0, 0.5, row["ORIGINALFILE"][-15:])
            return self.figure

    monkeypatch.setattr(spectra_plot, "own_sheet", Title)


def test_a_folder_its_summary_and_a_second_night(capsys, unpainted):
    write(FLUX, AXIS, path="1/0007_2.fits"), write(BLANK, AXIS, path="2/0007_2.fits")
    np.savetxt("1/sn.flm", np.c_[4000 + np.arange(1500), BLANK])
    Path("1/bad.fits").write_text("SIMPLE  =  T"), Path("1/night.log").touch()
    assert run("1 1/sn.flm") == 1 and "passed over 1 other files: .log" in capsys.readouterr().out
    first, kept = rows_of(), Path("sheets/0007_2.png").read_bytes()
    assert [(row["ID"], row["RELIABLE"]) for row in first] == [("0007", "True"), ("sn", "False")]
    assert run("--table sheets/summary.csv --out pdf/all.pdf") == 0
    assert rows_of("pdf/summary.csv") == [row | {"SOURCE": "table"} for row in first]
    assert run("2 --out pdf/all.pdf") == run("2") == run("2 --smooth 2") == 0
    assert rows_of("sheets/summary.csv.bak") == first and len([*Path().glob("sheets/*.png")]) == 3
    assert Path("sheets/0007_2.png").read_bytes() == kept


def test_every_earlier_summary_is_kept(unpainted):
    for night in "abcd":
        write(FLUX, AXIS, path=f"{night}.fits")
        assert run(f"{night}.fits") == 0
    kept = [rows_of(f"sheets/summary.csv{end}") for end in (".bak1", ".bak2", ".bak", "")]
    assert [row["ID"] for (row,) in kept] == list("abcd")


def test_every_fibre_that_is_not_blank_gets_a_sheet(unpainted):
    write([FLUX, FLUX * 0, FLUX * 2], AXIS | {"Z": 0.2, "QOP": 4}, table(NAME=["a", "b", "a"]))
    assert run("a.fits --index all") == 0 and len([*Path().glob("sheets/a_1*.png")]) == 2
    assert [(r["INDEXINFILE"], r["SOURCE"]) for r in rows_of()] == [(i, "measured") for i in "02"]


def test_workers_give_the_same_summary_and_a_small_batch_starts_none(monkeypatch, unpainted):
    write(FLUX, AXIS, path="1/a.fits"), write(BLANK, AXIS, path="1/b.fits")
    spectra_plot.main(["1", "--workers", "2", "--out", "shared"])
    monkeypatch.delattr(spectra_plot, "ProcessPoolExecutor")
    spectra_plot.main(["1"])
    assert rows_of("shared/summary.csv") == rows_of() and len([*Path().glob("shared/*.png")]) == 2


MISTAKES = ["--smooth nan", "--zoom 6 5", "--index some", "--set VACCUM=T", "--set VACUUM=maybe"]
MISTAKES += [
    "--set CDELT1=2,5",
    "--set BERV=25000",
    "--table a.fits",
    "--out paper.pdf",
    "--out a.fits",
    "--set TTYPE1=wave",
    "--set 3:CDELT1=2",
    "--set MASK=good",
    "--set VACUUM=T --medium air",
    "--grades mine.csv",
    "--no-built-in",
    "--template missing.fits",
    "--z-range 2 1",
    "--workers 2 --out new.pdf",
]


@pytest.mark.parametrize("flags", MISTAKES)
def test_a_mistake_gets_one_line_and_loses_nothing(flags, capsys):
    Path("paper.pdf").write_text("%PDF mine")
    assert run(f"{write(FLUX, AXIS)} {flags}") == 2 and capsys.readouterr().err.count("\n") == 1
    assert Path("paper.pdf").read_text() == "%PDF mine" and not Path("sheets").exists()


STOPS = [
    pytest.param("SIGKILL", marks=pytest.mark.slow),
    pytest.param("SIGINT", marks=pytest.mark.long),
]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("stop", STOPS)
def test_after_a_stop_the_workers_end_and_every_sheet_is_whole(stop):
    lines = [f"{i},{i},{write(FLUX, AXIS)}" for i in range(30)]
    Path("t.csv").write_text("\n".join(["ID,VREL,ORIGINALFILE", *lines]))
    command = [sys.executable, spectra_plot.__file__, "--table", "t.csv", "--workers", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        wait_for(lambda: [*Path().glob("sheets/*.png")][1:])
        process.send_signal(getattr(signal, stop))
        process.communicate(timeout=60)  # the pipe closes when the last worker has ended
    sheets = [*Path().glob("sheets/*.png")]
    assert len(sheets) < 30 and all(
        np.shape(Image.open(path))[:2] == (900, 1600) for path in sheets
    )


def test_a_new_panel_starts_afresh_for_each_object():
    sheet = spectra_plot.Sheet()
    for scale in 1000, 1:
        sheet.clear()
        ax = sheet.panel("mine", 0.1, 0.1, 0.5, 0.5)
        (line,) = ax.plot([0, scale], [0, scale])
        assert ax.get_xlim()[1] < 1.1 * scale and to_hex(line.get_color()) == to_hex("C0")
        ax.set_ylim(0, 5000), ax.twinx()
    assert len(sheet.figure.axes) == 2


def test_no_title_legend_or_scale_reaches_the_next_sheet():
    sheet = spectra_plot.Sheet()
    ax = sheet.panel("main", 0.1, 0.1, 0.5, 0.5)
    for method, argument in ("set_title", "old"), ("legend", ["old"]), ("set_yscale", "log"):
        ax.plot([1, 2]), getattr(ax, method)(argument), sheet.clear()
        ax = sheet.panel("main", 0.1, 0.1, 0.5, 0.5)
        assert (ax.get_title(), ax.get_legend(), ax.get_yscale()) == ("", None, "linear")


def test_a_fact_may_hold_the_letters_nan():
    sheet = spectra_plot.Sheet()
    path = write(FLUX, AXIS)
    row = result(path, VREL=0) | {"TEMPLATE": "nanten.fits"}
    sheet.write_facts(row, spectra_plot.read_spectrum(path))
    texts = parts(sheet.figure)[1]
    assert "nanten.fits" in texts and "error" not in texts


@pytest.mark.parametrize(
    "flags", [{"set": ["Z=1"]}, {"out": "a.png"}, {"zooms": [(1, 2)] * 3}, {"medium": "vac"}]
)
def test_plot_spectrum_refuses_what_it_would_not_heed(flags):
    with pytest.raises((TypeError, ValueError), match=next(iter(flags))[:4]):
        plot_spectrum("unread.fits", **flags)


def test_the_sheet_shows_the_correlation_the_air_and_a_whole_line():
    flux = BLANK + sum(900 * (abs(WAVE - 1.01 * line) < 2) for line in (4861.3, 5006.8, 6562.8))
    axes, _ = parts(plot_spectrum(write(flux, AXIS), correct=False))
    z, scores = np.vstack([dot.get_xydata() for dot in axes["correlation"].lines[1::2]]).T
    assert len(z) == 4 and z[-1] == pytest.approx(0.01, abs=3e-4) and scores.argmax() == 3
    assert axes["main"].collections[-1].get_paths()[0].vertices[0, 0] == 5567
    for zoom in axes["blue zoom"], axes["red zoom"]:
        assert 600 < max(zoom.lines[0].get_ydata()) < zoom.get_ylim()[1]


def test_a_mistake_in_the_script_is_not_blamed_on_the_file(monkeypatch):
    for name in "make_curve", "flatten", "role":
        with monkeypatch.context() as patch, pytest.raises(NameError):
            patch.delattr(spectra_plot, name)
            run(write(FLUX, AXIS, image(SIGMA, "ERR"), path=f"{name}.fits"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file name of any bytes")
def test_a_latin_1_name_from_a_thread_of_a_script_with_no_guard(monkeypatch, unpainted):
    monkeypatch.setattr(spectra_plot.multiprocessing, "get_start_method", lambda: "spawn")
    monkeypatch.delattr(spectra_plot, "ProcessPoolExecutor")  # a worker would call main again
    monkeypatch.setattr(spectra_plot, "SHEETS_PER_WORKER", 1)
    paths = [write(FLUX, AXIS, path=os.fsdecode(name)) for name in (b"caf\xe9.fits", b"b.fits")]
    with ThreadPoolExecutor() as thread:
        thread.submit(spectra_plot.main, paths).result()
    rows = read_table("sheets/summary.csv")
    assert rows[0]["ID"] == "caf?" and os.path.samefile(rows[0]["ORIGINALFILE"], paths[0])


def test_sheets_of_one_name_are_numbered_with_one_look_each(monkeypatch):
    looks = []
    monkeypatch.setattr(spectra_plot, "is_free", lambda path, row: not looks.append(path))
    paths = list(spectra_plot.sheet_paths([{"ID": "a", "DETECT": 1}] * 4000, Path()))
    assert len(set(paths)) == len(looks) == 4000 and paths[1].name == "a_1-2.png"
