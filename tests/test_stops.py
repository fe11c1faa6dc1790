"""Every trainer, when its process is stopped, loses its console or meets another."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from trainers import ROOT, TRAINERS, budget, finish, logged_steps, read_json, start

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="needs signals")]
STORED = ROOT / "tests/stored_runs/v1"
# For what only the shared section decides. The boss fight adds signal handlers of its own.
two_trainers = pytest.mark.parametrize("script", ["dqn_cartpole", "dqn_hollow_knight"])


@pytest.fixture(params=TRAINERS)
def script(request):
    return request.param


@pytest.fixture
def run(script, tmp_path):
    return shutil.copytree(STORED / script, tmp_path / "run")


@pytest.fixture
def endless(script, run):
    """Starts a long resume of the stored run, after some Python of the test's own."""
    processes = []

    def begin(prelude=""):
        code = f"import runpy, sys\n{prelude}\nrunpy.run_path(sys.argv.pop(1), run_name='__main__')"
        words = ROOT / f"{script}.py", "--resume", run, *budget(run, 1000)
        processes.append(start("-c", code, *words))
        return processes[-1]

    yield begin
    for process in processes:
        process.kill()
        process.wait()


def wait_until(process, condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)


def wait_for_rows(process, run, more=1):
    def lines():
        return (run / "metrics.csv").read_text().count("\n")

    wanted = lines() + more
    wait_until(process, lambda: lines() >= wanted)


def assert_saved(script, run):
    saved = torch.load(run / "checkpoint.pt", weights_only=True)
    assert [row["step"] for row in saved["rows"]] == logged_steps(run)
    assert len(saved["rows"]) > len(logged_steps(STORED / script))
    assert not (run / "results.json").exists()  # which would say that the run had finished
    assert not (run / ".lock").exists()


HEED_HANGUP = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)"


@pytest.mark.parametrize(
    ("script", "stop"),
    [("dqn_btc", "SIGINT"), ("maddpg_mpe", "SIGTERM"), ("dqn_cartpole", "SIGHUP")]
    + [("dqn_hollow_knight", stop) for stop in ("SIGINT", "SIGTERM", "SIGHUP")],
)
def test_a_signal_saves_and_prints_the_resume_command(script, run, endless, stop):
    process, stop = endless(HEED_HANGUP), getattr(signal, stop)
    wait_for_rows(process, run)
    process.send_signal(stop)
    assert f"{script}.py --resume {run}" in finish(process, status=128 + stop)
    assert_saved(script, run)


@two_trainers
def test_nohup_is_heeded_and_ctrl_c_saves_after_the_pipe_has_closed(script, run, endless):
    process = endless(HEED_HANGUP.replace("SIG_DFL", "SIG_IGN"))
    wait_for_rows(process, run)
    process.send_signal(signal.SIGHUP)
    process.stdout.close()  # as tee's end does
    time.sleep(0.3)  # for the progress bar to find that out
    wait_for_rows(process, run, more=2)
    process.send_signal(signal.SIGINT)
    assert process.wait(100) == 130
    assert_saved(script, run)


# Once there is a new row, the next update hangs for far longer than the test waits.
HANG = """
import os, pathlib, time, torch
metrics, backward = pathlib.Path(sys.argv[3], "metrics.csv"), torch.Tensor.backward
lines = metrics.read_text().count("\\n")
def hang(*args, **kwargs):
    if metrics.read_text().count("\\n") > lines:
        metrics.parent.with_name("hanging").touch()
        time.sleep(3600)
    backward(*args, **kwargs)
torch.Tensor.backward = hang
"""


def test_a_signal_breaks_into_whatever_is_running(script, run, endless):
    process = endless(HANG)
    wait_until(process, run.with_name("hanging").exists)
    process.terminate()
    assert "Saved" in finish(process, status=143)
    assert_saved(script, run)


@two_trainers
def test_a_second_process_is_refused_and_a_killed_one_holds_no_lock(script, run, endless):
    process = endless(HANG)
    wait_until(process, run.with_name("hanging").exists)
    before = {path.name: path.read_bytes() for path in run.iterdir()}
    command = [sys.executable, ROOT / f"{script}.py", "--resume", run]
    second = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert second.returncode == 2
    (line,) = second.stderr.splitlines()
    assert "another process" in line
    assert {path.name: path.read_bytes() for path in run.iterdir()} == before

    process.kill()
    process.wait()
    finish(start(*command[1:], *budget(STORED / script, 2)))
    assert read_json(run / "results.json")["steps"] > logged_steps(STORED / script)[-1]
