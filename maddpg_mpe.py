# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.10", "mpe2>=1.1", "matplotlib", "filelock>=3.30", "tqdm"]
# ///
"""MADDPG, for the particle world and for other games in which all the agents act at once.

    python maddpg_mpe.py --run-dir runs/tag
    python maddpg_mpe.py --evaluate runs/tag --capture-video
    python maddpg_mpe.py --env-id my_game:parallel_env

Papers: MADDPG (Lowe et al. 2017), and critics that pool over agents (Liu et al. 2019).

Agents are an axis: arrays are (batch, agents, features), padded with zeros to the widest agent.
An agent's place on that axis is its seat. The learners are one team, and opponents, which do not
learn, fill any other seats. Many copies of the game are stepped together. Now and then a check
plays a few episodes without exploring, and the checks choose which policy is kept and scored.

Unlike the paper, it standardises observations, scales rewards, lets the targets follow fast,
starts with random actions, and has a loss of its own for discrete actions.

To change it, start at `mlp` for the networks, `td_target` or `actor_loss` for the losses, or
`make_env` for the game. `train` ties them together.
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
import pkgutil
import random
import re
import shlex
import shutil
import signal
import sys
import threading
import time
import traceback
from argparse import Namespace
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple, TextIO

import gymnasium as gym
import numpy as np
import torch
from filelock import FileLock, Timeout
from mpe2.all_modules import mpe_environments
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import BaseParallelWrapper, conversions
from PIL import Image
from torch import Tensor, nn
from torch.optim import Optimizer
from tqdm import tqdm

LAST_RATE = 0.05  # the learning rates fall to this share of their first values
LOGIT_PENALTY = 1e-3  # on the actors' squared outputs, as in the paper's code, lest tanh saturate
LARGEST_INPUT = 5.0  # a standardised observation is clipped at this many deviations
FIT_EVERY = 200  # updates between looks at the size of the rewards
REFIT_GROWTH = 30  # the rewards' unit is measured again if it has grown this many times
# A discount can be read as a chance to go on. The horizon is then 1 / the chance to stop.
LEAST_STOP = 1e-3  # that chance is raised to at least this, so that nothing divides by 0
# Critics start too high by a margin, called the hope: a unit for each step of the horizon.
HOPE_STOP = 0.12  # the hope is at most 1 / this units
OFFSET_TRIALS = 5  # random episodes that must be equally long for an offset to be taken off
CHECK_SHARE = 0.2  # a check plays at least this share of --check-every steps
TIE = 1e-9  # returns that are closer than this differ only by rounding
TEST_SEED = 2**31  # training draws its seeds below this, and the final score from it upwards

# For discrete actions alone:
TEMPERATURE = 0.5  # of the softmax that actors copy in a warm-up, in deviations of the values
BLIND_SHARE = 0.2  # times --exploration-noise, the chance that an agent explores at random
CRITIC_PASSES = 2  # each option needs a critic's pass, so rows are cut to cost this many batches
# The warm-up is an early phase with a lower gamma and another loss: see `warm_up_left`.
WARM_UP = [0.4, 0.8]  # it fades out between these shares of the budget
WARM_UP_GAMMA = 0.9  # the discount during it. With a --gamma no higher, there is none
RARE = 0.05  # nor is there one unless rewards come in less than this share of the first steps
BARRED = -1e30  # the logit of an illegal option. With -inf, an agent that has none would get NaN


def parse_args(argv: list[str] | None = None) -> Namespace:
    """This script's flags. `parse_run` adds those of every run, such as --seed and --resume."""
    parser = argparse.ArgumentParser(description=__doc__)
    count = number(int, 1)
    share = number(float, 0, 1)
    positive = number(float, 1e-12)

    flag = parser.add_argument_group("the game").add_argument
    flag("--env-id", default="simple_tag", help="an mpe2 task, module:function or module:GymID")
    flag("--env-kwargs", action=Keywords, nargs="+", default={}, help="KEY=VALUE, for the game")
    flag("--team", nargs="+", metavar="PREFIX", help="how the names of the learners start")
    flag("--opponent", default="random", help="who plays the rest: random, learning, or runs/X")
    flag("--max-episode-steps", type=count, default=10_000, help="cut an episode at this step")
    flag("--max-inputs", type=count, help="thin a larger observation out to this many numbers")
    flag("--render", action="store_true", help="show the final policy in a window")
    flag("--capture-video", action="store_true", help="write episodes of it to policy.gif")

    flag = parser.add_argument_group("the networks").add_argument
    watches = "whom a critic watches: all the agents, or only its own, which is DDPG"
    flag("--critic", choices=["central", "local"], default="central", help=watches)
    flag("--share-weights", action="store_true", help="agents that are alike share their networks")
    flag("--hidden-size", type=count, default=64, help="width of both hidden layers")

    flag = parser.add_argument_group("learning").add_argument
    flag("--team-reward", action="store_true", help="each learns from the learners' mean reward")
    flag("--learning-rate", type=positive, default=0.008, help="the critics' rate at step 0")
    flag("--actor-learning-rate", type=positive, default=0.003, help="the actors' rate at step 0")
    flag("--buffer-size", type=count, default=100_000, help="steps that replay holds")
    flag("--batch-size", type=count, default=256, help="steps in each update")
    flag("--tau", type=share, default=0.1, help="Polyak rate of the targets, for every update")
    noise = "deviation of the noise on actions in [-1, 1]; a fifth of it is a discrete epsilon"
    flag("--exploration-noise", type=share, default=0.5, help=noise)
    flag("--learning-starts", type=number(int, 0), default=5000, help="steps before any update")
    flag("--random-fraction", type=share, default=0.1, help="share of the run that acts at random")
    flag("--gamma", type=share, help="the discount factor: 0.88 in mpe2, and 0.98 elsewhere")

    flag = parser.add_argument_group("the budget").add_argument
    budget = {  # each flag's meaning, its usual default, and its default in the BATCHED tasks
        "total_timesteps": ("steps to train for, in all copies", 100_000, 1_536_000),
        "num_envs": ("copies of the game that are stepped together", 16, 256),
        "train_frequency": ("steps of the game between updates", 8, 128),
        "check_every": ("steps between checks of the policy", 10_000, 64_000),
        "eval_episodes": ("unseen episodes in the final score", 200, 1000),
    }
    for key, (meaning, usual, batched) in budget.items():
        text = f"{meaning}: {usual:,}, or {batched:,} in tag and spread"
        flag("--" + key.replace("_", "-"), type=count, help=text)

    args = parse_run(parser, argv, task=lambda args: task_name(args.env_id))
    # For --resume and --evaluate, the parser's defaults are now the settings of that run.
    args.same_opponent = args.opponent == parser.get_default("opponent")
    if args.env_id != parser.get_default("env_id"):
        args.env_id = task_name(args.env_id)
    if args.resume and args.env_id != parser.get_default("env_id"):
        raise UsageError("a resume cannot change --env-id")
    for key, (_, usual, batched) in budget.items():
        if getattr(args, key) is None:
            setattr(args, key, batched if args.env_id in BATCHED else usual)
    if args.gamma is None:
        args.gamma = 0.88 if args.env_id in MPE else 0.98
    return args


# ---- The networks ----

# A `Saved`, in this script, is a dict of plain values and tensors, such as a file can hold.
Name = str | int  # of an agent
# How to flatten an observation: None ravels an array, [sizes, starts] makes one-hots, and a dict
# has the layout of each part.
Layout = dict[str | int, "Layout"] | list[list[int]] | None


class Agent(NamedTuple):
    """An agent's spaces, in plain values, so that a saved policy needs no game."""

    name: Name
    obs_size: int  # of its flat observation
    action_size: int  # of its action as the networks have it: in [-1, 1], or one-hot
    kind: str  # of action, unlike `kinds_of`: "box", "discrete", or mpe2's "force": x, y, a message
    low: Any  # a box's lower bounds, or the first option of each discrete choice
    high: Any  # a box's upper bounds, or the number of options in each discrete choice
    dtype: str  # of its action in the game
    layout: Layout  # of its observation
    mask_in_info: bool  # the game lists its legal actions in `infos`
    stride: int = 1  # under --max-inputs, it sees only one in this many of its numbers


def widths(agents: list[Agent]) -> tuple[int, int]:
    """The sizes to which every observation, and every action, is padded."""
    return max(agent.obs_size for agent in agents), max(agent.action_size for agent in agents)


def kinds_of(agents: list[Agent], share: bool) -> Tensor:
    """For each agent, which set of weights it uses: its own, unless they are shared.

    Agents can share if they have the same spaces, and the same name but for a final number.
    """
    if not share:
        return torch.arange(len(agents))
    keys = [repr((str(agent.name).rstrip("0123456789"), *spaces_of(agent))) for agent in agents]
    _, kinds = np.unique(keys, return_inverse=True)
    return torch.tensor(kinds)


def spaces_of(agent: Agent) -> tuple[object, ...]:
    """What two agents must have in common for one network to serve both."""
    action = agent.action_size, agent.kind, agent.low, agent.high, agent.dtype
    return agent.obs_size, *action, agent.layout


def other_seats(count: int) -> Tensor:
    """(count, count - 1): for each seat, all the others."""
    return torch.tensor([[j for j in range(count) if j != i] for i in range(count)]).long()


class Linears(nn.Module):
    """An nn.Linear for each agent, all in one product. Agents of one kind use the same weights.

    `weight` is (kinds, outputs, inputs). To use nn.init, call it on each weight[i].
    """

    def __init__(self, kinds: Tensor, inputs: int, outputs: int) -> None:
        super().__init__()
        self.kinds = nn.Buffer(kinds)  # (agents,)
        self.is_shared = not kinds.equal(torch.arange(len(kinds)))
        count = len(kinds.unique())
        bound = inputs**-0.5  # as nn.Linear starts
        self.weight = nn.Parameter(bound * (2 * torch.rand(count, outputs, inputs) - 1))
        self.bias = nn.Parameter(bound * (2 * torch.rand(count, outputs, 1) - 1))

    def forward(self, x: Tensor) -> Tensor:
        """From (batch, agents, inputs) to (batch, agents, outputs)."""
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if self.is_shared:
            weight = weight.index_select(0, self.kinds)  # (agents, outputs, inputs)
            bias = bias.index_select(0, self.kinds)  # (agents, outputs, 1)
        # With the batch last in memory, a narrow layer costs far less.
        columns = x.permute(1, 2, 0)  # (agents, inputs, batch)
        return torch.baddbmm(bias, weight, columns).permute(2, 0, 1)


