"""Replay, the update rule, the schedule of updates, and whole runs."""

import copy
import csv
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import dqn_hollow_knight as hk

CPU, FRAME = torch.device("cpu"), (3, 43, 76)


def numbered(first, steps, terminated):
    """A fight whose frames, actions and rewards all give away their number."""
    numbers = range(first, first + steps + 1)
    frames = [np.full(FRAME, n, np.uint8) for n in numbers]
    actions, rewards = [(n % 3, n % 5) for n in numbers], [float(n) for n in numbers]
    return hk.Episode(frames, actions[:-1], rewards[:-1], terminated, won=False)


@pytest.mark.parametrize("size", [8, 23, 200])
def test_every_sample_is_a_true_n_step_transition(size):
    rng, replay, truth, first = np.random.default_rng(0), hk.ReplayBuffer(size, 3, 0.5), {}, 1
    for steps, terminated in [(9, True), (1, False), (30, False), (2, True), (12, True)]:
        replay.add(numbered(first, steps, terminated))
        last = first + steps
        for n in range(first, last):
            end = min(n + 3, last)
            obs, next_obs = ([max(at - back, first) for back in (3, 2, 1, 0)] for at in (n, end))
            reward = sum(k * 0.5 ** (k - n) for k in range(n, end))
            discount = 0 if terminated and end == last else 0.5 ** (end - n)
            truth[n] = [obs, [n % 3, n % 5], reward, next_obs, discount]
        first = last + 1

        restored = hk.ReplayBuffer(size, 3, 0.5)
        restored.load_state_dict(replay.state_dict())
        batch = restored.sample(400, rng, CPU)
        batch = batch._replace(obs=batch.obs[..., 0, 0, 0], next_obs=batch.next_obs[..., 0, 0, 0])
        rows = list(zip(*(field.tolist() for field in batch[:5]), strict=True))
        assert all(list(row) == truth[row[0][-1]] for row in rows)
        assert {row[0][-1] for row in rows} == {n for n in truth if n >= first - size + 3}


@pytest.mark.parametrize(("power", "odds"), [(0, 1), (0.5, 3), (1, 9)])
def test_a_surprise_is_drawn_more_often_and_counts_for_less_each_time(power, odds):
    rng, replay = np.random.default_rng(0), hk.ReplayBuffer(9, 1, 0.5)
    replay.add(numbered(0, 2, True))
    replay.prioritise(1 - 10 * replay.sample(20, rng, CPU).reward, power)  # errors of 1 and -9
    restored = hk.ReplayBuffer(9, 1, 0.5)
    restored.load_state_dict(replay.state_dict())
    batch = restored.sample(1000, rng, CPU)
    surprise = batch.reward == 1
    assert surprise.float().mean() == pytest.approx(odds / (1 + odds), abs=0.04)
    for progress, expected in {0: odds**0.5, 1: odds}.items():
        batch = restored.sample(100, rng, CPU, progress)
        ratio = batch.weight[batch.reward != 1].mean() / batch.weight[batch.reward == 1].mean()
        assert (ratio, batch.weight.mean()) == pytest.approx((expected, 1), rel=1e-3)


@pytest.mark.parametrize(("noise", "tried"), [(0, {1}), (0.02, {0, 1}), (1, {0, 1, 2})])
def test_noise_tries_only_the_choices_that_are_close_to_the_best(noise, tried):
    torch.manual_seed(0)
    network, obs = hk.QNetwork([3], 2), np.zeros((4, *FRAME), np.uint8)
    network.advantages[0].bias.data = torch.tensor([0.49, 0.5, 0.0])
    assert {hk.greedy(network, obs, None, noise)[0] for _ in range(60)} == tried


def test_a_target_network_that_would_never_move_is_refused():
    with pytest.raises(hk.UsageError, match="--tau must be above 0"):
        hk.parse_args(["--tau", "0"])


def test_100_000_steps_take_about_a_gigabyte():
    columns = hk.ReplayBuffer(100, 3, 0.9).columns.values()
    assert sum(column.nbytes for column in columns) * 1000 < 1e9


