# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.10", "gymnasium[classic-control]", "matplotlib", "filelock>=3.30",
#                 "tqdm"]
# ///
"""DQN with n-step returns and advantage learning, for Gymnasium tasks with discrete actions.

    python dqn_cartpole.py --run-dir runs/pole
    python dqn_cartpole.py --evaluate runs/pole --render
    python dqn_cartpole.py --env-id Acrobot-v1

Papers: DQN (Mnih et al. 2015), advantage learning (Bellemare et al. 2016), and random actions
that last (Dabney et al. 2021).

It steps many parallel environments, called copies. Now and then it makes a check, which is a few
greedy episodes, and the checks choose which state of the target network is kept and scored.

To change it, start at `QNetwork` for the network, `update` for the loss, or `make_env` for the
task. `train` ties them together.
"""

from __future__ import annotations

import argparse
import copy
import csv
import gc
import io
import itertools
import json
import linecache
import math
import numbers
import os
import random
import re
import shlex
import shutil
import signal
import sys
import threading
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple, SupportsFloat, TextIO

import gymnasium as gym
import numpy as np
import torch
from filelock import FileLock, Timeout
from numpy.typing import ArrayLike
from PIL import Image, ImageOps
from torch import Tensor, nn
from tqdm import tqdm

LARGEST_REWARD = 100  # rewards are divided by a unit; if it is measured, none then passes this
Q_SCALE = 10  # multiplies the network's output, so that a few updates reach values near 100
LAST_RATE = 0.03  # the learning rate falls to this share of its first value
# Advantage learning slows the start, so its alpha rises from 0 between these shares of the budget.
ALPHA_RAMP = [0.1, 0.25]
SCALING_ROWS = 1024  # observations from which the inputs' scale is measured
FILTERS = 8  # in each convolution of a picture
LARGEST_MAP = 12  # a picture is halved until its shorter side is at most this
LONGEST_HOLD = 20  # a random action is held for a Zipf(2) number of steps, at most this many
MEAN_HOLD = 2.78  # the mean of that distribution: change the two together
ENOUGH_REWARDS = 15  # epsilon cannot fall all the way until this many steps have paid something
BORROWED = 0.75  # the share of the copies on which a check may play
FIRST_LOOK = 10  # a check ends after this many episodes if they miss --target-return
TOLERANCE = 3  # standard errors by which a check may trail the highest and still count as a tie
TEST_SEED = 2**31  # training draws its seeds below this, and the final score from it upwards
WAIT = -1  # the action for a copy of the task that is to sit a step out

# curves.png has a panel for each of these words, with every metric that has it in its name.
CURVES = ["return", "loss", "q_values"]


def parse_args(argv: list[str] | None = None) -> Namespace:
    """This script's flags. `parse_run` adds those of every run, such as --seed and --resume."""
    parser = argparse.ArgumentParser(description=__doc__)
    count = number(int, 1)
    share = number(float, 0, 1)
    positive = number(float, 1e-12)

    flag = parser.add_argument_group("the task").add_argument
    flag("--env-id", default="CartPole-v1", help="a Gymnasium ID, or module:ID to import it first")
    flag("--env-kwargs", action=Keywords, nargs="+", default={}, help="KEY=VALUE for gym.make")
    flag("--max-episode-steps", type=count, help="a time limit in place of the task's own")
    flag("--num-envs", type=number(int, 1, 4096), default=32, help="copies of the task to step")
    flag("--processes", action="store_true", help="give each copy a process, if steps are slow")

    flag = parser.add_argument_group("checks and scores").add_argument
    flag("--total-timesteps", type=count, default=256_000, help="steps to train for, in all copies")
    flag("--target-return", type=number(float), help="stop at this return (CartPole: its limit)")
    flag("--check-every", type=count, default=32_000, help="steps between checks of the policy")
    flag("--check-episodes", type=count, help="episodes in a check: 10, or 50 with a target")
    flag("--eval-episodes", type=count, default=100, help="unseen episodes in the final score")
    flag("--render", action="store_true", help="show the final policy in a window")
    flag("--capture-video", action="store_true", help="write an episode to policy.gif")

    flag = parser.add_argument_group("learning").add_argument
    flag("--hidden-size", type=count, default=128, help="width of both hidden layers")
    flag("--learning-rate", type=positive, default=0.002, help="Adam's rate at the first step")
    flag("--buffer-size", type=count, help="transitions in replay: 100,000, or what 1 GB holds")
    flag("--batch-size", type=count, default=128, help="transitions in each update")
    flag("--gamma", type=share, default=0.99, help="the discount factor")
    flag("--n-step", type=count, default=4, help="rewards summed in each target")
    flag("--gap-penalty", type=share, default=0.8, help="alpha of advantage learning; 0 is off")
    flag("--reward-unit", type=positive, help="divides the rewards; measured unless it is given")
    flag("--tau", type=number(float, 1e-6, 1), default=0.2, help="how fast the target follows")
    flag("--start-e", type=share, default=1.0, help="the share of random actions at the start")
    flag("--end-e", type=share, default=0.07, help="the share of random actions at the end")
    flag(
        "--exploration-fraction",
        type=share,
        default=0.1,
        help="the part of the run over which that share falls",
    )
    flag("--learning-starts", type=number(int, 0), default=2000, help="steps before any update")
    flag("--updates", type=count, default=1, help="updates after each step of all the copies")

    flag = parser.add_argument_group("learning between episodes, with --num-envs 1").add_argument
    flag("--update-after", choices=["step", "episode"], default="step", help="when to update")
    flag("--selective-replay", action="store_true", help="store only part of each episode")
    flag("--shape-reward", action="store_true", help="charge CartPole for nearing its limits")
    return parse_run(parser, argv, task=lambda args: args.env_id)


# ---- The algorithm ----


