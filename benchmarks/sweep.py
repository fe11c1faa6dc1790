"""Run trainers over seeds and flag values, and compare the results.

    python benchmarks/sweep.py dqn_cartpole.py my_copy.py --out runs/mine --metric steps
    python benchmarks/sweep.py my_copy.py --out runs/lr --vary learning-rate 1e-3 3e-3 -- --tau 0.1
    python benchmarks/sweep.py maddpg_mpe.py --out runs/big --seeds 1-50 --slurm partition=main

Flags after `--` go to every run. The same command again skips the finished runs and resumes the
broken ones. The folder gets table.md, runs.csv, plot.png, curves.png, and a run folder and a log
for each run.
"""

from __future__ import annotations

import argparse
import hashlib
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from sweep_report import report

ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
WARNING_SECONDS = 30  # before Slurm's time limit, a run is told to save
MAX_REQUEUES = 20  # so that a run which can never finish in its time does not queue for ever


class Job(NamedTuple):
    variant: str
    seed: int
    script: str
    flags: list[str]
    folder: Path
    rival: str | None = None  # the variant that has these flags and the first script

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    @property
    def finished(self) -> bool:
        return (self.folder / "results.json").is_file()

    def command(self) -> list[str]:
        if any((self.folder / name).is_file() for name in ("checkpoint.pt", "config.json")):
            return [sys.executable, self.script, *self.flags, "--resume", str(self.folder)]
        return [sys.executable, self.script, *self.flags, "--run-dir", str(self.folder)]

    def start(self) -> subprocess.Popen[bytes]:
        command = self.command()
        if complaint := edited(Path(self.script), self.flags, self.folder.parent):  # as it waited
            command = [sys.executable, "-c", "import sys; sys.exit(sys.argv[1])", complaint]
        with self.log.open("ab") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | ONE_THREAD)


def inputs(script: Path, flags: list[str]) -> dict[str, str]:
    """The name of each file that a flag names, or that holds a `module:name` task, by its hash."""
    files = [word.split("=", 1)[-1] for word in flags]
    source = script.read_text(errors="replace")  # a copy may have its task as a default
    for module in re.findall(r"""['"=]([\w.]+):\w""", f"{flags} {source}"):
        for folder in str(script.parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep), "":
            files.append(os.path.join(folder, *module.split(".")) + ".py")
    found = [Path(file) for file in files if os.path.isfile(file)]
    return {hashlib.sha256(file.read_bytes()).hexdigest(): file.name for file in found}


def edited(script: Path, flags: list[str], home: Path) -> str | None:
    """A complaint, if the script or an input is not the one that made the runs in this folder."""
    kept, record = home / "script.py", home / "inputs.json"
    if record.is_file():
        before, current = json.loads(record.read_bytes()), inputs(script, flags)
        if changed := [name for digest, name in before.items() if digest not in current]:
            return f"{changed[0]} has changed since it made the runs in {home}: pick another --out"
    if kept.is_file() and kept.read_bytes().splitlines() != script.read_bytes().splitlines():
        return f"{script.name} now differs from {kept}, which made its runs: pick another --out"
    return None


