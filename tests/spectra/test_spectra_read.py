import bz2
import gzip
import json
import lzma
import tracemalloc

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from spectra_files import FLUX, LINEAR, NOISE, WAVE, N, image, original, table, write

import spectra_plot
from spectra_plot import read_spectrum

PIXEL = np.arange(N)
LOG = 10 ** (3.7 + 1e-4 * PIXEL)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "spectrum.fits"


@pytest.mark.parametrize(
    ("cards", "expected"),
    [
        (LINEAR, WAVE),
        ({"CRVAL1": 5198.0, "CRPIX1": 100, "CD1_1": 2.0, "CDELT1": 1.0}, WAVE),
        ({"CRVAL1": 5000.0, "CDELT1": 4.0, "PC1_1": 0.5}, WAVE),
        ({"CRVAL1": 500.0, "CDELT1": 0.2, "CUNIT1": "nm"}, WAVE),
        ({"CRVAL1": 0.5, "CDELT1": 2e-4, "CUNIT1": "MICRON"}, WAVE),
        ({"CRVAL1": 5e-7, "CDELT1": 2e-10, "CTYPE1": "WAVE"}, WAVE),
        ({"CRVAL1": 5e-7, "CDELT1": 2e-10, "CUNIT1": "m"}, WAVE),
        (LINEAR | {"CTYPE1": "WAVE"}, WAVE),
        (LINEAR | {"CUNIT1": "A"}, WAVE),
        (LINEAR | {"CUNIT1": "0.1 nm"}, WAVE),
        (LINEAR | {"CUNIT1": "0.1nm"}, WAVE),
        (LINEAR | {"COEFF0": 3.6, "COEFF1": 1e-4, "DC-FLAG": 0}, WAVE),  # resampled since
        ({"CRVAL1": 3.7, "CD1_1": 1e-4, "CTYPE1": "LINEAR", "DC-FLAG": 1}, LOG),
        ({"COEFF0": 3.7, "COEFF1": 1e-4}, LOG),
        ({"CRVAL1": 3.7, "CDELT1": 1e-4}, LOG),
        ({"CRVAL1": np.log(LOG[0]), "CDELT1": np.log(10) / 1e4, "CTYPE1": "AWAV-LOG"}, LOG),
        (LINEAR | {"CTYPE1": "PIXEL"}, WAVE),
        ({"COEFF0": 3.7, "COEFF1": 1e-4, "CRVAL1": 3.7, "CRPIX1": -9999, "DC-FLAG": ""}, LOG),
        ({"CRVAL1": LOG[0], "CDELT1": LOG[0] * np.log(10) / 1e4, "CTYPE1": "AWAV-LOG"}, LOG),
        ({"CRVAL1": np.log(LOG[0]), "CDELT1": np.log(10) / 1e4, "CTYPE1": "log(wave)"}, LOG),
        (
            {"CRVAL1": 3.0, "CDELT1": 3e-4, "CTYPE1": "WAVE-LOG", "CUNIT1": "micron"},
            3e4 * np.exp(1e-4 * PIXEL),
        ),
    ],
)
def test_header_axes(path, cards, expected):
    spectrum = read_spectrum(write(path, FLUX, cards))
    np.testing.assert_allclose(spectrum.wavelength, expected, rtol=1e-9)
    np.testing.assert_array_equal(spectrum.flux, FLUX)


def test_a_descending_axis_is_turned_with_all_that_lies_on_it(path):
    strip = np.tile(FLUX[::-1], (12, 1))
    flux = image(FLUX[::-1], CRVAL1=WAVE[-1], CD1_1=-2.0)
    write(path, None, {}, flux, image(NOISE[::-1], "NOISE"), image(strip, "2D"))
    spectrum = read_spectrum(path)
    found = (spectrum.wavelength, spectrum.flux, spectrum.noise, spectrum.strip[0])
    np.testing.assert_allclose(found, (WAVE, FLUX, NOISE, FLUX))


