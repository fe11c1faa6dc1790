"""mpe2's tasks, their measures, and the batched physics."""

import re

import numpy as np
import pytest
import torch
from maddpg_helpers import build, mpe, replay, smoke, task_of
from pettingzoo.utils import BaseParallelWrapper

import maddpg_mpe as m


@pytest.mark.parametrize(
    "flags",
    [
        [],
        mpe("simple_tag", num_good=3, num_adversaries=2, num_obstacles=4, max_cycles=9),
        mpe("simple_tag", num_adversaries=1, num_obstacles=0, continuous_actions=False),
        mpe("simple_spread", N=6, local_ratio=0.2, max_cycles=9),
        mpe("simple_spread", N=1),
    ],
)
def test_the_batched_physics_matches_mpe2_and_sets_the_pace(flags):
    args = m.parse_args(flags)
    assert m.physics_matches(args, m.describe_agents(args))
    assert (args.num_envs, args.gamma) == (256, 0.88)


EDITS = {
    "wrapper": BaseParallelWrapper,
    "reward": lambda env: setattr(env.unwrapped.scenario, "reward", lambda *_: -1),
    "contact": lambda env: setattr(env.unwrapped.world, "contact_force", 50),
    "obstacle": lambda env: setattr(env.unwrapped.world.landmarks[0], "collide", False),
    "early end": lambda env: setattr(env.unwrapped.scenario, "terminate_on_success", True),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_make_env_is_what_trains(tmp_path, monkeypatch, capsys, edit):
    make_env = m.make_env
    monkeypatch.setattr(m, "make_env", lambda args: EDITS[edit](env := make_env(args)) or env)
    args = m.parse_args(mpe("simple_tag", max_cycles=12))
    assert not m.physics_matches(args, m.describe_agents(args))
    assert args.total_timesteps == 1_536_000, "an edit must not change the budget"
    if edit == "reward":
        assert smoke(tmp_path, *mpe("simple_tag"))["simulator"] == "mpe2"
        assert (replay(tmp_path).reward == -1).all()
        assert "(mpe2) for 100 steps" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("task", m.MPE)
def test_every_task_of_mpe2(tmp_path, task):
    kwargs = {"continuous_actions": len(task) % 2 == 0}
    results = smoke(tmp_path, *mpe(task, **kwargs), "--total-timesteps", 72)
    env = m.MPE[task].parallel_env(**kwargs)
    actions = m.load_policy(tmp_path)(env.reset(seed=0)[0])
    assert all(env.action_space(name).contains(x) for name, x in actions.items())
    team = [results["agent_returns"][name] for name in actions]
    assert results["eval_return"] == pytest.approx(np.mean(team))


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("mpe2:simple_tag_v4", "simple_tag"),
        ("mpe2.simple_spread_v4:env", "simple_spread"),
        ("mpe2.simple_push_v3:parallel_env", "simple_push"),
        ("simple_tag:parallel_env", "simple_tag:parallel_env"),  # a module of the user's
    ],
)
def test_any_spelling_of_a_particle_task_is_that_task(typed, name):
    if name in m.MPE:  # mpe2 1.1 has earlier versions
        typed = re.sub(r"simple_\w+", m.MPE[name].__name__.removeprefix("mpe2."), typed)
    given, plain = m.parse_args(["--env-id", typed]), m.parse_args(["--env-id", name])
    assert m.settings_of(given) == m.settings_of(plain) and given.env_id == name


def test_the_score_is_load_policys_on_plain_mpe2_under_a_name_without_a_version(tmp_path):
    module = m.MPE["simple_spread"]
    results = smoke(tmp_path, *mpe(f"{module.__name__}:env"))
    assert m.parse_args(["--resume", str(tmp_path), "--env-id", f"{module.__name__}:env"])
    with pytest.raises(m.UsageError, match="cannot change --env-id"):
        m.parse_args(["--resume", str(tmp_path), "--env-id", "simple_tag"])
    assert m.load_file(tmp_path / "policy.pt")["settings"]["env_id"] == "simple_spread"
    env = module.parallel_env(continuous_actions=True, max_cycles=4)
    policy, total = m.load_policy(tmp_path), 0
    for episode in range(2):
        obs, _ = env.reset(seed=2**31 + 100_003 + episode)
        while env.agents:
            obs, rewards, *_ = env.step(policy(obs))
            total += np.mean([*rewards.values()])
    assert results["eval_return"] == pytest.approx(total / 2, abs=1e-3)


EXPECTED = {  # from mpe2's own benchmark_data, in which some distances are squared
    "simple_tag": lambda x: [sum(x)],
    "simple_spread": lambda x: [x[0][2] / 3, sum(each[1] for each in x) / 2],
    "simple_speaker_listener": lambda x: [(-x[1]) ** 0.5, -x[1] < 0.16],
    "simple_adversary": lambda x: [min(x[1][-1], x[2][-1]) < 0.16, x[0] < 0.16],
}


@pytest.mark.parametrize("task", EXPECTED)
def test_measures_agree_with_mpe2s(task):
    env = m.make_env(m.parse_args(mpe(task, max_cycles=1)), benchmark_data=True)
    for seed in range(20):
        env.reset(seed=seed)
        for body in env.unwrapped.world.entities:
            body.state.p_pos *= 0.4
        infos = env.step({name: env.action_space(name).low for name in env.agents})[-1]
        expected = EXPECTED[task]([x["benchmark_data"] for x in infos.values()])
        assert [*m.measure(task, env).values()] == pytest.approx(np.array(expected, float))


def test_a_random_prey_pushes_uniformly_and_a_force_may_carry_a_message():
    online, _ = build(*mpe("simple_tag"))
    force = online(torch.zeros(4000, 4, 16), torch.ones(4000, 4, 2, dtype=bool))[:, 3]
    np.testing.assert_allclose(np.histogram(force, 4, (-1, 1))[0], 2000, rtol=0.1)
    agent = task_of(*mpe("simple_reference")).agents[0]
    action = m.game_action(agent, np.float32([-0.5, 0.25, 1, -1, 0, *[-1] * 7]))
    assert action.tolist() == [0, 0.5, 0, 0, 0.25, 1, 0, 0.5, *[0] * 7]