@cache
def words_for(name: str, value: str, script: Path) -> list[str]:
    if value != "off":
        return [f"--{name}" if value == "on" else f"--{name}={value}"]
    # A switch that is on unless told otherwise has a second flag.
    usage = subprocess.run([sys.executable, script, "--help"], capture_output=True).stdout
    return [f"--no-{name}"] if f"--no-{name}".encode() in usage.split() else []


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
    flag("scripts", type=Path, nargs="+", help="trainers; each is compared with the first")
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
    for script in args.scripts:
        if not script.is_file():
            parser.error(f"{script} does not exist")
    if len({script.name for script in args.scripts}) < len(args.scripts):
        parser.error("two scripts have the same name: rename one")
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

    several = len(args.scripts) > 1  # then each has folders of its own, and more may join
    record, made_by = args.out / "flags.json", ["*" if several else args.scripts[0].name, *fixed]
    has_runs = record.is_file() and any(args.out.glob("*/*/config.json"))
    if has_runs and json.loads(record.read_bytes()) != made_by:
        parser.error(f"{args.out} holds runs of another script or flags: pick another --out")
    args.out.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps(made_by))

    jobs = []
    axes = [[(name, value) for value in dict.fromkeys(values)] for name, *values in args.vary]
    for choice, script in itertools.product(itertools.product(*axes), args.scripts):
        flags = list(fixed)
        for name, value in choice:
            flags += words_for(name, value, script)
        pairs = [f"{name}={value}" for name, value in choice]
        rival = " ".join([args.scripts[0].name, *pairs]) if script != args.scripts[0] else None
        words = [script.name, *pairs] if several else pairs or ["default"]
        home = args.out.resolve() / quote(",".join(words), safe="=,")
        home.mkdir(exist_ok=True)
        if any(home.glob("*/config.json")) and (complaint := edited(script, flags, home)):
            parser.error(complaint)
        (home / "script.py").write_bytes(script.read_bytes())
        (home / "inputs.json").write_text(json.dumps(inputs(script, flags)))
        for seed in dict.fromkeys(itertools.chain(*args.seeds)):
            seeded, folder = [*flags, "--seed", str(seed)], home / f"seed-{seed}"
            jobs.append(Job(" ".join(words), seed, str(script.resolve()), seeded, folder, rival))
    return args, jobs


def usable_cores() -> int:
    """A cluster or a container may allow this process only some of the machine's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def run_locally(jobs: list[Job], at_once: int) -> None:
    waiting = jobs[::-1]
    running: dict[subprocess.Popen[bytes], Job] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                job = waiting.pop()
                running[job.start()] = job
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


def run_on_node(job: Job) -> None:
    """Slurm calls this anew each time that it requeues the job, and the run then resumes."""
    if job.finished:
        return
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # for the run to inherit: Slurm warns it too
    process, warned = job.start(), threading.Event()

    def save(signum: int, frame: object) -> None:
        warned.set()
        process.terminate()

    signal.signal(signal.SIGUSR2, save)  # the warning that submitit asks Slurm for
    process.wait()
    requeues = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if warned.is_set() and not job.finished and requeues < MAX_REQUEUES:
        task = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}"
        task = task if "SLURM_ARRAY_JOB_ID" in os.environ else "{SLURM_JOB_ID}"
        subprocess.run(["scontrol", "requeue", task.format_map(os.environ)], check=True)


def run_on_slurm(jobs: list[Job], args: argparse.Namespace) -> None:
    try:
        import cloudpickle
        import submitit

        executor = submitit.SlurmExecutor(args.out / "slurm")
    except (ImportError, RuntimeError) as error:
        sys.exit(f"error: --slurm needs `pip install submitit` and Slurm's commands ({error})")

    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # the nodes need not import it
    options = dict(option.split("=", 1) for option in args.slurm)
    executor.update_parameters(
        job_name=args.scripts[0].stem,
        time=240,  # minutes; the options come later in the batch file, so they win
        signal_delay_s=WARNING_SECONDS,
        array_parallelism=args.jobs or len(jobs),
        additional_parameters=options,
    )
    try:
        array = executor.map_array(run_on_node, jobs)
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


def main(argv: list[str] | None = None) -> None:
    args, jobs = plan(sys.argv[1:] if argv is None else argv)
    todo = [job for job in jobs if not job.finished]
    print(f"{len(todo)} to run, {len(jobs) - len(todo)} already finished", file=sys.stderr)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if todo and args.slurm is not None:
            run_on_slurm(todo, args)
        else:
            run_locally(todo, args.jobs or usable_cores())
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
        report(jobs, args)
    if failed:
        sys.exit(1)


if __name__ == "__main__":
    main()
