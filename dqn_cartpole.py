# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.5.1",
#     "numpy>=1.26.4",
#     "gymnasium>=1.1.0",
#     "matplotlib>=3.9.2",
#     "pygame-ce>=2.5.2",
#     "pillow>=10.4",
#     "filelock>=3.13.1",
#     "tqdm>=4.66",
# ]
# ///
"""Double DQN with n-step returns, and one setting for Gymnasium's tasks with discrete actions.

    python dqn_cartpole.py                                  # solves CartPole-v1 in seconds
    python dqn_cartpole.py --env-id LunarLander-v3          # two minutes; pip install box2d
    python dqn_cartpole.py --evaluate runs/NAME --capture-video

Papers: DQN (Mnih et al. 2015), double targets (van Hasselt et al. 2016), returns that stop at
exploration (Watkins 1989), random actions that last (Dabney et al. 2021).

To change it, start at `QNetwork` (the model), `td_target` (the rule), `update` (the loss) or
`make_envs` (the task).
"""

from __future__ import annotations

import argparse
import copy
import csv
import dataclasses
import gc
import importlib
import json
import math
import os
import random
import re
import shlex
import signal
import sys
import threading
import time
import traceback
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from datetime import datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from gymnasium.envs import registration
from torch import Tensor, nn
from tqdm import tqdm

__all__ = ["QNetwork", "load_policy", "main"]

MAY_CHANGE = ["total_timesteps", "target_return", "check_episodes", "eval_episodes"]  # on a resume
SMOKE = {"total_timesteps": 1024, "learning_starts": 256, "num_envs": 16, "check_every": 256}
CHECK_EPISODES, FINAL_EPISODES = 50, 100
VALUE_SCALE = 10  # on the network's output, so that Adam's small steps soon reach values of 100


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = Parser(description=__doc__)
    count, share, rate = number(int, 1), number(float, 0, 1), number(float, 1e-12)
    switch = argparse.BooleanOptionalAction

    flag = parser.add_argument_group("task").add_argument
    flag("--env-id", default="CartPole-v1", help="ID or module:ID, with discrete actions")
    flag("--env-kwargs", action=Keywords, nargs="+", default={}, help="KEY=VALUE ..., or JSON")
    flag("--max-episode-steps", type=count, help="time limit, in place of the environment's own")
    flag("--total-timesteps", type=count, default=160_000, help="budget, over all environments")
    flag("--target-return", type=number(float), help="stop here; on CartPole, its time limit")
    flag("--check-every", type=count, default=20_000, help="steps between greedy checks")
    flag("--check-episodes", type=count, default=10, help="in a check; 50 if there is a target")
    flag("--eval-episodes", type=count, default=FINAL_EPISODES, help="behind the final score")

    # On CartPole alone, the values in QUICK take the place of these defaults.
    flag = parser.add_argument_group("learning", "on CartPole, see QUICK in this file").add_argument
    flag("--num-envs", type=count, default=32, help="environments stepped together")
    flag("--hidden-size", type=count, default=128, help="width of the two hidden layers")
    flag("--learning-rate", type=rate, default=0.002, help="of Adam, at the start")
    flag("--end-rate", type=share, default=0.03, help="share of that rate left at the end")
    flag("--buffer-size", type=count, default=100_000, help="transitions in replay")
    flag("--batch-size", type=count, default=256, help="transitions in an update")
    flag("--gamma", type=share, default=0.995, help="discount")
    flag("--n-step", type=count, default=8, help="rewards in a target before it bootstraps")
    flag("--cut-returns", action=switch, default=True, help="bootstrap before a random action")
    flag("--reward-unit", type=rate, help="rewards are divided by this; None measures it")
    flag("--tau", type=share, default=0.2, help="how far the target network moves per update")
    flag("--start-e", type=share, default=1.0, help="first share of actions that are random")
    flag("--end-e", type=share, default=0.07, help="last share of actions that are random")
    flag("--exploration-fraction", type=share, default=0.2, help="of the budget, to reach end-e")
    flag("--explore-repeat", type=count, help="steps before a random action changes; None varies")
    flag("--masks", action=switch, default=True, help='heed info["action_mask"]')
    flag("--learning-starts", type=number(int, 0), default=2000, help="steps before any update")
    flag("--updates", type=count, default=1, help="updates in each round of learning")

    flag = parser.add_argument_group("the original recipes").add_argument
    flag("--update-after", choices=["step", "episode"], default="step", help="when a round comes")
    flag("--selective-replay", action="store_true", help="store only part of each episode")
    flag("--shape-reward", action="store_true", help="CartPole: charge for nearing a limit")

    flag = parser.add_run_flags()
    flag("--render", action="store_true", help="show each new best policy, and the result")
    flag("--capture-video", action="store_true", help="write policy.gif")
    return check_flags(parser.parse_run(argv, task_defaults))


# ---- Network -------------------------------------------------------------------------------------


class QNetwork(nn.Module):
    """Observations (batch, obs_size) to the value of each action (batch, num_actions)."""

    def __init__(self, obs_size: int, num_actions: int, hidden_size: int) -> None:
        super().__init__()
        self.obs_mean = nn.Buffer(torch.zeros(obs_size))
        self.obs_std = nn.Buffer(torch.ones(obs_size))
        self.body = nn.Sequential(
            nn.Linear(obs_size, hidden_size),
            nn.LayerNorm(hidden_size),
            nn.ReLU(),
            nn.Linear(hidden_size, hidden_size),
            nn.LayerNorm(hidden_size),
            nn.ReLU(),
        )
        self.head = nn.Linear(hidden_size, num_actions)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)  # no action starts with a head start to unlearn

    def forward(self, obs: Tensor) -> Tensor:
        return VALUE_SCALE * self.head(self.body((obs - self.obs_mean) / self.obs_std))

    def standardise_on(self, obs: Tensor) -> None:
        """Give every input the same spread. Flags stay 0 and 1, or a rare one would be huge."""
        mean, std = obs.mean(dim=0), obs.std(dim=0, correction=0)
        is_flag = ((obs == 0) | (obs == 1)).all(dim=0)
        self.obs_mean.copy_(torch.where(is_flag, 0, mean))
        self.obs_std.copy_(torch.where(is_flag | (std <= 1e-6 * mean.abs()), 1, std))