class QNetwork(nn.Module):
    """From inputs (batch, obs_size) to action values (batch, num_actions)."""

    def __init__(self, obs_size: int, num_actions: int, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(obs_size, width),
            nn.LayerNorm(width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.LayerNorm(width),
            nn.ReLU(),
        )
        self.head = nn.Linear(width, num_actions)
        nn.init.zeros_(self.head.weight)  # no action has a head start
        nn.init.zeros_(self.head.bias)

    def forward(self, obs: Tensor) -> Tensor:
        """The value of each action, for rewards that have been divided by `State.unit`."""
        return Q_SCALE * self.head(self.body(obs))


class PictureEncoder(nn.Module):
    """Convolves the picture at the start of a flat observation, and passes the rest through."""

    def __init__(self, picture: Picture) -> None:
        super().__init__()
        self.picture = picture
        frames, height, width, colours = picture
        channels = frames * colours
        side = min(height, width)
        self.layers = nn.Sequential()
        while side > LARGEST_MAP:
            self.layers += nn.Sequential(nn.Conv2d(channels, FILTERS, 3, 2, padding=1), nn.ReLU())
            channels = FILTERS
            side //= 2
        # With no bias, the empty parts of a picture give no features.
        self.layers += nn.Sequential(nn.Conv2d(channels, FILTERS, 3, bias=False), nn.ReLU())

    def forward(self, obs: Tensor) -> Tensor:
        """From (batch, obs_size) to (batch, features)."""
        pixels, rest = obs.tensor_split([math.prod(self.picture)], dim=1)
        pictures = pixels.unflatten(1, self.picture)  # (batch, frames, height, width, colours)
        planes = pictures.movedim(4, 1).flatten(1, 2)  # (batch, channels, height, width)
        features = self.layers(planes).movedim(1, 3).flatten(1)  # in memory's order, for speed
        return torch.cat([features, rest], dim=1) if rest.numel() else features


class Agent(nn.Module):
    """A QNetwork, with what comes before it: the inputs' scale, and an encoder for a picture."""

    def __init__(
        self, obs_size: int, num_actions: int, width: int, picture: Picture | None = None
    ) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(obs_size))
        self.std = nn.Buffer(torch.ones(obs_size))
        self.picture = picture
        self.encoder = PictureEncoder(picture) if picture else nn.Identity()
        num_features = self.encoder(torch.zeros(2, obs_size)).shape[1]
        self.network = QNetwork(num_features, num_actions, width)
        self.eval()  # only `update` turns on any Dropout or BatchNorm that you add

    def forward(self, obs: Tensor) -> Tensor:
        """From flat observations (batch, obs_size) to action values (batch, num_actions)."""
        return self.network(self.encoder((obs.float() - self.mean) / self.std))

    def standardise_on(self, obs: Tensor) -> None:
        """Fix the inputs' scale, for good, from a sample of shape (rows, obs_size)."""
        std, mean = torch.std_mean(obs.float(), dim=0, correction=0)
        # Leave inputs of 0 and 1 alone, since scaling would make a rare 1 huge.
        is_flag = ((obs == 0) | (obs == 1)).all(dim=0)
        if self.picture:  # for the same reason, all its pixels share one scale
            pixels = slice(math.prod(self.picture))
            std[pixels] = std[pixels].max()
            is_flag[pixels] = is_flag[pixels].all()
        is_constant = std <= 1e-6 * mean.abs()  # apart from rounding error
        self.mean.copy_(torch.where(is_flag, 0, mean))
        self.std.copy_(torch.where(is_flag | is_constant, 1, std))

    @torch.inference_mode()
    def act(self, obs: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """The best legal action for each row."""
        values = self(torch.as_tensor(obs, device=self.mean.device)).numpy(force=True)
        return np.where(mask, values, -np.inf).argmax(axis=1)

    def probe(self) -> Tensor:
        """Outputs for eight fixed inputs. A saved run keeps them, to notice an edited network."""
        wave = torch.arange(8 * len(self.mean)).sin().view(8, -1)  # (8, obs_size)
        self.eval()
        return self(self.mean + self.std * wave.to(self.mean))


class Batch(NamedTuple):
    """N-step transitions. The TD target of each row is reward + discount * value(next_obs)."""

    obs: Tensor
    action: Tensor
    reward: Tensor  # the discounted sum of up to n rewards
    discount: Tensor  # gamma to the power of their number, or 0 after a termination
    next_obs: Tensor
    next_mask: Tensor  # (batch, num_actions), true where an action is legal


def update(
    batch: Batch, online: Agent, target: Agent, optimizer: torch.optim.Optimizer, alpha: float
) -> dict[str, Tensor]:
    """One gradient step towards the TD target. A check logs the latest figures that it returned."""
    online.train()
    values = online(batch.obs)  # (batch, num_actions)
    online.eval()
    q = values.gather(1, batch.action.unsqueeze(1)).squeeze(1)  # (batch,)

    with torch.no_grad():
        next_value = target(batch.next_obs).where(batch.next_mask, -math.inf).amax(dim=1)
        td_target = batch.reward + batch.discount * next_value
        # Advantage learning: push a worse action further down, so that noise seldom makes it best.
        gap = values.amax(dim=1) - q
        td_target -= alpha * gap

    loss = nn.functional.mse_loss(q, td_target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return {"td_loss": loss.detach(), "q_values": q.detach().mean()}


@torch.no_grad()
def follow(target: Agent, online: Agent, tau: float) -> None:
    """Move the target network's weights a share tau of the way to the online network's."""
    for follower, leader in zip(target.parameters(), online.parameters(), strict=True):
        follower.lerp_(leader, tau)
    for old, new in zip(target.buffers(), online.buffers(), strict=True):  # as BatchNorm has
        old.copy_(new)


class Step(NamedTuple):
    """One step of every copy of the task. Each field has a row for each copy."""

    obs: np.ndarray  # flat: (num_envs, obs_size)
    action: np.ndarray  # counted from 0
    reward: np.ndarray
    next_obs: np.ndarray  # the episode's real last observation, if it ended
    next_mask: np.ndarray  # (num_envs, num_actions), true where an action is legal
    terminated: np.ndarray
    done: np.ndarray  # an n-step sum ends here: terminated, or cut by a time limit or a check
    explored: np.ndarray | bool = False  # the action was not the greedy one


def fold(window: list[Step], gamma: float) -> Batch:
    """Sum rewards from the oldest step on, until its episode ends or the agent explores."""
    first, *later = window
    reward = first.reward.copy()
    discount = np.where(first.terminated, 0, gamma)  # value lives on past a time limit
    next_obs = first.next_obs.copy()
    next_mask = first.next_mask.copy()
    going = ~first.done
    for step in later:
        # What follows a random action says nothing of the greedy policy.
        going &= np.logical_not(step.explored)
        reward += going * discount * step.reward
        discount[going] *= gamma * ~step.terminated[going]
        next_obs[going] = step.next_obs[going]
        next_mask[going] = step.next_mask[going]
        going &= ~step.done
    reward, discount = np.array([reward, discount], np.float32)
    arrays = first.obs, first.action, reward, discount, next_obs, next_mask
    return Batch(*map(torch.from_numpy, arrays))


class ReplayBuffer:
    """The latest transitions, in a ring with a column for each field of Batch."""

    def __init__(self, size: int, n_step: int, gamma: float) -> None:
        self.size = size
        self.n_step = n_step
        self.gamma = gamma
        self.window: list[Step] = []  # the steps that are still waiting for later rewards
        self.columns: dict[str, Tensor] = {}
        self.added = 0  # rows, including those that have been written over

    def __len__(self) -> int:
        return min(self.added, self.size)

    def add(self, step: Step) -> None:
        """Take a step. Its transition is stored once the rest of its n steps have come."""
        self.window.append(step)
        if len(self.window) == self.n_step:
            self.store(fold(self.window, self.gamma))
            self.window.pop(0)

    def store(self, batch: Batch) -> None:
        """Write over the oldest rows."""
        rows = (self.added + torch.arange(len(batch.obs))) % self.size
        for name, values in batch._asdict().items():
            if name not in self.columns:
                self.columns[name] = values.new_empty(self.size, *values.shape[1:])
            self.columns[name][rows] = values
        self.added += len(rows)

    def sample(self, count: int, device: str) -> Batch:
        """Draw rows uniformly."""
        rows = torch.randint(len(self), (count,))
        picked = {name: column.index_select(0, rows) for name, column in self.columns.items()}
        return Batch(**{name: values.to(device) for name, values in picked.items()})

    def reward_unit(self, unit: float) -> float:
        """The mean absolute reward, measured once, and raised if one would pass LARGEST_REWARD.

        When it is raised, the values learnt so far are too large until the updates mend them.
        """
        sizes = self.columns["reward"][: len(self)].abs()
        return max(unit or sizes.mean().item(), sizes.max().item() / LARGEST_REWARD)

    def state_dict(self) -> dict[str, Tensor]:
        """The rows, oldest first, for a checkpoint."""
        rows = torch.arange(self.added - len(self), self.added) % self.size
        return {name: column[rows] for name, column in self.columns.items()}

    def load_state_dict(self, columns: dict[str, Tensor]) -> None:
        """Take back the rows of a checkpoint."""
        if columns:
            self.store(Batch(**columns))


def random_actions(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A legal action for each row of the mask, each as likely as the others."""
    return np.where(mask, rng.random(mask.shape), -1).argmax(axis=-1)


class Explorer:
    """Epsilon-greedy, with random actions that last: holding one finds more than jitter does."""

    def __init__(self, num_envs: int, rng: np.random.Generator) -> None:
        self.rng = rng
        self.action = np.zeros(num_envs, int)  # the one that each copy is holding
        self.steps_left = np.zeros(num_envs, int)  # a hold may run on into the next episode

    def choose(self, greedy: np.ndarray, mask: np.ndarray, epsilon: float) -> np.ndarray:
        """Start holds just often enough that a share epsilon of all steps is random."""
        chance = epsilon / (epsilon + (1 - epsilon) * MEAN_HOLD)
        starts = (self.steps_left == 0) & (self.rng.random(len(mask)) < chance)
        self.steps_left[starts] = self.rng.zipf(2, starts.sum()).clip(max=LONGEST_HOLD)
        is_legal = mask[np.arange(len(mask)), self.action]
        self.action = np.where(is_legal & ~starts, self.action, random_actions(mask, self.rng))
        holding = self.steps_left > 0
        self.steps_left[holding] -= 1
        return np.where(holding, self.action, greedy)


@dataclass
class State:
    """The numbers that a checkpoint keeps. Add your own counters here."""

    epsilon: float
    unit: float  # rewards are divided by this; it is 0 until one has been seen
    steps: int = 0  # it rises by num_envs at once, so schedule by `updates` instead
    updates: int = 0
    rewards_seen: int = 0  # steps whose reward was not 0
    checked_at: int = 0  # the step of the latest check
    has_masks: bool = False  # some action has been illegal
    best: float = -math.inf  # the mean return in the check that chose the kept policy
    wrappers_share: float = 0  # what your wrappers' rewards added to that
    highest: float = -math.inf  # the highest mean of the earlier checks, with the wrappers' share
    highest_own: float = -math.inf  # and without it
    spread: float = 0  # the standard deviation of the highest check's returns


def train(args: Namespace, task: Task, envs: Envs) -> dict[str, float]:
    """Act, remember, learn and check, until the budget is spent or the target is met."""
    # policy.pt keeps these, to build the agent again, so put any new argument here.
    agent_args = task.obs_size, task.num_actions, args.hidden_size, task.picture
    online = Agent(*agent_args).to(args.device)
    target = copy.deepcopy(online)
    kept = copy.deepcopy(online)  # the target network, as it was at the chosen check
    optimizer = torch.optim.Adam(online.parameters(), lr=args.learning_rate, fused=True)
    first_rates = [group["lr"] for group in optimizer.param_groups]
    replay = make_replay(args)  # a ReplayBuffer
    state = State(epsilon=args.start_e, unit=args.reward_unit or 0)

    # A Run saves `state` and `parts`, and on a resume has loaded them by the time that it returns.
    # Add anything with a state_dict. The optimiser's key is its class, so no other can resume.
    parts = {"online": online, "target": target, "policy": kept, "replay": replay}
    parts[type(optimizer).__name__] = optimizer
    run = Run(args, state, parts, about={"shape": agent_args, "spaces": task.spaces})

    seed_everything(hash((args.seed, state.steps)))  # a resume meets new episodes
    explorer = Explorer(args.num_envs, np.random.default_rng([args.seed, state.steps]))
    exploration_steps = max(args.exploration_fraction * args.total_timesteps, 1)
    epsilon_drop = (args.start_e - args.end_e) * args.num_envs / exploration_steps
    goal = math.inf if args.target_return is None else args.target_return
    losses: dict[str, Tensor] = {}
    recent: deque[Episode] = deque(maxlen=100)  # of training, for the log
    envs.reset_first_n(args.num_envs, seed=random.randrange(TEST_SEED))

    with run.training(args.total_timesteps):
        while state.checked_at < args.total_timesteps and state.best < goal:
            run.tick()  # moves the progress bar, saves now and then, and heeds Ctrl-C

            # Act.
            greedy = online.act(envs.obs, envs.mask)
            action = explorer.choose(greedy, envs.mask, state.epsilon)
            step, ended = envs.step(action)  # a Step, and the Episodes that it ended
            envs.reset_ended()
            recent.extend(ended)
            state.steps += args.num_envs
            state.has_masks |= not envs.mask.all()  # it is all true unless the task gives one
            state.rewards_seen += int(np.count_nonzero(step.reward))
            floor = 1 - state.rewards_seen / ENOUGH_REWARDS  # while rewards are rare, explore on
            if state.epsilon > floor:
                state.epsilon = max(state.epsilon - epsilon_drop, args.end_e)

            # Remember. A check cuts episodes short, so no n-step sum may run on across one.
            will_check = check_is_due(args, state)
            replay.add(step._replace(explored=action != greedy, done=step.done | will_check))

            # Learn.
            if state.steps > args.learning_starts and len(replay) > 0:
                if state.updates == 0:
                    online.standardise_on(replay.sample(SCALING_ROWS, args.device).obs)
                    target.load_state_dict(online.state_dict())
                state.unit = args.reward_unit or replay.reward_unit(state.unit)
                progress = min(state.steps / args.total_timesteps, 1)
                # An illegal action's value is never learnt, so a gap to it would mean nothing.
                last_alpha = 0 if state.has_masks else args.gap_penalty
                alpha = float(np.interp(progress, ALPHA_RAMP, [0, last_alpha]))
                # The rate falls linearly. Delete this loop if you bring a scheduler of your own.
                for group, rate in zip(optimizer.param_groups, first_rates, strict=True):
                    group["lr"] = rate * (1 - (1 - LAST_RATE) * progress)
                for _ in range(updates_due(args, step)):  # --updates, which is 1
                    batch = replay.sample(args.batch_size, args.device)
                    batch = batch._replace(reward=batch.reward / (state.unit or 1))
                    losses = update(batch, online, target, optimizer, alpha)
                    follow(target, online, args.tau)
                    state.updates += 1

            # Check the target network, which is the steadier. DQN can unlearn, so keep the best.
            if will_check:
                episodes = check(target, args, task, envs)
                if judge_check(state, episodes):
                    kept.load_state_dict(target.state_dict())
                state.checked_at = state.steps
                figures = averages(episodes, "greedy_") | averages(recent, "episodic_")
                figures["completed"] = figures.pop("episodic_completed", [])  # its column's name
                run.log(figures | losses | {"epsilon": state.epsilon})

    results = {"best_check_return": state.best, "reward_unit": state.unit or 1}
    return results | {"steps": state.steps, "updates": state.updates} | run.clock()


def check_is_due(args: Namespace, state: State) -> bool:
    """Early checks come four times as often, so that an easy task ends soon."""
    interval = args.check_every
    if state.steps < 2 * args.check_every:
        interval /= 4
    is_time = state.updates > 0 and state.steps // interval > state.checked_at // interval
    return is_time or state.steps >= args.total_timesteps


def check(agent: Agent, args: Namespace, task: Task, envs: Envs) -> list[Episode]:
    """Greedy episodes, on copies borrowed from training. The others finish their long episodes."""
    borrowed = int(BORROWED * envs.count) if task.seed_decides else 1
    seed = random.randrange(TEST_SEED)
    first = min(FIRST_LOOK, args.check_episodes)
    episodes = play(agent.act, envs, first, seed, borrowed)
    if args.target_return is None or averages(episodes)["return"] >= args.target_return:
        episodes += play(agent.act, envs, args.check_episodes - first, seed + first, borrowed)
    envs.reset_first_n(min(borrowed, len(episodes)))  # hand them back with new episodes
    return episodes


def judge_check(state: State, episodes: list[Episode]) -> bool:
    """Whether to keep the policy: a later one wins unless it clearly trails the highest check.

    That goes by the rewards after your wrappers. But a wrapper's bonus may fade with time, so a
    policy also wins if the task's own return is the highest yet.
    """
    earned = np.array([episode.get("wrapped_return", episode["return"]) for episode in episodes])
    state.highest = max(state.highest, state.best + state.wrappers_share)
    if earned.mean() >= state.highest:
        state.spread = earned.std()
    # Take the smaller spread, or a policy that fails now and then would widen its own tolerance.
    standard_error = min(earned.std(), state.spread) / math.sqrt(len(earned))
    is_tied_or_better = earned.mean() >= state.highest - TOLERANCE * standard_error

    own = float(np.mean([episode["return"] for episode in episodes]))
    state.highest_own = max(state.highest_own, state.best)
    is_kept = is_tied_or_better or own > state.highest_own
    if is_kept:
        state.best = own
        state.wrappers_share = earned.mean() - own
    return is_kept


# ---- The task, and scores ----

Picture = tuple[int, int, int, int]  # stacked frames, height, width and colours
# An episode's "return" and "length", whether it "completed" its time without terminating (which
# is success on CartPole and failure on Acrobot), and any numbers in its last info. If `make_env`
# adds a wrapper, "wrapped_return" is the sum of the rewards that came out of it.
Episode = dict[str, float]
Observation = Any  # whatever a task shows: an array, a number, or a dict or tuple of them
Info = dict[str, Any]
Outcome = tuple[Observation, SupportsFloat, bool, bool, Info]  # what a Gymnasium step returns
Actor = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from observations and masks to actions


class Task(NamedTuple):
    """What `inspect_task` has found out by trying the environment."""

    obs_size: int  # of a flat observation
    obs_dtype: np.dtype
    num_actions: int
    picture: Picture | None  # its shape, if a flat observation starts with one
    spaces: Saved  # how to flatten observations and number actions, for policy.pt
    seed_decides: bool  # a seed and the actions decide an episode, whatever was played before


def make_env(args: Namespace) -> gym.Env:
    """One copy of the task. Wrap it to change what the agent sees or earns.

    Keep OwnReturn innermost, since scores are read from it. Merely scaling the rewards changes
    nothing unless --reward-unit is given.
    """
    env: gym.Env = OwnReturn(gym.make(args.env_id, args.max_episode_steps, **args.env_kwargs))
    if args.shape_reward:
        env = ShapedCartPole(env)
    return env


class OwnReturn(gym.Wrapper):
    """Adds up the task's own rewards, so that no wrapper around it changes a reported score."""

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[Observation, Info]:
        """Start an episode, and its sums."""
        self.own_return = 0.0
        self.own_length = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: int) -> Outcome:
        """Step, and add to the sums."""
        obs, reward, terminated, truncated, info = self.env.step(action)
        reward = np.asarray(reward).item()  # it may be an array of one number
        self.own_return += reward
        self.own_length += 1
        return obs, reward, terminated, truncated, info


def play(act: Actor, envs: Envs, count: int, seed: int, at_once: int) -> list[Episode]:
    """Play `count` episodes, `at_once` at a time. Episode i is seeded with seed + i."""
    episodes: list[Episode] = []
    for played in range(0, count, at_once):
        players = min(at_once, count - played)
        envs.reset_first_n(players, seed + played)
        playing = np.arange(envs.count) < players
        while playing.any():
            envs.reset_ended()
            action = np.full(envs.count, WAIT)
            action[playing] = act(envs.obs[playing], envs.mask[playing])
            step, ended = envs.step(action)
            episodes += ended
            playing &= ~step.done
    return episodes


def evaluate(args: Namespace, task: Task) -> dict[str, float]:
    """Score the kept policy, and random actions, on episodes that training has not seen."""
    agent, _ = load_agent(args.folder)
    seed = TEST_SEED + args.seed * args.eval_episodes % 2**30  # some tasks take only 32 bits
    rng = np.random.default_rng(seed)
    episodes = score(agent.act, args, task, seed)
    baseline = score(lambda obs, mask: random_actions(mask, rng), args, task, seed)
    # A return that this script's own time limit cut short is not the whole of the task's.
    was_cut = [each["length"] == args.max_episode_steps and each["completed"] for each in episodes]
    counts = {"eval_cut": float(np.mean(was_cut)), "eval_episodes": args.eval_episodes}
    return averages(episodes, "eval_") | averages(baseline, "random_") | counts


def score(act: Actor, args: Namespace, task: Task, seed: int) -> list[Episode]:
    """Episodes on new copies of the task: side by side if that changes nothing, or else in turn."""
    copies = min(args.num_envs, args.eval_episodes) if task.seed_decides else 1
    seed_everything(seed)
    with closing(Envs(args, task, copies)) as envs:
        return play(act, envs, args.eval_episodes, seed, copies)


def averages(episodes: Collection[Episode], prefix: str = "") -> Info:
    """The mean of each of the episodes' figures, by its name with this prefix."""
    means = {}
    for key in dict.fromkeys(itertools.chain(*episodes)):
        values = [episode[key] for episode in episodes if key in episode]
        is_flag = set(values) <= {0, 1}  # such as a success, which a task may tell only if true
        means[prefix + key] = sum(values) / len(episodes if is_flag else values)
    return means


# ==== Nothing below this line needs reading to change what is above it ====

SCRIPT = "dqn_cartpole"
PACKAGES = ["torch", "numpy", "gymnasium"]  # whose versions a run records
OWN_FILES = ["policy.gif"]  # beside the RUN_FILES
SAVE_EVERY = 30  # seconds
SMOKE = {"total_timesteps": 1024, "learning_starts": 256, "check_episodes": 5, "eval_episodes": 10}
MAY_CHANGE = ["total_timesteps", "target_return", "check_episodes", "eval_episodes", "processes"]
THIS_CALL = ["folder", "run_dir", "resume", "evaluate", "device", "render", "capture_video"]
FORMAT_VERSION = 2  # of this script's run folders

SMOKE_CUT = 200  # steps, for a task with no time limit
USUAL_CUT = 10_000
LONGEST_TRIAL = 100_000  # steps of random play, to see whether such a task ends by itself
SHORT_TRIAL = 100  # steps, to see whether copies disturb each other
REPEATS = 5  # times that an episode must come out the same, lest a random task do so by luck
MOST_SEARCHED = 10_000  # objects in an environment, among which its random generators are sought
MOST_PARTS = 200  # items of each list or dict, so that a long one cannot exhaust MOST_SEARCHED
REPLAY_ROWS = 100_000
REPLAY_BYTES = 1_000_000_000
SMALLEST_PICTURE = 5  # pixels on a side
LONGEST_VIDEO = 1000  # frames
VIDEO_HEIGHT = 150  # pixels, at least

Words = Sequence[str] | None  # as argparse hands them over

# How to flatten an observation: None ravels an array, a range makes a one-hot, and a dict has
# the layout of each part.
Layout = dict[str | int, "Layout"] | tuple[int, int] | None


# ---- Learning between episodes ----


class ShapedCartPole(gym.Wrapper):
    """Charges for position and for angle, each from 0 at half of its limit to 1 at it."""

    FAILURE = -3.0

    def step(self, action: int) -> Outcome:
        """Step, and pay the shaped reward in place of the task's."""
        obs, _, terminated, truncated, info = self.env.step(action)
        position, _, angle, _ = obs
        reach = np.abs([position / 2.4, math.degrees(angle) / 12])  # as shares of the limits
        cost = np.interp(reach, [0.5, 1], [0, 1]).sum()
        return obs, self.FAILURE if terminated else 1 - cost, terminated, truncated, info


class SelectiveReplay(ReplayBuffer):
    """Of each episode, stores the end, the steps around a cost, and a sample of the rest."""

    ENDING = 3  # steps

    def add(self, step: Step) -> None:
        """Hold the steps of the one copy back until its episode is over."""
        episode = self.window
        episode.append(step)
        if not step.done:
            return
        length = len(episode)
        for t in range(length):
            is_costly = any(each.reward < 1 for each in episode[t : t + 2])
            is_ending = t >= length - self.ENDING
            if is_ending or is_costly or random.random() < 1 / math.sqrt(length):
                self.store(fold(episode[t : t + self.n_step], self.gamma))
        episode.clear()


def make_replay(args: Namespace) -> ReplayBuffer:
    """The kind of replay that the flags ask for."""
    kind = SelectiveReplay if args.selective_replay else ReplayBuffer
    return kind(args.buffer_size, args.n_step, args.gamma)


def updates_due(args: Namespace, step: Step) -> int:
    """How many updates follow this step."""
    if args.update_after == "episode":
        return args.updates * int(step.done.sum())
    return args.updates


# ---- From any task to flat arrays ----


def layout_of(space: gym.Space) -> Layout:
    """A space in plain values, so that a saved policy needs no environment."""
    if isinstance(space, gym.spaces.Discrete):
        return int(space.start), int(space.start + space.n)
    if isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary):
        return None
    layouts = {}
    for key, part in parts_of(space).items():
        if part.shape is None and not parts_of(part):
            say(f"The agent does not see the observation's {key!r}, which is no array.")
        else:
            layouts[key] = layout_of(part)
    return layouts


def parts_of(space: gym.Space) -> dict[str | int, gym.Space]:
    """The spaces inside a space, by key or by index."""
    if isinstance(space, gym.spaces.Dict):
        return {**space}
    if isinstance(space, gym.spaces.Tuple | gym.spaces.MultiDiscrete):
        return {i: space[i] for i in range(len(space))}
    return {}


def picture_of(space: gym.Space) -> Picture | None:
    """The shape of a picture. Its height and width are the two largest axes that are neighbours."""
    if not isinstance(space, gym.spaces.Box):
        return None
    shape = space.shape
    sides = [min(pair) for pair in itertools.pairwise(shape)]
    is_table = len(shape) == 2 and space.dtype.kind == "f"  # such as a window of prices
    if is_table or max(sides, default=0) < SMALLEST_PICTURE:
        return None
    axis = int(np.argmax(sides))
    height, width, *colours = shape[axis:]
    return math.prod(shape[:axis]), height, width, math.prod(colours)


def flatten(obs: Observation, layout: Layout) -> np.ndarray:
    """An observation as one row of numbers."""
    if layout is None:
        return np.asarray(obs).ravel()
    if isinstance(layout, dict):
        return np.concatenate([flatten(obs[key], part) for key, part in layout.items()])
    return np.equal.outer(obs, np.arange(*layout)).ravel()  # a one-hot


def legal_actions(obs: Observation, mask: ArrayLike | None, every_action: np.ndarray) -> np.ndarray:
    """The mask that is given, or else the observation's own. All are legal if none would be."""
    if mask is None and isinstance(obs, dict):
        mask = obs.get("action_mask")
    if mask is not None:
        legal = np.ravel(mask)[-len(every_action) :] != 0  # of stacked frames, the newest
        if legal.any():
            return legal
    return every_action


class Flat(gym.Wrapper):
    """The task as the agent meets it: it shows (flat observation, mask), and actions start at 0."""

    def __init__(self, env: gym.Env, task: Task) -> None:
        super().__init__(env)
        self.every_action = np.ones(task.num_actions, bool)
        self.layout = task.spaces["obs"]
        self.first_action = task.spaces["action"][0]
        self.has_mask_method = env.has_wrapper_attr("action_masks")
        row = gym.spaces.Box(0, 1, (task.obs_size,), task.obs_dtype)  # its bounds are never read
        mask = gym.spaces.Box(0, 1, (task.num_actions,), bool)  # type: ignore[arg-type]
        self.observation_space = gym.spaces.Tuple([row, mask])

    def look(self, obs: Observation, info: Info, terminated: bool = False) -> None:
        """Note what the agent sees."""
        mask = info.get("action_mask")
        if self.has_mask_method and not terminated:
            mask = self.get_wrapper_attr("action_masks")()
        self.view = flatten(obs, self.layout), legal_actions(obs, mask, self.every_action)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Observation, Info]:
        """Start an episode."""
        if seed is not None:
            seed_own_generators(self.env, seed)
        self.earned = 0.0
        self.look(*self.env.reset(seed=seed))
        return self.view, {}

    def step(self, action: int) -> Outcome:
        """Step, unless told to wait. The last step's info has the Episode."""
        if action == WAIT:
            return self.view, 0, False, False, {}
        obs, reward, terminated, truncated, info = self.env.step(self.first_action + int(action))
        self.look(obs, info, terminated)
        self.earned += np.asarray(reward).item()
        if not (terminated or truncated):
            return self.view, reward, False, False, {}
        episode = {
            "return": self.get_wrapper_attr("own_return"),
            "length": self.get_wrapper_attr("own_length"),
            "completed": float(not terminated),
        }
        if not isinstance(self.env, OwnReturn):
            episode["wrapped_return"] = self.earned
        for key, value in info.items():
            if isinstance(value, numbers.Real | np.bool_) and math.isfinite(value):
                episode[f"info_{key}" if key in episode else str(key)] = float(value)
        # In a list, since a vector environment would take a dict apart.
        return self.view, reward, terminated, truncated, {"episode": [episode]}


