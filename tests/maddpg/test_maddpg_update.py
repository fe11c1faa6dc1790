"""The networks, the replay and the update rule."""

import copy
from functools import partial

import pytest
import torch
from maddpg_helpers import build, game, loss_inputs, mpe, smoke, task_of
from torch.testing import assert_close

import maddpg_mpe as m


def touched(module):
    return torch.cat([p.grad.flatten(1) for p in module.parameters()], 1).any(dim=1).tolist()


@pytest.mark.parametrize(
    ("flags", "loss"),
    [
        (mpe("simple_adversary"), m.actor_loss),
        (game(hands=["multi", "pick"]), partial(m.choice_loss, warm_up=1)),
    ],
)
def test_a_loss_reaches_only_its_own_agents_actor(flags, loss):
    online, batch = build(*flags)
    for i in range(2):
        online.zero_grad()
        loss(*loss_inputs(online, batch))[:, i].mean().backward()
        assert touched(online.team) == [j == i for j in range(2)]


def test_in_a_mixed_team_a_picker_weighs_its_legal_options_and_a_slider_climbs_its_value():
    online, batch = build(*game(mask="info"))
    seen = online.team.see(batch.obs, batch.legal)
    logits, legal = online.team.logits(seen), batch.legal

    def value(seat, own):
        action = batch.action.clone()
        action[:, seat] = own
        return online.critics(seen, action)[:, seat]

    values = torch.stack([value(0, x) for x in torch.eye(3)], 1)[legal[:, 0]].view(32, 2).detach()
    spread = values.std(dim=1, correction=0, keepdim=True)
    wanted = (values / spread / m.TEMPERATURE).softmax(dim=1)
    own = logits[:, 0][legal[:, 0]].view(32, 2)
    copying = -spread[:22].mean() * wanted * own.log_softmax(dim=1)
    picker = 0.25 * copying + 0.75 * (1e-3 * own.square() / 2 - own.softmax(dim=1) * values)
    slider = 1e-3 * (logits * legal)[:, 1].square().mean(dim=1)
    slider = slider - value(1, logits[:, 1].tanh() * legal[:, 1])
    loss = (picker[:22].sum(dim=1).mean() + slider.mean()) / 2  # 22 rows of 3 options: 2 batches
    slopes = torch.autograd.grad(loss, [*online.team.parameters()])
    m.update(batch, online, online, torch.optim.SGD(online.parameters(), lr=0), warm_up=0.25)
    for slope, weight in zip(slopes, online.team.parameters(), strict=True):
        assert_close(weight.grad, slope)


def test_an_actor_takes_a_rare_large_gain_that_only_its_critic_sees_coming(monkeypatch):
    online, batch = build(*game(hands=["pick", "pick"]))
    values = torch.zeros(22, 2, 3)
    values[:, :, 0] = torch.tensor([10.0] * 5 + [-1.0] * 17)[:, None]
    monkeypatch.setattr(m, "option_values", lambda *_: values)
    logits = torch.zeros(3, requires_grad=True)
    monkeypatch.setattr(online.team, "logits", lambda seen: logits.expand(22, 2, 3))
    m.choice_loss(*loss_inputs(online, batch), warm_up=0).mean().backward()
    assert logits.grad.argmin() == 0


@pytest.mark.parametrize(
    ("flags", "first"),
    [(game("Delay", bait=0), 0.9), (game(hands=["pick", "pick"]), 0.98), (game("Reach"), 0.98)],
)
def test_only_a_discrete_team_with_rare_rewards_warms_up(flags, first, tmp_path, monkeypatch):
    update, gammas = m.update, []

    def spy(batch, *rest):
        gammas.append(batch.discount.max().item())
        return update(batch, *rest)

    monkeypatch.setattr(m, "update", spy)
    budget = ["--total-timesteps", 400, "--learning-starts", 128, "--train-frequency", 16]
    smoke(tmp_path, *flags, *budget, "--max-episode-steps", 40)
    assert [gammas[0], gammas[-1]] == pytest.approx([first, 0.98])


def test_an_option_replaces_only_its_own_choice_of_a_multidiscrete_action():
    online, batch = build(*game(hands=["multi", "multi"]))
    seen = online.team.see(batch.obs, batch.legal)
    values = m.option_values(seen, batch.action, online)
    for option in range(7):
        own = batch.action.clone()
        own[..., slice(3) if option < 3 else slice(3, 7)] = 0
        own[..., option] = 1
        assert_close(values[..., option], online.critics(seen, batch.action, own))


