import bz2
import gzip
import json
import lzma
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from numpy.testing import assert_allclose
from spectra_files import AXIS, FLUX, SIGMA, WAVE, N, image, star, table, text, write
from spectra_files import in_empty_folder as in_empty_folder

import spectra_plot
from spectra_plot import read_spectrum

LOG, X = 10 ** (3.7 + 1e-4 * np.arange(N)), np.linspace(-1, 1, N)
LN = {"CRVAL1": np.log(LOG[0]), "CDELT1": np.log(10) / 1e4}
BAD = abs(np.arange(N) - 729.5) < 30
HEADERS = [
    (AXIS, WAVE),
    ({"CRVAL1": 4198.0, "CRPIX1": 100, "CD1_1": 2.0, "CDELT1": 1.0}, WAVE),
    ({"CRVAL1": 4000.0, "CDELT1": 4.0, "PC1_1": 0.5}, WAVE),
    ({"CRVAL1": 4000.0, "PC1_1": 2.0}, WAVE),
    ({"CRVAL1": 4e-7, "CDELT1": 4e-11, "CTYPE1": "WAVE-F2W"}, 1 / (1 / 4e3 - np.arange(N) / 4e7)),
    ({"CRVAL1": 2.7, "CD1_1": 1e-4, "DC-FLAG": 1, "WAT1_001": "units=nanometers"}, LOG),
    ({"CRVAL1": -0.3, "CD1_1": 1e-4, "DC-FLAG": 1, "CUNIT1": "um"}, LOG),
    ({"CRVAL": 4002.0, "CDELT": 2.0, "CRPIX": 2.0, "CUNIT": "Angstroms"}, WAVE),
    ({"CRVAL1": 0.4, "CDELT1": 2e-4, "CUNIT1": "MICRON"}, WAVE),
    ({"CRVAL1": 4e-7, "CDELT1": 2e-10, "CTYPE1": "WAVE"}, WAVE),
    ({"CRVAL1": 400, "CDELT1": 0.2, "CUNIT1": "deg", "CTYPE1": "LAMBDA"}, WAVE),
    *[(AXIS | {"CUNIT1": unit}, WAVE) for unit in ("A", "0.1 nm", "0.1nm")],
    (AXIS | {"CUNIT1": "pixel", "WAT1_001": "wtype=linear units=Angstroms"}, WAVE),
    (AXIS | {"COEFF0": 3.6, "COEFF1": 1e-4, "DC-FLAG": 0}, WAVE),  # resampled since
    ({"CRVAL1": 3.7, "CD1_1": 1e-4, "CTYPE1": "LINEAR", "DC-FLAG": 1}, LOG),
    ({"COEFF0": 3.7, "COEFF1": 1e-4, "CRPIX1": -9999, "DC-FLAG": ""}, LOG),
    *[(LN | {"CTYPE1": ctype}, LOG) for ctype in ("AWAV-LOG", "log(wave)")],
    ({"CRVAL1": LOG[0], "CDELT1": LOG[0] * LN["CDELT1"], "CTYPE1": "AWAV-LOG"}, LOG),
]


@pytest.mark.parametrize(("cards", "expected"), HEADERS)
def test_header_axes(cards, expected):
    assert_allclose(read_spectrum(write(FLUX, cards)).wavelength, expected)


def multispec(*solutions):
    specs = "".join(f'spec{n} = "{n} 1 {each}" ' for n, each in enumerate(solutions, 1))
    specs = f"wtype=multispec {specs}"
    return {f"WAT2_{i // 68 + 1:03}": specs[i : i + 68] for i in range(0, len(specs), 68)}


FUNCTION = "2 1. 1. 1500 0. 1. 9. 1. 0. "
ORDERS = [
    ("0 4000. 2. 1500 0.25 1. 9.", {}, WAVE / 1.25),
    ("0 4000. 1. 1500 0. 1. 9.", {"LTV1": 0.5, "LTM1_1": 0.5}, WAVE),
    ("1 3.7 1.0D-4 1500 0. 1. 9.", {"LTV2": -20.0}, LOG),
    (FUNCTION + "1 3 1. 1500. 6000. 90. 4.", {}, 5996 + 90 * X + 8 * X**2),
    (FUNCTION + "2 3 1. 1500. 6000. 90. 4.", {}, 5998 + 90 * X + 6 * X**2),
    (FUNCTION + "3 1 1. 1500. 990. 1000. 1010. 1020.", {}, 6030 + 30 * X),
    (FUNCTION + "4 1 1. 1500. 6000. 6100. 0.5 10. 1 2 1. 1500. 0. 20.", {}, 6055 + 60 * X),
]