def test_a_stack_shifts_as_one_and_play_sees_the_middle():
    frame = np.zeros(FRAME, np.uint8)
    frame[2, 30, 50] = 255
    replay = hk.ReplayBuffer(10, 1, 0.9)
    replay.add(hk.Episode([frame] * 6, [(0, 0)] * 5, [0.0] * 5, True, False))
    obs = replay.sample(300, np.random.default_rng(0), CPU).obs
    assert (obs == obs[:, :1]).all()
    _, colours, rows, columns = obs[:, 0].nonzero().T
    assert set(colours.tolist()) == {2}
    assert (set(rows.tolist()), set(columns.tolist())) == (set(range(26, 31)), set(range(46, 51)))

    network, shown = hk.QNetwork([3, 6], 4), []
    network.register_forward_pre_hook(lambda _, inputs: shown.extend(inputs))
    hk.greedy(network, np.stack([frame] * 4))
    assert shown[0][0, 0].nonzero().tolist() == [[2, 28, 48]]


def test_the_online_branches_choose_and_the_target_values():
    def network(moves, acts):
        return lambda obs: [torch.tensor([moves] * 2), torch.tensor([acts] * 2)]

    online, target = network([0.0, 1, 0], [1.0, 0]), network([9.0, 2, 9], [4.0, 9])
    batch = hk.Batch(None, None, torch.tensor([1.0, 1]), None, torch.tensor([0.5, 0]))
    assert hk.td_target(batch, online, target).tolist() == [1 + 0.5 * (2 + 4) / 2, 1]


def test_the_branches_share_one_state_value():
    network = hk.QNetwork([3, 6], 4)
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.1)  # the heads start at zero
    moves, acts = network(torch.randint(-99, 99, (5, 4, 3, *hk.CROP), dtype=torch.int8))
    assert (moves.shape, acts.shape) == ((5, 3), (5, 6))
    assert torch.allclose(moves.mean(dim=1), acts.mean(dim=1), atol=1e-6)


def test_updates_carry_a_reward_back_to_the_right_move_and_act():
    """Two steps, of which only the second pays: 1 for move 2, and 1 for act 1."""
    torch.manual_seed(0)
    rng, replay = np.random.default_rng(0), hk.ReplayBuffer(100, 1, 0.5)
    frames = [np.full(FRAME, shade, np.uint8) for shade in (0, 40, 20)]
    for action in np.ndindex(3, 2):
        paid = float(action[0] == 2) + action[1]
        replay.add(hk.Episode(frames, [action, action], [0.0, paid], True, False))
    online = hk.QNetwork([3, 2], 4)
    target, optimizer = copy.deepcopy(online), hk.Muon(online.parameters(), 5e-3, 0)
    for _ in range(200):
        hk.update(replay.sample(12, rng, CPU), online, target, optimizer, tau=0.1)
    assert hk.greedy(online, np.stack([frames[0]] * 3 + [frames[1]])) == (2, 1)
    start = online(torch.zeros(1, 4, 3, *hk.CROP, dtype=torch.uint8))
    assert torch.cat(start, dim=1)[0].tolist() == pytest.approx([0.5 * 2] * 5, abs=0.2)


def test_the_scenery_is_taken_off_alike_in_replay_and_in_play():
    rng, replay = np.random.default_rng(0), hk.ReplayBuffer(20, 1, 0.9)
    wall = rng.integers(100, size=FRAME, dtype=np.uint8)
    frames = [wall.copy() for _ in range(9)]
    for step, frame in enumerate(frames):
        frame[0, 20, 30 + step] += 120  # a figure that walks
    replay.add(hk.Episode(frames, [(0, 0)] * 8, [0.0] * 8, True, False))
    replay.scenery = hk.find_scenery(replay)
    assert np.array_equal(replay.scenery, wall)
    obs = replay.sample(50, rng, CPU).obs
    assert (obs.flatten(2).sum(dim=2) == 60).all() and obs.count_nonzero() == 50 * 4

    network, shown = hk.QNetwork([3, 6], 4), []
    network.register_forward_pre_hook(lambda _, inputs: shown.extend(inputs))
    hk.greedy(network, np.stack([frames[0]] * 4), replay.scenery)
    assert shown[0][0, 0].nonzero().tolist() == [[0, 18, 28]]