def mlp(
    kinds: Tensor, inputs: int, hidden: int, outputs: int, activation: type[nn.Module]
) -> nn.Module:
    """The actors, or the critics: from (batch, agents, inputs) to (batch, agents, outputs).

    Any other layer's weights would be shared by all the agents. For a LayerNorm that has none, add
    nn.LayerNorm(hidden, elementwise_affine=False). BatchNorm1d would take the agents for channels.
    """
    return nn.Sequential(
        Linears(kinds, inputs, hidden),
        activation(),
        Linears(kinds, hidden, hidden),
        activation(),
        Linears(kinds, hidden, outputs),
    )


class Standardise(nn.Module):
    """Brings each agent's observations to mean 0 and deviation 1, over the run so far.

    Throughout the script, `obs` is as the game gave it, and `seen` has been through here.
    """

    def __init__(self, agents: list[Agent], share: bool) -> None:
        super().__init__()
        obs_width, _ = widths(agents)
        kinds = kinds_of(agents, share)
        # Agents that share weights share statistics: `alike @ x` sums x over each one's kind.
        self.alike = nn.Buffer((kinds[:, None] == kinds).float())  # (agents, agents)
        self.count = nn.Buffer(torch.full((len(agents), 1), 1e-20))  # not 0, since it divides
        self.mean = nn.Buffer(torch.zeros(len(agents), obs_width))
        self.var = nn.Buffer(torch.zeros_like(self.mean))
        self.limit = nn.Buffer(torch.tensor(LARGEST_INPUT))

    def forward(self, obs: Tensor, legal: Tensor) -> Tensor:
        """(batch, agents, obs_width), with zeros for an agent that has left."""
        floor = 1e-6 * self.mean.abs() + 1e-20  # or a constant's rounding error would be magnified
        seen = (obs - self.mean) / (self.var.sqrt() + floor)
        return seen.clamp(-self.limit, self.limit) * legal.any(dim=2, keepdim=True)

    def include(self, obs: Tensor, legal: Tensor) -> None:
        """Add these observations to the running mean and variance."""
        is_playing = legal.any(dim=2, keepdim=True).float()  # (batch, agents, 1)
        self.count.add_(self.alike @ is_playing.sum(dim=0))
        shift = (obs - self.mean) * is_playing
        self.mean.add_(self.alike @ shift.sum(dim=0) / self.count)
        growth = ((obs - self.mean).square() - self.var) * is_playing
        self.var.add_(self.alike @ growth.sum(dim=0) / self.count)


class Team(nn.Module):
    """The actors of the agents in some seats, its members. With no `hidden`, it acts at random."""

    def __init__(
        self,
        agents: list[Agent],
        seats: list[int],
        hidden: int = 0,
        share: bool = False,
        samples: bool = False,
    ) -> None:
        super().__init__()
        # policy.pt keeps the plan, to build the team again, so put any new argument in it.
        self.plan: Saved = {"seats": seats, "hidden": hidden, "share": share, "samples": samples}
        self.agents = agents  # of the whole game
        self.members = seats
        self.kinds = kinds_of([agents[seat] for seat in seats], share)
        obs_width, action_width = widths(agents)
        self.see = Standardise(agents, share)
        if hidden:
            self.actors = mlp(self.kinds, obs_width, hidden, action_width, nn.ReLU)
        self.seats = nn.Buffer(torch.tensor(seats).long())  # the members again, on the device
        self.choices = nn.Buffer(choices_of(agents)[seats])  # see "Discrete actions"
        self.discrete = nn.Buffer(self.choices.any(dim=(1, 2)).unsqueeze(1))  # (members, 1)
        self.has_discrete = bool(self.discrete.any())

    def logits(self, seen: Tensor) -> Tensor:
        """The actors' raw outputs, (batch, members, action_width). Each sees only its own row."""
        return self.actors(seen.index_select(1, self.seats))

    def forward(self, obs: Tensor, legal: Tensor, noise: float | None = None) -> Tensor:
        """The members' actions, (batch, members, action_width). Given any `noise`, they explore."""
        own_legal = legal.index_select(1, self.seats)
        if not self.plan["hidden"]:
            uniform = 2 * torch.rand(own_legal.shape).to(obs) - 1
            logits = uniform.atanh().clamp(-10, 10)  # so that the tanh in `squash` is uniform
            return self.squash(logits, own_legal)
        logits = self.logits(self.see(obs, legal))
        if noise is None:
            return self.squash(logits, own_legal, sample=self.plan["samples"])  # see `check`
        # A discrete member samples from its softmax, or now and then from a flat one.
        is_blind = self.discrete & (torch.rand_like(logits[..., :1]) < BLIND_SHARE * noise)
        action = self.squash(logits * ~is_blind, own_legal, sample=True)
        # A continuous member adds Gaussian noise.
        jitter = noise * torch.randn_like(action) * (own_legal & ~self.discrete)
        return (action + jitter).clamp(-1, 1)

    def squash(self, logits: Tensor, own_legal: Tensor, sample: bool = False) -> Tensor:
        """From logits to actions: in [-1, 1] if continuous, one-hot if discrete, 0 if illegal."""
        action = logits.tanh() * own_legal
        if self.has_discrete:
            action = torch.where(self.discrete, choose(self, logits, own_legal, sample), action)
        return action


class Critics(nn.Module):
    """A Q-function for each learner. A central one also watches what all the others see and do."""

    def __init__(self, team: Team, hidden: int, central: bool) -> None:
        super().__init__()
        others = other_seats(len(team.agents))[team.seats]  # (learners, agents - 1)
        watched = others if central else others[:, :0]  # a local critic watches nobody
        self.watched = nn.Buffer(watched.flatten())
        self.seats = nn.Buffer(team.seats)
        obs_width, action_width = widths(team.agents)
        pair_width = obs_width + action_width
        self.pools = central and team.plan["share"]  # shared weights must not care who sits where
        if self.pools:
            self.encode = Linears(kinds_of(team.agents, share=True), pair_width, hidden)
        others_width = hidden if self.pools else watched.shape[1] * pair_width
        # An actor follows its critic's slope, which SiLU keeps smooth.
        self.net = mlp(team.kinds, pair_width + others_width, hidden, 1, nn.SiLU)

    def forward(self, seen: Tensor, action: Tensor, own_action: Tensor | None = None) -> Tensor:
        """Each learner's value, (batch, learners), of what all the agents see and do.

        With `own_action`, (batch, learners, action_width), each values the case in which it alone
        does that instead.
        """
        if own_action is None:
            own_action = action.index_select(1, self.seats)
        own_seen = seen.index_select(1, self.seats)
        inputs = torch.cat([own_seen, own_action, self.others(seen, action)], dim=2)
        return self.net(inputs).squeeze(2)

    def others(self, seen: Tensor, action: Tensor) -> Tensor:
        """What each critic is told of the other agents, (batch, learners, others_width)."""
        pairs = torch.cat([seen, action], dim=2)  # (batch, agents, pair_width)
        batch_size, num_agents, _ = pairs.shape
        if not self.pools:  # end to end, as in the paper
            return pairs.index_select(1, self.watched).view(batch_size, len(self.seats), -1)
        codes = nn.functional.silu(self.encode(pairs)) / num_agents  # (batch, agents, hidden)
        return codes.sum(dim=1, keepdim=True) - codes.index_select(1, self.seats)  # all but itself


class Players(nn.Module):
    """Everyone in the game: a team, its opponents and, while the team learns, its critics."""

    def __init__(self, team: Team, opponents: Team, critics: Critics | None = None) -> None:
        super().__init__()
        self.team = team
        self.opponents = opponents
        if critics:
            self.critics = critics
        self.seats = team.members  # to score. After self-play, these may be only one side's
        self.eval()  # only `update` turns on any Dropout or BatchNorm that you add

    @torch.no_grad()
    def forward(self, obs: Tensor, legal: Tensor, noise: float | None = None) -> Tensor:
        """Everyone's actions, (batch, agents, action_width). With `noise`, the team explores."""
        action = obs.new_zeros(legal.shape)
        if self.opponents.members:
            action[:, self.opponents.seats] = self.opponents(obs, legal)
        playing = [self.team.members.index(seat) for seat in self.seats]
        action[:, self.seats] = self.team(obs, legal, noise)[:, playing]
        return action

    def view(self, envs: Envs) -> list[Tensor]:
        """The `obs` and `legal` of the copies that are running, on the networks' device."""
        return [torch.as_tensor(x, device=self.team.seats.device) for x in (envs.obs, envs.legal)]

    def probe(self) -> Tensor:
        """Outputs for eight fixed inputs. A saved run keeps them, to notice an edited network."""
        self.eval()
        see = self.team.see
        wave = torch.arange(8 * see.mean.numel()).sin().view(8, *see.mean.shape)  # as obs
        _, action_width = widths(self.team.agents)
        action = see.mean.new_ones(8, len(see.mean), action_width)
        seen = see(see.mean + see.var.sqrt() * wave.to(see.mean), legal=action > 0)
        outputs = self.team.logits(seen).flatten()
        if hasattr(self, "critics"):
            return torch.cat([outputs, self.critics(seen, action).flatten()])
        return outputs


# ---- The algorithm ----


class Batch(NamedTuple):
    """Steps of the whole game. Each learner's TD target is reward + discount * Q(next)."""

    obs: Tensor  # (batch, agents, obs_width)
    # (batch, agents, action_width), also with continuous actions. It is false for padding and for
    # a masked option, and all false for an agent that has left, so it also says who is playing.
    legal: Tensor
    action: Tensor  # (batch, agents, action_width)
    reward: Tensor  # (batch, learners)
    discount: Tensor  # (batch, learners): gamma, even at a time limit, or 0 after a termination
    next_obs: Tensor
    next_legal: Tensor


@torch.no_grad()
def td_target(batch: Batch, target: Players) -> Tensor:
    """y_i = r_i + gamma Q'_i(x', a'_1, ..., a'_N), where a'_j = mu'_j(o'_j): (batch, learners)."""
    next_action = target(batch.next_obs, batch.next_legal)  # random opponents draw afresh
    next_seen = target.team.see(batch.next_obs, batch.next_legal)
    return batch.reward + batch.discount * target.critics(next_seen, next_action)


def actor_loss(seen: Tensor, action: Tensor, own_legal: Tensor, online: Players) -> Tensor:
    """-Q_i(x, a_1, ..., mu_i(o_i), ..., a_N), with the others' a from replay: (batch, learners)."""
    logits = online.team.logits(seen)  # (batch, learners, action_width), before the tanh
    q = online.critics(seen, action, own_action=logits.tanh() * own_legal)
    penalty = LOGIT_PENALTY * (logits * own_legal).square().mean(dim=2)
    return penalty - q * own_legal.any(dim=2)