def test_the_spectral_axis_need_not_be_the_first(path):
    cards = {"CTYPE1": "RA---TAN", "CTYPE3": "AWAV", "CRVAL3": 5000.0, "CD3_3": 2.0}
    spectrum = read_spectrum(write(path, FLUX.reshape(-1, 1, 1), cards))
    np.testing.assert_allclose((spectrum.wavelength, spectrum.flux), (WAVE, FLUX))


X = np.linspace(-1, 1, N)


@pytest.mark.parametrize(
    ("solution", "cards", "expected"),
    [
        ("0 5000. 2. 400 0. 1. 9.", {}, WAVE),
        ("0 5000. 2. 400 0.25 1. 9.", {}, WAVE / 1.25),
        ("0 4980. 2. 400 0. 1. 9.", {"LTV1": -10}, WAVE),
        ("0 5000. 1. 400 0. 1. 9.", {"LTV1": 0.5, "LTM1_1": 0.5}, WAVE),
        ("1 3.7 1.0D-4 400 0. 1. 9.", {}, LOG),
        ("2 1. 1. 400 0. 1. 9. 1. 0. 1 3 1. 400. 6000. 90. 4.", {}, 5996 + 90 * X + 8 * X**2),
        ("2 1. 1. 400 0. 1. 9. 1. 0. 2 3 1. 400. 6000. 90. 4.", {}, 5998 + 90 * X + 6 * X**2),
        ("2 1. 1. 400 0. 1. 9. 1. 0. 3 1 1. 400. 990. 1000. 1010. 1020.", {}, 6030 + 30 * X),
        ("2 1. 1. 400 0. 1. 9. 1. 0. 4 1 1. 400. 6000. 6100.", {}, 6050 + 50 * X),
        (
            "2 1. 1. 400 0. 1. 9. 0.5 10. 1 2 1. 400. 6000. 90. 0.5 0. 1 2 1. 400. 6010. 70.",
            {},
            6010 + 80 * X,
        ),
    ],
)
def test_iraf_multispec(path, solution, cards, expected):
    for padding in range(4):  # so that a card ends on a blank in some of them
        text = f'wtype=multispec {" " * padding}spec1 = "1 1 0 4000. 1. 400 0. 1. 9." '
        text += f'spec2 = "2 2 {solution}"'
        wat = {f"WAT2_{i // 68 + 1:03}": text[i : i + 68] for i in range(0, len(text), 68)}
        write(path, [FLUX * 2, FLUX], cards | wat | {"CTYPE1": "MULTISPE", "CDELT1": 1.0})
        spectrum = read_spectrum(path, index=1)
        np.testing.assert_allclose((spectrum.wavelength, spectrum.flux), (expected, FLUX))


