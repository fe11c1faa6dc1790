"""Simulated spectra. They share no code and no line strengths with the script's templates."""

import numpy as np
from scipy import ndimage

from spectra_plot import C, Spectrum

# Air wavelengths in Angstrom, at rest. Widths are Gaussian sigmas in km/s throughout.
BALMER = [3970.07, 4101.73, 4340.46, 4861.33, 6562.80]
METALS = [3933.66, 3968.47, 5167.32, 5172.68, 5183.60, 5889.95, 5895.92, 8498.02, 8542.09, 8662.14]
NEBULAR = [3726.03, 3728.82, 4958.91, 5006.84, 6548.05, 6583.45, 6716.44, 6730.82]
# In vacuum: the absorption lines of a young galaxy's gas.
INTERSTELLAR = [1260.4, 1303.3, 1334.5, 1393.8, 1402.8, 1526.7, 1549.1, 1608.5, 1670.8]
KINDS = ("cool star", "hot star", "old galaxy", "emission galaxy")
# Vacuum wavelength and typical equivalent width, in Angstrom at rest.
BROAD = [(1033, 9), (1215.7, 75), (1240, 18), (1304, 4), (1398, 9), (1549, 35), (1640, 6)]
BROAD += [(1665, 3), (1860, 3), (1892, 4), (1908.7, 18), (2799, 35), (4103, 6), (4341.7, 20)]
BROAD += [(4862.7, 60), (6564.6, 220)]
IRON = [(2080, 4), (2450, 12), (2620, 8), (2950, 12), (3200, 10), (4570, 20), (5250, 20)]
NARROW = [(4960.3, 5), (5008.2, 15)]

LYMAN_ALPHA = 1215.67
LYMAN_LIMIT = 912  # no light gets through below this
PAST_FOREST = 1216  # a quasar's S/N is that of the pixels above this
FOREST_DEPTH = 0.0018  # the forest's mean optical depth at z = 0,
FOREST_GROWTH = 3.92  # and the power of 1 + z by which it grows
ROOT_TWO_PI = 2.507  # the area of a bell of height 1 and sigma 1
PIVOT = 6500  # the wavelength about which a continuum is tilted
FAR_PIVOT = 1300  # the same for a far galaxy, at rest
SKY_LINES = 40
NO_CONTINUUM = 0.2  # the share of noise spectra that have none
FLAW_CHANCE = 0.3  # that a noise spectrum has each of its other flaws


def instrument(rng: np.random.Generator) -> np.ndarray:
    """The air wavelengths of a slit spectrograph, or of one of two fibre spectrographs."""
    axes = [np.arange(4800, 9450, 2.6), np.arange(3730, 8850, 1.04), np.geomspace(3800, 9200, 3840)]
    return axes[rng.integers(3)]


def bell(wave: np.ndarray, centre: float, width: float) -> np.ndarray:
    """A line's profile: a Gaussian in velocity, of height 1, whose sigma is `width` km/s."""
    velocity = C * np.log(wave / centre)
    return np.exp(-0.5 * (velocity / width) ** 2)


def forest_depth(wave: np.ndarray) -> np.ndarray:
    """The mean optical depth of the hydrogen whose Lyman alpha is seen at these wavelengths."""
    return FOREST_DEPTH * (wave / LYMAN_ALPHA) ** FOREST_GROWTH


