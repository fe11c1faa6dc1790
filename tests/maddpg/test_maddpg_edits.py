"""Edits that a user makes to a copy of the script, and environments that a user brings."""

import importlib.util
import json
import re
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from maddpg_toys import Echo, Endless, metrics, parts, smoke, table
from mpe2 import simple_push_v3

import maddpg_mpe as m

PUSH = ["--env-id", "simple_push", "--env-kwargs", "max_cycles=5"]
FIRST_LAYER = r"(            Linears\(count, inputs, hidden.*\n)"
EDITS = {
    "batch_norm": (FIRST_LAYER, r"\1            nn.BatchNorm1d(hidden),\n"),
    "dropout": (FIRST_LAYER, r"\1            nn.Dropout(0.5),\n"),
    "plain_module": (
        r"(?s)class MLPs.*?\n\n\n",
        """class MLPs(nn.Module):
    def __init__(self, count, inputs, hidden, outputs, *rest):
        super().__init__()
        self.first, self.last = nn.Linear(inputs, hidden), nn.Linear(hidden, outputs)

    def forward(self, x):
        return self.last(self.first(x).relu())
\n\n""",
    ),
}


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setattr(m.Run, "draw_curves", lambda run: None)


def edited(name, folder, monkeypatch):
    text, count = re.subn(*EDITS[name], Path(m.__file__).read_text(encoding="utf-8"))
    assert count == 1
    (folder / "mine.py").write_text(text, encoding="utf-8")
    spec = importlib.util.spec_from_file_location("mine", folder / "mine.py")
    mine = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "mine", mine)
    spec.loader.exec_module(mine)
    mine.Run.draw_curves = lambda run: None
    return mine


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_network_trains_resumes_loads_and_plays_either_side(name, tmp_path, monkeypatch):
    mine, both, one = edited(name, tmp_path, monkeypatch), tmp_path / "both", tmp_path / "one"
    mine.main(["--smoke", *PUSH, "--opponent", "learning", "--run-dir", str(both)])
    before = parts(both)["online"]
    mine.main(["--resume", str(both), "--total-timesteps", "240"])
    assert not any(value.equal(before[key]) for key, value in parts(both)["online"].items())

    # One learner in one environment: a batch of one, against a part of a saved team.
    flags = ["--opponent", str(both), "--num-envs", "1", "--eval-episodes", "1"]
    mine.main(["--smoke", *PUSH, *flags, "--run-dir", str(one)])
    replay = mine.Batch(**parts(one)["replay"])
    torch.testing.assert_close(replay.action[:, 0], mine.load_actors(both)(replay.obs)[:, 0])

    obs, _ = simple_push_v3.parallel_env().reset(seed=0)
    policy = mine.load_policy(one)
    assert len({policy(obs)["agent_0"].tobytes() for _ in range(5)}) == 1
    args = mine.parse_args(["--evaluate", str(one)])
    team, opponents = mine.load_sides(args, one)
    envs = mine.make_envs(args, team.agents, 1)
    best_check = json.loads((one / "results.json").read_text())["best_check_return"]
    assert mine.play(envs, team, opponents, 1, args.seed)[1] == pytest.approx(best_check)


def test_batch_norm_learns_from_updates_alone_and_the_target_follows(tmp_path, monkeypatch):
    edited("batch_norm", tmp_path, monkeypatch).main(["--smoke", "--run-dir", str(tmp_path / "a")])
    online, target = (parts(tmp_path / "a")[name] for name in ("online", "target"))
    assert online["actors.net.1.num_batches_tracked"] == 34  # the number of updates
    for key in ("actors.net.1.running_mean", "critics.net.1.running_mean"):
        assert online[key].any() and target[key].equal(online[key])


def test_an_environment_that_draws_from_the_global_generators_repeats(tmp_path, capsys):
    runs = [smoke(tmp_path / name, "--env-id", "maddpg_toys:Careless") for name in "ab"]
    assert runs[0]["agent_returns"] == runs[1]["agent_returns"]
    first, second = (parts(tmp_path / name)["replay"]["obs"] for name in "ab")
    assert first.equal(second) and len(first[:, 0, 0].unique()) == 2
    np.random.rand()
    m.main(["--evaluate", str(tmp_path / "a")])
    assert float(table(capsys)["slider"]) == round(runs[0]["agent_returns"]["slider"], 2)


def test_its_checks_are_all_on_the_same_episodes(tmp_path):
    still = ["--actor-learning-rate", 1e-12, "--eval-episodes", 20]
    smoke(tmp_path, "--env-id", "maddpg_toys:Careless", *still)
    first, second = (float(row["return_picker"]) for row in metrics(tmp_path))
    assert first == second


@pytest.mark.parametrize("at", [0, 1])
def test_an_observation_of_nan_is_blamed_on_the_environment(tmp_path, capsys, at):
    flags = ["--env-kwargs", f"at={at}", "--learning-starts", 0]
    with pytest.raises(SystemExit, match=r"^2$"):
        smoke(tmp_path, "--env-id", "maddpg_toys:Spoilt", *flags)
    assert "the environment gave an observation" in capsys.readouterr().err


def test_a_signal_in_a_long_last_check_saves_and_a_resume_makes_the_check(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match=r"^143$"):
        smoke(tmp_path, "--env-id", "maddpg_toys:Endless", "--check-every", 1000)
    assert time.monotonic() - Endless.signalled < 15  # it did not wait for the check
    assert m.load_file(tmp_path / "checkpoint.pt")["state"]["steps"] == 200

    monkeypatch.setattr(Endless, "reset", Echo.reset)
    m.main(["--resume", str(tmp_path)])
    saved = parts(tmp_path)
    assert saved["best"]["net.0.weight"].equal(saved["online"]["actors.net.0.weight"])
    assert len(metrics(tmp_path)) == 1
