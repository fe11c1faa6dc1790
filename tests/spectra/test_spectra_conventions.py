"""What instruments and pipelines write that no standard says, and --set for the rest."""

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from spectra_files import image, table, write

from spectra_plot import C, measure_velocity, read_spectrum, signal_to_noise, to_vacuum

N = 1500
WAVE = 4000 + 2.0 * np.arange(N)
AXIS = {"CRVAL1": 4000.0, "CDELT1": 2.0, "CRPIX1": 1.0}
SIGMA = np.full(N, 5.0)


def star(seed=0, rest=lambda air: air):
    """Flux near 100 with a noise of 5, and the lines of a cool star at 3000 km/s."""
    lines = np.array([4101.73, 4340.46, 4383.55, 4861.33, 5172.68, 5183.6, 5889.95, 6562.8])
    offsets = C * np.log(WAVE / (rest(lines)[:, None] * (1 + 3000 / C)))
    depth = 60 * np.exp(-0.5 * (offsets / 120) ** 2).sum(axis=0)
    return 100 - depth + np.random.default_rng(seed).normal(0, 5, N)


FLUX = star()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "spectrum.fits"


def hdu_of(**columns):
    return fits.table_to_hdu(Table(columns))


def assert_usual(spectrum):
    np.testing.assert_allclose((spectrum.wavelength, spectrum.flux), (WAVE, FLUX), rtol=1e-6)


@pytest.mark.parametrize(
    ("second", "guess"),
    [
        (image(SIGMA, "SIGMA"), None),
        (image(SIGMA / FLUX, "RELATIVE_ERROR"), None),
        (image(SIGMA, BANDID1="sigma - background fit", **AXIS), None),
        (image(SIGMA**2, BUNIT="Variance (counts^2)"), None),
        (image(SIGMA / FLUX, "INPUT_SIGMA", **AXIS), "INPUT_SIGMA is the noise (ERRTYPE=relative)"),
        (image(SIGMA), "HDU 1 is the noise (ERRTYPE=error)"),
        (image(SIGMA**2, **AXIS), "HDU 1 is the noise (ERRTYPE=variance)"),
        (image(SIGMA**-2), "HDU 1 is the noise (ERRTYPE=ivar)"),
    ],
)
def test_the_noise_is_found_and_a_guess_is_owned_up_to(path, second, guess):
    spectrum = read_spectrum(write(path, FLUX, AXIS, second))
    np.testing.assert_allclose(spectrum.noise, SIGMA)
    assert signal_to_noise(spectrum) == pytest.approx(20, abs=0.3)
    assert spectrum.choice == "" and spectrum.guesses == ([guess] if guess else [])


def test_a_fraction_of_a_faint_flux_is_known_by_falling_where_the_flux_rises(path):
    spectrum = read_spectrum(write(path, FLUX / 25, AXIS, image(SIGMA / FLUX, "SIGMA")))
    np.testing.assert_allclose(spectrum.noise, 0.2)


@pytest.mark.parametrize(("step", "medium"), [(1, "vacuum"), (-1, "air")])
def test_a_column_in_air_tells_the_medium_of_the_other(path, step, medium):
    columns = [("wavelength", to_vacuum(WAVE)), ("wavelength_air", WAVE)][::step]
    spectrum = read_spectrum(write(path, None, {}, table(**dict(columns), flux=FLUX)))
    assert (spectrum.medium, spectrum.wavelength[0]) == (medium, columns[0][1][0])


@pytest.mark.parametrize("error", [0.01, 0.25, 25])
def test_an_error_that_is_merely_off_is_no_fraction(path, error):
    spectrum = read_spectrum(write(path, FLUX / 20, AXIS, image(np.full(N, error / 4), "ERR")))
    assert spectrum.noise[0] == error / 4 and not spectrum.guesses


@pytest.mark.parametrize("scale", [0.6, 1, 3, 10])
def test_a_second_spectrum_is_not_taken_for_the_variance(path, scale):
    other = scale * star(seed=1)[::-1]
    for contents in ([[FLUX, other], AXIS], [FLUX, AXIS, image(other, **AXIS)]):
        assert read_spectrum(write(path, *contents)).noise is None
        np.testing.assert_array_equal(read_spectrum(path, 1).flux, other)


@pytest.mark.parametrize("power", [2, -2])
def test_sky_lines_tell_a_variance_near_one_from_its_inverse(path, power):
    sigma = np.where(np.arange(N) % 20, 1.0, 2.0)
    flux = 50 + sigma * np.random.default_rng(0).normal(size=N)
    noise = read_spectrum(write(path, [flux, sigma**power], AXIS)).noise
    assert noise[0] > 1.9 * noise[1]


