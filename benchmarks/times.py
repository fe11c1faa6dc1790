"""The CPU seconds of the main commands, as whole processes, at two sizes where they have one.

    python -m benchmarks.times
    python -m benchmarks.times dqn_btc spectra_plot

The larger size is ten times the smaller. With no names it times everything, which takes about a
quarter of an hour. It prints a Markdown table, and needs Linux or macOS.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import spectra_plot
from benchmarks.timing import timed
from rigs import btc_markets

SCALES = [1, 10]
SEED = 91


class Command(NamedTuple):
    """One thing that a user runs."""

    name: str  # as the table gives it
    size: str  # empty if it has only one
    words: list[object]  # Python's arguments


def start_up(script: str, output: list[object]) -> Iterator[Command]:
    """The commands that every script has. `output` is the flag that says where to write."""
    yield Command("`--help`", "", [f"{script}.py", "--help"])
    yield Command("`--smoke`", "", [f"{script}.py", "--smoke", *output])


def loading(script: str, run: Path) -> Command:
    """A program that only loads the run's policy."""
    program = f"import sys, {script}; {script}.load_policy(sys.argv[1])"
    return Command("`load_policy`", "", ["-c", program, run])


def agent(script: str, run: Path, flags: list[str], steps: int, episodes: int) -> Iterator[Command]:
    """Train an agent, train it for a tenth longer, and score it."""
    file = f"{script}.py"
    new_run = [file, *flags, "--seed", SEED, "--run-dir", run]
    extra = steps // 10
    yield Command("training", f"{steps:,} steps", [*new_run, "--total-timesteps", steps])
    resume = [file, "--resume", run, "--total-timesteps", steps + extra]
    yield Command("`--resume`", f"{extra:,} more", resume)
    evaluate = [file, "--evaluate", run, "--eval-episodes", episodes]
    yield Command("`--evaluate`", f"{episodes:,} episodes", evaluate)
    yield loading(script, run)


def cartpole(folder: Path, scale: int) -> Iterator[Command]:
    """CartPole is solved at about the smaller size, so its target is put out of reach."""
    flags = ["--target-return", "1e9", "--check-episodes", "10"]
    yield from start_up("dqn_cartpole", ["--run-dir", folder / "smoke"])
    yield from agent("dqn_cartpole", folder / "run", flags, 25_600 * scale, 100 * scale)


def maddpg(folder: Path, scale: int) -> Iterator[Command]:
    """Tag, whose default is the larger size."""
    yield from start_up("maddpg_mpe", ["--run-dir", folder / "smoke"])
    yield from agent("maddpg_mpe", folder / "run", [], 153_600 * scale, 100 * scale)


def boss(folder: Path, scale: int) -> Iterator[Command]:
    """The practice fight. The manual's first run has the larger size."""
    flags = ["--practice", "--learning-starts", "100", "--eval-episodes", "10"]
    yield from start_up("dqn_hollow_knight", ["--run-dir", folder / "smoke"])
    yield from agent("dqn_hollow_knight", folder / "run", flags, 500 * scale, 10 * scale)


def trading(folder: Path, scale: int) -> Iterator[Command]:
    """A random walk, which at the smaller size is as long as Bitcoin's daily record."""
    bars = 3000 * scale
    size = f"{bars:,} bars"
    candles = btc_markets.walk(bars + bars // 10, SEED, bar="h")
    candles.to_csv(folder / "all.csv")  # with new bars to evaluate on
    candles[:bars].to_csv(folder / "early.csv")
    run = folder / "run"
    all_bars = ["--data", folder / "all.csv"]
    yield from start_up("dqn_btc", ["--run-dir", folder / "smoke"])
    yield Command(
        "training", size, ["dqn_btc.py", "--data", folder / "early.csv", "--run-dir", run]
    )
    yield Command("`--resume`", size, ["dqn_btc.py", "--resume", run, "--epochs", 110])
    yield Command("`--evaluate`", size, ["dqn_btc.py", "--evaluate", run, *all_bars])
    yield Command("`--predict`", size, ["dqn_btc.py", "--predict", run, *all_bars])
    yield loading("dqn_btc", run)


def spectra(folder: Path, scale: int) -> Iterator[Command]:
    """A night's cool stars, at random velocities and signal-to-noise ratios."""
    count = 20 * scale
    night = folder / "night"
    night.mkdir()
    rng = np.random.default_rng(SEED)
    for number in range(count):
        velocity = rng.uniform(-300, 300)  # km/s
        signal_to_noise = rng.uniform(5, 35)
        path = night / f"star{number}.fits"
        spectra_plot.write_synthetic(path, "cool", velocity, signal_to_noise, number)
    yield from start_up("spectra_plot", ["--out", folder / "smoke"])
    batch = ["spectra_plot.py", night, "--measure", "--out", folder / "sheets"]
    yield Command("a batch with `--measure`", f"{count} sheets", batch)


def sweep(folder: Path, scale: int) -> Iterator[Command]:
    """Smoke runs, so that the sweep's own cost is not hidden by the training."""
    seeds = 2 * scale
    words = ["benchmarks/sweep.py", "dqn_cartpole.py", "--seeds", f"1-{seeds}", "--out", folder]
    yield Command("smoke runs of CartPole", f"{seeds} seeds", [*words, "--", "--smoke"])


JOBS = {
    "dqn_cartpole": cartpole,
    "dqn_btc": trading,
    "maddpg_mpe": maddpg,
    "dqn_hollow_knight": boss,
    "spectra_plot": spectra,
    "sweep": sweep,
}


def table_rows(job: str) -> Iterator[str]:
    """Run a job's commands at each size. Yields a row for each command."""
    cells: dict[str, list[str]] = {}
    for scale in SCALES:
        with tempfile.TemporaryDirectory() as folder:
            for command in JOBS[job](Path(folder), scale):
                if command.size or command.name not in cells:  # with no size, time it once
                    seconds = timed(*command.words).seconds
                    cells.setdefault(command.name, []).extend([command.size, f"{seconds:.1f}"])
    for name, figures in cells.items():
        yield f"| {job} | {name} | {' | '.join(figures)} |"


def main(*jobs: str) -> None:
    """Print the table, a job at a time."""
    print("| Script | Command | Size | Seconds | Ten times that | Seconds |")
    print("|---|---|---|---|---|---|")
    for job in jobs or JOBS:
        print(*table_rows(job), sep="\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
