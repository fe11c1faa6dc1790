# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "astropy>=6.1.4",
#     "charset-normalizer>=3.3.2",
#     "matplotlib>=3.9.2",
#     "numpy>=1.26.4",
#     "pillow>=10.4",
#     "scipy>=1.13.1",
#     "tqdm>=4.66",
# ]
# ///
"""From a folder of spectra to inspection sheets, radial velocities and grades.

    python spectra_plot.py                                    # draw a few synthetic spectra
    python spectra_plot.py night1/ --measure --out night1.pdf
    python spectra_plot.py field.fits --index all --review    # grade and correct each fibre

Wavelength axes follow Greisen et al. (2006, A&A 446, 747) and IRAF's multispec format, air and
vacuum Morton (2000, ApJS 130, 403), and velocities Tonry and Davis (1979, AJ 84, 1511).

Four parts pass a `Spectrum` along. To change one, start at `TEMPLATES` (measure),
`LINES` or `Sheet` (draw), `ROLES` (read) or `GRADES` (review).
"""

from __future__ import annotations

import argparse
import csv
import functools
import hashlib
import io
import json
import math
import multiprocessing
import os
import re
import shutil
import signal
import sys
import warnings
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from glob import glob
from itertools import chain, count, cycle, groupby, product, takewhile, zip_longest
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import charset_normalizer
import numpy as np
from astropy import units
from astropy.io import fits
from astropy.table import Table
from astropy.utils.data import get_readable_fileobj
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from numpy.polynomial import Chebyshev, Legendre
from PIL import Image
from scipy import fft, ndimage
from tqdm import tqdm

__all__ = ["main", "measure_velocity", "plot_spectrum", "read_spectrum", "read_table"]

Array = np.ndarray
Row = dict[str, Any]  # one object of a results table
Cards = Mapping[str, Any]  # what --set sets
Header = ChainMap[str, Any]  # those, and under them the file's own
Args = argparse.Namespace

C = 299_792.458  # km/s
MAX_BYTES = 200_000_000  # of one file, once unpacked
MIN_PIXELS = 8

# Angstrom at rest: in air above 2000, and in vacuum below.
LINES = (
    *[("Hβ", 4861.33), ("Mg b", 5175.0), ("Na D", 5892.0), ("Hα", 6562.8)],  # noqa: RUF001
    *[("Ca II", 8498.02), ("Ca II", 8542.09), ("Ca II", 8662.14)],
    *[("Ca K", 3933.66), ("Ca H", 3968.47), ("Hδ", 4101.73), ("Hγ", 4340.46)],  # noqa: RUF001
    *[("[O II]", 3727.4), ("[O III]", 5006.84), ("[N II]", 6583.45), ("[S II]", 6723.6)],
    *[("Lyα", 1215.67), ("C IV", 1549.06), ("C III]", 1908.73), ("Mg II", 2798.3)],  # noqa: RUF001
    *[("Paβ", 12818.1), ("Paα", 18751.0), ("Brγ", 21655.3)],  # noqa: RUF001
)
ZOOMS = ((5800, 6700), (8400, 8750), (4800, 5300), (3680, 4400), (1170, 1320), (1470, 1700))
GRADES = {"1": "bad", "2": "doubtful", "3": "good", "4": "certain"}  # any keys not in KEYS
TRUSTED = ("3", "4")  # the grades with which a velocity can be RELIABLE

# What a column, HDU or image row holds, by its name. The first match wins.
ROLES = {
    "other": r"(sky|back|bkg)(?!\w* ?sub)\w*|model|cont|continuum|resolution|waven\w*"
    r"|(wav|lam)\w* ?(err|sig|unc)\w*|(and|or|line) ?mask|delta \w+",
    "mask": r"\w*mask|bad\w*|bpm|dq|qual\w*|flags?|good|gpm",
    "relative": r"^relative$|(rel|frac)\w* ?(err|sig|unc)\w*",  # an error, as a share of the flux
    "ivar": r"ivar\w*|inv\w* ?var\w*|weight",
    "variance": r"\w*var|variance\w*|stat",
    "error": r"\w*err|err\w*|\w*error|sig|sigma|noise|unc\w*|std\w*|e (flux|flam)|[de]flux",
    "wave": r"(log|ln)?(wav|lambda)\w*|(log|ln)?(lam|wl)|awav|wvl|λ|spectral ?axis",
    "flux": r"flux\w*|flam\w*|fnu|f (lam|lambda|nu)|spec|spectrum|intensity|counts|sci|(sci)?data"
    r"|surf\w* ?bright\w*",
}
FIBRE_NAMES = ("NAME", "OBJECT", "OBJNAME", "TARGNAME", "TARGET", "TARGETID", "OBJID", "ID")


def parse_args(argv: list[str] | None = None) -> Args:
    style: Any = {"usage": argparse.SUPPRESS, "formatter_class": argparse.RawTextHelpFormatter}
    parser = argparse.ArgumentParser(description=__doc__, **style)

    def line(text: str) -> tuple[str, float]:
        label, _, wavelength = text.rpartition("=")
        return label or wavelength, float(wavelength)

    flag = parser.add_argument
    flag("paths", nargs="*", type=Path, help="files or folders, ahead of any flags")
    flag("--table", type=Path, help="a results table that names the files")
    flag("--index", help="which spectrum of a file, from 0, or all")
    flag("--set", nargs="+", action="extend", default=[], help="cards: [HDU:]KEY=VALUE")
    flag("--medium", choices=["air", "vacuum"], help="for files that do not say")
    flag("--measure", action="store_true", help="even where a velocity is given")
    flag("--smooth", type=float, default=1.0, help="sigma in pixels (%(default)s)")
    flag("--zoom", nargs=2, type=float, action="append", dest="zooms", help="from, to")
    flag("--lines", nargs="*", type=line, default=LINES, help="[NAME=]ANGSTROM, in air")
    flag("--no-correct", action="store_false", dest="correct", help="do not shift to rest")
    flag("--out", type=Path, help="a folder for PNGs (sheets), or NAME.pdf")
    flag("--workers", type=int, help="processes that draw PNGs (one a core)")
    flag("--review", action="store_true", help="grade the sheets in a window")
    flag("--grades", type=Path, default="grades.csv", help="their file (%(default)s)")
    flag("--smoke", action="store_true", help="run every stage on synthetic spectra")

    args = parser.parse_args(argv)
    args.cards = dict(text.partition("=")[::2] for text in args.set)
    if bool(args.paths) + bool(args.table) + args.smoke > 1:
        parser.error("give only one of files, --table and --smoke")
    if not re.fullmatch(r"\d+|all", args.index or "all") or not 0 <= args.smooth <= 1000:
        parser.error("--index takes a whole number or all, and --smooth 0 to 1000")
    if args.zooms and (args.zooms[2:] or not all(low < high for low, high in args.zooms)):
        parser.error("--zoom takes two rising wavelengths, at most twice")
    return args


@dataclass
class Spectrum:
    """One object's pixels, as its file has them."""

    wavelength: Array  # Angstrom, ascending, in `medium`
    flux: Array
    noise: Array | None = None  # one sigma
    flux_unit: str = ""
    medium: str = "air"
    medium_stated: bool = False  # by the file or the user
    frame: str = "unknown"  # of its velocities
    correction: float = 0.0  # km/s that bring a velocity from `wavelength` to `frame`
    masked: Array | None = None
    seams: Any = ()  # where arms or orders meet
    notes: list[str] = field(default_factory=list)  # what the reader assumed
    doubt: str = ""  # of any measurement of it
    header: Header = field(default_factory=ChainMap)
    strip: Array | None = None
    thumbnail: Array | None = None

    @property
    def good(self) -> Array:
        flux = self.flux
        good = np.isfinite(flux) & ~np.isin(flux, (-999, -9999))
        good &= ~ndimage.binary_opening(flux == 0, np.ones(8))  # runs of zeros are padding
        if np.any(good & (flux != 0)):  # placeholders such as -2.5e30
            good &= abs(flux) < 1e15 * np.percentile(abs(flux[good & (flux != 0)]), 10)
        if self.noise is not None:
            good &= np.isfinite(self.noise) & (self.noise > 0)
        return good if self.masked is None else good & ~self.masked


def refractive_index(vacuum: Any) -> Any:
    """Vacuum wavelength / air wavelength."""
    s2 = (1e4 / np.maximum(vacuum, 2000)) ** 2
    n = 1 + 8.34254e-5 + 2.406147e-2 / (130 - s2) + 1.5998e-4 / (38.9 - s2)
    return np.where(vacuum > 2000, n, 1.0)


def to_vacuum(air: Any) -> Any:
    return air * refractive_index(air * refractive_index(air))


def roughness(flux: Array) -> Array:
    """Its median size is the noise (Stoehr et al. 2008)."""
    return 0.6052 * ndimage.convolve1d(flux, [-1, 0, 2, 0, -1], mode="mirror")


def inside(wavelength: Array, bands: Iterable[tuple[float, float]]) -> Array:
    return np.any([(low < wavelength) & (wavelength < high) for low, high in bands], axis=0)


# ---- Measure ----


@dataclass
class Template:
    lines: str  # wavelength:strength, with wavelengths as in LINES
    widths: tuple[float, ...]  # sigmas to try, in km/s
    max_redshift: float
    wings: str = ""  # 450 km/s wide or more; left out when centring
    bands: str = ""  # heads that fade to the red
    emission: bool = False
    cell: float = 30  # km/s: its step in ln(wavelength), where a redshift is a shift
    floor: float = 15  # km/s by which any one real line is off


TEMPLATES = {
    "cool": Template(  # F, G and K stars, clusters and old galaxies
        """3734.87:1.0 3749.49:0.8 3820.43:0.7 3825.88:0.6 3832.30:1.0 3838.29:1.1 3859.91:0.7
        3886.28:0.6 3933.66:1.0 3968.47:1.0 4045.81:0.9 4063.59:0.6 4071.74:0.5 4077.71:0.4
        4101.73:1.2 4132.06:0.4 4143.87:0.5 4226.73:1.3 4250.50:0.4 4260.47:0.4 4271.60:0.8
        4307.90:0.5 4325.76:0.7 4340.46:1.2 4383.55:1.2 4404.75:0.8 4415.12:0.5 4861.33:1.5
        4891.20:0.4 4920.50:0.5 4957.50:0.5 5167.32:1.1 5172.68:1.2 5183.60:1.3 5206.04:0.4
        5208.42:0.4 5227.00:0.4 5269.90:0.8 5328.20:0.6 5371.49:0.3 5405.77:0.3 5429.70:0.3
        5446.92:0.3 5528.41:0.2 5889.95:1.1 5895.92:0.9 6122.22:0.2 6162.17:0.3 6562.80:1.3
        8498.02:0.6 8542.09:1.3 8662.14:1.1 8806.76:0.2""",
        widths=(75, 200),
        max_redshift=1.1,
        wings="3933.66:7 3968.47:6 4304:2.5 5175:1.5",
    ),
    "hot": Template(  # B and A stars, and young galaxies
        """3797.90:0.6 3835.38:0.8 3889.05:1 3933.66:0.8 3968.47:0.6 3970.07:1 4101.73:1
        4340.46:1 4861.33:1 6562.80:1 8498.02:0.15 8542.09:0.3 8662.14:0.3""",
        widths=(100,),
        max_redshift=1.1,
        wings="""3797.90:2 3835.38:3 3889.05:3.5 3970.07:4 4101.73:3.5 4340.46:3.5 4861.33:3
        6562.80:1.5""",
    ),
    "M star": Template(
        """4226.73:2 5206.04:1 5208.42:1 5889.95:2 5895.92:2 6102.72:0.4 6122.22:0.7
        6162.17:0.7 7698.96:1 8183.26:0.8 8194.82:1 8498.02:0.3 8542.09:0.7 8662.14:0.5""",
        widths=(75,),
        max_redshift=0.004,
        wings="5892:5",
        bands="""4761:0.2 4954.6:0.3 5166.7:0.3 5448.2:0.2 6158.5:0.2 6651.3:0.07 6680.8:0.07
        6714.5:0.07 7054.2:0.2 7087.6:0.17 7125.5:0.17 8432:0.07 8859.6:0.06""",
    ),
    "emission": Template(
        """3726.03:1.2 3728.82:1.5 3868.76:0.2 4101.73:0.2 4340.46:0.4 4861.33:1 4958.91:0.5
        5006.84:1.4 6548.05:0.3 6562.80:3 6583.45:1 6716.44:0.7 6730.82:0.5""",
        widths=(75, 180),
        max_redshift=10,
        emission=True,
    ),
    "quasar": Template(
        """1304:0.05 1398:0.13 1549.06:0.6 1640:0.08 1664:0.05 1860:0.04 1906:0.27 2798:0.3
        4101.73:0.05 4340.46:0.13 4861.33:0.35 6562.80:1""",
        wings="1033:0.15 1218:1.2 1240:0.35",  # the forest makes these lopsided
        widths=(1800,),
        max_redshift=7.5,
        emission=True,
        cell=240,
        floor=500,
    ),
}
AIRGLOW = ((5567, 5590), (6296, 6306))  # Angstrom; never used
OXYGEN = ((6862, 6925), (7590, 7690))  # in our air's bands, only narrow emission counts
WATER = ((11100, 11600), (13400, 15000), (17800, 19700))
MIN_VELOCITY = -3000  # km/s
CORE_WIDTHS = (2, 3.3, 5.3, 8.7, 14, 23)  # cells: the sigmas that centre a peak


