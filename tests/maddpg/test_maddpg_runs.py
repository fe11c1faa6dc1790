"""Whole runs, as a user makes them."""

import json
import shutil
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from maddpg_toys import metrics, parts, setup, smoke, table
from mpe2 import simple_speaker_listener_v4, simple_spread_v4, simple_tag_v4
from PIL import Image
from trainers import ROOT

import maddpg_mpe as m

ECHO = ["--env-id", "maddpg_toys:Echo"]
PREDATORS = ["adversary_0", "adversary_1", "adversary_2"]
MEASURED = {
    "simple_tag_v4": {"touches"},
    "simple_world_comm_v3": {"touches"},
    "simple_spread_v4": {"distance", "collisions"},
    "simple_speaker_listener_v4": {"distance", "success"},
    "simple_adversary_v3": {"success", "adversary_success"},
}


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """They take longer than a smoke run. test_conventions.py draws them."""
    monkeypatch.setattr(m.Run, "draw_curves", lambda run: None)


def learners(folder):
    return [agent.name for agent in m.load_actors(folder).members]


def test_a_smoke_run_trains_every_network_of_every_agent(tmp_path, capsys):
    results = smoke(tmp_path)
    assert "simple_tag_v4 (batched)" in capsys.readouterr().out
    assert (results["steps"], results["updates"], results["simulator"]) == (200, 34, "batched")
    assert list(results["agent_returns"]) == [*PREDATORS, "agent_0"]
    assert results["eval_return"] == pytest.approx(10 * results["touches"])
    assert {f"return_{name}" for name in results["agent_returns"]} < metrics(tmp_path)[-1].keys()

    _, agents, seats, _ = setup()
    torch.manual_seed(1)
    actors = m.Actors(agents, seats, 16)
    first, saved = (
        m.Networks(actors, m.Critics(actors, 16, True)).state_dict(),
        parts(tmp_path),
    )
    for name, start in first.items():
        online, target = saved["online"][name], saved["target"][name]
        for a, b in [(start, online), (start, target), (online, target)]:
            assert (a != b).flatten(1).any(dim=1).all(), name


