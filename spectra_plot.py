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

To change it, start at `ROLES` (the column names that it knows), `TEMPLATES` (the lines that measure
a velocity), `LINES` and `ZOOMS` (what is marked and enlarged), `GRADES` or `Sheet` (the drawing).
"""

from __future__ import annotations

import argparse
import bz2
import csv
import functools
import gzip
import io
import itertools
import json
import lzma
import math
import multiprocessing
import os
import re
import shutil
import signal
import string
import sys
import threading
import warnings
import zlib
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from glob import glob
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO, NamedTuple, NoReturn, cast
from unicodedata import normalize

import charset_normalizer
import numpy as np
from astropy import units
from astropy.io import fits
from astropy.table import Table
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial import Chebyshev, Legendre
from PIL import Image, PngImagePlugin
from scipy import fft, ndimage
from tqdm import tqdm

__all__ = ["main", "measure_velocity", "plot_spectrum", "read_spectrum", "read_table"]

Array = np.ndarray
Row = dict[str, Any]  # one object of the results table, keyed by COLUMNS
Cards = Mapping[str, Any]  # header cards that the user sets

C = 299_792.458  # km/s
MAX_BYTES = 200_000_000  # of one file, once unpacked
MIN_PIXELS = 8  # anything shorter is a list of something else

# Angstrom at rest and, as is the custom, in air above 2000 and in vacuum below.
LINES = (
    *[("Hβ", 4861.33), ("Mg b", 5175.0), ("Na D", 5892.0), ("Hα", 6562.8)],  # noqa: RUF001
    *[("Ca II", 8498.02), ("Ca II", 8542.09), ("Ca II", 8662.14)],
    *[("Ca K", 3933.66), ("Ca H", 3968.47), ("Hδ", 4101.73), ("Hγ", 4340.46)],  # noqa: RUF001
    *[("[O II]", 3727.4), ("[O III]", 5006.84), ("[N II]", 6583.45), ("[S II]", 6723.6)],
    *[("Lyα", 1215.67), ("C IV", 1549.06), ("C III]", 1908.73), ("Mg II", 2798.3)],  # noqa: RUF001
    *[("Paβ", 12818.1), ("Paα", 18751.0), ("Brγ", 21655.3)],  # noqa: RUF001
)
ZOOMS = ((5800, 6700), (8400, 8750), (4800, 5300), (3680, 4400), (1170, 1600))  # best first
GRADES = {"1": "bad", "2": "doubtful", "3": "good", "4": "certain"}  # any keys not in KEYS
TRUSTED = ("3", "4")  # the grades that make a reviewer's own velocity RELIABLE

# What a column, an HDU or a row of an image holds, by the words in its name. The first match wins.
ROLES = {
    "mask": r"\w*mask",
    "other": r"(sky|back|bkg)(?!\w* ?sub)\w*|bad\w*|dq|qual\w*|model|cont|continuum"
    r"|resolution|waven\w*|(wav|lam)\w* ?(err|sig|unc)\w*",
    "relative": r"^relative$|(rel|frac)\w* ?(err|sig|unc)\w*",  # an error, as a share of the flux
    "ivar": r"ivar\w*|inv\w* ?var\w*|weight",
    "variance": r"\w*var|variance\w*|stat",
    "error": r"\w*err|err\w*|\w*error|sig|sigma|noise|unc\w*|std\w*|e (flux|flam)|[de]flux",
    "step": r"delta ?(w|lam)\w*|d(w|wave|lam|lambda)|cdelt|step",
    "loglam": r"loglam\w*|logwave\w*|log (lam|wave)\w*",
    "wave": r"wav\w*|awav|lam|lambda\w*|wl|wvl|λ|spectral ?axis",
    "flux": r"flux\w*|flam\w*|fnu|f (lam|lambda|nu)|spec|spectrum|intensity|counts|sci|(sci)?data"
    r"|surf\w* ?bright\w*",
}
# The columns of a table of fibres that may name its objects, best first.
FIBRE_NAMES = ("NAME", "OBJECT", "OBJNAME", "TARGNAME", "TARGET", "TARGETID", "OBJID", "ID")


@dataclass(frozen=True)
class Options:
    """The flags that decide what a sheet shows; parse_args describes them."""

    correct: bool = True
    smooth: float = 1.0
    zooms: Sequence[Sequence[float]] = ()
    lines: Sequence[tuple[str, float]] = LINES
    index: int | None = None
    medium: str | None = None
    measure: bool = False
    cards: Cards = field(default_factory=dict)


def parse_args(argv: list[str] | None = None) -> argparse.Namespace:
    parser = Parser(description=__doc__)
    angstrom = number(float, 1e-3)

    def line(text: str) -> tuple[str, float]:
        label, _, wavelength = text.rpartition("=")
        try:
            return label or wavelength, angstrom(wavelength)
        except ValueError:
            problem = f"{text} is not [NAME=]ANGSTROM; name any files before --lines"
            raise argparse.ArgumentTypeError(problem) from None

    def index(text: str) -> int | str:
        return text if text == "all" else number(int, 0)(text)

    def setting(text: str) -> tuple[str, ...]:
        if found := re.fullmatch(r"((?:\d+:)?[\w-]+)=(.*)", text):
            return found.groups()
        raise argparse.ArgumentTypeError(f"{text} is not KEY=VALUE; name any files before --set")

    flag = parser.add_argument_group("input").add_argument
    flag("paths", nargs="*", type=Path, metavar="FILES_OR_FOLDERS", help="FITS or text spectra")
    flag("--table", type=Path, metavar="CSV", help="a results table that names the files")
    flag("--index", type=index, metavar="N|all", help="which spectrum of a file; else the best")
    cards: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "[HDU:]KEY=VALUE"}
    flag("--set", type=setting, **cards, default=[], help="header cards, over the file's own")
    flag("--medium", choices=["air", "vacuum"], help="for files that do not say; else a guess")
    flag("--measure", action="store_true", help="measure even the velocities that are given")

    flag = parser.add_argument_group("sheet").add_argument
    flag("--smooth", type=number(float, 0, 1000), default=Options.smooth, help="sigma in pixels")
    zoom: dict[str, Any] = {"dest": "zooms", "action": "append", "default": [], "metavar": "AA"}
    flag("--zoom", nargs=2, type=angstrom, **zoom, help="from, to; once or twice")
    flag("--lines", nargs="*", type=line, help="[NAME=]AA at rest in air, in place of LINES")
    flag("--no-correct", action="store_true", help="stay in the observed frame")

    flag = parser.add_argument_group("output").add_argument
    flag("--out", type=Path, help="a folder for PNGs in place of sheets, or NAME.pdf")
    flag("--workers", type=number(int, 1), help="processes that draw PNGs; else one for each core")
    flag("--smoke", action="store_true", help="run every stage on synthetic spectra, in seconds")

    flag = parser.add_argument_group("review").add_argument
    flag("--review", action="store_true", help="grade the sheets in a window")
    flag("--grades", type=Path, default="grades.csv", help="their file")

    args = parser.parse_args(argv)
    if bool(args.paths) + bool(args.table) + args.smoke > 1:
        parser.error("give only one of FILES_OR_FOLDERS, --table and --smoke")
    if len(args.zooms) > 2 or any(low >= high for low, high in args.zooms):
        parser.error("--zoom takes two rising wavelengths, as in --zoom 6400 6700, at most twice")
    if args.out and args.out.suffix.lower() in (".png", ".jpg", ".jpeg", ".svg", ".csv"):
        parser.error("--out takes a folder, which gets one PNG for each spectrum, or NAME.pdf")
    if args.out and (folder := summary_path(args.out).parent).is_file():
        parser.error(f"--out {folder} is a file: name a folder")
    if args.table and (args.table.is_dir() or not args.table.exists()):
        parser.error(f"--table {args.table} is not a file: name a results table")
    return args


# ---- A spectrum ----------------------------------------------------------------------------------


@dataclass
class Spectrum:
    """One spectrum, with every pixel as its file has it; `good` tells which can be believed."""

    wavelength: Array  # Angstrom, ascending, in `medium`
    flux: Array
    noise: Array | None = None  # one sigma
    flux_unit: str = ""
    medium: str = "air"
    medium_stated: bool = False
    assumed_unit: str | None = None
    choice: str = ""  # which one this is, where the file has several
    header_row: Row = field(default_factory=dict)  # the COLUMNS that the file itself fills
    strip: Array | None = None
    slit_heights: dict[int, int] = field(default_factory=dict)  # END_n - START_n, by detection
    thumbnail: Array | None = None
    masked: Array | None = None  # true where the file says that a pixel is bad
    guesses: list[str] = field(default_factory=list)  # what the reader had to assume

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
    """Vacuum wavelength / air wavelength. Below 2000 Angstrom nobody quotes air."""
    s2 = (1e4 / np.maximum(vacuum, 2000)) ** 2
    n = 1 + 8.34254e-5 + 2.406147e-2 / (130 - s2) + 1.5998e-4 / (38.9 - s2)
    return np.where(vacuum > 2000, n, 1.0)


def to_vacuum(air: Any) -> Any:
    return air * refractive_index(air * refractive_index(air))


def roughness(flux: Array) -> Array:
    """Each pixel's departure from its neighbours, bar the next, which resampling correlates."""
    return ndimage.convolve1d(flux, [-1, 0, 2, 0, -1], mode="mirror")


def pixel_scatter(flux: Array) -> Array:
    """Its median is the noise: this is DER_SNR (Stoehr et al. 2008)."""
    return 0.6052 * abs(roughness(flux))


# ---- Velocities ----------------------------------------------------------------------------------


@dataclass
class Template:
    lines: dict[float, float]  # air wavelength: relative strength
    widths: tuple[float, ...]  # sigmas to try, in km/s
    max_redshift: float
    broad: dict[float, float] = field(default_factory=dict)  # 450 km/s wide at any resolution
    bands: dict[float, float] = field(default_factory=dict)  # heads that fade to the red
    emission: bool = False


# fmt: off
TEMPLATES = {
    "cool": Template(  # F, G and K stars, clusters and old galaxies; roughly the Sun's strengths
        {
            3734.87: 1.0, 3749.49: 0.8, 3820.43: 0.7, 3825.88: 0.6, 3832.30: 1.0, 3838.29: 1.1,
            3859.91: 0.7, 3886.28: 0.6, 3933.66: 1.0, 3968.47: 1.0, 4045.81: 0.9, 4063.59: 0.6,
            4071.74: 0.5, 4077.71: 0.4, 4101.73: 1.2, 4132.06: 0.4, 4143.87: 0.5, 4226.73: 1.3,
            4250.50: 0.4, 4260.47: 0.4, 4271.60: 0.8, 4307.90: 0.5, 4325.76: 0.7, 4340.46: 1.2,
            4383.55: 1.2, 4404.75: 0.8, 4415.12: 0.5, 4861.33: 1.5, 4891.20: 0.4, 4920.50: 0.5,
            4957.50: 0.5, 5167.32: 1.1, 5172.68: 1.2, 5183.60: 1.3, 5206.04: 0.4, 5208.42: 0.4,
            5227.00: 0.4, 5269.90: 0.8, 5328.20: 0.6, 5371.49: 0.3, 5405.77: 0.3, 5429.70: 0.3,
            5446.92: 0.3, 5528.41: 0.2, 5889.95: 1.1, 5895.92: 0.9, 6122.22: 0.2, 6162.17: 0.3,
            6562.80: 1.3, 8498.02: 0.6, 8542.09: 1.3, 8662.14: 1.1, 8806.76: 0.2,
        },
        widths=(75, 200), max_redshift=1.1,
        broad={3933.66: 7.0, 3968.47: 6.0, 4304.0: 2.5, 5175.0: 1.5},
    ),
    "hot": Template(  # B and A stars, metal-poor stars and young galaxies
        {
            3797.90: 0.6, 3835.38: 0.8, 3889.05: 1.0, 3933.66: 0.8, 3968.47: 0.6, 3970.07: 1.0,
            4101.73: 1.0, 4340.46: 1.0, 4861.33: 1.0, 6562.80: 1.0, 8498.02: 0.15, 8542.09: 0.3,
            8662.14: 0.3,
        },
        widths=(100,), max_redshift=1.1,
        broad={
            3797.90: 2.0, 3835.38: 3.0, 3889.05: 3.5, 3970.07: 4.0, 4101.73: 3.5, 4340.46: 3.5,
            4861.33: 3.0, 6562.80: 1.5,
        },
    ),
    "M star": Template(
        {
            4226.73: 2.0, 5206.04: 1.0, 5208.42: 1.0, 5889.95: 2.0, 5895.92: 2.0, 6102.72: 0.4,
            6122.22: 0.7, 6162.17: 0.7, 7698.96: 1.0, 8183.26: 0.8, 8194.82: 1.0, 8498.02: 0.3,
            8542.09: 0.7, 8662.14: 0.5,
        },
        widths=(75,), max_redshift=0.004,
        broad={5892.0: 5.0},
        bands={
            4761.0: 0.2, 4954.6: 0.3, 5166.7: 0.3, 5448.2: 0.2, 6158.5: 0.2, 6651.3: 0.07,
            6680.8: 0.07, 6714.5: 0.07, 7054.2: 0.2, 7087.6: 0.17, 7125.5: 0.17, 8432.0: 0.07,
            8859.6: 0.06,
        },
    ),
    "emission": Template(
        {
            3726.03: 1.2, 3728.82: 1.5, 3868.76: 0.2, 4101.73: 0.2, 4340.46: 0.4, 4861.33: 1.0,
            4958.91: 0.5, 5006.84: 1.4, 6548.05: 0.3, 6562.80: 3.0, 6583.45: 1.0, 6716.44: 0.7,
            6730.82: 0.5,
        },
        widths=(75, 180), max_redshift=10, emission=True,
    ),
}
# fmt: on
AIRGLOW = ((5567, 5590), (6296, 6306))  # Angstrom; never used
TELLURIC = ((6862, 6925), (7590, 7690))  # the B and A bands; not used for absorption lines
CELL = 30.0  # km/s: the step of a grid in ln(wavelength), on which a redshift is a shift
REST_GRID = np.arange(math.log(3600), math.log(9100), CELL / C)
MIN_VELOCITY = -3000  # km/s
CORE_WIDTHS = (60, 100, 160, 260, 420, 700)  # km/s: the sigmas that centre a peak


class Velocity(NamedTuple):
    vrel: float = math.nan  # cz in km/s, in the frame of the file's wavelengths
    verr: float = math.nan
    tdr: float = math.nan
    reliable: bool = False


class Signal(NamedTuple):
    """A gridded spectrum: correlate(values, t) / sqrt(correlate(variance, t^2)) is in sigmas."""

    values: Array
    variance: Array


class Peak(NamedTuple):
    score: float  # in sigmas
    support: float  # significance without the strongest features
    tdr: float
    shift: int  # REST_GRID's first cell lies on this cell of the spectrum's grid
    name: str


