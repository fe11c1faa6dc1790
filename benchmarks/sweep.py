"""Run a trainer over seeds and flag values, and tabulate the results.

    python benchmarks/sweep.py dqn_cartpole.py --out runs/plain --seeds 1-20
    python benchmarks/sweep.py my_copy.py --out runs/lr --vary learning-rate 1e-3 3e-3 -- --tau 0.1
    python benchmarks/sweep.py maddpg_mpe.py --out runs/big --seeds 1-50 --slurm partition=main

Flags after `--` go to every run. The same command again skips the finished runs and resumes the
broken ones. The folder gets table.md, runs.csv, plot.png, and a run folder and a log for each run.
"""

from __future__ import annotations

import argparse
import csv
import itertools
import json
import math
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

DEFAULT_METRICS = ["eval_return", "win_rate", "strategies.dqn.sharpe", "train_seconds"]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Job(NamedTuple):
    variant: str
    seed: int
    script: str
    flags: list[str]
    folder: Path

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    @property
    def finished(self) -> bool:
        return (self.folder / "results.json").is_file()

    def command(self) -> list[str]:
        if (self.folder / "config.json").is_file():
            return [sys.executable, self.script, *self.flags, "--resume", str(self.folder)]
        return [sys.executable, self.script, *self.flags, "--run-dir", str(self.folder)]


def seed_range(text: str) -> list[int]:
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    seeds = list(range(int(match[1]), int(match[2] or match[1]) + 1)) if match else []
    if not seeds:
        raise argparse.ArgumentTypeError(f"{text} is not a seed (7) or a range of seeds (1-5)")
    return seeds


def plan(argv: list[str]) -> tuple[argparse.Namespace, list[Job]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    flag = parser.add_argument
    flag("script", type=Path, help="a trainer, or your copy of one")
    flag("--out", type=Path, required=True, help="the sweep's folder")
    flag("--seeds", type=seed_range, nargs="+", default=[[1, 2, 3, 4, 5]], help="default: 1-5")
    flag(
        "--vary",
        nargs="+",
        action="append",
        default=[],
        metavar=("FLAG", "VALUE"),
        help="a flag without dashes, then its values (on and off for a switch); repeatable",
    )
    flag("--metric", nargs="+", help="keys of results.json, nested ones as a.b; plots the first")
    flag("--jobs", type=int, help="runs at once (default: one for each core; on Slurm, all)")
    flag("--slurm", nargs="*", metavar="KEY=VALUE", help="a job array, with these sbatch options")
    split = argv.index("--") if "--" in argv else len(argv)
    args, fixed = parser.parse_args(argv[:split]), argv[split + 1 :]
    if not args.script.is_file():
        parser.error(f"{args.script} does not exist")
    if args.out.is_file():
        parser.error(f"--out {args.out} is a file: name a folder")
    if args.jobs is not None and args.jobs < 1:
        parser.error("--jobs must be at least 1")
    if any(len(axis) < 2 for axis in args.vary):
        parser.error("--vary needs a flag and its values, as in: --vary gamma 0.9 0.99")
    if any("=" not in option for option in args.slurm or []):
        parser.error("--slurm takes KEY=VALUE, as in: --slurm partition=main time=60")
    given = {word.split("=")[0] for word in fixed} | {f"--{axis[0]}" for axis in args.vary}
    if given & {"--seed", "--run-dir", "--resume", "--evaluate"}:
        parser.error("the sweep sets --seed, --run-dir and --resume itself: leave them out")

    record, made_by = args.out / "flags.json", [args.script.name, *fixed]
    has_runs = record.is_file() and any(args.out.glob("*/*/config.json"))
    if has_runs and json.loads(record.read_bytes()) != made_by:
        parser.error(f"{args.out} holds runs of another script or flags: pick another --out")
    args.out.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps(made_by))

    jobs = []
    axes = [[(name, value) for value in dict.fromkeys(values)] for name, *values in args.vary]
    for choice in itertools.product(*axes):
        flags = list(fixed)
        for name, value in choice:
            flags += {"on": [f"--{name}"], "off": []}.get(value, [f"--{name}={value}"])
        pairs = [f"{name}={value}" for name, value in choice] or ["default"]
        home = args.out.resolve() / quote(",".join(pairs), safe="=,")
        home.mkdir(exist_ok=True)
        for seed in dict.fromkeys(itertools.chain(*args.seeds)):
            seeded, script = [*flags, "--seed", str(seed)], str(args.script.resolve())
            jobs.append(Job(" ".join(pairs), seed, script, seeded, home / f"seed-{seed}"))
    return args, jobs


def run_locally(jobs: list[Job], at_once: int) -> None:
    waiting = jobs[::-1]
    running: dict[subprocess.Popen[bytes], Job] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                job = waiting.pop()
                with job.log.open("ab") as log:
                    env = os.environ | ONE_THREAD
                    running[subprocess.Popen(job.command(), stdout=log, stderr=log, env=env)] = job
            time.sleep(0.05)
            for process in [process for process in running if process.poll() is not None]:
                job = running.pop(process)
                outcome = "done" if job.finished else "FAILED"
                print(f"{outcome}: {job.variant}, seed {job.seed}", file=sys.stderr)
    finally:
        for process in running:
            process.terminate()  # a trainer saves before it exits
        for process in running:
            process.wait()


