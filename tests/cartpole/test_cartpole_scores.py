"""Scores that are true, on tasks that remember, share or limit something, and in edited copies."""

import itertools
import os
import random
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from cartpole_toys import Counter, checkpoint, replay, results
from gymnasium import spaces
from trainers import edited

import dqn_cartpole

END_OF_MAKE_ENV = "ShapedCartPole(env)\n    return env\n"


def task(kind):
    gym.register(f"{kind.__name__}-v0", kind, disable_env_checker=True)
    return kind


def wrapped(folder, wrapper):
    """A copy of the script whose make_env returns this expression."""
    edit = {END_OF_MAKE_ENV: f"ShapedCartPole(env)\n    return gym.wrappers.{wrapper}\n"}
    return edited("dqn_cartpole", folder, edit)


def first_action(obs, mask):
    return np.zeros(len(obs), int)


class Paying(Counter):
    def step(self, action):
        obs, _, ended, cut, info = super().step(action)
        return obs, self.pay(action, ended), ended, cut, info


@task
class Days(Paying):
    """Replays ten days in turn. Day d pays d."""

    day = -1

    def reset(self, seed=None, options=None):
        self.day = (self.day + 1) % 10
        return super().reset()

    def pay(self, action, ended):
        return self.day * ended


@task
class Curriculum(Paying):
    """Pays in a copy's first thirty episodes, and then no more."""

    episodes = 0

    def reset(self, seed=None, options=None):
        self.episodes += 1
        return super().reset()

    def pay(self, action, ended):
        return 10 * (ended and self.episodes <= 30)


@task
class OwnDice(Paying):
    """Seeds four kinds of generator itself, some in its parts, and pays draws from one of them."""

    def __init__(self, kind=0):
        super().__init__()
        self.kind = kind
        self.rng, self.legacy = np.random.default_rng(0), {"demand": np.random.RandomState(0)}
        self.customers = [SimpleNamespace(rng=random.Random(0))]
        self.torch_rng = torch.Generator().manual_seed(0)

    def pay(self, action, ended):
        if self.kind == 3:
            return torch.rand(1, generator=self.torch_rng).item()
        return [self.rng, self.legacy["demand"], self.customers[0].rng][self.kind].random()


@task
class SharedDice(Paying):
    """All copies draw from one generator."""

    def __init__(self, rng=np.random.default_rng(0)):  # noqa: B008
        super().__init__()
        self.rng = rng

    def pay(self, action, ended):
        return self.rng.random()


@task
class LateMap(Paying):
    """Draws its one prize at its first reset."""

    def __init__(self):
        super().__init__(length=1)
        self.map_rng, self.prize = np.random.default_rng(7), None

    def reset(self, seed=None, options=None):
        self.prize = self.prize or self.map_rng.random()
        return super().reset()

    def pay(self, action, ended):
        return self.prize