@functools.cache
def build_template(name: str, width: float, cores_only: bool = False) -> tuple[Array, Array]:
    """The template on REST_GRID, and the cells at which its separate features begin."""
    template = TEMPLATES[name]

    def offset(air: float) -> Array:
        return C * (REST_GRID - np.log(to_vacuum(air)))

    profile = np.zeros_like(REST_GRID)
    broad = {} if cores_only else template.broad
    for lines, sigma in ((template.lines, width), (broad, math.hypot(width, 450))):
        for air, strength in lines.items():
            profile += strength * CELL / sigma * np.exp(-0.5 * (offset(air) / sigma) ** 2)
    for air, depth in template.bands.items():
        profile += depth * (1 + np.tanh(offset(air) / width)) / 2 * np.exp(-abs(offset(air)) / 4000)
    # With no mean of its own, a template is blind to what is left of the continuum.
    profile -= ndimage.gaussian_filter1d(profile, (5 * width if cores_only else 1500) / CELL)

    centres = np.log(to_vacuum(np.array(sorted([*template.lines, *template.bands]))))
    apart = C * np.diff(centres) > max(700, 4 * width)  # a blend is one feature
    starts = np.searchsorted(REST_GRID, [0, *((centres[1:] + centres[:-1]) / 2)[apart]])
    return profile if template.emission else -profile, starts


def running_median(values: Array, window: float) -> Array:
    size = int(np.clip(window, 15, values.size)) | 1
    return ndimage.uniform_filter1d(ndimage.median_filter(values, size), size // 2 | 1)


def inside(wavelength: Array, bands: Iterable[tuple[float, float]]) -> Array:
    return np.any([(low < wavelength) & (wavelength < high) for low, high in bands], axis=0)


def flatten(x: Array, flux: Array, noise: Array) -> tuple[Array, Array]:
    """Each pixel's (flux - continuum) / noise, and its weight."""
    pixel = max(C * np.percentile(np.diff(x), 75), 0.01)  # km/s
    continuum = running_median(flux, 10_000 / pixel)
    residual = flux - continuum
    # Error arrays are often off by a factor, so they give only the noise's shape: its level is
    # the local scatter. That also counts the lines that no template has as noise.
    noise = noise * 1.4826 * running_median(abs(residual / noise), max(40_000 / pixel, 101))
    level = np.hypot(continuum, np.median(noise))
    noise = np.maximum(noise, 1e-3 * level) + 1e-300  # a model spectrum has none
    weight = np.minimum(level / noise, 2 * np.median(level / noise))
    # No line is darker than black: such pixels are badly subtracted sky.
    weight[flux < np.minimum(continuum, 0) - 4 * noise] = 0
    residual /= noise
    weight[residual > 8] = np.median(weight)  # or a bright line, being noisy, would be hollow
    # A cosmic ray is sharper than any line that came through the spectrograph.
    beside = ndimage.maximum_filter(abs(residual), footprint=[1, 0, 1])
    weight[abs(residual) > 3 + 4 * beside] = 0
    return residual, weight


def on_grid(x: Array, residual: Array, weight: Array, emission: bool, limit: float) -> Signal:
    """Share each pixel between its two cells. Unlike interpolation, this counts a gap as nothing.

    Residuals are compressed beyond `limit` sigmas, and cut at 3 where they have the wrong sign.
    """
    residual = limit * np.arcsinh(residual / limit)
    residual = np.maximum(residual, -3) if emission else np.minimum(residual, 3)
    if not emission:
        weight = weight * ~inside(np.exp(x), TELLURIC)
    cell, share = np.divmod((x - x[0]) * C / CELL, 1)
    cells, shares = np.array([cell, cell + 1], int), np.array([1 - share, share])
    sums = (np.bincount(cells.flat, (shares * v).flat) for v in (weight * residual, weight**2))
    return Signal(*sums)


def by_feature(signal: Signal, profile: Array, starts: Array, shifts: Any) -> tuple[Array, Array]:
    """Each feature's correlation at each shift, and its variance: both (shifts, features)."""
    first, count = min(shifts), max(shifts) - min(shifts) + profile.size
    cells = np.arange(first, first + count)
    present = (cells >= 0) & (cells < signal.values.size)
    values, variance = (
        sliding_window_view(array.take(cells, mode="clip") * present, profile.size)
        for array in signal
    )
    height = np.add.reduceat(values * profile, starts, axis=1)
    power = np.add.reduceat(variance * profile**2, starts, axis=1)
    return height, power + 1e-6 * power.max() + 1e-300


def find_peaks(signal: Signal, name: str, width: float, origin: float) -> Iterator[Peak]:
    """The highest peaks of the cross-correlation with one template."""
    profile, starts = build_template(name, width)
    length = fft.next_fast_len(signal.values.size + profile.size, real=True)
    shifts = np.arange(length) - profile.size

    def correlate(data: Array, kernel: Array) -> Array:
        product = fft.rfft(data, length) * fft.rfft(kernel, length).conj()
        return np.roll(fft.irfft(product, length), profile.size)

    power = correlate(signal.variance, profile**2)
    covered = power > 1e-3 * power.max()
    ccf = correlate(signal.values, profile) / np.sqrt(np.where(covered, power, np.inf))

    redshift = np.expm1(origin + shifts * CELL / C)
    allowed = (redshift > MIN_VELOCITY / C) & (redshift < TEMPLATES[name].max_redshift)
    summits = np.flatnonzero(allowed & (ccf > 0) & (ccf == ndimage.maximum_filter1d(ccf, 41)))
    for i in summits[np.argsort(ccf[summits])[-3:]]:
        # One feature fits any line or glitch, and with enough redshifts to try, so do two. So a
        # peak is also judged without its two strongest; or one, among the few shifts of a star.
        (height,), (power,) = by_feature(signal, profile, starts, [shifts[i]])
        others = np.argsort(height)[: -1 if abs(redshift[i]) < 0.002 else -2]
        support = height[others].sum() / math.sqrt(power[others].sum() + 0.01 * power.sum())

        # Tonry and Davis: a true peak is symmetric, so what is antisymmetric about it is noise.
        left, right = (i - np.arange(1000)) % length, (i + np.arange(1000)) % length
        antisymmetric = ((ccf[right] - ccf[left]) / 2)[covered[left] | covered[right]]
        tdr = ccf[i] / (math.sqrt(2) * np.sqrt(np.mean(antisymmetric**2)))
        yield Peak((ccf[i] + support) / 2, support, tdr, shifts[i], name)


def centre_peak(signal: Signal, peak: Peak, width: float) -> tuple[float, float, float]:
    """The significance, exact shift and error of a peak, from line cores of this width alone."""
    profile, starts = build_template(peak.name, width, cores_only=True)
    shifts = peak.shift + np.arange(-8, 9)
    height, power = by_feature(signal, profile, starts, shifts)
    sigmas = height / np.sqrt(power)  # (shifts, features)

    # Weigh each feature by a mean of how strong it should be and how strong it is.
    top = np.argmax(height.sum(axis=1) / np.sqrt(power.sum(axis=1)))
    expected = np.sqrt(power[top]) * abs(height[top].sum()) / power[top].sum()
    weight = np.clip((sigmas[top] + expected) / 2, 0, 3 * expected)
    significance = sigmas[top] @ weight / (np.linalg.norm(weight) or 1)
    # Blends leave any one real line uncertain by some 15 km/s, however strong it is.
    _, (slope_power,) = by_feature(signal, np.gradient(profile), starts, [shifts[top]])
    sharpness = slope_power / power[top]
    weight /= 1 + sharpness * (weight * 15 / CELL) ** 2
    weight /= np.linalg.norm(weight) or 1
    i = 1 + np.argmax(sigmas[1:-1] @ weight)

    # The top of a parabola through three points. Each feature pulls it its own way.
    before, at, after = sigmas[i - 1 : i + 2] * weight
    pull, stiffness = (after - before) / 2, 2 * at - before - after
    if not abs(pull.sum()) < stiffness.sum():  # no top within reach
        return 0.0, peak.shift, 8.0
    nudge = pull.sum() / stiffness.sum()

    # The error is what noise alone would give, or more where the features disagree by more.
    from_noise = np.sum(weight**2 * sharpness)
    from_disagreement = np.sum((pull - nudge * stiffness) ** 2)
    error = math.sqrt(max(from_noise, from_disagreement)) / stiffness.sum()
    return max(significance, 0), shifts[i] + nudge, error


def rank_velocities(spectrum: Spectrum) -> Iterator[Velocity]:
    """The peaks of a blind cross-correlation with every template, best first."""
    usable = np.flatnonzero(spectrum.good & ~inside(spectrum.wavelength, AIRGLOW))[3:-3]
    if usable.size < 100:
        return
    wavelength, flux = spectrum.wavelength[usable], spectrum.flux[usable]
    noise = np.ones_like(flux) if spectrum.noise is None else spectrum.noise[usable]
    x = np.log(wavelength if spectrum.medium == "vacuum" else to_vacuum(wavelength))
    origin = x[0] - REST_GRID[0]  # ln(1 + z) at a shift of zero
    residual, weight = flatten(x, flux, noise)

    peaks: list[Peak] = []
    for name, template in TEMPLATES.items():
        signal = on_grid(x, residual, weight, template.emission, limit=4)
        for width in template.widths:
            peaks += find_peaks(signal, name, width, origin)
    if not peaks:
        return
    best = max(peaks)
    rival = max((peak.score for peak in peaks if abs(peak.shift - best.shift) > 20), default=0)

    stands_out = best.tdr > 6 and best.score > 6 and best.score > 1.6 * rival
    if not stands_out:  # as a guess, a star at rest is likelier than a galaxy that fits no better
        still = (peak for peak in peaks if abs(origin * C + peak.shift * CELL) < 600)
        best = max((peak for peak in still if peak.score > 0.8 * best.score), default=best)

    while peaks:
        signal = on_grid(x, residual, weight, TEMPLATES[best.name].emission, limit=300)
        heights, shifts, errors = np.array([centre_peak(signal, best, w) for w in CORE_WIDTHS]).T
        # Average the widths that fit well. The best of them is too broad: it follows the wings.
        weights = (heights >= 0.7 * heights.max()) / errors**2
        stretch = math.exp(origin + np.average(shifts, weights=weights) * CELL / C)  # 1 + z
        error = CELL * float(np.average(errors, weights=weights))  # km/s at rest
        reliable = stands_out and best.support > 3 and error < 50
        yield Velocity(C * (stretch - 1), error * stretch, float(best.tdr), bool(reliable))

        peaks = [peak for peak in peaks if abs(peak.shift - best.shift) > 20]
        best, stands_out = max(peaks, default=best), False


def measure_velocity(spectrum: Spectrum) -> Velocity:
    """The best peak, and whether it is real."""
    return next(rank_velocities(spectrum), Velocity())


# ---- The sheet -----------------------------------------------------------------------------------

SIZE, DPI = (40 / 3, 7.5), 120  # 1600 x 900 pixels
LEFT, RIGHT, TOP = 0.06, 0.79, 0.84  # of the plots, as fractions of the sheet
INK, GREY, FAINT = "#14213d", "#5f6b7a", "#c3cad4"
NOISE, TINT, ACCENT, WARNING = "#e9a03b", "#eaf3f7", "#12809b", "#c2410c"


class Curve(NamedTuple):
    """What is drawn: wavelength in the frame shown, then smoothed flux and noise, NaN in gaps."""

    x: Array
    flux: Array
    noise: Array
    calm: Array  # the flux without its spikes and noisy stretches, which sets the y range

    @property
    def limits(self) -> Array:
        return self.x[np.isfinite(self.flux)][[0, -1]]

    def between(self, low: float, high: float) -> Curve:
        first, last = np.searchsorted(self.x, (low, high))
        return Curve(*(array[max(first - 1, 0) : last + 1] for array in self))

    def covers(self, x: Any) -> Array:
        return np.interp(x, self.x, np.isfinite(self.flux), left=0, right=0) > 0.5


def calmed(flux: Array, noise: Array | None) -> Array:
    """The flux with a median over its spikes, and NaN where there is little but noise."""
    if noise is None:
        noise = ndimage.maximum_filter1d(ndimage.median_filter(pixel_scatter(flux), 51), 25)
    calm = ndimage.median_filter(flux, 5)
    bright = (ndimage.median_filter(flux - 3 * noise, 51) > 0) | (calm > 15 * noise)
    return np.where((noise <= 3 * np.median(noise)) | bright, calm, np.nan)


def smoothed(spectrum: Spectrum, sigma: float, stretch: float) -> tuple[Curve, int]:
    """The curve to draw, and the power of ten that was taken out of its flux."""
    good, x = spectrum.good, spectrum.wavelength / stretch
    flux, noise, calm = curves = np.full((3, x.size), np.nan)
    flux[good] = spectrum.flux[good]
    if spectrum.noise is not None:
        noise[good] = spectrum.noise[good]
    calm[good] = calmed(flux[good], None if spectrum.noise is None else noise[good])
    calm[inside(spectrum.wavelength, AIRGLOW)] = np.nan

    blur = functools.partial(ndimage.gaussian_filter1d, sigma=max(sigma, 0.01))
    for values in (flux, calm):  # a gap neither spreads nor drags its edges to zero
        known = np.isfinite(values)
        values[known] = blur(np.nan_to_num(values))[known] / blur(known.astype(float))[known]
    power = math.floor(math.log10(np.nanpercentile(abs(flux), 75) or 1))
    power = 0 if -2 <= power <= 3 else power

    # A jump in wavelength is a gap too, and a NaN keeps the line from crossing it.
    step = np.diff(x)
    jumps = np.flatnonzero(step > 5 * ndimage.percentile_filter(step, 70, 11))
    x = np.insert(x, jumps + 1, x[jumps] + step[jumps] / 2)
    return Curve(x, *np.insert(curves / 10.0**power, jumps + 1, np.nan, axis=1)), power


def flux_range(curve: Curve, reach: float) -> tuple[float, float]:
    """Limits that hold the bulk of the pixels, and lines up to `reach` times as far again."""
    calm = curve.calm if np.isfinite(curve.calm).any() else curve.flux
    least, low, middle, high, most = np.nanpercentile(calm, (0, 2, 50, 98, 100))
    span = (high - low) or abs(high) or 1
    # The median blunted real lines too, so allow them twice their calm height.
    top = min(np.nanmax(curve.flux), 2 * most - middle, high + reach * span)
    bottom = max(np.nanmin(curve.flux), 2 * least - middle, min(low, 0) - span / 4)
    margin = 0.1 * max(top - bottom, span)
    return bottom - margin, top + margin


def choose_zooms(curve: Curve, asked: Any, usual: Any, lines: list[float]) -> list[Any]:
    """Up to two windows. One that the spectrum does not cover gives way to one on a line."""
    first, last = curve.limits

    def coverage(low: float, high: float) -> float:
        return float(curve.covers(np.linspace(low, high, 200)).mean())

    zooms = [zoom for zoom in asked if coverage(*zoom) > 0]
    half = (last - first) / 12
    for low, high in [*usual, *((line - half, line + half) for line in lines)]:
        useful = coverage(low, high) > 0.6 and high - low < (last - first) / 2
        has_line = any(low < line < high for line in lines) or not lines
        free = all(high < other[0] or low > other[1] for other in zooms)
        if useful and has_line and free and len(zooms) < (len(asked) or 2):
            zooms.append((max(low, first), min(high, last)))
    return sorted(zooms, key=min)


def signal_to_noise(spectrum: Spectrum) -> float:
    flux = spectrum.flux[spectrum.good]
    if spectrum.noise is not None:
        return float(np.median(flux / spectrum.noise[spectrum.good]))
    return float(np.median(flux)) / (float(np.median(pixel_scatter(flux))) or math.nan)


def flux_label(unit: str, power: int) -> str:
    unit = re.sub(r"(?i)^flux *\((.*)\)$", r"\1", unit)
    unit = f"10^{power} {unit}" if power else unit
    unit = re.sub(r"(?i)\b1(\.0)?e(-?\d+)", r"10^\2", unit)
    unit = re.sub(r"(?i)\bang(stroms?)?\b", "Å", unit)
    raised = str.maketrans("0123456789-+", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺")
    unit = re.sub(r"(\^|\*\*)\(?([-+]?\d+)\)?", lambda m: m[2].translate(raised), unit)
    return f"Flux ({unit.strip()[:40]})" if unit else "Flux"


class Sheet:
    """A figure that can be drawn on again and again: making axes costs more than filling them."""

    def __init__(self, figure: Figure | None = None) -> None:
        self.figure = figure or FigureCanvasAgg(Figure(SIZE, DPI)).figure
        names = ("main", "blue zoom", "red zoom", "observed", "strip", "thumbnail")
        axes = [self.figure.add_axes((0, 0, 1, 1), label=name) for name in names]
        self.main, *self.zooms, self.observed, self.strip, self.thumbnail = axes
        for ax in axes:
            ax.set_autoscale_on(False)
            ax.tick_params(labelsize=9, colors=GREY, length=3)
            ax.ticklabel_format(useOffset=False, style="plain")
            ax.spines[:].set_color(FAINT)
            ax.spines[["top", "right"]].set_visible(False)
            ax.xaxis.set_major_locator(MaxNLocator(6 if ax in self.zooms else 9, steps=[1, 2, 5]))
            ax.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5]))
            # Left to place its labels, even empty ones, an axes measures every tick again.
            ax.set_title("", y=1)
            ax.yaxis.set_label_coords(-0.052, 0.5)
        self.observed.xaxis.tick_top()
        self.observed.yaxis.set_visible(False)
        self.strip.set_axis_off()
        self.thumbnail.set_axis_off()

    def write(self, x: float, y: float, text: str, size: float = 10, **style: Any) -> Text:
        style.setdefault("color", GREY)
        return self.figure.text(x, y, text, size=size, va="center", parse_math=False, **style)

    def place(self, ax: Axes, left: float, bottom: float, right: float, top: float) -> None:
        ax.set_position((left, bottom, right - left, top - bottom))
        ax.xaxis.set_label_coords(0.5, -0.036 / (top - bottom))
        ax.set_visible(True)

    def draw(self, row: Row, spectrum: Spectrum, options: Options) -> Figure:
        self.figure.texts.clear()
        for ax in self.figure.axes:
            ax.set_visible(False)
            for artist in (*ax.lines, *ax.collections, *ax.patches, *ax.texts, *ax.images):
                artist.remove()

        known = math.isfinite(row["VREL"])
        shift = 1 + row["VREL"] / C if known else 1.0
        # A rejected velocity moves the line marks only: it may be wrong by any amount.
        at_rest = known and options.correct and not row["rejected"]
        self.stretch = stretch = shift if at_rest else 1.0  # observed / shown wavelength
        curve, power = smoothed(spectrum, options.smooth, stretch)

        lines = []
        for label, air in options.lines:  # they go to the file's medium, never the data to theirs
            seen = to_vacuum(air) * shift
            x = (seen / refractive_index(seen) if spectrum.medium == "air" else seen) / stretch
            if curve.covers(x):
                lines.append((label, float(x)))
        usual = np.array(ZOOMS) * shift / stretch
        zooms = choose_zooms(curve, options.zooms, usual, [x for _, x in lines])

        top = TOP if at_rest else TOP + 0.04
        if at_rest:
            self.place(self.observed, LEFT, top, RIGHT, top + 1e-6)
            self.observed.set_xlim(*curve.limits * stretch)
            self.write(RIGHT, top + 0.045, "observed, Å", 9, ha="right")
        if spectrum.strip is not None:
            self.place(self.strip, LEFT, top - 0.09, RIGHT, top - 0.005)
            self.draw_strip(spectrum, row["DETECT"], curve.limits, stretch)
            top -= 0.09
        top -= 0.055 if lines else 0.01  # room for their labels
        self.place(self.main, LEFT, 0.44 if zooms else 0.11, RIGHT, top)
        self.draw_curve(self.main, curve, curve.limits)
        self.draw_lines(self.main, lines, row["RELIABLE"])
        for i, (ax, zoom) in enumerate(zip(self.zooms, zooms, strict=False)):
            width = (RIGHT - LEFT + 0.045) / len(zooms)
            self.place(ax, LEFT + i * width, 0.085, LEFT + (i + 1) * width - 0.045, 0.31)
            self.draw_curve(ax, curve, zoom)
            self.draw_lines(ax, lines, row["RELIABLE"])
            self.main.axvspan(*zoom, color=TINT, lw=0, zorder=0)

        frame = "Rest" if at_rest else "Observed"
        medium = f"{spectrum.medium}, {'stated' if spectrum.medium_stated else 'assumed'}"
        unit = f"; file's unit assumed: {spectrum.assumed_unit}" if spectrum.assumed_unit else ""
        self.main.set_xlabel(f"{frame} wavelength in Å  ({medium}{unit})", color=INK)
        self.main.set_ylabel(flux_label(spectrum.flux_unit, power), color=INK, parse_math=False)
        self.draw_heading(row, spectrum, options.smooth, options.cards)
        self.draw_facts(row, spectrum)
        return self.figure

    def draw_curve(self, ax: Axes, curve: Curve, limits: Any) -> None:
        x, flux, noise, _ = curve = curve.between(*limits)
        if ax is self.main:
            low, high = flux_range(curve, reach=3)
            # Show zero, and with it the noise, unless that would flatten the spectrum.
            low = min(low, 0) if low < 3 * (high - low) else low
            ax.plot(x, noise, color=NOISE, lw=0.7, label="noise")
        else:
            low, high = flux_range(curve, reach=50)
            ax.fill_between(x, flux - noise, flux + noise, color=NOISE, alpha=0.3, lw=0)
        if low < 0 < high:
            ax.axhline(0, color=FAINT, lw=0.8, zorder=1)
        ax.plot(x, flux, color=INK, lw=0.6 if x.size > 1200 else 0.9, label="flux")
        ax.set(xlim=limits, ylim=(low, high))

    def draw_lines(self, ax: Axes, lines: list[tuple[str, float]], trusted: bool) -> None:
        """Mark the lines, and label them in two rows above the panel, first come first served."""
        (low, high), box = ax.get_xlim(), ax.get_position()
        shown = [(label, x) for label, x in lines if low < x < high]
        style: dict[str, Any] = {"color": ACCENT, "transform": ax.get_xaxis_transform()}
        marks = [((x, 0), (x, 1)) for _, x in shown]
        dashes = "-" if trusted else "--"
        ax.add_artist(LineCollection(marks, alpha=0.4, lw=0.8, ls=dashes, zorder=1, **style))

        style |= {"transform": self.figure.transFigure, "size": 8.5, "ha": "center"}
        placed: list[tuple[float, float, str]] = []
        for label, wavelength in shown:
            x = box.x0 + box.width * (wavelength - low) / (high - low)
            near = [p for p in placed if abs(x - p[0]) < 0.0026 * (len(label) + len(p[2]) + 1)]
            free = {box.y1 + 0.008, box.y1 + 0.03} - {y for _, y, _ in near}
            if free and label not in [other for _, _, other in near]:
                placed.append((x, min(free), label))
                ax.text(*placed[-1], parse_math=False, **style)

    def draw_strip(self, spectrum: Spectrum, detect: int, limits: Array, stretch: float) -> None:
        assert spectrum.strip is not None
        rows, columns = spectrum.strip.shape
        # An image has even columns, which the wavelengths need not be.
        even = np.linspace(limits[0], limits[1], columns) * stretch
        nearest = np.interp(even, spectrum.wavelength, np.arange(columns)).round().astype(int)
        self.show(self.strip, spectrum.strip[:, nearest], (*limits, 0, rows), "auto")

        # The strip was cut five rows either side of the window, which also tells whose it is.
        heights = spectrum.slit_heights
        height = rows - 10 if rows - 10 in heights.values() else heights.get(detect, 0)
        for y in (5, 5 + height) if height else ():
            self.strip.axhline(y, color="#5fd4f0", lw=0.9, ls=(0, (5, 4)))

    def show(self, ax: Axes, image: Array, extent: Any, aspect: Any) -> None:
        values = image[np.isfinite(image)]
        low, high = np.percentile(values, (2, 99.5)) if values.size else (0, 1)
        style: dict[str, Any] = {"cmap": "magma", "origin": "lower", "interpolation": "none"}
        ax.imshow(image, vmin=low, vmax=high, extent=extent, aspect=aspect, **style)
        ax.set(xlim=extent[:2], ylim=extent[2:])

    def draw_heading(self, row: Row, spectrum: Spectrum, smooth: float, cards: Cards) -> None:
        title = f"{row['ID'][:100]}_{row['DETECT']}"
        self.write(LEFT, 0.965, title, min(18, 1050 / len(title)), color=INK, weight="bold")
        notes = (
            Path(row["ORIGINALFILE"]).name[:80],
            spectrum.choice and f"one of several spectra: {spectrum.choice}",
            f"smoothed by {smooth:g} px" if smooth else "",
            "no error array" if spectrum.noise is None else "noise in amber",
        )
        self.write(LEFT, 0.929, "  ·  ".join(filter(None, notes)), 9.5)
        doubts = [f"guessed: {guess}" for guess in spectrum.guesses]
        doubts += [f"set: {key}={value}" for key, value in cards.items()]
        self.write(LEFT, 0.903, "  ·  ".join(doubts), 9.5, color=WARNING)
        if math.isfinite(row["VREL"]) and not row["RELIABLE"]:
            badge = {"boxstyle": "round,pad=0.45", "color": WARNING}
            self.write(0.83, 0.95, "UNTRUSTED VELOCITY", 11, color="w", weight="bold", bbox=badge)

    def draw_facts(self, row: Row, spectrum: Spectrum) -> None:
        left, right, y = 0.825, 0.975, TOP
        if spectrum.thumbnail is not None:
            y -= (right - left) * SIZE[0] / SIZE[1]
            self.place(self.thumbnail, left, y, right, TOP)
            rows, columns = spectrum.thumbnail.shape
            self.show(self.thumbnail, spectrum.thumbnail, (0, columns, 0, rows), "equal")
            y -= 0.03

        def figure(value: float, digits: int, unit: str = "") -> str:
            return f"{value:z.{digits}f}{unit}" if math.isfinite(value) else ""

        digits = 1 if row["VERR"] < 10 else 0
        velocity = figure(row["VREL"], digits, " km/s")
        origin = "measured" if row["SOURCE"] == "measured" else f"from the {row['SOURCE']}"
        colour = INK if row["RELIABLE"] else WARNING
        self.write(left, y - 0.015, velocity or "no velocity", 17, color=colour, weight="bold")
        caption = f"cz, {origin}" if velocity else "none measurable"
        self.write(left, y - 0.055, caption)

        facts = {
            "error": figure(row["VERR"], digits, " km/s"),
            "z": figure(row["VREL"] / C, 5),
            **{name: figure(row[name], 1) for name in ("TDR", "SN1", "SN2")},
            "SG": figure(row["SG"], 0 if row["SG"] % 1 == 0 else 2),
        }
        if not (facts["SN1"] or facts["SN2"]):
            facts["median S/N"] = figure(signal_to_noise(spectrum), 1)
        for i, (name, value) in enumerate(item for item in facts.items() if item[1]):
            self.write(left, y - 0.115 - 0.042 * i, name, 11)
            self.write(right, y - 0.115 - 0.042 * i, value, 11, color=INK, ha="right")


