"""The environments that users bring: masks, agents that finish early, any space, any units."""

import copy
import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from maddpg_games import SIGHTS, Masked, Signs
from maddpg_toys import parts, setup, smoke

import maddpg_mpe as m


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setattr(m.Run, "draw_curves", lambda run: None)


def game(name, **kwargs):
    return ["--env-id", f"maddpg_games:{name}", "--env-kwargs", json.dumps(kwargs)]


def learn(folder, *flags, steps=2000):
    """Each agent's return after a short run, with the learning rates that a user would get."""
    pace = ["--total-timesteps", steps, "--check-every", steps, "--num-envs", 16]
    pace += ["--learning-starts", 480]  # enough random play to have tried every action
    results = smoke(folder, *flags, *pace, "--hidden-size", 64, "--eval-episodes", 30)
    return list(results["agent_returns"].values())


def experience(folder, *flags):
    """A smoke run's replay, and new networks for it."""
    smoke(folder, *flags)
    args, agents, seats, nobody = setup(*flags)
    torch.manual_seed(0)
    actors = m.Actors(agents, seats, 16, args.share_weights)
    online = m.Networks(actors, m.Critics(actors, 16, central=True))
    return m.Batch(**parts(folder)["replay"]), online, nobody


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "best"),
    [
        (game("Masked", place="info"), [2, 2]),
        (game("Masked", place="dict"), [2, 2]),
        (game("Signs", lives=[1, 3]), [1, 3]),
        ([*game("Masked", place="wrapped", lives=[3, 1], cut=True), "--share-weights"], [3, 1]),
        (game("Signs", sight="discrete"), [2, 2]),
        (game("Signs", sight="grid"), [2, 2]),
        (game("Signs", sight="dict"), [2, 2]),
    ],
)
def test_the_best_return_is_reached(tmp_path, flags, best):
    assert learn(tmp_path, *flags) == best


@pytest.mark.slow
@pytest.mark.parametrize("units", [{}, {"scale": 1000}, {"scale": 1e-3, "shift": 0.02}])
def test_sliders_that_finish_early_are_solved_in_any_units(tmp_path, units):
    returns = learn(tmp_path, *game("Aim", lives=[1, 2], **units), steps=2800)
    assert returns == pytest.approx([1, 2], rel=0.15)


@pytest.mark.parametrize("place", ["info", "dict", "wrapped"])
def test_an_illegal_action_is_in_no_replay_target_or_loss(tmp_path, place):
    batch, online, nobody = experience(tmp_path, *game("Masked", place=place, cut=True))
    legal, next_legal = batch.obs[..., -3:] > 0, batch.next_obs[..., -3:] > 0
    assert (legal.sum(dim=2) == 2).all() and (next_legal.sum(dim=2) == 2).all()
    assert not batch.action[~legal].any()

    online.actors.net[-1].bias.data[:, 0] = 30  # it would always take action 0 if it could
    asked = []
    online.critics.register_forward_pre_hook(lambda critics, inputs: asked.append(inputs[-1]))
    m.td_target(batch, online, nobody)
    m.actor_loss(batch, online)
    for action, allowed in zip(asked, (next_legal, legal), strict=True):
        assert not action[~allowed].any() and (action.sum(dim=2) > 0.99).all()


def test_load_policy_heeds_a_mask_in_the_infos_and_insists_on_them(tmp_path):
    smoke(tmp_path, *game("Masked", place="info"))
    env, policy = Masked("info"), m.load_policy(tmp_path)
    for seed in range(20):
        obs, infos = env.reset(seed=seed)
        assert all(action != env.signs[name] for name, action in policy(obs, infos).items())
    with pytest.raises(m.UsageError, match=r"policy\(obs, infos\)"):
        policy(obs)


@pytest.mark.parametrize("cut", [False, True])
def test_an_agent_that_finishes_is_gone_from_replay_but_a_time_limit_bootstraps(tmp_path, cut):
    batch, *_ = experience(tmp_path, *game("Aim", lives=[1, 3], cut=cut))
    rounds = m.Batch(*(field[:192].unflatten(0, (-1, 3, 4)) for field in batch))
    first, later = (m.Batch(*(f[:, at, :, 0] for f in rounds)) for at in (0, slice(1, 3)))
    assert (first.discount > 0).unique().tolist() == [cut]
    assert first.next_obs.any(dim=-1).unique().tolist() == [cut]
    assert not any(field.any() for field in later)
    assert (rounds.discount[:, :2, :, 1] > 0).all() and rounds.action[..., 1, :].all()


