"""Simulated spectra. They share no code and no line strengths with the script's templates."""

import numpy as np
from scipy import ndimage

from spectra_plot import C, Spectrum

BALMER = [3970.07, 4101.73, 4340.46, 4861.33, 6562.80]
METALS = [3933.66, 3968.47, 5167.32, 5172.68, 5183.60, 5889.95, 5895.92, 8498.02, 8542.09, 8662.14]
NEBULAR = [3726.03, 3728.82, 4958.91, 5006.84, 6548.05, 6583.45, 6716.44, 6730.82]
INTERSTELLAR = [1260.4, 1303.3, 1334.5, 1393.8, 1402.8, 1526.7, 1549.1, 1608.5, 1670.8]
KINDS = ("cool star", "hot star", "old galaxy", "emission galaxy")
# Vacuum wavelength and typical equivalent width, in Angstrom at rest.
BROAD = [(1033, 9), (1215.7, 75), (1240, 18), (1304, 4), (1398, 9), (1549, 35), (1640, 6)]
BROAD += [(1665, 3), (1860, 3), (1892, 4), (1908.7, 18), (2799, 35), (4103, 6), (4341.7, 20)]
BROAD += [(4862.7, 60), (6564.6, 220)]
IRON = [(2080, 4), (2450, 12), (2620, 8), (2950, 12), (3200, 10), (4570, 20), (5250, 20)]


def instrument(rng: np.random.Generator) -> np.ndarray:
    """The air wavelengths of a slit spectrograph, or of one of two fibre spectrographs."""
    axes = [np.arange(4800, 9450, 2.6), np.arange(3730, 8850, 1.04), np.geomspace(3800, 9200, 3840)]
    return axes[rng.integers(3)]


def bell(wave: np.ndarray, centre: float, width: float) -> np.ndarray:
    return np.exp(-0.5 * (C * np.log(wave / centre) / width) ** 2)


