"""Runs that must learn. Each bar is far from both the random score and the usual one."""

import pytest
from maddpg_helpers import call, game, smoke
from trainers import read_json

SHORT = ["--num-envs", 16, "--learning-starts", 480, "--hidden-size", 64, "--eval-episodes", 16]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "bars"),
    [
        (game(hands=["multi", "slide"], sight="grid", lives=[1, 3]), [1, 2.5]),
        ([*game(hands=["pick", "pick"], mask="dict", sight="dict"), "--share-weights"], [2, 2]),
        (game("Reach", scale=0.001, offset=100), [1000 - 0.003] * 2),
    ],
)
def test_short_runs(tmp_path, flags, bars):
    results = smoke(tmp_path, *flags, *SHORT, "--total-timesteps", 3000, "--check-every", 1500)
    assert all(x >= bar for x, bar in zip(results["agent_returns"].values(), bars, strict=True))


@pytest.mark.long
@pytest.mark.parametrize(("flags", "bar"), [(game("Delay"), 0.9), (game("Quiz"), 0.9), ([], 80)])
def test_the_defaults(tmp_path, flags, bar):
    call(*flags, "--run-dir", tmp_path)
    assert read_json(tmp_path / "results.json")["eval_return"] > bar
