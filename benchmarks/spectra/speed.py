"""The CPU seconds of a batch with --measure, beside those of another copy of the script.

    python -m benchmarks.spectra.speed [--count 40] [OTHER.py]

Each is a whole process with one worker, and they take turns three times. Needs Linux or macOS.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import spectra_plot

TURNS = 3


def write_stars(folder: Path, count: int) -> None:
    """Fill a folder with synthetic stars, each with its own velocity and noise."""
    for i in range(count):
        path = folder / f"{i}.fits"
        spectra_plot.write_synthetic(path, "cool", cz=7.0 * i, snr=5 + i % 30, seed=i)


def children_seconds() -> float:
    """The CPU time of all the processes that this one has started and seen to their end."""
    times = os.times()
    return times.children_user + times.children_system


def cpu_seconds(script: Path, folder: Path) -> float:
    """What a copy of the script takes to measure and draw a folder, start-up included."""
    before = children_seconds()
    with tempfile.TemporaryDirectory() as out:
        flags = ["--measure", "--workers", "1", "--out", out]
        subprocess.run([sys.executable, script, folder, *flags], check=True, capture_output=True)
    return children_seconds() - before


def main() -> None:
    """Print each script's median time, and its ratio to that of spectra_plot.py."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", type=Path, help="other copies of the script to time")
    parser.add_argument("--count", type=int, default=40, help="how many spectra are in the batch")
    args = parser.parse_args()
    scripts = [Path(spectra_plot.__file__), *args.others]

    turns = []  # each has a time for every script
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_stars(folder, args.count)
        for _ in range(TURNS):
            turns.append([cpu_seconds(script, folder) for script in scripts])

    medians = [statistics.median(times) for times in zip(*turns, strict=True)]
    for script, seconds in zip(scripts, medians, strict=True):
        print(f"{script}: {seconds:.1f} CPU s; this script takes {medians[0] / seconds:.2f} of it")


if __name__ == "__main__":
    main()
