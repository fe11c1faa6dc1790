# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.10", "pandas>=2.2.2", "openpyxl", "pyarrow",
#                 "charset-normalizer", "matplotlib", "filelock>=3.30", "tqdm"]
# ///
"""A DQN trades price candles, and a walk-forward test says whether it beat holding.

    python dqn_btc.py --epochs 100          # Binance's daily BTCUSDT
    python dqn_btc.py --data candles.csv --features sentiment --short
    python dqn_btc.py --predict runs/NAME   # its action for the next bar

Papers: DQN (Mnih et al. 2015), double targets (van Hasselt et al. 2016).
To change it, start at `make_features`, `Market.reward` or `update`.
"""

import argparse
import copy
import csv
import gc
import io
import itertools
import json
import linecache
import math
import os
import re
import shlex
import shutil
import signal
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO
from urllib.request import urlopen

import charset_normalizer
import numpy as np
import pandas as pd
import torch
from filelock import FileLock, Timeout
from matplotlib import rc_context
from matplotlib.figure import Figure
from numpy import ndarray as Array
from numpy.random import Generator
from pandas import DataFrame, Series
from pandas.io.common import get_handle
from torch import Tensor, nn
from tqdm import tqdm

BUY, HOLD, SELL, SHORT = range(4)
# [position, action]. A position is 0 in cash, 1 when long, and -1 when short.
NEXT_POSITION = np.array([[1, 0, 0, -1], [1, 1, 0, -1], [1, -1, 0, -1]])
PRICES = ["open", "high", "low", "close"]
EXTRA = "feature:"  # before the heading of a --features column
CASH, YEAR = 1000.0, pd.Timedelta(days=365)
EPISODE_BARS = 200


def parse_args(argv: list[str] | None = None) -> Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    flag, count, share = parser.add_argument, number(int, 1), number(float, 0, 1)
    cost, date = number(float, 0, 0.1), spelt(r"(19|2[01])\d\d(-[\d :T-]+)?", pd.Period)
    bar, split = spelt(r"[1-9]\d?[smhdw]"), spelt(r"\d{4}-\d\d-\d\d=[0.]*[1-9][\d.]*")
    flag("--data", type=os.path.abspath, help="CSV, JSON, Excel or Parquet")
    flag("--symbol", type=spelt("[A-Za-z0-9]+", str.upper), help="else BTCUSDT")
    flag("--interval", type=bar, help="as 15m or 4h; else 1d, or the file's")
    flag("--start", type=date, help="as 2020, 2020-03 or 2020-03-17")
    flag("--end", type=date, help="included")
    flag("--split", type=split, nargs="*", default=[], help="as 2022-03-30=10")
    flag("--features", nargs="+", default=[], help="more inputs: headings in --data")
    flag("--short", action="store_true", help="allow short positions")
    flag("--borrow-rate", type=number(float, 0, 10), default=0.05, help="of a short, a year")
    flag("--fee", type=cost, default=0.001, help="share of each fill")
    flag("--slippage", type=cost, default=0.0005, help="share of each fill")
    flag("--folds", type=count, default=4, help="test periods, in the later half")
    flag("--predict", dest="evaluate", type=Path, metavar="DIR", help="its next action")

    flag("--epochs", type=count, default=100, help="for each fold")
    flag("--num-envs", type=count, default=8, help="episodes in an epoch")
    flag("--updates", type=count, default=5, help="in an epoch")
    flag("--ensemble", type=count, default=5, help="networks to average")
    flag("--hidden-size", type=count, default=32, help="of both layers")
    flag("--learning-rate", type=number(float, 1e-12), default=1e-3, help="of AdamW")
    flag("--buffer-size", type=count, default=50_000, help="of replay")
    flag("--batch-size", type=count, default=256, help="of an update")
    flag("--gamma", type=share, default=0.9, help="discount")
    flag("--tau", type=share, default=0.05, help="the target network's step")
    flag("--start-e", type=share, default=1.0, help="exploration at first")
    flag("--end-e", type=share, default=0.01, help="exploration at last")
    return read_flags(parser, argv)


# ---- The agent ----


class QNetwork(nn.Module):
    """Several small networks, whose mean is far steadier than one."""

    def __init__(self, features: int, hidden: int, ensemble: int, actions: int) -> None:
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for ins, outs in itertools.pairwise([features + 1, hidden, hidden, actions]):
            self.weights.append((2 * torch.rand(ensemble, ins, outs) - 1) / ins**0.5)
            self.biases.append(torch.zeros(ensemble, 1, outs))

    def forward(self, features: Tensor, position: Tensor) -> Tensor:
        """To (ensemble, batch, action). Yours needs no ensemble."""
        x = torch.cat([features, 2 * position[:, None] - 1], dim=1)
        for i, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, x.relu_() if i else x.expand(len(weight), -1, -1), weight)
        return x


class Model(nn.Module):
    """The network, on inputs scaled as in `seen`. A blank counts as the mean."""

    def __init__(self, args: Namespace, seen: DataFrame) -> None:
        super().__init__()
        mean, std = seen.mean().fillna(0), seen.std()
        std = std.where(std > 1e-12 * (1 + abs(mean)), 1e30)  # heed no constant
        self.mean, self.std = (nn.Buffer(torch.tensor(x.tolist())) for x in (mean, std))
        self.network = QNetwork(len(mean), args.hidden_size, args.ensemble, 3 + args.short)
        self.headings, self.sides = args.features, [0, 1, -1] if args.short else [0, 1]
        self.eval()

    def forward(self, features: Tensor, position: Tensor) -> Tensor:
        scaled = (features - self.mean) / self.std
        return self.network(scaled.nan_to_num_().clamp_(-5, 5), position)

    def probe(self) -> Array:
        """Outputs by which a run tells an edited script from its own."""
        names = COLUMNS + [EXTRA + name for name in self.headings]
        noise = np.random.RandomState(0).lognormal(0, 0.1, (500, len(names)))
        features = make_features(DataFrame(noise, simulate_candles(500).index, names))
        q = self((self.mean + self.std)[None], self.mean.new_ones(1).long())
        return np.append(features[-7:], q.tolist())


@torch.inference_mode()
def greedy(model: Model, features: Array) -> Array:
    """The best action for each (bar, position): prices ignore the agent."""
    actions = []
    for chunk in model.mean.new_tensor(features).split(800):  # to stay in the cache
        flat = chunk.new_zeros(len(chunk), dtype=torch.long)
        q = torch.stack([model(chunk, flat + side) for side in model.sides], dim=-2)
        q = q.reshape(-1, *q.shape[-3:])  # (ensemble, bar, position, action)
        actions.append(q.mean(dim=0).argmax(dim=2))
    return torch.cat(actions).cpu().numpy()


class Batch(NamedTuple):
    features: Tensor
    position: Tensor
    action: Tensor
    reward: Tensor
    next_features: Tensor
    next_position: Tensor


@torch.no_grad()
def td_target(batch: Batch, online: Model, target: Model, gamma: float) -> Tensor:
    """Double DQN: the online network picks the action, the target network values it."""
    after = batch.next_features, batch.next_position
    best = online(*after).argmax(dim=-1, keepdim=True)
    # An episode's end is only a time limit, so every target bootstraps.
    return batch.reward + gamma * target(*after).gather(-1, best).squeeze(-1)


