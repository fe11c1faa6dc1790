"""The run folder. Its text is the same in every trainer, so one of them stands for all."""

import csv
import errno
import gc
import linecache
import os
import shlex
import shutil
import signal
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import pytest
import torch
from trainers import (
    ROOT,
    TRAINERS,
    budget,
    contents,
    current_run,
    edited,
    logged_steps,
    read_json,
    weights,
)

import dqn_cartpole

SMALL = ["--smoke", "--hidden-size", 16, "--check-every", 1024, "--max-episode-steps", 20]
SMALL += ["--eval-episodes", 5]


def main(*argv, script=dqn_cartpole):
    script.main(list(map(str, argv)))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    main(*SMALL, "--run-dir", folder)
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture
def refusal(capsys):
    def refuse(*argv, script=dqn_cartpole):
        capsys.readouterr()
        with pytest.raises(SystemExit, match=r"^2$"):
            main(*argv, script=script)
        (line,) = capsys.readouterr().err.split("error: ", 1)[1].splitlines()
        return line

    return refuse


def resume_and_check(run, *flags):
    before, old = logged_steps(run), weights(run / "checkpoint.pt")
    main("--resume", run, *flags)
    steps = logged_steps(run)
    assert steps == sorted(set(steps)) and steps[: len(before)] == before
    assert steps[-1] == read_json(run / "results.json")["steps"] > before[-1]
    assert not weights(run / "checkpoint.pt").equal(old)


def test_a_resume_with_no_step_to_take_and_an_evaluation_change_nothing(run):
    before = contents(run)
    main("--resume", run, "--eval-episodes", 2)
    main("--evaluate", run, "--seed", 7)
    assert contents(run) == before


def test_a_kill_between_the_last_checkpoint_and_its_policy(run, finished):
    for name in ("policy.pt", "results.json"):
        (run / name).unlink()
    main("--resume", run)
    assert weights(run / "policy.pt").equal(weights(finished / "policy.pt"))