@pytest.mark.parametrize(("critic", "share"), [("central", 0), ("central", 1), ("local", 1)])
def test_who_sees_what(critic, share):
    flags = ["--critic", critic, *["--share-weights"] * share]
    online, batch = build(*mpe("simple_adversary"), *flags)  # the learners are in seats 1 and 2
    seen, action = batch.obs.requires_grad_(), batch.action.requires_grad_()
    assert len(online.team.actors[0].weight) == 2 - share
    for i, seat in enumerate([1, 2]):
        own = [j == seat for j in range(3)]
        (slope,) = torch.autograd.grad(online.team.logits(seen)[:, i].sum(), seen)
        assert slope.any(dim=(0, 2)).tolist() == own
        for slope in torch.autograd.grad(online.critics(seen, action)[:, i].sum(), [seen, action]):
            assert slope.any(dim=(0, 2)).tolist() == ([True] * 3 if critic == "central" else own)
        swapped = action.detach().clone()
        swapped[:, seat] = 0.3
        given = online.critics(seen, action, torch.full((32, 2, 2), 0.3))
        assert_close(given[:, i], online.critics(seen, swapped)[:, i])
    if share:
        order = [0, 2, 1]
        q = online.critics(seen[:, order], action[:, order])
        assert_close(q, online.critics(seen, action).flip(1))


def test_an_update_follows_each_loss_and_skips_an_agent_that_has_left():
    online, batch = build(*game("Reach"))
    batch.legal[:9, 0], batch.reward[:9, 0] = False, 1e6
    old, target = copy.deepcopy(online), copy.deepcopy(online)
    for weight in target.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    old_target, after = copy.deepcopy(target), (batch.next_obs, batch.next_legal)
    y = batch.reward + 0.9 * target.critics(target.team.see(*after), target.team(*after))
    seen = old.team.see(batch.obs, batch.legal)
    error = old.critics(seen, batch.action) - y.detach()
    loss = m.actor_loss(*loss_inputs(old, batch))
    assert not loss[:9, 0].any()
    slopes = torch.autograd.grad(loss.mean(), [*old.team.parameters()])
    td_loss = (error * batch.legal[..., 0]).square().mean()
    slopes += torch.autograd.grad(td_loss, [*old.critics.parameters()])

    m.update(batch, online, target, torch.optim.SGD(online.parameters(), lr=1), warm_up=0)
    m.follow(target, online, tau=0.25)
    networks = [x.parameters() for x in (online, old, target, old_target)]
    for slope, new, before, follower, earlier in zip(slopes, *networks, strict=True):
        assert_close(new, before - slope)
        assert_close(follower, 0.75 * earlier + 0.25 * new)


@pytest.mark.parametrize("place", ["info", "dict", "wrapped"])
def test_no_action_is_masked_or_padding(place):
    hands = ["pick", "pick" if place == "dict" else "multi"]
    online, batch = build(*game(mask=place, hands=hands))
    assert (batch.legal[..., :3].sum(dim=2) == 2).all()
    online.team.actors[-1].bias.data[:, [0, -1]] = 30  # these would win, if they could
    greedy, noisy = (online(batch.obs, batch.legal, noise) for noise in (None, 0.5))
    for action in batch.action, greedy, noisy:
        assert not action[~batch.legal].any() and (action[..., :3].sum(dim=2) == 1).all()


def test_replay_keeps_the_newest_rows_and_gives_rewards_alike_in_any_units():
    batch, samples = build(*game("Reach"))[1], []
    for scale, offset in (1, 0), (1e-4, 0), (1e-3, 1e4):
        memory, restored = m.ReplayBuffer(40, [0, 1], 0.9), m.ReplayBuffer(40, [0, 1], 0.9)
        paid = batch._replace(reward=offset + scale * batch.reward.double())
        paid = paid._replace(discount=torch.full_like(paid.reward, 0.9))
        memory.add(paid._replace(reward=0 * paid.reward + offset))
        memory.fit_scale()
        assert not memory.unit.any() and not memory.sample(9, "cpu", 0.9).reward.any()
        memory.add(paid)
        memory.fit_scale()
        restored.load_state_dict(memory.state_dict())
        assert restored.columns[0].equal(torch.cat([batch.obs[-8:], batch.obs]))
        torch.manual_seed(0)
        samples.append(restored.sample(200, "cpu", 0.9).reward)
        assert_close(samples[-1], samples[0], atol=1e-3, rtol=0)
        # Nor does a warm-up's lower gamma bring the offset back.
        assert restored.sample(200, "cpu", 0.5).reward.abs().max() < 10
    assert samples[0].std() == pytest.approx(1 / 3, abs=0.07)


@pytest.mark.parametrize("share", [False, True])
def test_observations_are_seen_alike_in_any_units(share):
    agents, seen = task_of(*game(hands=["pick", "pick"])).agents, []
    obs, legal = torch.randn(400, 2, 3), torch.ones(400, 2, 3, dtype=bool)
    obs[..., 2], legal[::2, 0] = torch.tensor([0.1, 0.7]), False  # which agent it is; who has left
    for scale, shift in (1, 0), (1000, 5000), (1e-6, 0):
        see, mine = m.Standardise(agents, share), (scale * obs + shift) * legal
        for chunk in zip(mine.split(100), legal.split(100), strict=True):
            see.include(*chunk)
        seen.append(see(mine, legal))
        assert_close(seen[-1][..., :2], seen[0][..., :2], atol=0.01, rtol=0)
    assert not seen[0][::2, 0].any() and seen[0][1::2, :, :2].std() == pytest.approx(1, abs=0.15)
    assert (abs(seen[0][1, 0, 2] - seen[0][1, 1, 2]) > 1) == share
