"""Stored runs of every format open. Each script's folder checks its own actions and replay."""

import importlib
import shutil

import numpy as np
import pytest
import torch
from filelock import FileLock
from trainers import (
    ROOT,
    TRAINERS,
    budget,
    contents,
    logged_steps,
    read_json,
    script_of,
    stored_run,
)

from tools import upgrade_run

STORED = ROOT / "tests/stored_runs"


@pytest.mark.parametrize("script", TRAINERS)
@pytest.mark.parametrize("version", [pytest.param("v1", marks=pytest.mark.slow), "v2"])
def test_a_stored_run_evaluates_and_resumes(version, script, tmp_path):
    stored, run = STORED / version / script, stored_run(f"{version}/{script}", tmp_path)
    module = script_of(run, tmp_path)
    before = contents(run)
    module.main(["--evaluate", str(run)])
    assert contents(run) == before
    module.main(["--resume", str(run), *budget(run, 2)])
    old, new = logged_steps(stored), logged_steps(run)
    assert new == sorted(set(new)) and new[: len(old)] == old and new != old
    updates = [read_json(folder / "results.json")["updates"] for folder in (stored, run)]
    assert updates[1] > updates[0]


@pytest.mark.parametrize("script", TRAINERS)
def test_an_old_run_is_refused_with_the_way_out(script, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        importlib.import_module(script).main(["--evaluate", str(STORED / "v1" / script)])
    (line,) = capsys.readouterr().err.splitlines()
    assert "upgrade-run (tools/upgrade_run.py)" in line


def test_the_originals_are_kept_and_a_stopped_upgrade_goes_on(tmp_path):
    stored, run = STORED / "v1/dqn_cartpole", stored_run("v1/dqn_cartpole", tmp_path)
    upgraded = contents(run)
    assert contents(run / "format1") == contents(stored)
    shutil.copy(stored / "checkpoint.pt", run)  # as if it had not got that far
    upgrade_run.main([str(tmp_path)])
    assert contents(run) == upgraded and contents(run / "format1") == contents(stored)


def test_a_run_that_cannot_be_upgraded_is_untouched_and_holds_up_no_other(tmp_path, capsys):
    runs = [shutil.copytree(STORED / "v1/dqn_cartpole", tmp_path / name) for name in "abc"]
    (runs[0] / "script.py").write_text("mine")
    (runs[1] / "checkpoint.pt").write_text("damaged")
    before = [contents(run) for run in runs]
    with pytest.raises(SystemExit, match=r"^2$"):
        upgrade_run.main([str(tmp_path)])
    assert len(capsys.readouterr().err.splitlines()) == 2
    assert [contents(run) == old for run, old in zip(runs, before, strict=True)] == [1, 1, 0]


WITH_ACTIONS = sorted("/".join(x.parts[-3:-1]) for x in STORED.glob("v[23]*/*/actions.json"))


@pytest.mark.parametrize("name", WITH_ACTIONS)
def test_a_later_run_gives_its_actions_and_resumes(name, tmp_path):
    run = stored_run(name, tmp_path)
    config = read_json(run / "config.json")
    script = script_of(run, tmp_path)
    policy = script.load_policy(run)
    for case in read_json(run / "actions.json"):
        if "fight" in case:
            frames = np.load(run / "fights" / case["fight"])["frames"][case["first_frame"] :]
            assert list(policy(frames[:4])) == case["action"]
        elif "infos" in case:
            for agent, action in policy(case["obs"], case["infos"]).items():
                np.testing.assert_allclose(action, case["action"][agent], atol=1e-5)
        else:
            assert policy(case["obs"]) == case["action"]

    before = read_json(run / "results.json")["updates"]
    task = ["--env-id", config["settings"]["env_id"]] if "env_id" in config["settings"] else []
    script.main(["--resume", str(run), *task, *budget(run, 2)])
    assert read_json(run / "results.json")["updates"] > before


def test_files_that_have_moved_on_are_never_put_back(tmp_path):
    stored, run = STORED / "v1/dqn_cartpole", stored_run("v1/dqn_cartpole", tmp_path)
    importlib.import_module("dqn_cartpole").main(["--resume", str(run), *budget(run, 2)])
    later = contents(run)["checkpoint.pt"]
    shutil.copy(stored / "policy.pt", run)  # as from a backup
    upgrade_run.main([str(run)])
    assert contents(run)["checkpoint.pt"] == later

    old = torch.load(stored / "checkpoint.pt")  # as if the old script had trained on
    old["state"]["steps"] = 4096
    torch.save(old, run / "checkpoint.pt")
    upgrade_run.main([str(run)])
    assert torch.load(run / "checkpoint.pt")["state"]["steps"] == 4096
    assert torch.load(run / "format1-2/checkpoint.pt")["state"]["steps"] == 4096
    assert contents(run / "format1") == contents(stored)


def test_a_run_that_is_in_use_is_left_alone(tmp_path, capsys):
    run = shutil.copytree(STORED / "v1/dqn_cartpole", tmp_path / "run")
    with FileLock(run / ".lock"), pytest.raises(SystemExit, match=r"^2$"):
        upgrade_run.main([str(run)])
    assert "another process" in capsys.readouterr().err
    assert contents(run) == contents(STORED / "v1/dqn_cartpole")
