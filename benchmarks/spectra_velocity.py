"""How good are spectra_plot.py's velocities? Pure noise, simulations and catalogued spectra.

    python benchmarks/spectra_velocity.py [--count 1000] [--seed 1] [CATALOGUED_FILES_OR_FOLDERS]

The simulations share no code and no line strengths with the script's templates. Real files are
measured blind and compared with the redshift that they carry.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from scipy import ndimage

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from spectra_plot import C, Spectrum, UsageError, find_files, measure_velocity, read_spectrum

BALMER = [3970.07, 4101.73, 4340.46, 4861.33, 6562.80]
METALS = [3933.66, 3968.47, 5167.32, 5172.68, 5183.60, 5889.95, 5895.92, 8498.02, 8542.09, 8662.14]
NEBULAR = [3726.03, 3728.82, 4958.91, 5006.84, 6548.05, 6583.45, 6716.44, 6730.82]
KINDS = ("cool star", "hot star", "old galaxy", "emission galaxy")


def instrument(rng: np.random.Generator) -> np.ndarray:
    """The air wavelengths of a slit spectrograph, or of one of two fibre spectrographs."""
    axes = [np.arange(4800, 9450, 2.6), np.arange(3730, 8850, 1.04), np.geomspace(3800, 9200, 3840)]
    return axes[rng.integers(3)]


def observe(wave: np.ndarray, model: np.ndarray, snr: float, rng: np.random.Generator) -> Spectrum:
    """Add a continuum slope, and noise that rises at night-sky lines."""
    sky = np.zeros_like(wave)
    sky[rng.integers(wave.size // 2, wave.size, 40)] = rng.uniform(1, 8, 40)
    noise = (1 + ndimage.gaussian_filter1d(sky, 1.5)) / snr
    flux = model * (wave / 6500) ** rng.uniform(-1.5, 1.5) + noise * rng.normal(size=wave.size)
    return Spectrum(wave, flux, noise)


def noise_spectrum(rng: np.random.Generator) -> Spectrum:
    """No lines. Some have no continuum, cosmic rays, correlated pixels or no error array."""
    wave = instrument(rng)
    spectrum = observe(wave, np.full(wave.size, rng.random() > 0.2), rng.uniform(1, 30), rng)
    if rng.random() < 0.3:
        spectrum.flux[rng.integers(wave.size, size=5)] += rng.uniform(1, 20, 5)
    if rng.random() < 0.3:
        spectrum.flux = ndimage.gaussian_filter1d(spectrum.flux, 0.7)
    if rng.random() < 0.3:
        spectrum.noise = None
    return spectrum


def simulate(kind: str, rng: np.random.Generator) -> tuple[Spectrum, float]:
    """A spectrum with random line strengths, width and S/N, and its true cz."""
    wave = instrument(rng)
    cz = rng.uniform(-500, 500) if "star" in kind else rng.uniform(1000, 60000)
    lines, depth, width = {
        "cool star": (METALS + BALMER[1:], -0.35, rng.uniform(70, 160)),
        "hot star": (BALMER, -0.5, rng.uniform(150, 400)),
        "old galaxy": (METALS + BALMER[1:], -0.25, rng.uniform(130, 280)),
        "emission galaxy": (NEBULAR + BALMER[2:] + BALMER[-1:] * 2, 0.8, rng.uniform(70, 180)),
    }[kind]
    model = np.ones_like(wave)
    for line in lines:
        offset = C * np.log(wave / (line * (1 + cz / C)))
        profile = depth * rng.uniform(0.5, 1.5) * np.exp(-0.5 * (offset / width) ** 2)
        model = model + profile if depth > 0 else model * (1 + profile)
    return observe(wave, model, np.exp(rng.uniform(np.log(4), np.log(50))), rng), cz


def report_simulations(count: int, rng: np.random.Generator) -> None:
    print("| Simulated | Spectra | RELIABLE | Of those, within VERR | Off by over 100 km/s |")
    print("|---|---|---|---|---|")
    for kind in KINDS:
        pairs = [simulate(kind, rng) for _ in range(count // len(KINDS))]
        measured = [(measure_velocity(spectrum), cz) for spectrum, cz in pairs]
        trusted = [(abs(v.vrel - cz), v.verr, 1 + cz / C) for v, cz in measured if v.reliable]
        miss, error, stretch = np.array(trusted).T
        print(
            f"| {kind} | {len(pairs)} | {len(trusted)} | {np.mean(miss < error):.0%} "
            f"| {np.sum(miss / stretch > 100)} |"
        )


def report_catalogued(paths: list[Path]) -> None:
    print("| File | Catalogue cz | Difference at rest | VERR | TDR | RELIABLE |")
    print("|---|---|---|---|---|---|")
    for path in find_files(paths):
        try:
            spectrum = read_spectrum(path)
        except UsageError:
            continue
        if cz := spectrum.header_row.get("VREL"):
            v = measure_velocity(spectrum)
            miss = (v.vrel - cz) / (1 + cz / C)
            print(
                f"| {path.name} | {cz:.0f} | {miss:.1f} | {v.verr:.1f} | {v.tdr:.1f} "
                f"| {v.reliable} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)

    if args.paths:
        report_catalogued(args.paths)
        return
    trusted = sum(measure_velocity(noise_spectrum(rng)).reliable for _ in range(args.count))
    print(f"Noise: {trusted} of {args.count} spectra are RELIABLE\n")
    report_simulations(args.count, rng)


if __name__ == "__main__":
    main()
