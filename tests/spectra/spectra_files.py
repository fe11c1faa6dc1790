"""Small files for the tests of spectra_plot.py to read."""

import csv
import time
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

import spectra_plot as script

C, N = script.C, 1500
WAVE, SIGMA = 4000 + 2.0 * np.arange(N), np.full(N, 5.0)
AXIS = {"CRVAL1": 4000.0, "CDELT1": 2.0}
LINES = np.array([4101.73, 4340.46, 4383.55, 4861.33, 5172.68, 5183.6, 5889.95, 6562.8])


def star(cz=3000, seed=0, wave=WAVE, lines=LINES):
    """Flux near 100 with a noise of 5."""
    offsets = C * np.log(wave / (lines[:, None] * (1 + cz / C)))
    depth = 60 * np.exp(-0.5 * (offsets / 120) ** 2).sum(axis=0)
    return 100 - depth + np.random.default_rng(seed).normal(0, 5, wave.size)


FLUX, BLANK = star(), star(1e7)


def near(cz):
    return pytest.approx(cz, abs=20)


def image(data, name=None, **cards):
    return fits.ImageHDU(np.asarray(data), fits.Header(cards), name)


def table(units=None, header=(), **columns):
    hdu = fits.table_to_hdu(Table(columns, units=units))
    hdu.header.update(header)
    return hdu


def write(*contents, path="a.fits"):
    """From a primary array if any, its cards if any, and extensions."""
    data = next((np.array(x) for x in contents if isinstance(x, np.ndarray | list)), None)
    header = fits.Header()
    header.update(next((x for x in contents if isinstance(x, dict)), {}))
    extensions = [x for x in contents if hasattr(x, "header")]
    Path(path).parent.mkdir(exist_ok=True)
    fits.HDUList([fits.PrimaryHDU(data, header), *extensions]).writeto(path, overwrite=True)
    return path


def text(head, *columns, form=None):
    form = form or " ".join(["{}"] * len(columns))
    Path("a.txt").write_text("\n".join([head, *map(form.format, *columns)]), "utf-8")
    return "a.txt"


def result(path, flags="", **cells):
    row = script.tidy_row({"ORIGINALFILE": path, **cells})
    return script.complete(row, script.parse_args(flags.split()))[0]


def run(command):
    """The exit status."""
    try:
        script.main(["--workers", "1", *command.split()])
    except SystemExit as stop:
        return stop.code
    return 0


def rows_of(path="sheets/summary.csv"):
    return list(csv.DictReader(Path(path).read_text("utf-8").splitlines()))


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return found


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
