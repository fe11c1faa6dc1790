"""The peer on MinAtar: what Stable-Baselines3's DQN scores after some CPU seconds.

    pip install stable-baselines3==2.9.2 minatar
    python -m benchmarks.cartpole.sb3_minatar MinAtar/Breakout-v1 --seed 1

The network and the setting are those of MinAtar's paper (Young and Tian 2019), with
Stable-Baselines3's own optimiser and its one update for every four steps. The score is
played after the time is up, so it costs the peer nothing.
"""

import argparse
import time

import gymnasium as gym
import minatar.gym
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

BUDGET = 10_000_000  # never reached: the clock ends the run
EXPLORATION_STEPS = 100_000
EPISODES = 100
TEST_SEED = 2**31


class Convolution(BaseFeaturesExtractor):
    """Sixteen 3x3 filters on a 10x10 screen with its channels last."""

    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__(space, features_dim=16 * 8 * 8)
        self.layers = nn.Sequential(nn.Conv2d(space.shape[2], 16, 3), nn.ReLU(), nn.Flatten())

    def forward(self, obs: Tensor) -> Tensor:
        """From screens (batch, 10, 10, channels) to features (batch, features_dim)."""
        return self.layers(obs.permute(0, 3, 1, 2))


class Deadline(BaseCallback):
    """Ends the run when the process has used its CPU seconds."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds

    def _on_step(self) -> bool:
        """Whether training is to go on."""
        return time.process_time() < self.seconds


def main() -> None:
    """Train until the deadline, and print the greedy policy's mean return."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env_id")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=600)
    args = parser.parse_args()
    torch.set_num_threads(1)
    minatar.gym.register_envs()

    model = DQN(
        "MlpPolicy",
        gym.make(args.env_id, max_episode_steps=10_000),
        learning_rate=2.5e-4,
        buffer_size=100_000,
        learning_starts=5000,
        batch_size=32,
        target_update_interval=1000,
        exploration_fraction=EXPLORATION_STEPS / BUDGET,
        exploration_final_eps=0.1,
        policy_kwargs={"features_extractor_class": Convolution, "net_arch": [128]},
        seed=args.seed,
        device="cpu",
    )
    model.learn(BUDGET, Deadline(args.seconds))

    limit = {"max_episode_steps": 10_000}
    envs = make_vec_env(args.env_id, n_envs=20, seed=TEST_SEED + args.seed, env_kwargs=limit)
    score, _ = evaluate_policy(model, envs, EPISODES)
    print(f"{args.env_id} seed {args.seed}: {score:.1f} after {model.num_timesteps:,} steps")


if __name__ == "__main__":
    main()
