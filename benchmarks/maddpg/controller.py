"""A scripted team for simple_spread, scored as maddpg_mpe.py scores its own.

    python -m benchmarks.maddpg.controller --env-kwargs N=6 --eval-episodes 100

It assigns landmarks by least squared distance. Unlike an actor, it knows every velocity.
"""

import sys

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from maddpg_mpe import Players, Team, evaluate, inspect_task, parse_args

LOOK_AHEAD = 0.2  # seconds. An agent steers from where it will be by then, so as not to overshoot
PULL = 8  # the force towards a goal, for each unit of distance
ROOM = 0.36  # agents that are nearer than this push each other away. They collide at 0.3
PUSH = 25  # the force of that push, for each unit by which they are too near
TINY = 1e-9  # added to a distance that divides, since an agent is at 0 from itself


class Controller(Team):
    """Steers each agent to a landmark of its own, and away from the other agents."""

    def forward(self, obs: Tensor, legal: Tensor, noise: float | None = None) -> Tensor:
        """Each agent's force, (batch, agents, 2). A point is a complex number, x + iy."""
        points = obs.numpy().view(np.complex64)  # (batch, agents, points)
        num_landmarks = len(self.agents)
        drift = LOOK_AHEAD * points[..., 0]  # the first point is the velocity
        position = points[..., 1] + drift  # (batch, agents)
        to_landmarks = points[..., 2 : 2 + num_landmarks] - drift[..., None]
        to_goal = np.array([assign(world) for world in to_landmarks])  # (batch, agents)

        away = position[:, :, None] - position[:, None]  # (batch, agents, agents)
        direction = away / (abs(away) + TINY)
        too_near = (ROOM - abs(away)).clip(min=0)
        force = PULL * to_goal + PUSH * (direction * too_near).sum(axis=2)
        return torch.view_as_real(torch.as_tensor(force)).clamp(-1, 1).float()


def assign(to_landmarks: np.ndarray) -> np.ndarray:
    """From the ways to all the landmarks, (agents, landmarks), to each agent's way to its own."""
    agents, landmarks = linear_sum_assignment(abs(to_landmarks) ** 2)
    return to_landmarks[agents, landmarks]


def main() -> None:
    """Print the team's mean return, and a random team's. It takes maddpg_mpe.py's flags."""
    args = parse_args(["--env-id", "simple_spread", *sys.argv[1:]])
    task = inspect_task(args)
    team = Controller(task.agents, seats=list(range(len(task.agents))))
    no_opponents = Team(task.agents, seats=[])
    results = evaluate(args, task, Players(team, no_opponents))
    print({key: round(results[key], 2) for key in ("eval_return", "random_return")})


if __name__ == "__main__":
    main()