def plot_spectrum(
    result: Any, correct: bool = True, interactive: bool = False, **options: Any
) -> Figure:
    """The sheet for one row of a results table: a dict, a pandas or astropy row, or a path.

    `correct` draws it in the rest frame, and `interactive` also shows it in a window.
    The other options are the fields of Options, such as smooth=3 or measure=True.
    """
    if isinstance(result, str | Path):
        result = {"ORIGINALFILE": result}
    cells = result._asdict() if hasattr(result, "_asdict") else dict(result)
    settings = Options(correct, **options)
    row, spectrum = complete(tidy_row(cells), settings)
    if not interactive:
        return Sheet().draw(row, spectrum, settings)  # unknown to pyplot, so it needs no closing
    from matplotlib import pyplot

    figure = Sheet(pyplot.figure(figsize=SIZE)).draw(row, spectrum, settings)
    pyplot.show()
    return figure


# ==== Nothing below this line needs reading in order to change what is above it ==================

# ---- Wavelength axes -----------------------------------------------------------------------------

# In a CTYPE, a unit or a column's name.
NOT_WAVELENGTH = re.compile(
    r"(?i)\b(vrad|vopt|[vf]elo?|freq|ener|wavn|waven|zopt|beta|time|[mbh]?jd|phase|chan|deg)"
    r"|(hz|ev|/s|m-1)\b"
)
SET_AXIS = "--set CRVAL1=FIRST CDELT1=STEP CRPIX1=1 CUNIT1=Angstrom"


class Axis(NamedTuple):
    angstrom: Array
    medium: str | None  # None where the file does not say
    assumed_unit: str | None  # None where the file does say


class Header(ChainMap[str, Any]):
    """The cards of HDU `number`, under those that the user set for it or for all."""

    def __init__(self, own: Any, cards: Cards, number: int = 0) -> None:
        prefix = f"{number}:"
        self.told = {key.upper().removeprefix(prefix): cards[key] for key in cards}
        super().__init__(self.told, own)
        for key, value in self.told.items():
            if re.match("CR|CD|PC|LT|COEFF", key) and value != "" and math.isnan(as_float(value)):
                raise UsageError(f"--set {key}={value} needs a number")

    def __getitem__(self, key: str) -> Any:
        with suppress(fits.VerifyError):  # a card that cannot be parsed counts as missing
            return super().__getitem__(key)


def as_float(value: Any) -> float:
    """A header card as a float, or NaN if it is missing, text or a placeholder."""
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool) and float(value) not in (-999, -9999):
            return float(value)
    return math.nan


def card(header: Any, *keys: str, default: float = math.nan) -> float:
    """The first of these cards that holds a number."""
    values = (as_float(header.get(key)) for key in keys)
    return next(filter(math.isfinite, values), default)