LAYOUTS = {
    "extension": (FLUX, LINEAR, image(NOISE**2, "VARIANCE")),
    "rows of variance": ([FLUX, NOISE**2, FLUX * 9], LINEAR),
    "rows of ivar": ([FLUX, NOISE**-2, WAVE], LINEAR),
    "astropy": (FLUX, LINEAR, image(NOISE**-2, "UNCERT", UTYPE="InverseVariance")),
    "axis in the primary": (None, LINEAR, image(FLUX), image(NOISE, "ERR")),
    "rows from wavelength": ([WAVE / 1e4, FLUX, NOISE], {"XUNITS": "um"}),
    "inv_var": (None, {}, table(wave=WAVE, flux_skysub=FLUX, wave_err=WAVE, inv_var=NOISE**-2)),
    "rows of error": ([FLUX, NOISE], LINEAR),
    "named rows": (
        [FLUX, FLUX - 50, NOISE],
        LINEAR | {"ARRAY1": "SPECTRUM", "ARRAY2": "CONTINUUM-SUBTRACTED", "ARRAY3": "ERROR"},
    ),
    "bands": (
        [[FLUX], [FLUX * 9], [NOISE]],
        LINEAR
        | {"BANDID1": "spectrum - background fit", "BANDID2": "background", "BANDID3": "sigma"},
    ),
    "arms": (
        None,
        {},
        *(image(WAVE, "B_WAVELENGTH"), image([FLUX], "B_FLUX"), image([NOISE**-2], "B_IVAR")),
        *(image(WAVE + 900, "R_WAVELENGTH"), image([FLUX], "R_FLUX"), image([NOISE], "R_IVAR")),
    ),
    "pixel table": (None, {}, table(flux=FLUX, loglam=np.log10(WAVE), ivar=NOISE**-2, sky=FLUX)),
    "one-row table": (
        None,
        {},
        table({"WAVE": "nm"}, WAVE=[WAVE / 10], SKY_FLUX=[WAVE], FLUX=[FLUX], ERR_FLUX=[NOISE]),
    ),
    "table of orders": (
        None,
        {},
        table(WAVELENGTH=[WAVE, WAVE + 900], FLUX=[FLUX, FLUX * 2], ERROR=[NOISE, NOISE * 2]),
    ),
    "second table": (
        None,
        {},
        table(wave=WAVE, height=FLUX),
        table(wave=WAVE, wave_err=WAVE / 1e4, counts=FLUX, sigma=NOISE),
    ),
    "tiles": (
        None,
        {},
        fits.CompImageHDU(FLUX, fits.Header(LINEAR), compression_type="GZIP_1", quantize_level=0),
        image(NOISE, "ERR"),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_wavelength_flux_and_sigma(path, layout):
    spectrum = read_spectrum(write(path, *LAYOUTS[layout]))
    found = (spectrum.wavelength, spectrum.flux, spectrum.noise)
    np.testing.assert_allclose(found, (WAVE, FLUX, NOISE))


@pytest.mark.parametrize("cards", [{"ROW1": "flux", "ROW2": "background"}, {}])
def test_a_second_row_that_is_not_noise_is_not_taken_for_it(path, cards):
    assert read_spectrum(write(path, [FLUX, FLUX * 1e3], LINEAR | cards)).noise is None


@pytest.mark.parametrize("name", ["", "NOISE", "SKY", "anything"])
def test_the_original_layout_whatever_its_flux_is_called(path, name):
    with fits.open(original(path), mode="update") as hdus:
        hdus[1].name = name
        flux, noise = hdus[1].data.copy(), hdus[2].data.copy()
    spectrum = read_spectrum(path)
    np.testing.assert_array_equal((spectrum.flux, spectrum.noise), (flux, noise))
    assert (spectrum.wavelength[0], spectrum.choice) == (4800, "")
    assert (spectrum.strip.shape, spectrum.thumbnail.shape) == ((22, 1790), (50, 50))


@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("", "{0} {1} {2}"),
        ("# made on a Tuesday\n# 400 pixels\n", "  {0:.12e}\t{1}\t{2}"),
        ("A star\n400\n", "{0}   {1}   {2}"),
        ("# wavelength flux error\n", "{0} {1} {2}"),
        ("# Wavelength (nm)  Flux (erg/s)  Error\n", "{3} {1} {2}"),
        ('id,"Flux",flux_error,lambda [nm]\r\n', "star,{1},{2},{3}\r"),
        ("# flux wavelength error\n", "{1}\t\t{0}\t\t{2}"),
        ("wave flux error\nnm Jy Jy\n", "{3} {1} {2}"),
        ("wave;flux;sigma\n", "{0};{1};{2}"),
    ],
)
def test_text_files(tmp_path, head, row):
    body = "\n".join(map(row.format, WAVE, FLUX, NOISE, WAVE / 10))
    for text in {body, body if "," in row else body.replace(".", ",")}:
        (tmp_path / "a.txt").write_text(head + text)
        spectrum = read_spectrum(tmp_path / "a.txt")
        found = (spectrum.wavelength, spectrum.flux, spectrum.noise)
        np.testing.assert_allclose(found, (WAVE, FLUX, NOISE))


def test_ecsv_keeps_its_units(tmp_path):
    Table({"wavelength": WAVE / 2, "flux": FLUX}, units=["nm", "Jy"]).write(tmp_path / "a.ecsv")
    spectrum = read_spectrum(tmp_path / "a.ecsv")
    assert (spectrum.wavelength[0], spectrum.flux_unit) == (25000, "Jy")


