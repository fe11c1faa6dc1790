"""Games whose true score is known, and that are easy to score or to learn wrongly."""

import csv
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Tuple
from maddpg_helpers import call, flawed, game, parts, replay, smoke, task_of
from pettingzoo.utils import BaseParallelWrapper, conversions
from trainers import read_json

import maddpg_mpe as m
from rigs.maddpg_games import Game


def here(name, **kwargs):
    return game(name, __name__, **kwargs)


def scores(*flags):
    """What `evaluate` gives a random team, at the default settings."""
    args = m.parse_args([str(word) for word in flags])
    task = m.inspect_task(args)
    return m.evaluate(args, task, m.Players(m.Team(task.agents, [0, 1]), m.Team(task.agents, [])))


class Ones(Game):
    sees, does = Box(0, 99, (2,)), Discrete(2)

    def look(self, seat):
        self.bit = self.rng.integers(2) if seat == 0 else getattr(self, "bit", 0)
        return np.array([self.bit, self.time], "f")

    def pay(self, actions):
        return [1.0, 1.0]


class Days(Ones):
    """It replays ten recorded days in turn, and day d pays d."""

    day = -1

    def start(self):
        self.day = (self.day + 1) % 10

    def pay(self, actions):
        return [self.day / 2] * 2


class Engine(Ones):
    """All copies drive one clock."""

    clock = SimpleNamespace(time=0)
    time = property(lambda self: self.clock.time, lambda self, t: setattr(self.clock, "time", t))

    def __init__(self):
        super().__init__(lives=(5, 5), cut=True)


class Global(Ones):
    """It seeds NumPy's global generator, and draws from that."""

    def __init__(self):
        super().__init__(lives=(5, 5))

    def reset(self, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed)

    def look(self, seat):
        return np.random.rand(2).astype("f")


class NoisyEngine(Engine):
    def look(self, seat):
        return np.array([np.random.rand(), self.time], "f")


class TwoDays(Days):
    def start(self):
        self.day = (self.day + 1) % 2


class Arrays(Ones):
    def pay(self, actions):
        return np.ones((2, 1))


class OwnDice(Ones):
    """It seeds its dice in the constructor alone."""

    def __init__(self):
        super().__init__()
        self.dice = np.random.default_rng(42)

    def pay(self, actions):
        return [self.dice.random()] * 2


class Pennies(Ones):
    def pay(self, actions):
        first, second = actions.values()
        return [0.1, -0.1] if first == second else [-0.1, 0.1]


class Runner(Ones):
    """One agent leaves after two steps, and both are paid 10 after five."""

    def __init__(self):
        super().__init__(lives=(2, 5))

    def step(self, actions):
        obs, _, *rest = super().step(actions)
        return obs, dict.fromkeys(self.possible_agents, 10 * (self.time == 5)), *rest


class Offset(Ones):
    """Naming the bit pays 1 on top of an offset, and the last step is a termination."""

    def __init__(self, offset=-100, steps=25):
        super().__init__(lives=(steps, steps))
        self.offset = offset

    def pay(self, actions):
        return [self.offset + (action == self.bit) for action in actions.values()]


class Tuples(gym.Env):
    """As Level-Based Foraging is made. Each of three steps pays an agent its action."""

    observation_space = Tuple([Box(0, 3, (1,))] * 2)
    action_space = Tuple([Discrete(1, start=1), Discrete(1, start=2)])

    def __init__(self, one_reward=False):
        self.one_reward = one_reward

    def reset(self, seed=None, options=None):
        self.time = 0
        return (np.zeros(1, "f"),) * 2, {}

    def step(self, action):
        self.time += 1
        info = {"delivered": 2.5 * self.time, "return": 7, "note": "text", "won": self.time == 3}
        reward = sum(action) if self.one_reward else list(action)
        return (np.full(1, self.time, "f"),) * 2, reward, False, self.time == 3, info


gym.register("Tuples-v0", Tuples)


def turns():
    env = conversions.parallel_to_aec_wrapper(SimpleMetadata())
    env.metadata = {"is_parallelizable": True}
    return env


class SimpleMetadata(Ones):
    metadata, render_mode = {}, None


@pytest.mark.parametrize(
    ("flags", "right"),
    [
        ([*here("Days"), "--eval-episodes", 20], 4.5),
        ([*here("Engine"), "--eval-episodes", 20], 5),
        ([*here("Arrays"), "--eval-episodes", 2], 2),
        ([*here("Runner"), "--eval-episodes", 2], 10),
        ([*here("turns"), "--eval-episodes", 2], 2),
    ],
)
def test_true_scores(flags, right):
    results = scores(*flags)
    assert results["eval_return"] == results["random_return"] == right
    assert results["team_return"] == 2 * right and results["eval_cut"] == 0


