"""Replay, the update rule, fight files, whole runs and their upgrade."""

import copy
import csv
import itertools
import shutil
from argparse import Namespace

import numpy as np
import pytest
import torch
from trainers import ROOT, contents, edited, load, read_json, stored_run, weights

import dqn_hollow_knight as hk
from tools import upgrade_run

FRAME, CONTROLS = (3, 43, 76), [hk.MOVES, hk.ACTS["basic"]]
SHORT = ["--smoke", "--masks", "1", "--eval-episodes", "1", "--total-timesteps", "130"]


def made_up(shades, buttons, rewards, terminated=True, recorded=False):
    frames = np.array([np.full(FRAME, 2 * shade, np.uint8) for shade in shades])
    arrays = frames, np.array(buttons), np.array(rewards, float)
    return hk.Fight(*arrays, terminated, False, recorded)


def replay_of(flags, *fights):
    for seed in hk.random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    replay = hk.ReplayBuffer(hk.parse_args(flags.split()), CONTROLS)
    for fight in fights:
        replay.add(fight)
    return replay


@pytest.mark.parametrize("size", [8, 200])
def test_every_sample_is_a_true_n_step_transition(size):
    replay = replay_of(f"--buffer-size {size} --gamma 0.5 --mirror 0 --batch-size 400")
    truth, first = {}, 1
    for steps, terminated in [(9, True), (1, False), (10, False), (2, True), (5, True)]:
        last = first + steps
        now = range(first, last)  # frames, moves and rewards all give away their number
        moves, rewards = [hk.MOVES[n % 3] for n in now], [-(n**2) for n in now]
        replay.add(made_up([*now, last], moves, rewards, terminated))
        for n in now:
            end = min(n + 3, last)
            stacks = [[max(at - back, first) for back in (3, 2, 1, 0)] for at in (n, end)]
            discount = 0 if terminated and end == last else 0.5 ** (end - n)
            reward = -sum(k / 2 ** (k - n) for k in range(n, end))
            spans = range(n - 3, n), range(end - 3, end), range(n, n + 6)
            actions = [[[k % 3 * (k in now), 0] for k in span] for span in spans]
            truth[n] = (*stacks, *actions, reward, discount)
        first = last + 1
    b = replay.sample(hk.Agent(CONTROLS, 2), 0)
    stacks = b.obs[..., 0, 0, 0], b.next_obs[..., 0, 0, 0]
    fields = *stacks, b.recent, b.next_recent, b.actions, b.reward, b.discount
    rows = list(zip(*(field.tolist() for field in fields), strict=True))
    assert all(row == truth[row[0][-1]] for row in rows)
    assert {row[0][-1] for row in rows} == set([*truth][-size:])


def test_surprises_are_drawn_more_and_weigh_less_and_a_third_is_recorded():
    own, shown = made_up([0] * 3, ["", ""], [0, 1]), made_up([0, 0], ["dash"], [0], recorded=True)
    wounded = made_up([0] * 11, [""] * 10, [0] * 9 + [-2], recorded=True)
    assert [step.imitate for step in replay_of("", wounded).demonstrations] == [1, 1] + [0] * 8
    replay, agent = replay_of("--n-step 1 --batch-size 600", own, shown), hk.Agent(CONTROLS, 2)
    replay.prioritise(1 - 10 * replay.sample(agent, 0).reward)  # errors of 1 and -9
    batch, odds = replay.sample(agent, 1), 9**0.7
    surprise, weight = batch.reward[:400] == 1, batch.weight[:400]
    assert batch.imitate.tolist() == [False] * 400 + [True] * 200
    assert surprise.float().mean() == pytest.approx(odds / (1 + odds), abs=0.05)
    assert weight[~surprise].mean() / weight[surprise].mean() == pytest.approx(odds, rel=1e-3)


@pytest.mark.parametrize("each_step", [-0.01, -0.5, 0.01])
def test_a_reward_for_every_step_is_no_wound(each_step):
    rewards = np.add([each_step] + [0] * 8 + [-2], each_step)  # a delay pays the first step twice
    fight = made_up([0] * 11, [""] * 10, rewards, recorded=True)
    assert [step.imitate for step in replay_of("", fight).demonstrations] == [1, 1] + [0] * 8


