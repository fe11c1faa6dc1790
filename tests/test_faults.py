"""Every trainer, when things go wrong. Each test starts from a run folder of format version 1."""

import importlib
import os
import shutil
from pathlib import Path

import pytest
import torch
from trainers import ROOT, TRAINERS, budget, edited, finish, logged_steps, read_json, start, weights

pytestmark = pytest.mark.slow
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
STORED = ROOT / "tests/stored_runs/v1"


@pytest.fixture(params=TRAINERS)
def script(request):
    return request.param


@pytest.fixture
def run(script, tmp_path):
    return shutil.copytree(STORED / script, tmp_path / "run")


def main(script, *argv):
    importlib.import_module(script).main(list(map(str, argv)))


def refusal(capsys, script, *argv):
    capsys.readouterr()
    with pytest.raises(SystemExit, match=r"^2$"):
        main(script, *argv)
    message = capsys.readouterr().err.split("error: ", 1)[1]
    assert 1 <= len(message.strip().splitlines()) <= 2
    return message


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def resume_and_check(script, run, *flags):
    before = logged_steps(STORED / script)
    main(script, "--resume", run, *flags)
    steps = logged_steps(run)
    assert steps == sorted(set(steps)) and steps[: len(before)] == before
    assert steps[-1] == read_json(run / "results.json")["steps"] > before[-1]


def test_a_stored_run_evaluates_and_resumes(script, run, capsys):
    stored, old = contents(run), weights(run / "checkpoint.pt")
    main(script, "--evaluate", run)
    assert str(run) in capsys.readouterr().out
    assert all((run / name).read_bytes() == data for name, data in stored.items())
    resume_and_check(script, run, *budget(run, 2))
    updates = [read_json(folder / "results.json")["updates"] for folder in (STORED / script, run)]
    assert updates[1] > updates[0]
    assert not weights(run / "checkpoint.pt").equal(old)