def test_a_target_from_a_survey_says_nothing_of_the_medium(path):
    assert read_spectrum(write(path, FLUX, AXIS | {"OBJECT": "SDSS J1200+01"})).medium == "air"


def test_only_the_standards_types_state_a_medium(path):
    write(path, FLUX, AXIS | {"CTYPE1": "WAVE-WAV", "CUNIT1": "Angstrom"})
    spectrum = read_spectrum(path)
    assert (spectrum.medium, spectrum.medium_stated) == ("air", False)
    assert measure_velocity(spectrum).vrel == pytest.approx(3000, abs=20)
    assert read_spectrum(path, medium="vacuum").medium == "vacuum"


@pytest.mark.parametrize(
    "cards",
    [
        *({"PYPELINE": "MultiSlit"}, {"PYP_SPEC": "keck_deimos"}),
        *({"TELESCOP": "SDSS 2.5-M"}, {"DEPNAM09": "desispec"}),
    ],
)
def test_a_pipeline_that_works_in_vacuum(path, cards):
    columns = {"OPT_WAVE": WAVE, "OPT_COUNTS": star(rest=to_vacuum), "OPT_COUNTS_SIG": SIGMA}
    spectrum = read_spectrum(write(path, None, cards, table(**columns)))
    assert spectrum.medium == "vacuum" and spectrum.noise[0] == 5
    assert measure_velocity(spectrum).vrel == pytest.approx(3000, abs=20)


@pytest.mark.parametrize(
    ("cards", "trusted"),
    [
        ({"QUALITY": 1, "NQ": 4}, True),
        ({"QUALITY": 4, "QOP": 2}, False),
        ({"QUALITY": 1}, False),
        ({"QUALITY": 0}, True),
        ({"Z_STATUS": 1, "Z_CONF": 0.0, "Z_WARNIN": 1}, False),
        ({"Z_STATUS": 4, "Z_CONF": 0.98, "Z_WARNIN": 0x20}, True),
        *[({key: value}, False) for key, value in [("Z_STATUS", 2), ("Z_CONF", 0.1)]],
        ({"Z_WARNIN": 0x100}, False),
    ],
)
def test_a_surveys_verdict_on_its_redshift(path, cards, trusted):
    row = read_spectrum(write(path, FLUX, AXIS | {"Z": 0.01} | cards)).header_row
    assert row["RELIABLE"] is trusted


def multispec(path, lines, cards):
    specs = (f'spec{n}="{n} {114 - n} 0 {3000 + 1000 * n}. 1. 256 0. 1. 9."' for n in (1, 2, 3))
    text = f"wtype=multispec {' '.join(specs)}"
    wat = {f"WAT2_{i // 68 + 1:03}": text[i : i + 68] for i in range(0, len(text), 68)}
    return write(path, np.tile(FLUX[:256], (lines, 1)).squeeze(), wat | cards)


@pytest.mark.parametrize(
    ("cards", "starts"),
    [
        ({"WAXMAP01": "1 0 0 2 "}, [6000]),
        ({"LTV2": -1.0}, [5000, 6000]),
        ({"LTV2": 0.5, "LTM2_2": 0.5}, [4000, 6000]),
        ({"LTV2": 4.0, "LTM2_2": -1.0}, [6000, 5000, 4000]),
        ({"LTV2": -20.0}, [4000, 5000, 6000]),
    ],
)
def test_orders_are_counted_before_any_slicing(path, cards, starts):
    multispec(path, len(starts), cards)
    assert [read_spectrum(path, i).wavelength[0] for i in range(len(starts))] == starts


@pytest.mark.parametrize("form", ["ascii.ipac", "votable", "ascii.ecsv", "ascii.mrt"])
@pytest.mark.parametrize(("first", "last", "unit"), [(1000, 2400, "nm"), (35, 70, "micron")])
def test_a_table_keeps_its_own_names_and_units(tmp_path, form, first, last, unit):
    flux = np.ma.masked_array(FLUX, np.arange(N) == 7)
    columns = {"order": np.ones(N, int), "wavelength": np.linspace(first, last, N), "flux": flux}
    Table(columns, units=[None, unit, "Jy"]).write(tmp_path / "a.txt", format=form)
    spectrum = read_spectrum(tmp_path / "a.txt")
    scale = {"nm": 10, "micron": 1e4}[unit]
    assert spectrum.wavelength[[0, -1]] == pytest.approx([first * scale, last * scale])
    np.testing.assert_allclose(spectrum.flux, flux.filled(np.nan), rtol=1e-6)
    assert (spectrum.flux_unit, spectrum.assumed_unit) == ("Jy", None)


