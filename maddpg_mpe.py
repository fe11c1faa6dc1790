# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.10", "mpe2>=1.1", "matplotlib", "filelock>=3.30", "tqdm"]
# ///
"""MADDPG on the particle world, or on any PettingZoo parallel environment.

    python maddpg_mpe.py              # three predators learn simple_tag
    python maddpg_mpe.py --env-id my_game:parallel_env
    python maddpg_mpe.py --evaluate runs/NAME --capture-video

Papers: MADDPG (Lowe et al. 2017), critics that pool (Liu et al. 2019).
Agents are an axis: arrays are (batch, agents, features), padded to the widest.
To change it, start at `mlp`, `td_target`, `actor_loss` or `make_env`.
"""

from __future__ import annotations

import argparse
import copy
import csv
import io
import json
import linecache
import math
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
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import partial
from importlib import metadata
from itertools import compress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

import numpy as np
import torch
from filelock import FileLock, Timeout
from gymnasium import spaces
from matplotlib.figure import Figure
from mpe2.all_modules import mpe_environments
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils import conversions
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    flag, count = parser.add_argument, number(int, 1)
    share, rate = number(float, 0, 1), number(float, 1e-12)
    flag("--env-id", type=task_name, default="simple_tag", help="or module:name")
    flag("--env-kwargs", action=Keywords, nargs="+", default={}, help="KEY=VALUE")
    flag("--opponent", default="random", help="or learning, or a run's folder")
    flag("--team", nargs="+", metavar="PREFIX", help="who faces the opponent")
    flag("--render", action="store_true", help="show the result in a window")
    flag("--capture-video", action="store_true", help="write policy.gif")

    flag("--critic", choices=["central", "local"], default="central")
    flag("--share-weights", action="store_true", help="among agents of one kind")
    flag("--hidden-size", type=count, default=64, help="of both layers")
    flag("--learning-rate", type=rate, default=8e-3, help="the critics' first")
    flag("--actor-learning-rate", type=rate, default=3e-3, help="the actors'")
    flag("--buffer-size", type=count, default=100_000, help="steps in replay")
    flag("--batch-size", type=count, default=256, help="steps in an update")
    flag("--tau", type=share, default=0.1, help="how far the targets move")
    flag("--exploration-noise", type=share, default=0.5, help="on [-1, 1]")
    flag("--learning-starts", type=number(int, 0), default=5000, help="step")
    flag("--random-fraction", type=share, default=0.1, help="of the budget")

    # Only the discount and the pace depend on the task.
    flag("--gamma", type=share, help="short in mpe2, long in any other game")
    pace = {  # where steps are dear; where batched physics makes them cheap
        "total_timesteps": (100_000, 1_536_000),
        "num_envs": (16, 256),
        "train_frequency": (8, 128),  # steps per update
        "check_every": (10_000, 64_000),
        "eval_episodes": (200, 1000),
    }
    for key, (dear, cheap) in pace.items():
        flag("--" + key.replace("_", "-"), type=count, help=f"{dear}; batched, {cheap}")
    args = parse_task(parser, argv)
    for key, (dear, cheap) in pace.items():
        if vars(args)[key] is None:
            vars(args)[key] = cheap if args.batched else dear
    if args.gamma is None:
        args.gamma = 0.88 if args.env_id in MPE else 0.98
    return args


class Linears(nn.Module):
    """An nn.Linear for each agent. Agents of one kind share its weights."""

    def __init__(self, kinds: Tensor, inputs: int, outputs: int) -> None:
        super().__init__()
        self.kinds = nn.Buffer(kinds)
        self.shared = not kinds.equal(torch.arange(len(kinds)))
        count, bound = len(kinds.unique()), inputs**-0.5
        self.weight = nn.Parameter(bound * (2 * torch.rand(count, outputs, inputs) - 1))
        self.bias = nn.Parameter(bound * (2 * torch.rand(count, outputs, 1) - 1))

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if self.shared:
            weight, bias = (x.index_select(0, self.kinds) for x in (weight, bias))
        # With the batch last in memory, a narrow layer costs far less.
        return torch.baddbmm(bias, weight, x.permute(1, 2, 0)).permute(2, 0, 1)


def mlp(kinds: Tensor, inputs: int, hidden: int, outputs: int, act: type) -> nn.Module:
    """(batch, agents, inputs) to (batch, agents, outputs)."""
    return nn.Sequential(
        Linears(kinds, inputs, hidden),
        act(),
        Linears(kinds, hidden, hidden),
        act(),
        Linears(kinds, hidden, outputs),
    )


def make_actors(team: Team, hidden: int) -> nn.Module:
    """For each member, from its own observation to its logits."""
    obs_width, action_width = widths(team.agents)
    return mlp(team.kinds, obs_width, hidden, action_width, nn.ReLU)


class Critics(nn.Module):
    """A Q-function for each learner. A central one sees what all see and do."""

    def __init__(self, team: Team, hidden: int, central: bool) -> None:
        super().__init__()
        watched = others(len(team.agents))[team.seats, : None if central else 0]
        self.watched = nn.Buffer(watched.flatten())
        self.seats = nn.Buffer(team.seats)
        width = sum(widths(team.agents))
        self.encode, rest = None, watched.shape[1] * width
        if central and team.plan["share"]:
            self.encode, rest = Linears(kinds_of(team.agents), width, hidden), hidden
        # An actor follows its critic's slope, which SiLU keeps smooth.
        self.net = mlp(team.kinds, width + rest, hidden, 1, nn.SiLU)

    def forward(self, seen: Tensor, action: Tensor, own: Tensor | None = None) -> Tensor:
        """Values (batch, learners). Each takes its own agent's action from `own`."""
        own = action[:, self.seats] if own is None else own
        pairs = torch.cat([seen, action], dim=2)
        if self.encode is None:  # the others end to end, as in the paper
            rest = pairs.index_select(1, self.watched).view(*own.shape[:2], -1)
        else:  # pooled: one sum over everyone, less oneself
            codes = nn.functional.silu(self.encode(pairs)) / pairs.shape[1]
            rest = codes.sum(dim=1, keepdim=True) - codes.index_select(1, self.seats)
        x = torch.cat([seen.index_select(1, self.seats), own, rest], dim=2)
        return self.net(x).squeeze(2)


