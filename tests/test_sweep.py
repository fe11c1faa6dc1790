import csv
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import sweep
import sweep_report
from scipy import stats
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
(folder / "metrics.csv").write_text(f"step,episodic_return\\n10,0\\n20,{score}\\n")
(folder / "results.json").write_text(json.dumps(results))
"""
# Like a trainer, it saves on SIGTERM. It finishes only when it is resumed.
ENDLESS = """
import json, pathlib, signal, sys, time
folder = pathlib.Path(sys.argv[-1])
if "--resume" not in sys.argv:
    folder.mkdir()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit((folder / "saved").touch()))
    (folder / "config.json").write_text("{}")
    time.sleep(300)
(folder / "results.json").write_text(json.dumps({"saved": (folder / "saved").exists()}))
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


def test_several_scripts_are_compared_with_the_first_at_the_same_flags(tmp_path):
    (tmp_path / "toy.py").write_text(TOY)
    (tmp_path / "$mine$.py").write_text(TOY.replace("score = ", "score = 10 + 2 * "))
    scripts = [str(tmp_path / name) for name in ("toy.py", "$mine$.py")]
    sweep.main([*scripts, "--out", str(tmp_path), "--seeds", "1-3", "--vary", "gain", "1", "5"])
    table = (tmp_path / "table.md").read_text()
    low, high = stats.ttest_ind([20, 30, 40], [5, 10, 15], equal_var=False).confidence_interval()
    assert "| toy.py gain=5 | 3 | 10.00 +/- 12.42 (5.00 to 15.00) | - |" in table
    assert f"(20.0 to 40.0) | +20 ({low:+.3g} to {high:+.3g}) |" in table
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert sweep_report.difference([500, 500], [500, 500]) == "+0 (+0 to +0)"


def test_off_turns_off_a_switch_that_is_on_by_default(tmp_path):
    script = tmp_path / "switches.py"
    script.write_text("print('usage: --masks, --no-masks  --shape-reward')")
    vary = ["--vary", "masks", "on", "off", "--vary", "shape-reward", "off"]
    _, jobs = sweep.plan([str(script), "--out", str(tmp_path), "--seeds", "1", *vary])
    assert [job.flags[:-2] for job in jobs] == [["--masks"], ["--no-masks"]]


def test_a_curve_is_averaged_in_spans_and_keeps_its_last_value():
    curve = np.array([[4, 0], [6, 2], [15, 7]])
    assert sweep_report.on_grid(curve, np.array([0, 10, 20, 30])).tolist() == [1, 4, 7, 7]


def test_runs_of_an_edited_script_are_refused_and_kept(run, tmp_path, capsys):
    run("--seeds 1")
    (tmp_path / "toy.py").write_text(TOY + "# edited")
    with pytest.raises(SystemExit, match=r"^2$"):
        run("--seeds 1-2")
    assert "toy.py now differs" in capsys.readouterr().err
    (tmp_path / "toy.py").write_bytes((tmp_path / "out/default/script.py").read_bytes())
    run("--seeds 1-2")
    (tmp_path / "out/default/script.py").unlink()
    run("--seeds 1-3")
    assert len(rows(tmp_path / "out")) == 3


@pytest.mark.parametrize(
    ("words", "file"),
    [
        ("--env-id my_task:Ferry-v0", "my_task.py"),
        ("--env-id=my_task:Ferry-v0", "my_task.py"),
        ("--data=candles.csv", "candles.csv"),
        ("", "default_task.py"),
    ],
)
def test_runs_of_an_edited_task_or_file_are_refused(tmp_path, monkeypatch, capsys, words, file):
    monkeypatch.chdir(tmp_path)
    toy = TOY.replace("parse_args()", "parse_known_args()[0]") + "task = 'default_task:Game'"
    Path("toy.py").write_text(toy)
    Path(file).write_text("reward = -1")
    for seeds in "1", "1-2":
        sweep.main(["toy.py", "--out", "out", "--seeds", seeds, "--", *words.split()])
    Path(file).write_text("reward = -5")
    with pytest.raises(SystemExit, match=r"^2$"):
        sweep.main(["toy.py", "--out", "out", "--seeds", "1-3", "--", *words.split()])
    assert f"{file} has changed" in capsys.readouterr().err
    assert len(rows(tmp_path / "out")) == 2


def test_an_edit_in_the_middle_of_a_sweep_stops_the_later_runs(run, tmp_path, capsys):
    (tmp_path / "toy.py").write_text(TOY + "open(__file__, 'a').write('# edited')")
    with pytest.raises(SystemExit, match=r"^1$"):
        run("--seeds 1-2 --jobs 1")
    assert "seed 2 failed: toy.py now differs" in capsys.readouterr().err
    assert "it failed: default, seed 2" in (tmp_path / "out/table.md").read_text()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_it_counts_only_the_cores_that_it_may_use():
    def on_one_core():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # of this thread alone
        return sweep.usable_cores()

    with ThreadPoolExecutor() as pool:
        assert pool.submit(on_one_core).result() == 1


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
AuthInfo=socket={home}/socket,cred_expire=5
SchedulerParameters=sched_interval=1,batch_sched_delay=0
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


@pytest.mark.long
def test_a_real_trainer_on_a_real_slurm(slurm, tmp_path, capsys):
    command = [str(ROOT / "dqn_cartpole.py"), "--out", str(tmp_path), "--seeds", "1-2"]
    with pytest.raises(SystemExit, match=r"^1$"):
        sweep.main([*command, "--vary", "gamma", "0.9", "7", "--slurm", "time=5", "--", "--smoke"])
    assert (
        "gamma=7, seed 2 failed: dqn_cartpole.py: error: argument --gamma"
        in capsys.readouterr().err
    )
    assert [row["seed"] for row in rows(tmp_path)] == ["1", "2"]
    assert read_json(tmp_path / "gamma=0.9/seed-2/config.json")["settings"]["gamma"] == 0.9
    assert len(list((tmp_path / "slurm").glob("*_*_0_log.out"))) == 4  # one array of four


@pytest.mark.long
def test_on_slurm_a_run_resumes_after_a_requeue_and_at_its_time_limit(slurm, tmp_path):
    (tmp_path / "endless.py").write_text(ENDLESS)

    def pre_empt_the_first():
        while not (tmp_path / "default/seed-1/config.json").exists():
            time.sleep(0.1)
        array = subprocess.getoutput("squeue --noheader --format=%F").split()[0]
        subprocess.run(["scontrol", "requeue", f"{array}_0"], check=True)

    threading.Thread(target=pre_empt_the_first, daemon=True).start()
    flags = ["--out", str(tmp_path), "--seeds", "1-2", "--slurm", "time=1"]
    sweep.main([str(tmp_path / "endless.py"), *flags])
    assert [row["saved"] for row in rows(tmp_path)] == ["1.0", "1.0"]
