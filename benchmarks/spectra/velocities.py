"""How often a velocity is RELIABLE, and how often wrongly.

    python -m benchmarks.spectra.velocities [--count 200] [--seed 1] [FOLDERS]

Without folders it measures simulations. With them, it measures blind each spectrum that carries a
redshift of its own. Wrong means 1,500 km/s off at rest for a quasar, 1,000 for a far galaxy, and
150 for anything else.
"""

import argparse
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from rigs.spectra import KINDS, far_galaxy, forest, noise_spectrum, quasar, simulate, supernova
from spectra_plot import C, Spectrum, find_files, measure_velocity, read_spectrum

Case = tuple[Spectrum, float]  # and its true cz in km/s, or NaN if any velocity would be wrong
Maker = Callable[[np.random.Generator], Case]

HEADING = (
    "| | Spectra | RELIABLE | Wrongly | Median miss, km/s | Within VERR |\n"
    "|---|---|---|---|---|---|"
)
# The km/s at rest by which a velocity may miss and still be right. Winds shift some kinds' lines.
USUAL_TOLERANCE = 150
TOLERANCES = {"quasar": 1500, "far galaxy": 1000}
QUASARS_FROM = C / 2  # km/s: a real spectrum with a larger cz is counted as a quasar


def report(name: str, cases: Iterable[Case], tolerance: float = USUAL_TOLERANCE) -> None:
    """Measure each spectrum blind, and print a row of the table under HEADING."""
    spectra = 0
    misses = []  # of each RELIABLE velocity, in km/s at rest
    within_error = []
    for spectrum, cz in cases:
        spectra += 1
        velocity = measure_velocity(spectrum)
        if velocity.reliable:
            miss = abs(velocity.vrel - cz)
            misses.append(miss / (1 + cz / C))
            within_error.append(miss < velocity.verr)

    right = sum(miss < tolerance for miss in misses)  # a miss of NaN is never right
    cells = [name, spectra, len(misses), len(misses) - right]
    if misses:
        cells += [f"{np.median(misses):.0f}", f"{np.mean(within_error):.0%}"]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def catalogued(folders: list[Path]) -> Iterator[Case]:
    """Each spectrum in the folders that can be read and has a redshift in its header."""
    for folder in folders:
        for path in find_files(folder):
            try:
                spectrum = read_spectrum(path)
            except ValueError:
                continue
            z = spectrum.header.number("Z")
            if math.isfinite(z):
                yield spectrum, C * z


def report_real(cases: list[Case]) -> None:
    """Print a row for the quasars among real spectra, and one for the rest."""
    near = [(spectrum, cz) for spectrum, cz in cases if cz < QUASARS_FROM]
    far = [(spectrum, cz) for spectrum, cz in cases if cz >= QUASARS_FROM]
    report("real stars and galaxies", near)
    report("real quasars", far, TOLERANCES["quasar"])


def report_simulated(count: int, seed: int) -> None:
    """Print a row for each kind of simulation. The last three have no right velocity."""
    makers: dict[str, Maker] = {kind: functools.partial(simulate, kind) for kind in KINDS}
    makers["quasar"] = quasar
    makers["far galaxy"] = far_galaxy
    makers["supernova"] = lambda rng: (supernova(rng), math.nan)
    makers["noise"] = lambda rng: (noise_spectrum(rng), math.nan)
    makers["Lyman forest alone"] = lambda rng: (forest(rng), math.nan)
    for name, make in makers.items():
        rng = np.random.default_rng(seed)
        cases = (make(rng) for _ in range(count))
        report(name, cases, TOLERANCES.get(name, USUAL_TOLERANCE))


def main() -> None:
    """Print the table for the real spectra in the folders or, with none, for simulations."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="folders of real spectra")
    parser.add_argument("--count", type=int, default=200, help="simulations of each kind")
    parser.add_argument("--seed", type=int, default=1, help="the seed of the simulations")
    args = parser.parse_args()
    real = list(catalogued(args.folders))
    print(HEADING)
    if real:
        report_real(real)
    else:
        report_simulated(args.count, args.seed)


if __name__ == "__main__":
    main()
