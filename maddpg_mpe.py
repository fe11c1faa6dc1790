# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.5.1",
#     "numpy>=1.26.4",
#     "gymnasium>=1.1.0",
#     "pettingzoo>=1.25",
#     "mpe2>=1.1",
#     "matplotlib>=3.9.2",
#     "pillow>=10.4",
#     "filelock>=3.13.1",
#     "tqdm>=4.66",
# ]
# ///
"""MADDPG on the particle environments, or on any PettingZoo parallel environment.

    python maddpg_mpe.py                                    # three predators learn simple_tag
    python maddpg_mpe.py --env-id simple_spread --env-kwargs N=6 --share-weights
    python maddpg_mpe.py --evaluate runs/NAME --capture-video

Papers: MADDPG (Lowe et al. 2017), Gumbel-softmax (Jang et al. 2017), the particle world
(Mordatch and Abbeel 2018), critics that pool (Liu et al. 2019).

Agents are an axis, not a loop: arrays are (batch, agents, features), padded with zeros to the
widest agent. To change it, start at `Actors`, `Critics`, `td_target` or `actor_loss`.
"""

from __future__ import annotations

import argparse
import copy
import csv
import gc
import json
import math
import os
import pkgutil
import random
import re
import shlex
import signal
import sys
import threading
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import (
    closing,
    contextmanager,
    nullcontext,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime
from functools import lru_cache, partial
from importlib.metadata import version
from itertools import compress
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple, NoReturn

import filelock
import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from mpe2.all_modules import mpe_environments
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import aec_to_parallel_wrapper, turn_based_aec_to_parallel_wrapper
from torch import Tensor, nn
from tqdm import tqdm

__all__ = ["Actors", "Critics", "load_policy", "main"]

MAY_CHANGE = ["total_timesteps", "eval_episodes"]  # the settings that a resumed run may change
SMOKE = {"total_timesteps": 200, "learning_starts": 64, "num_envs": 4, "train_frequency": 4}
SMOKE |= {"hidden_size": 16, "batch_size": 32, "check_every": 100, "eval_episodes": 4}


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = Parser(description=__doc__)
    count, share, rate = number(int, 1), number(float, 0, 1), number(float, 1e-12)

    flag = parser.add_argument_group("task").add_argument
    flag("--env-id", type=full_name, default="simple_tag", help="an mpe2 name, or module:name")
    flag("--env-kwargs", action=Keywords, nargs="+", default={}, help="KEY=VALUE ..., or JSON")
    flag("--opponent", default="random", help="random, learning, or an earlier run's folder")
    flag("--team", nargs="+", metavar="PREFIX", help="the agents that face the opponent")
    flag("--eval-episodes", type=count, default=1000, help="episodes behind the final scores")

    flag = parser.add_argument_group("pace", "by task: see task_defaults").add_argument
    flag("--total-timesteps", type=count, help="budget, over all environments")
    flag("--num-envs", type=count, help="environments stepped together")
    flag("--train-frequency", type=count, help="steps per update")
    flag("--check-every", type=count, help="steps between greedy checks")
    flag("--random-fraction", type=share, help="of the budget, in which actions are random")

    flag = parser.add_argument_group("learning", "task_defaults changes some").add_argument
    flag("--critic", choices=["central", "local"], default="central", help="MADDPG or DDPG")
    flag("--share-weights", action="store_true", help="one actor and critic for each kind of agent")
    flag("--features", choices=FEATURES, default="raw", help="how networks see observations")
    flag("--hidden-size", type=count, default=64, help="width of the two hidden layers")
    flag("--learning-rate", type=rate, default=8e-3, help="of the critics, at the start")
    flag("--actor-learning-rate", type=rate, default=3e-3, help="of the actors, at the start")
    flag("--buffer-size", type=count, default=100_000, help="transitions in replay")
    flag("--batch-size", type=count, default=256, help="transitions in an update")
    flag("--gamma", type=share, default=0.88, help="discount")
    flag("--tau", type=share, default=0.1, help="how far the target networks move per update")
    flag("--exploration-noise", type=share, default=0.5, help="deviation, on actions in [-1, 1]")
    flag("--learning-starts", type=number(int, 0), default=5000, help="random steps, at first")

    flag = parser.add_run_flags()
    flag("--render", action="store_true", help="show each new best policy, and the result")
    flag("--capture-video", action="store_true", help="write policy.gif")

    args = parser.parse_run(argv, task_defaults)
    if args.total_timesteps < args.learning_starts + args.train_frequency:
        parser.error("the budget ends before learning starts: raise --total-timesteps")
    if args.features == "nearby" and not Nearby.fits(args):
        parser.error("--features nearby is for simple_spread with everything in sight")
    if args.buffer_size < max(args.batch_size, args.num_envs):
        parser.error("--buffer-size must be at least --batch-size and --num-envs")
    return args


# ---- Networks ------------------------------------------------------------------------------------


class Linears(nn.Module):
    """A linear layer for each of `count` agents, all applied in one batched product."""

    def __init__(self, count: int, inputs: int, outputs: int, kinds: Tensor | None = None) -> None:
        super().__init__()
        self.kinds: Tensor | None  # agents with the same number here share their weights
        self.register_buffer("kinds", kinds, persistent=False)
        count = count if kinds is None else len(kinds.unique())
        bound = inputs**-0.5  # as nn.Linear starts
        self.weight = nn.Parameter(torch.empty(count, outputs, inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(count, outputs, 1).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        if self.kinds is None:
            return torch.baddbmm(self.bias, self.weight, x)
        bias, weight = (each.index_select(0, self.kinds) for each in (self.bias, self.weight))
        return torch.baddbmm(bias, weight, x)


class MLPs(nn.Sequential):
    """A network for each agent: (batch, count, inputs) to (batch, count, outputs).

    Its layers see (count, features, batch), so one that you add must work on the middle axis.
    """

    def __init__(
        self, count: int, inputs: int, hidden: int, outputs: int, act: nn.Module, kinds: Any = None
    ) -> None:
        super().__init__(
            Linears(count, inputs, hidden, kinds),
            act,
            Linears(count, hidden, hidden, kinds),
            act,
            Linears(count, hidden, outputs, kinds),
        )

    def forward(self, x: Tensor) -> Tensor:
        # With the batch last, the narrow output layer costs a fraction of what it would.
        return super().forward(x.permute(1, 2, 0)).permute(2, 0, 1)


class Team(nn.Module):
    """Some of the agents. They act at random; `Actors` replaces `logits` with networks."""

    seats: Tensor
    used: Tensor  # (members, action_width): False on padding
    discrete: Tensor  # (members, 1)

    def __init__(self, agents: list[Agent], seats: list[int]) -> None:
        super().__init__()
        self.agents, self.members = agents, [agents[seat] for seat in seats]
        sizes = torch.tensor([agent.action_size for agent in agents])[:, None]
        discrete = torch.tensor([agent.kind == "discrete" for agent in agents])[:, None]
        self.any_discrete = bool(discrete.any())
        self.obs_width, self.action_width = widths(agents)
        self.seats = nn.Buffer(torch.tensor(seats, dtype=torch.long), persistent=False)
        self.used = nn.Buffer(torch.arange(self.action_width) < sizes[seats], persistent=False)
        self.discrete = nn.Buffer(discrete[seats], persistent=False)

    def logits(self, obs: Tensor) -> Tensor:
        uniform = 2 * torch.rand(len(obs), *self.used.shape) - 1
        return uniform.atanh().clamp(-10, 10).to(obs.device)  # uniform again after `squash`

    def legal(self, obs: Tensor) -> Tensor:
        """`used`, without masked actions, and all False for a member that has finished."""
        flags = obs[..., self.obs_width :]  # see `Features`
        return self.used & (flags[:, self.seats] > 0) if flags.numel() else self.used

    def squash(self, logits: Tensor, legal: Tensor, sample: bool = False) -> Tensor:
        """Logits to actions: in [-1, 1] if continuous, one-hot if discrete, and 0 if illegal."""
        if not self.any_discrete:
            return logits.tanh() * legal
        masked = logits.masked_fill(~legal, -1e30)  # not -inf, since all may be illegal
        if sample:  # one-hot, but with the gradient of a softmax
            choice = F.gumbel_softmax(masked, hard=True)
        else:
            choice = torch.zeros_like(masked).scatter(2, masked.argmax(dim=2, keepdim=True), 1)
        return torch.where(self.discrete, choice, logits.tanh()) * legal

    def forward(self, obs: Tensor, noise: float | None = None) -> Tensor:
        """Everyone's observations to the members' actions: greedy, unless `noise` is given."""
        legal = self.legal(obs)
        action = self.squash(self.logits(obs), legal, sample=noise is not None)
        if noise:
            jitter = noise * torch.randn_like(action) * (legal & ~self.discrete)
            action = (action + jitter).clamp(-1, 1)
        return action


class Actors(Team):
    """A policy for each member, which sees only that member's observation."""

    def __init__(
        self,
        agents: list[Agent],
        seats: list[int],
        hidden_size: int,
        share_weights: bool = False,
        features: str = "raw",
    ) -> None:
        super().__init__(agents, seats)
        self.hidden_size, self.options = hidden_size, (share_weights, features)  # for `export`
        self.share_weights, self.features = share_weights, FEATURES[features](agents, share_weights)
        sizes = self.features.width, hidden_size, self.action_width
        kinds = kinds_of(self.members, share_weights)
        self.net = MLPs(len(seats), *sizes, nn.ReLU(inplace=True), kinds)

    def logits(self, obs: Tensor) -> Tensor:
        seen, heading = self.features(obs)
        logits = self.net(seen.index_select(1, self.seats))
        return logits if heading is None else turn(logits, heading[:, self.seats])


@torch.no_grad()
def joint_action(obs: Tensor, team: Team, opponents: Team, noise: float | None = None) -> Tensor:
    action = obs.new_zeros(len(obs), len(team.agents), team.action_width)
    action[:, team.seats] = team(obs, noise)
    if opponents.members:
        action[:, opponents.seats] = opponents(obs)
    return action


class Critics(nn.Module):
    """A Q-function for each learner. A central one also sees what all the others see and do."""

    def __init__(self, team: Actors, hidden_size: int, central: bool) -> None:
        super().__init__()
        n, width = len(team.agents), team.features.width + team.action_width
        watched = others(team.seats.tolist(), n)
        self.watched = nn.Buffer(watched if central else watched[:, :0], persistent=False)
        self.seats, self.features = nn.Buffer(team.seats, persistent=False), team.features
        self.encode, rest = None, self.watched.shape[1] * width
        if central and team.share_weights:
            self.encode = Linears(n, width, hidden_size, kinds_of(team.agents, True))
            rest = hidden_size
        kinds = kinds_of(team.members, team.share_weights)
        # An actor follows its critic's slope, which SiLU keeps smooth.
        self.net = MLPs(len(self.seats), width + rest, hidden_size, 1, nn.SiLU(), kinds)

    def forward(self, obs: Tensor, action: Tensor, own: Tensor | None = None) -> Tensor:
        """Values (batch, learners). Each critic takes its own agent's action from `own`."""
        own = action.index_select(1, self.seats) if own is None else own
        seen, heading = self.features(obs)
        if heading is not None:  # each agent's force, as it looks to that agent
            action, own = turn(action, heading.conj()), turn(own, heading[:, self.seats].conj())
        pairs = torch.cat([seen, action], dim=2)
        if self.encode is None:  # the others end to end, as in the paper
            rest = pairs.index_select(1, self.watched.flatten()).view(*own.shape[:2], -1)
        else:  # the others pooled: one sum over everyone, less oneself
            codes = F.silu(self.encode(pairs.permute(1, 2, 0))).permute(2, 0, 1)
            codes = codes * self.features.playing(obs) / obs.shape[1]
            rest = codes.sum(dim=1, keepdim=True) - codes.index_select(1, self.seats)
        x = torch.cat([seen.index_select(1, self.seats), own, rest], dim=2)
        return self.net(x).squeeze(2)


# ---- Learning ------------------------------------------------------------------------------------

LOGIT_PENALTY = 1e-3  # keeps tanh and softmax from saturating, where no gradient gets through
LAST_RATE = 0.05  # the learning rates fall linearly to this share of their first values


class Networks(nn.Module):
    def __init__(self, actors: Actors, critics: Critics) -> None:
        super().__init__()
        self.actors, self.critics = actors, critics


@torch.no_grad()
def td_target(batch: Batch, target: Networks, opponents: Team) -> Tensor:
    """y_i = r_i + gamma Q'_i(x', a'_1, ..., a'_N), where a'_j = mu'_j(o'_j)."""
    next_action = joint_action(batch.next_obs, target.actors, opponents)
    # discount is 0 after a termination but not after a time limit, where the state lives on.
    return batch.reward + batch.discount * target.critics(batch.next_obs, next_action)


def actor_loss(batch: Batch, online: Networks) -> Tensor:
    """-Q_i(x, a_1, ..., mu_i(o_i), ..., a_N), with the others' actions from replay."""
    logits, legal = online.actors.logits(batch.obs), online.actors.legal(batch.obs)
    own = online.actors.squash(logits, legal, sample=True)
    q = online.critics(batch.obs, batch.action, own) * legal.any(dim=-1)
    return LOGIT_PENALTY * (logits * legal).square().mean(dim=2) - q


def update(
    batch: Batch,
    online: Networks,
    target: Networks,
    opponents: Team,
    optimizer: torch.optim.Optimizer,
    tau: float,
) -> dict[str, Tensor]:
    """One gradient step for every critic and every actor; then the target networks follow."""
    online.train()  # only here: BatchNorm and Dropout rest while it acts and gives targets
    q = online.critics(batch.obs, batch.action)
    playing = online.actors.legal(batch.obs).any(dim=-1)  # False once an agent has finished
    td_loss = ((q - td_target(batch, target, opponents)) * playing).square().mean()
    optimizer.zero_grad()
    # A mean over agents still gives each network only the gradient of those who use it.
    td_loss.backward()
    actor_loss(batch, online).mean().backward(inputs=list(online.actors.parameters()))
    optimizer.step()
    online.eval()
    with torch.no_grad():
        for follower, leader in zip(target.parameters(), online.parameters(), strict=True):
            follower.lerp_(leader, tau)
        for statistic, latest in zip(target.buffers(), online.buffers(), strict=True):
            statistic.copy_(latest)
    return {"td_loss": td_loss.detach(), "q_values": q.detach().masked_select(playing).mean()}


# ---- Replay --------------------------------------------------------------------------------------


class Batch(NamedTuple):
    obs: Tensor  # (batch, agents, obs_width)
    action: Tensor  # (batch, agents, action_width)
    reward: Tensor  # (batch, learners)
    next_obs: Tensor
    discount: Tensor  # (batch, learners): what the value of next_obs counts for


class ReplayBuffer:
    """One ring of joint transitions, from which every agent learns."""

    def __init__(self, size: int, team: Team) -> None:
        obs, action = pad({}, team.agents)[0].shape, (len(team.agents), team.action_width)
        shapes = obs, action, team.seats.shape, obs, team.seats.shape
        columns = (np.empty((size, *shape), np.float32) for shape in shapes)
        self.columns = [torch.as_tensor(column, device=team.seats.device) for column in columns]
        self.size, self.added = size, 0

    def __len__(self) -> int:
        return min(self.added, self.size)

    def add(self, batch: Batch) -> None:
        rows = torch.arange(self.added, self.added + len(batch.obs)) % self.size
        for column, values in zip(self.columns, batch, strict=True):
            column[rows] = values.to(column)
        self.added += len(rows)

    def take(self, rows: Tensor) -> Batch:
        return Batch(*(column.index_select(0, rows.to(column.device)) for column in self.columns))

    def sample(self, count: int) -> Batch:
        return self.take(torch.randint(len(self), (count,)))

    def state_dict(self) -> dict[str, Tensor]:
        return self.take(torch.arange(self.added - len(self), self.added) % self.size)._asdict()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.add(Batch(**with_flags(state, self.columns[0].shape[2])))


# ---- Training ------------------------------------------------------------------------------------


def train(args: Namespace) -> tuple[Path, dict[str, Any]]:
    agents = inspect_env(args)
    seats, opponents = pick_sides(args, agents)
    device = pick_device(args.device, auto="cpu")  # networks this small are fastest there
    seed_all(args.seed)
    actors = Actors(agents, seats, args.hidden_size, args.share_weights, args.features)
    critics = Critics(actors, args.hidden_size, args.critic == "central")
    online, novices = Networks(actors, critics), Team(agents, seats)
    for module in (online, novices, opponents):
        module.to(device).eval()
    target, best = copy.deepcopy(online), copy.deepcopy(actors)
    rates = {critics: args.learning_rate, actors: args.actor_learning_rate}
    groups = [{"params": module.parameters(), "lr": rate} for module, rate in rates.items()]
    optimizer = torch.optim.Adam(groups, fused=True)
    replay = ReplayBuffer(args.buffer_size, actors)
    parts = {"online": online, "target": target, "best": best, "adam": optimizer, "replay": replay}
    state = Namespace(steps=0, updates=0, progress=0.0, best_return=None)
    run = Run(args, task_name(args), parts, state, partial(describe_policy, best, opponents))

    print(f"Training {len(seats)} of {len(agents)} agents in {args.env_id} ({simulator(args)})")
    envs, check_envs = (make_envs(args, agents, n) for n in (args.num_envs, check_episodes(args)))
    rng = np.random.default_rng([args.seed, state.steps])
    seed_all(int(rng.integers(2**31)))
    obs = envs.reset(args.num_envs, seed=int(rng.integers(2**31)))
    returns, checked_at = 0.0, run.rows[-1]["step"] if run.rows else 0
    latest: dict[str, Any] = {"episodic_return": None, "td_loss": None, "q_values": None}

    with run.training(args.total_timesteps, state.steps):
        while checked_at < args.total_timesteps and run.goes_on():
            # Act.
            warming_up = state.steps < args.learning_starts or state.progress < args.random_fraction
            team, seen = novices if warming_up else actors, torch.as_tensor(obs, device=device)
            action = joint_action(seen, team, opponents, args.exploration_noise)
            next_obs, reward, terminated, done = envs.step(action.cpu().numpy())

            # Remember.
            reward, discount = reward[:, seats], args.gamma * (1 - terminated[:, seats])
            replay.add(Batch(*map(torch.as_tensor, (seen, action, reward, next_obs, discount))))
            state.steps += len(obs)
            returns += reward.mean(axis=1).sum() / args.num_envs
            obs = envs.obs
            if done.all():
                latest["episodic_return"], returns = returns, 0.0  # start the next round
                obs = envs.reset(args.num_envs, seed=int(rng.integers(2**31)))

            # Learn. With max, a resume with a larger budget cannot raise the rates again.
            state.progress = max(state.progress, state.steps / args.total_timesteps)
            for group, rate in zip(optimizer.param_groups, rates.values(), strict=True):
                group["lr"] = rate * max(1 - state.progress, LAST_RATE)
            while state.updates < (state.steps - args.learning_starts) // args.train_frequency:
                batch = replay.sample(args.batch_size)
                latest |= update(batch, online, target, opponents, optimizer, args.tau)
                state.updates += 1

            # Check the greedy policy, and keep the best.
            if state.steps % args.check_every < len(done) or state.steps >= args.total_timesteps:
                score, each = check(args, check_envs, actors, opponents, best, state)
                run.log(state.steps, {"greedy_return": score} | latest | each)
                checked_at = state.steps

    totals = {"steps": state.steps, "updates": state.updates, "simulator": simulator(args)}
    return run.folder, {"best_check_return": state.best_return, **totals, **run.clock()}


# ---- Environment ---------------------------------------------------------------------------------

MPE = {name.removeprefix("mpe/"): module for name, module in mpe_environments.items()}
PREDATOR_TASKS = ["simple_tag", "simple_world_comm"]
MEASURED = [*PREDATOR_TASKS, "simple_spread", "simple_speaker_listener", "simple_adversary"]
TEAMS = {  # who faces the opponent, by the start of their names; elsewhere, everyone cooperates
    "simple_tag": ["adversary"],
    "simple_world_comm": ["adversary", "leadadversary"],
    "simple_adversary": ["agent"],
    "simple_push": ["agent"],
    "simple_crypto": ["alice", "bob"],
}
NO_PICTURES = "leave out --render and --capture-video"


def full_name(env_id: str) -> str:
    for name in MPE:
        if env_id in (name, name.rpartition("_v")[0]):
            return name
    if ":" not in env_id:
        raise argparse.ArgumentTypeError(f"{env_id} is not module:name, nor in\n{', '.join(MPE)}")
    return env_id


def task_name(args: Namespace) -> str:
    return args.env_id.rpartition("_v")[0] if args.env_id in MPE else args.env_id


def make_env(args: Namespace, **extra: Any) -> ParallelEnv:
    kwargs = args.env_kwargs | extra
    try:
        if args.env_id in MPE:
            # This is parallel_env without its checks on actions, which cost up to half of a step.
            kwargs.setdefault("continuous_actions", True)
            kwargs["benchmark_data"] = task_name(args) in MEASURED
            return aec_to_parallel_wrapper(MPE[args.env_id].raw_env(**kwargs))
        if "" not in sys.path:
            sys.path.append("")  # a user's module may be in the current folder
        maker = pkgutil.resolve_name(args.env_id)
        env = getattr(maker, "parallel_env", getattr(maker, "env", maker))(**kwargs)
    except Exception as error:  # an environment refuses its arguments in any way it likes
        where = traceback.extract_tb(error.__traceback__)[-1]
        mend = f"check --env-id, --env-kwargs and {Path(where.filename).name}, line {where.lineno}"
        if isinstance(error, ModuleNotFoundError):
            mend = "install it, or check --env-id: it is module:name, with no .py"
        mend = NO_PICTURES if extra else mend
        raise UsageError(f"cannot make {args.env_id}: {error}; {mend}") from error
    if isinstance(env, AECEnv | turn_based_aec_to_parallel_wrapper):
        raise UsageError(f"{args.env_id} is turn-based: name a ParallelEnv, where all move at once")
    if not isinstance(env, ParallelEnv):
        raise UsageError(f"{args.env_id} gives no ParallelEnv: name a function or class that does")
    return env


@dataclass
class Agent:
    """One agent's sizes, and how an action of the networks becomes one of the environment."""

    name: str
    seat: int  # its place on the agent axis
    obs_size: int
    action_size: int
    kind: str  # "discrete": one-hot; "box": in [-1, 1]; "force": x, y, then a message
    low: Any = 0  # the first discrete action, or a box's bounds as lists
    high: Any = 1
    dtype: str = "float32"
    layout: Any = None  # of its observations, for `flatten`
    # Older runs lack these two, and no network depends on them. No agent of mpe2 has either.
    limited: bool = field(default=False, compare=False)  # it may have a mask, or finish early
    mask_in_info: bool = field(default=False, compare=False)

    def to_env(self, action: np.ndarray) -> Any:
        action = action[: self.action_size]
        if self.kind == "discrete":
            return self.low + int(action.argmax())
        share = (action + 1) / 2
        if self.kind == "force":
            x, y = action[:2]  # mpe2 wants [unused, left, right, down, up], each in [0, 1]
            return np.array([0, -x, x, -y, y, *share[2:]], np.float32).clip(0, 1)
        low, high = np.array(self.low), np.array(self.high)
        return np.array((low + share.reshape(low.shape) * (high - low)).clip(low, high), self.dtype)


def widths(agents: list[Agent]) -> tuple[int, int]:
    return max(agent.obs_size for agent in agents), max(agent.action_size for agent in agents)


def others(seats: list[int], n: int) -> Tensor:
    """For each of these seats, all the n - 1 other seats."""
    return torch.tensor([[j for j in range(n) if j != i] for i in seats], dtype=torch.long)


def kinds_of(agents: list[Agent], share_weights: bool) -> Tensor | None:
    """Agents are of one kind if their spaces are the same, and their names but for a number."""
    keys = [repr(replace(a, name=str(a.name).rstrip("0123456789"), seat=0)) for a in agents]
    return torch.tensor(np.unique(keys, return_inverse=True)[1]) if share_weights else None


# ---- Defaults that depend on the task ------------------------------------------------------------

# Steps of the batched physics are nearly free, so those runs take far more of them per update.
PACE = {"total_timesteps": 100_000, "num_envs": 16, "train_frequency": 8, "check_every": 10_000}
BATCHED_PACE = {"num_envs": 128, "train_frequency": 128}
BATCHED_BUDGETS = {
    "simple_tag": {"total_timesteps": 1_536_000, "check_every": 64_000},
    "simple_spread": {"total_timesteps": 1_920_000, "check_every": 32_000},
}
# `Nearby` makes spread a small problem, which is learnt fastest in long strides from fresh play.
NEARBY_PACE = {"gamma": 0.8, "tau": 0.3, "learning_rate": 0.02, "actor_learning_rate": 0.006}
NEARBY_PACE |= {"buffer_size": 16_000, "batch_size": 128, "exploration_noise": 0.3}
NEARBY_PACE |= {"total_timesteps": 192_000, "learning_starts": 2000, "eval_episodes": 200}
# Other environments may be less forgiving: smaller steps, and more checks to catch a good policy.
OWN_PACE = {"gamma": 0.9, "tau": 0.05, "learning_rate": 5e-3, "actor_learning_rate": 1e-3}
OWN_PACE |= {"batch_size": 128, "check_every": 5000, "eval_episodes": 100}


def task_defaults(args: Namespace) -> dict[str, Any]:
    task, batched = task_name(args), simulator(args) == "batched"
    defaults: dict[str, Any] = BATCHED_PACE | BATCHED_BUDGETS[task] if batched else PACE
    if args.env_id not in MPE:
        defaults = defaults | OWN_PACE | {"features": "standard"}
    elif args.share_weights and Nearby.fits(args):
        defaults = defaults | (NEARBY_PACE if batched else {}) | {"features": "nearby"}
    # Predators share their reward. If they act on what they learn at once, the first to succeed
    # earns nearly all of it, and another can settle for keeping out of the way.
    return defaults | {"random_fraction": 0.25 if task in PREDATOR_TASKS else 0.0}


# ---- Features: what the networks make of observations -------------------------------------------


class Features(nn.Module):
    """Observations as they come.

    Outside mpe2, each is followed by a flag for each action, 1 if it is legal. An agent that has
    finished has only zeros.
    """

    def __init__(self, agents: list[Agent], share_weights: bool = False) -> None:
        super().__init__()
        self.width = self.obs_width = widths(agents)[0]

    def playing(self, obs: Tensor) -> Tensor:
        """(batch, agents, 1)"""
        flags = obs[..., self.obs_width :]
        return flags.amax(dim=2, keepdim=True) if flags.numel() else torch.ones_like(obs[..., :1])

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor | None]:
        """(batch, agents, width) and, if these are turned, the way that each agent faces."""
        return obs[..., : self.obs_width], None


class Standard(Features):
    """Observations in any units, brought to mean 0 and deviation 1 over all updates so far."""

    def __init__(self, agents: list[Agent], share_weights: bool = False) -> None:
        super().__init__(agents)
        kinds = kinds_of(agents, share_weights)
        alike = torch.eye(len(agents)) if kinds is None else (kinds[:, None] == kinds).float()
        self.alike = nn.Buffer(alike, persistent=False)  # who shares weights shares these too
        self.count = nn.Buffer(torch.full((len(agents), 1), 1e-20))
        self.mean, self.var = (nn.Buffer(torch.zeros(len(agents), self.width)) for _ in range(2))

    def forward(self, obs: Tensor) -> tuple[Tensor, None]:
        x, playing = obs[..., : self.obs_width], self.playing(obs)
        if self.training:
            self.count.add_(self.alike @ playing.sum(dim=0))
            self.mean.add_(self.alike @ ((x - self.mean) * playing).sum(dim=0) / self.count)
            excess = (x - self.mean).square() - self.var
            self.var.add_(self.alike @ (excess * playing).sum(dim=0) / self.count)
        floor = 1e-6 * self.mean.abs() + 1e-20  # or a constant's rounding would be magnified
        return ((x - self.mean) / (self.var.sqrt() + floor)).clamp(-5, 5) * playing, None


class Nearby(Features):
    """simple_spread, the same in whatever order its landmarks and team-mates are listed.

    An agent keeps its velocity, its nearest team-mates, and the landmarks to which it has the best
    claim. It faces the first of them, so one lesson serves for every direction.
    """

    MATES, LANDMARKS = 2, 2
    CONSIDERED = 10  # the nearest so many of each, or the cost would grow with the cube of the team

    def __init__(self, agents: list[Agent], share_weights: bool = False) -> None:
        super().__init__(agents)
        mates, landmarks = min(self.MATES, len(agents) - 1), min(self.LANDMARKS, len(agents))
        self.width = 5 * (1 + mates + landmarks) + landmarks
        self.turns = agents[0].kind == "force"  # the five discrete moves cannot be turned

    @staticmethod
    def fits(args: Namespace) -> bool:
        hides = any(key == "radius" or "neighbors" in key for key in args.env_kwargs)
        return task_name(args) == "simple_spread" and not hides

    # An update asks five times about two tensors. Drop the cache if you edit them in place.
    @lru_cache(maxsize=2)  # noqa: B019
    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        # Points are complex, and on the first axis, where sums over so few are fastest.
        n, points = obs.shape[1], torch.complex(obs[..., ::2], obs[..., 1::2]).permute(2, 0, 1)
        velocity, _, landmarks, mates, _ = points.split([1, 1, n, n - 1, n - 1])
        landmarks, mates = self.nearest(landmarks), self.nearest(mates)
        team = torch.cat([torch.zeros_like(velocity), mates])[: len(landmarks)]  # itself first
        gaps = team[:, None] - landmarks
        claims = (-10 * (gaps.real.square() + gaps.imag.square())).softmax(dim=1) + 1e-20
        for _ in range(10):  # Sinkhorn: every landmark's claims sum to 1, and so do every agent's
            claims = claims / claims.sum(dim=0)
            claims = claims / claims.sum(dim=1, keepdim=True)
        claim, best = claims[0].topk(min(self.LANDMARKS, n), dim=0)
        points = torch.cat([velocity, landmarks.gather(0, best), mates[: self.MATES]])
        heading = points[1].sgn() if self.turns else None
        points = points if heading is None else points * heading.conj()
        # Each point comes with its length and its direction, which fades out at short range.
        length = points.abs()
        direction = points / (length + 0.2)
        parts = points.real, points.imag, length, direction.real, direction.imag, claim
        return torch.cat(parts).permute(1, 2, 0), heading

    def nearest(self, points: Tensor) -> Tensor:
        return points.gather(0, points.abs().argsort(dim=0)[: self.CONSIDERED])


def turn(points: Tensor, by: Tensor) -> Tensor:
    """Points (..., 2), each turned about the origin by the angle of a complex number."""
    return torch.view_as_real(torch.complex(*points.unbind(dim=-1)) * by)


FEATURES = {"raw": Features, "standard": Standard, "nearby": Nearby}


# ---- Evaluation ----------------------------------------------------------------------------------

CHECK_EPISODES = {"batched": 512, "mpe2": 64, "pettingzoo": 8}
FPS = 10  # a step is a tenth of a second
REACHED = 0.4  # an agent succeeds if it ends this near its goal; the paper gives no threshold


def measure(task: str, infos: list[dict]) -> dict[str, float]:
    """The paper's measure of an episode, from what mpe2 records for each agent at each step."""
    if task not in MEASURED:
        return {}
    data = [[info[name]["benchmark_data"] for info in infos] for name in infos[0]]
    if task in PREDATOR_TASKS:
        return {"touches": np.sum(data)}
    if task == "simple_spread":
        _, collisions, distances, _ = np.transpose(data)  # each is (steps, agents)
        return {"distance": distances[-1, 0] / len(data), "collisions": collisions.sum() / 2}
    if task == "simple_adversary":
        adversary, *good = (steps[-1] for steps in data)  # squared distances, the goal's last
        nearest = min(squared[-1] for squared in good)
        return {"success": nearest < REACHED**2, "adversary_success": adversary < REACHED**2}
    distance = math.sqrt(-data[-1][-1])  # from the listener's last reward
    return {"distance": distance, "success": distance < REACHED}


def play(
    envs: Copies | Particles,
    team: Team,
    opponents: Team,
    episodes: int,
    seed: int,
    on_step: Callable[[], None] = lambda: None,
) -> np.ndarray:
    """One greedy episode in each of so many environments: every agent's mean return."""
    obs, total = envs.reset(episodes, seed), np.zeros(len(team.agents))
    with torch.random.fork_rng(devices=[]):  # the same seed, the same random opponents
        torch.default_generator.manual_seed(seed)
        on_step()
        while len(obs):
            action = joint_action(torch.as_tensor(obs, device=team.seats.device), team, opponents)
            outcome = envs.step(action.cpu().numpy())
            total += outcome.reward.sum(axis=0)
            obs = envs.obs
            on_step()
    return total / episodes


def check_episodes(args: Namespace) -> int:
    return min(args.eval_episodes, CHECK_EPISODES[simulator(args)])


def check(
    args: Namespace,
    envs: Copies | Particles,
    actors: Actors,
    opponents: Team,
    best: Actors,
    state: Namespace,
) -> tuple[float, dict[str, float]]:
    """The learners' return and each agent's, always on the same episodes. Keeps up `best`."""
    each = play(envs, actors, opponents, check_episodes(args), args.seed)
    greedy_return = float(each[actors.seats.tolist()].mean())
    # Where learners may be each other's opponents, their mean return says nothing of skill.
    one_reward = isinstance(envs, Copies) and envs.one_reward
    allies = args.env_id in MPE or opponents.members or one_reward
    keep_latest = args.opponent == "learning" or not allies
    if state.best_return is None or greedy_return > state.best_return or keep_latest:
        state.best_return = greedy_return
        best.load_state_dict(actors.state_dict())
        if args.render:
            watch(args, best, opponents, "human", episodes=1)
    return greedy_return, {f"return_{agent.name}": each[agent.seat] for agent in actors.agents}


def score(args: Namespace, team: Team, opponents: Team, episodes: int) -> dict[str, Any]:
    """Returns and measures on the environment itself, never on the batched physics."""
    seed_all(args.seed)
    envs = Copies([make_env(args) for _ in range(min(episodes, 50))], team.agents)
    total, measured = np.zeros(len(team.agents)), []
    for start in range(0, episodes, len(envs.envs)):
        count = min(len(envs.envs), episodes - start)
        # Training and its checks take seeds below 2**31, so these episodes are new to the policy.
        seed = 2**31 + args.seed * 100_003 % 2**30 + start
        total += count * play(envs, team, opponents, count, seed)
        measured += [measure(task_name(args), infos) for infos in envs.infos]
    each = total / episodes
    results = {"eval_return": float(each[team.seats.tolist()].mean())}
    results |= {key: float(np.mean([row[key] for row in measured])) for key in measured[0]}
    return results | {"agent_returns": {agent.name: each[agent.seat] for agent in team.agents}}


def evaluate(args: Namespace, actors: Team, opponents: Team) -> dict[str, Any]:
    names = ", ".join(str(agent.name) for agent in actors.members)
    print(f"Scoring {names} on {args.eval_episodes:,} episodes")
    results = score(args, actors, opponents, args.eval_episodes)
    novices = Team(actors.agents, actors.seats.tolist())
    baseline = score(args, novices, opponents, min(args.eval_episodes, 200))["eval_return"]
    return results | {"random_return": baseline, "eval_episodes": args.eval_episodes}


# ==== Nothing below this line needs reading in order to change what is above it ===================

SCRIPT = "maddpg_mpe"
PACKAGES = ["torch", "numpy", "pettingzoo", "mpe2"]  # their versions go into config.json
SAVE_EVERY = 30  # seconds
OLD_SETTINGS = {"share_weights": False, "features": "raw"}  # of runs older than these flags


def with_flags(replay: dict[str, Tensor], width: int) -> dict[str, Tensor]:
    """An older run's replay has no flags after its observations, and everything was legal."""
    more = width - replay["obs"].shape[2]
    return replay | {key: F.pad(replay[key], (0, more), value=1) for key in ("obs", "next_obs")}


class Keywords(argparse.Action):
    """Adds KEY=VALUE words or JSON objects to the dict so far, which may be a saved run's."""

    PYTHON: ClassVar = {"True": "true", "False": "false", "None": "null"}

    def __call__(self, parser: Any, args: Any, words: Any, flag: str | None = None) -> None:
        for word in words:
            key, equals, value = word.partition("=")
            with suppress(ValueError):  # or else it is plain text
                value = json.loads(self.PYTHON.get(value, value))
            try:
                given = {key: value} if equals and key.isidentifier() else {**json.loads(word)}
                json.dumps(given, allow_nan=False)  # as config.json must
            except (ValueError, TypeError):
                parser.error(f"{flag} {word} is neither KEY=VALUE nor a JSON object")
            setattr(args, self.dest, getattr(args, self.dest) | given)


# ---- PettingZoo's spaces and dicts, as arrays ----------------------------------------------------

LONGEST_EPISODE = 10_000  # without any time limit, a greedy check might never end
LARGEST_PICTURE = 10_000  # numbers; a larger one, flattened, would fill the memory
NO_TURNS = "MADDPG cannot play a turn-based game, since every agent must act at every step"
MASK = "action_mask"


def layout_of(space: spaces.Space) -> Any:
    """A space as plain data, so that a saved policy can flatten without the environment."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return {key: layout_of(part) for key, part in parts}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return [np.ravel(sizes).tolist(), np.ravel(space.start).tolist()]
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return None
    raise UsageError(f"observations must be arrays or choices of fixed size, not {space}")


def flatten(layout: Any, obs: Any) -> Any:
    """What `spaces.flatten` gives for the space that has this layout."""
    if isinstance(layout, dict):
        return np.concatenate([flatten(part, obs[key]) for key, part in layout.items()])
    if layout:
        return spaces.flatten(spaces.MultiDiscrete(layout[0], start=layout[1]), np.ravel(obs))
    return np.ravel(obs)


def describe_agent(env: ParallelEnv, seat: int, is_mpe: bool) -> Agent:
    name = env.possible_agents[seat]
    sees, does = env.observation_space(name), env.action_space(name)
    layout, size = layout_of(sees), spaces.flatdim(sees)
    if size > LARGEST_PICTURE and sees.shape != (size,):
        raise UsageError(f"{name} sees {size:,} numbers: shrink them to {LARGEST_PICTURE:,}")
    plain_name = name.item() if isinstance(name, np.generic) else name  # so that it can be saved
    make = partial(Agent, plain_name, seat, size, layout=layout, limited=not is_mpe)
    if isinstance(does, spaces.Discrete):
        return make(int(does.n), "discrete", int(does.start))
    if not (isinstance(does, spaces.Box) and does.is_bounded() and does.low.dtype.kind == "f"):
        raise UsageError(f"actions must be Discrete or a bounded float Box, but {name} has {does}")
    if is_mpe and env.unwrapped.world.agents[seat].movable:
        return make(does.low.size - 3, "force")
    return make(does.low.size, "box", does.low.tolist(), does.high.tolist(), str(does.dtype))


def inspect_env(args: Namespace) -> list[Agent]:
    """Refuse what MADDPG cannot play or show, and describe the agents."""
    with closing(make_env(args)) as env:
        agents = [describe_agent(env, i, args.env_id in MPE) for i in range(env.max_num_agents)]
        _, infos = env.reset(seed=args.seed)
    if args.env_id in MPE and not isinstance(env.unwrapped.max_cycles, int | float):
        raise UsageError("--env-kwargs max_cycles must be a number of steps")
    if args.env_id in MPE and args.env_kwargs.get("continuous_actions", True) not in (True, False):
        raise UsageError("--env-kwargs continuous_actions must be true or false")
    if args.capture_video or args.render:
        with closing(make_env(args, render_mode="rgb_array")) as env:
            env.reset(seed=args.seed)
            draws = type(env).render is not ParallelEnv.render
            if not draws or (args.capture_video and env.render() is None):
                raise UsageError(f"{args.env_id} draws no frames: {NO_PICTURES}")
    return [replace(each, mask_in_info=mask_of(each, infos) is not None) for each in agents]


def mask_of(agent: Agent, infos: dict | None) -> Any:
    return ((infos or {}).get(agent.name) or {}).get(MASK)


def pad(observations: dict, agents: list[Agent], infos: dict | None = None) -> tuple[Any, Any]:
    """A row for each agent, as `Features` describes, and which agents could act on theirs."""
    (width, action_width), able = widths(agents), np.zeros(len(agents), bool)
    obs = np.zeros((len(agents), width + action_width * agents[0].limited), np.float32)
    for agent in (agent for agent in agents if agent.name in observations):
        seen, mask = observations[agent.name], mask_of(agent, infos)
        try:
            if isinstance(seen, dict):  # PettingZoo's guide wraps it so, whatever the space says
                mask = seen.get(MASK, mask)
                seen = seen if isinstance(agent.layout, dict) else seen["observation"]
            obs[agent.seat, : agent.obs_size] = flatten(agent.layout, seen).reshape(agent.obs_size)
        except (LookupError, TypeError, ValueError) as error:
            wanted = f"observe {agent.obs_size} numbers once flat, and keep to its space"
            raise UsageError(f"{agent.name} must {wanted}: {error!r}") from error
        if mask is None or agent.kind != "discrete":
            mask = [1] * agent.action_size
        if np.shape(mask) != (agent.action_size,):
            raise UsageError(f"{agent.name} must have {agent.action_size} entries in its {MASK}")
        if agent.limited:
            obs[agent.seat, width : width + agent.action_size] = np.not_equal(mask, 0)
        able[agent.seat] = any(mask)
    return obs, able


class Outcome(NamedTuple):
    """What a step led to, in each environment that was still playing."""

    obs: np.ndarray  # (playing, agents, obs_width)
    reward: np.ndarray  # (playing, agents)
    terminated: np.ndarray  # (playing, agents)
    done: np.ndarray  # (playing,): terminated, or cut by the time limit


def finite(values: Any) -> Any:
    if not np.isfinite(values).all():
        raise UsageError("the environment gave an observation or reward that is not finite")
    return values


class Copies:
    """PettingZoo environments side by side. Each plays one episode and drops out until `reset`."""

    def __init__(self, envs: list[ParallelEnv], agents: list[Agent]) -> None:
        self.envs, self.agents = envs, agents
        self.one_reward = True  # until two agents are paid differently for a step

    def reset(self, count: int, seed: int) -> np.ndarray:
        random.seed(seed)  # an environment may draw from these two, and ignore its seed
        np.random.seed(seed)
        self.playing = list(range(count))
        self.infos: list[list[dict]] = [[] for _ in self.playing]  # of each episode, by step
        firsts = [self.envs[i].reset(seed=seed + i) for i in self.playing]
        self.acting = [set(self.envs[i].agents) for i in self.playing]
        return np.array([self.see(i, *first)[0] for i, first in enumerate(firsts)])

    def step(self, action: np.ndarray) -> Outcome:
        """Also sets `obs`, to act on next: without the episodes and the agents that are done."""
        if not np.isfinite(action).all():
            raise FloatingPointError("the actions are not finite")
        steps = [self.step_one(i, row) for i, row in zip(self.playing, action, strict=True)]
        obs, reward, terminated, acting = map(np.array, zip(*steps, strict=True))
        done = acting.sum(axis=1) == 0
        self.playing = list(compress(self.playing, ~done))
        self.obs = (obs * acting[..., None])[~done]
        return Outcome(obs, finite(reward), terminated, done)

    def step_one(self, i: int, action: np.ndarray) -> tuple:
        env, acted = self.envs[i], self.acting[i]
        actions = {a.name: a.to_env(action[a.seat]) for a in self.agents if a.name in acted}
        obs, reward, terminated, truncated, info = env.step(actions)
        self.infos[i].append(info)
        ended, cut = ({name for name in each if each[name]} for each in (terminated, truncated))
        if new := set(env.agents) - acted - ended - cut:
            raise UsageError(f"{new.pop()} arrived in mid-episode: agents may leave, but not join")
        # An agent that a time limit cuts short has a future, for which its observation stands.
        alive = (acted - ended) & {*env.agents, *cut}
        self.acting[i] = alive - cut if len(self.infos[i]) < LONGEST_EPISODE else set()
        if unpaid := self.acting[i] - reward.keys():
            raise UsageError(f"{unpaid.pop()} got no reward: {NO_TURNS}")
        row, able = self.see(i, {name: obs[name] for name in alive & obs.keys()}, info)
        paid = {name: float(reward.get(name, 0)) for name in acted}
        self.one_reward &= len(set(paid.values())) == 1
        rewards = [paid.get(agent.name, 0.0) for agent in self.agents]
        return row, rewards, ~able, [a.name in self.acting[i] for a in self.agents]

    def see(self, i: int, observations: dict, infos: dict) -> tuple[np.ndarray, np.ndarray]:
        obs, able = pad(observations, self.agents, infos)
        for agent in self.agents:
            if agent.name in self.acting[i] and not able[agent.seat]:
                raise UsageError(f"{agent.name} has no observation or legal action: {NO_TURNS}")
        return finite(obs), able


# ---- Batched physics: simple_tag and simple_spread, in many worlds at once -----------------------


@dataclass
class Particles:
    """mpe2's physics with the interface of `Copies`. A point in the plane is a complex number.

    A task's fields are the arguments of mpe2 that it models.
    """

    max_cycles: int = 25
    continuous_actions: bool = True

    DT, DAMPING, CONTACT_FORCE, CONTACT_MARGIN = 0.1, 0.25, 100, 1e-3
    MOVES = np.array([0, -1, 1, -1j, 1j])  # the discrete actions

    def build(self, bodies: list[tuple], landmarks: int, radius: float, extent: float) -> None:
        """Each agent's (size, accel, max_speed); the landmarks' number, radius and range."""
        self.size, self.accel, self.max_speed = np.transpose(bodies)
        self.others = others(list(range(len(bodies))), len(bodies)).numpy()
        self.obstacle_size = np.full(landmarks if radius else 0, radius)  # at 0, none is solid
        self.num_landmarks, self.extent = landmarks, extent

    def reset(self, count: int, seed: int) -> np.ndarray:
        rng = np.random.default_rng(seed)
        self.pos = rng.uniform(-1, 1, (count, len(self.size), 2)) @ [1, 1j]
        self.landmarks = self.extent * rng.uniform(-1, 1, (count, self.num_landmarks, 2)) @ [1, 1j]
        self.vel, self.steps = np.zeros_like(self.pos), 0
        return self.observe()

    def step(self, action: np.ndarray) -> Outcome:
        push = action @ (np.array([1, 1j]) if self.continuous_actions else self.MOVES)
        force = self.accel * push + self.contact_force()
        self.pos = self.pos + self.vel * self.DT  # with the old velocity
        self.vel = self.vel * (1 - self.DAMPING) + force * self.DT
        self.vel /= np.maximum(abs(self.vel) / self.max_speed, 1)
        self.steps += 1
        done = np.full(len(action), self.steps >= self.max_cycles)
        outcome = Outcome(self.observe(), self.reward(), np.zeros(self.pos.shape, bool), done)
        self.obs = outcome.obs[~done]
        return outcome

    def contact_force(self) -> np.ndarray:
        """Bodies that overlap push each other apart, like springs with a soft onset."""
        bodies = np.hstack([self.pos, self.landmarks[:, : len(self.obstacle_size)]])
        away = self.pos[:, :, None] - bodies[:, None]  # (worlds, agents, bodies)
        overlap = self.size[:, None] + np.append(self.size, self.obstacle_size) - abs(away)
        depth = np.logaddexp(0, overlap / self.CONTACT_MARGIN) * self.CONTACT_MARGIN
        return self.CONTACT_FORCE * (np.sign(away) * depth).sum(axis=2)  # sign: z / |z|, or 0

    def touching(self) -> np.ndarray:
        """(worlds, agents, agents); nobody touches itself."""
        distance = abs(self.pos[:, :, None] - self.pos[:, None])
        return (distance < self.size[:, None] + self.size) & ~np.eye(len(self.size), dtype=bool)

    def view(self, tail: np.ndarray) -> np.ndarray:
        """Own velocity and position, where the landmarks and the others are, and then `tail`."""
        own = self.pos[:, :, None]
        around = [self.landmarks[:, None] - own, self.pos[:, self.others] - own]
        points = np.concatenate([self.vel[:, :, None], own, *around, tail], axis=2)
        return points.astype(np.complex64, order="C").view(np.float32)  # x, y, x, y, ...

    def observe(self) -> np.ndarray:
        raise NotImplementedError

    def reward(self) -> np.ndarray:
        raise NotImplementedError


@dataclass
class Tag(Particles):
    num_good: int = 1
    num_adversaries: int = 3
    num_obstacles: int = 2

    def __post_init__(self) -> None:
        bodies = [(0.075, 3, 1.0)] * self.num_adversaries + [(0.05, 4, 1.3)] * self.num_good
        self.build(bodies, self.num_obstacles, radius=0.2, extent=0.9)
        self.prey = np.arange(len(bodies)) >= self.num_adversaries

    def observe(self) -> np.ndarray:
        prey_vel = np.zeros((*self.pos.shape, self.num_good), complex)  # of each prey but oneself
        for seat, around in enumerate(self.others):
            seen = around[self.prey[around]]
            prey_vel[:, seat, : len(seen)] = self.vel[:, seen]
        return self.view(prey_vel)

    def reward(self) -> np.ndarray:
        caught = self.touching()[:, :, ~self.prey].sum(axis=2) * self.prey
        out = abs(np.stack([self.pos.real, self.pos.imag]))
        fence = np.where(out < 1, 10 * (out - 0.9), np.exp(2 * out.clip(max=3) - 2)).clip(0, 10)
        prey_reward = -10 * caught - fence.sum(axis=0)
        return np.where(self.prey, prey_reward, 10 * caught.sum(axis=1, keepdims=True))


@dataclass
class Spread(Particles):
    N: int = 3
    local_ratio: float = 0.5

    def __post_init__(self) -> None:
        self.build([(0.15, 5, math.inf)] * self.N, self.N, radius=0, extent=1)

    def observe(self) -> np.ndarray:
        return self.view(np.zeros((len(self.pos), *self.others.shape)))  # messages, always silent

    def reward(self) -> np.ndarray:
        nearest = abs(self.pos[:, :, None] - self.landmarks[:, None]).min(axis=1)
        shared, own = -nearest.sum(axis=1, keepdims=True), -self.touching().sum(axis=2)
        return (1 - self.local_ratio) * shared + self.local_ratio * own


BATCHED: dict[str, type[Particles]] = {"simple_tag": Tag, "simple_spread": Spread}


def simulator(args: Namespace) -> str:
    """What training runs on."""
    task = BATCHED.get(task_name(args))
    if task and args.env_kwargs.keys() <= {each.name for each in fields(task)}:
        return "batched"
    return "mpe2" if args.env_id in MPE else "pettingzoo"


def make_envs(args: Namespace, agents: list[Agent], count: int) -> Copies | Particles:
    if simulator(args) == "batched":
        return BATCHED[task_name(args)](**args.env_kwargs)
    return Copies([make_env(args) for _ in range(count)], agents)


# ---- Teams from saved runs -----------------------------------------------------------------------


class Part(Team):
    """Some members of a trained team. All of it runs, so its networks may be of any kind."""

    def __init__(self, whole: Actors, agents: list[Agent], seats: list[int]) -> None:
        super().__init__(agents, seats)
        self.whole, self.rows = whole, [whole.seats.tolist().index(seat) for seat in seats]

    def logits(self, obs: Tensor) -> Tensor:
        return self.whole.logits(obs)[:, self.rows]


def describe_policy(actors: Actors, opponents: Team) -> dict[str, Any]:
    return {"actors": export(actors), "opponents": export(getattr(opponents, "whole", opponents))}


def export(team: Team) -> dict[str, Any] | None:
    if not isinstance(team, Actors):
        return None
    return {
        "agents": [asdict(agent) for agent in team.agents],
        "seats": team.seats.tolist(),
        "hidden_size": team.hidden_size,
        "options": team.options,
        "weights": team.state_dict(),
    }


def load_actors(run_dir: str | Path, side: str = "actors") -> Actors:
    path = Path(run_dir, "policy.pt")
    saved = load_file(path)
    with restoring(path):
        team = saved[side]
        agents = [Agent(**agent) for agent in team["agents"]]
        actors = Actors(agents, team["seats"], team["hidden_size"], *team.get("options", ()))
        actors.load_state_dict(team["weights"])
    return actors.eval()


def select(actors: Actors, agents: list[Agent], seats: list[int], source: str | Path) -> Team:
    """Of the actors that were loaded from `source`, those for these seats of this environment."""
    if actors.agents != agents:
        raise UsageError(f"{source} has other agents: use its --env-id and --env-kwargs")
    if missing := [agents[seat].name for seat in seats if seat not in actors.seats]:
        raise UsageError(f"{source} did not train {missing[0]}: pick another run or --team")
    return Part(actors, agents, seats)


def load_opponents(args: Namespace) -> Actors:
    """A run keeps a copy of its frozen opponents, because their own run may move or train on."""
    if own := args.resume or args.evaluate:
        policy = Path(own, "policy.pt")
        source = load_file(policy)["settings"]["opponent"] if policy.is_file() else None
        if source and Path(source) == Path(args.opponent):
            return load_actors(own, "opponents")
    if not Path(args.opponent).is_dir():
        raise UsageError(f"--opponent {args.opponent} is not random, learning or a run's folder")
    return load_actors(args.opponent)


def pick_sides(
    args: Namespace, agents: list[Agent], trained: Actors | None = None
) -> tuple[list[int], Team]:
    """The seats of the learners, and the team that fills all the other seats."""
    names, everyone = [str(agent.name) for agent in agents], list(range(len(agents)))
    for prefix in args.team or []:
        if not any(name.startswith(prefix) for name in names):
            raise UsageError(f"--team {prefix} starts no name: choose from {', '.join(names)}")
    if args.opponent == "learning":
        return everyone, Team(agents, [])
    prefixes = tuple(args.team or TEAMS.get(task_name(args), names))
    seats = [seat for seat in everyone if names[seat].startswith(prefixes)]
    frozen = None if args.opponent == "random" else load_opponents(args)
    if not args.team and trained and trained.agents == agents and trained.members != agents:
        seats = trained.seats.tolist()  # a run that learnt one side plays that side
    elif not args.team and frozen:  # take the seats that it leaves free, if it leaves any
        seats = [seat for seat in everyone if seat not in frozen.seats] or seats
    rest = [seat for seat in everyone if seat not in seats]
    if not seats:
        raise UsageError(f"{args.env_id} is left with no agent to train: check --env-kwargs")
    if frozen and not rest:
        raise UsageError(f"all agents of {args.env_id} are on one side: split them with --team")
    return seats, select(frozen, agents, rest, args.opponent) if frozen else Team(agents, rest)


def load_sides(args: Namespace, folder: Path) -> tuple[Team, Team]:
    agents, trained = inspect_env(args), load_actors(folder)
    seats, opponents = pick_sides(args, agents, trained)
    return select(trained, agents, seats, folder), opponents


def load_policy(run_dir: str | Path) -> Callable[..., dict[str, Any]]:
    """The best policy of a run, from PettingZoo's observations to the learners' greedy actions.

    It acts for each learner that it is shown, so leave out those that have finished.
    """
    actors = load_actors(run_dir)
    names = [agent.name for agent in actors.agents]

    @torch.no_grad()
    def policy(observations: dict[str, Any], infos: dict | None = None) -> dict[str, Any]:
        if observations and not observations.keys() & names:
            raise UsageError(f"this policy is for another environment, with agents {names}")
        if infos is None and any(agent.mask_in_info for agent in actors.members):
            raise UsageError(f"this environment's {MASK} is in its infos: call policy(obs, infos)")
        obs, able = pad(observations, actors.agents, infos)
        pairs = zip(actors.members, actors(torch.as_tensor(obs[None]))[0].numpy(), strict=True)
        return {agent.name: agent.to_env(row) for agent, row in pairs if able[agent.seat]}

    return policy


# ---- Pictures ------------------------------------------------------------------------------------


def watch(args: Namespace, team: Team, opponents: Team, mode: str, episodes: int = 4) -> list[Any]:
    """Play a few episodes, in a window ("human") or into a list of frames ("rgb_array")."""
    frames: list[Any] = []
    with closing(make_env(args, render_mode=mode)) as env:
        if args.env_id in MPE:  # its window waits a frame after each agent's move, as well as ours
            env.unwrapped.metadata = env.metadata | {"render_fps": FPS * (len(team.agents) + 1)}
        envs = Copies([env], team.agents)
        for episode in range(episodes):
            play(envs, team, opponents, 1, args.seed + episode, lambda: frames.append(env.render()))
    return frames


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
            sides = load_sides(args, folder)
            results = evaluate(args, *sides) | totals
            if not args.evaluate:
                save_file(folder / "results.json", results)
        each = {f"  {name}": value for name, value in results.pop("agent_returns").items()}
        for name, value in ({"eval_return": results["eval_return"]} | each | results).items():
            shown = value if isinstance(value, str) else f"{round(value, 2):,}"
            print(f"{name:<20}{shown:>12}")
        if args.capture_video:
            save_gif(folder / "policy.gif", watch(args, *sides, "rgb_array"), FPS)
        if args.render:
            watch(args, *sides, "human")
        print(f"Run folder: {folder}")


if __name__ == "__main__":
    main()
    gc.freeze()  # or Python spends a last second collecting torch's objects
