"""Policies that are written by hand, scored as maddpg_mpe.py scores its own.

    python benchmarks/maddpg_baselines.py controller --env-id simple_spread --env-kwargs N=6

controller  simple_spread: the mark to beat. Unlike an actor, it knows every agent's velocity.
follower    simple_spread: steers to the landmark that `Nearby` lists first, so it shows how much
            of a trained team's score those features give away.
still       any task with continuous actions: the middle of the action space, which is no force.

The flags after the name are those of maddpg_mpe.py.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import maddpg_mpe

LOOK_AHEAD = 0.2  # seconds
PULL, PUSH, ROOM = 8, 25, 0.36  # towards the goal; away from any agent that is inside ROOM


def steer(to_goal: np.ndarray, from_others: np.ndarray) -> Tensor:
    """Forces, from points as complex numbers: (worlds, agents) and (worlds, agents, others)."""
    crowding = np.sign(from_others) * (ROOM - abs(from_others)).clip(min=0)
    force = PULL * to_goal + PUSH * crowding.sum(axis=2)
    return torch.view_as_real(torch.as_tensor(force)).clamp(-1, 1)


class Controller(maddpg_mpe.Team):
    def forward(self, obs: Tensor, noise: float | None = None) -> Tensor:
        points, n = obs.numpy().view(np.complex64), obs.shape[1]
        ahead = points[..., 1] + LOOK_AHEAD * points[..., 0]
        landmarks = points[..., 2 : 2 + n] - LOOK_AHEAD * points[..., :1]
        goals = np.array([each[linear_sum_assignment(abs(each) ** 2)] for each in landmarks])
        return steer(goals, ahead[:, :, None] - ahead[:, None])


class Follower(maddpg_mpe.Team):
    def forward(self, obs: Tensor, noise: float | None = None) -> Tensor:
        points, n = obs.numpy().view(np.complex64), obs.shape[1]
        seen, heading = maddpg_mpe.Nearby(self.agents)(obs)
        goals = (heading * seen[..., 1]).numpy()  # it faces the goal, which is so far ahead
        drift = LOOK_AHEAD * points[..., :1]
        return steer(goals - drift[..., 0], drift - points[..., 2 + n : 1 + 2 * n])


class Still(maddpg_mpe.Team):
    def logits(self, obs: Tensor) -> Tensor:
        return torch.zeros(len(obs), *self.used.shape)


def main(argv: list[str] | None = None) -> dict[str, float]:
    policies = {"controller": Controller, "follower": Follower, "still": Still}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("policy", choices=policies)
    known, flags = parser.parse_known_args(argv)
    args = maddpg_mpe.parse_args(flags)
    if known.policy != "still" and not maddpg_mpe.Nearby.fits(args):
        parser.error(f"the {known.policy} is for --env-id simple_spread")
    torch.set_num_threads(1)
    agents = maddpg_mpe.inspect_env(args)
    seats, opponents = maddpg_mpe.pick_sides(args, agents)
    team = policies[known.policy](agents, seats)
    results = maddpg_mpe.score(args, team, opponents, args.eval_episodes)
    del results["agent_returns"]
    for name, value in results.items():
        print(f"{name:<20}{value:>12.2f}")
    return results


if __name__ == "__main__":
    main()