def run_on_slurm(jobs: list[Job], args: argparse.Namespace) -> None:
    try:
        import submitit

        executor = submitit.SlurmExecutor(args.out / "slurm")
    except (ImportError, RuntimeError) as error:
        sys.exit(f"error: --slurm needs `pip install submitit` and Slurm's commands ({error})")

    # A nested function travels by value, so the nodes need not import this file.
    def run(command: list[str], log_path: str) -> None:
        with open(log_path, "ab") as log:
            subprocess.run(command, stdout=log, stderr=log, env=os.environ | ONE_THREAD)

    options = dict(option.split("=", 1) for option in args.slurm)
    executor.update_parameters(
        job_name=args.script.stem,
        time=240,  # minutes; the options come later in the batch file, so they win
        array_parallelism=args.jobs or len(jobs),
        additional_parameters=options,
    )
    try:
        array = executor.map_array(run, [j.command() for j in jobs], [str(j.log) for j in jobs])
    except submitit.core.utils.FailedJobError as error:
        sys.exit(f"error: Slurm refused the job array: {error}")
    array_id = array[0].job_id.split("_")[0]
    print(f"Submitted job array {array_id}", file=sys.stderr)
    try:
        # squeue, unlike submitit's own wait, works without an accounting database.
        ask = ["squeue", "--me", "--noheader", "--format=%F"]
        while True:
            time.sleep(5)
            queue = subprocess.run(ask, capture_output=True, text=True)
            if queue.returncode == 0 and array_id not in queue.stdout.split():
                break
    except KeyboardInterrupt:
        subprocess.run(["scancel", array_id])
        raise


def read_results(job: Job) -> dict[str, float]:
    """The numbers in a run's results.json, nested keys joined with dots."""

    def flatten(tree: dict[str, Any], prefix: str) -> dict[str, float]:
        flat: dict[str, float] = {}
        for key, value in tree.items():
            if isinstance(value, dict):
                flat |= flatten(value, f"{prefix}{key}.")
            elif isinstance(value, int | float):
                flat[prefix + key] = float(value)
        return flat

    return flatten(json.loads((job.folder / "results.json").read_bytes()), "")


def mean_and_margin(values: list[float]) -> tuple[float, float]:
    """The mean, and half the width of its 95% interval (Student's t over seeds)."""
    mean = float(np.mean(values)) if values else math.nan
    if len(values) < 2:
        return mean, math.nan
    return mean, float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))


def cell(values: list[float]) -> str:
    if not values:
        return "-"
    mean, margin = mean_and_margin(values)
    digits = ",.0f" if abs(mean) >= 1000 else ".1f" if abs(mean) >= 20 else ".2f"
    if 0 < max(map(abs, values)) < 0.1:
        digits = ".2g"
    if len(values) == 1:
        return f"{mean:{digits}}"
    return (
        f"{mean:{digits}} +/- {margin:{digits}} ({min(values):{digits}} to {max(values):{digits}})"
    )


def report(jobs: list[Job], args: argparse.Namespace) -> None:
    runs = [(job, read_results(job)) for job in jobs]
    keys = list(dict.fromkeys(key for _, results in runs for key in results))
    metrics = args.metric or [key for key in DEFAULT_METRICS if key in keys] or keys[:1]
    if unknown := [metric for metric in metrics if metric not in keys]:
        sys.exit(f"error: results.json has no {unknown[0]}; it has {', '.join(keys)}")
    with (args.out / "runs.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["variant", "seed", *keys])
        writer.writeheader()
        writer.writerows({"variant": job.variant, "seed": job.seed, **row} for job, row in runs)

    groups: dict[str, list[dict[str, float]]] = {}
    for job, results in runs:
        mark = " (SIMULATED)" if results.get("simulated") else ""
        groups.setdefault(job.variant + mark, []).append(results)
    figure = Figure(figsize=(8, 1.3 + 0.5 * len(groups)), layout="constrained")
    axes = figure.subplots()
    table = [["variant", "seeds", *metrics], ["---"] * (len(metrics) + 2)]
    for y, (variant, group) in enumerate(groups.items()):
        columns = [[row[metric] for row in group if metric in row] for metric in metrics]
        table.append([variant.replace("|", r"\|"), str(len(group)), *map(cell, columns)])
        mean, margin = mean_and_margin(columns[0])
        axes.plot(columns[0], [y + 0.2] * len(columns[0]), ".", color="grey", alpha=0.6)
        axes.errorbar(mean, y, xerr=margin, fmt="o", color="C0", capsize=4)
    labels = [textwrap.fill(variant, 40) for variant in groups]
    axes.set_yticks(range(len(groups)), labels, parse_math=False)
    axes.set(xlabel=f"{metrics[0]}: mean, 95% interval, each seed", ylim=(len(groups) - 0.4, -0.5))
    axes.grid(axis="x", alpha=0.3)
    figure.savefig(args.out / "plot.png")

    text = "".join(f"| {' | '.join(row)} |\n" for row in table)
    text += "\nMean +/- half of the 95% interval over seeds (lowest to highest).\n"
    (args.out / "table.md").write_text(text, encoding="utf-8")
    print(text)


def main(argv: list[str] | None = None) -> None:
    args, jobs = plan(sys.argv[1:] if argv is None else argv)
    todo = [job for job in jobs if not job.finished]
    print(f"{len(todo)} to run, {len(jobs) - len(todo)} already finished", file=sys.stderr)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if todo and args.slurm is not None:
            run_on_slurm(todo, args)
        else:
            run_locally(todo, args.jobs or os.cpu_count() or 1)
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        sys.exit(130)
    finally:
        signal.signal(signal.SIGTERM, before)

    failed = [job for job in jobs if not job.finished]
    for job in failed:
        said = job.log.read_text(errors="replace") if job.log.is_file() else ""
        last_line = (said.strip().splitlines() or ["it left no message"])[-1]
        print(f"{job.variant}, seed {job.seed} failed: {last_line} ({job.log})", file=sys.stderr)
    if len(failed) < len(jobs):
        report([job for job in jobs if job.finished], args)
    if failed:
        sys.exit(1)


if __name__ == "__main__":
    main()
