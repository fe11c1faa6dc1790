"""RELIABLE must be true."""

import json
import re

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

import spectra_plot
from benchmarks.spectra.surveys import half_of
from rigs.spectra import (
    KINDS,
    bell,
    far_galaxy,
    forest,
    noise_spectrum,
    quasar,
    simulate,
    supernova,
)
from spectra_plot import (
    Spectrum,
    every_spectrum,
    measure_velocity,
    read_spectrum,
    read_template,
    to_vacuum,
)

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


@pytest.mark.parametrize("count", [3, pytest.param(10, marks=pytest.mark.slow)])
def test_simulations(count):
    rng = np.random.default_rng(count)
    for make in (noise_spectrum, forest, supernova):
        assert not any(measure_velocity(make(rng)).reliable for _ in range(count))
    pairs = [simulate(kind, rng) for kind in KINDS for _ in range(count)]
    found = [(measure_velocity(spectrum), cz) for spectrum, cz in pairs]
    pulls = np.array([abs(v.vrel - cz) / v.verr for v, cz in found if v.reliable])
    assert pulls.size >= 0.75 * len(pairs) and pulls.max() < 5 and 0.5 <= np.mean(pulls < 1) <= 0.9
    for make, share, tolerance in (quasar, 0.8, 1500), (far_galaxy, 0.6, 500):
        found = [(measure_velocity(spectrum), cz) for spectrum, cz in map(make, [rng] * count)]
        misses = [abs(v.vrel - cz) / (1 + cz / C) for v, cz in found if v.reliable]
        assert len(misses) >= share * count and max(misses) < tolerance


def cz_in(doubt):
    return C * float(re.search(r"z = (\S+)", doubt)[1])


def noisy(wave, model, sigma, **fields):
    noise = np.full(wave.size, sigma)
    return Spectrum(wave, np.random.default_rng(0).normal(model, noise), noise, **fields)


def emission(wave, z, width, lines=((4861.33, 1), (4958.91, 1), (5006.84, 3), (6562.8, 3))):
    return sum(height * bell(wave, line * (1 + z), width) for line, height in lines)


def test_a_quasar_must_explain_the_bumps_between_its_lines():
    wave = np.arange(3800, 9000, 3.0)
    lines = 1 + emission(wave, 1.9, 1800, [(1398, 0.2), (1549, 0.8), (1906, 0.4), (2798, 0.4)])
    assert measure_velocity(noisy(wave, lines, 0.05)).reliable
    bumps = emission(wave, 0, 2500, [(4950, -0.4), (6100, -0.4), (6500, 0.4), (7200, -0.4)])
    velocity = measure_velocity(noisy(wave, lines + bumps, 0.05))
    assert (round(velocity.z, 1), velocity.doubt) == (1.9, "strong features are unexplained")
    trough = 0.8 * bell(wave, 1500 * 2.9, 1800)  # on the blue side of a line, as deep as it is high
    assert measure_velocity(noisy(wave, lines - trough, 0.05)).doubt == "it has broad troughs"


def test_too_little_to_measure_is_no_error():
    counts = np.random.default_rng(0).poisson(0.2, WAVE.size) * 1.0
    for spectrum in Spectrum(WAVE, counts), Spectrum(5000 + WAVE / 1e4, FLUX):
        assert measure_velocity(spectrum).doubt == "nothing to measure"


def test_filled_ends_are_not_measured():
    flux = FLUX.copy()
    flux[:150], flux[-300:] = 10, np.linspace(100, 30, 300)
    spectrum = Spectrum(WAVE, flux, WAVE * 0 + 5)
    assert measure_velocity(spectrum).vrel == near(3000)
    assert spectrum.peaks[0].pixels.x.size == pytest.approx(1030, abs=10)


