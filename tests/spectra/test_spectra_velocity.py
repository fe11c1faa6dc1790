"""RELIABLE must be true."""

import json

import numpy as np
import pytest
from spectra_files import (
    AXIS,
    BLANK,
    FLUX,
    LINES,
    WAVE,
    C,
    image,
    near,
    result,
    star,
    table,
    text,
    write,
)
from spectra_files import in_empty_folder as in_empty_folder

from rigs.spectra import KINDS, bell, forest, noise_spectrum, quasar, simulate
from spectra_plot import Spectrum, every_spectrum, measure_velocity, read_spectrum, to_vacuum

IN_VACUUM = star(lines=to_vacuum(LINES))


def test_scale_and_error_array_do_not_move_the_answer():
    assert to_vacuum(6562.80) == pytest.approx(6564.61, abs=0.01)
    for flux, noise in ((FLUX, None), (FLUX * 1e-18, WAVE * 0 + 5e-18), (FLUX, WAVE * 0 + 50)):
        velocity = measure_velocity(Spectrum(WAVE, flux, noise))
        assert velocity.reliable and velocity.vrel == near(3000)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("height", [0, 500, -70])
def test_one_line_or_none_is_never_trusted(height):
    for flux in (BLANK, WAVE * 0 + 100):
        for width in (100, 2000):
            assert measure_velocity(Spectrum(WAVE, flux + height * bell(WAVE, 6100, width))).doubt


@pytest.mark.parametrize("count", [5, pytest.param(20, marks=pytest.mark.slow)])
def test_simulations(count):
    rng = np.random.default_rng(count)
    for make in (noise_spectrum, forest):
        assert not any(measure_velocity(make(rng)).reliable for _ in range(count))
    pairs = [simulate(kind, rng) for kind in KINDS for _ in range(count)]
    found = [(measure_velocity(spectrum), cz) for spectrum, cz in pairs]
    pulls = np.array([abs(v.vrel - cz) / v.verr for v, cz in found if v.reliable])
    assert pulls.size > 0.75 * len(pairs) and pulls.max() < 5 and 0.5 <= np.mean(pulls < 1) <= 0.85
    found = [(measure_velocity(spectrum), cz) for spectrum, cz in map(quasar, [rng] * count)]
    misses = [abs(v.vrel - cz) / (1 + cz / C) for v, cz in found if v.reliable]
    assert len(misses) >= 0.8 * count and max(misses) < 1500


@pytest.mark.slow
def test_real_spectra_measured_blind(real_data):
    trusted = 0
    for path in real_data / "spectra/truth.json", real_data / "velocities/truth.json":
        for truth in json.loads(path.read_text()):
            if (cz := truth["catalogue_cz"]) is not None:
                assert result(path.parent / truth["file"])["VREL"] == pytest.approx(cz, abs=0.1)
                velocity = measure_velocity(read_spectrum(path.parent / truth["file"]))
                miss = abs(velocity.vrel - cz) / (1 + cz / C)
                assert velocity.doubt or miss < (1500 if truth.get("class") == "QSO" else 100)
                trusted += velocity.reliable
    assert trusted >= 27 and not result(real_data / "spectra/XShooter_XQ100.fits.gz")["RELIABLE"]


CARDS = [
    (FLUX, {"Z": 0.01}, "file", 2998, True),
    (FLUX, {"Z": 0.019, "QUALITY": 5}, "measured", 3000, True),  # a metallicity
    (BLANK, {"Z": 41.7}, "file", 41.7 * C, False),
    (star(0), {"REDSHIFT": 0.05, "QOP": 4, "SPECSYS": "SOURCE"}, "measured", 0, True),
    (BLANK, {"Z": 0.01, "QUALITY": 1, "NQ": 4}, "file", 2998, True),
    (BLANK, {"Z": 0.01, "Z_STATUS": 4}, "file", 2998, True),
    *[(FLUX, {"Z": 0.01, k: v}, "file", 2998, False) for k, v in (("QOP", 2), ("Z_STATUS", 2))],
    (FLUX, {"Z": 0.01, "ZWARNING": 4}, "file", 2998, False),
]


@pytest.mark.parametrize(("flux", "cards", "source", "cz", "trusted"), CARDS)
def test_a_card_needs_the_spectrum_or_a_survey_behind_it(flux, cards, source, cz, trusted):
    row = result(write(flux, AXIS | cards))
    assert (row["SOURCE"], row["VREL"], row["RELIABLE"]) == (source, near(cz), trusted)


def test_the_table_comes_before_the_file_and_keeps_its_columns():
    path = write(FLUX, AXIS | {"SN1": 4.5}, table(Z=[0.1], Z_ERR=[1e-4], ZWARNING=[16]))
    assert [result(path)[name] for name in ("VREL", "VERR", "SN1")] == [29979.25, 29.98, 4.5]
    assert result(path, VREL=0)["VREL"] == 0 and not result(path, VREL=0, TDR=2)["RELIABLE"]
    assert (
        result(path, "--measure", VREL=0)["VREL"] == result(path, "--set Z=")["VREL"] == near(3000)
    )
    row = result(path, z=2.5, RA="10.1", FRAME="17")
    assert [row[k] for k in ("Z", "RELIABLE", "RA", "TABLE_FRAME")] == [2.5, False, "10.1", "17"]
    assert result(path, z=19.2, Redshift=0.01)["RELIABLE"]
    row = result(path)
    measured = result(path, "--measure")
    assert not result(path, "--medium vacuum", **measured)["RELIABLE"]
    assert result(path, **row)["RELIABLE"] and not result(write(BLANK, AXIS), **row)["RELIABLE"]


