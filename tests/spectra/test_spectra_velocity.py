import json
from dataclasses import replace

import numpy as np
import pytest
from spectra_velocity import KINDS, noise_spectrum, simulate

from spectra_plot import C, Spectrum, measure_velocity, read_spectrum, to_vacuum


def star(wavelength, lines, depth, width=100, snr=50):
    profile = sum(np.exp(-0.5 * (C * np.log(wavelength / line) / width) ** 2) for line in lines)
    noise = np.full(wavelength.size, 1 / snr)
    flux = 1 + depth * profile + noise * np.random.default_rng(0).normal(size=noise.size)
    return Spectrum(wavelength, flux, noise)


TRIPLET = star(np.arange(8300, 8900, 0.5), np.array([8498.02, 8542.09, 8662.14]) * 1.001, -0.5)


def test_the_calcium_triplet_alone_is_enough():
    velocity = measure_velocity(TRIPLET)
    assert velocity.reliable and velocity.vrel == pytest.approx(299.8, abs=5)


def test_medium_scale_and_error_array_do_not_move_the_answer():
    assert to_vacuum(6562.80) == pytest.approx(6564.61, abs=0.01)
    for same in (
        replace(TRIPLET, wavelength=to_vacuum(TRIPLET.wavelength), medium="vacuum"),
        replace(TRIPLET, flux=TRIPLET.flux * 1e-18, noise=TRIPLET.noise * 1e-18),
        replace(TRIPLET, noise=TRIPLET.noise * 10),
        replace(TRIPLET, noise=None),
    ):
        assert measure_velocity(same) == pytest.approx(measure_velocity(TRIPLET), rel=1e-3)


@pytest.mark.parametrize("depth", [5, -0.7])
def test_one_line_is_never_trusted(depth):
    assert not measure_velocity(star(np.arange(4000, 9000.0), [7000], depth)).reliable


def test_bright_lines_on_no_continuum():
    lines = np.array([4861.33, 4958.91, 5006.84, 6562.8, 6583.45]) * 1.2
    spectrum = star(np.arange(4000, 9000.0), lines, 30)
    spectrum.flux -= 1
    spectrum.noise = np.sqrt(spectrum.noise**2 + 1e-3 * abs(spectrum.flux))
    velocity = measure_velocity(spectrum)
    assert velocity.reliable and velocity.vrel == pytest.approx(0.2 * C, abs=10)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "spectrum",
    [
        Spectrum(np.arange(4000, 9000.0), np.ones(5000)),
        Spectrum(np.arange(4000, 4020.0), np.arange(20.0)),
        Spectrum(np.repeat(np.arange(4000, 4100.0), 5), np.sin(np.arange(500.0))),
        star(np.arange(1200, 1700, 0.1), [1550], -0.5),
    ],
)
def test_nothing_to_measure(spectrum):
    assert not measure_velocity(spectrum).reliable


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_noise_is_never_trusted(count):
    rng = np.random.default_rng(2)
    assert not any(measure_velocity(noise_spectrum(rng)).reliable for _ in range(count))


@pytest.mark.parametrize(
    ("count", "slack"), [(15, 0.2), pytest.param(100, 0.08, marks=pytest.mark.slow)]
)
def test_the_truth_lies_within_verr_two_times_in_three(count, slack):
    rng = np.random.default_rng(3)
    pairs = [simulate(kind, rng) for kind in KINDS for _ in range(count)]
    measured = [(measure_velocity(spectrum), cz) for spectrum, cz in pairs]
    pulls = np.array([abs(v.vrel - cz) / v.verr for v, cz in measured if v.reliable])
    assert pulls.size > 0.8 * len(pairs) and pulls.max() < 5
    assert np.mean(pulls < 1) == pytest.approx(0.68, abs=slack)


def test_real_spectra_measured_blind(real_data):
    trusted, lamost = [], []
    for folder in (real_data / "spectra", real_data / "velocities"):
        for truth in json.loads((folder / "truth.json").read_text()):
            if (cz := truth["catalogue_cz"]) is None:
                continue
            spectrum = read_spectrum(folder / truth["file"])
            velocity = measure_velocity(spectrum)
            miss = (velocity.vrel - cz) / (1 + cz / C)
            assert abs(miss) < 100 or not velocity.reliable, truth["file"]
            snr = np.median(spectrum.flux[spectrum.good] / spectrum.noise[spectrum.good])
            if snr > 5 and truth.get("class") != "QSO":
                trusted.append(velocity.reliable)
            if "_sp" in truth["file"] and folder.name == "velocities":
                lamost.append(miss)
    assert np.mean(trusted) >= 0.9
    assert np.std(lamost, ddof=1) < 8


def test_a_lone_line_near_its_rest_wavelength_is_guessed_to_be_at_rest():
    velocity = measure_velocity(star(np.arange(6000, 7400, 2.5), [6564], -0.3, width=600))
    assert abs(velocity.vrel) < 300 and not velocity.reliable