def test_stacks_shift_as_one_lose_their_scenery_and_are_mirrored_with_their_move():
    agent, fight = hk.Agent(CONTROLS, 2), made_up([40] * 2, ["attack dash left up"], [0])
    agent.scenery[:], fight.frames[:, 2, 30, 50] = 80, 20
    batch = replay_of("--batch-size 300", fight).sample(agent, 0)
    assert (batch.obs == batch.obs[:, :1]).all() and batch.obs.sum() == -30 * 4 * 300
    _, _, rows, columns = batch.obs[:, 0].nonzero().T
    assert set(rows.tolist()) == set(range(26, 31))
    assert set(columns.tolist()) == {*range(46, 51), *range(21, 26)}
    assert batch.actions[:, 0].tolist() == [[1 if column > 36 else 2, 1] for column in columns]
    assert batch.next_recent[:, -1].equal(batch.actions[:, 0]) and not batch.recent.any()
    assert agent.see([fight.frames[:1]]).nonzero().tolist() == [[0, 0, 2, 28, 48]]


def test_a_game_with_no_left_and_right_is_never_mirrored():
    controls = [["", "west", "east"]]
    fight = made_up([0, 0], ["west"], [0])
    fight.frames[..., :38] = 200
    replay = hk.ReplayBuffer(hk.parse_args([]), controls)
    replay.add(fight)
    assert replay.sample(hk.Agent(controls, 2), 0).obs[..., 0].all()


def test_half_of_the_imitated_rows_get_another_rows_recent_actions():
    moves = hk.MOVES * 20
    fight = made_up(range(61), moves, [0] * 60, recorded=True)
    batch = replay_of("--mirror 0 --batch-size 400", fight).sample(hk.Agent(CONTROLS, 2), 0)
    step = batch.obs[:, -1, 0, 0, 0]
    is_true = (batch.recent[:, -1, 0] == (step - 1).clamp(min=0) % 3).float()
    assert is_true[1::2].all() and is_true[::2].mean() == pytest.approx(1 / 3, abs=0.1)


@pytest.mark.parametrize("recorded", [False, True])
def test_updates_carry_a_reward_back_or_copy_the_player(recorded):
    """Of two steps, the second pays for going right. The recorded player goes left."""
    moves = ["left"] if recorded else hk.MOVES
    pairs = itertools.product(moves, moves)
    fights = [made_up([0, 20, 10], x, [0, x[1] == "right"], recorded=recorded) for x in pairs]
    replay = replay_of("--n-step 1 --gamma 0.5 --mirror 0 --batch-size 12", *fights)
    agent = hk.Agent([hk.MOVES, [""]], 16)
    online = copy.deepcopy(agent.network)
    optimizer = hk.Muon(online.parameters(), 5e-3, weight_decay=0)
    for _ in range(40 if recorded else 150):
        hk.update(replay.sample(agent, 0), online, agent.network, optimizer)
        hk.follow(agent.network, online, tau=0.2)
    assert hk.AgentPolicy(agent)(fights[0].frames[[0, 0, 0, 1]])[0] == 2 - recorded
    if not recorded:
        start = agent.values(fights[0].frames[[0] * 4], [(0, 0)] * 3)
        assert torch.cat(start, dim=1)[0].tolist() == pytest.approx([0.5] * 4, abs=0.15)


def test_hits_and_wounds_are_foretold_from_the_frames_and_the_actions():
    """A slash lands a step late. In the brighter fights, the third step wounds."""
    fights = []
    for shade, wound in (0, 0), (20, -2):
        for act, hit in ("", 0), ("attack", 1):
            fights.append(
                made_up([shade] * 6, [act, *[""] * 4], np.add([0, hit, wound, 0, 0], -0.01))
            )
    replay, agent = replay_of("--mirror 0 --batch-size 12", *fights), hk.Agent(CONTROLS, 8)
    firsts = replay.steps[::5]
    assert [np.argwhere(row.events).tolist() for row in firsts] == [
        [],
        [[1, 0]],
        [[2, 1]],
        [[1, 0], [2, 1]],
    ]
    replay.steps, replay.priorities = firsts, np.ones(4)
    online = copy.deepcopy(agent.network)
    optimizer = hk.Muon(online.parameters(), 1e-2)
    for _ in range(80):
        hk.update(batch := replay.sample(agent, 0), online, agent.network, optimizer)
    foretold = online.foretell(online.summarise(batch.obs, batch.recent), batch.actions)
    assert (foretold > 0).equal(batch.events > 0)


