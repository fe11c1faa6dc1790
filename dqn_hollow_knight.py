# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.10",
#     "matplotlib>=3.9.2",
#     "mss>=10.2",
#     "pydirectinput>=1.0.4; sys_platform == 'win32'",
#     "python-xlib>=0.33; sys_platform == 'linux'",
#     "pillow>=10.4",
#     "pygame-ce>=2.5.2",
#     "filelock>=3.30",
#     "tqdm>=4.66",
# ]
# ///
"""Branching DQN that learns a Hollow Knight boss from the screen.

    python dqn_hollow_knight.py --practice     # needs no game
    python dqn_hollow_knight.py --record mine  # you fight, about 15 times
    python dqn_hollow_knight.py --fights mine --hours 8

Papers: branching heads (Tavakoli et al. 2018), demonstrations (Hester et al. 2018), foretelling
rewards (Jaderberg et al. 2017), random shifts (Kostrikov et al. 2021), prioritised replay (Schaul
et al. 2016) and Muon (Jordan et al. 2024).

The game runs in real time, so the agent plays a whole fight, and learns before the next one.
Rewards are read off the HUD: the knight's health is a row of masks, and the boss's is a bar.

To change it, start at `ACTS` for the buttons, `Referee.reward` for the reward, `QNetwork` for the
network, `td_target` and `update` for the loss, or `Env` and `make_env` for another game. `train`
ties them together.
"""

from __future__ import annotations

import argparse
import copy
import csv
import ctypes
import gc
import io
import json
import linecache
import math
import os
import random
import re
import shlex
import shutil
import signal
import statistics
import sys
import threading
import time
import zipfile
import zlib
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, lru_cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn, Protocol, TextIO

import mss
import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock, Timeout
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor, nn
from tqdm import tqdm

# An action has two branches, a move and an act. Each choice lists the buttons that it presses.
# An act is a tap, but `BossFight.press` holds "long-jump", the jump button, for LONG_JUMP_STEPS.
MOVES = ["", "left", "right"]
BASIC_ACTS = ["", "attack", "jump", "long-jump", "jump attack", "long-jump attack"]
ACTS = {
    "basic": BASIC_ACTS,
    "full": [*BASIC_ACTS, "up attack", "cast", "up cast", "down cast", "dash", "down attack"],
}
KEYS = {  # the key for each button, as the game comes; --keys changes them
    "left": "left",
    "right": "right",
    "up": "up",
    "down": "down",
    "jump": "z",
    "attack": "x",
    "dash": "c",
    "cast": "f",
}
MIRRORED = {"left": "right", "right": "left"}
JUMPS = {"jump", "long-jump"}

STEP_SECONDS = 0.165
PRESS_SHARE = 0.73  # of a step; an act's buttons then come up, so that they can be pressed anew
LONG_JUMP_STEPS = 3
MAX_FIGHT_STEPS = 2000

STACK = 4  # frames in an observation
MEMORY = 3  # the network also gets this many of its latest actions, since keys act late
FORESIGHT = 6  # it learns to foretell the hits and wounds of this many steps
HEIGHT = 43  # of a frame, as the agent gets it
WIDTH = 76
SHIFT = 2  # the network sees a crop, which in an update is up to this many pixels off the middle
CROP = HEIGHT - 2 * SHIFT, WIDTH - 2 * SHIFT
SCENERY_FRAMES = 300  # the scenery is the median of this many frames, which has no fighters in it

OPTIMISM = 0.3  # a good surprise weighs 1 + this in the loss, and a bad one 1 - this
IMITATION = 0.05  # the weight of the loss for not choosing as the recorded player did
IMITATION_TEMPERATURE = 0.1  # divides the action values, to make them logits for that loss
SAFE_STEPS = 8  # a recorded step is imitated only if this many pass without a wound
PRIORITY_POWER = 0.7  # a step is drawn in proportion to its latest error, to this power
LEAST_ERROR = 1e-4  # so that every step can be drawn

EXPLORATION_FRACTION = 0.2  # epsilon falls from 1 over this share of the budget
VALUE_NOISE = 0.02  # added to action values at first, so that near ties are tried both ways
GREEDY_EVERY = 5  # every fifth fight has neither kind of exploration
DECAY_FRACTION = 0.4  # the learning rate falls over this last share of the budget,
LAST_RATE = 0.1  # until it is this share of its first value
BEST_OF = 30  # the kept policy is the one that ended the best run of this many fights

# curves.png has a panel for each of these words, with every metric that has it in its name.
CURVES = ["win_rate", "return", "loss", "q_values"]
# The defaults of --smoke.
SMOKE = {
    "practice": True,
    "masks": 3,
    "total_timesteps": 200,
    "learning_starts": 100,
    "eval_episodes": 2,
    "channels": 4,
    "batch_size": 8,
    "train_frequency": 4,
}

Controls = list[list[str]]  # the choices of each branch, such as [MOVES, BASIC_ACTS]
Action = tuple[int, ...]  # for each branch, the index of a choice
Policy = Callable[[np.ndarray], Action]  # it is given frames (STACK, 3, HEIGHT, WIDTH)


def parse_args(argv: list[str] | None = None) -> Namespace:
    """This script's flags. `parse_run` adds those of every run, such as --seed and --resume."""
    parser = argparse.ArgumentParser(description=__doc__)
    count = number(int, 1)
    share = number(float, 0, 1)
    positive = number(float, 1e-12)

    flag = parser.add_argument_group("what to do").add_argument
    flag("--practice", action="store_true", help="fight the built-in boss, which needs no game")
    flag("--record", type=Path, metavar="DIR", help="store the fights that you play in this folder")
    flag(
        "--fights",
        type=Path,
        nargs="+",
        default=[],
        metavar="DIR",
        help="first learn from the fights in these recordings or runs",
    )
    flag(
        "--calibrate",
        nargs="?",
        const="",
        metavar="PNG",
        help="show what is read from the game's window, or from this screenshot",
    )

    flag = parser.add_argument_group("the game").add_argument
    flag(
        "--actions", choices=ACTS, default="basic", help="full adds aimed slashes, spells and dash"
    )
    flag(
        "--keys", nargs="+", default=[], help="keys that you have rebound, as in jump=space left=a"
    )
    flag(
        "--difficulty", choices=DIFFICULTIES, default="attuned", help="the line to pick at a statue"
    )
    flag(
        "--masks",
        type=number(int, 1, MAX_MASKS),
        default=9,
        help="the health of the practice knight, and what --calibrate should find",
    )
    flag("--window-title", default="Hollow Knight", help="the whole title of the game's window")
    flag(
        "--hud-offset",
        nargs=2,
        type=number(int, -14, 14),
        default=[0, 0],
        metavar=("X", "Y"),
        help="look for the masks this many pixels further right and down",
    )

    flag = parser.add_argument_group("the budget and the score").add_argument
    flag(
        "--total-timesteps",
        type=count,
        help="steps to train for: 200,000, which take about 15 hours, or 60,000 with --practice",
    )
    flag("--hours", type=positive, help="stop sooner, after this much training over all resumes")
    flag(
        "--eval-episodes", type=count, help="fights in the final score: 10, or 100 with --practice"
    )
    flag("--render", action="store_true", help="show the practice fights in a window")
    flag("--capture-video", action="store_true", help="write a practice fight to policy.gif")

    flag = parser.add_argument_group("learning").add_argument
    flag("--channels", type=number(int, 2), default=32, help="sets every layer's width")
    flag("--learning-rate", type=positive, default=1.5e-3, help="the rate until it starts to fall")
    flag(
        "--buffer-size",
        type=count,
        default=75_000,
        help="the agent's steps in replay, and as many recorded ones; each takes 10 kB",
    )
    flag("--batch-size", type=count, default=32, help="steps in each update")
    flag("--gamma", type=share, default=0.95, help="the discount factor")
    flag("--n-step", type=count, default=3, help="rewards summed in each target")
    flag("--mirror", type=share, default=0.5, help="share of a batch that is flipped left to right")
    flag("--tau", type=number(float, 1e-6, 1), default=0.02, help="how fast the target follows")
    flag("--end-e", type=share, default=0.05, help="the share of random choices at the end")
    flag(
        "--learning-starts",
        type=number(int, 0),
        default=1500,
        help="steps before any update, unless there are --fights",
    )
    flag("--train-frequency", type=count, default=1, help="steps that are played for each update")
    return fill_in_flags(parse_run(parser, argv, task=task_name))


# ---- The algorithm ----


class QNetwork(nn.Module):
    """From frames and recent actions to action values: (batch, choices) for each branch."""

    def __init__(self, branches: list[int], channels: int) -> None:
        super().__init__()
        self.branches = branches
        narrow = math.ceil(channels / 4)  # the channels of one frame's map
        hidden = 4 * channels  # the width of the dense layers
        action_size = sum(branches)  # as `one_hot` gives it

        # Every frame goes through the same layers, so what a fighter looks like is learnt once.
        self.each_frame = nn.Sequential(  # from 39 x 72 pixels to a map of 5 x 24 places
            nn.Conv2d(3, narrow, 3, stride=3),
            nn.MaxPool2d((3, 1), ceil_mode=True),
            nn.ReLU(),
        )
        # This kernel spans both fighters when they are close. It leaves 5 x 12 places.
        self.all_frames = nn.Conv2d(STACK * narrow, channels, (3, 9), stride=(1, 2), padding=(1, 4))
        self.recent_to_map = nn.Linear(MEMORY * action_size, channels)
        self.map_residual = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, padding="same", dilation=(1, 2)),
        )

        # Most features count where they are strongest, wherever that is. A few keep their place.
        pooled_channels = 2 * channels
        placed_channels = math.ceil(channels / 16)  # few, since each is an input for every place
        self.split_sizes = [pooled_channels, placed_channels]
        self.features = nn.Sequential(nn.ReLU(), nn.Conv2d(channels, sum(self.split_sizes), 1))
        map_size = self.to_map(torch.zeros(1, STACK, 3, *CROP))[0, 0].numel()  # 5 * 12
        inputs = pooled_channels + placed_channels * map_size + MEMORY * action_size
        self.dense = dense_layer(inputs, hidden)
        self.dense_residual = dense_layer(hidden, hidden)

        self.value = nn.Linear(hidden, 1)
        self.advantages = nn.ModuleList(nn.Linear(hidden, choices) for choices in branches)
        for head in (self.value, *self.advantages):
            nn.init.zeros_(head.weight)  # or else the first thing learnt is to silence their noise
        self.foresight = nn.Sequential(
            nn.Linear(hidden + FORESIGHT * action_size, hidden),
            nn.ReLU(),
            nn.Linear(hidden, FORESIGHT * 2),
        )
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, frames: Tensor, recent: Tensor) -> list[Tensor]:
        """The frames are (batch, STACK, 3, *CROP), and the actions (batch, MEMORY, branches)."""
        return self.action_values(self.summarise(frames, recent))

    def to_map(self, frames: Tensor) -> Tensor:
        """What is at each place on the screen, and how it moves: (batch, channels, 5, 12)."""
        # Dividing by 12 brings the pixels' usual size near 1.
        maps = [self.each_frame(frame / 12) for frame in frames.unbind(dim=1)]
        return self.all_frames(torch.cat(maps, dim=1))

    def summarise(self, frames: Tensor, recent: Tensor) -> Tensor:
        """The state of the fight, as (batch, hidden). Every head starts from this."""
        recent = one_hot(recent, self.branches)
        x = self.to_map(frames) + self.recent_to_map(recent)[:, :, None, None]  # at every place
        x = self.features(x + self.map_residual(x))  # (batch, pooled + placed, 5, 12)
        pooled, placed = x.split(self.split_sizes, dim=1)
        strongest = F.adaptive_max_pool2d(pooled, 1)
        x = self.dense(torch.cat([strongest.flatten(1), placed.flatten(1), recent], dim=1))
        return x + self.dense_residual(x)

    def action_values(self, summary: Tensor) -> list[Tensor]:
        """Dueling heads: the branches share one state value, and each has its own advantages."""
        value = self.value(summary)
        advantages = [head(summary) for head in self.advantages]
        return [value + each - each.mean(dim=1, keepdim=True) for each in advantages]

    def foretell(self, summary: Tensor, actions: Tensor) -> Tensor:
        """Logits (batch, FORESIGHT, 2) of a hit and a wound at each step. Only for training."""
        x = torch.cat([summary, one_hot(actions, self.branches)], dim=1)
        return self.foresight(x).view(-1, FORESIGHT, 2)