def test_a_mirror_swaps_the_picture_and_the_move_together():
    assert hk.mirror_images(hk.MOVES) == [0, 2, 1]
    assert hk.mirror_images(["dash-left up", "up", "up dash-right"]) == [2, 1, 0]
    assert hk.mirror_images(["", "left"]) is None
    pictures = torch.tensor([[1, 2, 3], [4, 5, 6]])
    batch = hk.Batch(pictures.clone(), torch.tensor([[1, 1], [1, 1]]), None, pictures + 1, None)
    hk.mirror(batch, 1, [[0, 2, 1], [0, 1]])
    assert batch.obs.tolist() == [[3, 2, 1], [4, 5, 6]] and batch.next_obs.equal(batch.obs + 1)
    assert batch.action.tolist() == [[2, 1], [1, 1]]


def test_rewards_keep_their_sign_under_a_power():
    replay = hk.ReplayBuffer(9, 2, 0.5, reward_power=0.5)
    replay.add(numbered(0, 2, True)._replace(rewards=[4.0, -9.0]))
    assert replay.columns["reward"][:2].tolist() == [2 - 0.5 * 3, -3]


@pytest.mark.parametrize(("reward", "loss"), [(1.0, 0.5 * 1.3), (-1.0, 0.5 * 0.7)])
def test_optimism_weighs_a_good_surprise_more(reward, loss):
    network, obs = hk.QNetwork([3, 6], 4), torch.zeros(1, 4, 3, *hk.CROP, dtype=torch.int8)
    torch.nn.init.zeros_(network.value.bias)
    for head in network.advantages:
        torch.nn.init.zeros_(head.bias)
    batch = hk.Batch(obs, torch.tensor([[0, 0]]), torch.tensor([reward]), obs, torch.zeros(1))
    optimizer = torch.optim.Adam(network.parameters())
    losses = hk.update(batch, network, copy.deepcopy(network), optimizer, 0.1, optimism=0.3)
    assert losses["td_loss"] == pytest.approx(loss)


def test_muon_steps_as_far_along_a_faint_direction_and_is_adam_for_the_rest():
    kernel, bias = (torch.zeros(shape, requires_grad=True) for shape in [(2, 4, 1, 1), 2])
    kernel.grad = (torch.eye(2, 4) * torch.tensor([[100.0], [1]])).view(kernel.shape)
    bias.grad = torch.tensor([3.0, -0.1])
    hk.Muon([kernel, bias], lr=1, weight_decay=0).step()
    assert kernel.flatten(1).diag().tolist() == pytest.approx([-0.6 * 2] * 2, rel=0.35)
    assert bias.tolist() == pytest.approx([-1, 1])


class Live(hk.Arena):
    """An arena whose waits have time to spare, and which may lose the focus."""

    spare, blink = 0.0, -1

    def wait(self, seconds, idle):
        idle(self.spare)
        super().wait(seconds, idle)

    def grab(self):
        self.blink -= self.scene == "fight"
        if self.blink == 0:
            raise hk.BrokenFight
        return super().grab()


def train(folder, *flags, **changes):
    args = hk.parse_args(["--smoke", "--run-dir", str(folder), *flags])
    arena = Live(0, args.masks)
    vars(arena).update(changes)
    return hk.train(args, hk.BossFight(arena, args))[1]


