"""Train AgileRL's MADDPG on simple_spread, and print a JSON line after each greedy check.

maddpg_speed.py runs this with the Python of a virtual environment that has agilerl and mpe2.
Training is AgileRL's own loop on its own vector environment. The clock counts the CPU time of
this process and of the environments' processes, and stops during the checks.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
from typing import Any

import numpy as np
import psutil
import torch
from agilerl.algorithms import MADDPG
from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.training.train_multi_agent_off_policy import train_multi_agent_off_policy
from agilerl.vector.pz_async_vec_env import AsyncPettingZooVecEnv
from mpe2 import simple_spread_v4

NUM_ENVS, BUFFER_SIZE, CHECK_EVERY = 16, 100_000, 8_000
LAYER = {"hidden_size": [64]}
SETTINGS: dict[str, dict[str, Any]] = {
    "defaults": {},  # of its MADDPG class
    "example": {  # configs/training/multi_agent/maddpg.yaml in its repository
        "lr_actor": 1e-4,
        "lr_critic": 1e-3,
        "tau": 1e-3,
        "learn_step": 16,
        "net_config": {"latent_dim": 64, "encoder_config": LAYER, "head_config": LAYER},
    },
}


def make_env() -> Any:
    return simple_spread_v4.parallel_env(continuous_actions=True)


def cpu_seconds() -> float:
    family = [psutil.Process(), *psutil.Process().children()]
    return sum(sum(process.cpu_times()[:2]) for process in family)


def greedy_return(agent: Any, episodes: int) -> float:
    """The mean over agents and episodes, as maddpg_mpe.py reports it."""
    agent.set_training_mode(False)
    envs, total = [make_env() for _ in range(50)], 0.0
    for start in range(0, episodes, len(envs)):
        seen = [env.reset(seed=2**32 + start + i)[0] for i, env in enumerate(envs)]
        while envs[0].agents:
            obs = {name: np.stack([each[name] for each in seen]) for name in seen[0]}
            actions, _ = agent.get_action(obs)
            for i, env in enumerate(envs):
                seen[i], rewards, *_ = env.step({name: actions[name][i] for name in actions})
                total += np.mean(list(rewards.values()))
    return float(total / episodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", choices=SETTINGS)
    parser.add_argument("--target", type=float, required=True)
    parser.add_argument("--cap", type=float, required=True, help="CPU seconds")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    np.random.seed(args.seed)

    one, envs = make_env(), AsyncPettingZooVecEnv([make_env] * NUM_ENVS)
    envs.reset(seed=args.seed)
    names = one.possible_agents
    spaces = [
        [space(name) for name in names] for space in (one.observation_space, one.action_space)
    ]
    agent = MADDPG(*spaces, names, vect_noise_dim=NUM_ENVS, **SETTINGS[args.settings])
    memory, steps, spent, score = ReplayBuffer(BUFFER_SIZE), 0, 0.0, -np.inf
    while spent < args.cap and score < args.target:
        steps, started = steps + CHECK_EVERY, cpu_seconds()
        envs.close, close = lambda: None, envs.close  # its loop closes them when it returns
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            pace = {"max_steps": steps, "evo_steps": CHECK_EVERY, "verbose": False}
            train_multi_agent_off_policy(envs, "spread", "MADDPG", [agent], memory, **pace)
        envs.close, spent = close, spent + cpu_seconds() - started
        score = greedy_return(agent, 100)
        if score > args.target - 1:  # near enough to be worth a precise score
            score = greedy_return(agent, 1000)
        print(json.dumps({"steps": steps, "cpu_seconds": spent, "return": score}), flush=True)
    envs.close()


if __name__ == "__main__":
    main()