def test_a_stored_module_is_imported_only_if_typed(tmp_path, monkeypatch, refusal):
    (tmp_path / "theirs.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    task, run = ["--env-id", "theirs:CartPole-v1"], tmp_path / "run"
    main(*SMALL, *task, "--run-dir", run)
    del sys.modules["theirs"]
    for flag in "--evaluate", "--resume":
        assert "--env-id 'theirs:CartPole-v1'" in refusal(flag, run)
    assert dqn_cartpole.load_policy(run)([0, 0, 0, 0]) in (0, 1)
    assert "theirs" not in sys.modules
    resume_and_check(run, *task, *budget(run, 2))
    del sys.modules["theirs"]


def test_a_policy_holds_no_absolute_path_and_needs_no_other_file(tmp_path, capsys):
    own = 'flag("--log", type=Path); flag("--pair", nargs=2, default=(1, 2)); flag("--tau"'
    mine, run = edited("dqn_cartpole", tmp_path, {'flag("--tau"': own}), tmp_path / "run"
    flags = *SMALL, "--log", tmp_path / "é.txt"
    main(*flags, "--run-dir", run, script=mine)
    main(*flags, "--resume", run, script=mine)
    settings = torch.load(run / "policy.pt", weights_only=True)["settings"]
    assert (settings["log"], settings["pair"]) == ("é.txt", [1, 2])
    assert tmp_path.name.encode() not in (run / "policy.pt").read_bytes()
    shutil.copy(run / "policy.pt", tmp_path)
    capsys.readouterr()
    main("--evaluate", tmp_path, script=mine)
    score = float(capsys.readouterr().out.split()[1])
    assert score == pytest.approx(read_json(run / "results.json")["eval_return"])


@pytest.mark.parametrize(
    ("old", "new", "flags"),
    [
        ("nn.ReLU(),\n        )", "nn.Tanh(),\n        )", ["--resume", "--evaluate"]),
        ("Q_SCALE = 10", "Q_SCALE = 11", ["--resume", "--evaluate"]),
        ("nn.Linear(width, width)", "nn.Linear(width, width, False)", ["--evaluate"]),
        ("optim.Adam(", "optim.SGD(", ["--resume"]),
    ],
)
def test_a_copy_that_computes_something_else_is_refused(run, tmp_path, refusal, old, new, flags):
    mine, before = edited("dqn_cartpole", tmp_path, {old: new}), contents(run)
    for flag in flags:
        assert str(run / "script.py") in refusal(flag, run, script=mine)
    assert contents(run) == before
    assert before["script.py"] == Path(dqn_cartpole.__file__).read_bytes()


def test_a_copy_with_a_comment_and_a_new_metric_resumes(run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    extra = '# Mine.\n    return {"bid_$5_$10_loss": torch.tensor([6.0, 8.0]), "td_loss":'
    mine, script = edited("dqn_cartpole", tmp_path, {'return {"td_loss":': extra}), contents(run)
    main("--resume", run, "--tensorboard", *budget(run, 2), script=mine)
    header, *rows = csv.reader((run / "metrics.csv").read_text().splitlines())
    assert header[-4:] == ["bid_$5_$10_loss", "SPS", "train_seconds", "cpu_seconds"]
    assert (rows[0][-4], rows[-1][-4]) == ("", "7.0")
    assert contents(run)["script.py"] == script["script.py"]
    events = EventAccumulator(str(run)).Reload()
    assert events.Scalars("losses/bid_$5_$10_loss")[-1].value == 7
    tags = {"charts/episodic_return", "charts/SPS", "losses/td_loss", "losses/q_values"}
    assert tags <= set(events.Tags()["scalars"])


def test_a_tensor_is_logged_without_float64_which_mps_lacks(run, monkeypatch):
    class OnMps(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            assert function.__name__ != "double"
            assert torch.float64 not in [*(kwargs or {}).values(), *args[1:]]
            return super().__torch_function__(function, types, args, kwargs)

    loss = torch.tensor(3.0).as_subclass(OnMps)
    monkeypatch.setattr(dqn_cartpole, "update", lambda *_: {"td_loss": loss})
    main("--resume", run, *budget(run, 2))
    assert dqn_cartpole.load_file(run / "checkpoint.pt")["rows"][-1]["td_loss"] == 3


@pytest.mark.parametrize("name", ["config.json", "metrics.csv", "curves.png", "script.py"])
def test_a_file_of_the_users_is_never_replaced(tmp_path, refusal, name):
    (tmp_path / name).write_text("mine")
    assert name in refusal(*SMALL, "--run-dir", tmp_path)
    assert contents(tmp_path) == {name: b"mine"}


def test_a_run_is_never_overwritten_or_changed_midway(run, refusal):
    before = contents(run)
    assert "another --run-dir" in refusal(*SMALL, "--run-dir", run)
    assert "--gamma" in refusal("--resume", run, "--gamma", "0.123")
    assert "config.json" in refusal(*SMALL, "--run-dir", run / "config.json")
    assert contents(run) == before


def test_derived_files_that_cannot_be_written_do_not_stop_training(run, capsys):
    for name in "metrics.csv", "curves.png":
        (run / name).unlink()
        (run / name).mkdir()  # which opens no better than a file that Excel has locked
    main("--resume", run, *budget(run, 2))
    assert read_json(run / "results.json")["steps"] == 2048
    assert "metrics.csv could not be written" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["checkpoint.pt", "script.py"])
def test_a_full_disk_leaves_no_file_cut_short(run, finished, refusal, monkeypatch, name):
    def fsync(descriptor):
        if (run / f"{name}.partial").exists():
            os.truncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device")

    (run / "script.py").unlink()
    before = contents(run)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "disk" in refusal("--resume", run, *budget(run, 2))
    assert weights(run / "policy.pt").isfinite().all() and logged_steps(run)[-1] == 1024
    assert contents(run).keys() == before.keys()
    resume_and_check(run, "--total-timesteps", 2048)
    assert contents(run)["script.py"] == contents(finished)["script.py"]


def test_weights_that_are_not_finite_are_never_saved(run, monkeypatch):
    old, backward = weights(run / "checkpoint.pt"), torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda x: backward(x * torch.nan))
    with pytest.raises(SystemExit, match="not finite"):
        main("--resume", run, *budget(run, 2))
    assert weights(run / "checkpoint.pt").equal(old)


def test_an_error_saves_and_prints_a_command_that_resumes(run, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(dqn_cartpole, "play", lambda *_: 1 / 0)
        main("--resume", run, *budget(run, 2))
    python, script, *flags = shlex.split(capsys.readouterr().out.split("To go on:")[1])
    assert Path(python).samefile(sys.executable) and Path(script).samefile(dqn_cartpole.__file__)
    assert not (run / "results.json").exists()
    resume_and_check(run, *flags)


class Payload:
    def __reduce__(self):
        return pytest.fail, ("code from a checkpoint ran",)


@pytest.mark.parametrize("damage", ["cut", "foreign", "pickle", "newer", "other", "gone"])
@pytest.mark.parametrize("name", ["checkpoint.pt", "policy.pt"])
def test_a_bad_file_is_named_and_nothing_is_lost(run, refusal, name, damage):
    path = run / name
    data, saved = path.read_bytes(), torch.load(path, weights_only=True)
    path.unlink()
    replacements = {
        "foreign": torch.nn.Linear(2, 2).state_dict(),
        "pickle": saved | {"extra": Payload()},
        "newer": saved | {"format_version": 99},
        "other": saved | {"script": "dqn_btc"},
    }
    if damage in replacements:
        torch.save(replacements[damage], path)
    elif damage == "cut":
        path.write_bytes(data[: len(data) // 2])
    before = contents(run)
    assert name in refusal("--evaluate" if name == "policy.pt" else "--resume", run)
    assert contents(run) == before


def test_nonsense_flag_values(refusal, tmp_path):
    nonsense = "--total-timesteps=0 --total-timesteps=1.5 --seed=-1 --seed=x --gamma=1.5"
    nonsense += " --gamma=nan --learning-rate=0 --learning-rate=inf --device=tpu --no-such-flag"
    for flag in nonsense.split() + ["--device=cuda"] * (not torch.cuda.is_available()):
        assert flag.split("=")[0] in refusal("--run-dir", tmp_path / "run", flag)
    assert not (tmp_path / "run").exists()


def test_main_works_in_a_thread_and_leaves_no_handler(run):
    handlers = {stop: signal.getsignal(stop) for stop in signal.valid_signals()}
    with ThreadPoolExecutor() as pool:
        pool.submit(resume_and_check, run, "--total-timesteps", "1.5e3").result()
    resume_and_check(run, "--total-timesteps", "2e3")
    assert {stop: signal.getsignal(stop) for stop in handlers} == handlers


@pytest.mark.parametrize("name", ["checkpoint.pt", "config.json"])
def test_an_evaluation_needs_only_the_policy(run, capsys, name):
    (run / name).write_text("damaged")
    main("--evaluate", run)
    score = float(capsys.readouterr().out.split()[1])
    assert score == pytest.approx(read_json(run / "results.json")["eval_return"])


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_text("damaged")])
def test_a_resume_needs_only_the_checkpoint(run, finished, spoil):
    spoil(run / "policy.pt")
    main("--resume", run)
    assert weights(run / "policy.pt").equal(weights(finished / "policy.pt"))


@pytest.mark.parametrize(
    "name", ["metrics.csv", "curves.png", "config.json", "checkpoint.pt.partial", "script.py"]
)
def test_a_link_in_the_folder_is_replaced_and_not_followed(run, tmp_path, name):
    (run / name).unlink(missing_ok=True)
    (run / name).symlink_to(tmp_path / "outside")
    main("--resume", run, "--total-timesteps", 1100)
    assert logged_steps(run)[-1] > 1100 and not (tmp_path / "outside").exists()


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ("dqn_cartpole", "policy.gif"),
        ("dqn_cartpole", ".lock"),
        ("dqn_btc", "evaluation/report.png"),
        ("dqn_hollow_knight", "last_frame.png"),
    ],
)
def test_a_link_that_would_be_written_through_is_refused(tmp_path, refusal, script, name):
    run = current_run(script, tmp_path)
    (run / name).parent.mkdir(exist_ok=True)
    (run / name).symlink_to(tmp_path / "outside")
    for flag in "--resume", "--evaluate":
        assert f"{run / name} is a link" in refusal(flag, run, script=import_module(script))
    assert not (tmp_path / "outside").exists()


