"""How often a velocity is RELIABLE, and how often wrongly.

    python -m benchmarks.spectra.velocities [--count 200] [--seed 1] [FOLDERS]

Without folders it measures simulations. With them, it measures blind each spectrum that carries a
redshift of its own. Wrong means 1,500 km/s off at rest for a quasar, 1,000 for a far galaxy, and
150 for anything else.
"""

import argparse
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import spectra_plot
from rigs.spectra import KINDS, far_galaxy, forest, noise_spectrum, quasar, simulate, supernova
from spectra_plot import C, Spectrum, measure_velocity

HEADING = (
    "| | Spectra | RELIABLE | Wrongly | Median miss, km/s | Within VERR |\n" + "|---" * 6 + "|"
)
TOLERANCES = {"quasar": 1500, "far galaxy": 1000}


def report(name: str, pairs: Iterator[tuple[Spectrum, float]], tolerance: float = 150) -> None:
    found = [(measure_velocity(spectrum), cz) for spectrum, cz in pairs]
    trusted = [(abs(v.vrel - cz), v.verr, 1 + cz / C) for v, cz in found if v.reliable]
    miss, error, stretch = np.reshape(trusted, (-1, 3)).T
    wrong = np.sum(~(miss / stretch < tolerance))
    cells: list[Any] = [name, len(found), len(trusted), wrong]
    if trusted:
        cells += [f"{np.median(miss / stretch):.0f}", f"{np.mean(miss < error):.0%}"]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def catalogued(folders: list[Path]) -> Iterator[tuple[Spectrum, float]]:
    for path in (path for folder in folders for path in spectra_plot.find_files(folder)):
        with suppress(ValueError):
            spectrum = spectra_plot.read_spectrum(path)
            if math.isfinite(z := spectrum.header.number("Z")):
                yield spectrum, C * z


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    real = list(catalogued(args.folders))
    print(HEADING)
    if real:
        report("real stars and galaxies", (pair for pair in real if pair[1] < C / 2))
        report("real quasars", (pair for pair in real if pair[1] >= C / 2), TOLERANCES["quasar"])
        return

    makers: dict[str, Callable[..., Any]] = {k: functools.partial(simulate, k) for k in KINDS}
    makers["quasar"] = quasar
    makers["far galaxy"] = far_galaxy
    makers["supernova"] = lambda rng: (supernova(rng), math.nan)
    makers["noise"] = lambda rng: (noise_spectrum(rng), math.nan)
    makers["Lyman forest alone"] = lambda rng: (forest(rng), math.nan)
    for name, make in makers.items():
        rng = np.random.default_rng(args.seed)
        report(name, (make(rng) for _ in range(args.count)), TOLERANCES.get(name, 150))


if __name__ == "__main__":
    main()
