"""mpe2's tasks, their measures, and the batched physics."""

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
    assert m.inspect_task(args).is_batched and (args.num_envs, args.gamma) == (256, 0.88)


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
    assert not task_of().is_batched
    if edit == "reward":
        assert smoke(tmp_path, *mpe("simple_tag"))["simulator"] == "mpe2"
        assert (replay(tmp_path).reward == -1).all() and "(mpe2)" in capsys.readouterr().out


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


def test_the_score_is_load_policys_on_plain_mpe2_under_a_name_without_a_version(tmp_path):
    module = m.MPE["simple_spread"]
    results = smoke(tmp_path, *mpe(module.__name__.removeprefix("mpe2.")))
    assert m.load_file(tmp_path / "policy.pt")["settings"]["env_id"] == "simple_spread"
    env = module.parallel_env(continuous_actions=True, max_cycles=4)
    policy, total = m.load_policy(tmp_path), 0
    for episode in range(4):
        obs, _ = env.reset(seed=2**31 + 100_003 + episode)
        while env.agents:
            obs, rewards, *_ = env.step(policy(obs))
            total += np.mean([*rewards.values()])
    assert results["eval_return"] == pytest.approx(total / 4, abs=1e-3)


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