def observe(wave: np.ndarray, model: np.ndarray, snr: float, rng: np.random.Generator) -> Spectrum:
    """Add a continuum slope, and noise that rises at night-sky lines."""
    sky = np.zeros_like(wave)
    sky[rng.integers(wave.size // 2, wave.size, 40)] = rng.uniform(1, 8, 40)
    noise = (1 + ndimage.gaussian_filter1d(sky, 1.5)) / snr
    flux = model * (wave / 6500) ** rng.uniform(-1.5, 1.5) + noise * rng.normal(size=wave.size)
    return Spectrum(wave, flux, noise)


def noise_spectrum(rng: np.random.Generator) -> Spectrum:
    """No lines. Some have no continuum, cosmic rays, correlated pixels or no error array."""
    wave = instrument(rng)
    spectrum = observe(wave, np.full(wave.size, rng.random() > 0.2), rng.uniform(1, 30), rng)
    if rng.random() < 0.3:
        spectrum.flux[rng.integers(wave.size, size=5)] += rng.uniform(1, 20, 5)
    if rng.random() < 0.3:
        spectrum.flux = ndimage.gaussian_filter1d(spectrum.flux, 0.7)
    if rng.random() < 0.3:
        spectrum.noise = None
    return spectrum


def simulate(kind: str, rng: np.random.Generator) -> tuple[Spectrum, float]:
    """A spectrum with random line strengths, width and S/N, and its true cz."""
    wave = instrument(rng)
    cz = rng.uniform(-500, 500) if "star" in kind else rng.uniform(1000, 60000)
    lines, depth, width = {
        "cool star": (METALS + BALMER[1:], -0.35, rng.uniform(70, 160)),
        "hot star": (BALMER, -0.5, rng.uniform(150, 400)),
        "old galaxy": (METALS + BALMER[1:], -0.25, rng.uniform(130, 280)),
        "emission galaxy": (NEBULAR + BALMER[2:] + BALMER[-1:] * 2, 0.8, rng.uniform(70, 180)),
    }[kind]
    model = np.ones_like(wave)
    for line in lines:
        profile = depth * rng.uniform(0.5, 1.5) * bell(wave, line * (1 + cz / C), width)
        model = model + profile if depth > 0 else model * (1 + profile)
    return observe(wave, model, np.exp(rng.uniform(np.log(4), np.log(50))), rng), cz


def quasar(rng: np.random.Generator, snr: float = 5) -> tuple[Spectrum, float]:
    """A quasar from z = 0.5 to 5, with iron bumps and a Lyman forest, and its true cz."""
    wave, z = np.geomspace(3800, 9200, 3840), rng.uniform(0.5, 5)
    rest, width = wave / (1 + z), rng.uniform(1200, 3000)
    model = (rest / rest.mean()) ** rng.uniform(-2, -0.5)
    for lines, sigma in ((BROAD, width), (IRON, 6000), ([(4960.3, 5), (5008.2, 15)], 250)):
        for line, area in lines:
            height = area * rng.lognormal(0, 0.35) / (2.507 * line * sigma / C)
            model *= 1 + height * bell(rest, line * (1 + rng.normal(0, sigma / 8) / C), sigma)
    clouds = np.exp(1.5 * ndimage.gaussian_filter1d(rng.normal(0, 1.9, wave.size), 1))
    depth = 0.0018 * (wave / 1215.67) ** 3.92 * clouds / 2
    model *= np.exp(-depth * (rest < 1215.67)) * (rest > 912)
    noise = np.full(wave.size, np.median(model[rest > 1216]) / snr)
    return Spectrum(wave, rng.normal(model, noise), noise, medium="vacuum"), C * z


def forest(rng: np.random.Generator) -> Spectrum:
    """A Lyman forest alone, with no emission line to show what it is."""
    wave, count = np.geomspace(3800, rng.uniform(4500, 5600), 1500), rng.integers(80, 350)
    clouds = rng.uniform((wave[0], 40), (wave[-1], 120), (count, 2))
    depth = sum(rng.lognormal(-1, 1.2) * bell(wave, centre, width) for centre, width in clouds)
    return observe(wave, np.exp(-depth), rng.uniform(5, 30), rng)


def far_galaxy(rng: np.random.Generator, snr: float = 4) -> tuple[Spectrum, float]:
    """A Lyman-break galaxy from z = 3 to 5, with Lyman alpha bright or dark, and its true cz."""
    wave, z = np.arange(4800, 9800, 5.0), rng.uniform(3, 5)
    rest = wave / (1 + z)
    model = (rest / 1300) ** rng.uniform(-2.2, -1)
    for line in INTERSTELLAR:
        model *= 1 - rng.uniform(0.2, 0.6) * bell(rest, line, rng.uniform(200, 350))
    model *= 1 - 0.7 * bell(rest, 1213, 1500)
    model *= np.exp(-0.0018 * (wave / 1215.67) ** 3.92 * (rest < 1215.67))
    model += rng.choice([0, 1, 4]) * bell(rest, rng.uniform(1216.5, 1218), 250)
    noise = np.full(wave.size, 1 / snr)
    return Spectrum(wave, rng.normal(model, noise), noise, medium="vacuum"), C * z


def supernova(rng: np.random.Generator) -> Spectrum:
    """Broad peaks at random, each with a trough on its blue side."""
    wave = np.arange(rng.uniform(3300, 4000), rng.uniform(6500, 9500), 4.0)
    model, speed = np.ones_like(wave), rng.uniform(2500, 5000)
    for centre in rng.uniform(wave[0], wave[-1], rng.integers(6, 16)):
        shape = bell(wave, centre, speed) - bell(wave, centre * (1 - 2.5 * speed / C), speed)
        model *= 1 + rng.uniform(0.1, 0.6) * shape
    return observe(wave, model, rng.uniform(10, 60), rng)
