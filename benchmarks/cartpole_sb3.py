"""A peer in cartpole_speed.py: Stable-Baselines3's DQN with the RL Zoo's setting for each task.

Runs in its own environment, takes the race as JSON, and prints one line of JSON.
"""

import json
import sys
import time
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback

NAMES = [
    "learning_rate",
    "batch_size",
    "buffer_size",
    "learning_starts",
    "gamma",
    "target_update_interval",
    "train_freq",
    "gradient_steps",
    "exploration_fraction",
    "exploration_final_eps",
]
ZOO = {  # the budget, then the values of NAMES
    "CartPole-v1": (50_000, 2.3e-3, 64, 100_000, 1000, 0.99, 10, 256, 128, 0.16, 0.04),
    "LunarLander-v3": (100_000, 6.3e-4, 128, 50_000, 0, 0.99, 250, 4, 4, 0.12, 0.1),
    "Acrobot-v1": (100_000, 6.3e-4, 128, 50_000, 0, 0.99, 250, 4, 4, 0.12, 0.1),
    "MountainCar-v0": (120_000, 4e-3, 128, 10_000, 1000, 0.98, 600, 16, 8, 0.2, 0.07),
}


class GreedyCheck(BaseCallback):
    """Plays greedy episodes every so many steps and at the cap on time. A pass ends the run."""

    def __init__(self, race: dict[str, Any], every: int) -> None:
        super().__init__()
        self.envs = gym.make_vec(race["task"], race["episodes"])
        self.race, self.every = race, every
        self.started, self.seconds, self.reached = time.process_time(), 0.0, False

    def play(self) -> float:
        obs, _ = self.envs.reset(seed=self.num_timesteps)
        playing, total = np.ones(self.envs.num_envs, bool), 0.0
        while playing.any():
            action, _ = self.model.predict(obs, deterministic=True)
            obs, reward, terminated, truncated, _ = self.envs.step(action)
            total += reward[playing].sum()
            playing &= ~(terminated | truncated)
        return total / self.envs.num_envs

    def _on_step(self) -> bool:
        capped = time.process_time() - self.started >= self.race["cap"]
        if capped or self.num_timesteps % self.every == 0:
            started = time.process_time()
            self.reached = bool(self.play() >= self.race["target"])
            self.seconds += time.process_time() - started
        return not (self.reached or capped)


def main() -> None:
    race = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    budget, *values = ZOO[race["task"]]
    setting = dict(zip(NAMES, values, strict=True)) | {"policy_kwargs": {"net_arch": [256, 256]}}
    model = DQN("MlpPolicy", race["task"], seed=race["seed"], device="cpu", **setting)
    check = GreedyCheck(race, every=int(budget // race["checks"]))
    model.learn(budget, callback=check)
    spent = time.process_time() - check.started
    print(json.dumps({"running": spent, "checks": check.seconds, "reached": check.reached}))


if __name__ == "__main__":
    main()
