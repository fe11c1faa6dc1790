"""What the trading benchmarks share: their seeds, and two ways to train an agent."""

import argparse
import io
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from types import ModuleType

import numpy as np
import torch

import dqn_btc

DEFAULTS = dqn_btc.parse_args([])


def parse_with_seeds(parser: argparse.ArgumentParser, first: int, last: int) -> argparse.Namespace:
    """Add --seeds, with these defaults, and parse. `args.seeds` is then a range."""
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument(
        "--seeds", type=int, nargs=2, default=[first, last], help="the first seed and the last"
    )
    args = parser.parse_args()
    args.seeds = range(args.seeds[0], args.seeds[1] + 1)
    return args


def run_quietly(*flags: str) -> None:
    """Run the whole script in this process, and drop what it prints."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        dqn_btc.main(list(flags))


def after_each_epoch(
    script: ModuleType, market: dqn_btc.Market, train_bars: int, seed: int
) -> Iterator[dqn_btc.Agent]:
    """One agent, as it learns from the first bars: a fold of `train`, with no log and no files.

    `script` is dqn_btc, or an edited copy of it.
    """
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    history = script.try_every_action(market)
    replay = script.ReplayBuffer([history], market.candles.index[train_bars], size=None)
    learner = script.Learner(DEFAULTS, replay)
    for epoch in range(DEFAULTS.epochs):
        learner.schedule(epoch / DEFAULTS.epochs)
        for _ in range(DEFAULTS.updates):
            batch = replay.sample(DEFAULTS.batch_size, rng, DEFAULTS.device)
            script.update(batch, learner, DEFAULTS.gamma)
            script.follow(learner.target, learner.online, DEFAULTS.tau)
        yield learner.online
