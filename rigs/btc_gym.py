"""dqn_btc.py's market as a Gymnasium environment, for any other library to train on."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from dqn_btc import EPISODE_BARS, NEXT_POSITION, Market, follow


class MarketEnv(gym.Env):
    """Episodes from random starts in the bars before `train_end`, with the script's own scaling.

    An observation is the standardised features and then the position. Actions are the script's.
    """

    def __init__(self, market: Market, train_end: int) -> None:
        self.market, self.train_end = market, train_end
        seen = market.features[:train_end]
        scaled = (market.features - seen.mean()) / seen.std().where(seen.std() > 1e-12)
        self.inputs = scaled.fillna(0).clip(-5, 5).to_numpy(np.float32)
        self.reward_unit = max(market.move[: train_end - 1].std(), 1e-4)
        self.observation_space = gym.spaces.Box(-5, 5, (self.inputs.shape[1] + 1,))
        self.action_space = gym.spaces.Discrete(3 + market.short)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        first = self.np_random.integers(self.train_end - EPISODE_BARS)
        self.bars = first + np.arange(EPISODE_BARS + 1)
        self.held, self.steps = np.zeros(EPISODE_BARS + 1, int), 0
        return self.observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        n = self.steps = self.steps + 1
        self.held[n] = NEXT_POSITION[self.held[n - 1], action]
        # A short, or a shaped reward, depends on the episode so far.
        so_far = self.bars[:n], self.held[:n], self.held[1 : n + 1]
        reward = self.market.reward(*so_far)[-1] / self.reward_unit
        ruined = self.market.short and bool(np.isneginf(self.market.growth(*so_far)[-1]))
        return self.observe(), float(reward), ruined, n == EPISODE_BARS, {}

    def observe(self) -> np.ndarray:
        position = np.float32(2 * self.held[self.steps] - 1)
        return np.append(self.inputs[self.bars[self.steps]], position)

    def positions(self, policy: Callable[[np.ndarray], np.ndarray], start: int) -> np.ndarray:
        """What a policy, from a batch of observations to actions, holds from bar `start` on."""
        inputs = self.inputs[start - 1 : -1]
        sides = [0, 1, -1] if self.market.short else [0, 1]
        actions = [policy(np.insert(inputs, inputs.shape[1], 2 * s - 1, axis=1)) for s in sides]
        return follow(np.stack(actions, axis=1), position=0)
