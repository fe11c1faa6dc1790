# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.10", "pandas>=2.2.2", "openpyxl", "pyarrow",
#                 "charset-normalizer", "matplotlib", "filelock>=3.30", "tqdm"]
# ///
"""A DQN trades price candles, and a walk-forward test says whether it beat holding.

    python dqn_btc.py --epochs 100          # Binance's daily BTCUSDT
    python dqn_btc.py --data a.csv b.csv --features sentiment --short
    python dqn_btc.py --predict runs/NAME   # its action for the next bar

Paper: DQN (Mnih et al. 2015). Two things set a market apart from a game. Prices ignore the agent,
so it need not explore: each bar shows what every action would have earned from every position.
And prices are nearly all noise, so the agent pays a penalty for each input that it uses.

The later half of the bars is cut into test periods, called folds. Each is traded by a new agent
that has learnt from all the bars before it.

To change it, start at `make_features` for the inputs, `Market.reward` for the reward, `QNetwork`
for the network, or `update` for the loss. `train` ties them together.
"""

from __future__ import annotations

import argparse
import bz2
import copy
import csv
import gc
import gzip
import io
import itertools
import json
import linecache
import lzma
import math
import os
import re
import shlex
import shutil
import signal
import sys
import textwrap
import threading
import time
import zipfile
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache, partial, reduce
from http import HTTPStatus
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, TextIO
from urllib.error import HTTPError, URLError
from urllib.request import urlopen

import charset_normalizer
import numpy as np
import pandas as pd
import torch
from filelock import FileLock, Timeout
from numpy import ndarray as Array
from numpy.random import Generator
from numpy.typing import ArrayLike
from pandas import DataFrame, DatetimeIndex, Series, Timedelta, Timestamp
from torch import Tensor, nn
from tqdm import tqdm

if TYPE_CHECKING:  # matplotlib is slow to import, so that waits until there is something to draw
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BUY, HOLD, SELL, GO_SHORT = 0, 1, 2, 3  # the actions; the last needs --short
IN_CASH, LONG, SHORT = 0, 1, -1  # the positions
POSITIONS = [IN_CASH, LONG, SHORT]  # a position also indexes arrays, where -1 picks the last row
NEXT_POSITION = np.array(
    [  # BUY, HOLD, SELL, GO_SHORT
        [1, 0, 0, -1],  # from cash
        [1, 1, 0, -1],  # from long
        [1, -1, 0, -1],  # from short
    ]
)

# The penalties are multiplied by the noise of an estimate, 1 / sqrt(bars), so more data eases them.
WEIGHT_DECAY = 0.06  # on the network's squared weights
GATE_PENALTY = 0.3  # on each input that the network uses
PENALTY_RAMP = 0.7  # the penalty on inputs rises over this share of the epochs, from nothing
LARGEST_INPUT = 5  # in standard deviations
OUTLIER = 2  # an error past this many usual moves pulls no harder, so a crash cannot rule the fit
WORST_REWARD = -5  # stands in for ruin, whose log growth is minus infinity
EPISODE_BARS = 200  # the latest training bars, which the agent trades after each epoch

CASH = 1000.0  # each asset's stake
YEAR = Timedelta(days=365)
PRICES = ["open", "high", "low", "close"]
# What a file may hold besides. Most hold only the volume.
COLUMNS = [*PRICES, "volume", "close_time", "quote_volume", "count"]
COLUMNS += ["taker_buy_volume", "taker_buy_quote_volume"]
EXTRA = "feature:"  # starts the name of each column that --features adds to the candles
SIGNIFICANT = 0.05  # the largest timing_p of a win


def parse_args(argv: list[str] | None = None) -> Namespace:
    """This script's flags. `parse_run` adds those of every run, such as --seed and --resume."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    count = number(int, 1)
    share = number(float, 0, 1)
    cost = number(float, 0, 0.1)

    flag = parser.add_argument_group("the candles").add_argument
    several = partial(flag, action=Gather, nargs="+")
    several("--data", type=os.path.abspath, help="a CSV, JSON, Excel or Parquet file per asset")
    several("--symbol", type=SYMBOL, help="pairs to download from Binance, in place of BTCUSDT")
    flag("--interval", type=INTERVAL, help="a bar's length, as 15m or 4h, if not 1d or the file's")
    flag("--start", type=DATE, help="the first date to use, as 2020, 2020-03 or 2020-03-17")
    flag("--end", type=DATE, help="the last date to use, written like --start")
    several("--features", default=[], help="headings of columns in --data to use as inputs")
    several("--split", type=SPLIT, default=[], help="a share became ten on a day: 2022-03-30=10")

    flag = parser.add_argument_group("trading and testing").add_argument
    flag("--fee", type=cost, default=0.001, help="the share of each fill that the exchange takes")
    flag("--slippage", type=cost, default=0.0005, help="the least share by which a fill is worse")
    flag("--short", action="store_true", help="allow short positions")
    flag("--borrow-rate", type=number(float, 0, 10), default=0.05, help="a short's yearly interest")
    flag("--folds", type=count, default=4, help="test periods, in the later half of the bars")
    flag("--predict", dest="evaluate", type=Path, metavar="DIR", help="log this run's next action")

    flag = parser.add_argument_group("learning").add_argument
    flag("--epochs", type=count, default=100, help="rounds of updates for each agent")
    flag("--updates", type=count, default=3, help="gradient steps in an epoch")
    flag("--hidden-size", type=count, default=32, help="width of both hidden layers")
    flag("--learning-rate", type=number(float, 1e-12), default=0.01, help="Adam's rate at first")
    flag("--buffer-size", type=count, help="learn from only this many of each asset's latest bars")
    flag("--batch-size", type=count, default=384, help="bars in each update")
    flag("--gamma", type=share, default=0.99, help="the discount factor")
    flag("--tau", type=share, default=0.5, help="Polyak rate of the target, for every update")
    return read_flags(parser, argv)


# ---- The algorithm ----


class QNetwork(nn.Module):
    """From inputs (rows, num_features) and positions (rows,) to values (rows, num_actions)."""

    def __init__(self, num_features: int, num_actions: int, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(num_features + 1, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
        )
        self.head = nn.Linear(width, num_actions)
        nn.init.zeros_(self.head.weight)  # it says nothing until it has learnt something
        nn.init.zeros_(self.head.bias)

    def forward(self, inputs: Tensor, position: Tensor) -> Tensor:
        """What each action is worth beyond the Agent's linear estimate."""
        return self.head(self.body(torch.column_stack([inputs, position])))


def moves(short: bool) -> Array:
    """The part of NEXT_POSITION that is allowed, of shape (num_positions, num_actions)."""
    return NEXT_POSITION if short else NEXT_POSITION[:-1, :-1]  # the last of each is for shorts


class Agent(nn.Module):
    """Action values, as a linear estimate plus a QNetwork.

    The linear part finds signals that are too weak for a network. The network finds the rest.
    """

    def __init__(self, args: Namespace, num_features: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(num_features))
        self.std = nn.Buffer(torch.ones(num_features))
        self.next_position = nn.Buffer(torch.tensor(moves(args.short)), persistent=False)
        self.weights = nn.Parameter(torch.zeros(num_features))  # each input's worth to a long
        self.drift = nn.Parameter(torch.zeros(()))  # a long's worth when all inputs are average
        self.fill_cost = nn.Parameter(torch.zeros(()))  # learnt, so that it follows your reward
        self.gates = nn.Parameter(torch.ones(num_features))  # at 0, the network loses an input
        self.network = QNetwork(num_features, self.next_position.shape[1], args.hidden_size)
        self.headings = args.features  # for `probe`
        self.eval()  # only `update` turns on any Dropout or BatchNorm that you add

    def forward(self, features: Tensor) -> Tensor:
        """From rows of `make_features` to values of shape (bars, num_positions, num_actions)."""
        inputs = (features - self.mean) / self.std
        inputs = inputs.nan_to_num().clamp(-LARGEST_INPUT, LARGEST_INPUT)  # a blank is the mean
        positions = self.next_position[:, HOLD]  # (num_positions,): holding leaves each as it is

        worth_of_long = inputs @ self.weights + self.drift  # (bars,)
        fills = (self.next_position - positions[:, None]).abs()  # (num_positions, num_actions)
        linear = worth_of_long[:, None, None] * self.next_position - self.fill_cost * fills

        # The network gets a row for each bar in each position.
        rows = (self.gates * inputs).repeat_interleave(len(positions), dim=0)
        rest = self.network(rows, positions.float().repeat(len(inputs)))
        return linear + rest.view_as(linear)

    def penalty(self, noise: float) -> Tensor:
        """The charge for using inputs. It drives to 0 those that explain no more than chance."""
        # The log spares a weight that stands well clear of the noise, where abs alone would not.
        linear = noise * torch.log1p(self.weights.abs() / noise).sum()
        return noise * (linear + GATE_PENALTY * self.gates.abs().sum())

    def standardise_on(self, features: Tensor) -> None:
        """Fix the inputs' scale, for good, from training rows that may have blanks."""
        table = DataFrame(features.double().numpy())
        mean = table.mean().fillna(0)
        std = table.std()
        std = std.where(std > 1e-6 * mean.abs(), 1e30)  # so that a constant input stays 0
        self.mean.copy_(torch.tensor(mean.to_numpy()))
        self.std.copy_(torch.tensor(std.to_numpy()))

    @torch.inference_mode()
    def act(self, features: ArrayLike) -> Array:
        """The best action at each bar from each position, of shape (bars, num_positions)."""
        rows = self.mean.new_tensor(np.asarray(features))
        actions = [self(chunk).argmax(dim=2) for chunk in rows.split(4096)]  # to save memory
        return torch.cat(actions).numpy(force=True)

    def probe(self) -> Array:
        """Outputs for fixed inputs. A saved run keeps them, to notice an edit that changes them."""
        values = self(self.mean[None] + self.std.clamp(max=1))
        return np.append(probe_features(self.headings), values.tolist())


class Batch(NamedTuple):
    """Transitions from one close to the next, each with the outcome of every choice."""

    features: Tensor  # (bars, num_features)
    rewards: Tensor  # (bars, num_positions, num_actions)
    next_features: Tensor  # (bars, num_features), whichever action was taken


class Learner(nn.Module):
    """The networks and the optimiser of one fold."""

    def __init__(self, args: Namespace, replay: ReplayBuffer) -> None:
        super().__init__()
        bars, num_features = replay.rows.features.shape
        self.noise = 1 / math.sqrt(bars)  # the standard error of a correlation over these bars
        self.online = Agent(args, num_features).to(args.device)
        self.online.standardise_on(replay.rows.features)
        self.target = copy.deepcopy(self.online)
        # Only the QNetwork's weights decay. `Agent.penalty` looks after the linear part.
        decayed = list(self.online.network.parameters())
        others = [weights for weights in self.online.parameters() if weights not in set(decayed)]
        groups: list[Saved] = [
            {"params": others},
            {"params": decayed, "weight_decay": WEIGHT_DECAY * self.noise},
        ]
        self.optimizer = torch.optim.Adam(groups, lr=args.learning_rate, fused=True)
        self.first_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.ramp = 0.0  # the share of the penalty that is in force

    def schedule(self, progress: float) -> None:
        """Bring in the penalty, and let the learning rate fall, as progress goes from 0 to 1."""
        self.ramp = min(progress / PENALTY_RAMP, 1)  # at first, every input gets its chance
        for group, rate in zip(self.optimizer.param_groups, self.first_rates, strict=True):
            group["lr"] = rate * min(2 * (1 - progress), 1)  # it falls over the later half


def update(batch: Batch, learner: Learner, gamma: float) -> dict[str, Tensor]:
    """One gradient step, for every position and action at once. Each epoch logs the last result."""
    online = learner.online
    online.train()
    q = online(batch.features)  # (bars, num_positions, num_actions)
    online.eval()

    with torch.no_grad():
        next_value = learner.target(batch.next_features).amax(dim=2)  # (bars, num_positions)
        # Subtract the value of being in cash. This shifts all of a bar's targets alike, so
        # it changes no choice, and it leaves much less to learn.
        next_value = next_value - next_value[:, IN_CASH, None]
        # Look up the position that each action leads to: (bars, num_positions, num_actions).
        td_target = batch.rewards + gamma * next_value[:, online.next_position]

    td_loss = 2 * nn.functional.huber_loss(q, td_target, delta=OUTLIER)  # 2: as a squared error
    loss = td_loss + learner.ramp * online.penalty(learner.noise)
    learner.optimizer.zero_grad()
    loss.backward()
    learner.optimizer.step()
    return {"td_loss": td_loss.detach(), "q_values": q.detach().mean()}


@torch.no_grad()
def follow(target: Agent, online: Agent, tau: float) -> None:
    """Move the target network's weights a share tau of the way to the online network's."""
    for follower, leader in zip(target.parameters(), online.parameters(), strict=True):
        follower.lerp_(leader, tau)
    for old, new in zip(target.buffers(), online.buffers(), strict=True):  # as BatchNorm has
        old.copy_(new)


class ReplayBuffer:
    """One fold's training transitions, pooled over the assets. It keeps `size` of each, or all."""

    def __init__(self, histories: list[History], edge: Timestamp, size: int | None) -> None:
        pieces = []
        for history in histories:
            end = history.known_at.searchsorted(edge, "right")  # nothing from the test period
            start = max(end - size, 0) if size else 0
            pieces.append([column[start:end] for column in history.transitions])
        features, rewards, next_features = map(torch.cat, zip(*pieces, strict=True))
        # Scale the rewards so that long less cash has a deviation of 1, as the penalties assume.
        long_less_cash = rewards[:, LONG, HOLD] - rewards[:, IN_CASH, HOLD]
        unit = long_less_cash.std(correction=0).item() or 1
        self.rows = Batch(features, rewards / unit, next_features)

    def __len__(self) -> int:
        return len(self.rows.features)

    def sample(self, count: int, rng: Generator, device: str) -> Batch:
        """Draw bars uniformly."""
        picks = torch.from_numpy(rng.integers(len(self), size=count))
        return Batch(*(column.index_select(0, picks).to(device) for column in self.rows))