def update(
    batch: Batch, online: Players, target: Players, optimizer: Optimizer, warm_up: float
) -> dict[str, Tensor]:
    """One gradient step for critics and actors. A check logs each figure's latest mean."""
    team = online.team
    own_legal = batch.legal.index_select(1, team.seats)  # (batch, learners, action_width)
    is_playing = own_legal.any(dim=2)  # (batch, learners)
    seen = team.see(batch.obs, batch.legal)
    online.train()
    optimizer.zero_grad()

    q = online.critics(seen, batch.action)  # (batch, learners)
    td_loss = ((q - td_target(batch, target)) * is_playing).square().mean()
    td_loss.backward()

    # The actors follow the critics, whose weights their losses must leave alone.
    actors = list(team.parameters())
    if not team.discrete.all():
        is_continuous = own_legal & ~team.discrete
        actor_loss(seen, batch.action, is_continuous, online).mean().backward(inputs=actors)
    if team.has_discrete:
        choice_loss(seen, batch.action, own_legal, online, warm_up).mean().backward(inputs=actors)

    optimizer.step()
    online.eval()
    q_values = (q.detach() * is_playing).sum(dim=0) / is_playing.sum(dim=0).clamp(min=1)
    return {"td_loss": td_loss.detach(), "q_values": q_values}


@torch.no_grad()
def follow(target: Players, online: Players, tau: float) -> None:
    """Move the target networks' weights a share tau of the way to the online networks'."""
    for follower, leader in zip(target.parameters(), online.parameters(), strict=True):
        follower.lerp_(leader, tau)
    for old, new in zip(target.buffers(), online.buffers(), strict=True):  # such as statistics
        old.copy_(new)


class ReplayBuffer:
    """The latest steps, in a ring with a column for each field of Batch.

    It hands out scaled rewards, so that one setting serves games in any units. A learner's true
    value is centre + unit * Q.
    """

    def __init__(self, size: int, seats: list[int], gamma: float) -> None:
        self.size = size
        self.seats = seats
        self.gamma = gamma
        self.columns: list[Tensor] = []
        self.added = 0  # rows, including those that have been written over
        # Each is (learners,). A unit is 0 until that learner's rewards have varied.
        self.centre, self.unit, self.refit_above = torch.zeros(3, len(seats)).double()
        self.hope_stop = torch.full_like(self.unit, HOPE_STOP)  # a centre's hope is unit / this

    def add(self, batch: Batch) -> Tensor:
        """Write over the oldest rows, and return their numbers."""
        if not self.columns:
            self.columns = [x.new_empty(self.size, *x.shape[1:], device="cpu") for x in batch]
        rows = (self.added + torch.arange(len(batch.obs))) % self.size
        for column, values in zip(self.columns, batch, strict=True):
            column[rows] = values.cpu()
        self.added += len(rows)
        return rows

    def fit_scale(self) -> None:
        """Measure each learner's centre and unit, once, and again only if its rewards outgrow them.

        A critic that gave one value v to every step would have the TD errors
        reward - v * (1 - discount). The centre starts from the v at which these average 0, and the
        unit is three of their deviations.
        """
        steps = Batch(*(column[: self.added] for column in self.columns))
        for learner, seat in enumerate(self.seats):
            was_playing = steps.legal[:, seat].any(dim=1)  # (rows,)
            reward = steps.reward[was_playing, learner]
            stop_chance = 1 - steps.discount[was_playing, learner]
            self.hope_stop[learner] = stop_chance.mean().clamp(min=HOPE_STOP)
            value = reward.mean() / stop_chance.mean().clamp(min=LEAST_STOP)
            unit = 3 * (reward - value * stop_chance).std()
            rounding_error = 1e-10 * reward.mean().abs()  # all that constant rewards give
            if unit > self.refit_above[learner] + rounding_error:
                # An optimistic start: a critic learns faster from above.
                hope = unit / self.hope_stop[learner]
                self.centre[learner] = value + hope
                self.unit[learner] = unit
                self.refit_above[learner] = REFIT_GROWTH * unit

    def centre_at(self, gamma: float) -> Tensor:
        """The centre for a warm-up's lower gamma. Values shrink with the horizon, but not hope."""
        value = self.centre - self.unit / self.hope_stop
        share_lost = (self.gamma - gamma) / max(1 - gamma, LEAST_STOP)
        return self.centre - share_lost * value

    def sample(self, count: int, device: str, gamma: float) -> Batch:
        """Draw rows uniformly, and scale their rewards. In a warm-up, lower gamma to this one."""
        rows = torch.randint(min(self.added, self.size), (count,))
        batch = Batch(*(column.index_select(0, rows) for column in self.columns))
        discount = (batch.discount - (self.gamma - gamma)).clamp(min=0)
        centred = batch.reward - self.centre_at(gamma) * (1 - discount)  # lowers Q by the centre
        reward = torch.where(self.unit > 0, centred / self.unit, 0)
        batch = batch._replace(reward=reward.float(), discount=discount.float())
        return Batch(*(values.to(device) for values in batch))

    def state_dict(self) -> list[Tensor]:
        """The scale, and then the columns with their oldest row first, for a checkpoint."""
        rows = torch.arange(max(self.added - self.size, 0), self.added) % self.size
        return [self.centre, self.unit, self.refit_above, *(x[rows] for x in self.columns)]

    def load_state_dict(self, saved: list[Tensor]) -> None:
        """Take back what a checkpoint holds."""
        self.centre, self.unit, self.refit_above, *columns = saved
        if columns:
            self.add(Batch(*columns))


class Step(NamedTuple):
    """What follows one step of the copies that were running. Each field has a row for each."""

    reward: np.ndarray  # (copies, agents), after any wrappers
    next_obs: np.ndarray  # (copies, agents, obs_width)
    next_legal: np.ndarray  # (copies, agents, action_width): all false after a termination


@dataclass
class Episode:
    """What a copy of the game tells of an episode."""

    returns: np.ndarray  # (agents,): the game's own, whatever a wrapper pays
    rewards: list[np.ndarray] = field(default_factory=list)  # after any wrappers, step by step
    last_infos: dict[int, Saved] = field(default_factory=dict)  # by seat
    terminated: bool = False  # or else it met a time limit
    was_cut: bool = False  # by --max-episode-steps
    one_reward: bool = True  # at each step, all who acted were paid the same


@dataclass
class State:
    """The values that a checkpoint keeps. Add your own counters here."""

    opponents: Saved  # their plan
    steps: int = 0  # it rises by up to num_envs at once, so schedule by `updates` instead
    updates: int = 0
    progress: float = 0.0  # from 0 to 1. It never falls, even if a resume raises the budget
    checked_at: int = 0  # the step of the latest check
    best_return: float = -math.inf  # earned in the check that chose the kept policy
    wrappers_share: float = 0.0  # the part of that which was not the game's own reward
    highest_own: float = -math.inf  # the game's own return, at its highest in any kept policy
    samples: bool = False  # the kept policy draws its discrete actions from their softmax
    warms_up: bool = False  # `warm_up_left` decides this at the first update
    offset: Sequence[float] = (0,)  # what every step pays each learner, if episodes have one length
    offset_steps: int = 0  # for how many steps of an episode that is paid


def train(args: Namespace, task: Task, envs: Envs, seats: list[int], opponents: Team) -> Saved:
    """Act, remember, learn and check, until the budget is spent. The learners sit in `seats`.

    `envs` holds the copies of the game. `reset` starts an episode in each, `running` lists those
    that have not yet ended, `step` steps those, and `episodes` tells of them all at the end.
    """
    team = Team(task.agents, seats, args.hidden_size, args.share_weights)
    critics = Critics(team, args.hidden_size, central=args.critic == "central")
    online = Players(team, opponents, critics).to(args.device)
    target = copy.deepcopy(online)
    target.team.plan["samples"] = True  # discrete only: targets sample their next actions
    kept = Players(copy.deepcopy(team), opponents)  # as they were at the chosen check
    at_random = Players(Team(task.agents, seats), opponents).to(args.device)
    groups = [
        {"params": critics.parameters(), "lr": args.learning_rate},
        {"params": team.parameters(), "lr": args.actor_learning_rate},
    ]
    optimizer = torch.optim.Adam(groups, fused=True)
    first_rates = [group["lr"] for group in optimizer.param_groups]
    replay = ReplayBuffer(args.buffer_size, seats, args.gamma)
    state = State(opponents.plan)

    # A Run saves `state` and `parts`, and on a resume has loaded them by the time that it returns.
    # Add anything with a state_dict. The optimiser's key is its class, so no other can resume.
    parts = {"online": online, "target": target, "policy": kept, "replay": replay}
    parts[type(optimizer).__name__] = optimizer
    run = Run(args, state, parts, about=blueprint(kept))
    kept.team.plan["samples"] = state.samples

    rng = np.random.default_rng([args.seed, state.steps])  # a resume meets new episodes
    losses: dict[str, Tensor] = {}
    recent: list[Episode] = []  # of training, for the log
    budget = f"{args.total_timesteps:,} steps"
    say(f"Training {len(seats)} agents in {args.env_id} ({envs.simulator}) for {budget}")
    if not args.resume:
        state.offset, state.offset_steps = find_offset(at_random, envs)

    with run.training(args.total_timesteps):
        while state.checked_at < args.total_timesteps:
            run.tick()  # moves the progress bar, saves now and then, and heeds Ctrl-C

            # Act. The copies start a round of episodes together, and each drops out as it ends.
            if not envs.running:
                envs.reset(int(rng.integers(TEST_SEED)), args.num_envs)
                late_pay = LatePay(replay, args.num_envs)
            copies = envs.running  # their numbers
            obs, legal = online.view(envs)
            team.see.include(obs, legal)
            # Until some reward has varied, and so has a unit, there is nothing to learn from.
            # A smoke run may meet no reward at all, and must still try the exploring actors.
            has_learnt = replay.unit.any() or (args.smoke and state.updates > 0)
            is_ready = has_learnt and state.progress >= args.random_fraction
            players = online if is_ready else at_random
            action = players(obs, legal, args.exploration_noise)
            step = envs.step(action.numpy(force=True))
            state.steps += len(obs)
            if not envs.running:
                recent = envs.episodes()

            # Remember. `without_offset` takes a constant off the rewards, and `late_pay` credits a
            # reward to an agent that has left. In most games, neither changes anything.
            discount = args.gamma * step.next_legal[:, seats].any(axis=2)  # (copies, learners)
            paid = learners_pay(step, seats, args.team_reward)
            reward = without_offset(paid, discount, envs.episode_steps, state, args.gamma)
            outcome = map(torch.as_tensor, [reward, discount, step.next_obs, step.next_legal])
            rows = replay.add(Batch(obs, legal, action, *outcome))
            late_pay.credit(copies, rows, paid)

            # Learn. The rates fall linearly: delete that loop if you bring a scheduler.
            state.progress = max(state.progress, state.steps / args.total_timesteps)
            for group, rate in zip(optimizer.param_groups, first_rates, strict=True):
                group["lr"] = rate * max(1 - state.progress, LAST_RATE)
            while state.updates < (state.steps - args.learning_starts) // args.train_frequency:
                warm_up = warm_up_left(team, replay, state)  # 0 for continuous actions
                gamma = args.gamma - warm_up * (args.gamma - WARM_UP_GAMMA)
                is_first = not losses  # also after a resume, which must measure `hope_stop` again
                awaits_unit = state.updates < FIT_EVERY and not replay.unit.any()
                if is_first or awaits_unit or state.updates % FIT_EVERY == 0:
                    replay.fit_scale()
                batch = replay.sample(args.batch_size, args.device, gamma)
                losses |= update(batch, online, target, optimizer, warm_up)
                losses["q_values"] = (
                    replay.centre_at(gamma) + replay.unit * losses["q_values"].cpu()
                )
                follow(target, online, args.tau)
                state.updates += 1

            # Check, always from the same seeds. Keep the best policy or, among rivals, the latest.
            if check_is_due(args, state, envs):
                episodes, figures = check(args, task, online, envs)
                earned = mean_earned(episodes, seats)
                own = mean_return(episodes, seats)  # the game's own, without any wrappers
                state.highest_own = max(state.highest_own, state.best_return - state.wrappers_share)
                # A wrapper's bonus may fade with time, so a record in the game's own return counts.
                is_better = earned >= state.best_return or own > state.highest_own
                if is_better or may_be_rivals(args, opponents, episodes + recent):
                    kept.team.load_state_dict(team.state_dict())
                    kept.team.plan["samples"] = state.samples = team.plan["samples"]
                    state.best_return = earned
                    state.wrappers_share = earned - own
                state.checked_at = state.steps
                run.log(figures | averages(recent, seats, "episodic_") | losses)

    own_best = state.best_return - state.wrappers_share
    results = {"best_check_return": own_best, "simulator": envs.simulator}
    return results | {"steps": state.steps, "updates": state.updates} | run.clock()