def test_the_error_allows_for_coarse_pixels():
    wave = np.linspace(6000, 53000, 430)
    model = 1 + 3 * emission(wave, 4.1444, 1300) + emission(wave, 4.1444, 1600, [(3727.4, 2)])
    velocity = measure_velocity(noisy(wave, model, 0.2))
    assert velocity.reliable and abs(velocity.vrel - 4.1444 * C) < 3 * velocity.verr < 3000
    assert velocity.verr > 200


def test_a_star_behind_a_nebula_gives_both_velocities():
    stars = star(-250) / 100 + emission(WAVE, 0, 90, [(4958.91, 1), (5006.84, 3), (6583.45, 1)])
    velocity = measure_velocity(
        Spectrum(WAVE, stars + emission(WAVE, 0, 90, [(6716.44, 1), (6562.8, 3)]))
    )
    other = float(velocity.doubt.removeprefix("cz = ").removesuffix(" km/s fits too"))
    assert sorted([velocity.vrel, other]) == [near(-250), near(0)]


def test_a_resolved_doublet_is_two_lines_and_a_wide_line_is_one():
    wave = np.arange(8000, 9000, 0.4)
    doublet = emission(wave, 1.29, 45, [(3726.03, 3), (3728.82, 4)])
    velocity = measure_velocity(noisy(wave, 1 + doublet, 0.2))
    assert velocity.reliable and velocity.z == pytest.approx(1.29, abs=2e-4)
    assert measure_velocity(noisy(wave, 1 + 4 * bell(wave, 8536, 130), 0.2)).doubt


@pytest.mark.parametrize(("line", "apart"), [(6562.8, 220), (4861.3, 240), (5892.9, 260)])
def test_two_peaks_on_a_line_at_rest_are_not_taken_for_oxygen(line, apart):
    wave = np.arange(line - 150, line + 150, 0.2)
    peaks = sum(bell(wave, line * (1 + side * apart / 2 / C), 55) for side in (-1, 1))
    assert measure_velocity(noisy(wave, 1 + 3 * peaks, 0.05)).doubt


def test_a_rotating_galaxys_h_alpha_is_not_taken_for_oxygen():
    wave = np.arange(6400, 7100, 0.5)
    lines = [(6562.8, 3), (6583.45, 0.3), (6716.44, 0.3), (6730.82, 0.2)]
    horns = sum(emission(wave, 0.02 + side * 120 / C, 55, lines) for side in (-1, 1))
    velocity = measure_velocity(noisy(wave, 1 + horns, 0.1))
    assert velocity.doubt or velocity.z == pytest.approx(0.02, abs=5e-4)


def test_a_doublet_bears_one_stray_line_but_not_many():
    wave = np.arange(8000, 9000, 0.4)
    doublet = emission(wave, 1.29, 45, [(3726.03, 3), (3728.82, 4)])
    strays = [3 * bell(wave, line, 45) for line in (8101, 8333, 8900)]
    assert measure_velocity(noisy(wave, 1 + doublet + strays[0], 0.2)).reliable
    assert measure_velocity(noisy(wave, 1 + doublet + sum(strays), 0.2)).doubt


def test_a_range_settles_one_line_but_does_not_hide_a_better_fit():
    one_line = Spectrum(WAVE, BLANK + 100 * bell(WAVE, 6100, 100))
    assert measure_velocity(one_line, z_range=(0.5, 0.8)).z == pytest.approx(0.636, abs=0.002)
    row = result(write(FLUX, AXIS), "--z-range 0.1 0.3", VREL=5)
    assert 0.1 < row["Z"] < 0.3 and cz_in(row["DOUBT"]) == near(3000)