@pytest.mark.parametrize(
    ("flags", "side_by_side", "copies"),
    [
        (game("Reach"), True, 16),
        *((here(name), False, 16) for name in ("Days", "TwoDays", "Global")),
        (flawed("careless"), False, 16),
        *((here(name), False, 1) for name in ("Engine", "NoisyEngine")),
    ],
)
def test_which_games_are_scored_side_by_side_and_which_keep_copies(flags, side_by_side, copies):
    args = m.parse_args(flags)
    assert m.inspect_task(args).seed_decides == side_by_side
    assert args.num_envs == copies


def test_a_game_that_seeds_itself_repeats_no_episode_in_training_or_the_score(tmp_path):
    smoke(tmp_path, *here("OwnDice"))
    trained = replay(tmp_path).reward[:, 0].tolist()
    assert len(set(trained)) == len(trained)
    first, second = (scores(*here("OwnDice"), "--eval-episodes", 2, "--seed", n) for n in (1, 2))
    assert first["eval_return"] == first["random_return"] != second["eval_return"]


@pytest.mark.parametrize(("name", "policy"), [("Pennies", "sampled"), ("Ones", "greedy")])
def test_when_the_two_ways_tie_only_rivals_sample(tmp_path, name, policy):
    assert smoke(tmp_path, *here(name))["policy"] == policy


def test_one_engine_trains_on_one_copy_which_a_check_does_not_disturb(tmp_path, capsys):
    results = smoke(tmp_path, *here("Engine"), "--check-every", 12)
    assert capsys.readouterr().out.count("disturb each other") == 1
    assert results["eval_return"] == results["best_check_return"] == 5
    assert replay(tmp_path).next_obs[:, 0, 1].tolist() == [1, 2, 3, 4, 5] * 20


def test_a_smoke_run_explores_even_if_no_reward_varies(tmp_path, monkeypatch):
    forward, explored = m.Team.forward, []

    def spy(team, obs, legal, noise=None):
        explored.append(team.plan["hidden"] and noise)
        return forward(team, obs, legal, noise)

    monkeypatch.setattr(m.Team, "forward", spy)
    smoke(tmp_path, *here("Ones", cut=True))
    assert any(explored) and not parts(tmp_path)["replay"][1].any()


def test_a_resume_in_a_warm_up_measures_the_chance_to_stop_again(tmp_path, monkeypatch):
    smoke(tmp_path, *game())
    sample, stops = m.ReplayBuffer.sample, []

    def spy(memory, *words):
        stops.extend(memory.hope_stop.tolist())
        return sample(memory, *words)

    monkeypatch.setattr(m.ReplayBuffer, "sample", spy)
    call("--resume", tmp_path, *game(), "--total-timesteps", 104)
    assert stops == pytest.approx([0.5, 0.5], abs=0.03)  # every second step ends an episode


class Reversed(BaseParallelWrapper):
    def step(self, actions):
        obs, rewards, *rest = self.env.step(actions)
        return obs, {name: -2 * pay for name, pay in rewards.items()}, *rest


def test_a_wrapper_changes_what_is_learnt_from_but_no_reported_return(tmp_path, monkeypatch):
    make_env = m.make_env
    monkeypatch.setattr(m, "make_env", lambda args: Reversed(make_env(args)))
    results = smoke(tmp_path, *here("Ones", cut=True))
    assert (replay(tmp_path).reward == -2).all()
    assert results["eval_return"] == results["best_check_return"] == 2
    assert [last_row(tmp_path)[f"{x}_return"] for x in ("greedy", "episodic")] == ["2.0"] * 2


def test_the_policy_is_chosen_by_what_the_wrappers_pay(tmp_path, monkeypatch):
    make_env = m.make_env
    monkeypatch.setattr(m, "make_env", lambda args: Reversed(make_env(args)))
    results = smoke(tmp_path, *here("Stuck", change=1), "--actor-learning-rate", 1e-9)
    assert results["policy"] == "greedy" and results["best_check_return"] == 0


def test_a_bonus_that_fades_does_not_pin_the_first_policy(tmp_path, monkeypatch):
    checks = iter([(0, 9), (5, 6), (1, 7), (2, 2)])  # the game's own return, and with the bonus

    def check(*_):
        own, earned = next(checks)
        return [m.Episode(np.full(2, own), [np.full(2, earned)])], {"greedy_return": own}

    monkeypatch.setattr(m, "check", check)
    assert smoke(tmp_path, *here("Ones"), "--check-every", 30)["best_check_return"] == 1


def last_row(folder):
    return list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))[-1]


def test_pay_after_leaving_is_credited_to_the_last_action(tmp_path):
    smoke(tmp_path, *here("Runner"))
    reward = replay(tmp_path).reward.unflatten(0, (5, 5, 4))  # rounds, steps, copies
    np.testing.assert_allclose(reward[:, 1, :, 0], 10 * 0.98**3)
    assert not reward[:, 0].any() and not reward[:, :4, :, 1].any()