class Velocity(NamedTuple):
    vrel: float = np.nan  # cz in km/s, in the spectrum's frame
    verr: float = np.nan
    tdr: float = np.nan
    doubt: str = ""
    template: str = ""
    line: float = np.nan  # the one that counted most

    @property
    def reliable(self) -> bool:
        return not self.doubt


class Peak(NamedTuple):
    score: float  # in sigmas
    support: float  # without the strongest features
    tdr: float
    velocity: float  # c ln(1 + z)
    name: str
    shift: int  # in cells, of the template along the spectrum
    line: float


def strengths(text: str) -> dict[float, float]:
    return {float(air): float(value) for air, value in re.findall(r"(\S+):(\S+)", text)}


@functools.cache
def build_profile(name: str, width: float, cores_only: bool = False) -> tuple[Any, ...]:
    """A template's grid and values, and each feature's first cell and strongest line."""
    template = TEMPLATES[name]
    lines, wings, bands = map(strengths, (template.lines, template.wings, template.bands))
    every = lines | wings | bands
    air, cell = np.array(sorted(every)), template.cell
    grid = np.arange(C * np.log(air[0]) - 300 * cell, C * np.log(air[-1]) + 300 * cell, cell)

    values = np.zeros_like(grid)
    for group, sigma in ((lines, width), ({} if cores_only else wings, math.hypot(width, 450))):
        for line, strength in group.items():
            offset = grid - C * np.log(to_vacuum(line))
            values += strength * cell / sigma * np.exp(-0.5 * (offset / sigma) ** 2)
    for head, depth in bands.items():
        offset = grid - C * np.log(to_vacuum(head))
        values += depth * (1 + np.tanh(offset / width)) / 2 * np.exp(-abs(offset) / 4000)
    # With no mean, it is blind to what is left of the continuum.
    values -= ndimage.gaussian_filter1d(values, 5 * width / cell if cores_only else 50)

    cuts = 1 + np.flatnonzero(C * np.diff(np.log(air)) > max(700, 4 * width))  # not in a blend
    starts = np.searchsorted(grid, [0, *C * np.log(air[cuts - 1] * air[cuts]) / 2])
    keys = [float(max(blend, key=every.__getitem__)) for blend in np.split(air, cuts)]
    return grid, values if template.emission else -values, starts, keys