class History(NamedTuple):
    """All the transitions of one asset, oldest first."""

    transitions: Batch
    known_at: DatetimeIndex  # when the later bar of each had closed


def try_every_action(market: Market) -> History:
    """What each action would have been paid, from each position, at each close."""
    t = np.flatnonzero(market.traded[1:])  # an order does nothing if the next bar has no trade
    rewards = market.for_every_move(market.reward, t)
    if not np.isfinite(rewards).all():
        raise ValueError("Market.reward must be finite at every bar, even at the first few")
    features = market.features.to_numpy()
    columns = features[t], rewards, features[t + 1]
    transitions = Batch(*(torch.tensor(column, dtype=torch.float32) for column in columns))
    # A tenth of a bar is allowed for months of unequal length, and for changes of the clocks.
    return History(transitions, known_at=market.candles.index[t + 1] + 0.9 * market.bar)


def trade(agent: Agent, market: Market, start: int, end: int, position: int = 0) -> list[int]:
    """The position that the agent holds in each bar from start up to end."""
    actions = agent.act(market.features.iloc[start - 1 : end - 1])  # chosen at the close before
    return market.obey(actions, start, position)


@dataclass
class State:
    """The numbers that a checkpoint keeps. Add your own counters here."""

    epochs_done: list[int]  # by each fold's agent
    steps: int = 0  # transitions that have been replayed
    updates: int = 0


def train(args: Namespace, markets: list[Market], candles: object) -> Outcome:
    """Walk forward: train an agent for each test period, and a last one for the bars to come."""
    edges = fold_edges(markets, args.folds)

    # Act and remember. Each fold's replay holds only what was known before its test period.
    histories = [try_every_action(market) for market in markets]
    replays = [ReplayBuffer(histories, edge, args.buffer_size) for edge in edges]

    # A Run saves `state` and `parts`, and on a resume has loaded them by the time that it returns.
    # Add anything with a state_dict. The optimiser's class is in its key, so that a resume with
    # another kind of optimiser is refused.
    learners = [Learner(args, replay) for replay in replays]
    parts = {"candles": candles}  # so that a resume sees the same bars
    for fold, learner in enumerate(learners):
        parts[f"learner{fold}"] = learner
        parts[f"{type(learner.optimizer).__name__}{fold}"] = learner.optimizer
    policy = parts["policy"] = copy.deepcopy(learners[-1].online)
    state = State(epochs_done=[0] * len(edges))
    run = Run(args, state, parts, about=saved_description(args.folder))

    # A resume must give the same backtest, so an epoch that is cut short is never saved.
    epoch_steps = args.updates * args.batch_size
    with run.training(len(edges) * args.epochs * epoch_steps, save_mid_step=False):
        for fold, (learner, replay) in enumerate(zip(learners, replays, strict=True)):
            for epoch in range(state.epochs_done[fold], args.epochs):
                run.tick()

                # Learn.
                rng = np.random.default_rng([args.seed, fold, epoch])
                learner.schedule(epoch / args.epochs)
                for _ in range(args.updates):
                    batch = replay.sample(args.batch_size, rng, args.device)
                    losses = update(batch, learner, args.gamma)
                    follow(learner.target, learner.online, args.tau)
                state.steps += epoch_steps
                state.updates += args.updates
                state.epochs_done[fold] += 1

                # Check. This is only logged: the last weights are kept, so no bar is set aside.
                earned = latest_return(learner.online, markets, edges[fold])
                run.log({"episodic_return": earned, **losses, "fold": fold + 1, "epoch": epoch + 1})

        agents = [learner.online for learner in learners]
        accounts = [walk_forward(agents, market, edges) for market in markets]
        suspects = find_suspects(accounts)
        policy.load_state_dict(agents[-1].state_dict())
        run.about = describe(markets, suspects)  # policy.pt keeps this, for --predict

    outcome = judge(accounts, edges, suspects, args.seed)
    outcome.results.update(steps=state.steps, updates=state.updates, **run.clock())
    return outcome


# ---- The market ----


def kdj(candles: DataFrame) -> DataFrame:
    """The KDJ oscillator: the close's place in the range of nine bars, smoothed, from 0 to 100."""
    low = candles.low.rolling(9).min()
    high = candles.high.rolling(9).max()
    place = (100 * (candles.close - low) / (high - low)).fillna(50)  # in percent
    k = place.ewm(alpha=1 / 3, adjust=False).mean()
    d = k.ewm(alpha=1 / 3, adjust=False).mean()
    return DataFrame({"K": k, "D": d, "J": 3 * k - 2 * d})


@np.errstate(divide="ignore", invalid="ignore")
def log_ratio(top: Series, bottom: Series) -> Series:
    """It is infinite where either is 0, as a volume may be. `make_features` blanks those."""
    return np.log(top / bottom)


def make_features(candles: DataFrame) -> DataFrame:
    """The agent's inputs, free of scale. A row may use its own bar and earlier ones.

    A blank counts as the input's mean, and an input that is always blank is left out.
    """
    bar = candles.reindex(columns=COLUMNS)  # what the file lacks is blank
    usual = bar.rolling(20, min_periods=1).mean()
    inputs = {
        "open": log_ratio(bar.open, bar.close.shift()),
        "high": log_ratio(bar.high, bar.close),
        "low": log_ratio(bar.low, bar.close),
        "close": log_ratio(bar.close, bar.close.shift()),
        "mean_price": log_ratio((usual.high + usual.low) / 2, bar.close),
        "volume": log_ratio(bar.volume, usual.volume),
        "quote_volume": log_ratio(bar.quote_volume / bar.volume, bar.close),
        "count": log_ratio(bar["count"], usual["count"]),
        "taker_buy_volume": log_ratio(bar.taker_buy_volume, bar.volume),
        "taker_buy_quote_volume": log_ratio(bar.taker_buy_quote_volume, bar.quote_volume),
        "weekend": (bar.index.day_of_week >= 5).astype(float),  # Monday is 0
    }
    features = DataFrame(inputs)
    features[["K", "D", "J"]] = kdj(bar) / 100  # from percent
    features = features.join(candles.filter(like=EXTRA))
    return features.replace([np.inf, -np.inf], np.nan).dropna(axis=1, how="all")


@dataclass
class Market:
    """One asset. A decision made at the close of bar t fills at the open of bar t + 1.

    Bars are numbered from 0. Methods take an array of them, and positions to match or just one.
    """

    candles: DataFrame
    name: str
    fee: float
    slippage: float  # a fill is at least this much worse than the open
    short: bool = False
    borrow_rate: float = 0

    def __post_init__(self) -> None:
        self.features = make_features(self.candles)
        self.bar = self.candles.index.diff().median()  # the length of one
        self.open, self.high, _, self.close = self.candles[PRICES].to_numpy().T
        self.traded = has_trades(self.candles).to_numpy()  # nothing fills where this is false
        # A file of rounded prices, or of a thin market, shows that fills were worse than that.
        self.slip = np.maximum(self.slippage, least_slippage(self.candles))
        self.ask = self.open * (1 + self.slip)
        self.bid = self.open * (1 - self.slip)
        rate = self.borrow_rate / bars_per_year(self.candles.index)
        self.interest = rate * np.append(0, self.close).cumsum()  # on a coin, by each bar's open

    def reward(self, t: Array, before: int, after: int) -> Array:
        """The pay, at each close in t, for going from position `before` to position `after`.

        Those are IN_CASH, LONG or SHORT, and not actions such as BUY.
        Shape it as you like, since a backtest counts only money. Read no bar later than t + 1,
        or the last training rewards will hold something of the test period.
        """
        return self.growth(t, before, after).clip(min=WORST_REWARD)

    @np.errstate(divide="ignore", invalid="ignore")
    def growth(self, t: Array, before: int, after: int) -> Array:
        """The log change in equity from close t to the next, after costs.

        It takes a short to have been entered in bar t, so only `equity` is exact for an older one.
        """
        if after == before:
            later = self.worth(before, t, t + 1)
        else:
            later = self.proceeds(before, t, t + 1) * self.worth(after, t + 1, t + 1)
        now = self.worth(before, t, t)
        return np.where(now > 0, np.log(later / now), 0)  # nothing follows ruin

    def for_every_move(self, pay: Callable[[Array, int, int], Array], t: Array) -> Array:
        """A table of `reward` or `growth`, of shape (bars, num_positions, num_actions)."""
        table = []
        for before, row in zip(POSITIONS, moves(self.short), strict=False):
            table.append([pay(t, before, after) for after in row])
        return np.moveaxis(np.array(table), 2, 0)

    def holdings(self, position: Array | int, entry: Array, bar: Array) -> tuple[Array, Array]:
        """The cash and coins, at a bar's open, from 1 of equity put into a position at `entry`."""
        bought = (1 - self.fee) / self.ask[entry]
        borrowed = 1 / self.bid[entry]  # a short sells coins worth its equity, and owes them
        interest = borrowed * (self.interest[bar] - self.interest[entry])
        cash_if_short = 1 + (1 - self.fee) - interest  # its equity, and what the sale brought
        cash = np.where(position == SHORT, cash_if_short, 1 - position)  # a long has none
        coins = position * np.where(position == SHORT, borrowed, bought)
        return cash, coins

    def worth(self, position: Array | int, entry: Array, bar: Array) -> Array:
        """What those holdings are worth at the bar's close."""
        cash, coins = self.holdings(position, entry, bar + 1)  # its interest has been paid
        survives = cash + coins * self.high[bar] > 0  # a broker does not wait for the close
        return np.where(survives, cash + coins * self.close[bar], 0)

    def proceeds(self, position: Array | int, entry: Array, bar: Array) -> Array:
        """The cash that closing those holdings at the bar's open leaves."""
        cash, coins = self.holdings(position, entry, bar)
        sale = self.bid[bar] * (1 - self.fee)
        buy_back = self.ask[bar] / (1 - self.fee)
        return np.maximum(cash + coins * np.where(coins > 0, sale, buy_back), 0)

    def equity(self, start: int, held: Array) -> Array:
        """The account at each close, if it starts in cash and holds held[i] in bar start + i."""
        bars = start + np.arange(len(held))
        before = np.append(0, held[:-1])
        changed = held != before
        entry = np.maximum.accumulate(np.where(changed, bars, start))  # of the position held
        entry_before = np.append(start, entry[:-1])
        banked = np.where(changed, self.proceeds(before, entry_before, bars), 1).cumprod()
        equity = CASH * banked * self.worth(held, entry, bars)
        return equity * np.logical_and.accumulate(equity > 0)  # a ruined account is closed

    def obey(self, actions: Array, start: int, position: int = 0) -> list[int]:
        """The positions from bar `start` on, given the action for each (bar, position)."""
        held = []
        next_position = NEXT_POSITION.tolist()  # lists are quicker to step through
        for choices, traded in zip(actions.tolist(), self.traded[start:], strict=False):
            if traded:
                position = next_position[position][choices[position]]
            held.append(position)
        return held


# ---- The test ----


class Account(NamedTuple):
    """What one strategy did with one asset's stake."""

    market: Market
    start: int  # its first bar
    held: Array  # the position in each bar from there on
    equity: Series  # at each of their closes, by time


class Outcome(NamedTuple):
    """A backtest, as `report` prints, saves and draws it."""

    results: Saved  # for results.json
    strategies: dict[str, list[Account]]  # by name, an account for each asset
    edges: list[Timestamp]


def open_account(market: Market, start: int, positions: ArrayLike) -> Account:
    """Hold these positions from bar `start` on, for as long as there is money."""
    held = np.asarray(positions)
    equity = market.equity(start, held)
    had_money = np.append(CASH, equity[:-1]) > 0
    times = market.candles.index[start : start + len(held)]
    return Account(market, start, held * had_money, Series(equity, times))