def test_the_agent_acts_on_the_same_recent_actions_as_replay_holds_on_a_still_screen(monkeypatch):
    monkeypatch.setattr(hk, "observe", lambda _: np.zeros(FRAME, np.uint8))
    env, agent = hk.make_env(hk.parse_args(["--practice"])), hk.Agent(CONTROLS, 2)
    given = []
    agent.network.register_forward_pre_hook(lambda _, inputs: given.append(inputs[1][0].tolist()))
    policy = hk.AgentPolicy(agent, epsilon=1)
    fights = [hk.play(env, policy, limit=8) for _ in range(2)]
    assert given == [row.recent.tolist() for row in replay_of("", *fights).steps]
    assert np.any(given[7]) and not np.any(given[8])


@pytest.mark.parametrize(("reward", "loss"), [(1, 0.5 * 1.3), (-1, 0.5 * 0.7)])
def test_a_good_surprise_weighs_more(reward, loss):
    batch = replay_of("", made_up([0, 0], [""], [reward])).sample(agent := hk.Agent(CONTROLS, 2), 0)
    for head in (agent.network.value, *agent.network.advantages):
        torch.nn.init.zeros_(head.bias)
    optimizer = torch.optim.Adam(agent.parameters())
    losses = hk.update(batch, agent.network, copy.deepcopy(agent.network), optimizer)
    assert losses["td_loss"] == pytest.approx(loss)


def test_muon_steps_as_far_along_a_faint_direction_and_is_adam_for_the_rest():
    kernel, bias = (torch.zeros(shape, requires_grad=True) for shape in [(2, 4, 1, 1), 2])
    kernel.grad = (torch.eye(2, 4) * torch.tensor([[100.0], [1]])).view(kernel.shape)
    bias.grad = torch.tensor([3.0, -0.1])
    hk.Muon([kernel, bias], lr=1, weight_decay=0).step()
    assert kernel.flatten(1).diag().tolist() == pytest.approx([-0.6 * 2] * 2, rel=0.35)
    assert bias.tolist() == pytest.approx([-1, 1])


@pytest.mark.parametrize(("epsilon", "noise", "tried"), [(0, 0, 1), (0, 0.02, 2), (1, 0, 3)])
def test_noise_tries_only_the_choices_that_are_close_to_the_best(epsilon, noise, tried):
    agent, obs = hk.Agent([hk.MOVES], 2), np.zeros((4, *FRAME), np.uint8)
    agent.network.advantages[0].bias.data = torch.tensor([0.5, 0.49, 0.0])
    assert {hk.AgentPolicy(agent, epsilon, noise)(obs)[0] for _ in range(50)} == set(range(tried))


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setattr(hk.Run, "draw_curves", lambda *_: None)  # they take a second each


def run(folder, *flags, script=hk):
    script.main([*SHORT, "--run-dir", str(folder), *map(str, flags)])
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def test_a_run_keeps_its_fights_as_files_and_another_learns_from_them(tmp_path, monkeypatch):
    saved = run(first := tmp_path / "first")
    rows = list(csv.DictReader((first / "metrics.csv").read_text().splitlines()))
    lengths = [len(np.load(path)["rewards"]) for path in sorted(first.glob("fights/*"))]
    assert lengths == [float(row["episodic_length"]) for row in rows] and sum(lengths) == 130
    assert (rows[-1]["won"], rows[3]["greedy_win_rate"]) == ("", "")
    assert (rows[4]["epsilon"], rows[4]["greedy_win_rate"]) == ("0.0", "0.0")
    assert (first / "checkpoint.pt").stat().st_size < 130 * np.prod(FRAME) / 4
    assert saved["state"]["updates"] == np.ceil((130 - 100) / 4)

    (mine := tmp_path / "mine").mkdir()
    hk.save_fight(mine, made_up([9] * 11, ["dash"] * 10, [0] * 10, recorded=True), "practice")
    events, update, play = [], hk.update, hk.play
    monkeypatch.setattr(hk, "update", lambda *a: events.append("update") or update(*a))
    monkeypatch.setattr(hk, "play", lambda *a: events.append("play") or play(*a))
    other = ["--actions", "full", "--channels", 2, "--gamma", 0.5, "--train-frequency", 10]
    saved = run(second := tmp_path / "second", *other, "--fights", first, mine, first)
    assert events.index("play") == (130 + 10) / 10 and saved["rows"][0]["epsilon"] == 0.05
    assert str(tmp_path).encode() not in (second / "policy.pt").read_bytes()

    shutil.rmtree(first), shutil.rmtree(mine)  # the run has its own copies
    hk.main(["--resume", str(second), "--total-timesteps", "150"])
    assert read_json(second / "results.json")["updates"] == pytest.approx(14 + 15, abs=1)


