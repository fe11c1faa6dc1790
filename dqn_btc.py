# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.5.1",
#     "numpy>=1.26.4",
#     "pandas>=2.2.2",
#     "matplotlib>=3.9.2",
#     "charset-normalizer>=3.3.2",
#     "filelock>=3.13.1",
#     "tqdm>=4.66",
# ]
# ///
"""A DQN trades price candles, and a walk-forward test says whether it beat buy-and-hold.

    python dqn_btc.py --epochs 100                 # Binance's daily BTCUSDT, downloaded and cached
    python dqn_btc.py --data candles.csv --features sentiment --short --start 2020
    python dqn_btc.py --predict runs/NAME          # its action for the next bar; places no orders

Papers: DQN (Mnih et al. 2015), double targets (van Hasselt et al. 2016), the block bootstrap
(Politis and Romano 1992).

To change it, start at `make_features` (what it sees), `Market.reward` (what it is paid) or
`update` (how it learns).
"""

from __future__ import annotations

import argparse
import copy
import csv
import gc
import gzip
import http.client
import io
import itertools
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
import urllib.error
import urllib.request
import zipfile
import zlib
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from datetime import datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

import charset_normalizer
import filelock
import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import LogLocator, MaxNLocator
from torch import Tensor, nn
from tqdm import tqdm

__all__ = ["kdj", "load_candles", "load_policy", "main", "make_features"]

MAY_CHANGE = ["epochs"]  # the settings that a resumed run may change
SMOKE = {"epochs": 2, "folds": 2, "num_envs": 2, "hidden_size": 8}

BUY, HOLD, SELL, SHORT = 0, 1, 2, 3
# [position, action]. A position is 0 in cash, 1 when long, and -1 (the last row) when short.
NEXT_POSITION = np.array([[1, 0, 0, -1], [1, 1, 0, -1], [1, -1, 0, -1]])
PRICES = ["open", "high", "low", "close"]
EXTRA = "feature:"  # before the heading of a --features column, which may be "K" or "volume"
CASH = 1000.0
EPISODE_BARS = 200
CHECK_EVERY = 10  # epochs between scores on the validation bars


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = Parser(description=__doc__)
    count, share, cost = number(int, 1), number(float, 0, 1), number(float, 0, 0.1)
    intervals = "1s 1m 3m 5m 15m 30m 1h 2h 4h 6h 8h 12h 1d 3d 1w".split()  # noqa: SIM905

    market = parser.add_argument_group("market")
    flag = market.add_mutually_exclusive_group().add_argument
    flag("--data", type=os.path.abspath, metavar="FILE", help="candles as CSV, JSON, zip or gzip")
    flag("--symbol", type=str.upper, help="a pair to download from Binance, in place of BTCUSDT")
    flag = market.add_argument
    flag("--interval", choices=intervals, default="1d", metavar="BAR", help="of a download")
    flag("--start", type=date, help="first date, as 2020, 2020-03 or 2020-03-17")
    flag("--end", type=date, help="last date, which is included")
    flag("--features", nargs="+", default=[], metavar="HEADING", help="more inputs, from --data")
    flag("--short", action="store_true", help="allow short positions")
    flag("--borrow-rate", type=number(float, 0, 10), default=0.05, help="yearly cost of a short")
    flag("--fee", type=cost, default=0.001, help="share of each fill that the exchange takes")
    flag("--slippage", type=cost, default=0.0005, help="how much worse than the open a fill is")
    flag("--folds", type=count, default=4, help="test periods, which share the later half")

    flag = parser.add_argument_group("learning").add_argument
    flag("--epochs", type=count, default=100, help="for each fold, and for the last model")
    flag("--num-envs", type=count, default=8, help="episodes in an epoch")
    flag("--updates", type=count, default=5, help="updates in an epoch")
    flag("--ensemble", type=count, default=5, help="networks whose Q-values are averaged")
    flag("--hidden-size", type=count, default=32, help="width of the two hidden layers")
    flag("--learning-rate", type=number(float, 1e-12), default=1e-3, help="of AdamW")
    flag("--buffer-size", type=count, default=50_000, help="transitions in replay")
    flag("--batch-size", type=count, default=256, help="transitions in an update")
    flag("--gamma", type=share, default=0.9, help="discount")
    flag("--tau", type=share, default=0.05, help="how far the target network moves per update")
    flag("--start-e", type=share, default=1.0, help="exploration rate in the first epoch")
    flag("--end-e", type=share, default=0.01, help="exploration rate in the last epoch")

    flag = parser.add_run_flags()
    flag("--predict", metavar="DIR", help="print this run's action for the next bar")
    parser.set_defaults(last_train_share=0.8)  # no flag: see OLD_SETTINGS

    typed = parser.parse_args(argv)
    if typed.predict:
        if typed.resume or typed.evaluate:
            parser.error("--predict stands alone: leave out --resume and --evaluate")
        parser.set_defaults(**load_file(Path(typed.predict, "policy.pt"))["settings"])
    args = parser.parse_run(argv)
    if args.buffer_size < args.batch_size:
        parser.error("--buffer-size must be at least --batch-size")
    if args.start_e < args.end_e:
        parser.error(f"exploration only falls: --start-e must be at least --end-e ({args.end_e})")
    if typed.symbol:
        args.data = None  # a saved run's file gives way to a symbol typed now
        if not re.fullmatch(r"[A-Z0-9]{2,30}", typed.symbol):
            parser.error(f"--symbol {typed.symbol} must be letters and digits, as in BTCUSDT")
    if typed.predict or typed.evaluate:
        args.end = typed.end  # they want the bars after training ended
    if args.start and args.end and args.start[: len(args.end)] > args.end:
        parser.error(f"--start {args.start} is after --end {args.end}")
    if args.features and not args.data:
        parser.error(f"--features {args.features[0]} is a column of a file: add --data FILE")
    if args.data and typed.interval != "1d":
        warn("Warning: --interval is for downloads; a file's bars are used as they are.")
    if not args.short and typed.borrow_rate != parser.get_default("borrow_rate"):
        warn("Warning: nothing is borrowed without --short, so --borrow-rate has no effect.")
    return args


# ---- Network -------------------------------------------------------------------------------------


class QNetwork(nn.Module):
    """Several small networks on one batch axis. Their mean is far steadier than any one of them."""

    def __init__(
        self, num_features: int, hidden_size: int, ensemble: int, num_actions: int = 3
    ) -> None:
        super().__init__()
        sizes = [num_features + 1, hidden_size, hidden_size, num_actions]
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in itertools.pairwise(sizes):
            self.weights.append((2 * torch.rand(ensemble, inputs, outputs) - 1) / inputs**0.5)
            self.biases.append(torch.zeros(ensemble, 1, outputs))

    def forward(self, features: Tensor, position: Tensor) -> Tensor:
        """(batch, features) and (batch,) to (ensemble, batch, action). Yours needs no ensemble."""
        x = torch.cat([features, 2 * position[:, None] - 1], dim=1)
        x = x.expand(len(self.weights[0]), -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, x.relu_() if layer else x, weight)
        return x


class Standardised(QNetwork):
    """Gives any QNetwork inputs of one spread. A missing input counts as its training mean."""

    def __init__(self, num_features: int, *sizes: int) -> None:
        super().__init__(num_features, *sizes)
        self.mean = nn.Buffer(torch.zeros(num_features))
        self.std = nn.Buffer(torch.ones(num_features))

    def standardise_on(self, features: pd.DataFrame) -> None:
        self.mean.copy_(torch.tensor(features.mean().to_numpy()).nan_to_num())
        std = torch.tensor(features.std().to_numpy())
        varied = std > 1e-12 * (1 + self.mean.abs())
        self.std.copy_(torch.where(varied, std, 1e30))  # what never varied is never heeded

    def forward(self, features: Tensor, position: Tensor) -> Tensor:
        scaled = ((features - self.mean) / self.std).nan_to_num().clamp(-5, 5)
        return super().forward(scaled, position)


@torch.no_grad()
def greedy(network: QNetwork, features: Tensor) -> np.ndarray:
    """The best action for each (bar, position). Prices ignore the agent, so one pass serves all."""
    actions = []
    for chunk in features.split(800):  # small enough to stay in the cache
        flat = chunk.new_zeros(len(chunk), dtype=torch.long)
        values = [network(chunk, flat), network(chunk, flat + 1)]
        if values[0].shape[-1] > SHORT:  # it has that action, and so a third position
            values.append(network(chunk, flat - 1))
        q = torch.stack(values, dim=-2)  # (ensemble, bar, position, action)
        actions.append(q.reshape(-1, *q.shape[-3:]).mean(dim=0).argmax(dim=2))
    return torch.cat(actions).cpu().numpy()


# ---- Replay --------------------------------------------------------------------------------------


class Batch(NamedTuple):
    features: Tensor
    position: Tensor
    action: Tensor
    reward: Tensor
    next_features: Tensor
    next_position: Tensor


