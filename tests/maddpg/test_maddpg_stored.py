"""Runs of both releases, and the recipes."""

import shutil

import numpy as np
import pytest
import torch
from maddpg_helpers import build, call, game, mpe, parts, replay
from torch.testing import assert_close
from trainers import ROOT, load, logged_steps, read_json, stored_run, with_recipe

import maddpg_mpe as m
from tools import upgrade_run

STORED = ROOT / "tests/stored_runs"
RUNS = ["v1/maddpg_mpe", *(f"v1_ad84416/maddpg_{x}" for x in ("nearby", "opponent", "module"))]


@pytest.mark.parametrize("name", RUNS)
def test_an_upgraded_run_acts_as_before_and_resumes(tmp_path, name):
    run, old = stored_run(name, tmp_path), torch.load(STORED / name / "checkpoint.pt")
    script = load((run / "script.py").read_text("utf-8"), tmp_path) if "nearby" in name else m
    actions = "v1_ad84416/maddpg_v1_actions.json" if name == RUNS[0] else f"{name}/actions.json"
    policy = script.load_policy(run)
    for case in read_json(STORED / actions):
        given = policy(case["obs"])
        assert given.keys() == case["actions"].keys()
        np.testing.assert_allclose([*given.values()], [*case["actions"].values()], atol=1e-5)
    for x in "online", "target":
        assert parts(run)[x]["critics.net.0.weight"].equal(old["parts"][x]["critics.net.0.weight"])

    steps, env_id = old["state"]["steps"], read_json(run / "config.json")["settings"]["env_id"]
    flags = ["--total-timesteps", str(steps + 8), "--env-id", env_id, "--eval-episodes", "1"]
    call("--resume", run, *flags, script=script)
    batch = replay(run)
    assert logged_steps(run) == [*(row["step"] for row in old["rows"]), steps + 8]
    assert parts(run)["Adam"]["state"][0]["step"] == old["state"]["updates"] + 2
    assert batch.obs[:steps].equal(old["parts"]["replay"]["obs"][..., : batch.obs.shape[2]])
    assert batch.reward[:steps].float().equal(old["parts"]["replay"]["reward"])
    assert (batch.legal == batch.legal[-1]).all()
    if "opponent" in name:  # it plays on as it played
        assert_close(m.load_players(run)(batch.obs, batch.legal)[:, 3], batch.action[:, 3])


@pytest.mark.slow
def test_a_run_that_stopped_before_it_had_a_policy(tmp_path):
    run = shutil.copytree(STORED / RUNS[0], tmp_path / "a", ignore=lambda *_: ["policy.pt"])
    upgrade_run.main([str(run)])
    assert_close(parts(run)["online"], parts(stored_run(RUNS[0], tmp_path))["online"])


def test_nearby_heeds_neither_the_order_of_the_landmarks_nor_the_compass(tmp_path):
    script = with_recipe("nearby", tmp_path)
    online, batch = build(*mpe("simple_spread"), "--share-weights", script=script)
    points, by = batch.obs.unflatten(2, (-1, 2)), torch.tensor(0.6 + 0.8j)
    moved = torch.view_as_complex(points)[..., [0, 1, 4, 2, 3, 6, 5, 7, 8]] * by
    moved = torch.view_as_real(moved)
    seen, turned = (online.team.see(x.flatten(2), batch.legal) for x in (points, moved))
    assert_close(online.team.logits(turned), script.turn(online.team.logits(seen), by))
    values = online.critics(turned, script.turn(batch.action, by))
    assert_close(values, online.critics(seen, batch.action))


def test_matd3_takes_the_lower_of_two_values_and_lets_the_actors_wait(tmp_path):
    script = with_recipe("matd3", tmp_path)
    online, batch = build(*game(), script=script)
    online.critics.twin[-1].bias.data -= 100
    assert (script.td_target(batch, online) < -80).all()
    for learn in False, True:
        script.update(batch, online, online, torch.optim.SGD(online.parameters(), 0), 0, learn)
        assert (online.team.actors[0].weight.grad is not None) == learn
