"""CPU seconds to a greedy score: dqn_cartpole.py against Stable-Baselines3, and PQN in rejax.

    python -m venv runs/peers
    runs/peers/bin/pip install stable-baselines3==2.9.2 box2d rejax==0.1.3 gymnax==0.0.9
    python benchmarks/cartpole_speed.py runs/peers/bin/python --pqn runs/peers/bin/python
    python benchmarks/cartpole_speed.py runs/peers/bin/python --task Acrobot-v1 --cap 4

They take turns, seed by seed, one thread each. Each plays the same number of episodes in a check,
has about as many checks in its budget, and is charged for them. Linux and macOS only.
"""

import argparse
import json
import math
import os
import resource
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

HERE = Path(__file__).resolve().parent
RACES = {
    "CartPole-v1": {"target": 475, "episodes": 50, "checks": 78},
    "LunarLander-v3": {"target": 200, "episodes": 20, "checks": 10},
    "Acrobot-v1": {"target": -90, "episodes": 20, "checks": 10},
    "MountainCar-v0": {"target": -110, "episodes": 20, "checks": 10},
}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false"}

# The unchanged script, with a stopwatch around its greedy checks.
OURS = """
import gc, json, pathlib, sys, tempfile, time
import dqn_cartpole
race, play, checks = json.loads(sys.argv[1]), dqn_cartpole.play, []
def timed(*args, **kwargs):
    started = time.process_time()
    result = play(*args, **kwargs)
    checks.append(time.process_time() - started)
    return result
dqn_cartpole.play = timed
flags = "--env-id {task} --seed {seed} --target-return {target} --check-episodes {episodes}"
with tempfile.TemporaryDirectory() as folder:
    dqn_cartpole.main([*flags.format(**race).split(), "--run-dir", folder])
    results = json.loads(pathlib.Path(folder, "results.json").read_text())
reached = results["best_check_return"] >= race["target"]
print(json.dumps(dict(running=results["cpu_seconds"], checks=sum(checks[:-1]), reached=reached)))
gc.freeze()  # as the script does when it is run
"""


def run(command: list[str], race: dict[str, Any]) -> dict[str, float]:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    env = os.environ | ONE_THREAD | {"PYTHONPATH": str(HERE.parent)}
    done = subprocess.run([*command, json.dumps(race)], env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    process = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    times = json.loads(done.stdout.splitlines()[-1])
    return times | {"process": process, "learning": times["running"] - times["checks"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="a Python that has stable-baselines3")
    parser.add_argument("--pqn", metavar="PYTHON", help="a Python that has rejax (CartPole only)")
    parser.add_argument("--task", choices=RACES, default="CartPole-v1")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--cap", type=float, default=math.inf, help="stop SB3 at this x our time")
    args = parser.parse_args()
    peers = {"Stable-Baselines3": [args.peer_python, str(HERE / "cartpole_sb3.py")]}
    if args.pqn:
        peers["PQN"] = [args.pqn, str(HERE / "cartpole_pqn.py")]

    runs: dict[str, list[dict[str, float]]] = {name: [] for name in ("dqn_cartpole.py", *peers)}
    for seed in range(1, args.seeds + 1):
        race: dict[str, Any] = {"task": args.task, "seed": seed, **RACES[args.task]}
        ours = run([sys.executable, "-c", OURS], race)
        runs["dqn_cartpole.py"].append(ours)
        for name, command in peers.items():
            runs[name].append(run(command, race | {"cap": args.cap * ours["running"]}))
        print(seed, {name: each[-1] for name, each in runs.items()}, file=sys.stderr, flush=True)

    print(f"| Median CPU seconds | Reached {race['target']} | Whole process | Running | Learning |")
    print("|---|---|---|---|---|")
    for name, each in runs.items():
        clocks = [median(one[key] for one in each) for key in ("process", "running", "learning")]
        reached = f"{sum(one['reached'] for one in each)} of {len(each)}"
        print(f"| {name} | {reached} | {' | '.join(f'{clock:.1f}' for clock in clocks)} |")


if __name__ == "__main__":
    main()
