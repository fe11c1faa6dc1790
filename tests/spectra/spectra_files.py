"""Small files for the tests of spectra_plot.py to read."""

import csv
import time
from pathlib import Path

import numpy as np
from astropy.io import fits
from matplotlib.backend_bases import FigureManagerBase

import spectra_plot

SCRIPT = Path(spectra_plot.__file__)
N = 400
WAVE = 5000 + 2.0 * np.arange(N)
NOISE = np.linspace(0.5, 3, N)
FLUX = 50 + NOISE * np.random.default_rng(0).normal(size=N)
LINEAR = {"CRVAL1": 5000.0, "CDELT1": 2.0}


def image(data, name=None, **cards):
    return fits.ImageHDU(np.asarray(data), fits.Header(cards), name)


def table(units=None, header=None, **columns):
    hdu = fits.BinTableHDU(np.rec.fromarrays(columns.values(), dtype=dtype_of(columns)))
    for name, unit in (units or {}).items():
        hdu.columns[name].unit = unit
    hdu.header.update(header or {})
    return hdu


def dtype_of(columns):
    return [(name, "f8", np.shape(values)[1:]) for name, values in columns.items()]


def write(path, data=None, cards=None, *extensions):
    primary = fits.PrimaryHDU(None if data is None else np.asarray(data), fits.Header(cards or {}))
    fits.HDUList([primary, *extensions]).writeto(path, overwrite=True)
    return path


def original(path, cz=1400, snr=30, kind="cool", seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    spectra_plot.write_synthetic(path, kind, cz, snr, seed)
    return path


def run(*arguments):
    """The exit status of the command."""
    try:
        spectra_plot.main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code
    return 0


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def windowless(rows, path):
    """A review that draws on a figure and paints nothing."""
    review = spectra_plot.Review(rows, spectra_plot.Options(), path)
    review.sheet = spectra_plot.Sheet()
    canvas = FigureManagerBase(review.sheet.figure.canvas, 1).canvas
    canvas.draw_idle = lambda: None
    review.go(0)
    return review


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result