def fold_edges(markets: list[Market], folds: int) -> list[Timestamp]:
    """The time at which each test period starts, and then the end of the last bar."""
    times = calendar(markets)
    starts = np.linspace(len(times) // 2, len(times), folds, endpoint=False).astype(int)
    return [*times[starts], times[-1] + markets[0].bar]


def walk_forward(agents: list[Agent], market: Market, edges: list[Timestamp]) -> Account:
    """One account, which agent i trades from edge i to the next."""
    bars = market.candles.index.searchsorted(edges).clip(min=1)  # a decision needs a bar before
    held = [0]
    for i, (start, end) in enumerate(itertools.pairwise(bars)):
        held += trade(agents[i], market, start, end, held[-1])
    return open_account(market, bars[0], held[1:])


def latest_return(agent: Agent, markets: list[Market], edge: Timestamp) -> list[float]:
    """The return on each asset's last training bars. It flatters, since the agent has seen them."""
    returns = []
    for market in markets:
        end = market.candles.index.searchsorted(edge)
        start = max(end - EPISODE_BARS, 1)
        if end > start:  # an asset may be listed later
            held = np.array(trade(agent, market, start, end))
            returns.append(market.equity(start, held)[-1] / CASH - 1)
    return returns


def baselines(account: Account, rng: Generator) -> dict[str, Account]:
    """The agent's account, and the strategies that it is set against. All pay the same costs."""
    market = account.market
    # Entry i is held in bar start + i, so it must be decided from the bar before that.
    lines = kdj(market.candles)[account.start - 1 : -1]
    wishes = {
        "buy_and_hold": np.ones_like(account.held),
        "kdj": np.where(lines.K > lines.D, 1, -1 if market.short else 0),
        "random": random_positions(account, rng),
    }
    accounts = {"dqn": account}
    for name, wanted in wishes.items():
        # A position cannot change in a bar with no trade.
        held = Series(wanted).where(market.traded[account.start :]).ffill().fillna(0)
        accounts[name] = open_account(market, account.start, held.astype(int))
    return accounts


def judge(
    accounts: list[Account], edges: list[Timestamp], suspects: list[str], seed: int
) -> Outcome:
    """Compare the sum of the agent's accounts with the baselines', and give the verdict."""
    rng = np.random.default_rng(seed)
    by_asset = [baselines(account, rng) for account in accounts]
    strategies = {name: [each[name] for each in by_asset] for name in by_asset[0]}
    results = summarise(strategies, edges)
    lead = sharpe_lead(accounts, strategies["buy_and_hold"], rng)
    p = timing_p(accounts, rng)
    outside = outside_columns(accounts[0].market)

    held = np.concatenate([account.held for account in accounts])
    final_equity = total_equity(accounts).iloc[-1]
    wins = False
    if suspects:
        finding = f"No win, since {', '.join(suspects)} may know the future"
    elif final_equity == 0:
        finding = "The agent lost everything"
    elif not held.any():
        finding = "No evidence of an edge, since it stayed in cash"
    elif (held == 1).all():
        finding = "No evidence of an edge, since it simply held"
    elif lead.high < 0:
        finding = "The agent did worse than holding on these bars"
    elif lead.low <= 0:
        finding = "No evidence of an edge over holding"
    elif p > SIGNIFICANT:
        finding = "No evidence of an edge, since its timing may be luck"
    elif final_equity <= CASH:
        finding = "No evidence of an edge, since staying in cash did better"
    else:
        wins = True
        finding = "The agent beat holding on these bars"
        if outside:  # no statistic can prove that a column from elsewhere is honest
            finding += f", but only if every value of {', '.join(outside)} was known at its close"

    results |= {
        "sharpe_difference": lead._asdict(),
        "timing_p": p,
        "foresight": max(map(foresight, accounts)),
        "suspect_inputs": suspects,
        "beats_hold": wins,
        "only_if_known_at_close": outside if wins else [],
        "verdict": f"{finding}: Sharpe difference {lead.estimate:+.2f}, "
        f"95% interval {lead.low:+.2f} to {lead.high:+.2f}, timing p {p:.3g}.",
    }
    return Outcome(results, strategies, edges)


# ==== Nothing below this line needs reading in order to change what is above it ====

SCRIPT = "dqn_btc"
PACKAGES = ["torch", "numpy", "pandas"]  # whose versions a run records
CALLS = "predictions.csv"  # the log of --predict
OWN_FILES = ["backtest.csv", "trades.csv", "report.png", "evaluation", CALLS]
CURVES = ["return", "loss", "q_values"]  # the panels of curves.png
SAVE_EVERY = 30  # seconds
SMOKE = {"epochs": 2, "folds": 2, "hidden_size": 8}
MAY_CHANGE = ["epochs"]
THIS_CALL = ["folder", "run_dir", "resume", "evaluate", "predict", "device"]
FORMAT_VERSION = 3  # of this script's run folders

MIN_BARS = 520
MIN_TEST_BARS = 20
MAX_BARS = 5_000_000
MAX_BYTES = 2**30
SIMULATED = "SIMULATED market"
DAY = Timedelta(days=1)
TINY = 1e-300  # stands in for the equity of a ruined account, in a log or a divisor

# ---- What the candles show about trading ----

TICK_MEMORY = 500  # a bar's tick is measured on this many bars up to it
BOUNCE_MEMORY = 1000
BOUNCE_SIGMAS = 2.5  # by how many standard errors a bounce must stand out
# Shares of the bars that close at their very high or low.
FEW_TRADES = 0.2  # with a handful of trades in a bar
SOME_TRADES = 0.02  # with up to some hundreds
WORST_SLIP = 0.5
REGULAR = 14 * DAY  # breaks that come more often than this are part of a market's timetable
OUTAGE = YEAR / 12  # and a break longer than this never is


def has_trades(candles: DataFrame) -> Series:
    """Whether anyone traded in each bar. Some sources give every bar a volume of 0, or none."""
    volume = candles.reindex(columns=COLUMNS).volume
    is_idle = (volume == 0) & (candles.high == candles.low)
    return ~(is_idle & (volume > 0).cummax())


def least_slippage(candles: DataFrame) -> Array:
    """The share by which a fill in each bar must be worse than its open, as the prices show."""
    traded = candles[has_trades(candles)]
    spread = np.fmax(tick_size(traded) / traded.open, bounce(traded))
    # An open that copies the last close may be a trade on the far side of the spread.
    slip = spread.where(traded.open == traded.close.shift(), spread / 2)
    return slip.reindex(candles.index, method="ffill").fillna(0).clip(upper=WORST_SLIP).to_numpy()


def tick_size(candles: DataFrame) -> Series:
    """The step to which prices are rounded, or NaN where it is too fine to show.

    It shows as the smallest difference between a bar's four prices, which many bars then share.
    """
    steps = DataFrame(np.diff(np.sort(candles[PRICES])), candles.index)
    smallest = steps.where(steps > 0).min(axis=1).rolling(TICK_MEMORY, MIN_TEST_BARS)
    rare = smallest.quantile(0.02)  # and not the least, which one odd bar would spoil
    common = smallest.quantile(0.15)
    return common.where(np.isclose(rare, common, rtol=0.05, atol=0))


def bounce(candles: DataFrame) -> Series:
    """The spread between bid and ask, as a share of the price, or NaN where none shows.

    Closes that jump between the two make each move undo the last (Roll 1984). So does a true
    reversal, so the bars must also look as a spread makes them look.
    """
    recent = partial(Series.rolling, window=BOUNCE_MEMORY, min_periods=MIN_TEST_BARS)
    move = np.log(candles.close).diff()
    undone = -move * move.shift()
    spread = 2 * np.sqrt(recent(undone).mean().clip(lower=0))
    chance = np.sqrt(recent(undone**2).sum().clip(lower=0))
    stands_out = recent(undone).sum() > BOUNCE_SIGMAS * chance

    at_an_end = recent((candles.close == candles.high) | (candles.close == candles.low)).mean()
    # A bar with trades on both sides spans the spread, so even the narrow ones must.
    is_spanned = recent(np.log(candles.high / candles.low)).quantile(0.1) > spread
    is_plausible = (at_an_end > FEW_TRADES) | ((at_an_end > SOME_TRADES) & is_spanned)
    return spread.where(stands_out & is_plausible)


def calendar(markets: list[Market]) -> DatetimeIndex:
    """Every time at which some asset has a bar."""
    return reduce(DatetimeIndex.union, [market.candles.index for market in markets])


def bars_per_year(times: DatetimeIndex) -> float:
    """Nights, weekends and idle hours lower it. A few gaps in the file do not."""
    steps = times.diff()
    bar = steps.median()
    is_break = steps > 1.5 * bar  # more than a long month
    if is_break.sum() * REGULAR < times[-1] - times[0]:
        return YEAR / steps[~is_break].mean()
    return YEAR / steps[steps < bar + OUTAGE].mean()


# ---- Statistics ----

RESAMPLES = 2000
SHIFT_BARS = 10_000_000  # timing_p tries shifts until it has traded this many bars
FEWEST_SHIFTS = 99
RANDOM_TRIES = 21
LARGEST_EXPONENT = 700  # a year of a lucky minute's growth could overflow


def total_equity(accounts: list[Account]) -> Series:
    """Their sum, scaled to start at CASH. A stake lies idle while its asset has no bars."""
    each = pd.concat([account.equity for account in accounts], axis=1, sort=True)
    return each.ffill().fillna(CASH).mean(axis=1)


def bar_returns(equity: ArrayLike) -> Array:
    """The simple return of each bar, for an account that started with CASH."""
    values = np.append(CASH, equity)
    return np.diff(values) / values[:-1].clip(min=TINY)


def drawdown(equity: Series) -> Series:
    """How far the account is below its peak, as a negative share."""
    return equity / equity.cummax().clip(lower=CASH) - 1


def sharpe(mean: Array, variance: Array, yearly: float) -> Array:
    """The yearly Sharpe ratio, from a bar's mean and variance. It is 0 for an idle account."""
    return mean * np.sqrt(yearly / np.maximum(variance, 1e-18))


def yearly_bars(accounts: list[Account]) -> float:
    """The bars in a year of their `total_equity`."""
    return bars_per_year(calendar([account.market for account in accounts]))


def measure(accounts: list[Account]) -> dict[str, float]:
    """The usual figures of a backtest, for the sum of these accounts."""
    equity = total_equity(accounts)
    returns = bar_returns(equity)
    growth = equity.iloc[-1] / CASH
    years = (equity.index[-1] - equity.index[0] + accounts[0].market.bar) / YEAR
    fills = [abs(np.diff(account.held, prepend=0)).sum() for account in accounts]
    return {
        "total_return": growth - 1,
        "cagr": math.expm1(min(math.log(growth + TINY) / years, LARGEST_EXPONENT)),
        "sharpe": float(sharpe(returns.mean(), returns.var(ddof=1), yearly_bars(accounts))),
        "max_drawdown": drawdown(equity).min(),
        "trades": int(sum(fills)),
        "exposure": np.mean([abs(account.held).mean() for account in accounts]),
    }


def summarise(strategies: dict[str, list[Account]], edges: list[Timestamp]) -> Saved:
    """What was tested, and each strategy's figures: in all, by fold, and by asset."""
    accounts = strategies["dqn"]
    names = [account.market.name for account in accounts]
    times = total_equity(accounts).index
    fold_ends = times.searchsorted(edges[1:]) - 1
    results = {
        "source": " + ".join(names),
        "simulated": SIMULATED in names[0],
        "test_start": times[0].isoformat(),
        "test_end": times[-1].isoformat(),
        "test_bars": len(times),
        "bars_per_year": yearly_bars(accounts),
        "slippage": np.mean([each.market.slip[each.start :].mean() for each in accounts]),
        "strategies": {name: measure(each) for name, each in strategies.items()},
        "fold_returns": {},
    }
    for name, each in strategies.items():
        results["fold_returns"][name] = bar_returns(total_equity(each).iloc[fold_ends]).tolist()
    if len(accounts) > 1:
        results["assets"] = {}
        for i, asset in enumerate(names):
            alone = {name: measure([each[i]]) for name, each in strategies.items()}
            results["assets"][asset] = alone
    return results


class Lead(NamedTuple):
    """A difference of Sharpe ratios, and its 95% interval."""

    estimate: float
    low: float
    high: float


def sharpe_lead(ours: list[Account], theirs: list[Account], rng: Generator) -> Lead:
    """The interval is from a paired bootstrap, in blocks since calm and wild spells last."""
    returns = np.column_stack([bar_returns(total_equity(each)) for each in (ours, theirs)])
    length = round(2 * len(returns) ** (1 / 3))
    moments = np.stack([returns, returns**2], axis=1)  # (bars, moment, strategy)
    sums = np.concatenate([moments, moments[:length]]).cumsum(axis=0)  # blocks wrap around
    blocks = (sums[length:] - sums[:-length]) / length  # the means of the block at each bar
    resamples = []
    for _ in range(RESAMPLES):
        picks = rng.integers(len(blocks), size=len(blocks) // length)
        resamples.append(blocks[picks].mean(axis=0))
    mean, square = np.stack(resamples, axis=1)  # each (resamples, strategy)
    ratios = sharpe(mean, square - mean**2, yearly_bars(ours))
    low, high = np.percentile(ratios[:, 0] - ratios[:, 1], [2.5, 97.5]).tolist()
    return Lead(measure(ours)["sharpe"] - measure(theirs)["sharpe"], low, high)


def timing_p(accounts: list[Account], rng: Generator) -> float:
    """The share of circular shifts in time of these positions that have as high a Sharpe ratio."""
    times = total_equity(accounts).index
    tries = max(SHIFT_BARS // (len(times) * len(accounts)), FEWEST_SHIFTS)
    shifts = [0, *(1 + rng.permutation(len(times) - 1)[:tries])]
    pieces = [shifted_returns(account, times, shifts) for account in accounts]
    scores = []
    for each_asset in zip(*pieces, strict=True):
        returns = np.sum(each_asset, axis=0)
        scores.append(sharpe(returns.mean(), returns.var(), yearly=1))
    return float(np.mean(np.array(scores) >= scores[0]))


def shifted_returns(account: Account, times: DatetimeIndex, shifts: list[int]) -> Iterator[Array]:
    """For each shift of its positions, the account's return at each of these times."""
    bars = np.arange(len(account.held))
    table = np.expm1(account.market.for_every_move(account.market.growth, account.start - 1 + bars))
    places = times.get_indexer(account.equity.index)
    action_for = np.array([SELL, BUY, GO_SHORT])  # by the position that it leads to
    for shift in shifts:
        held = np.roll(account.held, shift)
        returns = np.zeros(len(times))
        returns[places] = table[bars, np.append(0, held[:-1]), action_for[held]]
        yield returns


def random_positions(account: Account, rng: Generator) -> Array:
    """The same fills and exposure, in spells of random length. It is the middle of many tries."""
    held = np.append(0, account.held)  # it starts in cash
    spells = held[np.diff(held, prepend=np.inf) != 0]  # the position of each
    lengths = np.zeros_like(spells)
    tries = []
    for _ in range(RANDOM_TRIES):
        for position in np.unique(spells):  # cut its bars anew into as many spells
            bars = np.sum(held == position)
            cuts = 1 + rng.choice(bars - 1, np.sum(spells == position) - 1, replace=False)
            lengths[spells == position] = np.diff(np.sort(cuts), prepend=0, append=bars)
        tries.append(spells.repeat(lengths)[1:].astype(np.int8))
    tries.sort(key=lambda held: account.market.equity(account.start, held)[-1])
    return tries[RANDOM_TRIES // 2]


# ---- Inputs that know the future ----

RANDOM_CUTS = 16
AROUND_A_CUT = 3000  # bars on each side, at least
# Rank correlations with coming returns that an honest column does not reach.
MAX_AT_ONE_LAG = 0.3
MAX_FOR_LEVELS = 0.5
MAX_FOR_CHANGES = 0.35
MAX_FOR_FLAGS = 0.6  # times the flag's deviation: the rarer it is, the less it can correlate
CHANCE_SIGMAS = 3.3  # a normal variable passes this once in 1,000 draws
HORIZONS = [1, 2, 4, 8, 16, 32, 64]  # in bars
MAX_FORESIGHT = 0.35  # strong made-up signals give an agent up to 0.25, and leaks over 0.4


def outside_columns(market: Market) -> list[str]:
    """The headings that --features added."""
    return [name.removeprefix(EXTRA) for name in market.candles.filter(like=EXTRA)]


def find_suspects(accounts: list[Account]) -> list[str]:
    """The inputs that look ahead or foretell prices, or else those behind an agent that does."""
    suspects = []
    for market in [account.market for account in accounts]:
        suspects += looking_ahead(market)
        returns = market.candles.close.pct_change()
        for name, column in market.candles.filter(regex=f"{EXTRA}|volume|count").items():
            if foretells(column, returns):
                suspects.append(name.removeprefix(EXTRA))
    if not suspects and max(map(foresight, accounts)) > MAX_FORESIGHT:
        suspects = outside_columns(accounts[0].market) or ["the candles"]
    return list(dict.fromkeys(suspects))


def looking_ahead(market: Market) -> list[str]:
    """The features whose past changes when later bars are cut off, which proves a leak.

    The cuts come after random bars, and after each feature's extremes, where a rare flag is up.
    """
    bars = len(market.candles)
    later = market.features[bars // 2 :].reset_index(drop=True).dropna(axis=1, how="all")
    at_random = np.random.default_rng(0).integers(len(later), size=RANDOM_CUTS)
    cuts = np.unique([*at_random, *later.idxmax(), *later.idxmin()])
    features_of = lru_cache(2)(lambda first, end: make_features(market.candles[first:end]))
    found = []
    for last in bars // 2 + cuts:
        # Nearby cuts share one stretch of bars, so its features are made only once.
        first = max(last // AROUND_A_CUT - 1, 0) * AROUND_A_CUT
        whole = features_of(first, first + 3 * AROUND_A_CUT)  # in a short file, all of it
        cut = features_of(first, last + 1)
        same = np.isclose(cut.reindex(columns=whole.columns), whole[: len(cut)], equal_nan=True)
        found += list(whole.columns[~same.all(axis=0)])
    return found


def foretells(column: Series, returns: Series) -> bool:
    """Whether a column follows coming returns too closely to be honest."""
    changes = column.ffill().diff().replace(0, np.nan)
    fresh_levels = column.where(changes.notna())  # a day's figure repeats on hourly bars
    flag = np.sign(column.fillna(0))
    return (
        leads(column, returns, MAX_FOR_LEVELS)
        or leads(fresh_levels, returns, MAX_FOR_LEVELS)
        or leads(changes, returns, MAX_FOR_CHANGES)
        or leads(flag, returns, MAX_FOR_FLAGS * flag.std())
    )


def leads(values: Series, returns: Series, limit: float) -> bool:
    """Whether they predict one later return, or the sum of the next k, beyond limit and chance."""
    bars = len(returns)
    samples = 1 + values.count()
    lags = np.arange(1, bars)
    # A product of spectra gives the correlations at all lags at once.
    spectra = np.fft.rfft([standard_ranks(returns), standard_ranks(values)], 2 * bars)
    at_each_lag = np.fft.irfft(spectra[0] * spectra[1].conj())[lags] / samples
    with_next_k = at_each_lag.cumsum() / np.sqrt(lags)

    # Sums over k bars overlap, so their chance correlation grows with k.
    variance = np.maximum(2 * lags / bars - 1 / samples, 1 / samples)
    chance = CHANCE_SIGMAS * np.sqrt(variance)
    one_lag_stands_out = abs(at_each_lag).max() > MAX_AT_ONE_LAG + chance[0]
    one_sum_stands_out = (abs(with_next_k) > np.maximum(chance, limit)).any()
    return bool(one_lag_stands_out or one_sum_stands_out)


def standard_ranks(values: Series) -> Array:
    """Ranks at mean 0 and deviation 1. A blank becomes 0, and so adds nothing to a product."""
    ranks = values.rank()
    return ((ranks - ranks.mean()) / ranks.std()).fillna(0).to_numpy()


def foresight(account: Account) -> float:
    """The positions' best rank correlation with the return of the next k bars, if beyond chance.

    Whatever form a leak takes, it can win only through the positions, and so it shows here.
    """
    market = account.market
    coming = Series(np.log(market.close / market.open)[account.start :][::-1])  # latest first
    held = standard_ranks(Series(account.held[::-1]))
    best = 0.0
    for k in HORIZONS:
        correlation = np.mean(held * standard_ranks(coming.rolling(k).sum()))
        if correlation > CHANCE_SIGMAS * math.sqrt(k / len(held)):
            best = max(best, correlation)
    return best


# ---- Candles from a file ----

HEADINGS = {  # patterns for the letters of each column's heading, best first
    "time": "opentime|timeopen unix.*|date|(date)?time|timestamp|ts? .*(date|time(?!nt)).*",
    "open": "open o|开盘价? .*open(?!int).*",
    "high": "high max|h|最高价? .*high.*",
    "low": "low min|l|最低价? .*low.*",
    "close": "close clos(e|ing)price last price c|收盘价? (?!prev).*(clos|last).*",
    "volume": "volume tickvol vol|v|成交量 .*(volume(?!usd|to)|qn?ty|quantity|sharest).*",
    "close_time": "closetime",
    "quote_volume": "quote(asset)?volume volume(usdt?|eur|to) turnover",
    "count": "count|tradecount|(num|numberof)?trades",
    "taker_buy_volume": "takerbuy(base|baseasset)?volume",
    "taker_buy_quote_volume": "takerbuyquote(asset)?volume",
}
# What follows the prices in a file with no headings, by its width: Kraken's and Binance's layouts.
AFTER_PRICES = {1: ["volume"], 2: ["volume", "count"], 6: COLUMNS[4:], 7: COLUMNS[4:]}
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "gb18030", "cp1252", "latin_1"]
OPENERS: Saved = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
DELIMITERS = "\t;|,"
NO_CANDLES = "no candles found: it needs a time, open, high, low and close"
WIDEST = 1000  # columns that are read from a sheet
TOP_ROWS = 100  # the headings must be among these
SAMPLE = 1000  # rows from which a file's habits are judged
MOST = 0.9  # a share of the rows
SIGNS = {  # how sites write numbers, and what Python reads in their place
    "[\u2010-\u2015\u2212]": "-",
    "K": "e3",
    "M": "e6",
    "B": "e9",
    "万": "e4",
    "亿": "e8",
    "^true$": "1",
    "^false$": "0",
    r"[\s'$%]|[^\d -~]|USDT?|EUR": "",
}
BLANK = r"(?i)\W*(n/?a|nan|null|none)?\W*"
NUMBER_OR_TIME = r"\W*\d[\d\s.,:/+TZeE-]*"
DAY_AND_MONTH = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b,?"  # in either order, and the year
MONTHS = 12
EPOCHS = 1e8, 7e9  # the seconds since 1970 that are taken for a time: 1973 to 2191
FRIDAY, SUNDAY = 4, 6


class Table(NamedTuple):
    """A file's cells below its headings, in numbered columns. They keep any types that they had."""

    cells: DataFrame
    headings: list[str]  # empty if it has none


def load_candles(
    source: DataFrame | str | Path,
    features: Sequence[str] = (),
    splits: Sequence[str] = (),
    dates: slice = slice(None),
) -> DataFrame:
    """Clean candles by UTC time, from a file or a DataFrame, with any columns in `features`."""
    is_frame = isinstance(source, DataFrame)
    try:
        table = frame_table(source) if is_frame else read_table(Path(source))
        return repair(pick_columns(table, features), splits, dates)
    except Exception as error:  # each library has its own
        raise UsageError(f"{'frame' if is_frame else source}: {error}") from error


def within(limit: int, size: int, unit: str) -> None:
    """Refuse a size past its limit."""
    if size > limit:
        raise UsageError(f"the candles are past the limit of {limit:,} {unit}")


def read_table(path: Path) -> Table:
    """Open any kind of file, by its suffix."""
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".feather"):
        from pyarrow import dataset

        stored = dataset.dataset(str(path), format=suffix[1:])
        within(MAX_BARS, stored.count_rows(), "bars")
        return frame_table(stored.to_table().to_pandas())
    if suffix in (".xlsx", ".xlsm"):
        return sheet_table(path)
    text = read_text(path)
    if re.match(r'\s*[\[{]\s*[\[{"]', text):
        frame = DataFrame(json.loads(text))
        is_nested = frame.tail(1).map(pd.api.types.is_list_like).any(axis=None)
        if is_nested and text.lstrip().startswith("{"):  # a list of bars may have nested fields
            raise UsageError("its JSON wraps the bars in other fields: save the list of bars alone")
        return frame_table(frame)
    return text_table(text)


def read_text(path: Path) -> str:
    """A file's text, unpacked."""
    with ExitStack() as stack:
        if path.suffix.lower() == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(path))
            names = [name for name in archive.namelist() if not re.search("^__MACOSX|/$", name)]
            if len(names) != 1:
                raise UsageError("a zip must hold one file")
            file = archive.open(names[0])
        else:
            file = OPENERS.get(path.suffix.lower(), open)(path, "rb")
        data = stack.enter_context(file).read(MAX_BYTES + 1)
    within(MAX_BYTES, len(data), "bytes")
    return str(charset_normalizer.from_bytes(data, cp_isolation=ENCODINGS, threshold=1).best())


def frame_table(frame: DataFrame) -> Table:
    """The times may be in the index, and a heading may have a symbol below it, as yfinance's do."""
    within(MAX_BARS, len(frame), "bars")
    frame = frame.set_axis(frame.columns.get_level_values(0), axis=1)
    if not isinstance(frame.index, pd.RangeIndex):
        unnamed = "time" if isinstance(frame.index, DatetimeIndex) else ""
        names = [name or unnamed for name in frame.index.names]
        frame = frame.reset_index(names=names, allow_duplicates=True)
    return Table(frame.set_axis(range(frame.shape[1]), axis=1), list(map(str, frame.columns)))


def sheet_table(path: Path) -> Table:
    """A workbook's first sheet, row by row, since one far cell would make a rectangle huge."""
    from openpyxl import load_workbook

    with closing(load_workbook(path, read_only=True, data_only=True)) as book:
        sheet = book.worksheets[0]
        sheet.reset_dimensions()
        rows = [row for row in sheet.iter_rows(values_only=True) if any(row)]
    top = [[str(cell or "") for cell in row[:WIDEST]] for row in rows[:TOP_ROWS]]
    first, headings = find_candles(top)
    width = len(headings or top[first])
    if top[first] is headings:
        first += 1
    blanks = [None] * width
    return Table(DataFrame([[*row, *blanks][:width] for row in rows[first:]]), headings)


def text_table(text: str) -> Table:
    """Rows of text, with whichever delimiter shows candles first."""
    within(MAX_BARS, text.count("\n") - 1, "bars")
    lines = text[:100_000].splitlines(keepends=True)[:TOP_ROWS]
    readings: list[list[str]] = []
    for line, mark in itertools.product(lines, DELIMITERS):
        readings += csv.reader([line], delimiter=mark, skipinitialspace=True)
    found, headings = find_candles(readings)
    first, which = divmod(found, len(DELIMITERS))
    if readings[found] is headings:
        first += 1
    body = io.StringIO(text.removeprefix("".join(lines[:first])), newline=None)
    columns = range(len(headings or readings[found]))
    as_text = {"dtype": object, "na_filter": False, "skipinitialspace": True}
    cells = pd.read_csv(body, sep=DELIMITERS[which], names=columns, usecols=columns, **as_text)
    return Table(cells, headings)


def find_candles(rows: list[list[str]]) -> tuple[int, list[str]]:
    """The number of the first row that holds known headings or prices, and any headings."""
    headings: list[str] = []
    for i, row in enumerate(rows):
        if sum(map(bool, row)) < len(PRICES):  # a title, or the wrong delimiter
            continue
        if "close" in match_headings(row):
            return i, row
        numbers = [cell for cell in row if re.fullmatch(NUMBER_OR_TIME, cell)]
        if not numbers:
            headings = row  # in a language that HEADINGS lacks
        # Pandas heads the columns of a frame with no names by their numbers.
        elif len(numbers) >= len(PRICES) and "1,2,3,4" not in ",".join(row):
            return i, headings
    raise UsageError(NO_CANDLES)


def match_headings(row: list[str]) -> dict[str, list[int]]:
    """For each name in HEADINGS, and "adjusted", the columns that may mean it, best first."""
    words = [re.sub(r"\(.*?\)|\[.*?\]|\b\d\w*|[\W\d_]", "", cell.lower()) for cell in row]
    # "Close" is a better match than "close_1" or "Adj Close".
    order = sorted(range(len(row)), key=lambda i: bool(re.search(r"(?i)[\d(\[]|adj", row[i])))
    found: dict[str, list[int]] = {}
    for name, patterns in HEADINGS.items():
        free = [i for i in order if "time" in name or "time" not in words[i]]  # not "timeHigh"
        for pattern in patterns.split():
            columns = [i for i in free if re.fullmatch(pattern, words[i])]
            if columns:
                found.setdefault(name, columns)
    if "close" in found:
        symbol = words[found["close"][0]].replace("close", "")  # "X.Adjusted" adjusts "X.Close"
        for i in order:
            is_bare = re.sub("adj(usted)?|close", "", words[i]) in ("", symbol)
            # A web page may head it "Adj Close Adjusted for splits and dividends".
            is_explained = "close" in words[i] and "dividend" in words[i]
            if "adj" in words[i] and (is_bare or is_explained):
                found.setdefault("adjusted", [i])
    return found


def pick_columns(table: Table, features: Sequence[str]) -> DataFrame:
    """The known columns and `features`, as numbers by time. Any other may hold tomorrow's move."""
    headings = [heading.strip().removeprefix(EXTRA) for heading in table.headings]
    found = match_headings(headings)
    cells = without_notes(table.cells)
    time_columns = found.pop("time", cells.columns[:3])
    cells = cells.set_axis(choose_times(cells[time_columns])).sort_index(kind="stable")

    named = {name: columns[0] for name, columns in found.items()}
    missing = [name for name in PRICES if name not in named]
    if "close" in missing:
        named = name_by_behaviour(parse_numbers(cells[cells.index.notna()].tail(5000))) | named
    elif missing:
        raise UsageError(f"no {missing[0]} prices, so no honest fill")
    elif has_several_symbols(headings, named):
        raise UsageError("has several columns of open prices: give each symbol a file of its own")
    for name in features:
        if headings.count(name) != 1:
            raise UsageError(f"--features {name} must head one of the columns {headings}")
        named[EXTRA + name] = headings.index(name)
    numbers = parse_numbers(DataFrame({name: cells[i] for name, i in named.items()}))
    for name in features:
        if not numbers[EXTRA + name].count():  # as with formulas that Excel has never worked out
            raise UsageError(f"{name} must hold numbers, and is empty")
    return numbers


def has_several_symbols(headings: list[str], named: dict[str, int]) -> bool:
    """Whether the prices' headings repeat, or each spans more columns, as merged cells do."""
    is_blank = np.array([*headings, "the end"]) == ""
    is_merged = all(is_blank[named[name] + 1] for name in PRICES)
    return is_merged or headings.count(headings[named["open"]]) > 1


def without_notes(cells: DataFrame) -> DataFrame:
    """Drop rows such as a footer, which have no digit in their first or their middle cell."""
    if cells.empty:
        raise UsageError(NO_CANDLES)
    middle = cells.shape[1] // 2
    if cells[middle].dtype.kind != "O":  # a column of numbers or times holds no notes
        return cells
    text = cells[0].map(str) + cells[middle].map(str)
    return cells[text.str.contains(r"\d")].infer_objects()


def name_by_behaviour(table: DataFrame) -> dict[str, int]:
    """Which column is which, from the one run of four that behaves as a candle's prices do."""
    table = table.loc[:, table.min() >= 0]
    fits = []
    for end in range(len(PRICES), table.shape[1] + 1):
        order = price_order(table.iloc[:, end - len(PRICES) : end].dropna())
        if order:
            rest = table.columns[end:]
            names = PRICES + AFTER_PRICES.get(len(rest), [])
            fits.append(dict(zip(names, [*order, *rest], strict=False)))
    if len(fits) == 1:
        rises = np.sign(table.diff())
        # Another column that nearly always moves with the close may be an adjusted close.
        moves_with_close = rises.eq(rises[fits[0]["close"]], axis=0).mean() > 0.95
        if moves_with_close.sum() <= 1:
            return fits[0]
    raise UsageError("it is unclear which price is which: head them open, high, low, close")


def price_order(four: DataFrame) -> list[int]:
    """These columns as open, high, low and close, or nothing if they do not behave so."""
    low, first, last, high = four.sum().sort_values().index
    in_order = four.max(axis=1).eq(four[high]) & four.min(axis=1).eq(four[low])
    in_order &= four[high] < 2 * four[low]
    for opens, closes in (first, last), (last, first):
        gaps = abs(four[opens] - four[closes].shift()).sum()
        gaps_if_swapped = abs(four[closes] - four[opens].shift()).sum()
        # An open is clearly nearer to the close before it than a close is to the open before it.
        if in_order.mean() > 0.8 and gaps < 0.8 * gaps_if_swapped:
            return [opens, high, low, closes]
    return []


def parse_numbers(cells: DataFrame) -> DataFrame:
    """Such as 67211.9, "$67,211.90", "67.211,9" and "65.59K"; NaN where there is none."""
    sample = cells.iloc[:: len(cells) // SAMPLE + 1].to_numpy(object).ravel()
    point = decimal_mark([cell for cell in sample if isinstance(cell, str)])
    return cells.apply(parse_column, point=point).replace([np.inf, -np.inf], np.nan)


def decimal_mark(texts: list[str]) -> str:
    """The point or the comma: whichever makes more of these texts well-formed numbers."""
    digits = [re.sub(r"[^\d.,]", "", text) for text in texts]
    votes = {}
    for point, group in ".,", ",.":
        form = rf"(\d+|[1-9]\d?\d?(,\d\d)*([{group}]\d\d\d)+)([{point}]\d+)?"  # India's too
        votes[point] = sum(bool(re.fullmatch(form, text)) for text in digits)
    unclear = re.search(r"\d+,\d+", " ".join(digits))
    if unclear and votes["."] == votes[","]:
        raise UsageError(f"is the comma in {unclear[0]} a decimal mark? Save it with points")
    return "," if votes[","] > votes["."] else "."


def parse_column(cells: Series, point: str) -> Series:
    """One column as floats. A cell that is a number already stays as it is."""
    if cells.dtype.kind in "mM":  # times
        return Series(np.nan, cells.index)
    if point == "." or cells.dtype.kind != "O":
        with suppress(ValueError, TypeError):  # plain numbers are quick
            return cells.astype(float)
    is_text = cells.map(type).eq(str)
    text = cells.where(is_text, "").astype(str).str.normalize("NFKC")
    is_filled = ~text.str.fullmatch(BLANK)
    group = "," if point == "." else "."
    thousands = rf"\{group}(?=(\d\d,)*\d{{3}}(\D|$))"
    # A group mark anywhere else becomes "?", which spoils the number.
    for sign, plain in (SIGNS | {thousands: "", rf"\{group}": "?", rf"\{point}": "."}).items():
        text = text.str.replace(sign, plain, case=False, regex=True)
    numbers = pd.to_numeric(text.astype(object).where(is_text, cells), errors="coerce").astype(
        float
    )
    if EXTRA in str(cells.name) and numbers[is_filled].isna().any():
        raise UsageError(f"{cells.name} must hold numbers, and no words")
    return numbers


def choose_times(cells: DataFrame) -> DatetimeIndex:
    """Each bar's open, from the column that tells most bars apart: Excel may have ruined one."""
    columns = [cells[i] for i in cells]
    clocks = [column for column in columns if is_clock(column)]
    if clocks:  # a date and a time of day may be in two columns
        clock = " " + clocks[0].astype(str)
        joined = [day.astype(str).str.strip() + clock for day in columns if day is not clocks[0]]
        columns = joined + columns
    times = max(map(parse_times, columns), key=Series.nunique)
    if times.count() <= MOST * len(times):
        examples = columns[0][times.isna()].head(1).tolist()
        raise UsageError(f"cannot read times {examples}: write them as 2024-03-17 08:00")
    return DatetimeIndex(own_dates(opening_times(times)), name="time").as_unit("us")


def is_clock(column: Series) -> bool:
    """Whether it holds times of day, as 8:30 or 083000. A ticker of six digits never changes."""
    text = column.head(SAMPLE).astype(str).str.strip()
    pattern = r"\d\d?:\d\d|\d{6}$" if text.nunique() > 1 else r"\d\d?:\d\d"
    return text.str.match(pattern, na=False).mean() > MOST


def opening_times(times: Series) -> Series:
    """A stamp such as 23:59:59, or 23:59 on a long bar, is the bar's end. Move it to the open."""
    bar = times.drop_duplicates().sort_values().diff().median()
    is_end = (times.dt.second == 59) | ((times.dt.minute == 59) & (bar >= DAY / 24))  # an hour
    if is_end.mean() > MOST and bar > Timedelta(0):
        return times.dt.floor("min") + Timedelta(minutes=1) - bar
    return times


def own_dates(times: Series) -> Series:
    """East of Greenwich, Monday's daily bar opens on Sunday in UTC. Give it its own date."""
    is_late = (times.dt.hour > 10) & (times.dt.minute % 15 == 0)  # as midnight in such a zone is
    dates = times.dt.ceil("D")
    days = times.dt.day_of_week[is_late]
    is_daily = dates.nunique() > MOST * len(times)
    opens_on_sundays = (days == SUNDAY).sum() > (days == FRIDAY).sum() / 2
    if is_daily and opens_on_sundays:
        return times.mask(is_late, dates)
    return times


def parse_times(cells: Series) -> Series:
    """UTC times from dates, epochs or text, and NaT where a cell holds none."""
    if cells.dtype.kind == "M":
        return pd.to_datetime(cells, utc=True)
    text = cells.astype(str).fillna("").str.strip()
    numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce")
    is_compact_date = text.head(SAMPLE).str.match(r"20\d\d[01]").all()  # such as 202403170800
    if (numbers > EPOCHS[0]).mean() > 0.5 and not is_compact_date:
        return parse_epochs(numbers)
    text = year_first(text).str.replace(r"(GMT|UTC)(?=[+-])|\(.*\)|\.0$", "", regex=True)
    has_year = text.str.contains(r"\b(?:19|20)\d\d|\d\W?[A-Za-z]{3}\W?\d")
    times = pd.to_datetime(text.where(has_year), format="mixed", utc=True, errors="coerce")
    return times.where(times.dt.year.between(1900, 2200))


def parse_epochs(numbers: Series) -> Series:
    """From seconds since 1970, or milliseconds, microseconds or nanoseconds, even mixed."""
    seconds = numbers / 1000.0 ** np.digitize(numbers, [1e11, 1e14, 1e17])  # by their size
    # A spreadsheet rounds them to such as 1.78019E+12, which is seldom a whole minute.
    is_ruined = ((seconds % 1000 == 0) & (seconds % 60 != 0)).mean() > 0.05
    seconds = seconds.where(seconds.between(*EPOCHS) & ~is_ruined)
    return pd.to_datetime((1000 * seconds).round(), unit="ms", utc=True)  # to the millisecond


def year_first(text: Series) -> Series:
    """Rewrite 17/03/24 or 03/17/2024 as 2024-03-17, if the whole column shows which is meant."""
    parts = text.str.extract(DAY_AND_MONTH).dropna().astype(int)
    if parts.empty:
        return text
    day_first, day_second = parts[[0, 1]].max() > MONTHS
    changes = (parts.diff() != 0).sum()
    may_be_year_first = parts[2].max() < 100 and changes[2] > changes[0]  # as in 24/03/17
    is_mixed = text.str.match(r"\d{4}-").any()  # Excel converts only those that it can misread
    if day_first == day_second or may_be_year_first or is_mixed:
        example = text[parts.index].iloc[0]
        raise UsageError(f"is the day first in {example}? Write dates as 2024-03-17")
    text = text.str.replace(DAY_AND_MONTH, r"\3-\2-\1" if day_first else r"\3-\1-\2", regex=True)
    return text.replace([r"^(?=[6-9]\d-)", r"^(?=[0-5]\d-)"], ["19", "20"], regex=True)


# ---- Repairs ----

ROUNDING = 0.001  # the share by which an open or close may innocently lie outside its range
FAR_OUTSIDE = 0.1  # past this, the row is dropped in place of widening its range
# The most that an opening gap may correlate with the last move. A bid-ask spread gives up to 0.5.
LARGEST_BOUNCE = 0.6
BAD_TICK = 0.05  # the least by which one is off, in log price
BAD_RANGES = 4.5  # and in usual ranges of a bar
SPLIT_JUMP = math.log(1.4)  # the smallest usual split is 3 for 2


def repair(rows: DataFrame, splits: Sequence[str] = (), dates: slice = slice(None)) -> DataFrame:
    """Adjust the prices, drop the bad rows, and say what was done. Refuse what cannot be traded."""
    empty = [name for name in rows if name not in PRICES and not rows[name].count()]
    rows = adjust(rows.drop(columns=empty), splits)
    untimed = rows.index.isna()
    rows = rows[~untimed].loc[dates]
    sound, widened = sound_bars(rows)
    unique = one_for_each_time(sound)
    refuse_made_up(unique)
    real = unique[~copied(unique)]
    bars = real[~bad_ticks(real)]
    refuse_jumps(bars, splits)
    refuse_interpolated(bars)

    unsound = untimed.sum() + len(rows) - len(sound)
    repairs = {
        "bars adjusted": bars.adjusted.sum(),
        "bad rows dropped": unsound + len(real) - len(bars),
        "repeated times dropped": len(sound) - len(unique),
        "copied bars dropped": len(unique) - len(real),
        "highs or lows widened": widened,
    }
    done = [f"{count:,} {what}" for what, count in repairs.items() if count]
    if done:
        say("Repairs:", ", ".join(done), file=sys.stderr)
    others = [name for name in bars if name in COLUMNS[5:] or EXTRA in name]
    return bars.reindex(columns=[*PRICES, "volume", *others])


def one_for_each_time(bars: DataFrame) -> DataFrame:
    """Keep the last row of each time. Many repeats that differ are not one asset's."""
    repeated = bars.index.duplicated(keep="last")
    differing = repeated.sum() - bars[PRICES].reset_index().duplicated().sum()
    if differing > 2 + 0.1 * len(bars):  # a tenth of them, and two in a short file
        raise UsageError("different bars share a time: give each symbol a file of its own")
    return bars[~repeated]


def usual_range(bars: DataFrame) -> Series:
    """The log of high over low, for one of the wider bars among the forty around each."""
    return np.log(bars.high / bars.low).rolling(41, 1, center=True).quantile(0.85)


def adjust(rows: DataFrame, splits: Sequence[str]) -> DataFrame:
    """Scale prices for splits and dividends, by the adjusted close and by --split.

    It adds the columns "adjusted", true where a row was scaled, and "row_above", its last close.
    """
    adjusted_close = rows.get("adjusted", rows.close)
    if ((np.fmin(rows.low, adjusted_close) < 0) & (rows.high > rows.low)).any():
        cause = "some prices are below zero, as adjusting by subtraction leaves them"
        raise UsageError(f"{cause}, which distorts the rest: export prices adjusted by ratio")
    factor = adjusted_close / rows.close
    factor = factor.where(factor.between(0, np.inf, "neither")).ffill().bfill().fillna(1)
    # A true factor changes on few days.
    move = abs(rows.close.ffill().pct_change())
    wanders = abs(factor.pct_change()) > 1e-6 + move / 2  # 1e-6 is for rounding
    if wanders.mean() > 0.5:
        raise UsageError("its adjusted close does not move with its close: rename it")
    for split in splits:
        day, shares = split.split("=")
        factor[rows.index < day] /= float(shares)
    scaled = rows.filter(regex="^(open|high|low|close|[a-z_]*quote_volume)$")
    rows = rows.assign(**{name: column * factor.to_numpy() for name, column in scaled.items()})
    return rows.assign(adjusted=factor != 1, row_above=rows.close.where(rows.close > 0).shift())


def sound_bars(rows: DataFrame) -> tuple[DataFrame, int]:
    """The rows with four prices that fit together, and how many had their range widened."""
    has_numbers = rows[PRICES].notna()
    partly_read = has_numbers.any(axis=1) & ~has_numbers.all(axis=1)
    rows = rows[(rows[PRICES] > 0).all(axis=1)]
    top = np.maximum(rows.open, rows.close)
    bottom = np.minimum(rows.open, rows.close)
    outside = np.maximum(top / rows.high, rows.low / bottom) - 1
    often_outside = (outside > ROUNDING).mean() > 0.2  # a fifth of the rows is no accident
    if often_outside or partly_read.sum() > len(rows):
        raise UsageError("its prices are often no numbers, or lie outside low and high")
    bars = rows.assign(high=np.fmax(rows.high, top), low=np.fmin(rows.low, bottom))
    return bars[outside < FAR_OUTSIDE], outside.between(0, FAR_OUTSIDE, "neither").sum()


def refuse_made_up(bars: DataFrame) -> None:
    """Heikin-Ashi opens are the middle of the last body, and Renko's bodies are all one size."""
    last = bars.shift()
    body = abs(bars.close - bars.open)
    middle = (last.open + last.close) / 2
    is_averaged = abs(bars.open - middle) < abs(bars.open - last.close) / 4  # much nearer
    is_brick = (body > 0.99 * body.max()) & (bars.close != last.close)  # allowing for rounding
    share = max(is_averaged[body > 0].mean(), is_brick.mean())
    if len(bars) > 9 and share > 0.6:  # a few bars may look so by chance
        raise UsageError("Heikin-Ashi or Renko prices cannot be traded: export plain candles")


def copied(bars: DataFrame) -> Series:
    """Bars that repeat the one before, as when pandas' ffill has padded out the weekends."""
    # A flat repeat is a bar with no trade, which `has_trades` looks after.
    repeats = (bars[PRICES].diff() == 0).all(axis=1) & (bars.high > bars.low)
    # If most prices are coarsely rounded, bars repeat by chance, so the volume must repeat too.
    if repeats.any() and tick_size(bars).notna().mean() > 0.5:
        volume = bars.reindex(columns=COLUMNS).volume
        repeats &= (volume > 0) & (volume.diff() == 0)
    return repeats


def refuse_interpolated(bars: DataFrame) -> None:
    """An interpolated bar's open follows from the bar before, so trading it would be a sure win."""
    last_moves = {"body": bars.close - bars.open, "change": bars.close.diff()}
    moves = DataFrame(last_moves).shift().assign(gap=bars.open - bars.close.shift())
    # Test each day of the week alone, or the five real days would dilute the two made-up ones.
    for _, rows in moves.groupby(bars.index.day_of_week):
        with_gap = rows.corr("spearman")["gap"]
        correlation = abs(with_gap[["body", "change"]]).max()
        if correlation > LARGEST_BOUNCE + 2 / math.sqrt(len(rows)):  # by two standard errors
            cause = "its opens follow from the bars before them, as when weekends are interpolated"
            raise UsageError(f"{cause}: export only the bars that were traded")


def bad_ticks(bars: DataFrame) -> Series:
    """Bars whose open or close is far from neighbours that agree with each other."""
    log = np.log(bars[PRICES])
    far = np.maximum(BAD_TICK, BAD_RANGES * usual_range(bars))
    is_bad = Series(False, bars.index)
    for back, on in (1, 1), (1, 2), (2, 1):  # one tick may spoil two bars
        before = log.close.shift(back)
        after = log.open.shift(-on)
        away = np.fmax(abs(log.open - before), abs(log.close - before))
        comes_back = abs(after - before) < away / 4  # three quarters of the way
        is_bad |= (away > far) & comes_back
    return is_bad


def refuse_jumps(bars: DataFrame, splits: Sequence[str]) -> None:
    """An open far from the last close may be a split, which only the user can tell."""
    if bars.adjusted.any() and not splits:  # the file has already allowed for its splits
        return
    days = Series(bars.index, bars.index).diff() / DAY
    # Over a gap longer than a holiday, the price may drift as a random walk does.
    missing_bars = abs(days / days.median() - 1).where(days > 5, 0)
    fall = bars.close.shift() / bars.open
    # A row that was dropped may explain the jump.
    jump = abs(np.log(fall)).clip(upper=abs(np.log(bars.row_above / bars.open)))
    falls = fall[jump > SPLIT_JUMP + usual_range(bars) * np.sqrt(missing_bars)]
    asks = {f"{day:%F}=N": f"{x:.3g}" for day, x in falls.items() if f"{day:%F}=1" not in splits}
    if asks:
        flag = " ".join(["--split", *splits, *asks])
        cause = f"the price falls {', '.join(asks.values())}-fold at an open"
        raise UsageError(f"{cause}: use {flag} if a share became N; 1 is a true move")


def resample(candles: DataFrame, length: Timedelta) -> DataFrame:
    """Join bars into longer ones. Weeks start on Monday, and an unfinished last bar is left out."""
    given = candles.index.diff().median()
    if length % given:
        raise UsageError(f"--interval must be a multiple of the file's bars, of {given}")
    monday = Timestamp("1970-01-05", tz="UTC")
    groups = candles.groupby(candles.index - (candles.index - monday) % length)
    sums = groups[candles.filter(regex="^[a-z_]*(volume|count)$").columns].sum(min_count=1)
    ends = {"open": groups.open.first(), "high": groups.high.max(), "low": groups.low.min()}
    bars = groups.last().assign(**ends, **sums)
    sizes = groups.size()
    return bars[:-1] if sizes.iloc[-1] < sizes.median() else bars


# ---- Candles from Binance, or made up ----

INTERVALS = "1s 1m 3m 5m 15m 30m 1h 2h 4h 6h 8h 12h 1d 3d 1w"  # all that Binance has
PAGE = 1000  # bars in a reply
TIMEOUT = 15  # seconds; Binance allows itself 10 for a reply
WAITS = [1, 2, 4, 8, 16]  # seconds before each new try
LONGEST_WAIT = 60  # that a Retry-After may ask for
MILLISECOND = Timedelta(milliseconds=1)


def fetch_page(query: str) -> DataFrame:
    """The closed bars of one request. A fault that may pass is tried again."""
    host = os.environ.get("BINANCE_API_URL") or "https://data-api.binance.vision"
    waits = iter(WAITS)
    while True:
        try:
            with urlopen(f"{host}/api/v3/klines?{query}&limit={PAGE}", timeout=TIMEOUT) as reply:
                rows = [row[: len(HEADINGS)] for row in json.load(reply)]
            page = DataFrame(rows, columns=["time", *COLUMNS]).astype(float)
            page.index = pd.to_datetime(page.pop("time").astype("int64"), unit="ms", utc=True)
            return page[page.close_time < time.time() * 1000]  # in ms; the last is still forming
        except Exception as error:  # refused, slow, cut short, or not candles
            time.sleep(wait_after(error, next(waits, math.inf)))


def wait_after(error: Exception, wait: float) -> float:
    """The seconds until the next try. It raises ConnectionError if none is worth making."""
    if isinstance(error, HTTPError):
        if error.code == HTTPStatus.UNAVAILABLE_FOR_LEGAL_REASONS:
            cause = "Binance does not serve this country (451)"
            raise ConnectionError(f"{cause}: set BINANCE_API_URL to a host that does")
        asked = error.headers.get("Retry-After", "")
        wait = max(wait, int(asked) if asked.isdecimal() else 0)
        is_busy = error.code == HTTPStatus.TOO_MANY_REQUESTS
        may_pass = is_busy or error.code >= HTTPStatus.INTERNAL_SERVER_ERROR
    else:
        may_pass = not isinstance(error, URLError)  # which means that there is no connection
    if not may_pass or wait > LONGEST_WAIT:
        raise ConnectionError(error)
    return wait


def read_cache(paths: list[Path]) -> DataFrame:
    """The bars of these cache files. A damaged one is named, and counts as empty."""
    pages = [simulate_candles(0).reindex(columns=COLUMNS)]
    for path in paths:
        try:
            page = pd.read_csv(path, index_col="time")[COLUMNS].astype(float).dropna()
            pages.append(page.set_axis(pd.to_datetime(page.index, format="ISO8601", utc=True)))
        except (ValueError, KeyError):
            say(f"The cache file {path} is damaged, and is not used.", file=sys.stderr)
    return join_pages(pages)


def join_pages(pages: list[DataFrame]) -> DataFrame:
    """In order of time, with one row for each."""
    return pd.concat(pages).groupby(level=0).last().rename_axis("time")


def missing_pages(known: DatetimeIndex, bar: Timedelta, dates: slice) -> list[int]:
    """The end, in ms since 1970, of each page that the cache does not fill, newest first."""
    first = pd.Period(dates.start or "1970").start_time.tz_localize("UTC")
    last = min(pd.Period(dates.stop or "2200").end_time.tz_localize("UTC"), Timestamp.now("UTC"))
    if dates.start:
        within(MAX_BARS, (last - first) // bar, "bars")
    step = PAGE * (bar // MILLISECOND)
    ends = range(milliseconds(last), milliseconds(first) - 1, -step)[: MAX_BARS // PAGE]
    times = known.as_unit("ms").asi8
    return [end for end in ends if np.ptp(times.searchsorted([end - step, end], "right")) < PAGE]


def milliseconds(when: Timestamp) -> int:
    """Since 1970, as Binance counts."""
    return (when - Timestamp(0, tz="UTC")) // MILLISECOND


def download(symbol: str, interval: str, dates: slice) -> DataFrame:
    """Fill the cache, and return its bars for these dates. Offline, the cache alone serves."""
    if interval not in INTERVALS.split():
        raise UsageError(f"Binance has no --interval {interval}: choose from {INTERVALS}")
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "onefile-rl")
    whole = read_cache(sorted(home.glob(f"{symbol}-{interval}.*csv")))
    ends = missing_pages(whole.index, bar_length(interval), dates)
    pages = []
    try:
        for end in progress_bar(ends, symbol, delay=2, leave=False):
            pages.append(fetch_page(f"symbol={symbol}&interval={interval}&endTime={end}"))
            if pages[-1].empty:  # it was not yet listed
                break
    except ConnectionError as error:
        if pages:  # training now would leave history out
            cause = f"the download of {symbol} broke off ({error})"
            raise UsageError(f"{cause}: what came is cached, so run this again") from error
        say(f"Cannot download {symbol}: {error}. Trying the cache.", file=sys.stderr)
    finally:
        cached = len(whole)
        whole = join_pages([whole, *pages])
        if len(whole) > cached:
            home.mkdir(parents=True, exist_ok=True)
            draft = home / f"{os.getpid()}.partial"  # several runs may download at once
            whole.to_csv(draft)
            draft.replace(home / f"{symbol}-{interval}.csv")
    return whole.loc[dates].tail(MAX_BARS)


def bar_length(interval: str) -> Timedelta:
    """From such as 4h or 1d. Pandas wants days and weeks in capitals."""
    return Timedelta(interval.replace("d", "D").replace("w", "W"))


def simulate_candles(bars: int) -> DataFrame:
    """A daily random walk, always the same one."""
    move, above, below, busy = np.random.default_rng(0).normal(size=(bars, 4)).T
    price = 1000 * np.exp(np.cumsum(np.append(0, 0.001 + 0.03 * move)))  # 3% a day, and rising
    candles = DataFrame({"open": price[:-1], "close": price[1:]})
    high = candles.max(axis=1) * np.exp(0.01 * abs(above))  # wicks of about 1%
    low = candles.min(axis=1) * np.exp(-0.01 * abs(below))
    candles = candles.assign(high=high, low=low, volume=1000 * np.exp(0.3 * busy))  # any will do
    times = pd.date_range("2010-01-01", periods=bars, tz="UTC", name="time")
    return candles[[*PRICES, "volume"]].set_axis(times)


# ---- Flags, and the markets that they name ----


class Gather(argparse.Action):
    """A list, to which a repeated flag adds. What is typed replaces a default or a saved list."""

    def __call__(
        self, parser: object, args: Namespace, values: object, flag: object = None
    ) -> None:
        """Argparse calls this each time that it meets the flag."""
        earlier = getattr(args, self.dest)
        if earlier is None or earlier is self.default:
            earlier = []
        setattr(args, self.dest, list(dict.fromkeys(earlier + values)))


def spelt(pattern: str, parse: Callable[[str], object] = str) -> Callable[[str], str]:
    """An argparse type for text that must match a pattern."""

    def spelling(text: str) -> str:
        """Argparse quotes this function's name if `parse` fails."""
        if re.fullmatch(pattern, text):
            return str(parse(text))
        raise argparse.ArgumentTypeError(f"write {text} as --help shows")

    return spelling


SYMBOL = spelt("[A-Za-z0-9]+", str.upper)
INTERVAL = spelt(r"[1-9]\d?[smhdw]")
DATE = spelt(r"(19|2[01])\d\d(-[\d :T-]+)?", pd.Period)
SPLIT = spelt(r"(.+:)?\d{4}-\d\d-\d\d=[0.]*[1-9][\d.]*")  # its file's or symbol's name may lead


def read_flags(parser: argparse.ArgumentParser, argv: list[str] | None) -> Namespace:
    """Parse, and settle what the flags mean together with a saved run's."""
    args = parse_run(parser, argv, lambda x: Path((x.data or x.symbol or ["BTC"])[0]).stem[:40])
    typed = parser.parse_args(argv, Namespace(symbol=None, data=None, end=None, start=None))
    args.predict = any(
        word.startswith("--predict") for word in (sys.argv if argv is None else argv)
    )
    if typed.symbol and typed.data:
        parser.error("give --data or --symbol, not both")
    if typed.symbol:  # in place of the run's files
        args.data = None
    if args.evaluate:  # a typed --start is where the test starts, since inputs need earlier bars
        args.since = typed.start
        args.start = parser.get_default("start")
        args.end = typed.end
        args.data_is_typed = bool(typed.data)
    if args.features and not args.data:
        parser.error("--features needs --data")
    if args.resume and args.epochs < parser.get_default("epochs"):
        parser.error("the --epochs of a resume can only rise")
    return args


def get_candles(args: Namespace) -> dict[str, DataFrame]:
    """Each asset's candles, by a name to show."""
    dates = slice(args.start, args.end)
    assets = {}
    if args.data:
        for path, splits in zip(args.data, splits_of(args.data, args.split), strict=True):
            candles = load_candles(path, args.features, splits, dates)
            if args.interval and len(candles) > 1:
                candles = resample(candles, bar_length(args.interval))
            assets[shown_name(path, args.data)] = candles
        return assets

    # Only the bare default command may fall back on a made-up market.
    is_specific = args.symbol or args.interval or args.start or args.end or args.evaluate
    if args.smoke and not is_specific:
        return {SIMULATED: simulate_candles(600)}
    symbols = args.symbol or ["BTCUSDT"]
    interval = args.interval or "1d"
    for symbol, splits in zip(symbols, splits_of(symbols, args.split), strict=True):
        candles = download(symbol, interval, dates)
        if candles.empty and is_specific:
            raise UsageError(f"no such candles of {symbol}: try later, or use --data")
        if candles.empty:
            return {SIMULATED: simulate_candles(2400)}
        assets[f"{symbol} {interval}, from Binance"] = repair(candles, splits)
    return assets


def splits_of(sources: list[str], splits: list[str]) -> list[list[str]]:
    """Each file's or symbol's own splits. With several, a split must name one."""
    own: list[list[str]] = [[] for _ in sources]
    for split in splits:
        name, _, rest = split.rpartition(":")
        owners = [i for i, source in enumerate(sources) if not name or Path(source).match(name)]
        if len(owners) != 1:
            example = f"{Path(sources[0]).name}:{rest}"
            raise UsageError(f"--split {split} must name one of the assets, as in {example}")
        own[owners[0]].append(rest)
    return own


def shown_name(path: str, paths: list[str]) -> str:
    """Enough of a path to tell it from the others, as text that any table or picture can hold."""
    shared = os.path.commonpath([os.path.dirname(os.path.abspath(each)) for each in paths])
    name = os.fsencode(os.path.relpath(path, shared)).decode(errors="replace")
    return re.sub(r"^(?=[=+@\s-])", "./", name)  # or a spreadsheet would take it for a formula


def make_markets(args: Namespace, assets: dict[str, DataFrame]) -> list[Market]:
    """A market for each asset, all with the same inputs. It prints what each holds."""
    markets = []
    for name, candles in assets.items():
        times = candles.index
        if len(times) < MIN_TEST_BARS:
            raise UsageError(f"{name} is too short: it has {len(times)} bars")
        market = Market(candles, name, args.fee, args.slippage, args.short, args.borrow_rate)
        span = f"{times[0]:%F} to {times[-1]:%F}, longest gap {times.diff().max() - market.bar}"
        about = f"{len(times):,} bars of {market.bar}, {span}"
        about = about.replace(" 00:00:00", "").replace(" of 0 days", " of")  # from a Timedelta
        say(f"{name}: {about}; inputs", ", ".join(market.features))
        markets.append(market)
        if not same_length(market.bar, markets[0].bar):
            raise UsageError("the assets' bars differ in length: join them with --interval")
    # Bars that overlap would each count as a bar of the sum, and flatter its Sharpe ratio.
    overlaps = calendar(markets).diff() < 0.9 * markets[0].bar
    if len(markets) > 1 and overlaps.mean() > 0.01:  # more than a stray stamp
        cause = "the assets' bars start at different times"
        raise UsageError(f"{cause}: align them, as with --interval 1d")
    names = list(dict.fromkeys(name for market in markets for name in market.features))
    for market in markets:
        market.features = market.features.reindex(columns=names)
    return markets


def same_length(bar: Timedelta, other: Timedelta) -> bool:
    """Within a tenth, since months differ."""
    return math.isclose(bar / other, 1, rel_tol=0.1)


def require_test_bars(markets: list[Market], start: Timestamp) -> None:
    """Refuse an asset with too few bars from this time on."""
    for market in markets:
        if np.sum(market.candles.index[1:] >= start) < MIN_TEST_BARS:
            cause = f"a backtest needs {MIN_TEST_BARS} bars from {start:%F} on"
            raise UsageError(f"{cause}, and {market.name} lacks them: give other candles")


class StoredCandles:
    """The checkpoint's copy of each asset's candles, so that a resume sees the same bars."""

    def __init__(self, assets: dict[str, DataFrame]) -> None:
        self.assets = assets

    def state_dict(self) -> Saved:
        """As tensors, whose first column is the time in microseconds."""
        saved = {}
        for name, candles in self.assets.items():
            rows = np.column_stack([candles.index.as_unit("us").asi8, candles])
            saved[name] = {"names": ["time", *candles], "rows": torch.from_numpy(rows)}
        return saved

    def load_state_dict(self, saved: Saved) -> None:
        """Take back what `state_dict` gave."""
        for name, table in saved.items():
            candles = DataFrame(table["rows"].numpy(), columns=table["names"])
            candles.index = pd.to_datetime(candles.pop("time").astype("int64"), unit="us", utc=True)
            self.assets[name] = candles


def training_markets(args: Namespace) -> tuple[list[Market], StoredCandles]:
    """The markets of a new run, or those that a resumed one began with."""
    stored = StoredCandles({} if args.resume else get_candles(args))
    if args.resume:
        stored.load_state_dict(load_file(args.folder / "checkpoint.pt")["parts"]["candles"])
    markets = make_markets(args, stored.assets)
    bars = len(calendar(markets))
    needed = max(MIN_BARS, 2 * MIN_TEST_BARS * args.folds)
    if bars < needed:
        raise UsageError(f"{markets[0].name} is too short: it has {bars:,} bars of {needed:,}")
    require_test_bars(markets, fold_edges(markets, args.folds)[0])
    return markets, stored


# ---- A saved policy ----

DESCRIBED = ["features", "suspects", "until", "bar", "simulated", "rises"]  # see `describe`
KEPT_RISES = 200  # of each asset's last training bars, by which its file is known again
OTHER_ASSET = 0.05  # more of those go the other way in another asset, even a close kin


def probe_features(headings: list[str]) -> Array:
    """The last rows of `make_features` for fixed candles."""
    names = COLUMNS + [EXTRA + name for name in headings]
    noise = np.random.RandomState(0).lognormal(0, 0.1, (500, len(names)))
    return make_features(DataFrame(noise, simulate_candles(500).index, names)).tail(7).to_numpy()


def rises(market: Market) -> Series:
    """Whether each bar closed above its open, by its time in ms. No split or dividend alters it."""
    return Series(market.close > market.open, market.candles.index.as_unit("ms").asi8)


def describe(markets: list[Market], suspects: list[str]) -> Saved:
    """What policy.pt says of the bars that its agent learnt from."""
    return {
        "features": list(markets[0].features),
        "suspects": suspects,
        "until": str(calendar(markets)[-1]),
        "bar": str(markets[0].bar),
        "simulated": markets[0].name == SIMULATED,
        "rises": [rises(market).tail(KEPT_RISES).to_dict() for market in markets],
    }


def saved_description(folder: Path) -> Saved:
    """That of a run which has finished once, so its policy stays usable while a resume goes on."""
    saved = load_if_whole(folder / "policy.pt")
    return {key: saved[key] for key in DESCRIBED if key in saved}


def load_agent(run_dir: str | Path) -> tuple[Agent, Saved]:
    """A run's last agent, and the rest of its policy.pt."""
    path = Path(run_dir, "policy.pt")
    saved = load_file(path)
    if "features" not in saved:
        raise UsageError(f"{run_dir} has not finished training: --resume it")
    agent = Agent(Namespace(**saved["settings"]), len(saved["features"]))
    return agent, restore({"policy": agent}, path)


def load_policy(run_dir: str | Path) -> Callable[[ArrayLike], int]:
    """A function from a row of `make_features`, with the position appended, to an action."""
    agent, saved = load_agent(run_dir)
    positions = agent.next_position[:, HOLD].tolist()

    def policy(obs: ArrayLike) -> int:
        """The greedy action."""
        *features, position = np.asarray(obs, np.float32)
        if len(features) != len(saved["features"]) or position not in positions:
            raise UsageError(f"give {saved['features']}, then a position of {positions}")
        return int(agent.act([features])[0, int(position)])

    return policy


def later_markets(args: Namespace, saved: Saved) -> list[Market]:
    """The markets for --evaluate or --predict, with the inputs that the saved agent expects."""
    args.short = saved["settings"]["short"]
    bar = Timedelta(saved["bar"])
    if saved["simulated"] and not (args.data or args.symbol):
        assets = {"Later bars": simulate_candles(3000)}
    else:
        assets = get_candles(args)
    if saved["simulated"]:
        assets = {f"{name}, by a model of a {SIMULATED}": each for name, each in assets.items()}
    if args.predict:
        assets = closed_bars(assets, args.data, bar)
    markets = make_markets(args, assets)
    for market in markets:
        if not same_length(market.bar, bar):
            raise UsageError(f"the model needs bars of {bar}: give those, or use --interval")
        market.features = market.features.reindex(columns=saved["features"])
        blank = market.features.columns[market.features.iloc[-1].isna()]
        if len(blank):
            say(f"The last bar of {market.name} lacks {', '.join(blank)}: training means stand in.")
    if args.data and not args.data_is_typed:
        refuse_other_files(markets, saved)
    return markets


def refuse_other_files(markets: list[Market], saved: Saved) -> None:
    """A run knows its files by name, and a name such as data.csv may now be another asset's."""
    for market, learnt in zip(markets, saved.get("rises", []), strict=False):
        then, now = Series(learnt).align(rises(market), join="inner")
        if (then != now).sum() > 1 + OTHER_ASSET * len(then):  # the last may have been forming
            cause = f"{market.name} has other prices than the model learnt from"
            raise UsageError(f"{cause}: name the file that you mean with --data")


def closed_bars(
    assets: dict[str, DataFrame], paths: list[str] | None, bar: Timedelta
) -> dict[str, DataFrame]:
    """Without any bar that is still forming, or was when its file was saved."""
    closed = {}
    for i, (name, candles) in enumerate(assets.items()):
        known = min(time.time(), os.path.getmtime(paths[i]) if paths else math.inf)
        closed[name] = candles[: Timestamp(known, unit="s", tz="UTC") - bar]
    return closed


def evaluate(args: Namespace) -> None:
    """Score the calls that --predict logged, and backtest on the bars after the training."""
    agent, saved = load_agent(args.folder)
    markets = later_markets(args, saved)
    folder = args.run_dir or args.folder / "evaluation"
    outputs = [*OWN_FILES, "results.json", "forward.json"]
    if args.run_dir and any((folder / name).exists() for name in outputs):
        raise UsageError(f"{folder} holds files that would be replaced: pick another")

    start = Timestamp(saved["until"]) + 0.6 * markets[0].bar  # safely inside its last bar
    if args.since:
        start = max(start, Timestamp(args.since, tz="UTC"))
    if (args.folder / CALLS).exists():
        report_calls(score_calls(args, markets), folder)
        if np.sum(calendar(markets) >= start) < MIN_TEST_BARS:  # too soon for a backtest
            return
    require_test_bars(markets, start)
    edges = [start, fold_edges(markets, 1)[-1]]
    accounts = [walk_forward([agent], market, edges) for market in markets]
    suspects = sorted({*saved["suspects"], *find_suspects(accounts)})
    report(judge(accounts, edges, suspects, args.seed), folder)


# ---- The forward test ----

GRACE = 1 / 24  # of a bar: a call this soon after an open still fills at it
POSITION_NAMES = ["in cash", "long", "short"]
CALL_COLUMNS = ["from_cash", "from_long", "from_short"]  # the action, for each position
ACTION_NAMES = ["buy", "hold", "sell", "short"]


def predict(args: Namespace) -> None:
    """Print each asset's action for the bar after its last closed one, and add it to the log."""
    agent, saved = load_agent(args.folder)
    if saved["simulated"]:
        raise UsageError(f"the model learnt on a {SIMULATED}: train on real candles")
    now = Timestamp(time.time(), unit="s", tz="UTC").floor("s")
    calls = []
    for market in later_markets(args, saved):
        last = market.candles.index[-1]
        has_passed = last + 2 * market.bar < now
        when = "has PASSED, unless the market was shut" if has_passed else "has begun"
        say(f"{market.name}, for the bar after that of {last:%F %H:%M} UTC, which {when}:")
        call = {"called_at": now, "asset": market.name, "last_bar": last, "close": market.close[-1]}
        (actions,) = agent.act(market.features.tail(1))
        for before, action in zip(POSITIONS, actions, strict=False):
            after = NEXT_POSITION[before, action]
            order = f"{'buy' if after > before else 'sell'}, to be {POSITION_NAMES[after]}"
            advice = "do nothing" if after == before else order
            say(f"  if you are {POSITION_NAMES[before]}: {advice}")
            call[CALL_COLUMNS[before]] = ACTION_NAMES[HOLD if after == before else action]
        calls.append(call)
    if saved["suspects"]:
        say(f"Do not trust it: {', '.join(saved['suspects'])} may know the future.")
    say("This is not advice, and no order was placed.")
    log = args.folder / CALLS
    DataFrame(calls).to_csv(log, mode="a", header=not log.exists(), index=False)


def read_calls(path: Path) -> DataFrame:
    """The log, with times as times and actions as numbers."""
    try:
        calls = pd.read_csv(path)
        for name in "called_at", "last_bar":
            calls[name] = pd.to_datetime(calls[name], format="ISO8601", utc=True)
        for name in calls.columns.intersection(CALL_COLUMNS):
            calls[name] = calls[name].map(ACTION_NAMES.index)
    except (ValueError, KeyError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error
    return calls


def calls_by_bar(calls: DataFrame, market: Market, candles: DataFrame) -> DataFrame:
    """The market's calls, by the bar at whose open each fills, among these closed `candles`.

    That is the first open after the call, give or take GRACE. So what a call knew cannot pay.
    """
    last = candles.index.get_indexer(calls.last_bar)
    scale = calls.close / market.close[last]
    is_ours = scale == 1  # even if the file has been renamed
    # Prices that have been adjusted since keep a steady scale. Those of another asset do not.
    has_our_name = (calls.asset == market.name) & (last >= 0)
    wanders = scale[has_our_name].pct_change().abs().median() > ROUNDING
    if not wanders:
        is_ours |= has_our_name
    bar = candles.index.searchsorted(calls.called_at - GRACE * market.bar)
    has_closed = (last >= 0) & (bar < len(candles))  # -1 is a time that the candles lack
    calls = calls.assign(bar=bar, is_late=bar > last + 1)[is_ours & has_closed]
    return calls.drop_duplicates("bar", keep="last").set_index("bar")


def score_calls(args: Namespace, markets: list[Market]) -> Saved:
    """Trade the logged calls. In a bar with no call, the position stays as it is."""
    calls = read_calls(args.folder / CALLS)
    assets = {market.name: market.candles for market in markets}
    closed = closed_bars(assets, args.data, markets[0].bar)
    results: Saved = {"logged_calls": len(calls), "scored_calls": 0, "late_calls": 0}
    ours = []
    holding = []
    for market in markets:
        filled = calls_by_bar(calls, market, closed[market.name])
        if len(filled):
            start = filled.index.min()
            bars = range(start, filled.index.max() + 1)
            actions = filled.filter(CALL_COLUMNS).reindex(bars, fill_value=HOLD).to_numpy()
            buys = np.full_like(actions, BUY)
            ours.append(open_account(market, start, market.obey(actions, start)))
            holding.append(open_account(market, start, market.obey(buys, start)))
            results["scored_calls"] += len(filled)
            results["late_calls"] += int(filled.is_late.sum())
    if ours:
        results["total_return"] = total_equity(ours).iloc[-1] / CASH - 1
        results["buy_and_hold"] = total_equity(holding).iloc[-1] / CASH - 1
        results["timing_p"] = timing_p(ours, np.random.default_rng(args.seed))
    return results


def report_calls(results: Saved, folder: Path) -> None:
    """Print and save the forward test."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(folder / "forward.json", results)
    text = "\nForward test: of {logged_calls} logged calls, {scored_calls} filled in a closed bar."
    if results["scored_calls"]:
        text += " {late_calls} of those came too late for their own bar, and filled in a later one."
        text += "\nThey earned {total_return:+.1%}, and holding {buy_and_hold:+.1%}."
        text += " Timing p is {timing_p:.3g}."
    say(text.format(**results))


# ---- Reports ----

LABELS = {"dqn": "DQN", "buy_and_hold": "Buy and hold", "kdj": "KDJ crossover", "random": "Random"}
FORMS = {
    "total_return": "{:+,.1%}".format,
    "cagr": "{:+,.1%}".format,
    "sharpe": "{:.2f}".format,
    "max_drawdown": "{:.1%}".format,
    "trades": "{:,.0f}".format,
    "exposure": "{:.0%}".format,
}
POINTS = 4000  # in a line of the picture; more would not show
# As shares of the picture. To work them out would take as long as to draw it.
MARGINS = {"left": 0.1, "right": 0.97, "bottom": 0.04, "top": 0.87, "hspace": 0.17}
LONGEST_SOURCE = 180  # characters, so that the title fits above the top margin
MOST_NAMED = 10  # assets in a legend: with more, the colours repeat
HUGE = 1e9  # a return past this would fill the screen


def ledger(account: Account) -> DataFrame:
    """A row for each bar, for backtest.csv."""
    prices = account.market.candles[["open", "close"]][account.start :]
    return prices.assign(position=account.held, equity=account.equity).reset_index()


def round_trips(account: Account) -> DataFrame:
    """A row for each long or short spell, for trades.csv. An open one is valued at its close."""
    market, start, held, equity = account
    times = [*equity.index.astype(str), None]
    prices = np.append(market.open[start:], market.close[-1])
    changes = np.flatnonzero(np.diff(held, prepend=0, append=0)).tolist()
    rows = []
    for first, end in itertools.pairwise(changes):
        side = held[first]
        if side:
            alone = side * (held[first : end + 1] == side)  # this spell, and then cash
            net = market.equity(start + first, alone)[-1] / CASH - 1
            gross = side * (prices[end] / prices[first] - 1)
            costs = gross - net if net > -1 else None
            entry_and_exit = times[first], times[end], prices[first], prices[end]
            rows.append([POSITION_NAMES[side], *entry_and_exit, costs, net])
    columns = ["side", "entry_time", "exit_time", "entry_price", "exit_price", "costs", "return"]
    return DataFrame(rows, columns=columns)


def for_all_assets(table: Callable[[Account], DataFrame], accounts: list[Account]) -> DataFrame:
    """Their tables, one below another. With several, a first column names the asset."""
    tables = {account.market.name: table(account) for account in accounts}
    whole = pd.concat(tables, names=["asset", None])
    return whole.reset_index("asset") if len(accounts) > 1 else whole


def as_label(text: str) -> str:
    """In a picture, a dollar sign would start a formula."""
    return text.replace("$", r"\$")


def thinned(series: Series) -> Series:
    """At most about POINTS of it."""
    return series.iloc[:: len(series) // POINTS + 1]


def draw_report(outcome: Outcome, path: Path) -> None:
    """Write the backtest's picture."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"axes.formatter.min_exponent": 9, "axes.xmargin": 0}):
        figure = Figure(figsize=(11, 8.5))  # in inches
        draw_panels(figure, outcome)
        figure.savefig(path)


def draw_panels(figure: Figure, outcome: Outcome) -> None:
    """Prices with positions, equity and drawdown, with a dotted line where each fold starts."""
    results = outcome.results
    panels = figure.subplots(3, sharex=True, height_ratios=[2, 2, 1], gridspec_kw=MARGINS)
    price, wealth, fall = panels
    source = textwrap.shorten(results["source"], LONGEST_SOURCE)
    title = as_label(f"{source}, on unseen bars\n{results['verdict']}")
    figure.suptitle(title, wrap=True, size=11, color="r" if results["suspect_inputs"] else "k")
    draw_prices(price, outcome.strategies["dqn"])

    for name, accounts in outcome.strategies.items():
        equity = total_equity(accounts)
        label = f"{LABELS.get(name, name)}: {results['strategies'][name]['total_return']:+,.0%}"
        width = 2 if name == "dqn" else 0.6
        wealth.semilogy(thinned(equity), label=label, lw=width)
        if name in ("dqn", "buy_and_hold"):
            fall.plot(thinned(drawdown(equity)), lw=width)
    # A baseline that loses over nine tenths must not squash the rest.
    lowest = min(total_equity(outcome.strategies["dqn"]).min(), CASH / 10)
    wealth.set(ylabel="Equity after costs", ylim=(max(wealth.get_ylim()[0], lowest), None))
    wealth.legend(loc=(0, 1), ncols=4, frameon=False)
    fall.set_ylabel("Drawdown")
    fall.yaxis.set_major_formatter("{x:.0%}")
    for axes, edge in itertools.product(figure.axes, outcome.edges[1:-1]):
        axes.axvline(edge, color="grey", ls=":")


def draw_prices(axes: Axes, accounts: list[Account]) -> None:
    """Each asset's closes, marked green while long and pink while short.

    With several assets, each is divided by its first close.
    """
    several = len(accounts) > 1
    axes.set_ylabel("Price (start = 1)" if several else "Price")
    lines = []
    for account in accounts:
        bars = thinned(ledger(account).set_index("time"))
        close = bars.close / bars.close.iloc[0] if several else bars.close
        label = " " + as_label(account.market.name)  # a leading underscore would hide it
        lines += axes.semilogy(close, lw=0.8, zorder=3, label=label)
        marks = axes.plot(close[bars.position > 0], "o", c="palegreen", label="Long")
        if account.market.short:
            marks += axes.plot(close[bars.position < 0], "o", c="pink", label="Short")
    named = lines if 1 < len(lines) <= MOST_NAMED else []
    axes.legend(handles=marks + named, loc=(0, 1), ncols=4, frameon=False, fontsize="small")


def figures_table(strategies: Saved) -> str:
    """A printed row for each strategy."""
    table = DataFrame(strategies).rename(columns=LABELS).T
    return table.mask(table > HUGE).to_string(formatters=FORMS, na_rep="huge")


def report(outcome: Outcome, folder: Path | None) -> None:
    """Print the backtest, and save it if there is a folder."""
    results = outcome.results
    accounts = outcome.strategies["dqn"]
    trips = for_all_assets(round_trips, accounts)
    win_rate = (trips["return"] > 0).mean() if len(trips) else None
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        for_all_assets(ledger, accounts).to_csv(folder / "backtest.csv", index=False)
        trips.to_csv(folder / "trades.csv", index=False)
        draw_report(outcome, folder / "report.png")
        more = {"round_trips": len(trips), "win_rate": win_rate}
        save_file(folder / "results.json", results | more)

    for asset, figures in results.get("assets", {}).items():
        say(f"\n{asset} alone\n{figures_table(figures)}")
    say("\n{source}: {test_bars:,} test bars from {test_start:.10}, after costs".format(**results))
    say(figures_table(results["strategies"]))
    for market, start, _, _ in accounts:
        slip = market.slip[start:].mean()
        if not math.isclose(slip, market.slippage, abs_tol=1e-6):
            say(
                f"The ticks or spread of {market.name} raise its slippage to {slip:.3%} on average."
            )
    say(f"Round trips: {len(trips):,}, of which {win_rate or 0:.0%} made money.")
    say(results["verdict"])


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
    """Train and backtest, or use a saved run."""
    gc.set_threshold(100_000)  # searching torch's many objects for garbage costs seconds
    args = parse_args(argv)
    torch.set_num_threads(1)  # more only slow down matrices this small
    torch.manual_seed(args.seed)
    if args.predict:
        predict(args)
    elif args.evaluate:
        evaluate(args)
    else:
        markets, stored = training_markets(args)
        with locked(args.folder):
            outcome = train(args, markets, stored)
            took_no_step = (args.folder / "results.json").exists()  # a resume of a finished run
            report(outcome, None if took_no_step else args.folder)
        say(f"Run folder: {args.folder}")


if __name__ == "__main__":
    main([] if IN_NOTEBOOK else None)