def test_a_mask_over_most_pixels_is_neither_inverted_nor_trusted():
    path = write(table(wave=WAVE, flux=np.where(WAVE < 5300, FLUX, star(2e4)), mask=WAVE >= 5300))
    assert result(path)["VREL"] == near(3000) and "--set MASK" in result(path)["DOUBT"]
    assert "MASK" not in result(path, "--set MASK=bad")["DOUBT"]


HEADS = [
    ("# 1: wavelength, vacuum, unit: Angstrom", "vacuum"),
    ("# VACUUM  =   T / a remark", "vacuum"),
    ("# wavelengths converted from air to vacuum\n# air mass 1.2", "vacuum"),
    ("# wavelengths not converted to vacuum\n# Vacuum Tower Telescope", "air (assumed)"),
    ("# vacuum wavelengths, not flux calibrated", "vacuum"),
    ("wave_air flux err", "air"),
    ("Wavelength Flux BestFit", "vacuum (assumed)"),
]


@pytest.mark.parametrize(("head", "medium"), HEADS)
def test_the_medium_of_a_text_file(head, medium):
    row = result(text(head, WAVE, IN_VACUUM if "vac" in medium else FLUX, WAVE * 0 + 5))
    assert (row["MEDIUM"], row["VREL"]) == (medium, near(3000))


MEDIA = [
    ((FLUX, AXIS | {"CTYPE1": "WAVE-WAV", "OBJECT": "SDSS J12"}), "", "air (assumed)"),
    ((FLUX, AXIS | {"CTYPE1": "AWAV"}), "--medium vacuum", "air"),
    ((IN_VACUUM, AXIS | {"COMMENT": "Wavelengths are in vacuum"}), "", "vacuum"),
    ((IN_VACUUM, AXIS), "--medium vacuum", "vacuum"),
    ((IN_VACUUM, AXIS | {"CTYPE1": "WAVE"}), "", "vacuum"),
    ((IN_VACUUM, AXIS | {"AIRORVAC": "air"}), "--set VACUUM=yes", "vacuum"),
    ((IN_VACUUM, AXIS | {"PYPELINE": "MultiSlit"}), "", "vacuum (assumed)"),
    ((table(wave=WAVE, wave_air=WAVE - 1, flux=IN_VACUUM),), "", "vacuum"),
    ((table(None, {"TUCD1": "em.wl;obs.atmos"}, wave=WAVE, flux=FLUX),), "", "air"),
]


@pytest.mark.parametrize(("contents", "flags", "medium"), MEDIA)
def test_the_medium_of_a_fits_file(contents, flags, medium):
    row = result(write(*contents), flags)
    assert (row["MEDIUM"], row["VREL"]) == (medium, near(3000))


def test_gaia_is_known_by_its_grid():
    wave = np.linspace(8460, 8700, 1201)
    flux = star(0, wave=wave, lines=to_vacuum(np.array([8498.02, 8542.09, 8662.14])))
    row = result(text("wavelength flux", wave / 10, flux))
    assert (row["VREL"], row["RELIABLE"], row["FRAME"]) == (near(0), True, "rest")


FRAMES = [
    ({"BSS_VHEL": 0.0, "BSS_RQVH": -28.0}, "heliocentric", 28),
    ({"BSS_VHEL": -28.0, "BSS_RQVH": -28.0}, "heliocentric", 0),
    ({"SPECSYS": "TOPOCENT", "HIERARCH ESO QC VRAD BARYCOR": -27.0}, "barycentric", -27),
    ({"BARYCORR": (12.0, "km/s, not applied")}, "barycentric", 12),
    ({"SPECSYS": "BARYCENT", "BERV": 12.0}, "barycentric", 0),
    ({"SPECSYS": "TOPOCENT"}, "topocentric", 0),
    ({"SPECSYS": "TOPOCENT", "BERV": (12.0, "already applied")}, "barycentric", 0),
    ({"BERV": 12.0}, "unknown", 0),
]


@pytest.mark.parametrize(("cards", "frame", "added"), FRAMES)
def test_a_correction_is_added_only_if_it_is_stated_to_be_due(cards, frame, added):
    plain, row = (result(write(FLUX, AXIS | each)) for each in ({}, cards))
    assert (row["FRAME"], row["VREL"] - plain["VREL"]) == (frame, pytest.approx(added, abs=0.5))


def test_the_arms_of_each_object_are_joined():
    hdus = [table(TARGETID=[39627835576420141, 2])]
    for arm, wave in {"B": WAVE[:600], "R": WAVE[500:1100], "Z": WAVE[1000:]}.items():
        flux = [star(cz, ord(arm), wave) * ord(arm) for cz in (3000, 9000)]
        hdus += [image(wave, f"{arm}_WAVELENGTH"), image(flux, f"{arm}_FLUX")]
    rows = every_spectrum({"ORIGINALFILE": write(*hdus)}, {})
    assert [row["ID"] for row in rows] == ["39627835576420141", "2"]
    assert [result("a.fits", **row)["VREL"] for row in rows] == [near(3000), near(9000)]
    assert (read_spectrum("a.fits", 1).wavelength == WAVE).all()


def test_echelle_orders_are_joined_but_slits_are_not():
    waves = np.array([start * (1 + np.arange(800) / 4e4) for start in np.geomspace(4e3, 7e3, 36)])
    flux = [star(50, i, wave) * np.hanning(1000)[100:-100] for i, wave in enumerate(waves)]
    row = result(write(table(wave=waves, flux=flux)))
    assert (row["VREL"], row["RELIABLE"]) == (near(50), True) and "36 arms" in row["READING"]
    assert read_spectrum("a.fits", 3).flux.size == 800
    assert read_spectrum(write(table(wave=[WAVE, WAVE + 900], flux=[FLUX] * 2))).flux.size == 1500