def text_card(header: Any, *keys: str) -> str:
    """The first of these cards that holds anything."""
    values = (header.get(key) for key in keys)
    return next((str(value).strip() for value in values if value not in (None, "")), "")


def make_axis(values: Array, unit: str, label: str, k: int = 1) -> Axis:
    """Convert to Angstrom. The label (a CTYPE, a column's name) may give the unit and medium."""
    values, mend = np.asarray(values, float), f"--set CUNIT{k}=UNIT gives the right one"
    if role(label) == "loglam":
        values, unit = 10**values, "Angstrom"
    words = set(re.findall(r"[^\W\d_]+", f"{unit or label} ".lower()))
    scales = {
        1.0: {"a", "aa", "å", "ang", "angs", "angstrom", "angstroms", "angstroem", "ångström"},
        10.0: {"nm", "nanometer", "nanometers", "nanometre", "nanometres"},
        1e4: {"um", "µm", "μm", "mu", "micron", "microns", "micrometer", "micrometers"},
    }
    scale = next((scale for scale, names in scales.items() if words & names), None)
    if unit and (scale is None or re.search(r"\d", unit)):  # m, 0.1 nm, km/s and the like
        try:
            scale = units.Unit(unit.lower() if unit.isupper() else unit).to("Angstrom")
        except ValueError as error:  # a unit that nobody knows counts as a missing one
            foreign = NOT_WAVELENGTH.search(unit) or "pix" in unit.lower()
            if foreign or isinstance(error, units.UnitConversionError):
                raise UsageError(f"its unit, {unit}, is not a wavelength; {mend}") from None

    known = values[np.isfinite(values) & (values > 0)]
    if known.size < MIN_PIXELS or np.ptp(known) == 0:
        raise UsageError(f"its wavelengths are missing or all the same; {SET_AXIS} gives some")
    if known.min() == 1 and np.all(np.diff(known) == 1):
        raise UsageError(f"its axis is pixel numbers, 1, 2, 3...; {SET_AXIS} calibrates it")

    assumed = None
    if scale is None and known.min() > 3.3 and known.max() < 4.2:  # far commoner than the L band
        values, scale, assumed = 10**values, 1.0, "log10 Angstrom"
    elif scale is None:
        ranges = [(912, 3e5, "Angstrom"), (200, 912, "nm"), (0.2, 30, "um"), (1e-8, 3e-5, "m")]
        middle = np.median(known)
        assumed = next((name for low, high, name in ranges if low <= middle < high), None)
        if assumed is None:
            raise UsageError(f"its axis has no unit, and {middle:.4g} suggests none; {mend}")
        scale = units.Unit(assumed).to("Angstrom")

    medium = None
    if re.search(r"(?<![a-z])(air|awav)|obs\.atmos", label.lower()):
        medium = "air"
    elif "vac" in label.lower():
        medium = "vacuum"
    return Axis(values * scale, medium, assumed)


def iraf_text(header: Header, axis: int) -> str:
    """IRAF cuts a long string into cards of 68 characters, whose trailing blanks matter."""
    keys = (f"WAT{axis}_{n:03}" for n in itertools.count(1))
    return "".join(str(header[key]).ljust(68) for key in itertools.takewhile(header.get, keys))


def iraf_unit(header: Header, axis: int = 1) -> str:
    found = re.search(r"units\s*=\s*(\S+)", iraf_text(header, axis))
    return found[1] if found else ""


def says_wavelength(header: Header, k: int) -> bool:
    labels = f"{text_card(header, f'CTYPE{k}')} {iraf_text(header, k)}"
    return bool(re.search(r"(?i)(^|label\s*=\s*)(wave(?!n)|awav|lambda)|angstrom", labels))


def spectral_axis(header: Header, dimensions: int) -> int:
    """The FITS axis that says it is wavelength, or else DISPAXIS, or else the first."""

    def evidence(k: int) -> tuple[bool, bool]:
        # A spectrum that was extracted and calibrated along its rows may keep its frame's DISPAXIS.
        this, first = (card(header, f"CRVAL{n}", default=0) not in (0, 1) for n in (k, 1))
        return says_wavelength(header, k), card(header, "DISPAXIS") == k and (this or not first)

    return max(range(1, dimensions + 1), key=evidence)


def header_axis(header: Header, k: int, size: int) -> Axis:
    """The wavelengths along FITS axis k, from the standard's cards or IRAF's."""
    ctype = text_card(header, f"CTYPE{k}", "CTYPE").upper()
    unit = text_card(header, f"CUNIT{k}", "CUNIT")
    stale = re.match("(?i)pix|deg|arcsec", unit) and says_wavelength(header, k)
    if stale or not unit:  # a calibration often leaves the unit of the raw frame behind
        unit = iraf_unit(header, k)
    mend = f"if that is wrong, --set CTYPE{k}=LINEAR"
    if re.match(r"RA\b|DEC\b|[GE]L(ON|AT)", ctype):
        raise UsageError(f"it is an image of the sky, not a spectrum; {mend}")
    if NOT_WAVELENGTH.search(ctype):
        raise UsageError(f"its axis is {ctype} in {unit or 'no unit'}, not a wavelength; {mend}")
    if re.match(r"(WAVE|AWAV)-(TAB|GR.|.2.)", ctype):
        raise UsageError(f"its {ctype} axis is not supported: resample it; {mend}")

    start = card(header, f"CRVAL{k}", "CRVAL", "COEFF0")
    step = card(header, f"CDELT{k}", "CDELT", "COEFF1") * card(header, f"PC{k}_{k}", default=1)
    step = card(header.told, f"CDELT{k}", default=card(header, f"CD{k}_{k}", default=0)) or step
    flat = card(header, "NAXIS2") > 1
    counts_pixels = step in (1, 2, 4) and (0 <= start <= step or (ctype + unit == "PIXEL" and flat))
    square_pixels = abs(step) < 0.01 and abs(step) == abs(card(header, "CD2_2", "CDELT2"))
    if not math.isfinite(start + step) or counts_pixels or (square_pixels and not ctype + unit):
        mend = SET_AXIS.replace("1=", f"{k}=")
        raise UsageError(f"it is a plain image, with no wavelength axis; {mend} gives one")
    # The standard's default for CRPIX is 0, but the programs that leave it out mean 1.
    offset = step * (np.arange(1, size + 1) - card(header, f"CRPIX{k}", "CRPIX", default=1))

    # A -LOG axis starts at a wavelength by the standard, but at a logarithm in many programs.
    says_log = "LOG" in ctype and not re.match("(?i)um|mic", unit)
    if 2 < start < 5 and (says_log or card(header, "DC-FLAG") == 1 or "COEFF0" in header):
        values, unit = 10 ** (start + offset), unit or "Angstrom"
    elif 5 < start < 12 and says_log:
        values = np.exp(start + offset)
    elif ctype.endswith("-LOG"):
        values = start * np.exp(offset / start)
    else:
        values = start + offset

    # Only the standard's own types carry its meanings: WAVE-WAV and WAVELENGTH do not.
    standard = {"WAVE": "vacuum", "AWAV": "air"}.get(ctype.removesuffix("-LOG"), "")
    if standard and not unit and abs(start) < 1e-3:  # a larger value is not the standard's metres
        unit = "m"
    return make_axis(values, unit, f"CTYPE: {ctype} {standard}", k)


def multispec_orders(header: Header, shape: tuple[int, ...]) -> list[str]:
    """The specN of each line of an image. N counts the lines before any slicing."""
    specs = dict(re.findall(r'spec(\d+)\s*=\s*"([^"]*)"', iraf_text(header, 2)))
    lines = np.arange(1, shape[-2] + 1 if len(shape) > 1 else 2)
    # An image that is one line of another: "1 0 0 2" is axis 1, then no axis but line 2 from 0.
    if (mapping := text_card(header, "WAXMAP01").split())[2:3] == ["0"]:
        lines = np.array([int(mapping[3]) + 1])
    lines = (lines - card(header, "LTV2", default=0)) / (card(header, "LTM2_2", default=0) or 1)
    numbers = [f"{line:.0f}" for line in lines]
    if set(numbers) <= set(specs):
        return [specs[n] for n in numbers]
    if len(specs) == len(lines):  # LTV2 is left over from trimming the raw frame
        return list(specs.values())
    raise UsageError(f"WAT2 has no spec{max({*numbers} - {*specs})}; --set LTV2=-LINES_CUT_OFF")


def multispec_axis(header: Header, order: str, size: int) -> Axis:
    """An order is "ap beam dtype w1 dw nw z low high [weight offset function]..."."""
    pixel = np.arange(1, size + 1) - card(header, "LTV1", default=0)
    pixel = pixel / card(header, "LTM1_1", default=1)
    _, _, dtype, start, step, _, z, _, _, *rest = map(float, order.replace("D", "E").split())
    if dtype < 0:
        raise UsageError(f"its orders have no calibration (dtype -1); {SET_AXIS} gives one")
    values = np.zeros(size) if dtype == 2 else start + step * (pixel - 1)
    if dtype == 1 and start < 20:
        values = 10**values
    while dtype == 2 and rest:
        weight, offset, kind, pieces, low, high, *rest = rest
        if kind not in (1, 2, 3, 4):
            raise UsageError(f"IRAF's function type {kind:g} is not supported; run dispcor")
        count = int(pieces) + {3: 3, 4: 1}.get(int(kind), 0)
        terms, rest = rest[:count], rest[count:]
        if kind <= 2:
            curve = (Chebyshev if kind == 1 else Legendre)(terms, domain=(low, high))(pixel)
        else:
            from scipy.interpolate import BSpline  # slow to import and seldom needed

            degree, norm = (3, 6) if kind == 3 else (1, 1)
            spline = BSpline(np.arange(-degree, count + 1), terms, degree)
            curve = norm * spline((pixel - low) / (high - low) * pieces)
        values += weight * (offset + curve)
    return make_axis(values / (1 + z), header.told.get("CUNIT1") or iraf_unit(header), "")


# ---- Which array is which ------------------------------------------------------------------------

NOISE_POWERS = {"error": 1.0, "variance": 0.5, "ivar": -0.5, "relative": 1.0}
NAMELESS = re.compile(r"(col|column|row|HDU) ?\d+")


@dataclass(eq=False)
class Part:
    """One array of a file, as it lies there: a column, an image or a band of an image."""

    name: str
    values: Array
    unit: str
    header: Header
    kind: str | None  # a key of ROLES
    axis: int = 1  # the FITS axis along which its pixels run
    guess: str = ""  # what was assumed of it, for the sheet

    @functools.cached_property
    def rows(self) -> Array:
        if self.values.dtype == object:  # each of its own length
            return self.values
        values = np.moveaxis(np.atleast_1d(self.values), -self.axis, -1)
        return values.reshape(-1, values.shape[-1])

    def row(self, i: int) -> Array:
        return self.rows[i % len(self.rows)]  # one row may serve many spectra

    @property
    def first_filled(self) -> int | None:
        return next((i for i, row in enumerate(self.rows) if not is_blank(row)), None)


class Candidate(NamedTuple):
    """Where a spectrum lies in a file. Nothing is worked out until it is chosen."""

    axis: Callable[[], Axis]
    flux: Part
    noise: Part | None
    mask: Part | None
    row: int


def name_words(name: str) -> list[str]:
    # Leave out a unit in brackets, and the remarks in "spectrum - background fit, weights none".
    return re.findall(r"[^\W\d_]+", re.split(r"[:(\[]| - ", name.lower())[0])


def role(name: str) -> str | None:
    words = " ".join(name_words(name))
    matches = (kind for kind, names in ROLES.items() if re.search(rf"\b({names})\b", words))
    return next(matches, None)


def is_blank(flux: Array) -> bool:
    return not (flux.size and np.nanmax(flux) > np.nanmin(flux))


def as_sigma(kind: Any, values: Array, flux: Any = 1) -> Array:
    sigma = np.asarray(values, float) ** NOISE_POWERS[kind]
    return sigma * abs(flux) if kind == "relative" else sigma


def guess_noise(flux: Array, second: Array, named: str | None = None) -> str | None:
    """The kind of noise for which `second` best fits the scatter of the flux, if any does."""
    known = np.isfinite(flux) & np.isfinite(second) & (second > 0)
    if known.sum() < max(100, known.size / 2):
        return named
    flux, second = flux[known].astype(float), second[known].astype(float)

    # A second spectrum is about as rough as the first, but not at the same pixels.
    ours, theirs = roughness(flux), roughness(second)
    in_step = np.mean(np.sign(ours) * np.sign(theirs))
    if 0.5 < np.median(abs(theirs)) / np.median(abs(ours)) < 5 and abs(in_step) < 0.15:
        return named

    def levels(values: Array) -> Array:
        return np.log([np.median(part) for part in np.array_split(values, 16)])

    # Near 1, any power of it fits. But sky lines are spikes in an error, and dips in its inverse.
    low, high = np.percentile(np.log(second / ndimage.median_filter(second, 101)), (2, 98))
    spikes = (high + low) / (high - low + 0.1)

    scatter, costs = levels(pixel_scatter(flux)), {}
    for kind in (named, "relative") if named else NOISE_POWERS:
        miss = scatter - levels(as_sigma(kind, second, flux))
        # Resampling and real lines bias the level of the scatter, so its shape counts for more.
        cost = miss.std() + abs(miss.mean()) / 3 + (kind == "ivar") * spikes / 2
        if kind == named or (cost < 1 and abs(miss.mean()) < 1.6):
            # Fractions are rare, so they must fit several times better. Against a name that is
            # ten times, or less if the array falls wherever the flux rises, as a fraction would.
            costs[kind] = cost + (kind == "relative") * (0.75 + 0.6 * in_step if named else 0.4)
    return min(costs, key=lambda kind: costs[kind], default=None)


def companion(flux: Part, parts: list[Part], *roles: str) -> Part | None:
    """The next part that has one of these roles; but R_IVAR is R_FLUX's, and ERR,2 is SCI,2's."""
    at, shapes = parts.index(flux), (flux.values.shape, flux.row(0).shape)
    nearest = parts[at + 1 :] + parts[:at][::-1]
    matches = [part for part in nearest if part.kind in roles and part.values.shape in shapes]
    theirs = {word for part in parts if part.kind == "flux" for word in name_words(part.name)}
    theirs -= {*name_words(flux.name)}
    matches.sort(key=lambda part: part.header.get("EXTVER") != flux.header.get("EXTVER"))
    return min(matches, key=lambda part: len(theirs & {*name_words(part.name)}), default=None)


