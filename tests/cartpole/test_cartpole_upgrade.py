"""Runs of format 1, against the values and actions that their own script gave."""

import shutil

import pytest
import torch
from cartpole_toys import checkpoint
from trainers import ROOT, logged_steps, read_json, weights

import dqn_cartpole
from tools import upgrade_run

STORED = ROOT / "tests/stored_runs"
EXPECTED = read_json(STORED / "v1_ad84416/cartpole_actions.json")


@pytest.mark.parametrize("name", EXPECTED)
def test_it_acts_as_before_and_resumes_with_all_that_it_had(name, tmp_path):
    run, old = shutil.copytree(STORED / name, tmp_path / "run"), checkpoint(STORED / name)
    task = ["--env-id", old["settings"]["env_id"]]
    if "dict" in name:
        with pytest.raises(SystemExit, match=r"^2$"):  # nobody has allowed the import
            upgrade_run.main([str(run)])
    upgrade_run.main([str(run), *task])
    policy, (agent, spaces) = dqn_cartpole.load_policy(run), dqn_cartpole.load_agent(run)
    for case in EXPECTED[name]:
        row = dqn_cartpole.flatten(case["obs"], spaces["obs"])[None]
        assert agent(torch.tensor(row))[0].tolist() == pytest.approx(case["values"], abs=1e-3)
        assert policy(case["obs"]) == case["action"]

    dqn_cartpole.main(["--resume", str(run), *task, "--total-timesteps", "1040"])  # one more turn
    new, old = checkpoint(run)["parts"], old["parts"]
    assert new["Adam"]["state"][0]["step"] == old["adam"]["state"][0]["step"] + 1
    assert all(new["replay"][key].equal(column) for key, column in old["replay"].items())
    moved = new["online"]["network.head.weight"] - old["online"]["head.weight"]
    assert 0 < moved.abs().max() < 1e-3 and weights(run / "policy.pt").isfinite().all()
    assert logged_steps(run) == [*logged_steps(STORED / name), 1040]
