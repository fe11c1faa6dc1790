"""Runs that must learn. Each bar is far from both the random score and the usual one."""

import pytest
from maddpg_helpers import game, smoke
from trainers import read_json, with_recipe

import maddpg_mpe as m

SHORT = ["--num-envs", 16, "--learning-starts", 480, "--hidden-size", 64, "--eval-episodes", 30]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "bars"),
    [
        (game(hands=["multi", "slide"], sight="large", lives=[1, 3]), [1, 2.5]),
        ([*game(hands=["pick", "pick"], mask="dict", sight="dict"), "--share-weights"], [2, 2]),
        (game("Reach", scale=0.001, offset=100), [1000 - 0.003] * 2),
    ],
)
def test_short_runs(tmp_path, flags, bars):
    results = smoke(tmp_path, *flags, *SHORT, "--total-timesteps", 3000, "--check-every", 1500)
    assert all(x >= bar for x, bar in zip(results["agent_returns"].values(), bars, strict=True))


@pytest.mark.long
@pytest.mark.parametrize(
    ("recipe", "flags", "bar"),
    [
        (None, [*game("Delay"), "--total-timesteps", "30000"], 0.9),
        (None, [*game("Quiz"), "--total-timesteps", "30000"], 0.85),
        (None, ["--total-timesteps", "400000"], 40),
        ("nearby", ["--env-kwargs", "N=6", "--share-weights", "--total-timesteps", "64000"], -21),
    ],
)
def test_the_defaults(tmp_path, recipe, flags, bar):
    script = with_recipe(recipe, tmp_path) if recipe else m
    script.main([*flags, "--eval-episodes", "100", "--run-dir", str(tmp_path / "run")])
    results = read_json(tmp_path / "run/results.json")
    assert results["eval_return"] > bar > results["random_return"]
