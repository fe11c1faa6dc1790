"""Whole runs, on the games that users bring."""

import shutil
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from maddpg_helpers import Flawed, call, flawed, game, mpe, parts, replay, sides, smoke, task_of
from PIL import Image
from trainers import edited, logged_steps, read_json, weights

import maddpg_mpe as m
from rigs.maddpg_games import SIGHTS, Signs


@pytest.mark.parametrize("cut", [False, True])
def test_an_agent_that_leaves_is_gone_but_a_time_limit_bootstraps(tmp_path, cut):
    smoke(tmp_path, *game(lives=[1, 3], cut=cut))
    rounds = m.Batch(*(x[:96].unflatten(0, (8, 3, 4)) for x in replay(tmp_path)))
    assert (rounds.discount[:, 0, :, 0] == 0.98 * cut).all()
    assert not any(x[:, 1:, :, 0].any() for x in rounds[1:])
    assert (rounds.discount[:, :2, :, 1] == 0.98).all()
    assert rounds.next_obs[:, 0, :, 1].equal(rounds.obs[:, 1, :, 1])
    right = rounds.action[:, 0, :, 0].argmax(-1) == rounds.obs[:, 0, :, 0].argmax(-1)
    assert rounds.reward[:, 0, :, 0].equal(right.double())


@pytest.mark.parametrize("sight", SIGHTS)
def test_observations_are_flattened_as_gymnasium_does(sight):
    agents, space = task_of(*game(sight=sight)).agents, SIGHTS[sight][0]
    space.seed(0)
    for obs in (space.sample() for _ in range(10)):
        assert (m.pad(agents, {"player_1": obs}, {})[0][1] == spaces.flatten(space, obs)).all()


def test_load_policy_needs_no_game_and_heeds_masks_and_leavers(tmp_path, monkeypatch):
    smoke(tmp_path, *game(mask="info", hands=["multi", "pick"], lives=[1, 9]))
    monkeypatch.setattr(m, "make_env", None)
    env, policy = Signs(["multi", "pick"], mask="info", lives=[1, 9]), m.load_policy(tmp_path)
    obs, infos = env.reset(seed=0)
    with pytest.raises(ValueError, match=r"policy\(obs, infos\)"):
        policy(obs)
    while env.agents:
        actions = policy({name: obs[name] for name in env.agents}, infos)
        assert infos["player_1"]["action_mask"][actions["player_1"] + 1]
        obs, *_, infos = env.step(actions)


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        (game("Reach"), 5),
        (game(hands=["slide", "slide"]), 3),
        ([*game("Reach"), "--opponent", "learning"], 3),
    ],
)
def test_the_best_policy_is_kept_unless_learners_may_be_rivals(tmp_path, monkeypatch, flags, kept):
    scores = iter([5, 3, 0, 0])
    play = m.play

    def scripted(*words, **options):
        score, episodes = next(scores), play(*words, **options)
        for episode in episodes:
            episode.returns[:] = score
            episode.rewards = [episode.returns]
        return episodes

    monkeypatch.setattr(m, "play", scripted)
    monkeypatch.setattr(m, "find_offset", lambda *_: ([0], 0))
    assert smoke(tmp_path, *flags, "--check-every", 80)["best_check_return"] == kept
    best, online = (parts(tmp_path)[x]["team.actors.0.weight"] for x in ("policy", "online"))
    assert best.equal(online) == (kept == 3)


def test_a_resume_checks_on_the_same_episodes_and_keeps_its_low_rates(tmp_path):
    smoke(tmp_path, *(task := game("Reach")), "--eval-episodes", 9)
    twin = shutil.copytree(tmp_path, tmp_path / "twin")
    for folder, episodes in (tmp_path, "9"), (twin, "2"):
        call("--resume", folder, *task, "--total-timesteps", 120, "--eval-episodes", episodes)
    mine, theirs = (read_json(x / "results.json")["best_check_return"] for x in (tmp_path, twin))
    assert mine == theirs and logged_steps(twin) == [100, 120]
    assert parts(twin)["Adam"]["param_groups"][0]["lr"] == pytest.approx(0.05 * 8e-3)


def test_frozen_opponents_are_copied_and_import_nothing(tmp_path, capsys):
    both, one, task = tmp_path / "both", tmp_path / "one", game(hands=["slide", "slide"])
    smoke(both, *task, "--opponent", "learning", "--share-weights", "--hidden-size", 8)
    frozen = m.load_players(both).team
    results = smoke(one, *task, "--opponent", both, "--team", "player_1")
    assert str(tmp_path).encode() not in (one / "policy.pt").read_bytes()
    m.main(["--evaluate", str(both), *task, "--opponent", str(one)])
    assert "Scoring player_0\n" in capsys.readouterr().out
    smoke(tmp_path / "other", *task, "--opponent", one)
    assert m.load_players(tmp_path / "other").seats == [0]
    with pytest.raises(m.UsageError, match="player_0 was not trained"):
        sides(*task, "--opponent", str(one), "--team", "player_1")
    with pytest.raises(m.UsageError, match="has other agents"):
        sides(*mpe("simple"), "--opponent", str(one))
    for flags, words in ([], "add --env-id"), ([*task, "--opponent", "random"], "with --team"):
        with pytest.raises(SystemExit):
            m.main(["--evaluate", str(both), *flags])
        assert words in capsys.readouterr().err

    shutil.rmtree(both)
    m.main(["--evaluate", str(one), *task])
    assert f"{results['agent_returns']['player_0']:,.6g}" in capsys.readouterr().out
    call("--resume", one, *task, "--total-timesteps", 120)
    batch = replay(one)
    torch.testing.assert_close(batch.action[:, 0], frozen(batch.obs, batch.legal)[:, 0])