class ReplayBuffer:
    """The newest rows of (bar, position, action, reward). The rest of a transition follows."""

    def __init__(self, size: int, market: Market, features: Tensor, reward_unit: float) -> None:
        self.size, self.market, self.unit = size, market, reward_unit
        self.inputs, self.device = features.cpu().numpy(), features.device
        self.rows = np.zeros((0, 4), np.float32)

    def add(self, rows: np.ndarray) -> np.ndarray:
        """Store (episode, bar, 3) rows of (bar, position, action). Returns their rewards."""
        t, position, action = np.moveaxis(rows, -1, 0)
        reward = self.market.reward(t, position, NEXT_POSITION[position, action])
        if not np.isfinite(reward).all():
            raise UsageError("the environment gave a reward that is not finite: see Market.reward")
        paid = np.dstack([t, position, action, reward / self.unit]).reshape(-1, 4)
        self.rows = np.concatenate([self.rows, paid], dtype=np.float32)[-self.size :]
        return reward

    def sample(self, count: int, rng: np.random.Generator) -> Batch:
        rows = self.rows.take(rng.integers(len(self.rows), size=count), axis=0)
        (t, position, action), reward = rows.T[:3].astype(int), rows[:, 3]
        after = NEXT_POSITION[position, action]
        fields = self.inputs[t], position, action, reward, self.inputs[t + 1], after
        return Batch(*(torch.as_tensor(field, device=self.device) for field in fields))


# ---- Learning ------------------------------------------------------------------------------------


class Agent:
    """What one fold learns, from the bars before `train_end` alone."""

    LEARNT = ("online", "target", "best", "optimizer")

    def __init__(self, args: Namespace, market: Market, features: Tensor, train_end: int) -> None:
        self.train_end = train_end
        self.shape = [features.shape[1], args.hidden_size, args.ensemble, market.num_actions]
        self.online = Standardised(*self.shape).eval()
        self.online.to(features.device).standardise_on(market.features[:train_end])
        self.target, self.best = copy.deepcopy(self.online), copy.deepcopy(self.online)
        self.optimizer = torch.optim.AdamW(
            self.online.parameters(), args.learning_rate, weight_decay=0.1, fused=True
        )
        # In units of a typical bar's move, rewards are near 1 for days and for minutes alike.
        reward_unit = max(market.move[: train_end - 1].std(), 1e-4)
        self.replay = ReplayBuffer(args.buffer_size, market, features, reward_unit)
        self.epoch, self.epsilon = 0, args.start_e
        self.best_score: float | None = None

    def state_dict(self) -> dict[str, Any]:
        learnt = {name: getattr(self, name).state_dict() for name in self.LEARNT}
        progress = self.epoch, self.epsilon, self.best_score
        return learnt | {"replay": torch.tensor(self.replay.rows), "progress": progress}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.LEARNT:
            getattr(self, name).load_state_dict(state[name])
        if state["replay"].shape[1] == 3:  # older runs stored no rewards
            self.replay.add(state["replay"].numpy())
        else:
            self.replay.rows = state["replay"].numpy()
        self.epoch, self.epsilon, self.best_score = state["progress"]


@torch.no_grad()
def td_target(batch: Batch, online: QNetwork, target: QNetwork, gamma: float) -> Tensor:
    """Double DQN: the online network picks the action, the target network values it."""
    best = online(batch.next_features, batch.next_position).argmax(dim=-1, keepdim=True)
    value = target(batch.next_features, batch.next_position).gather(-1, best).squeeze(-1)
    # An episode's end is only a time limit: the market goes on, so every target bootstraps.
    return batch.reward + gamma * value  # (ensemble, batch)


def update(batch: Batch, agent: Agent, gamma: float, tau: float) -> dict[str, Tensor]:
    """One gradient step towards the TD target; then the target network follows."""
    online, target = agent.online, agent.target
    online.train()  # only here: BatchNorm and Dropout rest while it acts and gives targets
    q = online(batch.features, batch.position)[..., torch.arange(len(batch.action)), batch.action]
    online.eval()
    loss = F.smooth_l1_loss(q, td_target(batch, online, target, gamma))
    agent.optimizer.zero_grad()
    loss.backward()
    agent.optimizer.step()
    with torch.no_grad():
        for follower, leader in zip(target.parameters(), online.parameters(), strict=True):
            follower.lerp_(leader, tau)
        for statistic, latest in zip(target.buffers(), online.buffers(), strict=True):
            statistic.copy_(latest)
    return {"td_loss": loss.detach(), "q_values": q.detach().mean()}


def explore(
    agent: Agent, market: Market, features: Tensor, episodes: int, rng: np.random.Generator
) -> float:
    """Play epsilon-greedy episodes from random starts into replay. Returns their mean return."""
    t = rng.integers(agent.train_end - EPISODE_BARS, size=(episodes, 1)) + np.arange(EPISODE_BARS)
    bars, order = np.unique(t.ravel(), return_inverse=True)  # episodes overlap
    actions = greedy(agent.online, features[bars])[order].reshape(*t.shape, -1)
    at_random = rng.random(actions.shape) < agent.epsilon
    actions = np.where(at_random, rng.integers(market.num_actions, size=actions.shape), actions)
    held = np.array([[0, *follow(episode[:-1], position=0).tolist()] for episode in actions])
    taken = np.take_along_axis(actions, held[..., None], axis=2)
    return agent.replay.add(np.dstack([t, held, taken])).sum(axis=1).mean()


def trade(network: QNetwork, features: Tensor, start: int, end: int, position: int) -> np.ndarray:
    """The position held in each bar from start up to end, each decided at the close before."""
    return follow(greedy(network, features[start - 1 : end - 1]), position)


