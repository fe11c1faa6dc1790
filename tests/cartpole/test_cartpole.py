"""The rule, the replay and the checks, against values worked out by hand."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from cartpole_toys import checkpoint, replay, results, transitions
from PIL import Image
from trainers import edited

import dqn_cartpole
from dqn_cartpole import Agent, Batch, ReplayBuffer, Step, load_agent, load_policy

# With no random action, no return is cut short.
COUNTER = "--env-id Counter-v0 --gamma 0.5 --num-envs 4 --total-timesteps 400 "
GREEDY = COUNTER + "--start-e 0 --end-e 0 "


@pytest.mark.parametrize(
    ("flags", "expected", "completed"),
    [
        ("--n-step 1", {(0, 1, 1, 0.5), (1, 2, 2, 0.5), (2, 3, 3, 0)}, 0),
        ("--n-step 1 --max-episode-steps 2", {(0, 1, 1, 0.5), (1, 2, 2, 0.5)}, 1),
        ("--n-step 2", {(0, 1 + 1, 2, 0.25), (1, 2 + 1.5, 3, 0), (2, 3, 3, 0)}, 0),
        ("--n-step 5 --max-episode-steps 2", {(0, 1 + 1, 2, 0.25), (1, 2, 2, 0.5)}, 1),
    ],
)
def test_a_time_limit_bootstraps_and_a_termination_does_not(train, flags, expected, completed):
    folder = train(GREEDY + flags)
    assert transitions(folder) == expected
    scores, last = results(folder), pd.read_csv(folder / "metrics.csv").iloc[-1]
    assert scores["eval_completed"] == last.completed == completed
    assert scores["eval_return"] == last.episodic_return == (3 if completed else 6)


def step(value, reward=1.0, explored=False, done=False):
    obs, no, mask = np.float32([[value]]), np.array([False]), np.ones((1, 2), bool)
    return Step(obs, np.array([0]), np.float64([reward]), obs + 1, mask, no, no | done, explored)


def test_replay_drops_its_oldest_rows_also_after_a_resume():
    first, second = ReplayBuffer(3, 1, 0.9), ReplayBuffer(3, 1, 0.9)
    for value in range(5):
        first.add(step(value))
    second.load_state_dict(first.state_dict())
    second.add(step(5))
    batch = second.sample(99, "cpu")
    assert set(batch.obs.flatten().tolist()) == {3, 4, 5}


def test_a_return_stops_before_a_random_action():
    buffer = ReplayBuffer(9, 3, 0.5)
    for value in range(6):
        buffer.add(step(value, explored=value == 2))
    stored = buffer.state_dict()
    assert stored["next_obs"].flatten().tolist() == [2, 2, 5, 6]
    assert stored["reward"].tolist() == [1.5, 1, 1.75, 1.75]
    assert stored["discount"].tolist() == [0.25, 0.5, 0.125, 0.125]


def test_random_actions_last_and_epsilon_is_their_share():
    never, mask = np.full(500, -1), np.ones((500, 50), bool)
    explorer = dqn_cartpole.Explorer(500, np.random.default_rng(0))
    actions = np.array([explorer.choose(never, mask, 0.2) for _ in range(400)])[99:]
    assert (actions >= 0).mean() == pytest.approx(0.2, abs=0.015)
    lasted = (actions[1:] == actions[:-1])[actions[:-1] >= 0]
    assert lasted.mean() == pytest.approx(1 - 1 / 2.78, abs=0.03)


@pytest.mark.parametrize(
    ("legal", "action", "error"),
    [
        ([True, True], 1, 1 + 10 / 2 - 2),
        ([True, True], 0, 1 + 10 / 2 - 0.25 * 2),  # it trails the best action by 2
        ([True, False], 1, 1 + 4 / 2 - 2),
    ],
)
def test_the_target_by_hand(legal, action, error):
    online, target = torch.nn.Linear(1, 2, bias=False), torch.nn.Linear(1, 2, bias=False)
    online.weight.data, target.weight.data = torch.tensor([[[0.0], [2]], [[4], [10]]])
    one = torch.ones(1, 1)
    batch = Batch(one, torch.tensor([action]), one[0], one[0] / 2, one, torch.tensor([legal]))
    still = torch.optim.SGD(online.parameters(), 0)
    assert dqn_cartpole.update(batch, online, target, still, alpha=0.25)["td_loss"] == error**2
    dqn_cartpole.follow(target, online, tau=0.5)
    assert target.weight.tolist() == [[2], [6]]


def test_advantage_learning_comes_in_after_the_start(train, monkeypatch):
    alphas = []
    monkeypatch.setattr(dqn_cartpole, "update", lambda *given: alphas.append(given[-1]) or {})
    train("--learning-starts 0 --num-envs 4 --total-timesteps 400")
    assert alphas[0] == 0 and alphas == sorted(alphas) and set(alphas[25:]) == {0.8}
    alphas.clear()
    train("--env-id Masked-v0", "masked")
    assert set(alphas) == {0}


def test_it_learns_the_chains_q_values_and_beats_random_actions(train):
    folder = train(
        "--env-id Chain-v0 --gamma 0.5 --n-step 1 --end-e 1 --learning-starts 100 --num-envs 4 "
        "--total-timesteps 2400 --tau 0.05 --reward-unit 1 --gap-penalty 0 --eval-episodes 1000"
    )
    values = load_agent(folder)[0](torch.eye(3))
    torch.testing.assert_close(values, torch.tensor([[1, 2.5], [1, 5], [1, 10]]), atol=0.1, rtol=0)
    assert results(folder)["eval_return"] == 10
    assert results(folder)["random_return"] == pytest.approx(1 + 9 / 8, abs=0.3)
    assert checkpoint(folder)["parts"]["Adam"]["param_groups"][0]["lr"] == pytest.approx(6e-5)


@pytest.mark.parametrize(
    ("later", "target", "kept", "steps"),
    [([8, 10], 99, 9, 1024), ([7, 9], 99, 10, 1024), ([11, 13], 12, 12, 768)],
)
def test_a_later_policy_wins_unless_clearly_worse(train, monkeypatch, later, target, kept, steps):
    checks, seen = [[9, 11], later, [0, 0]], {}  # the first has a margin of 3 * 1 / sqrt(4)

    def check(agent, *_):
        returns = checks.pop(0) * 2
        seen[np.mean(returns)] = agent.network.head.weight.clone()
        return [{"return": value} for value in returns]

    monkeypatch.setattr(dqn_cartpole, "check", check)
    monkeypatch.setattr(dqn_cartpole, "evaluate", lambda *_: {})
    flags = "--env-id Chain-v0 --check-every 1024 --learning-starts 500 --target-return"
    folder = train(f"{flags} {target}")
    assert (results(folder)["best_check_return"], results(folder)["steps"]) == (kept, steps)
    assert load_agent(folder)[0].network.head.weight.equal(seen[kept])


def test_a_last_check_that_failed_is_made_on_the_resume(train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(dqn_cartpole, "play", lambda *_: 1 / 0)
        train("--env-id Counter-v0")
    assert checkpoint(tmp_path / "run")["state"]["updates"] == 24
    dqn_cartpole.main(["--resume", str(tmp_path / "run")])
    assert results(tmp_path / "run")["best_check_return"] == 6


def test_exploration_waits_for_a_reward_and_never_rises(train):
    flags = "--env-id Chain-v0 --exploration-fraction 1 --check-every 512 "
    assert checkpoint(train(flags + "--env-kwargs reward_unit=0", "none"))["state"]["epsilon"] == 1
    folder = train(flags)
    dqn_cartpole.main(["--resume", str(folder), "--total-timesteps", "2048"])
    assert pd.read_csv(folder / "metrics.csv").epsilon.is_monotonic_decreasing


def test_a_constant_input_is_harmless_and_a_flag_is_left_alone():
    agent = Agent(3, 2, 8)
    agent.standardise_on(torch.tensor([[7.0, 0, 0], [7, 4, 1]]))
    assert (agent.mean.tolist(), agent.std.tolist()) == ([7, 2, 0], [1, 2, 1])


@pytest.mark.parametrize(
    ("position", "degrees", "reward"), [(1.2, 0, 1), (-1.8, 9, 1 - 0.5 - 0.5), (0, 13, -3)]
)
def test_shaping_by_hand(position, degrees, reward):
    env = dqn_cartpole.ShapedCartPole(gym.make("CartPole-v1"))
    env.reset()
    env.unwrapped.state = position, 0, np.radians(degrees), 0
    assert env.step(0)[1] == pytest.approx(reward, abs=1e-5)


def test_selective_replay_keeps_the_end_the_costly_steps_and_a_sample():
    dqn_cartpole.seed_everything(0)
    buffer = dqn_cartpole.SelectiveReplay(5000, 1, 0.9)
    for i in [*range(100)] * 50:
        buffer.add(step(i, reward=0.5 if i == 40 else 1, done=i == 99))
    share = np.bincount(buffer.state_dict()["obs"].flatten().int()) / 50
    assert np.flatnonzero(share == 1).tolist() == [39, 40, 97, 98, 99]
    assert share[:39].mean() == pytest.approx(0.1, abs=0.02)


def test_the_between_episodes_recipe(train):
    folder = train(
        "--num-envs 1 --n-step 1 --update-after episode --updates 3 --selective-replay "
        "--shape-reward --max-episode-steps 300 --learning-starts 0 --total-timesteps 500"
    )
    reward = replay(folder)["reward"]
    assert results(folder)["updates"] == 3 * (reward == -3).sum() > 0 and len(reward) < 400
    assert pd.read_csv(folder / "metrics.csv").episodic_return.min() >= 8  # as if unshaped
    assert checkpoint(folder)["settings"]["target_return"] == 300


def test_an_edited_default_wrapper_and_network_all_count(train, tmp_path):
    first = "nn.Linear(obs_size, width),"
    clip = "    env = gym.wrappers.ClipReward(env, 0, 0.5)\n"
    edits = {
        "default=0.002": "default=0.005",
        "    if args.shape_reward:": clip + "    if args.shape_reward:",
        first: first + " nn.BatchNorm1d(width), nn.Dropout(0.9),",
    }
    mine = edited("dqn_cartpole", tmp_path, edits)
    folder = train("--n-step 1 --max-episode-steps 4", script=mine)
    saved, settings = checkpoint(folder)["parts"], checkpoint(folder)["settings"]
    assert (settings["learning_rate"], settings["target_return"]) == (0.005, 4)
    assert replay(folder)["reward"].unique().tolist() == [0.5]
    assert results(folder)["eval_return"] == 4
    mean = "network.body.1.running_mean"
    assert saved["target"][mean].equal(saved["online"][mean]) and saved["target"][mean].any()
    assert saved["online"]["network.body.1.num_batches_tracked"] == results(folder)["updates"]
    interrupted = mine.load_agent(folder)[0].train()  # as a signal in an update leaves it
    assert interrupted.probe().tolist() == checkpoint(folder)["probes"]["policy"]
    policy, observations = mine.load_policy(folder), np.random.default_rng(0).normal(size=(30, 4))
    assert list(map(policy, observations)) == list(map(policy, observations))


def test_the_gif_moves(train):
    with Image.open(train("--capture-video --max-episode-steps 9") / "policy.gif") as gif:
        first = np.array(gif.convert("L"))
        gif.seek(gif.n_frames - 1)
        assert first.std() > 5 and (np.array(gif.convert("L")) != first).any()


@pytest.mark.slow
def test_the_defaults_solve_cartpole(tmp_path):
    dqn_cartpole.main(["--run-dir", str(tmp_path)])
    policy, env = load_policy(tmp_path), gym.make("CartPole-v1")
    obs, _ = env.reset(seed=0)
    for _ in range(400):
        obs, _, terminated, _, _ = env.step(policy(obs))
        assert not terminated
    assert results(tmp_path)["eval_return"] >= 475