def observe(wave: np.ndarray, model: np.ndarray, snr: float, rng: np.random.Generator) -> Spectrum:
    """Add a continuum slope, and noise that rises at night-sky lines."""
    sky = np.zeros_like(wave)
    strengths = rng.uniform(1, 8, SKY_LINES)
    pixels = rng.integers(wave.size // 2, wave.size, SKY_LINES)  # in the red half
    sky[pixels] = strengths
    noise = (1 + ndimage.gaussian_filter1d(sky, sigma=1.5)) / snr
    tilt = (wave / PIVOT) ** rng.uniform(-1.5, 1.5)
    flux = model * tilt + noise * rng.normal(size=wave.size)
    return Spectrum(wave, flux, noise)


def noise_spectrum(rng: np.random.Generator) -> Spectrum:
    """No lines. Some have no continuum, cosmic rays, correlated pixels or no error array."""
    wave = instrument(rng)
    has_continuum = rng.random() > NO_CONTINUUM
    spectrum = observe(wave, np.full(wave.size, has_continuum), snr=rng.uniform(1, 30), rng=rng)
    if rng.random() < FLAW_CHANCE:
        cosmic_rays = rng.integers(wave.size, size=5)
        spectrum.flux[cosmic_rays] += rng.uniform(1, 20, size=5)
    if rng.random() < FLAW_CHANCE:
        spectrum.flux = ndimage.gaussian_filter1d(spectrum.flux, sigma=0.7)
    if rng.random() < FLAW_CHANCE:
        spectrum.noise = None
    return spectrum


def simulate(kind: str, rng: np.random.Generator) -> tuple[Spectrum, float]:
    """A spectrum with random line strengths, width and S/N, and its true cz."""
    wave = instrument(rng)
    cz = rng.uniform(-500, 500) if "star" in kind else rng.uniform(1000, 60000)
    cool_lines = METALS + BALMER[1:]
    gas_lines = NEBULAR + BALMER[2:] + BALMER[-1:] * 2  # H alpha three times, as it is strongest
    kinds = {  # the lines, their height above the continuum, and their width
        "cool star": (cool_lines, -0.35, rng.uniform(70, 160)),
        "hot star": (BALMER, -0.5, rng.uniform(150, 400)),
        "old galaxy": (cool_lines, -0.25, rng.uniform(130, 280)),
        "emission galaxy": (gas_lines, 0.8, rng.uniform(70, 180)),
    }
    lines, height, width = kinds[kind]
    model = np.ones_like(wave)
    for line in lines:
        centre = line * (1 + cz / C)
        profile = height * rng.uniform(0.5, 1.5) * bell(wave, centre, width)
        if height > 0:  # emission adds light, and absorption takes a share of it
            model += profile
        else:
            model *= 1 + profile
    snr = np.exp(rng.uniform(np.log(4), np.log(50)))
    return observe(wave, model, snr, rng), cz


def quasar(rng: np.random.Generator, snr: float = 5) -> tuple[Spectrum, float]:
    """A quasar from z = 0.5 to 5, with iron bumps and a Lyman forest, and its true cz."""
    wave = np.geomspace(3800, 9200, 3840)
    z = rng.uniform(0.5, 5)
    rest = wave / (1 + z)
    broad_width = rng.uniform(1200, 3000)
    model = (rest / rest.mean()) ** rng.uniform(-2, -0.5)
    for lines, width in (BROAD, broad_width), (IRON, 6000), (NARROW, 250):
        for line, area in lines:
            height = area * rng.lognormal(0, 0.35) / (ROOT_TWO_PI * line * width / C)
            shift = rng.normal(0, width / 8)  # km/s: each line has a velocity of its own
            model *= 1 + height * bell(rest, line * (1 + shift / C), width)

    gas = ndimage.gaussian_filter1d(rng.normal(0, 1.9, wave.size), sigma=1)
    clouds = np.exp(1.5 * gas)  # log-normal, so that a few are very dense
    depth = forest_depth(wave) * clouds / 2
    model *= np.exp(-depth * (rest < LYMAN_ALPHA))
    model *= rest > LYMAN_LIMIT
    noise = np.full(wave.size, np.median(model[rest > PAST_FOREST]) / snr)
    return Spectrum(wave, rng.normal(model, noise), noise, medium="vacuum"), C * z


def forest(rng: np.random.Generator) -> Spectrum:
    """A Lyman forest alone, with no emission line to show what it is."""
    wave = np.geomspace(3800, rng.uniform(4500, 5600), 1500)
    count = rng.integers(80, 350)
    clouds = rng.uniform((wave[0], 40), (wave[-1], 120), (count, 2))  # a centre and a width each
    depth = np.zeros_like(wave)
    for centre, width in clouds:
        depth += rng.lognormal(-1, 1.2) * bell(wave, centre, width)
    return observe(wave, np.exp(-depth), snr=rng.uniform(5, 30), rng=rng)


def far_galaxy(rng: np.random.Generator, snr: float = 4) -> tuple[Spectrum, float]:
    """A Lyman-break galaxy from z = 3 to 5, with Lyman alpha bright or dark, and its true cz."""
    wave = np.arange(4800, 9800, 5.0)
    z = rng.uniform(3, 5)
    rest = wave / (1 + z)
    model = (rest / FAR_PIVOT) ** rng.uniform(-2.2, -1)
    for line in INTERSTELLAR:
        depth = rng.uniform(0.2, 0.6)
        model *= 1 - depth * bell(rest, line, width=rng.uniform(200, 350))
    model *= 1 - 0.7 * bell(rest, centre=1213, width=1500)  # its own gas's Lyman alpha trough
    model *= np.exp(-forest_depth(wave) * (rest < LYMAN_ALPHA))
    emission = rng.choice([0, 1, 4])
    model += emission * bell(rest, centre=rng.uniform(1216.5, 1218), width=250)
    noise = np.full(wave.size, 1 / snr)
    return Spectrum(wave, rng.normal(model, noise), noise, medium="vacuum"), C * z


def supernova(rng: np.random.Generator) -> Spectrum:
    """Broad peaks at random, each with a trough on its blue side."""
    wave = np.arange(rng.uniform(3300, 4000), rng.uniform(6500, 9500), 4.0)
    model = np.ones_like(wave)
    speed = rng.uniform(2500, 5000)
    count = rng.integers(6, 16)
    for peak in rng.uniform(wave[0], wave[-1], count):
        trough = peak * (1 - 2.5 * speed / C)  # 2.5 widths to the blue
        shape = bell(wave, peak, speed) - bell(wave, trough, speed)
        model *= 1 + rng.uniform(0.1, 0.6) * shape
    return observe(wave, model, snr=rng.uniform(10, 60), rng=rng)