class Batch(NamedTuple):
    obs: Tensor
    legal: Tensor  # like action: False if masked, padding, or the agent has left
    action: Tensor
    reward: Tensor  # (batch, learners)
    discount: Tensor  # 0 after a termination, but not after a time limit
    next_obs: Tensor
    next_legal: Tensor


@torch.no_grad()
def td_target(batch: Batch, target: Players) -> Tensor:
    """y_i = r_i + gamma Q'_i(x', a'_1, ..., a'_N), where a'_j = mu'_j(o'_j)."""
    action = target(batch.next_obs, batch.next_legal)
    seen = target.team.see(batch.next_obs, batch.next_legal)
    return batch.reward + batch.discount * target.critics(seen, action)


def actor_loss(batch: Batch, team: Team, critics: Critics) -> Tensor:
    """-Q_i(x, a_1, ..., mu_i(o_i), ..., a_N), the others' actions from replay."""
    seen, legal = batch.obs, batch.legal[:, team.seats]
    logits = team.logits(seen)
    own = team.squash(logits, legal, sample=True)
    q = 0 if team.discrete.all() else critics(seen, batch.action, own)
    if team.options:  # a choice has no slope: take the exact mean over its options
        with torch.no_grad():
            repeated = (x.repeat(team.options, 1, 1) for x in (seen, batch.action))
            values = critics(*repeated, team.alternatives(own))
        values = values.view(team.options, len(own), -1).permute(1, 2, 0)
        mean = (team.chances(logits, legal) * values).sum(dim=2)
        q = torch.where(team.discrete.T, mean, q)
    penalty = (logits * legal).square().mean(dim=2)  # or tanh and softmax saturate
    return 1e-3 * penalty - q * legal.any(dim=2)


def update(batch: Batch, online: Players, target: Players, optimizer: Any, tau: float) -> dict:
    team, critics = online.team, online.critics
    online.train()  # only here, in case you add Dropout
    batch = batch._replace(obs=team.see(batch.obs, batch.legal))
    q = critics(batch.obs, batch.action)
    playing = batch.legal[:, team.seats].any(dim=2)
    td_loss = ((q - td_target(batch, target)) * playing).square().mean()
    optimizer.zero_grad()
    td_loss.backward()
    rows = math.ceil(len(q) * 4 / max(team.options, 4))  # many options are slow
    loss = actor_loss(Batch(*(x[:rows] for x in batch)), team, critics)
    loss.mean().backward(inputs=list(team.parameters()))
    optimizer.step()
    online.eval()

    for follower, leader in zip(target.parameters(), online.parameters(), strict=True):
        follower.data.lerp_(leader.data, tau)
    for statistic, latest in zip(target.buffers(), online.buffers(), strict=True):
        statistic.copy_(latest)
    q_values = (q.detach() * playing).sum(dim=0) / playing.sum(dim=0).clamp(min=1)
    return {"td_loss": td_loss.detach(), "q_values": q_values}


class ReplayBuffer:
    """Rewards come out scaled, so that a true value is centre + unit * Q."""

    def __init__(self, size: int, learners: int) -> None:
        self.size, self.added = size, 0
        self.columns: list[Tensor] = []
        self.centre, self.unit, self.outgrown = torch.zeros(3, learners).double()

    def add(self, *fields: Any) -> None:
        for i, field in enumerate(torch.as_tensor(x).cpu() for x in fields):
            if i == len(self.columns):
                empty = np.zeros((self.size, *field.shape[1:]), field.numpy().dtype)
                self.columns.append(torch.from_numpy(empty))
            self.columns[i][(self.added + torch.arange(len(field))) % self.size] = field
        self.added += len(fields[0]) if fields else 0

    def fit(self, seats: list[int]) -> None:
        """Sets the units once rewards vary, and anew if they grow 30-fold."""
        data = Batch(*(column[: self.added] for column in self.columns))
        for i, seat in enumerate(seats):
            rows = data.legal[:, seat].any(dim=1)
            reward, ending = data.reward[rows, i], 1 - data.discount[rows, i]
            centre = reward.mean() / ending.mean().clamp(1e-3)  # best constant Q
            unit = 3 * (reward - centre * ending).std()
            if unit > self.outgrown[i] + 1e-10 * abs(reward.mean()):
                # A critic learns faster from above: add a unit a step, for up to 8.
                self.centre[i] = centre + unit / ending.mean().clamp(0.12)
                self.unit[i], self.outgrown[i] = unit, 30 * unit

    def sample(self, count: int, device: str) -> Batch:
        rows = torch.randint(min(self.added, self.size), (count,))
        batch = Batch(*(column.index_select(0, rows) for column in self.columns))
        excess = batch.reward - self.centre * (1 - batch.discount)
        reward = torch.where(self.unit > 0, excess / self.unit, 0).float()
        batch = batch._replace(reward=reward, discount=batch.discount.float())
        return Batch(*(field.to(device) for field in batch))

    def state_dict(self) -> list[Tensor]:
        rows = torch.arange(max(self.added - self.size, 0), self.added) % self.size
        return [self.centre, self.unit, self.outgrown, *(x[rows] for x in self.columns)]

    def load_state_dict(self, state: list[Tensor]) -> None:
        self.centre, self.unit, self.outgrown, *columns = state
        self.add(*columns)