class Envs:
    """Copies of the task, in this process or in one each. `obs` and `mask` are what they show."""

    def __init__(self, args: Namespace, task: Task, count: int) -> None:
        seeds = np.random.randint(TEST_SEED, size=count).tolist()
        makers = [partial(make_copy, args, task, os.getpid(), seed) for seed in seeds]
        kind = gym.vector.AsyncVectorEnv if args.processes else gym.vector.SyncVectorEnv
        self.vector = kind(makers, autoreset_mode=gym.vector.AutoresetMode.DISABLED)
        self.count = count
        self.ended = np.ones(count, bool)  # which have no episode under way

    def reset_first_n(self, count: int, seed: int | None = None) -> None:
        """Start new episodes in the first few copies, ended or not. Copy i gets seed + i."""
        self.ended[:count] = True
        self.reset_ended(seed)

    def reset_ended(self, seed: int | None = None) -> None:
        """Start a new episode wherever one has ended."""
        if self.ended.any():
            view, _ = self.vector.reset(seed=seed, options={"reset_mask": self.ended})
            self.obs, self.mask = view
            self.ended = np.zeros(self.count, bool)

    def step(self, action: np.ndarray) -> tuple[Step, list[Episode]]:
        """Step every copy. Also returns the episodes that this step ended."""
        view, reward, terminated, truncated, info = self.vector.step(action)
        next_obs, next_mask = view
        if not math.isfinite(next_obs.sum() + reward.sum()):
            raise UsageError("the environment gave NaN or inf")
        done = terminated | truncated
        step = Step(self.obs, action, reward, next_obs, next_mask, terminated, done)
        self.obs, self.mask = view
        self.ended = done.copy()
        return step, [info["episode"][i][0] for i in np.flatnonzero(done)]

    def close(self) -> None:
        """Close every copy, and end its process."""
        with suppress(OSError, EOFError):  # a signal may have ended the processes already
            self.vector.close(timeout=STOP_SECONDS)
        self.vector.closed = True  # or else it would try again when it is deleted