def learners_pay(step: Step, seats: list[int], team_reward: bool) -> np.ndarray:
    """(copies, learners): each one's own reward, or else the mean of them all."""
    paid = step.reward[:, seats]  # a copy, since `seats` is a list
    if team_reward:
        paid[:] = paid.mean(axis=1, keepdims=True)
    return paid


def check_is_due(args: Namespace, state: State, envs: Envs) -> bool:
    """A check borrows the training copies, so it waits until their round of episodes is over."""
    is_time = state.steps // args.check_every > state.checked_at // args.check_every
    return (is_time and not envs.running) or state.steps >= args.total_timesteps


def check(
    args: Namespace, task: Task, online: Players, envs: Envs
) -> tuple[list[Episode], dict[str, float]]:
    """Play without exploring, always from the same seeds. Returns episodes, and figures to log.

    A greedy agent that walks into a wall sees the same state again, and is stuck for good. So a
    discrete team also plays by sampling, and plan["samples"] is set to the better way.
    If rivals do as well either way, they sample.
    """
    plan = online.team.plan
    at_once = args.num_envs if task.seed_decides else 1
    steps = CHECK_SHARE * args.check_every
    plan["samples"] = False
    episodes = play(online, envs, args.seed, at_once, steps=steps)
    figures = averages(episodes, online.seats, "greedy_")
    if online.team.has_discrete:
        plan["samples"] = True
        sampled = play(online, envs, args.seed, at_once, steps=steps)
        figures |= averages(sampled, online.seats, "sampled_")
        gain = mean_earned(sampled, online.seats) - mean_earned(episodes, online.seats)
        # In a zero-sum game the mean is 0 either way, and a rival could exploit greedy play.
        rivals_tie = abs(gain) < TIE and may_be_rivals(args, online.opponents, sampled)
        if gain > 0 or rivals_tie:
            episodes = sampled
        else:
            plan["samples"] = False
    each = agent_returns(episodes, task.agents)
    return episodes, figures | {f"return_{name}": value for name, value in each.items()}


def may_be_rivals(args: Namespace, opponents: Team, episodes: list[Episode]) -> bool:
    """Whether the learners may compete. If so, their mean return cannot rank policies."""
    if args.opponent == "learning":
        return True
    are_one_side = args.env_id in MPE or opponents.members or args.team_reward
    return not (are_one_side or all(episode.one_reward for episode in episodes))


# ---- Discrete actions. The paper's continuous algorithm needs nothing from this section ----
#
# A Discrete action is one choice, and a MultiDiscrete is several. Each option of each choice has a
# place on the action axis, so an action is a one-hot for each choice, end to end.


def choices_of(agents: list[Agent]) -> Tensor:
    """(agents, choices, action_width): true at the options of each choice.

    MultiDiscrete([2, 3]) gives [[1, 1, 0, 0, 0], [0, 0, 1, 1, 1]], and a continuous action zeros.
    """
    _, action_width = widths(agents)
    owner = np.full((len(agents), 1, action_width), -1)  # the choice to which each option belongs
    for seat, agent in enumerate(agents):
        if agent.kind == "discrete":
            sizes = np.ravel(agent.high)
            owner[seat, 0, : agent.action_size] = np.repeat(range(len(sizes)), sizes)
    every_choice = np.arange(owner.max(initial=0) + 1)
    return torch.tensor(owner == every_choice[:, None])


def warm_up_left(team: Team, replay: ReplayBuffer, state: State) -> float:
    """From 1 down to 0 as training goes on, for a team that needs a warm-up. Otherwise 0.

    With gamma near 1 and rare rewards, a wasted step costs so little that a new critic cannot tell
    the options apart. So such a team starts with a lower gamma, and heeds even the smallest
    differences. Where rewards are frequent, that would only hold it back.
    """
    if state.updates == 0 and team.has_discrete and replay.gamma > WARM_UP_GAMMA:
        rewards = Batch(*replay.columns).reward[: replay.added]  # (rows, learners)
        is_unusual = rewards != rewards.median(dim=0).values  # a cost at every step is no news
        state.warms_up = is_unusual.double().mean().item() < RARE
    return float(np.interp(state.progress, WARM_UP, [1, 0])) if state.warms_up else 0.0


def choose(team: Team, logits: Tensor, own_legal: Tensor, sample: bool) -> Tensor:
    """One-hots for each choice's best legal option, or for a draw from its softmax."""
    if sample:  # with Gumbel noise, the largest logit is a draw from the softmax
        logits = logits - torch.empty_like(logits).exponential_().log()
    allowed = team.choices & own_legal.unsqueeze(2)  # (batch, members, choices, action_width)
    best = logits.unsqueeze(2).where(allowed, BARRED).argmax(dim=3)
    return (nn.functional.one_hot(best, logits.shape[2]) * allowed).sum(dim=2)


def choice_loss(
    seen: Tensor, action: Tensor, own_legal: Tensor, online: Players, warm_up: float
) -> Tensor:
    """Options have no gradient, so their actor's loss is minus the mean Q under its softmax.

    That learns little from small differences, or where the actor is sure and wrong. So in a
    warm-up the actor copies a softmax of the values instead. The loss is (rows, learners).
    """
    rows = math.ceil(CRITIC_PASSES * len(action) / action.shape[2])  # each option takes a pass
    # From here on, shapes broadcast to (rows, learners, choices, action_width).
    allowed = online.team.choices & own_legal[:rows].unsqueeze(2)
    values = option_values(seen[:rows], action[:rows], online).unsqueeze(2)
    logits = online.team.logits(seen[:rows]).unsqueeze(2)
    log_chances = logits.where(allowed, BARRED).log_softmax(dim=3)
    count = allowed.sum(dim=3, keepdim=True).clamp(min=1)
    advantage = values - (values * allowed).sum(dim=3, keepdim=True) / count
    exact_loss = LOGIT_PENALTY * logits.square() / count - log_chances.exp() * advantage

    variance = (advantage.square() * allowed).sum(dim=3, keepdim=True) / count
    spread = variance.sqrt() + 1e-12  # not 0, since it divides
    wanted = (advantage / (TEMPERATURE * spread)).where(allowed, BARRED).softmax(dim=3)
    copy_loss = -spread.mean(dim=0) * wanted * log_chances  # a cross-entropy, in the units of Q
    loss = warm_up * copy_loss + (1 - warm_up) * exact_loss
    return loss.where(allowed, 0).sum(dim=(2, 3))


@torch.no_grad()
def option_values(seen: Tensor, action: Tensor, online: Players) -> Tensor:
    """(batch, learners, action_width): each learner's value if it alone switched to each option."""
    choices = online.team.choices  # (learners, choices, action_width)
    own_action = action.index_select(1, online.team.seats)
    batch_size, _, options = action.shape
    switched = []
    for option, one_hot in enumerate(torch.eye(options, device=action.device)):
        is_its_choice = choices[:, :, option, None]  # (learners, choices, 1)
        is_replaced = (choices & is_its_choice).any(dim=1)  # (learners, action_width)
        switched.append(torch.where(is_replaced, one_hot, own_action))
    repeats = options, 1, 1  # all go through the critics as one long batch
    values = online.critics(seen.repeat(repeats), action.repeat(repeats), torch.cat(switched))
    return values.view(options, batch_size, -1).permute(1, 2, 0)


# ---- The game, and scores ----

MPE = {re.sub(r"mpe/|_v\d+", "", name): module for name, module in mpe_environments.items()}
BATCHED = ["simple_tag", "simple_spread"]  # the tasks that `Particles` can play
TEAMS = {  # how the learners' names start, unless --team is given. Elsewhere, everyone learns
    "simple_tag": ["adversary"],
    "simple_world_comm": ["adversary", "leadadversary"],
    "simple_adversary": ["agent"],
    "simple_push": ["agent"],
    "simple_crypto": ["alice", "bob"],
}
NEAR_GOAL = 0.4  # the distance that counts as a success, which the paper does not give
SCORING_COPIES = 16
RANDOM_EPISODES = 200  # at most, for the score of random play, if a seed decides an episode
OWN_FIGURES = ["return", "cut", "episodes"]  # in an info, these become info_return and so on


class Task(NamedTuple):
    """What `inspect_task` has found out by trying the game."""

    agents: list[Agent]
    is_batched: bool  # `Particles` plays as it does, so training can use that
    seed_decides: bool  # a seed and the actions decide an episode, whatever was played before


def make_env(args: Namespace, **extra: object) -> ParallelEnv:
    """One copy of the game. Wrap it to change what the agents see or earn.

    Keep OwnReturn innermost, since scores are read from it. Checks also heed what your wrappers
    pay, but every logged return is the game's own. With any other wrapper, tag and spread train
    for the same budget, but on mpe2's own physics, which takes many times as long.
    """
    env = OwnReturn(open_game(args.env_id, args.env_kwargs | extra))
    return env