def test_an_ipac_table_need_not_be_aligned(tmp_path):
    head = ["\\BUNIT = 'Jy'", "\\ a remark", "|order|wave|flux density|", "|i|d|d|", "||um|Jy|"]
    (tmp_path / "a.tbl").write_text("\n".join([*head, *map("1 {} {}".format, WAVE / 1e4, FLUX)]))
    spectrum = read_spectrum(tmp_path / "a.tbl")
    assert_usual(spectrum)
    assert (spectrum.flux_unit, spectrum.assumed_unit) == ("Jy", None)


def test_a_votables_columns_go_by_name_and_not_by_id(tmp_path):
    Table({"wave": WAVE, "flux": FLUX}).write(path := tmp_path / "a.xml", format="votable")
    path.write_text(path.read_text().replace('ID="wave', 'ID="c1').replace('ID="flux', 'ID="c2'))
    assert_usual(read_spectrum(path))


def test_a_votable_is_never_fetched(tmp_path):
    stream = f'<BINARY><STREAM href="{(tmp_path / "data").as_uri()}"/></BINARY>'
    (tmp_path / "a.xml").write_text(f"<VOTABLE><TABLE><DATA>{stream}</DATA></TABLE></VOTABLE>")
    with pytest.raises(ValueError, match="another address"):
        read_spectrum(tmp_path / "a.xml")


IRAF_LABEL = "wtype=linear label=Wavelength units=angstroms"
NM = {"CRVAL1": 400.0, "CDELT1": 0.2}


@pytest.mark.parametrize(
    "contents",
    [
        (FLUX, AXIS | {"CUNIT1": "pixel", "CTYPE1": "LINEAR", "WAT1_001": IRAF_LABEL}),
        (FLUX, AXIS | {"CUNIT1": "pixel", "WAT1_001": "wtype=linear units=Angstroms"}),
        ([FLUX] * 8, AXIS | {"CUNIT1": "deg", "CTYPE1": "WAVE"}),
        (FLUX, NM | {"CUNIT1": "deg", "CTYPE1": "LAMBDA"}),
        (FLUX, {"CRVAL": 4002.0, "CDELT": 2.0, "CRPIX": 2.0, "CUNIT": "Angstroms"}),
        ([FLUX] * 8, AXIS | {"DISPAXIS": 2, "CRVAL2": 1.0, "CDELT2": 1.0}),  # since extracted
        (None, {}, table(wave=[], flux=[]), table(wave=WAVE, flux=FLUX)),
        (
            None,
            {},
            hdu_of(wave=np.array([WAVE, WAVE[:99]], "O"), flux=np.array([FLUX, FLUX[:99]], "O")),
        ),
    ],
)
def test_stale_and_unusual_cards(path, contents):
    assert_usual(read_spectrum(write(path, *contents)))


def test_a_card_that_cannot_be_parsed_counts_as_missing(path):
    raw = write(path, FLUX, AXIS | {"ORIGIN": "somewhere"}).read_bytes()
    path.write_bytes(raw.replace(b"'somewhere'", b"some where "))
    assert_usual(read_spectrum(path))


@pytest.mark.parametrize("cards", [{"DISPAXIS": 2}, {"WAT2_001": IRAF_LABEL}, {"CTYPE2": "AWAV"}])
def test_a_spectrum_along_the_columns(path, cards):
    flux = np.outer(FLUX[:400], np.arange(1, 21))
    cards |= {"CRVAL1": 1.0, "CD1_1": 1.0, "CRVAL2": 4200.0, "CD2_2": 10.0}
    spectrum = read_spectrum(write(path, flux, cards, image(flux**2, "VAR")), 3)
    np.testing.assert_allclose(spectrum.wavelength, np.linspace(4200, 8190, 400))
    np.testing.assert_allclose((spectrum.flux, spectrum.noise), [4 * FLUX[:400]] * 2)