def train(args: Namespace, seats: list[int], opponents: Team) -> dict:
    device = args.device  # fastest for small networks
    team = Team(args.agents, seats, args.hidden_size, args.share_weights)
    critics = Critics(team, args.hidden_size, args.critic == "central")
    online = Players(team, opponents, critics).to(device).eval()
    target, best = copy.deepcopy(online), Players(copy.deepcopy(team), opponents)
    novices = Players(Team(args.agents, seats), opponents).to(device)
    rates = {critics: args.learning_rate, team: args.actor_learning_rate}
    optimizer = torch.optim.Adam([{"params": x.parameters()} for x in rates], fused=True)
    replay = ReplayBuffer(args.buffer_size, len(seats))
    state = Namespace(steps=0, updates=0, progress=0.0, checked_at=0)
    state.best_return, state.opponents = -math.inf, opponents.plan
    parts = {"online": online, "target": target, "policy": best, "replay": replay}
    run = Run(args, state, parts | {type(optimizer).__name__: optimizer}, best.about())

    rng, total = np.random.default_rng([args.seed, state.steps]), args.total_timesteps
    simulator = Particles if args.batched else Copies
    envs, check_envs = simulator(args), simulator(args)
    say(f"Training {len(seats)} agents in {args.env_id} ({envs.simulator})")
    latest: dict = {"episodic_return": []}
    earned = 0.0

    with envs, check_envs, run.training(total):
        while state.checked_at < total:
            run.tick()
            # Act: at random, until some reward has varied.
            if not len(envs.obs):
                envs.reset(int(rng.integers(2**31)), args.num_envs)
            obs, legal = envs.obs, envs.legal
            team.see.note(obs, legal)
            ready = replay.unit.any() and state.progress >= args.random_fraction
            players = online if ready else novices
            action = players(obs, legal, args.exploration_noise)
            reward, next_obs, next_legal = envs.step(action.cpu().numpy())

            # Remember.
            reward, discount = reward[:, seats], args.gamma * next_legal[:, seats].any(2)
            replay.add(obs, legal, action, reward, discount, next_obs, next_legal)
            state.steps += len(obs)
            earned += reward.sum() / len(seats) / args.num_envs
            if not len(envs.obs):
                latest["episodic_return"], earned = earned, 0.0

            # Learn. A resume with a larger budget keeps the rates low.
            state.progress = max(state.progress, state.steps / total)
            for group, rate in zip(optimizer.param_groups, rates.values(), strict=True):
                group["lr"] = rate * max(1 - state.progress, 0.05)
            while state.updates < (state.steps - args.learning_starts) // args.train_frequency:
                if state.updates % 200 == 0:
                    replay.fit(seats)
                batch = replay.sample(args.batch_size, device)
                latest |= update(batch, online, target, optimizer, args.tau)
                latest["q_values"] = replay.centre + replay.unit * latest["q_values"].cpu()
                state.updates += 1

            # Check. Keep the best; but among rivals, the latest.
            if state.steps % args.check_every < len(obs) or state.steps >= total:
                mean, each = play(check_envs, online, args.seed, steps=args.check_every / 5)
                allies = args.env_id in MPE or opponents.plan["seats"] or envs.one_reward
                if mean >= state.best_return or args.opponent == "learning" or not allies:
                    best.team.load_state_dict(team.state_dict())
                    state.best_return = mean
                each = {f"return_{name}": x for name, x in each.items()}
                run.log({"greedy_return": mean} | latest | each)
                state.checked_at = state.steps

    totals = {"steps": state.steps, "updates": state.updates, **run.clock()}
    return {"best_check_return": state.best_return, "simulator": envs.simulator, **totals}


class Team(nn.Module):
    """The agents in some seats. With no `hidden` size, they act at random."""

    def __init__(self, agents: list, seats: list, hidden: int = 0, share: bool = False) -> None:
        super().__init__()
        self.agents, self.playing = agents, seats  # a trained team may play fewer
        self.plan: dict = {"seats": seats, "hidden": hidden, "share": share}
        self.kinds = kinds_of([agents[seat] for seat in seats], share)
        self.see = Standardise(agents, share)
        self.actors: Any = make_actors(self, hidden) if hidden else None
        self.seats = nn.Buffer(torch.tensor(seats).long())
        self.choices = nn.Buffer(choices_of(agents)[seats])
        self.discrete = nn.Buffer(self.choices.any(dim=1)[:, :1])
        self.options = self.choices.shape[2] if self.discrete.any() else 0

    def logits(self, seen: Tensor) -> Tensor:
        return self.actors(seen.index_select(1, self.seats))

    def forward(self, obs: Tensor, legal: Tensor, noise: float | None = None) -> Tensor:
        """The members' actions: greedy, unless `noise` is given."""
        mine = legal[:, self.seats]
        if self.actors is None:
            uniform = 2 * torch.rand(mine.shape).to(obs) - 1
            return self.squash(uniform.atanh().clamp(-10, 10), mine)
        logits = self.logits(self.see(obs, legal))
        if noise is None:
            return self.squash(logits, mine)
        blind = self.discrete & (torch.rand_like(logits[..., :1]) < noise / 5)
        action = self.squash(logits * ~blind, mine, sample=True)
        jitter = noise * torch.randn_like(action) * (mine & ~self.discrete)
        return (action + jitter).clamp(-1, 1)

    def squash(self, logits: Tensor, legal: Tensor, sample: bool = False) -> Tensor:
        """Actions: in [-1, 1] if continuous, one-hot if discrete, 0 if illegal."""
        if not self.options:
            return logits.tanh() * legal
        gumbel = -torch.empty_like(logits).exponential_().log() if sample else 0
        allowed = self.choices & legal[:, :, None]
        scores = torch.where(allowed, (logits + gumbel)[:, :, None], -math.inf)
        picks = nn.functional.one_hot(scores.argmax(dim=3), self.options) * allowed
        return torch.where(self.discrete, picks.sum(dim=2), logits.tanh() * legal)

    def chances(self, logits: Tensor, legal: Tensor) -> Tensor:
        """A softmax over the legal options of each choice."""
        allowed = self.choices & legal[:, :, None]
        scores = torch.where(allowed, logits[:, :, None], -1e30)
        return (scores.softmax(dim=3) * allowed).sum(dim=2)

    def alternatives(self, action: Tensor) -> Tensor:
        """These actions once for each option, in place of its rivals."""
        rivals = (self.choices.float().mT @ self.choices.float()).transpose(0, 1)
        option = torch.eye(self.options).to(action)[:, None, None]
        return torch.where(rivals[:, None] > 0, option, action).flatten(0, 1)


