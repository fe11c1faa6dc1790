"""CPU seconds to a greedy mean of 475 on CartPole-v1: dqn_cartpole.py against Stable-Baselines3.

    python -m venv runs/sb3 && runs/sb3/bin/pip install torch==2.13.0 stable-baselines3==2.9.2
    python benchmarks/cartpole_speed.py runs/sb3/bin/python

The two take turns, seed by seed, one thread each. Linux and macOS only.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent

# The unchanged script, with a stopwatch around its greedy checks.
OURS = """
import json, pathlib, sys, time
import dqn_cartpole
play, checks = dqn_cartpole.play, []
def timed(*args, **kwargs):
    started = time.process_time()
    result = play(*args, **kwargs)
    checks.append(time.process_time() - started)
    return result
dqn_cartpole.play = timed
dqn_cartpole.main(["--seed", sys.argv[1], "--run-dir", sys.argv[2], "--target-return", "475"])
results = json.loads(pathlib.Path(sys.argv[2], "results.json").read_text())
reached = results["best_check_return"] >= 475
print(json.dumps(dict(training=results["cpu_seconds"], checks=sum(checks[:-1]), reached=reached)))
"""


def run(command: list[str]) -> dict[str, float]:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(HERE.parent)}
    output = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    process = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return json.loads(output.splitlines()[-1]) | {"process": process}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="a Python that has stable-baselines3")
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    ours, peer = [], []
    for seed in map(str, range(1, args.seeds + 1)):
        with tempfile.TemporaryDirectory() as folder:
            ours.append(run([sys.executable, "-c", OURS, seed, folder]))
        peer.append(run([args.peer_python, str(HERE / "cartpole_sb3.py"), seed]))
        print(f"seed {seed}: ours {ours[-1]}, peer {peer[-1]}", file=sys.stderr, flush=True)

    # The peer is never charged for its checks; dqn_cartpole.py is, except in the first row.
    rows = {
        "training alone": ("training", [r["training"] - r["checks"] for r in ours]),
        "training, our checks included": ("training", [r["training"] for r in ours]),
        "whole process": ("process", [r["process"] for r in ours]),
    }
    print("| Median CPU seconds | dqn_cartpole.py | Stable-Baselines3 | Ratio |\n|---|---|---|---|")
    for name, (clock, our_times) in rows.items():
        mine, theirs = median(our_times), median(r[clock] - r["checks"] for r in peer)
        print(f"| {name} | {mine:.2f} | {theirs:.1f} | {theirs / mine:.1f} |")
    reached = [sum(r["reached"] for r in runs) for runs in (ours, peer)]
    print(f"| seeds that reached 475 | {reached[0]} | {reached[1]} | |")


if __name__ == "__main__":
    main()
