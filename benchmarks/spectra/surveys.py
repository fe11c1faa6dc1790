"""How often a blind velocity is RELIABLE, and how often wrongly, on the spectra of real surveys.

    python -m benchmarks.spectra.surveys FOLDER [--half 0]

FOLDER/truth.json lists folders, each as {"folder": NAME, "z": {FILE: redshift or null}}. Objects
fall alternately into half 0, on which the limits were chosen, and half 1, which is reported.
"""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path

from benchmarks.spectra.velocities import HEADING, Case, report
from spectra_plot import C, read_spectrum

TOLERANCE = 1000  # km/s at rest, as the winds of far galaxies and supernovae shift their lines


def object_of(file: str) -> str:
    """The name of a file's object. All the files NAME.* are of one."""
    return file.split(".")[0]


def half_of(folder: Path, redshifts: dict[str, float | None], half: int) -> Iterator[Case]:
    """The spectra of every second object, each with its true cz."""
    objects = sorted({object_of(file) for file in redshifts})
    chosen = objects[half::2]
    for file, z in redshifts.items():
        if object_of(file) in chosen:
            cz = math.nan if z is None else C * z
            yield read_spectrum(folder / file), cz


def main() -> None:
    """Print a table with a row for each survey."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that holds truth.json")
    parser.add_argument("--half", type=int, choices=[0, 1], default=1, help="which half to use")
    args = parser.parse_args()
    print(HEADING)
    for truth in json.loads((args.folder / "truth.json").read_text()):
        cases = half_of(args.folder / truth["folder"], truth["z"], args.half)
        report(truth["folder"], cases, TOLERANCE)


if __name__ == "__main__":
    main()