@task
class Dice(Paying):
    """Pays a draw from the seed that it is given, in episodes of unequal length."""

    def reset(self, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.length = self.np_random.integers(1, 9)
        return super().reset()

    def pay(self, action, ended):
        return self.np_random.normal()


@task
class OneEngine(Paying):
    """All copies drive one clock."""

    t = property(lambda _: OneEngine.clock, lambda _, t: setattr(OneEngine, "clock", t))

    def step(self, action):
        self.t += 1
        return self.observe(), 1, self.t >= 20, False, {}


@task
class GlobalDice(Paying):
    """Seeds NumPy's global generator, and draws from that."""

    def reset(self, seed=None, options=None):
        np.random.seed(seed)
        return super().reset()

    def pay(self, action, ended):
        return np.random.rand()


@task
class Seats(Counter):
    taken = 0

    def __init__(self, seats):
        super().__init__()
        assert Seats.taken < seats
        Seats.taken += 1

    def close(self):
        Seats.taken -= 1


@task
class Year(Counter):
    """Has no registered time limit, but cuts itself."""

    def __init__(self, length=17_520):
        super().__init__(length)

    def step(self, action):
        self.t += 1
        return self.observe(), np.float32(0.1), False, self.t == self.length, {}


@task
class ArrayReward(Paying):
    def pay(self, action, ended):
        return np.ones(1)


@task
class MaskMethod(Paying):
    def action_masks(self):
        return np.array([True, False])

    def pay(self, action, ended):
        return action - 5


@task
class DictMask(Paying):
    """The two actions take turns to be legal, and an illegal one pays."""

    observation_space = spaces.Dict(t=Counter.observation_space, action_mask=spaces.MultiBinary(2))

    def observe(self):
        return {"t": np.float32([self.t]), "action_mask": np.roll(np.int8([1, 0]), self.t)}

    def pay(self, action, ended):
        return action - 5 == self.t % 2


@task
class Reports(Days):
    """Succeeds on three days of ten, and only then says so."""

    def info(self):
        rest = {"day": self.day, "return": 99, "odd": np.nan, "list": [0] * self.t, "name": "x"}
        return rest | ({"is_success": np.True_, "steps_to_goal": 3} if self.day < 3 else {})


@task
class Corridor(gym.Env):
    """Twelve cells to the right pay 100, and five to the left 10. A step costs next to nothing."""

    observation_space = spaces.Box(-5, 12, (1,))
    action_space = spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.x = 0
        return np.float32([0]), {}

    def step(self, action):
        self.x += [-1, 1, 0, 0][action]
        reward = {12: 100, -5: 10}.get(self.x, -1e-4)
        return np.float32([self.x]), reward, reward > 0, False, {}


@task
class Process(Counter):
    """Shows which process steps it, and a draw from the global generator."""

    observation_space = spaces.Box(0, 1e7, (2,))

    def observe(self):
        return np.float32([os.getpid(), np.random.rand()])


@pytest.mark.parametrize("copies", [1, 32])
@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("Days", 4.5),
        ("Curriculum", 3),
        ("OneEngine", 20),
        ("ArrayReward", 3),
        ("MaskMethod", 0),
        ("LateMap", np.random.default_rng(7).random()),
    ],
)
def test_both_scores_are_true(train, name, right, copies):
    flags = "--eval-episodes 100 --total-timesteps 300 --check-episodes 10"
    scores = results(train(f"--env-id {name}-v0 --num-envs {copies} {flags}"))
    assert scores["eval_return"] == scores["random_return"] == pytest.approx(right)
    assert name == "Curriculum" or scores["best_check_return"] == pytest.approx(right)


@pytest.mark.parametrize("kind", range(4))
def test_a_task_that_seeds_itself_repeats_no_episode_in_training_or_the_score(train, kind):
    flags = f"--env-id OwnDice-v0 --env-kwargs kind={kind} --n-step 1"
    trained = replay(train(flags))["reward"].tolist()
    assert len(set(trained)) == len(trained)
    args = dqn_cartpole.parse_args(flags.split())
    found = dqn_cartpole.inspect_task(args)
    first, second = (
        {each["return"] for each in dqn_cartpole.score(first_action, args, found, seed)}
        for seed in (0, 1000)
    )
    assert found.seed_decides and len(first | second) == 2 * args.eval_episodes


def test_one_engine_is_trained_on_one_copy(train, capsys):
    stored = replay(train("--env-id OneEngine-v0 --n-step 1 --total-timesteps 300"))
    assert "disturb each other" in capsys.readouterr().out
    assert ((stored["next_obs"] - stored["obs"]) == 1).all()


@pytest.mark.parametrize("name", ["Days", "Curriculum", "GlobalDice", "SharedDice"])
def test_other_tasks_that_a_seed_does_not_decide_keep_their_copies(name):
    args = dqn_cartpole.parse_args(["--env-id", f"{name}-v0"])
    assert not dqn_cartpole.inspect_task(args).seed_decides
    assert args.num_envs == 32


def test_side_by_side_gives_the_episodes_that_one_copy_plays_in_turn(train, capsys):
    folder = train("--env-id Dice-v0 --num-envs 7 --eval-episodes 30")
    assert dqn_cartpole.inspect_task(dqn_cartpole.parse_args(["--env-id", "Dice-v0"])).seed_decides
    capsys.readouterr()
    dqn_cartpole.main(["--evaluate", str(folder), "--num-envs", "1"])
    in_turn = float(capsys.readouterr().out.split()[1])
    scores = results(folder)
    assert scores["eval_return"] == scores["random_return"] == pytest.approx(in_turn, abs=1e-5)