@pytest.mark.parametrize(
    ("script", "key"), [("dqn_btc", "run_dir"), ("dqn_hollow_knight", "record")]
)
def test_a_stored_setting_cannot_say_where_to_write(tmp_path, script, key):
    run = current_run(script, tmp_path)
    (run / "config.json").unlink()
    for name in "checkpoint.pt", "policy.pt":
        saved = torch.load(run / name)
        saved["settings"][key] = str(tmp_path / "outside")
        torch.save(saved, run / name)
    for flag in "--resume", "--evaluate":
        assert vars(import_module(script).parse_args([flag, str(run)]))[key] is None


@pytest.mark.parametrize("script", TRAINERS)
def test_a_library_may_patch_the_streams_as_wandb_does(tmp_path, monkeypatch, script):
    module, said = import_module(script), []
    train = module.train

    def train_with_wandb(*args):
        write = sys.stderr.write
        monkeypatch.setattr(sys.stderr, "write", lambda text: said.append(text) or write(text))
        return train(*args)

    monkeypatch.setattr(module, "train", train_with_wandb)
    run = current_run(script, tmp_path)
    main("--resume", run, script=module)
    assert "%|" in "".join(said)


@pytest.mark.parametrize("script", TRAINERS)
def test_it_runs_when_pasted_into_a_notebook_cell(script, tmp_path, monkeypatch):
    text = (ROOT / f"{script}.py").read_text("utf-8")
    text = text.replace('"--smoke", action="store_true"', '"--smoke", default=True')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    monkeypatch.setitem(linecache.cache, "cell", (0, None, text.splitlines(True), "cell"))
    monkeypatch.setattr(gc, "freeze", lambda: None)
    exec(compile(text, "cell", "exec"), {"__name__": "__main__"})
    (folder,) = Path("runs").iterdir()
    assert read_json(folder / "results.json")["updates"] > 0
    assert (folder / "script.py").read_text("utf-8") == text


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_with_no_locks(run, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    resume_and_check(run, "--total-timesteps", 1100)


def test_the_resume_command_suits_powershell(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(sys, "executable", "C:/Program Files/python.exe")
    command = dqn_cartpole.resume_command(Namespace(folder=Path("Ann's runs/$1")))
    assert command.startswith("& 'C:/Program Files/python.exe' ")
    assert command.endswith(" --resume 'Ann''s runs/$1'")


@pytest.mark.parametrize("flag", ["--hidden-size", "--batch-size", "--buffer-size"])
@pytest.mark.parametrize("size", ["1e13", "1e18"])
def test_a_size_that_cannot_fit_gets_one_line(tmp_path, refusal, flag, size):
    assert "does not fit in memory" in refusal(*SMALL, "--run-dir", tmp_path, flag, size)


def test_help_says_what_auto_picks(capsys):
    with pytest.raises(SystemExit):
        main("--help")
    assert "auto picks the CPU" in capsys.readouterr().out
    assert dqn_cartpole.parse_args([]).device == "cpu"