def find_noise(flux: Part, parts: list[Part]) -> Part | None:
    """The part named as noise, or a nameless one after the flux that fits its scatter."""
    after = parts[parts.index(flux) + 1 :][:1]
    nameless = (part for part in after if NAMELESS.fullmatch(part.name))
    noise = companion(flux, parts, *NOISE_POWERS) or next(nameless, None)
    if not noise or noise.values.shape not in (flux.values.shape, flux.row(0).shape):
        return None
    stated = text_card(noise.header, "ERRTYPE", "UTYPE").lower()  # UTYPE is astropy's
    if stated == "none":
        return None
    if role(stated) in NOISE_POWERS:
        noise.kind = role(stated)
    elif noise.header.told.get("ERRTYPE"):
        raise UsageError(f"--set ERRTYPE takes {', '.join(NOISE_POWERS)} or none")
    elif noise.kind in (None, "error"):  # some surveys call a fraction of the flux an error
        i = flux.first_filled or 0
        if (kind := guess_noise(flux.row(i), noise.row(i), noise.kind)) != noise.kind:
            noise.kind, noise.guess = kind, f"{noise.name} is the noise (ERRTYPE={kind})"
    return noise if noise.kind else None


def pair_up(axes: list[Any], flux: Part, noise: Part | None, mask: Any) -> list[Candidate]:
    """A candidate for each row of flux, provided that one of them has wavelengths."""
    if flux.header.told.get(f"CRVAL{flux.axis}"):
        axes = [functools.partial(header_axis, flux.header, flux.axis, flux.row(0).size)]
    if not axes:
        raise UsageError(f"its flux has no wavelengths; {SET_AXIS} gives some")
    axes[(flux.first_filled or 0) % len(axes)]()
    return [Candidate(axes[i % len(axes)], flux, noise, mask, i) for i in range(len(flux.rows))]


def listed_axes(wave: Part, label: str) -> list[Any]:
    unit = wave.header.told.get("CUNIT1") or wave.unit
    return [functools.partial(make_axis, row, unit, f"{wave.name}: {label}") for row in wave.rows]


def table_spectra(data: Any, columns: dict[str, str], header: Header) -> list[Candidate]:
    """A table has a pixel in each row or a spectrum in each row. `columns` maps name to unit."""
    parts, ucds, told = [], {}, header.told
    taken = {role(told[key]) for key in told if key.startswith("TTYPE")} - {None}
    for n, (key, unit) in enumerate(columns.items(), 1):
        name = told.get(f"TTYPE{n}", "" if role(key) in taken else key)
        if role(name) or NAMELESS.fullmatch(name):
            values, ucds[name] = np.asarray(data[key]), text_card(header, f"TUCD{n}")
            if values.size and values.dtype.kind not in "SU":
                values = values if values.dtype == object else values.squeeze()
                parts.append(Part(name, values, told.get(f"TUNIT{n}", unit), header, role(name)))

    fluxes = [part for part in parts if part.kind == "flux"]
    waves = [part for part in parts if part.kind in ("wave", "loglam")]
    if not fluxes or not (waves or "CRVAL1" in told):
        problem = f"no columns of wavelength and flux among {', '.join(columns)[:80]}"
        raise UsageError(f"{problem}; name them by number, as in --set TTYPE1=wave TTYPE2=flux")
    fluxes.sort(key=lambda part: part.name.lower() != "flux")
    flux = min(fluxes, key=lambda part: part.first_filled is None)
    if flux is not fluxes[0]:
        flux.guess = f"{flux.name} is the flux, since {fluxes[0].name} is blank"

    step = next((part for part in parts if part.kind == "step"), None)
    # Beside a WAVE_AIR, a plain WAVE is in vacuum.
    medium = "vacuum" if any("air" in name_words(wave.name) for wave in waves) else ""
    axes: list[Any] = []
    for wave in waves:
        if step and wave.values.shape == step.values.shape == flux.values.shape[:-1]:
            pixels = np.arange(flux.values.shape[-1])
            wave.values = wave.values[..., None] + step.values[..., None] * pixels
        if not axes and wave.values.shape == flux.values.shape:
            axes = listed_axes(wave, f"{ucds[wave.name]} {medium}")
    return pair_up(axes, flux, find_noise(flux, parts), companion(flux, parts, "mask"))


def split_bands(image: Part) -> tuple[Part, Part | None]:
    """Flux and noise, where the slowest axis runs over flux, error, sky... and not over objects."""
    data, header = np.moveaxis(image.values, -image.axis, -1), image.header
    apertures = "APNUM2" in header or "multispec" in iraf_text(header, 2)
    if data.ndim == 1 or len(data) == 1 or (data.ndim == 2 and apertures):
        return image, None
    labelled = data.ndim > 2 or bool(text_card(header, "BANDID2", "ARRAY2", "ROW2"))
    if not labelled and len(data) > 6:
        return image, None
    bands = []
    for n, band in enumerate(data, 1):
        name = text_card(header, f"BANDID{n}", f"ARRAY{n}", f"ROW{n}") if labelled else f"row {n}"
        bands.append(Part(name, band, image.unit, header, role(name)))
    flux = next((band for band in bands if band.kind == "flux"), bands[0])
    noise = find_noise(flux, bands)
    return (flux, noise) if labelled or noise else (image, None)


def image_spectra(flux: Part, parts: list[Part], hdus: fits.HDUList) -> list[Candidate]:
    """A spectrum for each row of flux. Axis and noise are in the same HDU or in `parts`."""
    header, shape = flux.header, flux.values.shape
    k = spectral_axis(header, len(shape))
    if k == 3 and min(shape[-2:]) > 1:
        raise UsageError("it is a data cube; extract a spectrum from it first")
    for part in parts:
        if part.values.shape == shape:
            part.axis = k
    noise, mask = find_noise(flux, parts), companion(flux, parts, "mask")

    bare = not any(key in header.maps[1] for key in ("CRVAL1", "CRVAL"))  # in the file itself
    if wave := companion(flux, parts, "wave", "loglam"):
        axes = listed_axes(wave, text_card(wave.header, "AIRORVAC"))
    elif "multispec" in iraf_text(header, 2):
        orders = multispec_orders(header, shape)
        axes = [functools.partial(multispec_axis, header, each, shape[-1]) for each in orders]
    elif bare and 2 <= shape[0] <= 6 and np.all(np.diff(flux.values[0]) > 0):
        axes = listed_axes(Part("", flux.values[0], text_card(header, "XUNITS"), header, None), "")
        flux = replace(flux, values=flux.values[1:])
    else:
        if bare and len(shape) == 1 and not hdus[0].shape:
            header.maps.append(hdus[0].header)
        axes = [functools.partial(header_axis, header, k, shape[-k])]
    if not (noise or (wave and len(axes) > 1) or any(fibre_names(hdus, shape[0]))):
        flux, noise = split_bands(flux)
    return pair_up(axes, flux, noise, mask)


def image_part(hdu: Any, header: Header, number: int) -> Part:
    """An extension with no name may tell what it holds in its band's label or its unit."""
    labels = [text_card(header, key) for key in ("BANDID1", "BUNIT") if number]
    told = (label for label in labels if role(label) not in (None, "flux"))
    name = text_card(header, "EXTNAME").upper() or next(told, f"HDU {number}")
    return Part(name, hdu.data, text_card(header, "BUNIT"), header, role(name))


def fits_spectra(hdus: fits.HDUList, cards: Cards) -> list[Candidate]:
    headers = [Header(hdu.header, cards, i) for i, hdu in enumerate(hdus)]
    filled = [i for i, hdu in enumerate(hdus) if hdu.is_image and hdu.shape]
    images = {i: image_part(hdus[i], headers[i], i) for i in filled}
    if 1 in images and hdus[0].header["START_*"]:
        images[1].kind = "flux"  # the original layout, whatever it calls this HDU
    found: list[Candidate] = []
    causes = []
    for i, hdu in enumerate(hdus):
        try:
            if isinstance(hdu, fits.BinTableHDU | fits.TableHDU):
                columns = {column.name: column.unit or "" for column in hdu.columns}
                found += table_spectra(hdu.data, columns, headers[i])
            elif i in images and holds_flux(images[i], first=not found):
                found += image_spectra(images[i], list(images.values()), hdus)
        except UsageError as error:
            causes.append(str(error))
    if not found:
        raise UsageError(causes[0] if causes else "it holds no spectrum; try --set 1:EXTNAME=FLUX")
    return found


def holds_flux(image: Part, first: bool) -> bool:
    """Whether an image could be spectra. An unknown 2D one after a spectrum is a picture."""
    if image.kind:
        return image.kind == "flux"
    return image.name not in ("2D", "THUMBNAIL") and (first or image.values.ndim == 1)


# ---- Reading spectra -----------------------------------------------------------------------------

TRUNCATED = "it is truncated; copy or download it again"
# Tables that astropy reads, by what they hold near the start.
TEXT_FORMATS = {"ascii.ecsv": "# %ECSV", "ascii.cds": "Byte-by-byte Desc", "votable": "<VOTABLE"}
COMMENTS = "#%!\\"
# The cards that tell who made a file, and the makers who work in vacuum without saying so.
MAKER_CARDS = ("TELESCOP", "INSTRUME", "ORIGIN", "PIPELINE", "PYP", "DEPNAM")
IN_VACUUM = re.compile(r"(?i)\b(pyp\w+|sdss|apogee|desi(spec)?|lamost|hst|jwst)\b")


def described_spectra(text: str, form: str, cards: Cards) -> list[Candidate]:
    """A table in one of TEXT_FORMATS, with its own names and units."""
    if form != "votable":
        table = Table.read(text.splitlines(), format=form)
    elif re.search(r"STREAM[^>]*href", text):  # astropy would fetch it
        raise UsageError("its data are at another address; save a VOTable that holds them")
    else:
        table = Table.read(
            io.BytesIO(text.encode()), format=form, table_id=0, use_names_over_ids=True
        )
    data, ucds = {}, {}
    for n, (name, column) in enumerate(table.columns.items(), 1):
        gaps = np.ma.is_masked(column) and column.dtype.kind in "fiu"
        data[name] = column.astype(float).filled(np.nan) if gaps else column
        ucds[f"TUCD{n}"] = column.meta.get("ucd")
    columns = {name: str(table[name].unit or "") for name in data}
    return table_spectra(data, columns, Header(ucds, cards))


def text_spectra(text: str, cards: Cards) -> list[Candidate]:
    """Columns of numbers. Unless a line above names them, they are wavelength, flux and error."""
    for form, mark in TEXT_FORMATS.items():
        if mark in text[:20_000]:
            return described_spectra(text, form, cards)

    lines = [line.strip() for line in text.replace("\u2212", "-").splitlines() if line.strip()]
    body = [line for line in lines if line[0] not in COMMENTS]
    sample = body[len(body) // 2] if body else ""
    spaced = re.fullmatch(r"\S+,\d+\s+[^,\s].*", sample)  # 4000,5 1,25 has decimal commas
    marks = (mark for mark in (";", r"\t+", r"\|", ",") if re.search(mark, sample) and not spaced)
    separator = next(marks, r"\s+")

    def cells(line: str) -> list[str]:
        return [cell.strip(" \"'") for cell in re.split(separator, line.lstrip("#%! "))]

    def numbers(line: str) -> list[float]:
        texts = ({"true": "1", "false": "0"}.get(cell.lower(), cell) for cell in cells(line))
        return [as_float(cell.replace(",", ".").replace("D", "E")) for cell in texts]

    width = len(cells(sample))
    parsed = {i: numbers(line) for i, line in enumerate(lines) if line[0] not in COMMENTS}
    rows = {i: row for i, row in parsed.items() if len(row) == width and np.isfinite(row).any()}
    if width < 2 or len(rows) < max(MIN_PIXELS, len(body) / 2):
        if find_header(lines):
            raise UsageError("it is a results table: give it with --table")
        raise UsageError("it is neither FITS nor a text table of wavelength and flux")
    data = np.array(list(rows.values())).T

    header, names = Header({}, cards), [f"column {n}" for n in range(1, width + 1)]
    try:
        names = text_names(lines[: min(rows)], cells, data[0], names)
    except UsageError:
        if not any(key.startswith("TTYPE") for key in header):
            raise
    columns = {name: "".join(re.findall(r"[(\[](.*)[)\]]", name)) for name in names}
    return table_spectra(dict(zip(names, data, strict=True)), columns, header)


def text_names(lines: list[str], cells: Any, first: Array, usual: list[str]) -> list[str]:
    """Each column's "name (unit)", from the lines above the numbers."""
    mend = "name the columns in a header line, or as in --set TTYPE2=wave TTYPE3=flux"
    rows = {line: cells(line) for line in lines}
    # An IPAC table has lines of names, types and units, with bars between their cells alone.
    ipac = [line for line in lines if line[0] == "|" and line.count("|") == len(usual) + 1]
    rows |= {line: [cell.strip("- \t") for cell in line.split("|")[1:-1]] for line in ipac}
    below = rows[ipac[2]] if len(ipac) > 2 else [""] * len(usual)
    for line, names in reversed(rows.items()):
        if len(names) != len(usual):  # names apart by blanks, each perhaps with a unit in brackets
            names = re.findall(r"[^\s#]+(?:\s*[(\[].*?[)\]])?", line)
        if len(names) != len(usual):
            continue
        if {"wave", "loglam"} & set(map(role, names)):
            if "flux" not in map(role, names) and role(names[1]) is None:
                names[1] = f"flux {names[1]}"
            pairs = zip(names, below, strict=True)
            return [f"{name} ({unit})" if unit else name for name, unit in pairs]
        remark = line[0] in COMMENTS and role(names[1]) != "flux"
        if NOT_WAVELENGTH.search(names[0].replace("_", " ")) and not remark:
            raise UsageError(f"its first column is {names[0]}, which is not a wavelength; {mend}")
        if re.fullmatch(r"(?i)\W*(nm|um|µm|microns?|aa?|angstroms?)\W*", names[0]):
            below = [unit.strip("()[]") for unit in names]
    steps = np.diff(first)
    if max(np.mean(steps > 0), np.mean(steps < 0)) < 0.9:
        raise UsageError(f"its first column is no wavelength; {mend}")
    return [f"wavelength ({below[0]})", "flux", *usual[2:]]


def read_bytes(path: Path) -> bytes:
    """The unpacked contents of a file, once a pass that keeps nothing has shown that they fit."""
    with path.open("rb") as file:
        magic = file.read(3)
    openers: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip.open, b"BZh": bz2.open, b"\xfd7z": lzma.open}
    try:
        with openers.get(magic, open)(path, "rb") as file:
            while file.read(1 << 20):
                check_size(file.tell())
            file.seek(0)
            return file.read()
    except EOFError:
        raise UsageError(TRUNCATED) from None


def check_size(size: float) -> None:
    if size > MAX_BYTES:
        raise UsageError(f"unpacked, it is over the size limit of {MAX_BYTES / 1e6:g} MB")


def decode(raw: bytes) -> str:
    """Text as any editor or spreadsheet saves it."""
    encodings = ["utf_8", "utf_16", "cp1252", "latin_1"]
    readings = charset_normalizer.from_bytes(raw, cp_isolation=encodings, threshold=math.inf)
    # UTF-8 also reads as Windows-1252, but with each Greek letter as two.
    return min(map(str, readings), key=len, default="")


