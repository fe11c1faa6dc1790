"""dqn_btc.py's market as a Gymnasium environment, for any other library to train on."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from dqn_btc import EPISODE_BARS, LARGEST_INPUT, NEXT_POSITION, POSITIONS, Market, moves


class MarketEnv(gym.Env):
    """Episodes from random starts in the bars before `train_end`, with the script's own scaling.

    An observation is the standardised features and then the position. Actions are the script's.
    """

    def __init__(self, market: Market, train_end: int) -> None:
        self.market = market
        self.train_end = train_end
        seen = market.features[:train_end]
        scaled = (market.features - seen.mean()) / seen.std().where(seen.std() > 1e-12)
        self.inputs = scaled.fillna(0).clip(-LARGEST_INPUT, LARGEST_INPUT).to_numpy(np.float32)
        self.reward_unit = max(np.log(market.close / market.open)[1:train_end].std(), 1e-4)
        t = np.arange(train_end - 1)
        self.rewards = market.for_every_move(market.reward, t) / self.reward_unit
        self.ruins = np.isneginf(market.for_every_move(market.growth, t))
        self.num_positions, num_actions = moves(market.short).shape
        shape = (self.inputs.shape[1] + 1,)
        self.observation_space = gym.spaces.Box(-LARGEST_INPUT, LARGEST_INPUT, shape)
        self.action_space = gym.spaces.Discrete(num_actions)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.bar = self.np_random.integers(self.train_end - EPISODE_BARS)
        self.last_bar = self.bar + EPISODE_BARS
        self.position = 0
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if not self.market.traded[self.bar + 1]:
            action = 1  # no order can fill, so it holds
        move = self.bar, self.position, action
        self.position = NEXT_POSITION[self.position, action]
        self.bar += 1
        truncated = bool(self.bar == self.last_bar)
        return self.observe(), float(self.rewards[move]), bool(self.ruins[move]), truncated, {}

    def observe(self) -> np.ndarray:
        return np.append(self.inputs[self.bar], np.float32(2 * self.position - 1))

    def positions(self, policy: Callable[[np.ndarray], np.ndarray], start: int) -> np.ndarray:
        """What a policy, from a batch of observations to actions, holds from bar `start` on."""
        inputs = self.inputs[start - 1 : -1]
        actions = []
        for position in POSITIONS[: self.num_positions]:
            actions.append(policy(np.insert(inputs, inputs.shape[1], 2 * position - 1, axis=1)))
        return np.array(self.market.obey(np.stack(actions, axis=1), start))
