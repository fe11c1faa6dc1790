import shutil

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from cartpole_toys import checkpoint, results, transitions
from PIL import Image
from trainers import ROOT, finish, start

import dqn_cartpole
from dqn_cartpole import Batch, QNetwork, ReplayBuffer, Step

COUNTER = "--env-id Counter-v0 --gamma 0.5 --total-timesteps 400 --num-envs 4 --no-cut-returns "


def test_a_termination_ends_the_bootstrap_and_the_reset_step_stays_out(train):
    assert transitions(train(COUNTER + "--n-step 1")) == {
        (0, 1, 1, 0.5),
        (1, 2, 2, 0.5),
        (2, 3, 3, 0),
    }


def test_a_time_limit_bootstraps_from_the_last_real_observation(train):
    folder = train(COUNTER + "--n-step 1 --max-episode-steps 2")
    assert transitions(folder) == {(0, 1, 1, 0.5), (1, 2, 2, 0.5)}
    assert results(folder)["eval_completed"] == 1


def test_n_step_returns_stop_at_a_termination(train):
    folder = train(COUNTER + "--n-step 2")
    assert transitions(folder) == {(0, 1 + 1, 2, 0.25), (1, 2 + 1.5, 3, 0), (2, 3, 3, 0)}
    assert (results(folder)["eval_return"], results(folder)["eval_completed"]) == (6, 0)
    assert set(pd.read_csv(folder / "metrics.csv").episodic_return) == {6}
    assert dqn_cartpole.load_policy(folder)([0.0]) in (5, 6)


def test_n_step_returns_stop_at_a_time_limit_and_never_span_episodes(train):
    folder = train(COUNTER + "--n-step 5 --max-episode-steps 2")
    assert transitions(folder) == {(0, 1 + 1, 2, 0.25), (1, 2, 2, 0.5)}


def test_cartpoles_own_vector_environment_leaves_only_real_steps(train):
    replay = checkpoint(train("--n-step 1"))["parts"]["replay"]
    obs, next_obs = replay["obs"], replay["next_obs"]
    torch.testing.assert_close(next_obs[:, 0], obs[:, 0] + 0.02 * obs[:, 1])  # the cart's physics
    fallen = next_obs[:, 2].abs() > np.radians(12)
    assert fallen.any() and fallen.equal(replay["discount"] == 0) and (replay["reward"] == 1).all()
    assert len(obs[:16].unique(dim=0)) == 16  # each environment has its own seed


def step(value, reward=1.0):
    obs, no = np.float32([[value]]), np.array([False])
    return Step(obs, np.array([0]), np.array([reward]), obs + 1, no, no, ~no)


def test_replay_drops_its_oldest_rows_also_after_a_resume():
    first, second = ReplayBuffer(3, 1, 1, 0.9), ReplayBuffer(3, 1, 1, 0.9)
    for value in range(5):
        first.add(step(value))
    second.load_state_dict(first.state_dict())
    second.add(step(5))
    batch = second.sample(99, np.random.default_rng(0), torch.device("cpu"))
    assert set(batch.obs.flatten().tolist()) == {3, 4, 5}


def test_a_return_stops_before_a_random_action():
    replay = ReplayBuffer(9, 1, 3, 0.5)
    for value in range(6):
        replay.add(step(value)._replace(strayed=np.array([value == 2])))
    stored = replay.state_dict()
    assert stored["next_obs"].flatten().tolist() == [2, 2, 5, 6]
    assert stored["reward"].tolist() == [1.5, 1, 1.75, 1.75]
    assert stored["discount"].tolist() == [0.25, 0.5, 0.125, 0.125]


def test_random_actions_last_and_epsilon_is_their_share():
    explorer = dqn_cartpole.Explorer(500, None, np.random.default_rng(0))
    never, mask = np.full(500, -1), np.ones((500, 50), bool)
    actions = np.array([explorer(never, mask, 0.2) for _ in range(400)])[100:]
    assert (actions >= 0).mean() == pytest.approx(0.2, abs=0.015)
    lasted = (actions[1:] == actions[:-1])[actions[:-1] >= 0]
    assert lasted.mean() == pytest.approx(1 - 1 / explorer.MEAN, abs=0.03)


def test_the_rate_falls_to_its_end(train):
    folder = train("--env-id Chain-v0 --learning-rate 0.01 --end-rate 0.1")
    assert checkpoint(folder)["parts"]["adam"]["param_groups"][0]["lr"] == pytest.approx(0.001)