@pytest.mark.parametrize("seats", [1, 4])
def test_no_more_than_num_envs_are_open_and_all_are_closed(train, seats):
    flags = f"--num-envs {seats} --env-kwargs seats={seats} --total-timesteps 300"
    assert results(train(f"--env-id Seats-v0 --eval-episodes 9 {flags}"))["eval_return"] == 6
    assert Seats.taken == 0


def test_checks_leave_some_copies_to_finish_long_episodes(train):
    flags = "--num-envs 4 --check-every 40 --check-episodes 4 --learning-starts 0 --n-step 2"
    stored = replay(
        train(f"--env-id Counter-v0 --env-kwargs length=30 {flags} --total-timesteps 200")
    )
    assert (stored["discount"] == 0).any()
    assert set((stored["next_obs"] - stored["obs"]).flatten().tolist()) == {1, 2}  # no jump back


def test_a_task_that_ends_by_itself_is_not_cut(tmp_path):
    small = "--total-timesteps 99 --learning-starts 0 --num-envs 1 --eval-episodes 1"
    flags = f"--env-id Year-v0 {small} --check-episodes 1 --hidden-size 8 --run-dir"
    dqn_cartpole.main([*flags.split(), str(tmp_path)])
    assert results(tmp_path)["eval_return"] == pytest.approx(1752, abs=1e-3)
    assert results(tmp_path)["eval_cut"] == 0


def test_an_episode_that_terminates_at_the_limit_is_not_cut(train):
    scores = results(train("--env-id Counter-v0 --max-episode-steps 3"))
    assert (scores["eval_length"], scores["eval_cut"]) == (3, 0)
    assert "eval_wrapped_return" not in scores


def test_a_task_that_never_ends_is_cut_and_the_results_say_so(train):
    args = dqn_cartpole.parse_args(
        ["--env-id", "Year-v0", "--env-kwargs", "length=-1", "--num-envs", "1"]
    )
    dqn_cartpole.inspect_task(args)
    assert args.max_episode_steps == 10_000
    assert results(train("--env-id Year-v0"))["eval_cut"] == 1


def test_numbers_in_the_last_info_reach_the_metrics_and_the_results(train):
    folder = train("--env-id Reports-v0 --eval-episodes 10 --check-episodes 10")
    scores, last = results(folder), pd.read_csv(folder / "metrics.csv").iloc[-1]
    assert scores["eval_is_success"] == scores["random_is_success"] == last.greedy_is_success == 0.3
    assert (scores["eval_day"], scores["eval_steps_to_goal"], scores["eval_return"]) == (
        4.5,
        3,
        4.5,
    )
    assert 0 <= last.episodic_day <= 9 and scores["eval_info_return"] == 99
    assert not {"eval_odd", "eval_list", "eval_name"} & set(scores)


def test_tiny_first_rewards_do_not_hide_a_large_one(train):
    flags = "--max-episode-steps 60 --total-timesteps 24000 --learning-starts 160 --n-step 2"
    scores = results(train(f"--env-id Corridor-v0 {flags}"))
    assert scores["eval_return"] == pytest.approx(100, abs=0.01)
    assert scores["reward_unit"] >= 1


def test_the_kept_policy_cannot_ratchet_down():
    state, noise = dqn_cartpole.State(epsilon=0, unit=1), itertools.cycle([-20, 20])
    for mean in range(200, -17, -18):  # each fall is within three standard errors
        dqn_cartpole.judge_check(state, [{"return": mean + next(noise)} for _ in range(10)])
    assert state.best == 182


