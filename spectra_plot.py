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

Each file is read into a `Spectrum`, gets a `Velocity`, and is drawn on a `Sheet`. To change it,
start at `Sheet.draw` for the panels, `LINES` for the marked lines, `TEMPLATES` for what can be
measured, `doubt_of` for what is trusted, `ROLES` for column names, or `GRADES` for the review.
"""

from __future__ import annotations

import argparse
import csv
import functools
import gc
import hashlib
import io
import lzma
import math
import multiprocessing
import os
import re
import shutil
import signal
import sys
import textwrap
import threading
import unicodedata
import warnings
import zlib
from argparse import Namespace
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from glob import glob
from itertools import chain, count, cycle, groupby, pairwise, product, takewhile, zip_longest
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, NamedTuple
from zipfile import BadZipFile

import charset_normalizer
import numpy as np
from astropy import units
from astropy.io import fits
from astropy.utils.data import get_readable_fileobj
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backend_bases import MouseEvent
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial import Chebyshev, Legendre
from numpy.typing import ArrayLike
from PIL import Image
from scipy import fft, ndimage
from tqdm import tqdm

if TYPE_CHECKING:
    from matplotlib.backends.backend_pdf import PdfPages

__all__ = [
    "main",
    "measure_velocity",
    "plot_spectrum",
    "read_spectrum",
    "read_table",
    "read_template",
]

Array = np.ndarray
Span = tuple[float, float]  # from, to
Lines = dict[float, float]  # each line's strength, by its wavelength
Cards = Mapping[str, Any]  # header cards by name, as --set gives them
# One object's line of summary.csv, by column. Those that the sheet shows are ID and DETECT (its
# name, and its number in the slit), ORIGINALFILE, Z, MEDIAN_SN, MEDIUM, FRAME, SOURCE (of the
# velocity), READING (what the reader assumed), RELIABLE, and a `Velocity`'s fields in capitals.
# SN1, SN2 and SG are a survey's own figures of quality, such as signal to noise. They are only
# copied, from the --table or the header. Any other columns of the --table are kept too.
Row = dict[str, Any]

C = 299_792.458  # km/s
MAX_BYTES = 200_000_000  # of one file, once it is unpacked
ANY_Z = (-0.01, 10)  # the redshifts that a measurement tries
AIR_FROM = 2000  # Angstrom: nobody gives shorter wavelengths in air
MIN_PIXELS = 8  # anything shorter is no spectrum
PLACEHOLDERS = (-999, -9999)  # what some files write in place of a missing number

# The lines that a sheet marks, in Angstrom at rest: in air above 2000, and in vacuum below.
# Where labels would collide, the earlier line gets its label.
# ruff: noqa: RUF001
LINES = (
    ("Hβ", 4861.33),
    ("Mg b", 5175.0),
    ("Na D", 5892.0),
    ("Hα", 6562.8),
    ("Ca II", 8498.02),
    ("Ca II", 8542.09),
    ("Ca II", 8662.14),
    ("Ca K", 3933.66),
    ("Ca H", 3968.47),
    ("Hδ", 4101.73),
    ("Hγ", 4340.46),
    ("[O II]", 3727.4),
    ("[O III]", 5006.84),
    ("[N II]", 6583.45),
    ("[S II]", 6723.6),
    ("Lyα", 1215.67),
    ("C IV", 1549.06),
    ("C III]", 1908.73),
    ("Mg II", 2798.3),
    ("Si II", 1260.42),
    ("O I", 1302.17),
    ("C II", 1334.53),
    ("Paβ", 12818.1),
    ("Paα", 18751.0),
    ("Brγ", 21655.3),
)
# A sheet's two zooms show the lines that were measured, so editing these often changes nothing: to
# choose a range, use --zoom. They are in Angstrom at rest, and any spare zoom takes the first.
ZOOMS = ((5800, 6700), (8400, 8750), (4800, 5300), (3680, 4400), (1170, 1320), (1470, 1700))
# Where the Earth's air glows, and where its oxygen and water absorb deeply, in Angstrom.
AIRGLOW = ((5567, 5590), (6296, 6306))
TELLURIC = ((6862, 6925), (7590, 7690), (11100, 11600), (13400, 15000), (17800, 19700))
# Its weaker bands, mostly of water. A list of lines can be measured through them, but a real
# spectrum as a template cannot: its bands would match the target's, at a velocity of 0.
WEAK_TELLURIC = (
    (6270, 6330), (6925, 7060), (7160, 7400), (7690, 7720), (8100, 8400), (8920, 9900),
    (10900, 11100), (11600, 12100), (12550, 13400), (19700, 20850), (23500, 26000),
)  # fmt: skip
AIR_BANDS = AIRGLOW + TELLURIC + WEAK_TELLURIC

GRADES = {"1": "bad", "2": "doubtful", "3": "good", "4": "certain"}  # by their key in the review
TRUSTED = ("3", "4")  # the grades with which a velocity can be RELIABLE
LOW_GRADE = "its grade is low"  # the doubt that any other grade casts

# What a column, HDU or image row holds, by the words of its name. The first match wins.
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


def parse_args(argv: list[str] | None = None) -> Namespace:
    """The flags, checked against each other."""
    parser = argparse.ArgumentParser(
        description=__doc__,
        usage=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    flag = parser.add_argument_group("which spectra to read, and how").add_argument
    flag("paths", nargs="*", type=Path, help="files or folders of spectra, ahead of any flags")
    flag("--table", type=Path, help="read the files that this CSV names under ORIGINALFILE")
    flag("--index", metavar="N|all", help="which spectrum of each file to read, counted from 0")
    flag("--medium", metavar="air|vacuum", help="what wavelengths are in, if a file is silent")
    flag(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="[HDU:]KEY=VALUE",
        help="read every file as if its header had these cards, such as CUNIT1=nm",
    )

    flag = parser.add_argument_group("velocities").add_argument
    flag("--measure", action="store_true", help="measure even if the table or file has a velocity")
    flag(
        "--template",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE[=Z]",
        help="also measure against these spectra, each at redshift Z, its header's, or else 0",
    )
    flag("--no-built-in", action="store_true", help="measure against those of --template alone")
    flag(
        "--z-range",
        nargs=2,
        type=float,
        default=ANY_Z,
        metavar=("FROM", "TO"),
        help="measure, and seek the redshift only between these (-0.01 to 10)",
    )

    flag = parser.add_argument_group("the sheets").add_argument
    flag("--out", type=Path, help="a folder for PNGs (sheets by default), or NAME.pdf for one PDF")
    flag("--smooth", type=float, default=1.0, help="the smoothing's sigma in pixels (%(default)s)")
    flag(
        "--zoom",
        nargs=2,
        type=float,
        action="append",
        default=[],
        dest="zooms",
        metavar=("FROM", "TO"),
        help="zoom on these Angstroms of the sheet's axis; give it once or twice",
    )
    flag(
        "--lines",
        nargs="*",
        type=named_line,
        default=LINES,
        metavar="[NAME=]ANGSTROM",
        help="mark these lines in place of the usual ones; give them at rest and in air",
    )
    flag("--no-correct", action="store_false", dest="correct", help="do not shift spectra to rest")
    flag("--workers", type=int, help="how many processes draw PNGs (up to one for each core)")
    flag("--smoke", action="store_true", help="test the script on synthetic spectra")

    flag = parser.add_argument_group("grading").add_argument
    flag("--review", action="store_true", help="grade the sheets and correct them in a window")
    flag("--grades", type=Path, help="the file in which to keep the grades (grades.csv)")

    args = parser.parse_args(argv)
    args.cards = {}
    for text in args.set:
        key, _, value = text.partition("=")
        args.cards[key] = value
    fault = fault_in(args)
    if fault:
        parser.error(fault)
    return args


def fault_in(args: Namespace) -> str:
    """What is wrong with these flags, or ""."""
    zooms_rise = all(low < high for low, high in args.zooms)
    index_is_valid = re.fullmatch(r"\d+|all", str(args.index or "all"))
    sources = bool(args.paths) + bool(args.table) + args.smoke
    is_pdf = args.out and folder_of(args.out) != args.out
    least_z, most_z = args.z_range
    faults = {
        "give only one of files, --table and --smoke": sources > 1,
        "--index takes a whole number or all": not index_is_valid,
        "--medium is air or vacuum": args.medium not in (None, "air", "vacuum"),
        "--smooth goes from 0 to 1000": not 0 <= args.smooth <= 1000,  # pixels
        "--zoom takes two rising wavelengths, at most twice": len(args.zooms) > 2 or not zooms_rise,
        "--z-range takes two rising redshifts, up to 10": not least_z < most_z <= ANY_Z[1],
        "--no-built-in needs --template": args.no_built_in and not args.template,
        "--grades needs --review; to draw them, use --table": args.grades and not args.review,
        "--workers cannot share out one PDF": is_pdf and args.workers not in (None, 1),
    }
    for message, is_true in faults.items():
        if is_true:
            return message
    return ""


def named_line(text: str) -> tuple[str, float]:
    """An entry like those of LINES, from "He I=5875.6" or "5875.6"."""
    label, _, wavelength = text.rpartition("=")
    return label or wavelength, float(wavelength)


# ---- A spectrum and its velocity ----


def check_medium(medium: str) -> None:
    """Any other word would be taken for air, which is 83 km/s from vacuum."""
    if medium not in ("air", "vacuum"):
        raise ValueError(f"the medium is air or vacuum, and not {medium}")


@dataclass
class Spectrum:
    """One object's pixels, as its file has them."""

    wavelength: Array  # Angstrom, ascending, in `medium`
    flux: Array
    noise: Array | None = None  # one sigma, if the file has errors
    flux_unit: str = ""
    medium: str = "air"  # or "vacuum"
    medium_stated: bool = False  # by the file or the user, and not merely assumed
    frame: str = "unknown"  # of its velocities, such as "heliocentric", or "rest"
    correction: float = 0.0  # km/s to add to a velocity from `wavelength`, to reach `frame`
    masked: Array | None = None  # true where the file's masks reject a pixel
    seams: ArrayLike = ()  # the wavelengths at which joined arms or orders meet
    notes: list[str] = field(default_factory=list)  # what the reader assumed
    doubt: str = ""  # why no measurement of it can be trusted, if that is so
    # Its cards: header.text("OBJECT") is text or "", and header.number("EXPTIME") a float or NaN.
    header: Header = field(default_factory=lambda: Header())
    strip: Array | None = None  # (rows, pixels): the 2D spectrum of the slit
    thumbnail: Array | None = None  # a picture of the sky
    peaks: list[Peak] = field(default_factory=list, repr=False)  # once it is measured; best first

    def __post_init__(self) -> None:
        check_medium(self.medium)

    @property
    def good(self) -> Array:
        """True for each pixel that holds a real measurement."""
        flux = self.flux
        is_padding = ndimage.binary_opening(flux == 0, np.ones(8))  # 8 or more zeros in a row
        good = np.isfinite(flux) & ~np.isin(flux, PLACEHOLDERS) & ~is_padding
        sizes = abs(flux[good & (flux != 0)])
        if sizes.size:
            good &= abs(flux) < 1e15 * np.percentile(sizes, 10)  # not a filler such as -2.5e30
        if self.noise is not None:
            good &= np.isfinite(self.noise) & (self.noise > 0)
        if self.masked is not None:
            good &= ~self.masked
        return good


class Velocity(NamedTuple):
    """How fast an object recedes, and whether to believe it."""

    vrel: float = np.nan  # cz in km/s, in the spectrum's frame
    verr: float = np.nan  # its error, as one sigma in km/s
    tdr: float = np.nan  # Tonry and Davis's r: the correlation peak's height over its noise
    doubt: str = ""  # why it may be wrong
    template: str = ""  # the name of the one that matched
    line: float = np.nan  # the key line, which counted most, with a wavelength as in LINES

    @property
    def z(self) -> float:
        """Its redshift."""
        return self.vrel / C

    @property
    def reliable(self) -> bool:
        """Whether nothing casts doubt on it."""
        return not self.doubt


NO_VELOCITY = Velocity(doubt="nothing to measure")


def refractive_index(vacuum: Array | float) -> Array:
    """Vacuum wavelength over air wavelength. Below AIR_FROM it is taken as 1."""
    s2 = (1e4 / np.maximum(vacuum, AIR_FROM)) ** 2  # the wavenumber squared, in microns^-2
    index = 1 + 8.34254e-5 + 2.406147e-2 / (130 - s2) + 1.5998e-4 / (38.9 - s2)  # Morton (2000)
    return np.where(vacuum > AIR_FROM, index, 1.0)


def to_vacuum(air: Array | float) -> Array:
    """Convert from air. The index depends on the vacuum wavelength, so that is first estimated."""
    estimate = air * refractive_index(air)
    return air * refractive_index(estimate)


def roughness(flux: Array) -> Array:
    """How far each pixel is from its neighbours. Its median size is the noise (Stoehr 2008)."""
    differences = ndimage.convolve1d(flux, [-1, 0, 2, 0, -1], mode="mirror")
    return 0.6052 * differences  # the factor that makes it one sigma, for Gaussian noise


def inside(wavelength: Array, bands: Iterable[Span]) -> Array:
    """True for each wavelength that lies in any of the bands."""
    return np.any([(low < wavelength) & (wavelength < high) for low, high in bands], axis=0)


# ---- The sheet ----

SIZE = (40 / 3, 7.5)  # inches
DPI = 120  # which makes 1600 x 900 pixels
# Places are fractions of the sheet, from its lower left corner.
LEFT = 0.06  # where the spectrum's panels begin
RIGHT = 0.79  # and end
SIDE = 0.82  # where the column of facts begins
EDGE = 0.975  # and ends
GAP = 0.045  # between the zooms
ZOOM_NAMES = ("blue zoom", "red zoom")
SPECTRUM_PANELS = ("main", *ZOOM_NAMES)  # those with wavelength along x
USUAL_PANELS = (*SPECTRUM_PANELS, "correlation", "thumbnail", "strip")
BLANK_STYLE = {"xlabel": "", "ylabel": "", "facecolor": "white"}  # of a panel that is reused
INK = "#14213d"
GREY = "#5f6b7a"
FAINT = "#c3cad4"
AMBER = "#e9a03b"
TINT = "#eaf3f7"
ACCENT = "#12809b"
WARNING = "#c2410c"
# A line's label is tied to its wavelength, so that it follows a zoom and is hidden outside one.
LINE_LABEL: dict[str, Any] = {
    "xycoords": ("data", "axes fraction"),
    "annotation_clip": True,
    "size": 8.5,
    "color": ACCENT,
    "ha": "center",
    "va": "center",
    "parse_math": False,
}
SHEET_FLAGS = (  # those that have an effect on one sheet
    "index", "medium", "cards", "measure", "template", "no_built_in", "z_range",
    "smooth", "zooms", "lines",
)  # fmt: skip


def plot_spectrum(
    result: str | Path | Row, correct: bool = True, interactive: bool = False, **flags: object
) -> Figure:
    """The sheet for a path, or for a row of results from `read_table`, pandas or astropy.

    `correct` shifts it to rest, and `interactive` shows it in a window. `flags` are any of
    SHEET_FLAGS, as `parse_args` stores them: smooth=3, index=2, cards={"CUNIT1": "nm"},
    zooms=[(6500, 6600)], template=["star.fits"].
    """
    from matplotlib import pyplot  # slow to import, and batches do without it

    for name in flags:
        if name not in SHEET_FLAGS:
            raise TypeError(f"plot_spectrum takes no {name}, but only {SHEET_FLAGS}")
    args = parse_args([])
    vars(args).update(flags, correct=correct)
    fault = fault_in(args)
    if fault:
        raise ValueError(fault)
    row, spectrum = complete(as_row(result, args.index), args)  # read it, and find its velocity
    sheet = Sheet(pyplot.figure(figsize=SIZE) if interactive else None)
    figure = sheet.draw(row, spectrum, args)
    if interactive:
        pyplot.show()
    return figure


class Curve(NamedTuple):
    """A spectrum's good pixels, ready to plot. NaNs break the line at each gap."""

    wavelength: Array  # as the sheet's axis shows it
    flux: Array  # smoothed
    noise: Array  # NaN if the file has no errors
    calm: Array  # the flux without spikes or stretches of mere noise, to set the y range by