@pytest.mark.parametrize(
    ("scale", "unit"), [(1, "Angstrom"), (0.1, "nm"), (1e-4, "um"), (1e-10, "m")]
)
def test_a_missing_unit_is_inferred_and_labelled(path, scale, unit):
    spectrum = read_spectrum(write(path, None, {}, table(wave=WAVE * scale, flux=FLUX)))
    np.testing.assert_allclose(spectrum.wavelength, WAVE)
    assert spectrum.assumed_unit == unit


@pytest.mark.parametrize(
    ("contents", "medium", "stated"),
    [
        ((FLUX, LINEAR), "air", False),
        ((FLUX, LINEAR | {"CTYPE1": "Wavelength"}), "air", False),
        ((FLUX, LINEAR | {"CRVAL1": 1200.0}), "vacuum", False),
        ((FLUX, LINEAR | {"CTYPE1": "WAVE"}), "vacuum", True),
        ((FLUX, LINEAR | {"CTYPE1": "AWAV"}), "air", True),
        ((None, {"VACUUM": True}, table(wave=WAVE, flux=FLUX)), "vacuum", True),
        ((None, {}, table(None, {"TUCD1": "em.wl;obs.atmos"}, wave=WAVE, flux=FLUX)), "air", True),
    ],
)
def test_air_or_vacuum(path, contents, medium, stated):
    spectrum = read_spectrum(write(path, *contents))
    assert (spectrum.medium, spectrum.medium_stated) == (medium, stated)
    assert read_spectrum(path, medium="vacuum").medium == (medium if stated else "vacuum")


def test_the_best_of_several_is_taken_and_index_picks_another(path):
    failed = image(FLUX * 0.1, "SPECTRUM", **LINEAR, QUALITY=1, Z=-9)
    arm = image(FLUX[:100], "SPECTRUM", **LINEAR, QUALITY=4, Z=0.1)
    whole = image(FLUX, "SPECTRUM", **LINEAR, QUALITY=4, Z=0.1)
    write(path, np.ones((20, 20)), {}, failed, arm, whole)
    best = read_spectrum(path)
    assert (best.choice, best.thumbnail.shape) == ("--index 2 (0 to 2)", (20, 20))
    assert best.header_row["VREL"] == pytest.approx(29979.2458)
    np.testing.assert_allclose(read_spectrum(path, 0).flux, FLUX * 0.1)
    assert "VREL" not in read_spectrum(path, 0).header_row
    with pytest.raises(ValueError, match="from 0 to 2"):
        read_spectrum(path, 3)


def test_bad_pixels_are_kept_and_flagged(path):
    flux, ivar = FLUX.copy(), NOISE**-2
    flux[:20], flux[30], flux[40], flux[50], ivar[60] = 0, np.nan, -2.5e30, 0, 0
    columns = {"wave": WAVE, "flux": flux, "ivar": ivar, "or_mask": np.ones(N)}
    spectrum = read_spectrum(write(path, None, {}, table(**columns)))
    np.testing.assert_array_equal(spectrum.flux, flux)
    assert list(np.flatnonzero(~spectrum.good)) == [*range(20), 30, 40, 60]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ((np.ones((60, 80)), {}), "plain image"),
        ((FLUX, {"CRVAL1": 1.0, "CDELT1": 1.0, "CUNIT1": "Angstrom"}), "plain image"),
        ((np.ones((60, 80)), LINEAR | {"CTYPE1": "RA---TAN"}), "image of the sky"),
        ((np.ones((60, 80)), {"CRVAL1": 250.1, "CD1_1": -1e-4, "CD2_2": 1e-4}), "plain image"),
        ((np.ones((60, 80)), LINEAR | {"CTYPE1": "PIXEL"}), "plain image"),
        ((FLUX, LINEAR | {"CTYPE1": "VRAD", "CUNIT1": "km/s"}), "VRAD in km/s"),
        ((FLUX, LINEAR | {"CUNIT1": "GHz"}), "not a wavelength"),
        ((FLUX, LINEAR | {"CUNIT1": "MHZ"}), "not a wavelength"),
        ((FLUX, LINEAR | {"CUNIT1": "pixels"}), "not a wavelength"),
        ((FLUX, LINEAR | {"CTYPE1": "WAVE-TAB"}), "not supported"),
        ((np.ones((N, 3, 3)), {"CTYPE3": "WAVE"}), "cube"),
        ((FLUX * np.nan, LINEAR), "all zero, NaN"),
        ((None, {}, table(wave=PIXEL + 1, flux=FLUX)), "pixel numbers"),
        ((None, {}, table(time=WAVE, flux=FLUX)), "no columns of wavelength"),
        ((None, {}), "no spectrum"),
    ],
)
def test_no_axis_is_invented(path, contents, cause):
    with pytest.raises(ValueError, match=cause):
        read_spectrum(write(path, *contents))


