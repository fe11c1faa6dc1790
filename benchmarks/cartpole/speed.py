"""CPU seconds of the whole process, until 50 greedy episodes of CartPole average 475.

    pip install stable-baselines3==2.9.2
    python -m benchmarks.cartpole.speed 21 22 23 24 25

The two programs take turns, seed by seed, on one thread. Linux and macOS only.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

PATIENCE = 12  # the peer is stopped at this many times our seconds, which can only flatter it


def timed(*words: object) -> tuple[float, str]:
    before, env = os.times(), os.environ | {"OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
    output = subprocess.check_output([sys.executable, *map(str, words)], env=env, text=True)
    after = os.times()
    seconds = after.children_user + after.children_system
    return seconds - before.children_user - before.children_system, output.strip()


def main() -> None:
    ours, theirs = [], []
    for seed in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            flags = "--seed", seed, "--target-return", 475, "--run-dir", folder
            ours.append(timed("dqn_cartpole.py", *flags)[0])
            check = json.loads(Path(folder, "results.json").read_bytes())["best_check_return"]
        seconds, outcome = timed("-m", "benchmarks.cartpole.sb3", seed, PATIENCE * ours[-1])
        theirs.append(seconds)
        print(f"seed {seed}: ours {check:.0f} at {ours[-1]:.1f} s; peer {outcome} at {seconds:.1f}")
    ratio = median(theirs) / median(ours)
    print(f"medians: ours {median(ours):.1f} s, peer {median(theirs):.1f} s; ratio {ratio:.1f}")


if __name__ == "__main__":
    main()