class Sheet:
    """The page for one object. A batch draws every object on the same one, to save time."""

    def __init__(self, figure: Figure | None = None) -> None:
        # A figure with a canvas of its own remembers the size of each text from sheet to sheet.
        self.figure = figure or FigureCanvasAgg(Figure(SIZE, DPI)).figure
        self.panels: dict[str, Axes] = {}  # by name
        self.axis_divisor = 1.0  # the file's wavelengths over the axis's: 1 + z, or 1

    def draw(self, row: Row, spectrum: Spectrum, args: Namespace) -> Figure:
        """Draw one object. To add a panel, call `self.panel` here and plot on what it returns.

        The sheet is full, so make room by raising the main panel's bottom, which is 0.44. Plot
        against `curve.wavelength`, since `spectrum.wavelength` is not shifted to rest. Give it
        `set_xlim(limits)` to line it up with the main panel.
        """
        self.clear()
        one_plus_z = doppler_factor(row, spectrum)
        at_rest = args.correct and row["RELIABLE"]  # an untrusted velocity moves only the marks
        self.axis_divisor = one_plus_z if at_rest else 1.0
        curve = make_curve(spectrum, args.smooth, self.axis_divisor)
        # To crop the plot, change this. The strip would not follow a later set_xlim.
        limits = (curve.wavelength[0], curve.wavelength[-1])

        def on_axis(air: float) -> float:
            """Where a line falls. It goes to the file's medium, so the data need not move."""
            seen = to_vacuum(air) * one_plus_z
            if spectrum.medium == "air":
                seen = seen / refractive_index(seen)
            return float(seen / self.axis_divisor)

        marks = [(label, on_axis(air)) for label, air in args.lines]
        found = [on_axis(air) for air in lines_behind(row, spectrum)]
        zooms = self.covered_zooms(args.zooms, curve)
        if not zooms:
            usual = np.array(ZOOMS) * one_plus_z / self.axis_divisor
            zooms = choose_zooms(curve.wavelength, usual, found, [at for _, at in marks])

        top = 0.825 if spectrum.strip is None else 0.735
        main = self.panel("main", LEFT, 0.44 if zooms else 0.11, RIGHT, top)
        self.draw_whole(main, curve, limits)
        self.mark_lines(main, marks)
        frame = "Rest" if at_rest or spectrum.frame == "rest" else "Observed"
        main.set_xlabel(f"{frame} wavelength in Å, {row['MEDIUM']}", color=INK)
        main.set_ylabel(f"Flux  {spectrum.flux_unit:.40}", color=INK, parse_math=False)

        self.draw_zooms(curve, zooms, marks, found)
        if spectrum.frame != "rest":  # or the air's bands could be anywhere
            self.shade_bands()
        if spectrum.peaks:  # it has been measured
            self.draw_correlation(spectrum.peaks, row["Z"])
        self.draw_images(spectrum, limits)
        self.write_heading(row, spectrum, args.smooth)
        self.write_facts(row, spectrum)
        return self.figure

    def panel(self, name: str, left: float, bottom: float, right: float, top: float) -> Axes:
        """Empty axes at this place. Making axes is slow, so the usual ones are reused."""
        if name not in self.panels:
            ax = self.figure.add_axes((0, 0, 1, 1), label=name)
            ax.tick_params(labelsize=9, colors=GREY, length=3)
            ax.ticklabel_format(useOffset=False)
            ax.spines[:].set_color(FAINT)
            ax.locator_params("x", nbins=6, steps=[1, 2, 5])  # each number is slow to draw
            ax.locator_params("y", nbins=4, steps=[1, 2, 5])
            ax.set_title("", y=1)  # fixed places spare matplotlib a slow search for them
            ax.yaxis.set_label_coords(-0.052, 0.5)
            ax.yaxis.offsetText.set(x=-0.015, ha="right")  # 1e-18 stays clear of the lines' labels
            self.panels[name] = ax
        ax = self.panels[name]
        height = top - bottom
        ax.set(position=(left, bottom, right - left, height), visible=True)
        ax.xaxis.set_label_coords(0.5, -0.036 / height)  # just below the numbers
        return ax

    def clear(self) -> None:
        """Leave nothing of the last object. Each panel is emptied and hidden, or else removed."""
        self.figure.texts.clear()
        self.figure.legends.clear()
        self.panels = {name: ax for name, ax in self.panels.items() if can_be_reused(name, ax)}
        for ax in self.figure.axes:
            if ax not in self.panels.values():
                ax.remove()
        for ax in self.panels.values():
            for artist in chain(ax.lines, ax.collections, ax.patches, ax.images, ax.texts):
                artist.remove()
            ax.relim()
            ax.set(autoscale_on=True, prop_cycle=None, visible=False, **BLANK_STYLE)

    def write(
        self, x: float, y: float, text: str, size: float = 10, color: str = GREY, **style: str
    ) -> None:
        """Put text on the sheet. A $ in it is only a $."""
        text = text.encode(errors="replace").decode()  # a file's name may not be UTF-8
        self.figure.text(x, y, text, style, size=size, color=color, va="center", parse_math=False)

    def covered_zooms(self, asked: list[Span], curve: Curve) -> list[Span]:
        """Those of the user's zooms that hold any pixels. The sheet says if one does not."""
        zooms = [zoom for zoom in asked if inside(curve.wavelength, [zoom]).any()]
        if len(zooms) < len(asked):
            self.write(SIDE, 0.025, "a --zoom is outside this spectrum", 9, WARNING)
        return zooms

    def draw_whole(self, ax: Axes, curve: Curve, limits: Span) -> None:
        """The whole spectrum, over its noise."""
        low, high = flux_range(curve, headroom=3)
        if low < 3 * (high - low):  # show zero, unless that would flatten the spectrum
            low = min(low, 0)
        ax.plot(curve.wavelength, curve.noise, color=AMBER, lw=0.7)
        plot_flux(ax, curve)
        ax.set(xlim=limits, ylim=(low, high))

    def draw_zooms(
        self, curve: Curve, zooms: list[Span], marks: list[tuple[str, float]], found: list[float]
    ) -> None:
        """One or two panels side by side, each with its range tinted on the main panel."""
        for i, zoom in enumerate(zooms):
            width = (RIGHT - LEFT + GAP) / len(zooms)
            left = LEFT + i * width
            ax = self.panel(ZOOM_NAMES[i], left, 0.085, left + width - GAP, 0.31)
            first, last = np.searchsorted(curve.wavelength, zoom)
            shown = slice(max(first - 1, 0), last + 1)  # with a pixel beyond each edge
            part = Curve._make(values[shown] for values in curve)
            lower = part.flux - part.noise
            upper = part.flux + part.noise
            ax.fill_between(part.wavelength, lower, upper, color=AMBER, alpha=0.3, lw=0)
            plot_flux(ax, part)
            # A line that was found is real, however narrow, so the y range must hold all of it.
            on_line = inside(part.wavelength, np.outer(found, (0.998, 1.002)))  # within 600 km/s
            whole = part._replace(calm=np.where(on_line, part.flux, part.calm))
            ax.set(xlim=zoom, ylim=flux_range(whole, headroom=math.inf))
            self.mark_lines(ax, marks)
            key_line = found[0]
            ax.plot(key_line, 0.03, "^", color=ACCENT, transform=ax.get_xaxis_transform())
            self.panels["main"].axvspan(*zoom, color=TINT, lw=0, zorder=0)

    def shade_bands(self) -> None:
        """Shade where the Earth's air glows or absorbs, as a feature there may not be real."""
        bands = [(low, high - low) for low, high in np.divide(AIR_BANDS, self.axis_divisor)]
        for name, ax in self.panels.items():
            if name in SPECTRUM_PANELS:
                full_height = ax.get_xaxis_transform()
                ax.broken_barh(bands, (0, 1), color=GREY, alpha=0.11, lw=0, transform=full_height)

    def draw_correlation(self, peaks: list[Peak], z: float) -> None:
        """The chosen peak and three rivals, each at its score and over its template's match."""
        ax = self.panel("correlation", 0.832, 0.085, EDGE, 0.235)
        shown = peaks[:1]
        for peak in peaks:
            if len(shown) <= 3 and all(apart(peak, other) for other in shown):
                shown.append(peak)
        for peak in reversed(shown):  # the chosen one goes on top
            is_chosen = peak is shown[0]
            ax.plot(*peak.curve, color=GREY if is_chosen else FAINT, lw=0.5, zorder=1)
            marker = "x" if peak.fault else "o"
            ax.plot(peak.z, peak.score, marker, color=ACCENT if is_chosen else AMBER, ms=5)
        ax.axvline(z, color=ACCENT, alpha=0.4, lw=0.8)
        farthest = max(peak.z for peak in shown)
        ax.set(xlim=(-0.05 * farthest - 0.01, 1.2 * farthest + 0.02), ylim=(0, None))  # margins
        ax.locator_params(nbins=4)
        self.write(
            SIDE, 0.263, "match against z; dots are scores\nrivals in amber; × fits badly", 9
        )

    def mark_lines(self, ax: Axes, marks: list[tuple[str, float]]) -> None:
        """A vertical line for each mark, and its label in the first of two rows that has room."""
        first, last = ax.get_xlim()
        marks = [(label, at) for label, at in marks if first < at < last]
        ax.vlines([at for _, at in marks], *ax.get_ylim(), ACCENT, alpha=0.4, lw=0.8, zorder=1)
        box = ax.get_position()
        taken: dict[float, list[float]] = {0.014: [], 0.036: []}  # by height above the panel
        for label, at in marks:
            x = float(np.interp(at, (first, last), box.intervalx))
            for height, others in taken.items():
                if all(abs(x - other) > 0.03 for other in others):  # a label's width
                    others.append(x)
                    above = (at, 1 + height / box.height)
                    ax.annotate(label, (at, 0.5), above, **LINE_LABEL)
                    break

    def draw_images(self, spectrum: Spectrum, limits: Span) -> None:
        """The picture of the sky, and the slit on the main panel's axis, if the file has them."""
        if spectrum.thumbnail is not None:
            show_image(self.panel("thumbnail", SIDE, 0.68, EDGE, 0.89), spectrum.thumbnail, "equal")
        if spectrum.strip is not None:
            rows, pixels = spectrum.strip.shape
            even_steps = np.linspace(*limits, pixels) * self.axis_divisor
            columns = np.interp(even_steps, spectrum.wavelength, range(pixels)).round().astype(int)
            ax = self.panel("strip", LEFT, 0.79, RIGHT, 0.88)
            show_image(ax, spectrum.strip[:, columns], "auto")
            for y in (4.5, rows - 5.5):  # the object lies between five rows of sky on each side
                ax.axhline(y, color="#5fd4f0", lw=0.9, ls="--")

    def write_heading(self, row: Row, spectrum: Spectrum, smooth: float) -> None:
        """The object's name, how it was read, and any doubt about its velocity."""
        title = f"{row['ID']:.100}_{row['DETECT']}"
        size = min(18, 1050 / len(title))  # a long name shrinks to fit
        self.write(LEFT, 0.965, title, size, INK, weight="bold")
        file = Path(row["ORIGINALFILE"]).name
        errors = "no error array" if spectrum.noise is None else "noise in amber"
        about = (f"{file:.60}", f"smoothed by {smooth:g} px", errors, "the air's bands in grey")
        self.write(LEFT, 0.929, "  ·  ".join(about))
        self.write(LEFT, 0.903, row["READING"], 9, WARNING)
        if row["DOUBT"]:
            self.write(SIDE, 0.96, "UNTRUSTED VELOCITY", 13, WARNING, weight="bold")
            self.write(SIDE, 0.925, row["DOUBT"], 9, WARNING)

    def write_facts(self, row: Row, spectrum: Spectrum) -> None:
        """The velocity, and under it each fact that is known."""
        cz = f"{row['VREL']:z.1f} km/s"  # the format z turns -0.0 into 0.0
        z = f"{row['Z']:z.5f}"
        if row["Z"] > 0.05:  # far enough that people speak of a redshift
            headline = f"z = {z}"
            facts = {"error": f"{row['VERR'] / C:.5f}", "cz": cz}
        else:
            headline = "no velocity" if z == "nan" else cz
            facts = {"error": f"{row['VERR']:.1f} km/s", "z": z}
        facts |= {name.lower(): row[name] for name in ("MEDIUM", "FRAME", "SOURCE", "TEMPLATE")}
        facts |= {"▲ key line": f"{row['LINE']:.0f} Å", "median S/N": f"{row['MEDIAN_SN']:.1f}"}
        facts |= {name: f"{row[name]:.1f}" for name in ("TDR", "SN1", "SN2", "SG")}

        top = 0.86 if spectrum.thumbnail is None else 0.645
        self.write(SIDE, top, headline, 17, WARNING if row["DOUBT"] else INK, weight="bold")
        y = top - 0.042  # below the headline
        for name, text in facts.items():
            if text and "nan" not in text.split():
                self.write(SIDE, y, name)
                self.write(EDGE, y, f"{text:.20}", color=INK, ha="right")
                y -= 0.026


def can_be_reused(name: str, ax: Axes) -> bool:
    """Whether it is one of the usual panels, with nothing on it that `Sheet.clear` would leave."""
    is_linear = ax.get_xscale() == ax.get_yscale() == "linear"
    has_extras = ax.get_title() or ax.get_legend() or ax.child_axes
    return name in USUAL_PANELS and is_linear and not has_extras


def doppler_factor(row: Row, spectrum: Spectrum) -> float:
    """A line's wavelength in the file over its wavelength at rest; 1 if there is no velocity."""
    # A table's velocity is the one that put such a file at rest. A measured one is what is left.
    already_shifted = spectrum.frame == "rest" and row["SOURCE"] == "table"
    if already_shifted or math.isnan(row["VREL"]):
        return 1.0
    return (C + row["VREL"]) / (C + spectrum.correction)


def lines_behind(row: Row, spectrum: Spectrum) -> Sequence[float]:
    """The lines that a row's velocity rests on, with the key line first. That may be NaN."""
    for peak in spectrum.peaks[:1]:
        if peak.lines[0] == row["LINE"]:  # so the row has this peak's velocity
            return peak.lines
    return [row["LINE"]]


def make_curve(spectrum: Spectrum, sigma: float, divisor: float) -> Curve:
    """Smooth the good pixels by `sigma` pixels, and divide their wavelengths by `divisor`."""
    good = spectrum.good
    wave = spectrum.wavelength[good]
    flux = spectrum.flux[good]
    if spectrum.noise is None:
        noise = np.full_like(flux, np.nan)
        scatter = ndimage.maximum_filter1d(ndimage.median_filter(abs(roughness(flux)), 51), 25)
    else:
        noise = scatter = spectrum.noise[good]

    calm = ndimage.median_filter(flux, 5)
    is_noisy = scatter > 3 * np.median(scatter)
    is_faint = calm < 5 * scatter  # a bright line is noisy too, and must stay in view
    calm[(is_noisy & is_faint) | inside(wave, AIRGLOW)] = np.nan
    flux, calm = ndimage.gaussian_filter1d([flux, calm], max(sigma, 0.01))

    steps = np.diff(wave)
    usual_steps = ndimage.percentile_filter(steps, 70, size=11)
    gaps = 1 + np.flatnonzero(steps > 3 * usual_steps)
    flux, noise, calm = np.insert([flux, noise, calm], gaps, np.nan, axis=1)
    return Curve(np.insert(wave, gaps, wave[gaps]) / divisor, flux, noise, calm)


def flux_range(curve: Curve, headroom: float) -> Span:
    """A y range that holds most pixels, and emission lines up to `headroom` times their spread."""
    calm = curve.calm if np.isfinite(curve.calm).any() else curve.flux
    least, low, middle, high, most = np.nanpercentile(calm, (0, 2, 50, 98, 100))
    spread = (high - low) or abs(high) or 1
    # Calming the flux halved real lines too, so allow twice their distance from the middle.
    top = min(np.nanmax(curve.flux), 2 * most - middle, high + headroom * spread)
    below_zero = min(low, 0) - spread / 4  # no line is much darker than black
    bottom = max(np.nanmin(curve.flux), 2 * least - middle, below_zero)
    margin = max(top - bottom, spread) / 10  # above and below
    return bottom - margin, top + margin


def choose_zooms(wave: Array, usual: Array, found: list[float], marked: list[float]) -> list[Span]:
    """Two ranges that do not overlap: on lines that were found, else usual ones, else any line."""
    first = wave[0]
    last = wave[-1]
    # A zoom about a line shows a sixth of the spectrum, or 2,000 pixels if that is less.
    half = min((last - first) / 12, 1000 * np.median(np.diff(wave)))
    covered = [(low, high) for low, high in usual if first < low and high < last]
    covered = [(low, high) for low, high in covered if high - low < 6 * half]  # or it is no zoom
    windows = []
    for line in found:
        room = 0.015 * line  # for a quasar's line to be whole
        holding = [(low, high) for low, high in covered if low + room < line < high - room]
        windows += holding or [(line - half, line + half)]
    windows += covered + [(line - half, line + half) for line in marked]

    zooms: list[Span] = []
    for low, high in windows:
        is_clear = all(high < start or low > end for start, end in zooms)
        if is_clear and inside(wave, [(low, high)]).any():
            zooms.append((max(low, first), min(high, last)))
    return sorted(zooms[:2])


def plot_flux(ax: Axes, curve: Curve) -> None:
    """Draw the smoothed flux."""
    width = 0.6 if curve.flux.size > 1200 else 0.9  # thinner where there are many pixels
    ax.plot(curve.wavelength, curve.flux, color=INK, lw=width, label="flux")


def show_image(ax: Axes, image: Array, aspect: Literal["equal", "auto"]) -> None:
    """Fill a panel with an image, at a contrast that a few hot pixels do not spoil."""
    low, high = np.percentile(np.nan_to_num(image), (2, 99.5))
    shown = ax.imshow(image, "magma", vmin=low, vmax=high, origin="lower", interpolation="none")
    ax.set_aspect(aspect)
    ax.axis(shown.get_extent())
    ax.set_axis_off()


# ---- Measuring a velocity ----
#
# Positions here are x = c ln(vacuum wavelength), in km/s, so a redshift is a plain shift along x.
#
# 1. `prepare` takes the continuum away, which leaves `Pixels`.
# 2. `build_profile` draws a `Template` on a grid of even steps in x, called cells, and `on_grid`
#    puts the pixels in cells of the same size.
# 3. `find_peaks` slides one along the other. Where they match best, there is a `Peak`.
# 4. `examine` tests each peak's fit, one feature at a time. A feature is a line or a blend.
# 5. `choose_peak` and `doubt_of` decide between the peaks, and `centre_peak` gives a `Velocity`.
#
# A feature's `match` is the weighted sum of spectrum times template over it, and its `power` is
# the variance of that sum. So match / sqrt(power) is in sigmas, and match / power is its strength.


@dataclass(frozen=True, eq=False)
class Template:
    """What one kind of object looks like. Each list of lines is {wavelength: strength}.

    Wavelengths are at rest, as in LINES. Only the ratios of the strengths matter.
    """

    name: str
    widths: tuple[float, ...]  # the lines' sigmas to try, in km/s
    max_redshift: float
    dark: Lines = field(default_factory=dict)  # absorption lines
    bright: Lines = field(default_factory=dict)  # emission lines
    # Lines that help to find a peak but are too wide to centre it. A negative one is bright.
    wings: Lines = field(default_factory=dict)
    # Dark molecular bands, which start sharply and fade to the red.
    bands: Lines = field(default_factory=dict)
    broad: bool = False  # its lines are thousands of km/s wide
    lyman_break: bool = False  # its flux must step down on the blue side of Lyman alpha
    cell: float = 30  # km/s between the shifts that are tried
    floor: float = 15  # km/s by which any one real line may be off
    wind: float = 0  # km/s by which all of them may be off together
    widest: float = math.inf  # km/s: real lines with a larger sigma belong to something else
    blend: float = 700  # km/s: lines that are closer than this count as one feature