@pytest.mark.parametrize(
    ("later", "end_rate", "kept"),
    [
        ([8, 10] * 2, 0.1, 9),
        ([7, 9] * 2, 0.1, 10),
        ([8, 10] * 2, 1, 10),
        ([11] * 3 + [-99], 0.1, 10),
    ],
)
def test_with_a_falling_rate_a_later_policy_wins_unless_clearly_worse(
    train, monkeypatch, later, end_rate, kept
):
    checks = [[9, 11] * 2, later, [0] * 4]  # the first has a margin of 3 * 1 / sqrt(4)
    monkeypatch.setattr(dqn_cartpole, "play", lambda *_: (np.array(checks.pop(0)), np.zeros(4)))
    folder = train(f"--env-id Chain-v0 --check-every 512 --check-episodes 4 --end-rate {end_rate}")
    assert results(folder)["best_check_return"] == kept


def test_a_last_check_that_was_stopped_is_made_on_the_resume(train, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"^130$"):
        patch.setattr(dqn_cartpole, "play", stop)
        train("--env-id Chain-v0 --check-every 9999")
    assert dqn_cartpole.load_network(tmp_path / "run")[0].head.weight.any()
    dqn_cartpole.main(["--resume", str(tmp_path / "run")])
    assert results(tmp_path / "run")["best_check_return"] == 10