def test_a_template_of_lines_that_no_list_has():
    lines = np.random.default_rng(5).uniform(4100, 6800, 15)
    write(star(600, 1, lines=lines), AXIS | {"Z": 600 / C}, path="stated.fits")
    write(star(600, 1, lines=lines), AXIS, path="bare.fits")
    path = write(star(-900, 2, lines=lines), AXIS | {"Z": 0.5})
    assert not result(path, "--set Z=")["RELIABLE"]
    for flags in "stated.fits", "bare.fits=0.002 --no-built-in":
        row = result(path, f"--set Z= --template {flags}")
        assert (row["VREL"], row["RELIABLE"]) == (near(-900), True) and ".fits" in row["TEMPLATE"]
    assert not result(write(FLUX, AXIS), "--template stated.fits --no-built-in")["RELIABLE"]
    with pytest.raises(ValueError, match=r"lines are at z = 0\.0\d+, not 0.*a\.fits=Z"):
        read_template("a.fits")


def test_a_template_does_not_lock_on_the_air_that_it_was_seen_through():
    wave = np.arange(6800, 8800, 1.0)
    water = np.random.default_rng(0).uniform((7170, 8140), (7330, 8370), (30, 2)).ravel()
    air = 1 - sum(0.15 * bell(wave, line, 55) for line in water) - 0.7 * bell(wave, 7620, 700)
    triplet = np.array([8498.02, 8542.09, 8662.14])
    standard, target = (star(cz, cz, wave, triplet) * air for cz in (0, 250))
    (template,) = read_template(text("wave flux", wave, standard), z=0)
    velocity = measure_velocity(Spectrum(wave, target), [template])
    assert velocity.reliable and velocity.vrel == near(250)
    (galaxy,) = read_template(text("wave flux", wave, standard + 300 * bell(wave, 7250, 99)), z=0)
    assert max(galaxy.bright, key=galaxy.bright.get) == pytest.approx(7250, abs=2)


def test_a_velocity_in_place_of_a_templates_z_is_refused():
    for flux, z, cause in (FLUX, 3.2, "not 3.2.*km/s"), (BLANK, 10.2, "z from -1 to 10"):
        with pytest.raises(ValueError, match=cause):
            read_template(write(flux, AXIS), z)


def test_a_supernova_as_a_template():
    spectrum = supernova(np.random.default_rng(1))
    templates = read_template(text("wave flux", spectrum.wavelength, spectrum.flux))
    velocity = measure_velocity(noisy(1.2 * spectrum.wavelength, spectrum.flux, 0.2), templates)
    assert velocity.reliable and velocity.z == pytest.approx(0.2, abs=0.002)


def test_any_template_can_be_deleted():
    for gone in "quasar", "emission":
        rest = [each for each in spectra_plot.TEMPLATES if each.name != gone]
        assert measure_velocity(Spectrum(WAVE, FLUX), rest).vrel == near(3000)


def test_a_header_and_a_measurement_that_disagree_are_both_given():
    path = write(FLUX, AXIS | {"Z": 0.2})
    given, measured = result(path), result(path, "--measure")
    assert (given["Z"], given["RELIABLE"]) == (0.2, False) and cz_in(given["DOUBT"]) == near(3000)
    assert measured["VREL"] == near(3000) and measured["DOUBT"] == "its header gives z = 0.20000"


def test_sources_are_never_joined_as_arms():
    halves = [{"wave": WAVE[part], "flux": FLUX[part]} for part in (np.s_[:750], np.s_[750:])]
    in_hdus = [table(None, {"SOURCEID": n}, **half) for n, half in enumerate(halves)]
    in_rows = table(SOURCE_ID=[0, 1], wave=WAVE.reshape(2, -1), flux=FLUX.reshape(2, -1))
    for path in write(*in_hdus), write(in_rows, path="b.fits"):
        assert [row["ID"] for row in every_spectrum({"ORIGINALFILE": path}, {})] == ["0", "1"]


@pytest.mark.parametrize(
    ("card", "values", "objects"),
    [
        ("SLITID", (1, 2), 2),
        ("RA", ("10:00:00", "10:00:12"), 2),
        ("EXTNAME", ("SLIT1", "SLIT2"), 2),
        ("EXTNAME", ("ORDER1", "ORDER2"), 1),
        ("RA", (150.0, 150.0), 1),
    ],
)
def test_staggered_slits_are_not_arms(card, values, objects):
    halves = zip(values, WAVE.reshape(2, -1), FLUX.reshape(2, -1), strict=True)
    path = write(*[table(None, {card: value}, wave=w, flux=f) for value, w, f in halves])
    assert len(every_spectrum({"ORIGINALFILE": path}, {})) == objects


