"""Edits that a user makes to a copy of the script: other networks, and other games."""

import json
import re

import numpy as np
import pytest
import torch
from trainers import ROOT, edited, weights

SCRIPT = "dqn_hollow_knight"
SHORT = ["--smoke", "--total-timesteps", "130", "--masks", "1", "--eval-episodes", "1"]
PLAIN = """class QNetwork(nn.Module):
    def __init__(self, branches, channels):
        super().__init__()
        self.branches = branches
        layers = nn.Linear(STACK * 3 * CROP[0] * CROP[1], 8), {layer}, nn.Linear(8, sum(branches))
        self.layers = nn.Sequential(*layers)

    def forward(self, frames):
        return self.layers(frames.flatten(1) / 255).split(self.branches, dim=1)


"""


def with_network(folder, layer):
    source = (ROOT / f"{SCRIPT}.py").read_text("utf-8")
    stock = re.search(r"(?ms)^class QNetwork.*?\n\n\n", source)[0]
    return edited(SCRIPT, folder, {stock: PLAIN.format(layer=layer)})


def run(module, folder, *flags):
    module.main([*SHORT, "--run-dir", str(folder), *flags])
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def test_a_plain_module_trains_saves_resumes_and_loads(tmp_path):
    mine, folder = with_network(tmp_path, "nn.ReLU()"), tmp_path / "run"
    before = run(mine, folder)["parts"]["online"]
    mine.main(["--resume", str(folder), "--total-timesteps", "160"])
    after = torch.load(folder / "checkpoint.pt", weights_only=True)["parts"]["online"]
    assert not any(after[name].equal(before[name]) for name in ("layers.0.bias", "layers.2.bias"))
    move, act = mine.load_policy(folder)(np.zeros((4, 3, 43, 76), np.uint8))
    assert move in range(3) and act in range(6)


def test_batch_norm_learns_from_updates_alone_and_the_target_follows(tmp_path):
    saved = run(with_network(tmp_path, "nn.BatchNorm1d(8)"), tmp_path / "run")
    online, target = saved["parts"]["online"], saved["parts"]["target"]
    assert online["layers.1.num_batches_tracked"] == saved["state"]["updates"] > 0
    assert target["layers.1.running_mean"].equal(online["layers.1.running_mean"])


def test_the_trunk_takes_batch_norm_and_the_shifts_may_be_switched_off(tmp_path):
    first = "nn.Conv2d(STACK + 2, channels // 2, 3, stride=3),"
    edits = {first: f"{first} nn.BatchNorm2d(channels // 2),", "SHIFT = 2 ": "SHIFT = 0 "}
    saved = run(edited(SCRIPT, tmp_path, edits), tmp_path / "run")
    assert saved["parts"]["target"]["shrink.1.running_mean"].any()


def test_dropout_leaves_a_greedy_policy_deterministic(tmp_path):
    mine = with_network(tmp_path, "nn.Dropout(0.5)")
    greedy, modes = mine.greedy, set()
    mine.greedy = lambda net, *seen, **more: modes.add(net.training) or greedy(net, *seen, **more)
    run(mine, tmp_path / "run")
    assert modes == {False}
    policy, obs = mine.load_policy(tmp_path / "run"), np.full((4, 3, 43, 76), 255, np.uint8)
    assert len({policy(obs) for _ in range(30)}) == 1


def test_a_game_that_draws_from_global_generators_repeats_with_its_seed(tmp_path, capsys):
    start = "Body(rng.uniform(200, 500), 0, 40, 70)"
    drawn = "Body(np.random.uniform(200, 350) + random.uniform(0, 150), 0, 40, 70)"
    mine = edited(SCRIPT, tmp_path, {start: drawn, "+ bonus\n": "+ np.random.random()\n"})
    for name in ("first", "second"):
        run(mine, tmp_path / name)
    assert weights(tmp_path / "first/checkpoint.pt").equal(
        weights(tmp_path / "second/checkpoint.pt")
    )
    capsys.readouterr()
    mine.main(["--evaluate", str(tmp_path / "first")])
    score = json.loads((tmp_path / "first/results.json").read_text())["eval_return"]
    assert f" {round(score, 2)}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "blamed"),
    [
        ("+ bonus\n", "+ math.nan\n", "the environment gave NaN"),
        ("return observe(self.frame), r", "return observe(self.frame) * np.nan, r", "environment"),
        ("frame = still.copy()", "frame = still * np.nan", "the game gave a frame of float"),
    ],
)
def test_a_game_that_gives_nan_is_blamed(old, new, blamed, tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        run(edited(SCRIPT, tmp_path, {old: new}), tmp_path / "run")
    message = capsys.readouterr().err
    assert blamed in message and "--learning-rate" not in message


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"down cast", "dash"]', '"down cast", "dash", "heal"]', "'heal' has no key: add it"),
        ('"cast": "f"}', '"cast": "f1"}', "cast=f1: the keys are"),
    ],
)
def test_a_button_that_the_game_would_not_get_is_refused_in_practice(old, new, message, tmp_path):
    mine = edited(SCRIPT, tmp_path, {old: new})
    with pytest.raises(mine.UsageError, match=message):
        mine.parse_args(["--practice"])


def test_a_policy_is_not_scored_with_other_acts_than_its_own(tmp_path, capsys):
    mine = edited(SCRIPT, tmp_path, {'"basic": ["", ': '"basic": ["", "dash", '})
    with pytest.raises(SystemExit, match=r"^2$"):
        mine.main(["--evaluate", str(ROOT / "tests/stored_runs/v1" / SCRIPT)])
    assert "other MOVES or ACTS" in capsys.readouterr().err