def make_copy(args: Namespace, task: Task, parent: int, seed: int) -> Flat:
    """One of Envs' copies. In a process of its own, it has some setting up to do."""
    if os.getpid() != parent:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which saves
        seed_everything(seed)
        register_tasks(args.env_id)
    return Flat(make_env(args), task)


def seed_everything(seed: int) -> None:
    """An environment may draw from any of these."""
    random.seed(seed)
    np.random.seed(seed % 2**32)  # the most that it takes
    torch.manual_seed(seed)


def seed_own_generators(env: gym.Env, seed: int) -> None:
    """Seed the random generators that an environment's constructor made.

    Otherwise every copy would play the same episodes, and the score would replay training's.
    """
    if not hasattr(env.unwrapped, "own_generators"):
        generators = find_generators(env)
        vars(env.unwrapped)["own_generators"] = generators
        if generators:
            env.reset(seed=0)  # a map that is made at the first reset must be alike in all copies
    seeds = random.Random(seed)  # so that no two generators draw alike
    for generator in vars(env.unwrapped)["own_generators"]:
        own_seed = seeds.getrandbits(32)
        if isinstance(generator, np.random.Generator):  # it has no `seed`, so copy a new state
            generator.bit_generator.state = type(generator.bit_generator)(own_seed).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(own_seed)
        else:
            generator.seed(own_seed)


