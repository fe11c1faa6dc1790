# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.5.1",
#     "numpy>=1.26.4",
#     "matplotlib>=3.9.2",
#     "mss>=10.2",
#     "pydirectinput>=1.0.4; sys_platform == 'win32'",
#     "python-xlib>=0.33; sys_platform == 'linux'",
#     "pillow>=10.4",
#     "pygame-ce>=2.5.2",
#     "filelock>=3.13.1",
#     "tqdm>=4.66",
# ]
# ///
"""Branching DQN that learns a Hollow Knight boss fight from the screen, on a CPU.

    python dqn_hollow_knight.py --practice --capture-video   # a built-in fight; needs no game
    python dqn_hollow_knight.py --calibrate --masks 9        # check what it reads from the game
    python dqn_hollow_knight.py --masks 9                    # stand at a Hall of Gods statue first

The game needs the EnemyHPBar mod. To pause, click on another window. To stop, press Ctrl-C there
or push the pointer into the top left corner of the screen.

Papers: branching dueling heads (Tavakoli et al. 2018), random shifts (Kostrikov et al. 2021),
prioritised replay (Schaul et al. 2016), orthogonal steps or Muon (Jordan et al. 2024).

To change it, start at `ACTS` and `KEYS` (the controls), `Referee` (the reward), `QNetwork` (the
model) or `td_target` (the rule).
"""

from __future__ import annotations

import argparse
import copy
import csv
import ctypes
import gc
import itertools
import json
import math
import os
import random
import re
import shlex
import signal
import string
import sys
import threading
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, partial, reduce
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn, Protocol

import filelock
import mss
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor, nn
from tqdm import tqdm

__all__ = ["Hud", "QNetwork", "load_policy", "main", "observe", "read_hud"]

# The settings that a resumed run may change.
MAY_CHANGE = ["total_timesteps", "eval_episodes", "window_title", "keys", "masks", "hud_offset"]
SMOKE = {"practice": True, "total_timesteps": 400, "learning_starts": 100, "eval_episodes": 2}
SMOKE |= {"channels": 4, "buffer_size": 32, "batch_size": 8, "train_frequency": 4}

# Each step, the agent picks one move and one act. Each of them lists the buttons that it presses.
MOVES = ["", "left", "right"]
ACTS = {"basic": ["", "attack", "jump", "long-jump", "jump attack", "long-jump attack"]}
ACTS["full"] = [*ACTS["basic"], "up attack", "cast", "up cast", "down cast", "dash"]
KEYS = {"left": "left", "right": "right", "up": "up", "down": "down"}
KEYS |= {"jump": "z", "attack": "x", "dash": "c", "cast": "f"}

STEP_SECONDS, PRESS_SECONDS = 0.165, 0.12  # an act lets go early, so that the next is a new press
MAX_FIGHT_STEPS = 2000
STACK, HEIGHT, WIDTH = 4, 43, 76  # what the agent sees: the last few frames, small but in colour
SHIFT = 2  # the network is given a crop: the middle in play, and up to this far off it in updates
CROP = HEIGHT - 2 * SHIFT, WIDTH - 2 * SHIFT


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = Parser(description=__doc__)
    count, share, pixels = number(int, 1), number(float, 0, 1), number(int, -14, 14)

    flag = parser.add_argument_group("task").add_argument
    flag("--practice", action="store_true", help="fight the built-in boss, as fast as possible")
    flag("--actions", choices=list(ACTS), default="basic", help="full adds up-slash, spells, dash")
    flag("--total-timesteps", type=count, help="60,000 in practice, otherwise 200,000: a night")
    flag("--eval-episodes", type=count, help="final greedy fights: 100 in practice, otherwise 10")

    flag = parser.add_argument_group("the game").add_argument
    flag("--masks", type=number(int, 1, 11), default=9, help="the knight's full health")
    usual = " ".join(f"{button}={key}" for button, key in KEYS.items())
    flag("--keys", nargs="+", default=[], metavar="BUTTON=KEY", help=f"in place of {usual}")
    flag("--window-title", default="Hollow Knight", help="the whole title")
    flag("--hud-offset", nargs=2, type=pixels, default=[0, 0], metavar="PX", help="masks' x and y")
    flag("--calibrate", nargs="?", const="", metavar="SCREENSHOT", help="write calibration.png")

    flag = parser.add_argument_group("learning").add_argument
    flag("--channels", type=number(int, 2), default=32, help="width of the trunk")
    flag("--learning-rate", type=number(float, 1e-12), default=1.5e-3, help="at first")
    flag("--buffer-size", type=count, default=100_000, help="steps in replay, 10 kB each")
    flag("--batch-size", type=count, default=32, help="transitions in an update")
    flag("--priority", type=share, default=0.7, help="how much more often a surprise is replayed")
    flag("--gamma", type=share, default=0.95, help="discount")
    flag("--n-step", type=count, default=3, help="rewards in a target before it bootstraps")
    flag("--reward-power", type=share, default=0.5, help="below 1, it evens out the rewards' sizes")
    flag("--optimism", type=share, default=0.3, help="how much more good surprises count than bad")
    flag("--mirror", type=share, default=0.5, help="share of a batch seen from the other side")
    flag("--tau", type=share, default=0.02, help="how far the target network moves per update")
    flag("--start-e", type=share, default=1.0, help="first exploration rate")
    flag("--end-e", type=share, default=0.05, help="last exploration rate")
    flag("--exploration-fraction", type=share, default=0.1, help="of the budget, to reach end-e")
    flag("--noise", type=share, default=0.02, help="first spread of noise on the Q-values")
    flag("--learning-starts", type=number(int, 0), default=1500, help="steps before any update")
    flag("--train-frequency", type=count, default=2, help="steps for each update")
    parser.set_defaults(classic=False)  # no flag: see OLD_SETTINGS

    flag = parser.add_run_flags()
    flag("--render", action="store_true", help="show the practice fights at their true speed")
    flag("--capture-video", action="store_true", help="write a practice fight to policy.gif")
    return check_flags(parser.parse_run(argv, budgets), parser)


# ---- Network -------------------------------------------------------------------------------------

Action = tuple[int, ...]  # (move, act)
Policy = Callable[[np.ndarray], Action]  # from (STACK, 3, HEIGHT, WIDTH) uint8, oldest frame first


class QNetwork(nn.Module):
    """Frames (batch, STACK, 3, *CROP) to one (batch, choices) tensor of values for each branch.

    The frames are small integers from `foreground`, in which the scenery is 0.
    Give your own network this name, by which `train` and `load_policy` both find it.
    """

    def __init__(self, branches: list[int], channels: int) -> None:
        super().__init__()
        # The second kernel is wide enough to hold two fighters, and so tells how they stand.
        self.shrink = nn.Sequential(
            nn.Conv2d(STACK + 2, channels // 2, 3, stride=3),
            nn.MaxPool2d((3, 1), ceil_mode=True),
            nn.ReLU(),
            nn.Conv2d(channels // 2, channels, (3, 9), stride=(1, 2), padding=(1, 4)),
        )
        self.residual = nn.Sequential(
            nn.ReLU(), nn.Conv2d(channels, channels, 3, padding="same", dilation=(1, 2))
        )
        # Each feature's strongest place makes a lesson hold all over the screen. A few features
        # are kept for every place too, since walls and distant things also matter.
        self.widths = [2 * channels, math.ceil(channels / 4)]
        self.features = nn.Sequential(nn.ReLU(), nn.Conv2d(channels, sum(self.widths), 1))
        self.strongest = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten())
        places, hidden = self.shrink(torch.zeros(1, STACK + 2, *CROP))[0, 0].numel(), 8 * channels
        self.dense = nn.Sequential(
            nn.Linear(self.widths[0] + self.widths[1] * places, hidden),
            nn.LayerNorm(hidden),
            nn.ReLU(),
        )
        self.value = nn.Linear(hidden, 1)
        self.advantages = nn.ModuleList(nn.Linear(hidden, choices) for choices in branches)
        for head in (self.value, *self.advantages):
            nn.init.zeros_(head.weight)  # or the trunk's first lesson is to hush their noise
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, frames: Tensor) -> list[Tensor]:
        # The earlier frames are there to show motion, and their green alone does that.
        planes = [*frames[:, :-1, 1].unbind(1), *frames[:, -1].unbind(1)]
        x = torch.stack(planes, dim=3).permute(0, 3, 1, 2)  # channels last, which a CPU prefers
        x = self.shrink(x.float().div_(12))
        anywhere, everywhere = self.features(x + self.residual(x)).split(self.widths, dim=1)
        x = self.dense(torch.cat([self.strongest(anywhere), everywhere.flatten(1)], dim=1))
        value, advantages = self.value(x), [head(x) for head in self.advantages]
        return [value + each - each.mean(dim=1, keepdim=True) for each in advantages]


# ---- Learning ------------------------------------------------------------------------------------