def test_a_unit_may_name_the_role_of_an_hdu(path):
    wave = np.linspace(17000, 16550.3, N).reshape(3, 500)
    images = {
        "Flux (10^-17 erg/s/cm^2/Ang)": FLUX.reshape(3, 500),
        "Flux Error (10^-17 erg/s/cm^2/Ang)": SIGMA.reshape(3, 500),
        "Flag Mask (bitwise)": np.ones((3, 500), "i2"),
        "Wavelength (Ang)": wave,
        "Sky (10^-17 erg/s/cm^2/Ang)": np.ones((3, 500)),
        "Sky Error (10^-17 erg/s/cm^2/Ang)": np.ones((3, 500)),
        "Telluric": np.ones((3, 500)),
    }
    write(path, None, {}, *(image(data, BUNIT=unit) for unit, data in images.items()))
    spectrum = read_spectrum(path)
    assert spectrum.wavelength[[0, -1]] == pytest.approx([16850.3, 17000])
    np.testing.assert_array_equal((spectrum.flux, spectrum.noise), (FLUX[499::-1], SIGMA[:500]))
    assert spectrum.choice == "--index 0 (0 to 2)" and spectrum.good.all()


@pytest.mark.parametrize("rows", [1, 2])
def test_a_start_and_a_step(path, rows):
    start, step = [1000.0, 1050.0][-rows:], [0.6] * rows
    columns = {"WAVELENGTH": start, "DELTAW": step, "SIGMA": [SIGMA] * rows, "FLUX": [FLUX] * rows}
    spectrum = read_spectrum(write(path, None, {}, table(**columns)), rows - 1)
    assert spectrum.wavelength[[0, -1]] == pytest.approx([1050, 1949.4]) and spectrum.noise[0] == 5


@pytest.mark.parametrize("blank", [np.nan, 0])
def test_a_blank_flux_gives_way_to_another(path, blank):
    columns = {"WAVELENGTH": WAVE / 1000, "FLUX": SIGMA * blank, "FLUX_ERROR": SIGMA * blank}
    hdu = table({"WAVELENGTH": "um"}, **columns, SURF_BRIGHT=FLUX, SB_ERROR=SIGMA)
    spectrum = read_spectrum(write(path, None, {}, hdu))
    assert spectrum.wavelength[[0, -1]] == pytest.approx([40000, 69980])
    np.testing.assert_array_equal((spectrum.flux, spectrum.noise), (FLUX, SIGMA))
    assert spectrum.guesses == ["SURF_BRIGHT is the flux, since FLUX is blank"]


def test_each_flux_has_its_own_error(path):
    columns = {"COUNTS": FLUX * 9, "FLUX": FLUX, "COUNTS_ERR": SIGMA * 9, "FLUX_ERR": SIGMA}
    assert read_spectrum(write(path, None, {}, table(WAVE=WAVE, **columns))).noise[0] == 5


@pytest.mark.parametrize("layout", ["table", "image", "csv", "0 and 1", "true is good"])
def test_a_mask_of_yes_and_no(path, layout):
    bad = abs(np.arange(N) - 729.5) < 30
    flux = np.where(bad, 9, 1) * FLUX
    mask = ~bad if layout == "true is good" else bad
    if layout == "image":
        write(path, flux, AXIS, image(mask.astype("u1"), "MASK"))
    elif layout in ("csv", "0 and 1"):
        mask = mask if layout == "csv" else mask.astype(int)
        Table({"wavelength": WAVE, "flux": flux, "mask": mask}).write(path, format="csv")
    else:
        write(path, None, {}, hdu_of(wavelength=WAVE, flux=flux, uncertainty=SIGMA, mask=mask))
    spectrum = read_spectrum(path)
    assert bad.sum() == 60 and np.array_equal(spectrum.good, ~bad)
    assert f"marks the {'good' if layout == 'true is good' else 'bad'} pix" in spectrum.guesses[0]
    np.testing.assert_array_equal(spectrum.flux, flux)


def test_pypeits_mask_marks_the_good_pixels_however_few_and_can_be_turned_off(path):
    write(path, None, {"PYP_SPEC": "a"}, table(wave=WAVE, flux=FLUX, mask=WAVE < 5000))
    assert np.array_equal(read_spectrum(path).good, WAVE < 5000)
    assert read_spectrum(path, cards={"TTYPE3": ""}).good.all()


def test_each_version_of_an_hdu_has_its_own_error(path):
    fluxes = (image(FLUX, "SCI", EXTVER=n, **AXIS) for n in (1, 2, 3))
    write(path, None, {}, *fluxes, *(image(SIGMA + n, "ERR", EXTVER=n) for n in (1, 2, 3)))
    assert [read_spectrum(path, i).noise[0] for i in range(3)] == [6, 7, 8]


SET_AXIS = {"CRVAL1": "4000", "CDELT1": "2"}