def update(batch: Batch, agent: "Agent", gamma: float, tau: float) -> dict:
    """One gradient step towards the TD target; then the target network follows."""
    online, target = agent.online, agent.target
    online.train()  # only here, for BatchNorm and Dropout
    q = online(batch.features, batch.position)
    q = q.gather(-1, batch.action.expand(q.shape[:-1])[..., None]).squeeze(-1)
    online.eval()
    loss = nn.functional.smooth_l1_loss(q, td_target(batch, online, target, gamma))
    agent.optimizer.zero_grad()
    loss.backward()
    agent.optimizer.step()
    for follower, leader in agent.pairs:
        follower.lerp_(leader, tau)
    return {"td_loss": loss.detach(), "q_values": q.detach().mean()}


class Agent(nn.Module):
    """What one fold learns, from the bars before `train_end`."""

    def __init__(self, args: Namespace, market: "Market", train_end: int) -> None:
        super().__init__()
        self.online = Model(args, market.features[:train_end]).to(args.device)
        self.target, self.best = copy.deepcopy(self.online), copy.deepcopy(self.online)
        leaders, followers = self.online.state_dict(), self.target.state_dict().items()
        self.pairs = [(x, leaders[key]) for key, x in followers if x.is_floating_point()]
        self.optimizer = torch.optim.AdamW(
            self.online.parameters(), args.learning_rate, weight_decay=0.1, fused=True
        )
        self.replay = torch.zeros(0, 4)  # rows of (bar, position, action, reward)
        self.train_end, self.epsilon = train_end, args.start_e
        self.epoch, self.best_score = 0, -math.inf

    def get_extra_state(self) -> tuple:
        return self.replay, self.epoch, self.epsilon, self.best_score

    def set_extra_state(self, state: tuple) -> None:
        self.replay, self.epoch, self.epsilon, self.best_score = state


def explore(agent: Agent, market: "Market", episodes: int, rng: Generator) -> tuple:
    """Epsilon-greedy episodes, as rows for replay, and their returns."""
    t = rng.integers(agent.train_end - EPISODE_BARS, size=(episodes, 1))
    t = t + np.arange(EPISODE_BARS)
    bars, order = np.unique(t.ravel(), return_inverse=True)  # episodes overlap
    best = greedy(agent.online, market.inputs[bars])[order].reshape(*t.shape, -1)
    strays = rng.random(best.shape) < agent.epsilon
    actions = np.where(strays, rng.integers(3 + market.short, size=best.shape), best)
    held = np.array([np.append(0, follow(episode[:-1], 0)) for episode in actions])
    taken = np.take_along_axis(actions, held[..., None], axis=2)[..., 0]
    reward = market.reward(t, held, NEXT_POSITION[held, taken])
    unit = max(market.move[: agent.train_end - 1].std(), 1e-4)  # a usual move
    rows = np.dstack([t, held, taken, reward / unit]).reshape(-1, 4)
    return torch.tensor(rows).float(), reward.sum(axis=1)


def sample(agent: Agent, inputs: Array, count: int, rng: Generator) -> Batch:
    rows = agent.replay.numpy().take(rng.integers(len(agent.replay), size=count), axis=0)
    t, held, action = rows.T[:3].astype(int)
    fields = inputs[t], held, action, rows[:, 3], inputs[t + 1], NEXT_POSITION[held, action]
    return Batch(*(torch.as_tensor(x, device=agent.online.mean.device) for x in fields))


def trade(model: Model, market: "Market", start: int, end: int, position: int = 0) -> Array:
    """The position in each bar from start to end, decided at the close before."""
    return follow(greedy(model, market.inputs[start - 1 : end - 1]), position)