class Standardise(nn.Module):
    """Observations at mean 0 and deviation 1, over the run so far."""

    def __init__(self, agents: list[Agent], share: bool) -> None:
        super().__init__()
        kinds = kinds_of(agents, share)  # who shares weights shares statistics
        self.alike = nn.Buffer((kinds[:, None] == kinds).float())
        self.count = nn.Buffer(torch.full((len(agents), 1), 1e-20))
        self.mean = nn.Buffer(torch.zeros(len(agents), widths(agents)[0]))
        self.var = nn.Buffer(torch.zeros_like(self.mean))
        self.limit = nn.Buffer(torch.tensor(5.0))

    def forward(self, obs: Tensor, legal: Tensor) -> Tensor:
        floor = 1e-6 * self.mean.abs() + 1e-20  # or rounding would be magnified
        seen = (obs - self.mean) / (self.var.sqrt() + floor)
        return seen.clamp(-self.limit, self.limit) * legal.any(dim=2, keepdim=True)

    def note(self, *view: np.ndarray) -> None:
        obs, legal = (torch.as_tensor(x).to(self.mean) for x in view)
        playing = legal.amax(dim=2, keepdim=True)
        self.count.add_(self.alike @ playing.sum(dim=0))
        self.mean.add_(self.alike @ ((obs - self.mean) * playing).sum(0) / self.count)
        excess = ((obs - self.mean).square() - self.var) * playing
        self.var.add_(self.alike @ excess.sum(dim=0) / self.count)


class Players(nn.Module):
    """A team, its opponents in the other seats, and any critics."""

    def __init__(self, team: Team, opponents: Team, critics: Any = None) -> None:
        super().__init__()
        self.team, self.opponents, self.critics = team, opponents, critics

    @torch.no_grad()
    def forward(self, obs: Any, legal: Any, noise: float | None = None) -> Tensor:
        team, rest = self.team, self.opponents
        view = [torch.as_tensor(x, device=team.seats.device) for x in (obs, legal)]
        action, mine = view[0].new_zeros(2, *legal.shape)
        if rest.playing:
            action[:, rest.seats] = rest(*view)
        mine[:, team.seats] = team(*view, noise)
        action[:, team.playing] = mine[:, team.playing]
        return action

    def about(self) -> dict:
        agents = [a._asdict() for a in self.team.agents]
        return {"agents": agents, "plans": [self.team.plan, self.opponents.plan]}

    def probe(self) -> Tensor:
        """Outputs for fixed inputs, which give away an edited network."""
        self.eval()
        see, width = self.team.see, widths(self.team.agents)[1]
        noise = torch.arange(8 * see.mean.numel()).sin().view(8, *see.mean.shape)
        obs = see.mean + see.var.sqrt() * noise.to(see.mean)
        action = obs.new_ones(*obs.shape[:2], width)
        seen = see(obs, action > 0)
        values = [self.critics(seen, action)] if self.critics else []
        return torch.cat([x.flatten() for x in (self.team.logits(seen), *values)])


# ---- The task ----

MPE = {re.sub(r"mpe/|_v\d+", "", name): x for name, x in mpe_environments.items()}
TEAMS = {  # who faces the opponent; elsewhere, everyone
    "simple_tag": ["adversary"],
    "simple_world_comm": ["adversary", "leadadversary"],
    "simple_adversary": ["agent"],
    "simple_push": ["agent"],
    "simple_crypto": ["alice", "bob"],
}


def make_env(args: Namespace, **extra: Any) -> ParallelEnv:
    """What is trained on and scored, with any wrapper that you add."""
    kwargs = args.env_kwargs | extra
    if args.env_id in MPE:  # parallel_env, without its slow checks
        raw = MPE[args.env_id].raw_env(**{"continuous_actions": True} | kwargs)
        env = conversions.aec_to_parallel_wrapper(raw)
    else:
        maker = pkgutil.resolve_name(args.env_id)
        env = getattr(maker, "parallel_env", getattr(maker, "env", maker))(**kwargs)
    return env


def measure(task: str, env: ParallelEnv) -> dict[str, float]:
    """What the latest step adds to the paper's measures."""
    world, is_last = env.unwrapped.world, not env.agents
    pos = np.array([complex(*a.state.p_pos) for a in world.agents])
    size = np.array([a.size for a in world.agents])
    touching = np.triu(abs(pos[:, None] - pos) < size[:, None] + size, 1)
    gaps = {x: abs(pos - complex(*x.state.p_pos)) for x in world.landmarks}
    if task in ("simple_tag", "simple_world_comm"):
        hunts = np.array([a.adversary for a in world.agents])
        return {"touches": touching[hunts][:, ~hunts].sum()}
    if task == "simple_spread":
        distance = np.min([*gaps.values()], axis=1).mean()
        return {"distance": is_last * distance, "collisions": touching.sum()}
    if task == "simple_adversary" and is_last:
        near = gaps[world.agents[0].goal_a] < 0.4  # the paper gives no threshold
        return {"success": int(near[1:].any()), "adversary_success": int(near[0])}
    if task == "simple_speaker_listener" and is_last:
        distance = gaps[world.agents[0].goal_b][1]
        return {"distance": distance, "success": int(distance < 0.4)}
    return {}