@torch.no_grad()
def td_target(batch: Batch, online: nn.Module, target: nn.Module) -> Tensor:
    """The target network values the next action, and each branch of `online` picks its part.

    That is double DQN. Unless told to be `double`, `update` gives the target network as both.
    """
    values = target(batch.next_obs)
    opinions = values if online is target else online(batch.next_obs)
    best = torch.stack([q.argmax(dim=1) for q in opinions], dim=1)
    # discount is 0 after a win or a loss but not after a time limit, where the state lives on.
    return batch.reward + batch.discount * action_value(values, best)


def action_value(values: list[Tensor], action: Tensor) -> Tensor:
    """The mean of what each branch says of its own part of the action: (batch,)."""
    parts = [q.gather(1, action[:, [k]]) for k, q in enumerate(values)]
    return torch.cat(parts, dim=1).mean(dim=1)


def update(
    batch: Batch,
    online: nn.Module,
    target: nn.Module,
    optimizer: torch.optim.Optimizer,
    tau: float,
    optimism: float = 0.0,
    double: bool = False,
) -> dict[str, Tensor]:
    """One gradient step towards the TD target; then the target network follows."""
    online.train()  # only here: BatchNorm and Dropout rest while it acts and gives targets
    q = action_value(online(batch.obs), batch.action)
    online.eval()
    goal = td_target(batch, online if double else target, target)
    # A target includes the next few actions, which an earlier and worse player chose. Trusting
    # the better outcomes more keeps the agent from concluding that it had best stay away.
    errors = goal - q.detach()
    trust = 1 + optimism * errors.sign()
    loss = (batch.weight * trust * F.smooth_l1_loss(q, goal, reduction="none")).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        for follower, leader in zip(target.parameters(), online.parameters(), strict=True):
            follower.lerp_(leader, tau)
        for statistic, latest in zip(target.buffers(), online.buffers(), strict=True):
            statistic.copy_(latest)
    return {"td_loss": loss.detach(), "q_values": q.detach().mean(), "errors": errors}


# ---- Replay --------------------------------------------------------------------------------------


class Batch(NamedTuple):
    obs: Tensor
    action: Tensor  # (batch, branches)
    reward: Tensor  # the discounted sum of up to n rewards
    next_obs: Tensor  # the observation after the last of them
    discount: Tensor  # what the value of next_obs counts for
    weight: Tensor = torch.ones(())  # in the loss: less for what is drawn more often


