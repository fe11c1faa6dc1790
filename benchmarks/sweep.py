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
SLURM_MINUTES = 240  # a job's time limit, unless --slurm gives one
LOCAL_POLL_SECONDS = 0.05
SLURM_POLL_SECONDS = 5
INTERRUPTED = 130  # the exit status that shells give to Ctrl-C

Choice = tuple[tuple[str, str], ...]  # each flag of --vary, with one of its values


class UsageError(Exception):
    """A bad flag or folder, which the user is told of in one line."""


class Job(NamedTuple):
    """One run of the sweep: a variant, which is a script with its flags, at one seed."""

    variant: str
    seed: int
    script: str
    flags: list[str]
    folder: Path
    rival: str | None = None  # the variant to compare with: the first script, with these flags

    @property
    def log(self) -> Path:
        """The file beside the run's folder that takes all that it prints."""
        return self.folder.with_suffix(".log")

    @property
    def finished(self) -> bool:
        """Whether the run has its results, which a trainer writes last."""
        return (self.folder / "results.json").is_file()

    def command(self) -> list[str]:
        """The command that starts the run, or resumes it if it has begun."""
        has_begun = any((self.folder / name).is_file() for name in ("checkpoint.pt", "config.json"))
        folder_flag = "--resume" if has_begun else "--run-dir"
        return [sys.executable, self.script, *self.flags, folder_flag, str(self.folder)]

    def start(self) -> subprocess.Popen[bytes]:
        """Start the run. If its script or an input has changed, only log that, and fail."""
        command = self.command()
        complaint = edited(Path(self.script), self.flags, self.folder.parent)
        if complaint:
            command = [sys.executable, "-c", "import sys; sys.exit(sys.argv[1])", complaint]
        with self.log.open("ab") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | ONE_THREAD)


def inputs(script: Path, flags: list[str]) -> dict[str, str]:
    """{hash: name} of the files that the flags name, and of a `module:name` task's module."""
    files = [word.split("=", 1)[-1] for word in flags]
    source = script.read_text(errors="replace")  # a copy may have its task as a default
    python_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    # This finds my_module in "my_module:MyEnv-v0". A printed list has quotes round each flag too.
    for module in re.findall(r"""['"=]([\w.]+):\w""", f"{flags} {source}"):
        for folder in str(script.parent), *python_path, "":
            files.append(os.path.join(folder, *module.split(".")) + ".py")
    found = [Path(file) for file in files if os.path.isfile(file)]
    return {hashlib.sha256(file.read_bytes()).hexdigest(): file.name for file in found}


def edited(script: Path, flags: list[str], home: Path) -> str | None:
    """A complaint, if the script or an input is not the one that made the runs in this folder."""
    record = home / "inputs.json"
    if record.is_file():
        before = json.loads(record.read_bytes())
        current = inputs(script, flags)
        for digest, name in before.items():
            if digest not in current:
                return f"{name} has changed since it made the runs in {home}: pick another --out"
    kept = home / "script.py"
    if kept.is_file() and lines_of(kept) != lines_of(script):
        return f"{script.name} now differs from {kept}, which made its runs: pick another --out"
    return None


def lines_of(path: Path) -> list[bytes]:
    """A file's lines, which are the same whichever line endings it has."""
    return path.read_bytes().splitlines()


@cache
def words_for(name: str, value: str, script: Path) -> list[str]:
    """The words that give a script's flag this value, where `on` and `off` work a switch."""
    if value == "on":
        return [f"--{name}"]
    if value != "off":
        return [f"--{name}={value}"]
    # A switch that is on unless told otherwise has a second flag.
    usage = subprocess.run([sys.executable, script, "--help"], capture_output=True).stdout
    return [f"--no-{name}"] if f"--no-{name}".encode() in usage.split() else []


def seed_range(text: str) -> list[int]:
    """The seeds that one word of --seeds names, such as 7 or 1-5."""
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if match:
        first = int(match[1])
        last = int(match[2] or first)
        if first <= last:
            return list(range(first, last + 1))
    raise argparse.ArgumentTypeError(f"{text} is not a seed (7) or a range of seeds (1-5)")


def make_parser() -> argparse.ArgumentParser:
    """The sweep's own flags, which are those before `--`."""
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
    return parser


def check_flags(args: argparse.Namespace, fixed: list[str]) -> None:
    """Raise for flags that can make no sweep. `fixed` holds the words after `--`."""
    for script in args.scripts:
        if not script.is_file():
            raise UsageError(f"{script} does not exist")
    if len({script.name for script in args.scripts}) < len(args.scripts):
        raise UsageError("two scripts have the same name: rename one")
    if args.out.is_file():
        raise UsageError(f"--out {args.out} is a file: name a folder")
    if args.jobs is not None and args.jobs < 1:
        raise UsageError("--jobs must be at least 1")
    if any(len(axis) < 2 for axis in args.vary):
        raise UsageError("--vary needs a flag and its values, as in: --vary gamma 0.9 0.99")
    if any("=" not in option for option in args.slurm or []):
        raise UsageError("--slurm takes KEY=VALUE, as in: --slurm partition=main time=60")
    given = {word.split("=")[0] for word in fixed} | {f"--{axis[0]}" for axis in args.vary}
    if given & {"--seed", "--run-dir", "--resume", "--evaluate"}:
        raise UsageError("the sweep sets --seed, --run-dir and --resume itself: leave them out")