def train(args: Namespace) -> tuple[Path, dict[str, Any]]:
    """Walk forward, with an agent for each test period and a last one for the bars to come.

    Of the bars before its test period, an agent trains on 80% and the rest choose its checkpoint.
    """
    device = pick_device(args.device, auto="cpu")  # a network this small is fastest there
    seed_all(args.seed)
    market, saved_candles = open_market(args)
    bars = len(market.candles)
    edges = np.linspace(bars // 2, bars, args.folds + 1).astype(int).tolist()  # of test periods
    train_ends = [int(0.8 * edge) for edge in edges[:-1]] + [int(args.last_train_share * bars)]
    features = torch.tensor(market.features.to_numpy(np.float32), device=device).contiguous()
    agents = [Agent(args, market, features, end) for end in train_ends]
    parts = {f"agent{fold}": agent for fold, agent in enumerate(agents)}
    state = Namespace(steps=0, updates=0, candles=saved_candles)
    task = "SIMULATED" if market.source == SIMULATED else Path(market.source).stem.split()[0][:40]
    run = Run(args, task, parts, state, partial(describe_policy, agents[-1], market))
    epoch_steps = args.num_envs * EPISODE_BARS

    with run.training(len(agents) * args.epochs * epoch_steps, state.steps):
        for fold, (agent, test_start) in enumerate(zip(agents, edges, strict=True)):
            while agent.epoch < args.epochs and run.goes_on():
                # Act and remember. With this seed, a resumed run draws what an unbroken one would.
                rng = np.random.default_rng([args.seed, fold, agent.epoch])
                episodic_return = explore(agent, market, features, args.num_envs, rng)

                # Learn.
                for _ in range(args.updates):
                    batch = agent.replay.sample(args.batch_size, rng)
                    losses = update(batch, agent, args.gamma, args.tau)

                # Check the greedy policy on the validation bars, and keep the best.
                epoch, score = agent.epoch + 1, None
                due = epoch == args.epochs or epoch % CHECK_EVERY == 0
                if due and agent.train_end < test_start:
                    held = trade(agent.online, features, agent.train_end, test_start, position=0)
                    score = math.log(max(market.equity(agent.train_end, held)[-1] / CASH, 1e-6))
                    if agent.best_score is None or score >= agent.best_score:
                        agent.best.load_state_dict(agent.online.state_dict())
                        agent.best_score = score

                agent.epoch = epoch
                state.steps += epoch_steps
                state.updates += args.updates
                row = {"episodic_return": episodic_return, "validation_return": score, **losses}
                row |= {"fold": fold + 1, "epoch": epoch, "epsilon": agent.epsilon}
                run.log(state.steps, row)
                agent.epsilon -= (agent.epsilon - args.end_e) / max(args.epochs - epoch, 1)

    positions: list[int] = []
    for agent, start, end in zip(agents, edges, edges[1:], strict=False):
        inherited = positions[-1] if positions else 0  # one account runs through all the folds
        positions += trade(agent.best, features, start, end, inherited).tolist()
    results = judge(market, edges, np.array(positions), args.seed, run.folder)
    return run.folder, results | {"steps": state.steps, "updates": state.updates, **run.clock()}


# ---- The market ----------------------------------------------------------------------------------


def kdj(candles: pd.DataFrame) -> pd.DataFrame:
    """KDJ(9, 3, 3): where the close lies in the last nine bars' range, smoothed once and twice."""
    low, high = candles.low.rolling(9).min(), candles.high.rolling(9).max()
    rsv = (100 * (candles.close - low) / (high - low)).fillna(50)
    k = rsv.ewm(alpha=1 / 3, adjust=False).mean()
    d = k.ewm(alpha=1 / 3, adjust=False).mean()
    return pd.DataFrame({"K": k, "D": d, "J": 3 * k - 2 * d})


def make_features(candles: pd.DataFrame) -> pd.DataFrame:
    """The agent's inputs. A row may use its own bar and earlier ones, and must have no scale."""
    bar = candles.reindex(columns=COLUMNS)  # all of Binance's: what the file lacks is NaN

    def usual(column: pd.Series) -> pd.Series:
        return column.rolling(20, min_periods=1).mean()

    ratios = {
        "open": bar.open / bar.close.shift(),
        "high": bar.high / bar.close,
        "low": bar.low / bar.close,
        "close": bar.close / bar.close.shift(),
        "mean_price": usual(bar.high + bar.low) / 2 / bar.close,
        "volume": bar.volume / usual(bar.volume),
        "quote_volume": bar.quote_volume / bar.volume / bar.close,
        "count": bar["count"] / usual(bar["count"]),
        "taker_buy_volume": bar.taker_buy_volume / bar.volume,
        "taker_buy_quote_volume": bar.taker_buy_quote_volume / bar.quote_volume,
    }
    features = pd.DataFrame({name: np.log(x.where(x > 0)) for name, x in ratios.items()})
    features["weekend"] = (bar.index.day_of_week >= 5).astype(float)  # the time, without its trend
    features[["K", "D", "J"]] = kdj(bar) / 100
    features = features.join(candles.filter(like=EXTRA))  # the columns that --features names
    return features.replace(np.inf, np.nan).dropna(axis=1, how="all")


class Market:
    """A decision made at the close of bar t fills at the open of bar t + 1."""

    def __init__(
        self,
        candles: pd.DataFrame,
        source: str,
        fee: float,
        slippage: float,
        short: bool = False,
        borrow_rate: float = 0,
    ) -> None:
        self.candles, self.source, self.features = candles, source, make_features(candles)
        self.fee, self.slippage, self.short = fee, slippage, short
        self.num_actions = 4 if short else 3
        self.open, self.high, _, self.close = (candles[name].to_numpy() for name in PRICES)
        self.gap = np.log(self.open[1:] / self.close[:-1])  # from close t to open t + 1
        self.move = np.log(self.close[1:] / self.open[1:])  # from there to close t + 1
        self.buy, self.sell = (1 - fee) / (1 + slippage), (1 - fee) * (1 - slippage)
        self.cost = np.log([[1, self.buy], [self.sell, 1]])  # [was long, is long]
        self.bar_seconds = candles.index.diff().median().total_seconds()
        # What a borrowed coin has cost by each open: it is charged on its value at each close.
        self.interest = np.append(0, self.close).cumsum() * borrow_rate / self.bars_per_year()

    def growth(self, t: np.ndarray, position: np.ndarray, next_position: np.ndarray) -> np.ndarray:
        """The log change in equity from close t to close t + 1. Time runs along the last axis."""
        was_long, long = np.maximum(position, 0), np.maximum(next_position, 0)
        growth = was_long * self.gap[t] + self.cost[was_long, long] + long * self.move[t]
        if not self.short:
            return growth
        growth += self.short_growth(t, position < 0, next_position < 0)
        ruin = np.isneginf(growth)
        closed = ruin.cumsum(axis=-1) - ruin > 0  # ruined in an earlier bar
        return np.where(closed, 0, growth)

    @np.errstate(divide="ignore", invalid="ignore")
    def short_growth(self, t: np.ndarray, was_short: np.ndarray, short: np.ndarray) -> np.ndarray:
        """A short owes a fixed number of coins. Here, those that 1 of equity sold at its fill."""
        sale = np.maximum.accumulate(np.where(short & ~was_short, t + 1, 0), axis=-1)
        coins = 1 / (self.open[sale] * (1 - self.slippage))
        cash = 2 - self.fee + coins * self.interest[sale]  # interest counts from the sale
        due, next_due = self.interest[t + 1], self.interest[t + 2]
        before = np.where(was_short, cash - coins * (self.close[t] + due), 1)
        bought_back = np.where(was_short, cash - coins * (self.open[t + 1] / self.buy + due), 1)
        survives = cash > coins * (self.high[t + 1] + due)  # a broker does not wait for the close
        still_short = survives * (cash - coins * (self.close[t + 1] + next_due))
        after = np.where(short, still_short, bought_back)
        return np.log(np.maximum(after, 0) / before)

    def reward(self, t: np.ndarray, position: np.ndarray, next_position: np.ndarray) -> np.ndarray:
        """What the agent is paid, (episode, bar). Shape it freely: backtests count `growth`."""
        return self.growth(t, position, next_position).clip(min=-5)  # ruin is minus infinity

    def equity(self, start: int, positions: np.ndarray) -> np.ndarray:
        """Equity at each close, where positions[i] is held from the open of bar start + i."""
        t = start - 1 + np.arange(len(positions))
        return CASH * np.exp(np.cumsum(self.growth(t, np.append(0, positions[:-1]), positions)))

    def until_ruin(self, start: int, positions: np.ndarray) -> np.ndarray:
        """These positions, with none after the short that takes the account to zero."""
        equity = np.append(CASH, self.equity(start, positions))
        return positions * (np.where(positions < 0, equity[:-1], equity[1:]) > 0)

    def bars_per_year(self) -> float:
        times, year = self.candles.index, 365 * 86_400
        saturdays, sundays = (np.mean(times.day_of_week == day) for day in (5, 6))
        if min(saturdays, sundays) > 0.1:  # it never closes, so missing bars are only missing
            return year / self.bar_seconds
        return year * (len(times) - 1) / (times[-1] - times[0]).total_seconds()


def follow(actions: np.ndarray, position: int) -> np.ndarray:
    """The position after each bar, given the action for each (bar, position before it)."""
    positions, moves = [], NEXT_POSITION.tolist()  # lists are far quicker to index one by one
    for action in actions.tolist():
        position = moves[position][action[position]]
        positions.append(position)
    return np.array(positions)


# ---- The verdict ---------------------------------------------------------------------------------

LABELS = {"dqn": "DQN", "buy_and_hold": "Buy and hold", "kdj": "KDJ crossover", "random": "Random"}


def bar_returns(equity: np.ndarray) -> np.ndarray:
    before = np.append(CASH, equity[:-1])
    return np.divide(equity, before, out=np.ones_like(equity), where=before > 0) - 1


def drawdown(equity: np.ndarray) -> np.ndarray:
    return equity / np.maximum.accumulate(np.maximum(equity, CASH)) - 1


def sharpe(mean: Any, variance: Any, bars_per_year: float) -> Any:
    """Annualised, with no risk-free rate. An account that never moves scores 0."""
    return mean * np.sqrt(bars_per_year / np.maximum(variance, 1e-18))


def measure(equity: np.ndarray, positions: np.ndarray, bars_per_year: float) -> dict[str, Any]:
    returns, growth = bar_returns(equity), float(equity[-1] / CASH)
    yearly_log_growth = math.log(max(growth, 1e-300)) * bars_per_year / len(equity)
    return {
        "total_return": growth - 1,
        "cagr": math.expm1(min(yearly_log_growth, 700)),  # a few lucky minutes would overflow
        "sharpe": float(sharpe(returns.mean(), returns.var(ddof=1), bars_per_year)),
        "max_drawdown": float(drawdown(equity).min()),
        "trades": int(abs(np.diff(positions, prepend=0)).sum()),
        "exposure": float(abs(positions).mean()),
    }


def sharpe_interval(
    equity: np.ndarray, rival: np.ndarray, bars_per_year: float, rng: np.random.Generator
) -> list[float]:
    """A 95% interval for the Sharpe ratio's lead over a rival's, by circular block bootstrap.

    Blocks keep calm and wild spells whole, and both accounts are resampled on the same bars.
    """
    returns = np.stack([bar_returns(equity), bar_returns(rival)], axis=1)
    length = round(2 * len(returns) ** (1 / 3))
    moments = np.stack([returns, returns**2], axis=1)  # (bar, moment, account)
    sums = np.concatenate([moments, moments[:length]]).cumsum(axis=0)
    blocks = (sums[length:] - sums[:-length]) / length  # the means of every possible block
    draws = (rng.integers(len(blocks), size=len(returns) // length) for _ in range(2000))
    mean, square = np.stack([blocks[draw].mean(axis=0) for draw in draws], axis=1)
    ours, theirs = sharpe(mean, square - mean**2, bars_per_year).T
    return np.percentile(ours - theirs, [2.5, 97.5]).tolist()


def timing_p(market: Market, start: int, positions: np.ndarray, rng: np.random.Generator) -> float:
    """The share of circular shifts of these positions, 0 among them, with as high a Sharpe ratio.

    A shift keeps the exposure and the spells, and loses only the timing. Long tests take a sample.
    """
    shifts = 1 + rng.permutation(len(positions) - 1)[: max(10**7 // len(positions), 99)]
    scores = []
    for shift in [0, *shifts]:
        returns = bar_returns(market.equity(start, np.roll(positions, shift)))
        scores.append(sharpe(returns.mean(), returns.var(), 1))
    return float(np.mean(np.array(scores) >= scores[0]))


def random_positions(market: Market, start: int, like: np.ndarray, rng: np.random.Generator) -> Any:
    """The agent's fills and exposure, in spells of random length: the middle of 21 tries."""
    like = np.append(0, like)  # every account starts in cash
    sides = like[np.diff(like, prepend=np.inf) != 0]  # of each spell
    lengths, tries = np.zeros_like(sides), []
    for _ in range(21):
        lots = np.append(0, rng.permutation(len(like) - 1))
        for side in np.unique(sides):  # cut its bars into as many spells, at random places
            bars, spells = like == side, sides == side
            cuts = 1 + np.sort(lots[bars][1:].argsort()[: spells.sum() - 1])
            lengths[spells] = np.diff(cuts, prepend=0, append=bars.sum())
        tries.append(sides.repeat(lengths)[1:].astype(np.int8))
    return sorted(tries, key=lambda positions: market.equity(start, positions)[-1])[10]


def judge(
    market: Market, edges: list[int], positions: np.ndarray, seed: int, folder: Path
) -> dict[str, Any]:
    """Set the agent's test positions against the baselines, and write the backtest's files."""
    start, rng, yearly = edges[0], np.random.default_rng(seed), market.bars_per_year()
    lines = kdj(market.candles)[start - 1 : -1]
    positions = market.until_ruin(start, positions)
    held = {
        "dqn": positions,
        "buy_and_hold": np.ones_like(positions),
        "kdj": np.where(lines.K > lines.D, 1, -1 if market.short else 0),
        "random": random_positions(market, start, positions, rng),
    }
    equity = {name: market.equity(start, held[name]) for name in held}
    strategies = {
        name: measure(equity[name], market.until_ruin(start, held[name]), yearly) for name in held
    }
    lead = strategies["dqn"]["sharpe"] - strategies["buy_and_hold"]["sharpe"]
    low, high = sharpe_interval(equity["dqn"], equity["buy_and_hold"], yearly, rng)
    p = timing_p(market, start, positions, rng)
    win = "The agent beat holding on these bars"
    findings = {  # the first that is true
        "The agent lost everything": equity["dqn"][-1] == 0,
        "No evidence of an edge, since it stayed in cash": not positions.any(),
        "No evidence of an edge, since it simply held": (positions == 1).all(),
        "The agent did worse than holding on these bars": high < 0,
        win: low > 0 and p <= 0.05,
        "No evidence of an edge, since its timing may be luck": low > 0,
        "No evidence of an edge over holding": True,
    }
    finding = next(words for words, true in findings.items() if true)
    figures = f"Sharpe difference {lead:+.2f}, 95% interval {low:+.2f} to {high:+.2f}"
    suspects = list(find_leaks(market))
    doubt = f" But {', '.join(suspects)} may know the future." if suspects else ""

    test = market.candles[start:][["open", "close"]]
    test = test.assign(position=positions, equity=equity["dqn"])
    trips = round_trips(market, start, positions)
    results = {
        "source": market.source,
        "simulated": market.source == SIMULATED,
        "test_start": test.index[0].isoformat(),
        "test_end": test.index[-1].isoformat(),
        "test_bars": len(test),
        "bars_per_year": yearly,
        "strategies": strategies,
        "round_trips": len(trips),
        "win_rate": float((trips["return"] > 0).mean()) if len(trips) else None,
        "sharpe_difference": {"estimate": lead, "low": low, "high": high},
        "timing_p": p,
        "suspect_inputs": suspects,
        "beats_hold": finding == win,
        "verdict": f"{finding}: {figures}, timing p {p:.3g}.{doubt}",
    }
    with locked(folder):
        for name, table in {"backtest.csv": test.reset_index(), "trades.csv": trips}.items():
            with atomic(folder / name) as file:
                table.to_csv(file, index=False)
        draw_report(folder / "report.png", test, equity, [edge - start for edge in edges], results)
    return results


# ==== Nothing below this line needs reading in order to change what is above it ===================

SCRIPT = "dqn_btc"
PACKAGES = ["torch", "numpy", "pandas"]  # their versions go into config.json
SAVE_EVERY = 30  # seconds
# For a run that is older than a setting: its value then. The last agent once trained on every bar.
OLD_SETTINGS = {"last_train_share": 1, "short": False, "features": [], "start": None, "end": None}
SIMULATED = "SIMULATED market"
MIN_BARS, MIN_TEST_BARS = 520, 20  # the first fold trains on 40% of the bars: one episode
MAX_BARS, MAX_BYTES = 5_000_000, 2**30
TIMEOUT = 5  # seconds of silence from Binance


# ---- Candles from a file -------------------------------------------------------------------------

# Each column, in Binance's order, and the letters of the headings that mean it, best first.
ALIASES = {
    "time": "opentime timeopen unix unixtimestamp unixtime datetime date timestamp time ts t "
    "日期 时间",
    "open": "open o 开盘 开盘价",
    "high": "high max h 最高 最高价",
    "low": "low min l 最低 最低价",
    "close": "close closeprice closingprice closelast last price c 收盘 收盘价",
    "volume": "volume tickvol tickvolume vol basevolume volumefrom v 成交量",
    "close_time": "closetime",
    "quote_volume": "quotevolume quoteassetvolume volumeusdt volumeusd volumeeur volumeto turnover",
    "count": "count trades tradecount numberoftrades numtrades",
    "taker_buy_volume": "takerbuyvolume takerbuybasevolume takerbuybaseassetvolume",
    "taker_buy_quote_volume": "takerbuyquotevolume takerbuyquoteassetvolume",
}
COLUMNS = list(ALIASES)[1:]  # all but the time, which is the index
# Failing those, a heading that holds one of these patterns, such as "Volume BTC" or "trade_date".
LOOSE_ALIASES = {"time": "date|time(?!nt)|start|snapped", "volume": "volume", "open": "open"}
LOOSE_ALIASES |= {"high": "high", "low": "low", "close": "(?<!time)clos|last"}
# Within a number: any dash is a minus, a suffix is a power of ten, and a flag is 1 or 0.
SIGNS = {"[\u2010-\u2015\u2212]": "-", "K": "e3", "M": "e6", "B": "e9", "万": "e4", "亿": "e8"}
SIGNS |= {"^true$": "1", "^false$": "0"}
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "gb18030", "cp1252", "latin_1"]


def load_candles(path: str | Path | pd.DataFrame, features: Sequence[str] = ()) -> pd.DataFrame:
    """Open, high, low, close, volume, other Binance columns and `features`, by UTC open time."""
    name = "the DataFrame" if isinstance(path, pd.DataFrame) else path
    try:
        data = path.to_csv().encode() if isinstance(path, pd.DataFrame) else read_bytes(Path(path))
        cells, time_columns, named = read_cells(data, features)
        candles = parse_numbers(cells).set_axis(choose_times(time_columns))
        if not named:
            check_order(candles.sort_index())
        return repair(candles)
    except (ValueError, csv.Error) as error:
        raise UsageError(f"{name}: {error}") from error


def read_bytes(path: Path) -> bytes:
    """The text of a plain, gzipped or zipped file, as UTF-8 with plain line ends."""
    try:
        with path.open("rb") as file:
            magic = file.peek(4)[:4]
            stream: Any = gzip.open(file) if magic[:2] == b"\x1f\x8b" else file  # noqa: SIM115
            if magic == b"PK\x03\x04":
                archive = zipfile.ZipFile(file)
                names = [n for n in archive.namelist() if re.search(r"(?i)\.(csv|tsv|txt)$", n)]
                names = [n for n in names if not re.search(r"(?i)__MACOSX|readme|licen[sc]e", n)]
                if len(names) != 1:
                    raise ValueError(f"holds {len(names)} CSV files: save or unpack it as one CSV")
                stream = archive.open(names[0])
            data = b"" if path.stat().st_size > MAX_BYTES else stream.read(MAX_BYTES + 1)
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from error
    if max(len(data), path.stat().st_size) > MAX_BYTES or data.count(b"\n") > MAX_BARS + 10:
        raise ValueError(f"is past the limit of {MAX_BARS:,} bars or 1 GiB: use longer bars")
    # A table has too few words to tell a hundred encodings apart, and looks like noise in all.
    text = charset_normalizer.from_bytes(data, cp_isolation=ENCODINGS, threshold=1).best()
    if text is None or b"\0" in text.output()[:1000]:
        raise ValueError("is not text: save it as CSV")
    if re.match(r"\s*\[\s*[\[{]", str(text)):  # JSON: a list of rows, or of records
        return pd.DataFrame(json.loads(str(text))).to_csv(index=False).encode()
    return text.output().replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def match_headings(row: list[str]) -> dict[str, list[int]]:
    """The columns that each name may mean, best first. Case, units and digits are ignored."""
    words = [re.sub(r"\(.*?\)|\[.*?\]|\b\d\w*|[\W\d_]", "", cell.lower()) for cell in row]
    # "Close" goes before "close_1", "Close (ETH)" and "Adj Close", wherever they stand.
    order = sorted(range(len(row)), key=lambda i: bool(re.search(r"(?i)[\d(\[]|adj", row[i])))
    found = {
        name: [i for alias in aliases.split() for i in order if words[i] == alias]
        for name, aliases in ALIASES.items()
    }
    for name, pattern in LOOSE_ALIASES.items():
        taken = {columns[0] for columns in found.values() if columns}
        loose = [i for i in order if re.search(pattern, words[i]) and i not in taken]
        found[name] = found[name] or loose
    for close in found["close"][:1]:  # "X.Adjusted" adjusts "X.Close", and not plain "Close"
        before, _, after = words[close].partition("close")
        pattern = f"({before})?(adj(usted)?close|closeadj(usted)?|adjusted)({after})?"
        found["adjusted"] = [i for i in order if re.fullmatch(pattern, words[i])]
    return {name: columns for name, columns in found.items() if columns}


def find_table(data: bytes) -> tuple[int, str, list[str], bool]:
    """Skip any title lines: where the rows start, their separator, headings, and if it has any."""
    offset, unknown = 0, ""
    for line in data[:100_000].split(b"\n")[:100]:
        text = line.decode(errors="replace")
        for separator in "\t;|,":
            row = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
            found = match_headings(row)
            if "close" in found and len(found) > 1:
                return offset + len(line) + 1, separator, row, True
            numeric = [re.fullmatch(r"\s*\d[\d\s.,:/+TZeE-]*", cell) is not None for cell in row]
            numbering = "0,1,2,3,4" in ",".join(row)  # pandas heads unnamed columns so
            if len(row) >= 5 and sum(numeric[:5]) >= 4 and not numbering:
                if unknown:  # to guess the order could take tomorrow's move for today's volume
                    raise ValueError(f"rename its headings to time, open, high... ({unknown:.80})")
                return offset, separator, assumed_headings(row), False
            if sum(map(bool, row)) >= 5 and not any(numeric):
                unknown = text
        offset += len(line) + 1
    raise ValueError("no candles found: it needs columns for time, open, high, low and close")


def assumed_headings(row: list[str]) -> list[str]:
    """For a file with none. Past the prices, only the layouts that are known by their width."""
    when = ["date", "time"] if ":" in row[1] else ["date"]
    if re.match(r"\d{1,7},(\d{10}|\d{4}-)", ",".join(row)):
        when = ["row", "date"]
    layouts = {5: [*PRICES, "volume"], 6: [*PRICES, "volume", "count"], 10: COLUMNS, 11: COLUMNS}
    return when + layouts.get(sum(map(bool, row)) - len(when), PRICES)


def read_cells(
    data: bytes, features: Sequence[str] = ()
) -> tuple[pd.DataFrame, list[pd.Series], bool]:
    """As text: the wanted columns, and those that may hold the time. Last, if it has headings."""
    offset, separator, headings, named = find_table(data)
    names = [cell.strip().removeprefix(EXTRA) for cell in headings]
    others = ["" if name in features else name for name in names]
    found = match_headings(headings) | match_headings(others)  # a feature is a price only at need
    if missing := [name for name in PRICES if name not in found]:
        raise ValueError(f"no {missing[0]} prices, so no honest fill: export whole OHLC candles")
    if headings.count(headings[found["open"][0]]) > 1:
        raise ValueError("has several columns of open prices: export one symbol")
    for name in features:
        found[EXTRA + name] = [i for i, heading in enumerate(names) if heading == name.strip()]
        if len(found[EXTRA + name]) != 1:
            raise ValueError(f"--features needs one column headed {name!r}, among {headings}")
    table = pd.read_csv(
        io.BytesIO(separator.join("x" * len(headings)).encode() + b"\n" + data[offset:]),
        sep=separator,
        usecols=range(len(headings)),
        index_col=False,
        dtype=object,
        na_filter=False,
        skipinitialspace=True,
    )
    # With no heading for the time, try the first columns that are nothing else.
    spare = set(range(len(headings))) - {columns[0] for columns in found.values()}
    time_columns = found.pop("time", sorted(spare)[:2] or [0])
    # Lines with no time and no price are further headings, notes or padding, and not bad bars.
    time_and_price = table.iloc[:, time_columns[0]] + table.iloc[:, found["close"][0]]
    table = table[time_and_price.str.contains(r"\d")]
    if table.empty:
        raise ValueError("has headings but no bars")
    times = [table.iloc[:, column].astype(str).str.strip() for column in time_columns]
    if len(times) > 1 and re.match(r"\d\d?:\d\d|\d{6}$", times[-1].iloc[len(table) // 2]):
        *times, date, clock = times  # the time of day has a column of its own
        times.append(date + " " + clock)
    return pd.DataFrame({name: table.iloc[:, found[name][0]] for name in found}), times, named


def parse_numbers(cells: pd.DataFrame) -> pd.DataFrame:
    """Numbers such as 67211.9, "$67,211.90", "67.211,9" and 65.59K; NaN where there is none."""
    sample = re.sub(r"[^\d.,;]", "", ";".join(cells[PRICES][:: len(cells) // 999 + 1].stack()))
    votes = {}
    for point, group in [(".", ","), (",", ".")]:
        well_formed = re.compile(rf"(\d+|[1-9]\d?\d?([{group}]\d\d\d)+)([{point}]\d+)?")
        votes[point] = sum(bool(well_formed.fullmatch(cell)) for cell in sample.split(";"))
    if votes["."] == votes[","] and (unclear := re.search(r"\d+,\d+", sample)):
        raise ValueError(f"is the comma in {unclear[0]} a decimal mark? Save it with points")
    point, group = (",", ".") if votes[","] > votes["."] else (".", ",")

    def parse(column: pd.Series) -> pd.Series:
        if point == ".":
            try:
                return column.astype(float)
            except ValueError:
                pass  # not all plain numbers, so take the slow way
        text = column.str.normalize("NFKC")  # full-width digits
        for sign, plain in SIGNS.items():
            text = text.str.replace(sign, plain, case=False, regex=True)
        text = text.str.replace(r"[\s'$%]|[^\d -~]|USDT?|EUR", "", regex=True)
        text = text.str.replace(rf"\{group}(?=\d{{3}}(\D|$))", "", regex=True)
        text = text.mask(text.str.contains(group, regex=False), "").str.replace(point, ".")
        return pd.to_numeric(text, errors="coerce").astype(float)

    numbers = cells.apply(parse).replace([np.inf, -np.inf], np.nan)
    for name in ["close", *numbers.filter(like=EXTRA)]:
        unread, read = cells[name][numbers[name].isna()], numbers[name].count()
        words = unread[~unread.str.fullmatch(r"(?i)\W*(n/?a|nan|null|none|inf)?\W*")]
        if not read or len(words) > (read if name == "close" else 0):
            example = [*words[:1], ""][0]
            raise ValueError(f"{name.removeprefix(EXTRA)!r} must hold numbers, not {example!r}")
    if "count" in numbers and (numbers["count"] % 1 > 0).any():
        del numbers["count"]  # whatever this column is, it is no count of trades
    return numbers


def choose_times(columns: list[pd.Series]) -> pd.DatetimeIndex:
    """The column that tells the most bars apart, since a spreadsheet may have ruined another."""
    readable, problems = [], []
    for column in columns:
        try:
            readable.append(pd.DatetimeIndex(parse_times(column), name="time").as_unit("us"))
        except ValueError as problem:
            problems.append(problem)
    if not readable:
        raise problems[0]
    return max(readable, key=lambda times: times.nunique())


def parse_times(text: pd.Series) -> pd.Series:
    if re.fullmatch(r"\d{1,3}([\s.,']\d{3}){3,}", text.iloc[len(text) // 2]):
        text = text.str.replace(r"\D", "", regex=True)  # a spreadsheet grouped the thousands
    compact = r"^(20\d\d[01]\d[0-3]\d)([0-2]\d(?:[0-5]\d){0,2})$"
    if re.match(compact, text.iloc[len(text) // 2]):  # 202403170800 is a date, not an epoch
        text = text.str.replace(compact, r"\1 \2", regex=True)
    numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce")
    if numbers.median() > 1e8:  # since 1970, in s, ms, us or ns, even mixed
        seconds = numbers / 1000.0 ** np.digitize(numbers, [1e11, 1e14, 1e17])
        rounded = (seconds % 1000 == 0) & (seconds % 60 != 0)
        if rounded.mean() > 0.05:
            example = text[rounded].iloc[0]
            raise ValueError(f"a spreadsheet rounded the times ({example}): use the original file")
        times = pd.to_datetime((seconds * 1000).round(), unit="ms", utc=True, errors="coerce")
    elif 20_000 < numbers.median() < 80_000 and numbers.min() > 1:  # a spreadsheet's days
        times = pd.to_datetime(((numbers - 25_569) * 86_400).round(), unit="s", utc=True)
    else:
        # Left in, the GMT of GMT+0200 would flip the sign. The 07-PM is CryptoDataDownload's.
        text = year_first(text).str.replace(r"(GMT|UTC)(?=[+-])|\(.*\)", "", regex=True)
        text = text.str.replace(r"-(?=[AP]M)", ":00 ", regex=True)
        times = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
        rest = text[times.isna() & text.str.contains(r"\d{4}|\d\W+[A-Za-z]{3,}\W+\d")]
        times = times.fillna(pd.to_datetime(rest, format="mixed", utc=True, errors="coerce"))
    times = times.where(times.dt.year.between(1900, 2200))
    if times.isna().mean() > 0.1:
        example = text[times.isna()].iloc[0]
        raise ValueError(f"cannot read times such as {example!r}: write them as 2024-03-17 08:00")
    return times


def year_first(text: pd.Series) -> pd.Series:
    """Rewrite 17/03/2024 or 3/17/24 as 2024-03-17. Some date must show which part is the day."""
    pattern = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b,?"
    parts = text.str.extract(pattern).dropna().astype(int)
    if parts.empty:
        return text
    day_first, month_first = (parts[0] > 12).any(), (parts[1] > 12).any()
    changes = (parts.diff() != 0).sum()  # in 24/03/17 the last part may be the day, too
    if day_first == month_first or changes[2] > changes[0]:
        example = text[parts.index[0]]
        raise ValueError(f"is the day or the month first in {example}? Write dates as 2024-03-17")
    text = text.str.replace(pattern, r"\3-\2-\1" if day_first else r"\3-\1-\2", regex=True)
    text = text.str.replace(r"^(?=(69|[7-9]\d)-\d)", "19", regex=True)
    return text.str.replace(r"^(?=\d\d-\d)", "20", regex=True)


def check_order(candles: pd.DataFrame) -> None:
    """Refuse unnamed prices that do not behave as open, high, low, close. Sites differ on that."""
    top, bottom = candles[PRICES].max(axis=1), candles[PRICES].min(axis=1)
    disordered = ((top > candles.high) | (bottom < candles.low)).sum() > 0.2 * (top > bottom).sum()
    # A bar opens near the last close. With the two swapped, it closes near the last open.
    gap, swapped = candles.open - candles.close.shift(), candles.close - candles.open.shift()
    if disordered or gap.abs().median() > 1.5 * swapped.abs().median():
        raise ValueError("its prices are not in the order open, high, low, close: add headings")


def repair(candles: pd.DataFrame) -> pd.DataFrame:
    """Drop bad rows and repeats, sort, and say so in one line. Refuse what is past repair."""
    body = candles[["open", "close"]]
    top, bottom = body.max(axis=1), body.min(axis=1)
    outside = (top > candles.high) | (bottom < candles.low)
    if (top > 1.001 * candles.high).mean() + (bottom < 0.999 * candles.low).mean() > 0.2:
        raise ValueError("open and close often lie outside low and high: check the headings")
    factor = candles.get("adjusted", candles.close) / candles.close  # for splits and dividends
    factor = factor.where(factor.between(0, np.inf, "neither")).ffill().bfill().fillna(1)
    if (factor.pct_change().abs() > 1e-6 + candles.close.pct_change().abs() / 2).mean() > 0.5:
        raise ValueError("its adjusted close does not move with its close: rename that column")
    good = candles.index.notna() & (candles[PRICES] > 0).all(axis=1)
    good &= (top < 1.1 * candles.high) & (bottom > 0.9 * candles.low)  # further is no rounding
    if good.sum() <= 0.5 * (candles[PRICES] > 0).any(axis=1).sum():  # of bars that had any trade
        raise ValueError("most rows have no usable prices: check the headings and separators")
    kept = candles.assign(high=np.fmax(candles.high, top), low=np.fmin(candles.low, bottom))[good]
    money = [name for name in COLUMNS if name in kept and (name in PRICES or "quote" in name)]
    kept[money] = kept[money].to_numpy() * factor[good].to_numpy()[:, None]
    repeat = kept.index.duplicated(keep="last")
    exact_copies = kept[PRICES].reset_index().duplicated().sum()
    if repeat.sum() - exact_copies > 2 + 0.1 * len(kept):
        raise ValueError("different bars share a time: times were rounded, or symbols are mixed")
    repairs = {
        "bars scaled to their adjusted close": (factor[good] != 1).sum(),
        "bad rows dropped": (~good).sum(),
        "repeated times dropped": repeat.sum(),
        "highs or lows widened": (outside & good).sum(),
        "rows sorted": (kept.index[1:] < kept.index[:-1]).sum(),
    }
    if any(repairs.values()):
        warn("Repairs: " + ", ".join(f"{n:,} {what}" for what, n in repairs.items() if n))
    kept = kept[~repeat].sort_index()
    present = [name for name in kept if kept[name].notna().any() and name != "adjusted"]
    return kept.reindex(columns=list(dict.fromkeys([*PRICES, "volume", *present])))


def warn(message: str) -> None:
    print(message, file=sys.stderr)


# ---- Candles from Binance, or made up ------------------------------------------------------------


def fetch_page(symbol: str, interval: str, end: pd.Timestamp) -> pd.DataFrame:
    """The last 1,000 finished candles up to `end`. Raises ConnectionError with the reason."""
    host = os.environ.get("BINANCE_API_URL") or "https://data-api.binance.vision"
    end_ms = round(end.timestamp() * 1000)
    query = f"symbol={symbol}&interval={interval}&endTime={end_ms}&limit=1000"
    url = f"{host.rstrip('/')}/api/v3/klines?{query}"
    for _ in range(3):
        try:
            with urllib.request.urlopen(url, timeout=TIMEOUT) as reply:
                rows = json.load(reply)
            page = np.array([row[:11] for row in rows], float).reshape(len(rows), 11)
            if isinstance(rows, list) and (page[:, 0] <= end_ms).all():
                page = page[page[:, 6] < time.time() * 1000]  # the last candle is still forming
                times = pd.to_datetime(page[:, 0].astype(np.int64), unit="ms", utc=True)
                return pd.DataFrame(page[:, 1:], times.rename("time").as_unit("us"), COLUMNS)
            reason = "the reply is not the page that was asked for"
        except urllib.error.HTTPError as error:
            known = {400: f"does it list {symbol}?", 418: "this address is banned for now"}
            reason = f"HTTP {error.code}, {known.get(error.code, error.reason)}"
            wait = error.headers.get("Retry-After", "1")
            if (error.code != 429 and error.code < 500) or not wait.isdigit() or int(wait) > 60:
                break
            warn(f"Binance is busy ({reason}): waiting {wait} s")
            time.sleep(int(wait))
        except (http.client.HTTPException, ConnectionResetError, ValueError, TypeError, KeyError):
            reason = "the reply was cut short or was not candles"
        except OSError as error:  # offline, or timed out: another try would only add to the wait
            reason = str(getattr(error, "reason", error))
            break
    raise ConnectionError(reason)


def download_candles(
    symbol: str, interval: str, start: str | None = None, end: str | None = None
) -> pd.DataFrame:
    """Page backwards from `end`, so that a stop loses old bars. What is cached is not fetched."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "onefile-rl")
    try:
        stored = {path: load_candles(path) for path in home.glob(f"{symbol}-{interval}.*csv")}
    except UsageError as error:
        raise UsageError(f"the cache is damaged, so delete it: {error}") from error
    first = pd.Period(start or "1970").start_time.tz_localize("UTC")
    last = pd.Period(end or "2200").end_time.floor("ms").tz_localize("UTC")
    cursor = last = min(last, pd.Timestamp.now("UTC").floor("ms"))
    length = pd.Timedelta(interval.replace("d", "D").replace("w", "W"))
    if start and (last - first) / length > MAX_BARS:
        raise UsageError(f"--start {start} is past the limit of {MAX_BARS:,} bars: start later")

    pages, count, problem = [], 0, ""
    try:
        with tqdm(desc=f"Downloading {symbol}", unit=" bars", delay=2, leave=False) as bar:
            while cursor >= first:
                if count >= MAX_BARS:
                    raise ConnectionError(f"the limit is {MAX_BARS:,} bars")
                known = [x for x in stored.values() if x.index[0] <= cursor < x.index[-1] + length]
                page = known[0][:cursor] if known else fetch_page(symbol, interval, cursor)
                if page.empty:
                    break
                pages.append(page)
                cursor, count = page.index[0] - pd.Timedelta("1ms"), count + len(page)
                bar.update(len(page))
    except ConnectionError as error:
        problem = str(error)
    finally:
        if pages:
            met = {path: old for path, old in stored.items() if len(old[cursor:last])}
            stored = extend_cache(home / f"{symbol}-{interval}.csv", met, pages)

    spans = [span.loc[start:end][-MAX_BARS:] for span in stored.values()]
    if not any(map(len, spans)):
        raise ConnectionError(problem or "it has no candles for these dates")
    candles = max(filter(len, spans), key=lambda span: span.index[-1])
    if problem:
        span = "ends {:%Y-%m-%d %H:%M} and starts {:%Y-%m-%d %H:%M}".format(*candles.index[[-1, 0]])
        warn(f"The download stopped ({problem}): using the cache, which {span}")
    return repair(candles)


def extend_cache(path: Path, met: dict[Path, pd.DataFrame], pages: list[pd.DataFrame]) -> dict:
    """Join new pages to the files that they overlap. No file ever has a hole."""
    whole = pd.concat([*met.values(), *pages]).groupby(level=0).last()
    if path.exists() and path not in met:  # they wait beside it, until later pages close the gap
        path = path.with_suffix(f".{whole.index[0]:%Y%m%d-%H%M%S}.csv")
    if len(whole) > len(met.get(path, [])):
        path.parent.mkdir(parents=True, exist_ok=True)
        own = path.with_suffix(f".{os.getpid()}")  # another run may be topping up too
        with atomic(own) as file:
            whole[-MAX_BARS:].to_csv(file)
        own.replace(path)
    for other in met.keys() - {path}:
        other.unlink(missing_ok=True)
    return {path: whole}


def simulate_candles(bars: int) -> pd.DataFrame:
    """A daily random walk, always the same one. There is no edge in it to find."""
    move, above, below, activity = np.random.default_rng(0).normal(size=(bars, 4)).T
    price = 1000 * np.exp(np.cumsum(np.append(0, 0.001 + 0.03 * move)))
    columns = {
        "open": price[:-1],
        "high": np.maximum(price[:-1], price[1:]) * np.exp(0.01 * abs(above)),
        "low": np.minimum(price[:-1], price[1:]) * np.exp(-0.01 * abs(below)),
        "close": price[1:],
        "volume": 1000 * np.exp(0.3 * activity),
    }
    return pd.DataFrame(columns, pd.date_range("2010-01-01", periods=bars, tz="UTC", name="time"))


def date(text: str) -> str:
    """An argparse type. It stays text, since as an end "2020" means the last bar of that year."""
    if not re.fullmatch(r"(19|2[01])\d\d(-\d\d(-\d\d([ T]\d\d(:\d\d){1,2})?)?)?", text):
        raise argparse.ArgumentTypeError(f"write {text} as 2020, 2020-03 or 2020-03-17")
    return str(pd.Period(text))


def get_candles(args: Namespace, may_simulate: bool) -> tuple[pd.DataFrame, str]:
    """The candles, and a few words on where they came from."""
    if args.data:
        candles = load_candles(args.data, args.features)
        return candles.loc[args.start : args.end], Path(args.data).name
    symbol, may_simulate = args.symbol or "BTCUSDT", may_simulate and not args.symbol
    if may_simulate and args.smoke:
        return simulate_candles(600), SIMULATED
    try:
        candles = download_candles(symbol, args.interval, args.start, args.end)
        return candles, f"{symbol} {args.interval}, from Binance"
    except ConnectionError as error:
        problem = f"cannot download {symbol} ({error}) and there is no cache of these bars"
        if not may_simulate or args.start or args.end:
            raise UsageError(f"{problem}: try later, or use --data FILE") from error
        warn(f"Warning: {problem}. Running on a {SIMULATED}; --data FILE reads real candles.")
        return simulate_candles(2400), SIMULATED


def open_market(args: Namespace) -> tuple[Market, dict[str, Any]]:
    """The market, and its candles for the checkpoint: a resumed run must see the same bars."""
    if args.resume and (path := Path(args.resume, "checkpoint.pt")).exists():
        checkpoint = load_file(path)
        with restoring(path):
            saved, epochs = checkpoint["state"]["candles"], checkpoint["settings"]["epochs"]
        if args.epochs < epochs:
            raise UsageError(f"this run has --epochs {epochs}, and a resume can only raise that")
    else:
        candles, source = get_candles(args, may_simulate=True)
        columns = {name: torch.tensor(candles[name].to_numpy(copy=True)) for name in candles}
        microseconds = torch.tensor(candles.index.as_unit("us").asi8.copy())
        saved = {"source": source, "us": microseconds, "columns": columns}
    times = pd.to_datetime(saved["us"].numpy(), unit="us", utc=True).rename("time")
    candles = pd.DataFrame({name: x.numpy() for name, x in saved["columns"].items()}, times)
    if len(candles) < (needed := max(MIN_BARS, 2 * MIN_TEST_BARS * args.folds)):
        raise UsageError(
            f"{saved['source']} is too short: it has {len(candles):,} bars, and --folds "
            f"{args.folds} needs {needed:,}. Use more dates or shorter bars"
        )
    market = Market(candles, saved["source"], args.fee, args.slippage, args.short, args.borrow_rate)
    for name, reason in find_leaks(market).items():
        warn(f"Warning: {name} {reason}")
    for name in args.features:
        if candles[EXTRA + name][: int(0.8 * (len(candles) // 2))].nunique() < 2:
            warn(f"Warning: the first agent ignores {name}: it is blank or constant in its bars")
    return market, saved


def find_leaks(market: Market) -> dict[str, str]:
    """The inputs that seem to know the future, each with the reason."""
    leaks, move = {}, market.candles.close.pct_change().shift(-1)
    early = make_features(market.candles[: len(move) // 2][:5000])
    for name in early:
        if not np.allclose(early[name], market.features[name][: len(early)], equal_nan=True):
            leaks[name] = "changes when later bars are added: see make_features"
    for name, column in market.features.filter(like=EXTRA).items():
        table = pd.DataFrame({"move": move, "value": column, "change": column.diff()})
        fit = table.corr("spearman", min_periods=100).move[1:].abs().max()
        if fit > 0.3:  # a future price shows by its changes
            reason = f"predicts the next move too well to be true (rank correlation {fit:.2f})"
            leaks[name.removeprefix(EXTRA)] = reason + ". Was it known at its bar's close?"
    return leaks


# ---- Evaluation and prediction, with the last model ----------------------------------------------


def describe_policy(agent: Agent, market: Market) -> dict[str, Any] | None:
    """What policy.pt holds, once there is anything to hold."""
    if agent.epoch == 0:
        return None
    return {
        "shape": agent.shape,
        "q": (agent.online if agent.best_score is None else agent.best).state_dict(),
        "features": list(market.features),
        "trained_until": market.candles.index[-1].isoformat(),
        "bar_seconds": market.bar_seconds,
        "simulated": market.source == SIMULATED,
    }


def load_network(run_dir: str | Path) -> tuple[QNetwork, dict[str, Any]]:
    path = Path(run_dir, "policy.pt")
    saved = load_file(path)
    with restoring(path):
        network = Standardised(*saved["shape"]).eval()
        network.load_state_dict(saved["q"])
    return network, saved


def load_policy(run_dir: str | Path) -> Callable[[np.ndarray], int]:
    """From a row of `make_features`, with the position appended, to BUY, HOLD, SELL or SHORT."""
    network, saved = load_network(run_dir)

    def policy(obs: np.ndarray) -> int:
        *features, position = np.asarray(obs, np.float32)
        if len(features) != len(saved["features"]):
            raise UsageError(f"an observation is {', '.join(saved['features'])}, position")
        return int(greedy(network, torch.tensor([features]))[0, int(position)])

    return policy


def market_for(saved: dict[str, Any], args: Namespace) -> tuple[Market, Tensor]:
    """Today's candles for a saved model, and the features that it was trained on."""
    if saved["simulated"] and not args.data and not args.symbol:
        candles, source = simulate_candles(3000), SIMULATED
    else:
        candles, source = get_candles(args, may_simulate=False)
        source += ", by a SIMULATED model" if saved["simulated"] else ""  # the report's title
    if len(candles) <= MIN_TEST_BARS:
        raise UsageError(f"{source} is too short: the inputs need over {MIN_TEST_BARS} bars")
    market = Market(candles, source, args.fee, args.slippage, args.short, args.borrow_rate)
    if not math.isclose(market.bar_seconds, saved["bar_seconds"], rel_tol=0.1):
        wanted, given = pd.to_timedelta([saved["bar_seconds"], market.bar_seconds], unit="s")
        raise UsageError(f"the model needs bars of {wanted}, but {source} has bars of {given}")
    if missing := [name for name in saved["features"] if name not in market.features]:
        warn(f"Warning: {source} or make_features lacks {', '.join(missing)}; using training means")
    features = market.features.reindex(columns=saved["features"])
    return market, torch.tensor(features.to_numpy(np.float32))


def evaluate(args: Namespace) -> tuple[Path, dict[str, Any]]:
    """Backtest a run's last model on the bars after its training ended."""
    network, saved = load_network(args.evaluate)
    history = {"start": saved["settings"].get("start")}  # the inputs need the bars before --start
    market, features = market_for(saved, Namespace(**vars(args) | history))
    until, bars = pd.Timestamp(saved["trained_until"]), len(market.candles)
    start = max(bars - int((market.candles.loc[args.start :].index > until).sum()), 1)
    if bars - start < MIN_TEST_BARS:
        raise UsageError(
            f"{market.source} has {bars - start} bars after training ended on {until:%Y-%m-%d}, "
            f"and a backtest needs {MIN_TEST_BARS}: give newer candles with --data FILE"
        )
    folder = Path(args.run_dir or Path(args.evaluate, "evaluation"))
    if (folder / "config.json").exists():
        raise UsageError(f"{folder} holds a run: pick another --run-dir")
    positions = trade(network, features, start, bars, position=0)
    results = judge(market, [start, bars], positions, args.seed, folder)
    return folder, results | {"simulated": saved["simulated"]}


def predict(args: Namespace) -> None:
    network, saved = load_network(args.predict)
    if saved["simulated"]:
        raise UsageError(f"{args.predict} learnt on a {SIMULATED}: train on real candles first")
    market, features = market_for(saved, args)
    if blank := [name for name in args.features if np.isnan(market.candles[EXTRA + name].iloc[-1])]:
        warn(f"Warning: the last bar has no {', '.join(blank)}; using training means")
    print(f"{market.source}: for the bar after {market.candles.index[-1]:%Y-%m-%d %H:%M} UTC")
    names = {0: "in cash:", 1: "long:", -1: "short:"}
    leave, enter = {1: "sell", -1: "buy back"}, {1: "buy", -1: "sell short"}
    for position, action in zip(names, greedy(network, features[-1:])[0], strict=False):
        after = NEXT_POSITION[position, action]
        orders = ", then ".join(filter(None, [leave.get(position), enter.get(after)]))
        print(f"  if you are {names[position]:8} {'hold' if after == position else orders}")
    print("This is a model's output and not advice. No order was placed.")


# ---- The report ----------------------------------------------------------------------------------


def round_trips(market: Market, start: int, positions: np.ndarray) -> pd.DataFrame:
    """Costs and return are shares of the stake. A trip still open is valued at the last close."""
    times = [*market.candles.index[start:].astype(str), None]
    prices = np.append(market.open[start:], market.close[-1])
    rows = []
    changes: list[int] = np.flatnonzero(np.diff(positions, prepend=0, append=0)).tolist()
    for first, end in itertools.pairwise(changes):
        if side := positions[first]:
            alone = side * (positions[first : end + 1] == side)  # with no trade after it
            net = market.equity(start + first, alone)[-1] / CASH - 1
            costs = side * (prices[end] / prices[first] - 1) - net if net > -1 else None
            name = "long" if side > 0 else "short"
            rows.append([name, times[first], times[end], prices[first], prices[end], costs, net])
    columns = ["side", "entry_time", "exit_time", "entry_price", "exit_price", "costs", "return"]
    return pd.DataFrame(rows, columns=columns)


def draw_report(
    path: Path,
    test: pd.DataFrame,
    equity: dict[str, np.ndarray],
    edges: list[int],
    results: dict[str, Any],
) -> None:
    figure = Figure(figsize=(11, 8), layout=ConstrainedLayoutEngine(rect=(0, 0, 0.99, 0.9)))
    panels = figure.subplots(3, sharex=True, height_ratios=[3, 3, 1.4])
    price, wealth, losses = panels
    title = f"DQN on bars that it never saw: {results['source']}"
    title = title.encode(errors="replace").decode()
    figure.text(0.08, 0.955, title, size=15, weight="bold", parse_math=False)
    verdict = results["verdict"].replace(". ", ".\n", 1)
    figure.text(0.08, 0.938, verdict, size=10.5, color="0.25", va="top", parse_math=False)
    times = test.index.tz_localize(None).to_numpy()
    shown = np.unique(np.linspace(0, len(test) - 1, 4000).astype(int))  # more would not show

    price.plot(times[shown], test.close.to_numpy()[shown], color="0.25", lw=0.9, label="Close")
    if (short := test.position.to_numpy()[shown] < 0).any():
        band = {"transform": price.get_xaxis_transform(), "step": "post", "lw": 0}
        price.fill_between(times[shown], 0, 0.03 * short, color="#d73027", label="Short", **band)
    change = np.sign(np.diff(test.position, prepend=0))
    for sign, marker, color, name in [(1, "^", "#1a9850", "Buy"), (-1, "v", "#d73027", "Sell")]:
        fills = np.flatnonzero(change == sign)
        every = len(fills) // 400 + 1
        fills, label = fills[::every], name + (f" (1 in {every} shown)" if every > 1 else "")
        y = test.open.to_numpy()[fills]
        price.plot(times[fills], y, marker, color=color, ms=4.5, mew=0, label=label)
    for fold, (start, end) in enumerate(itertools.pairwise(edges), start=1):
        top, label = price.get_xaxis_transform(), f" fold {fold}" if len(edges) > 2 else ""
        price.text(times[start], 0.97, label, transform=top, va="top", color="0.4")
        for axes in panels:
            axes.axvspan(times[start], times[end - 1], color="1" if fold % 2 else "0.95", zorder=0)

    styles = {"dqn": ("#1f5fbf", 1.8), "buy_and_hold": ("#f08c00", 1.4), "kdj": ("#9775c9", 0.9)}
    for order, (name, figures) in enumerate(results["strategies"].items()):
        color, width = styles.get(name, ("0.6", 0.9))
        label = f"{LABELS[name]}: {figures['total_return']:+,.0%}, Sharpe {figures['sharpe']:.2f}"
        style = {"color": color, "lw": width, "zorder": 10 - order}
        wealth.plot(times[shown], equity[name][shown], label=label, **style)
        if name in ("dqn", "buy_and_hold"):
            losses.plot(times[shown], drawdown(equity[name])[shown], **style)
    losses.yaxis.set_major_formatter("{x:.0%}")

    price.set_yscale("log")
    wealth.set_yscale("log")
    poorest = min(equity["dqn"].min(), equity["buy_and_hold"].min())
    wealth.set_ylim(bottom=max(wealth.get_ylim()[0], poorest / 2))  # a ruined baseline may leave
    for axes in (price, wealth):
        low, high = axes.get_ylim()
        evenly = MaxNLocator(8, steps=[1, 2, 5])
        ticks = evenly if high < 15 * low else LogLocator(subs=(1, 3), numticks=20)
        axes.yaxis.set_major_locator(ticks)
        axes.yaxis.set_major_formatter("{x:,.10g}")
        axes.minorticks_off()
        axes.legend(loc=(0, 1), ncols=4, fontsize=8, frameon=False, columnspacing=1, handlelength=1)
    for axes, name in zip(panels, ["Price", "Equity after costs", "Drawdown"], strict=True):
        axes.set(ylabel=name, xlim=(times[0], times[-1]))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
    with atomic(path) as file:
        figure.savefig(file, format="png", dpi=110)


def print_verdict(results: dict[str, Any]) -> None:
    period = f"{results['test_start'][:10]} to {results['test_end'][:10]}"
    print(f"\n{results['source']}: {results['test_bars']:,} test bars, {period}, after costs")
    if results["simulated"]:
        print("The model learnt on SIMULATED prices, so this says nothing of any real market.")
    print(f"{'':14}{'return':>12}{'CAGR':>12}  Sharpe  drawdown  trades  exposure")
    row = "{:14}{total_return:+12,.1%}{:>12}{sharpe:8.2f}{max_drawdown:10.1%}{trades:8,}"
    row += "{exposure:10.0%}"
    for name, figures in results["strategies"].items():
        cagr = f"{figures['cagr']:+,.1%}" if figures["cagr"] < 1000 else "-"  # from a few hours
        print(row.format(LABELS[name], cagr, **figures))
    if results["round_trips"]:
        print(f"{results['win_rate']:.0%} of {results['round_trips']:,} round trips won.")
    print(results["verdict"])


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
        if args.predict:
            return predict(args)
        folder, results = evaluate(args) if args.evaluate else train(args)
        with locked(folder):
            save_file(folder / "results.json", results)
        print_verdict(results)
        print(f"Run folder: {folder}")


if __name__ == "__main__":
    main()
    gc.freeze()  # or Python spends a last second collecting torch's objects