def open_fits(raw: bytes) -> fits.HDUList:
    try:
        hdus = fits.open(io.BytesIO(raw), lazy_load_hdus=False, ignore_missing_simple=True)
    except OSError:
        raise UsageError(TRUNCATED) from None
    # Astropy only warns of a short file, and drops an HDU whose header is cut.
    last = hdus[-1].fileinfo()
    end = last["datLoc"] + last["datSpan"]
    padding = -hdus[-1].size % 2880
    if len(raw) < end - padding or raw[end : end + 1] == b"X":
        raise UsageError(TRUNCATED)
    check_size(sum(hdu.size for hdu in hdus))  # a tile-compressed image counts as unpacked
    with hdus:  # closing lets go of `raw`, so that a field is not held twice
        _ = [hdu.data for hdu in hdus]
    return hdus


def graded_bad(cards: Any) -> bool:
    """Whether a survey disowns its redshift, by the first card that it has of each kind."""
    return (
        # Grades go from 1 to 4, and 3 is the lowest that is used. QUALITY has other uses too.
        card(cards, "NQ", "QOP", "ZQUALITY", default=card(cards, "QUALITY") or math.nan) < 3
        or int(card(cards, "ZWARNING", "ZWARN", default=0)) & ~0x10 != 0  # many outliers
        or int(card(cards, "Z_WARNIN", default=0)) & ~0xF0 != 0  # an unexpected class
        or card(cards, "Z_STATUS") in (0, 1, 2, 5, 8, 10)  # failed, or of low confidence
        or card(cards, "Z_CONF") < 0.35
    )


def header_row(hdus: Any, header: Header) -> Row:
    """The file's own redshift and statistics: in a header, or in a table of one row."""
    catalogues = [
        {name.upper(): table[name][0] for name in table.names if name[0] in "zZ"} | header.told
        for table in tables_of(hdus, 1)
    ]
    row = {name: card(header, name) for name in ("SN1", "SN2", "SG")}
    for cards in (header.told, header, *catalogues):
        velocity = card(cards, "VREL", default=C * card(cards, "Z", "REDSHIFT"))
        if velocity > -C / 2 and velocity != 0:  # -1, -9 and an exact 0 are placeholders
            error = card(cards, "VERR", default=C * card(cards, "Z_ERR", "ZERR"))
            row |= {"VREL": velocity, "VERR": error if error > 0 else math.nan}
            return row | {"TDR": card(cards, "TDR"), "RELIABLE": not graded_bad(cards)}
    return row


def tables_of(hdus: Any, rows: int) -> list[Any]:
    return [hdu.data for hdu in hdus if hasattr(hdu, "columns") and len(hdu.data) == rows]


@contextmanager
def reading(path: Any) -> Iterator[None]:
    """Turn whatever goes wrong into a UsageError that names the file."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of untidy cards, and of 1 / 0 for ivar
            yield
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror or error}") from None
    except Exception as error:  # astropy and the unpackers fail in many ways on a damaged file
        raise UsageError(f"{path}: it is damaged ({type(error).__name__}: {error})") from error


def read_candidates(path: Any, cards: Cards) -> tuple[list[Candidate], Any]:
    """Every spectrum of a file, and its HDUs if it has any."""
    raw = read_bytes(Path(path))
    hdus = open_fits(raw) if raw.startswith(b"SIMPLE") else []
    return (fits_spectra(hdus, cards) if hdus else text_spectra(decode(raw), cards)), hdus


@functools.lru_cache(maxsize=1)
def read_field(path: str, stamp: Any, *cards: tuple[str, Any]) -> tuple[list[Candidate], Any]:
    """The same, kept for the file's next fibre unless its `stamp` has changed."""
    return read_candidates(path, dict(cards))


def read_spectrum(
    path: Any, index: int | None = None, medium: str | None = None, cards: Cards | None = None
) -> Spectrum:
    """Read a FITS or text spectrum, or raise a ValueError that gives the cause.

    `index` picks one of several spectra, from 0. `medium` applies where the file states none.
    `cards` overrides its header, as --set does: {"CUNIT1": "nm"}.
    """
    with reading(path):
        candidates, hdus = read_candidates(path, cards or {})
        return assemble(candidates, index, hdus, medium)


def best_index(candidates: list[Candidate]) -> int:
    """The first, but not a blank, a failed observation or one arm of a spliced spectrum."""
    fluxes = [(each.flux.row(each.row), each.flux.header) for each in candidates]
    longest = max(flux.size for flux, _ in fluxes)
    faults = [(is_blank(f), graded_bad(header), f.size < 0.7 * longest) for f, header in fluxes]
    return faults.index(min(faults))


def assemble(candidates: list[Candidate], index: Any, hdus: Any, medium: str | None) -> Spectrum:
    """Put one candidate in ascending order, with what the rest of its file says about it."""
    count, index = len(candidates), best_index(candidates) if index is None else index
    if index not in range(count):
        raise UsageError(f"it has no spectrum {index}; --index goes from 0 to {count - 1}")
    make, flux, noise, mask, i = candidates[index]
    axis = make()
    header = Header(ChainMap(flux.header, hdus[0].header if hdus else {}), flux.header.told)
    order = np.argsort(axis.angstrom, kind="stable")
    order = order[np.isfinite(axis.angstrom[order]) & (axis.angstrom[order] > 0)]
    wavelength = axis.angstrom[order]

    media = {"t": "vacuum", "true": "vacuum", "vac": "vacuum", "vacuum": "vacuum"}
    media |= {"f": "air", "false": "air", "air": "air"}
    said = (text_card(cards, "VACUUM", "AIRORVAC").lower() for cards in (header.told, header))
    stated = next(filter(None, map(media.get, said)), axis.medium)
    # Optical spectra from the ground are by custom in air, all others in vacuum.
    optical = 2900 < wavelength[0] < 9500 and wavelength[-1] < 26000
    makers = " ".join(f"{key} {header[key]}" for key in header if key.startswith(MAKER_CARDS))
    usual = "air" if optical and not IN_VACUUM.search(makers) else "vacuum"

    spectrum = Spectrum(
        wavelength,
        np.asarray(flux.row(i), float)[order],
        flux_unit=flux.unit or text_card(header, "BUNIT"),
        medium=stated or medium or usual,
        medium_stated=bool(stated),
        assumed_unit=axis.assumed_unit,
        choice=f"--index {index} (0 to {count - 1})" if count > 1 else "",
        header_row=header_row(hdus, header),
        guesses=[part.guess for part in (flux, noise) if part and part.guess],
    )
    if noise:
        sigma = as_sigma(noise.kind, noise.row(i)[order], spectrum.flux)
        spectrum.noise = sigma if np.any(np.isfinite(sigma) & (sigma > 0)) else None
    # Only a mask of yes and no: of a mask of bits, most bits do no harm.
    if mask and set(np.unique(mask.row(i))) == {0, 1}:
        marked = mask.row(i)[order] == 1
        marks_good = "PYP" in makers or marked[spectrum.good].mean() > 0.75  # astropy's, the bad
        spectrum.masked = marked != marks_good
        spectrum.guesses.append(f"{mask.name} marks the {'good' if marks_good else 'bad'} pixels")
    if spectrum.good.sum() < MIN_PIXELS:
        raise UsageError("its flux is all zero, NaN or without a valid error (--set ERRTYPE=none)")

    for hdu in reversed([hdu for hdu in hdus if hdu.is_image and len(hdu.shape) == 2]):
        rows, columns = hdu.shape
        if hdu.name == "2D" and columns == axis.angstrom.size:
            spectrum.strip = np.array(hdu.data[:, order], float)
        elif hdu.name == "THUMBNAIL" or (rows == columns and 1 < columns != axis.angstrom.size):
            spectrum.thumbnail = np.array(hdu.data, float)
    for n in (int(key[6:]) for key in header if re.fullmatch(r"START_\d+", key)):
        if (height := card(header, f"END_{n}") - card(header, f"START_{n}")) >= 0:
            spectrum.slit_heights[n] = int(height)
    return spectrum


def fibre_names(hdus: Any, count: int) -> list[str]:
    """The names in a table that has a row for each of `count` spectra, if there is one."""
    for wanted, table in itertools.product(FIBRE_NAMES, tables_of(hdus, count)):
        for name in table.names:
            if name.upper().replace("_", "") == wanted and table[name].ndim == 1 < count:
                return [str(value).strip() for value in table[name]]
    return [""] * count


def every_spectrum(row: Row, cards: Cards) -> list[Row]:
    """An object for each spectrum of a row's file that is not blank."""
    candidates: list[Candidate] = []
    rows = []
    with suppress(UsageError), reading(path := row["ORIGINALFILE"]):
        candidates, hdus = read_field(path, file_stamp(path), *cards.items())
        names = functools.cache(functools.partial(fibre_names, hdus))
        for index, (_, flux, _, _, i) in enumerate(candidates):
            name = names(len(flux.rows))[i] or text_card(flux.header, f"APID{i + 1}")
            if not is_blank(flux.row(i)):
                name = name or f"{row['ID']}-index{index}"
                rows.append(tidy_row({"ORIGINALFILE": path}) | {"ID": name, INDEX: index})
    if 0 < len(rows) < len(candidates):
        print(f"{path}: {len(candidates) - len(rows)} of {len(candidates)} spectra are blank")
    # A file that yields nothing stays in the list, so that its fault is reported in its turn.
    return rows if rows and len(candidates) > 1 else [row]


# ---- The results table ---------------------------------------------------------------------------

NUMBERS = ("VREL", "VERR", "TDR", "SN1", "SN2", "SG")
COLUMNS = ("ID", "DETECT", "ORIGINALFILE", *NUMBERS, "SOURCE", "RELIABLE")
INDEX = "INDEXINFILE"  # one more column, where the objects are fibres of a field
BLANKS = {"", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "indef", "-", "--"}
VERDICTS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True)
VERDICTS |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False)
SUFFIX = re.compile(r"(?i)\.(fits?|fts|e?csv|tsv|txt|dat|asc|ascii|vot|xml)(\.(gz|bz2|xz|fz))?$")


def column_name(text: str) -> str:
    """ORIGINALFILE for "Original file", VREL for "v_rel (km/s)"; other names stay as they are."""
    name = re.sub(r"[(\[].*|[\W_]", "", text).upper()
    return name if name in (*COLUMNS, INDEX, "GRADE") else text


def columns_of(rows: list[Row]) -> tuple[str, ...]:
    return (*COLUMNS, INDEX) if any(INDEX in row for row in rows) else COLUMNS


def tidy_row(cells: Mapping[str, Any], decimal: str = ".") -> Row:
    """Give each column its type, with NaN or None where a cell is blank."""
    row: Row = {column_name(name): str(value).strip() for name, value in cells.items()}
    # Undo the ways of keeping a spreadsheet off a cell: '=text, and in an ID '0210 or ="0210".
    for name, text in row.items():
        row[name] = re.sub(r"^'|^=\"(.*)\"$" if name == "ID" else r"^'(?=[-=+@'])()", r"\1", text)
    for name in ("DETECT", INDEX, *NUMBERS):
        text = row.get(name, "")
        digits = re.sub(r"[\s'\u2019]|km/s", "", text).replace("\u2212", "-")
        digits = re.sub(rf"[{',.'.replace(decimal, '')}](?=\d{{3}}(\D|$))", "", digits)
        try:
            row[name] = math.nan if text.lower() in BLANKS else float(digits.replace(decimal, "."))
        except ValueError:
            raise UsageError(f"{name} is {text!r}; give a number or leave it empty") from None
        row[name] = as_float(row[name])  # -9999 is a blank too
    if row["VREL"] <= -C or math.isinf(row["VREL"]):
        raise UsageError(f"VREL is {row['VREL']:g}; give cz in km/s or leave it empty")
    for name in ("DETECT", INDEX):
        if not (math.isnan(row[name]) or row[name].is_integer()):
            raise UsageError(f"{name} is {row[name]:g}; give a whole number")
    if row.get("ORIGINALFILE", "").lower() in BLANKS:
        raise UsageError("ORIGINALFILE is empty; give the path of the spectrum")

    stem = SUFFIX.sub("", PureWindowsPath(row["ORIGINALFILE"]).name)
    numbered = re.fullmatch(r"(\d+)_([1-9]\d?)", stem)  # ID_DETECT
    name, detect = numbered.groups() if numbered else (stem, 1)
    if not math.isnan(index := row.pop(INDEX)):
        row[INDEX], name = int(index), f"{name}-index{index:.0f}"
    row["ID"] = row.get("ID") or name
    row["DETECT"] = int(detect if math.isnan(row["DETECT"]) else row["DETECT"])
    verdict = row.get("RELIABLE", "").lower()
    if verdict not in {*VERDICTS, *BLANKS}:
        raise UsageError(f"RELIABLE is {verdict!r}; give True or False, or leave it empty")
    row["RELIABLE"] = VERDICTS.get(verdict)
    return row