def claim_folder(args: argparse.Namespace, fixed: list[str]) -> None:
    """Make --out and record what fills it, unless it holds the runs of some other sweep."""
    # With several scripts, "*" stands in place of a name, so that a later call may add one.
    several = len(args.scripts) > 1
    made_by = ["*" if several else args.scripts[0].name, *fixed]
    record = args.out / "flags.json"
    has_runs = record.is_file() and any(args.out.glob("*/*/config.json"))
    if has_runs and json.loads(record.read_bytes()) != made_by:
        raise UsageError(f"{args.out} holds runs of another script or flags: pick another --out")
    args.out.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps(made_by))


def claim_variant(script: Path, flags: list[str], home: Path) -> None:
    """Make a variant's folder and record its script and inputs, unless its runs had others."""
    home.mkdir(exist_ok=True)
    if any(home.glob("*/config.json")):
        complaint = edited(script, flags, home)
        if complaint:
            raise UsageError(complaint)
    (home / "script.py").write_bytes(script.read_bytes())
    (home / "inputs.json").write_text(json.dumps(inputs(script, flags)))


def choices(vary: list[list[str]]) -> list[Choice]:
    """Every combination of the values of --vary. A value that is repeated counts once."""
    axes = []
    for name, *values in vary:
        axes.append([(name, value) for value in dict.fromkeys(values)])
    return list(itertools.product(*axes))


def plan_variant(
    script: Path, choice: Choice, args: argparse.Namespace, fixed: list[str]
) -> list[Job]:
    """A job for each seed of one script at one choice of values, with their folder made ready."""
    flags = list(fixed)
    pairs = []
    for name, value in choice:
        flags += words_for(name, value, script)
        pairs.append(f"{name}={value}")
    first_script = args.scripts[0]
    rival = None if script == first_script else " ".join([first_script.name, *pairs])
    words = pairs or ["default"]
    if len(args.scripts) > 1:
        words = [script.name, *pairs]
    home = args.out.resolve() / quote(",".join(words), safe="=,")
    claim_variant(script, flags, home)

    variant = " ".join(words)
    jobs = []
    for seed in dict.fromkeys(itertools.chain(*args.seeds)):
        seeded = [*flags, "--seed", str(seed)]
        folder = home / f"seed-{seed}"
        jobs.append(Job(variant, seed, str(script.resolve()), seeded, folder, rival))
    return jobs


def plan(argv: list[str]) -> tuple[argparse.Namespace, list[Job]]:
    """The sweep's flags and all of its jobs, finished or not, with their folders made ready."""
    parser = make_parser()
    split = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:split])
    fixed = argv[split + 1 :]
    jobs = []
    try:
        check_flags(args, fixed)
        claim_folder(args, fixed)
        for choice in choices(args.vary):
            for script in args.scripts:
                jobs += plan_variant(script, choice, args, fixed)
    except UsageError as error:
        parser.error(str(error))
    return args, jobs


def usable_cores() -> int:
    """How many cores this process may use: a cluster or a container may allow only some."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def run_locally(jobs: list[Job], at_once: int) -> None:
    """Run the jobs in order, `at_once` at a time. After a stop, wait while they save."""
    waiting = jobs[::-1]
    running: dict[subprocess.Popen[bytes], Job] = {}
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                job = waiting.pop()
                running[job.start()] = job
            time.sleep(LOCAL_POLL_SECONDS)
            ended = [process for process in running if process.poll() is not None]
            for process in ended:
                job = running.pop(process)
                outcome = "done" if job.finished else "FAILED"
                print(f"{outcome}: {job.variant}, seed {job.seed}", file=sys.stderr)
    finally:
        for process in running:
            process.terminate()  # a trainer saves before it exits
        for process in running:
            process.wait()


def run_on_node(job: Job) -> None:
    """Run one job, and requeue it if its time runs out. Slurm then calls this anew."""
    if job.finished:
        return
    # Slurm's warning would kill the trainer, which gets it too. The trainer inherits this setting.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    process = job.start()
    warned = threading.Event()

    def save(signum: int, frame: object) -> None:
        """Stop the run, which saves as it exits."""
        warned.set()
        process.terminate()

    signal.signal(signal.SIGUSR2, save)  # the warning that submitit asks Slurm for
    process.wait()
    requeues = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if warned.is_set() and not job.finished and requeues < MAX_REQUEUES:
        subprocess.run(["scontrol", "requeue", slurm_job_id()], check=True)


def slurm_job_id() -> str:
    """The name by which Slurm knows the job that this process is in."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def run_on_slurm(jobs: list[Job], args: argparse.Namespace) -> None:
    """Submit the jobs as one array and wait for it. Ctrl-C cancels the array."""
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
        time=SLURM_MINUTES,  # the options come later in the batch file, so they win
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
            time.sleep(SLURM_POLL_SECONDS)
            queue = subprocess.run(ask, capture_output=True, text=True)
            if queue.returncode == 0 and array_id not in queue.stdout.split():
                break
    except KeyboardInterrupt:
        subprocess.run(["scancel", array_id])
        raise


def last_message(job: Job) -> str:
    """The last line of a run's log, which is where a trainer says why it failed."""
    text = job.log.read_text(errors="replace") if job.log.is_file() else ""
    lines = text.strip().splitlines()
    return lines[-1] if lines else "it left no message"


def main(argv: list[str] | None = None) -> None:
    """Run what is unfinished and write the report. Exit with status 1 if any run failed."""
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
        sys.exit(INTERRUPTED)
    finally:
        signal.signal(signal.SIGTERM, before)

    failed = [job for job in jobs if not job.finished]
    for job in failed:
        last_line = last_message(job)
        print(f"{job.variant}, seed {job.seed} failed: {last_line} ({job.log})", file=sys.stderr)
    if len(failed) < len(jobs):
        report(jobs, args)
    if failed:
        sys.exit(1)


if __name__ == "__main__":
    main()
