"""A hand-written team for simple_spread, scored as maddpg_mpe.py scores its own.

    python -m benchmarks.maddpg.controller --env-kwargs N=6 --eval-episodes 100

It assigns landmarks by least squared distance. Unlike an actor, it knows every velocity.
"""

import sys

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from maddpg_mpe import Players, Team, evaluate, inspect_task, parse_args

LOOK_AHEAD = 0.2  # seconds
PULL, PUSH, ROOM = 8, 25, 0.36  # towards the goal; away from any agent that is inside ROOM


class Controller(Team):
    def forward(self, obs: Tensor, legal: Tensor, noise: float | None = None) -> Tensor:
        points, count = obs.numpy().view(np.complex64), obs.shape[1]
        ahead = points[..., 1] + LOOK_AHEAD * points[..., 0]
        landmarks = points[..., 2 : 2 + count] - LOOK_AHEAD * points[..., :1]
        goals = np.array([each[linear_sum_assignment(abs(each) ** 2)] for each in landmarks])
        away = ahead[:, :, None] - ahead[:, None]
        crowding = away / (abs(away) + 1e-9) * (ROOM - abs(away)).clip(min=0)
        force = PULL * goals + PUSH * crowding.sum(axis=2)
        return torch.view_as_real(torch.as_tensor(force)).clamp(-1, 1).float()


def main() -> None:
    args = parse_args(["--env-id", "simple_spread", *sys.argv[1:]])
    task = inspect_task(args)
    team = Controller(task.agents, list(range(len(task.agents))))
    results = evaluate(args, task, Players(team, Team(task.agents, [])))
    print({key: round(results[key], 2) for key in ("eval_return", "random_return")})


if __name__ == "__main__":
    main()