KILLED_WHILE_SAVING = """
import os, runpy, sys, torch
def save(content, file):
    file.write(b"PK half of a checkpoint"), file.flush(), os.kill(os.getpid(), 9)
torch.save = save
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@posix
def test_sigkill_in_the_middle_of_a_save(script, run):
    old, more = (run / "checkpoint.pt").read_bytes(), budget(run, 2)
    words = ROOT / f"{script}.py", "--resume", run, *more
    finish(start("-c", KILLED_WHILE_SAVING, *words), status=-9)
    assert (run / "checkpoint.pt").read_bytes() == old
    resume_and_check(script, run)  # with the larger budget, which config.json kept


def test_a_run_killed_before_its_first_save_starts_afresh(script, run):
    for name in ("checkpoint.pt", "policy.pt", "results.json"):
        (run / name).unlink()
    main(script, "--resume", run)
    steps = logged_steps(run)
    assert steps == sorted(set(steps)) and read_json(run / "results.json")["updates"] > 0


def test_a_kill_between_the_last_checkpoint_and_its_policy(script, run):
    for name in ("policy.pt", "results.json"):
        (run / name).unlink()
    main(script, "--resume", run)
    assert weights(run / "policy.pt").equal(weights(STORED / script / "policy.pt"))


def test_a_users_own_flags_resume(script, tmp_path):
    anchor = "parser.add_run_flags()\n"
    own = '    flag("--pair", nargs=2, default=(1, 2)); flag("--log", type=Path, default="a")\n'
    mine = edited(script, tmp_path, {anchor: anchor + own})
    mine.main(["--smoke", "--run-dir", str(tmp_path / "run")])
    mine.main(["--resume", str(tmp_path / "run")])
    settings = read_json(tmp_path / "run/config.json")["settings"]
    assert (settings["pair"], settings["log"]) == ([1, 2], "a")


def test_another_optimiser_is_refused_and_the_run_is_untouched(script, tmp_path, capsys):
    folder, anchor = tmp_path / "run", "\ndef parse_args("
    main(script, "--smoke", "--run-dir", folder)
    before = contents(folder)
    stock = {"dqn_btc": "= torch.optim.AdamW(", "dqn_hollow_knight": "= Muon("}
    other = "\ndef plain(weights, *_, **__):\n    return torch.optim.SGD(weights)\n"
    edits = {anchor: other + anchor, stock.get(script, "= torch.optim.Adam("): "= plain("}
    with pytest.raises(SystemExit, match=r"^2$"):
        edited(script, tmp_path, edits).main(["--resume", str(folder)])
    assert "another optimiser" in capsys.readouterr().err and contents(folder) == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk(script, run, capsys):
    old = (run / "checkpoint.pt").read_bytes()
    (run / "checkpoint.pt.partial").symlink_to("/dev/full")
    assert "disk" in refusal(capsys, script, "--resume", run, *budget(run, 2))
    assert (run / "checkpoint.pt").read_bytes() == old
    resume_and_check(script, run)


def test_a_loss_that_is_not_finite_keeps_the_last_checkpoint(script, run, monkeypatch):
    old, backward = contents(run), torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda x, **k: backward(x * torch.nan, **k))
    with pytest.raises(SystemExit, match="not finite"):
        main(script, "--resume", run, *budget(run, 2))
    assert all(contents(run)[name] == old[name] for name in ("checkpoint.pt", "policy.pt"))


class Payload:
    def __reduce__(self):
        return print, ("code from a checkpoint ran",)


@pytest.mark.parametrize("damage", ["cut", "empty", "foreign", "pickle", "newer", "gutted", "gone"])
@pytest.mark.parametrize(
    ("flag", "name"), [("--resume", "checkpoint.pt"), ("--evaluate", "policy.pt")]
)
def test_a_bad_file_is_named_and_nothing_is_lost(script, run, capsys, flag, name, damage):
    path = run / name
    saved = torch.load(path, weights_only=True)
    replacements = {
        "foreign": torch.nn.Linear(2, 2).state_dict(),
        "pickle": saved | {"extra": Payload()},
        "newer": saved | {"format_version": 99},
        "gutted": {key: saved[key] for key in ("script", "format_version", "settings")},
    }
    if damage in replacements:
        torch.save(replacements[damage], path)
    elif damage == "gone":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 if damage == "cut" else 0])
    before = contents(run)
    assert name in refusal(capsys, script, flag, run)
    assert contents(run) == before


@pytest.mark.parametrize("flag", ["--resume", "--evaluate"])
def test_another_scripts_folder(script, capsys, tmp_path, flag):
    other = TRAINERS[TRAINERS.index(script) - 1]
    folder = shutil.copytree(STORED / other, tmp_path / "other")
    assert f"{other}.py" in refusal(capsys, script, flag, folder)
    assert "does not exist" in refusal(capsys, script, flag, tmp_path / "nothing")


def test_a_run_is_never_overwritten_or_changed_midway(script, run, capsys):
    before = contents(run)
    assert "holds a run" in refusal(capsys, script, "--smoke", "--run-dir", run)
    assert "--gamma" in refusal(capsys, script, "--resume", run, "--gamma", "0.123")
    assert "config.json" in refusal(capsys, script, "--smoke", "--run-dir", run / "config.json")
    assert contents(run) == before


def test_somebody_elses_config_is_not_overwritten(script, capsys, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert "config.json" in refusal(capsys, script, "--smoke", "--run-dir", tmp_path)
    assert (tmp_path / "config.json").read_text() == "{}"


def test_nonsense_flag_values(script, capsys, tmp_path):
    length = budget(STORED / script, 1)[0]
    nonsense = [f"{length}=0", f"{length}=-5", f"{length}=1.5", "--seed=-1", "--seed=x"]
    nonsense += ["--gamma=1.5", "--gamma=nan", "--learning-rate=0", "--learning-rate=inf"]
    nonsense += ["--batch-size=0", "--buffer-size=0", "--device=tpu", "--no-such-flag"]
    nonsense += ["--device=cuda"] * (not torch.cuda.is_available())
    nonsense += [f"{length}=1"] * (script != "dqn_btc")  # it ends before learning starts
    nonsense += [f"--buffer-size={10**14}"] * (script != "dqn_btc")  # whose replay grows as needed
    nonsense += ["--start-e=0"] * (script != "maddpg_mpe")
    for flag in nonsense:
        message = refusal(capsys, script, "--smoke", "--run-dir", tmp_path / "run", flag)
        assert flag.split("=")[0] in message
    assert not (tmp_path / "run").exists()


def test_spaces_and_accents_on_an_ascii_console_with_tensorboard(script, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = tmp_path / "mes résultats 試" / "$un $ [1]"
    words = ROOT / f"{script}.py", "--smoke", "--tensorboard", "--run-dir", folder
    assert "sultats" in finish(start(*words, PYTHONIOENCODING="ascii"))
    assert read_json(folder / "results.json")["updates"] > 0
    (events,) = folder.glob("events.*")
    copy = shutil.copy(events, tmp_path)  # TensorBoard's reader takes [1] for a pattern
    tags = set(EventAccumulator(str(copy)).Reload().Tags()["scalars"])
    assert tags >= {"charts/episodic_return", "charts/SPS", "losses/td_loss", "losses/q_values"}