@pytest.mark.parametrize("change", [{"task": "other"}, {"rewards": [np.nan]}, {"frames": 0}])
def test_fights_that_do_not_fit_are_refused_before_a_run_begins(change, tmp_path, capsys):
    fight = made_up([0, 0], [""], [0])._asdict() | {"task": "practice"}
    np.savez(tmp_path / "fight.npz", **fight | change)
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path / "run", "--fights", tmp_path)
    assert str(tmp_path) in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_small_file_that_unpacks_to_too_much_is_refused_unread(tmp_path, monkeypatch):
    steps = 2 * hk.MAX_FIGHT_STEPS + 1
    arrays = {"frames": np.zeros((steps + 1, *FRAME), np.uint8), "rewards": np.zeros(steps)}
    arrays |= {"terminated": True, "won": False, "recorded": True, "task": "practice"}
    np.savez_compressed(tmp_path / "a.npz", buttons=[""] * steps, **arrays)
    loads, load = [], np.load
    monkeypatch.setattr(np, "load", lambda path: loads.append(path) or load(path))
    with pytest.raises(hk.UsageError, match="2000 steps"):
        hk.parse_args(["--practice", "--fights", str(tmp_path)])
    assert not loads
    many = [made_up([0] * 5, [""] * 4, [0] * 4, recorded=True)] * 3
    assert len(replay_of("--buffer-size 5", *many).demonstrations) == 5


def test_a_resume_without_its_fights_is_refused_with_a_way_out(tmp_path, capsys):
    run(folder := tmp_path / "run", "--learning-starts", 4, "--total-timesteps", 8)
    shutil.rmtree(folder / "fights")
    flags = ["--resume", str(folder), "--total-timesteps", "16"]
    with pytest.raises(SystemExit, match="2"):
        hk.main(flags)
    assert str(folder / "fights") in capsys.readouterr().err
    (folder / "fights").mkdir()
    before = read_json(folder / "results.json")["updates"]
    hk.main(flags)
    assert "fights have 0 steps" in capsys.readouterr().out
    assert read_json(folder / "results.json")["updates"] == before + 2


def test_a_stored_run_keeps_to_the_acts_that_it_had(tmp_path):
    older = edited("dqn_hollow_knight", tmp_path, {', "down attack"]': "]"})
    older.Run.draw_curves = hk.Run.draw_curves
    short = ["--learning-starts", 4, "--total-timesteps", 8]
    run(folder := tmp_path / "run", "--actions", "full", *short, script=older)
    hk.main(["--resume", str(folder), "--total-timesteps", "16"])
    assert read_json(folder / "results.json")["updates"] == 3
    assert hk.load_policy(folder).agent.branches == [3, 11]


def test_another_game_needs_only_the_methods_of_env_and_may_be_paused(tmp_path, monkeypatch):
    class Coin:
        controls = (["heads", "tails"],)
        reward_delay, args, tosses = 0, hk.parse_args([]), 0

        def reset(self):
            self.tosses += 1
            if self.tosses == 2:
                raise hk.Paused("away")
            return np.zeros(FRAME, np.uint8)

        def press(self, action):
            self.side = self.controls[0][action[0]]

        def outcome(self):
            return np.zeros(FRAME, np.uint8), float(self.side == "tails"), self.side == "tails"

        def hold(self, buttons):
            assert not buttons

    flags = "--channels 2 --batch-size 4 --learning-starts 0 --total-timesteps 6 --run-dir"
    assert hk.train(hk.parse_args([*flags.split(), str(tmp_path)]), Coin())["steps"] == 6
    assert hk.evaluate(Coin(), lambda obs: (1,), 2)["win_rate"] == 1


