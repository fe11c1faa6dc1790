"""Race dqn_btc.py against Stable-Baselines3's DQN, to 80% of the planted rule's Sharpe.

    python benchmarks/btc_sb3.py race    # seeds 1 to 5, a process for each row
    python benchmarks/btc_sb3.py tune    # the search behind TUNED, on seeds 101 to 103

Both train on the first half of the bars and are checked on the second, after about every five
updates. The time of the checks is left out. It needs stable-baselines3.
"""

import argparse
import copy
import json
import math
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from btc_gym import MarketEnv
from btc_synthetic import ar1_candles, dqn_btc

BARS, TRAIN_END = 3000, 1500
BOTH: dict[str, Any] = {
    "learning_rate": [3e-3, 1e-2, 3e-2],
    "batch_size": [128, 256, 512],
    "gamma": [0.5, 0.9],
}
CHOICES: dict[str, Any] = {
    "ours": BOTH | {"num_envs": [2, 4, 8], "tau": [0.05, 0.3], "ensemble": [1, 2, 5]},
    "sb3": BOTH
    | {
        "envs": [8, 32],
        "exploration_fraction": [0.1, 1.0],
        "width": [32, 64],
        "learning_starts": [500, 1500],
        "train_freq": [1, 4],
        "gradient_steps": [1, 5],
        "target_update_interval": [200, 1000],
    },
}
TUNED: dict[str, dict[str, Any]] = {
    "ours": {"learning_rate": 0.01, "num_envs": 2, "tau": 0.3, "ensemble": 1},
    "sb3": {
        "learning_rate": 0.003,
        "batch_size": 256,
        "gamma": 0.5,
        "envs": 8,
        "exploration_fraction": 1.0,
        "width": 64,
        "learning_starts": 500,
        "train_freq": 4,
        "gradient_steps": 5,
        "target_update_interval": 200,
    },
}


class Referee:
    """Times one run, less its own checks, and says when to stop."""

    def __init__(self, seed: int, limit: float) -> None:
        candles = ar1_candles(BARS, 0.3, seed)
        self.market, self.limit = dqn_btc.Market(candles, "", 0.001, 0.0005), limit
        rule = (candles.close > candles.open).to_numpy(int)[TRAIN_END - 1 : -1]
        self.target = 0.8 * self.sharpe(rule)
        self.seconds = math.inf
        self.started, self.checking = time.process_time(), 0.0

    def sharpe(self, positions: np.ndarray) -> float:
        return dqn_btc.measure(self.market.equity(TRAIN_END, positions), positions, 365)["sharpe"]

    def goes_on(self, positions: Callable[[], np.ndarray]) -> bool:
        now = time.process_time() - self.checking
        if now - self.started > self.limit:
            return False
        if self.sharpe(positions()) >= self.target:
            self.seconds = now - self.started
            return False
        self.checking = time.process_time() - now
        return True


def ours(referee: Referee, seed: int, settings: dict[str, Any]) -> None:
    """Trains one agent as `dqn_btc.train` does."""
    args = dqn_btc.parse_args([f"--{k.replace('_', '-')}={v}" for k, v in settings.items()])
    torch.manual_seed(seed)
    market, rng = referee.market, np.random.default_rng(seed)
    features = torch.tensor(market.features.to_numpy(np.float32)).contiguous()
    agent = dqn_btc.Agent(args, market, features, TRAIN_END)
    for epsilon in np.linspace(args.start_e, args.end_e, args.epochs):
        agent.epsilon = epsilon
        dqn_btc.explore(agent, market, features, args.num_envs, rng)
        for _ in range(args.updates):
            dqn_btc.update(agent.replay.sample(args.batch_size, rng), agent, args.gamma, args.tau)
        if not referee.goes_on(lambda: dqn_btc.trade(agent.online, features, TRAIN_END, BARS, 0)):
            break


def sb3(referee: Referee, seed: int, settings: dict[str, Any]) -> None:
    from stable_baselines3 import DQN
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.vec_env import DummyVecEnv

    env, settings = MarketEnv(referee.market, TRAIN_END), dict(settings)
    count, width = settings.pop("envs", 1), settings.pop("width", 64)
    envs = DummyVecEnv([lambda: copy.copy(env)] * count)
    network = {"net_arch": [width, width]}
    model = DQN("MlpPolicy", envs, policy_kwargs=network, seed=seed, device="cpu", **settings)
    model.set_logger(Logger(None, []))
    every = count * model.train_freq.frequency * math.ceil(5 / model.gradient_steps)

    def positions() -> np.ndarray:
        return env.positions(lambda obs: model.predict(obs, deterministic=True)[0], TRAIN_END)

    def callback(*_: Any) -> bool:
        steps = model.num_timesteps
        due = steps > model.learning_starts and steps % every == 0
        return not due or referee.goes_on(positions)

    model.learn(100_000, callback)


def load(player: str) -> float:
    """Import what this player needs. Returns the CPU seconds of the process so far."""
    torch.optim.Adam([torch.zeros(1)])  # the first optimiser imports much of torch
    if player == "sb3":
        import stable_baselines3  # noqa: F401
    return time.process_time()


def run(player: str, seed: int, settings: dict[str, Any], limit: float = 10) -> float:
    """CPU seconds of training until the target is met. Infinite past the limit."""
    referee = Referee(seed, limit)
    {"ours": ours, "sb3": sb3}[player](referee, seed, settings)
    return referee.seconds


def tune(tries: int) -> None:
    for player, choices in CHOICES.items():
        load(player)
        rng, best = np.random.default_rng(0), 6.0
        for _ in range(tries):
            settings = {name: rng.choice(values).item() for name, values in choices.items()}
            total = 0.0
            for seed in (101, 102, 103):
                if total < best:  # or it has already lost
                    total += run(player, seed, settings, best - total)
            best = min(best, total)
            print(f"{player} {total / 3:.3f} s {settings}", flush=True)


def race() -> None:
    print("| | Training, CPU seconds | With start-up |\n|---|---|---|")
    players = {
        "dqn_btc.py, defaults": ("ours", {}),
        "dqn_btc.py, tuned": ("ours", TUNED["ours"]),
        "Stable-Baselines3, defaults": ("sb3", {}),
        "Stable-Baselines3, tuned": ("sb3", TUNED["sb3"]),
    }
    for name, entry in players.items():
        command = [sys.executable, __file__, "one", json.dumps(entry)]
        start_up, *times = json.loads(subprocess.check_output(command))
        low, _, median, _, high = sorted(times)
        cells = f"{median:.2f} ({low:.2f} to {high:.2f}) | {start_up + median:.1f}"
        print(f"| {name} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["race", "tune", "one"])
    parser.add_argument("entry", nargs="?", type=json.loads, help="for one: [player, settings]")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.job == "one":
        player, settings = args.entry
        print(json.dumps([load(player), *(run(player, seed, settings) for seed in range(1, 6))]))
    elif args.job == "tune":
        tune(tries=25)
    else:
        race()


if __name__ == "__main__":
    main()