def test_the_offset_of_a_game_of_fixed_length_is_taken_off_also_after_a_resume(tmp_path):
    flags = here("Offset", steps=5)
    assert -500 <= smoke(tmp_path, *flags)["eval_return"] <= -495
    call("--resume", tmp_path, *flags, "--total-timesteps", 120)
    assert set(replay(tmp_path).reward.round(decimals=9).flatten().tolist()) == {-1, 0}


@pytest.mark.parametrize("length", [1, 4, 6, 9])
def test_taking_an_offset_off_favours_no_length_of_episode(length):
    state, gamma, change = m.State({}, offset=[-3], offset_steps=6), 0.9, 0
    for step in range(1, length + 1):
        discount = np.array([[gamma * (step < length)]])
        change += gamma ** (step - 1) * m.without_offset(0, discount, step, state, gamma).item()
    assert change == pytest.approx(3 * sum(gamma**k for k in range(6)))


@pytest.mark.long
def test_an_offset_does_not_drown_the_reward(tmp_path):
    call(*here("Offset"), "--total-timesteps", 16_000, "--run-dir", tmp_path)
    assert read_json(tmp_path / "results.json")["eval_return"] > -2500 + 24.5


def test_a_gymnasium_task_with_tuples_and_the_numbers_in_its_info(tmp_path):
    flags = ["--env-id", f"{__name__}:Tuples-v0"]
    results = smoke(tmp_path, *flags)
    assert results["agent_returns"] == {"agent_0": 3, "agent_1": 6} and results["team_return"] == 9
    assert (replay(tmp_path).discount == 0.98).all(), "a time limit is bootstrapped through"
    for figures, prefix in (results, "eval"), (last_row(tmp_path), "episodic"):
        names = [f"{prefix}_{key}" for key in ("delivered", "info_return", "won")]
        assert [float(figures[name]) for name in names] == [7.5, 7, 1]
    assert m.load_policy(tmp_path)(([0], [0])) == (1, 2)
    shared = scores(*flags, "--env-kwargs", "one_reward=true", "--eval-episodes", 1)
    assert shared["agent_returns"] == {"agent_0": 4.5, "agent_1": 4.5}


@pytest.mark.parametrize("form", ["rows", "named", "list"])
def test_a_gymnasium_task_gives_each_agent_its_own_mask(form):
    own = [{"action_mask": [1, 0]}, {"action_mask": [0, 1]}]
    forms = {"rows": {"action_mask": [[1, 0], [0, 1]]}, "named": {"a": own[0], "b": own[1]}}
    infos = m.split_info(forms.get(form, own), ["a", "b"])
    assert [infos[name]["action_mask"] for name in "ab"] == [[1, 0], [0, 1]]


def test_a_flag_that_is_told_only_when_true_counts_as_false_elsewhere():
    infos = [{0: {"won": True, "time": 4}, 1: {"time": 2}, 2: {"time": 99}}, {}]
    episodes = [m.Episode(np.zeros(3), last_infos=each) for each in infos]
    assert m.averages(episodes, [0, 1], "") == {"return": 0, "won": 0.25, "time": 3}


def test_a_smoke_run_thins_a_picture_and_cuts_a_long_episode(tmp_path):
    assert task_of(*flawed("photo")).agents[0].obs_size == 255
    results = smoke(tmp_path, *here("Photo", lives=[10**6] * 2))
    assert results["eval_return"] == 25 and results["eval_cut"] == 1
    assert m.load_policy(tmp_path)({"player_0": np.ones((90, 90, 3))}).keys() == {"player_0"}


class Photo(Ones):
    sees = Box(0, 255, (90, 90, 3), np.uint8)

    def look(self, seat):
        return np.zeros((90, 90, 3), np.uint8)


def test_a_team_reward_is_learnt_from_and_the_scores_stay_each_agents_own(tmp_path):
    results = smoke(tmp_path, "--env-id", f"{__name__}:Tuples", "--team-reward")
    assert (replay(tmp_path).reward == 1.5).all()
    assert results["agent_returns"] == {"agent_0": 3, "agent_1": 6}


class Stuck(Ones):
    """It always looks the same, and pays `change` for not repeating the last action."""

    def __init__(self, change):
        super().__init__(lives=(12, 12), cut=True)
        self.change, self.last = change, {}

    def look(self, seat):
        return np.zeros(2, "f")

    def pay(self, actions):
        last, self.last = self.last, actions
        return [self.change * (self.time > 1 and actions != last)] * 2


def test_a_discrete_team_samples_if_that_scores_higher(tmp_path):
    flags = [*here("Stuck", change=1), "--actor-learning-rate", 1e-9]
    results = smoke(tmp_path, *flags)
    assert results["policy"] == "sampled" and results["eval_return"] > 4
    (tmp_path / "policy.pt").unlink()
    call("--resume", tmp_path, *flags)  # which writes it again
    policy = m.load_policy(tmp_path)
    actions = {policy({"player_0": [0, 0]})["player_0"] for _ in range(30)}
    assert len(actions) == 2