def find_generators(env: object) -> list[object]:
    """The random generators among an object's attributes and items, and theirs, and so on."""
    seen: dict[int, object] = {}  # by id
    queue = deque([env])
    while queue and len(seen) < MOST_SEARCHED:
        thing = queue.popleft()
        if id(thing) in seen or isinstance(thing, type | ModuleType):
            continue
        seen[id(thing)] = thing
        if isinstance(thing, list | tuple):
            queue.extend(thing[:MOST_PARTS])
        else:
            by_name = thing if isinstance(thing, dict) else getattr(thing, "__dict__", {})
            queue.extend(itertools.islice(by_name.values(), MOST_PARTS))
    kinds = np.random.Generator, np.random.RandomState, random.Random, torch.Generator
    return [thing for thing in seen.values() if isinstance(thing, kinds)]


# ---- Trying the task, before a run ----


def register_tasks(env_id: str) -> None:
    """Find a module in the current folder, and the tasks of packages such as MinAtar."""
    sys.path.append("")
    if ":" not in env_id and env_id not in gym.registry:
        for plugin in metadata.entry_points(group="gymnasium.envs"):
            plugin.load()()


def inspect_task(args: Namespace) -> Task:
    """Refuse a task that DQN cannot play, and fill in the flags that depend on the task.

    If its copies cannot play side by side, this lowers `args.num_envs` to 1.
    """
    register_tasks(args.env_id)
    bad_keyword = (KeyError, TypeError, ValueError) if args.env_kwargs else ()
    try:
        env = make_env(args)
    except (gym.error.Error, *bad_keyword) as error:
        raise UsageError(f"cannot make {args.env_id}: {error!r}") from error
    with env:
        task = describe(env, args)
        fill_in_flags(args, env, task)
    if args.num_envs == 1:
        return task
    if seed_decides(args, task):
        return task._replace(seed_decides=True)
    if not (args.evaluate or args.processes) and copies_interfere(args, task):
        say(f"Copies of {args.env_id} disturb each other, so training uses only one")
        args.num_envs = 1
    return task


def describe(env: gym.Env, args: Namespace) -> Task:
    """The task's spaces. A saved policy goes on seeing them as it was trained to."""
    if not isinstance(env.action_space, gym.spaces.Discrete):
        raise UsageError(f"DQN needs Discrete actions, not {env.action_space}: wrap it in make_env")
    if env.has_wrapper_attr("obs_rms"):
        raise UsageError("a policy cannot keep NormalizeObservation, and needs none: remove it")
    space = env.observation_space
    # A MultiDiscrete may hold amounts, so it keeps its numbers, unless it is stacked Discretes.
    was_discrete = isinstance(env.unwrapped.observation_space, gym.spaces.Discrete)
    layout = None if space.shape and not was_discrete else layout_of(space)
    if layout == {}:
        raise UsageError("the observation holds no array: convert it in make_env")
    picture = picture_of(space)
    for key, part in parts_of(space).items():
        if isinstance(layout, dict) and not picture and picture_of(part):
            picture = picture_of(part)
            layout = {key: None} | layout  # a picture comes first
    spaces = {"obs": layout, "action": layout_of(env.action_space)}
    row = flatten(env.reset(seed=args.seed)[0], layout)

    saved = load_if_whole(args.folder / "policy.pt")
    if saved and (args.resume or args.evaluate):
        agent, saved_spaces = load_agent(args.folder)
        if spaces != saved_spaces or len(row) != len(agent.mean):
            raise UsageError("this policy is for other spaces")
        spaces = saved_spaces
        picture = agent.picture
    dtype = row.dtype if row.itemsize == 1 else np.dtype(np.float32)
    return Task(len(row), dtype, int(env.action_space.n), picture, spaces, seed_decides=False)


