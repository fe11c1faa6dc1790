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


def cpu_seconds(script: Path, folder: Path) -> float:
    before = os.times()
    with tempfile.TemporaryDirectory() as out:
        flags = ["--measure", "--workers", "1", "--out", out]
        subprocess.run([sys.executable, script, folder, *flags], check=True, capture_output=True)
    return sum(os.times()[2:4]) - sum(before[2:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", type=Path)
    parser.add_argument("--count", type=int, default=40)
    args = parser.parse_args()
    scripts = [Path(spectra_plot.__file__), *args.others]
    with tempfile.TemporaryDirectory() as name:
        for i in range(args.count):
            spectra_plot.write_synthetic(Path(name, f"{i}.fits"), "cool", 7.0 * i, 5 + i % 30, i)
        turns = [[cpu_seconds(script, Path(name)) for script in scripts] for _ in range(3)]
    medians = [statistics.median(times) for times in zip(*turns, strict=True)]
    for script, seconds in zip(scripts, medians, strict=True):
        print(f"{script}: {seconds:.1f} CPU s; this script takes {medians[0] / seconds:.2f} of it")


if __name__ == "__main__":
    main()