def decimal_mark(cells: list[str], separator: str) -> str:
    """Any number but one like 1,234 shows whether a table writes decimal points or commas."""
    unclear = [cell for cell in cells if re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", cell)]
    clear = [re.search(r"([.,])\d+([eE].*)?$", cell) for cell in cells if cell not in unclear]
    if marks := [found[1] for found in clear if found]:
        return max(".,", key=marks.count)
    if separator != "," and (commas := [cell for cell in unclear if "," in cell]):
        raise UsageError(f"{commas[0]} may be a decimal or a thousand; save it with decimal points")
    return "."


def locate(name: str, folder: Path) -> str:
    """Find a file that a table in `folder` names, even by its path on somebody else's disk."""
    parts = [part for part in PureWindowsPath(name).parts if part[-1] not in "\\:"]
    tails = [folder.joinpath(*parts[i:]) for i in range(len(parts))]
    places = [folder / name, Path(os.path.expanduser(name)), *tails]
    # macOS and the others spell an accent differently.
    spellings = (normalize(form, str(place)) for place in places for form in ("NFC", "NFD"))
    return next(filter(os.path.isfile, spellings), name)


def find_header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """The line that names the columns, under any titles; its separator; and the names."""
    for start, separator in itertools.product(range(min(len(lines), 50)), ",;\t| "):
        with suppress(csv.Error):
            line = lines[start].lstrip("# ")
            (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
            names = [column_name(cell.strip()) for cell in cells]
            # A title may mention the column too, so a header split by blanks must name a second.
            if "ORIGINALFILE" in names and (separator != " " or len({*names} & {*COLUMNS}) > 1):
                return start + 1, separator, names
    return None


def read_table(path: Any) -> list[Row]:
    """Read a results table, a summary or a file of grades, as any spreadsheet saves it."""
    path = Path(path)
    lines = io.StringIO(decode(read_bytes(path)), newline=None).readlines()
    if not (header := find_header(lines)):
        raise UsageError(f"{path} has no ORIGINALFILE column; a table needs one, to name the files")
    start, separator, names = header
    if twice := [name for name in (*COLUMNS, INDEX) if names.count(name) > 1]:
        raise UsageError(f"{path} has two {twice[0]} columns; remove one")

    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    rows, where, column = [], str(path), names.index("ORIGINALFILE")
    try:
        records = [(start + reader.line_num, list(map(str.strip, cells))) for cells in reader]
        pairs = (pair for _, cells in records for pair in zip(names, cells, strict=False))
        decimal = decimal_mark([cell for name, cell in pairs if name in NUMBERS], separator)
        for line, cells in records:
            where = f"{path}, line {line}"
            comment = any(cells) and cells[0].startswith("#") and len(cells) != len(names)
            named = "".join(cells[column : column + 1]).strip("-=")
            # A blank row, a rule or a row of units has neither a file nor a digit.
            has_data = named or any(re.search(r"\d", cell) for cell in cells)
            if comment or not has_data or list(map(column_name, cells)) == names:
                continue
            if any(cells[len(names) :]):
                raise UsageError(f"more cells than columns; quote any {separator!r} within a cell")
            row = tidy_row({n: c for n, c in zip(names, cells, strict=False) if n}, decimal)
            rows.append(row | {"ORIGINALFILE": locate(row["ORIGINALFILE"], path.parent)})
    except (UsageError, csv.Error) as error:
        raise UsageError(f"{where}: {error}") from None
    return rows


def format_table(rows: list[Row], columns: Sequence[str] = COLUMNS) -> bytes:
    def cell(value: Any) -> Any:
        if isinstance(value, float):
            return "" if math.isnan(value) else f"{value:.10g}"
        # A spreadsheet would run an ID such as =1+1.
        return f"'{value}" if re.match(r"[=@']|[-+](?![\d.:]*$)", str(value)) else value

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([cell(row.get(name, "")) for name in columns] for row in rows)
    return text.getvalue().encode(errors="replace")


def write_table(path: Path, rows: list[Row], columns: Sequence[str] = COLUMNS) -> None:
    with atomic(path) as file:
        file.write(format_table(rows, columns))


def find_files(paths: Iterable[Path]) -> list[Path]:
    """The files named, and the spectra in and below the folders named, each of them once."""

    def is_spectrum(file: Path) -> bool:
        name = file.name.lower()
        if name.startswith((".", "readme")) or not (SUFFIX.search(name) or name.endswith(".tbl")):
            return False
        with suppress(OSError), file.open("rb") as stream:
            start = stream.read(2000).upper()
            if name.endswith(".xml"):
                return b"<VOTABLE" in start
            return b"ORIGINALFILE" not in start[:200]  # our own tables may lie among them
        return not file.is_dir()

    found: list[Path] = []
    for path in paths:
        if path.is_dir():
            found += filter(is_spectrum, sorted(path.rglob("*")))
        else:  # on Windows, the shell leaves wildcards to us
            found += [path] if path.exists() else map(Path, sorted(glob(str(path))) or [str(path)])
    return list({os.path.realpath(file): file for file in found}.values())


def with_velocity(row: Row, velocity: Velocity, source: str) -> Row:
    figures = zip(("VREL", "VERR", "TDR"), velocity, strict=False)
    verdict = {"SOURCE": source, "RELIABLE": velocity.reliable, "rejected": not velocity.reliable}
    return row | {name: round(float(value), 2) for name, value in figures} | verdict


def complete(row: Row, options: Options) -> tuple[Row, Spectrum]:
    """Read an object's spectrum and complete its row: from the table, the file or a measurement."""
    path, index = row["ORIGINALFILE"], options.index
    # --index N leaves its mark on the ID; but a file's own name may end like that too.
    marked = re.search(r"-index(\d+)$", row["ID"])
    if marked and index is None and row["ID"] != tidy_row({"ORIGINALFILE": path})["ID"]:
        index = int(marked[1])
    if INDEX in row:
        with reading(path):
            candidates, hdus = read_field(path, file_stamp(path), *options.cards.items())
            spectrum = assemble(candidates, row[INDEX], hdus, options.medium)
        # A redshift that is given once, for many fibres, is none of theirs.
        flux = candidates[row[INDEX]].flux
        own = header_row([], flux.header if len(flux.rows) == 1 else Header({}, flux.header.told))
    else:
        spectrum = read_spectrum(path, index, options.medium, options.cards)
        own = spectrum.header_row

    caveats = []
    row = row | {name: own[name] for name in ("SN1", "SN2", "SG") if math.isnan(row[name])}
    if math.isfinite(row["VREL"]) and not options.measure:
        # With no verdict in the table, keep the customary limit on r.
        reliable = not row["TDR"] < 3 if row["RELIABLE"] is None else row["RELIABLE"]
        source = "reviewer" if row.get("SOURCE") == "reviewer" else "table"
        row |= {"SOURCE": source, "RELIABLE": reliable, "rejected": row["RELIABLE"] is False}
    elif "VREL" in own and not options.measure:
        velocity = Velocity(own["VREL"], own["VERR"], own["TDR"], own["RELIABLE"])
        row = with_velocity(row, velocity, "file")
    else:
        row = with_velocity(row, measure_velocity(spectrum), "measured")
        assumed = not (spectrum.medium_stated or options.medium)
        if row["RELIABLE"] and assumed and spectrum.medium == "air":
            caveats.append("measured as if in air: 83 km/s too high if in vacuum (see --medium)")
    if spectrum.choice and INDEX not in row:
        caveats.append("held several spectra: the sheet says which; see --index N and --index all")
    if spectrum.guesses:
        caveats.append("needed a guess at which array is which: the sheet says it; see --set")
    return row | {"ORIGINALFILE": os.path.abspath(path), "caveats": caveats}, spectrum


# ---- Batches -------------------------------------------------------------------------------------


def identity(row: Row) -> str:
    name, index = f"{row['ID']}_{row['DETECT']}", row.get(INDEX)
    if index is not None and not row["ID"].endswith(f"-index{index}"):
        name += f"[{index}]"  # two fibres may share a name
    return f"{name} {os.path.realpath(row['ORIGINALFILE'])!a}"


def file_stamp(path: Any) -> tuple[int, ...]:
    """What changes whenever a file does."""
    with suppress(OSError):
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ()


def png_notes(path: Path) -> dict[Any, Any]:
    with suppress(OSError), Image.open(path) as image:
        return image.info
    return {}


def sheet_paths(rows: list[Row], folder: Path) -> list[Path]:
    """ID_DETECT.png, or with -2, -3... where another object, of this run or an earlier, has it."""
    stems = [re.sub(r"[^\w.+-]|^\.", "_", row["ID"])[:80] + f"_{row['DETECT']}" for row in rows]
    taken, wanted, earlier = set(), set(stems), defaultdict(list)
    for path in sorted(folder.glob("*.png")):
        taken.add(path.name.lower())  # some disks do not tell the cases apart
        if (stem := re.sub(r"(?<=\d)-\d+$", "", path.stem)) in wanted:
            earlier[stem, png_notes(path).get("Source")].append(path)
    uses: Counter[str] = Counter()

    def choose(stem: str, row: Row) -> Path:
        if own := earlier[stem, identity(row)]:
            return own.pop()
        while True:
            uses[stem.lower()] = n = uses[stem.lower()] + 1
            name = f"{stem}-{n}.png" if n > 1 else f"{stem}.png"
            if name.lower() not in taken:
                return folder / name

    return list(map(choose, stems, rows))


own_sheet = functools.cache(Sheet)  # the one on which this process draws everything


def render(row: Row, save: Callable[[Row, Figure], None], options: Options) -> Row | str:
    """Draw and save one object. Returns its completed row, or what is wrong with its file."""
    try:
        row, spectrum = complete(row, options)
        save(row, own_sheet().draw(row, spectrum, options))
    except UsageError as error:
        return str(error)
    except (ArithmeticError, LookupError, ValueError) as error:  # one oddity must not end a batch
        return f"{row['ORIGINALFILE']}: it cannot be drawn ({type(error).__name__}: {error})"
    return row


def render_png(row: Row, path: Path, options: Options, script: int) -> Row | str:
    """Draw a sheet, unless this script has drawn it from the same file, row and options."""
    cells = [row.get(name) for name in COLUMNS]
    inputs = ascii((script, file_stamp(row["ORIGINALFILE"]), cells, options))
    if (notes := png_notes(path)).get("Inputs") == inputs:
        return json.loads(notes["Result"])

    def save(row: Row, figure: Figure) -> None:
        result = {name: row[name] for name in columns_of([row])}
        result["caveats"] = [*row["caveats"], "already drawn, by an earlier run"]
        save_png(path, figure, Source=identity(row), Inputs=inputs, Result=json.dumps(result))

    return render(row, save, options)


def save_png(path: Path, figure: Figure, **notes: str) -> None:
    """As savefig would, but with no alpha channel and light compression, in a third of the time."""
    figure.canvas.draw()
    image = Image.fromarray(np.asarray(cast(FigureCanvasAgg, figure.canvas).buffer_rgba()))
    info = PngImagePlugin.PngInfo()
    for name, text in notes.items():
        info.add_text(name, text)
    with atomic(path) as file:
        image.convert("RGB").save(file, "png", pnginfo=info, compress_level=1)


def start_worker() -> None:
    """Leave Ctrl-C to the main process, and end when that ends, even by SIGKILL."""

    def follow() -> None:
        cast(Any, multiprocessing.parent_process()).join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow, daemon=True).start()


def render_pngs(rows: list[Row], folder: Path, options: Options, workers: int) -> Iterator[Any]:
    paths, script = sheet_paths(rows, folder), zlib.crc32(Path(__file__).read_bytes())
    job = functools.partial(render_png, options=options, script=script)
    if workers == 1:
        yield from map(job, rows, paths)
        return
    pool = ProcessPoolExecutor(workers, initializer=start_worker)
    try:
        yield from pool.map(job, rows, paths)
    except BrokenExecutor as error:
        raise UsageError("a worker was killed, perhaps for memory; try --workers 1") from error
    finally:
        pool.shutdown(cancel_futures=True)


def render_pdf(rows: list[Row], path: Path, options: Options) -> Iterator[Any]:
    # With no page, leave by an exception, so that an earlier PDF stays.
    with suppress(EOFError), atomic(path) as file, PdfPages(file) as pages:
        for row in rows:
            yield render(row, lambda _, figure: pages.savefig(figure), options)
        if not pages.get_pagecount():
            raise EOFError


def summary_path(out: Path) -> Path:
    return (out.parent if out.suffix.lower() == ".pdf" else out) / "summary.csv"


def write_summary(path: Path, rows: list[Row]) -> None:
    """An earlier one that says anything else, of other objects or by the user's hand, is kept."""
    lines = format_table(rows, columns_of(rows)).splitlines()
    if path.is_file() and {*path.read_bytes().splitlines()} - {*lines}:
        copies = (Path(f"{path}.{n}.bak" if n > 1 else f"{path}.bak") for n in itertools.count(1))
        copy = shutil.copyfile(path, next(each for each in copies if not each.exists()))
        print(f"the earlier summary is now {copy}")
    write_table(path, rows, columns_of(rows))


def run_batch(rows: list[Row], out: Path, options: Options, workers: int | None) -> int:
    """Write the sheets and summary.csv, and return how many files were skipped."""
    summary = summary_path(out)
    to_pdf = summary.parent != out
    summary.parent.mkdir(parents=True, exist_ok=True)
    left_by_a_kill = list(summary.parent.glob(f".{out.name if to_pdf else '*.png'}.*.partial"))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = min(workers or cores or 1, len(rows), 61)  # Windows allows no more
    results = render_pdf(rows, out, options) if to_pdf else render_pngs(rows, out, options, workers)

    done: list[Row] = []
    try:
        for result in tqdm(results, total=len(rows), unit="sheet"):
            if isinstance(result, str):
                tqdm.write(f"skipped {result}", file=sys.stderr)
            else:
                done.append(result)
    except BaseException:
        if to_pdf or summary.exists():  # a part never replaces a whole, which may be the input
            done.clear()
        raise
    finally:
        if done:
            write_summary(summary, done)
    for path in left_by_a_kill:
        path.unlink(missing_ok=True)
    untrusted = sum(not row["RELIABLE"] for row in done)
    print(f"{len(done)} of {len(rows)} drawn in {out}, {untrusted} with no trusted velocity")
    for caveat, count in Counter(each for row in done for each in row["caveats"]).items():
        print(count, caveat)
    return len(rows) - len(done)


# ---- Review --------------------------------------------------------------------------------------

KEYS = (
    "n → next   b ← back   ↑↓ smooth   Backspace ungrade   q quit\n"
    "Wrong velocity?   p next peak   z type a z   v type a cz   o original   or click on a line"
)


def read_grades(path: Path, rows: list[Row]) -> dict[str, Row]:
    """The rows of a file of grades, by identity."""
    graded = read_table(path) if path.exists() and path.stat().st_size else []
    if graded and not any("GRADE" in row for row in graded):
        raise UsageError(f"{path} has no GRADE column; name another file with --grades")

    def endings(name: str, file: str) -> list[tuple[str, ...]]:
        parts = PureWindowsPath(file).parts
        return [(name, *parts[-n:]) for n in range(1, len(parts) + 1)]

    # A file that has moved is the only one of its ID whose path ends as the old path did.
    moved = [row for row in graded if not os.path.exists(row["ORIGINALFILE"])]
    files = defaultdict(set)
    for row in rows if moved else ():
        for ending in endings(row["ID"], file := os.path.abspath(row["ORIGINALFILE"])):
            files[ending].add(file)
    for row in moved:
        matches = (files[ending] for ending in endings(row["ID"], row["ORIGINALFILE"]))
        (row["ORIGINALFILE"],) = next((m for m in matches if len(m) == 1), [row["ORIGINALFILE"]])
    return {identity(row): row for row in graded}


class GradeFile:
    """The grades on disk. Their lines are kept as text, so that a long file saves quickly."""

    def __init__(self, path: Path, objects: list[Row]) -> None:
        self.path, self.objects = path, objects
        self.load()

    def load(self) -> None:
        stamp, self.rows = file_stamp(self.path), read_grades(self.path, self.objects)
        names = itertools.chain(COLUMNS, ["GRADE"], columns_of(self.objects), *self.rows.values())
        self.stamp, self.columns = stamp, list(dict.fromkeys(names))
        self.header = format_table([], self.columns)
        self.lines = {key: self.line(row) for key, row in self.rows.items()}

    def line(self, row: Row) -> bytes:
        return format_table([row], self.columns).removeprefix(self.header)

    def save(self, row: Row, grade: str) -> None:
        if file_stamp(self.path) != self.stamp:  # another window or a spreadsheet wrote it
            self.load()
        key = identity(row)
        row = self.rows.get(key, {}) | {name: row[name] for name in columns_of([row])}
        row["GRADE"] = grade
        if row["SOURCE"] == "reviewer":
            row["RELIABLE"] = grade in TRUSTED
        lines = self.lines | {key: self.line(row)}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(self.path) as file:
            file.write(self.header + b"".join(lines.values()))
        self.rows[key], self.lines, self.stamp = row, lines, file_stamp(self.path)


class Review:
    """A window that steps through the sheets, and keeps a grade and a velocity for each."""

    def __init__(self, rows: list[Row], options: Options, path: Path) -> None:
        self.rows, self.keys, self.options = list(rows), list(map(identity, rows)), options
        self.grades = GradeFile(path, rows)
        self.at = next((i for i, row in enumerate(rows) if not self.grade_of(row)), 0)
        self.skipped = 0
        self.unsaved: dict[str, Velocity | None] = {}  # by identity; None is the original
        self.peaks: Iterator[Velocity] = iter(())  # those that `p` steps through
        self.menu: dict[str, tuple[Text, Velocity]] = {}  # what a feature could be, by key

    def run(self) -> None:
        from matplotlib import pyplot

        canvas: Any = None
        with suppress(ImportError):  # of a backend that was asked for and cannot start
            canvas = pyplot.figure(figsize=SIZE, dpi=96).canvas
        if not canvas or not canvas.required_interactive_framework:
            raise UsageError("--review needs a display and Tk or Qt; without them, use --out")
        # Most of a redraw is text, and these two are its dearest frills.
        pyplot.rcParams.update({"text.hinting": "no_hinting", "font.enable_last_resort": False})
        self.sheet = Sheet(canvas.figure)
        self.close = functools.partial(pyplot.close, canvas.figure)
        canvas.mpl_disconnect(canvas.manager.key_press_handler_id)  # it has its own s, q and 1
        canvas.mpl_connect("key_press_event", lambda event: self.press(event.key or ""))
        canvas.mpl_connect("button_press_event", self.click)
        self.go(0)
        pyplot.show()

    def grade_of(self, row: Row) -> str:
        return self.grades.rows.get(identity(row), {}).get("GRADE", "").removesuffix(".0")

    def graded(self) -> int:
        return sum(bool(self.grades.rows.get(key, {}).get("GRADE")) for key in self.keys)

    @property
    def row(self) -> Row:
        """The object as it is shown: with the reviewer's velocity, if there is one."""
        velocity = self.unsaved.get(self.keys[self.at], self.saved_choice())
        return with_velocity(self.original, velocity, "reviewer") if velocity else self.original

    def saved_choice(self) -> Velocity | None:
        row = self.grades.rows.get(self.keys[self.at], self.rows[self.at])
        if row.get("SOURCE") != "reviewer" or math.isnan(row["VREL"]):
            return None
        return Velocity(row["VREL"], row["VERR"], row["TDR"], row["RELIABLE"] is not False)

    def press(self, key: str) -> None:
        if key == "escape":
            self.ask("")
        elif self.asked:
            self.type(key)
        elif key in self.menu:
            self.choose(self.menu[key][1])
        elif key in GRADES:
            self.save(key, then=1)
        elif key == "backspace":
            self.unsaved.pop(self.keys[self.at], None)  # only a grade saves a velocity
            self.save("", then=0)
        elif key in ("n", "right", " ", "b", "left"):
            self.go(-1 if key in ("b", "left") else 1)
        elif key in ("up", "down"):
            smooth = self.options.smooth + (1 if key == "up" else -1)
            self.options = replace(self.options, smooth=max(smooth, 0))
            self.show()
        elif key in ("z", "v"):
            self.ask("z" if key == "z" else "cz")
        elif key == "p" and (peak := next(self.peaks, None)):
            self.choose(peak)
        elif key == "p":
            self.show("The correlation has no other peak")
        elif key == "o":
            self.peaks = itertools.cycle(self.other_peaks())
            self.choose(None)
        elif key == "q":
            self.close()

    def other_peaks(self) -> Iterator[Velocity]:
        """The peaks in order, but last the one that is shown at first."""
        last = []
        for peak in rank_velocities(self.spectrum):
            if abs(peak.vrel - self.original["VREL"]) < 1e-3 * (C + peak.vrel):
                last.append(peak)
            else:
                yield peak
        yield from last

    def click(self, event: Any) -> None:
        if event.button != 1 or event.canvas.widgetlock.locked():  # as the toolbar's zoom does
            return
        if lines := [cz for text, cz in self.menu.values() if text.contains(event)[0]]:
            self.choose(lines[0])
        elif event.inaxes not in (None, self.sheet.thumbnail):
            self.ask("", feature=event.xdata * self.sheet.stretch)

    def ask(self, name: str, feature: float = 0) -> None:
        """Ask for a number by its name, or for the line at an observed wavelength, or nothing."""
        self.asked, self.typed, self.feature = name, "", feature
        self.show()

    def type(self, key: str) -> None:
        if key == "enter":
            cz = as_float(self.typed.replace(",", ".")) * (C if self.asked == "z" else 1)
            if -C / 2 < cz < 100 * C:
                return self.choose(Velocity(cz))
            return self.show(f"{self.asked} = {self.typed}_   give a number, from z = -0.5 to 100")
        if key == "backspace":
            self.typed = self.typed[:-1]
        elif len(key) == 1:
            self.typed += key
        self.show()

    def choose(self, velocity: Velocity | None) -> None:
        self.unsaved[key := self.keys[self.at]] = velocity and velocity._replace(reliable=True)
        if not velocity and not self.saved_choice():
            del self.unsaved[key]
        self.ask("")

    def save(self, grade: str, then: int) -> None:
        try:
            self.grades.save(self.row, grade)
        except (UsageError, OSError) as error:
            self.show(f"NOT SAVED: {error}")
        else:
            self.unsaved.pop(self.keys[self.at], None)
            self.go(then)

    def go(self, step: int) -> None:
        """Move on or back, past any file that cannot be read."""
        while self.rows:
            self.at = min(max(self.at + step, 0), len(self.rows) - 1)
            row = self.rows[self.at]
            try:
                blank = {"VREL": math.nan} if row.get("SOURCE") == "reviewer" else {}
                self.original, self.spectrum = complete(row | blank, self.options)
                self.peaks = itertools.cycle(self.other_peaks())
                return self.ask("")
            except UsageError as error:
                print(f"skipped {error}", file=sys.stderr)
                del self.rows[self.at], self.keys[self.at]
                self.skipped, step = self.skipped + 1, min(step, 0)
        raise SystemExit(1)

    def show(self, alarm: str = "") -> None:
        row, write = self.row, self.sheet.write
        canvas: Any = self.sheet.draw(row, self.spectrum, self.options).canvas
        grade = self.grade_of(row)
        verdict = f"grade {grade} {GRADES.get(grade, '')}" if grade else "not graded"
        progress = f"{self.at + 1} of {len(self.rows)}, {self.graded()} graded"
        write(0.825, 0.135, verdict, 14, color=ACCENT if grade else GREY, weight="bold")
        write(0.825, 0.095, progress)
        if self.keys[self.at] in self.unsaved:
            write(0.825, 0.175, "a grade saves this velocity", color=WARNING)

        self.menu, prompt = {}, ""
        if self.feature:
            prompt = f"Which line is at {self.feature:.1f} Å? Click or press its key; Esc cancels"
            self.show_menu()
        elif self.asked:
            prompt = f"{self.asked} = {self.typed}_   Enter sets it; Esc cancels"
        if alarm or prompt:
            write(LEFT, 0.025, alarm or prompt, 12, color=WARNING if alarm else ACCENT)
        else:
            keys = "   ".join(f"{key} {meaning}" for key, meaning in GRADES.items())
            write(LEFT, 0.023, f"{keys}     |     {KEYS}", 9, color=INK)
        title = f"spectra_plot: {row['ID']} ({progress}) z = {row['VREL'] / C:z.5f}"
        canvas.manager.set_window_title(title)
        if canvas.toolbar:
            canvas.toolbar.update()  # forget the last sheet's zoom history
        canvas.draw_idle()

    def show_menu(self) -> None:
        """In place of the facts, each line that the feature could be and the z that it gives."""
        sheet, lines = self.sheet, self.options.lines
        sheet.thumbnail.set_visible(False)
        sheet.figure.texts = [text for text in sheet.figure.texts if text.get_position()[0] < 0.8]
        for ax in (sheet.main, *sheet.zooms):
            ax.axvline(self.feature / sheet.stretch, color=WARNING, lw=1)

        seen = to_vacuum(self.feature) if self.spectrum.medium == "air" else self.feature
        shifts = [(float(seen / to_vacuum(air) - 1), f"{name} {air:.0f}") for name, air in lines]
        shifts = sorted((z, name) for z, name in shifts if C * z > MIN_VELOCITY)
        sheet.write(0.825, 0.975, f"   {'line':13} z", family="monospace")
        keys = (key for key in string.ascii_letters if key not in (*"bnopqvz", *GRADES))
        for i, (key, (z, name)) in enumerate(zip(keys, shifts, strict=False), 1):
            y, label = 0.98 - i * 0.9 / max(len(shifts), 22), f"{key}  {name:13}{z:7.4f}"
            text = sheet.write(0.825, y, label, color=INK, family="monospace")
            self.menu[key] = text, Velocity(C * z)


# ---- Synthetic spectra ---------------------------------------------------------------------------


def write_synthetic(path: Path, kind: str, cz: float, snr: float, seed: int) -> None:
    """A made-up object in the original layout: flux, NOISE, 2D and THUMBNAIL."""
    rng = np.random.default_rng(seed)
    wavelength = 4800 + 2.6 * np.arange(1790)
    template = TEMPLATES[kind]
    flux = (wavelength / 6500) ** (-2.5 if kind == "hot" else -0.7)
    flux /= 1 + (4750 / wavelength) ** 25 + (wavelength / 9500) ** 40  # the spectrograph's ends
    for air, strength in template.lines.items():
        offset = C * np.log(wavelength / (air * (1 + cz / C)))
        flux *= 1 + (0.9 if template.emission else -0.3) * strength * np.exp(-((offset / 200) ** 2))

    airglow = np.zeros_like(flux)
    airglow[rng.integers(900, flux.size, 60)] = rng.uniform(0, 5, 60)
    noise = (1 + ndimage.gaussian_filter1d(airglow, 1.2)) / snr
    rows = np.arange(22)[:, None]
    strip = flux * np.exp(-(((rows - 10.5) / 2.8) ** 2)) + 2 * noise * rng.normal(size=(22, 1790))
    y, x = np.mgrid[:50, :50]
    sources = [(24.5, 24.5, 1.0), *rng.uniform((0, 0, 0.1), (50, 50, 0.6), (4, 3))]
    sky = sum(light / (1 + ((x - a) ** 2 + (y - b) ** 2) / 12) ** 2 for a, b, light in sources)

    header = fits.Header({"OBJECT": "synthetic", "START_1": 100, "END_1": 112, "TRUE_CZ": cz})
    for name, band in {"SN1": (6000, 6700), "SN2": (8450, 8700)}.items():
        header[name] = round(np.median((flux / noise)[inside(wavelength, [band])]), 1)
    axis = fits.Header({"CRVAL1": 4800.0, "CD1_1": 2.6, "CTYPE1": "AWAV", "CUNIT1": "Angstrom"})
    images = {
        "FLUX": flux + noise * rng.normal(size=flux.size),
        "NOISE": noise,
        "2D": strip,
        "THUMBNAIL": sky + 0.015 * rng.normal(size=(50, 50)),
    }
    hdus = [fits.ImageHDU(data.astype("f4"), name=name) for name, data in images.items()]
    hdus[0].header.update(axis)
    fits.HDUList([fits.PrimaryHDU(header=header), *hdus]).writeto(path, overwrite=True)


def synthetic_files(folder: Path) -> list[Path]:
    objects = {
        "cluster": ("cool", 1425, 30),
        "star": ("cool", -62, 60),
        "galaxy": ("emission", 24_000, 10),
        "faint": ("cool", 900, 0.7),
    }
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"synthetic-{name}.fits" for name in objects]
    for seed, (path, settings) in enumerate(zip(paths, objects.values(), strict=True)):
        write_synthetic(path, *settings, seed)
    return paths