class Counter:
    """A game of two steps, which draws every frame on one array."""

    controls = ([""],)

    def __init__(self):
        self.screen = np.zeros(FRAME, np.uint8)

    def reset(self):
        self.screen[:] = 0
        return self.screen

    def press(self, action):
        self.screen += 1

    def outcome(self):
        return self.screen, 0, True if self.screen.max() == 2 else None

    def hold(self, buttons):
        pass


def test_a_game_may_draw_on_one_array():
    assert hk.play(Counter(), lambda obs: (0,)).frames[:, 0, 0, 0].tolist() == [0, 1, 2]


def test_any_game_is_scored_on_a_stream_of_its_own(tmp_path, monkeypatch):
    streams = []
    monkeypatch.setattr(hk, "make_env", lambda _, stream=0: streams.append(stream) or Counter())
    flags = "--channels 2 --learning-starts 0 --total-timesteps 1 --run-dir"
    hk.main([*flags.split(), str(tmp_path)])
    hk.main(["--evaluate", str(tmp_path)])
    assert streams == [0, 1, 1]
    assert "best_training_return" not in read_json(tmp_path / "results.json")  # none had ended


def test_hours_set_the_schedules_and_the_bar_and_the_best_is_kept(tmp_path, monkeypatch, capsys):
    def play(env, policy, limit=0):
        if len(waits) < 50:  # a pause, which spends none of the hour
            return waits.append(1)
        played.append(1)
        return made_up([0, 1], [""], [min(len(played), 100 - len(played))])  # rises, then falls

    played, waits = [], []
    monkeypatch.setattr(hk, "play", play)
    monkeypatch.setattr(hk, "evaluate", lambda *_: {})
    monkeypatch.setattr(hk, "SAVE_EVERY", np.inf)
    monkeypatch.setitem(hk.CLOCKS, "train_seconds", clock := lambda: 40 * len(played + waits))
    monkeypatch.setattr(hk, "time", Namespace(monotonic=clock, time_ns=hk.time.time_ns))
    saved = run(tmp_path, "--hours", 1, "--learning-starts", 0)
    state, parts = saved["state"], saved["parts"]
    assert (state["steps"], state["best_return"]) == (90, 42.5)
    assert "/90.0 [" in capsys.readouterr().err  # the steps that fit in the hour
    assert parts["Muon"]["param_groups"][0]["lr"] == pytest.approx(0.1 * 1.5e-3)
    kept, last = (parts[name]["network.value.weight"] for name in ("policy", "player"))
    assert not kept.equal(last)


@pytest.mark.parametrize("edit", [{"frame / 12": "frame / 2"}, {'"", "left"': '"left", ""'}])
def test_a_copy_that_computes_something_else_is_refused(edit, tmp_path, capsys):
    folder = stored_run("v3/hollow_knight", tmp_path)
    for flag in ("--evaluate", "--resume"):
        with pytest.raises(SystemExit, match="2"):
            edited("dqn_hollow_knight", tmp_path, edit).main([flag, str(folder)])
        assert "script.py" in capsys.readouterr().err


def test_the_manuals_edits_do_what_it_says(tmp_path):
    edits = {
        '"long-jump attack"]': '"long-jump attack", "focus"]',
        '"cast": "f",': '"cast": "f", "focus": "a",',
        "- 2 * taken": "- 2 * taken * (2 - self.masks / 9)",
    }
    mine = edited("dqn_hollow_knight", tmp_path, edits)
    assert "focus" in mine.ACTS["basic"] and mine.bind_keys(["focus=q"])["focus"] == "q"
    referee = mine.Referee(9)
    costs = [referee.judge(hk.Hud(n, None)) for n in (8, 8, 7, 7)]
    assert costs[3] < costs[1] < -2