@pytest.mark.parametrize("flags", [[], ["--share-weights"]])
def test_an_agent_that_has_finished_adds_nothing_to_a_loss(tmp_path, flags):
    batch, online, nobody = experience(tmp_path, *game("Aim", lives=[1, 3]), *flags)
    batch = m.Batch(*(field[~batch.obs[:, 0].any(dim=1)] for field in batch))
    assert not m.actor_loss(batch, online)[:, 0].any()

    def weights_after(batch):
        networks = copy.deepcopy(online)
        optimizer = torch.optim.SGD(networks.parameters(), lr=1)
        m.update(batch, networks, copy.deepcopy(online), nobody, optimizer, tau=0.1)
        return torch.nn.utils.parameters_to_vector(networks.parameters())

    usual = weights_after(batch)
    assert usual.equal(weights_after(batch._replace(reward=batch.reward + torch.tensor([9, 0]))))
    assert not usual.equal(weights_after(batch._replace(reward=batch.reward + 9)))


@pytest.mark.parametrize("sight", SIGHTS)
def test_a_saved_policy_flattens_as_gymnasium_does(tmp_path, sight):
    smoke(tmp_path, *game("Signs", sight=sight), "--total-timesteps", 80)
    agents, space = m.load_actors(tmp_path).agents, SIGHTS[sight][0]
    space.seed(0)
    for obs in (space.sample() for _ in range(20)):
        row = m.pad({"player_1": obs}, agents)[0][1]
        np.testing.assert_array_equal(row[:-3], spaces.flatten(space, obs))
    assert list(m.load_policy(tmp_path)({"player_1": obs})) == ["player_1"]


@pytest.mark.parametrize("share", [False, True])
def test_standard_features_are_the_same_in_any_units_and_skip_who_has_finished(share):
    agents = setup(*game("Signs"))[1]
    torch.manual_seed(0)
    obs = torch.cat([torch.randn(400, 2, 3), torch.ones(400, 2, 3)], dim=2)
    obs[..., 2] = torch.tensor([0.1, 0.7])  # which agent it is
    seen = []
    for scale, shift in [(1, 0), (1000, 5000), (1e-6, 0), (1, 20_000)]:
        mine, features = obs.clone(), m.Standard(agents, share)
        mine[..., :3] = mine[..., :3] * scale + shift
        mine[::2, 0] = 0
        for chunk in mine.split(100):
            features(chunk)
        seen.append(features.eval()(mine)[0])
        torch.testing.assert_close(seen[-1][..., :2], seen[0][..., :2], atol=0.1, rtol=0)
    assert not seen[0][::2, 0].any()
    assert seen[0][1::2, :, :2].std() == pytest.approx(1, abs=0.1)
    assert (abs(seen[0][1, 0, 2] - seen[0][1, 1, 2]) > 1) == share


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (game("Unfit", flaw="late"), "player_1 arrived in mid-episode"),
        (game("Unfit", flaw="unseen"), "turn-based"),
        (game("Unfit", flaw="waits"), "turn-based"),
        (game("Unfit", flaw="short"), "3 entries in its action_mask"),
        (game("by_turns"), "turn-based"),
        (["--env-id", "pettingzoo.classic:tictactoe_v3"], "turn-based"),
    ],
)
def test_refusals(tmp_path, capsys, flags, words):
    with pytest.raises(SystemExit, match=r"^2$"):
        smoke(tmp_path, *flags)
    assert words in capsys.readouterr().err


def test_a_saved_policy_plays_a_game_whose_agents_finish_early(tmp_path):
    smoke(tmp_path, *game("Signs", lives=[1, 3]), "--total-timesteps", 80)
    env, policy = Signs(lives=[1, 3]), m.load_policy(tmp_path)
    obs, infos = env.reset(seed=0)
    while env.agents:
        obs, *_, infos = env.step(policy({name: obs[name] for name in env.agents}, infos))
    assert env.time == 3


def test_walkers_that_fall(tmp_path):
    pytest.importorskip("Box2D")
    walkers = ["--env-id", "pettingzoo.sisl:multiwalker_v10", "--eval-episodes", 1]
    flags = ["--env-kwargs", "terminate_on_fall=false", "--num-envs", 1, "--check-every", 1000]
    smoke(tmp_path, *walkers, *flags, "--learning-starts", 380, "--total-timesteps", 400)
    playing = parts(tmp_path)["replay"]["obs"].any(dim=2).sum(dim=1)
    assert 3 in playing and 2 in playing
