import math

import pytest

from spectra_plot import COLUMNS, read_table, tidy_row, write_table

PLAIN = "ID,DETECT,VREL,VERR,ORIGINALFILE\n0210080,2,1425.5,,é.fits\n007,1,-62.25,8.5,b.fits\n"


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "results.csv").write_bytes(text.encode(encoding))
    return read_table(tmp_path / "results.csv")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *[(PLAIN, encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")],
        *[(PLAIN.replace(",", mark), "utf-8") for mark in (";", "\t", "|", " , ")],
        *[(PLAIN.replace("\n", end), "utf-8") for end in ("\r\n", "\r", ",,\n", "\n\n,,,\n")],
        (PLAIN.lower(), "utf-8"),
        ("# " + PLAIN.replace(",,", ",-9999,").replace(",", " "), "utf-8"),
        (PLAIN.replace("FILE\n", "FILE\n--,---,---,---,---\n"), "utf-8"),
        (PLAIN.replace("FILE\n", "FILE\n,,km/s,km/s,\n"), "utf-8"),
        (PLAIN.replace(",,", ",nan,").replace(",", "   "), "utf-8"),
        (PLAIN.replace(",", ";").replace(".5", ",5").replace(".25", ",25"), "utf-8"),
        (PLAIN.replace("1425.5", '"1,425.5"').replace("-", "\u2212"), "utf-8"),
        (PLAIN.replace("VREL", "v_rel (km/s)").replace("ORIGINALFILE", "Original File"), "utf-8"),
        (PLAIN.replace("0210080", '="0210080"').replace(",2,", ",2.0,"), "utf-8"),
        ("Night 1: see ORIGINALFILE\n\n# " + PLAIN + "# the end\n", "utf-8"),
        (PLAIN.replace("\n007", "\nID,DETECT,VREL,VERR,ORIGINALFILE\n007"), "utf-8"),
    ],
)
def test_every_dialect_reads_the_same(tmp_path, text, encoding):
    rows = read(tmp_path, text, encoding)
    found = [(row["ID"], row["DETECT"], row["VREL"], row["ORIGINALFILE"]) for row in rows]
    assert found == [("0210080", 2, 1425.5, "é.fits"), ("007", 1, -62.25, "b.fits")]
    assert math.isnan(rows[0]["VERR"]) and rows[1]["VERR"] == 8.5


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no ORIGINALFILE column"),
        (PLAIN.replace("ORIGINALFILE", "PATH"), "no ORIGINALFILE column"),
        (PLAIN.replace("VERR", "vrel"), "two VREL columns"),
        (PLAIN.replace("-62.25", "fast"), "line 3: VREL is 'fast'"),
        (PLAIN.replace("-62.25", "-3e5"), "line 3: VREL is -300000"),
        (PLAIN.replace("-62.25", "-62,25"), "line 3: more cells"),
        (PLAIN.replace(",2,", ",2.5,"), "line 2: DETECT"),
        (PLAIN.replace("b.fits", ""), "line 3: ORIGINALFILE is empty"),
        ("ID,RELIABLE,ORIGINALFILE\n1,maybe,a.fits", "RELIABLE is 'maybe'"),
        ("ID;VREL;ORIGINALFILE\n1;1,425;a.fits", "decimal or a thousand"),
    ],
)
def test_a_bad_table_names_its_fault(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("named", "found"),
    [
        ("/Volumes/old disk/a.fits", "a.fits"),
        ("D:\\survey\\night2\\a.fits", "night2/a.fits"),
        ("/home/somebody/night2/a.fits", "night2/a.fits"),
        ("night2/a.fits", "night2/a.fits"),
        ("/Users/mac/e\u0301.fits", "é.fits"),
    ],
)
def test_a_file_from_another_disk_is_found_beside_the_table(tmp_path, named, found):
    (tmp_path / "night2").mkdir()
    (tmp_path / "a.fits").touch()
    (tmp_path / "é.fits").touch()
    (tmp_path / "night2" / "a.fits").touch()
    assert read(tmp_path, f"ID,ORIGINALFILE\n1,{named}")[0]["ORIGINALFILE"] == str(tmp_path / found)


def test_id_and_detect_default_to_the_file_name():
    names = ("0210080_2.fits", "spec_01.FITS.gz")
    rows = [tidy_row({"ORIGINALFILE": name}) for name in names]
    assert [(row["ID"], row["DETECT"]) for row in rows] == [("0210080", 2), ("spec_01", 1)]


@pytest.mark.parametrize("name", ["=1+1", "-12", "@a", "'quoted", 'a,"b"', "#7", "NA", "星"])
def test_any_id_survives_a_round_trip_and_is_no_formula(tmp_path, name):
    row = tidy_row({"ORIGINALFILE": "a.fits", "VREL": -5}) | {"ID": name}
    write_table(tmp_path / "summary.csv", [row])
    header, line = (tmp_path / "summary.csv").read_text(encoding="utf-8").splitlines()
    assert (
        header == ",".join(COLUMNS) and (line[0] not in "=+-@" or name == "-12") and ",-5," in line
    )
    assert read_table(tmp_path / "summary.csv")[0]["ID"] == name


@pytest.mark.parametrize("text", ["-23.5", "+41:16:09", "-- faint", "=A1", "'tis", "@me"])
def test_a_users_own_column_survives_being_written_again_and_again(tmp_path, text):
    path, rows = tmp_path / "grades.csv", [tidy_row({"ORIGINALFILE": "a.fits", "OWN": text})]
    for _ in range(3):
        write_table(path, rows, [*COLUMNS, "OWN"])
        rows = read_table(path)
    assert rows[0]["OWN"] == text
    assert path.read_text().endswith(f",{text}\n") == text[1].isdigit()  # a number stays one


@pytest.mark.parametrize(
    ("name", "encodings"),
    [
        *[(name, ["cp1252"]) for name in ("é", "Å", "5 µm ±1°", "Müller", "€", "ÅÅÅééé§§§")],
        *[(name, []) for name in ("H\N{GREEK SMALL LETTER ALPHA}", "星")],
    ],
)
def test_one_odd_letter_is_read_right_in_each_encoding(tmp_path, name, encodings):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", *encodings):
        assert read(tmp_path, PLAIN.replace("007", name), encoding)[1]["ID"] == name