# fmt: off
# The interstellar lines of silicon, oxygen, carbon, iron and aluminium.
ULTRAVIOLET = {
    1260.42: 1, 1302.17: 0.8, 1304.37: 0.6, 1334.53: 1, 1393.76: 0.8, 1402.77: 0.6, 1526.71: 0.8,
    1548.2: 0.8, 1550.78: 0.5, 1608.45: 0.4, 1670.79: 0.5,
}
# N V, Si II*, He II and C III], which are in weak emission.
ULTRAVIOLET_GLOW: Lines = {1244: -0.5, 1266: -0.6, 1310: -0.6, 1640: -0.2, 1908: -0.3}
TEMPLATES = (
    Template(  # F, G and K stars, clusters and old galaxies
        "cool",
        dark={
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
        widths=(75, 200),
        max_redshift=1.1,
        wings={3933.66: 7, 3968.47: 6, 4304: 2.5, 5175: 1.5},
    ),
    Template(  # B and A stars, and young galaxies
        "hot",
        dark={
            3797.90: 0.6, 3835.38: 0.8, 3889.05: 1, 3933.66: 0.8, 3968.47: 0.6, 3970.07: 1,
            4101.73: 1, 4340.46: 1, 4861.33: 1, 6562.80: 1, 8498.02: 0.15, 8542.09: 0.3,
            8662.14: 0.3,
        },
        widths=(100,),
        max_redshift=1.1,
        wings={
            3797.90: 2, 3835.38: 3, 3889.05: 3.5, 3970.07: 4, 4101.73: 3.5, 4340.46: 3.5,
            4861.33: 3, 6562.80: 1.5,
        },
    ),
    Template(
        "M star",
        dark={
            4226.73: 2, 5206.04: 1, 5208.42: 1, 5889.95: 2, 5895.92: 2, 6102.72: 0.4, 6122.22: 0.7,
            6162.17: 0.7, 7698.96: 1, 8183.26: 0.8, 8194.82: 1, 8498.02: 0.3, 8542.09: 0.7,
            8662.14: 0.5,
        },
        widths=(75,),
        max_redshift=0.004,
        wings={5892: 5},
        bands={
            4761: 0.2, 4954.6: 0.3, 5166.7: 0.3, 5448.2: 0.2, 6158.5: 0.2, 6651.3: 0.07,
            6680.8: 0.07, 6714.5: 0.07, 7054.2: 0.2, 7087.6: 0.17, 7125.5: 0.17, 8432: 0.07,
            8859.6: 0.06,
        },
    ),
    Template(
        "emission",
        bright={
            3726.03: 1.2, 3728.82: 1.5, 3868.76: 0.2, 4101.73: 0.2, 4340.46: 0.4, 4861.33: 1,
            4958.91: 0.5, 5006.84: 1.4, 6548.05: 0.3, 6562.80: 3, 6583.45: 1, 6716.44: 0.7,
            6730.82: 0.5,
        },
        widths=(75, 180),
        max_redshift=10,
    ),
    Template(  # star-forming, and so far that its ultraviolet is seen
        "far galaxy",
        dark=ULTRAVIOLET,
        wings={1200: 1, 1207: 1.5, 1213: 1.5, 1220: 1, 1542: 0.6} | ULTRAVIOLET_GLOW,
        widths=(260,),
        max_redshift=7,
        lyman_break=True,
        cell=90,
        floor=150,
        wind=150,
        widest=600,
    ),
    Template(  # the same, with Lyman alpha bright. Its wind puts that line 400 km/s to the red
        "Lyman alpha",
        dark=ULTRAVIOLET,
        bright={1217.3: 4},
        wings={1200: 1, 1207: 1.5, 1542: 0.6} | ULTRAVIOLET_GLOW,
        widths=(260,),
        max_redshift=7,
        lyman_break=True,
        cell=90,
        floor=150,
        wind=150,
        widest=600,
    ),
    Template(
        "quasar",
        bright={
            1304: 0.05, 1398: 0.13, 1549.06: 0.6, 1640: 0.08, 1664: 0.05, 1860: 0.04, 1906: 0.27,
            2798: 0.3, 4101.73: 0.05, 4340.46: 0.13, 4861.33: 0.35, 6562.80: 1,
        },
        # The forest makes these lines lopsided.
        wings={1033: -0.15, 1195: 0.3, 1218: -1.2, 1240: -0.35},
        widths=(1800,),
        max_redshift=7.5,
        broad=True,
        lyman_break=True,
        cell=240,
        floor=500,
        wind=250,
    ),
)
# fmt: on
MIN_PRESENT = 0.6  # see `share_present`
MIN_EXPLAINED = 0.57  # see `share_explained`. Quasars have about 0.65, and supernovae under 0.55
MAX_TROUGH = 0.7  # see `has_troughs`. Quasars have under 0.45, and supernovae about 1
NARROW_WINDOW = 10_000  # km/s over which the continuum is found, under narrow lines
BROAD_WINDOW = 50_000  # and under broad ones
BROAD_PIXEL = 240  # km/s: broad lines are sought in pixels binned to this
BROAD_SIGMA = 7.5  # a broad line's width, in those pixels
CORE_WIDTHS = (2, 3.3, 5.3, 8.7, 14, 23)  # the sigmas that centre a peak, in cells
OXYGEN_DOUBLET = (3726.03, 3728.82)
# At rest, these often have two peaks: the gas of a star's disc or shell, and the sky's sodium.
DOUBLE_AT_REST = (
    4101.73, 4340.46, 4685.7, 4861.33, 5006.84, 5875.62, 5892.94, 6562.80, 6678.15, 8446.4,
    10830.3, 12818.1, 21655.3,
)  # fmt: skip
# A galaxy's rotation splits H-alpha and [O III] in two as well, but they come with these lines.
COMPANIONS = {6562.80: (6583.45, 6716.44, 6730.82), 5006.84: (4958.91,)}
MANY_STRAYS = 3  # fewer unexplained lines may be blemishes, or lines that the template lacks
MAX_MOVE = 8  # cells by which centring may move a peak


class Needs(NamedTuple):
    """The least that a `Peak` must have to be trusted."""

    score: float
    support: float
    tdr: float
    lead: float  # its score over that of its best rival


NARROW_NEEDS = Needs(score=6, support=3, tdr=6, lead=1.6)
BROAD_NEEDS = Needs(score=7, support=5, tdr=4, lead=1.3)


class Pixels(NamedTuple):
    """A spectrum without its continuum."""

    x: Array
    residual: Array  # flux - continuum, in sigmas
    weight: Array  # continuum / noise, capped; 0 for a bad pixel. It is no inverse variance
    flux: Array  # with the continuum
    noise: Array


class Profile(NamedTuple):
    """A template on an even grid, cut into features."""

    x: Array
    values: Array
    starts: Array  # the first cell of each feature
    lines: list[float]  # the strongest line of each


@dataclass
class Peak:
    """A redshift at which a template matches. Heights are in sigmas."""

    template: Template
    pixels: Pixels  # what it was matched with
    curve: tuple[Array, Array]  # the template's whole correlation: z, and heights
    x_shift: float  # c ln(1 + z), in km/s. Only at a small z is that near cz
    first_cell: int  # the spectrum's cell on which the template's first cell lies
    height: float
    noise: float  # of the correlation about it
    # `examine` finds the rest.
    lines: Sequence[float] = ()  # those that are there, from the one that counted most
    support: float = 0  # its height without the strongest features
    step: float = 0  # the height that the Lyman break adds, or takes away if it is missing
    fault: str = ""  # how the template fails to fit, if it does

    @property
    def score(self) -> float:
        """What peaks are ranked by. One strong line alone earns only half of its height."""
        return (self.height + self.support) / 2 + self.step

    @property
    def z(self) -> float:
        """Its redshift, to the nearest cell."""
        return math.expm1(self.x_shift / C)

    @property
    def tdr(self) -> float:
        """Tonry and Davis's r."""
        return float(self.height + self.step) / self.noise


def measure_velocity(
    spectrum: Spectrum, templates: Sequence[Template] = TEMPLATES, z_range: Span = ANY_Z
) -> Velocity:
    """The best velocity within `z_range`, from a cross-correlation with each template."""
    # A range or fewer templates can settle a tie, but must not make a wrong peak look sure.
    left_out = [template for template in TEMPLATES if template not in templates]
    unrestricted = NO_VELOCITY
    if left_out or z_range != ANY_Z:
        unrestricted = measure_velocity(spectrum, [*left_out, *templates])
    best = next(rank_velocities(spectrum, templates, z_range), NO_VELOCITY)
    if unrestricted.reliable and not agree(unrestricted, best):
        return best._replace(doubt=f"z = {unrestricted.z:z.5f} fits better")
    if best.reliable and arms_disagree(spectrum):
        return best._replace(doubt="its arms disagree: see each with --index")
    return best


def arms_disagree(spectrum: Spectrum) -> bool:
    """Whether two joined arms, each alone, are sure of different velocities, as slits would be."""
    arm_of_pixel = np.searchsorted(spectrum.seams, spectrum.wavelength)
    if not arm_of_pixel.any():
        return False
    sure: list[Velocity] = []
    for arm in np.unique(arm_of_pixel):
        is_own = arm_of_pixel == arm
        span = C * np.ptp(np.log(spectrum.wavelength[is_own]))
        if span < NARROW_WINDOW:  # an echelle's order, which is too short to be measured alone
            continue
        alone = replace(spectrum, masked=~(spectrum.good & is_own), seams=())
        velocity = measure_velocity(alone)
        if velocity.reliable:
            if not all(are_one_object(velocity, other) for other in sure):
                return True
            sure.append(velocity)
    return False


def agree(one: Velocity, other: Velocity, slack: float = 200) -> bool:
    """Whether they differ by less than three times their errors, and `slack` km/s at rest."""
    errors = np.nansum([one.verr, other.verr])
    return abs(one.vrel - other.vrel) < 3 * errors + slack * (1 + one.z)


def are_one_object(one: Velocity, other: Velocity) -> bool:
    """Whether velocities from different lines agree as well as those of a single object do."""
    slack = 20 if is_star(one.vrel) else 100  # km/s: a galaxy's gas moves among its stars
    return agree(one, other, slack)


def rank_velocities(
    spectrum: Spectrum, templates: Sequence[Template], z_range: Span
) -> Iterator[Velocity]:
    """Each velocity that might be right, best first. It sets `spectrum.peaks` for the sheet."""
    fine = prepare(spectrum)
    if not fine:
        return
    binned = flatten_broadly(fine)
    peaks: list[Peak] = []
    for template in templates:
        pixels = binned if template.broad else fine
        cells_in_pixel = np.median(np.diff(pixels.x)) / template.cell
        suited = coarsened(template, max(1, round(cells_in_pixel / 5)))  # 5 cells to a pixel
        for width in suited.widths:
            peaks += find_peaks(pixels, suited, width, z_range)
    peaks.sort(key=lambda peak: -peak.score)

    remaining = peaks
    while remaining:
        peak, doubt = choose_peak(remaining)
        velocity = centre_peak(peak)
        doubt = spectrum.doubt or doubt or velocity.doubt or second_velocity(velocity, remaining)
        spectrum.peaks = [peak] + [other for other in peaks if apart(other, peak)]
        yield velocity._replace(doubt=doubt)
        remaining = [other for other in remaining if apart(other, peak)]


def second_velocity(velocity: Velocity, peaks: list[Peak]) -> str:
    """A doubt, if dark lines alone or bright lines alone are sure of some other velocity."""
    stars = [peak for peak in peaks if not peak.template.bright]
    gas = [peak for peak in peaks if not (peak.template.dark or peak.template.broad)]
    for group in (stars, gas):
        if group and not doubt_of(group[0], group):
            other = centre_peak(group[0])
            if not are_one_object(velocity, other):
                return f"cz = {other.vrel:.0f} km/s fits too"
    return ""


def choose_peak(peaks: list[Peak]) -> tuple[Peak, str]:
    """The likeliest of these peaks, which come best first, and any doubt about it."""
    # Scores compare well only between templates of one cell size, so each size has a leader.
    leaders: dict[float, Peak] = {}
    for peak in peaks:
        leaders.setdefault(peak.template.cell, peak)
    trusted = [peak for peak in leaders.values() if not doubt_of(peak, peaks)]
    if trusted:  # they are views of one redshift, or each would be the other's rival
        return min(trusted, key=inexactness), ""

    guess = max(leaders.values(), key=lambda peak: peak.score * abs(peak.tdr))
    doubt = doubt_of(guess, peaks)
    for peak in peaks:  # a star is likelier than a galaxy that fits little better
        if is_star(peak.x_shift) and peak.score > 0.8 * guess.score:
            return peak, doubt
    return guess, doubt


def inexactness(peak: Peak) -> float:
    """Narrow lines place z best. A far galaxy's come last: beside a quasar, they are its gas."""
    is_far_galaxy = peak.template.lyman_break and not peak.template.broad
    return math.inf if is_far_galaxy else peak.template.cell


def doubt_of(best: Peak, peaks: list[Peak]) -> str:
    """Why a peak may be false, or "" if it can be trusted."""
    needs = BROAD_NEEDS if best.template.broad else NARROW_NEEDS
    rival = max((peak.score for peak in peaks if is_rival(peak, best)), default=0)
    if is_weak(best) or may_be_forest(best, rival):
        return "the peak is weak"
    if best.support + best.step / 2 < needs.support:  # a step is worth half as much as a line
        return "too few lines agree"
    if best.score < needs.lead * rival:
        return "another z fits too"
    return best.fault


def may_be_forest(best: Peak, rival: float) -> bool:
    """Whether a galaxy's dark lines may be a chance pattern in the crowd of a Lyman forest."""
    rests_on_dark_lines = bool(best.template.dark) and best.step <= 0 and not is_star(best.x_shift)
    is_crowded = rival > max(4, best.score / 2.1)  # higher than noise makes, and not far behind
    return rests_on_dark_lines and is_crowded and best.tdr < 8.5  # the most that a forest makes


def is_weak(peak: Peak) -> bool:
    """Whether noise, or the spectrum's other features, could have made it."""
    needs = BROAD_NEEDS if peak.template.broad else NARROW_NEEDS
    return not (peak.score >= needs.score and peak.tdr >= needs.tdr)  # so NaN is weak too


def is_rival(peak: Peak, best: Peak) -> bool:
    """Whether a peak counts against the best. Wider lines score high on any bump, so need more."""
    is_wider = peak.template.cell > best.template.cell
    misfits = peak.fault and (is_wider or peak.template.broad)
    return apart(peak, best) and not (misfits or (is_wider and is_weak(peak)))


def apart(one: Peak, other: Peak) -> bool:
    """Whether two peaks are different redshifts, and not two views of one."""
    cell = max(one.template.cell, other.template.cell)
    return abs(one.x_shift - other.x_shift) > 20 * cell  # 600 km/s for narrow lines


def prepare(spectrum: Spectrum) -> Pixels | None:
    """The pixels in which to seek narrow lines, or None if there are too few."""
    wave = spectrum.wavelength
    x = C * np.log(wave if spectrum.medium == "vacuum" else to_vacuum(wave)) + spectrum.correction
    flux = spectrum.flux
    noise = np.ones_like(x) if spectrum.noise is None else spectrum.noise
    usable = np.flatnonzero(spectrum.good & ~inside(wave, AIRGLOW))
    if usable.size:
        usable = usable[~is_filling(flux[usable])][3:-3]  # the very ends are often bad
    arms = np.split(usable, np.searchsorted(wave[usable], spectrum.seams))
    arms = [arm for arm in arms if arm.size >= 100]  # enough to find a continuum
    if not arms:
        return None

    window = NARROW_WINDOW
    if len(arms) > 1:  # each has its own continuum, and an echelle order's bends quickly
        window = min(window, np.ptp(x) / len(arms) / 5)
    flat_arms = [flatten(x[arm], flux[arm], noise[arm], window) for arm in arms]
    pixels = Pixels._make(np.hstack(flat_arms))
    weighted = pixels.x[pixels.weight > 0]
    return pixels if weighted.size and np.ptp(weighted) > 1000 else None  # km/s, for a few lines


def is_filling(flux: Array) -> Array:
    """True along each straight line, with which a pipeline has filled an end or a gap."""
    bends = abs(ndimage.laplace(flux))
    is_straight = bends < np.percentile(bends, 75) / 100  # far smoother than noise could be
    return ndimage.binary_opening(is_straight, np.ones(8))  # for 8 pixels or more


def flatten(x: Array, flux: Array, noise: Array, window: float) -> Pixels:
    """Take away the continuum, which is the running median over `window` km/s."""
    pixel = max(np.percentile(np.diff(x, prepend=x[0]), 75), 0.01)  # km/s
    continuum = running_median(flux, window / pixel)
    residual = flux - continuum

    # Errors are often off by a factor, so the scatter within 40,000 km/s sets their level.
    scatter = running_median(abs(residual / noise), max(40_000 / pixel, 101))
    noise = noise * 1.4826 * scatter  # from a median deviation to a sigma
    level = np.hypot(continuum, np.median(noise))
    noise = np.maximum(noise, 1e-3 * level) + 1e-300  # a model spectrum has none
    residual /= noise

    weight = level / noise
    weight = np.minimum(weight, 2 * np.median(weight))
    weight[flux < np.minimum(continuum, 0) - 4 * noise] = 0  # no line is darker than black
    weight[residual > 8] = np.median(weight)  # or a bright line's own noise would hollow it
    beside = ndimage.maximum_filter(abs(residual), footprint=[1, 0, 1])
    weight[abs(residual) > 3 + 4 * beside] = 0  # a cosmic ray is far above both its neighbours
    return Pixels(x, residual, weight, flux, noise)


def flatten_broadly(fine: Pixels) -> Pixels:
    """The pixels in which to seek broad lines: binned, and without any narrow lines."""
    x, _, _, flux, noise = np.array(fine)[:, fine.weight > 0]
    _, bins = np.unique(x // BROAD_PIXEL, return_inverse=True)
    weight = (noise / noise.max()) ** -2  # `flatten` sets the noise's level again
    total = np.bincount(bins, weight)
    mean_x = np.bincount(bins, weight * x) / total
    mean_flux = np.bincount(bins, weight * flux) / total
    pixels = flatten(mean_x, mean_flux, total**-0.5, BROAD_WINDOW)
    smooth = ndimage.median_filter(pixels.residual, 9)
    is_narrow_line = abs(pixels.residual - smooth) > 3
    return pixels._replace(residual=np.where(is_narrow_line, smooth, pixels.residual))


def running_median(values: Array, window: float) -> Array:
    """The median of about `window` pixels around each, with its steps smoothed away."""
    size = int(np.clip(window, 15, values.size)) | 1  # odd, so that it is centred
    return ndimage.uniform_filter1d(ndimage.median_filter(values, size), size // 2 | 1)


@functools.cache
def build_profile(template: Template, width: float, cores_only: bool = False) -> Profile:
    """Draw a template with lines of this sigma, in km/s. Dark lines are negative."""
    every = template.dark | template.bright | template.wings | template.bands
    air = np.array(sorted(every))
    places = position(air)
    cell = template.cell
    margin = 300 * cell  # room for the widest line
    x = np.arange(places[0] - margin, places[-1] + margin, cell)

    values = draw_lines(x, template.bright, width) - draw_lines(x, template.dark, width)
    values -= draw_bands(x, template.bands, width)
    if not cores_only:
        values -= draw_lines(x, template.wings, math.hypot(width, 450))
    # With no mean, it is blind to what is left of the continuum.
    values -= ndimage.gaussian_filter1d(values, 5 * width / cell if cores_only else 50)

    # A new feature starts where the next line is over 4 widths away, and so does not touch.
    cuts = 1 + np.flatnonzero(np.diff(places) > max(template.blend, 4 * width))
    starts = np.searchsorted(x, [0, *(places[cuts - 1] + places[cuts]) / 2])
    lines = [float(max(blend, key=lambda line: abs(every[line]))) for blend in np.split(air, cuts)]
    return Profile(x, values, starts, lines)


@functools.cache
def coarsened(template: Template, factor: int) -> Template:
    """The template with its lengths in km/s multiplied up, to suit coarse pixels."""
    widths = tuple(factor * width for width in template.widths)
    cell = factor * template.cell
    return replace(template, widths=widths, cell=cell, floor=factor * template.floor)


def position(air: Array | float) -> Array:
    """The x of a wavelength in air."""
    return C * np.log(to_vacuum(air))


def draw_lines(x: Array, lines: Lines, sigma: float) -> Array:
    """A Gaussian for each line, with an area in proportion to its strength."""
    cell = x[1] - x[0]
    places = (position(np.array(list(lines))) - x[0]) / cell
    spikes = share_out(places, np.array(list(lines.values())), x.size)
    return 2.5 * ndimage.gaussian_filter1d(spikes, sigma / cell)  # 1 high, if one cell wide


def share_out(places: Array, amounts: Array, size: int = 0) -> Array:
    """Add up amounts in cells. One at the place 2.25 goes 3/4 to cell 2, and 1/4 to cell 3."""
    cell, share = np.divmod(places, 1)
    cells = np.hstack([cell, cell + 1]).astype(int)
    return np.bincount(cells, np.hstack([amounts * (1 - share), amounts * share]), size)


def draw_bands(x: Array, bands: Lines, sigma: float) -> Array:
    """A step at the head of each band, which then fades."""
    values = np.zeros_like(x)
    for head, depth in bands.items():
        offset = x - position(head)
        step = (1 + np.tanh(offset / sigma)) / 2
        values += depth * step * np.exp(-abs(offset) / 4000)  # km/s
    return values


def on_grid(pixels: Pixels, template: Template, limit: float) -> Array:
    """The spectrum in a template's cells, as two rows: signal and variance.

    For template values t, sum(signal t) / sqrt(sum(variance t^2)) is their match in sigmas.
    Residuals past `limit` sigmas are softened, so that no line outweighs the rest.
    """
    residual = limit * np.arcsinh(pixels.residual / limit)
    # A strong line of a kind that the template lacks must not count much against it.
    residual = residual.clip(-np.inf if template.dark else -3, np.inf if template.bright else 3)
    weight = pixels.weight
    if template.broad or template.dark:  # only narrow emission shows through our air's bands
        weight = weight * ~inside(np.exp(pixels.x / C), TELLURIC)
    places = (pixels.x - pixels.x[0]) / template.cell  # a gap adds nothing to either row
    return np.array([share_out(places, weight * residual), share_out(places, weight**2)])


def match_features(grid: Array, profile: Profile, first: int, shifts: int) -> tuple[Array, Array]:
    """Each feature's match and that match's variance, as (shifts, features), from shift `first`."""
    size = profile.values.size
    cells = first + np.arange(shifts + size - 1)
    is_covered = (cells >= 0) & (cells < grid.shape[1])
    padded = grid.take(cells, axis=1, mode="clip") * is_covered
    signal, variance = sliding_window_view(padded, size, axis=1)  # each is (shifts, size)
    match = np.add.reduceat(signal * profile.values, profile.starts, axis=1)
    power = np.add.reduceat(variance * profile.values**2, profile.starts, axis=1)
    return match, power + 1e-6 * power.max() + 1e-300  # never 0


def correlate(grid: Array, values: Array) -> tuple[Array, Array]:
    """The match in sigmas at each shift from 1 - values.size on, and where the two overlap."""
    length = fft.next_fast_len(grid.shape[1] + values.size, real=True)
    backwards = values[::-1]
    kernels = fft.rfft([backwards, backwards**2], length)
    match, power = fft.irfft(fft.rfft(grid, length) * kernels, length)
    overlaps = power > 1e-3 * abs(power).max()  # more than rounding errors
    return match / np.sqrt(np.where(overlaps, power, np.inf)), overlaps


def peak_noise(heights: Array, overlaps: Array, top: int) -> float:
    """What Tonry and Davis divide a peak by. A true peak is symmetric, so what is not is noise."""
    steps = np.arange(1000)
    left = (top - steps) % heights.size
    right = (top + steps) % heights.size
    antisymmetric = (heights[right] - heights[left]) / 2
    noise = antisymmetric[overlaps[left] | overlaps[right]]
    return math.sqrt(2 * np.mean(noise**2))


def find_peaks(pixels: Pixels, template: Template, width: float, z_range: Span) -> Iterator[Peak]:
    """The three highest peaks of a template's correlation with the spectrum."""
    profile = build_profile(template, width)
    grid = on_grid(pixels, template, limit=4)
    heights, overlaps = correlate(grid, profile.values)
    first_cells = np.arange(heights.size) + 1 - profile.values.size
    x_shifts = pixels.x[0] - profile.x[0] + first_cells * template.cell
    z = np.expm1(x_shifts / C)
    is_allowed = inside(z, [z_range]) & (z < template.max_redshift)
    is_top = (heights > 0) & (heights == ndimage.maximum_filter1d(heights, 41))  # within 20 cells
    tops = np.flatnonzero(is_allowed & is_top)
    curve = (z[is_allowed], heights[is_allowed])
    for i in tops[np.argsort(heights[tops])[-3:]]:
        noise = peak_noise(heights, overlaps, i)
        peak = Peak(template, pixels, curve, x_shifts[i], first_cells[i], heights[i], noise)
        examine(peak, grid, profile)
        yield peak


def examine(peak: Peak, grid: Array, profile: Profile) -> None:
    """Test a peak's fit feature by feature, and fill in its lines, support, step and fault."""
    template = peak.template
    (match,), (power,) = match_features(grid, profile, peak.first_cell, shifts=1)
    peak.lines = lines_found(profile, match, power)
    # Among so many redshifts, any two features fit somewhere. Stars and quasars have fewer to try.
    features_dropped = 1 if is_star(peak.x_shift) or template.broad else 2
    peak.support = height_without(match, power, features_dropped)
    if peak.lines[0] == OXYGEN_DOUBLET[1] and is_sure_doublet(peak):
        peak.support = peak.height  # its shape is enough to name it
    if template.lyman_break:
        peak.step = lyman_break(peak.pixels, peak.x_shift, template)

    scales = match / power  # by which each feature is best multiplied
    if share_present(match, power) < MIN_PRESENT or peak.step < -2:
        peak.fault = "lines that it predicts are missing"
    elif template.broad and share_explained(grid, profile, peak.first_cell, scales) < MIN_EXPLAINED:
        peak.fault = "strong features are unexplained"
    elif template.broad and not template.dark and has_troughs(peak):
        peak.fault = "it has broad troughs"


def lines_found(profile: Profile, match: Array, power: Array) -> list[float]:
    """The line that counts most, and after it each that stands 3 sigmas clear."""
    first, *others = np.argsort(-match)
    clear = [i for i in others if match[i] > 3 * math.sqrt(power[i])]
    return [profile.lines[i] for i in [first, *clear]]


def is_star(velocity: float) -> bool:
    """Whether a star of our Galaxy could have this velocity."""
    return abs(velocity) < 600  # km/s


def height_without(match: Array, power: Array, strongest: int) -> float:
    """The height in sigmas of the features' joint match, without so many of the strongest."""
    others = np.argsort(match)[:-strongest]
    variance = power[others].sum() + 0.01 * power.sum()  # faint lines alone prove little
    return match[others].sum() / math.sqrt(variance)


def share_present(match: Array, power: Array) -> float:
    """The share of a template's weight that is in features which the spectrum does have."""
    expected = power * match.sum() / power.sum()
    return np.average(match > expected / 4, weights=power)  # real lines vary by this much


def share_explained(grid: Array, profile: Profile, first_cell: int, scales: Array) -> float:
    """How much of the spectrum's broad structure goes, once each feature is fitted and taken away.

    A supernova's bumps may fall on a quasar's lines, but it has as many again between them.
    """
    sizes = np.diff(profile.starts, append=profile.values.size)
    fitted = profile.values * np.repeat(scales.clip(min=0), sizes)
    signal, variance = grid
    model = np.interp(np.arange(signal.size) - first_cell, np.arange(fitted.size), fitted)
    # Smooth to a broad line's width, and compare chi-squared before and after the model goes.
    rows = [signal, signal - variance * model, variance]
    before, after, variance = ndimage.gaussian_filter1d(rows, BROAD_SIGMA, mode="constant")
    weight = 1 / np.where(variance > 0, variance, np.inf)
    return 1 - (after**2 @ weight) / (before**2 @ weight)


def has_troughs(peak: Peak) -> bool:
    """Whether the flux dips nearly as far as it rises, as a supernova's does beside each bump."""
    pixels = peak.pixels
    is_past_forest = pixels.x - peak.x_shift > position(1260)  # Angstrom
    is_clear = is_past_forest & ~inside(np.exp(pixels.x / C), TELLURIC)
    smooth = ndimage.gaussian_filter1d(pixels.residual, BROAD_SIGMA) * is_clear
    return -smooth.min() > MAX_TROUGH * smooth.max()


def lyman_break(pixels: Pixels, x_shift: float, template: Template) -> float:
    """The sigmas by which the flux steps down past Lyman alpha, beyond the least that it should.

    With too small a step it is negative. A step places z only roughly, and other things make
    steps too, so a galaxy gains 2 at most, and a quasar nothing.
    """
    rest = np.exp((pixels.x - x_shift) / C)
    weight = pixels.noise**-2
    blue = weight * inside(rest, [(1130, 1200)])
    red = weight * inside(rest, [(1235, 1300)])
    if not (blue.any() and red.any()):
        return -10 if blue.any() else 0  # with no red side, it has none of the lines either
    one_plus_z = math.exp(x_shift / C)
    passed = math.exp(-0.0018 * one_plus_z**3.92)  # by the gas on the way (Faucher-Giguere 2008)
    # Half of that step will do for a galaxy. A quasar's own light may rise steeply to the blue.
    ratio = passed + 0.35 if template.broad else (1 + passed) / 2
    step = ratio * np.average(pixels.flux, weights=red) - np.average(pixels.flux, weights=blue)
    error = math.sqrt(1 / blue.sum() + 1 / red.sum())
    return min(step / error, 0 if template.broad else 2)


def gaussian(x: Array) -> Array:
    """A bell of height 1 and sigma 1."""
    return np.exp(-0.5 * x**2)


def may_be_another_line(pixels: Pixels, place: float) -> bool:
    """Whether the double peak at `place` may be a line at z = 0, or one that rotation splits."""
    if any(is_star(place - position(line)) for line in DOUBLE_AT_REST):  # within 600 km/s
        return True
    for line, companions in COMPANIONS.items():
        centres = place + position(np.array(companions)) - position(line)
        is_near = inside(pixels.x, [(x - 200, x + 200) for x in centres])  # km/s
        residual = pixels.residual[is_near & (pixels.weight > 0)]
        if residual.sum() > 3 * math.sqrt(residual.size):  # they are there, by 3 sigmas
            return True
    return False


def count_strays(peak: Peak, place: float) -> int:
    """How many lines that the template lacks are at least half as tall as the one at `place`."""
    pixels = peak.pixels
    reach = 1000  # km/s
    centres = position(np.array([*peak.template.bright])) + peak.x_shift
    is_explained = inside(pixels.x, [(x - reach, x + reach) for x in centres])
    own_height = pixels.residual[abs(pixels.x - place) < reach].max(initial=0)
    is_tall = pixels.residual > max(own_height / 2, 5)  # noise does not reach 5 sigmas
    strays = pixels.x[is_tall & ~is_explained & (pixels.weight > 0)]
    return int(np.sum(np.diff(strays, prepend=0) > reach))  # close pixels are one line


def is_sure_doublet(peak: Peak) -> bool:
    """Whether its line has the shape of [O II], and is no other line, nor one of many strays."""
    middle = position(np.array(OXYGEN_DOUBLET)).mean() + peak.x_shift
    if may_be_another_line(peak.pixels, middle) or count_strays(peak, middle) >= MANY_STRAYS:
        return False
    return is_doublet(peak.pixels, peak.x_shift)


def is_doublet(pixels: Pixels, x_shift: float) -> bool:
    """Whether the two lines of [O II] fit much better than one line of any width."""
    blue, red = position(np.array(OXYGEN_DOUBLET)) + x_shift
    near = abs(pixels.x - red) < 1000  # km/s
    residual = pixels.residual[near]
    narrowest = max(20, 2000 / (1 + near.sum()))  # a pixel at least, or two hot pixels would fit
    # Try every centre with every width, in km/s. Each shape is (centres, widths, pixels).
    centres, widths, x = np.ix_(
        np.arange(-200, 100, 10), np.geomspace(narrowest, 300, 12), pixels.x[near]
    )

    def best_fit(*lines: float) -> float:
        """The most chi-squared that equal lines near these places can take away."""
        shapes = sum(gaussian((x - line - centres) / widths) for line in lines)
        return np.max((shapes @ residual) ** 2 / (np.sum(shapes**2, axis=2) + 1e-9))  # never 0

    two = best_fit(blue, red)
    fits_well = two > 0.8 * (residual @ residual - 1.5 * residual.size)  # of all that is not noise
    return fits_well and two > 1.05 * best_fit(red) + 25  # by 5 sigmas, and 5% for a line's shape


def centre_peak(peak: Peak) -> Velocity:
    """A peak's exact velocity and its error, from the cores of its lines."""
    template = peak.template
    grid = on_grid(peak.pixels, template, limit=300)
    widths = template.cell * np.array(CORE_WIDTHS)
    heights, offsets, errors = np.transpose([centre_cores(grid, peak, width) for width in widths])
    # Average the widths that fit well, as the best one alone follows the lines' wings.
    weights = (heights >= 0.7 * heights.max()) / errors**2
    offset, error = template.cell * np.average([offsets, errors], axis=1, weights=weights)
    width = widths[heights.argmax()]  # of the real lines, with the instrument's blur

    doubt = ""
    if width > template.widest:
        doubt = "its lines are too wide"
    elif error > 3.33 * template.floor:  # the lines disagree
        doubt = "its error is large"
    blur = max(width - max(300, *template.widths), 0)  # km/s beyond what the template allows for
    pull = blur / 8  # by neighbouring lines, which the blur has blended in
    error = math.hypot(error, template.wind, pull)
    one_plus_z = math.exp((peak.x_shift + offset) / C)
    cz = C * (one_plus_z - 1)
    return Velocity(cz, error * one_plus_z, peak.tdr, doubt, template.name, peak.lines[0])


def centre_cores(grid: Array, peak: Peak, width: float) -> tuple[float, float, float]:
    """A peak's height, offset and error, in cells, from line cores with this sigma in km/s."""
    template = peak.template
    profile = build_profile(template, width, cores_only=True)
    first = peak.first_cell - MAX_MOVE
    match, power = match_features(grid, profile, first, shifts=2 * MAX_MOVE + 1)
    sigmas = match / np.sqrt(power)  # (shifts, features)
    top = int(np.argmax(match.sum(axis=1) / np.sqrt(power.sum(axis=1))))

    # Weigh each feature by the mean of its real strength and that which the template expects.
    scale = abs(match[top].sum()) / power[top].sum()
    expected = scale * np.sqrt(power[top])
    weight = np.clip((sigmas[top] + expected) / 2, 0, 3 * expected)
    height = sigmas[top] @ unit_length(weight)

    # However strong a feature is, it cannot place the peak better than the template's floor.
    slopes = profile._replace(values=np.gradient(profile.values))
    _, (slope_power,) = match_features(grid, slopes, first + top, shifts=1)
    sharpness = slope_power / power[top]  # noise moves a feature by 1 / sqrt(this) / its sigmas
    floor = template.floor / template.cell
    weight = unit_length(weight / (1 + sharpness * (weight * floor) ** 2))
    offset, error = parabola_top(sigmas * weight, np.sum(weight**2 * sharpness))
    if not error:
        return 0, 0, MAX_MOVE
    return max(height, 0), offset, error


def unit_length(vector: Array) -> Array:
    """The vector divided by its length, unless that is 0."""
    return vector / (np.linalg.norm(vector) or 1)


def parabola_top(heights: Array, slope_variance: float) -> tuple[float, float]:
    """Where the sum of (shifts, features) peaks, from the middle shift, and the error of that.

    The error comes from the noise of the sum's slope or, if that is larger, from how the features
    disagree. With no top within reach, both numbers are 0.
    """
    i = 1 + np.argmax(heights[1:-1].sum(axis=1))
    before, at, after = heights[i - 1 : i + 2]
    pull = (after - before) / 2  # each feature's slope
    stiffness = 2 * at - before - after  # and its curvature
    total = stiffness.sum()
    if not abs(pull.sum()) < total:
        return 0.0, 0.0
    nudge = pull.sum() / total
    disagreement = np.sum((pull - nudge * stiffness) ** 2)
    return i - MAX_MOVE + nudge, math.sqrt(max(slope_variance, disagreement)) / total


def template_from(
    pixels: Pixels, name: str, z: float, noise: Span, skip: Iterable[Span]
) -> Template:
    """A template from a real spectrum at redshift z. Each pixel is a line, if it stands out.

    A residual within the span `noise`, in sigmas, does not. The air's deep bands are left out,
    and so is all but strong emission in the bands `skip`.
    """
    seen = np.exp(pixels.x / C)
    rest = seen / (1 + z)
    air = np.round(rest / refractive_index(rest), 3)
    is_bright = pixels.residual > pixels.weight / 2  # by half the continuum: no weak band does that
    is_air = inside(seen, TELLURIC) | (inside(seen, skip) & ~is_bright)
    usable = (pixels.weight > 0) & ~is_air
    excess = pixels.residual - pixels.residual.clip(*noise)
    heights = excess[usable] / pixels.weight[usable]  # as shares of the continuum
    lines = dict(zip(air[usable], heights, strict=True))
    dark = {line: -height for line, height in lines.items() if height < 0}
    bright = {line: height for line, height in lines.items() if height > 0}
    return Template(name, widths=(60,), max_redshift=10, dark=dark, bright=bright, blend=0)


# ==== Nothing below this line needs reading in order to change what is above it ==================

# ---- Reading: headers ----
#
# A file's columns and images become `Part`s. Each spectrum, arm or order in them is a `Piece`.
# The pieces are grouped into objects, and `assemble` makes a `Spectrum` of one object.

YES = ("true", "t", "yes", "y", "1", "1.0")
NO = ("false", "f", "no", "n", "0", "0.0")
NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
# Each kind of noise array, and the power that turns it into a sigma.
NOISE_POWERS = {"error": 1.0, "variance": 0.5, "ivar": -0.5, "relative": 1.0}
FRAMES = {  # by their SPECSYS
    "BARYCENT": "barycentric",
    "HELIOCEN": "heliocentric",
    "TOPOCENT": "topocentric",
    "GEOCENTR": "geocentric",
    "LSRK": "LSRK",
    "SOURCE": "rest",
}
RESULT_CARDS = r"Z|REDSHIFT|VREL|VERR|Z_?ERR|TDR|SN[12]|SG|NQ|QOP|Z?QUALITY|ZWARN(ING)?"
SETTABLE = {  # the cards that --set takes, and their values
    r"(CRVAL|CDELT|CRPIX|LTV|COEFF)\d|(CD|PC|LTM)\d_\d|DC-FLAG|DISPAXIS": NUMBER,
    "BERV": r"[-+]?([12]?\d|3[01])(\.\d*)?",  # km/s, so under 32
    RESULT_CARDS: NUMBER,
    r"(CTYPE|CUNIT|TTYPE|TUNIT|BANDID)\d+|EXTNAME|BUNIT": ".*",
    "VACUUM|AIRORVAC": "|".join(["air", "vac", "vacuum", *YES, *NO]),
    "SPECSYS": "|".join(FRAMES),
    "ERRTYPE": "|".join([*NOISE_POWERS, "none"]),
    "MASK": "bad|good|none",
}


class UsageError(ValueError):
    """A bad flag, file or folder. The user gets its text as one line."""


class Overrides:
    """The cards that --set gives, and which of them have been asked for."""

    def __init__(self, cards: Cards) -> None:
        self.cards = {key.upper(): str(value) for key, value in cards.items()}
        self.used: set[str] = set()


class Header:
    """An HDU's own cards, in layers of which the first wins, and over them those of --set."""

    def __init__(self, *own: Cards, overrides: Overrides | None = None, hdu: int = 0) -> None:
        self.own: ChainMap[str, Any] = ChainMap(*own)  # type: ignore[arg-type]
        self.overrides = overrides or Overrides({})
        self.hdu = hdu

    def given(self, key: str) -> str | None:
        """What --set gives for a card, if anything. 1:EXTNAME is for HDU 1 alone."""
        for name in (f"{self.hdu}:{key}", key):
            if name in self.overrides.cards:
                self.overrides.used.add(name)
                return self.overrides.cards[name]
        return None

    def text(self, *keys: str) -> str:
        """The text of the first of these cards that is not blank, trying the user's first."""
        for key in sorted(keys, key=lambda key: self.given(key) is None):
            given = self.given(key)
            with suppress(fits.VerifyError):  # a card that cannot be parsed
                value = self.own.get(key) if given is None else given
                if value not in (None, ""):
                    return str(value).strip()
        return ""

    def number(self, *keys: str, default: float = np.nan) -> float:
        """What `text` finds, as a number."""
        value = as_float(self.text(*keys))
        return value if math.isfinite(value) else default

    def iraf_text(self, axis: int) -> str:
        """What IRAF says of an axis. It cuts that text into cards of 68 characters."""
        cards = (self.own.get(f"WAT{axis}_{n:03}") for n in count(1))
        return "".join(f"{card:68}" for card in takewhile(bool, cards))


def check_cards(cards: Cards) -> None:
    """Refuse a --set card that is never read, or a value that it cannot have."""
    for key, value in cards.items():
        for keys, values in SETTABLE.items():
            if re.fullmatch(rf"(?i)(\d+:)?({keys})", key):
                if not re.fullmatch(f"(?i)|{values}", str(value)):
                    raise UsageError(f"--set {key} takes {'a number' if '.' in values else values}")
                break
        else:
            raise UsageError(f"--set {key}: no card of that name is read")


def as_float(value: str) -> float:
    """A number, or NaN for a placeholder or anything else."""
    try:
        number = float(value)
    except ValueError:
        return np.nan
    return np.nan if number in PLACEHOLDERS else number


# ---- Reading: wavelength axes ----

NOT_WAVELENGTH = re.compile(  # an axis, by its name or its unit
    r"(?i)\b(vrad|vopt|[vf]elo?|freq|ener|wavn|waven|zopt|beta|time|[mbh]?jd|phase|chan|deg)"
    r"|(hz|ev|/s|m-1)\b|^(ra\b|dec\b|gl[oa])"
)
SPELLINGS = {
    "Angstrom": "aa?|å|angs?|[aå]ngstr.*",
    "nm": "nm|nanom.*",
    "um": "[uµμ]m|mu|micro[nm].*",
}
# Where the middle of a real spectrum may lie, in each unit.
RANGES = {"Angstrom": (912, 3e5), "nm": (200, 2900), "um": (0.2, 200), "m": (1e-8, 3e-5)}
SET_AXIS = "--set CRVAL1=FIRST CDELT1=STEP CRPIX1=1 CUNIT1=Angstrom"


class Axis(NamedTuple):
    """Wavelengths, in Angstrom."""

    rows: Array  # (1, pixels), or a row for each row of flux
    medium: str  # "" unless the file states it
    note: str  # what was assumed


def units_in(text: str) -> list[str]:
    """The units of length that a text names, but not those in erg/A or 0.1 nm."""
    words = re.findall(r"(?<![/\w])(?<!\d )[^\W\d]+", text.lower().replace("_", " "))
    return [unit for word in words for unit, form in SPELLINGS.items() if re.fullmatch(form, word)]


def medium_in(text: str) -> str:
    """Air or vacuum, if remarks on wavelengths plainly name just one, and otherwise ""."""
    is_about_wavelengths = r"wav|lam|angstr|medium|^\W*(in )?(air|vacuum)\W*$"
    misleading = r"[^,;]*\b(no|not|none|false)\b[^,;]*|(air|vac\w*)\Wto\W|air m"
    found = set()
    for line in text.lower().replace("_", " ").splitlines():
        if re.search(is_about_wavelengths, line) and not re.search("not applied|list", line):
            line = re.sub(misleading, "", line).replace("obs.atmos", "air")  # a UCD's word for it
            found.update(re.findall(r"\b(air|vac)(?:uum|wave?)?\b", line))
    return {"air": "air", "vac": "vacuum"}.get("".join(found), "")


def guess_unit(values: Array, remarks: str, advice: str) -> str:
    """The one unit in which these are plausible wavelengths. Remarks may choose between two."""
    low, middle, high = np.percentile(values, (0, 50, 100))
    plausible = [unit for unit, (least, most) in RANGES.items() if least <= middle < most]
    if low > 3 and high < 4.5:  # 1,000 to 30,000 Angstrom
        plausible.append("log10")
    if low > 7 and high < 10:  # about the same
        plausible.append("ln")
    said = units_in(re.sub(r"(?i)(?<![(\[])\b(a|mu)\b", "", remarks))  # "a" may be just a word
    choices = [unit for unit in plausible if unit in said] or plausible + said
    if len(choices) != 1 or high > 100 * low:  # no spectrograph spans so much
        raise UsageError(
            f"is {low:.5g} to {high:.5g} in {' or '.join(choices) or 'what'}? {advice}"
        )
    return choices[0]


def positive_values(values: Array) -> Array:
    """An axis without its padding. One that cannot be wavelengths is refused."""
    known = values[np.isfinite(values) & (values > 0)]
    runs_below_zero = np.unique(values[values < 0]).size > 1  # one such value is only padding
    if known.size < MIN_PIXELS or runs_below_zero or is_blank(known):
        raise UsageError(f"its axis is constant or runs below zero; try {SET_AXIS}")
    if known.min() == 1 and np.all(np.diff(known) == 1):
        naming = "name its columns, as in --set TTYPE2=wave TTYPE3=flux"
        raise UsageError(f"its axis is pixel numbers; try {SET_AXIS}, or {naming}")
    return known


def from_logarithms(values: Array) -> Array:
    """Wavelengths from their logarithms. Past 5.5 those are natural, as 10^5.5 A is 30 microns."""
    return np.exp(values) if np.nanmedian(values) > 5.5 else 10**values  # in Angstrom or nm


def make_axis(values: Array, unit: str, label: str, header: Header, k: int = 1) -> Axis:
    """Convert axis k to Angstrom. Its label may give the unit and the medium, or say "log"."""
    values = np.asarray(values, float)
    known = positive_values(values)
    given = header.given(f"CUNIT{k}")
    unit = given or unit
    medium = medium_in(f"wavelength {label} {unit}")
    named = units_in(unit or label)
    says_log = re.search(r"(?i)\b(log|ln)", f"{unit} {label}") and "um" not in named
    if says_log and known.max() < 13:  # or the label is stale
        values = from_logarithms(values)
        unit = "nm" if "nm" in named else "Angstrom"
    elif not re.search(r"\d", unit):  # astropy reads one such as 0.1 nm
        unit = named[0] if named else unit.lower()

    advice = f"--set CUNIT{k}=UNIT decides"
    note = ""
    if not (given or NOT_WAVELENGTH.search(unit) or re.search("pix|m$", unit)):  # none we know
        unit = guess_unit(known, header.text("COMMENT"), advice)
        note = f"unit assumed: {unit}"
    try:
        angstroms = np.where(values > 0, values * units.Unit(unit).to("Angstrom"), np.nan)
    except ValueError:
        raise UsageError(f"its unit, {unit}, is not a wavelength; {advice}") from None
    return Axis(as_rows(angstroms), medium, note)


def says_wavelength(header: Header, k: int) -> bool:
    """Whether a header labels axis k as wavelength."""
    labels = f"{header.text(f'CTYPE{k}')} {header.iraf_text(k)}"
    return bool(re.search(r"(?i)(^|label\s*=\s*)(wave(?!n)|awav|lambda)|angstrom", labels))


def start_and_offsets(header: Header, k: int, size: int) -> tuple[float, Array]:
    """Axis k's value at its reference pixel, and how far each pixel's is from that."""
    start = header.number(f"CRVAL{k}", "CRVAL", default=header.number("COEFF0"))
    scale = header.number(f"PC{k}_{k}", default=0)
    step = header.number(f"CDELT{k}", "CDELT", "COEFF1", default=1 if scale else np.nan)
    if not header.given(f"CDELT{k}"):
        step = header.number(f"CD{k}_{k}", default=0) or step * (scale or 1)
    counts_pixels = step in (1, 2, 4) and 0 <= start <= step  # perhaps binned ones
    if math.isnan(start + step) or counts_pixels:
        advice = SET_AXIS.replace("1=", f"{k}=")
        raise UsageError(f"it has no wavelengths: use a calibrated file or, if linear, {advice}")
    reference = header.number(f"CRPIX{k}", "CRPIX", default=1)  # not the standard's default of 0
    return start, step * (np.arange(1, size + 1) - reference)


def header_axis(header: Header, k: int, size: int) -> Axis:
    """The wavelengths that a header's CRVAL, CDELT and their kin give to axis k."""
    ctype = header.text(f"CTYPE{k}", "CTYPE").upper()
    if NOT_WAVELENGTH.search(ctype):
        raise UsageError(f"its axis is {ctype}, not a wavelength; if it is, --set CTYPE{k}=LINEAR")
    if re.match("(WAVE|AWAV)-(TAB|GR|V2)", ctype):
        raise UsageError(
            f"its axis, {ctype}, is not read; save it as columns of wavelength and flux"
        )
    unit = header.text(f"CUNIT{k}", "CUNIT")
    unit_is_stale = re.match("(?i)pix|deg|arcsec", unit) and says_wavelength(header, k)
    if not unit or unit_is_stale:
        unit = "".join(re.findall(r"units=(\S+)", header.iraf_text(k)))

    start, offsets = start_and_offsets(header, k, size)
    values = start + offsets
    is_iraf_log = header.number("DC-FLAG") == 1 and start < 12  # or the flag is stale
    starts_at_log = 2 < start < 12 and "um" not in units_in(unit)  # as many do, in Angstrom or nm
    if is_iraf_log or (starts_at_log and ("LOG" in ctype or header.text("COEFF0"))):
        values = from_logarithms(values)
        unit = unit or ("Angstrom" if start > 3 else "")
    elif "-LOG" in ctype:  # the standard's starts at a wavelength
        values = start * np.exp(offsets / start)
    elif "-F2" in ctype:  # even steps of frequency
        values = start / (1 - offsets / start)
    standard = re.sub("-(LOG|.2.)$", "", ctype)
    medium = {"WAVE": "vacuum", "AWAV": "air"}.get(standard, "")
    return make_axis(values, unit, f"{ctype} {medium}", header, k)


def multispec_axis(header: Header, shape: tuple[int, ...]) -> Axis:
    """The wavelengths of each line of an IRAF multispec image."""

    def before_slicing(k: int, first: int, size: int) -> Array:
        """The numbers that these pixels of axis k had in the whole image."""
        pixels = first + np.arange(size) - header.number(f"LTV{k}", default=0)
        return pixels / (header.number(f"LTM{k}_{k}", default=0) or 1)

    solutions = dict(re.findall(r'spec(\d+)\s*=\s*"([^"]*)"', header.iraf_text(2)))
    cut_out = re.match(r"1 0 0 (\d+)", header.text("WAXMAP01"))  # one line, counted from 0
    first = 1 + int(cut_out[1]) if cut_out else 1
    lines = before_slicing(2, first, size=shape[-2] if len(shape) > 1 else 1)
    if lines.max() > len(solutions):  # LTV2 was left from trimming the raw frame
        lines = 1 + np.arange(lines.size)
    pixels = before_slicing(1, first=1, size=shape[-1])
    rows = [multispec_line(solutions[f"{line:.0f}"], pixels) for line in lines]
    return make_axis(np.array(rows), "", header.iraf_text(1), header)


def multispec_line(solution: str, pixels: Array) -> Array:
    """Wavelengths from "ap beam dtype w1 dw nw z low high [weight offset function]..."."""
    _, _, dtype, start, step, _, z, _, _, *rest = map(float, solution.replace("D", "E").split())
    values = start + step * (pixels - 1) if dtype in (0, 1) else np.zeros_like(pixels)
    if dtype == 1 and start < 20:  # they are logarithms
        values = 10**values
    while dtype == 2 and rest:  # a sum of functions
        weight, offset, kind, order, low, high, *rest = rest
        if kind > 4:  # a list of wavelengths
            raise UsageError(f"multispec function {kind:.0f} is not read; run IRAF's dispcor on it")
        degree = {3: 3, 4: 1}.get(int(kind), 0)  # kinds 3 and 4 are splines of `order` pieces
        size = int(order) + degree
        terms = rest[:size]
        rest = rest[size:]
        if degree:
            at = order * (pixels - low) / (high - low) + degree // 2
            spline = ndimage.map_coordinates(terms, [at], order=degree, prefilter=False)
            curve = spline * math.factorial(degree)  # IRAF does not normalise its splines
        else:
            curve = (Chebyshev if kind == 1 else Legendre)(terms, (low, high))(pixels)
        values += weight * (offset + curve)
    return values / (1 + z)


# ---- Reading: which array is which ----

NAMELESS = re.compile(r"(col|column|row|HDU) ?\d+")  # what an array with no name is called here
MAX_BANDS = 6  # an image with more rows than this is not one object's flux, error, sky and so on
# The columns or cards that name an object, in order of preference.
OBJECT_NAMES = (
    "NAME", "OBJECT", "OBJNAME", "TARGNAME", "TARGET", "TARGETID", "OBJID", "ID", "SOURCE_ID",
    "SOURCEID", "OBJECT_ID", "OBJ_ID", "SPECOBJID", "SPEC_ID", "SLITID", "SLIT_ID", "FIBERID",
)  # fmt: skip


@dataclass(eq=False)
class Part:
    """A column, an image or one band of an image, with pixels along its last axis."""

    name: str
    values: Array
    unit: str
    header: Header
    kind: str | None  # a key of ROLES
    remark: str = ""  # what the file says of it
    note: str = ""  # what was assumed of it

    @functools.cached_property
    def rows(self) -> Array:
        """Its values, as (spectra, pixels)."""
        return as_rows(self.values)


class Piece(NamedTuple):
    """Where one spectrum, arm or order lies in a file."""

    axis: Axis
    flux: Part
    noise: Part | None
    masks: list[Part]
    row: int

    def take(self, part: Part | Axis) -> Array:
        """This piece's pixels of an array. An array with one row serves every piece."""
        return np.asarray(part.rows[self.row % len(part.rows)], float)


def as_rows(values: Array) -> Array:
    """Any array, as (spectra, pixels)."""
    return values.reshape(-1, values.shape[-1])


def name_words(name: str) -> list[str]:
    """The words of a name, but no unit in brackets, nor the end of "spectrum - background fit"."""
    start, *_ = re.split(r"[:(\[]| - ", name.lower())
    return re.findall(r"[^\W\d_]+", start)


def role(name: str) -> str | None:
    """What an array of this name holds, as a key of ROLES."""
    words = " ".join(name_words(name))
    for kind, pattern in ROLES.items():
        if re.search(rf"\b({pattern})\b", words):
            return kind
    return None


def is_axis(values: Array) -> bool:
    """Whether the values rise or fall steadily, as wavelengths do."""
    return abs(float(np.nanmean(np.sign(np.diff(values))))) > 0.8  # orders may step back


def is_blank(values: Array) -> bool:
    """Whether the values are all the same, or all NaN."""
    return not np.nanmax(values) > np.nanmin(values)


def is_second_spectrum(flux: Array, second: Array) -> bool:
    """Whether it is about as rough as the flux, but not at the same pixels, as errors would be."""
    ours = roughness(flux)
    theirs = roughness(second)
    ratio = float(np.median(abs(theirs)) / np.median(abs(ours)))
    in_step = float(np.sign(ours * theirs).mean())
    return 0.5 < ratio < 5 and abs(in_step) < 0.15  # chance alone gives about 0.03


def guess_noise(flux: Array, second: Array) -> str | None:
    """The kind of noise, if any, as which `second` fits the flux's scatter."""
    known = np.isfinite(flux) & np.isfinite(second) & (second > 0)
    negatives = np.sum((second < 0) & (second > -1))  # -1 and below are placeholders
    if known.sum() < max(100, known.size / 2, 9 * negatives):  # noise is positive
        return None
    flux = flux[known]
    second = second[known]
    if is_second_spectrum(flux, second):
        return None

    # Near 1, any power fits. But sky lines are peaks in noise, and dips only in its inverse.
    dips, peaks = np.percentile(np.log(second / ndimage.median_filter(second, 101)), (2, 98))
    peakiness = (peaks + dips) / (peaks - dips + 0.1)  # from -1 to 1
    penalties = {"error": 0, "variance": 0, "ivar": peakiness / 2}
    costs = {}
    for kind, penalty in penalties.items():
        ratios = abs(roughness(flux)) / second ** NOISE_POWERS[kind]
        misses = np.log([np.median(stretch) for stretch in np.array_split(ratios, 16)])
        level = abs(misses.mean())
        cost = misses.std() + level / 3 + penalty  # resampling biases the level, so shape leads
        if cost < 1 and level < 1.6:  # within a factor of 5
            costs[cost] = kind
    return costs[min(costs)] if costs else None


def companions(flux: Part, parts: list[Part], *kinds: str | None) -> list[Part]:
    """The parts of these kinds that could belong to a flux, with the likeliest first."""
    at = parts.index(flux)
    nearest = parts[at + 1 :] + parts[:at][::-1]
    shapes = (flux.values.shape, flux.values.shape[-1:])
    matches = [part for part in nearest if part.kind in kinds and part.values.shape in shapes]
    foreign = {word for part in parts if part.kind == "flux" for word in name_words(part.name)}
    foreign.difference_update(name_words(flux.name))

    def strangeness(part: Part) -> tuple[int, bool]:
        """R_IVAR is not B_FLUX's, nor is an HDU of another EXTVER."""
        is_other_version = part.header.text("EXTVER") != flux.header.text("EXTVER")
        return len(foreign.intersection(name_words(part.name))), is_other_version

    return sorted(matches, key=strangeness)


def stated_noise(flux: Part, noise: Part) -> str:
    """What a card says that a noise array is, or else a unit such as Jy2 beside a flux in Jy."""
    stated = noise.header.text("ERRTYPE", "UTYPE").lower()  # UTYPE is astropy's
    if flux.unit and not stated:
        for kind in ("variance", "ivar"):
            with suppress(ValueError):  # a unit that astropy does not know
                if units.Unit(noise.unit) ** NOISE_POWERS[kind] == units.Unit(flux.unit):
                    return kind
    return stated


def find_noise(flux: Part, parts: list[Part]) -> Part | None:
    """The part that is named as a flux's noise, or else a nameless one that fits its scatter."""
    nameless = [part for part in companions(flux, parts, None) if NAMELESS.fullmatch(part.name)]
    for noise in companions(flux, parts, *NOISE_POWERS) or nameless[:4]:
        stated = stated_noise(flux, noise)
        if stated == "none":
            return None
        if role(stated):
            return replace(noise, kind=role(stated))
        first = flux.rows[0].astype(float)
        second = noise.rows[0].astype(float)
        kind = noise.kind or guess_noise(first, second)
        is_misfit = noise.kind == "error" and guess_noise(first, second) != "error"
        if is_misfit and guess_noise(first, second * first) == "error":  # a share of the flux
            kind = "relative"
        if kind:
            note = "" if kind == noise.kind else f"{noise.name} taken as ERRTYPE={kind}"
            return replace(noise, kind=kind, note=note)
    return None


def pieces_of(axis: Axis, flux: Part, parts: list[Part]) -> list[Piece]:
    """A piece for each row of a flux, with its noise and masks from among the parts."""
    noise = find_noise(flux, parts)
    masks = companions(flux, parts, "mask")
    # A table may have several masks. Of HDUs, only the likeliest is this flux's.
    masks = [mask for mask in masks if mask is masks[0] or mask.header is flux.header]
    return [Piece(axis, flux, noise, masks, row) for row in range(len(flux.rows))]


def column_values(values: Array) -> Array | None:
    """A column as floats, with NaN in its holes, or None if it holds no numbers."""
    if values.dtype == object:  # each row is an array of its own length
        values = np.transpose(list(zip_longest(*values, fillvalue=np.nan)))
    if values.dtype.kind not in "fiub" or not len(values):
        return None
    return np.array(np.ma.array(values, dtype=float).filled(np.nan).squeeze(), ndmin=1)


def column_parts(
    data: Mapping[str, Array], column_units: dict[str, str], header: Header
) -> list[Part]:
    """The columns of numbers that may matter, under any names that --set gives them."""
    renamed = {key: header.given(f"TTYPE{n}") for n, key in enumerate(column_units, 1)}
    reassigned = {role(name) for name in renamed.values() if name} - {None}
    parts = []
    for n, (key, unit) in enumerate(column_units.items(), 1):
        name = renamed[key]
        if name is None:
            name = "" if role(key) in reassigned else key
        values = column_values(data[key]) if role(name) or NAMELESS.fullmatch(name) else None
        if values is not None:
            part = Part(name, values, header.given(f"TUNIT{n}") or unit, header, role(name))
            part.remark = header.text(f"TUCD{n}", f"TCOMM{n}")
            parts.append(part)
    return parts


def table_pieces(
    data: Mapping[str, Array], column_units: dict[str, str], header: Header
) -> list[Piece]:
    """The spectra in a table. If a column names an object for each pixel, it is split by that."""
    for key in column_units:
        if key.upper() in OBJECT_NAMES:
            ids = np.asarray(data[key], str)
            names, counts = np.unique(ids, return_counts=True)
            if names.size > 1 and counts.min() >= MIN_PIXELS:  # and so it does not count rows
                groups = np.split(np.argsort(ids, kind="stable"), counts.cumsum())
                pieces = []
                for name, rows in zip(names, groups, strict=False):  # the last group is empty
                    own = {column: data[column][rows] for column in column_units}
                    named = Header(
                        {"SOURCE_ID": name}, header.own, overrides=header.overrides, hdu=header.hdu
                    )
                    pieces += column_pieces(own, column_units, named)
                return pieces
    return column_pieces(data, column_units, header)


def column_pieces(
    data: Mapping[str, Array], column_units: dict[str, str], header: Header
) -> list[Piece]:
    """The spectra in columns, each of whose rows is a pixel or a whole spectrum."""
    header.own.maps.append({"COLUMNS": " ".join(column_units)})  # they may tell who made it
    parts = column_parts(data, column_units, header)
    fluxes = [part for part in parts if part.kind == "flux"]
    fluxes.sort(key=lambda part: (is_blank(part.values), part.name.lower() != "flux"))
    waves = [part for part in parts if part.kind == "wave"]
    waves.sort(key=lambda part: bool(re.search("(?i)rest|emit", part.name)))  # observed ones first
    if fluxes and (header.given("CRVAL1") or (not waves and header.text("CRVAL1", "CRVAL"))):
        return pieces_of(header_axis(header, 1, fluxes[0].values.shape[-1]), fluxes[0], parts)
    if fluxes and waves and "DELTAW" in column_units:  # IUE gives each row a start and a step
        offsets = np.outer(data["DELTAW"], range(fluxes[0].values.shape[-1]))
        waves[0].values = (waves[0].values[:, None] + offsets).squeeze()
    arms = pair_columns(waves, fluxes)
    if not arms:
        problem = f"no columns of wavelength and flux among {', '.join(column_units):.80}"
        raise UsageError(f"{problem}; name them, as in --set TTYPE1=wave TTYPE2=flux")
    pieces = []
    for wave, flux in arms.items():
        if max(len(fluxes), len(waves)) > len(arms):
            flux.note = f"columns {wave.name} and {flux.name} taken"
        pieces += pieces_of(column_axis(wave, waves), flux, parts)
    return pieces


def pair_columns(waves: list[Part], fluxes: list[Part]) -> dict[Part, Part]:
    """The flux of each column of wavelengths that has one. Both lists come best first."""
    pairs: dict[Part, Part] = {}
    for flux in fluxes if waves else ():
        wave = max(waves, key=lambda wave: len(tags(wave.name) & tags(flux.name)))
        if wave.values.shape == flux.values.shape:
            pairs.setdefault(wave, flux)
    return pairs


def tags(name: str) -> set[str]:
    """What tells a column from others of its role: b for FLUX_B, and 2 for wave2."""
    words = re.findall(r"[a-z]+|\d+", re.sub(r"[(\[].*", "", name.lower()))
    return {word for word in words if not role(word)}


def column_axis(wave: Part, waves: list[Part]) -> Axis:
    """The wavelengths in one of a table's columns of them."""
    axis = make_axis(wave.values, wave.unit, f"{wave.name} {wave.remark}", wave.header)
    if not axis.medium and any("air" in tags(other.name) for other in waves):
        return axis._replace(medium="vacuum")  # as a plain WAVE is, beside a WAVE_AIR
    return axis


def dispersion_axis(header: Header, shape: tuple[int, ...]) -> int:
    """The FITS number of the axis along which an image's wavelengths run."""
    # An extracted spectrum may keep the DISPAXIS of its raw frame.
    is_stale = header.number("CRVAL1") > 1 and not header.number("CRVAL2") > 1
    says_upright = header.number("DISPAXIS") == 2 and not is_stale
    is_table = not header.text("CRVAL1", "CRVAL2", "CRVAL") and shape[-1] <= MAX_BANDS
    usual = 2 if says_upright or is_table else 1
    k = max(range(1, len(shape) + 1), key=lambda k: (says_wavelength(header, k), k == usual))
    if k == 3 and min(shape[-2:]) > 1:
        raise UsageError("it is a data cube; extract a spectrum from it first")
    return k


def image_axis(flux: Part, parts: list[Part], k: int, hdus: fits.HDUList) -> Axis:
    """An image's wavelengths. If they are its own first row, that is cut from `flux`."""
    header = flux.header
    waves = companions(flux, parts, "wave")
    if not header.given("CRVAL1"):
        if waves:
            wave = waves[0]
            label = f"{wave.name} {wave.header.text('AIRORVAC')}"
            return make_axis(wave.values, wave.unit, label, header)
        if "multispec" in header.iraf_text(2):
            return multispec_axis(header, flux.values.shape)
    first, *others = as_rows(flux.values)
    is_table = not header.text("CRVAL1", "CRVAL2", "CRVAL") and 0 < len(others) < MAX_BANDS
    if is_table and is_axis(first.astype(float)):
        flux.values = flux.values[1:]
        return make_axis(first, header.text("XUNITS"), "", header)
    primary = hdus[0]
    if "CRVAL1" not in header.own and not others and not primary.shape:
        header.own.maps.append(primary.header)  # an empty primary HDU may hold the axis
    return header_axis(header, k, first.size)


def image_pieces(image: Part, images: list[Part], hdus: fits.HDUList) -> list[Piece]:
    """The spectra in one of a file's images."""
    header = image.header
    k = dispersion_axis(header, image.values.shape)
    parts = [replace(part) for part in images]  # copies, to be turned so that pixels come last
    for part in parts:
        if part.values.shape == image.values.shape:
            part.values = np.moveaxis(part.values, -k, -1)
    flux = parts[images.index(image)]
    axis = image_axis(flux, parts, k, hdus)

    # Its slowest axis may run over one object's flux, error and sky, and not over objects.
    data = flux.values
    is_labelled = data.ndim > 2 or header.text("BANDID2", "ARRAY2", "ROW2")
    are_objects = header.text("APNUM2") or len(axis.rows) > 1 or name_of(flux, 0, hdus)
    may_be_bands = data.ndim == 2 and not are_objects and (is_labelled or len(data) <= MAX_BANDS)
    if (data.ndim > 2 or may_be_bands) and not find_noise(flux, parts):
        bands = split_bands(flux, bool(is_labelled))
        if is_labelled or find_noise(bands[0], bands[:2]):
            return pieces_of(axis, bands[0], bands)
    return pieces_of(axis, flux, parts)


def split_bands(image: Part, is_labelled: bool) -> list[Part]:
    """A part for each step of an image's slowest axis, with the flux first."""
    bands = []
    for n, values in enumerate(image.values, 1):
        name = (
            image.header.text(f"BANDID{n}", f"ARRAY{n}", f"ROW{n}") if is_labelled else f"row {n}"
        )
        bands.append(Part(name, values, image.unit, image.header, role(name)))
    return sorted(bands, key=lambda band: band.kind != "flux")


def image_part(hdus: fits.HDUList, i: int, header: Header) -> Part:
    """HDU i, which is an image. One with no name may have a unit that tells what it is."""
    hint = header.text("BANDID1", "BUNIT")
    if i == 0 or role(hint) in (None, "flux"):
        hint = f"HDU {i}"
    name = header.text("EXTNAME").upper() or hint
    is_vimos_flux = i == 1 and hdus[0].header["START_*"]  # whatever the survey called it
    kind = "flux" if is_vimos_flux else role(name)
    return Part(name, hdus[i].data, header.text("BUNIT"), header, kind)


def fits_pieces(hdus: fits.HDUList, overrides: Overrides) -> list[Piece]:
    """The spectra in every HDU. If there are none, the first HDU's fault is raised."""
    headers = [Header(hdu.header, overrides=overrides, hdu=i) for i, hdu in enumerate(hdus)]
    numbers = [i for i, hdu in enumerate(hdus) if hdu.is_image and hdu.shape]
    images = {i: image_part(hdus, i, headers[i]) for i in numbers}
    pieces: list[Piece] = []
    faults = []
    for i, hdu in enumerate(hdus):
        image = images.get(i)
        try:
            if isinstance(hdu.data, fits.FITS_rec):
                column_units = {column.name: column.unit or "" for column in hdu.columns}
                pieces += table_pieces(hdu.data, column_units, headers[i])
            elif image and image.name not in ("2D", "THUMBNAIL"):
                is_picture = pieces and image.values.ndim > 1  # as it comes after a spectrum
                if image.kind == "flux" or not (image.kind or is_picture):
                    pieces += image_pieces(image, list(images.values()), hdus)
        except UsageError as fault:
            faults.append(fault)
    if not pieces:
        raise faults[0] if faults else UsageError("it holds no spectrum; try --set 1:EXTNAME=FLUX")
    return pieces


# ---- Reading: text files ----

# The formats that astropy reads, and a mark that each has.
TEXT_FORMATS = {"ascii.ecsv": "# %ECSV", "ascii.cds": "Byte-by-byte", "votable": "<VOTABLE"}
# A cell such as 4,000.5 or 4 000.5, or 4.000,5 where that cannot be two cells.
THOUSANDS = r"""(?m)(?:^|[";\t])\d\d?(?:[,' ]\d{3}[.,"]|\.\d{3},\d+[";\t ])"""


def text_pieces(text: str, overrides: Overrides) -> list[Piece]:
    """The spectrum in a text file. Remarks such as "# Z = 0.1" are its header."""
    plain = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    lines = [line.strip() for line in plain.splitlines() if line.strip()]
    remarks = "\n".join(line for line in lines[:500] if re.search("[A-Za-z]{2}|=", line))
    found = re.findall(r"(?m)^\W*([\w-]+) *[=:] *'?([^\s'/}]*)", remarks.upper())
    header = Header(dict(found, COMMENT=remarks), overrides=overrides)

    for form, mark in TEXT_FORMATS.items():
        if mark in remarks and not re.search("STREAM[^>]*href", text):  # astropy would fetch it
            from astropy.table import Table  # slow to import, and most files do without it

            style = {"use_names_over_ids": True, "table_id": 0} if form == "votable" else {}
            table = Table.read(io.BytesIO(text.encode()), format=form, **style)
            column_units = {name: str(column.unit or "") for name, column in table.items()}
            return table_pieces(table, column_units, header)

    try:
        columns, strays = text_columns(lines)
        column_units = {name: "".join(re.findall(r"[(\[](.*)[)\]]", name)) for name in columns}
        pieces = table_pieces(columns, column_units, header)
    except UsageError as error:
        if len(re.findall(THOUSANDS, plain)) > len(lines) / 2:
            raise UsageError("its numbers have thousands separators; save it without") from error
        raise
    first = pieces[0]
    strays += np.isnan(first.axis.rows).sum()
    if strays:
        first.flux.note = f"{first.flux.note}; {strays} lines have no wavelength".lstrip("; ")
    return pieces


def separator_of(line: str) -> str:
    """The pattern that parts a line's cells."""
    if not re.search(r"\d,\d+\s+[-\d]", line):  # as in 4000,5 1,25, which has decimal commas
        for separator in (";", r"\t+", r"\|", ","):
            if re.search(separator, line):
                return separator
    return r"\s+"


def cell_value(cell: str) -> float:
    """A cell as a number, or NaN. Fortran writes 1D3 for 1E3."""
    cell = cell.lower().replace("true", "1").replace("false", "0").replace("d", "e")
    return as_float(cell.strip(' "').replace(",", "."))


def text_columns(lines: list[str]) -> tuple[dict[str, Array], int]:
    """Columns by name, and how many lines among them hold no numbers."""
    body = [line for line in lines if line[0] not in "#%!\\"] or [""]
    separator = separator_of(body[len(body) // 2])
    cells = [re.split(separator, line) for line in body]
    rows = [list(map(cell_value, line)) for line in cells]
    start = first_data_row(rows)
    kept = [i for i in range(start, len(rows)) if any(map(math.isfinite, rows[i]))]
    if len(kept) < max(MIN_PIXELS, len(body) / 2):
        raise UsageError("it is neither FITS nor a text spectrum (results go with --table)")

    data = np.array(list(zip_longest(*(rows[i] for i in kept), fillvalue=np.nan)))  # some end early
    names = column_names(lines[: lines.index(body[start])], separator, data)
    columns = dict(zip(names, data, strict=True))
    texts = zip_longest(*(cells[i] for i in kept), fillvalue="")
    for name, column in zip(names, texts, strict=True):
        if name.upper() in OBJECT_NAMES:  # a name stays text
            columns[name] = np.char.strip(column, ' "')
    return columns, len(body) - start - len(kept)


def first_data_row(rows: list[list[float]]) -> int:
    """A title may hold numbers too, so the data start at two rows of numbers of one length."""
    for i, (row, following) in enumerate(pairwise(rows)):
        if len(row) == len(following) > 1 and any(map(math.isfinite, row)):
            return i
    return len(rows)


def column_names(above: list[str], separator: str, data: Array) -> list[str]:
    """From the last heading above the data. With none, they start with wavelength and flux."""
    names = [f"column {n + 1}" for n in range(len(data))]
    if is_axis(data[0]):
        names[:2] = ["wavelength", "flux"]
    for line in above:
        names = heading_names(line, separator, len(data)) or names
    # wave flux wave flux are two arms, and must not share names.
    return [f"{name} {names[:i].count(name) or ''}".strip() for i, name in enumerate(names)]


def heading_names(line: str, separator: str, width: int) -> list[str] | None:
    """The columns' names, if this line is their heading."""
    cells = re.split(r"\|" if "|" in line else separator, line.strip("#%!| "))
    if len(cells) != width:
        cells = re.findall(r"[^\s#]+(?: *[(\[].*?[)\]])?", line)  # name (unit) name (unit)
    if len(cells) != width:
        return None
    names = [cell.strip('" ') for cell in cells]
    kinds = [role(name) for name in names]
    first, second, *others = names
    starts_with_axis = role(first) == "wave" or NOT_WAVELENGTH.search(first.replace("_", " "))
    if "flux" in kinds and (starts_with_axis or "wave" in kinds):
        return names
    if starts_with_axis and not re.search(r"[:=\d]| in ", line):  # and so is no sentence
        return [first, second if role(second) else "flux", *others]
    return None


# ---- Reading: one object of a file ----

# The cards that tell who made a file, and the makers who work in vacuum without saying so.
MAKER_CARDS = "TELESCOP|INSTRUME|ORIGIN|PIPELINE|PYP|DEPNAM|COLUMNS"
IN_VACUUM = r"(?i)\b(pyp\w+|sdss|apogee|desi(spec)?|lamost|hst|jwst|loglam|bestfit|solution_id)\b"
GAIA_RVS = (8460, 8700)  # the ends of its grid. Its spectra are in vacuum and at rest
CORRECTIONS = {  # the cards that give the km/s from the telescope's frame to another
    "barycentric": ("BERV", "BARYCORR", "BVCORR", "BCV", "ESO QC VRAD BARYCOR", "ESO DRS BERV"),
    "heliocentric": ("HELIO_RV", "HELICORR", "HELCORR", "ESO QC VRAD HELICOR"),
}


TOO_LARGE = f"unpacked, it is over {MAX_BYTES / 1e6:g} MB"
# What a damaged file may raise. Any other error is a mistake in the script: it gets a traceback.
DAMAGE = (OSError, EOFError, ValueError, TypeError, LookupError, ArithmeticError)
DAMAGE_IN_LIBRARIES = (fits.VerifyError, csv.Error, zlib.error, lzma.LZMAError, BadZipFile)


class Contents(NamedTuple):
    """All that a file holds."""

    pieces: list[Piece]
    objects: list[list[int]]  # for each object, the places of its arms in `pieces`
    hdus: fits.HDUList  # none, for a text file


def read_spectrum(
    path: str | Path,
    index: int | None = None,
    medium: str | None = None,
    cards: Cards | None = None,
) -> Spectrum:
    """Read a file as --index, --medium and --set would, or raise ValueError."""
    check_medium(medium or "air")
    with reading(path):
        return assemble(read_contents(path, cards or {}), index, medium)


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Turn whatever a bad file makes the readers raise into one line that names it."""
    try:
        with warnings.catch_warnings(action="ignore"):  # as of untidy cards
            yield
    except (UsageError, FileNotFoundError, PermissionError) as error:
        raise UsageError(f"{path}: {error}") from error
    except DAMAGE + DAMAGE_IN_LIBRARIES as error:
        raise UsageError(f"{path}: it is truncated or damaged ({error!r})") from error


def read_bytes(path: str | Path) -> bytes:
    """A file's bytes, unpacked if it is compressed."""
    with open(path, "rb") as packed, get_readable_fileobj(packed, "binary") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise UsageError(TOO_LARGE)
    return raw


def decode(raw: bytes) -> str:
    """Text in any usual encoding. The shortest reading wins, as cp1252 doubles a Greek letter."""
    encodings = ["utf_8", "utf_16", "cp1252", "latin_1"]
    readings = charset_normalizer.from_bytes(raw, cp_isolation=encodings, threshold=math.inf)
    return min(map(str, readings), key=len, default="")


def open_fits(raw: bytes) -> fits.HDUList:
    """Every HDU of a FITS file that is whole and not too large."""
    try:
        hdus = fits.open(io.BytesIO(raw), lazy_load_hdus=False, ignore_missing_simple=True)
        if sum(hdu.size for hdu in hdus) > MAX_BYTES:  # an image may be packed in tiles
            raise UsageError(TOO_LARGE)
        for hdu in hdus:
            _ = hdu.data  # which reads it
    except (AttributeError, AssertionError) as error:  # astropy's, on a header that it cannot parse
        raise OSError(error) from error
    last = hdus[-1].fileinfo()
    if raw.startswith(b"X", last["datLoc"] + last["datSpan"]):  # astropy drops a cut XTENSION
        raise EOFError
    return hdus


def read_contents(path: str | Path, cards: Cards) -> Contents:
    """Find a file's pieces, and group them into objects."""
    check_cards(cards)
    raw = read_bytes(path)
    hdus = open_fits(raw) if raw.startswith(b"SIMPLE") else fits.HDUList()
    overrides = Overrides(cards)
    pieces = fits_pieces(hdus, overrides) if hdus else text_pieces(decode(raw), overrides)

    # The rows of one array are the orders of an object, or an object each.
    by_array = []
    for _, places in groupby(range(len(pieces)), lambda i: pieces[i].flux):
        rows = list(places)
        are_orders = are_arms([pieces[i] for i in rows], hdus)
        by_array.append([rows] if are_orders else [[i] for i in rows])
    # The arrays may in turn be arms, each with the same objects.
    if len(set(map(len, by_array))) == 1:
        joined = [list(chain(*arms)) for arms in zip(*by_array, strict=True)]
        if are_arms([pieces[i] for i in joined[0]], hdus):
            return Contents(pieces, joined, hdus)
    return Contents(pieces, list(chain(*by_array)), hdus)


def are_arms(pieces: list[Piece], hdus: fits.HDUList) -> bool:
    """Whether they are one object's arms or orders, each with its own range. Slits share one."""
    axes = (np.log(piece.take(piece.axis)) for piece in pieces)
    spans = sorted((np.nanmin(x), np.nanmax(x)) for x in axes if not is_blank(x))
    labels = np.transpose([labels_of(piece, hdus) for piece in pieces])  # (kinds, pieces)
    labels_differ = any(len(set(kind) - {""}) > 1 for kind in labels)
    if len(spans) < 2 or labels_differ:
        return False
    low, high = np.transpose(spans)
    widths = high - low
    overlaps = (high[:-1] - low[1:]) / np.minimum(widths[:-1], widths[1:])  # with the next
    common = (high.min() - low.max()) / widths.min()  # what all of them cover
    return overlaps.max() < 0.85 and common < 0.35  # blue echelle orders overlap by most


def labels_of(piece: Piece, hdus: fits.HDUList) -> list[str]:
    """All that may tell a piece's object from another: names, a place, and an HDU such as SLIT2."""
    header = piece.flux.header
    slit = re.findall(
        r"(?i)(?:slit|obj|source|target|star|fib)[a-z_ ]*(\d+)", header.text("EXTNAME")
    )
    cards = map(header.text, (*OBJECT_NAMES, "RA", "DEC", "RA_OBJ", "DEC_OBJ"))
    return [name_of(piece.flux, piece.row, hdus), str(slit), *cards]


def tables_of(hdus: fits.HDUList, rows: int) -> list[fits.FITS_rec]:
    """The tables that have this many rows."""
    tables = (hdu.data for hdu in hdus if isinstance(hdu.data, fits.FITS_rec))
    return [table for table in tables if len(table) == rows]


def name_of(flux: Part, row: int, hdus: fits.HDUList) -> str:
    """The name of a row's object, from a table with a line for each row or from a card, or ""."""
    tables = tables_of(hdus, len(flux.rows)) if len(flux.rows) > 1 else []
    for column, table in product(OBJECT_NAMES, tables):
        with suppress(KeyError):
            return str(table[column][row]).strip()
    own_cards = ("SOURCE_ID", "SOURCEID", "OBJECT") if len(flux.rows) == 1 else ()
    return flux.header.text(f"APID{row + 1}", *own_cards)


def survey_flags(header: Header) -> list[bool]:
    """For each quality flag that a header has, whether it vouches for the redshift."""
    quality = "QUALITY" if header.text("Z_HELIO") else "ZQUALITY"  # as 2dF and 6dF mean it
    grade = header.number("NQ", "QOP", quality)
    warning = header.number("ZWARNING", "ZWARN")  # SDSS calls 16 harmless
    status = header.number("Z_STATUS")  # of early SDSS
    flags = [
        (grade, grade >= 3),
        (warning, warning in (0, 16)),
        (status, status not in (0, 1, 2, 5, 8, 10)),
    ]
    return [passes for value, passes in flags if math.isfinite(value)]


def frame_of(header: Header, remarks: str) -> tuple[str, float]:
    """The frame of a spectrum's velocities, and the km/s that are yet to be added to reach it."""
    frame = FRAMES.get(header.text("SPECSYS").upper()[:8], "")
    if header.text("DOPCOR") and frame != "rest":  # IRAF leaves the other cards stale
        return "shifted by DOPCOR", 0
    # The BeSS archive gives what was taken away, and what is still to be.
    if header.number("BSS_VHEL", default=0):
        return "heliocentric", 0
    due = header.number("BSS_RQVH", default=0)
    if due and frame in ("", "topocentric"):
        return "heliocentric", -due

    applied = header.text("HELIO", "HELCORR").lower()
    says_not_applied = applied in NO or re.search("(?i)not (yet )?applied", remarks)
    if frame == "topocentric" or header.given("BERV") or (says_not_applied and not frame):
        for name, keys in CORRECTIONS.items():
            correction = header.number(*keys)
            if 0 < abs(correction) < 32:  # the Earth is no faster, so more is another unit
                return name, 0 if "already" in remarks else correction
        return "topocentric", 0
    is_heliocentric = applied in YES or applied == "complete" or header.text("HELIO_RV")  # SDSS's
    return frame or ("heliocentric" if is_heliocentric else "unknown"), 0


def read_piece(piece: Piece, makers: str) -> Spectrum:
    """One arm's pixels, in order of wavelength, with its noise as a sigma and its masks applied."""
    wave = piece.take(piece.axis)
    order = np.argsort(wave, kind="stable")[: np.isfinite(wave).sum()]  # NaNs sort last
    spectrum = Spectrum(wave[order], piece.take(piece.flux)[order])
    spectrum.notes = [p.note for p in (piece.axis, piece.flux, piece.noise) if p and p.note]
    if np.unique(spectrum.wavelength).size < 0.6 * order.size:  # most of them occur twice
        spectrum.doubt = "its wavelengths repeat: several objects?"
    if piece.noise:
        values = piece.take(piece.noise)[order]
        sigma = values ** NOISE_POWERS[str(piece.noise.kind)]
        if piece.noise.kind == "relative":
            sigma *= abs(spectrum.flux)
        usable = sigma[np.isfinite(sigma) & (sigma > 0)]
        missing = np.isnan(values) & spectrum.good
        if usable.size:
            spectrum.noise = sigma
            if missing.mean() > 0.05:  # too many to be just bad pixels
                sigma[missing] = np.median(usable)
                spectrum.notes.append(f"{missing.sum()} missing errors set to the median")
    apply_masks(spectrum, piece, order, makers)
    return spectrum


def apply_masks(spectrum: Spectrum, piece: Piece, order: Array, makers: str) -> None:
    """Set `spectrum.masked`. A mask marks bad pixels, unless its name, maker or --set says good."""
    given = (piece.flux.header.given("MASK") or "").lower() if piece.masks else ""
    has_weights = piece.noise and piece.noise.kind == "ivar"
    is_sdss = re.search("(?i)sdss|apogee", makers)
    good = usable = spectrum.good
    for mask in piece.masks if given != "none" else ():
        flags = np.nan_to_num(piece.take(mask)[order]) % 2**31  # less an unsigned type's offset
        # Most of a survey's mask bits do no harm, and its bad pixels have no weight anyway.
        largest = flags.max()
        is_bit_mask = (has_weights and largest >= 2**16) or (is_sdss and largest > 2)  # of 32 bits
        if is_bit_mask and not given:
            spectrum.notes.append(f"{mask.name} not used")
        else:
            says_good = "PYP" in makers or re.search("(?i)good|gpm|wgt", mask.name)
            marks_good = given == "good" if given else bool(says_good)
            good = good & ((flags > 0) == marks_good)
    if not given and good.sum() < usable.sum() / 2:
        spectrum.doubt = "mostly masked: --set MASK=bad|good"
    spectrum.masked = ~good


def join(arms: list[Spectrum]) -> Spectrum:
    """One spectrum from several arms. Each overlap is cut in the middle; nothing is resampled."""
    arms = sorted(arms, key=lambda arm: arm.wavelength[0])
    starts, ends = np.transpose([arm.wavelength[arm.good][[0, -1]] for arm in arms])
    seams = np.sort(ends[:-1] + starts[1:]) / 2
    kept = np.hstack([np.searchsorted(seams, arm.wavelength) == n for n, arm in enumerate(arms)])
    wave, flux, good = np.hstack([[arm.wavelength, arm.flux, arm.good] for arm in arms])[:, kept]

    whole = Spectrum(wave, flux, masked=good == 0, seams=seams)
    noises = [arm.noise for arm in arms if arm.noise is not None]
    if len(noises) == len(arms):
        whole.noise = np.hstack(noises)[kept]
    whole.notes = [*arms[0].notes, f"{len(arms)} arms or orders joined"]
    whole.doubt = max(arm.doubt for arm in arms)  # any that is not ""
    return whole


def choose_pieces(contents: Contents, index: int | None) -> list[int]:
    """The object that has piece `index`, that piece of a lone object, or else the best object."""
    pieces, objects, hdus = contents
    if index is not None:
        if index not in range(len(pieces)):
            raise UsageError(f"--index goes from 0 to {len(pieces) - 1}")
        return next(arms for arms in objects if index in arms) if len(objects) > 1 else [index]

    def faults(arms: list[int]) -> tuple[bool, bool, bool]:
        """Whether an object is blank, is a failed observation, or is part of a longer spectrum."""
        piece = pieces[arms[0]]
        flux = piece.take(piece.flux)
        has_failed = not all(survey_flags(piece.flux.header))
        return is_blank(flux), has_failed, flux.size < 0.7 * longest  # as one arm of two is

    longest = max(piece.flux.values.shape[-1] for piece in pieces)
    best = min(objects, key=faults)
    flux = pieces[best[0]].flux
    # A long slit's first row is sky. Only names tell that the rows are objects.
    is_named = name_of(flux, 0, hdus) or flux.header.text("APNUM1", "COLUMNS")
    if len(flux.rows) > len(best) and not is_named:
        choice = f"--index N, from 0 to {len(pieces) - 1}, or --index all"
        raise UsageError(f"its {len(flux.rows)} rows name no object; give {choice}")
    return best


def object_header(flux: Part, hdus: fits.HDUList, index: int | None) -> Header:
    """A flux's own cards, then the primary HDU's, then the redshift of a catalogue entry."""
    layers = [flux.header.own, *(hdu.header for hdu in hdus[:1])]
    for table in tables_of(hdus, rows=1):
        layers.append({key.upper(): table[key][0] for key in table.names if key[0] in "zZ"})
    if index is not None and len(flux.rows) > 1:  # one z is not every fibre's
        layers.insert(0, {"Z": "", "REDSHIFT": "", "VREL": ""})
    return Header(*layers, overrides=flux.header.overrides, hdu=flux.header.hdu)


def assemble(contents: Contents, index: int | None, medium: str | None) -> Spectrum:
    """The spectrum of one object of a file."""
    pieces, _, hdus = contents
    chosen = choose_pieces(contents, index)
    first = pieces[chosen[0]]
    header = object_header(first.flux, hdus, index)
    makers = " ".join(f"{k} {header.text(k)}" for k in header.own if re.match(MAKER_CARDS, k))

    arms = [read_piece(pieces[i], makers) for i in chosen]
    arms = [arm for arm in arms if arm.good.sum() >= MIN_PIXELS]
    if not arms:
        advice = "MASK=good or MASK=none" if first.masks else "ERRTYPE=none"
        raise UsageError(f"it has no good pixels; try --set {advice}")
    spectrum = join(arms) if len(arms) > 1 else arms[0]
    spectrum.header = header
    spectrum.flux_unit = first.flux.unit or header.text("BUNIT")
    if len(chosen) < len(pieces):
        spectrum.notes.append(f"index {chosen[0]} of 0 to {len(pieces) - 1}")
    set_frame(spectrum, hdus)
    set_medium(spectrum, first.axis.medium, medium, makers)
    set_images(spectrum, first.axis, hdus)
    return spectrum


def set_frame(spectrum: Spectrum, hdus: fits.HDUList) -> None:
    """Set `frame` and `correction`. The comment on a card may say whether it has been applied."""
    cards = hdus[0].header.cards if hdus else []
    remarks = " ".join(c.comment for c in cards if re.search("BERV|BARY|HEL|^BV?C", c.keyword))
    header = spectrum.header
    spectrum.frame, spectrum.correction = frame_of(header, remarks or header.text("COMMENT"))
    if spectrum.correction:
        spectrum.notes.append(f"{spectrum.correction:+.2f} km/s added to make it {spectrum.frame}")


def set_medium(spectrum: Spectrum, of_axis: str, flag: str | None, makers: str) -> None:
    """Set `medium` from a card, or else from the axis, from --medium, from remarks or by custom."""
    header = spectrum.header
    card = header.text("VACUUM", "AIRORVAC", "MEDIUM").lower()
    stated = of_axis
    if card in YES or card in ("vac", "vacuum"):
        stated = "vacuum"
    elif card in NO or card == "air":
        stated = "air"
    stated = stated or flag or medium_in(header.text("COMMENT"))
    if flag and flag != stated:
        spectrum.notes.append(f"--medium not used: the file says {stated}")

    first, last = spectrum.wavelength[[0, -1]]
    is_optical = 2900 < first < 9500 and last < 26000  # by custom, only those are in air
    custom = "air" if is_optical and not re.search(IN_VACUUM, makers) else "vacuum"
    if np.allclose((first, last), GAIA_RVS):
        custom = "vacuum"
        spectrum.frame = "rest"
    spectrum.medium = stated or custom
    spectrum.medium_stated = bool(stated)


def set_images(spectrum: Spectrum, axis: Axis, hdus: fits.HDUList) -> None:
    """Set `strip` and `thumbnail`. Any square image that is no spectrum is a picture of the sky."""
    for hdu in reversed(hdus):  # so that the first wins
        if hdu.is_image and len(hdu.shape) == 2:
            rows, columns = hdu.shape
            if hdu.name == "2D" and columns == axis.rows.size == spectrum.flux.size:
                spectrum.strip = np.array(hdu.data[:, np.argsort(axis.rows[0])], float)
            elif hdu.name == "THUMBNAIL" or rows == columns != axis.rows.shape[1]:
                spectrum.thumbnail = np.array(hdu.data, float)


# ---- Tables of results ----

NUMBERS = ("VREL", "VERR", "TDR", "SN1", "SN2", "SG")
GIVEN = ("ID", "DETECT", "ORIGINALFILE", *NUMBERS, "SOURCE", "RELIABLE")  # read from any table
ADDED = ("Z", "MEDIAN_SN", "MEDIUM", "FRAME", "TEMPLATE", "LINE", "DOUBT", "READING")
INDEX = "INDEXINFILE"  # which spectrum of its file
# A hash of the file's data, a dash, and a mark of its axis. Only this script's tables have one.
FINGERPRINT = "FINGERPRINT"
HASH_LENGTH = 13
REDSHIFTS = ("REDSHIFT", "Redshift", "redshift", "Z", "z")  # in order of preference
ESCAPED_BYTE = r"\\u(dc[0-9a-f]{2})"  # how `as_csv` writes one of a path that is not UTF-8
BLANKS = ("", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "indef", "-", "--")
SUFFIX = r"(?i)\.(fits?|fts|e?csv|tsv|txt|dat|asc|ascii|tbl|vot|xml|spec|flm|mxlo|s)(\.[bgxf]z2?)?$"


def read_table(path: str | Path) -> list[Row]:
    """The rows of a table of results, or a ValueError. A missing file is sought beside it."""
    with reading(path):
        rows = list(ResultsTable(decode(read_bytes(path))).rows.values())
    folder = Path(path).parent
    for row in rows:
        name: str = row["ORIGINALFILE"]
        name = re.sub(ESCAPED_BYTE, lambda code: chr(int(code[1], 16)), name)
        parts = PureWindowsPath(name).parts  # which splits at both kinds of slash
        tails = [folder.joinpath(*parts[i:]) for i in range(len(parts))]
        places = [folder / name, os.path.expanduser(name), *tails]
        row["ORIGINALFILE"] = next(filter(os.path.isfile, map(str, places)), name)
    return rows


class ResultsTable:
    """A table as any spreadsheet saves it. It keeps every line, so that it can be saved again."""

    def __init__(self, text: str) -> None:
        for separator in ",;\t| ":
            self.separator = separator
            file = io.StringIO(text, newline=None)
            reader = csv.reader(file, delimiter=separator, skipinitialspace=separator == " ")
            self.lines = list(reader)
            self.start = heading_line(self.lines)
            if self.start >= 0:
                break
        else:
            raise UsageError("it has no ORIGINALFILE column, to name the files")
        self.names = [column_name(cell) for cell in self.lines[self.start]]
        if separator == " " and self.names[0] == "#":
            del self.names[0]
        for name in GIVEN:
            if self.names.count(name) > 1:
                raise UsageError(f"it has two {name} columns; remove one")

        texts = dict(self.text_rows())
        self.decimal = decimal_mark(texts.values(), separator)
        self.rows: dict[int, Row] = {}  # by their place in `lines`
        for i, cells in texts.items():
            with reading(f"line {i + 1}"):
                if "".join(self.lines[i][len(self.names) :]).strip():
                    raise UsageError("more cells than columns")
                self.rows[i] = tidy_row(cells, self.decimal)

    def text_rows(self) -> Iterator[tuple[int, Row]]:
        """Each object's place and cells. Comments, rules, units and headings are passed over."""
        for i, cells in enumerate(self.lines):
            row = {name: cell for name, cell in zip(self.names, cells, strict=False) if name}
            text = "".join(cells).strip()
            file = row.get("ORIGINALFILE", "").strip("-= ")
            looks_like_row = len(cells) == len(self.names) and "." in file  # an ID may be #7
            is_comment = text.startswith("#") and not looks_like_row
            is_heading = i <= self.start or column_name(file) == "ORIGINALFILE"
            if (file or re.search(r"\d", text)) and not (is_comment or is_heading):
                yield i, row


def heading_line(lines: list[list[str]]) -> int:
    """The place of the line that names the columns, or -1."""
    for i, cells in enumerate(lines[:200]):
        if "ORIGINALFILE" in map(column_name, cells):
            return i
    return -1


def column_name(text: str) -> str:
    """VREL for "v_rel (km/s)", and so on. A name that is not ours stays, as does one in m/s."""
    name = re.sub(r"[(\[](?!m[/ ]).*|[\W_]", "", text).upper()
    return name if name in (*GIVEN, INDEX, "GRADE") else text.strip()


def decimal_mark(rows: Iterable[Row], separator: str) -> str:
    """Whether a table writes 1.5 or 1,5. A number such as 1,234 tells nothing."""
    numbers = " ".join(row.get(name, "") for row in rows for name in NUMBERS + REDSHIFTS)
    marks = re.findall(r"[.,](?!\d{3}\b)|(?<=\d{4})[.,]|(?<=\b0)[.,]", numbers)
    return "," if "," in marks or (separator == ";" and not marks) else "."


def cell_number(name: str, text: str, decimal: str) -> float:
    """The number in a cell, or NaN if it is blank. One such as 1,425 is ambiguous, and refused."""
    text = text.lower().replace("\u2212", "-")
    digits = re.sub(rf"\s|km/s|[.,'](?=\d{{3}}[{decimal}])", "", text)  # as in 1,425.5
    if decimal == ",":
        digits = digits.translate(str.maketrans(",.", ".,"))
    if not re.fullmatch(NUMBER, digits) and text not in BLANKS:
        raise UsageError(f"{name} is {text!r}; give a plain number or leave it empty")
    return as_float(digits)


def tidy_row(cells: Row, decimal: str = ".") -> Row:
    """A row with our column names, numbers as floats, and RELIABLE as True, False or None."""
    row: Row = {}
    for name, value in cells.items():  # '0210 and ="0210" are a spreadsheet's ways to keep text
        row[column_name(name)] = re.sub(r"^'|^=\"(.*)\"$", r"\1", str(value).strip())
    numeric = ["DETECT", INDEX, *NUMBERS]
    if row.get("VREL", "").lower() in BLANKS:
        numeric += [name for name in REDSHIFTS if name in row]
    for name in numeric:
        row[name] = cell_number(name, row.get(name, ""), decimal)

    verdict = row.get("RELIABLE", "").lower()
    is_verdict = verdict in YES + NO + BLANKS
    if row["VREL"] <= -C or not is_verdict:
        raise UsageError("VREL must be cz in km/s, and RELIABLE True, False or empty")
    if not row.get("ORIGINALFILE"):
        raise UsageError("ORIGINALFILE is empty; give the path of the spectrum")
    row["RELIABLE"] = None if verdict in BLANKS else verdict in YES
    return with_name(row)


def with_name(row: Row) -> Row:
    """Fill in ID and DETECT from the file's name. INDEX stays only if the row has one."""
    file = PureWindowsPath(row["ORIGINALFILE"]).name.encode(errors="replace").decode()
    stem = re.sub(SUFFIX, "", file)
    numbered = re.fullmatch(r"(\d+)_([1-9]\d?)", stem)  # ID_DETECT
    name, detect = numbered.groups() if numbered else (stem, 1)
    index = row.pop(INDEX)
    if index >= 0:
        row[INDEX] = int(index)
        name += f"-index{index:.0f}"
    row["DETECT"] = int(detect if math.isnan(row["DETECT"]) else row["DETECT"])
    return row | {"ID": row.get("ID") or name}


def as_row(result: str | Path | Row, index: int | None) -> Row:
    """A tidy row from a path, a dict, a named tuple, or a row from pandas or astropy."""
    if isinstance(result, str | Path):
        result = {"ORIGINALFILE": result}
    cells = result._asdict() if hasattr(result, "_asdict") else dict(result)
    if index is not None:
        cells[INDEX] = index
    return tidy_row(cells)


def set_aside(names: Iterable[str]) -> list[str]:
    """Rename the columns of somebody else's table that our results would write over."""
    return [f"TABLE_{n}" if n in ADDED and FINGERPRINT not in names else n for n in names]


def as_cell(value: object, decimal: str = ".") -> str:
    """A value as CSV text. An ID such as =1+1, which a spreadsheet would run, gets a quote."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.12g}".replace(".", decimal)
    return re.sub(r"^(?=[=@']|[-+](?![\d.,:eE-]*$))", "'", "" if value is None else str(value))


def as_csv(lines: Iterable[Iterable[str]], separator: str = ",") -> bytes:
    """The bytes of a CSV file with these cells."""
    text = io.StringIO()
    is_spaced = separator == " "  # then an empty cell is written as ""
    csv.writer(
        text, delimiter=separator, skipinitialspace=is_spaced, lineterminator="\n"
    ).writerows(lines)
    return text.getvalue().encode(errors="backslashreplace")


# ---- Files ----

Stamp = tuple[int, int, int] | None


def find_files(path: Path) -> list[Path]:
    """The spectra in a folder and below it, or the files that a name or a wildcard gives."""
    if path.is_file():
        return [path]
    if not path.is_dir():  # Windows leaves wildcards to us
        return [Path(name) for name in sorted(glob(str(path)))] or [path]
    files = sorted(file for file in path.rglob("*") if file.is_file())
    spectra = [file for file in files if may_be_spectrum(file)]
    others = [file.suffix for file in set(files).difference(spectra)]
    if others:
        print(f"{path}: passed over {len(others)} other files:", *sorted(set(others)))
    return spectra


def may_be_spectrum(path: Path) -> bool:
    """Whether it has a spectrum's suffix, and is not hidden, a readme or a table of results."""
    if not re.search(SUFFIX, path.name) or re.match(r"(?i)\.|readme", path.name):
        return False
    with path.open("rb") as file:
        return b"ORIGINALFILE" not in file.read(300).upper()


def file_stamp(path: str | Path) -> Stamp:
    """Something that changes whenever the file does, or None if there is no file."""
    if not os.path.exists(path):
        return None
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.lru_cache(maxsize=1)
def cached_contents(path: str, stamp: Stamp, *cards: tuple[str, object]) -> Contents:
    """Read a file of many fibres once, and again only when its `stamp` changes."""
    return read_contents(path, dict(cards))


@functools.cache
def data_hash(path: str | Path, stamp: Stamp) -> str:
    """A name for a file's data that outlasts renaming, packing and edits to FITS headers."""
    with suppress(UsageError), reading(path):
        data = re.sub(rb"(?s)(SIMPLE  |XTENSION)=.{71}(.{80})*?END {77} *", b"", read_bytes(path))
        return f"x{hashlib.sha256(data).hexdigest()}"[:HASH_LENGTH]  # with x, it is never a number
    return "unreadable"


def every_spectrum(row: Row, cards: Cards) -> list[Row]:
    """A row for each object of a row's file. A bad file stays one row, to be reported in turn."""
    path = row["ORIGINALFILE"]
    with suppress(UsageError), reading(path):
        pieces, objects, hdus = cached_contents(path, file_stamp(path), *cards.items())
        rows = []
        for index, *_ in objects:
            piece = pieces[index]
            if not is_blank(piece.take(piece.flux)):
                name = name_of(piece.flux, piece.row, hdus)
                rows.append(tidy_row({"ORIGINALFILE": path, "ID": name, INDEX: index}))
        if len(rows) < len(objects):
            print(f"{path}: {len(objects) - len(rows)} of {len(objects)} spectra are blank")
        if rows and len(objects) > 1:
            return rows
    return [row]


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A file to write, such that the path holds all of the old one or all of the new."""
    path = path.resolve()  # write through a link
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


# ---- Whose velocity counts ----


def complete(row: Row, args: Namespace) -> tuple[Row, Spectrum]:
    """Read a row's spectrum, and fill in every column of the summary."""
    path = os.path.abspath(row["ORIGINALFILE"])
    stamp = file_stamp(path)
    with reading(row["ORIGINALFILE"]):
        contents = cached_contents(path, stamp, *args.cards.items())
        spectrum = assemble(contents, row.get(INDEX), args.medium)
    middle = spectrum.wavelength.mean() + spectrum.correction
    fingerprint = f"{data_hash(path, stamp)}-{spectrum.medium:.1}{middle:.2f}"
    velocity, source, frame = choose_velocity(row, spectrum, fingerprint, args)
    grade = grade_of(row)
    if velocity.reliable and grade in GRADES and grade not in TRUSTED:
        velocity = velocity._replace(doubt=LOW_GRADE)

    row = dict(zip(set_aside(row), row.values(), strict=True))
    for name in ("SN1", "SN2", "SG"):
        if math.isnan(row[name]):
            row[name] = spectrum.header.number(name)
    cards = [f"set {key}={value}" for key, value in args.cards.items()]
    row |= {
        "MEDIAN_SN": round(signal_to_noise(spectrum), 2),
        "MEDIUM": spectrum.medium if spectrum.medium_stated else f"{spectrum.medium} (assumed)",
        "READING": "; ".join(spectrum.notes + cards),
        "ORIGINALFILE": path,
        FINGERPRINT: fingerprint,
    }
    return with_velocity(row, velocity, source, frame), spectrum


def grade_of(row: Row) -> str:
    """A row's grade, or "". A spreadsheet may have turned 2 into 2.0."""
    return row.get("GRADE", "").removesuffix(".0")


def signal_to_noise(spectrum: Spectrum) -> float:
    """The median, per pixel."""
    good = spectrum.good
    flux = spectrum.flux[good]
    noise = np.median(abs(roughness(flux))) if spectrum.noise is None else spectrum.noise[good]
    return float(np.median(flux / np.where(noise, noise, np.nan)))


def choose_velocity(
    row: Row, spectrum: Spectrum, fingerprint: str, args: Namespace
) -> tuple[Velocity, str, str]:
    """The table's velocity, or else the file's, or else a measurement; its source; its frame."""
    z_range = (args.z_range[0], args.z_range[1])
    measure = functools.partial(measure_velocity, spectrum, templates_of(args), z_range)
    must_measure = args.measure or args.template or z_range != ANY_Z
    velocity = None if must_measure else from_table(row)
    if velocity:
        is_bare_z = math.isnan(row["VREL"]) and row["RELIABLE"] is None and velocity.reliable
        if is_bare_z:
            velocity = checked(velocity, measure())
        stored = row.get(FINGERPRINT, "")
        if not velocity.template:  # only a measurement depends on the axis as well as the data
            stored = stored[:HASH_LENGTH]
        if not fingerprint.startswith(stored):
            velocity = velocity._replace(doubt="its data have changed: --measure")
        source = "reviewer" if row.get("SOURCE") == "reviewer" else "table"
        return velocity, source, (stored and row.get("FRAME")) or "unknown"

    stated, is_vouched_for = from_file(spectrum)
    if stated and not must_measure:
        velocity = stated if is_vouched_for or stated.doubt else checked(stated, measure())
        return velocity, "file", "unknown" if spectrum.correction else spectrum.frame
    velocity = measure()
    if stated and stated.reliable and velocity.reliable and not agree(stated, velocity):
        velocity = velocity._replace(doubt=f"its header gives z = {stated.z:z.5f}")
    return velocity, "measured", spectrum.frame


def from_table(row: Row) -> Velocity | None:
    """The velocity that a row states, if any."""
    ours = row if FINGERPRINT in row else {}  # in another's table, these columns mean other things
    doubt = ""
    if row["RELIABLE"] is False:
        doubt = ours.get("DOUBT") or "the table says so"
    elif row["RELIABLE"] is None and row["TDR"] < 3:
        doubt = "TDR is under 3"
    template = ours.get("TEMPLATE", "")
    line = as_float(ours.get("LINE", ""))
    velocity = Velocity(row["VREL"], row["VERR"], row["TDR"], doubt, template, line)
    if math.isfinite(velocity.vrel):
        return velocity

    z = next((as_float(row[name]) for name in REDSHIFTS if name in row), np.nan)
    return velocity._replace(vrel=C * z) if z > -0.5 else None  # less is a placeholder


def from_file(spectrum: Spectrum) -> tuple[Velocity | None, bool]:
    """The velocity that a header states, if any, and whether a survey or --set vouches for it."""
    header = spectrum.header
    z_is_set = header.given("Z") is not None or header.given("REDSHIFT") is not None
    cz = C * header.number("Z", "REDSHIFT")
    if not z_is_set:
        cz = header.number("VREL", default=cz)
    is_stated = cz > -C / 2 and cz != 0  # a z of 0 or -9 is a placeholder
    if not is_stated or spectrum.frame == "rest":
        return None, False

    error = header.number("VERR", default=C * header.number("Z_ERR", "ZERR"))
    flags = survey_flags(header)
    doubt = "" if all(flags) else "its survey does not trust it"
    velocity = Velocity(cz, error if error > 0 else np.nan, header.number("TDR"), doubt)
    return velocity, bool(flags or z_is_set or header.given("VREL"))


def checked(given: Velocity, measured: Velocity) -> Velocity:
    """Trust a given redshift only if a measurement agrees: "Z" may be a metallicity or a height."""
    if not measured.reliable:
        return given._replace(doubt="the spectrum does not bear it out")
    if not agree(given, measured, slack=30):  # which is as much as frames can differ
        return given._replace(doubt=f"the spectrum gives z = {measured.z:z.5f}")
    return given._replace(template=measured.template, line=measured.line)


def templates_of(args: Namespace) -> list[Template]:
    """The templates that the flags ask for. The spectra's --set Z= is not meant for them."""
    templates = [] if args.no_built_in else list(TEMPLATES)
    cards = reading_cards(args.cards).items()
    for text in map(str, args.template):
        path, _, z = text.rpartition("=") if re.search(f"={NUMBER}$", text) else (text, "", "")
        templates += cached_template(path, z, file_stamp(path), args.medium, *cards)
    return templates


def reading_cards(cards: Cards) -> Cards:
    """Those of the cards that say how to read a file, and not what was found in it."""
    return {k: v for k, v in cards.items() if not re.fullmatch(rf"(?i)(\d+:)?({RESULT_CARDS})", k)}


@functools.cache
def cached_template(
    path: str, z: str, stamp: Stamp, medium: str | None, *cards: tuple[str, object]
) -> list[Template]:
    """Read a template once, and again only when its `stamp` changes."""
    return read_template(path, float(z) if z else None, medium, dict(cards))


def read_template(
    path: str | Path, z: float | None = None, medium: str | None = None, cards: Cards | None = None
) -> list[Template]:
    """Templates for `measure_velocity`, from a spectrum at redshift z, its header's, or else 0."""
    spectrum = read_spectrum(path, None, medium, cards)
    fine = prepare(spectrum)
    measured = measure_velocity(spectrum)
    stated = from_file(spectrum)[0] or Velocity(0)
    slack = 30  # km/s, which is as much as frames can differ
    if z is not None:
        stated = Velocity(C * z)
        slack = 1000  # the user may know better, or want velocities relative to this star's
    z = stated.z
    if measured.reliable and not agree(stated, measured, slack):
        advice = f"give its z, which is km/s over 299792, as in --template {path}=Z"
        raise UsageError(f"{path}: its lines are at z = {measured.z:.6f}, not {z:g}; {advice}")
    if not fine or is_blank(fine.flux) or not -1 < z < ANY_Z[1]:
        raise UsageError(f"{path}: a template needs 100 good pixels, lines, and a z from -1 to 10")

    name = Path(path).name
    noise = (-0.7, 3)  # sigmas. It is lopsided, as weak dark lines are mostly real
    templates = [template_from(fine, name, z, noise, skip=AIR_BANDS)]
    binned = flatten_broadly(fine)
    has_narrow_lines = measured.reliable and not spectrum.peaks[0].template.broad
    is_bump = abs(binned.residual) > binned.weight / 4  # by a quarter of the continuum
    has_bumps = np.any(is_bump & ~inside(np.exp(binned.x / C), AIR_BANDS))
    if has_bumps and not has_narrow_lines:  # as a quasar or a supernova has
        bumps = template_from(binned, name, z, noise=(-0.5, 0.5), skip=TELLURIC)
        templates += [replace(bumps, widths=(480,), broad=True, cell=240, floor=500, wind=250)]
    return [template for template in templates if template.dark or template.bright]


def with_velocity(row: Row, velocity: Velocity, source: str, frame: str) -> Row:
    """The row, with this velocity in its columns."""
    vrel = round(velocity.vrel, 2)
    return row | {
        "VREL": vrel,
        "VERR": round(velocity.verr, 2),
        "TDR": round(velocity.tdr, 2),
        "DOUBT": velocity.doubt,
        "TEMPLATE": velocity.template,
        "LINE": velocity.line,
        "SOURCE": source,
        "FRAME": frame,
        "Z": round(vrel / C, 7),
        "RELIABLE": velocity.reliable,
    }


# ---- Batches ----

OUR_PDF = {"Creator": "spectra_plot"}
QUICK_PNG = {"compress_level": 1, "compress_type": zlib.Z_RLE}
SHEETS_PER_WORKER = 5  # with fewer, a worker costs more to start than it saves
own_sheet = functools.cache(Sheet)  # one for each process


def run_batch(rows: list[Row], out: Path, args: Namespace) -> int:
    """Draw every row to a folder or a PDF, write the summary, and return how many were skipped."""
    if out.is_file() and b"/Creator (spectra_plot)" not in out.read_bytes():
        raise UsageError(f"--out {out} is a file that this script did not write")
    folder_of(out).mkdir(parents=True, exist_ok=True)
    results = draw_pngs(rows, out, args) if out.is_dir() else draw_pdf(rows, out, args)
    done = []
    for result in tqdm(results, total=len(rows), disable=None):
        if isinstance(result, str):
            tqdm.write(f"skipped {result}", file=sys.stderr)
        else:
            done.append(result)

    untrusted = sum(not row["RELIABLE"] for row in done)
    print(f"{len(done)} of {len(rows)} drawn in {out}, {untrusted} with no trusted velocity")
    if done:
        write_summary(folder_of(out) / "summary.csv", done)
    return len(rows) - len(done)


def folder_of(out: Path) -> Path:
    """The folder that --out writes in."""
    return out.parent if out.suffix.lower() == ".pdf" else out


def draw_pdf(rows: list[Row], path: Path, args: Namespace) -> Iterator[Row | str]:
    """Draw each row as a page, and yield what `render` returns."""
    from matplotlib.backends.backend_pdf import PdfPages  # slow to import, and PNGs do without it

    with suppress(EOFError), atomic(path) as file, PdfPages(file, metadata=OUR_PDF) as pages:
        for row in rows:
            yield render(args, row, pages)
        if not pages.get_pagecount():
            raise EOFError  # which stops `atomic` from replacing an earlier PDF


def draw_pngs(rows: list[Row], folder: Path, args: Namespace) -> Iterator[Row | str]:
    """Draw each row as a PNG, on every core, and yield what `render` returns."""
    draw = functools.partial(render, args)
    paths = list(sheet_paths(rows, folder))
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    worth_starting = min(cores or 1, len(rows) // SHEETS_PER_WORKER)
    workers = min(args.workers or worth_starting, len(rows), 60)  # Windows allows no more
    if workers < 2:
        yield from map(draw, rows, paths)
        return
    pool = ProcessPoolExecutor(workers, initializer=start_worker)
    try:
        yield from pool.map(draw, rows, paths)
    finally:
        pool.shutdown(cancel_futures=True)


def start_worker() -> None:
    """Leave Ctrl-C to the main process, and end whenever that does, even if it is killed."""

    def end_with(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with, args=[multiprocessing.parent_process()], daemon=True).start()


def render(args: Namespace, row: Row, target: Path | PdfPages) -> Row | str:
    """Draw a row to a PNG or a PDF. Returns the completed row, or why it was skipped."""
    try:
        row, spectrum = complete(row, args)
    except UsageError as error:
        return str(error)
    figure = own_sheet().draw(row, spectrum, args)
    if isinstance(target, Path):
        with atomic(target) as file, rc_context({"text.hinting": "no_hinting"}):  # hints are slow
            notes = {"Source": identity(row)}
            figure.savefig(file, format="png", metadata=notes, pil_kwargs={**QUICK_PNG})
    else:
        target.savefig(figure)
    return row


def identity(row: Row) -> str:
    """A text that tells this object from every other."""
    index = "" if INDEX not in row or "-index" in row["ID"] else f"[{row[INDEX]}]"
    return f"{row['ID']}_{row['DETECT']}{index} {os.path.realpath(row['ORIGINALFILE'])!a}"


def is_free(path: Path, row: Row) -> bool:
    """Whether a PNG can be written here without replacing anything but this object's own sheet."""
    with suppress(OSError), Image.open(path) as image:
        return image.info.get("Source") == identity(row)
    return not path.exists()


def sheet_paths(rows: list[Row], folder: Path) -> Iterator[Path]:
    """ID_DETECT.png for each row, with -2, -3... if another object has that name."""
    numbers: dict[str, Iterator[int]] = defaultdict(lambda: count(1))  # those left, for each name
    for row in rows:
        name = re.sub(r"[^\w.+-]|^\.", "_", f"{row['ID']:.80}_{row['DETECT']}")
        for n in numbers[name.lower()]:  # some disks ignore case
            path = folder / (f"{name}.png" if n == 1 else f"{name}-{n}.png")
            if is_free(path, row):
                yield path
                break


def write_summary(path: Path, rows: list[Row]) -> None:
    """Write the rows. An earlier summary is first copied, if any line of it would be lost."""
    columns = list(dict.fromkeys(chain(GIVEN, ADDED, *rows)))
    lines = [columns] + [[row.get(name) for name in columns] for row in rows]
    data = as_csv(map(as_cell, line) for line in lines)
    earlier = path.read_bytes().splitlines() if path.is_file() else []
    if set(earlier).difference(data.splitlines()):
        print("the earlier summary is kept as", back_up(path))
    with atomic(path) as file:
        file.write(data)


def back_up(path: Path) -> Path:
    """Copy a file to NAME.bak. An earlier backup first moves to NAME.bak1, or the next number."""
    backup = Path(f"{path}.bak")
    if backup.exists():
        older = (Path(f"{backup}{n}") for n in count(1))
        backup.rename(next(name for name in older if not name.exists()))
    return shutil.copyfile(path, backup)


# ---- The review ----

KEYS = (
    "n → next   b ← back   ↑↓ smooth   Backspace ungrade   q quit\n"
    "Wrong velocity?   p next peak   z type a z   v type a cz   o original   or click on a line"
)
MOVES = {"n": 1, "right": 1, " ": 1, "b": -1, "left": -1}
SMOOTHING = {"up": 1, "down": -1}
LINE_KEYS = "acdefghijklmrstuwxyABCDEF"  # those that are free to name a line


class Grades:
    """The file of grades. A save changes one row, and keeps every other line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.load()

    def load(self) -> None:
        """Read the file, or start an empty table."""
        self.stamp = file_stamp(self.path)
        with reading(self.path):
            text = decode(read_bytes(self.path)) if self.stamp else ""
            self.table = ResultsTable(text or ",".join([*GIVEN, "GRADE"]))
        if "GRADE" not in self.table.names:
            raise UsageError(f"{self.path} has no GRADE column; name another with --grades")

        self.places = defaultdict(list)  # of rows, by their data's hash or, with none, their ID
        for place, row in self.table.rows.items():
            self.places[stored_hash(row) or row["ID"]].append(place)

    def find(self, row: Row) -> tuple[int, Row]:
        """The place and saved row of the same object, even if it was renamed; or the end and {}."""
        path = Path(row["ORIGINALFILE"]).resolve()
        content = data_hash(path, file_stamp(path)) if self.table.rows else ""
        for place in self.places[content] + self.places[row["ID"]]:
            saved = self.table.rows[place]
            old_path = (self.path.parent / saved["ORIGINALFILE"]).resolve()
            if stored_hash(saved):  # under another name, it must have moved and not been copied
                has_moved = data_hash(old_path, file_stamp(old_path)) != content
                is_same = (
                    saved["ID"] == row["ID"] or has_moved or (INDEX in row and old_path == path)
                )
            elif old_path.exists():
                is_same = old_path == path
            else:  # every night has a spec001.fits, so the folder must match too
                is_same = (old_path.parent.name, old_path.name) == (path.parent.name, path.name)
            if is_same and all(saved.get(name) == row.get(name) for name in ("DETECT", INDEX)):
                return place, saved
        return len(self.table.lines), {}

    def save(self, row: Row) -> None:
        """Add a row, or change our columns of its earlier one."""
        if file_stamp(self.path) != self.stamp:  # somebody else wrote it
            self.load()
        table = self.table
        place, saved = self.find(row)
        names = set_aside(table.names)
        names += [name for name in dict.fromkeys(chain(ADDED, row)) if name not in names]
        lines = table.lines + ([] if saved else [[]])
        for i in [*table.rows, place]:
            missing = len(names) - len(lines[i])
            lines[i] = lines[i] + [""] * missing
        ours = (*GIVEN, *ADDED, INDEX, FINGERPRINT, "GRADE") if saved else row
        for i, name in enumerate(names):
            if name in ours:
                lines[place][i] = as_cell(row.get(name), table.decimal)
        lines[table.start] = names
        with atomic(self.path) as file:
            file.write(as_csv(lines, table.separator))

        table.lines = lines
        table.names = names
        table.rows[place] = row
        self.places[stored_hash(row)].append(place)
        self.stamp = file_stamp(self.path)


def stored_hash(row: Row) -> str:
    """The `data_hash` of the file from which a row was made, or "" if it has none."""
    return row.get(FINGERPRINT, "")[:HASH_LENGTH]


class Review:
    """A window that steps through the sheets."""

    def __init__(self, rows: list[Row], args: Namespace, figure: Figure) -> None:
        self.rows = list(rows)
        self.args = args
        self.sheet = Sheet(figure)
        self.grades = Grades(args.grades or Path("grades.csv"))
        self.graded = {identity(row) for row in rows if self.grades.find(row)[1].get("GRADE")}
        self.at = next((i for i, row in enumerate(rows) if identity(row) not in self.graded), 0)
        self.unsaved: dict[str, Velocity | None] = {}  # corrections by identity; None undoes one
        self.typed = ""  # such as "z = 2.", while a number is being typed
        self.menu: dict[str, Velocity] = {}  # after a click, what each key would choose
        self.go(0)

    @property
    def row(self) -> Row:
        """The object on show, with its grade and the reviewer's velocity, if any."""
        _, saved = self.grades.find(self.original)
        saved = saved or self.rows[self.at]
        if not self.original[FINGERPRINT].startswith(stored_hash(saved)):  # it was of other data
            saved = {}
        row = self.original | {"GRADE": grade_of(saved)}
        velocity = from_table(saved) if saved.get("SOURCE") == "reviewer" else None
        velocity = self.unsaved.get(identity(row), velocity)
        return with_velocity(row, velocity, "reviewer", self.spectrum.frame) if velocity else row

    def press(self, key: str) -> None:
        """Act on a key."""
        if key == "escape":
            self.show()
        elif self.typed:
            self.type(key)
        elif key in self.menu:
            self.choose(self.menu[key])
        elif key in GRADES or key == "backspace":
            self.save(key if key in GRADES else "")
        elif key in MOVES:
            self.go(MOVES[key])
        elif key in SMOOTHING:
            self.args.smooth = max(self.args.smooth + SMOOTHING[key], 0)
            self.show()
        elif key in ("z", "v"):
            self.ask("z = " if key == "z" else "cz = ")
        elif key in ("p", "o"):
            self.choose(next(self.peaks, None) if key == "p" else None)

    def click(self, event: MouseEvent) -> None:
        """Offer each line that the clicked feature could be."""
        panel = event.inaxes.get_label() if event.inaxes else ""
        is_zooming = event.canvas.widgetlock.locked()
        if panel not in SPECTRUM_PANELS or is_zooming or event.xdata is None:
            return
        seen = event.xdata * self.sheet.axis_divisor
        if self.spectrum.medium == "air":
            seen = float(to_vacuum(seen))
        menu = {}
        prompt = f"At {event.xdata:.0f} is:"
        for key, (name, air) in zip(LINE_KEYS, self.args.lines, strict=False):
            cz = (C + self.spectrum.correction) * seen / to_vacuum(air) - C
            if cz > C * ANY_Z[0]:
                menu[key] = Velocity(float(cz), line=air)
                prompt += "   " + f"{key}: {name} {air:.0f}".replace(" ", "\xa0")  # unbreakable
        self.show(textwrap.fill(prompt, width=195))
        self.menu = menu

    def type(self, key: str) -> None:
        """Act on a key while a number is being typed."""
        name, text = self.typed.split(" = ", 1)
        cz = as_float(text.replace(",", ".")) * (C if name == "z" else 1)
        if key == "enter" and -C / 2 < cz < 100 * C:  # anything else is a slip
            self.choose(Velocity(cz))
        elif key == "backspace":
            self.ask(f"{name} = {text[:-1]}")
        elif len(key) == 1:
            self.ask(self.typed + key)

    def ask(self, typed: str) -> None:
        """Show what has been typed so far."""
        self.show(f"{typed}_     Type a number, then Enter; Esc cancels")
        self.typed = typed

    def choose(self, velocity: Velocity | None) -> None:
        """Show the reviewer's velocity, or with None the original. A grade will save it."""
        self.unsaved[identity(self.original)] = velocity and velocity._replace(doubt="")
        self.show()

    def save(self, grade: str) -> None:
        """Save a grade and go on, or with "" take one back and stay."""
        key = identity(self.original)
        if not grade:
            self.unsaved.pop(key, None)
        row = self.row
        is_reviewers = row["SOURCE"] == "reviewer"
        doubt = "" if is_reviewers or row["DOUBT"] == LOW_GRADE else row["DOUBT"]
        if grade not in TRUSTED and (grade or is_reviewers):
            doubt = doubt or LOW_GRADE
        try:
            self.grades.save(row | {"GRADE": grade, "RELIABLE": not doubt, "DOUBT": doubt})
        except (UsageError, OSError) as error:
            self.show(f"NOT SAVED: {error}")
            return

        self.unsaved.pop(key, None)
        if grade:
            self.graded.add(key)
            self.go(1)
        else:
            self.graded.discard(key)
            self.go(0)

    def go(self, step: int) -> None:
        """Show the object `step` places on, dropping any that cannot be read."""
        while self.rows:
            self.at = min(max(self.at + step, 0), len(self.rows) - 1)
            row = self.rows[self.at]
            if row.get("SOURCE") == "reviewer":  # the original is what the file gives without it
                row = row | {"VREL": np.nan, "Z": np.nan}
            try:
                self.original, self.spectrum = complete(row, self.args)
            except UsageError as error:
                print(f"skipped {error}", file=sys.stderr)
                del self.rows[self.at]
                step = min(step, 0)  # the next one has moved into its place
            else:
                ranked = rank_velocities(self.spectrum, templates_of(self.args), self.args.z_range)
                self.peaks = cycle(ranked)
                self.show()
                return
        raise SystemExit(1)

    def show(self, prompt: str = "") -> None:
        """Draw the sheet, with a prompt or the list of keys. This ends any typing or menu."""
        self.typed = ""
        self.menu = {}
        row = self.row
        canvas: Any = self.sheet.draw(row, self.spectrum, self.args).canvas
        progress = f"{self.at + 1} of {len(self.rows)}, {len(self.graded)} graded"
        status = f"grade {row['GRADE']}" if row["GRADE"] else "not graded"
        if identity(row) in self.unsaved:
            status = f"a grade saves this velocity  ·  {status}"
        self.sheet.write(RIGHT, 0.965, f"{status}  ·  {progress}", 11, ACCENT, ha="right")
        keys = "   ".join(f"{key} {meaning}" for key, meaning in GRADES.items())
        self.sheet.write(
            LEFT, 0.025, prompt or f"{keys}   |   {KEYS}", 10, WARNING if prompt else INK
        )
        canvas.manager.set_window_title(f"{row['ID']} ({progress}) z = {row['Z']:z.5f}")
        if canvas.toolbar:
            canvas.toolbar.update()  # forget any zoom
        canvas.draw_idle()


def run_review(rows: list[Row], args: Namespace) -> int:
    """Open the window until it is closed, and return how many rows were skipped."""
    from matplotlib import pyplot

    pyplot.rcParams.update({key: [] for key in pyplot.rcParams.find_all("^keymap")})
    pyplot.rcParams["keymap.quit"] = ["q"]  # every other key is ours
    canvas: Any = pyplot.figure(figsize=SIZE, dpi=96).canvas
    if not canvas.required_interactive_framework:
        raise UsageError("--review needs a display and Tk or Qt; without them, use --out")

    review = Review(rows, args, canvas.figure)
    canvas.mpl_connect("key_press_event", lambda event: review.press(event.key or ""))
    canvas.mpl_connect("button_press_event", review.click)
    pyplot.show()

    print(f"{len(review.graded)} of {len(review.rows)} graded in {review.grades.path}")
    for name, velocity in review.unsaved.items():
        print(f"not graded since, so not saved: {velocity and velocity.vrel} km/s for {name}")
    return len(rows) - len(review.rows)


# ---- From the flags to the sheets ----

EXAMPLES = {  # what is drawn when no input is given: a template's name, cz and signal to noise
    "cluster": ("cool", 1425, 30),
    "star": ("cool", -62, 60),
    "galaxy": ("emission", 24_000, 10),
    "faint": ("cool", 900, 1),
}


def write_synthetic(path: Path, kind: str, cz: float, snr: float, seed: int = 0) -> Path:
    """Write a made-up object, from the template of this name, in the VIMOS survey's layout."""
    rng = np.random.default_rng(seed)
    wave = 4800 + 2.6 * np.arange(1790)  # Angstrom
    profile = build_profile(next(each for each in TEMPLATES if each.name == kind), width=140)
    at_rest = C * np.log(to_vacuum(wave) / (1 + cz / C))
    flux = 1 + np.interp(at_rest, profile.x, 1.5 * profile.values, 0, 0)  # with deeper lines
    slit, star = (gaussian(np.linspace(-5.7, 5.7, size)) for size in (22, 50))
    images = {"FLUX": flux, "2D": np.outer(slit, flux), "THUMBNAIL": np.outer(star, star)}
    hdus = [fits.ImageHDU(rng.normal(data, 1 / snr), name=name) for name, data in images.items()]
    hdus[0].header.update(CRVAL1=4800, CD1_1=2.6, CTYPE1="AWAV", CUNIT1="A", SPECSYS="HELIOCEN")
    noise = fits.ImageHDU(np.full_like(flux, 1 / snr), name="NOISE")
    with atomic(path) as file:
        fits.HDUList([fits.PrimaryHDU(), *hdus, noise]).writeto(file)
    return path


def find_rows(args: Namespace) -> list[Row]:
    """A row for each object that the flags name."""
    chosen = {} if args.index in (None, "all") else {INDEX: int(args.index)}
    if args.table:
        rows = [chosen | row for row in read_table(args.table)]
    else:  # a file that is named twice is drawn once
        files = {file.resolve(): file for path in args.paths for file in find_files(path)}
        rows = [as_row(file, chosen.get(INDEX)) for file in files.values()]
    if not any(os.path.isfile(row["ORIGINALFILE"]) for row in rows):
        raise UsageError(f"found no spectra from {args.table or args.paths[0]}")
    if args.index != "all":
        return rows
    objects: list[Row] = []
    for row in rows:
        objects += [row] if INDEX in row else every_spectrum(row, args.cards)
    return objects


def check_flags_apply(rows: list[Row], args: Namespace) -> None:
    """Refuse a --set or a --medium that has no effect on any file. Mostly the first settles it."""
    idle = {
        key.upper(): f"--set {key}: no file is read by that card"
        for key in reading_cards(args.cards)
    }
    if args.medium:
        idle[args.medium] = "--medium: every file states the other; --set VACUUM=T or F overrides"
    has_read = False
    for row in rows:
        if not idle:
            return
        with suppress(UsageError):  # the batch will report it
            spectrum = read_spectrum(row["ORIGINALFILE"], row.get(INDEX), args.medium, args.cards)
            used = {spectrum.medium, *spectrum.header.overrides.used}
            idle = {key: message for key, message in idle.items() if key not in used}
            has_read = True
    if idle and has_read:
        raise UsageError("; ".join(idle.values()))


def run(args: Namespace) -> int:
    """Do what the flags ask, and return how many objects were skipped."""
    check_cards(args.cards)
    out = args.out or Path("sheets")
    folder = folder_of(out)
    if not (args.table or args.paths):
        print(f"No input given: writing synthetic spectra to {folder}{os.sep}synthetic")
        for seed, (name, (kind, cz, snr)) in enumerate(EXAMPLES.items()):
            path = folder / f"synthetic/synthetic-{name}.fits"
            args.paths.append(write_synthetic(path, kind, cz, snr, seed))

    rows = find_rows(args)
    check_flags_apply(rows, args)
    templates_of(args)  # so that a bad one is refused now
    skipped = run_batch(rows, out, args) if args.out or not args.review else 0
    if args.smoke:  # once more, from the summary to a PDF
        skipped += run_batch(read_table(folder / "summary.csv"), folder / "pdf/smoke.pdf", args)
    elif args.review:
        skipped += run_review(rows, args)
    return skipped


def main(argv: list[str] | None = None) -> None:
    """Run the command. Its status is 1 if a file was skipped, and 2 for a bad flag or table."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # so that any path can be printed
    gc.set_threshold(100_000)  # searching the imports' many objects for garbage is slow
    args = parse_args(argv)
    # Unless workers are forked, each imports the calling script, and so might call this again.
    if argv is not None and multiprocessing.get_start_method() != "fork":
        args.workers = args.workers or 1
    try:
        if run(args):
            raise SystemExit(1)
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()