def test_an_error_before_the_first_check_saves_the_updates(train, tmp_path, monkeypatch):
    monkeypatch.setattr(dqn_cartpole, "play", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train("--check-every 512")
    assert checkpoint(tmp_path / "run")["state"]["updates"] == 16


def test_exploration_waits_for_a_reward(train, capsys):
    folder = train("--env-id Chain-v0 --env-kwargs reward_unit=0 --exploration-fraction 1")
    assert pd.read_csv(folder / "metrics.csv").epsilon.min() > 0.7
    assert "Every reward was 0" in capsys.readouterr().out


def test_an_old_run_on_another_task_resumes_with_its_old_behaviour(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored_runs/v1/dqn_cartpole", tmp_path / "run")
    config = folder / "config.json"
    config.write_text(config.read_text().replace("CartPole-v1", "Acrobot-v1"))
    args = dqn_cartpole.parse_args(["--resume", str(folder)])
    assert (args.end_rate, args.reward_unit, args.explore_repeat) == (1, 1, 1)
    assert (args.cut_returns, args.masks, args.check_episodes) == (False, False, 50)


def test_double_target_by_hand():
    batch = Batch(None, None, torch.tensor([1.0, 1, 1]), None, torch.tensor([0.5, 0.25, 0]))
    online = torch.tensor([[0.0, 1], [1, 0], [0, 1]])
    target = torch.tensor([[10.0, 4], [8, 20], [10, 4]])
    assert dqn_cartpole.td_target(batch, lambda _: online, lambda _: target).tolist() == [3, 3, 1]


def test_it_learns_the_chains_q_values(train):
    folder = train(
        "--env-id Chain-v0 --gamma 0.5 --n-step 1 --end-e 1 --learning-starts 100 --num-envs 4 "
        "--total-timesteps 2400 --check-every 2400 --learning-rate 0.002 --tau 0.05 "
        "--reward-unit 1 --end-rate 1"
    )
    values = dqn_cartpole.load_network(folder)[0](torch.eye(3))
    torch.testing.assert_close(values, torch.tensor([[1, 2.5], [1, 5], [1, 10]]), atol=0.1, rtol=0)
    assert results(folder)["eval_return"] == 10


def test_shaping_by_hand():
    obs = np.array([[1.2, 9, 0, 9], [-1.8, 0, np.radians(12), 0], [0, 0, 0.3, 0]])
    reward = dqn_cartpole.shaped_reward(obs, np.array([False, False, True]))
    assert reward == pytest.approx([1, 1 - 0.5 - 1, -3])


def test_selective_replay_keeps_the_end_the_costly_steps_and_a_sample():
    episode = [step(i, reward=0.5 if i == 40 else 1) for i in range(100)]
    rng = np.random.default_rng(0)
    kept = np.mean(
        [[s.keep[0] for s in dqn_cartpole.select_steps(episode, rng)] for _ in range(50)], 0
    )
    assert np.flatnonzero(kept == 1).tolist() == [39, 40, 97, 98, 99]
    assert kept[:39].mean() == pytest.approx(0.1, abs=0.02)


def test_the_between_episodes_recipe(train):
    folder = train(
        "--num-envs 1 --n-step 1 --update-after episode --updates 3 --selective-replay "
        "--shape-reward --max-episode-steps 300 --learning-starts 0 --total-timesteps 500"
    )
    reward = checkpoint(folder)["parts"]["replay"]["reward"]
    assert results(folder)["updates"] == 3 * (reward == -3).sum() > 0
    assert len(reward) < 400
    assert pd.read_csv(folder / "metrics.csv").episodic_return.min() >= 8  # as if unshaped
    assert checkpoint(folder)["settings"]["target_return"] == 300


def test_it_keeps_the_best_policy_and_stops_at_the_target(train, monkeypatch):
    scores, weights = [10, 30, 20, 25, 0, 5, 40, 0], []

    def play(network, envs, seed):
        weights.append(network.head.weight.detach().clone())
        return np.full(envs.count, scores.pop(0)), np.zeros(envs.count)

    monkeypatch.setattr(dqn_cartpole, "play", play)
    assert results(train(""))["best_check_return"] == 30
    assert weights[4].equal(weights[1]) and not weights[4].equal(weights[3])
    assert results(train("--target-return 40", "other"))["steps"] == 512


def test_a_random_action_can_be_repeated(train):
    folder = train(COUNTER + "--n-step 1 --num-envs 1 --end-e 1 --explore-repeat 4")
    episodes = checkpoint(folder)["parts"]["replay"]["action"].view(-1, 3)  # and a step to reset
    assert set(map(tuple, episodes.tolist())) == {(0, 0, 0), (1, 1, 1)}


def test_a_larger_budget_never_raises_epsilon(train):
    folder = train("--exploration-fraction 1")
    dqn_cartpole.main(["--resume", str(folder), "--total-timesteps", "2048"])
    assert pd.read_csv(folder / "metrics.csv").epsilon.is_monotonic_decreasing


def test_evaluation_repeats_and_the_gif_moves(train, capsys):
    folder = train("")
    capsys.readouterr()
    dqn_cartpole.main(["--evaluate", str(folder), "--capture-video"])
    assert float(capsys.readouterr().out.split()[1]) == round(results(folder)["eval_return"], 2)
    with Image.open(folder / "policy.gif") as gif:
        first = np.array(gif.convert("L"))
        gif.seek(gif.n_frames - 1)
        assert first.std() > 5 and (np.array(gif.convert("L")) != first).any()
    assert type(dqn_cartpole.load_policy(folder)(np.zeros(4))) is int
    with pytest.raises(SystemExit, match=r"^2$"):
        dqn_cartpole.main(["--evaluate", str(folder), "--env-id", "Acrobot-v1"])


def test_a_constant_input_is_harmless_and_a_flag_is_left_alone():
    network = QNetwork(3, 2, 8)
    network.standardise_on(torch.tensor([[7.0, 0, 0], [7, 4, 1]]))
    assert network.obs_std.tolist() == [1, 2, 1]
    assert network.obs_mean.tolist() == [7, 2, 0]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--env-id Pendulum-v1", "discrete actions"),
        ("--env-id Nothing-v1", "cannot make"),
        ("--env-id Acrobot-v1 --shape-reward", "CartPole only"),
        ("--start-e 0", "--end-e"),
        ("--env-id Chain-v0 --render", "draws nothing"),
        ("--selective-replay", "--num-envs 1"),
        ("--total-timesteps 200", "before learning starts"),
    ],
)
def test_refusals_give_their_reason(train, capsys, tmp_path, flags, reason):
    with pytest.raises(SystemExit, match=r"^2$"):
        train(flags)
    assert reason in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_defaults_solve_cartpole(tmp_path):
    dqn_cartpole.main(["--run-dir", str(tmp_path)])
    policy, env = dqn_cartpole.load_policy(tmp_path), gym.make("CartPole-v1")
    obs, _ = env.reset(seed=0)
    for _ in range(400):
        obs, _, terminated, _, _ = env.step(policy(obs))
        assert not terminated
    assert results(tmp_path)["eval_return"] >= 490


@pytest.mark.slow
def test_a_finished_run_says_so_when_progress_bars_are_off(tmp_path):
    dqn_cartpole.main(["--smoke", "--run-dir", str(tmp_path)])
    process = start(ROOT / "dqn_cartpole.py", "--resume", tmp_path, TQDM_DISABLE="1")
    assert "This run has met its" in finish(process)