class OwnReturn(BaseParallelWrapper):
    """Adds up the game's own rewards, so that no wrapper around it changes a reported score."""

    def reset(self, *args: object, **kwargs: object) -> tuple[ByAgent, ByAgent]:
        """Start an episode. The sums go on `unwrapped`, which no other wrapper hides."""
        self.unwrapped.own_returns = dict.fromkeys(self.possible_agents, 0.0)
        return self.env.reset(*args, **kwargs)

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        """Step, and add to the sums, also of any agent that has left."""
        observations, rewards, *rest = self.env.step(actions)
        rewards = {name: np.asarray(pay).item() for name, pay in rewards.items()}  # may be arrays
        own_returns = self.unwrapped.own_returns
        for name in own_returns:
            own_returns[name] += rewards.get(name, 0)
        return observations, rewards, *rest


def play(
    players: Players,
    envs: Envs,
    seed: int,
    at_once: int,
    count: int = sys.maxsize,
    steps: float = math.inf,
) -> list[Episode]:
    """Whole episodes, until there are `count` or they pass `steps`. Episode i gets seed + i."""
    episodes: list[Episode] = []
    steps_taken = 0
    bar = progress_bar(total=count, leave=False, delay=1, disable=steps < math.inf)
    with bar, torch.random.fork_rng(devices=[]):  # training's random draws are left as they were
        torch.default_generator.manual_seed(seed)
        while len(episodes) < count and steps_taken < steps:
            envs.reset(seed + len(episodes), min(at_once, count - len(episodes)))
            while envs.running:
                steps_taken += len(envs.obs)
                envs.step(players(*players.view(envs)).numpy(force=True))
            episodes += envs.episodes()
            bar.update(len(episodes) - bar.n)
    return episodes


def mean_return(episodes: list[Episode], seats: list[int]) -> float:
    """The mean over the episodes, and over the agents in these seats."""
    return float(np.mean([episode.returns[seats] for episode in episodes]))


def mean_earned(episodes: list[Episode], seats: list[int]) -> float:
    """The same, but of the rewards after any wrappers, which is what the learners strive for."""
    return float(np.mean([np.sum(episode.rewards, axis=0)[seats] for episode in episodes]))


def agent_returns(episodes: list[Episode], agents: list[Agent]) -> dict[Name, float]:
    """Each agent's mean return, by its name."""
    return {agent.name: mean_return(episodes, [seat]) for seat, agent in enumerate(agents)}


def averages(episodes: list[Episode], seats: list[int], prefix: str) -> dict[str, float]:
    """The team's mean return, and the mean of each number in its last infos, with this prefix."""
    infos = [episode.last_infos.get(seat, {}) for episode in episodes for seat in seats]
    columns = defaultdict(list)  # each number's values, wherever it is given
    for info in infos:
        for key, value in info.items():
            if isinstance(value, numbers.Real | np.bool_) and math.isfinite(value):
                columns[f"info_{key}" if key in OWN_FIGURES else key].append(float(value))
    means = {f"{prefix}return": mean_return(episodes, seats)} if episodes else {}
    for key, values in columns.items():
        is_flag = set(values) <= {0, 1}  # such as a success, which a game may tell only if true
        means[f"{prefix}{key}"] = sum(values) / len(infos if is_flag else values)
    return means


def evaluate(args: Namespace, task: Task, players: Players) -> Saved:
    """Score the team, and a random one, on unseen episodes, and never on the batched physics."""
    count = args.eval_episodes
    seats = players.seats
    say("Scoring", *(task.agents[seat].name for seat in seats))
    seed = TEST_SEED + args.seed * 100_003 % 2**30  # runs lie far apart, and within 32 bits
    # Unless a seed decides an episode, use one copy. Many might all replay the same recorded day.
    copies = min(count, SCORING_COPIES) if task.seed_decides else 1
    at_random = Players(Team(task.agents, seats), players.opponents)
    with closing(Copies(args, task.agents, copies)) as envs:
        random_count = min(count, RANDOM_EPISODES) if task.seed_decides else count
        baseline = play(at_random, envs, seed, copies, random_count)
    sums = Counter[str]()
    with closing(Copies(args, task.agents, copies)) as envs:
        if args.env_id in MPE:
            envs.after_step = lambda env: sums.update(measure(args.env_id, env))
        episodes = play(players, envs, seed, copies, count)

    results: Saved = averages(episodes, seats, "eval_")
    results["agent_returns"] = agent_returns(episodes, task.agents)
    results["team_return"] = len(seats) * results["eval_return"]
    results |= {key: total / count for key, total in sums.items()}
    results |= averages(baseline, seats, "random_")
    results["eval_cut"] = sum(episode.was_cut for episode in episodes) / count
    results["policy"] = "sampled" if players.team.plan["samples"] else "greedy"
    return results | {"eval_episodes": count}


def measure(task: str, env: ParallelEnv) -> dict[str, float]:
    """What the latest step of a particle task adds to the paper's measures of its episode."""
    world = env.unwrapped.world
    pos = np.array([complex(*agent.state.p_pos.tolist()) for agent in world.agents])  # x + iy
    touching = touches(pos, np.array([agent.size for agent in world.agents]))
    if task in ("simple_tag", "simple_world_comm"):
        hunts = np.array([agent.adversary for agent in world.agents])
        return {"touches": touching[hunts][:, ~hunts].sum()}

    is_last_step = not env.agents
    distances = {mark: abs(pos - complex(*mark.state.p_pos)) for mark in world.landmarks}
    first = world.agents[0]  # the adversary, or the speaker
    if task == "simple_spread":
        to_nearest = np.mean([each.min() for each in distances.values()])
        return {"distance": is_last_step * to_nearest, "collisions": np.triu(touching, 1).sum()}
    if task == "simple_adversary" and is_last_step:
        adversary_is_near, *agents_are_near = distances[first.goal_a] < NEAR_GOAL
        return {"success": any(agents_are_near), "adversary_success": int(adversary_is_near)}
    if task == "simple_speaker_listener" and is_last_step:
        _, of_listener = distances[first.goal_b]
        return {"distance": of_listener, "success": int(of_listener < NEAR_GOAL)}
    return {}


def touches(pos: np.ndarray, size: np.ndarray) -> np.ndarray:
    """From positions (..., agents) to who overlaps whom, (..., agents, agents)."""
    return abs(pos[..., :, None] - pos[..., None, :]) < size[:, None] + size


# ==== Nothing below this line needs reading to change what is above it ====

SCRIPT = "maddpg_mpe"
PACKAGES = ["torch", "numpy", "pettingzoo", "mpe2"]  # whose versions a run records
OWN_FILES = ["policy.gif"]  # beside the RUN_FILES
CURVES = ["return", "loss", "q_values"]  # the panels of curves.png
SAVE_EVERY = 30  # seconds
SMOKE = {
    "total_timesteps": 200,
    "learning_starts": 64,
    "check_every": 100,
    "num_envs": 4,
    "train_frequency": 4,
    "hidden_size": 16,
    "batch_size": 32,
    "buffer_size": 10_000,
    "max_episode_steps": 25,
    "max_inputs": 256,
    "eval_episodes": 2,
}
MAY_CHANGE = ["total_timesteps", "eval_episodes", "env_id"]  # `parse_args` checks the last
THIS_CALL = ["folder", "run_dir", "resume", "evaluate", "device", "render", "capture_video"]
THIS_CALL += ["same_opponent"]
FORMAT_VERSION = 2  # of this script's run folders

MOST_SEARCHED = 10_000  # objects in an environment, among which its random generators are sought
MOST_PARTS = 200  # items of each list or dict, so that a long one cannot exhaust MOST_SEARCHED
VIDEO_EPISODES = 4
ENOUGH_FRAMES = 200  # after this many, a video starts no more episodes
LONGEST_VIDEO = 1000  # steps in one episode of a video
REPLAY_GIGABYTES = 8  # at most
REPEATS = 5  # times that an episode must come out the same, lest a random game do so by luck
MASK = "action_mask"
NO_TURNS = "all must act at every step, until they leave"

Words = Sequence[str] | None  # as argparse hands them over
Observation = Any  # whatever a game shows: an array, a number, or a dict or tuple of them
ByAgent = dict[Name, Any]  # PettingZoo's observations, actions, rewards or infos
InOrder = tuple[Any, ...]  # the same, as a Gymnasium task has them


# ---- From any game to padded arrays ----


def open_game(env_id: str, kwargs: Saved) -> ParallelEnv:
    """The game that --env-id names, as a parallel environment."""
    if env_id in MPE:  # as its parallel_env, but without the slow checks
        game = MPE[env_id].raw_env(**{"continuous_actions": True} | kwargs)
        game.last = partial(game.last, observe=False)  # or each observation would be made twice
    elif "-" in env_id:  # which no name in Python has
        game = gym.make(env_id, disable_env_checker=True, **kwargs)
    else:
        maker = pkgutil.resolve_name(env_id)  # a function, a class, or a module that has one
        game = getattr(maker, "parallel_env", getattr(maker, "env", maker))(**kwargs)
    if isinstance(game, gym.Env):
        return FromGymnasium(game)
    if isinstance(game, AECEnv) and game.metadata.get("is_parallelizable"):
        return conversions.aec_to_parallel_wrapper(game)
    if isinstance(game, AECEnv | conversions.turn_based_aec_to_parallel_wrapper):
        raise UsageError(f"it is turn-based: {NO_TURNS}")
    return game


class FromGymnasium(ParallelEnv):
    """A Gymnasium task whose spaces are Tuples with a part for each agent, as Foraging's are."""

    def __init__(self, task: gym.Env) -> None:
        sees = task.observation_space
        does = task.action_space
        if not (isinstance(sees, gym.spaces.Tuple) and isinstance(does, gym.spaces.Tuple)):
            raise UsageError("its spaces are not Tuples with a part for each agent")
        self.task = task
        self.possible_agents: list[Name] = [f"agent_{i}" for i in range(len(does))]
        self.observation_space = self.by_name(sees).get
        self.action_space = self.by_name(does).get
        self.metadata = task.metadata
        self.render_mode = task.render_mode
        self.render = task.render
        self.close = task.close

    def by_name(self, values: Iterable[object]) -> ByAgent:
        """A value for each agent, as PettingZoo has them."""
        return dict(zip(self.possible_agents, values, strict=True))

    def reset(self, seed: int | None = None, options: Saved | None = None) -> tuple[ByAgent, ...]:
        """Start an episode."""
        self.agents = self.possible_agents
        observations, info = self.task.reset(seed=seed, options=options)
        return self.by_name(observations), split_info(info, self.possible_agents)

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        """Step. All play until the task ends, and a single reward is split among them."""
        names = self.possible_agents
        joint_action = tuple(actions[name] for name in names)
        observations, reward, terminated, truncated, info = self.task.step(joint_action)
        if np.logical_or(terminated, truncated).all():
            self.agents = []
        sharers = len(names) / np.size(reward)  # type: ignore[arg-type]
        rewards = self.by_name(np.full(len(names), reward) / sharers)
        terminations = dict.fromkeys(names, np.all(terminated))  # it may be a list
        truncations = dict.fromkeys(names, not self.agents)  # a termination counts before this
        infos = split_info(info, names)
        return self.by_name(observations), rewards, terminations, truncations, infos