@pytest.mark.parametrize(("solution", "cards", "expected"), ORDERS)
def test_iraf_orders_whole_and_sliced(solution, cards, expected):
    cards = cards | multispec("0 4000. 1. 1500 0. 1. 9.", solution)
    assert_allclose(read_spectrum(write([FLUX, FLUX], cards), index=1).wavelength, expected)
    for sliced in ({"WAXMAP01": "1 0 0 1 ", "LTV2": 0}, {"LTV2": -1.0}):
        assert_allclose(read_spectrum(write(FLUX, cards | sliced)).wavelength, expected)


RAGGED = {"wave": np.array([WAVE, WAVE[:99]], "O"), "flux": np.array([FLUX, FLUX[:99]], "O")}
UNITS = {"Flux (Jy)": [FLUX], "Flux Error (Jy)": [SIGMA], "Wavelength (Ang)": [WAVE]}
BANDS = {"BANDID1": "spectrum - background fit", "BANDID2": "background", "BANDID3": "sigma"}
USUAL = [("WAVE", WAVE), ("FLUX", FLUX), ("ERR", SIGMA)]
LAYOUTS = [
    (FLUX, AXIS, image(SIGMA**2, "VARIANCE")),
    (FLUX, AXIS, image(SIGMA**-2, "UNCERT", UTYPE="InverseVariance")),
    (FLUX, AXIS, image(SIGMA / FLUX, "INPUT_SIGMA")),
    (FLUX[::-1], {"CRVAL1": WAVE[-1], "CD1_1": -2.0}, image(SIGMA / FLUX[::-1], "REL_ERR")),
    *[(FLUX, AXIS, image(SIGMA**power)) for power in (1, 2, -2)],
    *[([FLUX, SIGMA**power, FLUX * 9], AXIS) for power in (1, 2, -2)],
    (AXIS, image(FLUX), image(SIGMA, "ERR")),
    (AXIS, *(image(FLUX, "SCI", EXTVER=n) for n in (1, 2)), image(SIGMA, "ERR", EXTVER=1)),
    tuple(image(data, BUNIT=unit) for unit, data in UNITS.items()),
    ([WAVE / 1e4, FLUX, SIGMA], {"XUNITS": "um"}),
    (np.c_[WAVE, FLUX, SIGMA],),
    (np.c_[FLUX], {"DISPAXIS": 2, "CRVAL2": 4000, "CD2_2": 2}, image(SIGMA, "ERR")),
    ([FLUX] * 8, AXIS | {"DISPAXIS": 2, "CRVAL2": 1.0, "APID1": "a"}, image([SIGMA] * 8, "ERR")),
    (table(None, {"CRVAL": 4000.0, "CDELT": 2.0}, flux=[FLUX] * 2, ivar=[SIGMA**-2] * 2),),
    (table(rest_wavelength=WAVE / 1.1, wavelength=WAVE, flux=FLUX, err=SIGMA),),
    (
        table(
            **{
                f"{name}_{arm}": np.split(values, 2)[n]
                for name, values in USUAL
                for n, arm in enumerate("BR")
            }
        ),
    ),
    *[
        (table(WAVELENGTH=[4000.0] * n, DELTAW=[2.0] * n, FLUX=[FLUX] * n, SIGMA=[SIGMA] * n),)
        for n in (1, 2)
    ],  # IUE
    ([FLUX, FLUX - 50, SIGMA], AXIS | {"ARRAY1": "SPECTRUM", "ARRAY2": "SKY", "ARRAY3": "ERROR"}),
    ([[FLUX], [FLUX * 9], [SIGMA]], AXIS | BANDS),
    (table(wave=WAVE, flux_skysub=FLUX, wave_err=WAVE, inv_var=SIGMA**-2),),
    (table(flux=FLUX, loglam=np.log10(WAVE), ivar=SIGMA**-2, sky=FLUX),),
    (table({"WAVE": "nm"}, WAVE=[WAVE / 10], SKY_FLUX=[WAVE], FLUX=[FLUX], ERR_FLUX=[SIGMA]),),
    (table(WAVE=WAVE, COUNTS=FLUX * 9, FLUX=FLUX, COUNTS_ERR=SIGMA * 9, FLUX_ERR=SIGMA),),
    (table(WAVE=WAVE, FLUX=0 * FLUX, FLUX_ERROR=0 * FLUX, SURF_BRIGHT=FLUX, SB_ERROR=SIGMA),),
    (table({"flux": "Jy", "uncertainty": "Jy2"}, wave=WAVE, flux=FLUX, uncertainty=SIGMA**2),),
    (table(wave=[], flux=[]), table(**RAGGED, err=[SIGMA] * 2)),
]