def test_a_run_of_format_2_keeps_its_weights_and_teaches_a_new_run(tmp_path, capsys):
    folder = stored_run("v2_54cf093/hollow_knight_taught", tmp_path)
    for name in "policy.pt", "checkpoint.pt":
        assert weights(folder / name).equal(weights(folder / "format2" / name))
    with pytest.raises(SystemExit, match="2"):
        hk.main(["--evaluate", str(folder)])
    assert str(folder / "script.py") in capsys.readouterr().err
    steps = sum(len(np.load(path)["rewards"]) for path in folder.glob("fights/*"))
    flags = ["--fights", folder, "--total-timesteps", 1, "--train-frequency", 50]
    assert run(tmp_path / "new", *flags)["state"]["updates"] == np.ceil((steps + 1) / 50)


@pytest.mark.parametrize("is_alone", [False, True])
def test_a_run_of_an_edited_copy_is_not_upgraded(is_alone, tmp_path, capsys):
    saved = torch.load(ROOT / "tests/stored_runs/v2/dqn_hollow_knight/policy.pt")
    if is_alone:
        saved["probes"]["policy"][0] += 1
    else:
        (tmp_path / "script.py").write_text("an edited copy")
    torch.save(saved, tmp_path / "policy.pt")
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        upgrade_run.main([str(tmp_path)])
    assert "edited copy" in capsys.readouterr().err and contents(tmp_path) == before


STORED = {
    "v1/dqn_hollow_knight": "dqn_hollow_knight_classic/actions_of_v1.json",
    "v1_ad84416/dqn_hollow_knight_classic": "dqn_hollow_knight_classic/actions.json",
    "v1_ad84416/dqn_hollow_knight": "dqn_hollow_knight/actions.json",
}


@pytest.mark.parametrize("name", STORED)
def test_an_upgraded_run_acts_as_it_did_and_resumes_whole(name, tmp_path):
    folder = stored_run(name, tmp_path)
    script = load((folder / "script.py").read_text("utf-8"), tmp_path)
    script.Run.draw_curves = hk.Run.draw_curves
    truth = read_json(ROOT / "tests/stored_runs/v1_ad84416" / STORED[name])
    patches = np.random.default_rng(0).integers(256, size=(12, 4, 3, 3, 4), dtype=np.uint8)
    inputs, policy = patches.repeat(15, 3).repeat(19, 4)[..., :43, :], script.load_policy(folder)
    assert [list(policy(obs)) for obs in inputs] == truth["actions"]
    values = torch.cat(policy.agent.network(policy.agent.see(inputs), None), dim=1)
    assert np.allclose(values.tolist(), truth["values"], atol=1e-4)

    old = torch.load(folder / "format1/checkpoint.pt", weights_only=True)
    ring, args = old["parts"]["replay"], script.parse_args(["--resume", str(folder)])
    replay = script.ReplayBuffer(args, CONTROLS)
    script.refill(replay, args, script.State())
    kept = [(x.obs[-1].tobytes(), [*x.actions[0]], x.reward, x.discount) for x in replay.steps]
    for row in ring["ahead"].nonzero()[:, 0]:
        frame, action = ring["frame"][row].numpy().tobytes(), ring["action"][row].tolist()
        numbers = (pytest.approx(ring[k][row].item(), abs=1e-3) for k in ("reward", "discount"))
        assert (frame, action, *numbers) in kept

    steps = old["state"]["steps"] + 8
    script.main(["--resume", str(folder), "--total-timesteps", str(steps), "--eval-episodes", "1"])
    new = torch.load(folder / "checkpoint.pt", weights_only=True)
    before, after = ([row["step"] for row in saved["rows"]] for saved in (old, new))
    assert (after[: len(before)], after[-1]) == (before, steps)
    optimizer = new["parts"].get("Muon") or new["parts"]["Adam"]
    updates = old["state"]["updates"] + 8 // args.train_frequency
    assert optimizer["state"][1]["step"] == new["state"]["updates"] == updates


@pytest.mark.parametrize("wrong", [np.ones((4, 3, 43, 76)), np.ones((4, 1, 43, 76), np.uint8)])
def test_a_policy_refuses_frames_of_floats_or_in_grey(wrong, tmp_path):
    policy = hk.load_policy(stored_run("v3/hollow_knight", tmp_path))
    with pytest.raises(ValueError, match="stack of 4 frames"):
        policy(wrong)