def split_info(info: Mapping[Any, Any] | list[Saved], names: list[Name]) -> ByAgent:
    """From a Gymnasium info to each agent's: what is told to all, and its own part or mask."""
    if not isinstance(info, Mapping):
        return dict(zip(names, info, strict=True))
    infos = {name: {**info, **info.get(name, {})} for name in names}
    if MASK in info:
        for name, mask in zip(names, info[MASK], strict=True):
            infos[name][MASK] = mask
    return infos


def layout_of(space: gym.Space) -> Layout:
    """An observation space in plain values."""
    if isinstance(space, gym.spaces.Dict):
        return {key: layout_of(part) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return {i: layout_of(part) for i, part in enumerate(space)}
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        return [option_counts(space).ravel().tolist(), space.start.ravel().tolist()]
    if space.shape is None:
        raise UsageError(f"observations must be of fixed size, not {space}")
    return None


def option_counts(space: gym.spaces.Discrete | gym.spaces.MultiDiscrete) -> np.ndarray:
    """The number of options in each choice."""
    return np.asarray(space.n if isinstance(space, gym.spaces.Discrete) else space.nvec)


def flatten(obs: Observation, layout: Layout) -> np.ndarray:
    """An observation as one row of numbers."""
    if layout is None:
        return np.ravel(obs)
    if isinstance(layout, dict):
        return np.concatenate([flatten(obs[key], part) for key, part in layout.items()])
    sizes, starts = layout
    space = gym.spaces.MultiDiscrete(sizes, start=starts)
    return gym.spaces.flatten(space, np.ravel(obs))  # type: ignore[return-value]


def pad(agents: list[Agent], observations: ByAgent, infos: ByAgent) -> tuple[np.ndarray, ...]:
    """One game's `obs` and `legal`, with a row for each agent: zeros if it has no observation."""
    obs_width, action_width = widths(agents)
    obs = np.zeros((len(agents), obs_width), np.float32)
    legal = np.zeros((len(agents), action_width), bool)
    for seat, agent in enumerate(agents):
        shown = observations.get(agent.name)
        if shown is None:
            continue
        mask = (infos.get(agent.name) or {}).get(MASK)
        try:
            if isinstance(shown, dict):
                mask = shown.get(MASK, mask)
                if not isinstance(agent.layout, dict):  # PettingZoo's guide wraps it like this
                    shown = shown["observation"]
            row = flatten(shown, agent.layout)[:: agent.stride]
            obs[seat, : agent.obs_size] = row.reshape(agent.obs_size)  # which fails unless it fits
            if mask is not None and agent.kind == "discrete":
                legal[seat, : agent.action_size] = np.hstack(mask).reshape(agent.action_size)
            else:
                legal[seat, : agent.action_size] = True
        except (LookupError, TypeError, ValueError) as error:
            cause = f"{agent.name}'s observation or mask does not fit its space"
            raise UsageError(f"{cause}: {error}") from error
    return finite(obs), legal


def finite(values: np.ndarray) -> np.ndarray:
    """The same values, unless one would spoil the weights."""
    if not np.isfinite(values).all():
        raise UsageError("the environment gave a number that is not finite")
    return values


def game_action(agent: Agent, row: np.ndarray) -> np.ndarray | int:
    """A row of the networks' actions, as the game takes it."""
    row = row[: agent.action_size]
    if agent.kind == "force":  # mpe2 takes [unused, left, right, down, up, *message], in [0, 1]
        x, y, *words = row.tolist()
        message = [(word + 1) / 2 for word in words]
        return np.array([0, -x, x, -y, y, *message], np.float32).clip(0, 1)
    if isinstance(agent.low, int):  # a Discrete
        return agent.low + int(row.argmax())
    low = np.array(agent.low)
    high = np.array(agent.high)
    if agent.kind == "discrete":  # a MultiDiscrete
        one_hots = np.split(row, high.cumsum()[:-1])
        picks = np.reshape([one_hot.argmax() for one_hot in one_hots], low.shape)
        return np.array(low + picks, agent.dtype)
    share = (row.reshape(low.shape) + 1) / 2
    return np.array((low + share * (high - low)).clip(low, high), agent.dtype)


def first_view(env: ParallelEnv, seed: int) -> tuple[ByAgent, ByAgent]:
    """Start an episode. Returns the observations of those who are in it, and the infos."""
    seed_own_generators(env, seed)
    view = env.reset(seed=seed)
    if not isinstance(view, tuple):
        raise UsageError("its reset must return (observations, infos)")
    observations, infos = view
    return {name: observations.get(name) for name in env.agents}, infos or {}


class Copy:
    """An episode in one copy of the game. `obs` and `legal` are what it shows now."""

    def __init__(self, env: ParallelEnv, agents: list[Agent], seed: int) -> None:
        self.env = env
        self.agents = agents
        self.obs, self.legal = pad(agents, *first_view(env, seed))
        self.acting = set(env.agents)  # those from whom the game awaits an action
        self.episode = Episode(np.zeros(len(agents)))
        self.last_infos: ByAgent = {}

    def step(self, action: np.ndarray) -> Step:
        """Take an action of (agents, action_width). The Step has no axis for copies."""
        actions = {}
        for agent, row, legal in zip(self.agents, action, self.legal, strict=True):
            if legal.any():
                actions[agent.name] = game_action(agent, row)
        if actions.keys() != self.acting:
            raise UsageError(f"an agent came late or cannot act: {NO_TURNS}")
        observations, rewards, terminations, truncations, infos = self.env.step(actions)

        terminated = {name for name, flag in terminations.items() if flag}
        truncated = {name for name, flag in truncations.items() if flag}
        # One that has merely run out of time still has a future, whose value the critic guesses.
        alive = (self.acting - terminated) & truncated.union(self.env.agents)
        shown = {name: observations.get(name) for name in alive}
        self.obs, next_legal = pad(self.agents, shown, infos or {})
        self.acting = set(self.env.agents) - terminated - truncated
        self.legal = next_legal & [[agent.name in self.acting] for agent in self.agents]

        reward = finite(np.array([rewards.get(agent.name, 0) for agent in self.agents], float))
        self.episode.rewards.append(reward)
        self.episode.terminated = not alive
        self.episode.one_reward &= len({rewards.get(name, 0) for name in actions}) == 1
        self.last_infos |= {name: infos.get(name) for name in actions if infos}
        return Step(reward, self.obs, next_legal)

    def finish(self) -> Episode:
        """The episode, with what is known only at its end."""
        for seat, agent in enumerate(self.agents):
            self.episode.returns[seat] = self.env.unwrapped.own_returns[agent.name]
            self.episode.last_infos[seat] = self.last_infos.get(agent.name) or {}
        self.episode.was_cut = bool(self.acting)
        return self.episode


class Copies:
    """Copies of the game, side by side. `obs` and `legal` have a row for each that is running."""

    def __init__(self, args: Namespace, agents: list[Agent], count: int, **extra: object) -> None:
        seed_games(args.seed)
        self.envs = [make_env(args, **extra) for _ in range(count)]
        self.agents = agents
        self.simulator = "mpe2" if args.env_id in MPE else "pettingzoo"
        self.longest = args.max_episode_steps
        self.running: list[int] = []
        self.after_step: Callable[[ParallelEnv], None] = lambda env: None

    def reset(self, seed: int, count: int) -> None:
        """Start a round: an episode in each of the first `count` copies. Copy i gets seed + i."""
        seed_games(seed)
        self.episode_steps = 0
        self.round = [Copy(self.envs[i], self.agents, seed + i) for i in range(count)]
        self.look()

    def step(self, action: np.ndarray) -> Step:
        """Step the copies that are running, with an action of (copies, agents, action_width)."""
        if np.isnan(action).any():
            raise SystemExit("error: the actions are NaN: lower --learning-rate")
        steps = []
        for i, rows in zip(self.running, action, strict=True):
            steps.append(self.round[i].step(rows))
            self.after_step(self.envs[i])
        self.episode_steps += 1
        self.look()
        return Step(*map(np.array, zip(*steps, strict=True)))  # stacks each field

    def look(self) -> None:
        """Note which copies are still running, and what they show."""
        has_time = self.episode_steps < self.longest
        self.running = [i for i, each in enumerate(self.round) if each.acting and has_time]
        self.obs = np.array([self.round[i].obs for i in self.running])
        self.legal = np.array([self.round[i].legal for i in self.running])

    def episodes(self) -> list[Episode]:
        """Those of the round that has just ended."""
        return [each.finish() for each in self.round]

    def close(self) -> None:
        """Close every copy."""
        for env in self.envs:
            env.close()


def seed_games(seed: int) -> None:
    """A game may ignore its own seed, and draw from these."""
    random.seed(seed)
    np.random.seed(seed)


def seed_own_generators(env: ParallelEnv, seed: int) -> None:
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


# ---- Offsets, and rewards after leaving. The particle tasks have neither ----


def find_offset(at_random: Players, envs: Envs) -> tuple[Sequence[float], int]:
    """What each learner is paid at every step, and for how many steps, if that number is fixed.

    Such a game reports its time limit as a termination. Values then fall steeply as time runs
    out, which would drown the part of the reward that depends on the actions.
    """
    rewards = []
    for seed in range(OFFSET_TRIALS):
        (episode,) = play(at_random, envs, seed, at_once=1, count=1)
        rewards.append(episode.rewards)
        if not episode.terminated or len(episode.rewards) != len(rewards[0]):
            return [0], 0
    paid = np.concatenate(rewards)[:, at_random.seats]  # (steps of all the trials, learners)
    nearest_to_zero = np.clip(0, paid.min(axis=0), paid.max(axis=0))
    return nearest_to_zero.tolist(), len(rewards[0])


def without_offset(
    reward: np.ndarray, discount: np.ndarray, step: int, state: State, gamma: float
) -> np.ndarray:
    """The rewards (copies, learners) of an episode's step, counted from 1, less the offset.

    This is shaping by a potential (Ng et al. 1999), so the best policy stays the same: should an
    episode end early after all, its last step is charged the offset that it would have gone on to.
    """
    steps_left = state.offset_steps - step  # after this one
    worth_before = np.multiply(state.offset, np.sum(gamma ** np.arange(steps_left + 1)))
    worth_after = np.multiply(state.offset, np.sum(gamma ** np.arange(steps_left)))
    return reward - worth_before + discount * worth_after


class LatePay:
    """For one round, adds what a learner is paid after leaving to the reward of its last action."""

    def __init__(self, replay: ReplayBuffer, num_envs: int) -> None:
        self.replay = replay
        # Both are (copies, learners): the row in replay of that action, and the discount since.
        self.last_row = torch.zeros(num_envs, len(replay.seats), dtype=torch.long)
        self.discount = torch.zeros_like(self.last_row, dtype=torch.float64)

    def credit(self, copies: list[int], rows: Tensor, paid: np.ndarray) -> None:
        """Take the rewards (copies, learners) of a step, which replay has put in these rows."""
        running = torch.tensor(copies)  # as an index, a list would be converted at every use
        stored = Batch(*self.replay.columns)
        acted = stored.legal[rows][:, self.replay.seats].any(dim=2)  # (copies, learners)
        self.last_row[running] = torch.where(acted, rows.unsqueeze(1), self.last_row[running])
        self.discount[running] = torch.where(acted, 1, self.replay.gamma * self.discount[running])
        late = self.discount[running] * torch.tensor(paid) * ~acted
        stored.reward.scatter_add_(0, self.last_row[running], late)


# ---- Tag and spread in many worlds at once ----


class Particles:
    """mpe2's physics in NumPy, with the methods of Copies. A point is a complex number, x + iy.

    To change the game, wrap it in `make_env`. An edit here only makes this class differ from
    mpe2, so that training falls back to that.
    """

    simulator = "batched"
    TIME_STEP = 0.1
    SPEED_KEPT = 0.75  # at each step
    SOFTNESS = 1000  # a contact's force sets in over 1 / SOFTNESS of distance
    CATCH = 10  # what one pays

    def __init__(self, args: Namespace) -> None:
        self.real = make_env(args).unwrapped  # which has the sizes, the speeds and the time limit
        self.close = self.real.close
        self.longest = min(self.real.max_cycles, args.max_episode_steps)
        self.running: list[int] = []
        self.is_tag = args.env_id == "simple_tag"
        bodies = self.real.world.agents
        self.marks = self.real.world.landmarks
        self.obstacles = [mark.size for mark in self.marks if self.is_tag]
        # The push that each place on the action axis stands for.
        self.moves = [1, 1j] if self.real.continuous_actions else [0, -1, 1, -1j, 1j]
        self.size = np.array([body.size for body in bodies])  # (agents,), as are the next three
        self.accel = np.array([body.accel or 5 for body in bodies])
        self.max_speed = np.array([body.max_speed or np.inf for body in bodies])
        self.is_prey = np.array([self.is_tag and not body.adversary for body in bodies])
        self.others = other_seats(len(bodies)).numpy()  # (agents, agents - 1)
        # An observation ends with the velocities of the prey, or in spread with silent messages.
        prey_first = np.argsort(~self.is_prey[self.others], kind="stable")
        self.tail = np.take_along_axis(self.others, prey_first, 1)[:, : self.is_prey.sum() or None]

    def reset(self, seed: int, count: int) -> None:
        """Scatter the agents and the landmarks of `count` worlds."""
        draw = np.random.default_rng(seed).uniform
        edge = 0.9 if self.is_tag else 1
        self.pos = draw(-1, 1, (count, len(self.size), 2)) @ [1, 1j]  # (worlds, agents)
        self.landmarks = draw(-edge, edge, (count, len(self.marks), 2)) @ [1, 1j]
        self.vel = np.zeros_like(self.pos)
        self.returns = np.zeros(self.pos.shape)
        self.episode_steps = 0
        self.running = list(range(count))
        self.obs = self.observe()
        self.legal = np.ones((*self.pos.shape, len(self.moves)), bool)

    def step(self, action: np.ndarray) -> Step:
        """Move every world on, with an action of (worlds, agents, action_width)."""
        solids = np.hstack([self.pos, self.landmarks[:, : len(self.obstacles)]])
        away = self.pos[:, :, None] - solids[:, None]  # (worlds, agents, solids)
        distance = abs(away) + 1e-20  # an agent is at 0 from itself
        overlap = self.size[:, None] + [*self.size, *self.obstacles] - distance
        spring = 0.1 * np.logaddexp(0, self.SOFTNESS * overlap) / distance * away  # a softplus
        force = self.accel * (action @ self.moves) + spring.sum(axis=2)  # (worlds, agents)
        self.pos += self.TIME_STEP * self.vel
        self.vel = self.SPEED_KEPT * self.vel + self.TIME_STEP * force
        self.vel /= np.maximum(abs(self.vel) / self.max_speed, 1)
        self.episode_steps += 1
        if self.episode_steps == self.longest:
            self.running = []
        self.obs = self.observe()
        reward = self.tag_reward() if self.is_tag else self.spread_reward()
        self.returns += reward
        return Step(reward, self.obs, self.legal)

    def observe(self) -> np.ndarray:
        """(worlds, agents, obs_width), in mpe2's order."""
        own = self.pos[:, :, None]
        to_landmarks = self.landmarks[:, None] - own
        to_others = self.pos[:, self.others] - own
        tail = self.vel[:, self.tail] * self.is_prey[self.tail]
        points = np.dstack([self.vel, own, to_landmarks, to_others, tail])
        return points.astype(np.complex64, order="C").view(np.float32)  # each becomes x, y

    def tag_reward(self) -> np.ndarray:
        """All predators are paid for each catch. A prey is charged for it, and for straying."""
        hunters_near = touches(self.pos, self.size)[:, :, ~self.is_prey].sum(axis=2)
        caught = self.CATCH * hunters_near * self.is_prey  # (worlds, agents)
        out = abs(np.stack([self.pos.real, self.pos.imag])).clip(max=3)  # (2, worlds, agents)
        fence = np.where(out < 1, 10 * out - 9, np.exp(2 * out - 2))  # mpe2's, from 0.9 outwards
        prey_reward = -caught - sum(fence.clip(0, 10))
        return np.where(self.is_prey, prey_reward, caught.sum(axis=1, keepdims=True))

    def spread_reward(self) -> np.ndarray:
        """All pay for each landmark's distance to its nearest agent, and each for its own bumps."""
        distances = abs(self.pos[:, :, None] - self.landmarks[:, None])  # (worlds, agents, marks)
        uncovered = distances.min(axis=1).sum(axis=1, keepdims=True)
        collisions = touches(self.pos, self.size).sum(axis=2) - 1  # each touches itself
        return (self.real.local_ratio - 1) * uncovered - self.real.local_ratio * collisions

    def episodes(self) -> list[Episode]:
        """Those of the round that has just ended."""
        return [Episode(returns, rewards=[returns]) for returns in self.returns]  # as one step


Envs = Copies | Particles


def make_envs(args: Namespace, task: Task) -> Envs:
    """What to train on."""
    return Particles(args) if task.is_batched else Copies(args, task.agents, args.num_envs)


def physics_matches(args: Namespace, agents: list[Agent]) -> bool:
    """Whether `Particles` plays as `make_env`'s game does, with any edits and keywords."""
    with closing(Copies(args, agents, 1)) as real:
        # A wrapper, or an early end, may act too rarely to be seen in a trial.
        (env,) = real.envs
        inner = type(env) is OwnReturn and vars(env.env).get("aec_env")
        if not inner or inner is not inner.unwrapped or inner.scenario.terminate_on_success:
            return False
        with closing(Particles(args)) as ours:
            return all(moves_alike(ours, real, seed) for seed in range(8))


def moves_alike(ours: Particles, real: Copies, seed: int) -> bool:
    """Compare an episode in which, by its seed, the agents crowd, seek landmarks, flee or rest."""
    ours.reset(seed, 1)
    real.reset(seed, 1)
    while real.running and ours.running and ours.obs.shape == real.obs.shape:
        marks = np.resize(ours.landmarks, ours.pos.shape)  # one for each agent
        goal = [ours.pos.mean(), marks, 9 * ours.pos, ours.pos][seed % 4]  # the four manners
        pull = 4 * (goal - ours.pos) - ours.vel  # a damped spring
        along_moves = (pull[..., None] * np.conj(ours.moves)).real  # (1, agents, action_width)
        action = along_moves.astype(np.float32).clip(-1, 1)
        if not ours.real.continuous_actions:
            action = np.eye(len(ours.moves))[action.argmax(axis=2)]
        for mine, theirs in zip(ours.step(action), real.step(action), strict=True):
            if not np.allclose(mine, theirs, atol=1e-5):
                return False
        # Rounding error grows at each contact, so go on from mpe2's state.
        bodies = real.envs[0].unwrapped.world.agents
        ours.pos[0] = [complex(*body.state.p_pos) for body in bodies]
        ours.vel[0] = [complex(*body.state.p_vel) for body in bodies]
    return not (real.running or ours.running)


# ---- Trying the game, before a run ----


def inspect_task(args: Namespace) -> Task:
    """Refuse a game that MADDPG cannot play, and find out what training needs to know.

    If copies of the game cannot play side by side, this lowers `args.num_envs` to 1.
    """
    if args.env_id not in MPE and ":" not in args.env_id:
        raise UsageError(
            f"--env-id is not module:function or module:GymID, nor one of {', '.join(MPE)}"
        )
    try:
        agents = describe_agents(args)
        is_batched = args.env_id in BATCHED and not args.evaluate and physics_matches(args, agents)
        side_by_side = args.num_envs > 1 and not args.smoke and seed_decides(args, agents)
        trains_on_copies = args.num_envs > 1 and not args.evaluate
        is_trusted = side_by_side or args.env_id in MPE
        if trains_on_copies and not is_trusted and copies_interfere(args, agents):
            say(f"Copies of {args.env_id} disturb each other, so training uses only one")
            args.num_envs = 1
    except Exception as error:  # a game may raise anything
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(place.filename).name}, line {place.lineno}"
        raise UsageError(f"cannot use {args.env_id}: {error} ({where})") from error
    obs_width, _ = widths(agents)
    gigabytes = 8e-9 * obs_width * len(agents) * args.buffer_size  # obs and next_obs, in float32
    if gigabytes > REPLAY_GIGABYTES and not (args.resume or args.evaluate):
        raise UsageError(
            f"replay would take {gigabytes:.0f} GB: lower --buffer-size or --max-inputs"
        )
    return Task(agents, is_batched, side_by_side)


