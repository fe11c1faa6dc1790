"""The peer in cartpole_speed.py: Stable-Baselines3's DQN with the RL Zoo's CartPole settings.

Runs in its own environment, takes a seed, and prints one line of JSON.
"""

import json
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback


class GreedyCheck(BaseCallback):
    """Plays 50 greedy episodes after every burst of updates, and stops at a mean of 475."""

    def __init__(self) -> None:
        super().__init__()
        self.envs = gym.make_vec("CartPole-v1", 50)
        self.seconds, self.reached = 0.0, False

    def _on_rollout_start(self) -> None:
        started = time.process_time()
        obs, _ = self.envs.reset(seed=self.num_timesteps)
        playing, total = np.ones(50, bool), 0
        # Give up as soon as 475 is out of reach. This time is not charged to the peer anyway.
        for step in range(500):
            if total + playing.sum() * (500 - step) < 475 * 50:
                break
            action, _ = self.model.predict(obs, deterministic=True)
            obs, _, terminated, _, _ = self.envs.step(action)
            total += playing.sum()
            playing &= ~terminated
        self.reached = bool(total >= 475 * 50)
        self.seconds += time.process_time() - started

    def _on_step(self) -> bool:
        return not self.reached


def main() -> None:
    torch.set_num_threads(1)
    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        learning_starts=1000,
        gamma=0.99,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_fraction=0.16,
        exploration_final_eps=0.04,
        policy_kwargs={"net_arch": [256, 256]},
        seed=int(sys.argv[1]),
        device="cpu",
    )
    check, started = GreedyCheck(), time.process_time()
    model.learn(50_000, callback=check)
    spent = time.process_time() - started
    print(json.dumps({"training": spent, "checks": check.seconds, "reached": check.reached}))


if __name__ == "__main__":
    main()