def play(envs: Any, players: Players, seed: int, episodes: int = 10**9, steps: int = 0) -> tuple:
    """The team's return and each agent's, up to either limit."""
    total, played, taken = np.zeros(len(envs.agents)), 0, 0
    bar = progress_bar(total=episodes, leave=False, disable=steps > 0)
    with bar, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)  # for random opponents
        while played < episodes and taken < (steps or math.inf):
            count = min(envs.count, episodes - played)
            envs.reset(seed + played, count)
            while len(envs.obs):
                reward, *_ = envs.step(players(envs.obs, envs.legal).cpu().numpy())
                total += reward.sum(axis=0)
                taken += len(reward)
            played += count
            bar.update(count)
    each = {a.name: total[i] / played for i, a in enumerate(envs.agents)}
    return total[players.team.playing].mean() / played, each


def evaluate(args: Namespace, players: Players) -> dict:
    """Scores on new episodes, never on the batched physics."""
    count, seats = args.eval_episodes, players.team.playing
    say("Scoring", *(args.agents[seat].name for seat in seats))
    seed, sums = 2**31 + args.seed * 100_003 % 2**30, Counter[str]()
    novices = Players(Team(args.agents, seats), players.opponents)
    with Copies(args, min(count, 16)) as envs:
        baseline, _ = play(envs, novices, seed, min(count, 200))
        if args.env_id in MPE:
            envs.after_step = lambda env: sums.update(measure(args.env_id, env))
        mean, each = play(envs, players, seed, count)
    results = {"eval_return": mean, "agent_returns": each}
    results |= {key: x / count for key, x in sums.items()}
    return results | {"random_return": baseline, "eval_episodes": count}


# ==== Nothing below this line needs reading in order to change what is above it ====

SCRIPT, OWN_FILES = "maddpg_mpe", ["policy.gif"]
PACKAGES = ["torch", "numpy", "pettingzoo", "mpe2"]
CURVES, SAVE_EVERY = ["return", "loss", "q_values"], 30  # seconds
SMOKE = {"total_timesteps": 200, "learning_starts": 64, "check_every": 100}
SMOKE |= {"num_envs": 4, "train_frequency": 4, "hidden_size": 16, "eval_episodes": 4}
MAY_CHANGE = ["total_timesteps", "eval_episodes"]
THIS_CALL = ["folder", "run_dir", "resume", "evaluate", "device", "render"]
FORMAT_VERSION = 2  # of this script's run folders
THIS_CALL += ["capture_video", "agents", "batched", "same_opponent"]
MASK, NO_TURNS = "action_mask", "all must act at every step, until they leave"


class Keywords(argparse.Action):
    def __call__(self, parser: Any, args: Any, words: Any, flag: Any = None) -> None:
        python = {"True": "true", "False": "false", "None": "null"}
        for word in words:
            key, equals, value = word.partition("=")
            with suppress(ValueError):  # or it is plain text
                value = json.loads(python.get(value, value))
            try:
                given = {key: value} if equals and key.isidentifier() else json.loads(word)
                args.env_kwargs = args.env_kwargs | given
            except (ValueError, TypeError):
                parser.error(f"{word} is neither KEY=VALUE nor a JSON object")


def task_name(name: str) -> str:
    """Without mpe2's version, so that a run outlives it."""
    return name.rpartition("_v")[0] if f"mpe/{name}" in mpe_environments else name


def parse_task(parser: Any, argv: list[str] | None) -> Namespace:
    """Refuses what MADDPG cannot play. Adds `agents` and `batched`."""
    args = parse_run(parser, argv, task=lambda args: args.env_id)
    args.same_opponent = args.opponent == parser.get_default("opponent")
    if args.env_id not in MPE and ":" not in args.env_id:
        parser.error(f"--env-id is not module:name, nor in {', '.join(MPE)}")
    sys.path.append("")  # for a module in the current folder
    shown = args.render or args.capture_video
    try:
        env = make_env(args, **{"render_mode": "rgb_array"} if shown else {})
        if isinstance(env, AECEnv | conversions.turn_based_aec_to_parallel_wrapper):
            raise UsageError(f"it is turn-based: {NO_TURNS}")
        names, infos = env.possible_agents, first_view(env, args.seed)[1]
        args.agents = [describe(args, env, x, infos.get(x) or {}) for x in names]
        if shown and env.render() is None and args.capture_video:
            raise UsageError("it draws no frames")
        env.close()
        args.batched = not args.evaluate and physics_matches(args)
    except Exception as error:  # a game may raise anything
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(place.filename).name}, line {place.lineno}"
        raise UsageError(f"cannot use {args.env_id}: {error} ({where})") from error
    return args


class Agent(NamedTuple):
    """Its spaces, as plain data that a policy can hold."""

    name: str
    obs_size: int
    action_size: int
    kind: str  # "discrete", "box", or "force": x, y, then a message
    low: Any  # a box's bounds; or each choice's start and size
    high: Any
    dtype: str
    layout: Any  # of its observations
    mask_in_info: bool

    def to_env(self, row: np.ndarray) -> Any:
        row = row[: self.action_size]
        if self.kind == "force":  # as [unused, left, right, down, up]
            x, y = row[:2]
            return np.array([0, -x, x, -y, y, *(row[2:] + 1) / 2], "f").clip(0, 1)
        if isinstance(self.low, int):
            return self.low + int(row.argmax())
        low, high = np.array(self.low), np.array(self.high)
        if self.kind == "discrete":
            picks = [x.argmax() for x in np.split(row, high.cumsum()[:-1])]
            return np.array(low + np.reshape(picks, low.shape), self.dtype)
        share = (row.reshape(low.shape) + 1) / 2
        return np.array((low + share * (high - low)).clip(low, high), self.dtype)


def widths(agents: list[Agent]) -> tuple[int, int]:
    return max(a.obs_size for a in agents), max(a.action_size for a in agents)


