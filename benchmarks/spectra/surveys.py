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

from benchmarks.spectra.velocities import HEADING, report
from spectra_plot import C, Spectrum, read_spectrum


def half_of(
    folder: Path, redshifts: dict[str, float | None], half: int
) -> Iterator[tuple[Spectrum, float]]:
    """Spectra with their true cz. The files of one object, NAME.*, stay together."""
    objects = sorted({file.split(".")[0] for file in redshifts})[half::2]
    for file, z in redshifts.items():
        if file.split(".")[0] in objects:
            yield read_spectrum(folder / file), math.nan if z is None else C * z


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--half", type=int, choices=[0, 1], default=1)
    args = parser.parse_args()
    print(HEADING)
    for truth in json.loads((args.folder / "truth.json").read_text()):
        pairs = half_of(args.folder / truth["folder"], truth["z"], args.half)
        report(truth["folder"], pairs, tolerance=1000)


if __name__ == "__main__":
    main()