def train(args: Namespace, market: "Market", parts: dict) -> tuple[dict, DataFrame]:
    """Walk forward: an agent for each test period, and a last for the bars to come."""
    bars = len(market.candles)
    edges = np.linspace(bars // 2, bars, args.folds + 1).astype(int).tolist()
    agents = [Agent(args, market, int(0.8 * edge)) for edge in edges]
    for fold, agent in enumerate(agents):
        parts[f"agent{fold}"] = agent
        parts[f"{type(agent.optimizer).__name__}{fold}"] = agent.optimizer
    state, epoch_steps = Namespace(steps=0, updates=0), args.num_envs * EPISODE_BARS
    run = Run(args, state, parts | {"policy": agents[-1].best}, about={})
    run.about = describe(market) if agents[-1].best_score > -math.inf else {}

    # A resume must give the same backtest, so an epoch that is cut short is never saved.
    with run.training(len(agents) * args.epochs * epoch_steps, save_mid_step=False):
        for fold, agent in enumerate(agents):
            for epoch in range(agent.epoch + 1, args.epochs + 1):
                run.tick()
                # Act and remember.
                rng = np.random.default_rng([args.seed, fold, agent.epoch])
                rows, returns = explore(agent, market, args.num_envs, rng)
                agent.replay = torch.cat([agent.replay, rows])[-args.buffer_size :]

                # Learn.
                for _ in range(args.updates):
                    batch = sample(agent, market.inputs, args.batch_size, rng)
                    losses = update(batch, agent, args.gamma, args.tau)
                state.steps += epoch_steps
                state.updates += args.updates

                # Check on the bars between training and test, and keep the best.
                score: Any = []
                if epoch % 10 == 0 or epoch == args.epochs:
                    held = trade(agent.online, market, agent.train_end, edges[fold])
                    score = np.log(market.equity(agent.train_end, held)[-1] / CASH + 1e-300)
                    if score >= agent.best_score:
                        agent.best.load_state_dict(agent.online.state_dict())
                        agent.best_score = float(score)

                row = {"episodic_return": returns, "validation_return": score, **losses}
                run.log(row | {"fold": fold + 1, "epoch": epoch, "epsilon": agent.epsilon})
                agent.epsilon -= (agent.epsilon - args.end_e) / max(args.epochs - epoch, 1)
                agent.epoch = epoch
        run.about = describe(market)

    positions = [0]  # one account runs through all the folds
    for agent, start, end in zip(agents, edges, edges[1:], strict=False):
        positions += trade(agent.best, market, start, end, positions[-1]).tolist()
    results, table = judge(market, edges, np.array(positions[1:]), args.seed)
    return results | vars(state) | run.clock(), table


# ---- The market ----


def kdj(candles: DataFrame) -> DataFrame:
    """The close's place in the range of nine bars, smoothed."""
    low, high = candles.low.rolling(9).min(), candles.high.rolling(9).max()
    rsv = (100 * (candles.close - low) / (high - low)).fillna(50)
    k = rsv.ewm(alpha=1 / 3, adjust=False).mean()
    d = k.ewm(alpha=1 / 3, adjust=False).mean()
    return DataFrame({"K": k, "D": d, "J": 3 * k - 2 * d})


def make_features(candles: DataFrame) -> DataFrame:
    """The agent's inputs, free of scale. A row may use its own bar and earlier ones."""
    bar = candles.reindex(columns=COLUMNS)  # what the file lacks is NaN
    usual = bar.rolling(20, min_periods=1).mean()
    ratios = {
        "open": bar.open / bar.close.shift(),
        "high": bar.high / bar.close,
        "low": bar.low / bar.close,
        "close": bar.close / bar.close.shift(),
        "mean_price": (usual.high + usual.low) / 2 / bar.close,
        "volume": bar.volume / usual.volume,
        "quote_volume": bar.quote_volume / bar.volume / bar.close,
        "count": bar["count"] / usual["count"],
        "taker_buy_volume": bar.taker_buy_volume / bar.volume,
        "taker_buy_quote_volume": bar.taker_buy_quote_volume / bar.quote_volume,
    }
    features = DataFrame({name: np.log(x.where(x > 0)) for name, x in ratios.items()})
    features["weekend"] = (bar.index.day_of_week >= 5).astype(float)
    features[["K", "D", "J"]] = kdj(bar) / 100
    features = features.join(candles.filter(like=EXTRA))
    return features.replace(np.inf, np.nan).dropna(axis=1, how="all")


@dataclass
class Market:
    """A decision made at the close of bar t fills at the open of bar t + 1."""

    candles: DataFrame
    source: str
    fee: float
    slippage: float
    short: bool = False
    borrow_rate: float = 0

    def __post_init__(self) -> None:
        self.features = make_features(self.candles)
        self.inputs = np.array(self.features, np.float32, order="C")
        self.suspects = find_suspects(self.candles, self.features)
        self.bar = self.candles.index.diff().median()
        self.open, self.high, _, self.close = self.candles[PRICES].to_numpy().T
        self.gap = np.log(self.open[1:] / self.close[:-1])  # from close t to open t + 1
        self.move = np.log(self.close[1:] / self.open[1:])  # and on to its close
        self.buy = (1 - self.fee) / (1 + self.slippage)
        self.cost = np.log([[1, self.buy], [(1 - self.fee) * (1 - self.slippage), 1]])
        rate = self.borrow_rate / self.bars_per_year()
        self.interest = rate * np.append(0, self.close).cumsum()  # on a coin, by each open

    def reward(self, t: Array, before: Array, after: Array) -> Array:
        """What the agent is paid. Shape it freely: backtests count `growth`."""
        return self.growth(t, before, after).clip(min=-5)  # ruin is minus infinity

    def growth(self, t: Array, before: Array, after: Array) -> Array:
        """The log change in equity to the next close, for positions (episode, bar)."""
        was_long, long = np.maximum(before, 0), np.maximum(after, 0)
        growth = was_long * self.gap[t] + self.cost[was_long, long] + long * self.move[t]
        if not self.short:
            return growth
        growth += self.short_growth(t, before < 0, after < 0)
        ruin = np.isneginf(growth)
        return np.where(ruin.cumsum(axis=-1) > ruin, 0, growth)  # nothing follows ruin

    @np.errstate(divide="ignore", invalid="ignore")
    def short_growth(self, t: Array, was_short: Array, short: Array) -> Array:
        """A short owes fixed coins: here, those that 1 of equity sold."""
        sale = np.maximum.accumulate(np.where(short & ~was_short, t + 1, 0), axis=-1)
        coins = 1 / (self.open[sale] * (1 - self.slippage))
        cash = 2 - self.fee - coins * (self.interest[t + 1] - self.interest[sale])
        before = np.where(was_short, cash - coins * self.close[t], 1)
        bought_back = np.where(was_short, cash - coins * self.open[t + 1] / self.buy, 1)
        owed = self.close[t + 1] + self.interest[t + 2] - self.interest[t + 1]
        survives = cash > coins * self.high[t + 1]  # a broker does not wait for the close
        after = np.where(short, survives * (cash - coins * owed), bought_back)
        return np.log(np.maximum(after, 0) / before)

    def equity(self, start: int, held: Array) -> Array:
        """At each close. held[i] is held from the open of bar start + i."""
        t = start - 1 + np.arange(len(held))
        return CASH * np.exp(self.growth(t, np.append(0, held[:-1]), held).cumsum())

    def bars_per_year(self) -> float:
        days, steps = self.candles.index.day_of_week, self.candles.index.diff()
        if min(np.mean(days == 5), np.mean(days == 6)) > 0.1:  # it never closes
            return YEAR / self.bar
        return YEAR / steps[steps < self.bar + YEAR / 12].mean()  # holidays, but no gaps


def follow(actions: Array, position: int) -> Array:
    """The position after each bar, given the action for each (bar, position)."""
    positions, moves = [], NEXT_POSITION.tolist()  # lists are quicker
    for action in actions.tolist():
        position = moves[position][action[position]]
        positions.append(position)
    return np.array(positions)


# ---- The verdict ----


def bar_returns(equity: Array) -> Array:
    return np.diff(equity, prepend=CASH) / np.append(CASH, equity[:-1]).clip(1e-300)


def sharpe(mean: Any, variance: Any, yearly: float) -> Any:
    return mean * np.sqrt(yearly / np.maximum(variance, 1e-18))


def measure(equity: Array, held: Array, bars_per_year: float, years: float = 0) -> dict:
    returns, growth = bar_returns(equity), float(equity[-1] / CASH)
    rate = math.log(growth + 1e-300) / (years or len(equity) / bars_per_year)
    return {
        "total_return": growth - 1,
        "cagr": math.expm1(min(rate, 700)),  # minutes could overflow
        "sharpe": sharpe(returns.mean(), returns.var(ddof=1), bars_per_year),
        "max_drawdown": (equity / np.maximum.accumulate(equity.clip(CASH))).min() - 1,
        "trades": int(abs(np.diff(held, prepend=0)).sum()),
        "exposure": abs(held).mean(),
    }


def sharpe_interval(equity: Array, rival: Array, yearly: float, rng: Generator) -> list:
    """95%, for the lead over a rival, by paired block bootstrap."""
    returns = np.stack([bar_returns(equity), bar_returns(rival)], axis=1)
    length = round(2 * len(returns) ** (1 / 3))
    moments = np.stack([returns, returns**2], axis=1)  # (bar, moment, account)
    sums = np.concatenate([moments, moments[:length]]).cumsum(axis=0)
    blocks = (sums[length:] - sums[:-length]) / length
    draws = (rng.integers(len(blocks), size=len(blocks) // length) for _ in range(2000))
    mean, square = np.stack([blocks[draw].mean(axis=0) for draw in draws], axis=1)
    ours, theirs = sharpe(mean, square - mean**2, yearly).T
    return np.percentile(ours - theirs, [2.5, 97.5]).tolist()


def timing_p(market: Market, start: int, held: Array, rng: Generator) -> float:
    """The share of circular shifts that have as high a Sharpe ratio."""
    shifts = 1 + rng.permutation(len(held) - 1)[: max(10**7 // len(held), 99)]
    tries = (bar_returns(market.equity(start, np.roll(held, x))) for x in [0, *shifts])
    scores = np.array([sharpe(returns.mean(), returns.var(), 1) for returns in tries])
    return float(np.mean(scores >= scores[0]))


def random_positions(market: Market, start: int, like: Array, rng: Generator) -> Array:
    """The agent's fills and exposure, in spells of random length: the middle of 21."""
    like = np.append(0, like)
    sides = like[np.diff(like, prepend=np.inf) != 0]  # of each spell
    lengths, tries = np.zeros_like(sides), []
    for _ in range(21):
        lots = np.append(0, rng.permutation(len(like) - 1))
        for side in np.unique(sides):  # cut its bars into as many spells
            bars, spells = like == side, sides == side
            cuts = 1 + np.sort(lots[bars][1:].argsort()[: spells.sum() - 1])
            lengths[spells] = np.diff(cuts, prepend=0, append=bars.sum())
        tries.append(sides.repeat(lengths)[1:].astype(np.int8))
    return sorted(tries, key=lambda held: market.equity(start, held)[-1])[10]


def find_suspects(candles: DataFrame, features: DataFrame) -> list[str]:
    """Inputs that change when later bars are added, and columns that foretell prices."""
    early = make_features(candles[: len(candles) // 2][:5000])
    same = np.isclose(early, features[early.columns][: len(early)], equal_nan=True)
    columns, moves = candles.filter(regex=f"{EXTRA}|volume|count"), candles.close.pct_change()
    leaks = [name.removeprefix(EXTRA) for name in columns if foretells(columns[name], moves)]
    return [*early.columns[~same.all(axis=0)], *leaks]


def foretells(column: Series, moves: Series) -> bool:
    """Whether it follows coming moves too closely to be honest."""
    change, bars = column.ffill().diff().replace(0, np.nan), len(moves)
    # Its values; those where it changes, as a day's figure does on hours; its changes.
    views = [(column, 0.5), (column.where(change.notna()), 0.5), (change, 0.35)]
    flag = np.sign(column.fillna(0))  # the rarer it is, the less it can correlate
    for x, limit in [*views, (flag, 0.6 * flag.std())]:
        ranks, ahead = pd.concat([moves, x], axis=1).rank(), np.arange(1, bars)
        a, b = np.fft.rfft(((ranks - ranks.mean()) / ranks.std()).fillna(0).T, 2 * bars)
        each = np.fft.irfft(a * b.conj())[ahead] / (n := 1 + x.count())  # correlation, by lag
        chance = 3.3 * np.maximum(2 * ahead / bars - 1 / n, 1 / n) ** 0.5
        summed = abs(each.cumsum()) / ahead**0.5
        if abs(each).max() > 0.3 + chance[0] or any(summed > chance.clip(limit)):
            return True
    return False


def judge(market: Market, edges: list[int], held: Array, seed: int) -> tuple[dict, DataFrame]:
    start, rng, yearly = edges[0], np.random.default_rng(seed), market.bars_per_year()
    table, lines = market.candles[start:].copy(), kdj(market.candles)[start - 1 : -1]
    years = (table.index[-1] - table.index[0] + market.bar) / YEAR
    strategies = {
        "dqn": held,
        "buy_and_hold": np.ones_like(held),
        "kdj": np.where(lines.K > lines.D, 1, -market.short),
        "random": random_positions(market, start, held, rng),
    }
    scores, folds = {}, {}
    for name, positions in strategies.items():
        table[name] = equity = market.equity(start, positions)
        positions *= np.where(positions < 0, np.append(1, equity[:-1]), equity) > 0  # ruin
        scores[name] = measure(equity, positions, yearly, years)
        folds[name] = bar_returns(equity[np.array(edges[1:]) - start - 1]).tolist()
    lead = scores["dqn"]["sharpe"] - scores["buy_and_hold"]["sharpe"]
    low, high = sharpe_interval(table.dqn.values, table.buy_and_hold.values, yearly, rng)
    p, ruined = timing_p(market, start, held, rng), table.dqn.min() == 0
    wins = low > 0 and p <= 0.05 and not market.suspects and not ruined
    none = "No evidence of an edge"
    findings = {  # the first that is true
        "The agent beat holding on these bars": wins,
        f"No win, since {', '.join(market.suspects)} may know the future": market.suspects,
        "The agent lost everything": ruined,
        f"{none}, since it stayed in cash": not held.any(),
        f"{none}, since it simply held": (held == 1).all(),
        "The agent did worse than holding on these bars": high < 0,
        f"{none}, since its timing may be luck": low > 0,
        f"{none} over holding": True,
    }
    finding = next(filter(findings.get, findings))
    figures = f"Sharpe difference {lead:+.2f}, 95% interval {low:+.2f} to {high:+.2f}"
    results = {
        "source": market.source,
        "simulated": SIMULATED in market.source,
        "test_start": table.index[0].isoformat(),
        "test_end": table.index[-1].isoformat(),
        "test_bars": len(table),
        "bars_per_year": yearly,
        "strategies": scores,
        "fold_returns": folds,
        "sharpe_difference": {"estimate": lead, "low": low, "high": high},
        "timing_p": p,
        "suspect_inputs": market.suspects,
        "beats_hold": wins,
        "verdict": f"{finding}: {figures}, timing p {p:.3g}.",
    }
    return results, table.assign(position=held)


# ==== Nothing below this line needs reading in order to change what is above it ====

SCRIPT, PACKAGES = "dqn_btc", ["torch", "numpy", "pandas"]
OWN_FILES = ["backtest.csv", "trades.csv", "report.png", "evaluation"]
CURVES, SAVE_EVERY = ["return", "loss", "q_values"], 30  # seconds
SMOKE, MAY_CHANGE = {"epochs": 2, "folds": 2, "num_envs": 2, "hidden_size": 8}, ["epochs"]
THIS_CALL = ["folder", "run_dir", "resume", "evaluate", "predict", "device"]
FORMAT_VERSION = 2  # of this script's run folders
MIN_BARS, MIN_TEST_BARS, MAX_BARS, MAX_BYTES = 520, 20, 5_000_000, 2**30
SIMULATED, TIMEOUT = "SIMULATED market", 15  # Binance allows itself 10 s for a reply
LABELS = {"dqn": "DQN", "buy_and_hold": "Buy and hold", "kdj": "KDJ crossover", "random": "Random"}

# ---- Candles: from a file, from Binance, or made up ----

HEADINGS = {  # in Binance's order: patterns for the letters of each, best first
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
COLUMNS = list(HEADINGS)[1:]
SIGNS = {"[\u2010-\u2015\u2212]": "-", "K": "e3", "M": "e6", "B": "e9", "万": "e4", "亿": "e8"}
SIGNS |= {"^true$": "1", "^false$": "0", r"[\s'$%]|[^\d -~]|USDT?|EUR": ""}


def load_candles(path: Any, features: Any = (), **choices: Any) -> DataFrame:
    """From a file or a DataFrame, by UTC time."""
    try:
        return repair(pick_columns(*read_cells(read_text(path)), features), **choices)
    except Exception as error:  # each library has its own
        raise UsageError(f"{'frame' if isinstance(path, DataFrame) else path}: {error}") from error


def within(limit: int, size: int, unit: str) -> None:
    if size > limit:
        raise UsageError(f"the candles are past the limit of {limit:,} {unit}")


def read_text(source: Any) -> str:
    if isinstance(source, DataFrame):
        within(MAX_BARS, len(source), "bars")
        return source.to_csv(index=not isinstance(source.index, pd.RangeIndex))
    if (kind := Path(source).suffix.lower()[1:]).startswith("xls"):
        return read_text(pd.read_excel(source, header=None))
    if kind in ("parquet", "feather"):
        return read_text(getattr(pd, f"read_{kind}")(source))
    with get_handle(Path(source), "rb", compression="infer", is_text=False) as file:
        within(MAX_BYTES, len(data := file.handle.read(MAX_BYTES + 1)), "bytes")
    encodings = ["utf_8", "utf_16", "utf_16_le", "gb18030", "cp1252", "latin_1"]
    text = str(charset_normalizer.from_bytes(data, cp_isolation=encodings, threshold=1).best())
    return read_text(DataFrame(json.loads(text))) if re.match(r'\s*[\[{]\s*[\[{"]', text) else text


def match_headings(row: list[str]) -> dict[str, list[int]]:
    """The columns that each name may mean: "Close" before "close_1"."""
    words = [re.sub(r"\(.*?\)|\[.*?\]|\b\d\w*|[\W\d_]", "", cell.lower()) for cell in row]
    order = sorted(range(len(row)), key=lambda i: bool(re.search(r"(?i)[\d(\[]|adj", row[i])))
    found = {}
    for name, patterns in HEADINGS.items():
        free = [i for i in order if "time" in name or "time" not in words[i]]
        for pattern in reversed(patterns.split()):
            if columns := [i for i in free if re.fullmatch(pattern, words[i])]:
                found[name] = columns
    stem = words[found["close"][0]].replace("close", "") if "close" in found else ""
    rest = {i: re.sub("adj(usted)?|close", "", words[i]) for i in order if "adj" in words[i]}
    adjusted = [i for i in rest if rest[i] in ("", stem)]  # "X.Adjusted" adjusts "X.Close"
    return found | {"adjusted": adjusted} if adjusted else found


def read_cells(text: str) -> tuple[DataFrame, list[str]]:
    """The rows below any title, as text, and their headings if any."""
    within(MAX_BARS, text.count("\n") - 1, "bars")
    lines = text[:100_000].splitlines(keepends=True)[:100]
    headings: list[str] = []
    for start, mark in itertools.product(range(len(lines) - 1), "\t;|,"):
        row = next(csv.reader([lines[start]], delimiter=mark, skipinitialspace=True))
        numbers = [x for x in row if re.fullmatch(r"\W*\d[\d\s.,:/+TZeE-]*", x)]
        is_full = sum(map(bool, row)) > 3
        is_known = is_full and "close" in match_headings(row)
        headings = row if is_known or (is_full and not numbers) else headings
        if is_known or (len(numbers) > 3 and "0,1,2,3,4" not in ",".join(row)):  # pandas' own
            break
    else:
        raise UsageError("no candles found: it needs a time, open, high, low and close")
    body = io.StringIO(text[sum(map(len, lines[: start + is_known])) :], None)
    as_text = {"dtype": object, "na_filter": False, "skipinitialspace": True}
    columns = range(len(headings or row))
    cells = pd.read_csv(body, sep=mark, names=columns, usecols=columns, **as_text)
    cells = cells[(cells[0] + cells[len(columns) // 2]).str.contains(r"\d")]  # no notes
    return cells, [heading.strip().removeprefix(EXTRA) for heading in headings]


def pick_columns(cells: DataFrame, headings: list[str], features: Any) -> DataFrame:
    """Only these: another column may hold tomorrow's move."""
    found = match_headings(headings)
    cells = cells.set_axis(choose_times(cells[found.pop("time", [0, 1, 2])]))
    cells, named = cells.sort_index(kind="stable"), {x: found[x][0] for x in found}
    if "close" not in named:
        named = name_by_behaviour(parse_numbers(cells[cells.index.notna()][-5000:])) | named
    elif missing := [name for name in PRICES if name not in named]:
        raise UsageError(f"no {missing[0]} prices, so no honest fill")
    elif headings.count(headings[named["open"]]) > 1:
        raise UsageError("has several columns of open prices: export one symbol")
    if any(headings.count(name) != 1 for name in features):
        raise UsageError(f"--features {features} must each head one of {headings}")
    named |= {EXTRA + name: headings.index(name) for name in features}
    return parse_numbers(DataFrame({name: cells[i] for name, i in named.items()}))


def name_by_behaviour(table: DataFrame) -> dict[str, int]:
    """The high is the greatest, the low the least, and the open nearer the last close."""
    table, fits = table.loc[:, table.min() >= 0], []
    layouts = {1: ["volume"], 2: ["volume", "count"], 6: COLUMNS[4:], 7: COLUMNS[4:]}
    for end in range(4, table.shape[1] + 1):
        four, rest = table.iloc[:, end - 4 : end].dropna(), table.iloc[:, end:]
        low, *body, high = four.sum().sort_values().index
        ordered = four.max(axis=1).eq(four[high]) & four.min(axis=1).eq(four[low])
        ordered &= four[high] < 2 * four[low]
        gaps = {(a, b): abs(four[a] - four[b].shift()).sum() for a, b in (body, body[::-1])}
        (first, last), swapped = sorted(gaps, key=gaps.__getitem__)
        if ordered.mean() > 0.8 and gaps[first, last] < 0.8 * gaps[swapped]:
            names = PRICES + layouts.get(rest.shape[1], [])
            fits.append(dict(zip(names, [first, high, low, last, *rest], strict=False)))
    rises = np.sign(table.diff())  # what follows the close may adjust it
    if len(fits) != 1 or sum(rises.eq(rises[fits[0]["close"]], axis=0).mean() > 0.95) > 1:
        raise UsageError("it is unclear which price is which: head them open, high, low, close")
    return fits[0]


def parse_numbers(cells: DataFrame) -> DataFrame:
    """Such as 67211.9, "$67,211.90", "67.211,9" and 65.59K; NaN where there is none."""
    sample = [re.sub(r"[^\d.,]", "", x) for x in cells[:: len(cells) // 999 + 1].stack()]
    marks = [(".", ","), (",", ".")]
    forms = (rf"(\d+|[1-9]\d?\d?(,\d\d)*([{b}]\d\d\d)+)([{a}]\d+)?" for a, b in marks)
    points, commas = (sum(bool(re.fullmatch(form, x)) for x in sample) for form in forms)
    if points == commas and (unclear := re.search(r"\d+,\d+", " ".join(sample))):
        raise UsageError(f"is the comma in {unclear[0]} a decimal mark? Save it with points")
    point, group = marks[commas > points]
    thousands = rf"\{group}(?=(\d\d,)*\d{{3}}(\D|$))"
    signs = SIGNS | {thousands: "", rf"\{group}": "?", rf"\{point}": "."}

    def parse(text: Series) -> Series:
        with suppress(ValueError):  # plain numbers are quick
            if point == ".":
                return text.astype(float)
        words = text[~text.str.fullmatch(r"(?i)\W*(n/?a|nan|null|none)?\W*")]
        text = text.str.normalize("NFKC")
        for sign, plain in signs.items():
            text = text.str.replace(sign, plain, case=False, regex=True)
        numbers = pd.to_numeric(text, errors="coerce").astype(float)
        if EXTRA in str(text.name) and not 0 < numbers.count() == len(words):
            raise UsageError(f"{text.name} must hold numbers, and no words")
        return numbers

    return cells.apply(parse).replace([np.inf, -np.inf], np.nan)


def choose_times(cells: DataFrame) -> pd.DatetimeIndex:
    """The column that tells most bars apart: Excel may have ruined another."""
    columns = [cells[i].astype(str).str.strip() for i in cells]
    clocks = [x for x in columns if x[:99].str.match(r"\d\d?:\d\d|\d{6}$").mean() > 0.9]
    columns = [day + " " + x for x in clocks[:1] for day in columns if day is not x] + columns
    times = max(map(parse_times, columns), key=Series.nunique)
    if times.count() <= 0.9 * len(times):
        examples = columns[0][times.isna()][:1].tolist()
        raise UsageError(f"cannot read times {examples}: write them as 2024-03-17 08:00")
    # East of Greenwich, Monday's bar opens on Sunday in UTC. Give it its own date.
    late, dates = (times.dt.hour > 10) & (times.dt.minute % 15 == 0), times.dt.ceil("D")
    fridays, sundays = (sum(times.dt.day_of_week[late] == day) for day in (4, 6))
    if dates.nunique() > 0.9 * len(times) and sundays > fridays / 2:
        times = times.mask(late, dates)
    return pd.DatetimeIndex(times, name="time").as_unit("us")


def parse_times(text: Series) -> Series:
    numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce")
    if (numbers > 1e8).mean() > 0.5 and not text[:99].str.match(r"20\d\d[01]").all():
        seconds = numbers / 1000.0 ** np.digitize(numbers, [1e11, 1e14, 1e17])  # s, ms, us, ns
        rounded = ((seconds % 1000 == 0) & (seconds % 60 != 0)).mean() > 0.05  # 1.78019E+12
        seconds = seconds.where(seconds.between(1e8, 7e9) & ~rounded)
        return pd.to_datetime((1000 * seconds).round(), unit="ms", utc=True)
    pattern = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b,?"
    if len(parts := text.str.extract(pattern).dropna().astype(int)):
        day_first, changes = parts[0].max() > 12, (parts.diff() != 0).sum()
        if day_first == (parts[1].max() > 12) or changes[2] > changes[0]:  # or the year is
            raise UsageError(f"is the day first in {text.iloc[0]}? Write dates as 2024-03-17")
        text = text.str.replace(pattern, r"\3-\2-\1" if day_first else r"\3-\1-\2", regex=True)
        text = text.replace([r"^(?=[6-9]\d-)", r"^(?=[0-5]\d-)"], ["19", "20"], regex=True)
    text = text.str.replace(r"(GMT|UTC)(?=[+-])|\(.*\)", "", regex=True)  # GMT flips a sign
    text = text.where(text.str.contains(r"\b(?:19|20)\d\d|\d\W?[A-Za-z]{3}\W?\d"))
    times = pd.to_datetime(text, format="mixed", utc=True, errors="coerce")
    return times.where(times.dt.year.between(1900, 2200))


def repair(rows: DataFrame, splits: Any = (), dates: slice = slice(None)) -> DataFrame:
    rows = rows[[x for x in rows if x in PRICES or rows[x].count()]].copy()
    factor = rows.get("adjusted", rows.close) / rows.close  # for splits and dividends
    factor = factor.where(factor.between(0, np.inf, "neither")).ffill().bfill().fillna(1)
    if (abs(factor.pct_change()) > 1e-6 + abs(rows.close.ffill().pct_change()) / 2).mean() > 0.5:
        raise UsageError("its adjusted close does not move with its close: rename it")
    for day, shares in (split.split("=") for split in splits):
        factor[rows.index < day] /= float(shares)
    for name in rows.filter(regex="^(open|high|low|close|[a-z_]*quote_volume)$"):
        rows[name] *= factor.to_numpy()
    above = rows.close.where(rows.close > 0).shift()  # a dropped row may explain a jump
    rows = rows.assign(above=above, adjusted=factor != 1)

    top, bottom = np.maximum(rows.open, rows.close), np.minimum(rows.open, rows.close)
    outside = np.maximum(top / rows.high, rows.low / bottom) - 1  # a little may be rounding
    good = rows.index.notna() & (rows[PRICES] > 0).all(axis=1) & (outside < 0.1)
    if (outside > 0.001).mean() > 0.2 or 2 * good.sum() <= (rows[PRICES] > 0).any(axis=1).sum():
        raise UsageError("its prices are often no numbers, or lie outside low and high")
    bars = rows.assign(high=np.fmax(rows.high, top), low=np.fmin(rows.low, bottom))[good]
    repeat = bars.index.duplicated(keep="last")
    if repeat.sum() - bars[PRICES].reset_index().duplicated().sum() > 2 + 0.1 * len(bars):
        raise UsageError("different bars share a time: are symbols mixed?")
    bars, ticks = tradable(bars[~repeat].loc[dates], splits)
    repairs = {
        "bars adjusted": bars.adjusted.sum(),
        "bad rows dropped": (~good).sum() + ticks,
        "repeated times dropped": repeat.sum(),
        "highs or lows widened": (outside[good] > 0).sum(),
    }
    if said := ", ".join(f"{n:,} {what}" for what, n in repairs.items() if n):
        say("Repairs:", said, file=sys.stderr)
    more = [name for name in bars if name in COLUMNS[5:] or EXTRA in name]
    return bars.reindex(columns=COLUMNS[:5] + more)


def tradable(bars: DataFrame, splits: Any) -> tuple[DataFrame, int]:
    """Drop bad ticks. Refuse made-up prices and unexplained jumps."""
    last, log, body = bars.shift(), np.log(bars[PRICES]), abs(bars.close - bars.open)
    averaged = abs(bars.open - (last.open + last.close) / 2) < abs(bars.open - last.close) / 4
    bricks = (abs(body / body.max() - 1) < 0.01) & (bars.close != last.close)
    if len(bars) > 9 and max(averaged[body > 0].mean(), bricks.mean()) > 0.6:
        raise UsageError("Heikin-Ashi or Renko prices cannot be traded: export plain candles")

    usual, tick = (log.high - log.low).rolling(41, 1, center=True).quantile(0.85), body < 0
    for back, on in (1, 1), (1, 2), (2, 1):  # it may spoil two bars
        before, after = log.close.shift(back), log.open.shift(-on)
        away = np.fmax(abs(log.open - before), abs(log.close - before))
        tick |= (away > 0.05) & (away > 4.5 * usual) & (away > 4 * abs(after - before))
    bars, days = bars[~tick], Series(bars.index[~tick]).diff() / pd.Timedelta(days=1)
    missing = abs(days / days.median() - 1).where(days > 5, 0).values
    fall, raw = bars.close.shift() / bars.open, abs(np.log(bars.above / bars.open))
    jumps = abs(np.log(fall)).clip(upper=raw) > math.log(1.4) + usual[~tick] * missing**0.5
    asks = {f"{t:%F}=N": f"{x:.3g}" for t, x in fall[jumps].items() if f"{t:%F}=1" not in splits}
    if asks and (splits or not bars.adjusted.any()):
        flag = " ".join(["--split", *splits, *asks])
        cause = f"the price falls {', '.join(asks.values())}-fold at an open"
        raise UsageError(f"{cause}: use {flag} if a share became N; 1 is a true move")
    return bars, tick.sum()


def resample(candles: DataFrame, length: pd.Timedelta) -> DataFrame:
    if length % (given := candles.index.diff().median()):
        raise UsageError(f"--interval must be a multiple of the file's bars, of {given}")
    monday = pd.Timestamp("1970-01-05", tz="UTC")
    groups = candles.groupby(candles.index - (candles.index - monday) % length)
    sums = groups[candles.filter(regex="^[a-z_]*(volume|count)$").columns].sum(min_count=1)
    ends = {"open": groups.open.first(), "high": groups.high.max(), "low": groups.low.min()}
    unfinished = groups.size().iloc[-1] < groups.size().median()
    return groups.last().assign(**ends, **sums)[: -1 if unfinished else None]


def fetch_page(query: str) -> DataFrame:
    host = os.environ.get("BINANCE_API_URL") or "https://data-api.binance.vision"
    for _ in range(3):
        try:
            with urlopen(f"{host}/api/v3/klines?{query}&limit=1000", timeout=TIMEOUT) as reply:
                page = np.array([row[:11] for row in json.load(reply)], float).reshape(-1, 11)
            page = page[page[:, 6] < time.time() * 1000]  # the last is still forming
            times = pd.to_datetime(page[:, 0].astype(np.int64), unit="ms", utc=True)
            return DataFrame(page[:, 1:], times.rename("time"), COLUMNS)
        except Exception as error:  # refused, slow, cut short, or not candles
            cause, code = error, getattr(error, "code", 500)
            wait = getattr(error, "headers", {}).get("Retry-After", "0")
            if (code != 429 and code < 500) or not re.fullmatch(r"[0-6]?\d", wait):
                break
            time.sleep(int(wait))
    raise ConnectionError(cause)


def download(symbol: str, interval: str, length: Any, dates: slice) -> DataFrame:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "onefile-rl")
    paths = home.glob(f"{symbol}-{interval}.*csv")
    pages = [pick_columns(*read_cells(read_text(path)), features=[]) for path in paths]
    known = np.unique([ms for page in pages for ms in page.index.as_unit("ms").asi8])
    first = pd.Period(dates.start or "1970").start_time.value // 10**6
    last = min(pd.Period(dates.stop or "2200").end_time.value, time.time_ns()) // 10**6
    ends = range(last, first - 1, -(step := length.value // 1000))
    within(MAX_BARS, 1000 * len(ends) if dates.start else 0, "bars")
    try:
        for end in progress_bar(ends[: MAX_BARS // 1000], symbol, delay=2, leave=False):
            if np.diff(known.searchsorted([end - step, end], "right")) < 1000:
                pages.append(fetch_page(f"symbol={symbol}&interval={interval}&endTime={end}"))
                if pages[-1].empty:
                    break
    except ConnectionError as error:
        say(f"Cannot download {symbol}: {error}. Trying the cache.", file=sys.stderr)
    finally:
        whole = pd.concat(pages or [simulate_candles(0)]).groupby(level=0).last()
        if len(whole) > len(known):
            home.mkdir(parents=True, exist_ok=True)
            whole.to_csv(draft := home / f"{os.getpid()}.partial")
            draft.replace(home / f"{symbol}-{interval}.csv")
    return whole.loc[dates][-MAX_BARS:]


def simulate_candles(bars: int) -> DataFrame:
    move, above, below, busy = np.random.default_rng(0).normal(size=(bars, 4)).T
    price = 1000 * np.exp(np.cumsum(np.append(0, 0.001 + 0.03 * move)))
    high = np.maximum(price[:-1], price[1:]) * np.exp(0.01 * abs(above))
    low = np.minimum(price[:-1], price[1:]) * np.exp(-0.01 * abs(below))
    rows = np.c_[price[:-1], high, low, price[1:], 1000 * np.exp(0.3 * busy)]
    times = pd.date_range("2010-01-01", periods=bars, tz="UTC", name="time")
    return DataFrame(rows, times, COLUMNS[:5])


# ---- Flags, saved models and reports ----


def spelt(pattern: str, parse: Callable = str) -> Callable:
    def spelling(text: str) -> str:  # an argparse type
        if re.fullmatch(pattern, text):
            return str(parse(text))
        raise argparse.ArgumentTypeError(f"write {text} as --help shows")

    return spelling


def read_flags(parser: Any, argv: list[str] | None) -> Namespace:
    args = parse_run(parser, argv, lambda x: Path(x.data or x.symbol or "BTC").stem[:40])
    typed = parser.parse_args(argv, Namespace(symbol=None, data=None, end=None, start=None))
    args.predict = any(word.startswith("--predict") for word in argv or sys.argv)
    args.data = None if typed.symbol else args.data
    if args.evaluate:  # --start is the test's: inputs need earlier bars
        args.since, args.start, args.end = typed.start, parser.get_default("start"), typed.end
    if (typed.symbol and typed.data) or (args.features and not args.data):
        parser.error("--features needs --data, and --data takes no --symbol")
    if args.start_e < args.end_e or args.epochs < parser.get_default("epochs") * bool(args.resume):
        parser.error("exploration can only fall, and the --epochs of a resume only rise")
    return args


def get_candles(args: Namespace) -> tuple[DataFrame, str]:
    dates, interval = slice(args.start, args.end), args.interval or "1d"
    length = pd.Timedelta(interval.replace("d", "D").replace("w", "W"))
    if args.data:
        candles = load_candles(args.data, args.features, splits=args.split, dates=dates)
        if args.interval and len(candles) > 1:
            candles = resample(candles, length)
        return candles, Path(args.data).name
    symbol, named = args.symbol or "BTCUSDT", args.symbol or args.start or args.end or args.evaluate
    if (named or not args.smoke) and len(candles := download(symbol, interval, length, dates)):
        return repair(candles, args.split), f"{symbol} {interval}, from Binance"
    if named:
        raise UsageError(f"no such candles of {symbol}: try later, or use --data")
    return simulate_candles(600 if args.smoke else 2400), SIMULATED


def make_market(args: Namespace, candles: DataFrame, source: str, needed: int) -> Market:
    if len(times := candles.index) < needed:
        raise UsageError(f"{source} is too short: it has {len(times):,} bars of {needed:,}")
    market = Market(candles, source, args.fee, args.slippage, args.short, args.borrow_rate)
    span = f"{times[0]:%F} to {times[-1]:%F}, longest gap {times.diff().max() - market.bar}"
    line = f"{source}: {len(times):,} bars of {market.bar}, {span}; inputs"
    say(line.replace(" 00:00:00", ""), ", ".join(market.features))
    return market


def open_market(args: Namespace) -> tuple[Market, dict]:
    if args.resume:
        saved = load_file(args.folder / "checkpoint.pt")["parts"]["candles"]
    else:
        candles, source = get_candles(args)
        rows = torch.tensor(np.c_[candles.index.as_unit("us").asi8, candles])
        saved = {"source": source, "names": ["time", *candles], "rows": rows}
    candles = DataFrame(saved["rows"].numpy(), columns=saved["names"]).set_index("time")
    candles.index = pd.to_datetime(candles.index.astype("int64"), unit="us", utc=True)
    market = make_market(args, candles, saved["source"], max(MIN_BARS, 40 * args.folds))
    return market, {"candles": Namespace(state_dict=saved.copy, load_state_dict=saved.update)}


def describe(market: Market) -> dict:
    return {
        "features": list(market.features),
        "suspects": market.suspects,
        "until": str(market.candles.index[-1]),
        "bar": str(market.bar),
        "simulated": market.source == SIMULATED,
    }


def load_model(run_dir: str | Path) -> tuple[Model, dict]:
    if "features" not in (saved := load_file(path := Path(run_dir, "policy.pt"))):
        raise UsageError(f"{run_dir} has not finished training: --resume it")
    model = Model(Namespace(**saved["settings"]), DataFrame(0, [0], saved["features"]))
    return model, restore({"policy": model}, path)


def load_policy(run_dir: str | Path) -> Callable[[Any], int]:
    """From a row of `make_features`, with the position appended, to an action."""
    model, saved = load_model(run_dir)

    def policy(obs: Any) -> int:
        *features, position = np.asarray(obs, np.float32)
        if len(features) != len(saved["features"]) or position not in model.sides:
            raise UsageError(f"give {saved['features']}, then a position of {model.sides}")
        return int(greedy(model, np.array([features]))[0, int(position)])

    return policy


def market_for(saved: dict, args: Namespace) -> Market:
    args.short, bar = saved["settings"]["short"], pd.Timedelta(saved["bar"])
    made_up = saved["simulated"] and not (args.data or args.symbol)
    candles, source = (simulate_candles(3000), "Later bars") if made_up else get_candles(args)
    source += f", by a model of a {SIMULATED}" * saved["simulated"]
    if args.predict:  # from no bar that is forming, or was when saved
        known = min(time.time(), os.path.getmtime(args.data) if args.data else math.inf)
        candles = candles[: pd.Timestamp(known, unit="s", tz="UTC") - bar]
    market = make_market(args, candles, source, MIN_TEST_BARS)
    if not 0.9 < market.bar / bar < 1.1:
        raise UsageError(f"the model needs bars of {bar}: give those, or use --interval")
    market.suspects = sorted({*saved["suspects"], *market.suspects})
    features = market.features.reindex(columns=saved["features"])
    market.inputs = features.to_numpy()
    if blank := ", ".join(features.columns[features.iloc[-1].isna()]):
        say(f"The last bar lacks {blank}: training means stand in.")
    return market


def evaluate(args: Namespace, model: Model, market: Market, until: pd.Timestamp) -> None:
    later = market.candles.loc[args.since :].loc[until + 0.6 * market.bar :]
    edges = [max(len(market.candles) - len(later), 1), len(market.candles)]
    if len(later) < MIN_TEST_BARS:
        raise UsageError(f"a backtest needs {MIN_TEST_BARS} bars after {until:%F}: use --data")
    folder = args.run_dir or args.folder / "evaluation"
    if args.run_dir and any((folder / x).exists() for x in [*OWN_FILES, "results.json"]):
        raise UsageError(f"{folder} holds files that would be replaced: pick another")
    folder.mkdir(parents=True, exist_ok=True)
    report(market, *judge(market, edges, trade(model, market, *edges), args.seed), folder)


def predict(model: Model, market: Market) -> None:
    if SIMULATED in market.source:
        raise UsageError(f"the model learnt on a {SIMULATED}: train on real candles")
    passed = (last := market.candles.index[-1]) + 2 * market.bar < pd.Timestamp.now("UTC")
    when = "which has PASSED, unless the market was shut" if passed else "which has begun"
    say(f"For the bar after that of {last:%F %H:%M} UTC, {when}:")
    names = {0: "in cash", 1: "long", -1: "short"}
    for side in model.sides:
        (after,) = follow(greedy(model, market.inputs[-1:]), side)
        order = f"{'buy' if after > side else 'sell'}, to be {names[after]}"
        say(f"  if you are {names[side]}:", "hold" if after == side else order)
    if market.suspects:
        say(f"Do not trust it: {', '.join(market.suspects)} may know the future.")
    say("This is not advice, and no order was placed.")


def round_trips(market: Market, start: Any, held: Any) -> DataFrame:
    times = [*market.candles.index[start:].astype(str), None]
    prices, rows = np.append(market.open[start:], market.close[-1]), []
    for first, end in itertools.pairwise(np.flatnonzero(np.diff(held, prepend=0, append=0))):
        if side := held[first]:
            alone = side * (held[first : end + 1] == side)  # and no later trade
            net = market.equity(start + first, alone)[-1] / CASH - 1
            costs = side * (prices[end] / prices[first] - 1) - net if net > -1 else None
            name = "long" if side > 0 else "short"
            rows.append([name, times[first], times[end], *prices[[first, end]], costs, net])
    columns = "side entry_time exit_time entry_price exit_price costs return"
    return DataFrame(rows, columns=columns.split())


@rc_context({"axes.formatter.min_exponent": 9, "axes.xmargin": 0})
def draw_report(table: DataFrame, results: dict, path: Path) -> None:
    figure = Figure(figsize=(11, 7), layout="tight")
    price, wealth = figure.subplots(2, sharex=True)
    title = "{source}, on unseen bars\n{verdict}".format(**results)
    figure.suptitle(title, parse_math=False, size=11, c="r" if results["suspect_inputs"] else "k")
    shown = table[:: len(table) // 4000 + 1]  # more would not show
    price.semilogy(shown.close, "k", lw=0.8)
    for side, name, color in [(1, "Long", "g."), (-1, "Short", "r.")]:
        price.plot(shown.close[shown.position == side], color, ms=4, label=name)
    for name, scores in results["strategies"].items():
        label = f"{LABELS[name]}: {scores['total_return']:+,.0%}"
        wealth.semilogy(shown[name], label=label, lw=2 if name == "dqn" else 0.6)
    wealth.set_ylim(bottom=max(wealth.get_ylim()[0], min(shown.dqn.min(), CASH / 10)))
    for axes, name in [(price, "Price"), (wealth, "Equity after costs")]:
        axes.set_ylabel(name)
        axes.legend(loc=(0, 1), ncols=4, frameon=False)
    figure.savefig(path)


def report(market: Market, results: dict, table: DataFrame, folder: Path | None) -> None:
    trips = round_trips(market, len(market.candles) - len(table), table.position.to_numpy())
    wins = (trips["return"] > 0).mean() if len(trips) else None
    if folder:
        ledger = table[["open", "close", "position"]].assign(equity=table.dqn)
        ledger.to_csv(folder / "backtest.csv")
        trips.to_csv(folder / "trades.csv", index=False)
        draw_report(table, results, folder / "report.png")
        save_file(folder / "results.json", results | {"round_trips": len(trips), "win_rate": wins})
    say(f"\n{market.source}: {len(table):,} test bars from {table.index[0]:%F}, after costs")
    scores = DataFrame(results["strategies"]).rename(columns=LABELS).T
    forms = ["{:+,.1%}", "{:+,.1%}", "{:.2f}", "{:.1%}", "{:,.0f}", "{:.0%}"]
    say(scores.mask(scores > 1e9).to_string(formatters=[x.format for x in forms]))
    say(f"{wins or 0:.0%} of {len(trips):,} round trips won.\n{results['verdict']}")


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
    torch.set_num_threads(1)  # more only slow down matrices of this size
    if args.evaluate:
        model, saved = load_model(args.folder)
        market, until = market_for(saved, args), pd.Timestamp(saved["until"])
        return predict(model, market) if args.predict else evaluate(args, model, market, until)
    torch.manual_seed(args.seed)
    market, parts = open_market(args)
    with locked(args.folder):
        backtest = train(args, market, parts)
        report(market, *backtest, None if (args.folder / "results.json").exists() else args.folder)
    say(f"Run folder: {args.folder}")


if __name__ == "__main__":
    gc.set_threshold(100_000)  # torch has many objects
    main([] if IN_NOTEBOOK else None)
    gc.freeze()