@pytest.mark.parametrize(
    ("contents", "cards"),
    [
        ((FLUX, {}), SET_AXIS),
        ((np.transpose([FLUX] * 9), {"DISPAXIS": 2}), {"CRVAL2": 4000, "CDELT2": 2}),
        ((FLUX, AXIS | {"CUNIT1": "pixel"}), {"CUNIT1": "Angstrom"}),
        ((FLUX, AXIS | {"CTYPE1": "RA---TAN"}), {"CTYPE1": "LINEAR"}),
        ((None, {}, table(wave=np.arange(1, N + 1), flux=FLUX)), SET_AXIS),
        ((None, {}, table(wave=WAVE / 100, flux=FLUX)), {"CUNIT1": "10 nm"}),
        ((None, {}, table(x=WAVE, y=FLUX)), {"TTYPE1": "wave", "TTYPE2": "flux"}),
        ((None, {}, image(FLUX, "MODEL", **AXIS)), {"1:EXTNAME": "FLUX"}),
        ((FLUX, AXIS, image(1.0 * (WAVE < 4005), "ERR")), {"ERRTYPE": "none"}),
    ],
)
def test_a_refusal_names_the_cards_that_mend_it(path, contents, cards):
    with pytest.raises(ValueError, match="--set") as refusal:
        read_spectrum(write(path, *contents))
    assert all(f" {key}=" in str(refusal.value) for key in cards)
    assert_usual(read_spectrum(path, cards=cards))


@pytest.mark.parametrize(
    ("contents", "cards"),
    [
        ((FLUX, {"CRVAL1": 4000.0, "CD1_1": 3.0}), {"cdelt1": 2}),
        ((FLUX, AXIS | {"CRPIX1": 500}), {"CRPIX1": ""}),
        ((WAVE, {}, image(FLUX)), {"0:EXTNAME": "WAVE"}),
        ((None, AXIS | {"CRVAL1": 5000.0}, image(FLUX)), {"CRVAL1": 4000}),
        ((None, {}, table({"wave": "um"}, wave=WAVE, flux=FLUX)), {"TUNIT1": "Angstrom"}),
        ((None, {}, table(wave=WAVE, flux=-FLUX, raw=FLUX)), {"TTYPE2": "", "TTYPE3": "flux"}),
    ],
)
def test_a_card_that_is_set_beats_the_files_own(path, contents, cards):
    assert_usual(read_spectrum(write(path, *contents), cards=cards))


def test_cards_overrule_a_guess_and_a_statement(path):
    write(path, FLUX, AXIS | {"CTYPE1": "WAVE", "Z": 0.3}, image(SIGMA))
    spectrum = read_spectrum(path, cards={"ERRTYPE": "variance", "VACUUM": "F", "Z": ""})
    assert spectrum.noise[0] == pytest.approx(5**0.5) and not spectrum.guesses
    assert spectrum.medium == "air" and "VREL" not in spectrum.header_row


def test_a_card_that_is_set_beats_its_synonyms_and_a_catalogue(path):
    def row(**cards):
        return read_spectrum(path, cards=cards).header_row

    write(path, FLUX, AXIS | {"VACUUM": True, "VREL": 5.0})
    assert read_spectrum(path, cards={"AIRORVAC": "air"}).medium == "air"
    assert row(Z=0.01)["VREL"] == 0.01 * C
    write(path, FLUX, AXIS, table(Z=[0.1], ZWARNING=[0]))
    assert "VREL" not in row(Z="") and row()["RELIABLE"] and not row(ZWARNING=4)["RELIABLE"]


@pytest.mark.parametrize("cards", [{"CDELT1": "2,5"}, {"ERRTYPE": "varience"}])
def test_a_value_that_means_nothing_is_refused(path, cards):
    with pytest.raises(ValueError, match=f"--set {next(iter(cards))}"):
        read_spectrum(write(path, FLUX, AXIS, image(SIGMA)), cards=cards)


@pytest.mark.parametrize("cards", [{"TTYPE3": "error"}, {"TTYPE1": "wave", "TTYPE3": "error"}])
def test_naming_a_column_keeps_the_other_names_and_the_units(tmp_path, cards):
    np.savetxt(path := tmp_path / "a.txt", np.c_[WAVE, FLUX, SIGMA], header="wave(nm) flux foo")
    spectrum = read_spectrum(path, cards=cards)
    assert (spectrum.wavelength[0], spectrum.noise[0]) == (40000, 5)


def test_cards_name_the_columns_of_a_text_file(tmp_path):
    np.savetxt(path := tmp_path / "a.txt", np.transpose([FLUX, WAVE / 10]))
    with pytest.raises(ValueError, match="--set TTYPE"):
        read_spectrum(path)
    assert_usual(read_spectrum(path, cards={"TTYPE1": "flux", "TTYPE2": "wave", "CUNIT1": "nm"}))