class ReplayBuffer:
    """A ring of whole fights. Each frame is stored once, and stacks are put together on demand."""

    def __init__(self, size: int, n_step: int, gamma: float, reward_power: float = 1.0) -> None:
        self.columns: dict[str, np.ndarray] = {
            "frame": np.zeros((size, 3, HEIGHT, WIDTH), np.uint8),
            "action": np.zeros((size, 2), np.int64),
            "reward": np.zeros(size, np.float32),
            "discount": np.zeros(size, np.float32),
            "age": np.zeros(size, np.int64),  # steps since the fight began
            "ahead": np.zeros(size, np.int64),  # steps to next_obs; 0 where no transition starts
            "priority": np.ones(size),
        }
        self.size, self.n_step, self.gamma, self.added = size, n_step, gamma, 0
        self.reward_power = reward_power
        self.starts = self.drawn = np.zeros(0, np.int64)  # rows: all to draw from; the last batch
        self.scenery: np.ndarray | None = None

    def add(self, episode: Episode) -> None:
        steps = len(episode.actions)
        age = np.arange(steps + 1)
        ahead = np.minimum(self.n_step, steps - age)
        rewards = np.pad(episode.rewards, (0, self.n_step))
        rewards = np.sign(rewards) * np.abs(rewards) ** self.reward_power
        fields = {
            "frame": np.stack(episode.frames),
            "action": np.pad(episode.actions, ((0, 1), (0, 0))),
            "reward": np.correlate(rewards, self.gamma ** np.arange(self.n_step)),
            "discount": np.where(episode.terminated & (age + ahead == steps), 0, self.gamma**ahead),
            "age": age,
            "ahead": ahead,
            "priority": np.ones(steps + 1),  # as if its error were large, so that it is soon drawn
        }
        rows = (self.added + age) % self.size
        for name, values in fields.items():
            self.columns[name][rows[-self.size :]] = values[-self.size :]
        self.added += steps + 1
        # The oldest rows have just lost the earlier frames of their stacks.
        self.columns["ahead"][(self.added + np.arange(STACK - 1)) % self.size] = 0
        self.starts = np.flatnonzero(self.columns["ahead"])

    def stacks(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Each stack is cropped at a random shift, so that no frame can be learnt by heart."""
        # A fight's first frame stands in for those before it, as it does in `play`.
        back = np.minimum(np.arange(STACK)[::-1], self.columns["age"][rows, None])
        frames = foreground(self.columns["frame"][(rows[:, None] - back) % self.size], self.scenery)
        crops = np.lib.stride_tricks.sliding_window_view(frames, CROP, axis=(3, 4))
        top, left = rng.integers(2 * SHIFT + 1, size=(2, len(rows)))
        return crops[np.arange(len(rows)), :, :, top, left]

    def sample(
        self, count: int, rng: np.random.Generator, device: torch.device, progress: float = 0.0
    ) -> Batch:
        """The weights undo half of the priorities' bias at first, and nearly all by the end."""
        priorities = self.columns["priority"][self.starts]
        rows = self.drawn = rng.choice(self.starts, count, p=priorities / priorities.sum())
        weight = self.columns["priority"][rows].astype(np.float32) ** -((1 + progress) / 2)
        next_rows = (rows + self.columns["ahead"][rows]) % self.size
        obs, next_obs = self.stacks(rows, rng), self.stacks(next_rows, rng)
        action, reward, discount = (self.columns[k][rows] for k in ("action", "reward", "discount"))
        fields = obs, action, reward, next_obs, discount, weight / weight.mean()
        return Batch(*(torch.from_numpy(values).to(device) for values in fields))

    def prioritise(self, errors: Tensor, power: float) -> None:
        """Without this, rare rewards drown among the steps in which nothing happened."""
        self.columns["priority"][self.drawn] = (errors.abs().cpu().numpy() + 1e-4) ** power

    def state_dict(self) -> dict[str, Any]:
        filled = {name: torch.from_numpy(rows[: self.added]) for name, rows in self.columns.items()}
        scenery = {} if self.scenery is None else {"scenery": torch.from_numpy(self.scenery)}
        return {"added": self.added, **filled, **scenery}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added, self.scenery = state["added"], read_scenery(state)
        state = {"priority": torch.ones(())} | state  # an older run has none
        for name, column in self.columns.items():
            column[: self.added] = state[name].numpy()
        self.starts = np.flatnonzero(self.columns["ahead"])


# ---- Training ------------------------------------------------------------------------------------

SETTLING = 0.4  # over this last share of the budget, the learning rate falls linearly
LAST_RATE = 0.1  # to this share of its first value


class Agent:
    """Acts, and learns an update at a time, so that updates fit into the real game's waits."""

    def __init__(
        self, args: Namespace, branches: list[int], run: Run, controls: Sequence[list[str]] = ()
    ) -> None:
        self.args, self.branches, self.run, self.state = args, branches, run, run.state
        self.online, self.target = run.parts["online"], run.parts["target"]
        self.optimizer, self.replay = run.parts["adam"], run.parts["replay"]
        self.rng = np.random.default_rng([args.seed, run.state.steps])
        self.losses: dict[str, Any] = {"td_loss": None, "q_values": None}
        self.update_seconds = deque([math.inf], maxlen=20)  # no wait is used until 20 are timed
        self.device = pick_device(args.device)
        self.images = [mirror_images(choices) for choices in controls if args.mirror]

    def explore(self, obs: np.ndarray) -> Action:
        args, state = self.args, self.state
        exploring_steps = max(args.exploration_fraction * args.total_timesteps, 1)
        epsilon_drop = (args.start_e - args.end_e) / exploring_steps
        state.steps += 1
        state.epsilon = max(state.epsilon - epsilon_drop, args.end_e)
        # As a running mean of the online network, the target network is the steadier player.
        player = self.online if args.classic else self.target
        best = greedy(player, obs, self.replay.scenery, args.noise * (1 - state.progress))
        explores = self.rng.random(len(best)) < state.epsilon  # each branch on its own
        return tuple(np.where(explores, self.rng.integers(self.branches), best).tolist())

    def owes_update(self) -> bool:
        owed = (self.state.steps - self.args.learning_starts) // self.args.train_frequency
        return self.state.updates < owed and len(self.replay.starts) > 0

    def learn(self) -> None:
        args, state, began = self.args, self.state, time.perf_counter()
        # With max, a resume with a larger budget cannot raise the rate or the noise again.
        state.progress = max(state.progress, state.steps / args.total_timesteps)
        decay = min(max((1 - state.progress) / SETTLING, LAST_RATE), 1)
        for group in self.optimizer.param_groups:
            group["lr"] = args.learning_rate * decay
        batch = self.replay.sample(args.batch_size, self.rng, self.device, state.progress)
        mirror(batch, round(args.mirror * args.batch_size), self.images)
        self.losses = update(
            batch, self.online, self.target, self.optimizer, args.tau, args.optimism, args.classic
        )
        self.replay.prioritise(self.losses.pop("errors"), args.priority)
        state.updates += 1
        self.update_seconds.append(time.perf_counter() - began)

    def idle(self, spare: float) -> None:
        """Use a wait for an update only if a slow one would fit. The rest come after the fight."""
        if self.run.interrupted:
            raise BrokenFight("interrupted")
        if spare > 1.5 * max(self.update_seconds) and self.owes_update():
            self.learn()

    def catch_up(self, seconds: float) -> None:
        """What a slow computer still owes after this long, it makes up for if it ever can."""
        deadline = time.perf_counter() + seconds
        while self.owes_update() and time.perf_counter() < deadline and not self.run.interrupted:
            self.learn()


def train(args: Namespace, env: BossFight) -> tuple[Path, dict[str, Any]]:
    seed_all(args.seed)
    shape = env.branches, args.channels
    online = network_class(vars(args))(*shape).to(pick_device(args.device)).eval()
    target, best = copy.deepcopy(online), copy.deepcopy(online)
    optimizer = Muon(online.parameters(), args.learning_rate, weight_decay=0.05)
    replay = ReplayBuffer(args.buffer_size, args.n_step, args.gamma, args.reward_power)
    parts = {"online": online, "target": target, "best": best, "adam": optimizer, "replay": replay}
    state = Namespace(steps=0, updates=0, epsilon=args.start_e, best_return=None)
    state.progress = 0.0  # the share of the budget that is spent
    run = Run(args, env.name, parts, state, partial(describe_policy, best, shape, replay))
    agent = Agent(args, env.branches, run, getattr(env, "controls", ()))

    # Any other environment, such as an Atari game, has no waits and stands still for updates.
    waits = env.serving(run.folder, agent.idle) if isinstance(env, BossFight) else nullcontext()
    with run.training(args.total_timesteps, state.steps), waits as longest_pause:
        while state.steps < args.total_timesteps and run.goes_on():
            # Act, for a whole fight.
            limit = min(MAX_FIGHT_STEPS, args.total_timesteps - state.steps)
            episode = play(env, agent.explore, limit)

            # Remember it, unless it was disturbed.
            if episode is None:
                continue
            replay.add(episode)
            if state.updates == 0 and not args.classic:  # after that, the network relies on it
                replay.scenery = find_scenery(replay)

            # Learn whatever the game's waits had no room for.
            agent.catch_up(longest_pause or math.inf)

            # Check. Keep the target network as it was at its best.
            outcome: dict[str, Any] = {"episodic_return": sum(episode.rewards), "won": episode.won}
            if run.rows and limit < MAX_FIGHT_STEPS and not episode.terminated:
                outcome = dict.fromkeys(outcome)  # the budget cut it short, so it has none
            rest = {"episodic_length": len(episode.actions), "epsilon": state.epsilon}
            run.log(state.steps, outcome | agent.losses | rest)
            returns = [row["episodic_return"] for row in run.rows]
            score = float(np.mean([each for each in returns if each is not None][-30:]))
            if len(run.rows) <= 30 or score >= state.best_return:
                state.best_return = score
                best.load_state_dict(target.state_dict())

    if state.updates == 0:
        raise UsageError("every fight was dropped, so nothing was learnt: raise --total-timesteps")
    totals = {"steps": state.steps, "updates": state.updates, **run.clock()}
    return run.folder, {"best_training_return": state.best_return, **totals}


# ---- The task ------------------------------------------------------------------------------------


def budgets(args: Namespace) -> dict[str, int]:
    if args.practice:
        return {"total_timesteps": 60_000, "eval_episodes": 100}
    return {"total_timesteps": 200_000, "eval_episodes": 10}


def find_scenery(replay: ReplayBuffer) -> np.ndarray:
    """The median of a few hundred frames has no fighter in it."""
    frames = replay.columns["frame"][: replay.added]
    return np.median(frames[:: len(frames) // 300 + 1], axis=0).astype(np.uint8)


def foreground(frames: np.ndarray, scenery: np.ndarray | None) -> np.ndarray:
    """How frames differ from the scenery, halved to fit int8. Only what moves is left to learn."""
    return frames if scenery is None else (frames // 2 - scenery // 2).astype(np.int8)


@torch.no_grad()
def greedy(
    network: nn.Module, obs: np.ndarray, scenery: np.ndarray | None = None, noise: float = 0.0
) -> Action:
    device = next(network.parameters()).device
    middle = foreground(obs, scenery)[None, ..., SHIFT : HEIGHT - SHIFT, SHIFT : WIDTH - SHIFT]
    values = network(torch.tensor(middle, device=device))
    return tuple(int((q + noise * torch.randn_like(q)).argmax()) for q in values)


def mirror_images(choices: list[str]) -> list[int] | None:
    """Which choice each becomes when left and right swap; None if one has no such twin."""
    swap = {"left": "right", "right": "left"}
    swapped = (re.sub("left|right", lambda side: swap[side[0]], choice) for choice in choices)
    buttons, twins = ([set(each.split()) for each in names] for names in (choices, swapped))
    if all(twin in buttons for twin in twins):
        return list(map(buttons.index, twins))
    print(f"Nothing is mirrored, since one of {choices} has no twin on the other side.")
    return None


def mirror(batch: Batch, count: int, images: list[list[int] | None]) -> None:
    """Swap left and right in the first transitions: what is learnt on one side holds on both."""
    if not images or None in images:
        return
    for frames in (batch.obs, batch.next_obs):
        frames[:count] = frames[:count].flip(-1)
    for branch, image in enumerate(map(batch.action.new_tensor, images)):
        batch.action[:count, branch] = image[batch.action[:count, branch]]


class Referee:
    """Turns one fight's HUD readings into rewards and an outcome. No single frame is believed."""

    BOSS_REWARD, MASK_REWARD, END_REWARD = 25.0, 2.0, 1.0  # for the whole bar; for each mask
    WORST_BLOW = 2  # masks

    def __init__(self, masks: int) -> None:
        self.masks, self.boss, self.best_hit, self.quiet_steps = masks, 1.0, 0.0, 0
        self.won: bool | None = None
        self.recent = deque([Hud(masks, None)] * 12, maxlen=12)  # two seconds

    def could_be(self, masks: int) -> bool:
        """A reading of 0 is left to `judge`, since it may only mean that the HUD is hidden."""
        return masks > 0 and self.masks - self.WORST_BLOW <= masks <= self.masks

    def judge(self, hud: Hud) -> float:
        self.recent.append(hud)
        counts, bars = zip(*list(self.recent)[-3:], strict=True)
        # Health only falls, only as far as two readings agree, and never most of it at once.
        masks = max(counts[-2:]) if self.could_be(max(counts[-2:])) else self.masks
        likely = [bar for bar in bars if bar is not None and bar > self.boss - 0.5]
        boss = min(self.boss, max(likely[-2:])) if len(likely) > 1 else self.boss

        # A HUD that vanishes may be a flash or a menu. It is an ending only if one was near.
        boss_gone = not any(bars) and self.boss < min(max(3 * self.best_hit, 0.1), 0.25)
        knight_gone = not any(counts) and self.masks <= self.WORST_BLOW
        bonus = 0.0
        if knight_gone and not boss_gone:
            self.won, masks, bonus = False, 0, -self.END_REWARD
        elif boss_gone and all(counts):
            self.won, boss, bonus = True, 0.0, self.END_REWARD
        elif not any(self.could_be(n) and (bar or self.boss == 1) for n, bar in self.recent):
            raise BrokenFight("the masks or the boss bar were hidden or misread for 2 s")

        dealt, taken = self.boss - boss, self.masks - masks
        self.masks, self.boss, self.best_hit = masks, boss, max(self.best_hit, dealt)
        self.quiet_steps = 0 if dealt or taken else self.quiet_steps + 1
        if self.quiet_steps * STEP_SECONDS > 60:  # an ending was missed, and this is the hall
            raise BrokenFight("nobody was hit for a minute")
        return self.BOSS_REWARD * dealt - self.MASK_REWARD * taken + bonus


class BossFight:
    """A `Game` as an environment: it starts each fight, presses the buttons and keeps score."""

    reward_delay = 1  # steps: the referee waits for a second reading, so credit the step before

    def __init__(self, game: Game, args: Namespace) -> None:
        self.game, self.acts = game, ACTS[args.actions]
        self.name = "practice" if args.practice else "hollow-knight"
        self.controls, self.branches = [MOVES, self.acts], [len(MOVES), len(self.acts)]
        self.total_masks, self.offset = args.masks, args.hud_offset
        self.longest_pause = math.inf if args.practice else 15.0  # seconds of updates after a fight
        self.folder = Path()
        self.idle: Idle = lambda spare: None
        self.frame = np.zeros((720, 1280, 3), np.uint8)
        self.referee, self.fights, self.jump_steps = Referee(args.masks), 0, 0
        self.unfinished = 0  # fights in a row that were not followed to a win or a loss
        self.bar_seen = args.practice  # there, it is a poor policy that hides the bar, not a mod

    @contextmanager
    def serving(self, folder: Path, idle: Idle = lambda spare: None) -> Iterator[float]:
        """For a while, offer its waits to `idle`, and leave a failure's last frame in `folder`."""
        before = self.folder, self.idle
        self.folder, self.idle = folder, idle
        try:
            yield self.longest_pause
        finally:
            self.folder, self.idle = before

    def look(self) -> np.ndarray:
        self.frame = self.game.grab()
        if self.frame.dtype != np.uint8:
            raise UsageError(f"the game gave a frame of {self.frame.dtype}: make it give uint8")
        return self.frame

    def reset(self) -> np.ndarray:
        self.game.hold(set())
        if self.fights >= 5 and not self.bar_seen:
            self.fail("no boss bar in 5 fights: install the EnemyHPBar mod, or run --calibrate")
        if self.unfinished >= 5:
            self.fail("5 fights in a row were dropped (run --calibrate) or cut at MAX_FIGHT_STEPS")
        self.wait_for_focus()
        # Once a fight has started the set-up is right, so bad luck need not end the night.
        for _ in range(2 if self.fights else 0):
            try:
                return self.start_fight()
            except UsageError as error:
                tqdm.write(f"Trying again: {str(error).splitlines()[0]}")
        return self.start_fight()

    def start_fight(self) -> np.ndarray:
        def on_first_line(frame: np.ndarray) -> bool:
            return read_menu(frame) == 0

        def healthy(frame: np.ndarray) -> bool:
            return read_hud(frame, self.total_masks, self.offset).masks == self.total_masks

        # If a fight is still going on, the knight stands there until it is lost.
        # Up gets the knight off the floor, opens the menu, and then moves to its first line.
        self.expect(on_first_line, 180, "the difficulty menu: stand at a statue; see --keys", "up")
        self.expect(shows_loading, 20, "a white loading screen: check jump in --keys", "jump")
        self.expect(lambda frame: not shows_loading(frame), 60, "loading to end: check the game")
        self.game.wait(2.25, self.idle)  # until the knight can move
        self.expect(healthy, 2, f"{self.total_masks} full masks: check --masks with --calibrate")
        seen = read_masks(self.frame, len(MASK_X), *self.offset)
        if seen > self.total_masks and not self.fights:  # or the first wounds would cost nothing
            self.fail(f"the knight has {seen} masks: give --masks {seen}")
        self.referee, self.jump_steps = Referee(self.total_masks), 0
        self.fights, self.unfinished = self.fights + 1, self.unfinished + 1
        return observe(self.frame)

    def expect(
        self, shows: Callable[[np.ndarray], bool], seconds: float, what: str, tap: str = ""
    ) -> None:
        """Wait until two frames in a row show something, tapping a button once a second."""
        streak = 0
        for look in range(round(seconds / 0.09)):
            streak = streak + 1 if shows(self.look()) else 0
            if streak == 2:
                return
            # Never tap at what is already there: in the menu, Up would change the difficulty.
            due = look % 11 == 2  # once a second, starting after the first two looks
            self.game.hold({tap} if tap and due and not streak else set())
            self.game.wait(0.09, self.idle)
            self.game.hold(set())
        self.fail(f"waited {seconds} s for {what}")

    def wait_for_focus(self) -> np.ndarray:
        for look in range(4 * 3600):
            with suppress(BrokenFight):
                return self.look()
            if look == 0:
                tqdm.write("Paused: click on the game's window.")
                self.unfinished = 0
            self.game.wait(0.25, self.idle)
        self.fail("waited an hour for the game to have the focus: click on its window")

    def fail(self, message: str) -> NoReturn:
        path = self.folder / "last_frame.png"
        Image.fromarray(self.frame).save(path)
        raise UsageError(f"{message}\nWhat it last saw of the game is in {path}")

    def step(self, action: Action) -> tuple[np.ndarray, float, bool]:
        """Play one step: the next frame, the reward, and whether the fight is over."""
        kept, tapped = set(MOVES[action[0]].split()), set(self.acts[action[1]].split())
        if "long-jump" in tapped and not self.jump_steps:
            self.jump_steps = 3  # the key stays down into the third step
        if self.jump_steps:
            self.jump_steps -= 1
            (kept if self.jump_steps else tapped).add("jump")
        self.game.hold(kept | (tapped - {"long-jump"}))
        self.game.wait(PRESS_SECONDS, self.idle)
        self.game.hold(kept)
        self.game.wait(STEP_SECONDS - PRESS_SECONDS, self.idle)
        reward = self.referee.judge(read_hud(self.look(), self.total_masks, self.offset))
        self.bar_seen |= self.referee.boss < 1
        if self.referee.won is not None:
            self.unfinished = 0
        return observe(self.frame), reward, self.referee.won is not None

    def stop(self) -> bool:
        """Let go of everything, and say whether the fight was won."""
        self.game.hold(set())
        return bool(self.referee.won)


class Episode(NamedTuple):
    frames: list[np.ndarray]  # one more than there are actions
    actions: list[Action]
    rewards: list[float]
    terminated: bool
    won: bool


def play(env: BossFight, policy: Policy, limit: int = MAX_FIGHT_STEPS) -> Episode | None:
    """One fight, or None if it was disturbed."""
    actions: list[Action] = []
    rewards, terminated = [], False
    try:
        frames = [env.reset()]
        stack = deque(frames * STACK, maxlen=STACK)
        while not terminated and len(actions) < limit:
            actions.append(policy(np.stack(stack)))
            frame, reward, terminated = env.step(actions[-1])
            if not (math.isfinite(reward) and np.isfinite(frame).all()):
                raise UsageError("the environment gave NaN or infinity: check what `step` returns")
            stack.append(frame)
            frames.append(frame)
            rewards.append(0.0)
            rewards[max(len(rewards) - 1 - env.reward_delay, 0)] += reward
    except BrokenFight as reason:
        env.stop()
        tqdm.write(f"This fight is dropped: {reason}.")
        return None
    return Episode(frames, actions, rewards, terminated, won=env.stop())


def evaluate(env: BossFight, policy: Policy, fights: int) -> dict[str, Any]:
    """A dropped fight has no outcome, so it is counted apart, and another takes its place."""
    scores: list[tuple[bool, float]] = []
    counts = {"eval_episodes": fights, "dropped_fights": 0}
    while len(scores) < fights:
        if episode := play(env, policy):
            scores.append((episode.won, sum(episode.rewards)))
        else:
            counts["dropped_fights"] += 1
    win_rate, mean_return = np.mean(scores, axis=0).tolist()
    return {"win_rate": win_rate, "eval_return": mean_return, **counts}


# ==== Nothing below this line needs reading in order to change what is above it ===================

SCRIPT = "dqn_hollow_knight"
PACKAGES = ["torch", "numpy"]  # their versions go into config.json
SAVE_EVERY = 300  # seconds; a checkpoint grows to a gigabyte
# For a run that is older than a setting: the value that it had then.
OLD_SETTINGS: dict[str, Any] = {"reward_power": 1.0, "optimism": 0.0, "mirror": 0.0, "noise": 0.0}
OLD_SETTINGS |= {"priority": 0.0, "classic": True}  # RowNetwork, double targets, and `online` acts


def check_flags(args: Namespace, parser: Parser) -> Namespace:
    bind_keys(args.keys)
    if args.total_timesteps < args.learning_starts + args.train_frequency:
        parser.error("the budget ends before learning starts: raise --total-timesteps")
    if args.buffer_size < max(args.batch_size, 2 * STACK):
        parser.error(f"--buffer-size must be at least --batch-size, and at least {2 * STACK}")
    if args.start_e < args.end_e:
        parser.error(f"exploration only falls: --start-e must be at least --end-e ({args.end_e})")
    if args.tau == 0 and not args.classic:
        parser.error("the target network is the one that plays: --tau must be above 0")
    if args.evaluate and args.actions != parser.get_default("actions"):
        parser.error("a policy keeps the actions that it was trained with: leave out --actions")
    if (args.render or args.capture_video) and not args.practice:
        parser.error("--render and --capture-video show the built-in fight: add --practice")
    return args


class Muon(torch.optim.AdamW):
    """AdamW, except that a convolution's step gives every direction of its momentum one size.

    A small figure is a faint direction in the gradient, which Adam would take long to follow.
    """

    def __init__(self, weights: Iterator[nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(
            [{"params": weights, "muon": True}], lr, weight_decay=weight_decay, fused=True
        )

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"] if "muon" in group else []:  # an older run's group lacks it
            if weight.ndim == 4 and weight.grad is not None:
                state = self.state[weight]
                if not state:
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
                rows = state["momentum"].lerp_(weight.grad, 0.1).flatten(1)
                change = 0.6 * max(rows.shape) ** 0.5 * orthogonal(rows).view(weight.shape)
                weight.sub_(change + group["weight_decay"] * weight, alpha=group["lr"])
                weight.grad = None  # so that AdamW leaves it alone
        super().step()


def orthogonal(x: Tensor) -> Tensor:
    """Nearly the matrix with all its singular values set to 1, by Newton-Schulz steps."""
    x = x / (x.norm() + 1e-12)
    for _ in range(5):
        square = x @ x.T
        x = x.addmm(square.addmm(square, square, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class RowNetwork(nn.Module):
    """The network of older runs, which cuts the picture down to one row."""

    def __init__(self, branches: list[int], channels: int) -> None:
        super().__init__()
        self.shrink = nn.Sequential(
            nn.Conv2d(STACK * 3, channels // 2, 3, stride=3),
            nn.MaxPool2d((3, 1), ceil_mode=True),
            nn.ReLU(),
            nn.Conv2d(channels // 2, channels, (math.ceil(CROP[0] // 3 / 3), 9), padding=(0, 4)),
        )
        self.residual = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(channels, channels, (1, 3), padding="same"),
            nn.ReLU(),
            nn.Conv2d(channels, channels, (1, 3), padding="same", dilation=(1, 5)),
        )
        self.dense = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(channels, 4 * channels, 1),
            nn.AdaptiveMaxPool2d(1),
            nn.Flatten(),
            nn.Linear(4 * channels, 8 * channels),
            nn.LayerNorm(8 * channels),
            nn.ReLU(),
        )
        self.value = nn.Linear(8 * channels, 1)
        self.advantages = nn.ModuleList(nn.Linear(8 * channels, choices) for choices in branches)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, frames: Tensor) -> list[Tensor]:
        x = frames.flatten(1, 2).contiguous(memory_format=torch.channels_last)
        x = self.shrink(x.float().sub_(64).div_(32))
        x = self.dense(x + self.residual(x))
        value, advantages = self.value(x), [head(x) for head in self.advantages]
        return [value + each - each.mean(dim=1, keepdim=True) for each in advantages]


def network_class(settings: dict[str, Any]) -> Callable[..., nn.Module]:
    return RowNetwork if (OLD_SETTINGS | settings)["classic"] else QNetwork


def read_scenery(saved: dict[str, Any]) -> np.ndarray | None:
    return saved["scenery"].numpy() if "scenery" in saved else None


def describe_policy(
    network: nn.Module, shape: tuple[list[int], int], replay: ReplayBuffer | None = None
) -> dict[str, Any]:
    scenery = {k: v for k, v in replay.state_dict().items() if k == "scenery"} if replay else {}
    return {"shape": shape, "q": network.state_dict(), **scenery}


def load_policy(run_dir: str | Path) -> Policy:
    """The best policy of a run, as a function from a stack of frames to (move, act)."""
    path = Path(run_dir, "policy.pt")
    saved = load_file(path)
    with restoring(path):
        network = network_class(saved["settings"])(*saved["shape"]).eval()
        network.load_state_dict(saved["q"])
    return partial(greedy, network, scenery=read_scenery(saved))


# ---- Reading the screen --------------------------------------------------------------------------
# Positions are in the pixels of a 1280x720 client area, and are scaled to the frame's true size.

MASK_X, MASK_Y = 190.5 + 38.85 * np.arange(11), 69  # the middle of each mask's forehead
BAR_X, BAR_Y = np.arange(320, 960), 693
STOCK_RED = np.linspace((96, 0, 5), (54, 12, 28), len(BAR_X))  # the stock bar, from left to right


class Hud(NamedTuple):
    masks: int
    boss: float | None  # the share of its health that is left; None when there is no bar


def sample_pixels(frame: np.ndarray, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """The colours on a grid of positions: (len(ys), len(xs), 3)."""
    rows = ((ys + 0.5) * frame.shape[0] / 720).astype(int)
    columns = ((xs + 0.5) * frame.shape[1] / 1280).astype(int)
    return frame[rows].take(columns, axis=1).astype(np.float32)


def read_hud(frame: np.ndarray, total_masks: int, offset: tuple[int, int] = (0, 0)) -> Hud:
    """Both fighters' health, from an RGB picture of the game's client area.

    The offset moves the masks only: the bar is the mod's own, and is always in the same place.
    """
    return Hud(read_masks(frame, total_masks, *offset), read_bar(frame))


def read_masks(frame: np.ndarray, total: int, dx: int, dy: int) -> int:
    spread, xs = np.arange(-3, 4), MASK_X[:total, None] + dx
    foreheads = sample_pixels(frame, (xs + spread).ravel(), MASK_Y + spread + dy)
    colour = foreheads.reshape(len(spread), total, len(spread), 3).mean(axis=(0, 2))
    # A mask is bright and has little hue, which tells it from sunlit scenery.
    paleness = colour.min(axis=1) - np.ptp(colour, axis=1)
    # Its eyes are much darker, which tells it from pale scenery, and from an empty one in a flash.
    eyes = sample_pixels(frame, (xs + np.arange(-12, 13)).ravel(), np.array([78 + dy]))
    black = eyes.reshape(total, -1).min(axis=1)
    full = paleness > np.maximum(100, black + 0.28 * (255 - black))
    return int(full.cumprod().sum())  # masks empty from the right, so a stray glint is not one


def read_bar(frame: np.ndarray) -> float | None:
    rows = sample_pixels(frame, BAR_X, BAR_Y + np.array([0, -10, -3, 2])).transpose(0, 2, 1).copy()
    line, above, brightest = rows[0], rows[1], rows[0].max(axis=0)  # a row is (3, columns)
    # The stock skin is red, then scenery at half of its brightness. A red floor is red above too.
    red, red_above = (np.abs(each - STOCK_RED.T).max(axis=0) < 11 for each in (line, above))
    filled = filled_columns(red, ~red & (brightest < 140))
    if filled and red_above[:filled].mean() < 0.5:
        return filled / len(BAR_X)
    # The other is black, then a white box up to its end. A dark floor, or a speck on one, is not.
    white = rows.min(axis=1) > 200
    filled = filled_columns(brightest < 30, white[0])
    box = (white[2] & white[3] & ~white[1])[filled:-4]
    return filled / len(BAR_X) if filled and box.sum() > 0.9 * len(box) else None


def filled_columns(full: np.ndarray, empty: np.ndarray) -> int:
    """Where a line turns from full to empty; 0 if it does not look like such a line."""
    edge = int(np.cumsum(full.astype(int) - empty).argmax()) + 1
    fits_left, fits_right = full[:edge].sum(), (full | empty)[edge:].sum()
    is_bar = fits_left >= max(2, edge / 2) and fits_left + fits_right >= 0.95 * len(full)
    return edge if is_bar else 0


def observe(frame: np.ndarray) -> np.ndarray:
    """An RGB frame of any size as the agent sees it: (3, HEIGHT, WIDTH) uint8."""
    stride = max(frame.shape[0] // (3 * HEIGHT), 1)  # so that 4K takes no longer than 720p
    picture = Image.fromarray(frame[::stride, ::stride])
    small = picture.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR, reducing_gap=1)
    return np.asarray(small).transpose(2, 0, 1)


def read_menu(frame: np.ndarray) -> int | None:
    """Which line of the difficulty menu is selected, from 0; None when there is no menu."""

    def darkest_colour(left: int, top: int, right: int, bottom: int) -> np.ndarray:
        box = sample_pixels(frame, np.arange(left, right, 2), np.arange(top, bottom, 2))
        return reduce(np.minimum, box.transpose(2, 0, 1))

    # The lettering and medals differ between players. The two white scrolls around them do not.
    for top in (130, 528):
        scroll = darkest_colour(740, top, 910, top + 40)
        if not 0.08 < (scroll > 170).mean() < 0.4 or (scroll < 60).mean() < 0.5:
            return None
    if (darkest_colour(940, 293, 1100, 509) < 60).mean() < 0.8 or read_bar(frame):
        return None
    arrows = [(darkest_colour(1100, y - 20, 1145, y + 20) > 170).mean() for y in (328, 402, 476)]
    return int(np.argmax(np.array(arrows) > 0.03))  # with no arrow to be seen, assume the first


def shows_loading(frame: np.ndarray) -> bool:
    return bool((observe(frame) > 150).mean() > 0.9)


# ---- The game ------------------------------------------------------------------------------------

Idle = Callable[[float], None]  # is offered the seconds that a wait has to spare


class Game(Protocol):
    """All that the rest of this file knows of the real game, or of the practice arena."""

    def grab(self) -> np.ndarray:
        """The client area, as (height, width, 3) RGB."""

    def hold(self, buttons: set[str]) -> None:
        """Keep these buttons down, and no others."""

    def wait(self, seconds: float, idle: Idle) -> None:
        """Let the game run until this long after the end of the last wait."""


class BrokenFight(Exception):
    """The fight was disturbed, so nothing may be learnt from it."""


# The key names that work on both systems, as pydirectinput spells them and as X11 does.
KEY_NAMES = {key: key for key in [*string.ascii_lowercase, *string.digits, "space"]}
KEY_NAMES |= {key: key.title() for key in ["left", "right", "up", "down", "tab"]}
KEY_NAMES |= {"enter": "Return", "shift": "Shift_L", "ctrl": "Control_L", "alt": "Alt_L"}
KEY_NAMES |= {",": "comma", ".": "period", "/": "slash", ";": "semicolon", "'": "apostrophe"}


def bind_keys(changes: list[str]) -> dict[str, str]:
    keys = dict(KEYS)
    for change in changes:
        button, _, key = change.partition("=")
        if button not in KEYS:
            raise UsageError(f"--keys {change}: the buttons are {' '.join(KEYS)}, as in jump=space")
        keys[button] = key
    for button, key in keys.items():
        if key not in KEY_NAMES:  # pydirectinput would silently press nothing
            raise UsageError(f"--keys {button}={key}: the keys are {' '.join(KEY_NAMES)}")
    used = " ".join(itertools.chain(MOVES, *ACTS.values())).replace("long-jump", "jump").split()
    if unbound := set(used) - set(keys):  # the arena would ignore it, and hide the mistake
        raise UsageError(f"the button {min(unbound)!r} has no key: add it to KEYS")
    if len(set(keys.values())) < len(keys):
        raise UsageError(f"two buttons share a key in {keys}: rebind one with --keys")
    return keys


class Area(NamedTuple):
    left: int
    top: int
    width: int
    height: int


class X11Desktop:
    def __init__(self) -> None:
        import Xlib.display
        import Xlib.error
        import Xlib.XK

        if os.environ.get("WAYLAND_DISPLAY") or os.environ.get("XDG_SESSION_TYPE") == "wayland":
            raise UsageError("Wayland forbids screen capture: log in to an X11 (Xorg) session")
        try:
            self.display = Xlib.display.Display()
        except Xlib.error.DisplayError as error:
            raise UsageError("no X11 display: run on the game's desktop, or --practice") from error
        self.root, self.keysym = self.display.screen().root, Xlib.XK.string_to_keysym
        self.gone = Xlib.error.XError  # any window may close between two requests

    def find(self, title: str, parent: Any = None) -> Iterator[Any]:
        for window in (parent or self.root).query_tree().children:
            with suppress(self.gone):
                names = (self.display.get_atom(name) for name in ("_NET_WM_NAME", "WM_NAME"))
                texts = (window.get_full_property(name, 0) for name in names)
                if any(text and text.value == title.encode() for text in texts):
                    yield window
                yield from self.find(title, window)

    def area(self, window: Any) -> Area | None:
        with suppress(self.gone):
            size, corner = window.get_geometry(), self.root.translate_coords(window, 0, 0)
            return Area(corner.x, corner.y, size.width, size.height)
        return None

    def has_focus(self, window: Any) -> bool:
        focus = self.display.get_input_focus().focus
        with suppress(self.gone):
            while not isinstance(focus, int) and focus != window:  # it may be on a child
                focus = focus.query_tree().parent
        return focus == window

    def pointer(self) -> tuple[int, int]:
        pointer = self.root.query_pointer()
        return pointer.root_x, pointer.root_y

    def press(self, key: str, down: bool) -> None:
        code = self.display.keysym_to_keycode(self.keysym(KEY_NAMES[key]))
        self.display.xtest_fake_input(2 if down else 3, code)  # KeyPress or KeyRelease
        self.display.sync()


class WindowsDesktop:
    def __init__(self) -> None:
        import pydirectinput

        pydirectinput.PAUSE = 0  # or else each key costs 100 ms
        pydirectinput.FAILSAFE = False  # it refuses to release keys too; `Window` has its own
        self.input, self.user32 = pydirectinput, ctypes.windll.user32  # type: ignore[attr-defined]

    def find(self, title: str) -> Iterator[int]:
        window = None
        while window := self.user32.FindWindowExW(None, window, None, title):
            yield window

    def area(self, window: int) -> Area | None:
        size, corner = (ctypes.c_long * 4)(), (ctypes.c_long * 2)()
        if not self.user32.GetClientRect(window, size):
            return None
        self.user32.ClientToScreen(window, corner)
        return Area(corner[0], corner[1], size[2], size[3])

    def has_focus(self, window: int) -> bool:
        return self.user32.GetForegroundWindow() == window

    def pointer(self) -> tuple[int, int]:
        return self.input.position()

    def press(self, key: str, down: bool) -> None:
        (self.input.keyDown if down else self.input.keyUp)(key)


def is_16_by_9(width: int, height: int) -> bool:
    return abs(9 * width - 16 * height) < 0.16 * height  # to 1%


class Window:
    """The real game: screen capture in, key events out, and only while it has the focus."""

    def __init__(self, title: str, keys: dict[str, str]) -> None:
        if sys.platform not in ("linux", "win32"):
            raise UsageError("the game can be played on Windows or Linux only: try --practice")
        self.desktop = WindowsDesktop() if sys.platform == "win32" else X11Desktop()
        self.screen = mss.MSS()  # first, since on Windows it makes sizes count true pixels
        self.title, self.keys, self.due = title, keys, 0.0
        self.held: set[str] = set()
        found = {window: self.desktop.area(window) for window in self.desktop.find(title)}
        # The game's folder has the same name, but not the same shape. Minimised, a window has none.
        wide = [key for key, area in found.items() if area and is_16_by_9(*area[2:])]
        minimised = [key for key, area in found.items() if area and not area.height]
        if not found:
            raise UsageError(f"no window is called {title!r}: start the game, or use --practice")
        self.window = [*wide, *minimised, *found][0]

    def focused_area(self) -> Area:
        """Where the game is now. If keys would not reach it, let go of them all and raise."""
        area = self.desktop.area(self.window)
        if area is None:
            raise UsageError(f"the window {self.title!r} has closed: start the game again")
        focused = area.height > 0 and self.desktop.has_focus(self.window)
        if focused and self.desktop.pointer() != (0, 0):
            return area
        self.hold(set())
        if focused:
            signal.raise_signal(signal.SIGINT)  # the fail-safe corner is a Ctrl-C
            raise BrokenFight("the pointer is in the corner")
        raise BrokenFight("the game lost the focus")

    def grab(self) -> np.ndarray:
        area = self.focused_area()
        if not is_16_by_9(area.width, area.height):
            size = f"{area.width}x{area.height}"
            raise UsageError(f"the window is {size}: pick a 16:9 resolution, such as 1280x720")
        try:
            return np.asarray(self.screen.grab(area._asdict()))[..., 2::-1]  # from BGRA
        except mss.ScreenShotError as error:
            raise UsageError("cannot capture the window: move all of it onto the screen") from error

    def hold(self, buttons: set[str]) -> None:
        if buttons:
            self.focused_area()
        for button in self.held - buttons:
            self.desktop.press(self.keys[button], down=False)
            self.held.remove(button)
        for button in sorted(buttons - self.held, reverse=True):  # "up" goes before "attack"
            self.held.add(button)
            self.desktop.press(self.keys[button], down=True)

    def wait(self, seconds: float, idle: Idle) -> None:
        # Counting from the last deadline keeps the beat. After a stall, start a new beat instead,
        # or the key just pressed would come up before the game had seen it.
        now = time.perf_counter()
        self.due = (self.due if now - self.due < seconds / 2 else now) + seconds
        while (spare := self.due - time.perf_counter()) > 0:
            if self.held:
                self.focused_area()
            idle(spare)
            time.sleep(min(max(self.due - time.perf_counter(), 0), 0.01))


def exit_by_sigterm(signum: int, frame: object) -> None:
    """By way of SIGTERM, because in training that has a handler which saves first."""
    if signum == signal.SIGTERM:
        sys.exit(128 + signum)
    signal.raise_signal(signal.SIGTERM)


@contextmanager
def open_window(title: str, keys: dict[str, str]) -> Iterator[Window]:
    """A key stays down when its process dies, so every signal becomes an exit through here."""
    window = Window(title, keys)
    stops = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")]
    stops = [stop for stop in stops if signal.getsignal(stop) != signal.SIG_IGN]  # as under nohup
    if threading.current_thread() is not threading.main_thread():
        stops = []  # Python gives it no signals
    before = {stop: signal.signal(stop, exit_by_sigterm) for stop in stops}
    try:
        yield window
    finally:
        if window.held:  # a signal in mid-request leaves an X11 connection stuck, so open another
            window.desktop = type(window.desktop)()
        window.hold(set())
        window.screen.close()
        for stop, handler in before.items():
            signal.signal(stop, handler)


# ---- The practice arena --------------------------------------------------------------------------
# Lengths are in the same 720p pixels, with y as the height above the floor; times are in seconds.

TICK, FLOOR, WALLS, GRAVITY = 0.015, 620, (100, 1180), 2400
ZOOM = 0.3  # it is drawn at 384x216
Colour = tuple[int, int, int]
Script = Iterator[None]  # something that unfolds, and yields once a tick
Spectator = Callable[[np.ndarray], None]  # is shown every fourth tick
SPECTATOR_FPS = 1 / (4 * TICK)
WHITE, BLACK = (240, 240, 245), (10, 10, 15)
POSES = {  # the boss's width, height and colour
    "rest": (110, 120, (200, 110, 60)),
    "crouch": (150, 70, (255, 200, 70)),  # it is about to charge: jump over it
    "rear": (80, 190, (240, 130, 210)),  # it is about to leap: walk away
    "swell": (140, 140, (120, 240, 230)),  # it is about to roll a ball: jump
    "slam": (230, 60, (240, 130, 210)),
}


@dataclass
class Body:
    x: float
    y: float
    width: float
    height: float
    vx: float = 0
    vy: float = 0

    def move(self) -> None:
        self.x = min(max(self.x + self.vx * TICK, WALLS[0]), WALLS[1])
        self.y = max(self.y + self.vy * TICK, 0)
        self.vy = self.vy - GRAVITY * TICK if self.y else 0

    def touches(self, other: Body) -> bool:
        beside = abs(self.x - other.x) < (self.width + other.width) / 2
        return beside and -self.height < self.y - other.y < other.height


def pause(seconds: float) -> Script:
    for _ in range(round(seconds / TICK)):
        yield


class Duel:
    """The rules of one practice fight."""

    BOSS_HEALTH = 42  # in slashes

    def __init__(self, rng: np.random.Generator, masks: int) -> None:
        self.rng, self.masks, self.health, self.soul = rng, masks, self.BOSS_HEALTH, 0
        self.knight = Body(rng.uniform(200, 500), 0, 40, 70)
        self.boss = Body(rng.uniform(800, 1100), 0, 0, 0)
        self.ball: Body | None = None
        self.blade = Body(0, 0, 0, 0)
        self.facing, self.pose, self.boss_script = 1, "rest", self.run_boss()
        self.since = dict.fromkeys(["strike", "hit", "hurt", "dash"], math.inf)

    def tick(self, held: set[str], pressed: set[str]) -> None:
        self.since = {event: seconds + TICK for event, seconds in self.since.items()}
        self.move_knight(held, pressed)
        if self.since["strike"] > 0.3 and pressed & {"attack", "cast"}:
            self.strike(held, spell="cast" in pressed)
        next(self.boss_script)
        self.boss.move()
        if self.ball:
            self.ball.move()
            self.ball = None if self.ball.x in WALLS else self.ball
        touched = self.knight.touches(self.boss) or (self.ball and self.knight.touches(self.ball))
        if touched and self.health and self.since["hurt"] > 1:
            self.masks, self.since["hurt"] = self.masks - 1, 0

    def move_knight(self, held: set[str], pressed: set[str]) -> None:
        knight, direction = self.knight, ("right" in held) - ("left" in held)
        self.facing = direction or self.facing
        if "dash" in pressed and self.since["dash"] > 0.6:
            self.since["dash"] = 0
        knight.vx = 900 * self.facing if self.since["dash"] < 0.2 else 350 * direction
        if "jump" in pressed and knight.y == 0:
            knight.vy = 1050
        if "jump" not in held:
            knight.vy = min(knight.vy, 200)  # letting go cuts a jump short
        knight.move()

    def strike(self, held: set[str], spell: bool) -> None:
        """Three slashes that land earn a spell, which goes three times as far and hits twice."""
        if spell and self.soul < 3:
            return
        x, y, reach = self.knight.x, self.knight.y, 450 if spell else 150
        if "up" in held:
            self.blade = Body(x, y + 70, 80, reach)
        elif "down" in held:
            self.blade = Body(x, 0, reach, 40)
        else:
            self.blade = Body(x + self.facing * reach / 2, y + 15, reach, 40)
        self.since["strike"] = 0
        self.soul -= 3 * spell
        if self.blade.touches(self.boss):
            self.health, self.since["hit"] = max(self.health - 1 - spell, 0), 0
            self.soul = min(self.soul + (not spell), 9)

    def run_boss(self) -> Script:
        yield from self.hold_pose("rest", 2.5)
        while True:
            yield from [self.charge, self.leap, self.roll][self.rng.integers(3)]()
            self.boss.vx = 0
            yield from self.hold_pose("rest", self.rng.uniform(0.6, 1.0))

    def hold_pose(self, pose: str, seconds: float) -> Script:
        self.pose = pose
        self.boss.width, self.boss.height, _ = POSES[pose]
        yield from pause(seconds)

    def towards_knight(self, speed: float) -> float:
        return math.copysign(speed, self.knight.x - self.boss.x)

    def charge(self) -> Script:
        yield from self.hold_pose("crouch", 0.6)
        self.boss.vx = self.towards_knight(800)
        yield from pause((abs(self.knight.x - self.boss.x) + 250) / 800)

    def leap(self) -> Script:
        yield from self.hold_pose("rear", 0.6)
        self.boss.vx, self.boss.vy = (self.knight.x - self.boss.x) / 0.9, GRAVITY * 0.9 / 2
        yield from pause(0.9)
        self.boss.vx = 0
        yield from self.hold_pose("slam", 0.2)

    def roll(self) -> Script:
        yield from self.hold_pose("swell", 0.6)
        self.ball = Body(self.boss.x, 0, 60, 60, vx=self.towards_knight(600))


@cache
def oval(rows: int, columns: int) -> np.ndarray:
    y, x = np.ogrid[0.5:rows, 0.5:columns]
    return (2 * y / rows - 1) ** 2 + (2 * x / columns - 1) ** 2 <= 1


def paint(
    frame: np.ndarray, x: float, y: float, width: float, height: float, colour: Colour
) -> None:
    """An oval around a point of the screen, cut off at the screen's edges."""
    shape = oval(round(height * ZOOM), round(width * ZOOM))
    top, left = round((y - height / 2) * ZOOM), round((x - width / 2) * ZOOM)
    shape = shape[max(-top, 0) :, max(-left, 0) :]
    area = frame[max(top, 0) :, max(left, 0) :][: shape.shape[0], : shape.shape[1]]
    area[shape[: area.shape[0], : area.shape[1]]] = colour


def paint_body(frame: np.ndarray, body: Body, colour: Colour, gaze: float = 0) -> None:
    middle = FLOOR - body.y - body.height / 2
    paint(frame, body.x, middle, body.width, body.height, colour)
    if gaze:
        paint(frame, body.x + gaze * body.width / 4, middle - body.height / 6, 16, 20, BLACK)


@cache
def scenery(scene: str, masks: int, total_masks: int) -> np.ndarray:
    """All that does not move."""
    rng = np.random.default_rng(0)
    blotches = Image.fromarray(rng.integers(25, 75, (9, 40), np.uint8)).resize((384, 216))
    rock = np.asarray(blotches) + rng.integers(12, size=(216, 384))
    frame = (rock[..., None] * [0.8, 1.0, 1.4]).astype(np.uint8)
    for x, y in rng.uniform((0, 140), (1280, 560), (30, 2)):
        paint(frame, x, y, 14, 14, (110, 140, 160))
    frame[round(FLOOR * ZOOM) :] //= 2
    if scene != "fight":
        frame //= 3
        paint_body(frame, Body(640, 0, 110, 200), (70, 70, 80), gaze=-1)
        paint_body(frame, Body(560, 0, 40, 70), WHITE, gaze=1)
    if scene == "menu":
        for x, y, width in [(825, 150, 170), (825, 548, 170), (1122, 328, 28)]:  # scrolls, arrow
            paint(frame, x, y, width, 12, WHITE)
        for y in (328, 402, 476):
            paint(frame, 850, y, 120, 24, WHITE)
    for slot, x in enumerate(MASK_X[:total_masks]):
        paint(frame, x, 73, 26, 30, WHITE if slot < masks else (28, 28, 50))
        paint(frame, x, 80, 14, 7, BLACK)
    return np.full_like(frame, 235) if scene == "loading" else frame


class Arena:
    """A stand-in for the game, from the statue through the menu to the end of a fight."""

    def __init__(
        self, seed: int | list[int], masks: int, spectator: Spectator | None = None
    ) -> None:
        self.rng, self.total_masks = np.random.default_rng(seed), masks
        self.held: set[str] = set()
        self.pressed: set[str] = set()  # the buttons that went down since the last tick
        self.polled: set[str] = set()
        self.spectator, self.ticks = spectator, 0
        self.scene, self.duel, self.script = "hall", Duel(self.rng, masks), self.run_scenes()

    def hold(self, buttons: set[str]) -> None:
        self.held = set(buttons)

    def wait(self, seconds: float, idle: Idle) -> None:
        idle(0)
        for _ in pause(seconds):
            self.pressed, self.polled = self.held - self.polled, self.held
            next(self.script)
            self.ticks += 1
            if self.spectator and self.ticks % 4 == 0:
                self.spectator(self.grab())

    def run_scenes(self) -> Script:
        while True:
            # The first Up only gets the knight off the floor.
            for scene, button in [("hall", "up"), ("hall", "up"), ("menu", "jump")]:
                self.scene = scene
                yield from pause(0.3)
                while button not in self.pressed:
                    yield
            self.scene = "loading"
            yield from pause(1)
            self.scene = "fight"
            while self.duel.masks and self.duel.health:
                self.duel.tick(self.held, self.pressed)
                yield
            self.duel.since = dict.fromkeys(self.duel.since, math.inf)
            yield from pause(1.5)
            self.scene, self.duel = "loading", Duel(self.rng, self.total_masks)
            yield from pause(0.5)

    def grab(self) -> np.ndarray:
        duel = self.duel
        still = scenery(self.scene, duel.masks, self.total_masks)
        frame = still.copy()
        if self.scene == "fight":
            self.paint_fight(frame)
            frame[:30] = still[:30]  # the masks stay on top
        if 0 < duel.health < duel.BOSS_HEALTH:  # as in the game, it shows only in between
            bar, red = frame[206:212, 96:288], STOCK_RED[np.arange(192) * 10 // 3]
            filled = round(192 * duel.health / duel.BOSS_HEALTH)
            bar //= 2
            bar[:, :filled] = red[:filled]
        if duel.since["hurt"] < 0.06:
            frame += (255 - frame) // 3  # a flash, which the HUD reader has to see through
        return frame

    def paint_fight(self, frame: np.ndarray) -> None:
        duel = self.duel
        if duel.health:
            colour = WHITE if duel.since["hit"] < 0.06 else POSES[duel.pose][2]
            paint_body(frame, duel.boss, colour, gaze=duel.towards_knight(1))
        if duel.ball:
            paint_body(frame, duel.ball, POSES["swell"][2])
        if duel.since["strike"] < 0.2:
            paint_body(frame, duel.blade, (150, 170, 210))
        colour = (190, 170, 190) if duel.since["hurt"] < 1 else WHITE
        paint_body(frame, duel.knight, colour, gaze=duel.facing)


# ---- Watching and opening a game -----------------------------------------------------------------


def film_fight(args: Namespace, policy: Policy) -> list[np.ndarray]:
    frames: list[np.ndarray] = []
    play(BossFight(Arena([args.seed, 2], args.masks, frames.append), args), policy)
    return frames


def save_gif(path: Path, frames: list[np.ndarray], fps: float) -> None:
    from PIL import Image

    first, *rest = map(Image.fromarray, frames)
    with atomic(path) as file:
        first.save(file, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)


def open_viewer() -> Spectator:
    """A spectator that shows the arena in a window, and slows it down to its true speed."""
    import pygame

    pygame.display.init()
    if pygame.display.get_driver() == "offscreen":
        raise UsageError("--render needs a display: use --capture-video")
    screen, clock = pygame.display.set_mode((1152, 648)), pygame.time.Clock()

    def show(frame: np.ndarray) -> None:
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            signal.raise_signal(signal.SIGINT)
        picture = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        screen.blit(pygame.transform.scale(picture, screen.get_size()))
        pygame.display.flip()
        clock.tick(SPECTATOR_FPS)

    return show


def open_arena(args: Namespace, stream: int) -> Arena:
    """Fights from different streams of random numbers have nothing in common."""
    return Arena([args.seed, stream], args.masks, open_viewer() if args.render else None)


@contextmanager
def open_game(args: Namespace) -> Iterator[Game]:
    if args.practice:
        yield open_arena(args, stream=0)
    else:
        with open_window(args.window_title, bind_keys(args.keys)) as window:
            yield window


# ---- Calibration ---------------------------------------------------------------------------------


def load_screenshot(path: Path) -> np.ndarray:
    try:
        frame = np.asarray(Image.open(path).convert("RGB"))
    except (OSError, Image.DecompressionBombError) as error:
        raise UsageError(f"cannot read {path}: give a PNG or JPEG screenshot") from error
    height, width, _ = frame.shape
    title_bar = height - round(width * 9 / 16)
    if not is_16_by_9(width, height) and not 0 < title_bar < 0.08 * height:
        raise UsageError(f"{path} is {width}x{height}: crop it to the game's 16:9 picture")
    return frame if is_16_by_9(width, height) else frame[title_bar:]


def calibrate(args: Namespace, output: Path) -> None:
    if not args.calibrate:
        with open_game(args) as game:
            env = BossFight(game, args)
            env.wait_for_focus()
            env.game.wait(1, env.idle)  # for the window to come to the front
            frame = env.wait_for_focus()
    elif Path(args.calibrate).resolve() == output.resolve():
        raise UsageError(f"{output} would be overwritten: rename the screenshot")
    else:
        frame = load_screenshot(Path(args.calibrate))
    hud = read_hud(frame, args.masks, args.hud_offset)
    bar = "not seen (it shows after the first hit)" if hud.boss is None else f"{hud.boss:.1%}"
    menu = "not seen" if read_menu(frame) is None else "open"
    print(f"Masks: {hud.masks} of {args.masks}\nBoss bar: {bar}\nDifficulty menu: {menu}")
    shifts = itertools.product(range(-14, 15), repeat=2)
    if (full := read_masks(frame, len(MASK_X), *args.hud_offset)) != args.masks:
        fits = [shift for shift in shifts if read_masks(frame, args.masks, *shift) == args.masks]
        mend = f"--masks {full}" if full else "a picture in which the masks show"
        if fits and full < args.masks:
            mend = "--hud-offset {:.0f} {:.0f}".format(*np.mean(fits, axis=0))
        print(f"If the knight is at full health, try {mend}")

    picture = Image.fromarray(frame).resize((1280, 720))
    pen, (dx, dy) = ImageDraw.Draw(picture), args.hud_offset
    for slot, x in enumerate(MASK_X[: args.masks] + dx):
        box = x - 5, MASK_Y + dy - 5, x + 5, MASK_Y + dy + 5
        pen.rectangle(box, outline="lime" if slot < hud.masks else "red", width=2)
    pen.rectangle((BAR_X[0], BAR_Y - 3, BAR_X[-1], BAR_Y + 3), outline="grey", width=2)
    if hud.boss:
        edge = BAR_X[0] + hud.boss * len(BAR_X)
        pen.rectangle((BAR_X[0], BAR_Y - 3, edge, BAR_Y + 3), outline="lime", width=2)
    middle = observe(frame)[:, SHIFT : HEIGHT - SHIFT, SHIFT : WIDTH - SHIFT]
    seen = Image.fromarray(middle.transpose(1, 2, 0))
    inset = seen.resize((5 * seen.width, 5 * seen.height), Image.Resampling.NEAREST)
    picture.paste(inset, (900, 20))
    pen.rectangle((900, 20, 900 + inset.width, 20 + inset.height), outline="grey", width=2)
    pen.text((900, 24 + inset.height), "what the agent sees", fill="white")
    picture.save(output)
    print(f"See {output}: each box belongs on a mask's forehead, or along the bar.")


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
        torch.set_num_threads(1)  # the other cores are the game's
        if args.calibrate is not None:
            return calibrate(args, Path("calibration.png"))
        seed_all(args.seed)
        with open_game(args) as game:
            env = BossFight(game, args)
            folder, totals = (Path(args.evaluate), {}) if args.evaluate else train(args, env)
            saved = load_file(folder / "policy.pt")
            with restoring(folder / "policy.pt"):
                branches = saved["shape"][0]
            if branches != env.branches:
                raise UsageError(f"{folder} has other MOVES or ACTS: use the script that made it")
            seed_all(args.seed + 2**31)  # past every training seed
            if args.practice:
                env = BossFight(open_arena(args, stream=1), args)
            with nullcontext() if args.evaluate else locked(folder), env.serving(folder):
                results = evaluate(env, load_policy(folder), args.eval_episodes) | totals
                if not args.evaluate:
                    save_file(folder / "results.json", results)
        for name, value in results.items():
            print(f"{name:<20}{round(value, 2):>12,}")
        if args.capture_video:
            save_gif(folder / "policy.gif", film_fight(args, load_policy(folder)), SPECTATOR_FPS)
        print(f"Run folder: {folder}")


if __name__ == "__main__":
    main()
    gc.freeze()  # or Python spends a last second collecting torch's objects
