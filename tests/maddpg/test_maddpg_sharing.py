"""--share-weights, and the features that it brings to simple_spread."""

import json

import numpy as np
import pytest
import torch
from maddpg_toys import parts, setup, smoke
from mpe2 import simple_spread_v4
from torch.utils.flop_counter import FlopCounterMode

import maddpg_mpe as m

SPREAD = ["--env-id", "simple_spread", "--share-weights"]


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setattr(m.Run, "draw_curves", lambda run: None)


def build(n, central=True):
    """New shared networks for a team of n, and some of its observations and actions."""
    args, agents, seats, _ = setup(*SPREAD, "--env-kwargs", f"N={n}")
    torch.manual_seed(0)
    actors = m.Actors(agents, seats, 16, args.share_weights, args.features)
    obs = torch.as_tensor(m.Spread(N=n).reset(8, seed=0))
    obs[..., :2] = torch.randn(8, n, 2)
    return m.Networks(actors, m.Critics(actors, 16, central)), obs, torch.rand(8, n, 2)


def test_each_kind_of_agent_has_one_actor_and_one_critic(tmp_path):
    smoke(tmp_path / "a", "--share-weights", "--opponent", "learning")  # three predators, a prey
    assert {len(weight) for weight in parts(tmp_path / "a")["online"].values()} == {2}
    action = m.load_actors(tmp_path / "a")(torch.ones(1, 4, 16))[0]
    assert [row.equal(action[0]) for row in action] == [True, True, True, False]

    smoke(tmp_path / "b", "--opponent", tmp_path / "a")  # its prey, against separate predators
    m.main(["--resume", str(tmp_path / "b"), "--total-timesteps", "240"])
    replay = m.Batch(**parts(tmp_path / "b")["replay"])
    prey = m.load_actors(tmp_path / "a")(replay.obs)[:, 3]
    torch.testing.assert_close(replay.action[:, 3], prey)


@pytest.mark.parametrize("central", [True, False])
def test_a_pooled_critic_sees_every_other_agent_in_no_order(central):
    online, obs, action = build(4, central)
    q = online.critics(obs, action.requires_grad_())
    (slope,) = torch.autograd.grad(q[:, 0].sum(), action)
    assert slope.any(dim=(0, 2)).tolist() == [True, *[central] * 3]
    order = [2, 0, 3, 1]
    torch.testing.assert_close(online.critics(obs[:, order], action[:, order]), q[:, order])


def test_a_pooled_critic_takes_its_own_action_from_own_alone():
    online, obs, action = build(4)
    own = torch.rand_like(action)
    for i in range(4):
        swapped = action.clone()
        swapped[:, i] = own[:, i]
        expected = online.critics(obs, swapped)[:, i]
        torch.testing.assert_close(online.critics(obs, action, own)[:, i], expected)


@pytest.mark.parametrize(("n", "continuous"), [(1, True), (2, True), (12, True), (3, False)])
def test_the_saved_policy_is_indifferent_to_the_order_of_landmarks_and_mates(
    tmp_path, n, continuous
):
    kwargs = {"N": n, "continuous_actions": continuous, "max_cycles": 3}
    smoke(tmp_path, *SPREAD, "--env-kwargs", json.dumps(kwargs), "--total-timesteps", 80)
    env, policy = simple_spread_v4.parallel_env(**kwargs), m.load_policy(tmp_path)
    rng = np.random.default_rng(0)
    for seed in range(10):
        seen = env.reset(seed=seed)[0]["agent_0"]
        points = seen.reshape(-1, 2).copy()
        rng.shuffle(points[2 : 2 + n])
        rng.shuffle(points[2 + n : 1 + 2 * n])
        (shuffled,) = policy({env.agents[-1]: points.ravel()}).values()
        np.testing.assert_allclose(shuffled, policy({"agent_0": seen})["agent_0"], atol=1e-5)


def test_a_turned_world_turns_the_forces_and_keeps_the_values():
    online, obs, action = build(4)
    by = torch.tensor(0.6 + 0.8j)
    turned = m.turn(obs.unflatten(2, (-1, 2)), by).flatten(2)
    torch.testing.assert_close(online.actors.logits(turned), m.turn(online.actors.logits(obs), by))
    values = online.critics(turned, m.turn(action, by))
    torch.testing.assert_close(values, online.critics(obs, action))


def test_an_agent_faces_the_landmark_that_is_free_and_not_the_nearest():
    worlds = m.Spread(N=2)
    worlds.reset(1, seed=0)
    worlds.pos[0], worlds.landmarks[0] = [0, 0.3], [0.3, 0.5j]
    _, heading = build(2)[0].actors.features(torch.as_tensor(worlds.observe()))
    assert heading[0, 0] == 1j


@pytest.mark.parametrize("kwarg", ["num_agent_neighbors=1", "radius=0.5"])
def test_where_the_layout_differs_the_features_stay_raw(tmp_path, kwarg):
    smoke(tmp_path, *SPREAD, "--env-kwargs", kwarg, "max_cycles=3", "--total-timesteps", 80)
    assert type(m.load_actors(tmp_path).features) is m.Features


def test_the_networks_arithmetic_grows_no_faster_than_the_square_of_the_team():
    def flops(n):
        online, obs, action = build(n)
        with FlopCounterMode(display=False) as counter:
            online.critics(obs, action, online.actors(obs))
        return counter.get_total_flops()

    assert 0 < flops(30) <= 9 * flops(10)


@pytest.mark.slow
def test_six_agents_learn_to_spread(tmp_path):
    flags = ["--env-kwargs", "N=6", "--total-timesteps", "64000", "--eval-episodes", "50"]
    m.main([*SPREAD, *flags, "--run-dir", str(tmp_path)])
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["eval_return"] > -21 and results["random_return"] < -35
