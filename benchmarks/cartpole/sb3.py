"""The peer in speed.py: Stable-Baselines3's DQN, with the RL Zoo's setting for CartPole.

python -m benchmarks.cartpole.sb3 SEED SECONDS
"""

import sys
import time

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback

BUDGET = 50_000  # steps
CHECK_EVERY = 641  # steps
EPISODES = 50  # in a check
TARGET = 475  # the mean return with which a check passes


class GreedyCheck(BaseCallback):
    """Ends the run when a check passes, or when the process has used its CPU seconds."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.envs = gym.make_vec("CartPole-v1", EPISODES)
        self.seconds = seconds
        self.passed = False

    def play(self) -> float:
        """The greedy policy's mean return, over one episode in each copy."""
        obs, _ = self.envs.reset(seed=self.num_timesteps)
        playing = np.ones(EPISODES, bool)
        total = 0.0
        while playing.any():
            action, _ = self.model.predict(obs, deterministic=True)
            obs, reward, terminated, truncated, _ = self.envs.step(action)
            total += reward[playing].sum()
            playing &= ~(terminated | truncated)
        return total / EPISODES

    def _on_step(self) -> bool:
        """Whether training is to go on."""
        if self.num_timesteps % CHECK_EVERY == 0:
            self.passed = self.play() >= TARGET
        return not self.passed and time.process_time() < self.seconds


def main(seed: str, seconds: str) -> None:
    """Train, and print whether a check passed in time."""
    torch.set_num_threads(1)
    check = GreedyCheck(float(seconds))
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
        seed=int(seed),
        device="cpu",
    )
    model.learn(BUDGET, check)
    print("passed" if check.passed else "had not passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