def running_median(values: Array, window: float) -> Array:
    size = int(np.clip(window, 15, values.size)) | 1
    return ndimage.uniform_filter1d(ndimage.median_filter(values, size), size // 2 | 1)


def flatten(x: Array, flux: Array, noise: Array, window: float) -> Array:
    """Each pixel's x, which is c ln(wavelength), (flux - continuum) / noise, and weight."""
    pixel = max(np.percentile(np.diff(x, prepend=x[0]), 75), 0.01)  # km/s
    continuum = running_median(flux, window / pixel)
    residual = flux - continuum

    # Errors are often off by a factor, so the local scatter sets their level.
    noise = noise * 1.4826 * running_median(abs(residual / noise), max(40_000 / pixel, 101))
    level = np.hypot(continuum, np.median(noise))
    noise = np.maximum(noise, 1e-3 * level) + 1e-300  # a model spectrum has none

    weight = np.minimum(level / noise, 2 * np.median(level / noise))
    weight[flux < np.minimum(continuum, 0) - 4 * noise] = 0  # no line is darker than black
    residual /= noise
    weight[residual > 8] = np.median(weight)  # or lines would be hollow
    beside = ndimage.maximum_filter(abs(residual), footprint=[1, 0, 1])
    weight[abs(residual) > 3 + 4 * beside] = 0  # cosmic rays
    return np.array([x, residual, weight])


def prepare(spectrum: Spectrum) -> dict[str, Array]:
    """The flattened pixels for each template."""
    wave = spectrum.wavelength
    x = C * np.log(wave if spectrum.medium == "vacuum" else to_vacuum(wave)) + spectrum.correction
    flux, noise = spectrum.flux, np.ones_like(x) if spectrum.noise is None else spectrum.noise
    usable = np.flatnonzero(spectrum.good & ~inside(wave, AIRGLOW))[3:-3]
    arms = np.split(usable, np.searchsorted(wave[usable], spectrum.seams))
    if not (arms := [arm for arm in arms if arm.size >= 100]):
        return {}

    # Each arm has its own continuum, and an order's bends quickly.
    window = min(10_000, np.ptp(x) / len(arms) / 5) if arms[1:] else 10_000
    fine = np.hstack([flatten(x[arm], flux[arm], noise[arm], window) for arm in arms])

    x, flux, noise = np.array([x, flux, noise])[:, np.hstack(arms)[fine[2] > 0]]
    cells = np.unique(x // TEMPLATES["quasar"].cell, return_inverse=True)[1]
    weight, x, flux = (np.bincount(cells, values / noise**2) for values in (1, x, flux))
    coarse = flatten(x / weight, flux / weight, weight**-0.5, window=50_000)
    smooth = ndimage.median_filter(coarse[1], 9)  # without narrow lines
    coarse[1] = np.where(abs(coarse[1] - smooth) > 3, smooth, coarse[1])
    return {name: coarse if name == "quasar" else fine for name in TEMPLATES}


def on_grid(pixels: Array, name: str, limit: float) -> Array:
    """Two rows, for which correlate(first, t) / sqrt(correlate(second, t^2)) is in sigmas."""
    (x, residual, weight), template = pixels, TEMPLATES[name]
    residual = limit * np.arcsinh(residual / limit)  # no line may outweigh the rest
    residual = np.maximum(residual, -3) if template.emission else np.minimum(residual, 3)
    if name == "quasar" or not template.emission:
        weight = weight * ~inside(np.exp(x / C), OXYGEN + WATER)

    # Share each pixel between two cells, so that a gap counts as nothing.
    cell, share = np.divmod((x - x[0]) / template.cell, 1)
    cells, shares = np.array([cell, cell + 1], int), np.array([1 - share, share])
    terms = (weight * residual, weight**2)
    return np.array([np.bincount(cells.flat, (shares * term).flat) for term in terms])


def by_feature(grid: Array, values: Array, starts: Array, shifts: Any) -> tuple[Array, Array]:
    """The correlation and its variance, by shift and feature."""
    cells = np.arange(shifts[0], shifts[-1] + values.size)
    padded = grid.take(cells, axis=1, mode="clip") * ((cells >= 0) & (cells < grid.shape[1]))
    data, variance = np.lib.stride_tricks.sliding_window_view(padded, values.size, axis=1)
    height = np.add.reduceat(data * values, starts, axis=1)
    power = np.add.reduceat(variance * values**2, starts, axis=1)
    return height, power + 1e-6 * power.max() + 1e-300


def find_peaks(pixels: Array, name: str, width: float) -> Iterator[Peak]:
    rest, values, starts, keys = build_profile(name, width)
    grid = on_grid(pixels, name, limit=4)
    length = fft.next_fast_len(grid.shape[1] + values.size, real=True)
    kernels = fft.rfft([values[::-1], values[::-1] ** 2], length)
    ccf, power = fft.irfft(fft.rfft(grid, length) * kernels, length)
    covered = power > 1e-3 * abs(power).max()
    ccf /= np.sqrt(np.where(covered, power, np.inf))

    shifts = np.arange(length) + 1 - values.size
    velocity = pixels[0, 0] - rest[0] + shifts * TEMPLATES[name].cell
    allowed = (velocity > MIN_VELOCITY) & (velocity < C * np.log1p(TEMPLATES[name].max_redshift))
    summits = np.flatnonzero(allowed & (ccf > 0) & (ccf == ndimage.maximum_filter1d(ccf, 41)))
    for i in summits[np.argsort(ccf[summits])[-3:]]:
        # Among so many redshifts, two features fit anything. So a peak is also
        # judged without its strongest two; or one, where there are few to try.
        (height,), (power,) = by_feature(grid, values, starts, [shifts[i]])
        others = np.argsort(height)[: -1 if abs(velocity[i]) < 600 or name == "quasar" else -2]
        support = height[others].sum() / math.sqrt(power[others].sum() + 0.01 * power.sum())

        # Tonry and Davis: what is antisymmetric about a peak is noise.
        left, right = (i - np.arange(1000)) % length, (i + np.arange(1000)) % length
        antisymmetric = ((ccf[right] - ccf[left]) / 2)[covered[left] | covered[right]]
        tdr = float(ccf[i] / np.sqrt(2 * np.mean(antisymmetric**2)))
        line = keys[height.argmax()]
        yield Peak((ccf[i] + support) / 2, support, tdr, velocity[i], name, shifts[i], line)


def centre_peak(grid: Array, peak: Peak, width: float) -> tuple[float, float, float]:
    """Significance, offset and error, from line cores `width` cells wide."""
    template = TEMPLATES[peak.name]
    _, values, starts, _ = build_profile(peak.name, width * template.cell, cores_only=True)
    shifts = peak.shift + np.arange(-8, 9)
    height, power = by_feature(grid, values, starts, shifts)
    sigmas = height / np.sqrt(power)  # (shifts, features)

    # Weigh each feature by its expected and its real strength.
    top = np.argmax(height.sum(axis=1) / np.sqrt(power.sum(axis=1)))
    expected = np.sqrt(power[top]) * abs(height[top].sum()) / power[top].sum()
    weight = np.clip((sigmas[top] + expected) / 2, 0, 3 * expected)
    significance = sigmas[top] @ weight / (np.linalg.norm(weight) or 1)
    sharpness = by_feature(grid, np.gradient(values), starts, [shifts[top]])[1][0] / power[top]
    weight /= 1 + sharpness * (weight * template.floor / template.cell) ** 2
    weight /= np.linalg.norm(weight) or 1
    i = 1 + np.argmax(sigmas[1:-1] @ weight)

    # The top of a parabola through three points. Each feature pulls it its own way.
    before, at, after = sigmas[i - 1 : i + 2] * weight
    pull, stiffness = (after - before) / 2, 2 * at - before - after
    if not abs(pull.sum()) < stiffness.sum():  # no top within reach
        return 0.0, 0.0, 8.0
    nudge = pull.sum() / stiffness.sum()

    # The error is from noise, or from the features' disagreement.
    variance = max(np.sum(weight**2 * sharpness), np.sum((pull - nudge * stiffness) ** 2))
    return max(significance, 0), i - 8 + nudge, math.sqrt(variance) / stiffness.sum()


def apart(one: Peak, other: Peak) -> bool:
    cell = max(TEMPLATES[one.name].cell, TEMPLATES[other.name].cell)
    return abs(one.velocity - other.velocity) > 20 * cell


def doubt_of(best: Peak, peaks: list[Peak]) -> str:
    """Why a peak may be false, or nothing."""
    rivals = [peak for peak in peaks if apart(peak, best)]
    rival = max((peak.score for peak in rivals), default=0)
    if best.name == "quasar":  # its weaker lines decide
        weak, few = best.score < 7 or best.tdr < 4, best.support < 5
        support = max((peak.support for peak in rivals if peak.name == "quasar"), default=0)
        tied = best.score < 1.3 * rival or best.support < 1.6 * support
    else:  # in a Lyman forest, chance makes higher peaks
        crowded = rival > max(4, best.score / 2.1) and abs(best.velocity) > 600
        crowded = crowded and not TEMPLATES[best.name].emission
        weak, few = best.score < 6 or best.tdr < (8.5 if crowded else 6), best.support < 3
        tied = best.score < 1.6 * rival
    doubts = {"the peak is weak": weak, "too few lines agree": few, "another z fits too": tied}
    return next((doubt for doubt in doubts if doubts[doubt]), "")


def choose_peak(peaks: list[Peak]) -> tuple[Peak, str]:
    narrow = [peak for peak in peaks if peak.name != "quasar"] or peaks
    best, quasar = max(narrow), max({*peaks} - {*narrow} or peaks)
    doubt, quasar_doubt = doubt_of(best, narrow), doubt_of(quasar, peaks)
    if not doubt and (quasar_doubt or not apart(quasar, best)):
        return best, ""  # narrow lines are the more exact
    if not quasar_doubt or quasar.score > max(1.3 * best.score, 7):
        return quasar, quasar_doubt

    # As a guess, a star is likelier than a galaxy that fits no better.
    still = [peak for peak in narrow if abs(peak.velocity) < 600 and peak.score > 0.8 * best.score]
    return max(still, default=best), doubt


def rank_velocities(spectrum: Spectrum) -> Iterator[Velocity]:
    """The peaks of a blind cross-correlation with every template, best first."""
    pixels = prepare(spectrum)
    trials = [(name, width) for name in pixels for width in TEMPLATES[name].widths]
    peaks = [peak for name, width in trials for peak in find_peaks(pixels[name], name, width)]
    while peaks:
        peak, doubt = choose_peak(peaks)
        template, grid = TEMPLATES[peak.name], on_grid(pixels[peak.name], peak.name, limit=300)
        heights, offsets, errors = np.array([centre_peak(grid, peak, w) for w in CORE_WIDTHS]).T

        # Average the widths that fit well, as the best follows the wings.
        weights = (heights >= 0.7 * heights.max()) / errors**2
        offset, error = template.cell * np.average([offsets, errors], axis=1, weights=weights)
        error = math.hypot(error, 250 * (peak.name == "quasar"))  # its winds move every line
        doubt = spectrum.doubt or doubt
        if error > 3.33 * template.floor:
            doubt = doubt or "its error is large"

        stretch = math.exp((peak.velocity + offset) / C)  # 1 + z
        yield Velocity(C * (stretch - 1), error * stretch, peak.tdr, doubt, peak.name, peak.line)
        peaks = [other for other in peaks if apart(other, peak)]


def measure_velocity(spectrum: Spectrum) -> Velocity:
    return next(rank_velocities(spectrum), Velocity(doubt="nothing to measure"))


# ---- Draw ----

SIZE, DPI = (40 / 3, 7.5), 120  # 1600 x 900 pixels
LEFT, RIGHT, SIDE = 0.06, 0.79, 0.82  # as fractions of the sheet
INK, GREY, FAINT = "#14213d", "#5f6b7a", "#c3cad4"
NOISE, TINT, ACCENT, WARNING = "#e9a03b", "#eaf3f7", "#12809b", "#c2410c"


def smoothed(spectrum: Spectrum, sigma: float) -> Array:
    """Rows of wavelength, flux, noise, and a calm flux for the y range."""
    good = spectrum.good
    x, flux = spectrum.wavelength[good], spectrum.flux[good]
    scatter = ndimage.maximum_filter1d(ndimage.median_filter(abs(roughness(flux)), 51), 25)
    noise = x * np.nan if spectrum.noise is None else spectrum.noise[good]
    scatter = np.where(np.isnan(noise), scatter, noise)
    calm = ndimage.median_filter(flux, 5)  # with no spikes, nor stretches of mere noise
    noisy = (scatter > 3 * np.median(scatter)) & (calm < 5 * scatter)
    calm[noisy | inside(x, AIRGLOW)] = np.nan
    flux, calm = ndimage.gaussian_filter1d([flux, calm], max(sigma, 0.01))

    step = np.diff(x)
    gaps = 1 + np.flatnonzero(step > 3 * ndimage.percentile_filter(step, 70, 11))
    return np.insert([x, flux, noise, calm], gaps, np.outer([1, *[np.nan] * 3], x[gaps]), axis=1)


def flux_range(flux: Array, calm: Array, reach: float) -> tuple[float, float]:
    """Hold most pixels, and lines up to `reach` times as far again."""
    calm = calm if np.isfinite(calm).any() else flux
    least, low, middle, high, most = np.nanpercentile(calm, (0, 2, 50, 98, 100))
    span = (high - low) or abs(high) or 1
    # The median blunted real lines too, to about half.
    top = min(np.nanmax(flux), 2 * most - middle, high + reach * span)
    bottom = max(np.nanmin(flux), 2 * least - middle, min(low, 0) - span / 4)
    margin = 0.1 * max(top - bottom, span)
    return bottom - margin, top + margin


def choose_zooms(x: Array, usual: Array, lines: list[float], key: float) -> list[Any]:
    """One that holds the `key` line, then usual ones, then any on a line."""
    half = min(np.ptp(x) / 12, 1000 * np.median(np.diff(x)))
    usual = usual[(usual[:, 0] > x[0]) & (usual[:, 1] < x[-1]) & (np.diff(usual)[:, 0] < 6 * half)]
    windows = [*usual, *((line - half, line + half) for line in [key, *lines])]
    zooms: list[Any] = []
    for low, high in sorted(windows, key=lambda window: not window[0] < key < window[1]):
        if inside(x, [(low, high)]).any() and all(high < a or low > b for a, b in zooms):
            zooms.append((max(low, x[0]), min(high, x[-1])))
    return sorted(zooms[:2])


class Sheet:
    """A figure to draw on again and again, as making axes is slow."""

    def __init__(self, figure: Figure | None = None) -> None:
        self.figure = figure or Figure(SIZE, DPI)
        names = ("main", "blue zoom", "red zoom", "strip", "thumbnail")
        axes = [self.figure.add_axes((0, 0, 1, 1), label=name) for name in names]
        self.main, *self.zooms, self.strip, self.thumbnail = axes
        for ax in axes:
            ax.tick_params(labelsize=9, colors=GREY, length=3)
            ax.ticklabel_format(useOffset=False)
            ax.spines[:].set_color(FAINT)
            ax.locator_params(nbins=7, steps=[1, 2, 5])
            ax.set_title("", y=1)  # placing labels is slow
            ax.yaxis.set_label_coords(-0.052, 0.5)
            ax.yaxis.offsetText.set_x(-0.06)

    def write(self, x: float, y: float, text: str, size: float = 10, **style: Any) -> None:
        style = {"color": GREY, "va": "center"} | style
        self.figure.text(x, y, text, size=size, parse_math=False, **style)

    def place(self, ax: Any, left: float, bottom: float, right: float, top: float) -> Any:
        ax.set(position=(left, bottom, right - left, top - bottom), visible=True)
        ax.xaxis.set_label_coords(0.5, -0.036 / (top - bottom))
        return ax

    def draw(self, row: Row, spectrum: Spectrum, args: Args) -> Figure:
        self.figure.texts.clear()
        for ax in self.figure.axes:
            ax.set_visible(False)
            for artist in (*ax.lines, *ax.collections, *ax.patches, *ax.images):
                artist.remove()

        shift = (C + row["VREL"]) / (C + spectrum.correction)
        if math.isnan(shift) or (spectrum.frame == "rest" and row["SOURCE"] == "table"):
            shift = 1.0
        # An untrusted velocity moves only the line marks.
        at_rest = args.correct and row["RELIABLE"]
        self.stretch = stretch = shift if at_rest else 1.0  # observed / shown wavelength
        curve = smoothed(spectrum, args.smooth)
        curve[0] /= stretch
        limits = curve[0, [0, -1]]

        # The lines go to the file's medium, never the data to theirs.
        seen = to_vacuum(np.array([row["LINE"], *(air for _, air in args.lines)])) * shift
        key, *marks = seen / (refractive_index(seen) if spectrum.medium == "air" else 1) / stretch
        lines = [(x, label) for x, (label, _) in zip(marks, args.lines, strict=True)]
        zooms = [zoom for zoom in args.zooms or () if inside(curve[0], [zoom]).any()]
        zooms = zooms or choose_zooms(curve[0], np.array(ZOOMS) * shift / stretch, marks, key)

        top = 0.825 if spectrum.strip is None else 0.735
        self.place(self.main, LEFT, 0.44 if zooms else 0.11, RIGHT, top)
        self.draw_curve(self.main, curve, limits, lines)

        width = (RIGHT - LEFT + 0.045) / max(len(zooms), 1)
        for i, (ax, zoom) in enumerate(zip(self.zooms, zooms, strict=False)):
            self.place(ax, LEFT + i * width, 0.085, LEFT + (i + 1) * width - 0.045, 0.31)
            self.draw_curve(ax, curve, zoom, lines)
            ax.plot(key, 0.03, "^", color=ACCENT, transform=ax.get_xaxis_transform())
            self.main.axvspan(*zoom, color=TINT, lw=0, zorder=0)

        frame = "Rest" if at_rest or spectrum.frame == "rest" else "Observed"
        self.main.set_xlabel(f"{frame} wavelength in Å, {row['MEDIUM']}", color=INK)
        self.main.set_ylabel(f"Flux  {spectrum.flux_unit[:40]}", color=INK, parse_math=False)
        self.draw_images(spectrum, limits * stretch)
        self.draw_text(row, spectrum, args.smooth)
        return self.figure

    def draw_curve(self, ax: Any, curve: Array, limits: Any, lines: list[Any]) -> None:
        first, last = np.searchsorted(curve[0], limits)
        x, flux, noise, calm = curve[:, max(first - 1, 0) : last + 1]
        low, high = flux_range(flux, calm, reach=3 if ax is self.main else 50)
        if ax is self.main:  # show zero, unless that flattens the spectrum
            low = min(low, 0) if low < 3 * (high - low) else low
            ax.plot(x, noise, color=NOISE, lw=0.7)
        else:
            ax.fill_between(x, flux - noise, flux + noise, color=NOISE, alpha=0.3, lw=0)
        ax.plot(x, flux, color=INK, lw=0.6 if x.size > 1200 else 0.9, label="flux")
        ax.set(xlim=limits, ylim=(low, high))

        lines = [line for line in lines if limits[0] < line[0] < limits[1]]
        ax.vlines([at for at, _ in lines], low, high, ACCENT, alpha=0.4, lw=0.8, zorder=1)
        box = ax.get_position()
        rows: dict[float, list[float]] = {box.y1 + 0.014: [], box.y1 + 0.036: []}
        for wavelength, label in lines:  # first come, first served
            at = float(np.interp(wavelength, limits, box.intervalx))
            if y := next((y for y in rows if all(abs(at - b) > 0.03 for b in rows[y])), 0):
                rows[y].append(at)
                self.write(at, y, label, 8.5, color=ACCENT, ha="center")

    def draw_images(self, spectrum: Spectrum, limits: Array) -> None:
        def show(ax: Any, image: Array, aspect: Any) -> None:
            low, high = np.percentile(np.nan_to_num(image), (2, 99.5))
            style: Any = {"origin": "lower", "interpolation": "none", "aspect": aspect}
            ax.axis(ax.imshow(image, "magma", vmin=low, vmax=high, **style).get_extent())
            ax.set_axis_off()

        if spectrum.thumbnail is not None:
            show(self.place(self.thumbnail, SIDE, 0.62, 0.975, 0.89), spectrum.thumbnail, "equal")
        if (strip := spectrum.strip) is not None:
            even = np.linspace(limits[0], limits[1], strip.shape[1])
            columns = np.searchsorted(spectrum.wavelength[:-1], even)
            show(self.place(self.strip, LEFT, 0.79, RIGHT, 0.88), strip[:, columns], "auto")
            for y in (4.5, len(strip) - 5.5):  # the object's window
                self.strip.axhline(y, color="#5fd4f0", lw=0.9, ls="--")

    def draw_text(self, row: Row, spectrum: Spectrum, smooth: float) -> None:
        title, file = f"{row['ID'][:100]}_{row['DETECT']}", Path(row["ORIGINALFILE"]).name
        errors = "no error array" if spectrum.noise is None else "noise in amber"
        self.write(LEFT, 0.965, title, min(18, 1050 / len(title)), color=INK, weight="bold")
        self.write(LEFT, 0.929, f"{file[:80]}  ·  smoothed by {smooth:g} px  ·  {errors}")
        self.write(LEFT, 0.903, row["READING"], 9, color=WARNING)
        if row["DOUBT"]:
            self.write(SIDE, 0.96, "UNTRUSTED VELOCITY", 13, color=WARNING, weight="bold")
            self.write(SIDE, 0.925, row["DOUBT"], 9, color=WARNING)

        cz, z, error = f"{row['VREL']:z.1f} km/s", f"{row['Z']:z.5f}", row["VERR"]
        headline, facts = cz, {"error": f"{error:.1f} km/s", "z": z}
        if row["Z"] > 0.05:
            headline, facts = f"z = {z}", {"error": f"{error / C:.5f}", "cz": cz}
        facts |= {name.lower(): row[name] for name in ("MEDIUM", "FRAME", "SOURCE", "TEMPLATE")}
        facts |= {"▲ key line": f"{row['LINE']:.0f} Å", "median S/N": f"{row['MEDIAN_SN']:.1f}"}
        facts |= {name: f"{row[name]:.1f}" for name in ("TDR", "SN1", "SN2", "SG")}
        facts = {name: text for name, text in facts.items() if text and "nan" not in text}

        y = 0.86 if spectrum.thumbnail is None else 0.585
        headline = "no velocity" if "nan" in headline else headline
        self.write(SIDE, y, headline, 17, color=WARNING if row["DOUBT"] else INK, weight="bold")
        for i, (name, text) in enumerate(facts.items()):
            self.write(SIDE, y - 0.05 - 0.034 * i, name)
            self.write(0.975, y - 0.05 - 0.034 * i, text, color=INK, ha="right")


def plot_spectrum(
    result: Any, correct: bool = True, interactive: bool = False, **flags: Any
) -> Figure:
    """The sheet for a path, or any kind of row of results.

    `flags` are as in parse_args: smooth=3, cards={"CUNIT1": "nm"}.
    """
    from matplotlib import pyplot

    if isinstance(result, str | Path):
        result = {"ORIGINALFILE": result}
    cells = result._asdict() if hasattr(result, "_asdict") else dict(result)
    cells |= {INDEX: flags["index"]} if "index" in flags else {}
    args = Args(**vars(parse_args([])) | flags | {"correct": correct})
    sheet = Sheet(pyplot.figure(figsize=SIZE) if interactive else None)
    figure = sheet.draw(*complete(tidy_row(cells), args), args)
    if interactive:
        pyplot.show()
    return figure


# ==== Nothing below this line needs reading in order to change what is above it ==================

# ---- Read: headers and wavelength axes ----

NOT_WAVELENGTH = re.compile(
    r"(?i)\b(vrad|vopt|[vf]elo?|freq|ener|wavn|waven|zopt|beta|time|[mbh]?jd|phase|chan|deg)"
    r"|(hz|ev|/s|m-1)\b|^(ra\b|dec\b|gl[oa]|(wave|awav)-(tab|gr|.2))"
)
UNITS = {"Angstrom": "aa?|å|angs?|[aå]ngstr.*", "nm": "nm|nanom.*", "um": "[uµμ]m|mu|micro[nm].*"}
RANGES = {"Angstrom": (912, 3e5), "nm": (200, 2900), "um": (0.2, 200), "m": (1e-8, 3e-5)}
SET_AXIS = "--set CRVAL1=FIRST CDELT1=STEP CRPIX1=1 CUNIT1=Angstrom"
YES, NO = ("true", "t", "yes", "y", "1", "1.0"), ("false", "f", "no", "n", "0", "0.0")
NOISE_POWERS = {"error": 1.0, "variance": 0.5, "ivar": -0.5, "relative": 1.0}
FRAMES = {"BARYCENT": "barycentric", "HELIOCEN": "heliocentric", "TOPOCENT": "topocentric"}
FRAMES |= {"GEOCENTR": "geocentric", "LSRK": "LSRK", "SOURCE": "rest"}
CORRECTIONS = {  # cards with the km/s from the telescope's frame to another
    "barycentric": ("BERV", "BARYCORR", "BVCORR", "BCV", "ESO QC VRAD BARYCOR", "ESO DRS BERV"),
    "heliocentric": ("HELIO_RV", "HELICORR", "HELCORR", "ESO QC VRAD HELICOR"),
}
NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
SETTABLE = {  # the cards that --set takes, and their values
    r"(CRVAL|CDELT|CRPIX|LTV|COEFF)\d|(CD|PC|LTM)\d_\d|DC-FLAG|DISPAXIS": NUMBER,
    "BERV": r"[-+]?([12]?\d|3[01])(\.\d*)?",
    r"Z|REDSHIFT|VREL|VERR|Z_?ERR|TDR|SN[12]|SG|NQ|QOP|Z?QUALITY|ZWARN(ING)?": NUMBER,
    r"(CTYPE|CUNIT|TTYPE|TUNIT|BANDID)\d+|EXTNAME|BUNIT": ".*",
    "VACUUM|AIRORVAC": "|".join(["air", "vac", "vacuum", *YES, *NO]),
    "SPECSYS": "|".join(FRAMES),
    "ERRTYPE": "|".join([*NOISE_POWERS, "none"]),
    "MASK": "bad|good|none",
}


@dataclass(eq=False)
class Part:
    """A column, image or band, with pixels along its last axis."""

    name: str
    values: Array
    unit: str
    header: Header
    kind: str | None  # a key of ROLES
    note: str = ""  # what was assumed of it

    @functools.cached_property
    def rows(self) -> Array:
        return self.values.reshape(-1, self.values.shape[-1])

    def row(self, i: int) -> Array:
        return np.asarray(self.rows[i % len(self.rows)], float)  # one may serve many


def check_cards(cards: Cards) -> None:
    for key, value in cards.items():
        takes = [SETTABLE[keys] for keys in SETTABLE if re.fullmatch(rf"(?i)(\d+:)?({keys})", key)]
        if not takes:
            raise UsageError(f"--set {key}: no card of that name is read")
        if not re.fullmatch(f"(?i)|{takes[0]}", str(value)):
            raise UsageError(f"--set {key} takes {'a number' if '.' in takes[0] else takes[0]}")


def make_header(own: Any, cards: Cards, hdu: int = 0) -> Header:
    return ChainMap({key.upper().removeprefix(f"{hdu}:"): cards[key] for key in cards}, own)


def as_float(value: Any) -> float:
    with suppress(TypeError, ValueError):
        return np.nan if float(value) in (-999, -9999) else float(value)
    return np.nan


def text_card(header: Header, *keys: str) -> str:
    """The first of these cards that holds anything, the user's first."""
    for key in sorted(keys, key=lambda key: key not in header.maps[0]):
        with suppress(fits.VerifyError):
            if (value := header.get(key)) not in (None, ""):
                return str(value).strip()
    return ""


def card(header: Header, *keys: str, default: float = np.nan) -> float:
    value = as_float(text_card(header, *keys))
    return value if math.isfinite(value) else default


def units_in(text: str) -> list[str]:
    """Units of length, but not those in erg/A."""
    words = re.findall(r"(?<![/\w])(?<!\d )[^\W\d]+", text.lower().replace("_", " "))
    return [unit for word in words for unit in UNITS if re.fullmatch(UNITS[unit], word)]


def medium_in(text: str) -> str:
    """Air or vacuum, if remarks on wavelengths plainly name just one."""
    found = set()
    for line in text.lower().replace("_", " ").splitlines():
        relevant = re.search(r"wav|lam|angstr|medium|^\W*(in )?(air|vacuum)\W*$", line)
        if relevant and not re.search("not applied|list", line):
            line = re.sub(r"[^,;]*\b(no|not|none|false)\b[^,;]*|(air|vac\w*)\Wto\W|air m", "", line)
            found |= {*re.findall(r"\b(air|vac)(?:uum|wave?)?\b", line.replace("obs.atmos", "air"))}
    return {"air": "air", "vac": "vacuum"}.get("".join(found), "")


def make_axis(values: Any, unit: str, label: str, header: Header, k: int = 1) -> Part:
    """Convert to Angstrom. The label may give the unit and medium."""
    values, told = np.asarray(values, float), header.maps[0].get(f"CUNIT{k}")
    mend, note = f"--set CUNIT{k}=UNIT decides", ""
    known = values[np.isfinite(values) & (values > 0)]
    if known.size < MIN_PIXELS or np.unique(values[values < 0]).size > 1 or not np.ptp(known):
        raise UsageError(f"its axis is constant or runs below zero; try {SET_AXIS}")
    if known.min() == 1 and np.all(np.diff(known) == 1):
        raise UsageError(f"its axis is pixel numbers; try {SET_AXIS}")

    low, middle, high = np.percentile(known, (0, 50, 100))
    unit = told or unit
    if re.search(r"(?i)\b(log|ln)", f"{unit} {label}") and high < 13 and told != "um":
        values, unit = np.exp(values) if low > 5.5 else 10**values, "Angstrom"
    if not re.search(r"\d", unit):
        unit = next(iter(units_in(unit or label)), unit.lower())

    if not (told or NOT_WAVELENGTH.search(unit) or re.search("pix|m$", unit)):  # none we know
        fit = [name for name, (least, most) in RANGES.items() if least <= middle < most]
        fit += ["log10"] * bool(low > 3 and high < 4.5) + ["ln"] * bool(low > 7 and high < 10)
        said = units_in(re.sub(r"(?i)(?<![(\[])\b(a|mu)\b", "", text_card(header, "COMMENT")))
        fit = [name for name in fit if name in said] or fit + said
        if len(fit) != 1 or high > 100 * low:
            raise UsageError(f"is {low:.5g} to {high:.5g} in {' or '.join(fit) or 'what'}? {mend}")
        unit, note = fit[0], f"unit assumed: {fit[0]}"

    try:
        values = np.where(values > 0, values * units.Unit(unit).to("Angstrom"), np.nan)
    except ValueError:
        raise UsageError(f"its unit, {unit}, is not a wavelength; {mend}") from None
    return Part(medium_in(f"wavelength {label}"), values, "", header, "wave", note)


def iraf_text(header: Header, axis: int) -> str:
    """IRAF cuts long strings into cards of 68 characters."""
    keys = (f"WAT{axis}_{n:03}" for n in count(1))
    return "".join(str(header[key]).ljust(68) for key in takewhile(header.get, keys))


def says_wavelength(header: Header, k: int) -> bool:
    labels = f"{text_card(header, f'CTYPE{k}')} {iraf_text(header, k)}"
    return bool(re.search(r"(?i)(^|label\s*=\s*)(wave(?!n)|awav|lambda)|angstrom", labels))


def header_axis(header: Header, k: int, size: int) -> Part:
    ctype = text_card(header, f"CTYPE{k}", "CTYPE").upper()
    unit = text_card(header, f"CUNIT{k}", "CUNIT")
    if not unit or (re.match("(?i)pix|deg|arcsec", unit) and says_wavelength(header, k)):
        unit = "".join(re.findall(r"units=(\S+)", iraf_text(header, k)))  # else the raw frame's
    if NOT_WAVELENGTH.search(ctype):
        raise UsageError(f"its axis is {ctype}, not a wavelength; if it is, --set CTYPE{k}=LINEAR")

    start = card(header, f"CRVAL{k}", "CRVAL", default=card(header, "COEFF0"))
    step = card(header, f"CDELT{k}", "CDELT", "COEFF1") * card(header, f"PC{k}_{k}", default=1)
    if f"CDELT{k}" not in header.maps[0]:
        step = card(header, f"CD{k}_{k}", default=0) or step
    if math.isnan(start + step) or (step in (1, 2, 4) and 0 <= start <= step):
        mend = SET_AXIS.replace("1=", f"{k}=")
        raise UsageError(f"it has no wavelengths: use a calibrated file or, if linear, {mend}")
    # Those who leave out CRPIX mean 1, not the standard's 0.
    offset = step * (np.arange(1, size + 1) - card(header, f"CRPIX{k}", "CRPIX", default=1))

    # The standard's -LOG starts at a wavelength; many start at a logarithm.
    says_log = "LOG" in ctype or card(header, "DC-FLAG") == 1 or "COEFF0" in header
    label = "log" if says_log and 2 < start < 12 and "um" not in units_in(unit) else ""
    values = start * np.exp(offset / start) if "-LOG" in ctype and not label else start + offset
    medium = {"WAVE": "vacuum", "AWAV": "air"}.get(ctype.removesuffix("-LOG"), "")
    return make_axis(values, unit, f"{label} {ctype.replace('LOG', '')} {medium}", header, k)


def multispec_axis(header: Header, shape: tuple[int, ...]) -> Part:
    """Each line has "ap beam dtype w1 dw nw z low high [weight offset function]..."."""

    def unsliced(k: int, first: int, size: int) -> Array:
        pixel = first + np.arange(size) - card(header, f"LTV{k}", default=0)
        return pixel / (card(header, f"LTM{k}_{k}", default=0) or 1)

    specs = dict(re.findall(r'spec(\d+)\s*=\s*"([^"]*)"', iraf_text(header, 2)))
    lone = re.findall(r"^1 0 0 (\d+)", text_card(header, "WAXMAP01")) or [0]  # a line cut out
    lines = unsliced(2, 1 + int(lone[0]), shape[-2] if shape[1:] else 1)
    pixel, rows = unsliced(1, 1, shape[-1]), []

    for i, line in enumerate(lines):  # LTV2 may be left from trimming the raw frame
        spec = specs[f"{line if lines.max() <= len(specs) else i + 1:.0f}"].replace("D", "E")
        _, _, dtype, start, step, _, z, _, _, *rest = map(float, spec.split())
        values = (start + step * (pixel - 1)) * (dtype in (0, 1))
        while dtype == 2 and rest:
            weight, offset, kind, n, low, high, *rest = rest
            degree = {1: 0, 2: 0, 3: 3, 4: 1}[int(kind)]  # of a spline
            terms, rest = rest[: int(n) + degree], rest[int(n) + degree :]
            curve = (Chebyshev if kind == 1 else Legendre)(terms, (low, high))(pixel)
            if degree:
                at = [n * (pixel - low) / (high - low) + degree // 2]
                curve = ndimage.map_coordinates(terms, at, order=degree, prefilter=False)
            values += weight * (offset + curve * math.factorial(degree))
        rows.append((10**values if dtype == 1 and start < 20 else values) / (1 + z))
    return make_axis(rows, "", iraf_text(header, 1), header)


# ---- Read: which array is which ----

TEXT_FORMATS = {"ascii.ecsv": "# %ECSV", "ascii.cds": "Byte-by-byte", "votable": "<VOTABLE"}
NAMELESS = re.compile(r"(col|column|row|HDU) ?\d+")


class Piece(NamedTuple):
    """Where a spectrum, arm or order lies in a file."""

    wave: Part  # its name is the medium, if that is stated
    flux: Part
    noise: Part | None
    masks: list[Part]
    row: int


def name_words(name: str) -> list[str]:
    """But no unit in brackets, nor the end of "spectrum - background fit"."""
    return re.findall(r"[^\W\d_]+", re.split(r"[:(\[]| - ", name.lower())[0])


def role(name: str) -> str | None:
    words = " ".join(name_words(name))
    return next((kind for kind in ROLES if re.search(rf"\b({ROLES[kind]})\b", words)), None)


def is_axis(values: Array) -> Any:
    return abs(np.nanmean(np.sign(np.diff(values)))) > 0.8


def is_blank(flux: Array) -> bool:
    return not np.nanmax(flux) > np.nanmin(flux)


def guess_noise(flux: Array, second: Array) -> str | None:
    """The kind of noise, if any, as which `second` fits the scatter."""
    known = np.isfinite(flux) & np.isfinite(second) & (second > 0)
    if known.sum() < max(100, known.size / 2, 9 * np.sum((second < 0) & (second > -1))):
        return None
    ours, second = roughness(flux[known]), second[known]
    # A second spectrum is about as rough as the first, but not at the same pixels.
    in_step = np.mean(np.sign(ours * roughness(second)))
    if 0.5 < np.median(abs(roughness(second))) / np.median(abs(ours)) < 5 and abs(in_step) < 0.15:
        return None

    # Near 1, any power fits; but sky lines are dips only in an inverse.
    low, high = np.percentile(np.log(second / ndimage.median_filter(second, 101)), (2, 98))
    costs = {}
    for kind in ("error", "variance", "ivar"):
        ratios = np.array_split(abs(ours) / second ** NOISE_POWERS[kind], 16)
        miss = np.log([np.median(part) for part in ratios])
        # Resampling biases the scatter's level, so its shape counts for more.
        cost = miss.std() + abs(miss.mean()) / 3
        cost += (kind == "ivar") * (high + low) / (high - low + 0.1) / 2
        if cost < 1 and abs(miss.mean()) < 1.6:
            costs[cost] = kind
    return costs[min(costs)] if costs else None


def companions(flux: Part, parts: list[Part], *roles: str | None) -> list[Part]:
    """Nearest first, but R_IVAR is R_FLUX's."""
    at, shapes = parts.index(flux), (flux.values.shape, flux.values.shape[-1:])
    nearest = parts[at + 1 :] + parts[:at][::-1]
    matches = [part for part in nearest if part.kind in roles and part.values.shape in shapes]
    theirs = {word for part in parts if part.kind == "flux" for word in name_words(part.name)}
    theirs -= {*name_words(flux.name)}
    matches.sort(key=lambda part: part.header.get("EXTVER") != flux.header.get("EXTVER"))
    return sorted(matches, key=lambda part: len(theirs & {*name_words(part.name)}))


def find_noise(flux: Part, parts: list[Part]) -> Part | None:
    """The part named as noise, or a nameless one that fits the scatter."""
    nameless = [part for part in companions(flux, parts, None) if NAMELESS.fullmatch(part.name)]
    for noise in companions(flux, parts, *NOISE_POWERS) or nameless[:4]:
        stated = text_card(noise.header, "ERRTYPE", "UTYPE").lower()  # UTYPE is astropy's
        for kind in ("variance", "ivar") if flux.unit and not stated else ():
            with suppress(ValueError):  # a unit such as Jy2 outweighs a name
                if units.Unit(noise.unit) ** NOISE_POWERS[kind] == units.Unit(flux.unit):
                    stated = kind
        if stated == "none" or role(stated):
            return replace(noise, kind=role(stated)) if role(stated) else None
        first, second = flux.row(0), noise.row(0)
        guess = noise.kind or guess_noise(first, second)
        if noise.kind == "error" and guess_noise(first, second) != "error":  # a fraction?
            guess = "relative" if guess_noise(first, second * first) == "error" else guess
        if guess:
            note = f"{noise.name} taken as ERRTYPE={guess}" * (guess != noise.kind)
            return replace(noise, kind=guess, note=note)
    return None


def pieces_of(axis: Part, flux: Part, parts: list[Part]) -> list[Piece]:
    noise, masks = find_noise(flux, parts), companions(flux, parts, "mask")
    masks[1:] = [mask for mask in masks[1:] if mask.header is flux.header]
    return [Piece(axis, flux, noise, masks, i) for i in range(len(flux.rows))]


def table_pieces(data: Any, columns: dict[str, str], header: Header) -> list[Piece]:
    """Each row is a pixel or a spectrum. `columns` maps name to unit."""
    parts, labels, told = [], {}, header.maps[0]
    taken = {role(told[key]) for key in told if key.startswith("TTYPE")} - {None}
    header.maps.append({"COLUMNS": " ".join(columns)})

    for n, (key, unit) in enumerate(columns.items(), 1):
        name = told.get(f"TTYPE{n}", "" if role(key) in taken else key)
        if (role(name) or NAMELESS.fullmatch(name)) and len(values := data[key]):
            if values.dtype == object:  # rows of different lengths
                values = np.array([*zip_longest(*values, fillvalue=np.nan)]).T
            if values.dtype.kind in "fiub":
                values = np.atleast_1d(np.ma.array(values, dtype=float).filled(np.nan).squeeze())
                unit = told.get(f"TUNIT{n}", unit)
                parts.append(Part(name, np.asarray(values), unit, header, role(name)))
                labels[name] = f"{name} {text_card(header, f'TUCD{n}', f'TCOMM{n}')}"

    fluxes = [part for part in parts if part.kind == "flux"]
    flux = min(fluxes, key=lambda p: (is_blank(p.values), p.name.lower() != "flux"), default=None)
    if flux and "CRVAL1" in told:
        return pieces_of(header_axis(header, 1, flux.values.shape[-1]), flux, parts)
    waves = [part for part in parts if part.kind == "wave"]
    if not flux or not waves or waves[0].values.shape != flux.values.shape:
        problem = f"no columns of wavelength and flux among {', '.join(columns)[:80]}"
        raise UsageError(f"{problem}; name them, as in --set TTYPE1=wave TTYPE2=flux")

    flux.note = f"{flux.name} taken as the flux" if flux is not fluxes[0] else ""
    axis = make_axis(waves[0].values, waves[0].unit, labels[waves[0].name], header)
    if any("air" in name_words(wave.name) for wave in waves[1:]):
        axis.name = "vacuum"  # as a plain WAVE is, beside a WAVE_AIR
    return pieces_of(axis, flux, parts)


def image_pieces(flux: Part, parts: list[Part], hdus: fits.HDUList) -> list[Piece]:
    header, shape = flux.header, flux.values.shape
    bare = not text_card(header, "CRVAL1", "CRVAL2", "CRVAL")
    # An extracted spectrum may keep its frame's DISPAXIS.
    stale = card(header, "CRVAL1") > 1 and not card(header, "CRVAL2") > 1
    upright = (card(header, "DISPAXIS") == 2 and not stale) or (bare and shape[-1] <= 6)
    axes = range(1, len(shape) + 1)
    k = max(axes, key=lambda k: (says_wavelength(header, k), k == 2 and upright))
    if k == 3 and min(shape[-2:]) > 1:
        raise UsageError("it is a data cube; extract a spectrum from it first")

    at, parts = parts.index(flux), [replace(part) for part in parts]
    for part in (part for part in parts if part.values.shape == shape):
        part.values = np.moveaxis(part.values, -k, -1)
    flux, waves = parts[at], companions(parts[at], parts, "wave")

    if waves and "CRVAL1" not in header.maps[0]:
        label = f"{waves[0].name} {text_card(waves[0].header, 'AIRORVAC')}"
        axis = make_axis(waves[0].values, waves[0].unit, label, header)
    elif "multispec" in iraf_text(header, 2) and "CRVAL1" not in header.maps[0]:
        axis = multispec_axis(header, shape)
    elif bare and 2 <= len(flux.rows) <= 6 and is_axis(flux.row(0)):
        axis = make_axis(flux.row(0), text_card(header, "XUNITS"), "", header)
        flux = parts[at] = replace(flux, values=flux.values[1:])
    else:
        if "CRVAL1" not in header.maps[1] and len(shape) == 1 and not hdus[0].shape:
            header.maps.append(hdus[0].header)
        axis = header_axis(header, k, shape[-k])

    # The slowest axis may run over flux, error, sky... and not over objects.
    data = flux.values
    labelled = data.ndim > 2 or bool(text_card(header, "BANDID2", "ARRAY2", "ROW2"))
    apertures = "APNUM2" in header or len(axis.rows) > 1 or name_of(flux, 0, hdus)
    if data.ndim > 2 or (data.ndim == 2 and not apertures and (labelled or len(data) <= 6)):
        bands = []
        for n, band in enumerate(data, 1):
            name = text_card(header, f"BANDID{n}", f"ARRAY{n}", f"ROW{n}")
            name = name if labelled else f"row {n}"
            bands.append(Part(name, band, flux.unit, header, role(name)))
        bands.sort(key=lambda band: band.kind != "flux")
        if not find_noise(flux, parts) and (labelled or find_noise(bands[0], bands[:2])):
            return pieces_of(axis, bands[0], bands)
    return pieces_of(axis, flux, parts)


def fits_pieces(hdus: fits.HDUList, cards: Cards) -> list[Piece]:
    headers = [make_header(hdu.header, cards, i) for i, hdu in enumerate(hdus)]
    images = {}
    for i, header in enumerate(headers):
        if hdus[i].is_image and hdus[i].shape:  # one with no name may have a telling unit
            hint = text_card(header, "BANDID1", "BUNIT")
            hint = hint if i and role(hint) not in (None, "flux") else f"HDU {i}"
            name = text_card(header, "EXTNAME").upper() or hint
            original = i == 1 and hdus[0].header["START_*"]  # whatever it calls its flux
            kind = "flux" if original else role(name)
            images[i] = Part(name, hdus[i].data, text_card(header, "BUNIT"), header, kind)

    found: list[Piece] = []
    causes = []
    for i, hdu in enumerate(hdus):
        try:
            if isinstance(hdu.data, fits.FITS_rec):
                columns = {column.name: column.unit or "" for column in hdu.columns}
                found += table_pieces(hdu.data, columns, headers[i])
            elif i in images and images[i].name not in ("2D", "THUMBNAIL"):
                picture = found and len(hdu.shape) > 1
                if images[i].kind == "flux" or not (images[i].kind or picture):
                    found += image_pieces(images[i], list(images.values()), hdus)
        except UsageError as error:
            causes.append(str(error))
    if not found:
        raise UsageError(causes[0] if causes else "it holds no spectrum; try --set 1:EXTNAME=FLUX")
    return found


def text_pieces(text: str, cards: Cards) -> list[Piece]:
    """Columns with no names are wavelength, flux and perhaps noise."""
    lines = [line.strip() for line in text.replace("\u2212", "-").splitlines() if line.strip()]
    remarks = "\n".join(line for line in lines[:500] if re.search("[A-Za-z]{2}|=", line))
    found = re.findall(r"(?m)^\W*([\w-]+) *[=:] *'?([^\s'/}]*)", remarks.upper())
    header = make_header(dict(found) | {"COMMENT": remarks}, cards)

    for form, mark in TEXT_FORMATS.items():
        if mark in remarks and not re.search("STREAM[^>]*href", text):  # astropy would fetch it
            style = {"use_names_over_ids": True, "table_id": 0} if form == "votable" else {}
            table = Table.read(io.BytesIO(text.encode()), format=form, **style)
            columns = {name: str(table[name].unit or "") for name in table.colnames}
            return table_pieces(table, columns, header)

    body = [line for line in lines if line[0] not in "#%!\\"] or [""]
    sample = body[len(body) // 2]
    spaced = re.search(r"\d,\d+\s+[-\d]", sample)  # 4000,5 1,25 has decimal commas
    marks = (mark for mark in (";", r"\t+", r"\|", ",") if re.search(mark, sample) and not spaced)
    separator = next(marks, r"\s+")

    def numbers(line: str) -> list[float]:
        line = line.lower().replace("true", "1").replace("false", "0").replace("d", "e")
        return [as_float(cell.strip(' "').replace(",", ".")) for cell in re.split(separator, line)]

    width, rows = len(numbers(sample)), {i: numbers(line) for i, line in enumerate(body)}
    rows = {i: row for i, row in rows.items() if len(row) == width and np.isfinite(row).any()}
    if width < 2 or len(rows) < max(MIN_PIXELS, len(body) / 2):
        raise UsageError("it is neither FITS nor a text spectrum (results go with --table)")

    data, names = np.array([*rows.values()]).T, [f"column {n + 1}" for n in range(width)]
    if is_axis(data[0]):
        names[:2] = "wavelength", "flux"

    for line in lines[: lines.index(body[min(rows)])]:
        cells = re.split(r"\|" if "|" in line else separator, line.strip("#%!| "))
        if len(cells) != width:  # try: name (unit) name (unit)
            cells = re.findall(r"[^\s#]+(?: *[(\[].*?[)\]])?", line)
        kinds, cells = [*map(role, cells)], [cell.strip('" ') for cell in cells]
        heads = "wave" in kinds[:1] or NOT_WAVELENGTH.search("".join(cells[:1]).replace("_", " "))
        if len(cells) == width and "flux" in kinds and (heads or "wave" in kinds):
            names = cells
        elif len(cells) == width and heads and not re.search(r"[:=\d]| in ", line):
            names = [cells[0], cells[1] if kinds[1] else "flux", *cells[2:]]
    columns = {name: "".join(re.findall(r"[(\[](.*)[)\]]", name)) for name in names}
    return table_pieces(dict(zip(names, data, strict=True)), columns, header)


# ---- Read: one object of a file ----

# Who made a file, and who works in vacuum without saying so.
MAKER_CARDS = "TELESCOP|INSTRUME|ORIGIN|PIPELINE|PYP|DEPNAM|COLUMNS"
IN_VACUUM = r"(?i)\b(pyp\w+|sdss|apogee|desi(spec)?|lamost|hst|jwst|loglam|bestfit|solution_id)\b"
Contents = tuple[list[Piece], list[list[int]], Any]  # pieces, those of each object, and HDUs


def read_bytes(path: Any) -> bytes:
    with open(path, "rb") as packed, get_readable_fileobj(packed, "binary") as file:
        if len(raw := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise OverflowError
    return raw


def decode(raw: bytes) -> str:
    encodings = ["utf_8", "utf_16", "cp1252", "latin_1"]
    readings = charset_normalizer.from_bytes(raw, cp_isolation=encodings, threshold=math.inf)
    return min(map(str, readings), key=len, default="")  # cp1252 doubles a Greek letter


@contextmanager
def reading(path: Any) -> Iterator[None]:
    """Name the file in whatever goes wrong."""
    try:
        with warnings.catch_warnings(action="ignore"):  # as of untidy cards
            yield
    except OverflowError:
        raise UsageError(f"{path}: unpacked, it is over {MAX_BYTES / 1e6:g} MB") from None
    except Exception as error:
        plain = isinstance(error, UsageError | FileNotFoundError | PermissionError)
        cause = error if plain else f"it is truncated or damaged ({error!r})"
        raise UsageError(f"{path}: {cause}") from error


def read_contents(path: Any, cards: Cards) -> Contents:
    check_cards(cards)
    raw = read_bytes(path)
    hdus: Any = []
    if raw.startswith(b"SIMPLE"):
        hdus = fits.open(io.BytesIO(raw), lazy_load_hdus=False, ignore_missing_simple=True)
        end = hdus[-1].fileinfo()["datLoc"] + hdus[-1].fileinfo()["datSpan"]
        if raw[end : end + 1] == b"X":  # astropy drops an HDU whose header is cut
            raise EOFError
        if sum(hdu.size for hdu in hdus) > MAX_BYTES:  # in tiles
            raise OverflowError

    pieces = fits_pieces(hdus, cards) if hdus else text_pieces(decode(raw), cards)

    def are_arms(group: list[int]) -> bool:
        """Arms and orders each have their own range. Slits and repeats share one."""
        waves = (np.log(pieces[i].wave.row(pieces[i].row)) for i in group)
        spans = np.array(sorted((np.nanmin(x), np.nanmax(x)) for x in waves if not is_blank(x)))
        if len(spans) < 2 or len({name_of(pieces[i].flux, pieces[i].row, hdus) for i in group}) > 1:
            return False
        (low, high), widths = spans.T, np.ptp(spans, axis=1)
        overlaps = (high[:-1] - low[1:]) / np.minimum(widths[:-1], widths[1:])
        common = high.min() - low.max()
        return overlaps.max() < 0.85 and common < 0.35 * widths.min()

    runs = groupby(range(len(pieces)), lambda i: pieces[i].flux)
    groups = [[*rows] for _, rows in runs]
    arrays = [[group] if are_arms(group) else [[i] for i in group] for group in groups]
    joined = [[*chain(*arms)] for arms in zip(*arrays, strict=False)]
    across = len({*map(len, arrays)}) == 1 and are_arms(joined[0])
    return pieces, joined if across else [*chain(*arrays)], hdus


def tables_of(hdus: Any, rows: int) -> list[Any]:
    tables = (hdu.data for hdu in hdus if isinstance(hdu.data, fits.FITS_rec))
    return [table for table in tables if len(table) == rows]


def name_of(flux: Part, row: int, hdus: Any) -> str:
    tables = tables_of(hdus, len(flux.rows)) if len(flux.rows) > 1 else []
    for wanted, table in product(FIBRE_NAMES, tables):
        with suppress(KeyError):
            return str(table[wanted][row]).strip()
    return text_card(flux.header, f"APID{row + 1}")


def survey_flags(header: Header) -> list[bool]:
    """Whether each quality flag vouches for the redshift."""
    quality = "QUALITY" if "Z_HELIO" in header else "ZQUALITY"  # as 2dF and 6dF mean it
    grade, warning = card(header, "NQ", "QOP", quality), card(header, "ZWARNING", "ZWARN")
    status = card(header, "Z_STATUS")
    flags = [(grade, grade >= 3), (warning, warning in (0, 16))]
    flags += [(status, status not in (0, 1, 2, 5, 8, 10))]
    return [passes for value, passes in flags if math.isfinite(value)]


def frame_of(header: Header, remarks: str) -> tuple[str, float]:
    """The frame, and the km/s that are yet to be added to reach it."""
    frame = FRAMES.get(text_card(header, "SPECSYS").upper()[:8], "")
    applied = text_card(header, "HELIO", "HELCORR").lower()
    done, asked = (card(header, key, default=0) for key in ("BSS_VHEL", "BSS_RQVH"))
    if "DOPCOR" in header and frame != "rest":  # its other cards are stale
        return "shifted by DOPCOR", 0
    if done or (asked and frame in ("", "topocentric")):
        return "heliocentric", 0 if done else -asked  # BeSS gives what is to be taken away

    if not frame and (applied in NO or re.search("(?i)not (yet )?applied", remarks)):
        frame = "topocentric"
    frame = "topocentric" if "BERV" in header.maps[0] else frame
    for name, keys in CORRECTIONS.items():
        if frame == "topocentric" and 0 < abs(correction := card(header, *keys)) < 32:
            return name, 0 if "already" in remarks else correction

    made = applied in (*YES, "complete") or "HELIO_RV" in header  # as SDSS says
    return frame or ("heliocentric" if made else "unknown"), 0


def read_piece(piece: Piece, makers: str) -> Spectrum:
    wave, flux, noise, masks, i = piece
    order = np.argsort(wave.row(i), kind="stable")[: np.isfinite(wave.row(i)).sum()]
    spectrum = Spectrum(wave.row(i)[order], flux.row(i)[order])
    spectrum.notes = [part.note for part in (wave, flux, noise) if part and part.note]
    if noise:
        sigma = noise.row(i)[order] ** NOISE_POWERS[str(noise.kind)]
        sigma *= abs(spectrum.flux) if noise.kind == "relative" else 1
        spectrum.noise = sigma if np.any(np.isfinite(sigma) & (sigma > 0)) else None

    told = str(flux.header.maps[0].get("MASK", "")).lower()
    good = usable = spectrum.good
    for mask in masks if told != "none" else ():
        flags = np.nan_to_num(mask.row(i)[order]) % 2**31  # less an unsigned offset
        # Most of a survey's bits do no harm, and its bad pixels have no weight.
        weighted = noise and noise.kind == "ivar" and flags.max() >= 2**16
        if not told and (weighted or (flags.max() > 2 and re.search("(?i)sdss|apogee", makers))):
            spectrum.notes.append(f"{mask.name} not used")
        else:
            says_good = "PYP" in makers or re.search("(?i)good|gpm|wgt", mask.name)
            good = good & ((flags > 0) == (told == "good" if told else bool(says_good)))

    if not told and good.sum() < usable.sum() / 2:
        spectrum.doubt = "mostly masked: --set MASK=bad|good"
    spectrum.masked = ~good
    return spectrum


def join(arms: list[Spectrum]) -> Spectrum:
    """Cut each overlap in the middle, and resample nothing."""
    arms = sorted(arms, key=lambda arm: arm.wavelength[0])
    ends = np.array([arm.wavelength[arm.good][[0, -1]] for arm in arms])
    seams = np.sort(ends[:-1, 1] + ends[1:, 0]) / 2
    kept = np.hstack([np.searchsorted(seams, arm.wavelength) == n for n, arm in enumerate(arms)])
    arrays = zip(*((arm.wavelength, arm.flux, arm.good, arm.noise) for arm in arms), strict=True)
    wave, flux, good, noise = (np.hstack(each) for each in arrays)

    whole = Spectrum(wave[kept], flux[kept], masked=~good[kept], seams=seams)
    whole.noise = None if noise.dtype == object else noise[kept]
    whole.notes = [*arms[0].notes, f"{len(arms)} arms or orders joined"]
    whole.doubt = max(arm.doubt for arm in arms)
    return whole


def choose_pieces(pieces: list[Piece], objects: list[list[int]], index: Any) -> list[int]:
    """The object that has piece `index`; of a lone object, that piece."""
    if index is not None:
        if index not in range(len(pieces)):
            raise UsageError(f"--index goes from 0 to {len(pieces) - 1}")
        return next(group for group in objects if index in group) if objects[1:] else [index]

    def faults(group: list[int]) -> tuple[bool, ...]:
        """Is it blank, failed, or part of a longer one?"""
        _, flux, _, _, i = pieces[group[0]]
        failed = not all(survey_flags(flux.header))
        return is_blank(flux.row(i)), failed, flux.row(i).size < 0.7 * longest

    longest = max(piece.flux.rows.shape[1] for piece in pieces)
    return min(objects, key=faults)


def assemble(contents: Contents, index: Any, medium: str | None) -> Spectrum:
    pieces, objects, hdus = contents
    chosen = choose_pieces(pieces, objects, index)
    wave, flux, _, masks, _ = pieces[chosen[0]]

    primary = hdus[0].header if hdus else fits.Header()
    header = ChainMap(*flux.header.maps, primary)
    for table in tables_of(hdus, 1):  # a catalogue entry
        header.maps.append({key.upper(): table[key][0] for key in table.names if key[0] in "zZ"})
    if index is not None and len(flux.rows) > 1:  # one z is not every fibre's
        header.maps.insert(1, dict.fromkeys(("Z", "REDSHIFT", "VREL"), ""))
    makers = " ".join(f"{k} {text_card(header, k)}" for k in header if re.match(MAKER_CARDS, k))

    arms = [read_piece(pieces[i], makers) for i in chosen]
    if not (arms := [arm for arm in arms if arm.good.sum() >= MIN_PIXELS]):
        mend = "MASK=good or MASK=none" if masks else "ERRTYPE=none"
        raise UsageError(f"it has no good pixels; try --set {mend}")

    spectrum = join(arms) if arms[1:] else arms[0]
    spectrum.header, spectrum.flux_unit = header, flux.unit or text_card(header, "BUNIT")
    if len(chosen) < len(pieces):
        spectrum.notes.append(f"index {chosen[0]} of 0 to {len(pieces) - 1}")

    remarks = " ".join(primary.comments[k] for k in primary if re.search("BERV|BARY|HEL|^BV?C", k))
    spectrum.frame, spectrum.correction = frame_of(header, remarks or text_card(header, "COMMENT"))
    if spectrum.correction:
        spectrum.notes.append(f"{spectrum.correction:+.2f} km/s added to make it {spectrum.frame}")

    # By custom, only optical spectra from the ground are in air.
    first, last = spectrum.wavelength[[0, -1]]
    in_air = 2900 < first < 9500 and last < 26000 and not re.search(IN_VACUUM, makers)
    if np.allclose((first, last), (8460, 8700)):  # the grid of Gaia's RVS
        in_air, spectrum.frame = False, "rest"

    said = text_card(header, "VACUUM", "AIRORVAC", "MEDIUM").lower()
    said = "vacuum" if said in (*YES, "vac", "vacuum") else "air" * (said in (*NO, "air"))
    said = said or wave.name or medium or medium_in(text_card(header, "COMMENT"))
    spectrum.medium_stated = bool(said)
    spectrum.medium = said or ("air" if in_air else "vacuum")

    for hdu in reversed([hdu for hdu in hdus if hdu.is_image and len(hdu.shape) == 2]):
        rows, columns = hdu.shape
        if hdu.name == "2D" and columns == wave.values.size == spectrum.flux.size:
            spectrum.strip = np.array(hdu.data[:, np.argsort(wave.row(0))], float)
        elif hdu.name == "THUMBNAIL" or rows == columns != wave.rows.shape[1]:
            spectrum.thumbnail = np.array(hdu.data, float)
    return spectrum


def read_spectrum(path: Any, index: Any = None, medium: Any = None, cards: Any = None) -> Spectrum:
    """Read as --index, --medium and --set would, or raise ValueError."""
    with reading(path):
        return assemble(read_contents(path, cards or {}), index, medium)


# ---- Read: results tables ----

NUMBERS = ("VREL", "VERR", "TDR", "SN1", "SN2", "SG")
GIVEN = ("ID", "DETECT", "ORIGINALFILE", *NUMBERS, "SOURCE", "RELIABLE")
ADDED = ("Z", "MEDIAN_SN", "MEDIUM", "FRAME", "TEMPLATE", "LINE", "DOUBT", "READING")
INDEX, PRINT = "INDEXINFILE", "FINGERPRINT"  # which spectrum, of which data
REDSHIFTS = ("REDSHIFT", "Redshift", "redshift", "Z", "z")
BLANKS = ("", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "indef", "-", "--")
SUFFIX = r"(?i)\.(fits?|fts|e?csv|tsv|txt|dat|asc|ascii|tbl|vot|xml|spec|flm|s)(\.[bgxf]z2?)?$"


def column_name(text: str) -> str:
    """VREL for "v_rel (km/s)". Unknown names stay."""
    name = re.sub(r"[(\[](?!m[/ ]).*|[\W_]", "", text).upper()
    return name if name in (*GIVEN, INDEX, "GRADE") else text.strip()


def set_aside(names: Any) -> list[str]:
    """Our results must not write over a column of somebody else's table."""
    return [f"TABLE_{n}" if n in ADDED and PRINT not in names else n for n in names]


def tidy_row(cells: Mapping[str, Any], decimal: str = ".") -> Row:
    row: Row = {}
    for name, value in cells.items():  # '0210 and ="0210" are text
        row[column_name(name)] = re.sub(r"^'|^=\"(.*)\"$", r"\1", str(value).strip())

    z = {*REDSHIFTS} & {*row} if row.get("VREL", "").lower() in BLANKS else ()
    for name in ("DETECT", INDEX, *NUMBERS, *z):
        text = row.get(name, "").lower().replace("\u2212", "-")
        digits = re.sub(rf"\s|km/s|[.,'](?=\d{{3}}[{decimal}])", "", text)
        digits = digits.translate({ord(decimal): ".", ord("." if decimal == "," else ","): ","})
        if not re.fullmatch(NUMBER, digits) and text not in BLANKS:
            raise UsageError(f"{name} is {text!r}; give a plain number or leave it empty")
        row[name] = as_float(digits)

    verdict = str(row.get("RELIABLE", "")).lower()
    if row["VREL"] <= -C or verdict not in (*YES, *NO, *BLANKS):
        raise UsageError("VREL must be cz in km/s, and RELIABLE True, False or empty")
    if not row.get("ORIGINALFILE"):
        raise UsageError("ORIGINALFILE is empty; give the path of the spectrum")
    row["RELIABLE"] = None if verdict in BLANKS else verdict in YES

    stem = re.sub(SUFFIX, "", PureWindowsPath(row["ORIGINALFILE"]).name)
    numbered = re.fullmatch(r"(\d+)_([1-9]\d?)", stem)  # ID_DETECT
    name, detect = numbered.groups() if numbered else (stem, 1)
    marks = re.findall(r"-index(\d+)$", row.get("ID", "").removeprefix(stem))
    if (index := row.pop(INDEX)) >= 0 or marks:
        row[INDEX] = int(index if index >= 0 else marks[0])
        name += f"-index{row[INDEX]}"
    row["DETECT"] = int(detect if math.isnan(row["DETECT"]) else row["DETECT"])
    return row | {"ID": row.get("ID") or name}


class ResultsTable:
    """A table as any spreadsheet saves it, with all of its lines."""

    def __init__(self, text: str) -> None:
        for separator in ",;\t| ":
            self.style: Any = {"delimiter": separator, "skipinitialspace": separator == " "}
            self.lines = list(csv.reader(io.StringIO(text, newline=None), **self.style))
            heads = [[*map(column_name, cells)] for cells in self.lines[:200]]
            if names := next((each for each in heads if "ORIGINALFILE" in each), []):
                break
        else:
            raise UsageError("it has no ORIGINALFILE column, to name the files")
        self.start = heads.index(names)
        self.names = names = names[1:] if names[0] == "#" and separator == " " else names
        if twice := [name for name in GIVEN if names.count(name) > 1]:
            raise UsageError(f"it has two {twice[0]} columns; remove one")

        rows, numbers = {}, ""
        for i, cells in list(enumerate(self.lines))[self.start + 1 :]:
            row, text = dict(zip(names, cells, strict=False)), "".join(cells).strip()
            file = row.get("ORIGINALFILE", "").strip("-= ")
            comment = text.startswith("#") and (len(cells) != len(names) or "." not in file)
            heading = column_name(file) == "ORIGINALFILE"
            if (file or re.search(r"\d", text)) and not comment and not heading:
                rows[i] = {name: row[name] for name in row if name}
                numbers += " ".join(row.get(name, "") for name in NUMBERS + REDSHIFTS) + " "

        marks = re.findall(r"[.,](?!\d{3}\b)|(?<=\d{4})[.,]|(?<=\b0)[.,]", numbers)  # not 1,234
        self.decimal = "," if "," in marks or (separator == ";" and not marks) else "."
        self.rows: dict[int, Row] = {}  # by their place in `lines`
        for i, row in rows.items():
            with reading(f"line {i + 1}"):
                if "".join(self.lines[i][len(names) :]).strip():
                    raise UsageError("more cells than columns")
                self.rows[i] = tidy_row(row, self.decimal)


def as_cell(value: Any, decimal: str = ".") -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.12g}".replace(".", decimal)
    # A spreadsheet would run an ID such as =1+1.
    return re.sub(r"^(?=[=@']|[-+](?![\d.,:eE-]*$))", "'", "" if value is None else str(value))


def as_csv(lines: Iterable[Iterable[str]], **style: Any) -> bytes:
    csv.writer(text := io.StringIO(), lineterminator="\n", **style).writerows(lines)
    return text.getvalue().encode(errors="replace")


def read_table(path: Any) -> list[Row]:
    with reading(path):
        rows = list(ResultsTable(decode(read_bytes(path))).rows.values())
    for row in rows:  # seek another disk's path beside the table
        name, folder = row["ORIGINALFILE"], Path(path).parent
        parts = PureWindowsPath(name).parts
        tails = [folder.joinpath(*parts[i:]) for i in range(1, len(parts))]
        places = [folder / name, os.path.expanduser(name), folder.joinpath(*parts), *tails]
        row["ORIGINALFILE"] = str(next(filter(os.path.isfile, places), name))
    return rows


def find_files(path: Path) -> list[Path]:
    if not path.is_dir():  # Windows leaves wildcards to us
        return [path] if path.exists() else [*map(Path, sorted(glob(str(path))))] or [path]
    files, spectra = sorted(file for file in path.rglob("*") if file.is_file()), []
    for file in files:
        if re.search(SUFFIX, file.name) and not re.match(r"(?i)\.|readme", file.name):
            with file.open("rb") as stream:
                if b"ORIGINALFILE" not in stream.read(300).upper():
                    spectra.append(file)
    if others := [file.suffix for file in {*files} - {*spectra}]:
        print(f"{path}: passed over {len(others)} other files:", *sorted({*others}))
    return spectra


def file_stamp(path: Any) -> Any:
    status = os.stat(path) if os.path.exists(path) else None
    return status and (status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.lru_cache(maxsize=1)
def read_field(path: str, stamp: Any, *cards: tuple[str, Any]) -> Contents:
    return read_contents(path, dict(cards))


@functools.cache
def fingerprint(path: Any, stamp: Any) -> str:
    """What outlasts renaming, packing and edits to FITS headers."""
    with suppress(UsageError), reading(path):
        data = re.sub(rb"(?s)(SIMPLE  |XTENSION)=.{71}(.{80})*?END {77} *", b"", read_bytes(path))
        return "x" + hashlib.sha256(data).hexdigest()[:12]  # never a number
    return "unreadable"


def every_spectrum(row: Row, cards: Cards) -> list[Row]:
    """A bad file stays as one row, to be reported in its turn."""
    with suppress(UsageError), reading(path := row["ORIGINALFILE"]):
        pieces, objects, hdus = read_field(path, file_stamp(path), *cards.items())
        rows = []
        for index, *_ in objects:
            _, flux, _, _, i = pieces[index]
            cells = {"ORIGINALFILE": path, "ID": name_of(flux, i, hdus), INDEX: index}
            if not is_blank(flux.row(i)):
                rows.append(tidy_row(cells))
        if len(rows) < len(objects):
            print(f"{path}: {len(objects) - len(rows)} of {len(objects)} spectra are blank")
        return rows if rows and objects[1:] else [row]
    return [row]


# ---- Measure: whose velocity counts ----


def checked(given: Velocity, measured: Velocity) -> Velocity:
    """A "Z" may be a metallicity, a magnitude or a position."""
    slack = 3 * np.nansum([measured.verr, given.verr]) + 30 * (1 + given.vrel / C)
    if measured.reliable and abs(given.vrel - measured.vrel) < slack:
        return given._replace(template=measured.template, line=measured.line)
    return given._replace(doubt="the spectrum does not bear it out")


def from_table(row: Row, spectrum: Spectrum) -> Velocity | None:
    ours = row if PRINT in row else {}  # a summary
    doubt = ""
    if row["RELIABLE"] is False:
        doubt = ours.get("DOUBT") or "the table says so"
    elif row["RELIABLE"] is None and row["TDR"] < 3:
        doubt = "TDR is under 3"

    basis = ours.get("TEMPLATE", ""), as_float(ours.get("LINE"))
    velocity = Velocity(row["VREL"], row["VERR"], row["TDR"], doubt, *basis)
    if math.isfinite(velocity.vrel):
        return velocity

    z = next((as_float(row[name]) for name in REDSHIFTS if name in row), -1)
    if not z > -0.5:
        return None
    velocity = velocity._replace(vrel=C * z)
    if doubt or row["RELIABLE"]:
        return velocity
    return checked(velocity, measure_velocity(spectrum))


def from_file(spectrum: Spectrum) -> Velocity | None:
    header, flags = spectrum.header, survey_flags(spectrum.header)
    told = {"Z", "REDSHIFT", "VREL"} & {*header.maps[0]}
    cz = C * card(header, "Z", "REDSHIFT")
    cz = cz if told - {"VREL"} else card(header, "VREL", default=cz)
    if not cz > -C / 2 or cz == 0 or spectrum.frame == "rest":  # 0 and -9 are placeholders
        return None

    error = card(header, "VERR", default=C * card(header, "Z_ERR", "ZERR"))
    given = Velocity(cz, error if error > 0 else np.nan, card(header, "TDR"))
    if flags or told:
        return given if all(flags) else given._replace(doubt="its survey does not trust it")
    given = checked(given, measured := measure_velocity(spectrum))
    if given.doubt and measured.reliable:
        spectrum.notes.append(f"the header's z of {cz / C:.5g} is overruled")
        return None
    return given


def with_velocity(row: Row, velocity: Velocity, source: str, frame: str) -> Row:
    figures = (round(value, 2) for value in velocity[:3])
    names = ("VREL", "VERR", "TDR", "DOUBT", "TEMPLATE", "LINE", "SOURCE", "FRAME")
    row = row | dict(zip(names, (*figures, *velocity[3:], source, frame), strict=True))
    return row | {"Z": round(row["VREL"] / C, 7), "RELIABLE": velocity.reliable}


def complete(row: Row, args: Args) -> tuple[Row, Spectrum]:
    """Take a velocity from the table, else the file, else a measurement."""
    path = os.path.abspath(row["ORIGINALFILE"])
    content = fingerprint(path, stamp := file_stamp(path))
    with reading(row["ORIGINALFILE"]):
        contents = read_field(path, stamp, *args.cards.items())
        spectrum = assemble(contents, row.get(INDEX), args.medium)
        source, frame = "measured", spectrum.frame
        # A measurement holds only for the axis on which it was made.
        content += f"-{spectrum.medium[0]}{spectrum.wavelength.mean() + spectrum.correction:.2f}"

        if not args.measure and (velocity := from_table(row, spectrum)):
            source = "reviewer" if row.get("SOURCE") == "reviewer" else "table"
            frame = (row.get(PRINT) and row.get("FRAME")) or "unknown"
            if row.get(PRINT, "")[: None if velocity.template else 13] not in content:
                velocity = velocity._replace(doubt="its data have changed: --measure")
        elif not args.measure and (velocity := from_file(spectrum)):
            source = "file"
            frame = "unknown" if spectrum.correction else frame
        else:
            velocity = measure_velocity(spectrum)

    flux = spectrum.flux[good := spectrum.good]
    noise = np.median(abs(roughness(flux))) if spectrum.noise is None else spectrum.noise[good]
    row = dict(zip(set_aside(row), row.values(), strict=True))
    row |= {name: card(spectrum.header, name) for name in NUMBERS[3:] if math.isnan(row[name])}
    row["MEDIAN_SN"] = round(float(np.median(flux / np.where(noise, noise, np.nan))), 2)
    row["MEDIUM"] = spectrum.medium + ("" if spectrum.medium_stated else " (assumed)")
    row["READING"] = "; ".join(spectrum.notes + [f"set {k}={v}" for k, v in args.cards.items()])
    row |= {"ORIGINALFILE": path, PRINT: content}
    return with_velocity(row, velocity, source, frame), spectrum


# ---- Draw: batches ----


def identity(row: Row) -> str:
    index = "" if INDEX not in row or "-index" in row["ID"] else f"[{row[INDEX]}]"
    return f"{row['ID']}_{row['DETECT']}{index} {os.path.realpath(row['ORIGINALFILE'])!a}"


def png_notes(path: Path) -> dict[Any, Any]:
    with suppress(OSError), Image.open(path) as image:
        return image.info
    return {}


def sheet_paths(rows: list[Row], folder: Path) -> Iterator[Path]:
    """ID_DETECT.png, with -2, -3... if another object has that name."""
    owned, taken = {}, set()
    for path in folder.glob("*.png"):
        owned[png_notes(path).get("Source"), re.sub(r"-\d+$", "", path.stem)] = path
        taken.add(path.stem.lower())

    for row in rows:
        stem = re.sub(r"[^\w.+-]|^\.", "_", row["ID"])[:80] + f"_{row['DETECT']}"
        names = chain([stem], (f"{stem}-{n}" for n in count(2)))
        name = next(name for name in names if name.lower() not in taken)
        path = owned.pop((identity(row), stem), folder / f"{name}.png")
        taken.add(path.stem.lower())
        yield path


OUR_PDF = {"Creator": "spectra_plot"}
own_sheet = functools.cache(Sheet)  # one for each process


def render(args: Args, job: tuple[Row, Any]) -> Row | str:
    """Draw to a PNG or a PDF. Returns the completed row, or its fault."""
    row, target = job
    flags = {k: v for k, v in vars(args).items() if k not in ("paths", "out", "workers")}
    inputs = ascii((file_stamp(__file__), file_stamp(row["ORIGINALFILE"]), row, flags))
    if isinstance(target, Path) and (notes := png_notes(target)).get("Inputs") == inputs:
        return json.loads(notes["Result"])  # drawn already
    try:
        row, spectrum = complete(row, args)
        with reading(row["ORIGINALFILE"]):
            figure = own_sheet().draw(row, spectrum, args)
    except UsageError as error:
        return str(error)

    if isinstance(target, Path):
        notes = {"Source": identity(row), "Inputs": inputs, "Result": json.dumps(row)}
        with atomic(target) as file:
            figure.savefig(file, format="png", metadata=notes, pil_kwargs={"compress_level": 1})
    else:
        target.savefig(figure)
    return row


def render_all(rows: list[Row], out: Path, args: Args) -> Iterator[Row | str]:
    draw = functools.partial(render, args)
    if not out.is_dir():  # with no page, an earlier PDF must stay
        with suppress(EOFError), atomic(out) as file, PdfPages(file, metadata=OUR_PDF) as pages:
            yield from (draw((row, pages)) for row in rows)
            if not pages.get_pagecount():
                raise EOFError
        return

    jobs = list(zip(rows, sheet_paths(rows, out), strict=True))
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    workers = min(args.workers or cores or 1, len(rows), 60)
    if workers < 2:
        yield from map(draw, jobs)
    else:  # they leave Ctrl-C to this process
        with multiprocessing.Pool(workers, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
            yield from pool.imap(draw, jobs)


def run_batch(rows: list[Row], out: Path, args: Args) -> int:
    if out.is_file() and b"/Creator (spectra_plot)" not in out.read_bytes():
        raise UsageError(f"--out {out} is a file that this script did not write")
    summary = (out.parent if out.suffix.lower() == ".pdf" else out) / "summary.csv"
    summary.parent.mkdir(parents=True, exist_ok=True)

    done: list[Row] = []
    for result in tqdm(render_all(rows, out, args), total=len(rows), disable=None):
        if isinstance(result, str):
            tqdm.write(f"skipped {result}", file=sys.stderr)
        else:
            done.append(result)

    untrusted = sum(not row["RELIABLE"] for row in done)
    print(f"{len(done)} of {len(rows)} drawn in {out}, {untrusted} with no trusted velocity")
    if done:
        write_summary(summary, done)
    return len(rows) - len(done)


def write_summary(summary: Path, done: list[Row]) -> None:
    columns = list(dict.fromkeys(chain(GIVEN, ADDED, *done)))
    lines = [columns, *(map(row.get, columns) for row in done)]
    data = as_csv(map(as_cell, line) for line in lines)

    if summary.is_file() and {*summary.read_bytes().splitlines()} - {*data.splitlines()}:
        copies = (f"{summary}{f'.{n}' * (n > 1)}.bak" for n in count(1))
        copy = next(each for each in copies if not os.path.exists(each))
        print("the earlier summary is kept as", shutil.copyfile(summary, copy))
    with atomic(summary) as file:
        file.write(data)


# ---- Review ----

LOW_GRADE = "its grade is low"
KEYS = (
    "n → next   b ← back   ↑↓ smooth   Backspace ungrade   q quit\n"
    "Wrong velocity?   p next peak   z type a z   v type a cz   o original   or click on a line"
)


class Grades:
    """A save changes one row, and keeps every other line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.load()

    def load(self) -> None:
        self.stamp = file_stamp(self.path)
        with reading(self.path):
            text = decode(read_bytes(self.path)) if self.stamp else ""
            self.table = ResultsTable(text or ",".join([*GIVEN, "GRADE"]))
        if "GRADE" not in self.table.names:
            raise UsageError(f"{self.path} has no GRADE column; name another with --grades")

        self.places = defaultdict(list)
        for place, row in self.table.rows.items():
            self.places[row.get(PRINT, "")[:13] or row["ID"]].append(place)

    def find(self, row: Row) -> tuple[int, Row]:
        """The place and row of the same data, even if it was renamed."""
        path = Path(row["ORIGINALFILE"]).resolve()
        content = fingerprint(path, file_stamp(path)) if self.table.rows else ""
        for place in self.places[content] + self.places[row["ID"]]:
            saved = self.table.rows[place]
            was = (self.path.parent / saved["ORIGINALFILE"]).resolve()
            if saved.get(PRINT):
                same = saved["ID"] == row["ID"] or fingerprint(was, file_stamp(was)) != content
            else:  # every night has a spec001.fits
                same = was == path if was.exists() else was.parts[-2:] == path.parts[-2:]
            if same and all(saved.get(name) == row.get(name) for name in ("DETECT", INDEX)):
                return place, saved
        return len(self.table.lines), {}

    def save(self, row: Row) -> None:
        if file_stamp(self.path) != self.stamp:  # somebody else wrote it
            self.load()
        table, (place, saved) = self.table, self.find(row)
        names = set_aside(table.names)
        names += [name for name in dict.fromkeys([*ADDED, *row]) if name not in names]
        lines = [*table.lines] if saved else [*table.lines, []]
        for i in table.rows:
            lines[i] = lines[i] + [""] * (len(names) - len(lines[i]))

        ours = (*GIVEN, *ADDED, INDEX, PRINT, "GRADE") if saved else row
        pairs = zip_longest(names, lines[place], fillvalue="")
        lines[place] = [as_cell(row.get(n), table.decimal) if n in ours else c for n, c in pairs]
        lines[table.start] = names

        with atomic(self.path) as file:
            file.write(as_csv(lines, **table.style))
        table.lines, table.names, table.rows[place] = lines, names, row
        self.places[row[PRINT][:13]].append(place)
        self.stamp = file_stamp(self.path)


class Review:
    """A window that steps through the sheets."""

    def __init__(self, rows: list[Row], args: Args, figure: Figure) -> None:
        self.rows, self.args, self.sheet = list(rows), args, Sheet(figure)
        self.grades = Grades(args.grades)
        self.graded = {identity(row) for row in rows if self.grades.find(row)[1].get("GRADE")}
        self.at = next((i for i, row in enumerate(rows) if identity(row) not in self.graded), 0)
        self.unsaved: dict[str, Velocity | None] = {}  # by identity; None is the original
        self.typed = ""
        self.go(0)

    @property
    def row(self) -> Row:
        """With the reviewer's velocity, if any."""
        saved = self.grades.find(self.original)[1] or self.rows[self.at]
        saved = saved if saved.get(PRINT, "")[:13] in self.original[PRINT] else {}
        chosen = from_table(saved, self.spectrum) if saved.get("SOURCE") == "reviewer" else None
        row = self.original | {"GRADE": saved.get("GRADE", "").removesuffix(".0")}
        if velocity := self.unsaved.get(identity(row), chosen):
            return with_velocity(row, velocity, "reviewer", self.spectrum.frame)
        return row

    def press(self, key: str) -> None:
        if key == "escape":
            self.show()
        elif self.typed:
            self.type(key)
        elif key in self.menu:
            self.choose(self.menu[key])
        elif key in (*GRADES, "backspace"):
            self.save(key if key in GRADES else "")
        elif key in ("n", "right", " ", "b", "left"):
            self.go(-1 if key in ("b", "left") else 1)
        elif key in ("up", "down"):
            self.args.smooth = max(self.args.smooth + (1 if key == "up" else -1), 0)
            self.show()
        elif key in ("z", "v"):
            self.type("z = " if key == "z" else "cz = ")
        elif key in ("p", "o"):
            self.choose(next(self.peaks, None) if key == "p" else None)

    def click(self, event: Any) -> None:
        panels = (self.sheet.main, *self.sheet.zooms)
        if event.inaxes not in panels or event.canvas.widgetlock.locked():
            return

        seen = event.xdata * self.sheet.stretch
        seen = to_vacuum(seen) if self.spectrum.medium == "air" else seen
        menu, prompt = {}, f"At {event.xdata:.0f} is:"
        for key, (name, air) in zip("acdefghijklmrstuwxyABCDEF", self.args.lines, strict=False):
            cz = (C + self.spectrum.correction) * seen / to_vacuum(air) - C
            if cz > MIN_VELOCITY:
                menu[key] = Velocity(float(cz), line=air)
                prompt += f"    {key}: {name} {air:.0f}" + "\n" * (len(menu) == 10)
        self.show(prompt)
        self.menu = menu

    def type(self, key: str) -> None:
        name, _, text = self.typed.partition(" = ")
        cz = as_float(text.replace(",", ".")) * (C if name == "z" else 1)
        if key == "enter" and -C / 2 < cz < 100 * C:
            return self.choose(Velocity(cz))
        typed = self.typed + key * (len(key) == 1 or not name)
        typed = f"{name} = {text[:-1]}" if key == "backspace" else typed
        self.show(f"{typed}_     Type a number, then Enter; Esc cancels")
        self.typed = typed

    def choose(self, velocity: Velocity | None) -> None:
        self.unsaved[identity(self.original)] = velocity and velocity._replace(doubt="")
        self.show()

    def save(self, grade: str) -> None:
        if not grade:
            self.unsaved.pop(identity(self.original), None)
        row, key = self.row | {"GRADE": grade}, identity(self.original)
        doubt = "" if row["SOURCE"] == "reviewer" or row["DOUBT"] == LOW_GRADE else row["DOUBT"]
        if grade not in TRUSTED and (grade or row["SOURCE"] == "reviewer"):
            doubt = doubt or LOW_GRADE
        row |= {"RELIABLE": not doubt, "DOUBT": doubt}

        try:
            self.grades.save(row)
        except (UsageError, OSError) as error:
            return self.show(f"NOT SAVED: {error}")

        self.unsaved.pop(key, None)
        (self.graded.add if grade else self.graded.discard)(key)
        self.go(1 if grade else 0)

    def go(self, step: int) -> None:
        while self.rows:
            self.at = min(max(self.at + step, 0), len(self.rows) - 1)
            row = self.rows[self.at]
            blank = {"VREL": np.nan, "Z": np.nan} if row.get("SOURCE") == "reviewer" else {}
            try:
                self.original, self.spectrum = complete(row | blank, self.args)
                self.peaks = cycle(rank_velocities(self.spectrum))
                return self.show()
            except UsageError as error:
                print(f"skipped {error}", file=sys.stderr)
                del self.rows[self.at]
                step = min(step, 0)
        raise SystemExit(1)

    def show(self, prompt: str = "") -> None:
        row, write = self.row, self.sheet.write
        self.typed, self.menu = "", {}
        canvas: Any = self.sheet.draw(row, self.spectrum, self.args).canvas
        progress = f"{self.at + 1} of {len(self.rows)}, {len(self.graded)} graded"
        verdict = f"grade {row['GRADE']}" if row["GRADE"] else "not graded"
        unsaved = "a grade saves this velocity\n" * (identity(row) in self.unsaved)
        write(SIDE, 0.07, f"{unsaved}{verdict}\n{progress}", 11, color=ACCENT, va="bottom")
        keys = "   ".join(f"{key} {meaning}" for key, meaning in GRADES.items())
        write(LEFT, 0.025, prompt or f"{keys}   |   {KEYS}", color=WARNING if prompt else INK)
        canvas.manager.set_window_title(f"{row['ID']} ({progress}) z = {row['Z']:z.5f}")
        if canvas.toolbar:
            canvas.toolbar.update()  # forget any zoom
        canvas.draw_idle()


def run_review(rows: list[Row], args: Args) -> int:
    from matplotlib import pyplot

    pyplot.rcParams.update({key: [] for key in pyplot.rcParams.find_all("^keymap")})
    pyplot.rcParams["keymap.quit"] = ["q"]
    canvas = pyplot.figure(figsize=SIZE, dpi=96).canvas
    if not canvas.required_interactive_framework:
        raise UsageError("--review needs a display and Tk or Qt; without them, use --out")

    review = Review(rows, args, canvas.figure)
    canvas.mpl_connect("key_press_event", lambda event: review.press(vars(event)["key"] or ""))
    canvas.mpl_connect("button_press_event", review.click)
    pyplot.show()

    print(f"{len(review.graded)} of {len(review.rows)} graded in {args.grades}")
    for name, velocity in review.unsaved.items():
        print(f"not graded since, so not saved: {velocity and velocity.vrel} km/s for {name}")
    return len(rows) - len(review.rows)


# ---- From the flags to the sheets ----


def write_synthetic(path: Path, kind: str, cz: float, snr: float, seed: int = 0) -> Path:
    """A made-up object in the original layout."""
    rng, wave = np.random.default_rng(seed), 4800 + 2.6 * np.arange(1790)
    grid, lines, _, _ = build_profile(kind, 140)
    flux = 1 + np.interp(C * np.log(to_vacuum(wave) / (1 + cz / C)), grid, 1.5 * lines, 0, 0)
    slit, star = (np.exp(-(np.linspace(-4, 4, size) ** 2)) for size in (22, 50))
    images = {"FLUX": flux, "2D": np.outer(slit, flux), "THUMBNAIL": np.outer(star, star)}
    hdus = [fits.ImageHDU(rng.normal(data, 1 / snr), name=name) for name, data in images.items()]
    hdus[0].header.update(CRVAL1=4800, CD1_1=2.6, CTYPE1="AWAV", CUNIT1="A", SPECSYS="HELIOCEN")
    with atomic(path) as file:
        noise = fits.ImageHDU(np.full_like(flux, 1 / snr), name="NOISE")
        fits.HDUList([fits.PrimaryHDU(), *hdus, noise]).writeto(file)
    return path


def run(args: Args) -> int:
    check_cards(args.cards)
    out, index = args.out or Path("sheets"), args.index
    folder = out.parent if out.suffix.lower() == ".pdf" else out
    if not (args.table or args.paths):
        print(f"No input given: writing synthetic spectra to {folder / 'synthetic'}")
        objects = {"cluster": ("cool", 1425, 30), "star": ("cool", -62, 60)}
        objects |= {"galaxy": ("emission", 24_000, 10), "faint": ("cool", 900, 1)}
        for seed, name in enumerate(objects):
            path = folder / "synthetic" / f"synthetic-{name}.fits"
            args.paths.append(write_synthetic(path, *objects[name], seed))

    chosen = {INDEX: int(index)} if index not in (None, "all") else {}
    files = {file.resolve(): file for path in args.paths for file in find_files(path)}
    rows = [tidy_row({"ORIGINALFILE": file, **chosen}) for file in files.values()]
    rows = [chosen | row for row in read_table(args.table)] if args.table else rows
    if not any(os.path.isfile(row["ORIGINALFILE"]) for row in rows):
        raise UsageError(f"found no spectra from {args.table or args.paths[0]}")
    if index == "all":
        fields = ([row] if INDEX in row else every_spectrum(row, args.cards) for row in rows)
        rows = list(chain(*fields))

    skipped = run_batch(rows, out, args) if args.out or not args.review else 0
    if args.smoke:  # and once more from the summary, to a PDF
        rows = read_table(folder / "summary.csv")
        return skipped + run_batch(rows, folder / "pdf" / "smoke.pdf", args)
    return skipped + (run_review(rows, args) if args.review else 0)


class UsageError(ValueError):
    """A bad flag, file or folder."""


@contextmanager
def atomic(path: Path) -> Iterator[Any]:
    """The path holds all of the old file, or all of the new."""
    path = path.resolve()  # write through a link
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        hard_link = path.exists() and path.stat().st_nlink > 1  # only a copy keeps one
        (shutil.copyfile if hard_link else os.replace)(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def main(argv: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for any path
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        if run(parse_args(argv)):
            raise SystemExit(1)
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()
