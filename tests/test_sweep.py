import csv
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import sweep
from trainers import ROOT, read_json

# Has the flags and files of a trainer. With --fragile, seed 2 breaks the first time.
TOY = """
import argparse, json, pathlib, sys
parser = argparse.ArgumentParser()
for flag in ("--seed", "--gain", "--run-dir", "--resume"):
    parser.add_argument(flag, default="")
parser.add_argument("--fragile", action="store_true")
args = parser.parse_args()
folder = pathlib.Path(args.resume or args.run_dir)
folder.mkdir(exist_ok=bool(args.resume))
(folder / "config.json").write_text("{}")
if args.fragile and args.seed == "2" and not args.resume:
    sys.exit("error: it broke")
score = int(args.seed) * float(args.gain or 1)
results = {"eval_return": score, "deep": {"resumed": bool(args.resume)}}
results["simulated"] = args.gain == "-2"
(folder / "results.json").write_text(json.dumps(results))
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "toy.py").write_text(TOY)
    start = [str(tmp_path / "toy.py"), "--out", str(tmp_path / "out")]
    return lambda flags: sweep.main([*start, *flags.split()])


def rows(folder):
    with (folder / "runs.csv").open() as file:
        return list(csv.DictReader(file))


def test_the_table_has_means_and_t_intervals(run, tmp_path):
    run("--seeds 1-2 3 --vary gain 1 -2")
    table = (tmp_path / "out/table.md").read_text()
    assert "| gain=1 | 3 | 2.00 +/- 2.48 (1.00 to 3.00) |" in table  # 4.303 / sqrt(3)
    assert "| gain=-2 (SIMULATED) | 3 | -4.00 +/- 4.97 (-6.00 to -2.00) |" in table
    assert (tmp_path / "out/plot.png").read_bytes().startswith(b"\x89PNG")


def test_it_reports_a_failure_then_resumes_it_and_skips_the_rest(run, tmp_path, capsys):
    flags = "--seeds 1-2 --vary fragile off on"
    with pytest.raises(SystemExit, match=r"^1$"):
        run(flags)
    assert "fragile=on, seed 2 failed: error: it broke" in capsys.readouterr().err
    assert len(rows(tmp_path / "out")) == 3
    run(flags)
    assert [row["deep.resumed"] for row in rows(tmp_path / "out")] == ["0.0", "0.0", "0.0", "1.0"]


@pytest.mark.parametrize(
    "flags",
    ["-- --gain 2", "--vary gain 3 -- --fragile", "--seeds 5-1", "--vary gain", "-- --seed 1"],
)
def test_it_refuses_nonsense_and_runs_made_with_other_flags(run, flags):
    run("--seeds 1")
    with pytest.raises(SystemExit, match=r"^2$"):
        run(flags)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.fixture
def slurm(monkeypatch):
    """A private one-node cluster on loopback."""
    if not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged"])) or os.geteuid():
        pytest.skip("needs Slurm and munge, and root to start them")
    with ExitStack() as stack:
        home, host = Path(stack.enter_context(tempfile.TemporaryDirectory())), socket.gethostname()
        host = host.split(".")[0]
        (home / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={free_port()}
SlurmdPort={free_port()}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={home}/socket
SlurmUser={getpass.getuser()}
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/node.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES State=UP
""")
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        subprocess.run(["mungekey", "-c", "-k", home / "key"], check=True)
        files = [f"--{name}-file={home}/{name}" for name in ("key", "pid", "log", "seed")]
        munged = ["munged", "-F", "-f", f"--socket={home}/socket", *files]

        def launch(command):
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)

        def wait_until(ready):
            for _ in range(300):
                if ready():
                    return
                time.sleep(0.2)
            pytest.fail("Slurm did not start")

        launch(munged)
        wait_until((home / "socket").exists)
        launch(["slurmctld", "-D"])
        launch(["slurmd", "-D"])
        wait_until(lambda: "idle" in subprocess.getoutput("sinfo -h -o %T").split())
        yield


@pytest.mark.slow
def test_a_real_trainer_on_a_real_slurm(slurm, tmp_path, capsys):
    command = [str(ROOT / "dqn_cartpole.py"), "--out", str(tmp_path), "--seeds", "1-2"]
    with pytest.raises(SystemExit, match=r"^1$"):
        sweep.main([*command, "--vary", "gamma", "0.9", "7", "--slurm", "time=5", "--", "--smoke"])
    assert "gamma=7, seed 2 failed: error: argument --gamma" in capsys.readouterr().err
    assert [row["seed"] for row in rows(tmp_path)] == ["1", "2"]
    assert read_json(tmp_path / "gamma=0.9/seed-2/config.json")["settings"]["gamma"] == 0.9
    assert len(list((tmp_path / "slurm").glob("*_*_0_log.out"))) == 4  # one array of four