@pytest.mark.parametrize(("red_cz", "is_one"), [(0, True), (150, False)])
def test_nameless_slits_are_told_from_arms_by_their_velocities(red_cz, is_one):
    blue = star(0)[:750]
    red = star(red_cz, lines=np.array([5889.95, 5895.92, 6122.22, 6162.17, 6562.8]))[750:]
    row = result(write(table(wave=WAVE.reshape(2, -1), flux=[blue, red])))
    assert row["RELIABLE"] == is_one and ("arms disagree" in row["DOUBT"]) != is_one
    assert result("a.fits", INDEXINFILE=1)["VREL"] == near(red_cz)


def test_a_long_table_is_split_by_its_objects():
    names = ["39627835576420141", "39627835576420142"]  # as floats, they would be equal
    ids, wave, flux = names * WAVE.size, WAVE.repeat(2), np.ravel([FLUX, star(9000)], "F")
    in_fits = write(table(objid=np.array(ids, "i8"), wave=wave, flux=flux))
    for path in in_fits, text("id,wave,flux", ids, wave, flux, form="{},{},{}"):
        rows = every_spectrum({"ORIGINALFILE": path}, {})
        assert [row["ID"] for row in rows] == names
        assert (read_spectrum(path, 1).flux == star(9000)).all()
    assert "repeat" in read_spectrum(text("wave flux", wave, flux)).doubt
    assert read_spectrum(text("id wave flux", range(WAVE.size), WAVE, FLUX)).flux.size == WAVE.size


@pytest.mark.slow
def test_real_far_galaxies_supernovae_and_sky(real_data):
    trusted = 0
    for truth in json.loads((real_data / "surveys/truth.json").read_text()):
        some = dict(list(truth["z"].items())[:40])
        for spectrum, cz in half_of(real_data / "surveys" / truth["folder"], some, half=0):
            velocity = measure_velocity(spectrum)
            assert velocity.doubt or abs(velocity.vrel - cz) / (1 + cz / C) < 1000
            trusted += velocity.reliable and cz > C
    assert trusted >= 8


@pytest.mark.slow
def test_real_spectra_measured_blind(real_data):
    trusted = 0
    for path in real_data / "spectra/truth.json", real_data / "velocities/truth.json":
        for truth in json.loads(path.read_text()):
            if (cz := truth["catalogue_cz"]) is not None:
                spectrum = read_spectrum(path.parent / truth["file"])
                assert spectra_plot.from_file(spectrum)[0].vrel == pytest.approx(cz, abs=0.1)
                velocity = measure_velocity(spectrum)
                miss = abs(velocity.vrel - cz) / (1 + cz / C)
                assert velocity.doubt or miss < (1500 if truth.get("class") == "QSO" else 100)
                trusted += velocity.reliable
    assert trusted >= 27 and not result(real_data / "spectra/XShooter_XQ100.fits.gz")["RELIABLE"]


CARDS = [
    (FLUX, {"Z": 0.01}, "file", 2998, True),
    (FLUX, {"Z": 0.019, "QUALITY": 5}, "file", 5696, False),  # a metallicity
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


@pytest.fixture(scope="module")
def uncorrected():
    return measure_velocity(Spectrum(WAVE, FLUX)).vrel


@pytest.mark.parametrize(("cards", "frame", "added"), FRAMES)
def test_a_correction_is_added_only_if_it_is_stated_to_be_due(cards, frame, added, uncorrected):
    row = result(write(FLUX, AXIS | cards))
    assert (row["FRAME"], row["VREL"] - uncorrected) == (frame, pytest.approx(added, abs=0.5))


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