def describe_agents(args: Namespace) -> list[Agent]:
    """Start the game once, to see who plays it, and that it can draw if it will have to."""
    sys.path.append("")  # for a module in the current folder
    will_draw = args.render or args.capture_video
    with closing(make_env(args, **{"render_mode": "rgb_array"} if will_draw else {})) as env:
        _, infos = first_view(env, args.seed)
        if will_draw and np.ndim(env.render()) < 2 and args.capture_video:
            raise UsageError("it draws no frames")
        return [describe(args, env, name, infos.get(name) or {}) for name in env.possible_agents]


def describe(args: Namespace, env: ParallelEnv, name: Name, info: Saved) -> Agent:
    """One agent's spaces."""
    space = env.action_space(name)
    bodies = env.unwrapped.world.agents if args.env_id in MPE else []
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        counts = option_counts(space)
        action = int(counts.sum()), "discrete", space.start.tolist(), counts.tolist()
    elif not (type(space) is gym.spaces.Box and space.is_bounded() and space.low.dtype.kind == "f"):
        raise UsageError(f"{space} is not Discrete, MultiDiscrete or a bounded float Box")
    elif any(body.movable and body.name == name for body in bodies):
        action = space.low.size - 3, "force", [], []  # x and y stand for mpe2's first five numbers
    else:
        action = space.low.size, "box", space.low.tolist(), space.high.tolist()
    layout = layout_of(env.observation_space(name))
    full_size = gym.spaces.flatdim(env.observation_space(name))
    stride = math.ceil(full_size / args.max_inputs) if args.max_inputs else 1
    obs_size = math.ceil(full_size / stride)
    name = name.item() if isinstance(name, np.generic) else name  # a file holds only plain values
    return Agent(name, obs_size, *action, str(space.dtype), layout, MASK in info, stride)