def dense_layer(inputs: int, outputs: int) -> nn.Module:
    """A linear layer, normalised, and a ReLU."""
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU())


def one_hot(actions: Tensor, branches: list[int]) -> Tensor:
    """From choices (batch, steps, branches) to zeros and ones (batch, steps * sum(branches))."""
    each = [F.one_hot(actions[..., branch], choices) for branch, choices in enumerate(branches)]
    return torch.cat(each, dim=2).flatten(1).float()


class Agent(nn.Module):
    """A QNetwork, which is shown only how the frames differ from the arena's scenery."""

    def __init__(self, controls: Controls, channels: int) -> None:
        super().__init__()
        self.controls = controls
        self.branches = [len(choices) for choices in controls]
        self.network = QNetwork(self.branches, channels)
        self.scenery = nn.Buffer(torch.zeros(3, HEIGHT, WIDTH, dtype=torch.uint8))  # set by `train`
        self.eval()  # only `update` turns on any Dropout or BatchNorm that you add

    def see(self, stacks: Sequence[np.ndarray], shift: int = 0) -> Tensor:
        """The network's input: each stack less the scenery, cropped up to `shift` off centre."""
        # Pixels are halved, to 0..127, so that they and their differences fit in int8.
        scenery = (self.scenery.numpy(force=True) // 2).astype(np.int8)
        height, width = CROP
        corners = SHIFT + np.random.randint(-shift, shift + 1, (len(stacks), 2))
        crops = []
        for stack, (top, left) in zip(stacks, corners, strict=True):
            foreground = (stack // 2).astype(np.int8) - scenery
            crops.append(foreground[..., top : top + height, left : left + width])
        return torch.as_tensor(np.stack(crops), device=self.scenery.device)

    @torch.no_grad()
    def values(self, obs: np.ndarray, recent: Sequence[Action]) -> list[Tensor]:
        """Each branch's action values (1, choices), for one stack and the actions before it."""
        return self.network(self.see([obs]), torch.tensor([recent], device=self.scenery.device))

    def probe(self) -> Tensor:
        """Outputs for a fixed input, and the controls. A saved run keeps them, to notice edits."""
        ramps = np.arange(STACK * 90 * 160 * 3) // 7  # any four small screens would do
        screens = ramps.astype(np.uint8).reshape(STACK, 90, 160, 3)
        obs = np.stack([observe(screen) for screen in screens])
        values = torch.cat(self.values(obs, AgentPolicy(self).recent), dim=1)[0]
        return torch.tensor(values.tolist() + list(str(self.controls).encode()))


class AgentPolicy:
    """An agent's Policy for one fight, in which it remembers its latest actions."""

    def __init__(self, agent: Agent, epsilon: float = 0, noise: float = 0) -> None:
        self.agent = agent
        self.epsilon = epsilon
        self.noise = noise
        no_action = (0,) * len(agent.branches)  # the first choice of each branch
        self.recent = [no_action] * MEMORY

    def __call__(self, obs: np.ndarray) -> Action:
        """Each branch takes its best choice after noise, or with chance epsilon a random one."""
        if obs.dtype != np.uint8 or obs.shape != (STACK, *self.agent.scenery.shape):
            raise UsageError(f"the agent needs a stack of {STACK} frames, as `observe` makes them")
        values = self.agent.values(obs, self.recent)
        best = [int((q + self.noise * torch.randn_like(q)).argmax()) for q in values]
        explores = np.random.random(len(best)) < self.epsilon
        random_choices = np.random.randint(self.agent.branches)
        action = tuple(np.where(explores, random_choices, best).tolist())
        self.recent = [*self.recent[1:], action]  # a new list, which no copy of this policy shares
        return action


class Batch(NamedTuple):
    """N-step transitions. The TD target of each row is reward + discount * value(next_obs)."""

    obs: Tensor  # as `Agent.see` gives it
    recent: Tensor  # (batch, MEMORY, branches): the actions that led to it
    next_obs: Tensor
    next_recent: Tensor
    actions: Tensor  # (batch, FORESIGHT, branches): the action to value, and those that followed
    events: Tensor  # (batch, FORESIGHT, 2): 1 where such a step had a hit, and where it had a wound
    reward: Tensor  # the discounted sum of up to n rewards
    discount: Tensor  # gamma to the power of their number, or 0 if the fight has then ended
    imitate: Tensor  # true where a recorded player chose the action, and came to no harm
    weight: Tensor  # undoes the bias of drawing by priority


def value_of_action(values: list[Tensor], action: Tensor) -> Tensor:
    """The value (batch,) of a whole action, which is the mean over its branches."""
    chosen = [q.gather(1, action[:, [branch]]) for branch, q in enumerate(values)]
    return torch.cat(chosen, dim=1).mean(dim=1)


@torch.no_grad()
def td_target(batch: Batch, online: QNetwork, target: QNetwork) -> Tensor:
    """What each action's value should be. For Double DQN, let `online` pick the best action."""
    values = target(batch.next_obs, batch.next_recent)
    best = torch.stack([q.argmax(dim=1) for q in values], dim=1)
    return batch.reward + batch.discount * value_of_action(values, best)


def update(
    batch: Batch, online: QNetwork, target: QNetwork, optimizer: torch.optim.Optimizer
) -> dict[str, Tensor]:
    """One gradient step. It returns "errors" for the priorities, and other figures for the log.

    Each fight's row has the figures of the update before it. CURVES says which of them are drawn.
    """
    online.train()
    summary = online.summarise(batch.obs, batch.recent)
    values = online.action_values(summary)
    foretold = online.foretell(summary, batch.actions)
    online.eval()
    action = batch.actions[:, 0]
    q = value_of_action(values, action)
    goal = td_target(batch, online, target)
    errors = goal - q.detach()

    # An n-step sum comes from the actions of an earlier, worse player, so trust good news more.
    weight = batch.weight * (1 + OPTIMISM * errors.sign())
    td_loss = (weight * F.smooth_l1_loss(q, goal, reduction="none")).mean()
    # No choice depends on what is foretold. This loss is there to teach the network to see.
    foresight_loss = F.binary_cross_entropy_with_logits(foretold, batch.events)
    loss = td_loss + foresight_loss
    if batch.imitate.any():
        for branch, branch_values in enumerate(values):
            logits = branch_values[batch.imitate] / IMITATION_TEMPERATURE
            loss = loss + IMITATION * F.cross_entropy(logits, action[batch.imitate, branch])

    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # Muon's clears the kernels' gradients, so clip or measure them before it
    figures = {"td_loss": td_loss, "foresight_loss": foresight_loss, "q_values": q}
    return {name: figure.detach() for name, figure in figures.items()} | {"errors": errors}


@torch.no_grad()
def follow(target: QNetwork, online: QNetwork, tau: float) -> None:
    """Move the target network's weights a share tau of the way to the online network's."""
    for follower, leader in zip(target.parameters(), online.parameters(), strict=True):
        follower.lerp_(leader, tau)
    for old, new in zip(target.buffers(), online.buffers(), strict=True):  # as BatchNorm has
        old.copy_(new)


class Muon(torch.optim.AdamW):
    """Steps each convolution's kernel equally far in every direction, and is AdamW for the rest."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.ndim != 4 or weight.grad is None:  # only a kernel has four axes
                continue
            if weight not in self.state:  # AdamW's loader wants a "step"
                self.state[weight] = {"step": 0, "momentum": torch.zeros_like(weight)}
            momentum = self.state[weight]["momentum"]
            momentum.lerp_(weight.grad, 0.1)  # a running mean of the gradients
            direction = orthogonalise(momentum)
            size = 0.6 * max(direction.shape) ** 0.5  # so that one learning rate suits AdamW too
            change = size * direction.view(weight.shape) + group["weight_decay"] * weight
            weight.sub_(change, alpha=group["lr"])
            weight.grad = None  # so that AdamW passes over it
        super().step()


def orthogonalise(kernel: Tensor) -> Tensor:
    """The kernel as a matrix (outputs, inputs), with every singular value brought near 1."""
    x = kernel.flatten(1) / (kernel.norm() + 1e-12)  # now none is above 1
    for _ in range(5):
        square = x @ x.T
        # A Newton-Schulz step, with the coefficients of Jordan et al.
        x = 3.4445 * x + (2.0315 * square @ square - 4.775 * square) @ x
    return x


class Fight(NamedTuple):
    """One episode, as `play` returns it and as its file holds it."""

    frames: np.ndarray  # (steps + 1, 3, HEIGHT, WIDTH)
    buttons: np.ndarray  # (steps,) of text, such as "left attack"
    rewards: np.ndarray  # (steps,)
    terminated: bool  # false if it was cut short
    won: bool
    recorded: bool = False  # a person played it


class Transition(NamedTuple):
    """One row of a Batch, as replay keeps it. Its arrays are views of a whole fight's."""

    obs: np.ndarray
    recent: np.ndarray
    next_obs: np.ndarray
    next_recent: np.ndarray
    actions: np.ndarray
    events: np.ndarray
    reward: float
    discount: float
    imitate: bool


def transitions(fight: Fight, controls: Controls, n_step: int, gamma: float) -> list[Transition]:
    """An n-step transition for each step of a fight."""
    length = len(fight.rewards)
    # Early fights are mostly wounds. Square roots keep them from drowning out the smaller hits.
    rewards = np.sign(fight.rewards) * np.abs(fight.rewards) ** 0.5
    # Hits and wounds are told by the net reward, so a trade of blows counts as only one of them.
    # If you add a reward for every step, the median is that reward, and it must count as neither.
    # An event is beyond twice the median, since `Outcome.delay` gives the first step two of them.
    ordinary = 2 * np.median(fight.rewards)
    is_hit = fight.rewards > max(ordinary, 0)
    is_wound = fight.rewards < min(ordinary, 0)
    played = [[nearest(set(text.split()), each) for each in controls] for text in fight.buttons]

    # Pad the arrays, so that every step has a whole past and a whole future.
    frames = np.pad(fight.frames, [(STACK - 1, 0), (0, 0), (0, 0), (0, 0)], mode="edge")
    earlier_actions = np.pad(played, [(MEMORY, 0), (0, 0)])
    later_actions = np.pad(played, [(0, FORESIGHT), (0, 0)])
    events = np.pad(np.column_stack([is_hit, is_wound]), [(0, FORESIGHT), (0, 0)])

    rows = []
    for now in range(length):
        then = min(now + n_step, length)
        has_ended = fight.terminated and then == length  # value lives on past a cut
        row = Transition(
            obs=frames[now : now + STACK],
            recent=earlier_actions[now : now + MEMORY],
            next_obs=frames[then : then + STACK],
            next_recent=earlier_actions[then : then + MEMORY],
            actions=later_actions[now : now + FORESIGHT],
            events=events[now : now + FORESIGHT],
            reward=rewards[now:then] @ gamma ** np.arange(then - now),
            discount=0 if has_ended else gamma ** (then - now),
            imitate=fight.recorded and not is_wound[now : now + SAFE_STEPS].any(),
        )
        rows.append(row)
    return rows


def nearest(buttons: set[str], choices: list[str]) -> int:
    """The index of the choice that has the most of these buttons, and no others."""
    ranks = {}
    for index, choice in enumerate(choices):
        wanted = set(choice.split())
        if wanted <= buttons:
            # A jump counts last, since it is still held during a later dash or aimed slash.
            ranks[index] = len(wanted - JUMPS), len(wanted)
    return max(ranks, key=lambda index: ranks[index])


def mirror_images(choices: list[str]) -> list[int]:
    """For each choice, the index of the one that has left and right swapped."""
    swapped = [{MIRRORED.get(button, button) for button in each.split()} for each in choices]
    return [nearest(buttons, choices) for buttons in swapped]


class ReplayBuffer:
    """The agent's latest steps, which are drawn by priority, and a person's, drawn evenly."""

    def __init__(self, args: Namespace, controls: Controls) -> None:
        self.args = args
        self.controls = controls
        # A frame may be flipped only if the actions can be, which takes the names in MIRRORED.
        self.has_sides = any(choice in MIRRORED for choices in controls for choice in choices)
        self.steps: list[Transition] = []
        self.priorities = np.zeros(0)  # one for each of `steps`
        self.drawn = np.zeros(0, int)  # the indexes of `steps` that the latest batch began with
        self.demonstrations: list[Transition] = []
        self.added = 0  # steps of both kinds, including those that have been forgotten

    def add(self, fight: Fight) -> None:
        """Keep a fight's steps, and forget the oldest that no longer fit."""
        rows = transitions(fight, self.controls, self.args.n_step, self.args.gamma)
        self.added += len(rows)
        latest = slice(-self.args.buffer_size, None)
        if fight.recorded:
            self.demonstrations = (self.demonstrations + rows)[latest]
        else:
            self.steps = (self.steps + rows)[latest]
            fresh = np.ones(len(rows))  # a high priority, so that they are soon drawn
            self.priorities = np.append(self.priorities, fresh)[latest]

    def draw(self, progress: float) -> tuple[list[Transition], np.ndarray]:
        """A batch's rows and weights. Demonstrations fill a third, or all before any play."""
        size = self.args.batch_size
        weight = np.ones(size)
        if self.steps:
            count = size - size // 3 if self.demonstrations else size
            odds = self.priorities / self.priorities.sum()
            self.drawn = np.random.choice(len(odds), count, p=odds)
            beta = (1 + progress) / 2  # how much of the bias is undone: half at first, and then all
            weight[:count] = odds[self.drawn] ** -beta
            weight[:count] /= weight[:count].mean()
        rows = [self.steps[index] for index in self.drawn]
        rows += random.choices(self.demonstrations, k=size - len(rows))
        return rows, weight

    def sample(self, agent: Agent, progress: float) -> Batch:
        """A batch as the agent sees it, with each row shifted at random, and some mirrored."""
        rows, weight = self.draw(progress)
        columns = zip(*rows, strict=True)
        obs, recent, next_obs, next_recent, actions, events, reward, discount, imitate = columns
        batch = Batch(
            obs=agent.see(obs, SHIFT),
            recent=self.tensor(recent, torch.long),
            next_obs=agent.see(next_obs, SHIFT),
            next_recent=self.tensor(next_recent, torch.long),
            actions=self.tensor(actions, torch.long),
            events=self.tensor(events),
            reward=self.tensor(reward),
            discount=self.tensor(discount),
            imitate=self.tensor(imitate, torch.bool),
            weight=self.tensor(weight),
        )
        # A person mostly repeats their last action, and imitation could learn just that, and never
        # look at the screen. So half of the imitated rows get another row's recent actions.
        misled = batch.imitate.nonzero().flatten()[::2]
        batch.recent[misled] = batch.recent[misled - 1]
        if self.has_sides:
            self.mirror(batch, flip=np.flatnonzero(np.random.random(len(rows)) < self.args.mirror))
        return batch

    def tensor(self, column: ArrayLike, dtype: torch.dtype = torch.float32) -> Tensor:
        """One field of a batch, on the device."""
        return torch.as_tensor(np.array(column), dtype=dtype, device=self.args.device)

    def mirror(self, batch: Batch, flip: np.ndarray) -> None:
        """Swap left and right, in the frames and the actions of the rows that `flip` lists."""
        for row in flip:  # which is quicker than indexing them all at once
            batch.obs[row] = batch.obs[row].flip(-1)
            batch.next_obs[row] = batch.next_obs[row].flip(-1)
        for branch, choices in enumerate(self.controls):
            images = self.tensor(mirror_images(choices), torch.long)
            for actions in batch.recent, batch.next_recent, batch.actions:
                actions[flip, :, branch] = images[actions[flip, :, branch]]

    def prioritise(self, errors: Tensor) -> None:
        """Give the steps of the latest batch new priorities, from their TD errors."""
        sizes = errors[: len(self.drawn)].abs().numpy(force=True)
        self.priorities[self.drawn] = (sizes + LEAST_ERROR) ** PRIORITY_POWER

    def scenery(self) -> Tensor:
        """The arena without its fighters: (3, HEIGHT, WIDTH)."""
        rows = random.choices(self.demonstrations + self.steps, k=SCENERY_FRAMES)
        return torch.tensor(np.median([row.obs[-1] for row in rows], axis=0))


class Outcome(NamedTuple):
    """What a step led to."""

    frame: np.ndarray  # (3, HEIGHT, WIDTH) uint8, as `observe` makes it from any RGB picture
    reward: float
    won: bool | None  # None while the fight goes on
    delay: int = 0  # the reward, and any ending, belong to the action this many steps before


class Env(Protocol):
    """All that `train` and `evaluate` need of a game. `BossFight` is one."""

    # A branch's first choice should be its idle one. A mirrored batch swaps "left" and "right".
    controls: Controls

    def reset(self) -> np.ndarray:
        """Start a fight. Returns its first frame."""

    def press(self, action: Action) -> None:
        """Play one step, with the choice `controls[branch][action[branch]]` in each branch."""

    def outcome(self) -> Outcome:
        """What that step led to."""

    def hold(self, buttons: set[str]) -> None:
        """Have just these buttons down. After every fight, it is called with none."""


class BrokenFight(Exception):
    """An Env raises this to drop a fight: nothing is learnt from it, and another is started."""


class Paused(BrokenFight, OSError):
    """The game's window is out of reach for now."""


@dataclass
class State:
    """The numbers that a checkpoint keeps. Add your own counters here."""

    steps: int = 0  # that the agent has played
    updates: int = 0
    progress: float = 0  # the share of the budget that is spent, which sets the schedules
    epsilon: float = 1
    best_return: float = 0  # the mean over the fights that chose the kept policy


def train(args: Namespace, env: Env) -> dict[str, float]:
    """Play a fight, remember it, learn and check, until the budget is spent."""
    # The player's network is the target network. It acts, since it is the steadier of the two.
    agent_args = env.controls, args.channels  # policy.pt keeps these, to build the agent again
    player = Agent(*agent_args).to(args.device)
    online = copy.deepcopy(player.network)
    kept = Agent(*agent_args)  # the player, as it was after its best fights
    optimizer = Muon(online.parameters(), args.learning_rate, weight_decay=0.05, fused=True)
    replay = ReplayBuffer(args, env.controls)
    state = State(epsilon=args.end_e if args.fights else 1)  # fights take random play's place

    # A Run saves `state` and `parts`, and on a resume has loaded them by the time that it returns.
    # Add anything with a state_dict. The optimiser's key is its class, so no other can resume.
    parts = {
        "online": online,
        "player": player,
        "policy": kept,
        type(optimizer).__name__: optimizer,
    }
    run = Run(args, state, parts, about={"shape": agent_args, "task": task_name(args)})
    # Replay starts with the stored fights. The backlog is the steps in it, less --learning-starts
    # and those that have had their updates. Above 0 the agent learns, and otherwise it plays.
    backlog = refill(replay, args, state)
    losses: dict[str, Tensor] = {}

    with run.training(args.total_timesteps):
        while backlog > 0 or budget_spent(run) < 1 or not run.rows:  # the log has a row a fight
            run.tick()  # moves the progress bar, saves now and then, and heeds Ctrl-C

            # Act, unless there are stored fights to learn from first.
            explores = (len(run.rows) + 1) % GREEDY_EVERY != 0
            epsilon = state.epsilon if explores else 0
            noise = VALUE_NOISE * (1 - state.progress) if explores else 0
            policy = AgentPolicy(player, epsilon, noise)
            fight = play_within_budget(env, policy, run) if backlog <= 0 else None

            # Remember, unless no fight was played or it was dropped.
            if fight is not None:
                save_fight(args.folder / "fights", fight, task_name(args))
                replay.add(fight)
                state.steps += len(fight.rewards)
                backlog += len(fight.rewards)
                run.log(describe(fight, run) | losses | {"epsilon": epsilon})
                run.bar.total = round(state.steps / budget_spent(run))  # --hours may come first

            # Move the schedules on. A resume with a larger budget does not turn them back.
            state.progress = max(state.progress, min(budget_spent(run), 1))
            falling_epsilon = 1 - state.progress / EXPLORATION_FRACTION
            state.epsilon = max(min(state.epsilon, falling_epsilon), args.end_e)
            decay = np.clip((1 - state.progress) / DECAY_FRACTION, LAST_RATE, 1)
            optimizer.param_groups[0]["lr"] = args.learning_rate * float(decay)

            # Learn, while the knight waits between fights. After a minute, this gets its own bar.
            for _ in progress_bar(range(0, backlog, args.train_frequency), delay=60):
                run.tick()
                if state.updates == 0:
                    player.scenery.copy_(replay.scenery())
                batch = replay.sample(player, state.progress)
                losses = update(batch, online, player.network, optimizer)
                follow(player.network, online, args.tau)
                replay.prioritise(losses.pop("errors"))
                state.updates += 1
                backlog -= args.train_frequency

            # Check. Fights are too slow to spare any for this, so go by those of training.
            returns = [row["episodic_return"] for row in run.rows if "episodic_return" in row]
            score = statistics.fmean(returns[-BEST_OF:]) if returns else 0
            if score >= state.best_return or len(run.rows) <= BEST_OF:
                kept.load_state_dict(player.state_dict())
                state.best_return = score

    totals = {"steps": state.steps, "updates": state.updates} | run.clock()
    has_finished_a_fight = any("episodic_return" in row for row in run.rows)
    return {"best_training_return": state.best_return} | totals if has_finished_a_fight else totals


def budget_spent(run: Run) -> float:
    """The share of --total-timesteps or of --hours that is spent, whichever is larger."""
    hours = run.clock()["train_seconds"] / 3600  # over all resumes
    return max(run.state.steps / run.args.total_timesteps, hours / (run.args.hours or math.inf))


def play_within_budget(env: Env, policy: Policy, run: Run) -> Fight | None:
    """`play`, cut at the run's last step. A pause or a dropped fight spends none of --hours."""
    steps_left = run.args.total_timesteps - run.state.steps
    began = time.monotonic()
    fight = play(env, policy, min(MAX_FIGHT_STEPS, steps_left))
    if fight is None:
        run.began["train_seconds"] += time.monotonic() - began  # sets the run's clock back
    return fight


def describe(fight: Fight, run: Run) -> dict[str, ArrayLike]:
    """A fight's figures for metrics.csv. The progress bar shows the first that has a value."""
    row = {}
    if fight.terminated or budget_spent(run) < 1:  # one that the budget cut short has no result
        row = {"episodic_return": fight.rewards.sum(), "won": fight.won}
    greedy_rows = [*run.rows, row][GREEDY_EVERY - 1 :: GREEDY_EVERY]
    wins = [each["won"] for each in greedy_rows if "won" in each]
    # The log takes the mean of a list.
    return {"greedy_win_rate": wins[-10:], **row, "episodic_length": len(fight.rewards)}


# ---- The task ----

# In the Hall of Gods, a statue's menu leads through a white loading screen into a fight. The boss's
# bar shows from the first hit until the last. When either fighter dies, a few seconds and another
# white screen lead back to the hall, where the knight has all its masks again.

DIFFICULTIES = ["attuned", "ascended", "radiant"]  # the menu's lines; on the last, one blow kills
MAX_MASKS = 11  # that any knight has
WORST_BLOW = 4  # in masks: a heavy blow takes two, and Ascended or overcharming doubles it
LOW_BAR = 0.25  # a bar that vanishes below this has run out; a fuller one has been covered
BAR_JUMP = 0.5  # no hit takes this share of the bar, so such a fall is a misreading
STALEMATE_STEPS = round(60 / STEP_SECONDS)  # a minute in which nobody is hit
VICTORY_STEPS = round(6 / STEP_SECONDS)  # the game runs on for about 6 s after the last blow

LOOK_SECONDS = 0.09  # between looks at the screen, while the agent is not playing
LOOKS_PER_TAP = 11  # so a menu gets a tap about once a second
FLASH_SECONDS = 0.2  # a white screen that lasts longer may be a change of scene
SETTLE_SECONDS = 0.9  # the HUD may be out of date for this long after a change of scene
PAUSE_SECONDS = 3600  # the longest that the HUD may be hidden
MAX_FAILURES = 5  # in a row, after which the run ends
HITLESS_FIGHTS = 5  # after this many in a row, the user is asked to check the bar


class Hud(NamedTuple):
    """Both fighters' health, as one frame shows it."""

    masks: int  # how many are full; 0 if they are hidden
    boss: float | None  # the filled share of the bar, or None if there is no bar


class Referee:
    """Turns the HUD's readings into rewards and a verdict. It trusts no single reading."""

    def __init__(self, masks: int = 0, worst_blow: int = WORST_BLOW) -> None:
        self.masks = masks
        self.full_masks = masks  # at the fight's start; 0 until the HUD has shown them
        self.worst_blow = worst_blow
        self.boss = 1.0  # the share of its health that is left
        self.quiet_steps = 0  # since anyone was hit
        self.counts = deque([masks] * 3, maxlen=3)  # the last three readings of the masks,
        self.bars = deque([0.0] * 3, maxlen=3)  # and of the bar, with 0 for no bar

    def reward(self, dealt: float, taken: int, ending: int = 0) -> float:
        """The reward for a share of the boss's bar, for lost masks, and for the fight's end."""
        # A whole bar is worth more than all the masks. `ending` is 1 for a win, and -1 for a loss.
        # Stored fights keep the rewards that they had, so after an edit here, record new ones.
        # `transitions` takes each reward's square root, so a penalty of -0.01 is learnt as -0.1.
        return 25 * dealt - 2 * taken + ending

    def judge(self, hud: Hud) -> float:
        """Take a step's reading. Returns the reward for what it confirms of the step before."""
        had_bar = self.bars[-1] > 0
        bar_vanished = had_bar and hud.boss is None  # which may have been the last blow
        self.counts.append(hud.masks)
        self.bars.append(hud.boss or 0)
        dealt = self.update_boss()
        taken = self.update_masks()
        self.quiet_steps = 0 if dealt or taken or bar_vanished else self.quiet_steps + 1
        return self.reward(dealt, taken)

    def update_masks(self) -> int:
        """Returns how many were lost. A fall must last for two readings, and a rise for three."""
        oldest, previous, latest = self.counts
        if not self.full_masks and oldest == previous == latest:
            self.full_masks = latest
        left = max(previous, latest)
        if self.masks - left > self.worst_blow:  # something may be covering them, so ask all three
            left = max(self.counts)
        taken = max(self.masks - left, 0)
        self.masks -= taken
        self.masks = max(self.masks, min(self.counts))  # they first show, or the knight heals
        return taken

    def update_boss(self) -> float:
        """Returns the share of the bar that was lost. A fall must last for two readings."""
        if self.boss < LOW_BAR and min(self.bars) > self.boss + BAR_JUMP:
            self.boss = 1.0  # the next phase has a new bar
        before = self.boss
        believable = [bar for bar in self.bars if bar and bar > before - BAR_JUMP]
        if len(believable) >= 2:
            self.boss = min(before, max(believable[-2:]))
        return before - self.boss

    def has_seen_bar(self) -> bool:
        """The bar shows only after a hit, so it has been seen if the boss has lost any health."""
        return self.boss < 1

    def has_won(self, gap: list[str]) -> bool:
        """The verdict, once the hall is back. `gap` is from `BossFight.wait_for_hud`."""
        if any(self.bars):  # the boss still had health
            return False
        if self.boss >= LOW_BAR:
            # The bar was too full for a win, unless a pop-up covered the last blows. If so, the
            # masks stayed until the white screen, and nobody was hit in the game's wait before it.
            return set(gap) == {"white"} and self.quiet_steps > VICTORY_STEPS / 2
        # A boss that is all but dead has a bar too short to read, so the knight may have died
        # after all. Then its masks were left empty, and not just hidden.
        knight_died = "empty" in gap and self.masks <= self.worst_blow
        return not knight_died


class BossFight:
    """The Env for Hollow Knight. Its `game` is the real one's `Window`, or the practice `Arena`.

    Both have `grab()` for the screen, `hold(buttons)`, `pressed()` and `wait(seconds)`.
    """

    longest_calm = 60  # seconds for which a boss may leave the knight alone, with no bar showing

    def __init__(self, game: Window | Arena, args: Namespace) -> None:
        self.game = game
        self.args = args
        acts = ACTS[args.actions]
        self.controls = [MOVES, without_acts_added_since(args.folder, acts)]  # a new run has all
        self.referee = Referee()
        self.jump_steps_left = 0  # of a long jump
        self.failures_left: float = 1  # until a fight has worked, a failure means a wrong set-up
        self.hitless_fights = 0

    def reset(self) -> np.ndarray:
        """Start a fight from the hall. Returns its first frame, as soon as loading has ended."""
        is_radiant = self.args.difficulty == "radiant"
        self.referee = Referee(worst_blow=MAX_MASKS if is_radiant else WORST_BLOW)
        self.jump_steps_left = 0
        self.open_menu()
        if not self.wait_until(self.is_white, seconds=20, tap="jump"):
            self.fail("no fight followed the menu: check the jump key in --keys")
        if not self.wait_until(lambda: not self.is_white(), seconds=60):
            self.fail("the loading screen did not end")
        return observe(self.frame)

    def open_menu(self) -> None:
        """Up wakes the knight, opens the statue's menu and finds its top line. Down leads on."""
        line = DIFFICULTIES.index(self.args.difficulty)
        # This waits so long because the knight may first have to die in an unfinished fight.
        if not self.wait_until(lambda: read_menu(self.frame) == 0, seconds=180, tap="up"):
            self.fail("the up key opened no statue's menu: stand at one, and check --keys")
        if not self.wait_until(lambda: read_menu(self.frame) == line, seconds=10, tap="down"):
            self.fail(f"the down key did not reach {self.args.difficulty}, which may be locked")

    def press(self, action: Action) -> None:
        """Play one step: the move is held throughout, and the act is tapped."""
        moves, acts = self.controls
        move = moves[action[0]]
        act = acts[action[1]]
        held = set(move.split())
        tapped = set(act.split()) - {"long-jump"}
        if "long-jump" in act and not self.jump_steps_left:
            self.jump_steps_left = LONG_JUMP_STEPS
        if self.jump_steps_left > 1:
            held.add("jump")
        elif self.jump_steps_left == 1:  # let go in time for the next step to jump again
            tapped.add("jump")
        self.jump_steps_left = max(self.jump_steps_left - 1, 0)
        self.hold(held | tapped, PRESS_SHARE * STEP_SECONDS)
        self.hold(held, (1 - PRESS_SHARE) * STEP_SECONDS)

    def outcome(self) -> Outcome:
        """Look at what the step led to. If the HUD has gone, wait and see why."""
        referee = self.referee
        self.look()
        # Until the masks have first shown, the boss's title may be hiding them: play on.
        if referee.full_masks and not self.shows_hud():
            last_frame = observe(self.frame)
            gap = self.wait_for_hud()
            if self.is_in_hall(gap):
                return self.finish(last_frame, referee.has_won(gap))

        reward = referee.judge(self.hud)
        if referee.quiet_steps < STALEMATE_STEPS:
            return Outcome(observe(self.frame), reward, won=None, delay=1)
        if not referee.full_masks:
            self.fail("no masks were seen in a fight")
        self.failures_left = MAX_FAILURES
        return Outcome(observe(self.frame), referee.reward(0, 0, ending=-1), won=False)

    def wait_for_hud(self) -> list[str]:
        """Sit out a death, a win, the pause menu or a flash. Returns the gap: a word for each look.

        The screen was "white"; or the masks were all "empty"; or else they were "hidden".
        """
        gap = []
        while not self.shows_hud():
            if self.is_white():
                gap.append("white")
            elif self.shows_death():
                gap.append("empty")
            else:
                gap.append("hidden")
            if len(gap) * LOOK_SECONDS > PAUSE_SECONDS:
                self.fail("the masks were hidden for an hour")
            self.hold(set(), LOOK_SECONDS)
            self.look()
        while "white" in gap and gap[-1] != "white":  # what follows the white is the next scene
            gap.pop()
        return gap

    def is_in_hall(self, gap: list[str]) -> bool:
        """Whether the HUD has come back in the hall, and not in the same fight."""
        white_seconds = gap.count("white") * LOOK_SECONDS
        was_hurt = self.referee.masks < self.referee.full_masks
        if not was_hurt and white_seconds < FLASH_SECONDS:
            return False
        patience = min(white_seconds, SETTLE_SECONDS)  # a mere flash must not hold the agent up
        if not self.wait_until(self.is_healed_and_alone, patience):
            return False
        if was_hurt or "empty" in gap:  # masks were missing, and only the hall heals so quickly
            return True
        if not self.referee.has_seen_bar():  # nobody has been hit, so nobody has died
            return False
        # To an unhurt knight, a calm between phases looks the same. But there Up opens no menu.
        stayed_calm = not self.wait_until(
            lambda: self.shows_menu() or self.shows_combat(), self.longest_calm, tap="up"
        )
        # The menu gets a moment more, since masks that fade as it opens may pass for a wound.
        return stayed_calm or self.wait_until(self.shows_menu, SETTLE_SECONDS)

    def finish(self, last_frame: np.ndarray, won: bool) -> Outcome:
        """A fight's last outcome. Whatever health the loser was last seen with counts as lost."""
        referee = self.referee
        if won and not referee.has_seen_bar():
            self.fail("a fight was won with no boss bar: install the EnemyHPBar mod")
        self.failures_left = MAX_FAILURES
        self.hitless_fights = 0 if referee.has_seen_bar() else self.hitless_fights + 1
        if self.hitless_fights == HITLESS_FIGHTS and not self.args.practice:
            say("No hit has been seen lately. If some did land, check the bar with --calibrate.")
        if not won:
            return Outcome(last_frame, referee.reward(0, referee.masks, ending=-1), won=False)
        steps_since_last_blow = referee.quiet_steps + 1  # that blow is when the bar vanished,
        if referee.boss >= LOW_BAR:  # unless something covered the bar before
            steps_since_last_blow = min(steps_since_last_blow, VICTORY_STEPS)
        reward = referee.reward(referee.boss, 0, ending=1)
        return Outcome(last_frame, reward, won=True, delay=steps_since_last_blow)

    def fail(self, reason: str) -> NoReturn:
        """Drop the fight. If none has worked yet, or too many fail in a row, end the run."""
        self.failures_left -= 1
        if self.failures_left > 0:
            raise BrokenFight(reason)
        path = self.args.folder / "last_frame.png"
        Image.fromarray(self.frame).save(path)
        raise UsageError(f"{reason}; see {path}, and try --calibrate")

    def hold(self, buttons: set[str], seconds: float = 0) -> None:
        """Have just these buttons down, and wait."""
        self.game.hold(buttons)
        self.game.wait(seconds)

    def wait_until(self, condition: Callable[[], bool], seconds: float, tap: str = "") -> bool:
        """Look until the condition holds, and tap a button meanwhile. False if time runs out."""
        for look in range(1 + round(seconds / LOOK_SECONDS)):
            if look > 0:
                is_time = look % LOOKS_PER_TAP == 3  # not at once: a menu may still be opening
                self.hold({tap} if tap and is_time else set(), LOOK_SECONDS)
            self.look()
            if condition():
                return True
        return False

    def look(self) -> None:
        """Take a new `frame`, and read its `hud`. The questions below are about these two."""
        self.frame = self.game.grab()
        slots = self.referee.full_masks or MAX_MASKS  # scenery beyond them might pass for a mask
        self.hud = read_hud(self.frame, slots, self.args.hud_offset)

    def is_white(self) -> bool:
        """As in a change of scene, or a flash."""
        return shows_loading(self.frame)

    def shows_hud(self) -> bool:
        """Whether the knight can be seen to have a mask."""
        return self.hud.masks > 0 and not self.is_white()

    def shows_menu(self) -> bool:
        """Whether a statue's menu is open."""
        return read_menu(self.frame) is not None

    def shows_combat(self) -> bool:
        """Whether either fighter can be seen to be hurt, or the knight to be dead."""
        is_wounded = 0 < self.hud.masks < self.referee.full_masks
        return self.hud.boss is not None or is_wounded or self.shows_death()

    def shows_death(self) -> bool:
        """Whether the knight's masks are all empty, and not just hidden."""
        return masks_are_empty(self.frame, self.referee.full_masks, self.args.hud_offset)

    def is_healed_and_alone(self) -> bool:
        """As in the hall: all the masks, and no bar."""
        return self.hud.masks == self.referee.full_masks and self.hud.boss is None


def make_env(args: Namespace, stream: int = 0) -> Env:
    """The game to play. For another, return your own Env, seeded by `args.seed` and `stream`.

    Training plays stream 0, and a score comes from stream 1. Change `task_name` too.
    """
    return BossFight(open_game(args, stream), args)


def task_name(args: Namespace) -> str:
    """It names the run's folder, and is stored with each fight, so that tasks are never mixed."""
    return "practice" if args.practice else "hollow-knight"


# ---- Playing and scoring ----

RETRY_SECONDS = 0.25  # after a dropped fight


def play(env: Env, policy: Policy, limit: int = MAX_FIGHT_STEPS) -> Fight | None:
    """One fight of at most `limit` steps, or None if it was dropped."""
    with dropping_broken_fights(env):
        return play_from(env.reset(), env, policy, limit)
    return None  # a BrokenFight cut the block short


def play_from(first_frame: np.ndarray, env: Env, policy: Policy, limit: int) -> Fight:
    """Play a fight that has just begun, and give each reward to the step that earned it."""
    say_once.cache_clear()  # any trouble from here on is news
    policy = copy.copy(policy)  # so that no later fight starts with this one's actions in mind
    frames = [first_frame.copy()] * STACK  # a game may draw each frame over the last
    buttons = []
    rewards = np.zeros(limit)
    steps = limit
    for step in range(limit):
        action = policy(np.stack(frames[-STACK:]))
        env.press(action)
        names = [env.controls[branch][choice] for branch, choice in enumerate(action)]
        buttons.append(" ".join(names).strip())
        outcome = Outcome(*env.outcome())  # so an Env may return a plain tuple
        frames.append(outcome.frame.copy())
        earned_at = max(step - outcome.delay, 0)
        rewards[earned_at] += outcome.reward
        if outcome.won is not None:
            steps = earned_at + 1  # what came after the last blow is no part of the fight
            break
    return Fight(
        frames=np.stack(frames[STACK - 1 : STACK + steps]),  # with the first frame only once
        buttons=np.array(buttons[:steps]),
        rewards=rewards[:steps],
        terminated=outcome.won is not None,
        won=bool(outcome.won),
    )


@contextmanager
def dropping_broken_fights(env: Env) -> Iterator[None]:
    """Report a BrokenFight, and go on. However the block ends, no button stays down."""
    try:
        yield
    except BrokenFight as reason:
        env.hold(set())  # before the wait
        say_once(f"No fight: {reason}.")
        time.sleep(RETRY_SECONDS)
    finally:
        env.hold(set())


@lru_cache(maxsize=1)
def say_once(text: str) -> None:
    """Print, unless it is the same text as last time, which the cache then answers."""
    say(text)


def evaluate(env: Env, policy: Policy, count: int) -> dict[str, float]:
    """Scores over this many fights. One that is dropped is replaced, and counted."""
    wins = []
    returns: list[float] = []
    begun = 0
    while len(returns) < count:
        with dropping_broken_fights(env):
            first_frame = env.reset()
            begun += 1
            fight = play_from(first_frame, env, policy, MAX_FIGHT_STEPS)
            wins.append(fight.won)
            returns.append(fight.rewards.sum())
    return {
        "win_rate": statistics.fmean(wins),
        "eval_return": statistics.fmean(returns),
        "eval_episodes": count,
        "dropped_fights": begun - count,
    }


# ==== Nothing below this line needs reading to change what is above it ====

SCRIPT = "dqn_hollow_knight"
PACKAGES = ["torch", "numpy"]  # whose versions a run records
OWN_FILES = ["fights", "policy.gif", "last_frame.png"]  # beside the RUN_FILES
SAVE_EVERY = 120  # seconds
# A resume may change the first flags, and a run does not keep the others.
MAY_CHANGE = ["total_timesteps", "hours", "eval_episodes"]
MAY_CHANGE += ["window_title", "keys", "masks", "hud_offset"]
THIS_CALL = ["folder", "run_dir", "resume", "evaluate", "device", "render", "capture_video"]
THIS_CALL += ["record", "fights", "calibrate"]
FORMAT_VERSION = 3  # of this script's run folders

# On Linux, malloc hands an update's memory back to the system, and fetching it again can double an
# update's time. Once it has seen a block this large freed, it keeps twice as much in hand.
np.empty(30_000_000, np.uint8)


# ---- Flags, saved policies and stored fights ----

COPIED = "0-"  # begins the name of a fight from --fights, which so sorts before the run's own
TIME_DIGITS = 19  # a fight is named by its time in nanoseconds
MAX_FIGHT_BYTES = 2 * MAX_FIGHT_STEPS * 3 * HEIGHT * WIDTH  # twice the longest fight's frames


def fill_in_flags(args: Namespace) -> Namespace:
    """Give a value to the flags that depend on --practice, and refuse what cannot work."""
    args.total_timesteps = args.total_timesteps or (60_000 if args.practice else 200_000)
    args.eval_episodes = args.eval_episodes or (100 if args.practice else 10)
    is_fresh = not (args.fights or args.evaluate or args.resume)
    if is_fresh and args.total_timesteps <= args.learning_starts:
        raise UsageError("--total-timesteps must pass --learning-starts")
    if (args.render or args.capture_video) and not args.practice:
        raise UsageError("--render and --capture-video need --practice")
    bind_keys(args.keys)  # which refuses a bad one
    if args.evaluate:
        task = task_name(args)
        trained_on = load_if_whole(args.folder / "policy.pt").get("task", task)
        if trained_on != task:
            raise UsageError(f"{args.folder} is a run of {trained_on!r}, not {task!r}")
    for folder in args.fights:
        paths = list(folder.rglob("*.npz"))
        if not paths:
            raise UsageError(f"{folder} holds no fights")
        for path in paths:
            load_fight(path, args)  # which refuses a bad one, before a run has begun
    return args


def without_acts_added_since(run_dir: Path, acts: list[str]) -> list[str]:
    """The acts, less any that a stored run's network has no output for."""
    saved = load_if_whole(run_dir / "policy.pt")
    if not saved:
        return acts
    controls = saved["shape"][0]
    return [act for act in acts if act in controls[-1]]


def load_policy(run_dir: str | Path, controls: Controls | None = None) -> Policy:
    """A run's kept policy. If controls are given, it must have been trained with those."""
    path = Path(run_dir, "policy.pt")
    trained_with, *other_args = load_file(path)["shape"]
    agent = Agent(controls or trained_with, *other_args)
    restore({"policy": agent}, path)
    return AgentPolicy(agent)


def save_fight(folder: Path, fight: Fight, task: str, name: str = "") -> str:
    """Write a fight to the named file, or else to a new one. Returns the file's name."""
    name = name or f"{time.time_ns()}.npz"
    with replacing(folder / name) as file:
        np.savez_compressed(file, task=task, **fight._asdict())
    return name


def load_fight(path: Path, args: Namespace) -> Fight:
    """Read a fight's file, unless it is damaged or is from another task."""
    try:
        with zipfile.ZipFile(path) as archive:  # a small file may unpack to gigabytes
            assert sum(part.file_size for part in archive.infolist()) <= MAX_FIGHT_BYTES
        with np.load(path) as file:
            arrays = [file[name][()] for name in Fight._fields]  # [()] unwraps a single value
            task = file["task"].item()
        fight = Fight(*arrays)
        (steps,) = fight.buttons.shape
        assert fight.frames.dtype == np.uint8
        assert fight.frames.shape == (steps + 1, 3, HEIGHT, WIDTH)
        assert fight.rewards.shape == (steps,) and np.isfinite(fight.rewards).all()
    except Exception as error:  # a damaged file can raise almost anything
        raise UsageError(
            f"{path} is damaged, or is no fight of up to {MAX_FIGHT_STEPS} steps"
        ) from error
    if task != task_name(args):
        raise UsageError(f"{path} is a fight of {task!r}, not {task_name(args)!r}")
    return fight


def refill(replay: ReplayBuffer, args: Namespace, state: State) -> int:
    """Load the run's fights, and any --fights. Returns how many steps are owed their updates."""
    own = args.folder / "fights"
    if args.resume and not own.exists():
        raise UsageError(f"{own}, the replay, is missing: copy it there, or make it to start empty")
    own.mkdir(exist_ok=True)
    for folder in args.fights:
        copy_fights(folder, own)
    for path in sorted(own.glob("*.npz")):
        replay.add(load_fight(path, args))
    if args.resume or args.fights:
        say(f"The stored fights have {replay.added:,} steps.")

    warm_up = 0 if any(own.glob(f"{COPIED}*")) else args.learning_starts  # steps with no updates
    backlog = replay.added - warm_up - state.updates * args.train_frequency
    return max(backlog, 0) if state.updates else backlog  # or a deleted file would stall learning


def copy_fights(source: Path, destination: Path) -> None:
    """Name each copy by its time and content, so that a fight that comes twice is kept once."""
    for path in list(source.rglob("*.npz")):
        content = path.read_bytes()
        played_at = path.stem.removeprefix(COPIED)[:TIME_DIGITS]
        with replacing(destination / f"{COPIED}{played_at}-{zlib.crc32(content)}.npz") as file:
            file.write(content)


# ---- Recording a person ----

KEY_LOOKS = round(STEP_SECONDS / 0.015)  # at the keyboard in a step, so that a short tap is seen
SIDES = {"left", "right"}
DIRECTIONS = {"left", "right", "up", "down"}
ESSENTIAL = {"left", "right", "jump", "attack"}  # next to no fight is played without these
UNBOUND = "unbound-key"  # stands for every key that has no button


class Recorder(BossFight):
    """A BossFight that presses nothing, and notes what the player does."""

    longest_calm = 12  # a player may never open the menu again, and the fight must still be stored
    latest_win = ""  # its file's name, until a menu has shown that the knight is in the hall

    def record(self) -> None:
        """Wait for the player to fight, and store the fight, or say why not."""
        self.failures_left = math.inf  # a person may take any time
        self.down: set[str] = set()  # the buttons at the latest look,
        self.used: set[str] = set()  # at any look,
        self.steps: list[set[str]] = []  # and of each step so far
        fight = play(self, policy=lambda obs: ())  # its buttons are filled in below
        if fight is None:
            return
        # A controller gives no attack. With other keys, such as WASD, a button is missed.
        missed = ESSENTIAL - self.used
        if "attack" in missed or (missed and UNBOUND in self.used):
            keys = " ".join(f"{button}=KEY" for button in sorted(missed))
            say(f"Not stored: some buttons were never seen. Name your keys with --keys {keys}")
            return
        steps = self.steps[: len(fight.rewards)]
        buttons = np.array([" ".join(sorted(step - {UNBOUND})) for step in steps])
        fight = fight._replace(buttons=buttons, recorded=True)
        name = save_fight(self.args.folder, fight, task_name(self.args))
        self.latest_win = name if fight.won else ""
        stored = f"Stored a {'win' if fight.won else 'loss'}"
        count = len(list(self.args.folder.glob("*.npz")))
        say(f"{stored}, as fight {count}. Buttons seen:", *sorted(self.used))

    def open_menu(self) -> None:
        """Wait for the player to open it. Any difficulty will do."""
        looks_with_bar = 0  # in a row, since one reading proves nothing
        self.look()
        while not self.shows_menu():
            looks_with_bar = looks_with_bar + 1 if self.hud.boss else 0
            if self.latest_win and looks_with_bar > 2:
                self.take_back_win()
            self.game.wait(LOOK_SECONDS)
            self.look()
        self.latest_win = ""

    def take_back_win(self) -> None:
        """Store the latest win as unfinished: the boss is back, so only a phase had ended."""
        fight = load_fight(self.args.folder / self.latest_win, self.args)
        fight.rewards[-1] -= self.referee.reward(0, 0, ending=1)  # the phase's bar stays paid for
        unfinished = fight._replace(terminated=False, won=False)
        save_fight(self.args.folder, unfinished, task_name(self.args), self.latest_win)
        self.latest_win = ""
        say("The boss is back, so that fight is now stored as unfinished, and not as a win.")

    def hold(self, buttons: set[str], seconds: float = 0) -> None:
        """Only wait."""
        self.game.wait(seconds)

    def press(self, action: Action) -> None:
        """Watch a step. Its buttons are those that go down, and the directions at half time."""
        buttons = set()
        for look in range(KEY_LOOKS):
            self.game.wait(STEP_SECONDS / KEY_LOOKS)
            before = self.down
            self.down = self.game.pressed()
            self.used |= self.down
            buttons |= self.down - before
            if look == KEY_LOOKS // 2:
                directions = self.down & DIRECTIONS
        if directions:  # a step has one move, so a turn in its second half is left to the next
            buttons = (buttons - SIDES) | directions
        if "jump" in self.down - buttons:  # it was pressed in an earlier step, and is still down
            self.steps[-1] = (self.steps[-1] - {"jump"}) | {"long-jump"}
            buttons.add("long-jump")
        self.steps.append(buttons)


# ---- Reading the screen. Positions are those of 1280x720, whatever its size ----

SCREEN_WIDTH = 1280
SCREEN_HEIGHT = 720
MASK_X = 190.5 + 38.85 * np.arange(MAX_MASKS)  # the middle of each mask
FOREHEAD_Y = 69
EYES_Y = 78
BAR_X = np.arange(320, 960)
BAR_Y = 693
STOCK_RED = np.linspace((96, 0, 5), (54, 12, 28), len(BAR_X))  # the bar's colour, by column
MENU_LINES_Y = [328, 402, 476]  # the middle of the arrow, at each line of the difficulty menu


def pixels(frame: np.ndarray, xs: ArrayLike, ys: ArrayLike) -> np.ndarray:
    """The colours on a grid of positions: (3, len(ys), len(xs))."""
    height, width, _ = frame.shape
    rows = ((np.ravel(ys) + 0.5) * height / SCREEN_HEIGHT).astype(int)
    columns = ((np.ravel(xs) + 0.5) * width / SCREEN_WIDTH).astype(int)
    return frame[rows].transpose(2, 0, 1).take(columns, axis=2).astype(np.float32)


def foreheads(frame: np.ndarray, total_masks: int, offset: Sequence[int]) -> np.ndarray:
    """The mean colour of a patch on each mask: (3, total_masks)."""
    dx, dy = offset
    around = np.arange(-3, 4)
    patches = pixels(frame, MASK_X[:total_masks, None] + dx + around, FOREHEAD_Y + dy + around)
    return patches.reshape(3, len(around), total_masks, -1).mean(axis=(1, 3))


def masks_are_empty(frame: np.ndarray, total_masks: int, offset: Sequence[int]) -> bool:
    """Whether every mask is dark, as after a death. Where they are hidden, the scenery shows."""
    return foreheads(frame, total_masks, offset).max() < 70  # an empty one is navy, up to 50


def read_hud(frame: np.ndarray, total_masks: int, offset: Sequence[int] = (0, 0)) -> Hud:
    """Both fighters' health. A full mask is bright, has little hue, and has dark eyes."""
    colour = foreheads(frame, total_masks, offset)
    paleness = colour.min(axis=0) - np.ptp(colour, axis=0)
    dx, dy = offset
    eye_rows = pixels(frame, MASK_X[:total_masks, None] + dx + np.arange(-12, 13), EYES_Y + dy)
    eyes = eye_rows.reshape(3, total_masks, -1).min(axis=(0, 2))  # the darkest point of each mask
    # A flash lightens everything, so a forehead must also be well on the way from eyes to white.
    is_full = paleness > np.maximum(100, eyes + 0.28 * (255 - eyes))
    masks = int(is_full.cumprod().sum())  # up to the first that is not full
    return Hud(masks, read_bar(frame))


def read_bar(frame: np.ndarray) -> float | None:
    """The filled share of the boss's bar, in either of its skins, or None if there is no bar."""
    rows = pixels(frame, BAR_X, BAR_Y + np.array([0, -10, -3, 2]))  # (3, 4, columns)
    brightest = rows[:, 0].max(axis=0)

    # The stock skin is red, and then dims what is behind it. A red floor is red above it too.
    red, red_above = np.abs(rows[:, :2] - STOCK_RED.T[:, None]).max(axis=0) < 11  # of 255
    filled = filled_columns(full=red, empty=~red & (brightest < 140))  # white, halved, is less
    if filled and red_above[:filled].mean() < 0.5:
        return filled / len(BAR_X)

    # The other skin is black, and then a white box up to its end, which a white speck is not.
    white, white_above, white_top, white_bottom = rows.min(axis=0) > 200
    filled = filled_columns(full=brightest < 30, empty=white)  # 30 is all but black
    box = (white_top & white_bottom & ~white_above)[filled:-4]  # the last columns are blurred
    if filled and box.sum() > 0.9 * len(box):
        return filled / len(BAR_X)
    return None


def filled_columns(full: np.ndarray, empty: np.ndarray) -> int:
    """Where a line of pixels turns from full to empty, or 0 if it is no such line."""
    lead = np.cumsum(full.astype(int) - empty)  # it peaks where the full part ends
    edge = int(lead.argmax()) + 1
    full_before = full[:edge].sum()
    known_after = (full | empty)[edge:].sum()
    is_clean = full_before + known_after >= 0.95 * len(full)  # sparks may hide the rest
    return edge if is_clean and full_before >= max(2, edge / 2) else 0


def read_menu(frame: np.ndarray) -> int | None:
    """The chosen line of the difficulty menu, counted from 0, or None if the menu is not open."""
    for top in 130, 528:  # the menu is known by the white scrolls above and below it
        white, black = white_and_black(frame, left=740, top=top, width=170, height=40)
        if not 0.08 < white < 0.4 or black < 0.5:  # thin lines, on black
            return None
    _, black = white_and_black(frame, left=940, top=294, width=160, height=216)
    if black < 0.8 or read_bar(frame):  # nothing is drawn between the names and the arrow
        return None
    for line, y in enumerate(MENU_LINES_Y):
        white, _ = white_and_black(frame, left=1100, top=y - 20, width=46, height=40)  # around it
        if white > 0.03:
            return line
    return 0


def white_and_black(
    frame: np.ndarray, left: int, top: int, width: int, height: int
) -> tuple[float, float]:
    """The shares of a rectangle that are nearly white and nearly black."""
    grey = pixels(frame, range(left, left + width, 2), range(top, top + height, 2)).min(axis=0)
    return (grey > 170).mean(), (grey < 60).mean()  # of 255


def shows_loading(frame: np.ndarray) -> bool:
    """Whether the screen is nearly white, as it is between scenes and in some flashes."""
    grid = pixels(frame, range(0, SCREEN_WIDTH, 40), range(0, SCREEN_HEIGHT, 40))
    return (grid > 150).mean() > 0.9  # nine tenths of it are bright


def observe(frame: np.ndarray) -> np.ndarray:
    """An RGB frame of any size as the agent gets it: (3, HEIGHT, WIDTH) uint8."""
    stride = max(frame.shape[0] // (3 * HEIGHT), 1)  # for speed, skip most of a large frame
    picture = Image.fromarray(frame[::stride, ::stride])
    small = picture.resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR, reducing_gap=1)
    return np.asarray(small).transpose(2, 0, 1)


def calibrate(args: Namespace) -> None:
    """Read a screenshot or the game's window, and draw what was found in calibration.png."""
    if Path(args.calibrate).name == "calibration.png":
        raise UsageError("rename calibration.png, which is the output")
    if args.calibrate:
        frame = np.asarray(Image.open(args.calibrate).convert("RGB"))
        height = round(frame.shape[1] * SCREEN_HEIGHT / SCREEN_WIDTH)
        frame = frame[-height:]  # without any title bar
    else:
        say("Click on the game within 5 s.")
        time.sleep(5)
        frame = open_game(args).grab()
    hud = read_hud(frame, MAX_MASKS, args.hud_offset)
    draw_calibration(frame, hud, args).save("calibration.png")
    say(f"Masks: {hud.masks} of {args.masks}. Boss bar: {hud.boss}. See calibration.png")
    is_wounded_in_fight = hud.boss and 0 < hud.masks < args.masks
    if hud.masks != args.masks and not is_wounded_in_fight:
        advice = "if the screen shows another number, check its Screen Scale and --hud-offset"
        raise UsageError(f"{hud.masks} full masks were read, not --masks {args.masks}: {advice}")


def draw_calibration(frame: np.ndarray, hud: Hud, args: Namespace) -> Image.Image:
    """The screen, with a dot where each mask is read, and below it the agent's view, enlarged."""
    size = SCREEN_WIDTH, SCREEN_HEIGHT
    screen = Image.fromarray(frame).resize(size)
    pen = ImageDraw.Draw(screen)
    dx, dy = args.hud_offset
    for slot, x in enumerate(MASK_X[: args.masks]):
        pen.circle((x + dx, FOREHEAD_Y + dy), radius=4, fill="lime" if slot < hud.masks else "red")
    view = Image.fromarray(observe(frame).transpose(1, 2, 0))
    view = ImageOps.expand(ImageOps.crop(view, SHIFT), SHIFT)  # black where the crop leaves it out
    both = screen.crop((0, 0, SCREEN_WIDTH, 2 * SCREEN_HEIGHT))
    both.paste(view.resize(size, Image.Resampling.NEAREST), (0, SCREEN_HEIGHT))
    return both


# ---- The real game's window and keys ----

# The keys that may be bound, by pydirectinput's names, with X11's numbers for them.
KEYSYMS = {key: ord(key) for key in "abcdefghijklmnopqrstuvwxyz0123456789,./;'"}
KEYSYMS |= {"left": 0xFF51, "up": 0xFF52, "right": 0xFF53, "down": 0xFF54, "space": 0x20}
KEYSYMS |= {"tab": 0xFF09, "enter": 0xFF0D, "shift": 0xFFE1, "ctrl": 0xFFE3, "alt": 0xFFE9}
X11_KEY_PRESS = 2
X11_KEY_RELEASE = 3
WINDOWS_ARROWS = {"left": 37, "up": 38, "right": 39, "down": 40}  # their virtual keys
LONGEST_CATCH_UP = 0.04  # seconds of lateness that the next wait makes up for

Area = tuple[int, int, int, int]  # left, top, width and height, in the screen's pixels


def bind_keys(changes: list[str]) -> dict[str, str]:
    """KEYS, with changes such as "jump=space"."""
    keys = dict(KEYS)
    for change in changes:
        button, _, key = change.partition("=")
        if button not in KEYS or key not in KEYSYMS:
            raise UsageError(f"--keys {change}: give one of {[*KEYS]}, = and one of {[*KEYSYMS]}")
        keys[button] = key
    if len(set(keys.values())) < len(keys):
        raise UsageError(f"--keys: each button needs a key of its own, but they have {keys}")
    return keys


class X11Desktop:
    """The focus, the pointer and the keyboard, on Linux."""

    def __init__(self) -> None:
        if os.environ.get("WAYLAND_DISPLAY") or not os.environ.get("DISPLAY"):
            raise UsageError("the game needs Windows or X11: try --practice")
        from Xlib import display, error

        self.window_closed = error.XError
        self.display = display.Display()
        self.root = self.display.screen().root

    def focused_area(self, title: str) -> Area | None:
        """The inside of the window that has the focus, if it has this title."""
        window = self.display.get_input_focus().focus
        with suppress(self.window_closed):
            while not isinstance(window, int):  # the focus may be on a child; 0 is above the root
                name = window.get_full_property(self.display.get_atom("_NET_WM_NAME"), 0)
                if name and name.value == title.encode():
                    size = window.get_geometry()
                    corner = self.root.translate_coords(window, 0, 0)
                    return corner.x, corner.y, size.width, size.height
                window = window.query_tree().parent
        return None

    def pointer(self) -> tuple[int, int]:
        """Its x and y on the screen."""
        pointer = self.root.query_pointer()
        return pointer.root_x, pointer.root_y

    def press(self, key: str, down: bool) -> None:
        """Press a key, or release it."""
        code = self.display.keysym_to_keycode(KEYSYMS[key])
        self.display.xtest_fake_input(X11_KEY_PRESS if down else X11_KEY_RELEASE, code)
        self.display.sync()

    def keys_down(self) -> set[str]:
        """Those of KEYSYMS that are down now."""
        is_down = np.unpackbits(np.uint8(self.display.query_keymap()), bitorder="little")
        return {key for key in KEYSYMS if is_down[self.display.keysym_to_keycode(KEYSYMS[key])]}


class WindowsDesktop:
    """The focus, the pointer and the keyboard, on Windows."""

    def __init__(self) -> None:
        import pydirectinput

        pydirectinput.PAUSE = 0  # or else it sleeps 100 ms for each key
        pydirectinput.FAILSAFE = False  # its own would leave keys down; `Window` has one
        self.input = pydirectinput
        self.pointer = pydirectinput.position
        self.user32 = ctypes.windll.user32  # type: ignore[attr-defined]

    def focused_area(self, title: str) -> Area | None:
        """The inside of the window that has the focus, if it has this title."""
        window = self.user32.GetForegroundWindow()
        name = ctypes.create_unicode_buffer(256)
        self.user32.GetWindowTextW(window, name, len(name))
        area = (ctypes.c_long * 4)()  # a RECT
        self.user32.GetClientRect(window, area)  # gives 0, 0, width, height
        self.user32.ClientToScreen(window, area)  # moves only the first two
        return tuple(area) if name.value == title else None

    def press(self, key: str, down: bool) -> None:
        """Press a key, or release it."""
        send = self.input.keyDown if down else self.input.keyUp
        send(key)

    def keys_down(self) -> set[str]:
        """Those of KEYSYMS that are down now."""
        down = set()
        for key in KEYSYMS:
            # From a scan code to a virtual key. For an arrow, that would give the keypad's.
            code = self.user32.MapVirtualKeyW(self.input.KEYBOARD_MAPPING[key], 1)
            if self.user32.GetAsyncKeyState(WINDOWS_ARROWS.get(key, code)) & 0x8000:  # the top bit
                down.add(key)
        return down


class Window:
    """A game's 16:9 window. Unless it has the focus, using it raises Paused."""

    def __init__(self, title: str, keys: dict[str, str]) -> None:
        self.desktop = WindowsDesktop() if sys.platform == "win32" else X11Desktop()
        self.screen = mss.MSS()  # before any area is read, since this undoes Windows' scaling
        self.title = title
        self.keys = keys  # the key for each button
        self.held: set[str] = set()
        self.due = 0.0  # when the latest wait was to end

    def check_focus(self) -> tuple[int, int, int, int]:
        """The window's left, top, right and bottom, provided that it has the focus."""
        left, top, width, height = self.desktop.focused_area(self.title) or (0, 0, 0, 1)
        # The game's folder has the same title, but another shape.
        if not math.isclose(width / max(height, 1), 16 / 9, rel_tol=0.01):
            raise Paused(f"click on a 16:9 window called {self.title}")
        if self.desktop.pointer() == (0, 0):  # the corner that stops a run, as Ctrl-C does
            raise SystemExit(SIGNAL_STATUS + signal.SIGINT)
        return left, top, left + width, top + height

    def grab(self) -> np.ndarray:
        """What the window shows: (height, width, 3) uint8 RGB."""
        try:
            return np.asarray(self.screen.grab(self.check_focus()))[..., 2::-1]  # from BGRA
        except mss.ScreenShotError as error:
            # A capture that has failed may go on failing, so close it and open another.
            with suppress(mss.ScreenShotError), self.screen:
                self.screen = mss.MSS()
            raise Paused("the capture failed; is the window off the screen?") from error

    def hold(self, buttons: set[str]) -> None:
        """Have just these buttons down. Releasing them all works even without the focus."""
        if buttons:
            self.check_focus()
        elif isinstance(sys.exception(), SystemExit):
            self.desktop = type(self.desktop)()  # a signal may have cut an X11 request in half
        changes = self.held ^ buttons
        self.held = self.held | buttons  # all that may be down, should a signal break in
        for button in sorted(changes, reverse=True):  # so "up" and "down" go before "attack"
            self.desktop.press(self.keys[button], down=button in buttons)
        self.held = buttons

    def pressed(self) -> set[str]:
        """The buttons that the player has down, with UNBOUND if any other key is down too."""
        self.check_focus()
        buttons = {key: button for button, key in self.keys.items()}
        return {buttons.get(key, UNBOUND) for key in self.desktop.keys_down()}

    def wait(self, seconds: float) -> None:
        """Count from the end of the last wait, so that the work in between slows no step."""
        now = time.perf_counter()
        if now - self.due > LONGEST_CATCH_UP:
            self.due = now
        self.due += seconds
        time.sleep(max(self.due - now, 0))


# ---- The practice arena. Lengths are in the pixels of 1280x720, and y is above the floor ----

TICK = 0.015  # seconds
ZOOM = 0.3  # it is drawn this much smaller,
ARENA_WIDTH = 384  # which gives this size
ARENA_HEIGHT = 216
FLOOR = 620  # down from the top of the screen
LEFT_WALL = 100
RIGHT_WALL = 1180
GRAVITY = 2400
WALK_SPEED = 350
JUMP_SPEED = 1050
CHARGE_SPEED = 800
BALL_SPEED = 600
LEAP_SECONDS = 0.9
BLADE_LENGTH = 150
SLASH_SECONDS = 0.3  # from one slash to the next
BLADE_SECONDS = 0.2  # for which a slash is drawn
BLINK_SECONDS = 0.06  # for which a hit or a wound flashes
SAFE_SECONDS = 1  # after a wound
BOSS_HEALTH = 42  # in hits
BLOWS = [1, 2, MAX_MASKS]  # the masks that a touch costs, on each difficulty

Colour = tuple[int, int, int]
WHITE = (240, 240, 245)
BLACK = (10, 10, 15)
CYAN = (120, 240, 230)
POSES = {  # the boss's width, height and colour
    "rest": (110, 120, (200, 110, 60)),
    "crouch": (150, 70, (255, 200, 70)),  # before it charges
    "rear": (80, 190, (240, 130, 210)),  # before it leaps
    "swell": (140, 140, CYAN),  # before it rolls a ball
    "slam": (230, 60, (240, 130, 210)),  # as it lands
}


@dataclass
class Body:
    """A box, placed by the middle of its bottom edge, and its speed in pixels a second."""

    x: float
    y: float
    width: float
    height: float
    vx: float = 0
    vy: float = 0

    def move(self) -> None:
        """Go on for a tick. The walls and the floor stop it."""
        self.x = min(max(self.x + self.vx * TICK, LEFT_WALL), RIGHT_WALL)
        self.y = max(self.y + self.vy * TICK, 0)
        self.vy = self.vy - GRAVITY * TICK if self.y else 0

    def touches(self, other: Body) -> bool:
        """Whether the two boxes overlap."""
        is_near = abs(self.x - other.x) < (self.width + other.width) / 2
        return is_near and -self.height < self.y - other.y < other.height


def ticks(seconds: float) -> range:
    """A script is a generator that yields once a tick, so `yield from ticks(1)` waits a second."""
    return range(round(seconds / TICK))


class Duel:
    """The rules of one practice fight."""

    def __init__(self, rng: np.random.Generator, masks: int) -> None:
        self.rng = rng
        self.masks = masks
        self.line = 0  # of the difficulty menu, which sets the cost of a touch
        self.health = BOSS_HEALTH
        self.knight = Body(x=rng.uniform(200, 500), y=0, width=40, height=70)
        self.facing = 1  # 1 is right, and -1 left
        self.boss = Body(x=rng.uniform(800, 1100), y=0, width=110, height=120)
        self.balls: list[Body] = []
        self.pose = "rest"
        self.script = self.run_boss()
        self.since = {"slash": math.inf, "hit": math.inf, "hurt": math.inf}  # in seconds

    def tick(self, held: set[str], tapped: set[str]) -> None:
        """Go on for a tick, with these buttons down, of which the tapped ones are new."""
        for event in self.since:
            self.since[event] += TICK
        self.move_knight(held, tapped)
        next(self.script)
        for body in self.boss, *self.balls:
            body.move()
        self.balls = [ball for ball in self.balls if LEFT_WALL < ball.x < RIGHT_WALL]
        is_touched = any(self.knight.touches(body) for body in [self.boss, *self.balls])
        if is_touched and self.health and self.since["hurt"] > SAFE_SECONDS:
            self.masks = max(self.masks - BLOWS[self.line], 0)
            self.since["hurt"] = 0

    def move_knight(self, held: set[str], tapped: set[str]) -> None:
        """Walk, jump and slash."""
        knight = self.knight
        direction = ("right" in held) - ("left" in held)
        self.facing = direction or self.facing
        knight.vx = WALK_SPEED * direction
        if "jump" in tapped and knight.y == 0:
            knight.vy = JUMP_SPEED
        if "jump" not in held:  # letting go cuts a jump short
            knight.vy = min(knight.vy, 200)
        knight.move()
        if "attack" in tapped and self.since["slash"] > SLASH_SECONDS:
            middle = knight.x + self.facing * BLADE_LENGTH / 2
            self.blade = Body(middle, knight.y + 15, BLADE_LENGTH, height=40)  # at its waist
            self.since["slash"] = 0
            if self.blade.touches(self.boss):
                self.health -= 1
                self.since["hit"] = 0

    def stand(self, pose: str, seconds: float) -> range:
        """Stop the boss in a pose. Returns the ticks for which to hold it."""
        self.pose = pose
        self.boss.vx = 0
        self.boss.width, self.boss.height, _ = POSES[pose]
        return ticks(seconds)

    def run_boss(self) -> Iterator[object]:
        """The boss's script: it warns of an attack, makes it, and rests."""
        while True:
            yield from self.stand(["crouch", "rear", "swell"][self.rng.integers(3)], 0.6)
            gap = self.knight.x - self.boss.x
            if self.pose == "crouch":
                self.boss.vx = math.copysign(CHARGE_SPEED, gap)
                yield from ticks((abs(gap) + 250) / CHARGE_SPEED)  # to well past the knight
            elif self.pose == "rear":
                self.boss.vx = gap / LEAP_SECONDS
                self.boss.vy = GRAVITY * LEAP_SECONDS / 2
                yield from ticks(LEAP_SECONDS)
                yield from self.stand("slam", 0.2)
            else:
                speed = math.copysign(BALL_SPEED, gap)
                self.balls = [Body(self.boss.x, y=0, width=60, height=60, vx=speed)]
            yield from self.stand("rest", self.rng.uniform(0.6, 1.0))


@cache
def ellipse(rows: int, columns: int) -> tuple[np.ndarray, ...]:
    """The row and the column of each pixel in an ellipse of this size."""
    y, x = np.ogrid[0.5:rows, 0.5:columns]  # the middles of the pixels in its box
    down = 2 * y / rows - 1  # from -1 to 1
    across = 2 * x / columns - 1
    return np.nonzero(down**2 + across**2 <= 1)


def paint(frame: np.ndarray, body: Body, colour: Colour, gaze: float = 0) -> None:
    """Draw a body as an ellipse. With a gaze, it has an eye on the side of that sign."""
    ys, xs = ellipse(round(body.height * ZOOM), round(body.width * ZOOM))
    top = round((FLOOR - body.y - body.height) * ZOOM)
    left = round((body.x - body.width / 2) * ZOOM)
    frame[top + ys, np.clip(left + xs, 0, frame.shape[1] - 1)] = colour
    if gaze:
        eye_x = body.x + math.copysign(body.width / 4, gaze)  # halfway to its edge
        eye_y = body.y + body.height * 2 / 3 - 10  # centred two thirds of the way up
        paint(frame, Body(eye_x, eye_y, width=16, height=20), BLACK)


@cache
def scenery(scene: str, masks: int, total_masks: int, line: int = 0) -> np.ndarray:
    """A scene without the fighters. Its masks and its menu are where the real game has them."""
    if scene == "loading":
        return np.full((ARENA_HEIGHT, ARENA_WIDTH, 3), 235, np.uint8)
    rng = np.random.default_rng(0)
    blotches = Image.fromarray(rng.integers(25, 75, (9, 40), np.uint8))
    grain = rng.integers(12, size=(ARENA_HEIGHT, ARENA_WIDTH))
    rock = np.asarray(blotches.resize((ARENA_WIDTH, ARENA_HEIGHT))) + grain
    frame = (rock[..., None] * [0.8, 1.0, 1.4]).astype(np.uint8)  # tinted blue
    for x, depth in rng.uniform((0, 140), (SCREEN_WIDTH, 560), (30, 2)):  # thirty crystals
        paint(frame, Body(x, FLOOR - depth - 7, width=14, height=14), (110, 140, 160))
    frame[round(FLOOR * ZOOM) :] //= 2
    if scene == "menu":
        frame //= 3
        for y in 464, 66:  # the two scrolls
            paint(frame, Body(825, y, width=170, height=12), WHITE)
        paint(frame, Body(1122, FLOOR - MENU_LINES_Y[line] - 6, 28, 12), WHITE)  # the arrow
    for slot, x in enumerate(MASK_X[:total_masks]):
        paint(frame, Body(x, 532, width=26, height=30), WHITE if slot < masks else (28, 28, 50))
        paint(frame, Body(x, 536.5, width=14, height=7), BLACK)  # its eyes
    return frame


class Arena:
    """A small game with the real one's scenes. It stands in for a `Window`."""

    def __init__(self, seed: list[int], masks: int, spectator: Spectator | None = None) -> None:
        self.rng = np.random.default_rng(seed)
        self.masks = masks
        self.spectator = spectator  # it is called on every second tick
        self.held: set[str] = set()
        self.held_before: set[str] = set()  # at the last tick
        self.tapped: set[str] = set()  # what has gone down since then
        self.ticks = 0
        self.scene = "hall"
        self.duel = Duel(self.rng, masks)
        self.script = self.run_scenes()

    def hold(self, buttons: set[str]) -> None:
        """Have just these buttons down."""
        self.held = buttons

    def pressed(self) -> set[str]:
        """The buttons that are down."""
        return self.held

    def wait(self, seconds: float) -> None:
        """Let the game run. It stands still at all other times."""
        for _ in ticks(seconds):
            self.tapped = self.held - self.held_before
            next(self.script)
            self.held_before = self.held
            self.ticks += 1
            if self.spectator and self.ticks % 2:
                self.spectator(self)

    def run_scenes(self) -> Iterator[object]:
        """The game's script: the hall, the menu, a fight, and back to the hall."""
        while True:
            yield from self.show("hall", 0.3)
            while "up" not in self.tapped:
                yield None
            yield from self.show("menu", 0.3)
            while "jump" not in self.tapped:
                move = ("down" in self.tapped) - ("up" in self.tapped)
                self.duel.line = min(max(self.duel.line + move, 0), 2)
                yield None
            yield from self.show("loading", 1)
            self.scene = "fight"
            while self.duel.masks and self.duel.health:
                self.duel.tick(self.held, self.tapped)
                yield None
            self.duel.since = dict.fromkeys(self.duel.since, math.inf)  # so no flash stays on
            yield from ticks(1.5)
            self.duel = Duel(self.rng, self.masks)
            yield from self.show("loading", 0.5)

    def show(self, scene: str, seconds: float) -> range:
        """Change the scene. Returns the ticks for which it ignores the buttons."""
        self.scene = scene
        return ticks(seconds)

    def grab(self) -> np.ndarray:
        """What the game shows: (ARENA_HEIGHT, ARENA_WIDTH, 3) uint8 RGB."""
        duel = self.duel
        frame = scenery(self.scene, duel.masks, self.masks, duel.line).copy()
        if self.scene == "fight":
            self.paint_fight(frame, duel)
        if 0 < duel.health < BOSS_HEALTH:  # as in the game, there is no bar when full or empty
            bar = frame[206:212, 96:288]
            bar //= 2
            filled = round(bar.shape[1] * duel.health / BOSS_HEALTH)
            bar[:, :filled] = STOCK_RED[np.arange(filled) * 10 // 3]  # undoing ZOOM
        if duel.since["hurt"] < BLINK_SECONDS:
            frame += (255 - frame) // 3  # a third of the way to white
        return frame

    def paint_fight(self, frame: np.ndarray, duel: Duel) -> None:
        """Draw the boss, its balls, the blade and the knight."""
        if duel.health:
            _, _, colour = POSES[duel.pose]
            if duel.since["hit"] < BLINK_SECONDS:
                colour = WHITE
            paint(frame, duel.boss, colour, gaze=duel.knight.x - duel.boss.x or 1)
        for ball in duel.balls:
            paint(frame, ball, CYAN)
        if duel.since["slash"] < BLADE_SECONDS:
            paint(frame, duel.blade, (150, 170, 210))
        colour = (190, 170, 190) if duel.since["hurt"] < SAFE_SECONDS else WHITE
        paint(frame, duel.knight, colour, gaze=duel.facing)


Spectator = Callable[[Arena], None]
PYGAME_NAMES = {"enter": "return", "shift": "left shift", "ctrl": "left ctrl", "alt": "left alt"}


def open_viewer(args: Namespace) -> Spectator:
    """A window that shows an arena at its true speed. With --record, you play in it."""
    import pygame

    screen = pygame.display.set_mode((3 * ARENA_WIDTH, 3 * ARENA_HEIGHT))
    clock = pygame.time.Clock()
    codes = {}
    for button, key in bind_keys(args.keys).items():
        codes[button] = pygame.key.key_code(PYGAME_NAMES.get(key, key))

    def show(arena: Arena) -> None:
        """Pass the keys on, draw, and wait until two ticks have really passed."""
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise SystemExit(SIGNAL_STATUS + signal.SIGINT)
        if args.record:
            is_down = pygame.key.get_pressed()
            arena.hold({button for button, code in codes.items() if is_down[code]})
        picture = pygame.surfarray.make_surface(arena.grab().swapaxes(0, 1))
        pygame.transform.scale(picture.convert(), screen.get_size(), screen)
        pygame.display.flip()
        clock.tick(1 / (2 * TICK))

    return show


def film(args: Namespace, policy: Policy) -> None:
    """Write a practice fight to policy.gif."""
    frames = []
    arena = Arena([args.seed, 2], args.masks, spectator=lambda arena: frames.append(arena.grab()))
    play(BossFight(arena, args), policy)
    first, *rest = map(Image.fromarray, frames[::2])  # every fourth tick, which is 60 ms
    first.save(args.folder / "policy.gif", save_all=True, append_images=rest, duration=60, loop=0)


def open_game(args: Namespace, stream: int = 0) -> Window | Arena:
    """The real game, or the practice arena. There, each stream of a seed has other fights."""
    for choice in MOVES + ACTS[args.actions]:  # in practice too, which presses no real key
        for button in set(choice.split()) - JUMPS:
            if KEYS.get(button) not in KEYSYMS:
                raise UsageError(f"the button {button!r} needs a key in KEYS: one of {[*KEYSYMS]}")
    if not args.practice:
        return Window(args.window_title, bind_keys(args.keys))
    viewer = open_viewer(args) if args.render or args.record else None
    return Arena([args.seed, stream], args.masks, viewer)


def record(args: Namespace) -> None:
    """Store the player's fights, until Ctrl-C."""
    args.folder = args.record
    recorder = Recorder(open_game(args, stream=time.time_ns()), args)
    args.folder.mkdir(parents=True, exist_ok=True)
    keys = [f"{button}={key}" for button, key in bind_keys(args.keys).items()]
    say("Up, then jump, starts a fight. The keys are", *keys)
    while True:
        recorder.record()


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
    """Calibrate or record; or else train and score, or only score, and print the results."""
    gc.set_threshold(100_000)  # searching torch's many objects for garbage costs seconds
    args = parse_args(argv)
    torch.set_num_threads(1)  # the other cores are the game's
    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    if args.calibrate is not None:  # it is "" for the game's own window
        return calibrate(args)
    if args.record:
        return record(args)

    env = make_env(args, stream=1 if args.evaluate else 0)
    with ExitStack() if args.evaluate else locked(args.folder):
        totals = {}
        if not args.evaluate:
            totals = train(args, env)
            env = make_env(args, stream=1)  # fights that training has not met
        policy = load_policy(args.folder, env.controls)
        results = evaluate(env, policy, args.eval_episodes) | totals
        if totals and not (args.folder / "results.json").exists():  # or else a resume took no step
            save_file(args.folder / "results.json", results)
    for name, value in results.items():
        say(f"{name:<20}{value:>12,.6g}")
    say(f"Run folder: {args.folder}")
    if args.capture_video:
        film(args, policy)


if __name__ == "__main__":
    main([] if IN_NOTEBOOK else None)