@pytest.mark.parametrize("continuous", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", m.MPE)
def test_every_mpe2_environment(tmp_path, name, continuous):
    kwargs = {"max_cycles": 4} | ({} if continuous else {"continuous_actions": False})
    flags = ["--env-id", name.rpartition("_v")[0], "--env-kwargs", json.dumps(kwargs)]
    results = smoke(tmp_path, *flags, "--total-timesteps", 80, "--eval-episodes", 2)
    assert len(m.MPE) == 12 and m.full_name(name) == name
    assert results["updates"] == 4 and MEASURED.get(name, set()) < results.keys()
    batched = name in ("simple_tag_v4", "simple_spread_v4")
    assert results["simulator"] == ("batched" if batched else "mpe2")
    team = [results["agent_returns"][agent] for agent in learners(tmp_path)]
    assert results["eval_return"] == pytest.approx(np.mean(team))
    env = m.MPE[name].parallel_env(continuous_actions=continuous)
    actions = m.load_policy(tmp_path)(env.reset(seed=0)[0])
    assert list(actions) == learners(tmp_path)
    assert all(env.action_space(agent).contains(action) for agent, action in actions.items())


@pytest.mark.parametrize("module", [simple_spread_v4, simple_speaker_listener_v4])
def test_the_reported_scores_are_load_policys_on_plain_mpe2(tmp_path, module):
    """So evaluation does not explore, and is not on the batched physics."""
    results = smoke(tmp_path, "--env-id", module.__name__.removeprefix("mpe2."))
    env, policy = module.parallel_env(continuous_actions=True), m.load_policy(tmp_path)
    total, distances = 0, []
    for episode in range(4):
        obs, _ = env.reset(seed=2**31 + 100_003 + episode)
        while env.agents:
            with warnings.catch_warnings(action="error"):
                obs, rewards, *_ = env.step(policy(obs))
            total += np.mean(list(rewards.values()))
        world = env.unwrapped.world
        movers = [agent.state.p_pos for agent in world.agents if agent.movable]
        goals = world.landmarks if module is simple_spread_v4 else [world.agents[0].goal_b]
        distances += [np.linalg.norm(movers - goal.state.p_pos, axis=1).min() for goal in goals]
    assert results["eval_return"] == pytest.approx(total / 4, abs=1e-3)
    assert results["distance"] == pytest.approx(np.mean(distances), abs=1e-3)
    assert results["random_return"] != results["eval_return"]


def test_measures():
    def measure(task, *steps):
        infos = [{i: {"benchmark_data": data} for i, data in enumerate(step)} for step in steps]
        return m.measure(task, infos)

    deception = measure("simple_adversary", [0.5**2, (9, 9, 1.0), (9, 9, 0.3**2)])
    assert deception == {"success": True, "adversary_success": False}
    arrival = measure("simple_speaker_listener", [0, 0], [-0.25, -0.25])
    assert arrival == {"distance": 0.5, "success": False}
    spread = measure("simple_spread", [(0, 1, 4.0, 0)] * 2, [(0, 1, 1.0, 0)] * 2)
    assert spread == {"distance": 0.5, "collisions": 2}


@pytest.mark.parametrize("terminate", [True, False])
def test_replay_bootstraps_through_a_time_limit_but_not_a_termination(tmp_path, terminate):
    smoke(tmp_path, *ECHO, "--env-kwargs", f"terminate={terminate}")
    replay, gamma = m.Batch(**parts(tmp_path)["replay"]), setup(*ECHO)[0].gamma
    discount = replay.discount.view(-1, 2, 4, 2)  # (round, step, environment, agent)
    assert (discount[:, 0] == gamma).all() and (discount[:, 1] == gamma * (not terminate)).all()
    right = replay.action[:, 0].argmax(dim=1) - 1 == replay.obs[:, 0, 0]
    assert torch.equal(replay.reward[:, 0], right.float())
    assert torch.equal(replay.next_obs[:4], replay.obs[4:8])


def test_a_learner_stores_its_own_reward_whatever_its_seat(tmp_path):
    smoke(tmp_path, *ECHO, "--team", "slider")
    replay = m.Batch(**parts(tmp_path)["replay"])
    miss = (2 * replay.action[:, 1, 0] + 0.1 - replay.obs[:, 1, 2]).abs()
    torch.testing.assert_close(replay.reward[:, 0], 1 - miss)


def test_episodes_of_different_lengths(tmp_path):
    results = smoke(tmp_path, *ECHO, "--env-kwargs", "steps=0", "--eval-episodes", 53)
    assert results["simulator"] == "pettingzoo"
    assert results["updates"] == (results["steps"] - 64) // 4
    assert len(parts(tmp_path)["replay"]["obs"]) == results["steps"]
    env, policy, total = m.make_env(setup(*ECHO)[0], steps=0), m.load_policy(tmp_path), 0
    for episode in range(53):
        obs, _ = env.reset(seed=2**31 + 100_003 + episode)
        while env.left:
            obs, rewards, *_ = env.step(policy(obs))
            total += rewards["slider"]
    assert results["agent_returns"]["slider"] == pytest.approx(total / 53, abs=1e-4)


@pytest.mark.parametrize(("opponent", "kept"), [("random", 1), ("learning", 3)])
def test_training_explores_and_keeps_the_best_policy_or_in_self_play_the_last(
    tmp_path, monkeypatch, opponent, kept
):
    scores, seen = [1, 5, 3, 2], []

    def check(envs, team, *rest):
        seen.append(team.net[0].weight.detach().clone())
        return np.full(4, scores[len(seen) - 1])

    monkeypatch.setattr(m, "play", check)
    flags = "--smoke --total-timesteps 400 --actor-learning-rate 1e-5 --exploration-noise 0.2"
    args = m.parse_args([*flags.split(), "--opponent", opponent, "--run-dir", str(tmp_path)])
    assert m.train(args)[1]["best_check_return"] == scores[kept]
    best = m.load_actors(tmp_path)
    assert [i for i, weight in enumerate(seen) if weight.equal(best.net[0].weight)] == [kept]
    replay = m.Batch(**parts(tmp_path)["replay"])
    action = replay.action[:, best.seats]
    assert (action - best(replay.obs).detach())[104:].std() == pytest.approx(0.2, rel=0.1)
    for early in (action[:64], action[64:100]):  # before learning, then to a quarter of the budget
        assert early.std() == pytest.approx(3**-0.5, rel=0.15)


def test_a_larger_budget_does_not_raise_the_learning_rates(tmp_path, monkeypatch):
    smoke(tmp_path, "--env-kwargs", "max_cycles=5", "--learning-rate", 0.002)
    rates, update = [], m.update

    def spy(batch, online, target, opponents, optimizer, tau):
        rates.append(optimizer.param_groups[0]["lr"])
        return update(batch, online, target, opponents, optimizer, tau)

    monkeypatch.setattr(m, "update", spy)
    m.main(["--resume", str(tmp_path), "--total-timesteps", "400"])
    assert rates == pytest.approx([0.002 * m.LAST_RATE] * 50)
    assert [row["step"] for row in metrics(tmp_path)] == ["100", "200", "300", "400"]


def test_local_critics_take_one_agents_input(tmp_path):
    smoke(tmp_path, "--critic", "local", "--eval-episodes", 1)
    assert parts(tmp_path)["online"]["critics.net.0.weight"].shape == (3, 16, 16 + 2)


def test_a_version_1_run_serves_as_the_opponent(tmp_path):
    stored = ROOT / "tests/stored_runs/v1/maddpg_mpe"
    smoke(tmp_path, "--opponent", stored)
    assert learners(tmp_path) == ["agent_0"]
    replay = m.Batch(**parts(tmp_path)["replay"])
    torch.testing.assert_close(replay.action[:, :3], m.load_actors(stored)(replay.obs))


def test_self_play_then_frozen_opponents(tmp_path, capsys):
    both, hunters, short = tmp_path / "both", tmp_path / "hunters", ["--env-kwargs", "max_cycles=5"]
    smoke(both, *short, "--opponent", "learning", "--hidden-size", 8)
    assert learners(both) == [*PREDATORS, "agent_0"]
    prey = m.load_actors(both)

    results = smoke(hunters, *short, "--opponent", both)
    assert learners(hunters) == PREDATORS
    m.main(["--evaluate", str(both), "--opponent", str(hunters)])  # its prey, their predators
    printed = table(capsys)
    assert printed["eval_return"] == printed["agent_0"]

    shutil.rmtree(both)
    m.main(["--evaluate", str(hunters)])
    assert float(table(capsys)["agent_0"]) == round(results["agent_returns"]["agent_0"], 2)
    m.main(["--resume", str(hunters), "--total-timesteps", "300"])
    replay = m.Batch(**parts(hunters)["replay"])
    torch.testing.assert_close(replay.action[:, 3], prey(replay.obs)[:, 3])

    smoke(tmp_path / "prey", *short, "--opponent", hunters)
    m.main(["--resume", str(tmp_path / "prey"), "--total-timesteps", "300"])
    assert learners(tmp_path / "prey") == ["agent_0"]
    m.main(["--evaluate", str(tmp_path / "prey"), "--opponent", "random"])
    assert "Scoring agent_0 on" in capsys.readouterr().out
    obs, _ = simple_tag_v4.parallel_env().reset(seed=0)
    policy = m.load_policy(tmp_path / "prey")
    alone = policy({"agent_0": obs["agent_0"]})
    assert alone["agent_0"].tolist() == policy(obs)["agent_0"].tolist()

    for flags, words in [
        (["--team", "adversary"], "did not train agent_0"),
        (["--env-kwargs", "num_obstacles=1"], "has other agents"),
        (["--team", "a"], "one side"),
    ]:
        with pytest.raises(m.UsageError, match=words):
            setup("--opponent", str(hunters), *flags)


def test_the_other_side_of_your_own_environment_learns_against_a_run(tmp_path):
    smoke(tmp_path / "a", *ECHO, "--team", "picker")
    smoke(tmp_path / "b", *ECHO, "--opponent", tmp_path / "a")
    assert learners(tmp_path / "b") == ["slider"]


def test_typed_env_kwargs_add_to_the_saved_ones(tmp_path):
    smoke(tmp_path, *ECHO, "--env-kwargs", "steps=3", "--env-kwargs", "terminate=False")
    args = m.parse_args(["--evaluate", str(tmp_path), "--env-kwargs", "steps=5"])
    assert args.env_kwargs == {"steps": 5, "terminate": False}


def test_an_environment_never_gets_a_nan_action():
    args, agents, *_ = setup(*ECHO)
    envs = m.make_envs(args, agents, 1)
    envs.reset(1, seed=0)
    with pytest.raises(FloatingPointError, match="actions are not finite"):
        envs.step(np.full((1, 2, 3), np.nan))


def test_a_run_that_failed_at_once_leaves_its_folder_free(tmp_path):
    with pytest.raises(SystemExit):
        smoke(tmp_path, *ECHO, "--env-kwargs", "flaw=nan")
    assert smoke(tmp_path, *ECHO)["updates"] > 0


@pytest.mark.parametrize(("game", "kept"), [("Signs", 3), ("Common", 5)])
def test_your_own_game_keeps_its_best_policy_only_if_all_get_one_reward(
    tmp_path, monkeypatch, game, kept
):
    """Otherwise it may be zero-sum, and then the mean return never rises."""
    play, scores = m.play, iter([5, 3])
    monkeypatch.setattr(m, "play", lambda *given: 0 * play(*given) + next(scores))
    args = m.parse_args(["--smoke", "--env-id", f"maddpg_games:{game}", "--run-dir", str(tmp_path)])
    assert m.train(args)[1]["best_check_return"] == kept
    best, online = (parts(tmp_path)[name] for name in ("best", "online"))
    assert best["net.0.weight"].equal(online["actors.net.0.weight"]) == (kept == 3)


def test_a_stop_saves_at_once_without_a_check(tmp_path, monkeypatch):
    monkeypatch.setattr(m, "play", None)
    monkeypatch.setattr(m, "update", lambda *_: signal.raise_signal(signal.SIGTERM) or {})
    with pytest.raises(SystemExit, match="143"):
        smoke(tmp_path)
    assert m.load_file(tmp_path / "checkpoint.pt")["state"]["steps"] == 68


def test_load_policy_names_an_environment_that_does_not_fit(tmp_path):
    smoke(tmp_path, *ECHO)
    for obs, words in [({"wolf": [0]}, "another environment"), ({"slider": [0]}, "observe 3")]:
        with pytest.raises(ValueError, match=words):
            m.load_policy(tmp_path)(obs)


def test_capture_video_with_messages_on_screen(tmp_path):
    task = ["--env-id", "simple_speaker_listener", "--env-kwargs", "max_cycles=3"]
    smoke(tmp_path, *task, "--capture-video")
    gif = Image.open(tmp_path / "policy.gif")
    assert gif.size == (700, 700) and gif.n_frames >= 12


@pytest.mark.slow
def test_render_in_a_window(tmp_path, xvfb, monkeypatch):
    monkeypatch.setenv("DISPLAY", xvfb)
    task = ["--env-id", "simple_speaker_listener", "--env-kwargs", "max_cycles=2"]
    command = [sys.executable, m.__file__, "--smoke", "--render", "--capture-video", *task]
    subprocess.run([*command, "--run-dir", tmp_path], check=True)
    assert (tmp_path / "policy.gif").is_file() and (tmp_path / "results.json").is_file()