# ---- From the flags to the sheets ----------------------------------------------------------------


def run(args: argparse.Namespace) -> int:
    """Do what the flags ask, and return how many files were skipped."""
    lines = LINES if args.lines is None else args.lines
    index = None if args.index == "all" else args.index
    correct, cards = not args.no_correct, dict(args.set)
    options = Options(
        correct, args.smooth, args.zooms, lines, index, args.medium, args.measure, cards
    )
    out = args.out or Path("sheets")
    summary = summary_path(out)
    folder = summary.parent
    if args.table:
        rows = read_table(args.table)
    else:
        if not args.paths:
            print(f"No input given: writing synthetic spectra to {folder / 'synthetic'}")
        files = find_files(args.paths or synthetic_files(folder / "synthetic"))
        rows = [tidy_row({"ORIGINALFILE": file}) for file in files]
        if options.index is not None:  # another spectrum of a file may be another object
            rows = [row | {"ID": f"{row['ID']}-index{args.index}"} for row in rows]
    if not any(os.path.isfile(row["ORIGINALFILE"]) for row in rows):
        missing = f": {rows[0]['ORIGINALFILE']} does not exist" if rows else ""
        raise UsageError(f"no spectra found in {args.table or args.paths[0]}{missing}")
    if args.index == "all":
        fields = ([row] if INDEX in row else every_spectrum(row, options.cards) for row in rows)
        rows = list(itertools.chain(*fields))

    skipped = 0
    if args.out or not args.review:
        skipped = run_batch(rows, out, options, args.workers)
    if args.smoke:  # and once more from the summary, to a PDF
        skipped += run_batch(read_table(summary), folder / "pdf" / "smoke.pdf", options, 1)
    elif args.review:
        review = Review(rows, options, args.grades)
        review.run()
        skipped += review.skipped
        print(f"{review.graded()} of {len(review.rows)} graded in {args.grades}")
        for name, velocity in review.unsaved.items():
            choice = f"cz = {velocity.vrel:.1f}" if velocity else "the original velocity"
            print(f"not graded since, so not saved: {choice} for {name}")
    return skipped


# ---- Flags, files and errors ---------------------------------------------------------------------


class UsageError(ValueError):
    """A bad flag, file or folder. The message names the cause and the mend."""


def number(kind: type, low: float = -math.inf, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type: a finite int or float from low to high. An int may be typed as 1e6."""

    def number(text: str) -> Any:  # argparse puts this name in its own messages
        value = float(text)
        if not (math.isfinite(value) and low <= value <= high and kind(value) == value):
            noun = "whole number" if kind is int else "number"
            raise argparse.ArgumentTypeError(f"{text} is not a {noun} from {low} to {high}")
        return kind(value)

    return number


class Parser(argparse.ArgumentParser):
    class Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
        """Shows the defaults, and the docstring as it is laid out."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=self.Help, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Whatever happens meanwhile, the path holds either all of the old file or all of the new."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")  # two reviews may share a file
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: is the disk full or read-only? ({error})") from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn the failures that a user can mend into one line and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # any console can then print any path
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        yield
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        print("interrupted; finished PNGs and all grades are kept", file=sys.stderr)
        raise SystemExit(130) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def main(argv: list[str] | None = None) -> None:
    with plain_errors():
        skipped = run(parse_args(argv))
    if skipped:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