def others(count: int) -> Tensor:
    """For each seat, all the other seats."""
    return torch.arange(count - 1) + torch.ones(count, count - 1).triu().long()


def kinds_of(agents: list[Agent], share: bool = True) -> Tensor:
    """Alike are those whose spaces match, and names but for a number."""
    if not share:
        return torch.arange(len(agents))
    keys = [repr((str(a.name).rstrip("0123456789"), *a[1:-1])) for a in agents]
    return torch.tensor(np.unique(keys, return_inverse=True)[1])


def choices_of(agents: list[Agent]) -> Tensor:
    """(agents, choices, action_width): the options of each choice."""
    owner = np.full((len(agents), widths(agents)[1]), -1)
    for seat, a in enumerate(agents):
        if a.kind == "discrete":
            owner[seat, : a.action_size] = np.repeat(range(np.size(a.high)), np.ravel(a.high))
    return torch.tensor(owner[:, None] == np.arange(owner.max(initial=0) + 1)[:, None])


def options_of(space: Any) -> Any:
    return space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", None)


def layout_of(space: Any) -> Any:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return {key: layout_of(part) for key, part in parts}
    if (sizes := options_of(space)) is not None:
        return [np.ravel(sizes).tolist(), np.ravel(space.start).tolist()]
    if space.shape is None:
        raise UsageError(f"observations must be of fixed size, not {space}")
    return None


def flatten(layout: Any, obs: Any) -> Any:
    if isinstance(layout, dict):
        return np.concatenate([flatten(layout[key], obs[key]) for key in layout])
    if layout:
        return spaces.flatten(spaces.MultiDiscrete(layout[0], start=layout[1]), np.ravel(obs))
    return np.ravel(obs)


def describe(args: Namespace, env: Any, name: Any, info: dict) -> Agent:
    sees, does = env.observation_space(name), env.action_space(name)
    layout, size = layout_of(sees), spaces.flatdim(sees)
    gigabytes = 8e-9 * size * len(env.possible_agents) * args.buffer_size
    if gigabytes > 8 and not (args.resume or args.evaluate):
        raise UsageError(f"replay would take {gigabytes:.0f} GB: lower --buffer-size")
    bodies = env.unwrapped.world.agents if args.env_id in MPE else []
    if (counts := options_of(does)) is not None:
        action = int(counts.sum()), "discrete", does.start.tolist(), counts.tolist()
    elif not (type(does) is spaces.Box and does.is_bounded() and does.low.dtype.kind == "f"):
        raise UsageError(f"{does} is not Discrete, MultiDiscrete or a bounded float Box")
    elif any(x.movable and x.name == name for x in bodies):
        action = does.low.size - 3, "force", [], []
    else:
        action = does.low.size, "box", does.low.tolist(), does.high.tolist()
    name = name.item() if isinstance(name, np.generic) else name
    return Agent(name, size, *action, str(does.dtype), layout, MASK in info)


def pad(agents: list[Agent], observations: dict, infos: dict) -> tuple:
    """Each agent's row of `obs` and `legal`: zeros if it sees nothing."""
    obs, legal = (np.zeros((len(agents), x), "f") for x in widths(agents))
    for seat, a in enumerate(agents):
        if (seen := observations.get(a.name)) is None:
            continue
        mask = (infos.get(a.name) or {}).get(MASK)
        try:
            if isinstance(seen, dict):  # as in PettingZoo's guide
                mask = seen.get(MASK, mask)
                seen = seen if isinstance(a.layout, dict) else seen["observation"]
            obs[seat, : a.obs_size] = flatten(a.layout, seen).reshape(a.obs_size)
            legal[seat, : a.action_size] = 1
            if mask is not None and a.kind == "discrete":
                legal[seat, : a.action_size] = np.hstack(mask).reshape(a.action_size)
        except (LookupError, TypeError, ValueError) as error:
            cause = f"{a.name}'s observation or mask does not fit its space"
            raise UsageError(f"{cause}: {error}") from error
    return finite(obs), legal != 0


def finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise UsageError("the environment gave a number that is not finite")
    return values


def first_view(env: ParallelEnv, seed: int) -> tuple[dict, dict]:
    view = env.reset(seed=seed)
    if not isinstance(view, tuple):
        raise UsageError("its reset must return (observations, infos)")
    return {name: view[0].get(name) for name in env.agents}, view[1] or {}


class Copies(ExitStack):
    """Games side by side. Until `reset`, one that is over has no row."""

    def __init__(self, args: Namespace, count: int = 0, **extra: Any) -> None:
        super().__init__()
        self.agents, self.count = args.agents, count or args.num_envs
        seed_games(args.seed)
        self.envs = [make_env(args, **extra) for _ in range(self.count)]
        for env in self.envs:
            self.callback(env.close)
        self.simulator = "mpe2" if args.env_id in MPE else "pettingzoo"
        self.obs, self.longest = np.empty(0), 10_000  # steps at most
        self.one_reward = True  # until two agents are paid differently
        self.after_step: Callable = lambda env: None

    def reset(self, seed: int, count: int) -> None:
        seed_games(seed)
        self.playing, self.steps = self.envs[:count], 0
        views = [first_view(env, seed + i) for i, env in enumerate(self.playing)]
        rows = [pad(self.agents, *view) for view in views]
        self.obs, self.legal = map(np.array, zip(*rows, strict=True))
        self.acting = np.array([[a.name in x for a in self.agents] for x, _ in views])

    def step(self, action: np.ndarray) -> tuple:
        """Rewards, next `obs`, and `legal`, which a termination empties."""
        if np.isnan(action).any():
            raise SystemExit("error: the actions are NaN: lower --learning-rate")
        if (self.acting != self.legal.any(axis=2)).any():
            raise UsageError(f"an agent came late or cannot act: {NO_TURNS}")
        steps = map(self.step_one, self.playing, action, self.acting)
        reward, obs, legal, acting = map(np.array, zip(*steps, strict=True))
        self.steps += 1
        goes_on: Any = acting.any(axis=1) & (self.steps < self.longest)
        self.playing = list(compress(self.playing, goes_on))
        self.obs, self.acting = obs[goes_on], acting[goes_on]
        self.legal = legal[goes_on] & self.acting[..., None]
        return finite(reward), obs, legal

    def step_one(self, env: Any, rows: np.ndarray, acting: np.ndarray) -> tuple:
        pairs = compress(zip(self.agents, rows, strict=True), acting)
        actions = {a.name: a.to_env(row) for a, row in pairs}
        obs, reward, *ends, infos = env.step(actions)
        self.after_step(env)
        ended, cut = ({x for x in each if each[x]} for each in ends)
        alive = (actions.keys() - ended) & {*env.agents, *cut}
        view = pad(self.agents, {x: obs.get(x) for x in alive}, infos or {})
        paid = {x: float(reward.get(x, 0)) for x in actions}
        self.one_reward &= len({*paid.values()}) == 1
        rewards = [paid.get(a.name, 0.0) for a in self.agents]
        waiting = {*env.agents} - ended - cut
        return rewards, *view, [a.name in waiting for a in self.agents]


