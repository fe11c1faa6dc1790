"""--index all: a file of many fibres."""

import gc
import os
import tracemalloc

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from spectra_files import FLUX, LINEAR, NOISE, WAVE, image, rows_of, run, table, windowless, write

import spectra_plot
from spectra_plot import Options, complete, every_spectrum, read_table, tidy_row


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def field(path, names, blank=()):
    """Fibre i has i + 1 times FLUX."""
    flux = np.outer(np.arange(1, len(names) + 1), FLUX)
    for i, value in dict(blank).items():
        flux[i] = value
    fibres = fits.table_to_hdu(Table({"X": range(len(names)), "NAME": names}))
    return write(path, flux, LINEAR, image(np.ones_like(flux) * NOISE**2, "VARIANCE"), fibres)


def objects(path, **cells):
    return every_spectrum(tidy_row({"ORIGINALFILE": path, **cells}), {})


def fibres(rows):
    spectra = [complete(row | {"VREL": 0}, Options())[1] for row in rows]
    return [round(spectrum.flux[0] / FLUX[0]) - 1 for spectrum in spectra]


def test_every_fibre_gets_a_sheet_and_the_summary_remembers_which():
    names = [f"T{i}" for i in range(8)]
    assert run(field("field.fits", names), "--index", "all", "--workers", 1) == 0
    assert sorted(os.listdir("sheets")) == [*(f"{name}_1.png" for name in names), "summary.csv"]
    assert [row["ID"] for row in rows_of("sheets/summary.csv")] == names
    assert fibres(read_table("sheets/summary.csv")[::-1]) == list(range(7, -1, -1))


def test_a_summary_of_fibres_is_not_split_again():
    field("field.fits", ["a", "b"])
    assert run("field.fits", "--index", "all", "--workers", 1) == 0
    assert run("--table", "sheets/summary.csv", "--index", "all", "--out", "again/a.pdf") == 0
    found = [(row["ID"], row["INDEXINFILE"]) for row in rows_of("again/summary.csv")]
    assert found == [("a", "0"), ("b", "1")]


def test_blank_fibres_are_skipped_and_nameless_ones_numbered(capsys):
    rows = objects(field("f.fits", ["a", "b", "", "007", "e"], blank={0: np.nan, 4: 0}), VREL=5)
    assert [row["ID"] for row in rows] == ["b", "f-index2", "007"] and fibres(rows) == [1, 2, 3]
    assert "2 of 5 spectra are blank" in capsys.readouterr().out


def test_one_redshift_is_not_given_to_every_fibre():
    fits.setval(field("f.fits", ["a", ""]), "REDSHIFT", value=0.02)
    rows = [complete(row, Options())[0] for row in objects("f.fits", VREL=5)]
    assert [row["SOURCE"] for row in rows] == ["measured"] * 2


def test_a_named_fibre_is_never_anothers_noise():
    names = fits.table_to_hdu(Table({"NAME": ["star", "sky"]}))
    assert fibres(objects(write("f.fits", [FLUX, NOISE**2], LINEAR, names))) == [0, -1]


def test_other_places_for_the_names():
    flux = np.outer([1, 2], FLUX)
    per_row = table(WAVE=[WAVE] * 2, FLUX=flux)
    fibre_map = fits.table_to_hdu(Table({"TARGETID": [39627835576420141, 2]}))
    rows = objects(write("a.fits", None, {}, per_row, fibre_map))
    assert [row["ID"] for row in rows] == ["39627835576420141", "2"] and fibres(rows) == [0, 1]
    rows = objects(write("b.fits", flux, LINEAR | {"APNUM2": "2 2", "APID1": "x", "APID2": "y"}))
    assert [row["ID"] for row in rows] == ["x", "y"]


def test_a_single_spectrum_and_a_bad_file_stay_as_they_are(tmp_path, capsys):
    write("night-index1.fits", FLUX, LINEAR)
    (tmp_path / "bad.fits").write_text("no spectrum")
    assert run(".", "--index", "all", "--workers", 1) == 1
    assert "bad.fits: it is neither" in capsys.readouterr().err
    assert sorted(os.listdir("sheets")) == ["night-index1_1.png", "summary.csv"]
    assert fibres(read_table("sheets/summary.csv")) == [0]


def test_fibres_of_one_name_keep_their_own_grades(tmp_path):
    rows = objects(field("f.fits", ["SKY", "SKY", "SKY"]))
    review = windowless(rows, tmp_path / "grades.csv")
    for key in "n41":
        review.press(key)
    review = windowless(rows, tmp_path / "grades.csv")
    assert [review.grade_of(row) for row in rows] == ["", "4", "1"]
    assert fibres(read_table("grades.csv")) == [1, 2]


def test_a_field_is_read_once_and_again_when_it_changes(monkeypatch):
    reads, read_bytes = [], spectra_plot.read_bytes
    monkeypatch.setattr(spectra_plot, "read_bytes", lambda p: reads.append(p) or read_bytes(p))
    rows = objects(field("f.fits", list("abcd")))
    assert fibres(rows) == [0, 1, 2, 3] and len(reads) == 1
    field("f.fits", list("abcde"), blank={0: 7 * FLUX})
    assert fibres(rows[:1]) == [6]


@pytest.mark.parametrize("layout", ["rows", "HDUs"])
def test_a_field_takes_little_more_memory_than_its_file(layout):
    if layout == "rows":
        field("f.fits", [f"T{i}" for i in range(1000)])
    else:
        write("f.fits", None, LINEAR, *(image(np.tile(FLUX, 50) * n, "SCI") for n in range(1, 41)))
    gc.collect()
    tracemalloc.start()
    try:
        assert fibres(objects("f.fits")[10:40:10]) == [10, 20, 30]
        held, peak = np.array(tracemalloc.get_traced_memory()) / os.path.getsize("f.fits")
        assert held < 1.5 and peak < 3
    finally:
        tracemalloc.stop()
