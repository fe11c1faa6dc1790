"""Short runs that must learn. The bars are far from both the random score and the usual one."""

import json

import pytest
from maddpg_toys import metrics, smoke

import maddpg_mpe as m


def test_unlike_agents_learn_a_discrete_and_a_continuous_choice(tmp_path):
    flags = ["--total-timesteps", 2400, "--check-every", 1200, "--eval-episodes", 20]
    results = smoke(tmp_path, "--env-id", "maddpg_toys:Echo", "--hidden-size", 64, *flags)
    assert results["agent_returns"]["picker"] == 2 and results["agent_returns"]["slider"] > 1.5
    assert results["random_return"] < 0.8 < float(metrics(tmp_path)[-1]["episodic_return"]) < 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "bar"),
    [
        ("--total-timesteps 300000", 25),
        ("--total-timesteps 400000 --env-id simple_spread", -19),
        ("--total-timesteps 10000 --env-id simple --env-kwargs continuous_actions=false", -15),
    ],
)
def test_particles_learn(tmp_path, flags, bar):
    m.main([*flags.split(), "--eval-episodes", "100", "--run-dir", str(tmp_path)])
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["eval_return"] > bar > results["random_return"]