@pytest.mark.parametrize(
    "checks",
    [
        [(15, 15), (7, 27), (15, 15)],  # the wrapper pays for a detour
        [(0, 1), (0, 9), (0, 2)],  # only the wrapper pays
        [(0, 1.5), (0.7, 1), (0.1, 0.2)],  # its bonus for exploring fades
    ],
)
def test_a_policy_that_gains_by_either_return_is_kept(checks):
    state = dqn_cartpole.State(epsilon=0, unit=1)
    episodes = [{"return": own, "wrapped_return": wrapped} for own, wrapped in checks]
    assert [dqn_cartpole.judge_check(state, [each]) for each in episodes] == [True, True, False]
    assert state.best == checks[1][0]


def test_a_reward_wrapper_changes_what_is_learnt_and_not_what_is_reported(train, tmp_path):
    mine = wrapped(tmp_path, "TransformReward(env, lambda r: r + 1)")
    folder = train("--env-id Counter-v0 --n-step 1", script=mine)
    assert replay(folder)["reward"].unique().tolist() == [2, 3, 4]
    last = pd.read_csv(folder / "metrics.csv").iloc[-1]
    assert results(folder)["eval_return"] == last.greedy_return == last.episodic_return == 6
    assert results(folder)["eval_wrapped_return"] == last.greedy_wrapped_return == 9


def test_stacked_frames_keep_their_one_hots_and_the_newest_mask(train, tmp_path):
    mine = wrapped(tmp_path, "FrameStackObservation(env, 2)")
    obs = replay(train("--env-id FrozenLake-v1", "lake", script=mine))["obs"]
    assert obs.shape[1] == 32 and (obs.sum(dim=1) == 2).all()
    scores = results(train("--env-id DictMask-v0", script=mine))
    assert scores["eval_return"] == scores["random_return"] == 0


def test_a_running_mean_that_no_policy_could_keep_is_refused(train, tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        train("", script=wrapped(tmp_path, "NormalizeObservation(env)"))
    assert "NormalizeObservation" in capsys.readouterr().err


def test_a_network_that_always_adds_noise_opens(train, tmp_path):
    noisy = {"self.head(self.body(obs))": "self.head(self.body(obs + torch.randn_like(obs)))"}
    mine = edited("dqn_cartpole", tmp_path, noisy)
    folder = train("", script=mine)
    mine.main(["--resume", str(folder), "--total-timesteps", "1100"])
    assert results(folder)["steps"] > 1100 and mine.load_policy(folder)([0, 0, 0, 0]) in (0, 1)


def test_another_optimisers_own_rate_counts(train, tmp_path):
    adam = "Adam(online.parameters(), lr=args.learning_rate, fused=True)"
    mine = edited("dqn_cartpole", tmp_path, {adam: "RMSprop(online.parameters(), lr=1e-5)"})
    (group,) = checkpoint(train("", script=mine))["parts"]["RMSprop"]["param_groups"]
    assert 1e-5 * mine.LAST_RATE <= group["lr"] < 1e-6


def test_a_smoke_run_takes_few_steps_beyond_its_training(tmp_path, monkeypatch):
    steps, step = itertools.count(), dqn_cartpole.OwnReturn.step
    monkeypatch.setattr(dqn_cartpole.OwnReturn, "step", lambda *x: (next(steps), step(*x))[1])
    dqn_cartpole.main(["--smoke", "--env-id", "Taxi", "--run-dir", str(tmp_path)])
    assert 1024 < next(steps) < 7000


def test_processes_change_nothing_but_where_the_steps_are_taken(train):
    here, there = (train(f"--num-envs 3 {flag}", flag or "here") for flag in ("", "--processes"))
    assert replay(here)["obs"].equal(replay(there)["obs"])
    assert results(here)["eval_return"] == results(there)["eval_return"]


def test_each_process_draws_its_own_numbers_from_the_seed(train):
    flags = f"--env-id {__name__}:Process-v0 --num-envs 3 --processes --total-timesteps 300"
    first, second = (replay(train(flags, name))["obs"] for name in "ab")
    assert len(set(first[:, 0].tolist()) - {os.getpid()}) == 3
    assert first[:, 1].equal(second[:, 1]) and len(first[:3, 1].unique()) == 3


def test_a_mistake_in_make_env_keeps_its_traceback(train, tmp_path):
    with pytest.raises(TypeError, match="stack_size"):
        train("", script=wrapped(tmp_path, "FrameStackObservation(env)"))