def seed_games(seed: int) -> None:
    random.seed(seed)  # a game may ignore its own seed
    np.random.seed(seed)


class Particles(Copies):
    """Tag or spread in many worlds at once. A point is a complex number."""

    def __init__(self, args: Namespace) -> None:
        super().__init__(args, 1)
        self.count, self.simulator = args.num_envs, "batched"
        self.real, self.is_tag = self.envs[0].unwrapped, args.env_id == "simple_tag"
        agents, self.marks = self.real.world.agents, self.real.world.landmarks
        self.moves = [1, 1j] if self.real.continuous_actions else [0, -1, 1, -1j, 1j]
        bodies = [(a.size, a.accel or 5, a.max_speed or np.inf) for a in agents]
        self.size, self.accel, self.max_speed = np.transpose(bodies)
        self.obstacles = [x.size for x in self.marks if self.is_tag]
        self.prey = np.array([self.is_tag and not a.adversary for a in agents])
        self.others = others(len(agents)).numpy()
        order = np.argsort(~self.prey[self.others], kind="stable")
        self.tail = np.take_along_axis(self.others, order, 1)[:, : sum(self.prey) or None]

    def reset(self, seed: int, count: int) -> None:
        draw, edge = np.random.default_rng(seed).uniform, 0.9 if self.is_tag else 1
        self.pos = draw(-1, 1, (count, len(self.size), 2)) @ [1, 1j]
        self.landmarks = draw(-edge, edge, (count, len(self.marks), 2)) @ [1, 1j]
        self.vel, self.steps = 0 * self.pos, 0
        self.obs = self.observe()
        self.legal = np.ones((*self.pos.shape, len(self.moves)), bool)

    def step(self, action: np.ndarray) -> tuple:
        bodies = np.hstack([self.pos, self.landmarks[:, : len(self.obstacles)]])
        away = self.pos[:, :, None] - bodies[:, None]
        gap = abs(away) + 1e-20
        overlap = self.size[:, None] + [*self.size, *self.obstacles] - gap
        spring = 0.1 * np.logaddexp(0, 1000 * overlap) / gap * away
        force = self.accel * (action @ self.moves) + spring.sum(axis=2)
        self.pos += 0.1 * self.vel
        self.vel = 0.75 * self.vel + 0.1 * force
        self.vel /= np.maximum(abs(self.vel) / self.max_speed, 1)
        self.steps += 1
        obs = self.observe()
        self.obs = obs if self.steps < self.real.max_cycles else obs[:0]
        return self.reward(), obs, self.legal

    def observe(self) -> np.ndarray:
        own = self.pos[:, :, None]
        around = self.landmarks[:, None] - own, self.pos[:, self.others] - own
        tail = self.vel[:, self.tail] * self.prey[self.tail]  # in spread, silence
        points = np.dstack([self.vel, own, *around, tail])
        return points.astype(np.complex64, order="C").view(np.float32)

    def reward(self) -> np.ndarray:
        own, ratio = self.pos[:, :, None], self.real.local_ratio
        touching = abs(own - self.pos[:, None]) < self.size[:, None] + self.size
        if not self.is_tag:
            gaps = abs(own - self.landmarks[:, None]).min(axis=1).sum(axis=1)
            return (ratio - 1) * gaps[:, None] - ratio * (touching.sum(axis=2) - 1)
        caught = 10 * touching[:, :, ~self.prey].sum(axis=2) * self.prey
        out = abs(np.stack([self.pos.real, self.pos.imag])).clip(max=3)
        fence = np.where(out < 1, 10 * out - 9, np.exp(2 * out - 2)).clip(0, 10)
        return np.where(self.prey, -caught - sum(fence), caught.sum(axis=1)[:, None])


def physics_matches(args: Namespace) -> bool:
    if args.env_id not in ("simple_tag", "simple_spread"):
        return False
    with Copies(args, 1) as real:
        # A wrapper, or an early end, may act too rarely to be seen.
        inner = vars(real.envs[0]).get("aec_env")
        if not inner or inner is not inner.unwrapped or inner.scenario.terminate_on_success:
            return False
        with Particles(args) as ours:
            return all(plays_alike(ours, real, seed) for seed in range(8))