@torch.inference_mode()
def greedy(network: nn.Module, obs: np.ndarray, mask: Any = True) -> np.ndarray:
    device = next(network.parameters()).device
    values = network(torch.as_tensor(obs, dtype=torch.float32, device=device))
    return np.where(mask, values.cpu().numpy(), -np.inf).argmax(axis=1)


# ---- Replay --------------------------------------------------------------------------------------


class Step(NamedTuple):
    """One step of every environment: each field has a row per environment."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    done: np.ndarray  # terminated, or cut by the time limit
    keep: np.ndarray  # False for rows that must stay out of replay
    next_mask: np.ndarray = np.array(True)  # the actions that are legal in next_obs
    strayed: np.ndarray = np.array(False)  # the action was not the greedy one


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor
    reward: Tensor  # the discounted sum of up to n rewards
    next_obs: Tensor  # the observation after the last of them
    discount: Tensor  # what the value of next_obs counts for
    next_mask: Tensor = torch.tensor(True)


class ReplayBuffer:
    """A ring of n-step transitions. A step goes in once the n - 1 after it are known."""

    def __init__(
        self,
        size: int,
        obs_size: int,
        n_step: int,
        gamma: float,
        actions: int = 1,
        dtype: Any = np.float32,
    ) -> None:
        obs, next_obs = np.zeros((2, size, obs_size), dtype)
        reward, discount = np.zeros((2, size), np.float32)
        action, mask = np.zeros(size, np.int64), np.ones((size, actions), bool)
        self.columns: list[np.ndarray] = [obs, action, reward, next_obs, discount, mask]
        self.window: deque[Step] = deque(maxlen=n_step)
        self.size, self.gamma, self.added = size, gamma, 0

    def __len__(self) -> int:
        return min(self.added, self.size)

    def add(self, step: Step) -> None:
        self.window.append(step)
        if len(self.window) != self.window.maxlen:
            return
        # Fold the window from its end. Forget all that came after an episode's end, and all from a
        # random action on, which says nothing of what the greedy policy would have earned.
        reward, discount, cut = np.zeros(1), np.ones(1), np.array(False)
        next_obs, mask = step.next_obs, step.next_mask
        for later in reversed(self.window):
            last, cut = later.done | cut, later.strayed
            reward = later.reward + self.gamma * np.where(last, 0, reward)
            discount = self.gamma * np.where(last, ~later.terminated, discount)
            next_obs = np.where(last[:, None], later.next_obs, next_obs)
            mask = np.where(last[:, None], later.next_mask, mask)
        first = self.window[0]
        fields = first.obs, first.action, reward, next_obs, discount, mask
        self.store([field[first.keep] for field in fields])

    def store(self, fields: list[np.ndarray]) -> None:
        rows = (self.added + np.arange(len(fields[0]))) % self.size
        for column, field in zip(self.columns, fields, strict=True):
            column[rows] = field
        self.added += len(rows)

    def sample(self, count: int, rng: np.random.Generator, device: torch.device) -> Batch:
        rows = rng.integers(len(self), size=count)
        batch = Batch(*(torch.from_numpy(column[rows]).to(device) for column in self.columns))
        return batch._replace(obs=batch.obs.float(), next_obs=batch.next_obs.float())

    def reward_size(self) -> float | None:
        """The usual size of the rewards that are not 0, once there are any."""
        rewards = self.columns[Batch._fields.index("reward")][: len(self)]
        return float(np.median(np.abs(rewards[rewards != 0]))) if rewards.any() else None

    def state_dict(self) -> dict[str, Tensor]:
        oldest_first = np.arange(self.added - len(self), self.added) % self.size
        fields = (torch.from_numpy(column[oldest_first]) for column in self.columns)
        return dict(zip(Batch._fields, fields, strict=True))

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        state = Batch._field_defaults | state  # a run may be older than a column
        self.store([state[name].numpy() for name in Batch._fields])


# ---- Learning ------------------------------------------------------------------------------------


@torch.no_grad()
def td_target(batch: Batch, online: QNetwork, target: QNetwork) -> Tensor:
    """Double DQN: the online network picks a legal action, the target network values it."""
    legal_values = torch.where(batch.next_mask, online(batch.next_obs), -math.inf)
    best = legal_values.argmax(dim=1, keepdim=True)  # (batch, 1)
    # discount is 0 after a termination but not after a time limit, where the state lives on.
    return batch.reward + batch.discount * target(batch.next_obs).gather(1, best).squeeze(1)


def update(
    batch: Batch, online: QNetwork, target: QNetwork, optimizer: torch.optim.Optimizer, tau: float
) -> dict[str, Tensor]:
    """One gradient step towards the TD target; then the target network follows."""
    online.train()  # only here: BatchNorm and Dropout rest while it acts and gives targets
    q = online(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
    online.eval()
    loss = F.mse_loss(q, td_target(batch, online, target))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        for follower, leader in zip(target.parameters(), online.parameters(), strict=True):
            follower.lerp_(leader, tau)
        for statistic, latest in zip(target.buffers(), online.buffers(), strict=True):
            statistic.copy_(latest)
    return {"td_loss": loss.detach(), "q_values": q.detach().mean()}


class Explorer:
    """Epsilon-greedy, with random actions that last: long pushes find what jitter never does."""

    LONGEST, MEAN = 100, 3.8  # steps, of lengths drawn from Zipf(2)

    def __init__(self, num_envs: int, repeat: int | None, rng: np.random.Generator) -> None:
        self.action, self.steps_left = np.zeros((2, num_envs), int)
        self.repeat, self.rng, self.turns = repeat, rng, 0

    def __call__(self, best: np.ndarray, mask: np.ndarray, epsilon: float) -> np.ndarray:
        coin = self.rng.random(len(best))
        if self.repeat:  # 1 is plain epsilon-greedy
            explore, new = coin < epsilon, np.full(len(best), self.turns % self.repeat == 0)
            self.turns += 1
        else:
            chance = epsilon / (epsilon + (1 - epsilon) * self.MEAN)  # so that epsilon is the share
            new = (self.steps_left == 0) & (coin < chance)
            self.steps_left[new] = self.rng.zipf(2, new.sum()).clip(max=self.LONGEST)
            explore = self.steps_left > 0
            self.steps_left -= explore
        self.action[new] = self.rng.integers(mask.shape[1], size=new.sum())
        illegal = ~mask[np.arange(len(best)), self.action]
        self.action[illegal] = (self.rng.random(mask[illegal].shape) + mask[illegal]).argmax(axis=1)
        return np.where(explore, self.action, best)


def train(args: Namespace) -> tuple[Path, dict[str, Any]]:
    seed_all(args.seed)
    envs, check_envs = Envs(args, args.num_envs), Envs(args, args.check_episodes)
    device = pick_device(args.device, auto="cpu")  # a network this small is fastest there
    online = QNetwork(envs.obs_size, envs.num_actions, args.hidden_size).to(device).eval()
    target, best = copy.deepcopy(online), copy.deepcopy(online)
    optimizer = torch.optim.Adam(online.parameters(), args.learning_rate, fused=True)
    replay = ReplayBuffer(
        args.buffer_size, envs.obs_size, args.n_step, args.gamma, envs.num_actions, envs.obs.dtype
    )
    parts = {"online": online, "target": target, "best": best, "adam": optimizer, "replay": replay}
    state = Namespace(steps=0, updates=0, epsilon=args.start_e, unit=args.reward_unit)
    state.check_due, state.best_return, state.best_spread = False, None, 0
    run = Run(args, args.env_id, parts, state, partial(describe_policy, args, envs, parts, state))

    rng = np.random.default_rng([args.seed, state.steps])
    explorer, recipes = Explorer(args.num_envs, args.explore_repeat, rng), Recipes(args, rng)
    envs.reset(seed=int(rng.integers(2**31)))
    losses: dict[str, Any] = {"td_loss": None, "q_values": None}
    exploring_steps = max(args.exploration_fraction * args.total_timesteps, 1)
    epsilon_drop = (args.start_e - args.end_e) * args.num_envs / exploring_steps

    with run.training(args.total_timesteps, state.steps):
        while (state.check_due or not finished(args, state)) and run.goes_on():
            # Act.
            best_action = greedy(online, envs.obs, envs.mask)
            step = envs.step(explorer(best_action, envs.mask, state.epsilon))
            step = step._replace(strayed=(step.action != best_action) & args.cut_returns)
            state.steps += args.num_envs
            if state.unit or state.updates == 0:  # until a reward comes, there is nothing to use
                state.epsilon = max(state.epsilon - epsilon_drop, args.end_e)

            # Remember. Only the original recipes store other than the step, or update more rarely.
            for kept in recipes.steps_to_store(step):
                replay.add(kept)

            # Learn. The first data set the scale of inputs and rewards, so that any units will do.
            if state.steps > args.learning_starts and len(replay) > 0:
                if state.updates == 0 and hasattr(online, "standardise_on"):
                    online.standardise_on(replay.sample(4096, rng, device).obs)
                    target.load_state_dict(online.state_dict())
                state.unit = state.unit or replay.reward_size()
                decay = (1 - args.end_rate) * min(state.steps / args.total_timesteps, 1)
                optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - decay)
                for _ in range(recipes.updates_after(step)):
                    batch = replay.sample(args.batch_size, rng, device)
                    batch = batch._replace(reward=batch.reward / (state.unit or 1))
                    losses = update(batch, online, target, optimizer, args.tau)
                    state.updates += 1

            # Check the greedy policy and keep the best, because DQN can unlearn what it had.
            state.check_due |= state.steps % args.check_every < args.num_envs
            state.check_due |= finished(args, state)
            if state.check_due:
                score = check(args, state, parts, check_envs, seed=int(rng.integers(2**31)))
                episodic, completed = np.mean(envs.recent, axis=0) if envs.recent else (None, None)
                row = {"greedy_return": score, "episodic_return": episodic, **losses}
                run.log(state.steps, row | {"completed": completed, "epsilon": state.epsilon})
                state.check_due = False  # only now, so that a resume repeats one that was cut short

    return run.folder, summarise(args, run)


def finished(args: Namespace, state: Namespace) -> bool:
    can_pass = state.updates > 0 and None not in (state.best_return, args.target_return)
    passed = can_pass and state.best_return >= args.target_return
    return passed or state.steps >= args.total_timesteps


def check(args: Namespace, state: Namespace, parts: dict, envs: Envs, seed: int) -> float:
    """The target network plays: as a running mean of the online one, it is the steadier."""
    returns, _ = play(parts["target"], envs, seed)
    score, spread = float(np.mean(returns)), float(np.std(returns))
    # Where the rate falls, a later policy tends to be better, so it wins unless clearly worse.
    noise = 3 * min(spread, state.best_spread) / math.sqrt(envs.count)
    lead = math.inf if state.best_return is None else score - state.best_return
    if lead > 0 or (args.end_rate < 1 and lead >= -noise):
        parts["best"].load_state_dict(parts["target"].state_dict())
        state.best_return, state.best_spread = score, spread
        if args.render:
            watch(args, parts["best"], "human")
    return score


# ---- Task ----------------------------------------------------------------------------------------

# The one exception to the general setting, which takes a minute or two where this takes seconds.
QUICK = {
    "total_timesteps": 400_000,
    "check_every": 5120,
    "num_envs": 128,
    "hidden_size": 64,
    "learning_rate": 0.01,
    "end_rate": 1.0,
    "buffer_size": 20_000,
    "cut_returns": False,
    "reward_unit": 1.0,
    "tau": 0.7,
    "end_e": 0.15,
    "exploration_fraction": 0.02,
    "explore_repeat": 1,
}


def task_defaults(args: Namespace) -> dict[str, Any]:
    """The defaults that depend on the task. Without any time limit, a check might never end."""
    limit = args.max_episode_steps or find_spec(args).max_episode_steps
    limit = limit or (200 if args.smoke else 10_000)
    defaults: dict[str, Any] = {"max_episode_steps": limit}
    if "CartPole" in args.env_id:
        defaults |= QUICK | {"target_return": float(limit), "check_episodes": CHECK_EPISODES}
    if args.target_return is not None:
        defaults["check_episodes"] = CHECK_EPISODES  # fewer would pass by luck
    return defaults


def make_envs(args: Namespace, count: int) -> gym.vector.VectorEnv:
    """Wrap the result in any of `gym.wrappers.vector` to change what the agent sees or earns."""
    spec = dataclasses.replace(find_spec(args), max_episode_steps=None)
    make = partial(gym.make_vec, spec, count, **args.env_kwargs)
    try:
        envs = make(max_episode_steps=args.max_episode_steps)
    except TypeError:  # a vector environment that takes no time limit: Envs keeps it
        envs = make()
    return envs


# ---- Evaluation ----------------------------------------------------------------------------------


def play(network: nn.Module, envs: Envs, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """One greedy episode in each environment: its return, and whether it reached the time limit."""
    envs.reset(seed)
    returns, completed = np.zeros(envs.count), np.zeros(envs.count, bool)
    playing = np.ones(envs.count, bool)
    while playing.any():
        step = envs.step(greedy(network, envs.obs, envs.mask))
        returns += step.reward * playing
        completed |= playing & step.done & ~step.terminated
        playing &= ~step.done
    return returns, completed


def evaluate(args: Namespace, folder: Path) -> dict[str, Any]:
    seed_all(args.seed)
    network, saved = load_network(folder)
    envs, episodes = Envs(args, min(args.eval_episodes, FINAL_EPISODES)), args.eval_episodes
    if [envs.obs_size, envs.num_actions] != saved["shape"][:2]:
        raise UsageError(f"{args.env_id} has other observations or actions than this policy knows")
    # Training and its checks take seeds below 2**31, so these episodes are new to the policy.
    first = 2**31 + args.seed * episodes
    rounds = [play(network, envs, first + played) for played in range(0, episodes, envs.count)]
    score, completed = np.hstack(rounds)[:, :episodes].mean(axis=1).tolist()
    return {"eval_return": score, "eval_completed": completed, "eval_episodes": episodes}


# ==== Nothing below this line needs reading in order to change what is above it ===================

SCRIPT = "dqn_cartpole"
PACKAGES = ["torch", "numpy", "gymnasium"]  # their versions go into config.json
SAVE_EVERY = 30  # seconds
MAX_FRAMES = 1000  # in a GIF, which is built in memory
# For a run that is older than a flag: the value that gives what it did then.
OLD_SETTINGS = {key: QUICK[key] for key in ("end_rate", "cut_returns", "reward_unit")}
OLD_SETTINGS |= {"masks": False, "check_episodes": CHECK_EPISODES}


class Keywords(argparse.Action):
    """Adds KEY=VALUE words or JSON objects to the dict so far, which may be a saved run's."""

    def __call__(self, parser: Any, args: Any, words: Any, flag: str | None = None) -> None:
        python = {"True": "true", "False": "false", "None": "null"}
        for word in words:
            key, equals, value = word.partition("=")
            with suppress(ValueError):  # or else it is plain text
                value = json.loads(python.get(value, value))
            try:
                given = {key: value} if equals and key.isidentifier() else {**json.loads(word)}
                json.dumps(given, allow_nan=False)  # as config.json must
            except (ValueError, TypeError):
                parser.error(f"{flag} {word} is neither KEY=VALUE nor a JSON object")
            setattr(args, self.dest, getattr(args, self.dest) | given)