def test_ordinary_layers_work_and_an_edited_network_is_refused(tmp_path, capsys):
    first = "        Linears(kinds, inputs, hidden),\n"
    mine = edited("maddpg_mpe", tmp_path, {first: f"{first}nn.LayerNorm(hidden), nn.Dropout(),\n"})
    smoke(tmp_path / "a", *game(), script=mine)
    assert (parts(tmp_path / "a")["online"]["critics.net.1.weight"] != 1).any()
    policy, (obs, _) = mine.load_policy(tmp_path / "a"), Signs().reset(seed=0)
    assert len({policy(obs)["player_1"].item() for _ in range(5)}) == 1

    smoke(tmp_path / "b", *game())
    for layer, flag in ("nn.ReLU", "--evaluate"), ("nn.SiLU", "--resume"):
        mine = edited("maddpg_mpe", tmp_path, {layer: "nn.Tanh"})
        with pytest.raises(SystemExit, match=r"^2$"):
            mine.main([flag, str(tmp_path / "b"), *game()])
        assert "script.py" in capsys.readouterr().err


def test_a_game_that_ignores_its_seed_repeats_and_every_copy_is_closed(tmp_path, capsys):
    Flawed.opened = 0
    results = [smoke(tmp_path / name, *flawed("careless")) for name in "ab"]
    assert weights(tmp_path / "a/policy.pt").equal(weights(tmp_path / "b/policy.pt"))
    capsys.readouterr()
    m.main(["--evaluate", str(tmp_path / "a"), *flawed("careless")])
    assert f"{results[0]['eval_return']:,.6g}" in capsys.readouterr().out and Flawed.opened == 0


def test_a_module_in_the_current_folder_whose_agent_has_dollars_in_its_name(tmp_path, monkeypatch):
    (tmp_path / "my_bids.py").write_text("from maddpg_helpers import Flawed as parallel_env")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    m.main(["--smoke", "--env-id", "my_bids:", "--env-kwargs", "flaw=dollars", "--run-dir", "a"])
    assert "return_bid_$5_$10" in (tmp_path / "a/metrics.csv").read_text()
    assert Image.open(tmp_path / "a/curves.png").width > 500


def test_env_kwargs():
    words = ["cut=True", "sight=dict", '{"lives": [1, 2]}']
    args = m.parse_args([*game(mask=""), "--env-kwargs", *words])
    assert args.env_kwargs == {"mask": "", "cut": True, "sight": "dict", "lives": [1, 2]}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--env-id", "simple_tag_v1"], "simple_spread"),
        (["--env-id", "no_such_module:env"], "No module named"),
        (["--env-id", "pettingzoo.classic:tictactoe_v3"], "turn-based"),
        (["--env-id", "gymnasium:CartPole-v1"], "a part for each agent"),
        (["--env-kwargs", "N=4"], "unexpected keyword argument 'N'"),
        (["--env-kwargs", "[1]"], "KEY=VALUE"),
        ([*game(), "--team", "wolf"], "player_0"),
        ([*game(), "--opponent", "rnadom"], "rnadom"),
        ([*game(), "--total-timesteps", 64], "before learning starts"),
        (flawed("nameless"), "possible_agents"),
        (flawed("no infos"), "(observations, infos)"),
        ([*flawed("photo"), "--max-inputs", 40_000, "--buffer-size", 1e5], "64 GB"),
        (flawed("text"), "of fixed size"),
        (flawed("unbounded"), "bounded"),
        *((flawed(x), "does not fit its space") for x in ("short", "short mask")),
        *((flawed(x), "must act at every step") for x in ("late", "unseen", "waits")),
        *((flawed(x), "the environment gave") for x in ("nan", "inf")),
    ],
)
def test_refusals(tmp_path, capsys, flags, words):
    with pytest.raises(SystemExit, match=r"^2$"):
        smoke(tmp_path, *flags)
    assert words in capsys.readouterr().err.splitlines()[-1]


def test_a_game_never_gets_a_nan_action():
    envs = m.Copies(m.parse_args(game()), task_of(*game()).agents, 1)
    envs.reset(0, 1)
    with pytest.raises(SystemExit, match="NaN"):
        envs.step(np.full((1, 2, 3), np.nan))


@pytest.mark.slow
def test_a_window_and_a_gif_with_messages(tmp_path, xvfb, monkeypatch):
    monkeypatch.setenv("DISPLAY", xvfb)
    smoke(tmp_path, *mpe("simple_speaker_listener", max_cycles=3), "--render", "--capture-video")
    assert Image.open(tmp_path / "policy.gif").n_frames >= 8
