"""What each recipe for dqn_btc.py is worth, on a made-up market where it is meant to help.

    python -m benchmarks.btc.recipes
    python -m benchmarks.btc.recipes --recipes past_bars --seeds 1 5

A seed makes one market. The script and its edited copy each learn from the early bars, with the
default settings and costs, and trade the rest. The 95% interval is that of the paired differences.
"""

import argparse
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import torch
from scipy import stats

import dqn_btc
from benchmarks.btc.common import DEFAULTS, after_each_epoch, parse_with_seeds
from rigs.btc_markets import NOISE, from_returns
from tools.apply_recipe import patched

BARS = 6000  # daily ones
TRAIN_BARS = 2000
FIGURES = ["sharpe", "max_drawdown", "cagr", "exposure"]  # of those in results.json

RSI_BARS = 14
RSI_MIDDLE = 0.5
RSI_PULL = 2  # so an RSI of 0.4 adds 0.2 deviations to the next return
ECHO_LAG = 5  # in bars
ECHO = 0.2  # the share of a return that comes again
DRIFT = 0.001  # of the log price in a bar, whether calm or wild
CALM_NOISE = 0.01
WILD_NOISE = 0.04
FLIP = 0.01  # the chance that a calm or wild spell ends at a bar


def pulled_by_rsi(rng: np.random.Generator) -> np.ndarray:
    """Log returns that tend to rise after a low RSI, and to fall after a high one."""
    returns = rng.normal(0, NOISE, BARS)
    movement = NOISE  # a running mean of the size of the moves
    gains = RSI_MIDDLE * movement  # and of the rises alone
    for t in range(BARS):
        returns[t] += NOISE * RSI_PULL * (RSI_MIDDLE - gains / movement)
        gains += (max(returns[t], 0) - gains) / RSI_BARS
        movement += (abs(returns[t]) - movement) / RSI_BARS
    return returns


def late_echo(rng: np.random.Generator) -> np.ndarray:
    """Log returns that each repeat a part of the one some bars before."""
    returns = rng.normal(0, NOISE, BARS)
    for t in range(ECHO_LAG, BARS):
        returns[t] += ECHO * returns[t - ECHO_LAG]
    return returns


def calm_and_wild(rng: np.random.Generator) -> np.ndarray:
    """Log returns that grow as fast in calm spells as in wild ones, where the drawdowns come."""
    flips = np.cumsum(rng.random(BARS) < FLIP)
    noise = np.where(flips % 2, WILD_NOISE, CALM_NOISE)
    return rng.normal(DRIFT, noise)


MARKETS = {"new_indicator": pulled_by_rsi, "past_bars": late_echo, "drawdown_reward": calm_and_wild}


def with_recipe(name: str) -> ModuleType:
    """A copy of dqn_btc with this diff from docs/changes applied."""
    path = Path(dqn_btc.__file__)
    diff = (path.parent / f"docs/changes/{name}.diff").read_text("utf-8")
    script = ModuleType(name)
    sys.modules[name] = script  # a dataclass looks its module up there
    exec(patched(path.read_text("utf-8"), diff), vars(script))
    return script


def backtest(script: ModuleType, candles: pd.DataFrame, seed: int) -> dict[str, float]:
    """The figures of this script's agent, on the bars after its training."""
    market = script.Market(candles, "made up", DEFAULTS.fee, DEFAULTS.slippage)
    *_, agent = after_each_epoch(script, market, TRAIN_BARS, seed)
    held = script.trade(agent, market, TRAIN_BARS, BARS)
    return script.measure([script.open_account(market, TRAIN_BARS, held)])


def compare(recipe: str, seeds: range) -> pd.DataFrame:
    """A row for each figure: its mean without the recipe and with it, and the change's interval."""
    edited = with_recipe(recipe)
    plain_runs = []
    edited_runs = []
    for seed in seeds:
        returns = MARKETS[recipe](np.random.default_rng(seed))
        candles = from_returns(returns, seed)
        plain_runs.append(backtest(dqn_btc, candles, seed))
        edited_runs.append(backtest(edited, candles, seed))
    before = pd.DataFrame(plain_runs)[FIGURES]
    after = pd.DataFrame(edited_runs)[FIGURES]
    interval = stats.ttest_rel(after, before).confidence_interval()
    table = pd.DataFrame({"unedited": before.mean(), "edited": after.mean()})
    return table.assign(change=table.edited - table.unedited, low=interval.low, high=interval.high)


def main() -> None:
    """Print a table for each recipe."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--recipes", nargs="+", choices=MARKETS, default=MARKETS, help="measure only these"
    )
    args = parse_with_seeds(parser, first=21, last=50)
    torch.set_num_threads(1)
    for recipe in args.recipes:
        table = compare(recipe, args.seeds)
        print(f"{recipe}, on {len(args.seeds)} markets", table.round(3), sep="\n", flush=True)


if __name__ == "__main__":
    main()
