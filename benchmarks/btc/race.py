"""CPU seconds of training until 80% of a planted rule's Sharpe, against Stable-Baselines3.

python -m benchmarks.btc.race   # needs stable-baselines3

Both train on the first half of the bars and are checked on the second, after every three to five
updates. The checks are not timed. TUNED is the best of 25 random settings on seeds 101 to 103.
"""

import copy
import math
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from numpy.typing import ArrayLike
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv

import dqn_btc
from benchmarks.btc.common import DEFAULTS, after_each_epoch
from rigs.btc_gym import MarketEnv
from rigs.btc_markets import walk

SEEDS = range(1, 6)
BARS = 3000
TRAIN_BARS = 1500
ECHO = 0.3  # the share of a return that comes again in the next bar
GOAL = 0.8  # of the Sharpe ratio of being long after each rise
LONGEST_RACE = 10  # CPU seconds
UPDATES_PER_CHECK = 5  # of Stable-Baselines3. dqn_btc is checked after each epoch
THEIR_STEPS = 100_000  # which also sets how fast their exploration falls
STEPS_PER_ROUND = 4  # of each environment, between their updates: the default train_freq
TUNED_ENVS = 8
TUNED: dqn_btc.Saved = {
    "learning_rate": 0.003,
    "batch_size": 256,
    "gamma": 0.5,
    "exploration_fraction": 1.0,
    "learning_starts": 500,
    "gradient_steps": 5,
    "target_update_interval": 200,
}


class Race:
    """One seed's market and goal, and a clock that stands still during the checks."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        candles = walk(BARS, seed, echo=ECHO)
        self.market = dqn_btc.Market(candles, "made up", DEFAULTS.fee, DEFAULTS.slippage)
        rose = (candles.close > candles.open).to_numpy(int)
        self.goal = GOAL * self.sharpe(rose[TRAIN_BARS - 1 : -1])  # each is held a bar later
        self.has_reached_goal = False
        self.seconds = 0.0
        self.resumed_at = time.process_time()

    def sharpe(self, held: ArrayLike) -> float:
        """That of holding these positions in the unseen bars."""
        return dqn_btc.measure([dqn_btc.open_account(self.market, TRAIN_BARS, held)])["sharpe"]

    def goes_on(self, positions: Callable[[], ArrayLike]) -> bool:
        """Check an agent. `positions` is a function, so that it too runs off the clock."""
        self.seconds += time.process_time() - self.resumed_at
        self.has_reached_goal = self.sharpe(positions()) >= self.goal
        self.resumed_at = time.process_time()
        return not self.has_reached_goal and self.seconds < LONGEST_RACE


def ours(race: Race) -> None:
    """Train dqn_btc's agent until the race ends."""
    for agent in after_each_epoch(dqn_btc, race.market, TRAIN_BARS, race.seed):
        if not race.goes_on(partial(dqn_btc.trade, agent, race.market, TRAIN_BARS, BARS)):
            break


def theirs(race: Race, num_envs: int, settings: dqn_btc.Saved) -> None:
    """Train Stable-Baselines3's DQN until the race ends."""
    env = MarketEnv(race.market, TRAIN_BARS)
    envs = DummyVecEnv([lambda: copy.copy(env)] * num_envs)
    model = DQN("MlpPolicy", envs, seed=race.seed, device="cpu", **settings)
    steps_per_round = num_envs * STEPS_PER_ROUND
    check_every = steps_per_round * math.ceil(UPDATES_PER_CHECK / model.gradient_steps)

    def positions() -> ArrayLike:
        """What the greedy policy holds in the unseen bars."""
        return env.positions(lambda obs: model.predict(obs, deterministic=True)[0], TRAIN_BARS)

    def keeps_training(*_: object) -> bool:
        """Stable-Baselines3 asks this at every step."""
        steps = model.num_timesteps
        is_due = steps > model.learning_starts and steps % check_every == 0
        return race.goes_on(positions) if is_due else True

    model.learn(THEIR_STEPS, keeps_training)


def seconds_to_goal(player: Callable[[Race], None], seed: int) -> float:
    """It is infinite if the player never gets there."""
    race = Race(seed)
    player(race)
    return race.seconds if race.has_reached_goal else math.inf


def main() -> None:
    """Print each player's median time, and its range."""
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # the first optimiser imports much of torch
    players: dict[str, Callable[[Race], None]] = {
        "dqn_btc.py, defaults": ours,
        "Stable-Baselines3, defaults": partial(theirs, num_envs=1, settings={}),
        "Stable-Baselines3, tuned": partial(theirs, num_envs=TUNED_ENVS, settings=TUNED),
    }
    for name, player in players.items():
        seconds = [seconds_to_goal(player, seed) for seed in SEEDS]
        median = statistics.median(seconds)
        print(f"{name}: {median:.2f} ({min(seconds):.2f} to {max(seconds):.2f})", flush=True)


if __name__ == "__main__":
    main()
