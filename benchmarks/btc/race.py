"""CPU seconds of training until 80% of a planted rule's Sharpe, against Stable-Baselines3.

python -m benchmarks.btc.race   # needs stable-baselines3

Both train on the first half of the bars and are checked on the second, after about every five
updates. The checks are not timed. TUNED is the best of 25 random settings on seeds 101 to 103.
"""

import copy
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv

import dqn_btc
from rigs.btc_gym import MarketEnv
from rigs.btc_markets import walk

BARS, HALF, LIMIT = 3000, 1500, 10
TUNED: dict[str, Any] = {
    "learning_rate": 0.003,
    "batch_size": 256,
    "gamma": 0.5,
    "exploration_fraction": 1.0,
    "learning_starts": 500,
    "gradient_steps": 5,
    "target_update_interval": 200,
}


def ours(market: dqn_btc.Market, seed: int, goes_on: Callable) -> None:
    args = dqn_btc.parse_args([])
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    history = dqn_btc.try_every_action(market)
    replay = dqn_btc.ReplayBuffer([history], market.candles.index[HALF], None)
    learner = dqn_btc.Learner(args, replay)
    for epoch in range(args.epochs):
        learner.schedule(epoch / args.epochs)
        for _ in range(args.updates):
            dqn_btc.update(replay.sample(args.batch_size, rng, "cpu"), learner, args.gamma)
            dqn_btc.follow(learner.target, learner.online, args.tau)
        if not goes_on(lambda: dqn_btc.trade(learner.online, market, HALF, BARS)):
            break


def theirs(count: int, flags: dict, market: dqn_btc.Market, seed: int, goes_on: Callable) -> None:
    env = MarketEnv(market, HALF)
    envs = DummyVecEnv([lambda: copy.copy(env)] * count)
    model = DQN("MlpPolicy", envs, seed=seed, device="cpu", **flags)
    every = count * 4 * math.ceil(5 / model.gradient_steps)

    def positions() -> np.ndarray:
        return env.positions(lambda obs: model.predict(obs, deterministic=True)[0], HALF)

    def callback(*_: Any) -> bool:
        steps = model.num_timesteps
        return steps <= model.learning_starts or steps % every > 0 or goes_on(positions)

    model.learn(100_000, callback)


def seconds(player: Callable, seed: int) -> float:
    """Infinite past the limit."""
    candles = walk(BARS, seed, echo=0.3)
    market = dqn_btc.Market(candles, "", 0.001, 0.0005)

    def sharpe(held: np.ndarray) -> float:
        return dqn_btc.measure([dqn_btc.open_account(market, HALF, held)])["sharpe"]

    goal = 0.8 * sharpe((candles.close > candles.open).to_numpy(int)[HALF - 1 : -1])
    spent, reached, since = 0.0, False, time.process_time()

    def goes_on(positions: Callable) -> bool:
        nonlocal spent, reached, since
        spent += time.process_time() - since
        reached, since = sharpe(positions()) >= goal, time.process_time()
        return not reached and spent < LIMIT

    player(market, seed, goes_on)
    return spent if reached else math.inf


def main() -> None:
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # the first optimiser imports much of torch
    players: dict[str, Callable] = {
        "dqn_btc.py, defaults": ours,
        "Stable-Baselines3, defaults": partial(theirs, 1, {}),
        "Stable-Baselines3, tuned": partial(theirs, 8, TUNED),
    }
    for name, player in players.items():
        low, _, median, _, high = sorted(seconds(player, seed) for seed in range(1, 6))
        print(f"{name}: {median:.2f} ({low:.2f} to {high:.2f})", flush=True)


if __name__ == "__main__":
    main()