def assert_usual(spectrum):
    assert_allclose((spectrum.wavelength, spectrum.flux, spectrum.noise), (WAVE, FLUX, SIGMA), 1e-5)


@pytest.mark.parametrize("contents", LAYOUTS)
def test_layouts_give_wavelength_flux_and_sigma(contents):
    assert_usual(read_spectrum(write(*contents)))


@pytest.mark.parametrize("scale", [0.6, 1, 3, 1000])
def test_a_second_spectrum_is_not_taken_for_noise(scale):
    other = scale * star(seed=1)[::-1]
    assert read_spectrum(write([FLUX, other], AXIS), 0).noise is None
    assert_allclose(read_spectrum("a.fits", 1).flux, other)


@pytest.mark.parametrize("power", [2, -2])
def test_sky_lines_tell_a_variance_near_one_from_its_inverse(power):
    sigma = np.where(np.arange(N) % 20, 1.0, 2.0)
    flux = np.random.default_rng(0).normal(50, sigma)
    assert np.ptp(read_spectrum(write([flux, sigma**power], AXIS)).noise[:2]) == 1


TEXTS = [
    ("# made on a Tuesday\nA star\n1500", "  {0:.12e}\t{1}\t{2}"),
    ("# Wavelength (nm)  Flux (erg/s/A)  Error", "{3} {1} {2}"),
    ('id,"Flux",flux_error,lambda [nm]', "star,{1},{2},{3}\r"),
    ("# flux wavelength error", "{1}\t\t{0}\t\t{2}"),
    ("wave;flux;sigma", "{0};{1};{2}"),
    ("\\ a remark\n|order|wave|flux density|error|\n||nm|Jy|Jy|", "1 {3} {1} {2}"),
    ("***Reduced spectrum of x\n 1500 5", "{3} {1} {4} {4} {4} {2}"),
    ("# lnlam flux error", "{5} {1} {2}"),
]


@pytest.mark.parametrize(("head", "form"), TEXTS)
def test_text_files(head, form):
    stokes = np.random.default_rng(1).normal(1, 5, N)
    path = Path(text(head, WAVE, FLUX, SIGMA, WAVE / 10, stokes, np.log(WAVE), form=form))
    assert_usual(read_spectrum(path))
    if "," not in form:
        path.write_text(path.read_text().replace(".", ","))
        assert_usual(read_spectrum(path))


@pytest.mark.parametrize("form", ["ascii.ipac", "votable", "ascii.ecsv", "ascii.mrt"])
def test_a_table_keeps_its_names_and_units(form):
    columns = {"order": np.ones(N), "wavelength": WAVE / 4, "flux": np.ma.array(FLUX, mask=BAD)}
    Table(columns, units=[None, "nm", "Jy"])[::5].write("a.txt", format=form)
    spectrum = read_spectrum("a.txt")
    assert spectrum.wavelength[0] == pytest.approx(1e4) and (spectrum.good == ~BAD[::5]).all()


@pytest.mark.parametrize("head", ["wave flux\nnm Jy", "# wavelengths in nm", "wave_nm flux"])
def test_a_remark_decides_between_two_units(head):
    assert read_spectrum(text(head, WAVE / 4, FLUX)).wavelength[0] == pytest.approx(1e4)