def metrics(folder):
    with (folder / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def flawless():
    """What a stand-in for `update` returns."""
    return {"errors": torch.zeros(())}


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


@pytest.mark.parametrize(("spare", "in_waits"), [(1e-5, False), (1e3, True)])
def test_updates_keep_their_ratio_and_use_only_waits_that_fit(
    spare, in_waits, tmp_path, monkeypatch
):
    callers, update = [], hk.update

    def traced(*arguments):
        callers.append(sys._getframe(2).f_code.co_name)
        return update(*arguments)

    monkeypatch.setattr(hk, "update", traced)
    totals = train(tmp_path, "--train-frequency", "5", spare=spare)
    assert totals["updates"] == len(callers) == (400 - 100) // 5
    assert ("idle" in callers) == in_waits


@pytest.mark.parametrize(("practice", "updates"), [(False, [5, 10]), (True, [20, 40])])
def test_a_slow_computer_keeps_the_real_game_waiting_only_so_long(
    practice, updates, tmp_path, monkeypatch
):
    def play(env, policy, limit):
        before_each_fight.append(len(made))
        for _ in range(20):
            policy(np.zeros((4, *FRAME), np.uint8))
        return numbered(0, 20, True)

    made, before_each_fight = [], []
    monkeypatch.setattr(hk, "play", play)
    monkeypatch.setattr(hk, "update", lambda *_: made.append(1) or flawless())
    clock = SimpleNamespace(perf_counter=lambda: 3.0 * len(made))  # an update takes 3 s
    monkeypatch.setattr(hk, "time", clock)
    flags = "--total-timesteps 60 --learning-starts 0 --train-frequency 1 --buffer-size 99"
    args = hk.parse_args([*flags.split(), "--run-dir", str(tmp_path), *["--practice"] * practice])
    hk.train(args, hk.BossFight(hk.Arena(0, 9), args))
    assert before_each_fight == [0, *updates]


def test_the_learning_rate_settles_and_a_resume_does_not_raise_it(tmp_path, monkeypatch):
    def play(env, policy, limit):
        policy(np.zeros((4, *FRAME), np.uint8))
        return numbered(0, 1, True)

    rates = []
    monkeypatch.setattr(hk, "play", play)
    monkeypatch.setattr(
        hk, "update", lambda *a: rates.append(a[3].param_groups[0]["lr"]) or flawless()
    )
    flags = "--total-timesteps 40 --learning-starts 0 --learning-rate 1"
    train(tmp_path, *flags.split())
    assert rates == pytest.approx([1] * 6 + [0.75, 0.5, 0.25, 0.1])
    args = hk.parse_args(["--resume", str(tmp_path), "--total-timesteps", "80"])
    hk.train(args, hk.BossFight(hk.Arena(0, 9), args))
    assert rates[10:] == pytest.approx([0.1] * 10)


def test_a_graphics_card_is_left_to_the_game_unless_it_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    devices = []
    monkeypatch.setattr(hk, "update", lambda b, *_: devices.append(b.obs.device) or flawless())
    train(tmp_path, "--total-timesteps", "20", "--learning-starts", "0")
    assert set(devices) == {CPU}


def test_a_broken_fight_stays_out_of_replay(tmp_path):
    train(tmp_path, "--buffer-size", "500", blink=40)
    lengths = [float(row["episodic_length"]) for row in metrics(tmp_path)]
    assert 20 < 400 - sum(lengths) < 40
    assert checkpoint(tmp_path)["parts"]["replay"]["added"] == sum(lengths) + len(lengths)


def test_a_game_that_goes_wrong_loses_no_learning(tmp_path, monkeypatch, capsys):
    reset = hk.BossFight.reset
    monkeypatch.setattr(
        hk.BossFight, "reset", lambda env: env.fail("gone") if env.fights == 2 else reset(env)
    )
    with pytest.raises(hk.UsageError, match="gone"):
        train(tmp_path)
    assert checkpoint(tmp_path)["state"]["steps"] == int(metrics(tmp_path)[-1]["step"])
    assert (tmp_path / "last_frame.png").exists() and (tmp_path / "curves.png").exists()
    assert f"--resume {tmp_path}" in capsys.readouterr().out


def test_the_fight_that_the_budget_cuts_short_is_learnt_from_but_not_scored(tmp_path):
    totals = train(tmp_path, "--masks", "1", "--total-timesteps", "110", "--buffer-size", "200")
    *whole, cut = metrics(tmp_path)
    assert (cut["step"], cut["episodic_return"], cut["won"]) == ("110", "", "")
    mean = np.mean([float(row["episodic_return"]) for row in whole])
    assert totals["best_training_return"] == pytest.approx(mean)
    assert checkpoint(tmp_path)["parts"]["replay"]["added"] == 110 + len(whole) + 1


def test_the_policy_kept_is_the_best_not_the_last(tmp_path, monkeypatch):
    def play(env, policy, limit):
        calls.append(policy(np.zeros((4, *FRAME), np.uint8)))
        return numbered(min(len(calls), 100 - len(calls)), 1, True)  # rises to 50, then falls

    calls = []
    monkeypatch.setattr(hk, "play", play)
    totals = train(tmp_path, "--total-timesteps", "90", "--learning-starts", "0")
    parts = checkpoint(tmp_path)["parts"]
    kept = torch.load(tmp_path / "policy.pt", weights_only=True)["q"]["value.weight"]
    assert totals["best_training_return"] == pytest.approx(42.5)
    assert torch.equal(kept, parts["best"]["value.weight"])
    assert not torch.equal(kept, parts["target"]["value.weight"])


def test_a_run_its_evaluation_and_its_resume(tmp_path, capsys):
    folder = tmp_path / "run"
    hk.main(["--smoke", "--run-dir", str(folder)])
    results, saved = json.loads((folder / "results.json").read_text()), checkpoint(folder)
    assert (results["steps"], results["updates"], results["win_rate"]) == (400, 75, 0)
    assert float(metrics(folder)[-1]["epsilon"]) == pytest.approx(saved["settings"]["end_e"])
    assert Image.open(folder / "curves.png").width > 500
    torch.manual_seed(1)
    for name, untrained in hk.QNetwork([3, 6], 4).state_dict().items():
        for network in ("online", "target", "best"):
            assert not torch.equal(saved["parts"][network][name], untrained)
    move, act = hk.load_policy(folder)(np.zeros((4, *FRAME), np.uint8))
    assert move in range(3) and act in range(6)

    hk.main(["--evaluate", str(folder), "--capture-video"])
    assert f"{round(results['eval_return'], 2)}\n" in capsys.readouterr().out
    assert Image.open(folder / "policy.gif").n_frames > 50

    hk.main(["--resume", str(folder), "--total-timesteps", "408", "--keys", "jump=space"])
    before, after = saved["parts"]["replay"], checkpoint(folder)["parts"]["replay"]
    assert after["added"] == before["added"] + 9
    assert (after["frame"] == before["frame"]).flatten(1).all(dim=1).sum() >= 32 - 9
    assert checkpoint(folder)["state"]["updates"] == 77


def test_render_shows_the_arena(monkeypatch):
    import pygame

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    arena = hk.open_arena(hk.parse_args(["--practice", "--render"]), stream=0)
    arena.wait(0.06, lambda spare: None)
    shown = pygame.surfarray.array3d(pygame.display.get_surface()).swapaxes(0, 1)
    pygame.quit()
    assert np.array_equal(shown[1::3, 1::3], arena.grab())


@pytest.mark.parametrize("epsilon", ["0", "1"])
def test_it_plays_the_greedy_action_unless_it_explores(epsilon, tmp_path, monkeypatch):
    monkeypatch.setattr(hk, "greedy", lambda *_: (2, 4))
    flags = "--total-timesteps 30 --learning-starts 20 --start-e {0} --end-e {0}"
    train(tmp_path, *flags.format(epsilon).split())
    moves, acts = checkpoint(tmp_path)["parts"]["replay"]["action"][:30].T.tolist()
    expected = ({2}, {4}) if epsilon == "0" else (set(range(3)), set(range(6)))
    assert (set(moves), set(acts)) == expected


def test_replay_rebuilds_the_stacks_that_the_policy_was_shown():
    shown = []

    def policy(obs):
        shown.append(obs)
        return 2, 1

    env = hk.BossFight(hk.Arena(0, 9), hk.parse_args(["--practice"]))
    replay = hk.ReplayBuffer(20, 3, 0.9)
    replay.add(hk.play(env, policy, limit=8))
    unshifted = SimpleNamespace(integers=lambda high, size: np.full(size, hk.SHIFT))
    assert np.array_equal(replay.stacks(np.arange(8), unshifted), np.stack(shown)[..., 2:-2, 2:-2])
