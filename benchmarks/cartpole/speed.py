"""CPU seconds of the whole process, until 50 greedy episodes of CartPole average 475.

    pip install stable-baselines3==2.9.2
    python -m benchmarks.cartpole.speed 21 22 23 24 25

The two programs take turns, seed by seed, on one thread. Linux and macOS only.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.timing import timed

TARGET = 475
PATIENCE = 12  # the peer is stopped at this many times our seconds, which can only flatter it


def our_run(seed: str) -> tuple[float, float]:
    """The script's CPU seconds, and the mean return of its best check."""
    with tempfile.TemporaryDirectory() as folder:
        run = timed(
            "dqn_cartpole.py", "--seed", seed, "--target-return", TARGET, "--run-dir", folder
        )
        results = json.loads(Path(folder, "results.json").read_bytes())
    return run.seconds, results["best_check_return"]


def main(*seeds: str) -> None:
    """Print both times for each seed, and the ratio of their medians."""
    ours = []
    theirs = []
    for seed in seeds:
        seconds, check = our_run(seed)
        peer = timed("-m", "benchmarks.cartpole.sb3", seed, PATIENCE * seconds)
        ours.append(seconds)
        theirs.append(peer.seconds)
        print(f"seed {seed}: ours {check:.0f} at {seconds:.1f} s", end="; ")
        print(f"peer {peer.output} at {peer.seconds:.1f} s")
    ratio = median(theirs) / median(ours)
    print(f"medians: ours {median(ours):.1f} s, peer {median(theirs):.1f} s; ratio {ratio:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
