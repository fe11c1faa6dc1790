"""A batch of spectra_plot.py against a plain loop over plot_spectrum and savefig.

    python benchmarks/spectra_speed.py [--count 80] [--measure]   # speed, as a ratio in one run
    python benchmarks/spectra_speed.py --memory                    # files, a field and a PDF

Both sides are whole processes, start-up included, and draw the same table. Needs Linux or macOS.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from astropy.io import fits

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
import spectra_plot  # noqa: E402

PLAIN_LOOP = """
import sys
from spectra_plot import plot_spectrum, read_table
for row in read_table(sys.argv[1]):
    plot_spectrum(row, measure="--measure" in sys.argv).savefig(f"{sys.argv[2]}/{row['ID']}.png")
"""


class Cost(NamedTuple):
    wall: float
    cpu: float
    peak_mb: float  # of the largest process


def run(*arguments: str | Path) -> Cost:
    start = time.perf_counter()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {arguments}")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes)


def write_survey(folder: Path, count: int) -> Path:
    lines = ["ID,DETECT,VREL,VERR,TDR,SN1,SN2,SG,ORIGINALFILE"]
    for i in range(count):
        cz, snr = 7.0 * i, 5 + i % 30
        spectra_plot.write_synthetic(folder / f"{i:07}.fits", "cool", cz, snr, seed=i)
        lines.append(f"{i:07},1,{cz},12,9.5,{snr},{snr},0,{i:07}.fits")
    (folder / "results.csv").write_text("\n".join(lines))
    return folder / "results.csv"


def speed(folder: Path, count: int, flags: list[str]) -> None:
    table = write_survey(folder, count)
    load = os.getloadavg()[0]
    loop = run("-c", PLAIN_LOOP, table, folder, *flags)
    out = folder / "sheets"
    batch = run("spectra_plot.py", "--table", table, "--out", out, "--workers", "2", *flags)
    print(f"{count} sheets; load {load:.1f} before and {os.getloadavg()[0]:.1f} after")
    print("| | Wall s | CPU s |\n|---|---|---|")
    print(f"| plain loop | {loop.wall:.1f} | {loop.cpu:.1f} |")
    print(f"| batch, two workers | {batch.wall:.1f} | {batch.cpu:.1f} |")
    print(f"| ratio | {loop.wall / batch.wall:.2f} | {loop.cpu / batch.cpu:.2f} |")


def write_field(folder: Path, count: int) -> None:
    """The same spectra twice: as field.fits, and one to a file in fibres/."""

    def write(path: Path, flux: np.ndarray) -> None:
        header = fits.Header({"CRVAL1": 4000.0, "CDELT1": 2.0})
        variance = fits.ImageHDU(np.full_like(flux, 25), name="VARIANCE")
        fits.HDUList([fits.PrimaryHDU(flux, header), variance]).writeto(path)

    flux = np.random.default_rng(0).normal(100, 5, (count, 2048)).astype("f4")
    write(folder / "field.fits", flux)
    (folder / "fibres").mkdir()
    for i, row in enumerate(flux):
        write(folder / "fibres" / f"{i}.fits", row)


def memory(root: Path, flags: list[str]) -> None:
    print("| Job | Spectra | CPU s | Peak MB |\n|---|---|---|---|")
    for job, count in (("files", 40), ("field", 40), ("field", 400), ("PDF", 40), ("PDF", 140)):
        (folder := root / f"{job}-{count}").mkdir()
        source: list[str | Path]
        if job == "PDF":
            source = ["--table", write_survey(folder, count), "--out", folder / "sheets.pdf"]
        else:
            write_field(folder, count)
            spectra = folder / ("field.fits" if job == "field" else "fibres")
            source = [spectra, "--index", "all", "--set", "Z=0.01", "--out", folder / "sheets"]
        cost = run("spectra_plot.py", *source, "--workers", "1", *flags)
        print(f"| {job} | {count} | {cost.cpu:.1f} | {cost.peak_mb:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=80)
    parser.add_argument("--measure", action="store_true", help="measure the velocities as well")
    parser.add_argument("--memory", action="store_true")
    args = parser.parse_args()
    flags = ["--measure"] if args.measure else []
    with tempfile.TemporaryDirectory() as folder:
        if args.memory:
            memory(Path(folder), flags)
        else:
            speed(Path(folder), args.count, flags)


if __name__ == "__main__":
    main()