@pytest.mark.parametrize(
    ("values", "unit", "first"),
    [(WAVE / 3, "nm", 4e4 / 3), (np.log10(WAVE), "um", 36020.6), (np.log(WAVE), "ln", 4000)],
)
def test_two_plausible_units_are_refused(values, unit, first):
    with pytest.raises(ValueError, match=f"{unit}.*--set CUNIT1"):
        read_spectrum(text("wavelength flux", values, FLUX))
    assert read_spectrum("a.txt", cards={"CUNIT1": unit}).wavelength[0] == pytest.approx(first)


@pytest.mark.parametrize("name", ["frequency (GHz)", "velocity", "energy_keV", "wavenumber"])
def test_a_column_of_something_else_is_no_wavelength(name):
    with pytest.raises(ValueError, match="no columns of wavelength"):
        read_spectrum(text(f"{name},flux", WAVE, FLUX, form="{},{}"))


REFUSALS = [
    ((FLUX, {"CRVAL1": 1.0, "CDELT1": 1.0}), "no wavelengths", AXIS),
    ((FLUX, AXIS | {"CTYPE1": "RA---TAN"}), "RA---TAN", {"CTYPE1": "LINEAR"}),
    *[((FLUX, AXIS | {"CUNIT1": u}), "not a wave", {"CUNIT1": "A"}) for u in ("MHZ", "pixels")],
    ((table(wave=X * 900, flux=FLUX),), "below zero", AXIS),
    ((table(wave=np.arange(1, N + 1), flux=FLUX),), "pixel numbers", AXIS),
    ((table(x=WAVE, y=FLUX),), "no columns", {"TTYPE1": "wave", "TTYPE2": "flux"}),
    ((image(FLUX, "MODEL", **AXIS),), "no spectrum", {"1:EXTNAME": "FLUX"}),
    ((FLUX, AXIS, image(1.0 * (WAVE < 4005), "ERR")), "no good", {"ERRTYPE": "none"}),
    ((table(wave=WAVE, flux=FLUX, mask=WAVE > 0),), "no good", {"MASK": "good"}),
]


@pytest.mark.parametrize(("contents", "cause", "cards"), REFUSALS)
def test_a_refusal_names_the_cards_that_mend_it(contents, cause, cards):
    with pytest.raises(ValueError, match=f"{cause}.*--set {next(iter(cards))}="):
        read_spectrum(write(*contents))
    spectrum = read_spectrum("a.fits", cards=cards)
    assert_allclose((spectrum.wavelength, spectrum.flux), (WAVE, FLUX))


@pytest.mark.parametrize(
    ("name", "values"),
    [("mask", BAD), ("DQ", 1 * BAD), ("QUAL", 4096 * BAD), ("MASK", BAD + 1 * (WAVE == 5400))],
)
def test_masks(name, values):
    spectrum = read_spectrum(write(table(wave=WAVE, flux=FLUX, err=SIGMA, **{name: values})))
    assert (spectrum.good == ~BAD).all() and not spectrum.doubt


def test_masks_of_bits_and_of_good_pixels_and_placeholders():
    bits, flux = np.full(N, 2**26), FLUX.copy()
    flux[:20], flux[30], flux[40], flux[50] = 0, np.nan, -2.5e30, 0
    path = write(table(wave=WAVE, flux=flux, ivar=(WAVE != 4120) / 25, or_mask=bits, mask=bits))
    assert list(np.flatnonzero(~read_spectrum(path).good)) == [*range(20), 30, 40, 60]
    path = write(table(wave=WAVE, flux=FLUX, MASK=0 * BAD, GOOD_MASK=~BAD))
    assert (read_spectrum(path).good == ~BAD).all()
    path = write({"PYP_SPEC": "keck"}, table(wave=WAVE, flux=FLUX, mask=~BAD))
    assert (read_spectrum(path).good == ~BAD).all()