def walk(args: Namespace, agents: list[Agent], env: ParallelEnv, seed: int = 0) -> Iterator[bytes]:
    """The observations and rewards at each step of an episode, whose random actions are fixed."""
    rng = np.random.default_rng(seed)
    game = Copy(env, agents, seed)
    while game.acting and len(game.episode.rewards) < args.max_episode_steps:
        step = game.step(rng.random(game.legal.shape) * game.legal)
        yield step.next_obs.tobytes() + step.reward.tobytes()


def seed_decides(args: Namespace, agents: list[Agent]) -> bool:
    """Whether a copy that has been used, a little and then a lot, still plays as a new one does."""
    with closing(make_env(args)) as used, closing(make_env(args)) as new:
        list(walk(args, agents, used))
        for resets in 0, args.eval_episodes:  # a curriculum may move on only after many
            for seed in range(resets):
                used.reset(seed=seed)
            # They step by turns, to reveal a shared engine.
            by_turns = itertools.zip_longest(walk(args, agents, used), walk(args, agents, new))
            if any(first != second for first, second in by_turns):
                return False
    return True


def copies_interfere(args: Namespace, agents: list[Agent]) -> bool:
    """Whether a copy repeats its episode when it plays alone, but not while another plays too."""

    def seeded_walk(env: ParallelEnv, seed: int = 0) -> Iterator[bytes]:
        """Copies that merely share a generator do no harm, so it is seeded before every step."""
        seed_games(seed)
        for count, step in enumerate(walk(args, agents, env, seed), start=1):
            yield step
            seed_games(seed + count)
            seed_own_generators(env, seed + count)

    with closing(make_env(args)) as env, closing(make_env(args)) as other:
        alone = list(seeded_walk(env))
        by_turns = zip(alone, seeded_walk(env), seeded_walk(other, seed=1), strict=False)
        if all(expected == step for expected, step, _ in by_turns):
            return False
        # It differed. Blame the other copy only if the episode always repeats alone.
        return all(list(seeded_walk(env)) == alone for _ in range(REPEATS))


# ---- Who plays whom ----


def pick_sides(
    args: Namespace, agents: list[Agent], trained: Players | None = None
) -> tuple[list[int], Team]:
    """The team's seats, and who fills the others. `trained` is the run that is being evaluated."""
    everyone = set(range(len(agents)))
    seats = everyone if args.opponent == "learning" else named_seats(args, agents)
    frozen = frozen_opponents(args, agents, trained)
    if not args.team:
        if trained and trained.opponents.members:  # it learnt one side, so it plays that
            seats = set(trained.seats)
        elif frozen:  # take the side that they did not learn, if there is one
            seats = everyone.difference(frozen.members) or seats
    rest = everyone - seats

    wants_opponents = frozen or (trained and not args.same_opponent)
    if not seats or (wants_opponents and not rest):
        raise UsageError("all are on one side: split them with --team")
    untrained = seats.difference(trained.seats) if trained else set()
    untrained |= rest.difference(frozen.members) if frozen else set()
    if untrained:
        name = agents[min(untrained)].name
        raise UsageError(f"{name} was not trained: check --opponent and --team")
    return sorted(seats), frozen or Team(agents, sorted(rest))


def named_seats(args: Namespace, agents: list[Agent]) -> set[int]:
    """The seats that --team names, or else the task's usual team."""
    names = [str(agent.name) for agent in agents]
    for prefix in args.team or []:
        if not any(name.startswith(prefix) for name in names):
            raise UsageError(f"--team {prefix} starts none of {names}")
    prefixes = tuple(args.team or TEAMS.get(args.env_id, names))
    return {seat for seat, name in enumerate(names) if name.startswith(prefixes)}


def frozen_opponents(args: Namespace, agents: list[Agent], trained: Players | None) -> Team | None:
    """The team of the run that --opponent names. A run that has trained against it has a copy."""
    if args.opponent in ("random", "learning"):
        return None
    if args.resume:  # their weights are loaded with the rest of the checkpoint
        return Team(agents, **load_file(args.folder / "checkpoint.pt")["state"]["opponents"])
    if trained and args.same_opponent:
        return trained.opponents
    return load_players(args.opponent, agents).team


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


def task_name(env_id: str) -> str:
    """The short name of a particle task, such as simple_tag for mpe2:simple_tag_v4."""
    name = re.sub(r"^mpe2[.:](\w+).*", r"\1", env_id)
    if f"mpe/{name}" in mpe_environments:  # without its version, a run outlives that
        name, _, _ = name.rpartition("_v")
    return name if name in MPE else env_id


def blueprint(players: Players) -> Saved:
    """What `load_players` needs in order to build them again."""
    agents = [agent._asdict() for agent in players.team.agents]
    return {"agents": agents, "plans": [players.team.plan, players.opponents.plan]}


def load_players(run_dir: str | Path, agents: list[Agent] | None = None) -> Players:
    """A run's kept team, and the opponents that it had. With `agents`, they must fit those."""
    path = Path(run_dir, "policy.pt")
    saved = load_file(path)
    own = [Agent(**fields) for fields in saved["agents"]]
    if agents and [(a.name, spaces_of(a)) for a in agents] != [(a.name, spaces_of(a)) for a in own]:
        raise UsageError(f"{run_dir} has other agents than this game")
    team_plan, opponents_plan = saved["plans"]
    players = Players(Team(own, **team_plan), Team(own, **opponents_plan))
    restore({"policy": players}, path)
    return players


def load_policy(run_dir: str | Path) -> Callable[..., ByAgent | InOrder]:
    """A function from a game's observations, and perhaps its infos, to the learners' actions."""
    team = load_players(run_dir).team
    names = [agent.name for agent in team.agents]

    @torch.no_grad()
    def policy(observations: ByAgent | InOrder, infos: ByAgent | None = None) -> ByAgent | InOrder:
        """An action for each learner that is shown. A Gymnasium task's tuple gets a tuple back."""
        if infos is None and any(agent.mask_in_info for agent in team.agents):
            raise UsageError("the masks are in the infos: call policy(obs, infos)")
        is_in_order = isinstance(observations, tuple | list)
        shown = dict(zip(names, observations, strict=True) if is_in_order else observations)
        if is_in_order and infos:
            infos = split_info(infos, names)
        obs, legal = pad(team.agents, shown, infos or {})
        (rows,) = team(torch.tensor(obs[None]), torch.tensor(legal[None])).numpy()
        actions = {}
        for seat, row in zip(team.members, rows, strict=True):
            if legal[seat].any():
                actions[names[seat]] = game_action(team.agents[seat], row)
        return tuple(actions.values()) if is_in_order else actions

    return policy


def watch(args: Namespace, task: Task, players: Players, render_mode: str) -> None:
    """Play a few episodes, in a window ("human") or into policy.gif."""
    frames = []
    with closing(Copies(args, task.agents, 1, render_mode=render_mode)) as envs:
        if args.env_id in MPE:  # it waits for a frame after each agent's move, and after ours
            envs.envs[0].unwrapped.metadata = {"render_fps": 10 * (len(task.agents) + 1)}
        envs.longest = LONGEST_VIDEO
        for episode in range(VIDEO_EPISODES):
            envs.reset(args.seed + episode, 1)
            frames.append(np.array(envs.envs[0].render()))
            while envs.running:
                envs.step(players(*players.view(envs)).numpy(force=True))
                frames.append(np.array(envs.envs[0].render()))
            if len(frames) > ENOUGH_FRAMES:
                break
    if render_mode == "rgb_array":
        first, *rest = map(Image.fromarray, frames)
        path = args.folder / "policy.gif"
        first.save(path, save_all=True, append_images=rest, duration=100, loop=0)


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
    if args.total_timesteps < args.learning_starts + args.train_frequency:
        raise UsageError("--total-timesteps ends before learning starts")
    task = inspect_task(args)
    torch.set_num_threads(1)  # more only slow down matrices this small
    torch.manual_seed(args.seed)
    if args.evaluate:
        trained = load_players(args.folder, task.agents)
        seats, opponents = pick_sides(args, task.agents, trained)
        players = Players(trained.team, opponents)
        players.seats = seats
        results = evaluate(args, task, players)
    else:
        seats, opponents = pick_sides(args, task.agents)
        with locked(args.folder):
            with closing(make_envs(args, task)) as envs:
                totals = train(args, task, envs, seats, opponents)
            players = load_players(args.folder)
            results = evaluate(args, task, players) | totals
            if not (args.folder / "results.json").exists():  # or else a resume took no step
                save_file(args.folder / "results.json", results)
    lines = {"eval_return": results["eval_return"]}
    lines |= {f"  {name}": value for name, value in results.pop("agent_returns").items()}
    for name, value in (lines | results).items():
        say(f"{name:<20}{value:>12{',.6g' if isinstance(value, float) else ''}}")
    say(f"Run folder: {args.folder}")
    if args.capture_video:
        watch(args, task, players, "rgb_array")
    if args.render:
        watch(args, task, players, "human")


if __name__ == "__main__":
    main([] if IN_NOTEBOOK else None)
