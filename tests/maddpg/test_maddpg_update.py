"""The networks, the replay and the update rule."""

import copy

import numpy as np
import pytest
import torch
from maddpg_toys import setup

import maddpg_mpe as m

DISCRETE = ["--env-kwargs", "continuous_actions=false"]
UNLIKE_AGENTS = [
    ["--env-id", "simple_world_comm", "--opponent", "learning"],
    ["--env-id", "simple_speaker_listener", *DISCRETE],
    ["--env-id", "maddpg_toys:Echo"],
]


def build(*flags, central=True):
    torch.manual_seed(0)
    _, agents, seats, opponents = setup(*flags)
    actors = m.Actors(agents, seats, 16)
    obs, next_obs = torch.randn(2, 32, len(agents), m.widths(agents)[0])
    action = m.joint_action(obs, actors, opponents, noise=0.3)
    reward = torch.randn(32, len(seats))
    batch = m.Batch(obs, action, reward, next_obs, torch.full_like(reward, 0.9))
    return m.Networks(actors, m.Critics(actors, 16, central)), opponents, batch


def touched(module):
    """For each agent: does any of its weights have a gradient?"""
    grads = [p.grad.flatten(1) for p in module.parameters()]
    return torch.cat(grads, dim=1).any(dim=1).tolist()


@pytest.mark.parametrize("flags", [[], DISCRETE, ["--env-id", "simple_adversary"], *UNLIKE_AGENTS])
def test_one_agents_losses_reach_only_its_own_weights(flags):
    online, _, batch = build(*flags)
    n = len(online.actors.seats)
    for i in range(n):
        online.zero_grad()
        m.actor_loss(batch, online)[:, i].mean().backward()
        assert touched(online.actors) == touched(online.critics) == [j == i for j in range(n)]


def test_actor_loss_is_the_critics_value_with_one_action_replaced():
    online, _, batch = build("--env-id", "simple_adversary")  # the learners are in seats 1 and 2
    loss, logits = m.actor_loss(batch, online), online.actors.logits(batch.obs)
    for i, seat in enumerate([1, 2]):
        action = batch.action.clone()
        action[:, seat] = logits[:, i].tanh()
        penalty = m.LOGIT_PENALTY * logits[:, i].square().mean(dim=1)
        torch.testing.assert_close(loss[:, i], penalty - online.critics(batch.obs, action)[:, i])


@pytest.mark.parametrize("central", [True, False])
def test_who_sees_what(central):
    online, _, batch = build("--env-id", "simple_adversary", central=central)
    obs, action = batch.obs.requires_grad_(), batch.action.requires_grad_()
    for i, seat in enumerate([1, 2]):
        own = [j == seat for j in range(3)]
        (grad,) = torch.autograd.grad(online.actors(obs)[:, i].sum(), obs)
        assert grad.any(dim=(0, 2)).tolist() == own
        for grad in torch.autograd.grad(online.critics(obs, action)[:, i].sum(), [obs, action]):
            assert grad.any(dim=(0, 2)).tolist() == ([True] * 3 if central else own)


def test_td_target_asks_the_target_networks_about_the_next_state():
    target, nobody, batch = build("--env-id", "simple_spread")
    batch.discount[:5] = 0
    value = target.critics(batch.next_obs, target.actors(batch.next_obs))
    y = m.td_target(batch, target, nobody)
    torch.testing.assert_close(y[:5], batch.reward[:5])
    torch.testing.assert_close(y[5:], (batch.reward + 0.9 * value)[5:])


def test_update_moves_each_network_by_its_own_loss_and_the_targets_by_tau():
    online, nobody, batch = build("--env-id", "simple_spread")
    target = copy.deepcopy(online)
    for weight in target.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    old, old_target = copy.deepcopy(online), copy.deepcopy(target)
    error = old.critics(batch.obs, batch.action) - m.td_target(batch, old_target, nobody)
    grads = torch.autograd.grad(m.actor_loss(batch, old).mean(), list(old.actors.parameters()))
    grads += torch.autograd.grad(error.square().mean(), list(old.critics.parameters()))
    for weight in online.parameters():
        weight.grad = torch.ones_like(weight)  # left over from an earlier update

    m.update(batch, online, target, nobody, torch.optim.SGD(online.parameters(), lr=1), tau=0.25)
    networks = [network.parameters() for network in (online, old, target, old_target)]
    for grad, new, before, follower, follower_before in zip(grads, *networks, strict=True):
        torch.testing.assert_close(new, before - grad)
        torch.testing.assert_close(follower, 0.75 * follower_before + 0.25 * new)


@pytest.mark.parametrize("flags", UNLIKE_AGENTS)
@pytest.mark.parametrize("noise", [None, 0.5])
def test_padding_never_leaks_into_an_action(flags, noise):
    online, _, batch = build(*flags)
    actors, env = online.actors, m.make_env(setup(*flags)[0])
    assert not actors.used.all()
    actors.net[-1].bias.data[~actors.used] = 1e3  # padding would win any argmax
    for team in (actors, m.Team(actors.agents, actors.seats.tolist())):
        action = team(batch.obs, noise).detach()
        assert not action[:, ~actors.used].any()
        for agent, rows in zip(team.members, action.transpose(0, 1).numpy(), strict=True):
            assert all(env.action_space(agent.name).contains(agent.to_env(row)) for row in rows)
            if agent.kind == "discrete":
                np.testing.assert_allclose(rows.max(axis=1), 1, atol=1e-6)
                np.testing.assert_allclose(rows.sum(axis=1), 1, atol=1e-6)


@pytest.mark.parametrize("flags", [[], DISCRETE])
def test_only_the_learners_explore_and_only_when_asked(flags):
    online, _, batch = build(*flags)
    frozen = m.Actors(online.actors.agents, [3], 8)
    noises = None, None, 0.3
    greedy, again, noisy = (m.joint_action(batch.obs, online.actors, frozen, n) for n in noises)
    assert torch.equal(greedy, again)
    assert ((greedy - noisy).abs() > 0.01).any(dim=(0, 2)).tolist() == [True, True, True, False]


def test_an_agent_moves_and_speaks_in_one_action():
    agent = setup("--env-id", "simple_reference")[1][0]
    action = agent.to_env(np.float32([-0.5, 0.25, 1, -1, 0, *[-1] * 7]))
    assert action.tolist() == [0, 0.5, 0, 0, 0.25, 1, 0, 0.5, *[0] * 7]


def test_replay_keeps_the_newest_rows_whole_and_in_order():
    online, _, batch = build()
    replay, restored = m.ReplayBuffer(40, online.actors), m.ReplayBuffer(40, online.actors)
    replay.add(batch)
    assert torch.isin(replay.sample(200).reward, batch.reward).all()  # no row that is still empty
    replay.add(m.Batch(*(field + 100 for field in batch)))
    restored.load_state_dict(replay.state_dict())
    for field, kept in zip(batch, restored.state_dict().values(), strict=True):
        assert torch.equal(kept, torch.cat([field[-8:], field + 100]))
