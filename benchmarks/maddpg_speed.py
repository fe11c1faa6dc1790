"""CPU seconds of training until simple_spread scores -15: maddpg_mpe.py against AgileRL's MADDPG.

    python -m venv peer && peer/bin/pip install agilerl==2.58.0 mpe2==1.2.0 peft
    python benchmarks/maddpg_speed.py --out runs/spread --peer-python peer/bin/python

Both run one after the other on one thread. A policy has reached the target when its greedy
return over 1,000 mpe2 episodes has; the time of that scoring is not counted for either.
maddpg_mpe.py then trains to the end of its budget, which gives its final figures too.
Its seeds that are already finished in --out are not run again.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import sweep

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import maddpg_mpe

TARGET = -15.0
FIGURES = [
    "seconds_to_target",
    "eval_return",
    "distance",
    "collisions",
    "random_return",
    "cpu_seconds",
]


def train(seed: int, folder: Path) -> dict[str, float]:
    """A default run, scored on mpe2 as well whenever its own check passes, until that does too."""
    record = folder / "benchmark.json"
    if record.is_file():
        return json.loads(record.read_bytes())
    flags = ["--env-id", "simple_spread", "--seed", str(seed), "--run-dir", str(folder)]
    args, log = maddpg_mpe.parse_args(flags), maddpg_mpe.Run.log
    reached = math.inf

    def log_and_score(run: maddpg_mpe.Run, step: int, row: dict[str, Any]) -> None:
        nonlocal reached
        log(run, step, row)
        if reached == math.inf and row["greedy_return"] >= TARGET:
            actors, started = run.parts["online"].actors, time.process_time()
            nobody = maddpg_mpe.Team(actors.agents, [])
            if maddpg_mpe.score(args, actors, nobody, 1000)["eval_return"] >= TARGET:
                reached = run.rows[-1]["cpu_seconds"]
            run.spent["cpu_seconds"] -= time.process_time() - started

    with mock.patch.object(maddpg_mpe.Run, "log", log_and_score):
        maddpg_mpe.main(flags)
    results = json.loads((folder / "results.json").read_bytes()) | {"seconds_to_target": reached}
    record.write_text(json.dumps(results))
    return results


def run_peer(python: str, settings: str, cap: float) -> list[dict[str, float]]:
    script = str(Path(__file__).with_name("maddpg_agilerl.py"))
    command = [python, script, settings, f"--target={TARGET}", f"--cap={cap}"]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    checks = []
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as peer:
        for line in peer.stdout or []:
            print(line, end="", flush=True)
            checks += [json.loads(line)] if line.startswith("{") else []
    if peer.returncode:
        sys.exit("the peer failed")
    return checks


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True, help="gets a run folder for each seed")
    parser.add_argument("--peer-python", help="of a virtual environment with agilerl and mpe2")
    parser.add_argument("--seeds", type=int, default=5, help="of maddpg_mpe.py; the peer has one")
    parser.add_argument(
        "--cap", type=float, default=22, help="stop the peer at this many times ours"
    )
    parser.add_argument("--settings", nargs="+", default=["defaults"], help="defaults, example")
    args = parser.parse_args()

    runs = [train(seed, args.out / f"seed-{seed}") for seed in range(1, args.seeds + 1)]
    for figure in FIGURES:
        print(f"{figure}: {sweep.cell([run[figure] for run in runs])}", flush=True)
    ours = statistics.mean(run["seconds_to_target"] for run in runs)
    if ours == math.inf:
        sys.exit(f"a seed never reached {TARGET}, so there is no ratio")

    for settings in args.settings if args.peer_python else []:
        checks = run_peer(args.peer_python, settings, args.cap * ours)
        last, best = checks[-1], max(check["return"] for check in checks)
        verdict = "reached it at" if best >= TARGET else "had not reached it by"
        print(
            f"AgileRL, {settings}: best {best:.2f}; {verdict} {last['cpu_seconds']:.0f} CPU s"
            f" and {last['steps']:,} steps, {last['cpu_seconds'] / ours:.1f} times ours",
            flush=True,
        )


if __name__ == "__main__":
    main()