@pytest.mark.parametrize(
    ("contents", "advice"),
    [
        (([FLUX] * 40, AXIS), "40 rows name no object; give --index N"),
        ((FLUX, AXIS | {"CTYPE1": "WAVE-TAB"}), "save it as columns"),
        ((FLUX, multispec(FUNCTION + "5 3 4000. 4002. 4004.")), "dispcor"),
        ((FLUX, multispec(FUNCTION + "6 2 0 1. 4000. 1500. 6998.")), "dispcor"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused_with_true_advice(contents, advice):
    with pytest.raises(ValueError, match=advice):
        read_spectrum(write(*contents))


def test_rows_with_no_error_are_kept_and_other_lines_are_counted():
    errors = np.where(WAVE < 5000, "", "5")
    path = Path(text("wave flux error", WAVE, FLUX, errors))
    path.write_text(path.read_text() + "\nend of data")
    spectrum = read_spectrum(path)
    assert_usual(spectrum)
    assert "500 missing errors" in str(spectrum.notes) and "1 lines have no" in str(spectrum.notes)


@pytest.mark.parametrize("marks", [",.", ".,", " ,"])
def test_thousands_separators_are_named(marks):
    waves = [f"{wave:,.1f}".translate(str.maketrans(",.", marks)) for wave in WAVE[::50]]
    with pytest.raises(ValueError, match="thousands separators"):
        read_spectrum(text("wave;flux", waves, FLUX, form="{};{}"))


def test_arms_in_text_columns_may_share_their_names():
    blue, red = np.split(np.array([WAVE, FLUX, SIGMA]), 2, axis=1)
    assert_usual(read_spectrum(text("wave flux err wave flux err", *blue, *red)))


def test_the_best_of_several_is_taken():
    failed, arm = image(FLUX / 9, "SCI", **AXIS, NQ=1), image(FLUX[:99], "SCI", **AXIS)
    best = read_spectrum(write(np.ones((20, 20)), failed, arm, image(FLUX, "SCI", **AXIS)))
    assert "index 2 of 0 to 2" in best.notes and best.thumbnail.shape == (20, 20)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_packed_truncated_and_huge_files(pack, monkeypatch):
    whole = (path := Path(write(FLUX, AXIS, image(SIGMA, "ERR")))).read_bytes()
    for keep in (1000, 8000, 17500, -3000):
        path.write_bytes(pack(whole[:keep]))
        with pytest.raises(ValueError, match="truncated"):
            read_spectrum(path)
    path.write_bytes(pack(whole))
    assert_usual(read_spectrum(path))
    monkeypatch.setattr(spectra_plot, "MAX_BYTES", len(whole) - 1)
    with pytest.raises(ValueError, match="unpacked, it is over"):
        read_spectrum(path)


def test_odd_cards_tiles_and_a_votable_that_points_elsewhere():
    tiles = fits.CompImageHDU(FLUX, fits.Header(AXIS), compression_type="GZIP_1", quantize_level=0)
    path = Path(write({"ORIGIN": "somewhere"}, tiles, image(SIGMA, "ERR")))
    path.write_bytes(path.read_bytes().replace(b"'somewhere'", b"some where "))
    assert_usual(read_spectrum(path))
    path.write_text(f'<VOTABLE><TABLE><DATA><BINARY><STREAM href="{path.resolve().as_uri()}"/>')
    with pytest.raises(ValueError, match="neither FITS"):
        read_spectrum(path)


@pytest.mark.slow
def test_real_files_match_their_truth(real_data):
    for truth in json.loads((real_data / "spectra/truth.json").read_text()):
        if truth["unit"] == "Angstrom":
            spectrum = read_spectrum(path := real_data / "spectra" / truth["file"])
            spectrum = read_spectrum(path, 0) if len(spectrum.seams) else spectrum
            wave, steps = spectrum.wavelength, np.diff(spectrum.wavelength)
            misses = wave[[0, -1]] - sorted([truth["first"], truth["last"]])
            assert np.all(abs(misses) < steps[[0, -1]] / 20) and wave.size == truth["n_pixels"]
            assert np.nanmedian(spectrum.flux) / truth["median_flux"] == pytest.approx(1, 1e-4)
            stated = spectrum.medium if spectrum.medium_stated else None
            assert stated == (truth["medium_stated"] and truth["medium_stated"].split()[0])


def test_a_misspelt_medium_is_refused_from_python_too():
    with pytest.raises(ValueError, match="air or vacuum"):
        spectra_plot.read_spectrum("any.fits", medium="vac")
    with pytest.raises(ValueError, match="air or vacuum"):
        spectra_plot.Spectrum(np.arange(9.0), np.ones(9), medium="Vacuum")