def fill_in_flags(args: Namespace, env: gym.Env, task: Task) -> None:
    """Refuse flags that cannot work together, and give a value to those left to the task."""
    spec = env.spec or gym.envs.registration.EnvSpec("Own")
    is_cartpole = spec.entry_point == gym.spec("CartPole-v1").entry_point
    modes = env.metadata.get("render_modes", [])
    can_draw = "rgb_array" in modes or ("human" in modes and not args.capture_video)
    if args.shape_reward and not is_cartpole:
        raise UsageError("--shape-reward needs CartPole")
    if args.selective_replay and args.num_envs > 1:
        raise UsageError("--selective-replay needs --num-envs 1")
    if (args.capture_video or args.render) and not can_draw:
        raise UsageError("--capture-video and --render need a task that can draw itself")
    if args.start_e < args.end_e:
        raise UsageError("--start-e must be at least --end-e")
    if args.total_timesteps <= max(args.learning_starts, args.n_step * args.num_envs):
        raise UsageError("--total-timesteps must pass --learning-starts, and --n-step in each copy")

    if args.target_return is None and is_cartpole and not gym.spec(spec.id).additional_wrappers:
        args.target_return = spec.max_episode_steps
    if args.check_episodes is None:
        args.check_episodes = 10 if args.target_return is None else 50
    if args.buffer_size is None:
        row_bytes = 2 * task.obs_size * task.obs_dtype.itemsize  # obs and next_obs
        args.buffer_size = min(REPLAY_ROWS, REPLAY_BYTES // row_bytes)
    if not (args.max_episode_steps or spec.max_episode_steps):
        args.max_episode_steps = SMOKE_CUT if args.smoke else generous_limit(Flat(env, task))


def generous_limit(env: Flat) -> int:
    """A time limit, lest a score never end, that leaves room for a task which ends by itself."""
    trial = itertools.islice(walk(env), LONGEST_TRIAL)
    length = sum(1 for _ in trial)
    return USUAL_CUT if length == LONGEST_TRIAL else max(USUAL_CUT, 2 * length)


def seed_decides(args: Namespace, task: Task) -> bool:
    """Whether a copy that has been used, a little and then a lot, still plays as a new one does."""
    used = Flat(make_env(args), task)
    new = Flat(make_env(args), task)
    with closing(used), closing(new):
        for _ in walk(used):
            pass
        if not play_alike(used, new):
            return False
        for seed in range(args.eval_episodes):  # a curriculum may move on only after many
            used.reset(seed=seed)
        return play_alike(used, new)


def play_alike(first: Flat, second: Flat) -> bool:
    """Whether two copies play the same episode. They step by turns, to reveal a shared engine."""
    return all(a == b for a, b in itertools.zip_longest(walk(first), walk(second)))


def copies_interfere(args: Namespace, task: Task) -> bool:
    """Whether a copy repeats its episode when it plays alone, but not while another plays too."""

    def seeded_walk(env: Flat, seed: int = 0) -> Iterator[tuple[bytes, float]]:
        """Copies that merely share a generator do no harm, so it is seeded before every step."""
        seed_everything(args.seed + seed)
        for count, step in zip(range(SHORT_TRIAL), walk(env, seed=seed), strict=False):
            yield step
            seed_everything(args.seed + seed + count)
            seed_own_generators(env, args.seed + seed + count)

    env = Flat(make_env(args), task)
    other = Flat(make_env(args), task)
    with closing(env), closing(other):
        alone = list(seeded_walk(env))
        by_turns = zip(alone, seeded_walk(env), seeded_walk(other, seed=1), strict=False)
        if all(expected == step for expected, step, _ in by_turns):
            return False
        # It differed. Blame the other copy only if the episode always repeats alone.
        return all(list(seeded_walk(env)) == alone for _ in range(REPEATS))


def walk(env: Flat, act: Actor | None = None, seed: int = 0) -> Iterator[tuple[bytes, float]]:
    """Each observation of an episode, by default a random one, with the return so far."""
    rng = np.random.default_rng(seed)
    (obs, mask), _ = env.reset(seed=seed)
    yield obs.tobytes(), 0
    terminated = truncated = False
    while not (terminated or truncated):
        action = act(obs[None], mask[None]) if act else random_actions(mask, rng)
        (obs, mask), _, terminated, truncated, _ = env.step(action.item())
        yield obs.tobytes(), env.get_wrapper_attr("own_return")


# ---- Flags, saved policies and videos ----


class Keywords(argparse.Action):
    """Reads --env-kwargs: KEY=VALUE words, whose values are JSON or text, or JSON objects."""

    def __call__(self, parser: object, args: Namespace, words: Words, flag: object = None) -> None:
        """Add the words to the keywords that are already there."""
        python_words = {"True": "true", "False": "false", "None": "null"}
        for word in words or []:
            key, equals, value = word.partition("=")
            with suppress(ValueError):  # or else it is text
                value = json.loads(python_words.get(value, value))
            try:
                given = {key: value} if equals and key.isidentifier() else json.loads(word)
                args.env_kwargs = args.env_kwargs | given
            except (ValueError, TypeError):
                raise UsageError(f"{word} is neither KEY=VALUE nor a JSON object") from None


def load_agent(run_dir: str | Path) -> tuple[Agent, Saved]:
    """A run's kept policy, and the spaces that it was trained on."""
    path = Path(run_dir, "policy.pt")
    agent = Agent(*load_file(path)["shape"])
    return agent, restore({"policy": agent}, path)["spaces"]


def load_policy(run_dir: str | Path) -> Callable[..., int]:
    """A function from an observation of `make_env`, and perhaps a mask, to the greedy action."""
    agent, spaces = load_agent(run_dir)
    actions = range(*spaces["action"])

    def policy(obs: Observation, mask: ArrayLike | None = None) -> int:
        """The best legal action, as the task numbers it."""
        row = flatten(obs, spaces["obs"])
        if len(row) != len(agent.mean):
            raise UsageError("the observation does not fit: pass it just as the task gives it")
        legal = legal_actions(obs, mask, np.ones(len(actions), bool))
        return actions[agent.act(np.array([row]), legal).item()]

    return policy


def watch(args: Namespace, task: Task, render_mode: str) -> None:
    """Play an episode of the kept policy, in a window ("human") or into policy.gif."""
    agent, _ = load_agent(args.folder)
    args.env_kwargs = args.env_kwargs | {"render_mode": render_mode}
    frames = []
    with Flat(make_env(args), task) as env:
        for _ in walk(env, agent.act, args.seed):
            if render_mode == "rgb_array":
                frames.append(as_image(np.array(env.render())))
            if len(frames) == LONGEST_VIDEO:
                break
    if frames:
        pause = max(1000 / env.metadata.get("render_fps", 15), 20)  # in ms; viewers go no faster
        path = args.folder / "policy.gif"
        frames[0].save(path, save_all=True, append_images=frames[1:], duration=pause, loop=0)


def as_image(frame: np.ndarray) -> Image.Image:
    """A frame of bytes or of floats up to 1, enlarged if it is as tiny as MinAtar's."""
    from matplotlib.cm import ScalarMappable  # it is slow to import, and only a video needs it

    image = Image.fromarray(ScalarMappable().to_rgba(frame, bytes=True)).convert("RGB")
    return ImageOps.scale(image, math.ceil(VIDEO_HEIGHT / image.height), Image.Resampling.NEAREST)


# ---- The run folder: the same text in every trainer, from here to main ----

RUN_FILES = ["checkpoint.pt", "policy.pt", "config.json", "results.json", "script.py"]
RUN_FILES += ["metrics.csv", "curves.png"]
CLOCKS = {"train_seconds": time.perf_counter, "cpu_seconds": time.process_time}
FOLDERS = r'"(\w:)?(/|\\\\)([^"]*(/|\\\\))?'  # the folders of an absolute path, in JSON text
NO_MEMORY = "can't allocate|out of memory|too big|size calculation"  # as torch and NumPy put it
LARGEST_SEED = 2**31
STOP_SECONDS = 2  # how long a stop waits for the step to end
SIGNAL_STATUS = 128  # plus the signal's number, as shells report it
IN_NOTEBOOK = "__file__" not in globals()  # the text was pasted into a cell
linecache.checkcache()  # this holds the text of files and of cells, perhaps from before an edit
SOURCE = "".join(linecache.getlines(parse_args.__code__.co_filename)).encode()

Saved = dict[str, Any]  # plain values and tensors, as a file holds them
Parts = Mapping[str, Any]  # by name, things with a state_dict and a load_state_dict


class UsageError(ValueError):
    """A bad flag, file or folder. It ends the run with one line, and exit status 2."""


class HelpFormatter(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    """Shows each default, and keeps the docstring's lines."""

    def _get_help_string(self, action: argparse.Action) -> str | None:
        """A flag that is off or empty unless it is typed has no default to show."""
        if action.default is False or action.default in (None, [], {}):
            return action.help
        return super()._get_help_string(action)


def number(kind: type, low: float = -1e18, high: float = 1e18) -> Callable[[str], float]:
    """An argparse type for an int or a float within bounds. An int may be typed as 1e6."""

    def number(text: str) -> float:
        """Argparse quotes this function's name if the text is no number at all."""
        value = float(text)
        if low <= value <= high and kind(value) == value:
            return kind(value)
        raise argparse.ArgumentTypeError(f"{text} is no {kind.__name__} from {low} to {high}")

    return number


def parse_run(
    parser: argparse.ArgumentParser, argv: list[str] | None, task: Callable[[Namespace], str]
) -> Namespace:
    """Add the flags of a run, and parse. `task` names a new run's folder, `args.folder`."""
    parser.formatter_class = HelpFormatter
    parser.usage = argparse.SUPPRESS
    flag = parser.add_argument_group("the run").add_argument
    flag("--seed", type=number(int, 0, LARGEST_SEED), default=1, help="seeds every random draw")
    flag("--smoke", action="store_true", help="run a few steps of every stage")
    flag("--run-dir", type=Path, help="a folder to use in place of runs/ENV__SCRIPT__SEED__TIME")
    flag("--resume", type=Path, metavar="DIR", help="go on training this run")
    flag("--evaluate", type=Path, metavar="DIR", help="score this run's policy")
    devices = ["auto", "cpu", "cuda", "mps"]
    flag("--device", choices=devices, default="auto", help="auto picks the CPU, even beside a GPU")
    flag("--tensorboard", action="store_true", help="also log to TensorBoard")
    typed = parser.parse_args(argv)
    if typed.resume and (typed.evaluate or typed.run_dir):
        raise UsageError("--resume takes neither --evaluate nor --run-dir")

    # Parse again, so that typed flags win over saved settings and over the smoke run's.
    folder = typed.resume or typed.evaluate
    defaults: Saved = SMOKE if typed.smoke else {}
    if folder:
        defaults = saved_settings(typed, folder)
    parser.set_defaults(**defaults)
    args = parser.parse_args(argv)

    wanted = settings_of(args)
    for key, saved in defaults.items():
        if args.resume and key not in MAY_CHANGE and key != "tensorboard" and wanted[key] != saved:
            raise UsageError(f"a resume cannot change --{key.replace('_', '-')} {saved}")
    if ":" in wanted.get("env_id", "") and args.env_id != typed.env_id:
        raise UsageError(f"this run imports code: add --env-id {args.env_id!r} to allow it")
    if args.device == "auto":
        args.device = "cpu"  # networks this small gain little from a GPU
    if not torch.get_device_module(args.device).is_available():
        raise UsageError(f"there is no --device {args.device} here")
    name = f"{task(args)}__{SCRIPT}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    args.folder = folder or args.run_dir or Path("runs", re.sub(r"[^\w-]", "-", name))
    return args


def settings_of(args: Namespace) -> Saved:
    """The flags that a run keeps, as JSON holds them."""
    kept = {key: value for key, value in vars(args).items() if key not in THIS_CALL}
    return json.loads(json.dumps(kept, default=str))


def without_folders(settings: Saved) -> Saved:
    """Settings that can be shared: an absolute path keeps only its last name."""
    return json.loads(re.sub(FOLDERS, '"', json.dumps(settings, ensure_ascii=False)))


def refuse_links(folder: Path) -> None:
    """The RUN_FILES are replaced and never written through, but the script's own files may be."""
    for name in [*OWN_FILES, ".lock"]:
        for path in [folder / name, *folder.glob(f"{name}/*")]:
            if path.is_symlink():
                raise UsageError(f"{path} is a link, which may lead out of the run: remove it")


def saved_settings(typed: Namespace, folder: Path) -> Saved:
    """A run's flags. It may be someone else's, so nothing in it may say where to write."""
    refuse_links(folder)
    if typed.resume:
        saved = load_file(folder / "checkpoint.pt")
    else:  # a policy may have been shared alone
        saved = load_if_whole(folder / "config.json") or load_file(folder / "policy.pt")
    return {key: value for key, value in saved["settings"].items() if key not in THIS_CALL}


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the path's place once it is whole, so that a crash spoils nothing."""
    draft = Path(f"{path}.partial")
    draft.unlink(missing_ok=True)
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save raises the second
        draft.unlink(missing_ok=True)
        raise OSError(f"cannot write {path}: is the disk full?") from error


def save_file(path: Path, content: Saved) -> None:
    """Write a .json or .pt file, marked with the script and the format."""
    content = {"script": SCRIPT, "format_version": FORMAT_VERSION, **content}
    with replacing(path) as file:
        if path.suffix == ".json":
            file.write(json.dumps(content, indent=2).encode())
        else:
            torch.save(content, file)


def load_file(path: Path) -> Saved:
    """Read what `save_file` wrote, without running any code from it."""
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
        script = content["script"]
        age = FORMAT_VERSION - content["format_version"]
    except Exception as error:  # a damaged file can raise almost anything
        raise UsageError(f"{path} is missing or damaged") from error
    if script != SCRIPT or age < 0:
        raise UsageError(f"{path} is from another {script}.py: use that")
    if age > 0:
        raise UsageError(f"{path} is old: give its folder to upgrade-run (tools/upgrade_run.py)")
    return content


def load_if_whole(path: Path) -> Saved:
    """The file's content, or nothing if `load_file` would refuse it."""
    with suppress(UsageError):
        return load_file(path)
    return {}


def snapshot(parts: Parts) -> Saved:
    """The parts' states, and each network's outputs for fixed inputs, which reveal an edit."""
    probes = {}
    with torch.random.fork_rng(devices=[]):  # a save must not change the run's random draws
        for name, part in parts.items():
            if hasattr(part, "probe"):
                outputs = part.probe().tolist()
                if outputs == part.probe().tolist():  # a noisy network cannot be recognised
                    probes[name] = outputs
    return {"parts": {name: part.state_dict() for name, part in parts.items()}, "probes": probes}


def restore(parts: Parts, path: Path) -> Saved:
    """Load a snapshot into the parts, unless they compute something else. Returns the file."""
    saved = load_file(path)
    try:
        for name, part in parts.items():
            part.load_state_dict(saved["parts"][name])
        for name, outputs in saved["probes"].items():
            np.testing.assert_allclose(parts[name].probe().tolist(), outputs, rtol=1e-3, atol=1e-3)
    except (AssertionError, KeyError, RuntimeError, ValueError) as error:
        cause = f"{path} has another network, features or optimiser"
        raise UsageError(f"{cause}: open it with {path.with_name('script.py')}") from error
    return saved


class Run:
    """A run's folder: its checkpoints, log and curves. For a resume, it restores what it keeps.

    It keeps `state`, whose fields are plain values, and `parts`. The part named "policy" also
    goes into policy.pt, with whatever `about` says of how to build it again.
    """

    def __init__(self, args: Namespace, state: object, parts: Parts, about: Saved) -> None:
        self.args = args
        self.state: Any = state
        self.parts = parts
        self.about = about
        self.folder: Path = args.folder
        self.saved_at = -math.inf
        self.stop_signal = 0  # the first that asked for a stop
        self.stop_timer = threading.Timer(STOP_SECONDS, self.break_in)
        self.stop_is_overdue = False
        self.stopped_between_steps = False

        saved: Saved = {"rows": [], "clock": dict.fromkeys(CLOCKS, 0)}
        if args.resume:
            saved = restore(parts, self.folder / "checkpoint.pt")
            vars(state).update(saved["state"])
        else:
            for name in os.listdir(self.folder):
                if name in RUN_FILES or name in OWN_FILES:
                    raise UsageError(f"{self.folder} holds a {name}: pick another --run-dir")
        self.rows: list[dict[str, float]] = saved["rows"]
        self.began = {name: now() - saved["clock"][name] for name, now in CLOCKS.items()}

    @contextmanager
    def training(self, total: int, save_mid_step: bool = True) -> Iterator[None]:
        """Show progress towards `total` steps, and save however the training ends."""
        if self.args.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(self.folder, purge_step=self.state.steps + 1)
        self.bar = progress_bar(total=total, initial=self.state.steps, unit_scale=True)
        try:
            with self.bar, handling_stops(self.ask_to_stop):
                yield
                self.stop_if_asked()
            is_finished = (self.folder / "results.json").exists()  # so no step was taken
            if not (is_finished and load_if_whole(self.folder / "policy.pt")):
                self.save()
        except BaseException:  # an error, or a stop
            self.stop_timer.cancel()
            if save_mid_step or self.stopped_between_steps:
                self.save()
            say("Stopped. To go on:", resume_command(self.args))
            self.stop_if_asked()  # the signal may have ended a worker, and so caused the error
            raise

    def tick(self) -> None:
        """Call this between steps: it is where a run stops, and saves every so often."""
        self.stop_if_asked()
        self.bar.update(min(self.state.steps, self.bar.total) - self.bar.n)
        if time.monotonic() - self.saved_at > SAVE_EVERY:
            self.save()

    def ask_to_stop(self, signum: int, frame: object) -> None:
        """Let the step end first. Launchers may pass one signal on twice, so two do not hurry."""
        if not self.stop_signal:
            self.stop_signal = signum
            self.stop_timer.start()
        elif self.stop_is_overdue:
            stop_now(signum, frame)

    def break_in(self) -> None:
        """The step is taking too long: send the signal again, to be obeyed at once."""
        self.stop_is_overdue = True
        if sys.platform == "win32":
            signal.raise_signal(self.stop_signal)
        else:
            os.kill(os.getpid(), self.stop_signal)

    def stop_if_asked(self) -> None:
        """Exit, if a signal has come during the step."""
        if self.stop_signal:
            self.stopped_between_steps = True
            sys.exit(SIGNAL_STATUS + self.stop_signal)

    def clock(self) -> dict[str, float]:
        """The seconds of training so far, over all resumes."""
        return {name: now() - self.began[name] for name, now in CLOCKS.items()}

    def log(self, figures: Saved) -> None:
        """Add a row to metrics.csv. An array or a tensor gives its mean."""
        row = {}
        for key, figure in figures.items():
            values = figure.tolist() if torch.is_tensor(figure) else figure
            if np.size(values):
                row[key] = float(np.mean(values))
        clock = self.clock()
        row["SPS"] = self.state.steps / clock["train_seconds"]
        self.rows.append({"step": self.state.steps, **row, **clock})
        headline = next(iter(row))
        self.bar.set_postfix({headline: row[headline]}, refresh=False)
        if self.args.tensorboard:  # under CleanRL's tags
            for key, value in row.items():
                group = "losses" if re.search("loss|q_values", key) else "charts"
                self.board.add_scalar(f"{group}/{key}", value, self.state.steps)
            self.board.flush()
        # The whole table is written each time, so wait until it has grown by a fiftieth.
        if len(self.rows) % (1 + len(self.rows) // 50) == 0:
            self.write_metrics()

    def save(self) -> None:
        """Write the checkpoint and then, once a row has been logged, the policy and the curves."""
        networks = [part for part in self.parts.values() if isinstance(part, nn.Module)]
        weights = nn.ModuleList(networks).parameters()
        if not all(weight.isfinite().all() for weight in weights):
            raise SystemExit("error: the weights are not finite: lower --learning-rate")
        settings = settings_of(self.args)
        state = {key: np.asarray(value).tolist() for key, value in vars(self.state).items()}
        progress = {"settings": settings, "state": state, "rows": self.rows, "clock": self.clock()}
        save_file(self.folder / "checkpoint.pt", progress | snapshot(self.parts))
        versions = {name: metadata.version(name) for name in PACKAGES}
        save_file(self.folder / "config.json", {"settings": settings, "versions": versions})
        if not (self.folder / "script.py").exists():
            with replacing(self.folder / "script.py") as file:
                file.write(SOURCE)
        if self.rows:
            (self.folder / "results.json").unlink(missing_ok=True)  # it scored an earlier policy
            about = {"settings": without_folders(settings), **self.about}
            save_file(self.folder / "policy.pt", about | snapshot({"policy": self.parts["policy"]}))
            self.draw_curves(self.write_metrics())
        self.saved_at = time.monotonic()

    def write_metrics(self) -> list[str]:
        """Write every row, since a later one may bring a new column. Returns the columns."""
        columns = list(dict.fromkeys(key for row in self.rows for key in row))
        columns.sort(key=lambda key: key == "SPS" or key in CLOCKS)  # timings go last
        text = io.StringIO()
        writer = csv.DictWriter(text, columns)
        writer.writeheader()
        writer.writerows(self.rows)
        try:
            with replacing(self.folder / "metrics.csv") as file:
                file.write(text.getvalue().encode())
        except OSError:  # as when Excel has it open
            self.bar.set_description("metrics.csv could not be written")
        return columns

    def draw_curves(self, columns: list[str]) -> None:
        """Draw a panel for each word in CURVES, with the columns that have it in their name."""
        from matplotlib.figure import Figure  # it is slow to import, and only training needs it

        figure = Figure(figsize=(4 * len(CURVES), 3.6))  # in inches
        # Fixed margins take half the time of a layout that measures the labels.
        figure.subplots_adjust(left=0.06, right=0.99, bottom=0.14, top=0.91, wspace=0.25)
        for word, axes in figure.subplot_mosaic([[*CURVES]]).items():
            axes.set(title=word, xlabel="1000 steps")
            for key in columns:
                if word in key:  # a dollar sign would start a formula
                    points = [(row["step"] / 1000, row[key]) for row in self.rows if key in row]
                    axes.plot(*np.transpose(points), ".-", label=key.replace("$", r"\$"))
                    axes.legend(handles=axes.lines[:8], fontsize="small", framealpha=0.3)
        with suppress(OSError), replacing(self.folder / "curves.png") as file:
            figure.savefig(file, format="png")


def resume_command(args: Namespace) -> str:
    """What to paste into a shell, PowerShell or a notebook in order to go on."""
    flags = ["--resume", args.folder.as_posix()]
    if "env_id" in args:  # a run imports a module only if its name is typed
        flags += ["--env-id", args.env_id]
    if IN_NOTEBOOK:
        return f"main({flags})"
    command = shlex.join([sys.executable.replace(os.sep, "/"), Path(__file__).as_posix(), *flags])
    if sys.platform == "win32":  # PowerShell doubles an apostrophe, and runs quoted text after &
        return re.sub("^'", "& '", command.replace("'\"'\"'", "''"))
    return command


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes out of the folder, if its file system has locks."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / ".lock", timeout=0, fallback_to_soft=False))
        except Timeout:
            raise UsageError(f"another process is using {folder}") from None
        except OSError:
            pass  # some network drives have none
        yield


def say(*words: object, end: str = "\n", file: TextIO | None = None) -> None:
    """Print. If the reader has gone, as after `| head`, the run goes on in silence."""
    file = file or sys.stdout
    try:
        print(*words, end=end, file=file, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


def progress_bar(*words: object, **options: object) -> tqdm:
    """A tqdm bar that prints through `say`."""
    output = Namespace(write=partial(say, end="", file=sys.stderr), encoding=sys.stderr.encoding)
    return tqdm(*words, file=output, ncols=shutil.get_terminal_size().columns - 1, **options)


def stop_now(signum: int, frame: object) -> None:
    """Exit from wherever the program is, unless it is already saving on its way out."""
    if not isinstance(sys.exception(), SystemExit):
        sys.exit(SIGNAL_STATUS + signum)


@contextmanager
def handling_stops(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Send Ctrl-C, SIGTERM and a closed terminal to this handler for a while."""
    with ExitStack() as stack:
        for name in "SIGINT", "SIGTERM", "SIGHUP":
            with suppress(AttributeError, ValueError):  # not on this system, or in a thread
                signum = getattr(signal, name)
                if name != "SIGHUP" or signal.getsignal(signum) != signal.SIG_IGN:  # heed nohup
                    earlier = signal.signal(signum, handler)
                    stack.callback(signal.signal, signum, earlier)
        yield


@contextmanager
def plain_exits() -> Iterator[None]:
    """End with one line for a user's mistake. A programmer's mistake keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a console may lack a letter of a path
    try:
        with handling_stops(stop_now):
            yield
    except Exception as error:
        cause = str(error).partition("\n")[0]
        if isinstance(error, MemoryError) or re.search(NO_MEMORY, cause):
            cause = f"a size does not fit in memory: {cause}"
        elif not isinstance(error, UsageError | OSError | ImportError):
            raise
        say("error:", cause, file=sys.stderr)
        raise SystemExit(2) from None


@plain_exits()
def main(argv: list[str] | None = None) -> None:
    """Train and score, or only score, and print the results."""
    gc.set_threshold(100_000)  # searching torch's many objects for garbage costs seconds
    args = parse_args(argv)
    torch.set_num_threads(1)  # more only slow down matrices this small
    seed_everything(args.seed)
    task = inspect_task(args)
    torch.manual_seed(args.seed)  # again, so that those trials do not change the first weights
    if args.evaluate:
        results = evaluate(args, task)
    else:
        with locked(args.folder):
            with closing(Envs(args, task, args.num_envs)) as envs:
                totals = train(args, task, envs)
            results = evaluate(args, task) | totals
            if not (args.folder / "results.json").exists():  # or else a resume took no step
                save_file(args.folder / "results.json", results)
    for name, value in results.items():
        say(f"{name:<20}{value:>12,.6g}")
    say(f"Run folder: {args.folder}")
    if args.capture_video:
        watch(args, task, "rgb_array")
    if args.render:
        watch(args, task, "human")


if __name__ == "__main__":
    main([] if IN_NOTEBOOK else None)