@pytest.mark.parametrize("keep", [1000, 3000, 8000, 14500, 100_000, -3000])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_truncated_file_is_refused(path, keep, pack):
    path.write_bytes(pack(original(path).read_bytes())[:keep])
    with pytest.raises(ValueError, match="truncated"):
        read_spectrum(path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_packed_files_are_read_up_to_the_size_limit(path, pack, monkeypatch):
    whole = write(path, FLUX, LINEAR).read_bytes()
    path.write_bytes(pack(whole))
    np.testing.assert_array_equal(read_spectrum(path).flux, FLUX)
    monkeypatch.setattr(spectra_plot, "MAX_BYTES", len(whole) - 1)
    with pytest.raises(ValueError, match="size limit"):
        read_spectrum(path)


@pytest.mark.parametrize("kind", ["plain", "gzip", "tiles"])
def test_a_huge_file_is_refused_before_it_is_loaded(path, kind):
    head = write(path, FLUX, LINEAR).read_bytes()
    if kind == "plain":
        with path.open("r+b") as file:
            file.truncate(spectra_plot.MAX_BYTES + 1)
    elif kind == "gzip":
        path.write_bytes(gzip.compress(head) + gzip.compress(bytes(10**6)) * 300)
    else:
        write(path, None, {}, fits.CompImageHDU(np.zeros((2, N), "i4"), fits.Header(LINEAR)))
        card = b"ZNAXIS2 = %20d"
        path.write_bytes(path.read_bytes().replace(card % 2, card % 10**6))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="size limit of 200 MB"):
            read_spectrum(path)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_real_files_match_their_truth(real_data):
    folder = real_data / "spectra"
    for truth in json.loads((folder / "truth.json").read_text()):
        if truth["unit"] != "Angstrom":
            with pytest.raises(ValueError, match="not a wavelength"):
                read_spectrum(folder / truth["file"])
            continue
        spectrum = read_spectrum(folder / truth["file"])
        wavelength, steps = spectrum.wavelength, np.diff(spectrum.wavelength)
        misses = wavelength[[0, -1]] - sorted([truth["first"], truth["last"]])
        assert np.all(abs(misses) < steps[[0, -1]] / 20), truth["file"]
        assert wavelength.size == truth["n_pixels"] and steps.min() > 0
        assert np.nanmedian(spectrum.flux) / truth["median_flux"] == pytest.approx(1, abs=1e-4)
        stated = spectrum.medium if spectrum.medium_stated else None
        assert stated == (truth["medium_stated"] and truth["medium_stated"].split()[0])
        if truth["catalogue_cz"] is not None:
            assert spectrum.header_row["VREL"] == pytest.approx(truth["catalogue_cz"], abs=0.1)


@pytest.mark.parametrize(
    "name", ["frequency (GHz)", "velocity", "energy_keV", "time", "wavenumber"]
)
def test_a_text_column_of_something_else_is_no_wavelength(tmp_path, name):
    (tmp_path / "a.csv").write_text("\n".join([f"{name},flux", *map("{},{}".format, WAVE, FLUX)]))
    with pytest.raises(ValueError, match="not a wavelength"):
        read_spectrum(tmp_path / "a.csv")


def test_a_row_of_units_is_believed(tmp_path):
    rows = map("{} {}".format, WAVE / 4, FLUX)
    (tmp_path / "a.txt").write_text("\n".join(["wave flux", "nm Jy", *rows]))
    assert read_spectrum(tmp_path / "a.txt").wavelength[0] == 12500