def check_flags(args: Namespace) -> Namespace:
    if args.total_timesteps <= args.learning_starts + args.n_step * args.num_envs:
        raise UsageError("the budget ends before learning starts: raise --total-timesteps")
    if args.buffer_size < max(args.batch_size, args.num_envs):
        raise UsageError("--buffer-size must be at least --batch-size and --num-envs")
    if args.start_e < args.end_e:
        raise UsageError(f"exploration only falls: raise --start-e to --end-e ({args.end_e})")
    if args.selective_replay and args.num_envs > 1:
        raise UsageError("--selective-replay follows one episode at a time: add --num-envs 1")
    if args.shape_reward and "CartPole" not in args.env_id:
        raise UsageError(f"--shape-reward is for CartPole only: leave it out for {args.env_id}")
    if "max_episode_steps" in args.env_kwargs:
        raise UsageError("the time limit has a flag of its own: use --max-episode-steps")
    if args.render or args.capture_video:
        single = Envs(args, 1, vectorization_mode="sync").envs
        if "rgb_array" not in single.metadata.get("render_modes", []):
            raise UsageError(f"{args.env_id} draws nothing: leave out --render and --capture-video")
    return args


# ---- The original recipes ------------------------------------------------------------------------


def shaped_reward(next_obs: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """Position and angle each cost up to 1 once past half of their limit; failure pays -3."""
    share_of_limit = np.abs(next_obs[:, [0, 2]]) / [2.4, math.radians(12)]
    cost = 2 * np.maximum(share_of_limit - 0.5, 0).sum(axis=1)
    return np.where(terminated, -3.0, 1 - cost)


def select_steps(episode: list[Step], rng: np.random.Generator) -> list[Step]:
    """Selective replay: the last 3 steps, about sqrt(length) at random, and those near a cost."""
    keep = rng.random(len(episode)) < len(episode) ** -0.5
    costly = np.concatenate([step.reward for step in episode]) < 1
    keep |= costly | np.append(costly[1:], False)
    keep[-3:] = True
    return [step._replace(keep=step.keep & k) for step, k in zip(episode, keep, strict=True)]


class Recipes:
    """What their flags do to the loop. Without them: store each step, and update after it."""

    def __init__(self, args: Namespace, rng: np.random.Generator) -> None:
        self.args, self.rng = args, rng
        self.episode: list[Step] = []

    def steps_to_store(self, step: Step) -> list[Step]:
        if self.args.shape_reward:
            step = step._replace(reward=shaped_reward(step.next_obs, step.terminated))
        if not self.args.selective_replay:
            return [step]
        self.episode.append(step)
        if not step.done[0]:
            return []
        episode, self.episode = self.episode, []
        return select_steps(episode, self.rng)

    def updates_after(self, step: Step) -> int:
        rounds = step.done.sum() if self.args.update_after == "episode" else 1
        return rounds * self.args.updates


# ---- Environments of every kind, made alike ------------------------------------------------------


@contextmanager
def making(args: Namespace) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (gym.error.Error, ImportError, AssertionError, KeyError, TypeError, ValueError) as error:
        given = f" with --env-kwargs {json.dumps(args.env_kwargs)}" if args.env_kwargs else ""
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        where = traceback.extract_tb(error.__traceback__)[-1]
        cause += f" ({Path(where.filename).name}, line {where.lineno})"
        raise UsageError(f"cannot make --env-id {args.env_id}{given}: {cause}") from error


def find_spec(args: Namespace) -> registration.EnvSpec:
    module, _, env_id = args.env_id.rpartition(":")
    with making(args):
        importlib.import_module(module or "gymnasium")  # which registers its environments
        group, name, edition = registration.parse_env_id(env_id)
        edition = registration.find_highest_version(group, name) if edition is None else edition
        return gym.spec(registration.get_env_id(group, name, edition))


def flatten(space: gym.Space, observations: Any) -> np.ndarray:
    """A copy with a row for each observation. Arrays are ravelled; a Discrete becomes one-hot."""
    if not space.shape:
        observations = [gym.spaces.flatten(space, each) for each in observations]
    rows = np.reshape(observations, (len(observations), -1))
    small = isinstance(space, gym.spaces.Discrete) or rows.dtype in (np.uint8, bool)
    return rows.astype(np.uint8 if small else np.float32)  # bytes take a quarter of the replay


class Envs:
    """Vector environments with flat `obs`, a `mask`, actions from 0, and only true transitions."""

    def __init__(self, args: Namespace, count: int, **extra: Any) -> None:
        kwargs = args.env_kwargs | extra
        with making(args):
            self.envs = make_envs(Namespace(**vars(args) | {"env_kwargs": kwargs}), count)
            self.space, actions = self.envs.single_observation_space, self.envs.single_action_space
            self.obs_size = math.prod(self.space.shape or [gym.spaces.flatdim(self.space)])
        if not isinstance(actions, gym.spaces.Discrete):
            kind = type(actions).__name__
            raise UsageError(f"DQN needs discrete actions, but those of {args.env_id} are a {kind}")
        self.num_actions, self.first_action = int(actions.n), int(actions.start)
        mode = self.envs.metadata.get("autoreset_mode", "NextStep")
        self.mode = gym.vector.AutoresetMode(mode).name
        self.recent: deque[tuple[float, bool]] = deque(maxlen=100)  # episodes: (return, completed)
        self.args, self.count = args, count
        self.reset(args.seed)

    def reset(self, seed: int | None) -> None:
        self.obs, self.mask = self.read(*self.envs.reset(seed=seed))
        self.returns, self.resetting = np.zeros(self.count), np.zeros(self.count, bool)
        self.clock, self.began = 0, np.zeros(self.count, int)

    def step(self, action: np.ndarray) -> Step:
        raw, reward, terminated, truncated, info = self.envs.step(action + self.first_action)
        obs, keep = self.obs, ~self.resetting  # a step that only resets is no transition
        reward, terminated = self.finite(np.array(reward, float)), np.array(terminated, bool)
        done = np.logical_or(terminated, truncated)
        self.obs, self.mask = next_obs, next_mask = self.read(raw, info)
        self.clock += 1
        self.returns += reward
        self.resetting = done & (self.mode == "NEXT_STEP")
        if done.any():
            self.recent.extend(zip(self.returns[done], ~terminated[done], strict=True))
            self.returns[done], self.began[done] = 0, self.clock + self.resetting[done]
            if self.mode == "DISABLED":
                self.obs, fresh = self.read(*self.envs.reset(options={"reset_mask": done}))
                self.mask = np.where(done[:, None], fresh, next_mask)
            elif self.mode == "SAME_STEP":  # the true last observation is in info
                next_obs, final = next_obs.copy(), self.read_mask(info.get("final_info", {}))
                next_obs[done] = self.finite(flatten(self.space, self.final_obs(info, done)))
                next_mask = np.where(done[:, None], final, next_mask)
        oldest = self.began.argmin()
        if self.clock - self.began[oldest] >= self.args.max_episode_steps:
            self.recent.append((self.returns[oldest], True))
            done = np.ones(self.count, bool)  # it keeps no time limit, and resets only as a whole
            self.reset(seed=None)
        return Step(obs, action, reward, next_obs, terminated, done, keep, next_mask)

    def read(self, obs: Any, info: dict) -> tuple[np.ndarray, np.ndarray]:
        if not self.space.shape:
            obs = list(gym.vector.utils.iterate(self.envs.observation_space, obs))
        return self.finite(flatten(self.space, obs)), self.read_mask(info)

    def read_mask(self, info: dict) -> np.ndarray:
        mask = np.ones((self.count, self.num_actions), bool)
        if self.args.masks and "action_mask" in info:
            given = info.get("_action_mask", np.ones(self.count, bool))
            rows = np.array(list(np.asarray(info["action_mask"])[given]), bool)
            if rows.shape[1:] != (self.num_actions,):
                need = f"a flag for each of {self.num_actions} actions, not {rows.shape[1:]}"
                raise UsageError(f"an action_mask needs {need}: mend it, or add --no-masks")
            mask[given] = rows | ~rows.any(axis=1, keepdims=True)  # at an end, none may be legal
        return mask

    def finite(self, values: np.ndarray) -> np.ndarray:
        if not math.isfinite(values.sum()):
            fault = "gave an observation or reward that is NaN or infinite"
            raise UsageError(f"the environment {self.args.env_id} {fault}: mend it there")
        return values

    def final_obs(self, info: dict, done: np.ndarray) -> list[Any]:
        if "final_obs" not in info:
            raise UsageError(f'{self.args.env_id} resets on the same step: add info["final_obs"]')
        return [info["final_obs"][index] for index in np.flatnonzero(done)]


# ---- The trained policy --------------------------------------------------------------------------


def describe_policy(args: Namespace, envs: Envs, parts: dict, state: Namespace) -> dict[str, Any]:
    network = parts["target" if state.best_return is None else "best"]  # before any check
    shape = [envs.obs_size, envs.num_actions, args.hidden_size]
    spaces = {"first_action": envs.first_action, "encoded": not envs.space.shape}
    return {"shape": shape, **spaces, "q": network.state_dict()}


def summarise(args: Namespace, run: Run) -> dict[str, Any]:
    state = run.state
    if state.updates == 0:
        raise UsageError("no episode ended, so nothing was learnt: raise --total-timesteps")
    if state.unit is None:
        print("Every reward was 0, so there was nothing to learn: raise --total-timesteps.")
    if state.steps == run.first_step:
        print("This run has met its --target-return or --total-timesteps: raise it to go on.")
    totals = {"steps": state.steps, "updates": state.updates, **run.clock()}
    return {"best_check_return": state.best_return, **totals, "reward_unit": state.unit or 1}


def watch(args: Namespace, network: nn.Module, mode: str, gif: Path | None = None) -> None:
    """Play one episode, in a window ("human") or into a GIF ("rgb_array")."""
    envs = Envs(args, 1, render_mode=mode, vectorization_mode="sync")
    frames: list[Any] = list(envs.envs.render() or [])
    done = False
    while not done and not (gif and len(frames) > MAX_FRAMES):
        (done,) = envs.step(greedy(network, envs.obs, envs.mask)).done
        if gif:
            frames.extend(envs.envs.render() or [])
    envs.envs.close()
    if gif:
        save_gif(gif, frames, fps=min(envs.envs.metadata.get("render_fps", 50), 50))


def load_network(run_dir: str | Path) -> tuple[QNetwork, dict[str, Any]]:
    path = Path(run_dir, "policy.pt")
    saved = load_file(path)
    with restoring(path):
        network = QNetwork(*saved["shape"]).eval()
        network.load_state_dict(saved["q"])
    return network, saved


def load_policy(run_dir: str | Path) -> Callable[..., int]:
    """The best policy of a run: an observation, and perhaps a mask, to the greedy action."""
    network, saved = load_network(run_dir)
    space: gym.Space = gym.spaces.Box(-np.inf, np.inf, saved["shape"][:1])
    if saved.get("encoded"):  # only the environment knows how
        space = Envs(parse_args(["--evaluate", str(run_dir)]), 1).space

    def policy(obs: Any, mask: Any = None) -> int:
        if mask is not None and np.shape(mask) != (saved["shape"][1],):
            raise ValueError(f"a mask needs a flag for each of {saved['shape'][1]} actions")
        legal = np.asarray(mask, bool) if np.any(mask) else True
        return int(greedy(network, flatten(space, [obs]), legal)[0]) + saved["first_action"]

    return policy


def save_gif(path: Path, frames: list[np.ndarray], fps: float) -> None:
    from PIL import Image

    first, *rest = map(Image.fromarray, frames)
    with atomic(path) as file:
        first.save(file, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)


# ---- Flags and the run folder: the same text in every trainer, from here to main ----------------

FORMAT_VERSION = 1
THIS_CALL = ["run_dir", "resume", "evaluate", "device", "render", "capture_video"]  # not saved
TRAINED = ["checkpoint.pt", "policy.pt", "results.json"]
CLOCKS = {"train_seconds": time.perf_counter, "cpu_seconds": time.process_time}
PATIENCE = 1  # seconds that the loop has to notice a signal, before it is broken into


class UsageError(ValueError):
    """A bad flag, file or folder. The message names the cause and the mend."""


def number(kind: type, low: float = -math.inf, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type: a finite int or float from low to high. An int may be typed as 1e6."""

    def number(text: str) -> Any:  # argparse puts this name in its own messages
        value = float(text)
        if not (math.isfinite(value) and low <= value <= high and kind(value) == value):
            noun = "whole number" if kind is int else "number"
            raise argparse.ArgumentTypeError(f"{text} is not a {noun} from {low} to {high}")
        return kind(value)

    return number


class Parser(argparse.ArgumentParser):
    class Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
        """Shows the defaults, and the docstring as it is laid out."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=self.Help, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def add_run_flags(self) -> Callable[..., argparse.Action]:
        flag = self.add_argument_group("run").add_argument
        flag("--seed", type=number(int, 0, 2**31), default=1, help="the same seed, the same run")
        flag("--smoke", action="store_true", help="a few steps of every stage, in seconds")
        flag("--run-dir", metavar="DIR", help="in place of runs/ENV__SCRIPT__SEED__TIME")
        flag("--resume", metavar="DIR", help="go on with this run")
        flag("--evaluate", metavar="DIR", help="score this run's policy, without training")
        flag("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto", help="for torch")
        flag("--tensorboard", action="store_true", help="also log to TensorBoard")
        return flag

    def parse_run(self, argv: list[str] | None, task_defaults: Callable | None = None) -> Namespace:
        """Typed flags win over a saved run's or --smoke's, and those over the task's defaults."""
        args = self.parse_args(argv)
        if args.resume and (args.evaluate or args.run_dir):
            self.error("--resume goes on in its own folder: leave out --evaluate and --run-dir")
        settings: dict[str, Any] = SMOKE if args.smoke else {}
        if args.evaluate:
            settings = OLD_SETTINGS | load_file(Path(args.evaluate, "policy.pt"))["settings"]
        elif args.resume:
            settings = OLD_SETTINGS | load_file(Path(args.resume, "config.json"))["settings"]
        self.set_defaults(**settings)
        if task_defaults:
            self.set_defaults(**task_defaults(self.parse_args(argv)) | settings)
        return self.parse_args(argv)


def pick_device(name: str, auto: str = "cpu") -> torch.device:
    device = torch.device(auto if name == "auto" else name)
    if not torch.get_device_module(device).is_available():
        raise UsageError(f"torch finds no {device} device here: use --device cpu")
    return device


def seed_all(seed: int) -> None:
    """The global generators too, since a user's environment may draw from them."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Whatever happens meanwhile, the path holds either all of the old file or all of the new."""
    draft = path.with_name(path.name + ".partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
        raise OSError(f"cannot write {path}: is the disk full or read-only? ({error})") from error
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other processes out. The system lets go of the lock however this one ends."""
    if folder.is_file():
        raise UsageError(f"{folder} is a file: name a folder")
    try:
        held = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise UsageError(f"another process is using {folder}: wait for it, or stop it") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows, filelock removes the file itself
                (folder / ".lock").unlink()


def save_file(path: Path, content: dict[str, Any]) -> None:
    """Write a .json or .pt file, stamped so that `load_file` knows it again."""
    content = {"script": SCRIPT, "format_version": FORMAT_VERSION, **content}
    with atomic(path) as file:
        if path.suffix == ".json":
            file.write(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")
        else:
            torch.save(content, file)


def load_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UsageError(f"{path} does not exist: name the folder of a {SCRIPT} run")
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
        script, newer = content["script"], content["format_version"] > FORMAT_VERSION
    except Exception as error:  # torch has a different exception for each kind of damage
        raise UsageError(f"{path} is damaged or is not from {SCRIPT}: restore it") from error
    if script != SCRIPT:
        raise UsageError(f"{path} is from {script}.py: open it with that script")
    if newer:
        raise UsageError(f"{path} is from a newer {SCRIPT}.py: update this one")
    return content


@contextmanager
def restoring(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"{path} does not fit: use the copy of the script that made it") from error


def is_finite(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(is_finite, value.values()))
    return not isinstance(value, Tensor) or bool(value.isfinite().all())


class Run:
    """A run's folder, clock and progress bar.

    A checkpoint holds `parts`, each with a state_dict, and `state`, a namespace of plain values.
    With --resume, both are restored in place. `policy` gives what policy.pt holds, if anything yet.
    """

    def __init__(
        self, args: Namespace, task: str, parts: dict, state: Namespace, policy: Callable = dict
    ) -> None:
        stamp = datetime.now().strftime("%Y%m%d-%H%M%S-%f")[:-3]
        name = re.sub(r"[^\w-]", "-", f"{task}__{SCRIPT}__{args.seed}__{stamp}")
        self.folder = Path(args.resume or args.run_dir or f"runs/{name}")
        settings = {key: value for key, value in vars(args).items() if key not in THIS_CALL}
        self.settings = json.loads(json.dumps(settings, default=str))  # as a resume will read them
        self.args, self.parts, self.state, self.policy = args, parts, state, policy
        held = (getattr(part, "optimizer", part) for part in parts.values())
        self.optimizers = [type(x).__name__ for x in held if isinstance(x, torch.optim.Optimizer)]
        self.rows: list[dict[str, Any]] = []
        self.columns: list[str] = []
        self.spent = dict.fromkeys(CLOCKS, 0.0)
        self.started: dict[str, float] = {}  # empty while the clocks stand still
        self.interrupted = 0  # by which signal
        # A run that was killed before its first save starts afresh.
        if args.resume and any((self.folder / name).exists() for name in TRAINED):
            self.restore(self.folder / "checkpoint.pt")

    def restore(self, path: Path) -> None:
        saved = load_file(path)
        for key, value in (OLD_SETTINGS | saved["settings"]).items():
            if key not in [*MAY_CHANGE, "tensorboard"] and self.settings.get(key, value) != value:
                flag = "--" + key.replace("_", "-")
                raise UsageError(f"{path} has {flag} set to {value}: start anew to change it")
        if saved.get("optimizers", self.optimizers) != self.optimizers:  # torch would load it
            raise UsageError(f"{path} has another optimiser: start anew to change it")
        with restoring(path):
            for name, part in self.parts.items():
                part.load_state_dict(saved["parts"][name])
            vars(self.state).update(saved["state"])
            self.rows, self.spent = saved["rows"], saved["clock"]

    @contextmanager
    def training(self, total: int, done: int) -> Iterator[None]:
        """Holds the folder while the loop runs, and saves however that ends."""
        with locked(self.folder), self.catching_signals():
            self.begin(total, done)
            try:
                with self.bar, self.board or nullcontext():
                    yield
            except KeyboardInterrupt:
                self.interrupted = self.interrupted or signal.SIGINT
            except Exception as error:  # the task has gone wrong, but the learning so far has not
                if (self.rows or self.state.updates) and not isinstance(error, FloatingPointError):
                    self.finish(early=True)
                raise
            self.finish(early=bool(self.interrupted))
        if self.interrupted:
            raise SystemExit(128 + self.interrupted)

    def begin(self, total: int, done: int) -> None:
        held = {file.name for file in self.folder.iterdir()}
        if held & {*TRAINED, "metrics.csv"} and not self.args.resume:
            raise UsageError(f"{self.folder} holds a run: --resume it, or pick another --run-dir")
        if "config.json" in held:
            load_file(self.folder / "config.json")  # which refuses somebody else's
        self.board = self.open_board() if self.args.tensorboard else None
        versions = {"python": sys.version.split()[0]} | {name: version(name) for name in PACKAGES}
        save_file(self.folder / "config.json", {"settings": self.settings, "versions": versions})
        self.first_step = done
        self.bar = tqdm(total=total, initial=done, unit="step", unit_scale=True)
        self.started = {name: now() for name, now in CLOCKS.items()}
        self.saved_at = time.perf_counter()

    def finish(self, early: bool) -> None:
        self.spent, self.started = self.clock(), {}
        self.save()
        if early:
            python = ["python"] if sys.argv[0].endswith(".py") else []  # or an installed command
            words = [*python, Path(sys.argv[0]).as_posix(), "--resume", self.folder.as_posix()]
            print(f"Saved. To go on: {shlex.join(words)}")

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Ctrl-C, SIGTERM and a closed terminal set `interrupted`, which ends the loop."""
        stops, resend = [signal.SIGINT, signal.SIGTERM], signal.raise_signal
        if sys.platform != "win32":
            resend = partial(os.kill, os.getpid())  # which also wakes a loop that sleeps
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
                stops.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            stops = []  # Python gives it no signals
        self.alarm = threading.Timer(PATIENCE, resend, [signal.SIGINT])
        before = {stop: signal.signal(stop, self.interrupt) for stop in stops}
        try:
            yield
        finally:
            self.alarm.cancel()
            for stop, handler in before.items():
                signal.signal(stop, handler)

    def interrupt(self, signum: int, frame: object) -> None:
        """A loop that is too busy to notice, as in a long check, is broken into by the alarm."""
        if not self.interrupted:
            self.interrupted, self.deadline = signum, time.perf_counter() + PATIENCE / 2
            self.alarm.start()
        elif self.started and time.perf_counter() > self.deadline:  # never in the last save
            raise KeyboardInterrupt

    def goes_on(self) -> bool:
        """For each turn of the loop: shows progress, saves if that is due, and heeds a signal."""
        self.bar.update(min(self.state.steps, self.bar.total) - self.bar.n)
        if time.perf_counter() - self.saved_at > SAVE_EVERY and not self.interrupted:
            self.save()
        return not self.interrupted

    def clock(self) -> dict[str, float]:
        """Seconds of training so far, on the wall and on the CPU, over all resumes."""
        running = {name: CLOCKS[name]() - then for name, then in self.started.items()}
        return {name: spent + running.get(name, 0) for name, spent in self.spent.items()}

    def open_board(self) -> Any:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise UsageError("--tensorboard needs its package: pip install tensorboard") from error
        return SummaryWriter(self.folder, purge_step=self.rows[-1]["step"] + 1 if self.rows else 0)

    def log(self, step: int, figures: dict[str, Any]) -> None:
        """Add a row to metrics.csv. An array counts as its mean, and None leaves a cell empty."""
        array = partial(torch.as_tensor, dtype=torch.float64, device="cpu")
        known = {key: array(x).mean().item() for key, x in figures.items() if x is not None}
        if not all(math.isfinite(known[key]) for key in known if "loss" in key):
            raise FloatingPointError(f"the loss is not finite at step {step}")
        self.bar.set_postfix(dict(list(known.items())[:1]), refresh=False)
        clock = self.clock()
        known["SPS"] = step / max(clock["train_seconds"], 1e-6)
        self.rows.append({"step": step, **figures, **known, **clock})
        self.write_metrics(whole=not self.rows[-1].keys() <= set(self.columns))
        if self.board:
            for key, value in known.items():
                group = "losses" if "loss" in key or "q_values" in key else "charts"
                self.board.add_scalar(f"{group}/{key}", value, step)

    def write_metrics(self, whole: bool) -> None:
        """Append the last row, or write all the rows under a header that has every key so far."""
        path = self.folder / "metrics.csv"
        with path.open("w" if whole else "a", encoding="utf-8", newline="") as file:
            if whole:
                keys = dict.fromkeys(key for row in self.rows for key in row)
                self.columns = sorted(keys, key=lambda key: key in ("SPS", *CLOCKS))  # those last
                csv.writer(file).writerow(self.columns)
            csv.DictWriter(file, self.columns).writerows(self.rows if whole else self.rows[-1:])

    def save(self) -> None:
        parts = {name: part.state_dict() for name, part in self.parts.items()}
        if not is_finite(parts):
            raise FloatingPointError("the weights are not finite")
        state = vars(self.state).items()  # a NumPy number would save, and then never load
        plain = {key: x.item() if isinstance(x, np.generic) else x for key, x in state}
        progress = {"state": plain, "rows": self.rows, "clock": self.clock()}
        progress["optimizers"] = self.optimizers
        settings = {"settings": self.settings}
        save_file(self.folder / "checkpoint.pt", settings | progress | {"parts": parts})
        if policy := self.policy():
            save_file(self.folder / "policy.pt", settings | policy)
        (self.folder / "results.json").unlink(missing_ok=True)  # it scored an older policy
        self.write_metrics(whole=True)
        self.draw_curves()
        self.saved_at = time.perf_counter()

    def draw_curves(self) -> None:
        from matplotlib.figure import Figure  # here, so that training starts sooner

        figure = Figure(figsize=(12, 3.6))
        figure.subplots_adjust(left=0.06, right=0.98, bottom=0.15, wspace=0.25)
        panels = {"return": "Return", "loss": "Loss", "q_values": "Q-values"}
        for axes, (word, title) in zip(figure.subplots(1, 3), panels.items(), strict=True):
            for key in (key for key in self.columns if word in key):
                points = [(row["step"], row[key]) for row in self.rows if row.get(key) is not None]
                axes.plot(*np.reshape(points, (-1, 2)).T, ".-", ms=3, lw=1, label=key)
                axes.legend(handles=axes.lines[:5], fontsize=8)  # a team's would fill the panel
            axes.set(title=title, xlabel="step")
            axes.ticklabel_format(axis="x", scilimits=(0, 4))
            axes.grid(alpha=0.3)
        with atomic(self.folder / "curves.png") as file:
            figure.savefig(file, format="png")


class Console:
    """An output stream that may go away, as a pipe or a terminal does, and take no run with it."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> None:
        encoding = self.stream.encoding or "utf-8"  # any console can then print any path
        try:
            self.stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self.stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn the failures that a user can mend into one line and an exit status."""
    stdout, stderr = Console(sys.stdout), Console(sys.stderr)
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr):  # type: ignore[type-var]
            yield
    except (UsageError, OSError, MemoryError) as error:
        full = "out of memory: lower --buffer-size or --batch-size"
        print(f"error: {full if isinstance(error, MemoryError) else error}", file=stderr)
        raise SystemExit(2) from None
    except FloatingPointError as error:
        mend = "any earlier checkpoint is untouched; try a lower --learning-rate"
        raise SystemExit(f"error: {error}; {mend}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def main(argv: list[str] | None = None) -> None:
    with plain_errors():
        args = parse_args(argv)
        torch.set_num_threads(1)  # more threads only slow down matrices of this size
        folder, totals = (Path(args.evaluate), {}) if args.evaluate else train(args)
        with nullcontext() if args.evaluate else locked(folder):
            results = evaluate(args, folder) | totals
            if not args.evaluate:
                save_file(folder / "results.json", results)
        for name, value in results.items():
            shown = round(value, 2) if abs(value) >= 0.1 else float(f"{value:.2g}")
            print(f"{name:<20}{shown:>12,}")
        if args.capture_video:
            watch(args, load_network(folder)[0], "rgb_array", folder / "policy.gif")
        if args.render:
            watch(args, load_network(folder)[0], "human")
        print(f"Run folder: {folder}")


if __name__ == "__main__":
    main()
    gc.freeze()  # or Python spends a last second collecting torch's objects
