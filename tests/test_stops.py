"""Whole processes that are stopped, killed, lose their console or meet another."""

import importlib
import os
import signal
import time

import pytest
import torch
from trainers import (
    ROOT,
    TRAINERS,
    budget,
    contents,
    current_run,
    finish,
    logged_steps,
    read_json,
    start,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="needs signals")]
HANGUP = "import signal; signal.signal(signal.SIGHUP, signal.{})"
# Once there is a new row, the next update hangs for far longer than the test waits.
HANG = """
import pathlib, time, torch
metrics, backward = pathlib.Path(sys.argv[3], "metrics.csv"), torch.Tensor.backward
lines = metrics.read_text().count("\\n")
def hang(*args, **kwargs):
    if metrics.read_text().count("\\n") > lines:
        metrics.parent.with_name("hanging").touch()
        time.sleep(3600)
    backward(*args, **kwargs)
torch.Tensor.backward = hang
"""
KILLED_WHILE_SAVING = """
import os, torch
def save(content, file):
    file.write(b"PK half of a checkpoint"), file.flush(), os.kill(os.getpid(), 9)
torch.save = save
"""


@pytest.fixture
def script():
    return "dqn_cartpole"


@pytest.fixture
def run(script, tmp_path):
    return current_run(script, tmp_path)


@pytest.fixture
def endless(script, run):
    """Starts a long resume of the stored run, after some Python of the test's own."""
    processes = []

    def begin(prelude):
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
    wanted = len(logged_steps(run)) + more
    wait_until(process, lambda: (run / "metrics.csv").read_text().count("\n") > wanted)


def assert_saved(run, rows_before):
    steps = [row["step"] for row in torch.load(run / "checkpoint.pt", weights_only=True)["rows"]]
    assert steps == logged_steps(run) and len(steps) > rows_before
    assert not (run / "results.json").exists()  # which would say that the run had finished


@pytest.mark.parametrize(
    ("script", "stop"),
    [
        ("dqn_btc", "SIGINT"),
        ("dqn_cartpole", "SIGHUP"),
        ("maddpg_mpe", "SIGTERM"),
        ("dqn_hollow_knight", "SIGINT"),
    ],
)
def test_a_signal_breaks_in_saves_and_prints_the_resume_command(script, run, endless, stop):
    rows, stop = len(logged_steps(run)), getattr(signal, stop)
    process = endless(HANGUP.format("SIG_DFL") + HANG)
    wait_until(process, run.with_name("hanging").exists)
    process.send_signal(stop)
    process.send_signal(stop)  # as uv and Slurm pass one on
    assert f"{script}.py --resume {run}" in finish(process, status=128 + stop)
    if script != "dqn_btc":  # which keeps its last whole epoch
        assert_saved(run, rows)


def test_nohup_is_heeded_and_ctrl_c_saves_after_the_pipe_has_closed(run, endless):
    rows, process = len(logged_steps(run)), endless(HANGUP.format("SIG_IGN"))
    wait_for_rows(process, run)
    process.send_signal(signal.SIGHUP)
    process.stdout.close()  # as tee's end does
    time.sleep(0.3)  # for the progress bar to find that out
    wait_for_rows(process, run, more=2)
    process.send_signal(signal.SIGINT)
    assert process.wait(100) == 130
    assert_saved(run, rows)


def test_a_second_process_is_refused_and_a_killed_one_loses_nothing(script, run, endless, capsys):
    main, more = importlib.import_module(script).main, budget(run, 2)
    process = endless(HANG)
    wait_until(process, run.with_name("hanging").exists)
    before = contents(run)
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["--resume", str(run)])
    assert "another process" in capsys.readouterr().err and contents(run) == before
    process.kill()
    process.wait()

    finish(endless(KILLED_WHILE_SAVING), status=-9)
    assert contents(run)["checkpoint.pt"] == before["checkpoint.pt"]
    main(["--resume", str(run), *more])
    assert logged_steps(run)[-1] == read_json(run / "results.json")["steps"] == int(more[1])


def test_spaces_and_accents_on_an_ascii_console(tmp_path):
    folder = tmp_path / "mes résultats 試" / "$un $ [1]"
    words = ROOT / "dqn_cartpole.py", "--smoke", "--run-dir", folder
    assert "sultats" in finish(start(*words, PYTHONIOENCODING="ascii"))
    assert read_json(folder / "results.json")["updates"] > 0


@pytest.mark.parametrize("script", TRAINERS)
def test_a_closed_pipe_loses_nothing(script, run):
    process = start("-u", ROOT / f"{script}.py", "--resume", run, *budget(run, 2))
    before = read_json(run / "results.json")["updates"]
    process.stdout.close()
    assert process.wait(200) == 0
    assert read_json(run / "results.json")["updates"] > before


@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM"])
def test_a_stop_that_also_reaches_the_workers_saves(tmp_path, stop):
    stop, run = getattr(signal, stop), tmp_path / "run"
    code = "import os, runpy, sys; os.setsid(); runpy.run_path(sys.argv.pop(1), None, '__main__')"
    flags = "--env-id Acrobot-v1 --processes --num-envs 2 --check-every 400 --learning-starts 50"
    words = ROOT / "dqn_cartpole.py", *flags.split(), "--check-episodes", 1, "--run-dir", run
    process = start("-c", code, *words)
    wait_until(process, (run / "metrics.csv").exists)
    os.killpg(process.pid, stop)  # as a terminal and Slurm do
    assert "To go on" in finish(process, status=128 + stop)
    assert_saved(run, 0)
