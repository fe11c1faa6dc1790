"""The environments that users bring: what lands in replay, and what the policy then takes."""

import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from cartpole_toys import KINDS, replay, results

import dqn_cartpole
from dqn_cartpole import load_agent, load_policy

SMALL = "--gamma 0.5 --total-timesteps 400 --num-envs 4 --n-step 1 "


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_observation_is_flattened(train, kind, monkeypatch):
    _, observe, flat = KINDS[kind]
    folder = train(SMALL + f"--env-id Spaced-v0 --env-kwargs kind={kind}")
    stored = replay(folder)
    steps = stored["reward"].int().tolist()
    assert set(steps) == {1, 2, 3}
    assert stored["obs"].tolist() == [flat(t - 1) for t in steps]
    assert stored["next_obs"].tolist() == [flat(t) for t in steps]

    monkeypatch.delattr(dqn_cartpole, "make_env")  # a policy needs none
    best = load_agent(folder)[0](torch.tensor([flat(t) for t in range(3)])).argmax(dim=1)
    assert [load_policy(folder)(observe(t)) for t in range(3)] == (best + 5).tolist()


@pytest.mark.parametrize("task", ["Masked-v0", "Masked-v0 --env-kwargs as_list=1", "MaskInside-v0"])
def test_an_illegal_action_is_never_played_or_bootstrapped_from(train, task):
    folder = train(f"{SMALL} --n-step 2 --env-id {task}")  # which fails on an illegal action
    stored = replay(folder)
    played = set(zip(stored["obs"][:, -1].tolist(), stored["action"].tolist(), strict=True))
    assert played == {(t, action) for t in range(3) for action in range(3) if action != t}
    assert stored["next_mask"].equal(stored["next_obs"][:, -1:] != torch.arange(3))
    policy = load_policy(folder)
    for action, mask in enumerate(np.eye(3, dtype=np.int8)):
        given = [{"t": [0], "action_mask": mask}] if "Inside" in task else [[0], mask]
        assert policy(*given) == action
        assert policy(given[0], np.roll(mask, 1)) == (action + 1) % 3


@pytest.mark.parametrize(
    ("task", "wrong"), [("CartPole-v1", 0.1), ("FrozenLake-v1", np.eye(16)[3])]
)
def test_a_policy_refuses_an_observation_of_another_shape(train, task, wrong):
    with pytest.raises(ValueError, match="does not fit"):
        load_policy(train(f"{SMALL} --env-id {task}"))(wrong)


def default_target(task):
    args = dqn_cartpole.parse_args(["--env-id", task])
    dqn_cartpole.inspect_task(args)
    return args.target_return


def test_env_kwargs_are_json_or_text():
    words = ['{"rule": "a=b"}', "size=3", "on=True", "name=x=y"]
    args = dqn_cartpole.parse_args(["--env-kwargs", *words])
    assert args.env_kwargs == {"rule": "a=b", "size": 3, "on": True, "name": "x=y"}


def test_a_package_that_registers_its_tasks_as_a_plugin_is_found(monkeypatch):
    def register():
        gym.register("Plug/In-v0", gym.spec("CartPole-v1").entry_point, max_episode_steps=9)

    plugins = {"gymnasium.envs": [SimpleNamespace(load=lambda: register)]}
    monkeypatch.setattr(dqn_cartpole.metadata, "entry_points", lambda group: plugins[group])
    assert default_target("Plug/In-v0") == 9


def test_only_gymnasiums_own_cartpole_has_a_target():
    for task, target in {"CartPole-v1": 500, "CartPoleTens-v0": None}.items():
        assert default_target(task) == target


def test_an_evaluation_on_another_task_takes_that_tasks_time_limit(train):
    args = dqn_cartpole.parse_args(["--evaluate", str(train("")), "--env-id", "CartPole-v0"])
    assert dqn_cartpole.make_env(args).spec.max_episode_steps == 200


def test_env_kwargs_last_through_a_resume_and_an_evaluation(train, capsys):
    folder = train(SMALL + '--env-id Counter --env-kwargs {"length":4}')
    dqn_cartpole.main(["--resume", str(folder), "--total-timesteps", "500"])
    assert results(folder)["eval_return"] == 10
    capsys.readouterr()
    dqn_cartpole.main(["--evaluate", str(folder), "--env-kwargs", "length=5"])
    assert capsys.readouterr().out.split()[:2] == ["eval_return", "15"]
    with pytest.raises(SystemExit, match=r"^2$"):
        dqn_cartpole.main(["--evaluate", str(train("", "pole")), "--env-id", "Acrobot-v1"])


@pytest.mark.parametrize(("obs_unit", "reward_unit"), [(1e4, 1e-4), (1e-8, 1e5)])
def test_it_learns_in_any_units(train, obs_unit, reward_unit):
    units = f"--env-kwargs obs_unit={obs_unit} reward_unit={reward_unit}"
    folder = train(f"--env-id Chain-v0 --gamma 0.5 --num-envs 8 --total-timesteps 2000 {units}")
    assert results(folder)["eval_return"] == pytest.approx(10 * reward_unit)
    assert 0.1 < load_agent(folder)[0](torch.eye(3) * obs_unit).max() < 100


def test_the_seed_rules_an_environment_that_draws_from_the_global_generators(train):
    first, second = (replay(train(SMALL + "--env-id Noisy-v0", name))["obs"] for name in "ab")
    assert first.equal(second) and first.std() > 0.1


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--env-id Broken-v0 --env-kwargs where=obs", "the environment gave NaN"),
        ("--env-id Broken-v0 --env-kwargs where=reward", "the environment gave NaN"),
        ("--env-id Worded-v0", "holds no array: convert it in make_env"),
        ("--env-id Counter-v0 --env-kwargs colour=red", "colour"),
        ("--env-id Counter-v0 --env-kwargs length", "KEY=VALUE"),
        ("--env-id nowhere:Counter-v0", "No module named 'nowhere'"),
        ("--env-id Pendulum-v1", "Discrete actions, not Box"),
        ("--env-id Counter-v0 --capture-video", "draw itself"),
        ("--env-id Nothing-v1", "Nothing"),
        ("--env-id Acrobot-v1 --shape-reward", "needs CartPole"),
        ("--selective-replay", "--num-envs 1"),
        ("--n-step 1e6", "--n-step"),
        ("--num-envs 1e9", "--num-envs"),
        ("--start-e 0", "--end-e"),
        ("--total-timesteps 200", "--learning-starts"),
    ],
)
def test_a_refusal_is_one_line_with_its_reason(train, capsys, flags, reason):
    with pytest.raises(SystemExit, match=r"^2$"):
        train(flags)
    last = capsys.readouterr().err.splitlines()[-1]
    assert "error: " in last and reason in last


def test_a_task_in_the_current_folder_is_found(tmp_path, monkeypatch):
    entry = "gymnasium.envs.classic_control.cartpole:CartPoleEnv"
    source = f"import gymnasium\ngymnasium.register('Here-v0', {entry!r}, max_episode_steps=7)"
    (tmp_path / "task_here.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [folder for folder in sys.path if folder])
    assert default_target("task_here:Here-v0") == 7