def plays_alike(ours: Particles, real: Copies, seed: int) -> bool:
    """An episode in which they crowd, seek landmarks, flee or rest."""
    ours.reset(seed, 1)
    real.reset(seed, 1)
    while len(real.obs) and ours.obs.shape == real.obs.shape:
        marks = np.resize(ours.landmarks, ours.pos.shape)
        goal = [ours.pos.mean(), marks, 9 * ours.pos, ours.pos][seed % 4]
        pull = 4 * (goal - ours.pos) - ours.vel
        push = (pull[..., None] * np.conj(ours.moves)).real.astype("f").clip(-1, 1)
        action = push if len(ours.moves) == 2 else np.eye(5)[push.argmax(axis=2)]
        for pair in zip(ours.step(action), real.step(action), strict=True):
            if not np.allclose(*pair, atol=1e-5):
                return False
        # Rounding grows at each contact, so go on from mpe2's state.
        states = [a.state for a in real.envs[0].unwrapped.world.agents]
        ours.pos[0] = [complex(*x.p_pos) for x in states]
        ours.vel[0] = [complex(*x.p_vel) for x in states]
    return ours.obs.shape == real.obs.shape


def load_players(run_dir: str | Path, agents: list | None = None) -> Players:
    path = Path(run_dir, "policy.pt")
    saved = load_file(path)
    own = [Agent(**agent) for agent in saved["agents"]]
    if agents and [a[:-1] for a in agents] != [a[:-1] for a in own]:
        raise UsageError(f"{run_dir} has other agents than this game")
    players = Players(*(Team(own, **plan) for plan in saved["plans"])).eval()
    restore({"policy": players}, path)
    return players


def pick_sides(args: Namespace, trained: Any = None) -> tuple[list, Team]:
    """The learners' seats, and the team that fills the others."""
    names = [str(a.name) for a in args.agents]
    for prefix in args.team or []:
        if not any(x.startswith(prefix) for x in names):
            raise UsageError(f"--team {prefix} starts none of {names}")
    prefixes = tuple(args.team or TEAMS.get(args.env_id, names))
    everyone = list(range(len(names)))
    seats = [i for i in everyone if names[i].startswith(prefixes)]
    if args.opponent == "learning":
        seats, frozen = everyone, None
    elif args.opponent == "random":
        frozen = None
    elif args.resume:  # a run keeps a copy of its opponent
        state = load_file(args.folder / "checkpoint.pt")["state"]
        frozen = Team(args.agents, **state["opponents"])
    elif trained and args.same_opponent:
        frozen = trained.opponents
    else:
        frozen = load_players(args.opponent, args.agents).team
    if not args.team and trained and trained.opponents.playing:
        seats = trained.team.playing  # the side that it learnt
    elif not args.team and frozen:
        seats = [i for i in everyone if i not in frozen.playing] or seats
    rest = [i for i in everyone if i not in seats]
    if not seats or (not rest and (frozen or (trained and not args.same_opponent))):
        raise UsageError("all are on one side: split them with --team")
    for team, wanted in (trained and trained.team, seats), (frozen, rest):
        if team and (missing := [names[i] for i in wanted if i not in team.playing]):
            raise UsageError(f"{missing[0]} was not trained: check --opponent and --team")
    return seats, frozen or Team(args.agents, rest)


def load_policy(run_dir: str | Path) -> Callable[..., dict]:
    """A run's best policy. It acts for the learners that it is shown."""
    players = load_players(run_dir)
    agents, players.opponents.playing = players.team.agents, []

    def policy(observations: dict, infos: dict | None = None) -> dict:
        if infos is None and any(a.mask_in_info for a in agents):
            raise UsageError("the masks are in the infos: call policy(obs, infos)")
        obs, legal = pad(agents, observations, infos or {})
        rows = players(obs[None], legal[None])[0].numpy()
        acting = (i for i in players.team.playing if legal[i].any())
        return {agents[i].name: agents[i].to_env(rows[i]) for i in acting}

    return policy


def watch(args: Namespace, players: Players, mode: str) -> None:
    """Up to four episodes, in a window or a GIF."""
    frames: list[Any] = []
    with Copies(args, 1, render_mode=mode) as envs:
        if args.env_id in MPE:  # it waits a frame after each agent's move
            envs.envs[0].unwrapped.metadata = {"render_fps": 10 * (len(args.agents) + 1)}
        envs.longest = 1000
        envs.after_step = lambda env: frames.append(np.array(env.render()))
        play(envs, players, args.seed, episodes=4, steps=200)
    if mode == "rgb_array":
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
        figure = Figure(figsize=(4 * len(CURVES), 3.6), layout="tight")  # in inches
        for word, axes in figure.subplot_mosaic([[*CURVES]]).items():
            axes.set(title=word, xlabel="1000 steps")
            for key in columns:
                if word in key:  # a dollar sign would start a formula
                    points = [(row["step"] / 1000, row[key]) for row in self.rows if key in row]
                    axes.plot(*np.transpose(points), ".-", label=key.replace("$", r"\$"))
                    axes.legend(handles=axes.lines[:8])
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
    args = parse_args(argv)
    if args.total_timesteps < args.learning_starts + args.train_frequency:
        raise UsageError("--total-timesteps ends before learning starts")
    torch.set_num_threads(1)  # more only slow down such small matrices
    torch.manual_seed(args.seed)
    trained = load_players(args.folder, args.agents) if args.evaluate else None
    seats, opponents = pick_sides(args, trained)
    with ExitStack() if trained else locked(args.folder):
        totals = {} if trained else train(args, seats, opponents)
        players = Players(load_players(args.folder).team, opponents.cpu())
        players.team.playing = seats
        results = evaluate(args, players) | totals
        if totals and not (args.folder / "results.json").exists():
            save_file(args.folder / "results.json", results)
    each = {f"  {name}": x for name, x in results.pop("agent_returns").items()}
    for name, value in ({"eval_return": 0} | each | results).items():
        say(f"{name:<20}{value:>12{',.6g' if isinstance(value, float) else ''}}")
    say(f"Run folder: {args.folder}")
    if args.capture_video:
        watch(args, players, "rgb_array")
    if args.render:
        watch(args, players, "human")


if __name__ == "__main__":
    main([] if IN_NOTEBOOK else None)
